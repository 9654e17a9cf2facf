"""Finding the table in a text: its separator, its header and its rows."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile

import numpy as np
from numpy.typing import NDArray

from .cells import MISSING, is_number, is_text, tidy
from .rows import Row, extent, filled_rows, fitted_rows, single_spaced, split

SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 300_000
_LEAST_SAMPLE_ROWS = 12
_ONLY_A_FRACTION = re.compile(r"^-0,|,0\d")


@dataclass(frozen=True)
class Layout:
    """Where a table's cells are. A column that the header does not name has the name ``""``."""

    separator: str
    names: list[str]
    body: str
    lines: NDArray[np.intp]
    sample: list[list[str]]


def find_layout(text: str, header: bool | None, separator: str | None = None) -> Layout:
    """Find the table in a text, and check that every row fits it."""
    lines = text.split("\n")
    separator = separator or _choose_separator(lines, header)
    if separator == " ":
        lines = single_spaced(text).split("\n")
    rows = list(islice(filled_rows(lines, separator), SAMPLE_ROWS + 1))
    if not rows:
        raise ValueError("it is empty")
    if _usual_width(rows)[0] == 1:
        rows = list(islice(filled_rows(lines, separator, lone=True), SAMPLE_ROWS + 1))
    sample = [split(row.text, separator) for row in rows[: _sample_size(rows)]]
    start = _first_row(rows, sample)
    first = _uncommented(sample[start])
    if start and any(map(is_number, first)):
        _refuse_lost_header(rows[start - 1], sample[start - 1], rows[start], separator)
    if header is None:
        header = _is_header(first, sample[start + 1 :], rows[start].line)
    names = [tidy(name) for name in first] if header else [""] * len(first)
    body = start + header
    if body == len(rows):
        raise ValueError(f"it has column names, on line {rows[start].line}, but no rows")
    above = rows[start].last_line if header else rows[start].line - 1
    lines[:above] = [""] * above
    fitted, numbers = fitted_rows(lines, separator, names, rows[start].line)
    return Layout(separator, names, fitted, numbers, sample[body:])


def _sample_size(rows: Sequence[Row]) -> int:
    affordable = _SAMPLE_CHARACTERS // len(rows[-1].text)
    return min(SAMPLE_ROWS, max(_LEAST_SAMPLE_ROWS, affordable))


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """Return the commonest width and its count. Later rows win ties, since titles come first."""
    return Counter(row.width for row in reversed(rows)).most_common(1)[0]


def _choose_separator(lines: Sequence[str], header: bool | None) -> str:
    """Choose the separator that gives the most rows one width."""
    agreement: dict[str, int] = {}
    last: dict[str, list[str]] = {}
    for separator in "\t;, ":
        rows: list[Row] = []
        with suppress(ValueError):  # A quotation mark may be unclosed with this separator only.
            prepared = map(single_spaced, lines) if separator == " " else lines
            for row in islice(filled_rows(prepared, separator), SAMPLE_ROWS):
                rows.append(row)
        if rows:
            width, count = _usual_width(rows)
            last[separator] = split(rows[-1].text, separator)
            if width > 1:
                agreement[separator] = count
    spaced = agreement.pop(" ", 0)
    best = max(agreement, key=agreement.__getitem__, default=None)
    if best is None:
        return " " if spaced and any(map(is_number, last[" "])) else "\t"
    if spaced and any(map(is_text, last[best])) and not any(map(is_text, last[" "])):
        return " "
    return "\t" if best == "," and _is_one_column(lines, header) else best


def _is_one_column(lines: Sequence[str], header: bool | None) -> bool:
    """Tell whether the commas are the decimal commas of a single column."""
    texts = list(islice(filter(None, map(str.strip, lines)), SAMPLE_ROWS))
    above = list(takewhile(is_text, texts))
    values = [text for text in texts[len(above) :] if text not in MISSING]
    if any("," in name for name in above[-1:]) or not values:
        return False
    if not all(is_number(value) and "." not in value for value in values):
        return False
    if any("," not in text or _ONLY_A_FRACTION.search(text) for text in texts[len(above) :]):
        return True
    if header is None:  # A line of text above may be the name of one column or the title of two.
        raise ValueError(
            f"{values[0]!r} could be one number with a decimal comma, or two numbers. Use "
            "decimal points if it is one, and put a name above each column if it is two"
        )
    return header and bool(above)


def _uncommented(cells: list[str]) -> list[str]:
    """Drop the ``#`` that NumPy puts before a header."""
    return [cells[0].removeprefix("# "), *cells[1:]]


def _first_row(rows: list[Row], sample: list[list[str]]) -> int:
    """Return the position of the first row after any title, notes and group names."""
    width, _ = _usual_width(rows[: len(sample)])
    filled = max(extent(c) for c, row in zip(sample, rows, strict=False) if row.width == width)
    for position, (row, cells) in enumerate(zip(rows, sample[:-1], strict=False)):
        following = sample[position + 1]
        names_follow = all(map(is_text, following[1:filled])) and extent(following) >= filled
        if row.text.startswith("# "):
            if cells[0] == "#" and len(cells) == width + 1 and not any(map(is_text, following)):
                del cells[0]
                return position
            if cells[0] == "#" or extent(cells) != filled or any(map(is_text, following)):
                continue
        if not is_text(next(filter(None, cells))):
            return position
        if filled == 1:
            is_title = rows[position + 1].line > row.line + 1 and is_text(following[0])
        elif extent(cells) == filled:
            gaps = not all(cells[1:filled]) or rows[position + 1].line > row.line + 1
            data = sample[position + 2 : position + 3]
            is_title = gaps and names_follow and any(map(is_number, chain(*data)))
        else:
            is_title = extent(cells) < filled or row.width != width
        if not is_title:
            return position
    return len(sample) - 1


def _refuse_lost_header(above: Row, cells: list[str], first: Row, separator: str) -> None:
    """Refuse to take as a title what may be a header or a row with the wrong number of cells."""
    several = sum(map(bool, cells)) > 1
    if separator == " " and not any(map(is_text, split(first.text, separator))):
        # Any title has several words. R leaves out exactly one name, that of the row numbers.
        several = several and above.width == first.width - 1
    if several and above.line + 1 == first.line and not above.text.startswith("#"):
        raise ValueError(
            f"line {above.line} has {extent(cells)} cells and line {first.line} has "
            f"{first.width}. Give every column a name, or leave a blank line under a title"
        )


def _is_header(cells: list[str], below: list[list[str]], line: int) -> bool:
    numbers = [cell for cell in cells if is_number(cell)]
    if any(map(is_text, cells)):
        if all(number.isdigit() for number in numbers) and not (
            numbers and below and _kinds(cells) == _kinds(below[0]) and not _counts(numbers)
        ):
            return True
    else:
        # pandas and MATLAB number the columns that have no names.
        fractions = any(
            is_number(cell) and not cell.lstrip("-").isdigit() for cell in chain(*below)
        )
        if not (_counts(numbers) and fractions):
            return False
        if numbers[0] == "0" and (len(numbers) > 2 or cells[0] == ""):
            return True
    raise ValueError(
        f"line {line} could be column names or data. Put a name, in letters, above every column"
    )


def _kinds(cells: list[str]) -> list[bool]:
    return [is_text(cell) for cell in cells]


def _counts(numbers: list[str]) -> bool:
    """Tell whether numbers run 0, 1, ... or 1, 2, ..."""
    runs = ([str(start + step) for step in range(len(numbers))] for start in (0, 1))
    return len(numbers) > 1 and numbers in runs
