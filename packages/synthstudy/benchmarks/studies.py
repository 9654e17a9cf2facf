"""The engine's overhead, its scaling, and the summary."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def generate(rng):
    return rng.normal(size=10)


def mean(x):
    return {"b": x.mean()}


def walk(x):
    position = float(x[0])
    for step in range(200_000):
        position += (step % 7 - 3) * 1e-9
    return {"b": position}


def run(stopwatch, method, n, seed, n_jobs=None):
    from neurobasis.synthstudy import Study

    study = Study(generate, {"method": method})
    study.run(2, seed)  # Loads what is imported on first use.
    with tempfile.TemporaryDirectory(dir=".") as store, stopwatch:
        table = study.run(n, seed, n_jobs, store).table
    return {"b": table["b"].to_numpy()}


def trivial(stopwatch, n, seed):
    return run(stopwatch, mean, n, seed)


def cpu_bound(stopwatch, n_jobs, seed):
    return run(stopwatch, walk, 2000, seed, n_jobs)


def bare_loop(stopwatch, n, seed):
    with stopwatch:
        rows = [mean(generate(np.random.default_rng([seed, r]))) for r in range(n)]
    return {"b": np.array([row["b"] for row in rows])}


def quality(answer):
    return {"SD of the estimates": answer["b"].std()}


def summary(stopwatch, seed):
    import pandas as pd

    from neurobasis.synthstudy import performance

    levels = {"cell": range(100), "replicate": range(3000), "method": ["a", "b", "c"]}
    table = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    rng = np.random.default_rng(seed)
    table = table.assign(b=rng.normal(1, 1, len(table)), se=rng.uniform(0.9, 1.1, len(table)))
    with stopwatch:
        performance(table, "b", "se", 1.0, by="cell", reference="a")


def demo(stopwatch):
    command = [Path(sys.executable).with_name("neurobasis"), "synthstudy", "demo"]
    with stopwatch:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
