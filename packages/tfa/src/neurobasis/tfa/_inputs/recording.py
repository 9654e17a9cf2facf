"""Everything that a user may give as one subject's data, turned into arrays."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from neurobasis.core.checks import check_magnitude, real_array
from neurobasis.core.extras import import_extra
from neurobasis.core.images import (
    IMAGE_SUFFIXES,
    ImageSpace,
    MaskedData,
    Mesh,
    clean_runs,
    expand_paths,
    inspect_images,
    is_image,
    mask_space,
    read_images,
    run_codes,
    surface_meshes,
)
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.geometry import ORIGINS, RADIUS, from_anatomy, is_laid_out
from neurobasis.tfa._math.penalties import FactorPrior

_SUFFIXES = {
    "image": IMAGE_SUFFIXES,
    "array": (".npy",),
    "picture": (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"),
}
_SIDES = {"CORTEX_LEFT": "left", "CORTEX_RIGHT": "right"}
_WHICH_FILE = "each hemisphere's sphere (*.sphere.surf.gii, or FreeSurfer's lh.sphere, rh.sphere)"


@dataclass(frozen=True, eq=False)
class Recording:
    """One subject's data.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_voxels)
        Finite, in float32 or float64.
    coords : ndarray of shape (n_voxels, 2) or (n_voxels, 3)
        In mm for brain images.
    runs : ndarray of shape (n_samples,)
        Run codes 0, 1, ... in order of first appearance.
    space : ImageSpace or None
        The mask and grid, unless the data came as columns with coordinates.
    owned : bool
        Whether `data` is a fresh copy, which may be overwritten.
    cleaned : bool
        Whether confounds have been regressed out, and with them each run's mean.
    chart : ndarray of shape (n_voxels, 5) or None
        For the cortex, what leads from `coords` back to the anatomy; see ``_math.geometry``.
    """

    data: NDArray[Any]
    coords: NDArray[np.float64]
    runs: NDArray[np.intp]
    space: ImageSpace | None
    owned: bool
    cleaned: bool = False
    chart: FloatArray | None = None


def read_recording(
    X: Any,
    *,
    coords: ArrayLike | None = None,
    runs: ArrayLike | None = None,
    mask: Any = None,
    mesh: Any = None,
    confounds: Any = None,
    space: ImageSpace | None = None,
    exact: bool = False,
) -> Recording:
    """Read and check one subject's data.

    Parameters
    ----------
    X : array, image, path or list
        One of these, or a list of them with one item per run:

        - an array of shape (n_samples, n_voxels), or (n_voxels,) for one sample, with `coords`
          or with the mask image that its columns came from;
        - brain images, as :func:`neurobasis.core.images.read_images` takes them. Surface data
          are laid out by their mesh, unless `coords` has a row for each of their values;
        - a grid, laid out like an image: (x, y[, z]) for one sample, (x, y[, z], n_samples) for
          several, with its spacing as `coords`. A 4-D array alone has spacing 1;
        - picture files, read as grey levels from 0 to 1, one sample each, with x to the right
          and y upwards in pixels;
        - ``.npy`` files of arrays or grids.

        A folder or a pattern stands for its files in natural order. A :class:`Recording` is used
        as it is, with its own coordinates and mask, which saves reading a file twice.
    coords : array of shape (n_voxels, 2 or 3), or (2 or 3,) for a grid's spacing, optional
    runs : array of shape (n_samples,), optional
        Run labels.
    mask : None, "mni152", path, image, array or nilearn masker
        See :func:`neurobasis.core.images.read_images`. Grids and pictures keep every point by
        default, except that 3-D grids are treated as images.
    mesh : str, path or list of paths, optional
        See :func:`neurobasis.core.images.surface_meshes`.
    confounds : array, DataFrame or path, or a list with one for each run, optional
        One row per sample. They are regressed out of each run with its mean and linear trend.
    space : ImageSpace, optional
        A fitted model's space, to read new data with its mask. Overrides `mask`.
    exact : bool
        Whether to read images in float64 rather than float32. Arrays keep their precision.

    Returns
    -------
    Recording
    """
    if isinstance(X, Recording):
        return _reused(X, coords, runs, confounds, space)
    options = {"mask": mask, "space": space, "runs": runs, "confounds": confounds}
    kind, files = list_files(X)
    if kind == "array":
        X = [_load_array(file) for file in files]
    if kind == "picture":
        masked = read_pictures(files, **options)
    elif is_image(X):
        if coords is not None and space is None and has_coords(inspect_images(X, name="X").grid):
            raise ValueError("X is an image, which has its own coordinates; leave out coords.")
        masked = read_images(X, dtype=np.float64 if exact else np.float32, name="X", **options)
    else:
        parts = _as_runs(X)
        if not is_grid(parts[0], coords, space):
            if space is None and mask is not None:
                space = _space_of_columns(mask)
            return _from_columns(parts, coords, runs, confounds, space, mesh)
        masked = read_grids(parts, coords, **options)
    points, chart = positions(masked.space, coords, mesh)
    cleaned = confounds is not None
    return Recording(masked.data, points, masked.runs, masked.space, True, cleaned, chart)


def check_coords(coords: ArrayLike) -> NDArray[np.float64]:
    """Return `coords` as a fresh, finite array of shape (n_voxels, 2) or (n_voxels, 3)."""
    points = np.array(_as_real(coords, "coords"), dtype=np.float64, order="C")
    if points.ndim != 2 or points.shape[1] not in (2, 3) or not len(points):
        hint = " Pass coords.T." if points.ndim == 2 and len(points) in (2, 3) else ""
        raise ValueError(
            f"coords has shape {points.shape}; give (n_voxels, 2) or (n_voxels, 3).{hint}"
        )
    if not np.isfinite(points).all():
        raise ValueError("coords holds NaN or infinite values; give every voxel a position.")
    check_magnitude("coords", points.min(), points.max())
    return points


def has_coords(space: ImageSpace) -> bool:
    """Whether `space` says where its columns lie. Surface files hold values but no mesh."""
    return space.is_volume or bool(space.meshes)


def positions(
    space: ImageSpace, coords: ArrayLike | None, mesh: Any
) -> tuple[NDArray[np.float64], FloatArray | None]:
    """Return the position of each column, and the chart if they were laid out by a mesh."""
    if space.is_volume:
        _refuse_mesh(mesh, space.coords)
        return space.coords, None
    if coords is None:
        return lay_out(space, mesh)
    points = check_coords(coords)
    _refuse_mesh(mesh, points)
    if len(points) == space.n_voxels:
        return points, None
    if len(points) != space.mask.size:
        raise ValueError(
            f"coords has {len(points):,} rows, but X has {space.describe()}. Give one row for "
            "each, the left hemisphere first."
        )
    return points[space.mask.ravel()], None


def _refuse_mesh(mesh: Any, coords: NDArray[np.float64]) -> None:
    """Refuse a mesh that would be ignored. A model's ``coords_`` have followed it already."""
    if mesh is not None and not is_laid_out(coords):
        raise ValueError(
            "mesh is for surface images without coords, but X is a volume or has coords. "
            "Leave one of them out."
        )


