"""The squared error of an array estimate, split into bias² and variance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_number, real_array
from neurobasis.core.typing import RandomStateLike

from .._math.intervals import Interval, as_replicates, complete_rows, jackknife_error, mean_interval
from .._models.reportable import Reportable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.core.report import Report

    from ..plotting import Plot


@dataclass(frozen=True)
class BiasVariance(Reportable):
    """The parts of a squared error, over n replicates.

    Attributes
    ----------
    error : Interval
        The mean squared distance from the truth, which is exactly ``bias2 + variance``.
    bias2 : float
        The squared distance of the mean estimate from the truth.
    variance : float
        The mean squared distance from the mean estimate, with divisor n.
    correction : float
        ``variance / (n - 1)``, by which the noise in the mean estimate inflates `bias2`.
    debiased_bias2 : float
        ``bias2 - correction``, which may be negative.
    bias2_mcse, variance_mcse, debiased_bias2_mcse : float
        Jackknife errors, from three replicates up. Those of bias² err on the large side where the
        true bias is near 0.
    """

    error: Interval
    bias2: float
    variance: float
    correction: float
    debiased_bias2: float
    bias2_mcse: float
    variance_mcse: float
    debiased_bias2_mcse: float

    @property
    def table(self) -> pd.DataFrame:
        """One row for each part, with its error."""
        parts = ("bias2", "debiased_bias2", "variance")
        rows = [("error", self.error.value, self.error.mcse)]
        rows += [(part, getattr(self, part), getattr(self, f"{part}_mcse")) for part in parts]
        table = pd.DataFrame(rows, columns=["measure", "value", "mcse"]).assign(n=self.error.n)
        return table.assign(note=np.where(table["mcse"].isna(), "too few replicates", ""))

    def plot(self, ax: Axes | None = None) -> Plot:
        """Draw the error as a bar in two parts.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        Plot
            The axes, with the data that are drawn.
        """
        from .. import plotting

        return plotting.error_parts({"estimate": self}, ax=ax)

    def _build_report(self) -> Report:
        from .._report.results import bias_variance_report

        return bias_variance_report(self)


def bias_variance(
    estimates: ArrayLike,
    truth: ArrayLike,
    interval: str = "t",
    level: float = 0.95,
    random_state: RandomStateLike = None,
    *,
    scale: float = 1.0,
) -> BiasVariance:
    """Split the squared error, summed over the elements of an estimate, into its two parts.

    Parameters
    ----------
    estimates : array of shape (replicates, ...)
        Replicates with a missing value are left out.
    truth : array
        Broadcasts to `estimates`.
    interval : {"t", "bootstrap", "bootstrap_from_30"}, default "t"
        The rule for the interval of the error; see :func:`mean_interval`.
    level : float, default 0.95
        The confidence level.
    random_state : int, Generator or RandomState, optional
        Seeds the bootstrap.
    scale : float, default 1.0
        Divides all parts; the truth's sum of squares makes them relative.

    Returns
    -------
    BiasVariance
        The error and its parts, each with its Monte-Carlo standard error.

    Examples
    --------
    >>> parts = bias_variance([[1.0, 0.0], [3.0, 0.0]], truth=[0.0, 0.0])
    >>> parts.bias2, parts.variance, parts.debiased_bias2
    (4.0, 1.0, 3.0)
    """
    given = as_replicates("estimates", estimates)
    target = real_array("truth", truth)
    scale = check_number("scale", scale, above=0)
    try:
        errors = (given - np.broadcast_to(target, given.shape)).reshape(len(given), -1)
    except ValueError as error:
        raise ValueError(
            f"truth has the shape {target.shape}, and each estimate has {given.shape[1:]}."
        ) from error
    errors = complete_rows(errors)  # (n, elements)
    n = len(errors)
    if n == 0:
        return BiasVariance(mean_interval([np.nan], interval, level), *[np.nan] * 7)
    squared_errors = np.einsum("ri,ri->r", errors, errors) / scale
    total = mean_interval(squared_errors, interval, level, random_state)

    # Split each error into the mean error and a deviation from it.
    bias = errors[0] + (errors - errors[0]).mean(axis=0)
    deviations = np.subtract(errors, bias, out=errors)
    spread = np.einsum("ri,ri->r", deviations, deviations) / scale
    bias2 = float(bias @ bias) / scale
    variance = float(spread.mean())
    correction = variance / (n - 1) if n > 1 else np.nan

    # The jackknife in closed form: without a replicate, the bias moves by -deviation / (n - 1).
    mcses = [np.nan] * 3
    if n > 2:
        biases = bias2 - 2 * (deviations @ bias) / scale / (n - 1) + spread / (n - 1) ** 2
        variances = (spread.sum() - spread * n / (n - 1)) / (n - 1)
        left_out = np.column_stack([biases, variances, biases - variances / (n - 2)])
        mcses = jackknife_error(left_out).tolist()
    return BiasVariance(total, bias2, variance, correction, bias2 - correction, *mcses)
