import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear, minimize, rosen, rosen_der, rosen_hess

from neurobasis.core.optimize import conjugate_gradients, minimize_lbfgs, minimize_newton


def problem(value, gradient, curvature, metric=np.ones_like):
    """Return a class of points that records where it was evaluated."""

    class Point:
        visited, curved = [], []

        def __init__(self, x):
            self.x, self.value = x, value(x)
            self.visited.append(x)

        def gradient(self):
            return gradient(self.x)

        def curvature(self):
            self.curved.append(self.x)
            return curvature(self.x)

        def metric(self):
            return metric(self.x)

    return Point


def valley():
    return problem(lambda x: 1 + rosen(x), rosen_der, rosen_hess)


def least_squares(A, b):
    return problem(
        lambda x: np.sum((A @ x - b) ** 2) / 2,
        lambda x: A.T @ (A @ x - b),
        lambda x: A.T @ A,
        lambda x: (A**2).sum(axis=0),
    )


@pytest.mark.parametrize("refresh", [1, 6, 1000])
def test_a_curved_valley_is_followed_to_its_minimum(refresh):
    points = valley()
    found = minimize_newton(points, [-1.2, 1.0], refresh=refresh)
    assert found.reason == "converged"
    assert_allclose(found.x, 1, atol=1e-4)
    assert (np.diff(found.trace) < 0).all()
    assert found.trace[-1] == found.point.value == 1 + rosen(found.x)
    assert refresh == 1 or len(points.curved) < len(found.trace) / 2


@pytest.mark.parametrize("refresh", [1, 6])
def test_bounded_least_squares_agrees_with_scipy(refresh):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        A, b = rng.standard_normal((12, 8)) + rng.standard_normal((12, 1)), rng.normal(0, 3, 12)
        low, high = -rng.uniform(0, 1, 8), rng.uniform(0, 1, 8)
        points = least_squares(A, b)
        found = minimize_newton(points, rng.standard_normal(8), low, high, refresh=refresh)
        expected = lsq_linear(A, b, (low, high), method="bvls", tol=1e-14)
        assert found.reason == "converged", seed
        assert found.point.value == pytest.approx(expected.cost, rel=1e-8), seed
        assert ((low <= points.visited) & (points.visited <= high)).all()


def test_a_bound_just_ahead_does_not_pass_for_convergence():
    A, b = np.array([[1, 1], [0.1, -0.1], [0, 0]]), np.array([0, 1, 1.0])
    for gap in 10.0 ** np.arange(-16, 0):
        found = minimize_newton(least_squares(A, b), [-gap, 1], upper=[0, np.inf])
        assert_allclose(found.x, [0, -0.1 / 1.01], atol=1e-5)


def test_units_of_parameters_and_objective_do_not_change_the_path():
    rng = np.random.default_rng(0)
    A, b, units = rng.standard_normal((9, 3)), rng.standard_normal(9), np.array([1e-9, 1, 1e9])
    plain = minimize_newton(least_squares(A, b), np.zeros(3))
    scaled = minimize_newton(least_squares(1e-20 * A / units, 1e-20 * b), np.zeros(3))
    assert_allclose(scaled.x / units, plain.x)
    assert_allclose(scaled.trace * 1e40, plain.trace)


def test_negative_curvature_leads_downhill():
    wells = problem(
        lambda x: 1 + np.sum((x**2 - 1) ** 2),
        lambda x: 4 * x * (x**2 - 1),
        lambda x: np.diag(12 * x**2 - 4),
    )
    assert_allclose(minimize_newton(wells, [0.01, -0.02]).x, [1, -1], atol=1e-5)


def test_a_singular_curvature_leaves_the_idle_direction_alone():
    found = minimize_newton(least_squares(np.ones((2, 2)), np.array([1, 3.0])), [5.0, -5.0])
    assert_allclose(found.x, [6, -4], atol=1e-5)


