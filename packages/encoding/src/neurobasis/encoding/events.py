"""Features from BIDS events files and from tables, one for each run."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.images import confound_matrix
from neurobasis.core.tables import (
    TableLike,
    label_column,
    numeric_column,
    numeric_columns,
    read_table,
    select_columns,
)
from neurobasis.core.tables.cells import name_key


def event_features(events: TableLike, n_samples: int, tr: float) -> pd.DataFrame:
    """Turn one run's events into a column for each trial type.

    Sample t holds the share of the interval from ``t * tr`` to ``(t + 1) * tr`` that the type's
    events cover. An event without duration adds 1 to the sample in which it starts. Nothing is
    convolved: delays learn the response.

    Parameters
    ----------
    events : path or DataFrame
        With onset and duration in seconds, and optionally trial_type and modulation (an
        amplitude). Rows whose trial_type is n/a are left out.
    n_samples : int
    tr : float
        Seconds between samples.

    Examples
    --------
    >>> events = pd.DataFrame({"onset": [1.0], "duration": [3.0], "trial_type": ["face"]})
    >>> event_features(events, 3, tr=2.0)["face"].tolist()
    [0.5, 1.0, 0.0]
    """
    n, tr = check_integer("n_samples", n_samples, minimum=1), check_number("tr", tr, above=0)
    table = read_table(events, text=["trial_type"])
    source = "events" if isinstance(events, pd.DataFrame) else str(events)
    types = np.full(len(table), "event", dtype=object)
    if _has(table, "trial_type"):
        types = label_column(table, "trial_type", allow_missing=True)
        table, types = table[pd.notna(types)], types[pd.notna(types)].astype(str)
    starts = numeric_column(table, "onset") / tr
    lengths = np.nan_to_num(numeric_column(table, "duration", allow_missing=True)) / tr
    heights = (
        numeric_column(table, "modulation") if _has(table, "modulation") else np.ones(len(table))
    )
    if (lengths < 0).any():
        raise ValueError(f"{source} has a negative duration. Give seconds from each onset.")
    if late := int(np.sum(starts >= n)):
        message = (
            f"{source}: {late} of {len(starts)} events start after the run ends at {n * tr:g} s. "
            "Check the repetition time, and that onsets are in seconds."
        )
        if late > len(starts) / 10:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)

    names, codes = np.unique(types, return_inverse=True)
    values = np.zeros((n, len(names)))
    for code, start, length, height in zip(codes, starts.round(9), lengths, heights, strict=True):
        if length > 0:
            rows = np.arange(max(int(start), 0), min(np.ceil(start + length), n), dtype=np.intp)
            covered = np.minimum(rows + 1, start + length) - np.maximum(rows, start)
            values[rows, code] += height * covered.clip(0)
        elif 0 <= start < n:
            values[int(start), code] += height
    return pd.DataFrame(values, columns=names.tolist())


def read_band(
    name: str,
    files: Sequence[Path],
    lengths: Sequence[int],
    tr: float | None,
    *,
    confounds: str | None = None,
) -> pd.DataFrame:
    """Stack one events file or feature table for each run, matching their columns by name.

    `confounds` are patterns that choose a table's columns, whose gaps then take the run's mean.
    """
    if len(files) != len(lengths):
        raise ValueError(
            f"{name} has {len(files)} file(s), but there are {len(lengths)} run(s). "
            "Give one file for each run."
        )
    parts, kinds, spellings = [], set(), dict[str, str]()
    for file, length in zip(files, lengths, strict=True):
        table = read_table(file)
        kinds.add(is_events := _has(table, "onset") and _has(table, "duration"))
        if is_events and tr is None:
            raise ValueError(
                f"{file} holds events, but the images' headers give no single, plausible "
                "repetition time. Give it with --tr."
            )
        if is_events and tr is not None:
            part = event_features(file, length, tr)
        elif len(table) == length and confounds:
            table = select_columns(table, confounds, name=f"{name}-columns")
            filled = confound_matrix(table, np.zeros(length, np.intp))
            part = pd.DataFrame(filled, columns=table.columns)
        elif len(table) == length:
            part = pd.DataFrame(numeric_columns(table), columns=table.columns)
        else:
            raise ValueError(
                f"{file} has {len(table)} rows, but its run has {length} volumes. Give one row for "
                "each volume, or an events file with the columns onset and duration."
            )
        part.columns = [spellings.setdefault(name_key(c), str(c)) for c in part.columns]
        parts.append(part)
        if len(kinds) > 1:
            raise ValueError(f"{name} mixes events files and feature tables, as at {file}.")
        if not is_events and set(part.columns) != set(parts[0].columns):
            odd = sorted(set(part.columns) ^ set(parts[0].columns))[:5]
            remedy = f" Choose some with {name}-columns." if confounds else ""
            raise ValueError(
                f"{file} and {files[0]} need the same columns, but differ in {odd}.{remedy}"
            )
    return pd.concat(parts, ignore_index=True).fillna(0.0)


def _has(table: pd.DataFrame, column: str) -> bool:
    return name_key(column) in map(name_key, table.columns)
