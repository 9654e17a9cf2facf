"""Scores of predictions on new data: their split by band, and noise ceilings from repeats."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_choice, real_array
from neurobasis.core.images import confound_matrix, run_codes
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.encoding._inputs.cleaning import RunCleaning
from neurobasis.encoding._inputs.repeats import Timeline, repeated_stimuli
from neurobasis.encoding._inputs.responses import zscore_runs
from neurobasis.encoding._math.moments import Moments
from neurobasis.encoding._models.estimator import BandedRidgeCV
from neurobasis.encoding._models.results import score_table

from .surrogates import Gains, Surrogates

Name = TypeVar("Name")
#: Scores are never divided by a lower ceiling, whose estimate is mostly noise.
_LOWEST_CEILING = 0.1


def prediction_scores(observed: ArrayLike, predicted: ArrayLike) -> dict[str, FloatArray]:
    """Score the predictions of each response.

    Parameters
    ----------
    observed, predicted : array of shape (n_samples, n_responses)
        The responses and their predictions.

    Returns
    -------
    dict of ndarray of shape (n_responses,)
        ``mse``, ``correlation`` and ``r2``, unclipped. A score whose denominator is 0 is NaN.

    Examples
    --------
    >>> prediction_scores([1.0, 2.0, 3.0], [1.0, 2.0, 4.0])["r2"]
    array([0.5])
    """
    Y = _columns("observed", observed)
    P = _columns("predicted", predicted)
    if Y.shape != P.shape:
        raise ValueError(f"The responses have shape {Y.shape}, but the predictions {P.shape}.")
    return Moments.of(Y, [P]).scores()


def split_r2(observed: ArrayLike, by_band: Mapping[Name, ArrayLike]) -> dict[Name, FloatArray]:
    """Split each response's R² into shares that add up to it: the product measure.

    With centred responses y and band predictions u_g that sum to u, the share of band g is
    ``u_g . (2 y - u) / (y . y)``. It can be negative. An error in the mean is shared equally.

    Parameters
    ----------
    observed : array of shape (n_samples, n_responses)
        The responses.
    by_band : dict of such arrays
        Predictions that add up to the whole one, as from ``predict(X, by_band=True)``.

    Returns
    -------
    dict of ndarray of shape (n_responses,)
        Each band's share.

    References
    ----------
    Dupré la Tour, Eickenberg, Nunez-Elizalde and Gallant (2022), NeuroImage 264, 119728.
    """
    Y = _columns("observed", observed)
    parts = [_columns("by_band", part) for part in by_band.values()]
    if not parts or any(part.shape != Y.shape for part in parts):
        raise ValueError(f"by_band must hold one prediction of shape {Y.shape} for each band.")
    return dict(zip(by_band, Moments.of(Y, parts).shares(), strict=True))


def noise_ceiling(
    repeats: ArrayLike, *, against: str = "repeat", bias_correction: bool = True
) -> FloatArray:
    """Return the R² that a perfect model could reach, from repeats of one stimulus.

    Parameters
    ----------
    repeats : array of shape (n_repeats, n_samples, n_responses)
        The responses to each presentation. Each repeat is z-scored in time.
    against : {"repeat", "mean"}, default "repeat"
        Whether predictions are scored on one repeat (the explainable variance) or on their mean.
    bias_correction : bool, default True
        Whether to remove the noise that is left in the mean. The estimate can then be negative.

    Returns
    -------
    ndarray of shape (n_responses,)
        The ceilings; NaN for a constant response.

    References
    ----------
    Sahani and Linden (2003), Advances in Neural Information Processing Systems 15.
    """
    check_choice("against", against, ["repeat", "mean"])
    values = real_array("repeats", repeats, keep_dtype=True)
    if values.ndim not in (2, 3) or min(values.shape[:2]) < 2:
        raise ValueError(
            f"repeats has shape {values.shape}; give (repeats, samples, responses), with two or "
            "more repeats and samples."
        )

    # The share of a repeat's variance that is still there in the mean of all repeats.
    count = len(values)
    mean = np.zeros(values.shape[1:])
    variance = np.zeros(values.shape[2:])
    for repeat in map(zscore_runs, values):
        mean += repeat / count
        variance += repeat.var(axis=0) / count
    share = mean.var(axis=0) / np.where(variance > 0, variance, np.nan)

    if bias_correction:  # The mean keeps 1 / count of the noise.
        share = share - (1 - share) / (count - 1)
    if against == "mean":  # The Spearman-Brown formula.
        total = 1 + (count - 1) * share
        share = count * share / np.where(total > 0, total, np.nan)
    return np.asarray(share)


def _columns(name: str, value: ArrayLike) -> FloatArray:
    values = real_array(name, value)
    return values.reshape(len(values), -1)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """New responses, and their predictions. All arrays are (samples, responses)."""

    observed: FloatArray
    #: Each band's part of the prediction.
    parts: dict[str, FloatArray]
    #: The same for each model that was fitted without a band.
    without: dict[str, dict[str, FloatArray]]
    surrogates: Surrogates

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
        timeline = Timeline.of(list(bands.values()), codes, repeated)
        return cls(observed, parts, reduced, Surrogates(RunCleaning(codes, matrix), timeline))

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
        table = score_table(observed, {band: self._averaged(u) for band, u in self.parts.items()})
        for name, parts in self.without.items():
            reduced = Moments.of(observed, [self._averaged(_total(parts.values()))])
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

    def gains(self, band: str | None, *, refitted: bool = False) -> Gains:
        """Return the gains over chance; or over the bands besides `band`, perhaps `refitted`."""
        reduced = None
        if band is not None:
            parts = self.without[band] if refitted else self.parts
            reduced = _total(parts[other] for other in self.without[band])
        return self.surrogates.gains(self.observed, _total(self.parts.values()), reduced)

    def _repeats(self) -> list[IntArray]:
        """Return each stimulus's (repeats, samples) rows, as far as all its repeats go."""
        return self.surrogates.timeline.common_rows(self.surrogates.cleaning.codes)

    def _averaged(self, values: FloatArray) -> FloatArray:
        cleaned = self.surrogates.cleaning(values)
        return np.vstack([cleaned[rows].mean(axis=0) for rows in self._repeats()])


def _total(parts: Iterable[FloatArray]) -> FloatArray:
    return reduce(np.add, parts)


def _check_reduced(name: str, model: BandedRidgeCV, ridge: BandedRidgeCV) -> None:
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

    Runs whose features are the same are repeats. Each run's mean is removed, and repeats are
    lined up, cut to what all of them present, and averaged.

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
