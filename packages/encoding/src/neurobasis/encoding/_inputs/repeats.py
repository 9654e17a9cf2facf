"""Which runs repeat a stimulus."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from neurobasis.core.checks import label_codes
from neurobasis.core.typing import BoolArray, FloatArray, IntArray

#: Runs of fewer samples can look alike by chance, and are never taken for repeats.
_SHORTEST = 20
#: Repeats correlate by more than this, even if their onsets were logged a little differently.
_ALIKE = 0.9
#: So many of a band's features are compared.
_COMPARED = 64


def run_rows(codes: IntArray) -> list[IntArray]:
    """Return the rows of each run, which need not be adjacent, in their order."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def find_stimuli(bands: Sequence[FloatArray], codes: IntArray) -> IntArray:
    """Number each row's stimulus. Two runs have the same one if some band repeats in them.

    Other bands, such as head motion, may differ. A band that is alike in all runs, such as the
    timing of trials, counts only if it is the widest.
    """
    rows = run_rows(codes)
    compared = [run for run, own in enumerate(rows) if len(own) >= _SHORTEST]
    if len(compared) < 2:
        return codes
    length = min(len(rows[run]) for run in compared)
    beginnings = np.array([rows[run][:length] for run in compared])

    linked = np.zeros((len(compared), len(compared)), dtype=bool)
    widest = max(band.shape[1] for band in bands)
    tables = [(_alike(band, beginnings), band.shape[1]) for band in bands]
    widest_all_alike = all(alike.all() for alike, width in tables if width == widest)
    for alike, _ in tables:
        if widest_all_alike or not alike.all():
            linked |= alike

    # A stimulus is numbered by its first run.
    _, components = connected_components(linked, directed=False)
    _, firsts = np.unique(components, return_index=True)
    of_run = np.arange(len(rows))
    of_run[compared] = of_run[compared][firsts[components]]
    return np.unique(of_run, return_inverse=True)[1][codes]


def stimuli_of_group(
    bands: Sequence[Sequence[FloatArray]], codes: Sequence[IntArray]
) -> list[IntArray]:
    """Number each row's stimulus so that subjects agree, given each one's bands and run codes."""
    stacked = [
        np.vstack([own[:, compared_features(own.shape[1])] for own in band])
        for band in zip(*bands, strict=True)
    ]
    firsts = np.cumsum([0, *(own.max() + 1 for own in codes[:-1])])
    all_codes = np.concatenate([own + first for own, first in zip(codes, firsts, strict=True)])
    return np.split(find_stimuli(stacked, all_codes), np.cumsum([len(own) for own in codes])[:-1])


def compared_features(width: int) -> IntArray:
    """Return the columns by which a band's runs are compared."""
    return np.linspace(0, width - 1, min(width, _COMPARED)).round().astype(np.intp)


def _alike(band: FloatArray, beginnings: IntArray) -> BoolArray:
    """Mark the (runs, runs) pairs whose features change alike over the rows `beginnings`."""
    # Slow features can correlate by chance. Their changes do not.
    changes = np.diff(
        band[:, compared_features(band.shape[1])][beginnings].astype(np.float64), axis=1
    )
    sizes = np.linalg.norm(changes, axis=(0, 1))
    changes = (changes / np.where(sizes > 0, sizes, 1)).reshape(len(beginnings), -1)
    norms = np.linalg.norm(changes, axis=1)
    return np.asarray(changes @ changes.T > _ALIKE * np.outer(norms, norms))


def repeats_of_stimuli(codes: IntArray, stimuli: IntArray) -> dict[int, list[IntArray]]:
    """Return, for each stimulus, the rows of each run that presents it."""
    repeats: dict[int, list[IntArray]] = {}
    for rows in run_rows(codes):
        repeats.setdefault(int(stimuli[rows[0]]), []).append(rows)
    return repeats


def repeated_stimuli(
    bands: Sequence[FloatArray], codes: IntArray, labels: ArrayLike | None = None
) -> IntArray | None:
    """Number each row's stimulus, by `labels` or else by the features; None if no run repeats."""
    if labels is None:
        stimuli = find_stimuli(bands, codes)
    else:
        stimuli, _ = label_codes("stimuli", labels, len(codes))
        if any(np.ptp(stimuli[rows]) for rows in run_rows(codes)):
            raise ValueError("stimuli changes within a run. Give the runs, and one label to each.")
    if stimuli.max() == codes.max():
        return None
    return stimuli
