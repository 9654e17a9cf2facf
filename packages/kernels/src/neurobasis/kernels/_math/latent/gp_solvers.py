"""The Gaussian process's latents for given parameters: integrated out, or conditioned on.

`Banded` takes linear time, by projecting the process on cubic splines. The prior precision of their
coefficients is the process's own quadratic form, z(a)² + z′(a)²/κ² + ∫ (z″ + 2κz′ + κ²z)² / (4κ³),
which is banded. This is the finite-element construction of Lindgren, Rue and Lindström (2011).

`Grouped` is exact and cubic, and is the reference from which `Banded` learns its spacing. The
features at each time collapse to one node of precision M = LL′. Everything then follows from the
symmetric positive definite matrix B = I + L′CL, also where M is singular.
"""

import copy
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.linalg.lapack import dpotrf, dpotri, dtbtrs

from neurobasis.core.linalg import BandedCholesky
from neurobasis.core.memory import require_memory
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.matern import Matern32

from .data_term import Evidence, Moments, Noise, Projection, Solution
from .groups import Observations, Pair, Span, make_groups, seen_means, whitened, whitening_filters
from .splines import Clock, Grid, Operator, Operators, System, inverse_blocks, require_system, solve
from .tuning import TUNING


class GPParameters(NamedTuple):
    """What the latents' posterior depends on."""

    kernels: Mapping[Pair, Kernel]
    #: (F, K)
    loadings: FloatArray
    #: (F,): the inverse of each feature's noise variance, or 0 for a constant.
    precisions: FloatArray
    #: (F,), or None if each stream's baseline is its own mean.
    offsets: FloatArray | None
    #: By modality: the noise's partial autocorrelations.
    autocorrelations: Mapping[Hashable, FloatArray]
    length_scale: float


