"""The geometry of the cortex, which surface data files do not hold."""

import re
import warnings
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.extras import import_extra

from .files import expand_paths, hemisphere_in_name, is_path
from .sources import readable
from .space import ImageSpace

# The vertices of each of these are the first vertices of the next.
_FSAVERAGE = {642: "fsaverage3", 2_562: "fsaverage4", 10_242: "fsaverage5"}
_KINDS = ("sphere", "inflated", "midthickness", "pial", "white", "sulc")
_KIND = re.compile(rf"(?<![a-z])(?<!very_)({'|'.join(_KINDS)}|infl)(?![a-z])")
_GIFTI = (".gii", ".gii.gz")
_FREESURFER = tuple(f"{side}h.{kind}" for side in "lr" for kind in _KINDS)
_WHICH_FILES = (
    "Give mesh= (or --mesh) the surface files of each hemisphere, or their folder: "
    "*.midthickness.surf.gii, *.inflated.surf.gii and *.sphere.surf.gii, or FreeSurfer's lh.pial, "
    "lh.inflated, lh.sphere and lh.sulc."
)


class UnknownMeshError(ValueError):
    """No mesh was given, and the number of vertices does not tell it."""


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """One hemisphere's triangles, and whichever of its shapes are known.

    Attributes
    ----------
    faces : ndarray of shape (n_faces, 3)
        The vertex numbers of each triangle.
    anatomical : ndarray of shape (n_vertices, 3) or None
        Positions in the brain, in mm: the mid-thickness surface, or else the pial or white one.
    inflated, sphere : ndarray of shape (n_vertices, 3) or None
        Positions on the inflated surface and on the sphere.
    sulci : ndarray of shape (n_vertices,) or None
        Sulcal depth, positive in sulci.
    assumed : str or None
        The template's name, if only the number of vertices pointed to it.
    """

    faces: NDArray[np.intp]
    anatomical: NDArray[np.float64] | None = None
    inflated: NDArray[np.float64] | None = None
    sphere: NDArray[np.float64] | None = None
    sulci: NDArray[np.float64] | None = None
    assumed: str | None = None


def surface_meshes(space: ImageSpace, mesh: Any = None) -> dict[str, Mesh]:
    """Find the geometry of a space's hemispheres. Nothing is downloaded.

    Parameters
    ----------
    space : ImageSpace
        That of surface data.
    mesh : str, path or list of paths, optional
        ``"fsaverage5"``, ``"fsaverage4"`` or ``"fsaverage3"``; or GIFTI or FreeSurfer files, their
        folder or a pattern. A file's name gives its side and its kind: ``sphere``, ``inflated``,
        ``midthickness``, ``pial``, ``white`` or ``sulc``. By default a ``SurfaceImage`` has its
        own mesh, and other data the one of those templates that has as many vertices.

    Returns
    -------
    dict of Mesh
        For ``"left"`` and ``"right"``, as far as the space has them.

    Raises
    ------
    ValueError
        If the mesh is not known, or does not fit the data. The message says which files to give.

    Examples
    --------
    >>> surface_meshes(space, "subjects/01/surf")["left"].sphere  # doctest: +SKIP
    """
    if space.is_volume:
        raise ValueError(f"Only surface data have a mesh; these are {space.describe()}.")
    sizes = hemisphere_sizes(space)
    if "unknown" in sizes:
        raise (UnknownMeshError if mesh is None else ValueError)(
            "The data do not say which hemisphere they are. Put lh or rh in the file's name."
        )
    if mesh is None and space.meshes:
        return {side: _own_mesh(side, *parts) for side, parts in space.meshes.items()}
    if mesh is not None and not (isinstance(mesh, str) and mesh in _FSAVERAGE.values()):
        files = _mesh_files(mesh)
        return {side: _from_files(files, side, size) for side, size in sizes.items()}

    meshes = {}
    for side, size in sizes.items():
        name = _FSAVERAGE.get(size)
        if mesh is not None and mesh != name:
            raise ValueError(f"mesh is {mesh!r}, but the data's {size:,} vertices are not its own.")
        if name is None:
            raise UnknownMeshError(f"No mesh of {size:,} vertices is bundled. {_WHICH_FILES}")
        meshes[side] = replace(_fsaverage(side, size), assumed=None if mesh else name)
    return meshes


def hemisphere_sizes(space: ImageSpace) -> dict[str, int]:
    """Return the number of vertices of each hemisphere, also for CIFTI."""
    if not hasattr(space, "axis"):
        return space.mesh_sizes
    counts = space.axis.nvertices
    names = {side: f"CIFTI_STRUCTURE_CORTEX_{side.upper()}" for side in ("left", "right")}
    return {side: int(counts[name]) for side, name in names.items() if name in counts}


@cache
def _fsaverage(side: str, size: int) -> Mesh:
    """Read nilearn's bundled fsaverage5 (Fischl et al. 1999), and keep the first vertices."""
    from scipy.spatial import ConvexHull

    files = import_extra("nilearn.datasets", "images").fetch_surf_fsaverage("fsaverage5")
    shapes = {}
    for kind in ("sphere", "infl", "pial", "white", "sulc"):
        values, faces = _read(Path(files[f"{kind}_{side}"]), kind)
        shapes[kind] = values[:size]
        if kind == "sphere":
            triangles = faces if size == len(values) else ConvexHull(values[:size]).simplices
    middle = (shapes["pial"] + shapes["white"]) / 2
    arrays = (triangles, middle, shapes["infl"], shapes["sphere"], shapes["sulc"])
    for array in arrays:
        array.flags.writeable = False  # Every caller gets these same arrays.
    return Mesh(*arrays)


