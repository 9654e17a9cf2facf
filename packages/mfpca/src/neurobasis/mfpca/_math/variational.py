"""Smooth mean, effect and component curves, fitted by variational EM.

Each function has a Gaussian roughness prior whose scale is estimated from the evidence. The scale
of a component that the curves do not support falls to zero, which removes it (Bishop 1999).

Functions are held in *modes*: for each channel, the basis in which the prior is white and the
data's average precision is diagonal (Demmler and Reinsch 1975). Their posterior is nearly
independent there, and is taken to be so. Plain EM crawls when the noise is low, so each step also
re-centres and whitens the factors (parameter expansion: Liu, Rubin and Wu 1998), and steps gather
momentum for as long as the bound rises. The data are standardised, so the floors are relative.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from neurobasis.core.optimize import conjugate_gradients
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca._math.conditioning import (
    Factors,
    normal_equations,
    second_moments,
    solve_factors,
)
from neurobasis.mfpca._math.matrices import combine, diagonal, error_precisions, membership, mix
from neurobasis.mfpca._math.statistics import Statistics
from neurobasis.mfpca._math.tuning import TUNING


@dataclass(frozen=True)
class State:
    """The posterior of the functions, their priors, and the error covariance."""

    mean: FloatArray  # (channels, modes, terms)
    variance: FloatArray  # the same shape
    prior: FloatArray  # (channels, terms): the precision of each function's modes
    error: FloatArray
    n_shared: int  # the components of the groups' level

    @property
    def evidence(self) -> FloatArray:
        """Each term's squared size, in posterior standard deviations."""
        squares: FloatArray = (self.mean**2 / self.variance).sum(axis=(0, 1))
        return squares

    def keeping(self, terms: IntArray, n_shared: int) -> "State":
        """Return the state of some of the terms."""
        parts = (self.mean[..., terms], self.variance[..., terms], self.prior[:, terms])
        return State(*parts, self.error, n_shared)


class Solution(NamedTuple):
    """Where a fit ended."""

    state: State
    trace: list[float]  # the evidence lower bound at each step, up to a constant
    ranks: list[int]  # the number of components at each step
    converged: bool


class _Moments(NamedTuple):
    """What the M step needs of the factors f."""

    seconds: list[FloatArray]  # for each pattern, Σ f f' by atom: (atoms, terms, terms)
    cross: list[FloatArray]  # for each pattern, Σ b y f': (seen, size, terms)


def find_modes(data: Statistics) -> tuple[FloatArray, FloatArray]:
    """Return each channel's modes, (channels, size, modes), and their summed squares."""
    basis = data.basis
    bands = np.zeros((data.n_channels, len(basis.multiplicity)))
    for pattern in data.patterns:
        bands[pattern.seen] += (pattern.shares.T @ data.multiples) @ pattern.bands
    root = np.linalg.inv(np.linalg.cholesky(basis.penalty))
    values, vectors = np.linalg.eigh(root @ basis.unfold(bands) @ root.T)
    return root.T @ vectors[..., ::-1], values[:, ::-1].clip(0)


