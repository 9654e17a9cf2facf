"""The search for a good basin, on sketches of the data.

Descent alone leaves some factors sharing a source while other sources have none. So the search
adds the most promising atoms, lets all factors settle, removes the least useful ones, and repeats
while that helps. Sources too narrow for the coarse sketch show as peaks in the residual of the
finer one, where the same is done again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import sger
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from neurobasis.core.memory import require_memory
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._math.descent import Descent
from neurobasis.tfa._math.factors import PROFILES, Factors
from neurobasis.tfa._math.geometry import (
    cubic_cells,
    is_laid_out,
    on_spheres,
    spacing,
    squared_scale,
)
from neurobasis.tfa._math.objective import Evaluation
from neurobasis.tfa._math.products import TiledData
from neurobasis.tfa._math.scaling import Standardized, column_blocks
from neurobasis.tfa._math.settings import TUNING

_VALUE = attrgetter("value")

CLUSTER_STARTS = ("ncorr", "power", "kmeans")


#: ``(fit, count)`` -> that many new factors, and the gain expected from each.
Proposer = Callable[[Evaluation, int], tuple[Factors, FloatArray]]


class Search:
    """Finds starts for ``full``, the descent on all the data.

    There are two sketches: a coarse one of a few dozen cells per factor, and, for data much
    larger than that, one with five times as many. ``limit`` clips the data for both.
    """

    def __init__(
        self, full: Descent, n_factors: int, n_components: int, limit: float | None
    ) -> None:
        ridge = max(full.objective.ridge, TUNING.search_ridge)
        self.full = replace(full, objective=replace(full.objective, ridge=ridge))
        self.n_factors, self.n_components = n_factors, n_components
        self.limit = limit
        self.n_samples = n_temporal_components(n_factors)
        self.n_cells = coarse_cells(n_factors, n_components)

    @cached_property
    def middle(self) -> Sketch | None:
        n_cells = max(TUNING.fewest_fine_cells, TUNING.fine_cells_per_factor * self.n_factors)
        n_cells = min(n_cells, len(self.full.data.coords) // TUNING.locations_per_cell)
        if n_cells < 2 * self.n_cells:
            return None
        return make_sketch(self.full.data, n_cells, self.n_samples, self.limit)

    @cached_property
    def coarse(self) -> Sketch:
        if self.middle:
            return make_sketch(self.middle.data, self.n_cells, self.n_samples)
        return make_sketch(self.full.data, self.n_cells, self.n_samples, self.limit)

    @cached_property
    def dictionary(self) -> Dictionary:
        require_memory(
            8 * len(self.coarse.coords) ** 2, "The search for factors", "Use fewer factors."
        )
        objective = self.full.objective
        return Dictionary(self.coarse, objective.kernel, objective.ridge, self.full.width_bounds)

    def start(self, name: str, data: Standardized, seed: int) -> Factors:
        """Return single-component factors: the greedy choice, or one of the clusterings."""
        if name == "pursuit":
            return self.dictionary.choose(self.n_factors)[0]
        coords, bounds = self.full.data.coords, self.full.width_bounds
        return cluster_start(name, data, coords, self.n_factors, bounds, seed)

    def improve(self, start: Factors) -> Factors:
        """Take single-component factors to a good basin, and give them their components."""
        finest = self.middle or self.coarse
        # Until the sources are found, true overlaps cannot be told from twins.
        coarse = replace(self.full.on(self.coarse.data, self.coarse.edge), parts_twins=False)
        middle = self.full.on(finest.data, finest.edge)

        def atoms(point: Evaluation, count: int) -> tuple[Factors, FloatArray]:
            return self.dictionary.choose(count, point.factors)

        def peaks(point: Evaluation, count: int) -> tuple[Factors, FloatArray]:
            energy = point.products.residual_energy(point.weights)
            return residual_peaks(finest, energy, count, middle.width_bounds[0])

        # 1. On the coarse sketch, trade weak factors for the best atoms of the dictionary.
        best = _relocate(coarse, _settle(coarse, start), atoms).factors

        # 2. On the finer sketch, trade them for peaks of the residual.
        singles = middle.run(best, TUNING.middle_tol, TUNING.middle_steps).point
        singles = _relocate(middle, singles, peaks)
        if self.n_components == 1:
            return singles.factors

        # 3. Components may refine one source's shape, or be separate sources that act together.
        starts = [_divided(singles, finest, self.n_components)]
        if self.full.layout is None:  # on the cortex, such sources would join the hemispheres
            starts.append(self._grouped(coarse, singles.factors))
        trials = (
            middle.run(each, TUNING.middle_tol, TUNING.mixture_trial_steps).point for each in starts
        )
        best = min(trials, key=_VALUE).factors
        return middle.run(best, TUNING.middle_tol, TUNING.mixture_steps).point.factors

    def _grouped(self, descent: Descent, singles: Factors) -> Factors:
        """Fit K·M separate factors, and join those whose time courses agree."""
        m = self.n_components
        atoms = self.dictionary.choose(len(singles) * (m - 1), singles)[0]
        crowd = descent.run(singles + atoms, TUNING.coarse_tol, TUNING.trial_steps).point
        # The cosines between time courses, (K·M, K·M). A factor agrees most with itself.
        overlaps = crowd.weights @ crowd.weights.T
        sizes = np.sqrt(overlaps.diagonal()) + 1e-100
        agreement = overlaps / sizes / sizes[:, None]
        np.fill_diagonal(agreement, 2)
        # The strongest free factor leads a group of the M that agree most with it.
        groups, free = [], np.ones(len(sizes), dtype=bool)
        for leader in np.argsort(-overlaps.diagonal() * crowd.products.gram.diagonal()):
            if free[leader]:
                groups.append(np.argsort(np.where(free, -agreement[leader], np.inf))[:m])
                free[groups[-1]] = False
        members = np.array(groups)
        # A member's proportion is the regression of its time course on the leader's.
        shares = overlaps[members[:, :1], members] / sizes[members[:, :1]] ** 2
        parts = crowd.factors
        return Factors.of(
            parts.centers[members, 0], parts.widths[members, 0], np.maximum(shares, 0.02)
        )


def coarse_cells(n_factors: int, n_components: int) -> int:
    """Return the size of a coarse sketch."""
    usual = TUNING.coarse_cells_per_factor * (n_components + 1) * n_factors
    return max(
        int(np.clip(usual, *TUNING.coarse_cells)), TUNING.fewest_cells_per_factor * n_factors
    )


def _settle(descent: Descent, factors: Factors) -> Evaluation:
    return descent.run(factors, TUNING.coarse_tol, TUNING.settling_steps).point


def _relocate(descent: Descent, best: Evaluation, propose: Proposer) -> Evaluation:
    """Replace the least useful factors by proposed ones, for as long as that helps."""
    k = len(best.factors)
    count = min(max(2, round(TUNING.relocated_share * k)), k)
    for _ in range(TUNING.most_relocations):
        # Weigh what each newcomer would gain against what dropping a factor would lose. Both are
        # measured before any factor moves, so the comparison has to be generous.
        newcomers, gains = propose(best, count)
        _, losses = least_useful(best.inverse, best.weights, count)
        n_added = int(np.count_nonzero(gains > losses / 4))
        if not n_added:
            break

        # Add the newcomers, let all factors move, and drop as many again. The best newcomer
        # stays: two halves of one source look useful until one half is gone.
        enlarged = best.factors + newcomers[:n_added]
        crowd = descent.run(enlarged, TUNING.coarse_tol, TUNING.trial_steps).point
        dropped, _ = least_useful(crowd.inverse, crowd.weights, n_added, spared=k)
        moved = _settle(descent, crowd.factors[np.delete(np.arange(k + n_added), dropped)])

        # If that gains little, try the best newcomer in place of one of two twins.
        enough = TUNING.least_relocation_gain * min(best.explained, best.value) / k
        if k > TUNING.many_factors:
            enough = max(enough, TUNING.least_relative_gain * best.explained)
        if moved.value > best.value - enough and k <= TUNING.many_factors:
            twin = _twin(best)
            if twin is not None:
                kept = best.factors[np.arange(k) != twin] + newcomers[:1]
                moved = min(moved, _settle(descent, kept), key=_VALUE)

        gain = best.value - moved.value
        best = min(best, moved, key=_VALUE)
        if gain <= enough:
            break
    return best


def _twin(point: Evaluation) -> int | None:
    """Return the weaker of the two factors most alike in both space and time, if any are."""
    overlaps = point.products.gram * (point.weights @ point.weights.T)
    sizes = np.sqrt(overlaps.diagonal()) + 1e-100
    likeness = np.triu(overlaps / sizes / sizes[:, None], 1)
    pair = np.array(np.unravel_index(likeness.argmax(), likeness.shape))
    return int(pair[sizes[pair].argmin()]) if likeness.max() > 0.5 else None


def _divided(singles: Evaluation, sketch: Sketch, n_components: int) -> Factors:
    """Spread each factor's components along the axis on which the residual wants it longer."""
    factors, weights = singles.factors, singles.weights
    fields = factors.evaluate(sketch.coords, singles.objective.kernel)
    # Where each factor should be higher, (K, cells), and the second moments of that, (K, D, D).
    wanted = weights @ sketch.rows.T - weights @ weights.T @ fields
    wanted *= np.abs(fields) * sketch.counts
    offsets = sketch.coords - factors.centers
    moments = (offsets * wanted[..., None]).mT @ offsets
    axes = np.linalg.eigh(moments)[1][:, None, :, -1] * np.sqrt(factors.widths)[..., None]
    steps = np.linspace(-1, 1, n_components)
    return Factors.of(factors.centers + 0.2 * steps[:, None] * axes, factors.widths * 1.2**steps)


