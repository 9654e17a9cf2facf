"""Bands for predicted curves and for eigenfunctions."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.special import ndtri, stdtr, stdtrit

from neurobasis.core import Saveable
from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.memory import require_memory
from neurobasis.core.parallel import parallel_map
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, IntArray, PathLike, RandomStateLike
from neurobasis.mfpca._inputs.curves import Curves, labelled_table
from neurobasis.mfpca._inputs.timeaxis import TimeAxis
from neurobasis.mfpca._math.basis import trapezoid_weights
from neurobasis.mfpca._math.conditioning import Uncertainty, uncertainties
from neurobasis.mfpca._math.factors import FactorModel, FitFailure
from neurobasis.mfpca._math.outliers import Screened
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._models.applying import FittedComponents
from neurobasis.mfpca._models.estimator import SparseMFPCA

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GAUSSIAN = 1e12  # degrees of freedom


@dataclass(frozen=True, eq=False)
class Bands(Saveable):
    """Functions of time with their uncertainty.

    Attributes
    ----------
    times : array of shape (times,)
        Where the functions are given.
    estimate, standard_error, lower, upper : arrays of shape (functions, times, channels)
        The functions, their standard errors, and the limits of their bands.
    ids : pandas.Index
        The functions' labels: curves, effects, or components from 1.
    channels : tuple of str
        The channels' names.
    axis : TimeAxis
        The name and unit of time.
    level : float
        The chance that a band covers the truth.
    simultaneous : bool
        Whether a band covers all its times and channels at once.
    description : str
        What the bands cover.
    """

    times: FloatArray
    estimate: FloatArray
    standard_error: FloatArray
    lower: FloatArray
    upper: FloatArray
    ids: pd.Index
    channels: tuple[str, ...]
    axis: TimeAxis
    level: float
    simultaneous: bool
    description: str

    def to_table(self) -> pd.DataFrame:
        """Return the bands as a long table.

        Returns
        -------
        pandas.DataFrame
            One row per function, time and channel: ``estimate``, ``standard_error``, ``lower``
            and ``upper``.
        """
        function, time, channel = np.indices(self.estimate.shape).reshape(3, -1)
        columns = [
            (self.axis.name, self.axis.display(self.times[time])),
            ("channel", np.array(self.channels)[channel]),
        ]
        for name in ("estimate", "standard_error", "lower", "upper"):
            columns.append((name, getattr(self, name).ravel()))
        return labelled_table(self.ids[function], columns)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the first four functions with their bands, in the first channel.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.mfpca.plotting import plot_bands

        return plot_bands(self, ax=ax)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page.

        Parameters
        ----------
        path : path-like
            The file to write.
        """
        from neurobasis.mfpca._report import bands_report

        bands_report(self).save(path)


def prediction_bands(
    fit: FittedComponents,
    screened: Screened,
    ids: pd.Index,
    times: FloatArray,
    *,
    level: float,
    simultaneous: bool,
    noise: bool,
    derivative: int,
) -> Bands:
    """Return bands from each curve's conditional variance; see ``SparseMFPCA.predict_bands``."""
    level = check_number("level", level, above=0, below=1)
    if noise and derivative:
        raise ValueError("Measurement error has no derivative. Leave out noise or derivative.")
    model, sample = fit.model_.joint(), screened.sample
    require_memory(
        56.0 * len(sample) * len(times) * len(model.error),
        f"Bands for {len(sample):,} curves at {len(times):,} times",
        "Predict fewer curves or times at once.",
    )

    design = model.basis.matrix(times, derivative)  # (times, basis functions)
    order = np.argsort(times)
    df = model.band_df or _GAUSSIAN
    sound_level = level
    if noise and model.gross_share:  # A gross error falls outside, so more of the others must not.
        sound_level = min(level / (1 - model.gross_share), (1 + level) / 2)

    # The more a curve's error changes between neighbouring times, the wider its simultaneous band.
    rows = np.vstack([design, np.diff(design[order], axis=0)]) if simultaneous else design
    estimates, errors = np.empty((2, len(sample), len(times), len(model.error)))
    multipliers = np.full(len(sample), ndtri((1 + sound_level) / 2))
    for part in uncertainties(fit.model_, screened.sound, ids, n_times=len(rows)):
        predictors = None if sample.predictors is None else sample.predictors[part.curves]
        estimate = model.predict(design, part.factors, predictors)  # (curves, times, channels)
        variance, step_variance = np.split(_variances(model, rows, part), [len(times)], axis=1)
        error_variance = np.zeros_like(estimate)
        if noise:
            error_variance = model.error_variances(times, estimate)
        variance += error_variance
        estimates[part.curves], errors[part.curves] = estimate, np.sqrt(variance)
        if simultaneous:
            step_variance += error_variance[:, order[1:]] + error_variance[:, order[:-1]]
            multipliers[part.curves] = simultaneous_factor(
                variance[:, order], step_variance, level, df
            )

    covered = ["latent curves", "first derivatives", "second derivatives"][derivative]
    if noise:
        covered = "new measurements"
    return make_bands(
        fit,
        times,
        ids,
        estimate=estimates,
        error=errors,
        multipliers=multipliers,
        level=level,
        simultaneous=simultaneous,
        covered=covered,
    )