class VariationalEM:
    """The fit of one set of curves.

    The `predictors`, of shape (curves, known), are a column of ones and then columns that are
    uncorrelated, with mean 0 and variance 1. `groups` are numbered from 0, without gaps.
    """

    def __init__(
        self,
        data: Statistics,
        modes: FloatArray,
        predictors: FloatArray,
        groups: IntArray | None,
        error: FloatArray | None,
    ) -> None:
        self.whole = data, predictors
        if groups is None:
            data, predictors = data.condensed(predictors)
        self.data, self.modes, self.predictors, self.groups = data, modes, predictors, groups
        self.declared_error = error
        self.least_error = TUNING.floor if groups is None else TUNING.least_grouped_error
        self.n_known = predictors.shape[1]
        self.counts = np.array([pattern.counts.sum() for pattern in data.patterns])
        self.squares = [pattern.squares.sum(axis=0) for pattern in data.patterns]

        # The diagonal of each atom in the modes: for each pattern, (seen, atoms, modes).
        q, r = data.basis.band
        products = modes[:, q] * modes[:, r] * data.basis.multiplicity[:, None]
        self.diagonals = [pattern.bands @ products[pattern.seen] for pattern in data.patterns]

        # The combinations of predictors that are constant within groups, with their values.
        self.n_units = data.n_curves
        if groups is not None:
            self.n_units = int(groups.max()) + 1
            means = membership(groups, self.n_units) @ predictors / np.bincount(groups)[:, None]
            within = predictors - means[groups]
            values, vectors = np.linalg.eigh(within.T @ within / len(data))
            self.between = vectors[:, values < TUNING.floor]
            self.group_predictors = means @ self.between

    def fit(self, strengths: FloatArray, n_shared: int, n_own: int, tolerance: float) -> Solution:
        """Fit the mean alone, add so many components, and let the priors prune them."""
        n_channels = self.data.n_channels
        shape = (*strengths.shape, self.n_known)
        vague = np.full((n_channels, self.n_known), TUNING.first_prior)
        state = State(np.zeros(shape), np.zeros(shape), vague, np.eye(n_channels), 0)
        state = self._maximise(state, self._moments(self.factors(state)), estimate_error=True)

        # The first error is what the components leave, but no less than a set share.
        state = self._grow(state, strengths, n_shared, n_own)
        latent = np.einsum("aj,ajk->a", strengths, state.mean[..., self.n_known :] ** 2)
        spread = state.error.diagonal()
        left = spread - latent / (self.counts @ self.data.masks)
        first = np.diag(np.maximum(left, TUNING.first_noise * spread))
        error = first if self.declared_error is None else self.declared_error
        found = self.solve(replace(state, error=error), tolerance)

        # If the error proves far lower, it may have hidden components, which get a second chance.
        # With groups, what their first components missed was counted in the first error too.
        state, far_lower = found.state, TUNING.hidden_below * spread
        if self.groups is not None:
            far_lower = np.maximum(far_lower, TUNING.hidden_by_groups * first.diagonal())
        if (state.error.diagonal() > far_lower).all():
            return found
        n_own -= state.mean.shape[2] - self.n_known - state.n_shared
        return self.solve(self._grow(state, strengths, n_shared - state.n_shared, n_own), tolerance)

    def _grow(self, state: State, strengths: FloatArray, n_shared: int, n_own: int) -> State:
        """Add components along the principal directions of the curves' smoothed residuals."""
        data, n = self.data, self.data.n_curves
        fitted, factors = self.modes @ state.mean, self.factors(state).mean
        residuals = np.zeros((len(data), *strengths.shape))
        for pattern in data.patterns:
            by_design = combine(pattern.shares, pattern.by_atom(fitted[pattern.seen]))
            explained = data.apply(by_design, factors).reshape(len(data), data.basis.size, -1)
            for place, a in enumerate(pattern.seen):
                left = pattern.cross[:, place] - explained[pattern.curves, :, place]
                residuals[pattern.curves, a] += left @ self.modes[a]

        # Each curve is shrunk as if it had the average design, and weighed by the errors.
        smoothed = residuals / (strengths / n + TUNING.first_noise)
        scales = np.sqrt((strengths / n + TUNING.floor) / state.error.diagonal()[:, None])
        flat = (smoothed * scales).reshape(len(data), -1)
        blocks = []
        if self.groups is not None:
            means = membership(self.groups, self.n_units) @ flat / np.bincount(self.groups)[:, None]
            blocks.append(_principal_directions(means, n_shared) / np.sqrt(self.n_units))
            flat = flat - means[self.groups]
        blocks.append(_principal_directions(flat, n_own) / np.sqrt(n))
        added = np.hstack(blocks).reshape(*strengths.shape, -1) / scales[..., None]

        # The new functions keep the channels' proportions in their priors.
        units = state.error.diagonal()[:, None]
        prior = 1 / (units * ((np.square(added).sum(axis=1) / units).mean(axis=0) + TUNING.floor))
        shared, own = self.levels(state)
        places = np.repeat([shared.stop, own.stop], [n_shared, n_own])
        return State(
            mean=np.insert(state.mean, places, added, axis=2),
            variance=np.insert(state.variance, places, 0, axis=2),
            prior=np.insert(state.prior, places, prior, axis=1),
            error=state.error,
            n_shared=state.n_shared + n_shared,
        )

    def solve(self, state: State, tolerance: float) -> Solution:
        """Iterate until the bound changes by less than `tolerance` in three steps."""
        trace: list[float] = []
        ranks: list[int] = []
        plain, run = state, 0  # the state without momentum, and the steps since the bound fell
        for _ in range(TUNING.max_steps):
            stepped, back, bound = self.step(state)
            if trace and not bound >= trace[-1] - tolerance / 10:
                run = 0
            if np.isfinite(bound):
                trace.append(bound)
                ranks.append(state.mean.shape[2] - self.n_known)
            pruned = self._prune(stepped)
            if pruned is not stepped:
                state = plain = pruned
                continue
            if len(trace) > 3 and np.ptp(trace[-4:]) < tolerance:
                return Solution(stepped, trace, ranks, True)

            # Continue along the last change, measured in the factors' new coordinates.
            momentum = run / (run + 2)
            change = stepped.mean - plain.mean @ back
            ratios = (stepped.error.diagonal() / plain.error.diagonal()).clip(0.25, 4)
            scales = ratios ** (momentum / 2)
            error = stepped.error * np.outer(scales, scales)
            state = replace(stepped, mean=stepped.mean + momentum * change, error=error)
            plain, run = stepped, run + 1
        return Solution(plain, trace, ranks, False)

    def step(self, state: State) -> tuple[State, FloatArray, float]:
        """Return the next state, the change of the terms' coordinates, and this state's bound."""
        # E step, and the bound: the expected likelihood less the functions' divergence.
        factors = self.factors(state)
        bound = -np.inf
        if state.variance.all():
            prior = state.prior[:, None]
            divergence = prior * (state.mean**2 + state.variance) - np.log(prior * state.variance)
            bound = -float((factors.logdet + factors.distance).sum() + (divergence - 1).sum()) / 2

        # Parameter expansion: new factors are `forward` times the old.
        seconds = second_moments(self.data, factors, self.groups)
        forward = self._expansion(state, factors, seconds.sum(axis=0))
        back = np.linalg.inv(forward)
        prior = state.prior.copy()
        for level in self.levels(state):
            prior[:, level] = state.prior[:, level] @ np.square(forward[level, level]).T
        turned = replace(state, mean=state.mean @ back, prior=prior)
        moments = self._moments(factors, seconds)
        moments = _Moments(
            [forward @ each @ forward.T for each in moments.seconds],
            [each @ forward.T for each in moments.cross],
        )

        # M step for the functions and the error, and then for the priors.
        fitted = self._maximise(turned, moments, estimate_error=self.declared_error is None)
        return replace(fitted, prior=self._update_priors(fitted)), back, bound

    def factors(self, state: State, *, of_each_curve: bool = False) -> Factors:
        """Return the factors' posterior, averaged over that of the functions."""
        data, predictors = self.whole if of_each_curve else (self.data, self.predictors)
        doubts = [
            diagonals @ state.variance[pattern.seen]
            for pattern, diagonals in zip(self.data.patterns, self.diagonals, strict=True)
        ]
        equations = normal_equations(data, self.modes @ state.mean, state.error, doubts)
        return solve_factors(data, equations, predictors, self.groups, state.n_shared)

    def levels(self, state: State) -> tuple[slice, slice]:
        """Return the terms of the groups' components, and those of the curves'."""
        first_own = self.n_known + state.n_shared
        return slice(self.n_known, first_own), slice(first_own, state.mean.shape[2])

    def _moments(self, factors: Factors, seconds: FloatArray | None = None) -> _Moments:
        if seconds is None:
            seconds = second_moments(self.data, factors, self.groups)
        patterns = self.data.patterns
        return _Moments(
            [combine(pattern.shares.T, seconds) for pattern in patterns],
            [each.cross.transpose(1, 2, 0) @ factors.mean[each.curves] for each in patterns],
        )

    def _expansion(self, state: State, factors: Factors, total: FloatArray) -> FloatArray:
        """Return the map of the terms that makes each level's factors centred and white."""
        shared, own = self.levels(state)
        known = slice(self.n_known)
        roughness = state.mean.mT @ state.mean  # (channels, terms, terms)
        forward = np.eye(len(total))

        # The curves' factors are regressed on all earlier terms. What they lose goes into those
        # terms' functions, whose priors resist.
        earlier = slice(own.start)
        pull = np.einsum("af,akl->fkl", state.prior[:, earlier], roughness[:, own, own])
        diagonal(pull)[...] += np.abs(total[earlier, earlier]).sum(axis=1)[:, None]
        resisted = np.einsum("af,afk->fk", state.prior[:, earlier], roughness[:, earlier, own])
        shift = np.linalg.solve(pull, (total[earlier, own] - resisted)[..., None])[..., 0]
        forward[own, earlier] = -shift.T
        spreads = [(own, (forward @ total @ forward.T)[own, own] / self.data.n_curves)]

        # The groups' factors likewise, on the predictors that are constant within groups.
        if state.n_shared:
            x, means = self.group_predictors, factors.group_mean
            weights = self.between.T * state.prior[:, None, known]  # (channels, between, known)
            pull = np.einsum("afg,akl->fkgl", weights @ self.between, roughness[:, shared, shared])
            pull = pull.reshape(x.shape[1] * state.n_shared, -1)
            pull += np.kron(x.T @ x, np.eye(state.n_shared))
            resisted = (weights @ roughness[:, known, shared]).sum(axis=0)
            shift = np.linalg.solve(pull, (x.T @ means - resisted).ravel()).reshape(x.shape[1], -1)
            forward[shared, known] = -(self.between @ shift).T
            centred = means - x @ shift
            scatter = centred.T @ centred + factors.group_doubt
            spreads.append((shared, scatter / self.n_units))

        # Whiten each level, and turn it so that its functions are orthogonal under the prior.
        for level, spread in spreads:
            if spread.size:
                root = np.linalg.cholesky(spread)
                weighted = np.einsum("a,akl->kl", state.prior[:, -1], roughness[:, level, level])
                turn = np.linalg.eigh(root.T @ weighted @ root)[1][:, ::-1]
                forward[level] = turn.T @ np.linalg.solve(root, forward[level])
        return forward

    def _maximise(self, state: State, moments: _Moments, *, estimate_error: bool) -> State:
        """Update the functions' posterior by conjugate gradients, and then the error."""
        patterns, modes = self.data.patterns, self.modes
        precisions, _ = error_precisions(state.error, self.data.masks)
        blocks = [
            full[each.seen][:, each.seen] for full, each in zip(precisions, patterns, strict=True)
        ]
        prior = state.prior[:, None]

        def weighted(parts: list[FloatArray]) -> FloatArray:
            """Sum the patterns' parts under their errors' precisions, in the modes."""
            total = np.zeros_like(state.mean)
            for pattern, block, part in zip(patterns, blocks, parts, strict=True):
                total[pattern.seen] += mix(block, part)
            return modes.mT @ total

        def sums(functions: FloatArray) -> list[FloatArray]:
            splines = modes @ functions
            pairs = zip(patterns, moments.seconds, strict=True)
            return [each.weighted_sum(splines[each.seen], seconds) for each, seconds in pairs]

        # The variances are the inverse of the precision's diagonal, and precondition the means.
        loads = [
            diagonals.mT @ diagonal(seconds)
            for diagonals, seconds in zip(self.diagonals, moments.seconds, strict=True)
        ]
        information = np.zeros_like(state.mean)
        for pattern, block, load in zip(patterns, blocks, loads, strict=True):
            information[pattern.seen] += block.diagonal()[:, None, None] * load
        variance = 1 / (information.clip(0) + prior)
        mean = conjugate_gradients(
            lambda functions: weighted(sums(functions)) + prior * functions,
            lambda residual: variance * residual,
            weighted(moments.cross),
            state.mean,
            tolerance=lambda _, first_gain: TUNING.gradient_share * first_gain,
            max_iter=TUNING.most_gradient_steps,
        ).x
        if not estimate_error:
            return replace(state, mean=mean, variance=variance)

        # The expected scatter of the residuals in each pattern.
        splines, at_mean = modes @ mean, sums(mean)
        scatter = np.zeros_like(precisions)
        for p, pattern in enumerate(patterns):
            seen = pattern.seen
            mixed = np.einsum("aqk,bqk->ab", splines[seen], at_mean[p] - 2 * moments.cross[p])
            doubt = np.diag((loads[p] * variance[seen]).sum(axis=(1, 2)))
            scatter[p, seen[:, None], seen] = self.squares[p] + (mixed + mixed.T) / 2 + doubt
        error = self._update_error(state.error, precisions, scatter)
        return replace(state, mean=mean, variance=variance, error=error)

    def _update_error(
        self, error: FloatArray, precisions: FloatArray, scatter: FloatArray
    ) -> FloatArray:
        """Take an EM step for the unobserved errors, then fit each channel's scale exactly."""
        masks, counts = self.data.masks, self.counts[:, None, None]
        if masks.all():
            return _floored(scatter[0] / self.counts[0], self.least_error)
        slope = (precisions @ scatter @ precisions - counts * precisions).sum(axis=0)
        error = _floored(error + error @ slope @ error / counts.sum(), self.least_error)
        products = (error_precisions(error, masks)[0] * scatter).sum(axis=0)
        inverse = np.ones(len(error))
        for a, seen in enumerate(self.counts @ masks):
            own = products[a, a]
            others = products[a] @ inverse - own * inverse[a]
            if own > 0:
                inverse[a] = (np.sqrt(others**2 + 4 * own * seen) - others) / (2 * own)
        return _floored(error / np.outer(inverse, inverse), self.least_error)

    def _update_priors(self, state: State) -> FloatArray:
        """Divide the number of modes that the data determine by their squares (MacKay 1992).

        A component's precision in a channel is the product of a scale for each of the two.
        """
        known, rest = slice(self.n_known), slice(self.n_known, None)
        prior = state.prior.copy()
        determined = self.determined(state) + TUNING.floor
        roughness = np.square(state.mean).sum(axis=1) + TUNING.floor**2

        # The posterior ignores that sample means stray along the components, so that is added.
        room = TUNING.mean_room * roughness[:, rest].sum(axis=1, keepdims=True) / self.n_units
        prior[:, known] = 1 / (roughness[:, known] / np.maximum(determined[:, known], 1) + room)
        if prior[:, rest].size:
            damping = TUNING.damping
            for axis in (0, 1):
                used = (prior * roughness)[:, rest].sum(axis=axis, keepdims=True)
                allowed = determined[:, rest].sum(axis=axis, keepdims=True)
                prior[:, rest] *= (allowed + damping * axis) / (used + damping * axis)
        return prior

    def determined(self, state: State) -> FloatArray:
        """Return how many modes of each function the data determine, as (channels, terms)."""
        counts: FloatArray = (1 - state.prior[:, None] * state.variance).clip(0).sum(axis=1)
        return counts

    def _prune(self, state: State) -> State:
        """Drop the components whose functions are no larger than their own uncertainty."""
        keep = state.evidence > TUNING.least_evidence
        keep[: self.n_known] = True
        if keep.all():
            return state
        return state.keeping(np.flatnonzero(keep), int(keep[self.levels(state)[0]].sum()))


def _principal_directions(rows: FloatArray, count: int) -> FloatArray:
    """Return the leading principal axes of the rows, each as long as its singular value."""
    if len(rows) < rows.shape[1]:
        vectors = np.linalg.eigh(rows @ rows.T)[1][:, ::-1]
        axes: FloatArray = rows.T @ vectors[:, :count]
    else:
        values, vectors = np.linalg.eigh(rows.T @ rows)
        axes = (vectors * np.sqrt(values.clip(0)))[:, ::-1][:, :count]
    return axes


def _floored(error: FloatArray, least: float) -> FloatArray:
    error = (error + error.T) / 2
    lift = max(least - np.linalg.eigvalsh(error)[0], 0)
    floored: FloatArray = error + lift * np.eye(len(error))
    return floored
