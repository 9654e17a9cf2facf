"""Finding the table in a text, by one rule.

The separator is the one that cuts the most lines into the same number of cells. The table begins
at the first line that fits that shape, and lines above it are titles. From there on, every line is
a row, a blank line, or a comment that does not fit; any other line is an error.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, dropwhile, pairwise, repeat, takewhile, zip_longest
from operator import contains
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .cells import MISSING, is_number, is_text, tidy

#: The shape is judged from this many rows: fewer if they are long, but never under the least.
_SAMPLE_ROWS, _LEAST_SAMPLE_ROWS, _SAMPLE_CELLS = 100, 12, 15_000

_COUNTING = [(0, 1), (1, 1)]
_YEARS = [(year, 1) for year in range(1900, 2101)]

_INSIDE_QUOTES = r'[^"\n]*+(?:""[^"\n]*+)*+'
#: A cell among tabs that opens with a quotation mark but is not enclosed in a pair of them.
_HALF_QUOTED = re.compile(rf'"(?<![^\t\n]")(?!{_INSIDE_QUOTES}" *(?![^\t\n]))[^\t\n]*')


class Row(NamedTuple):
    """The cells of ``lines[start:stop]``. A row spans several lines where a quoted cell does."""

    start: int
    stop: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """The number of cells up to the last one that is filled."""
        return max((count for count, cell in enumerate(self.cells, 1) if cell), default=0)


@dataclass(frozen=True)
class Layout:
    """Where a table's cells are. Line numbers count from 1."""

    separator: str
    names: list[str]  #: ``""`` for a column without a name.
    body: str  #: The rows, all as wide as `names`.
    lines: NDArray[np.intp]  #: The line on which each row begins.
    skipped: dict[int, str]  #: Titles and comments, by line.
    sample: list[list[str]]  #: The cells of the first rows.


def find_layout(text: str, header: bool | None, separator: str | None = None) -> Layout:
    """Find the table in a text, and account for every line."""
    lines = text.split("\n")
    separator = separator or _choose_separator(lines, header)
    if separator == " ":
        lines = single_spaced(text).split("\n")
    sample = _sample(lines, separator)
    if not sample:
        list(filled_rows(lines, separator))  # Raises if an open quotation mark is the cause.
        raise ValueError("it is empty")
    width, _ = _usual_width(sample)
    if width == 1:  # pandas writes "" for a missing value that has its line to itself.
        lines = ["n/a" if line == '""' else line for line in lines]
        sample = _sample(lines, separator)

    # The first row, and the names.
    position = first_row(sample, width)
    first, below = sample[position], sample[position + 1 :]
    if header is not False and (above := names_above(lines, sample, position, separator)):
        first, below, header = above, sample[position:], True
    if header is None:
        header = is_header(first, below)
    names = [tidy(name) for name in first.cells] if header else [""] * len(first.cells)

    # Everything below must fit.
    titles = {index + 1: line for index, line in enumerate(lines[: first.start])}
    skipped = {number: line for number, line in titles.items() if line.strip(f"{separator} \t")}
    start = first.stop if header else first.start
    body, numbers, comments = _fit_rows(lines, start, separator, names, first)
    rows = below if header else [first, *below]
    return Layout(separator, names, body, numbers, skipped | comments, [row.cells for row in rows])


def _sample(lines: list[str], separator: str) -> list[Row]:
    """Return the first rows that are neither blank nor comments."""
    rows: list[Row] = []
    with suppress(ValueError):  # An open quotation mark is refused with the rest of the rows.
        for row in filled_rows(lines, separator):
            if not f"{lines[row.start]} ".startswith("# "):
                rows.append(row)
            many = len(rows) >= _LEAST_SAMPLE_ROWS and len(rows) * len(row.cells) > _SAMPLE_CELLS
            if many or len(rows) == _SAMPLE_ROWS:
                break
    return rows


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """Return the commonest width and its count. Later rows win ties, since titles come first."""
    voters = list(dropwhile(lambda row: row.cells[0].startswith("#"), rows)) or rows
    return Counter(len(row.cells) for row in reversed(voters)).most_common(1)[0]


