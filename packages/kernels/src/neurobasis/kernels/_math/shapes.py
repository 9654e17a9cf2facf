"""What can be read off a response: the time and height of its peak, and its width."""

from collections.abc import Sequence

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Kernel

_POINTS = 600


def _at(curves: FloatArray, index: IntArray) -> FloatArray:
    return np.take_along_axis(curves, index[..., None], axis=-1)[..., 0]


def curve_measures(lags: FloatArray, curves: FloatArray) -> FloatArray:
    """Return the peak time, the full width at half maximum and the peak height, on a last axis.

    `curves` are (..., lags), at even lags. The peak is the value furthest from zero. A curve that
    stays above half of it up to an end of the lags has its width cut there.
    """
    step = lags[1] - lags[0]
    last = len(lags) - 1
    top = np.abs(curves).argmax(axis=-1)
    sign = np.where(_at(curves, top) < 0, -1.0, 1.0)
    curves = curves * sign[..., None]

    # Lay a parabola through the highest value and its neighbours.
    left, middle, right = (_at(curves, np.clip(top + i, 0, last)) for i in (-1, 0, 1))
    bend = 2 * middle - left - right
    inner = (top > 0) & (top < last) & (bend > 0)
    offset = np.divide(right - left, 2 * bend, np.zeros_like(bend), where=inner)
    height = middle + offset * (right - left) / 4

    def crossing(inside: IntArray, outside: IntArray) -> FloatArray:
        inside, outside = np.clip(inside, 0, last), np.clip(outside, 0, last)
        above = _at(curves, inside)
        drop = above - _at(curves, outside)
        share = np.divide(above - height / 2, drop, np.zeros_like(drop), where=drop > 0)
        places: FloatArray = inside + share * (outside - inside)
        return places

    # Find where the curve first falls below half of that, on either side.
    index = np.arange(len(lags))
    low = curves < height[..., None] / 2
    earlier, later = low & (index < top[..., None]), low & (index > top[..., None])
    before = np.where(earlier.any(axis=-1), last - earlier[..., ::-1].argmax(axis=-1), -1)
    after = np.where(later.any(axis=-1), later.argmax(axis=-1), last + 1)
    width = crossing(after - 1, after) - crossing(before + 1, before)
    return np.stack([lags[top] + step * offset, step * width, sign * height], axis=-1)


def kernel_measures(kernel: Kernel, names: Sequence[str], durations: FloatArray) -> FloatArray:
    """Return a kernel's measures in the first row, and below it their derivatives by `names`.

    The columns are the peak time, the width at half maximum, and for each of `durations` the
    highest response to one event that lasts so long.
    """
    low, high = kernel.support
    if low == high:  # an impulse passes a box as it is
        return np.asarray(np.r_[0.0, 0.0, np.where(durations > 0, 1.0, np.nan)][None])

    # Close in on the part of the support that holds the peak.
    lags = np.linspace(low, high, _POINTS)
    heights = np.abs(kernel.jet(lags, 0)[0])
    low, high = lags[heights >= 0.02 * heights.max()][[0, -1]] + (lags[1] - lags[0]) * np.r_[-1, 1]

    def measured(duration: float) -> FloatArray:
        """Measure the response to one event, and again after a tiny step in each parameter."""
        lags = np.linspace(low, high + min(duration, high - low), _POINTS)
        if duration:
            jet: FloatArray = kernel.jet(lags, 1, names) - kernel.jet(lags - duration, 1, names)
        else:
            jet = kernel.jet(lags, 0, names)
        sizes = np.abs(jet).max(axis=1, keepdims=True)
        steps = 1e-7 * sizes[0] / np.where(sizes[1:] > 0, sizes[1:], 1)
        found = curve_measures(lags, np.vstack([jet[0], jet[0] + steps * jet[1:]]))
        return np.vstack([found[0], (found[1:] - found[0]) / steps])

    distinct, which = np.unique(np.r_[0, durations], return_inverse=True)
    tables = np.array([measured(duration) for duration in distinct])
    return np.column_stack([tables[0, :, :2], tables[which[1:], :, 2].T])
