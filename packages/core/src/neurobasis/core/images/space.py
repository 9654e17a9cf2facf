"""Where the columns of a (samples, voxels) array lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from neurobasis.core.extras import import_extra

Meshes = dict[str, tuple[NDArray[Any], NDArray[Any]]]


@dataclass(frozen=True, eq=False, repr=False)
class ImageSpace:
    """A mask on a grid or a surface. Columns follow the mask in C order, as in nilearn.

    Attributes
    ----------
    mask : ndarray of bool
        3-D for volumes, 2-D for pictures, 1-D (one hemisphere after the other) for surfaces.
    affine : ndarray of shape (4, 4)
        From voxel indices to world coordinates in mm. The identity for surfaces.
    code : int
        NIfTI's code for the world: 1 scanner, 2 aligned, 3 Talairach, 4 MNI, 5 other template.
    meshes : dict or None
        For surfaces, the vertices and faces of each hemisphere.
    settings : dict or None
        The smoothing, filtering and resampling of the nilearn masker that read the images.
    """

    mask: NDArray[np.bool_]
    affine: NDArray[np.float64]
    code: int = 2
    meshes: Meshes | None = None
    settings: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"ImageSpace({self.n_voxels:,} of {self.describe()})"

    @property
    def n_voxels(self) -> int:
        """Number of voxels, or vertices, inside the mask."""
        return int(np.count_nonzero(self.mask))

    @property
    def shape(self) -> tuple[int, ...]:
        """Shape of one sample: three axes for a grid, one for a surface."""
        return self.mask.shape if self.meshes else (*self.mask.shape, 1)[:3]

    @property
    def voxel_size(self) -> NDArray[np.float64]:
        """Length in mm of a voxel along each of the grid's three axes."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0), dtype=np.float64)

    @property
    def coords(self) -> NDArray[np.float64]:
        """World coordinates in mm, of shape (n_voxels, 3); (n_voxels, 2) for pictures."""
        if self.meshes:
            vertices = np.concatenate([points for points, _ in self.meshes.values()])
            return vertices[self.mask].astype(np.float64)
        d = self.mask.ndim
        return np.asarray(np.argwhere(self.mask) @ self.affine[:d, :d].T + self.affine[:d, 3])

    @property
    def mask_img(self) -> Any:
        """The mask as a NIfTI or surface image."""
        return self.wrap(self.mask if self.meshes else self.mask.astype(np.uint8))

    def describe(self) -> str:
        """Name the grid in a few words, for messages."""
        if self.meshes:
            return " + ".join(f"{len(v):,} {side}" for side, (v, _) in self.meshes.items()) + (
                " vertices"
            )
        shape = "x".join(map(str, self.shape))
        size = "x".join(f"{length:.4g}" for length in self.voxel_size)
        origin = ", ".join(f"{value:.5g}" for value in self.affine[:3, 3])
        return f"{shape} voxels of {size} mm starting at ({origin})"

    def same_grid(self, other: "ImageSpace") -> bool:
        """Whether every voxel lies where `other` has it, to a hundredth of a voxel."""
        if self.shape != other.shape:
            return False
        if self.meshes or other.meshes:
            return self.describe() == other.describe()
        drift = np.abs(self.affine - other.affine)[:3] @ [*self.shape, 1]
        return bool(drift.max() <= 0.01 * self.voxel_size.min())

    def to_image(self, maps: ArrayLike, *, fill: float = np.nan, t_r: float | None = None) -> Any:
        """Put values back on the grid or surface.

        Parameters
        ----------
        maps : array of shape (n_voxels,) or (n_maps, n_voxels)
        fill : float
            The value outside the mask.
        t_r : float, optional
            Seconds between maps, to record in the header of a time series.

        Returns
        -------
        nibabel.Nifti1Image or nilearn.surface.SurfaceImage
            In float32, with the maps along the last axis.
        """
        values = np.asarray(maps)
        if values.ndim not in (1, 2) or values.shape[-1] != self.n_voxels:
            raise ValueError(
                f"maps has shape {values.shape}; give (n_maps, {self.n_voxels}) or "
                f"({self.n_voxels},), with one column for each voxel of the mask."
            )
        rows = np.atleast_2d(values)
        full = np.full((len(rows), self.mask.size), fill, dtype=np.float32)
        index = self.flat_index()
        for target, row in zip(full, rows, strict=True):
            target[index] = row
        image = self.wrap(full.T.reshape(*self.mask.shape, *values.shape[:-1], order="F"))
        if t_r is not None and values.ndim == 2 and not self.meshes:
            image.header.set_zooms((*image.header.get_zooms()[:3], t_r))
            image.header.set_xyzt_units("mm", "sec")
        return image

    def masker(self) -> Any:
        """Return a fitted nilearn masker with this mask and these settings."""
        maskers = import_extra("nilearn.maskers", "images")
        kind = maskers.SurfaceMasker if self.meshes else maskers.NiftiMasker
        settings = {"standardize": None, "reports": False, **(self.settings or {})}
        return kind(mask_img=self.mask_img, **settings).fit()

    def flat_index(self) -> NDArray[np.intp]:
        """Position of each column within a volume as it is stored, first axis fastest."""
        return np.asarray(np.ravel_multi_index(np.nonzero(self.mask), self.mask.shape, order="F"))

    def wrap(self, values: NDArray[Any]) -> Any:
        """Make an image of an array shaped like the mask, with any samples on a last axis."""
        if self.meshes:
            surface = import_extra("nilearn.surface", "images")
            mesh = {side: surface.InMemoryMesh(*parts) for side, parts in self.meshes.items()}
            ends = np.cumsum([len(points) for points, _ in self.meshes.values()])
            parts = np.split(values, ends[:-1])
            return surface.SurfaceImage(mesh, dict(zip(mesh, parts, strict=True)))
        values = values if self.mask.ndim == 3 else np.expand_dims(values, 2)
        image = import_extra("nibabel", "images").Nifti1Image(values, self.affine)
        image.set_sform(self.affine, code=self.code)
        image.header.set_xyzt_units("mm")
        return image
