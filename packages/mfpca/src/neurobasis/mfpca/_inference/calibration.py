"""Whether the model's uncertainty holds on curves that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from neurobasis.core import Saveable
from neurobasis.core.folds import Fold
from neurobasis.core.parallel import parallel_map
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, PathLike
from neurobasis.mfpca._inputs.curves import Curves
from neurobasis.mfpca._inputs.timeaxis import TimeAxis
from neurobasis.mfpca._math.conditioning import (
    is_definite,
    leave_each_out,
)
from neurobasis.mfpca._math.factors import FactorModel
from neurobasis.mfpca._math.outliers import screen
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._models.estimator import SparseMFPCA

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 10
_LARGEST_ERROR = 5.0  # standard deviations, at which a gross error is counted


@dataclass(frozen=True, eq=False)
class Calibration(Saveable):
    """Held-out errors, measured against the errors that the model expects.

    Each observation of a held-out curve is predicted from the rest of that curve, and its error
    is divided by the predicted standard deviation.

    Attributes
    ----------
    ratio : float
        The mean over curves of ``r' inv(Σ) r`` per observation. Above 1, the model is too sure.
    coverage : float
        The share of observations inside their prediction interval, which should be `level`.
    loss : float
        The mean held-out loss.
    level : float
        The nominal coverage of the intervals.
    n_curves : int
        The held-out curves that had observations.
    by_time, by_channel : DataFrame
        ``n``, ``coverage``, and the ``mean`` and ``mean_square`` of the standardised errors, which
        should be 0 and 1. ``by_time`` has up to ten even bins for each channel.
    axis : TimeAxis
        The name and unit of time.
    """

    ratio: float
    coverage: float
    loss: float
    level: float
    n_curves: int
    by_time: pd.DataFrame
    by_channel: pd.DataFrame
    axis: TimeAxis

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the held-out coverage by time and channel.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.mfpca.plotting import plot_calibration

        return plot_calibration(self, ax=ax)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page.

        Parameters
        ----------
        path : path-like
            The file to write.
        """
        from neurobasis.mfpca._report import calibration_report

        calibration_report(self).save(path)


class _HeldOut(NamedTuple):
    """What the model makes of some held-out curves."""

    times: FloatArray  # (rows,)
    errors: FloatArray  # (rows, channels), standardised; NaN where not observed
    ratios: FloatArray  # (curves with observations,)
    losses: FloatArray


def calibrate_folds(fit: SparseMFPCA, folds: Sequence[Fold], level: float) -> Calibration:
    """Judge each fold of the training curves under a fit to the others."""
    _check_error(fit.model_)
    pieces = parallel_map(
        partial(_cross_validate, fit, fit._domain().training_sample()),
        folds,
        n_jobs=fit.n_jobs,
        progress=fit.progress,
        description="Calibrating",
    )
    return _summarise(fit, list(pieces), level)


def calibrate_curves(fit: SparseMFPCA, curves: Curves, level: float) -> Calibration:
    """Judge curves that were not fitted."""
    _check_error(fit.model_)
    return _summarise(fit, [_evaluate(fit.model_, fit._domain().sample(curves), curves.ids)], level)


def _check_error(model: FactorModel) -> None:
    if not is_definite(model.error):
        raise ValueError(
            "Calibration needs a positive definite error. Refit with added_noise='auto'."
        )


def _summarise(fit: SparseMFPCA, pieces: list[_HeldOut], level: float) -> Calibration:
    """Compare the held-out errors with their predicted size."""
    times, errors, ratios, losses = (np.concatenate(each) for each in zip(*pieces, strict=True))
    if not len(times):
        raise ValueError("No held-out curve has an observation inside the fitted grid.")

    # One row for each observation, with its bin of time.
    row, channel = np.nonzero(~np.isnan(errors))
    edges = np.linspace(fit.grid_[0], fit.grid_[-1], _BINS + 1)
    place = np.searchsorted(edges[1:-1], times[row], side="right")
    z = errors[row, channel]
    table = pd.DataFrame(
        {
            "channel": pd.Categorical.from_codes(channel, fit.curves_.channels),
            "start": edges[place],
            "end": edges[place + 1],
            "coverage": np.abs(z) <= ndtri((1 + level) / 2),
            "mean": z,
            "mean_square": z**2,
        }
    )

    def by(*keys: str) -> pd.DataFrame:
        groups = table.groupby(list(keys), observed=True)
        means = groups[["coverage", "mean", "mean_square"]].mean()
        means.insert(0, "n", groups.size())
        return means.reset_index()

    return Calibration(
        ratio=float(ratios.mean()),
        coverage=float(table["coverage"].mean()),
        loss=float(losses.mean()),
        level=level,
        n_curves=len(losses),
        by_time=by("channel", "start", "end"),
        by_channel=by("channel"),
        axis=fit.curves_.axis,
    )


@single_threaded()
def _cross_validate(fit: SparseMFPCA, sample: Sample, fold: Fold) -> _HeldOut:
    model = fit._refit(sample.take(fold.train))
    return _evaluate(model, sample.take(fold.test), fit.curves_.ids[fold.test])


def _evaluate(model: FactorModel, sample: Sample, ids: pd.Index) -> _HeldOut:
    """Predict each observation from the rest of its curve."""
    screened = screen(model, sample)
    errors, variances, whole = leave_each_out(model, screened.sound, ids)
    sizes = screened.sound.sizes

    # The measurement error's part of each variance follows the size of the prediction.
    growth = model.error_factors(sample.values - errors) ** 2
    noise = model.error.diagonal() * model.basis.error_scales(sample.times) ** 2
    errors /= np.sqrt(variances + np.minimum(noise, variances) * (growth - 1))

    # A gross error is a miss, but of bounded size. A code is no measurement at all.
    row, channel, z, _ = screened.outliers
    errors[row, channel] = np.where(np.isinf(z), np.nan, z.clip(-_LARGEST_ERROR, _LARGEST_ERROR))
    seen = sizes > 0
    ratios, losses = whole.distance[seen] / sizes[seen], screened.losses(model, whole)[seen]
    return _HeldOut(sample.times, errors, ratios, losses)
