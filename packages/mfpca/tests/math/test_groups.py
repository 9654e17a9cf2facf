"""The posterior under two levels, against one dense solve per group."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from mfpca_reference import dense, ragged
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from neurobasis.mfpca import Curves, SparseMFPCA, make_sparse_curves, plotting
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.conditioning import condition, uncertainties
from neurobasis.mfpca._math.factors import FactorModel


def on_a_grid():
    values = np.random.default_rng(0).normal(size=(14, 9, 3))
    values[[2, 7], 3, 1] = np.nan
    return Curves.from_matrix(values, np.linspace(0, 1, 9))


@pytest.mark.parametrize("curves", [ragged(0, 14), on_a_grid()])
@pytest.mark.parametrize(("n_own", "n_shared"), [(24, 24), (4, 3), (2, 30)])
def test_groups_of_any_rank_match_a_dense_solve(curves, n_own, n_shared):
    rng, groups = np.random.default_rng(1), np.arange(14) % 5
    own, shared = rng.normal(size=(3, 8, n_own)), rng.normal(size=(3, 8, n_shared))
    basis, error = Basis.cubic(8, curves.times, 0, 1), np.eye(3) + 0.3
    alone = FactorModel(basis, rng.normal(size=(3, 8)), own, error, np.ones(n_own), np.ones(3))
    model, sample = replace(alone, group_loadings=shared), replace(curves.sample, groups=groups)
    found = condition(model, sample, range(14))
    (splines,) = uncertainties(model, sample, range(14))
    (factors,) = uncertainties(model, sample, range(14), of_factors=True)

    for group in range(5):
        members = np.flatnonzero(groups == group)
        r, owns, sigmas = zip(*(dense(alone, curves[i]) for i in members), strict=True)
        common = np.vstack([dense(replace(alone, loadings=shared), curves[i])[1] for i in members])
        r, loadings = np.concatenate(r), np.hstack([block_diag(*owns), common])
        inverse = np.linalg.inv(block_diag(*sigmas) + common @ common.T)
        mean = loadings.T @ inverse @ r
        covariance = np.eye(len(mean)) - loadings.T @ inverse @ loadings
        assert found.distance[members].sum() == pytest.approx(r @ inverse @ r, rel=1e-5)
        for place, i in enumerate(members):
            mine = np.r_[n_own * place : n_own * (place + 1), -n_shared:0]
            block, both = covariance[np.ix_(mine, mine)], np.concatenate(model.joint().loadings)
            assert_allclose(found.mean[i], mean[mine], atol=1e-5)
            for part, expected in (
                (splines, both @ block @ both.T),
                (factors, block[:n_own, :n_own]),
            ):
                assert_allclose(part.root @ part.covariance[i] @ part.root.T, expected, atol=1e-4)


def test_planar_paths_have_ellipses_under_two_levels():
    fit = SparseMFPCA(levels=2).fit(make_sparse_curves(6, 3, random_state=0).curves)
    ellipses = plotting.plot_planar_paths(fit, ax=Figure().subplots()).patches
    errors = fit.predict_bands(plotting._examples(fit, 2)).standard_error[0, 0]
    traces = (ellipses[0].width ** 2 + ellipses[0].height ** 2) / (-8 * np.log(0.05))
    assert traces * fit.model_.inflation == pytest.approx(errors @ errors)


def test_thinning_keeps_every_group_and_a_contrast_in_it_whatever_the_order():
    sample, groups = ragged(0, 60).sample, np.repeat(np.arange(5), [1, 2, 7, 20, 30])
    chosen = sample.thinned_within(6, groups)
    assert np.bincount(groups[chosen]).tolist() == [1, 2, 2, 5, 6]
    order = np.random.default_rng(0).permutation(60)
    again = sample.take(order).thinned_within(6, groups[order])
    assert sorted(order[again]) == chosen.tolist()
