"""One value for each voxel, vertex or parcel, shown on the brain."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from numpy.typing import ArrayLike, NDArray

from neurobasis.core.checks import check_choice, finite_array
from neurobasis.core.images import ImageSpace
from neurobasis.core.images.meshes import UnknownMeshError

from .axes import get_axes, new_figure
from .cortex import Cortex
from .parts import Parts, known_meshes, peak_table, split_space, values_at, visible_values
from .scene import Scene, View
from .sheet import Sheet, color_bar

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.core.report import Report

Cuts = Mapping[str, float | Sequence[float]]
_SIZE = (10.0, 5.0)
_AXIAL_SLICES = 8
_SUBCORTICAL_SLICES = 2
_MOST_PARCELS = 25


def plot_map(
    values: ArrayLike,
    space: ImageSpace,
    *,
    threshold: float | None = None,
    label: str = "",
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool = True,
    cuts: Cuts | None = None,
    background: Any = None,
    mesh: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a map on slices of the brain, or on the inflated cortex.

    CIFTI data get both. Where the mesh is not known, the values are drawn against the vertex's
    number or the parcel's name, under a title that says which files to give.

    Parameters
    ----------
    values : array of shape (n_columns,)
        One for each column of the data. NaN is transparent.
    space : ImageSpace
        Where the columns lie, such as ``read_images(...).space``.
    threshold : float, optional
        Values of a smaller magnitude are transparent.
    label : str, optional
        What the values are, for the colour bar.
    cmap : str or Colormap, optional
        By default blue to red if there are negative values, and otherwise yellow to red.
    vmin, vmax : float, optional
        The ends of the colour scale. By default it spans the values that are shown, and is
        symmetric about 0 if any is negative.
    colorbar : bool, default True
        Whether to draw the colour scale.
    cuts : mapping, optional
        Where to slice, in mm, such as ``{"x": -40, "z": [0, 20]}``. By default all three planes
        through the largest magnitude, and axial slices across the map.
    background : image, path or "mni152", optional
        The anatomy under slices, on any grid; a series is averaged. By default the MNI152 template
        for data in its space, else the mean image ``space.anatomy``, else the mask in grey.
    mesh : str, path or list of paths, optional
        For surface data, as for :func:`neurobasis.core.images.surface_meshes`.
    ax : matplotlib Axes, optional
        By default those of a new figure.

    Returns
    -------
    matplotlib Axes
        The axes. :class:`Cortex` tells where vertices lie on them.

    Examples
    --------
    >>> from neurobasis.core.images import mni152_space
    >>> space = mni152_space(6)
    >>> blob = np.exp(-((space.coords - [-40, -20, 50]) ** 2).sum(axis=1) / 300)
    >>> ax = plot_map(blob, space, threshold=0.1, ax=new_figure().subplots())
    """
    shown = visible_values(values, space, threshold)
    colors = _colors(shown, cmap, vmin, vmax)
    shown = np.nan_to_num(shown, nan=np.nan, posinf=colors.norm.vmax, neginf=colors.norm.vmin)
    parts = split_space(space)
    if parts.voxels is None and (cuts is not None or background is not None):
        raise ValueError(f"cuts and background are for voxels; these are {space.describe()}.")
    cortex = unknown = None
    if parts.vertices or mesh is not None:
        try:
            cortex = Cortex(space, mesh)
        except UnknownMeshError as error:
            unknown = str(error)

    # Vertices and parcels go on the cortex, or without a mesh into a plain chart.
    ax = slice_ax = get_axes(ax, figsize=_SIZE)
    if cortex is not None:
        cortex.draw(ax, shown, cmap=colors.cmap, norm=colors.norm)
    elif unknown or parts.voxels is None:
        list_ax = ax
        if parts.voxels is not None:
            ax.set_axis_off()
            list_ax, slice_ax = ax.inset_axes((0, 0, 0.5, 1)), ax.inset_axes((0.52, 0, 0.48, 1))
        _draw_without_mesh(list_ax, shown, space, parts, colors, label)
        ax.set_title(textwrap.fill(unknown or "", 110), fontsize=8, color="0.35")

    # Voxels go on slices.
    if parts.voxels is not None:
        scene = Scene(parts.voxels.coords, parts.voxels, background=background)
        n_axial = _SUBCORTICAL_SLICES if parts.vertices else _AXIAL_SLICES
        in_voxels = shown[parts.voxel_columns]
        slices = _default_slices(scene, in_voxels, n_axial) if cuts is None else _cuts(scene, cuts)
        beside = (ax.get_xlim()[0], ax.get_ylim()[0])
        aspect = 1.0 if parts.vertices else 2.2  # Beside a cortex there is half the width.
        _draw_slices(slice_ax, scene, in_voxels, slices, colors, aspect)
        if cortex is not None:  # The cortex lies to the left of the slices, on the same axes.
            ax.set_xlim(left=beside[0])
            ax.set_ylim(bottom=min(beside[1], ax.get_ylim()[0]))

    # The colour bar is grey where the threshold hides the values.
    if colorbar:
        bar = color_bar(ax, colors, label)
        if threshold and colors.norm.vmin < threshold:
            low, high = bar.get_ylim()
            bar.axhspan(max(low, -threshold), min(high, threshold), color="0.75")
    return ax


