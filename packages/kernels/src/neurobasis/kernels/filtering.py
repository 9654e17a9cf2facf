"""Exact responses to events and to sampled drives, at any times.

An impulse gives the kernel h, a step its integral and a ramp its second integral. Boxes and
piecewise linear drives are sums of these, so nothing is sampled on a finer grid.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.memory import require_memory
from neurobasis.core.typing import FloatArray, IntArray

from .checks import finite_vector
from .families.base import Kernel, check_kernel
from .series import TimeSeries, check_series

_PAIRS_AT_ONCE = 2**19
_CELLS, _DEGREE = 256, 7
_CACHED = 2**13


def regressor(
    kernel: Kernel,
    times: ArrayLike,
    onsets: ArrayLike,
    durations: ArrayLike = 0.0,
    amplitudes: ArrayLike = 1.0,
) -> FloatArray:
    """Return the exact response to a set of events.

    Parameters
    ----------
    kernel : Kernel
    times : array-like of shape (times,)
        Where to evaluate it, in any order.
    onsets : array-like of shape (events,)
        Events may overlap or coincide, and then add up.
    durations, amplitudes : float or array-like of shape (events,)
        An event is a box of that length and height. One of duration 0 is an impulse whose mass
        is its amplitude.

    Returns
    -------
    ndarray of shape (times,)

    Examples
    --------
    >>> from neurobasis.kernels import Gamma
    >>> regressor(Gamma(), [10.0, 12.0, 60.0], onsets=[10.0]).round(4)
    array([0.    , 0.6251, 0.    ])
    """
    check_kernel("kernel", kernel)
    times = finite_vector("times", times)
    events = check_events(onsets, durations, amplitudes)
    order = np.argsort(times, kind="stable")
    total = np.zeros(len(times))
    for integrations, rows, _, lags, weights in _event_terms(times[order], events, kernel.support):
        values = weights * _jet(kernel, lags, integrations)[0]
        first = rows.min()
        sums = np.bincount(rows - first, values)
        total[order[first : first + len(sums)]] += sums
    return total


def filter_drive(kernel: Kernel, drive: TimeSeries, times: ArrayLike | None = None) -> FloatArray:
    """Return the exact response to a sampled signal.

    The drive is linear between the samples that were seen, and zero outside them.

    Parameters
    ----------
    kernel : Kernel
    drive : TimeSeries
    times : array-like of shape (times,), optional
        Where to evaluate the response; by default at the drive's own times.

    Returns
    -------
    ndarray of shape (times, features)
    """
    check_kernel("kernel", kernel)
    check_series("drive", drive)
    times = drive.times if times is None else finite_vector("times", times)
    filtered: FloatArray = DriveDesign(drive, times)(kernel)[0]
    return filtered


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


def _pairs(first: IntArray, stop: IntArray) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield, in batches, every (i, j) with first[i] ≤ j < stop[i]."""
    counts = stop - first
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_AT_ONCE)) + 1
    for batch in np.split(np.arange(len(first)), cuts):
        sizes = counts[batch]
        if total := sizes.sum():
            shift = np.repeat(first[batch] - (np.cumsum(sizes) - sizes), sizes)
            yield np.repeat(batch, sizes), np.arange(total) + shift


def _event_terms(
    times: FloatArray, events: FloatArray, reach: tuple[float, float]
) -> Iterator[tuple[int, IntArray, IntArray, FloatArray, FloatArray]]:
    """Yield (order, rows, events, lags, weights): each adds weight × that integral of h to a row.

    `times` are sorted. A margin for rounding leaves the ends of the support to the kernel.
    """
    onsets, durations, amplitudes = events
    for order, chosen in enumerate(map(np.flatnonzero, (durations == 0, durations > 0))):
        start, margin = onsets[chosen], 4 * np.spacing(np.abs(onsets[chosen]) + np.abs(reach).max())
        first = np.searchsorted(times, start + reach[0] - margin)
        stop = np.searchsorted(times, start + durations[chosen] + reach[1] + margin, side="right")
        for index, rows in _pairs(first, stop):
            event = chosen[index]
            lags, weights = times[rows] - onsets[event], amplitudes[event]
            if order:
                lags = np.stack([lags, lags - durations[event]], axis=1).ravel()
                weights = np.stack([weights, -weights], axis=1).ravel()
                rows, event = np.repeat(rows, 2), np.repeat(event, 2)
            yield order, rows, event, lags, weights


