"""Linear algebra for symmetric and regularised problems, on NumPy arrays.

Tolerances are relative, so the units of the data cannot change a decision. Results are float32
where every input is, and float64 otherwise. Inputs are never modified.
"""

from neurobasis.core.linalg.banded import BandedCholesky
from neurobasis.core.linalg.batched import BatchedCholesky
from neurobasis.core.linalg.gaussian import gaussian_logpdf
from neurobasis.core.linalg.matching import match_components
from neurobasis.core.linalg.ridge import ridge_path
from neurobasis.core.linalg.solve import solve_psd
from neurobasis.core.linalg.spectral import nearest_psd, weighted_eigh

__all__ = [
    "BandedCholesky",
    "BatchedCholesky",
    "gaussian_logpdf",
    "match_components",
    "nearest_psd",
    "ridge_path",
    "solve_psd",
    "weighted_eigh",
]
