"""The likelihood fit, with its rank and basis size chosen by held-out loss."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from neurobasis.core.folds import Fold
from neurobasis.core.memory import require_memory
from neurobasis.core.parallel import parallel_map
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca.model.basis import Basis
from neurobasis.mfpca.model.factors import FactorModel, balancing_weights, geometric_mean
from neurobasis.mfpca.model.remainder import Remainder, choose_remainder, with_remainder
from neurobasis.mfpca.model.sample import Sample
from neurobasis.mfpca.model.starts import with_rank
from neurobasis.mfpca.model.statistics import MOST_PATTERNS, Posterior, Statistics, infer
from neurobasis.mfpca.model.variational import Problem, Solution, State

RANKS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20)
SIZES = (4, 5, 6, 8, 11, 15, 21, 30, 42)
_FIRST_SIZE = 8
_PATIENCE = 2
_PRICE = 1e-4  # The fall in held-out loss that each step up in rank must earn.
# Gains in the bound, per observation, at which to stop.
_SEARCH_TOLERANCE = 1e-4
_FINAL_TOLERANCE = 2e-6


class Candidate(NamedTuple):
    """A point of the search."""

    rank: int
    size: int


class _Task(NamedTuple):
    data: Statistics
    fold: Fold
    start: State | None
    rank: int
    error: FloatArray | None


@dataclass(frozen=True)
class LikelihoodFit:
    """The model, and how it was reached."""

    model: FactorModel
    chosen: Candidate
    remainder: Remainder | None
    trace: list[float]
    converged: bool
    losses: dict[Candidate, FloatArray]  # of the held-out curves, fold after fold
    independent_errors: bool  # whether the number of patterns forced a diagonal error


class Likelihood:
    """Standardised curves, their statistics in each basis, and the candidates fitted so far."""

    def __init__(self, sample: Sample, grid: FloatArray, error: FloatArray | None) -> None:
        self.grid = grid
        self.centre = np.nanmean(sample.values, axis=0)
        self.scale = np.nanstd(sample.values, axis=0)
        self.sample = sample.with_values((sample.values - self.centre) / self.scale)
        self.error = None if error is None else error / np.outer(self.scale, self.scale)
        many = len(self.sample.patterns[0]) > MOST_PATTERNS
        self.independent_errors = many and error is None
        if many and (error is None or np.count_nonzero(error) == len(error)):
            self.sample = self.sample.one_channel_per_row()
        self.statistics: dict[int, Statistics] = {}
        self.states: dict[Candidate, list[State]] = {}
        self.losses: dict[Candidate, FloatArray] = {}

    @single_threaded()
    def fit(
        self,
        ranks: Sequence[int],
        sizes: Sequence[int],
        folds: Sequence[Fold],
        weights: FloatArray | None,
        n_jobs: int | None = None,
        tick: Callable[[], object] = lambda: None,
    ) -> LikelihoodFit:
        """Choose among the ranks and sizes on the folds, and fit all curves."""
        if len(ranks) == len(sizes) == 1:
            best, start, remainder = Candidate(ranks[0], sizes[0]), None, None
            data = self._data(best)
        else:
            best = self._search(ranks, sizes, folds, n_jobs, tick)
            data, start = self._data(best), self.states[best][0]
            remainder = choose_remainder(
                [_as_model(data.basis, state) for state in self.states[best]],
                [self.sample.take(fold.test) for fold in folds],
                fixed_error=self.error is not None,
            )
            if remainder and remainder.error_level:
                level = remainder.error_level * geometric_mean(self.scale**2)
                remainder = remainder._replace(error_level=level)
        return self._finish(data, _reach(data, start, best.rank, self.error), remainder, weights)

    @single_threaded()
    def refit(
        self, model: FactorModel, chosen: Candidate, remainder: Remainder | None, *, afresh: bool
    ) -> FactorModel:
        """Fit these curves with another model's choices, starting from it unless ``afresh``."""
        data, start = self._data(chosen), None
        if not afresh and model.mixing is not None:
            stacked = np.dstack(
                [model.mean - self.centre[:, None], model.loadings @ model.mixing.T]
            )
            coefficients = model.basis.convert(stacked / self.scale[:, None, None], data.basis)
            start = State(coefficients, model.error / np.outer(self.scale, self.scale))
        start = _reach(data, start, chosen.rank, self.error)
        return self._finish(data, start, remainder, model.weights, slack=20 if afresh else 1).model

    def _search(
        self,
        ranks: Sequence[int],
        sizes: Sequence[int],
        folds: Sequence[Fold],
        n_jobs: int | None,
        tick: Callable[[], object],
    ) -> Candidate:
        """Walk along ranks and sizes in turn, until neither lowers the held-out loss."""
        n_channels = len(self.scale)
        held_out = np.concatenate([fold.test for fold in folds])
        lengths = self.sample.sizes[held_out]
        shift = self.sample.counts[held_out] @ np.log(self.scale) / lengths

        def cost(candidate: Candidate, neighbour: Candidate | None = None) -> float:
            if candidate not in self.losses:
                # Each fold continues from its own fit, which has never seen its held-out curves.
                data = self._data(candidate)
                starts = self._starts(neighbour, data) if neighbour else [None] * len(folds)
                tasks = [
                    _Task(data, fold, start, candidate.rank, self.error)
                    for fold, start in zip(folds, starts, strict=True)
                ]
                states, parts = zip(*parallel_map(_validate, tasks, n_jobs=n_jobs), strict=True)
                self.states[candidate] = list(states)
                self.losses[candidate] = _rescaled_losses(parts, lengths) + shift
                tick()
            steps = ranks.index(candidate.rank) + sizes.index(candidate.size)
            price = _PRICE * ranks.index(candidate.rank) + steps / lengths.sum()
            return float(self.losses[candidate].mean() + price)

        def walk(best: Candidate, line: Iterable[Candidate], patience: int) -> Candidate:
            previous, misses = best, 0
            for candidate in line:
                if misses == patience or candidate.rank > n_channels * candidate.size:
                    break
                if cost(candidate, previous) < cost(best):
                    best, misses = candidate, 0
                else:
                    misses += 1
                previous = candidate
            return best

        usable = [size for size in sizes if n_channels * size >= ranks[0]]
        best = Candidate(ranks[0], min(usable, key=lambda size: abs(size - _FIRST_SIZE)))
        cost(best)
        while True:
            start = best
            best = walk(best, [best._replace(rank=k) for k in ranks if k > best.rank], _PATIENCE)
            best = walk(best, [best._replace(size=q) for q in sizes if q > best.size], _PATIENCE)
            best = walk(best, [best._replace(size=q) for q in sizes[::-1] if q < best.size], 1)
            best = walk(best, [best._replace(rank=k) for k in ranks[::-1] if k < best.rank], 1)
            if best == start:
                return best

    def _data(self, candidate: Candidate) -> Statistics:
        rank, size = candidate
        n_blocks = len(self.sample.patterns[0]) + 3 * len(self.scale)
        require_memory(
            8.0 * (rank + 1) ** 2 * (2 * n_blocks * size**2 + 8 * len(self.sample)),
            f"Fitting rank {rank} with {size} basis functions",
            "Give a smaller rank or n_basis, or fewer channels.",
        )
        if size not in self.statistics:
            basis = Basis.cubic(size, self.sample.times, self.grid[0], self.grid[-1])
            self.statistics[size] = Statistics.of(self.sample, basis)
        return self.statistics[size]

    def _starts(self, neighbour: Candidate, data: Statistics) -> Sequence[State | None]:
        states, basis = self.states[neighbour], self.statistics[neighbour.size].basis
        if basis is data.basis:
            return states
        return [State(basis.convert(each.coefficients, data.basis), each.error) for each in states]

    def _finish(
        self,
        data: Statistics,
        start: State,
        remainder: Remainder | None,
        weights: FloatArray | None,
        slack: float = 1,
    ) -> LikelihoodFit:
        """Converge on all curves, and return to the original units."""
        data = data.take(np.flatnonzero(data.sizes))
        problem = Problem(data, start, fixed_error=self.error is not None)
        state, trace, converged = problem.solve(
            slack * min(_FINAL_TOLERANCE * data.sizes.sum(), 0.1)
        )
        scale, model = self.scale[:, None, None], _as_model(data.basis, state)
        chosen = Candidate(model.loadings.shape[2], data.basis.size)
        model = replace(
            model,
            mean=model.mean * self.scale[:, None] + self.centre[:, None],
            loadings=_keep_directions(model.loadings, model.error) * scale,
            error=model.error * np.outer(self.scale, self.scale),
            uncertainty=problem.uncertainty(state) * scale[..., None, None] ** 2,
        )
        model = with_remainder(model, remainder)
        if weights is None:
            on_grid = model.basis.matrix(self.grid) @ model.loadings
            latent = np.trapezoid(np.square(on_grid).sum(axis=2), self.grid) / np.ptp(self.grid)
            weights = balancing_weights(latent + model.error.diagonal())
        model = replace(model, weights=weights).diagonalised(self.grid)
        return LikelihoodFit(
            model, chosen, remainder, trace, converged, self.losses, self.independent_errors
        )


