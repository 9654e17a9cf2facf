"""Self-contained HTML reports."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .builder import Report
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = ["Report"]
