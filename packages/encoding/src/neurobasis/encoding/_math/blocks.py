"""Dividing a fit to suit the memory and the workers: a plan, carried out block by block.

No choice made here changes a result.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from joblib import effective_n_jobs

from neurobasis.core.checks import check_integer
from neurobasis.core.folds import Fold
from neurobasis.core.memory import memory_refusal, require_memory
from neurobasis.core.parallel import parallel_map, progress_bar, runs_here
from neurobasis.core.threads import one_blas_pool
from neurobasis.core.typing import Array, FloatArray, IntArray

from .averaging import Averager
from .exhaustive import Choices, refit, search, share_choices
from .factors import System
from .settings import (
    CONSTANTS,
    MIB,
    Candidate,
    Design,
    Fitted,
    OuterFold,
    ResponseSource,
    Settings,
    Tuning,
    candidate_values,
)
from .splits import Split, deviations, varying
from .workspace import Problem, Workspace

#: Responses that are transposed at once, few enough to stay in the processor's cache.
_TILE = 256

Made = TypeVar("Made")
#: Choices that are made already, by outer fold and model; None if they are still to be made.
Given = list[list[Choices]] | None


@dataclass(frozen=True, eq=False)
class Plan:
    """A problem, why its solver was chosen, and the memory that it needs."""

    problem: Problem
    settings: Settings
    solver: str
    reason: str
    #: The most responses that fit in memory at once.
    block_size: int
    #: Responses in a block if an outer fold's operators can stay in the cache; otherwise None.
    held_block_size: int | None

    def tasks(self, n_responses: int, n_jobs: int | None, sent: bool) -> list[slice]:
        """Give each worker one share of the responses, in parts if they are `sent` to it."""
        workers = max(effective_n_jobs(n_jobs), 1)
        parts = math.ceil(n_responses / self.block_size / workers) if sent else 1
        return _divided(n_responses, workers * parts)

    def blocks(self, n_responses: int) -> list[slice]:
        """Divide a task. Small blocks take less memory, but only pay if they share operators."""
        size, held = self.block_size, self.held_block_size
        if held and n_responses > min(2 * held, size):
            size = min(held, size)
        return _divided(n_responses, math.ceil(n_responses / size))


def _divided(length: int, count: int) -> list[slice]:
    count = min(count, length)
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


def make_plan(design: Design, folds: list[Fold], settings: Settings, dtype: np.dtype[Any]) -> Plan:
    """Plan a fit whose largest tuning uses `folds`, or refuse one that cannot fit in memory."""
    X, widths, nuisance, runs = design
    n, p = X.shape
    limit = settings.memory_limit_mb * MIB
    n_train = min(len(fold.train) for fold in folds)
    if nuisance is not None and nuisance.shape[1] >= n_train - 1:
        raise ValueError(
            f"nuisance has {nuisance.shape[1]} columns, which leave nothing of a training set of "
            f"{n_train} rows. Choose fewer."
        )

    def needs(*, dual: bool) -> tuple[int, int]:
        return _working_bytes(design, folds, settings, dtype, dual=dual)

    # Take the form with the smaller system, unless only the other fits in memory.
    averaged = settings.tuning.averaged
    if averaged:
        dual = p > len(widths) * n  # An average has dual weights for each band.
        reason = "an eigendecomposition for each theta"
    elif settings.spectral:
        dual = settings.solver == "dual_kernel"
        reason = "requested"
    else:
        dual = p >= n_train
        reason = f"{p} features and {n_train} training rows"
        if sum(needs(dual=dual)) > limit >= sum(needs(dual=not dual)):
            dual = not dual
            reason = "the only form within memory_limit_mb"
        reason = f"Cholesky factors of the {'dual' if dual else 'primal'} system: {reason}"

    fixed, each = needs(dual=dual)
    if fixed + each > limit:
        remedy = f"Raise it to {math.ceil(2 * (fixed + each) / MIB)}"
        if settings.spectral and not averaged:
            remedy += ", or use the automatic solver"
        raise ValueError(
            f"solver={settings.solver!r} needs {(fixed + each) / MIB:,.3g} MiB for {n:,} rows and "
            f"{p:,} features, but memory_limit_mb is {limit / MIB:,.3g}. {remedy}."
        )
    require_memory(fixed, f"Solving for {n:,} rows and {p:,} features", "Use fewer features.")

    scale = None
    unit = 1.0
    if settings.scaling == "once":
        scale = deviations(X)
    elif settings.scaling == "none":
        scale = np.ones(p)
        unit = math.sqrt(np.mean(deviations(X) ** 2 * varying(X))) or 1.0
    unpenalised = np.ones((n, 1))
    if nuisance is not None:
        unpenalised = np.hstack([unpenalised, nuisance])
    problem = Problem(
        X=X,
        widths=widths,
        unpenalised=unpenalised,
        runs=runs,
        scale=scale,
        unit=unit,
        dtype=dtype,
        dual=dual,
        spectral=settings.spectral,
        device=settings.device,
        batch_size=settings.batch_size,
        cache_bytes=limit,
    )

    # If all operators fit in the cache, blocks share them and need be no larger than they are.
    operators = _operator_bytes(problem, settings.tuning, folds)
    held_block_size = None
    if operators <= 0.9 * limit:
        smallest = max(settings.batch_size, CONSTANTS.smallest_block)
        held_block_size = max(int(operators // each), smallest)
    solver = settings.solver if settings.spectral else "direct"
    return Plan(
        problem=problem,
        settings=settings,
        solver="spectral" if averaged else solver,
        reason=reason,
        block_size=int((limit - fixed) // each),
        held_block_size=held_block_size,
    )


def _working_bytes(
    design: Design, folds: list[Fold], settings: Settings, dtype: np.dtype[Any], *, dual: bool
) -> tuple[int, int]:
    """Return the bytes for the design and one system in float64, and for each response."""
    n, p = design.X.shape
    if settings.tuning.averaged:
        # A response has its values, dual weights for each band, its result and its posterior.
        size, n_bands = min(n, p), len(design.widths)
        shared = 8 * (2 * n * p + 4 * size**2) + min(n_bands * size, 8 * p) * size * dtype.itemsize
        values = 4 * n + (n_bands + 1) * size + 2 * min(p, n_bands * n)
        return shared, values * dtype.itemsize + 32 * len(settings.tuning.models[0])

    n_test = max(len(fold.test) for fold in folds)
    if dual:
        shared = 2 * n * p + (len(design.widths) + 3) * n * n
    else:
        shared = 3 * n * p + 4 * p * p + len(folds) * n_test * min(n_test, p)
    if settings.spectral:
        shared += 3 * n * min(n, p)

    # A response has its values, its right-hand sides and its losses. Unless one factor serves all
    # folds, it also has inputs and targets in each.
    size = n if dual else p
    values = 4 * n + 2 * size
    if not dual or settings.scaling == "split" or settings.spectral:
        values += len(folds) * (size + n_test)
    losses = 4 * settings.tuning.n_candidates
    if settings.tuning.diagnostics:
        losses += 2 * len(folds) * settings.tuning.n_candidates
    return 8 * shared, values * dtype.itemsize + 8 * losses


def _operator_bytes(problem: Problem, tuning: Tuning, folds: list[Fold]) -> float:
    """Estimate the memory for the operators of all folds and candidates."""
    if tuning.averaged:
        size = min(problem.X.shape)
        ranks = np.minimum((np.array(tuning.thetas) > 0) @ problem.widths, size)
        return float(size * ranks.sum() * problem.dtype.itemsize)

    n_rows = max(len(fold.test) for fold in folds)
    size = max(len(fold.train) for fold in folds) if problem.dual else problem.X.shape[1]
    if n_rows > CONSTANTS.rows_for_rotation * size:
        n_rows = size
    if not problem.dual:  # Bands whose theta is 0 take no room.
        size = math.ceil(np.mean((np.array(tuning.thetas) > 0) @ problem.widths))
    row_bytes = size * problem.dtype.itemsize
    if problem.dual and problem.scale is not None:  # Factors and quadratic forms stand in.
        row_bytes += row_bytes // 2
    return float(len(folds) * tuning.n_candidates * n_rows * row_bytes)


class Block(NamedTuple):
    """Responses as rows on the device: ``y = (Y.T - means) / norms``."""

    y: Array
    means: FloatArray
    norms: FloatArray


class TunedBlock(NamedTuple):
    """A block of responses that has been tuned in one outer fold."""

    block: Block
    #: The outer fold's position, and its training rows.
    fold: int
    whole: Split
    #: The block's (responses, training rows) values.
    y: Array
    #: Fits the model at a position.
    fit: Callable[[int], Fitted]
    #: What an exhaustive search chose for each model; empty for an average.
    choices: list[Choices]


@dataclass
class Work:
    """Counts of what was done, summed over workers, and the fullest cache in bytes."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    peak_bytes: int = 0


