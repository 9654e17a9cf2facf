"""The commands' tables of samples, with their runs and clocks, as the arguments of a fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from neurobasis.core.bids import (
    Runs,
    Series,
    Timing,
    describe_events,
    describe_left_out,
    pair_files,
    read_series,
)
from neurobasis.core.images import expand_paths
from neurobasis.core.tables import (
    find_column,
    label_column,
    name_key,
    numeric_column,
    numeric_columns,
    time_column,
)
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families.series import TimeSeries

_MOST_NAMES = 30
_MOST_SHOWN = 12


@dataclass(frozen=True)
class Recording:
    """A table with one row for each sample, and one run or several.

    Runs have their own clocks if the rows are counted or the stamps start again. Otherwise the
    file has one clock, and responses carry over from one run to the next.
    """

    #: The file as it was read: its path, its table and its sidecars.
    file: Series
    channels: list[str]
    #: Of shape (rows, channels) and (rows, confounds), with NaN for missing samples.
    values: FloatArray
    confounds: FloatArray
    #: Each row's time in seconds, on the clock of its run's events.
    times: FloatArray
    #: Where the times come from, in words.
    time_source: str
    #: Marks the first row of each run.
    opens: BoolArray
    #: The number of each row's clock, and the label of the first run on each clock.
    clock: IntArray
    clock_labels: list[str]

    @cached_property
    def interval(self) -> float:
        """The usual time between samples, in seconds."""
        return float(np.median(np.diff(self.times)[~self.opens[1:]]))

    @cached_property
    def spans(self) -> list[tuple[float, float]]:
        """On each clock: the time of the first sample, and the end of the last."""
        parts = np.split(self.times, np.flatnonzero(np.diff(self.clock)) + 1)
        return [(times[0], times[-1] + self.interval) for times in parts]


def read_recording(
    path: Path,
    *,
    signals: Sequence[str],
    confounds: Sequence[str],
    marker: str | None,
    runs: str | None,
    time: str | None,
    interval: float | None,
    start: float | None,
) -> Recording:
    """Read a file under the command's options. `marker` names its codes or its trigger line."""
    series = read_series(path, t_r=interval, start=start)
    table = series.table
    labels = np.zeros(len(table)) if runs is None else label_column(table, runs)
    opens = np.r_[True, labels[1:] != labels[:-1]][: len(table)]
    if opens.all():
        raise ValueError(f"{path} has no run of two samples or more. It needs a row for each.")

    stamps = optional_column(table, "time") if time is None else find_column(table, time)
    timing = series.timing if time is None else None
    start_source = "--start"
    if timing is not None:
        times = _counted_times(timing, opens)
        source = timing.source if interval is None else "--interval"
        if start is None:
            start_source = timing.start_source or source
        if start_source != source:
            source += f" and {start_source}"
        if stamps is not None and interval is None:
            stamped = _stamps(table, stamps)
            _refuse_other_stamps(
                path, stamped if start is None else stamped - stamped[0], times, timing
            )
    elif stamps is not None:
        times = _stamps(table, stamps)
        source = f"the column {stamps!r}"
        if start is None and time is None and times[0] == 0 and series.sidecar.start is not None:
            # The stamps may count from the first row, whose time a sidecar then gives.
            start = series.sidecar.start
            start_source = series.sidecar.sources["StartTime"].name
    else:
        raise ValueError(
            f"{path} has no column 'time', and no sidecar with RepetitionTime or "
            "SamplingFrequency. Give the column of time stamps with --time, or the seconds between "
            f"rows with --interval. The columns are: {_listed(table.columns)}."
        )

    # Find the clocks.
    goes_back = np.r_[False, np.diff(times) <= 0]
    if (wrong := goes_back & ~opens).any():
        raise ValueError(
            f"{path}: column {stamps!r}, line {table.index[wrong.argmax()]}: time stamps must "
            "increase, and this one repeats or goes back. If a new run starts here, name the "
            "column of runs with --runs. Otherwise sort the rows and merge repeats."
        )
    new_clock = opens if goes_back.any() else np.arange(len(table)) == 0
    clock = np.cumsum(new_clock) - 1
    clock_labels = list(map(str, labels[new_clock]))
    if len(set(clock_labels)) < len(clock_labels):
        raise ValueError(f"{path}: a run's label comes back after another's. Give each its own.")
    if start is not None and timing is None:
        times = times - times[new_clock][clock] + start
        source += f" and {start_source}"

    nuisance = [find_column(table, name) for name in confounds]
    others = [find_column(table, name) for name in (stamps, marker, runs) if name is not None]
    others += nuisance
    channels = _channels(table, signals, others)
    values = numeric_columns(table, channels, allow_missing=True)
    if (empty := np.isnan(values).all(axis=0)).any():
        raise ValueError(f"{path}: column {channels[empty.argmax()]!r} holds no value.")
    terms = numeric_columns(table, nuisance, allow_missing=True) if nuisance else values[:, :0]
    return Recording(series, channels, values, terms, times, source, opens, clock, clock_labels)


