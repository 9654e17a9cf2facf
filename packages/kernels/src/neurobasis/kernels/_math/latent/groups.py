"""Streams, the groups of them that the solvers work on, and the filters that whiten their noise.

The noise of a feature has unit variance here, and is described by its partial autocorrelations,
any values of which in (−1, 1) give a stationary process. A sample's *depth* is the number of
samples just before it that the filter uses: the order, or fewer where the noise starts afresh,
as it does after a gap or a hidden value.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families.series import TimeSeries

from .tuning import TUNING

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
#: A first and a last time, or lag.
Span: TypeAlias = tuple[float, float]


@dataclass(frozen=True)
class Observations:
    """Checked streams, with what every latent model needs to know of them."""

    streams: Streams
    #: The times of each stream that count.
    valid: dict[Stream, BoolArray]
    #: Each pair's rows of the loadings.
    rows: dict[Pair, slice]
    #: Each run's first and last time.
    spans: Mapping[Hashable, Span]
    #: The lags that any of the model's responses can reach.
    reach: Span

    @cached_property
    def moments(self) -> tuple[FloatArray, FloatArray]:
        """Each feature's mean and standard deviation over all that was seen."""
        means, deviations = [], []
        for pair in self.rows:
            own = [series for stream, series in self.streams.items() if stream.pair == pair]
            values = np.vstack([s.values for s in own])
            seen = np.vstack([s.mask for s in own])
            hidden = np.flatnonzero(~seen.any(axis=0))
            if len(hidden):
                raise ValueError(f"Feature {hidden[0]} of {pair} is hidden at all times. Drop it.")
            mean = values.mean(axis=0, where=seen)
            deviation = values.std(axis=0, where=seen)
            means.append(mean)
            deviations.append(np.where(deviation > 1e-13 * np.abs(mean), deviation, 0))
        return np.concatenate(means), np.concatenate(deviations)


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
    #: The order of the noise, and the depth of its filter at each time.
    order: int
    depths: IntArray
    #: Equal for groups of one run whose evidence can be added or subtracted.
    key: Hashable

    def weights(self) -> FloatArray:
        """Return the weight of every entry."""
        weights = np.outer(self.rows, self.columns)
        return weights if self.seen is None else weights * self.seen

    @cached_property
    def _delayed(self) -> FloatArray:
        """(delays, times, features): each delay of the values, where an entry is seen."""
        assert self.seen is not None
        return np.array([delayed(self.values, d) * self.seen for d in range(1 + self.order)])

    @cached_property
    def products(self) -> FloatArray:
        """(depths, delays, delays, features): sums of products of the delayed values."""
        size = 1 + self.order
        products = np.zeros((size, size, size, len(self.features)))
        for depth in np.unique(self.depths):
            at = np.flatnonzero(self.depths == depth)
            weights = self.rows[at, None] * (1 if self.seen is None else self.seen[at])
            earlier = np.array([self.values[at - delay] for delay in range(1 + depth)])
            sums = np.einsum("itf,jtf->ijf", earlier * weights, earlier)
            products[depth, : 1 + depth, : 1 + depth] = sums
        return products

    def project(self, loadings: FloatArray) -> FloatArray:
        """Multiply each delay of the values by (features, K), to give (delays, times, K)."""
        if self.seen is not None:
            return self._delayed @ loadings
        projected = self.values @ loadings
        return np.array([delayed(projected, delay) for delay in range(1 + self.order)])

    def correlate(self, courses: FloatArray) -> FloatArray:
        """Apply the transpose of `project`: from (delays, times, K) to (features, K)."""
        if self.seen is not None:
            return np.tensordot(self._delayed, courses, ((0, 1), (0, 1)))
        total = courses[0].copy()
        for delay in range(1, len(courses)):
            total[:-delay] += courses[delay, delay:]
        return np.transpose(total.T @ self.values)


