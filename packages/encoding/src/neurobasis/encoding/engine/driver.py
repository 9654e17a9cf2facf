"""Blocks of responses, taken through tuning and refitting here or on workers."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neurobasis.core.parallel import parallel_map, progress_bar, runs_here
from neurobasis.core.threads import one_blas_pool
from neurobasis.core.typing import Array, FloatArray, IntArray

from .fitting import Tuned, Tuning, tune
from .folds import Nest
from .planning import Plan
from .problem import Problem, Workspace
from .selection import pool
from .splits import Split

_TILE = 256


class Block(NamedTuple):
    """Responses as rows on the device: ``y = (Y.T - means) / norms``."""

    y: Array
    means: FloatArray
    norms: FloatArray


class Fit(NamedTuple):
    """A tuned nest: its split, its responses and their inputs, and each model's choices."""

    whole: Split
    y: Array
    inputs: Array
    models: list[Tuned]


Finish = Callable[[Block, Iterator[Fit]], Any]


@dataclass
class Work:
    """Counts of what was done, summed over workers, and the fullest cache in bytes."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    peak_bytes: int = 0
    blocks: int = 0


def solve(
    plan: Plan,
    tuning: Tuning,
    nests: list[Nest],
    read: Callable[[IntArray], FloatArray],
    columns: IntArray,
    finish: Finish,
    work: Work,
    *,
    regions: IntArray | None = None,
    n_jobs: int | None = None,
    progress: bool = False,
) -> Iterator[tuple[IntArray, Any]]:
    """Yield each block's columns, with what `finish` makes of its fits.

    `read` returns the (rows, columns) values of some columns. Shared parameters take two passes,
    so that they are pooled over all responses of a region whatever the blocks are.
    """
    blocks = plan.blocks(columns, n_jobs)
    work.blocks = len(blocks)
    serial = Workspace(plan.problem) if runs_here(n_jobs) else None

    def each(end: Finish, given: list[Any]) -> Iterator[Any]:
        task = partial(_run_block, plan.problem, tuning, nests, end, serial)
        items = ((read(block), choices) for block, choices in zip(blocks, given, strict=True))
        with progress_bar(description="Fitting", progress=progress) as bar:
            if serial:
                serial.tick = bar.update
            for result, counts, peak in parallel_map(task, items, n_jobs=n_jobs):
                work.counts += counts
                work.peak_bytes = max(work.peak_bytes, peak)
                bar.update()
                yield result

    given: list[Any] = [None] * len(blocks)
    if tuning.shared and blocks:
        labels = np.zeros(len(columns), np.intp) if regions is None else regions[columns]
        given = _pooled(list(each(_choices, given)), labels)
    for position, result in enumerate(each(finish, given)):
        yield blocks[position], result


def _choices(block: Block, fits: Iterator[Fit]) -> list[list[Tuned]]:
    return [fit.models for fit in fits]


def _pooled(found: list[list[list[Tuned]]], regions: IntArray) -> list[list[list[Tuned]]]:
    """Replace the choices, listed by block, nest and model, with the shared ones."""
    for nest in range(len(found[0])):
        for model in range(len(found[0][nest])):
            parts = [block[nest][model] for block in found]
            if np.isnan(parts[0].losses).all():  # The model has one candidate.
                continue
            chosen, losses = pool(
                np.vstack([p.chosen for p in parts]), np.vstack([p.losses for p in parts]), regions
            )
            start = 0
            for block, part in zip(found, parts, strict=True):
                rows = slice(start, start := start + len(part.chosen))
                block[nest][model] = part._replace(
                    chosen=chosen[rows, None], losses=losses[rows, None]
                )
    return found


@one_blas_pool()
def _run_block(
    problem: Problem,
    tuning: Tuning,
    nests: list[Nest],
    finish: Finish,
    space: Workspace | None,
    item: tuple[FloatArray, list[list[Tuned]] | None],
) -> tuple[Any, Counter[Hashable], int]:
    space = space or Workspace(problem)
    space.counts = Counter()
    block, given = _normalised(space, item[0]), item[1]

    def fits() -> Iterator[Fit]:
        for position, (rows, _) in enumerate(nests):
            whole, y = Split(space, rows), space.take(block.y, rows, 1)
            if given:
                yield Fit(whole, y, whole.inputs(y), given[position])
            else:
                models, inputs = tune(whole, nests, position, y, block.norms, tuning)
                yield Fit(whole, y, inputs, models)

    return finish(block, fits()), space.counts, space.peak_bytes


def _normalised(space: Workspace, Y: FloatArray) -> Block:
    """Centre and scale each response, so that its units cannot matter."""
    dtype = space.problem.dtype
    y = np.empty(Y.shape[::-1], dtype)
    means, norms = np.empty(len(y)), np.empty(len(y))
    for start in range(0, len(y), _TILE):
        rows = slice(start, start + _TILE)
        tile = y[rows]
        tile[:] = np.ascontiguousarray(Y[:, rows]).T
        means[rows] = tile.mean(axis=1, dtype=np.float64).astype(dtype)
        tile -= means[rows, None].astype(dtype)
        norms[rows] = np.maximum(np.abs(tile).max(axis=1), np.finfo(dtype).tiny)
        tile /= norms[rows, None].astype(dtype)
    return Block(space.put(y), means, norms)