def optional_column(table: pd.DataFrame, name: str) -> Any:
    """Return the table's own spelling of a column's name, or None if it has no such column."""
    try:
        return find_column(table, name)
    except ValueError:
        return None


def _counted_times(timing: Timing, opens: BoolArray) -> FloatArray:
    """Return evenly spaced times that start again in each run."""
    rows = np.arange(len(opens))
    first_of_run = np.maximum.accumulate(rows * opens)
    return timing.times(len(rows))[rows - first_of_run]


def _stamps(table: pd.DataFrame, column: str) -> FloatArray:
    """Return a column of times in seconds. Dates count from the first row."""
    stamps = time_column(table, column)
    if stamps.dtype.kind == "M":
        stamps = stamps - stamps[0]
    if stamps.dtype.kind == "m":
        stamps = stamps / np.timedelta64(1, "s")
    return stamps


def _refuse_other_stamps(path: Path, stamps: FloatArray, times: FloatArray, timing: Timing) -> None:
    """Refuse stamps that do not advance as the sidecar says, or that start at a third time."""
    if min(np.abs(stamps + zero - times).max() for zero in (0, timing.start)) > timing.t_r / 2:
        raise ValueError(
            f"{path}: the time stamps run from {stamps[0]:g} to {stamps[-1]:g}, but by the sidecar "
            f"the samples run from {times[0]:g} to {times[-1]:g} s. Choose the stamps with "
            f"--time time, or the sidecar with --interval {timing.t_r:g}."
        )


