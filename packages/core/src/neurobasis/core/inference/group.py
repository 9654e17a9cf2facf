"""The one test of a group's measures: check the arguments, permute, and tabulate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import (
    check_choice,
    check_integer,
    check_number,
    label_codes,
    listing,
    real_array,
)
from neurobasis.core.plotting import get_axes
from neurobasis.core.seeds import as_generator
from neurobasis.core.tables.reading import is_frame, to_pandas
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, IntArray, PathLike, RandomStateLike

from .design import INTERCEPT, build_design
from .freedman_lane import freedman_lane
from .hypothesis import build_hypothesis
from .p_values import fdr_p_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.core.images import ImageSpace

_SIGNS = {"two-sided": 0, "greater": 1, "less": -1}


def group_test(
    values: ArrayLike,
    table: Any = None,
    formula: str = "1",
    term: str | None = None,
    within: str | ArrayLike | None = None,
    n_permutations: int = 9999,
    random_state: RandomStateLike = 0,
    *,
    alternative: str = "two-sided",
    rotate: bool = False,
    progress: bool = True,
) -> GroupTestResult:
    """Test one term of a linear model on many measures at once, by permutation.

    The residuals of the model without the term are permuted (Freedman and Lane, 1983). To test
    the mean, or a change within subjects, the signs of each subject's residuals are flipped,
    which assumes that they are symmetric. Signs are also flipped where the size of the errors
    changes with the term, as when patients vary more than controls. The family-wise error is
    controlled by the maximum statistic, and the false discovery rate by Benjamini and Hochberg's
    method.

    Parameters
    ----------
    values : array or DataFrame of shape (rows, measures)
        A row for each subject, or for each session or condition of a subject. A measure that
        has a missing value, or does not vary, is not tested and gets NaN.
    table : DataFrame, optional
        The predictors, a row for each row of `values`. If both have the same row labels, rows
        are matched by label, as they are if a column of the table holds those labels.
        A column of numbers is a covariate, and one of text is a factor,
        whose first level (in alphabetical order, unless it is categorical) is the reference.
    formula : str, default "1"
        The predictors, such as ``"arm + age"`` or ``"arm * session"``, in formulaic's language.
        ``"1"`` is the mean alone. ``C(site)`` makes a factor of numbers.
    term : str, optional
        The term to test; needed if the formula has several. It is adjusted for the other terms,
        and averaged over its interactions. ``"1"`` is the mean at the covariates' averages.
        A table of predictors that the formula does not use at all is refused without it.
    within : str or array of shape (rows,), optional
        The column, or the labels, that say which rows come from one subject. A term that changes
        within subjects is tested on those changes, and any other on the subjects' means. Rows of
        a subject with equal predictors are averaged.
    n_permutations : int, default 9999
        The number of random draws. If there are fewer patterns of signs, each is used once.
    random_state : int, Generator or None, default 0
        Seeds the draws.
    alternative : {"two-sided", "greater", "less"}, default "two-sided"
        The direction in which a term with one coefficient is tested.
    rotate : bool, default False
        Where subjects would be permuted, turn their residuals by random rotations instead
        (Langsrud, 2005). That assumes Gaussian errors, and is then exact however few the subjects
        are. Four against four can be split in only 35 ways, so permutations seldom reach 0.05.
    progress : bool, default True
        Whether a terminal or notebook shows a progress bar.

    Returns
    -------
    GroupTestResult
        Its ``table`` has a row for each measure.

    References
    ----------
    Freedman and Lane (1983), Journal of Business & Economic Statistics 1, 292-298.

    Langsrud (2005), Statistics and Computing 15, 53-60.

    Winkler, Ridgway, Webster, Smith and Nichols (2014), NeuroImage 92, 381-397.

    Examples
    --------
    >>> people = pd.DataFrame({"arm": ["control", "drug"] * 10, "age": np.arange(20, 40)})
    >>> values = np.random.default_rng(0).normal(size=(20, 3))
    >>> values[people["arm"] == "drug", 0] += 3
    >>> test = group_test(values, people, "arm + age", term="arm")
    >>> test.effects
    ('arm: drug minus control',)
    >>> (test.table["p_corrected"] < 0.05).tolist()
    [True, False, False]
    """
    alternative = check_choice("alternative", alternative, _SIGNS)
    n_permutations = check_integer("n_permutations", n_permutations, minimum=1)
    measures, names = _measures(values)
    predictors = _predictors(table, values, len(measures))
    if isinstance(within, pd.Series) and within.index.equals(getattr(table, "index", None)):
        within = within.reindex(predictors.index)  # A column of the table moves with its rows.
    subjects = _subjects(within, predictors)

    design = build_design(predictors, formula, term)
    if term is None and design.term == INTERCEPT:
        _refuse_unused_predictors(predictors, within, subjects)
    hypothesis = build_hypothesis(design, subjects)
    if len(design.effects) > 1 and alternative != "two-sided":
        raise ValueError(
            f"The term {design.term!r} has {len(design.effects)} coefficients, so its F test has "
            "no direction. Leave alternative at 'two-sided'."
        )
    with single_threaded():  # The products are sized for one core's cache.
        outcome = freedman_lane(
            measures,
            hypothesis,
            sign=_SIGNS[alternative],
            rotate=bool(rotate),
            n_permutations=n_permutations,
            rng=as_generator(random_state),
            progress=progress,
        )

    if len(design.effects) == 1:
        columns = {"estimate": outcome.estimates[0], "t": outcome.statistic}
    else:
        columns = dict(zip(design.effects, outcome.estimates, strict=True))
        columns["F"] = outcome.statistic
    columns["p"] = outcome.p
    columns["p_corrected"] = outcome.p_corrected
    columns["q"] = fdr_p_values(outcome.p)
    return GroupTestResult(
        table=pd.DataFrame(columns, index=names),
        formula=formula,
        term=design.term,
        effects=tuple(design.effects),
        alternative=alternative,
        n_subjects=int(subjects.max()) + 1,
        within_subjects=hypothesis.within,
        permuted=outcome.permuted,
        df=hypothesis.df,
        null_maxima=outcome.null_maxima,
        rotated=bool(rotate) and outcome.permuted,
    )


def _measures(values: ArrayLike) -> tuple[FloatArray, pd.Index]:
    """Return the values as (rows, measures), and the measures' names."""
    if is_frame(values):
        frame = to_pandas(values)
        text = frame.select_dtypes(exclude=["number", "bool"]).columns
        if len(text):
            raise TypeError(f"values must hold numbers alone; move {text[0]!r} to the table.")
        return frame.to_numpy(dtype=float, na_value=np.nan), frame.columns
    array = real_array("values", values)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"values must have the shape (rows, measures); found {array.shape}.")
    array = array.reshape(len(array), -1)
    return array, pd.RangeIndex(array.shape[1], name="measure")


