"""The reports of the latent models and of their estimates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report
from neurobasis.kernels._models.gp import SharedResponseGP
from neurobasis.kernels._models.summary import cautions
from neurobasis.kernels.plotting.latent import plot_loadings

from . import MOST_FIGURES, PEAK_ADVICE

if TYPE_CHECKING:
    from neurobasis.kernels._families.series import Estimate
    from neurobasis.kernels._models.latent import LatentModel


def model_report(model: LatentModel) -> Report:
    """Describe either shared-response model."""
    report = Report("Shared responses", type(model).__name__)
    for caution in [*cautions(model.converged_, model.active_bounds_).values(), *model._cautions]:
        report.warning(caution)
    facts = {
        "Participants": len(model.loadings_),
        "Factors": model.n_factors_,
        "Observations used": f"{model.retained_:.0%}",
        "Objective": model.objective_,
        "Iterations": model.n_iter_,
    }
    if isinstance(model, SharedResponseGP):
        facts["Length scale"] = model.length_scale_
        facts["Baselines differ between runs"] = "yes" if model.run_baselines_ else "no"
        for modality, partial in model.noise_autocorrelation_.items():
            if len(partial):
                facts[f"Autocorrelation of the noise in {modality}"] = float(partial[0])
        facts["Solver"] = model.solver_
        facts["Solver's error, in noise SD"] = model.solver_error_
    report.section("Responses").facts(facts)
    figure = new_figure(8, 3.2)
    model.plot(figure.add_subplot())
    report.figure(
        figure,
        "An arrow is a modality without delay or smoothing. Any thin lines are participants, and "
        "any bands are pointwise 95% intervals.",
    )
    if model.lag_offset_:
        report.text("No lag was fixed, so lags are given relative to their mean.")
    report.table(model.summary().dropna(axis=1, how="all"), PEAK_ADVICE)
    _add_factors(report, model)
    report.section("Latent signal")
    for path, estimate in list(_leaves(model.latents_))[:MOST_FIGURES]:
        figure = new_figure(8, 2.6)
        estimate.plot(figure.add_subplot())
        report.figure(figure, ", ".join(map(str, path)) or "Up to five factors.")
    settings = {name: f"{value}" for name, value in model.get_params(deep=False).items()}
    return report.section("Settings").facts(settings)


def _add_factors(report: Report, model: LatentModel) -> None:
    """Add the explained variance, the loadings, and the evidence for their number."""
    report.section("Factors")
    if model._explained is not None and model._factor_shares is not None:
        shares = pd.DataFrame(model._factor_shares).add_prefix("factor ")
        shares.insert(0, "explained", model._explained)
        sizes = [rows.stop - rows.start for rows in model._rows.values()]
        modalities = np.repeat([str(modality) for _, modality in model._rows], sizes)
        table = shares.groupby(modalities, sort=False).mean().rename_axis("modality").reset_index()
        report.table(
            table,
            "The share of a feature's variance that the fit explains in the training runs, and "
            "that each factor adds alone, on average. Correlated factors need not sum to it.",
        )
    for modality in list(model.kernels_)[:MOST_FIGURES]:
        figure = new_figure(8, 1.6 + 0.2 * model.n_factors_)
        plot_loadings(model, modality, figure.add_subplot())
        report.figure(figure, f"The loadings of {modality}.")
    if len(model.log_evidence_) > 1:
        evidence = pd.Series(model.log_evidence_)
        table = pd.DataFrame({"factors": evidence.index, "log evidence": evidence - evidence.max()})
        report.table(table, "Relative to the best. Clear losers were fitted only roughly.")


def estimate_report(estimate: Estimate) -> Report:
    """Describe a latent signal or a prediction."""
    report = Report("Estimated signal")
    figure = new_figure(8, 3.2)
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
