import gzip
import subprocess
import sys
import tracemalloc

import nibabel
import numpy as np
import pytest
from nilearn.maskers import NiftiLabelsMasker, NiftiMasker, SurfaceMasker
from nilearn.surface import InMemoryMesh, SurfaceImage
from numpy.testing import assert_allclose, assert_array_equal

from neurobasis.core import load
from neurobasis.core.archive import save
from neurobasis.core.images import inspect_images, read_images, screening, sources


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "A.NII", "a.img", "a.mgz"])
@pytest.mark.parametrize("route", ["given mask", "one pass", "two passes"])
def test_files_read_in_blocks_equal_plain_indexing(
    name, route, tmp_path, monkeypatch, image, series, mask
):
    monkeypatch.setattr(sources, "_BLOCK_VALUES", 5 * mask.size)
    if route == "two passes":
        monkeypatch.setattr(screening, "_KEPT_BYTES", 4000)
    series[~mask] = 0
    series[(*np.argwhere(mask)[3], slice(5))] = 0  # Blank in the first block only.
    nibabel.save(image(series), tmp_path / name)
    for given in (tmp_path / name, nibabel.load(tmp_path / name), image(series)):
        masked = read_images(given, mask=mask if route == "given mask" else None)
        assert masked.data.dtype == np.float32
        assert_array_equal(masked.data, series[mask].T)


def test_coordinates_and_maps_follow_an_oblique_affine(tmp_path, image, series, mask, affine):
    masked = read_images(image(series), mask=image(mask))
    assert_allclose(masked.space.coords, nibabel.affines.apply_affine(affine, np.argwhere(mask)))
    masked.space.to_image(masked.data, t_r=0.8).to_filename(tmp_path / "back.nii")
    back = nibabel.load(tmp_path / "back.nii")
    assert_allclose(back.affine, affine, atol=1e-6)
    assert_array_equal(back.get_fdata(), np.where(mask[..., None], series, np.nan))
    assert inspect_images(back).t_r == 0.8
    assert masked.space.to_image(masked.data[0]).shape == mask.shape
    assert_array_equal(masked.space.masker().transform(image(series)), masked.data)
    with pytest.raises(ValueError, match="maps has shape"):
        masked.space.to_image(masked.data.T)


def test_scaled_integers_are_scaled_and_their_background_is_found(tmp_path, image, series, mask):
    mask[np.ix_(*[[0, -1]] * 3)] = False
    scaled = image(series * mask[..., None])
    scaled.set_data_dtype(np.int16)
    scaled.to_filename(tmp_path / "a.nii.gz")
    expected = nibabel.load(tmp_path / "a.nii.gz").get_fdata()
    assert expected[0, 0, 0, 0] != 0
    assert_allclose(read_images(tmp_path / "a.nii.gz").data, expected[mask].T, rtol=1e-6)


def test_header_units(image, series, affine):
    given = image(series, affine * [[1e-3], [1e-3], [1e-3], [1]])
    assert inspect_images(given).t_r is None
    given.header.set_xyzt_units("meter", "msec")
    given.header["pixdim"][4] = 2500
    headers = inspect_images([given, given])
    assert (headers.t_r, headers.run_lengths) == (2.5, (12, 12))
    assert_allclose(headers.grid.affine, affine)


def test_lists_folders_and_patterns(tmp_path, image, series):
    whole = read_images(image(series)).data
    volumes = [image(series[..., t]) for t in range(12)]
    for t, volume in enumerate(volumes):
        volume.to_filename(tmp_path / f"vol{t}.nii")
    (tmp_path / "._vol0.nii").write_text("left by macOS")
    (tmp_path / "notes.txt").write_text("")
    for given, lengths in [
        (volumes, [12]),
        (tmp_path, [12]),
        (str(tmp_path / "vol*.nii"), [12]),
        (image(series[:, :, :, None]), [12]),
        ([volumes[:5], volumes[5:]], [5, 7]),
        ([image(series[..., :4]), image(series[..., 4:])], [4, 8]),
    ]:
        masked = read_images(given)
        assert_array_equal(masked.data, whole)
        assert np.bincount(masked.runs).tolist() == lengths


