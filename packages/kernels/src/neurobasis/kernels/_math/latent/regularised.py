"""The regularised shared-response model: its fit, inference on new data, and calibration."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from neurobasis.core.linalg import BandedCholesky
from neurobasis.core.optimize import Minimum
from neurobasis.core.parallel import progress_bar
from neurobasis.core.seeds import as_generator
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import BoolArray, FloatArray, IntArray, RandomStateLike
from neurobasis.kernels._families import Kernel

from .data_term import DataTerm, Evidence, Preconditioner, Projection, descend
from .groups import (
    Group,
    Observations,
    Pair,
    Span,
    Stream,
    make_groups,
    pair_numbers,
)
from .regularised_solver import Penalties, RegularisedSolver
from .scan import Scan
from .slots import Slots
from .splines import Clock, Grid, Operator, Operators, System, require_system, solve


@dataclass(frozen=True)
class RegularisedSettings:
    """The settings of `SharedResponseModel`, which describes them."""

    n_factors: int
    latent_dt: float
    edges: str
    latent_pooling: str
    latent_strength: float
    temporal_strength: float
    latent_ridge: float
    loading_ridge: float
    loading_penalty_scaling: str
    response_penalty_scaling: str
    modality_weights: Mapping[Hashable, float]
    gap_threshold: float | None
    max_iter: int
    tol: float
    random_state: RandomStateLike
    progress: bool


class Latents(NamedTuple):
    """The latents of one run: (owners, nodes, K). A shared one has the owner None."""

    values: FloatArray
    owners: list[Hashable]
    start: float
    step: float
    domain: Span

    @property
    def grid(self) -> Grid:
        return Grid(self.start, self.step, self.values.shape[1], 2)

    def filtered(
        self, owner: Hashable, kernel: Kernel, times: FloatArray, *, variances: bool = False
    ) -> tuple[FloatArray, None]:
        """Filter a participant's latent, or the mean for one who has none."""
        Z = self.values[self.owners.index(owner)] if owner in self.owners else self.values.mean(0)
        return Operator.of(Clock(self.grid, times), kernel).apply(Z)[0], None


@dataclass(frozen=True)
class RegularisedFit:
    """The minimum of the regularised objective."""

    #: (F, K)
    loadings: FloatArray
    #: The responses' coordinates, in the order of the slots.
    theta: FloatArray
    #: (2, F): each feature's mean and scale.
    standard: FloatArray
    #: By run.
    latents: dict[Hashable, Latents]
    #: The objective at the start and after each step.
    trace: FloatArray
    converged: bool


@single_threaded()
def fit_regularised(
    observations: Observations, slots: Slots, settings: RegularisedSettings
) -> RegularisedFit:
    """Minimise Σ weight × (X − H Z W′)² + penalties on W, and on Z and its slope.

    X is a standardised stream, Z the piecewise linear latent of its run, H the filtering by its
    response, and W its loadings. Z is solved for exactly at every W. The responses are held: a
    narrower one would let Z fit more noise, so they come from `fit_gp`, which integrates Z out.
    """
    # Standardise the features, and merge the streams that share times and a response.
    standard = _standardisation(observations)
    owners = _owners(observations, settings)
    groups = _weighted_groups(observations, slots.of, standard, settings)

    # Give each run a grid of nodes, and a solver for the latents on it.
    solvers = {}
    for run, own in groups.items():
        span = observations.spans[run]
        grid = _grid(span, observations.reach, len(owners), settings)
        solvers[run] = _solver(grid, own, span, len(owners), len(groups), settings)

    # Descend over the loadings.
    minimum = _minimise(groups, solvers, observations.rows, slots, settings)
    return _result(minimum, observations, standard, settings)


