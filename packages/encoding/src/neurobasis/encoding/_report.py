"""HTML reports of an evaluation, a fitted estimator, a test and a group."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.images import ImageSpace
from neurobasis.core.plotting import new_figure, report_map
from neurobasis.core.report import Report
from neurobasis.encoding import plotting
from neurobasis.encoding._inference.group import LEVEL, GroupFindings
from neurobasis.encoding._inputs.design import FeatureSetsDesign
from neurobasis.encoding._inputs.responses import with_places
from neurobasis.encoding._models.estimator import BandedRidgeCV
from neurobasis.encoding._models.results import BandedRidgeResult, MeshLike, PermutationResult

_SETTINGS = ("search", "metric", "alpha_scope", "theta_scope", "scale", "purge", "seed", "dtype")
#: The columns that the table of the best responses has room for.
_SHOWN_COLUMNS = r"^(r2|tuning_r2|correlation|noise_ceiling|q)$|^(split_r2|unique)_"
_N_BEST = 10


def build_report(
    result: BandedRidgeResult | None,
    ridge: BandedRidgeCV | None = None,
    test: PermutationResult | None = None,
    *,
    scores: pd.DataFrame | None = None,
    design: FeatureSetsDesign | None = None,
    tr: float | None = None,
    inputs: Mapping[str, str] | None = None,
    mesh: MeshLike = None,
) -> Report:
    """Describe an evaluation, an estimator, or all that the command has.

    Without a `result`, `scores` are those of the test runs.
    """
    report = Report("Banded ridge encoding model").section("Summary")
    if result is not None:
        view, delays = plotting.view_of(result), result.delays
        if scores is None:
            scores = result.summary().rename(columns=lambda c: c.replace("delta_cv_r2_", "unique_"))
        table = scores
        for notice in result.provenance["notices"]:
            report.warning(notice)
    elif ridge is not None:
        view, table = _of_estimator(ridge, scores)
        delays = ridge.delays_
        if scores is None:
            report.warning(
                "These R² chose the penalties, so they are optimistic. Score new data, or run a "
                "nested evaluation, before you report them."
            )
    r2 = pd.Series(view.r2)
    facts = {
        "Responses": len(r2),
        "Constant or NaN": int(r2.isna().sum()),
        "Bands": ", ".join(view.bands),
        "Delays (samples)": ", ".join(map(str, delays)),
        "Best R²": r2.max(),
        "Median R²": r2.median(),
        "Responses with R² above 0.1": int((r2 > 0.1).sum()),
    }
    if "correlation" in table:  # In slow data it shows an effect that the R² hides.
        facts["Mean correlation"] = table["correlation"].mean()
    report.facts(facts)
    _describe_inputs(report, inputs, design, tr)
    _describe_prediction(report, view, table, mesh)

    if len(view.bands) > 1:
        report.section("Bands")
        style: dict[str, Any] = {} if mesh is None else {"mesh": mesh}
        draw = partial(plotting.plot_preferred_band, view, **style)
        _add(report, draw, "The band with the largest share.", (10, 5))
        strongest = np.sort(np.argsort(-np.nansum(view.by_band, axis=0), kind="stable")[:2])
        draw = partial(plotting.plot_band_comparison, view, *np.take(view.bands, strongest))
        caption = "The two bands with the largest shares. Each point is a response."
        _add(report, draw, caption, (5, 4.5))
    if ridge is not None and len(delays) > 1 and np.isfinite(ridge.alpha_).any():
        draw = partial(plotting.plot_delay_weights, ridge, tr=tr)
        caption = "The size of the weights, whatever their sign, in the best 100 responses."
        _add(report.section("Delays"), draw, caption)
    if test is not None:
        _describe_test(report, test, mesh)

    draw = partial(plotting.plot_alphas, view)
    _add(report.section("Penalties"), draw, "The weaker a response's signal, the larger its alpha.")
    if result is not None:
        _describe_evaluation(report, result)
    elif ridge is not None:
        report.section("Method").facts({"Solver": ridge.solver_, "Search": ridge.search})
    return report


def _of_estimator(
    ridge: BandedRidgeCV, scores: pd.DataFrame | None
) -> tuple[plotting.View, pd.DataFrame]:
    """Return what is shown of an estimator: its `scores` on new data, or else its tuning."""
    view = plotting.view_of(ridge)
    if scores is None:
        table = pd.DataFrame({"tuning_r2": ridge.cv_r2_, "alpha": ridge.alpha_}, view.names)
        return view, table.rename_axis("response")
    view = view._replace(
        r2=scores["r2"].to_numpy(),
        r2_name="Test R²",
        by_band=scores[[f"split_r2_{band}" for band in ridge.bands_]].to_numpy(),
        by_band_name="Split R²",
    )
    return view, scores


def _describe_prediction(
    report: Report, view: plotting.View, table: pd.DataFrame, mesh: MeshLike
) -> None:
    report.section("Prediction")
    shown = table.filter(regex=_SHOWN_COLUMNS)
    shown = shown.round(dict.fromkeys(shown.columns.difference(["q"]), 3))
    if view.space is None:
        draw = partial(plotting.plot_r2_map, view)
        _add(report, draw, "Negative values have the colour of 0.", (8, 4.5))
    else:
        arguments = plotting.r2_map_arguments(view)
        report_map(report, **arguments, caption="Only positive R² is drawn.", mesh=mesh)
        shown = with_places(view.space, shown)
    report.table(_best(shown, view.r2), "The best predicted responses.")
    weights = table.filter(regex="^weight_").rename(columns=lambda c: unquote(c[len("weight_") :]))
    if not weights.empty:
        caption = "Their weights for each condition, summed over the delays. R² has no sign."
        report.table(_best(with_places(view.space, weights), view.r2), caption)
    if "noise_ceiling" in table:
        report.section("Noise ceiling")
        caption = "The R² that a perfect model would have on the mean of the repeats."
        _add_map(report, table["noise_ceiling"], view.space, mesh, "Noise ceiling", caption)
        caption = "R² as a share of the ceiling, taken as at least 0.1. Its noise can give over 1."
        _add_map(report, table["normalised_r2"], view.space, mesh, "Normalised R²", caption)


def _describe_evaluation(report: Report, result: BandedRidgeResult) -> None:
    by_model = result.selection_diagnostics.set_index("model").astype(object)
    report.table(by_model.T.rename_axis(index="measure"))
    provenance = result.provenance
    report.section("Method").facts(
        {
            "Outer folds": len(result.outer_folds),
            "Inner folds": max(map(len, result.inner_folds)),
            "R² is measured against": provenance["r2_baseline"],
            "Candidates": len(result.candidates["full"]),
            "Solver": f"{provenance['solver']} ({provenance['solver_reason']})",
            **{name.replace("_", " ").capitalize(): provenance[name] for name in _SETTINGS},
        }
    )


def permutation_report(test: PermutationResult, mesh: MeshLike) -> Report:
    """Describe a test on its own."""
    return _describe_test(Report("Encoding model: tests"), test, mesh)


def group_report(
    found: GroupFindings,
    design: FeatureSetsDesign,
    tr: float | None,
    inputs: Mapping[str, str],
    mesh: MeshLike,
) -> Report:
    """Describe a group's maps. `design` is the first subject's."""
    report = Report("Encoding models of a group")
    for measure, table in found.tables.items():
        test = found.tests[measure]
        label = measure.replace("unique_", "Unique R² of ").replace("correlation", "Correlation")
        facts = test.summary()
        if "q_stimulus" in table:
            facts["Significant over subjects and the stimulus"] = int(table["significant"].count())
        report.section(label).facts(facts)
        if LEVEL * (1 + len(test.null_maxima)) < 1:
            report.warning(f"No p can reach {LEVEL} with so few subjects or draws.")

        statistic = "F" if "F" in table else "t"
        passed = table["p_corrected"] <= LEVEL
        where = f"the p over subjects, corrected for the family-wise error, is ≤ {LEVEL}"
        signed = "q_stimulus" not in table  # Otherwise only a mean above 0 was tested.
        _add_tested_map(
            report, table[statistic], passed, found.space, mesh, statistic, where, signed=signed
        )
        if not signed:
            caption = f"The mean, where it also beats a chance match to the stimulus (q ≤ {LEVEL})."
            _add_map(report, table["significant"], found.space, mesh, label, caption)
        strength = table[statistic].abs() if signed else table[statistic]
        shown = with_places(found.space, table.drop(columns="significant"))
        report.table(_best(shown, strength), f"The responses with the largest {statistic}.")
    report.section("Subjects").table(found.subjects)
    return _describe_inputs(report, inputs, design, tr)


def _describe_inputs(
    report: Report,
    inputs: Mapping[str, str] | None,
    design: FeatureSetsDesign | None,
    tr: float | None,
) -> Report:
    if inputs:
        report.section("Inputs").facts({name: text for name, text in inputs.items() if text})
    if design is not None:
        draw = partial(plotting.plot_design, design, tr=tr)
        caption = "The training features at their first delay, cleaned and z-scored."
        _add(report.section("Design"), draw, f"{caption} Upright lines part the runs.", (10, 4))
    return report


def _describe_test(report: Report, test: PermutationResult, mesh: MeshLike) -> Report:
    table = test.table
    facts: dict[str, object] = {"Responses tested": int(table["p"].notna().sum())}
    if test.n_permutations:
        facts["Permutations"] = test.n_permutations
    facts["Significant at a false discovery rate of 5%"] = int((table["q"] <= 0.05).sum())
    if "p_corrected" in table:
        facts["Significant at a family-wise error of 5%"] = int(
            (table["p_corrected"] <= 0.05).sum()
        )
    report.section("Permutation test" if test.n_permutations else "Test").facts(facts)
    statistic = "correlation" if "correlation" in table else "r2"
    passed = table["q"] <= 0.05
    _add_tested_map(report, table[statistic], passed, test.space, mesh, statistic, "q ≤ 0.05")
    _add(report, partial(plotting.plot_p_values, test), "Chance would give the dashed line.")

    for column in table.filter(regex="^unique_"):
        label = str(column).replace("unique_", "Unique R² of ", 1)
        passed = table[f"q_{column}"] <= 0.05
        report.section(label).facts({"Responses with q ≤ 0.05": int(passed.sum())})
        if not passed.any():
            report.text("That does not rule an effect out: short runs show only large ones.")
        _add_tested_map(report, table[column], passed, test.space, mesh, label, "q ≤ 0.05")
    return report


def _best(table: pd.DataFrame, scores: ArrayLike) -> pd.DataFrame:
    """Return the rows with the highest scores. NaN goes last."""
    return table.iloc[np.argsort(-np.asarray(scores), kind="stable")[:_N_BEST]]


def _add_tested_map(
    report: Report,
    values: pd.Series,
    passed: pd.Series,
    space: ImageSpace | None,
    mesh: MeshLike,
    label: str,
    criterion: str,
    *,
    signed: bool = False,
) -> None:
    """Add the values that passed a test; or if none did, all, under a caption that says so."""
    if passed.any():
        values, caption = values.where(passed), f"Where {criterion}."
    else:
        drawn = "all values" if signed else "all positive values"
        caption = f"Nothing is significant, so {drawn} are drawn. They may be chance."
    _add_map(report, values, space, mesh, label, caption, signed=signed)


def _add_map(
    report: Report,
    values: pd.Series,
    space: ImageSpace | None,
    mesh: MeshLike,
    label: str,
    caption: str,
    *,
    signed: bool = False,
) -> None:
    """Add a map of images with its peaks. Unless `signed`, it has only the positive values."""
    shown = values if signed else values.where(values > 0)
    if space is not None and shown.count():
        vmin = None if signed else 0
        report_map(
            report, shown.to_numpy(), space, label=label, caption=caption, vmin=vmin, mesh=mesh
        )


def _add(
    report: Report, draw: Callable[..., object], caption: str, size: tuple[float, float] = (6, 3.5)
) -> None:
    figure = new_figure(*size)
    draw(ax=figure.subplots())
    report.figure(figure, caption)
