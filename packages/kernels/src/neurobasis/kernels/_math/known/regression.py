"""The likelihood of a response, with amplitudes, drift and noise variances eliminated.

Arrays are (..., channels, samples). The objective is Σ n/2 log(residual sum of squares) over the
channels, after whitening, plus the response's priors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from neurobasis.core.optimize import Minimum, minimize_newton
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families.response import box_width
from neurobasis.kernels._families.series import TimeSeries
from neurobasis.kernels._math.coordinates import Coordinates, best_peaks, lag_grid

from .drift import Drift
from .noise import Whitener
from .samples import Samples
from .tuning import TUNING


class Regression:
    """One recording under noise with the given partial autocorrelations, by default white."""

    def __init__(
        self,
        samples: Samples,
        space: Coordinates,
        degrees: IntArray,
        partial: FloatArray | None = None,
    ) -> None:
        if partial is None:
            partial = np.zeros((len(samples.y), 0))
        self.samples = samples
        self.space = space
        self.degrees = degrees
        self.y = samples.y
        self.design = samples.design
        self.position, uneven = samples.stretches
        self.whiten = Whitener(partial, self.position, uneven)
        self.drift = Drift(samples, degrees, self.whiten)
        #: What the regressors have to explain, and each channel's count and sum of squares of it.
        self.target = self.drift.remove(self.whiten(self.y))
        self.counts = self.whiten.seen.sum(axis=1)
        self.total = np.sum(self.target**2, axis=1)
        #: Where the descents of `search` ended, other than at its best.
        self.other_peaks: list[FloatArray] = []

    def __call__(self, theta: FloatArray) -> "Projection":
        return Projection(self, theta)

    def under_noise(self, partial: FloatArray) -> "Regression":
        """Return the same regression under other partial autocorrelations."""
        return Regression(self.samples, self.space, self.degrees, partial)

    def refine(
        self,
        theta: FloatArray,
        tolerance: Callable[["Projection"], float] = lambda _: TUNING.final_gain,
    ) -> Minimum["Projection"]:
        """Descend until the gradient promises less than a tolerated gain in log likelihood."""
        lower, upper = self.space.lower, self.space.upper
        steps = 200 if len(theta) else 0
        return minimize_newton(
            self, theta, lower, upper, tolerance=tolerance, max_iter=steps, refresh=4
        )

    def search(self, start: FloatArray) -> Minimum["Projection"]:
        """Scan the lags and sample the box, then refine the most promising points."""
        space = self.space
        rivals = []

        def scan(theta: FloatArray) -> list[FloatArray]:
            """Return the three best peaks along the lag, at one shape."""
            lags = lag_grid(space.kernel(theta), *space.bounds["lag"])
            grid = np.where(space.logged, theta, lags[:, None])
            return list(grid[best_peaks(np.array([-self(x).value for x in grid]), 3)])

        if space.lag is not None:
            rivals += scan(start)

        # Take the two best of some random shapes. Every other one peaks where the scan did.
        if space.logged.any():
            shape = TUNING.draws_per_parameter * len(start), len(start)
            draws = np.random.default_rng(0).uniform(space.lower, space.upper, shape)
            if space.lag is not None:
                peak_time = space.kernel(rivals[0]).peak_time
                for draw in draws[::2]:
                    if (kernel := space.allowed(draw)) is not None:
                        draw[space.lag] += peak_time - kernel.peak_time
                draws = np.clip(draws, space.lower, space.upper)
            values = np.array([self(theta).value for theta in draws])
            rivals += [draws[i] for i in np.argsort(values)[:2] if np.isfinite(values[i])]

        def close(point: Projection, other: Projection) -> bool:
            unit = np.where(space.logged, 1, other.width)
            return bool((np.abs(point.theta - other.theta) < TUNING.close * unit).all())

        def tolerance(point: Projection) -> float:
            """Give up a descent that is only coming to where a better one ended."""
            known = any(point.value >= end.value and close(point, end) for end in ends)
            return np.inf if known else TUNING.rough_gain

        def descend(points: list[FloatArray]) -> Projection:
            for theta in points:
                ends.append(self.refine(theta, tolerance).point)
            ends.sort(key=lambda end: end.value)
            return ends[0]

        # Descend roughly from the start and from each rival. A scan at a far wider shape than the
        # best one may have passed over its peaks.
        ends: list[Projection] = []
        best = descend([start, *rivals])
        if space.lag is not None and best.width < box_width(space.kernel(start)) / 3:
            best = descend(scan(best.theta))
        distinct = [a for i, a in enumerate(ends) if not any(close(a, b) for b in ends[:i])]
        self.other_peaks = [end.theta for end in distinct[1:]]
        return self.refine(best.theta)

    def averaged(self) -> "Regression | None":
        """Average the samples in bins that are short beside any response, if that leaves far fewer.

        Unlike a subset of the samples, this keeps what they say about the response.
        """
        samples, space = self.samples, self.space
        times = samples.times
        if len(times) < TUNING.fewest_averaged or not space.names:
            return None

        # Choose the bins' length. An odd number of intervals puts their middles on the clock.
        width = box_width(space.allowed(space.start) or space.initial)
        narrowest = box_width(space.allowed(space.lower) or space.initial)
        interval = np.ptp(times) / np.rint(np.ptp(times) / np.median(np.diff(times)))
        length = np.clip(narrowest / 2, width / 40, width / 10)
        length = max(length, min(np.ptp(times) / TUNING.enough_bins, width / 3))
        length = interval * max(2 * np.floor((length / interval - 1) / 2) + 1, 1)

        # Give up if the bins are too many to save time, or too few for the unknowns.
        bins = (times - times[0] + interval / 2) // length
        first = np.flatnonzero(samples.starts | (np.diff(bins, prepend=0) > 0))
        counts = np.add.reduceat(samples.seen, first, axis=1, dtype=np.intp)
        n_regressors = self.design(space.initial, ())[0].shape[1]
        unknowns = n_regressors + self.drift.rank.max() + len(space.names)
        fewest = np.count_nonzero(counts, axis=1).min()
        if len(first) > TUNING.most_kept * len(times) or fewest < 4 * unknowns:
            return None

        # A drive that is denser than the bins is averaged in them too.
        sizes = np.diff(first, append=len(times))
        origin = times[0] - interval / 2
        drives = tuple(_in_bins(drive, origin, length) for drive in samples.stimulus.drives)
        averages = replace(
            samples,
            y=np.add.reduceat(samples.y, first, axis=1) / np.maximum(counts, 1),
            times=origin + length * (bins[first] + 0.5),
            stimulus=replace(samples.stimulus, drives=drives),
            seen=counts > 0,
            starts=samples.starts[first],
            run_starts=samples.run_starts[first],
            confounds=np.add.reduceat(samples.confounds, first) / sizes[:, None],
        )
        coarse = Regression(averages, space, self.degrees)
        return coarse if coarse.total.all() else None


def _in_bins(drive: TimeSeries, origin: float, length: float) -> TimeSeries:
    """Average a drive in bins that start at `origin`, if that leaves far fewer samples."""
    bins, first = np.unique((drive.times - origin) // length, return_index=True)
    counts = np.add.reduceat(drive.mask, first, dtype=np.intp)
    if (
        len(bins) > TUNING.most_kept * len(drive.times)
        or np.count_nonzero(counts, axis=0).min() < 2
    ):
        return drive
    sums = np.add.reduceat(np.where(drive.mask, drive.values, 0), first)
    return TimeSeries(sums / np.maximum(counts, 1), origin + length * (bins + 0.5), counts > 0)


class Projection:
    """The regression at one response: variable projection with Kaufman's Jacobian."""

    def __init__(self, problem: Regression, theta: FloatArray) -> None:
        self.problem = problem
        self.theta = theta
        kernel = problem.space.allowed(theta)
        if kernel is None:
            self.value = np.inf
            return
        self.kernel = kernel

        # Regress every channel on the regressors of this response.
        self.columns = problem.design(kernel, ())[0]
        storage = DenseColumns if isinstance(self.columns, np.ndarray) else SparseColumns
        self.X = storage(self.columns, problem.whiten, problem.drift)
        amplitudes = self.X.regress(problem.target[:, None])
        self.amplitudes = amplitudes[:, 0]
        self.residuals = problem.target - self.X.combine(amplitudes)[:, 0]

        # The floor keeps the logarithm finite for data without noise.
        self.squares = np.vecdot(self.residuals, self.residuals) + 1e-20 * problem.total
        self.penalty = problem.space.penalty(theta)
        self.value = 0.5 * float(problem.counts @ np.log(self.squares)) + self.penalty[0]

    @cached_property
    def width(self) -> float:
        """That of a box with the response's height and energy."""
        return box_width(self.kernel)

    @cached_property
    def slopes(self) -> tuple[FloatArray, FloatArray]:
        """The fit's derivatives, (channels, parameters, samples), less what amplitudes absorb.

        The second array, (channels, parameters, conditions), is what they absorb.
        """
        problem, space = self.problem, self.problem.space
        columns = problem.design(self.kernel, space.names)[1:]
        signal = np.empty((len(columns), *problem.y.shape))
        for i, stretch in enumerate(space.stretch(self.theta)):
            signal[i] = _weighted(columns[i], stretch * self.amplitudes)
        J = problem.drift.remove(problem.whiten(signal)).swapaxes(0, 1)
        absorbed = self.X.regress(J)
        return J - self.X.combine(absorbed), absorbed

    def gradient(self) -> FloatArray:
        """Return the exact gradient by θ."""
        scores = (self.slopes[0] @ self.residuals[:, :, None])[:, :, 0]
        gradient: FloatArray = self.penalty[1] - (self.problem.counts / self.squares) @ scores
        return gradient

    def curvature(self) -> FloatArray:
        """Return the Gauss–Newton approximation to the Hessian."""
        J = self.slopes[0]
        information = np.tensordot(self.problem.counts / self.squares, J @ J.swapaxes(1, 2), 1)
        result: FloatArray = information + np.diag(self.penalty[2])
        return result

    def metric(self) -> FloatArray:
        """Return the scale of the damping, which the bounds keep above zero."""
        space = self.problem.space
        metric: FloatArray = np.diag(self.curvature()) + (space.upper - space.lower) ** -2.0
        return metric

    def parts(self) -> tuple[FloatArray, FloatArray]:
        """Return the fitted signal and the fitted drift, before whitening."""
        problem = self.problem
        signal = _weighted(self.columns, self.amplitudes)
        return signal, problem.drift.fitted(problem.whiten(problem.y - signal))


