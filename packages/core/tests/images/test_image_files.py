"""Formats other than NIfTI, files as a shell lists them, and blank volumes."""

import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nilearn.maskers import NiftiMasker
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import netcdf_file

from neurobasis.core.images import expand_paths, group_files, inspect_images, read_images


def write_afni(stem, values, step=2.5, unit=77002):
    attributes = {
        "DATASET_RANK": [3, values.shape[3]],
        "DATASET_DIMENSIONS": values.shape[:3],
        "BRICK_TYPES": [3] * values.shape[3],
        "TAXIS_NUMS": [values.shape[3], 0, unit],
        "TAXIS_FLOATS": [0.0, step, 0.0],
        "DELTA": [1.0, 1.0, 1.0],
        "IJK_TO_DICOM_REAL": np.eye(4)[:3].ravel().tolist(),
    }
    text = "\ntype = string-attribute\nname = BYTEORDER_STRING\ncount = 10\n'LSB_FIRST~\n"
    for name, items in attributes.items():
        kind = "float" if isinstance(items[0], float) else "integer"
        text += f"\ntype = {kind}-attribute\nname = {name}\ncount = {len(items)}\n"
        text += " ".join(map(str, items)) + "\n"
    Path(f"{stem}.HEAD").write_text(text)
    Path(f"{stem}.BRIK").write_bytes(values.astype("<f4").tobytes("F"))


@pytest.mark.parametrize(
    ("kind", "name", "step", "t_r"),
    [
        (nibabel.MGHImage, "a.mgz", 720, 0.72),
        (nibabel.MGHImage, "a.mgz", 1000, 1),
        (nibabel.MGHImage, "a.mgz", 2, 2),  # As nibabel converts a NIfTI file.
        (nibabel.MGHImage, "a.mgz", 0, None),
        (nibabel.AnalyzeImage, "a.img", 2.4, 2.4),
        (nibabel.AnalyzeImage, "a.img", 2400, 2.4),
        (nibabel.AnalyzeImage, "a.img", 1, None),
        (nibabel.Nifti1Image, "a.nii", 2000, 2),
    ],
)
def test_repetition_times_without_a_unit(kind, name, step, t_r, tmp_path, series):
    image = kind(series, np.eye(4))
    image.header.set_zooms((1, 1, 1, step))
    image.to_filename(tmp_path / name)
    assert inspect_images(tmp_path / name).t_r == t_r


@pytest.mark.parametrize(("step", "unit", "t_r"), [(1.0, 77002, 1), (800.0, 77001, 0.8)])
def test_afni_pairs_are_read_once_with_their_repetition_time(step, unit, t_r, tmp_path, series):
    write_afni(tmp_path / "a+tlrc", series, step, unit)
    for given in (tmp_path, tmp_path / "a+tlrc.*", sorted(tmp_path.iterdir())):
        assert_array_equal(read_images(given).data, series.reshape(-1, 12).T)
        assert inspect_images(given).t_r == t_r
        assert group_files(given) == [(tmp_path / "a+tlrc.HEAD",)]


def test_runs_keep_their_own_repetition_times(tmp_path, series):
    write_afni(tmp_path / "a+orig", series, 2.0)
    write_afni(tmp_path / "b+orig", series, 3.0)
    assert inspect_images(tmp_path).t_r is None
    assert [inspect_images(files).t_r for files in group_files(tmp_path)] == [2, 3]


def test_analyze_pairs_are_read_once(tmp_path, series):
    for t in range(3):
        nibabel.Spm2AnalyzeImage(series[..., t], np.eye(4)).to_filename(tmp_path / f"f{t}.img")
    assert {file.suffix for file in tmp_path.iterdir()} == {".img", ".hdr", ".mat"}
    assert len(expand_paths(tmp_path / "f*")) == 3
    for given in (tmp_path / "f*", tmp_path / "f*.hdr", sorted(tmp_path.iterdir())):
        assert_array_equal(read_images(given).data, series[..., :3].reshape(-1, 3).T)


def test_time_is_the_first_axis_of_minc(tmp_path, series):
    steps = {"time": 2.5, "zspace": 4.0, "yspace": 3.0, "xspace": 2.0}
    with netcdf_file(tmp_path / "a.mnc", "w") as file:
        for (name, step), length in zip(steps.items(), series.T.shape, strict=True):
            file.createDimension(name, length)
            axis = file.createVariable(name, "d", ())
            axis.spacing, axis.step = "regular__", step
        for name in ("image-min", "image-max"):
            file.createVariable(name, "d", ())
        file.createVariable("image", "f", tuple(steps))[:] = series.T
    found = read_images(tmp_path / "a.mnc")
    assert_array_equal(found.data, series.T.reshape(12, -1))
    assert_array_equal(found.space.coords[-1], (np.array(series.shape[:3]) - 1) * [2, 3, 4])
    assert inspect_images(tmp_path / "a.mnc").t_r == 2.5


def test_minc2_without_h5py_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "a.mnc").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(2000))
    with pytest.raises(ValueError, match=r"a\.mnc\) is a MINC2 file.*pip install h5py"):
        read_images(tmp_path / "a.mnc")


@pytest.mark.parametrize("numbers", [(1, 10, 11, 2), (10, 11, 1, 2)], ids=["C", "en_US"])
def test_files_in_a_shells_order(numbers, tmp_path, image, series):
    for t in numbers:
        image(series[..., t]).to_filename(tmp_path / f"v{t}.nii")
    listed = [tmp_path / f"v{t}.nii" for t in numbers]
    for given in (listed, [listed, listed]):
        with pytest.raises(ValueError, match="sorted as text"):
            read_images(given)
    expected = series[..., sorted(numbers)].reshape(-1, 4).T
    assert_array_equal(read_images(group_files(listed)).data, expected)
    chosen = listed[::-1]  # No shell gives this order, so it is meant.
    assert group_files(chosen) == [(file,) for file in chosen]
    assert_array_equal(read_images(chosen).data, series[..., numbers[::-1]].reshape(-1, 4).T)


@pytest.mark.parametrize("route", ["default", "array", "smoothing", "resampling"])
def test_a_blank_volume_is_refused_by_name(route, tmp_path, image, series, mask):
    masks = {
        "default": None,
        "array": mask,
        "smoothing": NiftiMasker(image(mask), smoothing_fwhm=4, detrend=True, standardize=None),
        "resampling": NiftiMasker(image(mask), target_affine=4 * np.eye(3), standardize=None),
    }
    series += 1000
    image(series).to_filename(tmp_path / "run1.nii")
    series[..., -1] = 0
    image(series).to_filename(tmp_path / "run2.nii")
    with pytest.raises(ValueError, match=r"run2\.nii\), volume 12 of 12 is all zero"):
        read_images([tmp_path / "run2.nii", tmp_path / "run1.nii"], mask=masks[route])


def test_a_blank_file_among_single_volumes_is_named(tmp_path, image, series):
    series[..., 1] = 0
    for t in range(3):
        image(series[..., t]).to_filename(tmp_path / f"v{t}.nii")
    with pytest.raises(ValueError, match=r"v1\.nii\) is all zero"):
        read_images(tmp_path)


def test_zeros_in_a_small_mask_are_no_blank_volume(image, series):
    series[0, 0, :2, 4] = 0
    space = read_images(image(series)).space
    corner = np.zeros(space.shape, dtype=bool)
    corner[0, 0, :2] = True
    found = read_images(image(series), space=replace(space, mask=corner))
    assert_allclose(found.data, series[corner].T)
