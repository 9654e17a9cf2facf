"""The result of `fit_response` for a `FreeForm`."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import ndtri

from neurobasis.core.checks import check_number
from neurobasis.core.memory import require_memory
from neurobasis.core.typing import BoolArray, FloatArray, IntArray, PathLike
from neurobasis.kernels._families import SampledKernel
from neurobasis.kernels._families.response import FreeForm
from neurobasis.kernels._families.series import TimeSeries
from neurobasis.kernels._inputs.known import Experiment, select_samples
from neurobasis.kernels._math.known.free_form import (
    combine,
    fit_free_form,
    fitted_parts,
    lagged_design,
)
from neurobasis.kernels._math.known.samples import KnownSettings, Samples, Stimulus
from neurobasis.kernels._math.known.tuning import TUNING

from .result import (
    KnownInputFit,
    at_all_times,
    channel_table,
    contrast_weights,
    event_table,
    of_all_channels,
    place,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEASURES = ("peak_time", "fwhm", "peak_height")


@dataclass(frozen=True, eq=False)
class FreeFormFit(KnownInputFit):
    """A response of any shape, for each channel and condition.

    Attributes
    ----------
    response : FreeForm
        What was asked for.
    lags : ndarray of shape (lags,)
        The knots.
    curves : ndarray of shape (channels, conditions, lags)
        The response to an impulse of unit mass, in the data's units. NaN where the data do not
        determine it.
    curve_covariance : ndarray of shape (channels, lags, conditions, conditions)
        At each lag, the posterior covariance between the conditions.
    measures : DataFrame
        For each ``channel`` and ``condition``: ``peak_time``, ``fwhm`` (the full width at half
        maximum) and ``peak_height``, each with its standard error, as in ``fwhm_se``. The peak is
        the value furthest from zero.
    length_scale : float
        The time scale of the prior that the evidence chose; 0 without smoothing.
    channels, ar_coefficients, series, fitted, drift, valid, events, segments : as for `ResponseFit`
        The recording, its noise and its fit. `fitted` and `drift` are computed when first used.
    drives, confounds, runs, weights : list, and arrays
        What that takes: the drives, the confounds and each time's run, on the clock of `series`;
        and `curves` with a least-norm value wherever the data determine none.
    n_parameters : float
        As for `ResponseFit`. A smoothed response counts by its effective degrees of freedom.
    """

    response: FreeForm
    lags: FloatArray = field(repr=False)
    curves: FloatArray = field(repr=False)
    curve_covariance: FloatArray = field(repr=False)
    measures: pd.DataFrame = field(repr=False)
    length_scale: float
    channels: pd.DataFrame = field(repr=False)
    ar_coefficients: FloatArray = field(repr=False)
    series: TimeSeries = field(repr=False)
    valid: BoolArray = field(repr=False)
    events: pd.DataFrame | None = field(repr=False)
    segments: IntArray = field(repr=False)
    drives: list[TimeSeries] = field(repr=False)
    confounds: FloatArray = field(repr=False)
    runs: IntArray = field(repr=False)
    weights: FloatArray = field(repr=False)
    n_parameters: float

    @cached_property
    def fitted(self) -> FloatArray:  # type: ignore[override]
        """The whole fit, of shape (times, channels); NaN where a time is not valid."""
        return self._parts[0]

    @cached_property
    def drift(self) -> FloatArray:  # type: ignore[override]
        """The drift and the confounds' part of `fitted`."""
        return self._parts[1]

    @cached_property
    def _parts(self) -> tuple[FloatArray, FloatArray]:
        events, codes, labels = np.zeros((3, 0)), np.zeros(0, np.intp), []
        if self.events is not None:
            events = self.events[["onset", "duration", "amplitude"]].to_numpy().T
            labels = self.conditions[: self.events["condition"].nunique()]
            codes = np.array([place(labels, label) for label in self.events["condition"]])
        stimulus = Stimulus(events, codes, labels, tuple(self.drives))
        samples = Samples.of(self.series, stimulus, self.confounds, self.runs, self.segments)
        degrees = self.channels["drift_degree"].to_numpy()
        signal, drift = fitted_parts(samples, self.lags, self.weights, degrees)
        signal += drift
        return at_all_times(signal, self.valid), at_all_times(drift, self.valid)

    @property
    def conditions(self) -> list[Hashable]:
        """The labels of the events, and then the names of the drive's columns."""
        return list(self.measures["condition"][: self.curves.shape[1]])

    @cached_property
    def kernel(self) -> SampledKernel:
        """The one shape that best describes all curves, with its peak upwards."""
        curves = np.nan_to_num(self.curves).reshape(-1, len(self.lags))
        shape = np.linalg.svd(curves, full_matrices=False)[2][0]
        return SampledKernel(self.lags, shape * np.sign(shape[np.abs(shape).argmax()]))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the responses, with their pointwise bands.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the bands.

        Returns
        -------
        DataFrame
            ``channel``, ``condition``, ``lag``, ``estimate``, ``standard_error``, ``lower`` and
            ``upper``.
        """
        variances = np.einsum("clkk->ckl", self.curve_covariance)
        return self._table(self.curves, variances, level, condition=self.conditions)

    def contrast(self, weights: Mapping[Hashable, float], level: float = 0.95) -> pd.DataFrame:
        """Tabulate a weighted sum of the conditions' responses, such as A − B, at every lag.

        Parameters
        ----------
        weights : dict
            By condition, such as ``{"A": 1, "B": -1}``.
        level : float, default 0.95
            The coverage of the pointwise bands.

        Returns
        -------
        DataFrame
            ``channel``, ``lag``, ``estimate``, ``standard_error``, ``lower`` and ``upper``.
        """
        which, values = contrast_weights(self.conditions, weights)
        variances = self.curve_covariance[:, :, which][..., which] @ values @ values
        return self._table(values @ self.curves[:, which], variances, level)

    def plot(self, ax: Axes | None = None, *, channel: int = 0) -> Axes:
        """Draw each condition's response with its pointwise 95% band.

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
        from neurobasis.kernels.plotting.known import plot_free_form

        return plot_free_form(self, channel, ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        from neurobasis.kernels._report.known import free_form_report

        free_form_report(self).save(path)

    def _table(
        self, values: FloatArray, variances: FloatArray, level: float, **axes: list[Hashable]
    ) -> pd.DataFrame:
        z = float(ndtri((1 + check_number("level", level, above=0, below=1)) / 2))
        labels = {"channel": self.channels["channel"], **axes, "lag": self.lags}
        index = pd.MultiIndex.from_product(list(labels.values()), names=list(labels))
        estimates, errors = values.ravel(), np.sqrt(variances.clip(0)).ravel()
        table = pd.DataFrame({"estimate": estimates, "standard_error": errors}, index)
        return table.assign(
            lower=estimates - z * errors, upper=estimates + z * errors
        ).reset_index()

    def _respond(self, stimulus: Stimulus, times: FloatArray, which: IntArray) -> FloatArray:
        curves = self.curves[:, which].reshape(len(self.curves), -1)
        return combine(curves, lagged_design(stimulus, times, self.lags)).T


def free_form_fit(
    experiment: Experiment, response: FreeForm, settings: KnownSettings
) -> FreeFormFit:
    """Fit the usable samples, and label the result."""
    samples, segments = select_samples(experiment, response, settings)
    lags = response.knots(samples.interval)
    conditions = samples.stimulus.conditions
    n_channels, n_samples = samples.y.shape
    n_columns = len(conditions) * len(lags)
    require_memory(
        8.0 * (n_samples * (4 * n_columns + n_channels) + (n_channels + 200) * n_columns**2),
        f"Fitting {n_columns:,} values of responses in {n_channels:,} channels",
        "Use a longer step or fewer lags, or select channels.",
    )
    fit = fit_free_form(samples, lags, settings, smooth=response.smooth)
    if fit.log_evidence < TUNING.least_evidence + np.log(len(fit.channels)):
        warnings.warn(
            "No response stands out from the noise, so peak times and widths may mean nothing. "
            "Check that times and onsets share a clock and the unit of the lags.",
            stacklevel=3,
        )

    # Blank what the data do not determine.
    spread = partial(of_all_channels, chosen=fit.channels, n_channels=n_channels)
    known = np.where(fit.determined, 1, np.nan)
    measures = fit.measures * known.prod(axis=2)[:, :, None, None]
    table = pd.DataFrame(
        spread(measures).reshape(-1, 2 * len(MEASURES)),
        pd.MultiIndex.from_product([samples.channels, conditions], names=["channel", "condition"]),
        [name + suffix for name in MEASURES for suffix in ("", "_se")],
    )
    return FreeFormFit(
        response=response,
        lags=lags,
        curves=spread(fit.curves * known),
        curve_covariance=spread(fit.covariance * known.mT[..., None] * known.mT[:, :, None]),
        measures=table.reset_index(),
        length_scale=fit.length_scale,
        channels=channel_table(fit, samples),
        ar_coefficients=spread(fit.ar_coefficients),
        series=experiment.series,
        valid=segments >= 0,
        events=event_table(samples.stimulus),
        segments=segments,
        drives=list(samples.stimulus.drives),
        confounds=experiment.confounds,
        runs=experiment.runs,
        weights=spread(fit.curves),
        n_parameters=fit.n_with_noise,
    )
