"""The report on a table of estimates."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from neurobasis.core.report import Report
from neurobasis.core.tables import TableLike
from neurobasis.core.typing import PathLike

from .. import plotting
from .._inference.effects import factor_effects
from .._inference.performance import COLUMNS, OF_TESTS, cell_columns, own_name, summarise
from .._inputs.design import Cell
from .._inputs.estimates import Estimates, labelled, role_in_test
from .._math.performance import MEASURES, WILD_RANGES, Columns
from .._models.reportable import check_report_path
from ..plotting.replicates import ZIP_ROW_INCHES, draw_zip
from .tables import add_table

#: Beyond this many cells and methods, a nested-loop plot takes the place of the forest plot.
_MOST_FOREST_ROWS = 30
#: A zip figure has at most this many cells and methods. Past so many panels, cells are pooled.
_ZIP_ROWS = 4
_ZIP_COLUMNS = 5
_MOST_ZIP_PANELS = 120
_MOST_POWER_CURVES = 12
_LEAST_SHARE = 0.01
_USUAL_MEASURES = ("bias", "empirical_se", "coverage")

_Cells = list[tuple[Cell, dict[Any, Columns]]]


def report_estimates(table: TableLike, path: PathLike, **settings: Any) -> pd.DataFrame:
    """Write a report on estimates that were made elsewhere.

    Parameters
    ----------
    table : DataFrame or path
        One row for each cell, replicate and method.
    path : path
        An ``.html`` file, which has the figures too, or an ``.md`` or ``.tex`` file.
    **settings
        The other arguments of :func:`performance`.

    Returns
    -------
    DataFrame
        What :func:`performance` returns.
    """
    check_report_path(path)
    accepted = inspect.signature(Estimates).parameters
    data = Estimates(table, **{name: settings[name] for name in settings if name in accepted})
    options = {name: settings[name] for name in settings if name not in accepted}
    report = settings_report(data, settings)
    summary = add_performance(report.section("Performance"), data, **options)
    report.save(path)
    return summary


def settings_report(data: Estimates, settings: Mapping[str, Any]) -> Report:
    """Begin a report with the table's source, and the settings that have a value."""
    source = data.table.attrs.get("source", "a DataFrame")
    given = {
        name: value for name, value in settings.items() if value is not None and np.size(value)
    }
    return Report("Simulation study").section("Settings").facts({"table": str(source)} | given)


def add_performance(
    report: Report, data: Estimates, declared: Sequence[str] = (), **options: Any
) -> pd.DataFrame:
    """Add the tables and figures of one estimand, beginning with the declared measures.

    `options` are those of `summarise`, whose summary is returned.
    """
    summary = whole = summarise(data, **options)
    cells = list(data.groups())

    # Of a p-value or a Boolean, the spread and the like tell nothing.
    estimate = data.estimate
    usual: Sequence[str] = _USUAL_MEASURES
    if estimate is None or role_in_test(estimate) or estimate in data.rates:
        is_test = estimate in (None, *data.test_columns)
        usual = ["rejection"] if is_test else ["mean", "bias"]
        is_standard = summary["measure"].isin(MEASURES)
        summary = summary[~is_standard | summary["measure"].isin([*OF_TESTS, *usual])]
    elif data.test_columns:
        usual = [*usual, "rejection"]
    computed = summary.loc[summary["value"].notna(), "measure"].unique().tolist()
    shown = _without_blanks(summary[summary["measure"].isin(computed)])
    leading = [name for name in declared if name in computed]
    leading = leading or [name for name in usual if name in computed]
    failures = summary[summary["measure"] == "failure_rate"]  # One row for each cell and method.
    if (failures["value"] > 0).any():
        report.warning(
            f"Up to {failures['value'].max():.1%} of a method's replicates in a cell gave no "
            "estimate. Measures use the rest, and can mislead if failures depend on the data."
        )

    if data.n_unconverged:
        report.warning(
            f"{data.n_unconverged:,} estimates come from fits that did not converge. They are "
            "counted and left out; a table below has the figures with them."
        )
    _add_wild(report, data, cells)

    # A design has many rows, so the other measures wait until after the figures.
    has_factors = bool(cell_columns(summary))
    is_split = has_factors and bool(leading)
    is_leading = shown["measure"].isin([*leading, "nonconvergence_rate"])
    caption = "Values with their Monte-Carlo standard errors in brackets, and the replicates used."
    add_table(report, shown[is_leading] if is_split else shown, caption)
    _add_reasons(report, summary[~summary["measure"].isin(computed)])
    sources = {"method": data.methods, "intervals": data.intervals, "tests": data.tests}
    if {*data.intervals, *data.tests} != {"none"}:
        add_table(report, pd.DataFrame(sources), "Whose intervals and tests were used.")
    if data.n_unconverged:
        with_all = summarise(data.with_unconverged(), **options)
        with_all = with_all[with_all["measure"].isin(leading or computed)]
        add_table(report, with_all, "With the rows that did not converge.")

    for measure in leading:
        if measure == "rejection" and has_factors:
            _add_size(report, summary, cells, options.get("null", 0.0))
        if measure == "rejection" and (x := _power_axis(failures)):
            report.drawing(partial(plotting.power_curve, summary, x))
        else:
            plot, height = _plot_for(summary)
            report.drawing(partial(plot, summary, measure), height=height)
        if has_factors:
            _add_effects(report, summary, measure)
    if "coverage" in computed:
        _add_zip(report, data, cells)
    if is_split:
        add_table(report, shown[~is_leading], "The other measures.")
    _add_replicates_needed(report, shown)
    return whole


