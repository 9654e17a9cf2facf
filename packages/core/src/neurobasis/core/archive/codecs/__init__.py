"""How the values of other libraries are split into storable parts and joined again.

Each module here lists its `CODECS`, and is imported only when such a value turns up. The names
of codecs and of their parts belong to the file format.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, get_origin

from ..container import ArchiveError

_MODULE_OF_LIBRARY = {
    "numpy": "numeric",
    "scipy": "numeric",
    "pandas": "frames",
    "sklearn": "splitters",
    "nibabel": "volumes",
    "nilearn": "brains",
}
_MODULE_OF_PREFIX = _MODULE_OF_LIBRARY | {"python": "python"}


@dataclass(frozen=True)
class Codec:
    """Stores the values that `accepts` picks: ``join(**split(value))`` equals the value."""

    name: str
    accepts: Callable[[Any], bool]
    split: Callable[[Any], dict[str, Any]]
    join: Callable[..., object]

    def rebuild(self, parts: dict[str, Any]) -> object:
        """Join the parts, after checking them against the annotations of `join`."""
        for name, part in parts.items():
            annotation = self.join.__annotations__.get(name, Any)
            expected: Any = get_origin(annotation) or annotation
            if expected is not Any and not isinstance(part, expected):
                raise ArchiveError(f"it is damaged: a {self.name} has an invalid {name}")
        return self.join(**parts)


def exactly(*classes: type) -> Callable[[Any], bool]:
    """Accept these classes but no subclass, whose own behaviour would be lost."""
    return lambda value: type(value) in classes


def instance_of(*classes: type) -> Callable[[Any], bool]:
    """Accept these classes and their subclasses."""
    return lambda value: isinstance(value, classes)


@cache
def _codecs(module: str) -> dict[str, Codec]:
    return {codec.name: codec for codec in import_module(f".{module}", __name__).CODECS}


def codec_for(value: object) -> Codec | None:
    """Return the codec that stores a value, if there is one."""
    library = (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]
    codecs = _codecs(_MODULE_OF_LIBRARY.get(library, "python"))
    return next((codec for codec in codecs.values() if codec.accepts(value)), None)


def codec_named(name: str) -> Codec:
    """Return the codec that a stored value names."""
    module = _MODULE_OF_PREFIX.get(name.partition(".")[0])
    if module is None or name not in _codecs(module):
        raise ArchiveError(f"it holds an unknown kind of value, {name!r}. Upgrade neurobasis")
    return _codecs(module)[name]
