"""Plots of a :class:`~neurobasis.encoding.BandedRidgeResult` or a fitted estimator.

A result shows its out-of-fold R² and each band's share of it. An estimator has seen no test data,
so it shows its optimistic tuning R², and each band's theta.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pandas.api.types import is_integer_dtype
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_choice
from neurobasis.core.images import ImageSpace, run_codes, surface_meshes
from neurobasis.core.plotting import get_axes, plot_map
from neurobasis.core.typing import FloatArray
from neurobasis.encoding._inputs.design import FeatureSetsDesign
from neurobasis.encoding._models.estimator import BandedRidgeCV
from neurobasis.encoding._models.results import BandedRidgeResult, PermutationResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection
    from matplotlib.typing import ColorType

__all__ = [
    "plot_alphas",
    "plot_band_comparison",
    "plot_delay_weights",
    "plot_design",
    "plot_p_values",
    "plot_preferred_band",
    "plot_r2_map",
]


#: The most features of one band, and the most samples, that a picture of the design shows.
_FEATURES_DRAWN = 40
_SAMPLES_DRAWN = 1500
#: The most responses that an axis names.
_NAMES_DRAWN = 40


class View(NamedTuple):
    """What the plots show of a model."""

    r2: FloatArray
    r2_name: str
    bands: list[str]
    by_band: FloatArray
    by_band_name: str
    alphas: FloatArray
    grid: FloatArray
    space: ImageSpace | None
    #: The responses' names, if they were a table's columns.
    names: list[str] | None


Model = BandedRidgeResult | BandedRidgeCV | View


def plot_r2_map(model: Model, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw R² on the brain, or for arrays against the response's number.

    Parameters
    ----------
    model : BandedRidgeResult or fitted BandedRidgeCV
        What to draw.
    ax : matplotlib Axes, optional
        By default those of a new figure.
    **style
        For images, arguments of :func:`neurobasis.core.plotting.plot_map`, such as ``mesh``,
        ``background`` or ``cuts``. Its ``threshold`` is by default a tenth of the best R².
        Negative R² is never shown on the brain.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.
    """
    view = view_of(model)
    if view.space is not None:
        return plot_map(**r2_map_arguments(model) | style, ax=ax)
    ax = get_axes(ax, figsize=(8, 4.5))
    shown = _scatter(ax, view, view.r2, style, cmap="inferno", vmin=0, vmax=_best_r2(view))
    ax.figure.colorbar(shown, ax=ax, label=view.r2_name, shrink=0.8)
    return ax


def r2_map_arguments(model: Model) -> dict[str, Any]:
    """Return the arguments with which core draws a model's R², in a plot or a report."""
    view = view_of(model)
    return {
        "values": np.where(view.r2 > 0, view.r2, np.nan),
        "space": view.space,
        "label": view.r2_name,
        "threshold": _best_r2(view) / 10,
        "vmin": 0,
        "vmax": _best_r2(view),
    }


def plot_preferred_band(
    model: Model, *, threshold: float = 0.05, ax: Axes | None = None, **style: Any
) -> Axes:
    """Colour each well-predicted response by the band with the largest share.

    Parameters
    ----------
    model : BandedRidgeResult or fitted BandedRidgeCV
        What to draw.
    threshold : float, default 0.05
        Responses whose R² is no higher stay grey.
    ax : matplotlib Axes, optional
        By default those of a new figure.
    **style
        For images, ``mesh``, ``background`` or ``cuts``, as for
        :func:`neurobasis.core.plotting.plot_map`.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.
    """
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    view = view_of(model)
    ax = get_axes(ax, figsize=(10, 5))
    colors: list[ColorType] = ["0.85", *map(_color, range(len(view.bands)))]
    best = np.where(view.r2 > threshold, np.nan_to_num(view.by_band).argmax(axis=1) + 1, 0)
    values = np.where(np.isnan(view.r2), np.nan, best)
    scale: dict[str, Any] = {
        "cmap": ListedColormap(colors),
        "vmin": -0.5,
        "vmax": len(colors) - 0.5,
    }
    if view.space is not None and (style or _has_geometry(view.space)):
        plot_map(values, view.space, threshold=1, colorbar=False, ax=ax, **scale | style)
    else:
        _scatter(ax, view, values, style, **scale)
    labels = [f"R² ≤ {threshold:g}", *map(_plain, view.bands)]
    counts = np.bincount(best[np.isfinite(values)], minlength=len(labels))
    ax.legend(
        [Patch(color=color) for color in colors],
        [f"{label} ({count:,})" for label, count in zip(labels, counts, strict=True)],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
    )
    return ax


