"""Folds, candidates, scopes, retention and diagnostics of the nested evaluation."""

import joblib
import numpy as np
import pandas as pd
import pytest
import ridge_reference as dense
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, LeaveOneGroupOut, ShuffleSplit

from neurobasis.core import load
from neurobasis.encoding import (
    BandedRidgeCV,
    SelectionWarning,
    add_delays,
    banded_ridge_model,
    feature_sets_design,
    run_banded_ridge,
)

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.encoding.SelectionWarning")
WIDTHS, RUNS = (3, 4, 2), np.arange(60) // 15
X, Y = dense.simulate(60, WIDTHS, 12)
BANDS = dense.bands_of(X, WIDTHS)
DESIGN = feature_sets_design(BANDS, runs=RUNS, time_series=True)
EVEN = {"a": 0.25, "b": 0.5, "c": 0.25}


def run(Y=Y, design=DESIGN, n_jobs=None, **settings):
    """Evaluate on rMVPA's grid of thetas, which by default is searched exhaustively."""
    settings = {"theta_grid_points": 3} | settings
    return run_banded_ridge(banded_ridge_model(Y, design, **settings), n_jobs=n_jobs)


def listed(result, model="full"):
    return [(row[0], row[1:]) for row in result.candidates[model].to_numpy()]


@pytest.mark.parametrize("scope", [{}, {"alpha_scope": "shared"}, {"search": "adaptive"}])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_batch_size": 1},
        {"memory_limit_mb": 0.035},
        {"solver": "svd_primal"},
        {"solver": "dual_kernel"},
        {"n_jobs": 3},
        {"Y": Y * 1e-9 + 1e-7},
        {"Y": Y * 1e12},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_and_units_change_nothing(settings, scope):
    common = {"alphas": [1, 30, 900], "outer_crossval": 2} | scope
    with joblib.parallel_config(backend="threading"):
        expected, found = run(**common), run(**common | settings)
    assert_array_equal(found.chosen["full"], expected.chosen["full"])
    assert_allclose(found.metrics["r2"], expected.metrics["r2"], atol=1e-9)
    if "memory_limit_mb" in settings:
        assert found.provenance["n_blocks"] > 1
        assert found.provenance["solver_cache_peak_mb"] <= 0.035


def test_a_full_cache_evicts():
    settings = {"solver": "svd_primal", "theta_grid_points": 6}
    small, large = run(memory_limit_mb=0.05, **settings), run(**settings)
    assert (
        small.provenance["solver_cache_evictions"] > large.provenance["solver_cache_evictions"] == 0
    )
    assert_allclose(small.metrics, large.metrics)


def test_worker_processes_and_dask_give_the_serial_result():
    distributed = pytest.importorskip("distributed")
    settings = {"alphas": [1, 30], "theta_scope": "shared"}
    expected = run(**settings).metrics
    assert_allclose(run(n_jobs=2, **settings).metrics, expected)
    options = {
        "processes": False,
        "n_workers": 2,
        "threads_per_worker": 1,
        "dashboard_address": None,
    }
    with distributed.Client(**options), joblib.parallel_config(backend="dask"):
        assert_allclose(run(n_jobs=2, **settings).metrics, expected)


@pytest.mark.parametrize("shared", [["alpha"], ["theta"], ["alpha", "theta"]])
@pytest.mark.parametrize("regions", [None, np.arange(12) % 2])
def test_shared_means_one_for_each_region(shared, regions):
    scopes = {f"{name}_scope": "roi" for name in shared}
    model = banded_ridge_model(Y, DESIGN, 2, alphas=[1, 30, 900], regions=regions, **scopes)
    result = run_banded_ridge(model)
    table = dense.losses(X, Y, WIDTHS, model.inner_folds[0], listed(result)).reshape(3, -1, 12)
    free = tuple(axis for axis, name in enumerate(["alpha", "theta"]) if name not in shared)
    labels = np.zeros(12) if regions is None else regions
    for label in set(labels):
        own = table[..., labels == label]
        pooled = own.min(axis=free, keepdims=True).mean(axis=2, keepdims=True)
        expected = np.where(pooled == pooled.min(), own, np.inf).reshape(-1, own.shape[2])
        assert_array_equal(result.chosen["full"][0, labels == label], expected.argmin(axis=0))


