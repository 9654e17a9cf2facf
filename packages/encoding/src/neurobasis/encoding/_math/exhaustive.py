"""The exhaustive search: each response takes the candidate that cross-validates best.

`search` scores every candidate with a `Scorer`, which gets the held-out residuals fold by fold
(`FoldSystem`) or for all folds from one factor (`OneFactor`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from neurobasis.core.arrays import to_numpy
from neurobasis.core.folds import Fold
from neurobasis.core.typing import Array, FloatArray, IntArray

from .factors import (
    Root,
    System,
    fold_symmetric,
    inverse_cholesky,
    lower_gram,
    narrowed,
    quadratic_form,
)
from .settings import CONSTANTS, Candidate, Tuning
from .splits import trust, without_nuisance
from .workspace import mix, on_host, thin_product


class Choices(NamedTuple):
    """One model's best candidates for a block of responses."""

    #: (responses, groups): positions among the candidates, or -1, and their losses. There is one
    #: group, or until `share_choices` one for each value of the shared parameters.
    chosen: IntArray
    losses: FloatArray
    #: With diagnostics: all (responses, candidates) losses, and the (responses, candidates,
    #: inner folds) mean squared errors.
    table: FloatArray | None = None
    fold_errors: FloatArray | None = None

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        """Return the choices of several blocks, one after the other."""
        fields = zip(*blocks, strict=True)
        joined: list[Any] = [None if each[0] is None else np.concatenate(each) for each in fields]
        return cls(*joined)

    def within(self, span: slice) -> Self:
        """Return the choices of some of the responses."""
        parts: list[Any] = [None if part is None else part[span] for part in self]
        return type(self)(*parts)


def search(
    whole: System, folds: list[Fold], y: Array, norms: FloatArray, tuning: Tuning
) -> list[Choices]:
    """Find each model's candidate with the lowest pooled loss in `folds`, for each response.

    `y` holds the (responses, rows of `whole`) values, divided by `norms`.
    """
    # A model with one candidate has nothing to tune.
    n_responses = y.shape[0]
    untuned = Choices(np.zeros((n_responses, 1), np.intp), np.full((n_responses, 1), np.nan))
    choices = [untuned] * len(tuning.models)
    tuned = {number: model for number, model in enumerate(tuning.models) if len(model) > 1}
    if not tuned:
        return choices

    # Models have candidates in common, which are scored once.
    scorer = Scorer(whole, folds, y, tuning)
    losses = {each: scorer.losses(each) for each in sorted(set().union(*tuned.values()))}

    for number, model in tuned.items():
        table = np.stack([losses[candidate] for candidate in model]).T
        table = _in_metric(table, scorer, norms, tuning.metric)
        choices[number] = _choose(table, model, tuning)
        if tuning.diagnostics:
            errors = np.stack([scorer.fold_errors(candidate) for candidate in model], axis=1)
            errors *= norms[:, None, None] ** 2
            choices[number] = choices[number]._replace(table=table, fold_errors=errors)
    return choices


def refit(
    whole: System, inputs: Array, candidates: list[Candidate], chosen: IntArray
) -> FloatArray:
    """Return each response's primal or dual weights under its candidate; NaN for candidate -1.

    Dual weights stay in float64 if their system needed it, since predictions from them cancel.
    """
    space = whole.space
    weights = np.full(inputs.shape, np.nan, dtype=whole.problem.dtype)
    for position in np.unique(chosen[chosen >= 0]):
        root = whole.root(candidates[position], keep=space.hold)
        for rows in space.batches(np.flatnonzero(chosen == position)):
            solved = to_numpy(root.solve(space.take(inputs, rows)))
            if whole.problem.dual and solved.itemsize > weights.itemsize:
                weights = weights.astype(solved.dtype)
            weights[rows] = solved
    return weights


def share_choices(choices: Choices, regions: IntArray) -> Choices:
    """Give all responses of a region the group of candidates with the lowest mean loss."""
    losses = choices.losses
    if np.isnan(losses).all():  # The model has one candidate.
        return choices
    group = np.zeros(len(losses), dtype=np.intp)
    usable = np.isfinite(losses).any(axis=1)
    for region in np.unique(regions[usable]):
        members = usable & (regions == region)
        group[members] = _first_best(losses[members].mean(axis=0, keepdims=True))[0]
    rows = np.arange(len(losses))
    chosen = np.where(group >= 0, choices.chosen[rows, group], -1)
    return choices._replace(chosen=chosen[:, None], losses=losses[rows, group][:, None])


