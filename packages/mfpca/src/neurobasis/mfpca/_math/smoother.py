"""The smoother (PACE): a mean and a covariance by local lines, and then their components."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize_scalar

from neurobasis.core.linalg import weighted_eigh
from neurobasis.core.memory import require_memory
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca._math.basis import Basis, trapezoid_weights
from neurobasis.mfpca._math.conditioning import Conditioner
from neurobasis.mfpca._math.factors import FactorModel, FitFailure, balancing_weights
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.tuning import TUNING

_CHUNK = 2048  # rows whose kernels are formed at once


class Mean(NamedTuple):
    """The smoothed mean."""

    on_grid: FloatArray  # (nodes, channels)
    residuals: FloatArray  # (rows, channels)
    counts: IntArray  # (nodes, channels): the observations in each window


class SmootherFit(NamedTuple):
    """The model, and what it was made from."""

    model: FactorModel
    smoothed: FloatArray  # the covariance before projection, of side channels × nodes
    spectrum: FloatArray  # its weighted eigenvalues, the negative ones too
    mean_counts: IntArray  # the observations in each window of the mean
    pair_counts: IntArray  # the pairs in each window of the covariance


@dataclass(frozen=True)
class Smoother:
    """The smoother's steps, with the settings that all candidate bandwidths share."""

    grid: FloatArray
    names: tuple[str, ...]  # of the channels, for messages
    weights: FloatArray | None  # None balances the channels' variances
    by_curve: bool  # whether each curve, and not each observation, has equal weight
    psd: str  # "project" removes negative eigenvalues, and "error" refuses them

    def mean(self, sample: Sample, bandwidth: float) -> Mean:
        """Smooth the mean."""
        return Mean(*smooth_mean(sample, self.grid, bandwidth, self.names, self.by_curve))

    def covariances(
        self, sample: Sample, means: list[Mean], bandwidth: float
    ) -> tuple[FloatArray, IntArray]:
        """Smooth the covariance about each of several means."""
        residuals = np.stack([mean.residuals for mean in means])
        return smooth_covariances(
            sample, residuals, self.grid, bandwidth, self.names, self.by_curve
        )

    def project(
        self, mean: Mean, smoothed: FloatArray, error: FloatArray
    ) -> tuple[FactorModel, FloatArray]:
        """Return the model without the negative eigenvalues, and the spectrum with them."""
        weights = self.weights
        if weights is None:
            weights = balancing_weights(np.nanmean(np.square(mean.residuals), axis=0))
        spectrum, functions = weighted_eigh(
            smoothed, np.outer(weights, trapezoid_weights(self.grid)).ravel()
        )
        if self.psd == "error" and spectrum[-1] < -TUNING.psd_tolerance * np.abs(spectrum).max():
            raise FitFailure(
                f"The smoothed covariance has the eigenvalue {spectrum[-1]:.3g} beside a largest "
                f"of {spectrum[0]:.3g}. Use psd='project' to remove the negative ones.",
                "psd_failure",
            )

        # The model interpolates linearly between the nodes.
        values = spectrum[spectrum > 0]
        loadings = functions[:, : len(values)] * np.sqrt(values)
        loadings = loadings.reshape(len(weights), len(self.grid), len(values))
        model = FactorModel(Basis(self.grid, 1), mean.on_grid.T, loadings, error, values, weights)
        return model, spectrum


@dataclass(frozen=True)
class SmootherSettings:
    """The checked settings of a smoother's fit."""

    smoother: Smoother
    mean_bandwidth: float
    covariance_bandwidth: float
    error: FloatArray  # (channels, channels)


