"""The sample size, or other design value, that gives a test a wanted power."""

from __future__ import annotations

import logging
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.parallel import progress_bar
from neurobasis.core.typing import RandomStateLike

from .._engine.workers import Workers
from .._inputs.design import Cell, cell_key, describe, plain_cell
from .._math.intervals import Interval, replicates_needed, wilson_interval
from .._math.search import find_root
from .._models.reportable import Reportable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.core.report import Report

    from .._models.results import Results
    from .._models.study import Study
    from ..plotting import Plot

_log = logging.getLogger("neurobasis.synthstudy")


@dataclass(frozen=True, eq=False)
class PowerSearch(Reportable):
    """What :func:`solve_power` found.

    Attributes
    ----------
    factor, method : str
        The factor that was varied, and the method whose power counts.
    cell : dict
        The levels of the other factors.
    power : float
        The target.
    location : Interval
        The value at which the power is the target, with its Monte-Carlo error and 95% interval.
        Its ``n`` is the number of replicates that were spent.
    needed : float
        That value or, for a factor of whole numbers, the next one on the side of more power.
    table : DataFrame
        For each ``point`` tried: the rejection rate ``value`` with its Wilson limits ``lower``
        and ``upper``, the ``n`` replicates behind it, and those ``left_out`` because they failed
        or did not converge.
    seed : int
        The root of the random streams.
    """

    factor: str
    method: str
    cell: Cell
    power: float
    location: Interval
    needed: float
    table: pd.DataFrame
    seed: int

    def __str__(self) -> str:
        at = self.location
        where = f" ({describe(self.cell)})" if self.cell else ""
        text = (
            f"{self.method} has power {self.power:g} at {self.factor} = {at.value:.4g}{where}; 95% "
            f"interval {at.lower:.4g} to {at.upper:.4g}, from {at.n:,} replicates."
        )
        if self.needed != at.value:
            text += f" The whole number needed is {self.needed}."
        if left_out := self.table["left_out"].sum():
            text += f" {left_out:,} replicates failed or did not converge, and were left out."
        return text

    def plot(self, ax: Axes | None = None) -> Plot:
        """Draw the rejection rates that the search saw, and the value that it found.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        Plot
            The axes, with the data that are drawn.
        """
        from ..plotting.summaries import draw_search

        return draw_search(self, ax=ax)

    def _build_report(self) -> Report:
        from .._report.results import search_report

        return search_report(self)