class LatentPosterior:
    """Conditions exactly, or on splines that are at most `step` apart, as `solver` says."""

    @single_threaded()
    def __init__(
        self, observations: Observations, parameters: GPParameters, solver: str, step: float
    ) -> None:
        self.parameters = parameters
        # Streams of one modality and kernel share a slot, so that they can be merged.
        kinds = {pair: (pair[1], kernel) for pair, kernel in parameters.kernels.items()}
        self._kinds = list(dict.fromkeys(kinds.values()))
        numbers = {kind: slot for slot, kind in enumerate(self._kinds)}
        self._slot_of = {pair: numbers[kind] for pair, kind in kinds.items()}
        colours = parameters.autocorrelations
        filters = {m: whitening_filters(np.arctanh(own))[:1] for m, own in colours.items()}
        self._filters = [filters[modality] for modality, _ in self._kinds]

        evidence = self._evidence(observations)
        n_times = sum(len(item.times) for item in evidence)
        K = parameters.loadings.shape[1]
        length = parameters.length_scale
        #: The solver's error, in standard deviations of the noise.
        self.error = 0.0
        self.solver: BandedPosterior | GroupedPosterior
        if solver == "grouped" or (solver == "auto" and n_times * K <= TUNING.most_exact):
            require_exact(n_times, K)
            self.solver = GroupedPosterior(evidence, length)
        else:
            support = _widest_support(evidence)
            finest = finest_step(observations, support, K) / TUNING.finer_when_conditioning
            step, self.error = refined_step(evidence, length, step, finest)
            (span,) = observations.spans.values()
            grid = cubic_grid(span, observations.reach, step, K, support)
            system = Operators(grid, trimmed=True).add_up(evidence)
            self.solver = BandedPosterior(grid, system, length)

    def _evidence(self, observations: Observations) -> list[Evidence]:
        parameters = self.parameters
        F = len(parameters.loadings)
        offsets = parameters.offsets
        if offsets is None:
            offsets = np.zeros(F)
            for stream, series in observations.streams.items():
                offsets[observations.rows[stream.pair]] = seen_means(series.values, series.mask)
        ((run, groups),) = make_groups(
            observations,
            lambda stream: (self._slot_of[stream.pair], 0),
            (offsets, np.ones(F)),
            order=self._filters[0].shape[1] - 1,
        ).items()
        noise = Noise(parameters.precisions, np.zeros((1, F)), {run: 0}, self._filters)
        return [
            Projection(group, self._kinds[group.slot][1], (), parameters.loadings, noise).evidence
            for group in groups
        ]

    @single_threaded()
    def without(self, observations: Observations) -> "LatentPosterior":
        """Leave some of the streams out, in a time that does not grow with the others' number."""
        fewer = copy.copy(self)
        fewer.solver = self.solver.without(self._evidence(observations))
        return fewer

    @single_threaded()
    def filtered(
        self, owner: Hashable, kernel: Kernel, times: FloatArray, *, variances: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return means (times, K) and covariances (times, K, K), the same for every owner."""
        return self.solver.filtered(kernel, times, variances=variances)


def require_exact(n_times: int, n_factors: int) -> None:
    """Refuse a run that the exact solver cannot hold in memory."""
    need = 8.0 * (4 * n_factors**2 + 16) * n_times**2
    require_memory(need, f"The exact solver for {n_times:,} times", "Use solver='banded'.")


def cubic_grid(span: Span, reach: Span, step: float, n_factors: int, support: float) -> Grid:
    """Return the banded solver's nodes, unless responses of this `support` cannot fit in memory."""
    grid = Grid.covering(span, reach, step, order=4)
    remedy = "Check that length_scale is in the unit of the time stamps, or use fewer factors."
    require_system(grid, support, n_factors, 9, remedy)
    return grid


def _widest_support(evidence: Sequence[Evidence]) -> float:
    """Return the longest range of lags that one of the groups' kernels covers."""
    return max(float(np.ptp(item.kernel.support)) for item in evidence)


def finest_step(observations: Observations, support: float, n_factors: int) -> float:
    """Return the spacing at which one solve of all runs takes as much work as the data warrant.

    Noiseless signals would ask for ever finer nodes, and a solve's time goes as nodes × (band ×
    factors)².
    """
    n_values = sum(series.values.size for series in observations.streams.values())
    budget = max(TUNING.work_per_value * n_values, TUNING.least_work)
    duration = sum(last - first + support for first, last in observations.spans.values())
    return float((duration * (support * n_factors) ** 2 / budget) ** (1 / 3))


def refined_step(
    evidence: list[Evidence], length: float, step: float, finest: float
) -> tuple[float, float]:
    """Halve the spacing until it is accurate enough or would pass `finest`; return its error too.

    The error is the root mean square difference between its posterior means and the exact ones,
    in standard deviations of the noise, on a stretch from the middle of the run.
    """
    evidence = _excerpt(evidence)
    span = min(item.times[0] for item in evidence), max(item.times[-1] for item in evidence)
    ends = [0.0, *(end for item in evidence for end in item.kernel.support)]
    exact = Grouped().solve(evidence, length, by_length=False).moments
    while True:
        solver = Banded(Grid.covering(span, (min(ends), max(ends)), step, order=4))
        found = solver.solve(evidence, length, by_length=False).moments
        error = 0.0
        for item, ours, truth in zip(evidence, found, exact, strict=True):
            gap = ours.means[0] - truth.means[0]
            error = max(error, math.sqrt(max(np.mean(gap * item.weigh(gap)), 0)))

        # Stop also where the next spacing would cost too much.
        too_fine = step / 2 < max(finest, length / TUNING.most_nodes_per_length)
        if error <= TUNING.banded_error or too_fine:
            return step, error
        step /= 2


def _excerpt(evidence: list[Evidence]) -> list[Evidence]:
    """Keep each response's nodes that lie nearest the middle: few enough for the exact solver."""
    middle = np.median(np.concatenate([item.times for item in evidence]))

    # A few responses, from the narrowest to the widest, stand for all.
    kernels = sorted({item.kernel for item in evidence}, key=lambda k: (np.ptp(k.support), repr(k)))
    kernels = list(dict.fromkeys([kernels[0], kernels[len(kernels) // 2], kernels[-1]]))
    count = max(TUNING.excerpt_size // evidence[0].score.shape[1] // len(kernels), 40)

    kept = []
    for kernel in kernels:
        own = [item for item in evidence if item.kernel == kernel][: TUNING.excerpt_groups]
        distances = np.abs(np.concatenate([item.times for item in own]) - middle)
        radius = np.sort(distances)[:count][-1]
        for item in own:
            near = np.abs(item.times - middle) <= radius
            if near.any():
                kept.append(_at_times(item, np.flatnonzero(near)))
    return kept


def _at_times(item: Evidence, at: IntArray) -> Evidence:
    """Cut a group's evidence to consecutive times, and drop its derivatives."""
    rows = item.rows[at]
    score = item.score[at]
    whitening = item.whitening
    if whitening is not None:
        # The first filters reach back to samples that were cut off.
        whitening = whitening[:1, at]
        broken = slice(whitening.shape[2] - 1)
        rows[broken] = 0
        score[broken] = 0
        whitening[:, broken, 1:] = 0
    precision = item.precision[at] if len(item.precision) > 1 else item.precision
    return Evidence(item.key, item.times[at], item.kernel, (), precision, rows, score, whitening)


# The four cubic B-splines over one cell, by powers of the position in it.
_PIECES = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_DERIVATIVE = np.diag([1.0, 2.0, 3.0], 1)
_MOMENTS = 1 / (1 + np.add.outer(np.arange(4), np.arange(4)))


def _prior_bands(grid: Grid, length: float) -> tuple[FloatArray, FloatArray]:
    """Return the prior precision as a band (nodes, 4), and its derivative by log length."""
    x = Matern32(length).rate * grid.step
    slope = _DERIVATIVE @ _PIECES

    # The three terms of the white noise that drives the process, as polynomials over one cell.
    parts = np.array([_DERIVATIVE @ slope / x**1.5, 2 * slope / x**0.5, _PIECES * x**0.5]) / 2
    drive = parts.sum(axis=0)

    # They go as ℓ to the powers 1.5, 0.5 and −0.5, and the first slope's cost as ℓ².
    change = np.tensordot([1.5, 0.5, -0.5], parts, 1)
    half = drive.T @ _MOMENTS @ change
    speed = np.outer(slope[0], slope[0]) / x**2

    def assemble(cell: FloatArray, start: FloatArray) -> FloatArray:
        band = np.zeros((grid.size, 4))
        for a in range(4):
            band[a : grid.size - 3 + a, : 4 - a] += cell[a, a:]
            band[a, : 4 - a] += start[a, a:]
        return band

    return (
        assemble(drive.T @ _MOMENTS @ drive, np.outer(_PIECES[0], _PIECES[0]) + speed),
        assemble(half + half.T, 2 * speed),
    )


def _trace(band: FloatArray, other: FloatArray) -> FloatArray:
    """Return Σ A[j, j′] B[j, j′] for symmetric bands; B may be wider and have leading axes."""
    doubled = 2 * band
    doubled[:, 0] = band[:, 0]
    total: FloatArray = np.einsum("jd,...jd->...", doubled, other[..., : band.shape[1]])
    return total


def _outer(Z: FloatArray) -> FloatArray:
    """Return four bands of Z Z′."""
    padded = np.vstack([Z, np.zeros((3, Z.shape[1]))])
    return np.stack([np.sum(Z * padded[d : d + len(Z)], axis=1) for d in range(4)], axis=1)


def _covariances(
    operator: Operator, blocks: FloatArray, M: FloatArray | None = None
) -> tuple[FloatArray, FloatArray]:
    """Return the covariance at each time, and the rows of H tr(M Σ)."""
    K = len(blocks)
    spread = np.empty((len(operator.first), K, K))
    weighted = np.zeros_like(operator.rows[0])
    for k, j in zip(*np.triu_indices(K), strict=True):
        rows = operator.times_band(blocks[k, j])
        spread[:, k, j] = spread[:, j, k] = np.sum(rows * operator.rows[0], axis=1)
        if M is not None:
            weighted += (1 + (k != j)) * M[:, [k], j] * rows
    return spread, weighted


class Banded:
    """Integrates out the spline coefficients of one run."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.operators = Operators(grid, trimmed=True)

    def solve(self, evidence: list[Evidence], length: float, *, by_length: bool) -> Solution:
        """Integrate the latent out."""
        # Solve for the posterior mean Z, and for the covariance Σ within the band.
        K = evidence[0].score.shape[1]
        prior, change = _prior_bands(self.grid, length)
        operators = [self.operators.of(item) for item in evidence]
        system = System.of(operators, evidence)
        factor = BandedCholesky(system.with_prior(prior))
        Z = solve(factor, system.rhs)
        blocks = inverse_blocks(factor, K)

        # The integral leaves the prior's cost at the mean, and two log determinants.
        root = BandedCholesky(prior.T)
        outer = _outer(Z)
        value = 0.5 * (float(_trace(prior, outer)) + factor.logdet() - K * root.logdet())

        # Collect each group's means, covariances and derivatives.
        moments = []
        for operator, item in zip(operators, evidence, strict=True):
            weighted = np.zeros_like(operator.rows[0])
            if len(item.precision) > 1:
                spread, weighted = _covariances(operator, blocks, item.full())
            else:
                spread = _trace(operator.gram(item.rows), blocks)[None]
                if len(operator.rows) > 1:
                    weighted = operator.times_band(np.tensordot(item.precision[0], blocks))
            gradient = np.tensordot(operator.rows[1:], weighted)
            moments.append(Moments(operator.apply(Z), spread, gradient))
        if not by_length:
            return Solution(value, moments)
        second = outer + np.trace(blocks[..., :4]) - K * root.inverse_bands().T
        return Solution(value, moments, 0.5 * float(_trace(change, second)))


class BandedPosterior:
    """The spline coefficients of one run, given the evidence that a `System` adds up."""

    def __init__(self, grid: Grid, system: System, length: float) -> None:
        self.grid = grid
        self.system = system
        self.length = length
        self.prior = _prior_bands(grid, length)[0]

    def without(self, evidence: list[Evidence]) -> "BandedPosterior":
        """Take some of the evidence out again."""
        part = Operators(self.grid, trimmed=True).add_up(evidence)
        return BandedPosterior(self.grid, self.system.without(part), self.length)

    def filtered(
        self, kernel: Kernel, times: FloatArray, *, variances: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return the means (times, K) and covariances (times, K, K) behind a response."""
        query = Operator.of(Clock(self.grid, times), kernel, trimmed=True)
        factor = BandedCholesky(self.system.with_prior(self.prior, query.width))
        means = query.apply(solve(factor, self.system.rhs))[0]
        if not variances:
            return means, None
        K = means.shape[1]
        spread = _covariances(query, inverse_blocks(factor, K))[0]
        return means, spread + self._missed(query, kernel) * np.eye(K)

    def sample(
        self, kernel: Kernel, times: FloatArray, count: int, rng: np.random.Generator
    ) -> FloatArray:
        """Return joint draws behind a response, as (times, count, K)."""
        query = Operator.of(Clock(self.grid, times), kernel, trimmed=True)
        factor = BandedCholesky(self.system.with_prior(self.prior))
        mean = solve(factor, self.system.rhs)

        # With the precision LL′, solving L′z = white noise gives z the posterior's covariance.
        white = rng.standard_normal((mean.size, count))
        deviations = dtbtrs(factor.lower, white, uplo="L", trans="T")[0]
        coefficients = mean[:, :, None] + deviations.reshape(*mean.shape, count)
        flat = query.matrix @ coefficients.reshape(len(mean), -1)
        draws = flat.reshape(len(times), -1, count).swapaxes(1, 2)
        rough = np.sqrt(self._missed(query, kernel)) * rng.standard_normal(draws.shape)
        result: FloatArray = draws + rough
        return result

    def _missed(self, query: Operator, kernel: Kernel) -> FloatArray:
        """Return the prior variance that is too rough for the splines, as (times, 1, 1)."""
        padded = np.pad(self.prior, ((0, 0), (0, max(query.width - 4, 0))))
        kept = _covariances(query, inverse_blocks(BandedCholesky(padded.T), 1))[0]
        return np.maximum(Matern32(self.length).cross_covariance(kernel, kernel, 0.0) - kept, 0)


def _differences(first: FloatArray, second: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the distinct differences of two clocks, and where each pair's is among them."""
    lags = np.subtract.outer(first, second)
    grain = 8 * np.spacing(max(np.abs(first).max(), np.abs(second).max(), 1e-100))
    keys = np.rint(lags.ravel() / grain)
    index = np.searchsorted(distinct := np.unique(keys), keys)
    values = np.empty(len(distinct))
    values[index] = lags.ravel()
    return values, index.reshape(lags.shape)


class _Factor:
    """B and the latent's weights α, such that its means are Cα. Rows are (node, factor)."""

    def __init__(self, evidence: list[Evidence], C: FloatArray) -> None:
        # Take the square root of each node's precision.
        roots, inverses = [], []
        for item in evidence:
            values, vectors = np.linalg.eigh(item.precision)
            kept = values > 1e-13 * values[:, -1:]
            scale = np.sqrt(np.where(kept, values, 0) * item.rows[:, None])[:, :, None]
            roots.append(vectors.swapaxes(1, 2) * scale)
            inverses.append(vectors.swapaxes(1, 2) / np.where(scale > 0, scale, np.inf))
        #: L′ and the pseudo-inverse of L, at each node.
        self.root, self.pseudo = np.concatenate(roots), np.concatenate(inverses)
        self.n, self.K = n, K = self.root.shape[:2]

        # Factorise B, and solve for α.
        flat = self.root.reshape(n * K, K)
        self.overlap = (flat * flat.T if K == 1 else flat @ flat.T).reshape(n, K, n, K)
        B = (self.overlap * C[:, None, :, None]).reshape(n * K, n * K)
        B.flat[:: n * K + 1] += 1
        rounding = 1e-13 * B.diagonal().max()
        self.lower, failed = dpotrf(B.T, lower=True, overwrite_a=True)
        if failed or rounding > 1e-2:
            raise np.linalg.LinAlgError(
                "The noise is too small beside the signal for the covariance to be factorised."
            )
        white = self.pseudo @ np.concatenate([item.score for item in evidence])[:, :, None]
        solved = cho_solve((self.lower, True), white.ravel(), check_finite=False)
        self.alpha = (solved.reshape(n, 1, K) @ self.root)[:, 0]


def _places(evidence: list[Evidence]) -> list[slice]:
    """Return where each group's nodes lie among all."""
    edges = np.cumsum([0, *(len(item.times) for item in evidence)]).tolist()
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _white(item: Evidence, values: FloatArray) -> FloatArray:
    """Whiten the rows of a matrix with a group's filters."""
    return values if item.whitening is None else whitened(item.whitening[0], values)


def _covariance(evidence: list[Evidence], length: float, *, by_length: bool) -> list[FloatArray]:
    """Return each group's rows of C and of its derivatives: by kernel, by noise and by log ℓ."""
    process = Matern32(length)
    rows = []
    for item in evidence:
        # Take the covariance with every group, and whiten that group's side.
        blocks = []
        for other in evidence:
            lags, index = _differences(other.times, item.times)
            jet = process.cross_jet(item.kernel, other.kernel, -lags, item.names, by_length)
            blocks.append(np.array([_white(other, layer[index]).T for layer in jet]))
        layers = np.concatenate(blocks, axis=2)

        # Whiten this group's side, which is where its noise's derivatives enter.
        own = [_white(item, layer) for layer in layers]
        if item.whitening is not None:
            after = 1 + len(item.names)
            own[after:after] = [whitened(slope, layers[0]) for slope in item.whitening[1:]]
        rows.append(np.array(own))
    return rows


class Grouped:
    """Integrates out the latent of one run exactly, in cubic time."""

    def solve(self, evidence: list[Evidence], length: float, *, by_length: bool) -> Solution:
        """Integrate the latent out."""
        rows = _covariance(evidence, length, by_length=by_length)
        C = np.concatenate([part[0] for part in rows])
        factor = _Factor(evidence, C)
        n, K, alpha = factor.n, factor.K, factor.alpha
        value = float(np.log(factor.lower.diagonal()).sum())

        # The inverse of B gives the traces in the gradient, and the posterior covariances.
        triangle = dpotri(factor.lower, lower=True, overwrite_c=True)[0]
        inverse = np.add(triangle, triangle.T, order="C")
        inverse.flat[:: n * K + 1] /= 2
        inverse = inverse.reshape(n, K, n, K)
        weights = np.einsum("iajb,iajb->ij", inverse, factor.overlap)
        inverse *= C[:, None, :, None]
        gain = inverse.reshape(n * K, -1) @ factor.root.reshape(n * K, K)
        # The covariance is needed only along the loadings, where this form does not cancel.
        spread = gain.reshape(n, K, K).swapaxes(1, 2) @ factor.pseudo

        # Collect each group's means, covariances and derivatives.
        moments, slope = [], 0.0
        for item, part, where in zip(evidence, rows, _places(evidence), strict=True):
            means = part @ alpha
            traces = np.tensordot(part[1:], weights[where])
            value += 0.5 * float(np.vdot(means[0], alpha[where]))
            if by_length:
                slope += 0.5 * float(traces[-1] - np.vdot(means[-1], alpha[where]))
            own = spread[where] if len(item.precision) > 1 else spread[where].sum(axis=0)[None]
            count = len(part) - 1 - by_length
            moments.append(Moments(means[: 1 + count], own, traces[:count]))
        return Solution(value, moments, slope)


class GroupedPosterior:
    """The latent of one run, given its evidence."""

    def __init__(self, evidence: list[Evidence], length: float) -> None:
        self.evidence = evidence
        self.length = length

    @cached_property
    def _factor(self) -> _Factor:
        rows = _covariance(self.evidence, self.length, by_length=False)
        return _Factor(self.evidence, np.concatenate([part[0] for part in rows]))

    def without(self, evidence: list[Evidence]) -> "GroupedPosterior":
        """Take some of the evidence out again."""
        left = {item.key: item for item in self.evidence}
        for part in evidence:
            whole = left.pop(part.key)
            precision = whole.precision - part.precision
            if np.abs(precision).max() > 1e-12 * np.abs(whole.precision).max():
                left[part.key] = whole._replace(precision=precision, score=whole.score - part.score)
        return GroupedPosterior(list(left.values()), self.length)

    def filtered(
        self, kernel: Kernel, times: FloatArray, *, variances: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return the means (times, K) and covariances (times, K, K) behind a response."""
        process = Matern32(self.length)
        factor = self._factor
        prior = process.cross_covariance(kernel, kernel, 0.0) * np.eye(factor.K)
        means, spreads = [], []
        for chunk in np.array_split(times, -(-len(times) // TUNING.queries_at_once)):
            # The covariance of the nodes with the times asked for gives the means.
            blocks = []
            for item in self.evidence:
                lags, index = _differences(item.times, chunk)
                blocks.append(_white(item, process.cross_jet(item.kernel, kernel, lags)[0][index]))
            cross = np.concatenate(blocks)
            means.append(cross.T @ factor.alpha)

            # What it explains comes off the prior's covariance.
            if variances:
                scaled = factor.root[:, :, None] * cross[:, None, :, None]
                flat = scaled.reshape(factor.n * factor.K, -1)
                white = solve_triangular(factor.lower, flat, lower=True, check_finite=False)
                white = white.T.reshape(len(chunk), factor.K, -1)
                spreads.append(prior - white @ white.swapaxes(1, 2))
        return np.concatenate(means), np.concatenate(spreads) if variances else None
