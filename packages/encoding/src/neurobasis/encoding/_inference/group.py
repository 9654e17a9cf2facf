"""Testing subjects' scores over the group, and over the stimulus.

A test over subjects alone takes the stimulus as given. But people who hear one story share their
response to it, so features that match it by chance match it in all of them. The second test asks
whether the match is more than such chance.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from neurobasis.core.images import ImageSpace, run_codes
from neurobasis.core.inference import GroupTestResult, fdr_p_values, group_test
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.encoding._inputs.repeats import timelines_of_group
from neurobasis.encoding._models.nested import BandedRidgeModel
from neurobasis.encoding._models.results import BandedRidgeResult

from .significance import check_evaluation, out_of_fold_gains, out_of_fold_measure, surrogates_of
from .surrogates import Gains

#: The level of both tests, after their corrections.
LEVEL = 0.05


class SubjectScores(NamedTuple):
    """One subject's results."""

    name: str
    space: ImageSpace
    #: A row for each response.
    table: pd.DataFrame
    #: The gains that belong to the columns of `table` that are tested.
    gains: dict[str, Gains]


class GroupFindings(NamedTuple):
    """The group's results, where all subjects have data."""

    space: ImageSpace
    #: A row for each subject.
    subjects: pd.DataFrame
    #: For each measure, the test over subjects.
    tests: dict[str, GroupTestResult]
    #: For each measure, that test's table; for the mean, with p_stimulus and q_stimulus; and
    #: significant, which is the estimate (or F) where all tests are passed and otherwise NaN.
    tables: dict[str, pd.DataFrame]


@dataclass
class GroupScores:
    """Subjects' results as they arrive, at the places that all of them have."""

    space: ImageSpace = field(init=False)
    #: For each measure, its (responses,) values in each subject.
    values: dict[str, dict[str, FloatArray]] = field(default_factory=dict)
    gains: dict[str, Gains] = field(default_factory=dict)
    summaries: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, subject: SubjectScores) -> None:
        """Take in one subject."""
        if not self.summaries:
            self.space = subject.space
        common = self.space.mask & subject.space.mask
        if not common.any():
            raise ValueError(f"{subject.name} has no voxel in common with the others. Give --mask.")
        ours, theirs = common[self.space.mask], common[subject.space.mask]
        self.space = replace(self.space, mask=common)

        for measure, gains in subject.gains.items():
            values = {name: own[ours] for name, own in self.values.get(measure, {}).items()}
            self.values[measure] = values | {
                subject.name: subject.table[measure].to_numpy()[theirs]
            }
            if measure in self.gains:
                self.gains[measure] = self.gains[measure].within(ours).joined(gains.within(theirs))
            else:
                self.gains[measure] = gains.within(theirs)

        r2 = subject.table["r2"]
        self.summaries[subject.name] = {
            "responses": r2.count(),
            "best_r2": r2.max(),
            "r2_above_0.1": (r2 > 0.1).sum(),
            "mean_correlation": subject.table["correlation"].mean(),
        }

    def test(
        self,
        participants: pd.DataFrame | None,
        formula: str,
        term: str | None,
        n_permutations: int,
        seed: int,
    ) -> GroupFindings:
        """Test each measure."""
        tests, tables = {}, {}
        for measure, values in self.values.items():
            tests[measure], tables[measure] = _test_measure(
                values, self.gains[measure], participants, formula, term, n_permutations, seed
            )
        subjects = pd.DataFrame.from_dict(self.summaries, orient="index").rename_axis("subject")
        return GroupFindings(self.space, subjects, tests, tables)


