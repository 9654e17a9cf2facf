"""The fit that both models share: responses and factors, with the latents integrated out."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from neurobasis.core.optimize import Minimum
from neurobasis.core.parallel import progress_bar
from neurobasis.core.seeds import as_generator
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.kernels._families.priors import Prior
from neurobasis.kernels._families.response import box_width

from .data_term import descend
from .diagnostics import unrelated_modalities
from .gp_solvers import Banded, Grouped, cubic_grid, finest_step, refined_step, require_exact
from .groups import Group, Observations, Stream, make_groups
from .log_posterior import LogPosterior, PosteriorValue, Priors
from .scan import Scan
from .slots import Slots
from .tuning import TUNING

Peak: TypeAlias = Minimum[PosteriorValue]


@dataclass(frozen=True)
class GPSettings:
    """What a fit of the Gaussian-process model takes beside its data."""

    #: The evidence chooses up to `most_factors`. Surplus ones are then added up to `least_factors`.
    most_factors: int
    least_factors: int
    priors: Priors
    noise_order: int
    #: Whether each participant has latents of their own.
    own_latents: bool
    #: Whether to use the exact solver.
    exact: bool
    #: Whether only the responses are wanted, which need fewer nodes than the latents.
    responses_only: bool
    max_iter: int
    tol: float
    random_state: RandomStateLike
    progress: bool


class GPFit(NamedTuple):
    """The peaks of the posterior that the data cannot rule out, the highest first."""

    peaks: list[Peak]
    #: The highest peak, with any surplus factors added behind its responses.
    final: Peak
    #: By the numbers of factors that were tried.
    log_evidence: dict[int, float]
    #: Each feature's mean, from which the offsets are counted.
    means: FloatArray
    #: The spacing of the latent's nodes, and the solver's error in deviations of noise, or NaN.
    step: float
    solver_error: float
    #: The modalities whose lag means nothing, as they share no signal with the others.
    unrelated: list[Hashable]

    @property
    def converged(self) -> bool:
        return self.peaks[0].reason == self.final.reason == "converged"


@single_threaded()
def fit_gp(observations: Observations, slots: Slots, settings: GPSettings) -> GPFit:
    """Minimise −log ∫ p(X | Z, W, θ, μ, σ², φ) p(Z | ℓ) dZ − log p(W, θ, μ, σ², ℓ).

    A stream X is its run's baselines μ, plus the Matérn latents Z of length scale ℓ filtered by
    the response θ and mixed by the loadings W, plus noise of variance σ² and colour φ.
    """
    model = _Model(observations, slots, settings)
    scan = model.scan()
    with progress_bar(description="Fitting responses", progress=settings.progress) as bar:
        # Find the number of factors and the peaks, on coarse nodes.
        length = model.first_length(scan)
        roomy = finest_step(observations, TUNING.room_to_widen * model.support(slots.start), 1)
        step = max(length / TUNING.first_nodes_per_length, roomy)
        peaks, log_evidence = _choose_factors(model, scan, length, step, bar.update)

        def finished(starts: list[PosteriorValue]) -> list[Peak]:
            return _plausible_peaks(starts, lambda _: settings.tol, settings.max_iter, bar.update)

        # Finish the fit there if that is enough. Else take nodes that suit its length scale and
        # noise, and check them again afterwards.
        point = peaks[0].point
        K = point.W.shape[1]
        error = math.nan
        if settings.responses_only and _resolves_responses(point, step):
            peaks = finished([peak.point for peak in peaks])
        else:
            finest = finest_step(observations, model.support(point.theta), 1)
            finer, _ = model.refined(point, max(point.length / TUNING.nodes_per_length, finest))
            while True:
                step = finer
                objective = model.objective(K, step)
                peaks = finished([objective(peak.x) for peak in peaks])
                finer, error = model.refined(peaks[0].point, step)
                if finer == step:
                    break

        final = peaks[0]
        if settings.least_factors > K:
            final = _with_surplus(model, scan, final, step, bar.update)
    unrelated = unrelated_modalities(peaks[0].point)
    return GPFit(peaks, final, log_evidence, model.moments[0], step, error, unrelated)


def _choose_factors(
    model: "_Model", scan: Scan, length: float, step: float, after_step: Callable[[], object]
) -> tuple[list[Peak], dict[int, float]]:
    """Climb the evidence from the scan's guess. Return the chosen fit, and each one's evidence."""
    thetas = scan.thetas()
    max_iter = min(model.settings.max_iter, TUNING.rough_steps)
    # By number of factors: the fit so far, and its log evidence.
    fits: dict[int, list[Peak]] = {}
    log_evidence: dict[int, float] = {}

    def fit(K: int, rival: float | None) -> None:
        """Fit only as closely as it takes to compare with a rival's log evidence."""
        if K in fits:
            starts = [peak.point for peak in fits[K]]
        else:
            objective = model.objective(K, step)
            starts = [objective(objective.start(scan, theta, length)) for theta in thetas]
        reference = starts[0].log_evidence if rival is None else rival

        def tolerance(point: PosteriorValue) -> float:
            gap = abs(point.log_evidence - reference)
            return max(model.rough_gain, TUNING.share_of_gap * gap)

        fits[K] = _plausible_peaks(starts, tolerance, max_iter, after_step)
        log_evidence[K] = fits[K][0].point.log_evidence

    def prefers(other: int, K: int) -> bool:
        """Tell whether another number of factors wins, once K has had its chance to catch up."""
        if not 1 <= other <= model.settings.most_factors:
            return False
        fit(other, log_evidence[K])
        fit(K, log_evidence[other])
        return log_evidence[other] - log_evidence[K] > TUNING.least_evidence * (other - K)

    # Add factors while they pay. If none does, take away those that do not.
    guess = scan.n_factors()
    fit(guess, None)
    K = guess
    while prefers(K + 1, K):
        K += 1
    if guess == K:
        while prefers(K - 1, K):
            K -= 1
    return fits[K], dict(sorted(log_evidence.items()))


