import nibabel
import numpy as np
import pytest
from nilearn.datasets import load_mni152_brain_mask
from nilearn.image import resample_img
from nilearn.maskers import NiftiMasker
from numpy.testing import assert_array_equal

from neurobasis.core.images import inspect_images, mni152_mask, mni152_space, read_images


@pytest.fixture
def head():
    radius = np.linalg.norm(np.indices((16, 16, 16)) - 7.5, axis=0)
    return radius < 6


@pytest.mark.parametrize("unit", [1e-6, 1, 1e4])
@pytest.mark.parametrize("noise", [5, 60])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, :, 7:8]], ids=["volume", "slice"])
def test_default_mask_drops_magnitude_noise(unit, noise, part, image, head):
    rng = np.random.default_rng(0)
    tissue = head * rng.uniform(400, 1000, head.shape)
    real, imaginary = noise * rng.standard_normal((2, *head.shape, 30))
    raw = unit * np.hypot(tissue[..., None] + real, imaginary)
    raw[0] = 0  # Registration leaves zeros beyond the field of view.
    assert_array_equal(read_images(image(raw[part])).space.mask, head[part])


@pytest.mark.parametrize("kind", ["raw", "demeaned", "contrasts", "positive maps", "one map"])
@pytest.mark.parametrize("outside", [0, np.nan])
def test_default_mask_keeps_masked_data_whole(kind, outside, image, head):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((*head.shape, 30))
    blob = np.exp(-((np.indices(head.shape) - 6.0) ** 2).sum(axis=0) / 8)[..., None]
    values = {
        "raw": rng.uniform(200, 1000, (*head.shape, 1)) + noise,
        "demeaned": noise - noise.mean(axis=-1, keepdims=True),
        "contrasts": 2 * blob + noise,
        "positive maps": blob * rng.exponential(size=30),
        "one map": blob,
    }[kind]
    masked = read_images(image(np.where(head[..., None], values, outside)))
    assert_array_equal(masked.space.mask, head)


def test_default_mask_needs_data_in_every_run(image, series):
    other = series.copy()
    other[0, 0, 1] = 0
    other[0, 0, 2, 5] = np.inf
    series[0, 0, 3] = 7  # A constant voxel is data.
    mask = read_images([image(series), image(other)]).space.mask
    assert np.argwhere(~mask).tolist() == [[0, 0, 1], [0, 0, 2]]
    with pytest.raises(ValueError, match="no voxel"):
        read_images(image(0 * series))


def test_forms_of_a_mask_agree(tmp_path, image, series, mask):
    stored = image(mask.astype(float))
    stored.set_data_dtype(np.int16)
    stored.to_filename(tmp_path / "mask.nii.gz")
    mask_forms = [
        tmp_path / "mask.nii.gz",
        image(mask[..., None]),
        image(np.where(mask, 1.0, np.nan)),
        image(mask).as_reoriented(np.array([[1, -1], [2, 1], [0, -1]])),
        mask * np.arange(1, 6),
    ]
    for form in mask_forms:
        assert_array_equal(read_images(image(series), mask=form).space.mask, mask)


def test_bad_masks(image, series, mask, affine):
    shifted, far = affine.copy(), np.eye(4)
    shifted[0, 3] += 0.7
    far[:3, 3] = 500
    for bad, error, message in [
        (image(mask & False), ValueError, "mask is empty"),
        (image(mask, shifted), ValueError, "another grid"),
        (image(mask, affine * [2, 2, 2, 1]), ValueError, "another grid"),
        (image(np.pad(mask, 1, constant_values=True)), ValueError, "another grid"),
        (image(series), ValueError, "12 volumes"),
        (image(series[..., 0]), ValueError, "Threshold"),
        (mask.T, ValueError, "mask has shape"),
        ("mni", ValueError, "'mni152'"),
        ("absent.nii", FileNotFoundError, "absent.nii"),
        ({}, TypeError, "mask is a dict"),
    ]:
        for function in (inspect_images, read_images):
            with pytest.raises(error, match=message):
                function(image(series), mask=bad)
    with pytest.raises(ValueError, match="MNI space"):
        read_images(image(series, far), mask="mni152")


def test_a_mask_in_the_folder_of_maps_is_not_read_as_a_map(tmp_path, image, series, mask):
    image(series[..., 0]).to_filename(tmp_path / "con1.nii")
    image(mask).to_filename(tmp_path / "mask.nii")
    with pytest.raises(ValueError, match="also among the volumes"):
        read_images(tmp_path, mask=tmp_path / "mask.nii")


def test_nan_inside_a_given_mask(image, series, mask):
    broken = series.copy()
    broken[(*np.argwhere(mask)[0], 3)] = np.nan
    with pytest.raises(ValueError, match=r"images\[1\] has NaN .* inside the mask: 1 of"):
        read_images([image(series), image(broken)], mask=mask)
    with pytest.raises(ValueError, match="inside the mask"):
        read_images(image(broken), mask=NiftiMasker(image(mask), smoothing_fwhm=4))
    assert_array_equal(
        read_images(image(broken), mask=mask, allow_nonfinite=True).data, broken[mask].T
    )


def test_mni_mask_is_nilearns(affine):
    reference = load_mni152_brain_mask(resolution=2)
    assert_array_equal(mni152_space(2).mask, reference.get_fdata() > 0)
    assert_array_equal(mni152_space(2).affine, reference.affine)
    affine[:3, :3] *= 1.37
    expected = resample_img(reference, affine, (40, 40, 20), interpolation="nearest").get_fdata()
    assert 0.1 < expected.mean() < 0.9
    assert_array_equal(mni152_mask((40, 40, 20), affine), expected > 0)


def test_mni_mask_leaves_out_what_was_not_scanned(image):
    space = mni152_space(8)
    values = np.random.default_rng(0).standard_normal((*space.shape, 4)).astype(np.float32)
    values[:, :, :5], values[:, :, -8:] = np.nan, 0
    masked = read_images(image(values, space.affine), mask="mni152")
    expected = space.mask & (np.nan_to_num(values[..., 0]) != 0)
    assert_array_equal(masked.space.mask, expected)
    assert_array_equal(masked.data, values[expected].T)


def test_default_mask_on_real_recordings(fmri):
    def given(name):
        return nibabel.load(fmri / name).get_fdata() > 0

    slices = read_images(fmri / "haxby/run*_slice.nii.gz")
    assert_array_equal(slices.space.mask, given("haxby/mask_slice.nii.gz"))
    assert inspect_images(fmri / "haxby/run*_slice.nii.gz").t_r == 2.5
    assert read_images(fmri / "pyhrf/bold.nii.gz").data.shape == (128, 6443)

    contrasts = nibabel.load(fmri / "wager2008/contrasts.nii.gz")
    finite = np.isfinite(contrasts.get_fdata()).all(axis=-1)
    assert_array_equal(read_images(contrasts).space.mask, finite)
    assert read_images(contrasts, mask="mni152").data.shape == (30, 34711)

    for name, air, brain in [("ds003/sub-01_bold", 40, 150), ("haxby/run01_25mm", 120, 400)]:
        head = nibabel.load(fmri / f"{name}.nii.gz")
        mask, mean = read_images(head).space.mask, head.get_fdata().mean(axis=-1)
        assert mask[mean > brain].all()
        assert not mask[mean < air].any()


def test_one_damaged_volume_does_not_shrink_the_default_mask_unnoticed(image, series):
    series[:, :, 1:, 5] = np.nan
    with pytest.warns(UserWarning, match="Only 42 of the 210 voxels"):
        assert read_images(image(series)).space.n_voxels == 42
