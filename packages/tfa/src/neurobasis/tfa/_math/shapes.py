"""Free shapes: maps that keep the radial factors' places, but follow the data.

A free map is its radial map F₀ plus a sparse deviation. Only the values of F₀ are used here, so
any kernel or mixture will do, in a volume or on the cortex.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from neurobasis.core.linalg import solve_psd
from neurobasis.core.memory import require_memory
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.tfa._math.fit import FactorFit
from neurobasis.tfa._math.geometry import is_laid_out, part_of, spacing
from neurobasis.tfa._math.products import open_backend
from neurobasis.tfa._math.scaling import Standardized, column_blocks
from neurobasis.tfa._math.settings import TUNING, Settings
from neurobasis.tfa._math.weights import fit_statistics, solve_weights

_FACTORS_AT_ONCE = 12  # maps whose residuals are one matrix product
_RIGID = 1e9  # multiplies the precision of values that must not move
_LEAST_VALUE = 1e-12  # of a radial map; products of smaller ones would be denormal, and slow


@single_threaded()  # Rounding must not depend on the number of threads.
def fit_shapes(
    data: Standardized,
    coords: FloatArray,
    fit: FactorFit,
    settings: Settings,
    expected: sparse.csc_array | None = None,
    n_pooled: int = 1,
) -> FactorFit:
    """Minimise ‖X − WF‖² + β‖W‖² + λTσ² Σ (F − M)² / (H + 0.02) over W and the maps F.

    X is ``data`` (T, V), with variance σ². The prior's mean M is the radial maps of ``fit``, plus
    any ``expected`` deviations. Maps are in units of their radial peak, and H is the radial height,
    so a map is freest where it is high. Nine tenths of its energy must stay in its footprint.

    Maps that will be averaged over ``n_pooled`` subjects share one prior, so each gets λ/n_pooled.
    """
    dtype = np.float64 if settings.exact else np.float32
    n_samples, n_voxels = data.data.shape
    require_memory(
        np.dtype(dtype).itemsize * n_voxels * (2 * n_samples + 10 * settings.n_factors),
        f"Free shapes of {settings.n_factors} factors at {n_voxels:,} voxels",
        "Use fewer factors, a smaller mask or shape='radial'.",
    )

    # 1. Scale the data to unit variance, and set the prior around the radial maps.
    X = np.empty(data.data.shape, dtype)
    for block in column_blocks(X.shape):
        X[:, block] = data.columns(block) / np.sqrt(data.summary.variance or 1.0)
    prior = ShapePrior.around(
        fit.factors.evaluate(coords, settings.kernel).astype(dtype), coords, expected
    )

    # 2. Weaken the prior step by step, as long as that predicts held-out samples better.
    blocks = np.arange(n_samples) * TUNING.shape_blocks // n_samples
    held_out = blocks % TUNING.blocks_per_held_out == 2
    train, test = X[~held_out], X[held_out]
    maps = trial = prior.mean
    strength, best, previous = np.inf, -np.inf, -np.inf
    for candidate in TUNING.shape_strengths:
        trial = alternate(train, trial, prior, candidate, fit.ridge, TUNING.rounds_per_strength)
        explained = _explained(test, trial, fit.ridge)
        if explained <= previous:
            break
        if explained > best * (1 + TUNING.least_shape_gain):
            maps, strength, best = trial, candidate, explained
        previous = explained

    # 3. Continue on all samples, and drop the small deviations.
    maps = alternate(X, maps, prior, strength / n_pooled, fit.ridge, TUNING.final_shape_rounds)
    deviations = prior.deviations(maps)

    # 4. Solve for the weights in float64 and in the data's own scale.
    with open_backend(None, exact=True) as backend:
        weights, rss = solve_weights(
            data, coords, fit.factors, settings.kernel, fit.ridge, backend, deviations
        )
    statistics = fit_statistics(data, fit.factors, rss)
    return replace(
        fit,
        weights=weights,
        statistics=replace(statistics, n_parameters=statistics.n_parameters + deviations.nnz),
        deviations=deviations,
        shape_strength=float(strength),
        radial_weights=fit.weights,
    )


@dataclass(frozen=True, eq=False)
class ShapePrior:
    """What is expected of the free maps. All arrays are (K, V), but for the ``peaks`` (K, 1)."""

    radial: FloatArray
    peaks: FloatArray
    mean: FloatArray
    precision: FloatArray  # for λT = 1
    outside: FloatArray  # 1 beyond a map's footprint, and 0 within it

    @classmethod
    def around(
        cls, radial: FloatArray, coords: FloatArray, expected: sparse.csc_array | None = None
    ) -> Self:
        """Build the prior of radial maps, whose mean may deviate from them as ``expected``."""
        heights = np.abs(radial)
        radial = radial * (heights > _LEAST_VALUE)
        # A centre may lie outside the mask, so the peak is the largest value inside it.
        peaks = np.maximum(heights.max(axis=1, keepdims=True), _LEAST_VALUE)
        heights /= peaks
        mean = radial if expected is None else radial + expected.astype(radial.dtype).toarray()
        precision = 1 / ((heights + TUNING.least_shape_variance) * peaks**2)
        if is_laid_out(coords):  # On the cortex, a map stays in the hemisphere of its peak.
            parts = part_of(coords)
            precision[parts != parts[heights.argmax(axis=1), None]] *= _RIGID
        return cls(
            radial, peaks, mean, precision, (heights < TUNING.footprint).astype(radial.dtype)
        )

    def confine(self, k: int, values: FloatArray) -> None:
        """Shrink the part of map k beyond its footprint, in place, if it has too much energy."""
        beyond = values * self.outside[k]
        stray, total = float(beyond @ beyond), float(values @ values)
        allowed = max(total - stray, 0) * TUNING.stray_share / (1 - TUNING.stray_share)
        if stray > allowed:
            beyond *= 1 - (allowed / stray) ** 0.5
            values -= beyond

    def deviations(self, maps: FloatArray) -> sparse.csc_array:
        """Return ``maps`` less the radial maps, without entries too small to matter."""
        differences = maps - self.radial
        differences *= np.abs(differences) > TUNING.least_deviation * self.peaks
        return sparse.csc_array(differences, dtype=np.float32)


def alternate(
    X: FloatArray, maps: FloatArray, prior: ShapePrior, strength: float, ridge: float, rounds: int
) -> FloatArray:
    """Return the maps (K, V) after some rounds of solving for the weights and then for each map.

    Given the weights and the other maps, each voxel of a map has a closed form. Taking the maps in
    turn is hierarchical alternating least squares (Cichocki and Phan, 2009), and costs a small part
    of a K × K solve for each voxel.
    """
    maps = maps.copy()
    precision = prior.precision * (strength * len(X))
    for _ in range(rounds):
        weights = _weights(X, maps, ridge)[0].astype(X.dtype)  # (K, T)
        gram = weights @ weights.T
        for start in range(0, len(maps), _FACTORS_AT_ONCE):
            rows = slice(start, start + _FACTORS_AT_ONCE)
            # The objective's slope downhill for these maps. Each row is replaced by its map's step.
            steps = weights[rows] @ X
            steps -= gram[rows] @ maps
            steps += precision[rows] * (prior.mean[rows] - maps[rows])
            for i, k in enumerate(range(start, start + len(steps))):
                slope = steps[i] - gram[k, start:k] @ steps[:i]
                moved = maps[k] + slope / (gram[k, k] + precision[k])
                prior.confine(k, moved)
                steps[i] = moved - maps[k]
                maps[k] = moved
    return maps


def _weights(X: FloatArray, maps: FloatArray, ridge: float) -> tuple[FloatArray, FloatArray]:
    """Return the ridge weights (K, T), and FXᵀ."""
    cross = maps @ X.T
    return solve_psd(maps @ maps.T + ridge * np.eye(len(maps)), cross.astype(float)), cross


def _explained(X: FloatArray, maps: FloatArray, ridge: float) -> float:
    """Return ‖X‖² − ‖X − WF‖² for the ridge weights."""
    weights, cross = _weights(X, maps, ridge)
    return float(np.vdot(weights, cross + ridge * weights))


def nearest_locations(coords: FloatArray, points: FloatArray) -> tuple[IntArray, BoolArray]:
    """Return each point's nearest location, and whether that is closer than a neighbour."""
    if np.array_equal(points, coords):
        return np.arange(len(points)), np.ones(len(points), dtype=bool)
    distances, columns = KDTree(coords).query(points)
    return columns, distances <= 0.99 * spacing(coords)


def resample(
    deviations: sparse.csc_array, coords: FloatArray, points: FloatArray
) -> sparse.csc_array:
    """Return ``deviations`` (K, V) at other points. Far from all ``coords`` they are 0."""
    columns, near = nearest_locations(coords, points)
    return sparse.csc_array(deviations[:, columns] @ sparse.diags_array(near.astype(np.float32)))
