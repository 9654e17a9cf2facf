"""Recordings and events from tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from neurobasis.core.checks import check_number
from neurobasis.core.tables import (
    find_column,
    label_column,
    numeric_column,
    numeric_columns,
    time_column,
)
from neurobasis.core.typing import BoolArray, FloatArray
from neurobasis.kernels.series import TimeSeries

#: Keyword arguments of `fit_response`.
Events = dict[str, Any]
#: By run: what was added to its own clock, and its last time on that clock.
Clocks = dict[str, tuple[float, float]]
#: Seconds; longer than any response.
_BETWEEN_RUNS = 300.0


def optional_column(table: pd.DataFrame, *names: str) -> Any:
    """Return the first of these columns that the table has, or None."""
    for name in names:
        try:
            return find_column(table, name)
        except ValueError:
            continue
    return None


def read_series(
    table: pd.DataFrame,
    signals: Sequence[str],
    time: str | None,
    interval: float | None,
    others: Sequence[str],
    runs: NDArray[Any] | None = None,
) -> tuple[TimeSeries, list[str], Clocks]:
    """Return the recording, its channels' names, and the clocks of its runs.

    Dates count in seconds from the first row. Runs have their own clocks if the rows are counted
    or the stamps start again. They are then laid apart, so that no response reaches the next.
    """
    clock = optional_column(table, "time") if time is None else find_column(table, time)
    if interval is not None and time is None:
        times = check_number("--interval", interval, above=0) * np.arange(len(table), dtype=float)
    elif clock is None or interval is not None:
        raise ValueError(
            "Give either the column of time stamps with --time, or the seconds between rows with "
            f"--interval. The columns are: {', '.join(map(str, table.columns[:30]))}."
        )
    else:
        times = time_column(table, clock)
        if times.dtype.kind in "mM":
            times = (times - times[0] if times.dtype.kind == "M" else times) / np.timedelta64(
                1, "s"
            )
    clocks = {}
    if runs is not None:
        starts = np.flatnonzero(_opens(runs, len(times)))
        if interval is not None or (np.diff(times)[starts[1:] - 1] <= 0).any():
            sizes = np.diff(starts, append=len(times))
            if interval is not None:
                times = times - np.repeat(times[starts], sizes)
            offsets = np.arange(len(starts)) * np.ceil(np.ptp(times) + _BETWEEN_RUNS)
            for first, size, offset in zip(starts, sizes, offsets, strict=True):
                clocks[str(runs[first])] = offset, times[first + size - 1]
            if len(clocks) < len(starts):
                raise ValueError("A run's label comes back after another's. Give each its own.")
            times = times + np.repeat(offsets, sizes)
    if (wrong := np.diff(times) <= 0).any():
        raise ValueError(
            f"Column {clock!r}, line {table.index[wrong.argmax() + 1]}: time stamps must "
            "increase, and this one repeats or goes back. If a new run starts here, name the "
            "column of runs with --runs. Otherwise sort the rows and merge repeats."
        )
    names = list(dict.fromkeys(find_column(table, name) for name in signals))
    if not names:
        taken = [clock, *(find_column(table, name) for name in others)]
        names = [name for name in table.columns if name not in taken]
        names = [name for name in names if table[name].dtype.kind in "fiu"] or names
        if len(names) != 1:
            listed = ", ".join(map(str, names[:30])) or "none is left"
            raise ValueError(f"Name the column to fit with --signal: {listed}.")
    values = numeric_columns(table, names, allow_missing=True)
    if (empty := np.isnan(values).all(axis=0)).any():
        raise ValueError(f"Column {names[empty.argmax()]!r} holds no value.")
    return TimeSeries(values, times, ~np.isnan(values)), names, clocks


def listed_events(table: pd.DataFrame, runs: str | None, clocks: Clocks) -> Events:
    """Read onset, and any of duration, trial_type and modulation, as BIDS and nilearn name them.

    Where runs have their own clocks, the column `runs` says on which one each onset counts.
    """
    events: Events = {"onsets": numeric_column(table, "onset")}
    if len(clocks) > 1:
        if (name := optional_column(table, str(runs))) is None:
            raise ValueError(
                f"Each run has its own clock, so the events need a column {runs!r} too, with "
                "onsets on that run's clock. For one clock throughout, give its stamps with --time."
            )
        labels, onsets = _filled(label_column(table, name), ""), events["onsets"]
        for label in dict.fromkeys(labels.tolist()):
            if label not in clocks:
                raise ValueError(
                    f"The events name the run {label!r}, but those of the recording are: "
                    f"{', '.join(clocks)}."
                )
            if np.median(onsets[labels == label]) > clocks[label][1]:
                raise ValueError(
                    f"Most events of run {label!r} follow its end at {clocks[label][1]:g}. Give "
                    "onsets in seconds on each run's own clock."
                )
        events["onsets"] = onsets + [clocks[label][0] for label in labels]
    if (name := optional_column(table, "duration")) is not None:
        events["durations"] = np.nan_to_num(numeric_column(table, name, allow_missing=True))
    if (name := optional_column(table, "modulation")) is not None:
        events["amplitudes"] = numeric_column(table, name)
    if (name := optional_column(table, "trial_type", "condition")) is not None:
        kinds = label_column(table, name, allow_missing=True)
        events["conditions"] = _filled(kinds, "n/a") if kinds.dtype.kind not in "iu" else kinds
    return events


def coded_events(
    table: pd.DataFrame, column: str, times: FloatArray, runs: NDArray[Any] | None
) -> Events:
    """Read a column in which 0 or nothing is no event, and any other code names a condition.

    If most codes stand in single rows, each row is an impulse. Otherwise every event lasts as
    long as its code.
    """
    given = table[find_column(table, column)]
    if given.dtype.kind == "f" and (given % 1 > 0).any():
        raise ValueError(
            f"Column {column!r} holds fractions, where codes are whole numbers or words. If it "
            "is a trigger line, read it with --trigger."
        )
    codes = _filled(label_column(table, column, allow_missing=True), "")
    active = ~np.isin(np.char.strip(np.char.lower(codes), "0."), ["", "false"])
    opens = _opens(runs, len(codes))
    starts = np.flatnonzero(opens | np.r_[True, codes[1:] != codes[:-1]])
    stops = np.r_[starts[1:], len(codes)][active[starts]]
    starts = starts[active[starts]]
    if not len(starts):
        raise ValueError(f"Column {column!r} holds no event: every code is 0 or missing.")
    if active[0] and active[-1] and np.mean(codes == codes[0]) > 0.5:
        raise ValueError(
            f"Column {column!r} rests at {codes[0]}, where a column of codes rests at 0. If it "
            "is a trigger line, read it with --trigger."
        )
    if np.mean(stops - starts == 1) > 0.5:
        return {"onsets": times[active], "conditions": codes[active]}
    last = times + np.median(np.diff(times))
    ends = np.where(np.roll(opens, -1), last, np.roll(times, -1))[stops - 1]
    return {"onsets": times[starts], "durations": ends - times[starts], "conditions": codes[starts]}


def triggered_events(
    table: pd.DataFrame,
    column: str,
    times: FloatArray,
    runs: NDArray[Any] | None,
    rest: float | None,
) -> Events:
    """Read a two-level line: an event starts wherever it leaves its resting level."""
    line = pd.Series(numeric_column(table, column, allow_missing=True))
    # Blanks are the resting level in a column that only marks events, and else lost samples.
    if line.isna().mean() > 0.5 and (line.nunique() < 2 or not (line == (rest or 0)).any()):
        line = line.fillna(rest or 0.0)
    level = line.ffill().bfill().to_numpy()
    middle, span = (level.min() + level.max()) / 2, np.ptp(level)
    if not span:
        raise ValueError(f"Column {column!r} holds no event: it never changes.")
    # Noise about the middle does not switch the line: it must reach the other outer quarter.
    decided = np.abs(level - middle) >= span / 4
    high: BoolArray = (
        pd.Series(np.where(decided, level, np.nan)).ffill().bfill().to_numpy() > middle
    )
    if rest is None and high[0] != (high.mean() > 0.5):
        raise ValueError(
            f"Column {column!r} does not start at its commonest level, so its resting level is "
            f"unclear. Give --rest {level.min():g} or --rest {level.max():g}."
        )
    away = high != (high[0] if rest is None else rest > middle)
    # A pulse that falls back without switching the line would be a lost event.
    quiet = np.abs(level - np.median(level[~away]))
    stirred = quiet > max(12 * np.median(quiet[~away]), span / 300)
    pulse = np.cumsum(~stirred)
    if (
        lost := stirred & ~np.isin(pulse, pulse[away]) & ((quiet > span / 10) | (level % 1 == 0))
    ).any():
        raise ValueError(
            f"Column {column!r}, line {table.index[lost.argmax()]}: {level[lost.argmax()]:g} is a "
            f"third level between {level.min():g} and {level.max():g}. If the levels are event "
            "codes, read them with --codes; otherwise remove the stray values."
        )
    return {"onsets": times[away & (_opens(runs, len(away)) | ~np.roll(away, 1))]}


def _opens(runs: NDArray[Any] | None, n: int) -> BoolArray:
    """Mark the first row of each run."""
    return np.append(True, np.zeros(n - 1, bool) if runs is None else runs[1:] != runs[:-1])


def _filled(labels: Any, missing: str) -> Any:
    return np.array([missing if pd.isna(label) or label == "" else str(label) for label in labels])
