"""The one parser of events tables, and the checks that events belong to their run."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_number
from neurobasis.core.tables import TableLike, find_column, label_column, numeric_column, read_table
from neurobasis.core.tables.cells import name_key

#: The columns that may name an event's condition; the first that holds labels is used.
CONDITION_COLUMNS = ("trial_type", "condition")
_FSL_COLUMNS = {"column_1": "onset", "column_2": "duration", "column_3": "modulation"}
#: A code as a program writes it once its column has a gap: 1.0 for 1.
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0+")
#: A run that was stopped early loses a few events. If a larger share misses it, the clocks differ.
_MOST_OUTSIDE = 0.1
#: A cropped recording may lose most of them, but onsets in milliseconds leave it almost none.
_MOST_OUTSIDE_CROPPED = 0.9
#: Seconds. Events this long before a run may be real: they fell among its discarded volumes.
_DISCARDED = 30.0
#: Stimuli are seldom shown for fewer milliseconds than this.
_LEAST_MILLISECONDS = 30.0
#: In lengths of the run: the most that one event, and all events of one condition, can last.
_LONGEST_EVENT, _LONGEST_CONDITION = 2.0, 1.5


def read_events(
    source: TableLike, *, duration: float | None = None, unnamed: str = "event"
) -> pd.DataFrame:
    """Read the events of one run.

    Parameters
    ----------
    source : path or DataFrame
        A table with the column ``onset``, and any of ``duration``, ``trial_type`` (or
        ``condition``) and ``modulation``. A file of three columns of numbers without a header is
        in FSL's format: onset, duration and modulation. Times are in seconds.
    duration : float, optional
        Give every event this duration, whatever the table says.
    unnamed : str
        The condition of all events, if the table names none.

    Returns
    -------
    DataFrame
        One row for each event: ``onset``, ``duration`` (0 for an impulse), ``trial_type`` (text;
        the codes 1 and 1.0 are both ``"1"``) and ``modulation`` (1 unless given), and then the
        table's other columns as they were. Rows without an onset or a type are left out, and
        ``attrs["left_out"]`` counts them by cause.

    Raises
    ------
    ValueError
        If a duration is negative, or is missing although other events of its type have one.

    See Also
    --------
    read_events_of_runs : The same for several runs, whose conditions must agree.
    check_events_in_run : Whether the events fit the run.

    Examples
    --------
    >>> events = read_events(pd.DataFrame({"onset": [2.0, None], "condition": ["go", "press"]}))
    >>> events
       onset  duration trial_type  modulation
    0    2.0       0.0         go         1.0
    >>> events.attrs["left_out"]
    {'without an onset': 1}
    """
    return read_events_of_runs([source], duration=duration, unnamed=unnamed)[0]


def read_events_of_runs(
    sources: Iterable[TableLike],
    *,
    duration: float | None = None,
    unnamed: str = "event",
    keep_untyped: bool = False,
) -> list[pd.DataFrame]:
    """Read the events of several runs, so that a condition is the same in all of them.

    Labels that differ between runs only in letter case or spacing take their first spelling. A
    duration may be missing only if no event of its type has one, in any run.

    Parameters
    ----------
    sources : iterable of path or DataFrame
        One table for each run.
    duration : float, optional
        Give every event this duration, whatever the tables say.
    unnamed : str
        The condition of all events of a table that names none.
    keep_untyped : bool
        Keep the events without a type, as the condition `unnamed`: for a model that pools them all.

    Returns
    -------
    list of DataFrame
        What `read_events` returns, for each run.
    """
    if duration is not None:
        duration = check_number("duration", duration, minimum=0)
    runs = [_parse(source, duration, unnamed, keep_untyped) for source in sources]

    spellings: dict[str, str] = {}
    lasting: set[str] = set()
    for events in runs:
        labels = events["trial_type"]
        agreed = {label: spellings.setdefault(name_key(label), label) for label in labels.unique()}
        events["trial_type"] = labels.map(agreed).astype(str)
        lasting.update(events["trial_type"][events["duration"] > 0])

    for events in runs:
        unknown = events["duration"].isna() & events["trial_type"].isin(lasting)
        if unknown.any():
            label = events["trial_type"][unknown].iloc[0]
            raise ValueError(
                f"{_place(events, unknown)}: the duration is missing, although other events of "
                f"the type {label!r} have one. Fill it in (0 is an impulse) or delete the row."
            )
        events["duration"] = events["duration"].fillna(0.0)
    return runs


def is_events_table(table: pd.DataFrame) -> bool:
    """Tell whether a table has the two columns that BIDS requires of events.

    Parameters
    ----------
    table : DataFrame
        Such as `read_table` returns.

    Returns
    -------
    bool
        Whether it has ``onset`` and ``duration``, in any letter case.
    """
    return _has(table, "onset") and _has(table, "duration")


def describe_left_out(runs: Iterable[pd.DataFrame]) -> str:
    """Say how many rows `read_events` left out, and why.

    Parameters
    ----------
    runs : iterable of DataFrame
        What `read_events` returned for each run.

    Returns
    -------
    str
        Such as "3 events without an onset, 1 event without a type". Empty if none was left out.
    """
    counts: Counter[str] = Counter()
    for events in runs:
        counts.update(events.attrs.get("left_out", {}))
    return ", ".join(f"{n} event{'' if n == 1 else 's'} {cause}" for cause, n in counts.items())


def check_events_in_run(
    events: pd.DataFrame, start: float, stop: float, *, cropped: bool = False
) -> dict[str, int]:
    """Check that events are on their run's clock, and count those that lie outside the run.

    Parameters
    ----------
    events : DataFrame
        What `read_events` returned.
    start, stop : float
        When the run begins and ends, in seconds on the clock of the onsets.
    cropped : bool
        Whether the run may be a part of the session. If the events span more time than the run, up
        to nine tenths of them may then miss it.

    Returns
    -------
    dict
        The numbers of events "before the run" and "after the run", where there are any.

    Raises
    ------
    ValueError
        If the durations seem to be in milliseconds, or if over a tenth of the events miss the run.
        Events in the 30 s before it do not count towards that: BIDS allows negative onsets.

    Warns
    -----
    UserWarning
        If any event lies outside the run.
    """
    source = events.attrs.get("source", "The events")
    onsets = events["onset"].to_numpy()
    ends = onsets + events["duration"].to_numpy()
    late = onsets >= stop
    early = (onsets < start) & (ends <= start)

    sides = {
        f"end before the run starts at {start:g} s": early.sum(),
        f"start after the run ends at {stop:g} s": late.sum(),
    }
    findings = [f"{n} of {len(events)} events {side}" for side, n in sides.items() if n]
    message = (
        f"{source}: {', and '.join(findings)}. Check the time between samples, and that onsets "
        "are in seconds (not milliseconds) on this run's clock."
    )
    # Events that would all fit the run if they were shifted are on another clock, not cropped.
    cropped = cropped and len(events) > 0 and np.ptp(onsets) > stop - start
    share = _MOST_OUTSIDE_CROPPED if cropped else _MOST_OUTSIDE
    if np.sum(late | (ends < start - _DISCARDED)) > share * len(events):
        raise ValueError(f"{message} If they are, delete the events outside the run.")
    refuse_milliseconds(events["duration"], events["trial_type"], stop - start, source)
    if findings:
        warnings.warn(message, stacklevel=2)
    counts = {"before the run": int(early.sum()), "after the run": int(late.sum())}
    return {cause: n for cause, n in counts.items() if n}


def refuse_milliseconds(
    durations: ArrayLike, conditions: ArrayLike, length: float, source: str
) -> None:
    """Refuse durations that a run of this length cannot hold.

    Either one event is far longer than the run, or the events of one condition would overlap
    for most of it.

    Parameters
    ----------
    durations, conditions : array-like of shape (events,)
        Each event's duration, which should be in seconds, and its label.
    length : float
        The length of the run in seconds.
    source : str
        What the message calls the events.

    Raises
    ------
    ValueError
        If the durations seem to be in milliseconds.
    """
    seconds = np.asarray(durations, dtype=float)
    suspect = seconds >= _LEAST_MILLISECONDS
    if not suspect.any():
        return
    codes = pd.factorize(np.asarray(conditions)[suspect])[0]
    total = np.bincount(codes, weights=seconds[suspect]).max()
    within_run = np.bincount(codes, weights=np.minimum(seconds[suspect], length)).max()
    if seconds.max() > _LONGEST_EVENT * length or within_run > _LONGEST_CONDITION * length:
        raise ValueError(
            f"{source}: the durations reach {seconds.max():g} and add up to {total:g} in one "
            f"condition, but the run lasts {length:g} s. If they are in milliseconds, divide them "
            "by 1000."
        )


def _parse(
    source: TableLike, duration: float | None, unnamed: str, keep_untyped: bool
) -> pd.DataFrame:
    """Return the table with its four standard columns first. Missing durations are still NaN."""
    table = read_table(source, text=CONDITION_COLUMNS, bids=True)
    if list(table.columns) == list(_FSL_COLUMNS):
        table = table.rename(columns=_FSL_COLUMNS)
    attrs = dict(table.attrs)

    onsets = numeric_column(table, "onset", allow_missing=True)
    timed = ~np.isnan(onsets)
    labels, used = _conditions(table, unnamed)
    if keep_untyped:
        labels = np.where(pd.isna(labels), unnamed, labels)
    kept = timed & pd.notna(labels)
    left_out = Counter(attrs.get("left_out", {}))
    left_out["without an onset"] += int(np.sum(~timed))
    left_out["without a type"] += int(np.sum(timed & ~kept))
    table = table[kept]

    durations = np.full(len(table), np.nan if duration is None else duration)
    if duration is None and _has(table, "duration"):
        durations = numeric_column(table, "duration", allow_missing=True)
    if (durations < 0).any():
        raise ValueError(
            f"{_place(table, durations < 0)} has a negative duration. Give seconds from each onset."
        )
    modulation = np.ones(len(table))
    if _has(table, "modulation"):
        modulation = numeric_column(table, "modulation")

    standard = {
        "onset": onsets[kept],
        "duration": durations,
        "trial_type": labels[kept],
        "modulation": modulation,
    }
    replaced = [find_column(table, name) for name in [*standard, used] if _has(table, name)]
    events = table.drop(columns=replaced)
    for place, (name, values) in enumerate(standard.items()):
        events.insert(place, name, values)
    events.attrs = attrs | {"left_out": dict(+left_out)}
    return events


def _conditions(table: pd.DataFrame, unnamed: str) -> tuple[Any, str]:
    """Return each row's condition as text, or None, and the column that they come from."""
    for name in CONDITION_COLUMNS:
        if not _has(table, name):
            continue
        texts = table[find_column(table, name)].astype(object).map(_spelling, na_action="ignore")
        if texts.notna().any():
            # This refuses labels such as face and Face, which may be one condition or two.
            spelled = texts.astype(object).to_frame(name)
            spelled.attrs = table.attrs
            label_column(spelled, name, allow_missing=True)
            return texts.to_numpy(object), name
    return np.full(len(table), unnamed, dtype=object), CONDITION_COLUMNS[0]


def _spelling(label: object) -> str | None:
    text = str(label).strip()
    if text.lower() in ("", "n/a"):
        return None
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def _has(table: pd.DataFrame, column: str) -> bool:
    return name_key(column) in map(name_key, table.columns)


def _place(table: pd.DataFrame, wrong: ArrayLike) -> str:
    unit = "line" if table.index.name == "line" else "row"
    return f"{table.attrs.get('source', 'The events')}, {unit} {table.index[np.argmax(wrong)]}"
