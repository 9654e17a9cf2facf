"""scikit-learn's own cross-validation splitters, as their settings."""

import inspect
from typing import Any

from sklearn import model_selection

from . import Codec, exactly

_SPLITTERS = {
    name: cls
    for name, cls in vars(model_selection).items()
    if hasattr(cls, "get_n_splits") and not inspect.isabstract(cls)
}


def _split(splitter: Any) -> dict[str, Any]:
    # Repeated splitters keep the inner splitter's settings apart.
    known = getattr(splitter, "cvargs", {}) | vars(splitter)
    settings = {name: known[name] for name in inspect.signature(type(splitter)).parameters}
    return {"name": type(splitter).__name__, "settings": settings}


def _join(name: str, settings: dict[str, Any]) -> object:
    return _SPLITTERS[name](**settings)


CODECS = [Codec("sklearn.splitter", exactly(*_SPLITTERS.values()), _split, _join)]
