"""TFA: one subject's fit, from the starts to the weights."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice

import numpy as np
from scipy import sparse

from neurobasis.core.linalg import match_components
from neurobasis.core.memory import require_memory
from neurobasis.core.optimize import Minimum, StopReason
from neurobasis.core.parallel import progress_bar
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.typing import FloatArray, IntArray, RandomStateLike
from neurobasis.tfa._math.descent import Descent
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.geometry import Layout, bounding_box, default_width_bounds
from neurobasis.tfa._math.objective import Evaluation, Objective
from neurobasis.tfa._math.penalties import FactorPrior, Penalty
from neurobasis.tfa._math.products import Backend, TiledData, open_backend
from neurobasis.tfa._math.scaling import Standardized
from neurobasis.tfa._math.search import CLUSTER_STARTS, Search
from neurobasis.tfa._math.settings import TUNING, Settings
from neurobasis.tfa._math.weights import FitStatistics, fit_statistics, solve_weights


@dataclass(frozen=True, eq=False)
class FactorFit:
    """The result of :func:`fit_factors`; :class:`~neurobasis.tfa.TFA` describes its parts."""

    factors: Factors
    weights: FloatArray  # (T, K)
    statistics: FitStatistics
    objective: float
    cost: float  # the objective without the penalty on the weights
    trace: FloatArray
    start_objectives: FloatArray
    stop_reason: str
    ridge: float
    width_bounds: tuple[float, float]
    means: FloatArray | None  # (runs, V)
    scales: FloatArray | None
    deviations: sparse.csc_array | None = None  # (K, V): free shapes less the radial maps
    shape_strength: float | None = None
    radial_weights: FloatArray | None = None  # (T, K), if ``weights`` are those of free shapes


def fit_factors(
    data: Standardized,
    coords: FloatArray,
    settings: Settings,
    init: Factors | str,
    prior: FactorPrior | None,
    random_state: RandomStateLike,
    *,
    progress: bool = False,
) -> FactorFit:
    """Minimise Φ = ½ Σ ρ((X − WF)²) + ½ β ‖W‖² + prior over the centres and widths of F.

    X is ``data`` (T, V), scaled to a variance of ½, at ``coords`` (V, D). The K rows of F are
    radial factors, ρ is the loss, and the weights W (T, K) are always the ridge solution for the
    current factors (Manning et al., 2014). ``init`` is the first factors, or names a start.
    """
    starts = list_starts(init, prior, settings.n_init)
    seeds = spawn_seeds(random_state, len(starts))
    with open_backend(settings.device, exact=settings.exact) as backend:
        # 1. Lay the data out in tiles, once for all starts.
        problem = Problem(data, coords, settings, backend)

        solutions = []
        shown = progress_bar(starts, description="Starts", progress=progress)
        for start, seed in zip(shown, seeds, strict=True):
            # 2. Find a good basin on sketches of the data. Given factors skip this search.
            if isinstance(start, str):
                start = problem.search_from(start, prior, seed)
            # 3. Descend to its minimum on all the data.
            solutions.append(problem.descend(start, prior, seed))

        # 4. Keep the lowest minimum. Ties within rounding go to the first.
        objectives = np.array([solution.objective for solution in solutions])
        best = solutions[int(np.argmax(objectives <= objectives.min() * (1 + 1e-9)))]

        # 5. Solve for the weights in float64 and in the data's own scale.
        ridge = problem.full.objective.ridge
        weights, rss = solve_weights(data, coords, best.factors, settings.kernel, ridge, backend)

    return FactorFit(
        factors=best.factors,
        weights=weights,
        statistics=fit_statistics(data, best.factors, rss),
        objective=best.objective,
        cost=best.objective - best.shrinkage,
        trace=best.trace,
        start_objectives=objectives,
        stop_reason=best.reason,
        ridge=ridge,
        width_bounds=problem.full.width_bounds,
        means=data.means,
        scales=data.scales,
    )


def list_starts(init: Factors | str, prior: FactorPrior | None, n_init: int) -> list[Factors | str]:
    """Return the starts to try, each either factors or the name of a method."""
    if isinstance(init, Factors):
        return [init]
    if init in CLUSTER_STARTS:
        return [init] * n_init
    further = islice(cycle(CLUSTER_STARTS), n_init - 1)
    if init == "auto" and prior is not None:
        return [prior.mean, *further]
    return ["pursuit", *further]


def ridge_penalty(data: Standardized, settings: Settings) -> float:
    """Return β: 0 for least squares, and otherwise ``data.ridge``.

    A lone sample that ``standardize="auto"`` leaves in its own units gets the variance that it
    would have with a peak of 1, so that its units do not change the factors.
    """
    if not settings.ridge:
        return 0.0
    if len(data.data) == 1 and settings.standardize == "auto":
        squared_peak = float(np.abs(data.data).max()) ** 2
        return data.summary.variance / (squared_peak or 1.0)
    return data.ridge if settings.capped else data.summary.variance


@dataclass(frozen=True, eq=False)
class Solution:
    """Where one start led. ``shrinkage`` is the part of ``objective`` that penalises weights."""

    factors: Factors
    objective: float
    shrinkage: float
    trace: FloatArray
    reason: str


class Problem:
    """Standardised data (T, V) at ``coords`` (V, D)."""

    def __init__(
        self, data: Standardized, coords: FloatArray, settings: Settings, backend: Backend
    ) -> None:
        self.data, self.coords, self.settings = data, coords, settings
        require_memory(
            _peak_bytes(data.data, settings, backend),
            f"Fitting {settings.n_factors} factors to data of shape {data.data.shape}",
            "Use fewer factors or components, a smaller mask, or float32 data.",
        )
        self.scale = 1 / math.sqrt(2 * data.summary.variance or 1.0)
        scale = self.scale  # a reader that held `self` would keep the tiles alive in a cycle

        def read(members: IntArray) -> FloatArray:
            return data.columns(members).T * scale

        self.full = Descent(
            Objective(settings.kernel, settings.losses[-1], ridge_penalty(data, settings)),
            TiledData(read, coords, backend),
            bounding_box(coords),
            settings.width_bounds or default_width_bounds(coords, centred=data.means is not None),
            Layout.of(coords),
        )

    @cached_property
    def search(self) -> Search:
        return Search(self.full, self.settings.n_factors, self.settings.n_components, self.limit)

    @property
    def limit(self) -> float | None:
        """Under a robust loss, the scaled value at which sketches clip the data."""
        if self.settings.losses[-1] == "linear":
            return None
        return TUNING.outlier + abs(self.data.summary.mean) * self.scale

    def search_from(self, name: str, prior: FactorPrior | None, seed: int) -> Factors:
        """Make the named start and improve it. A prior then gives the factors their numbers."""
        start = self.search.start(name, self.data, seed)
        if self.settings.max_iter:
            start = self.search.improve(start)
        if prior is not None:
            start = start[match_components(prior.mean.mean_centers, start.mean_centers)]
        return start

    def descend(self, start: Factors, prior: FactorPrior | None, seed: int) -> Solution:
        """Minimise each loss in turn from ``start``, whose factors keep their numbers."""
        start = start.with_components(self.settings.n_components)
        objective = self.full.objective
        if prior is not None:
            objective = replace(objective, penalty=Penalty(prior))
        if self.settings.max_iter == 0:
            frozen = objective.at(self.full.data, start)
            trace = np.array([frozen.value])
            return Solution(start, frozen.value, frozen.shrinkage, trace, "frozen")
        for loss in self.settings.losses:
            descent = replace(self.full, objective=replace(objective, loss=loss))
            minimum = self._minimize(descent, start, seed)
            start = minimum.point.factors
        end = minimum.point
        return Solution(end.factors, end.value, end.shrinkage, minimum.trace, minimum.reason)

    def _minimize(self, descent: Descent, start: Factors, seed: int) -> Minimum[Evaluation]:
        settings = self.settings
        n_samples, n_locations = self.data.data.shape
        if settings.subsample is not None:
            locations, samples = settings.subsample
            n_rows = max(subset_size(locations, n_locations), settings.n_factors + 1)
            sizes = n_rows, subset_size(samples, n_samples)
            if sizes != (n_locations, n_samples):
                return descend_on_subsets(descent, start, sizes, settings.max_iter, seed)

        # `max_iter` and the trace count iterations, which in exact mode are groups of steps.
        stride = TUNING.steps_per_exact_iteration if settings.exact else 1
        minimum = descent.run(start, settings.tol, stride * settings.max_iter)
        return replace(minimum, trace=np.append(minimum.trace[:-1:stride], minimum.trace[-1]))


def _peak_bytes(data: FloatArray, settings: Settings, backend: Backend) -> float:
    """The data, their tiles, two evaluations that each reach a fifth of them, and curvature."""
    n_fields = settings.n_factors * settings.n_components
    itemsize = np.dtype(backend.dtype).itemsize
    reached = 1.0 if backend.exact else 0.2  # the exact mode skips no tails
    field_entries = 2 * reached * n_fields * int(data.shape[1])
    curvature_bytes = 4 * 8 * (4 * n_fields) ** 2
    if n_fields > TUNING.many_factors and not backend.exact:
        curvature_bytes = 12 * 8 * n_fields**2  # only matrices like FFᵀ
    return int(data.nbytes) + (data.size + field_entries) * itemsize + curvature_bytes


def subset_size(request: float | None, available: int) -> int:
    """An integer is a count, a float is a share and None is all; each is clipped to the data."""
    if request is None:
        return available
    if isinstance(request, float):
        request = int(request * available)
    return int(np.clip(request, 1, available))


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
        return replace(full, objective=objective, data=data)

    tracked = subset(max(2 * sizes[0], TUNING.least_tracked), n_samples)
    best = tracked.run(start, 0, 0).point
    current, lows = best.factors, [best.value]
    reason: StopReason = "max_iter"
    for _ in range(max_iter):
        current = (
            subset(*sizes).run(current, TUNING.middle_tol, TUNING.steps_per_subset).point.factors
        )
        point = tracked.objective.at(tracked.data, current)
        if point.value < best.value:
            best = point
        lows.append(best.value)
        # Stop once the last three subsets together have gained next to nothing.
        if len(lows) > 5 and lows[-4] - lows[-1] <= TUNING.least_subset_gain * lows[-1]:
            reason = "converged"
            break
    return replace(full.run(best.factors, 0, 0), trace=np.array(lows), reason=reason)
