"""Autoregressive noise: its estimation by Burg's method, and exact whitening.

Arrays are (..., channels, samples). `position` counts a channel's seen samples since the start of
a stretch, and is −1 where a value is hidden. Each stretch starts in the stationary state.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.linalg.lapack import dtbtrs

from neurobasis.core.typing import FloatArray, IntArray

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


def reflections(
    residuals: FloatArray, position: IntArray, order: int | IntArray | None
) -> FloatArray:
    """Return partial autocorrelations, (channels, highest order), which are 0 past a channel's own.

    For an order of None, BIC chooses each channel's.

    `residuals` are (series, channels, samples), and a channel's series pool their sums of squares.
    """
    residuals, position = map(_Packing(position).pack, (residuals, position))
    counts = (position >= 0).sum(axis=1)
    most = min(TUNING.highest_order, int(counts.min()) // 10)
    if order is not None:
        most = int(np.max(order))
    forward = residuals.copy()
    backward = residuals.copy()
    found = np.zeros((len(counts), most))
    gains = np.zeros((len(counts), most + 1))
    # A pair of errors counts from the m-th sample of a stretch on. Those before are set to zero.
    channel, sample = np.nonzero(position < most)
    early = position[channel, sample]
    for m in range(1, most + 1):
        ahead, behind = forward[..., 1:], backward[..., :-1]
        lost = (early < m) & (sample >= m)
        where = ..., channel[lost], sample[lost] - m
        ahead[where] = behind[where] = 0

        # The reflection coefficient minimises the sum of both errors' squares.
        usable = ahead.shape[-1] - np.bincount(channel[lost], minlength=len(counts))
        power = np.sum(np.vecdot(ahead, ahead) + np.vecdot(behind, behind), axis=0)
        k = 2 * np.vecdot(ahead, behind).sum(axis=0) / np.where(power > 0, power, 1)
        found[:, m - 1] = k = np.clip(k, -1 + 1e-9, 1 - 1e-9)
        forward = ahead - k[:, None] * behind
        backward = behind - k[:, None] * ahead

        # What this order gains in BIC.
        gains[:, m] = -usable * np.log1p(-(k**2)) - np.log(counts)
    if order is None:
        order = np.maximum(gains.cumsum(axis=1).argmax(axis=1), least_orders(found))
    return up_to(found, order)


def least_orders(partial: FloatArray) -> IntArray:
    """Return 1 where a first order matters, and else 0. In short series BIC would miss it."""
    return np.asarray(np.count_nonzero(np.abs(partial[:, :1]) > TUNING.least_correlation, axis=1))


def doubt_of_noise(orders: IntArray, freedom: FloatArray | float) -> FloatArray:
    """Return the factor on a variance that allows for the error of the estimated autoregression.

    Each order adds about 4/n to the variance of the log spectrum at low frequencies. That gives a
    Student's t (Satterthwaite, 1946), whose 95% limits are those of a normal with this variance.
    """
    factors: FloatArray = 1 + 4.8 * orders / freedom
    return factors


def up_to(partial: FloatArray, orders: int | IntArray) -> FloatArray:
    """Cut each channel's partial autocorrelations at its order."""
    top = int(np.max(orders))
    return partial[:, :top] * (np.arange(top) < np.reshape(orders, (-1, 1)))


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


def leans_on_stop_band(
    signal: FloatArray, noise: Whitener, depth: float = TUNING.stop_band
) -> bool:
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
        shares.append(power @ (gain * (gain > depth * usual)) / (power @ gain or 1))
    return bool(np.mean(shares) > TUNING.most_stopped)


class Noise(NamedTuple):
    """The noise of each series."""

    #: (series, highest order): partial autocorrelations, and the weights of the earlier samples.
    partial: FloatArray
    coefficients: FloatArray
    #: (series,)
    innovation_variance: FloatArray