def _choose_separator(lines: list[str], header: bool | None) -> str:
    """Choose the tab, semicolon or comma that gives the most rows one width, or else spaces."""
    samples = {separator: _sample(lines, separator) for separator in "\t;,"}
    if not any(samples.values()):
        return " "
    shapes = {separator: _usual_width(rows) for separator, rows in samples.items() if rows}
    votes = {separator: count for separator, (width, count) in shapes.items() if width > 1}
    best = max(votes, key=votes.__getitem__, default=next(iter(shapes)))
    last = samples[best][-1]

    # Spaces also stand within cells, so they separate only where that brings numbers to light.
    words = lines[last.start].split()
    if not votes:
        return " " if len(words) > 1 and any(map(is_number, words)) else "\t"
    if len(words) > 1 and any(map(is_text, last.cells)) and not any(map(is_text, words)):
        return " "
    shown = [line.strip() for line in lines[: last.stop] if line.strip()]
    if best == "," and _is_one_column(shown, header):
        return "\t"
    return best


def _is_one_column(lines: list[str], header: bool | None) -> bool:
    """Tell whether the commas are the decimal commas of a single column."""
    above = list(takewhile(is_text, lines))
    values = [line for line in lines[len(above) :] if line not in MISSING]
    if not values or any("," in name for name in above[-1:]):
        return False
    if not all(is_number(value) and "." not in value for value in values):
        return False
    # None of 2, -0,5 and 2,05 can be two numbers.
    for line in lines[len(above) :]:
        if "," not in line or line.startswith("-0,") or line.partition(",0")[2][:1].isdigit():
            return True
    if header is None:  # A line of text above may be the name of one column or the title of two.
        raise ValueError(
            f"{values[0]!r} could be one number with a decimal comma, or two numbers. Use "
            "decimal points if it is one, and put a name above each column if it is two"
        )
    return header and bool(above)


def _fit_rows(
    lines: list[str], start: int, separator: str, names: list[str], first: Row
) -> tuple[str, NDArray[np.intp], dict[int, str]]:
    """Return the rows from ``lines[start]`` on, the line of each, and the comments among them."""
    width = len(names)
    least = first.extent if any(names) else width  # Unnamed cells at the end may be left off.
    kept = plainly_fit(lines, separator, width)
    kept[:start] = False
    # In one column, or among spaces, any text fits. A comment is then known by its opening alone.
    opening = ("# ",) if width == 1 or separator == " " else ()
    if opening:
        kept &= ~np.fromiter(map(str.startswith, lines, repeat(opening)), bool)

    # Only the lines that do not plainly fit are read one by one.
    comments: dict[int, str] = {}
    done = start
    for index in np.flatnonzero(~kept).tolist():
        if index < done:
            continue
        row = row_at(lines, index, separator)
        done = row.stop
        fits = len(row.cells) >= least and row.extent <= width
        if lines[index].startswith(opening) or (lines[index].startswith("#") and not fits):
            comments[index + 1] = lines[index]
            done = index + 1
        elif fits and any(row.cells):
            kept[index], kept[index + 1 : done] = True, False
            cells = [*row.cells, *[""] * width][:width]
            lines[index] = separator.join('"{}"'.format(cell.replace('"', '""')) for cell in cells)
        elif any(row.cells):
            raise ValueError(
                f"line {index + 1} has {len(row.cells)} cells, but line {first.start + 1} has "
                f"{width}. Write n/a for a missing value, and put quotes around text that holds "
                "the separator"
            )
    return "\n".join(compress(lines, kept.tobytes())), np.flatnonzero(kept) + 1, comments


