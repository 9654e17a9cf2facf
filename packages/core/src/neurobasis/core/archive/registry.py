"""The classes that installed packages allow the archive to construct."""

import dataclasses
import inspect
from enum import Enum
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from .container import ArchiveError

GROUP = "neurobasis.results"


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


@cache
def registered_name(cls: type) -> str | None:
    """Return the name that a class is registered under, importing no unrelated package."""
    family, _, rest = cls.__module__.partition(".")
    home = f"{family}.{rest.partition('.')[0]}." if family == "neurobasis" else f"{family}."
    for name, point in sorted(_entry_points().items()):
        same_name = point.value.replace(":", ".").endswith(f".{cls.__name__}")
        if same_name and f"{point.module}.".startswith(home) and point.load() is cls:
            return name
    return None


def state_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, without those that it computes on demand."""
    cls: type = type(value)
    if isinstance(value, Enum):
        return {"value": value.value}
    state = {name: getattr(value, name) for name in _declared_fields(cls)}
    attributes = getattr(value, "__dict__", {})
    return state | {name: item for name, item in attributes.items() if not _is_cached(cls, name)}


@cache
def _is_cached(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name, None), cached_property)


def construct(name: str, state: dict[str, Any]) -> object:
    """Rebuild an object of a registered class from its attributes."""
    if name not in _entry_points():
        raise ArchiveError(
            f"it holds a {name!r}, which no installed package provides. Install or upgrade the "
            f"package that saved it (ours is neurobasis-{name.partition('.')[0]})"
        )
    cls = _entry_points()[name].load()
    if issubclass(cls, Enum):
        return cls(state["value"])
    if missing := [field for field in _declared_fields(cls) if field not in state]:
        raise ArchiveError(f"its {name} lacks {', '.join(missing)}")
    if issubclass(cls, tuple):
        return cls(**state)
    value = object.__new__(cls)
    for attribute, item in state.items():
        if attribute.startswith("__"):
            raise ArchiveError(f"its {name} has the forbidden attribute {attribute}")
        object.__setattr__(value, attribute, item)
    return value


@cache
def _declared_fields(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", ())