def make_groups(
    observations: Observations,
    place: Callable[[Stream], tuple[int, int]],
    standard: tuple[FloatArray, FloatArray],
    *,
    order: int = 0,
    shares: Mapping[Stream, float] | None = None,
    gap: float | None = None,
) -> dict[Hashable, list[Group]]:
    """Merge the streams of each run. `place` gives a stream's slot and owner.

    `standard` holds what to take off each feature, and what to divide it by. Without `shares`
    every entry has weight 1. With them, a stream's entries sum to its share, spread evenly over
    time and over the features seen at each time.
    """
    streams, valid, rows = observations.streams, observations.valid, observations.rows

    # Streams belong together if they agree in run, response, latent, completeness and times.
    members: dict[tuple[Any, ...], list[Stream]] = {}
    for stream, series in streams.items():
        kept = valid[stream]
        if kept.any():
            key = stream.run, *place(stream), series.mask[kept].all(), series.times[kept].tobytes()
            members.setdefault(key, []).append(stream)

    groups: dict[Hashable, list[Group]] = {}
    for key, own in members.items():
        run, slot, owner, complete, _ = key

        # Lay the streams side by side, as (times, features).
        times = streams[own[0]].times[valid[own[0]]]
        masks = [streams[stream].mask[valid[stream]] for stream in own]
        features = np.r_[tuple(rows[stream.pair] for stream in own)]
        values = np.hstack([streams[stream].values[valid[stream]] for stream in own])
        values -= standard[0][features]
        values /= standard[1][features]
        if not complete:
            values[~np.hstack(masks)] = 0

        # Weigh the entries.
        weights: FloatArray = np.ones(len(times))
        columns: FloatArray = np.ones(len(features))
        seen = [] if complete else [mask.astype(float) for mask in masks]
        if shares is not None:
            sizes = [mask.shape[1] for mask in masks]
            weights = time_weights(times, gap)
            columns = np.repeat([shares[s] / n for s, n in zip(own, sizes, strict=True)], sizes)
            seen = [mask / mask.mean(axis=1, keepdims=True) for mask in seen]
        partial = np.hstack(seen) if seen else None
        depths = sample_depths(times, np.ones((len(times), 1), bool), order)[:, 0]
        group = Group(
            run, slot, owner, times, values, features, weights, columns, partial, order, depths, key
        )
        groups.setdefault(run, []).extend(_split_by_depth(group))
    return groups


def _split_by_depth(group: Group) -> list[Group]:
    """Split a group with hidden entries, so that all features of a part share their filters."""
    if group.seen is None or not group.order:
        return [group]
    seen = group.seen > 0
    depths = sample_depths(group.times, seen, group.order)
    parts = []
    for depth in np.unique(depths[seen]):
        own = group.seen * (depths == depth)
        limited = np.minimum(group.depths, depth)
        parts.append(replace(group, seen=own, depths=limited, key=(group.key, depth)))
    return parts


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


def pair_numbers(rows: dict[Pair, slice]) -> IntArray:
    """Return the number of each feature's pair."""
    return np.repeat(np.arange(len(rows)), [part.stop - part.start for part in rows.values()])


def seen_means(values: FloatArray, seen: BoolArray) -> FloatArray:
    """Return each feature's mean over its seen values, or 0 if it has none."""
    means: FloatArray = values.sum(axis=0, where=seen) / np.maximum(seen.sum(axis=0), 1)
    return means


def sample_depths(times: FloatArray, seen: BoolArray, order: int) -> IntArray:
    """Return the depth of each entry of `seen`, which is (times, features)."""
    depths = np.zeros(seen.shape, np.intp)
    if len(times) > 1:
        intervals = np.diff(times)
        adjacent = intervals <= TUNING.longest_interval * np.median(intervals)
        continues = adjacent[:, None] & seen[:-1]
        for _ in range(order):
            depths[1:] = continues * (depths[:-1] + 1)
    return depths


def whitening_filters(coordinates: FloatArray) -> FloatArray:
    """Return the filter of each depth, (1 + order, depths, delays), and then its derivatives.

    The coordinates are the inverse hyperbolic tangents of the partial autocorrelations. Levinson's
    recursion gives the filters, and a tiny imaginary step in each coordinate gives its derivative.
    """
    order = len(coordinates)
    step = 1e-20
    partial = np.tanh(coordinates + 1j * step * np.eye(1 + order, order, -1))
    filters = np.zeros((1 + order, 1 + order, 1 + order), complex)
    filters[:, 0, 0] = 1
    for depth in range(1, 1 + order):
        k = partial[:, depth - 1, None]
        shorter = filters[:, depth - 1, : depth + 1]
        filters[:, depth, : depth + 1] = (shorter - k * shorter[:, ::-1]) / np.sqrt(1 - k**2)
    return np.concatenate([filters[:1].real, filters[1:].imag / step])


def delayed(values: FloatArray, delay: int) -> FloatArray:
    """Move the rows of an array later by `delay`, and fill the first with zeros."""
    if not delay:
        return values
    moved = np.zeros_like(values)
    moved[delay:] = values[:-delay]
    return moved


def whitened(filters: FloatArray, values: FloatArray) -> FloatArray:
    """Apply one filter for each time, (times, delays), to values of shape (times, columns)."""
    result = filters[:, :1] * values
    for delay in range(1, filters.shape[1]):
        result[delay:] += filters[delay:, delay, None] * values[:-delay]
    return result
