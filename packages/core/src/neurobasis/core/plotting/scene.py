"""Flat views of a cloud of voxels: the geometry behind the maps, without matplotlib."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from neurobasis.core.images import ImageSpace, mni152_template, read_images
from neurobasis.core.typing import FloatArray

_MNI_BOX = np.array([[-72.0, -107.0, -72.0], [72.0, 73.0, 82.0]])
_MNI_VOLUME = 1.883e6  # mm³
_MOST_PIXELS = 400
_ANATOMY_PIXELS = 200
_HEAD_LEVEL = 0.2  # Of the anatomy's bright end.
# Left, right, back and front in mm of the grids that SPM and FSL normalise to.
_MNI_GRIDS = np.array([[-78, 78, -112, 76], [-90, 90, -126, 90]])


@dataclass(frozen=True)
class View:
    """A plane of a scene.

    Attributes
    ----------
    right, up, depth : int
        The axes that run to the right and upwards, and the one that is looked along.
    """

    right: int
    up: int
    depth: int


class Scene:
    """The locations of a recording, and how to cut and project them.

    Parameters
    ----------
    coords : ndarray of shape (n_voxels, 2) or (n_voxels, 3)
        World coordinates, on a grid or scattered.
    space : ImageSpace, optional
        Their space, if they are an image's.
    mni : bool, optional
        Whether they are MNI coordinates. By default this is told from where they lie.
    background : image, path or "mni152", optional
        As for :func:`plot_map`.

    Attributes
    ----------
    points : ndarray of shape (n_voxels, 3)
        The locations in the scene's frame: the world's, unless they form an oblique slice.
    views : list of View
        One for flat data; otherwise sagittal, coronal and axial.
    low, high : ndarray of shape (3,)
        The corners of what is drawn.
    is_brain : bool
        Whether the axes are anatomical: those of an image whose origin is not its corner.
    in_mni : bool
        Unless `mni` says: whether the locations cover nine tenths of the MNI152 brain, or lie
        mostly inside it on a grid that is MNI's by its header or its bounds.
    has_anatomy : bool
        Whether there is a picture to draw on: `background`, the template or the mean image.
    """

    def __init__(
        self,
        coords: FloatArray,
        space: ImageSpace | None = None,
        mni: bool | None = None,
        background: Any = None,
    ) -> None:
        # Turn the points into the scene's frame. Flat data get only their own plane.
        self._rotation = _frame(coords, space)
        self.points = self.place(coords)
        first, last = self.points.min(axis=0), self.points.max(axis=0)
        extent = last - first
        flat = extent <= 1e-5 * extent.max()
        self.views = [View(1, 2, 0), View(0, 2, 1), View(0, 1, 2)]
        if flat.any():
            self.views = [self.views[np.flatnonzero(flat)[-1]]]

        # Choose the pixels: the lattice's own cells, or finer ones for scattered points.
        steps = np.array([_lattice_step(axis) for axis in self.points.T[~flat]])
        volume = space is not None and space.is_volume
        self._pixel = np.ones(3)
        # Scattered points that were merely rounded fill almost none of their lattice.
        self._on_lattice = bool(
            steps.all() and (volume or np.prod(extent[~flat] / steps + 1) < 50 * len(coords))
        )
        if self._on_lattice:
            self._pixel[:] = steps.min() if steps.size else 1
            self._pixel[~flat] = steps
            self._cell, self._reach = self._pixel, 0.5
        else:
            if space is not None and volume:
                self._cell = np.full(3, space.voxel_size.max())
            else:
                self._cell = np.full(3, _spacing(self.points))
            self._pixel[:] = max(self._cell[0] / 3, extent.max() / _MOST_PIXELS)
            self._reach = 0.87 if volume else 1.5
        self._first = first
        self._shape = np.rint(extent / self._pixel).astype(int) + 1
        self.low = first - self._pixel / 2
        self.high = self.low + self._shape * self._pixel

        # Tell whether the axes are anatomical, and whether they are MNI's.
        upright = np.array_equal(self._rotation, np.eye(3))
        has_origin = (first < 0).any() or (space is not None and space.affine[:3, 3].any())
        self.is_brain = space is not None and upright and bool(has_origin)
        self.in_mni = bool(mni)
        if mni and flat.any():
            raise ValueError("mni=True needs voxels in three dimensions, but these are flat.")
        solid = not flat.any() and (volume or self._on_lattice)
        if mni is None and solid and (space is None or space.code != 1):
            size = space.voxel_size if space is not None and volume else self._cell
            declared = space is not None and volume and _has_mni_grid(space)
            self.in_mni = _lies_in_mni(self.points, float(size.prod()), declared=declared)
        self._choose_anatomy(space, background)

    def _choose_anatomy(self, space: ImageSpace | None, background: Any) -> None:
        """Settle what is drawn under the data, and widen the scene to hold it."""
        self._anatomy: tuple[NDArray[Any], FloatArray] | None = None
        if isinstance(background, str) and background == "mni152":
            self.in_mni, background = True, None
        if background is not None:
            self._anatomy = _read_anatomy(background)
        elif self.in_mni:
            self._anatomy = mni152_template()
        elif space is not None and space.anatomy is not None:
            self._anatomy = space.anatomy / np.float32(255), space.affine
        self.has_anatomy = self._anatomy is not None
        self.is_brain |= self.in_mni
        if self._anatomy is None:
            return
        corners = _MNI_BOX
        if background is not None or not self.in_mni:
            values, affine = self._anatomy
            (box,) = ndimage.find_objects((values > _HEAD_LEVEL).view(np.uint8))
            indices = np.array(list(product(*[(s.start - 0.5, s.stop - 0.5) for s in box])))
            corners = indices @ affine[:3, :3].T + affine[:3, 3]
        self.low = np.minimum(self.low, self.place(corners).min(axis=0))
        self.high = np.maximum(self.high, self.place(corners).max(axis=0))

    def anatomy(self, view: View, level: float | None) -> tuple[FloatArray, FloatArray]:
        """Slice the anatomy, if the scene has one.

        Parameters
        ----------
        view : View
            The plane.
        level : float or None
            The slice's depth. None is the middle slice, within the outline of the whole head.

        Returns
        -------
        picture : ndarray
            From 0 to 1, bottom row first, with NaN around the head.
        extent : ndarray of shape (4,)
            Its left, right, bottom and top edges.
        """
        extent = np.column_stack([self.low, self.high])[[view.right, view.up]].ravel()
        if level is not None or len(self.views) == 1:
            (picture,) = self._slices(view, [self._first[view.depth] if level is None else level])
            head = _without_holes(picture > _HEAD_LEVEL)
            return np.where(head, picture, np.nan), extent
        low, high = self.low[view.depth], self.high[view.depth]
        slices = self._slices(view, np.linspace(low, high, 16), order=0)
        outline = _without_holes(np.nan_to_num(slices).max(axis=0) > _HEAD_LEVEL)
        # A little off the midline, which is mostly fluid.
        picture, _ = self.anatomy(view, low + 0.47 * (high - low))
        return np.where(outline & np.isnan(picture), 0.85, picture), extent

    def _slices(self, view: View, levels: ArrayLike, order: int = 1) -> FloatArray:
        """Interpolate the anatomy at some depths, (levels, rows, columns); NaN is off its grid."""
        assert self._anatomy is not None
        values, affine = self._anatomy
        size = (self.high - self.low)[[view.up, view.right]]
        shape = np.ceil(_ANATOMY_PIXELS * size / size.max()).astype(int)
        rows = self.low[view.up] + (np.arange(shape[0]) + 0.5) * size[0] / shape[0]
        columns = self.low[view.right] + (np.arange(shape[1]) + 0.5) * size[1] / shape[1]
        depths, rows, columns = np.ix_(np.asarray(levels, dtype=float), rows, columns)

        # Each voxel index is linear in the scene's coordinates.
        inverse = np.linalg.pinv(affine)
        slopes = (inverse[:3, :3] @ self._rotation)[:, [view.depth, view.up, view.right]]
        indices = [
            origin + along * depths + up * rows + right * columns
            for origin, (along, up, right) in zip(inverse[:3, 3], slopes, strict=True)
        ]
        slices = ndimage.map_coordinates(values, indices, order=order, mode="nearest")
        for index, length in zip(indices, values.shape, strict=True):
            slices[(index < -0.5) | (index > length - 0.5)] = np.nan
        return np.asarray(slices)

    def position(self, view: View, level: float) -> str:
        """Say where a slice lies, unless it is oblique or no part of a volume.

        Parameters
        ----------
        view : View
            The plane.
        level : float
            The slice's depth.

        Returns
        -------
        str
            Such as ``"z = 12"``, or empty.
        """
        if len(self.views) == 1 and not self.is_brain:
            return ""
        shown = round(level) if np.max(self.high - self.low) > 10 else f"{level:.2g}"
        return f"{'xyz'[view.depth]} = {shown}"

    def nearest_level(self, view: View, level: float) -> float:
        """Move a depth to the middle of the slice of voxels that holds it.

        Parameters
        ----------
        view : View
            The plane.
        level : float
            The slice's depth.

        Returns
        -------
        float
            The depth of the voxels' centres.
        """
        if not self._on_lattice:
            return level
        first, step = self._first[view.depth], self._cell[view.depth]
        return float(first + step * round((level - first) / step))

    def in_rows(self, views: list[View], aspect: float = 2.2) -> list[list[View]]:
        """Break views into rows for a :class:`Sheet`.

        Parameters
        ----------
        views : list of View
            In reading order.
        aspect : float, default 2.2
            The ratio of the sheet's width to its height to aim at.

        Returns
        -------
        list of lists of View
            The rows, from the top.
        """
        size = self.high - self.low
        n_rows = round(math.sqrt(len(views) * size[views[-1].right] / size[views[-1].up] / aspect))
        n_columns = math.ceil(len(views) / max(1, n_rows))
        return [views[i : i + n_columns] for i in range(0, len(views), n_columns)]

    def place(self, coords: FloatArray) -> FloatArray:
        """Move world coordinates into the scene's frame.

        Parameters
        ----------
        coords : ndarray of shape (n, 2) or (n, 3)
            World coordinates.

        Returns
        -------
        ndarray of shape (n, 3)
            The same points, as in `points`.
        """
        return np.asarray(coords @ self._rotation[: coords.shape[1]])

    def extent(self, view: View) -> FloatArray:
        """Tell where the pictures of :meth:`cut` and :meth:`silhouette` lie.

        Parameters
        ----------
        view : View
            The plane.

        Returns
        -------
        ndarray of shape (4,)
            The left, right, bottom and top edges.
        """
        start = self._first - self._pixel / 2
        edges = np.column_stack([start, start + self._shape * self._pixel])
        return edges[[view.right, view.up]].ravel()

    def fullest_level(self, view: View, weights: FloatArray) -> float:
        """Find the slice whose voxels have the largest sum of `weights`.

        Parameters
        ----------
        view : View
            The plane.
        weights : ndarray of shape (n_voxels,)
            Each is 0 or more.

        Returns
        -------
        float
            Its depth.
        """
        depths = self.points[:, view.depth]
        slices = np.rint((depths - self._first[view.depth]) / self._cell[view.depth])
        members = slices == np.bincount(slices.astype(np.intp), weights).argmax()
        return float(depths[members][weights[members].argmax()])

    def cut(self, view: View, level: float) -> NDArray[np.intp]:
        """Slice the voxels.

        Parameters
        ----------
        view : View
            The plane.
        level : float
            The slice's depth.

        Returns
        -------
        ndarray of int
            The voxel that each pixel shows, bottom row first; -1 for none.
        """
        depths = self.points[:, view.depth]
        near = np.flatnonzero(np.abs(depths - level) <= self._reach * self._cell[view.depth])
        rows, columns = self._shape[view.up], self._shape[view.right]
        if self._on_lattice:
            cells = np.rint((self.points[near] - self._first) / self._pixel).astype(np.intp)
            voxels = np.full((rows, columns), -1, dtype=np.intp)
            voxels[cells[:, view.up], cells[:, view.right]] = near
            return voxels
        pixels = np.full((rows, columns, 3), float(level))
        for axis, index in zip((view.up, view.right), np.indices((rows, columns)), strict=True):
            pixels[..., axis] = self._first[axis] + index * self._pixel[axis]
        reach = self._reach * self._cell[0]
        _, found = KDTree(self.points[near]).query(pixels, distance_upper_bound=reach)
        return np.asarray(np.append(near, -1)[found])

    def silhouette(self, view: View) -> FloatArray:
        """Project the voxels along the line of sight.

        Parameters
        ----------
        view : View
            The plane.

        Returns
        -------
        ndarray
            Their thickness at each pixel, from 0 to 1.
        """
        left, right, bottom, top = self.extent(view)
        if len(self.views) == 1:
            return (self.cut(view, self._first[view.depth]) >= 0).astype(np.float64)
        axes = [view.up, view.right]
        bins = np.maximum(1, np.rint((self._shape * self._pixel / self._cell)[axes]).astype(int))
        counts, _ = np.histogramdd(self.points[:, axes], bins, [(bottom, top), (left, right)])
        return np.asarray(counts / counts.max())


def _without_holes(picture: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Fill a shape's holes in one pass, where ``binary_fill_holes`` creeps in from the border."""
    regions, _ = ndimage.label(np.pad(~picture, 1, constant_values=True))
    return np.asarray(regions[1:-1, 1:-1] != regions[0, 0])


