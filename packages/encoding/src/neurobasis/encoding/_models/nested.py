"""Nested cross-validation: its checked specification, and its run into a result."""

import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.folds import Fold
from neurobasis.core.images import run_codes
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.typing import FloatArray, IntArray, RandomStateLike
from neurobasis.encoding._inputs.design import (
    FeatureSetsDesign,
    delay_major,
    divides_runs,
    with_centred_nuisance,
    with_runs,
    without_own_nuisance,
)
from neurobasis.encoding._inputs.folds import nested_folds
from neurobasis.encoding._inputs.responses import Responses, read_responses, region_codes
from neurobasis.encoding._inputs.settings import (
    can_average,
    fix_parameter,
    is_adaptive,
    limit_retention,
    make_settings,
    make_thetas,
    pair_candidates,
    read_candidates,
    retained_bytes,
    with_reduced_models,
)
from neurobasis.encoding._math.blocks import Plan, Work
from neurobasis.encoding._math.evaluation import (
    Evaluation,
    ModelScores,
    evaluate_ridge,
    plan_evaluation,
)
from neurobasis.encoding._math.settings import (
    MIB,
    Candidate,
    OuterFold,
    Retention,
    Tuning,
    candidate_values,
)

from .diagnostics import summarise_selection, warn_of_selection
from .results import BandedRidgeResult, FoldWeights


@dataclass(frozen=True, eq=False, repr=False)
class BandedRidgeModel:
    """A checked evaluation for :func:`run_banded_ridge`; made by :func:`banded_ridge_model`.

    Attributes
    ----------
    design : FeatureSetsDesign
        The predictors.
    outer_folds : list of (train, test)
        The rows of each outer fold.
    inner_folds : list of such lists
        Each outer fold's inner folds. Empty where there is one candidate, and so nothing to tune.
    alpha_grid : ndarray
        The overall penalties, in ascending order.
    model_names : list of str
        ``"full"``, then ``"without_<band>"`` for each of `delta_sets`.
    regions : ndarray of shape (n_responses,) or None
        The number of each response's region.
    against_intercepts : bool
        Whether R² is measured against each fold's training mean, and not the mean of all rows.
        That is so where folds divide a time series.
    provenance : dict
        The settings, and the solver with the reason for it.
    responses, tuning, plan, retention : object
        The checked inputs in the solver's own form, which may change between releases.
    """

    design: FeatureSetsDesign
    responses: Responses
    outer_folds: list[Fold]
    inner_folds: list[list[Fold]]
    alpha_grid: FloatArray
    model_names: list[str]
    tuning: Tuning
    plan: Plan
    regions: IntArray | None
    retention: Retention
    against_intercepts: bool
    provenance: dict[str, Any]

    @property
    def inner_v(self) -> int | None:
        """The number of inner folds, or None if tuning is skipped."""
        return max(map(len, self.inner_folds)) or None

    def _evaluate(
        self, *, n_jobs: int | None, progress: bool, pilot: Responses | None = None
    ) -> Evaluation:
        """Hand the arrays and settings to the mathematics."""
        folds = zip(self.outer_folds, self.inner_folds, strict=True)
        return evaluate_ridge(
            self.design._arrays,
            self.responses,
            [OuterFold(outer.train, outer.test, inner) for outer, inner in folds],
            replace(self.plan.settings, tuning=self.tuning),
            self.retention,
            against_intercepts=self.against_intercepts,
            regions=self.regions,
            pilot=pilot,
            n_jobs=n_jobs,
            progress=progress,
        )

    def __repr__(self) -> str:
        return (
            f"BandedRidgeModel({self.responses.n_responses:,} responses, {self.design.bands}, "
            f"{len(self.outer_folds)} outer folds, {len(self.tuning.models[0])} candidates)"
        )


