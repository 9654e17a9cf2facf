"""The two fingerprints by which a store knows a function: of its source, and of what it returns.

The source hash tells that a function was edited. It cannot tell that a function is unchanged,
since files, the environment and fitted objects are not in it.

A sketch holds a few numbers for each part of a data set or a result, and is compared up to
rounding. A hash would not do there, because another processor or BLAS changes the last digits.

Stores hold both, so a change to how either is made is a change of format.
"""

import ast
import dis
import hashlib
import inspect
import math
import numbers
import sys
import sysconfig
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._inputs.design import digest
from .calls import Batched
from .tuning import TUNING

#: Stands for the hash where there is no source text, as at a prompt or after ``exec``.
NO_SOURCE = "unknown"

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
#: How many containers and attributes deep to look, from each function.
_MAX_DEPTH = 6
PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
#: Parts of a syntax tree that change no result.
_COSMETIC = ("annotation", "returns", "type_comment", "kind")
#: Relative. It is above the rounding of single precision, and far below any Monte-Carlo error.
_TOLERANCE = 1e-5
#: A larger or deeper container is summed up as one part.
_MOST_PARTS = 20
_MOST_LEVELS = 3
#: A larger array is thinned to this size, to bound the time and memory.
_MOST_VALUES = 2**20
#: Objects may refer to one another without end.
_MOST_NESTING = 8


def source_hash(function: Any) -> str:
    """Hash the source of a function and of the user's own helpers, with the settings they name.

    A number or text counts by its value. Anything else, such as a dict, counts by the statements
    that assign it, since a cache or a counter changes its value in every run. So does text that
    the script fetches. Comments, layout, docstrings, the function's name, its module and the
    version of Python do not count. A function of an installed library counts by its name.
    """
    core = _unwrapped(function)
    if isinstance(core, FunctionType) and _is_own(core):
        if _syntax(core) is None:
            return NO_SOURCE
        first = _description(core)
    else:
        first = name_of(core)
    parts = set()
    statements: list[ast.stmt] = []
    for item in reachable(function, library_objects=False):
        if isinstance(item, FunctionType) and _is_own(item) and _syntax(item) is not None:
            parts.add(_description(item))
            statements += _settings_of(item)
        elif isinstance(item, partial):
            parts.add(digest([_constants(dict(enumerate(item.args))), _constants(item.keywords)]))

    # The entries of a dict follow the hash one by one, so that `may_match` can allow for new ones.
    entries = set()
    for node in statements:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            pairs = zip(node.value.keys, node.value.values, strict=True)
            entries |= {digest(_canonical([node.targets, *pair]))[:8] for pair in pairs}
        else:
            parts.add(digest(_canonical(node)))
    return "+".join([digest([first, sorted(parts)]), *sorted(entries)])


def may_match(source: str, other: str) -> bool:
    """Tell whether two source hashes can be of the same code, so that the samples must decide.

    They can if either is unknown, or if a dict has only gained or only lost entries, as a table of
    models or distributions does when a study grows.
    """
    ours, theirs = set(source.split("+")), set(other.split("+"))
    return ours <= theirs or theirs <= ours or NO_SOURCE in (source, other)


def name_of(function: Any) -> str:
    """Name a callable for a report."""
    inner = getattr(function, "func", function)
    return str(getattr(inner, "__name__", type(inner).__name__))


def reachable(start: object, *, library_objects: bool) -> Iterator[Any]:
    """Yield what functions can reach through their globals, closures and defaults.

    Of the user's modules and classes, only members that the code names are followed. The
    attributes of a library's objects are followed only with `library_objects`.
    """
    queue = deque([(start, 0)])
    seen: dict[int, object] = {}  # Holding each value keeps its id from being reused.
    named = {"__init__", "__post_init__", "__call__"}
    unnamed: dict[str, list[Any]] = defaultdict(list)
    while queue:
        item, depth = queue.popleft()
        if id(item) in seen or depth > _MAX_DEPTH:
            continue
        seen[id(item)] = item
        yield item

        # Members of modules and classes wait in `unnamed` until some function's code names them.
        if isinstance(item, FunctionType) and _is_own(item):
            named.update(name for code in _nested(item.__code__) for name in code.co_names)
            queue.extend((value, 0) for value in _inputs(item).values())
        elif isinstance(item, ModuleType | type):
            for space in filter(_is_own, getattr(item, "__mro__", [item])):
                for name, member in vars(space).items():
                    unnamed[name].append(member)
        else:
            held = _held(item, library_objects)
            queue.extend((value, depth + 1) for value in held if type(value) not in PLAIN)
        for name in named.intersection(unnamed):
            queue.extend((member, 0) for member in unnamed.pop(name))


