"""A table of estimates: its columns found by name, checked, and split by cell and method."""

from __future__ import annotations

import copy
import numbers
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from neurobasis.core.checks import check_number
from neurobasis.core.tables import (
    TableLike,
    find_column,
    is_frame,
    label_column,
    numeric_column,
    read_table,
)
from neurobasis.core.typing import BoolArray, FloatArray

from .._math.intervals import check_level
from .._math.performance import Columns
from .design import as_names, describe

_FLAGS = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "ok", "converged"], 1.0),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "not converged", "not_converged"], 0.0),
    **dict.fromkeys(["", "na", "n/a", "nan", "none", "<na>"], np.nan),
}
#: Each argument of `performance`, with its usual names. A bare "p" may be a proportion or a size.
NAMES = {
    "se": "se std_err stderr std_error standard_error bse",
    "lower": "lower ci_lower ci_low ci_lo lower_ci conf_low lcl lower_limit lower_bound 0_025",
    "upper": "upper ci_upper ci_high ci_hi upper_ci conf_high ucl upper_limit upper_bound 0_975",
    "df": "df dof",
    "p_value": "p_value pvalue p_val pval p_values pvalues",
    "reject": "reject rejected significant",
    "converged": "converged",
}
TESTS = ("p_value", "reject")
#: The names of an output that holds both limits, alone or with its estimate's name.
_INTERVAL = re.compile(r"(?<![^_])(ci|conf_?int|confidence_interval)(?![^_])")


def are_flags(values: Iterable[object]) -> bool:
    """Tell whether `as_flags` can read all these values."""
    return all(str(value).strip().lower() in _FLAGS for value in values)


