"""Tables of confounds, as the commands take them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurobasis.core.images import companion_tables
from neurobasis.core.tables import read_table, select_columns


def read_confounds(paths: list[Path], columns: str | None, bold: list[Path]) -> list[Any]:
    """Return a table, or its path, for each file of ``bold``."""
    files = companion_tables(paths, bold, "--confounds")
    return [confound_columns(file, columns) if columns else file for file in files]


def confound_columns(file: Path, columns: str, optional: Sequence[str] = ()) -> Any:
    """Read the columns that match comma-separated patterns, and any ``optional`` ones."""
    return select_columns(read_table(file), columns, optional, name="--confound-columns")
