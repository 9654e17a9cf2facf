"""The objective and its derivatives, against the dense reference and central differences."""

from dataclasses import dataclass
from itertools import product

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from neurobasis.core.arrays import namespace_for
from neurobasis.tfa import FactorPrior
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.objective import Objective
from neurobasis.tfa._math.penalties import Penalty
from neurobasis.tfa._math.products import Backend, TiledData

kernels = pytest.mark.parametrize("kernel", ["rbf", "laplace", "mexican_hat"])
components = pytest.mark.parametrize("m", [1, 2, 3])
dimensions = pytest.mark.parametrize("d", [2, 3])
losses = pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan"])
SCENARIOS = ["grid", "near duplicates", "extreme widths", "unequal proportions", "far origin"]


@dataclass(frozen=True)
class SmallTiles(Backend):
    size: int = 10**6

    def tile_size(self, n_samples):
        return self.size


def draw(m, d, scenario="irregular", k=3, v=36, t=3, extent=4.0):
    """Return X, coordinates and factors. Residuals fall on both sides of Huber's corner."""
    rng = np.random.default_rng([m, d, *scenario.encode()])
    coords = rng.uniform(0, extent, (v, d))
    centers = rng.uniform(0, extent, (k, 1, d)) + rng.normal(0, 0.4, (k, m, d))
    widths, shares = rng.uniform(1, 4, (k, m)), rng.uniform(1, 2, (k, m))
    if scenario == "grid":
        coords = np.indices((6, 6) if d == 2 else (4, 3, 3)).reshape(d, -1).T.astype(float)
        centers[0, 0] = coords[7]  # the tip of the profile
    elif scenario == "near duplicates":
        centers[1], widths[1], shares[1] = centers[0] + 0.01, widths[0] * 1.01, shares[0]
    elif scenario == "extreme widths":
        centers[0], widths[0], widths[1] = coords[:m] + 0.05, widths[0] / 100, widths[1] * 300
    elif scenario == "unequal proportions":
        shares *= [[1e-6, 1, 1e-3][:m], [1, 1e-8, 1][:m], [1, 30, 900][:m]]
    elif scenario == "far origin":
        coords, centers = coords + 1e4, centers + 1e4
    factors = Factors.of(centers, widths, shares)
    return rng.normal(0.3, 1.2, (t, v)), coords, factors


def draw_prior(factors, seed=0):
    rng, (k, m, d) = np.random.default_rng(seed), factors.centers.shape
    roots = rng.normal(0, 0.5, (k, m, d, d))
    return {
        "centers": factors.centers + rng.normal(0, 0.8, (k, m, d)),
        "widths": factors.widths * rng.uniform(0.6, 1.5, (k, m)),
        "proportions": rng.uniform(0.2, 1, (k, m)),
        "center_covariance": roots @ roots.swapaxes(2, 3) + 0.2 * np.eye(d),
        "width_variance": factors.widths**2 * rng.uniform(0.02, 0.2, (k, m)),
        "logit_variance": rng.uniform(0.5, 4, (k, m)),
        "strength": 1.7,
    }


def tiled(X, coords, counts=None, **options):
    return TiledData(X.T.__getitem__, coords, SmallTiles(**{"exact": True, **options}), counts)


def objective(kernel, loss="linear", ridge=0.0, prior=None):
    return Objective(kernel, loss, ridge, prior and Penalty(FactorPrior(**prior)))


def results(point):
    return point.value, point.weights, point.gradient(), point.curvature()


def dense_results(reference):
    return reference.value, reference.weights, reference.gradient, reference.curvature()


def assert_close(found, expected, tol, label=""):
    names = ("value", "weights", "gradient", "curvature")
    for name, a, b in zip(names, found, expected, strict=False):
        assert np.abs(a - b).max() <= tol * np.abs(b).max(), f"{name} {label}"


