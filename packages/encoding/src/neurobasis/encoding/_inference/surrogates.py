"""Responses as they could have been, had they nothing to do with the features.

A surrogate gives each frequency of a run a random phase (Theiler and others, 1992), which keeps
the autocorrelation. A circular shift is one such turn of the phases, but a run has few shifts.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.encoding._inputs.runs import RunCleaning, repeats_of_stimuli

ComplexArray = NDArray[np.complexfloating]

#: The AR(1) coefficients among which each response's noise is placed.
_AUTOCORRELATIONS = np.tanh(np.linspace(-0.8, 2.4, 21))


@dataclass(frozen=True, eq=False)
class Surrogates:
    """How the rows of cleaned responses are scrambled.

    Repeats of a stimulus turn together. Whatever the stimulus evokes is then still repeated in a
    surrogate, and only its relation to the features is lost.
    """

    cleaning: RunCleaning
    #: Each row's stimulus; None if no run repeats.
    stimuli: IntArray | None = None

    @cached_property
    def _stretches(self) -> list[IntArray]:
        """The (repeats, samples) rows of each stretch of a stimulus."""
        codes = self.cleaning.codes
        stretches = []
        for repeats in repeats_of_stimuli(codes, codes if self.stimuli is None else self.stimuli):
            # The end of a repeat that is longer than another is a stretch of its own.
            for start, stop in pairwise(sorted({0, *map(len, repeats)})):
                stretches.append(np.array([own[start:stop] for own in repeats if len(own) >= stop]))
        return stretches

    @cached_property
    def _is_real(self) -> BoolArray:
        """Mark, stretch after stretch, the frequencies that have a sign in place of a phase."""
        lengths = [rows.shape[1] for rows in self._stretches]
        return np.concatenate([2 * np.arange(n // 2 + 1) % n == 0 for n in lengths])

    def turns(self, n_draws: int, rng: np.random.Generator) -> ComplexArray:
        """Return (draws, frequencies) random complex numbers of size 1."""
        angles = 2 * np.pi * rng.random((n_draws, len(self._is_real)), dtype=np.float32)
        turns = np.cos(angles) + 1j * np.sin(angles)
        turns[:, self._is_real] = np.where(angles[:, self._is_real] < np.pi, 1, -1)
        return np.asarray(turns)

    def turned(self, Y: FloatArray, turns: ComplexArray) -> FloatArray:
        """Return the surrogate of `restored` responses for one draw of `turns`."""
        surrogate = np.empty_like(Y)
        start = 0
        for rows in self._stretches:
            spectrum = fft.rfft(Y[rows], axis=1)
            spectrum *= turns[start : start + spectrum.shape[1], None]
            surrogate[rows] = fft.irfft(spectrum, rows.shape[1], axis=1)
            start += spectrum.shape[1]
        return surrogate

    def products(self, Y: FloatArray, P: FloatArray) -> ComplexArray:
        """Return (frequencies, responses) terms of the sums of ``Y * P``, in standard deviations.

        ``(turns @ terms).real`` are the sums for the surrogates of Y, which have variance 1, and
        ``terms.real.sum(axis=0)`` those for Y itself. A response without any variance gets NaN.
        """
        spectra = [
            (fft.rfft(Y[rows], axis=1) * fft.rfft(P[rows], axis=1).conj()).sum(axis=0)
            / rows.shape[1]
            for rows in self._stretches
        ]
        # A frequency with a phase stands for its negative too. Its cosine has variance 1 / 2.
        counts = np.where(self._is_real, 1, 2)
        terms = np.concatenate(spectra) * counts[:, None]
        deviation = np.sqrt((1 / counts) @ np.abs(terms) ** 2)
        return np.asarray(terms * (1 / np.where(deviation > 0, deviation, np.nan)))

    def by_stretch(self, terms: ComplexArray) -> list[tuple[IntArray, ComplexArray]]:
        """Return each stretch's rows in its first repeat, and its part of `products`.

        The parts are scaled so that their squared sizes add up to the variance over surrogates.
        """
        scaled = terms * np.where(self._is_real, 1, np.sqrt(0.5))[:, None]
        ends = np.cumsum([rows.shape[1] // 2 + 1 for rows in self._stretches])
        parts = np.split(scaled.astype(np.complex64), ends[:-1])
        return [(rows[0], part) for rows, part in zip(self._stretches, parts, strict=True)]

    def restored(self, Y: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Give cleaned responses back noise like that which went with the confounds.

        A surrogate is cleaned as the data were. Made from cleaned data it would have been cleaned
        twice, and so be less autocorrelated than they are, which makes a test liberal. The missing
        part is drawn given the rest, with each response's noise taken as AR(1).
        """
        bases = self.cleaning.bases
        if all(basis.shape[1] == 1 for _, basis in bases):  # Only means were removed.
            return Y

        # Choose each response's autocorrelation by restricted maximum likelihood.
        runs = [_CleanedRun(Y[rows].astype(np.float64), basis) for rows, basis in bases]
        deviances = np.array([[run.deviance(rho) for run in runs] for rho in _AUTOCORRELATIONS])
        chosen = deviances.sum(axis=1).argmin(axis=0)

        restored = np.empty_like(Y)
        for run, (rows, basis) in zip(runs, bases, strict=True):
            coefficients = rng.standard_normal((Y.shape[1], basis.shape[1])).T
            for position in np.unique(chosen):
                own = chosen == position
                rho = float(_AUTOCORRELATIONS[position])
                coefficients[:, own] = run.missing(rho, own, coefficients[:, own])
            restored[rows] = run.Y + basis @ coefficients
        return restored