@pytest.mark.parametrize("listed", [False, True])
def test_series_in_a_folder_stay_separate_runs(listed, tmp_path, image, series):
    given = [tmp_path] if listed else tmp_path
    image(series).to_filename(tmp_path / "run10.nii")
    image(series[..., :5]).to_filename(tmp_path / "run2.nii")
    assert inspect_images(given).run_lengths == (5, 12)
    image(series[..., 0]).to_filename(tmp_path / "mean.nii")
    with pytest.raises(ValueError, match=r"mean\.nii\) is a single volume"):
        read_images(given)


def test_bad_images_are_named(tmp_path, image, series, affine):
    (tmp_path / "text.nii").write_text("not an image")
    flat = image(series)
    flat.set_sform(np.diag([1, 1, 0, 1]))
    for given, error, message in [
        (tmp_path / "absent.nii", FileNotFoundError, "absent.nii"),
        (tmp_path / "text.nii", ValueError, "text.nii.*cannot be read"),
        ([], ValueError, "empty"),
        (series, TypeError, "is a ndarray"),
        (flat, ValueError, "affine"),
        (image(series.astype(np.complex64)), ValueError, "complex64"),
        (image(series.reshape(6, 7, 5, 4, 3)), ValueError, "4-D series"),
        ([image(series), image(series[1:])], ValueError, r"images\[1\] has 5x7x5"),
        ([image(series), image(series, affine * [1, -1, 1, 1])], ValueError, "one grid"),
        ([image(series), image(series[..., 0])], ValueError, r"images\[1\] is a single volume"),
    ]:
        for function in (inspect_images, read_images):
            with pytest.raises(error, match=message):
                function(given)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kept", [0, 100, 5000, -5])
def test_truncated_files(name, kept, tmp_path, image, series):
    path = tmp_path / name
    image(series).to_filename(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"a\.nii.*truncated"):
        read_images(path)


def test_a_flipped_bit_in_a_compressed_file_is_noticed(tmp_path, image, series):
    path = tmp_path / "a.nii.gz"
    image(series).to_filename(path)
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        read_images(path)


def test_reading_needs_little_more_than_the_result(tmp_path, monkeypatch, image):
    monkeypatch.setattr(sources, "_BLOCK_VALUES", 2**15)
    monkeypatch.setattr(screening, "_KEPT_BYTES", 2**16)
    values = np.zeros((24, 24, 24, 300), dtype=np.int16)
    values[4:20, 4:20, 4:20] = np.arange(1, 301)
    image(values).to_filename(tmp_path / "a.nii.gz")
    tracemalloc.start()
    data = read_images(tmp_path / "a.nii.gz").data
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.shape == (300, 16**3)
    assert peak < 1.4 * data.nbytes


def test_nilearn_is_not_imported_for_files(tmp_path, image, series):
    image(series).to_filename(tmp_path / "a.nii")
    code = (
        "import sys; from neurobasis.core.images import read_images;"
        "read_images(sys.argv[1]).space.mask_img; sys.exit('nilearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.nii"], check=True)


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"smoothing_fwhm": 5},
        {"detrend": True, "standardize": "zscore_sample", "high_pass": 0.05, "t_r": 2},
        {"target_affine": np.diag([4.0, 4, 4])},
    ],
)
@pytest.mark.filterwarnings("ignore:imgs are being resampled")
def test_maskers_are_honoured_and_saved(fitted, settings, tmp_path, image, mask):
    values = np.random.default_rng(0).standard_normal((*mask.shape, 80)).astype(np.float32)
    runs = [image(values[..., :40]), image(values[..., 40:])]
    given, reference = (NiftiMasker(image(mask), **{"standardize": None, **settings}) for _ in "ab")
    expected = np.vstack([reference.fit().transform(run) for run in runs])
    masked = read_images(runs, mask=given.fit() if fitted else given)
    assert hasattr(given, "mask_img_") == fitted
    assert_allclose(masked.data, expected, atol=1e-4)
    save(masked.space, tmp_path / "space.zip")
    again = read_images(image(values), space=load(tmp_path / "space.zip"), runs=masked.runs)
    assert_allclose(again.data, expected, atol=1e-4)


def test_a_default_masker_finds_its_own_mask(image, series):
    values = np.pad(series, [(2, 2)] * 3 + [(0, 0)])
    assert_array_equal(
        read_images(image(values), mask=NiftiMasker()).data, series.reshape(-1, 12).T
    )
    with pytest.raises(TypeError, match="need a NiftiMasker"):
        read_images(image(values), mask=NiftiLabelsMasker())


