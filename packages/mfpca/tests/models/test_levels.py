"""The division of variance between groups and their curves."""

import numpy as np
import pandas as pd
import pytest
from mfpca_reference import real
from numpy.testing import assert_allclose

from neurobasis.mfpca import Curves, SparseMFPCA, make_sparse_curves


def test_subjects_of_high_rank_do_not_inflate_the_trials_components():
    """Few subjects prove only some of their 12 directions. Their trials vary along the last two."""
    rng = np.random.default_rng(0)
    times = np.linspace(0, 1, 41)
    waves = np.sqrt(2) * np.cos(np.pi * np.outer(np.arange(12), times))
    subjects = rng.normal(size=(10, 12)) * np.linspace(1, 0.3, 12) @ waves
    trials = rng.normal(size=(10, 8, 2)) * [0.4, 0.25] @ waves[-2:]
    values = (subjects[:, None] + trials).reshape(80, -1) + rng.normal(0, 0.1, (80, 41))
    curves = Curves.from_matrix(values, times, groups=np.repeat(np.arange(10), 8))

    fit = SparseMFPCA(levels=2).fit(curves)

    within = (trials - trials.mean(axis=1, keepdims=True)).reshape(80, -1)[:, :-1]
    expected = np.linalg.svd(within, compute_uv=False)[:2] ** 2 / (70 * 40)
    assert_allclose(fit.eigenvalues_[:2], expected, rtol=0.04)


@pytest.mark.parametrize("n_subjects", [8, 30])
def test_two_visits_give_the_variance_of_their_differences(n_subjects):
    """Subjects vary along 12 directions, and their visits along the first two of those."""
    rng = np.random.default_rng(0)
    times = np.linspace(0, 1, 41)
    waves = np.sqrt(2) * np.cos(np.pi * np.outer(np.arange(1, 13), times))
    subjects = rng.normal(size=(n_subjects, 1, 12)) * 1.5 / np.sqrt(np.arange(1, 13))
    visits = rng.normal(size=(n_subjects, 2, 2)) * [1, 0.5]
    values = (subjects @ waves + visits @ waves[:2]).reshape(-1, 41)
    values += rng.normal(0, 0.2, values.shape)
    curves = Curves.from_matrix(values, times, groups=np.arange(len(values)) // 2)

    fit = SparseMFPCA(levels=2).fit(curves)

    differences = visits[:, 0] - visits[:, 1]
    expected = np.linalg.eigvalsh(differences.T @ differences / (2 * n_subjects))[::-1]
    assert_allclose(fit.eigenvalues_[:2], expected, rtol=0.08)


def test_levels_that_vary_along_the_same_functions_are_told_apart():
    """Subjects have the variances 0.5 and 0.5, and their trials 0.8 and 0.3."""
    studies = [
        make_sparse_curves(20, 5, participant_eigenvalues=0.5, random_state=seed)
        for seed in range(6)
    ]
    fits = [SparseMFPCA(levels=2).fit(study.curves) for study in studies]

    assert_allclose(np.mean([fit.eigenvalues_[:2] for fit in fits], axis=0), [0.8, 0.3], rtol=0.15)
    assert_allclose(np.mean([fit.group_variance_share_ for fit in fits]), 1 / 2.1, atol=0.07)
    assert [len(fit.group_eigenvalues_) for fit in fits] == [2] * 6


def test_both_levels_of_real_scans_agree_with_refund():
    """The expected values are from refund 0.1-37: ``mfpca.face(Y, id, twoway=FALSE)``."""
    table = pd.read_csv(real("dti_visits.csv"))
    table["position"] = (table["position"] - 1) / 92
    scans = Curves.from_table(
        table, curve=["subject", "visit"], time="position", channels="anisotropy", groups="subject"
    )

    fit = SparseMFPCA(levels=2).fit(scans)

    assert_allclose(1000 * fit.eigenvalues_[:3], [0.379, 0.105, 0.063], rtol=0.1)
    assert_allclose(1000 * fit.group_eigenvalues_[:3], [2.704, 0.321, 0.281], rtol=0.1)


@pytest.mark.filterwarnings("ignore:The likelihood fit stopped")  # EM crawls at such noise.
def test_two_levels_fit_curves_almost_without_noise():
    rng, groups = np.random.default_rng(0), np.arange(60) // 5
    t = np.sort(rng.random((60, 40)))
    a, b = rng.normal(size=(12, 3, 1))[groups], rng.normal(scale=0.3, size=(60, 2, 1))
    y = a[:, 0] + (a[:, 1] + b[:, 0]) * t + a[:, 2] * t**2 + b[:, 1] * t**3
    curves = Curves.from_arrays(t, y + rng.normal(scale=1e-4, size=t.shape), groups=groups)

    fit = SparseMFPCA(levels=2).fit(curves)

    assert_allclose(fit.predict(curves, t[0])[0, :, 0], y[0], atol=3e-4)


@pytest.mark.parametrize("seed", [9, 30])  # Rounding errors are large for these.
def test_three_exact_values_of_each_curve_are_reproduced(seed):
    rng, t = np.random.default_rng(seed), np.linspace(0, 1, 3)
    exact = rng.normal(size=(30, 1, 2)) * np.cos(3 * t)[:, None]
    values = np.where(rng.random(exact.shape) < 0.2, np.nan, exact)
    curves = Curves.from_matrix(values, t, groups=np.arange(30) // 2)
    predicted = SparseMFPCA(levels=2).fit(curves).predict(curves, t)
    assert np.nanmax(np.abs(predicted - values)) < 0.01