def _held(item: Any, library_objects: bool) -> list[Any]:
    """List what a container, a wrapper or another object holds."""
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, Batched | cached_property):
        return [item.func]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    attributes = getattr(item, "__dict__", {})
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]
    if library_objects or _is_own(type(item)):
        return [type(item), *attributes.values()]
    return []


def _unwrapped(function: Any) -> Any:
    while isinstance(function, Batched | partial):
        function = function.func
    if isinstance(function, MethodType):
        return function.__func__
    return function


def module_hashes(names: Iterable[str]) -> dict[str, int]:
    """Return a checksum of the file of each imported module that is the user's own."""
    hashes = {}
    for name in names:
        module = sys.modules.get(name)
        if type(module) is ModuleType and not name.startswith("__") and _is_own(module):
            file = Path(vars(module).get("__file__") or "")
            if file.suffix == ".py" and file.is_file():
                hashes[name] = zlib.crc32(file.read_bytes())
    return hashes


def _is_own(item: FunctionType | ModuleType | type) -> bool:
    """Tell the user's code from Python's, an installed library's and ours."""
    if isinstance(item, FunctionType):
        space = item.__globals__
    elif isinstance(item, type):
        space = getattr(sys.modules.get(item.__module__), "__dict__", {})
    else:
        space = vars(item)
    name, place = space.get("__name__", ""), space.get("__file__") or ""
    if name == "__main__":
        return True
    if name.partition(".")[0] in ("neurobasis", *sys.builtin_module_names):
        return False
    installed = "site-packages" in place or "dist-packages" in place
    return not (installed or place.startswith(_STANDARD_LIBRARY))


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _inputs(function: FunctionType) -> dict[str, Any]:
    """Return a function's globals, closure and defaults by name, less those that it assigns."""
    code = function.__code__
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}

    values = {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    inputs = {name: values[name] for name in sorted(values.keys() - assigned)}

    # Defaults belong to the last parameters.
    parameters = reversed(code.co_varnames[: code.co_argcount])
    inputs.update(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    return inputs | (function.__kwdefaults__ or {})


def literals(function: FunctionType) -> list[Any]:
    """List the constants in the code of one of the user's functions, and its inputs."""
    if not _is_own(function):
        return []
    constants = [each for code in _nested(function.__code__) for each in code.co_consts]
    return [*constants, *_inputs(function).values()]


def _description(function: FunctionType) -> str:
    """Hash one function's syntax and constants, without its helpers."""
    inputs = _inputs(function).items()
    shown = {name: value for name, value in inputs if not _is_fetched(function, name, value)}
    return digest([_syntax(function), _constants(shown)])


def _is_fetched(function: FunctionType, name: str, value: Any) -> bool:
    """Tell a global's text that the script gets elsewhere, as from ``os.environ``.

    It may be a password, which anyone with the script could find from a hash by guessing.
    """
    if not isinstance(value, str) or function.__globals__.get(name) is not value:
        return False
    nodes = (node for each in _assignments(function.__code__, {name}) for node in ast.walk(each))
    return any(isinstance(node, ast.Call | ast.Subscript) for node in nodes)


def _settings_of(function: FunctionType) -> list[ast.stmt]:
    """Find the statements that assign a function's globals, or members like ``config.ALPHA``."""
    inputs = _inputs(function)
    code = function.__code__
    statements = _assignments(code, set(inputs).difference(code.co_varnames, code.co_freevars))
    attributes = {name for each in _nested(code) for name in each.co_names}
    for value in inputs.values():
        if isinstance(value, ModuleType) and _is_own(value):
            statements += _assignments(value, attributes)
    return statements


def _assignments(within: CodeType | ModuleType, names: set[str]) -> list[ast.stmt]:
    """Find a file's top-level statements that assign these names, or the names that they use."""
    found = []
    queue: list[tuple[Any, str]] = [(within, name) for name in names]
    for place, name in queue:  # The queue grows as it is read.
        for node in _top_level(_file_text(place)).get(name, ()):
            if isinstance(node, ast.ImportFrom):
                module = sys.modules.get(node.module or "")
                original = [each.name for each in node.names if (each.asname or each.name) == name]
                further = [(module, original[0])] if module and _is_own(module) else []
            else:
                found.append(node)
                local = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
                local |= _names(node, ast.Store)
                further = [(place, each) for each in _names(node, ast.Load) - local]
            queue += [each for each in further if each not in queue]
    return found


@lru_cache(maxsize=16)
def _top_level(source: str) -> dict[str, list[ast.stmt]]:
    """Index a file's top-level assignments and imports by name; a class's under its own name."""
    found: dict[str, list[ast.stmt]] = defaultdict(list)
    assignments = ast.Assign | ast.AnnAssign | ast.AugAssign
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            found[node.name] += [each for each in node.body if isinstance(each, assignments)]
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                found[each.asname or each.name].append(node)
        elif isinstance(node, assignments):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _names(target, ast.expr_context):
                    found[name].append(node)
    return found


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {e.id for e in ast.walk(node) if isinstance(e, ast.Name) and isinstance(e.ctx, use)}


def _file_text(within: CodeType | ModuleType) -> str:
    """Return the text of the file that holds some code, or nothing if there is none to parse."""
    try:
        source = "".join(inspect.findsource(within)[0])
        _definitions(source)
    except (OSError, TypeError, SyntaxError):
        return ""
    return source


def _constants(values: dict[Any, Any]) -> dict[Any, str]:
    """Keep numbers, text and tuples of them. Computed numbers lose the digits that may vary."""
    constants = {}
    for name, value in values.items():
        items = value if isinstance(value, tuple) else (value,)
        if all(isinstance(item, str | int | float) for item in items):
            constants[name] = repr([f"{x:.9g}" if isinstance(x, float) else str(x) for x in items])
    return constants


def _syntax(function: FunctionType) -> Any:
    """Return a function's syntax tree as nested lists, or None if its source cannot be found."""
    code = function.__code__
    candidates = _definitions(_file_text(code)).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:  # Lambdas on one line: take the innermost that holds all the code.
        spans = [
            ((line, column), (last_line, last_column))
            for line, last_line, column, last_column in code.co_positions()
            if last_column
        ]
        candidates = [node for node in candidates if all(_holds(node.body, *s) for s in spans)]
    if not candidates:
        return None
    return _canonical([candidates[-1].args, candidates[-1].body])


def _holds(node: Any, start: Any, stop: Any) -> bool:
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return bool(first <= start and stop <= last)


@lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], list[Any]]:
    """Index a file's functions by name and first line, outermost first."""
    found: dict[tuple[str, int], list[Any]] = defaultdict(list)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found[node.name, first_line].append(node)
    return found


