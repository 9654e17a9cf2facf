"""Events as features at the times of the samples: by coverage, or by resampling."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from neurobasis.core.bids import check_events_in_run, read_events
from neurobasis.core.checks import check_choice, check_integer, check_number, finite_array
from neurobasis.core.tables import TableLike
from neurobasis.core.typing import FloatArray

#: Seconds. An onset that is written with two decimals can fall this far short of its sample.
_ROUNDING = 0.005
#: In samples: the most that is put down to rounding, however fast the sampling.
_MOST_ROUNDING = 0.01
METHODS = ("lanczos", "bin", "hrf")

#: The Lanczos window reaches this many samples to either side.
_LOBES = 3
#: Seconds after which the haemodynamic response is over.
_RESPONSE_LENGTH = 32.0
#: The points at which a kernel is integrated.
_GRID_POINTS = 4001
#: In samples: an event that is shorter is an impulse.
_INSTANT = 1e-6
#: In samples: how far rounding may have moved a time from an even grid.
_MOST_UNEVEN = 0.05


def event_features(
    events: TableLike, n_samples: int, tr: float, *, start: float = 0.0
) -> pd.DataFrame:
    """Turn one run's events into a column for each trial type.

    Sample t holds the share of the interval from ``start + t * tr`` to ``start + (t + 1) * tr``
    that the type's events cover. An event without duration adds 1 to the sample in which it
    starts; an onset up to 5 ms short of a sample is taken as rounded, and belongs to that sample.
    Nothing is convolved: delays learn the response.

    Parameters
    ----------
    events : path or DataFrame
        With onset and duration in seconds, and optionally trial_type and modulation (an
        amplitude), or any other table that :func:`neurobasis.core.bids.read_events` reads. Rows
        whose onset or trial_type is n/a are left out.
    n_samples : int
        The length of the run.
    tr : float
        Seconds between samples.
    start : float, default 0
        The time of the first sample on the onsets' clock: ``StartTime`` in a BIDS sidecar.

    Returns
    -------
    DataFrame of shape (n_samples, n_trial_types)
        The types are in alphabetical order. ``attrs["left_out"]`` counts, by cause, the events
        that no sample holds.

    Raises
    ------
    ValueError
        If over a tenth of the events lie outside the run; fewer give a warning.

    Examples
    --------
    >>> events = pd.DataFrame({"onset": [1.0], "duration": [3.0], "trial_type": ["face"]})
    >>> event_features(events, 3, tr=2.0)["face"].tolist()
    [0.5, 1.0, 0.0]
    """
    n_samples = check_integer("n_samples", n_samples, minimum=1)
    tr = check_number("tr", tr, above=0)
    start = check_number("start", start)
    table = read_events(events)
    outside = check_events_in_run(table, start, start + n_samples * tr)
    conditions = sorted(set(table["trial_type"]))
    features = pd.DataFrame(coverage(table, conditions, n_samples, tr, start), columns=conditions)
    features.attrs["left_out"] = table.attrs["left_out"] | outside
    return features


def coverage(
    events: pd.DataFrame, conditions: Sequence[str], n_samples: int, tr: float, start: float
) -> FloatArray:
    """Return (n_samples, n_conditions) features of events that `read_events` has read."""
    # From here on, times are in samples.
    onsets = (events["onset"].to_numpy() - start) / tr
    ends = onsets + events["duration"].to_numpy() / tr
    heights = events["modulation"].to_numpy()
    columns = pd.Index(conditions).get_indexer(pd.Index(events["trial_type"]))
    values = np.zeros((n_samples, len(conditions)))

    # An impulse goes whole to one sample.
    rows = np.floor(onsets + min(_ROUNDING / tr, _MOST_ROUNDING))
    impulses = (ends == onsets) & (rows >= 0) & (rows < n_samples)
    np.add.at(values, (rows[impulses].astype(np.intp), columns[impulses]), heights[impulses])

    # A lasting event is shared among the samples that it overlaps.
    onsets = onsets.round(9).clip(0, n_samples)
    ends = np.where(events["duration"] > 0, ends.round(9).clip(0, n_samples), onsets)
    for event in np.flatnonzero(ends > onsets):
        overlapped = np.arange(int(onsets[event]), int(np.ceil(ends[event])))
        shares = np.minimum(overlapped + 1, ends[event]) - np.maximum(overlapped, onsets[event])
        values[overlapped, columns[event]] += heights[event] * shares
    return values


class _Kernel(NamedTuple):
    """What an impulse adds to the sample `lag` samples later, for first < lag <= last."""

    weight: Callable[[FloatArray], FloatArray]
    first: float
    last: float


def resample_features(
    onsets: ArrayLike,
    values: ArrayLike,
    times: ArrayLike,
    durations: ArrayLike = 0.0,
    method: str = "lanczos",
) -> FloatArray:
    """Bring the features of one run's events, such as words, to the times of its samples.

    Events add up, so a sample with more words has larger features; a column of ones gives their
    rate. An event counts once, spread evenly over its duration. One that lasts longer than a sample
    counts once for each sample's worth, so that it holds its value while it lasts.

    Parameters
    ----------
    onsets : array of shape (n_events,)
        Seconds, in any order. Events outside the run count as far as the method reaches.
    values : array or DataFrame of shape (n_events, n_features) or (n_events,)
        Each event's features.
    times : array of shape (n_samples,)
        The evenly spaced times of the samples, in seconds on the onsets' clock.
    durations : number or array of shape (n_events,), default 0
        Seconds from each onset.
    method : {"lanczos", "bin", "hrf"}, default "lanczos"
        "lanczos" removes what is too fast to sample, with a window of three lobes. "bin" sums what
        falls between a sample's time and the next. Both leave the response's lag to delays. "hrf"
        convolves with the canonical double-gamma haemodynamic response, and needs no delays.

    Returns
    -------
    ndarray of shape (n_samples, n_features) or (n_samples,)
        The features at `times`.

    Raises
    ------
    ValueError
        If most events miss the samples, as onsets in milliseconds do.

    References
    ----------
    Huth, de Heer, Griffiths, Theunissen and Gallant (2016), Nature 532, 453.

    Friston, Fletcher, Josephs, Holmes, Rugg and Turner (1998), NeuroImage 7, 30.

    Examples
    --------
    >>> resample_features([0.5, 1.0, 4.2], [1.0, 2.0, 5.0], [0, 2, 4], method="bin")
    array([3., 0., 5.])
    """
    check_choice("method", method, METHODS)
    starts = finite_array("onsets", onsets).astype(np.float64)
    features = finite_array("values", values)
    lengths = finite_array("durations", durations).astype(np.float64)
    if starts.ndim != 1 or features.ndim not in (1, 2) or len(features) != len(starts):
        raise ValueError(
            f"onsets has shape {starts.shape} and values {features.shape}. Give one onset and one "
            "row of values for each event."
        )
    if lengths.shape not in ((), starts.shape) or (lengths < 0).any():
        raise ValueError(
            f"durations must be 0 or more: one number, or one for each of {len(starts)} events."
        )
    first, tr, n_samples = _even_grid(times)

    weights = resampling_weights(starts - first, lengths, n_samples, tr, method)
    n_missed = int(np.sum(np.diff(weights.indptr) == 0))
    if n_missed > 0.9 * len(starts):
        raise ValueError(
            f"{n_missed} of {len(starts)} events miss the times {first:g} to "
            f"{first + (n_samples - 1) * tr:g}: their onsets run from {starts.min():g} to "
            f"{starts.max():g}. Give both in seconds, on one clock."
        )
    return np.asarray(weights @ features, dtype=features.dtype)


def resampling_weights(
    onsets: FloatArray, durations: FloatArray, n_samples: int, tr: float, method: str
) -> sparse.csc_array:
    """Return each event's (samples, events) share in each sample. The first is at 0 seconds."""
    kernel = _kernel(method, tr)
    # From here on, times are in samples.
    starts = (onsets / tr).round(9)
    lengths = np.broadcast_to(durations / tr, starts.shape)

    # List the pairs of an event and a sample within its reach.
    samples = np.arange(n_samples)
    lowest = np.searchsorted(samples, starts + kernel.first, side="right")
    counts = np.searchsorted(samples, starts + lengths + kernel.last, side="right") - lowest
    edges = np.r_[0, np.cumsum(counts)]
    events = np.repeat(np.arange(len(starts)), counts)
    rows = lowest[events] + np.arange(len(events)) - edges[events]
    lags = rows - starts[events]
    spans = lengths[events]

    # An impulse reads the kernel. A lasting event integrates it, by the midpoint rule.
    grid, step = np.linspace(kernel.first, kernel.last, _GRID_POINTS, retstep=True)
    integral = np.r_[0, np.cumsum(kernel.weight(grid[1:] - step / 2)) * step]
    covered = np.interp(lags, grid, integral) - np.interp(lags - spans, grid, integral)
    shares = np.where(spans < _INSTANT, kernel.weight(lags), covered / spans.clip(_INSTANT, 1))
    return sparse.csc_array((shares, rows, edges), shape=(n_samples, len(starts)))


