"""Which runs repeat a stimulus, and which of their rows present the same moment of it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import fft
from scipy.sparse.csgraph import connected_components

from neurobasis.core.checks import label_codes
from neurobasis.core.typing import BoolArray, FloatArray, IntArray

#: Fewer samples can look alike by chance, and are never taken for repeats.
_SHORTEST = 20
#: Repeats correlate by more than this, even if their onsets were logged a little differently.
_ALIKE = 0.9
#: So many of a band's features are compared, and so many sums of those are searched for a shift.
_COMPARED = 64
_SEARCHED = 8
#: A shift is tried if its cross-correlation is this many times the root mean square of all shifts'.
#: Periodic or very slow features match at many shifts, and stay below it.
_CLEAR_PEAK = 5
#: Samples on each side from which a shift by part of a sample is interpolated.
_REACH = 2


class Timeline(NamedTuple):
    """Where rows lie in their stimuli, which are laid end to end on one clock."""

    #: (rows,) each: the number of the stimulus, and the moment in samples.
    stimuli: IntArray
    moments: IntArray
    #: The moments at which some run begins or ends, in ascending order.
    edges: IntArray

    @classmethod
    def of(cls, bands: Sequence[FloatArray], codes: IntArray, stimuli: IntArray | None) -> Self:
        """Line up the repeats of each stimulus by their features, or else by their first rows."""
        stimuli = codes if stimuli is None else stimuli
        moments = np.empty(len(codes), np.intp)
        edges = [0]
        for repeats in repeats_of_stimuli(codes, stimuli).values():
            longest = max(repeats, key=len)
            shifts = np.array([_shift(bands, longest, rows) for rows in repeats])
            for rows, start in zip(repeats, max(edges) + shifts - shifts.min(), strict=True):
                moments[rows] = start + np.arange(len(rows))
                edges += [start, start + len(rows)]
        return cls(stimuli, moments, np.unique(edges))

    def within(self, rows: IntArray) -> Self:
        """Return the timeline of some whole runs, which keeps the other runs' edges."""
        return self._replace(stimuli=self.stimuli[rows], moments=self.moments[rows])

    def common_rows(self, codes: IntArray) -> list[IntArray]:
        """Return each stimulus's (repeats, samples) rows, at the moments that all repeats have."""
        common = []
        for repeats in repeats_of_stimuli(codes, self.stimuli).values():
            first = max(self.moments[rows[0]] for rows in repeats)
            length = min(self.moments[rows[-1]] for rows in repeats) + 1 - first
            if length < 2:
                raise ValueError(
                    "The repeats of a test stimulus have no stretch in common. Leave out the runs "
                    "that present only a part of it."
                )
            common.append(
                np.array([rows[self.moments[rows] >= first][:length] for rows in repeats])
            )
        return common


def run_rows(codes: IntArray) -> list[IntArray]:
    """Return the rows of each run, which need not be adjacent, in their order."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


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


def find_stimuli(
    bands: Sequence[FloatArray], codes: IntArray, *, any_band: bool = False
) -> IntArray:
    """Number each row's stimulus. Two runs have the same one if some band repeats in them.

    Other bands, such as head motion, may differ. A band that is alike in all runs, such as the
    timing of trials, counts only if it is the widest, or with `any_band`.
    """
    rows = run_rows(codes)
    compared = [run for run, own in enumerate(rows) if len(own) >= _SHORTEST]
    if len(compared) < 2:
        return codes

    linked = np.zeros((len(compared), len(compared)), dtype=bool)
    widest = max(band.shape[1] for band in bands)
    tables = [(_alike(_changes(b, [rows[run] for run in compared])), b.shape[1]) for b in bands]
    widest_all_alike = all(alike.all() for alike, width in tables if width == widest)
    for alike, _ in tables:
        if any_band or widest_all_alike or not alike.all():
            linked |= alike

    # A stimulus is numbered by its first run.
    _, components = connected_components(linked, directed=False)
    _, firsts = np.unique(components, return_index=True)
    of_run = np.arange(len(rows))
    of_run[compared] = of_run[compared][firsts[components]]
    return np.unique(of_run, return_inverse=True)[1][codes]


def timelines_of_group(
    bands: Sequence[Sequence[FloatArray]], codes: Sequence[IntArray]
) -> list[Timeline]:
    """Put all subjects on one clock, given each one's bands and run codes."""
    stacked = [
        np.vstack([own[:, compared_features(own.shape[1])] for own in band])
        for band in zip(*bands, strict=True)
    ]
    firsts = np.cumsum([0, *(own.max() + 1 for own in codes[:-1])])
    all_codes = np.concatenate([own + first for own, first in zip(codes, firsts, strict=True)])
    timeline = Timeline.of(stacked, all_codes, find_stimuli(stacked, all_codes, any_band=True))
    rows = np.split(np.arange(len(all_codes)), np.cumsum([len(own) for own in codes])[:-1])
    return [timeline.within(own) for own in rows]


