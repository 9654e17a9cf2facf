"""Designs: the cells of a study, and the identity of each."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

Cell: TypeAlias = dict[str, Any]

MAX_CELLS = 1_000_000
#: Columns that every table of results has.
RESERVED = ("replicate", "method", "status", "error", "warnings", "seconds")


def factorial(factors: Mapping[str, Any], where: Callable[..., bool] | None = None) -> list[Cell]:
    """List every combination of the factors' levels.

    Parameters
    ----------
    factors : dict
        The levels of each factor: numbers, text, None or tuples.
    where : callable, optional
        ``where(**cell)`` tells whether to keep a cell. By default all are kept.

    Returns
    -------
    list of dict
        The cells, with the last factor changing fastest.

    Examples
    --------
    >>> factorial({"n": [10, 50], "p": [5, 20]}, where=lambda n, p: p < n)
    [{'n': 10, 'p': 5}, {'n': 50, 'p': 5}, {'n': 50, 'p': 20}]
    """
    levels = [_levels(name, values) for name, values in factors.items()]
    if (count := math.prod(map(len, levels))) > MAX_CELLS:
        raise ValueError(f"design has {count:,} cells; the limit is {MAX_CELLS:,}. List fewer.")
    cells = (dict(zip(factors, values, strict=True)) for values in itertools.product(*levels))
    return [cell for cell in cells if where is None or where(**cell)]


def one_at_a_time(base: Mapping[str, Any], factors: Mapping[str, Any]) -> list[Cell]:
    """List the base cell, and the cells that differ from it in one factor.

    Parameters
    ----------
    base : dict
        One level of every factor.
    factors : dict
        The levels to try, for each factor that varies.

    Returns
    -------
    list of dict
        The cells, each once, beginning with the base.

    Examples
    --------
    >>> one_at_a_time({"n": 20, "sd": 1}, {"n": [20, 50], "sd": [2]})
    [{'n': 20, 'sd': 1}, {'n': 50, 'sd': 1}, {'n': 20, 'sd': 2}]
    """
    if unknown := [name for name in factors if name not in base]:
        raise ValueError(f"base has no value for the factor {unknown[0]!r}. Give it one.")
    cells = [plain_cell(base)]
    for name, values in factors.items():
        cells += [cells[0] | {name: level} for level in _levels(name, values)]
    return list({cell_key(cell): cell for cell in cells}.values())


def as_cells(design: Any) -> list[Cell]:
    """Check a design: None, levels by factor, a list of cells, or a DataFrame of cells."""
    if design is None or isinstance(design, Mapping):
        design = factorial(design or {})
    elif hasattr(type(design), "columns"):
        from neurobasis.core.tables import read_table

        design = read_table(design).to_dict("records")
    given = list(design) if isinstance(design, Iterable) else [design]
    if not all(isinstance(cell, Mapping) for cell in given):
        raise TypeError("design must be a dict of levels by factor, or a list of dicts.")
    if not given:
        raise ValueError("design has no cells. Give every factor at least one level.")
    names = list(given[0])
    for name in names:
        if not isinstance(name, str) or name in RESERVED:
            raise ValueError(f"A factor cannot be named {name!r}. Use text other than {RESERVED}.")
    cells: dict[str, Cell] = {}
    for each in given:
        if set(each) != set(names):
            raise ValueError(f"Every cell of design needs the factors {names}; found {list(each)}.")
        cell = plain_cell({name: each[name] for name in names})
        if cells.setdefault(cell_key(cell), cell) is not cell:
            raise ValueError(f"design lists the cell {cell} twice. Remove one.")
    return list(cells.values())


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """Accept one name, several or none."""
    if names is None:
        return []
    if isinstance(names, str):
        return [names]
    return list(names)


def plain_cell(cell: Mapping[str, Any]) -> Cell:
    """Turn NumPy scalars into Python's, and sequences into tuples."""
    return {name: _plain(name, value) for name, value in cell.items()}


def cell_key(cell: Mapping[str, Any]) -> str:
    """Hash a cell's values. The order of factors does not count, and 20 equals 20.0."""
    return digest({name: _canonical(value) for name, value in cell.items()})


def digest(value: object) -> str:
    """Hash JSON values, alike in every process and version."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def describe(cell: Mapping[str, Any]) -> str:
    """Write a cell for people."""
    return ", ".join(
        f"{name} = {f'{value:.6g}' if isinstance(value, float) else value}"
        for name, value in cell.items()
    )


def _levels(name: str, values: Any) -> list[Any]:
    single = isinstance(values, str | Mapping) or not isinstance(values, Iterable)
    return [_plain(name, value) for value in ([values] if single else values)]


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(_plain(name, item) for item in value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"The factor {name!r} has a level of type {type(value).__name__}. Levels seed the random "
        "streams, so they must be numbers, text, None or tuples: give it a name, and look that up "
        "in the generator."
    )


def _canonical(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
