"""The negative log posterior of the Gaussian-process model, with its latents integrated out."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families.matern import Matern32
from neurobasis.kernels._families.priors import Prior

from .data_term import DataTerm, Noise, Preconditioner
from .gp_solvers import Banded, Grouped
from .groups import Group, Pair, pair_numbers, whitening_filters
from .scan import Scan
from .slots import Slots
from .tuning import TUNING


class Priors(NamedTuple):
    """The priors that a user gave. Each None stands for a vague one that suits the data."""

    loading_sd: float | None = None
    offset_sd: float | None = None
    #: On the one noise variance of each pair. Without it, every feature has its own.
    noise: Prior | None = None
    #: By position in θ.
    theta: Mapping[int, Prior] = {}
    #: A number holds the length scale.
    length: Prior | float | None = None
    #: The factor on the responses' own priors and pooling.
    penalty_weight: float = 1.0


class Parts(NamedTuple):
    """Where each kind of parameter lies in the vector x."""

    loadings: slice
    theta: slice
    offsets: slice
    log_noise: slice
    #: The coordinates of `whitening_filters`, for each modality.
    colour: slice
    #: Empty if the length scale is held.
    log_length: slice


class LogPosterior:
    """A function of x, for one number of factors and one solver for each latent.

    The groups hold centred values, and `moments` each feature's mean and standard deviation.
    Densities that a user gave are in physical units, with constants and without Jacobians.
    """

    def __init__(
        self,
        groups: Mapping[Hashable, Sequence[Group]],
        solvers: Mapping[Hashable, Banded | Grouped],
        slots: Slots,
        rows: dict[Pair, slice],
        moments: tuple[FloatArray, FloatArray],
        n_factors: int,
        priors: Priors,
        length_range: tuple[float, float],
    ) -> None:
        self.groups = groups
        self.solvers = solvers
        self.slots = slots
        self.priors = priors
        means, deviations = moments
        F = len(means)
        self.shape = F, n_factors
        everything = [group for own in groups.values() for group in own]
        self.order = everything[0].order
        self.pair_of = pair_numbers(rows)
        modalities = list(slots.by_modality())
        self.modality_of = np.array([modalities.index(slot.modality) for slot in slots])
        runs = dict.fromkeys(group.run for group in everything)
        self.baseline_of = {run: i for i, run in enumerate(runs)}
        self.duration = sum(
            max(g.times[-1] for g in own) - min(g.times[0] for g in own) for own in groups.values()
        )

        # Count each feature's values. A constant feature has none that count.
        self.varying = deviations > 0
        self.counts = np.zeros(F)
        owner_of = np.zeros(F, np.intp)
        for group in everything:
            self.counts[group.features] += (
                len(group.times) if group.seen is None else group.seen.sum(axis=0)
            )
            owner_of[group.features] = group.owner
        self.counts *= self.varying
        #: The features of each latent that has loadings of its own.
        self.owned = [np.flatnonzero(owner_of == owner) for owner in np.unique(owner_of)]

        # The normal priors of loadings and offsets. Offsets are counted from the feature's mean.
        scales = np.where(self.varying, deviations, 1)
        vague = TUNING.vague_prior * scales
        self.loading_sd = vague if priors.loading_sd is None else np.full(F, priors.loading_sd)
        self.offset_sd = vague if priors.offset_sd is None else np.full(F, priors.offset_sd)
        self.offset_centre = np.zeros(F) if priors.offset_sd is None else -means * self.varying
        normals = n_factors * np.log(self.loading_sd) + len(runs) * np.log(self.offset_sd)
        n_normal = self.counts.sum() + F * (n_factors + len(runs))
        self.constant = normals.sum() + 0.5 * math.log(2 * math.pi) * n_normal
        if n_factors == 1:
            self.constant -= math.log(2)  # one loading is half-normal, which fixes the sign

        #: The noise variance that each feature has, and the data's mean variance for each of them.
        self.unit_of: IntArray = np.arange(F) if priors.noise is None else self.pair_of
        self.variances = self.by_unit(scales**2) / np.bincount(self.unit_of)

        # Lay out x, and its bounds.
        colour = math.atanh(TUNING.most_autocorrelation)
        learned = isinstance(priors.length, Prior | None)
        boxes: list[tuple[int, ArrayLike, ArrayLike]] = [
            (F * n_factors, -np.inf, np.inf),
            (slots.size, slots.lower, slots.upper),
            (F * len(runs), -np.inf, np.inf),
            (len(self.variances), *self._log_noise_range()),
            (len(modalities) * self.order, -colour, colour),
            (int(learned), math.log(length_range[0]), math.log(length_range[1])),
        ]
        edges = np.cumsum([0, *(size for size, _, _ in boxes)]).tolist()
        self.parts = Parts(*map(slice, edges, edges[1:]))
        self.lower = np.concatenate([np.broadcast_to(low, size) for size, low, _ in boxes])
        self.upper = np.concatenate([np.broadcast_to(high, size) for size, _, high in boxes])

    def _log_noise_range(self) -> tuple[FloatArray, float]:
        """Bound the noise by its prior, and from below also by the data's variance."""
        floor = TUNING.least_noise * self.variances
        prior = self.priors.noise
        if prior is None:
            return np.log(floor), np.inf
        floor = np.maximum(floor, prior.lower)
        floor = np.where(floor < prior.upper, floor, (prior.lower + prior.upper) / 2)
        return np.log(floor), math.log(prior.upper)

    def by_unit(self, values: FloatArray) -> FloatArray:
        """Sum over the features that share a noise variance."""
        return np.bincount(self.unit_of, values).astype(float, copy=False)

    def start(self, scan: Scan, theta: FloatArray, length: float) -> FloatArray:
        """Return the start that goes with θ: loadings by regression, and white noise."""
        W, variances, _ = scan.loadings(theta, self.shape[1])
        noise = self.by_unit(variances) / np.bincount(self.unit_of)
        x = np.zeros(len(self.lower))
        x[self.parts.loadings] = W.ravel()
        x[self.parts.theta] = theta
        x[self.parts.log_noise] = np.log(np.where(noise > 0, noise, self.variances))
        x[self.parts.log_length] = math.log(length)
        return np.clip(x, self.lower, self.upper)

    def __call__(self, x: FloatArray) -> "PosteriorValue":
        return PosteriorValue(self, x)


