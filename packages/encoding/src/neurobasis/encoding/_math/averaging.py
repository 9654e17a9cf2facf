"""The adaptive search: each response's posterior mean over the candidates.

A candidate (alpha, theta) is a normal prior on the weights, with the variance theta_g / alpha in
band g, in units of the noise's. A sample of the responses, the pilot, settles what all share:

1. Held-out folds choose how strongly to whiten, and how far to believe the likelihood.
2. Expectation-maximisation finds how probable each candidate is (empirical Bayes).

Every response is then fitted alone, so that blocks and workers cannot change its result.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from neurobasis.core.arrays import to_numpy
from neurobasis.core.folds import Fold
from neurobasis.core.typing import Array, FloatArray, IntArray

from .settings import CONSTANTS, Candidate, Fitted
from .splits import Split
from .whitening import WHITE, Noise, Series, Spectrum, Theta, Whitened, estimate_noise, time_of_rows
from .workspace import on_host


class Grid(NamedTuple):
    """A model's candidates, which pair every alpha with every theta."""

    alphas: FloatArray
    #: The alphas in the units of the standardised design.
    penalties: FloatArray
    thetas: list[Theta]

    @classmethod
    def of(cls, whole: Split, model: list[Candidate]) -> "Grid":
        alphas = np.unique([candidate.alpha for candidate in model])
        thetas = sorted({candidate.theta for candidate in model})
        return cls(alphas, alphas / whole.problem.unit**2, thetas)


class Averager:
    """Learns from the pilot, and then fits any block of responses.

    The pilot is (responses, rows of `whole`), without its unpenalised fit.
    """

    def __init__(
        self, whole: Split, folds: list[Fold], pilot: Array, models: list[list[Candidate]]
    ) -> None:
        self.whole = whole
        self.space = whole.space
        self.grids = [Grid.of(whole, model) for model in models]
        self.noise, self.temperature = check_noise(whole, folds, pilot, self.grids[0])

        self.whitened = Whitened(whole, whole.train, self.noise, rotate=True)
        series = self.whitened.series(pilot)
        self.log_priors = [learn_prior(self._evidence(grid, series)[0]) for grid in self.grids]

    def fit(self, y: Array, norms: FloatArray, model: int) -> Fitted:
        """Average one model for the (responses, training rows) values `y`, divided by `norms`."""
        space, grid = self.space, self.grids[model]
        left = self.whole.residualise(y)
        series = self.whitened.series(left)
        evidence, scores = self._evidence(grid, series)
        posterior = _posterior(evidence + self.log_priors[model])
        duals, residual, n_parameters = self._mean_duals(grid, series, posterior, scores)
        bands = self.whole.problem.bands
        weights = [to_numpy(self.whitened.weights(duals.pop(0), band)) for band in bands]

        # Generalised cross-validation estimates the share of the variance that is left.
        errors = residual / np.maximum(1 - n_parameters / self.whitened.dof, 1e-6) ** 2
        variance = on_host(space.xp.vecdot(left, left)) / len(self.whole.train)

        # Candidates are listed by alpha and then theta.
        by_candidate = posterior.transpose(0, 2, 1).reshape(len(posterior), -1)
        alpha = np.exp(posterior.sum(axis=1) @ np.log(grid.alphas))
        return Fitted(
            weights=np.hstack(weights),
            alpha=alpha.clip(grid.alphas[0], grid.alphas[-1]),
            theta=posterior.sum(axis=2) @ np.array(grid.thetas),
            chosen=by_candidate.argmax(axis=1),
            losses=errors * variance * norms**2,
        )

    def _spectrum(self, grid: Grid, theta: Theta) -> Spectrum:
        self.space.tick()
        return self.whitened.spectrum(theta, grid.penalties[0], keep=True)

    def _evidence(self, grid: Grid, series: Series) -> tuple[FloatArray, dict[Theta, Array]]:
        """Return the (responses, thetas, alphas) log likelihoods, tempered.

        With them come the scores on the eigenvectors, for as many thetas as there is room for.
        """
        table = np.empty((len(series.totals), len(grid.thetas), len(grid.alphas)))
        room = CONSTANTS.share_for_scores * self.whole.problem.cache_bytes
        kept = {}
        for position, theta in enumerate(grid.thetas):
            spectrum = self._spectrum(grid, theta)
            scores = series.values @ spectrum.vectors
            table[:, position] = self.whitened.log_likelihoods(
                spectrum, scores * scores, series.totals, grid.penalties
            )
            room -= scores.shape[0] * scores.shape[1] * self.whole.problem.dtype.itemsize
            if room > 0:
                kept[theta] = scores
        return table / self.temperature, kept

    def _mean_duals(
        self, grid: Grid, series: Series, posterior: FloatArray, kept: dict[Theta, Array]
    ) -> tuple[list[Array], FloatArray, FloatArray]:
        """Return posterior means of each band's dual weights and of two measures of the fit.

        Those are the share of the squares left in the residuals, and the degrees of freedom.
        """
        space, xp = self.space, self.space.xp
        duals = [xp.zeros_like(series.values) for _ in self.whole.problem.widths]
        explained = np.zeros(len(posterior))
        n_parameters = np.zeros(len(posterior))
        for position, theta in enumerate(grid.thetas):
            known = kept.pop(theta, None)
            believers = np.flatnonzero(posterior[:, position].any(axis=1))
            if not len(believers):
                continue
            spectrum = self._spectrum(grid, theta)
            inverses = 1 / (spectrum.values + grid.penalties[:, None])
            hat = spectrum.values * inverses
            gains = space.put((hat * (2 - hat)).T)
            n_parameters += posterior[:, position] @ hat.sum(axis=1)
            for rows in space.batches(believers):
                # Within one theta, the mean over the alphas is a filter on the eigenvectors.
                if known is None:
                    scores = space.take(series.values, rows) @ spectrum.vectors
                else:
                    scores = space.take(known, rows)
                beliefs = posterior[rows, position]
                explained[rows] += np.vecdot(beliefs, on_host((scores * scores) @ gains))
                scores *= space.put(beliefs) @ space.put(inverses)
                part = scores @ spectrum.vectors.T
                for band in np.flatnonzero(theta):
                    space.add_to_rows(duals[band], rows, theta[band] * part)
        residual = np.maximum(1 - explained / np.where(series.totals, series.totals, 1), 0)
        return duals, residual, n_parameters