def _predictors(table: Any, values: ArrayLike, n_rows: int) -> pd.DataFrame:
    """Return the table with its rows in the order of the values."""
    if table is None:
        return pd.DataFrame(index=range(n_rows))
    if isinstance(table, dict):
        table = pd.DataFrame(table)
    if not is_frame(table):
        raise TypeError(f"table must be a DataFrame; found {type(table).__name__}.")
    frame = to_pandas(table)
    if len(frame) != n_rows:
        raise ValueError(f"table has {len(frame)} rows, but values has {n_rows}.")
    if not isinstance(values, pd.DataFrame | pd.Series) or values.index.equals(frame.index):
        return frame

    # Both are labelled, and differently.
    labels = values.index
    numbered = labels.equals(pd.RangeIndex(n_rows)) or frame.index.equals(pd.RangeIndex(n_rows))
    if labels.is_unique and labels.isin(frame.index).all():
        if not numbered:  # Otherwise either the labels or the positions could be meant.
            return frame.loc[labels]
    elif numbered:
        # Names of the values' rows may stand in a column of the table.
        if labels.is_unique and not pd.api.types.is_numeric_dtype(labels):
            for _, column in frame.items():
                if set(column) == set(labels):
                    return frame.iloc[pd.Index(column).get_indexer(labels)]
        return frame
    raise ValueError(
        "The rows of values and of table have different labels, or another order. Give them the "
        "same labels, or pass values.to_numpy() to match rows by position."
    )


def _subjects(within: str | ArrayLike | None, table: pd.DataFrame) -> IntArray:
    """Number the subject of each row, from 0."""
    if within is None:
        return np.arange(len(table))
    if isinstance(within, str):
        if within in table.columns:
            within = table[within]
        elif within in table.index.names:
            within = table.index.get_level_values(within)
        else:
            raise ValueError(f"within names {within!r}, which is not a column of the table.")
    return label_codes("within", within, len(table))[0]


def _refuse_unused_predictors(table: pd.DataFrame, within: Any, subjects: IntArray) -> None:
    """Refuse to test the mean by default, if the table does more than name the subjects."""
    within_column = within if isinstance(within, str) else getattr(within, "name", None)
    unused = []
    for name, column in table.items():
        is_text = not pd.api.types.is_numeric_dtype(column)
        one_each = np.array_equal(pd.factorize(column)[0], pd.factorize(subjects)[0])
        if name != within_column and not (is_text and one_each):
            unused.append(repr(name))
    if unused:
        raise ValueError(
            f"The table has the columns {listing(unused, 4)}, but the formula uses none. Give a "
            f"formula such as {unused[0]}, or the term '1' to test the mean alone."
        )


