"""Joining a study to a store, so that the store never mixes two experiments.

A store knows each function by a hash of its source text and by a sample of what it gave. Both are
written with the plan, before any row, so that a job which starts a moment later is checked too.

- Other data are refused.
- An edited method gets a new edition, which sets its earlier rows aside.
- A method whose source is the same and whose results are not is refused, unless the user has said
  what to do: a refitted model and another machine's rounding call for opposite remedies.
- A sample can miss a change. So if a file, a library or the like has changed, many rows are run
  again, and a difference in them counts in the same way.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._inputs.design import Cell, cell_key, describe
from .audit import audit
from .blocks import LOST, TRUE, Block
from .calls import extras_wanted
from .fingerprints import (
    NO_SOURCE,
    Sketch,
    creeping,
    differing,
    may_match,
    sketch,
    source_hash,
    unsteady,
)
from .parts import Entry, read_blocks
from .plan import Plan, vouching_advice
from .replicates import Recipe, Task, draw_alone
from .store import Edition, Record, Sample, Store
from .surroundings import Surroundings, software_of
from .tuning import TUNING
from .workers import Workers

_log = logging.getLogger("neurobasis.synthstudy")
_UNDO = "Choose another store, or undo the change."


class Probe(NamedTuple):
    """One replicate of a method, or with `method` None its data set and true values."""

    method: str | None
    cell: str
    replicate: int


@dataclass
class Job:
    """A run, and the store as that run last saw it."""

    store: Store
    #: The plan as the study declares it.
    plan: Plan
    recipe: Recipe
    workers: Workers
    version: str | None
    #: Whether the user gave the seed. Any other gives way to the store's.
    has_seed: bool
    rerun_changed: bool
    #: Whether the job runs only a range of the replicates.
    is_shard: bool = False
    #: Whether another job has revised the store since this one started.
    lost_race: bool = False
    #: What each probe has given so far.
    calls: dict[Probe, list[Sketch]] = field(default_factory=lambda: defaultdict(list))
    #: The methods, each with an edition, whose stored rows this job has reproduced.
    audited: set[tuple[str, int]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.software = software_of(self.recipe.functions)
        self._surroundings = Surroundings(self.recipe.functions, self.plan.cells)
        self._checksums: dict[str, dict[str, str]] = {}

    def surroundings(self, method: str) -> dict[str, str]:
        """Return checksums of what a method's rows may depend on, as of the first asking."""
        if method not in self._checksums:
            functions = (self.recipe.generate, self.recipe.truth, self.recipe.methods[method])
            self._checksums[method] = self._surroundings.of(functions)
        return self._checksums[method]


def join(job: Job) -> list[Entry]:
    """Record a job's plan in its store and return the blocks that count, or raise ValueError."""
    while True:
        # Hold the declared plan against the stored one, without running anything.
        entries = []
        record = Record(job.plan, software=[], editions={})
        if job.store.exists:
            entries = job.store.entries(repair=True)
            record = _continued(job)
        if not any(job.software.items() <= each.items() for each in record.software):
            record = replace(record, software=[*record.software, job.software])

        # Run the samples again, unless the user vouches for the functions.
        if job.version is None:
            record = _with_data_checked(job, record, entries)
            record = _with_methods_checked(job, record, entries)
        else:
            record = _vouched(job, record)
        if job.store.revise(record):
            return job.store.current(entries)

        # Another job was first. Hold this one against that job's plan.
        job.store = Store(job.store.path)
        job.lost_race = True
        seed = job.store.record.plan.seed
        if not job.has_seed and seed != job.plan.seed:
            job.plan = replace(job.plan, seed=seed)
            job.recipe = replace(job.recipe, seed=seed)
            job.calls.clear()


def _continued(job: Job) -> Record:
    """Return the store's record under the job's plan, or refuse a plan for other data."""
    earlier = job.store.record
    plan = job.plan
    truth_is_code = callable(job.recipe.truth)
    if job.version is None and not earlier.plan.generator.startswith("version "):
        same_code = may_match(plan.generator, earlier.generator_source)
        truth_is_code = truth_is_code and may_match(plan.truth, earlier.truth_source)
    else:
        same_code = job.version == earlier.plan.code_label

    # Code that may be the same keeps its stored hashes. Its samples are compared later.
    if same_code:
        plan = plan.with_code_of(earlier.plan, truth=truth_is_code)
    return replace(earlier, plan=plan.extending(earlier.plan, str(job.store.path)))


