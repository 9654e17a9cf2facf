"""Nested cross-validation on arrays."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from neurobasis.core.folds import Fold
from neurobasis.core.typing import FloatArray, IntArray

from .blocks import Plan, TunedBlock, Work, make_plan, tune_blocks
from .exhaustive import Choices, refit
from .factors import System
from .moments import Moments
from .ridge import band_predictions, standardised_coefficients
from .settings import (
    Candidate,
    Design,
    OuterFold,
    ResponseSource,
    Retention,
    Settings,
    Tuning,
)
from .splits import without_nuisance
from .workspace import Workspace, on_host


@dataclass(frozen=True, eq=False)
class ModelScores:
    """One model's out-of-fold scores and selections. Skipped responses hold NaN, or -1."""

    #: (responses,) each, of the pooled predictions.
    mse: FloatArray
    pooled_correlation: FloatArray
    r2: FloatArray
    #: (responses,): the mean of the outer folds' correlations.
    correlation: FloatArray
    #: (outer folds, responses): the chosen candidates' positions and their inner losses. A loss is
    #: the mean squared error, 1 - R² or minus the correlation.
    chosen: IntArray
    losses: FloatArray
    #: (samples, responses), if they are retained.
    predictions: FloatArray | None
    #: With diagnostics, for each outer fold: the (candidates, responses) losses, and the (inner
    #: folds, candidates, responses) mean squared errors. Empty without.
    candidate_losses: list[FloatArray]
    fold_errors: list[FloatArray]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of the full model and then of each reduced one, and what else is retained."""

    models: list[ModelScores]
    #: (responses, bands): each band's share of the full model's R².
    split_r2: FloatArray
    #: If they are retained, the full model's weights in each outer fold: (columns, responses) in
    #: the units of the design, or (training rows, responses) dual ones. Otherwise empty.
    weights: list[FloatArray]
    #: The (responses,) intercepts that go with them.
    intercepts: list[FloatArray]
    work: Work


def evaluate_ridge(
    design: Design,
    responses: ResponseSource,
    outer: list[OuterFold],
    settings: Settings,
    retention: Retention,
    *,
    against_intercepts: bool = False,
    regions: IntArray | None = None,
    pilot: ResponseSource | None = None,
    n_jobs: int | None = None,
    progress: bool = False,
) -> Evaluation:
    """Score each model's pooled out-of-fold predictions: ``R² = 1 - |y - u|² / |y - mean y|²``.

    In every outer fold, each model is tuned and fitted as by `fit_ridge` on the training rows
    alone, and predicts the test rows u. `regions` labels the responses that share parameters.
    An average learns its noise model and its prior from `pilot`, by default the responses.
    With `against_intercepts`, each fold's training mean takes the place of the mean of y.
    """
    if not len(responses.usable):
        raise ValueError("Every response is constant or NaN, so there is nothing to evaluate.")
    tuning = settings.tuning
    plan = plan_evaluation(design, responses, outer, settings)
    found = _allocate(design, responses, outer, tuning, retention)

    # Each block of responses meets the outer folds in order. Sums over its test rows are joined
    # as it goes, so that predictions need not be kept.
    pooled: dict[int, list[Moments]] = {}
    finish = partial(_predict_fold, outer, tuning, retention, against_intercepts)
    for k, columns, block in tune_blocks(
        plan,
        outer,
        responses,
        finish,
        found.work,
        regions,
        pilot=pilot,
        n_jobs=n_jobs,
        progress=progress,
    ):
        _store_fold(found, k, outer[k].test, columns, block)
        moments = block.moments
        if k > 0:
            earlier = pooled.pop(columns[0])
            moments = [old.joined(new) for old, new in zip(earlier, moments, strict=True)]
        if k < len(outer) - 1:
            pooled[columns[0]] = moments
        else:
            _store_scores(found, columns, moments, block.norms)
    return found


def plan_evaluation(
    design: Design, responses: ResponseSource, outer: list[OuterFold], settings: Settings
) -> Plan:
    """Plan for the largest tuning or, if nothing is tuned, for the first outer fold."""
    folds = max((fold.inner for fold in outer), key=len)
    if not folds:
        folds = [Fold(outer[0].train, outer[0].test)]
    return make_plan(design, folds, settings, responses.dtype)


class _BlockPredictions(NamedTuple):
    """What one block of responses gives in one outer fold. Lists have an item for each model."""

    choices: list[Choices]
    #: Of the responses divided by `norms`.
    moments: list[Moments]
    norms: FloatArray
    #: (test rows, responses); empty unless they are retained.
    predictions: list[FloatArray]
    #: The full model's (responses, weights) and (responses,) intercepts, if they are retained.
    weights: tuple[FloatArray, FloatArray] | None


def _predict_fold(
    outer: list[OuterFold],
    tuning: Tuning,
    retention: Retention,
    against_intercepts: bool,
    tuned: TunedBlock,
) -> _BlockPredictions:
    """Refit a block's choices in one outer fold, and predict its test rows."""
    block, whole, problem = tuned.block, tuned.whole, tuned.whole.problem
    test = outer[tuned.fold].test

    # The test rows, with the nuisance at its mean.
    held, level = without_nuisance(whole, block.y, np.arange(len(problem.X)), test)
    observed = np.ascontiguousarray(on_host(held).T, problem.dtype)
    level_share = on_host(level) / len(problem.widths)
    new = whole.standardised(test)
    train = whole.standardised(whole.train) if problem.dual else None

    choices = list(tuned.choices)
    moments, predictions, kept = [], [], None
    for position, candidates in enumerate(tuning.models):
        is_full = position == 0
        weights, _, theta, chosen, losses = tuned.fit(position)
        if tuning.averaged:
            choices.append(Choices(chosen[:, None], losses[:, None]))
        parts = [
            (part + level_share).astype(problem.dtype, copy=False)
            for part in band_predictions(weights, theta, new, train, problem.widths, problem.device)
        ]
        if not is_full:  # Only the full model's R² is split among the bands.
            parts = [np.sum(parts, axis=0)]
        sums = Moments.of(observed, parts)
        moments.append(sums.against(on_host(level)) if against_intercepts else sums)

        if retention.predictions:
            predicted = np.sum(parts, axis=0) * block.norms + block.means
            predictions.append(predicted.astype(problem.dtype))
        if is_full and retention.weights == "primal":
            kept = _primal_weights(tuned, weights, theta, train)
        elif is_full and retention.weights == "dual":
            kept = _dual_weights(tuned, weights, candidates, chosen)
    return _BlockPredictions(choices, moments, block.norms, predictions, kept)


