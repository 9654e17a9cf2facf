"""The results of a study."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.archive import State, StoredState
from neurobasis.core.checks import check_choice
from neurobasis.core.typing import FloatArray, PathLike

from .._engine.blocks import TRUE, Block, Labels
from .._engine.collect import Key, Moments, check_size, collect, matched
from .._engine.parts import read_blocks
from .._engine.plan import Plan, is_post_hoc
from .._engine.store import Store, check_complete, check_same_study
from .._inputs.design import RESERVED, cell_key, plain_cell
from .._inputs.estimates import (
    NAMES,
    TESTS,
    are_flags,
    as_flags,
    companions,
    labelled,
    limit_names,
    role_in_test,
)
from .reportable import Reportable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.core.report import Report

    from .._inference.comparison import Comparison
    from ..plotting import Plot

#: Reports and tables list an array estimand of up to this many elements.
MOST_ELEMENTS = 100
_LOSSES = {"squared_error": np.square, "absolute_error": np.abs}


def _add_labels(state: State) -> None:
    state["_labels"] = {}
    state["_booleans"] = ()


@dataclass(frozen=True, repr=False, eq=False)
class Results(Reportable):
    """What :meth:`Study.run` returns.

    Attributes
    ----------
    plan : Plan
        What was declared, with the seed.
    table : DataFrame
        One row for each cell, replicate and method: the factors, ``replicate``, ``method``, the
        scalar outputs, their true values as ``true_NAME``, ``status``, ``error``, ``warnings`` and
        ``seconds``. The status is "ok", "failed", "timeout", "crashed", or "no_data" if the
        generator failed. Booleans are 1 and 0. A method's own ``status`` is ``fit_status``.
    software : tuple of dict
        The versions that the runs used.
    """

    plan: Plan
    table: pd.DataFrame
    _arrays: dict[Key, FloatArray]
    _moments: dict[Key, Moments]
    software: tuple[dict[str, str], ...]
    _labels: dict[Key, Labels]
    _booleans: tuple[str, ...]

    _stored_state = StoredState(upgrades=[_add_labels])

    def __repr__(self) -> str:
        cells, replicates, methods = self._shape
        return (
            f"<Results: {cells} cells x {replicates} replicates x {methods} methods, "
            f"{len(self.failures)} failed, seed {self.plan.seed}, plan {self.plan.hash}>"
        )

    @property
    def failures(self) -> pd.DataFrame:
        """The rows that failed."""
        return self.table[self.table["status"] != "ok"]

    @property
    def outputs(self) -> list[str]:
        """The names of what the methods returned."""
        scalars = [name for name in self.table if name not in (*RESERVED, *self.plan.factors)]
        names = dict.fromkeys([*scalars, *self._array_names])
        truths = {f"{TRUE}{name}" for name in names}
        return [name for name in names if name not in truths]

    @property
    def estimands(self) -> list[str]:
        """The outputs with a declared truth, or else all but standard errors, limits and so on."""
        outputs = [name for name in self.outputs if name not in self._texts]
        if known := [name for name in outputs if self._has(f"{TRUE}{name}")]:
            return known
        found = (self._companions(name, plain=True) for name in (None, *outputs))
        aside = {"fit_status", *(column for each in found for column in each.values())}
        aside |= {name for name in outputs if set(limit_names(name)) & aside}
        if outputs == ["converged"]:
            return outputs
        names = [name for name in outputs if name not in aside and not name.startswith(TRUE)]
        return [name for name in names if name not in self._booleans] or names

    def array(self, output: str, method: str, /, **cell: Any) -> FloatArray:
        """Return an output of one method in one cell.

        Parameters
        ----------
        output : str
            A scalar or array output, or ``true_NAME`` for a truth.
        method : str
            The method.
        **cell
            The level of every factor.

        Returns
        -------
        ndarray of shape (replicates, ...)
            The values. Failed replicates hold NaN.
        """
        number = self._cell_number(cell)
        key = (number, check_choice("method", method, self.plan.methods), output)
        if key in self._arrays:
            return self._arrays[key]
        if key in self._moments:
            raise ValueError(f"Only the moments of {output!r} were kept: use results.moments.")
        if not self._has(output):
            check_choice("output", output, self.outputs)
        if output in self._texts:
            raise ValueError(f"The output {output!r} is text. It is in results.table.")
        if output not in self.table:  # An array that this method never gave in this cell.
            others = ((number, each, output) for each in self.plan.methods)
            like = (self._arrays[each] for each in others if each in self._arrays)
            return np.full_like(next(like, np.empty(self._shape[1])), np.nan)
        values = self.table[output].to_numpy(float).reshape(self._shape)
        return np.array(values[number, :, list(self.plan.methods).index(method)])

    def labels(self, output: str, method: str, /, **cell: Any) -> list[list[Any]] | None:
        """Return the labels of an output that was a Series or a DataFrame.

        Parameters
        ----------
        output : str
            The array output.
        method : str
            The method.
        **cell
            The level of every factor.

        Returns
        -------
        list of list, or None
            The labels along each axis of :meth:`array` after the first, if it has any.
        """
        return self._labels.get((self._cell_number(cell), method, output))

    def moments(self, output: str, method: str, /, **cell: Any) -> Moments:
        """Return the running moments of an output that the study names in ``moments=``.

        Parameters
        ----------
        output : str
            The array output.
        method : str
            The method.
        **cell
            The level of every factor.

        Returns
        -------
        Moments
            The count, mean and variance of each element.
        """
        key = (self._cell_number(cell), method, output)
        if key not in self._moments:
            raise ValueError(f"There are no moments of {output!r} for {method!r} in this cell.")
        return self._moments[key]

    def elements(self, output: str, *others: str) -> pd.DataFrame:
        """Return array outputs as a table, with one row for each element.

        Parameters
        ----------
        output : str
            An array output.
        *others : str
            Further outputs. They broadcast to `output`, so one truth serves a whole penalty path.

        Returns
        -------
        DataFrame
            The factors, ``element`` (its label, or else its number in C order), ``replicate``,
            ``method`` and the outputs.
        """
        if "element" in self.plan.factors:
            raise ValueError("The factor 'element' hides the elements of arrays. Rename it.")
        replicates = self.table["replicate"].unique()
        methods = self.plan.methods
        # The first row of each cell and method has their labels, in the table's own dtypes.
        firsts = np.arange(len(self.table)).reshape(self._shape)[:, 0].ravel()
        pieces = [
            self._by_element(method, cell, output, *others)
            for cell in self.plan.cells
            for method in methods
        ]
        rows = np.repeat(firsts, [wide[0].size for wide in pieces])
        labels = self.table[[*self.plan.factors, "method"]].take(rows).reset_index(drop=True)
        row, element = np.hstack([np.indices(wide[0].shape).reshape(2, -1) for wide in pieces])
        if any(name == output for _, _, name in self._labels):
            keys = product(range(len(self.plan.cells)), methods)
            element = np.concatenate(
                [
                    np.tile(self._element_names(*key, output, wide[0].shape[1]), len(replicates))
                    for key, wide in zip(keys, pieces, strict=True)
                ]
            )
        labels.insert(labels.shape[1] - 1, "element", pd.Series(element).infer_objects())
        labels.insert(labels.shape[1] - 1, "replicate", replicates[row])
        for position, name in enumerate((output, *others)):
            labels[name] = np.concatenate([wide[position].ravel() for wide in pieces])
        return labels

    def estimates(self, estimate: str | None = None, **given: Any) -> dict[str, Any]:
        """Return the table and column names that :func:`performance` needs for one estimand.

        The companions of ``b`` are ``true_b``, ``b_se``, ``b_lower``, ``b_upper``, ``b_df``,
        ``b_p_value``, ``b_reject`` and ``converged``. With a single estimand, plain ``se``,
        ``lower`` and so on serve too, as do usual spellings such as ``ci_lower`` and ``pvalue``.

        Parameters
        ----------
        estimate : str, optional
            The output. It may be left out if the study has one estimand.
        **given
            Arguments of :func:`performance`, which override those that are found.

        Returns
        -------
        dict
            Arguments for :func:`performance` and for the plots of single replicates.
        """
        estimands = self.estimands
        if not self.outputs:
            raise ValueError("No output was kept. See results.failures and results.moments.")
        if estimate is not None:
            check_choice("estimate", estimate, self.outputs)
        elif len(estimands) == 1:
            (estimate,) = estimands
        elif estimands or not self._is_tests_only:
            raise ValueError(f"Name the estimate: one of {self.outputs}.")

        # Find the companions by name. One limit is of no use without the other.
        found = self._companions(estimate, plain=estimate is None or estimands == [estimate])
        if estimate is None and "p_value" not in found:
            estimate = found["reject"]
        if ("lower" in found) != ("upper" in found):
            found = {part: each for part, each in found.items() if part not in ("lower", "upper")}
        if estimate is not None and (role := role_in_test(estimate)) and self._fits(role, estimate):
            found[role] = estimate
        if self._has(f"{TRUE}{estimate}"):
            found["truth"] = f"{TRUE}{estimate}"
        columns = found | given

        # Each element of an array is summarised as a cell of its own.
        table = self.table
        by = self.plan.factors
        names = [estimate, *(columns.get(part) for part in (*NAMES, "truth"))]
        first, *others = [n for n in names if isinstance(n, str) and self._has(n)] or [""]
        if first in self._array_names:
            table = self.elements(first, *others)
            by = [*by, "element"]
        if rates := [name for name in self._booleans if name in self._flags and name in table]:
            table = table.astype(dict.fromkeys(rates, "boolean"))
        return {"table": table, "estimate": estimate, "by": by} | columns

    def performance(self, estimate: str | None = None, **settings: Any) -> pd.DataFrame:
        """Run :func:`performance` on one estimand, by cell, and by element if it is an array.

        The columns come from :meth:`estimates`, and the reference is the plan's comparator.

        Parameters
        ----------
        estimate : str, optional
            The output. It may be left out if the study has one estimand.
        **settings
            Further arguments of :func:`performance`.

        Returns
        -------
        DataFrame
            One row for each cell, method and measure.
        """
        from .._inference.performance import performance

        settings.setdefault("reference", self.plan.comparator)
        return performance(**self.estimates(estimate, **settings))

    def performance_table(self) -> pd.DataFrame:
        """Stack the :meth:`performance` of all estimands: the command's performance.tsv.

        Returns
        -------
        DataFrame
            With a first column ``estimand``. Arrays of over 100 elements are left out.
        """
        names = [name for name in self.estimands if self._n_elements(name) <= MOST_ELEMENTS]
        tables = {name: self.performance(name) for name in names}
        if self._is_tests_only:
            tables[""] = self.performance()
        if not tables:
            return pd.DataFrame(columns=["estimand"])
        return pd.concat(tables, names=["estimand"]).reset_index("estimand", allow_duplicates=True)

    def _n_elements(self, name: str) -> int:
        sizes = [array[0].size for (_, _, output), array in self._arrays.items() if output == name]
        return max(sizes, default=1)

    def compare(
        self,
        output: str,
        comparator: str | None = None,
        better: str = "lower",
        level: float = 0.95,
        *,
        loss: str | None = None,
    ) -> pd.DataFrame:
        """Run :func:`compare` for every method in every cell, under the plan's interval rule.

        A pair is left out, and counted, if either method failed or did not converge.

        Parameters
        ----------
        output : str
            A loss or score, or with `loss` an estimate.
        comparator : str, optional
            The plan's by default. Any other is labelled post hoc.
        better : {"lower", "higher"}, default "lower"
            Which direction is a win.
        level : float, default 0.95
            The confidence level.
        loss : {"squared_error", "absolute_error"}, optional
            Compare this loss of the output against its truth, averaged over elements.

        Returns
        -------
        DataFrame
            The factors, ``method``, ``comparator`` and the columns of :attr:`Comparison.table`.
        """
        from .._inference.comparison import compare

        plan = self.plan
        if comparator is None and plan.comparator is None:
            raise ValueError("The plan declares no comparator. Name one.")
        comparator = check_choice("comparator", comparator or plan.comparator, plan.methods)
        methods = [name for name in plan.methods if name != comparator]
        if not methods:
            raise ValueError("The study has one method. To compare cells, use results.contrast.")
        post_hoc = is_post_hoc(comparator, plan)
        rows = []
        for cell in plan.cells:
            baseline = self._losses(output, comparator, cell, loss)
            for method in methods:
                values = self._losses(output, method, cell, loss)
                found = compare(
                    values, baseline, better, plan.interval, level, plan.seed, post_hoc=post_hoc
                )
                row = {"method": method, "comparator": comparator} | found._row
                rows.append(labelled(cell, row) | row)
        return pd.DataFrame(rows)

    def contrast(
        self,
        output: str,
        method: str,
        cell: Mapping[str, Any],
        comparator: Mapping[str, Any],
        better: str = "lower",
        level: float = 0.95,
        *,
        loss: str | None = None,
    ) -> Comparison:
        """Compare one method between two cells: paired only if they share their random numbers.

        Parameters
        ----------
        output : str
            A loss or score, or with `loss` an estimate.
        method : str
            The method.
        cell, comparator : dict
            The two cells, each as the level of every factor.
        better : {"lower", "higher"}, default "lower"
            Which direction is a win.
        level : float, default 0.95
            The confidence level.
        loss : {"squared_error", "absolute_error"}, optional
            Compare this loss of the output against its truth, averaged over elements.

        Returns
        -------
        Comparison
            The difference of `cell` from `comparator`.
        """
        from .._inference.comparison import compare

        plan = self.plan
        values = self._losses(output, method, cell, loss)
        baseline = self._losses(output, method, comparator, loss)
        first = plan.cells[self._cell_number(cell)]
        second = plan.cells[self._cell_number(comparator)]
        differing = {name for name in plan.factors if first[name] != second[name]}
        paired = plan.stream == "legacy" or differing <= set(plan.shared)
        return compare(values, baseline, better, plan.interval, level, plan.seed, paired=paired)

    def plot(
        self, measure: str | None = None, estimate: str | None = None, ax: Axes | None = None
    ) -> Plot:
        """Draw a forest plot of one measure. :mod:`~neurobasis.synthstudy.plotting` has more.

        Parameters
        ----------
        measure : str, optional
            By default the first that the plan declares, or else the bias, the rejection rate or the
            mean.
        estimate : str, optional
            The output; by default the first estimand.
        ax : Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        Plot
            The axes, with the data that are drawn.
        """
        from .. import plotting

        summary = self.performance(estimate or next(iter(self.estimands), None))
        known = set(summary.loc[summary["value"].notna(), "measure"])
        preferred = (*self.plan.measures, "bias", "rejection")
        usual = next((name for name in preferred if name in known), "mean")
        return plotting.forest(summary, measure or usual, ax=ax)

    @property
    def _shape(self) -> tuple[int, int, int]:
        """The numbers of cells, replicates and methods, in the order of the table's rows."""
        cells, methods = len(self.plan.cells), len(self.plan.methods)
        return cells, len(self.table) // (cells * methods), methods

    def _has(self, name: str) -> bool:
        """Tell whether an output or a truth was kept whole."""
        scalar = name in self.table and name not in self.plan.factors
        return scalar or name in self._array_names

    @cached_property
    def _array_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, _, name in self._arrays))

    @cached_property
    def _texts(self) -> list[str]:
        """The outputs that are text."""
        return [n for n in self.outputs if n in self.table and self.table[n].dtype.kind != "f"]

    @property
    def _is_tests_only(self) -> bool:
        """Whether the methods returned p-values or decisions, and no estimate."""
        found = self._companions(None, plain=True)
        return not self.estimands and any(role in found for role in TESTS)

    def _companions(self, estimate: str | None, *, plain: bool) -> dict[str, str]:
        """Find an estimate's companions by name, among the outputs that are of the right kind."""
        is_scalar = estimate is not None and estimate not in self._array_names
        names = [n for n in self._without_truth if not (is_scalar and n in self._array_names)]
        found = companions(estimate, names, plain=plain)
        return {role: name for role, name in found.items() if self._fits(role, name)}

    def _fits(self, role: str, name: str) -> bool:
        return name in self._flags if role in ("reject", "converged") else name not in self._texts

    @cached_property
    def _without_truth(self) -> list[str]:
        return [name for name in self.outputs if not self._has(f"{TRUE}{name}")]

    @cached_property
    def _flags(self) -> set[str]:
        """The outputs that are true or false, however they are spelled."""
        scalars = [name for name in self.outputs if name in self.table]
        flags = {name for name in scalars if are_flags(self.table[name].unique())}
        return flags.union(self._booleans).difference(set(scalars) - flags)

    def _element_names(self, cell: int, method: str, output: str, size: int) -> Any:
        """Label a method's elements. One that gave no labels takes those of one that did."""
        keys = ((cell, each, output) for each in (method, *self.plan.methods))
        for labels in filter(None, map(self._labels.get, keys)):
            names = [x[0] if len(x) == 1 else ", ".join(map(str, x)) for x in product(*labels)]
            if len(names) == size:
                return np.array(names, dtype=object)
        return np.arange(size).astype(object)

    def _cell_number(self, cell: Mapping[str, Any]) -> int:
        wanted = plain_cell(cell)
        if (number := self._cell_numbers.get(cell_key(wanted))) is None:
            raise ValueError(f"Name a cell, such as {self.plan.cells[0]}; found {wanted}.")
        return number

    @cached_property
    def _cell_numbers(self) -> dict[str, int]:
        return {cell_key(cell): number for number, cell in enumerate(self.plan.cells)}

    def _losses(
        self, output: str, method: str, cell: Mapping[str, Any], loss: str | None
    ) -> FloatArray:
        """Return one number for each replicate: the output itself, or its loss."""
        if loss is None:
            losses = self.array(output, method, **cell)
        else:
            check_choice("loss", loss, _LOSSES)
            if not self._has(f"{TRUE}{output}"):
                raise ValueError(
                    f"loss needs the truth of {output!r}. Declare it in Study(truth=)."
                )
            values, truth = self._by_element(method, cell, output, f"{TRUE}{output}")
            losses = _LOSSES[loss](values - truth).mean(axis=1)
        flag = self._companions(output, plain=False).get("converged")
        if flag and losses.ndim == 1:
            unconverged = self._numbers(flag, method, cell) == 0
            losses = np.where(unconverged.reshape(len(losses), -1).any(axis=1), np.nan, losses)
        return np.asarray(losses)

    def _numbers(self, name: str, method: str, cell: Mapping[str, Any]) -> FloatArray:
        """Return an output as `array` does, with words such as "yes" as flags."""
        if name not in self._texts:
            return self.array(name, method, **cell)
        words = self.table[name].to_numpy().reshape(self._shape)
        own = words[self._cell_number(cell), :, list(self.plan.methods).index(method)]
        return as_flags(pd.Series(own, name=name))

    def _by_element(self, method: str, cell: Mapping[str, Any], *names: str) -> list[FloatArray]:
        """Return outputs as (replicates, elements), all in the shape of the first array."""
        arrays = [self._numbers(name, method, cell) for name in names]
        if order := self.labels(names[0], method, **cell):
            for place, name in enumerate(names):
                if own_labels := self.labels(name, method, **cell):
                    arrays[place] = matched(arrays[place], own_labels, order)
                elif name.startswith(TRUE) and arrays[place].ndim > 1:
                    self._check_one_order(names[0], cell)
        shape = next((a.shape for a in arrays if a.ndim > 1), arrays[0].shape)
        wide = []
        for name, array in zip(names, arrays, strict=True):
            # Shapes that differ only by axes of length 1 are the same. Others gain leading axes.
            own = array.shape[1:]
            if [k for k in own if k > 1] == [k for k in shape[1:] if k > 1]:
                padded = shape
            else:
                padded = (len(array), *[1] * (len(shape) - array.ndim), *own)
            try:
                wide.append(np.broadcast_to(array.reshape(padded), shape).reshape(len(array), -1))
            except ValueError as error:
                raise ValueError(
                    f"{name!r} has the shape {own}, which does not fit the shape {shape[1:]} of "
                    f"{names[0]!r} from {method!r}. Put a path's axis first."
                ) from error
        return wide

    def _check_one_order(self, output: str, cell: Mapping[str, Any]) -> None:
        """Refuse to match a truth by position with labels whose order varies."""
        orders = filter(None, (self.labels(output, name, **cell) for name in self.plan.methods))
        if len(set(map(str, orders))) > 1:
            raise ValueError(
                f"The truth of {output!r} has no labels, and the methods order theirs differently. "
                "Give the truth as a Series."
            )

    def _build_report(self) -> Report:
        from .._report.results import study_report

        return study_report(self)