def _read_anatomy(image: Any) -> tuple[NDArray[Any], FloatArray]:
    """Return the mean of an image's volumes, from 0 to 1, and its affine."""
    found = read_images(image, name="background")
    mean = found.data.mean(axis=0)
    if not found.space.is_volume or mean.max() <= 0:
        raise ValueError("background must be a volume with positive values, such as a T1 image.")
    values = np.zeros(found.space.mask.shape, dtype=np.float32)
    values[found.space.mask] = np.clip(mean / np.percentile(mean[mean > 0], 99.5), 0, 1)
    return values, found.space.affine


def _frame(coords: FloatArray, space: ImageSpace | None) -> FloatArray:
    """Return the rotation that lays an oblique slice flat, and otherwise the identity."""
    extent = np.ptp(coords, axis=0)
    if coords.shape[1] == 2 or extent.min() <= 1e-5 * extent.max():
        return np.eye(3)
    variances, directions = np.linalg.eigh(np.cov(coords.T))
    if variances[0] > 1e-12 * variances[2]:
        return np.eye(3)
    if space is not None and space.is_volume:
        directions = np.linalg.qr(space.affine[:3, np.argsort(np.equal(space.shape, 1))])[0]
    else:
        directions = directions[:, ::-1]
    return np.asarray(directions * np.sign(directions[np.abs(directions).argmax(axis=0), range(3)]))


