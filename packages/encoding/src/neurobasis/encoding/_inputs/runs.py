"""What runs bring to a design: which of them repeat a stimulus, and what is removed from each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from neurobasis.core.checks import label_codes
from neurobasis.core.images import clean_runs, confound_bases, run_codes
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.encoding._math.splits import varying

from .responses import Responses

#: Runs of fewer samples can look alike by chance, and are never taken for repeats.
_SHORTEST = 20
#: Repeats correlate by more than this, even if their onsets were logged a little differently.
_ALIKE = 0.9
#: So many of a band's features are compared.
_COMPARED = 64
#: The ratio of the variance between runs to that within them (F) is 1 in white noise. Responses
#: below the first were centred run by run, and a nuisance above the second has levels of its own.
_CENTRED = 0.2
_OWN_LEVELS = 10
#: So many responses tell whether they were centred.
_SAMPLED = 256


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


@dataclass(frozen=True, eq=False)
class RunCleaning:
    """The removal of each run's mean, and perhaps of its trend and its own confounds."""

    #: Each row's run, from `run_codes`.
    codes: IntArray
    #: (samples, confounds), or None.
    confounds: FloatArray | None = None
    detrend: bool = False

    def __call__(self, data: FloatArray, **options: Any) -> FloatArray:
        """Clean the columns of `data`. `options` are those of `clean_runs`."""
        return clean_runs(
            data, self.codes, confounds=self.confounds, detrend=self.detrend, **options
        )

    def bases(self) -> Sequence[tuple[IntArray, FloatArray]]:
        """Return each run's rows, and orthonormal columns that span what is removed from them."""
        return confound_bases(self.codes.astype(np.intp), self.confounds, detrend=self.detrend)


def levels_to_remove(nuisance: FloatArray, responses: Responses) -> BoolArray:
    """Mark the nuisance columns that are to be centred in each run, because the responses are.

    Head position explains part of each run's level in raw responses. Once that level is gone, the
    position's own would predict an offset that is not there. Columns that only label runs stay.
    """
    rows = run_rows(run_codes(responses.runs, len(nuisance)))
    changing = np.any([varying(nuisance[own]) for own in rows], axis=0)
    if responses.zscore:
        return np.asarray(changing)
    if len(rows) == 1 or not changing.any() or not len(responses.usable):
        return np.zeros_like(changing)
    sample = responses.read(responses.usable[:: max(len(responses.usable) // _SAMPLED, 1)])
    are_centred = np.median(_variance_ratios(sample, rows)) < _CENTRED
    return np.asarray(are_centred & changing & (_variance_ratios(nuisance, rows) > _OWN_LEVELS))


def _variance_ratios(values: FloatArray, rows: list[IntArray]) -> FloatArray:
    """Return each column's F statistic for the means of the runs with these `rows`."""
    values = values - values.mean(axis=0, dtype=np.float64)
    between = sum(len(own) * values[own].mean(axis=0) ** 2 for own in rows)
    within = sum(len(own) * values[own].var(axis=0) for own in rows)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(between / within * (len(values) - len(rows)) / (len(rows) - 1))


def centre_in_runs(values: FloatArray, columns: BoolArray, runs: ArrayLike | None) -> FloatArray:
    """Subtract each run's mean from the marked columns."""
    if not columns.any():
        return values
    return np.where(columns, clean_runs(values, runs), values)


def slow_cosines(n_samples: int, tr: float, period: float) -> FloatArray:
    """Return the (samples, cosines) drifts whose periods are at least `period` seconds."""
    orders = np.arange(1, int(2 * n_samples * tr / period) + 1)
    return np.asarray(np.cos(np.pi * np.outer(np.arange(n_samples) + 0.5, orders) / n_samples))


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
