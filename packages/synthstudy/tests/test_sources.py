"""The reference figures of the worked study."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, Ridge

from neurobasis.synthstudy import bootstrap_minimum, compare, sources
from neurobasis.synthstudy._math.intervals import resampled_rows
from neurobasis.synthstudy.sources.estimators import coordinate_descent

close = partial(assert_allclose, rtol=1e-8)
D, SEED = sources.time_courses(), 30034
X, SECOND = sources.realisations(2)
GRID = np.arange(21) / 20


def test_the_sources():
    values = np.linalg.svd(D, compute_uv=False)
    close(values, [24.2014716, 16.7566152, 15.83251758, 14.07861331, 9.056763913, 6.050097607])
    close([np.triu(np.corrcoef(D.T), 1).max(), np.linalg.cond(D)], [0.7745966692, 4.000178704])
    close(D[0, :3], [0.997914492, -0.8433916788, 1.18074835])
    close(1 / (1.1 * np.linalg.norm(D.T @ D)), 0.001246281965)
    close(np.sum(sources.target() ** 2), 160.6694561)
    close(sources.target(), np.sqrt(240 / 239) * sources.maps(), atol=1e-13)


def test_the_stream():
    temporal, spatial = sources.draw_noise(np.random.RandomState(SEED))
    close(temporal[0, :3], [0.05049792805, 0.01243020344, 0.1448320297])
    close(spatial[0, :3], [0.1120021721, 0.07313135877, 0.1306389887])
    close([*X[0, :3], X[239, 440]], [1.125411874, 1.820333062, 0.1401329108, -0.7702390551])
    louder = sources.generate(np.random.RandomState(SEED), 1, 0.06)
    close([SECOND[0, 0], louder[0, 0]], [0.8228115234, 1.047879561])
    assert_array_equal(sources.draw_noise(np.random.RandomState(SEED), 0)[1], spatial)


@pytest.mark.parametrize(
    ("name", "expected", "n_nonzero"),
    [
        ("least_squares", [3699.433291, 5.267382141, 3.350327799, 1.148599997], 2646),
        ("ridge_2021", [14.62098224, 5.374357756, 2.902105259, 1.074068866], 2646),
        ("one_step_lasso_2021", [0.6770177502, 5.427536868, 4.817436551, 1.807810456], 539),
        ("lasso", [67.65840962, 5.417927306, 4.570906899, 1.682023506], 729),
        ("pcr_2021", [10919300.25, 0.3624121197, 0.5693850035, 0.767536635], None),
    ],
)
def test_the_first_draw(name, expected, n_nonzero):
    A = sources.METHODS[name](D, X)
    scores = sources.score(X, A)
    found = [scores[key] for key in ("reconstruction_error", "temporal_sum", "spatial_sum")]
    close([*found, sources.score_2021(X, A)["spatial_sum"]], expected)
    close(found[0], np.mean((X - X @ A.T @ A) ** 2))
    assert n_nonzero in (None, np.count_nonzero(A))


def test_tuning_as_submitted():
    errors = sources.tuning_design_2021()
    close(errors.mean(axis=0)[11:14], [0.6323675077, 0.6176647032, 0.7485286532])
    assert errors.mean(axis=0).argmin() == 12
    assert_array_equal(sources.tuning_design_2021(2), errors[:2])


def test_paired_tuning():
    errors = sources.reconstruction_errors([*GRID, 0.625])
    close(errors.mean(axis=0)[[11, 12, 21]], [0.6238147772, 0.6178820566, 0.6770889717])
    rule = {"interval": "bootstrap_from_30", "random_state": SEED}
    found = compare(errors[:, 21], errors[:, 12], "higher", **rule)
    gap = found.difference
    close([gap.value, gap.lower, gap.upper], [0.05920691512, 0.05654871915, 0.06161864165])
    close([found.relative, found.d_z, found.wins], [0.09582235718, 6.395785334, 50])
    close([found.win_share.lower, found.p_value], [0.9286524009, 1.776356839e-15])
    assert next(resampled_rows(50, 2000, SEED))[0, :5].tolist() == [34, 46, 0, 48, 47]
    assert bootstrap_minimum(errors[:, :21], GRID, **rule).table["count"][11:13].tolist() == [
        491,
        1509,
    ]


def test_bias_and_variance():
    parts = sources.map_errors(sources.least_squares)
    found = [parts.bias2, parts.correction, parts.debiased_bias2]
    close(found, [0.05043101132, 0.03257688876, 0.01785412255])
    methods = [sources.ridge_2021, sources.one_step_lasso_2021, partial(sources.lasso, rho=0.625)]
    corrections = [sources.map_errors(method).correction for method in methods]
    close(corrections, [0.001186254216, 7.499613218e-05, 0.0003973775275])


def test_the_best_penalties():
    lasso = sources.penalty_curve(sources.lasso, GRID)
    close(lasso.table["value"][7:10], [0.4424460314, 0.4371383885, 0.4490960043])
    ridge = sources.penalty_curve(sources.ridge_2021, [100, 300, 370, 1000])
    close(ridge.table["value"], [0.867348274, 0.7269712052, 0.7233851938, 0.7844474516])
    assert (lasso.location.value, ridge.location.value) == (0.4, 370)


def test_the_methods_rank_the_same_under_independent_noise():
    def ranking(results, output):
        return results.table.groupby("method")[output].mean().sort_values().index.tolist()

    legacy = sources.recovery_study().run(30, SEED)
    other = sources.recovery_study(stream="independent").run(30, 1)
    assert not set(legacy.table["map_error"]) & set(other.table["map_error"])
    for output in ("reconstruction_error", "map_error", "temporal_sum", "spatial_sum"):
        assert ranking(other, output) == ranking(legacy, output)


def test_the_noise_grid_shares_its_normals_and_survives_no_noise():
    results = sources.noise_grid(2, multiples=[0, 1])
    usual = results.array("temporal_sum", "lasso", temporal_variance=0.25, spatial_variance=0.015)
    close(usual[0], 5.417927306)
    clean = results.array("map_error", "least_squares", temporal_variance=0, spatial_variance=0)
    close(clean, 0, atol=1e-20)
    assert results.failures.empty


def test_a_constant_estimate_scores_zero():
    scores = sources.score(X, np.zeros((6, 441)))
    close([scores["reconstruction_error"], scores["spatial_sum"]], [1, 0])
    assert scores["temporal_match"].tolist() == [True] + [False] * 5


def test_ridge_and_pcr():
    close(sources.ridge(D, X, 2), Ridge(2 * 441, fit_intercept=False).fit(D, X).coef_.T)
    U, s, Wt = np.linalg.svd(D, full_matrices=False)
    close(sources.pcr(D, X, 3), Wt[:3].T / s[:3] @ U[:, :3].T @ X, atol=1e-13)


def test_the_lasso_agrees_with_scikit_learn():
    path = sources.lasso_path(D, [X, SECOND], GRID)
    close(path[0, 0], sources.least_squares(D, X), atol=1e-12)
    for rho, found in zip(GRID[1:], path[1:, 1], strict=True):
        model = Lasso(rho, fit_intercept=False, tol=1e-10, max_iter=10_000).fit(D, SECOND)
        assert_allclose(found, model.coef_.T, rtol=0, atol=1e-6)


def test_the_whole_path_meets_the_optimality_conditions():
    data, rhos = sources.realisations(50), GRID[:, None, None, None]
    path = sources.lasso_path(D, data, GRID)
    slope = (D.T @ data - D.T @ D @ path) / len(D)
    assert np.max(np.abs(slope) - rhos) < 1e-13
    assert np.max(np.abs(slope - rhos * np.sign(path))[path != 0]) < 1e-13


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 9), st.integers(0, 999), st.booleans(), st.sampled_from([1e-8, 1.0, 1e8]))
def test_the_exact_path_equals_coordinate_descent(k, seed, ties, unit):
    rng = np.random.default_rng(seed)
    design = np.vstack([np.eye(k), np.ones((2, k))]) if ties else rng.normal(size=(25, k)) + 0.7
    data = unit * rng.integers(-1, 2, size=(len(design), 30))
    rhos = unit * rng.permutation([0, 0.02, 0.1, 0.1, 1 / len(design), 9])
    slow = coordinate_descent(design.T @ design, design.T @ data, len(design) * rhos)
    found = sources.lasso_path(design, data, rhos)
    assert_allclose(found, slow.swapaxes(1, 2), rtol=0, atol=1e-8 * unit)


def test_the_lasso_reports_what_it_cannot_solve():
    twins = np.column_stack([D[:, 0], D[:, 0] + 1e-5 * D[:, 1]])
    with pytest.warns(ConvergenceWarning):
        sources.lasso(twins, X[:, :2], 0)
    with pytest.raises(ValueError, match="NaN"):
        sources.lasso(D, X * np.nan, 0.1)
    with pytest.raises(ValueError, match="rhos"):
        sources.penalty_curve(sources.lasso, [-1, 1])