def in_original_units(
    bands: Bands, curves: Curves, convert: Callable[[FloatArray], FloatArray]
) -> Bands:
    """Undo the logarithms. The limits stay exact, and standard errors are to first order."""
    estimate = convert(bands.estimate)
    return replace(
        bands,
        estimate=estimate,
        standard_error=bands.standard_error * np.where(curves.is_logged, estimate, 1),
        lower=convert(bands.lower),
        upper=convert(bands.upper),
        channels=curves.original_channels,
    )


def bootstrap_bands(
    fit: SparseMFPCA,
    n_resamples: int,
    *,
    level: float,
    simultaneous: bool,
    random_state: RandomStateLike,
) -> Bands:
    """Return bands from refits to resampled groups; see ``SparseMFPCA.eigenfunction_bands``."""
    level = check_number("level", level, above=0, below=1)
    seeds = spawn_seeds(random_state, check_integer("n_resamples", n_resamples, minimum=20))
    sample = fit._domain().training_sample()
    groups = fit.curves_.groups
    units = np.arange(len(sample)) if groups is None else pd.factorize(groups)[0]
    if units.max() < 2:
        raise ValueError(f"The bootstrap needs 3 or more groups; found {units.max() + 1}.")

    # Refit each resample. Up to half of them may fail.
    draws = parallel_map(
        partial(_resample, fit, sample, units),
        seeds,
        n_jobs=fit.n_jobs,
        progress=fit.progress,
        description="Resampling",
    )
    kept = [draw for draw in draws if draw is not None]
    n_failed = len(seeds) - len(kept)
    if n_failed:
        message = (
            f"{n_failed} of {len(seeds)} resamples left a region too thin or gave too few "
            "components. Use larger bandwidths or fewer components."
        )
        if n_failed > len(kept):
            raise ValueError(message)
        warnings.warn(f"{message} They are left out.", stacklevel=3)

    # A simultaneous band takes a quantile of each resample's largest standardised deviation.
    deviations = np.array(kept) - fit.eigenfunctions_  # (resamples, components, nodes, channels)
    error = np.sqrt(np.mean(deviations**2, axis=0))
    multipliers = np.full(len(error), ndtri((1 + level) / 2))
    if simultaneous:
        largest = np.max(np.abs(deviations) / np.where(error > 0, error, np.inf), axis=(2, 3))
        multipliers = np.maximum(multipliers, np.quantile(largest, level, axis=0, method="higher"))
    return make_bands(
        fit,
        fit.grid_,
        pd.RangeIndex(1, len(error) + 1, name="component"),
        estimate=fit.eigenfunctions_,
        error=error,
        multipliers=multipliers,
        level=level,
        simultaneous=simultaneous,
        covered=f"eigenfunctions, from {len(kept)} bootstrap resamples",
    )


@single_threaded()
def _resample(fit: SparseMFPCA, sample: Sample, units: IntArray, seed: int) -> FloatArray | None:
    """Return one resample's eigenfunctions in the fitted order and signs; None if it fails."""
    # Draw whole groups, with replacement.
    n_units = int(units.max()) + 1
    drawn = np.random.default_rng(seed).integers(0, n_units, n_units)
    copies = np.bincount(drawn, minlength=n_units)
    curves = np.repeat(np.arange(len(sample)), copies[units])
    resample = sample.take(curves)
    if sample.groups is not None:  # Each copy of a group is a group of its own.
        copy = np.arange(len(curves)) - np.searchsorted(curves, curves)
        resample = replace(resample, groups=units[curves] + n_units * copy)
    try:
        model = fit._refit(resample)
    except FitFailure:
        return None
    count = fit.n_components_
    if model.n_available < count:
        return None

    # Pair the components by their inner products with the fitted ones.
    functions = model.eigenfunctions_at(fit.grid_, count)
    roots = np.sqrt(np.outer(trapezoid_weights(fit.grid_), model.weights))
    fitted = (fit.eigenfunctions_ * roots).reshape(count, -1)
    found = (functions * roots).reshape(count, -1)
    _, order = linear_sum_assignment(np.abs(fitted @ found.T), maximize=True)
    flipped = np.sum(fitted * found[order], axis=1) < 0
    aligned: FloatArray = functions[order] * np.where(flipped, -1, 1)[:, None, None]
    return aligned


