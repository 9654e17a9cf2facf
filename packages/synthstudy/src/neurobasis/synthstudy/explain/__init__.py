"""Ask a language model to explain a figure, with your own key. Needs the ``explain`` extra.

Nothing else in neurobasis imports this, and only `Explainer.explain` sends anything.
"""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .explainer import AuditLog, Explainer, ExplainError, Explanation
    from .prompt import FigureSummary, unmatched_numbers
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "AuditLog",
    "ExplainError",
    "Explainer",
    "Explanation",
    "FigureSummary",
    "unmatched_numbers",
]
