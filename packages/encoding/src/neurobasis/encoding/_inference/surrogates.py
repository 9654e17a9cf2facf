"""What a prediction gains, against responses that have nothing to do with the features.

A surrogate gives each frequency of a run a random phase (Theiler and others, 1992), which keeps
the autocorrelation. A circular shift is one such turn of the phases, but a run has few shifts.

A surrogate is cleaned of confounds as the data were. Made from cleaned data it would be cleaned
twice, and vary too little. So each frequency first gets back the share that cleaning took, as
residuals do in a variance estimate that allows for leverage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.linalg import matmul_toeplitz

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.encoding._inputs.cleaning import RunCleaning
from neurobasis.encoding._inputs.repeats import Timeline
from neurobasis.encoding._math.settings import CONSTANTS

ComplexArray = NDArray[np.complexfloating]
#: The moments at which a stretch of a stimulus begins and ends.
Place = tuple[int, int]

#: The most values in one working array.
_TILE_VALUES = 2**20
#: Two predictions that differ by less than this share of the response differ by rounding.
_SAME = 1e-5
#: In standard deviations: a draw this close to the observed value is a tie.
_TIE = 1e-4


class Gains(NamedTuple):
    """Each response's gain, and what its variance over surrogates is made of.

    A gain is a sum over runs, of one subject or of several. Runs with the same stimulus share a
    response to it, so they turn together and their gains covary.
    """

    #: (responses,): the gain, and the sum of the runs' own variances.
    total: FloatArray
    own: FloatArray
    #: The (frequencies, responses) terms of each stretch, summed over the runs that present it.
    terms: dict[Place, ComplexArray]
    #: (responses,): the sum of the terms' squared sizes, taken run by run.
    apart: FloatArray

    def variance(self) -> FloatArray:
        """Add the covariances between runs, which can cancel at most half of the rest."""
        together = sum(np.sum(np.abs(part) ** 2, axis=0) for part in self.terms.values())
        return np.asarray(self.own + np.maximum(together - self.apart, -self.own / 2))

    def within(self, responses: BoolArray) -> "Gains":
        """Return the gains of some responses."""
        terms = {place: part[:, responses] for place, part in self.terms.items()}
        return Gains(self.total[responses], self.own[responses], terms, self.apart[responses])

    def joined(self, other: "Gains") -> "Gains":
        """Add another subject's gains."""
        terms = dict(self.terms)
        for place, part in other.terms.items():
            terms[place] = terms.get(place, 0) + part
        total = np.nansum([self.total, other.total], axis=0)
        return Gains(total, self.own + other.own, terms, self.apart + other.apart)


class _Stretch(NamedTuple):
    """A part of a stimulus, in the runs that present all of it."""

    #: (repeats, samples).
    rows: IntArray
    #: (repeats, frequencies, 1): the shares of the noise's power and of its amplitude that
    #: cleaning leaves. The covariance of two runs that are cleaned differently follows the latter.
    power: FloatArray
    amplitude: FloatArray


