"""The permutation test of Freedman and Lane, for many measures at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import fdtrc

from neurobasis.core.parallel import progress_bar
from neurobasis.core.typing import FloatArray, IntArray

from .hypothesis import Hypothesis, without_subject_means

# Draws and measures of one product: it stays in the cache, and a count of draws fits in a byte.
_DRAWS, _MEASURES = 128, 1024
# Correlations are computed in single precision, and count as tied when this close.
_TIE = 2e-6
# A measure does not vary if its residuals are below this share of its size.
_NO_VARIATION = 1e-12
# Subjects are not permuted if a test of their equal spread gives a p-value below this.
_UNEQUAL_SPREAD = 0.1
# The signs of fewer subjects have too few patterns to reach p < 0.05.
_LEAST_FLIPPED = 6


@dataclass(frozen=True)
class Outcome:
    """Estimates of shape (effects, measures), t or F and p-values, and each draw's maximum."""

    estimates: FloatArray
    statistic: FloatArray
    p: FloatArray
    p_corrected: FloatArray
    null_maxima: FloatArray
    permuted: bool


def freedman_lane(
    values: FloatArray,
    hypothesis: Hypothesis,
    *,
    sign: int,
    rotate: bool,
    n_permutations: int,
    rng: np.random.Generator,
    progress: bool,
) -> Outcome:
    """Test whether the tested columns explain more of each measure than they would by chance.

    The residuals r of the nuisance model are rearranged, and the whole model is fitted to them.
    With orthonormal bases X for the tested columns and Z for the rest, the statistic is the
    partial R², ``|Xᵀr|² / (|r|² − |Zᵀr|²)``, which rises with t² and F. Rearranging the bases in
    place of r makes a batch of draws one matrix product.

    `values` is (rows, measures). `sign` is 1 or −1 for a one-sided test, and otherwise 0.
    """
    # Fit the nuisance model, and scale its residuals to unit length.
    finite = np.isfinite(values).all(axis=0)
    residuals = hypothesis.averaging @ np.where(finite, values, 0)  # (observations, measures)
    size = np.linalg.norm(residuals, axis=0)
    if hypothesis.within:
        residuals = without_subject_means(residuals, hypothesis.subjects)
    residuals -= hypothesis.nuisance @ (hypothesis.nuisance.T @ residuals)
    coordinates = hypothesis.tested.T @ residuals  # (effects, measures)
    estimates = np.where(finite, hypothesis.to_estimates @ coordinates, np.nan)
    length = np.linalg.norm(residuals, axis=0)
    testable = length > _NO_VARIATION * size
    residuals = residuals[:, testable] / length[testable]

    # The observed statistics, in double precision.
    n_effects = hypothesis.tested.shape[1]
    explaining = np.hstack([hypothesis.tested, hypothesis.interactions])
    coordinates = explaining.T @ residuals
    squared_errors = (residuals - explaining @ coordinates) ** 2
    unexplained = squared_errors.sum(axis=0)
    explained = np.sum(coordinates[:n_effects] ** 2, axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = (explained / n_effects) / (unexplained / hypothesis.df)
    if n_effects == 1:
        direction = np.sign(hypothesis.to_estimates[0, 0])
        statistic = np.copysign(np.sqrt(statistic), direction * coordinates[0])
        sign *= int(direction)

    # What a draw must reach: the observed partial R², signed for a one-sided test, less rounding.
    correlation = np.sqrt(explained / np.maximum(explained + unexplained, _TIE**2))
    if sign:
        correlation = np.copysign(correlation, sign * coordinates[0])
    correlation -= _TIE
    thresholds = (correlation * np.abs(correlation)).astype(np.float32)

    # Permutations would mix noisy subjects with quiet ones. Sign flips leave each in its place.
    may_flip = hypothesis.permute and len(residuals) >= _LEAST_FLIPPED
    if may_flip and (spread := _unequal_spread(squared_errors, hypothesis)) is not None:
        hypothesis = replace(hypothesis, permute=False)
        # So that noisy subjects do not spill into the quiet ones' residuals, they weigh less.
        weighted_fit = np.linalg.pinv(hypothesis.nuisance / spread[:, None]) / spread
        residuals -= hypothesis.nuisance @ (weighted_fit @ residuals)
        residuals /= np.linalg.norm(residuals, axis=0)

    # Count the draws that reach it, for each measure alone and for the largest of all.
    counts, maxima = _null_distribution(
        residuals,
        thresholds,
        hypothesis,
        sign,
        n_permutations,
        rng,
        rotate=rotate and hypothesis.permute,
        progress=progress,
    )
    corrected_counts = len(maxima) - np.searchsorted(np.sort(maxima), thresholds)

    def for_all_measures(of_testable: FloatArray) -> FloatArray:
        filled = np.full(len(testable), np.nan)
        filled[testable] = of_testable
        return filled

    return Outcome(
        estimates=estimates,
        statistic=for_all_measures(statistic),
        p=for_all_measures((1 + counts) / (1 + len(maxima))),
        p_corrected=for_all_measures((1 + corrected_counts) / (1 + len(maxima))),
        null_maxima=_as_t_or_f(maxima.astype(float), n_effects, hypothesis.df),
        permuted=hypothesis.permute,
    )


def _unequal_spread(squared_errors: FloatArray, hypothesis: Hypothesis) -> FloatArray | None:
    """Return the size of each subject's errors, if it changes with the tested term.

    This is Levene's (1960) F test, on each subject's root mean square over the measures. The
    predictors are the term's columns, and the weight that a subject has in its estimate.
    `squared_errors` is (subjects, measures).
    """
    # The model follows a subject of high leverage closely, which shrinks that subject's errors.
    model = np.hstack([hypothesis.tested, hypothesis.nuisance, hypothesis.interactions])
    freedom = 1 - np.sum(model**2, axis=1)
    usable = freedom > _TIE
    totals = squared_errors.sum(axis=0)
    shares = squared_errors @ (1 / np.where(totals > _TIE**2, totals, np.inf))  # No perfect fits.
    spread = np.sqrt(shares[usable] / freedom[usable])

    tested = hypothesis.tested
    predictors = np.column_stack([np.ones(len(tested)), tested, np.sum(tested**2, axis=1)])
    coefficients, _, rank, _ = np.linalg.lstsq(predictors[usable], spread, rcond=_TIE)
    fitted = predictors @ coefficients
    explained = np.sum((fitted[usable] - spread.mean()) ** 2)
    unexplained = np.sum((spread - fitted[usable]) ** 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        f = (explained / (rank - 1)) / (unexplained / (len(spread) - rank))
    if fdtrc(rank - 1, len(spread) - rank, f) < _UNEQUAL_SPREAD:
        return np.asarray(np.maximum(fitted, max(spread.min(), _TIE * spread.max())))
    return None


def _null_distribution(
    residuals: FloatArray,
    thresholds: FloatArray,
    hypothesis: Hypothesis,
    sign: int,
    n_permutations: int,
    rng: np.random.Generator,
    *,
    rotate: bool,
    progress: bool,
) -> tuple[IntArray, FloatArray]:
    """Count each measure's draws that reach its threshold, and find each draw's maximum."""
    n_observations, n_measures = residuals.shape
    n_effects = hypothesis.tested.shape[1]
    parts = [slice(start, start + _MEASURES) for start in range(0, n_measures, _MEASURES)]
    blocks = [np.ascontiguousarray(residuals[:, part], dtype=np.float32) for part in parts]

    others = np.hstack([hypothesis.nuisance, hypothesis.interactions])
    if hypothesis.permute:
        # The residuals have no mean in any order, so the constant needs no column.
        centred = others - others.mean(axis=0)
        others = np.linalg.svd(centred, full_matrices=False)[0][:, :-1]
    bases = np.hstack([(sign or 1) * hypothesis.tested, others]).T.astype(np.float32)

    batches = (
        _rotations(hypothesis, n_permutations, rng)
        if rotate
        else _rearrangements(bases, hypothesis, n_permutations, rng)
    )

    counts = np.zeros(n_measures, dtype=np.int64)
    maxima = []
    with progress_bar(total=n_permutations, description="Permuting", progress=progress) as bar:
        for rearranged in batches:
            n_draws = rearranged.shape[1]
            stacked = rearranged.reshape(-1, n_observations)
            largest = np.full(n_draws, -1, dtype=np.float32)
            for part, block in zip(parts, blocks, strict=True):
                coordinates = (stacked @ block).reshape(len(rearranged), n_draws, -1)
                statistics = _partial_r2(coordinates, n_effects, signed=sign != 0)
                reached = statistics >= thresholds[part]
                counts[part] += reached.view(np.uint8).sum(axis=0, dtype=np.uint8)
                np.maximum(largest, statistics.max(axis=1), out=largest)
            maxima.append(largest)
            bar.update(n_draws)
    return counts, np.concatenate(maxima)


def _rearrangements(
    bases: FloatArray, hypothesis: Hypothesis, n_permutations: int, rng: np.random.Generator
) -> Iterator[FloatArray]:
    """Yield batches of rearranged bases, each of shape (columns, draws, observations)."""
    n_subjects = int(hypothesis.subjects.max()) + 1
    exhaustive = not hypothesis.permute and 2**n_subjects - 1 <= n_permutations
    n_draws = 2**n_subjects - 1 if exhaustive else n_permutations
    for start in range(0, n_draws, _DRAWS):
        draws = np.arange(start, min(start + _DRAWS, n_draws))
        if hypothesis.permute:
            orders = rng.permuted(np.tile(np.arange(n_subjects), (len(draws), 1)), axis=1)
            yield np.take(bases, orders, axis=1)
            continue
        if exhaustive:
            # The binary digits of 1, 2, 3, ... are all patterns but the observed one.
            flipped = ((draws[:, None] + 1) >> np.arange(n_subjects)) & 1
        else:
            flipped = rng.integers(2, size=(len(draws), n_subjects))
        signs = (1 - 2 * flipped).astype(np.float32)
        yield bases[:, None, :] * signs[:, hypothesis.subjects]


def _rotations(
    hypothesis: Hypothesis, n_draws: int, rng: np.random.Generator
) -> Iterator[FloatArray]:
    """Yield batches of the tested and interaction bases, turned at random about the nuisance."""
    nuisance = hypothesis.nuisance
    width = hypothesis.tested.shape[1] + hypothesis.interactions.shape[1]
    for start in range(0, n_draws, _DRAWS):
        # Orthonormalised Gaussian columns favour no direction, once QR's signs are undone.
        noise = rng.standard_normal((min(_DRAWS, n_draws - start), len(nuisance), width))
        bases, triangles = np.linalg.qr(noise - nuisance @ (nuisance.T @ noise))
        bases *= np.sign(triangles.diagonal(axis1=1, axis2=2))[:, None]
        yield bases.transpose(2, 0, 1).astype(np.float32)


def _partial_r2(coordinates: FloatArray, n_effects: int, *, signed: bool) -> FloatArray:
    """Turn coordinates of shape (columns, draws, measures) into the statistic, in their place."""
    explained: FloatArray = coordinates[0]
    explained *= np.abs(explained) if signed else explained
    squares = np.square(coordinates[1:], out=coordinates[1:])
    for tested in squares[: n_effects - 1]:
        explained += tested
    if len(coordinates) > n_effects:
        remaining = 1 - squares[n_effects - 1 :].sum(axis=0)
        explained /= np.abs(remaining, out=remaining) + np.float32(_TIE**2)
    return explained


def _as_t_or_f(partial_r2: FloatArray, n_effects: int, df: int) -> FloatArray:
    share = np.minimum(np.abs(partial_r2), 1 - _TIE**2)
    f: FloatArray = (share / n_effects) / ((1 - share) / df)
    return np.copysign(np.sqrt(f), partial_r2) if n_effects == 1 else f
