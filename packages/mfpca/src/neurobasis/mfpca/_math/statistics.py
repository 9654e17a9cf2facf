"""Sufficient statistics of curves in a spline basis.

Rows that observe the same channels share a *pattern*, and with it the precision of their error.
A curve enters the likelihood only through its sums of ``b b'``, ``b y'`` and ``y y'`` in each
pattern. Curves with equal sums of ``b b'``, as on a shared grid, have one *design*, and all
matrices are factorised once for each design.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.matrices import for_products, from_entries, membership, stack
from neurobasis.mfpca._math.sample import Sample

_FULL = 0.2  # the share of filled cells at which a dense matrix of curves by times is faster
_DISTINCT = 0.8  # designs for each curve, above which sharing them costs more than it saves
_RUN = 128  # times of one product; most splines are zero throughout them


class Layout:
    """The rows of some curves in a basis, as cells of a matrix of curves by distinct times.

    On a grid that the curves share, or nearly, the matrix is dense and each pass over the data is
    one matrix product. Otherwise it is sparse.
    """

    def __init__(self, sample: Sample, basis: Basis) -> None:
        self.sample, self.basis = sample, basis
        self.column: IntArray | None = None  # of each row; None if the rows fill the matrix
        times = sample.shared_times
        if times is None:
            times = np.unique(sample.times)
            self.column = np.searchsorted(times, sample.times)
        self.shape = (len(sample), len(times))
        self.error_scales = basis.error_scales(times)
        self.is_dense = len(sample.times) >= _FULL * len(sample) * len(times)

        # At each distinct time: the functions b, and the products b b' within the band.
        first, local = basis.local(times)
        width = basis.degree + 1
        i, j = np.triu_indices(width)
        diagonals = np.concatenate([[0], np.cumsum(basis.size - np.arange(width))])
        self.functions = _table(local, first[:, None] + np.arange(width), basis.size)
        pairs = first[:, None] + i + diagonals[j - i]
        self.products = _table(local[:, i] * local[:, j], pairs, diagonals[-1])

    def sums(self, terms: FloatArray) -> FloatArray:
        """Return each curve's sum of ``b`` times its rows' terms, of shape (curves, size)."""
        return self._times_table(self._matrix(terms), self.functions)

    def dots(self, left: FloatArray, right: FloatArray) -> FloatArray:
        """Return each curve's sum of the products of its rows' terms."""
        if self.column is not None:
            return np.bincount(self.sample.curve, left * right, len(self.sample)).astype(float)
        sums: FloatArray = np.vecdot(left.reshape(self.shape), right.reshape(self.shape))
        return sums

    def error_variances(self, channel: int) -> FloatArray | float:
        """Return the error's variance over its average, which can be broadcast to `rows_shape`."""
        if self.basis.error_profile is None:
            return 1.0
        variances = self.error_scales[:, channel % self.error_scales.shape[1]] ** 2
        return variances if self.column is None else variances[self.column]

    def weighted(self, terms: FloatArray, channel: int) -> FloatArray:
        """Divide the rows' terms by the error's relative variance."""
        if self.basis.error_profile is None:
            return terms
        return (terms.reshape(self.rows_shape) / self.error_variances(channel)).ravel()

    def grams(self, rows: BoolArray, channel: int) -> FloatArray:
        """Return each curve's weighted sum of ``b b'`` over some rows, of shape (curves, pairs).

        If that is the same for all curves on a grid, there is only one.
        """
        if self.column is None and rows.all():
            total: FloatArray = (
                np.ones(self.shape[1]) / self.error_variances(channel)
            ) @ self.products
            return total[None]
        weights = self.weighted(rows.astype(float), channel)
        return self._times_table(self._matrix(weights), self.products)

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """The shape of values at the rows: the matrix's if they fill it, and otherwise flat."""
        return self.shape if self.column is None else self.column.shape

    def values(self, factors: FloatArray, functions: FloatArray) -> FloatArray:
        """Evaluate the `functions`, (size, terms), under each curve's `factors`, at its rows."""
        if self.is_dense:
            return self._at_cells(factors @ (self.functions @ functions).T)
        return self._at_rows(factors @ functions.T, self.functions, self.sample.curve)

    def variances(self, bands: FloatArray, kind: IntArray) -> FloatArray:
        """Return ``b' S b`` at each row, where curve i has the band ``bands[kind[i]]`` of S.

        The result can be broadcast to `rows_shape`.
        """
        weights = bands * self.basis.multiplicity
        if not self.is_dense:
            return self._at_rows(weights, self.products, kind[self.sample.curve])
        matrix: FloatArray = (self.products @ weights.T).T
        return matrix if self.column is None and len(bands) == 1 else self._at_cells(matrix[kind])

    @cached_property
    def _cells(self) -> IntArray:
        assert self.column is not None
        return self.sample.curve * self.shape[1] + self.column

    def _matrix(self, terms: FloatArray) -> Any:
        if self.column is None:
            return terms.reshape(self.shape)
        if self.is_dense:
            return np.bincount(self._cells, terms, np.prod(self.shape)).reshape(self.shape)
        return sparse.csr_array((terms, self.column, self.sample.offsets), shape=self.shape)

    def _times_table(self, matrix: Any, table: Any) -> FloatArray:
        if not self.is_dense:
            product: FloatArray = (matrix @ table).toarray()
            return product
        product = np.zeros((table.shape[1], len(matrix)))
        dense = table.toarray()
        for start in range(0, len(dense), _RUN):
            times = slice(start, start + _RUN)
            used = np.flatnonzero(dense[times].any(axis=0))
            columns = slice(used[0], used[-1] + 1)
            product[columns] += dense[times, columns].T @ matrix[:, times].T
        return product.T

    def _at_cells(self, matrix: FloatArray) -> FloatArray:
        return matrix if self.column is None else matrix.ravel()[self._cells]

    def _at_rows(self, weights: FloatArray, table: Any, owner: IntArray) -> FloatArray:
        places = table.indices.reshape(self.shape[1], -1)[self.column]
        entries = table.data.reshape(self.shape[1], -1)[self.column]
        values: FloatArray = np.einsum("ri,ri->r", weights[owner[:, None], places], entries)
        return values