def fit_smoother(sample: Sample, settings: SmootherSettings) -> SmootherFit:
    """Minimise kernel-weighted squares about each node, for the mean and for the covariance.

    The method is that of Yao, Müller and Wang (2005), on the block covariance of all channels.
    """
    smoother = settings.smoother

    # Fit a line to the observations near each time.
    mean = smoother.mean(sample, settings.mean_bandwidth)

    # Fit a plane to the products of residuals near each pair of times. Products within one row
    # hold the error, and are left out.
    (smoothed,), pair_counts = smoother.covariances(sample, [mean], settings.covariance_bandwidth)

    # Keep the components with positive eigenvalues.
    model, spectrum = smoother.project(mean, smoothed, settings.error)
    return SmootherFit(model, smoothed, spectrum, mean.counts, pair_counts)


def with_remedy(failure: FitFailure, sample: Sample, settings: SmootherSettings) -> FitFailure:
    """Add to a thin region's message the smallest bandwidth that would work."""
    smoother = settings.smoother
    attempt: Callable[[float], object]
    if failure.reason == "mean_support_failure":
        failed = settings.mean_bandwidth
        attempt = partial(smoother.mean, sample)
    elif failure.reason == "covariance_support_failure":
        failed = settings.covariance_bandwidth
        mean = smoother.mean(sample, settings.mean_bandwidth)
        attempt = partial(smoother.covariances, sample, [mean])
    else:
        return failure

    least = smallest_bandwidth(attempt, failed, float(np.ptp(smoother.grid)))
    if math.isnan(least):
        remedy = "No bandwidth would work: add curves, or"
    else:
        remedy = f"The smallest bandwidth that works is {least:g}. Use that, narrow the grid, or"
    message = f"{failure} {remedy} give no bandwidths to use the likelihood fit."
    return FitFailure(message, failure.reason)


def describe_repair(spectrum: FloatArray) -> dict[str, Any]:
    """Summarise what projection removed from a weighted spectrum."""
    negative = spectrum[spectrum < 0]
    removed, whole = float(np.linalg.norm(negative)), float(np.linalg.norm(spectrum))
    n_below = int(np.sum(negative < -TUNING.psd_tolerance * np.abs(spectrum).max()))
    return {
        "action": "project" if n_below else "none",
        "n_negative": len(negative),
        "n_below_tolerance": n_below,
        "lowest_eigenvalue": float(spectrum[-1]),
        "weighted_absolute": removed,
        "weighted_relative": removed / whole if whole else 0.0,
    }


def with_added_noise(model: FactorModel, amount: float) -> FactorModel:
    """Add ``amount``, in weighted units, to the error variance of every channel."""
    return replace(model, error=model.error + np.diag(amount / model.weights))


def best_added_noise(model: FactorModel, sample: Sample) -> float:
    """Return the added noise that minimises the loss of the given curves."""
    scale = float(np.mean(np.nanvar(sample.values, axis=0) * model.weights))
    conditioner = Conditioner(sample, model.basis)

    def loss(log_share: float) -> float:
        posterior = conditioner.posterior(with_added_noise(model, scale * np.exp(log_share)))
        return float(np.nanmean(posterior.loss(sample.sizes)))

    found = minimize_scalar(loss, bounds=(-16, 1), method="bounded", options={"xatol": 0.01})
    return float(scale * np.exp(found.x))


