"""The sufficient statistics and the EM, against one dense solve per group."""

import numpy as np
import pytest
from mfpca_reference import ragged
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from neurobasis.mfpca import Curves
from neurobasis.mfpca._inference.effects import regress
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.conditioning import normal_equations, second_moments, solve_factors
from neurobasis.mfpca._math.covariance import _Residuals
from neurobasis.mfpca._math.statistics import Layout, Statistics
from neurobasis.mfpca._math.variational import VariationalEM, find_modes


def on_a_grid(missing):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 7, 3))
    values[rng.random(values.shape) < missing] = np.nan
    return Curves.from_matrix(values, np.linspace(0, 1, 7))


@pytest.mark.parametrize("curves", [ragged(0, 60), on_a_grid(0), on_a_grid(0.02)])
def test_two_levels_with_predictors_match_a_dense_solve(curves):
    rng, sample = np.random.default_rng(1), curves.sample
    basis = Basis.cubic(5, sample.times, 0, 1)
    coefficients, error = rng.normal(size=(3, 5, 7)), np.eye(3) + 0.3
    predictors, groups = rng.normal(size=(60, 2)), np.arange(60) % 20
    data = Statistics.of(Layout(sample, basis), np.zeros(sample.values.shape[1]))
    found = solve_factors(data, normal_equations(data, coefficients, error), predictors, groups, 2)

    seconds = np.zeros((7, 7))
    for group in range(20):
        members = np.flatnonzero(groups == group)
        terms, noises, residuals = [], [], []
        for i in members:
            values = curves[i].values.ravel()
            seen = ~np.isnan(values)
            at = np.einsum("tq,aqk->tak", basis.matrix(curves[i].times), coefficients)
            terms.append(at.reshape(-1, 7)[seen])
            noises.append(np.kron(np.eye(len(at)), error)[np.ix_(seen, seen)])
            residuals.append(values[seen] - terms[-1][:, :2] @ predictors[i])
        shared, own = np.vstack(terms)[:, 2:4], block_diag(*(each[:, 4:] for each in terms))
        loadings, r = np.hstack([shared, own]), np.concatenate(residuals)
        sigma = loadings @ loadings.T + block_diag(*noises)
        mean = loadings.T @ np.linalg.solve(sigma, r)
        covariance = np.eye(11) - loadings.T @ np.linalg.solve(sigma, loadings)
        deviance = np.linalg.slogdet(sigma)[1] + r @ np.linalg.solve(sigma, r)
        assert (found.logdet + found.distance)[members].sum() == pytest.approx(deviance)
        for place, i in enumerate(members):
            mine = np.r_[:2, 2 + 3 * place : 5 + 3 * place]
            assert_allclose(found.mean[i, 2:], mean[mine], atol=1e-9)
            seconds += np.outer(found.mean[i], found.mean[i])
            seconds[2:, 2:] += covariance[np.ix_(mine, mine)]
    assert_allclose(second_moments(data, found, groups).sum(axis=0), seconds, atol=1e-8)


def test_curves_on_a_shared_grid_have_one_design():
    sample = on_a_grid(0).sample
    data = Statistics.of(
        Layout(sample, Basis.cubic(5, sample.times, 0, 1)), np.zeros(sample.values.shape[1])
    )
    assert data.multiples.tolist() == [60]


@pytest.mark.parametrize("seed", range(3))
def test_momentum_reaches_the_top_that_plain_steps_reach(seed):
    sample = ragged(seed, 60).sample
    data = Statistics.of(
        Layout(sample, Basis.cubic(6, sample.times, 0, 1)), np.zeros(sample.values.shape[1])
    )
    modes, strengths = find_modes(data)
    em = VariationalEM(data, modes, np.ones((60, 1)), None, None)
    solution = em.fit(strengths, 0, 3, 1e-3)
    assert solution.converged
    assert solution.trace[-1] > solution.trace[0]
    state = solution.state
    for _ in range(50):
        state, _, bound = em.step(state)
    assert bound == pytest.approx(solution.trace[-1], abs=0.1)


