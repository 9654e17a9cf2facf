"""`fit_response`: check its arguments and their unit of time, fit, and label the result."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.memory import require_memory
from neurobasis.core.typing import FloatArray
from neurobasis.kernels._families import SampledKernel
from neurobasis.kernels._families.response import FreeForm, Response, check_response
from neurobasis.kernels._families.series import TimeSeries
from neurobasis.kernels._inputs.known import (
    Experiment,
    Inputs,
    can_be_seconds,
    check_durations,
    check_experiment,
    check_settings,
    select_samples,
)
from neurobasis.kernels._math.known.fit import fit_known
from neurobasis.kernels._math.known.samples import KnownSettings, Samples, Stimulus
from neurobasis.kernels._math.known.tuning import TUNING
from neurobasis.kernels._models.summary import announce

from .free_form import FreeFormFit, free_form_fit
from .result import (
    ResponseFit,
    at_all_times,
    channel_table,
    doubts,
    event_table,
    of_all_channels,
    warn_of_missed,
)

#: Events are seldom fewer milliseconds apart than this, and seldom more seconds.
_LEAST_GAP = 200.0
#: Another unit of time is believed if it makes the amplitudes this many times more prominent,
#: and at least this prominent. Slow noise that no model describes can reach about 2.
_CONVINCING, _LEAST_PROMINENCE = 2.0, 3.0
#: A response that is a thousand times slower must not pass by following a curved baseline.
_RIVAL_DRIFT = 8
#: The fits that settle a suspicion use at most this many samples.
_RIVAL_SAMPLES = 20_000

_Fit = Callable[[Experiment, Response, KnownSettings], ResponseFit]


def fit_response(
    series: TimeSeries | Sequence[TimeSeries],
    response: Response | FreeForm,
    *,
    onsets: Any = None,
    durations: Any = 0.0,
    amplitudes: Any = 1.0,
    conditions: Any = None,
    drive: TimeSeries | Sequence[TimeSeries] | None = None,
    confounds: Any = None,
    high_pass: float | None = None,
    window: tuple[float, float] | None = None,
    runs: ArrayLike | None = None,
    drift: str | int = "auto",
    noise: str | int = "ar",
    edges: str = "extend",
    channels: Sequence[Hashable] | None = None,
) -> ResponseFit | FreeFormFit:
    """Estimate a response from known events, a known drive, or both.

    Each channel is the sum over conditions of the filtered input, plus drift, confounds and noise.
    With a `Response`, one kernel serves all channels and conditions, each with its own amplitude.
    Lags are scanned across their whole range before the likelihood is maximised. With a
    `FreeForm`, each channel and condition has a curve of its own.

    Parameters
    ----------
    series : TimeSeries, or a list of them
        The recording, with one column per channel. A list holds runs on their own clocks. Then
        the arguments from `onsets` to `confounds` are lists too, with an item for each run, but
        one number may serve for all durations or amplitudes.
    response : Response or FreeForm
        The family, the parameters to estimate, their bounds and their priors; or the lags of a
        response of any shape.
    onsets : array-like of shape (events,), a dict of them by condition, or a DataFrame
        When the events start, on the recording's clock. A table is read as BIDS events are:
        ``onset``, and any of ``duration``, ``trial_type`` and ``modulation``.
    durations, amplitudes : float or array-like of shape (events,), default 0 and 1
        As for `regressor`.
    conditions : array-like of shape (events,), optional
        A label for each event. ``range(events)`` gives each its own amplitude.
    drive : TimeSeries, optional
        A known signal, as for `filter_drive`. Each column is a condition, named 0, 1, ..., or
        beside events "drive" or "drive 0", "drive 1", ... Its zero does not matter: outside its
        samples it rests at a level that is estimated, or for a `FreeForm` at its mean.
    confounds : array or DataFrame of shape (times, confounds), or a list by run, optional
        Fitted together with the response, unfiltered, with their own coefficients in each run.
        A missing value counts as its column's mean.
    high_pass : float, optional
        A frequency, such as 1/128. The cosines up to it join the confounds.
    window : (float, float), optional
        Use only the samples this long before (negative) and after each onset. Each window has
        its own drift; windows that overlap are joined.
    runs : array-like of shape (times,), optional
        A label for each sample. Drift and noise start afresh where it changes.
    drift : "auto" or int, default "auto"
        The degree of the polynomial in each run or window; 0 is an intercept alone. By default
        it is a line in windows, and otherwise as high as each channel's baseline needs. Under a
        `FreeForm`, trials that are under twice as long as its lags get an intercept alone.
    noise : "ar", "white" or int, default "ar"
        Autoregressive over successive samples, of an order up to 30 that BIC chooses for each
        channel; or of the given order. See ``ResponseFit.prewhitened``. The errors then also allow
        for trials that differ. "white" gives plain least squares, with its usual errors.
    edges : {"extend", "drop"}, default "extend"
        Use every sample, or only those that `Response.valid` admits.
    channels : sequence, optional
        Names for the columns of `series`.

    Returns
    -------
    ResponseFit or FreeFormFit
        The kernel and the amplitudes, or the curves; with errors, plots and a report.

    Raises
    ------
    ValueError
        Among other causes, if the data show that times, onsets or durations are in milliseconds
        where the response is in seconds.

    Warns
    -----
    BoundWarning
        If an estimate lies on a bound.
    UserWarning
        If no amplitude stands out from the noise, if another peak time fits nearly as well, if
        most events miss the recording, or if a channel is constant.

    Examples
    --------
    >>> from neurobasis.kernels import Gaussian, regressor
    >>> times, onsets = np.arange(200.0), np.arange(5.0, 190, 13.7)
    >>> values = regressor(Gaussian(1.2, 4.0), times, onsets)
    >>> values += np.random.default_rng(0).normal(0, 0.02, 200)
    >>> response = Response(Gaussian())
    >>> round(fit_response(TimeSeries(values, times), response, onsets=onsets).kernel.lag, 1)
    4.0
    """
    experiment = check_experiment(
        series,
        Inputs(onsets, durations, amplitudes, conditions, drive),
        runs=runs,
        confounds=confounds,
        high_pass=high_pass,
        channels=channels,
    )
    settings = check_settings(experiment, window=window, drift=drift, noise=noise, edges=edges)
    response = _checked(response)

    fit: ResponseFit | FreeFormFit
    if isinstance(response, FreeForm):
        check_durations(experiment, response.stop - response.start)
        fit = free_form_fit(experiment, response, settings)
    else:
        fit = fit_unless_in_milliseconds(_fit, experiment, response, settings)
        announce(fit.converged, fit.active_bounds)
        for doubt in doubts(fit):
            warnings.warn(doubt, stacklevel=2)

    warn_of_missed(experiment.stimulus, response.support_envelope(), experiment.domain)
    if flat := fit.channels["channel"][fit.channels["r2"].isna()].tolist():
        message = f"These channels hold nothing but drift, so their results are NaN: {flat!r:.200}."
        warnings.warn(message, stacklevel=2)
    return fit


def _checked(response: Response | FreeForm) -> Response | FreeForm:
    """Check a response. A sampled curve that is to be estimated is a free form on its lags."""
    if isinstance(response, FreeForm):
        return response
    kernel = check_response("response", response).kernel
    if isinstance(kernel, SampledKernel) and response.estimate:
        first, last = kernel.support
        return FreeForm(first, last, step=float(np.diff(kernel.lags).min()))
    return response


def _fit(experiment: Experiment, response: Response, settings: KnownSettings) -> ResponseFit:
    """Fit the usable samples, and label the result."""
    samples, segments = select_samples(experiment, response, settings)
    _require_memory(samples, response, settings)
    fit = fit_known(samples, response, settings)

    conditions = samples.stimulus.conditions
    spread = partial(of_all_channels, chosen=fit.channels, n_channels=len(samples.y))
    columns = {
        "amplitude": fit.amplitudes,
        "standard_error": np.sqrt(np.einsum("cii->ci", fit.amplitude_covariance).clip(0)),
        "peak_height": fit.peak_heights,
        "peak_height_se": fit.peak_height_errors,
    }
    amplitudes = pd.DataFrame(
        {name: spread(x).ravel() for name, x in columns.items()},
        pd.MultiIndex.from_product([samples.channels, conditions], names=["channel", "condition"]),
    )
    amplitude_covariance = None
    if len(conditions) <= TUNING.most_covaried:
        amplitude_covariance = spread(fit.amplitude_covariance)
    names = list(response.free_parameters)
    return ResponseFit(
        kernel=fit.kernel,
        response=response,
        standard_errors=fit.standard_errors,
        covariance=pd.DataFrame(fit.covariance, index=names, columns=names),
        amplitudes=amplitudes.reset_index(),
        prewhitened=fit.prewhitened,
        active_bounds=fit.active_bounds,
        converged=fit.converged,
        bounds=fit.bounds,
        profiles=fit.profiles,
        amplitude_covariance=amplitude_covariance,
        channels=channel_table(fit, samples),
        ar_coefficients=spread(fit.ar_coefficients),
        series=experiment.series,
        fitted=at_all_times(spread(fit.signal + fit.drift), segments >= 0),
        drift=at_all_times(spread(fit.drift), segments >= 0),
        valid=segments >= 0,
        events=event_table(samples.stimulus),
        segments=segments,
        n_parameters=fit.n_with_noise,
        prominence=fit.prominence,
    )


def _require_memory(samples: Samples, response: Response, settings: KnownSettings) -> None:
    """Refuse a fit that is too large for the memory."""
    n_channels, n_samples = samples.seen.shape
    n_conditions = len(samples.stimulus.conditions)
    n_terms = len(response.free_parameters) + samples.confounds.shape[1] + 2
    n_terms += settings.drift_degree or 1

    # Count a row's entries on some of the samples. A sparse matrix counts those that it stores.
    some_times = samples.times[:: max(n_samples // 2000, 1)]
    design = samples.stimulus.design(some_times)(response.initial_kernel(), ())[0]
    require_memory(
        40.0 * samples.seen.size * (design.size / design.shape[0] + n_terms)
        + 48.0 * n_channels * n_conditions**2,
        f"Fitting {n_conditions:,} conditions in {n_channels:,} channels",
        "Average or select channels, or downsample the recording.",
    )


class _Divisors(NamedTuple):
    """What would turn the recording's times, and those of the stimulus, into seconds."""

    recording: float
    stimulus: float


