"""The command's bands of features: an events file, a table or a matrix for each run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from neurobasis.core.bids import (
    Run,
    Runs,
    check_events_in_run,
    describe_events,
    is_events_table,
    pair_files,
    read_events_of_runs,
)
from neurobasis.core.checks import finite_array, listing
from neurobasis.core.images import clean_runs
from neurobasis.core.tables import name_key, numeric_columns, read_table, select_columns
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.encoding._inputs.events import coverage, resampling_weights

from .options import Options

_NAMES_SHOWN = 8
_FSL_COLUMNS = ["column_1", "column_2", "column_3"]
_EVENT_COLUMNS = ["onset", "duration", "trial_type", "modulation"]
#: Columns of numbers that describe the recording of an event, and not the event.
_BOOKKEEPING = ("response_time", "sample", "value", "channel", "offset", "end", "index", "run")
#: Beside conditions, fewer columns of numbers than this are taken for a log of behaviour.
_FEWEST_BESIDE_CONDITIONS = 16


@dataclass(frozen=True, eq=False)
class TableBand:
    """Features from tables that have a row for each volume."""

    files: list[Path]
    names: list[str]
    #: (n_volumes, n_features), one run after the other.
    values: FloatArray
    description: str


@dataclass(frozen=True, eq=False)
class EventBand:
    """Features of the runs' events: one for each condition, or else the events' own `values`."""

    files: list[Path]
    names: list[str]
    events: list[pd.DataFrame]
    #: For each run, (n_events, n_features); None for conditions.
    values: list[FloatArray] | None
    #: A method of `resample_features`; None for the share of each volume that is covered.
    method: str | None
    runs: Runs
    description: str

    def delayed(self, lag: int) -> FloatArray:
        """Return the (n_volumes, n_features) features `lag` volumes earlier.

        Events are known outside their run too, so the first volumes need no padding: they get
        the response to what came just before them.
        """
        tr = self.runs.t_r
        parts = []
        for position, (events, run) in enumerate(zip(self.events, self.runs, strict=True)):
            start = run.timing.start - lag * tr
            if self.method is None:
                parts.append(coverage(events, self.names, run.n_volumes, tr, start))
                continue
            if self.values is None:
                values = np.equal.outer(events["trial_type"].to_numpy(str), self.names)
            else:
                values = self.values[position]
            onsets, durations, heights = events[["onset", "duration", "modulation"]].to_numpy().T
            weights = resampling_weights(onsets - start, durations, run.n_volumes, tr, self.method)
            parts.append(weights @ (heights[:, None] * values))
        return np.vstack(parts)


Band = TableBand | EventBand


def are_conditions(band: Band) -> bool:
    """Tell whether a band's features are the conditions of events."""
    return isinstance(band, EventBand) and band.values is None


def pair_bands(options: Options, runs: Runs) -> dict[str, list[Path]]:
    """Return each band's file for each run."""
    return {name: _pair(name, given, runs) for name, given in options.band_files().items()}


def _pair(name: str, given: Sequence[Path], runs: Runs) -> list[Path]:
    if not given:
        return _own_events(runs)
    return pair_files(given, runs, name=f"--band {name}", shared=True)


def read_band(
    name: str, files: list[Path], runs: Runs, columns: str | None = None, method: str | None = None
) -> Band:
    """Read one ``--band`` from a file for each run. `columns` are patterns of its features."""
    option = f"--band {name}"
    read = {file: _read_file(file) for file in dict.fromkeys(files)}
    tables = [read[file] for file in files]
    by_volume = all(len(table) == n for table, n in zip(tables, runs.lengths, strict=True))
    if not by_volume and all(map(_is_matrix, files)):
        tables = [_with_events(*each) for each in zip(files, tables, runs, strict=True)]
        files = [*files, *(Path(table.attrs["source"]) for table in tables)]
        return _event_band(option, files, tables, runs, columns or "npy_*", method)

    # Three columns without a header are features if they have a row for each volume.
    are_events = [
        is_events_table(table) or (not by_volume and _lists_onsets(table)) for table in tables
    ]
    if all(are_events):
        return _event_band(option, files, files, runs, columns, method)
    if any(map(is_events_table, tables)):
        raise ValueError(
            f"{option} mixes events files, such as {files[are_events.index(True)]}, and feature "
            f"tables, such as {files[are_events.index(False)]}. Give files of one kind."
        )
    return _table_band(files, tables, runs.lengths, columns)


