"""What the neurobasis libraries share: linear algebra, folds, tables, saved results, reports."""

from typing import TYPE_CHECKING

from .lazy import lazy_exports

if TYPE_CHECKING:
    from . import archive, folds, images, inference, linalg, optimize, report, tables
    from .archive import Saveable, load
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Saveable",
    "archive",
    "folds",
    "images",
    "inference",
    "linalg",
    "load",
    "optimize",
    "report",
    "tables",
]
