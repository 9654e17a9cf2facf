"""Tables of participants: which row describes which fitted recording, and what a formula uses."""

import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.tables import find_column, label_column, read_table

ID = "participant_id"
SESSION = "session"
# More different numbers than this are hardly the names of classes, unless they count them.
_MOST_NUMBERED_CLASSES = 5


@dataclass(frozen=True, eq=False)
class Design:
    """The arguments of ``group_test``: a row for each fitted recording, and whose it is."""

    table: pd.DataFrame
    formula: str
    within: Any


def read_participants(source: Any, text: Sequence[str] = ()) -> pd.DataFrame:
    """Read a table of participants, with its identifiers and the columns ``text`` as text."""
    # In BIDS, NA is a label. In other tables it is R's missing value, and must not become a group.
    bids = isinstance(source, str | os.PathLike) and Path(source).suffix == ".tsv"
    table = read_table(source, text=[ID, SESSION, "session_id", *text], bids=bids)
    if table.empty:
        raise ValueError(f"{_source(table)} has no rows. Give one row for each participant.")
    return table


def check_design(participants: Any, ids: Sequence[Hashable], formula: str, within: Any) -> Design:
    """Give each recording its row of ``participants``, with its person and session."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'arm + age'; found {formula!r}.")
    table = _rows_of(participants, ids)

    # Names such as sub-01_ses-pre say whose recording it is, and from which session.
    for column, key in (ID, "sub"), (SESSION, "ses"):
        labels = [entity(key, name) for name in ids]
        if all(labels) and column_like(table, column) is None:
            table[column] = labels
    if within is None and (people := column_like(table, ID)) is not None:
        repeated = table[people][table[people].duplicated()]
        if len(repeated):
            raise ValueError(
                f"Participant {repeated.iloc[0]} has several recordings, which are not "
                f"independent. Give within={ID!r}."
            )

    if (sessions := column_like(table, SESSION)) is not None:
        table[SESSION] = table[sessions]
    if isinstance(within, str) and within not in table.index.names:
        within = label_column(table, within)
    return Design(table, formula, within)


def names_in(formula: str) -> list[str]:
    """Return the words and the `quoted names` of a formula, of which some name columns."""
    found = re.findall(r"`([^`]+)`|([^\W\d]\w*)(?![\w(])", formula)
    return list(dict.fromkeys(quoted or word for quoted, word in found))


def column_like(table: pd.DataFrame, name: str) -> Any:
    """Return the table's own spelling of a column, or None. BIDS calls sessions ``session_id``."""
    with suppress(ValueError):
        return find_column(table, name)
    return column_like(table, "session_id") if name == SESSION else None


def entity(key: str, name: Hashable) -> str:
    """Return the label of the last ``key-label`` in a name or path, or nothing."""
    found: list[str] = re.findall(rf"(?<![a-z0-9]){key}-([a-z0-9]+)", str(name), re.IGNORECASE)
    return found[-1] if found else ""


def file_names(paths: Sequence[Hashable]) -> list[str]:
    """Name paths by their files or else their folders, whichever tells them apart."""
    files = [Path(str(path)) for path in paths]
    stems = [Path(file.name.removesuffix(".gz")).stem for file in files]
    folders = [file.parent.name for file in files]
    whole = [str(path) for path in paths]
    return next((each for each in (stems, folders) if len(set(each)) == len(files)), whole)


def is_measure(labels: Collection[Any], *, nested: bool) -> bool:
    """Whether labels are a quantity such as age, and not the numbers of a few classes."""
    try:
        distinct = np.unique(np.asarray(list(labels), dtype=float))
    except ValueError:
        return False
    if len(distinct) <= 2 or any(isinstance(label, str) for label in labels):
        return False
    if 2 * len(distinct) > len(labels) or (distinct % 1).any():
        return True
    # Nested groups, such as families, are many and may have any numbers.
    counted = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    return len(distinct) > _MOST_NUMBERED_CLASSES and not (counted or nested)