def _vouched(job: Job, record: Record) -> Record:
    """Take the user's word for the functions, and note their state for runs without it."""
    recipe = job.recipe
    editions = {name: [Edition(0)] for name in recipe.methods} | record.editions
    if record.plan.generator.startswith("version "):
        return replace(record, editions=editions)
    for name, method in recipe.methods.items():
        *older, last = editions[name]
        last = replace(last, source=source_hash(method), surroundings=job.surroundings(name))
        editions[name] = [*older, last]
    return replace(
        record,
        editions=editions,
        generator_source=source_hash(recipe.generate),
        truth_source=source_hash(recipe.truth) if callable(recipe.truth) else record.plan.truth,
    )


def _with_data_checked(job: Job, record: Record, entries: list[Entry]) -> Record:
    """Draw the sampled data sets again, and sample a new store's or a larger design's."""
    cells = {cell_key(cell): cell for cell in record.plan.cells}
    if record.data:
        for cell in job.store.record.plan.cells:
            del cells[cell_key(cell)]
        chosen = list(cells)[-1:]
    else:
        chosen = _spread(list(cells))
        _check_rows(job, entries)
    stored = [(None, sample) for sample in record.data]
    for _, difference in _differences(job, stored):
        raise _refusal(job, f"the generator or the truth gives {difference}", _UNDO)

    new = _samples(job, [Probe(None, key, 0) for key in _with_named_levels(chosen, cells)])
    return replace(
        record,
        generator_source=job.plan.generator,
        truth_source=job.plan.truth,
        data=[*record.data, *new],
    )


def _check_rows(job: Job, entries: list[Entry]) -> None:
    """Check a store of format 1 by its rows, which cannot tell other data from another method."""
    stored = []
    for turn, (name, method) in enumerate(job.recipe.methods.items()):
        blocks = _successes(entry for entry in entries if entry.method == name)
        cells = _spread(list(blocks))
        # The methods share the cells. But a parameter named after a factor once kept its default,
        # which may be the level of any one cell.
        if set(job.plan.factors).isdisjoint(extras_wanted(method, job.plan.factors)):
            cells = cells[turn :: len(job.recipe.methods)] or cells[:1]
        stored += [(name, _row_as_sample(blocks[cell])) for cell in cells]
    for changed, difference in _differences(job, stored):
        problem = f"the data or the method {changed!r} has changed, giving {difference}"
        raise _refusal(job, problem, _UNDO)


def _with_methods_checked(job: Job, record: Record, entries: list[Entry]) -> Record:
    """Give each method the edition that it reproduces, or else a new one."""
    # Find the edition that has each method's source.
    found: dict[str, Edition] = {}
    stored = []
    for name, source in job.plan.methods.items():
        edition = _edition_with(source, record.editions.get(name, []))
        if edition is None:
            continue
        # A row that succeeded is a better sample than a failure. A hang is not called again.
        own = [e for e in entries if (e.method, e.edition) == (name, edition.number)]
        if not edition.has_succeeded and (blocks := list(_successes(own).values())):
            edition = replace(edition, sample=_row_as_sample(blocks[0]))
        was_lost = any(note[0] in LOST for entry in own for note in entry.notes.values())
        if edition.sample and (edition.has_succeeded or not was_lost):
            stored.append((name, edition.sample))
        found[name] = edition

    # An edition that is not reproduced gives way, if there is a reason for that.
    for changed, difference in _differences(job, stored):
        edition = found.pop(str(changed))
        may_be_edited = NO_SOURCE in (edition.source, job.plan.methods[str(changed)])
        if edition.has_succeeded and not (may_be_edited or job.rerun_changed):
            raise _unexplained(job, str(changed), edition, difference)
    for name in _unreproduced(job, found, entries):
        del found[name]

    # Sample the others in the last sampled cell: the first is often a null case.
    unsampled = [name for name in job.plan.methods if not (name in found and found[name].sample)]
    probes = [Probe(name, record.data[-1].cell, 0) for name in unsampled]
    samples = dict(zip(unsampled, _samples(job, probes), strict=True))

    # The edition that counts goes last in the method's history.
    editions = dict(record.editions)
    edited = {}
    for name, source in job.plan.methods.items():
        history = editions.get(name, [])
        edition = found.get(name, Edition(len(history)))
        older = [each for each in history if each.number != edition.number]
        sample = edition.sample or samples[name]
        editions[name] = [*older, Edition(edition.number, source, sample, job.surroundings(name))]
        if history and history[-1].number != edition.number:
            edited[name] = source
    return replace(record, plan=_with_edits(job, record.plan, edited), editions=editions)