class RunInference:
    """Minimises the objective of `fit_regularised` over the latents of one run alone."""

    @single_threaded()
    def __init__(
        self,
        observations: Observations,
        kernels: Mapping[Pair, Kernel],
        loadings: FloatArray,
        standard: FloatArray,
        settings: RegularisedSettings,
    ) -> None:
        self.loadings = loadings
        self.standard = standard
        self.settings = settings
        # Equal kernels share a slot, so that their streams can be merged.
        self._kernels = list(dict.fromkeys(kernels.values()))
        slots = {kernel: slot for slot, kernel in enumerate(self._kernels)}
        self._slot_of = {pair: slots[kernel] for pair, kernel in kernels.items()}

        groups, self._evidence = self._weighed(observations)
        (span,) = observations.spans.values()
        owners = _owners(observations, settings)
        grid = _grid(span, observations.reach, len(owners), settings)
        solver = _solver(grid, groups, span, len(owners), 1, settings)
        solver.solve(self._evidence)
        self.latents = Latents(solver.latents, owners, grid.start, settings.latent_dt, span)
        self.filtered = self.latents.filtered
        self._prior = solver.prior
        self._count = len({s.participant for s, kept in observations.valid.items() if kept.any()})

    def _weighed(self, observations: Observations) -> tuple[list[Group], list[Evidence]]:
        by_run = _weighted_groups(observations, self._slot_of, self.standard, self.settings)
        (groups,) = by_run.values()
        parts = [Projection(g, self._kernels[g.slot], (), self.loadings) for g in groups]
        return groups, [part.evidence for part in parts]

    @cached_property
    def _total(self) -> System:
        return Operators(self.latents.grid).add_up(self._evidence)

    @single_threaded()
    def without(self, observations: Observations) -> Latents:
        """Return a shared latent without one participant, in a time that does not grow with all."""
        # The participant's weights sum to 1 alone, and to 1/n among all n. Those of the others
        # must sum to 1 again, which is the same as shrinking the prior.
        n = self._count
        own = Operators(self.latents.grid).add_up(self._weighed(observations)[1])
        left = self._total.without(System(own.bands / n, own.rhs / n))
        factor = BandedCholesky(left.with_prior(self._prior * (n - 1) / n))
        return self.latents._replace(values=solve(factor, left.rhs)[None])


@single_threaded()
def calibrate_regularised(
    observations: Observations,
    slots: Slots,
    latents: Mapping[Hashable, Latents],
    centres: Mapping[Hashable, FloatArray],
    settings: RegularisedSettings,
) -> RegularisedFit:
    """Minimise over the newcomers' loadings, responses and own latents, given the others' latents.

    `centres` holds the group's θ for each partially pooled modality.
    """
    standard = _standardisation(observations)
    owners = _owners(observations, settings)
    groups = _weighted_groups(observations, slots.of, standard, settings)

    # A latent that is known stays frozen, and a new one is pulled towards the known ones' mean.
    solvers, known = {}, {}
    for run, own in groups.items():
        given = latents[run]
        values = dict(zip(given.owners, given.values, strict=True))
        frozen = {i: values[owner] for i, owner in enumerate(owners) if owner in values}
        mean = given.values.mean(axis=0)
        known[run] = given.grid.times, mean
        solvers[run] = _solver(
            given.grid, own, given.domain, len(owners), len(groups), settings, mean, frozen
        )

    minimum = _minimise(groups, solvers, observations.rows, slots, settings, centres, known)
    return _result(minimum, observations, standard, settings)


def _standardisation(observations: Observations) -> FloatArray:
    """Return each feature's mean and scale as two rows; a constant has scale 1."""
    means, deviations = observations.moments
    return np.array([means, np.where(deviations > 0, deviations, 1)])


def _owners(observations: Observations, settings: RegularisedSettings) -> list[Hashable]:
    """List who has a latent: each participant, or None for all."""
    if settings.latent_pooling == "shared":
        return [None]
    return list(dict.fromkeys(stream.participant for stream in observations.streams))


def _weighted_groups(
    observations: Observations,
    slot_of: Mapping[Pair, int],
    standard: FloatArray,
    settings: RegularisedSettings,
) -> dict[Hashable, list[Group]]:
    """Weigh every participant's run equally, and its usable modalities by their weights."""
    given = settings.modality_weights
    usual = float(np.mean([weight for weight in given.values() if weight] or [1]))
    weights = {
        stream: given.get(stream.modality, usual)
        for stream, rows in observations.valid.items()
        if rows.any()
    }
    totals: dict[tuple[Hashable, Hashable], float] = {}
    for (participant, run, _), weight in weights.items():
        totals[participant, run] = totals.get((participant, run), 0) + weight
    shares = {
        stream: weight / totals[stream.participant, stream.run] / len(totals)
        for stream, weight in weights.items()
    }
    owners = {owner: i for i, owner in enumerate(_owners(observations, settings))}

    def place(stream: Stream) -> tuple[int, int]:
        return slot_of[stream.pair], owners.get(stream.participant, 0)

    means, scales = standard
    return make_groups(
        observations, place, (means, scales), shares=shares, gap=settings.gap_threshold
    )