def make_bands(
    fit: FittedComponents,
    times: FloatArray,
    ids: pd.Index,
    *,
    estimate: FloatArray,
    error: FloatArray,
    multipliers: FloatArray,
    level: float,
    simultaneous: bool,
    covered: str,
) -> Bands:
    """Put each function's limits at its multiplier times its standard error."""
    reach = multipliers[:, None, None] * error
    kind = "simultaneous" if simultaneous else "pointwise"
    return Bands(
        times=times,
        estimate=estimate,
        standard_error=error,
        lower=estimate - reach,
        upper=estimate + reach,
        ids=ids,
        channels=fit.curves_.channels,
        axis=fit.curves_.axis,
        level=level,
        simultaneous=bool(simultaneous),
        description=f"{100 * level:g}% {kind} bands for {covered}",
    )


def simultaneous_factor(
    variance: FloatArray, step_variance: FloatArray, level: float, df: float
) -> FloatArray:
    """Return each curve's number of standard errors that covers all its times and channels.

    The chance that a standardised Gaussian path leaves ``±c`` is at most that of starting outside
    plus the expected number of crossings, ``length × exp(-c² / 2) / π`` (Rice's formula), where
    the length adds the angles between neighbouring times. ``step_variance`` is the variance of
    the differences between them. A variance that is estimated on `df` degrees of freedom gives
    Student's distribution in place of the Gaussian (Worsley 1994).
    """
    _, n_times, n_channels = variance.shape

    # The length of the standardised path, from the correlation of neighbouring times.
    before, after = variance[:, :-1], variance[:, 1:]
    scale = 2 * np.sqrt(before * after)
    correlation = (before + after - step_variance) / np.where(scale > 0, scale, np.inf)
    length = np.arccos(np.minimum(np.abs(correlation), 1)).sum(axis=(1, 2))

    # Bisect between zero and the Bonferroni bound.
    low = np.zeros(len(variance))
    high = np.full(len(variance), -stdtrit(df, (1 - level) / (2 * n_times * n_channels)))
    for _ in range(40):
        middle = (low + high) / 2
        crossings = length * np.exp(-(df - 1) / 2 * np.log1p(middle**2 / df)) / math.pi
        escapes = 2 * n_channels * stdtr(df, -middle) + crossings
        narrow = escapes > 1 - level
        low = np.where(narrow, middle, low)
        high = np.where(narrow, high, middle)
    return high


def _variances(model: FactorModel, design: FloatArray, part: Uncertainty) -> FloatArray:
    """Return the variance of the predictions, with the model's own uncertainty if it is known."""
    roots = part.root.reshape(*model.mean.shape, -1)
    variance = model.inflation * _latent_variances(design, roots, part.covariance)
    if model.uncertainty is not None and model.mixing is not None:
        # Add the coefficients' covariance, weighted by the second moments of (1, z).
        factors = np.column_stack([np.ones(len(variance)), part.factors @ model.mixing.T])
        seconds = factors[:, :, None] * factors[:, None, :]
        seconds[:, 1:, 1:] += model.mixing @ part.covariance @ model.mixing.T
        half = np.tensordot(design, model.uncertainty, (1, 1))
        doubt = np.tensordot(seconds, np.einsum("takrl,tr->klta", half, design), 2)
        if len(model.mixing) < model.mixing.shape[1]:
            # As far as a curve's data resolve its remainder, they also correct the model's errors.
            rest = roots - roots @ model.mixing.T @ model.mixing
            prior = np.square(design @ rest).sum(axis=2).T
            unresolved = _latent_variances(design, rest, part.covariance)
            doubt *= unresolved / np.where(prior > 0, prior, 1)
        variance += doubt
    clipped: FloatArray = np.maximum(variance, 0)
    return clipped


def _latent_variances(design: FloatArray, roots: FloatArray, covariances: FloatArray) -> FloatArray:
    """Return the variances, (curves, rows, channels), of `design` times `roots` times factors."""
    _, size, rank = roots.shape
    if size >= min(rank, len(design)):
        return np.stack([_quadratic_forms(design @ root, covariances) for root in roots], axis=2)

    # A channel has fewer splines than there are factors or rows, so their covariance comes first.
    return np.stack(
        [_quadratic_forms(design, root @ covariances @ root.T) for root in roots], axis=2
    )


def _quadratic_forms(rows: FloatArray, matrices: FloatArray) -> FloatArray:
    n, side, _ = matrices.shape
    products = matrices.reshape(n * side, side) @ rows.T  # One large product beats many small.
    forms: FloatArray = np.einsum("nkt,kt->nt", products.reshape(n, side, len(rows)), rows.T.copy())
    return forms
