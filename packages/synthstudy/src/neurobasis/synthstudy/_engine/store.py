"""The store: a folder with numbered revisions of the plan, and finished blocks in parts.

Jobs share a store without locks, which cluster file systems do not always honour. No file is
rewritten, and of several jobs that rename a folder to the next revision's number, one succeeds.
"""

from __future__ import annotations

import json
import secrets
import shutil
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import combinations, product
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from neurobasis.core.outputs import atomic_file
from neurobasis.core.typing import PathLike

from .._inputs.design import cell_key, describe, plain_cell
from .blocks import LOST, Block
from .fingerprints import NO_SOURCE, Sketch, Summary, differing
from .parts import Entry, coverage, equal_runs, held, read_index, statuses, write_part
from .plan import Plan
from .tuning import TUNING

FORMAT_VERSION = 2
_FORMAT = "neurobasis-synthstudy"


@dataclass(frozen=True)
class Sample:
    """What the generator or a method gave on one replicate. The sketch of a failure is empty."""

    cell: str
    replicate: int
    sketch: Sketch
    #: The parts that were seen to differ from call to call, such as timings.
    varying: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Edition:
    """One state of a method's code. Rows of different editions are never joined."""

    number: int
    source: str = NO_SOURCE
    sample: Sample | None = None
    #: Checksums of what the method and the generator could read when the rows were last checked.
    surroundings: dict[str, str] = field(default_factory=dict)

    @property
    def has_succeeded(self) -> bool:
        """Whether there is a sample, and of a call that did not fail."""
        return bool(self.sample and self.sample.sketch)


@dataclass(frozen=True)
class Record:
    """The content of one ``plan.json``.

    The plan keeps the hashes that its functions were declared with, so that a published hash
    stays valid. The hashes here are those of the source text last seen.
    """

    plan: Plan
    #: The software of each run.
    software: list[dict[str, str]]
    #: Every method that the store has held, dropped ones too, with its current edition last.
    editions: dict[str, list[Edition]]
    generator_source: str = NO_SOURCE
    truth_source: str = NO_SOURCE
    #: Data sets of a few cells, with their true values.
    data: list[Sample] = field(default_factory=list)

    @property
    def current(self) -> dict[str, int]:
        """The number of the edition whose rows count, for each method of the plan."""
        return {name: self.editions[name][-1].number for name in self.plan.methods}

    def as_json(self) -> str:
        """Return the text of the file."""
        heading = {"format": _FORMAT, "format_version": FORMAT_VERSION, "hash": self.plan.hash}
        return json.dumps(heading | asdict(self))


