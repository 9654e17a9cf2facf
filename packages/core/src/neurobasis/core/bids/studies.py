"""Finding the runs in a BIDS folder, such as the one that fMRIPrep writes."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from neurobasis.core.checks import listing
from neurobasis.core.extras import import_extra
from neurobasis.core.images.files import ACQUISITION, natural_key

from .confounds import ConfoundChoice
from .names import Name, absolute, parse_name, plain_value
from .runs import Reading, Run, Runs

FORMATS = {
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".func.gii": "gifti",
    ".dtseries.nii": "cifti",
    ".ptseries.nii": "cifti",
}
#: Runs that differ in one of these cannot go into one fit.
_ONE_OF = ("space", "cohort", "res", "den", "format", "atlas", "seg", "desc", "echo", "part")
_ABSENT = "none"

#: The values that are wanted of each entity. Any one of them will do.
Selection = dict[str, list[str]]


def find_runs(
    folder: str | os.PathLike[str],
    *,
    subject: str | Sequence[str] | None = None,
    task: str | Sequence[str] | None = None,
    select: str | None = None,
    raw: str | os.PathLike[str] | None = None,
    columns: str | None = None,
    strategy: str | None = None,
    t_r: float | None = None,
    start: float | None = None,
    **entities: Any,
) -> Runs:
    """Find the functional runs of a study. Only names are read, until a run's parts are used.

    Parameters
    ----------
    folder : path
        The folder that fMRIPrep wrote, another BIDS folder, or one subject's folder in either.
    subject, task : str or list of str, optional
        Such as ``"01"`` and ``"story"``. By default all.
    select : str, optional
        Entities as the commands take them, such as ``"space-T1w,run-1,run-2,res-none"``.
    raw : path, optional
        The BIDS folder that holds events and physiology. By default the one whose
        ``derivatives`` hold `folder`.
    columns : str, optional
        Patterns of the confounds to use, such as ``"trans_?,rot_?"``, or ``"none"``. By default
        the six motion columns, ``csf``, ``white_matter``, and any cosines and non-steady-state
        volumes.
    strategy : {"simple", "scrubbing", "compcor"}, optional
        One of nilearn's strategies for confounds, in place of `columns`.
    t_r, start : float, optional
        The repetition time and the time of each run's first volume, in seconds, in place of the
        sidecars' ``RepetitionTime`` and ``StartTime``.
    **entities : str, int or list
        Other entities, such as ``session="pre"``, ``run=[1, 2]`` or ``space="fsaverage5"``. The
        value ``"none"`` chooses files without the entity. `format` is ``"nifti"``, ``"gifti"`` or
        ``"cifti"``.

    Returns
    -------
    Runs
        Each `Run` has ``images``, ``mask``, ``times``, ``events``, ``confounds`` and
        ``physiology``.

    Raises
    ------
    ValueError
        If nothing matches, or the runs come in several versions and none is chosen.

    Warns
    -----
    UserWarning
        If a subject has no run that matches, or a run lacks the chosen version.

    Examples
    --------
    >>> runs = find_runs("derivatives/fmriprep", subject="01", task="story")  # doctest: +SKIP
    >>> runs[0].times[:3]  # doctest: +SKIP
    array([1., 3., 5.])
    """
    selection = parse_selection(select, {"subject": subject, "task": task, **entities})
    raw_folder = None if raw is None else Path(raw).expanduser()
    reading = Reading(True, ConfoundChoice(columns, strategy), raw_folder, t_r, start)
    runs, absent = search_study(Path(folder).expanduser(), selection, reading)
    if absent:
        warnings.warn(f"No image matches in {listing(absent)}.", stacklevel=2)
    return runs


def is_study(paths: Sequence[Path]) -> bool:
    """Tell whether a command's arguments are a BIDS folder, or one subject's folder in it.

    Parameters
    ----------
    paths : list of Path
        The arguments.

    Returns
    -------
    bool
        False for loose files and folders of them.
    """
    return len(paths) == 1 and paths[0].is_dir() and bool(_subject_folders(paths[0]))


def is_selected(run: Run, select: str) -> bool:
    """Tell whether a run has the entities that a text such as ``--select`` takes asks for.

    Parameters
    ----------
    run : Run
        The run.
    select : str
        Entities, such as ``"task-story,run-1,run-2"``. Of one entity's values, any will do.

    Returns
    -------
    bool
        Whether the run's name matches them all.
    """
    selection = parse_selection(select, {})
    return all(matches(run.entities.get(key, _ABSENT), wanted) for key, wanted in selection.items())


def search_study(folder: Path, selection: Selection, reading: Reading) -> tuple[Runs, list[str]]:
    """Return the selected runs, and the subjects and runs that the selection passed over."""
    subjects = _selected_subjects(folder, selection.get("sub", ["*"]))
    found = [name for subject in subjects for name in _bold_images(subject)]
    if not found:
        raise ValueError(
            f"{folder} holds no run: no func folder of {listing([s.name for s in subjects], 3)} "
            "has an image whose name ends in _bold. Give the folder that fMRIPrep wrote."
        )
    chosen = choose(found, selection, str(folder))

    # Group the files by acquisition: what remains in a group must be one run.
    acquisitions: dict[tuple[str | None, ...], list[Name]] = {}
    for name in sorted(chosen, key=lambda name: natural_key(Path(name.text))):
        acquisitions.setdefault(name.acquisition, []).append(name)
    runs = tuple(
        Run(_files_of_run(names, str(folder), selection), reading)
        for names in acquisitions.values()
    )

    present = {f"sub-{name.entities['sub']}" for name in chosen}
    absent = [subject.name for subject in subjects if subject.name not in present]
    absent += _without_version(found, chosen, selection)
    left_out = _other_versions(found, chosen)
    if absent:
        left_out.append(f"{listing(absent)}, without a matching image")
    return Runs(runs, folder, tuple(left_out)), absent


def _subject_folders(folder: Path) -> list[Path]:
    if absolute(folder).name.startswith("sub-") and _inner_levels(folder):
        return [folder if folder.name.startswith("sub-") else absolute(folder)]
    with os.scandir(folder) as entries:
        return [Path(e.path) for e in entries if e.name.startswith("sub-") and e.is_dir()]


def _selected_subjects(folder: Path, wanted: list[str]) -> list[Path]:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Check its name.")
    subjects = sorted(_subject_folders(folder), key=natural_key)
    if not subjects:
        raise ValueError(f"{folder} has no sub-* folder. Give the folder that fMRIPrep wrote.")
    labels = [subject.name.removeprefix("sub-") for subject in subjects]
    for pattern in wanted:
        if not any(matches(label, [pattern]) for label in labels):
            raise ValueError(f"{folder} has no sub-{pattern}; found {spell('sub', labels)}.")
    return [path for path, label in zip(subjects, labels, strict=True) if matches(label, wanted)]


def _inner_levels(folder: Path) -> list[Path]:
    """List the sessions and the func folder inside a folder. They may be links."""
    levels = []
    for text in os.listdir(folder):  # noqa: PTH208
        if text == "func" or (text.startswith("ses-") and "." not in text):
            levels.append(folder / text)
    return levels


def _bold_images(folder: Path) -> Iterator[Name]:
    """Yield the functional images in a subject's folder, and in those below it."""
    texts = set(os.listdir(folder))  # noqa: PTH208
    for text in texts:
        if not text.startswith("sub-") or "_bold." not in text:
            continue
        # A run that has been unpacked beside its archive is still one run.
        unpacked = text.endswith(".gz") and text.removesuffix(".gz") in texts
        name = parse_name(folder, text)
        if name.suffix == "bold" and name.extension in FORMATS and not unpacked:
            yield name
    if folder.name != "func":
        for level in _inner_levels(folder):
            yield from _bold_images(level)


