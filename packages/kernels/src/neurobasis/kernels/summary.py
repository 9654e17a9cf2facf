"""The table of a fitted response."""

import math
from collections.abc import Collection, Mapping

import pandas as pd
from scipy.special import ndtri

from neurobasis.core.checks import check_number

from .families import Kernel


def parameter_table(
    kernel: Kernel,
    free: Collection[str],
    errors: Mapping[str, float],
    active: Mapping[str, str],
    level: float,
) -> pd.DataFrame:
    """Return one row for each parameter and one for the peak time."""
    z = float(ndtri((1 + check_number("level", level, above=0, below=1)) / 2))
    status = {name: f"at {active[name]} bound" if name in active else "estimated" for name in free}
    status["peak_time"] = "derived" if free else "fixed"
    rows = []
    for name, value in (kernel.parameters | {"peak_time": kernel.peak_time}).items():
        error = errors.get(name, math.nan)
        limits = value - z * error, value + z * error
        rows.append((name, value, error, *limits, status.get(name, "fixed")))
    columns = ["parameter", "estimate", "standard_error", "lower", "upper", "status"]
    return pd.DataFrame(rows, columns=columns)
