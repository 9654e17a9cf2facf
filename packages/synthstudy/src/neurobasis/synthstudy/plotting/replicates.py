"""Plots of single replicates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.plotting import get_axes
from neurobasis.core.tables import TableLike

from .._inference.performance import COLUMNS
from .._inputs.design import Cell, describe
from .._inputs.estimates import Estimates, labelled
from .._math.intervals import wilson_interval
from .._math.performance import Columns, is_wild, pair
from .base import COLORS, GUIDE, Plot, finish, padded_range, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ZIP_ROW_INCHES = 2.0


def zip_plot(table: TableLike, *, ax: Axes | None = None, **columns: Any) -> Plot:
    """Draw every interval, ranked by its distance from the truth, with the misses marked.

    Parameters
    ----------
    table : DataFrame or path
        The estimates.
    ax : Axes, optional
        Its area is divided into a row of panels for each cell, and a column for each method.
    **columns
        As in :func:`~neurobasis.synthstudy.performance`: `estimate`, `truth`, `se` or `lower` and
        `upper`, and `by` for several cells.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data = Estimates(table, **columns)
    return draw_zip(list(data.groups()), data.level, ax=ax)


def draw_zip(
    cells: list[tuple[Cell, dict[Any, Columns]]], level: float, *, ax: Axes | None = None
) -> Plot:
    """Draw the zip plot of checked rows."""
    methods = list(dict.fromkeys(name for _, each in cells for name in each))
    ax = get_axes(ax, figsize=(8, max(4, ZIP_ROW_INCHES * len(cells))))
    ax.set_axis_off()
    drawn = []
    statistics = []
    for row, (cell, groups) in enumerate(cells):
        ranked = {name: _ranked(own) for name, own in groups.items()}
        # The panels of a cell share their axis, which wild limits do not stretch.
        ends = [np.abs(own[["lower", "upper"]].to_numpy()).max(axis=1) for own in ranked.values()]
        tame = np.concatenate([each[np.isfinite(each) & ~is_wild(each)] for each in ends])
        reach = 1.05 * np.max(tame, initial=0) or 1.0
        height = 1 / len(cells)
        for k, (name, own) in enumerate(ranked.items()):
            left = methods.index(name) / len(methods)
            inner = height if len(cells) == 1 else 0.68 * height
            panel = ax.inset_axes((left, 1 - (row + 1) * height, 0.94 / len(methods), inner))
            covering = int(own["covers"].sum())
            share = wilson_interval(covering, len(own), level)
            _draw_intervals(panel, own, reach, level)
            covered = f"{share.value:.1%} of {share.n} cover" if share.n else "no intervals"
            panel.set_title(f"{plain(name)}\n{covered}", fontsize="small")
            panel.tick_params(labelleft=k == 0, labelsize="small")
            if k == 0:
                label = describe(cell).replace(", ", "\n") or "Centile of |error| / width"
                panel.set_ylabel(plain(label), fontsize="small")
            if row == len(cells) - 1:
                panel.set_xlabel("Limits − truth")
            keys = labelled(cell, [*COLUMNS, *own, "coverage"]) | {"method": name}
            drawn.append(own.assign(**{key: [value] * len(own) for key, value in keys.items()}))
            statistics.append(
                keys
                | {"covering": covering, "n": share.n, "coverage": share.value}
                | {"lower": share.lower, "upper": share.upper}
            )
    caption = (
        f"Every {100 * level:g}% interval, ranked by its distance from the truth. With nominal "
        "coverage, the orange misses begin at the dashed line. Wild limits are cut at the edge."
    )
    data = pd.concat(drawn, ignore_index=True)
    return Plot(ax, data, "Zip plot", caption, pd.DataFrame(statistics))


def _draw_intervals(panel: Axes, ranked: pd.DataFrame, reach: float, level: float) -> None:
    for covers, shade in ((True, COLORS[5]), (False, COLORS[1])):
        part = ranked[ranked["covers"] == covers]
        # All intervals of a colour are one line, which NaN breaks between them.
        x = np.column_stack([part["lower"], part["upper"], np.full(len(part), np.nan)])
        y = np.repeat(part["centile"], 3)
        width = np.clip(200 / max(len(ranked), 1), 0.3, 3)
        panel.plot(x.clip(-reach, reach).ravel(), y, color=shade, linewidth=width)
    panel.axvline(0, color="black", linewidth=0.6)
    panel.axhline(100 * level, color="black", linewidth=0.8, linestyle="--")
    finish(panel, xlim=(-reach, reach), ylim=(0, 101), yticks=(0, 50, 100))
    # A label at the edge would run into that of the next panel.
    panel.set_xticks([tick for tick in panel.get_xticks() if abs(tick) < 0.85 * reach])


