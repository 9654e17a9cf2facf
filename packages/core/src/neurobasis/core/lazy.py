"""Public names that are imported on first use, so that importing a package costs nothing."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

__all__ = ["lazy_exports"]


def lazy_exports(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Make a package's ``if TYPE_CHECKING:`` imports happen on first use.

    The imports are stated once, where editors and type checkers see them. An ``__init__.py``
    looks like this::

        from typing import TYPE_CHECKING

        from neurobasis.core.lazy import lazy_exports

        if TYPE_CHECKING:
            from . import plots
            from .estimator import TFA
        else:
            __getattr__, __dir__ = lazy_exports(__name__)

        __all__ = ["TFA", "plots"]

    Parameters
    ----------
    package : str
        The package's ``__name__``.

    Returns
    -------
    __getattr__, __dir__ : callable
        The module-level hooks of PEP 562.
    """
    module = sys.modules[package]
    origins = _declared_imports(Path(str(module.__file__)))
    for name, (origin, _) in origins.items():
        if origin in (f".{name}", f"{package}.{name}"):
            raise ImportError(
                f"{package}.{name} is both a module and a name that it defines, and importing "
                "the module would hide the name. Rename the module."
            )

    def get(name: str) -> object:
        if name not in origins:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        origin, attribute = origins[name]
        if origin in (".", package):
            value: object = import_module(f".{attribute}", package)
        else:
            value = getattr(import_module(origin, package), attribute)
        setattr(module, name, value)
        return value

    def names() -> list[str]:
        return sorted({*vars(module), *origins})

    return get, names


def _declared_imports(source: Path) -> dict[str, tuple[str, str]]:
    """Map each name imported under ``if TYPE_CHECKING:`` to its module and its name there."""
    return {
        alias.asname or alias.name: ("." * line.level + (line.module or ""), alias.name)
        for block in ast.parse(source.read_bytes()).body
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING")
        for line in block.body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }
