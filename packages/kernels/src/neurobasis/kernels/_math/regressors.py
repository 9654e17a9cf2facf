"""Exact responses to events and to sampled drives, at any times.

An impulse gives the kernel, a step its integral, and a ramp its second integral. A box is two steps
and a piecewise linear drive a sum of ramps, so nothing is sampled on a finer grid.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.series import TimeSeries

from .tabulation import PhaseTable, jet_at

_PAIRS_AT_ONCE = 2**17
#: A value on a lattice costs about this many times less than one at a lag of its own.
_LATTICE_GAIN = 4
#: For fewer values than this, a table is not worth building.
_FEWEST_PAIRS = 2000
#: From this many conditions on, regressors are sparse if that leaves out most of their entries.
_MANY_CONDITIONS = 24

#: Samples, their events, and the (1 + names, ...) values that these add to them.
Terms = Iterator[tuple[IntArray, IntArray, FloatArray]]
Jet = Callable[[FloatArray, int], FloatArray]


def index_pairs(first: IntArray, stop: IntArray) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield, in batches, every (i, j) with first[i] ≤ j < stop[i]."""
    counts = stop - first
    ends = counts.cumsum()
    shift = stop - ends
    low = 0
    done = 0
    while len(ends) and done < ends[-1]:
        # A batch takes at least one i that has pairs.
        full, least = ends.searchsorted([done + _PAIRS_AT_ONCE, done], side="right")
        high = max(full, least + 1)
        index = np.arange(low, high).repeat(counts[low:high])
        yield index, np.arange(done, ends[high - 1]) + shift[index]
        low, done = high, ends[high - 1]


class _Lattice(NamedTuple):
    """Times that are whole steps apart, with or without gaps."""

    start: float
    step: float
    #: What rounding may add to a time, in steps.
    grain: float
    #: The sample at each step from −1 on. Where there is none, the number of samples.
    rows: IntArray


def lattice_of(times: FloatArray) -> _Lattice | None:
    """Return the lattice that sorted times lie on, if there is one."""
    n = len(times)
    if n < 2:
        return None
    least = np.diff(times).min()
    if not 0 < np.ptp(times) < 8 * n * least:  # a lattice that is mostly gaps would not pay
        return None
    cells = np.r_[0, np.cumsum(np.rint(np.diff(times) / least))].astype(np.intp)
    step = (times[-1] - times[0]) / cells[-1]
    grain = 8 * np.spacing(np.abs(times).max()) / step
    if np.abs((times - times[0]) / step - cells).max() > grain:
        return None
    rows = np.full(cells[-1] + 3, n)
    rows[cells + 1] = np.arange(n)
    return _Lattice(times[0], step, grain, rows)


