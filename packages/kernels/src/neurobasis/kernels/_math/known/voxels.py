"""The regression of many channels, each on its own response, in a reduced family's few dimensions.

v counts channels, k conditions, p parameters and r the basis curves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray

from .family import ReducedFamily
from .samples import blocks
from .trials import Trials
from .tuning import TUNING


@dataclass(frozen=True)
class Projected:
    """All that the likelihood needs of some channels, which come in groups with one noise."""

    #: (groups, k r, k r): the inner products of the whitened regressors, without drift.
    grams: FloatArray
    #: (v,), in increasing order.
    group: IntArray
    #: (v, k r): each channel's inner products with those regressors; and its own with itself.
    products: FloatArray
    totals: FloatArray

    def take(self, chosen: IntArray | slice) -> "Projected":
        """Return some channels, in the same order."""
        return Projected(self.grams, self.group[chosen], self.products[chosen], self.totals[chosen])

    def products_at(self, jets: FloatArray) -> FloatArray:
        """Return (v, 1 + p, k): each channel's with its regressors and their derivatives."""
        return jets @ self.products.reshape(len(jets), -1, jets.shape[2]).mT


class ScanBasis(NamedTuple):
    """For each response of a grid, an orthonormal basis of its regressors."""

    #: (points, r): the responses.
    weights: FloatArray
    #: (k, k, points): each row mixes a response's regressors into one vector of its basis.
    roots: FloatArray


def scan_basis(gram: FloatArray, weights: FloatArray) -> ScanBasis:
    """Make the regressors of each response orthonormal."""
    own = inner_products(gram[None], np.zeros(len(weights), np.intp), weights[:, None])
    return ScanBasis(weights, _inverse_root(own[:, 0, :, 0]).transpose(1, 2, 0))


