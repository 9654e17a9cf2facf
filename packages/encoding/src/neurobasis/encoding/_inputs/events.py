"""Events as features: the share of each sample that a condition covers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from neurobasis.core.bids import check_events_in_run, read_events
from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.tables import TableLike
from neurobasis.core.typing import FloatArray

#: Seconds. An onset that is written with two decimals can fall this far short of its sample.
_ROUNDING = 0.005
#: In samples: the most that is put down to rounding, however fast the sampling.
_MOST_ROUNDING = 0.01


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
