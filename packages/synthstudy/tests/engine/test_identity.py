"""What makes two runs the same experiment."""

import os
import runpy
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression
from toy_study import METHODS, assert_same, generate, mean, toy

from neurobasis.synthstudy import Study, batched, read_store
from neurobasis.synthstudy._engine.fingerprints import (
    NO_SOURCE,
    differing,
    may_match,
    sketch,
    source_hash,
)
from neurobasis.synthstudy._engine.store import Store

SOURCE = """
import functools
import numpy as np
ALPHA, calls, cache = 0.05, 0, {}
class Noise:
    def draw(self, rng): return rng.normal()
    def unused(self): return 7
noise = Noise()
@functools.cache
def helper(df): return f"{df:>{3}} {'df'!r}"
LAWS = {"a": lambda x: x + 1, "b": lambda x: [y for y in x]}
def sum(x): return 8
def method(x, rng, scale, shift=0):
    global calls
    calls += 1
    cache[calls] = helper(2)
    return LAWS["a"](x).sum() * scale + shift + noise.draw(rng) < ALPHA
f = functools.partial(method, scale=4)
"""


def loaded(source, path):
    path.write_text(source)
    return runpy.run_path(str(path), run_name=path.stem)["f"]


@pytest.mark.parametrize(
    "edit",
    [
        ("0.05", "0.01"),
        ("shift=0", "shift=1"),
        ("scale=4", "scale=5"),
        ("* scale", "/ scale"),
        ("normal", "random"),
        ("{3}", "{4}"),
        ("x + 1", "x + 2"),
        ("y for", "-y for"),
    ],
)
def test_the_source_includes_helpers_and_constants(edit, tmp_path):
    first = loaded(SOURCE, tmp_path / "a.py")
    assert source_hash(first) != source_hash(loaded(SOURCE.replace(*edit), tmp_path / "b.py"))


@pytest.mark.parametrize(
    "edit",
    [
        ("import numpy", "# a comment\n\nimport numpy"),
        ("    global", '    """A docstring."""\n    global'),
        ("method", "renamed"),
        ("(x, rng,", "(\n    x: float, rng,"),
        ("return 7", "return 9"),
        ("return 8", "return 9"),
    ],
)
def test_the_source_leaves_out_place_layout_and_use(edit, tmp_path):
    used = loaded(SOURCE.replace(*edit), tmp_path / "elsewhere.py")
    used(np.ones(2), np.random.default_rng(0))
    # The literal holds every version of Python to one hash.
    assert (
        source_hash(used)
        == source_hash(loaded(SOURCE, tmp_path / "a.py"))
        == "81e1aee17895f24ad8717e615a6a43fc+4dd7f52d+fafa86da"
    )


def test_lambdas_on_one_line_are_told_apart():
    first, other, same = (lambda x: x + 1), (lambda x: x + 2), (lambda x: x + 1)
    assert source_hash(first) == source_hash(same) != source_hash(other)


@dataclass
class Trial:
    values: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: x * 1e-200,
        lambda x: x * 1e200,
        lambda x: x * 1j,
        lambda x: x.tolist(),
        lambda x: ({"x": x, "size": 1e9}, None),
        lambda x: pd.DataFrame({"x": x, "id": "a"}),
        lambda x: np.where(x > 0, "a", "b"),
        lambda x: np.where(x > 0, x, np.nan),
        lambda x: sparse.csr_array(x[None]),
        Trial,
    ],
)
def test_sketches_see_order_and_scale_and_not_rounding(wrap):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    rounded = x * (1 + 1e-7 * rng.normal(size=100))
    first, same, *others = (sketch({"x": wrap(v)}) for v in (x, rounded, x[::-1], -x, x[1:]))
    assert not differing(first, same)
    assert all(differing(first, other) for other in others)


@pytest.fixture(params=["model", "environ", "argv", "dict"])
def hidden(request, monkeypatch):
    """A function that reads a value which its source does not show, and one that sets it."""
    model, state = LinearRegression(), {}

    def from_dict(key="level"):
        state[key] = state[key]
        return state[key]

    return {
        "model": (lambda: model.predict([[0]])[0], lambda v: model.fit([[0], [1]], [v, v])),
        "environ": (
            lambda: float(os.environ["LEVEL"]),
            lambda v: monkeypatch.setenv("LEVEL", str(v)),
        ),
        "argv": (
            lambda: float(sys.argv[1]),
            lambda v: monkeypatch.setattr(sys, "argv", ["", str(v)]),
        ),
        "dict": (from_dict, lambda v: state.update(level=v)),
    }[request.param]


