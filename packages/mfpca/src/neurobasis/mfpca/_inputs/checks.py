"""Checks of curves and times: what is refused, and what can be fitted but would mislead."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.checks import check_integer
from neurobasis.core.tables import name_key
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca._inputs.curves import Curves
from neurobasis.mfpca._inputs.timeaxis import SINCE_FIRST, TimeAxis
from neurobasis.mfpca._math.factors import FitFailure
from neurobasis.mfpca._math.likelihood import default_basis_size
from neurobasis.mfpca._math.sample import Sample

LEAST_CURVES = 3
DEFAULT_NODES = 51

# Shares of the range of the times.
_THIN = 1 / 3  # seen in too few curves, which warns
_STRAY = 0.8  # seen in too few curves, which is refused
_SHORT = 0.5  # spanned by the longest curves, below which it warns
_MOST_COPIES = 0.05  # of the rows


def check_curves(curves: Any, groups: Any = None) -> Curves:
    """Return `curves`, with `groups` in place of its own if they are given."""
    if not isinstance(curves, Curves):
        raise TypeError(
            f"curves must be a Curves; found {type(curves).__name__}. "
            "Build one with Curves.from_table or Curves.from_arrays."
        )
    return curves if groups is None else curves.with_groups(groups)


@dataclass(frozen=True)
class Domain:
    """The channels and times that a fit can be applied to."""

    training: Curves
    grid: FloatArray
    low: float
    high: float
    own_grid: bool  # whether the user chose the grid, and so expects times to be left out
    formula: str | None = None
    levels: int = 1

    @cached_property
    def terms(self) -> dict[str, pd.DataFrame]:
        """The columns of each term of the formula, for the training curves."""
        return self._terms(None)

    @cached_property
    def group_ids(self) -> pd.Index:
        """The training curves' groups, in the order in which they are numbered."""
        return pd.Index(pd.factorize(self.training.groups, sort=True)[1], name="group")

    def describe(self, curves: Curves, sample: Sample) -> Sample:
        """Attach what the model needs of each curve: its centred predictors, and its group."""
        if self.terms:
            own = self.terms if curves is self.training else self._terms(curves)
            centres = np.hstack(list(self.terms.values())).mean(axis=0)
            sample = replace(sample, predictors=np.hstack(list(own.values())) - centres)
        if self.levels == 2:
            sample = replace(sample, groups=self._group_numbers(curves))
        return sample

    def relatives(self, curves: Curves) -> Sample:
        """Return the other training curves of these curves' groups."""
        training, numbers = self.training_sample(), self._group_numbers(curves)
        assert training.groups is not None
        given = set(zip(numbers, _texts(curves.ids), strict=True))
        pairs = zip(training.groups, _texts(self.training.ids), strict=True)
        is_other = np.array([pair not in given for pair in pairs])
        return training.take(np.flatnonzero(is_other & np.isin(training.groups, numbers)))

    def _terms(self, new: Curves | None) -> dict[str, pd.DataFrame]:
        if self.formula is None:
            return {}
        # Formulaic is slow to import.
        from neurobasis.core.inference import formula_columns, formula_variables

        if self.training.covariates is None or (new is not None and new.covariates is None):
            raise ValueError(
                f"The formula {self.formula!r} needs covariates, but the curves have none. Name "
                "them when you build the curves, as in covariates=['condition']."
            )
        _check_complete(self.training if new is None else new, formula_variables(self.formula))
        return formula_columns(
            self.training.covariates, self.formula, new.covariates if new else None
        )

    def _group_numbers(self, curves: Curves) -> IntArray:
        """Give the fitted groups their numbers. A curve without a group is a group of its own."""
        if curves.groups is None:
            return len(self.group_ids) + np.arange(len(curves))
        labels = np.array(_texts(self.group_ids) + _texts(pd.Index(curves.groups)))
        numbers: IntArray = pd.factorize(labels)[0][len(self.group_ids) :]
        return numbers

    def sample(self, curves: Curves) -> Sample:
        """Return the observations of new curves that lie in the domain."""
        whole = _match_channels(curves, self.training).sample
        sample = whole.within(self.low, self.high)
        n_outside = whole.sizes.sum() - sample.sizes.sum()
        if n_outside and not (self.own_grid and sample.sizes.any()):
            warnings.warn(
                f"{n_outside} observation(s) lie outside the fitted times, "
                f"{self.training.axis.span(self.low, self.high)}, and are left out. "
                "Fit with a grid that covers them.",
                stacklevel=3,
            )
        return self.describe(curves, sample)

    def training_sample(self) -> Sample:
        """Return the observations that were fitted."""
        return self.describe(
            self.training, self.training.sample.within(self.grid[0], self.grid[-1])
        )

    def times(self, times: Any, derivative: int = 0) -> FloatArray:
        """Return the times as numbers inside the domain; by default the grid."""
        check_integer("derivative", derivative, minimum=0, maximum=2)
        if times is None:
            return self.grid
        axis = self.training.axis
        at = axis.numbers(times, "times")
        extent = self.high - self.low
        slack = 1e-9 * extent
        outside = at[(at < self.low - slack) | (at > self.high + slack)]
        if len(outside) or not len(at):
            found = axis.text(outside[0], extent) if len(outside) else "none"
            raise ValueError(
                f"times must lie between {axis.text(self.low, extent)} and "
                f"{axis.text(self.high, extent)}; found {found}. Fit with a grid that covers them."
            )
        return at

    def times_of_each(self, times: Any, n_curves: int, derivative: int) -> list[FloatArray] | None:
        """Return each curve's times, or None unless `times` is a list of lists."""
        if not pd.api.types.is_list_like(times) or not np.ndim(next(iter(times), 0)):
            return None
        if len(times) != n_curves:
            raise ValueError(
                f"times must be one array, or one for each of the {n_curves} curves; found "
                f"{len(times)} arrays."
            )
        return [self.times(own, derivative) if np.size(own) else np.empty(0) for own in times]

    def to_units(self, *, original: bool, derivative: int) -> Callable[[FloatArray], FloatArray]:
        """Return what undoes the logarithms of values (..., channels), if that is asked for."""
        logged = self.training.is_logged & bool(original)
        if derivative and logged.any():
            raise ValueError("Derivatives are of the logarithms. Leave out original_units.")
        return lambda values: np.exp(values, out=values, where=logged)