class PosteriorValue:
    """The negative log posterior at one x."""

    def __init__(self, problem: LogPosterior, x: FloatArray) -> None:
        self.problem = problem
        self.x = x
        parts, priors = problem.parts, problem.priors
        F = problem.shape[0]
        log_noise = x[parts.log_noise]
        if np.abs(log_noise).max() > 300:
            raise ValueError("The noise is out of range.")
        self.W = x[parts.loadings].reshape(problem.shape)
        self.theta = x[parts.theta]
        self.offsets = x[parts.offsets].reshape(-1, F)
        self.precisions = np.exp(-log_noise)[problem.unit_of] * problem.varying
        self.colour = x[parts.colour].reshape(problem.modality_of.max() + 1, problem.order)
        held = isinstance(priors.length, float)
        self.length = priors.length if isinstance(priors.length, float) else math.exp(x[-1])

        # The likelihood, with the latents integrated out.
        filters = [whitening_filters(coordinates) for coordinates in self.colour]
        by_slot = [filters[modality] for modality in problem.modality_of]
        self.term = term = DataTerm(
            problem.groups,
            problem.slots,
            lambda run, evidence: problem.solvers[run].solve(
                evidence, self.length, by_length=not held
            ),
            self.W,
            self.theta,
            problem.pair_of,
            Noise(self.precisions, self.offsets, problem.baseline_of, by_slot),
        )
        counts = problem.by_unit(problem.counts)
        expected = problem.by_unit(term.squares)
        by_colour = np.zeros_like(self.colour)
        np.add.at(by_colour, problem.modality_of, term.by_colour)
        self.value = term.value + 0.5 * float(counts @ log_noise) + problem.constant
        self._gradient = np.zeros(len(x))
        self._gradient[parts.loadings] = term.by_loading.ravel()
        self._gradient[parts.theta] = term.by_theta
        self._gradient[parts.offsets] = term.by_offset.ravel()
        self._gradient[parts.log_noise] = 0.5 * (counts - expected)
        self._gradient[parts.colour] = by_colour.ravel()
        self._gradient[parts.log_length] = term.by_length

        #: About the diagonal of the Hessian, but for loadings and θ only that of the priors.
        self._curvature = np.zeros(len(x))
        n_values = np.bincount(problem.modality_of[term.slot_of], problem.counts)
        by_colour = (n_values[:, None] + 1) * (1 + np.tanh(self.colour) ** 2)
        self._curvature[parts.offsets] = term.offset_curvature.ravel()
        self._curvature[parts.log_noise] = 0.5 * np.maximum(counts, expected) + 0.1
        self._curvature[parts.colour] = by_colour.ravel()
        self._curvature[parts.log_length] = term.determined.sum() + 1
        self._add_priors(x)

    def _add_priors(self, x: FloatArray) -> None:
        problem = self.problem
        parts, priors = problem.parts, problem.priors

        def add_normal(part: slice, distance: FloatArray, sd: FloatArray | float) -> None:
            self.value += 0.5 * float(np.sum((distance / sd) ** 2))
            self._gradient[part] += (distance / sd**2).ravel()
            self._curvature[part] += np.broadcast_to(sd**-2.0, distance.shape).ravel()

        def add_density(at: int, prior: Prior, *, logged: bool) -> None:
            value = math.exp(x[at]) if logged else x[at]
            stretch = value if logged else 1.0
            cost, slope, curvature = prior.penalty(value)
            self.value += cost
            self._gradient[at] += slope * stretch
            self._curvature[at] += curvature * stretch**2

        # Loadings, offsets, noise and the length scale.
        add_normal(parts.loadings, self.W, problem.loading_sd[:, None])
        add_normal(parts.offsets, self.offsets - problem.offset_centre, problem.offset_sd)
        if priors.noise is None:
            centre, sd = TUNING.log_noise_share
            add_normal(parts.log_noise, x[parts.log_noise] - np.log(problem.variances) - centre, sd)
        else:
            for at in range(parts.log_noise.start, parts.log_noise.stop):
                add_density(at, priors.noise, logged=True)
        if isinstance(priors.length, Prior):
            add_density(parts.log_length.start, priors.length, logged=True)

        # The responses have densities, and their own penalties and pooling.
        logged = np.concatenate([slot.space.logged for slot in problem.slots])
        for at, prior in priors.theta.items():
            add_density(parts.theta.start + at, prior, logged=logged[at])
        cost, slope, hessian = problem.slots.penalty(self.theta, {})
        self.value += priors.penalty_weight * cost
        self._gradient[parts.theta] += priors.penalty_weight * slope
        self._pooling = priors.penalty_weight * hessian

    def gradient(self) -> FloatArray:
        return self._gradient

    @cached_property
    def log_evidence(self) -> float:
        """The log posterior with the loadings integrated out too, by Laplace's method.

        A pair's loadings get a normal prior of their own size. Where their squares are c times
        their uncertainty, each then costs ½ log(1 + c) for its volume and ½ c / (1 + c) for its
        size. So a factor costs nothing in a modality that does not see it.
        """
        problem, term = self.problem, self.term
        K = self.W.shape[1]

        # Sum the squares of the loadings, in units of the noise, by pair and by modality.
        first = np.searchsorted(problem.pair_of, np.arange(len(term.second)))
        scaled = np.split(self.W * np.sqrt(self.precisions)[:, None], first[1:])
        squares = np.array([own.T @ own for own in scaled])
        counts = np.bincount(problem.pair_of, problem.varying)
        modalities = problem.modality_of[term.slot_of[first]]
        alike = modalities[:, None] == modalities
        usual = np.tensordot(alike / (alike @ counts)[:, None], squares, 1)

        # Fewer features than factors cannot show a size in every direction, which would make
        # further factors free. So each pair borrows K features of its modality's usual size.
        sizes = (squares + K * usual) / (counts + K)[:, None, None]
        c = np.maximum(np.linalg.eigvals(sizes @ term.second).real, 0)
        cost = 0.5 * counts @ np.sum(np.log1p(c) + c / (1 + c), axis=1)

        # That prior replaces the one of the fit.
        own_prior = 0.5 * np.sum((self.W / problem.loading_sd[:, None]) ** 2)
        own_prior += K * np.sum(np.log(math.sqrt(2 * math.pi) * problem.loading_sd))
        return float(own_prior - self.value - cost)

    @cached_property
    def _inverse(self) -> Preconditioner:
        """The inverse curvature of [W, θ]."""
        problem, term = self.problem, self.term
        slots = problem.slots
        K = self.W.shape[1]
        own = self._curvature[problem.parts.theta] + (slots.upper - slots.lower) ** -2.0
        gauges = []
        for features in problem.owned:
            scaled = self.W[features] / problem.loading_sd[features, None]
            determined = term.determined[features].sum() + 1
            gauges.append((features, 2 * (scaled.T @ scaled + determined / K * np.eye(K))))
        return Preconditioner(term, problem.loading_sd**-2.0, np.diag(own) + self._pooling, gauges)

    @cached_property
    def _levels(self) -> list[tuple[IntArray, FloatArray, FloatArray]]:
        """How offsets move against each latent's level, and how little the priors resist that."""
        problem = self.problem
        areas = np.array([kernel.area for kernel in self.term.kernels])
        level = self.W * areas[self.term.slot_of, None]
        duration = problem.duration / len(problem.groups)
        stiffness = (1 + duration * Matern32(self.length).rate / 4) * np.eye(self.W.shape[1])
        found: list[tuple[IntArray, FloatArray, FloatArray]] = []
        for features in problem.owned:
            scaled = level[features] / problem.offset_sd[features, None]
            found.append((features, level[features], np.linalg.inv(stiffness + scaled.T @ scaled)))
        return found

    def precondition(self, vector: FloatArray, free: BoolArray) -> FloatArray:
        parts = self.problem.parts
        stop = parts.theta.stop
        step = np.empty_like(vector)
        step[:stop] = self._inverse(vector[:stop], free[:stop])
        step[stop:] = vector[stop:] * free[stop:] / self._curvature[stop:]
        by_offset = vector[parts.offsets].reshape(self.offsets.shape)
        offsets = step[parts.offsets].reshape(self.offsets.shape)
        for features, level, inverse in self._levels:
            offsets[:, features] += by_offset[:, features] @ level @ inverse @ level.T
        return step
