"""Times in milliseconds, where the response is in seconds."""

import numpy as np
import pytest
from kernels_reference import NOISE, PRIORS, SLOW, cosines
from scipy.signal import lfilter

from neurobasis.kernels import (
    DoubleGamma,
    Gaussian,
    Identity,
    Matern32,
    Response,
    SharedResponseGP,
    SharedResponseModel,
    TimeSeries,
    filter_drive,
    fit_response,
    regressor,
)
from neurobasis.kernels._inputs.streams import flatten, require_one_unit

TRUTH = Gaussian(1.5, 4)
WIDE = Response(Gaussian(), bounds={"width": (0.3, 3), "lag": (-8, 8)})


def recording(interval, duration=300, count=25):
    rng, times = np.random.default_rng(0), np.arange(0, duration, interval)
    onsets = interval * np.round(rng.uniform(0, duration - 20, count) / interval)
    noise = lfilter([0.1], [1, -0.6], rng.normal(size=len(times)))
    return regressor(TRUTH, times, onsets) + noise, times, onsets


@pytest.mark.parametrize("interval", [2.0, 0.02])
@pytest.mark.parametrize("response", [WIDE, Response(TRUTH, estimate=False)], ids=["free", "fixed"])
@pytest.mark.parametrize(
    ("clock", "given", "blamed"),
    [(1e3, 1e3, "stamps and the onsets are"), (1e3, 1, "stamps are"), (1, 1e3, "that the onsets")],
)
def test_events_or_stamps_in_milliseconds_are_refused(interval, response, clock, given, blamed):
    values, times, onsets = recording(interval)
    with pytest.raises(ValueError, match=f"{blamed}.* in milliseconds"):
        fit_response(TimeSeries(values, clock * times), response, onsets=given * onsets)


@pytest.mark.parametrize(("clock", "given"), [(1e3, 1e3), (1e3, 1), (1, 1e3)])
def test_a_drive_in_milliseconds_is_refused(clock, given):
    times = np.arange(0, 300, 0.5)
    z = Matern32(1).sample(times, random_state=0)
    values = filter_drive(TRUTH, TimeSeries(z, times))[:, 0]
    values += np.random.default_rng(0).normal(0, 0.3, len(times))
    with pytest.raises(ValueError, match="in milliseconds"):
        fit_response(TimeSeries(values, clock * times), WIDE, drive=TimeSeries(z, given * times))


def test_milliseconds_throughout_are_one_unit():
    values, times, onsets = recording(1.0)
    response = Response(Gaussian(1000), bounds={"width": (300, 3000), "lag": (-8000, 8000)})
    fit = fit_response(TimeSeries(values, 1000 * times), response, onsets=1000 * onsets)
    assert fit.kernel.lag == pytest.approx(4000, abs=150)


def test_rare_events_in_a_long_wandering_recording_are_believed():
    values, times, onsets = recording(1.0, 9000, 12)
    values += np.cumsum(np.random.default_rng(1).normal(0, 0.05, len(times)))
    fit = fit_response(TimeSeries(values, times), WIDE, onsets=onsets)
    assert fit.kernel.lag == pytest.approx(4, abs=0.5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("height", [0, 2])
@pytest.mark.parametrize(
    ("kernel", "interval", "duration", "settings"),
    [
        (DoubleGamma(), 4, 7200, {}),
        (DoubleGamma(), 20, 86400, {"noise": "white"}),
        (DoubleGamma(), 20, 86400, {"window": (-60, 100)}),
        (Gaussian(30, 60), 60, 86400, {}),
    ],
)
def test_a_settling_baseline_is_not_taken_for_a_response_in_milliseconds(
    kernel, interval, duration, settings, height
):
    rng, times = np.random.default_rng(0), np.arange(0.0, duration, interval)
    onsets = rng.uniform(0, duration, 10)
    signal = regressor(kernel, times, onsets)
    values = height * signal / signal.max() + 8 * np.exp(-4 * times / duration)
    series = TimeSeries(values + rng.normal(size=len(times)), times)
    fit_response(series, Response.lag_only(kernel), onsets=onsets, **settings)  # is not refused

    # A wide search picks the largest amplitude that noise offers, so judge that on a narrow one.
    narrow = Response.lag_only(kernel, bounds={"lag": (kernel.lag - 2, kernel.lag + 2)})
    fit = fit_response(series, narrow, onsets=onsets, **settings)
    amplitude, error = fit.amplitudes.loc[0, ["amplitude", "standard_error"]]
    assert amplitude == pytest.approx(height / signal.max(), abs=4 * error)


@pytest.mark.parametrize(
    ("slow", "kernel"),
    [(np.arange(0, 86400, 3600), Gaussian(30, 200)), (40_000 + np.arange(90), Gaussian(2, 4))],
    ids=["hourly", "brief"],
)
def test_a_rare_or_brief_modality_is_not_taken_for_milliseconds(slow, kernel):
    times = {"fast": np.arange(0, 86400, 60), "slow": slow}
    streams = flatten({"p": {m: TimeSeries(np.sin(t), t) for m, t in times.items()}})
    responses = {"fast": Response(Identity()), "slow": Response.lag_only(kernel)}
    require_one_unit(streams, responses, 10)
    streams = {s: TimeSeries(x.values, 1000 * x.times) for s, x in streams.items()}
    with pytest.raises(ValueError, match="milliseconds"):
        require_one_unit(streams, responses, 10)


@pytest.mark.parametrize("scaled", [["fast", "slow"], ["fast"], ["slow"]])
@pytest.mark.parametrize(
    "model",
    [
        SharedResponseModel(1, latent_dt=0.5, responses=SLOW),
        SharedResponseGP(responses=SLOW, noise=NOISE, priors=PRIORS),
    ],
    ids=["regularised", "gp"],
)
def test_latent_models_refuse_milliseconds(model, scaled):
    data = cosines()
    for own in data.values():
        own |= {m: TimeSeries(own[m].values, 1000 * own[m].times) for m in scaled}
    with pytest.raises(ValueError, match="milliseconds"):
        model.fit(data)
