"""Blocks share their operators, and workers read their own files."""

import pickle

import joblib
import nibabel as nib
import numpy as np
import pytest
import ridge_reference as dense
from nilearn.maskers import NiftiMasker
from numpy.testing import assert_allclose, assert_array_equal

from neurobasis.core.images.sources import VolumeSource
from neurobasis.encoding import (
    BandedRidgeCV,
    banded_ridge_model,
    feature_sets_design,
    run_banded_ridge,
)
from neurobasis.encoding._math import blocks as blocks_math

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.encoding.SelectionWarning")
RUNS = np.arange(80) // 20
X, Y = dense.simulate(80, (2, 3), 60)
DESIGN = feature_sets_design(dense.bands_of(X, (2, 3)), runs=RUNS)


@pytest.fixture
def small_blocks(monkeypatch):
    def start(size):
        def blocks(plan, count):
            return [slice(first, min(first + size, count)) for first in range(0, count, size)]

        monkeypatch.setattr(blocks_math.Plan, "blocks", blocks)

    return start


@pytest.mark.parametrize("widths", [(2, 3), (14, 16), (40, 50)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"search": "adaptive", "scale": False}, {"search": "adaptive"}, {"theta_scope": "shared"}],
)
def test_more_blocks_change_nothing_and_need_no_more_factors(widths, settings, small_blocks):
    X, Y = dense.simulate(80, widths, 30)
    design = feature_sets_design(dense.bands_of(X, widths), runs=RUNS)
    settings = {"delta_sets": "a", "return_predictions": True, "alphas": [1, 9, 99, 999]} | settings
    model = banded_ridge_model(Y, design, theta_grid_points=4, **settings)
    one = run_banded_ridge(model)
    small_blocks(11)
    three = run_banded_ridge(model)
    assert (one.provenance["n_blocks"], three.provenance["n_blocks"]) == (1, 3)
    assert three.provenance["n_fits"] <= one.provenance["n_fits"]
    assert_allclose(three.summary(), one.summary(), atol=1e-10)
    assert_allclose(three.predictions, one.predictions, atol=1e-10)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = Y + 50
    values[:, 7] = 50
    for run in range(4):
        volumes = values[run == RUNS].T.reshape(5, 4, 3, 20).astype(np.float32)
        nib.Nifti1Image(volumes, np.eye(4)).to_filename(f"run{run}.nii.gz")
    return "run?.nii.gz"


@pytest.mark.parametrize("zscore", [False, True])
@pytest.mark.parametrize("smooth", [False, True])
def test_each_worker_reads_each_file_once(files, zscore, smooth, small_blocks, monkeypatch):
    everywhere = nib.Nifti1Image(np.ones((5, 4, 3), np.uint8), np.eye(4))
    mask = NiftiMasker(everywhere, smoothing_fwhm=1.5, standardize=None) if smooth else None
    model = banded_ridge_model(files, DESIGN, zscore_runs=zscore, mask=mask)
    serial, opened, blocks = run_banded_ridge(model), [], VolumeSource.blocks

    def spy(source, *arguments, **options):
        opened.append(source.label)
        return blocks(source, *arguments, **options)

    monkeypatch.setattr(VolumeSource, "blocks", spy)
    monkeypatch.chdir("..")
    small_blocks(8)
    with joblib.parallel_config(backend="threading"):
        shared = run_banded_ridge(model, n_jobs=2)
    assert len(opened) == 2 * 4
    assert_array_equal(shared.chosen["full"], serial.chosen["full"])
    assert_allclose(shared.metrics, serial.metrics, atol=1e-5)
    assert (
        len(pickle.dumps(model.responses.reader(np.arange(60)))) < model.responses.data.nbytes / 2
    )


def test_the_estimators_workers_read_lists_of_runs_and_volumes(files):
    volumes = []
    for t, volume in enumerate(nib.four_to_three(nib.load("run0.nii.gz"))):
        volume.to_filename(f"volume{t}.nii")
        volumes.append(f"volume{t}.nii")
    expected = BandedRidgeCV().fit(X, files).predict(X)
    for first in (volumes, "volume*.nii", nib.load("run0.nii.gz")):
        with joblib.parallel_config(backend="threading"):
            ridge = BandedRidgeCV(n_jobs=2).fit(X, [first, "run[12].nii.gz", "run3.nii.gz"])
        assert_allclose(ridge.predict(X), expected, rtol=1e-5)


def test_a_file_that_has_changed_is_refused(files):
    model = banded_ridge_model(files, DESIGN)
    nib.load("run0.nii.gz").to_filename("run2.nii.gz")
    with joblib.parallel_config(backend="threading"), pytest.raises(ValueError, match="other val"):
        run_banded_ridge(model, n_jobs=2)
