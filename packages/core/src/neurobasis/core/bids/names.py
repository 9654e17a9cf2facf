"""What a file's name says, and which other files apply to it by BIDS's inheritance principle.

An *entity* is a pair such as ``run-2`` in a name, and the *suffix* is the name's last word.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from neurobasis.core.images.files import ACQUISITION

#: The entities whose values are numbers: fMRIPrep may write run-1 for the raw data's run-01.
_INDICES = ("run", "echo")

VOLUMES = (".nii", ".nii.gz")
_GRID = ("space", "cohort", "res")


@dataclass(frozen=True, slots=True)
class Name:
    """A file's name in its parts. `suffix` is all that is not an entity, as in ``run1_bold``."""

    folder: Path
    text: str
    entities: dict[str, str]
    suffix: str
    extension: str

    @property
    def path(self) -> Path:
        return self.folder / self.text

    @property
    def acquisition(self) -> tuple[str | None, ...]:
        return tuple(map(self.entities.get, ACQUISITION))

    def applies_to(self, other: "Name", ignoring: Iterable[str] = ()) -> bool:
        """Whether `other` has every entity of this name, with the same value."""
        unshared = self.entities.items() - other.entities.items()
        return all(key in ignoring for key, _ in unshared)


def parse_name(folder: Path, text: str) -> Name:
    """Split a file's name into entities, suffix and extension."""
    stem, dot, extension = text.partition(".")
    entities, words = {}, []
    for word in stem.split("_"):
        key, dash, value = word.partition("-")
        if dash:
            entities[key] = plain_value(key, value)
        else:
            words.append(word)
    return Name(folder, text, entities, "_".join(words), dot + extension.lower())


def name_of(path: Path) -> Name:
    """Parse the name of the file at `path`."""
    return parse_name(path.parent, path.name)


def plain_value(key: str, value: str) -> str:
    """Return an entity's value, without its leading zeros if it is an index."""
    if key in _INDICES and value.isdecimal():
        return str(int(value))
    return value


def absolute(path: Path) -> Path:
    """Return an absolute path that keeps its links: a linked session belongs where it appears."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def levels_above(folder: Path) -> list[Path]:
    """List the folders whose files can apply to those of `folder`, from the study's root down."""
    levels = [folder]
    folder = absolute(folder)
    while _is_level(folder) or _is_level(folder.parent):
        if (folder / "dataset_description.json").exists():
            break
        folder = folder.parent
        levels.insert(0, folder)
    return levels


def levels_in(root: Path, name: Name) -> list[Path]:
    """List the folders of the study at `root` that can hold files about a functional run."""
    levels = [root]
    for key in ("sub", "ses"):
        if key in name.entities:
            levels.append(levels[-1] / f"{key}-{name.entities[key]}")
    return [*levels, levels[-1] / "func"]


def raw_above(folder: Path) -> Path | None:
    """Return the study whose ``derivatives`` hold `folder`, if there is one."""
    folder = absolute(folder)
    for level in (folder, *folder.parents):
        if level.name.lower() == "derivatives":
            return level.parent
    return None


def _is_level(folder: Path) -> bool:
    return folder.name.startswith(("sub-", "ses-"))


class Listings:
    """The names in folders, each of which is listed once."""

    def __init__(self) -> None:
        self._names: dict[Path, list[Name]] = {}

    def names(self, folder: Path, *suffixes: str) -> list[Name]:
        """Return the visible names in `folder` that have one of the suffixes."""
        if folder not in self._names:
            texts = sorted(os.listdir(folder)) if folder.is_dir() else []  # noqa: PTH208
            visible = [text for text in texts if "." in text and not text.startswith(".")]
            self._names[folder] = [parse_name(folder, text) for text in visible]
        return [name for name in self._names[folder] if name.suffix in suffixes]

    def inherited(self, name: Name, levels: list[Path], suffix: str, extension: str) -> list[Path]:
        """List the files that apply to `name`, from the most general to the most specific."""
        files = []
        for level in levels:
            found = [
                other
                for other in self.names(level, suffix)
                if other.extension == extension and other.applies_to(name)
            ]
            found.sort(key=lambda other: len(other.entities))
            for general, specific in pairwise(found):
                if general.entities == specific.entities or not general.applies_to(specific):
                    raise ValueError(
                        f"Both {general.path} and {specific.text} apply to {name.text}, and "
                        "neither is the more specific. Merge them, or rename one."
                    )
            files += [other.path for other in found]
        return files


