"""Scores and tests of a fitted model on runs that it has not seen."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_integer
from neurobasis.core.images import confound_matrix, run_codes
from neurobasis.core.inference import fdr_p_values
from neurobasis.core.memory import require_memory
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.encoding._inputs.runs import RunCleaning, repeated_stimuli, repeats_of_stimuli
from neurobasis.encoding._math.moments import Moments
from neurobasis.encoding._models.estimator import BandedRidgeCV
from neurobasis.encoding._models.results import PermutationResult

from .gains import gain_terms, response_tiles
from .scores import noise_ceiling
from .surrogates import ComplexArray, Surrogates

#: Scores are never divided by a lower ceiling, whose estimate is mostly noise.
_LOWEST_CEILING = 0.1
#: In standard deviations: a draw this close to the observed value is a tie.
_TIE = 1e-4
#: The most values in one tile of draws.
_TILE_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class HeldOut:
    """New responses, and their predictions. All arrays are (samples, responses)."""

    observed: FloatArray
    #: Each band's part of the prediction.
    parts: dict[str, FloatArray]
    #: The same for each model that was fitted without a band.
    without: dict[str, dict[str, FloatArray]]
    surrogates: Surrogates

    #: The most by which a gain's variance exceeds that over surrogates.
    inflation = 1.0

    @classmethod
    def of(
        cls,
        ridge: BandedRidgeCV,
        X: Any,
        y: Any,
        runs: ArrayLike | None,
        nuisance: ArrayLike | None,
        *,
        confounds: Any,
        stimuli: ArrayLike | None,
        without: Mapping[str, BandedRidgeCV],
    ) -> Self:
        """Check the arguments of the public functions, and predict."""
        if not isinstance(ridge, BandedRidgeCV):
            raise TypeError(
                f"ridge must be a fitted BandedRidgeCV; found {type(ridge).__name__}. Test "
                "out-of-fold predictions with band_test or refit_permutation_test."
            )
        # Rows that are large in both series line up in no surrogate, so none may stand out.
        observed, parts, responses = ridge._held_out(X, y, runs, nuisance, most_leverage=1)
        if responses.fingerprint() == ridge._fingerprint:
            raise ValueError(
                "y holds the responses that the model was fitted to, which makes any model look "
                "significant. Give held-out data, or use refit_permutation_test."
            )
        bands = ridge._new_bands(X)
        reduced = {}
        for name, model in without.items():
            _check_reduced(name, model, ridge)
            own = {band: bands[band] for band in model.bands_}
            _, reduced[name], _ = model._held_out(own, y, runs, nuisance, most_leverage=1)

        codes = run_codes(responses.runs, len(observed))
        matrix = None if confounds is None else confound_matrix(confounds, codes)
        repeated = repeated_stimuli(list(bands.values()), codes, stimuli)
        return cls(observed, parts, reduced, Surrogates(RunCleaning(codes, matrix), repeated))

    def of_subject(self, columns: slice, cleaning: RunCleaning) -> Self:
        """Return the responses of one of several subjects, who has confounds of their own."""

        def cut(parts: dict[str, FloatArray]) -> dict[str, FloatArray]:
            return {name: part[:, columns] for name, part in parts.items()}

        without = {name: cut(parts) for name, parts in self.without.items()}
        surrogates = replace(self.surrogates, cleaning=cleaning)
        return type(self)(self.observed[:, columns], cut(self.parts), without, surrogates)

    def scores(self) -> pd.DataFrame:
        """Score the mean of each stimulus's repeats, and compare it with the noise ceiling."""
        observed = self._averaged(self.observed)
        moments = Moments.of(observed, [self._averaged(part) for part in self.parts.values()])
        table = pd.DataFrame(moments.scores()).rename_axis("response")
        for name, share in zip(self.parts, moments.shares(), strict=True):
            table[f"split_r2_{name}"] = share
        for name, parts in self.without.items():
            reduced = Moments.of(observed, [self._averaged(part) for part in parts.values()])
            table[f"unique_{name}"] = table["r2"] - reduced.scores()["r2"]

        repeats = self._repeats()
        if all(len(rows) > 1 for rows in repeats):
            cleaned = self.surrogates.cleaning(self.observed)
            ceilings = [noise_ceiling(cleaned[rows], against="mean") for rows in repeats]
            # Each stimulus counts by its share of the variance that is scored.
            squares = [np.sum(cleaned[rows].mean(axis=0) ** 2, axis=0) for rows in repeats]
            total = np.sum(squares, axis=0)
            explainable = np.sum(np.multiply(ceilings, squares), axis=0)
            table["noise_ceiling"] = explainable / np.where(total > 0, total, np.nan)
            ceiling = table["noise_ceiling"].clip(lower=_LOWEST_CEILING)
            table["normalised_r2"] = table["r2"] / ceiling
            table["normalised_correlation"] = table["correlation"] / np.sqrt(ceiling)
        return table

    def _repeats(self) -> list[Any]:
        """Return each stimulus's (repeats, samples) rows, as far as all its repeats go."""
        codes, stimuli = self.surrogates.cleaning.codes, self.surrogates.stimuli
        repeats = repeats_of_stimuli(codes, codes if stimuli is None else stimuli)
        return [np.array([rows[: min(map(len, own))] for rows in own]) for own in repeats]

    def _averaged(self, values: FloatArray) -> FloatArray:
        cleaned = self.surrogates.cleaning(values)
        return np.vstack([cleaned[rows].mean(axis=0) for rows in self._repeats()])

    def test(self, n_permutations: int, random_state: RandomStateLike) -> pd.DataFrame:
        """Return p, p_corrected and q for the model, and p and q for each band left out."""
        n_draws = check_integer("n_permutations", n_permutations, minimum=1)
        require_memory(16 * n_draws * len(self.observed), "The draws", "Use fewer permutations.")
        rng = as_generator(random_state)
        turns = self.surrogates.turns(n_draws, rng)
        draws = np.hstack([turns.real, -turns.imag])

        p, p_corrected = self._p_values(self.gains(None, rng), draws)
        table = {"p": p, "p_corrected": p_corrected, "q": fdr_p_values(p)}
        for name in self.without:
            # A model can beat the refitted one by its tuning alone, and its own other bands by
            # taking over what they share. A band that matters makes it beat both.
            over_refit, _ = self._p_values(self.gains(name, rng, refitted=True), draws)
            over_rest, _ = self._p_values(self.gains(name, rng), draws)
            p = np.maximum(over_refit, over_rest)
            table[f"p_unique_{name}"] = p
            table[f"q_unique_{name}"] = fdr_p_values(p)
        return pd.DataFrame(table).rename_axis("response")

    def gains(
        self, band: str | None, rng: np.random.Generator, *, refitted: bool = False
    ) -> Iterator[tuple[slice, ComplexArray]]:
        """Yield some responses and their `gain_terms`, over chance or the bands besides `band`."""
        for tile in response_tiles(self.observed):
            predicted = np.sum([part[:, tile] for part in self.parts.values()], axis=0)
            reduced = None
            if band is not None:
                parts = self.without[band] if refitted else self.parts
                reduced = np.sum([parts[other][:, tile] for other in self.without[band]], axis=0)
            yield tile, gain_terms(self.surrogates, self.observed[:, tile], predicted, reduced, rng)

    def _p_values(
        self, tiles: Iterator[tuple[slice, ComplexArray]], draws: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Compare each response's gain with its own draws, and with each draw's largest."""
        gains = np.empty(self.observed.shape[1])
        n_beaten = np.empty(self.observed.shape[1])
        maxima = np.full(len(draws), -np.inf)
        for tile, terms in tiles:
            gains[tile] = terms.real.sum(axis=0)

            # One product gives a batch of draws for all these responses.
            columns = np.vstack([terms.real, terms.imag], dtype=np.float32)
            bar = (gains[tile] - _TIE).astype(np.float32)
            step = max(_TILE_VALUES // len(bar), 1)
            n_beaten[tile] = 0
            for start in range(0, len(draws), step):
                batch = slice(start, start + step)
                null = draws[batch] @ columns
                n_beaten[tile] += np.sum(null >= bar, axis=0, dtype=np.int32)
                maxima[batch] = np.fmax(maxima[batch], np.fmax.reduce(null, axis=1))

        n_beaten_anywhere = len(draws) - np.searchsorted(np.sort(maxima), gains - _TIE)
        p, p_corrected = (1 + np.stack([n_beaten, n_beaten_anywhere])) / (1 + len(draws))
        untested = np.isnan(gains)
        return np.where(untested, np.nan, p), np.where(untested, np.nan, p_corrected)


def _check_reduced(name: str, model: Any, ridge: BandedRidgeCV) -> None:
    bands = getattr(model, "bands_", None)
    is_part = bands is not None and bands.items() < ridge.bands_.items()
    if not is_part or model._fingerprint != ridge._fingerprint:
        raise ValueError(
            f"without[{name!r}] must be a BandedRidgeCV that was fitted to the same responses as "
            f"ridge, with only some of the bands {ridge.bands_}; it has {bands}."
        )


def score_repeats(
    ridge: BandedRidgeCV,
    X: Any,
    y: Any,
    runs: ArrayLike | None = None,
    *,
    confounds: Any = None,
    stimuli: ArrayLike | None = None,
) -> pd.DataFrame:
    """Score a fitted model on the mean of repeated test runs, and against their noise ceiling.

    Runs whose features are the same are repeats. Each run's mean is removed, and repeats are cut
    to the shortest and averaged.

    Parameters
    ----------
    ridge : fitted BandedRidgeCV
        The model to score.
    X : array of shape (n_samples, n_features), or dict
        The features of all test runs, as for :meth:`BandedRidgeCV.fit`.
    y : array of shape (n_samples, n_responses), or images
        The responses, which must be new to the model. A list of images is a list of runs.
    runs : array of shape (n_samples,), optional
        Run labels.
    confounds : array or list of tables, optional
        Removed from each run's responses and predictions, with that run's own coefficients.
    stimuli : array of shape (n_samples,), optional
        What each row's run presents, if the features should not decide that.

    Returns
    -------
    DataFrame
        A row for each response: mse, correlation, r2 and split_r2_<band>; noise_ceiling, the R² of
        a perfect model; and normalised_r2 and normalised_correlation, which are divided by the
        ceiling and by its square root. A ceiling under 0.1 counts as 0.1 there.

    References
    ----------
    Schoppe, Harper, Willmore, King and Schnupp (2016), Frontiers in Computational Neuroscience
    10, 10.
    """
    held_out = HeldOut.of(ridge, X, y, runs, None, confounds=confounds, stimuli=stimuli, without={})
    table = held_out.scores()
    if "noise_ceiling" not in table:
        raise ValueError(
            "Some test run has no repeat with the same features. Give runs, with two or more of "
            "each stimulus; or use ridge.score_responses."
        )
    return table


def permutation_test(
    ridge: BandedRidgeCV,
    X: Any,
    y: Any,
    runs: ArrayLike | None = None,
    nuisance: ArrayLike | None = None,
    *,
    without: Mapping[str, BandedRidgeCV] | None = None,
    confounds: Any = None,
    stimuli: ArrayLike | None = None,
    n_permutations: int = 9999,
    random_state: RandomStateLike = 0,
) -> PermutationResult:
    """Test a fitted model's predictions of data that it has not seen.

    Each draw gives every frequency of every run a random phase, the same for all responses and
    for repeats of a stimulus. That keeps the autocorrelation, and even one short run has enough
    draws for small p-values.

    Parameters
    ----------
    ridge : fitted BandedRidgeCV
        The model to test.
    X : array of shape (n_samples, n_features), or dict
        The features, as for :meth:`BandedRidgeCV.fit`.
    y : array of shape (n_samples, n_responses), or images
        The responses, which must be new to the model.
    runs : array of shape (n_samples,), optional
        Run labels. Runs with the same features are repeats, which are averaged.
    nuisance : array of shape (n_samples, n_nuisance), optional
        Regressed out of features and responses, with the training rows' coefficients.
    without : dict, optional
        For each band to test, the model fitted without it. The test is that `ridge` has a smaller
        squared error than that model, and than its own other bands.
    confounds : array or list of tables, optional
        Each run's own confounds, which are removed from its responses and predictions. Give them
        even if `y` is clean already: the draws must allow for what was removed.
    stimuli : array of shape (n_samples,), optional
        What each row's run presents, if the features should not decide that. For a task whose
        timing is meant to repeat, give `runs`.
    n_permutations : int, default 9999
        The number of draws.
    random_state : int, Generator or None, default 0
        Seeds the draws.

    Returns
    -------
    PermutationResult
        Each response's correlation within runs, with p, p_corrected and q; and for each band of
        `without`, unique_<band> with its own p and q.

    References
    ----------
    Theiler, Eubank, Longtin, Galdrikian and Farmer (1992), Physica D 58, 77.
    """
    held_out = HeldOut.of(
        ridge, X, y, runs, nuisance, confounds=confounds, stimuli=stimuli, without=without or {}
    )
    tests = held_out.test(n_permutations, random_state)
    statistics = held_out.scores()[["correlation", *(f"unique_{name}" for name in without or {})]]
    return PermutationResult(statistics.join(tests), n_permutations, ridge.space_)