def _files_of_run(names: list[Name], where: str, selection: Selection) -> tuple[Path, ...]:
    """Return an acquisition's one file, or its two hemispheres, left first."""
    for key in sorted({key for name in names for key in name.entities} - {"hemi"}):
        refuse_mixture(names, key, where)
    sides = [name.entities.get("hemi") for name in names]
    if len(set(sides)) < len(sides):
        raise ValueError(f"{names[0].path} and {names[-1].path} are one run. Move one away.")
    if len(sides) == 1 and sides[0] and "hemi" not in selection:
        raise ValueError(
            f"{names[0].path} has no other hemisphere beside it. Add it, or use one hemisphere "
            f"of every run with --select hemi-{sides[0]}."
        )
    return tuple(name.path for name in names)


def _without_version(found: list[Name], chosen: list[Name], selection: Selection) -> list[str]:
    """Name the selected acquisitions that lack the chosen version, of subjects who have others."""
    subjects = {name.entities["sub"] for name in chosen}
    lacking = {name.acquisition: name for name in found if name.entities["sub"] in subjects}
    for name in chosen:
        lacking.pop(name.acquisition, None)
    asked = [key for key in ACQUISITION if key in selection]
    return sorted(
        "_".join(f"{key}-{value}" for key, value in name.entities.items() if key in ACQUISITION)
        for name in lacking.values()
        if all(matches(value_of(name, key), selection[key]) for key in asked)
    )


