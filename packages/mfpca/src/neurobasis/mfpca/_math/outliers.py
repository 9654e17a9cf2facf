"""Gross errors: mistyped values, and the codes that instruments write for a lost sample.

An error is Gaussian, except that with a small probability it comes from a wide Cauchy
distribution (Student's t with one degree of freedom). A value that lies beyond a limit, given the
rest of its curve, is set aside as if it were missing. All others keep their full weight, so clean
data lose nothing, and curves on a shared grid still share one design.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca._math.conditioning import Posterior, infer
from neurobasis.mfpca._math.factors import FactorModel
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.statistics import Layout, Statistics, as_channels
from neurobasis.mfpca._math.tuning import TUNING

_NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal variable
_MAD_ERROR = 1.166  # its relative standard error, times the root of the number of values


class Outliers(NamedTuple):
    """The values that are set aside, one entry for each."""

    row: IntArray
    channel: IntArray
    z: FloatArray  # the error over its SD, given the curve's other values; infinite for a code
    spread: FloatArray  # that SD

    @classmethod
    def none(cls) -> "Outliers":
        """Return an empty list."""
        return cls(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0), np.empty(0))

    def mask(self, sample: Sample) -> BoolArray:
        """Mark them among a sample's values."""
        marks = np.zeros(sample.values.shape, bool)
        marks[self.row, self.channel] = True
        return marks


class LeftOutErrors(NamedTuple):
    """Enough of the fitted values, each compared with its prediction from its curve's others."""

    rows: IntArray  # of whole curves
    z: FloatArray  # (rows, channels): the error over its SD; NaN where not observed
    spread: FloatArray  # that SD
    noise: FloatArray  # (channels,): the average variance of what was taken for error


class Screened(NamedTuple):
    """Some curves, and what the model takes from them."""

    sample: Sample  # as given
    outliers: Outliers
    sound: Sample  # without the outliers, and less the effects of the curves' predictors

    def losses(self, model: FactorModel, posterior: Posterior) -> FloatArray:
        """Return each curve's negative log density per observation. Codes count as missing."""
        sizes = self.sound.sizes
        if model.gross_share is None:
            return posterior.loss(sizes)
        total = sizes * (np.nan_to_num(posterior.loss(sizes)) - np.log1p(-model.gross_share))
        row, _, z, spread = self.outliers
        measured = np.isfinite(z)
        row, z, spread = row[measured], z[measured], spread[measured]
        curve, n = self.sample.curve[row], len(sizes)
        total += np.bincount(curve, np.log(spread) - gross_log_density(z, model.gross_share), n)
        counts = sizes + np.bincount(curve, minlength=n)
        losses: FloatArray = total / np.where(counts > 0, counts, np.nan)
        return losses


@single_threaded()
def screen(model: FactorModel, sample: Sample, outliers: Outliers | None = None) -> Screened:
    """Set aside the gross errors, found here unless they are given, and subtract the effects."""
    if outliers is None:
        outliers = find_outliers(model, sample)
    return Screened(sample, outliers, without_effects(model, sample.without(outliers.mask(sample))))


def gross_log_density(z: FloatArray, share: float) -> FloatArray:
    """Return the log probability density of a gross error of `z` standard deviations."""
    width = TUNING.gross_width
    density: FloatArray = math.log(share / (math.pi * width)) - 2 * np.log(np.hypot(1, z / width))
    return density


def sound_probability(z: FloatArray, limit: FloatArray) -> FloatArray:
    """Return the probability that a standardised error is sound, which is a half at the limit."""
    probability: FloatArray = expit((limit**2 - z**2) / 2)
    return probability


