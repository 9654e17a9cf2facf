"""Topographic factor analysis: brain images as time courses times radial spatial factors."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting
    from ._datasets import HTFAData, TFAData, make_htfa_data, make_tfa_data
    from ._inference.comparison import KernelComparison, compare_kernels
    from ._inference.connectivity import dynamic_connectivity, isfc, static_connectivity
    from ._inference.heldout import (
        FactorChoice,
        HeldOutScores,
        choose_n_factors,
        held_out_reconstruction,
    )
    from ._inference.permutation import EffectTest, GroupTest, permutation_test
    from ._inference.timepoints import TimeDecoding, decode_time_points
    from ._inference.words import WordDecoding, WordNull, decode_words
    from ._math.penalties import FactorPrior
    from ._math.weights import FitStatistics
    from ._models.htfa import HTFA
    from ._models.tfa import TFA
    from .development import DevelopmentData, load_development_fmri
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "HTFA",
    "TFA",
    "DevelopmentData",
    "EffectTest",
    "FactorChoice",
    "FactorPrior",
    "FitStatistics",
    "GroupTest",
    "HTFAData",
    "HeldOutScores",
    "KernelComparison",
    "TFAData",
    "TimeDecoding",
    "WordDecoding",
    "WordNull",
    "choose_n_factors",
    "compare_kernels",
    "decode_time_points",
    "decode_words",
    "dynamic_connectivity",
    "held_out_reconstruction",
    "isfc",
    "load_development_fmri",
    "make_htfa_data",
    "make_tfa_data",
    "permutation_test",
    "plotting",
    "static_connectivity",
]