def learn_prior(evidence: FloatArray) -> FloatArray:
    """Return the log probability of each candidate, from (responses, ...) log likelihoods.

    A few imaginary responses, spread evenly, keep every candidate possible.
    """
    flat = evidence.reshape(len(evidence), -1)
    likelihoods = np.exp(np.maximum(flat - flat.max(axis=1, keepdims=True), -200))
    n_responses, n_candidates = likelihoods.shape
    prior = np.full(n_candidates, 1 / n_candidates)
    for _ in range(CONSTANTS.prior_steps):
        counts = prior * ((1 / (likelihoods @ prior)) @ likelihoods)
        counts += CONSTANTS.imaginary_responses / n_candidates
        prior = counts / (n_responses + CONSTANTS.imaginary_responses)
    return np.asarray(np.log(prior).reshape(evidence.shape[1:]))


def _posterior(log_joint: FloatArray) -> FloatArray:
    """Normalise (responses, thetas, alphas) log probabilities, and drop the improbable thetas.

    A theta's weight falls to 0 continuously, so that rounding cannot make the result jump.
    """
    # Clipping avoids the slow arithmetic of numbers that underflow.
    posterior = np.exp(np.maximum(log_joint - log_joint.max(axis=(1, 2), keepdims=True), -60))
    mass = posterior.sum(axis=2, keepdims=True)
    floor = CONSTANTS.negligible_theta * mass.max(axis=1, keepdims=True)
    posterior *= 1 - floor / np.maximum(mass, floor)
    posterior /= posterior.sum(axis=(1, 2), keepdims=True)
    return np.asarray(posterior)