def _own_mesh(side: str, points: NDArray[Any], faces: NDArray[Any]) -> Mesh:
    """Use a ``SurfaceImage``'s mesh, with the other shapes if its triangles are fsaverage5's."""
    own = np.asarray(points, dtype=np.float64)
    if len(own) in _FSAVERAGE:
        template = _fsaverage(side, len(own))
        if np.array_equal(template.faces, faces):
            unfolded = _is_shifted(own, template.inflated) or _is_shifted(own, template.sphere)
            return template if unfolded else replace(template, anatomical=own)
    radii = np.linalg.norm(own - (own.min(axis=0) + own.max(axis=0)) / 2, axis=1)
    is_sphere = len(faces) == 2 * len(own) - 4 and radii.min() > 0.95 * radii.max()
    return Mesh(np.asarray(faces, dtype=np.intp), own, sphere=own if is_sphere else None)


def _is_shifted(points: NDArray[Any], shape: Any) -> bool:
    """Whether `points` are those of `shape`, but for a shift."""
    return bool(np.ptp(points - shape, axis=0).max() < 0.1)


def _mesh_files(mesh: Any) -> list[Path]:
    """List the files that were named, and in a folder those whose names give their kind."""
    files = []
    for item in [mesh] if is_path(mesh) else mesh:
        if Path(item).is_dir():
            for file in sorted(Path(item).iterdir()):
                if file.name in _FREESURFER or (file.name.endswith(_GIFTI) and _kind(file)):
                    files.append(file)
        elif str(item).startswith(("fsaverage", "fsLR")) and str(item).isalnum():
            raise ValueError(f"mesh is {item!r}, which is not bundled. {_WHICH_FILES}")
        else:
            files += expand_paths(item, ("",))
    return files


def _kind(file: Path) -> str | None:
    words = _KIND.findall(file.name.lower())
    return {"infl": "inflated"}.get(words[-1], words[-1]) if words else None


def _from_files(files: list[Path], side: str, size: int) -> Mesh:
    """Assemble one hemisphere from the files of its side and its number of vertices."""
    shapes: dict[str, NDArray[np.float64]] = {}
    origins: dict[str, Path] = {}
    triangles = None
    misfit = ""
    for file in files:
        named = hemisphere_in_name(file)
        if named is None:
            raise ValueError(f"The name of the mesh {file} gives no side; put lh or rh in it.")
        if named[0] != side:
            continue
        kind = _kind(file) or "midthickness"
        values, faces = _read(file, kind)
        if len(values) != size:
            misfit = f" {file.name} has {len(values):,}."
            continue
        if kind in origins:
            raise ValueError(f"mesh has both {origins[kind]} and {file}; list only those to use.")
        shapes[kind], origins[kind] = values, file
        if kind != "sulc":
            triangles = faces
    if triangles is None:
        raise ValueError(f"mesh has no {side} surface of {size:,} vertices.{misfit} {_WHICH_FILES}")

    if {"pial", "white"} <= set(shapes):
        shapes.setdefault("midthickness", (shapes["pial"] + shapes["white"]) / 2)
    anatomical = shapes.get("midthickness", shapes.get("pial", shapes.get("white")))
    sulci = shapes.get("sulc")
    if sulci is not None and anatomical is not None:
        # FreeSurfer and the HCP give depth opposite signs. Sulci lie nearer to the centre.
        radii = np.linalg.norm(anatomical - anatomical.mean(axis=0), axis=1)
        if (sulci - sulci.mean()) @ radii > 0:
            sulci = -sulci
    if anatomical is None and "sphere" in shapes and size in _FSAVERAGE:
        template = _fsaverage(side, size)
        if _is_shifted(shapes["sphere"], template.sphere):
            return replace(template, inflated=shapes.get("inflated", template.inflated))
    return Mesh(triangles, anatomical, shapes.get("inflated"), shapes.get("sphere"), sulci)


def _read(file: Path, kind: str) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return a surface's points and triangles, or the sulcal depths and no triangles."""
    nibabel = import_extra("nibabel", "images")
    faces: Any = ()
    with readable(str(file)):
        if file.name.endswith(_GIFTI):
            image = nibabel.load(file)
            if kind == "sulc":
                values = image.darrays[0].data
            else:
                values, faces = image.agg_data(("pointset", "triangle"))
        elif kind == "sulc":
            values = nibabel.freesurfer.read_morph_data(file)
        else:
            with warnings.catch_warnings(action="ignore"):  # A file need not name its volume.
                values, faces, volume = nibabel.freesurfer.read_geometry(file, read_metadata=True)
            if kind not in ("sphere", "inflated"):
                values = values + volume.get("cras", 0)  # To the scanner's coordinates.
    if kind != "sulc" and not len(faces):
        raise ValueError(f"The mesh {file} holds no triangles. {_WHICH_FILES}")
    return np.array(values, dtype=np.float64), np.array(faces, dtype=np.intp)