def group_table(
    subjects: Mapping[str, tuple[BandedRidgeModel, BandedRidgeResult]],
    participants: pd.DataFrame | None = None,
    formula: str = "1",
    term: str | None = None,
    *,
    n_permutations: int = 9999,
    random_state: RandomStateLike = 0,
) -> pd.DataFrame:
    """Test subjects' out-of-fold scores over the group and over the stimulus, as fit-group does.

    People who hear one story share their response to it, so features that match it by chance match
    it in all of them. A mean score is therefore significant only if it passes both tests. Runs
    count as one stimulus, also between subjects, if their features are nearly the same.

    Parameters
    ----------
    subjects : dict
        Each subject's name, and a pair: the model from :func:`banded_ridge_model`, with
        ``return_predictions=True``, and what :func:`run_banded_ridge` made of it. All need the
        same responses, features and `delta_sets`.
    participants : DataFrame, optional
        A row for each subject, with the variables of `formula`.
    formula : str, default "1"
        The group's model, as for :func:`neurobasis.core.inference.group_test`. "1" is the mean.
    term : str, optional
        The term to test, if there are several. Any but the mean is tested in both directions, and
        over subjects alone.
    n_permutations : int, default 9999
        The draws of the test over subjects.
    random_state : int, Generator or None, default 0
        Seeds the draws.

    Returns
    -------
    DataFrame
        A row for each response. Columns are ``group_correlation_<name>``, and
        ``group_unique_<band>_<name>`` for each of `delta_sets`. The names are those of the test
        over subjects; p_stimulus and q_stimulus; and significant, which is the estimate where
        p_corrected and q_stimulus are at most 0.05, and otherwise NaN.
    """
    models, results = _check_subjects(subjects)
    designs = [model.design for model in models]
    codes = [run_codes(design.runs, len(design.X)) for design in designs]
    timelines = timelines_of_group([design._blocks for design in designs], codes)
    surrogates = [
        replace(surrogates_of(design), timeline=timeline)
        for design, timeline in zip(designs, timelines, strict=True)
    ]

    left_out = [name.removeprefix("without_") for name in results[0].reduced_metrics]
    columns = []
    for band in [None, *left_out]:
        values, gains = {}, []
        for name, model, result, own in zip(subjects, models, results, surrogates, strict=True):
            values[name] = out_of_fold_measure(result, band).to_numpy()
            gains.append(out_of_fold_gains(model, result, own, slice(None), band))
        joined = reduce(Gains.joined, gains)
        _, table = _test_measure(
            values, joined, participants, formula, term, n_permutations, random_state
        )
        measure = "correlation" if band is None else f"unique_{band}"
        columns.append(table.add_prefix(f"group_{measure}_"))
    return pd.concat(columns, axis=1).set_axis(results[0].metrics.index)


def _check_subjects(
    subjects: Mapping[str, tuple[BandedRidgeModel, BandedRidgeResult]],
) -> tuple[list[BandedRidgeModel], list[BandedRidgeResult]]:
    """Return the models and the results, if the subjects can be compared."""
    if not isinstance(subjects, Mapping) or len(subjects) < 2:
        raise ValueError("subjects must map at least two names to pairs of (model, result).")
    first_name, (first_model, first) = next(iter(subjects.items()))
    for name, (model, result) in subjects.items():
        check_evaluation(model, result)
        same_responses = result.metrics.index.equals(first.metrics.index)
        if result.space is not None and first.space is not None:
            same_responses &= np.array_equal(result.space.mask, first.space.mask)
        if not same_responses:
            raise ValueError(
                f"{name} and {first_name} have different responses. Give all subjects the same "
                "columns, or one mask."
            )
        same_bands = list(model.design.bands.items()) == list(first_model.design.bands.items())
        if not same_bands or model.model_names != first_model.model_names:
            raise ValueError(
                f"{name} and {first_name} have different models. Give all subjects the same bands, "
                "delays and delta_sets."
            )
    return [model for model, _ in subjects.values()], [result for _, result in subjects.values()]


def _test_measure(
    values: Mapping[str, FloatArray],
    gains: Gains,
    participants: pd.DataFrame | None,
    formula: str,
    term: str | None,
    n_permutations: int,
    random_state: RandomStateLike,
) -> tuple[GroupTestResult, pd.DataFrame]:
    """Return the test over subjects, and its table with the test over the stimulus.

    Only a mean above 0 is of interest, but any effect of a term is.
    """
    is_mean = (term or formula).strip() == "1"
    test = group_test(
        pd.DataFrame(np.stack(list(values.values())), index=list(values)),
        participants,
        formula,
        term,
        n_permutations=n_permutations,
        random_state=random_state,
        alternative="greater" if is_mean else "two-sided",
    )
    table = test.table.copy()
    passed = table["p_corrected"] <= LEVEL
    if is_mean:
        variance = np.where(gains.own > 0, gains.variance(), np.nan)
        table["p_stimulus"] = ndtr(-gains.total / np.sqrt(variance))
        table["q_stimulus"] = fdr_p_values(table["p_stimulus"])
        passed &= table["q_stimulus"] <= LEVEL
    table["significant"] = table["F" if "F" in table else "estimate"].where(passed)
    return test, table
