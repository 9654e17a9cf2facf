"""Responses from arrays, memory maps or images, surveyed once and then read in blocks."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from neurobasis.core.checks import label_codes, real_array
from neurobasis.core.images import (
    Hemispheres,
    ImageSpace,
    MaskedData,
    clean_runs,
    expand_paths,
    is_image,
    read_images,
    run_codes,
)
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.encoding._math.splits import varying

#: A worker that reads its own files compares about this many rows with the caller's.
_CHECKED_ROWS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Responses:
    """Checked responses, as the `ResponseSource` of a fit."""

    #: (samples, responses), in the type that was given. It may be a memory map.
    data: NDArray[Any]
    #: The columns that are neither constant nor all NaN.
    usable: IntArray
    space: ImageSpace | None
    #: Each row's run, or None.
    runs: Any
    #: A DataFrame's columns.
    names: list[Any] | None
    #: Whether one response was given as a vector.
    flat: bool
    #: Whether each run is z-scored as it is read.
    zscore: bool
    files: ImageFiles | None
    #: (samples, columns) to remove from each run with its mean, before any z-scoring; or None.
    confounds: FloatArray | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of the fit: float32 for short floats, and otherwise float64."""
        is_short = self.data.dtype.kind == "f" and self.data.dtype.itemsize <= 4
        return np.dtype(np.float32 if is_short else np.float64)

    @property
    def n_responses(self) -> int:
        """The number of columns."""
        return int(self.data.shape[1])

    @property
    def n_skipped(self) -> int:
        """The number of columns that are constant or all NaN."""
        return self.n_responses - len(self.usable)

    def read(self, columns: IntArray) -> FloatArray:
        """Return some columns, given in ascending order."""
        if len(columns) and columns[-1] - columns[0] + 1 == len(columns):
            block = self.data[:, columns[0] : columns[-1] + 1]  # A slice saves a copy.
        else:
            block = self.data[:, columns]
        return self._cleaning(np.asarray(block, dtype=self.dtype))

    def reader(self, columns: IntArray) -> Callable[[], FloatArray]:
        """Return what reads those columns on a worker: from the files, if there are any."""
        if self.files is None:
            return partial(np.asarray, self.read(columns))
        step = max(len(self.data) // _CHECKED_ROWS, 1)
        read = partial(self.files.read, columns, step, self.data[::step, columns])
        return partial(_read_and_clean, read, self._cleaning)

    @property
    def _cleaning(self) -> Callable[[FloatArray], FloatArray]:
        if not self.zscore and self.confounds is None:
            return np.asarray
        return partial(
            clean_runs, runs=self.runs, confounds=self.confounds, standardize=self.zscore
        )

    def fingerprint(self) -> int:
        """Return a checksum of a few rows, by which the same responses can be recognised."""
        rows = self.data[:: max(len(self.data) // 8, 1)]
        return zlib.crc32(rows.astype(np.float64).tobytes())


def _read_and_clean(
    read: Callable[[], FloatArray], clean: Callable[[FloatArray], FloatArray]
) -> FloatArray:
    return clean(read())


def read_responses(
    Y: Any,
    n_samples: int,
    *,
    runs: ArrayLike | None = None,
    mask: Any = None,
    space: ImageSpace | None = None,
    zscore: bool = False,
) -> Responses:
    """Check responses against the design. Several images are runs, unless `runs` says otherwise."""
    names = list(Y.columns) if hasattr(Y, "columns") else None

    # Images become an array.
    if is_image(Y):
        Y = read_stored(Y, mask=mask, space=space, runs=runs, name="Y")
    elif mask is not None and not isinstance(Y, MaskedData):
        raise ValueError("mask applies to images, but Y is an array. Leave mask out.")
    files = Y.files if isinstance(Y, StoredImages) else None
    if isinstance(Y, MaskedData):
        if runs is None and Y.runs.any():
            runs = Y.runs
        space = Y.space
        Y = Y.data

    data = real_array("Y", Y, keep_dtype=True)
    flat = data.ndim == 1
    if flat:
        data = data[:, None]
    if data.ndim != 2 or len(data) != n_samples or not data.size:
        raise ValueError(
            f"Y has shape {data.shape}, but the features have {n_samples} rows. "
            "Give (samples, responses), with one row for each row of the features."
        )

    usable = _varying_responses(data)
    if zscore:  # A response that is constant within each run has nothing left.
        usable &= _varying_within_runs(data, run_codes(runs, n_samples))
    return Responses(data, np.flatnonzero(usable), space, runs, names, flat, bool(zscore), files)


def _varying_responses(data: NDArray[Any]) -> BoolArray:
    """Mark the columns that are neither constant nor all NaN; refuse other non-finite values."""
    # The extremes tell all of that, without a copy of what may be a memory map.
    extremes = np.stack([data.min(axis=0), data.max(axis=0)])
    if extremes.dtype != np.float32:
        extremes = extremes.astype(np.float64)
    not_finite = ~np.isfinite(extremes).all(axis=0)
    if not_finite.any():
        all_nan = np.isnan(np.fmax.reduce(data, axis=0))
        broken = np.flatnonzero(not_finite & ~all_nan)
        if len(broken):
            row = int(np.isfinite(data[:, broken[0]]).argmin())
            raise ValueError(
                f"Y has NaN or infinity in {len(broken):,} response(s), first in row {row} of "
                f"response {broken[0]}. Fill or drop them: only responses that are NaN throughout "
                "are skipped."
            )
        if all_nan.all():
            raise ValueError("Every response in Y is NaN. Check the data and the mask.")
    return varying(extremes)


def _varying_within_runs(data: NDArray[Any], codes: IntArray) -> BoolArray:
    """Mark the columns in which some row differs from the first row of its run."""
    _, first_rows = np.unique(codes, return_index=True)
    changes = np.zeros(data.shape[1], dtype=bool)
    for row, code in enumerate(codes):
        changes |= data[row] != data[first_rows[code]]
    return changes


def region_codes(regions: Any, responses: Responses) -> IntArray | None:
    """Number the responses' regions, which are given as labels or as an image of labels."""
    if regions is None:
        return None
    if is_image(regions) and responses.space is not None:
        unprocessed = replace(responses.space, settings=None)  # Labels must not be smoothed.
        regions = read_images(regions, space=unprocessed, name="regions").data.ravel()
    if np.asarray(regions, dtype=object).shape != (responses.n_responses,):
        raise ValueError(
            f"regions must give one label to each of the {responses.n_responses} responses. "
            "Overlapping sets, such as searchlights, cannot share parameters."
        )
    codes, _ = label_codes("regions", regions, responses.n_responses)
    return codes


def zscore_runs(Y: ArrayLike, runs: ArrayLike | None = None, *, detrend: bool = False) -> Any:
    """Give every column mean 0 and standard deviation 1 in each run.

    Parameters
    ----------
    Y : array of shape (n_samples, n_responses) or (n_samples,)
        The data, which are left as they are.
    runs : array of shape (n_samples,), optional
        Run labels. By default all rows are one run.
    detrend : bool, default False
        Whether to remove each run's linear trend first.

    Returns
    -------
    ndarray, DataFrame or Series
        The z-scores, in the shape of `Y` and with its labels if it is of pandas. A column that is
        constant in a run becomes 0 there.

    Examples
    --------
    >>> zscore_runs([1.0, 3.0, 10.0, 30.0], runs=[0, 0, 1, 1])
    array([-1.,  1., -1.,  1.])
    """
    values = np.asarray(Y)
    cleaned = clean_runs(values.reshape(len(values), -1), runs, detrend=detrend, standardize=True)
    if isinstance(Y, pd.DataFrame):
        return pd.DataFrame(cleaned, index=Y.index, columns=Y.columns)
    if isinstance(Y, pd.Series):
        return pd.Series(cleaned[:, 0], index=Y.index, name=Y.name)
    return cleaned.reshape(values.shape)


def with_places(space: ImageSpace | None, table: pd.DataFrame) -> pd.DataFrame:
    """Put each response's coordinates, vertex or parcel before its row of a table."""
    if space is None:
        raise ValueError("The responses were an array. Give them as images to get their places.")
    places = space.column_table().drop(columns=["i", "j", "k"], errors="ignore")
    return places.join(table.reset_index(drop=True)).rename_axis("voxel")


def to_image(space: ImageSpace | None, values: ArrayLike) -> Any:
    """Put values back in the space of the images that the responses came from."""
    if space is None:
        raise ValueError("The responses were an array. Give them as images to get maps back.")
    return space.to_image(values)


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Absolute paths, and how they were read and cleaned."""

    paths: list[Any]
    space: ImageSpace
    runs: IntArray
    cleaning: Callable[..., Any] | None = None
    #: The volumes that were kept, before the cleaning.
    rows: IntArray | None = None

    def read(self, columns: IntArray, step: int, expected: FloatArray) -> FloatArray:
        """Read some columns in one pass over the files, and check every `step`-th row."""
        space = self.space
        if space.settings is None:  # A masker's processing may depend on the other voxels.
            inside = np.zeros_like(space.mask)
            inside.flat[np.flatnonzero(space.mask)[columns]] = True
            space = replace(space, mask=inside)
        data = read_images(self.paths, space=space, runs=self.runs, allow_nonfinite=True).data
        if space is self.space:
            data = data[:, columns]
        if self.rows is not None:
            data = data[self.rows]
        if self.cleaning:
            self.cleaning(data, out=data)
        if not (np.abs(data[::step] - expected) <= 1e-3 * np.ptp(data, axis=0)).all():
            raise ValueError(
                f"A worker found other values in the images ({self.paths[0]}, ...) than the caller "
                "did. Leave the files unchanged, and give all workers the same ones."
            )
        return data


@dataclass(frozen=True, eq=False)
class StoredImages(MaskedData):
    """Images as an array, with their `files` if all were given as paths."""

    files: ImageFiles | None

    def keep(self, rows: IntArray) -> Self:
        """Keep these volumes, here and where the files are read again. Clean afterwards."""
        if len(rows) == len(self.data):
            return self
        files = None if self.files is None else replace(self.files, rows=rows)
        return replace(self, data=self.data[rows], runs=self.runs[rows], files=files)

    def clean(self, cleaning: Callable[..., Any]) -> Self:
        """Apply a partial `clean_runs` in place. Return images whose files are cleaned alike."""
        cleaning(self.data, out=self.data)
        if self.files is None:
            return self
        return replace(self, files=replace(self.files, cleaning=cleaning))


def read_stored(images: Any, **options: Any) -> StoredImages:
    """Read images as :func:`read_images` does, and leave non-finite values to the caller."""
    read = read_images(images, allow_nonfinite=True, **options)
    paths = _absolute(images, levels=2)
    files = None if paths is None else ImageFiles(paths, read.space, read.runs)
    return StoredImages(read.data, read.runs, read.space, files)


def _absolute(given: Any, levels: int) -> Any:
    """List runs and their volumes as absolute paths; None if any is an image in memory.

    `levels` is how many lists may still nest: 2 for all runs, 1 for a run's volumes, 0 for a file.
    """
    if isinstance(given, str | os.PathLike):
        if not levels:
            return Path(given).expanduser().absolute()
        files = [file.absolute() for file in expand_paths(given)]
        if levels == 1 and len(files) == 1:
            return files[0]
        return files
    if isinstance(given, Hemispheres):
        halves = Hemispheres(_absolute(given.left, 0), _absolute(given.right, 0))
        return None if None in halves else halves
    if not isinstance(given, list | tuple):
        return None
    found = [_absolute(item, levels - 1) for item in given]
    return None if None in found else found
