import fnmatch
import tracemalloc

import nibabel
import numpy as np
import pytest
from nibabel import cifti2, gifti
from nilearn.maskers import NiftiMasker
from numpy.testing import assert_array_equal

from neurobasis.core import load
from neurobasis.core.archive import save
from neurobasis.core.images import (
    Hemispheres,
    group_files,
    inspect_images,
    map_patterns,
    read_images,
    sources,
)

N_LEFT, N_COLUMNS, N_SAMPLES = 11, 24, 9
NAMES = {
    "gifti": ["run-{}_hemi-L_bold.func.gii", "run-{}_hemi-R_bold.func.gii"],
    "hcp": ["rest{}.L.func.gii", "rest{}.R.func.gii"],
    "mgz": ["lh.run{}.mgz", "rh.run{}.mgz"],
    "nifti": ["run{}.lh.nii.gz", "run{}.rh.nii.gz"],
    "dense": ["run{}.dtseries.nii"],
    "parcels": ["run{}.ptseries.nii"],
}
WRITTEN = {
    "gifti": ["r2_hemi-L.func.gii", "r2_hemi-R.func.gii"],
    "hcp": ["r2_hemi-L.func.gii", "r2_hemi-R.func.gii"],
    "mgz": ["r2.lh.mgz", "r2.rh.mgz"],
    "nifti": ["r2.lh.nii.gz", "r2.rh.nii.gz"],
    "dense": ["r2.dscalar.nii"],
    "parcels": ["r2.pscalar.nii"],
}


@pytest.fixture
def values():
    return np.random.default_rng(0).normal(size=(N_SAMPLES, N_COLUMNS)).astype(np.float32)


def grayordinates():
    models = cifti2.BrainModelAxis
    return (
        models.from_surface(np.arange(N_LEFT) + 2, 15, "CortexLeft")
        + models.from_surface(np.arange(9), 15, "CortexRight")
        + models.from_mask(np.ones((2, 2, 1)), "ThalamusLeft", np.diag([2.0, 2, 2, 1]))
    )


def as_gifti(rows, **meta):
    arrays = [gifti.GiftiDataArray(row.copy(), meta={"TimeStep": "720.000000"}) for row in rows]
    return gifti.GiftiImage(meta=gifti.GiftiMetaData(meta), darrays=arrays)


def write(kind, folder, values, run=1):
    paths = [folder / name.format(run) for name in NAMES[kind]]
    if kind in ("dense", "parcels"):
        axis = grayordinates()
        if kind == "parcels":
            parcels = [(f"p{i}", axis[i : i + 1]) for i in range(N_COLUMNS)]
            axis = cifti2.ParcelsAxis.from_brain_models(parcels)
        rows = cifti2.SeriesAxis(0, 0.72, len(values))
        cifti2.Cifti2Image(values, (rows, axis)).to_filename(paths[0])
        return paths
    halves = np.split(values, [N_LEFT], axis=1)
    for path, half, side in zip(paths, halves, ["Left", "Right"], strict=True):
        if kind == "gifti":
            image = as_gifti(half)
        elif kind == "hcp":
            image = as_gifti(half, AnatomicalStructurePrimary=f"Cortex{side}")
        else:
            image_class = nibabel.MGHImage if kind == "mgz" else nibabel.Nifti1Image
            image = image_class(half.T[:, None, None], np.eye(4))
            image.header.set_zooms((1, 1, 1, 720 if kind == "mgz" else 0.72))
        image.to_filename(path)
    return paths


def by_nibabel(images):
    """(samples, columns) of files or images, side by side."""
    parts = []
    for image in images:
        image = image if hasattr(image, "file_map") else nibabel.load(image)
        if isinstance(image, gifti.GiftiImage):
            parts.append(np.array([array.data for array in image.darrays]))
        elif isinstance(image, cifti2.Cifti2Image):
            parts.append(image.get_fdata())
        else:
            parts.append(np.asarray(image.dataobj).reshape(image.shape[0], -1).T)
    return np.hstack(parts)