def test_a_method_that_reads_another_value_is_never_mixed(hidden, tmp_path):
    read, set_to = hidden
    study = toy({"mean": mean, "m": lambda x: {"b": read() + x.mean()}})
    set_to(4)
    first = study.run(5, 0, store=tmp_path)
    set_to(0)
    with pytest.raises(ValueError, match=r"'m' has the same source, yet gives another b"):
        study.run(10, store=tmp_path)
    assert_same(read_store(tmp_path), first)
    for _ in range(2):
        found = study.run(10, store=tmp_path, rerun_changed=True)
    assert_same(found, study.run(10, 0))
    assert found.plan.post_hoc[1:] == ("method m changed (earlier rows: revision 1)",)
    assert_same(read_store(tmp_path, revision=1), first)


@pytest.mark.parametrize("where", ["data", "truth"])
def test_data_that_read_another_value_are_refused(hidden, where, tmp_path):
    read, set_to = hidden
    study = Study(
        lambda rng, n: generate(rng, n, read() * (n == 5 and where == "data")),
        {"constant": lambda x: 1},
        {"n": [5, 20]},
        truth=lambda x, n: read() * (where == "truth"),
    )
    set_to(4)
    study.run(5, 0, store=tmp_path)
    set_to(0)
    with pytest.raises(ValueError, match="the generator or the truth gives another"):
        study.run(10, store=tmp_path, rerun_changed=True)


def test_shards_in_their_own_stores_are_compared(hidden, tmp_path):
    read, set_to = hidden
    study = toy({"m": lambda x: {"b": read() + x.mean(), "clock": time.perf_counter_ns() % 10**6}})
    for name, level, part in [("a", 4, range(5)), ("b", 0, range(5, 9)), ("c", 4, range(5, 9))]:
        set_to(level)
        study.run(9, 0, store=tmp_path / name, replicates=part)
    assert len(read_store(tmp_path / "a", tmp_path / "c").table) == 18
    with pytest.raises(ValueError, match="the method 'm' gave another b"):
        read_store(tmp_path / "a", tmp_path / "b")


def test_the_check_costs_one_replicate_a_method_and_a_few_data_sets(tmp_path):
    calls = []
    methods = {name: lambda x: calls.append("method") or mean(x) for name in "abc"}
    study = Study(
        lambda rng, n: calls.append("data") or generate(rng, n), methods, {"n": range(2, 30)}
    )
    study.run(3, 0, store=tmp_path)
    calls.clear()
    study.run(3, store=tmp_path)
    assert (calls.count("method"), calls.count("data")) == (3, 5)
    assert Store(tmp_path).revision == 1


@pytest.mark.parametrize("changed", "abcd")
@pytest.mark.parametrize("first_levels", ["abcd", "a"])
def test_a_setting_that_one_named_level_looks_up_is_noticed(changed, first_levels, tmp_path):
    scales = dict.fromkeys("abcd", 1.0)

    def study(levels):
        design = {"n": [5, 6, 7], "law": list(levels)}
        return Study(lambda rng, n, law: scales[law] * generate(rng, n), {"mean": mean}, design)

    study(first_levels).run(2, 0, store=tmp_path)
    study("abcd").run(2, store=tmp_path)
    scales[changed] = 2.0
    with pytest.raises(ValueError, match=f"gives another data.*law = {changed}"):
        study("abcd").run(4, store=tmp_path)


def test_a_count_that_repeats_does_not_vouch_for_an_unseeded_estimate(tmp_path):
    model = {"level": 4.0}
    jitter = iter(np.linspace(0, 1e-2, 100))
    study = toy({"m": lambda x: {"b": model["level"] + next(jitter), "df": len(x) - 1}}, [5])
    study.run(2, 0, store=tmp_path)
    study.run(3, store=tmp_path)
    model["level"] = 0.01
    with pytest.raises(ValueError, match="same source, yet gives another b"):
        study.run(4, store=tmp_path)


def test_timings_rounding_batches_and_failures_are_no_change(tmp_path):
    machine = {"rounding": 1.0, "ticks": 0}

    def timed(x):
        machine["ticks"] += 1
        return {"b": x.mean() * machine["rounding"], "elapsed": machine["ticks"]}

    methods = {
        "timed": timed,
        "batched": batched(lambda x: {"b": x.mean(axis=1)}),
        "first fails": lambda x, replicate: {"b": x.mean() + 1 / replicate},
        "always fails": lambda x: 1 / 0,
    }
    first = toy(methods).run(4, 0, store=tmp_path)
    machine["rounding"] += 1e-7
    for _ in range(2):
        found = toy(methods).run(8, store=tmp_path)
    assert found.plan.post_hoc == ("replicates 4 to 7",)
    assert_same(found.table.query("replicate < 4"), first)


