"""The figure that scores share: a bar for each mean, over a dot for each value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from neurobasis.core.plotting import get_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