def banded_ridge_model(
    dataset: Any,
    design: FeatureSetsDesign,
    outer_crossval: Any = None,
    tune_crossval: Any = None,
    *,
    candidates: Any = None,
    alphas: Any = "auto",
    theta_method: str | None = None,
    theta: Any = None,
    theta_grid_points: int | None = None,
    n_theta: int = 20,
    metric: str = "mse",
    alpha_scope: str = "response",
    theta_scope: str = "response",
    fixed_alpha: float | None = None,
    fixed_theta: Any = None,
    delta_sets: Any = None,
    purge: int = 0,
    solver: str = "auto",
    target_batch_size: int = 256,
    return_predictions: bool = False,
    weight_retention: str = "none",
    retain_diagnostics: bool = False,
    max_retained_mb: float = 1024,
    weight_overflow: str = "error",
    random_state: RandomStateLike = 1,
    memory_limit_mb: float = 1024,
    search: str | None = None,
    scale: bool = True,
    regions: Any = None,
    purge_across_runs: bool = True,
    zscore_runs: bool = False,
    mask: Any = None,
    device: str | None = None,
) -> BandedRidgeModel:
    """Define a nested cross-validation of banded ridge regression, and check it.

    Scaling, tuning and fitting all happen inside each outer training set.

    Parameters
    ----------
    dataset : array or memory map of shape (n_samples, n_responses), or images
        The responses. A list of images is a list of runs, unless the design has its own.
    design : FeatureSetsDesign
        The predictors, from :func:`feature_sets_design`.
    outer_crossval : int, splitter or list of (train, test), optional
        Every row must be held out once. None is at most five folds of whole runs. Counts and
        splitters are purged; lists are checked against `purge`, and never edited.
    tune_crossval : int, splitter or one list of (train, test) for each outer fold, optional
        Lists number the rows as the whole data do. None is at most five folds.
    candidates : list of (alpha, theta), or a table with alpha and theta_<band>, optional
        Replaces the product of `alphas` and the thetas.
    alphas : "auto" or array, default "auto"
        Overall penalties. "auto" spans six decades around the mean eigenvalue, in 17 values for
        the adaptive search and in nine for the exhaustive one.
    theta_method : {"grid", "fixed", "random"}, optional
        Where the thetas come from. None is "fixed" if `theta` is given, and "grid" if
        `theta_grid_points` or `fixed_theta` is. Otherwise they are those of :class:`BandedRidgeCV`.
    theta : dict, DataFrame or array of shape (n_thetas, n_bands), optional
        Non-negative shares that sum to 1. Band g has the penalty alpha / theta_g.
    theta_grid_points : int, optional
        Values of each share in the grid; None is 3.
        The uniform point is added if no other uses every band.
    n_theta : int, default 20
        Number of random thetas.
    metric : {"mse", "correlation", "r2"}, default "mse"
        What tuning optimises, on the pooled inner predictions.
    alpha_scope, theta_scope : {"response", "shared", "roi", "fixed"}, default "response"
        "shared" and "roi" both choose one value for all responses, or for each of `regions`.
    fixed_alpha : float, optional
        The alpha, if its scope is "fixed". It must be among the candidates.
    fixed_theta : dict or array of shape (n_bands,), optional
        The same for theta.
    delta_sets : "all", band names, or a dict from labels to lists of bands, optional
        What to drop in turn. Each reduced model is tuned again on the same folds.
    purge : int, default 0
        No training row is within this many rows of a held-out one.
    solver : {"auto", "direct", "svd_primal", "dual_kernel"}, default "auto"
        As in :class:`BandedRidgeCV`.
    target_batch_size : int, default 256
        Responses in one matrix product.
    return_predictions : bool, default False
        Whether to keep the out-of-fold predictions.
    weight_retention : {"none", "primal", "dual"}, default "none"
        Which weights of the full model to keep for each outer fold.
    retain_diagnostics : bool, default False
        Whether to keep every candidate's inner scores, which makes the search exhaustive.
    max_retained_mb : float, default 1024
        The limit on predictions, weights, diagnostics and the reduced models' results.
    weight_overflow : {"error", "none"}, default "error"
        Whether a request above that limit is refused, or first gives up the weights.
    random_state : int, Generator or None, default 1
        Seeds the folds, random thetas, and the sample of responses that an average learns from.
    memory_limit_mb : float, default 1024
        The limit, for each worker, on working arrays and separately on cached factors.
    search : {"adaptive", "exhaustive"}, optional
        As in :class:`BandedRidgeCV`. None is "adaptive", or rMVPA's "exhaustive" if the call names
        its own thetas or candidates. Other scopes or metrics than the default, diagnostics and
        dual weights need one winner, and make the search exhaustive.
    scale : bool, default True
        Whether every training set divides the columns by their standard deviations.
    regions : array of shape (n_responses,) or a label image, optional
        The groups of responses that share parameters.
    purge_across_runs : bool, default True
        False stops the purge at the edges of runs, which suits independent recordings.
    zscore_runs : bool, default False
        Whether to z-score the responses in each run. It needs several runs.
    mask : image, path, "mni152" or nilearn masker, optional
        Which voxels of images to fit. None drops the background.
    device : str, optional
        "cuda" or "torch" for PyTorch, "cupy" for CuPy. None is NumPy.

    Returns
    -------
    BandedRidgeModel
        The checked evaluation, for :func:`run_banded_ridge`. Nothing is fitted yet.

    Examples
    --------
    >>> from neurobasis.encoding import feature_sets_design
    >>> X, Y = np.random.default_rng(0).standard_normal((2, 40, 6))
    >>> design = feature_sets_design({"a": X[:, :2], "b": X[:, 2:]}, runs=np.arange(40) // 10)
    >>> banded_ridge_model(Y, design)
    BandedRidgeModel(6 responses, {'a': 2, 'b': 4}, 4 outer folds, 119 candidates)
    """
    if not isinstance(design, FeatureSetsDesign):
        raise TypeError(
            f"design must come from feature_sets_design; found {type(design).__name__}."
        )
    if isinstance(random_state, numbers.Integral):
        seed = check_integer("random_state", random_state, minimum=0)
    else:
        seed = spawn_seeds(random_state, 1)[0]
    bands = list(design.bands)
    scaled = check_choice("scale", scale, [True, False]) and not design.precomputed

    # Settle whether the candidates are to be averaged.
    own = (candidates, theta_method, theta, theta_grid_points, fixed_theta)
    names_thetas = any(each is not None for each in own)
    if search is None:
        search = "exhaustive" if names_thetas else "adaptive"
    rules = Tuning(
        [],
        metric=check_choice("metric", metric, ["mse", "correlation", "r2"]),
        share_alpha=alpha_scope in ("shared", "roi"),
        share_theta=theta_scope in ("shared", "roi"),
        diagnostics=bool(retain_diagnostics),
    )
    adaptive = is_adaptive(search, rules) and weight_retention != "dual" and alpha_scope != "fixed"

    # List the candidates of the full model, and of each reduced one.
    if candidates is None:
        thetas = None
        if names_thetas:
            points = 3 if theta_grid_points is None else theta_grid_points
            thetas = make_thetas(
                theta_method, theta, bands, grid_points=points, n_random=n_theta, seed=seed
            )
        full, anchor = pair_candidates(alphas, thetas, design._arrays, scaled=scaled, fine=adaptive)
    elif theta is not None or not isinstance(alphas, str):
        raise ValueError("candidates replaces alphas and theta. Give one or the other.")
    else:
        full = read_candidates(candidates, bands)
        anchor = None
    alpha_grid = np.unique([candidate.alpha for candidate in full])
    full = fix_parameter(full, bands, "alpha", alpha_scope, fixed_alpha)
    full = fix_parameter(full, bands, "theta", theta_scope, fixed_theta)
    models = with_reduced_models(full, bands, delta_sets)

    tuning = replace(rules, models=list(models.values()), averaged=adaptive and can_average(full))
    if regions is not None and not tuning.shared:
        raise ValueError("regions is given, so set alpha_scope or theta_scope to 'roi'.")
    settings = make_settings(
        tuning,
        "split" if scaled else "none",
        solver=solver,
        device=device,
        target_batch_size=target_batch_size,
        memory_limit_mb=memory_limit_mb,
        seed=seed,
    )

    # Read the responses, and divide their rows into folds.
    responses = read_responses(
        dataset, len(design.X), runs=design.runs, mask=mask, zscore=zscore_runs
    )
    design = with_runs(design, responses.runs)
    if responses.zscore and not run_codes(design.runs, len(design.X)).any():
        raise ValueError(
            "zscore_runs needs several runs. Give feature_sets_design the runs; for one run, leave "
            "zscore_runs out, as no score depends on a response's level or units."
        )
    outer = nested_folds(
        design,
        outer_crossval,
        tune_crossval,
        purge=purge,
        purge_across_runs=purge_across_runs,
        seed=seed,
        tuned=len(full) > 1,
    )
    design, responses = without_own_nuisance(design, responses, outer)
    design, _ = with_centred_nuisance(design, responses)

    # Refuse results and working arrays that would not fit in memory.
    retention = Retention(
        predictions=bool(return_predictions),
        weights=check_choice("weight_retention", weight_retention, ["none", "primal", "dual"]),
    )
    if design.precomputed and retention.weights == "primal":
        raise ValueError("Precomputed kernels have no primal weights. Use weight_retention='dual'.")
    sizes = retained_bytes(design._arrays, responses.n_responses, outer, tuning, retention)
    retention, sizes, notices = limit_retention(retention, sizes, max_retained_mb, weight_overflow)
    plan = plan_evaluation(design._arrays, responses, outer, settings)
    if retention.weights == "dual" and not plan.problem.dual:  # Those weights need the kernels too.
        plan_evaluation(design._arrays, responses, outer, replace(settings, solver="dual_kernel"))

    provenance = {
        "solver": plan.solver,
        "solver_reason": plan.reason,
        "dtype": responses.dtype.name,
        "device": device or "cpu",
        "seed": seed,
        "metric": metric,
        "search": "adaptive" if tuning.averaged else "exhaustive",
        "alpha_scope": alpha_scope,
        "theta_scope": theta_scope,
        "scale": scaled,
        "purge": purge,
        "alpha_grid": alpha_grid,
        "alpha_origin": "user" if anchor is None else "auto",
        "alpha_anchor": anchor,
        "n_candidates": {name: len(model) for name, model in models.items()},
        "target_batch_size": target_batch_size,
        "memory_limit_mb": memory_limit_mb,
        "retained_mb": {name: size / MIB for name, size in sizes.items()},
        "notices": notices,
    }
    return BandedRidgeModel(
        design=design,
        responses=responses,
        outer_folds=[Fold(fold.train, fold.test) for fold in outer],
        inner_folds=[fold.inner for fold in outer],
        alpha_grid=alpha_grid,
        model_names=list(models),
        tuning=tuning,
        plan=plan,
        regions=region_codes(regions, responses),
        retention=retention,
        against_intercepts=bool(design.time_series or purge) and divides_runs(design, outer),
        provenance=provenance,
    )


