"""The weights of given factors, in float64 and on all the data."""

import numpy as np

from neurobasis.core.linalg import solve_psd
from neurobasis.core.typing import FloatArray
from neurobasis.tfa.model.backend import Backend
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.model.products import project
from neurobasis.tfa.model.scaling import Standardized, column_blocks


def solve_weights(
    data: Standardized,
    coords: FloatArray,
    factors: Factors,
    kernel: str,
    ridge: float,
    backend: Backend,
) -> tuple[FloatArray, float]:
    """Return W = XFᵀ(FFᵀ + βI)⁻¹, of shape (T, K), and the residual sum of squares.

    Where FFᵀ + βI is singular, as with vanished or duplicate factors, W has minimum norm.
    """

    def pair(block: slice) -> tuple[FloatArray, FloatArray]:
        return factors.evaluate(coords[block], kernel), data.columns(block)

    blocks = column_blocks(data.data.shape)
    gram, cross, energy = project(pair, blocks, backend)
    weights = solve_psd(gram + ridge * np.eye(len(gram)), cross)
    rss = energy - float(np.vdot(weights, 2 * cross - gram @ weights))
    if rss < 1e-6 * energy:  # the difference has lost its digits
        rss = sum(float(((x - weights.T @ f) ** 2).sum()) for f, x in map(pair, blocks))
    return np.ascontiguousarray(weights.T), rss
