"""Permutation p-values, corrections for many tests, and the test of a group's measures.

A test whose statistic is not finite, observed or in any draw, gets the p-value NaN. Leaving out
just the failed draws would bias the test, since failure can depend on the permutation.
"""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .design import formula_columns, formula_terms, formula_variables
    from .group import GroupTestResult, group_test
    from .p_values import fdr_p_values, max_statistic_p_values, permutation_p_values
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "GroupTestResult",
    "fdr_p_values",
    "formula_columns",
    "formula_terms",
    "formula_variables",
    "group_test",
    "max_statistic_p_values",
    "permutation_p_values",
]
