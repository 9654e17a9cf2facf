"""From the images that a user gives to runs on one grid, by the headers of each format alone."""

import math
from collections.abc import Hashable
from dataclasses import replace
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.extras import import_extra

from .files import (
    expand_paths,
    hemisphere_in_name,
    in_shell_order,
    is_path,
    is_surface_shaped,
    pair_hemispheres,
    second_files,
)
from .gifti import GiftiHeader
from .sources import (
    CiftiSource,
    GiftiSource,
    MeshSource,
    PairSource,
    Source,
    VolumeSource,
    readable,
)
from .space import ImageSpace
from .surfaces import CiftiSpace, Hemispheres, HemisphereSpace

_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}
_PER_SECOND = {"sec": 1, "msec": 1e3, "usec": 1e6}
_AFNI_TIME_UNITS = {77001: "msec", 77002: "sec"}
_LEAST_MILLISECONDS = 100  # No series has a step of 100 s, and hardly any is quicker than 100 ms.
_NOT_VALUES = {
    "NIFTI_INTENT_POINTSET": "is a mesh, with no values on it",
    "NIFTI_INTENT_TRIANGLE": "is a mesh, with no values on it",
    "NIFTI_INTENT_NODE_INDEX": "has values for a list of vertices only",
}


class _Opened(NamedTuple):
    """An image, its place in the user's list, and its path if it was given as one."""

    item: int
    source: Source
    path: Path | None


def open_runs(images: Any, name: str) -> list[list[Source]]:
    """Open the images of each run and check, from headers alone, that they share a grid."""
    opened = _join_hemispheres(_open_all(images, name))
    _check_one_grid([each.source for each in opened])

    # Only single volumes join into a run: a series is a run by itself, wherever it is listed.
    runs = []
    for _, members in groupby(opened, key=lambda each: each.item):
        parts = list(members)
        if all(part.source.n_samples == 1 for part in parts):
            runs.append(parts)
        else:
            runs += [[part] for part in parts]
    lone = [run[0].source for run in runs if len(run) == 1 and run[0].source.n_samples == 1]
    if len(lone) == len(runs):
        runs = [opened]
    elif lone:
        raise ValueError(
            f"{lone[0].label} is a single volume among time series. Give either runs or single "
            "volumes, and leave out masks and anatomical images."
        )
    for run in runs:
        _check_order([each.path for each in run if each.path], name)
    return [[each.source for each in run] for run in runs]


def _open_all(images: Any, name: str) -> list[_Opened]:
    items = [_listed(item) for item in _listed(images)]
    if not items:
        raise ValueError(f"{name} is empty; give at least one image.")
    repeated = second_files([Path(part) for item in items for part in item if is_path(part)])
    opened = []
    for i, item in enumerate(items):
        label = name if len(items) == 1 else f"{name}[{i}]"
        if not item:
            raise ValueError(f"{label} is empty; give at least one image for each run.")
        for part in item:
            path = Path(part) if is_path(part) else None
            if isinstance(part, Hemispheres):
                left = open_image(part.left, label, "left")
                right = open_image(part.right, label, "right")
                opened.append(_Opened(i, _pair(left, right), None))
            elif path not in repeated:
                opened.append(_Opened(i, open_image(part, label), path))
    return opened


def _listed(images: Any) -> list[Any]:
    if is_path(images):
        return list(expand_paths(images))
    if isinstance(images, list | tuple) and not isinstance(images, Hemispheres):
        return list(images)
    return [images]


def _join_hemispheres(opened: list[_Opened]) -> list[_Opened]:
    """Join each left hemisphere to its right one, and refuse if only some have a partner."""
    hemispheres = [_lone_side(each.source) for each in opened]
    both_sides = len({hemisphere[0] for hemisphere in hemispheres if hemisphere}) == 2
    joined = []
    for members in pair_hemispheres(hemispheres):
        first = opened[min(members)]
        if len(members) == 2:
            left, right = (opened[i] for i in members)
            first = _Opened(first.item, _pair(left.source, right.source), left.path)
        elif both_sides and (hemisphere := hemispheres[members[0]]):
            raise ValueError(
                f"{first.source.label} is a {hemisphere[0]} hemisphere without its other half. "
                "Give both hemispheres of every run, under names that differ only in the side, "
                "or as Hemispheres(left, right)."
            )
        joined.append(first)
    return joined