def fit_unless_in_milliseconds(
    fit: _Fit, experiment: Experiment, response: Response, settings: KnownSettings
) -> ResponseFit:
    """Call `fit`, but refuse an experiment whose times the data show to be in milliseconds.

    The layout of the input raises a suspicion, and a second fit settles it. So a recording whose
    events really are minutes apart is not refused.
    """
    stimulus, domain = experiment.stimulus, experiment.domain
    low, high = response.support_envelope()
    suspected = _suspected(stimulus, domain, high - low)
    if suspected is None:
        check_durations(experiment, high - low)
        return fit(experiment, response, settings)

    def refuse_if_beaten(own: float) -> None:
        """The other unit must beat the fit, and also the given unit under the same settings."""
        rival = _prominence_in(suspected, fit, experiment, response, settings)
        if rival < max(_CONVINCING * own, _LEAST_PROMINENCE):
            return
        if rival > _CONVINCING * _prominence_in(
            _Divisors(1, 1), fit, experiment, response, settings
        ):
            raise ValueError(_complaint(suspected, stimulus))

    try:
        result = fit(experiment, response, settings)
    except ValueError:
        refuse_if_beaten(0)
        raise
    refuse_if_beaten(result.prominence)
    return result


def _suspected(stimulus: Stimulus, domain: tuple[float, float], reach: float) -> _Divisors | None:
    """Return other units that suit the layout better. `reach` is the length of the response."""
    if stimulus.labels:
        marks = stimulus.events[0]
        gap = _event_gap(marks)
    else:
        marks = np.concatenate([drive.times for drive in stimulus.drives])
        gap = _drive_gap(stimulus.drives[0])

    def overlap(factor: float) -> float:
        """The share of the time of recording and stimulus that both cover."""
        low, high = factor * np.quantile(marks, [0.05, 0.95])
        common = min(high, domain[1]) - max(low, domain[0])
        return float(common / (max(high, domain[1]) - min(low, domain[0])))

    # Stamps in milliseconds would still have to cover a whole response.
    long = domain[1] - domain[0] > 1e3 * reach
    if overlap(1) < 0.01:
        if overlap(1e3) > 0.1 and long:
            return _Divisors(1e3, 1)
        if overlap(1e-3) > 0.1:
            return _Divisors(1, 1e3)
    slow = gap > max(_LEAST_GAP, reach) and can_be_seconds(reach)
    return _Divisors(1e3, 1e3) if slow and long else None


