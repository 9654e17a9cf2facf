"""Where a response to a known input is sought."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import fft

from neurobasis.core.typing import FloatArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.response import Response, box_width
from neurobasis.kernels._math.coordinates import Coordinates
from neurobasis.kernels._math.regressors import EventDesign

from .samples import Samples
from .tuning import TUNING


class SearchSpace(Coordinates):
    """A response's coordinates, with plausible ranges where its user gave no bounds.

    Such a range comes with a weak normal prior about the start, whose far end lies three standard
    deviations away. So a parameter that the data hardly determine stays near its start, and does
    not run to a bound that nobody chose.
    """

    def __init__(
        self, response: Response, samples: Samples, window: tuple[float, float] | None
    ) -> None:
        first, last = samples.longest_run
        wide = response.plausible(samples.interval, max(last - first, samples.interval))
        whole = Coordinates(wide)
        guessed = np.array([name not in response.bounds for name in whole.names], dtype=bool)
        if response.lag_prior is not None:
            guessed &= whole.logged
        if response.prior is not None:
            guessed[:] = False
        spread = np.maximum(whole.upper - whole.start, whole.start - whole.lower) / 3
        self.strength = guessed / spread**2
        self.centre = whole.start.copy()

        if whole.lag is not None and guessed[whole.lag] and samples.stimulus.labels:
            centre, lags = _lags_after_events(whole.initial, wide.bounds["lag"], samples, window)
            self.centre[whole.lag] = centre
            wide = replace(wide, bounds={**wide.bounds, "lag": lags})
        super().__init__(wide)

    @cached_property
    def _pulls(self) -> list[tuple[FloatArray, FloatArray]]:
        return [*Coordinates(self.response)._pulls, (self.strength, self.centre)]

    def costs(self, thetas: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return `penalty` for each row of coordinates; the curvature is the same for all."""
        cost = sum(0.5 * (thetas - centre) ** 2 @ strength for strength, centre in self._pulls)
        gradient = sum(strength * (thetas - centre) for strength, centre in self._pulls)
        return np.asarray(cost), np.asarray(gradient), self.penalty(self.start)[2]


def _lags_after_events(
    kernel: Kernel, lags: tuple[float, float], samples: Samples, window: tuple[float, float] | None
) -> tuple[float, tuple[float, float]]:
    """Return the likeliest lag of a response to events, and the range of lags to search."""
    start = kernel.parameters["lag"]
    rise = kernel.peak_time - start
    width = box_width(kernel)

    # A response follows its event, though a wrong clock can make it seem to come a little early.
    centre = max(start, width - rise) if start + rise >= 0 else start
    low, high = (lags[0] + start) / 2, lags[1]

    # Regular events cannot tell a lag from one that is a period later, so one period is searched.
    period = _period(kernel, samples, high - low)
    if period is not None:
        centre = max(centre, 0.35 * period - rise) if start + rise >= 0 else start
        half = max(period / 2, width)
        low, high = max(low, centre - half), min(high, centre + half)

    # Nor do windows say anything of a peak outside them.
    if window is not None and window[0] < high + rise and low + rise < window[1]:
        low, high = max(low, window[0] - rise), min(high, window[1] - rise)
    if not low < high:
        low, high = lags
    return float(np.clip(centre, low, high)), (low, high)


def _period(kernel: Kernel, samples: Samples, longest: float) -> float | None:
    """Return the shift, up to `longest`, after which the events' regressors repeat or mirror."""
    stimulus = samples.stimulus
    first, last = samples.longest_run
    step = box_width(kernel) / 8
    times = first + step * np.arange(min(int((last - first) / step), TUNING.period_samples))
    count = min(int(longest / step) + 2, len(times) // 2)
    if count < 3:
        return None

    # Many conditions, such as one for each event, can trade places. So they count as one.
    codes = stimulus.codes if len(stimulus.labels) <= TUNING.most_probes else None
    columns = EventDesign(times, stimulus.events, codes).stacked(kernel)[0].T
    columns = columns - columns.mean(axis=1, keepdims=True)
    size = fft.next_fast_len(len(times) + count, real=True)
    sums = fft.irfft(np.sum(np.abs(fft.rfft(columns, size)) ** 2, axis=0), size)[:count]
    likeness = np.abs(sums) / (len(times) - np.arange(count))
    inner = likeness[1:-1]
    peaks = (inner > likeness[:-2]) & (inner >= likeness[2:])
    found = np.flatnonzero(peaks & (inner > TUNING.repeats * likeness[0]))
    return step * (1 + int(found[0])) if len(found) else None
