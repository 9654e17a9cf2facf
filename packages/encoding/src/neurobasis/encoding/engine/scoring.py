"""The pooled cross-validation loss of one candidate, for any subset of a block of responses."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from neurobasis.core.folds import Fold
from neurobasis.core.typing import Array, FloatArray, IntArray

from .algebra import Root, quadratic_form
from .folds import FoldSystem, KernelFolds, on_host
from .splits import Candidate, Split

#: How far a bound must exceed the best loss before it is believed, by bytes of precision.
_MARGIN = {4: 1e-3, 8: 1e-6}
_PILOT = 96


class Scorer:
    """Scores candidates on the responses `y`, of shape (responses, rows of `whole`).

    The loss is the sum of squared errors, or minus the correlation. `revisit` caches what scoring
    a candidate again would need, and `keep` the factors that other outer folds share.
    """

    def __init__(
        self, whole: Split, folds: list[Fold], y: Array, correlation: bool, revisit: bool, keep: bool
    ) -> None:
        self.whole, self.space, self.xp = whole, whole.space, whole.xp
        self.y, self.correlation, self.revisit, self.keep = y, correlation, revisit, keep
        self._token = object()
        self.n_responses = int(y.shape[0])
        self.systems = [FoldSystem(whole, fold, not correlation) for fold in folds]
        self.n_scored = sum(len(fold.test) for fold in folds)
        problem = whole.problem
        one_scaling = problem.scale is not None
        one_factor = one_scaling and problem.dual and not problem.spectral
        self.kernel = KernelFolds(whole, self.systems) if one_factor else None
        held = np.sort(np.concatenate([fold.test for fold in folds]))
        unpurged = all(len(fold.train) + len(fold.test) == len(whole.train) for fold in folds)
        self._bounded = one_scaling and unpurged and np.array_equal(held, whole.train)
        self._margin = 1 + _MARGIN[problem.dtype.itemsize]

    @cached_property
    def inputs(self) -> Array:
        """The right-hand sides on all rows, which the refit uses too."""
        return self.whole.inputs(self.y)

    @cached_property
    def observed(self) -> Array:
        """The pooled held-out responses, centred."""
        pooled = self.xp.concat([system.observed(self.y) for system in self.systems], axis=1)
        return pooled - self.xp.mean(pooled, axis=1, keepdims=True)

    def losses(
        self, candidate: Candidate, index: IntArray, best: FloatArray | None = None
    ) -> FloatArray:
        """Return the losses of the responses `index`; inf for those proved to be above `best`."""
        losses = np.full(len(index), np.inf)
        todo = np.arange(len(index))
        if self.correlation:
            best = None
        if best is not None and self._bounded:
            todo = todo[self._lower_bound(candidate, index) <= best * self._margin]
        if not len(todo):
            return losses
        self.space.tick()
        factors = self._factors(candidate)
        if self.kernel and factors and not self.correlation and len(todo) > 2 * self.y.shape[1]:
            panels = self.kernel.quadratic(factors)
            losses[todo] = self._each(
                lambda rows: quadratic_form(self.xp, self.space.take(self.inputs, rows), panels),
                index[todo],
            )
            # The form cancels where the fit is nearly perfect. Residuals do not.
            todo = todo[losses[todo] < 1e-2 * self._energies[index[todo], 0]]
        residuals = self._residuals(candidate, factors)
        if best is not None and not self.kernel and len(todo) > 4 * _PILOT:
            todo = todo[self._survive(residuals, index[todo], best[todo] * self._margin)]
        if len(todo):
            losses[todo] = self._each(lambda rows: self._loss(residuals(rows), rows), index[todo])
        return np.where(np.isfinite(losses), losses, np.inf)

    def fold_errors(self, candidate: Candidate) -> FloatArray:
        """Return the mean squared error of every response in every fold."""
        residuals, xp = self._residuals(candidate, self._factors(candidate)), self.xp
        errors = self._each(
            lambda rows: xp.stack([xp.vecdot(e, e) for e in residuals(rows)], axis=1),
            np.arange(self.n_responses),
        )
        return np.asarray((errors + self._floors) / [len(s.test) for s in self.systems])

    def _factors(self, candidate: Candidate) -> tuple[Root, list[Array]] | None:
        return self.kernel.factors(candidate, self.keep or self.revisit) if self.kernel else None

    @cached_property
    def _prepared(self) -> list[tuple[Array, Array, Array]]:
        total = None if self.whole.problem.dual else self.inputs
        return [system.prepare(self.y, total) for system in self.systems]

    @cached_property
    def _floors(self) -> FloatArray:
        if not self.systems[0].rotate:
            return np.zeros((self.n_responses, 1))
        return np.column_stack([on_host(floor) for _, _, floor in self._prepared])

    def _residuals(
        self, candidate: Candidate, factors: tuple[Root, list[Array]] | None
    ) -> Callable[..., list[Array]]:
        """Return a function from responses to each fold's residuals, or their leading share."""
        take, kernel = self.space.take, self.kernel
        if kernel and factors:
            return lambda rows: kernel.residuals(factors, take(self.inputs, rows))
        operators = self.space.cached(
            (self._token, candidate),
            lambda: [system.operator(candidate, self.keep) for system in self.systems],
            self.revisit,
        )

        def residuals(rows: IntArray, share: float = 1.0) -> list[Array]:
            parts = []
            for k, operator in enumerate(operators):
                if kernel:  # A rare fallback, for which no memory was set aside.
                    inputs, targets, _ = self.systems[k].prepare(take(self.y, rows), None)
                else:
                    inputs, targets = (take(part, rows) for part in self._prepared[k][:2])
                cut = max(1, round(share * operator.shape[0]))
                errors = inputs @ operator[:cut, :].T
                parts.append(targets[:, :cut] - errors)
            return parts

        return residuals

    def _loss(self, residuals: list[Array], rows: IntArray) -> Array:
        xp = self.xp
        if not self.correlation:
            return sum(on_host(xp.vecdot(e, e)) for e in residuals) + self._floors[rows].sum(axis=1)
        observed = self.space.take(self.observed, rows)
        predicted = observed - xp.astype(xp.concat(residuals, axis=1), observed.dtype, copy=False)
        predicted -= xp.mean(predicted, axis=1, keepdims=True)
        spread = on_host(xp.vecdot(observed, observed) * xp.vecdot(predicted, predicted))
        return -on_host(xp.vecdot(observed, predicted)) / np.sqrt(np.where(spread, spread, np.nan))

    def _survive(
        self, residuals: Callable[..., list[Array]], index: IntArray, best: FloatArray
    ) -> IntArray:
        """Drop responses whose leading residuals alone exceed their best loss.

        A pilot chooses how many residuals to take. That affects the time, never the result.
        """
        pilot = np.linspace(0, len(index) - 1, _PILOT).astype(np.intp)
        shares = np.linspace(0.1, 0.8, 15)
        partial = self._floors[index[pilot]].sum(axis=1, keepdims=True)
        for errors in residuals(index[pilot]):
            cuts = np.maximum(1, np.round(shares * errors.shape[1]).astype(np.intp))
            partial = partial + np.cumsum(on_host(errors) ** 2, axis=1)[:, cuts - 1]
        costs = shares + 1.2 * np.mean(partial <= best[pilot, None], axis=0)
        if costs.min() > 0.92:
            return np.arange(len(index))
        share = shares[costs.argmin()]
        bounds = self._each(lambda rows: self._loss(residuals(rows, share), rows), index)
        return np.flatnonzero(bounds <= best)

    @cached_property
    def _energies(self) -> FloatArray:
        """|y|², then y'K y for each band's kernel, with the unpenalised fit removed."""
        xp, whole = self.xp, self.whole

        def energies(rows: IntArray) -> Array:
            y, c = whole.residualise(self.space.take(self.y, rows)), self.space.take(self.inputs, rows)
            if whole.problem.dual:
                bands = [xp.vecdot(y @ kernel, y) for kernel in whole.grams(self.space.dtype)]
            else:
                bands = [xp.vecdot(c[:, band], c[:, band]) for band in whole.problem.bands]
            return xp.stack([xp.vecdot(y, y), *bands], axis=1)

        return self._each(energies, np.arange(self.n_responses))

    def _lower_bound(self, candidate: Candidate, index: IntArray) -> FloatArray:
        """Bound the squared error from below, which rules out penalties that are far too large.

        Held-out errors are at least the training errors r = (I + K / alpha)^-1 y, and by Jensen's
        inequality |r|² >= |y|² / (1 + y'K y / (alpha |y|²))².
        """
        energies, alpha = self._energies[index], self.whole.penalty(candidate)
        total = alpha * energies[:, 0]
        whole = total + np.maximum(energies[:, 1:] @ candidate.theta, 0)
        return np.asarray(energies[:, 0] * (total / np.where(whole > 0, whole, 1)) ** 2)

    def _each(self, function: Callable[[IntArray], Array], index: IntArray) -> FloatArray:
        return np.concatenate([on_host(function(rows)) for rows in self.space.batches(index)])
