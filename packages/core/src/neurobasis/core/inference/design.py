"""From a formula and a table to the columns of a linear model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.checks import listing
from neurobasis.core.tables import find_column, name_key, numeric_column
from neurobasis.core.tables.cells import is_number
from neurobasis.core.typing import FloatArray

if TYPE_CHECKING:
    from formulaic import SimpleFormula

INTERCEPT = "1"
# Among words, more distinct numbers than this are a quantity, such as ages beside "unknown".
_MOST_NUMBERED_LEVELS = 4


@dataclass(frozen=True)
class Design:
    """The columns of a linear model, sorted by their part in the test of one term.

    Attributes
    ----------
    term : str
        The tested term, as formulaic spells it.
    effects : list of str
        What the coefficient of each tested column means.
    tested, nuisance, interactions : ndarray of shape (rows, columns)
        The term's own columns, those of the terms that are held constant, and those of the
        terms that contain it. Every term contains the intercept.
    """

    term: str
    effects: list[str]
    tested: FloatArray
    nuisance: FloatArray
    interactions: FloatArray

    def columns(self) -> FloatArray:
        """Return the whole design matrix."""
        return np.hstack([self.tested, self.nuisance, self.interactions])


def formula_terms(formula: str) -> list[str]:
    """List the terms of a formula that :func:`group_test` can be asked about.

    Parameters
    ----------
    formula : str
        The predictors, in formulaic's language.

    Returns
    -------
    list of str
        Its terms without the intercept, or ``"1"`` for the mean alone.

    Examples
    --------
    >>> formula_terms("arm * session")
    ['arm', 'session', 'arm:session']
    """
    return [str(term) for term in _parse(formula) if str(term) != INTERCEPT] or [INTERCEPT]


def build_design(table: pd.DataFrame, formula: str, term: str | None) -> Design:
    """Evaluate a formula on a table, in which numbers are covariates and text is a factor."""
    parsed = _parse(formula)
    factors = {str(each): {str(f) for f in each.factors} - {INTERCEPT} for each in parsed}
    chosen = _choose_term(factors, term, formula)
    variables = _variables(table, parsed)
    matrix = _evaluate(parsed, variables, formula)
    columns = np.asarray(matrix, dtype=float)

    # Sort the columns by their relation to the tested term.
    tested: list[int] = []
    nuisance: list[int] = []
    interactions: list[int] = []
    for each, positions in matrix.model_spec.term_indices.items():
        if str(each) == chosen:
            tested += positions
        elif factors[str(each)] > factors[chosen]:
            interactions += positions
        else:
            nuisance += positions
    names = matrix.model_spec.column_names
    return Design(
        term=chosen,
        effects=[_describe_effect(names[position], chosen, variables) for position in tested],
        tested=columns[:, tested],
        nuisance=columns[:, nuisance],
        interactions=columns[:, interactions],
    )


def formula_columns(
    table: pd.DataFrame, formula: str, new: pd.DataFrame | None = None
) -> dict[str, pd.DataFrame]:
    """Evaluate the terms of a formula as :func:`group_test` does, leaving out the intercept.

    Parameters
    ----------
    table : DataFrame
        The predictors. A column of numbers is a covariate, and one of text is a factor.
    formula : str
        The terms, such as ``"arm + age"``, in formulaic's language.
    new : DataFrame, optional
        Other rows to evaluate, with the levels and transforms that `table` gives.

    Returns
    -------
    dict of DataFrame
        Each term's columns, named by what their coefficients mean.

    Examples
    --------
    >>> formula_columns(pd.DataFrame({"arm": ["control", "drug"]}), "arm")["arm"]
       arm: drug minus control
    0                      0.0
    1                      1.0
    """
    parsed = _parse(formula)
    variables = _variables(table, parsed)
    matrix = _evaluate(parsed, variables, formula)
    spec = matrix.model_spec
    if new is not None:
        others = _variables(new, parsed, like=variables)
        for name in variables.select_dtypes("category"):
            unknown = set(others[name]) - set(variables[name])
            if unknown:
                raise ValueError(
                    f"The column {name!r} holds {unknown.pop()!r}, but its levels are "
                    f"{list(variables[name].cat.categories)}. Use one of those."
                )
        matrix = _evaluate(spec, others, formula)
    columns = np.asarray(matrix, dtype=float)
    return {
        str(term): pd.DataFrame(
            columns[:, positions],
            columns=[
                _describe_effect(spec.column_names[i], str(term), variables) for i in positions
            ],
        )
        for term, positions in spec.term_indices.items()
        if str(term) != INTERCEPT
    }


def formula_variables(formula: str) -> list[str]:
    """Name the columns that a formula needs.

    Parameters
    ----------
    formula : str
        The terms, in formulaic's language.

    Returns
    -------
    list of str
        In alphabetical order.

    Examples
    --------
    >>> formula_variables("arm * age + C(site)")
    ['age', 'arm', 'site']
    """
    return sorted(map(str, _parse(formula).required_variables))


def _evaluate(terms: Any, variables: pd.DataFrame, formula: str) -> Any:
    """Return the model matrix of a parsed formula, or of an earlier matrix's specification."""
    from formulaic.errors import FormulaicError

    try:
        matrix = terms.get_model_matrix(variables, na_action="raise", context={})
    except (FormulaicError, ValueError) as error:
        raise ValueError(f"The formula {formula!r} cannot be evaluated: {error}") from error
    if not np.isfinite(np.asarray(matrix, dtype=float)).all():
        raise ValueError(f"The formula {formula!r} gives infinite values; check its columns.")
    return matrix


