"""Plots of summaries: performance measures, power, comparisons and tuning curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.plotting import get_axes

from .._inference.performance import cell_columns, measure_rows
from .._math.performance import WILD
from .base import (
    COLORS,
    GUIDE,
    Plot,
    color,
    factor_column,
    factor_name,
    finish,
    name_ticks,
    padded_range,
    plain,
    row_labels,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .._inference.decomposition import BiasVariance
    from .._inference.minimum import Minimum
    from .._inference.power import PowerSearch

_OFF_SCALE = " Triangles mark values that wild estimates have carried off the scale."
_LINES = ("-", "--", ":", "-.")
_MARKERS = "os^vD"
#: With more curves, the legend names only the methods.
_MOST_NAMED = 16


def forest(summary: pd.DataFrame, measure: str = "bias", *, ax: Axes | None = None) -> Plot:
    """Draw one measure for every cell and method, with its Monte-Carlo interval.

    Parameters
    ----------
    summary : DataFrame
        From :func:`~neurobasis.synthstudy.performance`, or some of its rows.
    measure : str, default "bias"
        The measure to draw.
    ax : Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data, name = measure_rows(summary, measure)
    ax = get_axes(ax, figsize=(7, min(1.2 + 0.25 * len(data), 20)))
    by = cell_columns(data)
    cells, labels = pd.factorize(np.array(row_labels(data, by)))
    codes, methods = pd.factorize(data["method"])
    y = codes
    if by:  # Each cell has a line, around which its methods are spread.
        y = cells + (codes - (len(methods) - 1) / 2) * 0.7 / len(methods)
    for code, method in enumerate(methods):
        rows, at = data[codes == code], y[codes == code]
        ax.hlines(at, rows["lower"], rows["upper"], color=color(code))
        ax.plot(rows["value"], at, "o", color=color(code), markersize=5, label=plain(method))
    names = list(labels) if by else list(map(plain, methods))
    name_ticks(ax.yaxis, names)
    if (ideal := _ideal(summary, measure)) is not None:
        ax.axvline(ideal, **GUIDE)
    caption = f"{name}, with Monte-Carlo intervals."
    if limits := _tame_range(data, ideal):
        ax.set_xlim(limits)
        for edge, marker, off in zip(limits, "<>", _beyond(data, limits), strict=True):
            shades = list(map(color, codes[off]))
            ax.scatter([edge] * len(shades), y[off], c=shades, marker=marker, clip_on=False)
        if np.any(_beyond(data, limits)):
            caption += _OFF_SCALE
    finish(ax, legend=bool(by), xlabel=plain(name), ylim=(len(names) - 0.5, -0.5))
    return _plot(ax, data, f"Forest plot: {name}", caption)


