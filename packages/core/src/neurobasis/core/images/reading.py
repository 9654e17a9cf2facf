"""From images to a (samples, voxels) array."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from neurobasis.core.memory import require_memory

from .cleaning import clean_runs, confound_matrix, run_codes
from .files import is_path
from .maskers import cleans_in_time, masker_space, read_through_masker
from .masks import is_automatic, is_masker, is_mni152, mask_on_grid
from .opening import file_of, open_runs
from .screening import (
    Survey,
    check_finite,
    check_no_blank_volume,
    check_usable,
    keep_columns,
    mean_image,
    screen_columns,
)
from .sources import Source, stack_into, total_samples
from .space import ImageSpace

# With this share of a file inside the mask, all of it takes at most 1.2 times the memory.
_LEAST_SHARE_KEPT = 0.85


@dataclass(frozen=True, eq=False)
class MaskedData:
    """Images as an array.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_voxels)
        A fresh array, which the caller may overwrite. From CIFTI it is in Fortran order, as in
        the file.
    runs : ndarray of shape (n_samples,)
        Run codes 0, 1, ...
    space : ImageSpace
        Where the columns lie. It turns values back into images.
    """

    data: NDArray[Any]
    runs: NDArray[np.intp]
    space: ImageSpace


def read_images(
    images: Any,
    *,
    mask: Any = None,
    space: ImageSpace | None = None,
    runs: ArrayLike | None = None,
    confounds: Any = None,
    dtype: DTypeLike = np.float32,
    allow_nonfinite: bool = False,
    name: str = "images",
) -> MaskedData:
    """Read the voxels, vertices or parcels inside a mask, a few at a time.

    Parameters
    ----------
    images : path, image or list
        A nibabel image, a nilearn ``SurfaceImage``, a file, a folder or a pattern. A list of
        series is several runs, a list of single volumes is one run, and a list of such lists is
        several runs again. All share one grid. Files may be volumes, CIFTI (dense or
        parcellated), GIFTI or FreeSurfer's surface MGZ. A run's hemispheres are joined, left
        first; their names or headers pair them, or else :class:`Hemispheres` does.
    mask : None, "mni152", path, image, array or nilearn masker
        None keeps the voxels that are finite throughout and not blank in any run; from raw
        series it also drops the dark voxels around the head. ``"mni152"`` is nilearn's brain
        mask, less the voxels that are blank or not finite. Other masks are taken as they are,
        and must consist of the images' own voxels. A masker's smoothing, filters and resampling
        apply to each run; an unfitted masker is copied and fitted on the first run.
    space : ImageSpace, optional
        The space of earlier images, to get the same columns. Overrides `mask`.
    runs : array of shape (n_samples,), optional
        Run labels, if the runs are not the items of a list.
    confounds : optional
        Removed from each run with its mean and linear trend; see :func:`confound_matrix`. A
        masker that detrends or filters removes them itself, and nothing more is done.
    dtype : float32 or float64
        The type of the data that are returned.
    allow_nonfinite : bool
        Return NaN and infinite values inside a given mask, instead of refusing them.
    name : str
        What messages call `images`.

    Returns
    -------
    MaskedData
        The (samples, voxels) array, each sample's run, and the space of the columns.

    Raises
    ------
    ValueError
        If a file is damaged, grids differ, or a volume is all zero. The message names the file.
    """
    # Open the headers, and settle each sample's run and confounds.
    files = open_runs(images, name)
    sources = [source for run in files for source in run]
    lengths = [total_samples(run) for run in files]
    file_codes = np.repeat(np.arange(len(files)), lengths)
    if space is not None:
        mask = space
    if runs is None:
        runs = getattr(mask, "runs", None)  # A masker may have them.
    codes = file_codes if runs is None else run_codes(runs, len(file_codes))
    nuisance = None if confounds is None else confound_matrix(confounds, codes)

    # Read the columns inside the mask, and refuse values that cannot be right.
    if is_automatic(mask):
        data, space = _read_with_default_mask(files, dtype, name)
    else:
        space = _given_space(mask, files)
        if space.settings is not None:
            data = _allocate(sources, space, dtype, name)
            read_through_masker(
                data, space, files, codes, nuisance, allow_nonfinite=allow_nonfinite
            )
        else:
            data = _read_columns(sources, space, dtype, name)
        if is_mni152(mask):
            data, space = _drop_uncovered(data, space, name)
        elif not allow_nonfinite:
            check_finite(data, space, sources)
    if space.settings is None:  # Else this was checked before the masker could hide it.
        check_no_blank_volume(data, sources)

    # Remove the confounds, and keep a mean image to draw maps over.
    if nuisance is not None and not cleans_in_time(space):
        remaining = nuisance if space.settings is None else None  # A masker has removed them.
        clean_runs(data, codes, confounds=remaining, detrend=True, out=data)
    if not isinstance(mask, ImageSpace) and space.is_volume and space.same_grid(sources[0].grid):
        space = replace(space, anatomy=mean_image(sources))
    return MaskedData(data, codes, space)


def _read_with_default_mask(
    files: list[list[Source]], dtype: DTypeLike, name: str
) -> tuple[NDArray[Any], ImageSpace]:
    sources = [source for run in files for source in run]
    grid = sources[0].grid
    if grid.is_volume:
        # Most of a volume is background, so the mask is found before room is made for the data.
        survey = Survey(files, dtype, name)
        data = _allocate(sources, survey.space, dtype, name)
        stack_into(data, survey.blocks())
        return data, survey.space

    # Most of a surface holds data, so all is read and the rest is dropped afterwards.
    data = _read_columns(sources, grid, dtype, name)
    usable = np.ones(grid.n_voxels, dtype=bool)
    anywhere = np.zeros(grid.n_voxels, dtype=bool)
    ends = np.cumsum([total_samples(run) for run in files])
    for run_data in np.split(data, ends[:-1]):
        filled, finite = screen_columns(run_data)
        usable &= filled & finite
        anywhere |= filled
    check_usable(usable, anywhere, len(files), dtype, name)
    return keep_columns(data, grid, usable)


def _given_space(mask: Any, files: list[list[Source]]) -> ImageSpace:
    first = files[0][0]
    if is_masker(mask):
        return masker_space(mask, files)
    if is_path(mask) and len(files[0]) > 1:
        paths = (file_of(source.image) for source in files[0])
        if Path(mask).expanduser().resolve() in {path.resolve() for path in paths if path}:
            raise ValueError(
                f"The mask {mask} is also among the volumes to read. "
                "Move it out of their folder, or name them with a pattern that leaves it out."
            )
    if not isinstance(mask, ImageSpace):
        return mask_on_grid(mask, first.grid)
    resamples = mask.settings is not None and mask.is_volume and first.grid.is_volume
    if not resamples and not mask.same_grid(first.grid):
        raise ValueError(
            f"{first.label} has {first.grid.describe()}, but the mask is for {mask.describe()}. "
            "Resample the images to that grid."
        )
    return mask


def _allocate(
    sources: list[Source], space: ImageSpace, dtype: DTypeLike, name: str
) -> NDArray[Any]:
    _require_room(sources, space, dtype, name)
    return np.empty((total_samples(sources), space.n_voxels), dtype, order=sources[0].order)


def _require_room(sources: list[Source], space: ImageSpace, dtype: DTypeLike, name: str) -> None:
    n_samples = total_samples(sources)
    require_memory(
        n_samples * space.n_voxels * np.dtype(dtype).itemsize,
        f"Reading {name} ({n_samples:,} samples of {space.n_voxels:,} {space.unit})",
        "Use a smaller mask, larger voxels or fewer runs.",
    )


def _read_columns(
    sources: list[Source], space: ImageSpace, dtype: DTypeLike, name: str
) -> NDArray[Any]:
    """Read the columns of a space. A lone file that holds little else is not copied."""
    first = sources[0]
    if len(sources) == 1 and space.n_voxels >= _LEAST_SHARE_KEPT * space.mask.size:
        _require_room(sources, first.grid, dtype, name)
        if (stored := first.as_stored(dtype)) is not None:
            return keep_columns(stored, first.grid, space.mask)[0]

    data = _allocate(sources, space, dtype, name)
    index = space.flat_index()
    start = 0
    for source in sources:
        source.read_into(data[start : start + source.n_samples], index)
        start += source.n_samples
    return data


def _drop_uncovered(
    data: NDArray[Any], space: ImageSpace, name: str
) -> tuple[NDArray[Any], ImageSpace]:
    """Drop the voxels of the MNI mask that a scan with partial coverage left at 0 or NaN."""
    filled, finite = screen_columns(data)
    if not (filled & finite).any():
        raise ValueError(
            f"{name} is blank or NaN throughout mask='mni152'. "
            "Give images in MNI space, or another mask."
        )
    return keep_columns(data, space, filled & finite)


@dataclass(frozen=True)
class ImageHeaders:
    """The grid and timing of a set of images.

    Attributes
    ----------
    grid : ImageSpace
        The grid that they share, with every voxel in its mask.
    run_lengths : tuple of int
        Samples in each run.
    t_r : float or None
        Repetition time in seconds; None if a header lacks it or two runs disagree. Where a header
        gives no unit, a step of 100 or more is in milliseconds, and exactly 1 counts as never set.
    """

    grid: ImageSpace
    run_lengths: tuple[int, ...]
    t_r: float | None


def inspect_images(images: Any, *, mask: Any = None, name: str = "images") -> ImageHeaders:
    """Check images from their headers, and a mask against their grid.

    It raises the errors of :func:`read_images`, but for those that need the values: blank or
    non-finite ones, and truncation of a compressed file. It takes milliseconds, except for MGZ
    files, which keep their repetition time after their values.

    Parameters
    ----------
    images : path, image or list
        As for :func:`read_images`.
    mask : "mni152", path, image, array or nilearn masker, optional
        A mask to check against the images' grid.
    name : str
        What messages call `images`.

    Returns
    -------
    ImageHeaders
        The grid, each run's length, and the repetition time.
    """
    runs = open_runs(images, name)
    first = runs[0][0]
    if not is_automatic(mask) and not is_masker(mask):
        mask_on_grid(mask, first.grid)
    lengths = tuple(total_samples(run) for run in runs)
    stated = {source.t_r for run in runs for source in run}
    return ImageHeaders(first.grid, lengths, stated.pop() if len(stated) == 1 else None)
