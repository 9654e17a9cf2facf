"""Memory maps on workers, and devices that run out of memory (mocked: no GPU is needed)."""

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose

from neurobasis.encoding import BandedRidgeCV
from neurobasis.encoding._math import factors, workspace


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((80, 5))
    return X, X @ rng.standard_normal((5, 12)) + 0.7 * rng.standard_normal((80, 12))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_transposed_memory_map_gives_the_same_fit_on_workers(data, tmp_path, order):
    X, Y = data
    np.save(tmp_path / "Y.npy", np.asarray(Y.T, order=order))
    mapped = np.load(tmp_path / "Y.npy", mmap_mode="r").T
    fit = BandedRidgeCV(n_jobs=2).fit(X, mapped)
    assert_allclose(fit.coef_, BandedRidgeCV().fit(X, Y).coef_, rtol=1e-9)
    assert fit.score(X, Y) > 0.7


def fail_cholesky(monkeypatch, error):
    def cholesky(matrix):
        raise error

    monkeypatch.setattr(array_api_strict.linalg, "cholesky", cholesky)


def test_pytorchs_failed_cholesky_is_recognised(monkeypatch):
    fail_cholesky(monkeypatch, type("_LinAlgError", (RuntimeError,), {})("not positive-definite"))
    assert factors.inverse_cholesky(array_api_strict, array_api_strict.eye(3)) is None


def test_a_full_gpu_is_refused_and_not_taken_for_a_failed_cholesky(data, monkeypatch):
    fail_cholesky(monkeypatch, RuntimeError("CUDA out of memory. Tried to allocate 2.87 GiB"))
    gpu = array_api_strict, array_api_strict.Device("CPU_DEVICE")
    monkeypatch.setattr(workspace, "namespace_for", lambda device: gpu if device else (np, "cpu"))
    with pytest.raises(ValueError, match=r"12 responses on cuda needs more .* memory_limit_mb"):
        BandedRidgeCV(alphas=[1.0], solver="direct", device="cuda").fit(*data)
