"""The report of each result: a study's under the ADEMP headings, and short ones of analyses."""

import math

import pandas as pd

from neurobasis.core.report import Report

from .._engine.blocks import TRUE
from .._inference.comparison import Comparison
from .._inference.decomposition import BiasVariance
from .._inference.minimum import Minimum
from .._inference.power import PowerSearch
from .._inputs.estimates import Estimates, limit_names, role_in_test
from .._math.performance import MEASURES
from .._models.results import MOST_ELEMENTS, Results
from ..plotting.base import level_text
from .estimates import add_performance
from .tables import add_comparisons, add_table

_MOST_TEXTS = 40


def study_report(results: Results) -> Report:
    """Describe the plan, the results, the failures and how to repeat it all."""
    plan = results.plan
    replicates = results.table["replicate"]
    report = Report("Simulation study")
    if plan.post_hoc:
        report.warning(f"Added or changed post hoc: {'; '.join(plan.post_hoc)}.")
    report.section("Aims").text(plan.aims or "None were declared.")
    report.section("Data-generating mechanisms").facts(
        {
            "Generator": plan.generator_name,
            "Cells": len(plan.cells),
            "Replicates in each": replicates.nunique(),
            "Stopping rule": plan.stopping or "a fixed number",
            "Factors that share random numbers": plan.shared or "none",
        }
    )
    if plan.factors:
        _add_design(report, pd.DataFrame(list(plan.cells)))
    nothing = "None: the methods are tests." if results._is_tests_only else "None were returned."
    estimands = [f"{name}{_true_values(results, name)}" for name in results.estimands]
    report.section("Estimands").text("; ".join(estimands) or nothing)
    seconds = results.table.groupby("method", sort=False)["seconds"].mean()
    add_table(report.section("Methods"), seconds.rename("mean seconds").reset_index())
    report.section("Performance measures").facts(
        {
            "Declared measures": [MEASURES[name] for name in plan.measures] or "none",
            "Comparator": plan.comparator or "none",
            "Interval rule": plan.interval,
        }
    )
    for name in results.estimands:
        _add_estimand(report.section(f"Results: {name}"), results, name)
    if results._is_tests_only:
        report.section("Results: rejection rates")
        add_performance(report, Estimates(**results.estimates()), plan.measures)
    _add_other_outputs(report, results)
    _add_failures(report.section("Failures and warnings"), results)
    report.section("Seeds and versions").facts(
        {
            "Plan hash": plan.hash,
            "Seed": plan.seed,
            "Stream": plan.stream,
            "Replicates": f"{replicates.min()} to {replicates.max()}",
        }
    )
    add_table(report, pd.DataFrame(list(results.software)), "The software of each run.")
    return report


def _add_design(report: Report, cells: pd.DataFrame) -> None:
    """List the factors' levels if all their combinations are run, and else the cells."""
    levels = {name: cells[name].drop_duplicates().tolist() for name in cells}
    if math.prod(map(len, levels.values())) > len(cells):
        add_table(report, cells, "The cells. Other combinations of these levels were not run.")
        return
    listed = [", ".join(map(level_text, each)) for each in levels.values()]
    table = pd.DataFrame({"factor": list(levels), "levels": listed})
    add_table(report, table, "Every combination of these levels is a cell.")


def _true_values(results: Results, name: str) -> str:
    """Say what a scalar estimand truly is."""
    if f"{TRUE}{name}" not in results.table:
        return ""
    truth = results.table[f"{TRUE}{name}"]
    if truth.min() < truth.max():
        return f", whose true value runs from {truth.min():.4g} to {truth.max():.4g}"
    return f", whose true value is {truth.min():.4g}"


