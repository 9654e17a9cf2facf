"""TFA and HTFA against BrainIAK 0.12, where the models coincide: Gaussians in 3-D, data as given.

BrainIAK's arrays are (voxels, samples), and its parameters one vector of centres, then widths.
"""

import warnings

import numpy as np
import pytest
from brainiak.factoranalysis.htfa import HTFA as PeerHTFA
from brainiak.factoranalysis.tfa import TFA as PeerTFA
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from neurobasis.tfa import HTFA, TFA

SIDE, N_FACTORS, N_SAMPLES = 12, 4, 50
COORDS = np.argwhere(np.ones((SIDE,) * 3)).astype(float)
WEIGHT_METHODS = {"ridge": "rr", "ols": "ols"}
# BrainIAK bounds widths by multiples of twice the largest variance of a coordinate.
WIDTH_BOUNDS = tuple(ratio * 2 * COORDS.var(axis=0).max() for ratio in (0.02, 1.8))


def simulate(seed, jitter=1):
    """Four Gaussians near the corners of a tetrahedron, scaled to an overall SD of 1.

    Only at that scale are the two libraries' residuals, and so their robust losses, the same.
    """
    rng = np.random.default_rng(seed)
    corners = np.array([[3, 3, 3], [8, 8, 3], [8, 3, 8], [3, 8, 8]])
    centers = corners + rng.uniform(-jitter, jitter, corners.shape)
    widths = rng.uniform(3, 8, N_FACTORS)
    factors = np.exp(-cdist(centers, COORDS, "sqeuclidean") / widths[:, None])
    X = rng.standard_normal((N_SAMPLES, N_FACTORS)) @ factors
    X += 0.1 * rng.standard_normal(X.shape)
    return X / X.std(), centers


def fit_peer(X, weight_method, loss):
    peer = PeerTFA(
        K=N_FACTORS,
        weight_method=WEIGHT_METHODS[weight_method],
        nlss_loss=loss,
        max_num_voxel=len(COORDS),
        max_num_tr=N_SAMPLES,
    )
    return peer.fit(np.ascontiguousarray(X.T), COORDS)


def fit_ours(X, weight_method, loss, **settings):
    ours = TFA(
        n_factors=N_FACTORS,
        weight_method=weight_method,
        loss=loss,
        standardize=False,
        width_bounds=WIDTH_BOUNDS,
        random_state=0,
        **settings,
    )
    return ours.fit(X, coords=COORDS)


def parameters(peer):
    estimate = peer.local_posterior_
    return peer.get_centers(estimate), peer.get_widths(estimate).ravel()


def matched_error(centers, truth):
    distances = cdist(centers, truth)
    return distances[linear_sum_assignment(distances**2)].mean()


@pytest.fixture(
    scope="module",
    params=[
        (seed, weight_method, loss)
        for seed in range(3)
        for weight_method in WEIGHT_METHODS
        for loss in ("linear", "soft_l1")
    ],
    ids=lambda param: "-".join(map(str, param)),
)
def problem(request):
    """Data, true centres, the shared settings, and BrainIAK's fit."""
    seed, *settings = request.param
    X, truth = simulate(seed)
    return X, truth, settings, fit_peer(X, *settings)


@pytest.fixture(scope="module")
def frozen(problem):
    """Our model, held at BrainIAK's answer."""
    X, _, settings, peer = problem
    return fit_ours(X, *settings, init=parameters(peer), max_iter=0, mode="exact")


def test_width_bounds_are_the_peers(problem):
    lower, upper = problem[-1].bounds
    np.testing.assert_allclose([lower[-1], upper[-1]], WIDTH_BOUNDS, rtol=1e-12)


def test_factors_agree(problem, frozen):
    np.testing.assert_allclose(frozen.factors_, problem[-1].F_.T, rtol=0, atol=1e-12)


def test_weights_agree(problem, frozen):
    np.testing.assert_allclose(frozen.weights_, problem[-1].W_.T, rtol=0, atol=1e-10)


