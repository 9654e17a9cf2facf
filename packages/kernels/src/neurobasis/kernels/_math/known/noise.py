"""Autoregressive noise: its estimation from residuals, and exact whitening.

Arrays are (..., channels, samples). `position` counts a channel's seen samples since the start of
a stretch, and is −1 where a value is hidden. Each stretch starts in the stationary state.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft
from scipy.linalg.lapack import dtbtrs

from neurobasis.core.typing import FloatArray, IntArray

from .samples import blocks
from .tuning import TUNING


class _Packing:
    """Moves each channel's seen samples to the front, so that neighbours are adjacent."""

    def __init__(self, position: IntArray) -> None:
        self.channels = np.arange(len(position))[:, None]
        self.complete = position.min() >= 0
        if not self.complete:
            self.order = np.argsort(position < 0, axis=1, kind="stable")

    def pack(self, x: NDArray[Any]) -> NDArray[Any]:
        return x if self.complete else x[..., self.channels, self.order]

    def unpack(self, x: FloatArray) -> FloatArray:
        if self.complete:
            return x
        result = np.empty(x.shape)
        result[..., self.channels, self.order] = x
        return result


class Noise(NamedTuple):
    """The noise of each channel."""

    #: (channels, highest order): partial autocorrelations, and the weights of the earlier samples.
    #: Both are 0 past a channel's own order.
    partial: FloatArray
    coefficients: FloatArray
    #: (channels,)
    innovation_variance: FloatArray

    def density(self, frequencies: FloatArray) -> FloatArray:
        """Return the spectrum, (channels, frequencies), which for white noise is its variance."""
        taps = np.c_[-np.ones(len(self.coefficients)), self.coefficients]
        angles = np.outer(np.arange(taps.shape[1]), frequencies)
        gain = (taps @ np.cos(angles)) ** 2 + (taps @ np.sin(angles)) ** 2
        density: FloatArray = np.divide(self.innovation_variance[:, None], gain, out=gain)
        return density


