"""What a fitted TFA computes, and how it behaves as a scikit-learn estimator."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from threadpoolctl import threadpool_limits

from neurobasis.core import load
from neurobasis.tfa import TFA, FactorPrior, FitStatistics, make_tfa_data

TRUTH = make_tfa_data((14, 12), n_samples=24, n_factors=3, random_state=0)
X, COORDS = TRUTH.data, TRUTH.coords
RAW = X * np.linspace(5, 50, 168) + np.linspace(900, 1100, 168)
PRIOR = FactorPrior(TRUTH.centers, TRUTH.widths, 1.0, 2.0)


def fit(data=X, runs=None, **options):
    return TFA(**{"n_factors": 3, **options}).fit(data, coords=COORDS, runs=runs)


def ridge_weights(data, fields, ridge):
    return np.linalg.solve(fields @ fields.T + ridge * np.eye(len(fields)), fields @ data.T).T


def assert_same_fit(a, b):
    first, second = ({k: v for k, v in vars(m).items() if k.endswith("_")} for m in (a, b))
    assert "weights_" in first
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("method", ["ridge", "ols"])
@pytest.mark.parametrize("standardize", [False, "auto"])
@pytest.mark.parametrize(("mode", "tol"), [("fast", 1e-5), ("exact", 1e-11)])
def test_weights_objective_and_statistics_follow_their_formulas(method, standardize, mode, tol):
    model = fit(X + 0.1, weight_method=method, standardize=standardize, mode=mode, prior=PRIOR)
    data = stats.zscore(X) if standardize else X + 0.1
    fields = np.exp(-((COORDS - model.centers_[:, None]) ** 2).sum(2) / model.widths_[:, None])
    ridge = data.var() * (method == "ridge")
    weights = ridge_weights(data, fields, ridge)
    assert_allclose(model.factors_, fields, atol=1e-14)
    assert_allclose(model.factors_at(COORDS[::5]), fields[:, ::5], atol=1e-14)
    assert_allclose(model.weights_, weights, atol=1e-10)
    assert_allclose(model.transform(X + 0.1), weights, atol=1e-10)
    assert_allclose(model.inverse_transform(weights), weights @ fields, atol=1e-12)

    residuals = data - weights @ fields
    rss, n, p = (residuals**2).sum(), data.size, 3 * 3 + 3 * 24 + 1
    prior = ((model.centers_ - TRUTH.centers) ** 2).sum() / 4
    prior += ((model.widths_ - TRUTH.widths) ** 2).sum() / 8
    cost = rss / (4 * data.var()) + prior
    assert_allclose(model.cost_, cost, rtol=tol)
    assert_allclose(model.objective_, cost + ridge * (weights**2).sum() / (4 * data.var()), tol)

    found, r2 = model.statistics_, 1 - rss / ((data - data.mean(axis=0)) ** 2).sum()
    likelihood = stats.norm.logpdf(residuals, scale=np.sqrt(rss / n)).sum()
    aic = 2 * p - 2 * likelihood
    assert (found.n_observations, found.n_parameters) == (n, p)
    assert_allclose([found.r2, model.score(X + 0.1)], r2)
    assert_allclose([found.log_likelihood, found.aic], [likelihood, aic])
    assert_allclose(found.aicc, aic + 2 * p * (p + 1) / (n - p - 1))
    assert_allclose(found.bic, p * np.log(n) - 2 * likelihood)


def test_statistics_at_their_limits():
    perfect = FitStatistics(100, 5, 0.0, 1.0)
    assert (perfect.r2, perfect.aic, perfect.aicc, perfect.bic) == (1, -np.inf, -np.inf, -np.inf)
    assert FitStatistics(6, 5, 1.0, 2.0).aicc == np.inf
    assert np.isnan(FitStatistics(100, 5, 0.0, 0.0).r2)
    mixture = fit(components_per_factor=3, max_iter=0)
    assert mixture.statistics_.n_parameters == 3 * (3 * 3 + 2) + 3 * 24 + 1


@pytest.mark.parametrize("runs", [np.repeat(["b", "a"], [10, 14]), np.arange(24) % 3])
def test_runs_are_standardised_apart(runs):
    raw, expected = RAW.copy(), np.empty_like(X)
    for i, run in enumerate(np.unique(runs)):
        raw[runs == run] = raw[runs == run] * (i + 1) - 300 * i
        expected[runs == run] = stats.zscore(X[runs == run])
    model, plain = fit(raw, runs, mode="exact"), fit(expected, standardize=False, mode="exact")
    assert_allclose(model.standardized(raw, runs=runs), expected, atol=1e-10)
    assert_allclose(model.weights_, plain.weights_, atol=1e-5)
    assert_allclose(model.transform(raw, runs=runs), model.weights_, atol=1e-10)
    assert_allclose(model.score(raw, runs=runs), plain.statistics_.r2)
    restored = model.inverse_transform(model.weights_, original_units=True)
    rebuilt = model.inverse_transform(model.weights_)
    for rows in (runs == run for run in np.unique(runs)):
        assert_allclose(restored[rows], rebuilt[rows] * raw[rows].std(0) + raw[rows].mean(0))
    with pytest.raises(ValueError, match="different units"):
        model.inverse_transform(model.weights_[:3], original_units=True)
    with pytest.raises(ValueError, match="whole runs"):
        model.transform(raw, scaling="fitted")


def test_a_list_of_arrays_is_a_list_of_runs():
    assert_same_fit(fit([RAW[:10], RAW[10:]]), fit(RAW, np.repeat([0, 1], [10, 14])))


def test_new_data_take_their_own_scaling_or_the_fitted_one():
    model, new = fit(RAW[:16]), RAW[16:]
    own, fitted = stats.zscore(new), stats.zmap(new, RAW[:16])
    assert_allclose(model.transform(new), ridge_weights(own, model.factors_, 1))
    expected = ridge_weights(fitted, model.factors_, 1)
    assert_allclose(model.transform(new, scaling="fitted"), expected)
    assert_allclose(model.transform(new[0]), expected[:1])
    elsewhere = model.transform(new[:, ::2], coords=COORDS[::2])
    assert_allclose(elsewhere, ridge_weights(own[:, ::2], model.factors_[:, ::2], 1))


def test_a_lone_sample_is_standardised_only_on_request():
    assert_array_equal(fit(X[0]).standardized(X[0]), X[:1])
    model = fit(X[0] + 50, standardize=True)
    assert_allclose(model.standardized(X[0] + 50)[0], stats.zscore(X[0]))
    residuals = X[0] + 50 - model.inverse_transform(model.weights_, original_units=True)
    assert_allclose(model.statistics_.r2, 1 - (residuals**2).mean() / X[0].var())


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_constant_voxels_become_zero_and_the_input_is_left_alone(dtype):
    raw = RAW.copy()
    raw[:, ::7] = 1000.1
    raw = raw.astype(dtype)
    raw.flags.writeable = False
    model = fit(raw)
    assert_array_equal(model.standardized(raw)[:, ::7], 0)
    assert_allclose(model.ridge_, 6 / 7)
    assert model.score(raw) == pytest.approx(model.statistics_.r2)


@pytest.mark.parametrize("options", [{}, {"components_per_factor": 2}, {"init": "ncorr"}])
def test_data_without_any_signal_give_zero_weights(options):
    model = fit(np.full_like(X, 7.0), **options)
    assert_array_equal(model.weights_, 0)
    assert np.isfinite(model.centers_).all()


@pytest.mark.parametrize(("v", "k", "m"), [(2, 1, 1), (6, 5, 1), (6, 5, 3), (30, 1, 2)])
@pytest.mark.parametrize("method", ["ridge", "ols"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_smallest_problems_can_be_fitted(v, k, m, method):
    model = TFA(k, components_per_factor=m, weight_method=method)
    assert 0 < model.fit(X[:3, :v], coords=COORDS[:v]).statistics_.r2 <= 1


def test_large_units_do_not_widen_the_factors():
    unit, large = (fit(X / X.std() * units, standardize=False) for units in (1, 100))
    assert_allclose(large.widths_, unit.widths_, rtol=1e-3)
    assert_allclose(large.weights_, 100 * unit.weights_, atol=0.01 * large.weights_.std())


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_an_exact_mixture_of_hundreds_of_steps_converges_by_default():
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(60, 22, 22)), (0, 1.5, 1.5))
    noise += 0.1 * np.random.default_rng(1).normal(size=noise.shape)
    coords = np.argwhere(np.ones((22, 22)))
    model = TFA(25, kernel="laplace", components_per_factor=3, mode="exact")
    model.fit(noise.reshape(60, -1), coords=coords)
    assert model.converged_
    assert len(model.objective_trace_) == model.n_iter_ + 1
    assert model.objective_trace_[-1] == model.objective_


def test_running_out_of_steps_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = fit(init=(TRUTH.centers + 1, TRUTH.widths), max_iter=1)
    assert (model.stop_reason_, model.converged_, model.n_iter_) == ("max_iter", False, 1)


@pytest.mark.parametrize("options", [{}, {"init": "ncorr", "subsample": (0.9, 10)}])
def test_results_follow_from_the_seed_alone(options):
    truth = make_tfa_data((22, 21, 20), n_samples=20, n_factors=5, random_state=1)
    before, models = pickle.dumps(np.random.get_state()), []  # noqa: NPY002
    for threads in (1, 3):
        with threadpool_limits(threads):
            models.append(TFA(5, random_state=3, **options).fit(truth.data, coords=truth.coords))
    assert_same_fit(*models)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


def test_only_random_methods_depend_on_the_seed():
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    assert_same_fit(fit(random_state=None), fit(random_state=5))
    start = TRUTH.centers + 0.7, TRUTH.widths
    first, second = (fit(subsample=(120, 12), init=start, random_state=s) for s in (0, 1))
    assert not np.array_equal(first.centers_, second.centers_)
    fit(init="kmeans", random_state=None)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


def test_a_refit_leaves_nothing_of_the_earlier_fit():
    other = make_tfa_data((6, 7, 5), n_samples=9, n_factors=2, random_state=1)
    model = TFA(2, kernel="laplace", components_per_factor=2, n_init=2).fit(other.image)
    assert model.factors_.shape == (2, model.n_features_in_)
    fresh = fit(standardize=False, prior=PRIOR)
    assert_same_fit(model.set_params(**fresh.get_params()).fit(X, coords=COORDS), fresh)


def test_a_refused_refit_keeps_the_earlier_fit():
    model = fit()
    with pytest.raises(ValueError, match="n_factors"):
        model.fit(X[:, :3], coords=COORDS[:3])
    assert_same_fit(model, fit())


def test_a_fit_shares_no_memory_with_its_arguments():
    start, coords = (TRUTH.centers, TRUTH.widths), COORDS.copy()
    model = TFA(3, init=start, max_iter=0).fit(X, coords=coords)
    expected = model.factors_.copy()
    start[0][:] = start[1][:] = coords[:] = 1
    assert_array_equal(model.factors_, expected)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_mixin_order,
        estimator_checks.check_valid_tag_types,
        estimator_checks.check_transformers_unfitted,
    ],
)
def test_the_checks_of_scikit_learn_that_need_no_coordinates(check):
    check("TFA", TFA())


class OnALine(TFA):
    """Supplies the coordinates that scikit-learn's checks cannot pass."""

    def fit(self, X, y=None):
        columns = np.arange(np.shape(X)[1])
        return super().fit(X, y, coords=np.column_stack([columns, 0 * columns]))


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimators_fit_returns_self,
        estimator_checks.check_estimators_overwrite_params,
        estimator_checks.check_dont_overwrite_parameters,
        estimator_checks.check_estimators_dtypes,
        estimator_checks.check_estimators_nan_inf,
        estimator_checks.check_complex_data,
        estimator_checks.check_dict_unchanged,
        estimator_checks.check_fit_idempotent,
        estimator_checks.check_fit_check_is_fitted,
        estimator_checks.check_fit_score_takes_y,
        estimator_checks.check_n_features_in,
        estimator_checks.check_pipeline_consistency,
        estimator_checks.check_readonly_memmap_input,
        estimator_checks.check_methods_sample_order_invariance,
        estimator_checks.check_methods_subset_invariance,
        estimator_checks.check_transformer_general,
    ],
)
def test_the_checks_of_scikit_learn_that_fit(check):
    check("TFA", OnALine(1, standardize=False))


