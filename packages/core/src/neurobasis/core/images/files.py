"""What the names of image files say: their order, and which of them form one image."""

import glob
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from neurobasis.core.extras import import_extra
from neurobasis.core.typing import PathLike

IMAGE_SUFFIXES = (
    *(".nii", ".nii.gz", ".nii.bz2", ".img", ".img.gz", ".mgz", ".mgh", ".mnc", ".head"),
    *(".gii", ".gii.gz"),
)
#: The BIDS entities that tell one acquisition from another. All others tell its versions apart.
ACQUISITION = ("sub", "ses", "task", "acq", "ce", "dir", "run")
# Formats that keep an image in several files: the file to open, and those that go with it.
_OPENED_WITH = {".hdr": ".img", ".mat": ".img", ".brik": ".head", ".rec": ".par"}
# How BIDS, FreeSurfer, the Human Connectome Project and nilearn name a hemisphere, surest first.
_HEMISPHERE_NAMES = (
    re.compile(r"(?<=hemi-)(l|r|left|right)(?![a-z0-9])", re.IGNORECASE),
    re.compile(r"(?<![a-z0-9])[lr]h(?![a-z])", re.IGNORECASE),
    re.compile(r"(?<![^._])(l|r|left|right)(?![^._])", re.IGNORECASE),
)


def is_path(value: object) -> bool:
    """Tell paths from images, arrays and tables.

    Parameters
    ----------
    value : object
        What a user gave.

    Returns
    -------
    bool
        Whether it is text or a path, which need not exist.
    """
    return isinstance(value, str | os.PathLike)


def natural_key(path: Path) -> list[int | str]:
    """Return a key that sorts ``run2`` before ``run10``.

    Parameters
    ----------
    path : Path
        A file's name, with or without its folder.

    Returns
    -------
    list of str and int
        The name's text, in lower case, and its numbers.

    Examples
    --------
    >>> sorted(["run10.nii", "run2.nii"], key=natural_key)
    ['run2.nii', 'run10.nii']
    """
    pieces = re.split(r"(\d+)", str(path).lower())
    return [int(piece) if piece.isdecimal() else piece for piece in pieces]


