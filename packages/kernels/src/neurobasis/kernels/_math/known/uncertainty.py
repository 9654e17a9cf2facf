"""How far a fit can be trusted: standard errors, and intervals from the profile likelihood.

In `einsum`, c is a channel, p and q are parameters, i is a condition and n a sample.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from neurobasis.core.optimize import minimize_newton
from neurobasis.core.typing import BoolArray, FloatArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._math.profiles import join_walks

from .noise import Whitener, doubt_of_noise
from .regression import Projection
from .trials import Trials, effective_count, widening
from .tuning import TUNING

#: Gives a quantity at some coordinates, with its derivatives by them.
_Quantity = Callable[[FloatArray], tuple[float, FloatArray]]
#: A signed root of the deviance that no level of an interval reaches.
_FAR = 9.0


class Uncertainty(NamedTuple):
    """The errors of an estimate."""

    #: Of the coordinates; zero for those on a bound.
    covariance: FloatArray
    #: The amplitudes' covariance, (channels, conditions, conditions), and theirs with the
    #: coordinates, (channels, conditions, parameters).
    amplitudes: FloatArray
    mixed: FloatArray
    #: (channels, conditions): the amplitudes' variances under the noise alone.
    noise_variances: FloatArray
    #: Each channel's innovation variance.
    innovations: FloatArray
    #: The expected squared error of the fitted signal, in units of the mean squared residual.
    signal: float


def uncertainty(point: Projection, noise: Whitener, trials: Trials | None = None) -> Uncertainty:
    """Propagate the noise to first order, whether or not the fit was whitened by it.

    Noise may be correlated between channels, so several channels get the sandwich estimate from
    their scores, summed at each time. So does autoregression over uneven intervals, whose
    innovations are largest where the whitened regressors are. With `trials`, the errors also allow
    for what differs between those.
    """
    problem, space, X = point.problem, point.problem.space, point.X
    active = space.active(point.theta)
    free = np.array([name not in active for name in space.names], dtype=bool)
    J, absorbed = (part[:, free] for part in point.slopes)
    n_channels = len(J)
    uneven = noise.uneven and noise.order > 0

    # Express the fit in terms of the noise's innovations, and estimate their variance.
    coloured = noise is not problem.whiten
    innovations: FloatArray = point.residuals
    if coloured:
        J = noise.colour(problem.whiten.transpose(J))
        innovations = noise(problem.whiten.restore(innovations[:, None])[:, 0])
    spent = X.rank + problem.drift.rank + noise.orders + free.sum() / n_channels
    freedom = np.maximum(problem.counts - spent, 1)
    innovation_variance = np.sum(innovations**2, axis=1) / freedom
    freedom = freedom / doubt_of_noise(noise.orders, freedom)
    variance = np.sum(innovations**2, axis=1) / freedom
    scaled = innovations * np.sqrt(problem.counts / freedom)[:, None]

    # Find how each innovation moves each parameter. The tiny ridge gives a parameter that the
    # data do not determine a huge variance.
    information = point.curvature()[np.ix_(free, free)]
    floor = 1e-12 * (np.diag(information) + (space.upper - space.lower)[free] ** -2.0)
    inverse = np.linalg.inv(information + np.diag(floor))
    weights = problem.counts / point.squares
    influence = inverse @ J * weights[:, None, None]  # (channels, parameters, samples)

    if uneven:
        slopes = point.slopes[0][:, free]
        scaled = _restored(
            point, scaled, np.sum(inverse @ slopes * slopes, axis=1) * weights[:, None]
        )

    # The parameters' covariance comes from the noise, and from the priors.
    scores = np.einsum("cpn,cn->pn", influence, scaled)
    typical = scores if n_channels > 1 or uneven else influence[0] * np.sqrt(variance[0])
    from_noise = typical @ typical.T
    spread = from_noise + inverse * (point.penalty[2][free] + floor) @ inverse
    signal = np.sum(from_noise * information)

    # An amplitude also varies with the noise directly. Under the noise that whitened the fit, that
    # is independent of the response's error.
    amplitudes = variance[:, None, None] * X.inverse
    shared = np.zeros(absorbed.mT.shape)
    sums = np.zeros((*amplitudes.shape[:2], 0 if trials is None else len(trials.firsts)))
    plain = not (coloured or uneven)
    if plain:
        signal += weights @ (variance * X.rank)

    # For other noise, and for trials, write out each amplitude's weights on the innovations.
    needed = not plain or (trials is not None and trials.repeated)
    for part, direct, columns in _batches(point) if needed else ():
        if coloured:
            direct = noise.colour(problem.whiten.transpose(direct))
        if trials is not None:
            sums[:, part] = trials.sums(direct * scaled[:, None])
        if plain:
            continue
        weighted = direct * (scaled[:, None] ** 2 if uneven else variance[:, None, None])
        shared[:, part] = weighted @ influence.mT

        # Their covariance with the samples gives that with the other amplitudes, and the signal.
        if coloured:
            weighted = problem.whiten(noise.restore(weighted).swapaxes(0, 1)).swapaxes(0, 1)
        weighted = problem.drift.remove(weighted.swapaxes(0, 1)).swapaxes(0, 1)
        amplitudes[:, part] = X.regress(weighted)
        signal += weights @ np.vecdot(weighted, columns).sum(axis=1)

    # The amplitudes move with the response too.
    direct_part = amplitudes.copy()
    through = shared @ absorbed
    amplitudes += absorbed.mT @ spread @ absorbed - through - through.mT
    noise_variances = np.einsum("cii->ci", amplitudes).copy()

    # Add what the trials show. The levels of a drive, which follow the conditions, are left out.
    if trials is not None:
        own = slice(len(trials.shares))
        amplitudes[:, own, own] += trials.excess(direct_part[:, own, own], sums[:, own])
        excess = trials.excess(from_noise, trials.sums(scores), pooled=True)
        amplitudes += absorbed.mT @ excess @ absorbed
        spread += excess

    covariance = np.zeros((len(free), len(free)))
    covariance[np.ix_(free, free)] = spread
    mixed = np.zeros((*X.inverse.shape[:2], len(free)))
    mixed[:, :, free] = shared - absorbed.mT @ spread
    return Uncertainty(
        covariance, amplitudes, mixed, noise_variances, innovation_variance, float(signal)
    )


def prominence(amplitudes: FloatArray, variances: FloatArray, n_free: int) -> float:
    """Return how far amplitudes stand out, where noise alone rarely gives more than 1."""
    known = ~np.isnan(amplitudes)
    if not known.any():
        return 0.0
    scores = amplitudes[known] ** 2 / np.maximum(variances[known], 1e-200)

    # The level is strict because the search has picked the shape that suits the noise best.
    together = chdtri(len(scores) + n_free, 0.005)
    alone = chdtri(1 + n_free, 0.005 / len(scores))
    return float(max(scores.sum() / together, scores.max() / alone))


def _restored(point: Projection, innovations: FloatArray, leverage: FloatArray) -> FloatArray:
    """Undo the fit's shrinking of the innovations that weigh most (MacKinnon and White, 1985).

    `leverage` is each sample's on the response. Where few samples decide, they are widened too.
    """
    for _, direct, columns in _batches(point):
        leverage = leverage + np.sum(direct * columns, axis=1)
    mean = leverage.sum(axis=1) / point.problem.counts
    restored = innovations * (1 - mean[:, None]) / (1 - np.minimum(leverage, TUNING.most_leverage))
    factors = np.sqrt(widening(effective_count(leverage * restored**2)))
    return np.asarray(restored * factors[:, None])


def _batches(point: Projection) -> Iterator[tuple[slice, FloatArray, FloatArray]]:
    """Yield a few conditions, their amplitudes' weights on the samples, and their regressors.

    Both arrays are (channels, conditions, samples), whitened as the fit is.
    """
    X = point.X
    n_conditions = X.inverse.shape[1]
    size = max(TUNING.values_at_once // point.residuals.size, 1)
    for first in range(0, n_conditions, size):
        part = slice(first, first + size)
        rows = X.inverse[:, part]
        units = np.broadcast_to(np.eye(rows.shape[1], n_conditions, first), rows.shape)
        yield part, X.combine(rows), X.combine(units)


def trace_profiles(
    best: Projection, rivals: Sequence[FloatArray], theta: FloatArray, covariance: FloatArray
) -> dict[str, FloatArray]:
    """Return (points, 2) for each parameter and the peak time: sorted values, and deviances.

    `theta` and `covariance` are the estimate's. `best` is that estimate, or the fit to averages of
    the samples. Each deviance is scaled so that its curvature agrees with the standard error, which
    allows for noise that the likelihood leaves out (Chandler and Bate, 2007).

    A profile is traced with a spring: whatever minimises the objective plus ½ w (g(θ) − target)² is
    the best fit at its own value of g. So the peak time is profiled as a parameter is.
    """
    problem, space = best.problem, best.problem.space
    units = np.eye(len(theta))
    quantities: dict[str, _Quantity] = {
        name: lambda x, unit=unit: (float(unit @ x), unit)  # type: ignore[misc]
        for name, unit in zip(space.names, units, strict=True)
    }
    shifts_only = not space.peak_slopes(theta)[space.logged].any()
    if not shifts_only:
        quantities["peak_time"] = lambda x: (space.kernel(x).peak_time, space.peak_slopes(x))

    # Find the scale of each deviance. A parameter on a bound takes the largest of the others'.
    free = np.diag(covariance) > 0
    nominal = np.zeros_like(covariance)
    nominal[np.ix_(free, free)] = _inverse(best, free)
    slopes = np.array([quantity(theta)[1] for quantity in quantities.values()])
    real, assumed = (np.vecdot(slopes @ each, slopes) for each in (covariance, nominal))
    scales = np.divide(real, assumed, np.zeros_like(real), where=assumed > 0)
    scales[scales <= 0] = max(scales.max(initial=0), 1)

    # Keep the other peaks that the data leave in doubt.
    peaks = [best]
    limit = best.value + scales.max(initial=1) * TUNING.profile_reach**2 / 2
    for rival in rivals:
        end = problem.refine(rival, lambda _: TUNING.near_enough).point
        distances = [(end.theta - p.theta) @ p.curvature() @ (end.theta - p.theta) for p in peaks]
        if end.value < limit and min(distances) > scales.min():
            peaks.append(end)

    profiles = {}
    for i, (name, quantity) in enumerate(quantities.items()):
        ends = (space.lower[i], space.upper[i]) if i < len(theta) else (-np.inf, np.inf)
        walks = [_walk(peak, quantity, best.value, scales[i], ends) for peak in peaks]
        values, roots = join_walks(walks)
        values = np.clip(values + quantity(theta)[0] - quantity(best.theta)[0], *ends)
        if i < len(theta):
            values = np.clip(np.exp(values) if space.logged[i] else values, *space.limits[:, i])
        profiles[name] = np.c_[values, roots**2]
    if shifts_only and space.lag is not None:
        rise = space.kernel(theta).peak_time - theta[space.lag]
        profiles["peak_time"] = profiles["lag"] + [rise, 0]
    return profiles


def whole_ranges(
    kernel: Kernel, bounds: dict[str, tuple[float, float]]
) -> dict[str, tuple[float, float]]:
    """Return the bounds of the free parameters, with the peak times that their corners span."""
    peak_times = [kernel.peak_time]
    for corner in itertools.product(*bounds.values()):
        with suppress(ValueError):  # a double gamma whose terms are out of order
            peak_times.append(kernel.replace(**dict(zip(bounds, corner, strict=True))).peak_time)
    return {**bounds, "peak_time": (min(peak_times), max(peak_times))}


def _inverse(point: Projection, free: BoolArray) -> FloatArray:
    """Invert the curvature. The bounds keep an undetermined parameter's variance finite."""
    curvature = point.curvature() + 1e-12 * np.diag(point.metric())
    return np.linalg.inv(curvature[np.ix_(free, free)])


