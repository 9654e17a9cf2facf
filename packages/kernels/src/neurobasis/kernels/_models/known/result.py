"""The result of `fit_response`, and the base that it shares with a free form's."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr, ndtri

from neurobasis.core.archive import Saveable, StoredState
from neurobasis.core.checks import check_number
from neurobasis.core.typing import BoolArray, FloatArray, IntArray, PathLike
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.response import Response
from neurobasis.kernels._families.series import TimeSeries, increasing
from neurobasis.kernels._inputs.known import Inputs, join_clocks
from neurobasis.kernels._math.known.noise import Whitener
from neurobasis.kernels._math.known.samples import ChannelFits, Samples, Stimulus, dense, positions
from neurobasis.kernels._math.known.tuning import TUNING
from neurobasis.kernels._math.known.uncertainty import prominence, whole_ranges
from neurobasis.kernels._math.profiles import interval
from neurobasis.kernels._math.shapes import kernel_measures
from neurobasis.kernels._models.summary import parameter_table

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
        """The log density of the residuals, under each channel's `ar_coefficients`."""
        used = self.channels["r2"].notna().to_numpy()
        seen = self.series.mask[self.valid].T[used]
        residuals = np.where(seen, (self.series.values - self.fitted)[self.valid].T[used], 0)
        starts = np.diff(self.segments[self.valid], prepend=-1) != 0
        position = positions(self.series.times[self.valid], seen, starts)[0]
        noise = Whitener.of_coefficients(self.ar_coefficients[used], position)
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


def of_all_channels(
    values: NDArray[Any], chosen: IntArray, n_channels: int, fill: float = np.nan
) -> NDArray[Any]:
    """Spread the values of the channels that were fitted over all."""
    if len(chosen) == n_channels:
        return values
    full = np.full((n_channels, *values.shape[1:]), fill)
    full[chosen] = values
    return full


def at_all_times(values: FloatArray, valid: BoolArray) -> FloatArray:
    """Turn (channels, valid times) into (times, channels), with NaN at the other times."""
    return of_all_channels(values.T, np.flatnonzero(valid), len(valid))


def event_table(stimulus: Stimulus) -> pd.DataFrame | None:
    """Tabulate the events, if there are any."""
    if not stimulus.labels:
        return None
    events = pd.DataFrame(stimulus.events.T, columns=["onset", "duration", "amplitude"])
    return events.assign(condition=pd.Series(stimulus.labels).to_numpy()[stimulus.codes])


def channel_table(fit: ChannelFits, samples: Samples) -> pd.DataFrame:
    """Tabulate each channel's fit and noise."""
    spread = partial(of_all_channels, chosen=fit.channels, n_channels=len(samples.y))
    columns = {
        "channel": samples.channels,
        "n_obs": samples.counts,
        "r2": spread(fit.r2),
        "partial_r2": spread(fit.partial_r2),
        "innovation_sd": spread(fit.innovation_sd),
        "drift_degree": spread(fit.drift_degrees, fill=0),
        "ar_order": spread(fit.orders, fill=0),
    }
    return pd.DataFrame(columns)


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


def _add_what_version_1_lacks(state: dict[str, Any]) -> None:
    """Its intervals stay normal ones, and it has no events, contrasts or AIC."""
    bounds = state["response"].parameter_bounds()
    state["bounds"] = {name: bounds[name] for name in state["response"].free_parameters}
    state["profiles"] = {}
    state["amplitude_covariance"] = None
    state["events"] = None
    state["segments"] = np.where(state["valid"], 0, -1)
    state["n_parameters"] = float("nan")
    values, errors = state["amplitudes"][["amplitude", "standard_error"]].to_numpy().T
    state["prominence"] = prominence(values, errors**2, len(state["bounds"]))


