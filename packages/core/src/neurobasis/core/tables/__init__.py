"""Tables as people save them: one reader, named columns with clear errors, and a safe writer."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .cells import name_key
    from .columns import (
        find_column,
        label_column,
        numeric_column,
        numeric_columns,
        select_columns,
        time_column,
    )
    from .reading import TableLike, describe_table, is_frame, read_table
    from .writing import write_table
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "TableLike",
    "describe_table",
    "find_column",
    "is_frame",
    "label_column",
    "name_key",
    "numeric_column",
    "numeric_columns",
    "read_table",
    "select_columns",
    "time_column",
    "write_table",
]
