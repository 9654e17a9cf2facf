"""What a function depends on beside its source: values, files, variables and libraries.

A change in these proves nothing, since a copied file has another date, for one. It only
tells a store to run many of its rows again. So the checksums are quick, and err on the wide side.
"""

import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.versions import software_versions

from .._inputs.design import Cell, digest
from .fingerprints import PLAIN, literals, reachable

#: Text beyond this many pieces is taken for data, and is not searched for names of files.
_MOST_NAMES = 1000
_DATA = (np.ndarray, pd.DataFrame, pd.Series)


class Surroundings:
    """What a study's functions may read. Make it before they are called, and ask it afterwards.

    What the calls themselves change in between, such as a cache or a log, is then left out.
    """

    def __init__(self, functions: object, cells: Iterable[Cell]) -> None:
        # Holding each item keeps its id from being reused.
        self._held = list(reachable(functions, library_objects=True))
        self._before = {id(item): _checksum(item) for item in self._held}
        self._levels = {each for cell in cells for each in cell.values() if isinstance(each, str)}

    def of(self, functions: object) -> dict[str, str]:
        """Return a checksum of each kind of thing that some of the functions may read."""
        values = []
        names = set(self._levels)
        for item in reachable(functions, library_objects=True):
            if checksum := self._unchanged.get(id(item)):
                values.append(checksum)
            if len(names) < _MOST_NAMES or isinstance(item, FunctionType):
                members = _plain_members(item, _MOST_NAMES)
                names.update(str(each) for each in members if isinstance(each, str | Path))

        variables = {name: value for name, value in os.environ.items() if name in names}
        found = {
            "arrays, tables or settings": sorted(values),
            "files": sorted(_files([*names, *variables.values()])),
            "environment variables": {name: _masked(value) for name, value in variables.items()},
            "installed libraries": [sys.version, sorted(_distributions())],
        }
        return {kind: digest(content)[:8] for kind, content in found.items()}

    @cached_property
    def _unchanged(self) -> dict[int, str]:
        """The first checksums, less those of containers that the calls have changed."""
        return {
            id(item): self._before[id(item)]
            for item in self._held
            if isinstance(item, _DATA) or self._before[id(item)] == _checksum(item)
        }


def software_of(functions: object) -> dict[str, str]:
    """Return the usual versions, and those of the other libraries that functions use."""
    found = software_versions()
    for item in reachable(functions, library_objects=False):
        if isinstance(item, ModuleType | FunctionType | type):
            module = item.__name__ if isinstance(item, ModuleType) else str(item.__module__)
            package = module.partition(".")[0]
            version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
            if isinstance(version, str) and package not in sys.stdlib_module_names:
                found.setdefault(package.replace("sklearn", "scikit-learn"), version)
    return found


def _plain_members(item: Any, most: int | None = None) -> list[Any]:
    """List the numbers, text and paths that a function, a container or another object holds."""
    members: Any
    if isinstance(item, FunctionType):
        members = literals(item)
    elif isinstance(item, dict):
        members = item.values()
    elif isinstance(item, list | tuple):
        members = item
    elif isinstance(item, ModuleType | type):  # `reachable` yields the members that are named.
        members = ()
    else:
        members = [item, *getattr(item, "__dict__", {}).values()]
    first = islice(members, most)
    return [each for each in first if type(each) in PLAIN or isinstance(each, Path | np.number)]


def _checksum(item: Any) -> str:
    """Hash what an item holds itself, in full: one corrected value among millions counts."""
    if not isinstance(item, _DATA):
        members = list(map(_masked, _plain_members(item)))
        return str(zlib.crc32(repr(members).encode())) if members else ""
    if not isinstance(item, np.ndarray):
        return str([_checksum(column.to_numpy()) for _, column in pd.DataFrame(item).items()])
    if isinstance(item, np.memmap) and item.filename:  # It may be far too large to read.
        return str(list(_files([str(item.filename)])))
    flat = np.asarray(item).ravel("K")
    if flat.dtype.hasobject:
        return _checksum(flat.tolist())
    return str(zlib.crc32(flat.view(np.uint8).data))


def _masked(value: Any) -> Any:
    """Reduce text to one byte: that shows 255 changes of 256, and confirms no guessed password."""
    return zlib.crc32(repr(value).encode()) % 256 if isinstance(value, str | bytes) else value


def _files(names: list[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the name, size and date of each file that these pieces of text may stand for.

    Code builds its paths from pieces, as in ``HERE / "data" / f"site{n}.csv"``. So a file counts
    if it lies in the working folder or a named one, and its name ends like a piece with a dot.
    """
    pieces = list(map(Path, names))
    endings = tuple(piece.name for piece in pieces if "." in piece.name[:-1])
    parts = {part for piece in pieces for part in piece.parts}
    queue = [Path(), *pieces, *(piece.parent for piece in pieces)] if endings else []
    seen = set()
    for folder in queue:  # The queue grows as it is read.
        if not os.path.isdir(folder) or folder.resolve() in seen:  # noqa: PTH112 (never raises)
            continue
        seen.add(folder.resolve())
        with suppress(OSError):  # As from a folder that may not be read.
            for path in folder.iterdir():
                if path.name in parts:
                    queue.append(path)
                if path.name.endswith(endings) and path.suffix != ".py" and path.is_file():
                    status = path.stat()
                    yield path.name, status.st_size, status.st_mtime_ns


def _distributions() -> set[str]:
    """Name each installed library with its version, whether or not it is imported yet."""
    return {each.name for folder in sys.path for each in Path(folder).glob("*.dist-info")}
