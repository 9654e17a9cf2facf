"""The whole covariance of each level, estimated with the fitted functions held fixed.

Real curves have no finite rank. The evidence keeps only the components that the curves prove, and
would count the rest as error, which blunts predictions and narrows bands. So a smooth process, the
*remainder*, is fitted beside the error, in each channel by itself.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.linalg.lapack import dtrtri

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca._math.levels import Levels, Residuals
from neurobasis.mfpca._math.matrices import combine, diagonal
from neurobasis.mfpca._math.statistics import Statistics
from neurobasis.mfpca._math.tuning import TUNING


class Remainder(NamedTuple):
    """One channel's remainder."""

    covariances: FloatArray  # (levels, size, size): of the spline coefficients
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
    """Fit a mixture of Matérn processes by likelihood, and take it as the remainder's prior.

    `known` holds one channel's functions of the predictors, and `levels` its loadings of the
    groups, if there are groups, and of the curves.
    """
    residuals = _Residuals(data, predictors, groups, known)
    components = np.array([loadings @ loadings.T for loadings in levels])
    kernels = np.array([_kernels(loadings) for loadings in levels])

    # Each process's variance is multiplied by the ratio of the squared pull along it to what the
    # model expects of that (MacKay 1992). So is the error's.
    variances = np.full(kernels.shape[:2], TUNING.first_remainder * error)
    changes, powers = np.zeros_like(variances), np.ones_like(variances)
    for _ in range(TUNING.remainder_steps):
        mixtures = np.einsum("lj,ljqr->lqr", variances, kernels)
        slope = residuals.slope(components + mixtures, error)
        found = np.einsum("ljqr,lqr->lj", kernels, slope.pull)
        expected = np.einsum("ljqr,lqr->lj", kernels, slope.information)
        ratios = np.divide(found, expected, out=np.ones_like(found), where=expected > 0)
        if not fixed_error:
            error = slope.error

        # Steps lengthen for as long as they keep their direction.
        last, changes = changes, np.log(ratios.clip(0.1, 10))
        powers = np.where(changes * last > 0, TUNING.growth * powers, 1)
        freedoms = variances * expected
        variances *= np.exp((powers * changes).clip(-2, 2))

        # A variance with d degrees of freedom has the relative variance 2 / d.
        if np.vdot(freedoms, changes**2) + 2 < TUNING.remainder_tolerance**2 * freedoms.sum():
            break

    # Few curves cannot rule out a process that is small beside the error.
    variances = np.maximum(variances, TUNING.least_remainder * error / data.n_curves**3)
    prior = np.einsum("lj,ljqr->lqr", variances, kernels)

    # The mixture is alike at all times, but a weak component that was pruned is not. Steps of EM
    # under an inverse Wishart prior about the mixture bring back what the curves show of it.
    covariances = prior
    counts = residuals.n_units[:, None, None]
    weight = TUNING.prior_curves * len(known)
    for _ in range(TUNING.shaping_steps):
        slope = residuals.slope(components + covariances, error)
        scatter = (
            counts * covariances + covariances @ (slope.pull - slope.information) @ covariances
        )
        covariances = (scatter + weight * prior) / (counts + weight)
    return Remainder(covariances, error, variances[:, :: TUNING.n_lengths].sum() / error)


class _Slope(NamedTuple):
    """Twice the log likelihood's gradient in each level's covariance is ``pull - information``."""

    pull: FloatArray  # (levels, size, size): the sum of a a', for a = B' inv(Σ) r
    information: FloatArray  # the same shape: the sum of B' inv(Σ) B, which is the pull expected
    error: float  # the squared errors, over the degrees of freedom that the curves leave