def assembled(
    plan: Plan, wanted: range, blocks: Iterable[Block], software: Iterable[dict[str, str]]
) -> Results:
    """Return the results that blocks hold."""
    table, arrays, moments, labels, booleans = collect(plan, wanted, blocks)
    return Results(plan, table, arrays, moments, tuple(software), labels, booleans)


def read_store(store: PathLike, *shards: PathLike, revision: int | None = None) -> Results:
    """Return the results in a store, or in the stores of several shards, without running anything.

    Parameters
    ----------
    store : path
        A folder that :meth:`Study.run` wrote.
    *shards : path
        Further stores of the same study, with other ranges of replicates.
    revision : int, optional
        Read the results under an earlier plan, with the rows that were set aside since.
        ``results.plan.post_hoc`` names the revision before each change to a method.

    Returns
    -------
    Results
        Every replicate of the plan's cells and methods.

    Raises
    ------
    ValueError
        If the stores hold different experiments, a replicate is missing, or two stores hold the
        same replicate.
    """
    stores = [Store.existing(path, revision) for path in (store, *shards)]
    check_same_study(stores)
    plans = [each.record.plan for each in stores]
    plan = max(plans, key=lambda each: each.n_replicates)
    wanted = range(plan.n_replicates)
    check_size(plan, wanted)
    entries = [each.current(each.entries()) for each in stores]
    check_complete(plan, entries)

    blocks = read_blocks(chain.from_iterable(entries), wanted)
    software = {str(versions): versions for each in stores for versions in each.record.software}
    late = dict.fromkeys(note for each in plans for note in each.post_hoc)
    return assembled(replace(plan, post_hoc=tuple(late)), wanted, blocks, software.values())