def expand_paths(path: PathLike, suffixes: Sequence[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List the files that a file name, a folder or a pattern such as ``run*.nii`` stands for.

    Parameters
    ----------
    path : path
        A file, a folder or a pattern.
    suffixes : sequence of str
        A folder gives its visible files that end in one of these, in any letter case.

    Returns
    -------
    list of Path
        In natural order (``run2`` before ``run10``). An image that is kept in two files
        (``.img`` and ``.hdr``, ``.HEAD`` and ``.BRIK``) is listed once.
    """
    given = Path(path).expanduser()
    if given.is_dir():
        files = [
            file
            for file in given.iterdir()
            if file.name.lower().endswith(tuple(suffixes)) and not file.name.startswith(".")
        ]
        if not files:
            raise ValueError(f"The folder {path} holds no file ending in {', '.join(suffixes)}.")
    elif given.exists():
        return [given]
    else:
        files = [Path(name) for name in glob.glob(str(given))]  # noqa: PTH207
        if not files:
            raise FileNotFoundError(f"There is no file {path}. Check its name and folder.")
    return sorted(set(files) - second_files(files), key=natural_key)


def group_files(paths: PathLike | Sequence[PathLike]) -> list[tuple[Path, ...]]:
    """Group files into images, by their names.

    A left and a right hemisphere whose names differ in nothing else are one image, and so are
    ``.img`` and ``.hdr``, or ``.HEAD`` and ``.BRIK``. Numbered files that come as a shell orders
    them (``run1 run10 run2``) are put in the order of their numbers. Any other order is kept.

    Parameters
    ----------
    paths : path or sequence of paths
        Files, folders and patterns.

    Returns
    -------
    list of tuple of Path
        For each image, ``(file,)`` or ``(left, right)``. :func:`read_images` takes the list or
        any one of its items.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    images = join_images([file for path in listed for file in expand_paths(path)])
    if in_shell_order([image[0] for image in images]):
        images.sort(key=lambda image: natural_key(image[0]))
    return images


def join_images(files: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Return the files of each image, in the order given: one file, or two hemispheres."""
    repeated = second_files(files)
    files = [file for file in files if file not in repeated]
    hemispheres = [hemisphere_in_name(file) if _may_be_surface(file) else None for file in files]
    return [tuple(files[i] for i in members) for members in pair_hemispheres(hemispheres)]


def second_files(files: Sequence[Path]) -> set[Path]:
    """Return the files that belong to an image which another of the files opens."""
    parts = {file: _split_suffix(file) for file in files}
    present = set(parts.values())
    return {
        file
        for file, (stem, suffix) in parts.items()
        if suffix in _OPENED_WITH and (stem, _OPENED_WITH[suffix]) in present
    }


def in_shell_order(files: Sequence[Path]) -> bool:
    """Whether names that differ only in their numbers are sorted as text, and so out of order."""
    names = [str(file) for file in files]
    if len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return False
    if list(files) == sorted(files, key=natural_key):
        return False
    # Shells compare characters one by one; in most locales they pass over punctuation.
    unpunctuated = [re.sub(r"[\W_]", "", name) for name in names]
    return names == sorted(names) or unpunctuated == sorted(unpunctuated)


def hemisphere_in_name(file: Path) -> tuple[str, str] | None:
    """Return the side that a file's name or folder gives, and what its other half's path shares."""
    for part in (file, file.parent):
        for pattern in _HEMISPHERE_NAMES:
            if matches := list(pattern.finditer(part.name)):
                match = matches[-1]
                side = "left" if match[0][0] in "lL" else "right"
                blanked = f"{part.name[: match.start()]}?{part.name[match.end() :]}"
                return side, str(part.with_name(blanked) / file.relative_to(part))
    return None


def pair_hemispheres(hemispheres: Sequence[tuple[str, Hashable] | None]) -> list[tuple[int, ...]]:
    """Pair each (side, key) with the next of the other side and the same key; None stays alone.

    Returns the positions of each image's members, left first, in order of first appearance.
    """
    images: list[tuple[int, ...]] = []
    waiting: dict[tuple[str, Hashable], list[int]] = {}
    for position, hemisphere in enumerate(hemispheres):
        if hemisphere is not None:
            side, key = hemisphere
            other_side = "right" if side == "left" else "left"
            if partners := waiting.get((other_side, key)):
                place = partners.pop(0)
                (partner,) = images[place]
                images[place] = (position, partner) if side == "left" else (partner, position)
                continue
            waiting.setdefault(hemisphere, []).append(len(images))
        images.append((position,))
    return images


def is_surface_shaped(image: Any) -> bool:
    """Whether a volume is a single line of voxels, which is how FreeSurfer stores vertices."""
    return bool(image.shape[0] > 1 and tuple(image.shape[1:3]) == (1, 1))


def _may_be_surface(file: Path) -> bool:
    suffix = _split_suffix(file)[1]
    if suffix != ".nii" or hemisphere_in_name(file) is None:
        return suffix in (".gii", ".mgz", ".mgh")
    # A NIfTI file called "left" may be a surface, or a volume recorded while a hand moved.
    nibabel = import_extra("nibabel", "images")
    try:
        return is_surface_shaped(nibabel.load(file))
    except nibabel.filebasedimages.ImageFileError:  # The reader will say what is wrong with it.
        return False


def _split_suffix(file: Path) -> tuple[Path, str]:
    """Return a path without its suffix, and that suffix in lower case, ignoring compression."""
    if file.suffix.lower() in (".gz", ".bz2"):
        file = file.with_suffix("")
    return file.parent / file.stem, file.suffix.lower()
