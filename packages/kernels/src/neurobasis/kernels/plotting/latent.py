"""Figures of the latent models and of their estimates."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from neurobasis.core.plotting import get_axes

from .families import Z_95, literal, plot_kernel, plot_response

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.kernels._families.series import Estimate
    from neurobasis.kernels._models.latent import LatentModel


def plot_model(model: LatentModel, ax: Axes | None = None) -> Axes:
    """Draw each modality's response, over those of its participants where they differ."""
    ax, handles = get_axes(ax), []
    for i, (modality, group) in enumerate(model.kernels_.items()):
        first = len(ax.lines)
        if group is not None:
            covariance = getattr(model, "covariance_", {}).get(modality)
            plot_response(group, covariance, ax, color=f"C{i}", linewidth=2)
        for own in model.participant_kernels_.values():
            if own.get(modality, group) != group:
                plot_kernel(own[modality], ax, color=f"C{i}", linewidth=0.8, alpha=0.6)
        handles.append(ax.lines[first])
    ax.legend(handles, map(literal, model.kernels_), frameon=False)
    return ax


def plot_loadings(model: LatentModel, modality: Hashable, ax: Axes | None = None) -> Axes:
    """Draw one modality's loadings, with the participants' features side by side."""
    ax = get_axes(ax, figsize=(9, 3))
    blocks = {name: own[modality] for name, own in model.loadings_.items() if modality in own}
    loadings = np.vstack(list(blocks.values())).T
    limit = float(np.abs(loadings).max()) or 1.0
    image = ax.imshow(loadings, aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(image, ax=ax, label="Loading")

    # Name up to twelve participants, each under the middle of their features.
    edges = np.cumsum([0, *map(len, blocks.values())]) - 0.5
    named = slice(None, None, -(-len(blocks) // 12))
    ax.set_xticks(((edges[:-1] + edges[1:]) / 2)[named], [literal(name) for name in blocks][named])
    ax.vlines(edges[1:-1], -0.5, len(loadings) - 0.5, color="black", linewidth=0.5)
    ax.set(xlabel="Features, by participant", ylabel="Factor", yticks=range(len(loadings)))
    return ax


def plot_estimate(estimate: Estimate, ax: Axes | None = None) -> Axes:
    """Draw the first five columns, with 95% bands where there are variances."""
    ax, order = get_axes(ax, figsize=(9, 3)), np.argsort(estimate.times)
    for k, values in enumerate(estimate.values[order, :5].T):
        (line,) = ax.plot(estimate.times[order], values, linewidth=1, label=str(k))
        if estimate.variance is not None:
            half = Z_95 * np.sqrt(estimate.variance[order, k])
            style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
            ax.fill_between(estimate.times[order], values - half, values + half, **style)
    if estimate.values.shape[1] > 1:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.set(xlabel="Time", ylabel="Value")
    return ax
