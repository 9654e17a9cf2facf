"""Factors and reconstructions in space."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_integer
from neurobasis.core.plotting import get_axes
from neurobasis.tfa.inputs import Recording, read_recording
from neurobasis.tfa.model.scaling import column_blocks
from neurobasis.tfa.summary import factor_table, maps_at

from .choices import choose_factors, factor_color
from .scene import Scene, anatomy
from .sheet import Sheet

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
    typical = max(np.percentile(spreads, 25), np.finfo(np.float64).tiny)
    opacities = 0.4 * (typical / np.maximum(spreads[shown], typical)) ** 2  # Broad ones hide less.
    sheet = Sheet(get_axes(ax, figsize=(10, 3.8)), scene, [scene.views])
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
            facecolors=[to_rgba(color, a) for color, a in zip(colors, opacities, strict=True)],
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
    """Draw each factor's map in the axial slice that holds most of it, scaled to its peak.

    A single factor is cut in all three planes.

    Parameters
    ----------
    model : fitted TFA
    factors : int or sequence of int, optional
        By default the 24 strongest.
    ax : matplotlib Axes, optional
    """
    shown = choose_factors(factors, factor_table(model)["strength"].to_numpy(), 24)
    scene = Scene(model.coords_, model.space_)
    if len(shown) == 1:
        rows, shown = [scene.views], shown * len(scene.views)
    else:
        view = scene.views[-1]
        size = scene.high - scene.low
        n_rows = round(math.sqrt(len(shown) * size[view.right] / size[view.up] / 2.2))
        n_columns = math.ceil(len(shown) / max(1, n_rows))
        rows = [[view] * len(shown[i : i + n_columns]) for i in range(0, len(shown), n_columns)]
    sheet = Sheet(get_axes(ax, figsize=(10, 5)), scene, rows)
    for k, (view, shift) in zip(shown, (p for row in sheet.panels for p in row), strict=True):
        field = maps_at(model, model.coords_, [k])[0]
        field = field / np.abs(field).max(initial=np.finfo(np.float64).tiny)
        level = scene.fullest_level(view, field**2)
        voxels = scene.cut(view, level)
        values = np.where(voxels >= 0, field[voxels], np.nan)
        if scene.in_mni:
            sheet.anatomy(view, level, shift)
        else:
            sheet.show(np.where(voxels >= 0, 0.2, np.nan), scene.extent(view), shift, "Greys")
        opacity = np.clip(10 * np.abs(np.nan_to_num(values)), 0, 0.9)
        image = sheet.show(values, scene.extent(view), shift, "RdBu_r", (-1, 1), opacity)
        sheet.title(view, shift, f"{k}{sheet.level(view, level, ': ')}")
    return sheet.finish(image, "Share of the peak")


def plot_reconstruction(
    model: Any,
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
    X : optional
        Data, as for ``model.transform``. A model keeps none, so without `X` only the
        reconstruction of the training sample is drawn.
    sample : int, optional
        By default the sample whose reconstruction has the median strength: a typical one.
    runs, confounds : optional
        Those of `X`.
    ax : matplotlib Axes, optional
    """
    check_is_fitted(model)
    if X is not None:
        X = read_recording(
            X, coords=model.coords_, runs=runs, confounds=confounds, space=model.space_
        )
    weights = np.asarray(model.weights_ if X is None else model.transform(X))
    factors = model.factors_
    if sample is None:
        energies = ((weights @ (factors @ factors.T)) * weights).sum(axis=1)
        sample = int(np.argsort(energies)[len(energies) // 2])
    sample = check_integer("sample", sample, minimum=0, maximum=len(weights) - 1)
    fitted = weights[sample] @ factors
    frames = {} if X is None else {"Data": _standardized_sample(model, X, sample)}
    frames["Reconstruction"] = fitted
    limit = float(np.percentile(np.abs(list(frames.values())), 99)) or 1.0
    scene = Scene(model.coords_, model.space_)
    peak = scene.points[np.abs(fitted).argmax()]
    flat = len(scene.views) == 1
    rows = [scene.views * len(frames)] if flat else [scene.views] * len(frames)
    sheet = Sheet(get_axes(ax, figsize=(10, 6)), scene, rows)
    names = [name for name in frames for _ in scene.views]
    for name, (view, shift) in zip(names, (p for row in sheet.panels for p in row), strict=True):
        if scene.in_mni:
            sheet.anatomy(view, peak[view.depth], shift)
        else:
            shade = np.where(scene.silhouette(view) > 0, 0.2, np.nan)
            sheet.show(shade, scene.extent(view), shift, "Greys")
        voxels = scene.cut(view, peak[view.depth])
        values = np.where(voxels >= 0, frames[name][voxels], np.nan)
        image = sheet.show(values, scene.extent(view), shift, "RdBu_r", (-limit, limit))
        sheet.title(view, shift, f"{name}{sheet.level(view, peak[view.depth], ', ')}")
    return sheet.finish(image, f"Sample {sample}")


def _standardized_sample(model: Any, recording: Recording, sample: int) -> NDArray[Any]:
    """Return one sample as the model sees it, without a scaled copy of all the data."""
    if min(len(recording.data), len(model.weights_)) == 1:  # Lone samples scale over all voxels.
        return np.asarray(model.standardized(recording)[sample])
    frame = np.empty(len(recording.coords))
    for block in column_blocks(recording.data.shape):
        data, coords = recording.data[:, block], recording.coords[block]
        frame[block] = model.standardized(data, coords=coords, runs=recording.runs)[sample]
    return frame
