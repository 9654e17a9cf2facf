"""Opening images, and reading them a few volumes at a time."""

import glob
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from neurobasis.core.extras import import_extra

from .space import ImageSpace

IMAGE_SUFFIXES = (".nii", ".nii.gz", ".nii.bz2", ".img", ".img.gz", ".mgz", ".mgh", ".mnc", ".head")
_BLOCK_VALUES = 2**21
_LEAST_SERIES_STEP = 16  # Values in float32 that the processor fetches at once.
_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}
_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6, "unknown": 1.0}


@dataclass(frozen=True, eq=False)
class Source:
    """One image whose header has been checked. `grid` has every voxel in its mask."""

    image: Any
    label: str
    grid: ImageSpace
    n_samples: int
    t_r: float | None = None

    def blocks(
        self, index: NDArray[np.intp] | None = None, dtype: DTypeLike = np.float32
    ) -> Iterator[NDArray[Any]]:
        """Yield fresh (samples, voxels) blocks, of the voxels at `index` or of all."""
        with _readable(self.label), self._stored() as (stored, slope, intercept):
            for rows in self._rows(stored, index):
                if (slope, intercept) != (1, 0):
                    rows = rows * np.float64(slope) + intercept
                with np.errstate(over="ignore"):
                    block = rows.astype(dtype)
                yield block

    def _rows(self, stored: Any, index: NDArray[np.intp] | None) -> Iterator[NDArray[Any]]:
        """Yield the stored values as (samples, voxels), reading them in the order that they lie."""
        size, shape = self.grid.mask.size, self.grid.shape
        step = max(1, _BLOCK_VALUES // size)
        if isinstance(stored, np.ndarray) and stored.flags.c_contiguous and self.n_samples > 1:
            # As NumPy makes it: each voxel's series lies in one piece, unlike in a file.
            series, places = stored.reshape(size, -1), np.arange(size).reshape(shape).ravel("F")
            places = places if index is None else places[index]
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
        """Yield something to slice, and the scaling that is still to be applied to it."""
        if self.grid.meshes:
            yield np.concatenate([self.image.data.parts[side] for side in self.grid.meshes]), 1, 0
            return
        nibabel = import_extra("nibabel", "images")
        proxy = self.image.dataobj
        if type(proxy) is not nibabel.arrayproxy.ArrayProxy or not is_path(proxy.file_like):
            yield np.asanyarray(proxy), 1, 0
            return
        # The image's own proxy would decompress from the start of the file for every block.
        opener = nibabel.openers.ImageOpener
        if str(proxy.file_like).lower().endswith((".gz", ".mgz")):
            opener = import_extra("isal.igzip", "images").open  # Twice as quick as zlib.
        with opener(proxy.file_like) as file:
            layout = (proxy.shape, proxy.dtype, proxy.offset)
            yield type(proxy)(file, layout, mmap=False), proxy.slope, proxy.inter
            file.read(1)  # A compressed file's checksum is verified only at its end.


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_surface(value: object) -> bool:
    return hasattr(value, "mesh") and hasattr(getattr(value, "data", None), "parts")


def is_image(value: object) -> bool:
    """Whether `value` is a path, a nibabel or surface image, or a list that starts with one."""
    if isinstance(value, list | tuple):
        return bool(value) and is_image(value[0])
    return is_path(value) or hasattr(value, "file_map") or is_surface(value)


def expand_paths(
    path: str | os.PathLike[str], suffixes: Sequence[str] = IMAGE_SUFFIXES
) -> list[Path]:
    """List the files that a file name, a folder or a pattern such as ``run*.nii`` stands for.

    Files come in natural order (``run2`` before ``run10``). A folder gives its visible files
    that end in one of `suffixes`, in any letter case.
    """
    given = Path(path).expanduser()
    if given.is_dir():
        files = [
            file
            for file in given.iterdir()
            if file.name.lower().endswith(tuple(suffixes)) and not file.name.startswith(".")
        ]
        if not files:
            raise ValueError(f"The folder {path} holds no file ending in {', '.join(suffixes)}.")
    elif given.exists():
        return [given]
    else:
        files = [Path(name) for name in glob.glob(str(given))]  # noqa: PTH207
        if not files:
            raise FileNotFoundError(f"There is no file {path}. Check its name and folder.")
    return sorted(files, key=natural_key)


def open_runs(images: Any, name: str) -> list[list[Source]]:
    """Open the images of each run and check, from headers alone, that they share a grid."""
    items = _listed(images)
    if not items:
        raise ValueError(f"{name} is empty; give at least one image.")
    runs = []
    for i, item in enumerate(items):
        label = name if len(items) == 1 else f"{name}[{i}]"
        parts = [open_image(part, label) for part in _listed(item)]
        if not parts:
            raise ValueError(f"{label} is empty; give at least one image for each run.")
        # Only single volumes join into a run: a series is a run by itself, wherever it is listed.
        runs += [parts] if all(part.n_samples == 1 for part in parts) else [[p] for p in parts]
    sources = [source for run in runs for source in run]
    first = sources[0]
    for source in sources:
        if not source.grid.same_grid(first.grid):
            raise ValueError(
                f"{source.label} has {source.grid.describe()}, but {first.label} has "
                f"{first.grid.describe()}. Resample them to one grid and orientation."
            )
    maps = [run[0] for run in runs if len(run) == 1 and run[0].n_samples == 1]
    if len(maps) == len(runs):
        return [sources]
    if maps:
        raise ValueError(
            f"{maps[0].label} is a single volume among time series. Give either runs or single "
            "volumes, and leave out masks and anatomical images."
        )
    return runs


def open_image(image: Any, name: str) -> Source:
    """Open one path or image, reading its header only."""
    if is_surface(image):
        return _open_surface(image, name)
    nibabel = import_extra("nibabel", "images")
    if is_path(image):
        name = f"{name} ({image})"
        path = Path(image).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"{name} does not exist. Check its name and folder.")
        with _readable(name):
            image = nibabel.load(path)
    if not isinstance(image, nibabel.spatialimages.SpatialImage):
        raise TypeError(
            f"{name} is a {type(image).__name__}; give a volume image, its path, or a "
            "nilearn.surface.SurfaceImage, which joins surface data to their mesh."
        )
    shape = tuple(map(int, image.shape))
    if len(shape) < 2 or 0 in shape or any(length > 1 for length in shape[3:-1]):
        raise ValueError(f"{name} has shape {shape}; give a 3-D volume or a 4-D series.")
    _check_real(image.dataobj, name)
    _check_length(image.dataobj, name)
    header = image.header
    nifti = isinstance(header, nibabel.Nifti1Header)
    length_unit, time_unit = _units(header) if nifti else ("mm", "other")
    affine = np.array(header.get_best_affine() if image.affine is None else image.affine, float)
    affine[:3] *= _MILLIMETRES.get(length_unit, 1)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError(f"{name} has an affine that does not place its voxels. Repair its header.")
    code = int(header["sform_code"] or header["qform_code"]) if nifti else 0
    grid = ImageSpace(np.broadcast_to(True, (*shape, 1)[:3]), affine, code or 2)
    if len(shape) < 4:
        return Source(image, name, grid, 1)
    step = float(str(header.get_zooms()[3]))  # 0.8 in float32 means 0.8, not 0.800000012.
    unset = time_unit == "unknown" and step == 1
    t_r = step * _SECONDS.get(time_unit, 0)
    return Source(image, name, grid, shape[-1], t_r if t_r > 0 and not unset else None)


