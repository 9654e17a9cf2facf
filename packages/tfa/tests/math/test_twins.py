"""No twin factors on real data, and true overlaps left in place."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter

from neurobasis.core.linalg import match_components
from neurobasis.tfa import HTFA, TFA
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.objective import Objective
from neurobasis.tfa._math.products import Backend, TiledData

GRID = np.argwhere(np.ones((18, 18))).astype(float)


def largest_cosine(model):
    maps = model.factors_ / np.linalg.norm(model.factors_, axis=1, keepdims=True)
    return np.triu(maps @ maps.T, 1).max()


def real(name):
    path = Path(os.environ.get("NEUROBASIS_TEST_DATA", ""), "fmri", name)
    if not path.exists():
        pytest.skip("needs the real data")
    return path


@pytest.mark.parametrize("n_components", [1, 2])
def test_derivatives_of_the_penalty_match_differences(n_components):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(len(GRID), 5))
    data = TiledData(rows.__getitem__, GRID, Backend(exact=True))
    centers = np.array([[8, 8], [9, 9.5], [7, 10], [2, 15]])[:, None]
    centers = centers + rng.normal(0, 0.3, (4, n_components, 2))
    factors = Factors.of(centers, rng.uniform(10, 14, (4, n_components)))
    objective = Objective(ridge=0.5, stiffness=0.3)

    def at(x):
        return objective.at(data, Factors.from_parameters(x, centers.shape))

    x = factors.parameters().ravel()
    point = at(x)
    maps = factors.evaluate(GRID, "rbf")
    maps /= np.linalg.norm(maps, axis=1, keepdims=True)
    cosines = np.maximum((maps @ maps.T)[np.triu_indices(4, 1)], 0.6)
    excess = np.log(cosines / 0.6) / np.log(0.7 / 0.6)
    assert len(point.twins) == 3
    assert point.value - point.misfit == pytest.approx(0.3 * np.sum(excess**3))
    pairs = [(at(x + step), at(x - step)) for step in 1e-5 * np.eye(len(x))]
    assert_allclose(point.gradient(), [(a.value - b.value) / 2e-5 for a, b in pairs], atol=1e-6)
    # The Gauss–Newton matrix is each pair's second derivative times its gradient's outer product.
    slopes = np.array([np.log(a.twins.cosines / b.twins.cosines) / 2e-5 for a, b in pairs])
    bends = 6 * 0.3 * excess[excess > 0] / np.log(0.7 / 0.6) ** 2
    own = point.curvature() - point.with_stiffness(0.0).curvature()
    assert_allclose(own, slopes * bends @ slopes.T, atol=1e-5)


# The last column is the R² of the fit without the penalty, whose twins have cosines of 0.85-0.93.
@pytest.mark.parametrize(
    ("name", "mask", "n_factors", "r2"),
    [
        ("pyhrf/bold.nii.gz", None, 20, 0.1786),
        ("localizer/bold.nii.gz", None, 20, 0.3739),
        ("wager2008/contrasts.nii.gz", "mni152", 50, 0.6515),
    ],
)
def test_real_data_give_no_twins(name, mask, n_factors, r2):
    model = TFA(n_factors, mask=mask).fit(real(name))
    assert largest_cosine(model) <= 0.7
    assert model.statistics_.r2 >= 0.98 * r2


def test_neither_template_nor_subjects_have_twins():
    tfa = TFA(20).fit(real("pyhrf/bold.nii.gz"))
    halves = np.split(tfa.standardized(real("pyhrf/bold.nii.gz")), 2)
    model = HTFA(20).fit(halves, coords=tfa.coords_)
    assert max(map(largest_cosine, [model, *model.subjects_])) <= 0.7


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_sources_that_truly_overlap_stay_in_place(noise):
    rng = np.random.default_rng(1)
    truth = Factors.of([[6, 6], [6, 7.8], [13, 12]], 10.0)  # a cosine of 0.85
    maps = truth.evaluate(GRID, "rbf")
    subjects = rng.normal(size=(3, 200, 3)) @ maps + noise * rng.normal(size=(3, 200, len(GRID)))
    single = TFA(3, standardize=False, weight_method="ols").fit(subjects[0], coords=GRID)
    group = HTFA(3, standardize=False, weight_method="ols").fit(subjects, coords=GRID)
    for model in (single, group):
        order = match_components(truth.mean_centers, model.centers_)
        assert_allclose(model.centers_[order], truth.mean_centers, atol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_true_sources_are_not_parted_in_smooth_noise(seed):
    rng, grid = np.random.default_rng(seed), np.argwhere(np.ones((30, 30)))
    truth = Factors.of([[10, 10], [10, 13], [22, 20]], 20.0)  # a cosine of 0.8
    noise = gaussian_filter(rng.normal(size=(200, 30, 30)), (0, 1.5, 1.5)).reshape(200, -1)
    X = rng.normal(size=(200, 3)) @ truth.evaluate(grid, "rbf") + 0.15 * noise / noise.std()
    model = TFA(3, standardize=False, weight_method="ols").fit(X, coords=grid)
    order = match_components(truth.mean_centers, model.centers_)
    assert_allclose(model.centers_[order], truth.mean_centers, atol=0.15)  # parted: 0.4 or more


@pytest.mark.parametrize(("method", "units"), [("ols", 1), ("ridge", 1e-6)])
def test_no_factor_is_lost_to_the_outside_of_a_ragged_mask(method, units):
    start = TFA(1, max_iter=0).fit(real("localizer/bold.nii.gz"))
    X = units * start.standardized(real("localizer/bold.nii.gz"))
    model = TFA(40, standardize=False, weight_method=method, init="kmeans")
    model.fit(X, coords=start.coords_)
    assert model.factors_.max(axis=1).min() > 1e-3
