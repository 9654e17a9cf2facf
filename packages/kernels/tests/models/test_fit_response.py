import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.optimize import curve_fit
from scipy.signal import butter, filtfilt, lfilter

from neurobasis.kernels import (
    BatemanSCR,
    BoundWarning,
    DoubleGamma,
    Gamma,
    Gaussian,
    Matern32,
    Prior,
    Response,
    TimeSeries,
    filter_drive,
    fit_response,
    regressor,
)
from neurobasis.kernels._math.known.noise import Whitener
from neurobasis.kernels._math.known.samples import positions

TIMES, TRUTH = np.arange(400.0), Gaussian(1.5, 4)
ONSETS = np.sort(np.random.default_rng(0).uniform(0, 380, 35))
SIGNAL = regressor(TRUTH, TIMES, ONSETS)
WIDE = Response(Gaussian(1, -4), bounds={"width": (0.3, 3), "lag": (-8, 8)})
ignore_bounds = pytest.mark.filterwarnings("ignore::neurobasis.kernels.BoundWarning")


def noise(seed, sd=0.2, ar=(1,)):
    return lfilter([sd], ar, np.random.default_rng(seed).normal(size=500))[100:]


def test_white_fit_equals_generic_least_squares():
    y = 2 * SIGNAL + 5 + 0.01 * TIMES + noise(0)
    fit = fit_response(TimeSeries(y, TIMES), WIDE, onsets=ONSETS, noise="white")

    def model(t, width, lag, amplitude, level, slope):
        return amplitude * regressor(Gaussian(width, lag), t, ONSETS) + level + slope * t

    best, covariance = curve_fit(model, TIMES, y, [1.5, 4, 2, 5, 0.01])
    assert_allclose(
        [fit.kernel.width, fit.kernel.lag, fit.amplitudes.amplitude[0]], best[:3], rtol=1e-5
    )
    errors = [
        fit.standard_errors["width"],
        fit.standard_errors["peak_time"],
        fit.amplitudes.standard_error[0],
    ]
    assert_allclose(errors, np.sqrt(np.diag(covariance))[:3], rtol=1e-3)
    assert_allclose(fit.fitted[:, 0], model(TIMES, *best), atol=1e-4)


@pytest.mark.parametrize(
    "kernel",
    [Gamma(3.3, 1.2, 0.6), DoubleGamma(5.5, 1.1, 15, 1.2, 0.2, 1), BatemanSCR(0.9, 4, 1.3)],
    ids=repr,
)
@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-9, 1e6)])
def test_noise_free_recovery_in_any_units_and_on_any_clock(kernel, unit, shift):
    times = np.sort(np.random.default_rng(1).uniform(0, 400, 500))
    series = TimeSeries(unit * regressor(kernel, times, ONSETS, 0.5), times + shift)
    fit = fit_response(series, Response(type(kernel)()), onsets=ONSETS + shift, durations=0.5)
    assert_allclose(
        list(fit.kernel.parameters.values()), list(kernel.parameters.values()), rtol=1e-4
    )
    assert fit.converged


def test_channels_conditions_masks_and_runs():
    onsets, amplitudes = {"b": ONSETS[::2], "a": ONSETS[1::2]}, np.array([[1, -2], [3, 0.5]])
    y = np.stack([regressor(TRUTH, TIMES, onsets[name]) for name in "ab"], axis=1) @ amplitudes
    errors = np.c_[noise(1, 0.05), noise(2, 0.02, [1, -0.8])]
    y += errors + 9 * (TIMES[:, None] > 200)
    y[50:70, 1] = np.nan
    series = TimeSeries(y, TIMES, np.isfinite(y))
    fit = fit_response(series, WIDE, onsets=onsets, runs=TIMES > 200, channels=["x", "y"])
    table = fit.amplitudes.pivot(index="condition", columns="channel", values="amplitude")
    assert_allclose(table, amplitudes, atol=0.06)
    assert fit.kernel.lag == pytest.approx(4, abs=0.02)
    drawn = np.sum(errors[1:] * errors[:-1], axis=0) / np.sum(errors**2, axis=0)
    assert_allclose(fit.ar_coefficients[:, 0], drawn, atol=0.05)
    assert list(fit.channels.n_obs) == [400, 380]


def test_copies_of_a_channel_do_not_shrink_the_errors():
    y = SIGNAL + noise(3)
    one, many = (
        fit_response(TimeSeries(np.tile(y, (n, 1)).T, TIMES), WIDE, onsets=ONSETS) for n in (1, 9)
    )
    assert many.standard_errors["lag"] == pytest.approx(one.standard_errors["lag"], rel=0.2)


