import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from neurobasis.core.linalg import BandedCholesky, BatchedCholesky, gaussian_logpdf

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
seeds = st.integers(0, 2**32 - 1)


def covariances(rng, stack, n, decades=2):
    vectors = np.linalg.qr(rng.standard_normal((*stack, n, n)))[0]
    return vectors * np.logspace(0, -decades, n) @ vectors.swapaxes(-1, -2)


def assert_close(found, expected, tolerance=1e-11):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


@seeded
@given(
    seeds,
    st.sampled_from([1, 2, 7, 40]),
    st.sampled_from([((), ()), ((), (3, 2)), ((2,), (2,)), ((30,), ()), ((5, 1), (1, 4))]),
    st.integers(0, 10),
    st.sampled_from([1e-80, 1.0, 1e80]),
)
def test_batched_factors_match_general_solvers(seed, n, stacks, decades, unit):
    rng = np.random.default_rng(seed)
    A, B = unit * covariances(rng, stacks[0], n, decades), rng.standard_normal((*stacks[1], n, 3))
    factors, tolerance = BatchedCholesky(A), 1e-13 * 10**decades
    assert factors.ok.shape == stacks[0]
    assert factors.ok.all()
    assert_close(factors.lower @ factors.lower.swapaxes(-1, -2), A)
    assert_close(factors.solve(B), np.linalg.solve(A, B), tolerance)
    assert_close(factors.solve(np.ones(n)), np.linalg.solve(A, np.ones(n)), tolerance)
    assert_close(factors.whiten(B), np.linalg.solve(factors.lower, B), tolerance)
    assert_close(factors.inverse(), np.linalg.inv(A), tolerance)
    np.testing.assert_allclose(factors.logdet(), np.linalg.slogdet(A)[1], atol=n * tolerance)


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("bad", [np.zeros((3, 3)), -np.eye(3), np.full((3, 3), 0.7)])
def test_one_failure_leaves_the_rest_of_the_stack_alone(count, bad):
    A = covariances(np.random.default_rng(0), (count,), 3)
    healthy = BatchedCholesky(A)
    A[1] = bad
    factors = BatchedCholesky(A)
    assert np.flatnonzero(~factors.ok).tolist() == [1]
    for result in (
        lambda f: f.logdet(),
        lambda f: f.inverse(),
        lambda f: f.solve(np.ones(3)),
        lambda f: f.logpdf(np.ones(3)),
    ):
        assert np.isnan(result(factors)[1]).all()
        assert_close(result(factors)[factors.ok], result(healthy)[factors.ok])


def test_a_pivot_that_is_only_rounding_fails_but_mixed_units_do_not():
    assert not BatchedCholesky([[1, 1], [1, 1 + 2**-52]]).ok
    units = np.array([1e-30, 1e30])
    assert BatchedCholesky(np.outer(units, units) * [[1, 0.999], [0.999, 1]]).ok


def test_an_empty_stack_gives_empty_results():
    assert BatchedCholesky(np.empty((0, 2, 2))).logpdf(np.empty((0, 2))).shape == (0,)
    assert gaussian_logpdf(np.empty((0, 2)), 0, np.eye(2)).shape == (0,)


@seeded
@given(seeds, st.integers(1, 8), st.integers(1, 12))
def test_log_density_matches_scipy(seed, n, count):
    rng = np.random.default_rng(seed)
    cov, (x, mean) = covariances(rng, (count,), n, 5), rng.standard_normal((2, count, n))
    own = [stats.multivariate_normal.logpdf(*case) for case in zip(x, mean, cov, strict=True)]
    np.testing.assert_allclose(gaussian_logpdf(x, mean, cov), own, rtol=1e-9)
    shared = stats.multivariate_normal.logpdf(x, mean[0], cov[0])
    np.testing.assert_allclose(gaussian_logpdf(x, mean[0], cov[0]), shared, rtol=1e-9)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_log_density_changes_with_units_by_the_jacobian_alone(unit):
    rng = np.random.default_rng(3)
    cov, x = covariances(rng, (), 50), rng.standard_normal(50)
    expected = gaussian_logpdf(x, 0.5, cov) - 50 * np.log(unit)
    assert gaussian_logpdf(unit * x, unit * 0.5, unit**2 * cov) == pytest.approx(expected, 1e-12)


