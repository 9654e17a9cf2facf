"""Plots. Each draws on one set of axes, `ax` if it is given, and returns it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.plotting import get_axes
from neurobasis.mfpca._inference.selection import BandwidthSelection
from neurobasis.mfpca._math.conditioning import uncertainties

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.mfpca._datasets import SimulatedCurves
    from neurobasis.mfpca._inference.bands import Bands
    from neurobasis.mfpca._inference.calibration import Calibration
    from neurobasis.mfpca._inference.effects import EffectTest
    from neurobasis.mfpca._inputs.curves import Curves
    from neurobasis.mfpca._inputs.timeaxis import TimeAxis
    from neurobasis.mfpca._math.sample import Sample
    from neurobasis.mfpca._models.estimator import SparseMFPCA

__all__ = [
    "plot_bands",
    "plot_calibration",
    "plot_components",
    "plot_covariance",
    "plot_curves",
    "plot_design",
    "plot_effect",
    "plot_modes",
    "plot_paths",
    "plot_planar_paths",
    "plot_scores",
    "plot_scree",
    "plot_selection",
    "plot_truth",
]

_MOST_CURVES = 4
_MOST_LINES = 200
_MOST_DOTS = 50
_DESIGN_BINS = 40
_LEGEND_ROW = 0.12  # of the range of the values
_STYLES = ("-", "--", ":", "-.")


def plot_curves(curves: Curves, channel: int | str = 0, *, ax: Axes | None = None) -> Axes:
    """Draw the observations, joined within each curve; of many curves, 200 spread evenly.

    Parameters
    ----------
    curves : Curves
        The observations.
    channel : int or str, default 0
        The channel's position or name.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    a = _channel(curves.channels, channel)
    ax = get_axes(ax)
    sample = curves[:: max(1, math.ceil(len(curves) / _MOST_LINES))].sample
    seen = sample.observed[:, a]

    # One line draws all curves, as a NaN between them breaks it.
    breaks = np.flatnonzero(np.diff(sample.curve[seen])) + 1
    x = np.insert(sample.times[seen], breaks, np.nan)
    y = np.insert(sample.values[seen, a], breaks, np.nan)
    ax.plot(x, y, ".-", markersize=3, linewidth=0.5, alpha=0.5)
    ax.set_ylabel(_plain(curves.channels[a]))
    _time_labels(ax, curves.axis)
    return ax


def plot_truth(truth: SimulatedCurves, channel: int | str = 0, *, ax: Axes | None = None) -> Axes:
    """Draw the first four simulated curves without error, and what was observed of them.

    Parameters
    ----------
    truth : SimulatedCurves
        A simulation.
    channel : int or str, default 0
        The channel's position or name.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    curves = truth.curves[:_MOST_CURVES]
    a = _channel(curves.channels, channel)
    ax = get_axes(ax)
    for i, label in enumerate(curves.ids):
        ax.plot(truth.grid, truth.latent[i, :, a], color=f"C{i}", label=_label(label))
    _observations(ax, curves.sample, a)
    ax.set_ylabel(_plain(curves.channels[a]))
    _legend_above(ax, _MOST_CURVES)
    _time_labels(ax, curves.axis)
    return ax


def plot_components(fit: SparseMFPCA, *, ax: Axes | None = None) -> Axes:
    """Draw up to three components at one standard deviation, in weighted units.

    Colour tells the component, and the line's style the channel. Of more than four channels,
    those that vary most along these components are drawn.

    Parameters
    ----------
    fit : SparseMFPCA
        A fitted estimator.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    ax = get_axes(ax)
    names = fit.curves_.channels
    scales = np.sqrt(fit.eigenvalues_[:3, None, None] * fit.channel_weights_)
    functions = scales * fit.eigenfunctions_[:3]
    shown = np.sort(np.argsort(-np.square(functions).sum(axis=(0, 1)))[: len(_STYLES)])
    ax.axhline(0, color="0.8", linewidth=0.8)
    for k, function in enumerate(functions):
        for a, style in zip(shown, _STYLES, strict=False):
            ax.plot(fit.grid_, function[:, a], style, color=f"C{k}")
        label = f"Component {k + 1} ({fit.explained_variance_ratio_[k]:.0%})"
        ax.plot([], [], color=f"C{k}", linewidth=5, label=label)
    for a, style in zip(shown, _STYLES, strict=False):
        ax.plot([], [], style, color="0.3", label=_plain(names[a]))
    ax.set_ylabel("one SD of the component (weighted)")
    ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    _time_labels(ax, fit.curves_.axis)
    return ax


