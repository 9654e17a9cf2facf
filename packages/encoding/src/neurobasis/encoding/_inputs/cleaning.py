"""What is removed from each run: its mean, its drifts and confounds, and a nuisance's level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.images import clean_runs, confound_bases, run_codes
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.encoding._math.splits import varying

from .repeats import run_rows
from .responses import Responses

#: The ratio of the variance between runs to that within them (F) is 1 in white noise. Responses
#: below the first were centred run by run, and a nuisance above the second has levels of its own.
_CENTRED = 0.2
_OWN_LEVELS = 10
#: So many responses tell whether they were centred.
_SAMPLED = 256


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
    changing: BoolArray = np.any([varying(nuisance[own]) for own in rows], axis=0)
    if responses.zscore:
        return changing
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
