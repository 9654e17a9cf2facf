"""Methods that hang or kill their process."""

import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import joblib
import pytest
from joblib.externals.loky import get_reusable_executor

from neurobasis.synthstudy import Study, batched, read_store


def troubled_study(log):
    def troubled(x, replicate):
        with Path(log).open("a") as file:
            file.write(f"{replicate}\n")
        if replicate == 3:
            time.sleep(60)
        if replicate == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return x[0]

    return Study(lambda rng: rng.normal(size=2), {"sound": lambda x: x[0], "troubled": troubled})


def test_a_hang_or_a_crash_costs_one_row_and_a_resume_does_not_trip(tmp_path):
    study = troubled_study(str(tmp_path / "calls"))
    results = study.run(12, 0, store=tmp_path / "run", timeout=1)
    lost = results.failures
    assert lost[["replicate", "method", "status"]].to_numpy().tolist() == [
        [3, "troubled", "timeout"],
        [5, "troubled", "crashed"],
    ]
    assert "within 1 seconds" in lost["error"].iloc[0]
    assert "SIGTERM" in lost["error"].iloc[1]
    assert 1 <= lost["seconds"].iloc[0] < 30
    sound, troubled = (results.array("estimate", name) for name in study.methods)
    assert (sound != troubled).nonzero()[0].tolist() == [3, 5]

    assert len(study.run(14, 0, store=tmp_path / "run").failures) == 2
    calls = (tmp_path / "calls").read_text().split()
    assert (calls.count("3"), calls.count("5")) == (1, 1)


def test_a_method_that_always_dies_is_not_called_to_check_the_store(tmp_path):
    study = Study(lambda rng: 0.0, {"m": lambda x: sys.exit(3)})
    study.run(1, 0, store=tmp_path, timeout=60)
    study.run(1, 0, store=tmp_path)
    assert read_store(tmp_path).table["status"].tolist() == ["crashed"]


def test_a_batch_that_dies_loses_one_replicate_on_dask():
    distributed = pytest.importorskip("distributed")

    def method(x, replicate):
        return os._exit(1) if 2 in replicate else x

    study = Study(lambda rng: rng.normal(), {"m": batched(method, 4)})
    settings = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(**settings), joblib.parallel_config(backend="dask"):
        table = study.run(6, 0, n_jobs=-1, timeout=60).table
    assert table["status"].tolist() == ["ok", "ok", "crashed", "ok", "ok", "ok"]


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_a_timeout_must_be_positive(timeout):
    with pytest.raises(ValueError, match="timeout"):
        Study(lambda rng: 0.0, {"m": float}).run(1, timeout=timeout)


HANGING = """
import os, sys, time
from neurobasis.synthstudy import Study

def hang(x):
    os.write(1, f"{os.getpid()} {os.getppid()}\\n".encode())  # One write, or two workers mix.
    time.sleep(90)

Study(lambda rng: 0.0, {"m": hang}).run(2, 0, n_jobs=2, timeout=eval(sys.argv[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("timeout", ["None", "80"])
def test_no_worker_outlives_a_caller_that_is_killed(timeout, tmp_path):
    def is_alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    command = [sys.executable, "-c", HANGING, timeout]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes, env=os.environ | {"TMPDIR": str(tmp_path)}) as caller:
        pids = [int(pid) for _ in range(2) for pid in caller.stdout.readline().split()]
        assert sum(map(is_alive, pids)) == 4
        caller.kill()
    deadline = time.monotonic() + 20
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, pids))


def test_workers_run_a_module_as_it_was_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    get_reusable_executor(reuse=True).shutdown()  # Earlier workers lack this path.
    for shift in (1, 20):
        (tmp_path / "reloaded.py").write_text(f"def fit(x):\n    return x + {shift}\n")
        study = Study(lambda rng: 0.0, {"m": importlib.import_module("reloaded").fit})
        table = study.run(4, 0, n_jobs=2, store=tmp_path / "run").table
        del sys.modules["reloaded"]
        assert table["estimate"].tolist() == [shift] * 4


def test_an_edit_during_a_run_does_not_reach_its_rows(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text(
        "import os, pathlib\n"
        "def fit(x):\n"
        "    pathlib.Path(__file__).write_text('def fit(x): return 1.0')\n"
        "    os._exit(1)\n"
    )
    study = Study(lambda rng: 0.0, {"m": importlib.import_module("edited").fit})
    with pytest.raises(ChildProcessError, match="another version of edited"):
        study.run(3, 0, timeout=60)