def tune_blocks(
    plan: Plan,
    outer: list[OuterFold],
    responses: ResponseSource,
    finish: Callable[[TunedBlock], Made],
    work: Work,
    regions: IntArray | None = None,
    *,
    pilot: ResponseSource | None = None,
    n_jobs: int | None = None,
    progress: bool = False,
) -> Iterator[tuple[int, IntArray, Made]]:
    """Yield an outer fold's position, a block's columns, and what `finish` makes of them.

    Each block meets the outer folds in order. `finish` runs where the block was tuned, so it must
    be picklable. `work` is updated in place. An average learns its noise model and its prior from
    `pilot`, by default the responses themselves.
    """
    if n_jobs is not None and check_integer("n_jobs", n_jobs) == 0:
        raise ValueError("n_jobs must not be 0; give a number of workers, or -1 for all cores.")
    columns = responses.usable
    if not len(columns):
        return

    what = f"Fitting {len(columns):,} responses on {plan.problem.device or 'cpu'}"
    refusal = memory_refusal(what, "Lower memory_limit_mb, so that fewer are fitted at once.")
    with refusal, progress_bar(description="Fitting", progress=progress) as bar:
        # Shared parameters take a pass of their own, so that they are pooled over all responses
        # of a region whatever the blocks are.
        given = None
        if plan.settings.tuning.shared:
            first_pass = _Job(plan, outer, _choices).run(responses, None, work, n_jobs, bar.update)
            labels = np.zeros(len(columns), np.intp) if regions is None else regions[columns]
            given = _shared_choices(first_pass, len(outer), labels)
            work.counts["blocks"] = 0

        sample = None
        if plan.settings.tuning.averaged:
            sample = _sample(pilot or responses, plan.settings.seed)

        job = _Job(plan, outer, finish, sample)
        for fold, span, made in job.run(responses, given, work, n_jobs, bar.update):
            yield fold, columns[span], made


