"""Changes that neither the source nor one sample shows."""

import itertools
import os
import runpy
import sys
import time
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from toy_study import assert_same, mean, toy

from neurobasis.synthstudy import Study, batched, read_store
from neurobasis.synthstudy._engine import audit
from neurobasis.synthstudy._engine.store import Store
from neurobasis.synthstudy._engine.surroundings import _masked


@pytest.fixture(params=["file", "pieces", "array", "table", "dict", "environ", "library"])
def hidden(request, tmp_path, monkeypatch):
    """A function that reads a value, one that sets it, and the refusal's word for its place."""
    file, array, settings = tmp_path / "data" / "site2.txt", np.zeros(10**5), {}
    table = pd.DataFrame({"id": ["a", "b"], "x": 0.0})
    library = types.ModuleType("library")
    library.__file__ = "site-packages/library.py"
    file.parent.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    root = str(tmp_path)

    def from_pieces(site=2):
        return float(Path(root, "data", f"site{site}.txt").read_text())

    def install(value):
        library.level = value
        (tmp_path / f"library-{value}.dist-info").mkdir(exist_ok=True)

    def write(value):
        file.write_text(str(value))

    def fill(value):
        table.loc[1, "x"] = value

    return {
        "file": (lambda: float(file.read_text()), write, "files"),
        "pieces": (from_pieces, write, "files"),
        "array": (lambda: array[77], lambda v: array.put(77, v), "arrays"),
        "table": (lambda: table["x"].iloc[1], fill, "tables"),
        "dict": (lambda: settings["level"], lambda v: settings.update(level=v), "settings"),
        "environ": (
            lambda: float(os.environ["LEVEL"]),
            lambda v: monkeypatch.setenv("LEVEL", str(v)),
            "environment",
        ),
        "library": (lambda: library.level, install, "libraries"),
    }[request.param]


@pytest.mark.parametrize("where", ["method", "generator"])
def test_a_change_in_a_few_rows_is_never_mixed(hidden, where, tmp_path):
    read, set_to, place = hidden
    methods = {"mean": mean, "test": lambda x: {"reject": x.mean() > 0.5}}
    if where == "method":
        methods["test"] = lambda x: {"reject": x.mean() > (read() / 100 if len(x) == 5 else 0.5)}
        study = toy(methods)
    else:
        study = Study(lambda rng: rng.normal(size=5) + (rng.random() < 0.1) * read(), methods)
    store = tmp_path / "run"
    set_to(50)
    first = study.run(40, 0, store=store)
    set_to(100)
    for n_replicates in (40, 50):
        with pytest.raises(ValueError, match=f"same source, yet gives another .*{place}"):
            study.run(n_replicates, store=store)
    assert_same(read_store(store), first)
    assert_same(study.run(50, store=store, rerun_changed=True), study.run(50, 0))


def test_a_change_that_alters_no_row_is_audited_once_and_keeps_the_rows(tmp_path):
    settings, calls, coin = {"unused": 1}, itertools.count(), np.random.default_rng(1).random(999)

    def awkward(x, replicate):
        if replicate == 3:
            raise ArithmeticError
        labelled = pd.Series(x, list("abcde")).sample(1 + replicate % 4, random_state=replicate)
        unseeded = coin[next(calls)] < 0.3
        return {"b": labelled, "k": len(settings), "clock": time.perf_counter(), "coin": unseeded}

    study = toy({"m": awkward}, [5])
    first = study.run(30, 0, store=tmp_path)
    settings["unused"] = 2
    counts = [next(calls)]
    for _ in range(2):
        found = study.run(30, store=tmp_path)
        counts.append(next(calls))
    audited, resumed = np.diff(counts)
    assert audited > 29 > resumed
    pd.testing.assert_frame_equal(found.table, first.table)


def test_vouching_once_accepts_the_change(tmp_path):
    limits = {5: 0.5, 20: 0.5}
    methods = {"test": lambda x: {"reject": x.mean() > limits[len(x)]}}
    label = toy(methods).run(40, 0, store=tmp_path).plan.code_label
    limits[5] = 1
    toy(methods, version=label).run(40, store=tmp_path)
    assert not toy(methods).run(40, store=tmp_path).plan.post_hoc


