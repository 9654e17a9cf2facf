"""The converged lasso beside scikit-learn."""

import warnings

import numpy as np
from sklearn.linear_model import Lasso

from neurobasis.synthstudy.sources import lasso_path, realisations, time_courses

RHOS = np.arange(21) / 20


def worked(seed):
    return with_reference(time_courses(), realisations(50, 30034 + seed))


def dense(seed):
    rng = np.random.default_rng(seed)
    D = rng.normal(size=(150, 8)) + rng.normal(size=(150, 1))
    return with_reference(D, D @ rng.normal(size=(10, 8, 500)) + rng.normal(size=(10, 150, 500)))


def with_reference(D, X):
    """scikit-learn's tight solution; at penalty 0, where its gap is undefined, least squares."""
    tight = loop(D, X, RHOS[1:], tol=1e-10, max_iter=100_000, precompute=True)
    return {"D": D, "X": X, "reference": np.concatenate([[np.linalg.pinv(D) @ X], tight])}


def loop(D, X, rhos, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        models = (Lasso(alpha=rho, fit_intercept=False, **settings) for rho in rhos)
        return np.array([[model.fit(D, each).coef_.T for each in X] for model in models])


def ours(stopwatch, D, X):
    with stopwatch:
        maps = lasso_path(D, X, RHOS)
    return {"maps": maps}


def scikit_learn(stopwatch, D, X):
    with stopwatch:
        maps = loop(D, X, RHOS)
    return {"maps": maps}


def quality(answer, reference):
    return {"largest difference": np.abs(answer["maps"] - reference).max()}
