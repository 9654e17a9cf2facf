"""Which factors a figure shows, and in which colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.checks import check_integer


def choose_factors(
    factors: int | Sequence[int] | None, strengths: NDArray[Any], limit: int | None
) -> list[int]:
    """Check the factors that the caller named; by default take the `limit` strongest."""
    if factors is None:
        return sorted(np.argsort(-strengths, kind="stable")[:limit].tolist())
    named = np.atleast_1d(factors).tolist()
    if not named:
        raise ValueError("factors is empty; give at least one factor's number.")
    return [check_integer("factors", k, minimum=0, maximum=len(strengths) - 1) for k in named]


def factor_color(factor: int) -> str:
    """Return the colour that a factor has in every figure."""
    return f"C{factor % 10}"