def report_map(
    report: Report,
    values: ArrayLike,
    space: ImageSpace,
    *,
    label: str = "Value",
    caption: str = "",
    threshold: float | None = None,
    n_peaks: int = 10,
    mesh: Any = None,
    **style: Any,
) -> Report:
    """Add a map and the table of its peaks to a report.

    Parameters
    ----------
    report : Report
        Both go at its end.
    values : array of shape (n_columns,)
        One for each column of the data. NaN is left out.
    space : ImageSpace
        Where the columns lie.
    label : str, default "Value"
        What the values are, for the colour bar and the table.
    caption : str, optional
        Text under the figure.
    threshold : float, optional
        Values of a smaller magnitude are left out, as the caption then says.
    n_peaks : int, default 10
        The most rows of the table.
    mesh : str, path or list of paths, optional
        For surface data, as for :func:`neurobasis.core.images.surface_meshes`.
    **style
        Other arguments of :func:`plot_map`.

    Returns
    -------
    Report
        The same report.
    """
    peaks = peak_table(values, space, threshold=threshold, n_peaks=n_peaks, mesh=mesh)
    figure = new_figure(*_SIZE)
    ax = figure.subplots()
    plot_map(values, space, threshold=threshold, label=label, mesh=mesh, ax=ax, **style)
    if threshold:
        caption = f"{caption} Magnitudes under {threshold:.3g} are not shown.".strip()
    report.figure(figure, caption)
    if peaks.empty:
        return report.text("The map has no peaks.")
    has_neighbours = space.is_volume or ("parcel" not in peaks and known_meshes(space, mesh))
    heading = "The largest peaks." if has_neighbours else "The largest values."
    if "x" in peaks:
        heading += " Coordinates are in mm."
    peaks = peaks.round(dict.fromkeys("xyz", 1)).rename(columns={"value": label})
    return report.table(peaks, heading)


def _colors(values: NDArray[Any], cmap: Any, vmin: float | None, vmax: float | None) -> Any:
    """Choose the colour scale."""
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    signed = (low if vmin is None else vmin) < 0
    if signed:
        high = np.abs(finite).max(initial=0) if vmax is None else vmax
        low = -high
    elif low == high:
        low, high = 0.0, high or 1.0
    low = low if vmin is None else vmin
    high = high if vmax is None else vmax
    if vmin is not None and vmax is not None and not vmin < vmax:
        raise ValueError(f"vmin must be under vmax; found {vmin} and {vmax}.")
    if high <= low:  # All the values lie beyond the one end that was given.
        low, high = (low, low + 1) if vmax is None else (high - 1, high)
    if cmap is None:
        cmap = "RdBu_r" if signed else "YlOrRd"
    return ScalarMappable(Normalize(low, high), colormaps.get_cmap(cmap))