@pytest.mark.parametrize("kind", NAMES)
def test_runs_are_read_and_maps_are_written_in_their_format(kind, tmp_path, values, monkeypatch):
    monkeypatch.setattr(sources, "_CIFTI_BLOCK_VALUES", 5 * N_SAMPLES)
    values[:, [3, 15]] = 0
    values[2, 20] = np.nan
    inside = ~np.isin(np.arange(N_COLUMNS), [3, 15, 20])
    paths = write(kind, tmp_path, values, run=2) + write(kind, tmp_path, values[:5] * 2, run=10)
    expected = np.vstack([values, values[:5] * 2])[:, inside]
    by_side = paths[1::2] + paths[::2] if len(paths) == 4 else paths
    loaded = [nibabel.load(path) for path in paths]
    if kind == "gifti":  # nibabel forgets their names, and their headers give no side.
        loaded = [Hemispheres(*loaded[:2]), Hemispheres(*loaded[2:])]
    for given in (tmp_path, paths, by_side, loaded, group_files(sorted(paths))):
        found = read_images(given)
        assert_array_equal(found.data, expected)
        assert_array_equal(found.space.mask, inside)
        headers = inspect_images(given)
        assert (headers.run_lengths, headers.t_r) == ((9, 5), 0.72)

    save(found.space, tmp_path / "space.zip")
    space = load(tmp_path / "space.zip")
    assert not space.is_volume
    assert_array_equal(read_images(paths, space=space).data, expected)
    with_gaps = np.where(inside, values, np.nan)
    for maps in (values[0, inside], values[:1, inside], values[:, inside]):
        written = space.write_maps(tmp_path / "out/r2", maps)
        assert [path.name for path in written] == WRITTEN[kind] == space.map_names("r2")
        assert_array_equal(by_nibabel(written), with_gaps[: len(np.atleast_2d(maps))])
    series = space.write_maps(tmp_path / "out/fit", expected, t_r=0.8)
    assert inspect_images(series).t_r == 0.8
    assert_array_equal(read_images(space.to_image(expected)).data, expected)

    save(space.mask_img, tmp_path / "mask.zip")
    space.write_mask(tmp_path / "out/mask")
    for mask in (inside, str(tmp_path / "out/mask*.*"), load(tmp_path / "mask.zip")):
        assert_array_equal(read_images(paths, mask=mask).data, expected)
    for path in (tmp_path / "out").iterdir():
        assert any(fnmatch.fnmatch(path.name, p) for p in map_patterns("r?", "fit", "mask"))


def test_structures_give_each_column_its_place(tmp_path, values):
    values[:, [0, 21]] = 0
    left, right, thalamus = read_images(write("dense", tmp_path, values)).space.structures
    assert [left.name, right.name] == ["CORTEX_LEFT", "CORTEX_RIGHT"]
    assert (left.vertices.tolist(), left.mesh_size) == (list(range(3, 13)), 15)
    assert right.columns.tolist() == list(range(10, 19))
    assert thalamus.voxels.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0]]
    assert_array_equal(thalamus.affine, np.diag([2, 2, 2, 1]))

    left, right = read_images(write("mgz", tmp_path, values)).space.structures
    assert (left.vertices.tolist(), right.mesh_size) == (list(range(1, 11)), 13)
    assert right.columns.tolist() == list(range(10, 22))

    parcels = read_images(write("parcels", tmp_path, values)).space.parcels
    assert parcels.name[:2].tolist() == ["p1", "p2"]
    assert parcels.vertices[0]["CIFTI_STRUCTURE_CORTEX_LEFT"].tolist() == [3]


def test_the_table_of_columns(tmp_path, values, image, series, mask):
    values[:, 0] = 0
    dense = read_images(write("dense", tmp_path, values)).space.column_table()
    assert dense.loc[10, ["structure", "vertex"]].tolist() == ["CORTEX_RIGHT", 0]
    assert dense.iloc[-1].dropna().tolist() == ["THALAMUS_LEFT", 1, 1, 0, 2, 2, 0]
    parcels = read_images(write("parcels", tmp_path, values)).space.column_table()
    assert parcels["parcel"].tolist() == [f"p{i}" for i in range(1, N_COLUMNS)]
    space = read_images(image(series), mask=mask).space
    assert_array_equal(space.column_table(), np.hstack([np.argwhere(mask), space.coords]))


def test_sides_come_from_headers_or_from_the_caller(tmp_path, values):
    left, right = np.split(values, 2, axis=1)
    as_gifti(right, AnatomicalStructurePrimary="CortexRight").to_filename(tmp_path / "a.func.gii")
    as_gifti(left, AnatomicalStructurePrimary="CortexLeft").to_filename(tmp_path / "b.func.gii")
    assert_array_equal(read_images(tmp_path).data, values)
    assert_array_equal(read_images(Hemispheres(as_gifti(left), as_gifti(right))).data, values)
    with pytest.raises(ValueError, match="header says that it is the right"):
        read_images(Hemispheres(tmp_path / "a.func.gii", tmp_path / "b.func.gii"))
    space = read_images(tmp_path / "a.func.gii").space
    assert space.map_names("r2") == ["r2_hemi-R.func.gii"]
    assert space.to_image(right[:2], names="ab").darrays[1].meta["Name"] == "b"


def test_a_gifti_file_with_one_matrix(tmp_path, values):
    gifti.GiftiImage(darrays=[gifti.GiftiDataArray(values.T)]).to_filename(tmp_path / "a.gii")
    assert_array_equal(read_images(tmp_path / "a.gii").data, values)


def test_volumes_named_after_a_side_stay_apart(tmp_path, image, series):
    for name in ("tap_lh.nii", "tap_rh.nii"):
        image(series).to_filename(tmp_path / name)
    assert len(group_files(tmp_path)) == 2
    assert inspect_images(tmp_path).run_lengths == (12, 12)