def _choose(table: FloatArray, model: list[Candidate], tuning: Tuning) -> Choices:
    """Return each response's best candidate, for each value of the shared parameters."""
    groups: dict[object, list[int]] = {}
    for position, candidate in enumerate(model):
        alpha = candidate.alpha if tuning.share_alpha else None
        theta = candidate.theta if tuning.share_theta else None
        groups.setdefault((alpha, theta), []).append(position)
    chosen = np.column_stack([np.take(own, _first_best(table[:, own])) for own in groups.values()])
    best = np.take_along_axis(table, chosen, axis=1)
    return Choices(np.where(np.isfinite(best), chosen, -1), best)


def _in_metric(table: FloatArray, scorer: Scorer, norms: FloatArray, metric: str) -> FloatArray:
    """Turn the scorer's losses into the mean squared error, 1 - R² or minus the correlation."""
    if metric == "mse":
        n_scored = sum(len(system.test) for system in scorer.systems)
        return np.asarray(table * (norms**2 / n_scored)[:, None])
    total = on_host(scorer.xp.vecdot(scorer.observed, scorer.observed))[:, None]
    varies = total > (10 * np.finfo(scorer.whole.problem.dtype).eps) ** 2
    if metric == "r2":
        table = table / np.where(varies, total, 1)
    return np.where(varies, table, np.inf)


def _first_best(losses: FloatArray) -> IntArray:
    """Return the first position in each row that ties with its minimum, or -1 if none is finite."""
    best = losses.min(axis=1, keepdims=True)
    first = np.argmax(losses <= best + CONSTANTS.tie * np.abs(best), axis=1)
    return np.where(np.isfinite(best[:, 0]), first, -1)


class Scorer:
    """Scores candidates on the responses `y`, of shape (responses, rows of `whole`).

    The loss is the sum of squared errors, or minus the correlation.
    """

    def __init__(self, whole: System, folds: list[Fold], y: Array, tuning: Tuning) -> None:
        problem = whole.problem
        self.whole = whole
        self.space = whole.space
        self.xp = whole.xp
        self.y = y
        self.correlation = tuning.metric == "correlation"
        #: Whether a candidate will be scored again, so that its operators are worth caching.
        self.keep = tuning.diagnostics or self.space.hold
        self.everyone = np.arange(y.shape[0])

        longest = max(len(fold.test) for fold in folds)
        is_long = longest > CONSTANTS.rows_for_rotation * problem.X.shape[1]
        rotate = is_long and not problem.dual and not self.correlation
        self.systems = [FoldSystem(whole, fold, rotate=rotate) for fold in folds]
        self.joint = None
        if problem.dual and problem.scale is not None and not problem.spectral:
            self.joint = OneFactor(whole, self.systems)

    @cached_property
    def observed(self) -> Array:
        """The pooled held-out responses, centred."""
        parts = [without_nuisance(s.split, self.y, self.whole.train, s.test) for s in self.systems]
        pooled = self.xp.concat([held for held, _ in parts], axis=1)
        return pooled - self.xp.mean(pooled, axis=1, keepdims=True)

    def losses(self, candidate: Candidate) -> FloatArray:
        """Return every response's loss, or inf where it has none."""
        self.space.tick()
        factors = self._factors(candidate)
        losses: FloatArray = np.empty(len(self.everyone))
        todo = self.everyone

        # In the dual form, a quadratic form repays its making once responses outnumber rows.
        many = len(todo) * self.space.sharers > CONSTANTS.responses_for_form * self.y.shape[1]
        if self.joint and factors and many and not self.correlation:
            panels = self.joint.quadratic(candidate, factors)
            losses = self._each(
                lambda rows: quadratic_form(self.xp, self.space.take(self._centred, rows), panels),
                todo,
            )
            # The form cancels where the fit is nearly perfect. Residuals do not.
            todo = todo[losses < 1e-2 * self._totals]

        if len(todo):
            residuals = self._residuals(candidate, factors)
            losses[todo] = self._each(lambda rows: self._loss(residuals(rows), rows), todo)
        return np.where(np.isfinite(losses), losses, np.inf)

    def fold_errors(self, candidate: Candidate) -> FloatArray:
        """Return the mean squared error of every response in every fold."""
        xp = self.xp
        residuals = self._residuals(candidate, self._factors(candidate))
        errors = self._each(
            lambda rows: xp.stack([xp.vecdot(e, e) for e in residuals(rows)], axis=1),
            self.everyone,
        )
        return np.asarray((errors + self._floors) / [len(s.test) for s in self.systems])

    def _factors(self, candidate: Candidate) -> Factors | None:
        return self.joint.factors(candidate, keep=self.keep) if self.joint else None

    @cached_property
    def _prepared(self) -> list[tuple[Array, Array, FloatArray]]:
        """Each fold's inputs, targets and floors."""
        return [system.prepare(self.y) for system in self.systems]

    @cached_property
    def _centred(self) -> Array:
        """The responses without their unpenalised fit."""
        return self.whole.residualise(self.y)

    @cached_property
    def _totals(self) -> FloatArray:
        return on_host(self.xp.vecdot(self._centred, self._centred))

    @cached_property
    def _floors(self) -> FloatArray:
        """The (responses, folds) squared errors that no candidate changes."""
        if not self.systems[0].rotate:
            return np.zeros((len(self.everyone), 1))
        return np.column_stack([floor for _, _, floor in self._prepared])

    def _residuals(
        self, candidate: Candidate, factors: Factors | None
    ) -> Callable[[IntArray], list[Array]]:
        """Return a function from responses to each fold's residuals.

        Their sign is arbitrary unless the loss is the correlation.
        """
        take, joint = self.space.take, self.joint
        if joint and factors:
            return lambda rows: joint.residuals(factors, take(self._centred, rows))
        operators = [system.operator(candidate, keep=self.keep) for system in self.systems]
        spans = self.whole.spans(candidate)

        def residuals(rows: IntArray) -> list[Array]:
            parts = []
            for k, operator in enumerate(operators):
                if joint:  # A rare fallback, for which no memory was set aside.
                    inputs, targets, _ = self.systems[k].prepare(take(self.y, rows))
                else:
                    inputs, targets, _ = self._prepared[k]
                    inputs, targets = take(inputs, rows), take(targets, rows)
                errors = narrowed(self.xp, inputs, spans) @ operator.T
                errors -= targets
                parts.append(-errors if self.correlation else errors)
            return parts

        return residuals

    def _loss(self, residuals: list[Array], rows: IntArray) -> Array:
        xp = self.xp
        if not self.correlation:
            by_fold = on_host(xp.stack([xp.vecdot(errors, errors) for errors in residuals]))
            return by_fold.sum(axis=0) + self._floors[rows].sum(axis=1)
        observed = self.space.take(self.observed, rows)
        predicted = observed - xp.astype(xp.concat(residuals, axis=1), observed.dtype, copy=False)
        predicted -= xp.mean(predicted, axis=1, keepdims=True)
        spread = on_host(xp.vecdot(observed, observed) * xp.vecdot(predicted, predicted))
        return -on_host(xp.vecdot(observed, predicted)) / np.sqrt(np.where(spread, spread, np.nan))

    def _each(self, function: Callable[[IntArray], Array], index: IntArray) -> FloatArray:
        """Apply a function to the responses `index`, batch by batch."""
        return np.concatenate([on_host(function(rows)) for rows in self.space.batches(index)])


