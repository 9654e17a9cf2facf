"""Banded ridge the slow, obvious way, and data to try it on."""

import numpy as np


def simulate(n=60, widths=(3, 4), n_responses=5, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    p = sum(widths)
    X = rng.standard_normal((n, p)) * rng.uniform(0.5, 3, p) + rng.normal(0, 2, p)
    shares = np.repeat(rng.dirichlet([0.5] * len(widths), n_responses).T, widths, axis=0)
    Y = X @ (rng.standard_normal((p, n_responses)) * np.sqrt(shares / p))
    return X, Y + noise * rng.standard_normal(Y.shape) + rng.normal(0, 5, n_responses)


def bands_of(X, widths):
    return dict(zip("abcdefgh", np.split(X, np.cumsum(widths)[:-1], axis=1), strict=False))


def fit(X, Y, widths, train, alpha, theta, scale="split", nuisance=None):
    """Return coefficients, and the predictions of all rows with the nuisance's centred part."""
    N = np.column_stack([np.ones(len(X))] + ([] if nuisance is None else [nuisance]))
    deviation = {"split": X[train], "once": X}.get(scale)
    deviation = np.ones(X.shape[1]) if deviation is None else deviation.std(axis=0, ddof=1)
    live = np.ptp(X[train], axis=0) > 0
    gain = np.sqrt(np.repeat(theta, widths)) * live / np.where(live, deviation, 1)
    N[:, 1:] -= N[train, 1:].mean(axis=0)
    hat = N @ np.linalg.pinv(N[train])
    Z, base = (X - hat @ X[train]) * gain, hat @ Y[train]
    stacked = np.vstack([Z[train], np.sqrt(alpha) * np.eye(X.shape[1])])
    right = np.vstack([(Y - base)[train], np.zeros((X.shape[1], Y.shape[1]))])
    B = np.linalg.lstsq(stacked, right, rcond=1e-11)[0]
    return B * gain[:, None], base + Z @ B, base - base.mean(axis=0)


def score(Y, P, metric):
    if metric == "correlation":
        return np.array([np.corrcoef(y, p)[0, 1] for y, p in zip(Y.T, P.T, strict=True)])
    mse = np.mean((Y - P) ** 2, axis=0)
    return mse if metric == "mse" else 1 - mse / Y.var(axis=0)


def losses(X, Y, widths, folds, candidates, metric="mse", **settings):
    """Return the pooled (candidates, responses) losses."""
    table = []
    for alpha, theta in candidates:
        seen, predicted = [], []
        for train, test in folds:
            _, P, nuisance = fit(X, Y, widths, train, alpha, theta, **settings)
            nuisance -= nuisance[np.unique(np.concatenate([train, test]))].mean(axis=0)
            seen.append((Y - nuisance)[test])
            predicted.append((P - nuisance)[test])
        table.append(score(np.vstack(seen), np.vstack(predicted), metric))
    return np.array(table) * (1 if metric == "mse" else -1)


def nested(X, Y, widths, model, candidates, metric="mse", **settings):
    """Return the out-of-fold predictions, the responses without nuisance, and the choices."""
    predicted, seen, choices = np.empty_like(Y), np.empty_like(Y), []
    for (train, test), inner in zip(model.outer_folds, model.inner_folds, strict=True):
        choices.append(losses(X, Y, widths, inner, candidates, metric, **settings).argmin(axis=0))
        for c in set(choices[-1]):
            _, P, nuisance = fit(X, Y, widths, train, *candidates[c], **settings)
            cells = np.ix_(test, choices[-1] == c)
            predicted[cells], seen[cells] = (P - nuisance)[cells], (Y - nuisance)[cells]
    return predicted, seen, np.array(choices)


def pairs(alphas, thetas):
    return [(alpha, theta) for alpha in alphas for theta in sorted(map(tuple, thetas))]
