"""The table of participants, joined to the subjects that were found."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from neurobasis.core.tables import find_column, label_column, read_table

from .layouts import Layout

_ID = "participant_id"


def label_subjects(
    layout: Layout, participants: Path | None, columns: list[str]
) -> tuple[list[Any], Any]:
    """Return the subjects' names, and their labels (n_subjects[, n_levels]) or None."""
    n = len(layout.images)
    if participants is None and columns:
        participants = layout.folder / "participants.tsv" if layout.folder else None
        if participants is None or not participants.exists():
            raise ValueError("--groups needs a table of the participants; give --participants.")
    if participants is None:
        return layout.ids or list(range(n)), None
    table = read_table(participants, text=[_ID, *columns])
    label_column(table, _ID)  # refuses blanks, with their lines
    names = [str(name).strip() for name in table[find_column(table, _ID)]]
    rows: dict[str, int] = {}
    for row, name in enumerate(names):
        if rows.setdefault(_key(name), row) != row:
            raise ValueError(
                f"{participants} lists {name!r} again in line {table.index[row]}. Give each "
                "participant one row: repeated recordings are not independent subjects."
            )
    if layout.ids is None and len(names) != n:
        raise ValueError(
            f"{participants} has {len(names)} rows, but the stack has {n} maps. Give one row for "
            "each map, in the same order."
        )
    ids = layout.ids or names
    # A spreadsheet saves 007 as 7. That stands for a subject if no other has the same number.
    numbers = [re.sub(r"^0+(?=\d+$)", "", _key(name)) for name in ids]
    for name, number in zip(ids, numbers, strict=True):
        if number in names and numbers.count(number) == 1:
            rows.setdefault(_key(name), rows[number])
    if missing := [name for name in ids if _key(name) not in rows]:
        raise ValueError(
            f"Subject {missing[0]!r} has no row in {participants}, whose {_ID} begins with "
            f"{', '.join(names[:3])}. Add it, or spell the two alike."
        )
    table = table.iloc[[rows[_key(name)] for name in ids]]
    labels = [label_column(table, column).astype(object) for column in columns]
    return ids, np.column_stack(labels) if len(labels) > 1 else next(iter(labels), None)


def _key(name: str) -> str:
    return name.lower().removeprefix("sub-")
