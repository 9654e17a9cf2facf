"""The one table reader."""

import gzip
import io
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import charset_normalizer
import numpy as np
import pandas as pd

from neurobasis.core.checks import listing

from . import cells
from .layout import Layout, find_layout, keep_quotes_among_tabs
from .workbooks import sheet_as_csv

#: A table's file or DataFrame. Frames of other libraries, such as polars, are accepted too.
TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame
MAX_BYTES = 2**31
_BLOCK = 2**26
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Before 3.1, pandas rounds the last digit of a float unless it is asked not to.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
_EXACT = {"float_precision": "round_trip"} if _OLD_PANDAS else {}
_TOTALS = {"total", "totals", "sum", "grand total"}
_MOST_LINES_NAMED = 5
_SAMPLED_ROWS = 20


def read_table(
    source: TableLike,
    *,
    text: Iterable[str] = (),
    header: bool | None = None,
    sheet: str | None = None,
    bids: bool = False,
    names: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Read a table as people save it, or say why it is ambiguous.

    Cells may be separated by commas, semicolons, tabs or spaces, and numbers may have decimal
    commas. The table begins at the first line that fits it. Below that, every line is a row, a
    blank line or a ``#`` comment; any other line is an error.

    Parameters
    ----------
    source : path or DataFrame
        Text in UTF-8, UTF-16 or Windows-1252, the same gzipped (``.gz``), or an Excel workbook. A
        pandas DataFrame is returned as it is, and one of another library is converted.
    text : iterable of str
        Columns to keep exactly as spelled. Name here the columns that hold labels.
    header : bool, optional
        Whether the first row holds names. By default its contents decide.
    sheet : str, optional
        The sheet of a workbook that has several tables.
    bids : bool
        Follow the BIDS specification: the only label that is missing is ``n/a``, and a header
        needs no rows. Among tabs, numbers have decimal points, and a quotation mark is an ordinary
        character unless a pair encloses a whole cell.
    names : sequence of str, optional
        The names of the columns of a file without a header, such as a BIDS sidecar's ``Columns``.

    Returns
    -------
    DataFrame
        Columns of numbers are numeric. All others, and identifiers such as ``007``, are text.
        Columns without names are ``column_1``, ``column_2`` and so on. The index, ``line``, holds
        each row's line in the file, so that messages can name it after filtering or sorting.
        ``attrs["source"]`` is the path, and ``attrs["skipped"]`` has the text of each title and
        comment, by line. ``attrs["mixed"]``, if there is one, lists the columns that are text
        although most of their first cells are numbers.

    Raises
    ------
    ValueError
        If a line does not fit the table, or the file can be read in more than one way.

    See Also
    --------
    numeric_column, numeric_columns, label_column, time_column : Checked columns, by name.
    describe_table : What was read and what was skipped, in one line.
    """
    if is_frame(source):
        return to_pandas(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A table must be a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source).expanduser()
    as_text = {cells.name_key(name) for name in ([text] if isinstance(text, str) else text)}
    if names is not None and header is None:
        header = False
    try:
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            layout = find_layout(sheet_as_csv(path, sheet), header, ",")
        else:
            layout = find_layout(keep_quotes_among_tabs(_read_text(path), bids=bids), header)
        if names is not None:
            layout = _with_names(layout, list(names))
        if not (layout.body or bids):
            raise ValueError("it has column names but no rows")
        table = _build(layout, as_text, bids=bids)
        if layout.body:
            _refuse_totals(table)
    except ValueError as error:
        raise ValueError(f"Cannot read the table {path}: {error}.") from error
    table.attrs.update(source=str(path), skipped=layout.skipped)
    if mixed := _mixed_columns(table, as_text):
        table.attrs["mixed"] = mixed
    return table


def describe_table(table: pd.DataFrame) -> str:
    """Say in one line what `read_table` read, and which lines it skipped.

    Parameters
    ----------
    table : DataFrame
        What `read_table` returned.

    Returns
    -------
    str
        Such as "visits.csv: 20 rows, 3 columns; skipped as titles or comments: line 1".
    """
    rows, columns = table.shape
    text = (
        f"{rows:,} row{'' if rows == 1 else 's'}, {columns:,} column{'' if columns == 1 else 's'}"
    )
    if "source" in table.attrs:
        text = f"{Path(table.attrs['source']).name}: {text}"
    if skipped := list(table.attrs.get("skipped", ())):
        text += f"; skipped as titles or comments: line{'' if len(skipped) == 1 else 's'} "
        text += listing([str(line) for line in skipped], _MOST_LINES_NAMED)
    return text


def _read_text(path: Path) -> str:
    """Return a file's text, with a line feed at the end of each line."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    blocks = []
    size = path.stat().st_size
    try:
        with opener(path, "rb") as file:
            while size <= MAX_BYTES and (block := file.read(_BLOCK)):
                blocks.append(block)
                size = file.tell()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes")
    # A table is no prose, so how much it looks like a language neither rejects nor ranks a match.
    matches = charset_normalizer.from_bytes(
        b"".join(blocks), cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise ValueError(
            "it is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8 or as an .xlsx "
            "workbook"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _with_names(layout: Layout, names: list[str]) -> Layout:
    """Name the columns. A first row that only repeats the names is a header after all."""
    if len(names) != len(layout.names):
        raise ValueError(f"it has {len(layout.names)} columns, but {len(names)} are named: {names}")
    if layout.sample[:1] == [names]:
        body = layout.body.partition("\n")[2]
        layout = replace(layout, body=body, lines=layout.lines[1:], sample=layout.sample[1:])
    return replace(layout, names=names)


def _build(layout: Layout, as_text: set[str], *, bids: bool) -> pd.DataFrame:
    """Convert the columns, and leave out the unnamed ones that hold no data."""
    names = [name or f"column_{number}" for number, name in enumerate(layout.names, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}. Rename one")
    keep_text = [cells.name_key(name) in as_text for name in names]
    gaps = cells.BIDS_GAPS if bids else cells.GAPS
    points_only = bids and layout.separator == "\t"
    mark = "." if points_only else _usual_mark(layout)
    columns = {}
    for position, values in enumerate(_parse(layout, keep_text, mark)):
        if values.dtype == object:
            codes, distinct = pd.factorize(values)
            texts = [*map(str.strip, distinct)]
            # In BIDS, 1,2 is a list of two keys. `numeric_column` still reads a decimal comma.
            is_text = keep_text[position] or (points_only and "," in "".join(texts))
            values = _interpret(texts, mark, gaps, keep_text=is_text)[codes]
        if layout.names[position] or not _is_padding(values, position, layout):
            columns[names[position]] = values
    return pd.DataFrame(columns, index=pd.Index(layout.lines, name="line"))


def _usual_mark(layout: Layout) -> str | None:
    """Return the decimal mark to assume in a column whose own values do not settle it."""
    if layout.separator == "," or (layout.separator != ";" and "," not in layout.body):
        return "."
    proven = list(cells.decimal_marks(chain.from_iterable(layout.sample)))
    if proven:
        return proven[0] if len(proven) == 1 else None
    return "," if layout.separator == ";" else "."


def _parse(layout: Layout, keep_text: list[bool], mark: str | None) -> list[Any]:
    """Return each column: as floats where pandas can safely convert it, and otherwise as text."""
    body = layout.body.encode()
    width = len(layout.names)

    def read(as_text: set[int], only: list[int] | None = None) -> dict[Any, Any]:
        # Text keeps its gaps as spelled. pandas is slow to take a rule for each of many columns.
        gaps: Any = cells.MISSING
        if as_text:
            gaps = dict.fromkeys(set(range(width)) - as_text, gaps)
        table = pd.read_csv(
            io.BytesIO(body),
            sep=layout.separator,
            names=range(width),
            usecols=only,
            dtype=dict.fromkeys(as_text, object) or None,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=gaps,
            decimal=mark or ".",
            low_memory=False,
            **_EXACT,
        )
        return {position: column.to_numpy() for position, column in table.items()}

    fractional = {
        position
        for position, sample in enumerate(zip(*layout.sample, strict=False))
        if position < width and not keep_text[position]
        if mark and any(mark in cell and cells.is_number(cell) for cell in sample)
    }
    columns = read(set(range(width)) - fractional)
    if failed := sorted(each for each in fractional if columns[each].dtype.kind != "f"):
        columns |= read(set(failed), only=failed)
    return list(columns.values())


def _interpret(texts: list[str], mark: str | None, gaps: frozenset[str], *, keep_text: bool) -> Any:
    """Return a column's distinct cells as numbers if that loses nothing, and otherwise tidied."""
    only_words = cells.MISSING.issuperset(texts) and not gaps.issuperset(texts)
    if not keep_text and cells.are_plain_integers(texts):
        return np.fromiter(map(int, texts), np.int64, len(texts))
    if not (keep_text or only_words or cells.has_identifier(texts)):
        # `numeric_column` names the bad cell to a caller who needs numbers here.
        with suppress(cells.CellError):
            return np.array(cells.parse_numbers(texts, mark))
    return np.array([np.nan if text in gaps else cells.tidy(text) for text in texts], dtype=object)


def _is_padding(values: Any, position: int, layout: Layout) -> bool:
    """Tell whether an unnamed column is empty, or the row numbers that pandas and R write."""
    if pd.isna(values).all():
        return not any(any(row[position : position + 1]) for row in layout.sample)  # Not n/a.
    numbered = position == 0 and any(layout.names) and values.dtype.kind == "i"
    return bool(numbered and values[0] in (0, 1) and (np.diff(values) == 1).all())


def _mixed_columns(table: pd.DataFrame, as_text: set[str]) -> list[str]:
    """Name the columns that only a few words keep from being numbers, by their first rows."""
    mixed = []
    for name, column in table.head(_SAMPLED_ROWS).select_dtypes(exclude="number").items():
        numbers = list(filter(cells.is_number, column.dropna()))
        are_labels = cells.name_key(name) in as_text or cells.has_identifier(numbers)
        if 2 * len(numbers) > column.count() and not are_labels:
            mixed.append(name)
    return mixed


def _refuse_totals(table: pd.DataFrame) -> None:
    last = table.iloc[-1]
    label = next((value for value in last if isinstance(value, str)), "")
    if cells.name_key(label).rstrip(":") in _TOTALS and (table == label).sum().sum() == 1:
        numbers = table.select_dtypes("number")
        sums = numbers.iloc[:-1].sum()
        if (np.isclose(sums, numbers.iloc[-1], rtol=1e-3, atol=0) & (sums != 0)).any():
            raise ValueError(f"line {last.name} holds totals, not data. Delete it")


def is_frame(value: object) -> bool:
    """Tell whether a value is a DataFrame of pandas or of another library.

    Parameters
    ----------
    value : object
        Anything.

    Returns
    -------
    bool
        Whether `read_table` takes it as a table in memory.
    """
    if isinstance(value, pd.DataFrame):
        return True
    if not hasattr(type(value), "columns"):  # Paths and arrays need not wait for the import.
        return False
    import narwhals as nw

    return isinstance(nw.from_native(value, pass_through=True), nw.DataFrame | nw.LazyFrame)


def to_pandas(frame: Any) -> pd.DataFrame:
    """Convert a column at a time, since the libraries' own conversions need pyarrow."""
    if isinstance(frame, pd.DataFrame):
        return frame
    import narwhals as nw

    columns: dict[str, Any] = {}
    for column in nw.from_native(frame).lazy().collect().iter_columns():
        if column.dtype.is_integer() and column.null_count():
            columns[column.name] = pd.array(column.to_list())  # Floats would round identifiers.
        else:
            columns[column.name] = column.to_numpy()
    return pd.DataFrame(columns)
