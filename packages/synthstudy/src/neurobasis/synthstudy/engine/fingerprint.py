"""Identify a user's function by what it computes: its code and the values that it reads.

Where in doubt, a value counts: a needless refusal costs a line of code, and a missed change joins
the results of two studies.
"""

import dis
import functools
import hashlib
import importlib.util
import random
import re
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import pandas as pd

from .design import digest

_STANDARD = (sysconfig.get_path("stdlib"), "frozen")
_PLAIN = (str, bytes, int, float, complex, range, slice, np.generic, PurePath, Enum, date, NoneType)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
#: Their objects keep track of a run, and are no input to it.
_BOOKKEEPING = {"logging", "threading", "multiprocessing", "queue", "tqdm", "unittest"}
_MAX_DEPTH = 100
_LOADS_ONE = {f"LOAD_{k}" for k in ("FAST", "FAST_BORROW", "CONST", "SMALL_INT", "DEREF", "GLOBAL")}
_MUTATORS = {"append", "extend", "add", "update", "setdefault", "clear"}


def fingerprint(value: object) -> str:
    """Hash a function with its defaults, closure and globals, and the user's code that it calls.

    Line numbers, comments and file names do not count. Installed libraries count by name alone.
    Counters and caches, which a function writes to itself, are left out.
    """
    walk = _Walk()
    found = walk.hash(value)
    # Code that fits an estimator overwrites what it had learnt. Other code relies on that.
    learnt = [] if walk.fits else [walk.hash(_state(each)) for each in walk.estimators]
    return digest([found, *learnt]) if learnt else found


def generators_in(value: object) -> list[Any]:
    """Find the random generators that a function can reach without being given them."""
    walk = _Walk(read_arrays=False)
    walk.hash(value)
    return walk.generators


def name_of(function: Any) -> str:
    """Name a callable for a report."""
    inner = getattr(function, "func", function)
    return str(getattr(inner, "__name__", type(inner).__name__))


class _Walk:
    def __init__(self, read_arrays: bool = True) -> None:
        self.fits = False
        self.estimators: list[Any] = []
        self.generators: list[Any] = []
        self._read_arrays = read_arrays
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
        if isinstance(value, np.ndarray | pd.DataFrame | pd.Series) and not self._read_arrays:
            return []
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [f"{value.dtype}{value.shape}", hashlib.sha256(value.tobytes()).hexdigest()]
        if type(value) is list and set(map(type, value)) <= {str, int, float}:
            return [repr(value)]
        if isinstance(value, set | frozenset):
            return sorted(self.hash(item, depth) for item in value)
        if isinstance(value, _GENERATORS):
            self.generators += [] if isinstance(value, random.SystemRandom) else [value]
            return []
        if isinstance(value, CodeType):
            self.fits |= any("fit" in name.split("_") for name in value.co_names)
        if all(hasattr(type(value), name) for name in ("get_params", "set_params", "fit")):
            self.estimators.append(value)
            return [self.hash([type(value), value.get_params(deep=False)], depth)]
        return [self.hash(part, depth) for part in _contents(value)]