def _walk(
    peak: Projection, quantity: _Quantity, least: float, scale: float, ends: tuple[float, float]
) -> list[tuple[float, float]]:
    """Go both ways from a peak, and list the quantity's values with the root of their deviance."""
    problem, space = peak.problem, peak.problem.space

    def root(point: Projection) -> float:
        return float(np.sqrt(2 * max(point.value - least, 0) / scale))

    start, slopes = quantity(peak.theta)
    inverse = _inverse(peak, np.ones(len(slopes), bool))
    span = np.abs(slopes) @ (space.upper - space.lower)
    error = min(np.sqrt(scale * slopes @ inverse @ slopes), span / 8)
    points = [(start, root(peak))]
    for side in (-1, 1):
        point, value = peak, start
        step = side * 1.96 * error
        path = inverse @ slopes / (slopes @ inverse @ slopes)
        for _ in range(TUNING.profile_steps):
            # Guess the next point along the path so far, and let the spring pull it into place.
            target = value + step
            guess = np.clip(point.theta + step * path, space.lower, space.upper)
            stiffness = 100 * scale / step**2
            end = minimize_newton(
                lambda x, t=target, w=stiffness: _Spring(problem(x), quantity, t, w),  # type: ignore[misc]
                point.theta if space.allowed(guess) is None else guess,
                space.lower,
                space.upper,
                tolerance=lambda _: TUNING.profile_gain * scale,
                max_iter=10,
                damping=1e-8,
            ).point
            moved = end.quantity - value
            if moved / step < 0.01:  # a bound is in the way
                break

            # Halve a step that leaps far past the roots that intervals need.
            rise = root(end.point) - root(point)
            if rise > 3 and root(point) < 1.9:
                step *= max(2 / rise, 0.2)
                continue
            points.append((end.quantity, root(end.point)))
            path = (end.point.theta - point.theta) / moved
            point, value = end.point, end.quantity
            if root(point) > TUNING.profile_reach:
                # Beyond this, the root is taken for a line.
                far = value + moved * (_FAR - root(point)) / max(rise, 0.5)
                points.append((float(np.clip(far, *ends)), max(_FAR, root(point))))
                break
            wanted = 1.96 if root(point) < 1.6 else TUNING.profile_reach + 0.4
            step = moved * min((wanted - root(point)) / max(rise, 1e-9), 2)
    return points


class _Spring:
    """The objective at one point, with the energy of a spring that holds a quantity to a target."""

    def __init__(
        self, point: Projection, quantity: _Quantity, target: float, stiffness: float
    ) -> None:
        self.point = point
        self.stiffness = stiffness
        self.value = point.value
        if np.isfinite(point.value):
            self.quantity, self.slopes = quantity(point.theta)
            self.stretch = self.quantity - target
            self.value += 0.5 * stiffness * self.stretch**2

    def gradient(self) -> FloatArray:
        return self.point.gradient() + self.stiffness * self.stretch * self.slopes

    def curvature(self) -> FloatArray:
        return self.point.curvature() + self.stiffness * np.outer(self.slopes, self.slopes)

    def metric(self) -> FloatArray:
        return self.point.metric()
