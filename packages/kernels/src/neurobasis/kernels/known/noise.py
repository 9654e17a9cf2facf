"""Autoregressive noise: its estimation by Burg's method, and exact whitening.

Arrays are (..., channels, samples). `position` counts the samples since the start of an unbroken
stretch, and is −1 where a value is hidden. Each stretch starts in the stationary state.
"""

import numpy as np
from scipy.linalg.lapack import dtbtrs

from neurobasis.core.typing import BoolArray, FloatArray, IntArray

_MOST_ORDERS = 30


def positions(times: FloatArray, seen: BoolArray, starts: BoolArray) -> IntArray:
    """Count along stretches, which break at `starts`, at hidden values and at gaps in time."""
    intervals = np.diff(times)
    usual = np.median(intervals)
    regular = np.mean(np.abs(intervals / usual - 1) < 0.1) > 0.7
    broken = starts | np.r_[True, intervals > (1.75 if regular else 10) * usual]
    index = np.arange(len(times))
    position: IntArray = index - np.maximum.accumulate(
        np.where(seen, np.where(broken, index, 0), index + 1), axis=1
    )
    return position


def reflections(residuals: FloatArray, position: IntArray, order: int | None) -> FloatArray:
    """Return partial autocorrelations, (channels, order); BIC chooses an order of None."""
    counts = (position >= 0).sum(axis=1)
    most = min(_MOST_ORDERS, int(counts.min()) // 10) if order is None else order
    forward, backward = residuals.copy(), residuals.copy()
    found, gains = np.zeros((len(residuals), most)), np.zeros(most + 1)
    for m in range(1, most + 1):
        usable = position[:, 1:] >= m
        ahead, behind = forward[:, 1:] * usable, backward[:, :-1] * usable
        power = np.sum(ahead**2 + behind**2, axis=1)
        k = 2 * np.sum(ahead * behind, axis=1) / np.where(power > 0, power, 1)
        found[:, m - 1] = k = np.clip(k, -1 + 1e-9, 1 - 1e-9)
        forward[:, 1:], backward[:, 1:] = ahead - k[:, None] * behind, behind - k[:, None] * ahead
        gains[m] = -usable.sum(axis=1) @ np.log1p(-(k**2)) - np.log(counts).sum()
    return found[:, : np.argmax(np.cumsum(gains))] if order is None else found


class Whitener:
    """Turns noise with the given partial autocorrelations into its innovations."""

    def __init__(self, partial: FloatArray, position: IntArray) -> None:
        channels, self.order = partial.shape
        self.seen = position >= 0
        # Levinson's recursion gives the shorter filters that open each stretch.
        filters = np.zeros((self.order + 1, channels, self.order + 1))
        filters[:, :, 0] = 1
        for m in range(1, self.order + 1):
            filters[m, :, 1 : m + 1] = filters[m - 1, :, 1 : m + 1]
            filters[m, :, 1 : m + 1] -= partial[:, [m - 1]] * filters[m - 1, :, m - 1 :: -1]
        self.filter = filters[-1]
        shrink = np.cumprod(np.sqrt(1 - partial**2)[:, ::-1], axis=1)[:, ::-1]
        self.channel, self.sample = np.nonzero(self.seen & (position < self.order))
        early = position[self.channel, self.sample]
        self.opening = filters[early, self.channel] * shrink[self.channel, early][:, None]
        self.past = np.maximum(self.sample[:, None] - np.arange(self.order + 1), 0)

    def __call__(self, x: FloatArray) -> FloatArray:
        """Whiten an array of shape (..., channels or 1, samples); hidden values become 0."""
        x = np.broadcast_to(x, (*x.shape[:-2], *self.seen.shape))
        white = x.copy()
        for lag in range(1, self.order + 1):
            white[..., lag:] += self.filter[:, [lag]] * x[..., :-lag]
        openings = x[..., self.channel[:, None], self.past] * self.opening
        white[..., self.channel, self.sample] = openings.sum(axis=-1)
        white *= self.seen
        return white

    def colour(self, x: FloatArray) -> FloatArray:
        """Map weights on the noise, (channels, k, samples), to weights on its innovations."""
        result = np.zeros_like(x)
        if not x.size:  # SciPy's dtbtrs corrupts memory when it is given no columns
            return result
        for channel, (taps, seen) in enumerate(zip(self.filter, self.seen, strict=True)):
            rows = np.where(seen[:, None], taps, np.eye(1, self.order + 1))
            own = self.channel == channel
            rows[self.sample[own]] = self.opening[own]
            # Row t of the whitening matrix is column t of its transpose, an upper band.
            result[channel] = dtbtrs(rows[:, ::-1].T, x[channel].T)[0].T
        return result
