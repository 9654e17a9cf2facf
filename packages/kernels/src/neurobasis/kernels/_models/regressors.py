"""The exact response to events or to a drive, as users ask for it."""

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.typing import FloatArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.base import check_kernel
from neurobasis.kernels._families.series import TimeSeries, check_series, finite_vector
from neurobasis.kernels._inputs.known import check_events
from neurobasis.kernels._math.regressors import DriveDesign, EventDesign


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
        The response to one impulse of unit mass.
    times : array-like of shape (times,)
        Where to evaluate it, in any order.
    onsets : array-like of shape (events,)
        Events may overlap or coincide, and then add up.
    durations, amplitudes : float or array-like of shape (events,), default 0 and 1
        An event is a box of that length and height. One of duration 0 is an impulse whose mass is
        its amplitude.

    Returns
    -------
    ndarray of shape (times,)
        The sum of the responses to all events.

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
    total = np.empty(len(times))
    total[order] = EventDesign(times[order], events).stacked(kernel)[0, :, 0]
    return total


def filter_drive(kernel: Kernel, drive: TimeSeries, times: ArrayLike | None = None) -> FloatArray:
    """Return the exact response to a sampled signal.

    The drive is linear between the samples that were seen, and zero outside them.

    Parameters
    ----------
    kernel : Kernel
        The response to one impulse of unit mass.
    drive : TimeSeries
        The signal, with at least two seen samples in each column.
    times : array-like of shape (times,), optional
        Where to evaluate the response; by default at the drive's own times.

    Returns
    -------
    ndarray of shape (times, features)
        Each column of the drive, filtered.
    """
    check_kernel("kernel", kernel)
    check_series("drive", drive)
    times = drive.times if times is None else finite_vector("times", times)
    filtered: FloatArray = DriveDesign(drive, times)(kernel)[0]
    return filtered
