"""Excel workbooks: finding the sheet that holds the table, and writing one."""

import csv
import datetime as dt
import io
import re
import warnings
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from neurobasis.core.extras import import_extra

_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 2**20 - 1, 2**14, 2**15 - 1
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
#: The text of the cells, and the names of those whose value was not read.
_Sheet: TypeAlias = tuple[list[list[str]], list[str]]


def sheet_as_csv(path: Path, sheet: str | None) -> str:
    """Return a sheet as comma-separated text with a line for each row, for the one reader."""
    sheets = _read_sheets(path, sheet, saved_values=False)
    name = _choose_sheet({name: rows for name, (rows, _) in sheets.items()})
    rows, formulas = sheets[name]
    if formulas:
        rows, unfilled = _read_sheets(path, name, saved_values=True)[name]
        if unknown := list(filter(set(unfilled).__contains__, formulas)):
            raise ValueError(
                f"the formula in cell {unknown[0]} has never been calculated. Open the workbook "
                "in a spreadsheet program and save it"
            )
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    padded = (row + [""] * (width - len(row)) if row else row for row in rows)
    csv.writer(text, lineterminator="\n").writerows(padded)
    return text.getvalue()


def _read_sheets(path: Path, sheet: str | None, *, saved_values: bool) -> dict[str, _Sheet]:
    """Read one sheet or all visible ones. openpyxl gives formulas or their values, not both."""
    openpyxl = import_extra("openpyxl", "excel")
    try:
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),  # They concern styles, which are not read.
            closing(openpyxl.load_workbook(file, read_only=True, data_only=saved_values)) as book,
        ):
            names = book.sheetnames
            sheets = {
                each.title: _cells(each, saved_values)
                for each in book.worksheets
                if each.title == sheet or (sheet is None and each.sheet_state == "visible")
            }
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"it is not an Excel workbook, or it is damaged ({error})") from error
    if not sheets:
        raise ValueError(f"it has no sheet {sheet!r}. Its sheets are {', '.join(names)}")
    return sheets


def _cells(sheet: Any, saved_values: bool) -> _Sheet:
    sheet.reset_dimensions()  # Some programs record a wrong size.
    rows, valueless = [], []
    for cells in sheet.iter_rows():
        row = ["0" if cell.data_type == "f" else _as_text(cell) for cell in cells]
        while row and not row[-1]:
            row.pop()
        rows.append(row)
        for cell in cells:
            # A formula that gave an empty text has the type of text.
            unfilled = saved_values and cell.value is None and cell.data_type == "n"
            if cell.data_type == "f" or (unfilled and hasattr(cell, "coordinate")):
                valueless.append(cell.coordinate)
    return rows, valueless


def _as_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, dt.timedelta):
        return str(pd.Timedelta(value))
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else " ".join(str(value).splitlines())


def _choose_sheet(sheets: dict[str, list[list[str]]]) -> str:
    """Choose the only sheet with content or, beside sheets of notes, the only one with columns."""
    filled = [name for name, rows in sheets.items() if any(rows)] or list(sheets)[:1]
    tables = [name for name in filled if _has_columns(sheets[name])] or filled
    if len(tables) > 1:
        raise ValueError(
            f"several sheets hold tables ({', '.join(tables)}). Save the one to use as a file of "
            "its own or, in Python, name it with sheet="
        )
    return tables[0]


def _has_columns(rows: Iterable[list[str]]) -> bool:
    return sum(sum(map(bool, row)) > 1 or "".join(row)[-1:].isdigit() for row in rows) > 1


def write_workbook(table: pd.DataFrame, path: Path) -> None:
    """Write a table whose text is already guarded against being run as a formula."""
    import_extra("openpyxl", "excel")
    if len(table) > _MOST_ROWS or table.shape[1] > _MOST_COLUMNS:
        raise ValueError(f"A table of shape {table.shape} is too large for Excel. Write a .tsv.")
    texts = [column for _, column in table.items() if column.dtype.kind == "O"]
    for text in map(str, chain(table.columns, *texts)):
        if _NOT_IN_XML.search(text) or len(text) > _MOST_CHARACTERS:
            raise ValueError(
                f"Excel cannot hold the text {text!r:.60}, which has a control character or more "
                f"than {_MOST_CHARACTERS:,} characters. Write a .tsv."
            )
    for position, (_, column) in enumerate(table.items()):
        # Excel would round a long identifier to 15 digits.
        if column.dtype.kind in "iu" and (column.abs() >= 10**15).any():
            table.isetitem(position, column.astype("string").array)
    table.to_excel(path, index=False, na_rep="n/a", engine="openpyxl")
