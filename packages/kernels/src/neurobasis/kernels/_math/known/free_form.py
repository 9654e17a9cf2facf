"""A response of any shape, smoothed as far as the evidence favours."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import eigvalsh_tridiagonal
from scipy.linalg.lapack import dpttrf, dsytrd, dtrtri

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families import Gaussian, SampledKernel
from neurobasis.kernels._families.matern import Matern32
from neurobasis.kernels._math.regressors import lattice_of
from neurobasis.kernels._math.shapes import curve_measures

from .drift import Drift, drift_degrees
from .noise import Bands, Noise, NoiseEstimator, Whitener
from .samples import (
    ChannelFits,
    KnownSettings,
    Samples,
    Stimulus,
    blocks,
    dense,
    members,
    refuse_no_trace,
    varying_channels,
)
from .trials import Trials
from .tuning import TUNING

#: The sizes of a prior to choose from, as multiples of the smallest.
_SIZES = np.logspace(0, 16, 81)


@dataclass(frozen=True)
class FreeFormEstimate(ChannelFits):
    """Responses with their errors. A smoothed one counts by its effective degrees of freedom."""

    #: (channels, conditions, knots); and where the data determine them.
    curves: FloatArray
    determined: BoolArray
    #: (channels, knots, conditions, conditions)
    covariance: FloatArray
    #: (channels, conditions, 3, 2): the `curve_measures`, with their standard errors.
    measures: FloatArray
    #: Of the prior; 0 without one.
    length_scale: float
    #: The log evidence for a response against none, in the channel that has the most.
    log_evidence: float


class _Clock(NamedTuple):
    """The tick of each sample, the time between ticks, and the ticks between knots."""

    cells: IntArray
    interval: float
    stride: int


def _even_clock(times: FloatArray, knots: FloatArray) -> _Clock | None:
    """Return the clock of the samples, if they have one and the knots are whole ticks apart."""
    if (lattice := lattice_of(times)) is None:
        return None
    ticks = (knots[-1] - knots[0]) / (len(knots) - 1) / lattice.step
    if round(ticks) < 1 or abs(ticks - round(ticks)) >= 1e-6:
        return None
    return _Clock(np.flatnonzero(lattice.rows[1:] < len(times)), lattice.step, round(ticks))


def lagged_design(stimulus: Stimulus, times: FloatArray, knots: FloatArray) -> FloatArray:
    """Return the response to each knot's hat of height 1: (conditions × knots, samples).

    The result may be a read-only view whose rows overlap.
    """
    step = (knots[-1] - knots[0]) / (len(knots) - 1)
    hat = SampledKernel([-step, 0, step], [0, 1, 0])

    def respond(at: FloatArray) -> FloatArray:
        return dense(stimulus.design(at)(hat, ())[0]).T / hat.evaluate(0.0)

    # On an even clock, knots that are whole samples apart share one long regressor.
    if clock := _even_clock(times, knots):
        cells, interval, stride = clock
        reach = stride * (len(knots) - 1)
        long = respond(times[0] - knots[0] + interval * np.arange(-reach, cells[-1] + 1))
        X = sliding_window_view(long, cells[-1] + 1, axis=1)[:, ::-stride]
        X = X if len(cells) == X.shape[2] else X[..., cells]
    else:
        X = np.stack([respond(times - knot) for knot in knots], axis=1)
    return X.reshape(-1, len(times))


def combine(weights: FloatArray, X: FloatArray) -> FloatArray:
    """Return `weights` @ `X`, without a whole copy of the design."""
    result = np.empty((len(weights), X.shape[1]))
    for span in _spans(X.shape[1]):
        np.matmul(weights, np.ascontiguousarray(X[:, span]), out=result[:, span])
    return result


def _spans(stop: int, start: int = 0) -> list[slice]:
    return [slice(i, min(i + TUNING.span, stop)) for i in range(start, stop, TUNING.span)]


def _shifted_gram(firsts: FloatArray, X: FloatArray, clock: _Clock) -> FloatArray:
    """Return X Xᵀ, given its rows for the first lag of each condition.

    The next lag is a shifted copy. So its products are the same, but for the samples that enter and
    leave at the ends of runs and at gaps.
    """
    n_knots = len(X) // len(firsts)
    entering, leaving = (
        X[:, np.isin(clock.cells + shift, clock.cells, invert=True, kind="table")]
        for shift in (-clock.stride, clock.stride)
    )
    gram, lost = ((x @ x.T).reshape(2 * (len(firsts), n_knots)) for x in (entering, leaving))
    gram[:, 0] = firsts.reshape(gram[:, 0].shape)
    gram[..., 0] = gram[:, 0].transpose(1, 2, 0)
    for knot in range(1, n_knots):
        gram[:, knot, :, 1:] += gram[:, knot - 1, :, :-1] - lost[:, knot - 1, :, :-1]
    return np.asarray(gram.reshape(len(X), -1))


def fitted_parts(
    samples: Samples, knots: FloatArray, curves: FloatArray, degrees: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the signal of responses, and the drift of what it leaves: (channels, samples) each."""
    X = lagged_design(samples.stimulus, samples.times, knots)
    signal = combine(curves.reshape(len(curves), -1), X)
    fitted_drift = np.zeros(signal.shape)
    for channels, rows, complete, drift in _parts(samples, degrees):
        left = complete.y - signal[channels][:, rows]
        fitted_drift[np.ix_(channels, rows)] = drift.fitted(left)
    return signal, fitted_drift


