"""Operations on stacks of small matrices."""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotrf, dpotri

from neurobasis.core.linalg import cholesky_inverse
from neurobasis.core.typing import BoolArray, FloatArray, IntArray

_SPARSE = 0.1  # the share of filled entries below which a sparse product is faster
_SMALL = 2**14  # entries, for which a sparse product's overhead is more than the dense product
_LONG_STACK = 14  # the side up to which many matrices are inverted together, row by row


def invert(matrices: FloatArray, *, plus_identity: bool = False) -> tuple[FloatArray, FloatArray]:
    """Return the inverses of a stack of positive definite matrices, and their log determinants."""
    n, side, _ = matrices.shape
    inverses = matrices.copy()
    diagonal(inverses)[...] += plus_identity
    if not inverses.size:
        return inverses, np.zeros(n)
    if side <= _LONG_STACK and 4 * n >= side**2:
        lower = np.linalg.cholesky(inverses)
        return cholesky_inverse(lower), 2 * np.log(diagonal(lower)).sum(axis=1)

    # LAPACK works in place, on one triangle, while the matrix is in the cache.
    pivots, below = np.empty((n, side)), np.tri(side, k=-1, dtype=bool)
    for each, own in zip(inverses, pivots, strict=True):
        if dpotrf(each.T, lower=True, clean=False, overwrite_a=True)[1]:
            raise np.linalg.LinAlgError("A posterior precision is not positive definite.")
        own[:] = each.diagonal()
        dpotri(each.T, lower=True, overwrite_c=True)
        np.copyto(each, each.T, where=below)
    return inverses, 2 * np.log(pivots).sum(axis=1)


def error_precisions(error: FloatArray, patterns: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return each pattern's inverse error covariance, zero where unobserved, and log det."""
    both = patterns[:, :, None] & patterns[:, None, :]
    covariances = np.where(both, error, np.eye(len(error)))
    return np.linalg.inv(covariances) * both, np.linalg.slogdet(covariances)[1]


def mix(precision: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Multiply coefficients along their channels."""
    return (precision @ coefficients.reshape(len(precision), -1)).reshape(coefficients.shape)


def stack(entries: FloatArray, rows: IntArray, columns: IntArray, side: int) -> Any:
    """Put square matrices one below another, given each one's entries at the same places."""
    entries = entries.reshape(len(entries), rows.size)
    matrix, place = np.nonzero(entries)
    places = matrix * side + rows.ravel()[place], columns.ravel()[place]
    return from_entries(entries[matrix, place], places, (len(entries) * side, side))


def from_entries(
    entries: FloatArray, places: tuple[IntArray, IntArray], shape: tuple[int, int]
) -> Any:
    """Return the matrix that sums the entries at their places: dense or sparse, as is faster."""
    size = math.prod(shape)
    if size > _SMALL and len(entries) < _SPARSE * size:
        return sparse.csr_array((entries, places), shape=shape)
    return np.bincount(places[0] * shape[1] + places[1], entries, size).reshape(shape)


def membership(labels: IntArray, n_labels: int) -> Any:
    """Return the sparse matrix that sums the rows of each label."""
    starts = np.arange(len(labels) + 1)
    return sparse.csc_array((np.ones(len(labels)), labels, starts), shape=(n_labels, len(labels)))


def combine(weights: Any, matrices: FloatArray) -> FloatArray:
    """Return weighted sums of a stack of matrices, one for each row of `weights`."""
    sums: FloatArray = weights @ matrices.reshape(len(matrices), math.prod(matrices.shape[1:]))
    return sums.reshape(weights.shape[0], *matrices.shape[1:])


def diagonal(matrices: FloatArray) -> FloatArray:
    """Return the diagonal of each matrix in a stack, as a view that can be written to."""
    view: FloatArray = np.einsum("...kk->...k", matrices)
    return view