def test_float32_is_kept():
    x, cov = np.ones(2, np.float32), np.eye(2, dtype=np.float32)
    banded = BandedCholesky(x[None])
    results = gaussian_logpdf(x, 0, cov), banded.solve(x), banded.inverse_bands()
    assert {result.dtype.name for result in results} == {"float32"}


@pytest.mark.parametrize(
    ("x", "mean", "cov", "message"),
    [
        ([0, 0], 0, [np.eye(2), np.ones((2, 2))], r"found cov\[1\] singular"),
        ([0, 0], 0, -np.eye(2), "cov must be positive definite"),
        ([0], 0, np.eye(2), r"x must have shape \(\.\.\., 2\)"),
        ([0, 0], [0], np.eye(2), "mean must have shape"),
        (np.zeros((3, 2)), 0, [np.eye(2)] * 2, "leading axes of x, mean and cov"),
        ([0, np.nan], 0, np.eye(2), "x must be finite"),
    ],
)
def test_bad_densities_are_refused(x, mean, cov, message):
    with pytest.raises(ValueError, match=message):
        gaussian_logpdf(x, mean, cov)


def bands_of(A, n_bands, unused=0.0):
    bands = np.full((n_bands, len(A)), unused)
    for d in range(min(n_bands, len(A))):
        bands[d, : len(A) - d] = np.diagonal(A, -d)
    return bands


@seeded
@given(seeds, st.integers(1, 130), st.integers(1, 80), st.integers(0, 8))
def test_banded_factor_matches_the_dense_matrix(seed, n, n_bands, decades):
    rng = np.random.default_rng(seed)
    root = np.triu(np.tril(rng.standard_normal((n, n))), 1 - n_bands)
    A = root @ root.T
    A = A / np.linalg.norm(A, 2) + 10.0**-decades * np.eye(n)
    B, tolerance = rng.standard_normal((n, 2)), 1e-13 * 10**decades
    factor = BandedCholesky(bands_of(A, n_bands, unused=99.0))
    assert_close(factor.solve(B), np.linalg.solve(A, B), tolerance)
    assert_close(factor.inverse_bands(), bands_of(np.linalg.inv(A), n_bands), tolerance)
    assert factor.logdet() == pytest.approx(np.linalg.slogdet(A)[1], abs=n * tolerance)
    from_sparse = BandedCholesky.from_sparse(sparse.csr_array(A))
    assert len(from_sparse.lower) == min(n, n_bands)
    assert_close(from_sparse.solve(B[:, 0]), factor.solve(B)[:, 0], tolerance)


def test_a_long_autoregression_has_its_stationary_covariance():
    n, rho = 50_000, 0.9
    bands = np.array([np.r_[1, np.full(n - 2, 1 + rho**2), 1], np.full(n, -rho)]) / (1 - rho**2)
    factor = BandedCholesky(bands)
    np.testing.assert_allclose(factor.inverse_bands(), [np.ones(n), np.r_[[rho] * (n - 1), 0]])
    assert factor.logdet() == pytest.approx(-(n - 1) * np.log(1 - rho**2))


def test_repeated_sparse_entries_add_up_and_stored_zeros_do_not_widen_the_band():
    A = sparse.coo_array(([1.0, 3.0, 2.0, 0.0], ([0, 0, 1, 1], [0, 0, 1, 0])))
    np.testing.assert_allclose(BandedCholesky.from_sparse(A).lower, [[2, np.sqrt(2)]])
    assert A.nnz == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BandedCholesky([[1, 1, 1], [0, 2, 0]]), "indefinite at row 2"),
        (lambda: BandedCholesky([[1, 1 + 2**-52], [1, 0]]), "singular .* at row 1"),
        (lambda: BandedCholesky([1, 1]), "one diagonal per row"),
        (lambda: BandedCholesky([[1, 1]]).solve([1, 2, 3]), "B must have shape"),
        (lambda: BandedCholesky.from_sparse(sparse.eye_array(2, 3)), "A must be square"),
        (
            lambda: BandedCholesky.from_sparse(
                sparse.coo_array(([1.0], ([10**8], [0])), (10**9,) * 2)
            ),
            "near the diagonal",
        ),
    ],
)
def test_bad_band_matrices_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
