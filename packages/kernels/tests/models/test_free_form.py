import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.signal import lfilter

from neurobasis.core import load
from neurobasis.kernels import (
    DoubleGamma,
    FreeForm,
    Gaussian,
    Response,
    SampledKernel,
    TimeSeries,
    filter_drive,
    fit_response,
    regressor,
)

TIMES = np.arange(600.0)
ONSETS = np.sort(np.random.default_rng(0).uniform(0, 580, 80))
KINDS = {"a": ONSETS[::2], "b": ONSETS[1::2]}
SHAPES = {"a": DoubleGamma(), "b": Gaussian(2, 10)}
SIGNAL = sum(regressor(SHAPES[k], TIMES, KINDS[k]) for k in "ab")


def noise(seed, shape=(600,), sd=0.25):
    return lfilter([sd], [1, -0.6], np.random.default_rng(seed).normal(size=shape), axis=0)


@pytest.mark.parametrize("step", [1, 1.5])
def test_without_smoothing_it_is_least_squares_with_sandwich_errors(step):
    y = SIGNAL + noise(0)
    response = FreeForm(0, 18, step, smooth=False)
    fit = fit_response(TimeSeries(y, TIMES), response, onsets=KINDS, noise=1)
    hats = [
        np.maximum(1 - abs(TIMES[:, None] - KINDS[k] - lag) / step, 0).sum(axis=1)
        for k in "ab"
        for lag in fit.lags
    ]
    inverse = np.linalg.pinv(np.array([*hats, TIMES**0, TIMES]).T)[:-2]
    assert_allclose(fit.curves.ravel(), inverse @ y, atol=1e-8)
    memory, sd = fit.ar_coefficients.item(), fit.channels.innovation_sd.item()
    covariance = inverse @ toeplitz(memory**TIMES) @ inverse.T * sd**2 / (1 - memory**2)
    assert_allclose(fit.summary().standard_error, np.sqrt(np.diag(covariance)), rtol=0.02)
    difference = np.kron([1, -1], np.eye(len(fit.lags)))
    errors = np.sqrt(np.diag(difference @ covariance @ difference.T))
    assert_allclose(fit.contrast({"a": 1, "b": -1}).standard_error, errors, rtol=0.02)


def test_smoothing_lowers_the_error_and_its_bands_cover(tmp_path):
    series = TimeSeries(SIGNAL[:, None] + noise(1, (600, 40)), TIMES)
    smooth, plain = (
        fit_response(series, FreeForm(0, 24, smooth=flag), onsets=KINDS) for flag in (True, False)
    )
    truth = np.array([SHAPES[k].evaluate(smooth.lags) for k in "ab"])
    assert np.std(smooth.curves - truth) < 0.9 * np.std(plain.curves - truth)
    assert smooth.aic < plain.aic
    bands = smooth.summary()
    assert (
        0.92 < pd.Series(np.tile(truth.ravel(), 40)).between(bands.lower, bands.upper).mean() < 0.99
    )
    assert_allclose(smooth.measures.groupby("condition").peak_time.mean(), [5, 10], atol=0.3)
    assert_allclose(smooth.predict(TIMES, onsets=KINDS), smooth.fitted - smooth.drift, atol=1e-9)
    smooth.report(tmp_path / "report.html")


def test_a_drive_with_gaps_a_constant_channel_and_any_units():
    times = np.arange(3000) / 10
    drive = TimeSeries(1e4 * np.random.default_rng(2).normal(size=3000), times)
    y = filter_drive(Gaussian(0.3, 1), drive) * [1e-9, 2e-9, 0] + 1e-5 * noise(3, (3000, 3)) * [
        1,
        1,
        0,
    ]
    seen = np.ones(y.shape, bool)
    seen[500:700, 1] = False
    with pytest.warns(UserWarning, match="nothing but drift"):
        fit = fit_response(TimeSeries(y, times, seen), FreeForm(-0.5, 3), drive=drive)
    expected = np.outer([1, 2, np.nan], Gaussian(0.3, 1).evaluate(fit.lags))
    assert_allclose(1e9 * fit.curves[:, 0], expected, atol=0.2)


