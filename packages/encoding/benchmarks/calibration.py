"""False positives of encoding's tests: `python packages/encoding/benchmarks/calibration.py`.

Each line gives the share of responses without an effect whose p is at most 0.05, 0.01 and 0.001,
over four designs of slow features, with 3000 responses each.
Every run has its own cosines and random walks as confounds.
"""

import warnings
from dataclasses import replace

import numpy as np
from scipy.signal import lfilter

from neurobasis import encoding
from neurobasis.encoding._inputs.cleaning import RunCleaning, slow_cosines

N_RUNS, LENGTH, N_DESIGNS = 4, 120, 4
RUNS = np.repeat(np.arange(N_RUNS), LENGTH)


def slow(values, rho):
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], values, axis=0)


def long_memory(rng, shape):
    return sum(slow(rng.standard_normal(shape), rho) for rho in (0, 0.6, 0.95)) / np.sqrt(3)


NOISES = {
    "AR(1) 0.5": lambda rng, shape: slow(rng.standard_normal(shape), 0.5),
    "AR(1) 0.9": lambda rng, shape: slow(rng.standard_normal(shape), 0.9),
    "long memory": long_memory,
    "t(3), AR(1) 0.5": lambda rng, shape: slow(rng.standard_t(3, shape), 0.5),
}


def p_values(noise, n_walks, seed):
    """Return each test's p-values. Band b correlates 0.7 with band a, and never has an effect."""
    rng = np.random.default_rng(seed)
    a, other = slow(rng.standard_normal((len(RUNS), 12)), 0.7).reshape(-1, 2, 6).transpose(1, 0, 2)
    bands = {"a": a, "b": 0.7 * (a + other)}
    Y = NOISES[noise](rng, (len(RUNS), 3000))
    with_a = Y + a @ rng.normal(0, 0.3, (6, Y.shape[1]))
    walks = rng.standard_normal((len(RUNS), n_walks)).cumsum(axis=0)
    confounds = np.hstack([np.tile(slow_cosines(LENGTH, 2, 120), (N_RUNS, 1)), walks])
    cleaning = RunCleaning(RUNS, confounds, detrend=True)
    design = encoding.feature_sets_design(bands, runs=RUNS)
    design = replace(design, X=cleaning(design.X), cleaning=cleaning)  # As the command does.

    def nested(responses, **options):
        cleaned = cleaning(responses, standardize=True).astype(np.float32)
        return encoding.banded_ridge_model(cleaned, design, **options)

    def out_of_fold(responses, **options):
        model = nested(responses, return_predictions=True, **options)
        return encoding.band_test(model, encoding.run_banded_ridge(model)).table

    def held_out(responses):
        train, test = RUNS < N_RUNS - 1, RUNS == N_RUNS - 1
        X, cleaned = np.split(design.X, 2, axis=1), cleaning(responses)
        full, reduced = (
            encoding.BandedRidgeCV().fit(
                {name: band[train] for name, band in zip(names, X, strict=False)},
                cleaned[train],
                RUNS[train],
            )
            for names in ("ab", "a")
        )
        new = {"a": X[0][test], "b": X[1][test]}
        options = {"without": {"b": reduced}, "confounds": confounds[test], "n_permutations": 999}
        return encoding.permutation_test(full, new, cleaned[test], **options).table

    refit = encoding.refit_permutation_test(nested(Y), n_permutations=19, random_state=seed)
    return {
        "permutation_test": held_out(Y)["p"],
        "permutation_test, band": held_out(with_a)["p_unique_b"],
        "band_test": out_of_fold(Y)["p"],
        "band_test, band": out_of_fold(with_a, delta_sets="b")["p_unique_b"],
        "refit_permutation_test, 19 draws": refit.table["p"],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", encoding.SelectionWarning)
    for noise, n_walks in [("AR(1) 0.5", 0), *((name, 24) for name in NOISES)]:
        print(f"{noise} noise, {n_walks} random walks")
        designs = [p_values(noise, n_walks, seed) for seed in range(N_DESIGNS)]
        for test in designs[0]:
            p = np.concatenate([found[test] for found in designs])
            shares = "  ".join(f"{np.mean(p <= level):7.2%}" for level in (0.05, 0.01, 0.001))
            print(f"  {test:34} {shares}", flush=True)