def _lattice_step(values: FloatArray) -> float:
    """Return the spacing of values that are multiples of one, and 0 for others."""
    levels = np.unique(values)
    gaps = np.diff(levels)
    extent = levels[-1] - levels[0]
    step = gaps[gaps > min(1e-5 * extent, gaps.max() / 2)].min()
    cells = (levels - levels[0]) / step
    regular = extent / step < 10_000 and np.abs(cells - np.rint(cells)).max() < 0.01
    return float(step) if regular else 0.0


def _spacing(points: FloatArray) -> float:
    """Return the typical distance to a point's close neighbours."""
    distinct = np.unique(points, axis=0)
    probes = distinct[:: max(1, len(distinct) // 500)]
    distances, _ = KDTree(distinct).query(probes, k=min(4, len(distinct)))
    return float(np.median(distances[:, -1]))


def _has_mni_grid(space: ImageSpace) -> bool:
    """Tell whether the header says MNI, or the grid has the bounds of SPM's or FSL's template."""
    ends = np.array([[0, 0, 0], np.array(space.shape) - 1]) @ space.affine[:2, :3].T
    bounds = np.sort(ends + space.affine[:2, 3], axis=0).T.ravel()
    return space.code == 4 or bool((np.abs(bounds - _MNI_GRIDS).max(axis=1) <= 3).any())


def _lies_in_mni(points: FloatArray, voxel_volume: float, *, declared: bool) -> bool:
    first, last = points.min(axis=0), points.max(axis=0)
    if not declared and ((first > _MNI_BOX[0] / 2).any() or (last < _MNI_BOX[1] / 2).any()):
        return False
    values, affine = mni152_template()
    index = np.rint(points - affine[:3, 3]).astype(np.intp)
    index = index[((index >= 0) & (index < values.shape)).all(axis=1)]
    inside = np.count_nonzero(values[tuple(index.T)] > _HEAD_LEVEL)
    covers = inside * voxel_volume >= 0.9 * _MNI_VOLUME
    return bool(covers or (declared and inside >= len(points) / 2))
