"""Greedy choice of factors from a dictionary of centres and widths.

This is orthogonal least squares (Chen, Billings and Luo, 1989): each step adds the atom that
lowers the objective most once all weights are refitted. It runs on a sketch of the data, a few
dozen cells per factor, so its cost does not depend on the number of locations.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.linalg.blas import sger
from scipy.spatial.distance import cdist

from neurobasis.core.typing import FloatArray
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.model.geometry import cubic_cells
from neurobasis.tfa.model.profiles import PROFILES
from neurobasis.tfa.model.sketch import Sketch

_WIDTH_RATIO = 2.5
_NEGLIGIBLE = 1e-8  # of an atom's peak: less than float32 resolves
_SPANNED = 1e-4  # share of an atom's energy that must lie outside the span of the chosen ones


class Dictionary:
    """Candidate factors on a sketch: narrow ones at every cell, and wider ones more sparsely."""

    def __init__(
        self, sketch: Sketch, kernel: str, ridge: float, width_bounds: tuple[float, float]
    ) -> None:
        coords = sketch.coords
        self.coords, self.kernel, self.ridge = coords, kernel, ridge
        self.gains = np.sqrt(sketch.counts)
        self.rows = (sketch.rows * self.gains[:, None]).astype(np.float32)
        width = np.clip(sketch.edge**2 * PROFILES[kernel].relative_width, *width_bounds)
        self.atoms = Factors.of(coords, width)
        n_centers = len(coords)
        while (width := width * _WIDTH_RATIO) <= width_bounds[1]:
            n_centers = max(n_centers // 3, 8)
            labels = cubic_cells(coords, n_centers)[0]
            sums = np.stack([np.bincount(labels, axis) for axis in coords.T], axis=1)
            self.atoms += Factors.of(sums / np.bincount(labels)[:, None], width)
        self.fields = self._fields(self.atoms)
        self.cross = self.fields @ self.rows
        self.norms = np.einsum("ac,ac->a", self.fields, self.fields, dtype=float) + ridge

    def _fields(self, factors: Factors) -> FloatArray:
        fields = np.empty((len(factors), len(self.coords)), dtype=np.float32, order="F")
        for start in range(0, len(factors), 64):
            part = factors[start : start + 64].evaluate(self.coords, self.kernel)
            part[np.abs(part) < 1e-10] = 0  # no denormal numbers in float32
            np.multiply(part, self.gains, out=fields[start : start + 64], casting="same_kind")
        return fields

    def overlaps(self, atom: int) -> FloatArray:
        """Return an atom's inner products with all atoms, from the cells that it reaches."""
        field = self.fields[atom]
        cells = np.flatnonzero(np.abs(field) > _NEGLIGIBLE * np.abs(field).max())
        if 3 * len(cells) > len(field):
            return np.asarray(self.fields @ np.ascontiguousarray(field))
        row = sparse.csr_array((field[cells], cells, [0, len(cells)]), shape=(1, len(field)))
        return np.ravel(row @ self.fields.T)

    def choose(self, count: int, beside: Factors | None = None) -> tuple[Factors, FloatArray]:
        """Return the ``count`` atoms that add most to ``beside``, and the gain from each."""
        known = 0 if beside is None else len(beside)
        # The atoms' coordinates along an orthonormal basis of the chosen fields.
        basis = np.zeros((known + count, len(self.atoms)), dtype=np.float32)
        cross, norms = self.cross.copy(), self.norms.copy()
        if beside is not None:
            fields = self._fields(beside)
            gram = fields.astype(float) @ fields.T
            gram += (self.ridge + 1e-6 * gram.diagonal().max() + 1e-200) * np.eye(known)
            fields = solve_triangular(np.linalg.cholesky(gram), fields, lower=True)
            fields = fields.astype(np.float32)
            basis[:known] = fields @ self.fields.T
            cross -= basis[:known].T @ (fields @ self.rows)
            norms -= (basis[:known] ** 2).sum(axis=0)
        floor = _SPANNED * self.norms
        chosen, gains = np.empty(count, dtype=int), np.empty(count)
        for i in range(count):
            scores = np.where(norms > floor, np.vecdot(cross, cross) / np.maximum(norms, floor), 0)
            scores[chosen[:i]] = -1  # repeated only if every atom is taken
            chosen[i] = best = int(scores.argmax())
            gains[i] = scores[best] / 2
            if scores[best] > 0:
                root = float(np.sqrt(norms[best]))
                taken = basis[: known + i]
                along = (self.overlaps(best) - taken[:, best] @ taken) / root
                cross = sger(-1 / root, cross[best].copy(), along, a=cross.T, overwrite_a=True).T
                norms -= along**2
                basis[known + i] = along
        return self.atoms[chosen], gains


def residual_peaks(
    sketch: Sketch, energy: FloatArray, count: int, width: float
) -> tuple[Factors, FloatArray]:
    """Return factors at the ``count`` highest separate peaks of ``energy``, and their gains."""
    left, cells = energy.copy(), []
    for _ in range(count):
        cells.append(int(left.argmax()))
        left[cdist(sketch.coords[cells[-1:]], sketch.coords)[0] < 2 * sketch.edge] = 0
    return Factors.of(sketch.coords[cells], width), energy[cells] / 2


def least_useful(
    inverse: FloatArray, weights: FloatArray, count: int, spared: int | None = None
) -> tuple[list[int], FloatArray]:
    """Eliminate ``count`` factors one at a time, never ``spared``; return them and their losses.

    ``inverse`` is (FFᵀ + βI)⁻¹ and ``weights`` is (K, T). The loss allows for refitting the rest.
    """
    inverse, weights = inverse.copy(), weights.copy()
    dropped: list[int] = []
    losses = np.empty(count)
    for i in range(count):
        pivots = np.maximum(inverse.diagonal(), 1e-200)
        costs = np.vecdot(weights, weights) / pivots / 2
        costs[dropped if spared is None else [*dropped, spared]] = np.inf
        dropped.append(worst := int(costs.argmin()))
        losses[i] = costs[worst]
        shares = inverse[:, worst, None] / pivots[worst]
        weights -= shares * weights[worst]
        inverse -= shares * inverse[worst]
    return dropped, losses
