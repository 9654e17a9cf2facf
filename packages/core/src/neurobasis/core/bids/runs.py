"""Runs, whose files are read on first use, and their summary in words."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np
import pandas as pd

from neurobasis.core.checks import listing
from neurobasis.core.images import ImageHeaders, inspect_images
from neurobasis.core.images.files import hemisphere_in_name
from neurobasis.core.images.masks import mask_on_grid
from neurobasis.core.typing import FloatArray

from .confounds import ConfoundChoice
from .events import describe_left_out, read_events, read_events_of_runs
from .names import (
    Listings,
    Name,
    find_confounds,
    find_events,
    find_mask,
    find_physiology,
    find_sidecars,
    name_of,
    raw_above,
)
from .sidecars import (
    LONGEST_TR,
    Series,
    Sidecar,
    Timing,
    check_times,
    merge_sidecars,
    read_series,
    settle_timing,
)

#: Repetition times that differ by a smaller share are one, rounded in two ways.
_SAME_TR = 1e-5


@dataclass(frozen=True)
class Reading:
    """How all the runs of one search are read."""

    in_study: bool
    choice: ConfoundChoice
    raw: Path | None = None
    t_r: float | None = None
    start: float | None = None
    listings: Listings = field(default_factory=Listings)

    def __post_init__(self) -> None:
        check_times(self.t_r, self.start)
        if self.raw and not self.raw.is_dir():
            raise FileNotFoundError(f"There is no raw BIDS folder {self.raw}. Check its name.")


@dataclass(frozen=True, eq=False)
class Run:
    """One recording run. `find_runs` makes these; each part is read when it is first used.

    Attributes
    ----------
    files : tuple of Path
        Its images: one file, the left and right hemispheres, or single volumes.
    """

    files: tuple[Path, ...]
    _reading: Reading = field(repr=False)
    _given_events: Path | None = field(default=None, repr=False)
    _given_confounds: Path | None = field(default=None, repr=False)
    _confound_rows: pd.DataFrame | None = field(default=None, repr=False)

    @property
    def images(self) -> Path | list[Path]:
        """Its file, or the list of its files, as ``read_images`` takes them."""
        return self.files[0] if len(self.files) == 1 else list(self.files)

    @property
    def name(self) -> str:
        """The name of its first file."""
        return self.files[0].name

    @property
    def entities(self) -> dict[str, str]:
        """The entities of its name but the hemisphere, such as ``{"sub": "01", "run": "2"}``."""
        return {key: value for key, value in self._name.entities.items() if key != "hemi"}

    @property
    def subject(self) -> str | None:
        """Its subject, such as ``"sub-01"``, or None if its name does not say."""
        label = self._name.entities.get("sub")
        return f"sub-{label}" if label else None

    @cached_property
    def headers(self) -> ImageHeaders:
        """What its images' headers say."""
        return inspect_images(self.images, name="The run")

    @property
    def n_volumes(self) -> int:
        """The number of its samples."""
        return sum(self.headers.run_lengths)

    @cached_property
    def mask(self) -> Path | None:
        """The file of its brain mask. None for surfaces and for loose files."""
        if not self._reading.in_study:
            return None
        return find_mask(self._name, self._reading.listings)

    @cached_property
    def sidecar(self) -> Sidecar:
        """Its metadata, with what it inherits and what the raw study says."""
        return merge_sidecars(self._sidecar_files)

    @cached_property
    def timing(self) -> Timing:
        """Its repetition time and start: as given, or by its sidecar, or else by its header."""
        reading = self._reading
        timing = settle_timing(self.sidecar, reading.t_r, reading.start, self._header_t_r)
        if timing is None:
            raise ValueError(
                f"Neither a sidecar nor the header gives the repetition time of {self.files[0]}. "
                "Give it in seconds with --tr (t_r in Python)."
            )
        return timing

    @property
    def times(self) -> FloatArray:
        """Seconds of each volume, on the clock of its events."""
        return self.timing.times(self.n_volumes)

    @cached_property
    def events_file(self) -> Path | None:
        """The file of its events, or None."""
        if self._given_events:
            return self._given_events
        return find_events(self._name, self._raw, self._reading.listings)

    @cached_property
    def events(self) -> pd.DataFrame | None:
        """Its events as `read_events` returns them, or None if it has no such file."""
        return read_events(self.events_file) if self.events_file else None

    @cached_property
    def confounds_file(self) -> Path | None:
        """The file of its confounds. None if it has none, or none are wanted."""
        if self._reading.choice.is_none:
            return None
        if self._reading.in_study:
            return find_confounds(self._name, self._reading.listings)
        return self._given_confounds

    @cached_property
    def confounds(self) -> pd.DataFrame | None:
        """The chosen confounds, one row for each volume, with NaN in gaps; or None."""
        if self._confound_rows is not None:  # Its part of a table that spans several runs.
            return self._confound_rows
        choice, in_study = self._reading.choice, self._reading.in_study
        if self.confounds_file is None:
            if in_study and not choice.is_none:
                raise FileNotFoundError(
                    f"There is no desc-confounds_timeseries.tsv beside {self.files[0]}. Give "
                    f"fMRIPrep's folder, or use {choice.columns_option} none to do without."
                )
            return None
        table = choice.read(self.confounds_file, in_study=in_study)
        if len(table) != self.n_volumes:
            raise ValueError(
                f"{self.confounds_file} has {len(table)} rows, but {self.name} has "
                f"{self.n_volumes} volumes. Give one row for each volume."
            )
        return table

    @cached_property
    def physiology(self) -> list[Series]:
        """Its physiological recordings, each with its own times on the clock of the events."""
        files = find_physiology(self._name, self._raw, self._reading.listings)
        return [read_series(file) for file in files]

    @cached_property
    def _name(self) -> Name:
        return name_of(self.files[0])

    @property
    def _raw(self) -> Path | None:
        if "sub" not in self._name.entities:
            return self._reading.raw
        return self._reading.raw or raw_above(self._name.folder)

    @property
    def _sidecar_files(self) -> list[Path]:
        return find_sidecars(self._name, self._raw, self._reading.listings)

    def _header_t_r(self) -> float | None:
        t_r = self.headers.t_r
        return t_r if t_r and t_r <= LONGEST_TR else None


