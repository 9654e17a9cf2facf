"""Every fast path against the dense reference."""

from itertools import permutations

import array_api_strict
import numpy as np
import pytest
import ridge_reference as dense
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, TimeSeriesSplit

from neurobasis.core.folds import make_folds
from neurobasis.encoding import (
    BandedRidgeCV,
    banded_ridge_model,
    feature_sets_design,
    run_banded_ridge,
)
from neurobasis.encoding._math import ridge as ridge_math
from neurobasis.encoding._math import workspace

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.encoding.SelectionWarning")
ALPHAS, THETAS = [0.3, 10, 300], [(0, 1), (0.2, 0.8), (0.5, 0.5), (0.9, 0.1), (1, 0)]
SOLVERS = ["auto", "svd_primal", "dual_kernel"]


def check_estimator(X, Y, widths, folds, nuisance=None, alphas=ALPHAS, tolerance=1e-7, **settings):
    settings = {"search": "exhaustive", "cv": folds} | settings
    ridge = BandedRidgeCV(dict(zip("ab", widths, strict=True)), alphas=alphas, theta=THETAS)
    ridge.set_params(**settings).fit(X, Y, nuisance=nuisance)
    X, Y, candidates = X.astype(float), Y.astype(float), dense.pairs(alphas, THETAS)
    options = {"scale": "once" if ridge.scale else "none", "nuisance": nuisance}
    table = dense.losses(X, Y, widths, folds, candidates, **options)
    chosen = np.array(
        [candidates.index((a, tuple(t))) for a, t in zip(ridge.alpha_, ridge.theta_, strict=True)]
    )
    own = table[chosen, np.arange(len(chosen))]
    assert_allclose(own, table.min(axis=0), rtol=tolerance)
    if nuisance is None:
        assert_allclose((1 - ridge.cv_r2_) * Y.var(axis=0), own, rtol=10 * tolerance)
    predicted = ridge.predict(X, nuisance=nuisance)
    for c in set(chosen):
        coef, expected, _ = dense.fit(X, Y, widths, np.arange(len(X)), *candidates[c], **options)
        assert_allclose(predicted[:, chosen == c], expected[:, chosen == c], atol=30 * tolerance)
        assert_allclose(ridge.coef_[chosen == c], coef.T[chosen == c], atol=30 * tolerance)
    assert_allclose(X @ ridge.coef_.T + ridge.intercept_, ridge.predict(X), atol=100 * tolerance)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("n", "p", "n_responses"), list(permutations([16, 30, 70])))
def test_every_ordering_of_samples_features_and_responses(n, p, n_responses, solver):
    widths = (p // 3, p - p // 3)
    X, Y = dense.simulate(n, widths, n_responses)
    check_estimator(X, Y, widths, make_folds(4, n), solver=solver)


@pytest.mark.parametrize("widths", [(2, 3), (12, 18), (30, 50)])
@pytest.mark.parametrize("case", ["purge", "forward", "shuffled", "nuisance", "run-means", "raw"])
def test_folds_and_nuisance(case, widths):
    X, Y = dense.simulate(60, widths, 8)
    X[15:, 0] = 0.1  # Constant in one training set.
    cv = {
        "forward": TimeSeriesSplit(3, test_size=6),
        "shuffled": KFold(4, shuffle=True, random_state=0),
    }
    folds = make_folds(cv.get(case, 4), 60, purge=2 * (case == "purge"), partition=False)
    nuisance = {
        "nuisance": np.random.default_rng(1).normal(3, 1, (60, 2)),
        "run-means": (np.arange(60) >= 45).astype(float)[:, None],
    }.get(case)
    check_estimator(X, Y, widths, folds, nuisance, scale=case != "raw")


@pytest.mark.parametrize(("n", "widths"), [(420, (90, 110)), (270, (150, 150))])
def test_blocked_factors_and_quadratic_forms(n, widths):
    """Sizes at which the recursion and the quadratic form take part."""
    X, Y = dense.simulate(n, widths, 600)
    check_estimator(X, Y, widths, make_folds(3, n), alphas=[0.1, 100, 1e5])


@pytest.mark.parametrize("widths", [(6, 6), (40, 40)])
@pytest.mark.parametrize("alpha", [0.0, 1e-5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float32, 1e-3)])
def test_rank_deficient_designs_fall_back_to_more_precision(widths, alpha, dtype, tolerance):
    X, Y = dense.simulate(40, (3, 3), 6)
    X = np.tile(X, sum(widths))[:, : sum(widths)].astype(dtype)
    ridge = BandedRidgeCV(alphas=[alpha, 1e9]).fit(X, Y.astype(dtype))
    expected = dense.fit(X.astype(float), Y, [sum(widths)], np.arange(40), alpha, [1.0])[1]
    small = ridge.alpha_ == alpha
    assert small.any()
    assert_allclose(ridge.predict(X)[:, small], expected[:, small], atol=tolerance)


@pytest.mark.parametrize("widths", [(12, 18), (30, 50)])
def test_float32(widths):
    X, Y = (each.astype(np.float32) for each in dense.simulate(60, widths, 150))
    check_estimator(X, Y, widths, make_folds(4, 60), tolerance=1e-4)


