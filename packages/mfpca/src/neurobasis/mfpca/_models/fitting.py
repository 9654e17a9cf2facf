"""Running either method from its settings, with a record of every choice."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from neurobasis.core.parallel import progress_bar
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray
from neurobasis.mfpca._inputs.checks import check_variation
from neurobasis.mfpca._inputs.curves import Curves
from neurobasis.mfpca._inputs.settings import Settings
from neurobasis.mfpca._math.factors import FactorModel, FitFailure
from neurobasis.mfpca._math.likelihood import (
    LikelihoodFit,
    LikelihoodSettings,
    default_rank,
    fit_likelihood,
)
from neurobasis.mfpca._math.outliers import Screened, sound_probability
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.smoother import (
    SmootherFit,
    SmootherSettings,
    best_added_noise,
    describe_repair,
    fit_smoother,
    with_added_noise,
    with_remedy,
)
from neurobasis.mfpca._math.tuning import TUNING


@dataclass(frozen=True)
class Result:
    """What both methods give."""

    model: FactorModel
    provenance: dict[str, object]  # for people to read; no code depends on it
    warnings: list[str]


@dataclass(frozen=True)
class LikelihoodResult(Result):
    """A likelihood fit, and the path that led to it."""

    fit: LikelihoodFit
    selection: pd.DataFrame


@dataclass(frozen=True)
class SmootherResult(Result):
    """A smoother's fit. The model's error includes the added noise."""

    fit: SmootherFit
    settings: SmootherSettings
    error: FloatArray  # without the added noise
    added_noise: float
    psd_repair: dict[str, object]


def run_likelihood(
    settings: Settings, curves: Curves, sample: Sample, grid: FloatArray
) -> LikelihoodResult:
    """Fit the reduced-rank spline model, choosing what the settings leave open."""
    checked = settings.for_likelihood(curves, sample, grid)
    with progress_bar(description="Fitting", progress=settings.progress) as bar:
        found = fit_likelihood(sample, checked, bar.update)

    notes = _cautions(found, curves, sample)
    for note in notes:
        warnings.warn(
            note, UserWarning if found.solution.converged else ConvergenceWarning, stacklevel=3
        )

    assert found.model.ranks is not None
    provenance: dict[str, object] = {
        "formula": settings.formula,
        "levels": settings.levels,
        "rank": settings.rank or max(found.model.ranks[0], 1),
        "rank_chosen_by": "the settings" if settings.rank else "marginal likelihood (variational)",
        "n_basis_functions": found.model.basis.size,
        "basis_chosen_by": "the settings" if settings.n_basis else "the size of the data",
        "n_outliers": len(found.outliers.row),
        "roughness_penalties_chosen_by": "marginal likelihood (variational)",
        "measurement_error": _error_source(settings),
        "channel_weights": _weight_rule(checked.weights),
    }
    selection = _selection_table(found, sample)
    return LikelihoodResult(found.model, provenance, notes, found, selection)


def run_smoother(
    settings: Settings, curves: Curves, sample: Sample, grid: FloatArray
) -> SmootherResult:
    """Fit the local-linear smoother at the given bandwidths."""
    checked = settings.for_smoother(curves, grid)
    added_noise = settings.fixed_added_noise()
    with single_threaded():
        try:
            found = fit_smoother(sample, checked)
        except FitFailure as failure:
            raise with_remedy(failure, sample, checked) from None

        # The error comes second: estimating it is slow, and wasted if a bandwidth is too small.
        model = found.model
        if settings.measurement_error is None:
            error = estimate_error(sample, grid, curves.channels)
            model = replace(model, error=error)
        if added_noise is None:
            added_noise = best_added_noise(model, sample)

    removed = float(np.linalg.norm(model.covariance_at(grid) - found.smoothed))
    repair = {
        "requested": checked.smoother.psd,
        **describe_repair(found.spectrum),
        "absolute": removed,
        "relative": removed / float(np.linalg.norm(found.smoothed)),
        "spectrum": found.spectrum,
    }
    provenance = {
        "mean_bandwidth": checked.mean_bandwidth,
        "covariance_bandwidth": checked.covariance_bandwidth,
        "bandwidths_chosen_by": "the user",
        "kernel": "Epanechnikov",
        "weighting": settings.weighting,
        "psd": checked.smoother.psd,
        "measurement_error": _error_source(settings),
        "added_noise": added_noise,
        "channel_weights": _weight_rule(checked.smoother.weights),
    }
    return SmootherResult(
        model=with_added_noise(model, added_noise),
        provenance=provenance,
        warnings=[],
        fit=found,
        settings=checked,
        error=model.error,
        added_noise=added_noise,
        psd_repair=repair,
    )


def estimate_error(sample: Sample, grid: FloatArray, channels: tuple[str, ...]) -> FloatArray:
    """Return the error covariance of the default likelihood fit."""
    check_variation(sample, channels)
    settings = LikelihoodSettings(grid, None, default_rank(sample), error=None, weights=None)
    return fit_likelihood(sample, settings).model.error


def count_components(settings: Settings, model: FactorModel, proven: int | None) -> int:
    """Return how many components to report, given how many the evidence kept, if it was asked."""
    available = model.n_available
    shares = np.cumsum(model.eigenvalues) / model.eigenvalues.sum()
    if settings.share is not None or (proven is None and settings.count is None):
        share = settings.share or TUNING.explained_share
        return min(int(np.searchsorted(shares, share)) + 1, available)

    count = settings.count or settings.rank or min(max(proven or 0, 1), available)
    if count > available:
        raise ValueError(
            f"n_components={count}, but the covariance has only {available} positive "
            f"eigenvalue(s) on this grid. Ask for {available} or fewer, or use a finer grid."
        )
    if proven is not None and count > max(proven, 1):
        warnings.warn(
            f"The curves support only {proven} component(s); the other {count - proven} are poorly "
            "determined. Ask for fewer, or leave the number out.",
            stacklevel=3,
        )
    return count


def _cautions(found: LikelihoodFit, curves: Curves, sample: Sample) -> list[str]:
    """Say what was left out of the fit, and where it ran into a limit."""
    notes = []
    if not found.solution.converged:
        notes.append(
            "The likelihood fit stopped before it converged. In Python, try a smaller rank."
        )
    for channel, code in found.model.codes:
        a = int(channel)
        count = np.sum(sample.values[:, a] == code)
        value = np.exp(code) if curves.is_logged[a] else code
        notes.append(
            f"The value {value:g} stands {count:,} times in {curves.original_channels[a]!r}, far "
            "from the curves. It was taken as a code for a lost sample, and left out."
        )
    if len(found.left_out):
        notes.append(
            f"The curve(s) {curves.ids[found.left_out].tolist()} would each have had a component "
            "of their own, so they were scored but not fitted. Check their units and labels."
        )
    if found.independent_errors:
        notes.append(
            f"The channels are observed in more than {TUNING.max_patterns} combinations, so their "
            "errors were taken to be independent. In Python, measurement_error can say otherwise."
        )
    profile = found.model.basis.error_profile
    if profile is not None and len(profile) > 1 and not found.independent_errors:
        notes.append(
            "The size of the errors changes over time, and differently in each channel, so the "
            "channels' errors were taken to be independent."
        )
    return notes


def outlier_table(model: FactorModel, curves: Curves, found: Screened) -> pd.DataFrame:
    """Return one row for each value that was set aside, in the units in which it was given."""
    assert model.gross_limits is not None
    row, channel, z, _ = found.outliers
    curve = found.sample.curves_of(row)
    values = found.sample.values[row, channel]
    logged = curves.is_logged[channel]
    values[logged] = np.exp(values[logged])
    return pd.DataFrame(
        {
            "curve": curves.ids[curve].to_flat_index(),
            "time": curves.axis.display(found.sample.times[row]),
            "channel": np.array(curves.original_channels)[channel],
            "value": values,
            "weight": sound_probability(z, model.gross_limits[channel]),
            "is_code": np.isinf(z),
        }
    )


def _selection_table(found: LikelihoodFit, sample: Sample) -> pd.DataFrame:
    """Tabulate the ranks that the fit passed through as it pruned, with the last bound at each."""
    bounds = dict(zip(found.solution.ranks, found.solution.trace, strict=True))
    losses = -np.array(list(bounds.values())) / sample.sizes.sum()
    return pd.DataFrame(
        {
            "rank": list(bounds),
            "n_basis": found.model.basis.size,
            "loss": losses,
            "difference": losses - losses[-1:],
            "difference_se": np.nan,
            "selected": np.arange(len(losses)) == len(losses) - 1,
        }
    )


def _error_source(settings: Settings) -> str:
    return "estimated by likelihood" if settings.measurement_error is None else "declared"


def _weight_rule(weights: FloatArray | None) -> str:
    if weights is None:
        return "inverse to each channel's variance about its mean curve, with geometric mean 1"
    return "equal" if (weights == 1).all() else "declared"
