import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mfpca_reference import DATA, ERRORS, GRID, SMOOTH, ragged, real, scenario, smooth
from numpy.testing import assert_allclose, assert_array_equal

from neurobasis.mfpca import Curves, fit_sparse_mfpca, make_sparse_curves
from neurobasis.mfpca._math import smoother


@pytest.mark.parametrize("name", "ab")
def test_reference_fits(name):
    expected = json.loads((DATA / "expected_fits.json").read_text())[name]
    settings = SMOOTH | {"measurement_error": ERRORS[name]}
    fit = fit_sparse_mfpca(scenario(name), n_components=2, grid=GRID, **settings)
    assert list(fit.curves_.ids) == expected["curves"]
    for key in [
        "mean",
        "covariance_smoothed",
        "covariance",
        "eigenvalues",
        "eigenfunctions",
        "scores",
    ]:
        assert_allclose(getattr(fit, f"{key}_"), expected[key], rtol=0, atol=1e-9)
    removed = np.subtract(expected["covariance"], expected["covariance_smoothed"])
    assert fit.psd_repair_["absolute"] == pytest.approx(np.linalg.norm(removed))
    assert fit.psd_repair_["action"] == "project"


def test_reference_fit_of_real_patients():
    table = pd.read_csv(real("pbcseq.csv")).eval("t = day / 365.25")
    table = table[table.groupby("id")["t"].transform("size") > 1]
    curves = Curves.from_table(
        table, curve="id", time="t", channels=["bili", "albumin"], log="bili"
    )
    settings = {"mean_bandwidth": 2, "covariance_bandwidth": 3, "measurement_error": 0.08}
    fit = fit_sparse_mfpca(curves, 3, grid=np.linspace(0, 10, 21), **settings)
    assert_allclose(fit.eigenvalues_, [8.9278747936, 1.5707174905, 0.8121811911], rtol=1e-9)
    assert_allclose(fit.scores_[0], [5.26646119, 1.98973933, -0.65226472], atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("weighting", ["observation", "curve"])
def test_equals_least_squares_over_all_pairs(seed, weighting, monkeypatch):
    monkeypatch.setattr(smoother, "_CHUNK", 30)
    curves = ragged(seed, 40)
    grid = np.quantile(curves.times, [0, 0.2, 0.5, 0.9, 1])
    h_mean, h_cov = [(0.13, 0.37), (0.4, 0.45), (50, 70)][seed]
    settings = {"mean_bandwidth": h_mean, "covariance_bandwidth": h_cov, "weighting": weighting}
    fit = fit_sparse_mfpca(curves, 1, measurement_error=1, grid=grid, **settings)
    mean, surface = smooth(curves, grid, h_mean, h_cov, weighting == "curve")
    assert_allclose(fit.mean_, mean, atol=1e-9)
    assert_allclose(fit.covariance_smoothed_, surface, atol=1e-9)


def test_narrow_windows_keep_their_precision():
    curves = make_sparse_curves(20, n_times=3000, random_state=0).curves
    grid = np.linspace(0.1, 0.9, 5)
    mean, _, _ = smoother.smooth_mean(curves.sample.within(0.1, 0.9), grid, 5e-4, "xy", False)
    lag = curves.times - 0.5
    near = np.abs(lag) < 5e-4
    line = np.polyfit(lag[near], curves.values[near], 1, w=np.sqrt(1 - (lag[near] / 5e-4) ** 2))
    assert_allclose(mean[2], line[1], atol=1e-9)


@pytest.mark.parametrize("scale", [1e3, 1e-5])
def test_units_trip_no_tolerance(scale):
    curves = scenario("a")
    plain = fit_sparse_mfpca(curves, 2, grid=GRID, **SMOOTH)
    settings = SMOOTH | {"measurement_error": ERRORS["a"] * scale**2}
    scaled = fit_sparse_mfpca(
        replace(curves, values=curves.values * scale), 2, grid=GRID, **settings
    )
    assert_allclose(scaled.scores_ / scale, plain.scores_, atol=1e-9)


def test_variance_weights_undo_a_change_of_one_unit():
    curves, units = scenario("a"), np.array([1e6, 1e-6])
    settings = SMOOTH | {"grid": GRID, "channel_weights": "variance"}
    plain = fit_sparse_mfpca(curves, 2, **settings)
    settings["measurement_error"] = ERRORS["a"].diagonal() * units**2
    scaled = fit_sparse_mfpca(replace(curves, values=curves.values * units), 2, **settings)
    assert_allclose(scaled.predict(scaled.curves_) / units, plain.predict(curves), atol=1e-8)


def test_negative_eigenvalues_can_be_refused():
    with pytest.raises(ValueError, match="psd='project'"):
        fit_sparse_mfpca(scenario("a"), 2, grid=GRID, psd="error", **SMOOTH)


@pytest.mark.parametrize("name", ["mean_bandwidth", "covariance_bandwidth"])
def test_thin_region_is_named_with_the_smallest_bandwidth_that_works(name):
    def fit(h):
        return fit_sparse_mfpca(scenario("a"), 2, grid=GRID, **SMOOTH | {name: h})

    with pytest.raises(
        ValueError, match=rf"{name}=0.001 is too small near times? \(?0\."
    ) as caught:
        fit(0.001)
    least = float(re.search(r"that works is ([\d.]+)\.", str(caught.value))[1])
    assert fit(least).provenance_[name] == least
    with pytest.raises(ValueError, match="too small"):
        fit(0.88 * least)


def test_scores_do_not_depend_on_the_rank_and_too_many_are_refused():
    one, five = (fit_sparse_mfpca(scenario("a"), k, grid=GRID, **SMOOTH) for k in (1, 5))
    assert_array_equal(one.scores_, five.scores_[:, :1])
    available = int(np.sum(one.psd_repair_["spectrum"] > 0))
    with pytest.raises(ValueError, match=rf"only {available} positive.*Ask for {available}"):
        fit_sparse_mfpca(scenario("a"), 26, grid=GRID, **SMOOTH)


def test_error_is_estimated_when_none_is_given(planted):
    fit = fit_sparse_mfpca(planted.curves, mean_bandwidth=0.3, covariance_bandwidth=0.2)
    assert_allclose(fit.measurement_error_.diagonal(), [0.0025, 0.0036], rtol=0.12)
    assert fit.provenance_["measurement_error"] == "estimated by likelihood"


def test_added_noise_mends_calibration():
    settings = SMOOTH | {"grid": GRID, "covariance_bandwidth": 0.6}
    plain, mended = (
        fit_sparse_mfpca(scenario("a"), 2, added_noise=each, **settings) for each in (0, "auto")
    )
    assert plain.calibration(cv=3).ratio > 5
    assert 0.7 < mended.calibration(cv=3).ratio < 1.5
    assert mended.provenance_["added_noise"] == mended.added_noise_ > 0
    assert_array_equal(mended.measurement_error_, ERRORS["a"])


def test_zero_error_scores_short_curves_and_refuses_singular_ones():
    curves = make_sparse_curves(300, n_times=4, random_state=0).curves
    fit = fit_sparse_mfpca(curves, 2, **SMOOTH | {"measurement_error": 0})
    assert_allclose(fit.predict(curves[0], curves[0].times)[0], curves[0].values, atol=1e-6)
    with pytest.raises(ValueError, match=r"curve P001-T01 .* singular"):
        fit.transform(make_sparse_curves(2, n_times=70, random_state=0).curves)


def test_grid_beyond_the_data_is_refused():
    with pytest.raises(ValueError, match="does not extrapolate"):
        fit_sparse_mfpca(scenario("a"), 2, grid=[0, 0.5, 1.01], **SMOOTH)
