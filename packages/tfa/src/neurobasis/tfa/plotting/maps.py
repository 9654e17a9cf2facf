"""Factors and reconstructions in space."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_integer
from neurobasis.core.plotting import get_axes
from neurobasis.tfa.summary import factor_table, maps_at

from .choices import choose_factors, factor_color
from .scene import Floats, Scene, View, anatomy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

_MNI_BACKDROP_LEVELS = (-6.0, -18.0, 8.0)
_MOST_LABELS = 60


def plot_factors(
    model: Any, factors: int | Sequence[int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the factors as numbered discs, seen from the side, the back and the top.

    A disc has the centroid and spread of the factor's map inside the mask, because the fitted
    centre may lie outside it. Flat data are seen in their own plane.

    Parameters
    ----------
    model : fitted TFA
    factors : int or sequence of int, optional
        By default all, with numbers on the 60 strongest.
    ax : matplotlib Axes, optional
    """
    from matplotlib.collections import PatchCollection
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Circle

    table = factor_table(model)
    strengths, spreads = table["strength"].to_numpy(), table["spread"].to_numpy()
    shown = sorted(choose_factors(factors, strengths, None), key=lambda k: -spreads[k])
    labelled = choose_factors(factors, strengths, _MOST_LABELS)
    scene = Scene(model.coords_, model.space_)
    centroids = scene.place(table.filter(like="centroid").to_numpy())
    colors = [factor_color(k) for k in shown]
    sheet = _Sheet(get_axes(ax, figsize=(10, 3.8)), scene, [scene.views])
    for view, shift in sheet.panels[0]:
        if scene.in_mni:
            outline, extent = anatomy(view, None)
            sheet.show(np.where(outline > 0.2, 0.12, np.nan), extent, shift, "Greys")
            sheet.anatomy(view, _MNI_BACKDROP_LEVELS[view.depth], shift)
        else:
            depth = scene.silhouette(view)
            shade = np.where(depth > 0, 0.12 + 0.18 * depth, np.nan)
            sheet.show(shade, scene.extent(view), shift, "Greys")
        places = centroids[:, [view.right, view.up]] + shift
        discs = PatchCollection(
            [Circle(places[k], spreads[k]) for k in shown],
            facecolors=[to_rgba(color, 0.35) for color in colors],
            edgecolors=colors,
            linewidths=0.9,
        )
        sheet.ax.add_collection(discs, autolim=False)
        for k in labelled:
            sheet.text(places[k], str(k), va="center", fontsize=7)
        sheet.directions(view, shift)
    return sheet.finish()


