"""Writing results so that no input, no one else's file and no earlier output is lost."""

import errno
import glob
import hashlib
import json
import os
import secrets
import shutil
import signal
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

__all__ = ["atomic_file", "fit_folder", "staged_directory"]

_UNFINISHED = ".unfinished-"
# By name, since Windows has no SIGHUP.
_TERMINATIONS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def fit_folder(
    out: str | os.PathLike[str],
    *,
    writes: Iterable[str],
    inputs: Iterable[object] = (),
    label: str = "fit",
) -> Iterator[Path]:
    """Yield an empty folder to write a fit to, which replaces the fit in `out` on success.

    Enter it before the work, since it refuses on entry. It is as safe against errors and signals
    as :func:`staged_directory`. The fit's files are listed with their checksums in the hidden
    file ``.neurobasis-fit.json``, and the next fit removes those that are unchanged. All other
    files stay. A fit that has no such record is known by its saved result or its report; which
    files are its own cannot be told for sure, so they move to ``earlier-fit``, with a warning.

    Parameters
    ----------
    out : str or path
        The output folder, which is made if it is missing.
    writes : iterable of str
        All the names that the command can write, or glob patterns for them.
    inputs : iterable, default=()
        The files that are read: paths and glob patterns, also within lists, tuples, sets,
        generators and the values of dicts. Anything else, such as None, is passed over.
    label : str, default="fit"
        Names the record. Analyses that are meant to share a folder have different labels.

    Yields
    ------
    pathlib.Path
        An empty folder, hidden inside `out`.

    Raises
    ------
    ValueError
        If an input would be replaced or removed, under any name or link.
    FileExistsError
        If a file that no fit wrote, or one changed since, has one of the names in `writes`.

    Examples
    --------
    >>> with fit_folder("results", writes=["model.zip"], inputs=[table]) as stage:  # doctest: +SKIP
    ...     fit(table).save(stage / "model.zip")
    """
    patterns = list(writes)
    input_files = list(_files(list(inputs)))
    with staging(out) as (stage, target):
        # Before the work: refuse if an input, or someone else's file, is in the way.
        record = target / f".neurobasis-{label}.json"
        _, unrecorded = _survey(record, patterns, input_files)
        if unrecorded and not _is_fit_without_record(record, unrecorded):
            names = ", ".join(str(path.relative_to(target)) for path in unrecorded)
            raise FileExistsError(
                f"The output folder {out} holds files under this command's names that no fit "
                f"wrote, or that were changed since: {names}. Move them, or choose another folder."
            )
        yield stage

        # Look again, since the folder may have changed during the fit. Refusing now would lose
        # the fit, so other files in its way are set aside.
        written = _write_record(stage / record.name)
        patterns += map(glob.escape, written)
        earlier, unrecorded = _survey(record, patterns, input_files)
        aside = _unused_name(target, "earlier-fit")
        for path in unrecorded:
            keep_copy(path.resolve(), stage / aside / path.relative_to(target))
        publish(stage, target, remove=[*earlier, *unrecorded])
    if unrecorded:
        warnings.warn(
            f"The folder {out} held results with no record of the fit that wrote them. "
            f"They are now in {Path(out, aside)}.",
            stacklevel=3,
        )


def _files(given: object) -> Iterator[Path]:
    """Yield the existing files that paths, patterns and collections of them name."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if path.exists():
            yield path
        else:
            yield from map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
    elif isinstance(given, Mapping):
        yield from _files(given.values())
    elif isinstance(given, list | tuple | Set | ValuesView | Iterator):
        for each in given:
            yield from _files(each)


def _survey(record: Path, patterns: list[str], inputs: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the earlier fit's files and the others in a new fit's way; refuse if any is read."""
    out = record.parent
    earlier = _recorded_files(record)
    named = {path for pattern in patterns for path in out.glob(pattern) if path.is_file()}
    unrecorded = sorted(named.difference(earlier))
    at_risk = {_identity(path): path for path in [*earlier, *unrecorded]}
    for path in inputs:
        if path.exists() and (output := at_risk.get(_identity(path))):
            raise ValueError(
                f"The input {path} would be overwritten or removed, as {output.name} in the output "
                f"folder {out}. Choose another output folder, or move the input."
            )
    return earlier, unrecorded


