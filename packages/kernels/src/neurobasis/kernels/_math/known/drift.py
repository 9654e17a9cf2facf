"""Drift and confounds: their removal from whitened series, and the choice of the drift's degree.

Series are (..., channels, samples).
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families import Kernel

from .noise import Whitener
from .samples import KnownSettings, Samples, blocks, dense, members
from .tuning import TUNING


def polynomials(times: FloatArray, starts: BoolArray, degree: int) -> FloatArray:
    """Return Legendre's polynomials on each segment's own span, as (degree + 1, samples)."""
    first = np.flatnonzero(starts)
    sizes = np.diff(first, append=len(times))
    low = np.repeat(times[first], sizes)
    high = np.repeat(times[first + sizes - 1], sizes)
    scaled = 2 * (times - low) / np.where(high > low, high - low, 1) - 1
    return np.polynomial.legendre.legvander(scaled, degree).T


class _Terms:
    """Terms that have their own coefficients in each segment, made orthonormal there.

    `plain` and `white` are (terms, channels or 1, samples). `sizes` are what the terms measured
    before anything was taken from them. Segments of one length are handled as one stack.
    """

    def __init__(
        self, plain: FloatArray, white: FloatArray, sizes: FloatArray, starts: BoolArray
    ) -> None:
        first = np.flatnonzero(starts)
        lengths = np.diff(first, append=len(starts))
        self.segments = np.repeat(np.arange(len(first)), lengths)
        self.n_terms = len(first) * len(white)
        self.rank = np.zeros(white.shape[1])
        self.stacks: list[tuple[Any, FloatArray, FloatArray, FloatArray]] = []
        for segments in members(lengths):
            rows: Any = (first[segments, None] + np.arange(lengths[segments[0]])).ravel()
            if rows[-1] - rows[0] + 1 == len(rows):
                rows = slice(rows[0], rows[-1] + 1)

            # The terms become (channels, segments, terms, samples).
            raw, own, before = (
                np.moveaxis(x[..., rows].reshape(*x.shape[:2], len(segments), -1), 0, 2)
                for x in (plain, white, sizes)
            )

            # Diagonalise their correlations, and leave out what others or nothing stands for.
            squares = np.vecdot(before, before)[..., None]
            scale = np.divide(1, np.sqrt(squares), np.zeros_like(squares), where=squares > 0)
            values, vectors = np.linalg.eigh(own @ own.mT * scale * scale.mT)
            kept = values > TUNING.least_nuisance
            mixing = (vectors * scale).mT / np.sqrt(np.where(kept, values, np.inf))[..., None]
            self.rank += kept.sum(axis=(1, 2))
            self.stacks.append((rows, mixing @ own, mixing, raw))

    def fitted(self, white: FloatArray, *, plain: bool = False) -> FloatArray:
        """Return the projection of whitened series, or for `plain` what it was before whitening."""
        result = np.empty(white.shape) if len(self.stacks) > 1 else white
        for rows, basis, mixing, raw in self.stacks:
            # Series that share a basis go into one product: (channels, segments, series, samples).
            part = white[..., rows]
            series = np.moveaxis(part.reshape(-1, len(basis), basis.shape[1], basis.shape[3]), 0, 2)
            coefficients = series @ basis.mT
            fitted = coefficients @ mixing @ raw if plain else coefficients @ basis
            fitted = np.moveaxis(fitted, 2, 0).reshape(part.shape)
            if len(self.stacks) == 1:
                return fitted
            result[..., rows] = fitted
        return result

    def squares(self, white: FloatArray) -> FloatArray:
        """Return what the first channel's terms take of the squares of (series, samples)."""
        total = np.zeros(len(white))
        for rows, basis, _, _ in self.stacks:
            series = white[:, rows].reshape(len(white), basis.shape[1], -1).swapaxes(0, 1)
            total += np.sum((series @ basis[0].mT.astype(white.dtype)) ** 2, axis=(0, 2))
        return total

    @cached_property
    def _values(self) -> FloatArray:
        """The first channel's basis, (terms, samples), with its segments side by side."""
        values = np.empty((self.stacks[0][1].shape[2], len(self.segments)))
        for rows, basis, _, _ in self.stacks:
            values[:, rows] = basis[0].swapaxes(0, 1).reshape(len(values), -1)
        return values

    def within(self, span: slice) -> tuple[IntArray, FloatArray]:
        """Return the numbers of the first channel's terms that reach a span, and their values."""
        segments, values = self.segments[span], self._values[:, span]
        present = np.arange(segments[0], segments[-1] + 1)[:, None]
        numbers = present * len(values) + np.arange(len(values))
        return numbers.ravel(), ((segments == present)[:, None] * values).reshape(numbers.size, -1)

    def matrices(self, channel: int, n_samples: int) -> list[Any]:
        """Return one channel's basis as sparse (samples, columns) matrices."""
        from scipy import sparse

        found = []
        for rows, basis, _, _ in self.stacks:
            own = basis[channel % len(basis)]
            n_segments, n_terms, length = own.shape
            places = np.arange(n_samples)[rows].reshape(n_segments, 1, length)
            pointers = length * np.arange(n_segments * n_terms + 1)
            entries = own.ravel(), np.broadcast_to(places, own.shape).ravel(), pointers
            found.append(sparse.csc_array(entries, (n_samples, n_segments * n_terms)))
        return found