def _other_versions(found: list[Name], chosen: list[Name]) -> list[str]:
    """Name the entities that only unused images have."""
    used = {pair for name in chosen for pair in name.entities.items()}
    unused = {pair for name in found for pair in name.entities.items()} - used
    words = [f"{key}-{value}" for key, value in sorted(unused) if key not in ("sub", "hemi")]
    formats = {value_of(name, "format") for name in found} - {value_of(chosen[0], "format")}
    words += [f"format-{value}" for value in sorted(formats)]
    if len(found) == len(chosen):
        return []
    examples = f" ({listing(words)})" if words else ""
    return [f"{len(found) - len(chosen):,} of {len(found):,} image files{examples}"]


def parse_selection(select: str | None, entities: Mapping[str, Any]) -> Selection:
    """Join the text of ``--select`` and keyword arguments, which may use BIDS's long names."""
    pairs = []
    for word in re.findall(r"[^,_\s]+", select or ""):
        key, _, value = word.partition("-")
        if not value:
            raise ValueError(f"--select has {word!r}. Give entities, such as task-rest,res-2.")
        if key == "no":  # no-res is res-none.
            key, value = value, _ABSENT
        pairs.append((key, value))
    for key, given in entities.items():
        if given is None:
            continue
        several = isinstance(given, Iterable) and not isinstance(given, str)
        values = list(given) if several else [given]
        if not values:
            raise ValueError(f"{key} is empty. Give at least one value, or None for all.")
        pairs += [(key, str(value)) for value in values]

    selection: Selection = {}
    for key, value in pairs:
        key = _short_names().get(key.lower(), key)
        selection.setdefault(key, []).append(plain_value(key, value.removeprefix(f"{key}-")))
    return selection


def matches(value: str, wanted: list[str]) -> bool:
    """Whether an entity's value is among those wanted, which may be patterns, in any case."""
    return any(fnmatchcase(value.lower(), pattern.lower()) for pattern in wanted)


def choose(names: list[Name], selection: Selection, where: str) -> list[Name]:
    """Return the selected images, in one version. Errors call their folder `where`."""
    for key, wanted in selection.items():
        found = sorted({value_of(name, key) for name in names})
        for pattern in wanted:
            if not any(matches(value, [pattern]) for value in found):
                raise ValueError(
                    f"{where} has no run with {key}-{pattern} that fits the rest of the selection; "
                    f"found {spell(key, found)}. Correct --select."
                )
        kept = {value for value in found if matches(value, wanted)}
        names = [name for name in names if value_of(name, key) in kept]

    # Preprocessed volumes are the default; surfaces and denoised volumes must be asked for.
    usual = [name for name in names if name.entities.get("desc") == "preproc"]
    names = [name for name in usual if value_of(name, "format") == "nifti"] or names
    for key in _ONE_OF:
        refuse_mixture(names, key, where)
    return names


def refuse_mixture(names: list[Name], key: str, where: str, alternative: str = "") -> None:
    """Refuse images that differ in an entity."""
    values = sorted({value_of(name, key) for name in names})
    if len(values) > 1:
        raise ValueError(
            f"{where} mixes {spell(key, values)}. Choose one with --select{alternative}."
        )


def value_of(name: Name, key: str) -> str:
    """Return an entity's value or "none". An image's format counts as an entity."""
    if key == "format":
        return FORMATS[name.extension]
    return name.entities.get(key, _ABSENT)


def spell(key: str, values: Iterable[str]) -> str:
    """Write values as ``--select`` takes them."""
    return listing([f"{key}-{value}" for value in values])


@cache
def _short_names() -> dict[str, str]:
    """Map each entity of the BIDS schema to its spelling in file names, as session to ses."""
    schema = import_extra("bidsschematools.schema", "images").load_schema()
    return {long: entity["name"] for long, entity in schema.objects.entities.items()}
