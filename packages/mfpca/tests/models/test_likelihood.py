"""The default fit against known truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mfpca_reference import full_rank, ragged, real, scenario, scenario_table
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_score

from neurobasis.mfpca import Curves, SparseMFPCA, make_sparse_curves
from neurobasis.mfpca._math import variational
from neurobasis.mfpca._math.basis import trapezoid_weights


def covariance_error(fit, truth):
    nodes = np.r_[0:201:4, 201:402:4]
    weights = np.tile(trapezoid_weights(fit.grid_), 2)
    return weights @ (fit.covariance_ - truth.covariance[np.ix_(nodes, nodes)]) ** 2 @ weights


def covered(fit, truth, first, **options):
    bands, latent = (
        fit.predict_bands(truth.curves[first:], truth.grid[::4], **options),
        truth.latent[first:, ::4],
    )
    return (bands.lower <= latent) & (latent <= bands.upper)


def both_fits(truth):
    settings = {"mean_bandwidth": 0.15, "covariance_bandwidth": 0.15}
    smoother = SparseMFPCA(measurement_error=truth.measurement_error, **settings)
    return SparseMFPCA().fit(truth.curves[:200]), smoother.fit(truth.curves[:200])


@pytest.mark.parametrize("name", "ab")
def test_held_out_loss_of_the_scenarios(name):
    table = scenario_table(name).query("0.12 <= t <= 0.88")
    curves, fold = scenario(name, table), table.groupby("curve")["fold"].first().to_numpy()
    losses = [SparseMFPCA().fit(curves[fold != k]).log_loss(curves[fold == k]) for k in range(3)]
    assert np.mean(losses) <= -0.85


def test_held_out_loss_of_real_patients():
    table = pd.read_csv(real("pbcseq.csv")).eval("t = day / 365.25").query("t <= 10")
    curves = Curves.from_table(
        table, curve="id", time="t", channels=["bili", "albumin"], log="bili"
    )
    scores = cross_val_score(SparseMFPCA(), curves, cv=KFold(5, shuffle=True, random_state=0))
    assert len(curves) == 312
    assert -scores.mean() <= 0.725


def test_covariance_error_and_coverage():
    errors, pointwise, joint = [], [], []
    for seed in range(8):
        truth = make_sparse_curves(300, n_times=(8, 12), random_state=seed)
        fit, smoother = both_fits(truth)
        errors.append([covariance_error(each, truth) for each in (fit, smoother)])
        pointwise.append(covered(fit, truth, 200).mean())
        joint.append(covered(fit, truth, 200, simultaneous=True).all(axis=(1, 2)).mean())
        assert fit.n_components_ == 2
        assert_allclose(fit.measurement_error_.diagonal(), [0.0025, 0.0036], rtol=0.12)
    ours, smoothed = np.mean(errors, axis=0)
    assert ours <= smoothed / 2
    assert 0.93 <= np.mean(pointwise) <= 0.97
    assert 0.93 <= np.mean(joint) <= 0.99


def test_full_rank_truth_with_heavy_tails():
    truth = make_sparse_curves(300, n_times=(8, 12), random_state=0, **full_rank())
    fit, smoother = both_fits(truth)
    assert covariance_error(fit, truth) <= covariance_error(smoother, truth)
    assert covered(fit, truth, 200).mean() > 0.93
    assert covered(fit, truth, 200, simultaneous=True).all(axis=(1, 2)).mean() >= 0.9
    assert_allclose(fit.measurement_error_.diagonal().mean(), 0.00305, rtol=0.15)


def test_simultaneous_bands_allow_for_components_too_weak_to_prove():
    options = full_rank(8) | {"eigenvalues": [0.8, 0.3, *[3e-4] * 6], "measurement_error": 0.01}
    joint = []
    for seed in range(8):
        truth = make_sparse_curves(260, n_times=(4, 8), random_state=seed, **options)
        fit = SparseMFPCA().fit(truth.curves[:60])
        joint.append(covered(fit, truth, 60, simultaneous=True).all(axis=(1, 2)).mean())
    assert 0.92 <= np.mean(joint) <= 0.99


def test_few_long_curves_of_higher_rank_predict_new_ones():
    truth = make_sparse_curves(30, n_times=3000, random_state=0, **full_rank())
    fit = SparseMFPCA().fit(truth.curves[:20])
    assert fit.rank_ >= 10
    assert np.std(fit.predict(truth.curves[20:], truth.grid[::4]) - truth.latent[20:, ::4]) < 0.015
    assert covered(fit, truth, 20).mean() > 0.9
    assert fit.eigenvalues_[0] == pytest.approx(np.var(truth.scores[:20, 0]), rel=0.25)


def waves(seed, n_curves, n_times, noise):
    """One channel of three components, and 150 further curves to test on."""
    rng, k = np.random.default_rng(seed), np.arange(3)
    times = [np.sort(rng.uniform(size=rng.integers(*n_times))) for _ in range(n_curves + 150)]
    times[0][[0, -1]] = 0, 1
    values = [
        np.sin(3 * t)
        + np.cos(2.8 * k * t[:, None] + k) @ rng.normal(scale=[1, 0.6, 0.3])
        + rng.normal(scale=noise, size=len(t))
        for t in times
    ]
    curves = Curves.from_arrays(times, [each[:, None] for each in values])
    return curves[:n_curves], curves[n_curves:]


def test_noiseless_fits_are_not_sure_beyond_their_accuracy():
    truth = make_sparse_curves(190, n_times=(4, 8), measurement_error=0, random_state=1)
    fit = SparseMFPCA(grid=truth.grid).fit(truth.curves[:40])
    assert -fit.score(truth.curves[40:]) < -7


def test_five_curves_keep_a_large_remainder_in_predictions():
    train, new = waves(10, 5, (3, 6), 0.2)
    assert -SparseMFPCA().fit(train).score(new) < 1  # As mere noise, they would score 1.5.


def test_correlated_error_is_recovered_through_missing_values():
    error = np.array([[0.01, -0.012], [-0.012, 0.02]])
    curves = make_sparse_curves(300, measurement_error=error, missing=0.3, random_state=0).curves
    assert_allclose(SparseMFPCA().fit(curves).measurement_error_, error, rtol=0.1)
    declared = SparseMFPCA(measurement_error=2 * error, rank=2, n_basis=8).fit(curves)
    assert_allclose(declared.measurement_error_, 2 * error, rtol=1e-12)


def test_channels_that_never_coincide_inform_each_other():
    truth = make_sparse_curves(150, n_times=12, random_state=0)
    curves = truth.curves
    channel = np.random.default_rng(0).integers(2, size=(len(curves.times), 1))
    fit = SparseMFPCA().fit(
        replace(curves, values=np.where(channel == [0, 1], curves.values, np.nan))
    )
    assert fit.measurement_error_[0, 1] == 0
    only_x = replace(curves, values=curves.values * [1, np.nan])
    assert np.std(fit.predict(only_x)[..., 1] - truth.latent[:, ::4, 1]) < 0.05


def test_units_of_channels_and_time_change_nothing(likelihood_fit):
    curves, units = likelihood_fit.curves_, np.array([1e7, 1e-7])
    other = replace(curves, values=(curves.values + 1e3) * units, times=curves.times * 1e4 + 1e9)
    fit = SparseMFPCA().fit(other)
    assert_allclose(fit.predict(other) / units - 1e3, likelihood_fit.predict(curves), atol=1e-4)
    assert_allclose(fit.scores_ / 100, likelihood_fit.scores_, atol=1e-4)


def test_a_real_mean_along_a_component_is_kept():
    modes = [lambda t: np.sqrt(2) * np.sin(np.pi * t)]
    settings = {"modes": modes, "eigenvalues": [1.0], "mean": lambda t: 0.4 * modes[0](t)}
    truth = make_sparse_curves(100, random_state=0, **settings)
    fit = SparseMFPCA().fit(truth.curves)
    assert_allclose(fit.mean_, truth.latent.mean(axis=0)[::4], atol=0.1)


def test_the_choice_is_reported_and_needs_no_folds_or_seed():
    curves = scenario("b")
    fit = SparseMFPCA().fit(curves)
    assert fit.selection_.query("selected")["rank"].tolist() == [fit.rank_] == [2]
    other = SparseMFPCA(cv=3, n_jobs=2, random_state=5).fit(curves.with_groups([1] * len(curves)))
    assert_array_equal(other.scores_, fit.scores_)


def test_three_curves_can_be_fitted():
    fit = SparseMFPCA().fit(make_sparse_curves(3, random_state=0).curves)
    assert len(fit.scores_) == 3
    assert 1 <= fit.n_components_ <= 2


def test_a_share_of_the_variance_sets_the_number_of_components(planted):
    assert SparseMFPCA(0.5).fit(planted.curves).n_components_ == 1
    assert SparseMFPCA(0.95).fit(planted.curves).n_components_ == 2


def test_a_requested_rank_is_delivered_or_refused(planted):
    with pytest.warns(UserWarning, match="support only 2"):
        fit = SparseMFPCA(4).fit(planted.curves)
    weights = np.outer(trapezoid_weights(fit.grid_), fit.channel_weights_)
    products = np.einsum("kga,ga,lga->kl", fit.eigenfunctions_, weights, fit.eigenfunctions_)
    assert_allclose(products, np.eye(4), atol=1e-8)
    with pytest.raises(ValueError, match=r"at most 4 component.*Ask for 4"):
        SparseMFPCA(5).fit(planted.curves[:5])


def test_running_out_of_iterations_warns(planted, monkeypatch):
    monkeypatch.setattr(variational, "TUNING", replace(variational.TUNING, max_steps=1))
    with pytest.warns(ConvergenceWarning):
        assert not SparseMFPCA(rank=2, n_basis=8).fit(planted.curves).converged_


def test_very_many_patterns_give_independent_errors():
    with pytest.warns(UserWarning, match="taken to be independent"):
        fit = SparseMFPCA(rank=3, n_basis=4).fit(ragged(0, 60, 12))
    assert np.count_nonzero(fit.measurement_error_) == 12


@pytest.mark.parametrize("kind", ["exact", "duplicate", "noise", "two visits"])
def test_degenerate_data(kind):
    options = {"exact": {"measurement_error": 0}, "two visits": {"n_times": 2}}.get(kind, {})
    curves = make_sparse_curves(40, random_state=0, **options).curves
    if kind == "duplicate":
        curves = replace(curves, values=curves.values[:, [0, 0]] * [1, 2])
    if kind == "noise":
        curves = replace(curves, values=np.random.default_rng(0).normal(size=curves.values.shape))
    fit = SparseMFPCA().fit(curves)
    bands = fit.predict_bands(curves[0], curves[0].times, noise=True, simultaneous=True, level=0.99)
    assert (
        np.abs(bands.estimate[0] - curves[0].values) <= bands.upper[0] - bands.estimate[0]
    ).all()
    if kind == "noise":
        assert fit.eigenvalues_.sum() < 0.1


def test_a_component_above_the_noise_is_kept_however_large_the_first():
    curves = make_sparse_curves(60, eigenvalues=[1e5, 0.01], random_state=0).curves
    assert SparseMFPCA().fit(curves).n_components_ == 2


def test_simultaneous_bands_from_few_curves():
    joint = []
    for seed in range(10):
        truth = make_sparse_curves(55, n_times=(6, 10), random_state=100 + seed)
        fit = SparseMFPCA().fit(truth.curves[:15])
        joint.append(covered(fit, truth, 15, simultaneous=True).all(axis=(1, 2)).mean())
    assert 0.92 <= np.mean(joint) <= 0.99


def test_simultaneous_bands_of_warped_curves():
    joint = []
    for seed in range(8):
        truth = make_sparse_curves(400, n_times=(8, 12), warp=0.2, random_state=seed)
        fit = SparseMFPCA().fit(truth.curves[:200])
        joint.append(covered(fit, truth, 200, simultaneous=True).all(axis=(1, 2)).mean())
    assert 0.90 <= np.mean(joint) <= 0.99  # The target is 0.92, and this mean has an SE of 0.01.