def _grid(span: Span, reach: Span, n_latents: int, settings: RegularisedSettings) -> Grid:
    """Return a run's nodes, unless the system on them cannot fit in memory."""
    beyond = reach if settings.edges == "extend" else (0, 0)
    grid = Grid.covering(span, beyond, settings.latent_dt, order=2)
    remedy = "Raise latent_dt, or use fewer factors or narrower responses."
    require_system(grid, reach[1] - reach[0], settings.n_factors, 3 + n_latents, remedy)
    return grid


def _solver(
    grid: Grid,
    groups: Sequence[Group],
    span: Span,
    n_latents: int,
    n_runs: int,
    settings: RegularisedSettings,
    centre: FloatArray | None = None,
    frozen: dict[int, FloatArray] | None = None,
) -> RegularisedSolver:
    """Return one run's solver, whose penalties are means over all latents and runs."""
    share = 1 / (n_latents * n_runs)
    alone = settings.latent_pooling == "shared" or (n_latents == 1 and centre is None)
    within_run = Grid.covering(span, (0, 0), settings.latent_dt, order=2)
    penalties = Penalties(
        ridge=share * settings.latent_ridge,
        temporal=share * settings.temporal_strength,
        coupling=0.0 if alone else share * settings.latent_strength,
        length=settings.latent_dt * (within_run.size - 1),
    )
    owners = [group.owner for group in groups]
    return RegularisedSolver(grid, owners, n_latents, penalties, centre, frozen)


def _minimise(
    groups: dict[Hashable, list[Group]],
    solvers: dict[Hashable, RegularisedSolver],
    rows: dict[Pair, slice],
    slots: Slots,
    settings: RegularisedSettings,
    centres: Mapping[Hashable, FloatArray] | None = None,
    known: Mapping[Hashable, tuple[FloatArray, FloatArray]] | None = None,
) -> Minimum["LossValue"]:
    """Minimise over loadings and any free responses, from the starts that a scan finds."""
    # Give each feature its weight on the squared loadings.
    sizes = np.array([part.stop - part.start for part in rows.values()])
    by_pair = np.full(len(rows), settings.loading_ridge / len(rows))
    if settings.loading_penalty_scaling == "feature":
        by_pair /= sizes
    ridge = np.repeat(by_pair, sizes)
    loss = PenalisedLoss(
        groups, solvers, slots, ridge, pair_numbers(rows), settings.n_factors, centres
    )

    # The groups are standardised already.
    unchanged = np.ones(len(ridge))
    rng = as_generator(settings.random_state)
    scan = Scan(groups, slots, unchanged, settings.n_factors, settings.latent_dt, rng, known)
    thetas = scan.thetas()

    # Put the responses' priors and pooling on the scale of the squared error.
    _, _, curvature = slots.penalty(thetas[0], centres or {})
    if curvature.any() and settings.response_penalty_scaling == "likelihood":
        loss.weight = loss.likelihood_weight(thetas[0], scan)

    def tolerance(point: LossValue) -> float:
        return settings.tol * (point.value + 1e-12)

    with progress_bar(description="Fitting loadings", progress=settings.progress) as bar:
        ends = [
            descend(
                loss, loss.start(scan, theta), tolerance, settings.max_iter, after_step=bar.update
            )
            for theta in thetas
        ]
    return min(ends, key=lambda end: end.point.value)


def _result(
    minimum: Minimum["LossValue"],
    observations: Observations,
    standard: FloatArray,
    settings: RegularisedSettings,
) -> RegularisedFit:
    point = minimum.point
    owners = _owners(observations, settings)
    latents = {}
    for run, values in point.latents.items():
        grid = point.problem.solvers[run].grid
        latents[run] = Latents(values, owners, grid.start, grid.step, observations.spans[run])
    return RegularisedFit(
        loadings=point.W,
        theta=point.theta,
        standard=standard,
        latents=latents,
        trace=2 * minimum.trace,  # The descent works on half the objective.
        converged=minimum.reason == "converged",
    )