def test_a_method_that_never_repeats_is_held_to_its_noise(tmp_path, caplog):
    state = {"level": 4, "calls": 0}

    def unseeded(x):
        state["calls"] += 1
        return state["level"] + 0.01 * np.sin(state["calls"])

    toy({"m": unseeded}).run(4, 0, store=tmp_path)
    toy({"m": unseeded}).run(6, store=tmp_path)
    assert "gives another estimate in each call" in caplog.text
    state["level"] = 0
    with pytest.raises(ValueError, match="same source"):
        toy({"m": unseeded}).run(8, store=tmp_path)


def test_a_method_that_now_fails_keeps_its_rows_and_one_that_now_works_is_run(tmp_path):
    library = {}
    study = toy({"m": lambda x: library["mean"](x)})
    assert len(study.run(3, 0, store=tmp_path).failures) == 6
    library["mean"] = np.mean
    assert study.run(3, store=tmp_path).failures.empty
    library.clear()
    with pytest.raises(ValueError, match="or fails"):
        study.run(5, store=tmp_path)
    assert read_store(tmp_path).failures.empty


def test_functions_without_source_are_known_by_their_results(tmp_path):
    def study(factor, shift):
        draw = eval(f"lambda rng: rng.normal() + {shift}", {})
        assert source_hash(draw) == NO_SOURCE
        return Study(draw, {"m": eval(f"lambda x: {factor} * x", {})})

    study(2, 0).run(3, 0, store=tmp_path)
    assert len(study(2, 0).run(5, store=tmp_path).plan.post_hoc) == 1
    assert_same(study(3, 0).run(5, store=tmp_path), study(3, 0).run(5, 0))
    with pytest.raises(ValueError, match="generator or the truth"):
        study(3, 1).run(5, store=tmp_path)


def test_an_edited_method_runs_alone_and_undoing_the_edit_restores_its_rows(tmp_path):
    calls = []

    def other(x):
        calls.append(1)
        return mean(x)

    original = toy({"other": other, "m": mean})
    # The edit does not show in the replicate that is checked.
    edited = toy({"other": other, "m": lambda x: mean(x + (len(x) == 5))})
    first, expected = original.run(10, 0, store=tmp_path / "run"), edited.run(10, 0)
    calls.clear()
    found = edited.run(10, store=tmp_path / "run")
    assert len(calls) == 1
    assert_same(found, expected)
    assert_same(read_store(tmp_path / "run"), expected)
    assert_same(read_store(tmp_path / "run", revision=1), first)
    found.report(tmp_path / "report.md")
    assert "method m changed" in (tmp_path / "report.md").read_text(encoding="utf-8")
    pd.testing.assert_frame_equal(original.run(10, store=tmp_path / "run").table, first.table)


def test_dropping_a_method_and_changing_the_analysis_are_recorded(tmp_path):
    first = toy(comparator="mean").run(5, 0, store=tmp_path)
    found = toy({"mean": mean}, comparator="mean", aims="Why?").run(5, store=tmp_path)
    assert found.plan.post_hoc == ("method subsample dropped", "aims changed")
    assert_same(read_store(tmp_path), first.table.query("method == 'mean'"))
    again = toy(comparator="subsample").run(5, store=tmp_path)
    pd.testing.assert_frame_equal(again.table, first.table)
    assert again.compare("b")["post_hoc"].all()


def test_the_version_in_a_refusal_resumes_the_store_and_is_needed_once(tmp_path):
    def refactored(truth=0.0, **settings):
        return Study(
            lambda rng, n: generate(rng, n), METHODS, {"n": [5, 20]}, truth={"b": truth}, **settings
        )

    declared = toy().run(3, 0, store=tmp_path).plan
    for version in (None, "2"):
        with pytest.raises(ValueError, match=r"generator .* differs") as refusal:
            refactored(version=version).run(6, store=tmp_path)
    label = str(refusal.value).split("'")[-2]
    with pytest.raises(ValueError, match="truth differs"):
        refactored(1.0, version=label).run(6, store=tmp_path)
    refactored(version=label).run(6, store=tmp_path)
    found = refactored().run(9, store=tmp_path)
    assert_same(found, toy().run(9, 0))
    assert found.plan.hash == declared.hash


def race(monkeypatch, *jobs):
    """Run jobs that all find the store new, and all try to create it at once."""
    barrier, revise = threading.Barrier(len(jobs), timeout=60), Store.revise

    def together(store, record):
        if not store.exists:
            barrier.wait()
        return revise(store, record)

    monkeypatch.setattr(Store, "revise", together)
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(job) for job in jobs]
    return [future.exception() or future.result() for future in futures]