def _resolves_responses(point: PosteriorValue, step: float) -> bool:
    """Tell whether nodes this far apart resolve the latents and every response that is fitted."""
    kernels = zip(point.problem.slots, point.term.kernels, strict=True)
    widths = [box_width(kernel) for slot, kernel in kernels if slot.space.names]
    return step * TUNING.nodes_for_responses <= min([point.length, *widths])


def _with_surplus(
    model: "_Model", scan: Scan, peak: Peak, step: float, after_step: Callable[[], object]
) -> Peak:
    """Add the factors that were asked for beyond the evidence, behind the same responses.

    They mostly fit noise, which has no sharp optimum, so the fit is a rough one on coarse nodes.
    """
    K = model.settings.least_factors
    point = peak.point
    surplus = scan.loadings(point.theta, K)[0][:, point.W.shape[1] :]
    start = np.concatenate([np.hstack([point.W, surplus]).ravel(), peak.x[point.W.size :]])
    objective = model.objective(K, step * TUNING.nodes_per_length / TUNING.first_nodes_per_length)
    held = np.r_[objective.parts.theta, objective.parts.log_length].tolist()
    max_iter = model.settings.max_iter
    end = descend(
        objective, start, lambda _: model.rough_gain, max_iter, held=held, after_step=after_step
    )
    final = model.objective(K, step)(end.x)
    return Minimum(end.x, final, np.append(end.trace[:-1], final.value), end.reason)


def _plausible_peaks(
    starts: list[PosteriorValue],
    tolerance: Callable[[PosteriorValue], float],
    max_iter: int,
    after_step: Callable[[], object],
) -> list[Peak]:
    """Descend from every start, and keep the distinct ends that are nearly as good as the best."""
    ends = [
        descend(start.problem, start.x, tolerance, max_iter, first=start, after_step=after_step)
        for start in starts
    ]
    ends.sort(key=lambda end: end.point.value)
    slots = starts[0].problem.slots
    lags = list(slots.lags.values())
    widths = np.array([box_width(ends[0].point.term.kernels[slot]) for slot in slots.lags])

    def apart(end: Peak, other: Peak) -> bool:
        difference = end.point.theta[lags] - other.point.theta[lags]
        if not slots.anchored:
            difference -= difference.mean()
        return bool((np.abs(difference) > TUNING.distinct_lags * widths).any())

    # A descent that was stopped early may yet gain several times its tolerance.
    worst = ends[0].point.value + TUNING.most_deficit + 10 * tolerance(ends[0].point)
    peaks = ends[:1]
    for end in ends[1:]:
        if end.point.value < worst and all(apart(end, peak) for peak in peaks):
            peaks.append(end)
    return peaks


