"""Figures without a brain: time courses, convergence, the spread of subjects, and scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_number
from neurobasis.core.plotting import get_axes
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA
from neurobasis.tfa.plotting.levels import choose_factors, factor_color

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_time_courses(
    model: TFA,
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
        The fitted model.
    factors : int or sequence of int, optional
        By default the 12 strongest.
    t_r : float, optional
        Seconds between samples, for an axis in seconds.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    shown = choose_factors(factors, model.factor_table()["strength"].to_numpy(), 12)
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


def plot_convergence(model: TFA, *, ax: Axes | None = None) -> Axes:
    """Draw the objective after each iteration, with the reason for stopping as the title.

    Parameters
    ----------
    model : fitted TFA
        The fitted model.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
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


def plot_subject_spread(model: HTFA, *, ax: Axes | None = None) -> Axes:
    """Draw the distance of every factor of every subject from a fitted HTFA's template.

    Parameters
    ----------
    model : HTFA
        The fitted model.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    check_is_fitted(model)
    centers = np.array([subject.centers_ for subject in model.subjects_])
    distances = np.linalg.norm(centers - model.centers_, axis=2)
    positions = np.arange(len(centers))
    ax = get_axes(ax, figsize=(7, 3))
    ax.scatter(positions.repeat(centers.shape[1]), distances.ravel(), 8, "C0", alpha=0.4, lw=0)
    ax.scatter(positions, np.median(distances, axis=1), 60, "black", marker="_")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Subject", ylabel="Distance from the template", ylim=(0, None))
    return ax


def plot_prior_strength(model: HTFA, *, ax: Axes | None = None) -> Axes:
    """Draw a fitted HTFA's held-out error against the strength of the prior, with the choice.

    Parameters
    ----------
    model : HTFA
        The fitted model.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    check_is_fitted(model)
    if model.held_out_errors_ is None:
        raise ValueError("The strength was not chosen from data; fit with prior_strength='auto'.")
    strengths, errors = model.held_out_errors_.T
    ax = get_axes(ax, figsize=(5, 3))
    ax.semilogx(strengths, 100 * (errors / errors.min() - 1), "o-")
    ax.axvline(model.prior_strength_, color="C3", linestyle="--", linewidth=1)
    ax.set(xlabel="Strength of the prior", ylabel="Held-out error, % above least")
    return ax


def plot_bars(values: Any, label: str, ax: Axes | None) -> Axes:
    """Draw a horizontal bar for each column of a DataFrame."""
    ax = get_axes(ax, figsize=(7, 1 + 0.4 * values.shape[1]))
    rows = np.arange(values.shape[1])
    bars = ax.barh(rows, values.mean(), color="#9ecae1")
    if len(values) > 1:
        ax.plot(values.to_numpy().ravel(), np.tile(rows, len(values)), "k.", ms=4, alpha=0.6)
    else:
        ax.bar_label(bars, fmt="%.4f", label_type="center", fontsize=8)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_yticks(rows, list(values.columns))
    ax.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6))
    ax.spines[["top", "right"]].set_visible(False)
    return ax