def _weighted(columns: Any, amplitudes: FloatArray) -> FloatArray:
    """Sum over conditions. A matrix product of one term is slow in NumPy."""
    total: FloatArray = amplitudes * columns.T if columns.shape[1] == 1 else amplitudes @ columns.T
    return total


class Columns(ABC):
    """The regressors of every channel, whitened and free of drift.

    Series are (channels, any, samples), and coefficients (channels, any, conditions).
    """

    @abstractmethod
    def regress(self, series: FloatArray) -> FloatArray:
        """Return the least-squares coefficients of series that are free of drift."""

    @abstractmethod
    def combine(self, coefficients: FloatArray) -> FloatArray:
        """Return the series that coefficients give."""

    @property
    @abstractmethod
    def inverse(self) -> FloatArray:
        """A generalised inverse of each channel's Gram matrix."""

    @property
    @abstractmethod
    def determined(self) -> FloatArray:
        """The diagonal of its product with that matrix, (channels, conditions)."""

    @property
    def rank(self) -> FloatArray:
        """Each channel's number of independent regressors."""
        counts: FloatArray = np.rint(self.determined.sum(axis=1))
        return counts

    @property
    def estimable(self) -> BoolArray:
        """Whether a regressor is no combination of the others and drift."""
        return self.determined > 1 - 1e-3


