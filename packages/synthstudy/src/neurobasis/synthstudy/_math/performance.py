"""Every performance measure of every method in one cell (Morris, White and Crowther, 2019).

Every array has one entry for each replicate, with NaN where it is missing. A measure and its
Monte-Carlo standard error always use the same rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from neurobasis.core.typing import BoolArray, FloatArray, IntArray

from .intervals import (
    N_RESAMPLES,
    at_least,
    jackknife_error,
    resampled_quantiles,
    resampled_rows,
    sorted_quantile,
    strong_skewness,
    t_reach,
    wilson_interval,
)

#: The measures that one wild estimate can move without bound.
_FRAGILE = ("mean", "bias", "relative_bias", "empirical_se", "mse", "rmse")
#: The standard measures, with their names for people.
MEASURES = {
    "failure_rate": "Failure rate",
    "nonconvergence_rate": "Non-convergence rate",
    "mean": "Mean",
    "median": "Median",
    "bias": "Bias",
    "relative_bias": "Relative bias",
    "empirical_se": "Empirical SE",
    "precision_gain": "Precision gain (%)",
    "mse": "MSE",
    "rmse": "RMSE",
    "model_se": "Model SE",
    "model_se_error": "Error in model SE (%)",
    "coverage": "Coverage",
    "bias_eliminated_coverage": "Bias-eliminated coverage",
    "interval_width": "Interval width",
    "rejection": "Rejection rate",
}
PERCENTAGES = ("precision_gain", "model_se_error")
#: An estimate is wild if it lies this many interquartile ranges from the median.
WILD_RANGES = 10
#: Marks the notes of measures that such estimates enter.
WILD = "wild estimates"
MCSE_RULES = ("auto", "formula", "jackknife")
#: At this excess kurtosis, the formula for the error of an SD is 18% too small. Below it, the
#: formula is kept, so that figures agree with those of other programs.
_HEAVY_TAILS = 1
_NO_SPREAD = "degenerate: the values do not vary"


class Measure(NamedTuple):
    """A value with its error, Monte-Carlo interval and rule, or a note on why it has none."""

    value: float = math.nan
    mcse: float = math.nan
    n: int = 0
    lower: float = math.nan
    upper: float = math.nan
    rule: str = ""
    note: str = ""


_NO_TRUTH = Measure(note="needs truth")
_NO_SE = Measure(note="needs se")
_NO_LIMITS = Measure(note="needs se, or lower and upper")


@dataclass(frozen=True)
class Settings:
    """What to measure and how: the checked arguments of ``performance``."""

    level: float
    null: float
    seed: int
    #: One of `MCSE_RULES`.
    mcse: str
    #: Whether rows of different methods with one replicate come from one data set.
    paired: bool
    #: Whether to use only the replicates in which every method gave an estimate.
    common_cases: bool
    reference: Any
    quantiles: Mapping[str, float]
    losses: tuple[str, ...]
    statistics: Mapping[str, Callable[[FloatArray], float]]
    #: The means that are of Booleans: "mean" itself, and losses.
    rates: frozenset[str]


class Columns(NamedTuple):
    """Values by row: NaN where one is missing, and None where the table has no such column."""

    replicate: IntArray
    estimate: FloatArray
    truth: FloatArray | None
    se: FloatArray | None
    lower: FloatArray | None
    upper: FloatArray | None
    p_value: FloatArray | None
    #: Of shape (rows, losses).
    losses: FloatArray
    failed: BoolArray
    #: 1 or 0. Rows with 0 have NaN for their estimate, limits, p-value and losses.
    converged: FloatArray | None

    @property
    def usable(self) -> BoolArray:
        """Which rows neither failed nor did not converge."""
        return ~self.failed if self.converged is None else ~self.failed & (self.converged != 0)

    @property
    def wild(self) -> BoolArray:
        """Which estimates lie very far from the rest."""
        return is_wild(_centred(self.estimate, _varying_truth(self)))

    def take(self, rows: Any) -> Columns:
        """Select rows of every column."""
        taken: list[Any] = [None if part is None else part[rows] for part in self]
        return Columns(*taken)


def cell_performance(
    methods: Mapping[Any, Columns], settings: Settings
) -> dict[Any, dict[str, Measure]]:
    """Estimate each measure of each method, with its Monte-Carlo standard error.

    A measure is a property of a method's sampling distribution, such as its bias E[estimate -
    truth]. It is estimated over the replicates, by which each method's rows are sorted.
    """
    formulas = MeasureFormulas(settings.level, settings.seed, settings.mcse)
    n_replicates = len(np.unique(np.concatenate([rows.replicate for rows in methods.values()])))
    common = None
    if settings.common_cases:
        successes = (rows.replicate[rows.usable] for rows in methods.values())
        common = reduce(np.intersect1d, successes)

    measures = {}
    for method, rows in methods.items():
        # Failures are counted before any row is left out.
        failure_rate = formulas.share(rows.failed)
        n_absent = n_replicates - len(rows.replicate)
        if settings.paired and n_absent:
            note = f"{n_absent} replicates have no row for this method and are not counted"
            failure_rate = failure_rate._replace(note=note)
        found = {"failure_rate": failure_rate}
        if rows.converged is not None:
            rate = formulas.rate(1 - rows.converged)
            found["nonconvergence_rate"] = rate if rate.n else Measure(note="it does not say")
        if common is not None:
            rows = rows.take(np.isin(rows.replicate, common))

        # The standard measures. Where the truth varies, spreads are those of the errors.
        centre = _varying_truth(rows)
        found |= _estimate_measures(formulas, rows, centre)
        found |= _interval_measures(formulas, rows, centre, settings.null)
        if "mean" in settings.rates:
            found["mean"] = formulas.rate(rows.estimate)
        if n_wild := np.count_nonzero(rows.wild):
            for name in _FRAGILE:
                if found[name].n:
                    notes = filter(None, [found[name].note, f"{WILD}: {n_wild}"])
                    found[name] = found[name]._replace(note="; ".join(notes))

        # The measures that the user asked for.
        if settings.reference is not None:
            found["precision_gain"] = _gain(formulas, rows, methods.get(settings.reference))
        for name, share in settings.quantiles.items():
            found[name] = formulas.quantile(rows.estimate, share)
        for name, losses in zip(settings.losses, rows.losses.T, strict=True):
            found[name] = formulas.rate(losses) if name in settings.rates else formulas.mean(losses)
        for name, function in settings.statistics.items():
            found[name] = formulas.statistic(rows.estimate, function)
        measures[method] = found
    return measures


def pair(first: Columns, second: Columns) -> tuple[Columns, Columns]:
    """Keep the replicates that two methods share, in one order."""
    if np.array_equal(first.replicate, second.replicate):
        return first, second
    _, in_first, in_second = np.intersect1d(
        first.replicate, second.replicate, assume_unique=True, return_indices=True
    )
    return first.take(in_first), second.take(in_second)


def default_target(name: str, measures: dict[str, Measure]) -> float:
    """Return the Monte-Carlo error at which one of a method's measures is precise enough."""
    if measures[name].rule == "wilson" or name == "relative_bias":
        return 0.005
    if name in PERCENTAGES:
        return 1.0
    is_location = name in ("mean", "median", "bias") or name.startswith("quantile_")
    scale = measures["empirical_se"] if is_location else measures[name]
    return 0.02 * abs(scale.value)