def nested_loop(
    summary: pd.DataFrame,
    measure: str = "bias",
    factors: Sequence[str] | None = None,
    *,
    ax: Axes | None = None,
) -> Plot:
    """Draw one measure over all cells in lexicographic order (Rücker and Schwarzer, 2014).

    Cells that the design lacks take no room.

    Parameters
    ----------
    summary : DataFrame
        From :func:`~neurobasis.synthstudy.performance`, or some of its rows.
    measure : str, default "bias"
        The measure to draw.
    factors : list of str, optional
        The order of the loops, outermost first; by default that of the summary's columns.
    ax : Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data, name = measure_rows(summary, measure)
    by = list(
        dict.fromkeys([*(factor_column(data, f) for f in factors or ()), *cell_columns(data)])
    )
    if not by:
        raise ValueError("A nested-loop plot needs factors. Call performance with by=.")
    ax = get_axes(ax, figsize=(8, 5))

    # Each cell's position is its rank by the factors' levels. `cells` is (cells, factors).
    ranked = [_ranked(data[factor]) for factor in by]
    cells, position = np.unique(np.array([r[0] for r in ranked]).T, axis=0, return_inverse=True)
    data = data.assign(position=position.ravel()).sort_values("position", kind="stable")
    edges = np.arange(len(cells) + 1)

    # One step curve for each method, with gaps where it has no value.
    ideal = _ideal(summary, measure)
    view = _tame_range(data, ideal) or (-np.inf, np.inf)
    for code, (method, rows) in enumerate(data.groupby("method", sort=False)):
        if rows["value"].isna().all():
            continue
        value, lower, upper = curves = np.full((3, len(cells)), np.nan)
        curves[:, rows["position"]] = rows[["value", "lower", "upper"]].to_numpy().T.clip(*view)
        x, shade = np.repeat(edges, 2)[1:-1], color(code)
        # Dashes let a method show through another that has the same values.
        line = _LINES[code % len(_LINES)]
        ax.plot(x, np.repeat(value, 2), color=shade, linestyle=line, label=plain(method))
        ax.fill_between(x, np.repeat(lower, 2), np.repeat(upper, 2), color=shade, alpha=0.2, lw=0)
        for edge, marker, off in zip(view, "v^", _beyond(rows, view), strict=True):
            if off.any():
                ax.plot(rows["position"][off] + 0.5, [edge] * off.sum(), marker, color=shade)
    if ideal is not None:
        ax.axhline(ideal, **GUIDE)

    # Beneath the curves, one band for each factor shows its level in every cell.
    bottom, top = ax.get_ylim()
    ax.set_yticks([tick for tick in ax.get_yticks() if bottom <= tick <= top])
    band = 0.17 * (top - bottom)
    for k, (factor, (_, levels)) in enumerate(zip(by, ranked, strict=True)):
        floor = bottom - (k + 1) * band
        steps = floor + 0.45 * band * cells[:, k] / max(len(levels) - 1, 1)
        ax.stairs(steps, edges, baseline=None, color="0.35", linewidth=0.9)
        listed = ", ".join(map(plain, levels[:10]))
        if len(levels) > 10:
            listed += ", …"
        label = f" {factor_name(factor)}: {listed}"
        ax.text(0, floor + 0.55 * band, label, fontsize="small", color="0.25", clip_on=True)
    limits = {"xlim": (0, len(cells)), "ylim": (bottom - (len(by) + 0.15) * band, top)}
    finish(ax, legend=True, ylabel=plain(name), xticks=[], xlabel=f"{len(cells)} cells", **limits)
    caption = (
        f"{name} in every cell, with Monte-Carlo intervals. The steps beneath are the factors."
    )
    if np.any(_beyond(data, view)):
        caption += _OFF_SCALE
    return _plot(ax, data, f"Nested-loop plot: {name}", caption)


def heat_map(
    summary: pd.DataFrame, measure: str = "bias", x: str = "method", *, ax: Axes | None = None
) -> Plot:
    """Draw one measure with the factor `x` across, and all else that varies down the side.

    Parameters
    ----------
    summary : DataFrame
        From :func:`~neurobasis.synthstudy.performance`, or some of its rows.
    measure : str, default "bias"
        The measure to draw.
    x : str, default "method"
        The factor that runs across.
    ax : Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    from matplotlib.colors import CenteredNorm

    data, name = measure_rows(summary, measure)
    x = factor_column(data, x)
    others = [f for f in (*cell_columns(data), "method") if f != x and data[f].nunique(False) > 1]
    columns, across = _ranked(data[x])
    rows, down = pd.factorize(np.array(row_labels(data, others)))
    grid = np.full((len(down), len(across)), np.nan)
    grid[rows, columns] = data["value"]
    ax = get_axes(ax, figsize=(7, min(1.5 + 0.35 * len(down), 20)))
    ideal = _ideal(summary, measure)
    style: Any = {}
    limits = _tame_range(data, ideal)
    if ideal is not None:
        reach = max(abs(end - ideal) for end in limits) if limits else None
        style = {"cmap": "RdBu_r", "norm": CenteredNorm(ideal, reach)}
    elif limits:
        style = {"vmin": limits[0], "vmax": limits[1]}
    image = ax.imshow(grid, aspect="auto", interpolation="nearest", **style)
    ax.figure.colorbar(image, ax=ax, label=plain(name), extend="both" if limits else "neither")

    # Where there is room, write the values too, in white on dark colours.
    if len(across) <= 6 and len(down) <= 30:
        for row, column, value, mcse in zip(
            rows, columns, data["value"], data["mcse"], strict=True
        ):
            red, green, blue, alpha = np.ravel(image.to_rgba(np.array([value])))
            ink = "white" if alpha and 0.3 * red + 0.6 * green + 0.1 * blue < 0.5 else "black"
            text = with_error(value, mcse)
            ax.text(column, row, text, ha="center", va="center", color=ink, fontsize="x-small")
    name_ticks(ax.yaxis, list(down))
    name_ticks(ax.xaxis, list(map(plain, across)))
    ax.set_xlabel(factor_name(x))
    return _plot(ax, data, f"Heat map: {name}", f"{name}, with Monte-Carlo errors in brackets.")