def _reused(
    recording: Recording,
    coords: ArrayLike | None,
    runs: ArrayLike | None,
    confounds: Any,
    space: ImageSpace | None,
) -> Recording:
    """Lend out a recording that was read earlier, whose data its holder still needs."""
    if space is not None:
        expected, _ = positions(space, coords, None)
        if not np.array_equal(expected, recording.coords):
            raise ValueError("X was read with another mask than the model's; read it with space=.")
    runs = recording.runs if runs is None else runs
    lent = _from_columns([recording.data], recording.coords, runs, confounds, recording.space)
    return replace(lent, cleaned=lent.cleaned or recording.cleaned, chart=recording.chart)


def _from_columns(
    parts: list[NDArray[Any]],
    coords: ArrayLike | None,
    runs: ArrayLike | None,
    confounds: Any,
    space: ImageSpace | None,
    mesh: Any = None,
) -> Recording:
    """Join arrays of shape (n_samples, n_voxels), one for each run; copy only if need be."""
    chart = None
    if space is not None and (coords is None or not has_coords(space)):
        coords, chart = positions(space, coords, mesh)
    if coords is None:
        raise ValueError(
            f"X is an array of shape {parts[0].shape}, so coords is needed: the position of each "
            "column, of shape (n_voxels, 2 or 3), or for a grid its spacing, such as (2, 2, 3)."
        )
    points = check_coords(coords)
    _refuse_mesh(mesh, points)
    if space is not None and space.n_voxels != len(points):
        raise ValueError(
            f"coords has {len(points)} rows, but the mask has {space.n_voxels} voxels. "
            "Give the coordinates of the mask's voxels, or leave one of the two out."
        )
    parts = [np.atleast_2d(part) for part in parts]
    for i, part in enumerate(parts):
        check_columns(part, len(points), "X" if len(parts) == 1 else f"X[{i}]")
    dtype = np.float32 if np.result_type(*parts, np.float32) == np.float32 else np.float64
    owned = len(parts) > 1 or parts[0].dtype != dtype
    data = np.concatenate(parts, dtype=dtype) if owned else parts[0]
    if runs is None:
        runs = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    codes = run_codes(runs, len(data))
    if confounds is not None:
        out = data if owned else None
        data = clean_runs(data, codes, confounds=confounds, detrend=True, out=out)
        owned = True
    return Recording(data, points, codes, space, owned, confounds is not None, chart)