class PenalisedLoss:
    """Half the objective, as a function of x = [W, θ].

    `ridge` holds each feature's weight on its squared loadings.
    """

    def __init__(
        self,
        groups: Mapping[Hashable, Sequence[Group]],
        solvers: Mapping[Hashable, RegularisedSolver],
        slots: Slots,
        ridge: FloatArray,
        pair_of: IntArray,
        n_factors: int,
        centres: Mapping[Hashable, FloatArray] | None = None,
    ) -> None:
        self.groups = groups
        self.solvers = solvers
        self.slots = slots
        self.ridge = ridge
        self.pair_of = pair_of
        self.shape = (len(ridge), n_factors)
        self.centres = centres
        unbounded = np.full(len(ridge) * n_factors, np.inf)
        self.lower = np.r_[-unbounded, slots.lower]
        self.upper = np.r_[unbounded, slots.upper]
        #: The factor on the responses' priors and pooling.
        self.weight = 1.0

    def __call__(self, x: FloatArray) -> "LossValue":
        return LossValue(self, x)

    def start(self, scan: Scan, theta: FloatArray) -> FloatArray:
        """Return a start whose loadings and latent bear about equal penalties."""
        W, _, Z = scan.loadings(theta, self.shape[1])
        if self.centres is None:
            solver = next(iter(self.solvers.values()))
            slopes = np.sum(np.diff(Z, axis=0) ** 2, axis=0) / np.sum(Z**2, axis=0) / scan.step**2
            cost = solver.penalties.ridge + solver.penalties.temporal * slopes
            cost *= solver.n_latents * len(self.solvers)
            W *= (cost / np.maximum(self.ridge @ W**2, 1e-12 * self.ridge.sum())) ** 0.25
        result: FloatArray = np.r_[W.ravel(), theta]
        return result

    def likelihood_weight(self, theta: FloatArray, scan: Scan) -> float:
        """Return 2σ²/n, which puts a log prior on the scale of the weighted squared error."""
        variances = scan.loadings(theta, self.shape[1])[1]
        error = squares = 0.0
        for own in self.groups.values():
            for group in own:
                weights = group.weights()
                error += float(weights.sum(axis=0) @ variances[group.features])
                squares += float(np.sum(weights**2))
        return 2 * error * squares  # the weights sum to 1, so 1/squares is the effective n


class LossValue:
    """The objective at one x, with the latents at their minimum."""

    def __init__(self, problem: PenalisedLoss, x: FloatArray) -> None:
        self.problem = problem
        solvers = problem.solvers
        size = len(x) - problem.slots.size
        self.W = x[:size].reshape(problem.shape)
        self.theta = x[size:]

        # Solve for the latents, which gives the squared error and the latents' penalties.
        self.term = term = DataTerm(
            problem.groups,
            problem.slots,
            lambda run, e: solvers[run].solve(e),
            self.W,
            self.theta,
            problem.pair_of,
        )
        self.latents = {run: solver.latents for run, solver in solvers.items()}

        # Add the penalties on the loadings and on the responses.
        shrunk = problem.ridge[:, None] * self.W
        self.gauge = 2 * (self.W.T @ shrunk + sum(solver.roughness for solver in solvers.values()))
        cost, slope, self.hessian = problem.slots.penalty(self.theta, problem.centres or {})
        self.value = term.value + 0.5 * (float(np.vdot(self.W, shrunk)) + problem.weight * cost)
        by_theta = term.by_theta + 0.5 * problem.weight * slope
        self._gradient: FloatArray = np.concatenate([(term.by_loading + shrunk).ravel(), by_theta])

    def gradient(self) -> FloatArray:
        return self._gradient

    @cached_property
    def _inverse(self) -> Preconditioner:
        problem, slots = self.problem, self.problem.slots
        floor = np.diag(1e-5 * (self.value + 1e-6) * (slots.upper - slots.lower) ** -2.0)
        hessian = 0.5 * problem.weight * self.hessian + floor
        gauges = [(slice(None), self.gauge)] if problem.centres is None else []
        return Preconditioner(self.term, problem.ridge, hessian, gauges)

    def precondition(self, vector: FloatArray, free: BoolArray) -> FloatArray:
        return self._inverse(vector, free)
