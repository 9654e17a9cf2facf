"""What the components leave out, as a smooth process of its own at each level.

Real curves have no finite rank. The evidence keeps only the components that the curves prove, and
would count the rest as error, which blunts predictions and narrows bands. So with the components
fixed, a mixture of Matérn processes is fitted beside the error, in each channel by itself.
"""

import math
from typing import NamedTuple

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca._math.conditioning import normal_equations, second_moments, solve_factors
from neurobasis.mfpca._math.statistics import Statistics
from neurobasis.mfpca._math.tuning import TUNING


class Remainder(NamedTuple):
    """One channel's remainder."""

    covariances: FloatArray  # (levels, size, size): of the spline coefficients
    information: FloatArray  # the same shape: what an average curve or group tells of a function
    error: float  # the variance that is left
    finest: float  # the variance at the finest length, over the error's


def fit_remainder(
    data: Statistics,
    predictors: FloatArray,
    groups: IntArray | None,
    known: FloatArray,
    levels: list[FloatArray],
    error: float,
    *,
    fixed_error: bool,
) -> Remainder:
    """Maximise one channel's likelihood over the processes' variances and the error's.

    `known` holds the predictors' functions, and `levels` the loadings of the groups, if there are
    groups, and of the curves.
    """
    if groups is None:
        data, predictors = data.condensed(predictors)
    size = len(known)
    n_observations = sum(pattern.counts.sum() for pattern in data.patterns)
    n_shared = 0 if groups is None else size
    kernels = [_kernels(loadings) for loadings in levels]
    variances = np.full((len(levels), len(kernels[0])), TUNING.first_remainder * error)

    information = np.empty((len(levels), size, size))
    changes, powers = np.zeros_like(variances), np.ones_like(variances)

    last = np.inf
    for step in range(TUNING.remainder_steps):
        # Condition on the curves, with as many factors at each level as there are splines.
        roots = []
        for loadings, own_kernels, weights in zip(levels, kernels, variances, strict=True):
            covariance = loadings @ loadings.T + np.tensordot(weights, own_kernels, 1)
            jitter = 1e-13 * covariance.diagonal().max() * np.eye(size)
            roots.append(np.linalg.cholesky(covariance + jitter))
        equations = normal_equations(data, np.hstack([known, *roots])[None], np.array([[error]]))
        factors = solve_factors(data, equations, predictors, groups, n_shared)
        deviance = float((factors.logdet + factors.distance).sum())
        if step > TUNING.least_remainder_steps and abs(last - deviance) < TUNING.remainder_nats:
            break
        last = deviance
        own = factors.mean[:, -size:]
        seconds = second_moments(data, factors, groups).sum(axis=0)[-size:, -size:]
        posteriors = [(data.n_curves, own, seconds - own.T @ own)]
        if groups is not None:
            shared = factors.group_mean
            posteriors.insert(0, (len(shared), shared, factors.group_covariance.sum(axis=0)))

        # Each variance is multiplied by the ratio of the squared pull along its process to what
        # the model expects of that (MacKay 1992). So is the error's.
        squares, free = factors.distance.sum(), n_observations
        for level, (n, mean, doubt) in enumerate(posteriors):
            inverse = np.linalg.inv(roots[level])
            pull, determined = mean.T @ mean, n * np.eye(size) - doubt
            found = np.tensordot(kernels[level], inverse.T @ pull @ inverse)
            information[level] = inverse.T @ determined @ inverse / n
            expected = np.tensordot(kernels[level], information[level]) * n
            ratios = np.divide(found, expected, out=np.ones_like(found), where=expected > 0)

            # Steps lengthen for as long as they keep their direction.
            change = np.log(ratios.clip(0.1, 10))
            powers[level] = np.where(change * changes[level] > 0, TUNING.growth * powers[level], 1)
            changes[level] = change
            variances[level] *= np.exp((powers[level] * change).clip(-2, 2))
            squares, free = squares - pull.trace(), free - determined.trace()
        if not fixed_error:
            error = max(error * squares / max(free, 1), TUNING.floor)

    # Few curves cannot rule out a process that is small beside the error.
    variances = np.maximum(variances, TUNING.least_remainder * error / data.n_curves**3)
    covariances = np.einsum("lj,ljqr->lqr", variances, kernels)
    return Remainder(
        covariances, information, error, variances[:, :: TUNING.n_lengths].sum() / error
    )


def _kernels(loadings: FloatArray) -> FloatArray:
    """Return Matérn covariances from the finest length to a third of the range.

    Each comes twice: even in time, and scaled by the components' standard deviation, as what they
    leave out is often largest where the curves vary most.
    """
    size = len(loadings)
    lags = np.abs(np.arange(size)[:, None] - np.arange(size))
    lengths = np.geomspace(TUNING.finest_length, size / 3, TUNING.n_lengths)
    distances = math.sqrt(3) * lags / lengths[:, None, None]
    even = (1 + distances) * np.exp(-distances)
    spread = np.linalg.norm(loadings, axis=1) + TUNING.floor
    return np.concatenate([even, even * np.outer(spread, spread) / spread.mean() ** 2])
