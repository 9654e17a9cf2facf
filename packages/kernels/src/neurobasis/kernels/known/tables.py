"""Recordings and events from tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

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
_NO_EVENT = {"", "0", "0.0", "false"}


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
) -> tuple[TimeSeries, list[str]]:
    """Return the recording and its channels' names. Dates count in seconds from the first row."""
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
        if (wrong := np.diff(times) <= 0).any():
            raise ValueError(
                f"Column {clock!r}, line {table.index[wrong.argmax() + 1]}: time stamps must "
                "increase, and this one repeats or goes back. Sort the rows and merge repeats."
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
    return TimeSeries(values, times, ~np.isnan(values)), names


def listed_events(table: pd.DataFrame) -> Events:
    """Read onset, and any of duration, trial_type and modulation, as BIDS and nilearn name them."""
    events: Events = {"onsets": numeric_column(table, "onset")}
    if (name := optional_column(table, "duration")) is not None:
        events["durations"] = np.nan_to_num(numeric_column(table, name, allow_missing=True))
    if (name := optional_column(table, "modulation", "amplitude")) is not None:
        events["amplitudes"] = numeric_column(table, name)
    if (name := optional_column(table, "trial_type", "condition")) is not None:
        labels = label_column(table, name, allow_missing=True)
        events["conditions"] = _filled(labels, "n/a") if labels.dtype.kind not in "iu" else labels
    return events


def coded_events(table: pd.DataFrame, column: str, times: FloatArray) -> Events:
    """Read a column in which 0 or nothing is no event, and any other code names a condition.

    Codes that stand in single rows are impulses. If any is held over several rows, every event
    lasts as long as its code.
    """
    codes = _filled(label_column(table, column, allow_missing=True), "")
    active = ~np.isin(np.char.lower(codes), list(_NO_EVENT))
    starts = np.flatnonzero(np.r_[True, codes[1:] != codes[:-1]])
    stops = np.r_[starts[1:], len(codes)][active[starts]]
    starts = starts[active[starts]]
    if not len(starts):
        raise ValueError(f"Column {column!r} holds no event: every code is 0 or missing.")
    if active[0] and active[-1] and np.mean(codes == codes[0]) > 0.5:
        raise ValueError(
            f"Column {column!r} rests at {codes[0]}, where a column of codes rests at 0. If it "
            "is a trigger line, read it with --trigger."
        )
    events: Events = {"onsets": times[starts], "conditions": codes[starts]}
    if (stops - starts).max() > 1:
        events["durations"] = np.r_[times, 2 * times[-1] - times[-2]][stops] - times[starts]
    return events


def triggered_events(
    table: pd.DataFrame, column: str, times: FloatArray, rest: float | None
) -> Events:
    """Read a two-level line: an event starts wherever it leaves its resting level."""
    level = (
        pd.Series(numeric_column(table, column, allow_missing=True)).fillna(rest or 0.0).to_numpy()
    )
    middle = (level.min() + level.max()) / 2
    high: BoolArray = level > middle
    if rest is None and high[0] != (high.mean() > 0.5):
        raise ValueError(
            f"Column {column!r} does not start at its commonest level, so its resting level is "
            f"unclear. Give --rest {level.min():g} or --rest {level.max():g}."
        )
    away = high != (high[0] if rest is None else rest > middle)
    starts = np.flatnonzero(away & ~np.r_[False, away[:-1]])
    if not high.any():
        raise ValueError(f"Column {column!r} holds no event: it never changes.")
    return {"onsets": times[starts]}


def _filled(labels: Any, missing: str) -> Any:
    return np.array([missing if pd.isna(label) or label == "" else str(label) for label in labels])