def _jet(kernel: Kernel, lags: FloatArray, order: int, names: Sequence[str] = ()) -> FloatArray:
    """Do as `Kernel.jet`, through a table where that is faster and as accurate."""
    (low, high), exact = kernel.support, partial(kernel.jet, order=order, names=names)
    if lags.size < 4 * _CELLS * _DEGREE or low == high or not kernel.parameters:
        return exact(lags)
    return _tabulated(exact, low, high, lags)


def _tabulated(
    function: Callable[[FloatArray], FloatArray], low: float, high: float, x: FloatArray
) -> FloatArray:
    """Interpolate by a polynomial in each cell where that is exact to rounding, else evaluate."""
    nodes = -np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)
    step = (high - low) / _CELLS
    at = np.clip(low + step * (np.arange(_CELLS) + (nodes[:, None] + 1) / 2), low, high)
    table = function(at)
    coefficients = np.linalg.solve(np.vander(nodes), table).swapaxes(0, 1).copy()
    # The leading coefficient is 2^(degree − 1) times the last Chebyshev one, a bound on the error.
    limit = 2 ** (_DEGREE - 1) * 1e-13 * np.abs(table).max(axis=(1, 2))
    rough = (np.abs(coefficients[0]) > limit[:, None]).any(axis=0)
    result, direct = np.empty((len(table), len(x))), (x <= low) | (x >= high)
    for first in range(0, len(x), _CACHED):
        part = slice(first, first + _CACHED)
        place = np.clip((x[part] - low) / step, 0, _CELLS)
        cell = np.minimum(place.astype(np.intp), _CELLS - 1)
        local = 2 * (place - cell) - 1
        values = coefficients[0].take(cell, axis=1)
        for row in coefficients[1:]:
            values *= local
            values += row.take(cell, axis=1)
        result[:, part] = values
        direct[part] |= rough.take(cell)
    result[:, direct] = function(x[direct])
    return result


class EventDesign:
    """Regressors of several conditions, for any kernel within an envelope.

    Each distinct lag is evaluated once, which on a regular clock leaves very few.
    """

    def __init__(
        self, times: FloatArray, events: FloatArray, codes: IntArray, envelope: tuple[float, float]
    ) -> None:
        from scipy import sparse

        self.shape = len(times), int(codes.max()) + 1
        ends = events[0] + events[1] + envelope[1]
        count = np.sum(
            np.searchsorted(times, ends) - np.searchsorted(times, events[0] + envelope[0])
        )
        require_memory(
            100 * float(count),
            f"Relating {len(codes):,} events to {len(times):,} samples",
            "Downsample the recording, or fit in windows.",
        )
        # Lags that differ only by the rounding of their time stamps count as one.
        grain = 8 * np.spacing(np.abs(times).max())
        batches = list(_event_terms(times, events, envelope))
        self.terms: list[tuple[int, FloatArray, Any]] = []
        for order in sorted({batch[0] for batch in batches}):
            parts = zip(*(batch[1:] for batch in batches if batch[0] == order), strict=True)
            rows, event, lags, weights = map(np.concatenate, parts)
            _, first, column = np.unique(np.rint(lags / grain), True, True)
            size = self.shape[0] * self.shape[1], len(first)
            matrix = sparse.csr_array(
                (weights, (rows * self.shape[1] + codes[event], column)), size
            )
            self.terms.append((order, lags[first], matrix))

    def __call__(self, kernel: Kernel, names: Sequence[str] = ()) -> FloatArray:
        """Return (1 + names, times, conditions): the regressors and their derivatives."""
        total = np.zeros((self.shape[0] * self.shape[1], 1 + len(names)))
        for order, lags, matrix in self.terms:
            # The lags are sorted. Before the support all is zero, and after it constant.
            first = np.searchsorted(lags, kernel.support[0])
            stop = int(np.searchsorted(lags, kernel.support[1], side="right")) + 1
            inside, values = (
                _jet(kernel, lags[first:stop], order, names).T,
                np.zeros((len(lags), 1 + len(names))),
            )
            values[first:stop] = inside
            values[stop:] = values[min(stop, len(lags)) - 1]
            total += matrix @ values
        return total.T.reshape(-1, *self.shape)


class DriveDesign:
    """A piecewise linear drive, to be filtered by any kernel."""

    def __init__(self, drive: TimeSeries, times: FloatArray) -> None:
        if (drive.mask.sum(axis=0) < 2).any():
            raise ValueError("drive needs at least two seen samples in each column.")
        self.drive, self.times = drive, times

    def __call__(self, kernel: Kernel, names: Sequence[str] = ()) -> FloatArray:
        """Return (1 + names, times, columns): the filtered drive and its derivatives."""
        drive, jet = self.drive, partial(kernel.jet, names=names)
        if (drive.mask == drive.mask[:, :1]).all():
            parts = [(drive.mask[:, 0], drive.values)]
        else:
            parts = [(seen, drive.values[:, [i]]) for i, seen in enumerate(drive.mask.T)]
        filtered = [
            _filter(jet, kernel.support, drive.times[seen], values[seen], self.times)
            for seen, values in parts
        ]
        return np.concatenate(filtered, axis=2)


