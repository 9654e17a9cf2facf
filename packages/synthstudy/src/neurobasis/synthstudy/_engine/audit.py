"""Running stored rows again, in every cell, to learn whether a change matters to the results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, cycle, islice, zip_longest
from time import monotonic

import numpy as np

from .._inputs.design import Cell, cell_key, describe
from .blocks import Block
from .fingerprints import Sketch, differing, sketch, unsteady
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

    # Hold each output of each row against the stored one.
    run = partial(_run, recipe, workers)
    sizes = defaultdict(list)
    suspects = defaultdict(list)
    for fresh, task in zip(workers.map(run, _affordable(tasks, n_stored)), tasks, strict=False):
        for block in read_blocks(by_cell[cell_key(task.cell)], range(task.start, task.stop)):
            if block.method in fresh:
                row = task._replace(methods=(block.method,))
                stored, new = _values(block), fresh[block.method]
                for output, summary in stored.items():
                    sizes[block.method, output].append(summary.size)
                for output in differing(stored, new):
                    suspects[block.method, output].append((row, stored, new))

    for (method, output), found in sorted(suspects.items()):
        # A value that happens to lie near zero is rounded as coarsely as the output's usual ones.
        usual = float(np.median(sizes[method, output] or 0))
        rows = [(row, new) for row, stored, new in found if output in differing(stored, new, usual)]
        if rows and _is_repeatable(recipe, workers, output, rows):
            first, _ = rows[0]
            where = describe(first.cell | {"replicate": first.start})
            return method, f"another {output} than it did, or fails ({where})"
    return None


def _is_repeatable(
    recipe: Recipe, workers: Workers, output: str, rows: list[tuple[Task, Sketch]]
) -> bool:
    """Tell whether further calls, now in whole batches, give these rows' values of an output.

    A timing does not repeat, nor does a clock, or rounding that depends on the batch. None of these
    shows a change.
    """

    def again(row: Task) -> Sketch:
        batch = row._replace(stop=row.start + recipe.batch_size)
        (fresh,) = workers.map(partial(_run, recipe, workers), [batch])
        values: Sketch = fresh[row.methods[0]]
        return values

    for row, before in islice(cycle(rows), TUNING.audit_repeats):
        if output in differing(before, again(row)):
            return False
    row, _ = rows[0]
    calls = [again(row) for _ in range(TUNING.most_calls)]
    return output not in unsteady(calls)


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
    """Sum up the first row, sorted: a stored one is padded to the labels of its neighbours."""
    first = {name: values[:1] for name, values in block.columns.items()}
    row = {name: np.sort(values[~np.isnan(values)]) for name, values in first.items()}
    return sketch({name: values for name, values in row.items() if values.size})
