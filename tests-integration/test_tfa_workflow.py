"""From an image on disk to factors, through tfa, core's command and core's archive."""

import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy.spatial.distance import cdist

from neurobasis.core import load
from neurobasis.core.linalg import solve_psd
from neurobasis.tfa import TFA

AFFINE = np.array([[-3.0, 0, 0, 24], [0, 3, 0, -30], [0, 0, 4, -10], [0, 0, 0, 1]])
SHAPE = (16, 18, 12)
CENTERS = np.array([[12.0, -18, 2], [-10, -14, 20], [2, 10, 12]])


def neurobasis(*arguments):
    program = Path(sys.executable).with_name("neurobasis")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def bold(tmp_path_factory):
    rng = np.random.default_rng(0)
    coords = apply_affine(AFFINE, np.argwhere(np.ones(SHAPE)))
    factors = np.exp(-cdist(CENTERS, coords, "sqeuclidean") / 50)
    X = 1000 + 10 * rng.standard_normal((80, 3)) @ factors + rng.normal(0, 5, (80, len(coords)))
    path = tmp_path_factory.mktemp("input") / "bold.nii.gz"
    nibabel.Nifti1Image(X.T.reshape(*SHAPE, -1).astype(np.float32), AFFINE).to_filename(path)
    return path


@pytest.fixture(scope="module")
def out(bold, tmp_path_factory):
    folder = tmp_path_factory.mktemp("output") / "fit"
    done = neurobasis("tfa", "fit", bold, "--factors", 3, "--out", folder)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_commands_model_opens_in_python_with_the_planted_centres(bold, out):

    model = load(out / "model.zip")
    assert cdist(CENTERS, model.centers_).min(axis=1).max() < 1.0
    np.testing.assert_allclose(model.factors_img_.affine, AFFINE)
    np.testing.assert_allclose(model.transform(bold), model.weights_, atol=1e-3)


def test_a_refused_command_exits_2_with_one_line_and_keeps_earlier_outputs(bold, out, tmp_path):
    truncated = tmp_path / "truncated.nii.gz"
    truncated.write_bytes(bold.read_bytes()[:20_000])
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    done = neurobasis("tfa", "fit", truncated, "--factors", 3, "--out", out)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert "truncated.nii.gz" in done.stderr
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_cores_solver_gives_tfas_ridge_weights(bold):
    X = nibabel.load(bold).get_fdata().reshape(-1, 80).T / 10 - 100
    coords = apply_affine(AFFINE, np.argwhere(np.ones(SHAPE)))
    model = TFA(n_factors=3, standardize=False, mode="exact", random_state=0).fit(X, coords=coords)
    F = model.factors_
    expected = solve_psd(F @ F.T + X.var() * np.eye(3), F @ X.T).T
    np.testing.assert_allclose(model.weights_, expected, rtol=1e-8, atol=1e-8)
