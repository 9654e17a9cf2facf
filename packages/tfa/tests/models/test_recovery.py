"""Fits to simulated data, judged against the truth and against a fit started at the truth."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from neurobasis.core.linalg import match_components
from neurobasis.tfa import HTFA, TFA, FactorPrior, make_htfa_data, make_tfa_data

KERNELS = ["rbf", "laplace", "mexican_hat"]
LAYOUTS = {
    "plane": {"shape": (24, 20)},
    "volume": {"shape": (12, 11, 10), "spacing": (2, 2, 2.5)},
    "cloud": {"coords": np.random.default_rng(0).uniform(0, 20, (1500, 3))},
    "slice": {"shape": (24, 1, 20)},
}


def simulate(layout="plane", **options):
    defaults = {"n_factors": 4, "n_samples": 30, "noise": 0.05, "random_state": 0}
    return make_tfa_data(**{**LAYOUTS[layout], **defaults, **options})


def fit(truth, X=None, **options):
    k, m = truth.component_widths.shape
    settings = {"kernel": truth.kernel, "components_per_factor": m, "standardize": False}
    model = TFA(k, **{**settings, "random_state": 0, **options})
    return model.fit(truth.data if X is None else X, coords=truth.coords)


def parts(truth):
    return truth.component_centers, truth.component_widths, truth.component_proportions


def matching(model, truth):
    return linear_sum_assignment(cdist(truth.centers, model.centers_, "sqeuclidean"))[1]


def center_error(model, truth):
    """The worst distance from a true centre, in units of the root of its width."""
    distances = np.linalg.norm(model.centers_[matching(model, truth)] - truth.centers, axis=1)
    return (distances / np.sqrt(truth.widths)).max()


def assert_recovered(model, truth, tol=0.05):
    order = matching(model, truth)
    assert model.converged_
    assert center_error(model, truth) < tol
    assert_allclose(model.widths_[order], truth.widths, rtol=2 * tol)
    error = np.linalg.norm(model.weights_[:, order] - truth.weights)
    assert error < 2 * tol * np.linalg.norm(truth.weights)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("seed", range(3))
def test_the_default_start_finds_the_truth(layout, kernel, seed):
    truth = simulate(layout, kernel=kernel, random_state=seed)
    model, from_truth = fit(truth), fit(truth, init=parts(truth), mode="exact")
    assert_recovered(model, truth)
    assert model.objective_ == pytest.approx(from_truth.objective_, rel=1e-4)
    assert_allclose(model.centers_[matching(model, truth)], from_truth.centers_, atol=0.01)
    assert (np.diff(model.objective_trace_) <= 0).all()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("mode", "tol"), [("exact", 1e-8), ("fast", 1e-4)])
def test_noiseless_data_are_recovered_to_rounding(kernel, mode, tol):
    truth = simulate(kernel=kernel, noise=0)
    assert_recovered(fit(truth, weight_method="ols", mode=mode), truth, tol)


@pytest.mark.parametrize("mode", ["fast", "exact"])
def test_many_locations_and_samples_are_searched_through_sketches(mode):
    truth = make_tfa_data((26, 25, 24), n_factors=8, n_samples=60, noise=0.3, random_state=0)
    model = fit(truth, mode=mode)
    assert_recovered(model, truth)
    assert model.objective_ == pytest.approx(fit(truth, init=parts(truth)).objective_, rel=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("layout", "m"), [("plane", 2), ("plane", 3), ("cloud", 2)])
def test_mixtures_recover_their_fields(kernel, layout, m):
    truth = simulate(layout, kernel=kernel, components_per_factor=m, n_factors=3, noise=0.02)
    model = fit(truth)
    fields = model.factors_[matching(model, truth)]
    assert (1 - np.diag(cdist(fields, truth.factors, "cosine")) > 0.999).all()
    assert model.objective_ < 1.02 * fit(truth, init=parts(truth)).objective_
    assert model.statistics_.rss < fit(truth, components_per_factor=1).statistics_.rss
    shares = model.component_proportions_
    assert_allclose(shares.sum(axis=1), 1)
    assert_allclose(model.centers_, np.einsum("km,kmd->kd", shares, model.component_centers_))
    assert_allclose(model.widths_, np.vecdot(shares, model.component_widths_))


def test_a_mixture_joins_distant_sources_that_act_together():
    courses = np.random.default_rng(0).standard_normal((30, 2)).repeat(2, axis=1)
    truth = simulate(weights=courses, min_separation=8)
    model = TFA(2, components_per_factor=2, standardize=False).fit(truth.data, coords=truth.coords)
    expected = truth.factors.reshape(2, 2, -1).mean(axis=1)
    assert (cdist(expected, model.factors_, "cosine").min(axis=1) < 1e-3).all()


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan", "linear+soft_l1"])
def test_robust_losses_resist_outliers(loss):
    truth, rng = simulate(n_samples=60), np.random.default_rng(1)
    X = truth.data + (rng.random(truth.data.shape) < 0.005) * rng.normal(0, 8, truth.data.shape)
    robust, plain = (fit(truth, X, loss=name, weight_method="ols") for name in (loss, "linear"))
    assert robust.converged_
    assert center_error(robust, truth) < min(0.05, center_error(plain, truth) / 2)
    from_truth = fit(truth, X, loss=loss, weight_method="ols", init=parts(truth))
    assert robust.objective_ == pytest.approx(from_truth.objective_, rel=1e-4)


@pytest.mark.parametrize("init", ["pursuit", "kmeans", "power", "ncorr"])
@pytest.mark.parametrize(("layout", "n_samples"), [("plane", 30), ("cloud", 30), ("plane", 1)])
def test_every_start_finds_the_truth(init, layout, n_samples):
    weights = {"weights": [[1, -1.5, 2, 1]], "noise": 0.01} if n_samples == 1 else {}
    truth = simulate(layout, n_samples=n_samples, **weights)
    assert_recovered(fit(truth, init=init), truth)


def test_several_starts_keep_the_best_and_each_is_the_same_alone():
    truth = simulate(n_factors=6)
    X = np.random.default_rng(0).standard_normal(truth.data.shape)
    two, four = (fit(truth, X, init="kmeans", n_init=n) for n in (2, 4))
    assert np.ptp(four.start_objectives_) > 0
    assert four.objective_ == pytest.approx(four.start_objectives_.min(), rel=1e-9)
    assert_array_equal(two.start_objectives_, four.start_objectives_[:2])
    assert fit(truth, X, n_init=4).start_objectives_[0] == fit(truth, X).objective_


@pytest.mark.parametrize(
    ("subsample", "share"), [((660, 10), 1 / 6), ((0.5, None), 0.5), ((None, 0.3), 0.3)]
)
def test_subsampled_descent_finds_the_truth_and_weights_use_all_the_data(subsample, share):
    truth = simulate("volume")
    model = fit(truth, subsample=subsample, init=(truth.centers + 1, truth.widths * 1.5))
    assert_recovered(model, truth, 0.04 / np.sqrt(share))  # sampling error grows like this
    frozen = fit(truth, init=model, max_iter=0)
    assert_allclose(model.weights_, frozen.weights_)
    assert model.objective_ == pytest.approx(frozen.objective_, rel=1e-5)


def test_subsample_sizes_are_clipped_to_the_data():
    truth = simulate()
    assert_array_equal(fit(truth, subsample=(5000, 500)).centers_, fit(truth).centers_)
    assert_recovered(fit(truth, subsample=(1e-9, 1e-9)), truth)


def test_a_prior_pulls_by_its_strength_whatever_the_subsample():
    truth = simulate()

    def shift(strength, subsample=None):
        prior = FactorPrior(truth.centers + 0.5, truth.widths, 1.0, 1.0, strength=strength)
        return fit(truth, prior=prior, subsample=subsample).centers_ - truth.centers

    assert_allclose(shift(0), 0, atol=0.05)
    assert 0.1 < shift(400).mean() < 0.4
    assert shift(400, (300, 10)).mean() == pytest.approx(shift(400).mean(), abs=0.03)
    assert_allclose(shift(1e8), 0.5, atol=1e-3)


@pytest.mark.parametrize("init", ["auto", "pursuit", "kmeans"])
def test_factors_take_the_labels_of_their_prior(init):
    truth, order = simulate(), [2, 0, 3, 1]
    variances = np.array([1e-4, 0.01, 1.0, 10.0])

    def fit_in(order):
        spread = variances[order, None, None] * np.array([[1, 0.6], [0.6, 1]])
        prior = FactorPrior(
            truth.centers[order] + 0.3, truth.widths[order], spread, variances[order]
        )
        return fit(truth, prior=prior, init=init, mode="exact")

    plain, moved = fit_in([0, 1, 2, 3]), fit_in(order)
    assert_array_equal(matching(plain, truth), range(4))
    assert_allclose(moved.centers_, plain.centers_[order], atol=1e-5)
    assert_allclose(moved.widths_, plain.widths_[order], atol=1e-5)
    assert_allclose(moved.weights_, plain.weights_[:, order], atol=1e-5)


def test_a_frozen_start_is_returned_as_given():
    truth = simulate(components_per_factor=2)
    model = fit(truth, init=parts(truth), max_iter=0)
    assert (model.stop_reason_, model.n_iter_, model.converged_) == ("frozen", 0, False)
    assert_array_equal(model.component_centers_, truth.component_centers)
    assert_array_equal(model.component_widths_, truth.component_widths)
    assert_allclose(model.factors_, truth.factors)
    split = fit(truth, init=(truth.centers, truth.widths), max_iter=0, components_per_factor=3)
    assert_allclose(split.component_widths_, truth.widths[:, None] / [1, 4, 16])


def test_the_frozen_kmeans_start_has_the_width_of_the_data():
    truth = simulate()
    model = fit(truth, init="kmeans", max_iter=0)
    assert_allclose(model.widths_, 2 * truth.coords.var(axis=0).max())


@pytest.mark.parametrize("bounds", [(1.0, 3.0), (20.0, 40.0), (7.0, 7.0)])
def test_widths_keep_to_their_bounds(bounds):
    model = fit(simulate(width_range=(8, 12)), width_bounds=bounds)
    assert_allclose(model.widths_, np.clip(model.widths_, *bounds), rtol=1e-12)


def test_factors_as_small_as_a_voxel_are_found_by_default():
    truth = make_tfa_data(
        (70, 70), spacing=3, n_factors=4, width_range=(12, 20), noise=0.05, random_state=0
    )
    model = fit(truth)
    assert model.width_bounds_[0] == pytest.approx(4.5)
    assert_recovered(model, truth)


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("max_iter", [0, 200])
def test_duplicate_and_vanished_factors_leave_minimum_norm_weights(mode, max_iter):
    truth = simulate()
    start = np.vstack([truth.centers[[0, 0, 1]], [900, 900]]), [*truth.widths[[0, 0, 1]], 0.5]
    model = fit(truth, init=start, weight_method="ols", mode=mode, max_iter=max_iter)
    expected = truth.data @ np.linalg.pinv(model.factors_, rcond=1e-4)
    assert_allclose(model.weights_, expected, atol=1e-6)
    assert model.score(truth.data) > 0.2


@pytest.mark.parametrize("scale", [1, 255])
def test_a_picture_on_its_raw_scale_keeps_its_widths(scale):
    sources = {"width_range": (6, 9), "min_separation": 8}  # one sample cannot part overlaps
    truth = simulate(weights=[[1, 0.8, 0.9, 1]], n_samples=1, noise=0.01, **sources)
    model = fit(truth, scale * truth.data, standardize="auto")
    assert_allclose(model.widths_[matching(model, truth)], truth.widths, rtol=0.25)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "options", [{"standardize": "auto"}, {"weight_method": "ols", "loss": "huber"}]
)
def test_units_of_the_data_do_not_matter(unit, dtype, options):
    truth = simulate()
    plain, scaled = fit(truth, **options), fit(truth, (truth.data * unit).astype(dtype), **options)
    assert_allclose(scaled.centers_, plain.centers_, atol=0.01)
    assert scaled.statistics_.r2 == pytest.approx(plain.statistics_.r2, abs=1e-5)


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1e-3, 5), (1e9, 0), (1, 1e7)])
@pytest.mark.parametrize("layout", ["plane", "cloud"])
def test_units_and_origin_of_the_coordinates_do_not_matter(unit, origin, layout):
    truth = simulate(layout)
    plain = fit(truth)
    moved = TFA(4, standardize=False).fit(truth.data, coords=truth.coords * unit + origin)
    centers = (moved.centers_ - origin) / unit
    order = cdist(plain.centers_, centers).argmin(axis=1)
    assert_allclose(centers[order], plain.centers_, atol=2e-3)
    assert_allclose(moved.widths_[order] / unit**2, plain.widths_, rtol=2e-3)


@pytest.mark.parametrize("distance", [1e3, 1e6])
def test_locations_far_from_the_others_cost_no_precision(distance):
    truth = simulate()
    X, coords = np.c_[truth.data, truth.data[::-1]], np.r_[truth.coords, truth.coords + distance]
    assert_recovered(TFA(4, standardize=False).fit(X[:, :481], coords=coords[:481]), truth)
    both = TFA(8, standardize=False).fit(X, coords=coords)
    assert both.statistics_.r2 == pytest.approx(fit(truth).statistics_.r2, abs=1e-4)


def test_the_order_of_the_columns_does_not_matter():
    truth = simulate("volume")
    order = np.random.default_rng(0).permutation(len(truth.coords))
    model = TFA(4, standardize=False).fit(truth.data[:, order], coords=truth.coords[order])
    assert_recovered(model, truth)


@pytest.mark.torch
@pytest.mark.parametrize(
    "options", [{}, {"mode": "exact", "loss": "huber"}, {"subsample": (0.5, 9)}]
)
def test_pytorch_finds_the_same_factors(options):
    pytest.importorskip("torch")
    truth = simulate()
    ours, theirs = fit(truth, **options), fit(truth, device="torch", **options)
    assert isinstance(theirs.weights_, np.ndarray)
    assert_allclose(theirs.centers_, ours.centers_, atol=2e-3)
    assert_allclose(theirs.weights_, ours.weights_, atol=2e-3)


def test_many_factors_reach_the_minimum_of_exact_mode_without_a_matrix(monkeypatch):
    options = {"n_factors": 120, "width_range": (4, 8), "min_separation": 3.5, "noise": 0.3}
    truth = make_tfa_data((70, 70), n_samples=60, random_state=0, **options)
    start = truth.centers, truth.widths
    exact = TFA(120, standardize=False, init=start, mode="exact", tol=1e-7)
    exact.fit(truth.data, coords=truth.coords)
    monkeypatch.delattr("neurobasis.tfa._math.objective.Evaluation.curvature")
    model = TFA(120, standardize=False).fit(truth.data, coords=truth.coords)
    assert model.statistics_.r2 == pytest.approx(exact.statistics_.r2, abs=2e-4)
    order = match_components(exact.centers_, model.centers_)
    assert np.abs(model.centers_[order] - exact.centers_).max() < 0.1


@pytest.mark.parametrize("baseline", [1, 10, -10])
def test_the_baseline_of_a_lone_map_takes_one_factor_and_moves_no_other(baseline):
    truth = simulate(n_samples=1, weights=[[1, 2, 1.5, 1]], noise=0.02)
    model = TFA(5).fit(truth.data + baseline * truth.data.std(), coords=truth.coords)
    nearest = cdist(truth.centers, model.centers_).argmin(axis=1)
    assert_allclose(model.centers_[nearest], truth.centers, atol=0.1)
    assert_allclose(model.widths_[nearest], truth.widths, rtol=0.1)


def test_maps_with_baselines_of_their_own_give_the_template_and_its_spread():
    brain = {"mask": "mni152", "resolution": 8, "width_range": (200, 400), "min_separation": 40}
    study = make_htfa_data(
        n_subjects=10, n_samples=1, n_factors=6, center_sd=2, noise=0.05, random_state=0, **brain
    )
    baselines = np.linspace(5, 15, 10) * np.std(study.data)
    model = HTFA(7).fit(list(map(np.add, study.data, baselines)), coords=study.coords)
    assert cdist(study.centers, model.centers_).min(axis=1).max() < 3  # mm
    assert np.sqrt(model.width_variance_) < 100  # the flat factor's width is about a million


def test_new_subjects_are_shrunk_as_those_of_a_stored_model_were():
    study = make_htfa_data((12, 12), n_subjects=3, n_factors=2, n_samples=20, random_state=0)
    data = [50 * X for X in study.data]
    model = HTFA(2, standardize=False).fit(data, coords=study.coords)
    assert model.fit_subjects(data[:1])[0].ridge_ == 1
    for subject, X in zip(model.subjects_, data, strict=True):
        subject.ridge_ = X.var()  # as version 1 stored it
    assert model.fit_subjects(data[:1])[0].ridge_ == pytest.approx(data[0].var())
    assert model.fit(data, coords=study.coords).subjects_[0].ridge_ == 1
