"""The uncertainty of the responses: profiles of the posterior around each of its peaks."""

import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import ndtr, stdtrit

from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._math.profiles import Point, join_walks

from .data_term import descend
from .gp import GPFit, Peak
from .slots import Slot, Slots
from .tuning import TUNING

#: The modality, the participant or None for the group, and the parameter.
Label: TypeAlias = tuple[Hashable, Hashable, str]

#: The standard deviations at which a parabola is tabulated. No interval reaches the outermost.
_DEVIATIONS = np.r_[-8.0, np.arange(-4, 4.1, 0.25), 8.0]


class Uncertainty(NamedTuple):
    """What is known of the responses."""

    #: Of θ at the highest peak, with the lags relative to their mean if none is fixed.
    covariance: FloatArray
    #: False if the Hessian is not positive definite, so that the covariance means nothing.
    peaked: bool
    profiles: dict[Label, FloatArray]


@single_threaded()
def response_uncertainty(fit: GPFit, max_iter: int) -> Uncertainty:
    """Profile each shared parameter. The others get Laplace's parabola around every peak."""
    peaks = fit.peaks
    best = peaks[0]
    slots = best.point.problem.slots
    paths, covariance = _laplace(best)
    peaked = bool(np.isfinite(covariance).all())
    deficits = [2 * (peak.point.value - best.point.value) for peak in peaks]
    thetas = [_centred(slots, peak.point.theta) for peak in peaks]

    profiles: dict[Label, FloatArray] = {}
    for slot in slots:
        space = slot.space
        for i, name in enumerate(space.names):
            at = slot.part.start + i
            error = math.sqrt(covariance[at, at]) if covariance[at, at] > 0 else math.nan
            if slot.modality in fit.unrelated:
                points = np.array([[slots.lower[at], slots.upper[at]], [0, 0]])
            elif slot.participant is None and (slots.anchored or name != "lag"):
                points = _profile(peaks, at, error, paths[at], max_iter)
            else:
                points = _parabolas([theta[at] for theta in thetas], deficits, error)
            profiles[slot.modality, slot.participant, name] = _in_units(slots, slot, i, points)

        # The peak time moves with the lag, or else with several parameters together.
        if space.names:
            slopes = space.peak_slopes(best.point.theta[slot.part])
            label = slot.modality, slot.participant, "peak_time"
            if slot.modality in fit.unrelated or (
                space.lag is not None and np.abs(np.delete(slopes, space.lag)).sum() < 1e-6
            ):
                kernel = space.kernel(best.point.theta[slot.part])
                delay = kernel.peak_time - kernel.parameters["lag"]
                profiles[label] = profiles[*label[:2], "lag"] + [[delay], [0]]
            else:
                times = [_peak_time(slots, slot, peak.point.theta) for peak in peaks]
                error = math.sqrt(abs(slopes @ covariance[slot.part, slot.part] @ slopes))
                profiles[label] = _parabolas(times, deficits, error or math.nan)
    return Uncertainty(covariance, peaked, profiles)


def group_profile(mean: float, error: float, n_participants: int, *, positive: bool) -> FloatArray:
    """Return the profile that gives Student's interval for a mean over participants.

    A positive parameter's mean is taken of its logarithm, and so is its interval.
    """
    quantiles = -np.sign(_DEVIATIONS) * stdtrit(n_participants - 1, ndtr(-np.abs(_DEVIATIONS)))
    values = mean + error * quantiles
    if positive:
        values = mean * np.exp(np.clip(error / mean * quantiles, -300, 300))
    return np.array([values, np.abs(_DEVIATIONS)])


def _laplace(peak: Peak) -> tuple[FloatArray, FloatArray]:
    """Return how all of x follows each coordinate of θ, and θ's covariance."""
    objective = peak.point.problem
    slots = objective.slots
    theta = objective.parts.theta
    free = (peak.x > objective.lower) & (peak.x < objective.upper)

    # With no fixed lag, hold one lag, and afterwards express all relative to their mean.
    lags = theta.start + np.array(list(slots.lags.values()), np.intp)
    if not slots.anchored and free[lags].all():
        free[lags[0]] = False
    wanted = np.flatnonzero(free[theta])
    columns = np.zeros((slots.size, len(peak.x)))
    columns[wanted] = _inverse_hessian_columns(peak, free, theta.start + wanted)
    centring = np.array([_centred(slots, unit) for unit in np.eye(slots.size)])
    centring = centring.reshape(slots.size, slots.size)

    variances = columns[:, theta].diagonal()
    paths = np.nan_to_num(columns) / np.where(variances > 0, variances, np.inf)[:, None]
    return paths, centring.T @ columns[:, theta] @ centring


def _centred(slots: Slots, theta: FloatArray) -> FloatArray:
    """Return θ with its lags as they are reported."""
    centred = theta.copy()
    centred[list(slots.lags.values())] -= slots.mean_lag(theta)
    return centred


def _peak_time(slots: Slots, slot: Slot, theta: FloatArray) -> float:
    return slot.space.kernel(theta[slot.part]).peak_time - slots.mean_lag(theta)


def _parabolas(centres: list[float], deficits: list[float], error: float) -> FloatArray:
    """Return the profile of peaks that each have the highest one's standard error."""
    values = np.sort(np.add.outer(centres, error * _DEVIATIONS), axis=None)
    squares = (np.subtract.outer(values, centres) / error) ** 2 + deficits
    return np.array([values, np.sqrt(squares.min(axis=1))])


