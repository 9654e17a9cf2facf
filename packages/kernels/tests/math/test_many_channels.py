"""The fast paths of maps and free forms, each beside the plain way."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator
from scipy.signal import lfilter
from scipy.sparse.linalg import spsolve
from scipy.stats import multivariate_normal as normal

from neurobasis.kernels import FreeForm, TimeSeries, fit_response
from neurobasis.kernels._math.known import free_form, voxels
from neurobasis.kernels._math.known.family import LatticeSpline
from neurobasis.kernels._math.known.tuning import TUNING


@pytest.mark.parametrize("sizes", [(4,), (13,), (5, 11)])
def test_a_lattice_spline_equals_scipys(sizes):
    rng = np.random.default_rng(0)
    axes = [np.linspace(-1, 2, size) for size in sizes]
    values = rng.normal(size=(*sizes, 70))
    points = rng.uniform(-1, 2, (300, len(sizes)))
    points[:4] = np.array([axis[[0, 1, 2, -1]] for axis in axes]).T
    plain = RegularGridInterpolator(axes, values, "cubic", solver=spsolve)
    orders = np.eye(len(sizes) + 1, len(sizes), -1, dtype=int)
    expected = np.stack([plain(points, nu=order) for order in orders], axis=1)
    found = LatticeSpline(axes, values.reshape(-1, 70), np.float64)(points)
    assert_allclose(found, expected, atol=1e-10)


def test_the_scan_finds_the_best_regression():
    rng = np.random.default_rng(1)
    X, weights, y = (rng.normal(size=shape) for shape in [(3, 5, 40), (9, 5), (50, 40)])
    totals, flat = np.vecdot(y, y), X.reshape(15, 40)
    shares = np.array([np.linalg.lstsq((w @ X).T, y.T)[1] for w in weights]) / totals
    basis = voxels.scan_basis(flat @ flat.T, weights)
    best, left = voxels.scan(basis, y @ flat.T, totals, np.ones(9))
    assert_array_equal(best, shares.argmin(axis=0))
    assert_allclose(left, shares.min(axis=0), atol=2e-5)
    vectors = np.einsum("klg,gr,lrn->gkn", basis.roots, weights, X)
    taken = np.sum((vectors @ y.T) ** 2, axis=1)
    assert_allclose(1 - taken / totals, shares)


@pytest.mark.parametrize("stride", [1, 3])
def test_products_of_shifted_copies_equal_the_plain_ones_across_gaps(stride):
    rng = np.random.default_rng(3)
    cells = np.flatnonzero(rng.random(300) > 0.2)
    X = np.array(
        [own[cells - stride * lag] for own in rng.normal(size=(2, 320)) for lag in range(5)]
    )
    found = free_form._shifted_gram(X[::5] @ X.T, X, free_form._Clock(cells, 1.0, stride))
    assert_allclose(found, X @ X.T, atol=1e-10)


@pytest.mark.parametrize("n_scores", [4, 9])
def test_the_evidence_is_the_best_normal_density_over_the_sizes(n_scores):
    rng = np.random.default_rng(4)
    design, prior = rng.normal(size=(n_scores, 9)), rng.normal(size=(9, 9))
    scores = design @ prior @ rng.normal(0, 3, 9) + rng.normal(size=n_scores)
    signal = design @ prior @ prior.T @ design.T
    sizes = np.logspace(0, 6, 31) / np.linalg.eigvalsh(signal)[-1]
    densities = [normal.logpdf(scores, cov=np.eye(n_scores) + s * signal) for s in (0, *sizes)]
    gains = np.subtract(densities[1:], densities[0])
    found = free_form._Likelihood(design, scores, None).evidence(prior)
    assert_allclose(found, [gains.max(), sizes[gains.argmax()]])


def test_inner_products_in_blocks_equal_those_of_each_channel():
    rng = np.random.default_rng(2)
    X, jets = rng.normal(size=(2, 3, 40, 10)), rng.normal(size=(500, 2, 40))
    group, flat = np.repeat([0, 1], [420, 80]), X.reshape(2, 120, 10)
    regressors = np.einsum("var,vkrn->vakn", jets, X[group])
    expected = np.einsum("vakn,vbln->vakbl", regressors, regressors)
    assert_allclose(voxels.inner_products(flat @ flat.mT, group, jets), expected, atol=1e-9)


def test_a_long_free_form_equals_least_squares():
    rng, times = np.random.default_rng(3), np.arange(20_000.0)
    onsets, y = rng.choice(19_900, 2000, replace=False), 50 + rng.normal(size=(20_000, 5))
    y[onsets + 5] += 1
    response = FreeForm(0, 14, smooth=False)
    fit = fit_response(TimeSeries(y, times), response, onsets=onsets, drift=1)
    X = np.array([*(np.isin(times, onsets + lag) for lag in range(15)), times**0, times]).T
    weights = np.linalg.lstsq(X, y)[0]
    assert_allclose(fit.curves[:, 0], weights[:-2].T, atol=1e-8)
    assert_allclose(fit.fitted, X @ weights, atol=1e-7)
    assert_allclose(fit.drift, X[:, -2:] @ weights[-2:], atol=1e-7)


@pytest.mark.parametrize(
    ("step", "plain_way", "tolerance"),
    [
        (1, {"long_run": np.inf}, 0.01),
        (2, {"long_run": np.inf}, 0.01),
        (1, {"noise_samples": 10**6}, 0.05),
    ],
)
def test_the_shortcuts_of_a_long_free_form_keep_its_errors(step, plain_way, tolerance, monkeypatch):
    rng, times = np.random.default_rng(4), np.arange(70_000.0)
    drive = lfilter([1], [1, -0.9], rng.normal(size=(70_000, 2)), axis=0)
    drive[3:, 1] += drive[:-3, 0]
    y = lfilter([1], [1, -0.98], rng.normal(size=(70_000, 2)), axis=0) * [1, 3] + 1e4
    y[5:] += 0.2 * drive[:-5] + rng.normal(size=(69_995, 2))

    def fit():
        response = FreeForm(-4, 20, step, smooth=False)
        return fit_response(TimeSeries(y, times), response, drive=TimeSeries(drive, times))

    found = fit()
    monkeypatch.setattr(free_form, "TUNING", replace(TUNING, **plain_way))
    expected = fit()
    assert_allclose(found.curves, expected.curves)
    assert_allclose(found.channels.r2, expected.channels.r2)
    for ours, plain in [
        (found.summary(), expected.summary()),
        (found.contrast({0: 1, 1: -1}), expected.contrast({0: 1, 1: -1})),
    ]:
        assert_allclose(ours.standard_error, plain.standard_error, rtol=tolerance)