def robust_spreads(sample: Sample, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the median and a robust SD of each channel's `values`, one for each of the sample's.

    The SD is infinite if most values are equal.
    """
    return _median_and_spread(values[_enough_rows(sample)])


def _enough_rows(sample: Sample) -> IntArray:
    """Return the rows that a median needs. Of very many curves, a part is enough."""
    stride = min(
        sample.counts.sum(axis=0).min() // TUNING.median_values,
        np.count_nonzero(sample.counts, axis=0).min() // TUNING.median_curves,
    )
    if stride > 1:
        return sample.rows_of(sample.thinned(int(stride)))
    return np.arange(len(sample.times))


def _median_and_spread(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    centres = np.nanmedian(values.T, axis=1)
    spreads = np.nanmedian(np.abs(values - centres).T, axis=1) / _NORMAL_MAD
    return centres, np.where(spreads > 0, spreads, np.inf)


def is_beyond(values: FloatArray, limits: FloatArray, centres: FloatArray | float = 0) -> BoolArray:
    """Mark the values that lie further than their channel's limit from its centre."""
    return (values < centres - limits) | (values > centres + limits)


def find_codes(
    values: FloatArray, suspect: BoolArray, spreads: FloatArray, least: float
) -> FloatArray:
    """Return the (channel, value) of each suspect that occurs `least` times, and stands alone."""
    codes = []
    for a, column in enumerate(values.T):
        suspects = column[suspect[:, a]]
        distinct, counts = np.unique(suspects, return_counts=True)
        repeated = counts >= least
        if repeated.any():  # A few repeats may be chance, unless no value lies further out.
            is_end = np.isin(distinct, [np.nanmin(column), np.nanmax(column)])
            repeated &= is_end | (counts >= TUNING.common_repeats)
        for value, count in zip(distinct[repeated], counts[repeated], strict=True):
            # It must outnumber all else nearby: the suspects, and its own sound occurrences.
            if 2 * count > np.sum(np.abs(suspects - value) < spreads[a] / 2):
                gaps = np.abs(column - value)
                if 2 * count > np.sum(gaps < TUNING.code_gap * spreads[a]):
                    codes.append((a, value))
    return np.array(codes, float).reshape(-1, 2)


def mark_codes(values: FloatArray, codes: FloatArray) -> BoolArray:
    """Mark the values that are one of their channel's codes."""
    marks = np.zeros(values.shape, bool)
    for channel, code in codes:
        marks[:, int(channel)] |= values[:, int(channel)] == code
    return marks


def fit_limits(
    model: FactorModel, sample: Sample, gross: BoolArray
) -> tuple[FactorModel, Outliers, LeftOutErrors]:
    """Give limits to a model that was fitted without `gross`, and return its curves' outliers.

    Gross errors that were fitted inflate the error's variance, and would hide behind it. So the
    limit is a multiple of the standardised errors' robust SD.
    """
    is_code = mark_codes(sample.values, model.codes)
    sample = sample.without(is_code)
    first = errors = _standardised_errors(model, sample, np.zeros_like(gross))
    if (gross & ~is_code).any():
        errors = _standardised_errors(model, sample, gross)

    # Errors of concentrations and weights grow with the values; the largest would pass for gross.
    rows = _enough_rows(sample)
    z = errors.z[rows]
    left_out = LeftOutErrors(rows, z, errors.spreads(rows), errors.noise)
    expected = sample.values[rows] - z * left_out.spread
    lines = [_error_trend(*channel) for channel in zip(expected.T, z.T, strict=True)]
    model = replace(model, error_trend=np.array(lines))

    spreads = _median_and_spread(z / model.error_factors(expected))[1]
    model = replace(model, gross_limits=TUNING.gross_limit * spreads.clip(TUNING.least_spread, 1))
    return model, _screen(model, sample, is_code, first.z), left_out


def _error_trend(expected: FloatArray, z: FloatArray) -> FloatArray:
    """Return one channel's extreme expected values, and the relative SD of `z` at each.

    The SD follows a line through the medians of the lowest and the highest third of the expected
    values, if those differ by more than chance. Its mean square is one.
    """
    seen = np.flatnonzero(~np.isnan(z))
    seen = seen[np.argsort(expected[seen])]
    expected, sizes = expected[seen], np.abs(z[seen])
    third = max(len(seen) // 3, 1)
    levels = np.median([expected[:third], expected[-third:]], axis=1)
    low, high = np.median([sizes[:third], sizes[-third:]], axis=1) + TUNING.floor

    # A few expected values may be drawn far out by gross errors that are still unknown.
    n_far = int(TUNING.far_share * len(seen))
    ends = expected[[n_far, -1 - n_far]]
    chance = TUNING.trend_evidence * _MAD_ERROR * math.sqrt(2 / third)
    if abs(math.log(high / low)) < chance or levels[0] == levels[1]:
        return np.array([ends, [1, 1]])
    line = low + (high - low) * (ends - levels[0]) / np.ptp(levels)
    line = line.clip(min(low, high) / 2)
    return np.array([ends, line / np.sqrt(np.mean(np.interp(expected, ends, line) ** 2))])


def find_outliers(model: FactorModel, sample: Sample) -> Outliers:
    """Return the codes and gross errors of any curves, by the model's limits."""
    if model.gross_limits is None or not sample.sizes.any():
        return Outliers.none()
    is_code = mark_codes(sample.values, model.codes)
    sample = sample.without(is_code)
    first = _standardised_errors(model, sample, np.zeros_like(is_code))
    return _screen(model, sample, is_code, first.z)


def _screen(model: FactorModel, sample: Sample, is_code: BoolArray, z: FloatArray) -> Outliers:
    """Set aside the worst values until none is gross, given the errors `z` while all are kept."""
    limits = model.gross_limits
    assert limits is not None

    # Curves are independent, so only those with a suspect value need a second look.
    suspects = np.unique(sample.curves_of(np.flatnonzero(is_beyond(z, limits)) // len(limits)))
    rows, part = sample.rows_of(suspects), sample.take(suspects)
    gross = np.zeros(part.values.shape, bool)
    z, spread = np.zeros(gross.shape), np.ones(gross.shape)

    # Each pass takes the curves that the last one changed. It ends a cycle, in which a cluster of
    # values is taken back and set aside again, by taking each value back only once.
    restored, changed = np.zeros_like(gross), np.arange(len(part))
    for _ in range(TUNING.most_screenings if len(suspects) else 0):
        own = part.rows_of(changed)
        z[own], spread[own] = _widened_errors(model, part.take(changed), gross[own])
        verdict = _verdict(part, np.abs(z), gross, limits) | (gross & restored)
        changed = np.unique(part.curve[(verdict != gross).any(axis=1)])
        if not len(changed):
            break
        restored |= gross & ~verdict
        gross = verdict

    # List them with the codes, in the order of the rows.
    row, channel = np.nonzero(gross)
    codes = np.flatnonzero(is_code)
    places = np.append(rows[row] * len(limits) + channel, codes)
    errors = np.append(z[gross], np.full(len(codes), np.inf))
    spreads = np.append(spread[gross], np.ones(len(codes)))
    order = np.argsort(places)
    row, channel = np.divmod(places[order], len(limits))
    return Outliers(row, channel, errors[order], spreads[order])


def without_effects(model: FactorModel, sample: Sample) -> Sample:
    """Subtract the effects of the curves' predictors from their values."""
    if model.effects is None:
        return sample
    assert sample.predictors is not None
    layout = Layout(sample, model.basis)
    shifts = [layout.values(sample.predictors, effects).ravel() for effects in model.effects]
    return sample.with_values(sample.values - np.column_stack(shifts))


class _Errors(NamedTuple):
    """Each value's error, given its curve's other sound values."""

    z: FloatArray  # (rows, channels): over its SD
    channel_spreads: list[FloatArray]  # that SD, as views that curves on a grid can share
    noise: FloatArray  # (channels,): the average variance of the error and the remainder

    def spreads(self, rows: IntArray) -> FloatArray:
        """Return the SDs of some rows."""
        return as_channels([each.flat[rows] for each in self.channel_spreads])


def _widened_errors(
    model: FactorModel, sample: Sample, gross: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Return the standardised errors and their SDs, which widen where the errors are large.

    They do not narrow where the errors are small: a value that would be ordinary at another time,
    such as a glance away from the fixation cross, is no typing error.
    """
    errors = _standardised_errors(model, sample, gross)
    spreads = errors.spreads(np.arange(len(gross)))
    factors = np.fmax(model.error_factors(sample.values - errors.z * spreads), 1)
    relative = model.basis.error_scales(sample.times) ** 2
    lacking = model.error.diagonal() * np.maximum(1 - relative, 0)
    factors = np.sqrt(factors**2 + lacking / spreads**2)
    return errors.z / factors, spreads * factors


def _standardised_errors(model: FactorModel, sample: Sample, gross: BoolArray) -> _Errors:
    """Compare each value with its prediction from the curve's other values that are not `gross`.

    Only the proven components are fitted. The remainder counts as error, which keeps this fast and
    errs towards keeping a value.
    """
    sample = without_effects(model, sample)
    loadings, rest = model.split()
    layout, (q, r) = Layout(sample.without(gross), model.basis), model.basis.band
    rest_bands = (rest @ rest.mT)[:, q, r]
    average_rest = rest_bands[:, : model.basis.size].mean(axis=1)
    noises = model.error.diagonal() + average_rest
    data = Statistics.of(layout, model.mean.mean(axis=1), independent=True)
    factors = infer(data, data.terms(model.mean, loadings), np.diag(noises))

    errors, spreads = [], []
    for a, own in enumerate(loadings):
        noise = noises[a] * layout.error_variances(a)

        # The fitted curve's variance, and how far the remainder's lies above its average.
        doubt = layout.variances((own @ factors.covariance @ own.T)[:, q, r], data.design)
        excess = layout.variances(rest_bands[[a]], np.zeros_like(data.design))
        excess = excess - average_rest[a] * layout.error_variances(a)

        # A sound value drew the fit towards itself, which left this share of its error.
        left = np.maximum(1 - doubt / noise, TUNING.floor)
        variance = left * (noise + left * excess)
        is_gross = gross[:, a].reshape(layout.rows_shape)
        if gross.any():
            variance = np.where(is_gross, noise + excess + doubt, variance)
            left = np.where(is_gross, 1, left)
        spreads.append(np.broadcast_to(np.sqrt(variance) / left, layout.rows_shape))
        residuals = layout.values(factors.mean, np.column_stack([model.mean[a], own]))
        np.subtract(sample.values[:, a].reshape(layout.rows_shape), residuals, out=residuals)
        residuals /= np.sqrt(variance)
        errors.append(residuals.ravel())
    return _Errors(as_channels(errors), spreads, noises)


def _verdict(sample: Sample, sizes: FloatArray, gross: BoolArray, limits: FloatArray) -> BoolArray:
    """Return which values count as gross next, given the sizes of their standardised errors."""
    # A long curve that is noisier than the others is judged by its own noise.
    for i, a in zip(*np.nonzero(sample.counts >= TUNING.long_curve), strict=True):
        own = sizes[sample.offsets[i] : sample.offsets[i + 1], a]
        own /= max(float(np.median(own[~np.isnan(own)])) / _NORMAL_MAD, 1)
    sizes = np.nan_to_num(sizes) / limits

    # A gross value distorts its neighbours, so the worst goes first; in a long curve, with all
    # that are nearly as bad. Once none is left, the values that fit again are taken back.
    kept = np.where(gross, 0, sizes)
    worst = np.maximum.reduceat(kept.max(axis=1), sample.offsets[:-1])[sample.curve, None]
    reach = np.where(sample.n_rows >= TUNING.long_curve, 0.6, 1)[sample.curve, None]
    dropped = gross | (kept > 1) & (kept >= reach * worst)
    verdict: BoolArray = np.where(worst > 1, dropped, gross & (sizes > 0.9))
    return verdict
