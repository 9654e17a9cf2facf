"""Where a tuning curve is lowest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr

from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.typing import FloatArray, IntArray, RandomStateLike

from .._math.intervals import (
    N_RESAMPLES,
    Interval,
    as_replicates,
    complete_rows,
    mean_interval,
    resampled_means,
    strong_skewness,
    t_reach,
)
from .._models.reportable import Reportable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.core.report import Report

    from ..plotting import Plot


@dataclass(frozen=True)
class Minimum(Reportable):
    """A mean curve and the location of its minimum.

    Attributes
    ----------
    location : Interval
        The best grid point, with the percentile interval of its bootstrap draws.
    table : DataFrame
        For each ``point``: the mean ``value`` with its ``mcse``, ``n``, ``lower``, ``upper`` and
        ``rule``, and the ``count`` and ``share`` of resamples in which it was lowest.
    flags : tuple of str
        Says so if the minimum is tied, lies at the edge of the grid, or never moves.
    """

    location: Interval
    table: pd.DataFrame
    flags: tuple[str, ...]

    def __str__(self) -> str:
        best = self.location
        return (
            f"Lowest at {best.value:.4g} ({100 * best.level:g}% bootstrap interval "
            f"{best.lower:.4g} to {best.upper:.4g}, n = {best.n})."
        ) + (f" Note: {'; '.join(self.flags)}." if self.flags else "")

    def plot(self, ax: Axes | None = None) -> Plot:
        """Draw the tuning curve with its minimiser.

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

        return plotting.tuning_curve(self, ax=ax)

    def _build_report(self) -> Report:
        from .._report.results import minimum_report

        return minimum_report(self)


def bootstrap_minimum(
    values: ArrayLike,
    grid: ArrayLike,
    interval: str = "t",
    level: float = 0.95,
    random_state: RandomStateLike = None,
    *,
    n_resamples: int = N_RESAMPLES,
) -> Minimum:
    """Locate the minimum of a mean curve, resampling whole replicates.

    Parameters
    ----------
    values : array of shape (replicates, points)
        A loss. Replicates with a missing value are left out.
    grid : array of shape (points,)
        The settings. Ties go to the first.
    interval : {"t", "bootstrap", "bootstrap_from_30"}, default "t"
        The rule for the curve's means. The location is always bootstrapped. Under t, its
        percentiles are widened as t limits are, for few replicates and for skewness.
    level : float, default 0.95
        The confidence level.
    random_state : int, Generator or RandomState, optional
        Seeds the bootstrap.
    n_resamples : int, default 2000
        The number of resamples.

    Returns
    -------
    Minimum
        The mean curve, and its lowest point with an interval.

    Examples
    --------
    >>> bootstrap_minimum([[3, 1, 2], [4, 2, 3]], grid=[0.1, 0.2, 0.3]).location.value
    0.2
    """
    given = as_replicates("values", values, 2)
    points = np.asarray(grid, dtype=float)
    if points.shape != given.shape[1:] or not np.isfinite(points).all():
        raise ValueError(f"grid needs {given.shape[1]} finite numbers, one per column of values.")
    data = complete_rows(given)  # (n, points)
    n = len(data)
    if n == 0:
        raise ValueError("values has no replicate without a missing value. Drop failing points.")

    # The curve's intervals and the location's share a seed, and so their resamples.
    seed = spawn_seeds(None, 1)[0] if random_state is None else random_state
    curve = mean_interval(data, interval, level, seed, n_resamples=n_resamples)
    best = float(points[np.argmin(curve.value)])
    winners = _lowest_in_resamples(data, n_resamples, seed)
    draws = points[winners]
    mcse = lower = upper = np.nan
    if n > 1:
        mcse = float(np.std(draws - draws[0], ddof=1))
        shares = [(1 - level) / 2, (1 + level) / 2]
        if interval == "t":
            shares = _widened_shares(data, points, best, level)
        lower, upper = np.quantile(draws, shares, method="inverted_cdf").tolist()
    location = Interval(best, mcse, lower, upper, n, level, "bootstrap", degenerate=not mcse > 0)

    notes = {
        f"{len(given) - n} incomplete replicates left out": n < len(given),
        "one replicate gives no interval": n == 1,
        "degenerate: every resample is lowest at the same point": mcse == 0,
        "several points tie": np.sum(curve.value == curve.value.min()) > 1,
        "the minimum is at the edge of the grid": best in (points.min(), points.max()),
    }
    names = ("value", "mcse", "n", "lower", "upper", "rule")
    table = pd.DataFrame({"point": points} | {name: getattr(curve, name) for name in names})
    table["count"] = np.bincount(winners, minlength=len(points))
    table["share"] = table["count"] / n_resamples
    return Minimum(location, table, tuple(note for note, applies in notes.items() if applies))


def _widened_shares(data: FloatArray, points: FloatArray, best: float, level: float) -> list[float]:
    """Return the quantiles of the resampled minima that match t limits.

    Plain percentiles match normal limits with the divisor n. A replicate pulls the minimum down
    its own slope, so the slopes there give the skewness.
    """
    n = len(data)
    order = np.argsort(points)
    place = np.searchsorted(points[order], best)
    left, right = order.take([place - 1, place + 1], mode="clip")
    below, above = t_reach(n, level, strong_skewness(data[:, left] - data[:, right]))
    return list(ndtr(np.sqrt(n / (n - 1)) * np.array([-below, above])))


def _lowest_in_resamples(data: FloatArray, n_resamples: int, seed: RandomStateLike) -> IntArray:
    """Return the column with the lowest mean in each resample of the rows."""
    # Equal columns are resampled once, or rounding in the product could break their tie.
    firsts: dict[bytes, int] = {}
    for point, column in enumerate(data.T + 0.0):  # Adding zero makes -0.0 equal to 0.0.
        firsts.setdefault(column.tobytes(), point)
    distinct = np.array(list(firsts.values()))
    means = resampled_means(data[:, distinct], n_resamples, seed)
    return np.asarray(distinct[means.argmin(axis=0)])