def _tame_range(data: pd.DataFrame, ideal: float | None) -> tuple[float, float] | None:
    """Return limits that leave out values which wild estimates have carried far from the rest."""
    is_wild = data["note"].astype(str).str.contains(WILD)
    if not is_wild.any() or is_wild.all():
        return None
    values = [*data.loc[~is_wild, ["lower", "value", "upper"]].to_numpy().ravel(), ideal]
    if (limits := padded_range(values)) is None:
        return None
    # Those that are near stay in view.
    low, high = limits
    near = data["value"].between(2 * low - high, 2 * high - low)
    return padded_range([*values, *data.loc[near, "value"]])


def _beyond(data: pd.DataFrame, limits: tuple[float, float]) -> tuple[Any, Any]:
    """Tell which values lie below the limits, and which above."""
    values = data["value"].to_numpy()
    return values < limits[0], values > limits[1]


def _ranked(column: pd.Series) -> tuple[Any, list[Any]]:
    """Number the levels: numbers in ascending order, and others as they come."""
    codes, levels = pd.factorize(column, sort=column.dtype.kind in "biuf", use_na_sentinel=False)
    return codes, list(levels)


def _ideal(summary: pd.DataFrame, measure: str) -> float | None:
    """Return the value that a faultless method has, if the measure has one."""
    if measure.endswith("coverage"):
        return float(summary.attrs["level"]) if "level" in summary.attrs else None
    return 0.0 if measure in ("bias", "relative_bias", "model_se_error", "precision_gain") else None


def _plot(ax: Axes, data: pd.DataFrame, title: str, caption: str) -> Plot:
    shown = [*cell_columns(data), "method", "value", "mcse", "n", "lower", "upper"]
    return Plot(ax, data, title, caption, data[shown])


def power_curve(summary: pd.DataFrame, x: str, *, ax: Axes | None = None) -> Plot:
    """Draw rejection rates against a factor, for each method and each level of the others.

    Parameters
    ----------
    summary : DataFrame
        From :func:`~neurobasis.synthstudy.performance`, or some of its rows.
    x : str
        A factor of numbers, such as the sample size or the effect.
    ax : Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data, name = measure_rows(summary, "rejection")
    x = factor_column(data, x)
    if data[x].dtype.kind not in "iuf":
        raise ValueError(f"x must be a factor of numbers; {x!r} has the level {data[x][0]!r}.")
    others = [f for f in cell_columns(data) if f != x and data[f].nunique(False) > 1]
    cells, labels = pd.factorize(np.array(row_labels(data, others)))
    codes, methods = pd.factorize(data["method"])
    ax = get_axes(ax, figsize=(7, 4))
    for (code, cell), rows in data.groupby([codes, cells]):
        rows = rows.sort_values(x)
        shade = color(code if len(methods) > 1 else cell)
        label = ", ".join(filter(None, [plain(methods[code]), labels[cell]]))
        if len(methods) * len(labels) > _MOST_NAMED:
            shade = color(code)
            label = "" if cell else plain(methods[code])
        style = _MARKERS[cell % len(_MARKERS)] + _LINES[cell % len(_LINES)]
        ax.plot(rows[x], rows["value"], style, markersize=4, color=shade, label=label)
        ax.fill_between(rows[x], rows["lower"], rows["upper"], color=shade, alpha=0.15, lw=0)
    caption = "Rejection rates with Wilson intervals."
    if "level" in summary.attrs:
        ax.axhline(1 - summary.attrs["level"], **GUIDE)
        caption += " The grey line is the nominal size of the test."
    finish(ax, legend=True, xlabel=factor_name(x), ylabel=name, ylim=(0, 1.02))
    return _plot(ax, data, "Power curves", caption)


def draw_search(search: PowerSearch, *, ax: Axes | None = None) -> Plot:
    """Draw the rates that a search saw, as points whose area grows with their replicates."""
    data, at = search.table, search.location
    ax = get_axes(ax, figsize=(7, 4))
    ax.vlines(data["point"], data["lower"], data["upper"], color=COLORS[0], alpha=0.25)
    ax.scatter(data["point"], data["value"], 6 + 90 * data["n"] / data["n"].max(), COLORS[0])
    ax.axhline(search.power, **GUIDE)
    ax.axvspan(at.lower, at.upper, color=COLORS[1], alpha=0.25, lw=0)
    label = f"{at.value:.4g} ({at.lower:.4g} to {at.upper:.4g})"
    ax.axvline(at.value, color=COLORS[1], linewidth=1, label=label)
    scale = "log" if 0 < 20 * data["point"].min() < data["point"].max() else "linear"
    finish(ax, legend=True, xlabel=plain(search.factor), ylabel="Rejection rate", xscale=scale)
    ax.xaxis.set_major_formatter("{x:g}")
    caption = f"Larger points have more replicates; lines are Wilson intervals. {search}"
    return Plot(ax, data, "Search for power", caption, data.nlargest(20, "n"))


def tuning_curve(
    minimum: Minimum, xlabel: str = "Setting", ylabel: str = "Mean loss", *, ax: Axes | None = None
) -> Plot:
    """Draw a mean curve with its intervals and its minimiser. Wide ranges get log scales.

    Parameters
    ----------
    minimum : Minimum
        From :func:`~neurobasis.synthstudy.bootstrap_minimum`.
    xlabel : str, default "Setting"
        The name of what is tuned.
    ylabel : str, default "Mean loss"
        The name of the loss.
    ax : Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data, best = minimum.table.sort_values("point"), minimum.location
    ax = get_axes(ax, figsize=(7, 4))
    ax.fill_between(data["point"], data["lower"], data["upper"], color=COLORS[0], alpha=0.25, lw=0)
    ax.plot(data["point"], data["value"], ".-", color=COLORS[0])
    label = f"Lowest at {best.value:.4g}"
    if best.n > 1:
        ax.axvspan(best.lower, best.upper, color=COLORS[1], alpha=0.15, lw=0)
        label += f" ({best.lower:.4g} to {best.upper:.4g})"
    ax.plot(best.value, data["value"].min(), "o", color=COLORS[1], label=label)
    scales: dict[str, Any] = {
        axis: "log" if 0 < 50 * data[name].min() < data[name].max() else "linear"
        for axis, name in (("xscale", "point"), ("yscale", "value"))
    }
    finish(ax, xlabel=plain(xlabel), ylabel=plain(ylabel), **scales)
    ax.legend(frameon=False)
    caption = (
        f"{ylabel} with {100 * best.level:g}% {data['rule'].iloc[0]} intervals over {best.n} "
        f"replicates. {minimum}"
    )
    statistics = data[["point", "value", "lower", "upper", "share"]]
    return Plot(ax, data, f"Tuning curve: {ylabel} against {xlabel}", caption, statistics)