def first_row(sample: list[Row], width: int) -> int:
    """Return the position of the first row that fits the table. The rows above it are titles.

    A title has another number of cells than the table, or fills one where the table has several.
    Rows that fit are titles only above a plain header: the first row of words over data, if it
    names those data. Even then, each must leave some of the data unnamed or stand apart. A table
    of words alone has no plain header, so its title must stand apart.
    """
    reach = max(row.extent for row in sample if len(row.cells) == width)

    def fits(row: Row) -> bool:
        if not any(map(is_text, row.cells)):  # Numbers are never a title.
            return True
        several = sum(map(bool, row.cells)) > 1 or row.extent == reach
        return several and len(row.cells) >= reach and row.extent <= width

    fitting = [position for position, row in enumerate(sample) if fits(row)] or [0]
    compact = any(row.stop == following.start for row, following in pairwise(sample))
    for count, (position, below) in enumerate(pairwise(fitting)):
        names, data = sample[position], sample[below]
        if not _is_words(names) or _is_words(data):
            continue
        above = [(sample[each], sample[each + 1]) for each in fitting[:count]]
        for row, following in above:
            apart = row.cells[0].startswith("#") or (row.stop < following.start and compact)
            if not any(map(is_text, row.cells)) or (_covers(row, data) and not apart):
                return fitting[0]
        return position if _covers(names, data) else fitting[0]
    return _below_only_blank(sample, fitting)


def _below_only_blank(sample: list[Row], fitting: list[int]) -> int:
    """Among words alone, a first line that stands above the only blank line is a title."""
    rows = [sample[position] for position in fitting]
    if len(rows) < 3 or not all(map(_is_words, rows)):
        return fitting[0]
    apart = [row.stop < following.start for row, following in pairwise(sample[fitting[0] :])]
    return fitting[1] if apart[0] and not any(apart[1:]) else fitting[0]


def names_above(lines: list[str], sample: list[Row], position: int, separator: str) -> Row | None:
    """Return the header that NumPy or R writes, in a shape of its own, above the first row."""
    first, above = sample[position], sample[position - 1]
    line = lines[first.start - 1] if first.start else ""
    only_numbers = not any(map(is_text, first.cells))
    if line.startswith("# ") and only_numbers:  # NumPy's header is a comment.
        cells = row_at([line[2:]], 0, separator).cells
        if len(cells) == len(first.cells) and all(cell[:1].isalpha() for cell in cells):
            return Row(first.start - 1, first.start, cells)
    if above.stop != first.start or line.startswith("#") or sum(map(bool, above.cells)) < 2:
        return None
    if _is_words(first) and not all(map(_is_words, sample[position - 1 :])):
        return None  # The first row is plainly the header: there are numbers below or above it.

    # R leaves out the name of its row names, which it quotes or which count from 1.
    one_short = len(above.cells) == len(first.cells) - 1
    quoted = line.startswith('"') and lines[first.start].startswith('"')
    counted = _rise([row.cells[0] for row in sample[position:]]) == (1, 1)
    if one_short and _is_words(above) and (quoted or counted):
        return above._replace(cells=["", *above.cells])
    if separator == " " and only_numbers and not one_short:
        return None  # Among spaces, any title has several cells.
    raise ValueError(
        f"line {above.start + 1} has {above.extent} cells and line {first.start + 1} has "
        f"{len(first.cells)}. Give every column a name, or leave a blank line under a title"
    )


def is_header(first: Row, below: list[Row]) -> bool:
    """Tell whether the first row holds names, and refuse it if it could be names or data."""
    numbers = list(filter(is_number, first.cells))
    rise = _rise(numbers)
    if any(map(is_text, first.cells)):
        # Whole numbers may be names, as in id,1,2, unless the next row is of the same kind.
        kinds = [list(map(is_text, row.cells)) for row in [first, *below[:1]]]
        like_data = numbers and kinds[1:] == kinds[:1] and rise not in _COUNTING
        if all(map(str.isdigit, numbers)) and not like_data and "n/a" not in first.cells:
            return True
    elif rise is None or not below:
        return False
    else:
        # Whole numbers that rise evenly may be names: years, or numbers above fractions.
        columns = filter(any, zip_longest(*(row.cells for row in below), fillvalue=""))
        fractions = [any(map(_is_fraction, column)) for column in columns]
        unlike = len(numbers) > 2 and all(fractions)
        if rise == (0, 1) and (unlike or not first.cells[0]):
            return True  # pandas numbers the columns that have no names.
        if not (unlike or rise in _YEARS or (rise in _COUNTING and any(fractions))):
            return False
    raise ValueError(
        f"line {first.start + 1} could be column names or data. Put a name, in letters, above "
        "every column"
    )


