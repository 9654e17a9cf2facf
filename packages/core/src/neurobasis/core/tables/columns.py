"""Named columns as numbers, labels or times, with errors that name the column, line and value."""

import datetime as dt
from collections.abc import Callable, Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from neurobasis.core.checks import listing

from . import cells
from .cells import parse_times

_MOST_NAMES = 20


def find_column(table: pd.DataFrame, name: Hashable) -> Any:
    """Return a column's own name, ignoring letter case, stray spaces, and ``_`` for a space.

    Parameters
    ----------
    table : DataFrame
        Such as `read_table` returns.
    name : str
        The name to look for. A column spelled exactly so is preferred.

    Returns
    -------
    str
        The name as the table spells it.

    Raises
    ------
    ValueError
        If no column matches, or several do.
    """
    if name in table.columns and table.columns.is_unique:
        return name
    matches = [each for each in table.columns if each == name] or [
        each for each in table.columns if cells.name_key(each) == cells.name_key(name)
    ]
    if len(matches) == 1:
        return matches[0]
    source = table.attrs.get("source", "The table")
    if matches:
        raise ValueError(
            f"{source} has several columns that match {name!r}: {matches}. Rename one."
        )
    names = listing([repr(each) for each in table.columns], _MOST_NAMES)
    raise ValueError(f"{source} has no column {name!r}. Its columns are {names}.")


def numeric_column(
    table: pd.DataFrame, name: Hashable, *, allow_missing: bool = False
) -> NDArray[np.float64]:
    """Return a column as finite floats, with NaN for missing values if they are allowed.

    Parameters
    ----------
    table : DataFrame
        Such as `read_table` returns.
    name : str
        The column, matched as by `find_column`.
    allow_missing : bool
        Whether to accept missing values.

    Returns
    -------
    ndarray of shape (rows,)
        A copy of the values. ``TRUE`` and ``FALSE`` are 1 and 0.

    Raises
    ------
    ValueError
        If a cell is no finite number. The message names its column, line and value.
    """
    column = table[find_column(table, name)]
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64, na_value=np.nan, copy=True)
    else:
        values = _convert(table, column, lambda texts: _numbers(texts, table))
    _refuse(table, column, np.isinf(values), "is not finite")
    if not allow_missing:
        _refuse_missing(table, column, np.isnan(values))
    return np.asarray(values, dtype=np.float64)


def numeric_columns(
    table: pd.DataFrame, names: Iterable[Hashable] | None = None, *, allow_missing: bool = False
) -> NDArray[np.float64]:
    """Return the named columns, or all, as finite floats.

    Parameters
    ----------
    table : DataFrame
        Such as `read_table` returns.
    names : iterable of str, optional
        The columns, matched as by `find_column`. By default, all.
    allow_missing : bool
        Whether to accept missing values.

    Returns
    -------
    ndarray of shape (rows, columns)
        A copy of the values, with NaN for missing ones.

    Raises
    ------
    ValueError
        If a cell is no finite number. The message names its column, line and value.
    """
    if names is None:
        names = table.columns
    elif isinstance(names, str):
        names = [names]
    found = [find_column(table, name) for name in names]

    # Plain numbers are converted at once. Anything else goes by column, to name a wrong cell.
    if table.columns.is_unique:
        block = table[found]
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in block.dtypes):
            values = np.array(block.to_numpy(np.float64), order="C")
            if not (np.isinf(values) if allow_missing else ~np.isfinite(values)).any():
                return values
    columns = [numeric_column(table, name, allow_missing=allow_missing) for name in found]
    return np.column_stack(columns) if columns else np.empty((len(table), 0))


def select_columns(
    table: pd.DataFrame, patterns: str, optional: Sequence[str] = (), *, name: str = "The pattern"
) -> pd.DataFrame:
    """Keep the columns that match comma-separated patterns, such as ``trans_?,csf``, in any case.

    Parameters
    ----------
    table : DataFrame
        Such as `read_table` returns.
    patterns : str
        Shell patterns, each of which must match a column.
    optional : sequence of str
        Further patterns, which need not match.
    name : str
        What an error calls the patterns, such as a command's option.

    Returns
    -------
    DataFrame
        Each matching column once, in the order of the patterns.

    Raises
    ------
    ValueError
        If one of `patterns` matches no column.
    """
    required = [pattern for pattern in map(str.strip, patterns.split(",")) if pattern] or [patterns]
    chosen: list[Hashable] = []
    keys = {column: cells.name_key(column) for column in table}
    for pattern in [*required, *optional]:
        wanted = cells.name_key(pattern)
        names = [column for column, key in keys.items() if fnmatchcase(key, wanted)]
        if not names and pattern not in optional:
            source = table.attrs.get("source", "the table")
            raise ValueError(
                f"{name} {pattern!r} matches no column of {source}, "
                f"which begins with: {', '.join(map(str, table.columns[:12]))}."
            )
        chosen += names
    return table[list(dict.fromkeys(chosen))]