def _open_surface(image: Any, name: str) -> Source:
    meshes = {
        side: (np.asarray(mesh.coordinates), np.asarray(mesh.faces))
        for side, mesh in image.mesh.parts.items()
    }
    for part in image.data.parts.values():
        _check_real(part, name)
    n_vertices, n_samples = (*image.shape, 1)[:2]
    grid = ImageSpace(np.broadcast_to(True, n_vertices), np.eye(4), meshes=meshes)
    return Source(image, name, grid, n_samples)


def _units(header: Any) -> tuple[str, str]:
    try:
        length, time = header.get_xyzt_units()
    except KeyError:  # Some converters leave codes that the standard does not define.
        return "unknown", "unknown"
    return length, time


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
    with _readable(name):
        found = Path(path).stat().st_size
    if found < needed:
        raise ValueError(
            f"{name} is truncated: it has {found:,} of {needed:,.0f} bytes. Copy the file again."
        )


@contextmanager
def _readable(name: str) -> Iterator[None]:
    nibabel = import_extra("nibabel", "images")
    foreign = (
        nibabel.filebasedimages.ImageFileError,
        nibabel.spatialimages.HeaderDataError,
        import_extra("isal.isal_zlib", "images").error,
    )
    try:
        yield
    except (PermissionError, FileNotFoundError):
        raise
    except (OSError, EOFError, ValueError, zlib.error, *foreign) as error:
        raise ValueError(
            f"{name} cannot be read: it is truncated, damaged or not a brain image "
            f"({' '.join(str(error).split())}). Give a whole NIfTI file."
        ) from error


def _listed(images: Any) -> list[Any]:
    if is_path(images):
        return list(expand_paths(images))
    return list(images) if isinstance(images, list | tuple) else [images]


def natural_key(path: Path) -> list[int | str]:
    """Return a key that sorts ``run2`` before ``run10``."""
    pieces = re.split(r"(\d+)", str(path).lower())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]
