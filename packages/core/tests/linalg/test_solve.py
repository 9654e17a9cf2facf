import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from neurobasis.core.linalg import ridge_path, solve_psd

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
seeds = st.integers(0, 2**32 - 1)
units = st.sampled_from([1e-100, 1e-9, 1.0, 1e9, 1e100])


def orthonormal(rng, n, k):
    return np.linalg.qr(rng.standard_normal((n, k)))[0]


def relative_error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


@seeded
@given(seeds, st.integers(1, 70), st.integers(0, 69), st.integers(0, 7), units)
def test_solve_matches_the_known_pseudo_inverse(seed, n, deficiency, decades, unit):
    rng = np.random.default_rng(seed)
    rank = max(n - deficiency, 1)
    vectors, values = orthonormal(rng, n, rank), unit * np.logspace(0, -decades, rank)
    B = rng.standard_normal((n, rng.choice([1, 3, 3 * n])))
    expected = (vectors / values) @ vectors.T @ B
    found = solve_psd((vectors * values) @ vectors.T, B)
    assert relative_error(found, expected) < 1e-12 * 10**decades


@pytest.mark.parametrize("n", [3, 50])
@pytest.mark.parametrize("smallest", [1e-5, 1e-7, 2e-8, 1e-8, 1e-10, 1e-14])
def test_the_cholesky_path_never_keeps_an_eigenvalue_below_the_cutoff(n, smallest):
    # Two nearly equal variables of the same parity: the direction that condition estimates miss.
    weak = np.zeros(n)
    weak[[0, 2]] = np.sqrt(0.5), -np.sqrt(0.5)
    A = np.eye(n) - (1 - smallest) * np.outer(weak, weak)
    expected = 1 / smallest if smallest > 1.5e-8 else 0
    assert weak @ solve_psd(A, weak) == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_a_well_conditioned_system_needs_no_eigendecomposition(monkeypatch):
    monkeypatch.delattr(np.linalg, "eigh")
    np.testing.assert_allclose(solve_psd([[2, 1], [1, 2]], [3, 3]), [1, 1])


def test_rtol_moves_the_cutoff():
    A = np.diag([1, 1e-4, 1e-12])
    np.testing.assert_allclose(solve_psd(A, np.ones(3)), [1, 1e4, 0])
    np.testing.assert_allclose(solve_psd(A, np.ones(3), rtol=1e-2), [1, 0, 0])
    np.testing.assert_allclose(solve_psd(A, np.ones(3), rtol=0), [1, 1e4, 1e12])


@pytest.mark.parametrize("b_dtype", [np.float32, np.float64])
def test_rounding_in_a_float32_gram_matrix_is_not_inverted(b_dtype):
    rng = np.random.default_rng(0)
    F = rng.standard_normal((12, 5)) @ orthonormal(rng, 400, 5).T
    b = F @ rng.standard_normal(400)
    single = F.astype(np.float32)
    found = solve_psd(single @ single.T, b.astype(b_dtype))
    assert found.dtype == b_dtype
    assert relative_error(found, np.linalg.pinv(F @ F.T, rcond=1e-10) @ b) < 1e-4


def test_each_matrix_of_a_stack_has_its_own_cutoff():
    A = np.array([np.eye(2), 1e-20 * np.ones((2, 2)), np.zeros((2, 2))])
    expected = [[2, 2], [1e20, 1e20], [0, 0]]
    np.testing.assert_allclose(solve_psd(A, [2.0, 2.0]), expected)
    np.testing.assert_allclose(solve_psd(A, np.full((3, 2, 1), 2.0))[..., 0], expected)


def test_an_inverse_too_large_to_represent_is_discarded_quietly():
    A = np.diag([1, 1e-42]).astype(np.float32)
    np.testing.assert_array_equal(solve_psd(A, np.ones(2, np.float32)), [1, 0])


@pytest.mark.parametrize("order", "CF")
def test_inputs_are_left_alone(order):
    A, B = np.array([[2.0, 1], [1, 2]], order=order), np.eye(2, order=order)
    solve_psd(A, B)
    assert A.tolist() == [[2, 1], [1, 2]]
    assert B.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("A", "B", "error", "message"),
    [
        (np.ones((2, 3)), np.ones(2), ValueError, r"A must have shape .* found \(2, 3\)"),
        (np.eye(2), np.ones(3), ValueError, r"B must have shape \(2,\)"),
        (np.ones((3, 1, 1)), np.ones((2, 1, 1)), ValueError, "leading axes of A and B"),
        ([[1, np.nan], [np.nan, 1]], np.ones(2), ValueError, "A must be finite; found 2"),
        (np.eye(2), [1, np.inf], ValueError, "B must be finite"),
        ([[1e-30, 0], [5e-31, 1e-30]], np.ones(2), ValueError, "A must be symmetric"),
        ([[1, 2], [2, 1]], np.ones(2), np.linalg.LinAlgError, "from -1 to 3.*nearest_psd"),
        (-np.eye(2), np.ones(2), np.linalg.LinAlgError, "semi-definite"),
        (np.eye(2) * 1j, np.ones(2), ValueError, "real numbers"),
    ],
)
def test_bad_systems_are_refused(A, B, error, message):
    with pytest.raises(error, match=message):
        solve_psd(A, B)


