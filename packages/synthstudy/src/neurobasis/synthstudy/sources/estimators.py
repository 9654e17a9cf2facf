"""Estimators of maps A (K, V) from known time courses D (N, K) and data X (N, V).

X may be a stack of data sets, with any leading axes.
"""

import itertools
import warnings
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.linalg import ridge_path
from neurobasis.core.typing import BoolArray, FloatArray

#: The exact path needs a table of 3^K patterns of signs, and a Gram matrix that can be inverted.
_MOST_TABULATED = 8
_WORST_CONDITION = 1e8
#: Paths are followed for this many columns at once, to bound the memory.
_COLUMNS = 4096
_TOLERANCE = 1e-12
_MOST_SWEEPS = 20_000


def least_squares(D: ArrayLike, X: ArrayLike) -> FloatArray:
    """Minimise ||X - DA||², with the smallest A if D is singular.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.

    Returns
    -------
    ndarray of shape (..., K, V)
        The maps A.
    """
    return ridge_2021(D, X, 0.0)


def ridge(D: ArrayLike, X: ArrayLike, penalty: float) -> FloatArray:
    """Minimise ||X - DA||² + penalty V ||A||², the scaling that the assignment asked for.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.
    penalty : float
        The penalty for each pixel, at least 0.

    Returns
    -------
    ndarray of shape (..., K, V)
        The maps A.
    """
    n_pixels = _checked(D, X)[1].shape[-1]
    return ridge_2021(D, X, check_number("penalty", penalty, minimum=0) * n_pixels)


def ridge_2021(D: ArrayLike, X: ArrayLike, penalty: float = 1000.0) -> FloatArray:
    """Minimise ||X - DA||² + penalty ||A||²: ridge without the factor V, as submitted.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.
    penalty : float, default 1000.0
        The penalty, at least 0.

    Returns
    -------
    ndarray of shape (..., K, V)
        The maps A.
    """
    D, X = _checked(D, X)
    Q, R = np.linalg.qr(D)
    inverse = ridge_path(R, np.eye(len(R)), [check_number("penalty", penalty, minimum=0)])[0]
    return np.asarray(inverse @ _products(Q, X))


def lasso(D: ArrayLike, X: ArrayLike, rho: float) -> FloatArray:
    """Minimise ||x - Da||² / 2 + N rho ||a||₁ for every column (Tibshirani, 1996).

    This is scikit-learn's ``Lasso(alpha=rho, fit_intercept=False)``.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.
    rho : float
        The penalty, at least 0.

    Returns
    -------
    ndarray of shape (..., K, V)
        The maps A.
    """
    return np.asarray(lasso_path(D, X, [check_number("rho", rho, minimum=0)])[0])


def lasso_path(D: ArrayLike, X: ArrayLike, rhos: ArrayLike) -> FloatArray:
    """Return the :func:`lasso` for several penalties.

    Up to eight regressors, it follows the exact piecewise linear path of all columns at once. More
    or nearly collinear ones take coordinate descent, which warns if it does not converge.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.
    rhos : array of shape (penalties,)
        The penalties, in any order.

    Returns
    -------
    ndarray of shape (penalties, ..., K, V)
        The maps at each penalty.

    Examples
    --------
    >>> lasso_path([[1.0], [-1.0]], [[2.0], [-2.0]], [0.0, 0.5, 3.0]).ravel()
    array([2. , 1.5, 0. ])
    """
    D, X = _checked(D, X)
    grid = np.asarray(rhos, dtype=float)
    if grid.ndim != 1 or not grid.size or not (np.isfinite(grid) & (grid >= 0)).all():
        raise ValueError(f"rhos must be a list of finite numbers >= 0; found {rhos!r:.60}.")
    products = np.moveaxis(_products(D, X), -2, 0)
    path = solve_lasso(D.T @ D, products.reshape(len(products), -1), len(D) * grid)
    return path.reshape(len(grid), *products.shape[1:], -1).swapaxes(-1, -2)


def one_step_lasso_2021(D: ArrayLike, X: ArrayLike, rho: float = 0.625) -> FloatArray:
    """Take one thresholded gradient step from zero, as submitted. This is no lasso solution.

    With h = 1 / (1.1 ||D'D||) and t = N rho h, it is (1 + t) soft(h D'X, t): a slip in operator
    precedence put 1 + t in place of its reciprocal.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.
    rho : float, default 0.625
        The penalty, at least 0.

    Returns
    -------
    ndarray of shape (..., K, V)
        The maps A.
    """
    D, X = _checked(D, X)
    step = 1 / (1.1 * float(np.linalg.norm(D.T @ D)))
    threshold = len(D) * check_number("rho", rho, minimum=0) * step
    return (1 + threshold) * soft_threshold(step * _products(D, X), threshold)


