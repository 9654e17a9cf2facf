import importlib
import sys

import pytest

from neurobasis.core.archive import state

SOURCE = """
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from sklearn.base import BaseEstimator

from neurobasis.core import Saveable
from neurobasis.core.archive import StoredState

@dataclass(frozen=True)
class Result(Saveable):
    value: object
    label: str = "first"

@dataclass(frozen=True, slots=True)
class Kernel(Saveable):
    width: float

    def __call__(self, lags):
        return lags / self.width

class Model(Saveable, BaseEstimator):
    def __init__(self, scale=1.0):
        self.scale = scale

    def fit(self, X):
        self.mean_ = X.mean(axis=0)
        self._n = len(X)
        return self

    @cached_property
    def scaled_(self):
        return self.scale * self.mean_

def rename_and_shift(state):
    state["shift"] = 0.0
    if "mean_" in state:
        state["center_"] = state.pop("mean_")

def add_spread(state):
    if "center_" in state:
        state["spread_"] = 0 * state["center_"] + 1

class Evolved(Saveable, BaseEstimator):
    '''What Model becomes in two later releases.'''

    _stored_state = StoredState(
        fitted={"center_": "features", "spread_": "features", "_n": int},
        optional={"names_": list},
        upgrades=[rename_and_shift, add_spread],
    )

    def __init__(self, scale=1.0, shift=1.0):
        self.scale = scale
        self.shift = shift

    def fit(self, X):
        self.center_, self.spread_, self._n = X.mean(axis=0), X.std(axis=0), len(X)
        return self

class Downstream(Evolved):
    def __init__(self, colour="red"):
        super().__init__()
        self._colour = colour

class Pair(NamedTuple):
    train: object
    test: object

class Status(Enum):
    DONE = "done"

class Unregistered(Kernel):
    pass
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """An installed package that registers its results."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "toy_results.py").write_text(SOURCE)
    info = folder / "toy_results-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: toy-results\nVersion: 1.0\n")
    names = ["Result", "Kernel", "Model", "Evolved", "Downstream", "Pair", "Status"]
    points = "".join(f"toy.{name} = toy_results:{name}\n" for name in names)
    (info / "entry_points.txt").write_text(f"[neurobasis.results]\n{points}")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        state._entry_points.cache_clear()
        yield importlib.import_module("toy_results")
    del sys.modules["toy_results"]
    state._entry_points.cache_clear()


@pytest.fixture
def reloaded(tmp_path):
    from neurobasis.core.archive import load, save

    def round_trip(value):
        save(value, tmp_path / "value.zip")
        return load(tmp_path / "value.zip")

    return round_trip
