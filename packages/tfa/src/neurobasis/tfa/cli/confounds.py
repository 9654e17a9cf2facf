"""Tables of confounds, as the commands take them."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from neurobasis.core.images import expand_paths, natural_key
from neurobasis.core.tables import read_table
from neurobasis.core.tables.cells import name_key

_ENTITY = re.compile(r"([a-z0-9]+)-0*([a-z0-9]+)")
_PAIRING = ("sub", "ses", "task", "acq", "dir", "run")


def read_confounds(paths: list[Path], columns: str | None, bold: list[Path]) -> list[Any]:
    """Return a table, or its path, for each file of ``bold``: by name if possible, or in order."""
    bold = [file for path in bold for file in expand_paths(path)]
    files = [file for path in paths for file in expand_paths(path, (".tsv", ".csv", ".txt"))]
    if (paired := _paired(files, bold)) is not None:
        files = paired
    elif len(files) > len(paths) and bold != sorted(bold, key=natural_key):
        raise ValueError(
            "--confounds is a pattern, taken in natural order (run2 before run10), but the images "
            "are in another order. Quote the images' pattern too, or repeat --confounds."
        )
    return [confound_columns(file, columns) if columns else file for file in files]


def _paired(tables: list[Path], bold: list[Path]) -> list[Path] | None:
    """Return each image's table, if the entities in their names tell them all apart."""
    named = [[_entities(file) for file in files] for files in (tables, bold)]
    keys = [key for key in _PAIRING if all(key in each for side in named for each in side)]
    have, wanted = ([tuple(each[key] for key in keys) for each in side] for side in named)
    if not keys or len(set(have)) < len(have) or len(set(wanted)) < len(wanted):
        return None
    for file, values in zip(bold, wanted, strict=True):
        if values not in have:
            raise ValueError(
                f"--confounds has no table with the same {' and '.join(keys)} in its name as "
                f"{file}. Add it."
            )
    return [tables[have.index(values)] for values in wanted]


def _entities(file: Path) -> dict[str, str]:
    """Return pairs such as ``run-1`` from the names of a file and its folder."""
    return dict(_ENTITY.findall(f"{file.parent.name}/{file.name}".lower()))


def confound_columns(file: Path, columns: str, optional: Sequence[str] = ()) -> Any:
    """Read the columns that match comma-separated patterns, and any ``optional`` ones."""
    table = read_table(file)
    chosen: list[Any] = []
    for pattern in [*filter(None, map(str.strip, columns.split(","))), *optional]:
        names = [name for name in table if fnmatchcase(name_key(name), name_key(pattern))]
        if not names and pattern not in optional:
            known = ", ".join(map(str, table.columns[:12]))
            raise ValueError(
                f"--confound-columns {pattern!r} matches no column of {file}, "
                f"which begins with: {known}."
            )
        chosen += names
    return table[list(dict.fromkeys(chosen))]