def undelayed_features(band: Band, codes: IntArray, *, centre: bool, detrend: bool) -> pd.DataFrame:
    """Return a band's (n_volumes, n_features) values, from which its delayed copies are made."""
    if isinstance(band, EventBand):
        values = band.delayed(0)
    elif centre:  # Delays pad a run with zeros, which then lie at the run's own level.
        values = clean_runs(band.values, codes, detrend=detrend)
    else:
        values = band.values
    return pd.DataFrame(values, columns=band.names)


def _is_matrix(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def _read_file(file: Path) -> pd.DataFrame:
    if not _is_matrix(file):
        return read_table(file, bids=True)
    try:
        values = np.load(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file} is not a NumPy array of numbers: {error}") from error
    values = finite_array(str(file), values)
    if values.ndim not in (1, 2):
        raise ValueError(f"{file} has shape {values.shape}; give (volumes or events, features).")
    return pd.DataFrame(values).add_prefix("npy_")


def _with_events(file: Path, matrix: pd.DataFrame, run: Run) -> pd.DataFrame:
    """Join a matrix to the events of its rows: the table of its name, or else the run's own."""
    beside = [file.with_suffix(suffix) for suffix in (".tsv", ".csv")]
    source = next((table for table in beside if table.is_file()), run.events_file)
    events = None if source is None else read_table(source, bids=True)
    if events is None or len(events) != len(matrix):
        counted = "" if events is None else f" and {source} has {len(events)} events"
        raise ValueError(
            f"{file} has shape {matrix.shape}, but its run has {run.n_volumes} volumes{counted}. "
            f"Give a row for each volume, or for each event, with their onsets in {beside[0].name}."
        )
    joined = events.join(matrix.set_axis(events.index))
    joined.attrs = {"source": str(source)}
    return joined


def _own_events(runs: Runs) -> list[Path]:
    files = []
    for run in runs:
        if run.events_file is None:
            raise ValueError(
                f"No events file was found for {run.name}. Give the raw BIDS folder with --raw, "
                "or each run's events or features with --band NAME=FILES."
            )
        files.append(run.events_file)
    return files


def _lists_onsets(table: pd.DataFrame) -> bool:
    """Tell whether a table has a column of onsets, or FSL's three columns in order of time."""
    if "onset" in map(name_key, table.columns):
        return True
    if list(table.columns) != _FSL_COLUMNS:
        return False
    onsets, durations, _ = numeric_columns(table).T
    return bool((np.diff(onsets) >= 0).all() and (durations >= 0).all())


def _event_band(
    option: str,
    files: list[Path],
    sources: Sequence[Path | pd.DataFrame],
    runs: Runs,
    columns: str | None,
    method: str | None,
) -> EventBand:
    # An event that has features needs no type.
    events = read_events_of_runs(sources, keep_untyped=True)
    if all(table.empty for table in events):
        raise ValueError(f"{files[0]} and the other runs' events files hold no events.")
    conditions = _chosen_conditions(events, columns)
    names = [] if conditions else _feature_columns(option, events, columns)
    values = None
    if names:
        method = method or "lanczos"
        values, n_gaps = _event_values(events, names)
        notes = [f"{listing(names, _NAMES_SHOWN)} of {sum(map(len, events)):,} events"]
        if n_gaps:
            notes.append(f"{n_gaps:,} gaps filled with their column's mean")
    else:
        events = read_events_of_runs(sources)
        if conditions:
            events = [table[table["trial_type"].isin(conditions)] for table in events]
        names = sorted({condition for table in events for condition in table["trial_type"]})
        notes = [describe_events(events)]
    if method:
        notes.append(f"resampled by {method}")

    others = dict.fromkeys(str(c) for table in events for c in table if c not in _EVENT_COLUMNS)
    used = set() if values is None else set(map(name_key, names))
    unused = [column for column in others if name_key(column) not in used]
    if values is not None and len({label for t in events for label in t["trial_type"]}) > 1:
        unused.insert(0, "trial_type")
    notes += _misplaced_events(events, runs)
    if unused:
        notes.append(f"columns not used: {listing(unused, _NAMES_SHOWN)} (see --columns)")
    description = f"{len(names)} from events: {'; '.join(notes)}"
    return EventBand(files, names, events, values, method, runs, description)


def _chosen_conditions(events: list[pd.DataFrame], patterns: str | None) -> list[str]:
    """Return the conditions that the patterns choose; none unless each pattern names one."""
    if patterns is None or patterns.lower() == "none":
        return []
    conditions = sorted({label for table in events for label in table["trial_type"].dropna()})
    keys = {name_key(column) for table in events for column in table}
    chosen = []
    for pattern in map(name_key, patterns.split(",")):
        named = [label for label in conditions if fnmatchcase(name_key(label), pattern)]
        if not named or any(fnmatchcase(key, pattern) for key in keys):  # A column comes first.
            return []
        chosen += named
    return chosen


def _feature_columns(option: str, events: list[pd.DataFrame], patterns: str | None) -> list[str]:
    """Return the columns of events that are features; none if the conditions are."""
    first = next(table for table in events if not table.empty)
    if patterns is not None:
        if patterns.lower() == "none":
            return []
        return list(map(str, select_columns(first, patterns, name=f"--columns of {option}")))
    numbers = first.drop(columns=_EVENT_COLUMNS).select_dtypes(["number", "bool"])
    bookkeeping = set(map(name_key, _BOOKKEEPING))
    names = [
        str(name) for name in numbers.dropna(axis=1, how="all") if name_key(name) not in bookkeeping
    ]
    has_conditions = len({label for table in events for label in table["trial_type"]}) > 1
    if has_conditions and len(names) < _FEWEST_BESIDE_CONDITIONS:
        return []
    return names


def _event_values(events: list[pd.DataFrame], names: list[str]) -> tuple[list[FloatArray], int]:
    """Return each run's (events, features) values, and the number of gaps that were filled."""
    values = [
        numeric_columns(table, names, allow_missing=True)
        if len(table)
        else np.empty((0, len(names)))
        for table in events
    ]
    means = pd.DataFrame(np.vstack(values)).mean().fillna(0).to_numpy()
    n_gaps = sum(int(np.isnan(own).sum()) for own in values)
    return [np.where(np.isnan(own), means, own) for own in values], n_gaps


def _misplaced_events(events: list[pd.DataFrame], runs: Runs) -> list[str]:
    """Check that events are on their runs' clocks, and count those that no volume holds."""
    left_out: Counter[str] = Counter()
    outside: Counter[str] = Counter()
    for table, run in zip(events, runs, strict=True):
        begins = run.timing.start
        ends = begins + run.n_volumes * runs.t_r
        if 0 < begins < runs.t_r:  # Slice-time correction: the first volume still began at 0.
            begins = 0.0
        left_out.update(table.attrs["left_out"])
        outside.update(check_events_in_run(table, begins, ends))

    notes = [f"{count} left out {cause}" for cause, count in left_out.items()]
    notes += [f"{count} {side}" for side, count in outside.items()]
    n_empty = sum(table.empty for table in events)
    if n_empty:
        notes.append(f"no events in {n_empty} of {len(runs)} runs")
    return notes


def _table_band(
    files: list[Path], tables: list[pd.DataFrame], lengths: Sequence[int], columns: str | None
) -> TableBand:
    """Stack the runs' tables, matching their columns by name."""
    spellings: dict[str, str] = {}
    parts: list[pd.DataFrame] = []
    for file, table, length in zip(files, tables, lengths, strict=True):
        if not table.select_dtypes(exclude="number").empty:
            table = read_table(file)  # Unlike events, it may have decimal commas among tabs.
        if columns is not None:
            table = select_columns(table, columns, name="--columns")
        if len(table) != length:
            raise ValueError(
                f"{file} has {len(table)} rows, but its run has {length} volumes. Give one row for "
                "each volume, or an events file with the columns onset and duration."
            )
        names = [spellings.setdefault(name_key(column), str(column)) for column in table.columns]
        parts.append(pd.DataFrame(numeric_columns(table), columns=names))
        odd = listing(sorted(set(names) ^ set(parts[0].columns)), _NAMES_SHOWN)
        if odd:
            raise ValueError(f"{file} and {files[0]} need the same columns, but differ in {odd}.")
    stacked = pd.concat(parts)
    names = list(stacked.columns)
    description = f"{len(names)} from a row for each volume: {listing(names, _NAMES_SHOWN)}"
    n_skipped = sum(len(table.attrs.get("skipped", ())) for table in tables)
    if n_skipped:
        description += f"; {n_skipped} lines of titles or comments skipped"
    return TableBand(files, names, stacked.to_numpy(), description)
