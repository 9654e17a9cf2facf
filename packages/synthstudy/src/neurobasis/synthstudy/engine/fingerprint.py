"""Identify a user's function by what it computes: its code and the values that it reads."""

import dis
import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from .design import digest

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (str, bytes, int, float, complex, range, slice, np.generic, PurePath, Enum, date, NoneType)
_MAX_DEPTH = 40
_LOADS_ONE = {f"LOAD_{k}" for k in ("FAST", "FAST_BORROW", "CONST", "SMALL_INT", "DEREF", "GLOBAL")}
_MUTATORS = {"append", "extend", "add", "update", "setdefault", "insert", "pop", "clear"}


def fingerprint(value: object) -> str:
    """Hash a function with its defaults, closure and globals, and the user's code that it calls.

    Line numbers, comments and file names do not count. Installed libraries count by name alone.
    Counters and caches, which a function writes to itself, are left out.
    """
    return _Walk().hash(value)


def name_of(function: Any) -> str:
    """Name a callable for a report."""
    inner = getattr(function, "func", function)
    return str(getattr(inner, "__name__", type(inner).__name__))


class _Walk:
    def __init__(self) -> None:
        # Holding each value keeps its id from being reused.
        self._seen: dict[int, tuple[object, str]] = {}

    def hash(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if depth > _MAX_DEPTH:
            return type(value).__name__
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            parts = self._parts(value, depth + 1)
            self._seen[id(value)] = value, digest([type(value).__name__, *parts])
        return self._seen[id(value)][1]

    def _parts(self, value: Any, depth: int) -> list[str]:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [f"{value.dtype}{value.shape}", hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, set | frozenset):
            return sorted(self.hash(item, depth) for item in value)
        return [self.hash(part, depth) for part in _contents(value)]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        own = [base for base in value.__mro__ if not _is_library(base.__module__)]
        members = [item for base in own for item in vars(base).items()]
        return [value.__name__, *(m for m in members if callable(m[1]) or m[0][0] != "_")]
    if hasattr(value, "to_numpy"):
        return [value.to_numpy(), [list(axis) for axis in getattr(value, "axes", [])]]
    if hasattr(type(value), "tolist"):  # Tensors and other arrays.
        return [value.tolist()]
    if hasattr(value, "get_params"):  # Fitting changes an estimator's other attributes.
        return [type(value), value.get_params(deep=False)]
    library = _is_library(type(value).__module__)
    if type(value).__module__ == "logging":
        return []
    slots = getattr(type(value), "__slots__", ())
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    public = {name: item for name, item in state.items() if not (library and name[0] == "_")}
    return [type(value), getattr(value, "__name__", None), state.get("__wrapped__"), public]


def _function_contents(function: FunctionType) -> list[Any]:
    code = function.__code__
    read: dict[str, Any] = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            read[name] = cell.cell_contents
    if _is_library(function.__globals__.get("__name__", "")):
        return [function.__module__, function.__qualname__, read]
    steps = list(_instructions(code))
    names = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
    read |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, module in list(read.items()):
        if isinstance(module, ModuleType) and not _is_library(module.__name__):
            used = sorted({step.argval for step in steps if step.opcode in dis.hasname})
            read[name] = {each: vars(module)[each] for each in used if each in vars(module)}
    written = _written(steps)
    inputs = {name: value for name, value in read.items() if name not in written}
    return [code, function.__defaults__, function.__kwdefaults__, inputs]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _written(steps: list[dis.Instruction]) -> set[str]:
    """Find the outer names in ``x += 1``, ``x.append(v)``, ``x[k] = v`` and ``x[k] += 1``."""
    names = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        called = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _MUTATORS
        assigned = second.opname in _LOADS_ONE and (
            third.opname == "STORE_SUBSCR" or (third.opname == "COPY" and third.arg == 2)
        )
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and (called or assigned):
            names.add(step.argval)
    return names


def _is_library(module: str) -> bool:
    if module.partition(".")[0] in {"neurobasis", *sys.stdlib_module_names}:
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and file.startswith(_LIBRARIES)
