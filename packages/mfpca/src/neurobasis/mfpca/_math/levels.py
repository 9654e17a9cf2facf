"""The division of the components' variance between groups and their curves.

The evidence keeps few components at each level. Where groups differ along a direction that only
the curves' components span, those components take that variance too, and come out too large. So
with the functions fixed, each level may vary along the components of both, and the covariance of
its factors is estimated anew.
"""

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca._math.conditioning import normal_equations, second_moments, solve_factors
from neurobasis.mfpca._math.statistics import Statistics
from neurobasis.mfpca._math.tuning import TUNING


def divide_variance(
    data: Statistics,
    predictors: FloatArray,
    groups: IntArray,
    known: FloatArray,
    levels: list[FloatArray],
    error: FloatArray,
) -> list[FloatArray]:
    """Return new loadings for the groups and for the curves, by EM from those in `levels`.

    These and the predictors' `known` functions have the shape (channels, size, terms).
    """
    shared, own = levels
    if not shared.size + own.size:
        return levels
    kept, lent = np.sqrt([1 - TUNING.first_lent, TUNING.first_lent])
    shared, own = np.dstack([kept * shared, lent * own]), np.dstack([kept * own, lent * shared])
    last = slice(-own.shape[2], None)

    for _ in range(TUNING.dividing_steps):
        # Condition the factors on the curves.
        equations = normal_equations(data, np.dstack([known, shared, own]), error)
        factors = solve_factors(data, equations, predictors, groups, shared.shape[2])
        between = factors.group_mean.T @ factors.group_mean + factors.group_covariance.sum(axis=0)
        within = second_moments(data, factors, groups).sum(axis=0)[last, last]

        # Move their covariance into the loadings, so that the factors are white again.
        shared = shared @ np.linalg.cholesky(between / len(factors.group_mean))
        own = own @ np.linalg.cholesky(within / len(data))
    return [shared, own]
