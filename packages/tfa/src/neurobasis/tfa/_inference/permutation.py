"""Permutation tests of how subjects differ: by a term of a formula, or by nested groups."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist, squareform
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.archive import Saveable, StoredState
from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.inference import (
    GroupTestResult,
    group_test,
    max_statistic_p_values,
    permutation_p_values,
)
from neurobasis.core.memory import require_memory
from neurobasis.core.parallel import progress_bar
from neurobasis.core.plotting import get_axes
from neurobasis.core.seeds import as_generator, spawn_seeds
from neurobasis.core.typing import FloatArray, IntArray, PathLike, RandomStateLike
from neurobasis.tfa._inference.connectivity import fisher_z, static_connectivity
from neurobasis.tfa._inputs.participants import Design, check_design, is_measure
from neurobasis.tfa._inputs.study import labels_in_order
from neurobasis.tfa._math.hierarchy import alternate
from neurobasis.tfa._math.template import Tree, from_table, matching
from neurobasis.tfa._math.weights import gram_matrix, orthogonalizer
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLES = {
    "centers": "Coordinates of the centres",
    "widths": "Log widths",
    "weights": "Mean weights",
    "edges": "Edges (Fisher z)",
}
# A mean below this share of its time course's root mean square is rounding: it was removed.
_NO_MEAN = 1e-3
_BLOCK = 2**21  # entries
_SAME_DATA = 0.01  # between fingerprints
_NAMES = {
    "centers": "Centres",
    "widths": "Log widths",
    "connectivity": "Connectivity (Fisher z)",
    "weights": "Mean weights (SDs)",
}


@dataclass(frozen=True, eq=False, repr=False)
class EffectTest(Saveable):
    """The result of :func:`permutation_test` for a term of a formula.

    Attributes
    ----------
    result : GroupTestResult
        The test of all measures, with its formula, degrees of freedom and null.
    """

    result: GroupTestResult

    def __repr__(self) -> str:
        return (
            f"EffectTest({'; '.join(self.result.effects)}, {len(self.table)} measures, "
            f"{len(self.significant())} effects at a corrected 5 %)"
        )

    @property
    def table(self) -> pd.DataFrame:
        """One row for each measure, with its ``estimate``, ``t``, ``p``, ``p_corrected`` and ``q``.

        A measure is a ``statistic`` (``"centers"``, ``"widths"``, ``"weights"`` or ``"edges"``) of
        a ``factor``, with a centre's ``axis`` or an edge's ``other_factor``. Both corrections are
        over all rows. A term with several coefficients has an estimate of each, and ``F``.
        """
        return self.result.table

    @property
    def term(self) -> str:
        """The term that was tested."""
        return self.result.term

    @property
    def _label(self) -> str:
        """The term in words: a formula calls the mean 1."""
        return "the mean" if self.term == "1" else self.term

    def significant(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the rows of ``table`` whose corrected p-value is at most ``alpha``.

        Parameters
        ----------
        alpha : float, default 0.05
            The family-wise error rate, over all measures.

        Returns
        -------
        DataFrame
            The effects that were found.
        """
        return self.table[self.table["p_corrected"] <= alpha]

    def summary(self) -> dict[str, object]:
        """Describe the test and count its findings.

        Returns
        -------
        dict
            Facts by name, as a report shows them.
        """
        return self.result.summary()

    def plot(self, statistic: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Draw t or F by factor, against the corrected 5 % threshold.

        Parameters
        ----------
        statistic : {"centers", "widths", "weights", "edges"}, optional
            The measures to draw; by default the kind with the smallest corrected p-value.
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        if statistic is None:
            statistic = self.table.sort_values("p_corrected")["statistic"].iloc[0]
        statistic = check_choice("statistic", statistic, list(self.table["statistic"].unique()))
        rows = self.table[self.table["statistic"] == statistic]
        if statistic == "edges":
            rows = pd.concat([rows, rows.assign(factor=rows["other_factor"].astype(int))])
        column, signs = ("t", [1, -1]) if len(self.result.effects) == 1 else ("F", [1])

        ax = get_axes(ax, figsize=(8, 3))
        found = rows["p_corrected"] <= 0.05
        for part, color, label in (
            (rows[~found], "C0", "Observed"),
            (rows[found], "C3", "Significant"),
        ):
            if len(part):
                ax.plot(part["factor"], part[column], ".", color=color, label=label)
        threshold = self.result.threshold()
        if np.isfinite(threshold):
            lines = [ax.axhline(sign * threshold, color="C3", ls="--", lw=1) for sign in signs]
            lines[0].set_label("Corrected 5 %")
        ax.locator_params(axis="x", integer=True)
        ax.set(xlabel="Factor", ylabel=column)
        ax.set_title(f"{_TITLES[statistic]}: test of {self._label}", parse_math=False)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        return ax

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : path
            The file to write. An earlier one is replaced only once the new one is complete.
        """
        from neurobasis.core.report import Report
        from neurobasis.tfa._report import add_effect

        add_effect(Report("Differences between subjects"), self).save(path)


@dataclass(frozen=True, eq=False)
class Measures:
    """What the group tests compare, with the subjects along the first axis."""

    centers: FloatArray  # (subjects, K, D)
    log_widths: FloatArray  # (subjects, K)
    mean_weights: FloatArray | None  # (subjects, K), unless the data had lost their means
    edges: FloatArray | None  # (subjects, K(K − 1)/2) in Fisher's z, if there are time series


def subject_measures(fits: Sequence[TFA], *, orthogonalize: bool) -> Measures:
    """Measure each subject's fit."""
    means = np.stack([fit.weights_.mean(axis=0) for fit in fits])
    sizes = np.array([np.sqrt(np.mean(fit.weights_**2)) for fit in fits])
    have_means = (np.abs(means).max(axis=1) > _NO_MEAN * sizes).all()
    courses = [fit.weights_ for fit in fits]
    if orthogonalize:
        courses = [_activations(fit) for fit in fits]
        means = np.stack([each.mean(axis=0) for each in courses])
    edges = None
    # Two samples are always perfectly correlated.
    if means.shape[1] > 1 and min(map(len, courses)) > 2:
        edges = fisher_z([static_connectivity(each, condensed=True) for each in courses])
    return Measures(
        centers=np.stack([fit._factors.mean_centers for fit in fits]),
        log_widths=np.log([fit._factors.mean_widths for fit in fits]),
        mean_weights=means if have_means else None,
        edges=edges,
    )


def _activations(fit: TFA) -> FloatArray:
    """Return the orthogonalised factors' weights; a lone factor's are its least-squares weights.

    The weights themselves will not do: between two active regions, an overlapping factor gets a
    negative weight although its own voxels are active too.
    """
    gram = gram_matrix(fit._factors, fit.coords_, fit.kernel)
    weights = fit.weights_ if fit._radial_weights is None else fit._radial_weights
    lengths = np.sqrt(gram.diagonal())
    return np.asarray(
        weights @ orthogonalizer(gram, fit.ridge_) / np.where(lengths > 0, lengths, 1)
    )


def rehearse(design: Design, term: str | None) -> GroupTestResult:
    """Test a term on no data, which says what the test will do, or why it cannot be done."""
    nothing = np.zeros(len(design.table))
    if term is None and design.formula.strip() == "1":
        term = "1"
    return group_test(nothing, design.table, design.formula, term, design.within, n_permutations=1)


def effect_test(
    measures: Measures,
    design: Design,
    term: str | None,
    n_permutations: int,
    random_state: RandomStateLike,
    *,
    progress: bool,
) -> EffectTest:
    """Test one term on all measures at once."""
    n, k, d = measures.centers.shape
    factors = np.arange(k)
    plan = rehearse(design, term)

    # Lay the measures side by side, each with a row that names it.
    values, names = [], []
    if plan.permuted or plan.within_subjects:  # Against 0, a place or a width means nothing.
        values += [measures.centers.reshape(n, -1), measures.log_widths]
        names.append(
            {"statistic": "centers", "factor": factors.repeat(d), "axis": [*"xyz"[:d]] * k}
        )
        names.append({"statistic": "widths", "factor": factors})
    if measures.mean_weights is not None:
        values.append(measures.mean_weights)
        names.append({"statistic": "weights", "factor": factors})
    if measures.edges is not None:
        first, second = np.triu_indices(k, 1)
        values.append(measures.edges)
        names.append({"statistic": "edges", "factor": first, "other_factor": second})
    if not values:
        raise ValueError("The fit has neither mean weights nor edges to test against 0.")
    labels = pd.concat(map(pd.DataFrame, names), ignore_index=True)
    labels = labels.reindex(columns=["statistic", "factor", "axis", "other_factor"])
    labels = labels.astype({"other_factor": "Int64"})

    result = group_test(
        np.hstack(values),
        design.table,
        design.formula,
        plan.term,
        design.within,
        n_permutations,
        random_state,
        progress=progress,
    )
    return EffectTest(replace(result, table=labels.join(result.table)))


def _add_scales(state: dict[str, Any]) -> None:
    """Version 1 compared the factors in their own units."""
    state["scales"] = {name: np.ones(draws.shape[1]) for name, draws in state["null"].items()}


@dataclass(frozen=True, eq=False, repr=False)
class GroupTest(Saveable):
    """The result of :func:`permutation_test` for nested groups.

    Attributes
    ----------
    table : DataFrame
        One row for each ``statistic`` and ``factor``, with its ``value``, ``p`` and
        ``p_corrected``. The correction is over factors, within one statistic.
    null : dict
        From each statistic's name to its draws, of shape (n_permutations, K). Each is scaled by
        the standard error under the observed labels over that under its own.
    groups : tuple
        The groups that were compared.
    labels : ndarray of shape (n_permutations, n_subjects)
        The shuffled labels, as positions in ``groups``.
    reference : ndarray of shape (K, D)
        The centres, found without the labels, that number the factors.
    level : int
        The level of nested groups that was tested; 0 is the outermost.
    method : {"fast", "refit"}
        How the null was drawn.
    seed : int
        Seeds the generator that shuffled the labels.
    scales : dict
        From each statistic's name to how much each factor varies between subjects, of shape (K,).
        The correction takes the maximum over factors of the statistic over its scale.
    """

    table: pd.DataFrame
    null: dict[str, FloatArray]
    groups: tuple[Hashable, ...]
    labels: IntArray
    reference: FloatArray
    level: int
    method: str
    seed: int
    scales: dict[str, FloatArray]

    _stored_state = StoredState(upgrades=[_add_scales])

    def __repr__(self) -> str:
        return (
            f"GroupTest({len(self.groups)} groups, {len(self.labels)} permutations, "
            f"{len(self.significant())} differences at a corrected 5 %)"
        )

    def significant(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the rows of ``table`` whose corrected p-value is at most ``alpha``.

        Parameters
        ----------
        alpha : float, default 0.05
            The family-wise error rate, over the factors of one statistic.

        Returns
        -------
        DataFrame
            The differences that were found.
        """
        return self.table[self.table["p_corrected"] <= alpha]

    def plot(self, statistic: str = "centers", *, ax: Axes | None = None) -> Axes:
        """Draw each factor's statistic against its own null and the corrected 5 % threshold.

        Parameters
        ----------
        statistic : {"centers", "widths", "connectivity", "weights"}, default "centers"
            The statistic to draw.
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        null = self.null[check_choice("statistic", statistic, list(self.null))]
        rows = self.table[self.table["statistic"] == statistic]
        ax = get_axes(ax, figsize=(8, 3))
        low, high = np.quantile(null, [0, 0.95], axis=0)
        ax.vlines(rows["factor"], low, high, color="0.8", linewidth=4, label="95 % of the null")
        hit = rows["p_corrected"] <= 0.05
        for part, color, label in (
            (rows[~hit], "C0", "Observed"),
            (rows[hit], "C3", "Significant"),
        ):
            if len(part):
                ax.scatter(part["factor"], part["value"], 18, color, label=label, zorder=3)
        # The corrected threshold is the 95th percentile of each draw's maximum, over the scales.
        rank = (len(null) + 1) // 20
        if rank:
            scales = self.scales[statistic]
            thresholds = scales * np.sort(np.fmax.reduce(null / scales, axis=1))[-rank]
            ends = rows["factor"] - 0.4, rows["factor"] + 0.4
            ax.hlines(thresholds, *ends, color="C3", linewidth=1, label="Corrected 5 %")
        ax.locator_params(axis="x", integer=True)
        ax.set(xlabel="Factor", ylabel="Spread of groups", title=_NAMES[statistic], ylim=(0, None))
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        return ax

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : path
            The file to write. An earlier one is replaced only once the new one is complete.
        """
        from neurobasis.core.report import Report
        from neurobasis.tfa._report import add_test

        add_test(Report("Differences between groups"), self).save(path)


def permutation_test(
    model: HTFA,
    X: Any = None,
    *,
    participants: Any = None,
    formula: str | None = None,
    term: str | None = None,
    within: Any = None,
    groups: Any = None,
    level: int = 0,
    n_permutations: int | None = None,
    method: str = "fast",
    orthogonalize: bool = True,
    random_state: RandomStateLike = 0,
    **reading: Any,
) -> GroupTest | EffectTest:
    """Test how the factors' centres, widths, mean weights and connectivity differ between subjects.

    With a `formula`, one term of a linear model is tested by
    :func:`~neurobasis.core.inference.group_test` on each coordinate of a centre, log width, mean
    weight and edge (in Fisher's z). It takes covariates, continuous effects and paired sessions.

    Without one, the nested `groups` of one level are compared, factor by factor. The statistic is
    √(Σ n_g ‖y_g − ȳ‖² / Σ n_g) over the groups g, where ȳ is the size-weighted mean of a group and
    its siblings. For connectivity, y is the factor's row of Fisher z without the diagonal; mean
    weights are in SDs over subjects. Labels are shuffled within each parent, and deeper groups move
    whole. The test is studentised, so a group that only varies more is not found to differ, and
    a factor that varies much does not hide the others.

    Mean weights are left out if z-scoring or confounds have removed the means, and connectivity if
    a subject has under three samples. People must be independent, and exchangeable under the null.

    Parameters
    ----------
    model : fitted HTFA
        The fit whose subjects are compared. To compare sessions, fit each as an item of ``X``.
    X : list, folder or pattern, optional
        The data that were fitted, for ``method="refit"``.
    participants : DataFrame or path, optional
        The columns of the formula. Rows go with ``subject_ids_`` by the index, or by a column
        ``participant_id`` (and ``session``). If subjects or rows have no names, they go by
        position.
    formula : str, optional
        The predictors, such as ``"arm + age"`` or ``"arm * session"``. Numbers are covariates, and
        text is a factor. ``"1"`` tests mean weights and edges against 0.
    term : str, optional
        The term to test, adjusted for the others; needed if the formula has several.
    within : str or array of shape (n_subjects,), optional
        The column, or the labels, that say which of the fitted items come from one person.
    groups : array of shape (n_subjects,) or (n_subjects, n_levels), optional
        As in :meth:`HTFA.fit`; by default those that were fitted.
    level : int, default 0
        The level of `groups` to test; 0 is the outermost.
    n_permutations : int, optional
        By default 9999 with a formula, and otherwise 1000, or 100 for ``"refit"``.
    method : {"fast", "refit"}, default "fast"
        ``"fast"`` takes the subjects of a fit that never saw the labels, so shuffling them is
        exact. ``"refit"`` fits the radial hierarchy again under every shuffle of `groups`, from the
        stored free fits, and compares the groups' templates.
    orthogonalize : bool, default True
        Take mean weights and edges from the orthogonalised factors, as :meth:`TFA.time_courses`
        does. The weights themselves can have the wrong sign where factors overlap.
    random_state : int, Generator, RandomState or None, default 0
        Seeds the random draws. None gives new ones each time.
    **reading
        ``coords``, ``runs`` and ``confounds`` of ``X``, as they were fitted.

    Returns
    -------
    EffectTest or GroupTest
        The first with a formula. Both have a ``table`` with ``p`` and ``p_corrected``.

    Examples
    --------
    >>> from neurobasis.tfa import HTFA, make_htfa_data
    >>> people = pd.DataFrame({"arm": ["a", "b"] * 4, "age": [23, 31, 45, 28, 52, 37, 61, 40]})
    >>> study = make_htfa_data((16, 16), n_factors=2, n_subjects=8, random_state=0)
    >>> htfa = HTFA(n_factors=2).fit(study.data, coords=study.coords)
    >>> test = permutation_test(htfa, participants=people, formula="arm + age", term="arm")
    >>> list(test.table)
    ['statistic', 'factor', 'axis', 'other_factor', 'estimate', 't', 'p', 'p_corrected', 'q']
    >>> list(permutation_test(htfa, groups=people["arm"]).table)
    ['statistic', 'factor', 'value', 'p', 'p_corrected']
    """
    if not isinstance(model, HTFA):
        raise TypeError(f"model must be a fitted HTFA; found {type(model).__name__}.")
    check_is_fitted(model)
    refit = check_choice("method", method, ["fast", "refit"]) == "refit"
    if refit == (X is None) or (reading and not refit):
        raise ValueError("Give X, the fitted data, with method='refit' and only then.")
    if _started_from_labels(model):
        raise ValueError(
            "The model's init was fitted to these subjects with groups, so the labels have shaped "
            "every fit. Start from a fit without groups, or leave init out."
        )
    unlabelled = model._unlabelled or model.subjects_

    # A term of a formula.
    if formula is not None:
        if groups is not None or level or refit:
            raise ValueError(
                "groups, level and method='refit' do not go with a formula; drop them."
            )
        design = check_design(participants, model.subject_ids_, formula, within)
        if n_permutations is None:
            n_permutations = 9999
        measures = subject_measures(unlabelled, orthogonalize=orthogonalize)
        return effect_test(
            measures, design, term, n_permutations, random_state, progress=model.progress
        )
    if participants is not None or term is not None or within is not None:
        raise ValueError("participants, term and within need a formula, such as 'arm + age'.")

    # Nested groups. The observed labels come first, and then the shuffled ones.
    tree = _check_groups(model, groups, level)
    nodes = np.unique(tree.paths[:, level + 1])
    if n_permutations is None:
        n_permutations = 100 if refit else 1000
    count = check_integer("n_permutations", n_permutations, minimum=1)
    per_draw = len(unlabelled) * (tree.n_levels + 2 + 2 * len(nodes)) + 8 * len(model.centers_)
    require_memory(
        8 * count * per_draw, f"A test of {count:,} permutations", "Lower n_permutations."
    )
    seed = spawn_seeds(random_state, 1)[0]
    rng = as_generator(seed)
    trees = [tree, *(tree.shuffled(level, rng) for _ in range(count))]

    measures = subject_measures(unlabelled, orthogonalize=orthogonalize)
    if refit:
        draws = list(_refits(model, X, reading, trees, level, orthogonalize=orthogonalize))
        statistics = {name: np.concatenate([draw[name] for draw in draws]) for name in draws[0]}
    else:
        statistics = _statistics(trees, level, measures)
    # Shuffles mix noisy subjects with quiet ones, so each is put on the observed labels' scale.
    scales = {}
    for name, values in _features(measures).items():
        scales[name], errors = _chance(trees, level, values)
        statistics[name] *= (errors[0] / errors)[:, None]
    return GroupTest(
        table=_table(statistics, scales),
        null={name: values[1:] for name, values in statistics.items()},
        groups=tuple(tree.keys[node] for node in nodes),
        labels=np.searchsorted(nodes, [each.paths[:, level + 1] for each in trees[1:]]),
        reference=model._start.template.mean_centers,
        level=level,
        method=method,
        seed=seed,
        scales=scales,
    )


def _check_groups(model: HTFA, groups: Any, level: int) -> Tree:
    """Return the tree of the given or the fitted groups, if ``level`` can be tested in it."""
    labels = model.groups_
    if groups is not None:
        labels = labels_in_order(groups, model.subject_ids_)
    tree = Tree.of(labels, len(model.subjects_))
    if not tree.n_levels:
        raise ValueError(
            "The model was fitted without groups; give groups, one for each subject, or "
            "participants and a formula."
        )
    check_integer("level", level, minimum=0, maximum=tree.n_levels - 1)
    if not tree.has_siblings(level):
        raise ValueError(f"No two groups of level {level} share a parent, so none can be compared.")
    remedy = "Test a measure such as age as a covariate: participants=table, formula='age'."
    if not tree.has_replicates(level):
        raise ValueError(
            f"Each group of level {level} is a single subject or subgroup, so no shuffle changes "
            f"anything. Give groups with several members. {remedy}"
        )
    if is_measure(tree.labels[:, level], nested=tree.n_levels > 1):
        raise ValueError(
            f"groups holds {len(set(tree.labels[:, level]))} different numbers, which would be "
            f"compared as unordered classes. If they are classes, give them as text. {remedy}"
        )
    return tree


def _started_from_labels(model: HTFA) -> bool:
    """Whether the model's chain of ``init`` holds a grouped fit to any of the same subjects."""
    start = model.init
    while isinstance(start, HTFA):
        gaps = cdist(start._fingerprints, model._fingerprints, "chebyshev")
        if start.groups_ is not None and gaps.min() <= _SAME_DATA:
            return True
        start = start.init
    return False


def _refits(
    model: HTFA,
    X: Any,
    reading: dict[str, Any],
    trees: Sequence[Tree],
    level: int,
    *,
    orthogonalize: bool,
) -> Iterator[dict[str, FloatArray]]:
    """Fit the hierarchy under each tree, and yield its statistics."""
    if model.template_update == "brainiak":
        raise ValueError("template_update='brainiak' cannot refit groups; use method='fast'.")
    settings, study = model._check(X, like=model.subjects_, mask=model.mask, **reading)
    start = model._start
    with study.sketched():
        known = model._fingerprints
        same = len(known) == len(study.fingerprints)
        if not same or not np.allclose(study.fingerprints, known, rtol=0, atol=_SAME_DATA):
            raise ValueError(
                "X is not what the model was fitted to. Give the same subjects in the same order, "
                "with the same runs and confounds."
            )
        study.progress = False
        for tree in progress_bar(trees, description="Permutations", progress=model.progress):
            (refit,) = alternate(study, settings, start, [tree])
            hierarchy = refit.rounds.hierarchy
            fits = model._subject_models(refit.subjects, study, settings)
            # In place and width, each subject stands for its group's template.
            templates = [from_table(hierarchy.nodes[node]) for node in tree.paths[:, level + 1]]
            measures = replace(
                subject_measures(fits, orthogonalize=orthogonalize),
                centers=np.stack([template.mean_centers for template in templates]),
                log_widths=np.log([template.mean_widths for template in templates]),
            )
            # Number the factors as the start does, which has seen no labels.
            order, _ = matching(start.template, hierarchy.template)
            statistics = _statistics([tree], level, measures)
            yield {name: values[:, order] for name, values in statistics.items()}


def _features(measures: Measures) -> dict[str, FloatArray]:
    """Return what each statistic compares, as arrays of (subjects, factors, entries)."""
    n, k = measures.log_widths.shape
    features = {"centers": measures.centers, "widths": measures.log_widths[..., None]}
    if measures.edges is not None:
        matrices = np.stack([squareform(row, checks=False) for row in measures.edges])
        features["connectivity"] = matrices[:, ~np.eye(k, dtype=bool)].reshape(n, k, k - 1)
    if measures.mean_weights is not None:
        # Weights have the data's units, and differ in size by orders of magnitude.
        spread = measures.mean_weights.std(axis=0)
        features["weights"] = (measures.mean_weights / np.where(spread > 0, spread, 1))[..., None]
    return features


def _chance(trees: Sequence[Tree], level: int, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return how much chance moves the statistic of ``values`` (subjects, K, entries).

    The first array, (K,), is each factor's scale, which no shuffle changes. The second,
    (n_trees,), is the standard error of all factors together, in those scales. It is the sandwich
    estimate, in which each subject keeps its own variance.
    """
    table = pd.DataFrame((values - values[0]).reshape(len(values), -1))
    residuals = table - table.groupby(trees[0].paths[:, level]).transform("mean")
    # Subjects who move together in a shuffle have their errors in common.
    totals = residuals.groupby(trees[0].units(level)).transform("sum")
    variances = (residuals * totals).to_numpy().reshape(values.shape).sum(axis=2)  # (subjects, K)

    # A few subjects give a rough variance, so a quarter of it is the typical factor's.
    own = np.maximum(variances.mean(axis=0), 0)
    squares = 0.75 * own + 0.25 * np.median(own)
    squares[squares == 0] = 1
    shares = np.stack([(tree.contrasts(level) ** 2).sum(axis=0) for tree in trees])
    errors = np.sqrt(np.maximum(shares @ variances @ (1 / squares), np.finfo(float).tiny))
    return np.sqrt(squares), errors


def _statistics(trees: Sequence[Tree], level: int, measures: Measures) -> dict[str, FloatArray]:
    """Return each statistic, of shape (n_trees, K)."""
    n, k = measures.log_widths.shape
    contrasts = np.stack([tree.contrasts(level) for tree in trees])  # (trees, groups, subjects)
    statistics = {}
    for name, values in _features(measures).items():
        flat = (values - values[0]).reshape(n, -1)  # equal subjects then differ by exactly 0
        step = max(1, _BLOCK // (contrasts.shape[1] * flat.shape[1]))
        squares = []
        for block in np.split(contrasts, range(step, len(trees), step)):
            differences = (block.reshape(-1, n) @ flat).reshape(*block.shape[:2], k, -1)
            squares.append(np.vecdot(differences, differences).sum(axis=1))
        statistics[name] = np.sqrt(np.concatenate(squares))
    return statistics


def _table(statistics: dict[str, FloatArray], scales: dict[str, FloatArray]) -> pd.DataFrame:
    parts = [
        {
            "statistic": name,
            "factor": np.arange(values.shape[1]),
            "value": values[0],
            "p": permutation_p_values(values[0], values[1:]),
            "p_corrected": max_statistic_p_values(
                values[0] / scales[name], values[1:] / scales[name]
            ),
        }
        for name, values in statistics.items()
    ]
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True)
