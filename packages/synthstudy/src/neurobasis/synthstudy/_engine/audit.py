"""Running stored rows again, in every cell, to learn whether a change matters to the results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from time import monotonic

import numpy as np

from .._inputs.design import Cell, cell_key, describe
from .blocks import Block
from .fingerprints import Sketch, differing, sketch
from .parts import Entry, read_blocks
from .replicates import Recipe, Task
from .tuning import TUNING
from .workers import Workers


def audit(
    recipe: Recipe, workers: Workers, cells: Sequence[Cell], entries: list[Entry]
) -> tuple[str, str] | None:
    """Return a method that no longer gives its stored rows, and say how; or None if all do."""
    tasks = _stored_replicates(cells, entries)
    by_cell = defaultdict(list)
    for entry in entries:
        by_cell[entry.cell].append(entry)
    n_stored = sum(entry.stop - entry.start for entry in entries)

    # Find the rows in which each output differs.
    run = partial(_run, recipe, workers)
    suspects = defaultdict(list)
    for fresh, task in zip(workers.map(run, _affordable(tasks, n_stored)), tasks, strict=False):
        for block in read_blocks(by_cell[cell_key(task.cell)], range(task.start, task.stop)):
            if block.method in fresh:
                row = task._replace(methods=(block.method,))
                for output in differing(_values(block), fresh[block.method]):
                    suspects[block.method, output].append((row, fresh[block.method]))

    # An output that differs from call to call, such as a timing, tells nothing.
    for (method, output), rows in sorted(suspects.items()):
        repeats = (rows * TUNING.audit_repeats)[: TUNING.audit_repeats]
        for row, before in repeats:
            (again,) = workers.map(run, [row])
            if output in differing(before, again[method]):
                break
        else:
            where = describe(row.cell | {"replicate": row.start})
            return method, f"another {output} than it did, or fails ({where})"
    return None


def _stored_replicates(cells: Sequence[Cell], entries: list[Entry]) -> list[Task]:
    """Choose replicates that succeeded, taking the cells in turn and in a shuffled order."""
    most = max(TUNING.audit_replicates, len(cells))
    each = -(-most // len({entry.cell for entry in entries}))
    methods: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for entry in entries:
        for number in islice(entry.succeeded(), each):
            methods[entry.cell][number].add(entry.method)

    def tasks(cell: Cell) -> Iterator[Task]:
        for number, names in sorted(methods[cell_key(cell)].items())[:each]:
            yield Task(cell, tuple(sorted(names)), number, number + 1)

    order = np.random.default_rng(0).permutation(len(cells))
    turns = zip_longest(*(tasks(cells[place]) for place in order))
    return list(filter(None, chain.from_iterable(turns)))


def _affordable(tasks: list[Task], n_stored: int) -> Iterator[Task]:
    """Yield tasks until they have both taken long and covered a fair share of the stored rows."""
    deadline = monotonic() + TUNING.audit_seconds
    n_rows = 0
    for task in tasks:
        if monotonic() > deadline and n_rows > TUNING.audit_share * n_stored:
            return
        n_rows += len(task.methods)
        yield task


def _run(recipe: Recipe, workers: Workers, task: Task) -> dict[str, Sketch]:
    blocks, *_ = workers.run(recipe, task)
    return {block.method: _values(block) for block in blocks}


def _values(block: Block) -> Sketch:
    """Sum up a row by its sorted values: a stored one is padded to the labels of its neighbours."""
    row = {name: np.sort(values[~np.isnan(values)]) for name, values in block.columns.items()}
    return sketch({name: values for name, values in row.items() if values.size})