@kernels
@components
@dimensions
def test_fields_and_their_jacobian_match_the_reference(dense, kernel, m, d):
    for scenario in SCENARIOS:
        _, coords, factors = draw(m, d, scenario)
        identity = np.eye(len(coords))
        reference = dense(identity, coords, factors.parameters(), kernel)
        assert_allclose(factors.evaluate(coords, kernel), reference.fields, atol=1e-13)
        point = objective(kernel).at(tiled(identity, coords, size=10), factors)
        gg, gf = point.products.jacobian_products()
        gg = point._to_logits(point._to_logits(gg).T)
        assert_allclose(gg, reference.first @ reference.first.T, atol=1e-9)
        assert_allclose(point._to_logits(gf), reference.first @ reference.fields.T, atol=1e-9)


@kernels
@components
@dimensions
@losses
def test_objective_gradient_and_curvature_match_the_reference(dense, kernel, m, d, loss):
    for scenario in SCENARIOS:
        X, coords, factors = draw(m, d, scenario)
        data = tiled(X, coords)
        for ridge, prior in product([0.0, 0.7], [None, draw_prior(factors)]):
            reference = dense(X, coords, factors.parameters(), kernel, loss, ridge, prior)
            found = results(objective(kernel, loss, ridge, prior).at(data, factors))
            tol = 1e-10 + 1e-13 * reference.condition
            assert tol < 1e-6
            assert_close(found, dense_results(reference), tol, (scenario, ridge, bool(prior)))


@kernels
@components
@pytest.mark.parametrize(("d", "loss", "ridge"), [(2, "linear", 0.0), (3, "cauchy", 0.7)])
def test_the_gauss_newton_matrix_matches_the_reference(dense, kernel, m, d, loss, ridge):
    X, coords, factors = draw(m, d)
    prior = draw_prior(factors)
    target = objective(kernel, loss, ridge, prior)
    expected = dense(X, coords, factors.parameters(), kernel, loss, ridge, prior).curvature()
    found = target.at(tiled(X, coords, size=10), factors).curvature()
    assert_allclose(found, expected, atol=1e-10 * np.abs(expected).max())


@kernels
@components
def test_the_curvature_of_a_perfect_fit_is_the_hessian(kernel, m):
    X, coords, factors = draw(m, 2)
    data, target = tiled(X[:, :3] @ factors.evaluate(coords, kernel), coords), objective(kernel)
    x = factors.parameters().ravel()

    def gradient(x):
        return target.at(data, Factors.from_parameters(x, factors.centers.shape)).gradient()

    bends = np.array([gradient(x + step) - gradient(x - step) for step in 1e-5 * np.eye(len(x))])
    found = target.at(data, factors).curvature()
    assert_allclose(found, bends / 2e-5, atol=1e-6 * np.abs(found).max())


@kernels
@losses
@pytest.mark.parametrize(("m", "d", "ridge"), [(1, 3, 0.0), (2, 2, 0.7), (3, 3, 0.7)])
def test_derivatives_match_central_differences(kernel, loss, m, d, ridge):
    X, coords, factors = draw(m, d, k=2)
    target, data = objective(kernel, loss, ridge, draw_prior(factors)), tiled(X, coords)
    point, x, h = target.at(data, factors), factors.parameters().ravel(), 1e-5
    for direction in np.random.default_rng(0).standard_normal((3, len(x))):
        ahead, behind = (
            target.at(data, Factors.from_parameters(x + step * direction, factors.centers.shape))
            for step in (h, -h)
        )
        slope = (ahead.value - behind.value) / (2 * h)
        assert_allclose(point.gradient() @ direction, slope, rtol=1e-6, atol=1e-7)


@kernels
@pytest.mark.parametrize("noise", [1e-3, 1e-7])
def test_a_close_fit_keeps_its_digits(dense, kernel, noise):
    X, coords, factors = draw(2, 3)
    X = noise * X + X[:, :3] @ factors.evaluate(coords, kernel)
    point = objective(kernel).at(tiled(X, coords), factors)
    reference = dense(X, coords, factors.parameters(), kernel)
    assert_close(results(point), dense_results(reference), 1e-13 / noise)


