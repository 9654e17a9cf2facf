"""The fit of a response to a known input, under white or autoregressive noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from neurobasis.core.optimize import Minimum
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.response import Response
from neurobasis.kernels._math.shapes import kernel_measures

from .drift import drift_degrees
from .noise import NoiseEstimator, Whitener, leans_on_stop_band, noise_change
from .regression import Projection, Regression
from .samples import ChannelFits, KnownSettings, Samples, refuse_no_trace, varying_channels
from .space import SearchSpace
from .trials import Trials
from .tuning import TUNING
from .uncertainty import Uncertainty, prominence, trace_profiles, uncertainty


@dataclass(frozen=True)
class KnownFit(ChannelFits):
    """A response with its amplitudes, drift and noise."""

    kernel: Kernel
    #: Of each free parameter and the peak time, and the parameters' covariance, in their own units.
    standard_errors: dict[str, float]
    covariance: FloatArray
    #: Values and deviances, (points, 2), of each free parameter and the peak time.
    profiles: dict[str, FloatArray]
    bounds: dict[str, tuple[float, float]]
    active_bounds: dict[str, str]
    #: (channels, conditions), NaN where the data do not determine one.
    amplitudes: FloatArray
    amplitude_covariance: FloatArray
    peak_heights: FloatArray
    peak_height_errors: FloatArray
    #: (channels, samples): the fitted response to the input, and the fitted drift.
    signal: FloatArray
    drift: FloatArray
    prominence: float
    prewhitened: bool
    converged: bool


class _Optimum(NamedTuple):
    """Where a descent ended, and the noise under which its errors are to be found."""

    minimum: Minimum[Projection]
    noise: Whitener
    #: Where the other descents of a whitened search ended.
    other_peaks: Sequence[FloatArray] = ()


def fit_known(samples: Samples, response: Response, settings: KnownSettings) -> KnownFit:
    """Minimise Σ n/2 log ‖A (y − X(θ) a − drift)‖² over the channels, plus the priors on θ.

    X(θ) holds the input filtered by the response θ, a its amplitudes, and A whitens the noise. The
    amplitudes and the drift are solved for exactly at every θ (Golub and Pereyra, 1973).
    """
    samples = replace(
        samples, y=np.ascontiguousarray(samples.y), seen=np.ascontiguousarray(samples.seen)
    )
    space = SearchSpace(response, samples, settings.window)
    order = settings.noise_order
    degrees = drift_degrees(samples, space.initial, settings)
    plain = Regression(samples, space, degrees)
    varying = varying_channels(plain.total, np.vecdot(plain.y, plain.y), samples)
    if len(varying) < len(degrees):
        plain = Regression(samples.of_channels(varying), space, degrees[varying])

    coarse = plain.averaged()
    if coarse is None:
        # Search by least squares, and then account for the noise.
        found = _search(plain, order)
        optimum = searched = _account_for_noise(found, order)
    else:
        # Dense samples: do both on their averages, and only finish on the samples themselves.
        # An order that was given for the samples means nothing for their averages.
        found = _search(coarse, order)
        searched = _account_for_noise(found, None if order else order)
        if found.point.problem is not coarse:
            plain = plain.under_noise(_noise_of(plain(found.x), 1))
        near = plain.refine(found.x, lambda _: TUNING.near_enough)
        optimum = _account_for_noise(near, order, searched.minimum.x)
        if optimum.minimum is near:
            # The first fit stands. Under slow noise it promises gains that mean nothing.
            gain = TUNING.final_gain * max(uncertainty(near.point, optimum.noise).signal, 1)
            optimum = _Optimum(plain.refine(near.x, lambda _: gain), optimum.noise)
            searched = _Optimum(found, searched.noise)

    _require_trace_of_input(optimum.minimum.point)
    rivals = searched.other_peaks
    if searched.minimum is found:
        rivals = found.point.problem.other_peaks
    point = optimum.minimum.point
    trials = None if order == 0 else Trials.of_response(samples, point.kernel)
    errors = uncertainty(point, optimum.noise, trials)
    return _result(optimum, errors, searched.minimum.point, rivals, varying)


def _require_trace_of_input(point: Projection) -> None:
    samples = point.problem.samples
    if not point.X.determined[:, : len(samples.stimulus.conditions)].any():
        refuse_no_trace(samples)


def _result(
    optimum: _Optimum,
    errors: Uncertainty,
    searched: Projection,
    rivals: Sequence[FloatArray],
    channels: IntArray,
) -> KnownFit:
    """Add the profiles and the measures of fit. Profiles are traced where the search took place."""
    minimum, point = optimum.minimum, optimum.minimum.point
    problem, space = point.problem, point.problem.space
    standard_errors, covariance = space.errors(point.theta, errors.covariance)
    signal, drift = point.parts()
    mean = (problem.y.sum(axis=1) / problem.counts)[:, None]

    def squares(x: FloatArray) -> FloatArray:
        total: FloatArray = np.sum((x * problem.samples.seen) ** 2, axis=1)
        return total

    # Keep the amplitudes of conditions, as far as the data determine them.
    stimulus = problem.samples.stimulus
    own = slice(len(stimulus.conditions))
    known = np.where(point.X.estimable[:, own], 1, np.nan)
    amplitudes = point.amplitudes[:, own] * known
    amplitude_covariance = errors.amplitudes[:, own, own] * known[:, None] * known[:, :, None]

    # A peak height is an amplitude times the kernel's highest response to one event.
    measures = kernel_measures(point.kernel, space.names, stimulus.durations)
    slopes = measures[1:].T * space.stretch(point.theta)
    variances = np.vecdot(slopes @ errors.covariance, slopes)
    standard_errors["fwhm"] = float(np.sqrt(variances[1])) or np.nan
    gains = measures[0, 2:]
    height_variances = gains**2 * np.einsum("cii->ci", amplitude_covariance)
    height_variances += 2 * gains * amplitudes * np.vecdot(errors.mixed[:, own], slopes[2:])
    height_variances += amplitudes**2 * variances[2:]

    profiles = {}
    if space.names:
        profiles = trace_profiles(searched, rivals, point.theta, errors.covariance)
    return KnownFit(
        kernel=point.kernel,
        standard_errors=standard_errors,
        covariance=covariance,
        profiles=profiles,
        bounds={name: space.bounds[name] for name in space.names},
        active_bounds=space.active(point.theta),
        channels=channels,
        amplitudes=amplitudes,
        amplitude_covariance=amplitude_covariance,
        peak_heights=amplitudes * gains,
        peak_height_errors=np.sqrt(np.maximum(height_variances, 0)),
        signal=signal,
        drift=drift,
        r2=1 - squares(problem.y - signal - drift) / squares(problem.y - mean),
        partial_r2=1 - point.squares / problem.total,
        innovation_sd=np.sqrt(errors.innovations),
        drift_degrees=problem.degrees,
        n_parameters=float(np.sum(point.X.rank + problem.drift.rank)) + len(space.names),
        ar_coefficients=-optimum.noise.filter[:, 1:],
        prominence=prominence(amplitudes, errors.noise_variances[:, own], len(space.names)),
        prewhitened=problem.whiten.order > 0,
        converged=minimum.reason != "max_iter" or not space.names,
    )


def _search(problem: Regression, order: int | None) -> Minimum[Projection]:
    """Find the response by least squares, unless a wandering baseline misleads it.

    Such a baseline can lift a slow, wrong peak above the true one. Whitening of the first order
    takes out the wander, and cannot lean on a stop band. So where it prefers another peak, it
    stands in for least squares from here on.
    """
    found = problem.search(problem.space.start)
    if order == 0 or not problem.space.names:
        return found
    partial = _noise_of(found.point, 1)
    if np.median(partial) < TUNING.wandering:
        return found
    mild = problem.under_noise(partial)
    other = mild.search(problem.space.start)

    # Whitening also shifts a peak where the family does not quite hold, which is no other peak.
    # So compare with the signal of least squares, and with that of a descent from there, unless
    # the response has changed its sign.
    shifted = mild.refine(found.x, lambda _: TUNING.near_enough)
    signals = np.array([end.point.parts()[0] for end in (other, found, shifted)])
    signals = problem.drift.remove(problem.whiten(signals))
    signals *= np.sqrt(problem.counts / found.point.squares)[:, None]
    products = np.tensordot(signals, signals, ([1, 2], [1, 2]))
    sizes = np.sqrt(products.diagonal())
    same, reached = products[0, 1:] >= TUNING.same_response * sizes[0] * sizes[1:]
    agreement = np.vecdot(found.point.amplitudes, other.point.amplitudes) / found.point.squares
    if same or (reached and agreement.sum() > 0):
        return found
    mild.other_peaks.append(found.x)
    return other


def _lifted_by_noise(first: Projection, other: Projection, noise: Whitener) -> bool:
    """Tell whether noise can have made `first` the higher peak, if `other` is the true one."""
    base = first.problem
    weights = base.counts / first.squares
    moved = base.drift.remove(base.whiten(other.parts()[0] - first.parts()[0]))
    exposure = np.sum(noise.colour(base.whiten.transpose(moved[:, None])) ** 2, axis=(1, 2))
    spread = exposure @ (uncertainty(first, noise).innovations * weights**2)

    # Without noise the true peak would be ahead, by half of the signals' squared distance.
    lift = other.value - first.value + np.sum(moved**2, axis=1) @ weights / 2
    return bool(lift**2 < TUNING.most_disagreement * spread)


def _account_for_noise(
    plain: Minimum[Projection],
    order: int | None,
    start: FloatArray | None = None,
) -> _Optimum:
    """Improve a least-squares fit by whitening, unless the two disagree (after Hausman, 1978).

    Both are consistent if the family holds, and then their difference varies less than the
    least-squares fit does. A larger one shows that whitening has magnified a misfit. Nor is
    whitening of use if it leaves no response, as when it turns smooth data into rounding noise,
    or if it leans on a stop band, from which a filter took the response along with the noise.
    """
    first, base = plain.point, plain.point.problem
    noiseless = (first.squares < 1e-14 * base.total).all()
    if order == 0 or noiseless or not first.amplitudes.any():
        return _Optimum(plain, base.whiten)

    # Estimate the noise from the residuals. The fallback is least squares, with errors under it.
    problem = base.under_noise(_noise_of(first, order))
    fallback = _Optimum(plain, problem.whiten)
    reference = first.parts()[0]
    if not problem.whiten.order or leans_on_stop_band(reference, problem.whiten):
        return fallback

    # That noise sets how far the whitened fit may move the signal of least squares.
    errors = uncertainty(first, problem.whiten)
    weights = base.counts / first.squares
    limit = TUNING.most_disagreement * errors.signal

    def moved(signal: FloatArray) -> FloatArray:
        return base.drift.remove(base.whiten(signal - reference))

    def disagrees(signal: FloatArray) -> bool:
        return bool(np.sum(moved(signal) ** 2, axis=1) @ weights > limit)

    found = problem.search(plain.x) if start is None else problem.refine(start)
    other_peaks = problem.other_peaks

    # Estimate noise and response in turn, until the noise no longer moves.
    for _ in range(TUNING.most_rounds):
        signal = found.point.parts()[0]
        if disagrees(signal):
            # Slow noise can lift the wrong one of two peaks. If noise explains the difference in
            # their heights, least squares is judged at the peak that the whitened fit is on.
            peak = base.refine(found.x, lambda _: TUNING.near_enough).point
            reference = peak.parts()[0]
            if disagrees(signal) or not _lifted_by_noise(first, peak, problem.whiten):
                return fallback
        partial = _noise_of(found.point, order)
        if _near(partial, problem):
            break
        problem = base.under_noise(partial)
        found = problem.refine(found.x)
    if _responds(found.point) and not leans_on_stop_band(signal, problem.whiten):
        return _Optimum(found, problem.whiten, other_peaks)
    return fallback


def _noise_of(point: Projection, order: int | None) -> FloatArray:
    """Return the partial autocorrelations of the noise, from a fit's residuals."""
    problem = point.problem
    estimator = NoiseEstimator(problem.position, order)

    # See what the drift, and then the regressors, take of white noise. Channels share a response.
    probes = estimator.probes() * problem.whiten.seen
    left = problem.drift.remove(probes)
    taken = point.X.combine(point.X.regress(left.swapaxes(0, 1))).swapaxes(0, 1)
    n_fitted = np.count_nonzero(point.amplitudes, axis=1) + len(point.theta) / len(problem.y)
    leverage = estimator.leverage(probes - left, problem.drift.rank)
    leverage += estimator.leverage(taken, n_fitted)
    residuals = problem.whiten.restore(point.residuals[:, None])[:, 0]
    return estimator.fit(estimator.lagged_sums(residuals), leverage).partial


def _near(partial: FloatArray, problem: Regression) -> bool:
    """Tell whether new partial autocorrelations hardly differ from those in use, where both are."""
    change = noise_change(partial, problem.whiten.partial)
    return bool(np.mean(problem.counts * change) < TUNING.settled)


def _responds(point: Projection) -> bool:
    """Test at the 5% level whether a whitened fit has any response left to describe."""
    problem = point.problem
    ratio = problem.counts @ np.log(problem.total / point.squares)
    return bool(ratio > chdtri(point.X.rank.sum() + len(point.theta), 0.05))