@dataclass(frozen=True)
class _Job(Generic[Made]):
    """What is done with every response.

    Its parts are an outer fold's position, a range of the usable responses, and what was made.
    """

    plan: Plan
    outer: list[OuterFold]
    finish: Callable[[TunedBlock], Made]
    #: For an average, the (samples, responses) pilot. All workers learn the same from it.
    pilot: FloatArray | None = None

    def run(
        self,
        responses: ResponseSource,
        given: Given,
        work: Work,
        n_jobs: int | None,
        tick: Callable[[], object],
    ) -> Iterator[tuple[int, slice, Made]]:
        """Yield the parts of all responses, from this process or from workers."""
        columns = responses.usable
        if runs_here(n_jobs):
            space = Workspace(self.plan.problem)
            space.tick = tick
            space.counts = work.counts
            yield from self._parts(
                space, lambda span: responses.read(columns[span]), len(columns), given
            )
            work.peak_bytes = max(work.peak_bytes, space.peak_bytes)
            return

        tasks = self.plan.tasks(len(columns), n_jobs, sent=responses.files is None)
        items = ((responses.reader(columns[task]), _within(given, task)) for task in tasks)
        done = parallel_map(self._on_worker, items, n_jobs=n_jobs, batch_size=1)
        for task, (parts, its_work) in zip(tasks, done, strict=True):
            work.counts += its_work.counts
            work.peak_bytes = max(work.peak_bytes, its_work.peak_bytes)
            tick()
            for fold, span, made in parts:
                yield fold, slice(task.start + span.start, task.start + span.stop), made

    def _on_worker(
        self, item: tuple[Callable[[], FloatArray], Given]
    ) -> tuple[list[tuple[int, slice, Made]], Work]:
        read, given = item
        Y = read()
        space = Workspace(self.plan.problem)
        parts = list(self._parts(space, lambda span: Y[:, span], Y.shape[1], given))
        return parts, Work(space.counts, space.peak_bytes)

    def _parts(
        self, space: Workspace, read: Callable[[slice], FloatArray], count: int, given: Given
    ) -> Iterator[tuple[int, slice, Made]]:
        """Take all blocks through one outer fold before the next, to share its operators."""
        spans = self.plan.blocks(count)
        space.hold = len(spans) > 1
        space.sharers = len(spans) if self.plan.held_block_size else 1
        space.counts["blocks"] += len(spans)

        # A single block is read once. Several are read again for each outer fold.
        single = _normalised(space, read(spans[0])) if len(spans) == 1 else None
        for position, fold in enumerate(self.outer):
            averager = self._learn(space, fold)
            for span in spans:
                block = single or _normalised(space, read(span))
                own = _within(given, span)
                yield position, span, self._tune(space, block, position, own, averager)
            space.keep_only(_cache_owners(self.outer[position + 1 :]))

    @one_blas_pool()
    def _learn(self, space: Workspace, fold: OuterFold) -> Averager | None:
        if self.pilot is None:
            return None
        whole = Split(space, fold.train)
        y = whole.residualise(_normalised(space, self.pilot[fold.train]).y)
        return Averager(whole, fold.inner, y, self.plan.settings.tuning.models)

    @one_blas_pool()
    def _tune(
        self, space: Workspace, block: Block, position: int, given: Given, averager: Averager | None
    ) -> Made:
        fold, tuning = self.outer[position], self.plan.settings.tuning
        y = space.take(block.y, fold.train, axis=1)
        if averager is not None:
            average = partial(averager.fit, y, block.norms)
            return self.finish(TunedBlock(block, position, averager.whole, y, average, []))

        whole = System(space, fold.train)
        if given is None:
            choices = search(whole, fold.inner, y, block.norms, tuning)
        else:
            choices = given[position]
        fit = partial(_fit_choices, whole, whole.inputs(y), tuning.models, choices)
        return self.finish(TunedBlock(block, position, whole, y, fit, choices))


