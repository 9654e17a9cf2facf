"""What the text of a cell means: nothing, a number, a date, a duration, or text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

#: What is missing among text in a BIDS table, among text in other tables, and among numbers.
BIDS_GAPS = frozenset({"", "n/a"})
GAPS = BIDS_GAPS | {"N/A", "N/a", "NA", "NaN", "nan", "-nan", "NAN", "#N/A"}
MISSING = GAPS | {"."}
_PLAIN_INTEGERS = re.compile(r"(?:(?:0|-?[1-9][0-9]{0,14})\n)*+")
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_MARK_NAMES = {".": "point", ",": "comma"}
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_IDENTIFIER = re.compile(r"0\d+|\d+[eE]\d+|[+-]?\d{16,}")

_STANDARD = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?")
_CLOCK = r"(?P<clock>,?[ T]\d{1,2}:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"(?P<year>\d{{4}})[-/.](?P<a>\d\d?)[-/.](?P<b>\d\d?){_CLOCK}")
_YEAR_LAST = re.compile(rf"(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?P<year>\d{{4}}){_CLOCK}")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED = re.compile(
    rf"(\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d{{4}}{_CLOCK}", flags=re.IGNORECASE
)
#: Excel's d-mmm-yy. Its two-digit years stand for 1930 to 2029.
_EXCEL = re.compile(rf"(\d\d?-{_MONTH}-)(?P<year>\d\d){_CLOCK}", flags=re.IGNORECASE)
_OFFSET = re.compile(r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)$")
_DURATION = re.compile(r"-?\d+ days?|(-?\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d(\.\d+)?")
_SPELLINGS = "Write dates as 2024-03-31 or 2024-03-31 14:30, and durations as 01:30:00"


def _number_pattern(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}\u00a0\u202f]\d{{3}})+)"
    fraction = rf"({whole}([{mark}]\d*)?|[{mark}]\d+)"
    return re.compile(rf"[+\-\u2212]?({fraction}(e[+\-\u2212]?\d+)?|inf|infinity)", re.IGNORECASE)


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


_PLAIN = {
    mark: str.maketrans({mark: ".", other: None, "\u00a0": None, "\u202f": None, "\u2212": "-"})
    for mark, other in (".,", ",.")
}


class CellError(ValueError):
    """A cell's text cannot be read. The caller knows which column and line it came from."""

    def __init__(self, text: object, problem: str) -> None:
        super().__init__(text, problem)
        self.text, self.problem = text, problem


def is_number(text: str) -> bool:
    """Tell whether text is a number, with either decimal mark."""
    return any(pattern.fullmatch(text) for pattern in _NUMBERS.values())


def is_text(text: str) -> bool:
    """Tell whether a cell is neither missing nor a number."""
    return text not in MISSING and not is_number(text)


def are_plain_integers(texts: Sequence[str]) -> bool:
    """Tell whether all are whole numbers that would be spelled the same again."""
    lines = "\n".join([*texts, ""])
    return lines.count("\n") == len(texts) and _PLAIN_INTEGERS.fullmatch(lines) is not None


def has_identifier(texts: Iterable[str]) -> bool:
    """Tell whether some digits would lose something as a number, as 007 or 1E2 would."""
    return any(map(_IDENTIFIER.fullmatch, texts))


def decimal_marks(texts: Iterable[str]) -> dict[str, str]:
    """Return each decimal mark that some number proves to be in use, with the first such number."""
    proofs: dict[str, str] = {}
    for text in texts:
        if "." in text or "," in text:
            marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]
            if len(marks) == 1:
                proofs.setdefault(marks[0], text)
    return proofs