class Bands:
    """Bands of frequency for series of one length. They are narrower at low frequencies."""

    def __init__(self, n_samples: int, count: int) -> None:
        self.n_samples = n_samples
        self.size = fft.next_fast_len(n_samples + TUNING.highest_order, real=True)
        n_frequencies = self.size // 2 + 1
        self.edges = np.unique((np.linspace(0, 1, count + 1) ** 2 * n_frequencies).astype(np.intp))
        self.centres = np.pi * (self.edges[:-1] + self.edges[1:] - 1) / self.size

    def transform(self, series: FloatArray) -> FloatArray:
        """Return real Fourier coefficients, two to a frequency, that keep inner products."""
        spectrum = fft.rfft(series, self.size, norm="ortho")
        spectrum[:, 1 : (self.size + 1) // 2] *= 2**0.5
        coefficients: FloatArray = spectrum.view(series.dtype)
        return coefficients

    def power(self, series: FloatArray) -> FloatArray:
        """Return the sum of all series' squares in each band."""
        squares = np.sum(self.transform(series) ** 2, axis=0)
        return np.add.reduceat(squares, 2 * self.edges[:-1])

    def products(self, series: FloatArray) -> FloatArray:
        """Return the series' inner products in each band: (bands, series, series)."""
        parts = np.split(self.transform(series), 2 * self.edges[1:-1], axis=1)
        return np.array([part @ part.T for part in parts], dtype=float)

    def density(self, noise: Noise) -> FloatArray:
        """Return the noise's spectrum, (series, bands), which for white noise is its variance."""
        angles = np.outer(np.arange(1, noise.coefficients.shape[1] + 1), self.centres)
        taps = np.c_[noise.coefficients, -np.ones(len(noise.coefficients))]
        angles = np.vstack([angles, 0 * self.centres])
        gain, imaginary = taps @ np.cos(angles), taps @ np.sin(angles)
        gain *= gain
        gain += np.square(imaginary, out=imaginary)
        density: FloatArray = np.divide(noise.innovation_variance[:, None], gain, out=gain)
        return density

    def weigh(self, noise: Noise, weights: FloatArray) -> FloatArray:
        """Return `density` @ `weights`, from as many series at a time as fit the cache."""
        size = TUNING.values_in_cache // (4 * len(self.centres))
        firsts = range(0, len(noise.partial), size)
        blocks = (Noise(*(x[first : first + size] for x in noise)) for first in firsts)
        return np.concatenate([self.density(block) @ weights for block in blocks])

    def noise(self, sums: FloatArray, leverage: FloatArray, order: int | None) -> Noise:
        """Fit the noise to `lagged_sums` of residuals. For an order of None, BIC chooses.

        `leverage` is the `power` of an orthonormal basis of all that was fitted.
        """
        n = self.n_samples
        waves = leverage[:, None] * np.cos(np.outer(self.centres, np.arange(sums.shape[1])))
        absorbed = sums[:, :1] / max(n - leverage.sum(), 1) * waves.sum(axis=0)
        found = _levinson((sums + absorbed) / n, n, order)
        for _ in range(TUNING.spectral_rounds):
            lags = slice(found.partial.shape[1] + 1)
            found = _levinson((sums[:, lags] + self.weigh(found, waves[:, lags])) / n, n, order)
        return found


def lagged_sums(residuals: FloatArray, highest: int) -> FloatArray:
    """Return the sums of products at lags 0 to `highest`: (series, 1 + highest)."""
    n = residuals.shape[1]
    sums = np.empty((len(residuals), highest + 1))
    size = max(TUNING.values_in_cache // n, 1)
    for first in range(0, len(residuals), size):
        block = residuals[first : first + size]
        for lag in range(highest + 1):
            sums[first : first + size, lag] = np.vecdot(block[:, lag:], block[:, : n - lag])
    return sums


def highest_order(n_samples: int, order: int | None) -> int:
    """Return the order that was given, or the highest that BIC may choose."""
    return min(TUNING.highest_order, n_samples // 20) if order is None else order


def _levinson(covariances: FloatArray, n: int, order: int | None) -> Noise:
    """Solve the Yule–Walker equations of every order, and keep those of the given or best one."""
    covariances = np.ascontiguousarray(covariances.T)
    most, n_series = len(covariances) - 1, covariances.shape[1]
    partial = np.zeros((most, n_series))
    weights = np.zeros((most, n_series))
    variance = np.maximum(covariances[0], np.finfo(float).tiny)
    best = Noise(partial, weights.copy(), variance.copy())
    orders = np.zeros(n_series, np.intp)
    for m in range(most):
        unexplained = covariances[m + 1] - np.einsum("ks,ks->s", weights[:m], covariances[m:0:-1])
        partial[m] = k = np.clip(unexplained / variance, -1 + 1e-6, 1 - 1e-6)
        weights[:m] -= k * weights[:m][::-1]
        weights[m] = k
        variance = variance * (1 - k**2)

        # By BIC, each further order must lower the variance by a factor of n^(1/n).
        price = np.exp((m + 1 - orders) * np.log(n) / n) if order is None else 0
        better = variance * price < best.innovation_variance
        if m == 0:
            better |= least_orders(partial.T) > 0
        np.copyto(orders, m + 1, where=better)
        np.copyto(best.coefficients[: m + 1], weights[: m + 1], where=better)
        np.copyto(best.innovation_variance, variance, where=better)
    return Noise(up_to(partial.T, orders), up_to(best.coefficients.T, orders), best[2])