def _lone_side(source: Source) -> tuple[str, Hashable] | None:
    """Return a lone hemisphere's side, and what its other half must share with it."""
    if not isinstance(source.grid, HemisphereSpace) or len(source.grid.sizes) == 2:
        return None
    (side,) = source.grid.sizes
    if side == "unknown":
        return None
    file = file_of(source.image)
    named = hemisphere_in_name(file) if file else None
    return named or (side, None)  # Those that only their headers tell apart are paired in order.


def _pair(left: Source, right: Source) -> Source:
    if not isinstance(left.grid, HemisphereSpace) or not isinstance(right.grid, HemisphereSpace):
        raise ValueError(
            f"{left.label} has {left.grid.describe()} and {right.label} has "
            f"{right.grid.describe()}; Hemispheres takes two GIFTI or FreeSurfer surface images."
        )
    if left.n_samples != right.n_samples:
        raise ValueError(
            f"{left.label} has {left.n_samples:,} samples, but its right hemisphere, "
            f"{right.label}, has {right.n_samples:,}. Give the hemispheres of one run."
        )
    sizes = left.grid.sizes | right.grid.sizes
    grid = replace(left.grid, mask=np.broadcast_to(True, sum(sizes.values())), sizes=sizes)
    t_r = left.t_r if left.t_r == right.t_r else None
    label = f"{left.label} with its right hemisphere"
    return PairSource((left, right), label, grid, left.n_samples, t_r)


def _check_one_grid(sources: list[Source]) -> None:
    first = sources[0]
    for source in sources[1:]:
        if not source.grid.same_grid(first.grid):
            raise ValueError(
                f"{source.label} has {source.grid.describe()}, but {first.label} has "
                f"{first.grid.describe()}, which lie elsewhere. Give images of one space, or "
                "resample them to one grid and orientation."
            )


def _check_order(volumes: list[Path], name: str) -> None:
    """Refuse ``v1 v10 v2``: the user's other inputs may follow this order or that of time."""
    if in_shell_order(volumes):
        raise ValueError(
            f"The volumes of {name} are sorted as text (10 before 2), not by their numbers: "
            f"{', '.join(file.name for file in volumes[:3])}, ... Give their pattern in quotes, or "
            "sort them with key=neurobasis.core.images.natural_key. To keep this order, give the "
            "loaded images."
        )


def is_surface(value: object) -> bool:
    return hasattr(value, "mesh") and hasattr(getattr(value, "data", None), "parts")


def is_image(value: object) -> bool:
    """Tell images from arrays and tables.

    Parameters
    ----------
    value : object
        What a user gave as data.

    Returns
    -------
    bool
        Whether `value` is a path, a nibabel or surface image, or a list that starts with one.
    """
    if isinstance(value, list | tuple):
        return bool(value) and is_image(value[0])
    return is_path(value) or hasattr(value, "file_map") or is_surface(value)


def file_of(image: Any) -> Path | None:
    """Return the file that an image is or came from."""
    if is_path(image):
        return Path(image).expanduser()
    name = image.get_filename() if hasattr(image, "get_filename") else None
    return Path(name) if name else None


def open_image(image: Any, name: str, side: str | None = None) -> Source:
    """Open one path or image, reading its header only. `side` says which hemisphere it is."""
    if is_surface(image):
        return _open_mesh(image, name)
    nibabel = import_extra("nibabel", "images")
    if is_path(image):
        name = f"{name} ({image})"
        image = Path(image).expanduser()
        if not image.exists():
            raise FileNotFoundError(f"{name} does not exist. Check its name and folder.")
        if image.name.lower().endswith((".gii", ".gii.gz")):
            with readable(name):
                header = GiftiHeader.of_file(image)
            return _open_gifti(image, header, name, side)
        with readable(name):
            image = nibabel.load(image)
    if isinstance(image, nibabel.GiftiImage):
        return _open_gifti(image, GiftiHeader.of_image(image), name, side)
    if not isinstance(image, nibabel.spatialimages.SpatialImage | nibabel.Cifti2Image):
        raise TypeError(
            f"{name} is a {type(image).__name__}; give a volume, GIFTI or CIFTI image, its path, "
            "or a nilearn.surface.SurfaceImage."
        )
    _check_real(image.dataobj, name)
    _check_length(image.dataobj, name)
    if isinstance(image, nibabel.Cifti2Image):
        return _open_cifti(image, name)
    return _open_volume(image, name, side)