def _parts(
    samples: Samples, degrees: IntArray
) -> Iterator[tuple[IntArray, IntArray, Samples, Drift]]:
    """Yield the channels that share samples and drift, those samples, the two alone, the drift."""
    for channels, rows, complete in samples.complete_parts():
        for own in members(degrees[channels]):
            drift = Drift(complete, degrees[channels[own[:1]]], Whitener.none(len(rows)))
            yield channels[own], rows, complete.of_channels(own), drift


def fit_free_form(
    samples: Samples, knots: FloatArray, settings: KnownSettings, *, smooth: bool
) -> FreeFormEstimate:
    """Return the posterior of β in y = Xβ + drift + noise, given its least-squares estimate.

    X holds the input at each lag. That estimate is normal about β, with a covariance that follows
    from the noise's spectrum. With a free weight at every lag it is nearly as precise as a whitened
    one, and it cannot lean on frequencies that a filter has removed. The prior on each response is
    a Matérn process, whose time scale (one for all) and size (one for each channel) maximise the
    evidence (MacKay, 1992).
    """
    X = lagged_design(samples.stimulus, samples.times, knots)
    degrees = _drift_degrees(samples, X, knots, settings)

    # Events take no shortcut: a lag that none of them reaches must keep products of exactly 0.
    clock = None if samples.stimulus.labels else _even_clock(samples.times, knots)

    # Regress the channels that share their samples and their drift, and estimate their noise.
    parts = []
    totals, wholes = np.zeros((2, len(samples.y)))
    for channels, rows, complete, drift in _parts(samples, degrees):
        own_rows = X if len(rows) == X.shape[1] else X[:, rows]
        own_clock = clock and clock._replace(cells=clock.cells[rows])
        part = _LeastSquares(complete, own_rows, own_clock, knots, drift, settings.noise_order)
        totals[channels], wholes[channels] = part.totals, part.wholes
        parts += [(channel, i, part) for i, channel in enumerate(channels)]
    varying = varying_channels(totals, wholes, samples)
    parts.sort(key=lambda each: each[0])
    kept = [parts[channel][1:] for channel in varying]
    if not any(len(part.root) for _, part in kept):
        refuse_no_trace(samples)
    likelihoods = [part.likelihood(i) for i, part in kept]

    # Choose the time scale on the channels that respond most.
    strongest = sorted(likelihoods, key=lambda each: -each.scores @ each.scores)
    scales = _condition_scales(samples.stimulus, X)
    length_scale, prior, log_evidence = _best_prior(strongest, knots, scales)

    # Find each channel's posterior.
    shape = len(kept), len(scales), len(knots)
    curves, determined = np.empty(shape), np.empty(shape, bool)
    covariance = np.empty((len(kept), len(knots), len(scales), len(scales)))
    roots = []
    squares, variances, innovations = np.empty((3, len(kept)))
    ar_coefficients = np.zeros((len(kept), max(part.noise.partial.shape[1] for _, part in kept)))
    n_parameters = 0.0
    for row, (i, part) in enumerate(kept):
        mean, root, freedom = likelihoods[row].posterior(prior if smooth else None)
        curves[row] = mean.reshape(shape[1:])
        if part.trials is not None:
            root = np.c_[root, likelihoods[row].between_trials(curves[row], part.trials)]
        determined[row] = (part.reached if smooth else part.determined).reshape(shape[1:])
        root = root.reshape(*shape[1:], -1)
        covariance[row] = root.swapaxes(0, 1) @ root.transpose(1, 2, 0)
        roots.append(root)

        misfit = part.root @ mean - part.coordinates[i]
        squares[row] = part.least[i] + misfit @ misfit
        variances[row] = part.variances[i]
        innovations[row] = part.noise.innovation_variance[i]
        ar_coefficients[row, : part.noise.partial.shape[1]] = part.noise.coefficients[i]
        n_parameters += freedom + part.drift.rank[0]

    return FreeFormEstimate(
        channels=varying,
        curves=curves,
        determined=determined,
        covariance=covariance,
        measures=_measure(knots, curves, roots),
        length_scale=length_scale if smooth else 0.0,
        log_evidence=log_evidence,
        r2=1 - squares / variances,
        partial_r2=1 - squares / totals[varying],
        innovation_sd=np.sqrt(innovations),
        drift_degrees=degrees[varying],
        n_parameters=n_parameters,
        ar_coefficients=ar_coefficients[:, ar_coefficients.any(axis=0)],
    )


