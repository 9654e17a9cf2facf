"""Inverse Cholesky factors of a training set's penalised system, for the exhaustive search.

The array API has no triangular routines. Blocks recover most of their saving in any library, and
on the CPU they keep the large products in NumPy's thread pool.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import ModuleType
from typing import Any, Self

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from neurobasis.core.typing import Array, FloatArray, IntArray

from .settings import CONSTANTS, Candidate
from .splits import Split
from .workspace import mix, on_host


@dataclass(frozen=True)
class Root:
    """A matrix F whose F'F is the (pseudo-)inverse of a penalised Gram matrix.

    F is 0 outside the columns `spans` (None is all columns). The rest is stored as `panels` of
    rows, which leave out their trailing zeros if F is triangular.
    """

    xp: ModuleType
    panels: list[Array]
    triangular: bool
    spans: list[slice] | None = None

    @classmethod
    def of_lower(cls, xp: ModuleType, lower: Array, gain: Any, spans: list[slice] | None) -> Self:
        """Store a triangular matrix, with its columns multiplied by one `gain` or by one each."""
        if isinstance(gain, float):
            panels = [lower[a:b, :b] * gain for a, b in _panels(lower)]
        else:
            panels = [lower[a:b, :b] * gain[:b] for a, b in _panels(lower)]
        return cls(xp, panels, triangular=True, spans=spans)

    @property
    def dtype(self) -> Any:
        return self.panels[0].dtype

    def lower(self) -> Array:
        """Return a triangular F in full."""
        size, device = self.panels[-1].shape[1], self.panels[0].device
        lower = self.xp.zeros((size, size), dtype=self.dtype, device=device)
        for panel in self.panels:
            lower[panel.shape[1] - panel.shape[0] : panel.shape[1], : panel.shape[1]] = panel
        return lower

    def whiten(self, rows: Array) -> Array:
        """Return ``rows @ F'``, in the precision of F."""
        return _joined(self.xp, self._halves(rows))

    def solve_within(self, rows: Array) -> Array:
        """Return the columns `spans` of ``rows @ F'F``, in the precision of F."""
        halves = self._halves(rows)
        solved = halves.pop() @ self.panels[-1]
        for half, panel in zip(halves, self.panels, strict=False):
            solved[:, : panel.shape[1]] += half @ panel
        return solved

    def _halves(self, rows: Array) -> list[Array]:
        rows = self.xp.astype(narrowed(self.xp, rows, self.spans), self.dtype, copy=False)
        return [rows[:, : panel.shape[1]] @ panel.T for panel in self.panels]

    def solve(self, rows: Array) -> Array:
        """Return ``rows @ F'F``, in the precision of F."""
        within = self.solve_within(rows)
        if self.spans is None:
            return within
        solved = self.xp.zeros_like(rows, dtype=within.dtype)
        start = 0
        for span in self.spans:
            stop = start + span.stop - span.start
            solved[:, span] = within[:, start:stop]
            start = stop
        return solved


