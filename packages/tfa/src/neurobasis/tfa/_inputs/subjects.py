"""Several subjects' inputs: listed, named, and checked from their headers, but not yet read."""

import glob
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from neurobasis.core.images import group_files, inspect_images, is_mni152
from neurobasis.core.memory import OutOfMemoryError
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._inputs.recording import (
    Recording,
    check_columns,
    check_coords,
    is_grid,
    list_files,
    read_recording,
)

_MOST_STRETCH = 3  # between the longest sides of two subjects' bounding boxes


@contextmanager
def named(name: Hashable) -> Iterator[None]:
    """Put a subject's name in front of any complaint about its input."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        kinds = FileNotFoundError, PermissionError, OSError, TypeError, OutOfMemoryError, ValueError
        kind = next(kind for kind in kinds if isinstance(error, kind))
        raise kind(f"Subject {name!r}: {error}") from error


@dataclass(frozen=True, eq=False)
class Subject:
    """What ``read_recording`` needs, and the subject's name."""

    name: Hashable
    X: Any
    coords: Any
    runs: Any
    mask: Any
    confounds: Any
    mesh: Any = None
    folder: Path = field(default_factory=Path.cwd)

    def read(self, *, exact: bool = False) -> Recording:
        """Read the subject's data, with paths relative to the folder where it was listed."""
        X, mask, confounds = (
            _anchored(given, self.folder) for given in (self.X, self.mask, self.confounds)
        )
        if is_mni152(self.mask):  # a name, not a path
            mask = self.mask
        mesh = self.mesh
        if not (isinstance(mesh, str) and mesh.startswith("fs") and mesh.isalnum()):
            mesh = _anchored(mesh, self.folder)
        options = {"coords": self.coords, "runs": self.runs, "mask": mask, "mesh": mesh}
        return read_recording(X, confounds=confounds, exact=exact, **options)

    def inspect(self) -> None:
        """Raise the errors that show in headers and shapes."""
        X, coords = self.X, self.coords
        if list_files(X)[0] == "image" or hasattr(X, "file_map"):
            inspect_images(X, mask=self.mask, name="X")
        elif isinstance(X, np.ndarray) and coords is not None and not is_grid(X, coords, None):
            check_columns(np.atleast_2d(X), len(check_coords(coords)), "X")


def list_subjects(
    X: Any,
    *,
    coords: Any = None,
    runs: Any = None,
    mask: Any = None,
    mesh: Any = None,
    confounds: Any = None,
    subject_ids: Any = None,
) -> list[Subject]:
    """Pair each item of ``X`` with its own arguments. ``coords`` and ``mask`` may be shared."""
    if isinstance(X, str | os.PathLike):
        kind, X = list_files(X)
        if kind == "image":  # Two hemispheres are one subject.
            X = [files if len(files) > 1 else files[0] for files in group_files(X)]
    if isinstance(X, np.ndarray) and X.ndim == 3:
        X = list(X)
    if not isinstance(X, list | tuple):
        raise TypeError(
            f"X must be a list with one item per subject, or a folder; found {type(X).__name__}. "
            "Split a stack of one map per subject with list(X) or nibabel.four_to_three(X)."
        )
    if not X:
        raise ValueError("X is empty; give one item for each subject.")
    n = len(X)
    own_coords = isinstance(coords, list | tuple) and any(np.ndim(c) == 2 for c in coords)
    own_mask = isinstance(mask, list | tuple)
    columns = (
        _identifiers(subject_ids, X),
        X,
        _each("coords", coords, n) if own_coords or np.ndim(coords) == 3 else [coords] * n,
        _each("runs", runs, n),
        _each("mask", mask, n) if own_mask else [mask] * n,
        _each("confounds", confounds, n),
        [mesh] * n,
    )
    subjects = [Subject(*row) for row in zip(*columns, strict=True)]
    for subject in subjects:
        with named(subject.name):
            subject.inspect()
    return subjects


def check_place(name: Hashable, box: FloatArray, usual: FloatArray) -> None:
    """Refuse a subject in another space or unit. A box is its lowest and its highest corner."""
    extent, own = (usual[1] - usual[0]).max(), (box[1] - box[0]).max()
    middle, slack = box.mean(axis=0), 0.1 * extent
    if ((middle < usual[0] - slack) | (middle > usual[1] + slack)).any():
        found = f"its voxels around {middle.round(1).tolist()}, away from the others"
    elif not extent / _MOST_STRETCH < own < extent * _MOST_STRETCH:
        found = f"voxels that span {own:.3g}, where the others' span {extent:.3g}"
    else:
        return
    raise ValueError(f"Subject {name!r} has {found}. Register all subjects to one space and unit.")


def labels_in_order(groups: Any, names: list[Hashable]) -> Any:
    """Return labels in the subjects' order, if they are indexed by the subjects' names."""
    if isinstance(groups, Mapping):
        missing = [name for name in names if name not in groups]
        if missing:
            raise ValueError(f"groups has no label for subject {missing[0]!r}; add one.")
        return [groups[name] for name in names]
    if not hasattr(groups, "loc") or Counter(groups.index) != Counter(names):
        return groups
    if list(groups.index) != names and all(isinstance(name, int) for name in names):
        # Such an index may as well be the row numbers of a table that has been sorted.
        raise ValueError(
            "groups is indexed by the subjects' numbers, in another order than X. Pass "
            "groups.to_dict() to go by those numbers, or groups.to_numpy() to go by position."
        )
    return groups.loc[names]


def _anchored(given: Any, folder: Path) -> Any:
    """Make paths and patterns absolute: a worker may have another working directory."""
    if type(given) in (list, tuple):  # A named pair of hemispheres holds images, not paths.
        return type(given)(_anchored(item, folder) for item in given)
    if not isinstance(given, str | os.PathLike):
        return given
    path = Path(given).expanduser()
    if (folder / path).exists():
        return folder / path
    return glob.escape(str(folder)) / path


def _each(name: str, values: Any, n: int) -> list[Any]:
    if values is None:
        return [None] * n
    listed = hasattr(values, "__len__") and not isinstance(values, str | dict)
    if not listed or hasattr(values, "columns") or len(values) != n:
        found = f"{len(values)} items" if listed else type(values).__name__
        raise ValueError(
            f"{name} must be a list with one item for each of {n} subjects; found {found}."
        )
    return list(values)


def _identifiers(subject_ids: Any, X: list[Any] | tuple[Any, ...]) -> list[Hashable]:
    """Return the given identifiers, or else the subjects' paths, or else their positions."""
    if subject_ids is not None:
        names = _each("subject_ids", subject_ids, len(X))
        names = [name.item() if isinstance(name, np.generic) else name for name in names]
    else:
        names = [os.fspath(x) if isinstance(x, str | os.PathLike) else i for i, x in enumerate(X)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(
            f"{'X' if subject_ids is None else 'subject_ids'} repeats {repeated[0]!r}. "
            "Recordings of one person are not independent subjects: give them as a list of "
            "runs, in one item of X. To compare sessions, name each, as in sub-01_ses-pre."
        )
    return names
