import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mfpca_reference import DATA, ERRORS, GRID, scenario, scenario_table
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import LeaveOneGroupOut

from neurobasis.mfpca import (
    fit_sparse_mfpca,
    make_sparse_curves,
    qualify,
    select_sparse_mfpca_bandwidths,
)
from neurobasis.mfpca._inference import selection as search
from neurobasis.mfpca._math.smoother import Smoother

pytestmark = pytest.mark.filterwarnings("ignore:The winner lies on the edge")


def select(name="a", curves=None, **changes):
    settings = {
        "mean_bandwidths": [0.5, 1e-6, 0.18, 0.5],
        "covariance_bandwidths": [0.6, 0.25],
        "measurement_error": ERRORS[name],
        "grid": GRID,
        "cv": 3,
        "random_state": 1705,
    }
    return select_sparse_mfpca_bandwidths(curves or scenario(name), **settings | changes)


@pytest.mark.parametrize("name", "ab")
def test_reference_tables(name):
    with pytest.warns(UserWarning, match="0.5 is the largest and .*0.25 is the smallest"):
        found = select(name)
    assert found.status == "selected"
    assert found.selected == {"mean_bandwidth": 0.5, "covariance_bandwidth": 0.25}
    held_out = scenario_table(name).groupby("curve")["fold"].first()
    assert found.assignments.set_index("curve")["fold"].to_dict() == held_out.to_dict()

    expected = pd.read_csv(DATA / "expected_fold_losses.csv").query("scenario == @name")
    for column in ["candidate", "fold", "loss", "median_loss", "psd_relative_correction"]:
        assert_allclose(found.fold_losses[column], expected[column], rtol=0, atol=1e-9)
    assert_array_equal(found.fold_losses["reason"].replace("", "ok"), expected["status"])
    by_fold = expected.pivot(index="candidate", columns="fold", values="loss")
    assert_allclose(found.summary["se"], by_fold.sem(axis=1))
    assert_allclose(
        found.summary["difference_se"], (by_fold - by_fold.loc[4]).sem(axis=1), atol=1e-9
    )
    assert found.summary["calibration"][4] == pytest.approx({"a": 7.1, "b": 2.7}[name], abs=0.06)

    expected = pd.read_csv(DATA / "expected_curve_losses.csv").query("scenario == @name")
    assert_array_equal(found.curve_losses["curve"], expected["curve"])
    for column in ["n_times", "loss", "condition"]:
        assert_allclose(found.curve_losses[column], expected[column], rtol=1e-9, atol=1e-9)


def test_no_eligible_candidate_is_a_state():
    found = select(mean_bandwidths=[1e-6])
    assert (found.status, found.selected) == ("no_eligible_candidate", None)
    assert (len(found.fold_losses), len(found.curve_losses)) == (6, 0)
    assert "No pair was selected" in found.methods


def test_singular_covariances_and_refused_repairs_are_kept_as_failures():
    singular = select(measurement_error=0).fold_losses.query("candidate > 1")
    assert set(singular["status"]) == {"validation_failure"}
    assert set(select(psd="error").fold_losses.query("candidate > 1")["reason"]) == {"psd_failure"}


def summarise(losses, min_valid_folds):
    pairs = [(1, 1), (1, 2), (2, 1), (2, 2)]
    rows = [
        (c, *pairs[c], fold, loss, 1.0)
        for c, own in enumerate(losses)
        for fold, loss in enumerate(own)
    ]
    table = pd.DataFrame(rows, columns=["candidate", *search.PAIR, "fold", "loss", "calibration"])
    return search.summary_table(table, min_valid_folds).query("selected")["candidate"].tolist()


def test_ties_go_to_the_larger_mean_then_covariance_bandwidth():
    assert summarise([[1, 1]] * 4, 2) == [3]
    assert summarise([[1, 1], [1, 1], [1, 1], [2, 2]], 2) == [2]
    assert summarise([[1, 1], [1, 1], [2, 2], [2, 2]], 2) == [1]


def test_candidates_are_compared_on_the_folds_that_they_share():
    assert summarise([[2, 2, np.nan], [1, 1, 9]], 2) == [1]
    assert summarise([[0, 0, np.nan], [1, 1, 9]], 2) == [0]
    assert summarise([[0, 0, np.nan], [1, 1, 9]], 3) == [1]
    assert summarise([[0, np.nan], [np.nan, 1]], 1) == []


