"""The likelihood of a response, with amplitudes, drift and noise variances eliminated.

Arrays are (..., channels, samples). The objective is Σ n/2 log(residual sum of squares) over the
channels, after whitening, plus the response's priors.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from neurobasis.core.optimize import Minimum, minimize_newton
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels.families import Kernel
from neurobasis.kernels.response import Coordinates
from neurobasis.kernels.search import best_peaks, lag_grid

from .noise import Whitener, positions

Design = Callable[[Kernel, Sequence[str]], FloatArray]

_DRAWS = 8
#: A longer recording is searched on a random subset of this size, and refined on all samples.
_MOST_SEARCHED = 20_000


class Drift:
    """A polynomial in each segment, orthonormal after whitening."""

    def __init__(self, times: FloatArray, starts: BoolArray, degree: int, whiten: Whitener) -> None:
        self.first: IntArray = np.flatnonzero(starts)
        self.sizes = np.diff(self.first, append=len(times))
        low, high = (
            np.repeat(times[i], self.sizes) for i in (self.first, self.first + self.sizes - 1)
        )
        scaled = 2 * (times - low) / np.where(high > low, high - low, 1) - 1
        self.basis: list[tuple[FloatArray, FloatArray]] = []
        self.rank = np.zeros(len(whiten.seen))
        for polynomial in np.polynomial.legendre.legvander(scaled, degree).T:
            white = whiten(polynomial[None])
            before = self._sums(white**2)
            plain = polynomial - self.fitted(white)
            white = self.remove(white)
            norm = self._sums(white**2)
            scale = np.divide(1, np.sqrt(norm), np.zeros_like(norm), where=norm > 1e-18 * before)
            self.rank += (scale[:, self.first] > 0).sum(axis=1)
            self.basis.append((white * scale, plain * scale))

    def _sums(self, x: FloatArray) -> FloatArray:
        return np.repeat(np.add.reduceat(x, self.first, axis=-1), self.sizes, axis=-1)

    def remove(self, white: FloatArray) -> FloatArray:
        """Return whitened series without their drift."""
        for column, _ in self.basis:
            white = white - column * self._sums(column * white)
        return white

    def fitted(self, white: FloatArray) -> FloatArray:
        """Return the drift of whitened series, as it was before whitening."""
        parts = (plain * self._sums(column * white) for column, plain in self.basis)
        return sum(parts, np.zeros_like(white))


class Regression:
    """One recording under one model of its noise."""

    def __init__(
        self, y: FloatArray, design: Design, space: Coordinates, whiten: Whitener, drift: Drift
    ) -> None:
        self.y, self.design, self.space, self.whiten, self.drift = y, design, space, whiten, drift
        self.target = drift.remove(whiten(y))
        self.counts = whiten.seen.sum(axis=1)
        self.total = np.sum(self.target**2, axis=1)

    def clean(self, columns: FloatArray) -> FloatArray:
        """Whiten (samples, conditions) and remove drift: (channels, conditions, samples)."""
        white = self.whiten(columns.swapaxes(-1, -2)[..., None, :])
        return self.drift.remove(white).swapaxes(-2, -3)

    def __call__(self, theta: FloatArray) -> "Point":
        return Point(self, theta)

    def refine(self, theta: FloatArray) -> Minimum["Point"]:
        """Descend until the gradient promises a gain of under 1e-7 in log likelihood."""
        lower, upper = self.space.lower, self.space.upper
        steps = 200 if len(theta) else 0
        return minimize_newton(
            self, theta, lower, upper, tolerance=lambda _: 1e-7, max_iter=steps, refresh=4
        )

    def search(self, start: FloatArray) -> Minimum["Point"]:
        """Scan the lags and sample the box, then refine the most promising points."""
        space, starts = self.space, [start]
        if space.lag is not None:
            lags = lag_grid(space.kernel(start), *space.bounds["lag"])
            grid = np.where(space.logged, start, lags[:, None])
            starts += list(grid[best_peaks(np.array([-self(x).value for x in grid]), 3)])
        if space.logged.any():
            shape = _DRAWS * len(start), len(start)
            draws = np.random.default_rng(0).uniform(space.lower, space.upper, shape)
            values = np.array([self(x).value for x in draws])
            starts += [draws[i] for i in np.argsort(values)[:2] if np.isfinite(values[i])]
        return min(map(self.refine, starts), key=lambda found: found.point.value)


class Point:
    """The regression at one response: variable projection with Kaufman's Jacobian."""

    def __init__(self, problem: Regression, theta: FloatArray) -> None:
        self.problem, self.theta, self.value = problem, theta, np.inf
        if (kernel := problem.space.allowed(theta)) is None:
            return
        self.kernel = kernel
        self.columns = problem.design(kernel, ())[0]
        self.X = problem.clean(self.columns)
        gram = self.X @ self.X.swapaxes(1, 2)
        # A regressor that drift absorbs, or that is zero, gets no amplitude.
        norms = np.sqrt(np.einsum("cii->ci", gram))
        self.informed = norms > 1e-10 * np.linalg.norm(self.columns, axis=0)
        scale = np.divide(1, norms, np.zeros_like(norms), where=self.informed)
        values, vectors = np.linalg.eigh(gram * scale[:, :, None] * scale[:, None])
        kept, vectors = values > 1e-12, vectors * scale[:, :, None]
        self.inverse = vectors / np.where(kept, values, np.inf)[:, None] @ vectors.swapaxes(1, 2)
        self.rank = kept.sum(axis=1)
        #: Whether an amplitude is determined: its regressor is no combination of the others.
        self.estimable = np.einsum("cij,cji->ci", self.inverse, gram) > 1 - 1e-3
        self.amplitudes = (self.inverse @ (self.X @ problem.target[:, :, None]))[:, :, 0]
        self.residuals = problem.target - (self.amplitudes[:, None] @ self.X)[:, 0]
        # The floor keeps the logarithm finite for data without noise.
        self.squares = np.sum(self.residuals**2, axis=1) + 1e-20 * problem.total
        self.penalty = problem.space.penalty(theta)
        self.value = 0.5 * float(problem.counts @ np.log(self.squares)) + self.penalty[0]

    @cached_property
    def slopes(self) -> tuple[FloatArray, FloatArray]:
        """The fit's derivatives, (channels, parameters, samples), less what amplitudes absorb.

        The second array, (channels, parameters, conditions), is what they absorb.
        """
        problem, space = self.problem, self.problem.space
        columns = problem.design(self.kernel, space.names)[1:]
        signal = (columns @ self.amplitudes.T).swapaxes(1, 2)
        signal = signal * space.stretch(self.theta)[:, None, None]
        J = problem.drift.remove(problem.whiten(signal)).swapaxes(0, 1)
        absorbed = J @ self.X.swapaxes(1, 2) @ self.inverse
        return J - absorbed @ self.X, absorbed

    def gradient(self) -> FloatArray:
        scores = (self.slopes[0] @ self.residuals[:, :, None])[:, :, 0]
        gradient: FloatArray = self.penalty[1] - (self.problem.counts / self.squares) @ scores
        return gradient

    def curvature(self) -> FloatArray:
        J = self.slopes[0]
        information = np.tensordot(self.problem.counts / self.squares, J @ J.swapaxes(1, 2), 1)
        result: FloatArray = information + np.diag(self.penalty[2])
        return result

    def metric(self) -> FloatArray:
        space = self.problem.space
        metric: FloatArray = np.diag(self.curvature()) + (space.upper - space.lower) ** -2.0
        return metric

    def parts(self) -> tuple[FloatArray, FloatArray]:
        """Return the fitted signal and the fitted drift, before whitening."""
        problem, signal = self.problem, self.amplitudes @ self.columns.T
        return signal, problem.drift.fitted(problem.whiten(problem.y - signal))