class System(Split):
    """The penalised equations of a training set, in the primal or the dual form."""

    def grams(self, dtype: Any) -> list[Array]:
        """Return each band's kernel, or the one Gram matrix of all features."""

        def build() -> list[Array]:
            self.space.counts["gram_matrices"] += 1
            design = partial(self.design, self.train, dtype)
            if dtype == self.space.dtype:
                S = self.space.spared((self.key, "features"), design, keep=False)
            else:
                S = design()
            if not self.problem.dual:
                return [S.T @ S]
            return [S[:, band] @ S[:, band].T for band in self.problem.bands]

        return self.space.cached((self.key, "grams", str(dtype)), build)

    def cross_kernels(self, rows: IntArray, dtype: Any) -> list[Array]:
        """Return each band's kernel between `rows` and the training rows."""

        def build() -> list[Array]:
            new, S = self.design(rows, dtype), self.design(self.train, dtype)
            return [new[:, band] @ S[:, band].T for band in self.problem.bands]

        return self.space.cached(((self.key, rows.tobytes()), "kernels", str(dtype)), build)

    @cached_property
    def typical(self) -> float:
        """The mean non-zero eigenvalue under a uniform theta, in the units of `penalty`."""
        trace = sum(float(self.xp.linalg.trace(gram)) for gram in self.grams(self.space.dtype))
        rank = min(len(self.train) - 1, self.problem.X.shape[1])
        return trace / len(self.problem.widths) / max(rank, 1) or 1.0

    def penalty(self, candidate: Candidate) -> float:
        """Return the candidate's alpha in the units of the standardised design."""
        return candidate.alpha / self.problem.unit**2

    def inputs(self, y: Array) -> Array:
        """Return the right-hand sides of the system, for responses on the training rows."""
        y = self.residualise(y)
        return y if self.problem.dual else y @ self.features()

    def root(self, candidate: Candidate, *, keep: bool) -> Root:
        """Factor the penalised system, in higher precision or spectrally where that is needed."""

        def build() -> Root:
            self.space.count("fits", candidate)
            if candidate.alpha > 0 and not self.problem.spectral:
                for dtype in self.space.precisions:
                    root = self._cholesky_root(candidate, dtype)
                    if root is not None:
                        return root
            return self._spectral_root(candidate)

        return self.space.spared((self.key, candidate), build, keep=keep)

    def _cholesky_root(self, candidate: Candidate, dtype: Any) -> Root | None:
        """Factor the system with its diagonal scaled to about 1; None if that is not precise."""
        xp = self.xp
        alpha = self.penalty(candidate)
        grams = self.grams(dtype)
        spans = self.spans(candidate)
        self.space.count("decompositions", candidate)
        if self.problem.dual:
            # The system is sum_g theta_g K_g + alpha I, over its typical size.
            size = alpha + self.typical
            matrix = mix(grams, [share / size for share in candidate.theta])
            # The kernel is null on the unpenalised basis. Filling that in changes no fit.
            basis = self.space.put(self.basis, dtype)
            if basis.shape[1] == 1:
                matrix += self.typical / size / len(self.train)
            else:
                matrix += (basis * (self.typical / size)) @ basis.T
            gain = size**-0.5
            ridge = alpha / size
            condition_bound = np.inf
        else:
            # The system is S'S + alpha / theta, on the columns whose theta is not 0.
            shares = np.array(candidate.theta).repeat(self.problem.widths)
            used = shares > 0
            sizes = (shares * self._squares + alpha)[used]
            gain = self.space.put(np.sqrt(shares[used] / sizes), dtype)
            ridge = self.space.put(alpha / sizes, dtype)
            matrix = _scaled_gram(xp, grams[0], spans, gain)
            condition_bound = len(sizes) * float(sizes.max()) / alpha
        diagonal = slice(None, None, matrix.shape[0] + 1)
        xp.reshape(matrix, (-1,))[diagonal] += ridge
        inverse = inverse_cholesky(xp, matrix, condition_bound)
        if inverse is None:
            return None
        return Root.of_lower(xp, inverse, gain, spans)

    def spans(self, candidate: Candidate) -> list[slice] | None:
        """Return the columns that a primal system needs, or None if it needs all."""
        if self.problem.dual or all(candidate.theta):
            return None
        spans: list[slice] = []
        for band, share in zip(self.problem.bands, candidate.theta, strict=True):
            if not share:
                continue
            if spans and spans[-1].stop == band.start:
                spans[-1] = slice(spans[-1].start, band.stop)
            else:
                spans.append(band)
        return spans

    @cached_property
    def _squares(self) -> FloatArray:
        return on_host(self.xp.linalg.diagonal(self.grams(self.space.dtype)[0]))

    def _spectral_root(self, candidate: Candidate) -> Root:
        """Factor by an eigendecomposition or an SVD, which gives the minimum-norm solution."""
        xp, theta = self.xp, candidate.theta

        def decompose() -> tuple[Array, Array]:
            self.space.count("decompositions", candidate)
            size = max(len(self.train), self.problem.X.shape[1])
            floor = float(np.finfo(self.problem.dtype).eps) ** 2 * 100 * size
            if self.problem.dual:
                values, vectors = xp.linalg.eigh(mix(self.grams(xp.float64), theta))
                vectors = vectors.T
                floor = max(floor, size * float(np.finfo(np.float64).eps))
            else:
                gain = self.space.put(np.repeat(theta, self.problem.widths) ** 0.5, xp.float64)
                Z = self.design(self.train, xp.float64) * gain
                _, values, vectors = xp.linalg.svd(Z, full_matrices=False)
                values = values**2
                vectors = vectors * gain
            # An infinite eigenvalue gives its direction no weight.
            return xp.where(values > floor * xp.max(values), values, xp.inf), vectors

        values, vectors = self.space.cached((self.key, theta), decompose)
        spans = self.spans(candidate)
        sizes = xp.sqrt(values + self.penalty(candidate))
        factor = narrowed(xp, vectors, spans) / sizes[:, None]
        return Root(xp, [factor], triangular=False, spans=spans)


def _scaled_gram(xp: ModuleType, gram: Array, spans: list[slice] | None, gain: Array) -> Array:
    if spans:
        gram = xp.concat([narrowed(xp, gram[span, :], spans) for span in spans], axis=0)
    scaled = gram * gain
    scaled *= gain[:, None]
    return scaled


def narrowed(xp: ModuleType, rows: Array, spans: list[slice] | None) -> Array:
    """Return the columns `spans`, or all for None."""
    return rows if spans is None else _joined(xp, [rows[:, span] for span in spans])


def times_lower(xp: ModuleType, rows: Array, lower: Array) -> Array:
    """Return ``rows @ lower`` for a lower triangular matrix."""
    return _joined(xp, [rows[:, a:] @ lower[a:, a:b] for a, b in _panels(lower)])


def times_upper(xp: ModuleType, rows: Array, lower: Array) -> Array:
    """Return ``rows @ lower.T`` for a lower triangular matrix."""
    return _joined(xp, [rows[:, :b] @ lower[a:b, :b].T for a, b in _panels(lower)])