def _without_blanks(summary: pd.DataFrame) -> pd.DataFrame:
    """Drop the measures that a method has in no cell, as a test has no bias, unless it failed."""
    has_value = summary["value"].notna().groupby([summary["method"], summary["measure"]])
    failed = summary.query("measure == 'failure_rate' and value == 1")["method"]
    return summary[has_value.transform("any") | summary["method"].isin(failed)]


def _plot_for(summary: pd.DataFrame) -> tuple[Callable[..., plotting.Plot], float]:
    """Choose the plot of one measure that suits the number of cells, and its height."""
    n_rows = (summary["measure"] == "failure_rate").sum()
    if cell_columns(summary) and n_rows > _MOST_FOREST_ROWS:
        return plotting.nested_loop, 5
    return plotting.forest, 1.2 + 0.25 * min(n_rows, 2 * _MOST_FOREST_ROWS)


def _add_size(report: Report, summary: pd.DataFrame, cells: _Cells, null: float) -> None:
    """Draw the type I errors on their own: beside the power, they are too small to read."""
    truths = [next(iter(methods.values())).truth for _, methods in cells]
    is_null = np.array([each is not None and np.all(each == null) for each in truths])
    place = summary.groupby(cell_columns(summary), sort=False, dropna=False).ngroup()
    rows = summary[is_null[place]]
    if is_null.all() or not rows.loc[rows["measure"] == "rejection", "value"].notna().any():
        return
    plot, height = _plot_for(rows)
    caption = (
        f"Type I error: the rejection rate in the cells whose truth is {null:g}, with Monte-Carlo "
        f"intervals. It should be {1 - summary.attrs['level']:g}."
    )
    report.drawing(partial(plot, rows, "rejection"), caption, height=height)


def _add_reasons(report: Report, missing: pd.DataFrame) -> None:
    """Say why each measure that has no value was not computed."""
    reasons = [
        f"{MEASURES.get(row.measure, row.measure)} ({row.note})"
        for row in missing.drop_duplicates("measure").itertuples()
    ]
    if reasons:
        report.text(f"Not computed: {'; '.join(reasons)}.")


def _add_replicates_needed(report: Report, summary: pd.DataFrame) -> None:
    """List each measure's largest need for replicates."""
    known = summary.dropna(subset="n_needed")
    worst = known.loc[known.groupby("measure", sort=False)["n_needed"].idxmax()]
    if worst.empty:
        return
    columns = {
        "measure": [MEASURES.get(name, name) for name in worst["measure"]],
        "MCSE now": worst["mcse"].to_numpy(),
        "target MCSE": worst["target_mcse"].to_numpy(),
        "replicates needed": worst["n_needed"].to_numpy(),
    }
    add_table(report, pd.DataFrame(columns), "Replicates needed in the hardest cell and method.")