def test_an_unfitted_model_says_so():
    for use in (TFA().transform, TFA().score, TFA().inverse_transform, TFA().factors_at):
        with pytest.raises(NotFittedError):
            use(COORDS)
    assert not hasattr(TFA(), "factors_")


@pytest.mark.parametrize("kind", ["plain", "prior", "arrays", "model"])
def test_clones_pickles_and_archives_are_whole(kind, tmp_path):
    options = {
        "plain": {"components_per_factor": 2, "subsample": (0.5, None), "random_state": 0},
        "prior": {"prior": PRIOR, "width_bounds": (0.5, 50.0)},
        "arrays": {"init": (TRUTH.centers, TRUTH.widths), "standardize": False},
        "model": {"init": fit(X[:12])},
    }[kind]
    model = fit(**options)
    model.save(tmp_path / "model.zip")
    for copy in (load(tmp_path / "model.zip"), pickle.loads(pickle.dumps(model))):
        assert_same_fit(copy, model)
        assert_array_equal(copy.transform(RAW), model.transform(RAW))
        assert_same_fit(copy.fit(X, coords=COORDS), model)
    assert not hasattr(clone(model), "weights_")
    assert_same_fit(clone(model).fit(X, coords=COORDS), model)


def test_pipelines_and_searches_pass_the_coordinates_on():
    pipeline = make_pipeline(TFA(standardize=False), LinearRegression())
    search = GridSearchCV(pipeline, {"tfa__n_factors": [1, 3]}, cv=2, error_score="raise")
    search.fit(X, TRUTH.weights, tfa__coords=COORDS)
    assert search.best_params_ == {"tfa__n_factors": 3}
    assert search.best_score_ > 0.95