def _unreproduced(job: Job, editions: dict[str, Edition], entries: list[Entry]) -> list[str]:
    """Audit the methods whose surroundings have changed, and name those that must run anew."""
    doubted = {name: each.number for name, each in editions.items() if _changes(job, name, each)}
    due = doubted.items() - job.audited  # A job that lost a race has been here before.
    rows = [entry for entry in entries if (entry.method, entry.edition) in due]
    if not rows or not (found := audit(job.recipe, job.workers, job.plan.cells, rows)):
        job.audited.update((entry.method, entry.edition) for entry in rows)
        return []
    changed, difference = found
    if not job.rerun_changed:
        raise _unexplained(job, changed, editions[changed], difference)
    return list(doubted)  # Rows cannot tell other data from another method, so all give way.


def _changes(job: Job, method: str, edition: Edition) -> list[str]:
    """Name what has changed around a method since its edition was last checked."""
    now = job.surroundings(method)
    return [kind for kind, checksum in edition.surroundings.items() if now.get(kind) != checksum]


def _unexplained(job: Job, method: str, edition: Edition, difference: str) -> ValueError:
    """Refuse a method whose results have changed while its source has not."""
    cause = " or in ".join(_changes(job, method, edition)) or "something else, such as a model"
    return _refusal(
        job,
        f"the method {method!r} has the same source, yet gives {difference}",
        f"It or the generator depends on a change in {cause}. To set the rows aside and run them "
        "again, pass rerun_changed=True (for the command, --rerun-changed).",
    )


def _edition_with(source: str, history: list[Edition]) -> Edition | None:
    """Return the latest edition with this source. Without source, only the current one can be."""
    matching = [each for each in history[:-1] if each.source == source != NO_SOURCE]
    matching += [each for each in history[-1:] if may_match(each.source, source)]
    return matching[-1] if matching else None


def _with_edits(job: Job, plan: Plan, edited: dict[str, str]) -> Plan:
    """Note in the plan the methods that were edited, given with their new source."""
    notes = []
    for name in edited:
        if job.lost_race:
            raise ValueError(
                f"The store {job.store.path} belongs to another plan: a job that started with this "
                f"one has another method {name!r}. Give each its own store."
            )
        notes.append(f"method {name} changed (earlier rows: revision {job.store.revision})")
        _log.warning(
            "The method %r has changed. Its earlier rows are set aside; read_store returns them "
            "with revision=%d.",
            name,
            job.store.revision,
        )
    return replace(plan, methods=plan.methods | edited, post_hoc=(*plan.post_hoc, *notes))


def _refusal(job: Job, problem: str, remedy: str) -> ValueError:
    return ValueError(
        f"The store {job.store.path} belongs to another plan: {problem}. {remedy} "
        f"{vouching_advice(job.store.record.plan)}"
    )


def _spread(cells: list[str]) -> list[str]:
    """Choose a few cells at even steps, from the first to the last."""
    places = np.linspace(0, len(cells) - 1, min(len(cells), TUNING.spread_cells))
    return [cells[round(place)] for place in places]


def _with_named_levels(chosen: list[str], cells: dict[str, Cell]) -> list[str]:
    """Add cells to those chosen until every level of text is in one, and keep the design's order.

    A generator looks such a level up, often in a dict whose content the source does not show.
    """

    def named_levels(key: str) -> set[tuple[str, str]]:
        return {(factor, level) for factor, level in cells[key].items() if isinstance(level, str)}

    sampled = set(chosen)
    covered = {level for key in chosen for level in named_levels(key)}
    for key in cells:
        if len(sampled) < TUNING.most_sampled_cells and not named_levels(key) <= covered:
            sampled.add(key)
            covered |= named_levels(key)
    return [key for key in cells if key in sampled]


def _successes(entries: Iterable[Entry]) -> dict[str, Entry]:
    """Return, by cell, one method's first block with a row that succeeded.

    The first is the cheapest to run again: the legacy stream redraws every replicate before it.
    """
    found: dict[str, Entry] = {}
    for entry in entries:
        if len(entry.failed()) < entry.stop - entry.start:
            found.setdefault(entry.cell, entry)
    return found


def _row_as_sample(entry: Entry) -> Sample:
    """Take a block's first row that succeeded as a sample."""
    number = next(entry.succeeded())
    (block,) = read_blocks([entry], range(number, number + 1))
    return Sample(entry.cell, number, _row_sketch(block))