def _table(entries: FloatArray, columns: IntArray, n_columns: int) -> Any:
    """Return a sparse matrix with equally many entries in each row."""
    starts = np.arange(len(entries) + 1) * entries.shape[1]
    return sparse.csr_array(
        (entries.ravel(), columns.ravel(), starts), shape=(len(entries), n_columns)
    )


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
    basis: Basis

    @cached_property
    def atoms(self) -> Any:
        """The bands as whole matrices, dense or sparse, of shape (atoms × size, size)."""
        q, r, pair = self.basis.entries
        return stack(self.bands[:, pair], q, r, self.basis.size)

    @property
    def by_design(self) -> FloatArray:
        """Each design's band, of shape (designs, pairs)."""
        bands: FloatArray = self.shares @ self.bands
        return bands

    def by_atom(self, coefficients: FloatArray) -> FloatArray:
        """Multiply (seen, size, terms) by each atom, giving (atoms, size × seen, terms)."""
        n_seen, size, k = coefficients.shape
        product: FloatArray = self.atoms @ coefficients.swapaxes(0, 1).reshape(size, -1)
        return product.reshape(len(self.bands), size * n_seen, k)

    def weighted_sum(self, coefficients: FloatArray, seconds: FloatArray) -> FloatArray:
        """Return ``Σ b b' W S`` over the rows, given the factors' second moments S by atom."""
        n_seen, size, k = coefficients.shape
        weighted = coefficients.swapaxes(0, 1).reshape(size * n_seen, k) @ seconds
        total: FloatArray = self._atoms_in_a_row @ weighted.reshape(len(seconds) * size, -1)
        return total.reshape(size, n_seen, k).swapaxes(0, 1)

    @cached_property
    def _atoms_in_a_row(self) -> Any:
        return self.atoms.T


class Grouping(NamedTuple):
    """Groups with equally many curves of each design are of one *kind*, and share matrices."""

    labels: IntArray  # (curves,): the group of each
    members: Any  # (groups, curves): sums the curves of each group
    kind: IntArray  # (groups,)
    counts: IntArray  # (kinds,): of groups
    sizes: IntArray  # (kinds,): the curves in such a group
    designs: Any  # (kinds, designs): the same by design
    curves: Any  # (kinds, designs): the curves in all such groups


