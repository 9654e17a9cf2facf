"""Measurement errors whose size changes over time.

A fit that takes them to be of one size reads the large errors as detail of the curves, and its
bands are too narrow where the errors are large. So the logarithm of the error's SD may follow a
broken line in time. Curves with the same times still share their weights, and so one design.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from neurobasis.core.typing import FloatArray
from neurobasis.mfpca._math.factors import FactorModel
from neurobasis.mfpca._math.outliers import LeftOutErrors
from neurobasis.mfpca._math.tuning import TUNING


class _Step(NamedTuple):
    """A change of the profile that would make the standardised errors alike at all times."""

    change: FloatArray  # (nodes,)
    evidence: float  # a score statistic: χ² with one degree fewer than the nodes, if none is needed
    size: float  # the root mean square change in the log SD of a new measurement


def refine_profile(model: FactorModel, errors: LeftOutErrors) -> FloatArray | None:
    """Return a better ``Basis.error_profile``, or None if the model's is good enough."""
    basis, n_nodes = model.basis, TUNING.profile_nodes
    profile = np.zeros((1, n_nodes)) if basis.error_profile is None else basis.error_profile
    distances = np.abs(basis.places(errors.times)[:, None] * (n_nodes - 1) - np.arange(n_nodes))
    hats = np.maximum(1 - distances, 0)  # (rows, nodes): they interpolate between the nodes

    # A value speaks of the error as far as the error makes up its variance, given its curve.
    seen = ~np.isnan(errors.z)
    noise = model.error.diagonal() * basis.error_scales(errors.times) ** 2
    shares = np.where(seen, np.minimum(noise / errors.spread**2, 1), 0)
    sizes = np.minimum(np.abs(np.nan_to_num(errors.z)), TUNING.largest_profile_error)

    # Only errors with one profile can be correlated, so the channels share it unless they differ.
    steps = [_step(hats, shares, sizes)]
    if len(model.error) > 1:
        common = np.exp(hats @ steps[0].change)[:, None]
        if len(profile) > 1 or any(
            _is_shown(step) and step.size > TUNING.least_profile_difference
            for step in _own_steps(hats, shares, sizes / common)
        ):
            steps = _own_steps(hats, shares, sizes)

    # A first profile must be shown by the values. Any step must matter to the bands.
    profile = np.broadcast_to(profile, (len(steps), n_nodes))
    taken = np.array(
        [
            step.size > TUNING.least_profile_step and (row.any() or _is_shown(step))
            for step, row in zip(steps, profile, strict=True)
        ]
    )
    if not taken.any():
        return None
    profile = profile + taken[:, None] * [step.change for step in steps]

    # The model's error stays the average over the observed times.
    weights = seen if len(steps) > 1 else seen.any(axis=1, keepdims=True)
    averages = np.average(np.exp(2 * hats @ profile.T), axis=0, weights=weights)
    refined: FloatArray = profile - np.log(averages)[:, None] / 2
    return refined


def _own_steps(hats: FloatArray, shares: FloatArray, sizes: FloatArray) -> list[_Step]:
    return [_step(hats, shares[:, [a]], sizes[:, [a]]) for a in range(sizes.shape[1])]


def _step(hats: FloatArray, shares: FloatArray, sizes: FloatArray) -> _Step:
    """Fit a broken line to the sizes of standardised errors.

    `shares` and `sizes` have the shape (rows, channels), and the channels are pooled. Absolute
    values serve better than squares, as real errors have heavy tails.
    """
    sizes = sizes / np.average(sizes + TUNING.floor, axis=0, weights=shares)
    weights, sums = shares.sum(axis=1), (shares * sizes).sum(axis=1)
    score = (sums - weights) @ hats
    squares = np.square(shares).sum(axis=1)
    information = (hats.T * squares) @ hats * np.average((sizes - 1) ** 2, weights=shares)
    evidence = score @ np.linalg.pinv(information, hermitian=True) @ score

    # Each node is moved by the mean size that is left around it. One average value is added there.
    change = np.zeros(hats.shape[1])
    for _ in range(TUNING.profile_steps):
        change += np.log((sums / np.exp(hats @ change) @ hats + 1) / (weights @ hats + 1))
    moves = hats @ change
    moves -= np.average(moves, weights=weights)
    return _Step(change, evidence, np.sqrt(squares @ moves**2 / np.count_nonzero(shares)))


def _is_shown(step: _Step) -> bool:
    return bool(chdtrc(len(step.change) - 1, step.evidence) < TUNING.profile_chance)
