"""Sufficient statistics of curves, and the posterior of their factors given them.

Rows that observe the same channels share a *pattern*, and with it the precision of their error.
A curve enters the likelihood only through its sums of ``b b'``, ``b y'`` and ``y y'`` in each
pattern. Curves with equal sums of ``b b'``, as on a shared grid, have one *design*, and all
matrices are factorised once for each design.

Coefficients have the shape (channels, size, terms). The terms are the known predictors, then the
factors that a group's curves share, then each curve's own factors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from neurobasis.core.linalg import cholesky_inverse
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.layout import Layout


class Posterior(NamedTuple):
    """Each curve's factors given its observations, and the terms of its log density."""

    mean: FloatArray  # (curves, rank)
    covariance: FloatArray  # (curves, rank, rank)
    logdet: FloatArray  # log det Σ
    distance: FloatArray  # r' inv(Σ) r

    def loss(self, sizes: IntArray) -> FloatArray:
        """Return the negative log density per scalar observation; NaN for an empty curve."""
        per_observation = (self.logdet + self.distance) / np.where(sizes > 0, sizes, np.nan)
        return (per_observation + math.log(2 * math.pi)) / 2


@dataclass(frozen=True)
class Pattern:
    """The sums over the rows that observe one set of channels.

    Each design's sum of ``b b'`` is a combination of *atoms*: the designs' own sums if they are
    few, and otherwise the single entries of the band. So there are never many.
    """

    seen: IntArray  # the channels
    curves: IntArray | slice  # that have such rows
    counts: FloatArray  # (those curves,)
    cross: FloatArray  # (those curves, seen, size)
    squares: FloatArray  # (those curves, seen, seen)
    shares: Any  # (designs, atoms), dense or sparse
    bands: FloatArray  # (atoms, pairs in the band)
    atoms: Any  # sparse, (atoms × size, size): the same as whole matrices

    def by_atom(self, coefficients: FloatArray) -> FloatArray:
        """Multiply (seen, size, terms) by each atom, giving (atoms, size × seen, terms)."""
        n_seen, size, k = coefficients.shape
        product: FloatArray = self.atoms @ coefficients.swapaxes(0, 1).reshape(size, -1)
        return product.reshape(len(self.bands), size * n_seen, k)

    def weighted_sum(self, coefficients: FloatArray, seconds: FloatArray) -> FloatArray:
        """Return ``Σ b b' W S`` over the rows, given the factors' second moments S by atom."""
        n_seen, size, k = coefficients.shape
        total: FloatArray = (self.by_atom(coefficients) @ seconds).sum(axis=0)
        return total.reshape(size, n_seen, k).swapaxes(0, 1)


