"""Ragged curves as three flat arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class Sample:
    """Rows sorted by curve and time. A row holds the channels that were measured together."""

    times: FloatArray  # (rows,)
    values: FloatArray  # (rows, channels), NaN where not observed
    offsets: IntArray  # (curves + 1,): curve i has the rows offsets[i]:offsets[i + 1]
    predictors: FloatArray | None = None  # (curves, effects), if the model has effects
    groups: IntArray | None = None  # (curves,), if the model has a level for groups

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def n_rows(self) -> IntArray:
        """The number of rows of each curve."""
        return np.diff(self.offsets)

    @cached_property
    def curve(self) -> IntArray:
        """The curve of each row."""
        return np.repeat(np.arange(len(self)), self.n_rows)

    @cached_property
    def observed(self) -> BoolArray:
        """Which entries of ``values`` were observed."""
        return ~np.isnan(self.values)

    @cached_property
    def counts(self) -> IntArray:
        """The number of observations of each curve in each channel."""
        if self.observed.all():
            return np.repeat(self.n_rows[:, None], self.values.shape[1], axis=1)
        totals = np.zeros((len(self.times) + 1, self.values.shape[1]), np.intp)
        np.cumsum(self.observed, axis=0, out=totals[1:])
        return np.diff(totals[self.offsets], axis=0)

    @cached_property
    def sizes(self) -> IntArray:
        """The number of scalar observations of each curve."""
        sizes: IntArray = self.counts.sum(axis=1)
        return sizes

    @cached_property
    def shared_times(self) -> FloatArray | None:
        """The times of every curve, if all have the same."""
        if not len(self.times) or np.ptp(self.n_rows):
            return None
        times = self.times.reshape(len(self), -1)
        return times[0] if (times == times[0]).all() else None

    @cached_property
    def summaries(self) -> dict[bool, Any]:
        """The last statistics, by whether the errors were independent; see ``Statistics.of``."""
        return {}

    def curves_of(self, rows: IntArray) -> IntArray:
        """Return the curve of each of some rows."""
        return np.searchsorted(self.offsets, rows, side="right") - 1

    def rows_of(self, curves: IntArray) -> IntArray:
        """Return the rows of the given curves, one curve after another."""
        lengths = self.n_rows[curves]
        starts = np.cumsum(lengths) - lengths
        rows: IntArray = np.repeat(self.offsets[curves] - starts, lengths) + np.arange(
            lengths.sum()
        )
        return rows

    def take(self, curves: IntArray) -> "Sample":
        """Return the given curves, which may repeat."""
        if np.array_equal(curves, np.arange(len(self))):
            return self
        rows = self.rows_of(curves)
        offsets = np.concatenate([[0], np.cumsum(self.n_rows[curves])])
        predictors = None if self.predictors is None else self.predictors[curves]
        groups = None if self.groups is None else self.groups[curves]
        return Sample(self.times[rows], self.values[rows], offsets, predictors, groups)

    def thinned(self, stride: int, groups: IntArray | None = None) -> IntArray:
        """Return one in `stride` of the curves, or the curves of one in `stride` of the groups.

        They are spread evenly over the curves' middle values, and so do not depend on their order.
        """
        units = np.arange(len(self)) if groups is None else groups
        keys = np.bincount(units, self._middle_values)
        return np.flatnonzero(np.isin(units, np.argsort(keys)[stride // 2 :: stride]))

    def thinned_within(self, stride: int, groups: IntArray) -> IntArray:
        """Return a curve of each group, and one in `stride` of its others, whatever their order."""
        # The cosine of a curve's rank is as good as a random draw.
        order = np.lexsort([np.cos(self._middle_values.argsort().argsort()), groups])
        places = np.arange(len(self)) - np.searchsorted(groups[order], groups[order])
        return np.sort(order[(places == 0) | ((places - 1) % stride == 0)])

    @property
    def _middle_values(self) -> FloatArray:
        middle = self.values.take(self.offsets[:-1] + self.n_rows // 2, axis=0, mode="clip")
        values: FloatArray = np.nansum(middle, axis=1) * (self.n_rows > 0)
        return values

    def followed_by(self, other: "Sample") -> "Sample":
        """Return these curves and then the other's, with their groups but no predictors."""
        assert self.groups is not None
        assert other.groups is not None
        return Sample(
            np.concatenate([self.times, other.times]),
            np.concatenate([self.values, other.values]),
            np.concatenate([self.offsets, self.offsets[-1] + other.offsets[1:]]),
            groups=np.concatenate([self.groups, other.groups]),
        )

    def without(self, entries: BoolArray) -> "Sample":
        """Return the same rows, with some entries of ``values`` no longer observed."""
        if not entries.any():
            return self
        return self.with_values(np.where(entries, np.nan, self.values))

    def within(self, low: float, high: float) -> "Sample":
        """Return all curves, with only their rows in the closed interval."""
        keep = (self.times >= low) & (self.times <= high)
        if keep.all():
            return self
        offsets = np.concatenate([[0], np.cumsum(keep)])[self.offsets]
        return replace(self, times=self.times[keep], values=self.values[keep], offsets=offsets)

    def count_kept(self, kept: "Sample") -> dict[str, IntArray]:
        """Count what each curve has in a sample from :meth:`within`, and what it lost."""
        return {
            "n_times": kept.n_rows,
            "n_times_outside": self.n_rows - kept.n_rows,
            "n_observations": kept.sizes,
        }

    def with_values(self, values: FloatArray) -> "Sample":
        """Return the same design with other values."""
        return replace(self, values=values)

    @cached_property
    def patterns(self) -> tuple[BoolArray, IntArray]:
        """The distinct sets of channels observed together, and the set of each row."""
        if self.observed.all():
            return self.observed[:1], np.zeros(len(self.times), np.intp)
        # Pack each row's flags into one key, since `unique` along an axis is slow.
        packed = np.ascontiguousarray(np.packbits(self.observed, axis=1))
        keys = packed[:, 0] if packed.shape[1] == 1 else packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first, index = np.unique(keys, return_index=True, return_inverse=True)
        return self.observed[first], index
