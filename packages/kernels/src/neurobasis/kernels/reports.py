"""HTML reports of fitted responses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report

from .known.result import doubts
from .search import cautions

if TYPE_CHECKING:
    from .known.result import ResponseFit
    from .latent.base import LatentModel
    from .series import Estimate

_MOST_FIGURES = 4
_SAMPLES_SHOWN = 100
_PEAK = "Onset trades against shape and scale, so compare responses by their peak time."


def response_report(fit: ResponseFit, subtitle: str | None = None) -> Report:
    """Describe a response to known events or a known drive."""
    report = Report("Estimated response", subtitle)
    for caution in [*doubts(fit), *cautions(fit.converged, fit.active_bounds).values()]:
        report.warning(caution)
    noise = f"autoregressive, order {fit.ar_order}" if fit.ar_order else "white"
    report.section("Response").facts(
        {
            "Family": type(fit.kernel).__name__,
            "Peak time": fit.kernel.peak_time,
            "R², with drift": fit.r2,
            "Noise": noise,
            "Samples used": f"{fit.valid.sum():,} ({fit.retained:.0%})",
        }
    )
    figure = new_figure(8, 3.2)
    fit.plot(figure.add_subplot())
    report.figure(figure, "The response at unit energy, with its pointwise 95% band.")
    report.table(fit.summary(), f"Intervals are 95%. {_PEAK}")
    if fit.ar_order and not fit.prewhitened:
        report.text(
            "Whitening left no response, leaned on filtered frequencies, or moved the fit further "
            "than noise can explain. So these are least-squares estimates, with standard errors "
            "for autoregressive noise."
        )
    report.section("Amplitudes").table(fit.amplitudes).section("Fit").table(fit.channels)
    used = fit.series.times[fit.valid]
    for channel in range(min(len(fit.channels), _MOST_FIGURES)):
        figure = new_figure(8, 4.4)
        whole, detail = figure.subplots(2)
        fit.plot_fit(whole, channel=channel)
        fit.plot_fit(detail, channel=channel).legend().remove()
        width = max(used[:_SAMPLES_SHOWN][-1] - used[0], (used[-1] - used[0]) / 8, 20)
        detail.set_xlim(used[0], min(used[0] + width, used[-1]))
        report.figure(figure, "The whole recording, and the start of what was fitted.")
    return report


def model_report(model: LatentModel) -> Report:
    """Describe either shared-response model."""
    report = Report("Shared responses", type(model).__name__)
    for caution in cautions(model.converged_, model.active_bounds_).values():
        report.warning(caution)
    facts = {
        "Participants": len(model.loadings_),
        "Factors": model.n_factors,
        "Observations used": f"{model.retained_:.0%}",
        "Objective": model.objective_,
        "Iterations": model.n_iter_,
    }
    if hasattr(model, "solver_"):
        facts["Length scale"] = model.length_scale_
        facts["Solver"] = model.solver_
        facts["Solver's error, in noise SD"] = model.solver_error_
    report.section("Responses").facts(facts)
    figure = new_figure(8, 3.2)
    model.plot(figure.add_subplot())
    report.figure(
        figure, "Bands are pointwise 95%, thin lines participants, and an arrow Identity."
    )
    if model.lag_offset_:
        report.text("No lag was fixed, so lags are given relative to their mean.")
    report.table(model.summary().dropna(axis=1, how="all"), _PEAK).section("Latent signal")
    for path, estimate in list(_leaves(model.latents_))[:_MOST_FIGURES]:
        figure = new_figure(8, 2.6)
        estimate.plot(figure.add_subplot())
        report.figure(figure, ", ".join(map(str, path)) or "Up to five factors.")
    settings = {name: f"{value}" for name, value in model.get_params(deep=False).items()}
    return report.section("Settings").facts(settings)


def estimate_report(estimate: Estimate) -> Report:
    """Describe a latent signal or a prediction."""
    report, figure = Report("Estimated signal"), new_figure(8, 3.2)
    count, columns = estimate.values.shape
    report.facts({"Times": count, "Valid": f"{estimate.retained:.0%}", "Columns": columns})
    estimate.plot(figure.add_subplot())
    bands = "" if estimate.variance is None else ", with pointwise 95% bands"
    return report.figure(figure, f"Up to five columns{bands}.")


def _leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(tree, dict):
        yield path, tree
        return
    for key, branch in tree.items():
        yield from _leaves(branch, (*path, key))