def _open_volume(image: Any, name: str, side: str | None) -> Source:
    file_format = _volume_format(image)
    shape = list(map(int, image.shape))
    steps = list(image.header.get_zooms())
    time_axis = -1
    if file_format == "MINC" and len(shape) > 3:
        time_axis = _minc_time_axis(image, name)
        shape.append(shape.pop(time_axis))
        steps[3] = image.dataobj.minc_file.get_zooms()[time_axis]
    if len(shape) < 2 or 0 in shape or any(length > 1 for length in shape[3:-1]):
        raise ValueError(f"{name} has shape {tuple(shape)}; give a 3-D volume or a 4-D series.")

    affine = _affine(image, name)
    side = side or _side_in_name(image)
    grid: ImageSpace
    if is_surface_shaped(image) and (file_format == "MGH" or (file_format == "NIfTI" and side)):
        grid = _hemisphere(shape[0], side, file_format, affine)
    else:
        code = 0
        if file_format == "NIfTI":
            code = int(image.header["sform_code"] or image.header["qform_code"])
        grid = ImageSpace(np.broadcast_to(True, (*shape, 1)[:3]), affine, code or 2)
    if len(shape) < 4:
        return VolumeSource(image, name, grid, 1)

    t_r = _seconds(steps[3], _time_unit(image.header, file_format))
    return VolumeSource(image, name, grid, shape[-1], t_r, time_axis)


def _minc_time_axis(image: Any, name: str) -> int:
    """Find time among the named axes of a MINC file. It usually comes first, but need not."""
    from scipy.io import netcdf_file

    nibabel = import_extra("nibabel", "images")
    file = file_of(image)
    if file is None:  # nibabel does not pass the names on.
        raise ValueError(f"{name} is a MINC series whose time axis is not known. Give its file.")
    with readable(name):
        if isinstance(image, nibabel.Minc2Image):
            with import_module("h5py").File(file) as content:
                axes = content["minc-2.0/image/0/image"].attrs["dimorder"].decode().split(",")
        else:
            with nibabel.openers.ImageOpener(file) as stream:
                axes = netcdf_file(stream.fobj, mmap=False).variables["image"].dimensions
    return next(i for i, axis in enumerate(axes) if not axis.endswith("space"))


def _open_gifti(image: Any, header: GiftiHeader, name: str, side: str | None) -> Source:
    fault = _NOT_VALUES.get(header.intent)
    if not header.n_arrays or len(header.shape) not in (1, 2) or 0 in header.shape:
        fault = "holds no values on a surface"
    if fault:
        raise ValueError(f"{name} {fault}; give a .func.gii file with values at every vertex.")
    side = side or _side_in_name(image) or header.side
    if header.side not in (side, None):
        raise ValueError(
            f"{name} is named or given as the {side} hemisphere, but its header says that it is "
            f"the {header.side}. Correct the one that is wrong."
        )
    grid = _hemisphere(header.shape[0], side, "GIFTI", np.eye(4))
    n_samples = header.n_arrays * math.prod(header.shape[1:])
    return GiftiSource(image, name, grid, n_samples, _seconds(header.time_step))


def _open_cifti(image: Any, name: str) -> Source:
    cifti = import_extra("nibabel.cifti2", "images")
    with readable(name):
        axes = [image.header.get_axis(i) for i in range(image.ndim)]
    is_brain = [isinstance(axis, cifti.BrainModelAxis | cifti.ParcelsAxis) for axis in axes]
    if is_brain != [False, True]:
        raise ValueError(
            f"{name} is a CIFTI matrix of {' by '.join(type(axis).__name__ for axis in axes)}; "
            "give time series or maps: a dtseries, dscalar, ptseries or pscalar file."
        )
    rows, columns = axes
    if image.shape != (len(rows), len(columns)):
        raise ValueError(
            f"{name} has shape {image.shape}, but its CIFTI header describes "
            f"{(len(rows), len(columns))}. Repair its header."
        )
    t_r = None
    if isinstance(rows, cifti.SeriesAxis) and rows.unit == "SECOND":
        t_r = _seconds(rows.step, "sec")
    grid = CiftiSpace(np.broadcast_to(True, len(columns)), np.eye(4), axis=columns)
    return CiftiSource(image, name, grid, len(rows), t_r)


