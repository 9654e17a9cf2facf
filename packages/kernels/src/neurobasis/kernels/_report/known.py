"""The reports of responses to a known input: of one fit, a group, or every voxel."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.inference import fdr_p_values
from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report
from neurobasis.kernels._models.known.free_form import FreeFormFit
from neurobasis.kernels._models.known.group import GroupResponse
from neurobasis.kernels._models.known.maps import ResponseMaps, map_cautions
from neurobasis.kernels._models.known.result import KnownInputFit, ResponseFit, by_condition, doubts
from neurobasis.kernels._models.summary import cautions
from neurobasis.kernels.plotting.known import drawn_times, plot_column, plot_spread

from . import MOST_FIGURES, PEAK_ADVICE

_SAMPLES_SHOWN = 100
_STRONGEST = 20


def response_report(
    fit: ResponseFit, subtitle: str | None = None, contrasts: pd.DataFrame | None = None
) -> Report:
    """Describe a response to known events or a known drive."""
    report = Report("Estimated response", subtitle)
    for caution in [*doubts(fit), *cautions(fit.converged, fit.active_bounds).values()]:
        report.warning(caution)
    shape = {"Family": type(fit.kernel).__name__, "Peak time": fit.kernel.peak_time}
    report.section("Response").facts({**shape, "Width at half maximum": fit.fwhm, **_facts(fit)})
    figure = new_figure(8, 3.2)
    fit.plot(figure.add_subplot())
    report.figure(figure, "The response at unit energy, with its pointwise 95% band.")
    report.table(fit.summary(), f"Intervals are 95%. {PEAK_ADVICE}")
    if fit.ar_order and not fit.prewhitened:
        report.text(
            "The data were not prewhitened, as that would have distorted the response. These are "
            "least-squares estimates, with standard errors for autoregressive noise."
        )
    caption = "A peak height is the response to one event, in the data's units."
    report.section("Amplitudes").table(fit.amplitudes, caption)
    if contrasts is not None:
        report.table(contrasts, "Differences of amplitudes in this recording, with uncorrected p.")
    return _add_fit(report, fit)


def free_form_report(fit: FreeFormFit, subtitle: str | None = None) -> Report:
    """Describe responses of any shape."""
    report = Report("Estimated response", subtitle)
    smoothing = f"time scale {fit.length_scale:.3g}" if fit.response.smooth else "none"
    report.section("Response").facts({"Family": "FreeForm", "Smoothing": smoothing, **_facts(fit)})
    for channel in _shown(fit):
        figure = new_figure(8, 3.2)
        fit.plot(figure.add_subplot(), channel=channel)
        report.figure(figure, "The response to one impulse, with its pointwise 95% band.")
    report.table(fit.measures, "The peak is the value furthest from zero.")
    return _add_fit(report, fit)


def group_report(group: GroupResponse) -> Report:
    """Describe the response of a group."""
    report = Report("Group response", f"{len(group.people)} people").section("Mean")
    figure = new_figure(8, 3.2)
    group.plot(figure.add_subplot())
    report.figure(
        figure, "The response to one impulse, with its pointwise 95% band between people."
    )
    report.table(group.summary(), "Errors and 95% intervals come from the people's differences.")
    return report.section("People").table(group.people)


def _facts(fit: KnownInputFit) -> dict[str, object]:
    facts = {
        "R², with drift": fit.r2,
        "Noise": f"autoregressive, order {fit.ar_order}" if fit.ar_order else "white",
        "Samples used": f"{fit.valid.sum():,} ({fit.retained:.0%})",
    }
    if np.isfinite(fit.n_parameters):
        facts["AIC"] = f"{fit.aic:.1f}"
    return facts


def _shown(fit: KnownInputFit) -> list[int]:
    """Choose the channels to draw: those in which the response explains most."""
    return sorted(fit.channels["partial_r2"].dropna().nlargest(MOST_FIGURES).index)


def _add_fit(report: Report, fit: KnownInputFit) -> Report:
    report.section("Fit").table(fit.channels)
    used = drawn_times(fit)[fit.valid]
    for channel in _shown(fit):
        if fit.events is not None:
            figure = new_figure(8, 3.2)
            fit.plot_average(figure.add_subplot(), channel=channel)
            report.figure(
                figure,
                "Event-locked averages without drift, ± 1 standard error. The data and the fit "
                "include the responses to neighbouring events.",
            )
        figure = new_figure(8, 4.4)
        whole, detail = figure.subplots(2)
        fit.plot_fit(whole, channel=channel)
        fit.plot_fit(detail, channel=channel).legend().remove()
        width = max(used[:_SAMPLES_SHOWN][-1] - used[0], (used[-1] - used[0]) / 8, 20)
        detail.set_xlim(used[0], min(used[0] + width, used[-1]))
        report.figure(figure, "The whole recording, and the start of what was fitted.")
    return report


def maps_report(
    maps: ResponseMaps,
    subtitle: str | None = None,
    contrasts: Mapping[str, pd.DataFrame] | None = None,
) -> Report:
    """Describe which channels respond, when, and how strongly; and any contrasts, by name."""
    report = Report("Response maps", subtitle)
    for caution in map_cautions(maps).values():
        report.warning(caution)
    table = maps.table
    responding = table[table["responds"]]
    ranges = [f"{name} {low:.3g} to {high:.3g}" for name, (low, high) in maps.bounds.items()]
    report.section("Fit").facts(
        {
            "Family": type(maps.response.kernel).__name__,
            "Searched": ", ".join(ranges) or "nothing: the response is fixed",
            "Responding": f"{len(responding):,} of {len(table):,}",
            "False discovery rate": maps.fdr,
            "On a bound": f"{responding['at_bound'].sum():,}",
            "Constant": f"{table['p'].isna().sum():,}",
        }
    )
    if maps.space is not None:
        report.text(f"The images have {maps.space.describe()}.")
    if responding.empty:
        return report

    def draw(column: str, caption: str, values: pd.DataFrame = table, **style: Any) -> None:
        figure = new_figure(9, 3.4)
        plot_column(replace(maps, table=values), column, figure.add_subplot(), **style)
        report.figure(figure, caption)

    timing = ["peak_time"] if maps.bounds else []
    if set(maps.bounds) - {"lag"}:
        timing.append("fwhm")
    for column in timing:
        report.section("Peak time" if column == "peak_time" else "Width at half maximum")
        draw(column, "In the channels that respond.")
        figure = new_figure(8, 2.4)
        for ax, name in zip(figure.subplots(1, 2), (column, f"{column}_se"), strict=True):
            plot_spread(maps, name, ax)
        report.figure(figure, "The estimates, and their standard errors.")

    for name, contrast in (contrasts or {}).items():
        found = fdr_p_values(contrast["p"].to_numpy()) <= maps.fdr
        counts = [np.sum(found & (sign * contrast["z"] > 0)) for sign in (1, -1)]
        report.section(f"Contrast: {name}").text(
            f"Positive in {counts[0]:,} channels and negative in {counts[1]:,}, at a false "
            f"discovery rate of {maps.fdr:g}."
        )
        if found.any():
            draw(
                "z",
                "The difference over its standard error, in those channels.",
                contrast[["z"]].where(found[:, None]),
            )

    # Draw the conditions with the largest responses, on one scale.
    columns = by_condition("peak_height", maps.conditions)
    heights = list(responding[columns].abs().mean().nlargest(MOST_FIGURES).index)
    report.section("Peak heights").text(
        "The response to one event, in the data's units, in the channels that respond."
    )
    if len(heights) < len(columns):
        report.text(f"These are the {len(heights)} largest of {len(columns)} conditions.")
    top = responding[heights].abs().max(axis=None)
    style = {} if maps.space is None else {"vmin": -top, "vmax": top}
    for column in heights:
        values = table[[column, f"{column}_se"]].where(table["responds"])
        draw(column, str(maps.conditions[columns.index(column)]), values, **style)

    strongest = responding.nlargest(_STRONGEST, "partial_r2")
    errors = [name + suffix for name in timing for suffix in ("", "_se")]
    shown = strongest[[*errors, *heights, "partial_r2"]]
    if maps.space is not None:
        places = maps.space.column_table().set_index(table.index)
        shown = places.loc[shown.index].join(shown)
    return report.section("The strongest responses").table(shown)
