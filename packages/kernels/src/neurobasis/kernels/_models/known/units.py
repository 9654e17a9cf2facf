"""Noticing times or onsets in milliseconds, where the response is in seconds.

The layout of the input raises a suspicion, and a second fit settles it. So a recording whose events
really are minutes apart is not refused.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neurobasis.core.bids import refuse_milliseconds
from neurobasis.core.typing import FloatArray
from neurobasis.kernels._families.response import Response
from neurobasis.kernels._families.series import TimeSeries
from neurobasis.kernels._inputs.known.experiment import Experiment
from neurobasis.kernels._math.known.fit import KnownSettings
from neurobasis.kernels._math.known.stimulus import Stimulus

from .result import ResponseFit, prominence

#: Events are seldom fewer milliseconds apart than this, and seldom more seconds.
_LEAST_GAP = 200.0
#: A response that may be longer than this is not in seconds.
_MOST_REACH = 500.0
#: Another unit of time is believed if it makes the amplitudes this many times more prominent,
#: and at least this prominent. Slow noise that no model describes can reach about 2.
_CONVINCING, _LEAST_PROMINENCE = 2.0, 3.0
#: A response that is a thousand times slower must not pass by following a curved baseline.
_RIVAL_DRIFT = 8
#: The fits that settle a suspicion use at most this many samples.
_RIVAL_SAMPLES = 20_000

_Fit = Callable[[Experiment, Response, KnownSettings], ResponseFit]


class _Divisors(NamedTuple):
    """What would turn the recording's times, and those of the stimulus, into seconds."""

    recording: float
    stimulus: float


def fit_unless_in_milliseconds(
    fit: _Fit, experiment: Experiment, response: Response, settings: KnownSettings
) -> ResponseFit:
    """Call `fit`, but refuse an experiment whose times the data show to be in milliseconds."""
    stimulus, domain = experiment.stimulus, experiment.series.domain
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
    refuse_if_beaten(prominence(result))
    return result


def check_durations(experiment: Experiment, reach: float) -> None:
    """Refuse durations that the recording cannot hold. `reach` is the length of the response."""
    stimulus, (first, last) = experiment.stimulus, experiment.series.domain
    if stimulus.labels and _in_seconds(reach):
        refuse_milliseconds(stimulus.events[1], stimulus.codes, last - first, "The events")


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
    slow = gap > max(_LEAST_GAP, reach) and _in_seconds(reach)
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
            confounds=experiment.confounds[rows],
            domains=(np.array(experiment.domains) / divisors.recording).tolist(),
        )
        return prominence(fit(rival, response, wary))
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


def _in_seconds(reach: float) -> bool:
    """Tell whether a response whose envelope is this long can be in seconds."""
    return 0 < reach < _MOST_REACH


def _event_gap(onsets: FloatArray) -> float:
    """Return the mean time between distinct onsets, which is infinite for one."""
    distinct = np.unique(onsets)
    return float(np.diff(distinct).mean()) if len(distinct) > 1 else np.inf


def _drive_gap(drive: TimeSeries) -> float:
    """Return the typical period of a drive's first column, from the size of its slopes."""
    values, times = drive.values[drive.mask[:, 0], 0], drive.times[drive.mask[:, 0]]
    slopes = np.sum((np.diff(values) / np.diff(times)) ** 2)
    return float(2 * np.pi * np.sqrt(len(values) * values.var() / slopes)) if slopes else 0.0