def as_flags(column: pd.Series) -> FloatArray:
    """Read Booleans, however they are spelled, as 1 and 0, with NaN where one is missing."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    words = [str(value).strip().lower() for value in values]
    if unknown := [word for word in words if word not in _FLAGS]:
        raise ValueError(f"{column.name!r} must be true or false; found {unknown[0]!r}.")
    return np.asarray(np.take([_FLAGS[word] for word in words], codes))


def read_estimates(
    source: TableLike, labels: list[str], by: str | Iterable[str] | None
) -> pd.DataFrame:
    """Read a table, keeping as spelled its `labels` and any factor with levels like 1.1 and 1.10.

    Other factors of numbers stay numbers, so that their levels sort and plot as such.
    """
    table = read_table(source, text=labels)
    factors = [find_column(table, name) for name in as_names(by)]
    fractional = [name for name in factors if table[name].dtype.kind == "f"]
    if fractional and not is_frame(source):
        spelled = read_table(source, text=fractional)
        for name in fractional:
            # A program writes 1.0 for 1 once its column has a gap.
            levels = spelled[name].replace(r"[.,]0$", "", regex=True)
            if levels[table[name].notna()].nunique() > table[name].nunique():
                table[name] = levels
    return table


class Estimates:
    """A table of estimates, with the arguments of :func:`performance` that name its columns."""

    def __init__(
        self,
        table: TableLike,
        estimate: str | None = "estimate",
        se: str | None = None,
        truth: float | str | None = None,
        method: str | Iterable[str] | None = "method",
        replicate: str | None = "replicate",
        by: str | Iterable[str] | None = None,
        *,
        lower: str | None = None,
        upper: str | None = None,
        df: float | str | None = None,
        p_value: str | None = None,
        reject: str | None = None,
        converged: str | None = None,
        losses: str | Iterable[str] | None = None,
        level: float = 0.95,
    ) -> None:
        by = as_names(by)
        self.table = table = read_estimates(table, as_names(method) + as_names(replicate), by)
        self.level = check_level(level)
        if table.empty:
            raise ValueError("table has no rows. Give one for each replicate and method.")
        if (lower is None) != (upper is None):
            raise ValueError("Give both lower and upper, or neither.")
        self.by = list(dict.fromkeys(find_column(table, name) for name in by))
        self.losses = as_names(losses)
        self.estimate = estimate
        #: The columns of the methods' own tests.
        self.test_columns = [name for name in (p_value, reject) if name is not None]

        # Number the methods as they come, and the replicates in sorted order.
        labels, *more = (
            map(self._labels, as_names(method)) if method else [np.full(len(table), "all")]
        )
        for part in more:
            labels = labels.astype(str).astype(object) + " / " + part.astype(str).astype(object)
        self._method, methods = pd.factorize(labels)
        self.methods = methods.tolist()
        self.paired = replicate is not None
        order = np.arange(len(table))
        self.replicates = order
        if replicate is not None:
            order, self.replicates = pd.factorize(self._labels(replicate), sort=True)

        estimates = self._numbers(estimate)
        estimates[np.isinf(estimates)] = np.nan
        self.rates = {name for name in (estimate, *self.losses) if name and self._is_boolean(name)}
        errors = None
        if se is not None:
            errors = self._numbers(se)
            self._refuse(errors < 0, f"the standard error {se!r} is negative")

        low, high, self.intervals = self._limits(estimates, errors, lower, upper, df)
        p_values, self.tests = self._tests(p_value, reject)
        truths = None
        if truth is not None:
            truths = self._number_or_column("truth", truth)
            self._refuse(np.isinf(truths), "the truth is infinite")

        # A row fails if it has no estimate or, from a pure test, neither limits nor a p-value.
        answers = [values for values in (low, high, p_values) if values is not None]
        is_mute = np.isnan(np.reshape(answers, (-1, len(table)))).all(axis=0)
        failed = np.where(self._gives(estimates)[self._method], np.isnan(estimates), is_mute)
        self.n_failures = int(failed.sum())
        for values in answers:
            values[failed] = np.nan

        by_loss = np.reshape([self._numbers(name) for name in self.losses], (-1, len(table))).T
        self._columns = self._unfiltered = Columns(
            order, estimates, truths, errors, low, high, p_values, by_loss, failed, None
        )
        self.n_unconverged = 0
        if converged is not None:
            flags = as_flags(table[find_column(table, converged)])
            self.n_unconverged = int(np.sum(flags == 0))
            self._columns = _without_unconverged(self._unfiltered, flags)

    def with_unconverged(self) -> Estimates:
        """Return the same estimates, without regard to convergence."""
        other = copy.copy(self)
        other._columns = self._unfiltered
        other.n_unconverged = 0
        return other

    def groups(self) -> Iterator[tuple[dict[str, Any], dict[Any, Columns]]]:
        """Yield each cell with its methods' rows, sorted by replicate."""
        # Number the cells as they come, one factor at a time, so that the codes stay small.
        factors = {name: self._levels(name) for name in self.by}
        cell = np.zeros(len(self.table), dtype=np.int64)
        for values in factors.values():
            codes, levels = pd.factorize(values, use_na_sentinel=False)
            cell = pd.factorize(cell * len(levels) + codes)[0]

        # Sort the rows, and cut them wherever the cell changes, and then the method.
        order = np.lexsort((self._columns.replicate, self._method, cell))
        for rows in np.split(order, np.flatnonzero(np.diff(cell[order])) + 1):
            where = {name: values[rows[0]] for name, values in factors.items()}
            methods = {}
            for own in np.split(rows, np.flatnonzero(np.diff(self._method[rows])) + 1):
                name = self.methods[self._method[own[0]]]
                columns = self._columns.take(own)
                twice = np.flatnonzero(np.diff(columns.replicate) == 0)
                if len(twice):
                    raise ValueError(
                        f"Replicate {self.replicates[columns.replicate[twice[0]]]} occurs twice "
                        f"for {describe(where | {'method': name})}. Name the columns that tell "
                        "such rows apart in by, or remove the duplicates."
                    )
                methods[name] = columns
            yield where, methods

    def method_named(self, argument: str, name: Any) -> Any:
        """Find a method by its label, which a command line gives as text."""
        for method in self.methods:
            if str(method) == str(name):
                return method
        raise ValueError(f"{argument} must be one of the methods {self.methods}; found {name!r}.")

    def _limits(
        self,
        estimates: FloatArray,
        errors: FloatArray | None,
        lower: str | None,
        upper: str | None,
        df: float | str | None,
    ) -> tuple[FloatArray | None, FloatArray | None, list[str]]:
        """Return each method's own limits, or else t limits, or else normal ones; and say which."""
        sources = np.full(len(self.methods), "none", dtype=object)
        if errors is None and lower is None:
            return None, None, list(sources)
        low, high = self._numbers(lower), self._numbers(upper)
        self._refuse(low > high, f"the limit {lower!r} is above {upper!r}")
        has_own = self._gives(low) | self._gives(high)
        if errors is not None:
            share = (1 + self.level) / 2
            degrees = self._numbers(None) if df is None else self._number_or_column("df", df)
            self._refuse(degrees <= 0, "df is not positive")
            has_df = self._gives(degrees)
            critical = np.full(len(errors), ndtri(share))
            by_t = (has_df & ~has_own)[self._method]
            critical[by_t] = stdtrit(degrees[by_t], share)
            low = np.where(has_own[self._method], low, estimates - critical * errors)
            high = np.where(has_own[self._method], high, estimates + critical * errors)
            sources[self._gives(errors)] = "normal, from the standard error"
            sources[self._gives(errors) & has_df] = f"t, with degrees of freedom {df}"
        sources[has_own] = f"its own, {lower} to {upper}"
        return low, high, list(sources)

    def _tests(
        self, p_value: str | None, reject: str | None
    ) -> tuple[FloatArray | None, list[str]]:
        """Return each method's decisions, as p-values of 0 and 1, or else its p-values."""
        sources = np.full(len(self.methods), "its interval", dtype=object)
        sources[np.array(self.intervals) == "none"] = "none"
        if p_value is None and reject is None:
            return None, list(sources)
        p_values = self._numbers(p_value)
        self._refuse((p_values < 0) | (p_values > 1), f"the p-value {p_value!r} is outside 0 to 1")
        sources[self._gives(p_values)] = f"its own, {p_value} at most {1 - self.level:.6g}"
        if reject is not None:
            decisions = 1 - as_flags(self.table[find_column(self.table, reject)])
            p_values = np.where(self._gives(decisions)[self._method], decisions, p_values)
            sources[self._gives(decisions)] = f"its own, {reject}"
        return p_values, list(sources)

    def _gives(self, values: FloatArray) -> BoolArray:
        """Tell for each method whether it has a value in any row."""
        return np.bincount(self._method[~np.isnan(values)], minlength=len(self.methods)) > 0

    def _is_boolean(self, name: str) -> bool:
        column = self.table[find_column(self.table, name)]
        if column.dtype.kind != "O":
            return bool(column.dtype.kind == "b")
        return {str(each).strip().lower() for each in column.dropna().unique()} <= {"true", "false"}

    def _labels(self, name: str) -> Any:
        if "source" in self.table.attrs:
            return label_column(self.table, name)
        labels = self.table[find_column(self.table, name)]
        self._refuse(labels.isna().to_numpy(), f"{name!r} is missing")
        return labels.to_numpy()

    def _levels(self, name: str) -> Any:
        if "source" in self.table.attrs and self.table[name].dtype.kind not in "biuf":
            return label_column(self.table, name, allow_missing=True)
        return self.table[name].to_numpy()

    def _numbers(self, name: str | None) -> FloatArray:
        if name is None:
            return np.full(len(self.table), np.nan)
        column = self.table[find_column(self.table, name)]
        if self._is_boolean(name):
            return as_flags(column)
        if column.dtype.kind == "f":  # Infinite estimates are failures; infinite limits are valid.
            return np.array(column.to_numpy(float, na_value=np.nan))
        return numeric_column(self.table, name, allow_missing=True)

    def _number_or_column(self, argument: str, value: float | str) -> FloatArray:
        if isinstance(value, numbers.Real):
            return np.full(len(self.table), check_number(argument, value))
        if not isinstance(value, str):
            raise TypeError(f"{argument} must be a number or a column's name; found {value!r:.40}.")
        return self._numbers(value)

    def _refuse(self, wrong: Any, problem: str) -> None:
        if wrong.any():
            unit = "line" if self.table.index.name == "line" else "row"
            raise ValueError(
                f"In {unit} {self.table.index[wrong.argmax()]}, {problem}. Correct it."
            )


