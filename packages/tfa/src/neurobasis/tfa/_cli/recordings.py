"""What a command's arguments mean to an estimator: the runs and the subjects."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from neurobasis.core.bids import Run, Runs, gather_runs, is_study
from neurobasis.core.checks import listing
from neurobasis.core.images import companion_tables, inspect_images, read_images
from neurobasis.core.tables import read_table, select_columns
from neurobasis.tfa._inputs.participants import entity, file_names
from neurobasis.tfa._inputs.recording import list_files
from neurobasis.tfa._inputs.study import named

#: Values of the ``space`` entity under which a position means another place in each subject.
_OWN_SPACES = (None, "T1w", "T2w", "anat", "func", "run", "boldref", "sbref", "fsnative")


@dataclass(frozen=True)
class Request:
    """The command's arguments that say what to read, as they were given."""

    paths: list[Path]
    select: str | None
    mask: str | None
    coords: Path | None
    confounds: list[Path] | None
    columns: str | None
    strategy: str | None

    def runs(self, *, one_subject: bool) -> Runs:
        """Find the runs, with their masks and confounds."""
        return gather_runs(
            self.paths,
            select=self.select,
            confounds=self.confounds,
            columns=self.columns,
            strategy=self.strategy,
            mask=self.mask,
            one_subject=one_subject,
        )

    def positions(self) -> pd.DataFrame | None:
        """Read the table of coordinates: its columns x, y and z, or all if it has no header."""
        if self.coords is None:
            return None
        table = read_table(self.coords)
        if all(str(name).removeprefix("column_").isdigit() for name in table.columns):
            return table
        return pd.concat([select_columns(table, axis, name="--coords") for axis in "xyz"], axis=1)


@dataclass(frozen=True)
class Found:
    """The arguments of a fit, and what there is to say about them.

    Attributes
    ----------
    images, mask, confounds
        As ``TFA`` takes them or, for a group, ``HTFA``.
    files : list of Path
        What will be read, which no output may replace.
    title : str
        Names the data in a few words.
    facts : dict
        What was understood, to be printed.
    runs : DataFrame or None
        The files behind the run numbers in ``weights.tsv``. None for stacks, arrays and pictures.
    ids : list of str or None
        A group's subjects. None for a stack, whose maps have no names.
    """

    images: list[Any]
    mask: Any
    confounds: Any
    files: list[Path]
    title: str
    facts: dict[str, str]
    runs: pd.DataFrame | None = None
    ids: list[str] | None = None


def find_recording(request: Request) -> Found:
    """Find one subject's runs, in an fMRIPrep folder or among loose files."""
    if not is_study(request.paths):
        kind, files = list_files(request.paths)
        if kind != "image":
            return _arrays_or_pictures(request, files, one_run=kind == "picture")
    runs = request.runs(one_subject=True)
    mask = request.mask or runs.mask
    return Found(
        images=runs.images,
        mask=mask,
        confounds=runs.confounds,
        files=runs.inputs,
        title=_first_and_more([run.files[0] for run in runs]),
        facts=runs.summary() | {"Mask": _describe_mask(request, [mask])},
        runs=_run_table(runs),
    )


def find_subjects(request: Request, *, by_session: bool) -> Found:
    """Find a group: an fMRIPrep folder, one image for each subject, or a stack of their maps.

    With ``by_session``, each of a person's sessions is fitted as a subject of its own.
    """
    runs = request.runs(one_subject=False)
    if runs.folder:
        _check_standard_space(runs[0])
    elif len(runs) == 1:
        return _stack(request, runs[0])
    sessions = _sessions(runs)
    if sessions and by_session:
        subjects = sessions
    elif runs.folder:
        subjects = runs.by_subject()
    else:
        subjects = _one_subject_each(runs)

    masks, confounds, tables = [], [], {}
    for name, own in subjects.items():
        with named(name):
            masks.append(request.mask or own.mask)
            confounds.append(own.confounds)
            tables[name] = _run_table(own)
    _check_one_kind(runs)
    facts = {"Subjects": f"{len(subjects):,}", **runs.summary()}
    title = f"{len(subjects)} subjects"
    if sessions and by_session:
        n_people = len(runs.by_subject())
        facts["Subjects"] = f"{n_people:,}, with {len(sessions):,} sessions that are fitted apart"
        title = f"{len(sessions)} sessions of {n_people} subjects"
    elif sessions:
        facts["Subjects"] += ", each with its sessions joined; --formula session compares them"
    if runs.folder:
        title += f" ({len(runs)} runs)"
    return Found(
        images=[own.images for own in subjects.values()],
        mask=masks if runs.folder and not request.mask else request.mask,
        confounds=confounds,
        files=runs.inputs,
        title=title,
        facts=facts | {"Mask": _describe_mask(request, masks)},
        runs=pd.concat(tables, names=["subject"]),
        ids=list(subjects),
    )


