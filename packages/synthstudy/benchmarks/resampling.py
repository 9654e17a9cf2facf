"""The bootstrap of many means beside SciPy."""

import numpy as np
from scipy.stats import bootstrap

from neurobasis.synthstudy import mean_interval


def data(seed, n, calls):
    return {"values": np.random.default_rng(seed).lognormal(size=(n, 21)), "calls": calls}


def scipy_limits(values):
    settings = {"n_resamples": 2000, "method": "percentile", "vectorized": True}
    found = bootstrap((values,), np.mean, random_state=np.random.RandomState(30034), **settings)
    return np.array(found.confidence_interval)


def ours(stopwatch, values, calls):
    with stopwatch:
        for _ in range(calls):
            found = mean_interval(values, "bootstrap", random_state=30034)
    return {"limits": np.array([found.lower, found.upper])}


def scipy(stopwatch, values, calls):
    with stopwatch:
        for _ in range(calls):
            limits = scipy_limits(values)
    return {"limits": limits}


def quality(answer, values):
    return {"largest difference": np.abs(answer["limits"] - scipy_limits(values)).max()}
