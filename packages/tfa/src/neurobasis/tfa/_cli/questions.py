"""What ``fit-group`` is asked about its subjects: groups to compare, and terms of a formula."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.checks import listing
from neurobasis.core.inference import formula_columns, formula_terms
from neurobasis.core.tables import find_column, label_column
from neurobasis.core.typing import IntArray
from neurobasis.tfa._cli.recordings import Found
from neurobasis.tfa._inference.permutation import EffectTest, GroupTest, permutation_test, rehearse
from neurobasis.tfa._inputs.participants import (
    ID,
    SESSION,
    Design,
    check_design,
    column_like,
    entity,
    is_measure,
    names_in,
    read_participants,
    require_rows,
)
from neurobasis.tfa._math.template import Tree
from neurobasis.tfa._models.htfa import HTFA

_MOST_LISTED = 8


@dataclass(frozen=True)
class Options:
    """The command's arguments about its participants, as they were given."""

    participants: Path | None
    groups: list[str]
    formula: str | None
    terms: list[str]
    within: str | None


@dataclass(frozen=True, eq=False)
class Questions:
    """The tests to run after the fit, all checked before it.

    Attributes
    ----------
    ids : list
        The name of each recording that is fitted.
    columns, labels
        The nested groups' columns, and their labels (n_subjects[, n_levels]) or None.
    effects : list of (Design, str)
        Each term to test, with its model.
    file : Path or None
        The table of participants.
    facts : dict
        What was understood, to be printed.
    """

    ids: list[Any]
    columns: list[str]
    labels: Any
    effects: list[tuple[Design, str]]
    file: Path | None
    facts: dict[str, str] = field(default_factory=dict)

    @property
    def tree(self) -> Tree:
        return Tree.of(self.labels, len(self.ids))

    @property
    def levels(self) -> list[int]:
        """The levels of the groups that can be tested."""
        return [level for level in range(len(self.columns)) if self.tree.has_replicates(level)]

    def answer(self, model: HTFA, **options: Any) -> list[GroupTest | EffectTest]:
        """Run the tests, with these further arguments of ``permutation_test``."""
        tests = [permutation_test(model, level=level, **options) for level in self.levels]
        for design, term in self.effects:
            # The rows are in the subjects' order already.
            table = design.table.set_axis(self.ids)
            question = {"formula": design.formula, "term": term, "within": design.within}
            tests.append(permutation_test(model, participants=table, **question, **options))
        return tests

    def table(self, tests: list[GroupTest | EffectTest]) -> pd.DataFrame:
        """Join the tests' tables, with a column that says what each row tested."""
        parts = []
        for test in tests:
            if isinstance(test, EffectTest):
                parts.append(test.table.assign(term=test.term))
            else:
                parts.append(test.table.assign(groups=self.columns[test.level]))
        return pd.concat(parts)

    def verdicts(self, tests: list[GroupTest | EffectTest]) -> list[str]:
        """Count each test's findings, and say so if it could not have found any."""
        by_level = {test.level: test for test in tests if isinstance(test, GroupTest)}
        lines = []
        for level, column in enumerate(self.columns):
            if level in by_level:
                lines.append(_group_verdict(column, by_level[level], self.tree.paths[:, level + 1]))
            else:
                lines.append(
                    f"{column} was not tested: it has no sibling groups of several members."
                )
        return lines + [_effect_verdict(test) for test in tests if isinstance(test, EffectTest)]


def read_questions(found: Found, paths: list[Path], options: Options) -> Questions:
    """Look the subjects up in the table of participants, and check what is asked about them."""
    if options.formula is None and (options.terms or options.within):
        raise ValueError("--term and --within need --formula, such as --formula 'arm + age'.")
    file = _find_table(paths, options)
    ids: list[Any] = found.ids or np.arange(len(found.images)).tolist()
    rows, facts = pd.DataFrame(index=range(len(ids))), {}
    if file is not None:
        table = read_participants(file)
        if found.ids is None:
            ids = _name_maps(table, len(ids), repeats=options.formula is not None)
            chosen = list(range(len(ids)))
        else:
            chosen = require_rows(table, ids)
        rows = table.iloc[chosen]
        facts["Participants"] = _describe_table(table, chosen, file)

    # A column of --groups names classes, or else is a measure, which is tested as a covariate.
    nested = len(options.groups) > 1
    measures = [c for c in options.groups if is_measure(rows[find_column(rows, c)], nested=nested)]
    columns = [column for column in options.groups if column not in measures]
    labels = None
    if file is not None and columns:
        as_text = read_participants(file, text=columns).iloc[chosen]
        by_column = [label_column(as_text, column).astype(object) for column in columns]
        labels = np.column_stack(by_column) if len(columns) > 1 else by_column[0]
        for column, values in zip(columns, by_column, strict=True):
            facts[f"Groups by {column}"] = _counts(values)

    # The terms to test, each with its formula.
    asked = []
    if measures:
        held = [f"C({_quoted(column)})" for column in columns]
        asked.append((" + ".join([*held, *map(_quoted, measures)]), measures))
    if options.formula is not None:
        asked.append((options.formula, options.terms or formula_terms(options.formula)))
    within = options.within
    if within is None and _has_repeats(ids):
        within = ID
    if within is not None and columns:
        raise ValueError(
            "--groups needs one recording of each person; put its column in --formula."
        )
    effects = []
    for formula, terms in asked:
        design = check_design(rows.set_axis(ids), ids, formula, within)
        facts |= _describe_predictors(design)
        for term in terms:
            plan = rehearse(design, term)
            how = "within" if plan.within_subjects else "across"
            facts[f"Test of {plan.term}"] = (
                f"{how} {plan.n_subjects} people, in the model {formula}"
            )
            effects.append((design, term))

    questions = Questions(ids, columns, labels, effects, file, facts)
    if columns and not questions.levels:
        found_to_be = "differs for" if questions.tree.has_siblings(0) else "is the same for"
        raise ValueError(
            f"--groups {columns[0]} {found_to_be} all subjects. Choose a column that puts them "
            "in several groups of several members."
        )
    return questions


