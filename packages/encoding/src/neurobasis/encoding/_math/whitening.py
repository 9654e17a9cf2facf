"""Whitening: autoregressive noise, its filter, and the spectra of the filtered design.

One eigendecomposition for each theta gives the likelihood and the fit of every alpha, for any
number of responses.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh

from neurobasis.core.typing import Array, FloatArray, IntArray

from .settings import CONSTANTS
from .splits import Split
from .workspace import Workspace, mix, on_host, thin_product

#: The noise's autocorrelation at the lags 1, 2, ..., up to the order of its model.
Noise = tuple[float, ...]
WHITE: Noise = ()
Theta = tuple[float, ...]

#: Values that are whitened at once: on a processor few enough for its cache, and on a GPU.
_TILE_VALUES = 2**16
_TILE_VALUES_GPU = 2**24


def time_of_rows(rows: IntArray, runs: IntArray | None) -> IntArray:
    """Place rows on one clock, on which runs lie far apart even if their rows are interleaved."""
    if runs is None:
        return rows
    ranks = np.argsort(np.argsort(runs, kind="stable"))
    return np.asarray(ranks[rows] + runs[rows] * len(runs))


def in_time(rows: IntArray, runs: IntArray | None) -> tuple[IntArray, IntArray]:
    """Return the order of `rows` in time, and then how many precede each without a gap."""
    times = time_of_rows(rows, runs)
    order = np.argsort(times)
    follows = np.r_[False, np.diff(times[order]) == 1]
    positions = np.arange(len(rows))
    return order, positions - np.maximum.accumulate(np.where(follows, 0, positions))


def estimate_noise(space: Workspace, residuals: Array, rows: IntArray) -> Noise:
    """Pool the autocorrelation of (responses, rows) residuals, each of which counts equally.

    The order of the model minimises the Bayesian information criterion.
    """
    xp = space.xp
    order, before = in_time(rows, space.problem.runs)
    residuals = space.take(residuals, order, axis=1)
    norms = xp.linalg.vector_norm(residuals, axis=1, keepdims=True)
    unit = residuals / xp.where(norms > 0, norms, xp.ones_like(norms))

    # Sums over the pairs within a stretch give a sequence that is positive semi-definite.
    correlations = []
    for lag in range(1, min(CONSTANTS.noise_order, int(before.max())) + 1):
        products = on_host(xp.mean(unit[:, lag:] * unit[:, :-lag], axis=0))
        correlations.append(float(products[before[lag:] >= lag].sum()))

    n_values = residuals.shape[0] * len(rows)
    _, variances = _predictors(tuple(correlations))
    criterion = n_values * np.log(variances) + np.arange(len(variances)) * np.log(n_values)
    return tuple(correlations[: int(criterion.argmin())])


@dataclass(frozen=True)
class Filter:
    """The banded matrix W that turns autoregressive noise into white noise."""

    #: Its diagonals, as (1 + order, rows): the weight of row t - lag in whitened row t.
    taps: Array
    #: The rows in order of time, which is that of the whitened rows.
    order: IntArray
    space: Workspace

    @classmethod
    def of(cls, space: Workspace, noise: Noise, rows: IntArray) -> Self:
        """Predict each row from those before it, of which a run's first rows have fewer."""
        predictors, variances = _predictors(noise)
        by_order = np.column_stack([np.ones(len(variances)), -predictors])
        by_order /= np.sqrt(variances)[:, None]
        order, before = in_time(rows, space.problem.runs)
        n_lags = np.minimum(before, len(noise))
        return cls(space.put(by_order[n_lags, : n_lags.max() + 1].T), order, space)

    def whiten(self, series: Array) -> Array:
        """Return ``series @ W'``."""
        series = self.space.take(series, self.order, axis=1)
        whitened = series * self.taps[0, :]
        for lag in range(1, self.taps.shape[0]):
            whitened[:, lag:] += series[:, :-lag] * self.taps[lag, lag:]
        return whitened

    def adjoint(self, series: Array) -> Array:
        """Return ``series @ W``."""
        spread = series * self.taps[0, :]
        for lag in range(1, self.taps.shape[0]):
            spread[:, :-lag] += series[:, lag:] * self.taps[lag, lag:]
        return self.space.take(spread, np.argsort(self.order), axis=1)


def _predictors(noise: Noise) -> tuple[FloatArray, FloatArray]:
    """Return the best linear predictor of each order and its error variance (Levinson, Durbin)."""
    correlations = np.array(noise)
    predictors = np.zeros((len(noise) + 1, len(noise)))
    variances = np.ones(len(noise) + 1)
    for order in range(len(noise)):
        last = predictors[order, :order]
        partial = (correlations[order] - last @ correlations[:order][::-1]) / variances[order]
        predictors[order + 1, :order] = last - partial * last[::-1]
        predictors[order + 1, order] = partial
        variances[order + 1] = variances[order] * (1 - partial**2)
    return predictors, variances


class Series(NamedTuple):
    """Whitened responses without their unpenalised fit."""

    #: (responses, directions), and the (responses,) sums of squares over all rows.
    values: Array
    totals: FloatArray


class Spectrum(NamedTuple):
    """The kernel ``sum_g theta_g S_g S_g'``, without its null space."""

    #: (rank,) eigenvalues on the host, and (directions, rank) eigenvectors.
    values: FloatArray
    vectors: Array


