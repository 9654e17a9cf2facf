"""Cholesky factors of many matrices at once, with their solves, inverses and Gaussian densities."""

import math

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.checks import finite_array
from neurobasis.core.linalg._common import (
    common_shape,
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
_SMALL_INVERSE = 24  # The same limit, as a side, for inverses, which skip the zeros.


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
        # A pivot no larger than its own rounding error shows a singular matrix too.
        rounding = A.shape[-1] * np.finfo(A.dtype).eps * np.abs(_diagonal(A))
        self.ok: BoolArray = np.asarray((_diagonal(self.lower) ** 2 > rounding).all(axis=-1))
        self.lower[~self.ok] = np.nan

    def logdet(self) -> FloatArray:
        """Return ``log det A``.

        Returns
        -------
        array of shape (...)
            One value for each matrix.
        """
        logdet: FloatArray = 2 * np.log(_diagonal(self.lower)).sum(axis=-1)
        return logdet

    def whiten(self, B: ArrayLike) -> FloatArray:
        """Solve ``L X = B``, which turns columns of covariance ``A`` into white noise.

        Parameters
        ----------
        B : array of shape (n,) or (..., n, k)
            The right-hand sides, as columns. Leading axes broadcast against those of ``A``.

        Returns
        -------
        X : array of shape (..., n) or (..., n, k)
            ``inv(L) B``.
        """
        columns, is_vector = right_hand_sides(B, self.lower.shape)
        X = substitute(self.lower, columns)
        return X[..., 0] if is_vector else X

    def solve(self, B: ArrayLike) -> FloatArray:
        """Solve ``A X = B``.

        Parameters
        ----------
        B : array of shape (n,) or (..., n, k)
            The right-hand sides, as columns. Leading axes broadcast against those of ``A``.

        Returns
        -------
        X : array of shape (..., n) or (..., n, k)
            ``inv(A) B``.
        """
        columns, is_vector = right_hand_sides(B, self.lower.shape)
        X = substitute(self.lower, substitute(self.lower, columns), transpose=True)
        return X[..., 0] if is_vector else X

    def inverse(self) -> FloatArray:
        """Return ``inv(A)``.

        Returns
        -------
        array of shape (..., n, n)
            One inverse for each matrix.
        """
        return cholesky_inverse(self.lower)

    def logpdf(self, residuals: ArrayLike) -> FloatArray:
        """Return Gaussian log densities under ``N(0, A)``.

        Parameters
        ----------
        residuals : array of shape (..., n)
            Points less their mean. Leading axes broadcast against those of ``A``.

        Returns
        -------
        array of shape (...)
            One log density for each point.
        """
        residuals = finite_array("residuals", residuals)
        n = self.lower.shape[-1]
        if residuals.shape[-1:] != (n,):
            raise ValueError(f"residuals must have shape (..., {n}); found {residuals.shape}.")
        common_shape("A and residuals", self.ok.shape, residuals.shape[:-1])
        whitened = substitute(self.lower, residuals[..., None])  # (..., n, 1)
        distances = np.square(whitened).sum(axis=(-2, -1))  # squared Mahalanobis distances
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


def gaussian_logpdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> FloatArray:
    """Return ``-(r' inv(cov) r + log det cov + n log 2π) / 2`` with ``r = x - mean``.

    Leading axes broadcast: many points may share one covariance, or each have its own.

    Parameters
    ----------
    x : array of shape (..., n)
        The points.
    mean : array of shape (..., n), or a number
        A number is the mean of every variable.
    cov : array of shape (..., n, n)
        Symmetric and positive definite.

    Returns
    -------
    array of shape (...)
        One log density for each point.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a covariance is not positive definite. :meth:`BatchedCholesky.logpdf` gives NaN for
        such a matrix instead, and goes on with the others.

    Examples
    --------
    >>> gaussian_logpdf([[0.0, 0.0], [2.0, 0.0]], 0.0, np.eye(2)).round(4)
    array([-1.8379, -3.8379])
    """
    x = finite_array("x", x)
    centre = finite_array("mean", mean)
    cov = symmetric_array("cov", cov, stacked=True)
    n = cov.shape[-1]
    if centre.ndim == 0:
        centre = np.full(n, centre, x.dtype)
    for name, array in {"x": x, "mean": centre}.items():
        if array.shape[-1:] != (n,):
            raise ValueError(
                f"{name} must have shape (..., {n}) to fit cov of shape {cov.shape}; "
                f"found {array.shape}."
            )
    common_shape("x, mean and cov", x.shape[:-1], centre.shape[:-1], cov.shape[:-2])

    factors = BatchedCholesky(cov)
    if not factors.ok.all():
        which = f"cov{np.argwhere(~factors.ok)[0].tolist()}" if cov.ndim > 2 else "it"
        raise np.linalg.LinAlgError(
            f"cov must be positive definite; found {which} singular or indefinite. "
            "Add a noise variance to its diagonal."
        )
    return factors.logpdf(x - centre)


def invert_factors(lower: FloatArray) -> FloatArray:
    """Return the inverses of Cholesky factors of shape (..., n, n), which are not checked."""
    n = lower.shape[-1]
    stack = lower.reshape(math.prod(lower.shape[:-2]), n, n)
    if n > _SMALL_INVERSE or 4 * len(stack) < n**2:
        trtri = lapack("trtri", lower.dtype)
        inverses = stack.copy()
        with one_blas_pool():
            for each in inverses:
                each.T[...] = trtri(each.T, overwrite_c=True)[0]
        return inverses.reshape(lower.shape)

    # With the stack as the last axis, each step of the substitution is one long operation.
    rows = np.ascontiguousarray(stack.transpose(1, 2, 0))
    inverse = np.zeros_like(rows)
    for i in range(n):
        inverse[i, i] = 1 / rows[i, i]
        inverse[i, :i] = np.einsum("jn,jkn->kn", rows[i, :i], inverse[:i, :i]) * -inverse[i, i]
    return np.ascontiguousarray(inverse.transpose(2, 0, 1)).reshape(lower.shape)


def cholesky_inverse(lower: FloatArray) -> FloatArray:
    """Return ``inv(L L')`` for Cholesky factors ``L``, without any check: for inner loops.

    Parameters
    ----------
    lower : ndarray of shape (..., n, n)
        Lower triangular, as ``numpy.linalg.cholesky`` gives them.

    Returns
    -------
    ndarray of shape (..., n, n)
        One inverse for each factor.
    """
    roots = invert_factors(lower)
    return roots.copy().mT @ roots  # Without the copy, NumPy takes a route slow on small matrices.


def substitute(lower: FloatArray, B: FloatArray, *, transpose: bool = False) -> FloatArray:
    """Solve ``L X = B``, or ``L' X = B``, broadcasting the leading axes."""
    if lower.ndim == 2 and B.ndim > 2:  # One matrix: all the right-hand sides go in one call.
        columns = np.moveaxis(B, -2, 0)
        solved = substitute(lower, columns.reshape(len(lower), -1), transpose=transpose)
        return np.moveaxis(solved.reshape(columns.shape), 0, -2)

    n = lower.shape[-1]
    stack = np.broadcast_shapes(lower.shape[:-2], B.shape[:-2])
    X = np.empty((*stack, *B.shape[-2:]), np.promote_types(lower.dtype, B.dtype))
    if X.size == 0:
        return X

    # Many small systems: substitute one row at a time, in all of them at once.
    if n * n * B.shape[-1] <= _SMALL_SYSTEM and math.prod(stack) > _LONG_STACK * n:
        triangle = lower.swapaxes(-1, -2) if transpose else lower
        for i in reversed(range(n)) if transpose else range(n):
            known = slice(i + 1, n) if transpose else slice(i)
            explained = np.einsum("...j,...jk->...k", triangle[..., i, known], X[..., known, :])
            X[..., i, :] = (B[..., i, :] - explained) / triangle[..., i, i, None]
        return X

    # Otherwise: one LAPACK call for each system.
    trtrs = lapack("trtrs", X.dtype)
    lower = np.broadcast_to(lower, (*stack, n, n))
    B = np.broadcast_to(B, X.shape)
    with one_blas_pool():
        for index in np.ndindex(stack):  # L' is in LAPACK's column order, so it is not copied.
            X[index] = trtrs(lower[index].T, B[index], lower=False, trans=not transpose)[0]
    return X