def test_bad_surfaces_are_named(tmp_path, values, image, series):
    first, second = write("gifti", tmp_path, values), write("gifti", tmp_path, values[:4], run=2)
    (dense,), (parcels,) = write("dense", tmp_path, values), write("parcels", tmp_path, values)
    mesh = gifti.GiftiImage(darrays=[gifti.GiftiDataArray(values[:, :3], "pointset")])
    connectome = cifti2.Cifti2Image(values.T @ values, (grayordinates(),) * 2)
    (tmp_path / "cut.gii").write_bytes(first[0].read_bytes()[:-300])
    (tmp_path / "text.gii").write_text("not an image")
    (tmp_path / "cut.dtseries.nii").write_bytes(dense.read_bytes()[:-8])
    for given, message in [
        ([*first, second[0]], r"run-2_hemi-L.* without its other half"),
        ([first[0], second[1]], "without its other half"),
        (Hemispheres(first[0], second[1]), "9 samples, but its right hemisphere"),
        ([dense, parcels], "24 CIFTI parcels"),
        ([*first, dense], "one space"),
        ([dense, image(series)], "one space"),
        (mesh, "is a mesh"),
        (connectome, "give time series or maps"),
        (tmp_path / "cut.gii", r"cut\.gii.*truncated"),
        (tmp_path / "text.gii", r"text\.gii.*not a brain image"),
        (tmp_path / "cut.dtseries.nii", "truncated"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_images(given)
    for mask, message in [("mni152", "volume mask"), (image(series[..., 0] > 0), "own space")]:
        with pytest.raises(ValueError, match=message):
            read_images(dense, mask=mask)
    with pytest.raises(TypeError, match="without a mesh"):
        read_images(first, mask=NiftiMasker())
    with pytest.raises(ValueError, match="do not say where"):
        _ = read_images(first).space.coords


def test_cifti_needs_little_more_memory_than_its_values(tmp_path):
    values = np.random.default_rng(0).random((1000, 10_000), dtype=np.float32)
    values[:, 5:900] = 0
    axes = cifti2.SeriesAxis(0, 1, 1000), cifti2.BrainModelAxis.from_mask(np.ones(10_000), "Cortex")
    cifti2.Cifti2Image(values, axes).to_filename(tmp_path / "a.dtseries.nii")
    tracemalloc.start()
    data = read_images(tmp_path / "a.dtseries.nii").data
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(data, np.delete(values, slice(5, 900), axis=1))
    assert peak < 1.2 * values.nbytes


def test_real_freesurfer_hemispheres_are_one_run(fmri):
    paths = sorted(fmri.glob("surface/rest.*.mgz"))
    expected = by_nibabel(paths)
    found = read_images(paths[::-1])
    assert_array_equal(found.space.mask, np.ptp(expected, axis=0) > 0)  # Not the medial wall.
    assert_array_equal(found.data, expected[:, found.space.mask])
    assert not found.runs.any()
    assert [part.mesh_size for part in found.space.structures] == [10242, 10242]
    assert_array_equal(by_nibabel(found.space.to_image(found.data, fill=0)), expected)


@pytest.mark.parametrize("name", ["conte69.dtseries.nii", "ones.dscalar.nii"])
def test_real_cifti(name, fmri, tmp_path):
    original = nibabel.load(fmri / "surface" / name)
    found = read_images(fmri / "surface" / name)
    assert_array_equal(found.data, original.get_fdata()[:, found.space.mask])
    save(found.space, tmp_path / "space.zip")
    (path,) = load(tmp_path / "space.zip").write_maps(tmp_path / "maps", found.data, fill=0)
    back = nibabel.load(path)
    assert back.header.get_axis(1) == original.header.get_axis(1)
    assert back.nifti_header["intent_code"] == 3006
    assert_array_equal(back.get_fdata(), original.get_fdata())


@pytest.mark.parametrize("stored", [np.float32, np.float64, np.int16])
def test_one_cifti_run_is_an_array_of_its_own(stored, tmp_path, values):
    cortex = cifti2.BrainModelAxis.from_mask(np.ones(N_COLUMNS), "CortexLeft")
    values[:, 3] = 0
    path = tmp_path / "a.dtseries.nii"
    image = cifti2.Cifti2Image(values, (cifti2.SeriesAxis(0, 1, len(values)), cortex))
    image.to_filename(path, dtype=stored)  # Integers are stored with a scale.
    expected = nibabel.load(path, mmap=False).get_fdata().astype(np.float32)
    inside = expected.any(axis=0)
    expected = expected[:, inside]

    found = [read_images(given).data for given in (path, nibabel.load(path), path)]
    found.pop()[:] = 1
    found.append(read_images(path, mask=inside).data)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    for data in found:
        assert data.dtype == np.float32
        assert_array_equal(data, expected)
