"""B-spline bases: cubic for the likelihood fit, piecewise linear for the smoother's grid."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from neurobasis.core.archive import StoredState
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca._math.tuning import TUNING


def _upgrade_from_1(state: dict[str, Any]) -> None:
    """Version 1 had errors of one size at all times."""
    state["error_profile"] = None


@dataclass(frozen=True)
class Basis:
    """B-splines of one degree between increasing break points, and the weight of each time.

    Sums of the splines over observations are weighted by the inverse of the error's variance.
    """

    breaks: FloatArray
    degree: int
    #: The logarithm of the error's relative SD at even steps through the breaks, for each
    #: channel or in one row for all. None means that it is constant. With a row for each, the
    #: errors are independent.
    error_profile: FloatArray | None = None

    _stored_state = StoredState(upgrades=[_upgrade_from_1])

    @classmethod
    def cubic(cls, size: int, times: FloatArray, low: float, high: float) -> "Basis":
        """Space the breaks halfway between evenly and by the quantiles of the times."""
        distinct, counts = np.unique(np.concatenate([[low, high], times]), return_counts=True)

        # A time's observations count for the gaps on both its sides, or for the one that it has.
        counts[[0, -1]] = np.maximum(2 * (counts[[0, -1]] - 1), 1)
        below = np.concatenate([[0], np.cumsum(counts[1:] + counts[:-1])])
        share = (below / below[-1] + (distinct - low) / (high - low)) / 2
        return cls(np.interp(np.linspace(0, 1, size - 2), share, distinct), 3)

    @property
    def size(self) -> int:
        """The number of functions."""
        return len(self.breaks) + self.degree - 1

    @cached_property
    def _knots(self) -> FloatArray:
        return self.breaks.take(range(-self.degree, self.size + 1), mode="clip")

    def error_scales(self, times: FloatArray) -> FloatArray:
        """Return the error's SD over its average, of shape (times, channels) or (times, 1)."""
        if self.error_profile is None:
            return np.ones((len(times), 1))
        places, nodes = self.places(times), np.linspace(0, 1, self.error_profile.shape[1])
        logarithms = np.column_stack([np.interp(places, nodes, y) for y in self.error_profile])
        scales: FloatArray = np.exp(logarithms)
        return scales

    def places(self, times: FloatArray) -> FloatArray:
        """Return the times on a scale from 0 to 1 that runs evenly through the breaks."""
        return np.interp(times, self.breaks, np.linspace(0, 1, len(self.breaks)))

    def local(self, times: FloatArray) -> tuple[IntArray, FloatArray]:
        """Return each time's first non-zero function, and the ``degree + 1`` values from it on."""
        if self.degree == 1 or not len(times):
            first = np.searchsorted(self.breaks[1:-1], times, side="right")
            share = (times - self.breaks[first]) / (self.breaks[first + 1] - self.breaks[first])
            return first, np.column_stack([1 - share, *[share] * self.degree])
        design = BSpline.design_matrix(times, self._knots, self.degree, extrapolate=True)
        return design.indices[:: self.degree + 1], design.data.reshape(len(times), -1)

    def matrix(self, times: FloatArray, derivative: int = 0) -> FloatArray:
        """Return the functions or their derivatives, of shape (times, size).

        A piecewise linear basis is differentiated by a quadratic through each three nodes.
        """
        coefficients = np.eye(self.size)
        while self.degree == 1 and derivative:
            coefficients = np.array(np.gradient(coefficients, self.breaks, axis=0, edge_order=2))
            derivative -= 1
        values: FloatArray = BSpline(self._knots, coefficients, self.degree)(times, derivative)
        return values

    @cached_property
    def band(self) -> tuple[IntArray, IntArray]:
        """The pairs ``q <= r`` of functions that overlap, one diagonal after another."""
        offsets = range(self.degree + 1)
        return (
            np.concatenate([np.arange(self.size - offset) for offset in offsets]),
            np.concatenate([np.arange(offset, self.size) for offset in offsets]),
        )

    @cached_property
    def multiplicity(self) -> FloatArray:
        """How often each pair of the band stands in a symmetric matrix."""
        q, r = self.band
        return np.where(q == r, 1.0, 2.0)

    @cached_property
    def entries(self) -> tuple[IntArray, IntArray, IntArray]:
        """The row, the column and the pair of each entry in the band of a symmetric matrix."""
        q, r = self.band
        pairs, mirrored = np.arange(len(q)), slice(self.size, None)
        return (
            np.append(q, r[mirrored]),
            np.append(r, q[mirrored]),
            np.append(pairs, pairs[mirrored]),
        )

    def unfold(self, bands: FloatArray) -> FloatArray:
        """Turn bands, of shape (..., pairs), into symmetric matrices."""
        q, r = self.band
        full = np.zeros((*bands.shape[:-1], self.size, self.size))
        full[..., q, r] = full[..., r, q] = bands
        return full

    @cached_property
    def penalty(self) -> FloatArray:
        """The matrix of ``∫ f''² + ω⁴ f²``, with time running evenly through the breaks."""
        # Four Gauss-Legendre nodes in each interval integrate products of cubics exactly.
        nodes, weights = np.polynomial.legendre.leggauss(4)
        widths = np.diff(self.breaks)
        times = (self.breaks[:-1, None] + widths[:, None] * (nodes + 1) / 2).ravel()
        roots = np.sqrt(np.tile(weights / 2, len(widths)) / len(widths))[:, None]
        stretch = np.repeat(widths * len(widths), 4)[:, None] / TUNING.corner_frequency
        level = roots * self.matrix(times)
        bend = roots * stretch**2 * self.matrix(times, 2)
        penalty: FloatArray = level.T @ level + bend.T @ bend
        return penalty


def trapezoid_weights(grid: FloatArray) -> FloatArray:
    """Return the quadrature weights of an increasing grid."""
    gaps = np.concatenate([[0], np.diff(grid), [0]])
    weights: FloatArray = (gaps[1:] + gaps[:-1]) / 2
    return weights
