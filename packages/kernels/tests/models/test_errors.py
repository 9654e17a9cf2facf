"""Errors and intervals where trials differ, samples are uneven, or a fit has several peaks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from neurobasis.kernels import (
    BatemanSCR,
    DoubleGamma,
    FreeForm,
    Gamma,
    Gaussian,
    Matern32,
    Response,
    TimeSeries,
    filter_drive,
    fit_response,
    fit_response_maps,
    regressor,
)
from neurobasis.kernels._math.known.regression import Regression
from neurobasis.kernels._math.profiles import interval, join_walks

TIMES, TRUTH = np.arange(600.0), Gaussian(1.5, 4)
ONSETS = np.arange(5, 590, 20) + np.random.default_rng(0).uniform(0, 4, 30)
EVENTS = {"onsets": ONSETS, "conditions": np.resize(list("abba"), 30)}


def trials(count, sizes=0.0, delays=0.0, sd=0.1):
    """Channels in which the two conditions are alike, and single trials differ."""
    rng = np.random.default_rng(1)
    columns = [
        regressor(TRUTH, TIMES, rng.normal(ONSETS, delays), 0, rng.normal(2, sizes, 30))
        for _ in range(count)
    ]
    return TimeSeries(np.transpose(columns) + rng.normal(0, sd, (600, count)), TIMES)


def rms(z):
    return np.sqrt(np.mean(np.square(z)))


def test_clear_trials_give_the_errors_of_a_t_test_on_their_sizes():
    sizes = np.random.default_rng(2).normal(2, 1, 30)
    y = regressor(TRUTH, TIMES, ONSETS, 0, sizes) + np.random.default_rng(3).normal(0, 0.01, 600)
    fit = fit_response(TimeSeries(y, TIMES), Response(TRUTH, estimate=False), onsets=ONSETS)
    half_width = stats.t.ppf(0.975, 29) * stats.sem(sizes)
    assert 1.96 * fit.amplitudes.standard_error[0] == pytest.approx(half_width, rel=0.1)


@pytest.mark.parametrize("method", ["fit", "maps", "free form"])
def test_trials_that_differ_in_size_make_no_false_contrast(method):
    series, weights = trials(150, sizes=1), {"a": 1, "b": -1}
    if method == "free form":
        table = fit_response(series, FreeForm(0, 10), **EVENTS).contrast(weights).query("lag == 4")
    else:
        fit = fit_response if method == "fit" else fit_response_maps
        table = fit(series, Response.lag_only(TRUTH), **EVENTS).contrast(weights)
    assert 0.8 < rms(table.estimate / table.standard_error) < 1.15  # the noise alone: over 2


def test_trials_that_differ_in_time_widen_the_lags_error():
    series, response = trials(150, delays=0.7), Response.lag_only(TRUTH)
    table = fit_response_maps(series, response, **EVENTS).table
    assert 0.75 < rms((table.lag - 4) / table.lag_se) < 1.2
    fit = fit_response(TimeSeries(series.values[:, 0], TIMES), response, **EVENTS)
    assert fit.standard_errors["lag"] == pytest.approx(table.lag_se[0], rel=0.15)


def test_equal_trials_keep_the_errors_of_the_noise():
    series, response = trials(150), Response(TRUTH, estimate=False)
    default, white = (
        fit_response(series, response, noise=noise, **EVENTS).amplitudes.standard_error
        for noise in ("ar", "white")
    )
    assert np.median(default / white) == pytest.approx(1, abs=0.05)


def test_two_trials_that_agree_do_not_beat_the_noise():
    rng, onsets = np.random.default_rng(8), np.array([100, 300])
    columns = [regressor(TRUTH, TIMES, rng.normal(onsets, 1), 0, 4) for _ in range(100)]
    series = TimeSeries(np.transpose(columns) + rng.normal(0, 0.05, (600, 100)), TIMES)
    default, white = (
        fit_response_maps(series, Response(TRUTH), onsets=onsets, noise=noise).table.width_se
        for noise in ("ar", "white")
    )
    assert (default / white).min() > 0.8


@pytest.mark.parametrize("step", [0.5, 1, 2])
def test_a_free_form_fits_data_without_noise(step):
    times = TIMES[::2]
    onsets = np.random.default_rng(9).choice(times[:-20], 40, replace=False)
    series = TimeSeries(regressor(Gaussian(2, 8), times, onsets), times)
    fit = fit_response(series, FreeForm(0, 20, step), onsets=onsets)
    assert_allclose(fit.curves[0, 0], Gaussian(2, 8).evaluate(fit.lags), atol=0.01)


def test_smooth_noise_over_uneven_intervals():
    rng = np.random.default_rng(4)
    times = TIMES[rng.random(600) > 0.15]
    values = 2 * regressor(TRUTH, times, ONSETS)[:, None] + rng.normal(0, 0.02, (len(times), 300))
    values += 0.5 * Matern32(6).sample(times, 300, rng)
    fit = fit_response(TimeSeries(values, times), Response(TRUTH, estimate=False), **EVENTS)
    assert 0.8 < rms((fit.amplitudes.amplitude - 2) / fit.amplitudes.standard_error) < 1.08


def test_a_lesser_peak_does_not_cut_an_interval_short():
    profile = join_walks([[(0, 0), (-3, 3), (3, 3)], [(0.2, 2.3), (-1, 3.5), (1, 3.5)]])
    assert_allclose(interval(profile, 2), [-2, 2])

    # A Bateman curve has a twin, in which rise and decay trade places.
    times = np.arange(0, 600, 0.5)
    for rng in map(np.random.default_rng, (2, 3)):
        y = regressor(BatemanSCR(0.8, 4, 1.4), times, ONSETS, 0, rng.normal(1, 0.5, 30))
        y += rng.normal(0, 0.03, len(times))
        fit = fit_response(TimeSeries(y, times), Response(BatemanSCR()), onsets=ONSETS)
        peak = fit.summary().iloc[-1]
        halves = [peak.estimate - peak.lower, peak.upper - peak.estimate]
        assert_allclose(halves, 1.96 * peak.standard_error, rtol=0.25)


def test_smoothing_does_not_flatten_a_peak():
    rng, truth = np.random.default_rng(6), DoubleGamma()
    values = 2 * regressor(truth, TIMES, ONSETS)[:, None] + rng.normal(0, 1.2, (600, 100))
    found = fit_response(TimeSeries(values, TIMES), FreeForm(0, 30), onsets=ONSETS).measures
    height = 2 * truth.evaluate(truth.peak_time)
    assert found.peak_height.mean() == pytest.approx(height, rel=0.08)
    assert rms((found.peak_height - height) / found.peak_height_se) < 1.2


def test_a_search_on_an_averaged_drive_finds_the_fit_to_all_samples(monkeypatch):
    times = np.arange(8000) / 50
    drive = TimeSeries(Matern32(0.5).sample(times, random_state=0), times)
    y = filter_drive(Gamma(4, 0.8, 0.5), drive, times)[:, 0]
    series = TimeSeries(y + np.random.default_rng(7).normal(0, 0.5, 8000), times)
    response = Response(Gamma(4), fixed={"shape": 4})
    quick = fit_response(series, response, drive=drive).summary()
    monkeypatch.setattr(Regression, "averaged", lambda _: None)
    slow = fit_response(series, response, drive=drive).summary()
    for column in ("estimate", "lower", "upper"):
        assert (abs(quick[column] - slow[column]) < 0.1 * slow.standard_error)[1:].all()
