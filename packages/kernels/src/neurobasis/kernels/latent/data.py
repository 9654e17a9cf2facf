"""Nested recordings, and the groups of streams that the solvers work on."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels.response import Response, refuse_envelope, within
from neurobasis.kernels.series import TimeSeries, check_series

#: participant → modality → TimeSeries, or participant → run → modality → TimeSeries.
Data: TypeAlias = Mapping[Any, Mapping[Any, Any]]
#: (participant, modality): what owns a set of loadings.
Pair: TypeAlias = tuple[Hashable, Hashable]


class Stream(NamedTuple):
    """Where a series belongs. `run` is None in data without runs."""

    participant: Hashable
    run: Hashable
    modality: Hashable

    @property
    def pair(self) -> Pair:
        return self.participant, self.modality

    def __str__(self) -> str:
        path = self.pair if self.run is None else self
        return "data" + "".join(f"[{key!r}]" for key in path)


Streams: TypeAlias = dict[Stream, TimeSeries]


def flatten(data: Data) -> Streams:
    """Check nested recordings and list their streams. None stands for an absent one."""

    def items(name: str, level: Any) -> Iterator[tuple[Any, Any]]:
        if not isinstance(level, Mapping):
            raise TypeError(
                f"{name} must be a dict, as in data[participant][modality] = TimeSeries(values, "
                f"times), or with a run before the modality; found {type(level).__name__}."
            )
        return ((key, value) for key, value in level.items() if value is not None)

    streams: Streams = {}
    for participant, level in items("data", data):
        for key, value in items(f"data[{participant!r}]", level):
            nested = isinstance(value, Mapping)
            for modality, series in items("", value) if nested else [(key, value)]:
                stream = Stream(participant, key if nested else None, modality)
                streams[stream] = check_series(str(stream), series)
    if not streams:
        raise ValueError("data holds no TimeSeries.")
    if len({stream.run is None for stream in streams}) > 1:
        raise ValueError("data names runs for some streams and not for others. Name them for all.")
    return streams


def nest(flat: Mapping[Any, Any]) -> Any:
    """Turn a dict by paths into nested dicts, leaving out the levels that are None."""
    root: dict[Any, Any] = {}
    for path, value in flat.items():
        keys, level = [None, *(key for key in path if key is not None)], root
        for key in keys[:-1]:
            level = level.setdefault(key, {})
        level[keys[-1]] = value
    return root.get(None, {})


def domains(streams: Streams) -> dict[Hashable, tuple[float, float]]:
    """Return each run's first and last seen time."""
    found: dict[Hashable, tuple[float, float]] = {}
    for stream, series in streams.items():
        ends = (*series.domain, *found.get(stream.run, ()))
        found[stream.run] = min(ends), max(ends)
    if any(a == b for a, b in found.values()):
        raise ValueError("A run is seen at one time only; it needs at least two.")
    return found


def feature_rows(streams: Streams) -> dict[Pair, slice]:
    """Give each pair its rows of the loadings, and check its number of features."""
    rows: dict[Pair, slice] = {}
    total = 0
    for stream, series in streams.items():
        if stream.pair not in rows:
            rows[stream.pair] = slice(total, total := total + series.values.shape[1])
        check_features(stream, series, rows[stream.pair])
    return rows


def check_features(stream: Stream, series: TimeSeries, rows: slice) -> None:
    """Refuse a stream whose features are not those of its pair."""
    if series.values.shape[1] != rows.stop - rows.start:
        raise ValueError(
            f"{stream} has {series.values.shape[1]} features, but that participant and modality "
            f"have {rows.stop - rows.start} elsewhere. Mask missing features; do not drop them."
        )


