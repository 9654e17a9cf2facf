"""Tests that predictions beat chance, and that each band improves them.

Out-of-fold predictions are not new data: each fold's depend on the other folds' responses. So
either the test allows for the most that this can do, or the evaluation is repeated on surrogates.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import chdtrc, chdtri, ndtr, ndtri, roots_hermitenorm

from neurobasis.core.checks import check_integer
from neurobasis.core.images import clean_runs, run_codes
from neurobasis.core.inference import fdr_p_values, max_statistic_p_values, permutation_p_values
from neurobasis.core.memory import require_memory
from neurobasis.core.parallel import progress_bar
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.encoding._inputs.cleaning import RunCleaning
from neurobasis.encoding._inputs.design import FeatureSetsDesign
from neurobasis.encoding._inputs.repeats import Timeline
from neurobasis.encoding._math.settings import Retention
from neurobasis.encoding._models.estimator import BandedRidgeCV
from neurobasis.encoding._models.nested import BandedRidgeModel
from neurobasis.encoding._models.results import BandedRidgeResult, PermutationResult

from .scores import HeldOut
from .surrogates import Gains, Surrogates

#: The most values in one stack of surrogates.
_STACK_VALUES = 2**24
#: The gains, in standard deviations, between which p-values are interpolated; and the nodes of
#: the integral that gives each.
_GAIN_GRID = np.linspace(0, 30, 121)
_N_NODES = 48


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
    tests = held_out_tests(held_out, n_permutations, random_state)
    statistics = held_out.scores()[["correlation", *(f"unique_{name}" for name in without or {})]]
    return PermutationResult(statistics.join(tests), n_permutations, ridge.space_)


def held_out_tests(
    held_out: HeldOut, n_permutations: int, random_state: RandomStateLike
) -> pd.DataFrame:
    """Return p, p_corrected and q for the model, and p and q for each band left out."""
    n_draws = check_integer("n_permutations", n_permutations, minimum=1)
    require_memory(16 * n_draws * len(held_out.observed), "The draws", "Use fewer permutations.")
    surrogates = held_out.surrogates
    turns = surrogates.turns(n_draws, as_generator(random_state))

    p, p_corrected = surrogates.p_values(held_out.gains(None), turns)
    table = {"p": p, "p_corrected": p_corrected, "q": fdr_p_values(p)}
    for band in held_out.without:
        # A model can beat the refitted one by its tuning alone, and its own other bands by
        # taking over what they share. A band that matters makes it beat both.
        over_refit, _ = surrogates.p_values(held_out.gains(band, refitted=True), turns)
        over_rest, _ = surrogates.p_values(held_out.gains(band), turns)
        p = np.maximum(over_refit, over_rest)
        table[f"p_unique_{band}"] = p
        table[f"q_unique_{band}"] = fdr_p_values(p)
    return pd.DataFrame(table).rename_axis("response")


def band_test(model: BandedRidgeModel, result: BandedRidgeResult) -> PermutationResult:
    """Test that the out-of-fold predictions beat chance, and that each band adds to them.

    A band's test is that the full model predicts something that the model without it does not. The
    gain is compared with its variance over surrogates that keep the autocorrelation. Folds train on
    each other's responses, and the test allows for that as if no weight were shrunk, which makes it
    a little conservative. It fits nothing, and its p-values have no lower limit.

    Parameters
    ----------
    model : BandedRidgeModel
        From :func:`banded_ridge_model`, with ``return_predictions=True``, and with `delta_sets`
        for the bands to test.
    result : BandedRidgeResult
        What :func:`run_banded_ridge` made of it.

    Returns
    -------
    PermutationResult
        Each response's correlation, p and q; and for each of `delta_sets`, unique_<band> with
        p_unique_<band> and q_unique_<band>.

    References
    ----------
    Fair and Shiller (1990), American Economic Review 80(3).
    """
    check_evaluation(model, result)
    surrogates = surrogates_of(model.design)

    def p_values(band: str | None) -> FloatArray:
        gains = out_of_fold_gains(model, result, surrogates, slice(None), band)
        widths = np.array(model.design.widths)
        if band is not None:  # The label may stand for several bands.
            thetas = result.candidates[f"without_{band}"].drop(columns="alpha")
            widths = widths[~thetas.any().to_numpy()]
        return out_of_fold_p_values(np.sqrt(2) * gains.total, widths.sum(), len(model.outer_folds))

    table = result.metrics[["correlation"]].copy()
    table["p"] = p_values(None)
    table["q"] = fdr_p_values(table["p"])
    for name in result.reduced_metrics:
        band = name.removeprefix("without_")
        table[f"unique_{band}"] = out_of_fold_measure(result, band)
        table[f"p_unique_{band}"] = p_values(band)
        table[f"q_unique_{band}"] = fdr_p_values(table[f"p_unique_{band}"])
    return PermutationResult(table, 0, result.space)


def out_of_fold_p_values(gains: FloatArray, n_columns: int, n_folds: int) -> FloatArray:
    """Return how often least squares on noise would have such gains, in standard deviations.

    With k columns and m + 1 folds, the folds' own weights have a mean, whose square is A ~ χ²(k),
    and a spread around it, B ~ χ²(k m). The gain is ``(A - B / m) / sqrt(A + B / m²)``. With many
    columns that is normal with the variance 2; with few it is far less often large.
    """
    m = n_folds - 1
    nodes, weights = roots_hermitenorm(_N_NODES)
    spread = chdtri(n_columns * m, ndtr(nodes))

    # For each B, solve for the A that reaches the gain.
    z = _GAIN_GRID[:, None]
    root = (z + np.sqrt(z**2 + 4 * spread * (m + 1) / m**2)) / 2
    p = chdtrc(n_columns, root**2 - spread / m**2) @ weights / weights.sum()

    # No gain counts for more than it would on new data.
    scores = np.interp(gains, _GAIN_GRID, -ndtri(p))
    return np.asarray(ndtr(-np.minimum(scores, gains)))


def out_of_fold_measure(result: BandedRidgeResult, band: str | None) -> pd.Series:
    """Return each response's correlation, or the R² that it loses without `band`."""
    if band is None:
        return result.metrics["correlation"]
    return result.metrics["r2"] - result.reduced_metrics[f"without_{band}"]["r2"]


