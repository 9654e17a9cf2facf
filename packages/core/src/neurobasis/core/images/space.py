"""Where the columns of a (samples, voxels) array lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from neurobasis.core.archive import StoredState
from neurobasis.core.extras import import_extra
from neurobasis.core.outputs import atomic_file
from neurobasis.core.typing import PathLike

from .gifti import GIFTI_SUFFIXES, gifti_image

if TYPE_CHECKING:
    import pandas as pd

Meshes = dict[str, tuple[NDArray[Any], NDArray[Any]]]
_CORTEX = {"left": "CORTEX_LEFT", "right": "CORTEX_RIGHT", "unknown": "CORTEX"}


@dataclass(frozen=True, eq=False)
class Structure:
    """The columns that lie in one part of the brain: on a surface, or in a volume.

    Attributes
    ----------
    name : str
        As in CIFTI: ``"CORTEX_LEFT"``, ``"THALAMUS_RIGHT"``. A hemisphere of unknown side is
        ``"CORTEX"``, and a plain volume is ``"OTHER"``.
    columns : ndarray of shape (n,)
        Positions among the columns of the data.
    vertices : ndarray of shape (n,) or None
        On a surface, each column's vertex number.
    mesh_size : int or None
        On a surface, the number of vertices of the whole mesh.
    voxels : ndarray of shape (n, 3) or None
        In a volume, each column's voxel indices.
    affine : ndarray of shape (4, 4) or None
        In a volume, the map from voxel indices to world coordinates in mm.
    """

    name: str
    columns: NDArray[np.intp]
    vertices: NDArray[np.intp] | None = None
    mesh_size: int | None = None
    voxels: NDArray[np.intp] | None = None
    affine: NDArray[np.float64] | None = None


def _add_anatomy(state: dict[str, Any]) -> None:
    state["anatomy"] = None


@dataclass(frozen=True, eq=False, repr=False)
class ImageSpace:
    """A mask on a grid or a surface. Columns follow the mask in C order, as in nilearn.

    Surface files, which hold no mesh, have the subclasses :class:`HemisphereSpace` and
    :class:`CiftiSpace`.

    Attributes
    ----------
    mask : ndarray of bool
        3-D for volumes, 2-D for pictures, 1-D (one hemisphere after the other) for surfaces.
    affine : ndarray of shape (4, 4)
        From voxel indices to world coordinates in mm. It has no meaning for surfaces.
    code : int
        NIfTI's code for the world: 1 scanner, 2 aligned, 3 Talairach, 4 MNI, 5 other template.
    meshes : dict or None
        For nilearn's surface images, the vertices and faces of each hemisphere.
    settings : dict or None
        The smoothing, filtering and resampling of the nilearn masker that read the images.
    anatomy : ndarray of uint8 or None
        The mean of the first volumes on the whole grid, to draw maps over. Only raw series have
        one, and only where the header does not say MNI.
    """

    mask: NDArray[np.bool_]
    affine: NDArray[np.float64]
    code: int = 2
    meshes: Meshes | None = None
    settings: dict[str, Any] | None = None
    anatomy: NDArray[np.uint8] | None = None

    _stored_state = StoredState(upgrades=[_add_anatomy])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_voxels:,} of {self.describe()})"

    @property
    def is_volume(self) -> bool:
        """Whether the columns are the voxels of one grid, and not vertices or parcels."""
        return self.mask.ndim > 1

    @property
    def unit(self) -> str:
        """What the columns are: voxels, vertices, grayordinates or parcels."""
        return "voxels" if self.is_volume else "vertices"

    @property
    def n_voxels(self) -> int:
        """Number of columns: the voxels, vertices or parcels inside the mask."""
        return int(np.count_nonzero(self.mask))

    @property
    def shape(self) -> tuple[int, ...]:
        """Shape of one sample: three axes for a grid, one for a surface."""
        if self.is_volume:
            return (*self.mask.shape, 1)[:3]
        return self.mask.shape

    @property
    def voxel_size(self) -> NDArray[np.float64]:
        """Length in mm of a voxel along each of the grid's three axes."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0), dtype=np.float64)

    @property
    def coords(self) -> NDArray[np.float64]:
        """World coordinates in mm, of shape (n_voxels, 3); (n_voxels, 2) for pictures."""
        if self.is_volume:
            d = self.mask.ndim
            return np.asarray(np.argwhere(self.mask) @ self.affine[:d, :d].T + self.affine[:d, 3])
        if not self.meshes:
            raise ValueError(
                f"The images have {self.describe()}, and surface files do not say where those "
                "lie. Give volumes, or a nilearn.surface.SurfaceImage, which joins the values to "
                "their mesh."
            )
        vertices = np.concatenate([points for points, _ in self.meshes.values()])
        return vertices[self.mask].astype(np.float64)

    @property
    def mesh_sizes(self) -> dict[str, int]:
        """Number of vertices of each hemisphere, if the mask covers whole hemispheres in turn."""
        return {side: len(points) for side, (points, _) in (self.meshes or {}).items()}

    @property
    def structures(self) -> tuple[Structure, ...]:
        """The parts of the brain that the columns lie in, in the order of the columns."""
        if self.is_volume:
            voxels = np.argwhere(self.mask.reshape(self.shape))
            return (Structure("OTHER", np.arange(len(voxels)), voxels=voxels, affine=self.affine),)
        structures = []
        start = 0
        for side, inside in self._by_hemisphere(self.mask).items():
            vertices = np.flatnonzero(inside)
            columns = start + np.arange(len(vertices))
            start += len(vertices)
            if len(vertices):
                structures.append(Structure(_CORTEX[side], columns, vertices, len(inside)))
        return tuple(structures)

    @property
    def mask_img(self) -> Any:
        """The mask as an image of the kind that :meth:`to_image` gives."""
        return self.wrap(self.mask if self.meshes else self.mask.astype(np.uint8))

    def column_table(self) -> "pd.DataFrame":
        """List where each column of the data lies.

        Returns
        -------
        DataFrame
            One row for each column. Voxels have ``i, j, k`` and ``x, y, z`` in mm; vertices have
            ``structure`` and ``vertex``; grayordinates have whichever apply; parcels have
            ``parcel``.
        """
        import pandas as pd

        tables = []
        for part in self.structures:
            table = pd.DataFrame(index=part.columns)
            if not self.is_volume:
                table["structure"] = part.name
            if part.voxels is None or part.affine is None:
                table["vertex"] = pd.Series(part.vertices, part.columns, dtype="Int64")
            else:
                table[["i", "j", "k"]] = pd.DataFrame(part.voxels, part.columns, dtype="Int64")
                table[["x", "y", "z"]] = part.voxels @ part.affine[:3, :3].T + part.affine[:3, 3]
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def describe(self) -> str:
        """Name the grid in a few words, for messages.

        Returns
        -------
        str
            The shape, voxel size and origin, or the numbers of vertices.
        """
        if not self.is_volume:
            sizes = " + ".join(f"{size:,} {side}" for side, size in self.mesh_sizes.items())
            return f"{sizes.replace(' unknown', '')} vertices"
        shape = "x".join(map(str, self.shape))
        size = "x".join(f"{length:.4g}" for length in self.voxel_size)
        origin = ", ".join(f"{value:.5g}" for value in self.affine[:3, 3])
        return f"{shape} voxels of {size} mm starting at ({origin})"

    def same_grid(self, other: "ImageSpace") -> bool:
        """Tell whether two spaces differ at most in their masks.

        Parameters
        ----------
        other : ImageSpace
            The space to compare with.

        Returns
        -------
        bool
            Whether every voxel lies where `other` has it, to a hundredth of a voxel, or the
            hemispheres and their numbers of vertices agree.
        """
        if self.shape != other.shape:
            return False
        if not self.is_volume:
            ours, theirs = self.mesh_sizes, other.mesh_sizes
            either_side = len(ours) == len(theirs) == 1 and "unknown" in ours | theirs
            return either_side or list(ours.items()) == list(theirs.items())
        drift = np.abs(self.affine - other.affine)[:3] @ [*self.shape, 1]
        return bool(drift.max() <= 0.01 * self.voxel_size.min())

    def to_image(
        self,
        maps: ArrayLike,
        *,
        fill: float = np.nan,
        t_r: float | None = None,
        names: Sequence[object] | None = None,
    ) -> Any:
        """Put values back on the grid or surface, in the format that was read.

        Parameters
        ----------
        maps : array of shape (n_voxels,) or (n_maps, n_voxels)
            One value for each column of the data.
        fill : float
            The value outside the mask.
        t_r : float, optional
            Seconds between maps, to record in the header of a time series.
        names : sequence of str, optional
            One for each map. GIFTI and CIFTI keep them; other formats have no place for them.

        Returns
        -------
        image
            In float32. A ``Nifti1Image`` for all volumes; else a ``Cifti2Image``, a
            ``SurfaceImage``, the ``GiftiImage`` or ``MGHImage`` of one hemisphere, or the
            :class:`Hemispheres` of both.
        """
        values = np.asarray(maps)
        if values.ndim not in (1, 2) or values.shape[-1] != self.n_voxels:
            raise ValueError(
                f"maps has shape {values.shape}; give (n_maps, {self.n_voxels}) or "
                f"({self.n_voxels},), with one column for each of the mask's {self.unit}."
            )
        rows = np.atleast_2d(values)
        if names is not None and len(names) != len(rows):
            raise ValueError(
                f"names has {len(names)} items; give one for each of {len(rows)} maps."
            )
        full = np.full((len(rows), self.mask.size), fill, dtype=np.float32)
        index = self.flat_index()
        for target, row in zip(full, rows, strict=True):
            target[index] = row
        on_grid = full.T.reshape(*self.mask.shape, *values.shape[:-1], order="F")
        labels = None if names is None else [str(name) for name in names]
        return self._image(on_grid, t_r if values.ndim == 2 else None, labels)

    def write_maps(
        self,
        stem: PathLike,
        maps: ArrayLike,
        *,
        fill: float = np.nan,
        t_r: float | None = None,
        names: Sequence[object] | None = None,
    ) -> list[Path]:
        """Write values to files of the format that was read.

        Parameters
        ----------
        stem : path
            The files' path without a suffix, such as ``"results/r2"``.
        maps : array of shape (n_voxels,) or (n_maps, n_voxels)
            One value for each column of the data.
        fill : float
            The value outside the mask.
        t_r : float, optional
            Seconds between maps, if they are a time series.
        names : sequence of str, optional
            One for each map, which GIFTI and CIFTI keep.

        Returns
        -------
        list of Path
            The files, named as by :meth:`map_names`.
        """
        image = self.to_image(maps, fill=fill, t_r=t_r, names=names)
        return self._write(stem, image, series=t_r is not None and np.ndim(maps) == 2)

    def write_mask(self, stem: PathLike) -> list[Path]:
        """Write the mask to files of the format that was read.

        Parameters
        ----------
        stem : path
            The files' path without a suffix, such as ``"results/mask"``.

        Returns
        -------
        list of Path
            The files, named as by :meth:`map_names`.
        """
        return self._write(stem, self.mask_img, series=False)

    def map_names(self, stem: PathLike, *, series: bool = False) -> list[str]:
        """Return the names of the files that :meth:`write_maps` writes.

        Parameters
        ----------
        stem : path
            The files' path without a suffix.
        series : bool
            Whether the maps are a time series, which CIFTI names differently.

        Returns
        -------
        list of str
            For the stem ``r2``: ``r2.nii.gz``; ``r2.dscalar.nii`` or ``r2.pscalar.nii``;
            ``r2_hemi-L.func.gii`` and ``r2_hemi-R.func.gii``; or ``r2.lh.mgz`` and ``r2.rh.mgz``.
        """
        return [f"{stem}{suffix}" for suffix in self._suffixes(series=series)]

    def masker(self) -> Any:
        """Return a fitted nilearn masker with this mask and these settings.

        Returns
        -------
        NiftiMasker or SurfaceMasker
            Its columns are those of this space.
        """
        if not self.is_volume and not self.meshes:
            raise ValueError(
                f"nilearn has no masker for {self.describe()} without a mesh. "
                "Use read_images(images, space=space) and space.to_image(values)."
            )
        maskers = import_extra("nilearn.maskers", "images")
        kind = maskers.NiftiMasker if self.is_volume else maskers.SurfaceMasker
        settings = {"standardize": None, "reports": False, **(self.settings or {})}
        return kind(mask_img=self.mask_img, **settings).fit()

    def flat_index(self) -> NDArray[np.intp]:
        """Position of each column within a volume as it is stored, first axis fastest.

        Returns
        -------
        ndarray of shape (n_voxels,)
            Indices into a volume that is flattened in Fortran order.
        """
        return np.asarray(np.ravel_multi_index(np.nonzero(self.mask), self.mask.shape, order="F"))

    def wrap(self, values: NDArray[Any]) -> Any:
        """Make an image of an array that covers the whole grid or surface.

        Parameters
        ----------
        values : ndarray
            Shaped like the mask, with any samples on a last axis.

        Returns
        -------
        image
            Of the kind that :meth:`to_image` gives.
        """
        return self._image(values, None, None)

    def _by_hemisphere(self, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Split an array whose first axis covers all vertices."""
        ends = np.cumsum(list(self.mesh_sizes.values()))
        return dict(zip(self.mesh_sizes, np.split(values, ends[:-1]), strict=True))

    def _write(self, stem: PathLike, image: Any, *, series: bool) -> list[Path]:
        paths = [Path(name) for name in self.map_names(stem, series=series)]
        for path, part in zip(paths, self._parts(image), strict=True):
            with atomic_file(path) as temporary:
                part.to_filename(temporary)
        return paths

    # Each format has its own version of the three methods below.

    def _image(self, values: NDArray[Any], t_r: float | None, names: list[str] | None) -> Any:
        if self.meshes:
            surface = import_extra("nilearn.surface", "images")
            mesh = {side: surface.InMemoryMesh(*parts) for side, parts in self.meshes.items()}
            return surface.SurfaceImage(mesh, self._by_hemisphere(values))
        if self.mask.ndim == 2:
            values = np.expand_dims(values, 2)
        image = import_extra("nibabel", "images").Nifti1Image(values, self.affine)
        image.set_sform(self.affine, code=self.code)
        image.header.set_xyzt_units("mm")
        if t_r is not None:
            image.header.set_zooms((*image.header.get_zooms()[:3], t_r))
            image.header.set_xyzt_units("mm", "sec")
        return image

    def _parts(self, image: Any) -> list[Any]:
        """Return what goes into each of an image's files."""
        if self.meshes:
            return [gifti_image(image.data.parts[side], side, None, None) for side in self.meshes]
        return [image]

    def _suffixes(self, *, series: bool) -> list[str]:
        if self.meshes:
            return [GIFTI_SUFFIXES[side] for side in self.meshes]
        return [".nii.gz"]
