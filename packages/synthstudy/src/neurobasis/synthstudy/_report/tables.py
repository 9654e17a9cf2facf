"""Tables as text, with no more digits than the errors support."""

from collections import defaultdict
from typing import NamedTuple

import pandas as pd

from neurobasis.core.report import Report, format_value, latex_table, markdown_table

from .._inference.performance import cell_columns, own_name
from .._math.performance import MEASURES
from ..plotting.base import level_text, with_error

_MOST_ROWS_ON_PAGE = 600


class _Entry(NamedTuple):
    """One method's entry in a row of measures. The defaults stand for a method that is absent."""

    text: str = "–"
    n: int = 0
    note: str = ""


def to_markdown(table: pd.DataFrame) -> str:
    """Write a table as Markdown.

    Values stand with their errors in brackets, to the error's second significant digit.

    Parameters
    ----------
    table : DataFrame
        Any table. That of :func:`performance` gets a column for each method.

    Returns
    -------
    str
        The table, in which no name is taken for markup.
    """
    text = readable(table)
    return markdown_table(text.columns, text.to_numpy())


def to_latex(table: pd.DataFrame) -> str:
    """Write a table as LaTeX, with the digits of :func:`to_markdown`.

    Parameters
    ----------
    table : DataFrame
        Any table. That of :func:`performance` gets a column for each method.

    Returns
    -------
    str
        A ``tabular`` that needs no package.
    """
    text = readable(table)
    return latex_table(text.columns, text.to_numpy())


def add_table(report: Report, table: pd.DataFrame, caption: str = "") -> None:
    """Add a table in its readable form."""
    report.table(readable(table), caption, max_rows=_MOST_ROWS_ON_PAGE, whole_in_text=True)


def add_comparisons(report: Report, table: pd.DataFrame, caption: str = "") -> None:
    """Add the rows of comparisons as two tables: of mean differences, and of wins."""
    # Factors, whose names may be anything, stand before the difference; mcse and n follow it.
    first = list(table.columns).index("difference")
    shown = table.iloc[:, : first + 3].copy()
    rows = list(table.iloc[:, first:].itertuples())
    shown["interval"] = [f"{row.lower:.3g} to {row.upper:.3g} ({row.rule})" for row in rows]
    shown["relative"] = [
        f"{row.relative:+.1%}, negligible" if row.negligible else f"{row.relative:+.1%}"
        for row in rows
    ]
    shown["d_z"] = [f"{row.d_z:.2f}" for row in rows]
    add_table(report, shown, caption)

    shown = table.iloc[:, :first].copy()
    shown["wins"] = [
        f"{row.wins} of {row.wins + row.losses} ({row.win_lower:.2f} to {row.win_upper:.2f})"
        for row in rows
    ]
    shown["ties"] = table["ties"]
    shown["sign test p"] = [f"{row.p_value:.2g}" for row in rows]
    if any(table["note"]):
        shown["note"] = table["note"]
    add_table(report, shown, "The data sets won among those not tied, with Wilson's interval.")


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table as text, with each error beside its value."""
    value = next((name for name in ("value", "difference") if name in table), None)
    if value and "mcse" in table:
        table = table.assign(**{value: list(map(with_error, table[value], table["mcse"]))})
        if {"method", "measure", "n", "note"} <= set(table):
            return _with_own_names(_by_method(table))
        table = table.drop(columns="mcse").rename(columns={value: f"{value} (MCSE)"})
    return _with_own_names(table.astype(object).map(format_value).reset_index(drop=True))


def _with_own_names(table: pd.DataFrame) -> pd.DataFrame:
    """Give factors their own names. If one is ``n``, the count of replicates makes way."""
    names = {name: own_name(name) for name in table}
    if "by_n" in table:
        names["n"] = "replicates"
    return table.rename(columns=names)


def _by_method(table: pd.DataFrame) -> pd.DataFrame:
    """Give a summary one row for each cell and measure, and one column for each method."""
    factors = cell_columns(table)
    methods = table["method"].unique().tolist()
    columns = [
        table[name].tolist() for name in (*factors, "measure", "method", "value", "n", "note")
    ]
    groups: dict[tuple[str, ...], dict[object, _Entry]] = defaultdict(dict)
    for *levels, measure, method, text, n, note in zip(*columns, strict=True):
        labels = (*map(level_text, levels), MEASURES.get(measure, measure))
        groups[labels][method] = _Entry(text, n, note if isinstance(note, str) else "")

    # A count or a note that the methods present share is given once.
    rows = []
    for labels, entries in groups.items():
        texts, counts, notes = zip(*(entries.get(name, _Entry()) for name in methods), strict=True)
        first, *others = entries.values()
        if all(other.n == first.n for other in others):
            counts = (first.n,)
        note = first.note
        if any(other.note != note for other in others):
            named = zip(methods, notes, strict=True)
            note = "; ".join(f"{method}: {own}" for method, own in named if own)
        rows.append([*labels, *texts, " / ".join(map(str, counts)), note])
    wide = pd.DataFrame(rows, columns=[*factors, "measure", *map(str, methods), "n", "note"])
    has_notes = any(row[-1] for row in rows)
    return wide if has_notes else wide.iloc[:, :-1]
