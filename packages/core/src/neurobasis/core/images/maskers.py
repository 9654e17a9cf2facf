"""Reading through a nilearn masker, whose smoothing, filters and resampling then apply."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.extras import import_extra
from neurobasis.core.memory import require_memory

from .masks import mask_space
from .screening import check_finite, check_no_blank_volume
from .sources import Source, total_samples
from .space import ImageSpace

_STEPS = (
    "smoothing_fwhm",
    "standardize",
    "detrend",
    "high_variance_confounds",
    "low_pass",
    "high_pass",
    "clean_args",
)


def masker_space(masker: Any, runs: list[list[Source]]) -> ImageSpace:
    """Return a masker's mask and settings, fitting a copy on the first run if it is unfitted."""
    maskers = import_extra("nilearn.maskers", "images")
    grid = runs[0][0].grid
    if not grid.is_volume and not grid.meshes:
        raise TypeError(
            f"mask is a {type(masker).__name__}, which cannot read {grid.describe()} without a "
            "mesh. Give a mask in the images' format or a boolean array."
        )
    kind = maskers.SurfaceMasker if grid.meshes else maskers.NiftiMasker
    if not isinstance(masker, kind):
        raise TypeError(
            f"mask is a {type(masker).__name__}; these images need a {kind.__name__}, "
            "which gives one signal for each voxel."
        )
    if not hasattr(masker, "mask_img_"):
        masker = import_extra("sklearn.base", "images").clone(masker).set_params(reports=False)
        masker.fit(grid.wrap(_load_run(runs[0])) if masker.mask_img is None else None)
    space = mask_space(masker)
    given = masker.get_params()
    settings = {
        step: given[step]
        for step in _STEPS
        if isinstance(given[step], np.ndarray) or given[step]  # The width may be one per axis.
    }
    if settings.get("standardize") is True:
        settings["standardize"] = "zscore_sample"
    if settings and not given["standardize_confounds"]:
        settings["standardize_confounds"] = False
    if settings and given["t_r"] is not None:
        settings["t_r"] = given["t_r"]
    if space.same_grid(grid):
        return replace(space, code=grid.code, settings=settings or None)
    if space.meshes:
        raise ValueError(f"mask has {space.describe()}, but the images have {grid.describe()}.")
    return replace(space, settings=settings)  # Even with no settings, the masker resamples.


def cleans_in_time(space: ImageSpace) -> bool:
    """Whether the space's masker detrends or filters, so that drifts are its business alone."""
    return not {"detrend", "low_pass", "high_pass"}.isdisjoint(space.settings or {})


def read_through_masker(
    out: NDArray[Any],
    space: ImageSpace,
    files: list[list[Source]],
    codes: NDArray[np.intp],
    nuisance: NDArray[np.float64] | None,
    *,
    allow_nonfinite: bool,
) -> None:
    """Fill `out` with what the space's masker makes of each run and its confounds."""
    grid = files[0][0].grid
    masker = None if _can_stream(space, grid) else space.masker()
    if nuisance is not None and not cleans_in_time(space):
        nuisance = np.column_stack([nuisance, np.arange(len(nuisance))])  # The linear trend.
    start = 0
    for run in files:
        rows = slice(start, start + total_samples(run))
        start = rows.stop
        confounds = nuisance[rows] if nuisance is not None and nuisance.size else None
        if masker is None:
            data = _smoothed_voxels(space, run, keep_nonfinite=not allow_nonfinite)
            check_finite(data, space, run)
            check_no_blank_volume(data, run)
            out[rows] = _filter_runs(space, data, codes[rows], confounds)
            continue
        values = _load_run(run)
        check_no_blank_volume(values.reshape(grid.mask.size, -1, order="F").T, run)
        if not allow_nonfinite and space.same_grid(grid):  # nilearn would put zeros in silently.
            check_finite(values[space.mask].T, space, run)
        out[rows] = _transform_run(masker, grid.wrap(values), codes[rows], confounds)


def _can_stream(space: ImageSpace, grid: ImageSpace) -> bool:
    """Whether the masker's steps need single volumes or the masked voxels, never a whole image."""
    whole = space.meshes or "high_variance_confounds" in (space.settings or {})
    return not whole and space.same_grid(grid)


def _smoothed_voxels(space: ImageSpace, run: list[Source], *, keep_nonfinite: bool) -> NDArray[Any]:
    """Smooth and mask a run a few volumes at a time. nilearn takes non-finite values as 0."""
    fwhm = (space.settings or {}).get("smoothing_fwhm")
    index = space.flat_index()
    data = np.empty((total_samples(run), len(index)), np.float32)
    start = 0
    for block in (block for source in run for block in source.blocks()):
        rows = data[start : start + len(block)]
        raw = block.take(index, axis=1)
        start += len(block)
        if fwhm is None:
            rows[:] = np.nan_to_num(raw, posinf=0, neginf=0)
        else:
            image = space.wrap(block.T.reshape(*space.shape, -1, order="F"))
            smoothed = import_extra("nilearn.image", "images").smooth_img(image, fwhm)
            rows[:] = np.asarray(smoothed.dataobj)[space.mask].T
        if keep_nonfinite:
            np.copyto(rows, raw, where=~np.isfinite(raw))
    return data


def _filter_runs(
    space: ImageSpace, data: NDArray[Any], codes: NDArray[np.intp], confounds: NDArray[Any] | None
) -> NDArray[Any]:
    """Apply a masker's temporal steps to masked voxels, in place and each run in `codes` apart."""
    steps: dict[str, Any] = {"detrend": False, "standardize": None, "t_r": None}
    steps |= space.settings or {}
    steps.pop("smoothing_fwhm", None)
    steps |= steps.pop("clean_args", {})
    clean = import_extra("nilearn.signal", "images").clean
    for code in np.unique(codes):
        rows = codes == code
        own = None if confounds is None else confounds[rows]
        data[rows] = clean(data[rows], confounds=own, **steps)
    return data


def _transform_run(
    masker: Any, image: Any, codes: NDArray[np.intp], confounds: NDArray[Any] | None
) -> NDArray[Any]:
    """Apply a fitted masker to an image, each run in `codes` apart."""
    if (codes == codes[0]).all():
        return np.atleast_2d(masker.transform(image, confounds=confounds))
    index_img = import_extra("nilearn.image", "images").index_img
    data = np.empty((len(codes), masker.n_elements_))
    for code in np.unique(codes):
        rows = np.flatnonzero(codes == code)
        own = None if confounds is None else confounds[rows]
        data[rows] = masker.transform(index_img(image, rows.tolist()), confounds=own)
    return data


def _load_run(run: list[Source]) -> NDArray[np.float32]:
    """Load a run whole, with the samples last. Our reader gives the errors for damaged files."""
    shape = (*run[0].grid.shape, total_samples(run))
    require_memory(
        12 * np.prod(shape, dtype=float),
        f"Reading {run[0].label} through a masker",
        "Give the masker's mask image instead, which is read a few volumes at a time.",
    )
    values = np.empty(shape, dtype=np.float32, order="F")
    volumes = (volume for source in run for block in source.blocks() for volume in block)
    for i, volume in enumerate(volumes):
        values[..., i] = volume.reshape(shape[:-1], order="F")
    return values
