"""Intervals from profiles of a likelihood or a posterior.

A *profile* is an array (2, points): values of one parameter in increasing order, and at each the
root of twice the drop in log posterior, with all other parameters refitted. That root counts
standard deviations, so an interval spans the values at which it is below a normal quantile.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from neurobasis.core.typing import FloatArray

#: A value, and its root.
Point: TypeAlias = tuple[float, float]


def join_walks(walks: Sequence[Sequence[Point]]) -> FloatArray:
    """Make one profile of the walks from each peak. Where they overlap, the better fit counts."""
    branches = [np.array(sorted(walk)).T for walk in walks]
    values = np.unique(np.concatenate([own for own, _ in branches]))
    roots = [np.interp(values, own, root, left=np.inf, right=np.inf) for own, root in branches]
    return np.array([values, np.min(roots, axis=0)])


def interval(profile: FloatArray, deviations: float) -> tuple[float, float]:
    """Return the least and the greatest value at which a profile is within some deviations."""
    values, roots = profile
    inside = np.flatnonzero(roots <= deviations)
    if not len(inside) or np.isnan(values).any():
        return math.nan, math.nan
    limits = []
    for last, beyond in ((inside[0], inside[0] - 1), (inside[-1], inside[-1] + 1)):
        pair = [last, beyond] if 0 <= beyond < len(values) else [last]
        limits.append(float(np.interp(deviations, roots[pair], values[pair])))
    return limits[0], limits[1]
