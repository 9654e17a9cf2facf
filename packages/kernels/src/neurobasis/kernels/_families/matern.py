"""The Matérn-3/2 process: the latent signal of the Gaussian-process model.

Draws, the likelihood and the smoother follow the state (z, z′/κ), whose stationary covariance is I,
over steps that are intervals times κ. Only the covariance recursion is a loop: the others are
linear, and LAPACK solves them as triangular band systems.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft
from scipy.linalg.lapack import dtbtrs
from scipy.special import gammainc

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.plotting import get_axes
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import BoolArray, FloatArray, RandomStateLike

from .base import Kernel, check_kernel
from .series import Estimate, TimeSeries, check_series, finite_doubles, finite_vector, increasing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The covariance is 3e-12 at this many multiples of 1/κ, and the table ends there.
_REACH = 30.0
_POINTS_PER_UNIT = 64
_MOST_POINTS = 2**22
_STENCIL = np.arange(-2, 4)
_LAGRANGE = np.linalg.inv(np.vander(_STENCIL.astype(float), increasing=True))


@dataclass(frozen=True)
class Matern32(Saveable):
    """A process of unit variance with covariance (1 + κ|d|) exp(−κ|d|), κ = √3 / length_scale.

    Parameters
    ----------
    length_scale : float, default 3
        How long values stay correlated. It smooths every modality alike, and delays none.

    Examples
    --------
    >>> Matern32(3.0).covariance([0.0, 4.0]).round(4)
    array([1.    , 0.3287])
    """

    length_scale: float = 3.0

    def __post_init__(self) -> None:
        value = check_number("length_scale", self.length_scale, minimum=1e-100, maximum=1e100)
        object.__setattr__(self, "length_scale", value)

    @property
    def rate(self) -> float:
        """κ = √3 / length_scale."""
        return math.sqrt(3) / self.length_scale

    def covariance(self, lags: ArrayLike) -> FloatArray:
        """Return the covariance of values that lie `lags` apart.

        Parameters
        ----------
        lags : array-like
            Separations in time, in any shape.

        Returns
        -------
        ndarray
            The covariances, in the shape of `lags`.
        """
        x = self.rate * np.abs(finite_doubles("lags", lags))
        return (1 + x) * np.exp(-x)

    def spectrum(self, omega: ArrayLike) -> FloatArray:
        """Return the spectral density 4κ³ / (κ² + ω²)² at angular frequencies.

        Parameters
        ----------
        omega : array-like
            Angular frequencies, in any shape.

        Returns
        -------
        ndarray
            The density, in the shape of `omega`.
        """
        result: FloatArray = (
            4 / self.rate / (1 + (finite_doubles("omega", omega) / self.rate) ** 2) ** 2
        )
        return result

    def cross_covariance(self, first: Kernel, second: Kernel, lags: ArrayLike) -> FloatArray:
        """Return Cov(y₁(t), y₂(t − lag)), where each y is the process through one response.

        It is not even in the lag: exchanging the responses reverses it. The error is about 1e-8
        of the largest value.

        Parameters
        ----------
        first, second : Kernel
            The responses of y₁ and of y₂.
        lags : array-like
            Separations in time, in any shape.

        Returns
        -------
        ndarray
            The covariances, in the shape of `lags`.
        """
        kernels = check_kernel("first", first), check_kernel("second", second)
        values: FloatArray = self.cross_jet(*kernels, finite_doubles("lags", lags))[0]
        return values

    def cross_jet(
        self,
        first: Kernel,
        second: Kernel,
        lags: FloatArray,
        names: Sequence[str] = (),
        by_length: bool = False,
    ) -> FloatArray:
        """Stack `cross_covariance`, its derivatives by `names` of `first`, and by log ℓ.

        One inverse FFT of the cross spectrum serves every pair of families.

        Parameters
        ----------
        first, second : Kernel
            The responses of y₁ and of y₂.
        lags : ndarray
            Separations in time, in any shape. They are not checked.
        names : sequence of str, default empty
            The parameters of `first` whose derivatives are wanted.
        by_length : bool, default False
            Whether to add the derivative by the logarithm of the length scale.

        Returns
        -------
        ndarray of shape (1 + names + by_length, ...)
            The covariance, and then each derivative.
        """
        if first.support == second.support == (0, 0):
            x = self.rate * np.abs(lags)
            return np.array([1 + x, x**2][: 1 + by_length]) * np.exp(-x)

        # Tabulate over all lags at which the covariance is not negligible.
        low = first.support[0] - second.support[1] - _REACH / self.rate
        high = first.support[1] - second.support[0] + _REACH / self.rate
        step = 1 / (_POINTS_PER_UNIT * self.rate)
        if (high - low) / step > _MOST_POINTS:
            raise ValueError(
                f"length_scale {self.length_scale:g} is too short for responses that span "
                f"{high - low:.3g}. Check that both use the same unit of time."
            )
        size = fft.next_fast_len(math.ceil((high - low) / step), real=True)
        omega = 2 * np.pi * fft.rfftfreq(size, step)
        rows = first.transfer(omega, names)
        other = rows[0] if second is first else second.transfer(omega)[0]
        rows = rows * (other.conj() * self.spectrum(omega) / step)
        if by_length:
            rows = np.vstack([rows, rows[0] * (4 / (1 + (omega / self.rate) ** 2) - 3)])
        table = fft.irfft(rows, size)

        # Interpolate in the table, by a polynomial through six neighbours.
        place = np.clip(lags, low, high).ravel() / step
        cell = np.floor(place)
        weights = _LAGRANGE.T @ np.vander(place - cell, len(_STENCIL), increasing=True).T
        values = np.zeros((len(table), len(place)))
        for offset, weight in zip(_STENCIL, weights, strict=True):
            values += weight * table.take((cell.astype(np.intp) + offset) % size, axis=1)
        return np.where((lags > low) & (lags < high), values.reshape(len(table), *lags.shape), 0)

    def sample(
        self, times: ArrayLike, n_samples: int = 1, random_state: RandomStateLike = None
    ) -> FloatArray:
        """Return exact draws of the process, in linear time.

        Parameters
        ----------
        times : array-like of shape (times,)
            Strictly increasing.
        n_samples : int, default 1
            The number of draws.
        random_state : int, Generator or None, default None
            Equal seeds use the same normal numbers whatever the length scale.

        Returns
        -------
        ndarray of shape (times, n_samples)
            The draws.
        """
        times = increasing("times", times)
        shape = len(times), 2, check_integer("n_samples", n_samples, minimum=1)
        return _draw(self.rate * np.diff(times), as_generator(random_state).normal(size=shape))

    def log_likelihood(self, series: TimeSeries, noise: float) -> float:
        """Return the exact log density of a series, in linear time.

        Parameters
        ----------
        series : TimeSeries
            The observations, with one draw of the process in each column.
        noise : float
            The *variance* of the white noise on them.

        Returns
        -------
        float
            The log density of all values that were seen.
        """
        check_series("series", series)
        return sum(part.log_likelihood() for _, part in self._filters(series, noise, series.times))

    def smooth(self, series: TimeSeries, noise: float, times: ArrayLike | None = None) -> Estimate:
        """Return the exact posterior mean and variance of the process, in linear time.

        Parameters
        ----------
        series : TimeSeries
            The observations, with one draw of the process in each column.
        noise : float
            The *variance* of the white noise on them.
        times : array-like of shape (times,), optional
            Where to evaluate the process; by default at the times of the series.

        Returns
        -------
        Estimate
            The means and the variances, with one column for each of the series.
        """
        check_series("series", series)
        times = series.times if times is None else finite_vector("times", times)
        merged = np.union1d(series.times, times)
        rows = np.searchsorted(merged, times)
        means, variances = np.empty((2, len(times), series.values.shape[1]))
        for columns, part in self._filters(series, noise, merged):
            mean, variance = part.smooth()
            means[:, columns], variances[:, columns] = mean[rows], variance[rows, None]
        return Estimate(means, times, np.ones(len(times), bool), variances)

    def plot(self, ax: Axes | None = None, **style: Any) -> Axes:
        """Draw the covariance against the separation in time.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.
        **style : dict
            Keywords of matplotlib's ``plot``.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        ax, lags = get_axes(ax), np.linspace(0, 4 * self.length_scale, 300)
        ax.plot(lags, self.covariance(lags), **style)
        ax.set(xlabel="Separation in time", ylabel="Covariance")
        return ax

    def _filters(
        self, series: TimeSeries, noise: float, times: FloatArray
    ) -> list[tuple[list[int], _KalmanFilter]]:
        """Run one filter for each set of features that share a mask."""
        noise = check_number("noise", noise, minimum=1e-12)
        rows = np.searchsorted(times, series.times)
        steps = self.rate * np.diff(times)
        patterns: dict[bytes, list[int]] = {}
        for column, pattern in enumerate(series.mask.T):
            patterns.setdefault(pattern.tobytes(), []).append(column)
        filters = []
        for columns in patterns.values():
            values = np.zeros((len(times), len(columns)))
            seen = np.zeros(len(times), bool)
            seen[rows] = series.mask[:, columns[0]]
            values[seen] = series.values[seen[rows]][:, columns]
            filters.append((columns, _KalmanFilter(steps, values, seen, noise)))
        return filters


