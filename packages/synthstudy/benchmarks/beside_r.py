"""A whole study and a search for a sample size, beside R's SimDesign."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import stdtr

#: The size of each group at which a t-test has 80% power, from the noncentral t, by effect.
EXACT_SIZES = {0.3: 175.385, 0.5: 63.766, 0.8: 25.525}


def in_r(stopwatch, job, seed):
    """R times itself, so that its start does not count."""
    command = [os.environ["RSCRIPT"], Path(__file__).with_name("peer.R"), job, str(seed)]
    with stopwatch:
        printed = subprocess.check_output(command).split()[-2:]
    stopwatch.reading |= zip(["cpu_seconds", "seconds"], map(float, printed), strict=True)
    return {"found": np.loadtxt("answer.csv", delimiter=",", skiprows=1)}


def student(groups):
    x, y = groups
    df = len(x) + len(y) - 2
    pooled = (len(x) * x.var() + len(y) * y.var()) / df
    return {"b": x.mean() - y.mean(), "se": np.sqrt(pooled / len(x) + pooled / len(y)), "df": df}


def welch(groups):
    x, y = groups
    vx, vy = x.var(ddof=1) / len(x), y.var(ddof=1) / len(y)
    df = (vx + vy) ** 2 / (vx**2 / (len(x) - 1) + vy**2 / (len(y) - 1))
    return {"b": x.mean() - y.mean(), "se": np.sqrt(vx + vy), "df": df}


def t_test(groups):
    test = student(groups)
    return {"p_value": 2 * stdtr(test["df"], -abs(test["b"] / test["se"]))}


def study(stopwatch, seed):
    from neurobasis.synthstudy import Study

    planned = Study(
        lambda rng, n, sd: (rng.normal(1, sd, n), rng.normal(size=40)),
        {"student": student, "welch": welch},
        {"sd": [0.5, 1, 3], "n": [5, 10, 20, 40]},
        truth={"b": 1.0},
    )
    planned.run(5, seed).performance()  # As in R, the first call is not counted.
    with tempfile.TemporaryDirectory(dir=".") as store, stopwatch:
        summary = planned.run(2000, seed, store=store).performance()
    return {"found": summary.query("measure == 'coverage'")["value"].to_numpy().reshape(-1, 2)}


def study_quality(answer):
    student, welch = answer["found"].mean(axis=0)
    return {"Student's mean coverage": student, "Welch's": welch}


def solve(stopwatch, seed):
    from neurobasis.synthstudy import Study, solve_power

    trial = Study(
        lambda rng, n, effect: (rng.normal(effect, 1, n), rng.normal(size=n)),
        {"t": t_test},
        {"n": [20], "effect": list(EXACT_SIZES)},
    )
    trial.run(5, seed).performance()
    with stopwatch:
        searches = [
            solve_power(trial, "n", (5, 500), cell={"effect": effect}, random_state=seed)
            for effect in EXACT_SIZES
        ]
    return {"found": np.array([search.location.value for search in searches])}


def solve_quality(answer):
    errors = answer["found"] / list(EXACT_SIZES.values()) - 1
    return {"RMS relative error": np.sqrt(np.mean(errors**2))}