def _channels(table: pd.DataFrame, signals: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return the columns to fit: those named, or the only one of numbers that has no other use."""
    if signals:
        return list(dict.fromkeys(find_column(table, name) for name in signals))
    names = [name for name in table.columns if name not in others]
    names = [name for name in names if table[name].dtype.kind in "fiu"] or names
    if len(names) != 1:
        raise ValueError(f"Name the column to fit with --signal: {_listed(names)}.")
    return names


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(map(str, names[:_MOST_NAMES])) or "none is left"


class Arguments(TypedDict):
    """The keywords of `fit_response` that hold data."""

    series: list[TimeSeries]
    channels: list[str]
    runs: IntArray
    confounds: FloatArray | None
    onsets: list[FloatArray]
    durations: list[FloatArray]
    amplitudes: list[FloatArray]
    conditions: Sequence[Iterable[object]] | None


@dataclass(frozen=True)
class Study:
    """Recordings, and for each a table of events whose column ``clock`` numbers their clocks."""

    recordings: Sequence[Recording]
    events: Sequence[pd.DataFrame]

    def __post_init__(self) -> None:
        first = self.recordings[0]
        for other in self.recordings[1:]:
            if list(map(name_key, other.channels)) != list(map(name_key, first.channels)):
                raise ValueError(
                    f"The column to fit is {first.channels[0]!r} in {first.file.path}, but "
                    f"{other.channels[0]!r} in {other.file.path}. Give it one name in all files."
                )
        if not sum(map(len, self.events)):
            left_out = describe_left_out(self.events)
            cause = f"Left out: {left_out}." if left_out else "The tables have no rows."
            raise ValueError(f"There is no event to fit. {cause}")

    def arguments(self) -> Arguments:
        """Return what `fit_response` needs of the data, with a list item for each clock."""
        series, confounds, opens, tables = [], [], [], []
        for recording, events in zip(self.recordings, self.events, strict=True):
            for clock in range(len(recording.clock_labels)):
                rows = recording.clock == clock
                values = recording.values[rows]
                if np.isnan(values).all():  # the summary counts these values as missing
                    continue
                series.append(TimeSeries(values, recording.times[rows], ~np.isnan(values)))
                confounds.append(recording.confounds[rows])
                opens.append(recording.opens[rows])
                tables.append(events[events["clock"] == clock])

        # Codes that are whole numbers sort as numbers.
        labels = label_column(pd.concat([table for table in tables if len(table)]), "trial_type")
        joined = np.concatenate(confounds)
        return {
            "series": series,
            "channels": self.recordings[0].channels,
            "runs": np.cumsum(np.concatenate(opens)),
            "confounds": joined if joined.size else None,
            "onsets": [table["onset"].to_numpy(float) for table in tables],
            "durations": [table["duration"].to_numpy(float) for table in tables],
            "amplitudes": [table["modulation"].to_numpy(float) for table in tables],
            "conditions": np.split(labels, np.cumsum(list(map(len, tables)))[:-1]),
        }

    def summary(self) -> dict[str, str]:
        """Say what was understood, by topic. A topic with nothing to say has an empty text."""
        n_runs = sum(recording.opens.sum() for recording in self.recordings)
        n_samples = sum(len(recording.times) for recording in self.recordings)
        n_missing = sum(np.isnan(recording.values).sum() for recording in self.recordings)
        timings = [
            f"{r.interval:g} s apart from {r.times[0]:g} s on, by {r.time_source}"
            for r in self.recordings
        ]
        files = [
            f"{r.file.path.name} with {Path(e.attrs['source']).name}"
            if "source" in e.attrs
            else r.file.path.name
            for r, e in zip(self.recordings, self.events, strict=True)
        ]
        left_out = [describe_left_out(self.events)]
        for table in [*(recording.file.table for recording in self.recordings), *self.events]:
            if skipped := table.attrs.get("skipped"):
                lines = _some(map(str, skipped), ", ")
                left_out.append(
                    f"titles or comments in {Path(table.attrs['source']).name} (line {lines})"
                )
        if n_missing:
            left_out.append(f"{n_missing:,} missing value{'' if n_missing == 1 else 's'}")
        return {
            "Runs": f"{n_runs} ({_some(files)})",
            "Samples": f"{n_samples:,}, {_some(timings)}",
            "Channels": _some(self.recordings[0].channels, ", "),
            "Events": f"{sum(map(len, self.events)):,} ({describe_events(self.events)})",
            "Left out": _some(filter(None, left_out)),
            "Notes": _some(e.attrs["note"] for e in self.events if "note" in e.attrs),
        }


def sort_files(tables: Sequence[Path], events: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the recordings and the events files that the command's names and patterns stand for.

    A shell turns ``--events *_events.tsv`` into one events file and further tables. So beside
    ``--events``, a table with the name that BIDS gives to events is one of them.
    """
    if folders := [path for path in [*tables, *events] if path.is_dir()]:
        raise ValueError(f"{folders[0]} is a folder. Name its files, or give a pattern for them.")
    paths = [file for path in tables for file in expand_paths(path)]
    listings = [file for path in events for file in expand_paths(path)]
    strays = [path for path in paths if path.name.endswith("_events.tsv")]
    if listings and len(strays) < len(paths):
        paths = [path for path in paths if path not in strays]
        listings += strays
    return list(dict.fromkeys(paths)), listings


def _some(texts: Iterable[str], separator: str = "; ") -> str:
    """Join the first few distinct texts, and count the rest."""
    distinct = list(dict.fromkeys(texts))
    shown = separator.join(distinct[:_MOST_SHOWN])
    if len(distinct) > _MOST_SHOWN:
        shown += f" and {len(distinct) - _MOST_SHOWN} more"
    return shown


def read_drives(runs: Runs, column: str, given: list[Path]) -> tuple[list[TimeSeries], list[Path]]:
    """Read each run's drive, and list the files that held them."""
    sources = [run.physiology for run in runs]
    if given:
        sources = [[read_series(path)] for path in pair_files(given, runs, name="--drive-table")]
    drives, files = [], []
    for run, recordings in zip(runs, sources, strict=True):
        found = next((r for r in recordings if optional_column(r.table, column) is not None), None)
        if found is None:
            raise ValueError(f"No table of {run.name} has a column {column!r}. See --drive-table.")
        values = numeric_column(found.table, column, allow_missing=True)
        if np.isnan(values).all():
            raise ValueError(f"The column {column!r} of {found.path} is empty.")
        times = found.times
        if times is None and optional_column(found.table, "time") is not None:
            times = numeric_column(found.table, "time")
        if times is None and len(values) != run.n_volumes:
            raise ValueError(
                f"{found.path} has {len(values)} rows, but {run.name} has {run.n_volumes} volumes. "
                "Give it a column time, or a sidecar with SamplingFrequency."
            )
        drives.append(TimeSeries(values, run.times if times is None else times, ~np.isnan(values)))
        files.append(found.path)
    return drives, files