def label_column(
    table: pd.DataFrame, name: Hashable, *, allow_missing: bool = False
) -> NDArray[Any]:
    """Return a column of identifiers or group names.

    Parameters
    ----------
    table : DataFrame
        Such as `read_table` returns.
    name : str
        The column, matched as by `find_column`.
    allow_missing : bool
        Whether to accept missing values.

    Returns
    -------
    ndarray of shape (rows,)
        Integers, which sort as numbers, if all labels are whole numbers. Otherwise strings without
        stray spaces, and None for missing labels.

    Raises
    ------
    ValueError
        If two labels differ only in letter case or spacing, and so may be one label or two.
    """
    column = table[find_column(table, name)]
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    column = column.infer_objects()
    if column.dtype.kind == "f":
        fractions = (column % 1 != 0) & column.notna()
        if "source" in table.attrs:  # Labels 1.1 and 1.10 would have become one number.
            remedy = f"Read the table with text=[{name!r}] to keep labels as they are spelled"
            _refuse(table, column, fractions, f"was read as a number. {remedy}")
        if not fractions.any() and not (column.abs() > 2**53).any():
            column = column.astype("Int64")
    if column.dtype.kind in "iu" and not column.hasnans:
        return np.array(column, dtype=getattr(column.dtype, "numpy_dtype", column.dtype))
    codes, distinct = pd.factorize(column)
    names = [str(label).strip() or None for label in distinct]
    labels: NDArray[Any] = np.array([*names, None], dtype=object)[codes]
    missing = pd.isna(labels)
    if not allow_missing:
        _refuse_missing(table, column, missing)
    if not missing.any() and cells.are_plain_integers(list(map(str, names))):
        return labels.astype(np.int64)
    _refuse_near_twins(table, column, labels)
    return labels


def time_column(
    table: pd.DataFrame, name: Hashable, *, allow_missing: bool = False
) -> NDArray[Any]:
    """Return a column of times as floats, ``datetime64`` or ``timedelta64``, whichever it holds.

    Times with a zone or an offset are converted to UTC. Dates such as 01/02/2024 are read only if
    another date in the column shows whether the day or the month comes first.

    Parameters
    ----------
    table : DataFrame
        Such as `read_table` returns.
    name : str
        The column, matched as by `find_column`.
    allow_missing : bool
        Whether to accept missing values.

    Returns
    -------
    ndarray of shape (rows,)
        The times, with NaN or NaT for missing ones.

    Raises
    ------
    ValueError
        If a cell is no time, or could be read in two ways.
    """
    column = table[find_column(table, name)]
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = column.dt.tz_convert(None)
    if column.dtype.kind in "mM":
        values = np.array(column)
    else:
        first = next(
            (text for text in map(_text, column.dropna()) if text not in cells.MISSING), ""
        )
        if column.dtype.kind in "biuf" or not cells.is_text(first):
            return numeric_column(table, name, allow_missing=allow_missing)
        values = _convert(table, column, parse_times)
    if not allow_missing:
        _refuse_missing(table, column, np.isnat(values))
    return values


def _numbers(texts: Sequence[str], table: pd.DataFrame) -> NDArray[np.float64]:
    # The reader has converted every column whose decimal mark it could settle.
    mark = None if "source" in table.attrs else "."
    truth = {"true": "1", "false": "0"}
    return np.array(cells.parse_numbers([truth.get(t.lower(), t) for t in texts], mark), np.float64)


def _text(value: object) -> str:
    return str(pd.Timedelta(value) if isinstance(value, dt.timedelta) else value).strip()


def _convert(
    table: pd.DataFrame, column: Any, parse: Callable[[Sequence[str]], NDArray[Any]]
) -> NDArray[Any]:
    """Parse each distinct text once, and leave missing cells as NaN or NaT."""
    codes, distinct = pd.factorize(column)
    texts = np.array([*map(_text, distinct.tolist()), ""], dtype=object)
    present = np.array([text not in cells.MISSING for text in texts])
    try:
        parsed = parse(list(texts[present]))
    except cells.CellError as error:
        wrong = (texts == error.text)[codes]
        problem = error.problem
        if wrong[0] and _begins_with_words(table):
            problem += ". If this row holds units or more names, delete it"
        _refuse(table, column, wrong, problem)
        raise
    values = np.full(len(texts), None, dtype=parsed.dtype)
    values[present] = parsed
    return np.asarray(values[codes])


def _begins_with_words(table: pd.DataFrame) -> bool:
    """Tell whether the first row has no number, above a row that has some."""
    rows = [any(map(cells.is_number, map(str, row))) for row in table.head(2).to_numpy(object)]
    return rows == [False, True]


def _refuse_near_twins(table: pd.DataFrame, column: Any, labels: NDArray[Any]) -> None:
    """Refuse labels such as face and Face, which may be one condition or two."""
    seen: dict[str, str] = {}
    for label in filter(None, pd.unique(labels)):
        twin = seen.setdefault(cells.name_key(label).rstrip("."), label)
        if twin != label:
            remedy = "Spell them alike if they are one label, and further apart if they are two"
            _refuse(table, column, labels == label, f"is nearly the same as {twin!r}. {remedy}")


def _refuse_missing(table: pd.DataFrame, column: Any, missing: Any) -> None:
    if missing.any():
        raise ValueError(
            f"{_place(table, column, missing)}: the value is missing ({missing.sum()} in this "
            "column). Fill it in or delete the row."
        )


def _refuse(table: pd.DataFrame, column: Any, wrong: Any, problem: str) -> None:
    if wrong.any():
        value = str(column.iloc[np.argmax(wrong)])
        raise ValueError(f"{_place(table, column, wrong)}: {value[:60]!r} {problem}.")


def _place(table: pd.DataFrame, column: Any, wrong: Any) -> str:
    source = table.attrs.get("source", "The table")
    unit = "line" if table.index.name == "line" else "row"
    return f"{source}, column {column.name!r}, {unit} {table.index[np.argmax(wrong)]}"