def smooth_mean(
    sample: Sample, grid: FloatArray, bandwidth: float, names: Sequence[str], by_curve: bool
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Return the mean on the grid, the residuals, and the number of points in each window."""
    mean = np.empty((len(grid), len(names)))
    counts = np.empty(mean.shape, np.intp)
    residuals = np.full_like(sample.values, np.nan)
    order = np.argsort(sample.times, kind="stable")
    for a, name in enumerate(names):
        rows = order[sample.observed[order, a]]
        times, values = sample.times[rows], sample.values[rows, a]
        weights = np.ones(len(rows))
        if by_curve:
            weights /= sample.counts[sample.curve[rows], a]

        # Smooth at the nodes for the mean, and at the observed times for the residuals.
        at = np.concatenate([grid, times])
        fitted, found = _local_line(times, values, weights, at, bandwidth)
        thin = np.isnan(fitted)
        if thin.any():
            worst = np.flatnonzero(thin)[found[thin].argmin()]
            raise FitFailure(
                f"mean_bandwidth={bandwidth:g} is too small near time {at[worst]:g}: the window "
                f"holds {found[worst]} observation(s) of {name!r}, and needs "
                f"{TUNING.min_points} at two or more distinct times.",
                "mean_support_failure",
            )
        mean[:, a], counts[:, a] = fitted[: len(grid)], found[: len(grid)]
        residuals[rows, a] = values - fitted[len(grid) :]
    return mean, residuals, counts


def _local_line(
    times: FloatArray, values: FloatArray, weights: FloatArray, at: FloatArray, bandwidth: float
) -> tuple[FloatArray, IntArray]:
    """Smooth sorted data by running sums of powers; NaN where a window is too thin.

    Powers about one origin would cancel badly. So time is cut into cells one bandwidth wide, and
    each of three sets of sums measures it from the centre of every third cell.
    """
    # Each target's window is the rows low:high.
    low = np.searchsorted(times, at - bandwidth, side="right")
    high = np.searchsorted(times, at + bandwidth, side="left")
    counts = np.maximum(high - low, 0)
    if counts.min() < TUNING.min_points:
        return np.where(counts < TUNING.min_points, np.nan, 0.0), counts

    # Running sums of w xᵖ and w y xᵖ, of shape (powers, 2, sets, rows + 1).
    unit = min(bandwidth, float(np.ptp(at)))
    origin = at.min()
    level = values.mean()
    x = ((times - origin) / unit - np.arange(3)[:, None] + 1) % 3 - 1.5
    terms = np.empty((5, 2, 3, len(times)))
    terms[0, 0], terms[0, 1] = weights, weights * (values - level)
    for p in range(1, 5):
        np.multiply(terms[p - 1], x, out=terms[p])
    running = np.zeros((5, 2, 3, len(times) + 1))
    np.cumsum(terms, axis=3, out=running[..., 1:])

    # Each window's sums, from the set that is centred on its target's cell.
    cell, within = np.divmod((at - origin) / unit, 1)
    frame = (cell % 3).astype(np.intp) * (len(times) + 1)
    flat = running.reshape(5, 2, -1)
    sums = flat.take(frame + high, axis=2) - flat.take(frame + low, axis=2)
    for p in range(1, 5):  # Move the origin to each target: the binomial theorem, in place.
        sums[p:] -= (within - 0.5) * sums[p - 1 : 4]

    # Apply the kernel 1 - x², and solve the 2 × 2 normal equations for the intercept.
    (s0, t0), (s1, t1), (s2, _) = sums[:3] - (unit / bandwidth) ** 2 * sums[2:]
    determinant = s0 * s2 - s1**2
    sound = (determinant > TUNING.flat_window * s0**2) & (times[high - 1] > times[low])
    return level + (s2 * t0 - s1 * t1) / np.where(sound, determinant, np.nan), counts


def smooth_covariances(
    sample: Sample,
    residuals: FloatArray,
    grid: FloatArray,
    bandwidth: float,
    names: Sequence[str],
    by_curve: bool,
) -> tuple[FloatArray, IntArray]:
    """Smooth the products of residuals from different rows of a curve.

    ``residuals`` has shape (sets, rows, channels); all sets share one design. Returns the block
    covariances, (sets, channels × nodes, channels × nodes), and the pairs in each window.
    """
    n_sets, _, n_channels = residuals.shape
    n_nodes = len(grid)
    require_memory(
        8.0 * n_channels * n_nodes * (n_sets + 2) * (3 * len(sample) + 6 * n_channels * n_nodes),
        f"Smoothing {n_channels} channels on {n_nodes} nodes",
        "Use a coarser grid.",
    )
    present = sample.observed.astype(float)
    weights = present
    if by_curve:
        m = np.maximum(sample.counts, 2)[sample.curve]
        weights = present / np.sqrt(m * (m - 1))

    # Gather the sums of the normal equations, and the number of pairs in each window.
    # Channels that are always observed together share one design.
    designs = 1 if sample.observed.all() else n_channels
    unit = min(bandwidth, float(np.ptp(grid)))
    design = _PairSums(len(sample), weights[None, :, :designs], n_nodes, powers=3)
    number = _PairSums(len(sample), present[None, :, :designs], n_nodes, powers=1)
    product = _PairSums(len(sample), np.nan_to_num(residuals) * weights, n_nodes, powers=2)
    for rows, nodes in _chunks(sample.times, grid, bandwidth):
        lag = sample.times[rows, None] - grid[nodes]
        kernels = np.empty((len(rows), 3, lag.shape[1]))  # K(lag) times lag⁰, lag¹ and lag²
        kernels[:, 0] = np.maximum(1 - np.square(lag / bandwidth), 0)
        lag /= unit
        kernels[:, 1] = kernels[:, 0] * lag
        kernels[:, 2] = kernels[:, 1] * lag
        design.add(sample.curve[rows], rows, nodes, kernels)
        product.add(sample.curve[rows], rows, nodes, np.ascontiguousarray(kernels[:, :2]))
        number.add(sample.curve[rows], rows, nodes, np.sign(kernels[:, :1]))

    # Fit a plane in each window of each pair of channels, and keep its intercept.
    blocks = np.empty((n_sets, n_channels, n_nodes, n_channels, n_nodes))
    counts = np.empty(blocks.shape[1:], np.intp)
    for a, b in combinations_with_replacement(range(n_channels), 2):
        if b < designs:
            pairs = np.rint(number.moment(a, b, 0, 0)[0]).astype(np.intp)
            (level, down, across), thin = _intercept_weights(design, a, b, pairs)
            if thin.any():
                s, t = np.argwhere(thin)[pairs[thin].argmin()]
                raise FitFailure(
                    f"covariance_bandwidth={bandwidth:g} is too small near times ({grid[s]:g}, "
                    f"{grid[t]:g}) of {names[a]!r} and {names[b]!r}: the window holds "
                    f"{pairs[s, t]} pair(s) from within a curve, and needs "
                    f"{TUNING.min_pairs} that are not in line.",
                    "covariance_support_failure",
                )
        surface = level * product.moment(a, b, 0, 0) + down * product.moment(a, b, 1, 0)
        surface += across * product.moment(a, b, 0, 1)
        if a == b:
            surface = (surface + surface.swapaxes(1, 2)) / 2
        blocks[:, a, :, b], blocks[:, b, :, a] = surface, surface.swapaxes(1, 2)
        counts[a, :, b], counts[b, :, a] = pairs, pairs.T
    side = n_channels * n_nodes
    return blocks.reshape(n_sets, side, side), counts.reshape(side, side)


class _PairSums:
    """Sums of ``u_j^a K_p(t_j) u_l^b K_q(t_l)`` over the rows ``j != l`` of each curve.

    The sum over all pairs is a product of per-curve sums, from which the terms with ``j = l``
    are taken away. So the pairs are never formed.
    """

    def __init__(self, n_curves: int, values: FloatArray, n_nodes: int, powers: int) -> None:
        self.values = values  # (sets, rows, channels)
        n_sets, _, n_channels = values.shape
        self.totals = np.zeros((n_curves, n_sets, n_channels, powers, n_nodes))
        # The terms with j = l, for each pair of channels and each (p, q) with p >= q.
        self.orders = [(p, q) for p, q in [(0, 0), (1, 0), (2, 0), (1, 1)] if p + q < powers]
        self.own = {
            (a, b): np.zeros((len(self.orders), n_sets, n_nodes, n_nodes))
            for a, b in combinations_with_replacement(range(n_channels), 2)
        }

    def add(self, curves: IntArray, rows: IntArray, nodes: slice, kernels: FloatArray) -> None:
        """Add some rows, given their curves and their kernels, (rows, powers, nodes)."""
        # Each curve's sums, by one sparse product.
        values = self.values[:, rows].swapaxes(0, 1)
        width = values[0].size
        present, index = np.unique(curves, return_inverse=True)
        columns = (index[:, None] * width + np.arange(width)).ravel()
        gather = sparse.csc_array(
            (values.ravel(), columns, np.arange(len(rows) + 1) * width),
            shape=(len(present) * width, len(rows)),
        )
        sums = gather @ kernels.reshape(len(rows), -1)
        self.totals[present, ..., nodes] += sums.reshape(-1, *values.shape[1:], *kernels.shape[1:])

        # Each row's product with itself.
        for (a, b), own in self.own.items():
            products = values[:, :, a] * values[:, :, b]
            if not products.any():
                continue
            scaled = [
                (products[:, :, None] * kernels[:, None, q]).reshape(len(rows), -1)
                for q in range(self.orders[-1][1] + 1)
            ]
            for total, (p, q) in zip(own, self.orders, strict=True):
                square = scaled[q].T @ kernels[:, p]  # Its axes are (set, node of q), node of p.
                total[:, nodes, nodes] += square.reshape(len(total), -1, square.shape[1]).mT

    def moment(self, a: int, b: int, p: int, q: int) -> FloatArray:
        """Return the sum for channels a, b and powers p, q, of shape (sets, nodes, nodes)."""
        own = self.own[a, b][self.orders.index((max(p, q), min(p, q)))]
        left, right = self.totals[:, :, a, p], self.totals[:, :, b, q]
        every: FloatArray = left.transpose(1, 2, 0) @ right.swapaxes(0, 1)
        every -= own if p >= q else own.mT
        return every


def _chunks(times: FloatArray, grid: FloatArray, h: float) -> Iterator[tuple[IntArray, slice]]:
    """Yield rows that are close in time, with the nodes whose windows they can reach."""
    order = np.argsort(times, kind="stable")
    for rows in np.array_split(order, math.ceil(len(order) / _CHUNK)):
        low = np.searchsorted(grid, times[rows[0]] - h)
        high = np.searchsorted(grid, times[rows[-1]] + h, side="right")
        if high > low:
            yield rows, slice(low, high)


def _intercept_weights(
    design: _PairSums, a: int, b: int, pairs: IntArray
) -> tuple[tuple[FloatArray, FloatArray, FloatArray], BoolArray]:
    """Return the first row of each node's inverse 3 × 3 design, and where there is none."""
    total = design.moment(a, b, 0, 0)[0]
    total = np.where((pairs >= TUNING.min_pairs) & (total > 0), total, np.nan)

    # The weighted means of the two lags, and then their covariances.
    s, t, ss, st, tt = (
        design.moment(a, b, p, q)[0] / total for p, q in [(1, 0), (0, 1), (2, 0), (1, 1), (0, 2)]
    )
    ss, st, tt = ss - s * s, st - s * t, tt - t * t
    determinant = ss * tt - st**2
    sound = (determinant > TUNING.flat_window * (ss + tt)) & (ss + tt > TUNING.flat_window)
    determinant = np.where(sound, determinant, np.nan)

    # The intercept is the mean product, less the slopes times the mean lags.
    down, across = (st * t - tt * s) / determinant, (st * s - ss * t) / determinant
    return ((1 - down * s - across * t) / total, down / total, across / total), ~sound


def smallest_bandwidth(attempt: Callable[[float], object], failed: float, span: float) -> float:
    """Find, to two digits, the least bandwidth at which ``attempt`` succeeds; NaN if none does."""

    def works(bandwidth: float) -> bool:
        try:
            attempt(bandwidth)
        except FitFailure:
            return False
        return True

    # Bisect the logarithm, and round up.
    low, high = failed, 2 * span
    if not works(high):
        return math.nan
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        if works(middle):
            high = middle
        else:
            low = middle
    step = 10.0 ** (math.floor(math.log10(high)) - 1)
    return math.ceil(high / step) * step
