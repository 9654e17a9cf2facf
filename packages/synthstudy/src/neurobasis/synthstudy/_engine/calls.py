"""Calling the user's functions: batches, private copies of the data, outputs and warnings."""

import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from neurobasis.core.checks import check_integer

from .blocks import SCALARS, Labelled

_IMMUTABLE = SCALARS | {type(None)}
_EXTRAS = ("rng", "cell", "replicate")


@dataclass(frozen=True)
class Batched:
    """A function that handles several replicates in one call."""

    func: Callable[..., Any]
    size: int


def batched(function: Callable[..., Any], size: int = 256) -> Batched:
    """Mark a generator or a method as taking up to `size` replicates at once.

    A batched generator gets a list of random generators, one for each replicate. A batched method
    gets the data sets stacked along a new first axis (within tuples and dicts). Both return arrays
    whose first axis is the replicate. A batch that raises or warns is run again one replicate at a
    time, on the same data, so that only the rows concerned are marked.

    Parameters
    ----------
    function : callable
        The generator or the method.
    size : int, default 256
        The most replicates in one call.

    Returns
    -------
    object
        What to give to :class:`Study` in place of the function.

    Examples
    --------
    >>> method = batched(lambda samples: {"b": samples.mean(axis=1)})
    """
    if not callable(function):
        raise TypeError(f"function must be callable; found {type(function).__name__}.")
    return Batched(function, check_integer("size", size, minimum=1))


def extras_wanted(function: Any, factors: Iterable[str]) -> tuple[str, ...]:
    """Find the factors that a method names after its data, and ``rng``, ``cell`` and ``replicate``.

    A factor's level replaces a default, but not a value that ``functools.partial`` has bound.
    """
    function = function.func if isinstance(function, Batched) else function
    free = set(factors) - set(function.keywords if isinstance(function, partial) else ())
    return tuple(
        each.name
        for each in _later_parameters(function) or ()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.name in free or (each.name in _EXTRAS and _has_no_value(each)))
    )


def factors_taken(function: Any, factors: Iterable[str]) -> tuple[str, ...]:
    """Find the factors that a generator or a truth accepts after its first argument."""
    parameters = _later_parameters(function.func if isinstance(function, Batched) else function)
    if parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters):
        return tuple(factors)
    return tuple(name for name in factors if name in {each.name for each in parameters})


def _later_parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # Some built-in functions have no signature.
        return None


def _has_no_value(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty or parameter.default is None


def private_copy(data: Any) -> Any:
    """Copy a data set, so that no method can change what another sees."""
    kind = type(data)
    if kind is np.ndarray and not data.dtype.hasobject:
        return data.copy(order="K") if data.flags.writeable else data
    if kind in _IMMUTABLE:
        return data
    if kind is tuple or kind is list:
        return kind([private_copy(item) for item in data])
    if kind is dict:
        return {name: private_copy(item) for name, item in data.items()}
    return copy.deepcopy(data)


def stack(items: Sequence[Any]) -> Any:
    """Join data sets along a new first axis. What is no array or number becomes a list."""
    first = items[0]
    if isinstance(first, Mapping):
        return {name: stack([item[name] for item in items]) for name in first}
    if isinstance(first, tuple):
        return _like(first, [stack(parts) for parts in zip(*items, strict=True)])
    if isinstance(first, np.ndarray | np.generic | float | int):
        return np.array(items)
    return [private_copy(item) for item in items]


def unstack(batch: Any, count: int) -> list[Any]:
    """Split what a batched function returned into its replicates."""
    if isinstance(batch, Mapping | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        rows = zip(*(unstack(part, count) for part in parts), strict=True)
        if isinstance(batch, tuple):
            return [_like(batch, row) for row in rows]
        return [dict(zip(batch, row, strict=True)) for row in rows] or [{}] * count
    if isinstance(batch, Labelled) and len(batch.labels) > 1:
        return [Labelled(row, batch.labels[1:]) for row in unstack(batch.values, count)]
    if not isinstance(batch, list) and np.shape(batch)[:1] == (count,):
        return list(np.asarray(batch))
    if isinstance(batch, list) and len(batch) == count:
        return batch
    raise ValueError(f"a batched function must return one entry for each of {count} replicates")


def _like(template: tuple[Any, ...], parts: Sequence[Any]) -> tuple[Any, ...]:
    return type(template)(*parts) if hasattr(template, "_fields") else tuple(parts)


# The warning filters belong to the process, and the blocks of threaded workers overlap without
# nesting. So the first block in installs one hook, which sorts warnings by thread.
_lock = threading.Lock()
_logs: dict[int, list[list[str]]] = {}
_installed = ExitStack()


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yield a list that receives every warning of this thread."""
    thread = threading.get_ident()
    log: list[str] = []
    with _lock:
        if not _logs:
            _installed.enter_context(warnings.catch_warnings())
            warnings.simplefilter("always")
            warnings.showwarning = _recorder(warnings.showwarning)
        _logs.setdefault(thread, []).append(log)
    try:
        yield log
    finally:
        with _lock:
            _logs[thread].pop()
            if not _logs[thread]:
                del _logs[thread]
            if not _logs:
                _installed.close()


def _recorder(show: Callable[..., None]) -> Callable[..., None]:
    def record(message: object, category: type, *rest: Any, **more: Any) -> None:
        if logs := _logs.get(threading.get_ident()):
            logs[-1].append(f"{category.__name__}: {message}")
        else:
            show(message, category, *rest, **more)

    return record