def _find_table(paths: list[Path], options: Options) -> Path | None:
    """Return the table that was given, or if one is needed, that of the subjects' folder."""
    needed = options.groups or set(names_in(options.formula or "")) - {SESSION}
    if options.participants is not None or not needed:
        return options.participants
    file = paths[0] / "participants.tsv"
    if len(paths) > 1 or not file.exists():
        option = "--groups" if options.groups else "--formula"
        raise ValueError(f"{option} needs a table of the participants; give --participants.")
    return file


def _name_maps(table: pd.DataFrame, n_maps: int, *, repeats: bool) -> list[Any]:
    """Name the maps of a stack by the table's rows. A person's several maps get a number each."""
    label_column(table, ID)  # refuses blanks, with their lines
    names = [str(name).strip() for name in table[find_column(table, ID)]]
    if not repeats:
        require_rows(table, names)
    if len(names) != n_maps:
        raise ValueError(
            f"{table.attrs['source']} has {len(names)} rows, but the stack has {n_maps} maps. Give "
            "one row for each map, in the same order."
        )
    if len(set(names)) == n_maps:
        return names
    return [f"{name}_map-{i}" for i, name in enumerate(names)]


def _has_repeats(ids: list[Any]) -> bool:
    """Whether any person has several of these recordings."""
    people = [entity("sub", name) or str(name).rpartition("_map-")[0] or name for name in ids]
    return len(set(people)) < len(people)


def _describe_table(table: pd.DataFrame, chosen: list[int], file: Path) -> str:
    unused = sorted(set(range(len(table))) - set(chosen))
    if not unused:
        return str(file)
    names = [str(name).strip() for name in table[find_column(table, ID)].iloc[unused]]
    return f"{file}; left out for want of images: {listing(names, _MOST_LISTED)}"


def _describe_predictors(design: Design) -> dict[str, str]:
    facts = {}
    for name in names_in(design.formula):
        if column_like(design.table, name) is None:
            continue
        (columns,) = formula_columns(design.table, _quoted(name)).values()
        if list(columns) == [name] and f"C({_quoted(name)}" not in design.formula:
            values = columns[name]
            facts[f"Covariate {name}"] = f"numbers from {values.min():g} to {values.max():g}"
        else:
            facts[f"Classes of {name}"] = _counts(design.table[column_like(design.table, name)])
    return facts


def _group_verdict(column: str, test: GroupTest, observed: IntArray) -> str:
    text = f"Differences by {column} at a corrected 5 %: {_findings(test)}."
    # A shuffle that makes the same groups under other names ties with the observed labels.
    n_ties = sum(
        len(set(zip(observed, row, strict=True))) == len(test.groups) for row in test.labels
    )
    lowest = (1 + n_ties) / (1 + len(test.labels))
    if lowest > 0.05:
        text += f" With so few members or permutations, no p-value can be below {lowest:.2f}."
    return text


def _effect_verdict(test: EffectTest) -> str:
    text = f"Effects of {test._label} at a corrected 5 %: {_findings(test)}."
    # Flipping every sign ties with the observed data.
    n_ties = 1 if test.result.permuted else 2
    lowest = n_ties / (1 + len(test.result.null_maxima))
    if lowest > 0.05:
        text += f" With so few people or permutations, no p-value can be below {lowest:.2f}."
    return text


def _findings(test: GroupTest | EffectTest) -> str:
    kinds = test.significant()["statistic"]
    return f"{len(kinds)} ({_counts(kinds)})" if len(kinds) else "0"


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _counts(values: Iterable[Hashable]) -> str:
    return listing([f"{label} {count}" for label, count in Counter(values).items()], _MOST_LISTED)