def _open_mesh(image: Any, name: str) -> Source:
    meshes = {
        side: (np.asarray(mesh.coordinates), np.asarray(mesh.faces))
        for side, mesh in image.mesh.parts.items()
    }
    for part in image.data.parts.values():
        _check_real(part, name)
    n_vertices, n_samples = (*image.shape, 1)[:2]
    grid = ImageSpace(np.broadcast_to(True, n_vertices), np.eye(4), meshes=meshes)
    return MeshSource(image, name, grid, n_samples)


def _hemisphere(
    n_vertices: int, side: str | None, file_format: str, affine: NDArray[np.float64]
) -> HemisphereSpace:
    sizes = {side or "unknown": n_vertices}
    return HemisphereSpace(
        np.broadcast_to(True, n_vertices), affine, sizes=sizes, format=file_format
    )


def _side_in_name(image: Any) -> str | None:
    file = file_of(image)
    hemisphere = hemisphere_in_name(file) if file else None
    return hemisphere[0] if hemisphere else None


def _volume_format(image: Any) -> str:
    nibabel = import_extra("nibabel", "images")
    formats = {
        nibabel.Nifti1Pair: "NIfTI",  # Before Analyze, of which it is a subclass.
        nibabel.AnalyzeImage: "Analyze",
        nibabel.MGHImage: "MGH",
        nibabel.brikhead.AFNIImage: "AFNI",
        nibabel.Minc1Image: "MINC",
    }
    return next((name for kind, name in formats.items() if isinstance(image, kind)), "image")


def _affine(image: Any, name: str) -> NDArray[np.float64]:
    """Return the map from voxel indices to millimetres."""
    given = image.header.get_best_affine() if image.affine is None else image.affine
    affine = np.array(given, dtype=np.float64)
    length_unit, _ = _nifti_units(image.header)
    affine[:3] *= _MILLIMETRES.get(length_unit, 1)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError(f"{name} has an affine that does not place its voxels. Repair its header.")
    return affine


def _time_unit(header: Any, file_format: str) -> str:
    if file_format == "AFNI":
        _, _, code, *_ = header.info.get("TAXIS_NUMS", (0, 0, 0))
        return _AFNI_TIME_UNITS.get(code, "other")
    return _nifti_units(header)[1]


def _nifti_units(header: Any) -> tuple[str, str]:
    try:
        length, time = header.get_xyzt_units()
    except (AttributeError, KeyError):  # Another format, or a code that NIfTI does not define.
        return "unknown", "unknown"
    return length, time


def _seconds(stored: float, unit: str = "unknown") -> float | None:
    """Return a header's time step in seconds, or None if it was never set or is not a time."""
    step = float(str(stored))  # 0.8 in float32 means 0.8, not 0.800000012.
    if unit == "unknown":
        # MGH, Analyze and GIFTI state no unit, and programs write both. 1 is their default.
        if step == 1:
            return None
        unit = "msec" if step >= _LEAST_MILLISECONDS else "sec"
    if unit not in _PER_SECOND or not 0 < step < math.inf:
        return None
    return step / _PER_SECOND[unit]


def _check_real(values: Any, name: str) -> None:
    if np.dtype(getattr(values, "dtype", float)).kind not in "biuf":
        raise ValueError(
            f"{name} holds {values.dtype} values; give real numbers, such as the magnitude."
        )


def _check_length(proxy: Any, name: str) -> None:
    """Notice a truncated file before reading it, which is possible if it is not compressed."""
    path = getattr(proxy, "file_like", None)
    if not isinstance(path, str) or not path.lower().endswith((".nii", ".img")):
        return
    needed = proxy.offset + np.prod(proxy.shape, dtype=float) * proxy.dtype.itemsize
    with readable(name):
        found = Path(path).stat().st_size
    if found < needed:
        raise ValueError(
            f"{name} is truncated: it has {found:,} of {needed:,.0f} bytes. Copy the file again."
        )
