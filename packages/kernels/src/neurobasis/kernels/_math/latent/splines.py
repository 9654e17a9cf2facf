"""A latent as a spline: the operators that filter it, and its banded normal equations.

A B-spline of order m is the m-th difference of a truncated power, so its response is the m-th
difference of the m-fold integral of the kernel: exact for every family. Order 2 is the piecewise
linear latent of the regularised model, and order 4 the cubic one of the Gaussian process.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from scipy import sparse

from neurobasis.core.linalg import BandedCholesky
from neurobasis.core.memory import require_memory
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._math.tabulation import PhaseTable

from .data_term import Evidence
from .tuning import TUNING


@dataclass(frozen=True)
class Grid:
    """Evenly spaced nodes, each the centre of one B-spline."""

    start: float
    step: float
    size: int
    order: int

    @classmethod
    def covering(
        cls, domain: tuple[float, float], envelope: tuple[float, float], step: float, order: int
    ) -> "Grid":
        """Return the nodes that responses reach from a domain, one of them at its start."""
        a, b = domain
        margin = order // 2 - 1
        before = math.ceil(envelope[1] / step - 1e-9) + margin
        after = math.ceil((b - a - envelope[0]) / step - 1e-9) + margin
        return cls(a - before * step, step, before + after + 1, order)

    @property
    def times(self) -> FloatArray:
        return self.start + self.step * np.arange(self.size, dtype=float)


class Clock:
    """A stream's times on a grid. Times at one phase of their cells share their weights."""

    def __init__(self, grid: Grid, times: FloatArray) -> None:
        self.grid = grid
        place = (times - grid.start) / grid.step
        grain = 8 * np.spacing(max(np.abs(times).max(), abs(grid.start), grid.step)) / grid.step
        self.cell = np.floor(place + grain).astype(np.intp)
        fraction = np.maximum(place - self.cell, 0)
        _, first, self.phase = np.unique(np.rint(fraction / grain), True, True)
        self.phases = fraction[first]


