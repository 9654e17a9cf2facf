"""Gross errors, codes and the order of the data must not change the default fit."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mfpca_reference import real
from numpy.testing import assert_allclose

from neurobasis.mfpca import Curves, SparseMFPCA, make_sparse_curves


def agreement(scores, others):
    return abs(np.corrcoef(scores[:, 0], others[:, 0])[0, 1])


def spoiled(curves, count, wrong):
    values, rng = curves.values.copy(), np.random.default_rng(0)
    values.ravel()[rng.choice(values.size, count, replace=False)] = wrong
    return replace(curves, values=values)


def test_a_mistyped_albumin_is_listed_and_changes_nothing():
    table = pd.read_csv(real("pbcseq.csv"))
    read = {"curve": "id", "time": "day", "channels": ["bili", "albumin"], "log": "bili"}
    clean = SparseMFPCA().fit(Curves.from_table(table, **read))
    table.loc[1000, "albumin"] *= 10
    fit = SparseMFPCA().fit(Curves.from_table(table, **read))
    assert fit.eigenvalues_[0] == pytest.approx(clean.eigenvalues_[0], rel=0.02)
    assert agreement(fit.scores_, clean.scores_) > 0.999
    listed = fit.outliers_.set_index(["curve", "time", "channel"])
    entry = listed.loc[table.loc[1000, "id"], table.loc[1000, "day"], "albumin"]
    assert entry["value"] == table.loc[1000, "albumin"]
    assert entry["weight"] < 1e-6


@pytest.mark.parametrize("code", [1e8, -32768, 0])
def test_a_code_for_a_lost_sample_is_named(code, planted):
    gaze = replace(planted.curves, values=400 + 80 * planted.curves.values)
    with pytest.warns(UserWarning, match=f"The value {code:g} stands".replace("+", r"\+")):
        fit = SparseMFPCA().fit(spoiled(gaze, 18, code))
    assert agreement(fit.scores_, planted.scores) > 0.99
    assert fit.outliers_["value"].tolist() == [code] * 18


@pytest.mark.parametrize("size", [3, 1000])
def test_five_percent_of_gross_errors_in_fitted_and_new_curves(size, planted, likelihood_fit):
    count = planted.curves.values.size // 20
    wrong = spoiled(planted.curves, count, np.random.default_rng(1).normal(0, size, count))
    expected = likelihood_fit.transform(planted.curves)
    fit = SparseMFPCA().fit(wrong)
    assert agreement(fit.scores_, expected) > 0.97
    assert agreement(likelihood_fit.transform(wrong), expected) > 0.97
    assert_allclose(fit.transform(wrong), fit.scores_, atol=1e-8)
    assert likelihood_fit.log_loss(wrong) > likelihood_fit.log_loss(planted.curves)


def test_clean_gaussian_curves_lose_nothing(likelihood_fit):
    assert likelihood_fit.outliers_.empty
    assert likelihood_fit.outlying_curves_.empty


def test_no_single_curve_owns_a_component():
    curves = make_sparse_curves(40, n_times=60, times="dense", random_state=0).curves
    wave = 4 * np.sin(9 * curves.times) * (curves.sample.curve == 7)
    with pytest.warns(UserWarning, match="a component of their own"):
        fit = SparseMFPCA().fit(replace(curves, values=curves.values + wave[:, None]))
    assert fit.outlying_curves_.tolist() == [curves.ids[7]]
    assert fit.n_components_ == 2


@pytest.mark.parametrize(
    "channel", ["bili", "albumin", "protime", "ast", "alk_phos", "platelet", "chol"]
)
def test_row_order_and_labels_do_not_matter(channel):
    table = pd.read_csv(real("pbcseq.csv"))
    fit = SparseMFPCA().fit(Curves.from_table(table, curve="id", time="day", channels=channel))
    renamed = table.sample(frac=1, random_state=0).assign(id=lambda rows: 1000 - rows["id"])
    other = SparseMFPCA(random_state=3).fit(
        Curves.from_table(renamed, curve="id", time="day", channels=channel)
    )
    assert agreement(other.scores_[::-1], fit.scores_) > 0.999


def test_a_narrow_peak_in_dense_curves_keeps_its_height():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 700)
    values = 5 * np.exp(-(((t - 0.3) / 0.012) ** 2) / 2) + rng.normal(size=(200, 700))
    values += np.outer(rng.normal(size=200), np.sin(3 * t))
    fit = SparseMFPCA().fit(Curves.from_matrix(values, t))
    assert fit.mean_.max() == pytest.approx(5, abs=0.25)


def test_the_growth_spurt_is_no_gross_error():
    """The remainder is large there. A value must be judged alike whether it is kept or not."""
    table = pd.read_csv(real("peers/growth.csv"))
    for fold in range(3):
        train = table[table["fold"] != fold]
        fit = SparseMFPCA().fit(Curves.from_table(train, curve="id", time="t", channels="y"))
        assert fit.outliers_.empty


def test_a_trackers_file_gives_the_components_of_the_cleaned_one():
    table = pd.read_csv(real("pupil.csv")).iloc[::10]
    read = {"curve": ["subject", "trial"], "time": "time_ms", "channels": ["left", "right"]}
    clean = SparseMFPCA(n_basis=20).fit(Curves.from_table(table.replace(-1, np.nan), **read))
    with pytest.warns(UserWarning, match="The value -1 stands"):
        fit = SparseMFPCA(n_basis=20).fit(Curves.from_table(table, **read))
    assert_allclose(fit.eigenvalues_[:3], clean.eigenvalues_[:3], rtol=1e-6)


def test_the_high_values_of_a_skewed_channel_are_no_gross_errors():
    table = pd.read_csv(real("pbcseq.csv"))
    read = {"curve": "id", "time": "day", "channels": "bili"}
    fit = SparseMFPCA().fit(Curves.from_table(table, **read))
    assert len(fit.outliers_) <= 5  # of 1945; one limit for all values takes 77
    assert 0.93 < fit.calibration().coverage < 0.97

    table.loc[table["bili"].idxmax(), "bili"] = 410  # for 41.0
    assert 410 in SparseMFPCA().fit(Curves.from_table(table, **read)).outliers_["value"].tolist()


def test_intervals_for_new_values_follow_errors_that_grow_with_the_values():
    rng = np.random.default_rng(0)
    t, sizes = np.sort(rng.random((400, 12))), rng.uniform(1, 8, (400, 1))
    curves = Curves.from_arrays(t, sizes * (1 + rng.normal(scale=0.1, size=t.shape)))
    bands = SparseMFPCA().fit(curves).predict_bands(curves, [0.5], noise=True)
    ratios = bands.standard_error[:, 0] / (0.1 * sizes)
    assert_allclose(np.quantile(ratios, [0.3, 0.9]), 1.2, atol=0.6)
    assert np.corrcoef(bands.standard_error.ravel(), sizes.ravel())[0, 1] > 0.95


def test_long_gaps_in_dense_curves_are_filled_about_as_well_as_by_a_line():
    table = pd.read_csv(real("pupil.csv")).replace(-1, np.nan)
    truth, times = table["left"].to_numpy().reshape(48, 600)[:, ::3], np.arange(200) / 20
    rng, hidden = np.random.default_rng(1), np.zeros((48, 200), bool)
    for curve in rng.choice(48, 20, replace=False):
        start = rng.integers(10, 140)
        hidden[curve, start : start + 50] = True
    given = np.where(hidden, np.nan, truth)
    lines = pd.DataFrame(given).interpolate(axis=1, limit_direction="both").to_numpy()

    curves = Curves.from_matrix(given, times)
    bands = SparseMFPCA().fit(curves).predict_bands(curves, times, noise=True)
    hidden &= ~np.isnan(truth)
    errors = (bands.estimate[..., 0] - truth)[hidden]
    assert np.linalg.norm(errors) < 1.2 * np.linalg.norm((lines - truth)[hidden])
    assert np.mean(np.abs(errors) < (bands.upper - bands.estimate)[hidden, 0]) > 0.85


def test_a_first_fixation_beside_the_cross_is_no_gross_error():
    """Gaze starts within a few pixels of the centre, except in trials that began with a glance."""
    table = pd.read_csv(real("gaze_fixations.csv"))
    read = {"curve": ["participant", "image"], "time": "onset_ms", "channels": ["x", "y"]}
    table.loc[table["onset_ms"].idxmin(), "x"] = 4000  # for 400
    fit = SparseMFPCA().fit(Curves.from_table(table, **read))
    assert fit.model_.basis.error_profile is not None
    assert fit.outliers_["value"].tolist() == [4000]