class DenseColumns(Columns):
    """A few regressors, or ones that reach most samples."""

    def __init__(self, raw: FloatArray, whiten: Whitener, drift: Drift) -> None:
        self.X = drift.remove(whiten(raw.T[:, None])).swapaxes(0, 1)
        self.gram = self.X @ self.X.swapaxes(1, 2)
        # A regressor that drift absorbs, or that is zero, gets no amplitude.
        squares = np.einsum("cii->ci", self.gram)
        informed = squares > 1e-20 * np.einsum("ni,ni->i", raw, raw)
        scale = (informed / np.sqrt(np.where(informed, squares, 1)))[:, :, None]
        self._inverse: FloatArray = scale**2
        if raw.shape[1] > 1:
            # Invert the correlations, leaving out the directions that the data do not determine.
            values, vectors = np.linalg.eigh(self.gram * scale * scale.swapaxes(1, 2))
            values, vectors = np.where(values > 1e-12, values, np.inf), vectors * scale
            self._inverse = vectors / values[:, None] @ vectors.swapaxes(1, 2)

    def regress(self, series: FloatArray) -> FloatArray:
        return series @ self.X.swapaxes(1, 2) @ self._inverse

    def combine(self, coefficients: FloatArray) -> FloatArray:
        return coefficients * self.X if self.X.shape[1] == 1 else coefficients @ self.X

    @property
    def inverse(self) -> FloatArray:
        return self._inverse

    @property
    def determined(self) -> FloatArray:
        diagonal: FloatArray = np.einsum("cij,cji->ci", self._inverse, self.gram)
        return diagonal


