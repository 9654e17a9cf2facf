"""The fast paths of maps and free forms, each beside the plain way."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse.linalg import spsolve

from neurobasis.kernels import FreeForm, TimeSeries, fit_response
from neurobasis.kernels._math.known import voxels
from neurobasis.kernels._math.known.family import LatticeSpline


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
    taken = np.sum((basis.vectors(flat) @ y.T) ** 2, axis=1)
    assert_allclose(1 - taken / totals, shares)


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
