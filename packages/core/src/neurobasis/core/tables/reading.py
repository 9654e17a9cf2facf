"""The one table reader."""

import gzip
import io
import os
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from . import cells
from .layout import Layout, find_layout
from .workbooks import sheet_as_csv

TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame
MAX_CHARACTERS = 2**31
_BLOCK = 2**22
# Before 3.1, pandas rounds the last digit of a float unless it is asked not to.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
_EXACT = {"float_precision": "round_trip"} if _OLD_PANDAS else {}
_TOTALS = {"total", "totals", "sum", "grand total"}


def read_table(
    source: TableLike,
    *,
    text: Iterable[str] = (),
    header: bool | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a table as people save it, or say why it is ambiguous.

    Cells may be separated by commas, semicolons, tabs or spaces, and numbers may have decimal
    commas. Titles above the header and blank rows are skipped. ``n/a`` is missing.

    Parameters
    ----------
    source : path or DataFrame
        UTF-8 text, gzipped text (``.gz``) or an Excel workbook. A DataFrame is returned as it is.
    text : iterable of str
        Columns to keep exactly as spelled. Name here the columns that hold labels.
    header : bool, optional
        Whether the first row holds names. By default its contents decide.
    sheet : str, optional
        The sheet of a workbook that has several tables.

    Returns
    -------
    DataFrame
        Columns of numbers are numeric. All others, and identifiers such as ``007``, are text.
        Columns without names are ``column_1``, ``column_2`` and so on. The index, ``line``, holds
        each row's line in the file, so that messages can name it after filtering or sorting.

    See Also
    --------
    numeric_column, numeric_columns, label_column, time_column : Checked columns, by name.
    """
    if isinstance(source, pd.DataFrame):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A table must be a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source).expanduser()
    as_text = {cells.name_key(name) for name in ([text] if isinstance(text, str) else text)}
    try:
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            layout = find_layout(sheet_as_csv(path, sheet), header, ",")
        else:
            layout = find_layout(_read_text(path), header)
        table = _build(layout, as_text)
        _refuse_totals(table)
    except ValueError as error:
        raise ValueError(f"Cannot read the table {path}: {error}.") from error
    table.attrs["source"] = str(path)
    return table


def _read_text(path: Path) -> str:
    remedy = "Save it as CSV UTF-8 or as an .xlsx workbook"
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if path.stat().st_size > MAX_CHARACTERS:
        raise ValueError(f"it is larger than the limit of {MAX_CHARACTERS:,} bytes")
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            blocks = iter(lambda: file.read(_BLOCK), "")
            text = "".join(islice(blocks, MAX_CHARACTERS // _BLOCK + 1))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text. {remedy}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it unpacks to more than the limit of {MAX_CHARACTERS:,} characters")
    if "\0" in text:
        raise ValueError(f"it holds NUL characters, so it is not UTF-8 text. {remedy}")
    return text


def _build(layout: Layout, as_text: set[str]) -> pd.DataFrame:
    names = [name or f"column_{number}" for number, name in enumerate(layout.names, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}. Rename one")
    keep_text = [cells.name_key(name) in as_text for name in names]
    mark = _usual_mark(layout)
    columns = {}
    for position, values in enumerate(_parse(layout, keep_text, mark)):
        if values.dtype == object:
            values = _interpret(values, mark, keep_text[position])
        if layout.names[position] or not _is_padding(values, position, layout.names):
            columns[names[position]] = values
    return pd.DataFrame(columns, index=pd.Index(layout.lines, name="line"))


def _usual_mark(layout: Layout) -> str | None:
    """Return the decimal mark to assume in a column whose own values do not settle it."""
    if layout.separator == ",":
        return "."
    proven = list(cells.decimal_marks(chain.from_iterable(layout.sample)))
    if proven:
        return proven[0] if len(proven) == 1 else None
    return "," if layout.separator == ";" else "."


def _parse(layout: Layout, keep_text: list[bool], mark: str | None) -> list[Any]:
    """Return each column: as floats where pandas can safely convert it, and otherwise as text."""
    body = layout.body.encode()

    def read(as_text: Iterable[int], only: list[int] | None = None) -> dict[Any, Any]:
        table = pd.read_csv(
            io.BytesIO(body),
            sep=layout.separator,
            names=range(len(layout.names)),
            usecols=only,
            dtype=dict.fromkeys(as_text, object) or None,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=cells.MISSING,
            decimal=mark or ".",
            low_memory=False,
            **_EXACT,
        )
        return {position: column.to_numpy() for position, column in table.items()}

    fractional = {
        position
        for position, sample in enumerate(zip(*layout.sample, strict=False))
        if position < len(keep_text) and not keep_text[position]
        if mark and any(mark in cell and cells.is_number(cell) for cell in sample)
    }
    columns = read(set(range(len(keep_text))) - fractional)
    if failed := sorted(each for each in fractional if columns[each].dtype.kind != "f"):
        columns |= read(failed, only=failed)
    return list(columns.values())


def _interpret(column: Any, mark: str | None, keep_text: bool) -> Any:
    """Return a column of text as numbers if nothing is lost by that, and otherwise tidied."""
    codes, distinct = pd.factorize(column)
    texts = [*map(str.strip, distinct), *[""] * bool(codes.min() < 0)]
    if not keep_text and cells.are_plain_integers(texts):
        return np.array(texts, dtype=np.int64)[codes]
    if not keep_text and not cells.has_identifier(texts):
        # `numeric_column` names the bad cell to a caller who needs numbers here.
        with suppress(cells.CellError):
            return np.array(cells.parse_numbers(texts, mark))[codes]
    labels = [np.nan if text in cells.MISSING else cells.tidy(text) for text in texts]
    return np.array(labels, dtype=object)[codes]


def _is_padding(values: Any, position: int, names: list[str]) -> bool:
    """Tell whether an unnamed column is empty, or the row numbers that pandas and R write."""
    if pd.isna(values).all():
        return True
    numbered = position == 0 and any(names) and values.dtype.kind == "i"
    return bool(numbered and values[0] in (0, 1) and (np.diff(values) == 1).all())


def _refuse_totals(table: pd.DataFrame) -> None:
    last = table.iloc[-1]
    label = next((value for value in last if isinstance(value, str)), "")
    if cells.name_key(label).rstrip(":") in _TOTALS and (table == label).sum().sum() == 1:
        numbers = table.select_dtypes("number")
        sums = numbers.iloc[:-1].sum()
        if (np.isclose(sums, numbers.iloc[-1], rtol=1e-3, atol=0) & (sums != 0)).any():
            raise ValueError(f"line {last.name} holds totals, not data. Delete it")
