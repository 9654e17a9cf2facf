"""Parts: the files of a store that hold finished blocks. None is ever rewritten."""

import heapq
import io
import json
import math
import secrets
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, pairwise
from operator import attrgetter
from pathlib import Path
from time import time_ns
from typing import Any, NamedTuple

import numpy as np

from neurobasis.core.outputs import atomic_file
from neurobasis.core.typing import BoolArray, FloatArray

from .blocks import TRUE, Block, Note

#: Rows that were tried again lie in other parts than their neighbours.
_PARTS_IN_MEMORY = 4


class Entry(NamedTuple):
    """Where a block is stored."""

    cell: str
    start: int
    stop: int
    method: str
    file: Path
    offset: int
    outputs: dict[str, list[int]]
    notes: dict[str, list[str]]
    #: Which edition of the method wrote the block. Format 1 knew only one.
    edition: int = 0
    #: The block's `texts`, `labels` and `booleans`, where it has any. Format 1 kept none.
    details: dict[str, Any] | None = None

    def failed(self) -> list[int]:
        """List the replicates that failed."""
        return [int(number) for number, note in self.notes.items() if note[0] != "ok"]

    def succeeded(self) -> Iterator[int]:
        """Yield the other replicates."""
        failed = set(self.failed())
        return (number for number in range(self.start, self.stop) if number not in failed)


class _Piece(NamedTuple):
    """The rows of an entry that count."""

    entry: Entry
    start: int
    stop: int


def write_part(
    folder: Path, blocks: list[Block], study: list[object], editions: Mapping[str, int]
) -> None:
    """Write blocks under a name that no other job will choose."""
    # All numbers go into one vector, and the index says where each block's begin.
    pieces = []
    index = []
    offset = 0
    for block in blocks:
        entry = {key: getattr(block, key) for key in ("cell", "method", "start", "stop", "notes")}
        entry["edition"] = editions[block.method]
        entry["offset"] = offset
        entry["outputs"] = {name: values.shape[1:] for name, values in block.columns.items()}
        details = {key: getattr(block, key) for key in ("texts", "labels", "booleans")}
        entry["details"] = {key: value for key, value in details.items() if value}
        index.append(entry)
        for values in (block.seconds, *block.columns.values()):
            pieces.append(values.ravel())
            offset += values.size
    with atomic_file(folder / f"{time_ns():020d}-{secrets.token_hex(4)}.npz") as temporary:
        np.savez(temporary, values=np.concatenate(pieces))
        with zipfile.ZipFile(temporary, "a") as part:
            part.writestr("index.json", json.dumps({"study": study, "blocks": index}))


def read_index(file: Path, study: list[object], *, verify: bool) -> list[Entry]:
    """List the blocks in a part, which must be this study's."""
    with zipfile.ZipFile(file) as part:
        if verify and (member := part.testzip()):
            raise zipfile.BadZipFile(f"{member} fails its checksum")
        index = json.loads(part.read("index.json"))
    if index["study"] != study:
        raise ValueError(f"The part {file} belongs to another plan. Move it out of the store.")
    return [Entry(file=file, **entry) for entry in index["blocks"]]


def coverage(
    entries: Iterable[Entry], *, with_failed: bool = True
) -> dict[tuple[str, str], list[tuple[int, int]]]:
    """Return the stored ranges of replicates, by cell and method. Others have none."""
    ranges = defaultdict(list)
    for entry in entries:
        gaps = [] if with_failed else sorted(entry.failed())
        for before, after in pairwise([entry.start - 1, *gaps, entry.stop]):
            ranges[entry.cell, entry.method].append((before + 1, after))
    return ranges


def held(ranges: list[list[tuple[int, int]]], wanted: range) -> BoolArray:
    """Mark the wanted replicates that each list of ranges holds: (lists, replicates)."""
    marks = np.zeros((len(ranges), len(wanted)), dtype=bool)
    for row, own in zip(marks, ranges, strict=True):
        for start, stop in own:
            row[max(start - wanted.start, 0) : max(stop - wanted.start, 0)] = True
    return marks