def _primal_weights(
    tuned: TunedBlock, weights: FloatArray, theta: FloatArray, train: FloatArray | None
) -> tuple[FloatArray, FloatArray]:
    center, gain, _ = tuned.whole.statistics
    coef = standardised_coefficients(weights, theta, train, tuned.whole.problem.widths) * gain
    return _in_response_units(tuned, coef, offset=-coef @ center)


def _dual_weights(
    tuned: TunedBlock, weights: FloatArray, candidates: list[Candidate], chosen: IntArray
) -> tuple[FloatArray, FloatArray]:
    problem = tuned.whole.problem
    if not problem.dual:
        dual = System(Workspace(replace(problem, dual=True)), tuned.whole.train)
        weights = refit(dual, dual.inputs(tuned.y), candidates, chosen)
    return _in_response_units(tuned, weights / problem.unit**2, offset=0.0)


def _in_response_units(
    tuned: TunedBlock, weights: FloatArray, offset: FloatArray | float
) -> tuple[FloatArray, FloatArray]:
    """Undo the block's normalisation in weights, and in the training mean plus `offset`."""
    block, whole = tuned.block, tuned.whole
    intercept = offset + on_host(whole.xp.mean(tuned.y, axis=1))
    weights = (weights * block.norms[:, None]).astype(whole.problem.dtype)
    return weights, intercept * block.norms + block.means


def _allocate(
    design: Design,
    responses: ResponseSource,
    outer: list[OuterFold],
    tuning: Tuning,
    retention: Retention,
) -> Evaluation:
    """Return an evaluation in which every response is still skipped."""
    n_samples, n_columns = design.X.shape
    n_responses = responses.n_responses

    def blank(*shape: int, dtype: DTypeLike = np.float64) -> FloatArray:
        return np.full((*shape, n_responses), np.nan, dtype)

    models = []
    for candidates in tuning.models:
        diagnosed = outer if tuning.diagnostics and len(candidates) > 1 else []
        scores = ModelScores(
            mse=blank(),
            correlation=blank(),
            pooled_correlation=blank(),
            r2=blank(),
            chosen=np.full((len(outer), n_responses), -1),
            losses=blank(len(outer)),
            predictions=blank(n_samples, dtype=responses.dtype) if retention.predictions else None,
            candidate_losses=[blank(len(candidates)) for _ in diagnosed],
            fold_errors=[blank(len(fold.inner), len(candidates)) for fold in diagnosed],
        )
        models.append(scores)

    weights, intercepts = [], []
    if retention.weights != "none":
        for fold in outer:
            n_weights = n_columns if retention.weights == "primal" else len(fold.train)
            weights.append(blank(n_weights, dtype=responses.dtype))
            intercepts.append(blank())
    return Evaluation(models, blank(len(design.widths)).T, weights, intercepts, Work())


def _store_fold(
    found: Evaluation, k: int, test: IntArray, columns: IntArray, block: _BlockPredictions
) -> None:
    """Copy in what the responses `columns` gave in outer fold `k`."""
    for position, (scores, choices) in enumerate(zip(found.models, block.choices, strict=True)):
        scores.chosen[k, columns] = choices.chosen[:, 0]
        scores.losses[k, columns] = choices.losses[:, 0]
        if choices.table is not None and choices.fold_errors is not None:
            scores.candidate_losses[k][:, columns] = choices.table.T
            scores.fold_errors[k][..., columns] = choices.fold_errors.T
        if scores.predictions is not None:
            scores.predictions[np.ix_(test, columns)] = block.predictions[position]
    if block.weights is not None:
        weights, intercept = block.weights
        found.weights[k][:, columns] = weights.T
        found.intercepts[k][columns] = intercept


def _store_scores(
    found: Evaluation, columns: IntArray, moments: list[Moments], norms: FloatArray
) -> None:
    """Score the responses `columns`, from each model's sums over all outer folds."""
    for scores, sums in zip(found.models, moments, strict=True):
        values = sums.scores()
        scores.mse[columns] = values["mse"] * norms**2
        scores.correlation[columns] = sums.correlation_within_folds()
        scores.pooled_correlation[columns] = values["correlation"]
        scores.r2[columns] = values["r2"]
    found.split_r2[columns] = moments[0].shares().T
