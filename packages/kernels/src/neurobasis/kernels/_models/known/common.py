"""What the fits to a known input share: their likelihood, predictions, contrasts and figures."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_number
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.series import TimeSeries, increasing
from neurobasis.kernels._inputs.known.experiment import Experiment
from neurobasis.kernels._inputs.known.stimulus import Inputs, join_clocks
from neurobasis.kernels._math.known.noise import Whitener, positions, reflections
from neurobasis.kernels._math.known.samples import Samples
from neurobasis.kernels._math.known.stimulus import Stimulus

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class KnownInputFit(Saveable, ABC):
    """The base of `ResponseFit` and `FreeFormFit`, which describe the attributes."""

    series: TimeSeries
    fitted: FloatArray
    drift: FloatArray
    valid: BoolArray
    channels: pd.DataFrame
    ar_coefficients: FloatArray
    events: pd.DataFrame | None
    segments: IntArray
    n_parameters: float

    @property
    @abstractmethod
    def conditions(self) -> list[Hashable]:
        """The labels of the events, and then the names of the drive's columns."""

    @abstractmethod
    def _respond(self, stimulus: Stimulus, times: FloatArray, which: IntArray) -> FloatArray:
        """Return the response to an input whose conditions have these places among the fit's."""

    @property
    def r2(self) -> float:
        """The share of variance that response and drift explain, averaged over channels."""
        return float(self.channels["r2"].mean())

    @property
    def ar_order(self) -> int:
        """The highest order of any channel's autoregressive noise; 0 is white."""
        return int(self.ar_coefficients.shape[1])

    @property
    def retained(self) -> float:
        """The share of the seen samples that were used."""
        return float(self.valid.sum() / self.series.mask.any(axis=1).sum())

    @cached_property
    def log_likelihood(self) -> float:
        """The log density of the residuals, under the likeliest noise of each channel's order."""
        used = self.channels["r2"].notna().to_numpy()
        seen = self.series.mask[self.valid].T[used]
        residuals = np.where(seen, (self.series.values - self.fitted)[self.valid].T[used], 0)
        starts = np.diff(self.segments[self.valid], prepend=-1) != 0
        position = positions(self.series.times[self.valid], seen, starts)[0]
        orders = np.count_nonzero(self.ar_coefficients[used], axis=1)
        noise = Whitener(reflections(residuals[None], position, orders), position)
        return float(noise.log_likelihood(residuals).sum())

    @property
    def aic(self) -> float:
        """Akaike's criterion, 2 `n_parameters` − 2 `log_likelihood`. The lower, the better."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    def predict(
        self,
        times: ArrayLike,
        *,
        onsets: Any = None,
        durations: ArrayLike = 0.0,
        amplitudes: ArrayLike = 1.0,
        conditions: ArrayLike | None = None,
        drive: TimeSeries | None = None,
    ) -> FloatArray:
        """Return the fitted response to another input, without drift.

        Parameters
        ----------
        times : array-like of shape (times,)
            Where to predict, in increasing order, on the clock of that input.
        onsets, durations, amplitudes, conditions : optional
            The events of one run, as for `fit_response`. Their conditions must be among the fit's.
        drive : TimeSeries, optional
            With the columns of the fitted drive. It counts from its own mean.

        Returns
        -------
        ndarray of shape (times, channels)
            NaN in a channel that has no estimate for one of those conditions.
        """
        times = increasing("times", times)
        inputs = Inputs(onsets, durations, amplitudes, conditions, drive)
        stimulus = join_clocks([inputs], [times])[0]
        n_labels = 0 if self.events is None else self.events["condition"].nunique()
        which = [place(self.conditions[:n_labels], label) for label in stimulus.labels]
        if drive is not None:
            n_columns = len(self.conditions) - n_labels
            if stimulus.n_drive_columns != n_columns:
                raise ValueError(
                    f"drive has {stimulus.n_drive_columns} columns, and the fit's had {n_columns}."
                )
            which += range(n_labels, len(self.conditions))
        return self._respond(stimulus, times, np.array(which))

    def plot_fit(self, ax: Axes | None = None, *, channel: int = 0) -> Axes:
        """Draw one channel with its fit, with breaks between runs.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.
        channel : int, default 0
            The channel's position among the columns.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.known import plot_fit

        return plot_fit(self, channel, ax)

    def plot_average(self, ax: Axes | None = None, *, channel: int = 0) -> Axes:
        """Draw each condition's event-locked average, without drift, beside that of the fit.

        Both averages hold the responses to neighbouring events, so they differ only by misfit
        and noise.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.
        channel : int, default 0
            The channel's position among the columns.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.known import plot_average

        return plot_average(self, channel, ax)

    if TYPE_CHECKING:

        @property
        def kernel(self) -> Kernel: ...


def place(labels: Sequence[Hashable], label: Hashable) -> int:
    """Return the place of a condition, a channel or a measure among those of a fit."""
    if label not in labels:
        raise ValueError(f"The fit has no {label!r}. Choose among: {labels!r:.200}.")
    return labels.index(label)


def by_condition(name: str, conditions: Sequence[Hashable]) -> list[str]:
    """Return the columns that hold a measure for each condition."""
    return [name] if len(conditions) == 1 else [f"{name}_{label}" for label in conditions]


def contrast_weights(
    conditions: Sequence[Hashable], weights: Mapping[Any, float]
) -> tuple[list[int], FloatArray]:
    """Return the places of a contrast's conditions, and their weights."""
    if not isinstance(weights, Mapping) or not weights:
        raise TypeError(
            f"weights must be a dict by condition, such as {{'A': 1, 'B': -1}}; found {weights!r}."
        )
    values = [check_number(f"weights[{key!r}]", value) for key, value in weights.items()]
    return [place(conditions, key) for key in weights], np.array(values)


