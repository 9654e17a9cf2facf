"""The zip file: its manifest, its checksums and the limits on its size."""

import io
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from neurobasis.core.memory import require_memory
from neurobasis.core.versions import software_versions

FORMAT_VERSION = 2
MAX_JSON_BYTES = 256 * 2**20
MAX_ARRAYS = 1_000_000
_MANIFEST, _CONTENT = "manifest.json", "content.json"
_SMALL_ARRAY_BYTES = 2**12  # Below this, a header or a compressor costs more than the values.
_HEADER_BYTES = 128  # NumPy pads the header of an array without named fields to this length.
_LARGEST_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


class ArchiveError(ValueError):
    """A file cannot be loaded as a saved result."""


def write_archive(path: Path, content: object, arrays: Sequence[NDArray[Any]]) -> None:
    """Write the JSON tree and the arrays that it refers to by position."""
    text = json.dumps(content, allow_nan=False, separators=(",", ":"))
    if len(text) > MAX_JSON_BYTES or len(arrays) > MAX_ARRAYS:
        raise ValueError(
            f"The result has {len(arrays):,} arrays and {len(text):,} bytes outside them; the "
            f"limits are {MAX_ARRAYS:,} and {MAX_JSON_BYTES:,}. Save it in parts."
        )
    with zipfile.ZipFile(path, "w", compresslevel=1) as archive:

        def put(name: str, text: str) -> None:
            archive.compression = zipfile.ZIP_DEFLATED
            with archive.open(name, "w") as member:
                member.write(text.encode("ascii"))

        put(_CONTENT, text)
        for number, array in enumerate(arrays):
            archive.compression = _compression(array)
            with archive.open(_array_name(number), "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
        manifest = {
            "format": "neurobasis",
            "format_version": FORMAT_VERSION,
            "software": software_versions(),
            "crc32": {info.filename: info.CRC for info in archive.infolist()},
        }
        put(_MANIFEST, json.dumps(manifest, indent=1))


def _compression(array: NDArray[Any]) -> int:
    """Deflate masks, codes and mostly empty maps; measured values would gain little, slowly."""
    if array.nbytes < _SMALL_ARRAY_BYTES:
        return zipfile.ZIP_STORED
    if array.dtype.kind in "fc":
        sample = array.flat[:: array.size // 1009 | 1]
        if np.count_nonzero(sample) * 3 > sample.size:
            return zipfile.ZIP_STORED
    return zipfile.ZIP_DEFLATED


def _array_name(number: int) -> str:
    return f"arrays/{number}.npy"


class Reader:
    """An open archive whose version, sizes and checksums have been checked."""

    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self._archive = archive
        self._unread = set(archive.namelist())
        if _MANIFEST not in self._unread:
            raise ArchiveError("it is a zip file, but not a saved neurobasis result")
        members = [info for info in archive.infolist() if not info.is_dir()]
        _check_sizes(members, file_size)
        manifest = self._json(_MANIFEST)
        _check_version(manifest)
        found = {info.filename: info.CRC for info in members if info.filename != _MANIFEST}
        if changed := found.items() ^ manifest["crc32"].items():
            raise ArchiveError(f"it was altered after saving ({min(changed)[0]} differs)")
        try:
            require_memory(sum(info.file_size for info in members), "it", "Use a larger machine")
        except ValueError as error:
            raise ArchiveError(str(error)) from None
        self.content = self._json(_CONTENT)

    def _json(self, name: str) -> Any:
        size = self._archive.getinfo(name).file_size
        if size > MAX_JSON_BYTES:
            raise ArchiveError(f"{name} has {size:,} bytes, past the limit of {MAX_JSON_BYTES:,}")
        with self._archive.open(name) as member:
            return json.loads(member.read(size))

    def array(self, number: int) -> NDArray[Any]:
        """Read an array, once only, after checking that its header matches its stored size."""
        name = _array_name(number)
        self._unread.remove(name)
        size = self._archive.getinfo(name).file_size
        with self._archive.open(name) as member:
            if size <= _SMALL_ARRAY_BYTES:
                raw = member.read()
                if raw[6:10] == b"\1\0" + (_HEADER_BYTES - 10).to_bytes(2, "little"):
                    shape, fortran, dtype = _usual_header(raw[:_HEADER_BYTES])
                    _check_array(name, shape, dtype, size - _HEADER_BYTES)
                    if dtype.names is None:  # Names can be changed, so no two arrays share them.
                        order: Any = "F" if fortran else "C"
                        return np.ndarray(shape, dtype, raw, _HEADER_BYTES, order=order).copy("K")
                member.seek(0)
            shape, _, dtype = _header(member)
            _check_array(name, shape, dtype, size - member.tell())
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)


def _header(file: Any) -> Any:
    """Read the shape, order and dtype of a ``.npy`` file."""
    old = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)


@lru_cache(maxsize=1024)
def _usual_header(raw: bytes) -> Any:
    """Parsing a header takes longer than all the rest of a small array, and headers repeat."""
    return _header(io.BytesIO(raw))


def _check_array(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], stored: int) -> None:
    if dtype.hasobject:
        raise ArchiveError(f"{name} holds pickled objects, which are never loaded")
    if math.prod(shape) * max(dtype.itemsize, 1) != stored:
        raise ArchiveError(f"{name} declares the shape {shape} but holds {stored} bytes")


def _check_sizes(members: list[zipfile.ZipInfo], file_size: int) -> None:
    if len(members) > MAX_ARRAYS + 2:
        raise ArchiveError(f"it holds more than the limit of {MAX_ARRAYS:,} arrays")
    if sum(info.compress_size for info in members) > file_size or any(
        info.file_size > info.compress_size * _LARGEST_EXPANSION.get(info.compress_type, 0)
        for info in members
    ):
        raise ArchiveError("it is damaged: it declares more data than it can hold")


def _check_version(manifest: Any) -> None:
    if not isinstance(manifest, dict) or manifest.get("format") != "neurobasis":
        raise ArchiveError("it is a zip file, but not a saved neurobasis result")
    version = manifest["format_version"]
    if type(version) is not int or version < 1:
        raise ArchiveError(f"it is damaged: its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise ArchiveError(
            f"it has format {version}, and this release reads up to format {FORMAT_VERSION}. "
            "Upgrade neurobasis"
        )


@contextmanager
def read_archive(path: Path) -> Iterator[Reader]:
    """Open an archive. Whatever goes wrong with its contents becomes an `ArchiveError`."""
    with path.open("rb") as file:
        try:
            if file.read(2) != b"PK":
                raise ArchiveError("it is not a saved neurobasis result, which is a zip file")
            with zipfile.ZipFile(file) as archive:
                yield Reader(archive, path.stat().st_size)
        except ImportError:
            raise
        except (ArchiveError, MemoryError) as error:
            raise ArchiveError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
        except Exception as error:
            raise ArchiveError(
                f"Cannot load {path}: it is truncated or damaged "
                f"({type(error).__name__}: {error!s:.200})."
            ) from error