def test_reduced_models_are_retuned_and_share_the_work():
    full = run()
    result = run(delta_sets={"a": "a", "rest": ["b", "c"]}, return_predictions=True)
    reduced = feature_sets_design({"b": BANDS["b"], "c": BANDS["c"]}, runs=RUNS)
    alone = run(design=reduced, alphas=full.provenance["alpha_grid"])
    delta = full.metrics["r2"] - alone.metrics["r2"]
    assert_allclose(result.leave_one_band_out["delta_cv_r2_a"], delta, atol=1e-10)
    assert set(result.reduced_predictions) == {"without_a", "without_rest"}
    # The grid holds every reduced candidate already, and 6 inner training sets serve 12 folds.
    assert result.provenance["n_gram_matrices"] == full.provenance["n_gram_matrices"] == 4 + 6
    assert result.provenance["n_fits"] <= (4 + 12) * 63 + 12


def test_reduced_models_leave_the_adaptive_full_model_alone():
    X, Y = dense.simulate(60, (3, 4), 200)
    design = feature_sets_design(dense.bands_of(X, (3, 4)), runs=RUNS)
    settings = {"search": "adaptive", "scale": False, "theta_grid_points": 6, "outer_crossval": 2}
    alone, together = (run(Y, design, delta_sets=sets, **settings) for sets in (None, "all"))
    assert_array_equal(together.chosen["full"], alone.chosen["full"])


@pytest.mark.parametrize("search", ["adaptive", "exhaustive"])
def test_held_out_responses_cannot_reach_their_own_predictions(search):
    changed = Y.copy()
    changed[RUNS == 0] = np.random.default_rng(0).normal(20, 9, (15, 12))
    before, after = (
        run(each, search=search, return_predictions=True).predictions for each in (Y, changed)
    )
    assert_allclose(after[RUNS == 0], before[RUNS == 0], atol=1e-9)
    assert np.abs(after - before).max() > 1


@pytest.mark.parametrize("metric", ["mse", "correlation", "r2"])
@pytest.mark.parametrize("scope", ["response", "shared"])
def test_constant_and_missing_voxels_get_nan_and_a_count(metric, scope):
    padded = np.column_stack([np.full(60, 0.1), Y, np.full(60, np.nan)])
    result, plain = (run(each, metric=metric, alpha_scope=scope) for each in (padded, Y))
    assert result.n_skipped == 2
    assert result.summary().drop(columns="n_obs").iloc[[0, -1]].isna().all(axis=None)
    assert_allclose(result.metrics[1:-1], plain.metrics)


def test_candidates():
    grid = run().candidates["full"]
    assert_allclose(grid["alpha"].unique(), 59 * 3 / 9 * np.logspace(-3, 3, 9))
    assert len(grid) == 9 * (6 + 1)
    assert grid.equals(grid.sort_values(list(grid)))
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    first, again, other = (
        run(theta_method="random", n_theta=3, alphas=5, random_state=seed).candidates["full"]
        for seed in (1, 1, 2)
    )
    assert first.equals(again)
    assert not first.equals(other)
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002
    own = run(candidates=[(9, {"c": 1, "b": 0, "a": 0}), (2, EVEN)]).candidates["full"]
    assert own.to_numpy().tolist() == [[2, 0.25, 0.5, 0.25], [9, 0, 0, 1]]
    assert run(candidates=own[::-1]).candidates["full"].equals(own)


def test_ties_go_to_the_smallest_alpha():
    flat = feature_sets_design({"a": np.full((60, 2), 0.1)}, runs=RUNS)
    assert (run(design=flat).chosen["full"] == 0).all()


