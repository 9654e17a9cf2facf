"""Repeats, short test runs, the bands' tests, and a real story."""

import os
import runpy
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import block_diag
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

from neurobasis.core import load
from neurobasis.core.folds import make_folds
from neurobasis.encoding import (
    BandedRidgeCV,
    add_delays,
    band_test,
    banded_ridge_model,
    feature_sets_design,
    group_table,
    permutation_test,
    refit_permutation_test,
    resample_features,
    run_banded_ridge,
    score_repeats,
    zscore_runs,
)
from neurobasis.encoding._inference.significance import out_of_fold_p_values
from neurobasis.encoding._inference.surrogates import Gains, Surrogates
from neurobasis.encoding._inputs.cleaning import RunCleaning
from neurobasis.encoding._inputs.repeats import Timeline

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.encoding.SelectionWarning")


def smooth(rng, *shape, rho=0.5):
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.standard_normal(shape), axis=0)


def six_runs(stories, n_responses=100):
    """Features, and responses that follow the stories but not the features."""
    rng = np.random.default_rng(0)
    X = np.vstack(rng.standard_normal((4, 50, 40))[stories])
    Y = np.vstack(rng.standard_normal((4, 50, n_responses))[stories])
    bands = {"story": X + 0.05 * rng.standard_normal(X.shape), "motion": smooth(rng, 300, 3)}
    return bands, Y + rng.standard_normal(Y.shape), np.arange(300) // 50


def test_repeats_share_a_fold_and_a_draw():
    bands, Y, runs = six_runs([0, 1, 0, 2, 0, 3])
    model = banded_ridge_model(Y, feature_sets_design(bands, runs=runs), alphas=[10, 1000])
    held_out = sorted(np.unique(runs[fold.test]).tolist() for fold in model.outer_folds)
    assert held_out == [[0, 2, 4], [1], [3], [5]]
    table = refit_permutation_test(model, n_permutations=59).table
    assert (table["q"] > 0.05).all()
    assert (table["p"] <= 0.05).sum() <= 10
    assert BandedRidgeCV().fit(bands, Y, runs).cv_r2_.mean() < 0.02

    told = feature_sets_design(bands, runs=runs, stimuli=runs)
    assert run_banded_ridge(banded_ridge_model(Y, told, 6)).metrics["correlation"].mean() > 0.1


