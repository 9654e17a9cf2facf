"""How subjects relate to their template."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.plotting import get_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_subject_spread(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the distance of every factor of every subject from a fitted HTFA's template."""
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


def plot_prior_strength(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a fitted HTFA's held-out error against the strength of the prior, with the choice."""
    check_is_fitted(model)
    if model.held_out_errors_ is None:
        raise ValueError("The strength was not chosen from data; fit with prior_strength='auto'.")
    strengths, errors = model.held_out_errors_.T
    ax = get_axes(ax, figsize=(5, 3))
    ax.semilogx(strengths, 100 * (errors / errors.min() - 1), "o-")
    ax.axvline(model.prior_strength_, color="C3", linestyle="--", linewidth=1)
    ax.set(xlabel="Strength of the prior", ylabel="Held-out error, % above least")
    return ax