def _without_unconverged(columns: Columns, flags: FloatArray) -> Columns:
    """Count the rows that did not converge, and leave them out of every other measure."""
    blanked = {}
    for name in ("estimate", "lower", "upper", "p_value", "losses"):
        if (values := getattr(columns, name)) is not None:
            blanked[name] = values.copy()
            blanked[name][flags == 0] = np.nan
    return columns._replace(**blanked, failed=columns.failed & (flags != 0), converged=flags)


def labelled(cell: dict[str, Any], taken: Iterable[str]) -> dict[str, Any]:
    """Put ``by_`` before the factors whose names, such as ``n``, a summary uses itself."""
    return {f"by_{name}" if name in taken else name: level for name, level in cell.items()}


def companions(estimate: str | None, columns: Iterable[str], *, plain: bool) -> dict[str, str]:
    """Find columns such as ``b_se`` or ``se_b`` by their role, or else with `plain` ``se``."""
    spelled = {_key(column): column for column in columns if column != estimate}
    forms = [] if estimate is None else [f"{_key(estimate)}_{{}}", f"{{}}_{_key(estimate)}"]
    found = {}
    for role, names in NAMES.items():
        # A fit converges or not for all its estimates.
        own_forms = [*forms, "{}"] if plain or role == "converged" else forms
        keys = (form.format(name) for form in own_forms for name in names.split())
        if key := next((key for key in keys if key in spelled), None):
            found[role] = spelled[key]
    return found


def limit_names(name: str) -> list[str]:
    """Name the limits in an interval such as ``ci`` or ``b_conf_int``. Other outputs have none."""
    if not _INTERVAL.search(_key(name)):
        return []
    return [_INTERVAL.sub(f"ci_{side}", _key(name), count=1) for side in ("lower", "upper")]


def role_in_test(name: str) -> str | None:
    """Tell whether a name, such as ``wald_p_value``, is that of a p-value or of a decision."""
    for role in TESTS:
        if any(f"_{_key(name)}".endswith(f"_{each}") for each in NAMES[role].split()):
            return role
    return None


def _key(name: object) -> str:
    """Spell a name plainly, also a header of statsmodels or R such as ``[0.025`` or ``P>|t|``."""
    text = re.sub(r"pr?\(?>\|[tz]\|\)?", "p_value", str(name).lower())
    return re.sub(r"\W+", "_", text).strip("_")