def _arrays_or_pictures(request: Request, files: list[Path], *, one_run: bool) -> Found:
    """Take files that are no brain images: each array is a run, and pictures are one together."""
    if request.select or request.strategy:
        raise ValueError("--select and --confound-strategy are for fMRIPrep's files; give those.")
    if request.columns and not request.confounds:
        raise ValueError("--confound-columns needs tables; give them with --confounds.")
    title = _first_and_more(files)
    facts = {"Files": title, "Runs": "1" if one_run else str(len(files)), "Confounds": "none"}
    if not request.confounds or request.columns == "none":
        return Found(files, request.mask, None, files, title, facts)
    paired = companion_tables(request.confounds, files[:1] if one_run else files, "--confounds")
    tables = [read_table(file) for file in paired]
    if request.columns:
        tables = [select_columns(t, request.columns, name="--confound-columns") for t in tables]
    facts["Confounds"] = ", ".join(map(str, tables[0].columns))
    return Found(files, request.mask, tables, [*files, *paired], title, facts)


def _stack(request: Request, stack: Run) -> Found:
    """Split one image into a map for each subject."""
    if request.confounds:
        raise ValueError("A stack has one map for each subject; leave out --confounds.")
    headers = inspect_images(stack.images, mask=request.mask, name="The stack")
    if headers.run_lengths == (1,):
        raise ValueError(
            f"{stack.files[0]} is one map. Give several subjects, or use 'neurobasis tfa fit'."
        )
    whole = read_images(stack.images, space=headers.grid, allow_nonfinite=True, name="The stack")
    maps = [headers.grid.to_image(row) for row in whole.data]
    title = f"{len(maps)} subjects, one map each of {stack.name}"
    facts = {"Subjects": title, "Mask": _describe_mask(request, [None])}
    return Found(maps, request.mask, None, list(stack.files), title, facts)


def _sessions(runs: Runs) -> dict[str, Runs]:
    """Return the runs of each session by names such as sub-01_ses-pre, if anyone has several."""
    if not all(run.subject and "ses" in run.entities for run in runs):
        return {}
    sessions: dict[str, list[Run]] = {}
    for run in runs:
        sessions.setdefault(f"{run.subject}_ses-{run.entities['ses']}", []).append(run)
    if len(sessions) == len(runs.by_subject()):
        return {}
    return {name: Runs(tuple(own), runs.folder) for name, own in sessions.items()}


def _one_subject_each(runs: Runs) -> dict[str, Runs]:
    """Name loose images by their ``sub-`` entity, or else by their files or their folders."""
    files = [run.files[0] for run in runs]
    labels = [entity("sub", f"{file.parent.name}/{file.name}") for file in files]
    if all(labels):
        names = [f"sub-{label}" for label in labels]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"{name} has several files, which are not independent subjects. Give one file "
                "for each subject, or an fMRIPrep folder. --formula session compares files that "
                "are named like sub-01_ses-pre."
            )
    else:
        names = file_names(files)
    if len(set(names)) < len(names):
        raise ValueError(f"{Counter(names).most_common(1)[0][0]} is given twice. Give it once.")
    return {name: runs[i : i + 1] for i, name in enumerate(names)}


def _check_standard_space(run: Run) -> None:
    if run.entities.get("space") in _OWN_SPACES:
        raise ValueError(
            f"{run.name} is in the subject's own space. Choose a standard space with --select."
        )


def _check_one_kind(runs: Runs) -> None:
    maps = [run for run in runs if run.n_volumes == 1]
    if 0 < len(maps) < len(runs):
        raise ValueError(
            f"{maps[0].files[0]} is a single volume among time series. Leave out masks and "
            "anatomical images."
        )


def _run_table(runs: Runs) -> pd.DataFrame:
    rows = []
    for run in runs:
        row: dict[str, Any] = {"file": run.name, "volumes": run.n_volumes}
        with suppress(ValueError):  # TFA needs no times, and maps have none.
            row |= {"t_r": run.timing.t_r, "start_time": run.timing.start}
        rows.append(row)
    return pd.DataFrame(rows, columns=["file", "volumes", "t_r", "start_time"]).rename_axis("run")


def _describe_mask(request: Request, masks: list[Any]) -> str:
    if request.mask:
        return request.mask
    n_found = sum(mask is not None for mask in masks)
    if n_found == 0:
        return "all but the background"
    text = "inside the brain masks of all a subject's runs"
    if n_found < len(masks):
        text += f"; for {len(masks) - n_found} subjects without masks, all but the background"
    return text


def _first_and_more(files: list[Path]) -> str:
    return listing([file.name for file in files], most=1)
