"""Which candidates are scored on which responses."""

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray, IntArray

from .scoring import Scorer
from .shortlist import Shortlister
from .splits import Candidate

_SHORTLIST = 4
#: With no more candidates than this, the adaptive search would save nothing.
_FEW = 12


class Search:
    """A table of losses, filled on demand and shared by all models. NaN is not yet scored."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.everyone = scorer, np.arange(scorer.n_responses)
        self._columns: dict[Candidate, FloatArray] = {}
        self._shortlister: Shortlister | None = None
        self._start = 3 * scorer.whole.typical * scorer.whole.problem.unit**2

    def table(self, candidates: list[Candidate]) -> FloatArray:
        """Return the (responses, candidates) losses, with inf for those not scored."""
        table = np.full((len(candidates), len(self.everyone)), np.inf)
        for row, candidate in zip(table, candidates, strict=True):
            np.fmin(row, self._columns.get(candidate, np.inf), out=row)
        return table.T

    def exhaustive(self, models: list[list[Candidate]], prune: bool) -> None:
        """Score every candidate. With `prune`, skip what is proved not to be a model's best."""
        members = [set(model) for model in models]
        best = np.full((len(models), len(self.everyone)), np.inf)
        candidates = dict.fromkeys(candidate for model in models for candidate in model)
        # Likely winners go first, so that the bounds have something to beat.
        for candidate in sorted(candidates, key=lambda c: self._distance(c.alpha)):
            owners = [candidate in model for model in members]
            limit = best[owners].max(axis=0) if prune else None
            self._columns[candidate] = self.scorer.losses(candidate, self.everyone, limit)
            best[owners] = np.minimum(best[owners], self._columns[candidate])

    def adaptive(self, model: list[Candidate]) -> None:
        """Tune alpha under a uniform theta, score a shortlist near it, and tune alpha again."""
        alphas = sorted({candidate.alpha for candidate in model})
        thetas = sorted({candidate.theta for candidate in model})
        used = np.any(thetas, axis=0)
        uniform = tuple((used / used.sum()).tolist())
        uniform = next((t for t in thetas if np.allclose(t, uniform, rtol=1e-9, atol=0)), uniform)
        start = int(np.argmin([self._distance(alpha) for alpha in alphas]))
        spine = [Candidate(alpha, uniform) for alpha in alphas]
        level = self._descend(spine, self.everyone, np.full(len(self.everyone), start))

        self._shortlister = self._shortlister or Shortlister(self.scorer)
        wanted: BoolArray = np.zeros((len(model), len(self.everyone)), dtype=bool)
        for j in np.unique(level):  # The model lists its thetas within each alpha.
            index = np.flatnonzero(level == j)
            first, last = max(j - 1, 0) * len(thetas), min(j + 2, len(alphas)) * len(thetas)
            reference = Candidate(max(alphas[j], 1e-4 * self._start), uniform)
            scores = self._shortlister.scores(reference, index, model[first:last])
            ranks = np.argsort(scores, axis=1, kind="stable")
            wanted[first + ranks[:, :_SHORTLIST], index[:, None]] = True
        for candidate, chosen in zip(model, wanted, strict=True):
            self._score(candidate, np.flatnonzero(chosen))

        level, winner = np.divmod(self.table(model).argmin(axis=1), len(thetas))
        for t in np.unique(winner):
            index = np.flatnonzero(winner == t)
            self._descend(model[t :: len(thetas)], index, level[index])

    def _descend(self, path: list[Candidate], index: IntArray, level: IntArray) -> IntArray:
        """Move each response along `path` until neither neighbour is better."""
        loss, level = np.empty(len(index)), level.copy()
        for j in np.unique(level):
            loss[level == j] = self._score(path[j], index[level == j])
        for step, order in ((1, range(1, len(path))), (-1, range(len(path) - 2, -1, -1))):
            for j in order:
                if (movers := np.flatnonzero(level == j - step)).size:
                    trial = self._score(path[j], index[movers])
                    better = trial < loss[movers]
                    level[movers[better]], loss[movers[better]] = j, trial[better]
        return level

    def _score(self, candidate: Candidate, index: IntArray) -> FloatArray:
        if not len(index):
            return np.empty(0)
        if candidate not in self._columns:
            self._columns[candidate] = np.full(len(self.everyone), np.nan)
        column = self._columns[candidate]
        if (new := index[np.isnan(column[index])]).size:
            column[new] = self.scorer.losses(candidate, new)
        return column[index]

    def _distance(self, alpha: float) -> float:
        return abs(float(np.log(alpha / self._start))) if alpha > 0 else np.inf


def can_adapt(model: list[Candidate]) -> bool:
    """Whether the candidates are a full grid of alphas and thetas, large enough to search."""
    n_alphas, n_thetas = len({c.alpha for c in model}), len({c.theta for c in model})
    return len(model) == n_alphas * n_thetas > _FEW and n_thetas > 2