def out_of_fold_gains(
    model: BandedRidgeModel,
    result: BandedRidgeResult,
    surrogates: Surrogates,
    columns: slice,
    band: str | None,
) -> Gains:
    """Return some responses' gains over chance, or over the model without `band`, over √2."""
    observed = model.responses.read(np.arange(model.responses.n_responses)[columns])
    if model.design.nuisance is not None:
        observed = clean_runs(observed, confounds=model.design.nuisance)
    predicted = np.asarray(result.predictions)[:, columns]
    reduced = None if band is None else result.reduced_predictions[f"without_{band}"][:, columns]

    # Each pair of folds enters a gain twice, which can at most double its variance.
    gains = surrogates.gains(observed, predicted, reduced, [f.test for f in model.outer_folds])
    return gains._replace(total=gains.total / np.sqrt(2))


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
    surrogates = surrogates_of(model.design)
    rng = as_generator(random_state)

    # Only what the nuisance and the runs' confounds leave is scrambled.
    Y = responses.read(responses.usable)
    residuals = Y
    if model.design.nuisance is not None:
        residuals = clean_runs(Y, confounds=model.design.nuisance)
    residuals = surrogates.cleaning(residuals)
    fixed = Y - residuals

    # Several draws are evaluated side by side, so that they share the factors.
    r2 = np.full((n_draws, responses.n_responses), np.nan)
    step = max(1, _STACK_VALUES // max(Y.size, 1))
    for start in progress_bar(range(0, n_draws, step), description="Draws", progress=progress):
        turns = surrogates.turns(min(step, n_draws - start), rng)
        stack = np.stack([surrogates.turned(residuals, draw) for draw in turns], axis=1)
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
        responses=replace(
            responses, data=data, usable=usable, zscore=False, confounds=None, files=None
        ),
        regions=labels.ravel(),
        tuning=replace(model.tuning, models=model.tuning.models[:1], diagnostics=False),
        retention=Retention(),
    )
    (full,) = shifted._evaluate(n_jobs=n_jobs, progress=False, pilot=responses).models
    return full.r2.reshape(n_draws, -1)


def surrogates_of(design: FeatureSetsDesign) -> Surrogates:
    """Return how the responses to a design are scrambled."""
    cleaning = design.cleaning or RunCleaning(run_codes(design.runs, len(design.X)))
    return Surrogates(cleaning, Timeline.of(design._blocks, cleaning.codes, design.stimuli))


def check_evaluation(model: BandedRidgeModel, result: BandedRidgeResult) -> None:
    """Refuse a result that is not this model's, or that has no predictions."""
    _check_model(model)
    predictions = getattr(result, "predictions", None)
    if predictions is None or predictions.shape != model.responses.data.shape:
        raise ValueError(
            "result must be run_banded_ridge's for this model, and hold its predictions. Give "
            "banded_ridge_model return_predictions=True."
        )


def _check_model(model: BandedRidgeModel) -> None:
    if not isinstance(model, BandedRidgeModel):
        raise TypeError(f"model must come from banded_ridge_model; found {type(model).__name__}.")