def solve_power(
    study: Study,
    factor: str,
    between: tuple[float, float],
    power: float = 0.8,
    *,
    method: str | None = None,
    cell: Mapping[str, Any] | None = None,
    mcse: float = 0.005,
    max_replicates: int = 100_000,
    random_state: RandomStateLike = None,
    n_jobs: int | None = None,
    timeout: float | None = None,
    progress: bool = True,
    **columns: Any,
) -> PowerSearch:
    """Find the level of a factor, such as the sample size, at which a test has a given power.

    The power must rise or fall steadily with the factor. Most replicates are spent near the
    answer, as in SimDesign's ``SimSolve``.

    Parameters
    ----------
    study : Study
        Its methods return a ``p_value``, a decision ``reject``, or an estimate with limits.
    factor : str
        The factor to vary. If these limits and its levels in the design are all integers, only
        integers are tried.
    between : tuple of float
        The lowest and highest level to try.
    power : float, default 0.8
        The wanted rejection rate.
    method : str, optional
        The method, if the study has several.
    cell : dict, optional
        The levels of those other factors that vary in the design.
    mcse : float, default 0.005
        The search ends when the power at the answer is known to this standard error, and its
        slope to 15%.
    max_replicates : int, default 100000
        Or, with a logged warning, after about this many replicates.
    random_state : int, Generator or RandomState, optional
        The source of the seed.
    n_jobs : int, optional
        Workers; the result is the same for any number.
    timeout : float, optional
        Seconds for one call of the method, as in :meth:`Study.run`.
    progress : bool, default True
        Whether a terminal or notebook shows a bar.
    **columns
        Passed to :meth:`Results.performance`, such as ``level=0.99`` for tests at 1%.

    Returns
    -------
    PowerSearch
        The level with its Monte-Carlo interval, and all that was tried.

    Raises
    ------
    ValueError
        If the power does not cross the target between the limits.

    Examples
    --------
    >>> from neurobasis.synthstudy import Study
    >>> study = Study(lambda rng, n: rng.normal(0.3, size=n),
    ...               {"z": lambda x: {"b": x.mean(), "se": len(x) ** -0.5}}, design={"n": 20})
    >>> found = solve_power(study, "n", (10, 500), mcse=0.02, random_state=0).location
    >>> found.lower < 87.2 < found.upper
    True
    """
    check_choice("factor", factor, study.cells[0])
    if method is None and len(study.methods) == 1:
        (method,) = study.methods
    name = check_choice("method", str(method), study.methods)
    others = _other_levels(study, factor, cell)
    if len(between) != 2:
        raise ValueError(f"between must be the lowest and the highest level; found {between!r}.")
    low = check_number("between", between[0])
    high = check_number("The upper end of between", between[1], above=low)
    levels = (*between, *(each[factor] for each in study.cells))
    whole = high - low > 2 and all(isinstance(level, numbers.Integral) for level in levels)
    power = check_number("power", power, above=0, below=1)
    mcse = check_number("mcse", mcse, above=0)
    most = check_integer("max_replicates", max_replicates, minimum=200)
    plan = study.plan(most, random_state)
    plan = replace(plan, methods={name: plan.methods[name]}, comparator=None)
    tried: list[tuple[float, int, int, int]] = []

    def simulate(level: float, count: int) -> tuple[int, int]:
        # No replicate's number recurs, so levels are independent even if the factor is shared.
        start = sum(spent for *_, spent in tried)
        here = replace(plan, cells=(study.cells[0] | others | {factor: level},))
        results = study._run_in_memory(here, range(start, start + count), workers, progress=False)
        hits, n = _rejections(results, columns)
        if not n and len(tried) < 2:  # The first two levels are the limits.
            errors = results.failures["error"]
            cause = errors.iloc[0] if len(errors) else "it gave no test, or did not converge"
            raise ValueError(
                f"No replicate of {name!r} is usable at {factor} = {level:g} ({cause}). Narrow "
                "between, or return a p_value, reject, or an estimate with se."
            )
        tried.append((level, hits, n, count))
        bar.update(count)
        return hits, n

    expected = min(math.ceil(1.15 * replicates_needed(mcse, share=power)), most)
    bar = progress_bar(total=expected, description="Replicates", progress=progress)
    with bar, Workers(n_jobs, timeout) as workers:
        root = find_root(simulate, low, high, power, mcse, most, whole=whole)
    if root.power_se > mcse:
        _log.warning("The power has an error of %.3g at max_replicates.", root.power_se)

    rows = []
    totals = pd.DataFrame(tried).groupby(0).sum()
    for level, hits, n, spent in totals.itertuples():
        rate = wilson_interval(hits, n)
        rows.append((level, rate.value, rate.mcse, n, rate.lower, rate.upper, spent - n))
    names = ["point", "value", "mcse", "n", "lower", "upper", "left_out"]
    table = pd.DataFrame(rows, columns=names)
    location = Interval(
        value=root.value,
        lower=root.value - root.margin,
        upper=root.value + root.margin,
        mcse=root.se,
        n=int(totals[3].sum()),
        level=0.95,
        rule="probit",
    )
    needed = root.value
    if whole:
        rises = table["value"].iloc[-1] > table["value"].iloc[0]
        needed = math.ceil(needed) if rises else math.floor(needed)
    return PowerSearch(factor, name, others, power, location, needed, table, plan.seed)


def _rejections(results: Results, columns: dict[str, Any]) -> tuple[int, int]:
    """Count the rejections and the usable replicates of one cell and method."""
    if len(results.failures) == len(results.table):
        return 0, 0
    rates = results.performance(**columns).query("measure == 'rejection'")
    if len(rates) != 1:
        raise ValueError(f"The method makes {len(rates)} tests. Return the one whose power counts.")
    n = int(rates["n"].iloc[0])
    return (round(rates["value"].iloc[0] * n) if n else 0), n


def _other_levels(study: Study, factor: str, cell: Mapping[str, Any] | None) -> Cell:
    """Complete the levels of the factors that are held fixed."""
    given = plain_cell(cell or {})
    others = [name for name in study.cells[0] if name != factor]
    for name in given:
        check_choice("A factor in cell", name, others)
    for name in others:
        if name not in given and len({cell_key({name: each[name]}) for each in study.cells}) > 1:
            raise ValueError(f"The factor {name!r} has several levels. Choose one with cell=.")
    return {name: given.get(name, study.cells[0][name]) for name in others}
