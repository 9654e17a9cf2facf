"""Topographic factor analysis: brain images as time courses times radial spatial factors."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting
    from .analyses.comparison import KernelComparison, compare_kernels
    from .analyses.heldout import (
        FactorChoice,
        HeldOutScores,
        choose_n_factors,
        held_out_reconstruction,
    )
    from .analyses.timepoints import TimeDecoding, decode_time_points
    from .analyses.words import WordDecoding, WordNull, decode_words
    from .cohorts import HTFAData, make_htfa_data
    from .connectivity import dynamic_connectivity, isfc, static_connectivity
    from .development.loader import DevelopmentData, load_development_fmri
    from .estimator import TFA
    from .htfa import HTFA
    from .model.priors import FactorPrior
    from .model.statistics import FitStatistics
    from .permutation import GroupTest, permutation_test
    from .simulate import TFAData, make_tfa_data
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "HTFA",
    "TFA",
    "DevelopmentData",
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