def _prominence_in(
    divisors: _Divisors,
    fit: _Fit,
    experiment: Experiment,
    response: Response,
    settings: KnownSettings,
) -> float:
    """Fit some of the samples in other units of time, and tell how far the amplitudes stand out."""
    rows = slice(None, None, len(experiment.runs) // _RIVAL_SAMPLES + 1)
    events = experiment.stimulus.events.copy()
    events[:2] /= divisors.stimulus  # onsets and durations
    drives = [_divided(each, divisors.stimulus, slice(None)) for each in experiment.stimulus.drives]
    degree = max(settings.drift_degree or 0, _RIVAL_DRIFT)
    wary = replace(settings, window=None, drift_degree=degree, noise_order=None)
    try:
        rival = replace(
            experiment,
            series=_divided(experiment.series, divisors.recording, rows),
            stimulus=replace(experiment.stimulus, events=events, drives=tuple(drives)),
            runs=experiment.runs[rows],
            seen=experiment.seen[rows],
            confounds=experiment.confounds[rows],
            domains=(np.array(experiment.domains) / divisors.recording).tolist(),
        )
        return fit(rival, response, wary).prominence
    except ValueError:
        return 0.0


def _divided(series: TimeSeries, divisor: float, rows: slice) -> TimeSeries:
    return TimeSeries(series.values[rows], series.times[rows] / divisor, series.mask[rows])


def _complaint(divisors: _Divisors, stimulus: Stimulus) -> str:
    names = []
    if divisors.recording > 1:
        names.append("the recording's time stamps")
    if divisors.stimulus > 1:
        names.append("the onsets" if stimulus.labels else "those of the drive")
    return (
        f"It seems that {' and '.join(names)} are in milliseconds: the response fits far "
        "better if they are. Divide them by 1000, so that all times are in the kernel's unit."
    )


def _event_gap(onsets: FloatArray) -> float:
    """Return the mean time between distinct onsets, which is infinite for one."""
    distinct = np.unique(onsets)
    return float(np.diff(distinct).mean()) if len(distinct) > 1 else np.inf


def _drive_gap(drive: TimeSeries) -> float:
    """Return the typical period of a drive's first column, from the size of its slopes."""
    values, times = drive.values[drive.mask[:, 0], 0], drive.times[drive.mask[:, 0]]
    slopes = np.sum((np.diff(values) / np.diff(times)) ** 2)
    return float(2 * np.pi * np.sqrt(len(values) * values.var() / slopes)) if slopes else 0.0