def test_one_stimulus_alone_is_warned_of_and_equal_timing_is_no_repeat():
    bands, Y, runs = six_runs([0] * 6)
    with pytest.warns(UserWarning, match="repeat a stimulus"):
        banded_ridge_model(Y, feature_sets_design(bands, runs=runs))
    timing = {"trials": np.arange(300) % 5 == 0, "motion": bands["motion"]}
    assert feature_sets_design(timing, runs=runs).stimuli is None
    with pytest.raises(ValueError, match="changes within a run"):
        feature_sets_design(timing, runs=runs, stimuli=np.arange(300) // 40)


@pytest.mark.parametrize("method", ["lanczos", "hrf"])
@pytest.mark.parametrize("seconds", [0.6, 7, -24, 100])
def test_repeats_need_not_start_together(seconds, method):
    rng = np.random.default_rng(0)
    stories = [(rng.uniform(0, 300, 700), rng.standard_normal((700, 12))) for _ in range(3)]
    features = []
    for story, start in [(0, 0), (1, 0), (0, seconds), (2, 0)]:
        onsets, values = stories[story]
        inside = (onsets > start) & (onsets < start + 298)
        times = start + 2.0 * np.arange(150)
        features.append(resample_features(onsets[inside], values[inside], times, method=method))
    runs = np.arange(600) // 150
    design = feature_sets_design({"a": np.vstack(features)}, runs=runs)
    assert design.stimuli[::150].tolist() == [0, 1, 0, 2]
    moments = Timeline.of([design.X], runs, design.stimuli).moments
    assert moments[300] - moments[0] == pytest.approx(seconds / 2, abs=0.5)


def test_spikes_blocks_and_slow_features_are_no_shifted_repeats():
    rng, runs = np.random.default_rng(0), np.arange(3000) // 100
    spikes = 0.01 * rng.standard_normal((3000, 6))
    spikes[100 * np.arange(30) + 10 + 2 * np.arange(30)] += 5
    blocks = np.repeat(rng.integers(2, size=600), 5)
    for band in (spikes, blocks, gaussian_filter1d(rng.standard_normal(3000), 1.5)):
        assert feature_sets_design({"a": band}, runs=runs).stimuli is None


def runs_of_clips(n_shared, shift=0.0):
    """Five runs of ten clips. The responses follow the clips, but not their features."""
    rng = np.random.default_rng(0)
    own = [np.r_[:n_shared, 10 * run + n_shared : 10 * run + 10] for run in range(5)]
    rows = (12 * rng.permuted(own, axis=1)[..., None] + np.arange(12)).ravel()
    runs = np.arange(600) // 120
    onsets, values = np.arange(1800) / 3, rng.standard_normal((1800, 100))
    at_start, later = (resample_features(onsets, values, np.arange(600) + s) for s in (0, shift))
    X = np.where(runs[:, None] % 2, later[rows], at_start[rows])
    return X, smooth(rng, 600, 200)[rows] + smooth(rng, 600, 200), runs


@pytest.mark.parametrize("shift", [0, 0.5])
def test_no_fold_trains_on_a_clip_that_it_holds_out(shift):
    X, Y, runs = runs_of_clips(2, shift)
    found, leaky = (
        banded_ridge_model(Y, feature_sets_design({"a": X}, runs=runs, stimuli=told), alphas=[100])
        for told in (None, runs)
    )
    assert run_banded_ridge(leaky).metrics["correlation"].mean() > 0.05
    assert abs(run_banded_ridge(found).metrics["correlation"].mean()) < 0.015
    assert all(250 < len(fold.train) <= 384 for fold in found.outer_folds)


def test_the_same_clips_in_another_order_are_refused():
    X, Y, runs = runs_of_clips(10)
    with pytest.raises(ValueError, match="in another order"):
        banded_ridge_model(Y, feature_sets_design({"a": X}, runs=runs))


def test_new_clips_conditions_cuts_and_slow_features_keep_their_training_rows():
    X, Y, runs = runs_of_clips(0)
    rng = np.random.default_rng(0)
    order = rng.permuted(np.tile(np.arange(12), (5, 1)), axis=1).ravel()
    trials = resample_features(
        20 * np.arange(60), np.eye(12)[order], 2 * np.arange(600), method="hrf"
    )
    cuts = X + 30 * (rng.random((600, 1)) < 0.02)
    for band in (X, trials, cuts, gaussian_filter1d(X, 4, axis=0), X[:, :2] @ X[:2]):
        model = banded_ridge_model(Y, feature_sets_design({"a": band}, runs=runs))
        assert [len(fold.train) for fold in model.outer_folds] == [480] * 5


def test_shifted_repeats_are_lined_up_before_they_are_averaged():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((620, 4))
    signal = X @ rng.choice([-0.5, 0.5], (4, 200))
    ridge = BandedRidgeCV().fit(X[:400], signal[:400] + rng.standard_normal((400, 200)))
    rows = np.r_[400:600, 412:620]
    Y = signal[rows] + rng.standard_normal((408, 200))
    table = score_repeats(ridge, X[rows], Y, np.repeat([1, 2], [200, 208]))
    assert table["noise_ceiling"].mean() == pytest.approx(2 / 3, abs=0.03)
    assert table["normalised_r2"].mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("differ_in", ["length", "start", "a wider band"])
def test_subjects_whose_runs_differ_still_share_their_story(differ_in):
    rng = np.random.default_rng(0)
    X, evoked = smooth(rng, 220, 3), 2 * smooth(rng, 220, 400)
    subjects = {}
    for subject in range(10):
        first, last = {"length": (0, subject), "start": (subject, subject)}.get(differ_in, (0, 0))
        rows = np.arange(first, 200 + last)
        bands = {"story": X[rows]}
        if differ_in == "a wider band":
            bands["motion"] = smooth(rng, 200, 4)
        Y = evoked[rows] + smooth(rng, len(rows), 400)
        model = banded_ridge_model(
            Y, feature_sets_design(bands), 3, 2, purge=3, return_predictions=True
        )
        subjects[f"s{subject}"] = model, run_banded_ridge(model)
    table = group_table(subjects, n_permutations=99)
    assert (table["group_correlation_p_stimulus"] <= 0.05).mean() <= 0.05


def test_one_short_test_run_finds_a_few_voxels_among_many():
    rng = np.random.default_rng(0)
    X, Y = smooth(rng, 891, 5), smooth(rng, 891, 5000)
    Y[:, :150] += 0.92 * X[:, :1]
    ridge = BandedRidgeCV().fit(X[:600], Y[:600])
    table = permutation_test(ridge, X[600:], Y[600:]).table
    assert table["correlation"][:150].mean() == pytest.approx(0.67, abs=0.05)
    assert (table[["q", "p_corrected"]][:150] < 0.05).all(axis=None)
    assert (table["q"][150:] < 0.05).sum() < 16
    assert (table["p_corrected"][150:] > 0.05).all()


# A stretch that is part of a run has lost part of its mean, which the draws only approximate.
@pytest.mark.parametrize(("lengths", "tolerance"), [([10, 10, 11], 1e-9), ([10, 13, 8], 0.005)])
def test_gains_are_those_of_the_surrogates_themselves(lengths, tolerance):
    rng = np.random.default_rng(0)
    codes, stimuli = (np.repeat(labels, lengths) for labels in ([0, 1, 2], [0, 0, 1]))
    surrogates = Surrogates(RunCleaning(codes), Timeline.of([], codes, stimuli))
    Y, P = map(surrogates.cleaning, rng.standard_normal((2, 31, 3)))
    turns = surrogates.turns(3000, rng)
    sums = np.array([np.sum(surrogates.turned(Y, draw) * P, axis=0) for draw in turns])
    gains = surrogates.gains(Y, P)
    observed = np.sum(Y * P, axis=0)
    assert_allclose(sums.std(axis=0), observed / gains.total, rtol=0.05)
    p, _ = surrogates.p_values(gains, turns)
    assert_allclose(p, (1 + np.sum(sums >= observed, axis=0)) / 3001, atol=tolerance)


def test_subjects_with_confounds_of_their_own_still_share_their_response_to_a_story():
    rng, run = np.random.default_rng(0), np.zeros(150, int)
    scores = []
    for _ in range(10):
        predicted = smooth(rng, 150, 6, rho=0.7) @ rng.standard_normal((6, 400))
        evoked = smooth(rng, 150, 400, rho=0.7)
        subjects = []
        for _ in range(6):
            cleaning = RunCleaning(run, rng.standard_normal((150, 12)).cumsum(axis=0))
            surrogates = Surrogates(cleaning, Timeline.of([], cleaning.codes, None))
            subjects.append(surrogates.gains(evoked + smooth(rng, 150, 400), predicted))
        group = reduce(Gains.joined, subjects)
        scores.append(group.total / np.sqrt(group.variance()))
    assert 0.9 < np.std(scores) < 1.02


def test_many_confounds_leave_the_refitting_test_calibrated():
    rng, runs = np.random.default_rng(0), np.arange(240) // 80
    cleaning = RunCleaning(runs, rng.standard_normal((240, 30)).cumsum(axis=0))
    design = feature_sets_design({"a": cleaning(smooth(rng, 240, 6, rho=0.8))}, runs=runs)
    Y = cleaning(smooth(rng, 240, 8000, rho=0.8)).astype(np.float32)
    model = banded_ridge_model(Y, replace(design, cleaning=cleaning), alphas=[100])
    p = refit_permutation_test(model, n_permutations=19).table["p"]
    assert (p <= 0.05).mean() == pytest.approx(0.05, abs=0.007)


@pytest.fixture(scope="module")
def overlapping():
    """Responses 0-49 follow a, 50-99 follow a and b, and the rest nothing. b resembles a."""
    rng = np.random.default_rng(0)
    a, own = smooth(rng, 800, 3), smooth(rng, 800, 3)
    Y = smooth(rng, 800, 600)
    Y[:, :100] += a[:, :1]
    Y[:, 50:100] += own[:, :1]
    return {"a": a, "b": a + own}, Y, np.arange(800) // 200


def assert_b_matters_only_where_it_does(table):
    assert (table["q"][:100] <= 0.05).all()
    assert (table["q_unique_b"][50:100] <= 0.05).mean() > 0.9
    assert (table["p_unique_b"].drop(range(50, 100)) <= 0.05).mean() <= 0.05
    assert (table["p"][100:] <= 0.05).mean() <= 0.07


def test_each_band_is_tested_out_of_fold(overlapping):
    bands, Y, runs = overlapping
    design = feature_sets_design(bands, runs=runs)
    model = banded_ridge_model(Y, design, delta_sets="all", return_predictions=True)
    result = run_banded_ridge(model)
    assert_b_matters_only_where_it_does(band_test(model, result).table)

    # Of the variance of the first responses, b can explain 1/4, and a those and 1/4 more.
    partition = result.variance_partition
    assert list(partition) == ["unique_a", "unique_b", "shared"]
    assert_allclose(partition[:50].mean(), [0.25, 0, 0.25], atol=0.05)
    assert_allclose(partition.sum(axis=1), result.metrics["r2"], atol=1e-12)
    plain = run_banded_ridge(banded_ridge_model(Y[:, :5], design, delta_sets="a"))
    with pytest.raises(AttributeError, match="delta_sets='all'"):
        _ = plain.variance_partition
    with pytest.raises(ValueError, match="return_predictions"):
        band_test(model, plain)


@pytest.mark.parametrize(("n_columns", "n_folds"), [(1, 5), (5, 2), (5, 5), (60, 3)])
def test_out_of_fold_p_values_are_those_of_least_squares(n_columns, n_folds):
    weights = np.random.default_rng(0).standard_normal((n_folds, n_columns, 40000))
    trained = (weights.sum(axis=0) - weights) / (n_folds - 1)
    gains = np.sum(weights * trained, axis=(0, 1)) / np.linalg.norm(trained, axis=(0, 1))
    p = out_of_fold_p_values(gains, n_columns, n_folds)
    for level in (0.05, 0.01):  # One column is held to the normal tail, which is the larger.
        assert (0.7 if n_columns == 1 else 0.85) < np.mean(p <= level) / level < 1.15


def test_a_bands_test_finds_most_of_what_an_f_test_does_in_one_short_run():
    rng = np.random.default_rng(0)
    a, b = smooth(rng, 150, 2), smooth(rng, 150, 2)
    Y = a @ rng.normal(0, 0.5, (2, 2400)) + rng.standard_normal((150, 2400))
    Y[:, :400] += 0.4 * b[:, :1]
    design = feature_sets_design({"a": a, "b": b})
    model = banded_ridge_model(Y, design, 5, purge=1, delta_sets="b", return_predictions=True)
    p = band_test(model, run_banded_ridge(model)).table["p_unique_b"]
    full, reduced = (np.linalg.lstsq(np.c_[X, np.ones(150)], Y)[1] for X in (design.X, a))
    p_of_f = stats.f.sf((reduced - full) / 2 / (full / 145), 2, 145)
    assert np.sum(p[:400] < 0.001) > 0.7 * np.sum(p_of_f[:400] < 0.001) > 200
    assert np.mean(p[400:] <= 0.05) <= 0.05


def test_each_band_is_tested_on_new_runs(overlapping):
    bands, Y, runs = overlapping
    old, new = ({k: X[rows] for k, X in bands.items()} for rows in np.s_[:600, 600:])
    ridge = BandedRidgeCV().fit(old, Y[:600], runs[:600])
    without = {"b": BandedRidgeCV().fit({"a": old["a"]}, Y[:600], runs[:600])}
    test = permutation_test(ridge, new, Y[600:], without=without, n_permutations=999)
    assert_b_matters_only_where_it_does(test.table)
    with pytest.raises(ValueError, match="only some of the bands"):
        permutation_test(ridge, new, Y[600:], without={"b": ridge})


def test_a_perfect_model_reaches_the_ceiling_of_repeats():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1300, 1))
    X = np.vstack([X, X[1000:], X[1000:]])
    Y = X + np.sqrt(3) * rng.standard_normal((1900, 100))
    ridge = BandedRidgeCV().fit(X[:1000], Y[:1000])
    scores = score_repeats(ridge, X[1000:], Y[1000:], np.arange(900) // 300).mean()
    assert scores["noise_ceiling"] == pytest.approx(0.5, abs=0.04)
    assert_allclose(scores[["normalised_r2", "normalised_correlation"]], 1, atol=0.04)
    with pytest.raises(ValueError, match="no repeat"):
        score_repeats(ridge, X[1000:], Y[1000:])


def test_correlation_is_the_mean_within_folds():
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal((103, 3)), rng.standard_normal((103, 20)).cumsum(axis=0)
    design = feature_sets_design({"a": X}, time_series=True)
    result = run_banded_ridge(banded_ridge_model(Y, design, 4, purge=2, return_predictions=True))
    rows = [fold.test for fold in result.outer_folds]
    within = [np.corrcoef(Y[test, 0], result.predictions[test, 0])[0, 1] for test in rows]
    expected = np.average(within, weights=list(map(len, rows)))
    assert result.metrics["correlation"][0] == pytest.approx(expected)
    assert result.metrics["pooled_correlation"].mean() < -0.3


def test_the_intercepts_of_a_divided_run_count_against_no_band():
    rng = np.random.default_rng(0)
    useful, useless = rng.standard_normal((2, 300, 2))
    Y = rng.standard_normal((300, 40)).cumsum(axis=0) + useful[:, :1]
    design = feature_sets_design({"useful": useful, "useless": useless}, time_series=True)
    folds = make_folds(5, 300, purge=3)
    model = banded_ridge_model(Y, design, folds, purge=3, delta_sets="all", return_predictions=True)
    result = run_banded_ridge(model)
    errors = np.sum((Y - result.predictions) ** 2, axis=0)
    of_intercepts = sum(np.sum((Y[test] - Y[train].mean(axis=0)) ** 2, 0) for train, test in folds)
    assert_allclose(result.metrics["r2"], 1 - errors / of_intercepts, atol=1e-10)
    assert_allclose(result.split_r2.sum(axis=1), result.metrics["r2"], atol=1e-10)
    assert np.median(1 - errors / (300 * Y.var(axis=0))) < -0.3  # Against the mean of all rows.
    assert result.split_r2["useful"].median() > 0.005
    assert result.split_r2["useless"].abs().max() < 0.005


@pytest.mark.parametrize("how", ["option", "beforehand", "then trimmed"])
def test_nuisance_loses_its_levels_where_the_responses_have(how, tmp_path):
    rng, runs = np.random.default_rng(0), np.arange(800) // 200
    X, moves = rng.standard_normal((2, 800, 3))
    position = moves + 5 * rng.standard_normal((4, 3))[runs]
    Y = X @ np.ones((3, 30)) + position @ np.ones((3, 30)) + rng.standard_normal((800, 30))
    if how != "option":
        Y = zscore_runs(Y, runs)
    kept = np.arange(800) % 200 >= (10 if how == "then trimmed" else 0)
    X, Y, position, runs = X[kept], Y[kept], position[kept], runs[kept]

    design = feature_sets_design({"a": X}, runs=runs, nuisance=position)
    result = run_banded_ridge(banded_ridge_model(Y, design, zscore_runs=how == "option"))
    assert result.metrics["r2"].mean() == pytest.approx(0.75, abs=0.03)
    train, new = runs < 2, runs >= 2
    ridge = BandedRidgeCV(zscore_runs=how == "option")
    ridge.fit(X[train], Y[train], runs[train], position[train]).save(tmp_path / "model.zip")
    score = load(tmp_path / "model.zip").score(X[new], Y[new], runs[new], position[new])
    assert score == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("how", ["z-scored", "per cent", "raw", "by the training run"])
def test_one_training_run_is_enough_to_treat_the_level_of_a_nuisance_rightly(how):
    rng, runs = np.random.default_rng(0), np.arange(800) // 400
    X, moves = rng.standard_normal((2, 800, 3))
    position = moves + 5 * rng.standard_normal((2, 3))[runs]
    Y = X @ np.ones((3, 30)) + position @ np.ones((3, 30)) + rng.standard_normal((800, 30))
    Y = {
        "z-scored": zscore_runs(Y, runs),
        "per cent": 100 + zscore_runs(Y, runs),
        "raw": Y,
        "by the training run": Y - Y[:400].mean(axis=0),
    }[how]
    ridge = BandedRidgeCV().fit(X[:400], Y[:400], nuisance=position[:400])
    assert ridge.score(X[400:], Y[400:], nuisance=position[400:]) == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("form", ["tables", "columns"])
def test_a_held_out_run_loses_its_own_nuisance(form):
    rng, runs = np.random.default_rng(0), np.arange(400) // 100
    X = rng.standard_normal((400, 3))
    drifts = [smooth(rng, 100, count, rho=0.95) for count in (2, 3, 2, 4)]
    own = block_diag(*(np.column_stack([np.ones(100), drift]) for drift in drifts))
    Y = X @ np.ones((3, 20)) + rng.standard_normal((400, 20))
    Y += 1000 + own @ rng.normal(0, 5, (15, 20))

    design = feature_sets_design({"a": X}, runs=runs, nuisance=drifts if form == "tables" else own)
    model = banded_ridge_model(Y, design, return_predictions=True)
    result = run_banded_ridge(model)
    assert result.metrics["r2"].mean() == pytest.approx(0.75, abs=0.03)
    assert (band_test(model, result).table["q"] < 1e-3).all()
    refitted = refit_permutation_test(model, n_permutations=1).table
    assert_allclose(refitted["r2"], result.metrics["r2"], atol=1e-6)

    least_squares = np.linalg.lstsq(np.hstack([X, own]), Y)[0][:3].T
    assert_allclose(BandedRidgeCV().fit(design, Y).coef_, least_squares, atol=0.02)


def test_the_estimator_fits_a_design():
    rng, runs = np.random.default_rng(0), np.arange(120) // 30
    bands = {"a": pd.DataFrame(rng.normal(9, 1, (120, 2)), columns=["p", "q"])}
    Y, motion = rng.standard_normal((2, 120, 3))
    design = feature_sets_design(bands, runs=runs, delays=[1, 2], nuisance=motion)
    ridge = BandedRidgeCV().fit(design, Y)
    plain = BandedRidgeCV(delays=[1, 2]).fit(bands, Y, runs, motion)
    assert_allclose(ridge.predict(bands, runs, motion), plain.predict(bands, runs, motion))
    assert list(ridge.feature_table()["feature"]) == ["p", "q"]
    with pytest.raises(TypeError, match="Only fit takes a design"):
        ridge.predict(design)
    with pytest.raises(ValueError, match="Give runs and nuisance to feature_sets_design"):
        ridge.fit(design, Y, runs)
    with pytest.raises(ValueError, match="Make them agree"):
        BandedRidgeCV(delays=[1]).fit(design, Y)


def test_z_scores_keep_their_labels():
    table = pd.DataFrame({"left": [1.0, 3], "right": [4.0, 2]}, index=[10, 20])
    expected = pd.DataFrame({"left": [-1.0, 1], "right": [1.0, -1]}, index=[10, 20])
    pd.testing.assert_frame_equal(zscore_runs(table), expected)
    pd.testing.assert_series_equal(zscore_runs(table["left"]), expected["left"])


def test_the_rows_of_runs_may_be_interleaved():
    rng, runs = np.random.default_rng(0), np.arange(240) // 60
    X = rng.standard_normal((240, 2))
    Y = add_delays(X, [2], runs) + 0.7 * rng.standard_normal((240, 2))
    by_time = np.arange(240).reshape(4, 60).T.ravel()
    assert_allclose(add_delays(X[by_time], [2], runs[by_time]), add_delays(X, [2], runs)[by_time])
    r2 = []
    for rows in (np.arange(240), by_time):
        design = feature_sets_design({"a": X[rows]}, runs=runs[rows], delays=[1, 2])
        r2.append(run_banded_ridge(banded_ridge_model(Y[rows], design)).metrics["r2"])
    assert r2[0].min() > 0.55
    assert_allclose(r2[1], r2[0], atol=1e-6)


def test_delays_longer_than_the_runs_are_refused():
    X, runs = np.random.default_rng(0).standard_normal((30, 2)), np.arange(30) // 10
    with pytest.raises(ValueError, match="outside every run"):
        BandedRidgeCV(delays=[1, 10]).fit(X, X, runs)
    with pytest.raises(ValueError, match="outside every run"):
        banded_ridge_model(X, feature_sets_design({"a": X}, runs=runs, delays=[-12]))


def listeners(n_subjects=9):
    """Everyone hears one story. It drives all responses, but its meaning only a and b."""
    rng = np.random.default_rng(0)
    bands = {"meaning": smooth(rng, 200, 3), "sound": smooth(rng, 200, 2)}
    evoked = 2 * smooth(rng, 200, 62)
    evoked[:, :2] = bands["meaning"].sum(axis=1, keepdims=True)
    design = feature_sets_design(bands, time_series=True)
    subjects = {}
    for subject in range(n_subjects):
        Y = pd.DataFrame(evoked + smooth(rng, 200, 62), columns=["a", "b", *map(str, range(60))])
        model = banded_ridge_model(Y, design, 4, purge=3, delta_sets="all", return_predictions=True)
        subjects[f"s{subject}"] = model, run_banded_ridge(model)
    return subjects


def test_a_group_table_tells_an_effect_from_a_chance_match_to_the_story():
    subjects = listeners()
    table = group_table(subjects)
    correlations = [result.metrics["correlation"] for _, result in subjects.values()]
    assert_allclose(table["group_correlation_estimate"], np.mean(correlations, axis=0))
    assert (table["group_correlation_p_corrected"].iloc[2:] <= 0.05).sum() > 3
    for measure in ("correlation", "unique_meaning"):
        assert table[f"group_{measure}_significant"].dropna().index.tolist() == ["a", "b"]
    assert table["group_unique_sound_significant"].isna().all()

    people = pd.DataFrame({"arm": list("xxxxyyyyy")}, index=list(subjects)).iloc[::-1]
    difference = np.mean(correlations[4:], axis=0) - np.mean(correlations[:4], axis=0)
    assert_allclose(group_table(subjects, people, "arm")["group_correlation_estimate"], difference)


def test_a_group_table_refuses_subjects_that_cannot_be_compared():
    subjects = listeners(2)
    model, result = subjects["s1"]
    renamed = replace(result, metrics=result.metrics.rename(index={"a": "b", "b": "a"}))
    with pytest.raises(ValueError, match="s1 and s0 have different responses"):
        group_table(subjects | {"s1": (model, renamed)})
    with pytest.raises(ValueError, match="return_predictions=True"):
        group_table(subjects | {"s1": (model, replace(result, predictions=None))})


def test_alice():
    folder = Path(os.environ.get("NEUROBASIS_TEST_DATA", "")) / "encoding" / "alice"
    script = Path(__file__).parents[2] / "benchmarks" / "alice.py"
    if not folder.is_dir() or not script.exists():
        pytest.skip("NEUROBASIS_TEST_DATA does not hold encoding/alice")
    tests = runpy.run_path(script)["group_effects"](folder)
    assert tests.loc[("language", "all"), "estimate"] > 0.125
    assert (tests.loc["language", "p_corrected"].drop("RATL") < 0.01).all()  # The left hemisphere.
    assert abs(tests.loc[("noise", "all"), "estimate"]) < 0.04
    assert (tests.loc["noise", "p_corrected"] > 0.05).all()
