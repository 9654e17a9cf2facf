"""Slow and obvious versions of the mathematics, and the data that several test files use."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neurobasis.mfpca import Curves

DATA = Path(__file__).parent / "data"
GRID = np.linspace(0.12, 0.88, 13)
ERRORS = {"a": np.diag([0.0025, 0.0036]), "b": np.array([[0.0025, 0.0012], [0.0012, 0.0036]])}
SMOOTH = {"mean_bandwidth": 0.5, "covariance_bandwidth": 0.25, "measurement_error": ERRORS["a"]}


def scenario_table(name):
    return pd.read_csv(DATA / f"scenario_{name}.csv")


def scenario(name, table=None):
    return Curves.from_table(
        scenario_table(name) if table is None else table,
        curve="curve",
        time="t",
        channels=["x", "y"],
        groups="participant" if name == "b" else None,
    )


def real(name):
    if "NEUROBASIS_TEST_DATA" not in os.environ:
        pytest.skip("needs the real tables: set NEUROBASIS_TEST_DATA")
    return Path(os.environ["NEUROBASIS_TEST_DATA"], "mfpca", name)


def ragged(seed, n_curves=25, n_channels=3, longest=9):
    """Curves with missing values, repeated times and single visits."""
    rng = np.random.default_rng(seed)
    times = [rng.random(rng.integers(1, longest + 1)).round(2) for _ in range(n_curves)]
    values = []
    for t in times:
        block = np.outer(1 + t, rng.normal(size=n_channels)) + rng.normal(size=(len(t), n_channels))
        values.append(np.where(rng.random(block.shape) < 0.25, np.nan, block))
    return Curves.from_arrays(times, values)


def intercept(lags, values, weights, bandwidth):
    weights = weights * np.prod(np.clip(1 - (lags / bandwidth) ** 2, 0, None), axis=1)
    design = np.column_stack([np.ones(len(lags)), lags]) * np.sqrt(weights)[:, None]
    return np.linalg.lstsq(design, values * np.sqrt(weights))[0][0]


def smooth(curves, grid, h_mean, h_cov, by_curve):
    """One least-squares fit per node, over every observation or pair."""
    t, y, curve = curves.times, curves.values, curves.sample.curve
    seen, channels = ~np.isnan(y), range(y.shape[1])
    m = np.array([seen[curve == i].sum(axis=0) for i in curve])

    def mean(a, at):
        rows = seen[:, a]
        weights = 1 / m[rows, a] if by_curve else 1
        return [intercept(t[rows, None] - s, y[rows, a], weights, h_mean) for s in at]

    residuals = y - np.transpose([mean(a, t) for a in channels])
    most = np.maximum(m, 2)
    share = 1 / np.sqrt(most * (most - 1)) if by_curve else np.ones(m.shape)

    def block(a, b):
        pairs = (curve[:, None] == curve) & ~np.eye(len(t), dtype=bool)
        j, k = np.nonzero(pairs & seen[:, a, None] & seen[:, b])
        at, products = np.column_stack([t[j], t[k]]), residuals[j, a] * residuals[k, b]
        weights = share[j, a] * share[k, b]
        return np.array(
            [[intercept(at - (s, u), products, weights, h_cov) for u in grid] for s in grid]
        )

    surface = np.block([[block(a, b) for b in channels] for a in channels])
    return np.transpose([mean(a, grid) for a in channels]), surface


def dense(model, curve):
    """Return one curve's residuals, loadings and covariance, for its observed entries."""
    seen = ~np.isnan(curve.values.ravel())
    design = model.basis.matrix(curve.times)
    loadings = np.einsum("tq,aqk->tak", design, model.loadings).reshape(len(seen), -1)[seen]
    noise = np.kron(np.eye(len(design)), model.error)[np.ix_(seen, seen)]
    residuals = (curve.values - design @ model.mean.T).ravel()[seen]
    return residuals, loadings, loadings @ loadings.T + noise


def full_rank(rank=24):
    """Simulator options for a slowly falling spectrum with heavy-tailed scores."""

    def mode(k):
        height = 1 if k > 1 else 0.5**0.5
        return lambda t: np.outer(height * np.cos(k // 2 * np.pi * t), [1, (-1) ** k])

    values = 0.8 / np.arange(1, rank + 1) ** 2
    return {"modes": [mode(k) for k in range(rank)], "eigenvalues": values, "degrees_of_freedom": 5}