def test_a_space_refuses_images_on_another_grid(image, series, mask):
    space = read_images(image(series), mask=mask).space
    assert_array_equal(read_images(image(2 * series), space=space).data, 2 * series[mask].T)
    with pytest.raises(ValueError, match="Resample the images"):
        read_images(image(series, np.eye(4)), space=space)


def test_surfaces(tmp_path):
    rng = np.random.default_rng(0)
    sizes = {"left": 4, "right": 5}
    mesh = {s: InMemoryMesh(rng.random((n, 3)), np.array([[0, 1, 2]])) for s, n in sizes.items()}
    parts = {side: rng.standard_normal((n, 6)) for side, n in sizes.items()}
    parts["left"][1] = 0
    surface = SurfaceImage(mesh, parts)
    inside = np.arange(9) != 1
    expected = np.vstack(list(parts.values()))[inside].T
    masked = read_images([surface, surface])
    assert_allclose(masked.data, np.vstack([expected, expected]), rtol=1e-6)
    save(masked.space, tmp_path / "space.zip")
    space = load(tmp_path / "space.zip")
    assert_array_equal(space.coords, np.vstack([m.coordinates for m in mesh.values()])[inside])
    assert_allclose(space.to_image(expected).data.parts["right"], parts["right"], rtol=1e-6)
    assert_allclose(space.masker().transform(surface), expected)
    assert_allclose(read_images(surface, mask=space.mask_img).data, expected, rtol=1e-6)
    scaled = read_images(surface, mask=SurfaceMasker(space.mask_img, standardize="zscore_sample"))
    assert_allclose(scaled.data.std(axis=0, ddof=1), 1, rtol=1e-5)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("given", [True, False])
def test_arrays_in_either_memory_order_are_read_alike(order, given, monkeypatch, image, mask):
    monkeypatch.setattr(sources, "_BLOCK_VALUES", mask.size)
    series = np.random.default_rng(2).standard_normal((*mask.shape, 37)) * mask[..., None]
    masked = read_images(image(series.copy(order)), mask=mask if given else None, dtype=float)
    assert_array_equal(masked.data, series[mask].T)


def test_a_file_compressed_in_several_pieces_is_read_whole(tmp_path, image, series, mask):
    raw = image(series).to_bytes()  # As parallel compressors write it.
    pieces = [gzip.compress(raw[start : start + 999]) for start in range(0, len(raw), 999)]
    (tmp_path / "a.nii.gz").write_bytes(b"".join(pieces))
    assert_array_equal(read_images(tmp_path / "a.nii.gz", mask=mask).data, series[mask].T)


@pytest.mark.parametrize(
    "settings",
    [
        {"smoothing_fwhm": 3},
        {"smoothing_fwhm": 5, "detrend": True, "standardize": "psc"},
        {"standardize": "zscore_sample", "low_pass": 0.1, "t_r": 2},
        {"high_pass": 0.02, "t_r": 2, "clean_args": {"filter": "cosine"}},
        {"low_pass": 0.1, "t_r": 2, "clean_args": {"butterworth__order": 2}},
        {"smoothing_fwhm": 5, "high_variance_confounds": True, "detrend": True},
    ],
)
@pytest.mark.filterwarnings("ignore:.*(Non-finite|When confounds are provided)")
def test_maskers_applied_in_blocks_equal_nilearn(settings, monkeypatch, image, mask):
    monkeypatch.setattr(sources, "_BLOCK_VALUES", 7 * mask.size)
    values = np.random.default_rng(4).normal(50, 1, (*mask.shape, 50)).astype(np.float32)
    values[(*np.argwhere(~mask)[0], 3)] = np.nan
    masker = NiftiMasker(image(mask), **{"standardize": None, **settings}).fit()
    given = image(values.copy("F"))
    assert_allclose(read_images(given, mask=masker).data, masker.transform(given), atol=1e-4)

    values[(*np.argwhere(mask)[5], 9)] = np.nan if "high_variance_confounds" in settings else np.inf
    with pytest.raises(ValueError, match="NaN or infinite values inside the mask: 1 of"):
        read_images(image(values), mask=masker)
    found = read_images(image(values), mask=masker, allow_nonfinite=True).data
    assert_allclose(found, masker.transform(image(values)), atol=1e-4)
