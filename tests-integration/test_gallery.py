"""Each gallery example recovers the truth that it plants."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

GALLERY = Path(__file__).parents[1] / "docs" / "gallery"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run an example, and return its variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: None)
    yield lambda name: runpy.run_path(str(GALLERY / f"plot_{name}.py"))
    plt.close("all")


def measured(results, output, measure="mean"):
    """A measure by (level, method), from a study in which no fit failed."""
    assert (results.table["error"] == "").all()
    summary = results.performance(output)
    return summary[summary["measure"] == measure].set_index([summary.columns[0], "method"])["value"]


def test_events_predict_the_weights_and_map_to_their_own_regions(run):
    example = run("1_events_to_maps")
    truth, scores, follows = example["truth"], example["scores"], example["follows"]
    distances = np.linalg.norm(example["tfa"].centers_[example["order"]] - truth.centers, axis=1)
    assert distances.max() < 2  # millimetres: a quarter of a voxel
    assert scores.loc["neither", "r2"].max() < 0.03

    for band, other in [("pictures", "sounds"), ("sounds", "pictures")]:
        ceiling = 1 / (1 + 0.7**2)
        assert scores.loc[band, f"split_r2_{band}"].tolist() == pytest.approx(
            [ceiling] * 2, abs=0.1
        )
        assert scores.loc[band, f"split_r2_{other}"].abs().max() < 0.03
        own = follows == band
        planted = (example["evoked"][example["test"]][:, own] @ truth.factors[own]).std(axis=0)
        assert np.linalg.norm(example["maps"][band] - planted) < 0.2 * np.linalg.norm(planted)


def test_the_weights_of_several_subjects_give_the_planted_lag(run):
    example = run("2_shared_lag")
    assert example["srm"].converged_
    assert example["found"].lag == pytest.approx(4.5, abs=0.15)  # a tenth of a scan


def test_leaving_out_gaze_costs_only_the_voxels_that_follow_it(run):
    example = run("3_gaze_band")
    for band in ("gaze", "stimulus"):
        lost, own = example["lost"][f"delta_cv_r2_{band}"], example["follows"] == band
        assert lost[own].mean() == pytest.approx(0.5, abs=0.05)
        assert lost[own].min() > 0.25
        assert lost[~own].max() < 0.05


def test_tfa_finds_every_source_until_noise_hides_them(run):
    results = run("4_tfa_recovery")["results"]
    found, distance = measured(results, "found"), measured(results, "distance")
    assert found[0.25, "fitted"] == 1
    assert found[1.0, "fitted"] > 0.9
    assert found[4.0, "fitted"] < 0.5
    assert distance[:, "fitted"].is_monotonic_increasing
    assert distance[0.25, "fitted"] < 0.1 < distance[0.25, "start"]


def test_bands_help_only_where_the_bands_differ(run):
    example = run("5_banded_ridge")
    r2, gain = measured(example["results"], "r2"), example["gain"].set_index("signal")
    assert 0.42 < r2["small band", "banded"] < 0.5  # the true model's is 0.5
    assert gain.loc["small band", "lower"] > 0.15
    assert abs(gain.loc["all features", "difference"]) < 0.02


def test_the_likelihood_predicts_low_rank_curves_better_and_its_bands_cover(run):
    results = run("6_sparse_curves")["results"]
    error, covered = measured(results, "squared_error"), measured(results, "covered")
    for visits in (6, 12):
        assert error[visits, "likelihood"] < error[visits, "smoother"] < 0.05  # a sample's error
        assert covered[visits, "likelihood"] == pytest.approx(0.95, abs=0.04)
    assert error[12, "likelihood"] < error[6, "likelihood"]


def test_lag_intervals_cover_unless_autocorrelation_is_ignored(run):
    results = run("7_lag_intervals")["results"]
    coverage, bias = measured(results, "lag", "coverage"), measured(results, "lag", "bias")
    assert coverage[:, "default"].min() > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 50)
    assert coverage[0.7, "white noise"] < min(0.95, coverage[0.7, "default"])
    assert (bias.abs() < 3 * measured(results, "lag", "empirical_se") / np.sqrt(50)).all()