def feature_moments(streams: Streams, rows: dict[Pair, slice]) -> tuple[FloatArray, FloatArray]:
    """Return each feature's mean and standard deviation over all that was seen."""
    means, deviations = [], []
    for pair in rows:
        own = [series for stream, series in streams.items() if stream.pair == pair]
        values, seen = np.vstack([s.values for s in own]), np.vstack([s.mask for s in own])
        if not seen.any(axis=0).all():
            raise ValueError(
                f"Feature {seen.any(axis=0).argmin()} of {pair} is hidden at all times. Drop it."
            )
        mean, deviation = values.mean(axis=0, where=seen), values.std(axis=0, where=seen)
        means.append(mean)
        deviations.append(np.where(deviation > 1e-13 * np.abs(mean), deviation, 0))
    return np.concatenate(means), np.concatenate(deviations)


def valid_rows(
    streams: Streams,
    responses: Mapping[Hashable, Response],
    spans: Mapping[Hashable, tuple[float, float]],
    edges: str,
) -> dict[Stream, BoolArray]:
    """Mark the times that count."""
    valid = {}
    for stream, series in streams.items():
        envelope = responses[stream.modality].support_envelope() if edges == "drop" else (0.0, 0.0)
        valid[stream] = series.mask.any(axis=1) & within(series.times, spans[stream.run], envelope)
    return valid


def require_rows(
    valid: dict[Stream, BoolArray],
    responses: Mapping[Hashable, Response],
    spans: Mapping[Hashable, tuple[float, float]],
) -> None:
    """Refuse a pair or a run of which nothing is left."""
    pairs = {stream.pair for stream, rows in valid.items() if rows.any()}
    runs = {stream.run for stream, rows in valid.items() if rows.any()}
    for stream in valid:
        if stream.pair not in pairs or stream.run not in runs:
            refuse_envelope(str(stream), responses[stream.modality], spans[stream.run])


def require_overlap(streams: Streams, responses: Mapping[Hashable, Response]) -> None:
    """Refuse to estimate the lag of a modality that shares no time with any other."""
    reached: dict[Hashable, list[tuple[Hashable, float, float]]] = {}
    for stream, series in streams.items():
        (a, b), (low, high) = series.domain, responses[stream.modality].support_envelope()
        reached.setdefault(stream.run, []).append((stream.modality, a - high, b - low))
    linked = {
        modality
        for own in map(set, reached.values())
        for modality, a, b in own
        if any(other != modality and a <= d and c <= b for other, c, d in own)
    }
    for modality, response in responses.items():
        if len(responses) > 1 and "lag" in response.free_parameters and modality not in linked:
            raise ValueError(
                f"{modality!r} shares no time with another modality in any run, so its lag cannot "
                "be estimated. Check that the streams of a run use one clock."
            )


def require_one_unit(
    streams: Streams, responses: Mapping[Hashable, Response], scale: float
) -> None:
    """Refuse to estimate a response from time stamps that must be in milliseconds.

    `scale` is the time over which the model lets the latent change.
    """
    spans: dict[Hashable, float] = {}
    starts: dict[Hashable, float] = {}
    intervals: dict[Hashable, float] = {}
    for (_, _, modality), series in streams.items():
        if len(series.times) > 1:
            spans[modality] = max(spans.get(modality, 0), float(np.ptp(series.times)))
            starts[modality] = min(starts.get(modality, np.inf), series.times[0])
            interval = float(np.median(np.diff(series.times)))
            intervals[modality] = min(intervals.get(modality, np.inf), interval)
    free = [modality for modality in spans if responses[modality].free_parameters]
    for long, short in itertools.permutations(spans, 2):
        aligned = abs(starts[long] / 1000 - starts[short]) < spans[short]
        if aligned and 500 < spans[long] / spans[short] < 2000 and (long in free or short in free):
            raise ValueError(
                f"{long!r} spans {spans[long]:g} and {short!r} only {spans[short]:g}, so one seems "
                "to be in milliseconds and the other in seconds. Give all times in one unit."
            )
    for modality in free:
        reach = np.ptp(responses[modality].support_envelope())
        unresolved = intervals[modality] > 2 * reach and min(intervals.values()) > 2 * scale
        # Stamps in milliseconds would still have to cover a whole response.
        if unresolved and spans[modality] > 1000 * reach:
            raise ValueError(
                f"The samples of {modality!r} are {intervals[modality]:g} apart, but its response "
                f"spans {reach:.3g} and the latent changes within {scale:.3g}, which no stream "
                "resolves. If the time stamps are in milliseconds, divide them by 1000. If not, "
                "lengthen latent_dt or length_scale."
            )


