"""The subjects of ``fit-group``: who shares a design, and the scoring of those together."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from neurobasis.core.bids import Runs
from neurobasis.core.checks import listing
from neurobasis.core.images import inspect_images, run_codes
from neurobasis.core.inference import group_test
from neurobasis.core.parallel import parallel_map
from neurobasis.core.tables import find_column, read_table
from neurobasis.encoding._inference.group import SubjectScores
from neurobasis.encoding._inference.significance import out_of_fold_gains
from neurobasis.encoding._inference.surrogates import Gains, Surrogates
from neurobasis.encoding._inputs.repeats import Timeline, compared_features, timelines_of_group

from . import analysis
from .bands import pair_bands
from .options import Options
from .study import Study

#: The most values in the images of subjects that are fitted side by side: 512 MiB in float32.
_BATCH_VALUES = 2**27
#: Spaces that each subject has to itself.
_OWN_SPACES = ("t1w", "t2w", "anat", "func", "fsnative", "individual", "boldref")


@dataclass(frozen=True, eq=False)
class Subject:
    """A subject's study, and where its scored rows lie in the stimuli of the whole group."""

    name: str
    study: Study
    timeline: Timeline

    def surrogates(self) -> Surrogates:
        """Return how the scored runs are scrambled, together with other subjects' of a stimulus."""
        return Surrogates(self.study.cleaning(test=self.study.has_test), self.timeline)


@dataclass(frozen=True, eq=False)
class Group:
    """All subjects, checked before any image is read."""

    runs: Runs
    studies: dict[str, Study]
    #: Subjects with one design. They do not depend on the workers, so neither do the results.
    batches: list[list[Subject]]
    participants: pd.DataFrame | None

    @classmethod
    def of(
        cls,
        runs: Runs,
        options: Options,
        participants: Path | None,
        formula: str,
        term: str | None,
        *,
        share_design: bool,
    ) -> Self:
        """Read every subject's bands, and refuse what the group test would refuse later."""
        by_subject = runs.by_subject()
        if len(by_subject) < 2:
            raise ValueError(f"A group needs several subjects; found {runs[0].subject}. Use fit.")
        _check_one_space(runs)
        table = _read_participants(participants, list(by_subject), formula)
        trial = np.random.default_rng(0).standard_normal(len(by_subject))
        group_test(trial, table, formula, term, n_permutations=1, progress=False)

        if options.mask is not None and Path(options.mask).is_file():  # For other machines.
            options = replace(options, mask=str(Path(options.mask).absolute()))
        files = pair_bands(options, runs)
        studies = {}
        for name, own in by_subject.items():
            places = [place for place, run in enumerate(runs) if run.subject == name]
            its_files = {band: [paired[p] for p in places] for band, paired in files.items()}
            try:
                studies[name] = replace(
                    Study.of(own, its_files, options), share_design=share_design
                )
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
        subjects = list(map(Subject, studies, studies.values(), _timelines(studies.values())))
        return cls(runs, studies, _batches(subjects), table)

    @property
    def inputs(self) -> list[Any]:
        """The files that no output may replace."""
        return [study.inputs for study in self.studies.values()]

    def describe(self) -> dict[str, str]:
        """Say what was understood: of all runs, and of each subject where they differ."""
        lines = {"Subjects": f"{len(self.studies):,}: {listing(list(self.studies), 6)}"}
        of_runs = self.runs.summary()
        lines |= of_runs
        described = {name: study.describe() for name, study in self.studies.items()}
        for heading in dict.fromkeys(heading for own in described.values() for heading in own):
            if heading in of_runs:
                continue
            texts = {name: own[heading] for name, own in described.items() if heading in own}
            first, text = next(iter(texts.items()))
            n_others = len(described) - list(texts.values()).count(text)
            lines[heading] = f"{text} (in {first}; {n_others} differ)" if n_others else text
        sizes = [len(batch) for batch in self.batches]
        lines["Fits"] = f"{len(sizes):,}, each of up to {max(sizes):,} subjects with one design"
        return lines

    def score_subjects(self, n_jobs: int | None) -> Iterator[SubjectScores]:
        """Yield each subject's scores. Workers share the batches, or one batch's responses."""
        if len(self.batches) == 1:
            yield from _score_batch(self.batches[0], n_jobs=n_jobs, progress=True)
            return
        score = partial(_score_batch, n_jobs=1, progress=False)
        for batch in parallel_map(
            score, self.batches, n_jobs=n_jobs, progress=True, description="Subjects", batch_size=1
        ):
            yield from batch


