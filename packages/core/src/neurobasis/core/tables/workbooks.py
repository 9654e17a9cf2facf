"""Excel workbooks: finding the sheet that holds the table, and writing one."""

import csv
import datetime as dt
import io
import re
import warnings
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from neurobasis.core.extras import import_extra

_MOST_ROWS, _MOST_COLUMNS = 2**20 - 1, 2**14


def sheet_as_csv(path: Path, sheet: str | None) -> str:
    """Return a sheet as comma-separated text with a line for each row, for the one reader."""
    openpyxl = import_extra("openpyxl", "excel")
    try:
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),  # They concern styles, which are not read.
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            names = book.sheetnames
            sheets = {
                each.title: _cells(each)
                for each in book.worksheets
                if each.title == sheet or (sheet is None and each.sheet_state == "visible")
            }
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"it is not an Excel workbook, or it is damaged ({error})") from error
    if not sheets:
        raise ValueError(f"it has no sheet {sheet!r}. Its sheets are {', '.join(names)}")
    rows = sheets[_choose_sheet(sheets)]
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    padded = (row + [""] * (width - len(row)) if row else row for row in rows)
    csv.writer(text, lineterminator="\n").writerows(padded)
    return text.getvalue()


def _cells(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # Some programs record a wrong size.
    rows = [[_as_text(cell) for cell in row] for row in sheet.iter_rows()]
    for row in rows:
        while row and not row[-1]:
            row.pop()
    return rows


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
    table.to_excel(path, index=False, na_rep="n/a", engine="openpyxl")