def _check_complete(curves: Curves, variables: list[str]) -> None:
    """Refuse curves that lack a variable of the formula, as every curve must get a score."""
    assert curves.covariates is not None
    wanted = set(map(name_key, variables))
    for name, column in curves.covariates.items():
        missing = column.isna().to_numpy()
        if name_key(name) in wanted and missing.any():
            raise ValueError(
                f"{missing.sum():,} of {len(curves):,} curves have no {name!r}, the first being "
                f"{_texts(curves.ids[missing])[0]}. Fill it in, or leave them out with "
                f"curves[curves.covariates[{name!r}].notna()]."
            )


def _texts(labels: pd.Index) -> list[str]:
    """Write labels as text, so that 1 read from a file is 1 given as a number."""
    return [",".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in labels]


def _match_channels(curves: Any, fitted: Curves) -> Curves:
    """Return new curves with the fitted channels in the fitted order, logged as those were."""
    new = check_curves(curves)
    if new.axis.calendar != fitted.axis.calendar or new.axis.unit not in ("", fitted.axis.unit):
        raise ValueError(
            f"The new curves' times are {new.axis}, but the fitted ones were {fitted.axis}. "
            "Read both tables in the same way."
        )
    shorter, longer = sorted([new.axis.name, fitted.axis.name], key=len)
    if longer == shorter + SINCE_FIRST:
        raise ValueError(
            f"The new curves' times are {new.axis.name!r}, but the fitted ones were "
            f"{fitted.axis.name!r}. Read both tables with the same since_first."
        )
    names = new.channels
    if names == tuple(f"channel_{a}" for a in range(len(names))) != fitted.channels:
        names = fitted.original_channels if len(names) == len(fitted.channels) else names
    if names == fitted.channels:
        return new

    # A logged channel may come under its original name, and so with its original values.
    pairs = zip(fitted.channels, fitted.original_channels, strict=True)
    wanted = [name if name in names else original for name, original in pairs]
    if set(wanted) != set(names):
        raise ValueError(
            f"The new curves have the channels {list(new.channels)}, but {list(fitted.channels)} "
            "were fitted. Give the same ones, with NaN where a channel was not observed."
        )
    values = new.values[:, [names.index(name) for name in wanted]]
    for a in np.flatnonzero(np.array(wanted) != fitted.channels):
        if (values[:, a] <= 0).any():
            raise ValueError(
                f"The fit takes the logarithm of {wanted[a]!r}, but the new curves hold "
                f"{np.nanmin(values[:, a]):g}. Give the original values, or name the channel "
                f"{fitted.channels[a]!r} if they are logarithms already."
            )
        values[:, a] = np.log(values[:, a])
    return replace(new, values=values, channels=fitted.channels, logged=fitted.logged)