def _add_estimand(report: Report, results: Results, name: str) -> None:
    """Add the performance on one estimand, and the comparisons that the plan declares."""
    plan = results.plan
    size = results._n_elements(name)
    if size > MOST_ELEMENTS:
        report.text(f"It has {size:,} elements, too many to list. Use results.performance.")
    else:
        data = Estimates(**results.estimates(name))
        add_performance(report, data, plan.measures, reference=plan.comparator)

    has_truth = results._has(f"{TRUE}{name}")
    if role_in_test(name) or name in results._booleans:
        return  # A lower rate is not the better one.
    if not plan.comparator or len(plan.methods) == 1 or (size > 1 and not has_truth):
        return
    table = results.compare(name, loss="squared_error" if has_truth else None)
    compared = "squared error" if has_truth else name
    caption = f"Paired differences in {compared} from {plan.comparator}. A win is a lower value."
    add_comparisons(report, table.drop(columns="comparator"), caption)


def _add_other_outputs(report: Report, results: Results) -> None:
    """Add the rates of Booleans and tests that belong to no estimand, and count what text said."""
    estimands = results.estimands
    used = set(estimands)
    for name in [None] if results._is_tests_only else estimands:
        used |= set(results._companions(name, plain=len(estimands) < 2).values())
    unused = []
    for name in results.outputs:
        is_rate = name in results._booleans or role_in_test(name)
        if name in (*used, *results._texts) or set(limit_names(name)) & used:
            continue
        if not (is_rate and name in results.table):
            unused.append(name)
        else:
            settings = results.estimates(name)
            rows = settings["table"]  # A method that never returns the output has not failed.
            settings["table"] = rows[rows["method"].isin(rows.loc[rows[name].notna(), "method"])]
            if len(settings["table"]):
                add_performance(report.section(f"Results: {name}"), Estimates(**settings))
    for name in results._texts:
        said = results.table[results.table[name] != ""]
        counts = said.groupby(["method", name], sort=False).size()
        counts = counts.nlargest(_MOST_TEXTS).sort_index(level=0, sort_remaining=False)
        table = counts.rename("number of rows").reset_index()
        add_table(report.section(f"Results: {name}"), table, "The commonest texts, over all cells.")
    if unused:
        report.section("Other outputs").text(
            f"Kept, but not summarised here: {', '.join(unused)}. With several estimands, a "
            "standard error or limit needs its estimate's name, as in b_se."
        )


def _add_failures(report: Report, results: Results) -> None:
    table = results.table
    events = table[(table["status"] != "ok") | (table["warnings"] != "")]
    if events.empty:
        report.text(f"None, in {len(table):,} rows.")
        return
    report.text(f"{len(results.failures):,} of {len(table):,} rows failed. None was redrawn.")
    keys = [*results.plan.factors, "method", "status", "error", "warnings"]
    grouped = events.groupby(keys, sort=False, dropna=False)["replicate"]
    counts = grouped.agg(**{"number of rows": "size", "first replicate": "min"}).reset_index()
    add_table(report, counts, "Study.replay runs any of these alone.")


def comparison_report(comparison: Comparison) -> Report:
    """Give a comparison in words, as a table and as a figure."""
    report = Report("Comparison").text(str(comparison))
    add_comparisons(report, comparison.table)
    return report.drawing(comparison.plot, height=1.8)


def minimum_report(minimum: Minimum) -> Report:
    """Give a tuning curve in words, as a figure and as a table."""
    report = Report("Tuning curve").text(str(minimum)).drawing(minimum.plot)
    caption = "The mean at each point, and the count and share of resamples that are lowest there."
    add_table(report, minimum.table, caption)
    return report


def search_report(search: PowerSearch) -> Report:
    """Give a search for power in words, as a figure and as a table."""
    report = Report("Power and sample size").text(str(search)).facts({"Seed": search.seed})
    report.drawing(search.plot)
    names = {"point": search.factor, "n": "replicates", "left_out": "left out"}
    add_table(report, search.table.rename(columns=names), "The rejection rate at each level tried.")
    return report


def bias_variance_report(parts: BiasVariance) -> Report:
    """Give the parts of an error as a table and as a figure."""
    report = Report("Bias² and variance")
    names = ["Squared error", "Bias²", "Bias², less its Monte-Carlo noise", "Variance"]
    table = parts.table.assign(measure=names)
    add_table(report, table if any(table["note"]) else table.drop(columns="note"))
    return report.drawing(parts.plot, height=2.0)
