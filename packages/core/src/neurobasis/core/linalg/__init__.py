"""Linear algebra for symmetric and regularised problems, on NumPy arrays.

Tolerances are relative, so the units of the data cannot change a decision. Results are float32
where every input is, and float64 otherwise. Inputs are never modified.
"""

from neurobasis.core.linalg.banded import BandedCholesky
from neurobasis.core.linalg.matching import match_components
from neurobasis.core.linalg.spectral import nearest_psd, weighted_eigh

from .cholesky import BatchedCholesky, cholesky_inverse, gaussian_logpdf
from .solve import ridge_factors, ridge_path, solve_psd

__all__ = [
    "BandedCholesky",
    "BatchedCholesky",
    "cholesky_inverse",
    "gaussian_logpdf",
    "match_components",
    "nearest_psd",
    "ridge_factors",
    "ridge_path",
    "solve_psd",
    "weighted_eigh",
]
