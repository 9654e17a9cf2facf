"""Cutting lines of text into rows, and checking that each has a cell for every column."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from operator import contains
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SPACES = " \t\u00a0"


class Row(NamedTuple):
    """A row, of width 0 if it is blank. Its text spans several lines where a quoted cell does."""

    line: int
    text: str
    width: int

    @property
    def last_line(self) -> int:
        return self.line + self.text.count("\n")


def split(text: str, separator: str) -> list[str]:
    """Return the cells of one row."""
    if '"' not in text:  # The csv module limits a cell's length, and a wide row may be one cell.
        return [cell.strip() for cell in text.split(separator)]
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def extent(cells: Sequence[str]) -> int:
    """Count the cells up to the last one that is filled."""
    return max(position for position, cell in enumerate(cells, 1) if cell or position == 1)


def single_spaced(text: str) -> str:
    """Leave one space between the cells of each line, and none around them. Quoted text stays."""
    parts = _quoted_cell(" \t", "").split(text) if '"' in text else [text]
    bare = "\0".join(parts[::2]).replace("\t", " ")  # No table holds a NUL of its own.
    while "  " in bare:
        bare = bare.replace("  ", " ")
    parts[::2] = bare.replace("\n ", "\n").replace(" \n", "\n").strip(" ").split("\0")
    return "".join(parts)


def filled_rows(lines: Iterable[str], separator: str, *, lone: bool = False) -> Iterator[Row]:
    """Yield the rows that are not blank, one by one. `lone` says that there is one column."""
    rest, number = iter(lines), 0
    for text in rest:
        row = _read_row(number + 1, text, rest, separator, lone)
        number = row.last_line
        if row.width:
            yield row


def fitted_rows(
    lines: list[str], separator: str, names: list[str], names_line: int
) -> tuple[str, NDArray[np.intp]]:
    """Return the text of the rows, all as wide as `names`, and the line of each.

    Lines above the rows must be empty. Most lines are passed on a count of their separators, and
    only the others are read one by one.
    """
    lines, kept = lines.copy(), _plainly_fit(lines, separator, len(names))
    done, blank = 0, separator + _SPACES
    for index in np.flatnonzero(~kept).tolist():
        if index < done or not lines[index].strip(blank):
            continue
        rest = map(lines.__getitem__, range(index + 1, len(lines)))
        row = _read_row(index + 1, lines[index], rest, separator, len(names) == 1)
        done = row.last_line
        kept[index + 1 : done] = False
        if row.width:
            kept[index], lines[index] = True, _fit(row, names, names_line, separator)
    return "\n".join(compress(lines, kept.tolist())), np.flatnonzero(kept) + 1


def _quoted_cell(separators: str, without: str) -> re.Pattern[str]:
    """Match, as a group, a whole quoted cell that holds none of the characters `without`."""
    inside = f'[^"{without}]*+'
    return re.compile(rf'("(?<![^{separators}\n]"){inside}(?:""{inside})*+")')


def _plainly_fit(lines: list[str], separator: str, width: int) -> NDArray[np.bool_]:
    """Mark the lines that are filled, have `width` cells, and hold only whole quoted cells."""
    plain = np.fromiter(map(bool, map(str.strip, lines, repeat(f'{separator}"{_SPACES}'))), bool)
    if any(map(contains, lines, repeat('"'))):
        lines = _quoted_cell(separator, "\n").sub("", "\n".join(lines)).split("\n")
        plain &= ~np.fromiter(map(contains, lines, repeat('"')), bool)
    plain &= np.fromiter(map(str.count, lines, repeat(separator)), np.intp) == width - 1
    return plain


def _read_row(number: int, text: str, rest: Iterator[str], separator: str, lone: bool) -> Row:
    """Read the row that starts with `text`, taking from `rest` the lines that it goes on over."""
    if '"' not in text:
        filled = text.strip(separator + _SPACES)
        return Row(number, text, text.count(separator) + 1 if filled else 0)
    if lone and text == '""':  # As pandas writes a missing value in a table of one column.
        return Row(number, "n/a", 1)
    taken = [text]

    def lines() -> Iterator[str]:
        yield f"{text}\n"
        for line in rest:
            taken.append(line)
            yield f"{line}\n"
        raise csv.Error

    try:
        cells = next(csv.reader(lines(), delimiter=separator, skipinitialspace=True))
    except csv.Error:
        raise ValueError(
            f"a quotation mark on line {number} is never closed, or a cell there is longer than "
            f"the limit of {csv.field_size_limit():,} characters"
        ) from None
    return Row(number, "\n".join(taken), len(cells) if "".join(cells).strip() else 0)


def _fit(row: Row, names: list[str], names_line: int, separator: str) -> str:
    """Even out a separator at the end of a row, and refuse any other difference in width."""
    if row.width == len(names):
        return row.text
    if row.width > len(names):
        text, *spare = row.text.rsplit(separator, row.width - len(names))
        if all(cell.strip() in ("", '""') for cell in spare):
            return text
    elif any(names) and extent(names) <= row.width:
        return row.text + separator * (len(names) - row.width)
    raise ValueError(
        f"line {row.line} has {row.width} cells, but line {names_line} has {len(names)}. "
        "Write n/a for a missing value, and put quotes around text that holds the separator"
    )
