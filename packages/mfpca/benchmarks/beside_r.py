"""Real data sets and a large matrix, beside R's refund and lme4."""

import os
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from problems import real

from neurobasis.mfpca import Curves, SparseMFPCA

warnings.filterwarnings("ignore", category=UserWarning)
TIMES = np.linspace(0, 1, 700)


def write_folds(name):
    table = pd.read_csv(real(f"peers/{name}.csv"))
    for fold in range(3):
        train = table[table["fold"] != fold]
        inside = table["t"].between(train["t"].min(), train["t"].max())
        train.to_csv(f"train-{fold}")
        table[(table["fold"] == fold) & inside].to_csv(f"test-{fold}")


def write_matrix(seed):
    rng = np.random.default_rng(seed)
    waves = np.cos(np.pi * np.outer(range(8), TIMES))
    values = rng.normal(size=(6000, 8)) / np.arange(1, 9) @ waves
    values += 5 * np.exp(-(((TIMES - 0.3) / 0.02) ** 2)) + rng.normal(size=values.shape)
    values.tofile("train-0")


def write_visits():
    visits = pd.read_csv(real("dti_visits.csv")).eval("t = (position - 1) / 92\ny = anisotropy")
    visits.assign(id=visits.groupby(["subject", "visit"]).ngroup()).to_csv("train-0")


def in_r(stopwatch, method):
    """R times its own fits, so that its start and the reading of files do not count."""
    script, files = Path(__file__).with_name("peer.R"), sorted(Path().glob("train-*"))
    with stopwatch:
        printed = subprocess.check_output([os.environ["RSCRIPT"], script, method, *files])
    stopwatch.reading |= zip(["cpu_seconds", "seconds"], map(float, printed.split()), strict=True)


def read(table, **options):
    return Curves.from_table(table, curve="id", time="t", channels="y", **options)


def timed(stopwatch, make_fits):
    make_fits()  # As in R, the first call is not counted.
    with stopwatch:
        return make_fits()


def fit_folds(stopwatch):
    """Return each hidden value's error and its interval's reach, filling in and forecasting."""
    trains = [read(f"train-{fold}") for fold in range(3)]
    fits = timed(stopwatch, lambda: [SparseMFPCA().fit(train[:]) for train in trains])
    found = {"fill_in": [], "forecast": []}
    for fold, fit in enumerate(fits):
        test = pd.read_csv(f"test-{fold}")
        for task, rows in found.items():
            is_given = test[f"given_{task}"] == 1
            new, hidden = read(test.assign(y=test["y"].where(is_given))), test[~is_given]
            times, node = np.unique(hidden["t"], return_inverse=True)
            bands = fit.predict_bands(new, times, noise=True)
            at = new.ids.get_indexer(hidden["id"]), node, 0
            errors = bands.estimate[at] - hidden["y"]
            rows += zip(errors, (bands.upper - bands.estimate)[at], strict=True)
    return found


def held_out(answer):
    quality = {}
    for task, rows in answer.items():
        errors, reaches = rows.T
        quality[f"{task} RMSE"] = np.sqrt(np.mean(errors**2))
        quality[f"{task} coverage"] = np.mean(np.abs(errors) < reaches)
    return quality


def fit_matrix(stopwatch):
    values = np.fromfile("train-0").reshape(-1, len(TIMES))
    timed(stopwatch, lambda: SparseMFPCA().fit(Curves.from_matrix(values, TIMES)))


def fit_visits(stopwatch):
    scans = read("train-0", groups="subject")
    timed(stopwatch, lambda: SparseMFPCA(levels=2).fit(scans[:]))