@pytest.mark.parametrize("undefined", [np.nan, np.inf])
def test_steps_to_where_the_objective_is_undefined_are_shortened(undefined):
    points = problem(
        lambda x: x[0] - np.log(x[0]) if x[0] > 0 else undefined,
        lambda x: 1 - 1 / x,
        lambda x: np.diag(x**-2),
    )
    assert_allclose(minimize_newton(points, [10.0]).x, 1, atol=1e-4)
    assert np.min(points.visited) < 0


def test_equal_bounds_hold_parameters():
    found = minimize_newton(valley(), [0.0, 0.0], [2, -9], [2, 9])
    assert found.x[0] == 2
    assert found.x[1] == pytest.approx(4)
    held = minimize_newton(valley(), [0.0, 0.0], 3, 3)
    assert (held.reason, len(held.trace)) == ("converged", 1)


@pytest.mark.parametrize("max_iter", [0, 1, 4])
def test_running_out_of_steps_is_not_convergence(max_iter):
    start = np.array([-1.2, 1.0])
    found = minimize_newton(valley(), start, max_iter=max_iter)
    assert (found.reason, len(found.trace)) == ("max_iter", max_iter + 1)
    assert_array_equal(start, [-1.2, 1.0])


def test_an_objective_that_will_not_fall_stops_for_precision():
    flat = problem(lambda x: 1.0, np.ones_like, lambda x: np.eye(1))
    found = minimize_newton(flat, [2.0], tolerance=lambda point: 0.0)
    assert (found.reason, found.x[0]) == ("precision", 2)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"lower": 1, "upper": 0}, "lower must not exceed upper"),
        ({}, {"lower": np.nan}, "lower must not exceed upper"),
        ({"value": lambda x: np.nan}, {}, "objective at x0"),
        ({"curvature": lambda x: np.full((2, 2), np.nan)}, {}, "curvature"),
        ({"metric": np.zeros_like}, {}, "metric"),
        ({"gradient": lambda x: x * np.nan}, {}, "gradient"),
    ],
)
def test_bad_problems_are_refused(changes, options, message):
    parts = {"value": rosen, "gradient": rosen_der, "curvature": rosen_hess, **changes}
    with pytest.raises(ValueError, match=message):
        minimize_newton(problem(**parts), [0.0, 0.0], **options)


class Rosenbrock:
    """Undefined where the first parameter is below −1.5."""

    def __init__(self, x):
        self.x = x
        self.value = 1 + rosen(x) if x[0] > -1.5 else np.nan

    def gradient(self):
        return rosen_der(self.x)

    def precondition(self, vector, free):
        return vector * free / 100


@pytest.mark.parametrize("upper", [np.inf, 0.6])
def test_lbfgs_finds_scipys_minimum(upper):
    start = np.array([-1.2, 0.5, 0.1])
    found = minimize_lbfgs(Rosenbrock, start, upper=upper, max_iter=500)
    options = {"ftol": 1e-15, "gtol": 1e-10}
    expected = minimize(rosen, start, jac=rosen_der, bounds=[(None, upper)] * 3, options=options)
    assert found.reason == "converged"
    assert np.all(np.diff(found.trace) < 0)
    np.testing.assert_allclose(found.x, expected.x, atol=1e-3)
    assert minimize_lbfgs(Rosenbrock, start, upper=upper, max_iter=2).reason == "max_iter"


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_conjugate_gradients_solve_a_system_in_any_units(unit):
    rng = np.random.default_rng(0)
    root, rhs = rng.standard_normal((6, 12)), rng.standard_normal(6)
    A = root @ root.T * unit
    system = (A.dot, lambda r: r / A.diagonal())
    found = conjugate_gradients(*system, rhs, 0 * rhs)
    assert found.converged
    np.testing.assert_allclose(found.x, np.linalg.solve(A, rhs), rtol=1e-7)
    assert not conjugate_gradients(*system, rhs, 0 * rhs, max_iter=2).converged
    assert conjugate_gradients(*system, 0 * rhs, 0 * rhs).x.tolist() == [0] * 6
