"""Comparisons of two methods."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import bdtr

from neurobasis.core.checks import check_choice
from neurobasis.core.typing import FloatArray, RandomStateLike

from .._math.intervals import (
    Interval,
    as_replicates,
    mean_interval,
    welch_interval,
    wilson_interval,
)
from .._models.reportable import Reportable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.core.report import Report

    from ..plotting import Plot

#: A difference below this share of the comparator's mean is called negligible.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Comparison(Reportable):
    """The difference between a method and its comparator.

    Attributes
    ----------
    difference : Interval
        The mean of method minus comparator, with its error, its limits and the rule that made them.
    d_z : float
        The mean over the standard deviation of the differences: how consistent, not how large.
        Constant differences give an infinity, or 0 if they are 0.
    relative : float
        The mean difference over the magnitude of the comparator's mean.
    negligible : bool
        Whether that is under 1%.
    wins, losses, ties : int
        Replicates in which the method did better, worse or the same.
    win_share : Interval
        Wins among the untied replicates, with a Wilson interval.
    p_value : float
        The exact two-sided sign test; 1 if all tie.
    better : {"lower", "higher"}
        Which direction is a win.
    post_hoc : bool
        Whether the comparator was chosen after the run.
    flags : tuple of str
        All that the reader should know besides.
    """

    difference: Interval
    d_z: float
    relative: float
    negligible: bool
    wins: int
    losses: int
    ties: int
    win_share: Interval
    p_value: float
    better: str
    post_hoc: bool
    flags: tuple[str, ...]

    @property
    def table(self) -> pd.DataFrame:
        """All of it, as one row."""
        return pd.DataFrame([self._row])

    @property
    def _row(self) -> dict[str, Any]:
        return {
            "difference": self.difference.value,
            "mcse": self.difference.mcse,
            "n": self.difference.n,
            "lower": self.difference.lower,
            "upper": self.difference.upper,
            "rule": self.difference.rule,
            "d_z": self.d_z,
            "relative": self.relative,
            "negligible": self.negligible,
            "wins": self.wins,
            "losses": self.losses,
            "ties": self.ties,
            "win_lower": self.win_share.lower,
            "win_upper": self.win_share.upper,
            "p_value": self.p_value,
            "post_hoc": self.post_hoc,
            "note": "; ".join(self.flags),
        }

    def __str__(self) -> str:
        gap, share = self.difference, self.win_share
        text = (
            f"Difference {gap.value:.4g} ({100 * gap.level:g}% {gap.rule} interval {gap.lower:.4g} "
            f"to {gap.upper:.4g}, n = {gap.n}), {self.relative:+.2%} of the comparator's mean"
            f"{': negligible' if self.negligible else ''}."
        )
        if gap.rule != "welch":
            text += (
                f" d_z = {self.d_z:.3g}. Better ({self.better}) in {self.wins} of {share.n} "
                f"(Wilson {share.lower:.2f} to {share.upper:.2f}), worse in {self.losses}, tied "
                f"in {self.ties}; sign test p = {self.p_value:.2g}."
            )
        return text + (f" Note: {'; '.join(self.flags)}." if self.flags else "")

    def plot(self, ax: Axes | None = None) -> Plot:
        """Draw the mean difference with its interval.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        Plot
            The axes, with the data that are drawn.
        """
        from .. import plotting

        return plotting.differences(self.table, ax=ax)

    def _build_report(self) -> Report:
        from .._report.results import comparison_report

        return comparison_report(self)


def compare(
    values: ArrayLike,
    comparator: ArrayLike,
    better: str = "lower",
    interval: str = "t",
    level: float = 0.95,
    random_state: RandomStateLike = None,
    *,
    post_hoc: bool = False,
    paired: bool = True,
) -> Comparison:
    """Compare a method with its comparator on the same data sets.

    Parameters
    ----------
    values : array of shape (replicates,)
        The method's loss or score. Pairs with a missing value are left out, and counted.
    comparator : array of shape (replicates,) or (replicates, candidates)
        The comparator's. Of several candidates, the best is taken, and labelled post hoc. Two
        pandas objects are paired by their index.
    better : {"lower", "higher"}, default "lower"
        Which direction is a win.
    interval : {"t", "bootstrap", "bootstrap_from_30"}, default "t"
        The rule for the interval of the mean; see :func:`mean_interval`.
    level : float, default 0.95
        The confidence level.
    random_state : int, Generator or RandomState, optional
        Seeds the bootstrap.
    post_hoc : bool, default False
        Whether you chose the comparator after seeing the results.
    paired : bool, default True
        False for independent samples, which get Welch's interval and no paired statistics.

    Returns
    -------
    Comparison
        The mean difference with its interval, its size, and the wins with a sign test.

    Examples
    --------
    >>> found = compare([1.0, 2.0, 3.0, 4.0], [1.5, 3.0, 3.0, 4.5])
    >>> found.difference.value, found.wins, found.ties, found.p_value
    (-0.5, 3, 1, 0.25)
    """
    sign = 1 if check_choice("better", better, ["lower", "higher"]) == "higher" else -1
    if paired:
        values, comparator = _aligned(values, comparator)
    own = as_replicates("values", values, 1)
    baseline = as_replicates("comparator", comparator, 1, 2)

    # Of several candidates, the one with the best mean is the comparator.
    if baseline.ndim == 2:
        means = np.array([sign * mean_interval(column).value for column in baseline.T])
        post_hoc = post_hoc or baseline.shape[1] > 1
        baseline = baseline[:, np.argmax(np.nan_to_num(means, nan=-np.inf))]
    flags = []
    if post_hoc:
        flags.append("comparator chosen post hoc, which can exaggerate the gap")

    # The mean difference. Infinite values have no place in it, but they do win or lose.
    if paired:
        finite, infinite = _complete_pairs(own, baseline)
        baseline = finite[:, 1]
        differences = _differences(finite)
        gap = mean_interval(differences if len(finite) else [np.nan], interval, level, random_state)
        if len(infinite):
            flags.append(
                f"{len(infinite)} pairs with an infinite value count in the wins, not the mean"
            )
            first, second = infinite.T
            differences = np.append(differences, (first > second) * 1.0 - (first < second))
        if len(differences) < len(own):
            flags.append(f"{len(own) - len(differences)} incomplete pairs left out")
    else:
        differences = np.empty(0)
        gap = welch_interval(own, baseline, level)
        flags.append("unpaired")
    if gap.n < 2:
        flags.append("fewer than two replicates give no interval")
    elif gap.degenerate:
        flags.append("degenerate: the differences do not vary")

    # The exact sign test, on the pairs that do not tie.
    wins = int(np.sum(sign * differences > 0))
    losses = int(np.sum(sign * differences < 0))
    if wins + losses:
        p_value = min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))
    elif len(differences):
        p_value = 1.0
        flags.append("all pairs tie")
    else:
        p_value = math.nan

    # The size of the difference, beside the comparator's mean.
    scale = abs(mean_interval(baseline).value) if len(baseline) else math.nan
    if scale == 0:
        flags.append("the comparator's mean is 0")
    relative = _ratio(gap.value, scale)
    return Comparison(
        difference=gap,
        d_z=_ratio(gap.value, gap.mcse * math.sqrt(gap.n)) if paired else math.nan,
        relative=relative,
        negligible=abs(relative) < NEGLIGIBLE,
        wins=wins,
        losses=losses,
        ties=len(differences) - wins - losses,
        win_share=wilson_interval(wins, wins + losses, level),
        p_value=p_value,
        better=better,
        post_hoc=bool(post_hoc),
        flags=tuple(flags),
    )


def _aligned(values: Any, comparator: Any) -> tuple[Any, Any]:
    """Pair two pandas objects by their indexes, and leave arrays as they are."""
    if not (isinstance(values, pd.Series) and isinstance(comparator, pd.Series | pd.DataFrame)):
        return values, comparator
    if values.index.equals(comparator.index):
        return values, comparator
    unique = values.index.is_unique and comparator.index.is_unique
    if not unique or values.index.intersection(comparator.index).empty:
        raise ValueError(
            "values and comparator are paired by their indexes, which repeat a label or share "
            "none. Use set_index('replicate') on the rows of one cell, or pass arrays in one order."
        )
    first, second = values.align(comparator, axis=0)
    return first, second


def _complete_pairs(values: FloatArray, comparator: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the finite pairs, and those with an infinite value, each of shape (pairs, 2)."""
    if len(values) != len(comparator):
        raise ValueError(
            f"values has {len(values)} replicates and comparator has {len(comparator)}. Give one "
            "pair for each data set, with NaN where one is missing."
        )
    pairs = np.column_stack([values, comparator])
    pairs = pairs[~np.isnan(pairs).any(axis=1)]
    is_finite = np.isfinite(pairs).all(axis=1)
    return pairs[is_finite], pairs[~is_finite]


def _differences(pairs: FloatArray) -> FloatArray:
    """Subtract, taking what is within rounding of a tie, or of a constant, as exactly that."""
    d = pairs[:, 0] - pairs[:, 1]
    rounding = 4 * np.finfo(float).eps * np.abs(pairs).max(axis=1)
    d[np.abs(d) <= rounding] = 0.0
    if len(d) and np.max(d - rounding) <= np.min(d + rounding):
        d[:] = d[np.argmin(rounding)]
    return d


def _ratio(top: float, bottom: float) -> float:
    if bottom == 0:
        return math.copysign(math.inf, top) if top else 0.0
    return top / bottom