class Recording:
    """The usable samples. `starts` marks the first of each run or window."""

    def __init__(
        self,
        y: FloatArray,
        times: FloatArray,
        seen: BoolArray,
        starts: BoolArray,
        make_design: Callable[[FloatArray], Design],
        space: Coordinates,
        degree: int,
    ) -> None:
        self.y, self.times, self.seen, self.starts = y, times, seen, starts
        self.make_design, self.space, self.degree = make_design, space, degree
        self.design = make_design(times)
        self.position, self.uneven = positions(times, seen, starts)
        self.long = len(times) > 2 * _MOST_SEARCHED

    def regression(self, partial: FloatArray | None = None) -> Regression:
        """Return the regression under noise with these partial autocorrelations, or white."""
        partial = np.zeros((len(self.y), 0)) if partial is None else partial
        whiten = Whitener(partial, self.position, self.uneven)
        drift = Drift(self.times, self.starts, self.degree, whiten)
        return Regression(self.y, self.design, self.space, whiten, drift)

    def search(self, plain: Regression) -> Minimum[Point]:
        """Find the least-squares fit."""
        if not self.long:
            return plain.search(self.space.start)
        kept = np.random.default_rng(0).random(len(self.times)) < _MOST_SEARCHED / len(self.times)
        kept |= self.starts
        rows = self.y[:, kept], self.times[kept], self.seen[:, kept], self.starts[kept]
        subset = Recording(*rows, self.make_design, self.space, self.degree).regression()
        if not subset.total.all():  # a channel that is hardly ever seen
            return plain.search(self.space.start)
        return plain.refine(subset.search(self.space.start).x)
