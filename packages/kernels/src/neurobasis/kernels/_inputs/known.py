"""A recording with its events, drives and confounds: from arguments to the samples to fit."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.bids import read_events, refuse_milliseconds
from neurobasis.core.checks import check_choice, check_integer, check_number, label_codes
from neurobasis.core.images import confound_matrix
from neurobasis.core.memory import require_memory
from neurobasis.core.tables import is_frame, label_column
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families.response import FreeForm, Response, refuse_envelope, within
from neurobasis.kernels._families.series import TimeSeries, check_series, finite_vector
from neurobasis.kernels._math.known.samples import KnownSettings, Samples, Stimulus

#: The least time between runs that have their own clocks: in seconds, longer than any response.
_BETWEEN_RUNS = 300.0
#: A response that may be longer than this is not in seconds.
_MOST_REACH = 500.0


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


@dataclass(frozen=True)
class Experiment:
    """A recording, and the input that it responds to, on one clock."""

    series: TimeSeries
    stimulus: Stimulus
    #: The number of each sample's run, which rises wherever the label changes.
    runs: IntArray
    #: (samples, confounds), with the cosines of a high-pass filter.
    confounds: FloatArray
    channels: list[Hashable]
    #: The first and the last seen time on each of the clocks that were joined.
    domains: list[tuple[float, float]]
    #: Marks the times at which any channel was seen.
    seen: BoolArray

    @property
    def domain(self) -> tuple[float, float]:
        """The first and the last seen time of all."""
        return self.domains[0][0], self.domains[-1][1]


def check_settings(
    experiment: Experiment,
    *,
    window: tuple[float, float] | None,
    drift: str | int,
    noise: str | int,
    edges: str,
) -> KnownSettings:
    """Check the arguments of `fit_response` that say how to fit."""
    order, degree = None, None
    if not isinstance(noise, str):
        order = check_integer("noise", noise, minimum=0, maximum=len(experiment.runs) // 2)
    elif check_choice("noise", noise, ["ar", "white"]) == "white":
        order = 0
    if isinstance(drift, str):
        check_choice("drift", drift, ["auto"])
    else:
        degree = check_integer("drift", drift, minimum=0, maximum=50)
    if window is not None and not experiment.stimulus.labels:
        raise ValueError("A window lies around events; a drive has none.")
    return KnownSettings(
        window=window,
        edges=check_choice("edges", edges, ["extend", "drop"]),
        drift_degree=degree,
        noise_order=order,
    )


def check_experiment(
    series: TimeSeries | Sequence[TimeSeries],
    inputs: Inputs,
    *,
    runs: ArrayLike | None,
    confounds: Any,
    high_pass: float | None,
    channels: Sequence[Hashable] | None,
) -> Experiment:
    """Check a recording, or a list of runs on their own clocks, with all that describes it."""
    if isinstance(series, list | tuple) and series and isinstance(series[0], TimeSeries):
        parts = [check_series(f"series[{i}]", part) for i, part in enumerate(series)]
        if len({part.values.shape[1] for part in parts}) > 1:
            raise ValueError("series must have the same channels in every run.")
        stimulus, times = join_clocks(by_run(inputs, len(parts)), [part.times for part in parts])
        values, mask = (np.vstack([getattr(p, name) for p in parts]) for name in ("values", "mask"))
        joined = TimeSeries(values, np.concatenate(times), mask)
        clocks = np.repeat(np.arange(len(parts)), list(map(len, times)))
    else:
        joined = check_series("series", series)
        stimulus = join_clocks([inputs], [joined.times])[0]
        clocks = np.zeros(len(joined.times), np.intp)

    n_samples, n_channels = joined.values.shape
    names = list(range(n_channels) if channels is None else channels)
    if len(names) != n_channels:
        raise ValueError(f"channels must hold {n_channels} names; found {len(names)}.")
    changes = np.diff(clocks) != 0
    if runs is not None:
        changes |= np.diff(label_codes("runs", runs, n_samples)[0]) != 0
    numbers = np.r_[0, np.cumsum(changes)]

    nuisance = np.zeros((n_samples, 0))
    if confounds is not None:
        nuisance = confound_matrix(confounds, numbers)
    if high_pass is not None:
        cosines = _cosines(joined.times, numbers, check_number("high_pass", high_pass, above=0))
        nuisance = np.c_[nuisance, cosines]
    seen = joined.mask[:, 0] if joined.mask[:, 0].all() else np.asarray(joined.mask.any(axis=1))
    spans = np.split(joined.times[seen], np.flatnonzero(np.diff(clocks[seen])) + 1)
    domains = [(float(span[0]), float(span[-1])) for span in spans]
    return Experiment(joined, stimulus, numbers, nuisance, names, domains, seen)


def _cosines(times: FloatArray, runs: IntArray, cutoff: float) -> FloatArray:
    """Return each run's discrete cosines up to a frequency. Shorter runs have columns of zeros."""
    interval = np.median(np.diff(times))
    if cutoff * interval > 0.25:
        raise ValueError(
            f"high_pass is a frequency, and {cutoff:g} would leave little of samples that are "
            f"{interval:g} apart. For a period of 128 s, give 1/128."
        )
    firsts = times[np.searchsorted(runs, runs)]
    lengths = times[np.searchsorted(runs, runs, side="right") - 1] - firsts + interval
    count = int(2 * lengths.max() * cutoff)
    require_memory(
        48.0 * len(times) * count,
        f"A high-pass filter of {count:,} cosines",
        "Filter or downsample the recording first.",
    )
    halves = np.arange(1, count + 1)
    phases = np.pi * (times - firsts + interval / 2) / lengths
    return np.asarray(np.cos(np.outer(phases, halves)) * (halves <= 2 * lengths[:, None] * cutoff))


