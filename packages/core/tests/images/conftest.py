import os
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def affine():
    """Oblique, anisotropic and mirrored."""
    c, s = np.cos(0.3), np.sin(0.3)
    matrix = np.eye(4)
    matrix[:3, :3] = np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]]) @ np.diag([-2.0, 2.5, 3.0])
    matrix[:3, 3] = [10, -20, 5]
    return matrix


@pytest.fixture
def series():
    return np.random.default_rng(0).standard_normal((6, 7, 5, 12)).astype(np.float32)


@pytest.fixture
def mask():
    return np.random.default_rng(1).random((6, 7, 5)) < 0.6


@pytest.fixture
def image(affine):
    import nibabel

    return lambda values, matrix=affine: nibabel.Nifti1Image(
        values.astype(np.uint8) if values.dtype == bool else values, matrix
    )


@pytest.fixture
def fmri():
    if "NEUROBASIS_TEST_DATA" not in os.environ:
        pytest.skip("NEUROBASIS_TEST_DATA does not name the real recordings")
    return Path(os.environ["NEUROBASIS_TEST_DATA"]) / "fmri"