def _measure(knots: FloatArray, curves: FloatArray, roots: list[FloatArray]) -> FloatArray:
    """Return the measures of curves, and their spread over draws with these roots of covariance."""
    size = max(root.shape[2] for root in roots)
    normals = np.random.default_rng(0).standard_normal((TUNING.posterior_draws, size))
    errors = []
    for block in blocks(len(curves), normals.size, least=1):
        draws = np.array([normals[:, : root.shape[2]] @ root.mT for root in roots[block]])
        draws += curves[block, :, None]
        errors.append(curve_measures(knots, draws).std(axis=2))
    return np.stack([curve_measures(knots, curves), np.concatenate(errors)], axis=-1)


def _drift_degrees(
    samples: Samples, X: FloatArray, knots: FloatArray, settings: KnownSettings
) -> IntArray:
    """Choose the drift. A trial gets only a level, as a slope could be part of its response."""
    span = knots[-1] - knots[0]
    first = np.flatnonzero(samples.starts)
    durations = np.maximum.reduceat(samples.times, first) - samples.times[first]
    if settings.drift_degree is None and np.median(durations) < TUNING.longest_trial * span:
        return np.zeros(len(samples.y), np.intp)
    bump = Gaussian(span / 10, knots[0] + span / 3).evaluate(knots)[None]
    regressors = np.vstack([combine(bump, own) for own in np.split(X, len(X) // len(knots))])
    return drift_degrees(samples, regressors, settings)


class _Prior(NamedTuple):
    """Independent Matérn processes for the conditions, up to a common size."""

    #: Each condition's standard deviation.
    scales: FloatArray
    #: A root of the covariance, and the inverse of the correlations.
    root: FloatArray
    precision: FloatArray


class _Likelihood(NamedTuple):
    """What one channel says about β: `scores` are `design` β plus independent standard normals."""

    design: FloatArray
    scores: FloatArray
    #: (scores, stretches): what the residuals of each stretch of trials contribute to them.
    scatter: FloatArray

    def evidence(self, prior: FloatArray) -> tuple[float, float]:
        """Return the highest log evidence of a prior with covariance s `prior` `prior`ᵀ, and s.

        With A = `design` `prior` and b = Aᵀ `scores`, it is half of s bᵀ(I + sAᵀA)⁻¹b less half of
        log det(I + sAᵀA).
        """
        # Rotate AᵀA into a tridiagonal matrix, and b onto the last axis.
        both = np.column_stack([self.design @ prior, self.scores])
        _, diagonal, beside, *_ = dsytrd(both.T @ both, lwork=32 * both.shape[1])
        diagonal, beside, length = diagonal[:-1], beside[:-1], beside[-1]

        # The smallest size lets the best-known direction through by half, so that a channel
        # without a response does not get a band of no width.
        last = len(beside)
        top = eigvalsh_tridiagonal(diagonal, beside, "i", (last, last), check_finite=False)[0]
        sizes = _SIZES[:, None] / (top or 1)

        # Factorise the matrices of all sizes, end to end. Their pivots give both terms.
        diagonals = 1 + sizes * (diagonal + 1e-14 * top)  # above rounding errors
        pivots = dpttrf(diagonals.ravel(), (sizes * np.append(beside, 0)).ravel()[:-1])[0]
        pivots = pivots.reshape(diagonals.shape)
        gains = sizes[:, 0] * length**2 / pivots[:, -1] - np.log(pivots).sum(axis=1)
        return gains.max() / 2, sizes[gains.argmax(), 0]

    def posterior(self, prior: _Prior | None) -> tuple[FloatArray, FloatArray, float]:
        """Return the mean, a root of the covariance, and the effective number of parameters.

        One size of prior that suits the quiet lags too would shrink a peak by several standard
        errors. So EM steps let it vary slowly along the lags (after Park and Pillow, 2011).
        """
        if prior is None:
            inverse = np.linalg.pinv(self.design, rtol=1e-12)
            return inverse @ self.scores, inverse, len(self.scores)
        products, information = self.scores @ self.design, self.design.T @ self.design
        information *= 1 + 1e-13 * np.eye(len(products))  # above rounding errors
        scales, present = prior.scales, prior.scales > 0

        def root_for(variances: FloatArray) -> FloatArray:
            sizes = np.outer(scales, np.sqrt(variances)).reshape(-1, 1)
            factor = np.linalg.cholesky(prior.precision + sizes * information * sizes.T)
            return np.asarray(sizes * dtrtri(factor.T)[0])

        root = root_for(np.full(len(products) // len(scales), self.evidence(prior.root)[1]))
        for _ in range(TUNING.envelope_rounds):
            # The prior's variance at a lag is the expected square near it, over all conditions.
            squares = (root @ (products @ root)) ** 2 + np.vecdot(root, root)
            squares = squares.reshape(len(scales), -1)[present]
            squares = scales[present] ** -2.0 @ squares / len(squares)
            root = root_for(_blur(len(squares)) @ squares + TUNING.least_envelope * squares.mean())
        return root @ (products @ root), root, float(np.sum((self.design @ root) ** 2))

    def between_trials(self, curves: FloatArray, trials: Trials) -> FloatArray:
        """Return a root of the covariance that trials add, if they differ in size or in timing."""
        roots = []
        for change in (curves, np.gradient(curves, axis=1)):
            directions = np.einsum("cl,ck->clk", change, np.eye(len(curves)))
            directions = directions.reshape(curves.size, -1)
            weights = np.linalg.pinv(self.design @ directions)
            excess = trials.excess(weights @ weights.T, weights @ self.scatter)
            values, vectors = np.linalg.eigh(excess)
            roots.append(directions @ vectors * np.sqrt(values.clip(0)))
        return np.hstack(roots)


@lru_cache(maxsize=1)
def _blur(n_knots: int) -> FloatArray:
    """Return the weights of a moving average along the knots."""
    places = np.linspace(0, 1, n_knots)
    weights = np.exp(-0.5 * ((places[:, None] - places) / TUNING.envelope_blur) ** 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


class _Sums(NamedTuple):
    """Inner products of the regressors, the drift's orthonormal terms, and the channels."""

    #: (regressors, regressors) and (terms, regressors)
    gram: FloatArray
    shared: FloatArray
    #: (regressors, channels), (terms, channels) and (channels,)
    with_regressors: FloatArray
    with_drift: FloatArray
    squares: FloatArray
    #: (terms,): those of the drift with a constant of unit length.
    level: FloatArray


class _LeastSquares:
    """The regression of channels that have no gaps and one drift, in an orthonormal basis.

    The recording is read in spans, so that nothing of its size is stored.
    """

    def __init__(
        self,
        samples: Samples,
        X: FloatArray,
        clock: _Clock | None,
        knots: FloatArray,
        drift: Drift,
        order: int | None,
    ) -> None:
        self.samples, self.X, self.drift = samples, X, drift
        n_samples = X.shape[1]
        self.bands = Bands(n_samples, TUNING.error_bands)

        # Solve the normal equations, with the drift taken out.
        sums = self._sum_products(clock, len(knots))
        self.wholes = sums.squares
        mixing = self._find_basis(sums, len(knots))
        self.coordinates = (mixing @ (sums.with_regressors - sums.shared.T @ sums.with_drift)).T
        self.products = self._band_products(mixing, knots)

        # Exact ones add up to the identity. Stretch the coordinates to match these.
        values, vectors = np.linalg.eigh(self.products.sum(axis=0))
        self.stretch = vectors * np.sqrt(values) @ vectors.T
        self.design = self.stretch @ self.root

        # Keep the residuals of enough samples to tell the noise.
        spans = _spans(n_samples)
        every = -(-n_samples // TUNING.noise_samples)
        spans = [span for span in spans if span.start // TUNING.noise_stretch % every == 0]
        residuals = self._residuals(spans, sums, mixing)
        sampled = np.vecdot(residuals, residuals)

        # Find the sums of squares of the residuals, of what drift leaves, and about the mean.
        # A difference of sums is of no use below its rounding error.
        explained = np.vecdot(self.coordinates, self.coordinates)
        of_drift = np.sum(sums.with_drift**2, axis=0)
        self.least = np.maximum((1 - 1e-12) * self.wholes - of_drift - explained, sampled)
        self.totals = self.least + explained
        beside_mean = sums.with_drift - np.outer(sums.level, sums.level @ sums.with_drift)
        self.variances = self.totals + np.sum(beside_mean**2, axis=0)

        # Estimate the noise, at the size that it has in all samples.
        size = residuals.shape[1] / n_samples * self.least / np.where(sampled > 0, sampled, 1)
        residuals *= np.sqrt(size)[:, None]
        self.noise = self._noise(residuals, spans, sums, mixing, order)
        self.densities = self.noise.density(self.bands.centres)
        self.densities += TUNING.least_noise * self.totals[:, None]

        self.trials = None
        self.scatter: FloatArray = np.empty((*self.coordinates.shape, 0))
        if samples.stimulus.labels and order != 0:
            self.trials = Trials(samples, knots[0])
            self.scatter = self._scatter(self.trials, sums, mixing)

    def _sum_products(self, clock: _Clock | None, n_knots: int) -> _Sums:
        n_columns, n_terms, n_channels = len(self.X), self.drift.n_terms, len(self.samples.y)
        every = 1 if clock is None else n_knots
        gram: FloatArray = np.zeros((n_columns // every, n_columns))
        shared = np.zeros((n_terms, n_columns))
        with_regressors = np.zeros((n_columns, n_channels))
        with_drift = np.zeros((n_terms, n_channels))
        squares, level = np.zeros(n_channels), np.zeros(n_terms)
        for span in _spans(self.X.shape[1]):
            y, regressors, present, terms = self._read(span)
            gram += regressors[::every] @ regressors.T
            shared[present] += terms @ regressors.T
            with_regressors += regressors @ y
            with_drift[present] += terms @ y
            squares += np.einsum("nc,nc->c", y, y)
            level[present] += terms.sum(axis=1) / np.sqrt(self.X.shape[1])
        if clock is not None:
            gram = _shifted_gram(gram, self.X, clock)
        return _Sums(gram, shared, with_regressors, with_drift, squares, level)

    def _find_basis(self, sums: _Sums, n_knots: int) -> FloatArray:
        """Return what mixes the regressors, less their drift, into an orthonormal basis."""
        before = np.diag(sums.gram)
        gram = sums.gram - sums.shared.T @ sums.shared
        reached = np.diag(gram) > 1e-12 * before + 1e-20 * before.max()

        # Diagonalise their correlations, without the directions that they do not span.
        sizes = np.sqrt(np.where(reached, before, np.inf))
        values, vectors = np.linalg.eigh(gram / np.outer(sizes, sizes))
        kept = values > 1e-12 * max(values[-1], 1)
        values, vectors = values[kept], vectors[:, kept]
        n_columns, n_samples = self.X.shape
        if len(values) + self.drift.rank[0] + 2 > n_samples:
            raise ValueError(
                f"A channel has {n_samples} usable samples for {n_columns} values of responses and "
                "its drift. Use fewer lags, a longer step, or fewer conditions."
            )

        #: Marks the values that the data determine, and those whose condition reaches the data.
        self.determined = np.vecdot(vectors, vectors) > 1 - 1e-6
        self.reached = np.repeat(reached.reshape(-1, n_knots).any(axis=1), n_knots)
        #: Maps β to its coordinates in the basis, in which `coordinates` are the estimates.
        self.root = (vectors * np.sqrt(values)).T * np.where(reached, sizes, 0)
        return np.asarray((vectors / np.sqrt(values)).T / sizes)

    def _residuals(self, spans: list[slice], sums: _Sums, mixing: FloatArray) -> FloatArray:
        """Return the residuals in some spans, side by side."""
        count = sum(len(self.samples.times[span]) for span in spans)
        # Rows that are a power of two apart would evict one another from the cache.
        residuals = np.empty((len(self.coordinates), count + 8))[:, :count]
        for place, (left, _) in zip(_spans(count), self._left(spans, sums, mixing), strict=True):
            residuals[:, place] = left.T
        return residuals

    def _left(
        self, spans: list[slice], sums: _Sums, mixing: FloatArray
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each span's residuals, (samples, channels), and its regressors without drift."""
        weights = self.coordinates @ mixing
        for span in spans:
            y, regressors, present, terms = self._read(span)
            regressors -= sums.shared[present].T @ terms
            y -= regressors.T @ weights.T
            y -= terms.T @ sums.with_drift[present]
            yield y, regressors

    def _scatter(self, trials: Trials, sums: _Sums, mixing: FloatArray) -> FloatArray:
        """Return the residuals' coordinates in each stretch: (channels, basis, stretches)."""
        scatter = np.zeros((len(trials.firsts), len(self.X), len(self.coordinates)))
        for own, first, stop in zip(
            scatter, trials.firsts, [*trials.firsts[1:], self.X.shape[1]], strict=True
        ):
            for left, regressors in self._left(_spans(stop, first), sums, mixing):
                own += regressors @ left
        return (mixing @ scatter).T

    def _noise(
        self,
        residuals: FloatArray,
        spans: list[slice],
        sums: _Sums,
        mixing: FloatArray,
        order: int | None,
    ) -> Noise:
        """Fit the noise to the residuals in some spans."""
        n_samples = self.X.shape[1]
        rows = np.concatenate([np.arange(*span.indices(n_samples)) for span in spans])
        opens = (self.samples.stretches[0][0, rows] == 0) | (np.diff(rows, prepend=-2) > 1)
        index = np.arange(len(rows))
        estimator = NoiseEstimator(index[None] - np.maximum.accumulate(index * opens), order)
        channels = blocks(len(residuals), len(rows), least=1)
        lagged = np.vstack([estimator.lagged_sums(residuals[block]) for block in channels])
        lagged[:, 0] += 1e-16 * self.totals  # keeps the covariance definite for data without noise

        # Regress white noise on the regressors and on the drift.
        probes = estimator.probes()[:, 0]
        pieces = [
            (place, self.X[:, span], *self.drift.within(span))
            for span, place in zip(spans, _spans(len(rows)), strict=True)
        ]
        weights = np.zeros((len(probes), len(self.X)))
        drift_weights = np.zeros((len(probes), self.drift.n_terms))
        for place, regressors, present, terms in pieces:
            weights += probes[:, place] @ regressors.copy().T
            drift_weights[:, present] += probes[:, place] @ terms.T
        weights = (weights - drift_weights @ sums.shared) @ mixing.T @ mixing

        # See what each of the two absorbs of it.
        of_response, of_drift = np.empty((2, *probes.shape))
        for place, regressors, present, terms in pieces:
            of_response[:, place] = (
                weights @ regressors.copy() - weights @ sums.shared[present].T @ terms
            )
            of_drift[:, place] = drift_weights[:, present] @ terms
        share = len(rows) / n_samples
        leverage = estimator.leverage(of_response[:, None], share * len(mixing))
        leverage += estimator.leverage(of_drift[:, None], share * self.drift.rank)
        return estimator.fit(lagged, leverage)

    def _read(self, span: slice) -> tuple[FloatArray, FloatArray, IntArray, FloatArray]:
        """Return a span's y, its regressors, and the numbers and values of the drift's terms there.

        y is (samples, channels). It counts from its first sample, as a level would cost precision.
        """
        y = self.samples.y.T[span] - self.samples.y[:, 0].copy()
        return y, self.X[:, span].copy(), *self.drift.within(span)

    def _band_products(self, mixing: FloatArray, knots: FloatArray) -> FloatArray:
        """Return the inner products of the basis within each band: (bands, basis, basis)."""
        samples, bands = self.samples, self.bands
        shifts = (knots - knots[0]) / samples.interval
        run_length = len(samples.times) / samples.starts.sum()
        is_long = (
            len(samples.times) > 4 * TUNING.fine_bands and run_length > TUNING.long_run * shifts[-1]
        )
        if is_long and np.abs(shifts - np.rint(shifts)).max() < 1e-3:
            spectra, firsts = self._shifted_spectra(shifts)
            spectra = mixing @ spectra
        else:
            basis = self.drift.remove(combine(mixing, self.X))
            spectra, firsts = bands.transform(basis).view(float), bands.firsts
        products = np.array([part @ part.T for part in np.split(spectra, 2 * firsts[1:], axis=1)])
        products += 1e-12 * np.eye(len(mixing))
        return products

    def _shifted_spectra(self, shifts: FloatArray) -> tuple[FloatArray, IntArray]:
        """Stand in for the regressors' Fourier coefficients, and tell where each band starts.

        In long runs, a condition's regressors are shifted copies of its middle one, and a shift
        only turns the phase. So a few coefficients with the same cross-spectra serve a fine band.
        """
        fine = Bands(len(self.samples.times), TUNING.fine_bands)
        middles = fine.transform(self.drift.remove(self.X[len(shifts) // 2 :: len(shifts)]))
        cross = [part @ part.conj().T for part in np.split(middles, fine.firsts[1:], axis=1)]
        values, vectors = np.linalg.eigh(np.array(cross))
        roots = vectors * np.sqrt(values.clip(0))[:, None]
        phases = np.exp(-1j * np.outer(shifts, fine.centres))
        spectra = np.einsum("fcj,kf->ckfj", roots, phases, order="C").reshape(len(self.X), -1)
        return spectra.view(float), len(middles) * fine.firsts.searchsorted(self.bands.firsts)

    def likelihood(self, channel: int) -> _Likelihood:
        """Whiten one channel's coordinates by their covariance under its noise."""
        factor = np.linalg.cholesky(np.tensordot(self.densities[channel], self.products, 1))
        own = self.stretch @ np.c_[self.coordinates[channel], self.scatter[channel]]
        whitened, size = dtrtri(factor.T)[0].T @ np.c_[self.design, own], len(self.X)
        return _Likelihood(whitened[:, :size], whitened[:, size], whitened[:, size + 1 :])


def _condition_scales(stimulus: Stimulus, X: FloatArray) -> FloatArray:
    """Return the size of response that the prior expects of each condition, beside the others.

    All events share one. A drive's column has a unit of its own, so its size follows its spread.
    """
    squares = np.vecdot(X, X).reshape(len(stimulus.conditions), -1).mean(axis=1)
    if stimulus.labels:
        squares[: len(stimulus.labels)] = squares[: len(stimulus.labels)].mean()
    return np.asarray(np.divide(1, np.sqrt(squares), np.zeros_like(squares), where=squares > 0))


def _best_prior(
    likelihoods: list[_Likelihood], knots: FloatArray, scales: FloatArray
) -> tuple[float, _Prior, float]:
    """Return the time scale at which the first channels have the highest evidence.

    With it come the prior, and the best channel's log evidence.
    """

    def root(length_scale: float) -> FloatArray:
        return np.linalg.cholesky(Matern32(length_scale).covariance(knots[:, None] - knots))

    # The shortest scale leaves the knots independent, which is ridge regression.
    lengths = np.geomspace((knots[1] - knots[0]) / 4, knots[-1] - knots[0], TUNING.length_scales)
    deciding = likelihoods[: TUNING.deciding_channels]

    @cache
    def evidences(i: int) -> list[float]:
        prior = np.kron(np.diag(scales), root(lengths[i]))
        return [each.evidence(prior)[0] for each in deciding]

    def best_of(tried: range) -> int:
        return max(tried, key=lambda i: sum(evidences(i)))

    # Try every third scale, and climb from the best of those.
    best = best_of(range(1, len(lengths), 3))
    while (higher := best_of(range(len(lengths))[max(best - 1, 0) : best + 2])) != best:
        best = higher
    factor = root(lengths[best])
    inverse = np.linalg.inv(factor)
    precision = np.kron(np.eye(len(scales)), inverse.T @ inverse)
    prior = _Prior(scales, np.kron(np.diag(scales), factor), precision)
    return float(lengths[best]), prior, float(max(evidences(best)))
