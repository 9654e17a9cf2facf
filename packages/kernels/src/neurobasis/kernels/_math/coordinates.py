"""The space in which a response is sought: its coordinates θ, and scans along its lag."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.response import Response
from neurobasis.kernels._families.response import box_width as box_width


class Coordinates:
    """A response's free parameters as an optimiser sees them: the lag, and logs of the rest."""

    def __init__(
        self, response: Response, bounds: Mapping[str, tuple[float, float]] | None = None
    ) -> None:
        self.response = response
        self.names = response.free_parameters
        self.initial = response.initial_kernel()
        self.logged = np.array([name != "lag" for name in self.names], dtype=bool)
        self.lag = self.names.index("lag") if "lag" in self.names else None
        self.bounds = response.parameter_bounds() | dict(bounds or {})
        self.limits = np.reshape([self.bounds[name] for name in self.names], (-1, 2)).T
        self.lower, self.upper = map(self._encode, self.limits)
        self.start = np.clip(self.of(self.initial), self.lower, self.upper)

    def _encode(self, values: FloatArray) -> FloatArray:
        return np.log(values, out=np.array(values, dtype=float), where=self.logged)

    def of(self, kernel: Kernel) -> FloatArray:
        """Return a kernel's coordinates."""
        return self._encode(np.array([kernel.parameters[name] for name in self.names]))

    def values(self, theta: FloatArray) -> FloatArray:
        """Return the parameters in their own units."""
        values = np.exp(theta, out=theta.copy(), where=self.logged)
        # A value on a bound is that bound exactly, whatever the logarithm has rounded.
        for bound, limit in zip((self.lower, self.upper), self.limits, strict=True):
            values = np.where(theta == bound, limit, values)
        return values

    def kernel(self, theta: FloatArray) -> Kernel:
        """Return the kernel at some coordinates."""
        values = self.values(theta).tolist()
        return self.initial.replace(**dict(zip(self.names, values, strict=True)))

    def allowed(self, theta: FloatArray) -> Kernel | None:
        """Return the kernel, or None where a box holds a double gamma out of order."""
        try:
            return self.kernel(theta)
        except ValueError:
            return None

    def stretch(self, theta: FloatArray) -> FloatArray:
        """Return the derivative of each parameter by its coordinate."""
        return np.where(self.logged, self.values(theta), 1.0)

    def active(self, theta: FloatArray) -> dict[str, str]:
        """Name the parameters that lie on a bound, with "lower" or "upper"."""
        share = (theta - self.lower) / (self.upper - self.lower)
        return {
            name: "lower" if place < 0.5 else "upper"
            for name, place in zip(self.names, share, strict=True)
            if min(place, 1 - place) < 1e-7
        }

    def peak_slopes(self, theta: FloatArray) -> FloatArray:
        """Return the derivative of the peak time by each coordinate."""
        peak = self.kernel(theta).peak_time
        slopes = np.ones(len(theta))
        for i in np.flatnonzero(self.logged):
            for step in (1e-7, -1e-7):
                moved = self.allowed(theta + step * np.eye(len(theta))[i])
                if moved is not None:
                    slopes[i] = (moved.peak_time - peak) / step
                    break
        return slopes

    def errors(
        self, theta: FloatArray, covariance: FloatArray
    ) -> tuple[dict[str, float], FloatArray]:
        """Return standard errors, the peak time's too, and the covariance in physical units.

        A coordinate that was held has no variance, and so no standard error.
        """
        stretch = self.stretch(theta)
        slopes = self.peak_slopes(theta)
        physical = covariance * np.outer(stretch, stretch)
        variances = np.append(np.diag(physical), slopes @ covariance @ slopes)
        errors = np.sqrt(np.where(variances > 0, variances, np.nan)).tolist()
        return dict(zip([*self.names, "peak_time"], errors, strict=True)), physical

    @cached_property
    def _pulls(self) -> list[tuple[FloatArray, FloatArray]]:
        """The strengths and the centre of each quadratic penalty."""
        lag, prior = self.response.lag_prior, self.response.prior
        pulls = []
        if lag is not None:
            pulls.append((~self.logged / lag.scale**2, np.full(len(self.names), lag.loc)))
        if prior is not None:
            pulls.append((np.full(len(self.names), prior.strength), self.of(prior.reference)))
        return pulls

    def penalty(self, theta: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        """Return the cost of `lag_prior` and `prior`, its gradient and its diagonal curvature."""
        cost = 0.0
        gradient = np.zeros(len(theta))
        curvature = np.zeros(len(theta))
        for strength, centre in self._pulls:
            cost += 0.5 * float(strength @ (theta - centre) ** 2)
            gradient += strength * (theta - centre)
            curvature += strength
        return cost, gradient, curvature


def lag_grid(kernel: Kernel, low: float, high: float) -> FloatArray:
    """Return lags between two bounds, several to each width of the kernel."""
    count = math.ceil(4 * (high - low) / box_width(kernel)) + 1
    return np.linspace(low, high, min(max(count, 9), 2000))


def best_peaks(scores: FloatArray, count: int) -> IntArray:
    """Return the places of the highest local maxima, best first."""
    padded = np.r_[-np.inf, scores, -np.inf]
    peaks = np.flatnonzero((scores > padded[:-2]) & (scores >= padded[2:]))
    return peaks[np.argsort(-scores[peaks], kind="stable")[:count]]
