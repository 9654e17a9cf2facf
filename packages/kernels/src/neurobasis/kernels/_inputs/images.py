"""The recordings that `fit_response_maps` takes: series, arrays, images, or a study's folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from neurobasis.core.bids import Runs, check_events_in_run, gather_runs
from neurobasis.core.checks import check_number, real_array
from neurobasis.core.images import ImageSpace, inspect_images, is_image, is_path, read_images
from neurobasis.core.typing import BoolArray, FloatArray
from neurobasis.kernels._families.series import TimeSeries
from neurobasis.kernels._math.known.samples import Samples

from .known import Inputs


class Recording(NamedTuple):
    """Many channels. They stay in their own precision, and are not copied into a `TimeSeries`."""

    #: (samples, channels), of all runs; and where they were seen, or None if everywhere.
    values: NDArray[Any]
    seen: BoolArray | None
    #: A series of zeros that has the times of the recording, or a list of one for each run.
    clocks: TimeSeries | list[TimeSeries]
    space: ImageSpace | None
    inputs: Inputs
    confounds: Any


def read_recording(
    data: Any, inputs: Inputs, *, confounds: Any, t_r: float | None, mask: Any
) -> Recording:
    """Read the channels with their times. A study's folder brings its events and confounds."""
    if t_r is not None:
        t_r = check_number("t_r", t_r, above=0)
    listed = isinstance(data, list | tuple)
    items = list(data) if listed else [data]
    if not items:
        raise ValueError("series is empty; give at least one run.")

    space, seen = None, None
    if isinstance(data, Runs) or all(map(is_path, items)):
        if not isinstance(data, Runs):
            data = gather_runs([Path(item) for item in items], t_r=t_r, one_subject=True)
        elif t_r is not None:
            raise ValueError("These runs have their times. Give t_r to find_runs instead.")
        listed = _is_by_run(inputs, len(data))
        if inputs.onsets is None and inputs.drive is None:
            inputs, listed = inputs._replace(onsets=checked_events(data)), True
        if confounds is None:
            confounds = data.confounds
        found = read_images(data.images, mask=data.mask if mask is None else mask)
        values, space, times = found.data, found.space, [run.times for run in data]
    elif is_image(items[0]):
        headers = inspect_images(data)
        times = [_counted(length, t_r or headers.t_r) for length in headers.run_lengths]
        found = read_images(data, mask=mask)
        values, space, listed = found.data, found.space, _is_by_run(inputs, len(times))
    elif mask is not None:
        raise ValueError("mask chooses the voxels of images. Select an array's columns instead.")
    else:
        values, seen, times = _of_arrays(items, t_r)

    rows = np.ones(len(values), bool) if seen is None else seen.any(axis=1)
    parts = np.split(rows, np.cumsum(list(map(len, times)))[:-1])
    clocks = [TimeSeries(0 * own, own, part) for own, part in zip(times, parts, strict=True)]
    return Recording(values, seen, clocks if listed else clocks[0], space, inputs, confounds)


def checked_events(runs: Runs) -> list[pd.DataFrame] | None:
    """Return the runs' own events, if they have any, and refuse those that miss their run."""
    for run, events in zip(runs, runs.events or [], strict=False):
        check_events_in_run(events, run.times[0], run.times[-1] + run.timing.t_r)
    return runs.events


def with_channels(samples: Samples, recording: Recording, valid: BoolArray) -> Samples:
    """Put the recording's channels in place of the zeros that stood for them."""
    rows = slice(None) if valid.all() else valid
    values = recording.values[rows]
    if recording.seen is None:
        seen = np.broadcast_to(True, values.shape[::-1])
    else:
        # A channel with too few samples counts as constant.
        seen = recording.seen[rows].T
        enough = seen.sum(axis=1, keepdims=True) > 2 * (samples.starts.sum() + 4)
        values = np.where((seen & enough).T, values, 0)
        seen = seen | ~enough
    return replace(samples, y=values.T, seen=seen, channels=range(len(seen)))


def _is_by_run(inputs: Inputs, n_runs: int) -> bool:
    """Tell whether the input of images is a list by run. For one run it need not be."""
    given = inputs.drive if inputs.onsets is None else inputs.onsets
    return n_runs > 1 or (isinstance(given, list) and len(given) == 1 and not np.isscalar(given[0]))


def _counted(n_samples: int, t_r: float | None) -> FloatArray:
    if t_r is None:
        raise ValueError("The samples have no times. Give the seconds between them as t_r.")
    return t_r * np.arange(n_samples, dtype=float)


def _of_arrays(
    runs: list[Any], t_r: float | None
) -> tuple[NDArray[Any], BoolArray | None, list[FloatArray]]:
    """Join time series, or arrays in which NaN is a missing value."""
    values, seen, times = [], [], []
    for run in runs:
        if isinstance(run, TimeSeries):
            if t_r is not None:
                raise ValueError("A TimeSeries has its own times; leave t_r out.")
            values.append(run.values)
            seen.append(run.mask)
            times.append(run.times)
            continue
        array = real_array("series", run)
        if array.ndim != 2:
            raise ValueError(f"series must have shape (times, channels); found {array.shape}.")
        values.append(array)
        seen.append(np.isfinite(array) & ~np.ma.getmask(run))
        times.append(_counted(len(array), t_r))
    if len({run.shape[1] for run in values}) > 1:
        raise ValueError("series must have the same channels in every run.")
    joined = values[0] if len(values) == 1 else np.vstack(values)
    return joined, None if all(run.all() for run in seen) else np.vstack(seen), times