def equal_runs(values: Any) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of equal values, or of equal columns."""
    steps = np.diff(np.atleast_2d(values)).any(axis=0)
    return pairwise([0, *(np.flatnonzero(steps) + 1).tolist(), values.shape[-1]])


def for_labels(entries: list[Entry]) -> list[Entry]:
    """Withhold a row wherever format 1 holds an array with its truth, to be run for its labels."""
    known = {(entry.cell, entry.method) for entry in entries if entry.details is not None}
    kept = []
    for entry in entries:
        group = entry.cell, entry.method
        is_due = group not in known and str(entry.start) not in entry.notes
        if is_due and any(name.startswith(TRUE) and shape for name, shape in entry.outputs.items()):
            known.add(group)
            entry = entry._replace(start=entry.start + 1)
        kept.append(entry)
    return kept


def read_blocks(entries: Iterable[Entry], wanted: range) -> Iterator[Block]:
    """Yield each wanted row once, in the order of the replicates within a cell and method.

    Parts are taken oldest first, so that each is usually read once.
    """
    queues = _by_group(e for e in entries if e.start < wanted.stop and wanted.start < e.stop)
    read = lru_cache(maxsize=_PARTS_IN_MEMORY)(_values)
    for entry, start, stop in heapq.merge(*queues, key=lambda piece: piece.entry.file.name):
        start, stop = max(start, wanted.start), min(stop, wanted.stop)
        if start < stop:
            yield _block(entry, read(entry.file)).within(start, stop)


def statuses(entries: Iterable[Entry]) -> Iterator[tuple[str, int, int, list[str]]]:
    """Yield each run of rows that count: its method, its range and its failures' statuses."""
    for entry, start, stop in chain.from_iterable(_by_group(entries)):
        failed = [entry.notes[str(n)][0] for n in entry.failed() if start <= n < stop]
        yield entry.method, start, stop, failed


def _by_group(entries: Iterable[Entry]) -> list[list[_Piece]]:
    """List the rows that count, for each cell and method."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.cell, entry.method].append(entry)
    return [_pieces(group) for group in groups.values()]


def _pieces(entries: list[Entry]) -> list[_Piece]:
    """Choose one row for each replicate: the newest that succeeded, or else the newest."""
    entries = sorted(entries, key=attrgetter("start"))
    if all(first.stop <= second.start for first, second in pairwise(entries)):
        return [_Piece(entry, entry.start, entry.stop) for entry in entries]

    # Rank the rows of each replicate by age, with every success above every failure.
    first = entries[0].start
    entries.sort(key=lambda entry: entry.file.name)
    best = np.full(max(entry.stop for entry in entries) - first, -1)
    for age, entry in enumerate(entries):
        ranks = np.full(entry.stop - entry.start, len(entries) + age)
        ranks[[number - entry.start for number in entry.failed()]] = age
        rows = best[entry.start - first : entry.stop - first]
        np.maximum(rows, ranks, out=rows)

    # A piece is a run of replicates whose best rows lie in one entry.
    return [
        _Piece(entries[best[start] % len(entries)], first + start, first + stop)
        for start, stop in equal_runs(best)
        if best[start] >= 0
    ]


def _values(file: Path) -> FloatArray:
    try:
        with zipfile.ZipFile(file) as part:
            return np.asarray(np.load(io.BytesIO(part.read("values.npy"))))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(
            f"The part {file} is damaged. Run the study again to replace it."
        ) from error


def _block(entry: Entry, values: FloatArray) -> Block:
    """Cut a block's seconds, and then each of its outputs, from the vector of its part."""
    n_rows = entry.stop - entry.start
    start = entry.offset + n_rows
    seconds = values[entry.offset : start]
    columns = {}
    for name, shape in entry.outputs.items():
        stop = start + n_rows * math.prod(shape)
        columns[name] = values[start:stop].reshape(n_rows, *shape)
        start = stop
    notes = {int(number): Note(*note) for number, note in entry.notes.items()}
    details = entry.details or {}
    return Block(entry.cell, entry.method, entry.start, seconds, columns, notes, **details)
