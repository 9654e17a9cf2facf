import dataclasses
import functools
import zipfile

import nibabel as nib
import numpy as np
import pytest
from nilearn import maskers
from nilearn.surface import InMemoryMesh, SurfaceImage
from sklearn.base import clone
from sklearn.model_selection import KFold

from neurobasis.core import load
from neurobasis.core.archive import StoredName
from neurobasis.core.folds import Fold


def test_nested_results_come_back_as_their_classes(toy, tmp_path):
    result = toy.Result({"kernel": toy.Kernel(2.0), "fold": toy.Pair(1, 2), 3: toy.Status.DONE})
    result.save(tmp_path / "new" / "result")
    loaded = load(tmp_path / "new" / "result")
    assert loaded == result
    assert loaded.value["kernel"](4.0) == 2.0
    assert loaded.value["fold"].test == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        loaded.label = "other"


def test_estimator_keeps_attributes_but_not_cached_values(toy, reloaded):
    model = toy.Model(scale=3.0).fit(np.arange(6.0).reshape(3, 2))
    assert model.scaled_.tolist() == [6, 9]
    loaded = reloaded(model)
    assert set(vars(loaded)) == {"scale", "mean_", "_n"}
    assert loaded.scaled_.tolist() == [6, 9]
    assert clone(loaded).get_params() == {"scale": 3.0}


def test_shared_parts_are_stored_once(toy, tmp_path):
    coords = np.random.default_rng(0).random((1000, 3))
    kernel = toy.Kernel(1.0)
    toy.Result([toy.Result((coords, kernel)) for _ in range(20)]).save(tmp_path / "group")
    assert (tmp_path / "group").stat().st_size < 1.1 * coords.nbytes
    first, *_, last = load(tmp_path / "group").value
    assert first.value[0] is last.value[0]
    assert first.value[1] is last.value[1]


def test_folds_are_stored_as_indices(reloaded):
    fold = reloaded(Fold(np.arange(3), np.arange(3, 5)))
    assert (fold.train.tolist(), fold.test.tolist()) == ([0, 1, 2], [3, 4])


def test_read_only_arrays_stay_so(reloaded):
    locked = np.ones(3)
    locked.flags.writeable = False
    assert [array.flags.writeable for array in reloaded([locked, np.ones(3)])] == [False, True]


def test_equal_results_give_equal_files_that_numpy_opens(toy, tmp_path):
    for name in "ab":
        toy.Result(np.arange(3)).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with np.load(tmp_path / "a") as arrays:
        assert arrays["arrays/0"].tolist() == [0, 1, 2]


def test_code_is_stored_by_name_only(reloaded, tmp_path):
    class Custom(KFold):
        pass

    bound = functools.partial(np.linalg.norm, key="secret")
    function, splitter, folds = reloaded([bound, Custom(), KFold().split(range(9))])
    assert function == StoredName("numpy.linalg.norm")
    assert splitter.name.endswith("Custom")
    assert isinstance(folds, StoredName)
    with zipfile.ZipFile(tmp_path / "value.zip") as archive:
        assert b"secret" not in archive.read("content.json")
    with pytest.raises(TypeError, match="saved by name only"):
        function(1)
    with pytest.raises(TypeError, match="saved by name only"):
        splitter.split([1])


def test_unstorable_part_is_named_and_the_earlier_file_survives(toy, tmp_path):
    path = tmp_path / "result"
    toy.Result(1).save(path)
    with pytest.raises(TypeError, match=r"Result\.value\.slow: .*Unregistered is not registered"):
        toy.Result({"slow": toy.Unregistered(1.0)}).save(path)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        toy.Result(loop).save(path)
    assert load(path) == toy.Result(1)
    assert list(tmp_path.iterdir()) == [path]


@pytest.fixture
def bold():
    return nib.Nifti1Image(np.random.default_rng(0).random((6, 6, 6, 5)), np.diag([2, 2, 2, 1.0]))


def test_scaled_image_outlives_its_file(bold, reloaded, tmp_path):
    bold.set_data_dtype(np.int16)
    bold.to_filename(tmp_path / "bold.nii.gz")
    image = nib.load(tmp_path / "bold.nii.gz")
    expected, loaded = image.get_fdata(), reloaded(image)
    (tmp_path / "bold.nii.gz").unlink()
    np.testing.assert_array_equal(loaded.get_fdata(), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["resampling", "labels", "spheres"])
def test_masker_outlives_its_mask_file(kind, bold, reloaded, tmp_path):
    labels = np.zeros((6, 6, 6), "i2")
    labels[1:3, 1:5, 1:5] = 1
    labels[3:5, 1:5, 1:5] = 2 if kind == "labels" else 1
    path = tmp_path / "mask.nii"
    nib.Nifti1Image(labels, bold.affine).to_filename(path)
    masker = {
        "resampling": maskers.NiftiMasker(path, target_affine=np.eye(3) * 3),
        "labels": maskers.NiftiLabelsMasker(path, labels=["Background", "a", "b"]),
        "spheres": maskers.NiftiSpheresMasker([(4, 4, 4)], radius=3, mask_img=path),
    }[kind]
    expected = masker.set_params(standardize=None, detrend=True).fit().transform(bold)
    loaded = reloaded(masker)
    path.unlink()
    np.testing.assert_array_equal(reloaded(loaded).transform(bold), expected)


def test_surface_masker(reloaded):
    mesh = InMemoryMesh(np.eye(3), np.array([[0, 1, 2]]))
    parts = {"left": np.arange(6.0).reshape(3, 2), "right": np.ones((3, 2))}
    image = SurfaceImage({"left": mesh, "right": mesh}, parts)
    masker = maskers.SurfaceMasker(standardize=None).fit(image)
    loaded = reloaded(masker)
    restored = loaded.inverse_transform(loaded.transform(image))
    np.testing.assert_array_equal(restored.data.parts["left"], parts["left"])


def test_unfitted_masker_keeps_its_settings(reloaded):
    assert reloaded(maskers.NiftiMasker(smoothing_fwhm=6)).smoothing_fwhm == 6
