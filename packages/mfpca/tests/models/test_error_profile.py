"""The errors' size over time, and their correlation between channels."""

import numpy as np
import pytest
from mfpca_reference import real
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from neurobasis.core import load
from neurobasis.mfpca import Curves, SparseMFPCA

TIMES = np.linspace(0.03, 0.97, 20)


def growing(t):
    return 0.1 * (1 + 7 * t)


def constant(t):
    return np.full_like(t, 0.3)


def bump(t):
    return 0.15 + 0.6 * np.exp(-(((t - 0.5) / 0.15) ** 2))


def simulate(seed, sds, n_curves=200, n_times=8, on_grid=False):
    """Return curves of rank 3, and their latent values and new measurements at TIMES."""
    rng = np.random.default_rng(seed)
    t = np.sort(rng.random((n_curves, n_times)))
    if on_grid:
        t[:] = np.linspace(0, 1, n_times)
    t = np.hstack([t, np.tile(TIMES, (n_curves, 1))])
    scores = rng.normal(size=(3, n_curves, 1)) * np.array([1, 0.8, 0.4])[:, None, None]
    latent = sum(scores[k] * np.cos(k * np.pi * t) for k in range(3))[..., None]
    errors = rng.normal(size=(*t.shape, 1)) + rng.normal(size=(*t.shape, len(sds)))
    values = latent + errors / np.sqrt(2) * np.stack([sd(t) for sd in sds], axis=2)
    groups = seed * n_curves + np.arange(n_curves) // 4
    curves = Curves.from_arrays(t[:, :n_times], values[:, :n_times], groups=groups)
    return curves, latent[:, n_times:], values[:, n_times:]


def coverage_by_fifth(bands, truth):
    inside = (bands.lower < truth) & (truth < bands.upper)
    return inside.reshape(len(truth), 5, 4, -1).mean(axis=(0, 2))


@pytest.mark.parametrize(
    ("sds", "design", "levels"),
    [
        ([growing], {}, 1),
        ([bump], {}, 1),
        ([growing, growing], {}, 2),
        ([growing], {"n_times": 60, "on_grid": True}, 1),
    ],
)
def test_bands_hold_at_all_times_and_noise_is_no_component(sds, design, levels):
    fit = SparseMFPCA(levels=levels).fit(simulate(0, sds, **design)[0])
    new, latent, values = simulate(1, sds, n_curves=500, **design)
    assert_allclose(coverage_by_fifth(fit.predict_bands(new, TIMES), latent), 0.95, atol=0.03)
    measured = fit.predict_bands(new, TIMES, noise=True)
    assert_allclose(coverage_by_fifth(measured, values), 0.95, atol=0.03)
    assert fit.n_components_ == 3
    average = np.mean(sds[0](np.linspace(0, 1, 100)) ** 2)
    assert fit.measurement_error_[0, 0] == pytest.approx(average, rel=0.15)


def test_a_channel_with_constant_errors_keeps_them_beside_one_without():
    with pytest.warns(UserWarning, match="differently in each channel"):
        fit = SparseMFPCA().fit(simulate(0, [growing, constant])[0])
    new, _, values = simulate(1, [growing, constant], n_curves=500)
    measured = fit.predict_bands(new, TIMES, noise=True)
    assert_allclose(coverage_by_fifth(measured, values), 0.95, atol=0.03)


def test_constant_or_declared_errors_have_no_profile():
    assert SparseMFPCA().fit(simulate(0, [constant])[0]).model_.basis.error_profile is None
    declared = SparseMFPCA(measurement_error=0.2).fit(simulate(0, [growing])[0])
    assert declared.model_.basis.error_profile is None


@pytest.mark.parametrize("on_grid", [False, True])
def test_loss_and_scores_equal_the_dense_formulas_after_loading(on_grid, tmp_path):
    SparseMFPCA().fit(simulate(0, [growing, growing])[0]).save(tmp_path / "fit.zip")
    fit = load(tmp_path / "fit.zip")
    new = simulate(1, [growing, growing], n_curves=2, on_grid=on_grid)[0]
    model, losses, scores = fit.model_, [], []
    for one in (new[0], new[1]):
        scales = model.basis.error_scales(one.times)[:, 0]
        assert np.ptp(scales) > 0.5
        sigma = model.covariance_at(one.times) + np.kron(model.error, np.diag(scales**2))
        residuals = (one.values - fit.mean(one.times)).T.ravel()
        losses.append(-multivariate_normal(cov=sigma).logpdf(residuals) / len(residuals))
        functions = fit.eigenfunctions(one.times).mT.reshape(fit.n_components_, -1)
        scores.append(fit.eigenvalues_ * (functions @ np.linalg.solve(sigma, residuals)))
    assert_allclose(fit.transform(new), scores, atol=1e-8)
    assert fit.log_loss(new) == pytest.approx(np.mean(losses) - np.log1p(-model.gross_share))


def test_fine_detail_that_the_channels_share_is_not_taken_for_correlated_errors():
    rng = np.random.default_rng(0)
    times = np.linspace(0, 1, 200)
    waves = np.cos(np.pi * np.outer(np.arange(60), times)) / np.arange(1, 61)[:, None]
    values = (rng.normal(size=(40, 60)) @ waves)[..., None] + rng.normal(0, 0.05, (40, 200, 2))
    curves = Curves.from_matrix(values, times)
    fit = SparseMFPCA().fit(curves[:20])
    assert_allclose(fit.measurement_error_ / 0.05**2, np.eye(2), atol=0.2)
    assert fit.calibration(curves[20:]).coverage == pytest.approx(0.95, abs=0.02)


def test_dense_scans_get_intervals_that_hold_all_along_the_tract():
    """Their remainder is far larger than their error, and must not hide its profile."""
    scans = Curves.from_table(
        real("dti_visits.csv"), curve=["subject", "visit"], time="position", channels="anisotropy"
    )
    fit = SparseMFPCA().fit(scans[:250])
    assert fit.calibration(scans[250:]).by_time["coverage"].min() > 0.87  # 0.80 with one size