@dataclass(frozen=True, eq=False)
class Surrogates:
    """How the rows of cleaned responses are scrambled.

    Repeats of a stimulus turn together. Whatever the stimulus evokes is then still repeated in a
    surrogate, and only its relation to the features is lost.
    """

    cleaning: RunCleaning
    timeline: Timeline

    @cached_property
    def _stretches(self) -> dict[Place, _Stretch]:
        # A run is cut wherever another repeat of its stimulus begins or ends.
        edges = self.timeline.edges
        pieces: dict[Place, list[tuple[IntArray, FloatArray, FloatArray]]] = {}
        for rows, basis in self.cleaning.bases():
            origin = self.timeline.moments[rows[0]]
            cuts = edges[(edges >= origin) & (edges <= origin + len(rows))] - origin
            for start, stop in pairwise(cuts):
                # Under white noise the two shares are equal. Of the powers, the lower is safe.
                white = _power_left(basis, start, stop, 0.0)
                slow = _power_left(basis, start, stop, CONSTANTS.slow_noise)
                piece = (rows[start:stop], np.minimum(white, slow), white)
                pieces.setdefault((origin + start, origin + stop), []).append(piece)
        return {
            place: _Stretch(*map(np.array, zip(*pieces[place], strict=True)))
            for place in sorted(pieces)
        }

    @cached_property
    def _is_real(self) -> BoolArray:
        return np.concatenate([_has_sign(stop - start) for start, stop in self._stretches])

    def turns(self, n_draws: int, rng: np.random.Generator) -> ComplexArray:
        """Return (draws, frequencies) random complex numbers of size 1."""
        angles = 2 * np.pi * rng.random((n_draws, len(self._is_real)), dtype=np.float32)
        turns = np.cos(angles) + 1j * np.sin(angles)
        turns[:, self._is_real] = np.where(angles[:, self._is_real] < np.pi, 1, -1)
        return np.asarray(turns)

    def turned(self, Y: FloatArray, turns: ComplexArray) -> FloatArray:
        """Return the surrogate of cleaned responses for one draw of `turns`, yet to be cleaned."""
        surrogate = np.empty_like(Y)
        start = 0
        for rows, power, _ in self._stretches.values():
            spectrum = fft.rfft(Y[rows], axis=1)
            spectrum *= turns[start : start + spectrum.shape[1], None] / np.sqrt(power)
            surrogate[rows] = fft.irfft(spectrum, rows.shape[1], axis=1)
            start += spectrum.shape[1]
        return surrogate

    def gains(
        self,
        observed: FloatArray,
        predicted: FloatArray,
        reduced: FloatArray | None = None,
        folds: Sequence[IntArray] = (),
    ) -> Gains:
        """Return each response's gain, in standard deviations. One without variance gets NaN.

        Over chance, the gain is the sum of y u, for responses y and predictions u. Over the
        predictions v of a smaller model, it is the fall in squared error (Diebold and Mariano,
        1995). That is a sum of products too: ``(y - v)² - (y - u)² = 2 (y - (u + v) / 2) (u - v)``.

        Predictions for `folds`, the rows that were held out together, gain as in `_out_of_fold`.
        """
        tiles = []
        for tile in _tiles(observed.shape[1], len(observed)):
            target = observed[:, tile].astype(np.float64)
            step = predicted[:, tile].astype(np.float64)
            known = None if reduced is None else reduced[:, tile].astype(np.float64)
            agree = np.zeros(step.shape[1], dtype=bool)
            if known is not None:
                step -= known
                target -= known if folds else known + step / 2
                agree = np.ptp(step, axis=0) < _SAME * np.ptp(target, axis=0)
                step[:, agree] = 0
            if folds:
                gains = self._out_of_fold(target, step, known, folds)
            else:
                gains = self._products(self.cleaning(target), self.cleaning(step))
            gains.total[agree] = 0  # Where two models agree, nothing is gained in any surrogate.
            tiles.append(gains)

        total, own, terms, apart = zip(*tiles, strict=True)
        joined = {place: np.hstack([each[place] for each in terms]) for place in self._stretches}
        return Gains(np.hstack(total), np.hstack(own), joined, np.hstack(apart))

    def _out_of_fold(
        self,
        errors: FloatArray,
        step: FloatArray,
        known: FloatArray | None,
        folds: Sequence[IntArray],
    ) -> Gains:
        """Return how far the `step` from a smaller model's `known` predictions fits its errors.

        Unlike the fall in squared error, that does not charge a band for the noise in its weights
        (Fair and Shiller, 1990). It would not suit a test set, which can be so much more precise
        than the training data that a lucky step would count.
        """
        # A fold's intercept is no gain, and neither is shrinking the known predictions less.
        if known is not None:
            step, known = self.cleaning(step), self.cleaning(known)
        for rows in folds:
            if len(rows) > 2:
                step[rows] -= step[rows].mean(axis=0)
                if known is not None:
                    step[rows] -= _fit(step[rows], known[rows] - known[rows].mean(axis=0))
        errors, step = self.cleaning(errors), self.cleaning(step)

        # With the effect in it, the variance would cap the gain, as in a score test. Without it,
        # as in Wald's, it can be near 0. Midway, gains are about normal even at few frequencies.
        halved = self._products(errors - _fit(errors, step) / 2, step)
        return halved._replace(total=2 * halved.total)

    def _products(self, Y: FloatArray, P: FloatArray) -> Gains:
        """Return the sums of ``Y * P`` as gains of variance 1."""
        own, apart = np.zeros((2, Y.shape[1]))
        terms = {}
        for place, (rows, power, amplitude) in self._stretches.items():
            # (repeats, frequencies, responses). A frequency with a phase stands for its negative
            # too, and its cosine has the variance 1 / 2.
            products = fft.rfft(Y[rows], axis=1) * fft.rfft(P[rows], axis=1).conj()
            products *= np.where(_has_sign(rows.shape[1]), 1, np.sqrt(2))[:, None] / rows.shape[1]
            squares = np.abs(products) ** 2
            own += np.sum(squares / power, axis=(0, 1))
            apart += np.sum(squares / amplitude**2, axis=(0, 1))
            terms[place] = np.sum(products / amplitude, axis=0)

        total = np.sum(Y * P, axis=0)
        variance = Gains(total, own, terms, apart).variance()
        deviation = np.sqrt(np.where(variance > 0, variance, np.inf))
        return Gains(
            total=np.where(variance > 0, total / deviation, np.nan),
            own=np.nan_to_num(own / deviation**2),
            terms={
                place: np.nan_to_num(part * (1 / deviation)).astype(np.complex64)
                for place, part in terms.items()
            },
            apart=np.nan_to_num(apart / deviation**2),
        )

    def p_values(self, gains: Gains, turns: ComplexArray) -> tuple[FloatArray, FloatArray]:
        """Compare each of one subject's gains with its own draws, and with each draw's largest."""
        # The draws have the spectrum of a run's own gain, and the variance 1.
        scales = [
            np.mean(amplitude / np.sqrt(power), axis=0)
            for _, power, amplitude in self._stretches.values()
        ]
        terms = np.vstack(list(gains.terms.values())) * np.vstack(scales, dtype=np.float32)
        norms = np.linalg.norm(terms, axis=0)
        terms /= np.where(norms > 0, norms, 1)
        terms[~self._is_real] *= np.sqrt(2)

        # One product gives a batch of draws for a tile of responses.
        draws = np.hstack([turns.real, -turns.imag])
        bar = (gains.total - _TIE).astype(np.float32)
        n_beaten = np.zeros(len(bar))
        maxima = np.full(len(draws), -np.inf)
        for tile in _tiles(len(bar), draws.shape[1]):
            columns = np.vstack([terms[:, tile].real, terms[:, tile].imag])
            for batch in _tiles(len(draws), columns.shape[1]):
                null = draws[batch] @ columns
                n_beaten[tile] += np.sum(null >= bar[tile], axis=0, dtype=np.int32)
                maxima[batch] = np.maximum(maxima[batch], null.max(axis=1))

        n_beaten_anywhere = len(draws) - np.searchsorted(np.sort(maxima), bar)
        p, p_corrected = (1 + np.stack([n_beaten, n_beaten_anywhere])) / (1 + len(draws))
        untested = np.isnan(bar)
        return np.where(untested, np.nan, p), np.where(untested, np.nan, p_corrected)


