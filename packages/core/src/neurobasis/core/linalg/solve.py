"""Least squares where the problem may be singular: minimum-norm solves, and ridge paths."""

import contextlib
import math

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_number, finite_array
from neurobasis.core.linalg._common import lapack, right_hand_sides, symmetric_array
from neurobasis.core.memory import require_memory
from neurobasis.core.threads import one_blas_pool
from neurobasis.core.typing import FloatArray

from .cholesky import BatchedCholesky, invert_factors

# A negative eigenvalue beyond this share of the largest is not rounding, even that of float32.
_INDEFINITE = 1e-3
# OpenBLAS factorises matrices smaller than this on one thread anyway.
_THREADED_SIZE = 64

# The Gram matrix is several times cheaper to decompose than X, but loses digits in proportion to
# its condition number. Up to this one, about eleven are left.
_GRAM_CONDITION = 1e5


def solve_psd(A: ArrayLike, B: ArrayLike, *, rtol: float | None = None) -> FloatArray:
    """Solve ``A X = B`` for a positive semi-definite ``A`` that may be singular.

    Eigenvalues of ``A`` at or below ``rtol`` times the largest count as zero, and ``X`` is the
    least-squares solution of minimum norm. Where a Cholesky factor proves that no eigenvalue is
    that small, it gives the same answer without an eigendecomposition.

    Parameters
    ----------
    A : array of shape (n, n) or (..., n, n)
        Symmetric. Put the variables on comparable scales: one whose diagonal entry is below
        ``rtol`` times the largest is treated as absent.
    B : array of shape (n,), (n, k) or (..., n, k)
        The right-hand sides, as columns. Leading axes broadcast against those of ``A``.
    rtol : float or None, default=None
        None is the square root of the precision of ``A``: 1.5e-8, or 3.5e-4 for float32.

    Returns
    -------
    X : array of shape (..., n) or (..., n, k)
        ``pinv(A) B``.

    Raises
    ------
    numpy.linalg.LinAlgError
        If ``A`` has an eigenvalue too negative to be rounding. This is a ``ValueError``.

    Examples
    --------
    Two copies of one variable share its coefficient:

    >>> solve_psd([[1.0, 1.0], [1.0, 1.0]], [2.0, 2.0])
    array([1., 1.])
    """
    A = symmetric_array("A", A, stacked=True)
    columns, is_vector = right_hand_sides(B, A.shape)
    if rtol is None:
        rtol = math.sqrt(np.finfo(A.dtype).eps)
    else:
        rtol = check_number("rtol", rtol, minimum=0, below=1)
    A = A.astype(np.promote_types(A.dtype, columns.dtype), copy=False)

    # Find R with R'R = pinv(A), by Cholesky where that is safe.
    root = _cholesky_root(A, rtol) if A.ndim == 2 else _stacked_roots(A, rtol)
    if root is None:
        root = _spectral_root(A, rtol)

    # Multiply in the cheaper order: forming R'R pays only for many right-hand sides.
    transposed = root.swapaxes(-1, -2)
    if columns.shape[-1] > 2 * A.shape[-1]:
        X = (transposed @ root) @ columns
    else:
        X = transposed @ (root @ columns)
    return X[..., 0] if is_vector else X


def _cholesky_root(A: FloatArray, rtol: float) -> FloatArray | None:
    """Return R with R'R = inv(A), or None unless the condition number is surely below 1 / rtol.

    The test is the bound cond(A) <= |A|_1 trace(inv(A)). LAPACK's condition estimate is no bound,
    and can overlook exactly the case that matters here, two nearly equal variables.
    """
    norm = lapack("lange", A.dtype)("1", A.T)
    with one_blas_pool() if len(A) >= _THREADED_SIZE else contextlib.nullcontext():
        factor, failed = lapack("potrf", A.dtype)(A.T, lower=True)
        if failed:
            return None
        root: FloatArray = lapack("trtri", A.dtype)(factor, lower=True, overwrite_c=True)[0]
    entries = root.ravel(order="K")
    return root if rtol * norm * float(np.vdot(entries, entries)) < 1 else None


def _stacked_roots(A: FloatArray, rtol: float) -> FloatArray:
    """Return R with R'R = pinv(A) for a stack: by Cholesky factors where the same bound allows."""
    with np.errstate(over="ignore", invalid="ignore"):
        roots = invert_factors(BatchedCholesky(A).lower)
        norms = np.abs(A).sum(axis=-1).max(axis=-1)
        unproven = ~(rtol * norms * np.einsum("...ij,...ij->...", roots, roots) < 1)
    if unproven.any():
        roots[unproven] = _spectral_root(A[unproven], rtol)
    return roots


def _spectral_root(A: FloatArray, rtol: float) -> FloatArray:
    """Return R with R'R = pinv(A)."""
    values, vectors = np.linalg.eigh(A)
    largest = values[..., -1:]
    if (values[..., :1] < -max(rtol, _INDEFINITE) * largest).any():
        raise np.linalg.LinAlgError(
            f"A must be positive semi-definite; found eigenvalues from {values.min():.3g} to "
            f"{values.max():.3g}. Repair it with nearest_psd, or use a general solver."
        )
    kept = np.where(values > rtol * largest, values, np.inf)
    root: FloatArray = vectors.swapaxes(-1, -2) / np.sqrt(kept)[..., None]
    return root


