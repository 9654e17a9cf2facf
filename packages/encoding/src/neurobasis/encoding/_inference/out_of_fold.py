"""Tests of a nested evaluation.

Out-of-fold predictions are not new data: each fold's depend on the other folds' responses. So
either the test allows for the most that this can do, or the evaluation is repeated on surrogates.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from neurobasis.core.checks import check_integer
from neurobasis.core.images import clean_runs, run_codes
from neurobasis.core.inference import fdr_p_values, max_statistic_p_values, permutation_p_values
from neurobasis.core.memory import require_memory
from neurobasis.core.parallel import progress_bar
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.encoding._inputs.runs import RunCleaning
from neurobasis.encoding._math.settings import Retention
from neurobasis.encoding._models.nested import BandedRidgeModel
from neurobasis.encoding._models.results import BandedRidgeResult, PermutationResult

from .gains import gain_terms, response_tiles
from .surrogates import ComplexArray, Surrogates

#: The most values in one stack of surrogates.
_STACK_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class OutOfFold:
    """An evaluation, and its result with the predictions."""

    model: BandedRidgeModel
    result: BandedRidgeResult
    #: The responses to test; None for all.
    columns: slice | None = None

    #: The most by which a gain's variance exceeds that over surrogates. See `band_test`.
    inflation = 2.0

    @property
    def surrogates(self) -> Surrogates:
        """How the responses are scrambled."""
        return _surrogates(self.model)

    def of_subject(self, columns: slice, cleaning: RunCleaning) -> "OutOfFold":
        """Return the responses of one of several subjects, who has confounds of their own."""
        design = replace(self.model.design, cleaning=cleaning)
        return OutOfFold(replace(self.model, design=design), self.result, columns)

    def gains(
        self, band: str | None, rng: np.random.Generator
    ) -> Iterator[tuple[slice, ComplexArray]]:
        """Yield some responses and their `gain_terms`, over chance or the model without `band`."""
        own = self.columns or slice(None)
        columns = np.arange(self.model.responses.n_responses)[own]
        predictions = np.asarray(self.result.predictions)[:, own]
        surrogates = self.surrogates
        nuisance = self.model.design.nuisance
        for tile in response_tiles(predictions):
            observed = self.model.responses.read(columns[tile])
            if nuisance is not None:
                observed = clean_runs(observed, confounds=nuisance)
            predicted = predictions[:, tile].astype(np.float64)
            reduced = None
            if band is None:  # The folds' intercepts would count against the model.
                for fold in self.model.outer_folds:
                    if len(fold.test) > 1:
                        predicted[fold.test] -= predicted[fold.test].mean(axis=0)
            else:
                reduced = self.result.reduced_predictions[f"without_{band}"][:, own][:, tile]
            yield tile, gain_terms(surrogates, observed, predicted, reduced, rng)

    def p_values(self, band: str | None, rng: np.random.Generator) -> FloatArray:
        """Return the normal tail beyond each response's gain."""
        gains = np.concatenate([terms.real.sum(axis=0) for _, terms in self.gains(band, rng)])
        return np.asarray(ndtr(-gains / np.sqrt(self.inflation)))


def band_test(
    model: BandedRidgeModel, result: BandedRidgeResult, *, random_state: RandomStateLike = 0
) -> PermutationResult:
    """Test that the out-of-fold predictions beat chance, and that each band improves them.

    A band's test is that the full model's squared error is below that of the model without it. The
    gain is compared with its variance over surrogates that keep the autocorrelation. Every pair of
    folds enters the gain twice, once in each direction, which can at most double that variance. The
    test doubles it, and so is conservative. It fits nothing, and its p-values have no lower limit.

    Parameters
    ----------
    model : BandedRidgeModel
        From :func:`banded_ridge_model`, with ``return_predictions=True``, and with `delta_sets`
        for the bands to test.
    result : BandedRidgeResult
        What :func:`run_banded_ridge` made of it.
    random_state : int, Generator or None, default 0
        Seeds the noise that stands in for what went with each run's confounds.

    Returns
    -------
    PermutationResult
        Each response's correlation, p and q; and for each of `delta_sets`, unique_<band> with
        p_unique_<band> and q_unique_<band>.

    References
    ----------
    Diebold and Mariano (1995), Journal of Business and Economic Statistics 13, 253.
    """
    _check_model(model)
    predictions = getattr(result, "predictions", None)
    if predictions is None or predictions.shape != model.responses.data.shape:
        raise ValueError(
            "result must be run_banded_ridge's for this model, and hold its predictions. Give "
            "banded_ridge_model return_predictions=True."
        )
    rng = as_generator(random_state)
    out_of_fold = OutOfFold(model, result)
    table = result.metrics[["correlation"]].copy()
    table["p"] = out_of_fold.p_values(None, rng)
    table["q"] = fdr_p_values(table["p"])
    for name, reduced in result.reduced_metrics.items():
        band = name.removeprefix("without_")
        table[f"unique_{band}"] = result.metrics["r2"] - reduced["r2"]
        table[f"p_unique_{band}"] = out_of_fold.p_values(band, rng)
        table[f"q_unique_{band}"] = fdr_p_values(table[f"p_unique_{band}"])
    return PermutationResult(table, 0, result.space)