def parse_numbers(texts: Sequence[str], usual_mark: str | None = ".") -> list[float]:
    """Read the cells of one column, which share a decimal mark; missing cells give NaN.

    A value such as 1,234 is read as the column's other values prove. Failing that, it is read as
    a fraction if its mark is `usual_mark`, and refused otherwise.
    """
    characters = "".join(filterfalse(MISSING.__contains__, texts))
    if usual_mark and re.fullmatch(f"[0-9eE+{usual_mark}-]*", characters):
        with suppress(ValueError):  # Nothing is ambiguous, so float() is check enough.
            return [float("nan" if text in MISSING else text.replace(",", ".")) for text in texts]
    for text in texts:
        if is_text(text):
            raise CellError(text, "is not a number")
    proofs = decimal_marks(texts)
    if len(proofs) > 1:
        (_, first), (mark, second) = proofs.items()
        raise CellError(
            second, f"has a decimal {_MARK_NAMES[mark]}, unlike {first!r} above it. Use one mark"
        )
    if not proofs:
        for text in filter(_AMBIGUOUS.fullmatch, texts):
            if text[-4] != usual_mark:
                raise CellError(
                    text,
                    "could be a fraction or a number of thousands. Save the table with commas "
                    "between columns, decimal points and no thousands marks",
                )
    plain = _PLAIN[next(iter(proofs), usual_mark or ".")]
    return [float("nan" if text in MISSING else text.translate(plain)) for text in texts]


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run, or a reader take as missing."""
    return f"'{text}" if _needs_guard(text) else text


def unguard(text: str) -> str:
    """Undo :func:`guard`."""
    return text[1:] if text.startswith("'") and _needs_guard(text[1:]) else text


def _needs_guard(text: str) -> bool:
    if _FORMULA.match(text):
        return not is_number(text) or text[-1].isalpha()
    return text != "" and text.lstrip("'") in GAPS


def tidy(text: str) -> str:
    """Return a label without stray spaces, its guard, or accents stored apart from letters."""
    return unicodedata.normalize("NFC", unguard(text.strip()))


def name_key(name: object) -> str:
    """Return what two spellings of one column name have in common.

    Parameters
    ----------
    name : object
        A column's name.

    Returns
    -------
    str
        In lower case, with single spaces, also for underscores.
    """
    folded = unicodedata.normalize("NFKC", str(name)).casefold()
    return " ".join(folded.replace("_", " ").split())


def parse_times(texts: Sequence[str]) -> NDArray[Any]:
    """Read one column's cells as ``timedelta64`` or ``datetime64``, in UTC if they have offsets."""
    if _DURATION.fullmatch(texts[0]):
        for text in texts:
            if not _DURATION.fullmatch(text):
                raise CellError(text, f"is not a duration, unlike {texts[0]!r}. {_SPELLINGS}")
        return np.asarray(pd.to_timedelta(list(texts)))
    if all(map(_STANDARD.fullmatch, texts)):
        with suppress(ValueError):  # The invalid date is named below.
            return np.asarray(pd.to_datetime(list(texts), format="ISO8601"))
    for text in texts:
        if bool(_OFFSET.search(text)) != bool(_OFFSET.search(texts[0])):
            raise CellError(text, f"and {texts[0]!r} must both have a time zone, or neither")
    day_first = _is_day_first(texts)
    standard = pd.Series([_year_first(text, day_first) for text in texts])
    times = pd.to_datetime(standard, format="ISO8601", utc=True, errors="coerce")
    if times.isna().any():  # Month names and twelve-hour clocks take the slow parser.
        times = pd.to_datetime(standard, format="mixed", utc=True, errors="coerce")
    if times.isna().any():
        raise CellError(texts[times.isna().argmax()], f"is not a valid date. {_SPELLINGS}")
    return np.asarray(times.dt.tz_convert(None))


def _is_day_first(texts: Sequence[str]) -> bool:
    dates = [match for text in texts if (match := _YEAR_LAST.fullmatch(text))]
    if any(int(date["a"]) > 12 for date in dates):
        return True
    if any(int(date["b"]) > 12 for date in dates):
        return False
    for date in dates:
        if date["mark"] != "." and int(date["a"]) != int(date["b"]):
            raise CellError(date[0], f"could have the day or the month first. {_SPELLINGS}")
    return True


def _year_first(text: str, day_first: bool) -> str:
    if _NAMED.fullmatch(text):
        return text
    if date := _EXCEL.fullmatch(text):
        century = "20" if date["year"] < "30" else "19"
        return f"{date[1]}{century}{date['year']}{date['clock'] or ''}"
    date = _YEAR_FIRST.fullmatch(text) or _YEAR_LAST.fullmatch(text)
    if date is None:
        raise CellError(text, f"is not a number, a date or a duration. {_SPELLINGS}")
    month, day = int(date["a"]), int(date["b"])
    if day_first and date.re is _YEAR_LAST:
        month, day = day, month
    if month > 12:  # pandas would swap the day and the month of this one date.
        raise CellError(text, f"has no month {month}. {_SPELLINGS}")
    return f"{date['year']}-{month:02}-{day:02}{(date['clock'] or '').lstrip(',')}"
