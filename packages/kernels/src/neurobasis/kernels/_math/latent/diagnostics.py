"""Checks of a fitted Gaussian process: for unrelated modalities, run baselines and bounds."""

import math
from collections.abc import Hashable

import numpy as np
from scipy import fft
from scipy.linalg import orth
from scipy.special import chdtri

from neurobasis.core.typing import BoolArray, FloatArray

from .log_posterior import PosteriorValue
from .tuning import TUNING


def unrelated_modalities(peak: PosteriorValue) -> list[Hashable]:
    """Return the modalities whose lag was estimated, although chance explains what they share.

    The fit finds the lag at which even unrelated signals agree best, and can be sharply peaked
    there. So each must hold more than noise, and its signal must correlate with the others'.
    """
    problem = peak.problem
    by_modality = problem.slots.by_modality()
    # Where priors outweigh the data, the lag is not the one at which they agree best.
    if len(by_modality) < 2 or problem.priors.penalty_weight != 1:
        return []

    unrelated = []
    for number, (modality, slots) in enumerate(by_modality.items()):
        own = (problem.modality_of[peak.term.slot_of] == number) & problem.varying
        others = problem.varying & ~own
        if slots[0].space.lag is None or not (own.any() and others.any()):
            continue
        n_free = sum(len(slot.space.names) for slot in slots)

        # Test by the likelihood ratio whether it loads on the factors at all.
        without = _with_loadings(peak, others)
        loads = _significant(2 * (without.value - peak.value), peak.W[own].size + n_free)
        if not (loads and _correlated(peak, without, own, others, n_free)):
            unrelated.append(modality)
    return unrelated


def _with_loadings(peak: PosteriorValue, features: BoolArray) -> PosteriorValue:
    """Return the fit with the loadings of all other features at zero."""
    x = peak.x.copy()
    x[peak.problem.parts.loadings] = (peak.W * features[:, None]).ravel()
    return peak.problem(x)


def _significant(deviance: float, freedom: int) -> bool:
    return bool(deviance > chdtri(freedom, TUNING.sharing_level))


def _correlated(
    peak: PosteriorValue, without: PosteriorValue, own: BoolArray, others: BoolArray, n_free: int
) -> bool:
    """Test the canonical correlations between what two sets of features each say of the latents.

    The loadings alone cannot tell: with too few factors, one latent can serve unrelated signals.
    """
    # Take both sides' estimates, as the own modality sees them, of the factors that each loads on.
    slots = np.unique(peak.term.slot_of[own])
    sides = []
    for point, features in ((_with_loadings(peak, own), own), (without, others)):
        signals = [each - each.mean(axis=0) for i in slots for each in point.term.signals[i]]
        sides.append(orth(np.vstack(signals) @ _seen_factors(peak, features)))
    left, correlations, right = np.linalg.svd(sides[0].T @ sides[1], full_matrices=False)

    # Smooth signals hold fewer independent samples than they have times.
    groups = [g for each in peak.problem.groups.values() for g in each if g.slot in slots]
    longest = max((group.times for group in groups), key=len)
    interval = float(np.median(np.diff(longest))) if len(longest) > 1 else math.inf
    inflation = _bartlett_factor(sides[0] @ left, sides[1] @ right.T, len(longest))
    n_samples = peak.problem.duration / (interval * inflation)
    deviance = -n_samples @ np.log(np.maximum(1 - correlations**2, 1e-300))
    return _significant(deviance, sides[0].shape[1] * sides[1].shape[1] + n_free)


def _bartlett_factor(first: FloatArray, second: FloatArray, n_times: int) -> FloatArray:
    """Return by how much autocorrelation inflates the variance of two columns' correlation.

    It is the sum of the products of their autocorrelations (Bartlett, 1935), here tapered to a
    quarter of a run of `n_times`. The columns have unit norm.
    """
    taper = np.linspace(1, 0, n_times // 4 + 1, endpoint=False)
    size = fft.next_fast_len(2 * len(first), real=True)
    spectra = np.abs(fft.rfft([first, second], size, axis=1)) ** 2
    autocorrelations = fft.irfft(spectra, size, axis=1)[:, : len(taper)]
    factors: FloatArray = np.maximum(2 * taper @ autocorrelations.prod(axis=0) - 1, 1)
    return factors


def _seen_factors(peak: PosteriorValue, features: BoolArray) -> FloatArray:
    """Return orthonormal mixtures of the factors that some features load on: one at least."""
    K = peak.W.shape[1]
    energies = np.einsum("pkk->p", peak.term.second)[peak.problem.pair_of] / K
    z_scores = (peak.W * np.sqrt(peak.precisions * energies)[:, None])[features]
    values, vectors = np.linalg.eigh(z_scores.T @ z_scores)

    # Loadings that fit only noise have eigenvalues up to about this.
    chance = (math.sqrt(len(z_scores)) + math.sqrt(K)) ** 2
    return vectors[:, values >= min(TUNING.above_chance * chance, values[-1])]


def baselines_differ(point: PosteriorValue) -> bool:
    """Tell whether the runs' baselines differ by more than noise and the latents' level explain."""
    term = point.term
    weights = term.offset_curvature
    counted = weights.sum(axis=0) > 0
    weights, offsets = weights[:, counted], point.offsets[:, counted]
    areas = np.array([kernel.area for kernel in term.kernels])
    level = (point.W * areas[term.slot_of, None])[counted]

    # Take off each feature's mean, and then the level of the latents that suits each run best.
    apart = offsets - np.average(offsets, axis=0, weights=weights)
    squares = 0.0
    for differences, root in zip(apart, np.sqrt(weights), strict=True):
        design = level * root[:, None]
        fitted = design @ np.linalg.lstsq(design, differences * root)[0]
        squares += float(np.sum((differences * root - fitted) ** 2))
    freedom = np.count_nonzero(weights) - len(level) - level.shape[1] * (len(weights) - 1)
    if freedom <= 0:
        return len(weights) > 1
    return bool(squares > TUNING.baseline_ratio * (freedom + math.sqrt(2 * freedom)))


def active_scales(point: PosteriorValue, pairs: list[str]) -> dict[str, str]:
    """Name the pairs with a noise variance on a bound, and a learned length scale on one."""
    problem = point.problem
    parts = problem.parts
    active = {}
    for side, bounds in (("lower", problem.lower), ("upper", problem.upper)):
        on_bound = point.x == bounds
        features = on_bound[parts.log_noise][problem.unit_of] & problem.varying
        for pair in np.unique(problem.pair_of[features]):
            active[f"{pairs[pair]}.noise"] = side
        if on_bound[parts.log_length].any():
            active["length_scale"] = side
    return active