def replicates_to_reach(target: float, measure: Measure) -> float:
    """Return the replicates that bring an error, which falls as 1 / sqrt(n), down to a target."""
    if not (0 < measure.mcse < np.inf and target > 0):
        return np.nan
    return at_least(measure.n * (measure.mcse / target) ** 2)


def _varying_truth(rows: Columns) -> FloatArray | None:
    """Return the truth if it differs between the replicates."""
    if rows.truth is None:
        return None
    known = rows.truth[np.isfinite(rows.truth)]
    if len(known) and np.count_nonzero(known != known[0]):
        return rows.truth
    return None


def _centred(estimate: FloatArray, centre: FloatArray | None) -> FloatArray:
    return estimate if centre is None else estimate - centre


def _estimate_measures(
    formulas: MeasureFormulas, rows: Columns, centre: FloatArray | None
) -> dict[str, Measure]:
    """Measure the point estimates and their standard errors."""
    centred = _centred(rows.estimate, centre)
    empirical_se = formulas.empirical_se(centred)
    if centre is not None and not empirical_se.note:
        empirical_se = empirical_se._replace(note="of the errors: truth varies")
    found = {
        "mean": formulas.mean(rows.estimate),
        "median": formulas.quantile(rows.estimate, 0.5),
        "empirical_se": empirical_se,
    }

    if rows.truth is None or (found["mean"].n and np.isnan(rows.truth).all()):
        found |= dict.fromkeys(["bias", "relative_bias", "mse", "rmse"], _NO_TRUTH)
    else:
        error = rows.estimate - rows.truth
        found["bias"] = formulas.mean(error)
        found["mse"] = formulas.mean(error**2)
        found["rmse"] = formulas.root_mean_square(error, jackknife=formulas.mcse == "jackknife")
        if 0 in rows.truth:
            found["relative_bias"] = Measure(note="the truth is 0")
        else:
            found["relative_bias"] = formulas.mean(error / rows.truth)

    if rows.se is None:
        found |= dict.fromkeys(["model_se", "model_se_error"], _NO_SE)
    else:
        se_of_successes = np.where(np.isnan(rows.estimate), np.nan, rows.se)
        found["model_se"] = formulas.root_mean_square(se_of_successes)
        found["model_se_error"] = formulas.model_se_error(centred, rows.se)
    return found