def test_a_curve_outside_the_grid_is_skipped_and_counted():
    table = scenario_table("a").query("curve != 'P001-T01' or t < 0.1")
    found = select(curves=scenario("a", table))
    assert found.summary["eligible"].sum() == 4
    assert found.provenance["n_curves_without_observations"] == 1
    assert set(found.curve_losses.query("curve == 'P001-T01'")["status"]) == {"no_observations"}


def test_defaults_work_when_single_curves_hold_the_first_and_last_time():
    curves = scenario("b", scenario_table("b").query("0 < t < 1"))
    found = select_sparse_mfpca_bandwidths(curves, cv=3)
    assert (found.status, len(found.summary)) == ("selected", 36)
    assert found.provenance["measurement_error"].shape == (3, 2, 2)
    later = fit_sparse_mfpca(curves, 2, measurement_error=0.003, **found.selected).provenance_
    assert later["automatic_bandwidth_selection_performed"] is False
    assert later["covariance_bandwidth"] == found.selected["covariance_bandwidth"]


def test_held_out_values_do_not_reach_an_estimated_error():
    curves, split = scenario("a"), [(np.arange(4, 24), np.arange(4))]
    altered = replace(curves, values=curves.values * np.where(curves.sample.curve, 1, 9)[:, None])
    before, after = (
        select(curves=each, cv=split, measurement_error=None).curve_losses.set_index("curve")[
            "loss"
        ]
        for each in (curves, altered)
    )
    assert_array_equal(before.drop("P001-T01"), after.drop("P001-T01"))
    assert (after["P001-T01"] > before["P001-T01"]).all()


def test_splitters_are_used_and_leaking_folds_refused():
    assert select("b", cv=LeaveOneGroupOut(), mean_bandwidths=[0.5]).provenance["n_folds"] == 24
    with pytest.raises(ValueError, match="leaks"):
        select("b", cv=[(np.arange(1, 48), [0])])


def test_workers_change_nothing():
    pd.testing.assert_frame_equal(
        select(n_jobs=2).curve_losses, select().curve_losses, check_exact=True
    )


def test_long_curves_have_the_loss_of_a_separate_fit():
    curves = make_sparse_curves(8, n_times=3000, random_state=0).curves
    split = [(np.arange(6), np.array([6, 7]))]
    found = select(curves=curves, mean_bandwidths=[0.2], covariance_bandwidths=[0.2], cv=split)
    fit = fit_sparse_mfpca(curves[:6], measurement_error=ERRORS["a"], grid=GRID, **found.selected)
    assert found.summary["loss"][0] == pytest.approx(fit.log_loss(curves[6:]))


@pytest.mark.parametrize("wrong", [[], [0.0], [np.nan], [True], ["wide"]])
def test_bad_candidates(wrong):
    with pytest.raises((ValueError, TypeError), match="mean_bandwidths"):
        select(mean_bandwidths=wrong)


def test_qualification_reproduces_the_published_losses():
    evidence = json.loads(json.dumps(qualify(), allow_nan=False))
    assert [guard["passed"] for guard in evidence["guards"].values()] == [True] * 10
    losses = [each["summary"][4]["loss"] for each in evidence["scenarios"].values()]
    assert_allclose(losses, [2.3666524073, 0.1890502843], atol=1e-9)


def failed_guards():
    return {name for name, guard in qualify()["guards"].items() if not guard["passed"]}


def test_guards_catch_a_low_rank_criterion(monkeypatch):
    audit = search.audit
    monkeypatch.setattr(
        search, "audit", lambda c, m: audit(c, replace(m, loadings=m.loadings[..., :2]))
    )
    assert {"no_scores_or_low_rank", "whole_joint_covariance"} <= failed_guards()


def test_guards_catch_a_leak(monkeypatch):
    run = search.Search.run
    monkeypatch.setattr(
        search.Search, "run", lambda self, f: run(self, f._replace(train=np.union1d(*f)))
    )
    assert "nothing_else_is_tuned" in failed_guards()


def test_guards_catch_a_dropped_error_correlation(monkeypatch):
    project = Smoother.project
    monkeypatch.setattr(
        Smoother, "project", lambda self, m, s, e: project(self, m, s, np.diag(e.diagonal()))
    )
    assert "declared_error_is_used" in failed_guards()
