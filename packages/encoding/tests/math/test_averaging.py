"""The average over candidates: against dense algebra, and on what it is meant to get right."""

import joblib
import numpy as np
import pytest
import ridge_reference as dense
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, null_space, toeplitz
from scipy.signal import lfilter
from scipy.special import softmax

from neurobasis.encoding import (
    BandedRidgeCV,
    add_delays,
    banded_ridge_model,
    feature_sets_design,
    run_banded_ridge,
)
from neurobasis.encoding._math import averaging, blocks
from neurobasis.encoding._math.settings import CONSTANTS, Constants

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.encoding.SelectionWarning")


def slow_noise(rng, shape, coefficients):
    return lfilter([1], [1, *np.negative(coefficients)], rng.standard_normal(shape), axis=0)


def signal_of(rng, band, n_responses, variance):
    signal = band @ rng.standard_normal((band.shape[1], n_responses))
    return signal * np.sqrt(variance) / signal.std(axis=0)


def dense_average(X, Y, widths, N, covariance, temperature, alphas, thetas):
    """Return the posterior mean of the weights, of theta and of log alpha, by dense solves."""
    deviation = X.std(axis=0, ddof=1)
    contrasts = null_space(N.T).T
    S, Z, C = contrasts @ X / deviation, contrasts @ Y, contrasts @ covariance @ contrasts.T
    evidence, weights = [], []
    candidates = dense.pairs(alphas, thetas)
    for alpha, theta in candidates:
        prior = np.repeat(theta, widths) / alpha
        total = C + (S * prior) @ S.T
        duals = np.linalg.solve(total, Z)
        evidence.append(np.linalg.slogdet(total)[1] + len(Z) * np.log(np.sum(Z * duals, axis=0)))
        weights.append((prior / deviation)[:, None] * (S.T @ duals))
    evidence = -0.5 * np.array(evidence).T / temperature

    prior = np.ones(len(candidates))
    for _ in range(CONSTANTS.prior_steps):
        counts = softmax(evidence + np.log(prior), axis=1).sum(axis=0)
        prior = counts + CONSTANTS.imaginary_responses / len(candidates)
    posterior = softmax(evidence + np.log(prior), axis=1).reshape(-1, len(alphas), len(thetas))
    mass = posterior.sum(axis=1, keepdims=True)
    kept = np.maximum(mass - CONSTANTS.negligible_theta * mass.max(axis=2, keepdims=True), 0)
    posterior = (posterior * kept / np.maximum(mass, 1e-300)).reshape(len(posterior), -1)
    posterior /= posterior.sum(axis=1, keepdims=True)
    values = np.array([[np.log(alpha), *theta] for alpha, theta in candidates])
    return np.einsum("vc,cpv->vp", posterior, weights), posterior @ values


