"""Known-truth simulation studies with paired comparisons and an error on every number."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting, sources
    from ._engine.calls import batched
    from ._engine.collect import Moments
    from ._engine.plan import Plan
    from ._inference.comparison import Comparison, compare
    from ._inference.decomposition import BiasVariance, bias_variance
    from ._inference.effects import factor_effects
    from ._inference.minimum import Minimum, bootstrap_minimum
    from ._inference.performance import performance
    from ._inference.power import PowerSearch, solve_power
    from ._inputs.design import factorial, one_at_a_time
    from ._math.intervals import Interval, mean_interval, replicates_needed, wilson_interval
    from ._models.results import Results, read_store
    from ._models.study import Replay, Study
    from ._report.estimates import report_estimates
    from ._report.tables import to_latex, to_markdown
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "BiasVariance",
    "Comparison",
    "Interval",
    "Minimum",
    "Moments",
    "Plan",
    "PowerSearch",
    "Replay",
    "Results",
    "Study",
    "batched",
    "bias_variance",
    "bootstrap_minimum",
    "compare",
    "factor_effects",
    "factorial",
    "mean_interval",
    "one_at_a_time",
    "performance",
    "plotting",
    "read_store",
    "replicates_needed",
    "report_estimates",
    "solve_power",
    "sources",
    "to_latex",
    "to_markdown",
    "wilson_interval",
]