class Operator:
    """H[i, j] = ∫ h(u) B_j(t_i − u) du for sorted times, with its derivatives.

    H is stored by rows: row i is zero outside `width` columns from ``first[i]``. A symmetric band
    matrix A is stored as ``band[j, d] = A[j, j + d]``.
    """

    def __init__(self, grid: Grid, first: IntArray, rows: FloatArray) -> None:
        self.grid = grid
        self.first = first
        #: (1 + derivatives, times, width)
        self.rows = rows
        self.width = rows.shape[2]
        self.columns = np.clip(first[:, None] + np.arange(self.width), 0, grid.size - 1)
        self._last_gram: tuple[FloatArray, FloatArray] | None = None

    @classmethod
    def of(
        cls, clock: Clock, kernel: Kernel, names: Sequence[str] = (), *, trimmed: bool = False
    ) -> "Operator":
        """Return a kernel's operator, with its derivatives by `names`.

        A `trimmed` one leaves out the far tails, which would take most of a factorisation's time.
        """
        grid = clock.grid

        # Tabulate the kernel's repeated integral for each phase, from the longest lag down.
        low, high = (end / grid.step for end in kernel.support)
        top = math.ceil(high) + grid.order - 1
        offsets = np.arange(top, math.floor(low) - grid.order - 1, -1.0)
        integrals = PhaseTable(kernel, offsets, grid.step, grid.order, names, len(clock.phases))

        # Its differences are the responses to the B-splines.
        table = np.diff(integrals(clock.phases), grid.order, axis=2) / grid.step ** (grid.order - 1)
        first = clock.cell - (top - grid.order // 2)
        if trimmed and high > low:
            table = _faded(table, TUNING.negligible_tail * math.sqrt(grid.step))
            kept = np.flatnonzero(table[0].any(axis=0))
            if len(kept):
                table = table[:, :, kept[0] : kept[-1] + 1]
                first = first + kept[0]
        return cls(grid, first, table.take(clock.phase, axis=1))

    def whitened(self, filters: FloatArray) -> "Operator":
        """Mix each row with those before it. `filters` is (1 + derivatives, times, delays).

        The derivatives of the filters follow those of the kernel.
        """
        n_own, n_times, width = self.rows.shape
        time = np.arange(n_times)

        # An earlier row starts this many columns sooner, so the rows widen by the most of these.
        earlier = np.maximum(time[:, None] - np.arange(filters.shape[2]), 0)
        sooner = np.where(filters.any(axis=0), self.first[:, None] - self.first[earlier], 0)
        extra = int(sooner.max())

        rows = np.zeros((n_own + len(filters) - 1, n_times, width + extra))
        padded = np.zeros((n_own, n_times, width + 2 * extra))
        padded[:, :, extra : extra + width] = self.rows
        windows = sliding_window_view(padded, width + extra, axis=2)
        for delay in range(filters.shape[2]):
            moved = windows[:, earlier[:, delay], sooner[:, delay]]
            rows[:n_own] += filters[0, :, delay, None] * moved
            rows[n_own:] += filters[1:, :, delay, None] * moved[0]
        return Operator(self.grid, self.first - extra, rows)

    def apply(self, Z: FloatArray) -> FloatArray:
        """Return H Z and its derivatives, (1 + derivatives, times, K)."""
        windows = Z.take(self.columns, axis=0)  # (times, width, K)
        by_time: FloatArray = self.rows.swapaxes(0, 1) @ windows
        return by_time.swapaxes(0, 1)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """H as a sparse matrix."""
        count = len(self.first)
        entries = self.rows[0].ravel(), self.columns.ravel(), self.width * np.arange(count + 1)
        return sparse.csr_array(entries, (count, self.grid.size))

    @cached_property
    def transpose(self) -> sparse.csc_array:
        """H′ as a sparse matrix."""
        return self.matrix.T

    def gram(self, weights: FloatArray) -> FloatArray:
        """Return the band of H′ diag(weights) H."""
        if self._last_gram is None or self._last_gram[0] is not weights:
            self._last_gram = weights, self._gram(weights)
        return self._last_gram[1]

    def _gram(self, weights: FloatArray) -> FloatArray:
        # Multiply each tile by its own transpose, and read the product by diagonals.
        span, tile, row, _, dense = self._tiles
        scale = np.zeros((*dense.shape[:2], 1))
        scale[tile, row, 0] = weights
        products = np.zeros((len(dense), 2 * span, 3 * span))
        np.matmul((dense * scale).swapaxes(1, 2), dense, out=products[:, :, : 2 * span])
        diagonals = self._diagonals(products)

        # Half of a tile's columns are also the next tile's.
        total = np.zeros((len(dense) + 1, span, self.width))
        total[:-1] = diagonals[:, :span]
        total[1:] += diagonals[:, span:]
        return _moved(total.reshape(-1, self.width), int(self.first[0]), self.grid.size)

    def times_band(self, band: FloatArray) -> FloatArray:
        """Return the entries of H A within each row's columns, for a symmetric band A."""
        span, tile, row, column, dense = self._tiles

        # Write A as U + U′, and lay out the triangle U under each tile's columns.
        part = _moved(band[:, : self.width], -int(self.first[0]), (len(dense) + 1) * span)
        part[:, 0] /= 2
        upper = np.zeros((len(dense), 2 * span, 3 * span))
        windows = sliding_window_view(part, 2 * span, axis=0)[::span]
        self._diagonals(upper)[...] = windows.swapaxes(1, 2)
        upper = upper[:, :, : 2 * span]

        # Multiply, and cut each row back to its own columns.
        products = dense @ upper + dense @ upper.swapaxes(1, 2)
        return sliding_window_view(products, self.width, axis=2)[tile, row, column]

    @cached_property
    def _tiles(self) -> tuple[int, IntArray, IntArray, IntArray, FloatArray]:
        """Cut H into dense tiles along its diagonal, so that BLAS forms its products.

        Tile t holds the rows that start in columns [t × span, (t + 1) × span), so it is 2 × span
        wide. Returns the span, each row's tile, its row and first column there, and the tiles.
        """
        span = max(self.width, 4)
        tile, column = np.divmod(self.first - self.first[0], span)
        row = np.arange(len(tile)) - np.searchsorted(tile, tile)
        dense = np.zeros((tile[-1] + 1, row.max() + 1, 2 * span))
        windows = sliding_window_view(dense, self.width, axis=2, writeable=True)
        windows[tile, row, column] = self.rows[0]
        return span, tile, row, column, dense

    def _diagonals(self, tiles: FloatArray) -> FloatArray:
        """View ``tiles[t, j, j + d]`` as ``[t, j, d]``."""
        outer, middle, inner = tiles.strides
        return as_strided(tiles, (*tiles.shape[:2], self.width), (outer, middle + inner, inner))


def _faded(table: FloatArray, level: float) -> FloatArray:
    """Take entries smoothly to zero between 3 × `level` and `level`, and their derivatives too."""
    size = np.abs(table[0]) / level
    x = np.clip((size - 1) / 2, 0, 1)
    share = x * x * (3 - 2 * x)
    table[1:] *= share + 3 * size * x * (1 - x)
    table[0] *= share
    return table


def _moved(rows: FloatArray, start: int, size: int) -> FloatArray:
    """Return `size` rows of zeros with `rows` laid in from `start`, cut where they stick out."""
    result = np.zeros((size, rows.shape[1]))
    low = max(start, 0)
    high = min(start + len(rows), size)
    result[low:high] = rows[low - start : high - start]
    return result


class Operators:
    """The operators of one run's groups, on one grid. What cannot change is built once."""

    def __init__(self, grid: Grid, *, trimmed: bool = False) -> None:
        self.grid = grid
        self.trimmed = trimmed
        self._clocks: dict[Hashable, Clock] = {}
        self._fixed: dict[Hashable, Operator] = {}

    def of(self, item: Evidence) -> Operator:
        """Return the operator from the latent to what a group's evidence speaks of."""
        if item.key not in self._clocks:
            self._clocks[item.key] = Clock(self.grid, item.times)
        operator = self._fixed.get(item.key)
        if operator is None:
            clock = self._clocks[item.key]
            operator = Operator.of(clock, item.kernel, item.names, trimmed=self.trimmed)
        if not item.names:
            self._fixed[item.key] = operator
        return operator if item.whitening is None else operator.whitened(item.whitening)

    def add_up(self, evidence: Sequence[Evidence]) -> "System":
        """Return the system of some groups' evidence."""
        return System.of([self.of(item) for item in evidence], evidence)


class System(NamedTuple):
    """The data's part of A z = b, with the unknowns ordered by node and then by factor."""

    #: Σ H′MH, as (nodes × K, diagonals).
    bands: FloatArray
    #: Σ H′b, as (nodes, K).
    rhs: FloatArray

    @classmethod
    def of(cls, operators: Sequence[Operator], evidence: Sequence[Evidence]) -> "System":
        """Add up the evidence of some groups."""
        grid = operators[0].grid
        K = evidence[0].score.shape[1]

        # Write the matrix as a sum of Kronecker products: a band over nodes, times K × K.
        rhs = np.zeros((grid.size, K))
        terms: list[tuple[FloatArray, FloatArray]] = []
        for operator, item in zip(operators, evidence, strict=True):
            rhs += operator.transpose @ item.score
            if len(item.precision) == 1:
                terms.append((operator.gram(item.rows), item.precision[0]))
                continue
            # Hidden entries make M vary in time, so each pair of factors has its own band.
            for k, j in itertools.combinations_with_replacement(range(K), 2):
                unit = np.zeros((K, K))
                unit[k, j] = unit[j, k] = 1
                terms.append((operator.gram(item.rows * item.precision[:, k, j]), unit))

        # One product for each factor k then gives its rows, which start on the diagonal.
        grams = stacked([gram for gram, _ in terms])
        width = grams.shape[2]
        flat = grams.reshape(len(terms), -1).T
        matrices = np.array([matrix for _, matrix in terms])
        bands = np.zeros((grid.size, K, width * K))
        for k in range(K):
            bands[:, k, : width * K - k] = (flat @ matrices[:, k]).reshape(grid.size, -1)[:, k:]
        return cls(bands.reshape(grid.size * K, -1), rhs)

    def without(self, part: "System") -> "System":
        """Take out some of the evidence that was added up."""
        bands = self.bands.copy()
        bands[:, : part.bands.shape[1]] -= part.bands
        return System(bands, self.rhs - part.rhs)

    def with_prior(self, prior: FloatArray, width: int = 0) -> FloatArray:
        """Return A = prior ⊗ I + Σ H′MH for `BandedCholesky`, at least `width` nodes wide."""
        K = self.rhs.shape[1]
        own = self.bands.shape[1]
        bands = np.zeros((len(self.bands), max(own, K * width, K * prior.shape[1])))
        bands[:, :own] = self.bands
        bands[:, : K * prior.shape[1] : K] += np.repeat(prior, K, axis=0)
        return bands.T


def stacked(bands: Sequence[FloatArray]) -> FloatArray:
    """Stack bands as (bands, nodes, width), padding the narrower ones with zeros."""
    padded = np.zeros((len(bands), len(bands[0]), max(band.shape[1] for band in bands)))
    for row, band in zip(padded, bands, strict=True):
        row[:, : band.shape[1]] = band
    return padded


def solve(factor: BandedCholesky, rhs: FloatArray) -> FloatArray:
    """Solve for a right-hand side of shape (nodes, K)."""
    return factor.solve(rhs.ravel()).reshape(rhs.shape)


def inverse_blocks(factor: BandedCholesky, K: int) -> FloatArray:
    """Return (K, K, nodes, width): the symmetric part of the inverse's block (j, j + d)."""
    bands = factor.inverse_bands().T
    blocks = np.empty((K, K, len(bands) // K, bands.shape[1] // K))
    for k, j in zip(*np.triu_indices(K), strict=True):
        # Factor k of a node meets factor j of the node d later on diagonal d × K + j − k.
        blocks[k, j] = bands[k::K, j - k :: K]
        if j > k:
            blocks[k, j, :, 1:] += bands[j::K, K + k - j :: K][:, : blocks.shape[3] - 1]
            blocks[k, j, :, 1:] /= 2
            blocks[j, k] = blocks[k, j]
    return blocks


def require_system(grid: Grid, reach: float, n_unknowns: int, copies: float, remedy: str) -> None:
    """Refuse a system that cannot fit in memory."""
    width = reach / grid.step + grid.order + 1
    require_memory(
        8.0 * copies * grid.size * width * n_unknowns**2,
        f"A latent of {n_unknowns} factors on {grid.size:,} nodes",
        remedy,
    )