class _Residuals:
    """One channel's residuals r about its known functions, summed against the splines B."""

    def __init__(
        self, data: Statistics, predictors: FloatArray, groups: IntArray | None, known: FloatArray
    ) -> None:
        self.n_units = np.array([data.n_curves])  # of each level
        if groups is None:
            data, predictors = data.condensed(predictors)
        else:
            self.n_units = np.array([groups.max() + 1, data.n_curves])
        self.sums, self.groups = Residuals(data, predictors, known[None], np.eye(1)), groups
        self.n_observations = sum(pattern.counts.sum() for pattern in data.patterns)

    def slope(self, covariances: FloatArray, error: float) -> _Slope:
        """Condition on the curves, given each level's covariance of the spline coefficients."""
        jittered = covariances.copy()
        diagonal(jittered)[...] += 1e-13 * diagonal(covariances).max(axis=1, keepdims=True)
        roots = np.linalg.cholesky(jittered)

        # Work in the coordinates in which a curve's own coefficients are white.
        whiten = dtrtri(roots[-1], lower=True)[0]
        reach = None if self.groups is None else whiten @ roots[0]
        found = Levels(self.sums, roots[-1], reach, self.groups, error)
        pulls, informations = [found.own], [found.determined()]
        spent = 0.0  # the degrees of freedom that the groups take

        # What a group's factors could explain as well is no information on its curves' own.
        if reach is not None:
            informations[0] -= found.moved()
            left = found.told - found.moved_together()
            pulls.insert(0, found.grouping.members @ found.own)
            informations.insert(0, combine(found.grouping.counts[None], left)[0])
            spent = np.vdot(reach @ reach.T, informations[0])

        free = self.n_observations - spent - informations[-1].trace()
        return _Slope(
            pull=whiten.T @ np.array([each.T @ each for each in pulls]) @ whiten,
            information=whiten.T @ np.array(informations) @ whiten,
            error=max(error * found.misfit.sum() / max(free, 1), TUNING.floor),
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


def divide_variance(
    data: Statistics,
    predictors: FloatArray,
    groups: IntArray,
    known: FloatArray,
    levels: list[FloatArray],
    error: FloatArray,
) -> list[FloatArray]:
    """Return new loadings for the groups and for the curves, by EM from those in `levels`.

    Where groups differ along a direction that only the curves' components span, those components
    take that variance too, and come out too large. So each level may vary along the components of
    both. These and the predictors' `known` functions have the shape (channels, size, terms).
    """
    shared, own = levels
    n_contrasts = len(data) - int(groups.max() + 1)
    if not shared.size + own.size or not n_contrasts:
        return levels
    functions = np.dstack([own, shared])
    residuals = Residuals(data, predictors, known, error).along(np.concatenate(functions))

    # Each level starts with most of its own variance, and a little of the other's.
    is_own = np.arange(functions.shape[2]) < own.shape[2]
    shares = np.where(is_own, 1 - TUNING.first_lent, TUNING.first_lent)
    root, reach = np.diag(np.sqrt(shares)), np.diag(np.sqrt(1 / shares - 1))

    for _ in range(TUNING.dividing_steps):
        # Condition the factors on the curves.
        found = Levels(residuals, root, reach, groups)
        grouping = found.grouping
        doubt = combine(grouping.counts[None], found.group_covariance)[0]
        between = (found.group_mean.T @ found.group_mean + doubt) / len(found.group_mean)

        # Only contrasts within a group count for the curves' level. The groups' functions were
        # fitted to the groups' averages, which would pull it down or leave it their variance.
        averages = grouping.members @ found.own / grouping.sizes[grouping.kind, None]
        contrasts = found.own - averages[groups]
        weights = (grouping.counts * (1 - 1 / grouping.sizes)) @ grouping.designs
        doubt = combine(weights[None], found.covariance)[0] + found.moved_apart()
        within = (contrasts.T @ contrasts + doubt) / n_contrasts

        # Move their covariance into the loadings, so that the factors are white again.
        own_root, shared_root = np.linalg.cholesky([within, between])
        root, reach = root @ own_root, np.linalg.solve(own_root, reach @ shared_root)
    return [functions @ (root @ reach), functions @ root]


def recorrelate(data: Statistics, error: FloatArray) -> FloatArray:
    """Return the error covariance with the correlation of what no spline can follow.

    The error's correlation was fitted while it still held the remainder, whose channels may be far
    more alike. Curves with more times than splines show the error alone, in their residuals.
    """
    size, scales = data.basis.size, np.sqrt(error.diagonal())
    pattern = max(data.patterns, key=lambda each: len(each.seen))
    longest = np.argsort(-pattern.counts, kind="stable")[: TUNING.correlation_curves]
    longest = longest[pattern.counts[longest] > size]
    if len(error) == 1 or len(pattern.seen) < len(error) or not len(longest):
        return error

    # Least squares for each curve. The ridge serves the splines that lie in a gap.
    bands = pattern.shares[data.design[pattern.curves][longest]] @ pattern.bands
    grams = data.basis.unfold(bands) + TUNING.floor * bands.max() * np.eye(size)
    cross = pattern.cross[longest]
    scatter = (pattern.squares[longest] - cross @ np.linalg.solve(grams, cross.mT)).sum(axis=0)

    # The fitted error counts as a few further residuals.
    scatter += TUNING.correlation_prior * len(error) * error
    ratios = scales / np.sqrt(scatter.diagonal())
    correlated: FloatArray = (scatter + scatter.T) / 2 * np.outer(ratios, ratios)
    return correlated


def joint_root(
    remainders: FloatArray, doubts: FloatArray, error: FloatArray, loadings: FloatArray
) -> FloatArray:
    """Return loadings for the remainders plus the doubts, largest first relative to the error.

    The remainder was taken out of the error, so it keeps the error's correlation between channels.
    It is made orthogonal to the `loadings`, which already hold all the variance along them.
    """
    n_channels, size, _ = remainders.shape
    scales = np.sqrt(error.diagonal())
    values, vectors = np.linalg.eigh(remainders)
    roots = vectors * np.sqrt(values.clip(0))[:, None] @ vectors.mT
    correlation = np.kron(error / np.outer(scales, scales), np.ones((size, size)))
    flat = np.concatenate(roots)
    covariance = correlation * (flat @ flat.T)
    span = np.linalg.qr(np.concatenate(loadings))[0]
    beyond = np.eye(len(span)) - span @ span.T
    covariance = beyond @ covariance @ beyond + block_diag(*doubts)
    units = np.repeat(scales, size)
    values, vectors = np.linalg.eigh(covariance / np.outer(units, units))
    root: FloatArray = units[:, None] * vectors * np.sqrt(values.clip(0))
    return root[:, ::-1].reshape(n_channels, size, -1)
