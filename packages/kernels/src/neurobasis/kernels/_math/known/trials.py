"""Errors that allow for trials which differ, in size or in timing, by more than the noise.

The noise model is the same at all times, so it spreads such variation over the whole recording,
while an estimate meets all of it. The scores of separate trials show how large it is.
"""

from typing import Self

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.response import box_width

from .samples import Samples
from .tuning import TUNING


class Trials:
    """A recording cut into stretches that each hold one event, or a few successive ones.

    A response begins about `delay` after its event. A drive alone gives stretches of one length.
    """

    def __init__(self, samples: Samples, delay: float) -> None:
        times, stimulus = samples.times, samples.stimulus
        onsets, durations, amplitudes = stimulus.events
        starts = onsets + delay
        places = times.searchsorted(starts)
        within = (starts + durations >= times[0]) & (places < len(times))

        # Of each group of successive events, cut before the one that follows the longest pause.
        marks = np.unique(places[within]) if within.any() else np.arange(len(times))
        pauses = np.diff(times[marks], prepend=-np.inf)
        groups = np.array_split(np.arange(len(marks)), min(len(marks), TUNING.most_stretches))
        #: The first sample of each stretch.
        self.firsts: IntArray = marks[[group[pauses[group].argmax()] for group in groups]]
        self.firsts[0] = 0
        lengths = np.diff(self.firsts, append=len(times))
        #: The stretch of each sample.
        self.stretch = np.repeat(np.arange(len(lengths)), lengths)

        #: (conditions, stretches): about how much each stretch tells of each condition.
        self.shares = np.zeros((len(stimulus.conditions), len(self.firsts)))
        cells = stimulus.codes[within], self.stretch[places[within]]
        np.add.at(self.shares, cells, amplitudes[within] ** 2)
        self.shares[len(stimulus.labels) :] = lengths
        #: Whether any condition has trials to compare.
        self.repeated = bool(_freedom(self.shares).any())

    @classmethod
    def of_response(cls, samples: Samples, kernel: Kernel) -> Self:
        """Cut at the events, unless responses of this shape begin well before or after them."""
        width = box_width(kernel) if np.ptp(kernel.support) else 0
        delay = kernel.peak_time - width
        return cls(samples, delay if abs(delay) > width else 0)

    def sums(self, scores: FloatArray) -> FloatArray:
        """Turn (..., samples) into (..., stretches)."""
        return np.add.reduceat(scores, self.firsts, axis=-1)

    def excess(
        self, covariance: FloatArray, sums: FloatArray, *, pooled: bool = False
    ) -> FloatArray:
        """Return what the scatter of the stretches adds to covariances under the noise alone.

        `covariance` is (..., q, q), and `sums`, (..., q, stretches), are what the residuals of each
        stretch contribute to the q estimates. Those come condition by condition, as many for each,
        unless they are `pooled` over all.

        This is the cluster-robust estimate (Liang and Zeger, 1986), made steadier in two ways: few
        trials borrow from other conditions, and an excess that chance explains is left out.
        """
        shares = self.shares.sum(axis=0, keepdims=True) if pooled else self.shares
        spare = _freedom(shares)
        total = spare.sum()
        if not total or not covariance.size:
            return np.zeros(covariance.shape)
        freedom = np.repeat(spare, covariance.shape[-1] // len(spare))
        n_stretches = np.where(freedom > 0, freedom + 1, 0)

        # Find the mean ratio of the scatter to the noise's covariance (Rao and Scott, 1981). Each
        # estimate has absorbed one stretch's worth of scatter.
        scatter = sums @ sums.mT
        ridge = (1e-10 * covariance + 1e-100) * np.eye(len(freedom))
        ratios = np.einsum("...ii->...i", np.linalg.solve(covariance + ridge, scatter))
        ratio = (ratios @ n_stretches / freedom.sum())[..., None, None]

        # Mix each condition's own scatter with that ratio, and widen it as Student's t does.
        borrowed = TUNING.borrowed_freedom * (1 - freedom / total)
        doubt = widening(np.minimum(freedom + borrowed, total)) / (freedom + borrowed)
        own = np.sqrt(doubt * n_stretches)
        rest = np.sqrt(doubt * borrowed)
        robust = np.outer(own, own) * scatter + ratio * np.outer(rest, rest) * covariance

        # By chance alone the ratio varies about 1, with a variance of 2 / total.
        believed = np.clip((ratio - 1) / np.sqrt(2 / total) / TUNING.clear_excess, 0, 1)
        excess: FloatArray = believed * (robust - covariance)

        # A few trials may agree by chance, but no estimate is better than the noise allows.
        variances = np.einsum("...ii->...i", excess)
        variances.clip(0, out=variances)
        return excess


def _freedom(shares: FloatArray) -> FloatArray:
    """Return each condition's degrees of freedom; 0 where one stretch tells nearly all."""
    counts = effective_count(shares)
    return np.where(counts > 1.1, counts - 1, 0)


def effective_count(shares: FloatArray) -> FloatArray:
    """Return how many equal terms would make a sum as steady as these do (Satterthwaite, 1946)."""
    return np.asarray(shares.sum(axis=-1) ** 2 / (np.vecdot(shares, shares) + 1e-300))


def widening(freedom: FloatArray) -> FloatArray:
    """Return the variance of the normal that has about the 95% limits of Student's t."""
    return 1 + 2.5 / np.maximum(freedom, 1)
