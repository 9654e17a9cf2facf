"""A response of its own for each of very many channels."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, fdtrc

from neurobasis.core.inference import fdr_p_values
from neurobasis.core.parallel import progress_bar
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families.response import Response

from . import voxels
from .drift import Drift, drift_degrees
from .family import ReducedFamily
from .noise import Bands, Whitener, doubt_of_noise, highest_order, lagged_sums, leans_on_stop_band
from .samples import KnownSettings, Samples, blocks, members, refuse_no_trace, varying_channels
from .space import SearchSpace
from .tuning import TUNING
from .voxels import Projected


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
            for own, estimates in part.fit(responds[channels], typical):
                for name, values in estimates.items():
                    getattr(found, name)[channels[own]] = values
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


class _Group(NamedTuple):
    """Channels that are whitened alike."""

    whiten: Whitener
    #: False if whitening would lean on a stop band.
    trusted: bool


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
        self.regressors = regressors
        self.degrees = np.array([degree])
        self.n = n = len(samples.times)
        self.odds = np.exp(np.minimum(2 * family.space.costs(family.grid)[0] / n, 30))
        self.drift = Drift(samples, self.degrees, Whitener.none(n))
        self.X = X = self.drift.remove(regressors)
        gram = X @ X.T
        basis = voxels.scan_basis(gram, family.grid_weights)

        # A condition has an amplitude if neither drift nor the others can stand for it.
        k = len(basis.roots)
        self.starting = np.kron(np.eye(k), family.grid_weights[0])
        sizes = np.linalg.norm(self.starting @ regressors, axis=1, keepdims=True)
        first = self.starting @ X / np.where(sizes > 0, sizes, 1)
        values, vectors = np.linalg.eigh(first @ first.T)
        self.estimable = np.sum(vectors[:, values > 1e-12] ** 2, axis=1) > 1 - 1e-3
        self.n_fitted = np.count_nonzero(values > 1e-12) + len(family.space.names)
        self.freedom = max(n - self.drift.rank[0] - self.n_fitted, 1)

        self._scan_plain(channels, basis, gram, order)

    def _scan_plain(
        self, channels: IntArray, basis: voxels.ScanBasis, gram: FloatArray, order: int | None
    ) -> None:
        """Scan by least squares, and estimate each channel's noise from its residuals."""
        n, X = self.n, self.X

        # Without drift and at unit size, single precision holds the channels well enough.
        self.y = np.empty((len(channels), n), np.float32)
        whole, variances, totals = np.empty((3, len(channels)))
        for block in blocks(len(channels), n):
            y = np.asarray(self.samples.y[channels[block]], dtype=float)
            whole[block] = np.vecdot(y, y)
            variances[block] = whole[block] - (y @ np.ones(n)) ** 2 / n
            y = self.drift.remove(y)
            totals[block] = np.vecdot(y, y)
            np.divide(y, np.sqrt(totals[block, None]) + 1e-300, out=self.y[block])
        kept = totals > TUNING.flat * whole
        if not kept.all():
            self.y = self.y[kept]
        self.channels = channels[kept]
        self.sizes = np.sqrt(totals[kept])
        self.variances = variances[kept] / totals[kept]
        count = len(self.y)
        X32 = X.astype(np.float32)
        self.plain = Projected(gram[None], np.zeros(count, np.intp), self.y @ X32.T, np.ones(count))
        if not count:
            return

        products = self.plain.products
        self.plain_best, self.plain_left = voxels.scan(basis, products, np.ones(count), self.odds)
        lags = highest_order(n, order)
        sums = np.empty((count, lags + 1))
        vectors = basis.vectors(X)
        vectors32 = vectors.astype(np.float32)
        for block in blocks(count, n):
            own = vectors32[self.plain_best[block]]
            fitted = np.einsum("vk,vkn->vn", np.vecdot(own, self.y[block, None]), own)
            sums[block] = lagged_sums(np.subtract(self.y[block], fitted, out=fitted), lags)

        # The fit takes noise where drift, the typical response and its derivatives have power.
        bands = Bands(n, TUNING.bands // 2)
        typical = np.bincount(self.plain_best, self.plain_left**-4).argmax()
        power = bands.power(vectors[typical])
        power /= power.sum() or 1
        sums[:, 0] += 1e-6  # single precision leaves as much
        self.noise = bands.noise(sums, self.drift.leverage(bands) + self.n_fitted * power, order)
        self.orders = np.count_nonzero(self.noise.partial, axis=1)
        self.signal_error = self.n_fitted * bands.weigh(self.noise, power)
        self.typical_signal = vectors[typical].sum(axis=0)

    def scan_whitened(self) -> FloatArray:
        """Whiten and scan each group of like noise. Returns p-values that ignore the scan."""
        labels, partials = _like_noises(self.noise.partial)
        position = self.samples.stretches[0][:1]
        self.groups = []
        grams = np.empty((len(partials), *self.plain.grams.shape[1:]))
        products = np.empty_like(self.plain.products)
        totals, left = np.empty((2, len(labels)))
        self.best = np.empty(len(labels), np.intp)
        for label, own in enumerate(members(labels)):
            partial = np.trim_zeros(partials[label], "b")[None]
            whiten = Whitener(partial, position)
            trusted = whiten.order < 2 or not leans_on_stop_band(
                self.typical_signal[None], whiten, TUNING.mapped_stop_band
            )
            self.groups.append(_Group(whiten, trusted))
            drift = Drift(self.samples, self.degrees, whiten)
            X = drift.remove(whiten(self.regressors[:, None]))[:, 0]
            grams[label] = X @ X.T
            for block in blocks(len(own), self.n // 2):
                y = whiten(self.y[own[block], None])[:, 0]
                products[own[block]] = y @ X.T.astype(np.float32)
                totals[own[block]] = drift.left(y)
            basis = voxels.scan_basis(grams[label], self.family.grid_weights)
            self.best[own], left[own] = voxels.scan(basis, products[own], totals[own], self.odds)
        self.labels = labels
        self.white = Projected(grams, labels, products, totals)

        # Where whitening cannot be trusted, least squares is judged against the noise it meets.
        self.trusted = np.array([group.trusted for group in self.groups])[labels]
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

    def fit(self, responds: BoolArray, typical: int) -> Iterator[tuple[IntArray, dict[str, Any]]]:
        """Yield blocks of channels with their estimates."""
        size = self.X.shape[0] * len(self.estimable) * (1 + len(self.family.space.names))
        by_group = np.argsort(self.labels, kind="stable")
        for responding in (True, False):
            chosen = by_group[responds[by_group] == responding]
            for block in blocks(len(chosen), size // 64 + 1):
                own = chosen[block]
                start = self.best[own] if responding else np.full(len(own), typical)
                fits = self._descend(self.white.take(own), start, responding)
                plain_squares = self._plain_squares(own, fits)

                # As in `fit_known`, whitening may not move the signal further than noise explains.
                excess = plain_squares - self.plain_left[own]
                sound = self.trusted[own]
                if responding:
                    sound = sound & (excess < TUNING.most_disagreement * self.signal_error[own])
                estimates = self._estimates(own, fits, plain_squares, responding, whitened=True)
                yield own[sound], {name: values[sound] for name, values in estimates.items()}
                if len(own := own[~sound]):
                    start = self.plain_best[own] if responding else start[~sound]
                    fits = self._descend(self.plain.take(own), start, responding)
                    yield own, self._estimates(own, fits, fits.squares, responding, whitened=False)

    def _descend(self, data: Projected, start: IntArray, responding: bool) -> voxels.Fits:
        """Refine responses, or regress on those at the start."""
        solve = voxels.refine if responding else voxels.regress_on_grid
        return solve(data, self.family, start, self.n)

    def _plain_squares(self, own: IntArray, fits: voxels.Fits) -> FloatArray:
        """Return the sums of squares that fitted signals leave, without whitening."""
        amplitudes = fits.amplitudes.astype(np.float32)
        signal = (amplitudes[:, :, None] * fits.jets[:, :1]).reshape(len(own), -1)
        weights = signal @ self.plain.grams[0].astype(np.float32)
        weights -= 2 * self.plain.products[own]
        squares: FloatArray = (1 + np.vecdot(signal, weights).astype(float)).clip(0)
        return squares

    def _estimates(
        self,
        own: IntArray,
        fits: voxels.Fits,
        plain_squares: FloatArray,
        responding: bool,
        *,
        whitened: bool,
    ) -> dict[str, NDArray[Any]]:
        """Add the errors, and turn coordinates into parameters and measures."""
        family, space = self.family, self.family.space
        p = len(space.names)
        variance, meat = fits.squares / self.freedom, None
        if not whitened:
            variance = self.noise.innovation_variance[own]
            labels, group = np.unique(self.labels[own], return_inverse=True)
            coloured = (self.groups[label].whiten.colour(self.X[None])[0] for label in labels)
            meat = voxels.inner_products(np.array([X @ X.T for X in coloured]), group, fits.jets)
        variance = variance * doubt_of_noise(self.orders[own], self.freedom)
        covariance = voxels.covariances(fits, family, variance, self.n, meat)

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
        totals = (self.white if whitened else self.plain).totals[own]
        sizes = self.sizes[own, None, None]
        estimates = {
            "amplitudes": sizes[:, 0] * amplitudes,
            "amplitude_covariance": sizes**2 * covariance[:, p:, p:] * np.outer(known, known),
            "peak_heights": sizes
            * np.stack([amplitudes * gains, np.sqrt(heights.clip(0))], axis=-1),
            "r2": 1 - plain_squares / self.variances[own],
            "partial_r2": 1 - fits.squares / totals,
            "prewhitened": whitened & (self.orders[own] > 0),
        }
        if responding:
            values = np.where(space.logged, np.exp(fits.theta * space.logged), fits.theta)
            variances = np.c_[own_variances[:, :p] * values ** (2 * space.logged), variances[:, :2]]

            # The fitted signal holds noise too, which says nothing about the shape.
            share = (
                self.n_fitted * fits.squares / self.freedom / (totals - fits.squares).clip(1e-12)
            )
            variances /= np.maximum(1 - share, 0.25)[:, None]
            errors = np.sqrt(np.where(variances > 0, variances, np.nan))
            estimates["shapes"] = np.stack([np.c_[values, measures[:, 0, :2]], errors], axis=-1)
            estimates["at_bound"] = np.isnan(errors[:, :p]).any(axis=1)
        return estimates


def _like_noises(partial: FloatArray) -> tuple[IntArray, FloatArray]:
    """Sort channels into few groups of like noise. Returns labels, and each group's mean noise."""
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
    return labels, np.tanh(sums / np.bincount(labels)[:, None])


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
