from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neurobasis.core.linalg import match_components

COSTS = {
    "sqeuclidean": lambda a, b: np.sum((a - b) ** 2),
    "correlation": lambda a, b: -np.corrcoef(a, b)[0, 1],
    "abs_correlation": lambda a, b: -abs(np.corrcoef(a, b)[0, 1]),
}


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.integers(0, 2**32 - 1),
    st.integers(1, 4),
    st.integers(0, 2),
    st.sampled_from(list(COSTS)),
    st.sampled_from([1e-60, 1.0, 1e60]),
)
def test_the_order_is_the_best_of_all(seed, k, spare, metric, unit):
    rng = np.random.default_rng(seed)
    reference, estimate = rng.standard_normal((k, 6)), rng.standard_normal((k + spare, 6))
    cost = np.array([[COSTS[metric](a, b) for b in estimate] for a in reference])
    best = min(permutations(range(k + spare), k), key=lambda order: cost[range(k), order].sum())
    assert tuple(match_components(unit * reference, unit * estimate, metric)) == best


@pytest.mark.parametrize("metric", COSTS)
def test_a_shuffle_far_from_the_origin_is_undone(metric):
    rng = np.random.default_rng(0)
    reference = 1e10 + rng.standard_normal((30, 4, 5))
    estimate = rng.permutation(reference)
    np.testing.assert_array_equal(
        estimate[match_components(reference, estimate, metric)], reference
    )


def test_a_constant_component_takes_the_partner_that_is_left():
    reference = [[1, 2, 3], [3, 1, 2]]
    assert match_components(reference, [[0.1] * 3, [2, 4, 6]], "correlation").tolist() == [1, 0]


def test_components_may_be_single_numbers():
    assert match_components([1, 5, 9], [8, 0, 4]).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("estimate", "metric", "message"),
    [
        (np.ones((2, 3)), "sqeuclidean", "Components are rows"),
        (np.ones((2, 2)), "sqeuclidean", "at least the 3 components"),
        (np.full((3, 2), np.nan), "correlation", "estimate must be finite"),
        (np.ones((3, 2)), "cosine", "metric must be one of"),
    ],
)
def test_bad_input_is_refused(estimate, metric, message):
    with pytest.raises(ValueError, match=message):
        match_components(np.ones((3, 2)), estimate, metric)
