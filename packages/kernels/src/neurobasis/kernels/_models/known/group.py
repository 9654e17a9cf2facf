"""The response of a group, with errors from the differences between its people."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_number
from neurobasis.core.inference import GroupTestResult, group_test
from neurobasis.core.typing import FloatArray, PathLike, RandomStateLike

from .free_form import FreeFormFit
from .result import ResponseFit, by_condition, contrast_weights, place

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LAGS = 200


@dataclass(frozen=True, eq=False)
class GroupResponse(Saveable):
    """The responses of several people, whose differences give the errors.

    Attributes
    ----------
    lags : ndarray of shape (lags,)
        Where the responses are evaluated.
    conditions : list
        The conditions' labels.
    curves : ndarray of shape (people, conditions, lags)
        Each person's response to an impulse, in the data's units.
    people : DataFrame
        A row for each person: ``peak_time``, ``fwhm``, each free parameter, and each condition's
        ``peak_height_A`` and so on. From free forms, the first two are by condition too.
    """

    lags: FloatArray = field(repr=False)
    conditions: list[Hashable]
    curves: FloatArray = field(repr=False)
    people: pd.DataFrame = field(repr=False)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the mean of each measure, with its between-person error and t interval.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            ``measure``, ``estimate``, ``standard_error``, ``lower``, ``upper`` and ``n_people``.
        """
        return _means(self.people, level).rename_axis("measure").reset_index()

    def mean_curves(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the mean responses, with pointwise between-person bands.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the bands.

        Returns
        -------
        DataFrame
            ``condition`` and ``lag``, and then as for `summary`.
        """
        index = pd.MultiIndex.from_product([self.conditions, self.lags], names=["condition", "lag"])
        values = pd.DataFrame(self.curves.reshape(len(self.curves), -1))
        return _means(values, level).set_index(index).reset_index()

    def test(
        self,
        measures: Mapping[str, float] | None = None,
        *,
        curves: Mapping[Hashable, float] | None = None,
        table: Any = None,
        formula: str = "1",
        term: str | None = None,
        within: str | None = None,
        n_permutations: int = 9999,
        random_state: RandomStateLike = 0,
    ) -> GroupTestResult:
        """Test a measure or a response across people, by ``neurobasis.core.inference.group_test``.

        Parameters
        ----------
        measures : dict, optional
            Weights by column of `people`, such as ``{"peak_height_A": 1, "peak_height_B": -1}``.
        curves : dict, optional
            In place of that: weights by condition. Their sum is tested at every lag, and
            ``p_corrected`` allows for all lags.
        table, formula, term, within : optional
            As for ``group_test``, with a row of `table` for each fit. By default the test is of a
            mean of zero.
        n_permutations : int, default 9999
            The number of rearrangements.
        random_state : int, Generator or None, default 0
            Seeds them.

        Returns
        -------
        GroupTestResult
            With one row for the measures, or one for each lag.
        """
        if measures is not None and curves is None:
            which, weights = contrast_weights(list(self.people), measures)
            values = pd.DataFrame({"estimate": self.people.to_numpy()[:, which] @ weights})
        elif curves is not None and measures is None:
            which, weights = contrast_weights(self.conditions, curves)
            values = pd.DataFrame(weights @ self.curves[:, which], columns=self.lags)
        else:
            raise ValueError("Give either measures or curves, and not both.")
        result = group_test(values, table, formula, term, within, n_permutations, random_state)
        if curves is not None:
            result.table.index = pd.Index(self.lags, name="lag")
        return result

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each condition's mean response, with its pointwise 95% band between people.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.known import plot_group

        return plot_group(self, ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        from neurobasis.kernels._report.known import group_report

        group_report(self).save(path)


def group_response(
    fits: Sequence[ResponseFit | FreeFormFit] | Mapping[Hashable, ResponseFit | FreeFormFit],
    *,
    channel: Hashable | None = None,
) -> GroupResponse:
    """Join one fit for each person into the response of their group.

    Every person counts once. The errors come from the differences between people, and so hold both
    their true variety and each fit's own noise.

    Parameters
    ----------
    fits : list or dict
        Results of `fit_response`, by person, with the same conditions and kind of response.
    channel : optional
        The name of the channel to take, if the fits have several.

    Returns
    -------
    GroupResponse
        Each person's measures and curves, with means, tests, a plot and a report.
    """
    by_person = dict(fits) if isinstance(fits, Mapping) else dict(enumerate(fits))
    if len(by_person) < 2:
        raise ValueError(f"A group needs the fits of two people or more; found {len(by_person)}.")
    first = next(iter(by_person.values()))
    for person, fit in by_person.items():
        if not isinstance(fit, ResponseFit | FreeFormFit) or type(fit) is not type(first):
            raise TypeError(
                f"fits must be all ResponseFit or all FreeFormFit; fits[{person!r}] is {fit!r:.60}."
            )
        if fit.conditions != first.conditions:
            raise ValueError(
                f"fits[{person!r}] has the conditions {fit.conditions!r:.100}, but the first has "
                f"{first.conditions!r:.100}. Give everyone the same."
            )
        if channel is None and len(fit.channels) > 1:
            raise ValueError(f"fits[{person!r}] has {len(fit.channels)} channels; name a channel.")

    lags = _common_lags(list(by_person.values()))
    rows, curves = [], []
    for fit in by_person.values():
        names = list(fit.channels["channel"])
        measures, own = _of_person(fit, 0 if channel is None else place(names, channel), lags)
        rows.append(measures)
        curves.append(own)
    people = pd.DataFrame(rows, pd.Index(list(by_person), name="person", tupleize_cols=False))
    return GroupResponse(lags, first.conditions, np.array(curves), people)


def _common_lags(fits: list[ResponseFit | FreeFormFit]) -> FloatArray:
    """Return the knots that all free forms cover, or lags that cover all kernels."""
    ends = []
    for fit in fits:
        lags = np.linspace(*fit.kernel.support, 2000)
        if isinstance(fit, ResponseFit):
            heights = np.abs(fit.kernel.evaluate(lags))
            lags = lags[heights > 0.01 * heights.max()]
        ends.append(lags[[0, -1]])
    lows, highs = np.transpose(ends)
    if isinstance(first := fits[0], FreeFormFit):
        slack = 1e-6 * np.ptp(first.lags)
        return np.asarray(
            first.lags[(first.lags > lows.max() - slack) & (first.lags < highs.min() + slack)]
        )
    return np.linspace(lows.min(), highs.max(), _LAGS)


def _of_person(
    fit: ResponseFit | FreeFormFit, channel: int, lags: FloatArray
) -> tuple[dict[str, float], FloatArray]:
    """Return the measures and the curves of one channel."""
    n = len(fit.conditions)
    rows = slice(channel * n, (channel + 1) * n)
    if isinstance(fit, FreeFormFit):
        shared = {}
        table = fit.measures[rows][["peak_time", "fwhm", "peak_height"]]
        curves = np.array([np.interp(lags, fit.lags, curve) for curve in fit.curves[channel]])
    else:
        shared = {"peak_time": fit.kernel.peak_time, "fwhm": fit.fwhm}
        shared |= {name: fit.kernel.parameters[name] for name in fit.response.free_parameters}
        table = fit.amplitudes[rows].filter(["peak_height"])
        curves = np.outer(fit.amplitudes["amplitude"][rows], fit.kernel.evaluate(lags))
    for name, values in table.items():
        shared |= dict(zip(by_condition(name, fit.conditions), values, strict=True))
    return shared, curves


def _means(values: pd.DataFrame, level: float) -> pd.DataFrame:
    """Return each column's mean over the people who have a value, with its t interval."""
    level = check_number("level", level, above=0, below=1)
    mean, error, count = values.mean(), values.sem(), values.count()
    half = stdtrit(count - 1, (1 + level) / 2) * error
    columns = {
        "estimate": mean,
        "standard_error": error,
        "lower": mean - half,
        "upper": mean + half,
    }
    return pd.DataFrame({**columns, "n_people": count})