def plot_design(curves: Curves, *, ax: Axes | None = None) -> Axes:
    """Count the pairs of times within curves. Blank cells hold no evidence on the covariance.

    Parameters
    ----------
    curves : Curves
        The observations.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    ax = get_axes(ax)
    edges = np.histogram_bin_edges(curves.times, _DESIGN_BINS)
    cells = curves.sample.curve * _DESIGN_BINS + np.searchsorted(edges[1:-1], curves.times, "right")
    counts = np.bincount(cells, minlength=len(curves) * _DESIGN_BINS).astype(float)
    counts = counts.reshape(len(curves), _DESIGN_BINS)
    pairs = counts.T @ counts - np.diag(counts.sum(axis=0))  # No time pairs with itself.
    limits = {"norm": "log", "vmin": 1, "vmax": max(pairs.max(), 10)}
    mesh = ax.pcolormesh(edges, edges, np.ma.masked_equal(pairs, 0), **limits)
    ax.figure.colorbar(mesh, ax=ax, label="pairs within a curve")
    _time_labels(ax, curves.axis, both=True)
    return ax


def plot_scree(fit: SparseMFPCA, *, ax: Axes | None = None) -> Axes:
    """Show each component's share of the latent variance, and their running total.

    Parameters
    ----------
    fit : SparseMFPCA
        A fitted estimator.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    ax = get_axes(ax)
    shares = 100 * fit.explained_variance_ratio_
    numbers = np.arange(1, len(shares) + 1)
    ax.bar(numbers, shares, label="each")
    ax.plot(numbers, shares.cumsum(), "o-", color="C1", label="cumulative")
    ax.set(xlabel="component", ylabel="variance explained (%)", ylim=(0, 104))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(frameon=False, loc="center right")
    return ax