def _filter(
    jet: Callable[[FloatArray, int], FloatArray],
    support: tuple[float, float],
    knots: FloatArray,
    z: FloatArray,
    times: FloatArray,
) -> FloatArray:
    """Sum the ramps that start within the support, and the line that the older ones add up to."""
    low, high = support
    zero = np.zeros_like(z[:1])
    slopes = np.concatenate([zero, np.diff(z, axis=0) / np.diff(knots)[:, None], zero])
    kinks = np.diff(slopes, axis=0)
    if low == high:
        columns = [np.interp(times, knots, column, left=0, right=0) for column in z.T]
        return np.stack(columns, axis=1)[None]
    total, first = _convolved_ramps(jet, support, knots, kinks, times) or _summed_ramps(
        jet, support, knots, kinks, times
    )
    end = np.array([high])
    area, moment = jet(end, 1)[:, :, None], jet(end, 2)[:, :, None]
    anchor = np.maximum(first - 1, 0)
    level = z[anchor] - z[0] + slopes[first] * (times - high - knots[anchor])[:, None]
    total += area * level + moment * slopes[first]
    total += jet(times - knots[0], 1)[:, :, None] * z[0]
    total -= jet(times - knots[-1], 1)[:, :, None] * z[-1]
    total[:, times - high > knots[-1]] = 0
    return total


def _summed_ramps(
    jet: Callable[[FloatArray, int], FloatArray],
    support: tuple[float, float],
    knots: FloatArray,
    kinks: FloatArray,
    times: FloatArray,
) -> tuple[FloatArray, IntArray]:
    """Return the sum over recent knots, and the first knot that each time counts as recent."""
    from scipy import sparse

    first, stop = (np.searchsorted(knots, times - end) for end in support[::-1])
    total = np.zeros((len(jet(times[:0], 2)), len(times), kinks.shape[1]))
    for rows, knot in _pairs(first, stop):
        block = slice(rows[0], rows[-1] + 1)
        pointers = np.r_[0, np.cumsum((stop - first)[block])]
        for part, ramps in zip(total, jet(times[rows] - knots[knot], 2), strict=True):
            matrix = sparse.csr_array((ramps, knot, pointers), (len(pointers) - 1, len(knots)))
            part[block] = matrix @ kinks
    return total, first


def _convolved_ramps(
    jet: Callable[[FloatArray, int], FloatArray],
    support: tuple[float, float],
    knots: FloatArray,
    kinks: FloatArray,
    times: FloatArray,
) -> tuple[FloatArray, IntArray] | None:
    """Do as `_summed_ramps` by FFT, if the knots are even and the times fall on few phases."""
    from scipy import fft

    n = len(knots)
    step = (knots[-1] - knots[0]) / (n - 1)
    grain = 8 * np.spacing(np.abs(np.r_[knots[[0, -1]], times]).max()) / step
    if np.abs((knots - knots[0]) / step - np.arange(n)).max() > grain:
        return None
    place = (times - knots[0]) / step
    cell = np.floor(place + grain).astype(np.intp)
    fraction = place - cell
    ranked = np.sort(fraction)
    phases = ranked[np.diff(ranked, prepend=-1) > 2 * grain]
    offsets = np.arange(np.floor(support[0] / step) - 1, np.ceil(support[1] / step) + 2)
    size = fft.next_fast_len(n + len(offsets), real=True)
    if 2 * len(phases) * size >= len(times) * min(len(offsets), n):
        return None
    phase = np.searchsorted(phases, fraction, side="right") - 1
    spectrum = fft.rfft(kinks, size, axis=0)
    index = cell - int(offsets[0])
    reached = (index >= 0) & (index < size)
    total = np.zeros((len(jet(times[:0], 2)), len(times), kinks.shape[1]))
    for i, shift in enumerate(phases):
        ramps = fft.rfft(jet((offsets + shift) * step, 2), size)
        rows = np.flatnonzero((phase == i) & reached)
        total[:, rows] = fft.irfft(ramps[:, :, None] * spectrum, size, axis=1)[:, index[rows]]
    return total, np.clip(cell - int(offsets[-1]), 0, n)
