"""Events and drives as users give them, on one clock or on one for each run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.bids import read_events
from neurobasis.core.checks import label_codes
from neurobasis.core.tables import is_frame, label_column
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families.series import TimeSeries, check_series, finite_vector
from neurobasis.kernels._math.known.stimulus import Stimulus

#: The least time between runs that have their own clocks: in seconds, longer than any response.
_BETWEEN_RUNS = 300.0


class Inputs(NamedTuple):
    """The arguments that describe the input, as they were given."""

    onsets: Any = None
    durations: Any = 0.0
    amplitudes: Any = 1.0
    conditions: Any = None
    drive: Any = None


def check_events(onsets: ArrayLike, durations: ArrayLike, amplitudes: ArrayLike) -> FloatArray:
    """Return onsets, durations and amplitudes as the rows of one array."""
    rows = [finite_vector("onsets", onsets)]
    for name, given in (("durations", durations), ("amplitudes", amplitudes)):
        values = finite_vector(name, given)
        if len(values) not in (1, len(rows[0])):
            raise ValueError(
                f"{name} must be one number or one per onset ({len(rows[0])}); found {len(values)}."
            )
        rows.append(np.broadcast_to(values, rows[0].shape))
    if (rows[1] < 0).any():
        raise ValueError(f"durations must be 0 or more; found {rows[1].min():g}.")
    return np.array(rows)


def by_run(inputs: Inputs, n_runs: int) -> list[Inputs]:
    """Split arguments that hold a list with an item for each run. One number serves all."""
    columns = []
    for name, given in inputs._asdict().items():
        if given is None or (name in ("durations", "amplitudes") and np.isscalar(given)):
            given = [given] * n_runs
        elif not isinstance(given, list | tuple) or len(given) != n_runs:
            raise ValueError(
                f"The runs have their own clocks, so {name} must be a list with one item for each "
                f"of the {n_runs}; found {given!r:.60}."
            )
        columns.append(given)
    return [Inputs(*own) for own in zip(*columns, strict=True)]


def join_clocks(
    runs: Sequence[Inputs], times: Sequence[FloatArray]
) -> tuple[Stimulus, list[FloatArray]]:
    """Put the input and the time stamps of all runs on one clock.

    The runs are laid so far apart that no response reaches another's samples, even from an event
    that lies outside its own run. The first keeps its times.
    """
    if runs[0].onsets is None and runs[0].drive is None:
        raise ValueError("Give either onsets or drive, or both.")
    tables, labels = zip(*map(_labelled_events, runs), strict=True)
    drives = [check_series("drive", run.drive) for run in runs if run.drive is not None]
    if len({drive.values.shape[1] for drive in drives}) > 1 or 0 < len(drives) < len(runs):
        raise ValueError("drive must have the same columns in every run.")

    marks = [*times, *(drive.times for drive in drives)]
    marks += [np.r_[table[0], table[0] + table[1]] for table in tables]
    span = np.ptp(np.concatenate(marks))
    offsets = np.ceil(span + max(_BETWEEN_RUNS, span / 2)) * np.arange(len(runs))
    events = np.hstack(tables)
    events[0] += np.repeat(offsets, [table.shape[1] for table in tables])
    for i, drive in enumerate(drives[1:], start=1):
        drives[i] = TimeSeries(drive.values, drive.times + offsets[i], drive.mask)

    codes: IntArray = np.zeros(0, np.intp)
    names = []
    if runs[0].onsets is not None:
        if not events.size:
            raise ValueError("onsets is empty; give at least one event.")
        # A Series keeps a label that is a tuple in one piece.
        listed = pd.Series([label for own in labels for label in own])
        codes, distinct = label_codes("conditions", listed, events.shape[1])
        names = distinct.tolist()
    stimulus = Stimulus(events, codes, names, tuple(drives))
    if len(set(stimulus.conditions)) < len(stimulus.conditions):
        raise ValueError("A condition of the events has the name of the drive. Rename it.")
    return stimulus, [own + offset for own, offset in zip(times, offsets, strict=True)]


def _labelled_events(inputs: Inputs) -> tuple[FloatArray, list[Any]]:
    """Check events whose conditions are listed, are the keys of `onsets`, or stand in a table."""
    onsets, durations, amplitudes, conditions, _ = inputs
    described = conditions is not None or np.any(durations) or np.any(np.not_equal(amplitudes, 1))
    if onsets is None:
        if described:
            raise ValueError("conditions, durations and amplitudes describe events; give onsets.")
        return np.zeros((3, 0)), []
    if is_frame(onsets):
        if described:
            raise ValueError(
                "onsets is a table, so give conditions, durations and amplitudes as its columns "
                "trial_type, duration and modulation."
            )
        table = read_events(onsets, unnamed="events")
        onsets, durations, amplitudes = table["onset"], table["duration"], table["modulation"]
        conditions = label_column(table, "trial_type").tolist()
    elif isinstance(onsets, Mapping):
        if conditions is not None:
            raise ValueError("Give conditions either as the keys of onsets or as a list.")
        parts = {key: finite_vector(f"onsets[{key!r}]", value) for key, value in onsets.items()}
        conditions = [key for key, part in parts.items() for _ in part]
        onsets = np.concatenate([[], *parts.values()])

    events = check_events(onsets, durations, amplitudes)
    n_events = events.shape[1]
    labels = ["events"] * n_events if conditions is None else list(conditions)
    if len(labels) != n_events:
        raise ValueError(
            f"conditions must have one label for each of {n_events} events; found {len(labels)}."
        )
    return events, labels
