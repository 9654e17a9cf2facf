"""Assembling blocks into the table of results, and array outputs whole or as moments."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from neurobasis.core.memory import require_memory
from neurobasis.core.typing import FloatArray, IntArray

from .._inputs.design import cell_key
from .._inputs.estimates import limit_names
from .blocks import TRUE, Block, Labels, Note, is_absent, reindexed, shape_error, union
from .plan import Plan

#: The number of a cell in the design, a method and an output.
Key: TypeAlias = tuple[int, str, str]

_REMEDY = "Run fewer replicates at a time, or name large outputs in moments=."


@dataclass(frozen=True)
class Moments:
    """The moments of each element of an array output.

    Attributes
    ----------
    n : ndarray
        How many replicates gave a finite value.
    mean, variance : ndarray
        Over those replicates. The variance has the divisor n - 1.
    """

    n: IntArray
    mean: FloatArray
    variance: FloatArray

    @property
    def mcse(self) -> FloatArray:
        """The Monte-Carlo standard error of the mean."""
        return np.sqrt(self.variance / np.maximum(self.n, 1))


class RunningMoments:
    """Takes one replicate at a time, so that rounding does not depend on how they were grouped."""

    def __init__(self) -> None:
        self._n: IntArray = np.array(0)
        self._mean: FloatArray = np.array(0.0)
        self._squares: FloatArray = np.array(0.0)

    def add(self, rows: FloatArray) -> None:
        """Take in replicates, of shape (replicates, ...), passing over what is not finite."""
        for row in rows:
            present = np.isfinite(row)
            step = np.where(present, row - self._mean, 0.0)
            self._n = self._n + present
            move = step / np.maximum(self._n, 1)
            self._mean = self._mean + move
            self._squares = self._squares + step * (step - move)

    def result(self) -> Moments:
        """Return the moments so far."""
        variance = self._squares / np.where(self._n > 1, self._n - 1, np.nan)
        return Moments(self._n, np.where(self._n > 0, self._mean, np.nan), variance)


class Collected(NamedTuple):
    """The table; the array outputs, whole or as moments; their labels; the Boolean outputs."""

    table: pd.DataFrame
    arrays: dict[Key, FloatArray]
    moments: dict[Key, Moments]
    labels: dict[Key, Labels]
    booleans: tuple[str, ...]


def check_size(plan: Plan, wanted: range) -> None:
    """Refuse a study whose table cannot fit in memory."""
    n_rows = len(plan.cells) * len(plan.methods) * len(wanted)
    require_memory(n_rows * 8 * (8 + len(plan.factors)), f"A table of {n_rows:,} rows", _REMEDY)


def collect(plan: Plan, wanted: range, blocks: Iterable[Block]) -> Collected:
    """Put every block's rows in their place."""
    cells = {cell_key(cell): number for number, cell in enumerate(plan.cells)}
    methods = {name: number for number, name in enumerate(plan.methods)}
    shape = (len(cells), len(wanted), len(methods))

    # Columns are filled as (cells, replicates, methods), which is the order of the table's rows.
    seconds = np.zeros(shape)
    scalars: dict[str, FloatArray] = defaultdict(lambda: np.full(shape, np.nan))
    texts: dict[str, Any] = defaultdict(lambda: np.full(shape, "", dtype=object))
    notes = [np.full(shape, text, dtype=object) for text in Note("ok", "", "")]
    arrays: dict[Key, FloatArray] = {}
    running: dict[Key, RunningMoments] = {}
    shapes: dict[Key, tuple[int, ...]] = {}
    labels: dict[Key, Labels] = {}
    booleans: set[str] = set()
    n_bytes = 0
    for block in blocks:
        cell = cells[block.cell]
        method = methods[block.method]
        rows = slice(block.start - wanted.start, block.stop - wanted.start)
        seconds[cell, rows, method] = block.seconds
        for number, note in block.notes.items():
            for column, text in zip(notes, note, strict=True):
                column[cell, number - wanted.start, method] = text
        booleans.update(block.booleans)
        for name, words in block.texts.items():
            texts[name][cell, rows, method] = words
        for name, values in block.columns.items():
            key = (cell, block.method, name)
            if (own := block.labels.get(name)) and len(labels.setdefault(key, own)) == len(own):
                # Labels may come in any order, and a later replicate may bring a new one.
                known = labels[key]
                labels[key] = union([known, own])
                values = reindexed(values, own, labels[key])
                if labels[key] != known and key in arrays:
                    arrays[key] = reindexed(arrays[key], known, labels[key])
                    shapes[key] = values.shape[1:]
            output_shape = values.shape[1:]
            if not is_absent(values) and shapes.setdefault(key, output_shape) != output_shape:
                raise shape_error(name, block.method, shapes[key], output_shape)
            if not output_shape:
                scalars[name][cell, rows, method] = values
            elif name.removeprefix(TRUE) in plan.moments:
                running.setdefault(key, RunningMoments()).add(values)
            else:
                if key not in arrays:
                    n_bytes += len(wanted) * values[0].nbytes
                    require_memory(n_bytes, f"Keeping the output {name!r}", _REMEDY)
                    arrays[key] = np.full((len(wanted), *output_shape), np.nan)
                arrays[key][rows] = values

    # An interval that came as one output also gives its two limits.
    for key, limit, own_labels in list(_limits(arrays, labels)):
        cell, method_name, name = key
        if key in shapes:  # The method returned this limit itself.
            continue
        shapes[key] = limit.shape[1:]
        if limit.ndim == 1:
            scalars[name][cell, :, methods[method_name]] = limit
        else:
            arrays[key] = limit
        if own_labels:
            labels[key] = own_labels

    # Blocks of failures hold an array output as scalar NaN, which earns it no column.
    as_arrays = {name for _, _, name in (*arrays, *running)}
    as_arrays -= {key[2] for key, output_shape in shapes.items() if not output_shape}

    # Text takes its output's column, unless some method gave numbers there.
    measured = {name for _, _, name in shapes}
    named = {name: values for name, values in scalars.items() if name not in as_arrays}
    named |= {f"{name}_text" if name in measured else name: texts[name] for name in texts}
    _match_labels(arrays, labels)

    # Repeat each cell's levels over its rows, and put the other columns beside them.
    design = pd.DataFrame({name: _levels(plan, name) for name in plan.factors}, range(len(cells)))
    table = design.take(np.repeat(np.arange(len(cells)), shape[1] * shape[2]))
    columns: dict[str, Any] = {
        "replicate": np.broadcast_to(np.arange(wanted.start, wanted.stop)[:, None], shape),
        "method": np.broadcast_to(np.array(list(methods), dtype=object), shape),
        **{name: named[name] for name in sorted(named)},
        **dict(zip(Note._fields, notes, strict=True)),
        "seconds": seconds,
    }
    rest = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    moments = {key: running[key].result() for key in sorted(running)}
    table = pd.concat([table.reset_index(drop=True), rest], axis=1)
    return Collected(table, dict(sorted(arrays.items())), moments, labels, tuple(sorted(booleans)))


