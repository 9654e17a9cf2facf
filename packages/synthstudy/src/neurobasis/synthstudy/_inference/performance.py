"""The summary table of performance measures: making it, and reading its columns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from neurobasis.core.checks import check_choice, check_number
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.tables import TableLike
from neurobasis.core.typing import FloatArray, RandomStateLike

from .._inputs.estimates import Estimates, labelled
from .._math.performance import (
    MCSE_RULES,
    MEASURES,
    Settings,
    cell_performance,
    default_target,
    replicates_to_reach,
)

#: The columns after the factors.
COLUMNS = (
    "method",
    "measure",
    "value",
    "mcse",
    "n",
    "lower",
    "upper",
    "rule",
    "target_mcse",
    "n_needed",
    "note",
)
#: The measures of a method that gives no estimate.
OF_TESTS = ("failure_rate", "nonconvergence_rate", "rejection")


def performance(
    table: TableLike,
    estimate: str | None = "estimate",
    se: str | None = None,
    truth: float | str | None = None,
    method: str | Iterable[str] | None = "method",
    replicate: str | None = "replicate",
    by: str | Iterable[str] | None = None,
    reference: Any = None,
    *,
    lower: str | None = None,
    upper: str | None = None,
    df: float | str | None = None,
    p_value: str | None = None,
    reject: str | None = None,
    converged: str | None = None,
    level: float = 0.95,
    null: float = 0.0,
    losses: str | Iterable[str] | None = None,
    quantiles: Iterable[float] = (),
    statistics: Mapping[str, Callable[[FloatArray], float]] | None = None,
    cases: str = "available",
    mcse: str = "auto",
    target_mcse: Mapping[str, float] | None = None,
    random_state: RandomStateLike = 0,
) -> pd.DataFrame:
    """Summarise a table of estimates, with a Monte-Carlo standard error for every measure.

    Parameters
    ----------
    table : DataFrame or path
        One row for each cell, replicate and method, in any order. A missing or infinite estimate
        is a failure, and its limits and p-value do not count, unless the method has only those.
        The DataFrame may be of pandas, polars or the like.
    estimate, se : str or None
        The columns of estimates and of their standard errors. The mean of a Boolean column is a
        rate, with a Wilson interval. Tests need no estimate.
    truth : float or str, optional
        The true value, or its column. Where it varies within a cell, spreads are those of the
        errors.
    method : str, list of str or None
        The column of methods, or several that together name one. None says that there is none.
    replicate : str or None
        The column by which rows are paired, or None.
    by : str or list of str, optional
        The columns that define the cells. In a file, 1.1 and 1.10 are two levels.
    reference : optional
        The method over which the gain in precision is measured.
    lower, upper : str, optional
        Columns of confidence limits. A method that has none gets limits from `se`.
    df : float or str, optional
        Degrees of freedom, for t limits. A method that has none gets normal ones.
    p_value, reject : str, optional
        Columns of p-values and of decisions, which take precedence. A method that has neither
        rejects where its limits exclude `null`.
    converged : str, optional
        A Boolean column. Rows in which it is false are counted as ``nonconvergence_rate``, and
        left out of all other measures.
    level : float, default 0.95
        The level of the methods' intervals and tests, and of the Monte-Carlo intervals.
    null : float, default 0.0
        The value under the null hypothesis.
    losses : list of str, optional
        Further columns to average, such as a loss or the time.
    quantiles : list of float, optional
        Quantiles of the estimates, with bootstrap errors.
    statistics : dict of callable, optional
        Functions of the estimates, with bootstrap errors.
    cases : {"available", "common"}, default "available"
        Use each method's own replicates, or only those where all methods gave an estimate.
    mcse : {"auto", "formula", "jackknife"}, default "auto"
        The formulas for the empirical SE, its ratios and the precision gain assume normal
        estimates. The jackknife does not, and also serves for the RMSE. "auto" takes the formulas
        unless a method's estimates in a cell have heavy tails.
    target_mcse : dict, optional
        The error wanted, by measure, for ``n_needed``. Defaults are 0.005 for shares and relative
        bias, one point for percentages, 2% of the empirical SE for locations and otherwise 2% of
        the value.
    random_state : int, Generator or RandomState, default 0
        Seeds the bootstrap.

    Returns
    -------
    DataFrame
        The `by` columns, ``method``, ``measure``, ``value``, ``mcse`` and ``n``, the rows used.
        Then the Monte-Carlo interval ``lower`` to ``upper`` and its ``rule``; ``target_mcse`` and
        the usable replicates ``n_needed`` to reach it; and a ``note``, which says why a value is
        missing or degenerate, and counts wild estimates. A `by` column with one of these names
        becomes, say, ``by_n``; reports and plots show its own name.

    Examples
    --------
    >>> table = pd.DataFrame({"method": "a", "replicate": [1, 2, 3], "b": [0.4, 0.6, 0.8]})
    >>> summary = performance(table, estimate="b", truth=0.5).set_index("measure")
    >>> summary.loc["bias", ["value", "mcse", "n"]].astype(float).round(3).tolist()
    [0.1, 0.115, 3.0]
    """
    data = Estimates(
        table,
        estimate,
        se,
        truth,
        method,
        replicate,
        by,
        lower=lower,
        upper=upper,
        df=df,
        p_value=p_value,
        reject=reject,
        converged=converged,
        losses=losses,
        level=level,
    )
    return summarise(
        data,
        reference=reference,
        null=null,
        quantiles=quantiles,
        statistics=statistics,
        cases=cases,
        mcse=mcse,
        target_mcse=target_mcse,
        random_state=random_state,
    )


def summarise(
    data: Estimates,
    *,
    reference: Any = None,
    null: float = 0.0,
    quantiles: Iterable[float] = (),
    statistics: Mapping[str, Callable[[FloatArray], float]] | None = None,
    cases: str = "available",
    mcse: str = "auto",
    target_mcse: Mapping[str, float] | None = None,
    random_state: RandomStateLike = 0,
) -> pd.DataFrame:
    """Do as :func:`performance`, for estimates that are read already."""
    common_cases = check_choice("cases", cases, ["available", "common"]) == "common"
    if not data.paired and (common_cases or reference is not None):
        raise ValueError("reference and cases='common' pair rows, so name the replicate column.")
    shares = [check_number("quantiles", share, above=0, below=1) for share in quantiles]
    settings = Settings(
        level=data.level,
        null=check_number("null", null),
        seed=spawn_seeds(random_state, 1)[0],
        mcse=check_choice("mcse", mcse, MCSE_RULES),
        paired=data.paired,
        common_cases=common_cases,
        reference=None if reference is None else data.method_named("reference", reference),
        quantiles={f"quantile_{share:g}": share for share in shares},
        losses=tuple(data.losses),
        statistics=statistics or {},
        rates=frozenset("mean" if name == data.estimate else name for name in data.rates),
    )
    names = [*MEASURES, *settings.quantiles, *settings.losses, *settings.statistics]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two measures would be named {twice[0]!r}. Rename the loss or statistic.")
    targets = {
        check_choice("target_mcse", name, names): check_number("target_mcse", value, above=0)
        for name, value in (target_mcse or {}).items()
    }

    if data.estimate is None:
        names = [name for name in names if name in OF_TESTS or name not in MEASURES]

    # One row for each cell, method and measure.
    rows = []
    for cell, methods in data.groups():
        for label, measures in cell_performance(methods, settings).items():
            for name in names:
                if name not in measures:
                    continue
                target = targets.get(name) or default_target(name, measures)
                n_needed = replicates_to_reach(target, measures[name])
                *numbers, note = measures[name]
                rows.append((*cell.values(), label, name, *numbers, target, n_needed, note))
    factors = labelled(dict.fromkeys(data.by), COLUMNS)
    summary = pd.DataFrame(rows, columns=[*factors, *COLUMNS])
    summary.attrs["level"] = data.level
    return summary


def cell_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of a summary that name the cell: those before ``method``."""
    return list(table.columns[: table.columns.get_loc("method")]) if "method" in table else []


def own_name(column: str) -> str:
    """Return a factor's own name, given its column in a summary."""
    name = str(column).removeprefix("by_")
    return name if name in COLUMNS else str(column)


def measure_rows(summary: pd.DataFrame, measure: str) -> tuple[pd.DataFrame, str]:
    """Return a summary's rows of one measure, and the measure's name for people."""
    if not isinstance(summary, pd.DataFrame) or "measure" not in summary:
        raise TypeError("summary must be the table that performance returns.")
    check_choice("measure", measure, summary["measure"].unique())
    data = summary[summary["measure"] == measure].reset_index(drop=True)
    if data["value"].isna().all():
        raise ValueError(f"The measure {measure!r} has no values: {data['note'].iloc[0]}.")
    return data, MEASURES.get(measure, measure)