class EventDesign:
    """Regressors at sorted times, for any kernel. `codes` number the events' conditions."""

    def __init__(
        self, times: FloatArray, events: FloatArray, codes: IntArray | None = None
    ) -> None:
        self.times = times
        self.events = events  # onsets, durations and amplitudes, as rows
        self.lattice = lattice_of(times)
        self.codes = np.zeros(events.shape[1], np.intp) if codes is None else codes
        self.count = int(self.codes.max(initial=0)) + 1

    def __call__(self, kernel: Kernel, names: Sequence[str] = ()) -> Any:
        """Return the regressors and each of their derivatives, as (times, conditions) matrices."""
        if self.count < _MANY_CONDITIONS:
            return self.stacked(kernel, names)
        first, stop = self._reach(kernel)
        if 4 * np.sum(stop - first) > self.count * len(self.times):
            return self.stacked(kernel, names)
        from scipy import sparse

        shape = len(self.times) + 1, self.count
        parts: list[Any] = [(first[:0], first[:0], np.zeros((1 + len(names), 0)))]
        for rows, event, values in self._terms(kernel, names):
            columns = np.broadcast_to(self.codes[event], rows.shape)
            parts.append((rows.ravel(), columns.ravel(), values.reshape(len(values), -1)))
        rows, columns, values = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
        return [sparse.csr_array((own, (rows, columns)), shape)[:-1] for own in values]

    def stacked(self, kernel: Kernel, names: Sequence[str] = ()) -> FloatArray:
        """Return them as one array, (1 + names, times, conditions)."""
        size = len(self.times) + 1
        total = np.zeros((1 + len(names), self.count * size))
        for rows, event, values in self._terms(kernel, names):
            where = rows + size * self.codes[event] if self.count > 1 else rows
            for sums, own in zip(total, values, strict=True):
                np.add.at(sums, where.ravel(), own.ravel())
        return total.reshape(-1, self.count, size)[:, :, :-1].swapaxes(1, 2)

    def _reach(self, kernel: Kernel) -> tuple[IntArray, IntArray]:
        """Return each event's range of samples, with a margin for rounding."""
        onsets, durations, _ = self.events
        low, high = kernel.support
        margin = 4 * np.spacing(np.abs(onsets) + max(abs(low), abs(high)))
        return (
            self.times.searchsorted(onsets + low - margin),
            self.times.searchsorted(onsets + durations + high + margin, side="right"),
        )

    def _terms(self, kernel: Kernel, names: Sequence[str]) -> Terms:
        """Yield what impulses, and then boxes, add. The row after the last stands for no sample."""
        first, stop = self._reach(kernel)
        onsets, durations, amplitudes = self.events
        for order, kind in enumerate((durations == 0, durations > 0)):
            chosen = np.flatnonzero(kind & (stop > first))
            if not len(chosen):
                continue

            # Evenly spaced samples let the events share one table of the kernel.
            pairs = (stop - first)[chosen].sum()
            if self.lattice and pairs > _FEWEST_PAIRS:
                steps = np.sum(np.ptp(kernel.support) + durations[chosen]) / self.lattice.step
                if kernel.parameters and steps + 2 * len(chosen) < _LATTICE_GAIN * pairs:
                    yield from self._on_lattice(self.lattice, kernel, names, order, chosen)
                    continue

            # Otherwise evaluate it for each pair of an event and a sample. A box is two steps.
            for index, rows in index_pairs(first[chosen], stop[chosen]):
                event = chosen[index]
                lags = self.times[rows] - onsets[event]
                if order:
                    both = jet_at(kernel, np.array([lags, lags - durations[event]]), 1, names)
                    values: FloatArray = both[:, 0] - both[:, 1]
                else:
                    values = jet_at(kernel, lags, 0, names)
                yield rows, event, values * amplitudes[event]

    def _on_lattice(
        self, lattice: _Lattice, kernel: Kernel, names: Sequence[str], order: int, chosen: IntArray
    ) -> Terms:
        """Lay a row of a table after each onset and each end, and fill in the boxes' plateaus."""
        onsets, durations, amplitudes = self.events[:, chosen]
        edges, weights = onsets, amplitudes
        if order:
            edges = np.concatenate([onsets, onsets + durations])
            weights = np.concatenate([amplitudes, -amplitudes])

        # Each edge lies a phase, which is a share of a step, before some cell of the lattice.
        place = (edges - lattice.start) / lattice.step
        event = np.tile(chosen, 1 + order)
        cell = np.ceil(place - lattice.grain).astype(np.intp)
        phases = np.maximum(cell - place, 0)
        low, high = (math.floor(end / lattice.step) for end in kernel.support)
        offsets = np.arange(low, high + 1)
        table = PhaseTable(kernel, offsets.astype(float), lattice.step, order, names, len(edges))
        batch = max(_PAIRS_AT_ONCE // len(offsets), 1)
        for part in (slice(i, i + batch) for i in range(0, len(edges), batch)):
            values = table(phases[part])
            values *= weights[part, None]
            rows = lattice.rows.take(cell[part, None] + (offsets + 1), mode="clip")
            yield rows, event[part, None], values

        # Past the table of its onset, and until that of its end runs out, a box adds the area.
        if order:
            area = kernel.jet(np.array([kernel.support[1] + lattice.step]), 1, names)
            for index, cells in index_pairs(*np.split(cell + high + 2, 2)):
                yield lattice.rows.take(cells, mode="clip"), chosen[index], area * amplitudes[index]


class DriveDesign:
    """A piecewise linear drive, to be filtered by any kernel."""

    def __init__(self, drive: TimeSeries, times: FloatArray) -> None:
        if (drive.mask.sum(axis=0) < 2).any():
            raise ValueError("drive needs at least two seen samples in each column.")
        if (drive.mask == drive.mask[:, :1]).all():
            parts = [(drive.mask[:, 0], drive.values)]
        else:
            parts = [(seen, drive.values[:, [i]]) for i, seen in enumerate(drive.mask.T)]
        self.lines = [_Lines(drive.times[seen], values[seen], times) for seen, values in parts]

    def __call__(self, kernel: Kernel, names: Sequence[str] = ()) -> FloatArray:
        """Return (1 + names, times, columns): the filtered drive and its derivatives."""
        filtered = [lines.filtered(kernel, names) for lines in self.lines]
        return filtered[0] if len(filtered) == 1 else np.concatenate(filtered, axis=2)


class _Lines:
    """Columns with the same knots. Each is a step at either end, and ramps between."""

    def __init__(self, knots: FloatArray, z: FloatArray, times: FloatArray) -> None:
        self.knots = knots
        self.z = z
        self.times = times
        zero = np.zeros_like(z[:1])
        self.slopes = np.concatenate([zero, np.diff(z, axis=0) / np.diff(knots)[:, None], zero])

        # Even knots allow a convolution, at each distinct phase of the times between two knots.
        self.step = step = (knots[-1] - knots[0]) / (len(knots) - 1)
        grain = 8 * np.spacing(np.abs(np.r_[knots[[0, -1]], times]).max()) / step
        self.even = np.abs((knots - knots[0]) / step - np.arange(len(knots))).max() <= grain
        if self.even:
            place = (times - knots[0]) / step
            self.cell = np.floor(place + grain).astype(np.intp)
            fraction = place - self.cell
            ranked = np.sort(fraction)
            self.phases = ranked[np.diff(ranked, prepend=-1) > 2 * grain]
            self.phase = np.searchsorted(self.phases, fraction, side="right") - 1

    def filtered(self, kernel: Kernel, names: Sequence[str]) -> FloatArray:
        """Return (1 + names, times, columns)."""
        low, high = kernel.support
        knots, times, z = self.knots, self.times, self.z
        if low == high:  # an impulse
            columns = [np.interp(times, knots, column, left=0, right=0) for column in z.T]
            return np.stack(columns, axis=1)[None]

        # Take the way with fewer operations.
        jet = partial(jet_at, kernel, names=names)
        n = len(knots)
        width = (high - low) / self.step + 4
        if self.even and 2 * len(self.phases) * (n + width) < len(times) * min(width, n):
            return self._convolved(jet, low, high)
        return self._summed(jet, low, high)

    def _summed(self, jet: Jet, low: float, high: float) -> FloatArray:
        """Sum the ramps that start within the support, and the line that the older ones make."""
        from scipy import sparse

        knots, times, z, slopes = self.knots, self.times, self.z, self.slopes
        first, stop = (np.searchsorted(knots, times - end) for end in (high, low))

        # The ramps older than the support add up to a line, which needs only two moments of h.
        past = high + self.step  # at the very end, derivatives by the parameters have a jump
        area, moment = (jet(np.array([past]), order)[:, :, None] for order in (1, 2))
        anchor = np.maximum(first - 1, 0)
        kinks = np.diff(slopes, axis=0)
        level = z[anchor] - z[0] + slopes[first] * (times - past - knots[anchor])[:, None]
        total: FloatArray = area * level + moment * slopes[first]

        # Each kink within the support starts a ramp.
        for rows, knot in index_pairs(first, stop):
            block = slice(rows[0], rows[-1] + 1)
            pointers = np.r_[0, np.cumsum((stop - first)[block])]
            for part, ramps in zip(total, jet(times[rows] - knots[knot], 2), strict=True):
                matrix = sparse.csr_array((ramps, knot, pointers), (len(pointers) - 1, len(knots)))
                part[block] += matrix @ kinks

        # The drive steps up from zero at its first knot, and back down at its last.
        total += jet(times - knots[0], 1)[:, :, None] * z[0]
        total -= jet(times - knots[-1], 1)[:, :, None] * z[-1]
        total[:, first == len(knots)] = 0
        return total

    def _convolved(self, jet: Jet, low: float, high: float) -> FloatArray:
        """Convolve with the response to one knot's hat, at each phase of the times, by FFT."""
        from scipy import fft

        z = self.z
        step = self.step
        n = len(self.z)

        # A hat is the second difference of a ramp. Its response is (1 + names, phases, width).
        offsets = np.arange(math.floor(low / step) - 2, math.ceil(high / step) + 3)
        lags = (offsets + self.phases[:, None]) * step
        rises = np.diff(jet(lags, 2), axis=2) / step
        hats = np.diff(rises, axis=2)
        steps = jet(lags[:, 1:-1], 1)
        width = hats.shape[2]

        # Overlapping blocks keep the transforms short. `size` leaves a spare place, for zero.
        block = fft.next_fast_len(min(max(8 * width, 512), n + 2 * width), real=True)
        stride = block - width + 1
        size = stride * -(-(n + width) // stride)
        spectrum = fft.rfft(hats, block)[:, :, None]
        index = self.cell - offsets[1]
        reached = (index >= 0) & (index < n + width - 1)
        where = np.where(reached, self.phase * size + index, size - 1)
        total = np.empty((len(hats), z.shape[1], len(where)))
        for i, column in enumerate(z.T):
            blocks = sliding_window_view(np.pad(column, (width - 1, size - n)), block)[::stride]
            table = fft.irfft(spectrum * fft.rfft(blocks), block)[..., width - 1 :]
            table = table.reshape(*hats.shape[:2], size)
            # The first and the last knot have half a hat.
            table[:, :, :width] -= column[0] * (rises[:, :, 1:] - steps)
            table[:, :, n - 1 : n - 1 + width] -= column[-1] * (steps - rises[:, :, :-1])
            table[:, 0, -1] = 0
            total[:, i] = table.reshape(len(table), -1).take(where, axis=1)
        return total.swapaxes(1, 2)