def run_banded_ridge(
    model: BandedRidgeModel, *, n_jobs: int | None = None, progress: bool = True
) -> BandedRidgeResult:
    """Tune, fit and predict in every outer fold, and score the pooled predictions.

    Parameters
    ----------
    model : BandedRidgeModel
        The evaluation, from :func:`banded_ridge_model`.
    n_jobs : int, optional
        Workers that share the responses: None is one, and -1 all cores.
        ``joblib.parallel_config`` can send them to Dask.
    progress : bool, default True
        Whether to show a progress bar on a terminal or in a notebook.

    Returns
    -------
    BandedRidgeResult
        The out-of-fold scores, the selections and whatever else the model asks to keep.

    Warns
    -----
    SelectionWarning
        If the selected alphas pile up at the ends of their grid, or the median R² is below -0.05.
    """
    found = model._evaluate(n_jobs=n_jobs, progress=progress)
    bands, metric = list(model.design.bands), model.tuning.metric
    index = pd.Index(model.responses.names or range(model.responses.n_responses))
    if index.nlevels == 1:
        index = index.rename("response")
    scores = dict(zip(model.model_names, found.models, strict=True))

    automatic = model.provenance["alpha_origin"] == "auto"
    is_wide = model.tuning.averaged and automatic

    # What every model has, by its name.
    metrics, candidates, inner_scores, summaries = {}, {}, {}, {}
    predictions, diagnostics = {}, {}
    for (name, own), listed in zip(scores.items(), model.tuning.models, strict=True):
        metrics[name] = pd.DataFrame(
            {
                "n_obs": len(model.design.X),
                "mse": own.mse,
                "correlation": own.correlation,
                "r2": own.r2,
                "pooled_correlation": own.pooled_correlation,
            },
            index=index,
        )
        candidates[name] = _candidate_table(listed, bands)
        inner_scores[name] = np.where(own.chosen >= 0, _as_scores(own.losses, metric), np.nan)
        selected_alphas, _ = candidate_values(listed, own.chosen)
        grid = np.unique(candidates[name]["alpha"])
        summaries[name] = summarise_selection(grid, selected_alphas, own.r2, is_wide=is_wide)
        if own.predictions is not None:
            predictions[name] = own.predictions
        if own.candidate_losses:
            diagnostics[name] = _diagnostics(own, metric)

    # What is lost without each band.
    full = scores["full"]
    deltas = {
        f"delta_cv_r2_{name.removeprefix('without_')}": full.r2 - scores[name].r2
        for name in model.model_names[1:]
    }

    provenance = model.provenance | {
        "weight_retention": model.retention.weights,
        "r2_baseline": "training mean" if model.against_intercepts else "mean of all rows",
        **_describe_work(found.work, model),
        "notices": model.provenance["notices"] + warn_of_selection(summaries, automatic=automatic),
    }
    return BandedRidgeResult(
        metrics=metrics.pop("full"),
        split_r2=pd.DataFrame(found.split_r2, index=index, columns=bands),
        leave_one_band_out=pd.DataFrame(deltas, index=index) if deltas else None,
        reduced_metrics=metrics,
        selection_diagnostics=pd.DataFrame(
            [{"model": name, **summary} for name, summary in summaries.items()]
        ),
        candidates=candidates,
        chosen={name: own.chosen for name, own in scores.items()},
        inner_scores=inner_scores,
        predictions=predictions.pop("full", None),
        reduced_predictions=predictions,
        weights=_fold_weights(found, model),
        diagnostics=diagnostics or None,
        outer_folds=model.outer_folds,
        inner_folds=model.inner_folds,
        delays=model.design.delays,
        n_skipped=int(np.isnan(full.mse).sum()),
        space=model.responses.space,
        provenance=provenance,
    )