def _parse(formula: str) -> SimpleFormula:
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'arm + age'; found {formula!r}.")
    try:
        parsed = Formula(formula)
    except FormulaicError as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"The formula {formula!r} cannot be read: {cause}") from error
    if not isinstance(parsed, SimpleFormula):
        raise ValueError(
            f"formula must list the predictors alone, as in 'arm + age'; found {formula!r}. "
            "Repeated measures are named with within=."
        )
    return parsed


def _choose_term(factors: dict[str, set[str]], term: str | None, formula: str) -> str:
    predictors = [name for name in factors if name != INTERCEPT]
    if term is None:
        candidates = predictors or list(factors)
    elif term in (INTERCEPT, "Intercept"):
        candidates = [name for name in factors if name == INTERCEPT]
    else:
        wanted = {part.strip(" `") for part in str(term).split(":")}
        candidates = [name for name in predictors if name == term or factors[name] == wanted]
    if len(candidates) != 1:
        raise ValueError(
            f"term must name one term of the formula {formula!r}: "
            f"{', '.join(map(repr, factors))}; found {term!r}."
        )
    return candidates[0]


def _variables(
    table: pd.DataFrame, formula: SimpleFormula, like: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return the columns that a formula uses as floats and factors, or as `like` has them."""
    variables = pd.DataFrame(index=range(len(table)))
    for name in sorted(map(str, formula.required_variables)):
        if name_key(name) not in map(name_key, table.columns):
            listed = listing([repr(each) for each in table.columns], 20) or "none"
            raise ValueError(f"The formula names {name!r}, but the table's columns are {listed}.")
        column = table[find_column(table, name)].reset_index(drop=True).infer_objects()
        if column.isna().any():
            rows = ", ".join(map(str, table.index[column.isna().to_numpy()][:5]))
            raise ValueError(
                f"The column {name!r} has {column.isna().sum()} missing values (rows {rows}). "
                "Fill them in, or leave those rows out of both the table and the values."
            )
        if pd.api.types.is_numeric_dtype(column):
            variables[name] = column.astype(float)
            continue
        factor = column.astype("category").cat.remove_unused_categories()
        _check_levels(name, factor.cat.categories)
        if like is None:
            was_mixed = name_key(name) in map(name_key, table.attrs.get("mixed", ()))
            is_covariate = _holds_quantities(column, was_mixed=was_mixed)
        else:
            is_covariate = like[name].dtype == float
        if is_covariate:
            variables[name] = numeric_column(table, name)  # It names a cell that is no number.
        else:
            variables[name] = factor
    return variables


def _holds_quantities(column: pd.Series, *, was_mixed: bool) -> bool:
    """Tell numbers that a decimal comma or a stray word has made text, from a factor's levels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    counts = column.astype(str).str.strip().value_counts()
    is_numeric = np.array([is_number(level) for level in counts.index], dtype=bool)
    numbers, words = counts[is_numeric], counts[~is_numeric]
    many = len(numbers) > _MOST_NUMBERED_LEVELS
    if words.empty:  # In a file, the stray word may have stood in a row that was left out since.
        return (was_mixed and many) or any("," in number for number in numbers.index)
    # Doses such as 10, 20 and placebo are a factor: they are few, and each has several rows.
    are_classes = not many and words.min() > 1
    return bool(numbers.sum() > words.sum() and not are_classes)


def _check_levels(name: str, levels: pd.Index) -> None:
    """Refuse a factor that looks mistyped, or like numbers with a gap."""
    spellings = pd.Index([name_key(level).rstrip(".") for level in levels], dtype=object)
    if spellings.has_duplicates:
        alike = ", ".join(map(repr, levels[spellings.duplicated(keep=False)]))
        raise ValueError(
            f"The column {name!r} has levels that differ only in case, spaces or a full stop: "
            f"{alike}. Spell them alike, or give them distinct names."
        )
    gaps = spellings.isin(["", "n/a", "na", "nan"])
    if gaps.any() and pd.to_numeric(spellings[~gaps], errors="coerce").notna().all():
        raise ValueError(
            f"The column {name!r} holds numbers as text, and the gap {levels[gaps][0]!r}. "
            "Convert it to numbers, and fill the gap or leave that row out."
        )


def _describe_effect(column: str, term: str, variables: pd.DataFrame) -> str:
    """Say which way a factor's contrast points: 'arm[T.b]' becomes 'arm: b minus a'."""
    if term == INTERCEPT:
        return "mean"
    name = term[2:-1] if term.startswith("C(") else term
    if name not in variables or not column.startswith(f"{term}[T."):
        return column
    level = column.removeprefix(f"{term}[T.").removesuffix("]")
    reference = variables[name].astype("category").cat.categories[0]
    if variables[name].dtype == float:  # C() has made a factor of codes such as 0, 1 and 2.
        level, reference = f"{float(level):.15g}", f"{reference:.15g}"
    return f"{name}: {level} minus {reference}"