def _kernel(method: str, tr: float) -> _Kernel:
    """Return a kernel whose area is one sample."""
    if method == "bin":
        return _Kernel(np.ones_like, -1, 0)
    if method == "lanczos":
        return _Kernel(lambda lag: np.sinc(lag) * np.sinc(lag / _LOBES), -_LOBES, _LOBES)
    return _Kernel(lambda lag: tr * _double_gamma(lag * tr), 0, _RESPONSE_LENGTH / tr)


def _double_gamma(seconds: FloatArray) -> FloatArray:
    """Return gamma densities of shapes 6 and 16 in the ratio 6 to -1, with an area of 1."""
    from scipy.special import gamma

    peak, undershoot = (seconds ** (k - 1) * np.exp(-seconds) / gamma(k) for k in (6, 16))
    return np.asarray((6 * peak - undershoot) / 5)


def _even_grid(times: ArrayLike) -> tuple[float, float, int]:
    """Return the first time, the step and the number of evenly spaced times."""
    given = finite_array("times", times).astype(np.float64)
    if given.ndim != 1 or len(given) < 2:
        raise ValueError(f"times has shape {given.shape}; give the times of two or more samples.")
    even, step = np.linspace(given[0], given[-1], len(given), retstep=True)
    if step <= 0 or np.abs(given - even).max() > _MOST_UNEVEN * step:
        steps = np.diff(given)
        raise ValueError(
            f"times must rise evenly, but its steps run from {steps.min():g} to {steps.max():g}. "
            "Resample each run on its own, and drop volumes afterwards."
        )
    return float(given[0]), float(step), len(given)