def _profile(
    peaks: list[Peak], at: int, error: float, path: FloatArray, max_iter: int
) -> FloatArray:
    """Follow one coordinate of θ both ways from the highest peak, and outwards from the others."""
    best = peaks[0].point
    slots = best.problem.slots
    width = slots.upper[at] - slots.lower[at]
    walks = []
    for peak in peaks:
        root = math.sqrt(2 * (peak.point.value - best.value))
        points: list[Point] = [(peak.point.theta[at], root)]
        for side in (-1, 1):
            if side * (peak.point.theta[at] - best.theta[at]) >= 0:
                stride = side * np.fmin(2 * error, width / TUNING.profile_points)
                follow = path if peak.point is best else np.zeros_like(path)
                points += _walk(peak, best.value, at, stride, follow, error, max_iter)
        walks.append(points)
    return join_walks(walks)


def _walk(
    peak: Peak,
    lowest: float,
    at: int,
    stride: float,
    path: FloatArray,
    error: float,
    max_iter: int,
) -> list[Point]:
    """Refit at steps away from a peak, until the root is beyond reach or a bound is met."""
    objective = peak.point.problem
    held = objective.parts.theta.start + at
    bound = objective.upper[held] if stride > 0 else objective.lower[held]
    x = peak.x
    points = [(x[held], math.sqrt(2 * (peak.point.value - lowest)))]
    while x[held] != bound and (len(points) == 1 or points[-1][1] < TUNING.profile_reach):
        # Start where the last two fits point to. The last point that is allowed is the bound.
        value = x[held] + stride
        if len(points) > 2 * TUNING.profile_points or (value - bound) * stride > 0:
            value = bound
        start = x + (value - x[held]) * path
        start[held] = value
        try:
            end = descend(objective, start, lambda _: TUNING.profile_gain, max_iter, held=[held])
        except ValueError:
            break  # The family has no such member.
        root = math.sqrt(2 * max(end.point.value - lowest, 0))
        points.append((value, root))
        path = (end.x - x) / (value - x[held])
        x = end.x
        if abs(root * error / abs(value - points[0][0]) - 1) < TUNING.parabola_error and root > 1.5:
            break

        # Aim just past the reach. Where the profile is flat, at most double the stride.
        rise = (root - points[-2][1]) / abs(value - points[-2][0])
        needed = (TUNING.profile_reach + 0.3 - root) / max(rise, 1e-12)
        width = objective.upper[held] - objective.lower[held]
        stride = math.copysign(min(needed, 2 * abs(stride), width / TUNING.profile_points), stride)

    # Go on in a straight line for the highest levels, as far as the bound.
    if len(points) > 1 and x[held] != bound:
        (before, lower), (last, root) = points[-2:]
        slope = max(root - lower, 1e-12) / abs(last - before)
        distance = min(max(_DEVIATIONS[-1] - root, 0) / slope, abs(bound - last))
        points.append((last + math.copysign(distance, stride), root + slope * distance))
    return points[1:]


def _in_units(slots: Slots, slot: Slot, i: int, profile: FloatArray) -> FloatArray:
    """Turn a profile of a slot's coordinate i into one of the parameter, within its bounds."""
    space = slot.space
    values, roots = profile
    if slots.anchored or i != space.lag:
        inside = np.clip(values, space.lower[i], space.upper[i])
        roots = np.where(inside == values, roots, np.interp(inside, values, roots))
        values = inside
    return np.array([np.exp(values) if space.logged[i] else values, roots])


def _inverse_hessian_columns(at: Peak, free: BoolArray, wanted: IntArray) -> FloatArray:
    """Return the `wanted` columns of the inverse Hessian of the free parameters, as rows.

    The whole Hessian would take one gradient per loading. Instead a subspace grows by the
    preconditioned residuals of the wanted columns, as in block conjugate gradients, until their
    variances settle. The answer is NaN if the Hessian is not positive definite there.
    """
    count = len(wanted)
    point = at.point
    units = np.zeros((count, len(at.x)))
    units[np.arange(count), wanted] = 1
    # The basis is orthonormal under the Hessian, and `images` holds the Hessian times the basis.
    basis, images = units[:0], units[:0]
    residuals = units
    covariance = np.zeros((count, count))
    unsettled = np.ones(count, bool)
    calm = np.zeros(count, int)
    while unsettled.any() and len(basis) < free.sum():
        for residual in residuals[unsettled]:
            # Make a new direction, conjugate to the basis. The second pass removes rounding.
            direction = point.precondition(residual, free)
            size = residual @ direction
            if size <= 0:
                continue
            direction = direction / np.sqrt(size)
            for _ in range(2):
                direction = direction - (images @ direction) @ basis
            # About a thousandth of a standard deviation, and never far in a wanted parameter.
            h = 1e-3 / max(1.0, 10 * float(np.abs(direction[wanted]).max()))
            image = _hessian_times(at, direction, h) * free
            curvature = direction @ image
            if curvature < -1e-5:
                return np.full(units.shape, np.nan)
            if curvature > 1e-9:
                basis = np.vstack([basis, direction / np.sqrt(curvature)])
                images = np.vstack([images, image / np.sqrt(curvature)])

        # A variance has settled when it has hardly grown for three rounds.
        parts = basis[:, wanted]
        before = covariance.diagonal()
        covariance = parts.T @ parts
        residuals = units - parts.T @ images
        growth = covariance.diagonal() - before
        calm = np.where(growth <= 1e-3 * covariance.diagonal(), calm + 1, 0)
        unsettled = calm < 3
    return basis[:, wanted].T @ basis


def _hessian_times(at: Peak, direction: FloatArray, h: float) -> FloatArray:
    """Return the Hessian times a direction, from the side on which the objective is defined."""
    evaluate = at.point.problem
    try:
        return (evaluate(at.x + h * direction).gradient() - at.point.gradient()) / h
    except ValueError:
        return (at.point.gradient() - evaluate(at.x - h * direction).gradient()) / h