def test_a_sampled_curve_is_estimated_on_request():
    start = SampledKernel(np.arange(21), np.ones(21))
    series = TimeSeries(regressor(SHAPES["b"], TIMES, ONSETS) + noise(4, sd=0.05), TIMES)
    fit = fit_response(series, Response(start, estimate=True), onsets=ONSETS)
    assert_allclose(fit.kernel.evaluate(fit.lags), SHAPES["b"].evaluate(fit.lags), atol=0.04)
    assert fit_response(series, Response(start), onsets=ONSETS).kernel == start


def test_the_plain_response_of_area_mt(recordings):
    table = pd.read_csv(recordings / "mt_event_related_bold.csv")
    series, onsets = TimeSeries(table.bold, table.time), table.time[table.event > 0]
    fit = fit_response(series, FreeForm(0, 28, smooth=False), onsets=onsets)
    assert_allclose(fit.curves[0, 0, [0, 3, 9]], [0.183, 0.617, -0.297], atol=1e-3)


@pytest.mark.parametrize(
    ("response", "onsets", "message"),
    [
        (FreeForm(0, 0.5), ONSETS, "one unit"),
        (FreeForm(0, 20), ONSETS + 1e4, "no trace"),
        (FreeForm(0, 400, 1), KINDS, "fewer lags"),
    ],
)
def test_bad_input(response, onsets, message):
    with pytest.raises(ValueError, match=message):
        fit_response(TimeSeries(SIGNAL, TIMES), response, onsets=onsets)


def test_the_default_drift_leaves_a_trial_its_slow_response():
    rng, times = np.random.default_rng(0), np.arange(-1, 10, 0.1)
    ramp = 0.1 * times.clip(0)
    trials = [TimeSeries(rng.normal(3 + i + ramp, 0.05), times) for i in range(6)]
    fit = fit_response(trials, FreeForm(0, 10), onsets=[[0.0]] * 6)
    assert np.interp([3, 9], fit.lags, fit.curves[0, 0]) == pytest.approx([0.3, 0.9], abs=0.06)


@pytest.mark.parametrize("smooth", [True, False])
def test_noise_alone_gets_a_warning(smooth):
    rng = np.random.default_rng(0)
    series = TimeSeries(rng.normal(size=600), np.arange(600.0))
    with pytest.warns(UserWarning, match="No response stands out"):
        fit_response(series, FreeForm(0, 24, smooth=smooth), onsets=rng.uniform(0, 570, 50))


def test_the_fitted_values_of_a_stored_fit_have_its_r2(tmp_path):
    drives = [TimeSeries(noise(i, sd=1), TIMES) for i in (5, 6)]
    motion = [noise(i, (600, 2)) for i in (7, 8)]
    seen = (np.c_[TIMES < 300, TIMES < 900]) | (TIMES[:, None] > 340)
    runs = [
        TimeSeries(
            SIGNAL[:, None] + filter_drive(Gaussian(1, 4), z) + m + noise(9, (600, 2)), TIMES, seen
        )
        for z, m in zip(drives, motion, strict=True)
    ]
    options = {"onsets": [KINDS] * 2, "drive": drives, "confounds": motion, "window": (-2, 15)}
    fit_response(runs, FreeForm(0, 12), **options).save(tmp_path / "fit.zip")
    fit = load(tmp_path / "fit.zip")
    values = np.where(fit.series.mask & fit.valid[:, None], fit.series.values, np.nan)
    r2 = 1 - np.nanmean((values - fit.fitted) ** 2, axis=0) / np.nanvar(values, axis=0)
    assert_allclose(fit.channels.r2, r2)
