"""The operators, gradients and optimiser that the two latent models share."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from kernels_reference import NOISE, hat_operator, ragged
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline
from scipy.linalg import block_diag

from neurobasis.kernels import (
    BatemanSCR,
    DoubleGamma,
    Gamma,
    Gaussian,
    Identity,
    KernelPrior,
    Prior,
    Response,
    SharedResponseGP,
    SharedResponseModel,
    make_multimodal_data,
)
from neurobasis.kernels._math.latent import gp, regularised, regularised_solver
from neurobasis.kernels._math.latent.data_term import descend
from neurobasis.kernels._math.latent.splines import Clock, Grid, Operator
from neurobasis.kernels._math.latent.tuning import TUNING

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.kernels.BoundWarning")


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (Gaussian(1.5, 4), -1.480993045),
        (DoubleGamma(), -0.2763474999),
        (BatemanSCR(), -1.403782388),
    ],
)
def test_operator_matches_the_reference(kernel, expected):
    grid = Grid.covering((0, 120), (0, 0), 0.5, 2)
    found = Operator.of(Clock(grid, np.array([100.3])), kernel).apply(
        np.sin(grid.times / 2)[:, None]
    )
    assert found.item() == pytest.approx(expected, rel=2e-8)


@pytest.mark.parametrize("order", [2, 4])
@pytest.mark.parametrize("kernel", [Identity(), Gaussian(0.3, -4), Gamma(1.2, 0.5, 3)], ids=repr)
def test_banded_products_equal_dense_ones(kernel, order):
    rng = np.random.default_rng(0)
    times = np.r_[0, np.sort(rng.uniform(0, 9, 30)), 33.3, 40]
    grid = Grid.covering(
        (0, 40), (min(kernel.support[0], 0), max(kernel.support[1], 0)), 0.5, order
    )
    operator = Operator.of(Clock(grid, times), kernel)
    H = operator.apply(np.eye(grid.size))[0]
    assert_allclose(H.sum(axis=1), kernel.area, rtol=1e-9)
    if order == 2:
        assert_allclose(H, hat_operator(kernel, grid.times, times), atol=1e-11)
    elif kernel == Identity():
        knots = grid.start + 0.5 * np.arange(-2, grid.size + 2)
        assert_allclose(H, BSpline.design_matrix(times, knots, 3).toarray(), atol=1e-13)
    weights, Y = rng.random(len(times)), rng.normal(size=(len(times), 2))
    assert_allclose(operator.transpose @ Y, H.T @ Y, atol=1e-11)
    A, band = H.T @ (weights[:, None] * H), operator.gram(weights)
    for d in range(operator.width):
        assert_allclose(band[: grid.size - d, d], np.diagonal(A, d), atol=1e-10)
    expected = np.take_along_axis(H @ A, operator.columns, axis=1)
    assert_allclose(
        operator.times_band(band) * operator.rows[0], expected * operator.rows[0], atol=1e-9
    )


@pytest.mark.parametrize("kernel", [Gaussian(1.5, 4), DoubleGamma(), BatemanSCR()], ids=repr)
def test_a_trimmed_operator_is_narrower_and_nearly_the_same(kernel):
    grid = Grid.covering((0, 40), (min(kernel.support[0], 0), kernel.support[1]), 0.5, 4)
    clock = Clock(grid, np.sort(np.random.default_rng(6).uniform(0, 40, 50)))
    whole, trimmed = Operator.of(clock, kernel), Operator.of(clock, kernel, trimmed=True)
    assert trimmed.width < 0.85 * whole.width
    H = whole.apply(np.eye(grid.size))
    assert_allclose(trimmed.apply(np.eye(grid.size)), H, atol=1e-4 * H.max())


class Captured(Exception):
    pass


def problem_of(fit, data, module, monkeypatch):
    """Return a fit's objective, and a start with the response's own round numbers."""

    def capture(problem, start, *arguments, **keywords):
        if problem.shape[1] < 2:
            return descend(problem, start, lambda _: np.inf, 1)
        raise Captured(problem, start)

    monkeypatch.setattr(module, "descend", capture)
    with pytest.raises(Captured) as caught:
        fit(data)
    problem, x = caught.value.args
    first = np.prod(problem.shape)
    x[first : first + problem.slots.size] = problem.slots.start
    return problem, x, first


def check_gradient(problem, x, first):
    rng, gradient = np.random.default_rng(0), problem(x).gradient()
    units = np.eye(len(x))[[*range(first, first + problem.slots.size), -3, -2, -1]]
    for direction in [*units, rng.normal(size=len(x)) / 5]:
        slope = (problem(x + 1e-5 * direction).value - problem(x - 1e-5 * direction).value) / 2e-5
        assert gradient @ direction == pytest.approx(
            slope, rel=1e-4, abs=1e-6 * np.abs(gradient).max()
        )


ROUND = [Gaussian(1, 2), Gamma(2, 1, 1), DoubleGamma(4, 1, 16, 2, 0.5, 1), BatemanSCR(2, 2, 1)]


def narrow(kernel, *arguments, **settings):
    return Response(kernel, *arguments, bounds=Response(kernel).parameter_bounds(), **settings)


@pytest.mark.parametrize("kernel", ROUND, ids=repr)
@pytest.mark.parametrize(("pooling", "latents"), [("partial", "population"), ("none", "shared")])
def test_regularised_gradients_at_round_numbers(kernel, pooling, latents, monkeypatch):
    penalties = {"lag_prior": Prior.normal(0, 3), "prior": KernelPrior(kernel.replace(lag=0), 0.1)}
    responses = {"slow": narrow(kernel, pooling, **penalties)}
    model = SharedResponseModel(2, latent_dt=1, responses=responses, latent_pooling=latents)
    with monkeypatch.context() as patch:
        problem, x, first = problem_of(model.fit, ragged(), gp, patch)
    check_gradient(problem, x, first)

    # Calibration has the other objective with free responses.
    model.set_params(responses={"slow": Response(kernel, estimate=False)})
    model.fit({"p0": ragged()["p0"]})
    model.responses_["slow"] = responses["slow"]
    problem, x, first = problem_of(model.calibrate, ragged(), regularised, monkeypatch)
    x[first:] += np.random.default_rng(0).normal(0, 0.05, len(x) - first)
    check_gradient(problem, x, first)


@pytest.mark.parametrize("kernel", ROUND, ids=repr)
@pytest.mark.parametrize("solver", ["grouped", "banded"])
def test_posterior_gradient_at_round_numbers(kernel, solver, monkeypatch):
    priors = {
        n: Prior.normal(1, 5) if n == "lag" else Prior.lognormal(0, 1) for n in kernel.parameters
    }
    model = SharedResponseGP(
        2,
        length_scale=Prior.lognormal(1.5, 1, 1, 9),
        responses={"slow": narrow(kernel)},
        noise=NOISE,
        priors={"slow": priors},
        offset_sd=1,
        solver=solver,
    )
    problem, x, first = problem_of(model.fit, ragged(), gp, monkeypatch)
    x[problem.parts.colour] = [0.8, -0.3, 0.4, 0.2]
    x[problem.parts.offsets] = np.random.default_rng(0).normal(0, 0.3, 20)
    check_gradient(problem, x, first)


def test_laplace_and_profiles_equal_their_slow_versions(monkeypatch):
    model = SharedResponseGP(1, responses={"slow": Response(Gaussian(1.5, 4))})
    ends = []

    def record(*arguments, **keywords):
        ends.append(descend(*arguments, **keywords))
        return ends[-1]

    monkeypatch.setattr(gp, "descend", record)
    model.fit(ragged(40, 1))
    end = ends[-1]
    problem = end.point.problem
    hessian = [
        problem(end.x + step).gradient() - end.point.gradient()
        for step in 1e-5 * np.eye(len(end.x))
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 1e-5)))[10:12]
    found = [model.standard_errors_["slow"][name] for name in ("width", "lag")]
    assert_allclose(found, errors * [model.kernels_["slow"].width, 1], rtol=1e-2)

    # At each limit of a 95% interval, the best fit lies 1.96 deviations below the peak.
    table = model.summary().set_index("parameter")
    for at, name, encode in ((10, "width", np.log), (11, "lag", float)):
        for limit in table.loc[name, ["lower", "upper"]]:
            start = end.x.copy()
            start[at] = encode(limit)
            held = descend(problem, start, lambda _: 1e-6, 500, held=[at])
            root = np.sqrt(2 * (held.point.value - end.point.value))
            assert root == pytest.approx(1.96, abs=0.08)


class Cliff:
    """The bowl (x − 1)², which is undefined past 2. Its preconditioner overshoots."""

    lower, upper = np.array([-np.inf]), np.array([np.inf])

    def __call__(self, x):
        if x[0] > 2:
            raise ValueError("past the cliff")
        return SimpleNamespace(
            value=(x[0] - 1) ** 2, gradient=lambda: 2 * (x - 1), precondition=lambda v, _: 10 * v
        )


def test_a_descent_backs_away_from_an_undefined_objective_but_cannot_start_there():
    def from_(start):
        return descend(Cliff(), np.array([start]), lambda _: 1e-12, 50)

    assert from_(0.0).x == pytest.approx([1])
    with pytest.raises(ValueError, match="past the cliff"):
        from_(3.0)


def test_no_pull_between_latents_is_the_limit_of_a_weak_one():
    def latent(strength):
        model.set_params(latent_strength=strength)
        return model.infer_latent(ragged())["p0"]["a"].values

    model = SharedResponseModel(1, latent_dt=1, latent_pooling="population").fit(ragged())
    assert_allclose(latent(0), latent(1e-10), atol=1e-6)
    assert np.abs(latent(0) - latent(1)).max() > 1e-3


def test_a_penalty_by_feature_divides_the_ridge_by_their_number():
    data = make_multimodal_data({"slow": Gaussian()}, n_features=4, duration=40, random_state=0)
    by_pair = SharedResponseModel(1, latent_dt=1, loading_ridge=0.01).fit(data)
    by_feature = SharedResponseModel(
        1, latent_dt=1, loading_ridge=0.04, loading_penalty_scaling="feature"
    )
    assert by_feature.fit(data).objective_ == pytest.approx(by_pair.objective_)


@pytest.mark.parametrize("latents", ["shared", "population"])
def test_iterating_solves_the_dense_system_or_says_that_it_cannot(latents, monkeypatch):
    held = {"slow": Response(Gamma(3, 0.8, 2), estimate=False)}
    model = SharedResponseModel(3, latent_dt=1, responses=held, latent_pooling=latents)
    with monkeypatch.context() as patch:
        problem, x, _ = problem_of(model.fit, ragged(), regularised, patch)
    evidence, solver = problem(x).term.evidence["a"], problem.solvers["a"]

    # The unknowns are ordered by latent, node and factor.
    n, off = solver.n_latents, np.diag(solver.prior[:-1, 1], 1)
    A = np.kron(np.eye(n), np.diag(solver.prior[:, 0]) + off + off.T)
    A = np.kron(A - np.kron(np.ones((n, n)) / n, np.diag(solver.pull[:, 0])), np.eye(3))
    b = np.zeros(len(A))
    for owner, item in zip(solver.owners, evidence, strict=True):
        H = hat_operator(item.kernel, solver.grid.times, item.times)
        H = np.kron(np.eye(n)[owner], np.kron(H, np.eye(3)))
        A += H.T @ block_diag(*item.full()) @ H
        b += H.T @ item.score.ravel()
    assert_allclose(solver.latents.ravel(), np.linalg.solve(A, b), atol=1e-5)

    monkeypatch.setattr(regularised_solver, "TUNING", replace(TUNING, most_steps=1))
    with pytest.raises(ValueError, match="Raise latent_ridge"):
        model.fit(ragged())