def _samples(job: Job, probes: list[Probe]) -> list[Sample]:
    """Return what probes give now. `read_store` compares those of shards, so find what varies."""
    _call(job, probes, n_calls=1)
    if job.is_shard:
        _call(job, probes, n_calls=2)
        _call(job, [probe for probe in probes if creeping(job.calls[probe])], TUNING.most_calls)
    return [
        Sample(probe.cell, probe.replicate, job.calls[probe][0], sorted(unsteady(job.calls[probe])))
        for probe in probes
    ]


def _differences(
    job: Job, stored: Sequence[tuple[str | None, Sample]]
) -> Iterator[tuple[str | None, str]]:
    """Run samples again. Yield the method of each that comes out otherwise, and say how."""
    probes = [Probe(method, sample.cell, sample.replicate) for method, sample in stored]
    _call(job, probes, n_calls=1)
    for probe, (_, sample) in zip(probes, stored, strict=True):
        if changed := sorted(_changed_parts(job, probe, sample.sketch)):
            cell = next(cell for cell in job.plan.cells if cell_key(cell) == probe.cell)
            where = describe(cell | {"replicate": probe.replicate})
            yield probe.method, f"another {', '.join(changed[:3])} than it did, or fails ({where})"


def _changed_parts(job: Job, probe: Probe, stored: Sketch) -> set[str]:
    """Name the parts of a sample that come out otherwise now.

    One call settles it where all agrees. Otherwise further calls tell a change from a part that
    never repeats, such as a timing.
    """
    calls = job.calls[probe]
    suspects = differing(stored, calls[0])
    while suspects - unsteady(calls) and len(calls) < TUNING.most_calls:
        _call(job, [probe], len(calls) + 1)
    varying = unsteady(calls)
    if suspects - varying or not suspects:
        return suspects - varying

    # An output that repeats vouches for the rest, unless it is a truth, a flag or a count. If none
    # does, what varies is no mere timing, and is held against its own noise.
    own = {name for name in stored if not name.startswith(TRUE)}
    if all(stored[name].is_whole_number for name in own - varying):
        _call(job, [probe], TUNING.noise_calls)
        noisy = (own & varying) - creeping(calls)
        if changed := {name for name in noisy if _beyond_noise(name, stored, calls)}:
            return changed
    _log.warning(
        "%s gives another %s in each call, so the store cannot check that closely. Unless it is a "
        "timing, draw from the argument rng alone.",
        "The generator" if probe.method is None else f"The method {probe.method!r}",
        ", ".join(sorted(suspects)),
    )
    return set()


def _beyond_noise(name: str, stored: Sketch, calls: list[Sketch]) -> bool:
    """Tell whether a stored part is far from all new values of it, given how those scatter."""
    fresh = [call[name] for call in calls if name in call]
    if len(fresh) < TUNING.noise_calls:
        return False
    noise = max(first.distance(second) for first in fresh for second in fresh)
    return 0 < TUNING.noise_ranges * noise < min(map(stored[name].distance, fresh))


def _call(job: Job, probes: list[Probe], n_calls: int) -> None:
    """Run probes side by side, on the study's own workers, until each has run `n_calls` times."""
    while lacking := [probe for probe in probes if len(job.calls[probe]) < n_calls]:
        cells = {cell_key(cell): cell for cell in job.plan.cells}
        groups = defaultdict(list)  # Methods on one replicate share its data set.
        for probe in lacking:
            groups[probe.cell, probe.replicate].append(probe.method)
        tasks = [
            Task(cells[key], tuple(m for m in methods if m is not None), number, number + 1)
            for (key, number), methods in groups.items()
        ]
        answers = job.workers.map(partial(_sketches, job.recipe, job.workers), tasks)
        for (place, methods), sketches in zip(groups.items(), answers, strict=True):
            for method, found in zip(methods, sketches, strict=True):
                job.calls[Probe(method, *place)].append(found)


def _sketches(recipe: Recipe, workers: Workers, task: Task) -> list[Sketch]:
    """Sum up what each method gives on one replicate or, if the task has none, the data set."""
    if not task.methods:
        return [sketch(draw_alone(recipe, task.cell, task.start))]
    blocks, *_ = workers.run(recipe, task)
    return list(map(_row_sketch, blocks))


def _row_sketch(block: Block) -> Sketch:
    """Sum up a block of one row. An output that is NaN throughout counts as not returned."""
    if any(note.status != "ok" for note in block.notes.values()):
        return {}
    row = {name: values[0] for name, values in block.columns.items()}
    return sketch({name: value for name, value in row.items() if not np.isnan(value).all()})