def test_one_candidate_skips_tuning():
    scopes = {"alpha_scope": "fixed", "fixed_alpha": 3, "theta_scope": "fixed"}
    model = banded_ridge_model(Y, DESIGN, 4, 99, alphas=[3, 5], theta=EVEN, **scopes)
    result = run_banded_ridge(model)
    assert model.inner_v is None
    assert result.selections["inner_score"].isna().all()
    assert result.selections["penalty_b"].eq(6).all()
    assert result.metrics["r2"].notna().all()


@pytest.mark.parametrize("solver", ["auto", "dual_kernel"])
@pytest.mark.parametrize("scale", [True, False])
def test_retained_weights_reproduce_the_predictions(solver, scale):
    design = feature_sets_design(BANDS, runs=RUNS, delays=[0, 2])
    settings = {"design": design, "theta": EVEN, "solver": solver, "scale": scale}
    primal = run(weight_retention="primal", return_predictions=True, **settings)
    dual = run(weight_retention="dual", **settings)
    # Features that are not centred are padded with their means.
    pads = np.where(np.abs(X.mean(0)) > 3 * X.std(0) / np.sqrt(len(X)), X.mean(0), 0)
    delayed = add_delays(X - pads, [0, 2], RUNS) + np.tile(pads, 2)
    theta = np.tile(np.repeat([0.25, 0.5, 0.25], WIDTHS), 2)
    for (train, test), B, A in zip(primal.outer_folds, primal.weights, dual.weights, strict=True):
        assert_allclose(
            delayed[test] @ B.weights + B.intercept, primal.predictions[test], atol=1e-8
        )
        S = (delayed - delayed[train].mean(0)) / (delayed[train].std(0, ddof=1) if scale else 1)
        from_dual = (S[test] * theta) @ S[A.train].T @ A.weights + A.intercept
        assert_allclose(from_dual, primal.predictions[test], atol=1e-7)


def test_diagnostics_and_saving(tmp_path):
    settings = {"retain_diagnostics": True, "weight_retention": "primal", "delta_sets": ["a"]}
    model = banded_ridge_model(pd.DataFrame(Y).add_prefix("v"), DESIGN, alphas=[1, 99], **settings)
    run_banded_ridge(model).save(tmp_path / "result.zip")
    result = load(tmp_path / "result.zip")
    kept, inner = result.diagnostics["full"], model.inner_folds[1]
    assert_allclose(kept["candidate_scores"][1], dense.losses(X, Y, WIDTHS, inner, listed(result)))
    assert_allclose(kept["fold_mse"][1][2], dense.losses(X, Y, WIDTHS, inner[2:], listed(result)))
    assert result.selections["response"].iloc[-1] == "v11"
    assert result.weights[0].weights.shape == (9, 12)


def test_weights_can_be_given_up():
    settings = {"weight_retention": "dual", "weight_overflow": "none", "max_retained_mb": 0.01}
    with pytest.warns(UserWarning, match="dual weights .* are not kept"):
        result = run(return_predictions=True, **settings)
    assert result.weights is None
    assert result.predictions.shape == Y.shape
    assert "not kept" in result.provenance["notices"][0]


