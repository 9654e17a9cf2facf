"""Tables of confounds, as the commands take them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from neurobasis.core.images import expand_paths, natural_key
from neurobasis.core.tables import read_table


def read_confounds(paths: list[Path], columns: str | None, bold: list[Path]) -> list[Any]:
    """Return a table, or its path, for each file that ``paths`` stand for."""
    files = [file for path in paths for file in expand_paths(path, (".tsv", ".csv", ".txt"))]
    if len(files) > len(paths) and bold != sorted(bold, key=natural_key):
        raise ValueError(
            "--confounds is a pattern, taken in natural order (run2 before run10), but the images "
            "are in another order. Quote the images' pattern too, or repeat --confounds."
        )
    return [confound_columns(file, columns) if columns else file for file in files]


def confound_columns(file: Path, columns: str, optional: Sequence[str] = ()) -> Any:
    """Read the columns that match comma-separated patterns, and any ``optional`` ones."""
    table = read_table(file)
    chosen: list[Any] = []
    for pattern in [*filter(None, map(str.strip, columns.split(","))), *optional]:
        names = [name for name in table if fnmatchcase(str(name).lower(), pattern.lower())]
        if not names and pattern not in optional:
            known = ", ".join(map(str, table.columns[:12]))
            raise ValueError(
                f"--confound-columns {pattern!r} matches no column of {file}, "
                f"which begins with: {known}."
            )
        chosen += names
    return table[list(dict.fromkeys(chosen))]
