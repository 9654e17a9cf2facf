"""The simplest calls of `fit_response`, and what it takes beside events."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import toeplitz
from scipy.optimize import curve_fit, minimize_scalar
from scipy.signal import lfilter

from neurobasis.kernels import (
    BatemanSCR,
    DoubleGamma,
    Gamma,
    Gaussian,
    Matern32,
    Response,
    TimeSeries,
    filter_drive,
    fit_response,
    group_response,
    regressor,
)
from neurobasis.kernels._math.known import fit as known_fit

TIMES, TRUTH = np.arange(300.0), Gaussian(1.5, 5)
ONSETS = np.sort(np.random.default_rng(0).uniform(0, 280, 30))
SIGNAL = regressor(TRUTH, TIMES, ONSETS)
KINDS = {"a": ONSETS[::2], "b": ONSETS[1::2]}
FLAT = Response(Gaussian(), bounds={"width": (0.3, 4), "lag": (-8, 12)})


def noise(seed, sd=0.2, memory=0.0, shape=(300,)):
    return lfilter([sd], [1, -memory], np.random.default_rng(seed).normal(size=shape), axis=0)


@pytest.mark.parametrize("truth", [TRUTH, Gaussian(0.4, 12), Gaussian(5, -3)], ids=repr)
def test_no_bounds_are_needed(truth):
    series = TimeSeries(regressor(truth, TIMES, ONSETS) + noise(1, 0.05), TIMES)
    fit = fit_response(series, Response(Gaussian()), onsets=ONSETS)
    assert_allclose([fit.kernel.width, fit.kernel.lag], [truth.width, truth.lag], rtol=0.04)
    assert fit.fwhm == pytest.approx(2.3548 * fit.kernel.width, rel=1e-3)


@pytest.mark.parametrize(
    ("truth", "period", "duration"), [(Gaussian(1, 8), 13, 0), (DoubleGamma(lag=1), 20, 10)]
)
def test_regular_events_give_no_alias(truth, period, duration):
    onsets = np.arange(-60, 360, period)
    series = TimeSeries(regressor(truth, TIMES, onsets, duration) + noise(2, 0.1), TIMES)
    response = Response.lag_only(truth.replace(lag=0))
    fit = fit_response(series, response, onsets=onsets, durations=duration)
    assert fit.kernel.lag == pytest.approx(truth.lag, abs=0.2)


def fit_on_a_real_baseline(recordings, seed, amplitude):
    times, level = pd.read_csv(recordings / "skin_conductance.csv").to_numpy().T
    response = Response(
        BatemanSCR(), bounds={"rise": (0.1, 1.99), "decay": (2, 20), "lag": (0, 10)}
    )
    onsets = np.arange(10, 380, 18) + np.random.default_rng(seed).uniform(0, 8, 21)
    values = level + amplitude * regressor(BatemanSCR(lag=1.5), times, onsets)
    return fit_response(TimeSeries(values, times), response, onsets=onsets)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [20, 710, pytest.param(2100, id="whitening turns the sign")])
def test_responses_on_a_real_wandering_baseline(recordings, seed):
    fit = fit_on_a_real_baseline(recordings, seed, 0.3)
    assert fit.kernel.peak_time == pytest.approx(2.83, abs=1)  # the wrong peak is at 9
    assert fit.amplitudes.amplitude[0] > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [6, 104])
def test_a_response_lost_in_that_baseline_gets_an_interval_that_admits_it(recordings, seed):
    peak = fit_on_a_real_baseline(recordings, seed, 0.1).summary().iloc[-1]
    assert peak.lower < 2.83 < peak.upper  # the best peak alone gives about 7 to 10


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [101, 104])
def test_a_weak_response_is_found_where_least_squares_takes_the_baseline_for_one(recordings, seed):
    fit = fit_on_a_real_baseline(recordings, seed, 0.1)
    assert fit.kernel.peak_time == pytest.approx(2.83, abs=0.5)  # least squares: over 8
    assert fit.amplitudes.amplitude[0] == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize(
    ("first", "kernel"),
    [(400, DoubleGamma()), (1000, Gaussian())],
    ids=["whitening shifts the peak to 2 s", "whitening prefers a peak at -1 s"],
)
def test_whitening_does_not_move_a_real_response_of_another_shape(recordings, first, kernel):
    part = pd.read_csv(recordings / "mt_event_related_bold.csv")[first : first + 400]
    onsets = part.time[part.event > 0].to_numpy()
    fit = fit_response(TimeSeries(part.bold, part.time), Response.lag_only(kernel), onsets=onsets)
    assert 4 < fit.kernel.peak_time < 7.5  # the whole recording's free form is highest at 6


def test_a_real_response_of_doubtful_sign_is_called_out(recordings):
    part = pd.read_csv(recordings / "mt_event_related_bold.csv")[:400]
    series, onsets = TimeSeries(part.bold, part.time), part.time[part.event > 0].to_numpy()
    with pytest.warns(UserWarning, match="another peak time"):
        fit = fit_response(series, Response.lag_only(DoubleGamma()), onsets=onsets)
    peak = fit.summary().iloc[-1]
    assert peak.lower < 6 < peak.upper


def test_errors_after_first_order_whitening_allow_for_the_rest_of_the_noise(monkeypatch):
    monkeypatch.setattr(known_fit, "TUNING", replace(known_fit.TUNING, same_response=2))
    monkeypatch.setattr(known_fit, "leans_on_stop_band", lambda *_: True)
    y = 10 * SIGNAL + lfilter([1], [1, -0.9], noise(16, memory=0.6))
    response = Response.lag_only(TRUTH, bounds={"lag": (0, 10)})
    fit = fit_response(TimeSeries(y, TIMES), response, onsets=ONSETS, noise=2, drift=1)
    assert fit.prewhitened

    # The sandwich of the filter that was used, around the noise that was estimated.
    ahead, behind = (fit.kernel.replace(lag=fit.kernel.lag + h) for h in (1e-4, -1e-4))
    slope = (regressor(ahead, TIMES, ONSETS) - regressor(behind, TIMES, ONSETS)) / 2e-4
    amplitude = fit.amplitudes.loc[0]
    X = np.c_[amplitude.amplitude * slope, regressor(fit.kernel, TIMES, ONSETS), TIMES**0, TIMES]
    mild = np.eye(300) - 0.97 * np.eye(300, k=-1)
    weights = np.linalg.pinv(mild[1:] @ X) @ mild[1:]
    colour = lfilter([1], [1, *-fit.ar_coefficients[0]], np.eye(300), axis=0)
    expected = np.linalg.norm(weights @ colour, axis=1)[:2] * fit.channels.innovation_sd[0]
    assert_allclose([fit.standard_errors["lag"], amplitude.standard_error], expected, rtol=0.05)


def test_each_channel_has_its_own_drift_and_noise():
    values = np.c_[noise(3, shape=(300, 300)), noise(4, memory=0.6, shape=(300, 100))]
    values[:, 0] += 3 * np.sin(TIMES / 25)
    fit = fit_response(TimeSeries(values, TIMES), Response(TRUTH, estimate=False), onsets=ONSETS)
    assert fit.channels.drift_degree[0] >= 6
    assert fit.channels.drift_degree.median() == 1
    z = fit.amplitudes.amplitude / fit.amplitudes.standard_error
    assert 0.85 < z[300:].std() < 1.15  # 1.7 under the white noise of the majority


def test_a_constant_channel_is_nan_and_changes_nothing():
    alone = fit_response(TimeSeries(SIGNAL + noise(5), TIMES), FLAT, onsets=ONSETS)
    with pytest.warns(UserWarning, match=r"nothing but drift.*\[0\]"):
        fit = fit_response(
            TimeSeries(np.c_[0 * TIMES + 7, SIGNAL + noise(5)], TIMES), FLAT, onsets=ONSETS
        )
    assert_allclose(fit.amplitudes.amplitude, [np.nan, alone.amplitudes.amplitude[0]])
    assert fit.aic == pytest.approx(alone.aic)


def test_intervals_equal_those_of_a_plain_profile_likelihood():
    y = SIGNAL + noise(6, 0.6)
    fit = fit_response(TimeSeries(y, TIMES), FLAT, onsets=ONSETS, noise="white")

    def squares(width, lag):
        X = np.c_[regressor(Gaussian(width, lag), TIMES, ONSETS), np.ones(300), TIMES]
        return np.linalg.lstsq(X, y)[1][0]

    least = squares(fit.kernel.width, fit.kernel.lag)
    for width in fit.summary().loc[0, ["lower", "upper"]]:
        best = minimize_scalar(lambda lag, width=width: squares(width, lag), bounds=(3, 7)).fun
        assert np.sqrt(295 * np.log(best / least)) == pytest.approx(1.96, abs=0.03)


def test_intervals_stay_in_the_domain_and_admit_a_second_peak():
    y = regressor(Gamma(2, 2, 1), TIMES, ONSETS) + noise(7, 0.5)
    shape = fit_response(TimeSeries(y, TIMES), Response(Gamma()), onsets=ONSETS).summary().loc[0]
    assert shape.estimate - 1.96 * shape.standard_error < 1 <= shape.lower < shape.estimate

    onsets = np.arange(-60, 360, 12)
    series = TimeSeries(regressor(Gaussian(1, 3), TIMES, onsets) + noise(8), TIMES)
    response = Response.lag_only(Gaussian(), bounds={"lag": (0, 18)})
    with pytest.warns(UserWarning, match="another peak time"):
        lag = fit_response(series, response, onsets=onsets).summary().loc[1]
    assert lag.standard_error < 0.2
    assert 2.5 < lag.lower < 3 < 15 < lag.upper < 15.5


@pytest.mark.parametrize("window", [None, (-3, 9)])
def test_confounds_are_fitted_jointly_and_by_run(window):
    motion = np.c_[SIGNAL + noise(9, 0.3), noise(10)]
    runs = TIMES >= 150
    y = 2 * SIGNAL + motion[:, 0] * np.where(runs, 3, -1) + noise(11, 0.05)
    options = {"onsets": ONSETS, "runs": runs, "confounds": motion, "window": window}
    fit = fit_response(TimeSeries(y, TIMES), FLAT, **options)
    assert_allclose([fit.kernel.lag, fit.amplitudes.amplitude[0]], [5, 2], atol=0.06)
    assert np.nanstd(y - fit.fitted[:, 0]) < 0.055


def test_a_high_pass_is_cosines_among_the_confounds():
    series = TimeSeries(SIGNAL + noise(12, memory=0.5), TIMES)
    cosines = np.cos(np.pi * np.outer(TIMES + 0.5, [1, 2, 3, 4]) / 300)
    one = fit_response(series, FLAT, onsets=ONSETS, high_pass=1 / 128)
    assert_allclose(one.fitted, fit_response(series, FLAT, onsets=ONSETS, confounds=cosines).fitted)
    with pytest.raises(ValueError, match="give 1/128"):
        fit_response(series, FLAT, onsets=ONSETS, high_pass=128)


def test_events_with_a_drive_in_runs_on_their_own_clocks():
    drives = [TimeSeries(Matern32(1).sample(TIMES, random_state=i), TIMES) for i in (0, 1)]
    onsets = [ONSETS, ONSETS[::2] + 3]
    series = [
        TimeSeries(
            2 * regressor(TRUTH, TIMES, own) - filter_drive(TRUTH, z)[:, 0] + noise(i), TIMES
        )
        for i, (own, z) in enumerate(zip(onsets, drives, strict=True))
    ]
    tables = [pd.DataFrame({"onset": own, "trial_type": "cue"}) for own in onsets]
    fit = fit_response(series, Response(Gaussian()), onsets=tables, drive=drives)
    assert fit.conditions == ["cue", "drive"]
    assert_allclose([fit.kernel.lag, *fit.amplitudes.amplitude], [5, 2, -1], atol=0.06)
    assert_allclose(fit.predict(TIMES, onsets={"cue": ONSETS})[:, 0], 2 * SIGNAL, atol=0.12)
    assert np.isnan(fit.plot_fit().lines[0].get_xdata()).sum() == 1
    assert len(fit.plot_average().get_legend().texts) == 1
    with pytest.raises(ValueError, match="onsets must be a list"):
        fit_response(series, FLAT, onsets=ONSETS)


def test_contrasts_and_peak_heights_equal_those_of_generic_least_squares():
    def model(t, width, lag, a, difference, level, slope):
        first, second = (regressor(Gaussian(width, lag), t, KINDS[k]) for k in "ab")
        return a * first + (a - difference) * second + level + slope * t

    def by_height(t, width, lag, height, *rest):
        return model(t, width, lag, height / Gaussian(width).evaluate(0), *rest)

    y = model(TIMES, 1.5, 5, 2, 1, 0, 0) + noise(13)
    fit = fit_response(TimeSeries(y, TIMES), FLAT, onsets=KINDS, noise="white")
    best, covariance = curve_fit(by_height, TIMES, y, [1.5, 5, 1, 1, 0, 0])
    expected = np.c_[best, np.sqrt(np.diag(covariance))]
    assert_allclose(
        fit.amplitudes.loc[0, ["peak_height", "peak_height_se"]].tolist(), expected[2], 2e-3
    )
    found = fit.contrast({"a": 1, "b": -1}).loc[0, ["estimate", "standard_error"]]
    assert_allclose(found, expected[3], 2e-3)


def test_the_likelihood_is_the_normal_density_and_prefers_the_true_family():
    y = 3 * regressor(Gamma(2, 2), TIMES, ONSETS) + noise(14, memory=0.6)
    right, wrong = (
        fit_response(TimeSeries(y, TIMES), Response(kernel), onsets=ONSETS, noise=1)
        for kernel in (Gamma(), Gaussian())
    )
    assert right.aic < wrong.aic - 10
    assert right.n_parameters == 3 + 1 + 2 + 2
    residuals = y - right.fitted[:, 0]
    memory = right.ar_coefficients.item()
    shape = toeplitz(memory**TIMES)
    size = residuals @ np.linalg.solve(shape, residuals) / 300
    assert right.log_likelihood == pytest.approx(
        stats.multivariate_normal(cov=size * shape).logpdf(residuals)
    )


def test_a_group_has_the_errors_between_its_people(tmp_path):
    lags, fits = np.random.default_rng(15).normal(5, 1, 7), []
    for seed, lag in enumerate(lags):
        y = regressor(Gaussian(1.5, lag), TIMES, ONSETS, 0, np.resize([2, 1], 30)) + noise(seed)
        fits.append(fit_response(TimeSeries(y, TIMES), Response.lag_only(TRUTH), onsets=KINDS))
    group = group_response(fits)
    peak = group.summary().set_index("measure").loc["peak_time"]
    assert_allclose([peak.estimate, peak.standard_error], [lags.mean(), stats.sem(lags)], rtol=0.05)
    assert group.test({"peak_height_a": 1, "peak_height_b": -1}).table.p.item() < 0.02
    by_lag = group.test(curves={"a": 1, "b": -1}).table
    assert by_lag.estimate.idxmax() == pytest.approx(lags.mean(), abs=1)
    group.report(tmp_path / "group.html")
    other = replace(fits[0], amplitudes=fits[0].amplitudes.assign(condition=["a", "c"]))
    with pytest.raises(ValueError, match="has the conditions"):
        group_response([fits[0], other])
