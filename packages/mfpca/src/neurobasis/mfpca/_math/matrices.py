"""Operations on stacks of small matrices."""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotrf, dpotri, dtrtri

from neurobasis.core.typing import BoolArray, FloatArray, IntArray

_SPARSE = 0.1  # the share of filled entries below which a sparse product is faster
_SMALL = 2**14  # entries, for which a sparse product's overhead is more than the dense product
_LARGE = 96  # the side from which it pays to work on one triangle alone


def posterior_covariances(information: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return ``inv(I + information)`` for a stack of matrices, and ``log det(I + information)``."""
    n, side, _ = information.shape
    inverses: FloatArray = np.add(information, np.eye(side), order="C")
    if not inverses.size:
        return inverses, np.zeros(n)
    if side < _LARGE:
        roots = np.linalg.cholesky(inverses)
        logdets = 2 * np.log(roots.diagonal(axis1=1, axis2=2)).sum(axis=1)
        for upper in roots.mT:
            dtrtri(upper, False, False, True)  # In place. Keywords would double the time.
        np.matmul(roots.mT.copy(), roots, out=inverses)
        return inverses, logdets

    # LAPACK works in place, on one triangle, while the matrix is in the cache.
    pivots = np.empty((n, side))
    below = np.tri(side, k=-1, dtype=bool)
    for each, own in zip(inverses, pivots, strict=True):
        if dpotrf(each.T, lower=True, clean=False, overwrite_a=True)[1]:
            raise np.linalg.LinAlgError("A posterior precision is not positive definite.")
        own[:] = each.diagonal()
        dpotri(each.T, lower=True, overwrite_c=True)
        np.copyto(each, each.T, where=below)
    return inverses, 2 * np.log(pivots).sum(axis=1)


def is_diagonal(error: FloatArray) -> bool:
    """Tell whether a positive definite matrix is diagonal."""
    return bool(np.count_nonzero(error) == len(error))


def error_precisions(error: FloatArray, patterns: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return each pattern's inverse error covariance, zero where unobserved, and log det."""
    if is_diagonal(error):
        variances = error.diagonal()
        logdets = np.log(variances) @ patterns.T
        return np.eye(len(error)) * (patterns / variances)[:, None], logdets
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
    if _is_sparse(len(entries), size):
        return sparse.csr_array((entries, places), shape=shape)
    return np.bincount(places[0] * shape[1] + places[1], entries, size).reshape(shape)


def for_products(matrix: FloatArray) -> Any:
    """Return the matrix as it is, or sparse if that is faster."""
    n_filled = int(np.count_nonzero(matrix))
    return sparse.csr_array(matrix) if _is_sparse(n_filled, matrix.size) else matrix


def _is_sparse(n_filled: int, size: int) -> bool:
    return size > _SMALL and n_filled < _SPARSE * size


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
