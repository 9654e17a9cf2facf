"""Telling data from background, blanks and non-finite values: the default mask, and the checks."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .sources import Source, total_samples
from .space import ImageSpace

_KEPT_BYTES = 2**27  # Up to this much is kept from the first pass, which saves a third of the time.
_AVERAGED_VOLUMES = 4  # Enough for a picture, and to tell a baseline from its fluctuations.

_BLOCK_VALUES = 2**19  # Values copied at a time, to look at them closely.
_PROBED_COLUMNS = 64  # A sample that is not 0 in one of these is not blank.


class Survey:
    """One pass over the images, which finds the default mask.

    What was read is kept while it is small, so that most files are decompressed only once.
    """

    def __init__(self, runs: list[list[Source]], dtype: DTypeLike, name: str) -> None:
        self._sources = [source for run in runs for source in run]
        self._dtype = dtype
        self._kept: list[tuple[NDArray[np.intp], NDArray[Any]]] = []
        self._room = _KEPT_BYTES
        grid = self._sources[0].grid
        inside = np.ones(grid.mask.size, dtype=bool)
        anywhere = np.zeros(grid.mask.size, dtype=bool)
        means, variances = np.zeros((2, grid.mask.size))

        # Keep the voxels that hold finite data in every run.
        for run in runs:
            filled, finite, mean, variance = self._scan(run, grid)
            inside &= filled & finite
            anywhere |= filled
            means += mean / len(runs)
            variances += variance / len(runs)
        check_usable(inside, anywhere, len(runs), dtype, name)

        # From raw series, drop the air around the head too.
        inside[inside] = _above_noise(means[inside], np.sqrt(variances[inside]))
        mask = np.ascontiguousarray(inside.reshape(grid.shape, order="F"))
        self.space = replace(grid, mask=mask)

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the (samples, voxels) blocks inside the mask."""
        index = self.space.flat_index()
        if self._room < 0:
            for source in self._sources:
                yield from source.blocks(index, self._dtype)
        while self._kept:
            columns, values = self._kept.pop(0)
            # Position 0 holds the zeros of the voxels that this block did not keep.
            position = np.zeros(self.space.mask.size, dtype=np.intp)
            position[columns] = np.arange(1, len(columns) + 1)
            yield np.pad(values, ((0, 0), (1, 0))).take(position[index], axis=1)

    def _scan(
        self, run: list[Source], grid: ImageSpace
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.float64], NDArray[np.float64]]:
        """Return which voxels hold data in a run, which stay finite, their means and variances."""
        filled = np.zeros(grid.mask.size, dtype=bool)
        sums, squares = np.zeros((2, grid.mask.size))
        padding = None
        for source in run:
            for block in source.blocks(dtype=self._dtype):
                if padding is None:
                    padding = _padding(block[0], grid)
                # Work on, and keep, only the voxels that are not 0 throughout the block.
                columns = np.flatnonzero((block != 0).any(axis=0))
                values = block if len(columns) == block.shape[1] else block.take(columns, axis=1)
                filled[columns] |= ((values > padding) | (values < padding)).any(axis=0)
                with np.errstate(invalid="ignore", over="ignore"):
                    sums[columns] += values.sum(axis=0, dtype=np.float64)
                    squares[columns] += np.einsum("tv,tv->v", values, values, dtype=np.float64)
                self._room -= values.nbytes + columns.nbytes
                if self._room >= 0:
                    self._kept.append((columns, values))
                else:
                    self._kept.clear()
        finite = np.isfinite(squares)
        n = total_samples(run)
        mean = np.where(finite, sums, 0) / n
        variance = np.maximum(np.where(finite, squares, 0) / n - mean**2, 0)
        return filled, finite, mean, variance


def mean_image(sources: list[Source]) -> NDArray[np.uint8] | None:
    """Average the first volumes, if they show anatomy for which no template will stand in."""
    grid = sources[0].grid
    if grid.code == 4:
        return None
    rows = (row for source in sources for block in source.blocks() for row in block)
    volumes = np.array(list(islice(rows, _AVERAGED_VOLUMES)))
    filled = np.flatnonzero(np.isfinite(volumes).all(axis=0) & volumes.any(axis=0))
    if not len(filled):
        return None
    values = volumes.take(filled, axis=1).astype(np.float64)
    mean = values.mean(axis=0)
    if not _has_baseline(mean, values.std(axis=0)):
        return None
    image = np.zeros(grid.mask.size, dtype=np.uint8)
    image[filled] = 255 * np.clip(mean / np.percentile(mean, 99.5), 0, 1)
    return np.ascontiguousarray(image.reshape(grid.shape, order="F"))


def _has_baseline(mean: NDArray[np.float64], sd: NDArray[np.float64]) -> bool:
    """Tell raw series, whose positive baseline is far above their fluctuations."""
    lowest, bright = np.percentile(mean, [1, 98])
    fluctuation = np.median(sd[mean >= bright])
    return bool(0 < 5 * fluctuation < bright and lowest > -bright / 10)


def _padding(volume: NDArray[Any], grid: ImageSpace) -> float:
    """Return the value that all corners share, or 0: scaled integers rarely store an exact 0."""
    corners = volume.reshape(grid.shape, order="F")[np.ix_(*[[0, -1]] * 3)]
    return float(corners.flat[0]) if (corners == corners.flat[0]).all() else 0.0


