"""Sums from which predictions are scored, and which can be joined over folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from neurobasis.core.typing import FloatArray

from .splits import varying

_TILE_VALUES = 2**16


@dataclass(frozen=True)
class Moments:
    """Sums over rows for each response, of the series y, its prediction u, and u's parts.

    Attributes
    ----------
    count : int
    means : (series, responses)
    products : (2, series, responses), of the centred y and u with each centred series
    errors : (responses,), the sums of (y - u)²
    ends : for y and for u, the (2, responses) lowest and highest values in their own precision
    folds : after a join, `_fold_sums` over all the sets of rows
    gains : after `against`, (1 + parts, responses): the baseline's squared error, and each part's
        share of what the prediction saves of it
    """

    count: int
    means: FloatArray
    products: FloatArray
    errors: FloatArray
    ends: tuple[FloatArray, FloatArray]
    folds: FloatArray | None = None
    gains: FloatArray | None = None

    @classmethod
    def of(cls, Y: FloatArray, parts: Sequence[FloatArray]) -> Self:
        """Sum (rows, responses) values and the `parts` that add up to their prediction."""
        n_rows, n_responses = Y.shape
        n_series = 2 + len(parts)
        means = np.empty((n_series, n_responses))
        products = np.empty((2, n_series, n_responses))
        errors = np.empty(n_responses)
        ends = np.empty((2, n_responses), np.result_type(*parts))

        # Tiles of responses are summed in float64, and stay in the processor's cache.
        step = max(_TILE_VALUES // n_rows, 64)
        for start in range(0, n_responses, step):
            tile = slice(start, start + step)
            # (series, rows, responses): y, then u in place of a second y, then the parts.
            series = np.array([each[:, tile] for each in (Y, Y, *parts)], np.float64)
            predicted = series[2:].sum(axis=0, out=series[1])
            residuals = series[0] - predicted
            errors[tile] = np.einsum("tv,tv->v", residuals, residuals)
            ends[:, tile] = _ends(predicted)
            means[:, tile] = series.mean(axis=1)
            series -= means[:, None, tile]
            products[..., tile] = np.einsum("atv,stv->asv", series[:2], series)
        return cls(n_rows, means, products, errors, (_ends(Y), ends))

    def against(self, baseline: FloatArray) -> Self:
        """Measure R² from a (responses,) constant, of which each part holds an equal share."""
        n_parts = len(self.means) - 2
        y, u = self.means[:2] - baseline
        parts = self.means[2:] - baseline / n_parts
        error = self.products[0, 0] + self.count * y**2
        saved = self._centred_gains() + self.count * parts * (2 * y - u)
        return replace(self, gains=np.vstack([error, saved]))

    def joined(self, other: Self) -> Self:
        """Return the moments of both sets of rows, by Chan's update of centred sums."""
        count = self.count + other.count
        gap = other.means - self.means
        between = gap[:2, None] * gap * (self.count * other.count / count)
        y, u = (_ends(np.vstack(pair)) for pair in zip(self.ends, other.ends, strict=True))
        means = self.means + gap * (other.count / count)
        products = self.products + other.products + between
        folds = self._fold_sums() + other._fold_sums()
        gains = None
        if self.gains is not None and other.gains is not None:
            gains = self.gains + other.gains
        return type(self)(count, means, products, self.errors + other.errors, (y, u), folds, gains)

    def correlation_within_folds(self) -> FloatArray:
        """Return the mean of the correlations that the joined folds have, weighted by their rows.

        The correlation of pooled rows is biased downwards: a fold's intercept is the mean of the
        other folds, so it is low where the fold's own mean is high.
        """
        total, count = self._fold_sums()
        return np.asarray(total / np.where(count > 0, count, np.nan))

    def _fold_sums(self) -> FloatArray:
        """Return (2, responses): correlation times rows, and rows, of folds with a correlation."""
        if self.folds is not None:
            return self.folds
        correlation = self.scores()["correlation"]
        sums = np.stack([np.nan_to_num(correlation), np.isfinite(correlation)])
        return np.asarray(self.count * sums)

    def scores(self) -> dict[str, FloatArray]:
        """Return mse, correlation and r2, with NaN where a denominator is 0."""
        total, spread = self._squares(0), self._squares(1)
        return {
            "mse": self.errors / self.count,
            "correlation": self.products[0, 1] / (np.sqrt(total) * np.sqrt(spread)),
            "r2": 1 - self.errors / self._baseline_error(),
        }

    def shares(self) -> FloatArray:
        """Return each part's share of R², as (parts, responses)."""
        if self.gains is not None:
            return np.asarray(self.gains[1:] / self._baseline_error())
        gains = self._centred_gains()
        offset = self.count * (self.means[0] - self.means[1]) ** 2
        return np.asarray((gains - offset / len(gains)) / self._squares(0))

    def _centred_gains(self) -> FloatArray:
        return np.asarray(2 * self.products[0, 2:] - self.products[1, 2:])

    def _baseline_error(self) -> FloatArray:
        """Return the squared error of the baseline, which by default is the mean of these rows."""
        if self.gains is None:
            return self._squares(0)
        return np.where(varying(self.ends[0]), self.gains[0], np.nan)

    def _squares(self, series: int) -> FloatArray:
        return np.where(varying(self.ends[series]), self.products[series, series], np.nan)


def _ends(values: FloatArray) -> FloatArray:
    return np.stack([values.min(axis=0), values.max(axis=0)])