def contrast_table(
    conditions: Sequence[Hashable],
    amplitudes: FloatArray,
    covariance: FloatArray,
    weights: Mapping[Hashable, float],
) -> pd.DataFrame:
    """Test a weighted sum of each channel's amplitudes."""
    which, values = contrast_weights(conditions, weights)
    estimates = amplitudes[:, which] @ values
    errors = np.sqrt(covariance[:, which][:, :, which] @ values @ values)
    table = pd.DataFrame({"estimate": estimates, "standard_error": errors})
    z = table["estimate"] / table["standard_error"]
    return table.assign(z=z, p=2 * ndtr(-z.abs()))


def of_all_channels(values: Any, chosen: IntArray, n_channels: int, fill: float = np.nan) -> Any:
    """Spread the values of the channels that were fitted over all."""
    if len(chosen) == n_channels:
        return values
    full = np.full((n_channels, *values.shape[1:]), fill)
    full[chosen] = values
    return full


def common_fields(
    fit: Any, experiment: Experiment, samples: Samples, segments: IntArray
) -> dict[str, Any]:
    """Label what a `KnownFit` and a `FreeFormEstimate` have in common."""
    n_channels = len(samples.channels)
    valid = segments >= 0

    def spread(values: Any, fill: float = np.nan) -> Any:
        return of_all_channels(values, fit.channels, n_channels, fill)

    def at_all_times(values: FloatArray) -> Any:
        return of_all_channels(spread(values).T, np.flatnonzero(valid), len(valid))

    stimulus = experiment.stimulus
    events = None
    if stimulus.labels:
        events = pd.DataFrame(stimulus.events.T, columns=["onset", "duration", "amplitude"])
        events["condition"] = pd.Series(stimulus.labels).to_numpy()[stimulus.codes]
    orders = np.count_nonzero(fit.ar_coefficients, axis=1)
    channels = {
        "channel": samples.channels,
        "n_obs": samples.seen.sum(axis=1),
        "r2": spread(fit.r2),
        "partial_r2": spread(fit.partial_r2),
        "innovation_sd": spread(fit.innovation_sd),
        "drift_degree": spread(fit.drift_degrees, 0),
        "ar_order": spread(orders, 0),
    }
    return {
        "channels": pd.DataFrame(channels),
        "ar_coefficients": spread(fit.ar_coefficients),
        "series": experiment.series,
        "fitted": at_all_times(fit.signal + fit.drift),
        "drift": at_all_times(fit.drift),
        "valid": valid,
        "events": events,
        "segments": segments,
        "n_parameters": fit.n_parameters + float(np.sum(orders + 1)),
    }


def warn_of_missed(
    stimulus: Stimulus, reach: tuple[float, float], domain: tuple[float, float]
) -> None:
    """Warn the caller of a fit if most events, but not all, miss the recording."""
    onsets, durations, _ = stimulus.events
    missed = (onsets + reach[0] > domain[1]) | (onsets + durations + reach[1] < domain[0])
    if len(missed) / 2 < missed.sum() < len(missed):
        warnings.warn(
            f"{missed.sum()} of {len(missed)} events miss the recording, which runs from "
            f"{domain[0]:g} to {domain[1]:g}. Check that onsets use its clock and unit.",
            stacklevel=3,
        )
