"""Simulated studies that calibrate the tests and bands of effects.

Run ``python studies.py 300`` for the figures of the manual.
"""

import sys
import warnings

import numpy as np

from neurobasis.mfpca import Curves, SparseMFPCA

# Subjects, trials of each, times of each trial, and whether the condition varies within subjects.
DESIGNS = {
    "8 subjects, within": (8, 6, 10, True),
    "8 subjects, between": (8, 6, 10, False),
    "100 subjects, within": (100, 2, 5, True),
    "100 subjects, between": (100, 2, 5, False),
}


def effect(t):
    return 0.6 * np.exp(-(((t - 0.6) / 0.2) ** 2))


def simulate(rng, n_subjects, n_trials, n_times, within):
    """Two terms: `null` has no effect, and `real` has one, whose size differs between subjects."""
    subject, trial = np.indices((n_subjects, n_trials)).reshape(2, -1)
    real = trial % 2 if within else subject % 2
    null = subject // 2 % 2
    if within:
        null = rng.permuted(np.tile(np.arange(n_trials) % 2, (n_subjects, 1)), axis=1).ravel()
    t = np.sort(rng.random((len(subject), n_times)))
    waves = np.cos(np.pi * np.arange(4) * t[..., None])
    scores = rng.normal(scale=[1, 0.5, 0.25, 0.1], size=(n_subjects, 4))[subject]
    scores += rng.normal(scale=[0.3, 0.3, 0.2, 0.1], size=scores.shape)
    sizes = rng.normal(1, 0.3, n_subjects)[subject] * real
    y = np.sin(3 * t) + np.einsum("itk,ik->it", waves, scores) + sizes[:, None] * effect(t)
    y += rng.normal(scale=0.3, size=t.shape)
    return Curves.from_arrays(t, y, groups=subject, covariates={"null": null, "real": real})


def one_study(seed, design):
    curves = simulate(np.random.default_rng(seed), *design)
    fit = SparseMFPCA(formula="null + real", levels=2).fit(curves)
    bands = fit.effects_["real"]
    covered = (
        np.abs(bands.estimate - effect(bands.times)[:, None]) < bands.upper - bands.estimate
    ).all()
    return fit.test("null", n_permutations=999).p <= 0.05, covered


def calibrate(n_studies, names=DESIGNS):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for name in names:
            found = np.mean([one_study(seed, DESIGNS[name]) for seed in range(n_studies)], axis=0)
            print(f"{name}: rejects {found[0]:.1%}, bands cover {found[1]:.1%}", flush=True)


if __name__ == "__main__":
    calibrate(int(sys.argv[1]), sys.argv[2:] or DESIGNS)
