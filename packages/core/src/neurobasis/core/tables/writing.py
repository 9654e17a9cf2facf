"""Writing tables whose text stays text."""

import csv
import os
from numbers import Number
from pathlib import Path

import pandas as pd

from neurobasis.core.outputs import atomic_file

from .cells import guard
from .workbooks import write_workbook

_SEPARATORS = {".tsv": "\t", ".csv": ","}


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table as ``.tsv``, ``.csv`` or ``.xlsx``, replacing a file only once complete.

    Missing values are written ``n/a``, as in BIDS. Text that a spreadsheet would run, such as
    ``=SUM(A1)``, gets an apostrophe in front, which :func:`read_table` takes off again. The index
    is written unless it only numbers the rows.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (*_SEPARATORS, ".xlsx"):
        raise ValueError(f"Cannot write the table {path}: end its name in .tsv, .csv or .xlsx.")
    numbered = table.index.name in (None, "line") and table.index.dtype.kind in "iu"
    safe = table.reset_index(drop=numbered, allow_duplicates=True)
    safe.columns = [guard(_flat_name(name)) for name in safe.columns]
    for position, dtype in enumerate(safe.dtypes):
        if dtype.kind not in "biufcM":
            safe.isetitem(position, safe.iloc[:, position].astype(object).map(_safe_cell))
    with atomic_file(path) as temporary:
        if suffix == ".xlsx":
            write_workbook(safe, temporary)
        else:
            safe.to_csv(
                temporary,
                sep=_SEPARATORS[suffix],
                index=False,
                na_rep="n/a",
                lineterminator="\n",
                quoting=csv.QUOTE_NONNUMERIC if _could_be_split(safe) else csv.QUOTE_MINIMAL,
            )


def _flat_name(name: object) -> str:
    return "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)


def _safe_cell(value: object) -> object:
    if isinstance(value, Number) or pd.isna(value) is True:
        return value
    return guard(str(value))


def _could_be_split(table: pd.DataFrame) -> bool:
    """Tell whether a program that expects another separator could cut unquoted text in two."""
    texts = [values for _, values in table.items() if values.dtype.kind == "O"]
    marks = r"[,;\t\r]" if table.shape[1] > 1 else r"[,;\s]"
    return any(values.astype(str).str.contains(marks).any() for values in [table.columns, *texts])