def find_sidecars(name: Name, raw: Path | None, listings: Listings) -> list[Path]:
    """List the JSON files that describe a run's images, from the least to the most specific."""
    # Older fMRIPrep states the times of a run's surfaces only beside its volumes.
    derived = name.entities.get("desc") != "preproc" and "space" in name.entities
    files = _raw_sidecars(name, raw, listings)
    if derived:
        files += _preprocessed_sidecar(name, listings)
    return files + sidecar_files(name.path, listings)


def find_bold_sidecars(name: Name, raw: Path | None, listings: Listings) -> list[Path]:
    """List the JSON files of the run that a series was taken from, the most specific last."""
    files = _raw_sidecars(name, raw, listings)
    files += listings.inherited(name, levels_above(name.folder), "bold", ".json")
    return files + _preprocessed_sidecar(name, listings)


def find_mask(name: Name, listings: Listings) -> Path | None:
    """Return the brain mask on the grid of a run of volumes."""
    if name.extension not in VOLUMES:
        return None
    masks = [
        mask
        for mask in _same_acquisition(name, name.folder, listings, "mask")
        if mask.extension in VOLUMES and mask.entities.get("desc") == "brain"
        if all(mask.entities.get(key) == name.entities.get(key) for key in _GRID)
    ]
    return _most_specific(masks, name)


def find_confounds(name: Name, listings: Listings) -> Path | None:
    """Return a run's table of confounds, which fMRIPrep called regressors before version 20.2."""
    tables = [
        table
        for table in _same_acquisition(name, name.folder, listings, "timeseries", "regressors")
        if table.extension == ".tsv" and table.entities.get("desc") == "confounds"
    ]
    return _most_specific(tables, name)


def find_events(name: Name, raw: Path | None, listings: Listings) -> Path | None:
    """Return a run's events: those of the raw study, or else those of its own folder."""
    files = []
    if raw:
        files = listings.inherited(name, levels_in(raw, name), "events", ".tsv")
    if not files and name.entities:
        files = listings.inherited(name, levels_above(name.folder), "events", ".tsv")
    return files[-1] if files else None


def find_physiology(name: Name, raw: Path | None, listings: Listings) -> list[Path]:
    """List the physiological recordings that were made during a run."""
    folder = levels_in(raw, name)[-1] if raw else name.folder
    return [
        other.path
        for other in _same_acquisition(name, folder, listings, "physio")
        if other.extension == ".tsv.gz" and other.applies_to(name, ignoring=["recording"])
    ]


def _raw_sidecars(name: Name, raw: Path | None, listings: Listings) -> list[Path]:
    return listings.inherited(name, levels_in(raw, name), "bold", ".json") if raw else []


def _preprocessed_sidecar(name: Name, listings: Listings) -> list[Path]:
    """List one sidecar of a run's preprocessed volumes: all spaces have the same times."""
    return [
        other.path
        for other in _same_acquisition(name, name.folder, listings, "bold")
        if other.extension == ".json" and other.entities.get("desc") == "preproc"
    ][:1]


def _same_acquisition(name: Name, folder: Path, listings: Listings, *suffixes: str) -> list[Name]:
    acquisition = name.acquisition
    return [
        other for other in listings.names(folder, *suffixes) if other.acquisition == acquisition
    ]


def _most_specific(candidates: list[Name], name: Name) -> Path | None:
    fitting = [other for other in candidates if other.applies_to(name, ignoring=["desc"])]
    if not fitting:
        return None
    # Of equals take the last in the alphabet: timeseries, the newer name, before regressors.
    return max(fitting, key=lambda other: (len(other.entities), other.text)).path


def sidecar_files(path: Path, listings: Listings) -> list[Path]:
    """List the JSON files that apply to a file, from the most general to the most specific."""
    name = name_of(path)
    files = listings.inherited(name, levels_above(path.parent), name.suffix, ".json")
    # Some programs keep more of the name, as in x_bold.dtseries.json.
    own = path.with_name(path.name.removesuffix(".gz")).with_suffix(".json")
    if own not in files and own.exists():
        files.append(own)
    return files
