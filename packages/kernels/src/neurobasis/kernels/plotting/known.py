"""Figures of responses to a known input: of one fit, a group, or every voxel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neurobasis.core.checks import check_integer
from neurobasis.core.plotting import get_axes, plot_map
from neurobasis.core.typing import FloatArray
from neurobasis.kernels._models.known.free_form import FreeFormFit
from neurobasis.kernels._models.known.group import GroupResponse
from neurobasis.kernels._models.known.maps import ResponseMaps
from neurobasis.kernels._models.known.result import KnownInputFit

from .families import Z_95, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: More conditions than this are averaged as one, or not all drawn.
_MOST_CURVES = 10
_MOST_BINS = 40
#: Up to so many channels are named on an axis.
_MOST_NAMED = 40
#: Places a legend where it hides no curve.
_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}


def plot_fit(fit: KnownInputFit, channel: int, ax: Axes | None = None) -> Axes:
    """Draw one channel of the recording, and the fit where there is one."""
    label = channel_label(fit, channel)
    ax, series = get_axes(ax, figsize=(9, 3)), fit.series
    seen = np.where(series.mask[:, channel], series.values[:, channel], np.nan)

    # A NaN between two runs or windows breaks the lines there.
    segments = fit.segments
    breaks = np.flatnonzero((np.diff(segments) != 0) & (segments[1:] >= 0) & (segments[:-1] >= 0))
    intervals = np.diff(series.times)
    breaks = 1 + np.union1d(breaks, np.flatnonzero(intervals > 10 * np.median(intervals)))
    times = drawn_times(fit)
    joined = "Time" if times[-1] == series.times[-1] else "Time, with long gaps closed"
    times, seen, fitted = (
        np.insert(line, breaks, np.nan) for line in (times, seen, fit.fitted[:, channel])
    )
    ax.plot(times, seen, color="0.6", linewidth=0.8, label="Recording")
    ax.plot(times, fitted, linewidth=1.2, label="Fit")
    ax.set(xlabel=joined, ylabel=label)
    ax.legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def drawn_times(fit: KnownInputFit) -> FloatArray:
    """Return the times with the long gaps between runs closed, so that the runs fill the axis."""
    times = fit.series.times
    intervals = np.diff(times)
    between = (np.diff(fit.segments) != 0) & (intervals > 100 * np.median(intervals))
    short = 0.05 * intervals[~between].sum() / (between.sum() + 1)
    return np.asarray(times - np.r_[0, np.cumsum(between * np.maximum(intervals - short, 0))])


def plot_average(fit: KnownInputFit, channel: int, ax: Axes | None = None) -> Axes:
    """Draw event-locked averages of the data as points, and those of the fit as lines."""
    label = channel_label(fit, channel)
    if fit.events is None:
        raise ValueError("The fit holds no events to average around.")
    ax = get_axes(ax, figsize=(8, 3.2))
    used = fit.valid & fit.series.mask[:, channel]
    times = fit.series.times[used]
    both = np.array([fit.series.values[used, channel], fit.fitted[used, channel]])
    both -= fit.drift[used, channel]

    # Lay bins of whole samples over the response, with some time before it.
    lags = np.linspace(*fit.kernel.support, 2000)
    if np.ptp(lags):
        heights = np.abs(fit.kernel.evaluate(lags))
        lags = lags[heights > 0.03 * heights.max()]
    interval = np.median(np.diff(times))
    high = max(lags[-1] + fit.events["duration"].median(), 0) + interval
    low = min(lags[0], -0.1 * high, -interval)
    step = interval * np.ceil((high - low) / interval / _MOST_BINS)
    centres = step * np.arange(np.floor(low / step), np.ceil(high / step) + 1)
    edges = np.r_[centres, centres[-1] + step] - step / 2

    # Average within each event's bins, and then over the events.
    sums = np.pad(both.cumsum(axis=1), [(0, 0), (1, 0)])
    groups = list(fit.events.groupby("condition")["onset"])
    if len(groups) > _MOST_CURVES:
        groups = [("all events", fit.events["onset"])]
    for name, onsets in groups:
        places = times.searchsorted(onsets.to_numpy()[:, None] + edges)
        counts = np.diff(places)
        means = np.ma.divide(np.diff(sums[:, places]), counts)
        data, model = means.mean(axis=1).filled(np.nan)
        n_events = np.count_nonzero(counts, axis=0)
        errors = (means[0] - means[1]).std(axis=0) / np.sqrt(np.maximum(n_events - 1, 1))
        (line,) = ax.plot(centres, model, label=literal(name))
        style = {"color": line.get_color(), "markersize": 3, "elinewidth": 0.7}
        ax.errorbar(centres, data, errors.filled(np.nan), fmt="o", **style)  # type: ignore[arg-type]
    ax.axvline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.set(xlabel="Time from the onset", ylabel=label)
    ax.legend(title="Points: data\nLines: fit", title_fontsize="small", **_BESIDE)
    return ax


def plot_free_form(fit: FreeFormFit, channel: int, ax: Axes | None = None) -> Axes:
    """Draw one channel's response to each condition."""
    label = channel_label(fit, channel)
    errors = np.sqrt(np.einsum("lkk->kl", fit.curve_covariance[channel]))
    return plot_bands(fit.lags, fit.curves[channel], Z_95 * errors, fit.conditions, label, ax)


