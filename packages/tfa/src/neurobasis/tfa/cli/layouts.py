"""The ways in which a study's images lie on disk."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from neurobasis.core.images import expand_paths, inspect_images, natural_key, read_images
from neurobasis.core.images.masks import mask_on_grid
from neurobasis.tfa.subjects import named

from .confounds import confound_columns, read_confounds

_BOLD = "desc-preproc_bold.nii"
_ONE_OF = ("space", "cohort", "res", "task", "echo", "part")
_NOT_IN_CONFOUNDS = re.compile(r"_(space|cohort|res|echo)-[^_]+")
_SUBJECT = re.compile(r"(?<![a-z0-9])sub-[a-z0-9]+", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """One item of ``images``, and perhaps of ``mask`` and ``confounds``, for each subject.

    ``ids`` is None for a stack, whose maps have no names.
    """

    images: list[Any]
    ids: list[str] | None
    mask: Any
    confounds: list[Any] | None
    folder: Path | None
    description: str


def find_subjects(
    inputs: list[Path],
    select: str | None,
    mask: str | None,
    confounds: list[Path] | None,
    columns: str | None,
) -> Layout:
    """Recognise an fMRIPrep folder, a stack of maps, or one file for each subject."""
    folder = inputs[0] if len(inputs) == 1 and inputs[0].is_dir() else None
    if folder and any(path.is_dir() for path in folder.glob("sub-*")):
        if confounds:
            raise ValueError("An fMRIPrep folder has its own confounds; leave out --confounds.")
        return _fmriprep(folder, select, mask, columns)
    if select:
        raise ValueError("--select chooses runs in an fMRIPrep folder; give such a folder.")
    if columns and not confounds:
        raise ValueError("--confound-columns needs tables; give them with --confounds.")
    files = [file for path in inputs for file in expand_paths(path)]
    files = [file for file in files if mask is None or file.resolve() != Path(mask).resolve()]
    if len(files) == 1:
        if confounds:
            raise ValueError("A stack has one map for each subject; leave out --confounds.")
        return _stack(files[0], mask, folder)
    ids = _names(files)
    lone = []
    for name, file in zip(ids, files, strict=True):
        with named(name):
            lone.append(inspect_images(file).run_lengths == (1,))
    if any(lone) and not all(lone):
        raise ValueError(
            f"{files[lone.index(True)]} is a single volume among time series. Leave out masks and "
            "anatomical images."
        )
    tables = read_confounds(confounds, columns, files) if confounds else None
    return Layout(files, ids, mask, tables, folder, f"{len(files)} subjects")


def _stack(file: Path, mask: str | None, folder: Path | None) -> Layout:
    headers = inspect_images(file, mask=mask, name="The stack")
    if headers.run_lengths == (1,):
        raise ValueError(f"{file} is one map. Give several subjects, or use 'neurobasis tfa fit'.")
    values = read_images(file, space=headers.grid, allow_nonfinite=True, name="The stack").data
    maps = [headers.grid.wrap(row.reshape(headers.grid.mask.shape)) for row in values]
    return Layout(
        maps, None, mask, None, folder, f"{len(maps)} subjects, one map each of {file.name}"
    )


def _names(files: list[Path]) -> list[str]:
    """Name subjects by their ``sub-`` entity, or else by their files or their folders."""
    entities = [_SUBJECT.findall(f"{file.parent.name}/{file.name}") for file in files]
    if all(entities):
        names = [found[-1] for found in entities]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(
                f"{repeated} has several files, which are not independent subjects. Give one file "
                "for each subject, or an fMRIPrep folder."
            )
        return names
    stems = [Path(file.name.removesuffix(".gz")).stem for file in files]
    options = stems, [file.parent.name for file in files]
    return next((o for o in options if len(set(o)) == len(files)), [str(file) for file in files])


def _fmriprep(folder: Path, select: str | None, mask: str | None, columns: str | None) -> Layout:
    wanted = {entity.strip() for entity in (select or "").split(",")} - {""}
    runs = {}
    for subject in sorted((p for p in folder.glob("sub-*") if p.is_dir()), key=natural_key):
        # A run that has been unpacked beside its archive is still one run.
        found = [file for end in (".gz", "") for file in subject.glob(f"**/sub-*_{_BOLD}{end}")]
        files = sorted({str(f).removesuffix(".gz"): f for f in found}.values(), key=natural_key)
        runs[subject.name] = [file for file in files if wanted <= set(file.name.split("_"))]
        if not runs[subject.name]:
            raise ValueError(
                f"Subject {subject.name!r} has no file ending in {_BOLD}[.gz]"
                f"{f' with {select}' if select else ''} under {subject}. Correct --select, or move "
                "that subject out of the folder."
            )
    names = [file.name for files in runs.values() for file in files]
    for key in _ONE_OF:
        values = {"".join(re.findall(f"_({key}-[^_]+)", name)) or f"no {key}" for name in names}
        if len(values) > 1:
            raise ValueError(
                f"{folder} mixes {', '.join(sorted(values))}. Choose one with --select."
            )
    if not re.search("_space-(?!T1w|anat|func|boldref)", names[0]):
        raise ValueError(
            f"{names[0]} is in the subject's own space. Choose a standard space with --select."
        )
    masks, tables = [], []
    for name, files in runs.items():
        with named(name):
            masks.append(mask or _common_mask(files))
            plain = (columns or "").lower() == "none"
            tables.append(None if plain else [_confounds(file, columns) for file in files])
    description = f"{len(runs)} subjects ({len(names)} runs)"
    return Layout(list(runs.values()), list(runs), mask or masks, tables, folder, description)


def _common_mask(runs: list[Path]) -> Any:
    """Return the mask of one run, or an image of the voxels that are in every run's."""
    endings = ["desc-brain_mask.nii.gz", "desc-brain_mask.nii"]
    files = [_beside(run, run.name, endings, "Give --mask.") for run in runs]
    if len(files) == 1:
        return files[0]
    grid = inspect_images(runs).grid
    inside = np.logical_and.reduce([mask_on_grid(file, grid).mask for file in files])
    return grid.wrap(inside.astype(np.uint8))


def _confounds(run: Path, columns: str | None) -> Any:
    endings = ["desc-confounds_timeseries.tsv", "desc-confounds_regressors.tsv"]
    name = _NOT_IN_CONFOUNDS.sub("", run.name)
    file = _beside(run, name, endings, "Use --confound-columns none to do without.")
    if columns:
        return confound_columns(file, columns)
    optional = ["cosine*", "non_steady_state_outlier*"]
    return confound_columns(file, "trans_?,rot_?,csf,white_matter", optional)


def _beside(run: Path, name: str, endings: list[str], remedy: str) -> Path:
    stem = name[: name.index(_BOLD)]
    for ending in endings:
        if (file := run.with_name(stem + ending)).exists():
            return file
    raise FileNotFoundError(f"There is no {stem}{endings[0]} beside {run}. {remedy}")
