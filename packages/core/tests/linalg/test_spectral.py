import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neurobasis.core.linalg import nearest_psd, weighted_eigh

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@st.composite
def problems(draw):
    """An indefinite, often rank-deficient matrix of norm 1, and uneven weights."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    n = draw(st.integers(1, 20))
    root = rng.standard_normal((n, draw(st.integers(1, n))))
    C = root * rng.standard_normal(root.shape[1]) @ root.T
    return C / np.linalg.norm(C), 10 ** rng.uniform(-3, 0, n)


@seeded
@given(problems())
def test_eigenpairs_solve_the_weighted_problem(problem):
    C, w = problem
    values, vectors = weighted_eigh(C, w)
    np.testing.assert_allclose(values, np.sort(np.linalg.eigvals(C * w).real)[::-1], atol=1e-12)
    np.testing.assert_allclose(vectors.T * w @ vectors, np.eye(len(w)), atol=1e-12)
    np.testing.assert_allclose(vectors * values @ vectors.T, C, atol=1e-11)
    np.testing.assert_allclose(vectors.max(axis=0), np.abs(vectors).max(axis=0), rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-40, 1e-5, 1, 3, 7, 1e40])
def test_known_eigenfunctions_come_back_with_the_first_of_tied_peaks_positive(unit):
    grid, weights = np.linspace(0, 1, 41), np.r_[0.5, np.ones(39), 0.5] / 40
    modes = np.sqrt(2) * np.sin(np.pi * np.outer(grid, [1, 2, 4]))
    values, vectors = weighted_eigh(unit * modes * [3, 2, 1] @ modes.T, weights)
    np.testing.assert_allclose(values[:3], unit * np.array([3, 2, 1]))
    np.testing.assert_allclose(vectors[:, :3], modes, atol=1e-10)


@seeded
@given(problems(), st.sampled_from([1e-50, 1.0, 1e50]))
def test_projection_meets_the_conditions_for_the_nearest_point_of_a_cone(problem, unit):
    C, w = problem
    projected = nearest_psd(unit * C, w) / unit
    gradient = (projected - C) * np.outer(w, w)
    np.testing.assert_array_equal(projected, projected.T)
    assert np.linalg.eigvalsh(projected).min() > -1e-12
    assert np.linalg.eigvalsh(gradient).min() > -1e-12
    assert abs(np.vdot(projected, gradient)) < 1e-12


def test_a_definite_matrix_is_returned_unchanged_or_as_zero():
    C = np.array([[2.0, 0.3], [0.3, 1.0]])
    np.testing.assert_array_equal(nearest_psd(C, [0.1, 5]), C)
    assert not np.shares_memory(nearest_psd(C), C)
    np.testing.assert_array_equal(nearest_psd(-C), np.zeros((2, 2)))


def test_float32_is_kept():
    C = np.array([[1, 3], [3, 1]], np.float32)
    assert {array.dtype.name for array in (*weighted_eigh(C), nearest_psd(C))} == {"float32"}


@pytest.mark.parametrize("function", [weighted_eigh, nearest_psd])
@pytest.mark.parametrize(
    ("C", "weights", "message"),
    [
        (np.eye(2), [1, 0], "weights must be > 0; found 0.0 at position 1"),
        (np.eye(2), [1, 1, 1], r"weights must have shape \(2,\)"),
        (np.eye(2), [1, np.nan], "weights must be finite"),
        ([[1, 1], [0, 1]], None, "C must be symmetric"),
        (np.ones((2, 2, 2)), None, r"C must have shape \(n, n\)"),
    ],
)
def test_bad_input_is_refused(function, C, weights, message):
    with pytest.raises(ValueError, match=message):
        function(C, weights)
