"""The peers' side of the encoding benchmarks."""

import numpy as np
from himalaya.kernel_ridge import KernelRidgeCV, MultipleKernelRidgeCV
from himalaya.ridge import GroupRidgeCV, RidgeCV
from sklearn import linear_model
from sklearn.model_selection import KFold


def _fit_predict(X, Y, X_test, widths, thetas, alphas, n_folds, batch):
    """himalaya's primal solver for tall designs, and its kernel solver for wide ones."""
    settings = {
        "solver_params": {
            "n_iter": thetas,
            "alphas": alphas,
            "n_targets_batch": batch,
            "progress_bar": False,
        },
        "cv": list(KFold(n_folds).split(X)),
        "fit_intercept": True,
    }
    if X.shape[1] < len(X):
        groups = np.repeat(np.arange(len(widths)), widths)
        model = GroupRidgeCV(groups=groups, **settings).fit(X, Y)
        return model, model.predict(X_test)
    train, test = (np.split(each, np.cumsum(widths)[:-1], axis=1) for each in (X, X_test))
    model = MultipleKernelRidgeCV(kernels="precomputed", **settings)
    model.fit(np.stack([band @ band.T for band in train]), Y)
    return model, model.predict(np.stack([a @ b.T for a, b in zip(test, train, strict=True)]))


def fit(stopwatch, X, Y, X_test, widths, thetas, alphas, batch=1000):
    with stopwatch:
        model, predictions = _fit_predict(X, Y, X_test, widths, thetas, alphas, 5, batch)
    return {"predictions": predictions, "penalties": np.exp(-model.deltas_.T)}


def nested(stopwatch, X, Y, widths, thetas, alphas, batch=1000):
    predictions = np.empty_like(Y)
    with stopwatch:
        for train, test in KFold(5).split(X):
            predictions[test] = _fit_predict(
                X[train], Y[train], X[test], widths, thetas, alphas, 4, batch
            )[1]
    return {"predictions": predictions}


def one_band(stopwatch, X, Y, X_test, alphas, library):
    if library == "scikit-learn":
        model = linear_model.RidgeCV(alphas, alpha_per_target=True)
    else:
        kind = RidgeCV if X.shape[1] < len(X) else KernelRidgeCV
        model = kind(alphas, fit_intercept=True, cv=5, solver_params={"n_targets_batch": 1000})
    with stopwatch:
        predictions = model.fit(X, Y).predict(X_test)
    return {"predictions": predictions}