class Bands:
    """Bands of frequency for series of one length. They are narrower at low frequencies."""

    def __init__(self, n_samples: int, count: int) -> None:
        self.size = fft.next_fast_len(n_samples + TUNING.highest_order, real=True)
        n_frequencies = self.size // 2 + 1
        edges = np.unique((np.linspace(0, 1, count + 1) ** 2 * n_frequencies).astype(np.intp))
        #: Each band's first frequency, as an index; and its middle, in radians per sample.
        self.firsts = edges[:-1]
        self.centres = np.pi * np.maximum(edges[:-1] + edges[1:] - 1, 0.5) / self.size

    def transform(self, series: FloatArray) -> NDArray[np.complexfloating[Any, Any]]:
        """Return Fourier coefficients whose real and imaginary parts keep inner products."""
        spectrum: NDArray[Any] = fft.rfft(series, self.size, norm="ortho")
        spectrum[..., 1 : (self.size + 1) // 2] *= 2**0.5
        return spectrum


class NoiseEstimator:
    """Fits an autoregression to residuals, for single fits, maps and free forms alike.

    The Yule–Walker equations are solved with each stretch tapered, so that its ends do not leak
    slow noise into the fast frequencies. Residuals lack the noise that the fit has absorbed, which
    is mostly slow. That part is added back, as in EM steps for the restricted likelihood.

    `position` may have one row for all channels. For an `order` of None, BIC chooses each one's.
    """

    def __init__(self, position: IntArray, order: int | None) -> None:
        self.packing = _Packing(position)
        self.taper = _taper(self.packing.pack(position))
        self.counts = np.count_nonzero(position >= 0, axis=1)
        self.bands = Bands(position.shape[1], TUNING.bands)
        self.order = order
        most = min(TUNING.highest_order, round(self.counts.min() / TUNING.samples_per_order))
        self.highest = most if order is None else order

    def probes(self) -> FloatArray:
        """Draw white noise, (draws, 1, samples), by which to see what a fit absorbs."""
        count = np.clip(TUNING.probed_values // self.taper.size, 1, TUNING.most_probes)
        return np.random.default_rng(0).standard_normal((count, 1, self.taper.shape[1]))

    def leverage(self, absorbed: FloatArray, rank: FloatArray | float) -> FloatArray:
        """Share `rank` degrees of freedom among the bands, by what was absorbed of the probes."""
        spectra = self.bands.transform(self.packing.pack(absorbed) * self.taper)
        power = np.add.reduceat(np.sum(np.abs(spectra) ** 2, axis=0), self.bands.firsts, axis=1)
        whole = np.vecdot(absorbed, absorbed).sum(axis=0)
        leverage: FloatArray = power * (rank / np.where(whole > 0, whole, 1))[:, None]
        return leverage

    def lagged_sums(self, residuals: FloatArray) -> FloatArray:
        """Return the sums of products at each lag: (channels, 1 + highest order)."""
        n = residuals.shape[1]
        tapered = np.zeros((len(residuals), n + self.highest), residuals.dtype)
        taper = self.taper.astype(residuals.dtype)
        np.multiply(self.packing.pack(residuals), taper, out=tapered[:, :n])
        lagged = sliding_window_view(tapered, n, axis=1)
        sums: FloatArray = np.vecdot(lagged, lagged[:, :1])
        return sums

    def fit(self, sums: FloatArray, leverage: FloatArray) -> Noise:
        """Fit `lagged_sums`. `leverage` is (channels or 1, bands), of all that was fitted."""
        waves = np.cos(np.outer(self.bands.centres, np.arange(self.highest + 1)))
        absorbed_share = np.max(leverage.sum(axis=1) / self.counts)
        rounds = min(np.ceil(absorbed_share / TUNING.absorbed_per_round), TUNING.most_rounds)
        noise = self._levinson(sums)
        for _ in range(int(rounds)):
            noise = self._levinson(sums + self.weigh(noise, leverage, waves))
        return noise

    def weigh(self, noise: Noise, leverage: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the noise that a leverage absorbs in each band, times (bands, ...) weights."""
        leverage = np.broadcast_to(leverage, (len(noise.partial), len(weights)))
        parts = []
        for block in blocks(len(leverage), 4 * len(weights)):
            density = Noise(*(each[block] for each in noise)).density(self.bands.centres)
            parts.append((density * leverage[block]) @ weights)
        return np.concatenate(parts)

    def _levinson(self, sums: FloatArray) -> Noise:
        """Solve the Yule–Walker equations of every order, and keep the given or the best one."""
        covariances = np.ascontiguousarray(sums.T) / self.counts
        partial, weights, best_weights = np.zeros((3, self.highest, len(sums)))
        variance = (1 + 1e-13) * covariances[0] + np.finfo(float).tiny  # above rounding errors
        best_variance = variance.copy()
        orders = np.zeros(len(sums), np.intp)

        # By BIC, each further order must lower the variance by a factor of n^(1/n).
        n = self.counts**2 / np.sum(self.taper**4, axis=1)
        price = n ** (1 / n)
        to_beat = variance
        for m in range(self.highest):
            explained = np.einsum("mc,mc->c", weights[:m], covariances[m:0:-1])
            k = np.clip((covariances[m + 1] - explained) / variance, -1 + 1e-12, 1 - 1e-12)
            weights[:m] -= k * weights[:m][::-1]
            partial[m] = weights[m] = k
            variance = variance * (1 - k**2)

            to_beat = to_beat / price
            better = (variance < to_beat) | (self.order is not None)
            if m == 0:  # in short series BIC would miss a first order that matters
                better |= np.abs(k) > TUNING.least_correlation
            to_beat = np.where(better, variance, to_beat)
            chosen = np.flatnonzero(better)
            orders[chosen] = m + 1
            best_weights[: m + 1, chosen] = weights[: m + 1, chosen]
            best_variance[chosen] = variance[chosen]
        top = orders.max()
        partial = partial[:top].T * (np.arange(top) < orders[:, None])
        return Noise(partial, best_weights[:top].T, best_variance)


def _taper(position: IntArray) -> FloatArray:
    """Return weights with a mean square of 1, which fall to 0 at the ends of each stretch."""
    seen = position >= 0
    stretch = np.cumsum(position == 0)
    lengths = np.bincount(stretch, seen.ravel())[stretch].reshape(position.shape)
    nearest_end = np.minimum(position + 0.5, lengths - position - 0.5) * seen
    rise = nearest_end / (TUNING.tapered * lengths)
    weights = np.ones(position.shape)
    weights[rise < 1] = np.sin(np.pi / 2 * rise[rise < 1]) ** 2
    taper: FloatArray = weights * np.sqrt(seen.sum(axis=1) / np.vecdot(weights, weights))[:, None]
    return taper


def noise_change(new: FloatArray, old: FloatArray) -> FloatArray:
    """Return how far partial autocorrelations moved, where both are, in variances of one sample."""
    order = min(new.shape[1], old.shape[1])
    new, old = new[:, :order], old[:, :order]
    return np.asarray(np.sum((new - old) ** 2 / (1 - new**2), axis=1, where=new * old != 0))


def doubt_of_noise(orders: IntArray, freedom: FloatArray | float) -> FloatArray:
    """Return the factor on a variance that allows for the error of the estimated autoregression.

    Each order adds about 4/n to the variance of the log spectrum at low frequencies. That gives a
    Student's t (Satterthwaite, 1946), whose 95% limits are those of a normal with this variance.
    """
    factors: FloatArray = 1 + 4.8 * orders / freedom
    return factors


class Whitener:
    """Turns noise with the given partial autocorrelations into its innovations."""

    def __init__(self, partial: FloatArray, position: IntArray, uneven: bool = False) -> None:
        self.partial = partial
        channels, self.order = partial.shape
        self.seen = position >= 0
        self.uneven = uneven
        self.packing = _Packing(position)
        position = self.packing.pack(position)
        # Levinson's recursion gives the shorter filters that open each stretch.
        filters = np.zeros((self.order + 1, channels, self.order + 1))
        filters[:, :, 0] = 1
        for m in range(1, self.order + 1):
            filters[m, :, 1 : m + 1] = filters[m - 1, :, 1 : m + 1]
            filters[m, :, 1 : m + 1] -= partial[:, [m - 1]] * filters[m - 1, :, m - 1 :: -1]
        self.filter = filters[-1]

        # List the samples that open a stretch, with filters scaled to the innovations' variance.
        shrink = np.cumprod(np.sqrt(1 - partial**2)[:, ::-1], axis=1)[:, ::-1]
        self.channel, self.sample = np.nonzero((position >= 0) & (position < self.order))
        early = position[self.channel, self.sample]
        self.opening = filters[early, self.channel] * shrink[self.channel, early][:, None]
        self.past = np.maximum(self.sample[:, None] - np.arange(self.order + 1), 0)
        self._matrices: dict[int, Any] = {}

    @classmethod
    def none(cls, n_samples: int) -> Self:
        """Return the whitener of white noise, for any number of channels that have no gaps."""
        return cls(np.zeros((1, 0)), np.zeros((1, n_samples), np.intp))

    @classmethod
    def of_coefficients(cls, coefficients: FloatArray, position: IntArray) -> Self:
        """Return the whitener for weights of earlier samples, by Levinson's recursion backwards."""
        partial = coefficients.copy()
        for m in range(partial.shape[1] - 1, 0, -1):
            k = partial[:, [m]]
            partial[:, :m] = (partial[:, :m] + k * partial[:, m - 1 :: -1]) / (1 - k**2)
        return cls(partial, position)

    @property
    def alters(self) -> bool:
        """Whether whitening changes anything."""
        return bool(self.order or not self.packing.complete)

    @property
    def orders(self) -> IntArray:
        """Each channel's own order."""
        return np.asarray(np.count_nonzero(self.partial, axis=1))

    def log_likelihood(self, residuals: FloatArray) -> FloatArray:
        """Return each channel's log density, at the innovations' most likely variance."""
        counts = self.seen.sum(axis=1)
        variance = np.sum(self(residuals) ** 2, axis=1) / counts
        openings = np.bincount(self.channel, np.log(self.opening[:, 0]), len(counts))
        values: FloatArray = openings - counts / 2 * (np.log(2 * np.pi * variance) + 1)
        return values

    def __call__(self, x: FloatArray) -> FloatArray:
        """Whiten an array of shape (..., channels or 1, samples); hidden values become 0."""
        x = np.broadcast_to(x, (*x.shape[:-2], *self.seen.shape))
        if not self.order:
            return x if self.packing.complete else x * self.seen
        x = self.packing.pack(x)
        white: FloatArray = np.empty(x.shape, x.dtype)

        # Apply the full filter: series by series if they are long, and otherwise lag by lag.
        if x.shape[-1] * self.order > 1000 and x.shape[-1] > 300:
            for index in np.ndindex(x.shape[:-1]):
                white[index] = np.convolve(x[index], self.filter[index[-1]])[: x.shape[-1]]
        else:
            white[...] = x
            for lag in range(1, self.order + 1):
                white[..., lag:] += self.filter[:, [lag]].astype(x.dtype) * x[..., :-lag]

        # Redo the first samples of each stretch with their shorter filters.
        openings = x[..., self.channel[:, None], self.past] * self.opening
        white[..., self.channel, self.sample] = openings.sum(axis=-1)
        white = self.packing.unpack(white)
        return white if self.packing.complete else white * self.seen

    def _rows(self, channel: int) -> FloatArray:
        """Return the filter at each of a channel's packed samples, with the longest lag first."""
        rows = np.tile(self.filter[channel, ::-1], (self.seen.shape[1], 1))
        rows[self.seen[channel].sum() :, :-1] = 0
        own = self.channel == channel
        rows[self.sample[own]] = self.opening[own, ::-1]
        return rows

    def matrix(self, channel: int) -> Any:
        """Return the whitening of one channel as a sparse matrix."""
        from scipy import sparse

        if channel not in self._matrices:
            seen = np.flatnonzero(self.seen[channel])
            n = self.seen.shape[1]
            columns = seen[np.maximum(np.arange(len(seen))[:, None] - np.arange(self.order + 1), 0)]
            pointers = np.r_[0, np.cumsum(self.seen[channel])] * (self.order + 1)
            entries = self._rows(channel)[: len(seen), ::-1].ravel(), columns.ravel(), pointers
            self._matrices[channel] = sparse.csr_array(entries, (n, n))
        return self._matrices[channel]

    def transpose(self, x: FloatArray) -> FloatArray:
        """Map weights on whitened series, (channels, k, samples), to weights on the series."""
        if not self.order:
            return x
        return np.array([own @ self.matrix(channel) for channel, own in enumerate(x)])

    def colour(self, x: FloatArray) -> FloatArray:
        """Map weights on the noise, (channels, k, samples), to weights on its innovations."""
        return self._solve(x, "N")

    def restore(self, white: FloatArray) -> FloatArray:
        """Undo the whitening of (channels, k, samples)."""
        return self._solve(white, "T")

    def _solve(self, x: FloatArray, transpose: str) -> FloatArray:
        if not (x.size and self.order):  # SciPy's dtbtrs corrupts memory if given no columns
            return x
        result, x = np.zeros_like(x), self.packing.pack(x.swapaxes(0, 1))
        for channel in range(len(result)):
            # Row t of the whitening matrix is column t of its transpose, an upper band.
            bands = self._rows(channel).T
            result[channel] = dtbtrs(bands, x[:, channel].T, trans=transpose)[0].T
        return self.packing.unpack(result.swapaxes(0, 1)).swapaxes(0, 1)


def leans_on_stop_band(signal: FloatArray, noise: Whitener) -> bool:
    """Tell whether a fitted signal, once whitened, lies where the noise has been filtered out."""
    shares = []
    for own, seen, taps in zip(signal, noise.seen, noise.filter, strict=True):
        values = own[seen] - own[seen].mean()
        size = fft.next_fast_len(len(values), real=True)
        power = np.abs(fft.rfft(values * np.hanning(len(values)), size)) ** 2
        gain = np.abs(fft.rfft(taps, size)) ** 2

        # The usual gain of the filter is that below which 90% of the signal's power lies.
        ranked = np.argsort(gain)
        usual = gain[ranked[np.searchsorted(np.cumsum(power[ranked]), 0.9 * power.sum())]]
        stopped = gain > TUNING.stop_band * usual
        shares.append(power[stopped] @ gain[stopped] / (power @ gain or 1))
    return bool(np.mean(shares) > TUNING.most_stopped)