class Whitened:
    """Some rows of `whole`, whitened, and with the unpenalised columns regressed out again.

    With `rotate`, rows that outnumber the features are turned into as many directions as there are
    features, which makes every theta cheaper.
    """

    def __init__(self, whole: Split, rows: IntArray, noise: Noise, *, rotate: bool) -> None:
        self.whole = whole
        self.space = space = whole.space
        self.xp = xp = whole.xp
        self._key = (whole.key, "whitened", rows.tobytes(), noise, rotate)
        self._inside = np.searchsorted(whole.train, rows)
        self._filter = Filter.of(space, noise, rows)

        # A part of the rows may lack some of the unpenalised columns.
        unpenalised = on_host(self._filter.whiten(space.put(whole.basis[self._inside].T)))
        _, sizes, basis = np.linalg.svd(unpenalised, full_matrices=False)
        self._basis = space.put(basis[sizes > 1e-5 * sizes[0]])
        #: The degrees of freedom that the unpenalised columns leave.
        self.dof = len(rows) - self._basis.shape[0]

        #: The (features, directions) design.
        self.design = self._whiten(whole.features().T)
        self._rotation = None
        if rotate and len(rows) > self.design.shape[0]:
            self._rotation, triangle = xp.linalg.qr(self.design.T)
            self.design = triangle.T

    def _whiten(self, series: Array) -> Array:
        """Whiten series that are given on all rows of the whole, a few at a time for the cache."""
        xp, n_series = self.xp, series.shape[0]
        whitened = xp.empty((n_series, len(self._inside)), dtype=series.dtype, device=series.device)
        step = max((_TILE_VALUES if xp is np else _TILE_VALUES_GPU) // series.shape[1], 1)
        for start in range(0, n_series, step):
            tile = slice(start, min(start + step, n_series))
            part = self._filter.whiten(self.space.take(series[tile, :], self._inside, axis=1))
            whitened[tile, :] = part - thin_product(part @ self._basis.T, self._basis)
        return whitened

    def series(self, y: Array) -> Series:
        """Whiten responses that are given on all rows of the whole."""
        values = self._whiten(y)
        totals = on_host(self.xp.vecdot(values, values))
        if self._rotation is not None:
            values = values @ self._rotation
        return Series(values, totals)

    def spectrum(self, theta: Theta, smallest_penalty: float, *, keep: bool) -> Spectrum:
        """Decompose the kernel, in float64 if rounding would swamp the smallest penalty."""

        def build() -> Spectrum:
            self.space.count("decompositions", theta)
            self.space.count("fits", theta)
            for dtype in self.space.precisions:
                spectrum, is_precise = self._decompose(theta, smallest_penalty, dtype)
                if is_precise:
                    break
            return spectrum

        return self.space.spared((*self._key, theta), build, keep=keep)

    def _decompose(self, theta: Theta, penalty: float, dtype: object) -> tuple[Spectrum, bool]:
        space, xp = self.space, self.xp
        shares = np.repeat(theta, self.whole.problem.widths)
        used = np.flatnonzero(shares)

        # Decompose the smaller of the kernel and the Gram matrix of the features in use.
        is_narrow = len(used) < self.design.shape[1]
        if is_narrow or dtype != space.dtype or not self._keeps_kernels:
            Z = xp.astype(space.take(self.design, used), dtype, copy=False)
            Z = Z * space.put(np.sqrt(shares[used, None]), dtype)
            matrix = Z @ Z.T if is_narrow else Z.T @ Z
        else:
            matrix = mix(self._kernels, theta)
        if xp is np:  # NumPy's own routine works in float64.
            values, vectors = eigh(matrix.T, driver="evd", overwrite_a=True, check_finite=False)
        else:
            values, vectors = xp.linalg.eigh(matrix)

        # Eigenvalues ascend, and those within rounding of 0 are dropped.
        values = on_host(values)
        rounding = xp.finfo(dtype).eps * values[-1]
        n_null = int(np.sum(values <= 4 * rounding))
        is_full_rank = np.sum(values > 100 * rounding) >= min(self.dof, len(values))
        values, vectors = values[n_null:], vectors[:, n_null:]
        if is_narrow:
            vectors = Z.T @ (vectors / space.put(np.sqrt(values), dtype))
        spectrum = Spectrum(values, xp.astype(vectors, space.dtype, copy=False))
        return spectrum, is_full_rank or rounding < penalty

    @property
    def _keeps_kernels(self) -> bool:
        """Whether the bands are so few and wide that their kernels are worth the memory."""
        n_columns, n_directions = self.design.shape
        return bool(1 < len(self.whole.problem.widths) < 8 * n_columns / n_directions)

    @cached_property
    def _kernels(self) -> list[Array]:
        bands = [self.design[band, :] for band in self.whole.problem.bands]
        return [band.T @ band for band in bands]

    def log_likelihoods(
        self, spectrum: Spectrum, squares: Array, totals: FloatArray, penalties: FloatArray
    ) -> FloatArray:
        """Return (responses, alphas) log marginal likelihoods, from squared eigenvector scores.

        A response is normal with the covariance ``sigma² (I + K / alpha)``, and sigma has the
        scale-invariant prior.
        """
        ratios = spectrum.values[:, None] / penalties
        # What a fit leaves is added up from its parts. As the total less what is explained, it
        # would be lost to rounding at small alphas, and an exact fit would seem the most likely.
        kept = np.column_stack([np.ones(len(ratios)), 1 / (1 + ratios)])
        sums = on_host(squares @ self.space.put(kept)) / np.where(totals, totals, 1)[:, None]
        outside = np.maximum(1 - sums[:, :1], np.finfo(self.whole.problem.dtype).eps)
        left = outside + sums[:, 1:]
        return np.asarray(-0.5 * (np.log1p(ratios).sum(axis=0) + self.dof * np.log(left)))

    def weights(self, duals: Array, band: slice) -> Array:
        """Turn one band's dual weights into the problem's form, for the unwhitened design."""
        if self.whole.problem.dual:
            return self._filter.adjoint(duals)
        return duals @ self.design[band, :].T
