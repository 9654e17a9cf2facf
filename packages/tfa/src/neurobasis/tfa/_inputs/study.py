"""The subjects of a hierarchical fit: listing and reading them, and spreading them over workers.

A subject's data are read twice: to be sketched, and for the last round. Between the two its sketch
waits in a temporary file, so memory does not grow with the number of subjects.
"""

import glob
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.lib import format as npy

from neurobasis.core.images import ImageSpace, group_files, inspect_images, is_mni152
from neurobasis.core.memory import OutOfMemoryError
from neurobasis.core.parallel import parallel_map, progress_bar, runs_here
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._inputs.recording import (
    Recording,
    check_columns,
    check_coords,
    is_grid,
    list_files,
    read_recording,
)
from neurobasis.tfa._inputs.settings import check_length, check_locations
from neurobasis.tfa._math.fit import Problem
from neurobasis.tfa._math.hierarchy import Result
from neurobasis.tfa._math.products import open_backend
from neurobasis.tfa._math.scaling import Standardized
from neurobasis.tfa._math.settings import Settings
from neurobasis.tfa._math.subject_sketch import SubjectSketch

_MOST_STRETCH = 3  # between the longest sides of two subjects' bounding boxes
_SMALL_ARRAY = 10**6  # bytes, up to which joblib sends an array through a pipe
#: Where a subject's columns lie: their coordinates, and their space and chart if they have them.
Place = tuple[FloatArray, ImageSpace | None, FloatArray | None]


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