def select_samples(
    experiment: Experiment, response: Response | FreeForm, settings: KnownSettings
) -> tuple[Samples, IntArray]:
    """Return the samples to fit, and for each time the number of its run or window, or −1."""
    series, stimulus = experiment.series, experiment.stimulus
    valid = experiment.seen.copy()
    segments = experiment.runs

    if settings.edges == "drop":
        domains = [drive.domain for drive in stimulus.drives] or experiment.domains
        envelope = response.support_envelope()
        valid &= np.any([within(series.times, domain, envelope) for domain in domains], axis=0)
        if not valid.any():
            refuse_envelope("the recording", response, domains[0])
    if settings.window is not None:
        windows = _windows(series.times, stimulus.events[0], settings.window)
        valid &= windows >= 0
        segments = segments + windows
        if not valid.any():
            raise ValueError("No window holds a sample. Check that onsets use the same clock.")

    segments = np.where(valid, segments, -1)
    samples = Samples.of(series, stimulus, experiment.confounds, experiment.runs, segments)
    samples = replace(samples, channels=experiment.channels, levels=settings.edges == "extend")
    _require_enough(samples, response, settings)
    return samples, segments


def _require_enough(
    samples: Samples, response: Response | FreeForm, settings: KnownSettings
) -> None:
    """Refuse a fit with too few samples for its unknowns."""
    unknowns = len(samples.stimulus.conditions)
    if isinstance(response, Response):
        unknowns += len(response.free_parameters)
    degree = 1 if settings.drift_degree is None else settings.drift_degree
    unknowns += (degree + 1) * int(samples.starts.sum())
    if samples.confounds.size:
        sizes = np.add.reduceat(np.abs(samples.confounds), np.flatnonzero(samples.run_starts))
        unknowns += int(np.count_nonzero(sizes))
    fewest = samples.counts.min()
    if fewest <= unknowns:
        raise ValueError(
            f"A channel has {fewest} usable samples for {unknowns} unknowns. Use longer windows, "
            "a lower drift, or fewer conditions or confounds."
        )


def _windows(times: FloatArray, onsets: FloatArray, window: tuple[float, float]) -> IntArray:
    """Number the joined windows, and return each sample's number, or −1."""
    ends = finite_vector("window", window)
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise ValueError(f"window must be (start, stop) around an onset; found {window!r}.")
    slack = 8 * np.spacing(np.abs(times).max())
    onsets = np.sort(onsets)
    number = np.cumsum(np.r_[False, np.diff(onsets) >= ends[1] - ends[0]])
    latest = np.searchsorted(onsets + ends[0] - slack, times, side="right") - 1
    return np.where((latest >= 0) & (times <= onsets[latest] + ends[1] + slack), number[latest], -1)


def check_durations(experiment: Experiment, reach: float) -> None:
    """Refuse durations that the recording cannot hold. `reach` is the length of the response."""
    stimulus, (first, last) = experiment.stimulus, experiment.domain
    if stimulus.labels and can_be_seconds(reach):
        refuse_milliseconds(stimulus.events[1], stimulus.codes, last - first, "The events")


def can_be_seconds(reach: float) -> bool:
    """Tell whether a response whose envelope is this long can be in seconds."""
    return 0 < reach < _MOST_REACH
