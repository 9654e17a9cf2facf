"""The events of a recording: from a column of codes, a trigger line, or a table of their own."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.bids import check_events_in_run, pair_files, read_events_of_runs
from neurobasis.core.tables import find_column, label_column, name_key, numeric_column
from neurobasis.core.typing import BoolArray, FloatArray, IntArray

from .recordings import Recording, optional_column

#: The condition of events that have no label.
UNNAMED = "events"
#: Breaks within pulses are at least this many times shorter than every rest between pulses.
_CONTRAST = 4
#: Seconds. Breaks up to the first length are a screen's refresh, however brief the flashes between
#: them. Flicker reaches the second, and one lost sample the third.
_REFRESH, _FLICKER, _LOST_SAMPLE = 0.05, 0.25, 0.5


def coded_events(recording: Recording, column: str) -> pd.DataFrame:
    """Read a column in which 0 or nothing is no event, and any other code names a condition.

    If most codes stand in single rows, each row is an impulse. Otherwise every event lasts as
    long as its code.
    """
    table, times = recording.file.table, recording.times
    place = f"{recording.file.path}: column {column!r}"
    given = table[find_column(table, column)]
    if given.dtype.kind == "f" and (given % 1 > 0).any():
        raise ValueError(
            f"{place} holds fractions, where codes are whole numbers or words. If it "
            "is a trigger line, read it with --trigger."
        )
    labels = label_column(table, column, allow_missing=True)
    codes = np.array(["" if label is None else str(label) for label in labels])
    active = ~np.isin(np.char.strip(np.char.lower(codes), "0."), ["", "false"])
    opens = recording.opens
    starts = np.flatnonzero(opens | np.r_[True, codes[1:] != codes[:-1]])
    stops = np.r_[starts[1:], len(codes)][active[starts]]
    starts = starts[active[starts]]
    if not len(starts):
        raise ValueError(f"{place} holds no event: every code is 0 or missing.")
    if active[0] and active[-1] and np.mean(codes == codes[0]) > 0.5:
        raise ValueError(
            f"{place} rests at {codes[0]}, where a column of codes rests at 0. If it "
            "is a trigger line, read it with --trigger."
        )
    if np.mean(stops - starts == 1) > 0.5:
        return _events_at(recording, np.flatnonzero(active)).assign(trial_type=codes[active])
    # A code lasts until the next row, or for one interval at the end of a run.
    ends = np.where(np.roll(opens, -1), times + recording.interval, np.roll(times, -1))[stops - 1]
    events = _events_at(recording, starts)
    return events.assign(duration=ends - times[starts], trial_type=codes[starts])


def triggered_events(
    recording: Recording, column: str, rest: float | None, debounce: float | None
) -> pd.DataFrame:
    """Read a two-level line: an event starts wherever it leaves its resting level.

    A return to rest of up to `debounce` seconds is a break within one pulse, and starts no event.
    By default the line's own rests settle that length.
    """
    away = _away_from_rest(recording, column, rest)
    opens = recording.opens
    starts = np.flatnonzero(away & (opens | ~np.roll(away, 1)))
    stops = np.flatnonzero(away & (np.roll(opens, -1) | ~np.roll(away, -1))) + 1

    # In seconds: each rest between two stretches away, and those two stretches together.
    times = recording.times
    run = np.cumsum(opens)
    widths = times[stops - 1] - times[starts] + recording.interval
    rests = times[starts[1:]] - times[stops[:-1]]
    in_one_run = run[starts[1:]] == run[starts[:-1]]
    if debounce is None:
        around = widths[:-1] + widths[1:]
        debounce = _longest_break(rests[in_one_run], around[in_one_run], recording.interval)
    # The margin is for rounding in the time stamps.
    breaks = in_one_run & (rests <= debounce + 1e-3 * recording.interval)

    events = _events_at(recording, starts[np.r_[True, ~breaks]])
    if breaks.any():
        events.attrs["note"] = (
            f"{breaks.sum()} breaks of up to {rests[breaks].max():.3g} s in {column!r} are taken "
            "for flicker within pulses (--debounce 0 makes each a new event)"
        )
    return events


def _longest_break(rests: FloatArray, around: FloatArray, interval: float) -> float:
    """Return the length up to which rests are breaks within pulses, or 0 if none is.

    Breaks are brief, and form a class of their own, far shorter than all other rests. The rests
    between events that happen to be close do not.
    """
    lengths = np.unique(rests)
    apart = lengths[:-1][lengths[1:] >= _CONTRAST * lengths[:-1]]
    for length in apart[::-1]:
        # Pairs of short pulses, as for a prime and its target, are two events.
        brief = rests <= length
        filled = around[brief].mean() / rests[brief].mean()
        flicker = length <= _FLICKER and filled >= 1
        lost_sample = length < 1.5 * interval and interval <= _LOST_SAMPLE and filled > 2.5
        if length <= _REFRESH or flicker or lost_sample:
            return float(length)
    return 0.0


def _away_from_rest(recording: Recording, column: str, rest: float | None) -> BoolArray:
    """Mark the rows in which a two-level line is not at its resting level."""
    table, place = recording.file.table, f"{recording.file.path}: column {column!r}"
    line = pd.Series(numeric_column(table, column, allow_missing=True))
    # Blanks are the resting level in a column that only marks events, and else lost samples.
    if line.isna().mean() > 0.5 and (line.nunique() < 2 or not (line == (rest or 0)).any()):
        line = line.fillna(rest or 0.0)
    level = line.ffill().bfill().to_numpy()
    middle = (level.min() + level.max()) / 2
    span = np.ptp(level)
    if not span:
        raise ValueError(f"{place} holds no event: it never changes.")
    # Noise about the middle does not switch the line: it must reach the other outer quarter.
    decided = np.abs(level - middle) >= span / 4
    high: BoolArray = (
        pd.Series(np.where(decided, level, np.nan)).ffill().bfill().to_numpy() > middle
    )
    if rest is None and high[0] != (high.mean() > 0.5):
        raise ValueError(
            f"{place} does not start at its commonest level, so its resting level is "
            f"unclear. Give --rest {level.min():g} or --rest {level.max():g}."
        )
    away: BoolArray = high != (high[0] if rest is None else rest > middle)
    # A pulse that falls back without switching the line would be a lost event.
    quiet = np.abs(level - np.median(level[~away]))
    stirred = quiet > max(12 * np.median(quiet[~away]), span / 300)
    pulse = np.cumsum(~stirred)
    lost = stirred & ~np.isin(pulse, pulse[away]) & ((quiet > span / 10) | (level % 1 == 0))
    if lost.any():
        raise ValueError(
            f"{place}, line {table.index[lost.argmax()]}: {level[lost.argmax()]:g} is a "
            f"third level between {level.min():g} and {level.max():g}. If the levels are event "
            "codes, read them with --codes; otherwise remove the stray values."
        )
    return away


def _events_at(recording: Recording, rows: IntArray) -> pd.DataFrame:
    """Return impulses at these rows, in the columns of `read_events` and with their clocks."""
    return pd.DataFrame(
        {
            "onset": recording.times[rows],
            "duration": 0.0,
            "trial_type": UNNAMED,
            "modulation": 1.0,
            "clock": recording.clock[rows],
        }
    )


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
