"""Measurement errors whose size changes over time.

A fit that takes them to be of one size reads the large errors as detail of the curves, and its
bands are too narrow where the errors are large. So the logarithm of the error's SD may follow a
broken line in time. Curves with the same times still share their weights, and so one design.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.mfpca._math.conditioning import leave_each_out
from neurobasis.mfpca._math.factors import FactorModel
from neurobasis.mfpca._math.matrices import membership
from neurobasis.mfpca._math.outliers import LeftOutErrors, without_effects
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.tuning import TUNING


class _Step(NamedTuple):
    """A change of the profile that would make the standardised errors alike at all times."""

    change: FloatArray  # (nodes,)
    is_shown: bool  # whether the curves agree on it by more than chance
    size: float  # the root mean square change in the log SD of a new measurement


def refine_profile(model: FactorModel, sound: Sample, rough: LeftOutErrors) -> FloatArray | None:
    """Return a better ``Basis.error_profile``, or None if the model's is good enough.

    The screening's `rough` errors count the remainder as error. They cost nothing, and show whether
    a profile is needed, but would make it too steep.
    """
    curves, curve = np.unique(sound.curves_of(rough.rows), return_inverse=True)
    times = sound.times[rough.rows]
    if model.basis.error_profile is None and _refined(model, curve, times, rough) is None:
        return None

    # Predict each value from the rest of its curve, under the whole model.
    sample = without_effects(model, sound.take(curves))
    errors, variances, _ = leave_each_out(model, sample, range(len(sample)))
    spreads = np.sqrt(variances)
    exact = LeftOutErrors(rough.rows, errors / spreads, spreads, model.error.diagonal())
    return _refined(model, curve, times, exact)


def _refined(
    model: FactorModel, curve: IntArray, times: FloatArray, errors: LeftOutErrors
) -> FloatArray | None:
    """Return the profile under which these errors would be alike; None if they are already."""
    basis, n_nodes = model.basis, TUNING.profile_nodes
    profile = np.zeros((1, n_nodes)) if basis.error_profile is None else basis.error_profile
    distances = np.abs(basis.places(times)[:, None] * (n_nodes - 1) - np.arange(n_nodes))
    hats = np.maximum(1 - distances, 0)  # (rows, nodes): they interpolate between the nodes

    # A value speaks of the error as far as the error makes up its variance, given its curve.
    seen = ~np.isnan(errors.z)
    noise = errors.noise * basis.error_scales(times) ** 2
    shares = np.where(seen, np.minimum(noise / errors.spread**2, 1), 0)
    sizes = np.minimum(np.abs(np.nan_to_num(errors.z)), TUNING.largest_profile_error)

    def own_steps(sizes: FloatArray) -> list[_Step]:
        return [_step(curve, hats, shares[:, [a]], sizes[:, [a]]) for a in range(seen.shape[1])]

    # Only errors with one profile can be correlated, so the channels share it unless they differ.
    steps = [_step(curve, hats, shares, sizes)]
    if len(model.error) > 1:
        differences = own_steps(sizes / np.exp(hats @ steps[0].change)[:, None])
        least = TUNING.least_profile_difference
        if len(profile) > 1 or any(step.is_shown and step.size > least for step in differences):
            steps = own_steps(sizes)

    # A first profile must be shown by the curves. Any step must matter to the bands.
    profile = np.broadcast_to(profile, (len(steps), n_nodes))
    changes = np.zeros(profile.shape)
    for a, step in enumerate(steps):
        if (step.is_shown or profile[a].any()) and step.size > TUNING.least_profile_step:
            changes[a] = step.change
    if not changes.any():
        return None
    profile = np.maximum(profile + changes, np.log(TUNING.least_error_scale))

    # The model's error stays the average over the observed times.
    weights = seen if len(steps) > 1 else seen.any(axis=1, keepdims=True)
    averages = np.average(np.exp(2 * hats @ profile.T), axis=0, weights=weights)
    refined: FloatArray = profile - np.log(averages)[:, None] / 2
    return refined


def _step(curve: IntArray, hats: FloatArray, shares: FloatArray, sizes: FloatArray) -> _Step:
    """Fit a broken line to the sizes of standardised errors, and test it.

    `shares` and `sizes` have the shape (rows, channels), and the channels are pooled. Absolute
    values serve better than squares, as real errors have heavy tails.
    """
    sizes = sizes / np.average(sizes + TUNING.floor, axis=0, weights=shares)
    weights, sums = shares.sum(axis=1), (shares * sizes).sum(axis=1)
    totals = weights @ hats

    # Each node is moved by the mean size that is left around it. One average value is added there.
    change = np.zeros(len(totals))
    for _ in range(TUNING.profile_steps):
        change += np.log((sums / np.exp(hats @ change) @ hats + 1) / (totals + 1))
    moves = hats @ change
    moves -= np.average(moves, weights=weights)
    size = np.sqrt(np.square(shares).sum(axis=1) @ moves**2 / np.count_nonzero(shares))

    # Curves differ in their noise, so they are the units: Hotelling's test of their scores.
    contrasts = (hats - totals / totals.sum())[:, 1:]
    scores = membership(curve, curve.max() + 1) @ (contrasts * (sums - weights)[:, None])
    n, df = scores.shape
    if n <= df:
        return _Step(change, is_shown=False, size=size)
    mean = scores.mean(axis=0)
    distance = mean @ np.linalg.pinv(np.cov(scores.T, bias=True), hermitian=True) @ mean
    chance = fdtrc(df, n - df, distance * (n - df) / df)
    return _Step(change, is_shown=chance < TUNING.profile_chance, size=size)
