"""Testing subjects' scores over the group, and over the stimulus.

A test over subjects alone takes the stimulus as given. But people who hear one story share their
response to it, so features that match it by chance match it in all of them. The second test asks
whether the match is more than such chance.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from neurobasis.core.images import ImageSpace
from neurobasis.core.inference import GroupTestResult, fdr_p_values, group_test
from neurobasis.core.typing import FloatArray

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
        """Test each measure. Only a mean above 0 is of interest, but any effect of a term is."""
        is_mean = (term or formula).strip() == "1"
        tests, tables = {}, {}
        for measure, values in self.values.items():
            test = group_test(
                pd.DataFrame(np.stack(list(values.values())), index=list(values)),
                participants,
                formula,
                term,
                n_permutations=n_permutations,
                random_state=seed,
                alternative="greater" if is_mean else "two-sided",
            )
            table = test.table.copy()
            passed = table["p_corrected"] <= LEVEL
            if is_mean:
                gains = self.gains[measure]
                variance = np.where(gains.own > 0, gains.variance(), np.nan)
                table["p_stimulus"] = ndtr(-gains.total / np.sqrt(variance))
                table["q_stimulus"] = fdr_p_values(table["p_stimulus"])
                passed &= table["q_stimulus"] <= LEVEL
            table["significant"] = table["F" if "F" in table else "estimate"].where(passed)
            tests[measure] = test
            tables[measure] = table
        subjects = pd.DataFrame.from_dict(self.summaries, orient="index").rename_axis("subject")
        return GroupFindings(self.space, subjects, tests, tables)