def _contents(value: Any) -> list[Any]:
    kind = type(value)
    if isinstance(value, list | tuple | deque):
        return [*value, *getattr(kind, "_fields", ())]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, ModuleType):
        return [value.__name__] if _is_library(value.__name__) else _members(value)
    if isinstance(value, CodeType):
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return [value.co_code, value.co_exceptiontable, value.co_names, value.co_consts, arguments]
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        own = [base for base in value.__mro__ if not _is_library(base.__module__)]
        return [value.__name__, *map(_members, own)]
    if isinstance(value, pd.DataFrame):
        return [value.index, *((name, column.to_numpy()) for name, column in value.items())]
    if hasattr(kind, "to_numpy"):
        return [value.to_numpy(), getattr(value, "axes", None)]
    if hasattr(kind, "tolist"):  # Tensors and other arrays.
        return [value.tolist()]
    if isinstance(value, Iterator) or kind.__module__.partition(".")[0] in _BOOKKEEPING:
        return []
    if hasattr(kind, "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
        public = {name: item for name, item in _state(value).items() if name[0] != "_"}
        return [value.__wrapped__, public]
    if not hasattr(value, "__dict__"):
        with suppress(Exception):  # What pickle would keep, if it can.
            return [kind, value.__reduce_ex__(4)]
    return [kind, getattr(value, "__name__", None), _state(value)]


def _state(value: Any) -> dict[str, Any]:
    """Return an object's attributes, less those that merely using it fills in."""
    kind = type(value)
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    library = _is_library(kind.__module__)
    return {
        name: item
        for name, item in state.items()
        if not name.startswith("__")
        and not isinstance(getattr(kind, name, None), functools.cached_property)
        and not (library and name[0] == "_" and (isinstance(item, bool) or "cache" in name))
    }


def _members(space: type | ModuleType) -> list[Any]:
    return [item for item in vars(space).items() if callable(item[1]) or item[0][:2] != "__"]


def _function_contents(function: FunctionType) -> list[Any]:
    code, space = function.__code__, function.__globals__
    read: dict[str, Any] = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            read[name] = cell.cell_contents
    if _is_library(space.get("__name__", "")):
        wrapped = getattr(function, "__wrapped__", None)
        return [function.__module__, function.__qualname__, read, wrapped]
    steps = list(_instructions(code))
    names = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    read |= {name: space[name] for name in names if name in space}
    read |= _imported(steps, space.get("__package__"))
    used = sorted({step.argval for step in steps if step.opcode in dis.hasname})
    attributes = {name: vars(function)[name] for name in used if name in vars(function)}
    inputs = {name: _used_of(value, used) for name, value in _unwritten(read, steps).items()}
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    inputs |= {f".{name}": value for name, value in attributes.items() if name not in stored}
    return [code, function.__defaults__, function.__kwdefaults__, inputs]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(steps: list[dis.Instruction], package: str | None) -> dict[str, Any]:
    """Return the user's own modules that a function imports in its body."""
    modules = {}
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(Exception):  # The function will meet the same error, and record it.
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                if not _is_library(name):
                    __import__(name, fromlist=names.argval)
                    modules[f"import {name}"] = sys.modules[name]
    return modules


def _used_of(value: Any, names: list[str], within: tuple[ModuleType, ...] = ()) -> Any:
    """Narrow one of the user's modules to the names that a function uses."""
    if not isinstance(value, ModuleType) or _is_library(value.__name__):
        return value
    members = {} if value in within else vars(value)
    return {n: _used_of(members[n], names, (*within, value)) for n in names if n in members}


def _unwritten(read: dict[str, Any], steps: list[dis.Instruction]) -> dict[str, Any]:
    """Drop what ``x += 1``, ``x.append(v)``, ``x[k] = v`` and ``x[k] += 1`` write, and no more."""
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    constants = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    kept = {name: value for name, value in read.items() if name not in stored}
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname not in ("LOAD_GLOBAL", "LOAD_DEREF") or step.argval not in kept:
            continue
        name, value = step.argval, kept[step.argval]
        called = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _MUTATORS
        assigned = second.opname in _LOADS_ONE and (
            third.opname == "STORE_SUBSCR" or (third.opname == "COPY" and third.arg == 2)
        )
        if called and isinstance(value, list | set | deque | Counter):
            del kept[name]
        elif assigned and second.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                blanked = value.copy()
                blanked[second.argval] = 0
                kept[name] = blanked
        elif isinstance(value, dict) and (assigned or (called and second.argval == "setdefault")):
            # A cache. Only the entries that the code asks for by name can be settings.
            kept[name] = {k: v for k, v in value.items() if isinstance(k, str) and k in constants}
    return kept


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    if top in ("neurobasis", "builtins") or top in sys.builtin_module_names:
        return True
    if top in sys.modules or not top:
        loaded = sys.modules.get(module) or sys.modules.get(top)
        places = [getattr(loaded, "__file__", None), *getattr(loaded, "__path__", ())]
    else:
        spec = importlib.util.find_spec(top)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    place = next(filter(None, places), "")
    installed = place.startswith(_STANDARD) or "site-packages" in place or "dist-packages" in place
    return module != "__main__" and installed
