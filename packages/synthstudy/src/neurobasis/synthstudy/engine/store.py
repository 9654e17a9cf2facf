"""The store: a folder with ``plan.json`` and finished blocks in ``parts/*.npz``."""

import heapq
import io
import json
import math
import secrets
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from time import monotonic, time_ns
from typing import Any, NamedTuple

import numpy as np

from neurobasis.core.outputs import atomic_file
from neurobasis.core.typing import FloatArray, PathLike
from neurobasis.core.versions import software_versions

from .blocks import Block, Note
from .design import plain_cell
from .plan import Plan

FORMAT_VERSION = 1
_FORMAT = "neurobasis-synthstudy"
_CHECKPOINT_SECONDS = 0.4
_CHECKPOINT_BYTES = 2**25
#: Workers deliver in bursts, and the next task may be an hour away.
_MOST_UNSAVED_SECONDS = 2.0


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


class Store:
    """One study's folder. Every file appears whole or not at all, and no part is ever rewritten."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().resolve()
        #: The software of each run that wrote here.
        self.software: list[dict[str, str]] = []
        self.plan = self._read_plan()

    def adopt(self, plan: Plan) -> Plan:
        """Record a plan, which must be the stored one or an extension of it."""
        if self.plan is not None:
            plan = plan.extending(self.plan, str(self.path))
        software = software_versions()
        known = any(software.items() <= each.items() for each in self.software)
        if plan != self.plan or not known:
            self.software += [] if known else [software]
            content = {"format": _FORMAT, "format_version": FORMAT_VERSION, "hash": plan.hash}
            text = json.dumps(content | {"software": self.software, "plan": plan.as_dict()})
            with atomic_file(self.path / "plan.json") as temporary:
                temporary.write_text(text, encoding="utf-8")
        self.plan = plan
        return plan

    def entries(self, *, repair: bool = False) -> list[Entry]:
        """List the stored blocks. With `repair`, damaged parts are set aside to be run again."""
        entries = []
        for file in sorted(self.path.glob("parts/[!.]*.npz")):
            try:
                entries += self._index(file, verify=repair)
            except (zipfile.BadZipFile, KeyError, EOFError, json.JSONDecodeError) as error:
                problem = f"The part {file} is damaged ({error})"
                if not repair:
                    raise ValueError(f"{problem}. Run the study again to replace it.") from error
                file.replace(file.with_suffix(".damaged"))
                warnings.warn(f"{problem}; its replicates are run again.", stacklevel=4)
        return entries

    def write(self, tasks: Iterable[tuple[list[Block], float]]) -> None:
        """Store blocks as they arrive, and those in hand when the run is interrupted."""
        waiting: list[Block] = []
        last, n_bytes, unsaved = monotonic(), 0, 0.0
        try:
            for blocks, seconds in tasks:
                waiting += blocks
                unsaved += seconds
                n_bytes += sum(v.nbytes for block in blocks for v in block.columns.values())
                due = monotonic() - last > _CHECKPOINT_SECONDS or unsaved > _MOST_UNSAVED_SECONDS
                if due or n_bytes > _CHECKPOINT_BYTES:
                    ready, waiting = waiting, []
                    self._write_part(ready)
                    last, n_bytes, unsaved = monotonic(), 0, 0.0
        finally:
            if waiting:
                self._write_part(waiting)

    def _write_part(self, blocks: list[Block]) -> None:
        pieces, index, offset = [], [], 0
        for block in blocks:
            entry = {
                key: getattr(block, key) for key in ("cell", "method", "start", "stop", "notes")
            }
            shapes = {name: values.shape[1:] for name, values in block.columns.items()}
            index.append(entry | {"offset": offset, "outputs": shapes})
            for values in (block.seconds, *block.columns.values()):
                pieces.append(values.ravel())
                offset += values.size
        name = f"{time_ns():020d}-{secrets.token_hex(4)}.npz"
        with atomic_file(self.path / "parts" / name) as temporary:
            np.savez(temporary, values=np.concatenate(pieces))
            with zipfile.ZipFile(temporary, "a") as part:
                part.writestr("index.json", json.dumps({"study": self._identity, "blocks": index}))

    @property
    def _identity(self) -> list[object]:
        """What marks a part as this study's, whatever is added to the plan later."""
        return [self.plan.seed, self.plan.generator] if self.plan else []

    def _index(self, file: Path, verify: bool) -> list[Entry]:
        with zipfile.ZipFile(file) as part:
            if verify and (member := part.testzip()):
                raise zipfile.BadZipFile(f"{member} fails its checksum")
            index = json.loads(part.read("index.json"))
        if index["study"] != self._identity:
            raise ValueError(f"The part {file} belongs to another plan. Move it out of the store.")
        return [Entry(file=file, **entry) for entry in index["blocks"]]

    def _read_plan(self) -> Plan | None:
        file = self.path / "plan.json"
        if not file.exists():
            if self.path.is_file() or any(p != file for p in self.path.glob("[!.]*")):
                raise ValueError(
                    f"store {self.path} holds other files and no plan.json. Name a new or empty "
                    "folder."
                )
            return None
        try:
            content = json.loads(file.read_text(encoding="utf-8"))
            if content["format"] != _FORMAT or content["format_version"] > FORMAT_VERSION:
                raise ValueError("its format is another or a newer one; upgrade neurobasis")
            values = content["plan"]
            values["cells"] = [plain_cell(cell) for cell in values["cells"]]
            tupled: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
            plan = Plan(**tupled)
            if plan.hash != content["hash"]:
                raise ValueError("it was edited after the run")
            self.software = content["software"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot read the plan {file}: {error}.") from error
        return plan


def coverage(entries: Iterable[Entry]) -> dict[tuple[str, str], list[tuple[int, int]]]:
    """Return the stored ranges of replicates, by cell and method."""
    ranges = defaultdict(list)
    for entry in entries:
        ranges[entry.cell, entry.method].append((entry.start, entry.stop))
    return ranges


def read_blocks(entries: Iterable[Entry], wanted: range) -> Iterator[Block]:
    """Yield each wanted row once, in the order of the replicates within a cell and method.

    Parts are taken oldest first, so that each is usually read once.
    """
    queues: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda each: each.start, reverse=True):
        queues[entry.cell, entry.method].append(entry)
    heads = [(queue[-1].file.name, key, wanted.start) for key, queue in queues.items()]
    heapq.heapify(heads)
    read = lru_cache(maxsize=1)(_values)
    while heads:
        _, key, reached = heapq.heappop(heads)
        entry = queues[key].pop()
        if max(entry.start, reached) < min(entry.stop, wanted.stop):
            yield _block(entry, read(entry.file)).within(reached, wanted.stop)
        if queues[key]:
            heapq.heappush(heads, (queues[key][-1].file.name, key, max(reached, entry.stop)))


def _values(file: Path) -> FloatArray:
    try:
        with zipfile.ZipFile(file) as part:
            return np.asarray(np.load(io.BytesIO(part.read("values.npy"))))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(
            f"The part {file} is damaged. Run the study again to replace it."
        ) from error


def _block(entry: Entry, values: FloatArray) -> Block:
    count, start, arrays = entry.stop - entry.start, entry.offset, []
    for shape in ([], *entry.outputs.values()):
        stop = start + count * math.prod(shape)
        arrays.append(values[start:stop].reshape(count, *shape))
        start = stop
    columns = dict(zip(entry.outputs, arrays[1:], strict=True))
    notes = {int(number): Note(*note) for number, note in entry.notes.items()}
    return Block(entry.cell, entry.method, entry.start, arrays[0], columns, notes)
