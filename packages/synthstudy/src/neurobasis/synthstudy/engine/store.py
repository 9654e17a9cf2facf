"""The store: a folder with ``plan.json`` and finished blocks in ``parts/*.npz``."""

import json
import secrets
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from neurobasis.core.outputs import atomic_file
from neurobasis.core.typing import PathLike
from neurobasis.core.versions import software_versions

from .blocks import Block, Note
from .design import plain_cell
from .plan import Plan

FORMAT_VERSION = 1
_FORMAT = "neurobasis-synthstudy"
_CHECKPOINT_SECONDS = 0.4
_CHECKPOINT_BYTES = 2**25


class Entry(NamedTuple):
    """Where a block is stored."""

    cell: str
    start: int
    stop: int
    method: str
    file: Path
    number: int
    outputs: list[str]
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

    def write(self, tasks: Iterable[list[Block]]) -> None:
        """Store blocks as they arrive, and those in hand when the run is interrupted."""
        waiting: list[Block] = []
        last, n_bytes = monotonic(), 0
        try:
            for blocks in tasks:
                waiting += blocks
                n_bytes += sum(v.nbytes for block in blocks for v in block.columns.values())
                if monotonic() - last > _CHECKPOINT_SECONDS or n_bytes > _CHECKPOINT_BYTES:
                    ready, waiting = waiting, []
                    self._write_part(ready)
                    last, n_bytes = monotonic(), 0
        finally:
            if waiting:
                self._write_part(waiting)

    def _write_part(self, blocks: list[Block]) -> None:
        arrays: dict[str, Any] = {}
        index = []
        for number, block in enumerate(blocks):
            arrays[f"{number}.seconds"] = block.seconds
            arrays |= {f"{number}.{k}": v for k, v in enumerate(block.columns.values())}
            index.append(
                {
                    name: getattr(block, name)
                    for name in ("cell", "method", "start", "stop", "notes")
                }
                | {"outputs": list(block.columns)}
            )
        with atomic_file(self.path / "parts" / f"{secrets.token_hex(8)}.npz") as temporary:
            np.savez(temporary, allow_pickle=False, **arrays)
            with zipfile.ZipFile(temporary, "a") as part:
                part.writestr("index.json", json.dumps({"seed": self._seed, "blocks": index}))

    @property
    def _seed(self) -> list[object]:
        """What marks a part as this study's, whatever is added to the plan later."""
        return [self.plan.seed, self.plan.generator] if self.plan else []

    def _index(self, file: Path, verify: bool) -> list[Entry]:
        with zipfile.ZipFile(file) as part:
            if verify and (member := part.testzip()):
                raise zipfile.BadZipFile(f"{member} fails its checksum")
            index = json.loads(part.read("index.json"))
        if index["seed"] != self._seed:
            raise ValueError(f"The part {file} belongs to another plan. Move it out of the store.")
        return [Entry(file=file, number=k, **entry) for k, entry in enumerate(index["blocks"])]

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
    """Yield each wanted row once, in the order of the replicates within a cell and method."""
    reached: dict[tuple[str, str], int] = {}
    with ExitStack() as opened:
        file = None
        for entry in sorted(entries, key=lambda each: each[:4]):
            start = max(entry.start, reached.get((entry.cell, entry.method), wanted.start))
            if start >= min(entry.stop, wanted.stop):
                continue
            try:
                if entry.file != file:
                    opened.close()
                    file, part = entry.file, opened.enter_context(np.load(entry.file))
                columns = {n: part[f"{entry.number}.{k}"] for k, n in enumerate(entry.outputs)}
                seconds = part[f"{entry.number}.seconds"]
            except (zipfile.BadZipFile, KeyError) as error:
                raise ValueError(
                    f"The part {entry.file} is damaged. Run the study again to replace it."
                ) from error
            notes = {int(number): Note(*note) for number, note in entry.notes.items()}
            block = Block(entry.cell, entry.method, entry.start, seconds, columns, notes)
            reached[entry.cell, entry.method] = entry.stop
            yield block.within(start, wanted.stop)