def _limits(
    arrays: dict[Key, FloatArray], labels: dict[Key, Labels]
) -> Iterator[tuple[Key, FloatArray, Labels]]:
    """Yield the lower and upper limits of each interval, with their labels."""
    for key, values in arrays.items():
        cell, method, name = key
        names = limit_names(name)
        if not names or name.startswith(TRUE) or (cell, method, f"{TRUE}{name}") in arrays:
            continue

        # A table has its limits in columns. A bare 2 x 2 array could have them either way.
        axes = [axis for axis in range(1, values.ndim) if values.shape[axis] == 2]
        if len(axes) > 1 and key not in labels:
            own = [each for other, each in arrays.items() if other[:2] == (cell, method)]
            axes = _axis_around_estimates(values, axes, own)
        if not axes:
            continue
        axis = axes[-1]
        rest = [each for place, each in enumerate(labels.get(key, []), 1) if place != axis]
        yield (cell, method, names[0]), values.min(axis), rest
        yield (cell, method, names[1]), values.max(axis), rest


def _axis_around_estimates(
    limits: FloatArray, axes: list[int], outputs: list[FloatArray]
) -> list[int]:
    """Keep the axis along which the limits' midpoints come nearest to another output, if any."""
    distances = [
        (np.nansum(np.abs(limits.mean(axis) - output)), axis)
        for axis in axes
        for output in outputs
        if output.shape == limits.mean(axis).shape and np.isfinite(output).any()
    ]
    distance, axis = min(distances, default=(np.inf, 0))
    return [axis] if np.isfinite(distance) else []


def _match_labels(arrays: dict[Key, FloatArray], labels: dict[Key, Labels]) -> None:
    """Put each truth in the order of its estimate, which takes its labels if it has none."""
    for key in arrays:
        cell, method, name = key
        truth = (cell, method, f"{TRUE}{name}")
        if truth not in labels or truth not in arrays:
            continue
        if key in labels:
            arrays[truth] = matched(arrays[truth], labels[truth], labels[key])
            labels[truth] = labels[key][-len(labels[truth]) :]
        elif arrays[key].shape == arrays[truth].shape:
            labels[key] = labels[truth]


def matched(values: FloatArray, labels: Labels, other: Labels) -> FloatArray:
    """Arrange (replicates, ...) values by the labels of another output's last axes.

    Labels that merely count from 0, and share none with the other's, stand for positions.
    """
    wanted: Labels = []
    for own, theirs in zip(labels[::-1], other[::-1], strict=False):
        by_position = list(range(len(own))) in (own, theirs) and set(own).isdisjoint(theirs)
        wanted.insert(0, own if by_position else theirs)
    return reindexed(values, labels[-len(wanted) :], wanted)


def _levels(plan: Plan, factor: str) -> Any:
    levels = [cell[factor] for cell in plan.cells]
    return pd.Series(levels, dtype=object if None in levels else None)
