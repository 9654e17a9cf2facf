"""Fitting and scoring one design: by nested cross-validation, or on test runs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from neurobasis.core.folds import Fold
from neurobasis.core.images import MaskedData
from neurobasis.core.typing import FloatArray
from neurobasis.encoding._inference.scores import HeldOut
from neurobasis.encoding._inference.significance import (
    band_test,
    held_out_tests,
    refit_permutation_test,
    surrogates_of,
)
from neurobasis.encoding._inputs.design import FeatureSetsDesign
from neurobasis.encoding._inputs.folds import stretch_folds, without_held_out_clips
from neurobasis.encoding._models.estimator import BandedRidgeCV
from neurobasis.encoding._models.nested import (
    BandedRidgeModel,
    banded_ridge_model,
    run_banded_ridge,
)
from neurobasis.encoding._models.results import BandedRidgeResult, PermutationResult

from .bands import are_conditions
from .study import Images, Study

#: With more folds the time would grow as the cube of the runs, for almost the same scores.
_MOST_OUTER_FOLDS = 6
#: The number of stretches of time, and the most folds of runs that tune.
_FOLDS = 5
_DEFAULT_DRAWS = 9999
#: Bands with more conditions, or with longer names than files should have, get no maps of weights.
_MOST_CONDITIONS = 32
_LONGEST_NAME = 100

Responses = MaskedData | FloatArray


@dataclass(frozen=True, eq=False)
class Findings:
    """What ``fit`` found in one subject."""

    #: A row for each response: its scores, and any tests.
    table: pd.DataFrame
    design: FeatureSetsDesign
    #: The fit to all training runs.
    ridge: BandedRidgeCV
    #: None if there were test runs.
    result: BandedRidgeResult | None
    test: PermutationResult | None


def analyse_subject(
    study: Study, images: Images, n_permutations: int | None, n_jobs: int | None
) -> Findings:
    """Score and test the model, and fit it to all training runs."""
    options = study.options
    design = study.design()
    result = None
    tests = []
    if images.test is None:
        model, result = evaluate(
            study, design, images.training, n_jobs, keep_predictions=options.leave_one_band_out
        )
        table = out_of_fold_scores(study, result)
        if options.leave_one_band_out:
            tests.append(band_test(model, result).table)
            result = replace(result, predictions=None, reduced_predictions={})
        if n_permutations:
            refitted = refit_permutation_test(
                model, n_permutations=n_permutations, random_state=options.seed, n_jobs=n_jobs
            )
            tests.append(refitted.table)
        ridge = fit_ridge(study, design, images.training, list(design.bands), n_jobs)
    else:
        ridge, held_out = predict_test_runs(
            study, design, images.training, images.test.data, n_jobs
        )
        table = held_out_scores(ridge, held_out, slice(None))
        if n_permutations is None:
            n_permutations = _DEFAULT_DRAWS
        if n_permutations:
            tests.append(held_out_tests(held_out, n_permutations, options.seed))

    # Where two tests have a column, the later and more exact one stands.
    for tested in tests:
        table = table.assign(**{str(name): tested[name] for name in tested.filter(regex="^[pq]")})
    table = table.assign(**_condition_weights(study, design, ridge))
    test = PermutationResult(table, n_permutations or 0, ridge.space_) if tests else None
    return Findings(table, design, ridge, result, test)


def _condition_weights(
    study: Study, design: FeatureSetsDesign, ridge: BandedRidgeCV
) -> dict[str, FloatArray]:
    """Return the weights of a task's conditions, summed over the delays, under names for files.

    They are what the model predicts for a condition that lasts, which spares it all of `coef_`.
    """
    weights: dict[str, FloatArray] = {}
    for position, (name, band) in enumerate(study.bands.items()):
        if not are_conditions(band) or len(band.names) > _MOST_CONDITIONS:
            continue
        columns = [f"weight_{name}_{quote(condition, safe='')}" for condition in band.names]
        if max(map(len, columns)) > _LONGEST_NAME:
            continue

        # A row of zeros, and then each condition at all its delays.
        probe = replace(design, X=np.zeros((1 + len(columns), design.X.shape[1])))
        probe._blocks[position][1:] = np.tile(np.eye(len(columns)), len(design.delays))
        predicted = list(ridge._design_predictions(probe)[0])[position]
        weights |= dict(zip(columns, predicted[1:] - predicted[0], strict=True))
    return weights


def _ridge_options(study: Study) -> dict[str, Any]:
    """Return what the evaluation and the estimator are both told."""
    options = study.options
    return {
        "search": str(options.search),
        "scale": options.scale,
        "target_batch_size": 1024,
        "memory_limit_mb": options.memory_limit_mb,
        "device": options.device,
        "random_state": options.seed,
    }


def bands_left_out(study: Study) -> list[str]:
    """Return the bands whose unique variance is wanted. One band has nothing to be compared to."""
    if study.options.leave_one_band_out and len(study.bands) > 1:
        return list(study.bands)
    return []


def evaluate(
    study: Study,
    design: FeatureSetsDesign,
    responses: Responses,
    n_jobs: int | None,
    *,
    keep_predictions: bool,
    progress: bool = True,
) -> tuple[BandedRidgeModel, BandedRidgeResult]:
    """Cross-validate over whole runs, or else over stretches of time."""
    options = study.options
    outer: int | list[Fold]
    inner: int | list[list[Fold]] | None
    if study.by_run:
        outer = options.outer_folds or min(len(study.runs), _MOST_OUTER_FOLDS)
        inner = options.inner_folds
    else:
        outer = stretch_folds(design, options.outer_folds or _FOLDS, study.purge)
        outer = [without_held_out_clips(design, fold) for fold in outer]
        count = options.inner_folds or _FOLDS
        inner = [stretch_folds(design, count, study.purge, fold.train) for fold in outer]
        design = replace(design, runs=None, time_series=False)  # The folds are purged already.
        responses = _as_one_run(responses)

    model = banded_ridge_model(
        responses,
        design,
        outer,
        inner,
        delta_sets=bands_left_out(study) or None,
        return_predictions=keep_predictions,
        max_retained_mb=sys.maxsize,  # What does not fit in memory is still refused.
        **_ridge_options(study),
    )
    if not study.by_run:
        provenance = model.provenance | {"purge": study.purge}
        model = replace(model, against_intercepts=True, provenance=provenance)
    return model, run_banded_ridge(model, n_jobs=n_jobs, progress=progress)


def out_of_fold_scores(study: Study, result: BandedRidgeResult) -> pd.DataFrame:
    """Return the summary of an evaluation, with the partition of its variance if it has one."""
    if bands_left_out(study):
        return result.summary().join(result.variance_partition)
    return result.summary()


def fit_ridge(
    study: Study,
    design: FeatureSetsDesign,
    responses: Responses,
    bands: Sequence[str],
    n_jobs: int | None,
    *,
    progress: bool = True,
) -> BandedRidgeCV:
    """Fit some bands to all training runs."""
    design = _of_bands(design, bands)
    count = study.options.inner_folds or _FOLDS
    cv = count if study.by_run else stretch_folds(design, count, study.purge)
    if not study.by_run:
        design = replace(design, runs=None)
        responses = _as_one_run(responses)
    options = _ridge_options(study)
    ridge = BandedRidgeCV(delays=study.lags, cv=cv, n_jobs=n_jobs, progress=progress, **options)
    return ridge.fit(design, responses)


def predict_test_runs(
    study: Study,
    design: FeatureSetsDesign,
    training: Responses,
    observed: FloatArray,
    n_jobs: int | None,
    *,
    progress: bool = True,
) -> tuple[BandedRidgeCV, HeldOut]:
    """Fit the training runs, with all bands and without each, and predict the `observed` runs."""
    new = study.design(test=True)

    def predictions(bands: list[str]) -> tuple[BandedRidgeCV, dict[str, FloatArray]]:
        ridge = fit_ridge(study, design, training, bands, n_jobs, progress=progress)
        parts, _ = ridge._design_predictions(_of_bands(new, bands))
        return ridge, dict(zip(bands, parts, strict=True))

    ridge, parts = predictions(list(design.bands))
    without = {}
    for band in bands_left_out(study):
        _, without[band] = predictions([other for other in design.bands if other != band])
    return ridge, HeldOut(observed, parts, without, surrogates_of(new))


def held_out_scores(ridge: BandedRidgeCV, held_out: HeldOut, columns: slice) -> pd.DataFrame:
    """Return the scores on the test runs, with any shared variance, and their penalties."""
    table = held_out.scores()
    if held_out.without:
        table["shared"] = table["r2"] - table.filter(regex="^unique_").sum(axis=1)
    table["alpha"] = ridge.alpha_[columns]
    table[[f"theta_{band}" for band in ridge.bands_]] = ridge.theta_[columns]
    return table


def _as_one_run(responses: Responses) -> Responses:
    """Forget the runs of images, so that folds may divide them."""
    if isinstance(responses, MaskedData):
        return replace(responses, runs=np.zeros_like(responses.runs))
    return responses


def _of_bands(design: FeatureSetsDesign, bands: Sequence[str]) -> FeatureSetsDesign:
    if len(bands) == len(design.bands):
        return design
    columns = np.repeat([name in bands for name in design.bands], design.widths)
    widths = {name: design.bands[name] for name in bands}
    features = {name: design.features[name] for name in bands}
    return replace(design, X=design.X[:, columns], bands=widths, features=features)