class Study:
    """Subjects who share their settings, in the form that ``fit_hierarchy`` takes.

    Attributes
    ----------
    coords, space, chart, lengths, fingerprints
        Known once the subjects are sketched: the template's voxels, and each subject's number of
        samples and the fingerprint of its data.
    layouts : list of Recording
        Known after ``map_data``: each subject's voxels and runs, without the data.
    """

    def __init__(
        self, subjects: Sequence[Subject], settings: Settings, n_jobs: int | None, progress: bool
    ) -> None:
        self.subjects = subjects
        self.settings = settings
        self.n_jobs = n_jobs
        self.progress = progress
        self.lengths: list[int] = []
        self.fingerprints: list[list[float]] = []
        self.layouts: list[Recording] = []
        self._sketches: list[tuple[SubjectSketch, Path]] = []
        self._places: list[Place] = []

    @contextmanager
    def sketched(self) -> Iterator[None]:
        """Read every subject, and keep its sketch until the block ends."""
        given = self.subjects
        with TemporaryDirectory(prefix="neurobasis-") as folder:
            self._folder = Path(folder)
            try:
                self._sketch()
                yield
            finally:
                self.subjects = given  # An open mapping would keep its file from being deleted.

    def sketches(self) -> Iterator[SubjectSketch]:
        """Yield each subject's sketch, mapped from its file, which workers then open by name."""
        for sketch, path in self._sketches:
            yield replace(sketch, rows=np.asarray(np.load(path, mmap_mode="r")))

    def map_sketches(
        self, label: str, task: Callable[..., Result], *columns: Iterable[Any]
    ) -> list[Result]:
        """Return ``task(sketch, *row)`` for each subject and its row of ``columns``."""
        return list(self._map(label, task, self.sketches(), *columns))

    def map_data(self, task: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
        """Return ``task(data, coords, *row)`` for each subject and its row of ``columns``."""
        read_and_run = partial(_run_on_data, self.settings, task)
        results = []
        self.layouts = []
        for result, layout in self._map("Fitting", read_and_run, self.subjects, *columns):
            coords, space, chart = self._shared(layout)
            self.layouts.append(replace(layout, coords=coords, space=space, chart=chart))
            results.append(result)
        return results

    def _handed_over(self, X: Any, name: str) -> Any:
        """Return a large array as a mapped file, if there are workers.

        joblib would write it anew for each pass, and then sleep until the workers let go of it.
        """
        large = type(X) is np.ndarray and X.dtype.kind in "iuf" and X.nbytes > _SMALL_ARRAY
        if not large or runs_here(self.n_jobs):
            return X
        path = self._folder / f"{name}.npy"
        _save_temporary(path, X)
        return np.asarray(np.load(path, mmap_mode="r"))

    def _sketch(self) -> None:
        subjects = list(self.subjects)
        self.subjects = subjects

        def handed_over(i: int) -> Subject:
            subjects[i] = replace(subjects[i], X=self._handed_over(subjects[i].X, f"data-{i}"))
            return subjects[i]

        task = partial(_sketch_subject, self.settings)
        results = self._map("Reading", task, map(handed_over, range(len(subjects))))
        for subject, (sketch, layout) in zip(subjects, results, strict=True):
            self._add(subject.name, sketch, layout)

        boxes = np.array([sketch.box for sketch, _ in self._sketches])
        usual = np.median(boxes, axis=0)
        for subject, box in zip(subjects, boxes, strict=True):
            check_place(subject.name, box, usual)
        self.coords, self.space, self.chart = _union(self._places)

    def _add(self, name: Hashable, sketch: SubjectSketch, layout: Recording) -> None:
        """Check a subject against the earlier ones, and put its sketch in a file."""
        self._shared(layout)
        own, usual = layout.coords.shape[1], self._places[0][0].shape[1]
        if own != usual:
            raise ValueError(
                f"Subject {name!r} has {own}-D coordinates, but subject "
                f"{self.subjects[0].name!r} has {usual}-D ones. Put all subjects in one space."
            )
        fingerprint = sketch.fingerprint()
        if fingerprint in self.fingerprints:
            twin = self.subjects[self.fingerprints.index(fingerprint)]
            raise ValueError(f"Subjects {twin.name!r} and {name!r} have the same data; drop one.")
        self.fingerprints.append(fingerprint)
        self.lengths.append(len(layout.runs))

        path = self._folder / f"{len(self._sketches)}.npy"
        _save_temporary(path, sketch.rows)
        self._sketches.append((replace(sketch, rows=np.empty((0, 0))), path))

    def _map(self, label: str, task: Callable[..., Any], *columns: Iterable[Any]) -> Iterator[Any]:
        rows = zip(*columns, strict=True)
        results = parallel_map(partial(_apply, task), rows, n_jobs=self.n_jobs, batch_size=1)
        total = len(self.subjects)
        yield from progress_bar(results, total=total, description=label, progress=self.progress)

    def _shared(self, layout: Recording) -> Place:
        """Return the one copy of these voxels that all subjects with them refer to."""
        for coords, space, chart in self._places:
            same = np.array_equal(layout.coords, coords) and _same_space(layout.space, space)
            if same and (chart is None or np.array_equal(np.asarray(layout.chart), chart)):
                return coords, space, chart
        self._places.append((layout.coords, layout.space, layout.chart))
        return self._places[-1]


def _save_temporary(path: Path, array: FloatArray) -> None:
    """Write an ``.npy`` file. ``np.save`` would lose the cause of a failure."""
    try:
        with path.open("wb") as file:
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
            file.write(array.ravel(order="A").data)
    except OSError as error:
        raise OSError(
            f"Cannot write to the temporary folder {path.parents[1]}: {error.strerror}. A group "
            f"fit keeps about {array.nbytes / 2**20:,.1f} MiB there for each subject. "
            "Make room, or set TMPDIR to another folder."
        ) from error


def _apply(task: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return task(*arguments)


def _read(subject: Subject, settings: Settings) -> tuple[Standardized, Recording]:
    """Return a subject's standardised data, and its recording without the data."""
    recording = subject.read(exact=settings.exact)
    check_locations(recording.coords, settings.n_factors)
    check_length(len(recording.data), settings)
    data = Standardized.of(recording.data, recording.runs, settings.standardize)
    return data, replace(recording, data=np.empty((0, 0)))


def _sketch_subject(settings: Settings, subject: Subject) -> tuple[SubjectSketch, Recording]:
    with named(subject.name), open_backend(None, exact=False) as backend:
        data, layout = _read(subject, settings)
        if not data.summary.variance:
            raise ValueError("X is constant, so it has no factors. Leave the subject out.")
        problem = Problem(data, layout.coords, settings, backend)
        return SubjectSketch.of(problem), layout


def _run_on_data(
    settings: Settings, task: Callable[..., Result], subject: Subject, *row: Any
) -> tuple[Result, Recording]:
    with named(subject.name):
        data, layout = _read(subject, settings)
        return task(data, layout.coords, *row), layout


def _same_space(a: ImageSpace | None, b: ImageSpace | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.same_grid(b) and a.code == b.code


def _union(places: Sequence[Place]) -> Place:
    """Return every subject's voxels if they share a grid, and else those of the largest."""
    largest = max(places, key=lambda place: len(place[0]))
    space = largest[1]
    if space is None or len(places) == 1 or not all(_same_space(space, s) for _, s, _ in places):
        return largest
    masks = [own.mask for _, own, _ in places if own]
    space = replace(space, mask=np.logical_or.reduce(masks))
    if space.is_volume:
        return space.coords, space, None

    def mean_by_vertex(tables: Sequence[FloatArray]) -> FloatArray:
        total = np.zeros((len(masks[0]), tables[0].shape[1]))
        for table, mask in zip(tables, masks, strict=True):
            total[mask] += table
        counts = np.sum(masks, axis=0)
        return np.asarray(total[counts > 0] / counts[counts > 0, None])

    charts = [chart for _, _, chart in places if chart is not None]
    chart = mean_by_vertex(charts) if len(charts) == len(places) else None
    return mean_by_vertex([coords for coords, _, _ in places]), space, chart
