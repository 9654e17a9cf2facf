"""Against himalaya 0.4.11 where the models coincide: no scaling, equal folds, float64."""

import numpy as np
import pytest
from himalaya.kernel_ridge import MultipleKernelRidgeCV
from himalaya.ridge import GroupRidgeCV
from himalaya.scoring import r2_score_split
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold

from neurobasis.encoding import BandedRidgeCV, split_r2

ALPHAS, FOLDS = np.logspace(-1, 4, 6), list(KFold(5).split(np.arange(100)))
THETAS = np.random.default_rng(0).dirichlet([1, 1, 1], 6)


def simulate(widths):
    rng = np.random.default_rng(1)
    bands = [
        rng.standard_normal((130, width)) / np.sqrt(np.arange(1, width + 1)) for width in widths
    ]
    Y = sum(band @ rng.standard_normal((band.shape[1], 40)) * rng.random(40) for band in bands)
    return bands, Y + rng.standard_normal(Y.shape) + 3


def compare(bands, Y, theirs, predictions, thetas, scope, tolerance):
    X = np.hstack(bands)
    ours = BandedRidgeCV(
        {str(k): band.shape[1] for k, band in enumerate(bands)},
        **{"alphas": ALPHAS, "theta": thetas, "cv": FOLDS, "scale": False, "search": "exhaustive"},
        alpha_scope=scope,
        theta_scope=scope,
    ).fit(X[:100], Y[:100])
    assert_allclose(1 / ours.penalties_, np.exp(theirs.deltas_.T), rtol=1e-9, atol=1e-300)
    assert_allclose(ours.predict(X[100:]), predictions, atol=tolerance)
    if scope == "response":
        assert_allclose(
            (ours.cv_r2_ - 1) * Y[:100].var(axis=0), theirs.cv_scores_.max(0), atol=1e-8
        )


def settings(thetas, **more):
    solver = {"n_iter": thetas, "alphas": ALPHAS, "progress_bar": False, **more}
    return {"solver_params": solver, "cv": FOLDS, "fit_intercept": True}


def test_group_ridge():
    bands, Y = simulate((5, 10, 15))
    theirs = GroupRidgeCV(groups="input", **settings(THETAS)).fit([b[:100] for b in bands], Y[:100])
    compare(bands, Y, theirs, theirs.predict([b[100:] for b in bands]), THETAS, "response", 1e-11)


def test_group_ridge_without_local_alpha_shares_one_alpha_for_each_theta():
    """Each target still takes its own theta, and so targets differ in their alphas too."""
    bands, Y = simulate((5, 10, 15))
    train = {str(k): band[:100] for k, band in enumerate(bands)}
    theirs = GroupRidgeCV(groups="input", **settings(THETAS, local_alpha=False))
    theirs.fit(list(train.values()), Y[:100])
    shared = {"alphas": ALPHAS, "cv": FOLDS, "scale": False, "alpha_scope": "shared"}
    fits = [BandedRidgeCV(theta=theta, **shared).fit(train, Y[:100]) for theta in THETAS]
    best = np.argmax([fit.cv_r2_ for fit in fits], axis=0)
    penalties = np.array([fits[k].penalties_[target] for target, k in enumerate(best)])
    assert len(set(best)) > 1
    assert_allclose(1 / penalties, np.exp(theirs.deltas_.T), rtol=1e-9)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("scope", ["response", "shared"])
@pytest.mark.parametrize("widths", [(5, 10, 15), (60, 90, 20)])
def test_multiple_kernel_ridge(widths, scope):
    bands, Y = simulate(widths)
    thetas, kernels = np.vstack([np.eye(3), THETAS]), np.stack([b @ b[:100].T for b in bands])
    theirs = MultipleKernelRidgeCV(
        "precomputed", **settings(thetas, local_alpha=scope == "response")
    )
    theirs.fit(kernels[:, :100], Y[:100])
    compare(bands, Y, theirs, theirs.predict(kernels[:, 100:]), thetas, scope, 1e-7)


def test_split_r2():
    values = np.random.default_rng(2).standard_normal((4, 50, 6))
    y, *parts = values - values.mean(axis=1, keepdims=True)
    ours = list(split_r2(y, dict(enumerate(parts))).values())
    assert_allclose(ours, r2_score_split(y, np.stack(parts)))