@dataclass(frozen=True)
class Group:
    """Streams of one run with the same response, latent and times, side by side.

    The weight of an entry is ``rows[i] * columns[f] * seen[i, f]``.
    """

    run: Hashable
    #: The number of its response, and of its latent within the run.
    slot: int
    owner: int
    times: FloatArray
    #: (times, features), zero where hidden.
    values: FloatArray
    #: Its features' rows of the loadings.
    features: IntArray
    rows: FloatArray
    columns: FloatArray
    #: None if every entry is seen.
    seen: FloatArray | None

    def weights(self) -> FloatArray:
        """Return the weight of every entry."""
        weights = np.outer(self.rows, self.columns)
        return weights if self.seen is None else weights * self.seen


def make_groups(
    streams: Streams,
    valid: dict[Stream, BoolArray],
    rows: dict[Pair, slice],
    place: Callable[[Stream], tuple[int, int]],
    standard: tuple[FloatArray, FloatArray] | None = None,
    shares: Mapping[Stream, float] | None = None,
    gap: float | None = None,
) -> dict[Hashable, list[Group]]:
    """Merge the streams of each run. `place` gives a stream's slot and owner.

    Without `shares` every entry has weight 1. With them, a stream's entries sum to its share,
    spread evenly over time and over the features seen at each time.
    """
    members: dict[tuple[Any, ...], list[Stream]] = {}
    for stream, series in streams.items():
        if (kept := valid[stream]).any():
            key = stream.run, *place(stream), series.mask[kept].all(), series.times[kept].tobytes()
            members.setdefault(key, []).append(stream)
    groups: dict[Hashable, list[Group]] = {}
    for (run, slot, owner, complete, _), own in members.items():
        times = streams[own[0]].times[valid[own[0]]]
        masks = [streams[stream].mask[valid[stream]] for stream in own]
        features = np.r_[tuple(rows[stream.pair] for stream in own)]
        values = np.hstack([streams[stream].values[valid[stream]] for stream in own])
        if standard is not None:
            values = (values - standard[0][features]) / standard[1][features]
        values[~np.hstack(masks)] = 0
        weights: FloatArray = np.ones(len(times))
        columns: FloatArray = np.ones(len(features))
        seen = [] if complete else [mask.astype(float) for mask in masks]
        if shares is not None:
            sizes = [mask.shape[1] for mask in masks]
            weights = time_weights(times, gap)
            columns = np.repeat([shares[s] / n for s, n in zip(own, sizes, strict=True)], sizes)
            seen = [mask / mask.mean(axis=1, keepdims=True) for mask in seen]
        partial = np.hstack(seen) if seen else None
        group = Group(run, slot, owner, times, values, features, weights, columns, partial)
        groups.setdefault(run, []).append(group)
    return groups


def time_weights(times: FloatArray, gap: float | None) -> FloatArray:
    """Return trapezoid weights that sum to 1 and do not bridge gaps."""
    if len(times) == 1:
        return np.ones(1)
    steps = np.diff(times)
    usual = float(np.median(steps))
    halves = np.where(steps > (2 * usual if gap is None else gap) * (1 + 1e-6), 0, steps / 2)
    weights = np.r_[halves, 0] + np.r_[0, halves]
    weights[weights == 0] = usual
    scaled: FloatArray = weights / weights.sum()
    return scaled