def plot_group(group: GroupResponse, ax: Axes | None = None) -> Axes:
    """Draw a group's mean response to each condition."""
    table = group.mean_curves()
    means, tops = (
        table[name].to_numpy().reshape(-1, len(group.lags)) for name in ("estimate", "upper")
    )
    return plot_bands(group.lags, means, tops - means, group.conditions, "Mean response", ax)


def plot_bands(
    lags: FloatArray,
    curves: FloatArray,
    half_widths: FloatArray,
    names: Sequence[Hashable],
    label: str,
    ax: Axes | None = None,
) -> Axes:
    """Draw named responses, each within its band."""
    ax = get_axes(ax, figsize=(8, 3.2))
    for curve, half, name in zip(curves[:_MOST_CURVES], half_widths, names, strict=False):
        (line,) = ax.plot(lags, curve, label=literal(name))
        ax.fill_between(lags, curve - half, curve + half, color=line.get_color(), alpha=0.2, lw=0)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.set(xlabel="Response lag", ylabel=label)
    if len(names) > 1:
        ax.legend(**_BESIDE)
    return ax


def channel_label(fit: KnownInputFit, channel: int) -> str:
    """Check a channel's position, and return its name for an axis."""
    channel = check_integer("channel", channel, minimum=0, maximum=len(fit.channels) - 1)
    name = fit.channels["channel"].iloc[channel]
    return literal(name) if isinstance(name, str) else f"Channel {name}"


def plot_column(maps: ResponseMaps, column: str, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a column on the brain; or for other channels, as points with 95% intervals."""
    table = maps.table
    values = table[column].to_numpy(float)
    if maps.space is not None:
        # Times and widths have no natural zero, and a few strays must not set their scale.
        timing = (*maps.response.free_parameters, "lag", "peak_time", "fwhm")
        if column in timing and np.isfinite(values).any():
            low, high = np.nanquantile(values, [0.05, 0.95])
            style = {
                "cmap": "viridis",
                **({"vmin": low, "vmax": high} if low < high else {}),
                **style,
            }
        return plot_map(values, maps.space, **{"label": literal(column), **style}, ax=ax)

    ax = get_axes(ax, figsize=(8, 3.2))
    places = np.arange(len(table))
    errors = Z_95 * table[f"{column}_se"] if f"{column}_se" in table else None
    ax.errorbar(places, values, errors, **{"fmt": "o", "markersize": 3, "elinewidth": 0.7, **style})
    if len(table) <= _MOST_NAMED:
        ax.set_xticks(places, list(map(literal, table.index)), rotation=90)
    ax.set(xlabel="Channel", ylabel=literal(column))
    return ax


def plot_spread(maps: ResponseMaps, column: str, ax: Axes | None = None) -> Axes:
    """Draw a histogram of a column over the channels that respond."""
    ax = get_axes(ax)
    ax.hist(maps.table[column].dropna(), bins=40)
    ax.set(xlabel=literal(column), ylabel="Channels")
    return ax