def test_residuals_agree(problem, frozen):
    X, _, _, peer = problem
    theirs = peer._residual_multivariate(
        peer.local_posterior_,
        *peer.get_unique_R(COORDS),
        np.ascontiguousarray(X.T),
        peer.W_,
        *[None] * 4,  # no prior
        data_sigma=X.std() / np.sqrt(2),
    )
    ours = (X - frozen.inverse_transform(frozen.weights_)) / (np.sqrt(2) * X.std())
    # BrainIAK sums the reconstruction in float32.
    np.testing.assert_allclose(ours.T.ravel(), theirs, rtol=0, atol=1e-5)


def test_r2_is_that_of_the_peers_reconstruction(problem, frozen):
    X, _, _, peer = problem
    unexplained = np.sum((X.T - peer.F_ @ peer.W_) ** 2) / np.sum((X - X.mean(axis=0)) ** 2)
    assert frozen.statistics_.r2 == pytest.approx(1 - unexplained, abs=1e-10)


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("start", ["auto", "kmeans", "the peer's"])
def test_centres_are_recovered_as_well(problem, start, mode):
    X, truth, settings, peer = problem
    if start == "the peer's":
        centers, widths = peer.init_centers_widths(COORDS)
        start = (centers, widths.ravel())
    ours = fit_ours(X, *settings, init=start, mode=mode)
    assert matched_error(ours.centers_, truth) <= 1.1 * matched_error(parameters(peer)[0], truth)


def simulate_group(seed, n_subjects=2):
    """Subjects whose centres lie about one set of corners, and their true centres."""
    subjects = [simulate((seed, s), jitter=0.5) for s in range(n_subjects)]
    return [X for X, _ in subjects], np.array([centers for _, centers in subjects])


@pytest.fixture(scope="module")
def group():
    """Data, each subject's true centres, and BrainIAK's fit to all of the data."""
    data, truth = simulate_group(0)
    whole = {"voxel_ratio": 1, "tr_ratio": 1, "max_voxel": len(COORDS), "max_tr": N_SAMPLES}
    peer = PeerHTFA(N_FACTORS, len(data), max_global_iter=2, max_local_iter=2, **whole)
    np.random.seed(0)  # noqa: NPY002  (BrainIAK draws from the global generator)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        peer.fit([np.ascontiguousarray(X.T) for X in data], [COORDS] * len(data))
    return data, truth, peer


def follow(data, peer, n_rounds):
    """The same update, loss and bounds, from BrainIAK's first template."""
    centers, widths = peer.init_centers_widths(COORDS)
    settings = {"template_update": "brainiak", "init": (centers, widths.ravel()), "loss": "soft_l1"}
    ours = HTFA(N_FACTORS, standardize=False, width_bounds=WIDTH_BOUNDS, **settings)
    with pytest.warns(ConvergenceWarning, match="max_rounds"):
        return ours.set_params(max_rounds=n_rounds).fit(data, coords=COORDS)


@pytest.mark.parametrize("settings", ["the peer's", "default"])
def test_template_and_subjects_are_recovered_as_well(group, settings):
    data, truth, peer = group
    if settings == "default":
        ours = HTFA(N_FACTORS, standardize=False).fit(data, coords=COORDS)
    else:
        ours = follow(data, peer, peer.max_global_iter)
    mean, theirs = truth.mean(axis=0), peer.get_centers(peer.global_posterior_)
    assert matched_error(ours.centers_, mean) <= 1.1 * matched_error(theirs, mean)
    own = [peer.get_centers(row) for row in peer.local_posterior_.reshape(len(data), -1)]
    errors = [
        np.mean(list(map(matched_error, centers, truth)))
        for centers in ([subject.centers_ for subject in ours.subjects_], own)
    ]
    assert errors[0] <= 1.1 * errors[1]


def test_template_update_is_the_peers(group):
    data, _, peer = group
    ours = follow(data, peer, 1)
    np.testing.assert_allclose(ours.center_covariance_, peer.global_centers_cov, atol=1e-12)
    assert ours.width_variance_ == pytest.approx(peer.global_widths_var)
    found = np.array([subject.centers_ for subject in ours.subjects_])
    for k, first in enumerate(ours.center_history_[0]):
        mean, covariance = peer._map_update(
            first, peer.global_centers_cov, peer.global_centers_cov_scaled, found[:, k].T
        )
        np.testing.assert_allclose(ours.centers_[k], mean, atol=1e-10)
        np.testing.assert_allclose(ours.template_center_covariance_, covariance, atol=1e-12)
