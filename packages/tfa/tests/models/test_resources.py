"""Memory maps on workers, a full temporary folder, and devices (mocked: no GPU is needed)."""

import re
import sys
import tempfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

from neurobasis.tfa import HTFA, make_htfa_data
from neurobasis.tfa._math.products import Backend

SETTINGS = {"n_factors": 2, "standardize": False, "prior_strength": 1.0, "random_state": 0}


@pytest.fixture(scope="module")
def study():
    return make_htfa_data((12, 12), n_subjects=2, n_samples=30, n_factors=2, random_state=0)


def test_transposed_memory_maps_give_the_same_fit_on_workers(study, tmp_path):
    def mapped(name, values):
        np.save(tmp_path / f"{name}.npy", np.ascontiguousarray(values.T))
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r").T

    data = [mapped(i, values) for i, values in enumerate(study.data)]
    coords = mapped("coords", study.coords)
    one, two = (HTFA(**SETTINGS, n_jobs=n).fit(data, coords=coords) for n in (1, 2))
    assert_allclose(two.centers_, one.centers_, rtol=1e-9)
    assert_allclose(two.weights_, one.weights_, rtol=1e-9)
    assert_allclose(two.subjects_[0].coords_, study.coords)


def test_a_full_temporary_folder_is_named_with_the_cause(study, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # A cut-off cache would be kept.
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    message = rf"temporary folder {re.escape(str(tmp_path))}: File too large\..* set TMPDIR"
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, before[1]))
    try:
        with pytest.raises(OSError, match=message):
            HTFA(**SETTINGS).fit(study.data, coords=study.coords)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())


def test_a_full_gpu_is_refused(study, monkeypatch):
    put = Backend.put

    def put_unless_on_gpu(self, array):
        if self.device == "cuda":
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.87 GiB")
        return put(self, array)

    monkeypatch.setattr("neurobasis.core.arrays._torch_namespace", lambda device: (np, device))
    monkeypatch.setattr(Backend, "put", put_unless_on_gpu)
    with pytest.raises(ValueError, match="Subject 0: Fitting factors on cuda needs more memory"):
        HTFA(**SETTINGS, device="cuda").fit(study.data, coords=study.coords)


def test_a_device_that_the_workers_lack_is_refused_before_any_subject_is_read(tmp_path):
    with pytest.raises((ValueError, ImportError), match=r"cuda:999|torch is not installed"):
        HTFA(**SETTINGS, device="cuda:999", n_jobs=2).fit([tmp_path / "a.nii", tmp_path / "b.nii"])
