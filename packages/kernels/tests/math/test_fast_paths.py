"""Each shortcut against the slow way."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_toeplitz
from scipy.signal import lfilter
from scipy.signal.windows import tukey

from neurobasis.kernels import (
    BatemanSCR,
    DoubleGamma,
    Gamma,
    Gaussian,
    Response,
    TimeSeries,
    fit_response,
    regressor,
)
from neurobasis.kernels._inputs.known import check_events
from neurobasis.kernels._math import regressors as events
from neurobasis.kernels._math.known import fit as known_fit
from neurobasis.kernels._math.known import regression, uncertainty
from neurobasis.kernels._math.known.noise import NoiseEstimator, Whitener
from neurobasis.kernels._math.known.tuning import TUNING
from neurobasis.kernels._math.regressors import DriveDesign
from neurobasis.kernels._math.tabulation import PhaseTable

KERNELS = [
    Gaussian(0.2, 4.1),
    Gamma(1, 2, 1),
    Gamma(1.3, 0.8, -0.37),
    DoubleGamma(),
    BatemanSCR(0.05, 40, 0.5),
    BatemanSCR(1e-4, 1e-3, 0.3),
]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)


@every_kernel
@pytest.mark.parametrize("order", [0, 1, 2, 4])
def test_phase_tables_equal_the_kernel(kernel, order):
    phases, names = np.random.default_rng(0).random(60), tuple(kernel.parameters)
    offsets = np.arange(np.floor(kernel.support[0] / 0.7) - 2, kernel.support[1] / 0.7 + 2)
    table = PhaseTable(kernel, offsets, 0.7, order, names, len(phases))
    assert table.coefficients is not None
    expected = kernel.jet((phases[:, None] + offsets) * 0.7, order, names)
    for found, row in zip(table(phases), expected, strict=True):
        assert_allclose(found, row, rtol=0, atol=1e-12 * np.abs(row).max())


@every_kernel
@pytest.mark.parametrize("step", [0.1, 2.0])
def test_events_on_an_even_clock_with_gaps_equal_direct_sums(kernel, step):
    rng, names = np.random.default_rng(1), tuple(kernel.parameters)[-2:]
    times = (step * np.arange(-200, 300))[rng.random(500) < 0.8]
    onsets, count = rng.uniform(times[0] - 9, times[-1] + 9, 150), 3
    durations, amplitudes = rng.choice([0, 0.05, 31.3], 150), rng.normal(size=150)
    codes = rng.integers(count, size=150)
    design = events.EventDesign(times, check_events(onsets, durations, amplitudes), codes)
    assert design.lattice
    lags = np.subtract.outer(times, onsets)
    boxes = kernel.jet(lags, 1, names) - kernel.jet(lags - durations, 1, names)
    each = np.where(durations > 0, boxes, kernel.jet(lags, 0, names)) * amplitudes
    expected = each @ np.eye(count)[codes]
    assert_allclose(design(kernel, names), expected, atol=1e-10 * np.abs(expected).max())


@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_batches_hold_every_pair_once(batch, monkeypatch):
    monkeypatch.setattr(events, "_PAIRS_AT_ONCE", batch)
    first, stop = np.array([3, 3, 0, 9, 9, 2, 5]), np.array([3, 5, 12, 9, 10, 6, 5])
    found = [pair for i, j in events.index_pairs(first, stop) for pair in zip(i, j, strict=True)]
    assert found == [(i, j) for i in range(7) for j in range(first[i], stop[i])]


def test_a_sharp_onset_counts_on_the_sample_of_its_event():
    times = 0.1 * np.arange(5000)
    assert_allclose(regressor(Gamma(1, 0.5), times, times[7::101])[7::101], 2, rtol=1e-7)


@every_kernel
def test_a_drive_and_its_derivatives_by_fft_equal_the_sum_of_ramps(kernel):
    drive = TimeSeries(5 + np.random.default_rng(2).normal(size=(150, 2)), 0.5 * np.arange(150))
    times, names = np.arange(-20.03, 180, 0.25), tuple(kernel.parameters)[-2:]
    design = DriveDesign(drive, times)
    found, design.lines[0].even = design(kernel, names), False
    assert_allclose(found, design(kernel, names), atol=1e-9 * np.abs(found).max())


def test_the_noise_solves_the_yule_walker_equations_of_tapered_stretches():
    x = lfilter([1], [1, -0.6, 0.2], np.random.default_rng(3).normal(size=82))
    position = np.r_[np.arange(30), -1, -1, np.arange(50)][None]
    estimator = NoiseEstimator(position, 4)
    found = estimator.fit(estimator.lagged_sums(x[None]), np.zeros((1, 1)))
    taper = np.concatenate([tukey(2 * n + 1, 2 * TUNING.tapered)[1::2] for n in (30, 50)])
    tapered = np.delete(x, [30, 31]) * taper
    sums = np.correlate(tapered, tapered, "full")[79:84] / (taper @ taper)
    expected = solve_toeplitz(sums[:-1], sums[1:])
    assert_allclose(found.coefficients[0], expected)
    assert found.innovation_variance[0] == pytest.approx(sums[0] - expected @ sums[1:])
    assert_allclose(Whitener.of_coefficients(found.coefficients, position).partial, found.partial)


def assert_same_fit(found, expected, tolerance):
    """Estimates agree to `tolerance` standard errors, and the errors to that share."""
    assert (found.ar_order, found.prewhitened) == (expected.ar_order, expected.prewhitened)
    for ours, theirs, column in (
        (found.summary(), expected.summary(), "estimate"),
        (found.amplitudes, expected.amplitudes, "amplitude"),
    ):
        errors = theirs.standard_error
        assert_allclose(ours.standard_error, errors, rtol=tolerance)
        assert_allclose(ours[column] / errors, theirs[column] / errors, rtol=0, atol=tolerance)


@pytest.mark.parametrize("noise", ["white", "whitened", "least squares", "uneven"])
def test_sparse_regressors_give_the_dense_fit(noise, monkeypatch):
    rng, times, truth = np.random.default_rng(4), np.arange(900.0), Gaussian(1.5, 4)
    onsets = np.r_[np.arange(10, 880, 25) + rng.uniform(0, 9, 35), 2000, 500, 500]
    y = regressor(truth, times, onsets, 1)[:, None] * [1, 2]
    y += lfilter([0.1], [1, -0.7], rng.normal(size=y.shape), axis=0)
    seen = rng.random(y.shape) > (0.2 if noise == "uneven" else 0.003)
    if noise == "least squares":
        monkeypatch.setattr(known_fit, "TUNING", replace(TUNING, most_disagreement=0))

    def fit():
        settings = {"durations": 1, "conditions": range(38), "runs": times > 400}
        settings["noise"] = "white" if noise == "white" else "ar"
        return fit_response(TimeSeries(y, times, seen), Response(truth), onsets=onsets, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(regression, "DenseColumns", None)
        patch.setattr(uncertainty, "TUNING", replace(TUNING, values_at_once=20_000))
        found = fit()
    monkeypatch.setattr(events, "_MANY_CONDITIONS", 1000)
    assert_same_fit(found, fit(), 1e-3)
    assert list(found.amplitudes.amplitude.isna()) == 2 * (35 * [False] + 3 * [True])


@pytest.mark.parametrize(("noise", "window"), [("white", None), ("ar", None), ("ar", (-9, 20))])
def test_a_search_on_averages_ends_where_one_on_all_samples_does(noise, window, monkeypatch):
    rng, times = np.random.default_rng(5), np.arange(9000) / 40
    onsets = rng.uniform(0, 210, 12)
    y = regressor(Gaussian(1.5, 4), times, onsets) + lfilter(
        [0.3], [1, -0.8], rng.normal(size=9000)
    )
    series = TimeSeries(y, times, (times < 70) | (times > 75))
    response = Response(Gaussian(1, -4), bounds={"width": (0.3, 3), "lag": (-8, 8)})
    found = fit_response(series, response, onsets=onsets, noise=noise, window=window)
    monkeypatch.setattr(regression, "TUNING", replace(TUNING, fewest_averaged=np.inf))
    expected = fit_response(series, response, onsets=onsets, noise=noise, window=window)
    assert_same_fit(found, expected, 0.01)