def scan(
    basis: ScanBasis, products: FloatArray, totals: FloatArray, odds: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return each channel's best point of the grid, and the share that it leaves unexplained.

    `odds` multiply each point's share, as its prior does.
    """
    best = np.empty(len(products), np.intp)
    left = np.empty(len(products))
    weights, roots = (np.ascontiguousarray(x, np.float32) for x in (basis.weights.T, basis.roots))
    scales = (1 / np.sqrt(totals)).astype(np.float32)
    for block in blocks(len(products), roots[0].size):
        scaled = np.multiply(products[block], scales[block, None], dtype=np.float32)
        plain = (scaled.reshape(-1, len(weights)) @ weights).reshape(-1, *roots.shape[1:])
        scores = np.einsum("klg,vlg->vkg", roots, plain)
        shares = np.einsum("vkg,vkg->vg", scores, scores)
        np.subtract(np.float32(1 + 1e-5), shares, out=shares)
        shares *= odds.astype(np.float32)
        best[block] = shares.argmin(axis=1)
        left[block] = shares[np.arange(len(shares)), best[block]] / odds[best[block]]
    return best, left.clip(1e-12, 1)


def inner_products(grams: FloatArray, group: IntArray, jets: FloatArray) -> FloatArray:
    """Return (v, 1 + p, k, 1 + p, k): those of each channel's regressors and their derivatives."""
    n_channels, n_rows, n_basis = jets.shape
    k = grams.shape[1] // n_basis
    by_condition = grams.reshape(len(grams), k, n_basis, k, n_basis)

    # The products are symmetric, so each pair of conditions is taken once.
    i, j = np.triu_indices(k)
    pairs = np.empty((n_channels, n_rows * len(i), n_rows), jets.dtype)
    cuts = np.r_[0, np.flatnonzero(np.diff(group)) + 1, n_channels]
    for first, stop in pairwise(cuts):
        gram = by_condition[group[first]][i, :, j].swapaxes(0, 1)
        gram = gram.astype(jets.dtype, order="C").reshape(n_basis, -1)
        for block in blocks(stop - first, n_rows * gram.shape[1] // 2):
            rows = slice(first + block.start, min(first + block.stop, stop))
            halves = (jets[rows].reshape(-1, n_basis) @ gram).reshape(-1, pairs.shape[1], n_basis)
            np.matmul(halves, jets[rows].mT, out=pairs[rows])

    # Fill both halves, with the channels next to one another in memory.
    pairs = pairs.reshape(n_channels, n_rows, len(i), n_rows).transpose(2, 1, 3, 0)
    whole = np.empty((k, n_rows, k, n_rows, n_channels))
    whole[i, :, j] = pairs
    whole[j, :, i] = pairs.swapaxes(1, 2)
    return whole.T


def _inverse_root(matrices: FloatArray) -> FloatArray:
    """Invert the Cholesky factors of many small matrices, a row of all at a time.

    A column that the earlier ones stand for gets a row of zeros.
    """
    A = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    roots = np.zeros(A.shape)
    for i in range(len(A)):
        shared = np.einsum("abv,bv->av", roots[:i, :i], A[:i, i])
        rest = A[i, i] - np.einsum("av,av->v", shared, shared)
        scale = 1 / np.sqrt(np.where(rest > TUNING.least_independent * A[i, i], rest, np.inf))
        roots[i, :i] = -scale * np.einsum("av,abv->bv", shared, roots[:i, :i])
        roots[i, i] = scale
    return roots.transpose(2, 0, 1)


def _inverse(matrices: FloatArray) -> FloatArray:
    roots = _inverse_root(matrices)
    return np.asarray(np.einsum("vai,vaj->vij", roots, roots))


class Fits(NamedTuple):
    """The regression of each channel at its own coordinates."""

    theta: FloatArray
    #: n/2 log(`squares`), plus the priors.
    value: FloatArray
    #: The sums of squares that are left, and that were to be explained.
    squares: FloatArray
    totals: FloatArray
    amplitudes: FloatArray
    #: (v, p), and the Gauss–Newton Hessian, (v, p, p).
    gradient: FloatArray
    curvature: FloatArray
    #: (v, k, k): the inverse of the regressors' inner products.
    inverse: FloatArray
    #: (v, k, p): what the amplitudes absorb of a change of the response.
    absorbed: FloatArray
    #: (v, 1 + p, r), in single precision, which is finer than the basis.
    jets: FloatArray

    def take(self, chosen: IntArray) -> "Fits":
        """Return some channels."""
        return Fits(*(each[chosen] for each in self))

    def put(self, chosen: IntArray, other: "Fits") -> None:
        """Replace some channels."""
        for old, new in zip(self, other, strict=True):
            old[chosen] = new

    def signals(self) -> FloatArray:
        """Return the fitted signals as weights on the regressors, (v, k r)."""
        amplitudes = self.amplitudes.astype(np.float32)
        width = amplitudes.shape[1] * self.jets.shape[2]
        return (amplitudes[:, :, None] * self.jets[:, :1]).reshape(-1, width)


def regress(data: Projected, family: ReducedFamily, theta: FloatArray, n_samples: int) -> Fits:
    """Regress each channel at coordinates of its own."""
    jets = family.weights(theta)
    gram = inner_products(data.grams, data.group, jets)
    return solve(family, theta, jets, gram, data.products_at(jets), data.totals, n_samples)


def regress_on_grid(
    data: Projected, family: ReducedFamily, points: IntArray, n_samples: int
) -> Fits:
    """Regress at points of the grid. Channels with one point and one noise share the work."""
    distinct, point = np.unique(points, return_inverse=True)
    jets = family.weights(family.grid[distinct])
    pairs, pair = np.unique(data.group * len(jets) + point, return_inverse=True)
    gram = inner_products(data.grams, pairs // len(jets), jets[pairs % len(jets)])
    theta, jets = family.grid[points], jets[point]
    return solve(family, theta, jets, gram[pair], data.products_at(jets), data.totals, n_samples)


def solve(
    family: ReducedFamily,
    theta: FloatArray,
    jets: FloatArray,
    gram: FloatArray,
    products: FloatArray,
    totals: FloatArray,
    n_samples: int,
) -> Fits:
    """Solve for the amplitudes, and differentiate by the response as `Projection` does."""
    # With the channels next to one another in memory, the small sums below run over all at once.
    gram, products = np.asfortranarray(gram), np.asfortranarray(products, float)
    inverse = _inverse(gram[:, 0, :, 0])
    amplitudes = np.einsum("vkl,vl->vk", inverse, products[:, 0])
    explained = np.einsum("vk,vk->v", amplitudes, products[:, 0])
    squares = np.maximum(totals - explained, 1e-6 * totals)

    # The signal's derivatives, against the regressors, one another and the residuals.
    with_signal = np.einsum("vakpl,vl->vakp", gram[:, :, :, 1:], amplitudes)
    mixed = with_signal[:, 0]
    own = np.einsum("vqkp,vk->vqp", with_signal[:, 1:], amplitudes)
    absorbed = np.einsum("vkl,vlp->vkp", inverse, mixed)
    scores = np.einsum("vpk,vk->vp", products[:, 1:] - mixed.mT, amplitudes)

    cost, pull, stiffness = family.space.costs(theta)
    weight = n_samples / squares
    information = own - np.einsum("vkp,vkq->vpq", mixed, absorbed)
    return Fits(
        theta=theta,
        value=n_samples / 2 * np.log(squares) + cost,
        squares=squares,
        totals=totals.copy(),
        amplitudes=amplitudes,
        gradient=pull - weight[:, None] * scores,
        curvature=weight[:, None, None] * information + np.diag(stiffness),
        inverse=inverse,
        absorbed=absorbed,
        jets=jets,
    )


def refine(
    fits: Fits,
    regress_at: Callable[[IntArray, FloatArray], Fits],
    family: ReducedFamily,
    least_gain: FloatArray | float = TUNING.voxel_gain,
) -> Fits:
    """Descend from `fits` by Levenberg–Marquardt steps, in all channels together.

    `regress_at` regresses some of the channels at new coordinates.
    """
    lower, upper = family.limits()
    damping = np.full(len(fits.theta), 1e-4)
    least_gain = np.broadcast_to(least_gain, damping.shape)
    curvature = fits.curvature.copy()
    moving = np.arange(len(fits.theta) if len(lower) else 0)
    for _ in range(TUNING.most_steps):
        theta, gradient = fits.theta[moving], fits.gradient[moving]

        # Step in the parameters that no bound holds.
        free = ~(((theta <= lower) & (gradient > 0)) | ((theta >= upper) & (gradient < 0)))
        matrix = curvature[moving]
        diagonal = np.einsum("vpp->vp", matrix)
        diagonal += damping[moving, None] * (diagonal + (upper - lower) ** -2.0)
        matrix *= free[:, None] & free[:, :, None]
        step = -np.einsum("vpq,vq->vp", _inverse(matrix), gradient)
        promised = -0.5 * np.einsum("vp,vp->v", step, gradient)
        going = promised * (1 + damping[moving]) > least_gain[moving]

        # A last small step needs no check. Amplitudes and weights follow it to first order.
        trial = np.clip(theta + step, lower, upper)
        done = moving[~going]
        last = (trial - theta)[~going]
        fits.amplitudes[done] -= np.einsum("vkp,vp->vk", fits.absorbed[done], last)
        fits.jets[done, 0] += np.einsum("vp,vpr->vr", last.astype(np.float32), fits.jets[done, 1:])
        fits.theta[done] = trial[~going]
        moving, trial = moving[going], trial[going]
        if not len(moving):
            break

        # Keep the steps that gain. Damp those that fall well short of their promise.
        tried = regress_at(moving, trial)
        gain = fits.value[moving] - tried.value
        better = np.flatnonzero(gain > 0)
        curvature[moving[better]] = _secant(
            tried.curvature, trial - theta[going], tried.gradient - gradient[going]
        )[better]
        fits.put(moving[better], tried.take(better))
        kept = gain > 0.4 * promised[going]
        damping[moving] = np.where(kept, damping[moving] / 4, 4 * damping[moving] + 0.3)
        moving = moving[damping[moving] < 1e6]
    return fits


def _secant(curvature: FloatArray, step: FloatArray, change: FloatArray) -> FloatArray:
    """Correct Gauss–Newton curvatures by the gradient's `change` over a step, as in damped BFGS.

    They leave out the noise's part, so a weak response would creep along a valley and stop short.
    """
    expected = np.einsum("vpq,vq->vp", curvature, step)
    bend = np.einsum("vp,vp->v", step, expected)[:, None] + 1e-100
    found = np.einsum("vp,vp->v", step, change)[:, None]
    share = 0.8 * bend / np.maximum(bend - found, 0.8 * bend)
    change = expected + share * (change - expected)
    new, old = change / np.sqrt(bend + share * (found - bend)), expected / np.sqrt(bend)
    return np.asarray(curvature + new[:, None] * new[:, :, None] - old[:, None] * old[:, :, None])


class Scatter(NamedTuple):
    """What the trials of some channels show."""

    trials: Trials
    chosen: IntArray
    #: (chosen, (1 + p) k, stretches): the residuals' products with regressors and derivatives.
    sums: FloatArray


def covariances(
    fits: Fits,
    family: ReducedFamily,
    variance: FloatArray,
    n_samples: int,
    meat: FloatArray | None,
    scatter: Scatter | None,
) -> FloatArray:
    """Return the covariance of each channel's coordinates and amplitudes: (v, p + k, p + k).

    `variance` is that of the noise's innovations. For a fit that was not whitened, `meat` holds the
    `inner_products` under the noise's covariance, and the result is the sandwich estimate.
    """
    lower, upper = family.limits()
    free = (fits.theta > lower) & (fits.theta < upper)
    floor = 1e-12 * np.diag((upper - lower) ** -2.0)
    inverse = _inverse((fits.curvature + floor) * (free[:, None] & free[:, :, None]))
    weight = (n_samples / fits.squares)[:, None, None]
    from_prior = inverse * family.space.costs(fits.theta)[2] @ inverse
    p, k = fits.absorbed.shape[2], fits.absorbed.shape[1]

    # Find the errors of the coordinates, and of the amplitudes at a known response.
    apart = np.zeros((len(variance), p + k, p + k))
    if meat is None:
        apart[:, :p, :p] = (inverse - from_prior) * weight
        apart[:, p:, p:] = fits.inverse
    else:
        influence = _influence(fits, weight * inverse)
        apart = influence @ meat.reshape(len(variance), (1 + p) * k, -1) @ influence.mT
    apart *= variance[:, None, None]
    if scatter is not None:
        trials, chosen, sums = scatter
        sums = _influence(fits.take(chosen), (weight * inverse)[chosen]) @ sums
        for part, pooled in ((slice(p), True), (slice(p, None), False)):
            own = chosen, part, part
            apart[own] += trials.excess(apart[own], sums[:, part], pooled=pooled)
    apart[:, :p, :p] += from_prior

    # The amplitudes also move with the response.
    apart[:, p:] -= fits.absorbed @ apart[:, :p]
    apart[:, :, p:] -= apart[:, :, :p] @ fits.absorbed.mT
    return apart


def _influence(fits: Fits, inverse: FloatArray) -> FloatArray:
    """Return how products with the regressors and their derivatives move the estimates.

    The result is (v, p + k, (1 + p) k). `inverse` is that of the coordinates' inner products.
    """
    count, k, p = fits.absorbed.shape
    slopes = np.zeros((count, p, 1 + p, k))
    slopes[:, :, 0] = -fits.absorbed.mT
    slopes[:, np.arange(p), 1 + np.arange(p)] = fits.amplitudes[:, None]
    influence = np.zeros((count, p + k, (1 + p) * k))
    influence[:, :p] = inverse @ slopes.reshape(count, p, (1 + p) * k)
    influence[:, p:, :k] = fits.inverse
    return influence
