"""Factors on the cortex, with CIFTI's subcortex seen from the top beside it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial import KDTree

from neurobasis.core.plotting import Cortex, color_bar, get_axes, split_space
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._models.tfa import TFA
from neurobasis.tfa.plotting.levels import N_COLORS, factor_color

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ZOOM = 1.6  # of the subcortex, against the inflated cortex
_MARGIN = 16.0
_GREY = "C7"  # in matplotlib's cycle; it would vanish among the sulci


class Surface:
    """The views of a model that was fitted along the cortex."""

    def __init__(self, model: TFA) -> None:
        space = model._space()
        self._cortex = Cortex(space, model.mesh)
        self._anatomy = KDTree(model.anatomical_coords_)
        self.positions = self._cortex.positions(np.arange(space.n_voxels))

        # The subcortex is projected along z, and hangs to the right of the cortex.
        parts = split_space(space)
        self._voxels = parts.voxel_columns
        if parts.voxels is not None:
            plane = model.anatomical_coords_[self._voxels, :2]
            edge = parts.voxels.voxel_size.max()
            self._pixels = np.rint((plane - plane.min(axis=0)) / edge).astype(np.intp)
            width, height = _ZOOM * edge * (self._pixels.max(axis=0) + 1)
            self._extent = (_MARGIN, _MARGIN + width, -height, 0.0)
            corner = np.array([_MARGIN, -height])
            self.positions[self._voxels] = corner + _ZOOM * edge * (self._pixels + 0.5)

    def place(self, points: FloatArray) -> FloatArray:
        """Return where anatomical points lie on the axes, (n, 2)."""
        return np.asarray(self.positions[self._anatomy.query(points)[1]])

    def draw(self, ax: Axes, values: FloatArray | None = None, **colors: Any) -> Axes:
        """Draw every view, painted with one value for each column. NaN is transparent."""
        self._cortex.draw(ax, values, **colors)
        if len(self._voxels):
            (left, _), (bottom, top) = ax.get_xlim(), ax.get_ylim()
            self._draw_subcortex(ax, values, colors)
            ax.text(np.mean(self._extent[:2]), 0, "Subcortex", ha="center", va="bottom", fontsize=8)
            ax.set(xlim=(left, self._extent[1]), ylim=(min(bottom, self._extent[2]), top))
        return ax

    def draw_peak(self, ax: Axes, values: FloatArray, **colors: Any) -> str:
        """Draw only the view that shows a map's largest value, and return its name."""
        peak = int(np.nan_to_num(np.abs(values)).argmax())
        if peak not in self._voxels:
            return self._cortex.draw_view(ax, peak, values, **colors)
        self._draw_subcortex(ax, values, colors)
        ax.set_axis_off()
        return "Subcortex"

    def _draw_subcortex(self, ax: Axes, values: FloatArray | None, colors: dict[str, Any]) -> None:
        style: dict[str, Any] = {"extent": self._extent, "origin": "lower", "in_layout": False}
        x, y = self._pixels.T
        shadow = np.full((y.max() + 1, x.max() + 1), np.nan)
        painted = shadow.copy()
        shadow[y, x] = 0.8
        ax.imshow(shadow, "gray", vmin=0, vmax=1, **style)
        if values is not None:
            own = values[self._voxels]
            largest_last = np.argsort(np.nan_to_num(np.abs(own), nan=-1))
            painted[y[largest_last], x[largest_last]] = own[largest_last]
            ax.imshow(painted, alpha=0.9, interpolation="nearest", **style | colors)


def paint_factors(
    model: TFA, shown: Mapping[int, int], labels: Mapping[int, FloatArray], ax: Axes | None
) -> Axes:
    """Colour each location by the factor that is largest there, if above half of its peak.

    ``shown`` maps the model's factors to the numbers that colour them, and ``labels`` maps such
    numbers to the anatomical points (n, 3) at which they are written.
    """
    from matplotlib.colors import ListedColormap
    from matplotlib.patheffects import withStroke

    highest = np.full(len(model.coords_), 0.5)
    owners = np.full(len(model.coords_), np.nan)
    for factor, number in shown.items():
        field = model._maps(model.coords_, [factor])[0]
        field = field / max(field.max(), np.finfo(np.float64).tiny)
        owners[field > highest] = number
        highest = np.maximum(highest, field)
    # Colours repeat, so leave a seam between neighbours that share one.
    beside = owners[KDTree(model.coords_).query(model.coords_, k=7)[1]]
    alike = (beside > owners[:, None]) & (beside % N_COLORS == owners[:, None] % N_COLORS)
    owners[alike.any(axis=1)] = np.nan

    surface, count = Surface(model), max(shown.values()) + 1
    colors = [factor_color(number) for number in range(count)]
    palette = ListedColormap(["gold" if color == _GREY else color for color in colors])
    ax = get_axes(ax, figsize=(9, 6))
    surface.draw(ax, owners, cmap=palette, vmin=-0.5, vmax=count - 0.5)
    outline = [withStroke(linewidth=1.5, foreground="w")]
    for number, points in labels.items():
        for x, y in surface.place(points):
            ax.text(x, y, str(number), ha="center", va="center", fontsize=7, path_effects=outline)
    return ax


def paint_factor_maps(model: TFA, shown: Sequence[int], ax: Axes | None) -> Axes:
    """Draw each factor, scaled to its peak, in the view that shows the peak."""
    surface, ax = Surface(model), get_axes(ax, figsize=(10, 5))
    n_columns = min(len(shown), math.ceil(math.sqrt(1.5 * len(shown))))
    for factor, panel in zip(shown, _panels(ax, len(shown), n_columns, 0.8), strict=True):
        field = model._maps(model.coords_, [factor])[0]
        field = field / np.abs(field).max(initial=np.finfo(np.float64).tiny)
        field[np.abs(field) < 0.05] = np.nan
        view = surface.draw_peak(panel, field, cmap="RdBu_r", vmin=-1, vmax=1)
        panel.set_title(f"{factor}: {view}", fontsize=8, pad=1)
    color_bar(ax, panel.images[-1], "Share of the peak")
    return ax


def paint_frames(model: TFA, frames: Mapping[str, FloatArray], label: str, ax: Axes | None) -> Axes:
    """Draw named maps side by side, on one scale."""
    limit = float(np.percentile(np.abs(list(frames.values())), 99)) or 1.0
    surface, ax = Surface(model), get_axes(ax, figsize=(10, 5))
    panels = _panels(ax, len(frames), min(len(frames), 2), 0.85)
    for (name, values), panel in zip(frames.items(), panels, strict=True):
        surface.draw(panel, values, cmap="RdBu_r", vmin=-limit, vmax=limit)
        panel.set_title(name, fontsize=9, parse_math=False)
    color_bar(ax, panel.images[-1], label)
    return ax


def _panels(ax: Axes, count: int, n_columns: int, height: float) -> list[Axes]:
    """Divide the axes into cells of width 1 and this height, each with room for a title."""
    n_rows = math.ceil(count / n_columns)
    ax.set(
        xlim=(0, 1.13 * n_columns), ylim=(-n_rows * height, 0), aspect="equal"
    )  # with a colour bar
    ax.set_axis_off()
    corners = ((i % n_columns + 0.02, -(i // n_columns + 1) * height) for i in range(count))
    return [ax.inset_axes((*xy, 0.96, 0.85 * height), transform=ax.transData) for xy in corners]