def _transitions(steps: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return F and I − FF′ for the step into each sample; the first is infinitely long."""
    x = np.minimum(np.r_[np.inf, steps], 300.0)
    decay = np.exp(-x)
    tail = gammainc(3, 2 * x)
    F = decay * np.array([[1 + x, x], [-x, 1 - x]])
    cross = 2 * (x * decay) ** 2
    Q = np.array([[tail, cross], [cross, tail + 4 * x * decay**2]])
    return F.transpose(2, 0, 1), Q.transpose(2, 0, 1)


def _recur(A: FloatArray, b: FloatArray) -> FloatArray:
    """Return x with x[i] = A[i] x[i − 1] + b[i], for b of shape (n, d, columns)."""
    n, d, _ = b.shape
    bands = np.zeros((n, d, 2 * d))
    for column in range(d):
        bands[:-1, column, d - column : 2 * d - column] = -A[1:, :, column]
    x = dtbtrs(bands.reshape(n * d, -1).T, b.reshape(n * d, -1), uplo="L", diag="U")[0]
    return np.reshape(x, b.shape)


def _draw(steps: FloatArray, normals: FloatArray) -> FloatArray:
    """Turn normal numbers of shape (n, 2, draws) into paths."""
    F, Q = _transitions(steps)
    root = np.zeros_like(Q)
    root[:, 0, 0] = np.sqrt(Q[:, 0, 0])
    root[:, 1, 0] = Q[:, 1, 0] / np.maximum(root[:, 0, 0], 1e-150)
    root[:, 1, 1] = np.sqrt(np.maximum(Q[:, 1, 1] - root[:, 1, 0] ** 2, 0))
    return _recur(F, root @ normals)[:, 0]


class _KalmanFilter:
    """The Kalman filter of several columns that are seen at the same times."""

    def __init__(self, steps: FloatArray, y: FloatArray, seen: BoolArray, noise: float) -> None:
        self.F, Q = _transitions(steps)

        # The state's covariance is [[p, q], [q, r]], F is [[a, b], [c, d]], and Q [[u, v], [v, w]].
        # Plain floats are far faster here than arrays of four entries.
        rows = []
        p, q, r = 1.0, 0.0, 1.0
        flat = self.F.reshape(-1, 4).T.tolist() + Q.reshape(-1, 4).T[[0, 1, 3]].tolist()
        for a, b, c, d, u, v, w, observed in zip(*flat, seen.tolist(), strict=True):
            e = a * p + b * q
            f = a * q + b * r
            r = (c * p + 2 * d * q) * c + d * d * r + w
            p = e * a + f * b + u
            q = e * c + f * d + v
            precision = 1 / (p + noise) if observed else 0.0
            if observed:
                r = max(r - q * q * precision, 0.0)
                p, q = p * noise * precision, q * noise * precision
            rows.append((p, q, precision))
        table = np.array(rows)
        self.seen = seen
        self.precision = table[:, 2]
        #: The covariance of z with the state, after each sample.
        self.filtered = table[:, :2]

        # With the gains known, the means follow from one linear recursion.
        gain = self.filtered * (seen / noise)[:, None]
        update = np.tile(np.eye(2), (len(y), 1, 1))
        update[seen, 0, 0] = noise * self.precision[seen]
        update[:, 1, 0] = -gain[:, 1]
        self.step = update @ self.F
        self.means = _recur(self.step, gain[:, :, None] * y[:, None])
        self.surprise = y.copy()
        self.surprise[1:] -= (self.F[1:, :1] @ self.means[:-1])[:, 0]

    def log_likelihood(self) -> float:
        """Return the log density of all columns."""
        precision = self.precision[self.seen, None]
        terms = np.log(precision / (2 * np.pi)) - precision * self.surprise[self.seen] ** 2
        return 0.5 * float(terms.sum())

    def smooth(self) -> tuple[FloatArray, FloatArray]:
        """Return the means of z, and its variances, by the Bryson–Frazier backward pass."""

        def backward(A: FloatArray, b: FloatArray) -> FloatArray:
            later = np.concatenate([np.zeros_like(b[:1]), b[:0:-1]])
            return _recur(np.roll(A[::-1], 1, axis=0), later)[::-1]

        back = self.step.swapaxes(1, 2)
        h = self.F[:, 0]
        weighted = h * self.precision[:, None]
        pull = backward(back, weighted[:, :, None] * self.surprise[:, None])
        square = np.einsum("nab,ncd->nacbd", back, back).reshape(-1, 4, 4)
        information = backward(square, (weighted[:, :, None] * h[:, None]).reshape(-1, 4, 1))
        P = self.filtered
        explained = np.einsum("na,nab,nb->n", P, information.reshape(-1, 2, 2), P)
        return self.means[:, 0] + (P[:, None] @ pull)[:, 0], np.maximum(P[:, 0] - explained, 0)