@dataclass(frozen=True, eq=False)
class ResponseFit(KnownInputFit):
    """A response estimated from known events or a known drive.

    Attributes
    ----------
    kernel : Kernel
        The estimate.
    response : Response
        What the fit was allowed to change.
    standard_errors : dict
        For each free parameter, ``"peak_time"`` and ``"fwhm"``. A parameter on a bound has NaN,
        and counts as known in the errors of the others. All errors allow for trials that differ in
        size or timing, unless the noise was declared white.
    covariance : DataFrame
        Of the free parameters.
    amplitudes : DataFrame
        ``channel``, ``condition``, ``amplitude``, ``standard_error``, ``peak_height`` and
        ``peak_height_se``. An amplitude multiplies the kernel of unit energy, and is NaN if its
        condition reaches no sample, or cannot be told from the others and drift. A peak height is
        in the data's units: the response to one event of the condition's median duration, or to an
        impulse of the drive.
    channels : DataFrame
        ``channel``, ``n_obs``, ``r2``, ``partial_r2`` (the response's share of what is left after
        drift and any whitening), ``innovation_sd``, ``drift_degree`` and ``ar_order``. A channel
        that holds nothing but drift has NaN here and in its amplitudes.
    ar_coefficients : ndarray of shape (channels, order)
        The weights of the earlier samples in the noise, nearest first.
    prewhitened : bool
        Whether the estimate weights the data by that noise. Whitening stresses frequencies where
        the noise is weak, and misleads if the family does not hold there. So it is used only if
        it finds a response, does not lean on frequencies that a filter has removed, and moves
        the fit no further than noise can explain. Otherwise the least-squares estimate stands,
        with standard errors for autoregressive noise. Where a wandering baseline misleads least
        squares, first-order whitening stands in for it, and this is True.
    series : TimeSeries
        The recording. Runs that had their own clocks follow one another, far apart.
    fitted, drift : ndarray of shape (times, channels)
        The whole fit, and its drift and confounds alone; NaN where a time is not valid.
    valid : boolean ndarray of shape (times,)
        The samples that were used.
    active_bounds : dict
        ``"lower"`` or ``"upper"`` for each parameter that ended on a bound.
    converged : bool
        Whether the gradient vanished.
    bounds : dict
        The range that was searched, for each free parameter.
    profiles : dict
        For each free parameter and the peak time, an array of shape (points, 2): values, and their
        deviance from the best fit. `summary` reads its intervals from these.
    amplitude_covariance : ndarray of shape (channels, conditions, conditions) or None
        It includes the doubt about the kernel. None for more than 200 conditions.
    events : DataFrame or None
        ``onset``, ``duration``, ``amplitude`` and ``condition``, on the clock of `series`.
    segments : ndarray of shape (times,)
        The number of each time's run or window; −1 where it is not valid.
    n_parameters : float
        Of the response, the amplitudes, the drift, the confounds and the noise.
    prominence : float
        How far the amplitudes stand out from the noise. Noise alone rarely gives more than 1, and
        up to that the fit warns.
    """

    kernel: Kernel
    response: Response = field(repr=False)
    standard_errors: dict[str, float]
    covariance: pd.DataFrame = field(repr=False)
    amplitudes: pd.DataFrame = field(repr=False)
    channels: pd.DataFrame = field(repr=False)
    ar_coefficients: FloatArray = field(repr=False)
    prewhitened: bool
    series: TimeSeries = field(repr=False)
    fitted: FloatArray = field(repr=False)
    drift: FloatArray = field(repr=False)
    valid: BoolArray = field(repr=False)
    active_bounds: dict[str, str]
    converged: bool
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict, repr=False)
    profiles: dict[str, FloatArray] = field(default_factory=dict, repr=False)
    amplitude_covariance: FloatArray | None = field(default=None, repr=False)
    events: pd.DataFrame | None = field(default=None, repr=False)
    segments: IntArray = field(default_factory=lambda: np.zeros(0, np.intp), repr=False)
    n_parameters: float = field(default=np.nan, repr=False)
    prominence: float = field(default=np.nan, repr=False)

    _stored_state = StoredState(upgrades=[_add_what_version_1_lacks])

    @property
    def conditions(self) -> list[Hashable]:
        """The labels of the events, and then the names of the drive's columns."""
        return list(self.amplitudes["condition"][: len(self.amplitudes) // len(self.channels)])

    @property
    def fwhm(self) -> float:
        """The kernel's full width at half maximum."""
        return float(kernel_measures(self.kernel, (), np.zeros(0))[0, 1])

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the parameters and the peak time, with standard errors and intervals.

        An interval spans all values that the profile likelihood admits, so it stays within the
        bounds, need not be symmetric, and takes in a second peak that fits nearly as well. If no
        amplitude stands out from the noise, it is the whole range that was searched.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            ``parameter``, ``estimate``, ``standard_error``, ``lower``, ``upper`` and ``status``.
        """
        free = self.response.free_parameters
        table = parameter_table(self.kernel, free, self.standard_errors, self.active_bounds, level)
        z = float(ndtri((1 + level) / 2))
        intervals = {}
        for name, profile in self.profiles.items():
            roots = np.sqrt(profile[:, 1])
            intervals[name] = interval(np.array([profile[:, 0], roots]), max(z, roots.min()))
        if intervals and self.prominence <= 1:
            intervals = whole_ranges(self.kernel, self.bounds)
        for name, limits in intervals.items():
            table.loc[table["parameter"] == name, ["lower", "upper"]] = limits
        return table

    def contrast(self, weights: Mapping[Hashable, float]) -> pd.DataFrame:
        """Test a weighted sum of the conditions' amplitudes, such as A − B, in each channel.

        Parameters
        ----------
        weights : dict
            By condition, such as ``{"A": 1, "B": -1}``.

        Returns
        -------
        DataFrame
            ``channel``, ``estimate``, ``standard_error``, ``z`` and the two-sided ``p``. They
            describe this recording; see `group_response` for people in general.
        """
        if self.amplitude_covariance is None:
            raise ValueError(
                "This fit holds no covariance of its amplitudes. Fit again, with at most 200 "
                "conditions."
            )
        table = contrast_table(
            self.conditions, self._amplitudes, self.amplitude_covariance, weights
        )
        return self.channels[["channel"]].join(table)

    @property
    def _amplitudes(self) -> FloatArray:
        return np.reshape(self.amplitudes["amplitude"].to_numpy(), (len(self.channels), -1))

    def _respond(self, stimulus: Stimulus, times: FloatArray, which: IntArray) -> FloatArray:
        return dense(stimulus.design(times)(self.kernel, ())[0]) @ self._amplitudes[:, which].T

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the response with its pointwise 95% band.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.families import plot_response

        return plot_response(self.kernel, self.covariance, ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        from neurobasis.kernels._report.known import response_report

        response_report(self).save(path)


def doubts(fit: ResponseFit) -> list[str]:
    """Say so if a shape was fitted to what may be noise alone, or is one of several."""
    if not fit.response.free_parameters or fit.amplitudes.amplitude.isna().all():
        return []
    if fit.prominence <= 1:
        return [
            "No amplitude stands out from the noise, so the response's parameters and their errors "
            "may mean nothing. Check that times and onsets share a clock and the kernel's unit."
        ]

    # Look for peak times that fit, on both sides of some that clearly do not.
    times, deviances = fit.profiles.get("peak_time", np.zeros((1, 2))).T
    first, last = np.flatnonzero(deviances <= max(1.96**2, deviances.min()))[[0, -1]]
    if deviances[first : last + 1].max() < TUNING.profile_reach**2:
        return []
    return [
        f"A response with another peak time fits nearly as well, between {times[first]:.3g} and "
        f"{times[last]:.3g}. Read the intervals, not the standard errors, or try another family."
    ]
