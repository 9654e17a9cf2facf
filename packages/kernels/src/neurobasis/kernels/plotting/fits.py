"""Figures of fitted responses and signals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from neurobasis.core.checks import check_integer
from neurobasis.core.plotting import get_axes
from neurobasis.kernels.families import Kernel

from .families import literal, plot_kernel, visible_lags

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from neurobasis.kernels.known.result import ResponseFit
    from neurobasis.kernels.latent.base import LatentModel
    from neurobasis.kernels.series import Estimate

_Z = 1.96


def plot_response(
    kernel: Kernel, covariance: pd.DataFrame | None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw a response with the pointwise 95% band that its parameters' covariance implies."""
    ax = get_axes(ax)
    first = len(ax.lines)
    plot_kernel(kernel, ax, **style)
    if covariance is not None and covariance.size:
        lags = visible_lags(kernel)
        curve, *slopes = kernel.jet(lags, 0, list(covariance.columns))
        half = _Z * np.sqrt(np.einsum("pn,pq,qn->n", slopes, covariance.to_numpy(), slopes).clip(0))
        colour = ax.lines[first].get_color()
        ax.fill_between(lags, curve - half, curve + half, color=colour, alpha=0.25, linewidth=0)
    return ax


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


def plot_estimate(estimate: Estimate, ax: Axes | None = None) -> Axes:
    """Draw the first five columns, with 95% bands where there are variances."""
    ax, order = get_axes(ax, figsize=(9, 3)), np.argsort(estimate.times)
    for k, values in enumerate(estimate.values[order, :5].T):
        (line,) = ax.plot(estimate.times[order], values, linewidth=1, label=str(k))
        if estimate.variance is not None:
            half = _Z * np.sqrt(estimate.variance[order, k])
            style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
            ax.fill_between(estimate.times[order], values - half, values + half, **style)
    ax.set(xlabel="Time", ylabel="Value")
    return ax


def plot_fit(fit: ResponseFit, channel: int, ax: Axes | None = None) -> Axes:
    """Draw one channel of the recording, and the fit where there is one."""
    channel = check_integer("channel", channel, minimum=0, maximum=len(fit.channels) - 1)
    ax, series = get_axes(ax, figsize=(9, 3)), fit.series
    seen = np.where(series.mask[:, channel], series.values[:, channel], np.nan)
    ax.plot(series.times, seen, color="0.6", linewidth=0.8, label="Recording")
    ax.plot(series.times, fit.fitted[:, channel], linewidth=1.2, label="Fit")
    name = fit.channels["channel"].iloc[channel]
    ax.set(xlabel="Time", ylabel=literal(name) if isinstance(name, str) else f"Channel {name}")
    ax.legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return ax
