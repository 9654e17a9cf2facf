"""Factors and reconstructions in space: in slices of a volume, or painted on the cortex."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_integer
from neurobasis.core.plotting import Cortex, Scene, Sheet, View, color_bar, get_axes, split_space
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._inputs.recording import read_recording
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA, standardized_sample, typical_sample
from neurobasis.tfa.plotting.labels import write_labels
from neurobasis.tfa.plotting.levels import (
    N_COLORS,
    as_components,
    choose_factors,
    factor_color,
    footprints,
    level,
    on_cortex,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 60
_MOST_PROJECTED = 24  # more discs hide each other in a view through the whole brain
_DISCS_PER_SLAB = 6
_MOST_SLABS = 15
_ZOOM = 1.6  # of the subcortex, against the inflated cortex
_MARGIN = 16.0
_GREY = "C7"  # in matplotlib's cycle; it would vanish among the sulci


def plot_factors(
    model: TFA | HTFA,
    factors: int | Sequence[int] | None = None,
    *,
    subject: Hashable = None,
    group: Hashable = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the factors as numbered discs, seen from the side, the back and the top.

    A disc has the centroid and spread of the factor's map inside the mask, because the fitted
    centre may lie outside it. Over 24 discs are drawn in axial slabs, each in the one that holds
    its centroid. Flat data are seen in their own plane. On the cortex, a factor is painted where it
    is above half of its peak, and narrow ones lie on wide ones.

    Parameters
    ----------
    model : fitted TFA or HTFA
        The fitted model.
    factors : int or sequence of int, optional
        By default all, with numbers on the 60 strongest.
    subject : identifier or int, optional
        For an HTFA, the subject to show, by identifier or position. By default the template.
    group : label, optional
        For an HTFA, the group whose template to show.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    return _plot_discs(level(model, subject, group), factors, False, ax)


def plot_components(
    model: TFA | HTFA,
    factors: int | Sequence[int] | None = None,
    *,
    subject: Hashable = None,
    group: Hashable = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw every component of a mixture as a disc with its factor's colour and number.

    Lines join the components of a factor, and a rim's thickness shows a component's proportion.

    Parameters
    ----------
    model : TFA or HTFA
        The fitted model.
    factors : int or sequence of int, optional
        The factors to draw; by default all.
    subject : identifier or int, optional
        For an HTFA, the subject to show, by identifier or position. By default the template.
    group : label, optional
        For an HTFA, the group whose template to show.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    return _plot_discs(level(model, subject, group), factors, True, ax)


def _plot_discs(
    model: TFA, factors: int | Sequence[int] | None, components: bool, ax: Axes | None
) -> Axes:
    from matplotlib.collections import PatchCollection
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Circle

    table = model.factor_table()
    strengths = table["strength"].to_numpy()
    centroids, spreads = footprints(as_components(model).factor_table() if components else table)
    parts = np.arange(len(spreads)).reshape(len(strengths), -1)
    chosen = choose_factors(factors, strengths, None)
    shown = sorted(parts[chosen].ravel().tolist(), key=lambda i: -spreads[i])
    labelled = choose_factors(factors, strengths, _MOST_LABELS // parts.shape[1])
    if on_cortex(model):
        numbers = {i: i // parts.shape[1] for i in shown}
        labels = {k: centroids[parts[k]] for k in labelled}
        return paint_factors(as_components(model) if components else model, numbers, labels, ax)
    scene = Scene(model.anatomical_coords_, model.space_)
    centroids = scene.place(centroids)
    owners = np.arange(len(spreads)) // parts.shape[1]
    rims = np.full(len(spreads), 0.9)
    if components:
        rims = 0.3 + 2 * model.component_proportions_.ravel()
    typical = max(np.percentile(spreads, 25), np.finfo(np.float64).tiny)
    opacities = 0.4 * (typical / np.maximum(spreads, typical)) ** 2  # Broad ones hide less.

    # Each panel has a depth, or None for a view through the brain, and its factors.
    rows = [scene.views]
    contents: list[tuple[float | None, Sequence[int]]] = [(None, chosen)] * len(scene.views)
    if len(shown) > _MOST_PROJECTED and len(scene.views) > 1:
        contents = [*_slabs(scene, centroids[parts].mean(axis=1), chosen)]
        rows = scene.in_rows(scene.views[-1:] * len(contents), aspect=1.3)
    size = (10, 3.8) if len(rows) == 1 else (10, 7.5)
    sheet = Sheet(get_axes(ax, figsize=size), scene, rows)

    places, numbered = [], []
    panels = (panel for row in sheet.panels for panel in row)
    for (view, shift), (depth, inside) in zip(panels, contents, strict=True):
        sheet.anatomy(view, depth, shift)
        points = centroids[:, [view.right, view.up]] + shift
        own = [i for i in shown if owners[i] in inside]
        colors = [factor_color(k) for k in owners[own]]
        discs = PatchCollection(
            [Circle(points[i], spreads[i]) for i in own],
            facecolors=list(map(to_rgba, colors, opacities[own])),
            edgecolors=colors,
            linewidths=rims[own],
        )
        sheet.ax.add_collection(discs, autolim=False)
        for k in inside if parts.shape[1] > 1 else ():
            sheet.ax.plot(*points[parts[k]].T, color=factor_color(k), linewidth=0.9)
        if depth is None:
            sheet.directions(view, shift)
        else:
            _label_slice(sheet, view, shift, scene.position(view, depth))

        # The strongest factors' numbers get the first choice of a place.
        named = sorted(
            (i for i in own if owners[i] in labelled), key=lambda i: -strengths[owners[i]]
        )
        places.append(points[named])
        numbered += [str(k) for k in owners[named]]
    ax = sheet.finish()
    write_labels(ax, np.vstack(places), numbered)
    return ax


def _slabs(
    scene: Scene, centroids: FloatArray, factors: Sequence[int]
) -> Iterator[tuple[float, list[int]]]:
    """Sort factors into axial slabs of one thickness. Yield the depth and factors of each."""
    view = scene.views[-1]
    depths = centroids[factors, view.depth]
    count = min(math.ceil(len(factors) / _DISCS_PER_SLAB), _MOST_SLABS)
    slabs = np.digitize(depths, np.linspace(depths.min(), depths.max(), count + 1)[1:-1])
    for slab in np.unique(slabs):
        inside = slabs == slab
        yield (
            scene.nearest_level(view, depths[inside].mean()),
            np.compress(inside, factors).tolist(),
        )


def plot_factor_maps(
    model: TFA | HTFA,
    factors: int | Sequence[int] | None = None,
    *,
    subject: Hashable = None,
    group: Hashable = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each factor's map in the axial slice that holds most of it, scaled to its peak.

    A single factor is cut in all three planes. On the cortex, each has the view of its peak.

    Parameters
    ----------
    model : fitted TFA or HTFA
        The fitted model.
    factors : int or sequence of int, optional
        By default the 24 strongest.
    subject : identifier or int, optional
        For an HTFA, the subject to show, by identifier or position. By default the template.
    group : label, optional
        For an HTFA, the group whose template to show.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    model = level(model, subject, group)
    shown = choose_factors(factors, model.factor_table()["strength"].to_numpy(), 24)
    if on_cortex(model):
        return paint_factor_maps(model, shown, ax)
    scene = Scene(model.anatomical_coords_, model.space_)
    if len(shown) == 1:
        rows, shown = [scene.views], shown * len(scene.views)
    else:
        rows = scene.in_rows(scene.views[-1:] * len(shown))
    sheet = Sheet(get_axes(ax, figsize=(10, 5)), scene, rows)
    for k, (view, shift) in zip(shown, (p for row in sheet.panels for p in row), strict=True):
        field = model._maps(model.coords_, [k])[0]
        field = field / np.abs(field).max(initial=np.finfo(np.float64).tiny)
        depth = scene.fullest_level(view, field**2)
        voxels = scene.cut(view, depth)
        values = np.where(voxels >= 0, field[voxels], np.nan)
        sheet.anatomy(view, depth, shift)
        opacity = np.clip(10 * np.abs(np.nan_to_num(values)), 0, 0.9)
        image = sheet.show(values, scene.extent(view), shift, "RdBu_r", (-1, 1), opacity)
        _label_slice(sheet, view, shift, _title(scene, view, depth, str(k)))
    return sheet.finish(image, "Share of the peak")


def plot_reconstruction(
    model: TFA,
    X: Any = None,
    *,
    sample: int | None = None,
    runs: ArrayLike | None = None,
    confounds: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one sample of the data beside its reconstruction, in the fitted space.

    Both are cut through the reconstruction's largest value, and share a colour scale that ends
    at the 99th percentile of the absolute values.

    Parameters
    ----------
    model : fitted TFA
        The fitted model.
    X : array, image, path or list
        Data, as for ``model.transform``. A model keeps none, so without `X` only the reconstruction
        of the training sample is drawn.
    sample : int, optional
        By default the sample whose reconstruction has the median strength: a typical one.
    runs : array, optional
        The run labels of `X`.
    confounds : array, DataFrame, path or list, optional
        The confounds of `X`.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    check_is_fitted(model)
    if X is not None:
        X = read_recording(
            X, coords=model.coords_, runs=runs, confounds=confounds, space=model.space_
        )
    weights = np.asarray(model.weights_ if X is None else model.transform(X))
    factors = model.factors_
    if sample is None:
        sample = typical_sample(weights, factors)
    sample = check_integer("sample", sample, minimum=0, maximum=len(weights) - 1)
    fitted = weights[sample] @ factors
    frames = {} if X is None else {"Data": standardized_sample(model, X, sample)}
    frames["Reconstruction"] = fitted
    return draw_frames(frames, model, f"Sample {sample}", ax)


def _title(scene: Scene, view: View, depth: float, name: str) -> str:
    """Name a panel, and say where its slice lies unless the data have only one."""
    return name if len(scene.views) == 1 else f"{name}: {scene.position(view, depth)}"


def _label_slice(sheet: Sheet, view: View, shift: FloatArray, title: str) -> None:
    sheet.title(view, shift, title)
    sheet.sides(view, shift)
    if not sheet.scene.in_mni:  # Masked data show no head that would keep the slices apart.
        sheet.frame(view, shift)


def draw_frames(
    frames: Mapping[str, NDArray[Any]], model: TFA, label: str, ax: Axes | None
) -> Axes:
    """Draw named maps on one scale, cut through the last one's peak; more than two, axially."""
    if on_cortex(model):
        return paint_frames(model, frames, label, ax)
    scene = Scene(model.anatomical_coords_, model.space_)
    limit = float(np.percentile(np.abs(list(frames.values())), 99)) or 1.0
    peak = scene.points[np.abs(list(frames.values())[-1]).argmax()]
    views = scene.views if len(frames) <= 2 else scene.views[-1:]
    panels, n_columns = views * len(frames), 3 if len(views) == 3 else 4
    rows = [panels[i : i + n_columns] for i in range(0, len(panels), n_columns)]
    sheet = Sheet(get_axes(ax, figsize=(10, 6)), scene, rows)
    names = [name for name in frames for _ in views]
    for name, (view, shift) in zip(names, (p for row in sheet.panels for p in row), strict=True):
        sheet.anatomy(view, peak[view.depth], shift)
        voxels = scene.cut(view, peak[view.depth])
        values = np.where(voxels >= 0, frames[name][voxels], np.nan)
        image = sheet.show(values, scene.extent(view), shift, "RdBu_r", (-limit, limit))
        _label_slice(sheet, view, shift, _title(scene, view, peak[view.depth], name))
    return sheet.finish(image, label)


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

    @classmethod
    def of(cls, model: TFA) -> Surface:
        """Return the surface that :func:`with_surface` gave the model, or else a new one."""
        return getattr(model, "_surface", None) or cls(model)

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