@dataclass(frozen=True, eq=False)
class Sketch:
    """Means over cubic cells: ``rows`` (cells, samples), at ``coords``, of ``counts`` locations.

    Smooth factors hardly notice when neighbouring locations are averaged, and K factors explain
    little outside the leading temporal components. The objective on such a sketch differs from the
    full one by nearly a constant.
    """

    rows: FloatArray
    coords: FloatArray
    counts: FloatArray
    edge: float
    data: TiledData


def make_sketch(
    data: TiledData, n_cells: int, n_samples: int, limit: float | None = None
) -> Sketch:
    """Average ``data`` in about ``n_cells`` cells, and keep about ``n_samples`` components.

    Values beyond ±``limit`` are clipped first, so that outliers do not attract factors.
    """
    if len(data.coords) > 1.5 * n_cells:
        labels, edge = cubic_cells(data.coords, n_cells)
    else:
        labels, edge = np.arange(len(data.coords)), spacing(data.coords)
    rows, coords, counts = data.pool(labels, limit)
    if rows.shape[1] > 2 * n_samples:
        rows = rows @ leading_components(rows, counts, n_samples)
    return Sketch(
        rows, coords, counts, edge, TiledData(rows.__getitem__, coords, data.backend, counts)
    )


def leading_components(rows: FloatArray, counts: FloatArray, count: int) -> FloatArray:
    """Return an orthonormal basis (T, count) by randomised subspace iteration (Halko et al.)."""
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], count)).astype(rows.dtype)
    weights = counts[:, None].astype(rows.dtype)
    for _ in range(2):
        basis = np.linalg.qr(rows.T @ (weights * (rows @ basis)))[0]
    return basis


