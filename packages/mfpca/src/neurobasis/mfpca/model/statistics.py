"""Per-curve sufficient statistics, and the posterior of the factors given them.

Rows that observe the same channels share a *pattern*, and with it the precision of their error.
A curve enters the likelihood only through its sums of ``b b'``, ``b y'`` and ``y y'`` in each
pattern. Once these are taken, the cost does not depend on the length of the curves, and all
curves' small systems come from one matrix product.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca.model.basis import Basis
from neurobasis.mfpca.model.sample import Sample

#: Beyond this many patterns, independent errors are much cheaper.
MOST_PATTERNS = 128
_DENSE_ABOVE = 0.12
_HIGH_RANK = 24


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
class Statistics:
    """One row per curve. The matrices are sparse unless they are fairly full."""

    basis: Basis
    patterns: BoolArray  # (patterns, channels)
    counts: Any  # columns: pattern
    gram: Any  # columns: (pattern, pair in the band); pairs off the diagonal count twice
    cross: Any  # columns: (pattern, channel, function)
    squares: Any  # columns: (pattern, channel, channel)

    @classmethod
    def of(cls, sample: Sample, basis: Basis) -> "Statistics":
        """Sum over the rows of each curve."""
        patterns, pattern = sample.patterns
        n_channels, size, width = patterns.shape[1], basis.size, basis.degree + 1
        first, local = basis.local(sample.times)

        def sums(rows: Any, columns: Any, terms: Any, n_columns: int) -> Any:
            columns = columns + n_columns * pattern[rows, None]
            starts = np.searchsorted(sample.curve[rows], np.arange(len(sample) + 1))
            matrix = sparse.csr_array(
                (terms.ravel(), columns.ravel(), starts * terms.shape[1]),
                shape=(len(sample), len(patterns) * n_columns),
            )
            matrix.sum_duplicates()
            return matrix.toarray() if matrix.nnz > _DENSE_ABOVE * np.prod(matrix.shape) else matrix

        every = np.arange(len(first))
        i, j = np.triu_indices(width)
        diagonals = np.concatenate([[0], np.cumsum(size - np.arange(width))])
        products = local[:, i] * local[:, j] * np.where(i == j, 1, 2)
        gram = sums(every, first[:, None] + i + diagonals[j - i], products, diagonals[-1])

        row, channel = np.nonzero(sample.observed)
        values = sample.values[row, channel]
        columns = (channel * size + first[row])[:, None] + np.arange(width)
        cross = sums(row, columns, values[:, None] * local[row], n_channels * size)

        entry, partner = np.nonzero(sample.observed[row])
        products = (values[entry] * sample.values[row[entry], partner])[:, None]
        columns = (channel[entry] * n_channels + partner)[:, None]
        squares = sums(row[entry], columns, products, n_channels**2)
        counts = sums(every, np.zeros((len(first), 1), int), np.ones((len(first), 1)), 1)
        return cls(basis, patterns, counts, gram, cross, squares)

    def __len__(self) -> int:
        return int(self.gram.shape[0])

    def take(self, curves: IntArray | slice) -> "Statistics":
        """Return the statistics of some curves."""
        parts = (self.counts, self.gram, self.cross, self.squares)
        return Statistics(self.basis, self.patterns, *(part[curves] for part in parts))

    @cached_property
    def band(self) -> tuple[IntArray, IntArray]:
        """The pairs of functions that the columns of ``gram`` stand for."""
        return self.basis.band()

    @cached_property
    def sizes(self) -> IntArray:
        """The number of scalar observations of each curve."""
        sizes: IntArray = (self.counts @ self.patterns.sum(axis=1)).astype(np.intp)
        return sizes

    def unfold(self, banded: FloatArray) -> FloatArray:
        """Turn sums like ``gram``, (patterns, pairs, k, k), into matrices of side size × k."""
        q, r = self.band
        n, size, k = len(banded), self.basis.size, banded.shape[-1]
        blocks = (banded * np.where(q == r, 1, 0.5)[:, None, None]).swapaxes(0, 1)
        full = np.zeros((n, size, k, size, k))
        full[:, q, :, r] = full[:, r, :, q] = blocks
        return full.reshape(n, size * k, size * k)


def error_precisions(error: FloatArray, patterns: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return each pattern's inverse error covariance, zero where unobserved, and log det."""
    both = patterns[:, :, None] & patterns[:, None, :]
    scales = np.sqrt(np.outer(error.diagonal(), error.diagonal()))
    correlations = np.where(both, error / scales, np.eye(len(error)))
    logdets = np.linalg.slogdet(correlations)[1] + patterns @ np.log(error.diagonal())
    return np.linalg.inv(correlations) * both / scales, logdets