def plot_modes(
    fit: SparseMFPCA,
    component: int = 1,
    channel: int | str = 0,
    *,
    groups: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Show the mean, and the mean ± 2 standard deviations of one component.

    Parameters
    ----------
    fit : SparseMFPCA
        A fitted estimator.
    component : int, default 1
        The component, counted from 1.
    channel : int or str, default 0
        The channel's position or name.
    groups : bool, default False
        Show a component of the groups, in a fit with two levels.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    title, values, functions = "Component", fit.eigenvalues_, fit.eigenfunctions_
    shares = fit.explained_variance_ratio_
    if groups:
        if fit.model_.group_loadings is None:
            raise ValueError("Groups have components only in a fit with levels=2.")
        title = "Group component"
        values, functions = fit.group_eigenvalues_, fit.group_eigenfunctions_
        shares = fit.group_explained_variance_ratio_
    k = check_integer("component", component, minimum=1, maximum=len(values)) - 1
    a = _channel(fit.curves_.channels, channel)
    ax = get_axes(ax)
    mean = fit.mean_[:, a]
    reach = 2 * np.sqrt(values[k]) * functions[k, :, a]
    ax.plot(fit.grid_, mean + reach, color="C3", label="+2 SD")
    ax.plot(fit.grid_, mean, color="0.2", label="mean")
    ax.plot(fit.grid_, mean - reach, "--", color="C0", label="−2 SD")
    ax.set_title(f"{title} {component} ({shares[k]:.0%})")
    ax.set_ylabel(_plain(fit.curves_.channels[a]))
    _legend_above(ax, 3)
    _time_labels(ax, fit.curves_.axis)
    return ax


def plot_scores(fit: SparseMFPCA, *, ax: Axes | None = None) -> Axes:
    """Scatter the first two scores, and name the three curves that lie furthest out.

    Parameters
    ----------
    fit : SparseMFPCA
        A fitted estimator.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    ax = get_axes(ax)
    scores = fit.scores_[:, :2]
    if fit.n_components_ > 1:
        x, y = scores.T
        ax.set(xlabel="score_1", ylabel="score_2")
    else:
        x, y = np.arange(len(scores)), scores[:, 0]
        ax.set(xlabel="curve", ylabel="score_1")
    ax.scatter(x, y, s=10, alpha=0.5, linewidths=0)
    distances = (scores**2 / fit.eigenvalues_[:2]).sum(axis=1)
    furthest = np.argsort(distances)[-3:]

    # Each name leans inwards, and neighbours in height take opposite sides of their dots.
    for i, side in zip(
        furthest[np.argsort(y[furthest])], ("bottom", "top", "bottom"), strict=False
    ):
        lean = "right" if x[i] > x.mean() else "left"
        ax.annotate(_label(fit.curves_.ids[i]), (x[i], y[i]), fontsize="small", ha=lean, va=side)
    ax.margins(0.12)  # room for the names
    return ax


def plot_bands(
    bands: Bands,
    channel: int | str = 0,
    functions: Sequence[int] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw functions with their bands, and their labels in the legend.

    Parameters
    ----------
    bands : Bands
        Predicted curves or eigenfunctions.
    channel : int or str, default 0
        The channel's position or name.
    functions : list of int, optional
        Positions from 0, as in ``bands.estimate``; by default the first four.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    a = _channel(bands.channels, channel)
    ax = get_axes(ax)
    order = np.argsort(bands.times)
    chosen = range(min(len(bands.ids), _MOST_CURVES)) if functions is None else functions
    for colour, i in enumerate(chosen):
        t, low, high = bands.times[order], bands.lower[i, order, a], bands.upper[i, order, a]
        ax.fill_between(t, low, high, color=f"C{colour}", alpha=0.18, linewidth=0)
        ax.plot(t, bands.estimate[i, order, a], color=f"C{colour}", label=_label(bands.ids[i]))
    ax.set_ylabel(_plain(bands.channels[a]))
    _legend_above(ax, 2, _label(tuple(bands.ids.names)) if len(bands.ids) > 1 else None)
    _time_labels(ax, bands.axis)
    return ax


def plot_effect(test: EffectTest, channel: int | str = 0, *, ax: Axes | None = None) -> Axes:
    """Draw a term's effect curves with their simultaneous bands, and the whole curve's p-value.

    Parameters
    ----------
    test : EffectTest
        The result of :meth:`SparseMFPCA.test`.
    channel : int or str, default 0
        The channel's position or name.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    ax = plot_bands(test.bands, channel, range(len(test.bands.ids)), ax=ax)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.set_title(_plain(f"{test.term}: p = {test.p:.2g}"))
    return ax


def plot_paths(
    fit: SparseMFPCA,
    curves: Curves | None = None,
    channel: int | str = 0,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw fitted curves, pointwise bands, and the observations that were not set aside.

    Parameters
    ----------
    fit : SparseMFPCA
        A fitted estimator.
    curves : Curves, optional
        By default four training curves from across the range of the first score.
    channel : int or str, default 0
        The channel's position or name.
    level : float, default 0.95
        The chance that a band covers the truth.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    curves = _examples(fit, _MOST_CURVES) if curves is None else curves
    ax = plot_bands(fit.predict_bands(curves, level=level), channel, range(len(curves)), ax=ax)
    _observations(ax, _sound(fit, curves), _channel(fit.curves_.channels, channel))
    return ax


def plot_planar_paths(
    fit: SparseMFPCA,
    curves: Curves | None = None,
    channels: tuple[int | str, int | str] = (0, 1),
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw one channel against another, as for gaze.

    A square marks each path's start. Ellipses hold the position at six times with probability
    `level`, treating the model as known.

    Parameters
    ----------
    fit : SparseMFPCA
        A fitted estimator.
    curves : Curves, optional
        By default two training curves with a low and a high first score.
    channels : pair of int or str, default (0, 1)
        The horizontal and the vertical channel, by position or name.
    level : float, default 0.95
        The chance that an ellipse holds the true position.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    curves = _examples(fit, 2) if curves is None else curves
    pair = [_channel(fit.curves_.channels, each) for each in channels]
    ax = get_axes(ax)
    sample, ids = _sound(fit, curves), curves.ids
    nodes = np.linspace(0, len(fit.grid_) - 1, 6).round().astype(int)
    design = fit.model_.basis.matrix(fit.grid_[nodes])
    covariances = np.empty((len(curves), len(nodes), 2, 2))
    for part in uncertainties(fit.model_, fit._screen(curves).sound, ids):
        roots = (design @ part.root.reshape(*fit.model_.mean.shape, -1)[pair]).swapaxes(0, 1)
        covariances[part.curves] = roots @ part.covariance[:, None] @ roots.mT
    for i, path in enumerate(fit.predict(curves)[..., pair]):
        colour = f"C{i}"
        ax.plot(*path.T, color=colour, marker="s", markevery=[0], label=_label(ids[i]))
        x, y = sample.values[sample.curve == i][:, pair].T
        ax.scatter(x, y, s=14, color=colour, linewidths=0)

        # An ellipse's squared radius is the quantile of χ² with two degrees of freedom.
        values, vectors = np.linalg.eigh(covariances[i])
        diameters = 2 * np.sqrt(-2 * np.log1p(-level) * values.clip(0))
        for centre, (width, height), axes in zip(path[nodes], diameters, vectors, strict=True):
            angle = np.degrees(np.arctan2(axes[1, 0], axes[0, 0]))
            ax.add_patch(Ellipse(centre, width, height, angle=angle, alpha=0.1, fc=colour))
    ax.autoscale_view()
    names = [_plain(fit.curves_.channels[a]) for a in pair]
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.legend(frameon=False, fontsize="small", title=_label(tuple(ids.names)))
    return ax


def plot_covariance(
    fit: SparseMFPCA, channels: tuple[int | str, int | str] = (0, 0), *, ax: Axes | None = None
) -> Axes:
    """Show the covariance surface of two channels, with the first one's time running upwards.

    Parameters
    ----------
    fit : SparseMFPCA
        A fitted estimator.
    channels : pair of int or str, default (0, 0)
        The two channels, by position or name.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    ax = get_axes(ax)
    names = fit.curves_.channels
    n = len(fit.grid_)
    a, b = (_channel(names, each) for each in channels)
    surface = fit.covariance_[a * n : (a + 1) * n, b * n : (b + 1) * n]
    limit = np.abs(surface).max()
    mesh = ax.pcolormesh(fit.grid_, fit.grid_, surface, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(mesh, ax=ax, shrink=0.7)
    ax.set_title(
        _plain(names[a] if a == b else f"{names[a]} (up)\nwith {names[b]}"), fontsize="medium"
    )
    _time_labels(ax, fit.curves_.axis, both=True)
    return ax


def plot_selection(result: BandwidthSelection | SparseMFPCA, *, ax: Axes | None = None) -> Axes:
    """Show each candidate's loss above the winner's, with one paired standard error if known.

    Parameters
    ----------
    result : BandwidthSelection or SparseMFPCA
        A search of bandwidths, or a likelihood fit with the ranks that it passed through.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    if isinstance(result, BandwidthSelection):
        table, x, lines = result.summary, "covariance_bandwidth", "mean_bandwidth"
        table = table[table["eligible"]]
    elif result.method_ == "likelihood":
        table, x, lines = result.selection_, "rank", "n_basis"
    else:
        raise ValueError("A smoother chooses nothing. Plot its BandwidthSelection instead.")
    ax = get_axes(ax)
    ax.set(xlabel=x.replace("_", " "), ylabel="loss above the winner's")
    if not table["selected"].any():
        ax.text(0.5, 0.5, "nothing was selected", ha="center", transform=ax.transAxes)
        return ax
    for value, part in table.groupby(lines):
        gaps, errors = part["difference"], part["difference_se"].fillna(0)
        ax.errorbar(part[x], gaps, errors, marker="o", markersize=4, capsize=2, label=f"{value:g}")
    ax.plot(table.loc[table["selected"], x], [0], "k*", markersize=14, zorder=5)
    # The poorest candidates must not flatten the contest among the best.
    near = 10.0 ** np.floor(np.log10(max(table["difference"].median(), 1e-3)))
    ax.set_yscale("symlog", linthresh=near)
    ax.margins(y=0.08)
    if x == "rank":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, fontsize="small", title=lines)
    return ax


def plot_calibration(calibration: Calibration, *, ax: Axes | None = None) -> Axes:
    """Show how often held-out observations fell in their intervals, by time and channel.

    Parameters
    ----------
    calibration : Calibration
        The result of :meth:`SparseMFPCA.calibration`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    ax = get_axes(ax)
    ax.axhline(100 * calibration.level, color="0.3", linestyle="--", linewidth=1)
    for name, part in calibration.by_time.groupby("channel", observed=True):
        errors = np.sqrt(calibration.level * (1 - calibration.level) / part["n"])
        middle, shares = (part["start"] + part["end"]) / 2, 100 * part["coverage"]
        ax.errorbar(middle, shares, 100 * errors, marker="o", markersize=4, label=_plain(name))
    ax.set_ylabel("coverage (%)")
    ax.legend(frameon=False, fontsize="small")
    _time_labels(ax, calibration.axis)
    return ax


def _examples(fit: SparseMFPCA, count: int) -> Curves:
    """Pick well-observed training curves from across the range of the first score."""
    sizes = fit._domain().training_sample().sizes
    full = np.flatnonzero(sizes >= np.median(sizes[sizes > 0]))
    ordered = full[np.argsort(fit.scores_[full, 0])]
    places = np.unique((np.linspace(0.1, 0.9, count) * len(full)).astype(int))
    return fit.curves_[ordered[places]]


def _sound(fit: SparseMFPCA, curves: Curves) -> Sample:
    """Return the observations without gross errors and codes, which would set the axes' limits."""
    sample, outliers, _ = fit._screen(curves, relatives=False)
    return sample.without(outliers.mask(sample))


def _legend_above(ax: Axes, across: int, title: str | None = None) -> None:
    """Make room above the curves, and put the legend there."""
    n_rows = math.ceil(len(ax.get_legend_handles_labels()[1]) / across) + (title is not None)
    low, high = ax.get_ylim()
    ax.update_datalim([(ax.dataLim.x0, high + _LEGEND_ROW * n_rows * (high - low))])
    ax.autoscale_view()
    ax.legend(
        frameon=False,
        title=title,
        loc="upper center",
        ncols=across,
        columnspacing=0.8,
        handlelength=1.3,
        handletextpad=0.4,
        fontsize="small",
        title_fontsize="small",
    )


def _observations(ax: Axes, sample: Sample, channel: int) -> None:
    colours = [f"C{i}" for i in sample.curve]
    size = 14 if sample.n_rows.max(initial=0) <= _MOST_DOTS else 2  # or they would hide the fit
    ax.scatter(sample.times, sample.values[:, channel], s=size, c=colours, linewidths=0)


def _channel(names: tuple[str, ...], channel: int | str) -> int:
    if isinstance(channel, str):
        return names.index(check_choice("channel", channel, names))
    return check_integer("channel", channel, minimum=0, maximum=len(names) - 1)


def _plain(text: object) -> str:
    """Keep matplotlib from reading a user's name as a formula, or as a label to hide."""
    plain = str(text).replace("$", r"\$")
    return f" {plain}" if plain.startswith("_") else plain


def _label(key: Any) -> str:
    return _plain(", ".join(map(str, key)) if isinstance(key, tuple) else key)


def _time_labels(ax: Axes, axis: TimeAxis, *, both: bool = False) -> None:
    """Mark the horizontal axis, or both, as time."""
    sides = [ax.xaxis, ax.yaxis] if both else [ax.xaxis]
    for side in sides:
        side.set_label_text(_plain(axis.label))
        if axis.calendar:
            from matplotlib import dates

            locator = dates.AutoDateLocator(maxticks=7)  # type: ignore[no-untyped-call]
            side.set_major_locator(locator)
            side.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    if both:
        ax.set_aspect("equal")