class FoldSystem:
    """One fold of the rows of `whole`: predictions are ``inputs @ operator.T``.

    With `rotate`, the held-out rows of a primal system are turned into the fewer directions that
    span its predictions. The rest of the squared error is a floor that no candidate changes.
    """

    def __init__(self, whole: System, fold: Fold, *, rotate: bool) -> None:
        self.space = whole.space
        self.test = fold.test
        self.split = System(whole.space, fold.train)
        self.key = (self.split.key, fold.test.tobytes())
        self.rotate = rotate
        #: Positions in the whole: of the training rows, the held-out rows, and all but the former.
        self.inside = np.searchsorted(whole.train, fold.train)
        self.held = np.searchsorted(whole.train, fold.test)
        self.outside = np.delete(np.arange(len(whole.train)), self.inside)
        self.trust = trust(self.split.basis_at(self.test))

    @cached_property
    def _readout(self) -> tuple[Array, Array | None]:
        """The held-out design of a primal system in float64, and the rotation that it has had."""
        xp = self.space.xp
        if not self.rotate:
            return self.split.design(self.test, xp.float64), None

        def rotated() -> tuple[Array, Array]:
            rotation, design = xp.linalg.qr(self.split.design(self.test, xp.float64))
            return design, xp.astype(rotation, self.space.dtype)

        return self.space.cached((self.key, "rotated"), rotated)

    def prepare(self, y: Array) -> tuple[Array, Array, FloatArray]:
        """Return the inputs, the targets, and the squared error that no candidate changes."""
        space, split, xp = self.space, self.split, self.space.xp

        # The targets are the held-out responses less the training rows' unpenalised fit.
        basis = np.zeros((y.shape[1], split.basis.shape[1]))
        basis[self.inside] = split.basis
        loadings = y @ space.put(basis)
        held_basis = space.put(split.basis_at(self.test))
        targets = space.take(y, self.held, 1) - thin_product(loadings, held_basis.T)
        if self.trust.min() < 1:
            targets *= space.put(self.trust)

        inputs = split.inputs(space.take(y, self.inside, 1))
        if not self.rotate:
            return inputs, targets, np.zeros(y.shape[0])

        # What the rotation drops is the floor. Where the difference cancels, it is summed directly.
        _, rotation = self._readout
        turned = targets @ rotation
        total = on_host(xp.vecdot(targets, targets))
        floor = total - on_host(xp.vecdot(turned, turned))
        close = np.flatnonzero(floor < 0.1 * total)
        if close.size:
            reached = space.take(turned, close) @ xp.matrix_transpose(rotation)
            lost = space.take(targets, close) - reached
            floor[close] = on_host(xp.vecdot(lost, lost))
        return inputs, turned, floor

    def operator(self, candidate: Candidate, *, keep: bool) -> Array:
        """Return the map to predictions from the inputs in the candidate's `spans`."""
        space, split = self.space, self.split

        def build() -> Array:
            root = split.root(candidate, keep=False)
            if split.problem.dual:
                readout = mix(split.cross_kernels(self.test, root.dtype), candidate.theta)
            elif root.dtype == space.dtype:
                readout = self._working
            else:  # The factor needed float64.
                readout, _ = self._readout
            return space.xp.astype(root.solve_within(readout), space.dtype, copy=False)

        return space.spared((self.key, self.rotate, candidate), build, keep=keep)

    @cached_property
    def _working(self) -> Array:
        return self.space.xp.astype(self._readout[0], self.space.dtype, copy=False)