def _default_slices(scene: Scene, values: NDArray[Any], n_axial: int) -> list[tuple[View, float]]:
    """Cut every plane through the peak, and spread axial slices over the voxels that are shown."""
    magnitudes = np.nan_to_num(np.abs(values), nan=-1)
    tied = scene.points[magnitudes == magnitudes.max()]  # Many, in a map of labels.
    peak = tied[np.abs(tied - np.median(tied, axis=0)).sum(axis=1).argmin()]
    *upright, axial = scene.views
    heights = scene.points[:, axial.depth]
    if np.isfinite(values).any():
        heights = heights[np.isfinite(values)]
    shares = (np.arange(n_axial) + 0.5) / n_axial
    ends = np.quantile(heights, [0.005, 0.995])
    levels = ends[0] + shares * (ends[1] - ends[0])
    levels[np.abs(levels - peak[axial.depth]).argmin()] = peak[axial.depth]
    if upright:
        levels = np.unique([scene.nearest_level(axial, level) for level in levels])
    else:
        levels = peak[[axial.depth]]
    return [(view, peak[view.depth]) for view in upright] + [(axial, level) for level in levels]


def _cuts(scene: Scene, cuts: Cuts) -> list[tuple[View, float]]:
    """Check the slices that the user asked for."""
    views = {"xyz"[view.depth]: view for view in scene.views}
    slices = []
    for axis, levels in cuts.items():
        view = views[check_choice("An axis in cuts", axis, views)]
        low, high = scene.low[view.depth], scene.high[view.depth]
        for level in finite_array("cuts", np.ravel(levels)):
            if not low <= level <= high:
                raise ValueError(f"cuts has {axis} = {level:g}; give {low:.4g} to {high:.4g}.")
            slices.append((view, scene.nearest_level(view, level)))
    if not slices:
        raise ValueError("cuts is empty; give positions such as {'z': [0, 20]}.")
    return slices


def _draw_slices(
    ax: Axes,
    scene: Scene,
    values: NDArray[Any],
    slices: list[tuple[View, float]],
    colors: Any,
    aspect: float,
) -> None:
    sheet = Sheet(ax, scene, scene.in_rows([view for view, _ in slices], aspect))
    shifts = [shift for row in sheet.panels for _, shift in row]
    limits = colors.norm.vmin, colors.norm.vmax
    for (view, level), shift in zip(slices, shifts, strict=True):
        sheet.anatomy(view, level, shift)
        picture = values_at(values, scene.cut(view, level))
        sheet.show(picture, scene.extent(view), shift, colors.cmap, limits, alpha=0.9)
        sheet.title(view, shift, scene.position(view, level))
        sheet.sides(view, shift)
        if not scene.in_mni:  # Masked data show no head that would keep the slices apart.
            sheet.frame(view, shift)
    sheet.finish()


def _draw_without_mesh(
    ax: Axes, values: NDArray[Any], space: ImageSpace, parts: Parts, colors: Any, label: str
) -> None:
    """Draw the largest parcels as bars, or each hemisphere's values in the vertices' order."""
    name = label or "Value"
    if space.unit == "parcels":
        largest = peak_table(values, space, n_peaks=_MOST_PARCELS)[::-1]
        rows = np.arange(len(largest))
        heights = largest["value"].to_numpy()
        ax.barh(rows, heights, color=colors.to_rgba(heights), edgecolor="0.4", linewidth=0.4)
        ax.set_yticks(rows, largest["parcel"], fontsize=7, parse_math=False)
        ax.set_xlabel(f"{name}: the largest {len(rows)} of {len(values)} parcels", parse_math=False)
        return
    start = 0
    middles = []
    for columns in parts.vertices.values():
        heights = values_at(values, columns)
        size = float(np.clip(6000 / len(values), 2, 20))
        places = start + np.arange(len(columns))
        ax.scatter(places, heights, size, colors.to_rgba(heights), linewidths=0, rasterized=True)
        ax.axvline(start, color="0.6", linewidth=0.8)
        middles.append(start + len(columns) / 2)
        start += len(columns)
    ax.set_xticks(middles, [f"{side.capitalize()} hemisphere" for side in parts.vertices])
    ax.set(xlabel="Vertices in order", xlim=(0, max(start, 1)), facecolor="0.85")
    ax.set_ylabel(name, parse_math=False)
