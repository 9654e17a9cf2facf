"""A command's arguments as runs: a study's folder, or loose files, each with its tables."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from neurobasis.core.checks import listing
from neurobasis.core.images import companion_tables, expand_paths, group_files
from neurobasis.core.images.companions import inherited_tables, share_numbers

from .confounds import ConfoundChoice
from .names import name_of
from .runs import Reading, Run, Runs
from .studies import is_study, parse_selection, refuse_mixture, search_study

#: Files whose names differ only in these entities are versions of one run.
_VERSIONS = ("rec", "echo", "part", "space", "cohort", "res", "den")


def gather_runs(
    paths: Sequence[Path],
    *,
    select: str | None = None,
    raw: Path | None = None,
    columns: str | None = None,
    strategy: str | None = None,
    t_r: float | None = None,
    start: float | None = None,
    events: Sequence[Path] | None = None,
    confounds: Sequence[Path] | None = None,
    mask: str | Path | None = None,
    one_subject: bool = False,
    option: str = "--confounds",
) -> Runs:
    """Find the runs that a command's arguments stand for, and refuse options that do not apply.

    Parameters
    ----------
    paths : list of Path
        One BIDS folder; or image files, folders of them and patterns.
    select, raw, columns, strategy, t_r, start : optional
        As for `find_runs`. Several tasks go together only if `select` names them.
    events, confounds : list of Path, optional
        Tables or patterns, which `pair_files` gives to the runs. By default all columns of such
        confounds are used. One table of confounds may span all the runs of one subject.
    mask : path, optional
        A file that is no run, although a folder or a pattern includes it.
    one_subject : bool
        Refuse a study of several subjects, and join loose single volumes into a run.
    option : str
        What errors call the confounds.

    Returns
    -------
    Runs
        The runs, each with its events and confounds.
    """
    choice = ConfoundChoice(columns, strategy, option)
    reading = Reading(is_study(paths), choice, raw, t_r, start)
    if reading.in_study:
        if confounds:
            raise ValueError(f"An fMRIPrep folder has its own confounds; leave out {option}.")
        runs = _study_runs(paths[0], select, reading, one_subject=one_subject)
    else:
        if select:
            raise ValueError("--select chooses runs in an fMRIPrep folder; give such a folder.")
        if (columns or strategy) and not confounds and not choice.is_none:
            given = "--confound-strategy" if strategy else choice.columns_option
            raise ValueError(f"{given} needs tables; give them with {option}.")
        runs = _loose_runs(paths, mask, reading, one_subject=one_subject)

    if events:
        runs = _with_each(runs, "_given_events", pair_files(events, runs, "--events"))
    if not confounds or choice.is_none:
        return runs
    if one_subject and len(confounds) == 1 < len(runs) and confounds[0].is_file():
        return _split_confounds(runs, confounds[0], choice)
    return _with_each(runs, "_given_confounds", pair_files(confounds, runs, option))


def _split_confounds(runs: Runs, file: Path, choice: ConfoundChoice) -> Runs:
    """Give each run its rows of a table that spans them all."""
    # This refuses a table whose name gives it to only one of the runs.
    companion_tables([file], [run.files[0] for run in runs], choice.option)
    table = choice.read(file, in_study=False)
    if len(table) != sum(runs.lengths):
        raise ValueError(
            f"{file} has {len(table)} rows, but the {len(runs)} runs have {sum(runs.lengths)} "
            f"volumes. Give {choice.option} a table for each run, or one row for each volume."
        )
    if runs.reordered:
        raise ValueError(
            f"The runs were given in a shell's order (10 before 2), which the rows of {file} "
            "may or may not follow. Give a table for each run, or the runs as a quoted pattern."
        )
    edges = accumulate(runs.lengths, initial=0)
    parts = [table.iloc[first:stop] for first, stop in pairwise(edges)]
    runs = _with_each(runs, "_given_confounds", [file] * len(runs))
    return _with_each(runs, "_confound_rows", parts)


def _with_each(runs: Runs, field: str, values: Sequence[Any]) -> Runs:
    changed = [replace(run, **{field: value}) for run, value in zip(runs, values, strict=True)]
    return replace(runs, runs=tuple(changed))


def _study_runs(folder: Path, select: str | None, reading: Reading, *, one_subject: bool) -> Runs:
    selection = parse_selection(select, {})
    runs, _ = search_study(folder, selection, reading)
    subjects = list(runs.by_subject())
    if one_subject and len(subjects) > 1:
        raise ValueError(
            f"{folder} has {len(subjects):,} subjects: {listing(subjects, 4)}. Choose one, as with "
            f"--select {subjects[0]}."
        )
    if "task" not in selection:
        names = [name_of(run.files[0]) for run in runs]
        refuse_mixture(names, "task", str(folder), ", or name several there")
    return runs


def _loose_runs(
    paths: Sequence[Path], mask: str | Path | None, reading: Reading, *, one_subject: bool
) -> Runs:
    mask_file = Path(mask).expanduser().resolve() if mask else None
    arguments = [[f for f in expand_paths(path) if f.resolve() != mask_file] for path in paths]
    files = [file for argument in arguments for file in argument]
    if not files:
        raise ValueError(f"The mask {mask} is the only image. Give the runs too.")
    runs = [Run(tuple(image), reading) for image in group_files(files)]
    if one_subject and all(run.n_volumes == 1 for run in runs):
        return Runs(tuple(_join_volumes(runs, arguments, reading)))
    _refuse_versions(runs)
    position = {file: index for index, file in enumerate(files)}
    order = [min(position[file] for file in run.files) for run in runs]
    return Runs(tuple(runs), reordered=order != sorted(order))


def _join_volumes(volumes: list[Run], arguments: list[list[Path]], reading: Reading) -> list[Run]:
    """Make one run of single volumes, or one of each folder or pattern that holds several."""
    argument_of = {file: index for index, files in enumerate(arguments) for file in files}
    groups: dict[int, list[Run]] = {}
    for volume in volumes:
        groups.setdefault(argument_of.get(volume.files[0], 0), []).append(volume)
    joined = list(groups.values())
    if any(len(group) == 1 for group in joined):
        joined = [volumes]
    return [Run(tuple(f for volume in group for f in volume.files), reading) for group in joined]


def _refuse_versions(runs: list[Run]) -> None:
    seen: dict[object, Run] = {}
    for run in runs:
        name = name_of(run.files[0])
        rest = tuple(pair for pair in name.entities.items() if pair[0] not in _VERSIONS)
        first = seen.setdefault((name.folder, name.suffix, name.extension, rest), run)
        if first.entities != run.entities:
            raise ValueError(f"{first.name} and {run.name} are versions of one run. Give only one.")


def pair_files(
    tables: Sequence[Path],
    runs: Sequence[Run] | Sequence[Path],
    name: str,
    *,
    shared: bool = False,
) -> list[Path]:
    """Return exactly one table for each run, as ``images.companion_tables`` pairs them.

    Parameters
    ----------
    tables : list of Path
        Files, patterns or folders.
    runs : Runs or list of Path
        The runs, or one file of each.
    name : str
        What errors call the tables, such as ``"--events"``.
    shared : bool, default False
        Whether one table may serve all the runs that have the entities of its name, as
        ``task-story_words.tsv`` serves every subject's runs of that task.

    Returns
    -------
    list of Path
        One file for each run, in the order of the runs.

    Raises
    ------
    ValueError
        If a run has no table or several, or if the names leave the order in doubt.
    """
    recordings = [run if isinstance(run, Path) else run.files[0] for run in runs]
    if shared and (inherited := inherited_tables(tables, recordings)):
        return inherited
    files = companion_tables(tables, recordings, name)
    if len(files) != len(recordings):
        raise ValueError(
            f"{name} has {len(files)} tables ({listing([f.name for f in files], 3)}) for "
            f"{len(runs)} runs ({listing([r.name for r in recordings], 3)}). Give one for each run."
        )
    # Runs that were sorted have lost their places in the list, so only numbers can pair them.
    reordered = getattr(runs, "reordered", False)
    if reordered and len(tables) > 1 and not share_numbers(files, recordings):
        raise ValueError(
            f"The runs were given in a shell's order (10 before 2), and the tables of {name} lack "
            "their numbers. Give both in the order of the runs' numbers."
        )
    return files
