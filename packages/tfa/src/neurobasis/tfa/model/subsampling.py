"""Descent on random subsets of the locations and samples, as BrainIAK does it."""

from dataclasses import replace

import numpy as np

from neurobasis.core.optimize import Minimum, StopReason
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa.model.descent import Descent
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.model.objective import Evaluation
from neurobasis.tfa.model.products import TiledData

_STEPS_PER_SUBSET = 3
_LEAST_TRACKED = 6000


def subset_size(request: float | None, available: int) -> int:
    """An integer is a count, a float is a share and None is all; each is clipped to the data."""
    if request is None:
        return available
    count = request if isinstance(request, int | np.integer) else int(request * available)
    return int(np.clip(count, 1, available))


def descend_on_subsets(
    full: Descent, start: Factors, sizes: tuple[int, int], max_iter: int, seed: int
) -> Minimum[Evaluation]:
    """Take a few steps on each of many fresh subsets of ``sizes`` = (locations, samples).

    The parameters never settle, so the objective is tracked on one fixed set of locations. The
    descent stops when its running minimum stalls, and returns the best iterate.
    """
    rng = np.random.default_rng(seed)
    n_locations, n_samples = len(full.data.coords), full.data.n_samples

    def subset(n_rows: int, n_columns: int) -> Descent:
        rows = np.sort(rng.choice(n_locations, min(n_rows, n_locations), replace=False))
        columns = np.sort(rng.choice(n_samples, n_columns, replace=False))

        def read(members: IntArray) -> FloatArray:
            return full.data.read(rows[members])[:, columns]

        share = len(rows) * n_columns / (n_locations * n_samples)
        penalty = full.objective.penalty and full.objective.penalty.scaled(share)
        # β is scaled with FFᵀ, or small subsets would shrink the weights more than the whole.
        ridge = full.objective.ridge * len(rows) / n_locations
        objective = replace(full.objective, ridge=ridge, penalty=penalty)
        data = TiledData(read, full.data.coords[rows], full.data.backend)
        return replace(full, objective=objective, data=data, guide=None)

    tracked = subset(max(2 * sizes[0], _LEAST_TRACKED), n_samples)
    best = tracked.run(start, 0, 0).point
    current, lows = best.factors, [best.value]
    reason: StopReason = "max_iter"
    for _ in range(max_iter):
        current = subset(*sizes).run(current, 1e-4, _STEPS_PER_SUBSET).point.factors
        point = tracked.objective.at(tracked.data, current)
        best = point if point.value < best.value else best
        lows.append(best.value)
        if len(lows) > 5 and lows[-4] - lows[-1] <= 3e-4 * lows[-1]:
            reason = "converged"
            break
    return replace(full.run(best.factors, 0, 0), trace=np.array(lows), reason=reason)