def test_a_pipeline_with_a_mask_takes_several_targets():
    truth = make_tfa_data((8, 8, 8), n_samples=20, n_factors=2, noise=0.02, random_state=0)
    mask = truth.space.to_image(np.ones(512))
    pipeline = make_pipeline(TFA(2, mask=mask, standardize=False), LinearRegression())
    assert pipeline.fit(truth.data, truth.weights).score(truth.data, truth.weights) > 0.95


def test_weights_can_be_a_table():
    table = TFA(3).set_output(transform="pandas").fit_transform(X, coords=COORDS)
    assert list(table.columns) == ["factor_0", "factor_1", "factor_2"]
    assert_array_equal(table, fit().weights_)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n_factors", [0, 2.0, "3", None, True, 168]),
        ("kernel", ["gauss", None]),
        ("components_per_factor", [0, 4, 1.5]),
        ("loss", ["l1", "huber+linear"]),
        ("standardize", ["yes", None]),
        ("weight_method", ["rr"]),
        ("prior", [{}, FactorPrior([[0, 0]], [1], 1, 1), FactorPrior(np.eye(3), 1, 1, 1)]),
        ("init", ["best", None, TRUTH.centers, (np.eye(3), 1), (np.eye(2), 1), TFA(3)]),
        ("init", [(TRUTH.centers, -1), (TRUTH.centers * np.nan, 1), (TRUTH.centers, [1, 2])]),
        ("init", [("a", "b"), TRUTH.centers.tolist()]),
        ("n_init", [0, 1.0]),
        ("width_bounds", [3, (0, 1), (2, 1), (1, np.inf), (1, 2, 3), (1, None), ([1, 2], 3)]),
        ("subsample", [0.5, (0, 5), (1.5, 5), ("a", 5), (True, 5)]),
        ("mode", ["quick"]),
        ("max_iter", [-1, 1.5]),
        ("tol", [-1, np.nan]),
        ("device", ["gpu"]),
        ("random_state", [-1, "seed"]),
    ],
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=name):
            fit(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("widths", [1, -1, 1]),
        ("centers", [1, 2, 3]),
        ("center_covariance", [[1, 0.5], [0, 1]]),
        ("center_covariance", [[1, 2], [2, 1]]),
        ("center_covariance", np.eye(3)),
        ("width_variance", 0),
        ("width_variance", [1, 2]),
        ("proportions", [1, 1]),
        ("strength", -1),
        ("strength", "strong"),
    ],
)
def test_bad_priors_are_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        FactorPrior(**{**vars(PRIOR), name: value})


def test_misshapen_arguments_are_named():
    model = fit()
    for call, message in [
        (lambda: fit(X.T), r"X\.T"),
        (lambda: model.transform(X.T), r"X\.T"),
        (lambda: model.score(X.T), r"X\.T"),
        (lambda: TFA(3).fit(X, coords=COORDS.T), r"coords\.T"),
        (lambda: model.factors_at(COORDS.T), r"coords\.T"),
        (lambda: model.inverse_transform(model.weights_.T), r"\(n_samples, 3\)"),
        (lambda: model.factors_at(np.eye(3)), "2-D"),
        (lambda: model.transform(X, scaling="new"), "scaling"),
        (lambda: fit(runs=[0] * 23 + [1]), "one sample"),
        (lambda: fit(runs=[0, 1]), "runs"),
        (lambda: TFA(3).fit(X, coords=0 * COORDS), "one place"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="coords="):
        TFA(3).fit(X, COORDS)