def test_known_drive_and_dropped_edges():
    grid = np.arange(-50, 450, 0.25)
    whole = TimeSeries(Matern32(1).sample(grid, random_state=0), grid)
    y = filter_drive(TRUTH, whole, TIMES)[:, 0] + noise(4, 0.1)
    inside = (grid >= 0) & (grid <= 399)
    drive = TimeSeries(whole.values[inside], grid[inside])
    fit = fit_response(TimeSeries(y, TIMES), WIDE, drive=drive, edges="drop")
    assert_allclose([fit.kernel.width, fit.kernel.lag], [1.5, 4], atol=0.04)
    assert_allclose(TIMES[fit.valid][[0, -1]], [26, 373])
    assert np.isnan(fit.fitted[~fit.valid]).all()
    assert fit.retained == 348 / 400


def test_each_window_has_its_own_drift():
    onsets = np.arange(20.0, 380, 40)
    y = regressor(TRUTH, TIMES, onsets) + noise(5, 0.01) + (TIMES // 40) ** 2 * (1 + TIMES / 100)
    fit = fit_response(TimeSeries(y, TIMES), WIDE, onsets=onsets, window=(-5, 15))
    assert fit.valid.sum() == 21 * 9
    assert_allclose([fit.kernel.width, fit.kernel.lag], [1.5, 4], atol=0.02)


def test_intervals_cover_under_autoregressive_noise_and_white_ones_do_not():
    scores = {"ar": [], "white": []}
    for seed in range(40):
        series = TimeSeries(SIGNAL + noise(seed, 0.1, [1, -1.3, 0.6]), TIMES)
        for model, found in scores.items():
            fit = fit_response(series, WIDE, onsets=ONSETS, noise=model)
            found.append((fit.kernel.lag - 4) / fit.standard_errors["lag"])
    assert 0.75 < np.sqrt(np.mean(np.square(scores["ar"]))) < 1.3
    assert np.sqrt(np.mean(np.square(scores["white"]))) > 1.5


def test_whitening_is_exact_for_every_stretch():
    seen, times = np.arange(12)[None] != 5, np.arange(12.0)
    whiten = Whitener(np.array([[0.7, -0.4]]), *positions(times, seen, times == 0))
    impulse = lfilter([1], whiten.filter[0], np.eye(1, 300)[0])
    covariance = toeplitz(np.correlate(impulse, impulse, "full")[299:311])
    covariance[:6, 6:] = covariance[6:, :6] = 0
    matrix = whiten(np.eye(12)[:, None])[:, 0].T
    assert_allclose(matrix @ covariance @ matrix.T, np.diag(seen[0] * 1.0), atol=1e-12)
    weights = np.sin(times) * seen
    assert np.sum(whiten.colour(weights[None]) ** 2) == pytest.approx(
        (weights @ covariance @ weights.T).item()
    )


def test_a_prior_counts_as_much_as_its_standard_deviation_says():
    series = TimeSeries(SIGNAL + noise(6), TIMES)
    plain = fit_response(series, Response.lag_only(TRUTH), onsets=ONSETS)
    lag, error = plain.kernel.lag, plain.standard_errors["lag"]
    pulled = Response.lag_only(TRUTH, lag_prior=Prior.normal(lag + 2 * error, error))
    assert fit_response(series, pulled, onsets=ONSETS).kernel.lag == pytest.approx(
        lag + error, abs=0.1 * error
    )


def test_an_active_bound_is_reported():
    response = Response.lag_only(Gaussian(1.5, 1), bounds={"lag": (-1, 3)})
    with pytest.warns(BoundWarning, match=r"lag \(upper\)"):
        fit = fit_response(TimeSeries(SIGNAL + noise(7), TIMES), response, onsets=ONSETS)
    assert (fit.active_bounds, fit.kernel.lag) == ({"lag": "upper"}, 3)
    assert np.isnan(fit.standard_errors["lag"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either onsets or drive"),
        ({"onsets": []}, "empty"),
        ({"onsets": ONSETS + 5000}, "clock"),
        ({"onsets": ONSETS, "window": (3, 1)}, "window"),
        ({"onsets": [9], "window": (0, 2)}, "unknowns"),
        ({"onsets": ONSETS, "conditions": [1, 2]}, "conditions must have one label for each"),
        ({"onsets": ONSETS, "noise": "pink"}, "noise"),
        ({"drive": TimeSeries([0, 1], [0, 9]), "edges": "drop"}, "envelope"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(ValueError, match=message):
        fit_response(TimeSeries(SIGNAL, TIMES), WIDE, **settings)


@ignore_bounds
def test_mt_recording(recordings):
    table = pd.read_csv(recordings / "mt_event_related_bold.csv")

    def fit(response, **settings):
        series = TimeSeries(table.bold, table.time)
        return fit_response(series, response, onsets=table.time[table.event > 0], **settings)

    canonical = Response(DoubleGamma(), estimate=False)
    assert fit(canonical, noise="white").r2 == pytest.approx(0.161, abs=5e-4)
    shifted = fit(Response.lag_only(DoubleGamma()), noise="white")
    assert_allclose([shifted.r2, shifted.kernel.lag / 10], [0.164, -0.053], atol=5e-4)
    scales = dict.fromkeys(["peak_scale", "undershoot_scale"], (0.3, 3))
    wide = Response(
        DoubleGamma(),
        fixed={"peak_shape": 6, "undershoot_shape": 16},
        bounds={**scales, "undershoot_ratio": (0.01, 0.99), "lag": (-4, 4)},
    )
    white = fit(wide, noise="white")
    assert white.r2 == pytest.approx(0.242, abs=5e-4)
    assert_allclose(
        list(white.kernel.parameters.values()), [6, 1.87, 16, 1.39, 0.79, -4], atol=5e-3
    )
    for response in (wide, canonical, Response(DoubleGamma())):
        default = fit(response)
        assert default.ar_order >= 2
        assert 4 < default.kernel.peak_time < 7
        assert 15 < default.kernel.trough_time < 21
        assert default.amplitudes.amplitude[0] > 1  # whitening alone would give the canonical −0.08


@ignore_bounds
@pytest.mark.parametrize("model", ["white", "ar"])
@pytest.mark.parametrize(
    ("onset", "expected"), [(10.24, [0.54, 2.96, 3.57, 4.70]), (129.84, [0.57, 2.0, 1.72, 2.72])]
)
def test_single_skin_conductance_responses(recordings, model, onset, expected):
    table = pd.read_csv(recordings / "picture_viewing_physiology.csv")
    response = Response(BatemanSCR(), bounds={"rise": (0.1, 1.99), "decay": (2, 20), "lag": (0, 6)})
    series = TimeSeries(table.eda, table.time)
    fit = fit_response(series, response, onsets=[onset], window=(-1, 12), noise=model)
    assert_allclose([*fit.kernel.parameters.values(), fit.kernel.peak_time], expected, atol=0.025)
    assert fit.r2 == pytest.approx(0.988, abs=6e-4)


@ignore_bounds
def test_whitening_does_not_erase_a_smooth_response(recordings):
    table = pd.read_csv(recordings / "picture_viewing_physiology.csv")
    response = Response(BatemanSCR(), bounds={"rise": (0.1, 1.99), "decay": (2, 20), "lag": (0, 6)})
    series, onsets = TimeSeries(table.eda, table.time), [10.24, 49.58, 92.24, 129.84]
    with pytest.warns(UserWarning, match="stands out"):  # two of the four pictures have none
        fit = fit_response(series, response, onsets=onsets, window=(-1, 12))
    assert fit.amplitudes.amplitude[0] > 1
    assert 2.72 < fit.kernel.peak_time < 4.70


def test_a_long_recording_is_searched_on_a_subset_and_refined_on_all():
    times = np.arange(50_000) / 125
    y = regressor(TRUTH, times, ONSETS) + np.random.default_rng(0).normal(size=len(times))
    fit = fit_response(TimeSeries(y, times), WIDE, onsets=ONSETS)

    def model(t, width, lag, amplitude, level, slope):
        return amplitude * regressor(Gaussian(width, lag), t, ONSETS) + level + slope * t

    best = curve_fit(model, times, y, [1.5, 4, 1, 0, 0])[0]
    assert_allclose([fit.kernel.width, fit.kernel.lag], best[:2], rtol=1e-4)


@pytest.mark.parametrize("gaps", ["random", "two rates"])
def test_frequent_gaps_do_not_shrink_the_errors(gaps):
    times, scores = np.arange(3000) / 10, []
    signal, response = regressor(TRUTH, times, ONSETS[:25]), Response.lag_only(TRUTH)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        y = (signal + lfilter([0.05], [1, -0.98], rng.normal(size=(2, 3500)))[:, 500:]).T
        if gaps == "random":
            series = TimeSeries(y[:, 0], times, rng.random(3000) > 0.3)
        else:
            series = TimeSeries(y, times, np.arange(3000)[:, None] % [1, 2] == 0)
        fit = fit_response(series, response, onsets=ONSETS[:25])
        last = fit.amplitudes.iloc[-1]
        lag = (fit.kernel.lag - 4) / fit.standard_errors["lag"]
        scores += [lag, (last.amplitude - 1) / last.standard_error]
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.3


def test_whitening_joins_a_channel_across_frequent_gaps():
    times, partial = np.arange(40.0), np.array([[0.7, -0.4], [0.5, 0.2]])
    seen = np.array([times >= 0, times % 2 == 1])
    x = np.random.default_rng(0).normal(size=(2, 3, 40)) * seen[:, None]
    both = Whitener(partial, *positions(times, seen, times == 0))
    alone, own = Whitener(partial[1:], np.arange(20)[None]), x[1:, :, 1::2]
    assert_allclose(both(x[:, 0])[1, 1::2], alone(own[:, 0])[0])
    assert_allclose(both.colour(x)[1, :, 1::2], alone.colour(own)[0])


@pytest.mark.parametrize("offset", [0, 100, -1e6])
def test_the_zero_of_a_drive_does_not_matter(offset):
    grid = np.arange(-50, 450, 0.5)
    whole = Matern32(1).sample(grid, random_state=0)
    y = filter_drive(TRUTH, TimeSeries(whole, grid), TIMES)[:, 0] + noise(4, 0.1)
    drive = TimeSeries(whole[100:900] + offset, grid[100:900])
    fit = fit_response(TimeSeries(y, TIMES), WIDE, drive=drive)
    found = [fit.kernel.width, fit.kernel.lag, *fit.amplitudes.amplitude]
    assert_allclose(found, [1.5, 4, 1], atol=0.04)


def test_conditions_that_cannot_be_told_apart_have_no_amplitude():
    onsets = {"cue": ONSETS[::2], "picture": ONSETS[::2], "tone": ONSETS[1::2]}
    fit = fit_response(TimeSeries(SIGNAL + noise(0, 0.05), TIMES), WIDE, onsets=onsets)
    assert_allclose(fit.amplitudes.amplitude, [np.nan, np.nan, 1], atol=0.05)
    assert fit.kernel.lag == pytest.approx(4, abs=0.03)


@ignore_bounds
def test_a_fit_to_noise_and_onsets_on_another_clock_are_called_out():
    with pytest.warns(UserWarning, match=r"No amplitude stands out|on a bound") as caught:
        [fit_response(TimeSeries(noise(i), TIMES), WIDE, onsets=ONSETS) for i in range(12)]
    assert sum("stands out" in str(each.message) for each in caught) >= 10
    with pytest.warns(UserWarning, match="34 of 35 events miss"):
        fit_response(
            TimeSeries(SIGNAL, TIMES),
            Response(TRUTH, estimate=False),
            onsets=np.r_[ONSETS[0], ONSETS[1:] + 1e4],
        )


def test_a_low_pass_filter_does_not_shrink_the_amplitude():
    found = []
    for seed in range(8):
        y = filtfilt(*butter(4, 0.6), SIGNAL + noise(seed, 0.3))
        fit = fit_response(TimeSeries(y, TIMES), Response.lag_only(TRUTH), onsets=ONSETS)
        found.append((fit.amplitudes.amplitude[0] - 1) / fit.amplitudes.standard_error[0])
    assert np.sqrt(np.mean(np.square(found))) < 1.5


@pytest.mark.parametrize("absorbing", ["conditions", "runs"])
def test_noise_that_amplitudes_or_drift_absorb_still_counts(absorbing):
    settings = {"conditions": range(50)} if absorbing == "conditions" else {"runs": TIMES // 25}
    onsets, scores, found = 7.8 * np.arange(50), [], []
    for seed in range(12):
        y = 3 * regressor(TRUTH, TIMES, onsets) + noise(seed, 0.3, [1, -0.7])
        response = Response(TRUTH, estimate=False)
        fit = fit_response(TimeSeries(y, TIMES), response, onsets=onsets, **settings)
        scores.extend((fit.amplitudes.amplitude - 3) / fit.amplitudes.standard_error)
        found.append(fit.ar_coefficients.sum())
    assert np.mean(found) == pytest.approx(0.7, abs=0.1)  # the residuals alone give 0.4 to 0.5
    assert np.sqrt(np.mean(np.square(scores))) < 1.25


@pytest.mark.parametrize("seed", [21, 22])
def test_a_wandering_baseline_does_not_move_the_fit_to_a_mirrored_peak(seed):
    rng, times, onsets = np.random.default_rng(seed), np.arange(400.0), np.arange(3.0, 390, 14)
    onsets += rng.uniform(0, 4, len(onsets))
    y = regressor(Gaussian(1.2, 4), times, onsets) + 0.1 * np.cumsum(rng.normal(size=400))
    response = Response(Gaussian(), bounds={"width": (0.3, 3), "lag": (-8, 8)})
    fit = fit_response(TimeSeries(y, times), response, onsets=onsets)
    assert fit.kernel.lag == pytest.approx(4, abs=0.2)
