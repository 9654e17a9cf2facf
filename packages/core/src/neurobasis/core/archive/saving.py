"""Saving and loading: objects become a tree of JSON values with arrays on the side.

What JSON can hold stands for itself. Anything else is a JSON object whose key ``"$"`` names
its kind.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.outputs import atomic_file

from .codecs import codec_for, codec_named
from .codecs.python import StoredName
from .container import ArchiveError, read_archive, write_archive
from .state import GROUP, construct, declaration, find_flaw, registered_name, state_of

MAX_DEPTH = 100
_MOST_FIELD_BYTES = 9000  # NumPy refuses a header of more than 10,000.
_PLAIN = (str, int, bool, type(None))


class Saveable:
    """Mixin that gives a registered result or estimator ``save(path)``.

    Every attribute is stored, apart from the values of ``functools.cached_property``. Loading
    upgrades and checks them as the class's :class:`StoredState` says, and sets them without
    calling ``__init__``.
    """

    __slots__ = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this object to the file `path`, for :func:`neurobasis.core.load`.

        An earlier file of that name is replaced only once the new one is complete.

        Parameters
        ----------
        path : str or path
            The file, by convention a ``.zip``.
        """
        save(self, path)


def save(value: object, path: str | os.PathLike[str]) -> None:
    """Write a result, or a list or dict of results, arrays and tables, to the file `path`.

    Parameters
    ----------
    value : object
        What to store.
    path : str or path
        The file, by convention a ``.zip``.

    Raises
    ------
    TypeError
        If some part cannot be stored. The message says where it is, and nothing is written.
    """
    encoder = Encoder()
    content = encoder.encode(value, type(value).__name__)
    with atomic_file(path) as temporary:
        write_archive(temporary, content, encoder.arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Return the result or fitted estimator that was saved to the file `path`.

    No code from the file is run: only classes that installed packages register are constructed.

    Parameters
    ----------
    path : str or path
        The file, by convention a ``.zip``.

    Returns
    -------
    object
        What was saved, upgraded to today's classes.

    Raises
    ------
    ArchiveError
        A ``ValueError``, if the file is not an archive, is damaged or altered, has a newer
        format, exceeds a limit, or needs a package that is not installed.
    """
    with read_archive(Path(path).expanduser()) as archive:
        return Decoder(archive.array).decode(archive.content)


class Encoder:
    """Encodes one result. An array or object that occurs twice is stored once."""

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        # Holding each value keeps its id from being reused.
        self._seen: dict[int, tuple[object, dict[str, Any]]] = {}
        self._shared = 0

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """Return the tree for a value; `where` locates the value in messages."""
        cls = type(value)
        if cls in _PLAIN or (cls is float and math.isfinite(value)):
            return value
        if depth > MAX_DEPTH:
            raise ValueError(
                f"Cannot save {where:.80}...: it contains itself or is nested more than "
                f"{MAX_DEPTH} deep."
            )
        if cls is list:
            where += "[...]"
            return [self.encode(item, where, depth + 1) for item in value]
        if cls is dict and "$" not in value and all(type(key) is str for key in value):
            return {k: self.encode(item, f"{where}.{k}", depth + 1) for k, item in value.items()}
        if id(value) in self._seen:
            first = self._seen[id(value)][1]
            if "$id" not in first:
                self._shared += 1
                first["$id"] = self._shared
            return {"$": "same", "as": first["$id"]}
        node = self._tagged(value, where, depth + 1)
        if cls.__module__ != "builtins" and not isinstance(value, np.generic):
            self._seen[id(value)] = value, node
        return node

    def _tagged(self, value: Any, where: str, depth: int) -> dict[str, Any]:
        cls: type = type(value)
        if cls in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            if value.dtype.kind == "V" and not (
                value.itemsize and len(str(value.dtype.descr).encode()) <= _MOST_FIELD_BYTES
            ):
                raise TypeError(
                    f"Cannot save {where}: NumPy could not read an array with "
                    f"{len(value.dtype.names or ())} named fields again. Use a DataFrame."
                )
            self.arrays.append(np.asarray(value))
            locked = cls is np.ndarray and not value.flags.writeable
            return {"$": "array", "file": len(self.arrays) - 1, "read_only": locked}
        if name := registered_name(cls):
            state = state_of(value)
            if flaw := find_flaw(cls, state):
                raise ValueError(f"Cannot save {where}: it {flaw}, and could not be loaded again.")
            return {
                "$": "result",
                "class": name,
                "version": declaration(cls).version,
                "state": self.encode(state, where, depth),
            }
        if codec := codec_for(value):
            parts = codec.split(value)
            return {"$": codec.name} | {k: self.encode(v, where, depth) for k, v in parts.items()}
        if StoredName.suits(value):
            return self._tagged(StoredName.of(value), where, depth)
        raise TypeError(
            f"Cannot save {where}: the class {cls.__module__}.{cls.__qualname__} is not "
            f"registered under the entry-point group {GROUP}. Register it, or use "
            "arrays, tables and plain values."
        )


class Decoder:
    """Decodes one tree, fetching arrays by their number."""

    def __init__(self, array: Callable[[int], NDArray[Any]]) -> None:
        self._array = array
        self._shared: dict[int, object] = {}

    def decode(self, node: Any, depth: int = 0) -> Any:
        """Return the value that a tree stands for."""
        if not isinstance(node, list | dict):
            return node
        if depth > MAX_DEPTH:
            raise ArchiveError(f"it is nested past the limit of {MAX_DEPTH} levels")
        if isinstance(node, list):
            return [self.decode(item, depth + 1) for item in node]
        parts = {key: self.decode(item, depth + 1) for key, item in node.items()}
        if "$" not in parts:
            return parts
        kind, identity = parts.pop("$"), parts.pop("$id", None)
        value = self._tagged(kind, parts)
        if identity is not None:
            if type(value).__module__ == "builtins":
                raise ArchiveError("it is damaged: it shares a plain value")
            self._shared[identity] = value
        return value

    def _tagged(self, kind: str, parts: dict[str, Any]) -> object:
        if kind == "same":
            return self._shared[parts["as"]]
        if kind == "array":
            array = self._array(parts["file"])
            array.flags.writeable = not parts["read_only"]
            return array
        if kind == "result":
            version = parts.get("version", 1)  # Format 1 has no others, and does not say so.
            return construct(parts["class"], version, parts["state"])
        return codec_named(kind).rebuild(parts)