class Drift:
    """A polynomial in each run or window, and the confounds in each run, after whitening.

    `degrees` holds each channel's, or one for all.
    """

    def __init__(self, samples: Samples, degrees: IntArray, whiten: Whitener) -> None:
        self.whiten = whiten
        self.n_samples = len(samples.times)
        top = int(degrees.max())
        plain = polynomials(samples.times, samples.starts, top)[:, None]
        if degrees.min() < top:
            plain = plain * (np.arange(top + 1)[:, None] <= degrees)[:, :, None]
        white = whiten(plain) if whiten.alters else plain
        self.trend = _Terms(plain, white, white, samples.starts)
        self.rank = self.trend.rank

        # The confounds count only as far as the polynomials leave them.
        self.confounds = None
        if samples.confounds.size:
            plain = np.ascontiguousarray(samples.confounds.T)[:, None]
            before = whiten(plain) if whiten.alters else plain
            before = np.broadcast_to(before, (len(plain), *white.shape[1:]))
            left = before - self.trend.fitted(before)
            self.confounds = _Terms(plain, left, before, samples.run_starts)
            self.rank = self.rank + self.confounds.rank

    def remove(self, white: FloatArray) -> FloatArray:
        """Return whitened series without their drift and confounds."""
        for terms in filter(None, (self.trend, self.confounds)):
            fitted = terms.fitted(white)
            white = np.subtract(white, fitted, out=fitted)
        return white

    def fitted(self, white: FloatArray) -> FloatArray:
        """Return the drift and the confounds' part of whitened series, as before whitening."""
        if self.confounds is None:
            return self.trend.fitted(white, plain=True)
        confounded = self.confounds.fitted(white, plain=True)
        return confounded + self.trend.fitted(white - self.whiten(confounded), plain=True)

    def left(self, white: FloatArray) -> FloatArray:
        """Return the sums of squares that `remove` would leave of (series, samples)."""
        taken = sum(terms.squares(white) for terms in filter(None, (self.trend, self.confounds)))
        left: FloatArray = np.vecdot(white, white) - taken
        return left

    @property
    def n_terms(self) -> int:
        """The number of terms in all segments, with any that are redundant."""
        return sum(terms.n_terms for terms in filter(None, (self.trend, self.confounds)))

    def within(self, span: slice) -> tuple[IntArray, FloatArray]:
        """Return the numbers of the orthonormal terms that reach a span, and their values there."""
        numbers, values = self.trend.within(span)
        if self.confounds is None:
            return numbers, values
        later, confounds = self.confounds.within(span)
        return np.r_[numbers, self.trend.n_terms + later], np.vstack([values, confounds])

    def matrix(self, channel: int) -> Any:
        """Return one channel's whitened basis as a sparse (samples, columns) matrix."""
        from scipy import sparse

        stages = filter(None, (self.trend, self.confounds))
        return sparse.hstack([m for t in stages for m in t.matrices(channel, self.n_samples)])