def n_temporal_components(n_factors: int) -> int:
    """Return how many temporal components a sketch keeps: well over what the factors can span."""
    spare = min(n_factors + 10, TUNING.most_spare_temporal)
    return max(n_factors + spare, TUNING.fewest_temporal)


class Dictionary:
    """Candidate factors on a sketch: narrow ones at every cell, and wider ones more sparsely.

    The pursuit among these atoms is orthogonal least squares (Chen, Billings and Luo, 1989): each
    step adds the one that lowers the objective most once all weights are refitted.
    """

    def __init__(
        self, sketch: Sketch, kernel: str, ridge: float, width_bounds: tuple[float, float]
    ) -> None:
        coords = sketch.coords
        self.coords, self.kernel, self.ridge = coords, kernel, ridge
        self.gains = np.sqrt(sketch.counts)
        self.rows = (sketch.rows * self.gains[:, None]).astype(np.float32)
        width = np.clip(sketch.edge**2 * PROFILES[kernel].relative_width, *width_bounds)
        self.atoms = Factors.of(coords, width)
        n_centers = len(coords)
        while width * TUNING.atom_width_ratio <= width_bounds[1]:
            width = width * TUNING.atom_width_ratio
            n_centers = max(n_centers // 3, 8)
            labels = cubic_cells(coords, n_centers)[0]
            sums = np.stack([np.bincount(labels, axis) for axis in coords.T], axis=1)
            self.atoms += Factors.of(sums / np.bincount(labels)[:, None], width)
        if is_laid_out(coords):
            self.atoms = on_spheres(self.atoms)
        self.fields = self._fields(self.atoms)  # (atoms, cells)
        self.cross = self.fields @ self.rows  # (atoms, T)
        self.norms = np.einsum("ac,ac->a", self.fields, self.fields, dtype=float) + ridge

    def _fields(self, factors: Factors) -> FloatArray:
        fields = np.empty((len(factors), len(self.coords)), dtype=np.float32)
        for start in range(0, len(factors), 64):
            part = factors[start : start + 64].evaluate(self.coords, self.kernel)
            part[np.abs(part) < 1e-10] = 0  # no denormal numbers in float32
            np.multiply(part, self.gains, out=fields[start : start + 64], casting="same_kind")
        return fields

    def choose(self, count: int, beside: Factors | None = None) -> tuple[Factors, FloatArray]:
        """Return the ``count`` atoms that add most to ``beside``, and the gain from each."""
        known = 0 if beside is None else len(beside)
        # The atoms' coordinates along an orthonormal basis of the chosen fields.
        basis = np.zeros((known + count, len(self.atoms)), dtype=np.float32)
        cross, norms = self.cross.copy(), self.norms.copy()
        if beside is not None:
            # Project the known factors out of every atom.
            fields = self._fields(beside)
            gram = fields.astype(float) @ fields.T
            gram += (self.ridge + 1e-6 * gram.diagonal().max() + 1e-200) * np.eye(known)
            fields = solve_triangular(np.linalg.cholesky(gram), fields, lower=True)
            fields = fields.astype(np.float32)
            basis[:known] = fields @ self.fields.T
            cross -= basis[:known].T @ (fields @ self.rows)
            norms -= (basis[:known] ** 2).sum(axis=0)
        floor = TUNING.least_new_energy * self.norms
        chosen, gains = np.empty(count, dtype=int), np.empty(count)
        for i in range(count):
            # An atom gains ½‖its product with the residual‖² / its energy outside the span.
            scores = np.where(norms > floor, np.vecdot(cross, cross) / np.maximum(norms, floor), 0)
            scores[chosen[:i]] = -1  # repeated only if every atom is taken
            chosen[i] = best = int(scores.argmax())
            gains[i] = scores[best] / 2
            if scores[best] > 0:
                # Extend the basis by the chosen atom, and project that out of the others.
                root = float(np.sqrt(norms[best]))
                taken = basis[: known + i]
                overlaps = self.fields @ self.fields[best]
                along = (overlaps - taken[:, best] @ taken) / root
                cross = sger(-1 / root, cross[best].copy(), along, a=cross.T, overwrite_a=True).T
                norms -= along**2
                basis[known + i] = along
        return self.atoms[chosen], gains


def residual_peaks(
    sketch: Sketch, energy: FloatArray, count: int, width: float
) -> tuple[Factors, FloatArray]:
    """Return factors at the ``count`` highest separate peaks of ``energy``, and their gains."""
    left, cells = energy.copy(), []
    for _ in range(count):
        cells.append(int(left.argmax()))
        left[cdist(sketch.coords[cells[-1:]], sketch.coords)[0] < 2 * sketch.edge] = 0
    return Factors.of(sketch.coords[cells], width), energy[cells] / 2


def least_useful(
    inverse: FloatArray, weights: FloatArray, count: int, spared: int | None = None
) -> tuple[list[int], FloatArray]:
    """Eliminate ``count`` factors one at a time, never ``spared``; return them and their losses.

    ``inverse`` is (FFᵀ + βI)⁻¹ and ``weights`` is (K, T). The loss allows for refitting the rest.
    """
    inverse, weights = inverse.copy(), weights.copy()
    dropped: list[int] = []
    losses = np.empty(count)
    for i in range(count):
        pivots = np.maximum(inverse.diagonal(), 1e-200)
        costs = np.vecdot(weights, weights) / pivots / 2
        costs[dropped] = np.inf
        if spared is not None:
            costs[spared] = np.inf
        worst = int(costs.argmin())
        dropped.append(worst)
        losses[i] = costs[worst]
        # Remove the factor from the inverse and from the weights, by a rank-one update.
        shares = inverse[:, worst, None] / pivots[worst]
        weights -= shares * weights[worst]
        inverse -= shares * inverse[worst]
    return dropped, losses


def cluster_start(
    name: str,
    data: Standardized,
    coords: FloatArray,
    n_factors: int,
    width_bounds: tuple[float, float],
    seed: int,
) -> Factors:
    """Return one of :data:`CLUSTER_STARTS`.

    ``"kmeans"`` is BrainIAK's start: unweighted, with every width ω. ``"power"`` weights each
    location by its sum of squares above the median, and ``"ncorr"`` by its squared correlation
    with its neighbours; their widths follow each cluster's spread.
    """
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    rng = np.random.default_rng(seed)
    weights = np.ones(len(coords))
    if name != "kmeans":
        if name == "ncorr" and len(data.data) > 1:
            signal = _neighbour_correlation(data, coords)
        else:
            signal = _excess_power(data)
        if signal.any():
            weights = signal + 1e-12 * signal.max()

    # Many locations are replaced by a sample, drawn in proportion to their weights.
    points = coords
    most = max(TUNING.most_clustered, 20 * n_factors)
    if len(coords) > most:
        counts = rng.multinomial(most, weights / weights.sum())
        if np.count_nonzero(counts) >= n_factors:
            points, weights = coords[counts > 0], counts[counts > 0].astype(float)
    with threadpool_limits(1, "openmp"):  # its sums depend on the number of threads
        clusters = KMeans(n_factors, n_init=3, random_state=int(rng.integers(2**32)))
        labels = clusters.fit_predict(points, sample_weight=weights)
    centers = clusters.cluster_centers_
    widths = np.full(n_factors, squared_scale(coords))
    if name != "kmeans":
        squares = ((points - centers[labels]) ** 2).sum(axis=1)
        spread, mass = (np.bincount(labels, x, n_factors) for x in (weights * squares, weights))
        widths = 4 / coords.shape[1] * spread / np.where(mass > 0, mass, 1)
    return Factors.of(centers, np.clip(widths, *width_bounds))


def _excess_power(data: Standardized) -> FloatArray:
    blocks = (data.columns(block).astype(float) for block in column_blocks(data.data.shape))
    power = np.concatenate([(block**2).sum(axis=0) for block in blocks])
    if power.std() <= 1e-3 * power.mean():  # z-scoring has levelled it
        return np.zeros_like(power)
    return np.asarray(np.maximum(power - np.median(power), 0))


def _neighbour_correlation(data: Standardized, coords: FloatArray) -> FloatArray:
    count = min(2 * coords.shape[1], len(coords) - 1)
    neighbours = KDTree(coords).query(coords, k=count + 1)[1]
    correlation = np.empty(len(coords))
    for block in column_blocks(data.data.shape):
        needed, place = np.unique(neighbours[block], return_inverse=True)
        courses = data.columns(needed).T.astype(float, order="C")
        courses -= courses.mean(axis=1, keepdims=True)
        norms = np.linalg.norm(courses, axis=1, keepdims=True)
        courses /= np.where(norms > 0, norms, 1)
        own, *others = place.T
        correlation[block] = np.vecdot(courses[own], sum(courses[i] for i in others)) / count
    return np.maximum(correlation, 0) ** 2
