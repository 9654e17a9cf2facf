"""The search for a good basin, on sketches of the data.

Descent alone leaves some factors sharing a source while other sources have none. So the search
adds the most promising atoms, lets all factors settle, removes the least useful ones, and repeats
while that helps.
"""

from functools import cached_property

import numpy as np

from neurobasis.core.memory import require_memory
from neurobasis.tfa.model.descent import Descent
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.model.objective import Evaluation
from neurobasis.tfa.model.pursuit import Dictionary, least_useful
from neurobasis.tfa.model.sketch import Sketch, make_sketch

_COARSE_TOL, _MIDDLE_TOL = 2e-4, 1e-4
_MOST_ROUNDS = 10


class Search:
    """Finds starts for ``full``, the descent on all the data.

    There are two sketches: a coarse one of a few dozen cells per factor, and, for data much
    larger than that, one with five times as many. ``limit`` clips the data for both.
    """

    def __init__(
        self, full: Descent, n_factors: int, n_components: int, limit: float | None
    ) -> None:
        self.full, self.n_factors, self.n_components = full, n_factors, n_components
        self.limit, self.n_samples = limit, 2 * n_factors + 10

    @cached_property
    def middle(self) -> Sketch | None:
        n_cells = max(4000, 120 * self.n_factors)
        if len(self.full.data.coords) <= 3 * n_cells:
            return None
        return make_sketch(self.full.data, n_cells, self.n_samples, self.limit)

    @cached_property
    def coarse(self) -> Sketch:
        k = self.n_factors
        n_cells = max(800, min(12 * (self.n_components + 1) * k, 4000), 6 * k)
        if self.middle:
            return make_sketch(self.middle.data, n_cells, self.n_samples)
        return make_sketch(self.full.data, n_cells, self.n_samples, self.limit)

    @cached_property
    def dictionary(self) -> Dictionary:
        require_memory(
            8 * len(self.coarse.coords) ** 2, "The search for factors", "Use fewer factors."
        )
        objective = self.full.objective
        return Dictionary(self.coarse, objective.kernel, objective.ridge, self.full.width_bounds)

    def pursuit_start(self) -> Factors:
        """Return the greedy choice of single-component factors."""
        return self.dictionary.choose(self.n_factors)[0]

    def improve(self, start: Factors) -> Factors:
        """Take single-component factors to a good basin, and give them their components."""
        coarse = self.full.on(self.coarse)
        middle = self.full.on(self.middle) if self.middle else coarse
        best = self._relocate(coarse, coarse.run(start, _COARSE_TOL, 12).point).factors
        if self.n_components > 1:
            # Components may refine one source's shape, or be separate sources that act together.
            ratios = 2.0 ** np.linspace(0.5, -0.5, self.n_components)
            starts = best.split(ratios), self._grouped(coarse, best)
            settled = (coarse.run(each, _COARSE_TOL, 6).point for each in starts)
            best = min(settled, key=lambda point: point.value).factors
        return middle.run(best, _MIDDLE_TOL, 50).point.factors

    def _relocate(self, descent: Descent, best: Evaluation) -> Evaluation:
        k = self.n_factors
        count = min(max(2, round(0.15 * k)), k)
        for _ in range(_MOST_ROUNDS):
            atoms, gains = self.dictionary.choose(count, best.factors)
            losses = least_useful(best.inverse, best.weights, count)[1]
            # Both are measured before any factor moves, so the comparison has to be generous.
            worth = int(np.count_nonzero(gains > losses / 4))
            if not worth:
                break
            crowd = descent.run(best.factors + atoms[:worth], _COARSE_TOL, 3).point
            dropped = least_useful(crowd.inverse, crowd.weights, worth)[0]
            kept = crowd.factors[np.delete(np.arange(k + worth), dropped)]
            moved = descent.run(kept, _COARSE_TOL, 12).point
            gain = best.value - moved.value
            best = moved if gain > 0 else best
            if gain <= 0.01 * best.explained / k:
                break
        return best

    def _grouped(self, descent: Descent, singles: Factors) -> Factors:
        """Fit K·M separate factors, and join those whose time courses agree."""
        m = self.n_components
        atoms = self.dictionary.choose(len(singles) * (m - 1), singles)[0]
        crowd = descent.run(singles + atoms, _COARSE_TOL, 3).point
        overlaps = crowd.weights @ crowd.weights.T
        sizes = np.sqrt(overlaps.diagonal()) + 1e-100
        agreement = overlaps / sizes / sizes[:, None]
        np.fill_diagonal(agreement, 2)
        groups, free = [], np.ones(len(sizes), dtype=bool)
        for leader in np.argsort(-overlaps.diagonal() * crowd.products.gram.diagonal()):
            if free[leader]:
                groups.append(np.argsort(np.where(free, -agreement[leader], np.inf))[:m])
                free[groups[-1]] = False
        members = np.array(groups)
        shares = overlaps[members[:, :1], members] / sizes[members[:, :1]] ** 2
        parts = crowd.factors
        return Factors.of(
            parts.centers[members, 0], parts.widths[members, 0], np.maximum(shares, 0.02)
        )
