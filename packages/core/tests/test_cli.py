import os
import subprocess
import sys

import pytest

from neurobasis.core.cli import main, workers

APP = """
import builtins, signal, warnings
import typer
from neurobasis.core.cli import Jobs, Scheduler, workers
from neurobasis.core.extras import import_extra
from neurobasis.core.outputs import staged_directory

app = typer.Typer()

@app.command()
def fit(action: str, out: str = "", jobs: Jobs = None, scheduler: Scheduler = None):
    if action == "warn":
        warnings.warn("Two\\n  lines.")
    elif action == "extra":
        import_extra("absent_library", "gpu")
    elif action == "open":
        open(out)
    elif action == "terminate":
        with staged_directory(out):
            signal.raise_signal(signal.SIGTERM)
    elif action != "run":
        raise getattr(builtins, action)("Bad\\ninput.")
    with workers(jobs, scheduler) as n_jobs:
        print("jobs", n_jobs)
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "toy_command.py").write_text(APP)
    info = tmp_path / "toy_command-1.5.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: toy-command\nVersion: 1.5\nSummary: Fits toys\n")
    points = "[neurobasis.commands]\ntoy = toy_command:app\nunused = never_imported:app\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("NEUROBASIS_TRACEBACK", raising=False)


def test_help_lists_commands_without_heavy_imports(tmp_path):
    script = (
        "import sys; from neurobasis.core.cli import main; main(['--help']); "
        "sys.exit(bool({'typer', 'numpy', 'toy_command'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0
    assert "toy Fits toys" in " ".join(done.stdout.decode().split())


def test_version(capsys):
    assert main(["--version"]) == 0
    assert "toy-command 1.5" in capsys.readouterr().out.splitlines()


def test_subcommand_runs_and_explains_itself(capsys):
    assert main(["toy", "fit", "run", "--jobs", "3"]) == 0
    assert capsys.readouterr().out == "jobs 3\n"
    for arguments in (["toy"], ["toy", "-h"]):
        assert main(arguments) == 0
        assert "neurobasis toy" in capsys.readouterr().out
    assert main(["toy", "fit", "--unknown"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["toy", "fit", "ValueError"], "Bad input."),
        (["toy", "fit", "TypeError"], "Bad input."),
        (["toy", "fit", "open", "--out", "absent.nii"], "No such file or directory: absent.nii"),
        (["toy", "fit", "extra"], "'gpu' extra"),
        (["toy", "fit", "run", "--jobs", "0"], "--jobs is 0"),
        (["nothing"], "no command 'nothing'"),
    ],
)
def test_bad_input_prints_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_faults_keep_their_traceback(monkeypatch):
    with pytest.raises(KeyError):
        main(["toy", "fit", "KeyError"])
    monkeypatch.setenv("NEUROBASIS_TRACEBACK", "1")
    with pytest.raises(ValueError, match="Bad"):
        main(["toy", "fit", "ValueError"])


@pytest.mark.filterwarnings("default")
def test_warning_prints_one_line(capsys):
    assert main(["toy", "fit", "warn"]) == 0
    assert capsys.readouterr().err == "warning: Two lines.\n"


def test_interruption_cleans_up(tmp_path):
    assert main(["toy", "fit", "KeyboardInterrupt"]) == 130
    assert main(["toy", "fit", "terminate", "--out", str(tmp_path / "out")]) == 143
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("default")
def test_scheduler_sends_work_to_the_cluster():
    import distributed
    from joblib import Parallel, delayed

    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        with workers(None, cluster.scheduler_address) as n_jobs:
            pids = Parallel(n_jobs)(delayed(os.getpid)() for _ in range(3))
        assert set(pids) == {worker.pid for worker in cluster.workers.values()}
