"""TFA against BrainIAK 0.12, where the two models coincide: Gaussians in 3-D, data as given.

BrainIAK's arrays are (voxels, samples), and its parameters one vector of centres, then widths.
"""

import numpy as np
import pytest
from brainiak.factoranalysis.tfa import TFA as PeerTFA
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from neurobasis.tfa import TFA

SIDE, N_FACTORS, N_SAMPLES = 12, 4, 50
COORDS = np.argwhere(np.ones((SIDE,) * 3)).astype(float)
WEIGHT_METHODS = {"ridge": "rr", "ols": "ols"}
# BrainIAK bounds widths by multiples of twice the largest variance of a coordinate.
WIDTH_BOUNDS = tuple(ratio * 2 * COORDS.var(axis=0).max() for ratio in (0.02, 1.8))


def simulate(seed):
    """Four Gaussians near the corners of a tetrahedron, scaled to an overall SD of 1.

    Only at that scale are the two libraries' residuals, and so their robust losses, the same.
    """
    rng = np.random.default_rng(seed)
    corners = np.array([[3, 3, 3], [8, 8, 3], [8, 3, 8], [3, 8, 8]])
    centers = corners + rng.uniform(-1, 1, corners.shape)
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