def _fit(values: FloatArray, predictors: FloatArray) -> FloatArray:
    """Return the least-squares fit of each column of `values` to that column of `predictors`."""
    squares = np.sum(predictors**2, axis=0)
    slopes = np.sum(predictors * values, axis=0) / np.where(squares > 0, squares, 1)
    return np.asarray(slopes * predictors)


def _power_left(basis: FloatArray, start: int, stop: int, rho: float) -> FloatArray:
    """Return the (frequencies, 1) shares of AR(1) noise that outlast the removal of a run's basis.

    With the covariance C, P = I - B B' and e a sinusoid on the stretch, that is e'P C P e / e'C e.
    """
    n = stop - start
    autocorrelation = rho ** np.arange(len(basis))
    spread = matmul_toeplitz(autocorrelation, basis)
    b, c = (fft.rfft(each[start:stop], axis=0, norm="ortho") for each in (basis, spread))
    before = 2 * fft.rfft((1 - np.arange(n) / n) * autocorrelation[:n]).real - 1
    lost = np.sum(b.conj() * (2 * c - b @ (basis.T @ spread)), axis=1).real
    return np.asarray(np.maximum(1 - lost / before, CONSTANTS.least_power_left)[:, None])


def _has_sign(n_samples: int) -> BoolArray:
    """Mark the frequencies that have a sign in place of a phase."""
    return np.asarray(2 * np.arange(n_samples // 2 + 1) % n_samples == 0)


def _tiles(count: int, length: int) -> list[slice]:
    """Divide `count` series of `length` values, so that working arrays stay small."""
    step = max(_TILE_VALUES // length, 256)
    return [slice(start, start + step) for start in range(0, count, step)]