def default_grid(sample: Sample, low: float, high: float) -> FloatArray:
    """Return even nodes for a likelihood fit: enough to show all that its basis can hold."""
    size = default_basis_size(sample) if sample.sizes.any() else 0
    return np.linspace(low, high, DEFAULT_NODES if size < DEFAULT_NODES else 2 * size + 1)


def check_grid(curves: Curves, grid: Any, *, extrapolate: bool) -> tuple[FloatArray, Sample]:
    """Return the grid and the observations inside it, which must be enough for a fit."""
    _check_count(curves.sample, "")
    first, last = curves.times.min(), curves.times.max()
    if first == last:
        raise ValueError(f"Every observation is at time {first:g}. Check the column of times.")
    if grid is None and extrapolate:
        nodes = default_grid(curves.sample, first, last)
    elif grid is None:
        nodes = np.linspace(first, last, DEFAULT_NODES)
    else:
        nodes = curves.axis.numbers(grid, "grid")
        if len(nodes) < 3 or not (np.diff(nodes) > 0).all():
            raise ValueError(
                f"grid must be 3 or more increasing times, such as numpy.linspace({first:g}, "
                f"{last:g}, {DEFAULT_NODES}); found {np.array2string(nodes, threshold=6)}."
            )

    # The grid must hold enough curves, and not reach far beyond them.
    sample = curves.sample.within(nodes[0], nodes[-1])
    wanted, seen = curves.axis.span(nodes[0], nodes[-1]), curves.axis.span(first, last)
    where = f" from {wanted} (the times run from {seen})"
    _check_count(sample, where)
    overhang = max(first - nodes[0], nodes[-1] - last) / (last - first)
    message = f"The grid runs from {wanted}, but the times only from {seen}. Narrow the grid"
    if overhang > 1e-9 and not extrapolate:
        raise ValueError(f"{message}: the smoother does not extrapolate.")
    if overhang > 0.1:
        warnings.warn(f"{message}, or the components are partly extrapolated.", stacklevel=3)

    # Every channel must vary, and be seen in enough curves.
    if sample.n_rows.max() < 2:
        raise ValueError(
            "No curve has two times, so variation between curves cannot be told from error. "
            "Check that the curve's columns identify a curve and not a row."
        )
    counts = np.count_nonzero(sample.counts, axis=0)
    for name, column, count in zip(curves.channels, sample.values.T, counts, strict=True):
        if count < LEAST_CURVES:
            raise ValueError(
                f"Channel {name!r} is observed in only {count} curve(s){where}. Leave it out."
            )
        if np.nanmin(column) == np.nanmax(column):
            raise ValueError(f"Channel {name!r} is constant{where}. Leave it out.")
    return nodes, sample


def _check_count(sample: Sample, where: str) -> None:
    count = np.count_nonzero(sample.n_rows)
    if count < LEAST_CURVES:
        raise ValueError(
            f"Too few curves: {count} with observations{where}, where {LEAST_CURVES} are needed. "
            "Add curves, widen the grid, or check the columns that identify a curve."
        )