def _score_batch(
    batch: list[Subject], *, n_jobs: int | None, progress: bool
) -> list[SubjectScores]:
    """Fit subjects side by side, as the responses of their one design."""
    study = batch[0].study
    design = study.design()
    images = [subject.study.read_images() for subject in batch]
    spaces = [own.training.space for own in images]
    training = np.hstack([own.training.data for own in images])
    tests = [own.test.data for own in images if own.test is not None]
    del images
    edges = np.cumsum([0, *(space.n_voxels for space in spaces)])
    columns = [slice(start, stop) for start, stop in pairwise(edges)]

    if tests:
        ridge, held_out = analysis.predict_test_runs(
            study, design, training, np.hstack(tests), n_jobs, progress=progress
        )
    else:
        model, result = analysis.evaluate(
            study, design, training, n_jobs, keep_predictions=True, progress=progress
        )
        of_batch = analysis.out_of_fold_scores(study, result)

    # Each subject has its own scores, and with its own confounds what the model and each band gain.
    bands = {"correlation": None} | {f"unique_{b}": b for b in analysis.bands_left_out(study)}
    scores = []
    for subject, space, own in zip(batch, spaces, columns, strict=True):
        gains_of: Callable[[str | None], Gains]
        if tests:
            # Scores average the subject's own repeats, and gains turn with the group's stimuli.
            surrogates = subject.surrogates()
            predictions = held_out.of_subject(own, surrogates.cleaning)
            table = analysis.held_out_scores(ridge, predictions, own)
            gains_of = replace(predictions, surrogates=surrogates).gains
        else:
            table = of_batch.iloc[own]
            gains_of = partial(out_of_fold_gains, model, result, subject.surrogates(), own)
        gains = {measure: gains_of(band) for measure, band in bands.items()}
        scores.append(SubjectScores(subject.name, space, table, gains))
    return scores


def _batches(subjects: list[Subject]) -> list[list[Subject]]:
    """Put together subjects whose cleaned designs are equal, as far as memory allows."""
    n_places = inspect_images(subjects[0].study.runs[0].images).grid.mask.size
    batches: list[list[Subject]] = []
    last: dict[bytes, list[Subject]] = {}
    for subject in subjects:
        study = subject.study
        digest = hashlib.sha256(repr((study.lags, study.purge, study.by_run)).encode())
        for test in sorted(set(study.is_test)):
            design = study.design(test=test)
            for array in (design.X, design.runs, design.widths, study.stimuli):
                digest.update(np.asarray(array).tobytes())
        batch = last.get(digest.digest())
        if batch is None or (len(batch) + 1) * n_places * len(study.codes) > _BATCH_VALUES:
            batch = last[digest.digest()] = []
            batches.append(batch)
        batch.append(subject)
    return batches


def _timelines(studies: Iterable[Study]) -> list[Timeline]:
    """Put each subject's scored rows on one clock for the whole group."""
    by_band: dict[str, list[pd.DataFrame]] = {}
    codes = []
    for study in studies:
        rows = study.rows(test=study.has_test)
        codes.append(run_codes(study.codes[rows], len(rows)))
        for band, table in study.features().items():
            by_band.setdefault(band, []).append(table.iloc[rows, compared_features(table.shape[1])])

    # A condition that a subject lacks is 0 throughout.
    ends = np.cumsum(list(map(len, codes)))[:-1]
    bands = [np.split(pd.concat(tables).fillna(0).to_numpy(), ends) for tables in by_band.values()]
    return timelines_of_group(list(zip(*bands, strict=True)), codes)


def _check_one_space(runs: Runs) -> None:
    space = runs[0].entities.get("space", "")
    if space.lower() in _OWN_SPACES:
        raise ValueError(
            f"{runs[0].name} is in its subject's own space. Choose a template with --select, such "
            "as space-fsaverage5."
        )
    inspect_images(runs.images, name="BOLD")  # This refuses grids that differ.


def _read_participants(file: Path | None, subjects: list[str], formula: str) -> pd.DataFrame | None:
    """Return the subjects' rows of a table of participants."""
    if (file is None) != (formula.strip() == "1"):
        raise ValueError("--participants and --formula go together. Give both, or neither.")
    if file is None:
        return None
    table = read_table(file, text=["participant_id"], bids=file.suffix.lower() == ".tsv")
    labels = table.pop(find_column(table, "participant_id")).astype(str)
    table.index = pd.Index("sub-" + labels.str.removeprefix("sub-"))
    wrong = [name for name in subjects if (table.index == name).sum() != 1]
    if wrong:
        raise ValueError(f"{file} needs exactly one row for {listing(wrong, 4)}. Correct it.")
    return table.loc[subjects]