def _add_wild(report: Report, data: Estimates, cells: _Cells) -> None:
    """Point out estimates that lie very far from the rest."""
    rows = []
    for cell, methods in cells:
        for method, own in methods.items():
            if (wild := own.wild).any():
                median = np.nanmedian(own.estimate)
                worst = np.argmax(np.where(wild, np.abs(own.estimate - median), -1))
                rows.append(
                    labelled(cell, COLUMNS)
                    | {"method": method, "wild estimates": wild.sum(), "median estimate": median}
                    | {"farthest estimate": own.estimate[worst]}
                    | {"its replicate": data.replicates[own.replicate[worst]]}
                )
    if rows:
        report.warning(
            f"Some estimates are wild: over {WILD_RANGES} interquartile ranges from their median. "
            "They are kept, and may dominate the mean, bias, spread and MSE, and any analysis of "
            "variance of those."
        )
        add_table(report, pd.DataFrame(rows))


def _power_axis(rows: pd.DataFrame) -> str | None:
    """Choose the factor of numbers with the most levels, if that leaves few enough curves."""
    counts = {f: rows[f].nunique() for f in cell_columns(rows) if rows[f].dtype.kind in "iuf"}
    counts.pop("element", None)
    x = max(counts, key=counts.__getitem__, default=None)
    if x is None or counts[x] < 3 or len(rows) > _MOST_POWER_CURVES * counts[x]:
        return None
    return own_name(x)


def _add_effects(report: Report, summary: pd.DataFrame, measure: str) -> None:
    """Add the analysis of variance, or say why there is none."""
    try:
        effects = factor_effects(summary, measure)
    except ValueError as reason:
        report.text(f"No analysis of variance. {reason}")
        return

    # Under noise alone, a term's share is its mean times chi-square / df. Allow for all the terms.
    heading = f"Which factors matter for: {MEASURES[measure]}."
    by_chance = effects["noise_share"] * chdtri(effects["df"], 0.05 / len(effects)) / effects["df"]
    effects = effects[~(effects["share"] < by_chance.clip(lower=_LEAST_SHARE))]
    if effects.empty:
        report.text(f"{heading} None beyond Monte-Carlo error.")
        return
    columns = {
        "term": effects["term"],
        "df": effects["df"],
        "share of variance": effects["share"].map("{:.1%}".format),
        "from noise alone": effects["noise_share"].clip(upper=1).map("{:.1%}".format),
    }
    caption = (
        f"{heading} These terms of an analysis of variance over cells and methods have at least "
        f"{_LEAST_SHARE:.0%} of the variance, and clearly more than Monte-Carlo error gives."
    )
    add_table(report, pd.DataFrame(columns), caption)


def _add_zip(report: Report, data: Estimates, cells: _Cells) -> None:
    """Draw the intervals of every cell: a few cells to a figure, or else all in one."""
    caption = ""
    methods = [m for m, used in zip(data.methods, data.intervals, strict=True) if used != "none"]
    if len(cells) > 1 and len(cells) * len(methods) > _MOST_ZIP_PANELS:
        caption = (
            f"The intervals of all {len(cells):,} cells, in units of each cell's median width. "
            "With nominal coverage, the orange misses begin at the dashed line."
        )
        cells = [({}, _pooled(cells))]
    for first in range(0, len(methods), _ZIP_COLUMNS):
        names = methods[first : first + _ZIP_COLUMNS]
        chosen = [(cell, {n: own[n] for n in names if n in own}) for cell, own in cells]
        chosen = [(cell, own) for cell, own in chosen if own]
        for start in range(0, len(chosen), _ZIP_ROWS):
            page = chosen[start : start + _ZIP_ROWS]
            height = max(4, ZIP_ROW_INCHES * len(page))
            report.drawing(partial(draw_zip, page, data.level), caption, height=height)


def _pooled(cells: _Cells) -> dict[Any, Columns]:
    """Join each method's estimates, truths and limits over cells, each cell on its own scale."""
    names = ("estimate", "truth", "lower", "upper")
    pieces: dict[Any, list[Any]] = {}
    for _, methods in cells:
        values = {m: np.array([getattr(own, n) for n in names]) for m, own in methods.items()}
        widths = np.concatenate([each[3] - each[2] for each in values.values()])
        widths = widths[np.isfinite(widths) & (widths > 0)]
        for method, each in values.items():
            pieces.setdefault(method, []).append(each / (np.median(widths) if len(widths) else 1))
    template = next(iter(cells[0][1].values()))
    return {
        method: template._replace(**dict(zip(names, np.hstack(each), strict=True)))
        for method, each in pieces.items()
    }
