"""Banded ridge regression on arrays: tune, refit and predict."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from neurobasis.core.arrays import namespace_for, to_numpy
from neurobasis.core.folds import Fold
from neurobasis.core.memory import require_memory
from neurobasis.core.typing import Array, FloatArray, IntArray

from .blocks import TunedBlock, Work, make_plan, tune_blocks
from .settings import Design, Fitted, OuterFold, ResponseSource, Settings
from .splits import Split
from .workspace import Workspace, band_slices, on_host


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """A tuned and fitted model of every response. Skipped responses hold NaN."""

    #: (responses,) and (responses, bands).
    alpha: FloatArray
    theta: FloatArray
    #: (responses,) each: the chosen or most probable candidate's position or -1; R² in tuning.
    chosen: IntArray
    cv_r2: FloatArray
    #: (responses, columns) weights of the standardised design, or dual ones: (responses,
    #: samples), or for an average (responses, bands * samples).
    weights: FloatArray
    #: The (samples, columns) standardised design that dual weights refer to; otherwise None.
    train: FloatArray | None
    #: (columns,) each: the standardised design is ``(X - center) * gain``.
    center: FloatArray
    gain: FloatArray
    #: (responses,): the prediction where features and nuisance are at their means.
    means: FloatArray
    #: (nuisance,).
    nuisance_mean: FloatArray
    #: The centred nuisance's coefficients: (nuisance, columns) in the standardised design, and
    #: (nuisance, responses) in the responses.
    nuisance_in_features: FloatArray
    nuisance_in_responses: FloatArray
    #: From centred nuisance columns to their orthonormal basis; None without a nuisance.
    nuisance_to_basis: FloatArray | None
    #: The solver, and why it was chosen.
    solver: str


def fit_ridge(
    design: Design,
    responses: ResponseSource,
    folds: list[Fold],
    settings: Settings,
    *,
    n_jobs: int | None = None,
    progress: bool = False,
) -> RidgeFit:
    """Minimise ``|y - N c - sum_g S_g b_g|² + sum_g (alpha / theta_g) |b_g|²`` for each response.

    N holds the intercept and the nuisance, and S_g is band g of the standardised design. Each
    response is fitted on all rows, with the average over the candidates (alpha, theta) or with the
    one that has the lowest pooled error in `folds`.
    """
    n_samples, n_columns = design.X.shape
    n_responses, dtype = responses.n_responses, responses.dtype

    # Choose the primal or the dual form, and make room for the results.
    plan = make_plan(design, folds, settings, dtype)
    problem = plan.problem
    n_bands = len(design.widths)
    n_weights = n_columns
    if problem.dual:
        n_weights = n_bands * n_samples if settings.tuning.averaged else n_samples
    require_memory(n_weights * n_responses * dtype.itemsize, "The weights", "Use a mask.")
    weights = np.full((n_responses, n_weights), np.nan, dtype)
    alpha = np.full(n_responses, np.nan)
    theta = np.full((n_responses, n_bands), np.nan)
    chosen = np.full(n_responses, -1)
    cv_r2 = np.full(n_responses, np.nan)
    unpenalised = np.full((n_responses, problem.unpenalised.shape[1]), np.nan)

    # Tune each block of responses, and refit it on all rows.
    rows = np.arange(n_samples)
    everything = OuterFold(train=rows, test=rows[:0], inner=folds)
    for _, columns, block in tune_blocks(
        plan, [everything], responses, _fit_block, Work(), n_jobs=n_jobs, progress=progress
    ):
        fitted = block.fitted
        weights = weights.astype(np.result_type(weights, fitted.weights), copy=False)
        weights[columns] = fitted.weights
        alpha[columns] = fitted.alpha
        theta[columns] = fitted.theta
        chosen[columns] = fitted.chosen
        cv_r2[columns] = block.cv_r2
        unpenalised[columns] = block.unpenalised

    # Record how new rows are to be standardised. Only the workers may have the device.
    whole = Split(Workspace(replace(problem, device=None)), rows)
    center, gain, loadings = whole.statistics
    to_basis = whole.to_basis[1:]
    return RidgeFit(
        alpha=alpha,
        theta=theta,
        chosen=chosen,
        cv_r2=cv_r2,
        weights=weights,
        train=whole.standardised(rows).astype(weights.dtype) if problem.dual else None,
        center=center,
        gain=gain,
        means=unpenalised[:, 0].astype(dtype),
        nuisance_mean=problem.unpenalised[:, 1:].mean(axis=0),
        nuisance_in_features=to_basis @ loadings,
        nuisance_in_responses=unpenalised[:, 1:].T.copy(),
        nuisance_to_basis=None if design.nuisance is None else to_basis,
        solver=f"{plan.solver} ({plan.reason})",
    )


class _BlockFit(NamedTuple):
    """One block's rows of the results, in the units of the responses."""

    fitted: Fitted
    cv_r2: FloatArray
    #: (responses, 1 + nuisance): the mean, and the centred nuisance's coefficients.
    unpenalised: FloatArray