@dataclass(frozen=True, eq=False, repr=False)
class GroupTestResult(Saveable):
    """What :func:`group_test` found.

    Attributes
    ----------
    table : DataFrame
        A row for each measure: ``estimate``, ``t``, ``p``, ``p_corrected`` (for the family-wise
        error) and ``q`` (for the false discovery rate). A term with several coefficients has a
        column for each of `effects` in place of ``estimate``, and ``F`` in place of ``t``.
    formula, term : str
        The model, and the term that was tested.
    effects : tuple of str
        What each estimate means, such as ``"arm: drug minus control"``.
    alternative : str
        The direction of the test.
    n_subjects : int
        The number of independent units.
    within_subjects : bool
        Whether the term was tested on changes within subjects.
    permuted : bool
        Whether subjects were permuted. Otherwise their signs were flipped.
    df : int
        The residual degrees of freedom of t or F.
    null_maxima : ndarray of shape (draws,)
        Each draw's most extreme statistic, signed so that larger is more extreme.
    rotated : bool
        Whether rotations took the place of the permutations.
    """

    table: pd.DataFrame
    formula: str
    term: str
    effects: tuple[str, ...]
    alternative: str
    n_subjects: int
    within_subjects: bool
    permuted: bool
    df: int
    null_maxima: FloatArray
    rotated: bool

    def __repr__(self) -> str:
        n_found = (self.table["p_corrected"] <= 0.05).sum()
        return (
            f"GroupTestResult({'; '.join(self.effects)}, {self.n_subjects:,} subjects, corrected "
            f"p <= 0.05 in {n_found:,} of {len(self.table):,} measures)"
        )

    def threshold(self, alpha: float = 0.05) -> float:
        """Return the size of t or F beyond which the corrected p-value is at most `alpha`.

        Parameters
        ----------
        alpha : float, default 0.05
            The family-wise error rate.

        Returns
        -------
        float
            Infinite if there are too few draws, or subjects, to reach `alpha`.
        """
        alpha = check_number("alpha", alpha, above=0, below=1)
        n_allowed = int(alpha * (len(self.null_maxima) + 1))
        return float(np.sort(self.null_maxima)[-n_allowed]) if n_allowed else np.inf

    def summary(self) -> dict[str, object]:
        """Describe the test and count its findings.

        Returns
        -------
        dict
            Facts by name, as a report shows them.
        """
        rearranged = "permutations" if self.permuted else "sign flips"
        if self.rotated:
            rearranged = "rotations"
        return {
            "Model": self.formula,
            "Tested": "; ".join(self.effects),
            "Alternative": self.alternative,
            "Subjects": self.n_subjects,
            "Comparison": "within subjects" if self.within_subjects else "across subjects",
            "Draws": f"{len(self.null_maxima):,} {rearranged}",
            "Measures tested": int(self.table["p"].count()),
            "Not tested (missing or constant)": int(self.table["p"].isna().sum()),
            "Corrected p ≤ 0.05": int((self.table["p_corrected"] <= 0.05).sum()),
            "q ≤ 0.05": int((self.table["q"] <= 0.05).sum()),
        }

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw the measures' statistics, and the threshold for a family-wise error of 5%.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw; by default a new figure.

        Returns
        -------
        Axes
            The axes drawn on.
        """
        ax = get_axes(ax)
        statistic = self._statistic()
        ax.hist(statistic[np.isfinite(statistic)], bins=50, color="0.55")
        directions = {"greater": [1], "less": [-1], "two-sided": [1, -1]}[self.alternative]
        if statistic.name == "F":
            directions = [1]
        if np.isfinite(self.threshold()):
            lines = [ax.axvline(each * self.threshold(), color="C3") for each in directions]
            ax.legend(lines[:1], ["Corrected p = 0.05"])
        ax.set_xlabel(f"{statistic.name} for {'; '.join(self.effects)}", parse_math=False)
        ax.set_ylabel("Measures")
        return ax

    def report(self, path: PathLike, space: ImageSpace | None = None, *, mesh: Any = None) -> None:
        """Write the summary, the plot, and the strongest measures or their map.

        Parameters
        ----------
        path : str or path
            An HTML file; or Markdown or LaTeX, if it ends in ``.md`` or ``.tex``.
        space : ImageSpace, optional
            Where the measures lie, if they are voxels or vertices. The findings are then drawn
            on the brain, with the coordinates of their peaks.
        mesh : str, path or list of paths, optional
            For surface data, as for :func:`neurobasis.core.images.surface_meshes`.
        """
        from neurobasis.core.report import Report

        report = Report("Group test").facts(self.summary()).drawing(self.plot, height=3)
        statistic = self._statistic()
        if space is None:
            order = np.lexsort([-np.abs(statistic), self.table["p"]])
            report.section("Measures")
            report.table(self.table.iloc[order], "Strongest first.", max_rows=50)
        else:
            from neurobasis.core.plotting import report_map

            found = self.table["p_corrected"] <= 0.05
            report.section("Map")
            if found.any():
                report.text("Where the corrected p ≤ 0.05.")
                statistic = statistic.where(found)
            else:
                report.text("Nothing has a corrected p ≤ 0.05. The whole map is only descriptive.")
            report_map(report, statistic, space, label=str(statistic.name), mesh=mesh)
        report.save(path)

    def _statistic(self) -> pd.Series:
        return self.table["t" if len(self.effects) == 1 else "F"]