def test_a_grid_that_ends_too_low_warns_and_the_automatic_one_does_not_end_there():
    noise = np.random.default_rng(0).standard_normal((200, 90))
    design = feature_sets_design({"a": noise[:, :50]}, runs=np.arange(200) // 50)
    with pytest.warns(SelectionWarning) as caught:
        low = run(noise[:, 50:], design, alphas=[0.01, 0.1, 1])
    assert "full: the largest" in str(caught[0].message)
    assert "median R²" in str(caught[1].message)
    assert (
        low.metrics["r2"].median()
        < -0.3
        < -0.03
        < run(noise[:, 50:], design).metrics["r2"].median()
    )


@pytest.mark.parametrize("cv", [4, KFold(4), LeaveOneGroupOut()])
def test_counts_and_splitters_are_purged(cv):
    for across, n_train in [(True, [41, 41, 43, 43]), (False, [45] * 4)]:
        model = banded_ridge_model(Y, DESIGN, cv, purge=2, purge_across_runs=across)
        assert sorted(len(fold.train) for fold in model.outer_folds) == n_train


def test_a_purged_series_without_runs_gets_contiguous_folds():
    model = banded_ridge_model(Y, feature_sets_design(BANDS, time_series=True), 3, purge=2)
    assert_array_equal(model.outer_folds[1].test, np.arange(20, 40))


ROWS = np.arange(60)
HALVES = [(ROWS[:30], ROWS[30:]), (ROWS[30:], ROWS[:30])]
HOLE = np.where(ROWS[:, None] == 7, np.nan, Y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Y": Y[1:]}, "60 rows"),
        ({"Y": HOLE}, "row 7 of response 0"),
        ({"Y": Y * np.inf}, "infinity"),
        ({"Y": Y * np.nan}, "Every response"),
        ({"design": X}, "feature_sets_design"),
        ({"design": feature_sets_design(BANDS, time_series=True), "outer_crossval": 3}, "leak"),
        ({"design": feature_sets_design(BANDS)}, "outer_crossval is needed"),
        ({"outer_crossval": 5}, "only 4"),
        ({"outer_crossval": KFold(3)}, "leaks"),
        ({"outer_crossval": HALVES, "purge": 1}, "never edited"),
        ({"design": feature_sets_design(BANDS), "outer_crossval": ShuffleSplit(2)}, "exactly once"),
        ({"tune_crossval": 4}, "tune_crossval in outer fold 0"),
        ({"outer_crossval": HALVES, "tune_crossval": [HALVES, HALVES]}, "inside the outer"),
        ({"tune_crossval": [HALVES]}, "each of the 4"),
        ({"tune_crossval": "two", "alphas": 1, "theta": EVEN}, "tune_crossval must"),
        ({"alphas": [-1]}, "alphas"),
        ({"theta": {"a": 0.5, "b": 0.5}}, "one share for each"),
        ({"theta": [0.5, 0.5, 0.5]}, "sum to 1"),
        ({"theta_method": "fixed"}, "go together"),
        ({"theta_grid_points": 10**6}, "limit"),
        ({"candidates": [(1, EVEN), (1, EVEN)]}, "duplicates"),
        ({"alpha_scope": "fixed"}, "needs fixed_alpha"),
        ({"alpha_scope": "fixed", "fixed_alpha": 7}, "not among"),
        ({"fixed_theta": EVEN}, "theta_scope"),
        ({"delta_sets": ["z"]}, "delta_sets"),
        ({"delta_sets": "a", "theta": [1, 0, 0]}, "no candidate"),
        ({"alpha_scope": "roi", "regions": [[0, 1], [1, 2]]}, "searchlights"),
        ({"memory_limit_mb": 0.001}, "memory_limit_mb"),
        ({"memory_limit_mb": 0.1, "solver": "dual_kernel", "theta": EVEN}, "automatic solver"),
        ({"max_retained_mb": 0.001, "weight_retention": "primal"}, "max_retained_mb"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_refusals_come_when_the_model_is_made(settings, message):
    settings = {"Y": Y, "design": DESIGN} | settings
    with pytest.raises((ValueError, TypeError), match=message):
        banded_ridge_model(settings.pop("Y"), **settings)


@pytest.mark.parametrize("widths", [(14, 16), (30, 40)])
@pytest.mark.parametrize("metric", ["mse", "correlation"])
def test_each_inner_fold_factors_a_candidate_once_even_in_little_memory(widths, metric):
    X, Y = dense.simulate(60, widths, 6)
    design = feature_sets_design(dense.bands_of(X, widths), runs=RUNS)
    settings = {"design": design, "metric": metric, "delta_sets": "a", "theta_grid_points": 4}
    ample, tight = run(Y, **settings), run(Y, memory_limit_mb=2, **settings)
    assert_array_equal(tight.chosen["full"], ample.chosen["full"])
    assert_allclose(tight.inner_scores["full"], ample.inner_scores["full"], rtol=1e-9)
    refits = sum(len(set(row)) for chosen in tight.chosen.values() for row in chosen)
    for result in (ample, tight):  # There are twelve inner folds.
        fits = result.provenance["n_fits_by_model"]
        assert 12 * 9 < fits["without_a"] < fits["full"] <= 12 * 36 + refits
        assert result.provenance["n_decompositions_by_model"] == fits


def test_a_masked_response_is_missing():
    masked = np.ma.array(Y, mask=np.broadcast_to(np.arange(12) == 3, Y.shape).copy())
    assert np.flatnonzero(run(masked).metrics["r2"].isna()).tolist() == [3]
    masked[7, 0] = np.ma.masked
    with pytest.raises(ValueError, match="row 7 of response 0"):
        run(masked)
    with pytest.raises(ValueError, match=r"first at \[0, 3\]"):
        feature_sets_design({"a": masked})


def test_too_many_nuisance_columns_or_too_few_runs_are_refused():
    with pytest.raises(ValueError, match="leave nothing of a training set of 30"):
        run(design=feature_sets_design(BANDS, runs=RUNS, nuisance=1 + np.eye(60)[:, :30]))
    with pytest.raises(ValueError, match="leaves nothing of a run"):
        run(design=feature_sets_design(BANDS, runs=RUNS, nuisance=np.eye(60)[:, :30]))
    with pytest.raises(ValueError, match="three or more runs"):
        run(design=feature_sets_design(BANDS, runs=RUNS // 2))


@pytest.mark.parametrize("widths", [(3, 4), (130, 140)])
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("effect", [0, 1])
@pytest.mark.parametrize("height", [1e3, 1e6])
def test_spikes_in_a_nuisance_column_do_not_decide_the_scores(widths, scale, effect, height):
    X, Y = dense.simulate(320, widths, 12, noise=0.5)
    runs, motion = np.arange(320) // 80, np.random.default_rng(1).standard_normal((320, 2))

    def scores():
        seen = Y + effect * motion[:, :1]
        design = feature_sets_design(dense.bands_of(X, widths), runs=runs, nuisance=motion)
        nested = run(seen, design, theta=[0.5, 0.5], scale=scale)
        ridge = BandedRidgeCV(scale=scale).fit(X[80:], seen[80:], runs[80:], motion[80:])
        held_out = ridge.score_responses(X[:80], seen[:80], nuisance=motion[:80])
        tuned = BandedRidgeCV(scale=scale).fit(X, seen, runs, motion)
        return nested.metrics["r2"], held_out["r2"], tuned.cv_r2_

    calm = scores()
    motion[[30, 31], 0] = height, -height / 2
    for spiked, expected, rows in zip(scores(), calm, [320, 80, 320], strict=True):
        assert_allclose(spiked, expected, atol=30 / rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spread", [1, 3, 100])
@pytest.mark.parametrize("purge", [0, 2])
def test_nuisance_that_differs_between_runs_does_not_flatter_a_null_model(seed, spread, purge):
    rng = np.random.default_rng(seed)
    runs, X, Y = np.arange(120) // 30, rng.standard_normal((120, 7)), rng.standard_normal((120, 40))
    motion = 0.02 * rng.standard_normal((120, 6)) + spread * rng.standard_normal((4, 6))[runs]
    design = feature_sets_design(dense.bands_of(X, (3, 4)), runs=runs, nuisance=motion)
    result = run(Y, design, alphas=[1e9, 1e10], metric="correlation", purge=purge)
    assert result.metrics["r2"].max() < 1e-6
    assert result.metrics["pooled_correlation"].median() < 0
    assert np.median(result.inner_scores["full"]) < 0
