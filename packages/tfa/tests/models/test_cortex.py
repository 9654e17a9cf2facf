"""Fits along the cortex: planted bumps on fsaverage's spheres, and real files."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from nilearn.datasets import load_fsaverage
from nilearn.surface import InMemoryMesh, SurfaceImage
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import ConvexHull
from typer.testing import CliRunner

from neurobasis.core import load
from neurobasis.core.images import read_images
from neurobasis.tfa import HTFA, TFA, FactorPrior, held_out_reconstruction, plotting
from neurobasis.tfa._cli import app

N = 2562  # fsaverage4's vertices are the first of fsaverage5's
SIDES = ("left", "right")
SOURCES = [100, 900, 1700, N + 100, N + 2000]
RAW = {"standardize": False}


@pytest.fixture(scope="module")
def shapes():
    meshes = load_fsaverage("fsaverage5")
    found = {
        kind: [meshes[kind].parts[side].coordinates[:N].astype(float) for side in SIDES]
        for kind in ("sphere", "pial", "white_matter")
    }
    found["middle"] = np.add(found["pial"], found["white_matter"]) / 2
    found["faces"] = [ConvexHull(points).simplices.astype(np.int32) for points in found["sphere"]]
    return found


def planted(shapes, seed=0):
    """Bumps on the spheres. Two of them, one in each hemisphere, share their time course."""
    rng = np.random.default_rng(seed)
    points, maps = np.vstack(shapes["sphere"]), np.zeros((len(SOURCES), 2 * N))
    for row, source in zip(maps, SOURCES, strict=True):
        own = np.arange(2 * N) // N == source // N
        row[own] = np.exp(-((points[own] - points[source]) ** 2).sum(axis=1) / 600)
    weights = rng.normal(size=(40, len(SOURCES)))
    weights[:, 3] = weights[:, 0]
    return (weights @ maps + 0.1 * rng.normal(size=(40, 2 * N))).astype(np.float32), maps


def write_run(stem, values):
    for side, half in zip("LR", np.split(values, 2, axis=1), strict=True):
        image = nibabel.GiftiImage(darrays=[*map(nibabel.gifti.GiftiDataArray, half)])
        image.to_filename(f"{stem}_hemi-{side}.func.gii")
    return f"{stem}_hemi-?.func.gii"


def write_mesh(folder, kind, hemispheres, faces):
    folder.mkdir(exist_ok=True)
    for side, points, triangles in zip("lr", hemispheres, faces, strict=True):
        nibabel.freesurfer.write_geometry(folder / f"{side}h.{kind}", points, triangles)


def columns(model):
    table = model.factor_table()
    return (table["vertex"] + N * (table["structure"] == "CORTEX_RIGHT")).to_numpy(int)


def in_both(model, n_left):
    maps = np.abs(model.factors_)
    return np.minimum(maps[:, :n_left].max(axis=1), maps[:, n_left:].max(axis=1)) > 1e-15


def test_planted_bumps_come_back_as_vertices_and_millimetres(shapes, tmp_path):
    values, maps = planted(shapes)
    files = write_run(tmp_path / "run", values)
    model = TFA(5, **RAW).fit(files)
    order = np.argsort(columns(model))
    assert_array_equal(columns(model)[order], SOURCES)
    assert_allclose(model.factors_[order], maps, atol=0.03)
    assert_allclose(model.centers_[order], np.vstack(shapes["middle"])[SOURCES], atol=1e-3)

    # A Gaussian of width w covers πw of the sheet, whose area we take from the triangles.
    areas = []
    for points, faces in zip(shapes["middle"], shapes["faces"], strict=True):
        a, b, c = points[faces.T]
        thirds = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 6
        areas.append(np.bincount(faces.ravel(), np.repeat(thirds, 3)))
    assert_allclose(model.widths_[order], maps @ np.concatenate(areas) / np.pi, rtol=0.1)
    assert_allclose(model.factor_table()["spread"], np.sqrt(model.widths_ / 2), rtol=0.05)

    # Anatomical positions go back in, and the model is stored whole.
    assert_allclose(model.factors_at(model.centers_).diagonal(), 1, atol=0.01)
    prior = FactorPrior(model.centers_, model.widths_, 4.0, 1e4)
    for given in ({"init": (model.centers_, model.widths_)}, {"prior": prior}):
        assert_array_equal(columns(TFA(5, **RAW, **given).fit(files)), columns(model))
    model.save(tmp_path / "model.zip")
    loaded = load(tmp_path / "model.zip")
    pd.testing.assert_frame_equal(loaded.factor_table(), model.factor_table())
    assert_allclose(loaded.transform(files), model.weights_, atol=1e-4)
    held_out_reconstruction(TFA(5, mesh="fsaverage4"), files)


@pytest.mark.parametrize("options", [{"components_per_factor": 2}, {"kernel": "laplace"}])
def test_variants_stay_in_one_hemisphere(options, shapes, tmp_path):
    model = TFA(4, **RAW, **options).fit(write_run(tmp_path / "run", planted(shapes)[0]))
    assert not in_both(model, N).any()


def test_a_mesh_of_files_and_the_command(shapes, tmp_path):
    files = write_run(tmp_path / "run", planted(shapes)[0])
    folder = tmp_path / "surf"
    write_mesh(folder, "pial", shapes["pial"], shapes["faces"])
    with pytest.raises(ValueError, match=r"no left sphere.*lh\.sphere"):
        TFA(5, mesh=folder).fit(files)
    write_mesh(folder, "sphere", shapes["sphere"], shapes["faces"])
    arguments = ["fit", files, "-k", "5", "-o", str(tmp_path / "out"), "--mesh", str(folder)]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    model = load(tmp_path / "out/model.zip")
    assert_allclose(model.centers_, np.vstack(shapes["pial"])[columns(model)], atol=1e-3)
    assert "vertex" in pd.read_table(tmp_path / "out/centers.tsv")
    with pytest.raises(ValueError, match="mesh is for surface images"):
        TFA(2, mesh=folder).fit(np.eye(9), coords=np.argwhere(np.ones((3, 3))))


def test_a_group_on_the_cortex(shapes, tmp_path):
    subjects = []
    for seed in range(4):
        values = planted(shapes, seed)[0]
        values[:, : 3 + seed] = 0  # each has a mask of its own
        subjects.append(write_run(tmp_path / f"sub-{seed}", values))
    model = HTFA(5, **RAW).fit(subjects, groups=list("aabb"))
    assert sorted(columns(model)) == SOURCES
    for centers in (model.group_centers_["a"], model.subjects_[3].centers_):
        assert_allclose(centers, model.centers_, atol=1e-3)
    nodes = plotting.plot_network(model, group="b").collections[-1].get_offsets()
    assert_array_equal(nodes[:, 0] < -236, columns(model) < N)  # left views are on the left


def test_the_group_command_names_the_mesh_that_it_assumed(shapes, tmp_path):
    for subject in range(3):
        write_run(tmp_path / f"sub-{subject}", planted(shapes, subject)[0])
    arguments = ["fit-group", str(tmp_path / "*.gii"), "-k", "5", "-o", str(tmp_path / "out")]
    result = CliRunner().invoke(app, [*arguments, "--no-report", "--jobs", "1"])
    assert "fsaverage4" in result.output


def test_an_unknown_mesh_keeps_the_hemispheres_apart(shapes):
    halves = dict(zip(SIDES, np.split(planted(shapes)[0].T, 2), strict=True))
    mesh = {
        side: InMemoryMesh(points - points.mean(axis=0), faces[::-1])
        for side, points, faces in zip(SIDES, shapes["pial"], shapes["faces"], strict=True)
    }
    with pytest.warns(UserWarning, match="can cross a sulcus"):
        model = TFA(4, **RAW).fit(SurfaceImage(mesh, halves))
    assert not in_both(model, N).any()


def test_the_subcortex_of_cifti_has_its_own_factors(shapes, tmp_path):
    values = planted(shapes)[0]
    axes = nibabel.cifti2.BrainModelAxis
    affine = nibabel.affines.from_matvec(2 * np.eye(3), [-10, -30, 0])
    places = axes.from_surface(range(N), N, "CortexLeft")
    places += axes.from_surface(range(N), N, "CortexRight")
    places += axes.from_mask(np.ones((10, 10, 10)), "ThalamusLeft", affine)
    voxels = nibabel.affines.apply_affine(affine, places.voxel[2 * N :])
    bump = np.exp(-((voxels - [-3, -21, 8]) ** 2).sum(axis=1) / 40)
    rng = np.random.default_rng(0)
    deep = np.outer(rng.normal(size=40), bump) + 0.1 * rng.normal(size=(40, 1000))
    times = nibabel.cifti2.SeriesAxis(0, 2, 40)
    image = nibabel.Cifti2Image(np.hstack([values, deep]), (times, places))
    model = TFA(6, **RAW).fit(image)
    table = model.factor_table()
    row = table[table["structure"] == "THALAMUS_LEFT"].squeeze()
    assert_allclose(row[["x", "y", "z", "width"]].astype(float), [-3, -21, 8, 40], atol=0.7)
    assert not in_both(model, 2 * N).any()
    assert np.isfinite(plotting.plot_network(model).collections[-1].get_offsets()).all()
    titles = [ax.get_title() for ax in plotting.plot_factor_maps(model).child_axes]
    assert f"{row.name}: Subcortex" in titles


def test_real_rest_as_cifti_gives_the_factors_of_its_own_files():
    if "NEUROBASIS_TEST_DATA" not in os.environ:
        pytest.skip("NEUROBASIS_TEST_DATA does not name the real recordings")
    folder = Path(os.environ["NEUROBASIS_TEST_DATA"], "fmri/surface")
    found = read_images(folder / "rest.*.mgz")
    left, right = np.split(found.space.mask.ravel(), 2)
    axes = nibabel.cifti2.BrainModelAxis
    places = axes.from_mask(left, "CortexLeft") + axes.from_mask(right, "CortexRight")
    image = nibabel.Cifti2Image(found.data, (nibabel.cifti2.SeriesAxis(0, 1.4, 240), places))
    model, expected = TFA(10).fit(image), TFA(10).fit(folder / "rest.*.mgz")
    assert_allclose(model.centers_, expected.centers_)
    assert list(model.factor_table()["vertex"]) == list(expected.factor_table()["vertex"])
    with pytest.raises(ValueError, match=r"32,492 vertices.*sphere\.surf\.gii"):
        TFA(10).fit(folder / "conte69.dtseries.nii")


@pytest.mark.parametrize("kind", ["inflated", "pial"])
def test_real_rest_has_no_factor_in_both_hemispheres_or_across_a_sulcus(kind):
    if "NEUROBASIS_TEST_DATA" not in os.environ:
        pytest.skip("NEUROBASIS_TEST_DATA does not name the real recordings")
    found = read_images(Path(os.environ["NEUROBASIS_TEST_DATA"], "fmri/surface/rest.*.mgz"))
    values = np.zeros((found.space.mask.size, 60), dtype=np.float32)
    values[found.space.mask] = found.data[:60].T
    mesh = load_fsaverage("fsaverage5")[kind]
    model = TFA(50).fit(SurfaceImage(mesh, dict(zip(SIDES, np.split(values, 2), strict=True))))
    inside = model.space_.mask
    assert not in_both(model, inside[:10242].sum()).any()
    table = model.factor_table()
    left = table[table["structure"] == "CORTEX_LEFT"]
    assert left["x"].max() < 3
    assert table.drop(left.index)["x"].min() > -3

    # A factor falls with the length of the path through the folded surface.
    pial = load_fsaverage("fsaverage5")["pial"].parts["left"]
    a, b = pial.faces.ravel(), np.roll(pial.faces, 1, axis=1).ravel()
    edges = csr_array((np.linalg.norm(pial.coordinates[a] - pial.coordinates[b], axis=1), (a, b)))
    paths = dijkstra(edges, indices=left["vertex"].to_numpy(int))[:, inside[:10242]]
    above_half = model.factors_[left.index, : paths.shape[1]] > 0.5
    assert ((paths * above_half).max(axis=1) < 3 * left["spread"] + 5).all()


def test_free_shapes_stay_in_their_hemisphere(shapes, tmp_path):
    values, maps = planted(shapes)
    # The mirror image of one source varies with it, and no factor is left to take it.
    values += 0.5 * np.outer(values[:, SOURCES[1]], np.roll(maps[1], N))
    model = TFA(5, shape="free", **RAW).fit(write_run(tmp_path / "run", values))
    assert not in_both(model, N).any()