def ridge_path(X: ArrayLike, Y: ArrayLike, alphas: ArrayLike) -> FloatArray:
    """Minimise ``|Y - X B|² + alpha |B|²`` for every penalty ``alpha``.

    There is no intercept and no scaling, and the loss is not divided by the number of samples.
    ``alpha = 0`` gives the least-squares solution of minimum norm.

    Parameters
    ----------
    X : array of shape (n_samples, n_features)
        The design.
    Y : array of shape (n_samples, n_targets) or (n_samples,)
        The targets.
    alphas : array of shape (n_alphas,)
        Non-negative penalties, in any order.

    Returns
    -------
    B : array of shape (n_alphas, n_features, n_targets) or (n_alphas, n_features)
        The coefficients, in the order of `alphas`.

    References
    ----------
    Hoerl and Kennard (1970), Technometrics 12, 55-67.

    Examples
    --------
    >>> ridge_path([[1.0, 0.0], [0.0, 2.0]], [1.0, 2.0], alphas=[0.0, 1.0])
    array([[1. , 1. ],
           [0.5, 0.8]])
    """
    X = finite_array("X", X)
    Y = finite_array("Y", Y)
    penalties = np.atleast_1d(finite_array("alphas", alphas)).astype(np.float64)
    _check_problem(X, Y, penalties)
    dtype = np.promote_types(X.dtype, Y.dtype)
    shape = (len(penalties), X.shape[1], *Y.shape[1:])
    require_memory(
        math.prod(shape) * dtype.itemsize,
        f"A ridge path of shape {shape}",
        "Pass the targets or the penalties in batches.",
    )

    # Only the gains depend on the penalty, so the targets are rotated once.
    left, gains, right = ridge_factors(X, penalties)
    rotated = right.astype(dtype, copy=False) @ Y
    path = np.empty(shape, dtype)
    for gain, coefficients in zip(gains, path, strict=True):
        np.matmul((left * gain).astype(dtype, copy=False), rotated, out=coefficients)
    return path


def ridge_factors(X: FloatArray, alphas: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Factor :func:`ridge_path` as ``left @ diag(gains[i]) @ right @ Y``, without its checks.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
        The design.
    alphas : ndarray of shape (n_alphas,)
        Non-negative penalties.

    Returns
    -------
    left : ndarray of shape (n_features, rank)
        Shared by all penalties.
    gains : ndarray of shape (n_alphas, rank)
        One row for each penalty.
    right : ndarray of shape (rank, n_samples)
        Shared by all penalties.
    """
    return _by_gram(X, alphas) or _by_svd(X, alphas)


def _check_problem(X: FloatArray, Y: FloatArray, alphas: FloatArray) -> None:
    if X.ndim != 2 or X.size == 0:
        raise ValueError(f"X must have shape (n_samples, n_features), both >= 1; found {X.shape}.")
    if Y.ndim not in (1, 2) or len(Y) != len(X):
        raise ValueError(
            f"Y must have shape ({len(X)},) or ({len(X)}, n_targets), a row for each row of X; "
            f"found {Y.shape}."
        )
    if alphas.ndim != 1 or alphas.size == 0:
        raise ValueError(f"alphas must be a list of one or more penalties; found {alphas.shape}.")
    if alphas.min() < 0:
        raise ValueError(f"alphas must be >= 0; found {alphas.min()}.")


def _by_gram(X: FloatArray, alphas: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray] | None:
    """Factor the solution through the smaller Gram matrix; None if that is inaccurate."""
    X = X.astype(np.float64, copy=False)
    tall = X.shape[0] >= X.shape[1]
    values, vectors = np.linalg.eigh(X.T @ X if tall else X @ X.T)
    if values[-1] >= _GRAM_CONDITION * (values[0] + alphas.min()):
        return None
    gains = 1 / (values + alphas[:, None])
    if tall:  # The primal form, inv(X'X + alpha I) X'Y.
        return vectors, gains, (X @ vectors).T
    return X.T @ vectors, gains, vectors.T  # The dual form, X' inv(XX' + alpha I) Y.


def _by_svd(X: FloatArray, alphas: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Factor the solution in the same way, at any condition number."""
    U, singular, Vt = np.linalg.svd(X.astype(np.float64, copy=False), full_matrices=False)
    # Without a penalty, directions that are only the rounding of a float32 X are dropped too.
    rounding = max(X.shape) * np.finfo(np.float64).eps
    unpenalised = max(rounding, math.sqrt(min(X.shape)) * float(np.finfo(X.dtype).eps))
    kept = singular > singular[0] * np.where(alphas == 0, unpenalised, rounding)[:, None]
    gains = np.divide(singular, singular**2 + alphas[:, None], out=np.zeros(kept.shape), where=kept)
    return Vt.T, gains, U.T
