"""The spaces of surface files: hemispheres in GIFTI or FreeSurfer's formats, and CIFTI."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.extras import import_extra

from .gifti import GIFTI_SUFFIXES, gifti_image
from .space import ImageSpace, Structure

if TYPE_CHECKING:
    import pandas as pd

_HEMISPHERE_SUFFIXES = {
    "GIFTI": GIFTI_SUFFIXES,
    "MGH": {"left": ".lh.mgz", "right": ".rh.mgz", "unknown": ".mgz"},
    "NIfTI": {"left": ".lh.nii.gz", "right": ".rh.nii.gz", "unknown": ".nii.gz"},
}
# By whether the columns are parcels, and whether the rows are a time series.
_CIFTI_KINDS = {
    (False, False): (".dscalar.nii", "ConnDenseScalar"),
    (False, True): (".dtseries.nii", "ConnDenseSeries"),
    (True, False): (".pscalar.nii", "ConnParcelScalr"),
    (True, True): (".ptseries.nii", "ConnParcelSries"),
}


def map_patterns(*stems: str) -> list[str]:
    """List every name that :meth:`ImageSpace.write_maps` can give these stems, in any format.

    Parameters
    ----------
    *stems : str
        Names without a suffix, or glob patterns for them.

    Returns
    -------
    list of str
        For `writes` of :func:`neurobasis.core.outputs.fit_folder`.

    Examples
    --------
    >>> {"r2.nii.gz", "r2.dscalar.nii", "r2.lh.mgz"} < set(map_patterns("r2"))
    True
    """
    suffixes = [suffix for sides in _HEMISPHERE_SUFFIXES.values() for suffix in sides.values()]
    suffixes += [suffix for suffix, _ in _CIFTI_KINDS.values()]
    return [stem + suffix for stem in stems for suffix in suffixes]


class Hemispheres(NamedTuple):
    """The two halves of one surface image.

    :meth:`ImageSpace.to_image` returns it. :func:`read_images` takes it as a run or a mask, which
    pairs files whose names and headers do not give their sides.

    Attributes
    ----------
    left, right : image or path
        A ``GiftiImage``, an ``MGHImage`` or a file of either.
    """

    left: Any
    right: Any


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HemisphereSpace(ImageSpace):
    """A mask on the vertices of one or both hemispheres, each kept in a file of its own.

    Attributes
    ----------
    mask : ndarray of bool
        One value for each vertex, the left hemisphere first.
    affine : ndarray of shape (4, 4)
        That of a FreeSurfer file's header, which is written back but places nothing.
    code : int
        Not used.
    meshes : None
        The files hold no mesh.
    settings : None
        No nilearn masker reads these files.
    anatomy : None
        Only volumes have a mean image.
    sizes : dict
        The number of vertices of ``"left"`` and ``"right"``, or of one hemisphere, whose side may
        be ``"unknown"``.
    format : {"GIFTI", "MGH", "NIfTI"}
        The format that was read, and in which maps are written.
    """

    sizes: dict[str, int]
    format: str

    @property
    def mesh_sizes(self) -> dict[str, int]:
        """Number of vertices of each hemisphere."""
        return self.sizes

    def _image(self, values: NDArray[Any], t_r: float | None, names: list[str] | None) -> Any:
        halves = self._by_hemisphere(values)
        if self.format == "GIFTI":
            images = [gifti_image(half, side, t_r, names) for side, half in halves.items()]
        else:
            images = [self._line_of_voxels(half, t_r) for half in halves.values()]
        return Hemispheres(*images) if len(images) == 2 else images[0]

    def _line_of_voxels(self, values: NDArray[Any], t_r: float | None) -> Any:
        """Store a hemisphere as FreeSurfer does: as a volume of n_vertices x 1 x 1 voxels."""
        line = np.expand_dims(values, (1, 2))
        if self.format == "NIfTI":
            return ImageSpace(np.ones(line.shape[:3], bool), self.affine)._image(line, t_r, None)
        if line.shape[3:] == (1,):  # nibabel cannot write an MGH file with a last axis of 1.
            line = line[..., 0]
        image = import_extra("nibabel", "images").MGHImage(line, self.affine)
        image.header["tr"] = 1000 * (t_r or 0)
        return image

    def _parts(self, image: Any) -> list[Any]:
        return list(image) if isinstance(image, Hemispheres) else [image]

    def _suffixes(self, *, series: bool) -> list[str]:
        return [_HEMISPHERE_SUFFIXES[self.format][side] for side in self.sizes]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CiftiSpace(ImageSpace):
    """A mask on the columns of a CIFTI file: grayordinates (vertices and voxels) or parcels.

    Attributes
    ----------
    mask : ndarray of bool
        One value for each column of the file.
    affine : ndarray of shape (4, 4)
        The identity. Voxels have their affine in :attr:`structures`.
    code : int
        Not used.
    meshes : None
        The files hold no mesh.
    settings : None
        No nilearn masker reads these files.
    anatomy : None
        Only volumes have a mean image.
    axis : nibabel.cifti2.BrainModelAxis or nibabel.cifti2.ParcelsAxis
        All the file's columns, also those outside the mask.
    """

    axis: Any

    @property
    def unit(self) -> str:
        """What the columns are: grayordinates or parcels."""
        return "parcels" if self._is_parcellated else "grayordinates"

    @property
    def parcels(self) -> Any:
        """The ``ParcelsAxis`` of the columns, with names, vertices and voxels; None if dense."""
        return self.axis[self.mask] if self._is_parcellated else None

    @cached_property
    def structures(self) -> tuple[Structure, ...]:
        """The parts of the brain that the columns lie in. Parcels have :attr:`parcels` instead."""
        if self._is_parcellated:
            return ()
        kept = self.axis[self.mask]
        structures = []
        for full_name, part, models in kept.iter_structures():
            name = str(full_name).removeprefix("CIFTI_STRUCTURE_")
            columns = np.arange(len(kept))[part]
            if full_name in kept.nvertices:
                structures.append(
                    Structure(name, columns, models.vertex, kept.nvertices[full_name])
                )
            else:
                structures.append(Structure(name, columns, voxels=models.voxel, affine=kept.affine))
        return tuple(structures)

    @property
    def _is_parcellated(self) -> bool:
        return isinstance(self.axis, import_extra("nibabel.cifti2", "images").ParcelsAxis)

    def column_table(self) -> "pd.DataFrame":
        """List where each column of the data lies.

        Returns
        -------
        DataFrame
            One row for each column: its ``parcel``, or its ``structure`` with its ``vertex`` or
            with ``i, j, k`` and ``x, y, z`` in mm.
        """
        import pandas as pd

        if self._is_parcellated:
            return pd.DataFrame({"parcel": self.axis.name[self.mask]})
        return super().column_table()

    def describe(self) -> str:
        """Name the columns in a few words, for messages.

        Returns
        -------
        str
            The number of grayordinates or parcels in the file.
        """
        return f"{len(self.axis):,} CIFTI {self.unit}"

    def same_grid(self, other: ImageSpace) -> bool:
        """Tell whether two spaces differ at most in their masks.

        Parameters
        ----------
        other : ImageSpace
            The space to compare with.

        Returns
        -------
        bool
            Whether `other` has the same vertices, voxels or parcels, in the same order.
        """
        if not isinstance(other, CiftiSpace):
            return False
        return self.axis is other.axis or bool(self.axis == other.axis)

    def _image(self, values: NDArray[Any], t_r: float | None, names: list[str] | None) -> Any:
        cifti = import_extra("nibabel.cifti2", "images")
        maps = values.reshape(len(values), -1).T.astype(np.float32, copy=False)
        if t_r is None:
            rows = cifti.ScalarAxis(names or [f"#{i + 1}" for i in range(len(maps))])
        else:
            rows = cifti.SeriesAxis(0, t_r, len(maps))
        image = cifti.Cifti2Image(maps, (rows, self.axis))
        _, intent = _CIFTI_KINDS[self._is_parcellated, t_r is not None]
        image.nifti_header.set_intent(intent, name=intent)
        return image

    def _suffixes(self, *, series: bool) -> list[str]:
        suffix, _ = _CIFTI_KINDS[self._is_parcellated, series]
        return [suffix]