@kernels
@pytest.mark.parametrize(("m", "d", "loss"), [(1, 3, "linear"), (2, 2, "linear"), (2, 2, "cauchy")])
@pytest.mark.parametrize(("exact", "tol"), [(True, 1e-10), (False, 2e-4)])
def test_tiles_that_skip_distant_factors_match_the_dense_sums(
    dense, kernel, m, d, loss, exact, tol
):
    X, coords, factors = draw(m, d, k=4, v=300)
    islands = 500.0 * np.eye(d)[0] * (np.arange(300) % 4)[:, None]
    coords = coords + islands
    factors = Factors(factors.centers + islands[:4, None], factors.widths / 2, factors.proportions)
    data = tiled(X, coords, size=40, exact=exact)
    point = objective(kernel, loss, 0.5).at(data, factors)
    assert len(data.tiles) == 8
    assert min(len(patch.active) for patch in point.products.patches) < 4
    reference = dense(X, coords, factors.parameters(), kernel, loss, 0.5)
    assert_close(results(point), dense_results(reference), tol)


@kernels
@pytest.mark.parametrize("loss", ["linear", "huber"])
def test_fast_products_agree_with_exact_ones_where_tails_are_cut(kernel, loss):
    X, coords, factors = draw(2, 2, k=8, v=3000, extent=40.0)
    target = objective(kernel, loss, 1.0)
    fast, exact = (target.at(tiled(X, coords, size=200, exact=e), factors) for e in (False, True))
    assert any(len(patch.active) < 8 for patch in fast.products.patches)
    assert_close(results(fast), results(exact), 5e-4)


@kernels
@components
def test_a_count_stands_for_repeated_locations(dense, kernel, m):
    X, coords, factors = draw(m, 3)
    counts = np.arange(len(coords)) % 4 + 1
    point = objective(kernel, ridge=0.7).at(tiled(X, coords, counts * 1.0, size=10), factors)
    repeated = X.repeat(counts, axis=1), coords.repeat(counts, axis=0)
    reference = dense(*repeated, factors.parameters(), kernel, ridge=0.7)
    assert_close(results(point), dense_results(reference), 1e-10)


def test_pooling_gives_means_weighted_by_count():
    X, coords, _ = draw(1, 3)
    counts, labels = np.arange(36) % 4 + 1.0, np.arange(36) % 5
    rows, places, totals = tiled(X, coords, counts, size=10).pool(labels, None)
    shares = np.eye(5)[labels].T * counts
    assert_allclose(totals, shares.sum(axis=1))
    assert_allclose(rows, shares @ X.T / totals[:, None])
    assert_allclose(places, shares @ coords / totals[:, None])


@kernels
@pytest.mark.parametrize(("exact", "tol"), [(True, 1e-9), (False, 1e-4)])
@pytest.mark.parametrize("fault", ["vanished", "duplicate"])
def test_idle_factors_get_minimum_norm_weights(dense, kernel, exact, tol, fault):
    X, coords, factors = draw(1, 3)
    extra = Factors.of([[900.0] * 3], [0.1]) if fault == "vanished" else factors[:1]
    point = objective(kernel).at(tiled(X, coords, exact=exact), factors + extra)
    without = dense(X, coords, factors.parameters(), kernel)
    weights = np.vstack([without.weights, np.zeros(len(X))])
    if fault == "duplicate":
        weights[[0, 3]] = weights[0] / 2
    assert_close(results(point), (without.value, weights), tol)
    assert_allclose(point.gradient()[4:12], without.gradient[4:], atol=100 * tol)
    assert np.isfinite(point.curvature()).all()
    assert (point.metric() > 0).all()