def lower_gram(xp: ModuleType, lower: Array) -> Array:
    """Return ``lower.T @ lower`` for a lower triangular matrix."""
    gram = xp.empty_like(lower)
    for a, b in _panels(lower):
        strip = lower[a:, a:b].T @ lower[a:, :b]
        gram[a:b, :b] = strip
        gram[:b, a:b] = strip.T
    return gram


def fold_symmetric(xp: ModuleType, symmetric: Array) -> list[Array]:
    """Cut a symmetric matrix into the panels that give its quadratic form at half the cost."""
    return [
        xp.concat([symmetric[a:b, a:b], 2 * symmetric[a:b, b:]], axis=1)
        for a, b in _panels(symmetric)
    ]


def quadratic_form(xp: ModuleType, rows: Array, panels: list[Array]) -> Array:
    """Return ``y' Q y`` for each row y, from the panels of :func:`fold_symmetric`."""
    total = xp.zeros_like(rows[:, 0])
    for panel in panels:
        tail = rows[:, rows.shape[1] - panel.shape[1] :]
        total += xp.vecdot(tail @ panel.T, tail[:, : panel.shape[0]])
    return total


def inverse_cholesky(xp: ModuleType, matrix: Array, bound: float = np.inf) -> Array | None:
    """Return the inverse of the lower Cholesky factor, or None if its precision is too low.

    The matrix should have a diagonal near 1. A low `bound` on its condition number saves the check.
    """
    worst = CONSTANTS.worst_condition_float64
    if matrix.dtype == xp.float32:
        worst = CONSTANTS.worst_condition_float32
    try:
        with np.errstate(all="ignore"):
            if matrix.shape[0] <= CONSTANTS.leaf_size:
                inverse = _invert_leaf(xp, matrix)
            else:
                inverse = xp.zeros_like(matrix)
                _invert(xp, matrix, out=inverse)
            if bound <= worst:
                return inverse
            # Two steps of the power method for each end of the spectrum.
            start = _probe(matrix.shape[0])
            probe = xp.asarray(start, dtype=matrix.dtype, device=matrix.device)
            high = matrix @ probe
            high = matrix @ (high / _norm(high))
            low = (inverse @ probe) @ inverse
            low = (inverse @ (low / _norm(low))) @ inverse
            return inverse if _norm(high) * _norm(low) <= worst else None
    except np.linalg.LinAlgError:
        return None


def _norm(vector: Array) -> float:
    return math.sqrt(float(vector @ vector))


def _invert(xp: ModuleType, matrix: Array, out: Array) -> None:
    """Write the inverse Cholesky factor into `out`, by recursion on halves."""
    if matrix.shape[0] <= CONSTANTS.leaf_size:
        out[:, :] = _invert_leaf(xp, matrix)
        return
    # The first half, and the factor's block below it.
    h = matrix.shape[0] // 2
    _invert(xp, matrix[:h, :h], out[:h, :h])
    below = times_upper(xp, matrix[h:, :h], out[:h, :h])
    # The second half, from the Schur complement.
    _invert(xp, matrix[h:, h:] - below @ below.T, out[h:, h:])
    # The inverse's block below the diagonal: -second @ below @ first.
    below = -times_lower(xp, below, out[:h, :h])
    second = out[h:, h:]
    for a, b in _panels(second):
        out[h + a : h + b, :h] = second[a:b, :b] @ below[:b, :]


def _invert_leaf(xp: ModuleType, matrix: Array) -> Array:
    if xp is np:  # NumPy's own routines work in float64, and invert by LU.
        potrf, trsm = get_lapack_funcs("potrf", (matrix,)), get_blas_funcs("trsm", (matrix,))
        factor, failed = potrf(matrix.T, lower=True, clean=False)
        if failed:
            raise np.linalg.LinAlgError
        identity = np.eye(len(matrix), dtype=matrix.dtype).T
        return trsm(1.0, factor, identity, side=1, lower=True, overwrite_b=True)  # beats trtri
    try:
        return xp.tril(xp.linalg.inv(xp.linalg.cholesky(matrix)))
    except RuntimeError as error:
        # PyTorch's LinAlgError is a RuntimeError, as is its lack of memory. CuPy returns NaN.
        if not type(error).__name__.endswith("LinAlgError"):
            raise
        raise np.linalg.LinAlgError from error


@lru_cache(maxsize=32)
def _probe(size: int) -> FloatArray:
    return np.random.default_rng(0).standard_normal(size)


def _panels(square: Array) -> list[tuple[int, int]]:
    """Cut the rows into at most 12 ranges, whose width is a multiple of 16."""
    size = square.shape[0]
    count = min(max(size // CONSTANTS.panel_width, 1), 12)
    width = 16 * math.ceil(size / (16 * count))
    return [(start, min(start + width, size)) for start in range(0, size, width)]


def _joined(xp: ModuleType, parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)