def scatter(
    table: TableLike, first: Any, second: Any, *, ax: Axes | None = None, **columns: Any
) -> Plot:
    """Draw the estimates of one method against another's, paired by replicate.

    Parameters
    ----------
    table : DataFrame or path
        The estimates of one cell.
    first, second : str
        The two methods.
    ax : Axes, optional
        Where to draw; by default in a new figure.
    **columns
        The names of the columns, as in :func:`~neurobasis.synthstudy.performance`.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data = _pairs(table, first, second, columns)
    ax = get_axes(ax, figsize=(5, 5))
    remark = _draw_points(ax, data["first"], data["second"])
    ax.axline((data["first"].median(),) * 2, slope=1, **GUIDE)
    finish(ax, xlabel=plain(first), ylabel=plain(second))
    caption = "Two methods' estimates on the same data sets. They agree on the dashed line."
    return Plot(ax, data, f"{second} against {first}", caption + remark, _agreement(data))


def bland_altman(
    table: TableLike, first: Any, second: Any, *, ax: Axes | None = None, **columns: Any
) -> Plot:
    """Draw the difference of two methods against their mean (Bland and Altman, 1986).

    Parameters
    ----------
    table : DataFrame or path
        The estimates of one cell.
    first, second : str
        The two methods.
    ax : Axes, optional
        Where to draw; by default in a new figure.
    **columns
        The names of the columns, as in :func:`~neurobasis.synthstudy.performance`.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data = _pairs(table, first, second, columns)
    ax = get_axes(ax, figsize=(6, 4))
    remark = _draw_points(ax, data["mean"], data["difference"])
    statistics = _agreement(data)
    for height in statistics.loc[0, ["mean_difference", "lower", "upper"]].dropna():
        ax.axhline(height, **GUIDE)
    finish(ax, xlabel="Mean of the two", ylabel=f"{plain(first)} − {plain(second)}")
    caption = "Differences between two methods, with their mean and 95% limits of agreement."
    return Plot(
        ax, data, f"Bland-Altman plot of {first} and {second}", caption + remark, statistics
    )


def _draw_points(ax: Axes, x: pd.Series, y: pd.Series) -> str:
    """Draw points, with wild ones at the edge of the others' range, and return a remark on them."""
    wild = is_wild(x.to_numpy()) | is_wild(y.to_numpy())
    ax.plot(x[~wild], y[~wild], ".", color=COLORS[0], alpha=0.4)
    if not wild.any():
        return ""
    ax.set(xlim=padded_range(x[~wild]), ylim=padded_range(y[~wild]))
    at_edge = x[wild].clip(*ax.get_xlim()), y[wild].clip(*ax.get_ylim())
    ax.plot(*at_edge, "^", color=COLORS[1], clip_on=False)
    return f" Triangles at the edge mark wild pairs ({wild.sum()})."


def _one_cell(data: Estimates) -> dict[Any, Columns]:
    (_, methods), *others = data.groups()
    if others:
        raise ValueError(f"table holds {len(others) + 1} cells. Select the rows of one.")
    return methods


def _ranked(own: Columns) -> pd.DataFrame:
    if own.truth is None or own.lower is None or own.upper is None:
        raise ValueError("A zip plot needs truth, and se or lower and upper.")
    lower = own.lower - own.truth
    upper = own.upper - own.truth
    error = own.estimate - own.truth
    # The error in units of the arm that points to the truth, which is |e| / s for Wald intervals.
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.abs(error) / np.where(error > 0, error - lower, upper - error)
    data = pd.DataFrame({"lower": lower, "upper": upper, "distance": distance})
    data = data.dropna(subset=["lower", "upper"])
    data["covers"] = (data["lower"] <= 0) & (data["upper"] >= 0)
    data = data.sort_values(["covers", "distance"], ascending=[False, True], ignore_index=True)
    return data.assign(centile=100 * np.arange(1, len(data) + 1) / max(len(data), 1))


def _pairs(table: TableLike, first: Any, second: Any, columns: dict[str, Any]) -> pd.DataFrame:
    data = Estimates(table, **columns)
    if not data.paired:
        raise ValueError("This plot pairs rows, so name the replicate column.")
    methods = _one_cell(data)
    a, b = pair(
        methods[data.method_named("first", first)], methods[data.method_named("second", second)]
    )
    x, y = a.estimate, b.estimate
    pairs = pd.DataFrame({"replicate": data.replicates[a.replicate], "first": x, "second": y})
    pairs = pairs.assign(mean=(x + y) / 2, difference=x - y).dropna()
    if pairs.empty:
        raise ValueError(f"{first!r} and {second!r} have no estimates on the same replicate.")
    return pairs


def _agreement(data: pd.DataFrame) -> pd.DataFrame:
    mean, half = data["difference"].mean(), 1.96 * data["difference"].std()
    row = {"n": len(data), "mean_difference": mean, "lower": mean - half, "upper": mean + half}
    return pd.DataFrame([row])
