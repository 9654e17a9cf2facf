"""Where a map's values lie: its columns by hemisphere and voxel, and its peaks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from neurobasis.core.checks import check_integer, check_number, real_array
from neurobasis.core.images import ImageSpace, Mesh, surface_meshes
from neurobasis.core.images.meshes import UnknownMeshError, hemisphere_sizes


@dataclass(frozen=True)
class Parts:
    """Which column lies where; -1 stands for none. A parcel's column is in all its places.

    Attributes
    ----------
    vertices : dict of ndarray
        For each hemisphere, the column at each vertex of its mesh.
    voxels : ImageSpace or None
        The voxels of a volume, or the subcortex of CIFTI data.
    voxel_columns : ndarray
        The column of each of those voxels.
    """

    vertices: dict[str, NDArray[np.intp]]
    voxels: ImageSpace | None
    voxel_columns: NDArray[np.intp]


def split_space(space: ImageSpace) -> Parts:
    """Sort the columns of any space into hemispheres and voxels.

    Parameters
    ----------
    space : ImageSpace
        Where the columns lie.

    Returns
    -------
    Parts
        The column at each vertex and voxel.
    """
    if space.is_volume:
        return Parts({}, space, np.arange(space.n_voxels))
    vertices = {side: np.full(size, -1) for side, size in hemisphere_sizes(space).items()}
    axis = getattr(space, "axis", None)
    grid = np.full(getattr(axis, "volume_shape", None) or (0, 0, 0), -1)
    sides = {"CORTEX_LEFT": "left", "CORTEX_RIGHT": "right", "CORTEX": "unknown"}
    for part in space.structures:
        if part.voxels is not None:
            grid[tuple(part.voxels.T)] = part.columns
        elif sides.get(part.name) in vertices:
            vertices[sides[part.name]][part.vertices] = part.columns
    if (parcels := getattr(space, "parcels", None)) is not None:
        for column, (voxels, surfaces) in enumerate(
            zip(parcels.voxels, parcels.vertices, strict=True)
        ):
            grid[tuple(voxels.T)] = column
            for name, members in surfaces.items():
                side = sides.get(name.removeprefix("CIFTI_STRUCTURE_"))
                if side in vertices:
                    vertices[side][members] = column
    inside = grid >= 0
    subcortex = ImageSpace(inside, axis.affine) if axis and inside.any() else None
    return Parts(vertices, subcortex, grid[inside])


def visible_values(values: ArrayLike, space: ImageSpace, threshold: float | None) -> NDArray[Any]:
    """Check a map, and return a copy with NaN where its magnitude is under the threshold."""
    if not isinstance(space, ImageSpace):
        raise TypeError(
            f"space must be an ImageSpace, as read_images gives; found {type(space).__name__}."
        )
    shown = np.array(real_array("values", values), dtype=np.float64)
    if shown.shape != (space.n_voxels,):
        raise ValueError(
            f"values has shape {shown.shape}; give one value for each of the space's "
            f"{space.n_voxels:,} {space.unit}."
        )
    # A Series that is labelled by column goes by its labels, however it was sorted.
    labels = np.asarray(getattr(values, "index", None))
    if labels.dtype.kind in "iu" and np.array_equal(np.sort(labels), np.arange(len(shown))):
        shown = shown[np.argsort(labels)]
    if threshold is not None:
        shown[np.abs(shown) < check_number("threshold", threshold, minimum=0)] = np.nan
    return shown


def values_at(values: NDArray[Any], columns: NDArray[np.intp]) -> NDArray[np.float64]:
    """Look values up by column, with NaN for -1."""
    return np.asarray(np.append(values, np.nan)[columns])


def peak_table(
    values: ArrayLike,
    space: ImageSpace,
    *,
    threshold: float | None = None,
    n_peaks: int = 10,
    min_distance: float = 8.0,
    mesh: Any = None,
) -> pd.DataFrame:
    """List a map's positive maxima and negative minima, the largest in magnitude first.

    A peak is not exceeded by any voxel or vertex that touches it. Parcels, and vertices whose mesh
    is not known, have no neighbours: there the table lists the largest values.

    Parameters
    ----------
    values : array of shape (n_columns,)
        One for each column of the data. NaN and 0 are never peaks.
    space : ImageSpace
        Where the columns lie.
    threshold : float, optional
        The least magnitude of a peak.
    n_peaks : int, default 10
        The most rows.
    min_distance : float, default 8
        A peak within this many mm of a larger one, in the same volume or hemisphere, is left out.
    mesh : str, path or list of paths, optional
        For surface data, as for :func:`neurobasis.core.images.surface_meshes`.

    Returns
    -------
    DataFrame
        Indexed by the peak's ``column`` in the data. It has ``value``, and whichever apply of
        ``x, y, z`` in mm, ``hemisphere``, ``vertex``, ``structure`` and ``parcel``.

    Examples
    --------
    >>> space = ImageSpace(np.ones((9, 1, 1), bool), np.diag([3, 3, 3, 1]))
    >>> peak_table([0, 2, 1, 0, 0, -1, -3, 0, 0], space)  # doctest: +NORMALIZE_WHITESPACE
            value     x    y    z
    column
    6        -3.0  18.0  0.0  0.0
    1         2.0   3.0  0.0  0.0
    """
    shown = visible_values(values, space, threshold)
    shown[np.isnan(shown)] = 0
    n_peaks = check_integer("n_peaks", n_peaks, minimum=1)
    min_distance = check_number("min_distance", min_distance, minimum=0)
    table = space.column_table().drop(columns=["i", "j", "k"], errors="ignore")
    is_peak = shown != 0
    coords = table.reindex(columns=["x", "y", "z"]).to_numpy(np.float64, copy=True)
    sides = np.full(len(shown), "", dtype=object)
    meshes = known_meshes(space, mesh)

    if "parcel" not in table:
        parts = split_space(space)
        if parts.voxels is not None:
            columns = parts.voxel_columns
            is_peak[columns] &= _voxel_extrema(shown[columns], parts.voxels.mask)
        for side, columns in parts.vertices.items():
            inside = columns >= 0
            sides[columns[inside]] = side
            if side in meshes:
                field = np.where(inside, values_at(shown, columns), 0)
                is_peak[columns[inside]] &= _vertex_extrema(field, meshes[side].faces)[inside]
                if (points := meshes[side].anatomical) is not None:
                    coords[columns[inside]] = points[inside]
        if parts.vertices:
            table.insert(0, "hemisphere", sides)
            if parts.voxels is None:
                table = table.drop(columns="structure")
        if np.isfinite(coords).any():
            table[["x", "y", "z"]] = coords

    # Take the largest peak, drop those near it, and go on with the rest.
    left = np.flatnonzero(is_peak)
    left = left[np.argsort(-np.abs(shown[left]), kind="stable")]
    chosen: list[int] = []
    while len(left) and len(chosen) < n_peaks:
        best, left = left[0], left[1:]
        chosen.append(best)
        near = np.linalg.norm(coords[left] - coords[best], axis=1) < min_distance
        left = left[~(near & (sides[left] == sides[best]))]
    table.insert(0, "value", shown)
    return table.iloc[chosen].rename_axis("column")


def known_meshes(space: ImageSpace, mesh: Any) -> dict[str, Mesh]:
    """Return the hemispheres' meshes, or none where none was given and none can be told."""
    if space.is_volume and mesh is None:
        return {}
    try:
        return surface_meshes(space, mesh)
    except UnknownMeshError:
        return {}


def _voxel_extrema(values: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    volume = np.zeros(mask.shape)
    volume[mask] = values
    highest = ndimage.maximum_filter(volume, 3)[mask]
    lowest = ndimage.minimum_filter(volume, 3)[mask]
    return np.asarray(values == np.where(values > 0, highest, lowest))


def _vertex_extrema(values: NDArray[Any], faces: NDArray[np.intp]) -> NDArray[np.bool_]:
    corners = values[faces]
    beaten = np.where(
        corners > 0,
        corners < corners.max(axis=1, keepdims=True),
        corners > corners.min(axis=1, keepdims=True),
    )
    return np.asarray(np.bincount(faces[beaten], minlength=len(values)) == 0)
