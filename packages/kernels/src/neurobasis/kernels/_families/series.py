"""Recordings on their own time stamps, estimates of them, and the checks of such stamps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import finite_array, real_array
from neurobasis.core.typing import BoolArray, FloatArray, PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, init=False)
class TimeSeries(Saveable):
    """One stream of observations. It keeps read-only copies of its arrays.

    Parameters
    ----------
    values : array-like of shape (times,) or (times, features)
        Stored with two axes.
    times : array-like of shape (times,)
        Finite and strictly increasing, at any intervals.
    mask : boolean array-like of shape (times,) or (times, features), optional
        True where a value was seen. Hidden values may be NaN.

    Examples
    --------
    >>> TimeSeries([0.3, np.nan, 0.1], [0.0, 2.0, 4.5], mask=[True, False, True]).values.shape
    (3, 1)
    """

    values: FloatArray
    times: FloatArray
    mask: BoolArray

    def __init__(self, values: ArrayLike, times: ArrayLike, mask: ArrayLike | None = None) -> None:
        times = increasing("times", times)
        table = np.array(real_array("values", values), dtype=float)
        if table.ndim not in (1, 2) or len(table) != len(times) or not table.size:
            raise ValueError(
                f"values must have shape ({len(times)},) or ({len(times)}, features), one row "
                f"per time; found {table.shape}."
            )
        table = table.reshape(len(times), -1)
        seen = np.ones(len(times), bool) if mask is None else np.asarray(mask)
        if seen.dtype != bool or seen.shape not in (times.shape, table.shape):
            raise ValueError(
                f"mask must be boolean, of shape {times.shape} or {table.shape}; "
                f"found {seen.dtype} of shape {seen.shape}."
            )
        seen = np.broadcast_to(seen.reshape(len(times), -1), table.shape).copy()
        if np.ma.isMaskedArray(values):
            seen &= ~np.ma.getmaskarray(values).reshape(table.shape)
        if not seen.any():
            raise ValueError("mask hides every value. Leave the stream out instead.")

        # A finite sum of squares clears all values in one quick pass.
        flat = table.ravel("K")
        if not np.isfinite(np.vdot(flat, flat)) and (wrong := seen & ~np.isfinite(table)).any():
            raise ValueError(
                f"values holds NaN or infinity at time {times[wrong.any(axis=1)][0]:g}, which no "
                "mask hides. If those are missing values, pass mask=np.isfinite(values)."
            )
        for name, array in (("values", table), ("times", times), ("mask", seen)):
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    @cached_property
    def domain(self) -> tuple[float, float]:
        """The first and the last time at which anything was seen."""
        times = self.times[self.mask.any(axis=1)]
        return float(times[0]), float(times[-1])


def check_series(name: str, series: object) -> TimeSeries:
    """Return `series` if it is a `TimeSeries`."""
    if not isinstance(series, TimeSeries):
        raise TypeError(
            f"{name} must be a TimeSeries(values, times); found {type(series).__name__}."
        )
    return series


@dataclass(frozen=True, eq=False)
class Estimate(Saveable):
    """A latent signal or a prediction.

    Attributes
    ----------
    values : ndarray of shape (times, columns)
        NaN where a time is not valid.
    times : ndarray of shape (times,)
        Where it was evaluated.
    valid : boolean ndarray of shape (times,)
        False outside the run, and near its ends where the model drops those.
    variance : ndarray of shape (times, columns) or None
        The posterior variance, where the model has one.
    """

    values: FloatArray
    times: FloatArray
    valid: BoolArray
    variance: FloatArray | None = None

    @property
    def retained(self) -> float:
        """The share of the times that are valid."""
        return float(self.valid.mean())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the first five columns against time, with 95% bands if there is a variance.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.latent import plot_estimate

        return plot_estimate(self, ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        from neurobasis.kernels._report.latent import estimate_report

        estimate_report(self).save(path)


def finite_doubles(name: str, values: ArrayLike) -> FloatArray:
    """Return a finite copy in float64, as time stamps lose too much in float32."""
    return np.array(finite_array(name, values), dtype=float)


def finite_vector(name: str, values: ArrayLike) -> FloatArray:
    """Return a finite one-dimensional copy; a number becomes a vector of one."""
    array = np.atleast_1d(finite_doubles(name, values))
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional; found shape {array.shape}.")
    return array


def increasing(name: str, values: ArrayLike) -> FloatArray:
    """Return a finite, strictly increasing vector with at least one entry."""
    array = finite_vector(name, values)
    if not array.size:
        raise ValueError(f"{name} is empty; give at least one.")
    wrong = np.diff(array) <= 0
    if wrong.any():
        i = int(wrong.argmax())
        if array[i] == array[i + 1]:
            fault, remedy = "is repeated", "Merge or drop the repeats"
        else:
            fault, remedy = f"follows {array[i]:.12g}", "Sort them, with their values"
        raise ValueError(
            f"{name} must increase strictly, but {array[i + 1]:.12g} {fault} at position {i + 1}. "
            f"{remedy}."
        )
    return array