def with_surface(model: TFA) -> TFA:
    """Return a model to draw several figures of. On the cortex they share one surface."""
    if not on_cortex(model):
        return model
    shown: Any = copy(model)
    shown._surface = Surface(model)
    return cast(TFA, shown)


def paint_factors(
    model: TFA, shown: Mapping[int, int], labels: Mapping[int, FloatArray], ax: Axes | None
) -> Axes:
    """Colour each factor where it is above half of its peak, the later ones on top.

    ``shown`` maps the model's factors to the numbers that colour them, and ``labels`` maps such
    numbers to the anatomical points (n, 3) at which they are written.
    """
    from matplotlib.colors import ListedColormap

    owners = np.full(len(model.coords_), np.nan)
    for factor, number in shown.items():
        field = model._maps(model.coords_, [factor])[0]
        owners[field > field.max() / 2] = number
    # Colours repeat, so leave a seam between neighbours that share one.
    beside = owners[KDTree(model.coords_).query(model.coords_, k=7)[1]]
    alike = (beside > owners[:, None]) & (beside % N_COLORS == owners[:, None] % N_COLORS)
    owners[alike.any(axis=1)] = np.nan

    surface, count = Surface.of(model), max(shown.values()) + 1
    colors = [factor_color(number) for number in range(count)]
    palette = ListedColormap(["gold" if color == _GREY else color for color in colors])
    ax = get_axes(ax, figsize=(9, 6))
    surface.draw(ax, owners, cmap=palette, vmin=-0.5, vmax=count - 0.5)
    texts = [str(number) for number, points in labels.items() for _ in points]
    write_labels(ax, surface.place(np.vstack(list(labels.values()))), texts, outlined=True)
    return ax


def paint_factor_maps(model: TFA, shown: Sequence[int], ax: Axes | None) -> Axes:
    """Draw each factor, scaled to its peak, in the view that shows the peak."""
    surface, ax = Surface.of(model), get_axes(ax, figsize=(10, 5))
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
    surface, ax = Surface.of(model), get_axes(ax, figsize=(10, 5))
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
