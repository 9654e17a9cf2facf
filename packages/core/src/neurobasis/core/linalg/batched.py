"""Cholesky factors of many matrices at once."""

import math

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.linalg._common import (
    common_shape,
    finite_array,
    lapack,
    right_hand_sides,
    symmetric_array,
)
from neurobasis.core.threads import one_blas_pool
from neurobasis.core.typing import BoolArray, FloatArray

# Substituting row by row in a whole stack beats one LAPACK call per matrix when each system
# is small (n² k products) and the stack is long (matrices per row).
_SMALL_SYSTEM = 4000
_LONG_STACK = 4


class BatchedCholesky:
    """Factor ``A = L L'`` for one matrix or a stack, in which some may fail.

    A matrix that is not positive definite to working precision is marked in ``ok``, and all its
    results are NaN. The others are unaffected. The test does not depend on the units of any
    variable.

    Parameters
    ----------
    A : array of shape (..., n, n)
        Symmetric.

    Attributes
    ----------
    lower : array of shape (..., n, n)
        The factors ``L``.
    ok : boolean array of shape (...)
        Which matrices are positive definite.

    Examples
    --------
    >>> factors = BatchedCholesky([[[4.0, 0.0], [0.0, 1.0]], [[1.0, 2.0], [2.0, 1.0]]])
    >>> factors.ok
    array([ True, False])
    >>> factors.solve([2.0, 3.0])
    array([[0.5, 3. ],
           [nan, nan]])
    """

    def __init__(self, A: ArrayLike) -> None:
        A = symmetric_array("A", A, stacked=True)
        self.lower: FloatArray = _factor(A)
        rounding = A.shape[-1] * np.finfo(A.dtype).eps * np.abs(_diagonal(A))
        self.ok: BoolArray = np.asarray((_diagonal(self.lower) ** 2 > rounding).all(axis=-1))
        self.lower[~self.ok] = np.nan

    def logdet(self) -> FloatArray:
        """Return ``log det A``, of shape (...)."""
        logdet: FloatArray = 2 * np.log(_diagonal(self.lower)).sum(axis=-1)
        return logdet

    def whiten(self, B: ArrayLike) -> FloatArray:
        """Return ``inv(L) B``, for ``B`` of shape (n,) or (..., n, k)."""
        columns, is_vector = right_hand_sides(B, self.lower.shape)
        X = _substitute(self.lower, columns)
        return X[..., 0] if is_vector else X

    def solve(self, B: ArrayLike) -> FloatArray:
        """Return ``inv(A) B``, for ``B`` of shape (n,) or (..., n, k)."""
        columns, is_vector = right_hand_sides(B, self.lower.shape)
        X = _substitute(self.lower, _substitute(self.lower, columns), transpose=True)
        return X[..., 0] if is_vector else X

    def inverse(self) -> FloatArray:
        """Return ``inv(A)``, of shape (..., n, n)."""
        root = _substitute(self.lower, np.eye(self.lower.shape[-1], dtype=self.lower.dtype))
        return root.swapaxes(-1, -2) @ root

    def logpdf(self, residuals: ArrayLike) -> FloatArray:
        """Return the log density of ``residuals``, of shape (..., n), under ``N(0, A)``."""
        residuals = finite_array("residuals", residuals)
        n = self.lower.shape[-1]
        if residuals.shape[-1:] != (n,):
            raise ValueError(f"residuals must have shape (..., {n}); found {residuals.shape}.")
        common_shape("A and residuals", self.ok.shape, residuals.shape[:-1])
        distances = np.square(_substitute(self.lower, residuals[..., None])).sum(axis=(-2, -1))
        density: FloatArray = -0.5 * (distances + self.logdet() + n * math.log(2 * math.pi))
        return density


def _diagonal(A: FloatArray) -> FloatArray:
    return np.diagonal(A, axis1=-2, axis2=-1)


def _factor(A: FloatArray) -> FloatArray:
    """Return the lower factors, with zeros for each matrix that has none."""
    try:
        return np.linalg.cholesky(A)
    except np.linalg.LinAlgError:  # NumPy does not say which of them failed.
        lower = np.zeros_like(A)
        potrf = lapack("potrf", A.dtype)
        with one_blas_pool():
            for index in np.ndindex(A.shape[:-2]):
                factor, failed = potrf(A[index].T, lower=True)
                if not failed:
                    lower[index] = factor
        return lower


def _substitute(lower: FloatArray, B: FloatArray, *, transpose: bool = False) -> FloatArray:
    """Solve ``L X = B``, or ``L' X = B``, broadcasting the leading axes."""
    if lower.ndim == 2 and B.ndim > 2:  # One matrix: all the right-hand sides go in one call.
        columns = np.moveaxis(B, -2, 0)
        solved = _substitute(lower, columns.reshape(len(lower), -1), transpose=transpose)
        return np.moveaxis(solved.reshape(columns.shape), 0, -2)

    n = lower.shape[-1]
    stack = np.broadcast_shapes(lower.shape[:-2], B.shape[:-2])
    X = np.empty((*stack, *B.shape[-2:]), np.promote_types(lower.dtype, B.dtype))
    if X.size == 0:
        return X
    if n * n * B.shape[-1] <= _SMALL_SYSTEM and math.prod(stack) > _LONG_STACK * n:
        triangle = lower.swapaxes(-1, -2) if transpose else lower
        for i in reversed(range(n)) if transpose else range(n):
            known = slice(i + 1, n) if transpose else slice(i)
            explained = np.einsum("...j,...jk->...k", triangle[..., i, known], X[..., known, :])
            X[..., i, :] = (B[..., i, :] - explained) / triangle[..., i, i, None]
        return X

    trtrs = lapack("trtrs", X.dtype)
    lower, B = np.broadcast_to(lower, (*stack, n, n)), np.broadcast_to(B, X.shape)
    with one_blas_pool():
        for index in np.ndindex(stack):  # L' is in LAPACK's column order, so it is not copied.
            X[index] = trtrs(lower[index].T, B[index], lower=False, trans=not transpose)[0]
    return X