def check_columns(data: NDArray[Any], n_voxels: int, name: str) -> None:
    """Refuse data that are not finite, or not of shape (n_samples, n_voxels)."""
    if data.ndim != 2 or data.shape[1] != n_voxels or not len(data):
        hint = ""
        if data.ndim == 2 and len(data) == n_voxels:
            hint = f" It looks transposed: pass {name}.T."
        raise ValueError(
            f"{name} has shape {data.shape}, but there are coords for {n_voxels} voxels; give "
            f"(n_samples, {n_voxels}).{hint}"
        )
    lowest, highest = data.min(), data.max()
    if not (np.isfinite(lowest) and np.isfinite(highest)):
        bad = ~(np.isfinite(data.min(axis=0)) & np.isfinite(data.max(axis=0)))
        raise ValueError(
            f"{name} has masked entries, NaN or infinite values in {bad.sum():,} of {n_voxels:,} "
            f"columns, first in column {bad.argmax()}. Drop those columns and their coords."
        )
    check_magnitude(name, lowest, highest)


def _space_of_columns(mask: Any) -> ImageSpace:
    if not is_image(mask) and hasattr(mask, "__len__"):
        raise ValueError(
            "mask is an array, and X is in columns already. "
            "Pass X[:, mask] and coords[mask], and no mask."
        )
    return replace(mask_space(mask), settings=None)


def _as_runs(X: Any) -> list[NDArray[Any]]:
    """Tell a list of runs from one array that is written as a list."""
    if isinstance(X, list | tuple) and X and getattr(X[0], "ndim", 0) >= 2:
        return [_as_real(part, f"X[{i}]") for i, part in enumerate(X)]
    if isinstance(X, list | tuple) and len(X) == 1 and getattr(X[0], "ndim", 0) == 1:
        X = X[0]
    return [_as_real(X, "X")]


def _as_real(values: Any, name: str) -> NDArray[Any]:
    array = real_array(name, values, keep_dtype=True)
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array of numbers; found {type(values).__name__}.")
    return array


