from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from neurobasis.core.inference import fdr_p_values, max_statistic_p_values, permutation_p_values

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
seeds = st.integers(0, 2**32 - 1)
both = pytest.mark.parametrize("p_values", [permutation_p_values, max_statistic_p_values])
ORIENT = {"greater": np.positive, "less": np.negative, "two-sided": np.abs}


@seeded
@given(
    seeds,
    st.sampled_from([(), (1,), (2, 3)]),
    st.sampled_from(list(ORIENT)),
    st.sampled_from([1e-100, 1, 1e100]),
)
def test_p_values_count_the_draws(seed, shape, alternative, unit):
    values = np.random.default_rng(seed).integers(-3, 4, (20, *shape))
    observed, *null = ORIENT[alternative](values)
    single = (1 + sum(draw >= observed for draw in null)) / 20
    family = (1 + sum(draw.max() >= observed for draw in null)) / 20
    arguments = unit * values[0], unit * values[1:]
    np.testing.assert_allclose(permutation_p_values(*arguments, alternative=alternative), single)
    np.testing.assert_allclose(max_statistic_p_values(*arguments, alternative=alternative), family)


@both
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_order_of_a_sum_does_not_break_a_tie(p_values, dtype):
    sums = np.array([sum(terms) for terms in permutations(np.array([0.1, 0.2, 0.3, 0.7], dtype))])
    assert len(set(sums)) > 1
    assert p_values(sums.max(), sums) == 1


@both
def test_ties_at_zero_count_but_small_true_differences_do_not(p_values):
    assert p_values(0.1 + 0.2 - 0.3, [-1, -1, 0, 1]) == 3 / 5
    assert p_values(1 + 1e-9, [1, 1, 1, 1e30]) == 2 / 5


@both
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_statistic_that_is_not_finite_gives_nan_for_its_test_alone(p_values, bad):
    found = p_values([bad, 5, 5], [[0, bad, 0], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_array_equal(found, [np.nan, np.nan, 0.25])
    assert np.isnan(p_values([np.inf, 1], [[np.inf, np.nan]])).all()


def test_the_family_does_not_depend_on_which_observed_values_failed():
    found = max_statistic_p_values([np.nan, 5], [[9, 0], [0, 0], [0, 0]])
    np.testing.assert_array_equal(found, [np.nan, 0.5])


def test_the_maximum_holds_the_family_wise_error_at_its_level():
    # Each of 100 exchangeable draws takes its turn as the observed one, so the rate is exact.
    rng = np.random.default_rng(0)
    draws = rng.standard_normal((100, 30)) + rng.standard_normal((100, 1))
    corrected, plain = (
        sum((p_values(draws[i], np.delete(draws, i, 0)) <= 0.05).any() for i in range(100))
        for p_values in (max_statistic_p_values, permutation_p_values)
    )
    assert corrected == 5
    assert plain > 25


@seeded
@given(seeds, st.integers(1, 50), st.sampled_from(["bh", "by"]))
def test_false_discovery_adjustment_matches_scipy_and_skips_nan(seed, n, method):
    p = (np.random.default_rng(seed).random(n) ** 3).round(2)
    given_p = np.column_stack([p, np.full(n, np.nan)])
    found = fdr_p_values(given_p, method=method)
    np.testing.assert_allclose(found[:, 0], stats.false_discovery_control(p, method=method))
    assert np.isnan(found[:, 1]).all()
    np.testing.assert_array_equal(given_p[:, 0], p)


def test_families_without_tests_are_allowed():
    assert np.isnan(fdr_p_values([np.nan])).all()
    assert fdr_p_values([]).shape == max_statistic_p_values([], np.empty((3, 0))).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: permutation_p_values(np.ones(3), np.ones((3, 9))), "draws along its first axis"),
        (lambda: max_statistic_p_values(1, []), "one or more draws"),
        (lambda: permutation_p_values(1, [1], alternative="both"), "alternative must be one of"),
        (lambda: fdr_p_values([0.5, 1.2]), "between 0 and 1.*found 1.2"),
        (lambda: fdr_p_values([0.5], method="holm"), "method must be one of"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_each_of_many_tests_judges_ties_on_its_own_scale():
    rng = np.random.default_rng(3)
    null = rng.integers(-2, 3, (200, 30, 50))
    units = 10.0 ** rng.integers(-15, 15, (30, 50))
    rounded = (null + 1e-15 * rng.normal(size=null.shape)) * units
    expected = (1 + (null >= 0).sum(axis=0)) / 201
    np.testing.assert_array_equal(permutation_p_values(0 * units, rounded), expected)


def test_ties_near_zero_count_among_many_draws():
    null = np.random.default_rng(0).standard_normal(5000)
    null[1:40:2] = -1e-16
    assert permutation_p_values(0.0, null) == (1 + np.sum(null > 0) + 20) / 5001