@dataclass(frozen=True, eq=False)
class Runs(Sequence[Run]):
    """A sequence of runs, with their parts in the forms that readers and estimators take.

    Attributes
    ----------
    runs : tuple of Run
        In natural order: ``run-2`` comes before ``run-10``.
    folder : Path or None
        The study that they were found in. None for loose files.
    left_out : tuple of str
        What else was there, in words.
    reordered : bool
        Whether loose files came in a shell's order (``run10`` before ``run2``) and were sorted.
    """

    runs: tuple[Run, ...]
    folder: Path | None = None
    left_out: tuple[str, ...] = ()
    reordered: bool = False

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> "Runs": ...
    def __getitem__(self, index: int | slice) -> "Run | Runs":
        if isinstance(index, slice):
            return replace(self, runs=self.runs[index])
        return self.runs[index]

    @property
    def images(self) -> list[Any]:
        """The images of each run, as ``read_images`` takes them."""
        return [run.images for run in self]

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of volumes in each run."""
        return tuple(run.n_volumes for run in self)

    @cached_property
    def mask(self) -> Any:
        """The voxels inside every run's brain mask, as a file or an image; None without masks."""
        files = self._of_all([run.mask for run in self], "brain mask", "Give --mask.")
        if files is None:
            return None
        if len(files) == 1:
            return files[0]
        grid = inspect_images(self.images).grid
        inside = np.logical_and.reduce([mask_on_grid(file, grid).mask for file in files])
        return grid.wrap(inside.astype(np.uint8))

    @property
    def t_r(self) -> float:
        """The repetition time in seconds, which must be the same in all runs."""
        first = self[0].timing
        for run in self:
            if abs(run.timing.t_r - first.t_r) > _SAME_TR * first.t_r:
                raise ValueError(
                    f"{self[0].name} has a repetition time of {first.t_r:g} s, but {run.name} has "
                    f"{run.timing.t_r:g} s. Choose runs with one, or correct it with --tr."
                )
        return first.t_r

    @cached_property
    def events(self) -> list[pd.DataFrame] | None:
        """The events of each run, with conditions spelled alike; None if no run has any."""
        remedy = "Add it (a header alone means no events), or leave the run out."
        files = self._of_all([run.events_file for run in self], "events file", remedy)
        return None if files is None else read_events_of_runs(files)

    @property
    def confounds(self) -> list[pd.DataFrame] | None:
        """The confounds of each run, whose columns may differ; None if there are none."""
        tables = [run.confounds for run in self]
        return [table for table in tables if table is not None] or None

    @property
    def inputs(self) -> list[Path]:
        """The runs' images, sidecars, masks, confounds and events, which no output may replace."""
        files: list[Path | None] = []
        for run in self:
            files += [*run.files, *run._sidecar_files]
            files += [run.mask, run.confounds_file, run.events_file]
        return [file for file in dict.fromkeys(files) if file]

    def by_subject(self) -> dict[str, "Runs"]:
        """Split the runs by subject.

        Returns
        -------
        dict
            The runs of each subject, under names such as ``"sub-01"``.
        """
        subjects: dict[str, list[Run]] = {}
        for run in self:
            if run.subject is None:
                raise ValueError(f"{run.name} names no subject. Begin its name with sub-01 or so.")
            subjects.setdefault(run.subject, []).append(run)
        return {name: Runs(tuple(runs), self.folder) for name, runs in subjects.items()}

    def summary(self, *, times: bool = False, events: bool = False) -> dict[str, str]:
        """Say what was understood.

        Parameters
        ----------
        times : bool
            Refuse runs whose repetition time is not known.
        events : bool
            Count the events by condition.

        Returns
        -------
        dict
            A line of text under each of "Runs", "Volumes", "TR" and so on.
        """
        return _describe_runs(self, times=times, events=events)

    def _of_all(self, files: list[Path | None], what: str, remedy: str) -> list[Path] | None:
        """Return one file for each run or None for all; refuse to go without only some."""
        if not any(files):
            return None
        if not all(files):
            raise FileNotFoundError(
                f"{self[files.index(None)].files[0]} has no {what}, as other runs do. {remedy}"
            )
        return [file for file in files if file]