def _load_array(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        raise ValueError(f"X ({path}) is truncated or is not an array of numbers.") from error


def list_files(X: Any) -> tuple[str | None, list[Path]]:
    """Say whether `X` names files of images, arrays or pictures, and list them."""
    items = X if isinstance(X, list | tuple) else [X]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return None, []
    suffixes = sum(_SUFFIXES.values(), ())
    files = [file for item in items for file in expand_paths(item, suffixes)]
    kinds = {
        next((k for k, ends in _SUFFIXES.items() if file.name.lower().endswith(ends)), "image")
        for file in files
    }
    if "image" in kinds:  # A folder of brain images often holds figures too.
        return "image", files
    if len(kinds) > 1:
        raise ValueError("X mixes arrays and pictures; give files of one kind.")
    return kinds.pop(), files


def is_grid(array: NDArray[Any], coords: ArrayLike | None, space: ImageSpace | None) -> bool:
    """Tell a grid from a (samples, voxels) array."""
    if space is not None:
        columns = array.ndim <= 2 and array.shape[-1] == space.n_voxels
        on_grid = space.is_volume and array.shape[: space.mask.ndim] == space.mask.shape
        return on_grid and not columns
    if coords is None:
        return array.ndim == 4
    return array.ndim > 1 and np.shape(coords) in ((2,), (3,))


def read_grids(grids: list[NDArray[Any]], spacing: ArrayLike | None, **options: Any) -> MaskedData:
    """Read arrays with the samples last, passing `options` on to ``read_images``."""
    space = options["space"]
    if space is not None:
        n_axes, affine = space.mask.ndim, space.affine
    else:
        steps = np.ones(3) if spacing is None else np.asarray(spacing, dtype=np.float64)
        if not (np.isfinite(steps) & (steps > 0)).all():
            raise ValueError(f"coords is {steps.tolist()}; a grid's spacing must be positive.")
        n_axes, affine = len(steps), np.diag([*steps, 1.0, 1.0][:4])
    images = []
    for grid in grids:
        if grid.ndim not in (n_axes, n_axes + 1):
            raise ValueError(
                f"X has shape {grid.shape}, but coords is the spacing of {n_axes} axes. "
                "Give an array with those axes, and any samples along one more at the end."
            )
        if grid.dtype.itemsize > 4:  # Smaller types cannot hold such values.
            finite = np.isfinite(grid)
            extremes = grid.min(where=finite, initial=0), grid.max(where=finite, initial=0)
            check_magnitude("X", *extremes)
        values = grid if n_axes == 3 else np.expand_dims(grid, 2)
        nibabel = import_extra("nibabel", "images")
        images.append(nibabel.spatialimages.SpatialImage(values, affine))
    if n_axes == 2 and options["mask"] is None:
        options["mask"] = np.ones(grids[0].shape[:2], dtype=bool)
    dtype = np.float32 if np.result_type(*grids, np.float32) == np.float32 else np.float64
    masked = read_images(images, dtype=dtype, name="X", **options)
    if masked.space.mask.ndim == n_axes:
        return masked
    return replace(masked, space=replace(masked.space, mask=masked.space.mask[:, :, 0]))


def read_pictures(files: list[Path], **options: Any) -> MaskedData:
    """Read picture files as the samples of a 2-D grid. A mask array is (rows, columns)."""
    if isinstance(options["mask"], np.ndarray):
        options["mask"] = options["mask"][::-1].T
    return read_grids([_grey(file)[::-1].T for file in files], (1, 1), **options)


def _grey(file: Path) -> NDArray[np.float32]:
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as picture:
            if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":
                raise ValueError(f"X ({file}) has several frames; give them as a grid array.")
            white = {"I": 65535, "F": 1}.get(picture.mode[0], 255)  # 16 bits, floats or 8 bits
            upright = ImageOps.exif_transpose(picture)
            return np.asarray(upright.convert("F"), dtype=np.float32) / np.float32(white)
    except OSError as error:
        raise ValueError(f"X ({file}) cannot be read as a picture: {error}.") from error


def lay_out(space: ImageSpace, mesh: Any) -> tuple[NDArray[np.float64], FloatArray | None]:
    """Return the position of each column, and the chart that leads back to the anatomy.

    Data in one piece that has no sphere keep their own coordinates, and need no chart.
    """
    if space.unit == "parcels":
        raise ValueError(
            f"X has {space.describe()}, and TFA needs to know where they lie. Fit the dense data, "
            "or give one row of x, y and z for each as coords (--coords)."
        )
    meshes = surface_meshes(space, mesh)
    for side, hemisphere in meshes.items():
        _check_sphere(side, hemisphere, is_own=mesh is None)

    coords, chart = np.empty((space.n_voxels, 3)), np.ones((space.n_voxels, 5))
    for part in space.structures:
        if part.voxels is not None and part.affine is not None:
            chart[part.columns, :3] = part.voxels @ part.affine[:3, :3].T + part.affine[:3, 3]
            coords[part.columns] = chart[part.columns, :3] + ORIGINS["volume"]
        elif part.name in _SIDES:
            side = _SIDES[part.name]
            points, measures = _hemisphere(side, meshes[side], paired=len(meshes) > 1)
            coords[part.columns] = points[part.vertices]
            chart[part.columns] = measures[part.vertices]
        else:
            raise ValueError(
                f"X has a surface of {part.name}, for which there is no mesh. Mask it out, or "
                "give every position as coords (--coords)."
            )
    if len(meshes) < 2 and all(hemisphere.sphere is None for hemisphere in meshes.values()):
        return chart[:, :3].copy(), None
    return coords, chart


def in_layout(given: Any, coords: FloatArray, chart: FloatArray) -> Any:
    """Lay out factors, or a prior, that were given in anatomical coordinates. The rest pass."""
    if isinstance(given, FactorPrior):
        mean = from_anatomy(given.mean, coords, chart)
        return replace(
            given, centers=mean.centers, widths=mean.widths, proportions=mean.proportions
        )
    if isinstance(given, Factors):
        return from_anatomy(given, coords, chart)
    return given


def describe_mesh(space: ImageSpace, mesh: Any) -> str:
    """Say which geometry the data are fitted on."""
    first = next(iter(surface_meshes(space, mesh).values()), None)
    if first is None:
        return "none, as the data have no cortex"
    if first.assumed:
        return f"{first.assumed}, which has as many vertices"
    if first.anatomical is None:
        return "spheres alone, so centres and widths are those on the spheres"
    return "as given"


def _check_sphere(side: str, mesh: Mesh, *, is_own: bool) -> None:
    """Refuse given files without a sphere. A ``SurfaceImage``'s own mesh can serve without."""
    if mesh.sphere is not None:
        return
    if not is_own:
        raise ValueError(
            f"mesh has no {side} sphere, on which distances along the cortex are taken. Add "
            f"{_WHICH_FILE}."
        )
    if _is_closed(mesh.faces):
        warnings.warn(
            "The mesh of X is not a known template, so distances are straight lines within each "
            f"hemisphere, which can cross a sulcus. Give mesh= {_WHICH_FILE} as well as this one.",
            stacklevel=2,
        )


def _is_closed(faces: IntArray) -> bool:
    """Whether the triangles make a whole hemisphere, by Euler's formula."""
    return len(faces) == 2 * (int(faces.max(initial=0)) + 1) - 4


def _hemisphere(side: str, mesh: Mesh, *, paired: bool) -> tuple[FloatArray, FloatArray]:
    """Return every vertex's position in the layout, and its row of the chart."""
    if mesh.sphere is None:
        assert mesh.anatomical is not None
        unstretched = np.ones((len(mesh.anatomical), 2))
        return mesh.anatomical + ORIGINS[side], np.hstack([mesh.anatomical, unstretched])

    directions = mesh.sphere - (mesh.sphere.min(axis=0) + mesh.sphere.max(axis=0)) / 2
    radii = np.linalg.norm(directions, axis=1, keepdims=True)
    if radii.min() < 0.8 * radii.max():
        raise ValueError(f"The {side} sphere in mesh is not round. Give {_WHICH_FILE}.")
    sphere = RADIUS * directions / radii
    anatomical = mesh.anatomical
    if anatomical is None:  # The spheres stand in for the brain, side by side.
        shift = radii.max() * paired * (-1 if side == "left" else 1)
        anatomical = mesh.sphere + np.array([shift, 0, 0])
    areas = [_vertex_areas(points, mesh.faces) for points in (anatomical, sphere)]
    return sphere + ORIGINS[f"{side} sphere"], np.column_stack([anatomical, *areas])


def _vertex_areas(points: FloatArray, faces: IntArray) -> FloatArray:
    """Give each vertex a third of the area of its triangles."""
    first, second, third = points[faces.T]
    areas = np.linalg.norm(np.cross(second - first, third - first), axis=1) / 2
    return np.asarray(np.bincount(faces.ravel(), np.repeat(areas / 3, 3), len(points)), float)
