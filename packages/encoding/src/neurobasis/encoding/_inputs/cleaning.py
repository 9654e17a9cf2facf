"""What is removed from each run: its mean, its drifts and confounds, and a nuisance's level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from neurobasis.core.images import clean_runs, confound_bases, confound_matrix, run_codes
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


class Means(NamedTuple):
    """The means of a model's training rows."""

    nuisance: FloatArray
    responses: FloatArray


def levels_to_remove(
    nuisance: FloatArray, responses: Responses, training: Means | None = None
) -> BoolArray:
    """Mark the nuisance columns that are to be centred in each run, because the responses are.

    Head position explains part of each run's level in raw responses. Once that level is gone, the
    position's own would predict an offset that is not there. Columns that only label runs stay.
    Runs are compared with each other, or if they are new with the means of the `training` rows.
    """
    rows = run_rows(run_codes(responses.runs, len(nuisance)))
    changing: BoolArray = np.any([varying(nuisance[own]) for own in rows], axis=0)
    if responses.zscore:
        return changing
    n_contrasts = len(rows) - 1 if training is None else len(rows)
    if not n_contrasts or not changing.any() or not len(responses.usable):
        return np.zeros_like(changing)

    def variance_ratios(values: FloatArray, level: FloatArray | None) -> FloatArray:
        """Return each column's F statistic for the runs' means."""
        values = values - (values.mean(axis=0, dtype=np.float64) if level is None else level)
        between = sum(len(own) * values[own].mean(axis=0) ** 2 for own in rows) / n_contrasts
        within = sum(len(own) * values[own].var(axis=0) for own in rows)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(between / within * (len(values) - len(rows)))

    sampled = responses.usable[:: max(len(responses.usable) // _SAMPLED, 1)]
    nuisance_level = response_level = None
    if training is not None:
        nuisance_level, response_level = training.nuisance, training.responses[sampled]
    of_responses = variance_ratios(responses.read(sampled), response_level)
    of_nuisance = variance_ratios(nuisance, nuisance_level)
    are_centred = np.sum(of_responses < _CENTRED) > np.sum(of_responses >= _CENTRED)
    return np.asarray(are_centred & changing & (of_nuisance > _OWN_LEVELS))


def centre_in_runs(values: FloatArray, columns: BoolArray, runs: ArrayLike | None) -> FloatArray:
    """Subtract each run's mean from the marked columns."""
    if not columns.any():
        return values
    return np.where(columns, clean_runs(values, runs), values)


def columns_of_runs(tables: Sequence[Any], codes: NDArray[np.intp]) -> FloatArray:
    """Turn each run's mean and its own table into columns that are 0 in all other runs."""
    matrix = np.column_stack([np.ones(len(codes)), confound_matrix(tables, codes)])
    columns = np.hstack([matrix * (codes == run)[:, None] for run in range(codes.max() + 1)])
    return columns[:, columns.any(axis=0)]


def slow_cosines(n_samples: int, tr: float, period: float) -> FloatArray:
    """Return the (samples, cosines) drifts whose periods are at least `period` seconds."""
    orders = np.arange(1, int(2 * n_samples * tr / period) + 1)
    return np.asarray(np.cos(np.pi * np.outer(np.arange(n_samples) + 0.5, orders) / n_samples))
