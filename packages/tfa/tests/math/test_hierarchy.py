"""The hierarchy's parts, each against its equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.penalties import LOSSES, Penalty
from neurobasis.tfa._math.template import (
    Hierarchy,
    Rounds,
    Spread,
    Tree,
    align,
    stop_reason,
    to_table,
)

SIGMA = np.array([[2.0, 0.9], [0.9, 1.0]])
NESTED = [(site, f"{site}{g}") for site in "xy" for g in "aabbbc"]


def random_factors(rng, k=4, m=2):
    return Factors.of(
        rng.uniform(0, 50, (k, 1, 2)) + rng.normal(size=(k, m, 2)),
        rng.uniform(4, 9, (k, m)),
        rng.uniform(1, 2, (k, m)),
    )


def test_two_groups_give_the_worked_example():
    tree = Tree.of(["a", "a", "b", "b"], 4)
    assert_allclose(tree.node_values(np.array([1.0, 3, 4, 6])), [3.5, 2.5, 4.5])


def test_nested_nodes_are_the_least_squares_solution():
    tree = Tree.of(NESTED, 12)
    values = np.random.default_rng(0).normal(size=12)
    unit = dict(zip(tree.keys, np.eye(len(tree.keys)), strict=True))
    links = [unit[site] - unit[()] for site in "xy"] + [unit[p] - unit[p[0]] for p in set(NESTED)]
    design = np.array([unit[path] for path in NESTED] + links)
    expected = np.linalg.lstsq(design, np.pad(values, (0, len(links))))[0]
    assert_allclose(tree.node_values(values), expected)
    assert_allclose(tree.covariance, np.linalg.inv(design.T @ design))


def test_shuffles_stay_within_parents_and_move_deeper_groups_whole():
    tree, rng = Tree.of(NESTED, 12), np.random.default_rng(0)
    inner = [tree.shuffled(1, rng).paths for _ in range(30)]
    for paths in inner:
        assert_array_equal(paths[:, 1], tree.paths[:, 1])
        assert_array_equal(np.sort(paths[:6, 2]), np.sort(tree.paths[:6, 2]))
    outer = [tree.shuffled(0, rng).paths for _ in range(300)]
    for paths in outer:
        assert_array_equal(paths[:, 2], tree.paths[:, 2])
        assert np.bincount(np.unique(paths, axis=0)[:, 1]).tolist() == [0, 3, 3]
    assert len(np.unique(outer, axis=0)) == 20
    assert len(np.unique(inner, axis=0)) > 25


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([("x", "a"), ("y", "a")], "'a' under both 'x' and 'y'"),
        (["a"], "each of the 2 subjects"),
        (["a", None], "position 1"),
        ([1.0, np.nan], "position 1"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        Tree.of(groups, 2)


def test_brainiak_update_follows_its_recursion_whatever_the_data():
    rng, n = np.random.default_rng(0), 3
    first = random_factors(rng)
    state = Hierarchy.start(Tree.of(None, n), first, Spread(SIGMA, 3.0, 4.0), 1.0, True)
    mean, covariance, precision = first.centers, SIGMA, np.linalg.inv(SIGMA)
    for _ in range(3):
        fits = [random_factors(rng) for _ in range(n)]
        state, before = state.updated(fits), np.linalg.inv(covariance)
        covariance = np.linalg.inv(before + n * precision)
        mean = (mean @ before + sum(fit.centers for fit in fits) @ precision) @ covariance
        assert_allclose(state.template.centers, mean)
        assert_allclose(state.prior(0).center_covariance, covariance)
    assert_allclose(state.uncertainty(0).widths, 3.0 / 10)


def test_fixed_update_keeps_the_spread_apart_from_the_uncertainty():
    rng = np.random.default_rng(0)
    fits = [random_factors(rng) for _ in range(5)]
    state = Hierarchy.start(Tree.of(None, 5), fits[0], Spread(SIGMA, 3.0, 4.0), 1.0)
    state = state.updated(fits[::-1]).updated(fits)
    assert_allclose(to_table(state.template), np.mean([to_table(f) for f in fits], 0), atol=1e-12)
    assert_allclose(state.prior(0).center_covariance, SIGMA)
    assert_allclose(state.uncertainty(0).centers, SIGMA / 5)


def test_extrapolation_reaches_the_fixed_point_that_plain_updates_crawl_to():
    first, wanted = Factors.of([[0.0, 0]], [9.0]), np.array([[[2.0, -1]]])
    hierarchy = Hierarchy.start(Tree.of(None, 2), first, Spread(SIGMA, 3.0, 4.0), 1.0)
    state = Rounds(hierarchy, [], 30.0, ())
    for objective in (3.0, 2.0, 1.0):
        fit = Factors.of(0.95 * state.hierarchy.template.centers + 0.05 * wanted, [[9.0]])
        state = state.after([fit, fit], objective).accelerated()
    assert state.reason == "converged"
    assert_allclose(state.hierarchy.template.centers, wanted)


def test_subject_prior_is_gaussian_with_the_full_matrix_under_any_loss():
    prior = Spread(SIGMA, 3.0, 4.0).prior(Factors.of([[0.0, 0]], [4.0]), 2.0)
    move = np.array([3.0, -2.0])
    value = Penalty(prior).derivatives(Factors.of([move], [4.0]), LOSSES["cauchy"])[0]
    assert value == pytest.approx(move @ np.linalg.solve(SIGMA, move) / 2)


def test_empirical_spread_is_consistent_robust_within_groups_and_floored():
    rng, leaves = np.random.default_rng(0), np.repeat([1, 2], 40)
    centers = rng.multivariate_normal([0, 0], SIGMA, (80, 60)) + 9 * leaves[:, None, None]
    centers[0] += 500
    fits = [Factors.of(c, rng.normal(30, 2, 60)) for c in centers]
    found = Spread(np.eye(2), 1.0, 4.0).estimate(fits, leaves)
    assert_allclose(found.centers, SIGMA, rtol=0.15)
    assert found.widths == pytest.approx(4, rel=0.1)
    alike = Spread(SIGMA, 3.0, 4.0).estimate([fits[0]] * 3, np.zeros(3, int))
    assert_allclose(alike.centers, SIGMA / 100)
    assert alike.widths == pytest.approx(0.03)


def test_matching_moves_every_field_of_factors_and_components():
    factors = random_factors(np.random.default_rng(1), m=3)
    index = np.array([2, 0, 3, 1])[:, None], [1, 2, 0]
    mixed = Factors(factors.centers[index], factors.widths[index], factors.proportions[index])
    assert_allclose(to_table(align(factors, mixed)), to_table(factors))


@pytest.mark.parametrize(
    ("changes", "objectives", "reason"),
    [
        ([0.1, 0.001], [9, 8], "converged"),
        ([0.1, 0.095, 0.2, 0.091], [9, 8, 7, 6], "stalled"),
        ([0.1, 0.095, 0.2, 0.08], [9, 8, 7, 6], None),
        ([0.3, 0.2, 0.1], [9, 9.00001, 9], "objective"),
    ],
)
def test_stopping_rules(changes, objectives, reason):
    assert stop_reason(changes, objectives) == reason
