"""A response of any shape, smoothed as far as the evidence favours."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Gaussian, SampledKernel
from neurobasis.kernels._families.matern import Matern32
from neurobasis.kernels._math.regressors import lattice_of

from .drift import Drift, drift_degrees
from .noise import Bands, Noise, Whitener, highest_order, lagged_sums
from .samples import (
    KnownSettings,
    Samples,
    Stimulus,
    blocks,
    dense,
    members,
    refuse_no_trace,
    varying_channels,
)
from .tuning import TUNING


@dataclass(frozen=True)
class FreeFormEstimate:
    """Responses with their posterior covariance. The rest is as in `KnownFit`."""

    channels: IntArray
    #: (channels, conditions, knots), NaN where the data do not determine a value.
    curves: FloatArray
    #: (channels, conditions × knots, conditions × knots)
    covariance: FloatArray
    #: Of the prior; 0 without one.
    length_scale: float
    #: The log evidence for a response against none, in the channel that has the most.
    log_evidence: float
    signal: FloatArray
    drift: FloatArray
    r2: FloatArray
    partial_r2: FloatArray
    innovation_sd: FloatArray
    drift_degrees: IntArray
    #: Counts a smoothed response by its effective degrees of freedom.
    n_parameters: float
    ar_coefficients: FloatArray


def lagged_design(stimulus: Stimulus, times: FloatArray, knots: FloatArray) -> FloatArray:
    """Return the response to each knot's hat of height 1: (conditions × knots, samples).

    The result may be a read-only view whose rows overlap.
    """
    step = (knots[-1] - knots[0]) / (len(knots) - 1)
    hat = SampledKernel([-step, 0, step], [0, 1, 0])

    def respond(at: FloatArray) -> FloatArray:
        return dense(stimulus.design(at)(hat, ())[0]).T / hat.evaluate(0.0)

    # On an even clock, knots that are whole samples apart share one long regressor.
    lattice = lattice_of(times)
    stride = round(step / lattice.step) if lattice else 0
    if lattice and stride and abs(step / lattice.step - stride) < 1e-6:
        reach = stride * (len(knots) - 1)
        cells = np.flatnonzero(lattice.rows[1:] < len(times))
        long = respond(times[0] - knots[0] + lattice.step * np.arange(-reach, cells[-1] + 1))
        X = sliding_window_view(long, cells[-1] + 1, axis=1)[:, ::-stride]
        X = X if len(cells) == X.shape[2] else X[..., cells]
    else:
        X = np.stack([respond(times - knot) for knot in knots], axis=1)
    return X.reshape(-1, len(times))


def pieces(X: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
    """Yield spans of samples that fit the processor's cache, each with its part of a design."""
    for span in blocks(X.shape[1], min(len(X), TUNING.values_in_cache // TUNING.least_span)):
        yield span, np.ascontiguousarray(X[:, span])


def combine(weights: FloatArray, X: FloatArray, dtype: type = float) -> FloatArray:
    """Return `weights` @ `X`, without a whole copy of the design."""
    result: FloatArray = np.empty((len(weights), X.shape[1]), dtype)
    for span, piece in pieces(X):
        np.matmul(weights, piece, out=result[:, span])
    return result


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
    degrees = _drift_degrees(samples, knots, settings)
    X = lagged_design(samples.stimulus, samples.times, knots)

    # Regress the channels that share their samples and their drift.
    parts = []
    for channels, rows, complete in samples.complete_parts():
        for own in members(degrees[channels]):
            degree = degrees[channels[own[0]]]
            part = _LeastSquares(complete.of_channels(own), X, rows, degree, settings.noise_order)
            parts.append((channels[own], rows, part))
    n_channels, n_columns = len(samples.y), len(X)
    totals = np.zeros(n_channels)
    for channels, _, part in parts:
        totals[channels] = part.totals
    varying = varying_channels(totals, np.vecdot(samples.y, samples.y), samples)
    if not any(len(part.root) for _, _, part in parts):
        refuse_no_trace(samples)

    # Find each channel's noise, and with it what its estimate says about β.
    found: dict[int, _Likelihood] = {}
    ar_coefficients = np.zeros(
        (n_channels, highest_order(len(samples.times), settings.noise_order))
    )
    innovation_sd = np.zeros(n_channels)
    for channels, _, part in parts:
        noise, spreads = part.noise(settings.noise_order)
        ar_coefficients[channels, : noise.coefficients.shape[1]] = noise.coefficients
        innovation_sd[channels] = np.sqrt(noise.innovation_variance)
        for i in np.flatnonzero(np.isin(channels, varying)).tolist():
            found[channels[i]] = part.likelihood(i, spreads[i])

    # Choose the time scale on the channels that respond most, and then each channel's size.
    scales = _condition_scales(samples.stimulus, X)
    strongest = sorted(found.values(), key=lambda each: -each.scores @ each.scores)
    strongest = strongest[: TUNING.deciding_channels]
    length_scale, prior = _best_prior(strongest, knots, scales)
    log_evidence = max(each.evidence(prior)[0] for each in strongest)
    curves = np.zeros((n_channels, n_columns))
    covariance = np.zeros((n_channels, n_columns, n_columns))
    n_parameters = 0.0
    for channel, likelihood in found.items():
        curves[channel], covariance[channel], freedom = likelihood.posterior(
            prior if smooth else None
        )
        n_parameters += freedom

    # Fit the drift to what the response leaves.
    signal = combine(curves, X)
    drift = np.zeros(samples.y.shape)
    squares, variances = np.ones((2, n_channels))
    for channels, rows, part in parts:
        seen = rows if len(rows) < len(samples.times) else slice(None)
        for channel, y in zip(channels, part.y, strict=True):
            drift[channel, seen] = part.drift.fitted((y - signal[channel, seen])[None])[0]
        squares[channels] = part.squares(curves[channels])
        variances[channels] = part.variances
        n_parameters += part.drift.rank[0] * np.isin(channels, varying).sum()
        curves[np.ix_(channels, part.unreached if smooth else part.undetermined)] = np.nan

    top = np.count_nonzero(ar_coefficients[varying], axis=1).max()
    keep = varying if len(varying) < n_channels else slice(None)
    return FreeFormEstimate(
        channels=varying,
        curves=curves[keep].reshape(len(varying), -1, len(knots)),
        covariance=covariance[keep],
        length_scale=length_scale if smooth else 0.0,
        log_evidence=log_evidence,
        signal=signal[keep],
        drift=drift[keep],
        r2=1 - squares[keep] / variances[keep],
        partial_r2=1 - squares[keep] / totals[keep],
        innovation_sd=innovation_sd[keep],
        drift_degrees=degrees[keep],
        n_parameters=n_parameters,
        ar_coefficients=ar_coefficients[keep, :top],
    )


def _drift_degrees(samples: Samples, knots: FloatArray, settings: KnownSettings) -> IntArray:
    """Choose the drift. A trial gets only a level, as a slope could be part of its response."""
    span = knots[-1] - knots[0]
    first = np.flatnonzero(samples.starts)
    durations = np.maximum.reduceat(samples.times, first) - samples.times[first]
    if settings.drift_degree is None and np.median(durations) < TUNING.longest_trial * span:
        return np.zeros(len(samples.y), np.intp)
    return drift_degrees(samples, Gaussian(span / 10, knots[0] + span / 3), settings)


class _Likelihood(NamedTuple):
    """What one channel says about β: `scores` are `design` β plus independent standard normals."""

    design: FloatArray
    scores: FloatArray

    def evidence(self, prior: FloatArray) -> tuple[float, float, FloatArray, FloatArray]:
        """Maximise the log evidence over the size s of a prior with covariance s `prior` `prior`ᵀ.

        Returns it with that size, and the eigenvalues and vectors of the scaled information.
        """
        scaled = self.design @ prior
        values, vectors = np.linalg.eigh(scaled.T @ scaled)
        values = np.maximum(values, 0)
        squares = (self.scores @ scaled @ vectors) ** 2

        # The smallest size lets the best-known direction through by half, so that a channel
        # without a response does not get a band of no width.
        sizes = np.logspace(0, 16, 161)[:, None] / (values[-1] or 1)
        gains = np.sum(sizes * squares / (1 + sizes * values) - np.log1p(sizes * values), axis=1)
        best = gains.argmax()
        return gains[best] / 2, sizes[best, 0], values, vectors

    def posterior(self, prior: FloatArray | None) -> tuple[FloatArray, FloatArray, float]:
        """Return the mean, the covariance and the effective number of parameters."""
        if prior is None:
            inverse = np.linalg.pinv(self.design, rtol=1e-12)
            return inverse @ self.scores, inverse @ inverse.T, len(self.scores)
        _, size, values, vectors = self.evidence(prior)
        root = prior @ vectors * np.sqrt(size / (1 + size * values))
        freedom = float(np.sum(size * values / (1 + size * values)))
        return root @ (self.scores @ self.design @ root), root @ root.T, freedom


class _LeastSquares:
    """The regression of channels that have no gaps and one drift, in an orthonormal basis."""

    def __init__(
        self, samples: Samples, X: FloatArray, rows: IntArray, degree: int, order: int | None
    ) -> None:
        if len(rows) < X.shape[1]:
            X = X[:, rows]
        self.y = samples.y
        self.drift = Drift(samples, np.array([degree]), Whitener.none(len(rows)))
        self.variances = np.array([y.var() for y in self.y]) * len(rows)
        residuals = self._without_drift(self.y)
        self.totals = np.vecdot(residuals, residuals)

        # Diagonalise the regressors' correlations, without the directions that they do not span.
        before = np.vecdot(X, X)
        X = self._without_drift(X)
        gram = X @ X.T
        reached = np.diag(gram) > 1e-20 * before.max()
        sizes = np.sqrt(np.where(reached, np.diag(gram), np.inf))
        values, vectors = np.linalg.eigh(gram / np.outer(sizes, sizes))
        kept = values > 1e-12 * max(values[-1], 1)
        values, vectors = values[kept], vectors[:, kept]
        self.undetermined = np.vecdot(vectors, vectors) < 1 - 1e-6
        self.unreached = np.repeat(
            ~reached.reshape(len(samples.stimulus.conditions), -1).any(axis=1),
            len(X) // len(samples.stimulus.conditions),
        )
        if len(values) + self.drift.rank[0] + 2 > len(rows):
            raise ValueError(
                f"A channel has {len(rows)} usable samples for {len(X)} values of responses and "
                "its drift. Use fewer lags, a longer step, or fewer conditions."
            )

        #: Maps β to its coordinates in the basis, in which `coordinates` are the estimates.
        self.root = (vectors * np.sqrt(values)).T * np.where(reached, sizes, 0)
        mixing = (vectors / np.sqrt(values)).T / sizes
        self.coordinates = residuals @ X.T @ mixing.T
        estimates = self.coordinates @ mixing
        for span, piece in pieces(X):
            residuals[:, span] -= estimates @ piece
        self.sums = lagged_sums(residuals, highest_order(len(rows), order))
        self.least = self.sums[:, 0].copy()
        del residuals

        # The basis is needed only for its spectra, for which single precision is enough.
        self.bands = Bands(len(rows), TUNING.bands)
        self.products = self.bands.products(combine(mixing, X, np.float32))

    def _without_drift(self, series: FloatArray) -> FloatArray:
        """Remove the drift from as few series at a time as stay in the processor's cache."""
        result = np.empty(series.shape)
        for block in blocks(len(series), series.shape[1], least=int(self.drift.rank[0]) + 1):
            result[block] = self.drift.remove(np.ascontiguousarray(series[block]))
        return result

    def noise(self, order: int | None) -> tuple[Noise, FloatArray]:
        """Return the channels' noise, and the covariance of each one's coordinates under it."""
        bands, products, sums = self.bands, self.products, self.sums.copy()
        leverage = np.einsum("bii->b", products) + self.drift.leverage(bands)

        # The floor keeps the covariance definite for data without noise.
        sums[:, 0] += 1e-16 * self.totals
        noise = bands.noise(sums, leverage, order)
        return noise, np.tensordot(bands.density(noise), products, 1)

    def likelihood(self, channel: int, spread: FloatArray) -> _Likelihood:
        """Whiten one channel's coordinates by their covariance."""
        factor = np.linalg.cholesky(spread)
        whitened = np.linalg.solve(factor, np.c_[self.root, self.coordinates[channel]])
        return _Likelihood(whitened[:, :-1], whitened[:, -1])

    def squares(self, curves: FloatArray) -> FloatArray:
        """Return each channel's residual sum of squares under these responses."""
        misfit = curves @ self.root.T - self.coordinates
        squares: FloatArray = self.least + np.vecdot(misfit, misfit)
        return squares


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
) -> tuple[float, FloatArray]:
    """Return the time scale with the highest evidence, and a root of the prior's covariance."""

    def root(length_scale: float) -> FloatArray:
        covariance = Matern32(length_scale).covariance(knots[:, None] - knots)
        return np.kron(np.diag(scales), np.linalg.cholesky(covariance))

    # The shortest scale leaves the knots independent, which is ridge regression.
    lengths = np.geomspace((knots[1] - knots[0]) / 4, knots[-1] - knots[0], TUNING.length_scales)
    evidence = [
        sum(each.evidence(prior)[0] for each in likelihoods) for prior in map(root, lengths)
    ]
    best = float(lengths[np.argmax(evidence)])
    return best, root(best)