def plot_band_comparison(
    model: Model, first: str | None = None, second: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw one band's share against another's, by default the first two, for every response.

    Parameters
    ----------
    model : BandedRidgeResult or fitted BandedRidgeCV
        What to draw.
    first, second : str, optional
        The bands on the horizontal and the vertical axis.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    Axes
        The axes that were drawn on.
    """
    view = view_of(model)
    if len(view.bands) < 2:
        raise ValueError("Comparing bands needs two of them; the model has one.")
    first = check_choice("first", first or next(b for b in view.bands if b != second), view.bands)
    second = check_choice("second", second or next(b for b in view.bands if b != first), view.bands)
    x, y = (view.by_band[:, view.bands.index(band)] for band in (first, second))
    ax = get_axes(ax, figsize=(4.5, 4.5))
    ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    size = float(np.clip(6000 / len(x), 1, 16))
    ax.scatter(x, y, s=size, alpha=0.5, linewidths=0, rasterized=True)
    limits = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.set_xlabel(f"{view.by_band_name}: {_plain(first)}")
    ax.set_ylabel(f"{view.by_band_name}: {_plain(second)}")
    return ax


def plot_alphas(model: Model, *, ax: Axes | None = None) -> Axes:
    """Draw how often each alpha was selected. Responses without signal choose the largest.

    Parameters
    ----------
    model : BandedRidgeResult or fitted BandedRidgeCV
        What to draw.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    Axes
        The axes that were drawn on.
    """
    view = view_of(model)
    ax = get_axes(ax, figsize=(5, 3.5))
    chosen = view.alphas[np.isfinite(view.alphas)]
    counts = np.bincount(np.searchsorted(view.grid, chosen), minlength=len(view.grid))
    ax.bar(np.arange(len(counts)), 100 * counts / max(len(chosen), 1))
    ticks = np.arange(0, len(counts), math.ceil(len(counts) / 10))
    labels = [f"{float(f'{alpha:.3g}'):g}" for alpha in view.grid[ticks]]  # 3150, not 3.15e+03
    ax.set_xticks(ticks, labels, rotation=45, ha="right")
    ax.set(xlabel="Alpha", ylabel="Selections (%)")
    return ax


def plot_delay_weights(
    ridge: BandedRidgeCV, *, tr: float | None = None, n_responses: int = 100, ax: Axes | None = None
) -> Axes:
    """Draw the size of each band's weights at each delay, for a fitted estimator.

    The size is the root mean square of the weights of the scaled features, over the `n_responses`
    responses with the best tuning R². With `tr`, delays are in seconds.

    Parameters
    ----------
    ridge : fitted BandedRidgeCV
        The model whose weights are drawn.
    tr : float, optional
        Seconds between samples. By default, delays are in samples.
    n_responses : int, default 100
        How many of the best responses to average.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    Axes
        The axes that were drawn on.
    """
    if not isinstance(ridge, BandedRidgeCV):
        raise TypeError(f"ridge must be a fitted BandedRidgeCV; found {type(ridge).__name__}.")
    check_is_fitted(ridge)
    best = np.argsort(-np.nan_to_num(ridge.cv_r2_, nan=-np.inf), kind="stable")
    best = best[np.isfinite(ridge.alpha_[best])][:n_responses]
    coef = ridge._scaled_coefficients(best).astype(np.float64)
    order = np.argsort(ridge.delays_)
    ax = get_axes(ax, figsize=(5, 3.5))
    times = np.array(ridge.delays_)[order] * (tr or 1)
    lines = []
    for k, part in enumerate(np.split(coef, np.cumsum(ridge._widths)[:-1], axis=1)):
        power = np.mean(part.reshape(len(best), len(order), -1) ** 2, axis=(0, 2))
        lines += ax.plot(times, np.sqrt(power[order]), marker="o", color=_color(k))
    labels = map(_plain, ridge.bands_)
    ax.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    ax.set(xlabel="Delay (s)" if tr else "Delay (samples)", ylabel="RMS weight", ylim=(0, None))
    ax.set_xticks(times[:: math.ceil(len(times) / 10)])
    return ax


def plot_design(
    design: FeatureSetsDesign, *, tr: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each band's z-scored features over time, at the first delay.

    Up to 40 features of each band are drawn, and the first 1500 samples.

    Parameters
    ----------
    design : FeatureSetsDesign
        What to draw.
    tr : float, optional
        Seconds between samples. By default, time is in samples.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    Axes
        The axes that were drawn on.
    """
    ax = get_axes(ax, figsize=(10, 4))
    X = design.X[:_SAMPLES_DRAWN]
    step = tr or 1
    labels = []
    for k, (name, block) in enumerate(zip(design.bands, design._blocks, strict=True)):
        n_features = block.shape[1] // len(design.delays)
        features = block[: len(X), : min(n_features, _FEATURES_DRAWN)]
        spread = features.std(axis=0)
        z = (features - features.mean(axis=0)) / np.where(spread > 0, spread, 1)
        extent = (0, len(X) * step, k + 1, k)
        picture = ax.imshow(
            z.T, "RdBu_r", aspect="auto", interpolation="nearest", vmin=-3, vmax=3, extent=extent
        )
        ax.axhline(k, color="black", linewidth=1)
        labels.append(f"{_plain(name)}\n({n_features:,})")
    codes = run_codes(design.runs, len(design.X))[: len(X)]
    ax.vlines((np.flatnonzero(np.diff(codes)) + 1) * step, 0, len(labels), "black", linewidth=1)
    ax.set_yticks(np.arange(len(labels)) + 0.5, labels)
    ax.set(xlabel="Time (s)" if tr else "Sample", xlim=(0, len(X) * step), ylim=(len(labels), 0))
    ax.figure.colorbar(picture, ax=ax, label="z", shrink=0.8)
    return ax


def plot_p_values(test: PermutationResult, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of a permutation test's p-values, with the level that chance would give.

    Parameters
    ----------
    test : PermutationResult
        What to draw.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    Axes
        The axes that were drawn on.
    """
    p = test.table["p"].dropna()
    ax = get_axes(ax, figsize=(5, 3.5))
    ax.hist(p, bins=20, range=(0, 1))
    ax.axhline(len(p) / 20, color="0.3", linestyle="--", linewidth=1)
    ax.set(xlabel="p", ylabel="Responses")
    return ax


def view_of(model: Model) -> View:
    """Return what the plots show of a result or an estimator. They all accept that too."""
    if isinstance(model, View):
        return model
    if isinstance(model, BandedRidgeCV):
        check_is_fitted(model)
        return View(
            r2=model.cv_r2_,
            r2_name="Tuning R² (optimistic)",
            bands=list(model.bands_),
            by_band=model.theta_,
            by_band_name="Theta",
            alphas=model.alpha_,
            grid=model.alphas_,
            space=model.space_,
            names=model._columns.get("y"),
        )
    if not isinstance(model, BandedRidgeResult):
        raise TypeError(
            f"model must be a BandedRidgeResult or a BandedRidgeCV; found {type(model).__name__}."
        )
    alphas = model.candidates["full"]["alpha"].to_numpy()
    chosen = model.chosen["full"]
    labels = model.metrics.index
    return View(
        r2=model.metrics["r2"].to_numpy(),
        r2_name="Out-of-fold R²",
        bands=list(model.split_r2),
        by_band=model.split_r2.to_numpy(),
        by_band_name="Split R²",
        alphas=alphas[chosen[chosen >= 0]],
        grid=np.unique(alphas),
        space=model.space,
        names=None if is_integer_dtype(labels) else list(map(str, labels)),
    )


def _best_r2(view: View) -> float:
    """Return the top of the colour scale."""
    return max(float(np.nanmax(view.r2, initial=0)), 0.01)


def _has_geometry(space: ImageSpace) -> bool:
    try:
        return space.is_volume or bool(surface_meshes(space))
    except ValueError:
        return False


def _scatter(
    ax: Axes, view: View, values: FloatArray, style: dict[str, Any], **colors: Any
) -> PathCollection:
    """Draw R² against the response's number, coloured by `values`."""
    if style:
        raise ValueError(f"{', '.join(style)} applies to images; the model was fitted to arrays.")
    ax.set(xlabel="Response", ylabel=view.r2_name)
    parcels = getattr(view.space, "parcels", None)
    names = view.names if parcels is None else parcels.name
    if names is not None and len(names) <= _NAMES_DRAWN:
        ax.set_xticks(range(len(names)), map(_plain, names), rotation=45, ha="right")
    size = float(np.clip(6000 / len(values), 1, 60))
    edges: dict[str, Any] = {"edgecolors": "0.4", "linewidths": size / 60}
    return ax.scatter(np.arange(len(values)), view.r2, size, values, **edges | colors)


def _color(band: int) -> ColorType:
    from matplotlib import colormaps

    return colormaps["tab20"]((2 * band + band // 10) % 20)


def _plain(name: str) -> str:
    """Keep matplotlib from reading a name as mathematics."""
    return name.replace("$", r"\$")
