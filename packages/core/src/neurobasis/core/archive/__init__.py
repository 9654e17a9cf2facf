"""Saved results: a zip of JSON and ``.npy`` files, with no pickle.

A package makes a class storable by registering it under the entry-point group
``neurobasis.results``, and gives it ``save(path)`` by deriving from :class:`Saveable`. Its
:class:`StoredState` lets it change while older files keep opening.
"""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .codecs.python import StoredName
    from .container import ArchiveError
    from .saving import Saveable, load, save
    from .state import State, StoredState
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = ["ArchiveError", "Saveable", "State", "StoredName", "StoredState", "load", "save"]