class Factors(NamedTuple):
    """The whole's root, and each fold's block."""

    root: Root
    blocks: list[Array]


class OneFactor:
    """All folds of a dual system from one factor of the whole, where the folds share one scaling.

    With H the hat matrix of the whole and b the rows that a fold does not train on, its residuals
    there are ``inv(I - H[b, b]) (y - H y)[b]``. I - H is alpha times the inverse of the
    penalised kernel.
    """

    def __init__(self, whole: System, systems: list[FoldSystem]) -> None:
        self.whole = whole
        self.systems = systems
        self.space = whole.space
        self._key = tuple(system.key for system in systems)

    def factors(self, candidate: Candidate, *, keep: bool) -> Factors | None:
        """Return what the residuals need, or None if the folds must be solved one by one."""
        key = (self.whole.key, candidate, self._key)
        root = self.whole.root(candidate, keep=keep)
        blocks = self.space.spared(key, lambda: self._blocks(candidate, root), keep=keep)
        return None if blocks is None else Factors(root, blocks)

    def _blocks(self, candidate: Candidate, root: Root) -> list[Array] | None:
        """Return the held-out rows of each fold's ``inv(I - H[b, b])``."""
        whole, space, xp, dtype = self.whole, self.space, self.space.xp, root.dtype
        # A fold may lack a nuisance column that the whole has, or doubt some rows.
        if not root.triangular or any(
            system.split.basis.shape[1] < whole.basis.shape[1] or system.trust.min() < 1
            for system in self.systems
        ):
            return None

        factor = root.lower()
        size = whole.penalty(candidate) + whole.typical
        blocks = []
        for system in self.systems:
            basis = space.put(whole.basis[system.outside], dtype)
            columns = space.take(factor[int(system.outside[0]) :, :], system.outside, 1)
            block = (columns.T @ columns) * size
            half = inverse_cholesky(xp, block - basis @ basis.T)
            if half is None:
                return None
            error = float(xp.max(xp.abs(half))) ** 2 * xp.finfo(dtype).eps
            if error > CONSTANTS.most_block_error:  # The subtraction cancelled too many digits.
                return None
            held = space.take(half, np.searchsorted(system.outside, system.held), 1)
            blocks.append((held.T @ half) * size)
        return blocks

    def residuals(self, factors: Factors, y: Array) -> list[Array]:
        """Return each fold's residuals, for responses without their unpenalised fit."""
        return self._spread(factors.root.solve(y), factors.blocks)

    def quadratic(self, candidate: Candidate, factors: Factors) -> list[Array]:
        """Return a dual system's squared error as a quadratic form, at half the cost a response."""

        def build() -> list[Array]:
            xp = self.space.xp
            maps = self._spread(lower_gram(xp, factors.root.lower()), factors.blocks)
            joined = xp.concat(maps, axis=1)
            return fold_symmetric(xp, xp.astype(joined @ joined.T, self.space.dtype, copy=False))

        key = (self.whole.key, candidate, self._key, "quadratic")
        return self.space.spared(key, build, keep=self.space.sharers > 1)

    def _spread(self, weights: Array, blocks: list[Array]) -> list[Array]:
        return [
            self.space.take(weights, system.outside, 1) @ block.T
            for system, block in zip(self.systems, blocks, strict=True)
        ]