def _as_model(basis: Basis, state: State) -> FactorModel:
    mean, loadings = state.coefficients[..., 0], state.coefficients[..., 1:]
    return FactorModel(basis, mean, loadings, state.error, np.empty(0), np.ones(len(mean)))


def _solve(data: Statistics, start: State, error: FloatArray | None) -> Solution:
    problem = Problem(data, start, fixed_error=error is not None)
    return problem.solve(min(_SEARCH_TOLERANCE * data.sizes.sum(), 2.0))


def _reach(data: Statistics, state: State | None, rank: int, error: FloatArray | None) -> State:
    """Return a start at a rank. From nothing, add components in turn, which avoids poor optima."""
    if state is None:
        n_channels = data.patterns.shape[1]
        flat = State(np.zeros((n_channels, data.basis.size, 1)), np.eye(n_channels))
        state = _solve(data, flat, None).state
        for lower in (k for k in (1, 2, 4, 8, 16) if k < rank):
            state = _solve(data, with_rank(data, state, lower), None).state
    state = with_rank(data, state, rank)
    return state if error is None else State(state.coefficients, error)


@single_threaded()
def _validate(task: _Task) -> tuple[State, Posterior]:
    train, test = task.data.take(task.fold.train), task.data.take(task.fold.test)
    state = _solve(train, _reach(train, task.start, task.rank, task.error), task.error).state
    return State(state.coefficients, state.error), infer(test, state.coefficients, state.error)


def _rescaled_losses(folds: Sequence[Posterior], lengths: IntArray) -> FloatArray:
    """Return the held-out losses, with all covariances scaled by the one best factor.

    With few long curves, every further component makes the error of new curves smaller but that
    of the training curves smaller still. The plain loss would punish this, and stop far too early.
    """
    whole = Posterior(*map(np.concatenate, zip(*folds, strict=True)))
    factor = max(float(np.mean(whole.distance / lengths)), 1e-12)
    scaled = whole._replace(distance=whole.distance / factor)
    losses: FloatArray = scaled.loss(lengths) + np.log(factor) / 2
    return losses


def _keep_directions(loadings: FloatArray, error: FloatArray) -> FloatArray:
    """Leave a trace of variance in components that the prior removed, so that they stay defined."""
    left, values, right = np.linalg.svd(np.concatenate(loadings), full_matrices=False)
    trace = max(1e-3 * np.sqrt(error.diagonal().min()), 1e-5 * values[0])
    kept: FloatArray = left * np.maximum(values, trace) @ right
    return kept.reshape(loadings.shape)