def _fit_block(tuned: TunedBlock) -> _BlockFit:
    whole, norms = tuned.whole, tuned.block.norms
    fitted = tuned.fit(0)
    fitted.weights[:] *= norms[:, None].astype(fitted.weights.dtype)

    loadings = on_host(tuned.y @ whole.space.put(whole.basis))
    unpenalised = loadings @ whole.to_basis.T * norms[:, None]
    unpenalised[:, 0] += tuned.block.means

    # R² is measured against what the unpenalised columns leave.
    left = whole.residualise(tuned.y)
    variance = on_host(whole.xp.vecdot(left, left)) * norms**2 / len(whole.train)
    cv_r2 = 1 - fitted.losses / np.where(variance, variance, np.nan)
    return _BlockFit(fitted, cv_r2, unpenalised)


def standardised_coefficients(
    weights: FloatArray, theta: FloatArray, train: FloatArray | None, widths: tuple[int, ...]
) -> FloatArray:
    """Return (responses, features) coefficients. Dual weights come with their design `train`."""
    if train is None:
        return weights
    train = train.astype(weights.dtype, copy=False)
    coefficients = np.empty((len(weights), train.shape[1]), weights.dtype)
    for band, duals, share in _dual_bands(weights, theta, len(train), widths):
        coefficients[:, band] = (weights[:, duals] @ train[:, band]) * share[:, None]
    return coefficients


def _dual_bands(
    weights: FloatArray, theta: FloatArray, n_train: int, widths: tuple[int, ...]
) -> Iterator[tuple[slice, slice, FloatArray]]:
    """Yield each band's columns of the design and of the dual weights, and their multipliers."""
    for position, band in enumerate(band_slices(widths)):
        if weights.shape[1] == n_train:
            yield band, slice(None), theta[:, position].astype(weights.dtype)
        else:  # An average has taken its thetas in.
            own = slice(position * n_train, (position + 1) * n_train)
            yield band, own, np.ones(len(weights), weights.dtype)


def band_predictions(
    weights: FloatArray,
    theta: FloatArray,
    new: FloatArray,
    train: FloatArray | None,
    widths: tuple[int, ...],
    device: str | None = None,
) -> Iterator[FloatArray]:
    """Yield each band's (rows, responses) predictions for the standardised design `new`."""
    xp, target = namespace_for(device)

    def put(array: FloatArray) -> Array:
        return xp.asarray(array.astype(weights.dtype, copy=False), device=target)

    on_device = put(weights)
    if train is None:
        for band in band_slices(widths):
            yield to_numpy(put(new[:, band]) @ on_device[:, band].T)
        return
    for band, duals, share in _dual_bands(weights, theta, len(train), widths):
        kernel = put(new[:, band]) @ put(train[:, band]).T
        yield to_numpy((kernel @ on_device[:, duals].T) * put(share))
