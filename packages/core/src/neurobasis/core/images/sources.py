"""Reading the values of an opened image, a few at a time and in the order that they lie."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

import numpy as np
from numpy.typing import DTypeLike, NDArray

from neurobasis.core.extras import import_extra

from .files import is_path
from .space import ImageSpace

_BLOCK_VALUES = 2**21  # 8 MB at a time: several volumes, and little beside the result.
_CIFTI_BLOCK_VALUES = 2**17  # A block is copied once, and should still be in the cache by then.
_LEAST_SERIES_STEP = 16  # Values in float32 that the processor fetches at once.

Index = NDArray[np.intp] | None


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """One image whose header has been checked. `grid` has every voxel in its mask."""

    image: Any
    label: str
    grid: ImageSpace
    n_samples: int
    t_r: float | None = None

    # The memory order of a (samples, voxels) array that can be filled without a transposition.
    order: ClassVar[Literal["C", "F"]] = "C"

    @abstractmethod
    def blocks(self, index: Index = None, dtype: DTypeLike = np.float32) -> Iterator[NDArray[Any]]:
        """Yield fresh (samples, voxels) blocks, of the voxels at `index` or of all."""

    def read_into(self, out: NDArray[Any], index: Index = None) -> None:
        """Fill a (samples, voxels) array with the voxels at `index`, or with all."""
        stack_into(out, self.blocks(index, out.dtype))

    def as_stored(self, dtype: DTypeLike) -> NDArray[Any] | None:
        """Read all values in one piece, if the file holds just the (samples, voxels) array."""
        return None


@dataclass(frozen=True, eq=False)
class VolumeSource(Source):
    """A volume or a series of them, or a hemisphere that is stored as a line of voxels."""

    time_axis: int = -1

    def blocks(self, index: Index = None, dtype: DTypeLike = np.float32) -> Iterator[NDArray[Any]]:
        with readable(self.label), self._stored() as (stored, slope, intercept):
            for rows in self._rows(stored, index):
                if (slope, intercept) != (1, 0):
                    rows = rows * np.float64(slope) + intercept
                yield _cast(rows, dtype)

    def _rows(self, stored: Any, index: Index) -> Iterator[NDArray[Any]]:
        """Yield the stored values as (samples, voxels), reading them in the order that they lie."""
        size = self.grid.mask.size
        step = max(1, _BLOCK_VALUES // size)
        if isinstance(stored, np.ndarray) and stored.flags.c_contiguous and self.n_samples > 1:
            # As NumPy makes it: each voxel's series lies in one piece, unlike in a file.
            series = stored.reshape(size, -1)
            places = np.arange(size).reshape(self.grid.shape).ravel("F")
            if index is not None:
                places = places[index]
            step = max(step, _LEAST_SERIES_STEP)
            for start in range(0, self.n_samples, step):
                yield np.ascontiguousarray(series[places, start : start + step].T)
            return
        for start in range(0, self.n_samples, step):
            part = stored[..., start : start + step] if self.n_samples > 1 else stored[...]
            rows = np.asarray(part).reshape(size, -1, order="F").T
            yield rows if index is None else rows.take(index, axis=1)

    @contextmanager
    def _stored(self) -> Iterator[tuple[Any, float, float]]:
        """Yield something to slice, with time last, and the scaling that it still needs."""
        nibabel = import_extra("nibabel", "images")
        proxy = self.image.dataobj
        if not _is_in_file(proxy):
            yield np.moveaxis(np.asanyarray(proxy), self.time_axis, -1), 1, 0
            return
        # The image's own proxy would decompress from the start of the file for every block.
        opener = nibabel.openers.ImageOpener
        if str(proxy.file_like).lower().endswith((".gz", ".mgz")):
            opener = import_extra("isal.igzip", "images").open  # Twice as quick as zlib.
        with opener(proxy.file_like) as file:
            layout = (proxy.shape, proxy.dtype, proxy.offset)
            yield type(proxy)(file, layout, mmap=False), proxy.slope, proxy.inter
            file.read(1)  # A compressed file's checksum is verified only at its end.


class MeshSource(VolumeSource):
    """A nilearn ``SurfaceImage``."""

    @contextmanager
    def _stored(self) -> Iterator[tuple[Any, float, float]]:
        yield np.concatenate([self.image.data.parts[side] for side in self.grid.mesh_sizes]), 1, 0


class GiftiSource(Source):
    """One hemisphere in GIFTI. `image` is a ``GiftiImage`` or a path."""

    def blocks(self, index: Index = None, dtype: DTypeLike = np.float32) -> Iterator[NDArray[Any]]:
        image = self.image
        if is_path(image):
            with readable(self.label):
                image = import_extra("nibabel", "images").load(image)
        shapes = {array.data.shape for array in image.darrays}
        n_values = sum(array.data.size for array in image.darrays)
        if len(shapes) > 1 or n_values != self.n_samples * self.grid.mask.size:
            raise ValueError(
                f"{self.label} does not hold {self.n_samples:,} samples of "
                f"{self.grid.describe()}, as its start says. Give a whole file of one surface."
            )
        for array in image.darrays:
            rows = array.data.reshape(self.grid.mask.size, -1).T
            yield _cast(rows if index is None else rows.take(index, axis=1), dtype)


class WholeSource(Source):
    """A source that gives some columns of all samples at a time, so its one block is the whole."""

    def blocks(self, index: Index = None, dtype: DTypeLike = np.float32) -> Iterator[NDArray[Any]]:
        n_columns = self.grid.mask.size if index is None else len(index)
        whole = np.empty((self.n_samples, n_columns), dtype, order=self.order)
        self.read_into(whole, index)
        yield whole


class PairSource(WholeSource):
    """Both hemispheres. `image` is the left source and the right one."""

    def read_into(self, out: NDArray[Any], index: Index = None) -> None:
        left, right = self.image
        n_left = left.grid.mask.size
        if index is None:
            index = np.arange(self.grid.mask.size)
        split = np.searchsorted(index, n_left)
        left.read_into(out[:, :split], index[:split])
        right.read_into(out[:, split:], index[split:] - n_left)


class CiftiSource(WholeSource):
    """A CIFTI matrix, in whose file each column's samples lie in one piece."""

    order = "F"

    def as_stored(self, dtype: DTypeLike) -> NDArray[Any] | None:
        proxy = self.image.dataobj
        if not _is_in_file(proxy) or proxy.dtype != dtype or (proxy.slope, proxy.inter) != (1, 0):
            return None
        layout = (proxy.shape, proxy.dtype, proxy.offset)
        with readable(self.label):  # A memory map would follow later changes to the file.
            return np.asarray(type(proxy)(proxy.file_like, layout, mmap=False))

    def read_into(self, out: NDArray[Any], index: Index = None) -> None:
        if index is None:
            index = np.arange(self.grid.mask.size)
        step = max(1, _CIFTI_BLOCK_VALUES // self.n_samples)
        for start in range(0, self.grid.mask.size, step):
            first, last = np.searchsorted(index, [start, start + step])
            if first == last:
                continue
            with readable(self.label):
                block = self.image.dataobj[:, start : start + step]
            if last - first < block.shape[1]:
                block = block[:, index[first:last] - start]
            with np.errstate(over="ignore"):
                out[:, first:last] = block


def stack_into(out: NDArray[Any], blocks: Iterable[NDArray[Any]]) -> None:
    """Fill the rows of an array with one block after the other."""
    start = 0
    for block in blocks:
        out[start : start + len(block)] = block
        start += len(block)


def total_samples(sources: list[Source]) -> int:
    """Count the samples of several images, such as those of one run."""
    return sum(source.n_samples for source in sources)


def _is_in_file(proxy: Any) -> bool:
    """Whether an image's values are still in a named file, as one plain array."""
    plain = import_extra("nibabel.arrayproxy", "images").ArrayProxy
    return type(proxy) is plain and is_path(proxy.file_like)


def _cast(values: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    with np.errstate(over="ignore"):  # What overflows is infinite, and is refused as such.
        return values.astype(dtype)


@contextmanager
def readable(name: str) -> Iterator[None]:
    """Turn the many errors of a damaged file into one that names it."""
    nibabel = import_extra("nibabel", "images")
    foreign = (
        nibabel.filebasedimages.ImageFileError,
        nibabel.spatialimages.HeaderDataError,
        nibabel.cifti2.Cifti2HeaderError,
        nibabel.minc1.MincError,
        import_extra("isal.isal_zlib", "images").error,
    )
    try:
        yield
    except (PermissionError, FileNotFoundError):
        raise
    except ModuleNotFoundError as error:
        if error.name != "h5py":
            raise
        raise ValueError(
            f"{name} is a MINC2 file, which needs h5py. Run `pip install h5py`, or convert the "
            "file to NIfTI."
        ) from error
    except (OSError, EOFError, ValueError, zlib.error, ExpatError, ParseError, *foreign) as error:
        raise ValueError(
            f"{name} cannot be read: it is truncated, damaged or not a brain image "
            f"({' '.join(str(error).split())}). Give a whole NIfTI, GIFTI or CIFTI file."
        ) from error
