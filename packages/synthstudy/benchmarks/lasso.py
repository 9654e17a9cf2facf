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
    """scikit-learn's tight solutions; at penalty 0, where its gap is undefined, least squares."""
    data = {"D": D, "X": X}
    for name, tol in {"tight": 1e-10, "tighter": 1e-14}.items():
        maps = loop(D, X, RHOS[1:], tol=tol, max_iter=10_000, precompute=True)
        data[name] = np.concatenate([[np.linalg.pinv(D) @ X], maps])
    return data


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


def quality(answer, D, X, tight, tighter):
    maps, rhos = answer["maps"], RHOS[:, None, None, None]
    slope = (D.T @ X - D.T @ D @ maps) / len(D)
    violation = np.where(maps == 0, np.abs(slope) - rhos, np.abs(slope - rhos * np.sign(maps)))
    return {
        "distance at 1e-10": np.abs(maps - tight).max(),
        "coefficients over 1e-6": np.sum(np.abs(maps - tight) > 1e-6),
        "distance at 1e-14": np.abs(maps - tighter).max(),
        "optimality violation": violation.max(),
    }