def _interval_measures(
    formulas: MeasureFormulas, rows: Columns, centre: FloatArray | None, null: float
) -> dict[str, Measure]:
    """Measure the intervals and tests. A p-value takes precedence over the limits."""
    names = ["coverage", "bias_eliminated_coverage", "interval_width", "rejection"]
    found = dict.fromkeys(names, _NO_LIMITS)
    lower, upper = rows.lower, rows.upper
    if lower is not None and upper is not None:
        has_limits = ~(np.isnan(lower) | np.isnan(upper))
        found["interval_width"] = formulas.mean(upper - lower)
        found["rejection"] = formulas.share(((lower > null) | (upper < null))[has_limits])
        if rows.truth is None:
            found["coverage"] = _NO_TRUTH
        else:
            found["coverage"] = formulas.coverage(lower, upper, rows.truth)

        # Covering the method's own mean in place of the truth takes the bias out.
        centred = np.where(has_limits, _centred(rows.estimate, centre), np.nan)
        own_mean = np.full(len(centred), formulas.mean(centred).value)
        if centre is not None:
            own_mean += centre
        found["bias_eliminated_coverage"] = formulas.coverage(lower, upper, own_mean)

    if rows.p_value is not None and not np.isnan(rows.p_value).all():
        alpha = round(1 - formulas.level, 12)  # Or 1 - 0.9 would fall short of a p-value of 0.1.
        found["rejection"] = formulas.share(rows.p_value[~np.isnan(rows.p_value)] <= alpha)
    return found


def _gain(formulas: MeasureFormulas, rows: Columns, reference: Columns | None) -> Measure:
    """Measure the gain in precision over the reference, on the replicates that both have."""
    if reference is None:
        return Measure(note="the reference has no rows in this cell")
    rows, reference = pair(rows, reference)
    centre = _varying_truth(rows)
    return formulas.precision_gain(
        _centred(rows.estimate, centre), _centred(reference.estimate, centre)
    )