def _sample(responses: ResponseSource, seed: int) -> FloatArray:
    """Read all usable responses or, if they are many, some at random."""
    size = min(len(responses.usable), CONSTANTS.pilot_size)
    columns = np.random.default_rng(seed).choice(responses.usable, size, replace=False)
    return responses.read(np.sort(columns))


def _fit_choices(
    whole: System, inputs: Array, models: list[list[Candidate]], choices: list[Choices], model: int
) -> Fitted:
    chosen, losses = choices[model].chosen[:, 0], choices[model].losses[:, 0]
    alpha, theta = candidate_values(models[model], chosen)
    return Fitted(refit(whole, inputs, models[model], chosen), alpha, theta, chosen, losses)


def _choices(tuned: TunedBlock) -> list[Choices]:
    return tuned.choices


def _shared_choices(
    parts: Iterator[tuple[int, slice, list[Choices]]], n_folds: int, regions: IntArray
) -> Given:
    """Pool the choices of all blocks, for each outer fold and model."""
    by_fold: list[list[list[Choices]]] = [[] for _ in range(n_folds)]
    for fold, _, choices in parts:
        by_fold[fold].append(choices)
    return [
        [share_choices(Choices.joined(model), regions) for model in zip(*blocks, strict=True)]
        for blocks in by_fold
    ]


def _within(given: Given, span: slice) -> Given:
    if given is None:
        return None
    return [[choices.within(span) for choices in fold] for fold in given]


def _normalised(space: Workspace, Y: FloatArray) -> Block:
    """Centre and scale each response, so that its units cannot matter."""
    dtype = space.problem.dtype
    y = np.empty(Y.shape[::-1], dtype)
    means = np.empty(len(y))
    norms = np.empty(len(y))
    for start in range(0, len(y), _TILE):
        rows = slice(start, start + _TILE)
        tile = y[rows]
        tile[:] = np.ascontiguousarray(Y[:, rows]).T
        means[rows] = tile.mean(axis=1, dtype=np.float64).astype(dtype)
        tile -= means[rows, None].astype(dtype)
        norms[rows] = np.maximum(np.abs(tile).max(axis=1), np.finfo(dtype).tiny)
        tile /= norms[rows, None].astype(dtype)
    return Block(space.put(y), means, norms)


def _cache_owners(outer: list[OuterFold]) -> set[Hashable]:
    """Return the keys that the cached work of these folds' inner folds belongs to."""
    owners: set[Hashable] = set()
    for fold in outer:
        for train, test in fold.inner:
            owners.add(train.tobytes())
            owners.add((train.tobytes(), test.tobytes()))
    return owners