def compared_features(width: int) -> IntArray:
    """Return the columns by which a band's runs are compared."""
    return np.linspace(0, width - 1, min(width, _COMPARED)).round().astype(np.intp)


def _changes(band: FloatArray, runs: Sequence[IntArray]) -> list[FloatArray]:
    """Return each run's changes from sample to sample, with all features on one scale.

    Slow features can correlate by chance. Their changes do not.
    """
    columns = compared_features(band.shape[1])
    changes = [np.diff(band[np.ix_(rows, columns)].astype(np.float64), axis=0) for rows in runs]
    sizes = np.sqrt(sum(np.sum(own**2, axis=0) for own in changes))
    return [own / np.where(sizes > 0, sizes, 1) for own in changes]


def _alike(changes: list[FloatArray]) -> BoolArray:
    """Mark the (runs, runs) pairs whose features change alike, at once or after a shift."""
    length = min(map(len, changes))
    beginnings = np.array([own[:length].ravel() for own in changes])
    norms = np.linalg.norm(beginnings, axis=1)
    alike = beginnings @ beginnings.T > _ALIKE * np.outer(norms, norms)

    # Of the runs that begin alike, one is enough to search for shifts.
    _, groups = connected_components(alike, directed=False)
    _, firsts = np.unique(groups, return_index=True)
    for first, second, _ in _shifted_pairs([changes[run] for run in firsts]):
        alike[firsts[first], firsts[second]] = True
    _, groups = connected_components(alike, directed=False)
    return np.asarray(np.equal.outer(groups, groups))


def _shift(bands: Sequence[FloatArray], reference: IntArray, rows: IntArray) -> int:
    """Return the sample of the `reference` run at which another run begins; 0 if none is clear."""
    if rows is not reference and len(rows) >= _SHORTEST:
        for band in bands:
            for _, _, shift in _shifted_pairs(_changes(band, [reference, rows])):
                return shift
    return 0


def _shifted_pairs(changes: list[FloatArray]) -> Iterator[tuple[int, int, int]]:
    """Yield the pairs of runs that match, with the first's sample at which the second begins."""
    size = fft.next_fast_len(2 * max(map(len, changes)), real=True)
    n_features = changes[0].shape[1]
    summing = np.equal.outer(np.arange(n_features) % _SEARCHED, range(min(n_features, _SEARCHED)))
    spectra = np.array([fft.rfft(own @ summing, size, axis=0) for own in changes])
    for second in range(1, len(changes)):
        # (earlier runs, shifts): the cross-correlations, with negative shifts at the end.
        cross = np.einsum("rfk,fk->rf", spectra[:second], spectra[second].conj())
        products = fft.irfft(cross, size)
        is_clear = products.max(axis=1) > _CLEAR_PEAK * np.sqrt(np.mean(products**2, axis=1))
        for first in np.flatnonzero(is_clear):
            shift = (int(products[first].argmax()) + size // 2) % size - size // 2
            # Runs that overlap by less than half only share a clip.
            one, other = changes[first][max(shift, 0) :], changes[second][max(-shift, 0) :]
            shorter = min(len(changes[first]), len(changes[second]))
            if 2 * min(len(one), len(other)) >= shorter and _match(one, other):
                yield int(first), second, shift


def _match(first: FloatArray, second: FloatArray) -> bool:
    """Tell whether two (samples, features) series agree, to within a shift by part of a sample."""
    length = min(len(first), len(second))
    if length < _SHORTEST:
        return False
    target = first[_REACH : length - _REACH]
    neighbours = sliding_window_view(second[:length], 2 * _REACH + 1, axis=0)
    taps, *_ = np.linalg.lstsq(neighbours.reshape(target.size, -1), target.ravel())
    explained = np.sum((neighbours @ taps) ** 2, axis=1)

    # Any two spikes match at some shift, so the match must be spread over many samples.
    is_spread = explained.sum() ** 2 > _SHORTEST * np.sum(explained**2)
    return bool(is_spread and explained.sum() > _ALIKE**2 * np.sum(target**2))