class MeasureFormulas:
    """The measures at one confidence level and one choice of errors."""

    def __init__(self, level: float, seed: int, mcse: str) -> None:
        self.level = level
        self.seed = seed
        self.mcse = mcse

    def mean(self, values: FloatArray) -> Measure:
        """Estimate a mean, whose error is SD / sqrt(n)."""
        (x,) = _present(values)
        if np.count_nonzero(np.isinf(x)):
            return _unbounded(x)
        if len(x) < 2:
            return _too_few(x)
        return self._t(_mean(x), _sd(x) / math.sqrt(len(x)), len(x), strong_skewness(x))

    def root_mean_square(self, values: FloatArray, *, jackknife: bool = False) -> Measure:
        """Estimate the root of a mean square, with an error by the delta method or jackknife."""
        (x,) = _present(values)
        n = len(x)
        squares = x**2
        if np.isinf(squares).any():
            return _unbounded(squares)
        if n < 2:
            return _too_few(np.abs(x))
        root = math.sqrt(_mean(squares))
        spread = _sd(squares)
        mcse = spread / math.sqrt(n) / (2 * root) if spread else 0.0
        if jackknife and spread:
            return self._jackknife(root, np.sqrt((squares.sum() - squares) / (n - 1)))
        return self._t(root, mcse, n, strong_skewness(squares))

    def empirical_se(self, values: FloatArray) -> Measure:
        """Estimate the standard deviation of the estimates."""
        (x,) = _present(values)
        n = len(x)
        least = 3 if self.mcse == "jackknife" else 2
        if n < least:
            return Measure(n=n, note=_needs(n, least))
        sd = _sd(x)
        if sd and self._takes_jackknife(x):
            return self._jackknife(sd, np.sqrt(_variances_without_each(x)))
        return self._t(sd, sd / math.sqrt(2 * (n - 1)), n)

    def model_se_error(self, values: FloatArray, errors: FloatArray) -> Measure:
        """Estimate by how many per cent the method's standard errors exceed the empirical one."""
        x, s = _present(values, errors)
        n = len(x)
        if n < 3:
            return Measure(n=n, note=_needs(n, 3))
        sd = _sd(x)
        if sd == 0:
            return Measure(n=n, note="the empirical SE is 0")
        if np.isinf(s).any():
            return _unbounded(s)
        variance = _mean(s**2)
        ratio = math.sqrt(variance) / sd

        # The squared relative errors of the model SE and of the empirical SE add up.
        of_model = (_sd(s**2) / variance) ** 2 / (4 * n) if variance else 0.0
        mcse = ratio * math.sqrt(of_model + 1 / (2 * (n - 1)))
        if self._takes_jackknife(x) and (rest := _variances_without_each(x)).all():
            ratios = np.sqrt((np.sum(s**2) - s**2) / (n - 1) / rest)
            return self._jackknife(100 * (ratio - 1), 100 * ratios)
        return self._t(100 * (ratio - 1), 100 * mcse, n)

    def precision_gain(self, values: FloatArray, reference: FloatArray) -> Measure:
        """Estimate by how many per cent 1 / variance exceeds the reference's, on paired rows."""
        x, y = _present(values, reference)
        n = len(x)
        if n < 3:
            return Measure(n=n, note="fewer than 3 replicates are shared with the reference")
        if np.array_equal(x, y):
            return Measure(0.0, 0.0, n, 0.0, 0.0, note="equal to the reference")
        sd_x, sd_y = _sd(x), _sd(y)
        if not (sd_x and sd_y):
            return Measure(n=n, note="an empirical SE is 0")
        gain = (sd_y / sd_x) ** 2
        correlation = float(((x - _mean(x)) / sd_x * (y - _mean(y)) / sd_y).sum()) / (n - 1)
        mcse = 2 * gain * math.sqrt(max(1 - correlation * correlation, 0) / (n - 1))
        if self._takes_jackknife(x, y) and (rest := _variances_without_each(x)).all():
            return self._jackknife(100 * (gain - 1), 100 * _variances_without_each(y) / rest)
        return self._t(100 * (gain - 1), 100 * mcse, n)

    def share(self, hits: BoolArray) -> Measure:
        """Estimate a probability, with Wilson's interval."""
        n = len(hits)
        if not n:
            return Measure(note=_needs(0, 1))
        found = wilson_interval(int(np.count_nonzero(hits)), n, self.level)
        note = ""
        if found.degenerate:
            note = f"at a bound: Wilson {found.lower:.4g} to {found.upper:.4g}"
        return Measure(found.value, found.mcse, n, found.lower, found.upper, "wilson", note)

    def rate(self, flags: FloatArray) -> Measure:
        """Estimate how often a flag is set, among the rows that have one."""
        return self.share(_present(flags)[0] == 1)

    def coverage(self, lower: FloatArray, upper: FloatArray, target: FloatArray) -> Measure:
        """Estimate how often the limits hold the target."""
        rows = ~(np.isnan(lower) | np.isnan(upper) | np.isnan(target))
        return self.share(((lower <= target) & (target <= upper))[rows])

    def quantile(self, values: FloatArray, q: float) -> Measure:
        """Estimate a quantile, with a bootstrap error."""
        x = np.sort(_present(values)[0])
        if len(x) < 2:
            return _too_few(x)
        draws = resampled_quantiles(x, q, self.seed)
        return self._percentile(float(sorted_quantile(x, q)), draws, len(x))

    def statistic(self, values: FloatArray, function: Callable[[FloatArray], float]) -> Measure:
        """Estimate any function of the values, with a bootstrap error."""
        (x,) = _present(values)
        if len(x) < 2:
            return _too_few(np.array([function(x.copy())] if len(x) else []))
        blocks = resampled_rows(len(x), N_RESAMPLES, self.seed)
        draws = np.array([function(sample) for rows in blocks for sample in x[rows]], dtype=float)
        value = float(function(x.copy()))
        if not np.isfinite(draws).all():
            return Measure(value, n=len(x), note="the statistic is undefined on some resamples")
        return self._percentile(value, draws, len(x))

    def _takes_jackknife(self, *estimates: FloatArray) -> bool:
        """The formulas for a spread assume normal estimates, and are too small for heavy tails."""
        if self.mcse == "auto":
            return any(map(_has_heavy_tails, estimates))
        return self.mcse == "jackknife"

    def _jackknife(self, value: float, left_out: FloatArray) -> Measure:
        mcse = float(jackknife_error(left_out))
        return self._t(value, mcse, len(left_out), -strong_skewness(left_out))

    def _t(self, value: float, mcse: float, n: int, skewness: float = 0.0) -> Measure:
        below, above = t_reach(n, self.level, skewness)
        limits = value - below * mcse, value + above * mcse
        rule = "skewed t" if skewness else "t"
        return Measure(value, mcse, n, *limits, rule, "" if mcse else _NO_SPREAD)

    def _percentile(self, value: float, draws: FloatArray, n: int) -> Measure:
        ordered = np.sort(draws)
        tail = (1 - self.level) / 2
        lower = sorted_quantile(ordered, tail)
        upper = sorted_quantile(ordered, 1 - tail)
        mcse = _sd(draws)
        return Measure(value, mcse, n, lower, upper, "bootstrap", "" if mcse else _NO_SPREAD)