class Conditional:
    """What conditioning shares between curves, for given coefficients and error.

    ``coefficients`` has shape (channels, size, 1 + rank), with the mean first. ``spread`` is their
    covariance within the band, (channels, pairs, 1 + rank, 1 + rank), to average over.
    """

    def __init__(
        self,
        data: Statistics,
        coefficients: FloatArray,
        error: FloatArray,
        spread: FloatArray | None = None,
    ) -> None:
        self.coefficients = coefficients
        self.precisions, self.logdets = error_precisions(error, data.patterns)
        n_channels, size, k = coefficients.shape
        q, r = data.band
        weighted = self.precisions @ coefficients.reshape(n_channels, -1)
        self.weighted = weighted = weighted.reshape(-1, n_channels, size, k)
        self.terms = None
        if spread is not None or k <= _HIGH_RANK or len(data) > len(weighted) * len(q):
            terms = coefficients[:, q].transpose(1, 2, 0) @ weighted[:, :, r].swapaxes(1, 2)
            if spread is not None:
                own = self.precisions.diagonal(axis1=1, axis2=2)
                terms += (own @ spread.reshape(n_channels, -1)).reshape(terms.shape)
            self.terms = (terms + terms.swapaxes(2, 3)).reshape(-1, k * k) / 2

    def posterior(self, data: Statistics) -> Posterior:
        """Condition the factors on each curve."""
        k = self.coefficients.shape[2]
        if self.terms is None:
            quadratic = _quadratic_by_curve(data, self.coefficients, self.precisions)
        else:
            quadratic = (data.gram @ self.terms).reshape(-1, k, k)
        linear = data.cross @ self.weighted.reshape(-1, k)
        quadratic.reshape(len(data), -1)[:, k + 1 :: k + 1] += 1  # the factors' prior
        pull = linear[:, 1:] - quadratic[:, 1:, 0]
        covariance, logdet = _invert_stack(quadratic[:, 1:, 1:])
        mean = np.einsum("nkl,nl->nk", covariance, pull)
        distance = data.squares @ self.precisions.ravel() + quadratic[:, 0, 0] - 2 * linear[:, 0]
        distance -= np.einsum("nk,nk->n", mean, pull)
        return Posterior(mean, covariance, logdet + data.counts @ self.logdets, distance)


def infer(data: Statistics, coefficients: FloatArray, error: FloatArray) -> Posterior:
    """Condition the factors on each curve, given coefficients with the mean first."""
    return Conditional(data, coefficients, error).posterior(data)


def _quadratic_by_curve(
    data: Statistics, coefficients: FloatArray, precisions: FloatArray
) -> FloatArray:
    """Return each curve's ``W' B' inv(R) B W``, which is cheaper so for few curves of high rank."""
    n_channels, size, k = coefficients.shape
    flat = coefficients.reshape(-1, k)
    quadratic = np.empty((len(data), k, k))
    for i in range(len(data)):
        gram = data.gram[[i]].toarray() if sparse.issparse(data.gram) else data.gram[i]
        banded = np.tensordot(gram.reshape(len(precisions), -1), precisions, (0, 0))
        full = data.unfold(banded[None]).reshape(size, n_channels, size, n_channels)
        quadratic[i] = flat.T @ full.transpose(1, 0, 3, 2).reshape(len(flat), -1) @ flat
    return quadratic


def _invert_stack(matrices: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return inverses and log determinants of matrices that are known to be positive definite."""
    lower = np.linalg.cholesky(matrices)
    pivots = lower.diagonal(axis1=1, axis2=2)
    if pivots.shape[1] > _HIGH_RANK:
        return np.linalg.inv(matrices), 2 * np.log(pivots).sum(axis=1)
    # With the stack as the last axis, each step of the substitution is one long vector operation.
    rows = np.ascontiguousarray(lower.transpose(1, 2, 0))
    root = np.zeros_like(rows)
    for i in range(len(rows)):
        root[i, i] = 1 / rows[i, i]
        root[i, :i] = np.einsum("jn,jkn->kn", rows[i, :i], root[:i, :i]) * -root[i, i]
    stack = np.ascontiguousarray(root.transpose(2, 0, 1))
    return stack.copy().mT @ stack, 2 * np.log(pivots).sum(axis=1)