def _above_noise(mean: NDArray[np.float64], sd: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Tell the head from the air by mean intensity, in data where intensity has that meaning.

    Demeaned series, contrasts and single maps have no baseline, and lose nothing. Nor do data
    that are masked already, where fewer than 5 % of the voxels are dark.
    """
    dark, bright = np.percentile(mean, [5, 98])
    has_air = dark <= bright / 8
    if not (_has_baseline(mean, sd) and has_air):
        return np.ones(len(mean), dtype=bool)
    return np.asarray(mean > dark + (bright - dark) / 10)


def screen_columns(data: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which columns hold a number other than 0, and which are finite throughout."""
    # One quick pass settles most columns: a finite sum other than 0 proves both.
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.ones(len(data), data.dtype) @ data
    filled = np.isfinite(sums) & (sums != 0)
    finite = filled.copy()
    unsettled = np.flatnonzero(~filled)
    step = max(1, _BLOCK_VALUES // len(data))
    for start in range(0, len(unsettled), step):
        columns = unsettled[start : start + step]
        values = data[:, columns]
        filled[columns] = (np.abs(values) > 0).any(axis=0)
        finite[columns] = np.isfinite(values).all(axis=0)
    return filled, finite


def check_usable(
    usable: NDArray[np.bool_], anywhere: NDArray[np.bool_], n_runs: int, dtype: Any, name: str
) -> None:
    """Refuse an empty default mask, and warn if it loses most voxels that hold data anywhere."""
    if not usable.any():
        raise ValueError(
            f"{name} has no voxel that is finite throughout and differs from the background"
            f"{' in every run' if n_runs > 1 else ''}. Leave out blank or NaN volumes, "
            f"and rescale values beyond the range of {np.dtype(dtype)}."
        )
    if 2 * usable.sum() < anywhere.sum():
        warnings.warn(
            f"Only {usable.sum():,} of the {anywhere.sum():,} voxels that hold data in {name} "
            "are used: the others are NaN in some volume or blank in some run. Look for a "
            "damaged volume or run, and leave it out.",
            stacklevel=4,
        )


def keep_columns(
    data: NDArray[Any], space: ImageSpace, keep: NDArray[np.bool_]
) -> tuple[NDArray[Any], ImageSpace]:
    """Drop the other columns from the data, in the data's own memory, and from the mask."""
    mask = space.mask.copy()
    mask[space.mask] = keep
    kept = np.flatnonzero(keep)
    if keep.all():
        packed = data
    elif data.flags.f_contiguous:
        # Each stretch of kept columns is one piece of memory, which moves up to close the gap.
        memory = data.reshape(-1, order="F")
        stretches = np.flatnonzero(np.diff(keep, prepend=False, append=False)).reshape(-1, 2)
        end = 0
        for start, stop in stretches * len(data):
            memory[end : end + stop - start] = memory[start:stop]
            end += stop - start
        packed = data[:, : len(kept)]
    else:
        packed = data.reshape(-1)[: len(data) * len(kept)].reshape(len(data), -1)
        for target, row in zip(packed, data, strict=True):
            target[:] = row[kept]
    return packed, replace(space, mask=mask)


def check_finite(data: NDArray[Any], space: ImageSpace, sources: list[Source]) -> None:
    """Refuse NaN and infinite values, naming the first one's file and place."""
    _, finite = screen_columns(data)
    if finite.all():
        return
    column = int(finite.argmin())
    sample = np.isfinite(data[:, column]).argmin()
    ends = np.cumsum([source.n_samples for source in sources])
    source = sources[np.searchsorted(ends, sample, side="right")]
    voxel = tuple(np.argwhere(space.mask)[column].tolist())
    raise ValueError(
        f"{source.label} has NaN or infinite values inside the mask: {np.sum(~finite):,} of "
        f"{len(finite):,} {space.unit} are affected, the first at index {voxel}. Take them out of "
        "the mask, or fit with the default mask, which leaves out those of the fitted images."
    )


def check_no_blank_volume(data: NDArray[Any], sources: list[Source]) -> None:
    """Refuse samples that are 0 throughout. Among raw signals, one outweighs all the rest."""
    probe = data[:, :: max(1, data.shape[1] // _PROBED_COLUMNS)]
    start = 0
    for source in sources:
        rows = slice(start, start + source.n_samples)
        start = rows.stop
        if not any(_is_blank(data[rows][i]) for i in np.flatnonzero(_is_blank(probe[rows]))):
            continue
        # A small mask may be 0 by chance, so look at the whole volumes.
        blank = np.flatnonzero(
            np.concatenate(
                [_is_blank(block) & (block == 0).any(axis=1) for block in source.blocks()]
            )
        )
        if not blank.size:
            continue
        subject = f"{source.label} is"
        if source.n_samples > 1:
            subject = f"In {source.label}, volume {blank[0] + 1} of {source.n_samples} is"
        others = f", like {len(blank) - 1:,} more" if len(blank) > 1 else ""
        raise ValueError(
            f"{subject} all zero{others}. A blank volume would dominate the fit: remove it, with "
            "its row of any confounds, or fill it in from its neighbours."
        )


def _is_blank(samples: NDArray[Any]) -> Any:
    """Whether each sample holds nothing but 0, and perhaps NaN as a background."""
    return ~(np.abs(samples) > 0).any(axis=-1)