@pytest.mark.parametrize("widths", [(2, 3), (20, 30)])
@pytest.mark.parametrize("metric", ["mse", "correlation", "r2"])
@pytest.mark.parametrize("case", ["scaled", "raw", "nuisance", "raw-nuisance", "purge"])
def test_nested_evaluation(widths, metric, case):
    X, Y = dense.simulate(50, widths)
    nuisance = np.random.default_rng(2).normal(1, 2, (50, 2)) if "nuisance" in case else None
    design = feature_sets_design(
        dense.bands_of(X, widths), runs=np.arange(50) // 13, nuisance=nuisance
    )
    settings = {
        "scale": "raw" not in case,
        "purge": case.count("purge"),
        "return_predictions": True,
    }
    model = banded_ridge_model(Y, design, alphas=ALPHAS, theta=THETAS, metric=metric, **settings)
    result = run_banded_ridge(model)
    predicted, seen, chosen = dense.nested(
        *(X, Y, widths, model, dense.pairs(ALPHAS, THETAS), metric),
        scale="none" if "raw" in case else "split",
        nuisance=nuisance,
    )
    assert_array_equal(result.chosen["full"], chosen)
    assert_allclose(result.predictions, predicted, atol=1e-8)
    for name in ("mse", "correlation", "r2"):
        column = "pooled_correlation" if name == "correlation" else name
        assert_allclose(result.metrics[column], dense.score(seen, predicted, name), atol=1e-8)
    assert_allclose(result.split_r2.sum(axis=1), result.metrics["r2"], atol=1e-10)


@pytest.mark.parametrize("solver", ["auto", "svd_primal"])
@pytest.mark.parametrize("case", ["plain", "magnified", "noise-free"])
def test_dropped_bands_and_folds_that_scale_differently(solver, case):
    widths = (2, 3, 2)
    X, Y = dense.simulate(80, widths, noise=1e-7 if case == "noise-free" else 1)
    X[20:, 3] *= 1e-9 if case == "magnified" else 0.5
    design = feature_sets_design(dense.bands_of(X, widths), runs=np.arange(80) // 20)
    settings = {
        "alphas": [1e-6, 30],
        "theta_grid_points": 3,
        "retain_diagnostics": True,
        "solver": solver,
    }
    model = banded_ridge_model(Y, design, **settings)
    result = run_banded_ridge(model)
    candidates = [(row[0], row[1:]) for row in result.candidates["full"].to_numpy()]
    for found, inner in zip(
        result.diagnostics["full"]["candidate_scores"], model.inner_folds, strict=True
    ):
        assert_allclose(found, dense.losses(X, Y, widths, inner, candidates), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 2e-4)])
def test_nearly_collinear_features_are_scored_precisely_at_every_alpha(dtype, tolerance):
    widths, alphas = (4, 6, 4), np.logspace(-9, 3, 7)
    X, Y = dense.simulate(80, widths)
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    design = feature_sets_design(dense.bands_of(X, widths), runs=np.arange(80) // 20)
    model = banded_ridge_model(Y.astype(dtype), design, alphas=alphas, retain_diagnostics=True)
    result = run_banded_ridge(model)
    candidates = [(row[0], row[1:]) for row in result.candidates["full"].to_numpy()]
    expected = dense.losses(X, Y, widths, model.inner_folds[-1], candidates)
    assert_allclose(result.diagnostics["full"]["candidate_scores"][-1], expected, rtol=tolerance)


@pytest.mark.parametrize("device", ["strict", pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize("widths", [(3, 4), (12, 18), (30, 50)])
def test_other_array_libraries(device, widths, monkeypatch):
    if device == "strict":  # Its second device refuses to mix with host arrays, as a GPU does.
        place = (array_api_strict, array_api_strict.Device("device1"))
        for module in (workspace, ridge_math):
            real = module.namespace_for
            monkeypatch.setattr(
                module, "namespace_for", lambda d, real=real: place if d else real(d)
            )
        for module in ("ridge", "workspace", "exhaustive", "averaging"):
            monkeypatch.setattr(f"neurobasis.encoding._math.{module}.to_numpy", from_strict)
        device = "cpu"
    X, Y = dense.simulate(60, widths, 130)
    nuisance = np.random.default_rng(1).standard_normal((60, 1))
    for solver in SOLVERS:
        check_estimator(X, Y, widths, make_folds(4, 60), nuisance, device=device, solver=solver)
    slow = Y + np.roll(Y, 1, axis=0) + np.random.default_rng(2).normal(size=Y.shape).cumsum(axis=0)
    for bands in (dense.bands_of(X, widths), {"a": X}):
        host, other = (
            BandedRidgeCV(device=each).fit(bands, slow, np.arange(60) % 2, nuisance).coef_
            for each in (None, device)
        )
        assert_allclose(other, host, atol=1e-8)
    X, Y = np.repeat(X[:, ::2], 2, axis=1)[:, : sum(widths)], Y[:, :9].astype(np.float32)
    design = feature_sets_design(dense.bands_of(X, widths), runs=np.arange(60) // 20)
    settings = {"metric": "correlation", "alphas": [1e-4, 30], "weight_retention": "dual"}
    host, other = (
        run_banded_ridge(banded_ridge_model(Y, design, device=each, **settings))
        for each in (None, device)
    )
    assert_allclose(other.metrics["r2"], host.metrics["r2"], rtol=1e-2, atol=1e-3)


def from_strict(array):
    if hasattr(array, "to_device") and not isinstance(array, np.ndarray):
        array = array.to_device(array_api_strict.Device("CPU_DEVICE"))
    return np.from_dlpack(array)