def pcr(D: ArrayLike, X: ArrayLike, n_components: int) -> FloatArray:
    """Regress on the leading principal components of D, and rotate back to the sources.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.
    n_components : int
        How many components are kept.

    Returns
    -------
    ndarray of shape (..., K, V)
        The maps A.
    """
    D, X = _checked(D, X)
    count = check_integer("n_components", n_components, minimum=1, maximum=min(D.shape))
    axes = np.linalg.svd(D, full_matrices=False)[2][:count].T
    return np.asarray(axes @ least_squares(D @ axes, X))


def pcr_2021(D: ArrayLike, X: ArrayLike, rho: float = 0.001) -> FloatArray:
    """Run the one-step lasso on all left singular vectors of D, as submitted.

    The result is not rotated back, so its rows are components, with the signs of the SVD.

    Parameters
    ----------
    D : array of shape (N, K)
        The known time courses.
    X : array of shape (..., N, V)
        One data set, or a stack of them.
    rho : float, default 0.001
        The penalty of the one-step lasso.

    Returns
    -------
    ndarray of shape (..., K, V)
        The maps A.
    """
    D, X = _checked(D, X)
    return one_step_lasso_2021(np.linalg.svd(D, full_matrices=False)[0], X, rho)


def _checked(D: ArrayLike, X: ArrayLike) -> tuple[FloatArray, FloatArray]:
    D, X = np.asarray(D, dtype=float), np.asarray(X, dtype=float)
    if D.ndim != 2 or X.ndim < 2 or X.shape[-2] != len(D) or not (D.size and X.size):
        raise ValueError(
            f"D must be (times, sources) and X (..., times, pixels); found {D.shape} and {X.shape}."
        )
    if not (np.isfinite(D).all() and D.any()):
        raise ValueError("D must be finite and not all zero.")
    return D, X


def _products(D: FloatArray, X: FloatArray) -> FloatArray:
    with np.errstate(invalid="ignore"):
        products = D.T @ X
    if not np.isfinite(products).all():
        raise ValueError("X holds NaN or infinity. Remove those times or pixels.")
    return np.asarray(products)


def soft_threshold(z: FloatArray, threshold: float | FloatArray) -> FloatArray:
    """Shrink towards zero."""
    return np.asarray(z - np.clip(z, -threshold, threshold))


def solve_lasso(gram: FloatArray, products: FloatArray, penalties: FloatArray) -> FloatArray:
    """Return coefficients (penalties, columns, K) for `products` of shape (K, columns)."""
    k, n_columns = products.shape
    out = np.empty((len(penalties), n_columns, k))
    pending = np.ones(n_columns, dtype=bool)
    table = _table_for(gram.tobytes(), k) if k <= _MOST_TABULATED else None
    if table is not None:
        for start in range(0, n_columns, _COLUMNS):
            part = slice(start, start + _COLUMNS)
            pending[part] = _follow_paths(table, products[:, part], penalties, out[:, part])
    if pending.any():
        out[:, pending] = coordinate_descent(gram, products[:, pending], penalties)
    return out


@lru_cache(maxsize=4)
def _table_for(entries: bytes, k: int) -> FloatArray | None:
    """Keep the table, since a study solves for one design again and again; None if it is unfit."""
    gram = np.frombuffer(entries).reshape(k, k)
    return _tabulate(gram) if np.linalg.cond(gram) < _WORST_CONDITION else None


def _tabulate(gram: FloatArray) -> FloatArray:
    """For each of the 3^K patterns of signs, say how the solution moves as the penalty falls.

    Along a piece of the path, the coefficients move by d = G_AA^-1 s_A for each unit of penalty,
    and the correlations with the residual by -Gd. Returns (5, K, patterns): d; Gd; and the
    reciprocal speeds at which a correlation nears +penalty, nears -penalty, or a coefficient
    nears zero, which are NaN where it does not.
    """
    k = len(gram)
    signs = np.array(list(itertools.product((-1.0, 0.0, 1.0), repeat=k)))
    active = signs != 0
    blocks = np.where(active[:, :, None] & active[:, None, :], gram, np.eye(k))
    slope = np.linalg.solve(blocks, signs[:, :, None])[:, :, 0] * active
    drift = slope @ gram
    rising = np.where(~active & (1 - drift > _TOLERANCE), 1 - drift, np.nan)
    falling = np.where(~active & (1 + drift > _TOLERANCE), 1 + drift, np.nan)
    leaving = np.where(signs * slope < 0, -slope, np.nan)
    return np.array([slope.T, drift.T, 1 / rising.T, 1 / falling.T, 1 / leaving.T], order="C")