@pytest.mark.parametrize("loss", ["linear", "soft_l1"])
def test_evaluations_notice_new_parameters_and_priors(dense, loss):
    X, coords, first = draw(2, 3)
    data, second = tiled(X, coords, size=10), draw(2, 3, "other")[2]
    cases = [*product([first, second], [draw_prior(first, 0), draw_prior(first, 1), None])]
    points = [objective("rbf", loss, 0.7, prior).at(data, factors) for factors, prior in cases]
    for point, (factors, prior) in zip(points, cases, strict=True):
        reference = dense(X, coords, factors.parameters(), "rbf", loss, 0.7, prior)
        point.gradient()[:] = point.curvature()[:] = np.nan  # callers own what they are given
        assert_close(results(point), dense_results(reference), 1e-10)


def test_a_prior_scaled_to_a_subsample_leaves_the_original_alone(dense):
    X, coords, factors = draw(2, 2)
    prior = draw_prior(factors)
    whole = Penalty(FactorPrior(**prior))
    for penalty, share in [(whole.scaled(0.2), 0.2), (whole, 1)]:
        weakened = {**prior, "strength": share * prior["strength"]}
        reference = dense(X, coords, factors.parameters(), "rbf", "cauchy", 0.0, weakened)
        point = Objective("rbf", "cauchy", 0.0, penalty).at(tiled(X, coords), factors)
        assert_close(results(point), dense_results(reference), 1e-10)


@kernels
@pytest.mark.parametrize("loss", ["linear", "cauchy"])
def test_relabelling_factors_and_components_only_permutes_the_results(kernel, loss):
    X, coords, factors = draw(3, 2)
    order, data, target = np.ix_([2, 0, 1], [1, 2, 0]), tiled(X, coords), objective(kernel, loss)
    moved = Factors(factors.centers[order], factors.widths[order], factors.proportions[order])
    index = np.arange(36).reshape(3, 3, 4)[order].ravel()
    value, weights, gradient, hessian = results(target.at(data, factors))
    expected = value, weights[[2, 0, 1]], gradient[index], hessian[np.ix_(index, index)]
    assert_close(results(target.at(data, moved)), expected, 1e-11)


def test_extreme_logits_leave_every_proportion_positive():
    table = np.zeros((1, 3, 4))
    table[..., -1] = [-5000, 5000, 0]
    factors = Factors.from_parameters(table.ravel(), (1, 3, 2))
    assert (factors.proportions > 0).all()
    again = Factors.from_parameters(factors.parameters().ravel(), (1, 3, 2))
    assert_allclose(again.proportions, factors.proportions)
    assert_array_equal(factors.proportions[:, 1], 1)


@pytest.mark.parametrize("library", ["strict", pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize(("exact", "tol"), [(True, 1e-11), (False, 1e-4)])
@pytest.mark.parametrize(
    ("kernel", "m", "loss"),
    [
        ("rbf", 1, "linear"),
        ("laplace", 2, "linear"),
        ("mexican_hat", 3, "soft_l1"),
        ("rbf", 2, "huber"),
        ("laplace", 1, "cauchy"),
        ("mexican_hat", 1, "arctan"),
    ],
)
def test_other_array_libraries_agree_with_numpy(library, exact, tol, kernel, m, loss):
    if library == "torch":
        pytest.importorskip("torch")
        xp, device = namespace_for("torch")
    else:
        xp, device = array_api_strict, array_api_strict.Device("CPU_DEVICE")
    X, coords, factors = draw(m, 3)
    target, counts = objective(kernel, loss, 0.7), np.arange(36) % 2 + 1.0
    other = tiled(X, coords, counts, size=20, exact=exact, xp=xp, device=device)
    assert not isinstance(other.tiles[0].data, np.ndarray)
    expected = results(target.at(tiled(X, coords, counts), factors))
    assert_close(results(target.at(other, factors)), expected, tol)