def _write_record(record: Path) -> list[str]:
    """List all files in the record's folder with their checksums, and return their names."""
    checksums = {
        path.relative_to(record.parent).as_posix(): _checksum(path)
        for path in sorted(record.parent.rglob("*"))
        if path.is_file()
    }
    record.write_text(json.dumps(checksums, indent=1) + "\n", encoding="utf-8")
    return list(checksums)


def _recorded_files(record: Path) -> list[Path]:
    """Return the files that the folder's record lists, if they are in it and unchanged."""
    try:
        checksums = dict(json.loads(record.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # A damaged record vouches for nothing.
        return []
    unchanged = []
    for name, checksum in checksums.items():
        path = record.parent / name
        inside = path.parent.resolve().is_relative_to(record.parent)
        if inside and path.is_file() and _checksum(path) == checksum:
            unchanged.append(path)
    return unchanged


def _is_fit_without_record(record: Path, files: list[Path]) -> bool:
    """Tell whether files are a fit's that came without the record, as a copy with ``*`` does."""
    return not record.exists() and any(map(_is_our_result, files))


def _is_our_result(path: Path) -> bool:
    """Tell a saved result or a report by the software that it names."""
    if path.suffix == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            manifest = zipfile.Path(archive, "manifest.json")
            return manifest.exists() and b"neurobasis-core" in manifest.read_bytes()
    return path.suffix == ".html" and b"neurobasis-core" in path.read_bytes()


def _identity(path: Path) -> tuple[int, int]:
    """Return what all the names and links of one file have in common."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unused_name(folder: Path, stem: str) -> str:
    """Return the first of ``stem``, ``stem-2``, ``stem-3`` and so on that the folder lacks."""
    name, number = stem, 1
    while os.path.lexists(folder / name):
        number += 1
        name = f"{stem}-{number}"
    return name


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds.

    The temporary name ends in the target's name, so writers that choose a format by the suffix
    work unchanged. Missing folders are made. A symbolic link is written through, and a file that
    is replaced keeps its permissions.

    Parameters
    ----------
    path : str or path
        The file to write.

    Yields
    ------
    pathlib.Path
        An empty file in the same folder.

    Examples
    --------
    >>> with atomic_file("factors.nii.gz") as temporary:  # doctest: +SKIP
    ...     image.to_filename(temporary)
    """
    given = Path(path).expanduser()
    target = given.resolve()
    _check_replaceable(target)
    with _folder(target.parent):
        temporary = target.with_name(f"{_UNFINISHED}{secrets.token_hex(4)}-{given.name[-48:]}")
        try:
            temporary.touch(exist_ok=False)
        except OSError as error:
            raise type(error)(f"Cannot write {given}: {error.strerror}.") from error
        try:
            yield temporary
            _prepare(temporary, target)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def staged_directory(out: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder to write to, whose files move into `out` if the block succeeds.

    Enter it before the work: an `out` that cannot be written to is refused on entry. Files of
    the same name are replaced and all other files in `out` stay. After an error or Ctrl-C, `out`
    is as it was. A request to terminate waits for the final moves, so `out` holds all the old
    files or all the new. A kill that cannot wait may leave a hidden folder ``.unfinished-*``; if
    it falls among those moves, each file is whole, old or new, and that folder's ``earlier`` has
    all the old ones.

    Parameters
    ----------
    out : str or path
        The output folder, which is made if it is missing.

    Yields
    ------
    pathlib.Path
        An empty folder, hidden inside `out`.

    Examples
    --------
    >>> with staged_directory("results") as stage:  # doctest: +SKIP
    ...     model = fit()
    ...     model.save(stage / "model.zip")
    """
    with staging(out) as (stage, target):
        yield stage
        publish(stage, target)


@contextmanager
def staging(out: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """Yield an empty folder and the resolved `out`, and clear the first away afterwards."""
    target = Path(out).expanduser().resolve()
    with _folder(target):
        # Working inside the target keeps the final moves on one file system.
        try:
            work = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=target))
        except OSError as error:
            raise type(error)(
                f"Cannot write to the folder {out}: {error.strerror}. Choose another."
            ) from error
        try:
            (work / "new").mkdir()
            yield work / "new", target
        except OSError as error:
            # A failed write does not say where it was going.
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
                error.filename = os.fspath(out)
            raise
        finally:
            shutil.rmtree(work, ignore_errors=True)


def publish(stage: Path, out: Path, remove: Collection[Path] = ()) -> None:
    """Move every staged file into `out` and delete those in `remove`, or do nothing."""
    # Check all that could fail before anything is moved.
    staged = {source: out / source.relative_to(stage) for source in sorted(stage.rglob("*"))}
    folders = [target for source, target in staged.items() if source.is_dir()]
    files = {source: target for source, target in staged.items() if not source.is_dir()}
    for folder in folders:
        _check_folder(folder)
    for source, target in files.items():
        _check_replaceable(target)
        _prepare(source, target)

    # Every file that is to go gets a second name, from which it can come back.
    stale = set(remove).difference(files.values())
    backups = {
        target: stage.with_name("earlier") / target.relative_to(out)
        for target in [*files.values(), *stale]
        if os.path.lexists(target)
    }
    for target, backup in backups.items():
        keep_copy(target, backup)

    # Move the files in, and undo every move if one fails.
    new_folders = [folder for folder in folders if not folder.exists()]
    with _termination_held():
        try:
            for folder in new_folders:
                folder.mkdir()
            for source, target in files.items():
                source.replace(target)
            for target in stale:
                target.unlink()
        except BaseException:
            moved = [target for source, target in files.items() if not os.path.lexists(source)]
            for target in [*moved, *stale]:
                if target in backups:
                    backups[target].replace(target)
                else:
                    target.unlink()
            _remove_if_empty(new_folders[::-1])
            raise
        _remove_if_empty(sorted({path.parent for path in stale} - {out}, reverse=True))
        shutil.rmtree(stage.parent, ignore_errors=True)  # A held signal may end the process next.


def keep_copy(path: Path, copy: Path) -> None:
    """Give a file a second name: a hard link, which takes no room, or else a copy."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(path, copy, follow_symlinks=False)
    except (OSError, NotImplementedError):  # File systems without hard links.
        shutil.copy2(path, copy, follow_symlinks=False)


@contextmanager
def _termination_held() -> Iterator[None]:
    """Put off ``kill``, a scheduler's time limit or a closed terminal until the block ends."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            for number in _TERMINATIONS:
                with suppress(ValueError):  # Only the main thread may handle signals.
                    earlier = signal.signal(number, lambda got, _: received.append(got))
                    stack.callback(signal.signal, number, earlier or signal.SIG_DFL)
            yield
    finally:
        for got in received:
            signal.raise_signal(got)


@contextmanager
def _folder(folder: Path) -> Iterator[None]:
    """Make a folder and its parents, and take back the ones made if the block fails."""
    lineage = [folder, *folder.parents]
    for each in lineage:
        _check_folder(each)
    made = [each for each in lineage if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        _remove_if_empty(made)
        raise


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _check_folder(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, and a folder is needed. Choose another name.")


def _check_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a file is to be written under that name.")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not an ordinary file. Choose another name.")


def _prepare(finished: Path, target: Path) -> None:
    """Flush a file to disk, where a full disk may first show, and give it the target's mode."""
    with finished.open("rb+" if os.name == "nt" else "rb") as file:  # It may be read-only.
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, finished)
