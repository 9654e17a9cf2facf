"""Inverse Cholesky factors and triangular products, made of matrix products.

The array API has no triangular routines. Blocks recover most of their saving in any library, and
on the CPU they keep the large products in NumPy's thread pool.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from scipy.linalg import get_lapack_funcs

from neurobasis.core.typing import Array, FloatArray

_LEAF = 160
_PANEL = 128
#: Condition numbers past which a Cholesky factor is not trusted, by bits of precision.
_WORST_CONDITION = {32: 2e4, 64: 1e10}


@dataclass(frozen=True)
class Root:
    """A matrix F whose F'F is the (pseudo-)inverse of a penalised Gram matrix."""

    xp: ModuleType
    matrix: Array
    triangular: bool

    def whiten(self, rows: Array) -> Array:
        """Return ``rows @ F'``, in the precision of F."""
        rows = self.xp.astype(rows, self.matrix.dtype, copy=False)
        return times_upper(self.xp, rows, self.matrix) if self.triangular else rows @ self.matrix.T

    def solve(self, rows: Array) -> Array:
        """Return ``rows @ F'F``, in the precision of F."""
        half = self.whiten(rows)
        return times_lower(self.xp, half, self.matrix) if self.triangular else half @ self.matrix


def times_lower(xp: ModuleType, rows: Array, lower: Array) -> Array:
    """Return ``rows @ lower`` for a lower triangular matrix."""
    return _joined(xp, [rows[:, a:] @ lower[a:, a:b] for a, b in _panels(lower)])


def times_upper(xp: ModuleType, rows: Array, lower: Array) -> Array:
    """Return ``rows @ lower.T`` for a lower triangular matrix."""
    return _joined(xp, [rows[:, :b] @ lower[a:b, :b].T for a, b in _panels(lower)])


def thin_product(left: Array, right: Array) -> Array:
    """Return ``left @ right``. With one term, as for an intercept, NumPy's product is slow."""
    return left * right if left.shape[1] == 1 else left @ right


def lower_gram(xp: ModuleType, lower: Array) -> Array:
    """Return ``lower.T @ lower`` for a lower triangular matrix."""
    gram = xp.empty_like(lower)
    for a, b in _panels(lower):
        strip = lower[a:, a:b].T @ lower[a:, :b]
        gram[a:b, :b] = strip
        gram[:b, a:b] = strip.T
    return gram


def fold_symmetric(xp: ModuleType, symmetric: Array) -> list[Array]:
    """Cut a symmetric matrix into the panels that give its quadratic form at half the cost."""
    return [
        xp.concat([symmetric[a:b, a:b], 2 * symmetric[a:b, b:]], axis=1)
        for a, b in _panels(symmetric)
    ]


def quadratic_form(xp: ModuleType, rows: Array, panels: list[Array]) -> Array:
    """Return ``y' Q y`` for each row y, from the panels of :func:`fold_symmetric`."""
    total = xp.zeros_like(rows[:, 0])
    for panel in panels:
        tail = rows[:, rows.shape[1] - panel.shape[1] :]
        total += xp.vecdot(tail @ panel.T, tail[:, : panel.shape[0]])
    return total


def inverse_cholesky(xp: ModuleType, matrix: Array) -> Array | None:
    """Return the inverse of the lower Cholesky factor, or None if its precision is too low.

    The matrix should have a diagonal near 1.
    """
    inverse = xp.zeros_like(matrix)
    try:
        with np.errstate(all="ignore"):
            _invert(xp, matrix, inverse)
            # Two steps of the power method for each end of the spectrum.
            start = _probe(matrix.shape[0])
            probe = xp.asarray(start, dtype=matrix.dtype, device=matrix.device)
            high, low = matrix @ probe, (inverse @ probe) @ inverse
            norm = xp.linalg.vector_norm
            high, low = matrix @ (high / norm(high)), (inverse @ (low / norm(low))) @ inverse
            condition = float(norm(high) * norm(low))
    except np.linalg.LinAlgError:
        return None
    return inverse if condition <= _WORST_CONDITION[xp.finfo(matrix.dtype).bits] else None


def _invert(xp: ModuleType, matrix: Array, out: Array) -> None:
    if matrix.shape[0] <= _LEAF:
        out[:, :] = _invert_leaf(xp, matrix)
        return
    h = matrix.shape[0] // 2
    _invert(xp, matrix[:h, :h], out[:h, :h])
    below = times_upper(xp, matrix[h:, :h], out[:h, :h])
    _invert(xp, matrix[h:, h:] - below @ below.T, out[h:, h:])
    below, second = -times_lower(xp, below, out[:h, :h]), out[h:, h:]
    for a, b in _panels(second):
        out[h + a : h + b, :h] = second[a:b, :b] @ below[:b, :]


def _invert_leaf(xp: ModuleType, matrix: Array) -> Array:
    if xp is np:  # NumPy's own routines work in float64, and invert by LU.
        potrf, trtri = get_lapack_funcs(("potrf", "trtri"), (matrix,))
        factor, failed = potrf(matrix, lower=True)
        if failed:
            raise np.linalg.LinAlgError
        return trtri(factor, lower=True, overwrite_c=True)[0]
    try:
        return xp.tril(xp.linalg.inv(xp.linalg.cholesky(matrix)))
    except RuntimeError as error:  # PyTorch's kind of LinAlgError. CuPy returns NaN.
        raise np.linalg.LinAlgError from error


@functools.lru_cache(maxsize=32)
def _probe(size: int) -> FloatArray:
    return np.random.default_rng(0).standard_normal(size)


def _panels(square: Array) -> Iterator[tuple[int, int]]:
    size = square.shape[0]
    width = 16 * -(-size // (16 * min(max(size // _PANEL, 1), 12)))
    return ((start, min(start + width, size)) for start in range(0, size, width))


def _joined(xp: ModuleType, parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)