@seeded
@given(seeds, st.integers(1, 25), st.integers(1, 25), st.integers(0, 5), st.integers(0, 6), units)
def test_ridge_path_matches_augmented_least_squares(seed, n, p, deficiency, decades, unit):
    rng = np.random.default_rng(seed)
    rank = max(min(n, p) - deficiency, 1)
    X = orthonormal(rng, n, rank) * np.logspace(0, -decades, rank) @ orthonormal(rng, p, rank).T
    Y = X @ rng.standard_normal((p, 3)) + 1e-3 * rng.standard_normal((n, 3))
    alphas = rng.permutation([0, 1e-6, 1e-3, 1, 1e4])[:3]
    path = ridge_path(unit * X, Y, unit**2 * alphas)
    assert path.shape == (3, p, 3)
    for alpha, found in zip(alphas, path, strict=True):
        stacked = np.vstack([X, np.sqrt(alpha) * np.eye(p)]), np.vstack([Y, np.zeros((p, 3))])
        expected = scipy.linalg.lstsq(*stacked, cond=1e-11)[0]
        assert relative_error(unit * found, expected) < 1e-8


@pytest.mark.parametrize("shape", [(40, 7), (7, 40)])
def test_ridge_path_agrees_with_scikit_learn(shape):
    rng = np.random.default_rng(1)
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    expected = [Ridge(alpha, fit_intercept=False).fit(X, y).coef_ for alpha in (0.1, 30)]
    np.testing.assert_allclose(ridge_path(X, y, [0.1, 30]), expected, rtol=1e-9)


def test_ridge_path_keeps_float32_and_ignores_its_rounding():
    rng = np.random.default_rng(2)
    X, Y = rng.standard_normal((60, 4)) @ rng.standard_normal((4, 9)), rng.standard_normal((60, 2))
    found = ridge_path(X.astype(np.float32), Y.astype(np.float32), [0, 1])
    assert found.dtype == np.float32
    assert relative_error(found, ridge_path(X, Y, [0, 1])) < 1e-4


def test_a_design_of_zeros_has_coefficients_of_zero():
    assert not ridge_path(np.zeros((4, 2)), np.ones(4), [0, 1]).any()


@pytest.mark.parametrize(
    ("X", "Y", "alphas", "message"),
    [
        (np.ones(3), np.ones(3), [1], "X must have shape"),
        (np.ones((3, 2)), np.ones((2, 3)), [1], "a row for each row of X"),
        (np.ones((3, 2)), np.ones(3), [], "one or more penalties"),
        (np.ones((3, 2)), np.ones(3), [1, -2], ">= 0; found -2"),
        (np.ones((3, 2)), [1, 2, np.nan], [1], "Y must be finite"),
        (np.ones((1, 10**5)), np.ones((1, 10**5)), np.ones(10**5), "GiB.*batches"),
    ],
)
def test_bad_ridge_problems_are_refused(X, Y, alphas, message):
    with pytest.raises(ValueError, match=message):
        ridge_path(X, Y, alphas)


@pytest.mark.parametrize("n", [1, 4, 30])
def test_a_stack_of_mixed_ranks_equals_the_pseudo_inverses(n):
    rng = np.random.default_rng(n)
    roots = rng.normal(size=(2, 40, n, n + 3)) * 10.0 ** rng.integers(-9, 9, (2, 40, 1, 1))
    roots[:, ::3, :, n // 2 :] = 0
    roots[:, 1::7, -1] *= 1e-6  # It has a factor, but an eigenvalue below the cutoff.
    A, B = roots @ roots.swapaxes(-1, -2), rng.normal(size=(n, 2))
    expected = np.linalg.pinv(A, rcond=1.5e-8, hermitian=True) @ B
    scale = np.abs(expected).max(axis=(-2, -1), keepdims=True)
    assert (np.abs(solve_psd(A, B) - expected) <= 1e-7 * scale).all()
