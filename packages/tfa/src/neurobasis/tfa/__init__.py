"""Topographic factor analysis: brain images as time courses times radial spatial factors."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting
    from .cohorts import HTFAData, make_htfa_data
    from .estimator import TFA
    from .model.priors import FactorPrior
    from .model.statistics import FitStatistics
    from .simulate import TFAData, make_tfa_data
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "TFA",
    "FactorPrior",
    "FitStatistics",
    "HTFAData",
    "TFAData",
    "make_htfa_data",
    "make_tfa_data",
    "plotting",
]