def choose_degrees(samples: Samples, regressors: FloatArray) -> IntArray:
    """Return the degree of each channel's drift. `regressors` are (columns, samples).

    A higher degree takes variance from the channel, but also from the regressors. Their ratio is
    about the variance of an amplitude. The lowest degree that comes near the best ratio is chosen,
    so that a line stays wherever the noise model can account for the rest.
    """
    chosen = np.ones(len(samples.y), np.intp)
    for channels, rows, part in samples.complete_parts():
        n_samples, n_segments = len(rows), int(part.starts.sum())
        most = n_samples / max(n_segments, 1) / TUNING.samples_per_degree
        ladder = np.array([degree for degree in TUNING.degrees if degree <= max(most, 1)])
        if len(ladder) == 1:
            continue

        # Take out a line and the confounds. Long series are judged by some of their samples.
        enough = max(TUNING.enough_for_drift, TUNING.samples_per_degree * ladder[-1] * n_segments)
        some = slice(None, None, max(n_samples // enough, 1))
        part = part.at(np.arange(n_samples)[some])
        n_samples = len(part.times)
        line = Drift(part, ladder[:1], Whitener.none(n_samples))
        series = [regressors[:, rows[some]], part.y]
        terms = line.remove(polynomials(part.times, part.starts, ladder[-1])[2:])

        # Find what each further term takes, in each run.
        cuts = np.flatnonzero(part.starts)[1:]
        bases = [np.linalg.qr(own.T)[0] for own in np.split(terms, cuts, axis=1)]
        left = []
        for values in series:
            taken = np.zeros((len(values), len(terms) + 1))
            totals = np.empty((len(values), 1))
            for block in blocks(len(values), n_samples):
                rest = line.remove(np.array(values[block], dtype=float, order="C"))
                totals[block, 0] = np.vecdot(rest, rest)
                for own, basis in zip(np.split(rest, cuts, axis=1), bases, strict=True):
                    taken[block, 1 : 1 + basis.shape[1]] += (own @ basis) ** 2
            left.append(np.maximum(totals - taken.cumsum(axis=1)[:, ladder - 1], 0))

        # Compare the degrees that leave enough of the regressors.
        kept = left[0].sum(axis=0) / (left[0][:, 0].sum() or 1)
        usable = (kept >= TUNING.least_kept) | (ladder == 1)
        freedom = np.maximum(n_samples - line.rank[0] - n_segments * (ladder - 1), 1)
        variance = left[1][:, usable] / (freedom * np.maximum(kept, TUNING.least_kept))[usable]
        near = variance <= TUNING.drift_gain * variance.min(axis=1, keepdims=True)
        chosen[channels] = ladder[near.argmax(axis=1)]
    return chosen


def drift_degrees(
    samples: Samples, typical: Kernel | FloatArray, settings: KnownSettings
) -> IntArray:
    """Return each channel's degree: as given, a line in windows, or else as the data ask.

    `typical` is a likely response, or its regressors as (conditions, samples).
    """
    if settings.drift_degree is not None:
        return np.full(len(samples.y), settings.drift_degree)
    if settings.window is not None:
        return np.ones(len(samples.y), np.intp)

    # Many conditions, such as one for each event, count as one.
    stimulus = samples.stimulus
    if len(stimulus.labels) > TUNING.most_probes:
        stimulus = replace(stimulus, codes=0 * stimulus.codes, labels=stimulus.labels[:1])
    if isinstance(typical, Kernel):
        typical = dense(stimulus.design(samples.times)(typical, ())[0]).T
    sizes = typical.std(axis=1, keepdims=True)
    return choose_degrees(samples, typical / np.where(sizes > 0, sizes, 1))