def is_wild(values: FloatArray) -> BoolArray:
    """Tell which values lie very far from the rest. Few or mostly equal values have none."""
    x = np.sort(values[np.isfinite(values)])
    if len(x) < 10 or not (spread := x[3 * len(x) // 4] - x[len(x) // 4]):
        return np.zeros(len(values), dtype=bool)
    return np.asarray(np.abs(values - x[len(x) // 2]) > WILD_RANGES * spread)


# A table may have thousands of short groups, on which np.mean and np.std are mostly overhead.
def _present(*columns: FloatArray) -> Sequence[FloatArray]:
    missing = reduce(np.logical_or, map(np.isnan, columns))
    return [column[~missing] for column in columns] if np.count_nonzero(missing) else columns


def _mean(x: FloatArray) -> float:
    return float(x[0] + np.add.reduce(x - x[0]) / len(x))


def _sd(x: FloatArray) -> float:
    centred = x - x[0]  # The shift makes it exactly 0 for constant values.
    centred -= np.add.reduce(centred) / len(x)
    return math.sqrt(np.add.reduce(centred * centred) / (len(x) - 1))


def _has_heavy_tails(x: FloatArray) -> bool:
    """Tell whether values that vary have an excess kurtosis that matters, and is no mere chance."""
    centred = x - _mean(x)
    squares = (centred / np.abs(centred).max()) ** 2
    kurtosis = len(x) * (squares @ squares) / np.add.reduce(squares) ** 2
    return bool(kurtosis - 3 > max(_HEAVY_TAILS, 3 * math.sqrt(24 / len(x))))


def _variances_without_each(x: FloatArray) -> FloatArray:
    """Return the n leave-one-out variances, taking what is mere rounding as 0."""
    n = len(x)
    squares = (x - _mean(x)) ** 2
    rest = squares.sum() - squares * n / (n - 1)
    return np.where(rest > 1e-14 * squares.sum(), rest, 0.0) / (n - 2)


def _unbounded(x: FloatArray) -> Measure:
    """Leaving infinite values out would flatter the method that gave them."""
    infinite = x[np.isinf(x)]
    note = f"unbounded: {len(infinite)} values are infinite"
    return Measure(sum(set(infinite.tolist())), n=len(x), note=note)


def _too_few(x: FloatArray) -> Measure:
    if len(x):
        return Measure(float(x[0]), n=1, note="one replicate gives no error")
    return Measure(note=_needs(0, 1))


def _needs(n: int, least: int) -> str:
    return f"needs at least {least} replicates" if n else "no usable replicates"