def plot_factor_maps(
    model: Any, factors: int | Sequence[int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw each factor's map in the axial slice through its centroid, scaled to its own peak.

    A single factor is cut in all three planes.

    Parameters
    ----------
    model : fitted TFA
    factors : int or sequence of int, optional
        By default the 24 strongest.
    ax : matplotlib Axes, optional
    """
    table = factor_table(model)
    shown = choose_factors(factors, table["strength"].to_numpy(), 24)
    scene = Scene(model.coords_, model.space_)
    centroids = scene.place(table.filter(like="centroid").to_numpy())
    if len(shown) == 1:
        rows, shown = [scene.views], shown * len(scene.views)
    else:
        view = scene.views[-1]
        size = scene.high - scene.low
        n_rows = round(math.sqrt(len(shown) * size[view.right] / size[view.up] / 2.2))
        n_columns = math.ceil(len(shown) / max(1, n_rows))
        rows = [[view] * len(shown[i : i + n_columns]) for i in range(0, len(shown), n_columns)]
    sheet = _Sheet(get_axes(ax, figsize=(10, 5)), scene, rows)
    for k, (view, shift) in zip(shown, (p for row in sheet.panels for p in row), strict=True):
        voxels = scene.cut(view, centroids[k])
        values = np.full(voxels.shape, np.nan)
        values[voxels >= 0] = maps_at(model, model.coords_[voxels[voxels >= 0]], [k])[0]
        values /= np.nanmax(np.abs(values), initial=np.finfo(np.float64).tiny)
        if scene.in_mni:
            sheet.anatomy(view, centroids[k, view.depth], shift)
        else:
            sheet.show(np.where(voxels >= 0, 0.2, np.nan), scene.extent(view), shift, "Greys")
        opacity = np.clip(10 * np.abs(np.nan_to_num(values)), 0, 0.9)
        image = sheet.show(values, scene.extent(view), shift, "RdBu_r", (-1, 1), opacity)
        sheet.title(view, shift, f"{k}{sheet.level(view, centroids[k], ': ')}")
    return sheet.finish(image, "Share of the peak")


def plot_reconstruction(
    model: Any, X: Any = None, *, sample: int | None = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw one sample of the data beside its reconstruction, in the fitted space.

    Both are cut through the reconstruction's largest value, and share a colour scale that ends
    at the 99th percentile of the absolute values.

    Parameters
    ----------
    model : fitted TFA
    X : optional
        Data, as for ``model.transform``. A model keeps none, so without `X` only the
        reconstruction of the training sample is drawn.
    sample : int, optional
        By default the sample whose reconstruction has the median strength: a typical one.
    ax : matplotlib Axes, optional
    **options
        Passed on to ``model.transform``, such as `runs` and `confounds`.
    """
    check_is_fitted(model)
    weights = np.asarray(model.weights_ if X is None else model.transform(X, **options))
    factors = model.factors_
    if sample is None:
        energies = ((weights @ (factors @ factors.T)) * weights).sum(axis=1)
        sample = int(np.argsort(energies)[len(energies) // 2])
    sample = check_integer("sample", sample, minimum=0, maximum=len(weights) - 1)
    fitted = weights[sample] @ factors
    frames = {} if X is None else {"Data": model.standardized(X, **options)[sample].copy()}
    frames["Reconstruction"] = fitted
    limit = float(np.percentile(np.abs(list(frames.values())), 99)) or 1.0
    scene = Scene(model.coords_, model.space_)
    peak = scene.points[np.abs(fitted).argmax()]
    flat = len(scene.views) == 1
    rows = [scene.views * len(frames)] if flat else [scene.views] * len(frames)
    sheet = _Sheet(get_axes(ax, figsize=(10, 6)), scene, rows)
    names = [name for name in frames for _ in scene.views]
    for name, (view, shift) in zip(names, (p for row in sheet.panels for p in row), strict=True):
        if scene.in_mni:
            sheet.anatomy(view, peak[view.depth], shift)
        else:
            shade = np.where(scene.silhouette(view) > 0, 0.2, np.nan)
            sheet.show(shade, scene.extent(view), shift, "Greys")
        voxels = scene.cut(view, peak)
        values = np.where(voxels >= 0, frames[name][voxels], np.nan)
        image = sheet.show(values, scene.extent(view), shift, "RdBu_r", (-limit, limit))
        sheet.title(view, shift, f"{name}{sheet.level(view, peak, ', ')}")
    return sheet.finish(image, f"Sample {sample}")


class _Sheet:
    """Rows of views laid out on one pair of axes, all at one scale."""

    def __init__(self, ax: Axes, scene: Scene, rows: list[list[View]]) -> None:
        self.ax, self.scene = ax, scene
        size = scene.high - scene.low
        height = max(size[view.up] for view in rows[0])
        widest = max(sum(size[view.right] for view in row) for row in rows)
        self._gap = max(0.03 * widest, 0.06 * height)
        self.panels: list[list[tuple[View, Floats]]] = []
        right = 0.0
        for i, row in enumerate(rows):
            left, top = 0.0, -i * (height + self._gap)
            self.panels.append([])
            for view in row:
                corner = np.array([left, top - (height + size[view.up]) / 2])
                self.panels[-1].append((view, corner - scene.low[[view.right, view.up]]))
                left += size[view.right] + self._gap / 2
            right = max(right, left)
        self._limits = (-self._gap / 2, right), (top - height - self._gap, self._gap)

    def show(
        self,
        values: NDArray[Any],
        extent: Floats,
        shift: Floats,
        cmap: str,
        limits: tuple[float, float] = (0, 1),
        alpha: Any = None,
    ) -> AxesImage:
        left, right, bottom, top = extent + np.repeat(shift, 2)
        return self.ax.imshow(
            values,
            cmap=cmap,
            vmin=limits[0],
            vmax=limits[1],
            alpha=alpha,
            extent=(left, right, bottom, top),
            origin="lower",
            interpolation="nearest",
            interpolation_stage="rgba",
            in_layout=False,
        )

    def anatomy(self, view: View, level: float, shift: Floats) -> None:
        values, extent = anatomy(view, level)
        self.show(np.where(values > 0.2, values, np.nan), extent, shift, "gray", (-0.9, 1.05))

    def text(self, place: Any, text: str, **style: Any) -> None:
        self.ax.text(place[0], place[1], text, ha="center", in_layout=False, **style)

    def title(self, view: View, shift: Floats, text: str) -> None:
        middle = (self.scene.low + self.scene.high)[view.right] / 2
        place = shift + np.array([middle, self.scene.high[view.up] + self._gap / 10])
        self.text(place, text, va="bottom", fontsize=8)

    def level(self, view: View, point: Floats, lead: str) -> str:
        """Say where a slice lies, unless it is the only one."""
        if len(self.scene.views) == 1:
            return ""
        value = point[view.depth]
        shown = round(value) if np.max(self.scene.high - self.scene.low) > 10 else f"{value:.2g}"
        return f"{lead}{'xyz'[view.depth]} = {shown}"

    def directions(self, view: View, shift: Floats) -> None:
        """Name the horizontal axis of a view, below it."""
        low, high = self.scene.low, self.scene.high
        name = ("left → right", "back → front")[view.right]
        if not self.scene.is_brain:
            name = f"{'xyz'[view.right]} →   {'xyz'[view.up]} ↑"
        place = shift + np.array([(low + high)[view.right] / 2, low[view.up] - self._gap / 5])
        self.text(place, name, va="top", fontsize=8, color="0.35")

    def finish(self, image: AxesImage | None = None, label: str = "") -> Axes:
        self.ax.set(xlim=self._limits[0], ylim=self._limits[1], aspect="equal")
        self.ax.set_axis_off()
        if image is not None:
            from matplotlib.cm import ScalarMappable

            colors = ScalarMappable(image.norm, image.cmap)
            bar = self.ax.figure.colorbar(colors, cax=self.ax.inset_axes((1.01, 0.25, 0.015, 0.5)))
            bar.set_label(label, fontsize=8)
            bar.ax.tick_params(labelsize=8)
            bar.ax.locator_params(nbins=4)
        return self.ax
