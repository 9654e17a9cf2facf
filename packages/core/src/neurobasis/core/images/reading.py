"""From images to a (samples, voxels) array."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from neurobasis.core.memory import require_memory

from .background import Survey
from .cleaning import clean_runs, confound_matrix, run_codes
from .maskers import can_stream, filter_runs, load_run, masker_space, smoothed_voxels, transform_run
from .masks import is_automatic, is_masker, is_mni152, mask_on_grid
from .sources import Source, is_path, open_runs
from .space import ImageSpace


@dataclass(frozen=True, eq=False)
class MaskedData:
    """Images as an array.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_voxels)
        A fresh array, which the caller may overwrite.
    runs : ndarray of shape (n_samples,)
        Run codes 0, 1, ...
    space : ImageSpace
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
    """Read the voxels inside a mask, a few volumes at a time.

    Parameters
    ----------
    images : path, image or list
        A nibabel image, a nilearn ``SurfaceImage``, a file, a folder or a pattern. A list of
        series is several runs, a list of single volumes is one run, and a list of such lists is
        several runs again. All share one grid.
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
        Removed from each run with its mean and linear trend; see :func:`confound_matrix`.
    dtype : float32 or float64
    allow_nonfinite : bool
        Return NaN and infinite values inside a given mask, instead of refusing them.
    name : str
        What messages call `images`.

    Returns
    -------
    MaskedData
    """
    files = open_runs(images, name)
    sources = [source for run in files for source in run]
    lengths = [sum(source.n_samples for source in run) for run in files]
    file_codes = np.repeat(np.arange(len(files)), lengths)
    mask = mask if space is None else space
    runs = getattr(mask, "runs", None) if runs is None else runs
    codes = run_codes(file_codes if runs is None else runs, len(file_codes))
    nuisance = None if confounds is None else confound_matrix(confounds, codes)

    blocks: Iterable[NDArray[Any]]
    if is_automatic(mask):
        survey = Survey(files, dtype, name)
        space, blocks = survey.space, survey.blocks()
    else:
        space = _given_space(mask, files)
        if space.settings is None:
            index = space.flat_index()
            blocks = (block for source in sources for block in source.blocks(index, dtype))
        else:
            blocks = _through_masker(space, files, codes, nuisance, allow_nonfinite)
    data = _collect(blocks, (len(codes), space.n_voxels), dtype, name)

    if is_mni152(mask):
        data, space = _drop_blank(data, space, name)
    elif not is_automatic(mask) and not allow_nonfinite:
        _check_finite(data, space, sources)
    if nuisance is not None:
        # A masker has removed the confounds already, after filtering them like the data.
        left = nuisance if space.settings is None else None
        clean_runs(data, codes, confounds=left, detrend=True, out=data)
    return MaskedData(data, codes, space)


def _given_space(mask: Any, files: list[list[Source]]) -> ImageSpace:
    first = files[0][0]
    if is_masker(mask):
        return masker_space(mask, files)
    if is_path(mask) and len(files[0]) > 1:
        names = (source.image.get_filename() for source in files[0] if not first.grid.meshes)
        if Path(mask).expanduser().resolve() in {Path(name).resolve() for name in names if name}:
            raise ValueError(
                f"The mask {mask} is also among the volumes to read. "
                "Move it out of their folder, or name them with a pattern that leaves it out."
            )
    if not isinstance(mask, ImageSpace):
        return mask_on_grid(mask, first.grid)
    resamples = mask.settings is not None and not mask.meshes and not first.grid.meshes
    if not resamples and not mask.same_grid(first.grid):
        raise ValueError(
            f"{first.label} has {first.grid.describe()}, but the mask is for {mask.describe()}. "
            "Resample the images to that grid."
        )
    return mask


def _through_masker(
    space: ImageSpace,
    files: list[list[Source]],
    codes: NDArray[np.intp],
    nuisance: NDArray[np.float64] | None,
    allow_nonfinite: bool,
) -> Iterable[NDArray[Any]]:
    grid, start = files[0][0].grid, 0
    masker = None if can_stream(space, grid) else space.masker()
    for run in files:
        rows = start + np.arange(sum(source.n_samples for source in run))
        start += len(rows)
        own = None if nuisance is None else np.column_stack([nuisance[rows], rows])
        if masker is None:
            data = smoothed_voxels(space, run, keep_nonfinite=not allow_nonfinite)
            _check_finite(data, space, run)
            yield filter_runs(space, data, codes[rows], own)
            continue
        values = load_run(run)
        if not allow_nonfinite and space.same_grid(grid):  # nilearn would put zeros in silently.
            _check_finite(values[space.mask].T, space, run)
        yield transform_run(masker, grid.wrap(values), codes[rows], own)


def _collect(
    blocks: Iterable[NDArray[Any]], shape: tuple[int, int], dtype: DTypeLike, name: str
) -> NDArray[Any]:
    require_memory(
        shape[0] * shape[1] * np.dtype(dtype).itemsize,
        f"Reading {name} ({shape[0]:,} samples of {shape[1]:,} voxels)",
        "Use a smaller mask, larger voxels or fewer runs.",
    )
    data = np.empty(shape, dtype)
    start = 0
    for block in blocks:
        data[start : start + len(block)] = block
        start += len(block)
    return data


def _drop_blank(
    data: NDArray[Any], space: ImageSpace, name: str
) -> tuple[NDArray[Any], ImageSpace]:
    """Drop the columns that a scan with partial coverage left at 0 or NaN, without a copy."""
    low, high = data.min(axis=0), data.max(axis=0)
    keep = np.isfinite(low) & np.isfinite(high) & ((low != 0) | (high != 0))
    if keep.all():
        return data, space
    if not keep.any():
        raise ValueError(
            f"{name} is blank or NaN throughout mask='mni152'. "
            "Give images in MNI space, or another mask."
        )
    packed = data.reshape(-1)[: len(data) * keep.sum()].reshape(len(data), -1)
    for target, row in zip(packed, data, strict=True):
        target[:] = row[keep]
    mask = space.mask.copy()
    mask[space.mask] = keep
    return packed, replace(space, mask=mask)


def _check_finite(data: NDArray[Any], space: ImageSpace, sources: list[Source]) -> None:
    bad = ~(np.isfinite(data.min(axis=0)) & np.isfinite(data.max(axis=0)))
    if not bad.any():
        return
    column = int(bad.argmax())
    sample = np.isfinite(data[:, column]).argmin()
    ends = np.cumsum([source.n_samples for source in sources])
    source = sources[np.searchsorted(ends, sample, side="right")]
    voxel = tuple(np.argwhere(space.mask)[column].tolist())
    raise ValueError(
        f"{source.label} has NaN or infinite values inside the mask: {bad.sum():,} of "
        f"{len(bad):,} voxels are affected, the first at index {voxel}. Take them out of the "
        "mask, or fit with the default mask, which leaves out those of the fitted images."
    )
