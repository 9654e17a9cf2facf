"""The posterior of curves, and of their groups, under covariances of full rank or nearly so.

There are then about as many factors as spline coefficients, at each level. So a curve is solved
once, in the coordinates in which its own coefficients are white, and its group's factors merely
shift their prior mean. That takes one inverse for each design, and one for each kind of group.
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca._math.matrices import (
    combine,
    diagonal,
    error_precisions,
    mix,
    posterior_covariances,
    stack,
)
from neurobasis.mfpca._math.statistics import Statistics

_LEAST_OWN = 1e-9  # share of the variance in any direction; rounding errors grow with its inverse


class Residuals:
    """The curves' residuals r about their known functions, summed against the splines B.

    `known` has the shape (channels, size, predictors). The sums are weighted by the precision of
    the errors, ``inv(R)``, and hold all splines of one channel before those of the next.
    """

    def __init__(
        self, data: Statistics, predictors: FloatArray, known: FloatArray, error: FloatArray
    ) -> None:
        self.data = data
        n_channels, size, _ = known.shape
        precisions, logdets = error_precisions(error, data.masks)

        # B' inv(R) B of each design has a band for every two channels whose errors are linked.
        a, b = np.nonzero(precisions.any(axis=0))
        bands = np.zeros((len(data.multiples), len(a), len(data.basis.multiplicity)))
        cross = np.zeros((n_channels, len(data), size))
        squares, self.logdet = np.zeros((2, len(data)))
        for pattern, precision, logdet in zip(data.patterns, precisions, logdets, strict=True):
            links = np.flatnonzero(precision[a, b])
            bands[:, links] += precision[a, b][links, None] * pattern.by_design[:, None]
            block = precision[pattern.seen][:, pattern.seen]
            weighted = mix(block, pattern.cross.swapaxes(0, 1))
            for channel, sums in zip(pattern.seen, weighted, strict=True):
                cross[channel, pattern.curves] += sums
            squares[pattern.curves] += np.einsum("nab,ab->n", pattern.squares, block)
            self.logdet[pattern.curves] += pattern.counts * logdet
        q, r, pair = data.basis.entries
        rows, columns = size * a[:, None] + q, size * b[:, None] + r
        self.grams = stack(bands[..., pair], rows, columns, n_channels * size)

        # Take the known functions out of B' inv(R) y and y' inv(R) y.
        known, whole = np.concatenate(known), np.hstack(list(cross))
        self.cross = whole - data.apply(self.by_design(known), predictors)
        self.squares = squares - np.vecdot(predictors, (whole + self.cross) @ known)

    def along(self, functions: FloatArray) -> "Residuals":
        """Return the sums against some functions, (coefficients, terms), in place of B."""
        fewer = copy(self)
        fewer.grams = np.concatenate(functions.T @ self.by_design(functions))
        fewer.cross = self.cross @ functions
        return fewer

    def by_design(self, coefficients: FloatArray) -> FloatArray:
        """Multiply (coefficients, terms) by each design's ``B' inv(R) B``."""
        products: FloatArray = self.grams @ coefficients
        return products.reshape(len(self.data.multiples), *coefficients.shape)


class Coordinates(NamedTuple):
    """With factors z and its group's g, a curve's coefficients are ``root (own z + reach g)``."""

    root: FloatArray  # (coefficients, white)
    own: FloatArray  # (white, factors)
    reach: FloatArray  # (white, group factors)

    @classmethod
    def of(cls, loadings: FloatArray, group_loadings: FloatArray) -> "Coordinates":
        """Find the directions in which both levels are uncorrelated, whatever their ranks."""
        both, triangle = np.linalg.qr(np.concatenate(np.dstack([loadings, group_loadings])).T)
        own, shared = np.split(both, [loadings.shape[2]])
        shares, turn = np.linalg.eigh(own.T @ own)
        scales = np.sqrt(shares.clip(_LEAST_OWN))
        return cls(triangle.T @ turn * scales, (own @ turn / scales).T, (shared @ turn / scales).T)


class Levels:
    """The posterior of curves with the coefficients ``root (z + reach g)``, for white z and g.

    The errors' covariance is `variance` times that of the `residuals`. Without `groups`, there is
    no g. Matrices are in the coordinates of z.
    """

    def __init__(
        self,
        residuals: Residuals,
        root: FloatArray,
        reach: FloatArray | None = None,
        groups: IntArray | None = None,
        variance: float = 1.0,
    ) -> None:
        self.data = data = residuals.data

        # Each curve's z, if its group's factors were zero.
        pull = residuals.cross @ (root / variance)
        seen = root.T @ residuals.by_design(root / variance)
        self.covariance, self.logdets = posterior_covariances(seen)  # by design, given g
        self.own = total = data.apply(self.covariance, pull)

        # A group adds up its curves' evidence, and takes its share of their fit.
        if groups is not None:
            assert reach is not None
            self.grouping = grouping = data.grouping(groups)
            self.told = -combine(grouping.designs, self.covariance)  # by a group of each kind
            diagonal(self.told)[...] += grouping.sizes[:, None]
            self.reach = reach
            self.group_covariance = posterior_covariances(reach.T @ self.told @ reach)[0]
            drawn = grouping.members @ self.own @ reach
            self.group_mean = np.matvec(self.group_covariance[grouping.kind], drawn)
            shift = (self.group_mean @ reach.T)[groups]
            total = self.own + data.apply(self.covariance, shift)
            self.own = total - shift

        # Each curve's e' inv(R) e. Taken at the mean, its rounding error is of second order.
        explained = np.vecdot(total, 2 * pull - data.apply(seen, total))
        self.misfit = residuals.squares / variance - explained

    @cached_property
    def doubt(self) -> FloatArray:
        """The covariance of ``reach g``, for each kind of group."""
        return self.reach @ self.group_covariance @ self.reach.T

    def determined(self) -> FloatArray:
        """Return the sum over the curves of what each determines of its z, given its group's g."""
        doubt: FloatArray = combine(self.data.multiples[None], self.covariance)[0]
        return self.data.n_curves * np.eye(len(doubt)) - doubt

    def moved(self) -> FloatArray:
        """Return the summed covariance of the curves' z that comes from the doubt about g."""
        grouping, side = self.grouping, len(self.reach)
        gains = np.eye(side) - self.covariance
        doubts = combine(grouping.curves.T, self.doubt)
        return gains.reshape(-1, side).T @ (doubts @ gains).reshape(-1, side)

    def moved_together(self) -> FloatArray:
        """Return the same for the sum of a group's z, for each kind of group."""
        return self.told @ self.doubt @ self.told

    def moved_apart(self) -> FloatArray:
        """Return the part of `moved` that is left in the contrasts between a group's curves."""
        weights = self.grouping.counts / self.grouping.sizes
        alike: FloatArray = combine(weights[None], self.moved_together())[0]
        return self.moved() - alike