@dataclass(frozen=True)
class Statistics:
    """All that the likelihood needs of some curves."""

    basis: Basis
    n_channels: int
    patterns: list[Pattern]
    design: IntArray  # (curves,)
    weights: FloatArray  # (curves,): how many each stands for, which is one unless condensed

    @classmethod
    def of(cls, layout: Layout, values: FloatArray, *, independent: bool = False) -> "Statistics":
        """Sum over each curve's rows. With `independent` errors, a pattern is one channel."""
        sample, basis = layout.sample.with_values(values), layout.basis
        n, n_channels = len(sample), values.shape[1]
        if independent or n_channels == 1:
            sets = [(np.array([a]), sample.observed[:, a]) for a in range(n_channels)]
        else:
            masks, index = sample.patterns
            sets = [(np.flatnonzero(mask), index == p) for p, mask in enumerate(masks)]
        sets = [(seen, rows) for seen, rows in sets if len(seen) and rows.any()]

        # Curves have one design if their sums of b b' agree in every pattern.
        design, grams = np.zeros(n, np.intp), []
        for _, rows in sets:
            gram = layout.grams(rows)
            distinct, kind = _distinct_rows(gram)
            grams.append((distinct, np.broadcast_to(kind, n)))
            design = np.unique(design * len(distinct) + kind, return_inverse=True)[1]
        examples = np.unique(design, return_index=True)[1]

        patterns = []
        for (seen, rows), (distinct, kind) in zip(sets, grams, strict=True):
            counts = (distinct @ basis.multiplicity).round()[kind]  # B-splines sum to one.
            curves = slice(None) if counts.all() else np.flatnonzero(counts)
            columns = [
                values[:, a] if rows.all() else np.where(rows, values[:, a], 0) for a in seen
            ]
            cross = as_channels([layout.sums(y)[curves] for y in columns])
            squares = np.array([[layout.dots(x, y)[curves] for x in columns] for y in columns])
            atoms = _atoms(distinct, kind[examples], basis)
            patterns.append(Pattern(seen, curves, counts[curves], cross, squares.T, *atoms))
        return cls(basis, n_channels, patterns, design, np.ones(n))

    def condensed(self, predictors: FloatArray) -> tuple["Statistics", FloatArray]:
        """Replace the curves of the commonest design by a few that give the same likelihood.

        Without groups, a design's curves enter it only through the summed outer products of their
        predictors and ``b y``. So the rows of a root of that matrix can stand in for them.
        """
        common, rare, _ = self._rare
        blocks = [predictors, *(each.cross.reshape(len(each.cross), -1) for each in self.patterns)]
        ends = np.cumsum([block.shape[1] for block in blocks])
        n, width = self.multiples[common], ends[-1]
        if n < 2 * width or any(len(block) < len(self) for block in blocks):
            return self, predictors

        is_common = self.design == common
        rows = np.hstack(blocks)
        own = rows[is_common] if len(rare) else rows
        values, vectors = np.linalg.eigh(own.T @ own)
        rows = np.vstack([(vectors * np.sqrt(values.clip(0))).T, rows[rare]])
        predictors, *crosses = np.split(rows, ends[:-1], axis=1)

        def shared_out(sums: FloatArray) -> FloatArray:
            each = sums[is_common].sum(axis=0, keepdims=True) / width
            return np.concatenate([each.repeat(width, axis=0), sums[rare]])

        patterns = [
            replace(
                pattern,
                counts=shared_out(pattern.counts),
                cross=cross.reshape(len(rows), len(pattern.seen), -1),
                squares=shared_out(pattern.squares),
            )
            for pattern, cross in zip(self.patterns, crosses, strict=True)
        ]
        design = np.concatenate([np.full(width, common), self.design[rare]])
        few = replace(self, patterns=patterns, design=design, weights=shared_out(self.weights))
        return few, predictors

    def __len__(self) -> int:
        return len(self.design)

    def channel(self, a: int) -> "Statistics":
        """Return the statistics of one channel alone."""
        patterns = []
        for pattern in self.patterns:
            if (own := pattern.seen == a).any():
                cross, squares = pattern.cross[:, own], pattern.squares[:, own][..., own]
                patterns.append(replace(pattern, seen=np.array([0]), cross=cross, squares=squares))
        return replace(self, n_channels=1, patterns=patterns)

    @cached_property
    def multiples(self) -> IntArray:
        """The number of curves of each design."""
        return np.bincount(self.design, self.weights).round().astype(np.intp)

    @property
    def n_curves(self) -> int:
        """The number of curves that the statistics stand for."""
        return int(self.multiples.sum())

    @cached_property
    def masks(self) -> BoolArray:
        """The channels of each pattern, of shape (patterns, channels)."""
        masks = np.zeros((len(self.patterns), self.n_channels), bool)
        for mask, pattern in zip(masks, self.patterns, strict=True):
            mask[pattern.seen] = True
        return masks

    @cached_property
    def _rare(self) -> tuple[int, IntArray, Any]:
        """The commonest design, the curves of all others, and their membership."""
        common = int(self.multiples.argmax())
        rare = np.flatnonzero(self.design != common)
        return common, rare, membership(self.design[rare], len(self.multiples))

    def apply(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        """Multiply each curve's vector by the matrix of its design."""
        common, rare, _ = self._rare
        products: FloatArray = vectors @ matrices[common].T
        products[rare] = np.einsum("nkl,nl->nk", matrices[self.design[rare]], vectors[rare])
        return products

    def outer_sums(self, vectors: FloatArray) -> FloatArray:
        """Return each design's sum of ``v v'`` over its curves."""
        common, rare, members = self._rare
        k = vectors.shape[1]
        outer = np.einsum("nk,nl->nkl", vectors[rare], vectors[rare])
        sums: FloatArray = (members @ outer.reshape(-1, k * k)).reshape(-1, k, k)
        own = vectors[self.design == common]
        sums[common] = own.T @ own
        return sums


def _distinct_rows(matrix: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the distinct rows, and which of them each row is. Rounding errors do not count."""
    keys = np.ascontiguousarray(matrix.round(12)).view(f"V{8 * matrix.shape[1]}")[:, 0]
    _, first, kind = np.unique(keys, return_index=True, return_inverse=True)
    return matrix[first], kind


def _atoms(distinct: FloatArray, kind: IntArray, basis: Basis) -> tuple[Any, FloatArray, Any]:
    """Return the shares, bands and atoms of a pattern, whose design d has ``distinct[kind[d]]``."""
    n_pairs = distinct.shape[1]
    if len(distinct) <= n_pairs:
        shares, bands = membership(kind, len(distinct)).T, distinct
    else:
        shares, bands = distinct[kind], np.eye(n_pairs)
        if np.count_nonzero(shares) < 0.1 * shares.size:
            shares = sparse.csr_array(shares)

    atom, pair = np.nonzero(bands)
    q, r = (side[pair] for side in basis.band)
    halves = np.tile(bands[atom, pair] * basis.multiplicity[pair] / 2, 2)
    rows = np.tile(atom * basis.size, 2) + np.concatenate([q, r])
    shape = (len(bands) * basis.size, basis.size)
    return shares, bands, sparse.csr_array((halves, (rows, np.concatenate([r, q]))), shape=shape)


def as_channels(parts: list[FloatArray]) -> FloatArray:
    """Stack arrays along a second axis. A single one is not copied."""
    return parts[0][:, None] if len(parts) == 1 else np.stack(parts, axis=1)


def membership(labels: IntArray, n_labels: int) -> Any:
    """Return the sparse matrix that sums the rows of each label."""
    starts = np.arange(len(labels) + 1)
    return sparse.csc_array((np.ones(len(labels)), labels, starts), shape=(n_labels, len(labels)))


def combine(weights: Any, matrices: FloatArray) -> FloatArray:
    """Return weighted sums of a stack of matrices, one for each row of `weights`."""
    sums: FloatArray = weights @ matrices.reshape(len(matrices), math.prod(matrices.shape[1:]))
    return sums.reshape(weights.shape[0], *matrices.shape[1:])


def diagonal(matrices: FloatArray) -> FloatArray:
    """Return the diagonal of each matrix in a stack, as a view that can be written to."""
    view: FloatArray = np.einsum("...kk->...k", matrices)
    return view


def invert(matrices: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the inverses of positive definite matrices, and their log determinants."""
    if not matrices.size:
        return matrices, np.zeros(matrices.shape[:-2])
    lower = np.linalg.cholesky(matrices)
    return cholesky_inverse(lower), 2 * np.log(diagonal(lower)).sum(axis=-1)


def error_precisions(error: FloatArray, patterns: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return each pattern's inverse error covariance, zero where unobserved, and log det."""
    both = patterns[:, :, None] & patterns[:, None, :]
    covariances = np.where(both, error, np.eye(len(error)))
    return np.linalg.inv(covariances) * both, np.linalg.slogdet(covariances)[1]


def mix(precision: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Multiply coefficients along their channels."""
    return (precision @ coefficients.reshape(len(precision), -1)).reshape(coefficients.shape)


class NormalEquations(NamedTuple):
    """A curve's ``r' inv(R) r`` is ``f' quadratic f - 2 f' linear + constant`` in its terms f."""

    quadratic: FloatArray  # (designs, terms, terms)
    linear: FloatArray  # (curves, terms)
    constant: FloatArray  # (curves,)
    logdet: FloatArray  # (curves,): of the errors' covariance


def normal_equations(
    data: Statistics,
    coefficients: FloatArray,
    error: FloatArray,
    doubts: Sequence[FloatArray] | None = None,
) -> NormalEquations:
    """Project the statistics onto the terms.

    `doubts` holds, for each pattern, the trace of each atom with each function's covariance, of
    shape (seen, atoms, terms). With it, the equations are averaged over the coefficients.
    """
    n, k = len(data), coefficients.shape[2]
    quadratic = np.zeros((len(data.multiples), k, k))
    linear, constant, logdet = np.zeros((n, k)), np.zeros(n), np.zeros(n)
    precisions, logdets = error_precisions(error, data.masks)
    for p, pattern in enumerate(data.patterns):
        precision = precisions[p][pattern.seen][:, pattern.seen]
        own = coefficients[pattern.seen]
        weighted = mix(precision, own)
        terms = own.swapaxes(0, 1).reshape(-1, k).T @ pattern.by_atom(weighted)
        if doubts is not None:
            diagonal(terms)[...] += np.einsum("a,ark->rk", precision.diagonal(), doubts[p])
        quadratic += combine(pattern.shares, terms)
        cross = pattern.cross.reshape(len(pattern.cross), -1)
        linear[pattern.curves] += cross @ weighted.reshape(-1, k)
        constant[pattern.curves] += np.einsum("nab,ab->n", pattern.squares, precision)
        logdet[pattern.curves] += pattern.counts * logdets[p]
    return NormalEquations(quadratic, linear, constant, logdet)


class Factors(NamedTuple):
    """The posterior of the factors."""

    mean: FloatArray  # (curves, terms), the predictors included
    covariance: FloatArray  # (designs, own, own): of a curve's own factors, given its group's
    gain: FloatArray  # (designs, own, shared): how far the own fall as the group's rise
    group_mean: FloatArray  # (groups, shared)
    group_covariance: FloatArray  # (groups, shared, shared)
    logdet: FloatArray  # (curves,): with the distances, these sum to -2 log p(y) up to a constant
    distance: FloatArray

    @property
    def reach(self) -> FloatArray:
        """How all factors move with the group's, of shape (designs, shared + own, shared)."""
        n_designs, _, n_shared = self.gain.shape
        return np.hstack([np.tile(np.eye(n_shared), (n_designs, 1, 1)), -self.gain])


def solve_factors(
    data: Statistics,
    equations: NormalEquations,
    predictors: FloatArray,
    groups: IntArray | None = None,
    n_shared: int = 0,
) -> Factors:
    """Condition standard normal factors on the curves, of which `n_shared` are their group's."""
    quadratic, linear, constant, logdet = equations
    n_known = predictors.shape[1]
    known, shared = slice(n_known), slice(n_known, n_known + n_shared)
    own = slice(shared.stop, None)

    # Each curve's own factors, if its group's were zero.
    pull = linear - data.apply(quadratic[:, :, known], predictors)
    distance = constant - np.vecdot(predictors, (linear + pull)[:, known])
    precision = quadratic[:, own, own].copy()
    diagonal(precision)[...] += 1
    covariance, logdets = invert(precision)
    mean = data.apply(covariance, pull[:, own])
    logdet = logdet + data.weights * logdets[data.design]
    gain = covariance @ quadratic[:, own, shared]

    # The distance is taken at the mean, where its rounding error is of second order.
    distance += np.vecdot(mean, data.apply(precision, mean) - 2 * pull[:, own])
    if groups is None or not n_shared:
        whole, none = np.hstack([predictors, mean]), np.empty((0, 0, 0))
        return Factors(whole, covariance, gain, np.empty((0, 0)), none, logdet, distance)

    # With the own factors eliminated, a group's curves add their evidence on the shared ones.
    members = membership(groups, groups.max() + 1)
    evidence = quadratic[:, shared, shared] - quadratic[:, shared, own] @ gain
    group_precision = combine(members, evidence[data.design]) + np.eye(n_shared)
    group_covariance, logdets = invert(group_precision)
    group_pull = members @ (pull[:, shared] - data.apply(quadratic[:, shared, own], mean))
    group_mean = np.einsum("gkl,gl->gk", group_covariance, group_pull)
    sizes = np.bincount(groups)[groups]
    logdet += logdets[groups] / sizes
    distance -= np.vecdot(group_mean, group_pull)[groups] / sizes
    mean -= data.apply(gain, group_mean[groups])
    whole = np.hstack([predictors, group_mean[groups], mean])
    return Factors(whole, covariance, gain, group_mean, group_covariance, logdet, distance)


def second_moments(data: Statistics, factors: Factors, groups: IntArray | None) -> FloatArray:
    """Return each design's sum of the expected ``f f'`` over its curves."""
    seconds = data.outer_sums(factors.mean)
    n_own, n_shared = factors.gain.shape[1:]
    first_own = seconds.shape[1] - n_own
    seconds[:, first_own:, first_own:] += data.multiples[:, None, None] * factors.covariance
    if n_shared:
        doubt = combine(membership(data.design, len(seconds)), factors.group_covariance[groups])
        both = slice(first_own - n_shared, None)
        seconds[:, both, both] += factors.reach @ doubt @ factors.reach.mT
    return seconds


def infer(data: Statistics, coefficients: FloatArray, error: FloatArray) -> Factors:
    """Condition the factors on each curve alone, given coefficients with the mean first."""
    equations = normal_equations(data, coefficients, error)
    return solve_factors(data, equations, np.ones((len(data), 1)))
