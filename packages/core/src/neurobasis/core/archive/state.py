"""Registered classes: what each stores, and how an older stored state becomes today's object."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from types import UnionType
from typing import Any

from .container import ArchiveError

State = dict[str, Any]
Expected = str | type | UnionType

GROUP = "neurobasis.results"


@dataclass(frozen=True)
class StoredState:
    """The declaration of what a class stores, assigned to its attribute ``_stored_state``.

    The fields of a dataclass and the constructor arguments of an estimator belong to the state
    without being listed. A state that breaks the declaration is neither saved nor loaded.

    Each attribute maps to what it must hold: a type, such as ``int | None`` or ``object``, or the
    names of an array's axes, such as ``"samples factors"``. Axes of one name must have one
    length. In place of an array there may be None.

    Parameters
    ----------
    fitted : mapping, default empty
        The attributes that ``fit`` sets. An object has all of them, or none.
    optional : mapping, default empty
        The attributes that only some objects have, such as ``feature_names_in_``.
    upgrades : sequence of callables, default empty
        The first turns a state of version 1 into one of version 2, and so on. Each changes a dict
        of attributes in place: it renames or converts them, and gives a new argument the value
        that reproduces the old result. Objects within the state are already up to date.

    Examples
    --------
    >>> def add_shrinkage(state):
    ...     state["shrinkage"] = 0.0
    >>> declared = StoredState(
    ...     fitted={"coef_": "features targets", "intercept_": "targets", "n_iter_": int},
    ...     upgrades=[add_shrinkage],
    ... )
    >>> declared.version
    2
    """

    fitted: Mapping[str, Expected] = field(default_factory=dict)
    optional: Mapping[str, Expected] = field(default_factory=dict)
    upgrades: Sequence[Callable[[State], None]] = ()

    @property
    def version(self) -> int:
        """The version of today's state: one more than the number of upgrades."""
        return 1 + len(self.upgrades)


_UNDECLARED = StoredState()


def declaration(cls: type) -> StoredState:
    """Return what a class or its nearest base declares."""
    return getattr(cls, "_stored_state", _UNDECLARED)


@cache
def arguments(cls: type) -> tuple[str, ...]:
    """Return the names of the attributes that every object of a class has from the start."""
    if dataclasses.is_dataclass(cls):
        return tuple(each.name for each in dataclasses.fields(cls))
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", ())
    # A subclass that declares nothing itself may store its own arguments under any names.
    for base in cls.__mro__:
        if "_stored_state" in vars(base) and hasattr(base, "get_params"):
            return tuple(inspect.signature(base).parameters)
    return ()


def state_of(value: Any) -> State:
    """Return an object's declared attributes, and any that its user has added."""
    cls: type = type(value)
    if isinstance(value, Enum):
        return {"value": value.value}
    state = {name: getattr(value, name) for name in arguments(cls)}
    for name, item in getattr(value, "__dict__", {}).items():
        if not _is_computed_on_demand(cls, name):
            state[name] = item
    return state


@cache
def _is_computed_on_demand(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name, None), cached_property)


def find_flaw(cls: type, state: State) -> str | None:
    """Say how a state breaks its class's declaration, as the rest of a sentence."""
    declared = declaration(cls)
    required = list(arguments(cls))
    if any(name in state for name in declared.fitted):
        required += declared.fitted
    missing = [name for name in required if name not in state]
    if missing:
        return f"lacks {', '.join(missing)}"

    lengths: dict[str, int] = {}
    for name, expected in {**declared.fitted, **declared.optional}.items():
        if name not in state:
            continue
        value = state[name]
        if not isinstance(expected, str):
            if not isinstance(value, expected):
                return f"has a {type(value).__name__} as {name}"
        elif value is not None:
            axes = expected.split()
            shape = getattr(value, "shape", None)
            if shape is None or len(shape) != len(axes):
                return f"has no array of ({', '.join(axes)}) as {name}"
            for axis, length in zip(axes, shape, strict=True):
                if lengths.setdefault(axis, length) != length:
                    return f"has {length} {axis} in {name}, but {lengths[axis]} elsewhere"
    return None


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


def construct(name: str, version: int, state: State) -> object:
    """Rebuild an object of a registered class from a stored state of any version."""
    remedy = (
        "Install or upgrade the package that saved it "
        f"(ours is neurobasis-{name.partition('.')[0]})"
    )
    if name not in _entry_points():
        raise ArchiveError(f"it holds a {name!r}, which no installed package provides. {remedy}")
    cls = _entry_points()[name].load()
    if issubclass(cls, Enum):
        return cls(state["value"])

    # Bring the state up to date, and check it.
    declared = declaration(cls)
    if version not in range(1, declared.version + 1):
        raise ArchiveError(
            f"its {name} has version {version}, and the newest known here is "
            f"{declared.version}. {remedy}"
        )
    for upgrade in declared.upgrades[version - 1 :]:
        upgrade(state)
    if flaw := find_flaw(cls, state):
        raise ArchiveError(f"its {name} {flaw}")

    if issubclass(cls, tuple):
        return cls(**state)
    value = object.__new__(cls)
    for attribute, item in state.items():
        if attribute.startswith("__"):
            raise ArchiveError(f"its {name} has the forbidden attribute {attribute}")
        object.__setattr__(value, attribute, item)
    return value