def _candidate_table(candidates: list[Candidate], bands: list[str]) -> pd.DataFrame:
    alphas, thetas = candidate_values(candidates, np.arange(len(candidates)))
    table = pd.DataFrame(thetas, columns=[f"theta_{band}" for band in bands])
    table.insert(0, "alpha", alphas)
    return table.rename_axis("candidate")


def _as_scores(losses: FloatArray, metric: str) -> FloatArray:
    """Turn losses, which are minimised, into values of the metric."""
    if metric == "r2":
        return 1 - losses
    if metric == "correlation":
        return -losses
    return losses


def _diagnostics(scores: ModelScores, metric: str) -> dict[str, Any]:
    losses = np.stack(scores.candidate_losses)
    return {
        "candidate_scores": np.where(np.isfinite(losses), _as_scores(losses, metric), np.nan),
        "fold_mse": scores.fold_errors,
    }


def _fold_weights(found: Evaluation, model: BandedRidgeModel) -> list[FoldWeights] | None:
    if model.retention.weights == "none":
        return None
    order = delay_major(model.design.widths, len(model.design.delays))
    folds = []
    for fold, weights, intercept in zip(
        model.outer_folds, found.weights, found.intercepts, strict=True
    ):
        if model.retention.weights == "primal":
            weights[:] = weights[order]
        folds.append(FoldWeights(fold.train, weights, intercept))
    return folds


def _describe_work(work: Work, model: BandedRidgeModel) -> dict[str, Any]:
    def by_model(kind: str) -> dict[str, int]:
        counts = {}
        for name, candidates in zip(model.model_names, model.tuning.models, strict=True):
            # An average works on thetas, each of which serves all alphas.
            subjects = {*candidates, *(candidate.theta for candidate in candidates)}
            counts[name] = sum(work.counts[kind, subject] for subject in subjects)
        return counts

    return {
        "n_blocks": work.counts["blocks"],
        "n_fits": work.counts["fits"],
        "n_decompositions": work.counts["decompositions"],
        "n_fits_by_model": by_model("fits"),
        "n_decompositions_by_model": by_model("decompositions"),
        "n_gram_matrices": work.counts["gram_matrices"],
        "solver_cache_hits": work.counts["cache_hits"],
        "solver_cache_evictions": work.counts["cache_evictions"],
        "solver_cache_peak_mb": work.peak_bytes / MIB,
    }