@pytest.mark.parametrize("store", [None, "run"])
def test_the_versions_of_the_methods_libraries_are_recorded(store, tmp_path, monkeypatch):
    library = types.ModuleType("library")
    library.__version__ = "3.1"
    monkeypatch.setitem(sys.modules, "library", library)
    study = toy({"m": lambda x: library and mean(x)})
    assert study.run(2, 0, store=store and tmp_path / store).software[0]["library"] == "3.1"


def test_a_slow_audit_stops_at_a_share_of_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "TUNING", replace(audit.TUNING, audit_seconds=-1))
    settings, calls = {"unused": 1}, []
    study = toy({"m": lambda x: calls.append(len(settings)) or mean(x)})
    study.run(100, 0, store=tmp_path)
    settings["unused"] = 2
    calls.clear()
    study.run(100, store=tmp_path)
    assert len(calls) == 1 + 11  # The sample, and just over 5% of 200 rows.


def test_rounding_that_depends_on_the_batch_is_no_change(tmp_path, monkeypatch):
    @batched
    def solve(x):
        rounding = 1e-16 * len(x)
        return {"b": x.mean(axis=1) + rounding, "residual": np.full(len(x), rounding)}

    study = toy({"m": solve}, [5])
    study.run(30, 0, store=tmp_path / "run")
    (tmp_path / "library-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert len(study.run(40, store=tmp_path / "run").table) == 40


def test_rounding_of_a_value_near_zero_is_no_change(tmp_path):
    rounding = [0.0]
    study = toy({"m": lambda x, replicate: {"b": (replicate != 7) + rounding[0]}}, [5])
    study.run(30, 0, store=tmp_path)
    rounding[0] = 1e-9
    assert len(study.run(30, store=tmp_path).table) == 30


def test_a_store_cannot_confirm_a_guess_at_a_password(tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\n"
        "PASSWORD = os.environ['DATABASE']\n"
        "login = {'password': PASSWORD}\n"
        "def method(x): return {'b': x.mean() * bool(PASSWORD and login and os.getenv('DATABASE'))}"
    )
    twins = (f"guess{n}" for n in itertools.count() if _masked(f"guess{n}") == _masked("right"))
    records = []
    for password in ("right", next(twins)):
        monkeypatch.setenv("DATABASE", password)
        method = runpy.run_path(str(script))["method"]
        toy({"m": method}).run(2, 0, store=tmp_path / password)
        records.append(Store(tmp_path / password).record.as_json())
    assert records[0] == records[1]
    assert len({_masked(f"guess{n}") for n in range(5000)}) == 256


@pytest.mark.parametrize("outputs", [mean, lambda x: {"reject": x.mean() > 0}])
def test_a_timestamp_is_no_change_and_hides_none(outputs, tmp_path, monkeypatch):
    """It seems to repeat, as it moves by less than rounding between calls."""
    ticks = itertools.count()

    def stamped(x):
        now = 1.8e9 + 86_400 * int(os.environ["DAY"]) + next(ticks) / 1000
        return {"finished": now, **outputs(x + int(os.environ["SHIFT"]))}

    def run(day, shift, store, **options):
        monkeypatch.setenv("DAY", str(day))
        monkeypatch.setenv("SHIFT", str(shift))
        return toy({"m": stamped}, [5]).run(20, 0, store=tmp_path / store, **options)

    first = run(0, 0, "whole")
    pd.testing.assert_frame_equal(run(1, 0, "whole").table, first.table)
    with pytest.raises(ValueError, match=r"same source, yet gives another (b|reject)"):
        run(2, 1, "whole")

    run(0, 0, "a", replicates=range(10))
    run(1, 0, "b", replicates=range(10, 20))
    assert len(read_store(tmp_path / "a", tmp_path / "b").table) == 20