@dataclass(frozen=True)
class Statistics:
    """All that the likelihood needs of some curves."""

    basis: Basis
    centre: FloatArray  # (channels,): what was taken from the values
    patterns: list[Pattern]
    design: IntArray  # (curves,)
    weights: FloatArray  # (curves,): how many each stands for, which is one unless condensed

    @classmethod
    def of(cls, layout: Layout, centre: FloatArray, *, independent: bool = False) -> "Statistics":
        """Sum over each curve's rows. With `independent` errors, a pattern is one channel.

        The sums are taken about a `centre` near the values, so that they do not cancel. The fit,
        the screening and the scores all need them, so the sample keeps the last, whatever their
        centre.
        """
        sample, basis = layout.sample, layout.basis
        n, n_channels = len(sample), len(centre)
        independent = independent or n_channels == 1
        last: Statistics | None = sample.summaries.get(independent)
        if last is not None and last.basis is basis:
            return last

        values = sample.values - centre
        if independent:
            sets = [(np.array([a]), sample.observed[:, a]) for a in range(n_channels)]
        else:
            masks, index = sample.patterns
            sets = [(np.flatnonzero(mask), index == p) for p, mask in enumerate(masks)]
        sets = [(seen, rows) for seen, rows in sets if len(seen) and rows.any()]

        # Curves have one design if their sums of b b' agree in every pattern.
        design, grams = np.zeros(n, np.intp), []
        for seen, rows in sets:
            gram = layout.grams(rows, seen[0])
            distinct, kind = _distinct_rows(gram)
            grams.append((distinct, np.broadcast_to(kind, n)))
            design = np.unique(design * len(distinct) + kind, return_inverse=True)[1]
        examples = np.unique(design, return_index=True)[1]
        if len(examples) > _DISTINCT * n:
            design = examples = np.arange(n)

        patterns = []
        for (seen, rows), (distinct, kind) in zip(sets, grams, strict=True):
            counts = sample.n_rows if rows.all() else np.bincount(sample.curve[rows], minlength=n)
            curves = slice(None) if counts.all() else np.flatnonzero(counts)
            columns = [
                values[:, a] if rows.all() else np.where(rows, values[:, a], 0) for a in seen
            ]
            weighted = [layout.weighted(y, seen[0]) for y in columns]
            cross = as_channels([layout.sums(y)[curves] for y in weighted])
            squares = np.array([[layout.dots(x, y)[curves] for x in columns] for y in weighted])
            atoms = _atoms(distinct, kind[examples])
            own_counts = counts[curves].astype(float)
            patterns.append(Pattern(seen, curves, own_counts, cross, squares.T, *atoms, basis))
        data = cls(basis, centre, patterns, design, np.ones(n))
        sample.summaries[independent] = data
        return data

    @property
    def n_channels(self) -> int:
        """The number of channels, observed or not."""
        return len(self.centre)

    @property
    def spreads(self) -> FloatArray:
        """Each channel's root mean square about its centre."""
        squares, counts = np.zeros((2, self.n_channels))
        for pattern in self.patterns:
            squares[pattern.seen] += pattern.squares.sum(axis=0).diagonal()
            counts[pattern.seen] += pattern.counts.sum()
        spreads: FloatArray = np.sqrt(squares / counts)
        return spreads

    def divided(self, scale: FloatArray) -> "Statistics":
        """Return the statistics of the values over each channel's scale."""
        patterns = []
        for pattern in self.patterns:
            own = scale[pattern.seen, None]
            cross, squares = pattern.cross / own, pattern.squares / (own * own.T)
            patterns.append(replace(pattern, cross=cross, squares=squares))
        return replace(self, centre=self.centre / scale, patterns=patterns)

    def terms(self, mean: FloatArray, loadings: FloatArray) -> FloatArray:
        """Return a model's coefficients for the centred values, with the mean first."""
        return np.dstack([mean - self.centre[:, None], loadings])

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
        return replace(self, centre=self.centre[[a]], patterns=patterns)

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

    def grouping(self, groups: IntArray) -> Grouping:
        """Sort groups, which are numbered from 0, into kinds. Each step of a fit needs them."""
        if id(groups) not in self._groupings:
            # No two sets of counts give one sum, as the cosines of integers are incommensurable.
            order = np.argsort(self.design)
            keys = np.bincount(groups[order], np.cos(self.design[order]))
            _, examples, kind, counts = np.unique_all(keys)
            places, shape = (kind[groups], self.design), (len(counts), len(self.multiples))
            self._groupings[id(groups)] = Grouping(
                labels=groups,
                members=membership(groups, len(kind)),
                kind=kind,
                counts=counts,
                sizes=np.bincount(groups)[examples],
                designs=from_entries(
                    (examples[kind[groups]] == groups).astype(float), places, shape
                ),
                curves=from_entries(np.ones(len(groups)), places, shape),
            )
        return self._groupings[id(groups)]

    @cached_property
    def _groupings(self) -> dict[int, Grouping]:
        return {}

    @cached_property
    def _is_distinct(self) -> bool:
        """Whether curve i has design i."""
        return np.array_equal(self.design, np.arange(len(self)))

    @cached_property
    def _rare(self) -> tuple[int, IntArray, Any]:
        """The commonest design, the curves of all others, and their membership."""
        common = int(self.multiples.argmax())
        rare = np.flatnonzero(self.design != common)
        return common, rare, membership(self.design[rare], len(self.multiples))

    def apply(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        """Multiply each curve's vector by the matrix of its design."""
        if self._is_distinct:
            own: FloatArray = np.matvec(matrices, vectors)
            return own
        common, rare, _ = self._rare
        products: FloatArray = vectors @ matrices[common].T
        if len(rare):
            products[rare] = np.matvec(matrices[self.design[rare]], vectors[rare])
        return products

    def outer_sums(self, vectors: FloatArray) -> FloatArray:
        """Return each design's sum of ``v v'`` over its curves."""
        if self._is_distinct:
            each: FloatArray = np.einsum("nk,nl->nkl", vectors, vectors)
            return each
        common, rare, members = self._rare
        k = vectors.shape[1]
        if not len(rare):
            return (vectors.T @ vectors)[None]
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


def _atoms(distinct: FloatArray, kind: IntArray) -> tuple[Any, FloatArray]:
    """Return the shares and bands of a pattern whose design d has ``distinct[kind[d]]``."""
    n_distinct, n_pairs = distinct.shape
    if n_distinct > n_pairs:
        return for_products(distinct[kind]), np.eye(n_pairs)
    return for_products(np.eye(n_distinct)[kind]), distinct


def as_channels(parts: list[FloatArray]) -> FloatArray:
    """Stack arrays along a second axis. A single one is not copied."""
    return parts[0][:, None] if len(parts) == 1 else np.stack(parts, axis=1)
