"""A cheap guess at how well each candidate suits each response.

One fit under a uniform theta leaves residuals r. The statistics |r|² and |S_g' r|² are sufficient
for a scoring step of the marginal likelihood, and their means are linear in the variances of the
noise and the bands. Treating each as a scaled chi-square gives an approximate likelihood of every
candidate. It only proposes: cross-validation decides.
"""

import numpy as np

from neurobasis.core.typing import Array, FloatArray, IntArray

from .algebra import fold_symmetric, quadratic_form
from .folds import on_host
from .scoring import Scorer
from .splits import Candidate

_PROBES = 64


class Shortlister:
    """Approximate negative log likelihoods of candidates, from a fit at a reference."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.whole, self.space = scorer, scorer.whole, scorer.space
        whole, xp, rng = self.whole, scorer.xp, np.random.default_rng(0)
        S = whole.features()
        # Simulated responses of pure noise and of each band alone give the statistics' means.
        probes = [self.space.put(rng.standard_normal((_PROBES, S.shape[0])))]
        for band in whole.problem.bands:
            weights = self.space.put(rng.standard_normal((_PROBES, band.stop - band.start)))
            probes.append(weights @ S[:, band].T)
        self._probes = xp.concat(probes, axis=0)
        self._probe_inputs = whole.inputs(self._probes)
        if whole.problem.dual:
            self._kernels = [fold_symmetric(xp, K) for K in whole.grams(self.space.dtype)]

    def scores(
        self, reference: Candidate, index: IntArray, candidates: list[Candidate]
    ) -> FloatArray:
        """Return (responses, candidates) scores, of which the lowest is the most promising."""
        take, whole = self.space.take, self.whole
        active = np.r_[True, np.array(reference.theta) > 0]
        means = self._statistics(reference, self._probes, self._probe_inputs)
        means = means.reshape(-1, _PROBES, len(active)).mean(axis=1)
        active &= means.diagonal() > 0
        if not active.any():
            return np.zeros((len(index), len(candidates)))
        variances = np.array([[whole.penalty(c), *c.theta] for c in [reference, *candidates]])
        expected = np.maximum(variances @ means[:, active], np.finfo(np.float64).tiny ** 0.25)
        freedom = expected[0] ** 2 / means.diagonal()[active]
        found = np.concatenate(
            [
                self._statistics(reference, take(self.scorer.y, rows), take(self.scorer.inputs, rows))
                for rows in self.space.batches(index)
            ]
        )
        level = np.maximum(found[:, active] @ (freedom / expected[1:]).T, np.finfo(np.float64).tiny)
        return np.asarray(freedom.sum() * np.log(level) + np.log(expected[1:]) @ freedom)

    def _statistics(self, reference: Candidate, y: Array, inputs: Array) -> FloatArray:
        """Return |w|² and |S_g' w|² for the dual weights w = r / alpha."""
        whole, xp, alpha = self.whole, self.scorer.xp, self.whole.penalty(reference)
        weights = whole.root(reference, keep=True).solve(inputs) * alpha
        if whole.problem.dual:
            r = xp.astype(weights, self.space.dtype, copy=False)
            parts = [xp.vecdot(r, r), *(quadratic_form(xp, r, K) for K in self._kernels)]
            return np.column_stack([on_host(part) for part in parts]).clip(0) / alpha**2
        # The normal equations give S_g' r = alpha b_g / theta_g.
        theta, y = np.array(reference.theta), whole.residualise(y)
        bands = [on_host(xp.vecdot(weights[:, b], weights[:, b])) for b in whole.problem.bands]
        reach = np.column_stack(bands) / np.where(theta > 0, theta, 1) ** 2
        explained = on_host(xp.vecdot(weights, xp.astype(inputs, weights.dtype))) + reach @ theta
        left = on_host(xp.vecdot(y, y)) - explained / alpha
        return np.column_stack([left.clip(0), reach]) / alpha**2