def refit_permutation_test(
    model: BandedRidgeModel,
    *,
    n_permutations: int = 199,
    random_state: RandomStateLike = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> PermutationResult:
    """Test the out-of-fold R² by tuning and fitting again on surrogates of the responses.

    Each draw gives every frequency of every run a random phase, the same for all responses and for
    repeats of a stimulus. It costs as much as that many more responses. With nuisance columns,
    their fit stays in place and only the residuals are scrambled.

    Parameters
    ----------
    model : BandedRidgeModel
        The evaluation, from :func:`banded_ridge_model`. Only its full model is tested.
    n_permutations : int, default 199
        The number of draws. No p-value is below 1 / (1 + n_permutations).
    random_state : int, Generator or None, default 0
        Seeds the draws.
    n_jobs : int, optional
        Workers that share the responses. None is one, and -1 all cores.
    progress : bool, default True
        Whether to show a progress bar on a terminal or in a notebook.

    Returns
    -------
    PermutationResult
        Each response's r2, p, p_corrected and q.

    References
    ----------
    Freedman and Lane (1983), Journal of Business and Economic Statistics 1, 292.

    Theiler, Eubank, Longtin, Galdrikian and Farmer (1992), Physica D 58, 77.
    """
    _check_model(model)
    n_draws = 1 + check_integer("n_permutations", n_permutations, minimum=1)
    responses = model.responses
    null_bytes = 32 * n_draws * responses.n_responses
    require_memory(null_bytes, "The null distribution", "Use fewer permutations.")
    surrogates = _surrogates(model)
    rng = as_generator(random_state)

    # Only what the nuisance and the runs' confounds leave is scrambled.
    Y = responses.read(responses.usable)
    residuals = Y
    if model.design.nuisance is not None:
        residuals = clean_runs(Y, confounds=model.design.nuisance)
    residuals = surrogates.cleaning(residuals)
    fixed = Y - residuals
    restored = surrogates.restored(residuals, rng)

    # Several draws are evaluated side by side, so that they share the factors.
    r2 = np.full((n_draws, responses.n_responses), np.nan)
    step = max(1, _STACK_VALUES // max(Y.size, 1))
    for start in progress_bar(range(0, n_draws, step), description="Draws", progress=progress):
        turns = surrogates.turns(min(step, n_draws - start), rng)
        stack = np.stack([surrogates.turned(restored, draw) for draw in turns], axis=1)
        stack = surrogates.cleaning(stack.reshape(len(Y), -1)).reshape(stack.shape)
        stack += fixed[:, None]
        if start == 0:  # The first draw is the data as they are.
            stack[:, 0] = Y
        r2[start : start + step, responses.usable] = _r2_of_draws(model, stack, n_jobs)

    p = permutation_p_values(r2[0], r2[1:])
    p_corrected = max_statistic_p_values(r2[0], r2[1:])
    table = pd.DataFrame({"r2": r2[0], "p": p, "p_corrected": p_corrected, "q": fdr_p_values(p)})
    return PermutationResult(table.rename_axis("response"), n_permutations, responses.space)


def _r2_of_draws(model: BandedRidgeModel, stack: FloatArray, n_jobs: int | None) -> FloatArray:
    """Evaluate the full model on (samples, draws, usable responses); return (draws, responses)."""
    responses = model.responses
    n_samples, n_draws, _ = stack.shape
    data = stack.reshape(n_samples, -1)

    # Parameters are shared within a draw, never between draws.
    regions = np.zeros(responses.n_responses, np.intp) if model.regions is None else model.regions
    labels = regions[responses.usable] + responses.n_responses * np.arange(n_draws)[:, None]

    usable = np.arange(data.shape[1])
    shifted = replace(
        model,
        responses=replace(responses, data=data, usable=usable, zscore=False, files=None),
        regions=labels.ravel(),
        tuning=replace(model.tuning, models=model.tuning.models[:1], diagnostics=False),
        retention=Retention(),
    )
    (full,) = shifted._evaluate(n_jobs=n_jobs, progress=False, pilot=responses).models
    return full.r2.reshape(n_draws, -1)


def _surrogates(model: BandedRidgeModel) -> Surrogates:
    design = model.design
    cleaning = design.cleaning or RunCleaning(run_codes(design.runs, len(design.X)))
    return Surrogates(cleaning, design.stimuli)


def _check_model(model: BandedRidgeModel) -> None:
    if not isinstance(model, BandedRidgeModel):
        raise TypeError(f"model must come from banded_ridge_model; found {type(model).__name__}.")
