"""Running stored rows again, in every cell, to learn whether a change matters to the results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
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

    # Find the rows in which each output differs, for as long as that is affordable.
    suspects = defaultdict(list)
    n_compared = 0
    began = monotonic()
    with closing(workers.map(partial(_run, recipe, workers), tasks)) as answers:
        for task, fresh in zip(tasks, answers, strict=True):
            for block in read_blocks(by_cell[cell_key(task.cell)], range(task.start, task.stop)):
                if block.method in fresh:
                    row = task._replace(methods=(block.method,))
                    for output in differing(_values(block), fresh[block.method]):
                        suspects[block.method, output].append((row, fresh[block.method]))
            n_compared += len(fresh)
            is_slow = monotonic() - began > TUNING.audit_seconds
            if is_slow and n_compared > TUNING.audit_share * n_stored:
                break

    # An output that differs from call to call, such as a timing, tells nothing.
    for (method, output), rows in sorted(suspects.items()):
        repeats = (rows * TUNING.audit_repeats)[: TUNING.audit_repeats]
        for row, before in repeats:
            (again,) = workers.map(partial(_run, recipe, workers), [row])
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


def _run(recipe: Recipe, workers: Workers, task: Task) -> dict[str, Sketch]:
    blocks, *_ = workers.run(recipe, task)
    return {block.method: _values(block) for block in blocks}


def _values(block: Block) -> Sketch:
    """Sum up a row by its sorted values: a stored one is padded to the labels of its neighbours."""
    row = {name: np.sort(values[~np.isnan(values)]) for name, values in block.columns.items()}
    return sketch({name: values for name, values in row.items() if values.size})