def _canonical(node: Any) -> Any:
    """Write a tree alike in every Python: newer ones add empty fields and empty pieces of text."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.JoinedStr):
        return ["f", _canonical([v for v in node.values if getattr(v, "value", None) != ""])]
    if isinstance(node, ast.AST):
        fields = {
            name: _canonical(value)
            for name, value in ast.iter_fields(node)
            if value not in (None, []) and name not in _COSMETIC
        }
        return [type(node).__name__, fields]
    return ascii(node)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


class Summary(NamedTuple):
    """One part. `exact` hashes its size, its text and where its numbers are not finite."""

    exact: str
    mean: float
    sd: float
    #: A weighted sum of the centred values, which tells their order. Its scale is that of `sd`.
    projection: float

    @property
    def is_whole_number(self) -> bool:
        """Whether the part holds one whole number, as a flag or a count does."""
        return self.sd == 0 and self.mean.is_integer()

    @property
    def size(self) -> float:
        """How large the part's numbers are."""
        return abs(self.mean) + self.sd

    def distance(self, other: "Summary") -> float:
        """Return the largest difference between the numbers of two summaries."""
        return max(abs(a - b) for a, b in zip(self[1:], other[1:], strict=True))

    def agrees(self, other: "Summary", least_size: float) -> bool:
        """Tell whether two summaries differ by no more than rounding."""
        scale = max(self.size, least_size)
        return self.exact == other.exact and self.distance(other) <= _TOLERANCE * scale


Sketch: TypeAlias = dict[str, Summary]


