"""Standardisation, applied to a few columns at a time so that the data are never copied whole."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa._math.settings import Standardize

_BLOCK = 2**17  # entries


def column_blocks(shape: tuple[int, ...]) -> list[slice]:
    """Cut the columns of an array into pieces that are quick to pass over several times."""
    step = min(max(_BLOCK // shape[0], 512), 4096)
    return [slice(start, start + step) for start in range(0, shape[1], step)]


@dataclass(frozen=True, eq=False)
class Standardized:
    """Data X (T, V), to be read as ``(X − means) / scales`` within each run.

    Attributes
    ----------
    means, scales : ndarray of shape (runs, V), or None for data that are read as they are
        The scale of a constant column is 0, and the column is read as 0.
    z_scored : bool
        Whether those are the columns' own means and standard deviations.
    """

    data: FloatArray
    runs: IntArray
    means: FloatArray | None
    scales: FloatArray | None
    z_scored: bool = False

    @classmethod
    def of(cls, data: FloatArray, runs: IntArray, standardize: Standardize) -> Self:
        """Z-score each column within each run; a lone sample over its locations, if asked."""
        if not standardize or (len(data) == 1 and standardize == "auto"):
            return cls(data, runs, None, None)
        if len(data) == 1:
            return cls.over_locations(data)
        lengths = np.bincount(runs)
        if lengths.min() < 2:
            raise ValueError(
                f"Run {lengths.argmin() + 1} of {len(lengths)} has one sample, which cannot be "
                "z-scored over time. Correct runs, or use standardize=False."
            )
        means, variances = np.empty((2, len(lengths), data.shape[1]))
        for run in range(len(lengths)):
            rows = _rows(runs, run)
            for block in column_blocks(data.shape):
                means[run, block], variances[run, block] = _moments(data[rows, block])
        return cls(data, runs, means, np.sqrt(variances), z_scored=True)

    @classmethod
    def over_locations(cls, data: FloatArray) -> Self:
        """Z-score each sample over its locations."""
        means, variances = _moments(data.T)
        means = np.broadcast_to(means[:, None], data.shape).copy()
        scales = np.sqrt(np.broadcast_to(variances[:, None], data.shape))
        return cls(data, np.arange(len(data)), means, scales)  # each sample is a run

    def columns(self, index: IntArray | slice) -> FloatArray:
        """Return standardised columns, of shape (T, n). They may be a view of the data."""
        block = self.data[:, index]
        if self.means is None or self.scales is None:
            return block
        scales = self.scales[:, index]
        gains = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
        rows = self.runs if len(scales) > 1 else slice(None)
        block = block - self.means[:, index][rows]
        block *= gains[rows]
        return block

    @property
    def ridge(self) -> float:
        """The penalty on the weights: the data's variance, but at most that of z-scored data.

        The penalty is weighed against FFᵀ, which has no units. In large units it would swamp that,
        and only wide factors would keep their weights.
        """
        return min(self.summary.variance, 1.0)

    @cached_property
    def summary(self) -> "Summary":
        """The overall mean and the sums of squares of the standardised data."""
        n_samples, size = len(self.data), self.data.size
        if self.z_scored and self.scales is not None:
            # Every column that varies has a mean square of 1 in each run.
            energy = float(np.bincount(self.runs) @ np.count_nonzero(self.scales, axis=1))
            return Summary(size, 0.0, energy, energy)
        # The total is the sum of squares within the columns plus that between their means.
        pieces = [_moments(self.columns(block)) for block in column_blocks(self.data.shape)]
        means, variances = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        within = n_samples * float(variances.sum())
        mean, between = _moments(means[:, None])
        return Summary(size, float(mean[0]), within + size * float(between[0]), within)


@dataclass(frozen=True)
class Summary:
    """Sums of squares about the overall mean, and about each location's mean over samples."""

    size: int
    mean: float
    about_mean: float
    about_location_means: float

    @property
    def variance(self) -> float:
        return self.about_mean / self.size

    @property
    def energy(self) -> float:
        return self.about_mean + self.size * self.mean**2


def _rows(runs: IntArray, run: int) -> IntArray | slice:
    """Return a run's rows: as a slice, which copies nothing, if they are consecutive."""
    rows = np.flatnonzero(runs == run)
    if rows[-1] - rows[0] < len(rows):
        return slice(rows[0], rows[-1] + 1)
    return rows


def _moments(block: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's mean and variance. The variance of a constant column is exactly 0."""
    shifted = np.subtract(block, block[0], dtype=float)
    shift = shifted.mean(axis=0)
    squares = np.einsum("tv,tv->v", shifted, shifted) / len(block)
    return block[0] + shift, np.maximum(squares - shift**2, 0)