class SparseColumns(Columns):
    """Many regressors that each reach few samples, as when every event has its own amplitude.

    Removing drift would fill them in, so drift joins them in the normal equations instead.
    """

    def __init__(self, raw: Any, whiten: Whitener, drift: Drift) -> None:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        self.drift = drift
        self.count = raw.shape[1]
        self.X = [whiten.matrix(channel) @ raw for channel in range(len(whiten.seen))]
        self.scales = []
        self.factors = []
        for channel, X in enumerate(self.X):
            # Factorise the normal equations of regressors and drift, scaled to a unit diagonal.
            trends = drift.matrix(channel).T @ X
            own = X.T @ X
            gram = sparse.block_array(
                [[own, trends.T], [trends, sparse.eye_array(trends.shape[0])]]
            )
            squares = gram.diagonal()
            scale = np.divide(1, np.sqrt(squares), np.zeros_like(squares), where=squares > 0)
            gram = gram * scale * scale[:, None] + TUNING.sparse_ridge * sparse.eye_array(
                len(scale)
            )
            self.scales.append(scale[: self.count])
            self.factors.append(splu(gram.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0))

    def _solve(self, channel: int, rhs: FloatArray) -> FloatArray:
        factor, scale = self.factors[channel], self.scales[channel]
        padded = np.zeros((len(rhs), factor.shape[0]))
        padded[:, : self.count] = rhs * scale
        solution: FloatArray = factor.solve(padded.T).T[:, : self.count] * scale
        return solution

    def regress(self, series: FloatArray) -> FloatArray:
        return np.array([self._solve(i, series[i] @ X) for i, X in enumerate(self.X)])

    def combine(self, coefficients: FloatArray) -> FloatArray:
        white = np.stack([(X @ coefficients[i].T).T for i, X in enumerate(self.X)], axis=1)
        return self.drift.remove(white).swapaxes(0, 1)

    @cached_property
    def inverse(self) -> FloatArray:
        return np.array([self._solve(i, np.eye(self.count)) for i in range(len(self.X))])

    @property
    def determined(self) -> FloatArray:
        diagonal = np.einsum("cii->ci", self.inverse)
        squares = np.square(self.scales)
        lost = np.divide(
            TUNING.sparse_ridge * diagonal, squares, np.ones_like(squares), where=squares > 0
        )
        result: FloatArray = 1 - lost  # a half or less where drift or others can stand in
        return result
