"""The command's recordings and their events, joined into the arguments of one fit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.bids import (
    check_events_in_run,
    describe_events,
    describe_left_out,
    pair_files,
    read_events_of_runs,
)
from neurobasis.core.images import expand_paths
from neurobasis.core.tables import label_column, name_key
from neurobasis.kernels._families.series import TimeSeries

from .markers import UNNAMED
from .recordings import Recording, optional_column

_MOST_SHOWN = 12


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

    def arguments(self) -> dict[str, Any]:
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


def events_files(recordings: Sequence[Recording], given: Sequence[Path]) -> list[Path]:
    """Return each recording's events file: one of those given, or else its own in a BIDS folder."""
    if given:
        return pair_files(given, [recording.file.path for recording in recordings], name="--events")
    own = []
    for recording in recordings:
        if (path := recording.file.events_file) is None:
            raise ValueError(
                f"{recording.file.path} has no BIDS events file of its own. Give the events with "
                "exactly one of --events, --codes and --trigger."
            )
        own.append(path)
    return own


def listed_events(
    recordings: Sequence[Recording],
    paths: Sequence[Path],
    *,
    runs: str | None,
    duration: float | None,
    keep_untyped: bool,
) -> list[pd.DataFrame]:
    """Read each recording's events file, and check that the events fit their runs.

    Where a recording has several clocks, the column `runs` says on which one each onset counts.
    """
    tables = read_events_of_runs(
        paths, duration=duration, unnamed=UNNAMED, keep_untyped=keep_untyped
    )
    placed = []
    for recording, table in zip(recordings, tables, strict=True):
        events = table[["onset", "duration", "trial_type", "modulation"]]
        events = events.assign(clock=_clocks(table, recording, runs))
        source = table.attrs["source"]
        outside: Counter[str] = Counter()
        for clock, (start, stop) in enumerate(recording.spans):
            own = events[events["clock"] == clock]
            if len(recording.spans) > 1:
                own.attrs["source"] = f"{source}, run {recording.clock_labels[clock]!r}"
            outside.update(check_events_in_run(own, start, stop, cropped=True))
        if outside:
            counts = " and ".join(f"{n} {side}" for side, n in outside.items())
            events.attrs["note"] = (
                f"{Path(source).name} has events outside the run, {counts}: they count only as far "
                "as their responses reach it"
            )
        placed.append(events)
    return placed


def _clocks(events: pd.DataFrame, recording: Recording, runs: str | None) -> Any:
    """Return the number of the clock on which each event's onset counts."""
    if runs is None or len(recording.clock_labels) == 1 or events.empty:
        return np.zeros(len(events), dtype=np.intp)
    source = events.attrs["source"]
    column = optional_column(events, runs)
    if column is None and name_key(runs) == "condition":
        column = "trial_type"  # as the parser of events has renamed it
    if column is None:
        raise ValueError(
            f"Each run has its own clock, so the events in {source} need a column {runs!r} too, "
            "with onsets on that run's clock. For one clock throughout, give --time."
        )
    labels = label_column(events, column).astype(str)
    clocks = pd.Index(recording.clock_labels).get_indexer(labels)
    if (clocks < 0).any():
        raise ValueError(
            f"{source} names the run {str(labels[clocks < 0][0])!r}, but those of the recording "
            f"are: {', '.join(recording.clock_labels)}."
        )
    return clocks


def _some(texts: Iterable[str], separator: str = "; ") -> str:
    """Join the first few distinct texts, and count the rest."""
    distinct = list(dict.fromkeys(texts))
    shown = separator.join(distinct[:_MOST_SHOWN])
    if len(distinct) > _MOST_SHOWN:
        shown += f" and {len(distinct) - _MOST_SHOWN} more"
    return shown