def differences(table: pd.DataFrame, *, ax: Axes | None = None) -> Plot:
    """Draw mean differences with their intervals.

    Parameters
    ----------
    table : DataFrame
        From ``Results.compare``, or the ``table`` of a ``Comparison``.
    ax : Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    ax = get_axes(ax, figsize=(7, min(1.4 + 0.3 * len(table), 20)))
    names = row_labels(table, [*cell_columns(table), "method"] if "method" in table else [])
    names = [
        f"{name} (post hoc)" if late else name
        for name, late in zip(names, table["post_hoc"], strict=True)
    ]
    y = range(len(table))
    ax.hlines(y, table["lower"], table["upper"], color=COLORS[0])
    ax.plot(table["difference"], y, "o", color=COLORS[0])
    ax.axvline(0, **GUIDE)
    name_ticks(ax.yaxis, names)
    finish(ax, xlabel="Method − comparator", ylim=(len(table) - 0.5, -0.5))
    caption = "Mean differences from the comparator, with their intervals."
    return Plot(ax, table, "Comparison", caption, table)


def error_parts(parts: Mapping[Any, BiasVariance], *, ax: Axes | None = None) -> Plot:
    """Draw each squared error as bias² plus variance, with the interval of their sum.

    Parameters
    ----------
    parts : dict of BiasVariance
        From :func:`~neurobasis.synthstudy.bias_variance`, by the name of the method.
    ax : Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    Plot
        The axes, with the data that are drawn.
    """
    data = pd.DataFrame(
        {"method": name, "bias2": each.bias2, "debiased_bias2": each.debiased_bias2}
        | {"variance": each.variance, "error": each.error.value, "n": each.error.n}
        | {"lower": each.error.lower, "upper": each.error.upper}
        for name, each in parts.items()
    )
    ax = get_axes(ax, figsize=(7, min(1.4 + 0.35 * len(data), 20)))
    y = range(len(data))
    ax.barh(y, data["bias2"], 0.6, color=COLORS[0], label="Bias²")
    ax.barh(y, data["variance"], 0.6, left=data["bias2"], color=COLORS[4], label="Variance")
    ax.hlines(y, data["lower"], data["upper"], color="black")
    name_ticks(ax.yaxis, list(map(plain, parts)))
    finish(ax, legend=True, xlabel="Squared error", ylim=(len(data) - 0.5, -0.5))
    caption = "Squared error as bias² plus variance. The line is the interval of the sum."
    return Plot(ax, data, "Bias² and variance", caption, data)