def test_regression_of_balanced_pairs_is_the_paired_t_test():
    curves = np.random.default_rng(0).normal(size=(8, 2, 5, 1))
    columns = np.column_stack([np.ones(16), np.tile([0, 1], 8)])
    _, effect = regress(curves.reshape(16, 5, 1), columns, np.repeat(np.arange(8), 2))
    differences = curves[:, 1] - curves[:, 0]
    assert_allclose(effect.curve, differences.mean(axis=0))
    assert_allclose(effect.variance, differences.var(axis=0, ddof=1) / 8)
    assert effect.df == pytest.approx(7)


@pytest.mark.parametrize("missing", [0, 0.01])
def test_condensed_curves_take_the_same_steps(missing, monkeypatch):
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 9)
    values = rng.normal(size=(300, 1, 2)) * times[:, None] + rng.normal(0, 0.2, (300, 9, 2))
    values[rng.random((300, 9)) < missing] = np.nan
    sample = Curves.from_matrix(values, times).sample
    data = Statistics.of(
        Layout(sample, Basis.cubic(5, times, 0, 1)), np.zeros(sample.values.shape[1])
    )
    modes, strengths = find_modes(data)
    predictors = np.column_stack([np.ones(300), np.resize([1, -1], 300)])

    few = VariationalEM(data, modes, predictors, None, None)
    monkeypatch.setattr(Statistics, "condensed", lambda *unchanged: unchanged)
    every = VariationalEM(data, modes, predictors, None, None)
    assert len(few.data) < 60 < len(every.data)
    found, expected = (em.fit(strengths, 0, 3, 0.01) for em in (few, every))
    assert_allclose(found.trace, expected.trace, rtol=1e-8)
    assert_allclose(found.state.error, expected.state.error, rtol=1e-6)


@pytest.mark.parametrize("missing", [0, 0.1])
def test_a_long_grid_is_summed_and_evaluated_as_by_the_whole_basis(missing):
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 300)
    values = np.where(rng.random((8, 300)) < missing, np.nan, rng.normal(size=(8, 300)))
    sample, basis = Curves.from_matrix(values, times).sample, Basis.cubic(30, times, 0, 1)
    layout, design = Layout(sample, basis), basis.matrix(times)
    sums = layout.sums(sample.values[:, 0])
    assert_allclose(sums, np.nan_to_num(values) @ design, atol=1e-12)
    assert_allclose(
        layout.values(sums, np.eye(30)).ravel(), (sums @ design.T)[~np.isnan(values)], atol=1e-12
    )


@pytest.mark.parametrize("groups", [None, np.arange(60) % 20])
def test_the_remainders_slope_is_that_of_the_likelihood(groups):
    rng, sample = np.random.default_rng(0), ragged(0, 60).sample
    layout = Layout(sample, Basis.cubic(5, sample.times, 0, 1))
    data = Statistics.of(layout, np.zeros(3), independent=True).channel(1)
    known, predictors = rng.normal(size=(5, 2)), rng.normal(size=(60, 2))
    roots = rng.normal(size=(1 if groups is None else 2, 5, 8))
    covariances, change = roots @ roots.mT, np.array([each @ each.T for each in roots[..., :2]])

    def deviance(step):
        terms = np.hstack([known, *np.linalg.cholesky(covariances + step * change)])
        equations = normal_equations(data, terms[None], np.array([[0.3]]))
        found = solve_factors(data, equations, predictors, groups, 0 if groups is None else 5)
        return (found.logdet + found.distance).sum()

    slope = _Residuals(data, predictors, groups, known).slope(covariances, 0.3)
    expected = (deviance(-1e-5) - deviance(1e-5)) / 2e-5
    assert np.vdot(slope.pull - slope.information, change) == pytest.approx(expected, rel=1e-5)