def _is_words(row: Row) -> bool:
    return all(is_text(cell) for cell in row.cells if cell)


def _covers(names: Row, data: Row) -> bool:
    """Tell whether each cell has a name above it. Row numbers and notes at the end need none."""
    inside = zip(names.cells[1 : names.extent], data.cells[1:], strict=False)
    beyond = data.cells[names.extent :]
    return all(name for name, cell in inside if cell) and not any(map(is_number, beyond))


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not cell.lstrip("-").isdigit()


def _rise(cells: list[str]) -> tuple[int, int] | None:
    """Return the start and the step of whole numbers that rise evenly, and None for all else."""
    if not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return None
    steps = {int(later) - int(earlier) for earlier, later in pairwise(cells)}
    return (int(cells[0]), min(steps)) if len(steps) == 1 and min(steps) > 0 else None


def row_at(lines: list[str], start: int, separator: str) -> Row:
    """Return the row that begins at ``lines[start]``."""
    line = lines[start]
    if '"' not in line:  # The csv module limits a cell's length, and a wide row may be one cell.
        return Row(start, start + 1, [cell.strip() for cell in line.split(separator)])
    # The reader runs past the last line only if a quotation mark is still open.
    rest = (f"{lines[index]}\n" for index in range(start, len(lines) + 1))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
    try:
        cells = next(reader)
    except (IndexError, csv.Error):
        raise ValueError(
            f"a quotation mark on line {start + 1} is never closed, or a cell there is longer than "
            f"the limit of {csv.field_size_limit():,} characters"
        ) from None
    return Row(start, start + reader.line_num, [cell.strip() for cell in cells])


def filled_rows(lines: list[str], separator: str) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    start = 0
    while start < len(lines):
        row = row_at(lines, start, separator)
        start = row.stop
        if any(row.cells):
            yield row


def plainly_fit(lines: list[str], separator: str, width: int) -> NDArray[np.bool_]:
    """Mark the lines that are filled, have `width` cells, and leave no quotation mark open."""
    padding = f'{separator}" \t\u00a0'
    plain = np.fromiter(map(bool, map(str.strip, lines, repeat(padding))), bool)
    if any(map(contains, lines, repeat('"'))):
        quoted_cell = rf'"(?<![^{separator}\n]"){_INSIDE_QUOTES}"'
        lines = re.sub(quoted_cell, "", "\n".join(lines)).split("\n")
        plain &= ~np.fromiter(map(contains, lines, repeat('"')), bool)
    plain &= np.fromiter(map(str.count, lines, repeat(separator)), np.intp) == width - 1
    return plain


def single_spaced(text: str) -> str:
    """Leave one space between the cells of each line, and none around them. Quoted text stays."""
    parts = re.split(r'("(?<!\S")[^"]*+(?:""[^"]*+)*+")', text) if '"' in text else [text]
    bare = "\0".join(parts[::2]).replace("\t", " ")  # No table holds a NUL of its own.
    while "  " in bare:
        bare = bare.replace("  ", " ")
    parts[::2] = bare.replace("\n ", "\n").replace(" \n", "\n").strip(" ").split("\0")
    return "".join(parts)


def keep_quotes_among_tabs(text: str, *, bids: bool) -> str:
    """Escape the quotation marks that are part of a cell, such as those of reported speech.

    They are so in BIDS, and wherever every line has the same number of tabs, unless the text opens
    with a quotation mark and so comes from a program that quotes.
    """
    if '"' not in text or "\t" not in text:
        return text
    if not bids:
        lines = text[text.rfind("\n", 0, text.index("\t")) + 1 :].split("\n")
        if lines[0].startswith('"') or len({line.count("\t") for line in lines if line}) > 1:
            return text
    return _HALF_QUOTED.sub(lambda cell: '"{}"'.format(cell[0].replace('"', '""')), text)
