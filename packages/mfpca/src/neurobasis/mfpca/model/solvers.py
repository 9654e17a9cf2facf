"""Linear algebra on stacks of matrices that are known to be positive definite."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from neurobasis.core.typing import FloatArray

_SMALL = 24  # Up to this side, many matrices are best inverted together.
_LEAST_BLOCK = 32


def from_roots(roots: FloatArray) -> FloatArray:
    """Return the inverses, given :func:`inverse_roots`."""
    return roots.copy().mT @ roots  # NumPy's route for A'A is slow on small matrices.


def inverse_roots(matrices: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the inverses of the Cholesky factors, and the matrices' log determinants."""
    lower = np.linalg.cholesky(matrices)
    logdets = 2 * np.log(lower.diagonal(axis1=-2, axis2=-1)).sum(axis=-1)
    side = lower.shape[-1]
    stack = lower.reshape(logdets.size, side, side)
    if side > _SMALL or 0 < 4 * len(stack) < side**2:
        for each in stack:
            each.T[...] = lapack.dtrtri(each.T, overwrite_c=True)[0]
    else:
        # With the stack as the last axis, each step of the substitution is one long operation.
        rows = np.ascontiguousarray(stack.transpose(1, 2, 0))
        root = np.zeros_like(rows)
        for i in range(side):
            root[i, i] = 1 / rows[i, i]
            root[i, :i] = np.einsum("jn,jkn->kn", rows[i, :i], root[:i, :i]) * -root[i, i]
        stack = np.ascontiguousarray(root.transpose(2, 0, 1))
    return stack.reshape(matrices.shape), logdets


def invert_banded(matrices: FloatArray, width: int) -> FloatArray:
    """Invert in place, and return the log determinants.

    The matrices must be block tridiagonal when cut into blocks of side ``width``. Elimination
    runs down the blocks, and the inverse is then filled in upwards (Takahashi's recurrence).
    """
    side = matrices.shape[-1]
    width *= -(-_LEAST_BLOCK // width)
    blocks = [slice(i, i + width) for i in range(0, side, width)]
    logdets, gains = np.zeros(matrices.shape[:-2]), []
    for own, below in zip(blocks, [*blocks[1:], None], strict=True):
        root, logdet = inverse_roots(matrices[..., own, own])
        matrices[..., own, own] = from_roots(root)
        logdets += logdet
        if below:
            whitened = matrices[..., below, own] @ root.mT
            matrices[..., below, below] -= whitened @ whitened.mT
            gain = -whitened @ root
            gains.append((own, below, gain))
    for own, below, gain in reversed(gains):
        row = gain.mT @ matrices[..., below, below.start :]
        matrices[..., own, below.start :], matrices[..., below.start :, own] = row, row.mT
        matrices[..., own, own] += row[..., :width] @ gain
    return logdets


def conjugate_gradients(
    multiply: Callable[[FloatArray], FloatArray],
    precondition: Callable[[FloatArray], FloatArray],
    target: FloatArray,
    x: FloatArray,
    share: float,
) -> FloatArray:
    """Improve each matrix of ``x`` until only a share of its gain is left.

    SciPy's solver takes one system at a time, and its rule for stopping depends on units.
    """

    def inner(a: FloatArray, b: FloatArray) -> FloatArray:
        products: FloatArray = (a * b).sum(axis=(-2, -1), keepdims=True)
        return products.clip(1e-300)

    residual = target - multiply(x)
    direction = precondition(residual)
    gain = initial = inner(residual, direction)
    for _ in range(40):
        image = multiply(direction)
        length = gain / inner(direction, image)
        x, residual = x + length * direction, residual - length * image
        steepest = precondition(residual)
        gain, previous = inner(residual, steepest), gain
        if (gain <= np.maximum(share * initial, 1e-200)).all():
            break
        direction = steepest + gain / previous * direction
    return x