def reading(settings):
    return toy({"m": lambda x: x.mean() + settings["level"]})


@pytest.mark.parametrize(
    ("first", "second", "seed"),
    [
        (toy(), toy(), 1),
        (toy(), toy(levels=[5, 21]), 0),
        (toy(), toy(METHODS | {"mean": np.median}), 0),
        (reading({"level": 4}), reading({"level": 0}), 0),
    ],
)
def test_of_two_plans_for_a_new_store_one_wins(first, second, seed, tmp_path, monkeypatch):
    outcomes = race(
        monkeypatch,
        lambda: first.run(20, 0, store=tmp_path),
        lambda: second.run(20, seed, store=tmp_path),
    )
    (refusal,) = [each for each in outcomes if isinstance(each, ValueError)]
    assert "another plan" in str(refusal)
    expected = second.run(20, seed) if refusal is outcomes[0] else first.run(20, 0)
    assert_same(read_store(tmp_path), expected)


def test_array_jobs_share_a_new_store_and_its_seed(tmp_path, monkeypatch):
    ranges = [range(start, start + 10) for start in (0, 10, 20)]
    race(monkeypatch, *(lambda r=r: toy().run(30, store=tmp_path, replicates=r) for r in ranges))
    found = read_store(tmp_path)
    assert_same(found, toy().run(30, found.plan.seed))


def test_a_job_stops_when_a_later_one_replaces_its_method(tmp_path):
    later = toy({"m": np.median}, [5])

    def overtaken(x, replicate):
        if replicate == 3:
            later.run(5, store=tmp_path)
        return x.mean()

    with pytest.raises(ValueError, match="a later job has changed the method 'm'"):
        toy({"m": overtaken}, [5]).run(5, 0, store=tmp_path)
    assert_same(read_store(tmp_path), later.run(5, 0))


SETTINGS = """
from dataclasses import dataclass
BASE = 0.05
LEVELS = {"alpha": BASE}
LEVELS["power"] = 0.8
LIMIT = 3
@dataclass
class Options:
    shift: float = 0.25
OPTIONS = Options()
UNUSED = [1]
"""
USES = "x * LEVELS['alpha'] * LEVELS['power'] + OPTIONS.shift < LIMIT"
LAYOUTS = {
    "same file": f"{{settings}}\nf = lambda x: {USES}",
    "names": f"from settings import LEVELS, OPTIONS, LIMIT\nf = lambda x: {USES}",
    "module": "import settings as s\nf = lambda x: "
    + USES.replace("LEV", "s.LEV").replace("OPT", "s.OPT").replace("LIM", "s.LIM"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edited_setting_counts_though_a_boolean_would_hide_it(layout, tmp_path, monkeypatch):
    def hashed(old, new):
        folder = tmp_path / f"{old}-{new}"
        folder.mkdir()
        text = SETTINGS.replace(old, new)
        (folder / "settings.py").write_text(text)
        monkeypatch.syspath_prepend(folder)
        try:
            return source_hash(loaded(LAYOUTS[layout].format(settings=text), folder / "study.py"))
        finally:
            sys.modules.pop("settings", None)

    first = hashed("0.05", "0.05")
    assert hashed("[1]", "[2]") == first
    for edit in [("0.05", "0.01"), ("0.8", "0.9"), ("0.25", "0.5"), ("= 3", "= 4")]:
        assert not may_match(hashed(*edit), first)


def test_a_table_of_models_may_grow_and_an_edited_entry_is_noticed(tmp_path):
    def run(scales, shifts):
        file = tmp_path / f"study{len(list(tmp_path.iterdir()))}.py"
        source = f"""
from functools import partial
from neurobasis.synthstudy import Study
SCALES = {scales}
SHIFTS = {shifts}
def fit(x, name): return x + SHIFTS[name] > 100
methods = {{name: partial(fit, name=name) for name in SHIFTS}}
f = Study(lambda rng, n: SCALES[n] * rng.normal(), methods, {{"n": list(SCALES)}})
"""
        return loaded(source, file).run(2, 0, store=tmp_path / "run").plan.post_hoc

    scales = dict.fromkeys(range(9), 1)
    run(scales, {"a": 0})
    assert run(scales | {9: 1}, {"a": 0, "b": 1}) == ("cell n = 9", "method b")
    assert "method a changed" in run(scales | {9: 1}, {"a": 2, "b": 1})[2]
    with pytest.raises(ValueError, match="generator"):
        run(scales | {9: 1, 1: 5}, {"a": 2, "b": 1})
