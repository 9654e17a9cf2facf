"""Time courses and the course of the fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_number
from neurobasis.core.plotting import get_axes
from neurobasis.tfa.summary import factor_table

from .choices import choose_factors, factor_color

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_time_courses(
    model: Any,
    factors: int | Sequence[int] | None = None,
    *,
    t_r: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the weights of some factors above one another, on one scale, with runs marked.

    The weights of a lone sample are drawn as bars.

    Parameters
    ----------
    model : fitted TFA
    factors : int or sequence of int, optional
        By default the 12 strongest.
    t_r : float, optional
        Seconds between samples, for an axis in seconds.
    ax : matplotlib Axes, optional
    """
    shown = choose_factors(factors, factor_table(model)["strength"].to_numpy(), 12)
    step = 1.0 if t_r is None else check_number("t_r", t_r, above=0)
    weights = np.asarray(model.weights_)[:, shown]
    ax = get_axes(ax, figsize=(10, 1.2 + 0.3 * len(shown)))
    ax.spines[["top", "right"]].set_visible(False)
    if len(weights) == 1:
        ax.barh(list(map(str, shown)), weights[0], color=list(map(factor_color, shown)))
        ax.set(xlabel="Weight", ylabel="Factor", ylim=(len(shown) - 0.5, -0.5))
        return ax
    weights = weights - weights.mean(axis=0)
    pitch = 2 * float(np.percentile(np.abs(weights), 99)) or 1.0
    offsets = -pitch * np.arange(len(shown))
    times = step * np.arange(len(weights))
    thickness = 0.9 if len(times) < 500 else 0.5
    for k, course, offset in zip(shown, weights.T, offsets, strict=True):
        ax.plot(times, course + offset, color=factor_color(k), linewidth=thickness)
    starts = np.flatnonzero(np.diff(model.runs_)) + 0.5
    ax.vlines(step * starts, offsets[-1] - pitch, pitch, color="0.75", linewidth=0.7, zorder=0)
    ax.set_yticks(offsets, map(str, shown))
    ax.set_xlabel("Sample" if t_r is None else "Time (s)")
    ax.set_ylabel(f"Factor (rows are {pitch:.2g} apart)")
    ax.margins(x=0.005, y=0.01)
    ax.locator_params(axis="x", integer=True)
    return ax


def plot_convergence(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the objective after each iteration, with the reason for stopping as the title.

    Parameters
    ----------
    model : fitted TFA
    ax : matplotlib Axes, optional
    """
    check_is_fitted(model)
    ax = get_axes(ax, figsize=(6, 3))
    ax.plot(np.asarray(model.objective_trace_), marker="o", markersize=2.5, linewidth=1)
    ax.set(xlabel="Iteration", ylabel="Objective")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set_title(f"Stopped: {model.stop_reason_}", fontsize=10)
    ax.locator_params(axis="x", integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
