"""Giving each image its own table, by the names of the files."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from neurobasis.core.checks import listing
from neurobasis.core.typing import PathLike

from .files import ACQUISITION, expand_paths, join_images, natural_key

_TABLES = (".tsv", ".csv", ".txt", ".par", ".1d", ".xlsx", ".tsv.gz")
_ENTITY = re.compile(rf"(?<![a-z0-9])({'|'.join(ACQUISITION)})-0*([a-z0-9]+)")
_NUMBERED = re.compile(r"(?<![a-z])(sub|ses|run)[_ ]?0*(\d+)")


def companion_tables(
    tables: Sequence[PathLike], images: Sequence[PathLike], name: str
) -> list[Path]:
    """List the table files in the order of their images.

    Files are paired by the entities that all their names have, such as ``sub-01`` and ``run-2``
    (or ``run2``); then by the other numbers in their names; and otherwise in the order given.

    Parameters
    ----------
    tables : list of path
        Files, patterns or folders. A folder without tables stands for those in folders below it.
    images : list of path
        Files, patterns or folders. Two hemispheres are one image.
    name : str
        What errors call the tables, such as ``"--events"``.

    Returns
    -------
    list of Path
        The table of each image. Where one table spans several images, or several tables have the
        entities of one image, all tables in the order given.

    Raises
    ------
    ValueError
        If an image has no table, or if the names leave the order in doubt.

    Warns
    -----
    UserWarning
        If a table belongs to none of the images.
    """
    image_files = [file for path in images for file in expand_paths(path)]
    recordings = [image[0] for image in join_images(image_files)]
    files = [file for path in tables for file in _table_files(path)]
    listed = len(files) == len(tables)

    # Split both sides by the entities that every name has.
    entities = {file: _entities(file) for file in [*recordings, *files]}
    keys = [key for key in ACQUISITION if all(key in found for found in entities.values())]
    values = {file: tuple(found[key] for key in keys) for file, found in entities.items()}
    places: dict[tuple[str, ...], list[int]] = {}
    for place, recording in enumerate(recordings):
        places.setdefault(values[recording], []).append(place)
    candidates: dict[tuple[str, ...], list[Path]] = {}
    for file in files:
        candidates.setdefault(values[file], []).append(file)

    # Pair the files within each group, which usually has one of each.
    paired: dict[int, Path] = {}
    for group, own_places in places.items():
        own = [recordings[place] for place in own_places]
        if keys and group not in candidates:
            raise ValueError(
                f"{name} has no table with the same {' and '.join(keys)} in its name as {own[0]}. "
                "Add it."
            )
        own_tables = candidates.get(group, [])
        if len(own_tables) == len(own):
            ordered = _by_numbers(own_tables, own, name, listed=listed)
            paired.update(zip(own_places, ordered, strict=True))
        elif len(files) == len(recordings):
            raise ValueError(
                f"{name} has {len(own_tables)} tables for the {len(own)} runs with the same "
                f"{' and '.join(keys)} as {own[0]}. Give one for each run."
            )
    if len(paired) < len(recordings):
        return files
    if unused := [file.name for file in files if values[file] not in places]:
        warnings.warn(f"{name}: no run goes with {listing(unused, 1)}.", stacklevel=2)
    return [paired[place] for place in range(len(recordings))]


def inherited_tables(tables: Sequence[PathLike], images: Sequence[Path]) -> list[Path] | None:
    """Give each image the one table whose entities it all has, if tables are fewer than images.

    Return None if some image has no such table or several, or a table would serve two tasks.
    """
    files = {file: _entities(file) for path in tables for file in _table_files(path)}
    if len(files) >= len(images) or len(tables) >= len(images) > 1:
        return None
    paired = []
    tasks: dict[Path, str | None] = {}
    for entities in map(_entities, images):
        fitting = [file for file, own in files.items() if own.items() <= entities.items()]
        if len(fitting) != 1:
            return None
        if tasks.setdefault(fitting[0], entities.get("task")) != entities.get("task"):
            return None
        paired.append(fitting[0])
    return paired


def share_numbers(tables: Sequence[Path], images: Sequence[Path]) -> bool:
    """Tell whether each table has the numbers or the entities that tell its image apart."""
    numbers = _telling_numbers(tables)
    if numbers and numbers == _telling_numbers(images):
        return True
    shared = {
        frozenset(_entities(table).items() & _entities(image).items())
        for table, image in zip(tables, images, strict=True)
    }
    return len(shared) == len(images)


def _table_files(path: PathLike) -> list[Path]:
    folder = Path(path).expanduser()
    if folder.is_dir():
        for pattern in ("[!.]*", "**/[!.]*"):
            files = [file for file in folder.glob(pattern) if file.name.lower().endswith(_TABLES)]
            if files:
                return sorted(files, key=natural_key)
    return expand_paths(path, _TABLES)


def _by_numbers(files: list[Path], runs: list[Path], name: str, *, listed: bool) -> list[Path]:
    """Order tables by the numbers in their names. If `listed`, the user named them one by one."""
    have, wanted = _telling_numbers(files), _telling_numbers(runs)
    if have and sorted(have) == sorted(wanted):
        by_number = dict(zip(have, files, strict=True))
        return [by_number[number] for number in wanted]

    if listed and files != sorted(files, key=natural_key) and files == sorted(files, key=str):
        raise ValueError(
            f"{name} is in a shell's order (10 before 2), and the runs have other numbers. Give "
            "each table the number of its run."
        )
    if not listed and set(have) & set(wanted):
        stray = next(run for run, number in zip(runs, wanted, strict=True) if number not in have)
        raise ValueError(
            f"{name} has no table with the number of {stray}. Add it, or name each table, in the "
            "order of the runs."
        )
    if not listed and runs != sorted(runs, key=natural_key):
        raise ValueError(
            f"{name} is a pattern, taken in natural order (run2 before run10), but the runs are "
            "in another order. Quote the runs' pattern too, or name each file."
        )
    return files


def _entities(file: Path) -> dict[str, str]:
    """Return pairs such as ``run-1`` from the names of a file and its folder."""
    name = file.name.lower()
    found = _ENTITY.findall(file.parent.name.lower())
    return dict(found + _NUMBERED.findall(name) + _ENTITY.findall(name))


def _telling_numbers(files: Sequence[Path]) -> list[tuple[int, ...]]:
    """Return the numbers in which the paths differ, or nothing if those do not tell all apart."""
    numbers = [[int(digits) for digits in re.findall(r"\d+", str(file))] for file in files]
    if len({len(found) for found in numbers}) > 1:
        return []
    # A number that is in both a folder's name and a file's counts once.
    varying = dict.fromkeys(place for place in zip(*numbers, strict=True) if len(set(place)) > 1)
    telling = list(zip(*varying, strict=True))
    return telling if len(set(telling)) == len(files) else []
