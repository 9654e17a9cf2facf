"""A response of its own for each of very many channels."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
from scipy.special import chdtrc, fdtrc, fdtri

from neurobasis.core.inference import fdr_p_values
from neurobasis.core.parallel import progress_bar
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families.response import Response

from . import voxels
from .drift import Drift, drift_degrees
from .family import ReducedFamily
from .noise import NoiseEstimator, Whitener, doubt_of_noise, leans_on_stop_band, noise_change
from .samples import KnownSettings, Samples, blocks, members, refuse_no_trace, varying_channels
from .space import SearchSpace
from .trials import Trials
from .tuning import TUNING
from .voxels import Fits, Projected


@dataclass(frozen=True)
class MapEstimates:
    """Arrays with a row for each channel, which is NaN where a channel holds nothing but drift."""

    #: (channels, parameters + 2, 2): each free parameter, the peak time and the width at half
    #: maximum, with their standard errors. NaN without a response.
    shapes: FloatArray
    #: (channels, conditions, 2), with their standard errors.
    peak_heights: FloatArray
    #: (channels, conditions), and (channels, conditions, conditions).
    amplitudes: FloatArray
    amplitude_covariance: FloatArray
    r2: FloatArray
    partial_r2: FloatArray
    #: Of the hypothesis that there is no response of any shape, and its false discovery rate.
    p: FloatArray
    q: FloatArray
    #: 1 or 0.
    at_bound: FloatArray
    prewhitened: FloatArray


def fit_maps(
    samples: Samples, response: Response, settings: KnownSettings, fdr: float, *, progress: bool
) -> tuple[MapEstimates, dict[str, tuple[float, float]]]:
    """Minimise the objective of `fit_known` in each channel. Returns the searched bounds too.

    The family spans few dimensions, so the data are projected on those once. The scan is then a
    matrix product, and the descent treats all channels together.
    """
    family = ReducedFamily(SearchSpace(response, samples, settings.window), samples)
    regressors = family.regressors(samples)
    degrees = drift_degrees(samples, family.space.initial, settings)
    found = _empty(len(samples.y), len(family.space.names), len(family.durations))

    # Project and scan the channels that share their samples and their drift.
    parts = []
    for channels, rows, complete in samples.complete_parts():
        for own in members(degrees[channels]):
            degree = degrees[channels[own[0]]]
            part = _Part(complete, own, regressors[:, rows], degree, family, settings.noise_order)
            parts.append((channels[part.channels], part))
    totals = np.zeros(len(samples.y))
    for channels, part in parts:
        totals[channels] = part.sizes
    varying_channels(totals, totals, samples)
    if not any(part.estimable.any() for _, part in parts):
        refuse_no_trace(samples)
    parts = [(channels, part) for channels, part in parts if len(channels)]

    # Test for a response, allowing for the scan.
    trials = _independent_trials(parts[0][1].plain.grams[0], family)
    for channels, part in parts:
        found.p[channels] = np.minimum(trials * part.scan_whitened(), 1)
    found.q[:] = fdr_p_values(found.p)
    responds = found.q <= fdr

    # Refine the channels that respond. The others get amplitudes at the typical response.
    chosen = np.concatenate([part.best[responds[channels]] for channels, part in parts])
    typical = int(np.bincount(chosen, minlength=1).argmax())
    with progress_bar(total=len(responds), description="Channels", progress=progress) as bar:
        for channels, part in parts:
            for own in part.blocks(responds[channels]):
                part.fit(own, None if responds[channels[own[0]]] else typical, found, channels[own])
                bar.update(len(own))
    space = family.space
    ends = (space.values(theta).tolist() for theta in family.limits())
    return found, dict(zip(space.names, zip(*ends, strict=True), strict=True))


def _empty(n_channels: int, n_parameters: int, k: int) -> MapEstimates:
    shapes = {
        "shapes": (n_parameters + 2, 2),
        "peak_heights": (k, 2),
        "amplitudes": (k,),
        "amplitude_covariance": (k, k),
    }
    names = [field.name for field in fields(MapEstimates)]
    return MapEstimates(*(np.full((n_channels, *shapes.get(name, ())), np.nan) for name in names))


class _Part:
    """Channels without gaps that share a drift: by least squares, and whitened in groups."""

    def __init__(
        self,
        samples: Samples,
        channels: IntArray,
        regressors: FloatArray,
        degree: int,
        family: ReducedFamily,
        order: int | None,
    ) -> None:
        self.samples = samples
        self.family = family
        self.position = samples.stretches[0][:1]
        self.degrees = np.array([degree])
        self.n = n = len(samples.times)
        self.odds = np.exp(np.minimum(2 * family.space.costs(family.grid)[0] / n, 30))
        self.drift = Drift(samples, self.degrees, Whitener.none(n))
        self.X = X = self.drift.remove(regressors)
        gram = X @ X.T
        basis = voxels.scan_basis(gram, family.grid_weights)

        # A condition has an amplitude if neither drift nor the others can stand for it.
        k = len(basis.roots)
        starting = np.kron(np.eye(k), family.grid_weights[0])
        sizes = np.linalg.norm(starting @ regressors, axis=1, keepdims=True)
        first = starting @ X / np.where(sizes > 0, sizes, 1)
        values, vectors = np.linalg.eigh(first @ first.T)
        self.estimable = np.sum(vectors[:, values > 1e-12] ** 2, axis=1) > 1 - 1e-3
        self.n_fitted = int(np.sum(values > 1e-12)) + len(family.space.names)
        self.freedom = max(n - self.drift.rank[0] - self.n_fitted, 1)
        #: Sets the blocks of a descent, which are large, as each of its steps has a fixed cost.
        self.fit_size = len(X) * k * (1 + len(family.space.names)) // 64 + 1

        self._project(channels, gram)
        if len(self.channels):
            self._estimate_noise(basis, order)

    def _project(self, channels: IntArray, gram: FloatArray) -> None:
        """Keep the channels that hold more than drift, with their products with the regressors."""
        n = self.n

        # Without drift and at unit size, single precision holds the channels well enough.
        self.y = np.empty((len(channels), n), np.float32)
        whole, variances, totals = np.empty((3, len(channels)))
        for block in blocks(len(channels), n):
            y = np.ascontiguousarray(self.samples.y[channels[block]], dtype=float)
            whole[block] = np.vecdot(y, y)
            variances[block] = whole[block] - (y @ np.ones(n)) ** 2 / n
            y = self.drift.remove(y)
            totals[block] = np.vecdot(y, y)
            self.y[block] = np.multiply(y, 1 / (np.sqrt(totals[block, None]) + 1e-300), out=y)
        kept = totals > TUNING.flat * whole
        if not kept.all():
            self.y = self.y[kept]
        self.channels = channels[kept]
        self.sizes = np.sqrt(totals[kept])
        self.variances = variances[kept] / totals[kept]
        count = len(self.y)
        products = self.y @ self.X.T.astype(np.float32)
        self.plain = Projected(gram[None], np.zeros(count, np.intp), products, np.ones(count))

    def _estimate_noise(self, basis: voxels.ScanBasis, order: int | None) -> None:
        """Fit by least squares, and estimate each channel's noise from its residuals."""
        plain = self.plain
        self.plain_best, self.plain_left = voxels.scan(
            basis, plain.products, plain.totals, self.odds
        )
        self.estimator = estimator = NoiseEstimator(self.position, order)
        sums = np.empty((len(self.y), estimator.highest + 1))
        self.least = np.empty(len(self.y))

        # Where a response is possible, a rough fit could tip the choice of the noise's order.
        ratio = (1 / self.plain_left - 1) * self.freedom / self.n_fitted
        possible = ratio > fdtri(self.n_fitted, self.freedom, TUNING.possible_response)
        gains = np.where(possible, TUNING.residual_gain, np.inf)
        for own in blocks(len(self.y), self.fit_size):
            fits = self._descend(plain.take(own), self.plain_best[own], gains[own])
            sums[own], self.least[own] = self._lagged_sums(self.y[own], fits), fits.squares

        # See what the drift, and then the response at each point of the grid, take of white noise.
        probes = estimator.probes()
        self.of_drift = estimator.leverage(self.drift.fitted(probes), self.drift.rank)
        self.of_response = np.zeros((len(basis.weights), self.of_drift.size))
        X = self.X.reshape(len(basis.roots), -1, self.n)
        columns = basis.roots.transpose(2, 0, 1) @ (basis.weights @ X).swapaxes(0, 1)
        used = np.unique(self.plain_best)
        for points in (used[block] for block in blocks(len(used), probes.size)):
            absorbed = probes[:, 0] @ columns[points].mT @ columns[points]
            self.of_response[points] = estimator.leverage(absorbed.swapaxes(0, 1), self.n_fitted)
        typical = np.bincount(self.plain_best, self.plain_left**-4).argmax()
        self.typical_signal = columns[typical].sum(axis=0)
        kernel = self.family.space.kernel(self.family.grid[typical])
        self.trials = None if order == 0 else Trials.of_response(self.samples, kernel)

        # Fit the noise, and find how much of it a fitted signal holds.
        self.partial = np.zeros((len(self.y), estimator.highest))
        self.innovations, self.signal_error = np.empty((2, len(self.y)))
        for own in blocks(len(self.y), estimator.highest + 1):
            leverage = self.of_response[self.plain_best[own]]
            noise = estimator.fit(sums[own], self.of_drift + leverage)
            self.partial[own, : noise.partial.shape[1]] = noise.partial
            self.innovations[own] = noise.innovation_variance
            self.signal_error[own] = estimator.weigh(noise, leverage, np.ones(leverage.shape[1]))
        self.orders = np.count_nonzero(self.partial, axis=1)

    def _lagged_sums(self, y: FloatArray, fits: Fits) -> FloatArray:
        """Return the `lagged_sums` of what fits leave of their channels."""
        signals, X = fits.signals(), self.X.astype(np.float32)
        sums = np.vstack(
            [
                self.estimator.lagged_sums(y[own] - signals[own] @ X)
                for own in blocks(len(y), self.n)
            ]
        )
        sums[:, 0] += 1e-6  # single precision leaves as much
        return sums

    def scan_whitened(self) -> FloatArray:
        """Whiten and scan each group of like noise. Returns p-values that ignore the scan."""
        self.labels, partials, self.unlike = _like_noises(self.partial[:, : self.orders.max()])
        self.whiteners = []
        grams = np.empty((len(partials), *self.plain.grams.shape[1:]))
        products = np.empty_like(self.plain.products)
        totals, left = np.empty((2, len(self.y)))
        self.best = np.empty(len(self.y), np.intp)
        self.trusted = np.ones(len(self.y), bool)
        for label, own in enumerate(members(self.labels)):
            whiten = Whitener(np.trim_zeros(partials[label], "b")[None], self.position)
            self.whiteners.append(whiten)
            if whiten.order > 1 and leans_on_stop_band(self.typical_signal[None], whiten):
                self.trusted[own] = False
            drift = Drift(self.samples, self.degrees, whiten)
            X = drift.remove(whiten(self.X[:, None]))[:, 0]
            grams[label], columns = X @ X.T, X.T.astype(np.float32)
            for block in blocks(len(own), self.n // 2):
                y = whiten(self.y[own[block], None])[:, 0]
                products[own[block]] = y @ columns
                totals[own[block]] = drift.left(y)
            basis = voxels.scan_basis(grams[label], self.family.grid_weights)
            self.best[own], left[own] = voxels.scan(basis, products[own], totals[own], self.odds)
        self.white = Projected(grams, self.labels, products, totals)

        # Where whitening cannot be trusted, least squares is judged against the noise it meets.
        self.best = np.where(self.trusted, self.best, self.plain_best)
        freedom = np.maximum(self.freedom - self.orders, 1)
        ratio = np.where(
            self.trusted,
            (1 / left - 1) * freedom / self.n_fitted,
            (1 - self.plain_left) / self.signal_error,
        )
        # An estimated autoregression costs degrees of freedom, as in `doubt_of_noise`.
        p: FloatArray = fdtrc(self.n_fitted, freedom / (1 + 2 * self.orders), ratio)
        return p

    def blocks(self, responds: BoolArray) -> Iterator[IntArray]:
        """Yield blocks of channels that all respond or all do not, sorted by their group."""
        by_group = np.argsort(self.labels, kind="stable")
        for chosen in (by_group[responds[by_group]], by_group[~responds[by_group]]):
            for block in blocks(len(chosen), self.fit_size):
                yield chosen[block]

    def fit(self, own: IntArray, held: int | None, found: MapEstimates, rows: IntArray) -> None:
        """Fit a block into some rows of `found`: freely, or at a `held` point of the grid."""
        sound = self.trusted[own]
        if held is None:
            fits = self._descend(self.white.take(own), self.best[own])
            self._finish_alone(own, fits, np.flatnonzero(self.unlike[own] & sound))
        else:
            start = np.full(len(own), held)
            fits = voxels.regress_on_grid(self.white.take(own), self.family, start, self.n)
        plain_squares = self._plain_squares(own, fits)
        if held is None:
            # A signal that whitening moved by a standard error leaves other noise.
            moved = np.flatnonzero(sound & (plain_squares > (1 + 1 / self.n) * self.least[own]))
            self._settle_noise(own, fits, moved)
            plain_squares[moved] = self._plain_squares(own[moved], fits.take(moved))
        self._record(found, rows, own, fits, plain_squares, responding=held is None, whitened=True)

        # As in `fit_known`, whitening may not move the signal further than noise explains.
        if held is None:
            excess = plain_squares - self.least[own]
            sound &= excess < TUNING.most_disagreement * self.signal_error[own]
        if sound.all():
            return
        own, rows = own[~sound], rows[~sound]
        if held is None:
            fits = self._descend(self.plain.take(own), self.plain_best[own])
        else:
            fits = voxels.regress_on_grid(self.plain.take(own), self.family, start[~sound], self.n)
        self._record(found, rows, own, fits, fits.squares, responding=held is None, whitened=False)

    def _descend(
        self, data: Projected, start: IntArray, gain: FloatArray | float = TUNING.voxel_gain
    ) -> Fits:
        """Refine responses from points of the grid."""

        def regress_at(some: IntArray, theta: FloatArray) -> Fits:
            return voxels.regress(data.take(some), self.family, theta, self.n)

        fits = voxels.regress_on_grid(data, self.family, start, self.n)
        return voxels.refine(fits, regress_at, self.family, gain)

    def _plain_squares(self, own: IntArray, fits: Fits) -> FloatArray:
        """Return the sums of squares that fits leave, without whitening."""
        signals = fits.signals()
        misfit = signals @ self.plain.grams[0].astype(np.float32) - 2 * self.plain.products[own]
        return np.asarray(1 + np.vecdot(signals, misfit), float).clip(0)

    def _settle_noise(self, own: IntArray, fits: Fits, places: IntArray) -> None:
        """Estimate noise and response in turn, as `fit_known` does, in some of the fits."""
        for _ in range(TUNING.most_rounds):
            if not len(places):
                break
            some = own[places]
            sums = self._lagged_sums(self.y[some], fits.take(places))
            new = self.estimator.fit(sums, self.of_drift + self.of_response[self.plain_best[some]])
            partial = np.pad(new.partial, ((0, 0), (0, sums.shape[1] - 1 - new.partial.shape[1])))
            moved = self.n * noise_change(partial, self.partial[some]) >= TUNING.settled
            self.partial[some[moved]] = partial[moved]
            self.orders[some] = np.count_nonzero(self.partial[some], axis=1)
            places = places[moved]
            self._finish_alone(own, fits, places)

    def _finish_alone(self, own: IntArray, fits: Fits, chosen: IntArray) -> None:
        """Go on with some of the fits under their channels' own noise, one order at a time."""
        for alike in members(self.orders[own[chosen]]):
            for block in blocks(len(alike), self.n):
                places = chosen[alike[block]]
                fits.put(places, self._descend_alone(own[places], fits.theta[places]))

    def _descend_alone(self, own: IntArray, start: FloatArray) -> Fits:
        """Refine channels of one order, each whitened by its own noise."""
        k = len(self.estimable)

        def regress_at(some: IntArray, theta: FloatArray) -> Fits:
            partial = self.partial[own[some], : self.orders[own[0]]]
            whiten = Whitener(partial, np.broadcast_to(self.position, (len(some), self.n)))
            jets = self.family.weights(theta)

            # Whiten the regressors, their derivatives and the channel: (series, channels, samples).
            columns = jets.swapaxes(0, 1)[:, None] @ self.X.reshape(k, -1, self.n)
            series = np.vstack([*columns, self.y[own[some]][None]])
            white = Drift(self.samples, self.degrees, whiten).remove(whiten(series)).swapaxes(0, 1)
            inner = white @ white.mT
            gram = inner[:, :-1, :-1].reshape(len(some), len(columns), k, len(columns), k)
            products = inner[:, -1, :-1].reshape(len(some), -1, k)
            return voxels.solve(self.family, theta, jets, gram, products, inner[:, -1, -1], self.n)

        return voxels.refine(regress_at(np.arange(len(own)), start), regress_at, self.family)

    def _scatter(self, own: IntArray, fits: Fits, *, whitened: bool) -> voxels.Scatter | None:
        """Sum the scores of each stretch, in the channels whose single trials can be seen."""
        n_events = self.samples.stimulus.events.shape[1]
        if self.trials is None or not n_events:
            return None
        ratios = (fits.totals / fits.squares - 1) * self.freedom / n_events
        chosen = np.flatnonzero(ratios > TUNING.visible_trial**2)
        k, n_rows = len(self.estimable), fits.jets.shape[1]
        sums = np.empty((len(chosen), n_rows * k, len(self.trials.firsts)))
        signals, plain = fits.signals(), self.X.astype(np.float32)
        stretches = np.eye(len(self.trials.firsts), dtype=np.float32)[self.trials.stretch]
        for alike in members(self.labels[own[chosen]]):
            # Express the regressors as weights on the innovations of the group's noise.
            whiten = self.whiteners[self.labels[own[chosen[alike[0]]]]]
            drift = Drift(self.samples, self.degrees, whiten) if whitened else self.drift
            X = drift.remove(whiten(self.X[:, None])) if whitened else whiten.colour(self.X[None])
            X = np.hstack([*X.reshape(k, -1, self.n)], dtype=np.float32)
            for block in blocks(len(alike), k * n_rows * self.n // 4, least=1):
                some = chosen[alike[block]]
                residuals = self.y[own[some]] - signals[some] @ plain
                scores = fits.jets[some].reshape(-1, len(X)) @ X
                scores = scores.reshape(len(some), -1, self.n)
                scores *= drift.remove(whiten(residuals[:, None])).astype(np.float32)
                totals = scores.reshape(-1, self.n) @ stretches
                sums[alike[block]] = totals.reshape(len(some), n_rows * k, -1)
        return voxels.Scatter(self.trials, chosen, sums * np.sqrt(self.n / self.freedom))

    def _record(
        self,
        found: MapEstimates,
        rows: IntArray,
        own: IntArray,
        fits: Fits,
        plain_squares: FloatArray,
        *,
        responding: bool,
        whitened: bool,
    ) -> None:
        """Add the errors, and turn coordinates into parameters and measures."""
        family, space = self.family, self.family.space
        p = len(space.names)
        variance, meat = fits.squares / self.freedom, None
        if not whitened:
            variance = self.innovations[own]
            labels, group = np.unique(self.labels[own], return_inverse=True)
            coloured = (self.whiteners[label].colour(self.X[None])[0] for label in labels)
            meat = voxels.inner_products(np.array([X @ X.T for X in coloured]), group, fits.jets)
        variance = variance * doubt_of_noise(self.orders[own], self.freedom)
        scatter = self._scatter(own, fits, whitened=whitened) if responding else None
        covariance = voxels.covariances(fits, family, variance, self.n, meat, scatter)

        # A peak height is an amplitude times the highest response to one event.
        measures = family.measures(fits.theta if responding else fits.theta[:1])
        slopes = measures[:, 1:] * responding
        variances = np.einsum("vpm,vpm->vm", covariance[:, :p, :p] @ slopes, slopes)
        known = np.where(self.estimable, 1, np.nan)
        amplitudes, gains = fits.amplitudes * known, measures[:, 0, 2:]
        own_variances = np.einsum("vii->vi", covariance)
        mixed = np.einsum("vpk,vpk->vk", covariance[:, :p, p:], slopes[:, :, 2:])
        heights = gains**2 * own_variances[:, p:] + 2 * gains * amplitudes * mixed
        heights += amplitudes**2 * variances[:, 2:]
        sizes = self.sizes[own, None, None]
        found.amplitudes[rows] = sizes[:, 0] * amplitudes
        found.amplitude_covariance[rows] = sizes**2 * covariance[:, p:, p:] * np.outer(known, known)
        found.peak_heights[rows] = sizes * np.dstack([amplitudes * gains, np.sqrt(heights.clip(0))])
        found.r2[rows] = 1 - plain_squares / self.variances[own]
        found.partial_r2[rows] = 1 - fits.squares / fits.totals
        found.prewhitened[rows] = whitened & (self.orders[own] > 0)
        if not responding:
            return
        values = np.where(space.logged, np.exp(fits.theta * space.logged), fits.theta)
        variances = np.c_[own_variances[:, :p] * values ** (2 * space.logged), variances[:, :2]]
        variances[:, -1] *= space.logged.any()  # a lag alone leaves the width as it is

        # The fitted signal holds noise too, which says nothing about the shape.
        explained = (fits.totals - fits.squares).clip(1e-12)
        noise_share = self.n_fitted * fits.squares / self.freedom / explained
        variances /= np.maximum(1 - noise_share, 0.25)[:, None]
        errors = np.sqrt(np.where(variances > 0, variances, np.nan))
        found.shapes[rows] = np.dstack([np.c_[values, measures[:, 0, :2]], errors])
        found.at_bound[rows] = np.isnan(errors[:, :p]).any(axis=1)


def _like_noises(partial: FloatArray) -> tuple[IntArray, FloatArray, BoolArray]:
    """Sort channels into few groups of like noise.

    Returns their labels, each group's mean noise, and which channels are unlike their group.
    """
    points = np.c_[np.arctanh(partial), np.zeros(len(partial))]

    # Round to a fine lattice. One number stands for each cell, as sorting rows is slow.
    keys = np.rint(points / TUNING.noise_error) @ np.random.default_rng(0).random(points.shape[1])
    _, first, labels, counts = np.unique_all(keys)

    # The cell that is served worst founds a group, until the channels lie near enough to theirs.
    cells = points[first]
    nearest = np.zeros(len(cells), np.intp)
    distances = np.full(len(cells), np.inf)
    squares = np.vecdot(cells, cells)
    centre = counts.argmax()
    for group in range(TUNING.most_groups):
        own = squares - 2 * (cells @ cells[centre]) + squares[centre]
        nearest[own < distances] = group
        distances = np.minimum(own, distances)
        if counts @ distances < len(points) * TUNING.noise_error**2:
            break
        centre = np.argmax(counts * distances)
    labels = np.unique(nearest, return_inverse=True)[1][labels]
    sums = np.array([np.bincount(labels, column) for column in points.T]).T
    means = sums / np.bincount(labels)[:, None]
    gaps = points - means[labels]
    unlike = np.abs(gaps[:, 0]) > TUNING.own_first_order
    unlike |= np.linalg.norm(gaps[:, 1:], axis=1) > TUNING.own_later_orders
    return labels, np.tanh(means), unlike


def _independent_trials(gram: FloatArray, family: ReducedFamily) -> float:
    """Return the factor by which the scan raises a small p-value.

    Under noise alone, the best of a smooth family has the tail of a χ² with one more degree of
    freedom for each parameter, times a constant (Davies, 1987). Draws of white noise give that.
    """
    if not family.space.names:
        return 1.0
    basis = voxels.scan_basis(gram, family.grid_weights)
    values, vectors = np.linalg.eigh(gram)
    normals = np.random.default_rng(0).standard_normal((TUNING.null_draws, len(gram)))
    draws = normals * np.sqrt(values.clip(0)) @ vectors.T
    totals = np.full(len(draws), 1000.0 + len(gram))
    odds = np.exp(np.minimum(2 * family.space.costs(family.grid)[0] / totals[0], 30))
    explained = (1 - voxels.scan(basis, draws, totals, odds)[1]) * totals
    freedom = np.count_nonzero(basis.roots[:, :, 0].any(axis=1)) + len(family.space.names)
    return float(0.02 / chdtrc(freedom, np.quantile(explained, 0.98)))