class _Model:
    """The grouped data, from which objectives of any size and resolution are built."""

    def __init__(self, observations: Observations, slots: Slots, settings: GPSettings) -> None:
        self.observations = observations
        self.slots = slots
        self.settings = settings
        self.moments = observations.moments
        #: The evidence for a factor, and the gain from chasing noise, grow with the features.
        self.rough_gain = max(TUNING.rough_gain, TUNING.gain_per_feature * len(self.moments[0]))

        # Centre the streams and merge them. A run has one latent, or one for each participant.
        owners = list(dict.fromkeys(stream.participant for stream in observations.streams))

        def place(stream: Stream) -> tuple[int, int]:
            owner = owners.index(stream.participant) if settings.own_latents else 0
            return slots.of[stream.pair], owner

        centring = self.moments[0], np.ones(len(self.moments[0]))
        self.by_run = make_groups(observations, place, centring, order=settings.noise_order)
        self.by_latent: dict[Hashable, list[Group]] = {}
        for run, own in self.by_run.items():
            for group in own:
                self.by_latent.setdefault((run, group.owner), []).append(group)

        # A learned length scale lies between the shortest sampling interval and the longest run.
        self.durations = [last - first for first, last in observations.spans.values()]
        times = [group.times for own in self.by_run.values() for group in own]
        intervals = [float(np.median(np.diff(each))) for each in times if len(each) > 1]
        self.interval = min(intervals, default=max(self.durations))
        self.length_range = self.interval / 2, max(self.durations)
        if isinstance(prior := settings.priors.length, Prior):
            self.length_range = prior.lower, prior.upper

    def scan(self) -> Scan:
        """Return a scan on an axis that resolves the responses, and the range of every lag."""
        slots = self.slots
        kernels = slots.kernels(slots.start)
        needed = min((box_width(kernels[slot]) / 8 for slot in slots.lags), default=0.0)
        lag_steps = [(slots.upper - slots.lower)[at] / 16 for at in slots.lags.values()]
        step = min([max(self.interval, needed), *lag_steps])
        step = max(step, sum(self.durations) / 1e5)
        deviations = self.moments[1]
        scales = np.where(deviations > 0, deviations, 1)
        rng = as_generator(self.settings.random_state)
        return Scan(self.by_run, slots, scales, self.settings.most_factors, step, rng)

    def first_length(self, scan: Scan) -> float:
        """Return the length scale to start from."""
        if isinstance(self.settings.priors.length, float):
            return self.settings.priors.length
        return float(np.clip(scan.time_scale(), *self.length_range))

    def objective(self, n_factors: int, step: float) -> LogPosterior:
        """Return the objective for a number of factors, on nodes that are `step` apart."""
        observations, slots = self.observations, self.slots
        support = self.support(slots.start)
        envelopes = [slot.space.response.support_envelope() for slot in slots]
        reach = min(np.min(envelopes), 0.0), max(np.max(envelopes), 0.0)
        solvers: dict[Hashable, Banded | Grouped] = {}
        for latent, own in self.by_latent.items():
            if self.settings.exact:
                require_exact(sum(len(group.times) for group in own), n_factors)
                solvers[latent] = Grouped()
            else:
                span = observations.spans[own[0].run]
                grid = cubic_grid(span, reach, step, n_factors, support)
                solvers[latent] = Banded(grid)
        return LogPosterior(
            self.by_latent,
            solvers,
            slots,
            observations.rows,
            self.moments,
            n_factors,
            self.settings.priors,
            self.length_range,
        )

    def support(self, theta: FloatArray) -> float:
        """Return the longest range of lags that one of the responses covers."""
        return max(float(np.ptp(kernel.support)) for kernel in self.slots.kernels(theta))

    def refined(self, point: PosteriorValue, step: float) -> tuple[float, float]:
        """Return a spacing that is fine enough for the longest run, and the error there."""
        if self.settings.exact:
            return step, 0.0
        evidence = max(point.term.evidence.values(), key=lambda e: sum(len(i.times) for i in e))
        finest = finest_step(self.observations, self.support(point.theta), point.W.shape[1])
        return refined_step(evidence, point.length, step, finest)


def rotated(W: FloatArray, anchors: list[int]) -> FloatArray:
    """Make the anchors' rows lower triangular, or without anchors order the factors by size."""
    if anchors:
        turn, triangle = np.linalg.qr(W[anchors].T)
        W = W @ turn
        flipped = triangle.diagonal() < 0
    else:
        W = W @ np.linalg.eigh(W.T @ W)[1][:, ::-1]
        flipped = W.max(axis=0) < -W.min(axis=0)
    result: FloatArray = np.where(flipped, -W, W)
    return result