def read_record(file: Path) -> Record:
    """Read a ``plan.json`` of any format."""
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
        if content["format"] != _FORMAT or content["format_version"] > FORMAT_VERSION:
            raise ValueError("its format is another or a newer one; upgrade neurobasis")
        plan = _plan(content["plan"])
        if plan.hash != content["hash"]:
            raise ValueError("it was edited after the run")
        if content["format_version"] == 1:  # It knew neither source text nor samples.
            return Record(plan, content["software"], {name: [Edition(0)] for name in plan.methods})
        return Record(
            plan,
            content["software"],
            {name: list(map(_edition, each)) for name, each in content["editions"].items()},
            content["generator_source"],
            content["truth_source"],
            list(map(_sample, content["data"])),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot read the plan {file}: {error}.") from error


def _plan(values: dict[str, Any]) -> Plan:
    values["cells"] = [plain_cell(cell) for cell in values["cells"]]
    tupled: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    return Plan(**tupled)


def _edition(values: dict[str, Any]) -> Edition:
    sample = _sample(values["sample"]) if values["sample"] else None
    return Edition(values["number"], values["source"], sample, values.get("surroundings", {}))


def _sample(values: dict[str, Any]) -> Sample:
    sketch = {name: Summary(*summary) for name, summary in values["sketch"].items()}
    return Sample(values["cell"], values["replicate"], sketch, values["varying"])


class Store:
    """One study's folder, as of one revision of its plan: by default, the latest."""

    def __init__(self, path: PathLike, revision: int | None = None) -> None:
        self.path = Path(path).expanduser().resolve()
        revisions = self._revisions()
        if revision is not None and revision not in revisions:
            raise ValueError(f"revision must be one of {revisions}; found {revision!r}.")
        self.revision = max(revisions, default=0) if revision is None else revision
        self.exists = bool(revisions)
        if self.exists:
            self.record = read_record(self._plan_file(self.revision))

    @classmethod
    def existing(cls, path: PathLike, revision: int | None = None) -> Store:
        """Open a store that is only to be read."""
        store = cls(path, revision)
        if not store.exists:
            raise ValueError(f"There is no store at {store.path}.")
        return store

    def revise(self, record: Record) -> bool:
        """Make a record the next revision. Return False if another job was first."""
        if self.exists and record == self.record:
            return not self._plan_file(self.revision + 1).exists()
        target = self._plan_file(self.revision + 1).parent
        draft = target.with_name(f".unfinished-{secrets.token_hex(8)}")
        try:
            with atomic_file(draft / "plan.json") as temporary:
                temporary.write_text(record.as_json(), encoding="utf-8")
            draft.rename(target)  # This never replaces a folder that holds a file.
        except OSError:
            if (target / "plan.json").exists():
                return False
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self.record = record
        self.revision += 1
        self.exists = True
        return True

    def entries(self, *, repair: bool = False) -> list[Entry]:
        """List the blocks of all editions. With `repair`, damaged parts are set aside."""
        entries = []
        for file in sorted(self.path.glob("parts/[!.]*.npz")):
            try:
                entries += read_index(file, self._identity, verify=repair)
            except FileNotFoundError:  # Another job has just set it aside.
                continue
            except (zipfile.BadZipFile, KeyError, EOFError, json.JSONDecodeError) as error:
                problem = f"The part {file} is damaged ({error})"
                if not repair:
                    raise ValueError(f"{problem}. Run the study again to replace it.") from error
                with suppress(FileNotFoundError):  # Another job has found it too.
                    file.replace(file.with_suffix(".damaged"))
                warnings.warn(f"{problem}; its replicates are run again.", stacklevel=4)
        return entries

    def current(self, entries: Iterable[Entry]) -> list[Entry]:
        """Keep the blocks that count: of the plan's cells, and its methods' current editions."""
        editions = self.record.current
        cells = set(map(cell_key, self.record.plan.cells))
        return [e for e in entries if editions.get(e.method) == e.edition and e.cell in cells]

    def write(self, tasks: Iterable[tuple[list[Block], float]]) -> None:
        """Store blocks as they arrive, and those in hand when the run is interrupted."""
        waiting: list[Block] = []
        last_write = monotonic()
        unsaved_bytes = 0
        unsaved_seconds = 0.0
        seen = self.revision
        try:
            for blocks, seconds in tasks:
                waiting += blocks
                unsaved_seconds += seconds
                unsaved_bytes += sum(block.nbytes for block in blocks)
                if (
                    any(note.status in LOST for each in blocks for note in each.notes.values())
                    or monotonic() - last_write > TUNING.checkpoint_seconds
                    or unsaved_seconds > TUNING.most_unsaved_seconds
                    or unsaved_bytes > TUNING.checkpoint_bytes
                ):
                    ready, waiting = waiting, []  # A write that fails is not tried again below.
                    self._write_part(ready)
                    seen = self._stop_if_superseded(seen)
                    last_write = monotonic()
                    unsaved_bytes = 0
                    unsaved_seconds = 0.0
        finally:
            if waiting:
                self._write_part(waiting)
        self._stop_if_superseded(seen)

    def _write_part(self, blocks: list[Block]) -> None:
        write_part(self.path / "parts", blocks, self._identity, self.record.current)

    def _stop_if_superseded(self, seen: int) -> int:
        """Raise if a revision after `seen` has replaced one of our methods; return the latest."""
        if not self._plan_file(seen + 1).exists():
            return seen
        latest = Store(self.path)
        for name, edition in self.record.current.items():
            if latest.record.editions[name][-1].number != edition:
                raise ValueError(
                    f"The store {self.path} now belongs to another plan: a later job has changed "
                    f"the method {name!r}. This job's rows are set aside. Give each its own store."
                )
        return latest.revision

    @property
    def _identity(self) -> list[object]:
        """What marks a part as this study's, in every revision."""
        return [self.record.plan.seed, self.record.plan.generator]

    def _plan_file(self, revision: int) -> Path:
        if revision == 0:  # Format 1 had this one plan.
            return self.path / "plan.json"
        return self.path / "plans" / str(revision) / "plan.json"

    def _revisions(self) -> list[int]:
        # Look at the folder first: another job writes its plan before any part.
        others = [path for path in self.path.glob("[!.]*") if path.name != "plans"]
        folders = [file.parent.name for file in self.path.glob("plans/*/plan.json")]
        revisions = sorted(int(name) for name in folders if name.isdecimal())
        if self._plan_file(0).exists():
            revisions.insert(0, 0)
        if not revisions and (others or self.path.is_file()):
            raise ValueError(
                f"store {self.path} holds other files and no plan. Name a new or empty folder."
            )
        return revisions


def check_same_study(stores: list[Store]) -> None:
    """Refuse stores whose plans differ, or whose functions gave other samples."""
    for first, second in combinations(stores, 2):
        refusal = f"The store {second.path} belongs to another plan than {first.path}"
        if first.record.plan.hash != second.record.plan.hash:
            raise ValueError(f"{refusal}.")
        ours, theirs = _samples(first.record), _samples(second.record)
        for key in ours.keys() & theirs.keys():
            changes = differing(ours[key].sketch, theirs[key].sketch)
            if changes := changes.difference(ours[key].varying, theirs[key].varying):
                raise ValueError(
                    f"{refusal}: on one replicate, {key[0]} gave another {min(changes)}. If you "
                    "are sure that the experiment is the same, copy all parts into one store."
                )


def check_complete(plan: Plan, entries: list[list[Entry]]) -> None:
    """Refuse a replicate that no store holds, or more than one. Entries are given by store."""
    ranges = [coverage(each) for each in entries]
    wanted = range(plan.n_replicates)
    for cell, method in product(plan.cells, plan.methods):
        counts = held([known[cell_key(cell), method] for known in ranges], wanted).sum(axis=0)
        for start, stop in equal_runs(counts):
            span = f"Replicates {start} to {stop - 1} of {describe(cell | {'method': method})}"
            if counts[start] == 0:
                raise ValueError(
                    f"{span} are missing. Resume the run, or name the shard with them."
                )
            if counts[start] > 1:
                raise ValueError(f"{span} are duplicated across stores. Leave one of those out.")


def progress(plan: Plan, entries: list[Entry]) -> tuple[dict[str, Counter[str]], list[range]]:
    """Count each method's rows by status, and list the ranges of replicates that lack any row."""
    counts = {method: Counter[str]() for method in plan.methods}
    n_rows = np.zeros(plan.n_replicates, dtype=int)
    for method, start, stop, failures in statuses(entries):
        counts[method].update(failures, ok=stop - start - len(failures))
        n_rows[start:stop] += 1
    lacking = n_rows < len(plan.cells) * len(plan.methods)
    return counts, [range(start, stop) for start, stop in equal_runs(lacking) if lacking[start]]


def _samples(record: Record) -> dict[tuple[str, str, int], Sample]:
    """Index a record's samples by what gave them, their cell and their replicate."""
    named = [("the generator", sample) for sample in record.data]
    for name in record.plan.methods:
        if sample := record.editions[name][-1].sample:
            named.append((f"the method {name!r}", sample))
    return {(name, sample.cell, sample.replicate): sample for name, sample in named}