def check_variation(sample: Sample, channels: tuple[str, ...]) -> None:
    """Refuse a fold or resample in which a channel is constant."""
    for name, column in zip(channels, sample.values.T, strict=True):
        if len(np.unique(column[~np.isnan(column)])) < 2:
            raise FitFailure(f"Channel {name!r} varies in too few curves to hold some out.")


def design_cautions(curves: Curves, sample: Sample, *, own_grid: bool) -> list[str]:
    """Name the regions where the fit extrapolates, and refuse a range set by stray times."""
    axis = curves.axis
    if sample.shared_times is not None and sample.observed.all():
        return []
    n_curves = int(np.count_nonzero(sample.n_rows))
    enough = max(min(3, n_curves // 3), n_curves // 500)
    few = f"Fewer than {enough} curves have" if enough > 1 else "No curve has"
    first, last = sample.times.min(), sample.times.max()

    # A mistyped time stretches the range far beyond all other curves.
    low, high, span = _reach(sample, np.ones(len(sample.times), bool), enough)
    stray = _thin_ends(axis, (first, last), (low, high), _STRAY)
    if stray and not own_grid:
        raise ValueError(
            f"{few} times {stray}, which is most of the range; the others lie from "
            f"{axis.span(low, high)}. Correct stray values of {axis.name!r}, or give a grid "
            "(--range) to leave them out."
        )

    # Channels that are thin in the same place share a note.
    places: dict[str, list[str]] = {}
    for name, rows in zip(curves.channels, sample.observed.T, strict=True):
        where = _thin_ends(axis, (first, last), _reach(sample, rows, enough)[:2], _THIN)
        if where:
            places.setdefault(where, []).append(repr(name))
    notes = [
        f"{few} values of {', '.join(names)} {where}, so the components are extrapolated there. "
        "Narrow the grid (--range), or leave out a channel that is seen only briefly."
        for where, names in places.items()
    ]
    if span < _SHORT * (high - low):
        notes.append(
            f"The longest curves span only {span / (last - first):.0%} of the times, "
            f"{axis.span(first, last)}, so the covariance of distant times is extrapolated. If "
            "each curve has a start of its own, use since_first=True (--since-first)."
        )
    return notes


def _reach(sample: Sample, rows: BoolArray, enough: int) -> tuple[float, float, float]:
    """Return the earliest time, latest time and longest span that enough curves attain."""
    times, curve = sample.times[rows], sample.curve[rows]
    firsts = np.flatnonzero(np.diff(curve, prepend=-1))
    starts, stops = times[firsts], times[np.append(firsts[1:], len(times)) - 1]
    k = min(enough, len(starts))
    return np.sort(starts)[k - 1], np.sort(stops)[-k], np.sort(stops - starts)[-k]


def _thin_ends(
    axis: TimeAxis, whole: tuple[float, float], covered: tuple[float, float], share: float
) -> str:
    """Name the ends of a range that are not covered, if they exceed a share of it."""
    (first, last), (low, high) = whole, covered
    if high - low >= (1 - share) * (last - first):
        return ""
    sides = [(first, low), (high, last)]
    wide = max(end - start for start, end in sides) / 4
    return " and ".join(f"from {axis.span(a, b)}" for a, b in sides if b - a > wide)


def copy_cautions(sample: Sample) -> list[str]:
    """Notice repeated rows that are copies, as a faulty merge leaves them."""
    tied = np.flatnonzero(sample.times[1:] == sample.times[:-1])
    tied = tied[~np.isin(tied + 1, sample.offsets)]
    if not len(tied):
        return []
    rows = np.union1d(tied, tied + 1)
    table = pd.DataFrame(
        np.column_stack([sample.curve[rows], sample.times[rows], sample.values[rows]])
    )
    copies = int(table.duplicated().sum())
    if copies <= max(_MOST_COPIES * len(sample.times), 0.9 * len(tied)):
        return []
    return [
        f"{copies:,} of {len(sample.times):,} rows repeat another row's curve, time and values. "
        "They count as separate measurements, which makes the error look too small. If they are "
        "copies, remove them."
    ]