def describe_events(runs: Iterable[pd.DataFrame]) -> str:
    """Count events by condition.

    Parameters
    ----------
    runs : iterable of DataFrame
        What `read_events` returned for each run.

    Returns
    -------
    str
        The first twelve conditions in the alphabet, each with its count.

    Examples
    --------
    >>> describe_events([pd.DataFrame({"trial_type": ["house", "face", "face"]})])
    'face 2, house 1'
    """
    counts = Counter(label for events in runs for label in events["trial_type"])
    return listing([f"{label} {n:,}" for label, n in sorted(counts.items())]) or "none"


def _describe_runs(runs: "Runs", *, times: bool, events: bool) -> dict[str, str]:
    """Return the lines of `Runs.summary`."""
    facts = {"Runs": f"{len(runs):,}: {_first_and_last([run.name for run in runs])}"}
    if all(len(run.files) == 2 and hemisphere_in_name(run.files[0]) for run in runs):
        facts["Runs"] += ", each with its right hemisphere"
    elif any(len(run.files) > 1 for run in runs):
        facts["Runs"] += f", from {sum(len(run.files) for run in runs):,} files"
    facts["Volumes"] = f"{sum(runs.lengths):,}"
    if len(runs) > 1:
        facts["Volumes"] += f" ({_span(runs.lengths)} in each run)"
    facts |= _describe_times(runs, required=times)

    left_out = list(runs.left_out)
    if events:
        facts["Events"] = describe_events(runs.events or [])
        left_out.append(describe_left_out(runs.events or []))
    confounds = runs.confounds or []
    facts["Confounds"] = _describe_confounds([t.dropna(axis=1, how="all") for t in confounds])
    left_out.append(_describe_empty_columns(confounds))
    if any(left_out):
        facts["Left out"] = "; ".join(filter(None, left_out))
    return facts


def _describe_times(runs: "Runs", *, required: bool) -> dict[str, str]:
    try:
        timings = [run.timing for run in runs]
    except ValueError:
        if required:
            raise
        return {"TR": "not known, and not needed"}
    sources = list(dict.fromkeys(timing.source for timing in timings))
    t_r = f"{_span([timing.t_r for timing in timings])} s, from {listing(sources, most=1)}"
    if overruled := [value for run in runs for value in _other_t_r(run)]:
        t_r += f" ({', '.join(dict.fromkeys(overruled))})"

    start = f"{_span([timing.start for timing in timings])} s on the events' clock"
    stated = [timing.start_source for timing in timings if timing.start_source]
    if stated:
        start += f", from {listing(list(dict.fromkeys(stated)), most=1)}"
    elif required:
        start += ", as no sidecar has a StartTime"
    else:
        return {"TR": t_r}
    return {"TR": t_r, "First volume": start}


def _other_t_r(run: "Run") -> list[str]:
    """Say which of a run's sidecar and header state another repetition time than the one used."""
    stated = {"sidecar": run.sidecar.fields.get("RepetitionTime"), "header": run.headers.t_r}
    return [
        f"the {place} says {value:g} s"
        for place, value in stated.items()
        if isinstance(value, int | float) and not math.isclose(value, run.timing.t_r, rel_tol=1e-3)
    ]


def _describe_confounds(tables: list[pd.DataFrame]) -> str:
    if all(table.columns.empty for table in tables):
        return "none"
    # Numbered columns, such as cosine00 and cosine01, are named once.
    columns = dict.fromkeys(str(column) for table in tables for column in table.columns)
    families: dict[str, list[str]] = {}
    for column in columns:
        families.setdefault(re.sub(r"\d+$", "*", column), []).append(column)
    names = [family if len(own) > 1 else own[0] for family, own in families.items()]
    return f"{_span([table.shape[1] for table in tables])} in each run: {listing(names)}"


def _describe_empty_columns(tables: list[pd.DataFrame]) -> str:
    counts = Counter(name for table in tables for name in table.columns[table.isna().all()])
    names = [f"{name} in {n} of {len(tables)} runs" for name, n in counts.items()]
    return f"confounds that hold no value ({listing(names)})" if names else ""


def _first_and_last(names: list[str]) -> str:
    if len(names) <= 2:
        return ", ".join(names)
    return f"{names[0]} to {names[-1]}"


def _span(values: Sequence[float]) -> str:
    least, most = f"{min(values):g}", f"{max(values):g}"
    return least if least == most else f"{least} to {most}"
