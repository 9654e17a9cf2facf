"""Functional principal components of sparse, irregular, multivariate curves."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting
    from .curves import Curves
    from .estimator import SparseMFPCA, fit_sparse_mfpca
    from .inference.bands import Bands
    from .inference.calibration import Calibration
    from .selection.qualification import qualify
    from .selection.result import BandwidthSelection
    from .selection.selector import select_sparse_mfpca_bandwidths
    from .simulate import SimulatedCurves, make_sparse_curves
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Bands",
    "BandwidthSelection",
    "Calibration",
    "Curves",
    "SimulatedCurves",
    "SparseMFPCA",
    "fit_sparse_mfpca",
    "make_sparse_curves",
    "plotting",
    "qualify",
    "select_sparse_mfpca_bandwidths",
]