@pytest.mark.parametrize("widths", [(2, 3), (4, 70), (30, 150), (1, 2, 3, 4, 5, 6, 7, 8)])
@pytest.mark.parametrize(("rho", "temperature"), [(0, 1), (0.6, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 3e-3)])
def test_against_dense_algebra(widths, rho, temperature, dtype, tolerance, monkeypatch):
    # Two lags of an AR(1) process describe the same noise as one does.
    monkeypatch.setattr(averaging, "check_noise", lambda *_: ((rho, rho**2), temperature))
    X, Y = dense.simulate(60, widths, 9)
    nuisance = np.random.default_rng(1).normal(3, 1, (60, 2))
    ridge = BandedRidgeCV(target_batch_size=4)
    ridge.fit(dense.bands_of(X, widths), Y.astype(dtype), np.arange(60) // 20, nuisance)

    N = np.column_stack([np.ones(60), nuisance])
    covariance = block_diag(*[toeplitz(rho ** np.arange(20))] * 3)
    coef, means = dense_average(
        X, Y, widths, N, covariance, temperature, ridge.alphas_, ridge.thetas_
    )
    assert_allclose(ridge.coef_, coef, atol=tolerance)
    assert_allclose(np.c_[np.log(ridge.alpha_), ridge.theta_], means, atol=30 * tolerance)
    fitted = X @ coef.T
    fitted += N @ np.linalg.lstsq(N, Y - fitted)[0]
    assert_allclose(ridge.predict(X, nuisance=nuisance), fitted, atol=30 * tolerance)


@pytest.mark.parametrize("coefficients", [(), (0.5,), (0.3, 0.4)])
def test_the_noise_model_is_found_and_white_noise_left_alone(coefficients, monkeypatch):
    found, estimate = [], averaging.estimate_noise
    monkeypatch.setattr(
        averaging, "estimate_noise", lambda *args: found.append(estimate(*args)) or found[0]
    )
    rng = np.random.default_rng(0)
    X, noise = rng.standard_normal((1000, 5)), slow_noise(rng, (1000, 60), coefficients)
    BandedRidgeCV().fit(X, 3 * signal_of(rng, X, 60, 1) + noise)
    true = [np.mean(noise[k:] * noise[:-k]) / noise.var() for k in range(1, len(coefficients) + 1)]
    assert found[0] == pytest.approx(true, abs=0.03)


def test_whitening_is_refused_where_it_would_stress_what_the_features_get_wrong(monkeypatch):
    found, check = [], averaging.check_noise
    monkeypatch.setattr(
        averaging, "check_noise", lambda *args: found.append(check(*args)) or found[-1]
    )
    rng = np.random.default_rng(0)
    cause = slow_noise(rng, (600, 20), [0.9])
    Y = signal_of(rng, cause, 100, 4) + slow_noise(rng, (600, 100), [0.7])
    for error in (0, 1.5):
        BandedRidgeCV().fit(cause + error * rng.standard_normal(cause.shape), Y)
    assert found[0][0][0] > 0.55
    assert found[1][0] == ()


@pytest.mark.parametrize("widths", [(3, 4), (60, 120)])
@pytest.mark.parametrize("settings", [{"n_jobs": 3}, {"memory_limit_mb": 1}])
def test_blocks_and_workers_change_nothing_when_the_pilot_is_a_sample(
    widths, settings, monkeypatch
):
    monkeypatch.setattr(blocks, "CONSTANTS", Constants(pilot_size=40))
    X, Y = dense.simulate(80, widths, 300)
    Y += slow_noise(np.random.default_rng(0), Y.shape, [0.8])
    bands = dense.bands_of(X, widths)
    with joblib.parallel_config(backend="threading"):
        found = BandedRidgeCV(**settings).fit(bands, Y)
    assert_allclose(found.coef_, BandedRidgeCV().fit(bands, Y).coef_, atol=1e-9)
    assert not np.allclose(found.coef_, BandedRidgeCV(random_state=1).fit(bands, Y).coef_)


@pytest.mark.parametrize("widths", [(3, 4), (60, 120)])
def test_both_front_doors_fit_the_same_model(widths):
    X, Y = dense.simulate(80, widths, 12)
    Y += slow_noise(np.random.default_rng(0), Y.shape, [0.8])
    runs = np.arange(80) // 20
    design = feature_sets_design(dense.bands_of(X, widths), runs=runs)
    model = banded_ridge_model(Y, design, return_predictions=True, weight_retention="primal")
    result = run_banded_ridge(model)
    assert result.provenance["search"] == "adaptive"

    (train, test), inner = model.outer_folds[0], model.inner_folds[0]
    cv = [tuple(np.searchsorted(train, rows) for rows in fold) for fold in inner]
    ridge = BandedRidgeCV(dict(zip("ab", widths, strict=True)), alphas=model.alpha_grid, cv=cv)
    ridge.fit(X[train], Y[train], runs[train])
    assert_allclose(result.predictions[test], ridge.predict(X[test]), atol=1e-8)
    assert_allclose(result.weights[0].weights.T, ridge.coef_, atol=1e-8)
    assert_allclose(ridge.set_params(alphas="auto", cv=5).fit(X, Y).alphas_, model.alpha_grid)


@pytest.mark.parametrize(
    "own",
    [
        {"theta": [0.5, 0.5]},
        {"theta_method": "grid"},
        {"theta_grid_points": 3},
        {"candidates": [(1, [1, 0]), (2, [0, 1])]},
        {"metric": "correlation"},
        {"alpha_scope": "shared"},
        {"retain_diagnostics": True},
        {"weight_retention": "dual"},
    ],
    ids=lambda own: next(iter(own)),
)
def test_own_thetas_and_whatever_needs_a_winner_are_searched_exhaustively(own):
    X, Y = dense.simulate(60)
    design = feature_sets_design(dense.bands_of(X, (3, 4)), runs=np.arange(60) // 15)
    assert banded_ridge_model(Y, design, **own).provenance["search"] == "exhaustive"


def test_interleaved_runs_are_whitened_as_the_runs_they_are():
    X, Y = dense.simulate(90, (100,), 20)
    Y += 2 * slow_noise(np.random.default_rng(0), Y.shape, [0.8])
    runs, mixed = np.arange(90) // 30, np.arange(90).reshape(3, 30).T.ravel()
    found = BandedRidgeCV().fit(X[mixed], Y[mixed], runs[mixed])
    assert_allclose(found.coef_, BandedRidgeCV().fit(X, Y, runs).coef_, atol=1e-9)


def test_a_wide_band_keeps_its_unique_variance_beside_a_narrow_one():
    rng = np.random.default_rng(0)
    bands = {"narrow": rng.standard_normal((750, 2)), "wide": rng.standard_normal((750, 1500))}
    Y = signal_of(rng, bands["narrow"], 30, 0.1) + signal_of(rng, bands["wide"], 30, 0.4)
    Y += np.sqrt(0.5) * rng.standard_normal(Y.shape)
    design = feature_sets_design(bands, runs=np.arange(750) // 150)
    result = run_banded_ridge(banded_ridge_model(Y.astype(np.float32), design, delta_sets="all"))
    assert result.leave_one_band_out["delta_cv_r2_wide"].mean() > 0.06
    assert result.leave_one_band_out["delta_cv_r2_narrow"].mean() > 0.08


@pytest.mark.parametrize("n_bands", [12, 24])
def test_each_of_many_bands_is_found_whatever_the_seed(n_bands):
    rng = np.random.default_rng(0)
    bands = {str(k): rng.standard_normal((900, 20)) for k in range(n_bands)}
    Y = np.hstack([signal_of(rng, band, 5, 0.15) for band in bands.values()])
    Y += np.sqrt(0.85) * rng.standard_normal(Y.shape)
    X, drivers = np.hstack(list(bands.values())), np.repeat(np.arange(n_bands), 5)
    ridge = BandedRidgeCV(dict.fromkeys(bands, 20)).fit(X[:400], Y[:400].astype(np.float32))
    assert np.mean(ridge.theta_.argmax(axis=1) == drivers) > 0.97
    reversed_bands = np.unique(ridge.thetas_[:, ::-1].round(9), axis=0)
    assert_allclose(reversed_bands, ridge.thetas_, atol=1e-8)

    told = [BandedRidgeCV().fit(bands[str(k)][:400], Y[:400, drivers == k]) for k in range(n_bands)]
    best = [fit.score(bands[str(k)][400:], Y[400:, drivers == k]) for k, fit in enumerate(told)]
    assert ridge.score(X[400:], Y[400:]) > np.mean(best) - 0.005


def test_a_tiny_band_beside_a_huge_one_is_not_shrunk_away():
    rng = np.random.default_rng(0)
    bands = {"small": 1e-4 * rng.standard_normal((200, 2)), "large": rng.standard_normal((200, 30))}
    Y = signal_of(rng, bands["small"], 5, 1) + signal_of(rng, bands["large"], 5, 1)
    Y = (Y + 0.1 * rng.standard_normal(Y.shape)).astype(np.float32)
    assert BandedRidgeCV(scale=False).fit(bands, Y).score(bands, Y) > 0.99


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_responses_without_noise_and_a_constant_band(dtype):
    X, Y = dense.simulate(80, (3, 4), 6, noise=0)
    bands = dense.bands_of(X, (3, 4)) | {"constant": np.ones(80)}
    assert BandedRidgeCV().fit(bands, Y.astype(dtype)).score(bands, Y) > 0.9999


def test_an_offset_of_the_features_does_not_matter_with_delays():
    rng = np.random.default_rng(0)
    X, runs = rng.standard_normal((360, 6)), np.arange(360) // 60
    Y = signal_of(rng, add_delays(X, [1, 2, 3], runs), 20, 2) + rng.standard_normal((360, 20))

    def score(offset):
        ridge = BandedRidgeCV(delays=[1, 2, 3]).fit(X[:240] + offset, Y[:240], runs[:240])
        return ridge.score(X[240:] + offset, Y[240:], runs[240:])

    assert_allclose([score(offset) for offset in (0.1, 0.4, 1, 3, 5, 7)], score(0), atol=0.002)


def test_float32_does_not_mistake_an_exact_fit_for_a_likely_one():
    # Beside a wide band, a band of one feature takes the alphas down to where any response fits.
    rng = np.random.default_rng(0)
    bands = {"rate": rng.standard_normal((200, 1)), "meaning": rng.standard_normal((200, 6000))}
    Y = rng.standard_normal((200, 400)) + 0.3 * bands["rate"]
    single, double = (BandedRidgeCV().fit(bands, Y.astype(each)) for each in (np.float32, float))
    assert_allclose(single.alpha_, double.alpha_, rtol=0.01)
    assert_allclose(single.predict(bands), double.predict(bands), atol=0.01)