class _CleanedRun:
    """One run's responses Y, from which ``basis @ coefficients`` has been removed.

    With W the filter that whitens AR(1) noise, ``W (Y + basis @ coefficients)`` was white.
    """

    def __init__(self, Y: FloatArray, basis: FloatArray) -> None:
        self.Y = Y
        self.basis = basis
        self.n_free = len(Y) - basis.shape[1]
        self.gram = _precision_terms(basis, basis, "ti,tj->ij")
        self.cross = _precision_terms(basis, Y, "ti,tv->iv")
        self.squares = _precision_terms(Y, Y, "tv,tv->v")

    def _regression(
        self, rho: float, responses: BoolArray | slice
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Regress W Y on W basis. Return its Cholesky factor, scores and residual variances."""
        powers = np.array([1, -rho, rho**2])
        factor = np.linalg.cholesky(np.tensordot(powers, self.gram, 1))
        scores = np.linalg.inv(factor) @ np.tensordot(powers, self.cross[..., responses], 1)
        left = powers @ self.squares[:, responses] - np.sum(scores**2, axis=0)
        return factor, scores, np.maximum(left, np.finfo(np.float64).tiny) / self.n_free

    def deviance(self, rho: float) -> FloatArray:
        """Return minus twice each response's restricted log likelihood, up to a constant."""
        factor, _, variance = self._regression(rho, slice(None))
        determinants = 2 * np.log(np.diag(factor)).sum() - np.log1p(-(rho**2))
        return np.asarray(self.n_free * np.log(variance) + determinants)

    def missing(self, rho: float, responses: BoolArray, normal: FloatArray) -> FloatArray:
        """Turn standard normal numbers into a draw of some responses' lost coefficients."""
        factor, scores, variance = self._regression(rho, responses)
        return np.asarray(np.linalg.solve(factor.T, np.sqrt(variance) * normal - scores))


def _precision_terms(A: FloatArray, B: FloatArray, product: str) -> FloatArray:
    """Return the coefficients of 1, -rho and rho² in the product of W A and W B."""
    pairs = [(A, B), (A[1:], B[:-1]), (A[:-1], B[1:]), (A[1:-1], B[1:-1])]
    same, later, earlier, inner = (np.einsum(product, a, b, optimize=True) for a, b in pairs)
    return np.stack([same, later + earlier, inner])
