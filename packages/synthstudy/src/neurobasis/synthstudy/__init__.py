"""Known-truth simulation studies with paired comparisons and an error on every number."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting, sources
    from .comparison import Comparison, compare
    from .decomposition import BiasVariance, bias_variance
    from .engine.calls import batched
    from .engine.design import factorial, one_at_a_time
    from .engine.plan import Plan
    from .minimum import Minimum, bootstrap_minimum
    from .reporting.estimates import report_estimates
    from .reporting.markup import to_latex, to_markdown
    from .results import Results, read_store
    from .stats.intervals import Interval, mean_interval, wilson_interval
    from .stats.moments import Moments
    from .stats.sizes import replicates_needed
    from .study import Replay, Study
    from .summary import performance
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "BiasVariance",
    "Comparison",
    "Interval",
    "Minimum",
    "Moments",
    "Plan",
    "Replay",
    "Results",
    "Study",
    "batched",
    "bias_variance",
    "bootstrap_minimum",
    "compare",
    "factorial",
    "mean_interval",
    "one_at_a_time",
    "performance",
    "plotting",
    "read_store",
    "replicates_needed",
    "report_estimates",
    "sources",
    "to_latex",
    "to_markdown",
    "wilson_interval",
]