def sketch(named: Mapping[str, Any]) -> Sketch:
    """Sum up arrays, tables, text, and containers and objects that hold them."""
    parts = defaultdict(list)
    for name, value in named.items():
        for path, leaf in _leaves(value, name, 0, set()):
            parts[path].append(leaf)
    return {path: _summary(leaves) for path, leaves in parts.items()}


def differing(first: Sketch, second: Sketch, least_size: float = 0) -> set[str]:
    """Name the parts that one sketch lacks, or in which the two disagree."""
    shared = first.keys() & second.keys()
    agreeing = {name for name in shared if first[name].agrees(second[name], least_size)}
    return (first.keys() | second.keys()) - agreeing


def unsteady(calls: list[Sketch]) -> set[str]:
    """Name the parts that do not repeat. It takes several calls to tell a clock from rounding."""
    clocks = creeping(calls) if len(calls) >= TUNING.most_calls else set()
    return clocks | {name for other in calls[1:] for name in differing(calls[0], other)}


def creeping(calls: list[Sketch]) -> set[str]:
    """Name the parts that rise from each call to the next by less than rounding, as a clock does.

    Rounding itself goes both ways. Such a part seems to repeat, but has another value a day later.
    """
    names = set(calls[0])
    for before, after in pairwise(calls):
        names -= differing(before, after)
        names = {name for name in names if after[name].mean > before[name].mean}
    return names


def _leaves(value: Any, path: str, depth: int, objects: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the arrays within a value, each with the name of its part."""
    items: list[tuple[Any, Any]]
    if isinstance(value, Mapping) or (hasattr(type(value), "columns") and hasattr(value, "items")):
        items = list(value.items())  # The entries of a dict, or the columns of a DataFrame.
    elif isinstance(value, list | tuple):
        if len(value) > _MOST_PARTS and set(map(type, value)) <= {float, int}:
            yield path, np.asarray(value)
            return
        if len(value) > _MOST_PARTS and set(map(type, value)) == {str}:
            yield path, np.asarray("\n".join(value))
            return
        items = list(enumerate(value))
    elif (array := _as_array(value)) is not None:
        if array.dtype.hasobject:
            yield from _leaves(array.ravel().tolist(), path, depth, objects)
        else:
            yield path, array
        return
    elif id(value) in objects:
        return
    else:
        objects.add(id(value))
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        items = [(name, getattr(value, name, None)) for name in names if name[0] != "_"]
    if depth < _MOST_NESTING:
        apart = len(items) <= _MOST_PARTS and depth < _MOST_LEVELS
        for key, item in items:
            inner = f"{path}[{key}]" if apart else path
            yield from _leaves(item, inner, depth + 1, objects)


def _as_array(value: Any) -> Any:
    if isinstance(value, numbers.Number | str | bytes) or hasattr(value, "__array__"):
        with suppress(TypeError, ValueError, RuntimeError):  # As from a tensor on a GPU.
            array = np.asarray(value)
            if array.ndim or not array.dtype.hasobject:
                return array
    return None


def _summary(leaves: list[Any]) -> Summary:
    exact = hashlib.sha256()
    pieces = [np.empty(0)]
    for leaf in leaves:
        exact.update(str(leaf.shape).encode())
        if leaf.size > _MOST_VALUES:
            leaf = leaf.flat[:: leaf.size // _MOST_VALUES + 1]
        if leaf.dtype.kind in "biuf":
            pieces.append(leaf.ravel())
        elif leaf.dtype.kind == "c":
            pieces += [leaf.real.ravel(), leaf.imag.ravel()]
        elif leaf.dtype.kind in "US":
            exact.update(ascii(leaf.tolist()).encode())
    values = np.concatenate(pieces, dtype=float)
    finite = np.isfinite(values)
    exact.update(np.packbits(finite).tobytes())
    values = values[finite]
    if not values.any():
        return Summary(exact.hexdigest()[:16], 0.0, 0.0, 0.0)

    # Work in units of the largest value, whose square might overflow.
    unit = float(np.abs(values).max())
    values /= unit
    mean = float(values.mean())
    values -= mean
    weights = np.cos(np.arange(len(values)))
    projection = float(values @ weights) / math.sqrt(len(values))
    sd = float(values.std())
    return Summary(exact.hexdigest()[:16], unit * mean, unit * sd, unit * projection)
