"""What all fits share: the known input, a recording's usable samples, and the settings."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.series import TimeSeries
from neurobasis.kernels._math.regressors import DriveDesign, EventDesign

from .tuning import TUNING

#: Gives the regressors and each of their derivatives, as dense or sparse (samples, conditions).
Design = Callable[[Kernel, Sequence[str]], Any]


@dataclass(frozen=True)
class Stimulus:
    """Events and drives on the recording's clock. Each label and each column is a condition."""

    #: (3, events): onsets, durations and amplitudes.
    events: FloatArray
    #: Each event's place among the `labels`.
    codes: IntArray
    labels: list[Hashable]
    #: None, one, or one for each run that has its own clock.
    drives: tuple[TimeSeries, ...] = ()

    @property
    def n_drive_columns(self) -> int:
        return self.drives[0].values.shape[1] if self.drives else 0

    @cached_property
    def conditions(self) -> list[Hashable]:
        """The events' labels, and then the names of the drive's columns."""
        columns = range(self.n_drive_columns)
        if not self.labels:
            return list(columns)
        if len(columns) == 1:
            return [*self.labels, "drive"]
        return [*self.labels, *(f"drive {column}" for column in columns)]

    @cached_property
    def durations(self) -> FloatArray:
        """The median duration of each condition's events; 0 for a drive."""
        ranked = self.events[1, np.lexsort((self.events[1], self.codes))]
        counts = np.bincount(self.codes, minlength=len(self.labels))
        return np.asarray(
            np.r_[ranked[np.cumsum(counts) - counts // 2 - 1], np.zeros(self.n_drive_columns)]
        )

    def design(self, times: FloatArray, *, levels: bool = False) -> Design:
        """Return the way to the regressors at sorted times.

        A drive is centred, so that it rests at its mean outside its samples. `levels` adds a
        regressor for each span of a drive, whose amplitude stands for another resting level.
        """
        events = EventDesign(times, self.events, self.codes) if self.labels else None
        if events is not None and not self.drives:
            return events

        # Each drive acts on the samples that are nearer to it than to the others.
        ends = np.array([drive.domain for drive in self.drives])
        cuts = np.r_[0, times.searchsorted((ends[:-1, 1] + ends[1:, 0]) / 2), len(times)]
        pieces = []
        first_level = len(self.conditions)
        for drive, start, stop in zip(self.drives, cuts[:-1], cuts[1:], strict=True):
            centred = _centred(drive, levels=levels)
            n_levels = centred.values.shape[1] - self.n_drive_columns
            columns = np.r_[
                len(self.labels) : len(self.conditions), first_level : first_level + n_levels
            ]
            first_level += n_levels
            if stop > start:
                pieces.append(
                    (slice(start, stop), columns, DriveDesign(centred, times[start:stop]))
                )
        if events is None and len(self.drives) == 1:
            return pieces[0][2]

        def regressors(kernel: Kernel, names: Sequence[str]) -> FloatArray:
            stack = np.zeros((1 + len(names), len(times), first_level))
            if events is not None:
                stack[:, :, : len(self.labels)] = events.stacked(kernel, names)
            for rows, columns, design in pieces:
                stack[:, rows, columns] = design(kernel, names)
            return stack

        return regressors


def drive_means(drive: TimeSeries) -> FloatArray:
    """Return the mean of each column's seen values."""
    sums = np.where(drive.mask, drive.values, 0).sum(axis=0)
    means: FloatArray = sums / np.maximum(drive.mask.sum(axis=0), 1)
    return means


def _centred(drive: TimeSeries, *, levels: bool) -> TimeSeries:
    """Centre a drive. `levels` adds a column of ones for each span that its columns cover."""
    seen = drive.mask
    centred = drive.values - drive_means(drive)
    if not levels:
        return TimeSeries(centred, drive.times, seen)
    spans = seen.argmax(axis=0), seen[::-1].argmax(axis=0)
    first = np.unique(spans, axis=1, return_index=True)[1]
    ones = np.ones((len(seen), len(first)))
    return TimeSeries(np.c_[centred, ones], drive.times, np.c_[seen, seen[:, first]])


def dense(regressors: Any) -> FloatArray:
    """Return a design's matrix as an array, also where it is sparse."""
    return regressors if isinstance(regressors, np.ndarray) else regressors.toarray()


@dataclass(frozen=True)
class KnownSettings:
    """The settings of `fit_response`, which describes them."""

    window: tuple[float, float] | None
    edges: str
    #: None leaves the choice to the data.
    drift_degree: int | None
    #: Of the autoregression: 0 is white noise, and None leaves the choice to BIC.
    noise_order: int | None


@dataclass(frozen=True)
class Samples:
    """The samples to fit, with the input and the nuisance terms at their times."""

    #: (channels, samples), zero where hidden. It may be a view of the user's series.
    y: FloatArray
    times: FloatArray
    #: (channels, samples)
    seen: BoolArray
    #: Marks the first sample of each run or window, and of each run.
    starts: BoolArray
    run_starts: BoolArray
    #: (samples, confounds); each run has its own coefficients.
    confounds: FloatArray
    stimulus: Stimulus
    channels: Sequence[Hashable]
    #: Whether a drive's resting level is estimated. Its regressors follow the conditions'.
    levels: bool = False

    @classmethod
    def of(
        cls,
        series: TimeSeries,
        stimulus: Stimulus,
        confounds: FloatArray,
        runs: IntArray,
        segments: IntArray,
    ) -> Self:
        """Take the samples whose number of a run or window, in `segments`, is not −1."""
        rows = slice(None) if segments.min() >= 0 else segments >= 0
        y, seen = series.values[rows].T, series.mask[rows].T
        return cls(
            y=y if seen.all() else np.where(seen, y, 0),
            times=series.times[rows],
            seen=seen,
            starts=np.diff(segments[rows], prepend=-1) != 0,
            run_starts=np.diff(runs[rows], prepend=-1) != 0,
            confounds=confounds[rows],
            stimulus=stimulus,
            channels=range(len(y)),
        )

    @cached_property
    def counts(self) -> IntArray:
        """Each channel's number of seen samples."""
        if self.seen.all():
            return np.full(len(self.y), len(self.times))
        return np.asarray(self.seen.sum(axis=1))

    @cached_property
    def design(self) -> Design:
        return self.stimulus.design(self.times, levels=self.levels)

    @cached_property
    def stretches(self) -> tuple[IntArray, bool]:
        """Each sample's position in its stretch of noise, and whether any stretch is uneven."""
        return positions(self.times, self.seen, self.starts)

    @cached_property
    def interval(self) -> float:
        """The usual time between samples."""
        return float(np.median(np.diff(self.times)))

    @cached_property
    def longest_run(self) -> tuple[float, float]:
        """The first and the last time of the longest run."""
        firsts = self.times[self.run_starts]
        lasts = self.times[np.roll(self.run_starts, -1)]
        longest = np.argmax(lasts - firsts)
        return float(firsts[longest]), float(lasts[longest])

    def of_channels(self, chosen: IntArray) -> Self:
        """Return some of the channels."""
        if len(chosen) == len(self.y):
            return self
        names = [self.channels[channel] for channel in chosen]
        return replace(self, y=self.y[chosen], seen=self.seen[chosen], channels=names)

    def at(self, rows: IntArray) -> Self:
        """Return some of the samples."""
        if len(rows) == len(self.times):
            return self
        return replace(
            self,
            y=self.y[:, rows],
            times=self.times[rows],
            seen=self.seen[:, rows],
            starts=np.diff(np.cumsum(self.starts)[rows], prepend=0) > 0,
            run_starts=np.diff(np.cumsum(self.run_starts)[rows], prepend=0) > 0,
            confounds=self.confounds[rows],
        )

    def complete_parts(self) -> Iterator[tuple[IntArray, IntArray, Self]]:
        """Yield the channels that share their seen samples, those samples, and the two alone."""
        if self.counts.min() == len(self.times):
            yield np.arange(len(self.y)), np.arange(len(self.times)), self
            return
        patterns = np.unique(np.packbits(self.seen, axis=1), axis=0, return_inverse=True)[1]
        for channels in members(patterns.ravel()):
            rows = np.flatnonzero(self.seen[channels[0]])
            yield channels, rows, self.of_channels(channels).at(rows)


@dataclass(frozen=True)
class ChannelFits:
    """What every fit says of the channels that hold more than drift. Its arrays have only those."""

    channels: IntArray
    #: (channels,)
    r2: FloatArray
    partial_r2: FloatArray
    innovation_sd: FloatArray
    drift_degrees: IntArray
    #: (channels, order)
    ar_coefficients: FloatArray
    #: Of the response, the amplitudes, the drift and the confounds.
    n_parameters: float

    @property
    def orders(self) -> IntArray:
        """The order of each channel's noise."""
        return np.asarray(np.count_nonzero(self.ar_coefficients, axis=1))

    @property
    def n_with_noise(self) -> float:
        """The number of parameters, with the noise's."""
        return self.n_parameters + float(np.sum(self.orders + 1))


def members(labels: IntArray) -> list[IntArray]:
    """Return the places of each distinct label, in the labels' order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


def positions(times: FloatArray, seen: BoolArray, starts: BoolArray) -> tuple[IntArray, bool]:
    """Count along stretches, and tell whether any of them is unevenly sampled.

    Stretches break at `starts` and at gaps that are long or rare. Breaking at frequent gaps would
    pass off the many short pieces as independent.
    """
    if len(seen) > 1 and (seen.all() or (seen == seen[0]).all()):
        shared, uneven = positions(times, seen[:1], starts)
        return np.broadcast_to(shared, seen.shape), uneven
    position = np.full(seen.shape, -1)
    segment = np.cumsum(starts)
    uneven = False
    for own, rows in zip(position, map(np.flatnonzero, seen), strict=True):
        intervals = np.diff(times[rows])
        joined = np.diff(segment[rows]) == 0
        if joined.any():
            usual, common = np.quantile(intervals[joined], [0.5, 0.99], method="lower")
            joined &= intervals <= np.clip(1.01 * common, 1.75 * usual, 10 * usual)
            uneven |= bool((np.abs(intervals[joined] / usual - 1) > 0.25).any())
        index = np.arange(len(rows))
        own[rows] = index - np.maximum.accumulate(np.where(np.r_[False, joined], 0, index))
    return position, uneven


def blocks(n_series: int, n_values: int, least: int = 16) -> list[slice]:
    """Split series of so many values each into blocks that fit the processor's cache."""
    size = max(TUNING.values_in_cache // max(n_values, 1), least)
    return [slice(first, first + size) for first in range(0, n_series, size)]


def varying_channels(left: FloatArray, whole: FloatArray, samples: Samples) -> IntArray:
    """List the channels whose sums of squares leave something beyond drift; refuse if none does."""
    varying = np.flatnonzero(left > TUNING.flat * whole)
    if not len(varying):
        raise ValueError(
            f"Channel {samples.channels[0]!r} holds nothing but drift, so it has no response. "
            "Give a channel that varies."
        )
    return varying


def refuse_no_trace(samples: Samples) -> NoReturn:
    """Explain that all regressors are zero, or are drift."""
    raise ValueError(
        f"The input leaves no trace in the samples from {samples.times[0]:g} to "
        f"{samples.times[-1]:g}. Check that it varies, and uses the recording's clock and unit."
    )