def rows_by_name(table: pd.DataFrame, ids: Sequence[Hashable]) -> list[int | None]:
    """Find each recording's row by participant and, if both sides name one, by session."""
    label_column(table, ID)  # refuses blanks, with their lines
    listed = [[_key(name) for name in table[find_column(table, ID)]]]
    wanted = [[_key(name) for name in ids]]
    if not set(wanted[0]) <= set(listed[0]):  # The names are paths, or hold a session too.
        pairs = zip(ids, file_names(ids), strict=True)
        wanted = [[_key(entity("sub", name) or short) for name, short in pairs]]
    sessions = column_like(table, SESSION)
    if sessions is not None and all(entity("ses", name) for name in ids):
        listed.append([_key(name) for name in table[sessions]])
        wanted.append([_key(entity("ses", name)) for name in ids])
    wanted = [_as_listed(own, known) for own, known in zip(wanted, listed, strict=True)]

    keys = list(zip(*wanted, strict=True))
    rows: dict[tuple[str, ...], int] = {}
    for row, key in enumerate(zip(*listed, strict=True)):
        if rows.setdefault(key, row) != row and key in keys:
            raise ValueError(
                f"{_source(table)} lists {table[find_column(table, ID)].iloc[row]!r} again in line "
                f"{table.index[row]}. Give each participant one row: repeated recordings are not "
                "independent subjects. Sessions need a formula, a column 'session' and names such "
                "as sub-01_ses-pre."
            )
    return [rows.get(key) for key in keys]


def require_rows(table: pd.DataFrame, ids: Sequence[Hashable]) -> list[int]:
    """Return :func:`rows_by_name`, and refuse a recording that has no row."""
    rows = rows_by_name(table, ids)
    if None in rows:
        first = ", ".join(map(str, table[find_column(table, ID)].iloc[:3]))
        raise ValueError(
            f"Subject {ids[rows.index(None)]!r} has no row in {_source(table)}, whose {ID} begins "
            f"with {first}. Add it, or spell the two alike (in Python, with subject_ids=)."
        )
    return [row for row in rows if row is not None]


def _rows_of(participants: Any, ids: Sequence[Hashable]) -> pd.DataFrame:
    """Return a copy of the table with one row for each recording, in their order."""
    if participants is None:
        return pd.DataFrame(index=range(len(ids)))
    table = pd.DataFrame(participants) if isinstance(participants, dict) else participants
    if not isinstance(table, pd.DataFrame):
        table = read_participants(table)
    named = list(ids) != list(range(len(ids)))
    # A file's index is its line numbers, which are no names.
    numbered = "source" in table.attrs and pd.api.types.is_integer_dtype(table.index)
    if named and not numbered and not isinstance(table.index, pd.RangeIndex):
        if table.index.is_unique and set(ids) <= set(table.index):
            return table.loc[list(ids)].copy()
        if table.index.name == ID:
            table = table.reset_index()
    # Where both sides have names, going by position could pair the wrong people in silence.
    if named and column_like(table, ID) is not None:
        return table.iloc[require_rows(table, ids)].copy()
    if len(table) != len(ids):
        raise ValueError(
            f"participants has {len(table)} rows and does not name the {len(ids)} fitted subjects. "
            f"Give one row for each in their order, or a column {ID} with their subject_ids."
        )
    if Counter(table.index) == Counter(ids) and list(table.index) != list(ids):
        # Such an index may as well be the row numbers of a table that has been sorted.
        raise ValueError(
            "participants is indexed by the subjects' numbers, in another order. Call sort_index() "
            "to go by those numbers, or reset_index(drop=True) to go by position."
        )
    return table.copy()


def _as_listed(names: list[str], listed: list[str]) -> list[str]:
    """A spreadsheet saves 007 as 7. That stands for a name if no other has the same number."""
    numbers = {name: re.sub(r"^0+(?=\d+$)", "", name) for name in names}
    counts, known = Counter(numbers.values()), set(listed)
    return [name if name in known or counts[numbers[name]] > 1 else numbers[name] for name in names]


def _key(name: Hashable) -> str:
    return str(name).strip().lower().removeprefix("sub-").removeprefix("ses-")


def _source(table: pd.DataFrame) -> str:
    return str(table.attrs.get("source", "participants"))