def check_noise(whole: Split, folds: list[Fold], pilot: Array, grid: Grid) -> tuple[Noise, float]:
    """Return the noise model and the temperature that predict the pilot's held-out rows best.

    The likelihood mistakes noise that it does not expect for signal, and whitening stresses fast
    changes, which the features may explain poorly. Only new rows can show either.
    """
    space, xp = whole.space, whole.xp
    folds = [_apart(fold, whole.problem.runs) for fold in _enough(folds, pilot.shape[0])]
    held = np.concatenate([fold.test for fold in folds])
    theta = tuple(np.mean(grid.thetas, axis=0))
    totals = on_host(xp.vecdot(pilot, pilot))
    importance = 1 / np.where(totals, totals, np.inf)

    def try_out(noise: Noise) -> tuple[FloatArray, Array]:
        """Return the loss at each temperature, and the held-out residuals at the first."""
        losses = np.zeros(len(CONSTANTS.temperatures))
        parts = []
        for fold in folds:
            residuals = _residuals(whole, fold, pilot, noise, theta, grid.penalties)
            losses += [importance @ on_host(xp.vecdot(each, each)) for each in residuals]
            parts.append(residuals[0])
        return losses, xp.concat(parts, axis=1)

    # What a fit without whitening leaves is the estimate of the noise.
    losses, residuals = try_out(WHITE)
    table = {WHITE: losses}
    estimate = estimate_noise(space, residuals, held)

    # A share of white noise is mixed in, so that no frequency is amplified without bound.
    for strength in CONSTANTS.whitening_strengths:
        noise = tuple(strength * correlation for correlation in estimate)
        if noise not in table:
            table[noise], _ = try_out(noise)
    best = min(table, key=lambda noise: table[noise].min())
    return best, CONSTANTS.temperatures[int(table[best].argmin())]


def _enough(folds: list[Fold], n_responses: int) -> list[Fold]:
    """Return the first folds, which hold out enough values to compare a few settings."""
    n_values = n_responses * np.cumsum([len(fold.test) for fold in folds])
    count = 1 + int(np.searchsorted(n_values, CONSTANTS.values_checked))
    return folds[: max(count, 2)]


def _apart(fold: Fold, runs: IntArray | None) -> Fold:
    """Drop held-out rows near a training row, as they would reward a fit to the noise.

    A fold that would lose over half is no stretch of time, or is too short, and stays whole.
    """
    times = time_of_rows(np.r_[fold.train, fold.test], runs)
    train, test = np.split(times, [len(fold.train)])
    reach = np.arange(-CONSTANTS.noise_order, CONSTANTS.noise_order + 1)
    is_far = ~np.isin(test[:, None] + reach, train).any(axis=1)
    return Fold(fold.train, fold.test[is_far]) if is_far.mean() >= 0.5 else fold


def _residuals(
    whole: Split, fold: Fold, pilot: Array, noise: Noise, theta: Theta, penalties: FloatArray
) -> list[Array]:
    """Average over the alphas of one theta; return the held-out residuals at each temperature."""
    space = whole.space
    whitened = Whitened(whole, fold.train, noise, rotate=False)
    series = whitened.series(pilot)
    spectrum = whitened.spectrum(theta, penalties[0], keep=False)
    scores = series.values @ spectrum.vectors
    evidence = whitened.log_likelihoods(spectrum, scores * scores, series.totals, penalties)

    # What each eigenvector's dual weight adds to the held-out rows.
    held: IntArray = np.searchsorted(whole.train, fold.test)
    shares = space.put(np.repeat(theta, whole.problem.widths))
    new = space.take(whole.features(), held) * shares
    if new.shape[1] < len(fold.train):  # The kernel would grow as the square of the rows.
        readout = new @ (whitened.design @ spectrum.vectors)
    else:
        readout = (new @ whitened.design) @ spectrum.vectors
    inverses = space.put(1 / (spectrum.values + penalties[:, None]))
    observed = space.take(pilot, held, axis=1)

    residuals = []
    for temperature in CONSTANTS.temperatures:
        tempered = evidence / temperature
        posterior = softmax(tempered + learn_prior(tempered), axis=1)
        residuals.append(observed - (scores * (space.put(posterior) @ inverses)) @ readout.T)
    return residuals
