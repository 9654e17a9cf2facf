"""Long gaps in dense curves, such as a tracker leaves when it loses the eye.

Dense curves with little noise can vary in more ways than the fit has components. Their scores are
then set by fine detail, and nothing holds the components down where a curve has a gap: they swing
far out there. So such gaps are first bridged by a model that leaves that detail to its remainder.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.conditioning import condition
from neurobasis.mfpca._math.factors import FactorModel
from neurobasis.mfpca._math.outliers import without_effects
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.tuning import TUNING


class Gaps(NamedTuple):
    """Where curves have no value within the distance between two knots."""

    times: FloatArray  # (nodes,): as dense as the curves' own
    is_empty: BoolArray  # (curves, nodes, channels)


def find_gaps(sample: Sample, basis: Basis) -> Gaps | None:
    """Return the gaps of dense curves; None if they are sparse, or the gaps are few or most."""
    n_nodes = int(np.median(sample.counts[sample.sizes > 0], axis=0).min())
    if n_nodes < max(basis.size, TUNING.long_curve):
        return None
    if sample.shared_times is not None and sample.observed.all():
        return None
    low, high = basis.breaks[[0, -1]]
    times, reach = np.linspace(low, high, n_nodes), np.diff(basis.breaks).max()

    is_empty = np.zeros((len(sample), n_nodes, sample.values.shape[1]), bool)
    for i, a in zip(*np.nonzero(sample.counts), strict=True):
        rows = slice(sample.offsets[i], sample.offsets[i + 1])
        own = sample.times[rows][sample.observed[rows, a]]
        is_empty[i, :, a] = own.searchsorted(times - reach) == own.searchsorted(times + reach)
    return Gaps(times, is_empty) if TUNING.least_gaps < is_empty.mean() < 0.5 else None


def bridge(model: FactorModel, sample: Sample, gaps: Gaps) -> Sample:
    """Return the curves with further rows, which hold the model's predictions in their gaps."""
    factors = condition(model, without_effects(model, sample), range(len(sample))).mean
    predicted = model.joint().predict(model.basis.matrix(gaps.times), factors, sample.predictors)
    curve, node = np.nonzero(gaps.is_empty.any(axis=2))
    added = np.where(gaps.is_empty, predicted, np.nan)[curve, node]

    curve, times = np.append(sample.curve, curve), np.append(sample.times, gaps.times[node])
    order = np.lexsort([times, curve])
    offsets = np.searchsorted(curve[order], np.arange(len(sample) + 1))
    values = np.vstack([sample.values, added])
    return replace(sample, times=times[order], values=values[order], offsets=offsets)