def _follow_paths(
    table: FloatArray, products: FloatArray, penalties: FloatArray, out: FloatArray
) -> BoolArray:
    """Follow every column's exact path at once (Osborne, Presnell and Turlach, 2000).

    Writes into `out`, and returns which columns did not reach the smallest penalty.
    """
    k, n = products.shape
    # A column's signs are the digits of its `pattern` in base 3. All start at sign 0, digit 1.
    digits = 3 ** np.arange(k)[::-1]
    live, pattern = np.arange(n), np.full(n, (3**k - 1) // 2)
    coefficients, correlations = np.zeros((k, n)), products.copy()
    penalty = np.abs(products).max(axis=0)
    # Each piece is a line in the penalty. Row 0 is the zero solution above the first knot.
    intercepts, slopes = [np.zeros((1, k))], [np.zeros((1, k))]
    order = np.argsort(-penalties)
    descending, n_pieces = penalties[order], 1
    piece = np.zeros((len(penalties) + 1, n), dtype=np.intp)
    for _ in range(20 * k):
        # Record each live column's piece, at the first wanted penalty that it can serve.
        slope, drift, rising, falling, leaving = table.take(pattern, axis=2)
        intercepts.append((coefficients + penalty * slope).T)
        slopes.append(slope.T)
        first_below = np.searchsorted(-descending, -penalty, side="right")
        piece[first_below, live] = np.arange(n_pieces, n_pieces + len(live))
        n_pieces += len(live)

        # Find how far the penalty falls until a regressor enters or leaves.
        rising *= penalty - correlations
        falling *= penalty + correlations
        leaving *= coefficients
        until = np.fmin(np.fmin(rising, falling), leaving)
        step = np.fmin.reduce(until, axis=0)
        going = np.flatnonzero(penalty - step > descending[-1])
        live = live[going]
        if not len(live):
            break

        # Move to that knot, and change that regressor's sign.
        which, each = (until == step).argmax(axis=0)[going], np.arange(len(live))
        step = np.maximum(step[going], 0.0)
        penalty, pattern = penalty[going] - step, pattern[going]
        coefficients = coefficients.take(going, 1) + step * slope.take(going, 1)
        correlations = correlations.take(going, 1) - step * drift.take(going, 1)
        coefficients[which, each] = 0.0
        was = pattern // digits[which] % 3 - 1
        enters = np.where(rising[which, going] == until[which, going], 1, -1)
        pattern += digits[which] * np.where(was == 0, enters, -was)

    # Evaluate each column's piece at every wanted penalty.
    intercept, slope = (np.ascontiguousarray(np.vstack(part)) for part in (intercepts, slopes))
    current = piece[0]
    for row, index in zip(piece, order, strict=False):
        current = np.maximum(current, row)  # Later pieces have higher numbers.
        moved = slope.take(current, axis=0)
        moved *= penalties[index]
        np.subtract(intercept.take(current, axis=0), moved, out=out[index])
    return np.isin(np.arange(n), live)


def coordinate_descent(gram: FloatArray, products: FloatArray, penalties: FloatArray) -> FloatArray:
    """Solve the same problems by cyclic coordinate descent, for any number of regressors."""
    from sklearn.exceptions import ConvergenceWarning

    out = np.empty((len(penalties), *products.T.shape))
    a, norms = np.zeros(products.shape), np.sqrt(np.diag(gram))
    used = np.flatnonzero(norms)
    limit = _TOLERANCE * np.max(np.abs(products[used]) / norms[used, None], axis=0, initial=0)
    for index in np.argsort(-penalties):
        for _ in range(_MOST_SWEEPS):
            before = a.copy()
            for k in used:
                partial = products[k] - gram[k] @ a + gram[k, k] * a[k]
                a[k] = soft_threshold(partial, penalties[index]) / gram[k, k]
            if np.all(np.abs(a - before) * norms[:, None] <= limit):
                break
        else:
            message = f"The lasso did not converge in {_MOST_SWEEPS} sweeps: D is nearly collinear."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        out[index] = a.T
    return out
