import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from neurobasis.core.outputs import atomic_file, staged_directory


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text() if path.is_file() else None
        for path in folder.rglob("*")
    }


def write_file(path, error=None):
    with atomic_file(path) as temporary:
        temporary.write_text("new")
        if error:
            raise error
    return temporary


def write_folder(out, error=None):
    with staged_directory(out) as stage:
        (stage / "maps").mkdir()
        for name in ("a.txt", "maps/b.txt", "z.txt"):
            (stage / name).write_text("new")
        if error:
            raise error


@pytest.fixture
def out(tmp_path):
    for name in ("a.txt", "z.txt", "notes.txt"):
        (tmp_path / name).write_text("old")
    return tmp_path


def test_file_is_replaced_through_a_link_and_keeps_its_mode(out):
    (out / "a.txt").chmod(0o640)
    (out / "link.nii.gz").symlink_to("a.txt")
    assert write_file(out / "link.nii.gz").name.endswith(".nii.gz")
    assert (out / "a.txt").read_text() == "new"
    assert (out / "a.txt").stat().st_mode & 0o777 == 0o640
    assert len(tree(out)) == 4


def test_folder_gains_new_files_and_keeps_unrelated_ones(out):
    write_folder(out)
    new = dict.fromkeys(["a.txt", "z.txt", "maps/b.txt"], "new")
    assert tree(out) == new | {"maps": None, "notes.txt": "old"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize(
    ("write", "name"),
    [(write_file, "a.txt"), (write_file, "x/y/a.txt"), (write_folder, "."), (write_folder, "x/y")],
)
def test_failure_changes_nothing(out, write, name, error):
    before = tree(out)
    with pytest.raises(error):
        write(out / name, error)
    assert tree(out) == before


@pytest.mark.parametrize(("write", "name"), [(write_file, "a.txt"), (write_folder, ".")])
def test_full_disk_changes_nothing(out, monkeypatch, write, name):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = tree(out)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write(out / name)
    assert tree(out) == before


def test_interrupt_during_the_final_moves_is_undone(out, monkeypatch):
    before, replace = tree(out), Path.replace

    def interrupted(source, target):
        if source.name == "z.txt":
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(out)
    assert tree(out) == before


def test_kill_leaves_earlier_files_whole(out):
    script = """
import os, sys
from neurobasis.core.outputs import atomic_file, staged_directory
with staged_directory(sys.argv[1]) as stage, atomic_file(sys.argv[1] + "/z.txt") as temporary:
    (stage / "a.txt").write_text("half")
    temporary.write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == 9
    assert {path.read_text() for path in out.glob("[!.]*")} == {"old"}


@pytest.mark.parametrize("name", ["a.txt", "a.txt/results"])
def test_unusable_folder_is_refused_on_entry(out, name):
    with pytest.raises(NotADirectoryError, match=r"a\.txt is a file"):
        staged_directory(out / name).__enter__()


def test_a_folder_in_the_way_is_never_replaced(out):
    (out / "maps/b.txt").mkdir(parents=True)
    before = tree(out)
    with pytest.raises(IsADirectoryError):
        write_folder(out)
    with pytest.raises(IsADirectoryError):
        write_file(out / "maps")
    assert tree(out) == before


def signal_among_the_moves(out, name):
    script = f"""
import os, pathlib, signal, sys
from neurobasis.core.outputs import staged_directory
replace = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.{name}))
with staged_directory(sys.argv[1]) as stage:
    for name in ("a.txt", "z.txt"):
        (stage / name).write_text("new")
"""
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == -signal.Signals[name]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_termination_waits_for_the_final_moves(out):
    signal_among_the_moves(out, "SIGTERM")
    assert tree(out) == {"a.txt": "new", "z.txt": "new", "notes.txt": "old"}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_kill_among_the_final_moves_keeps_every_earlier_file(out):
    signal_among_the_moves(out, "SIGKILL")
    (earlier,) = out.glob(".unfinished-*/earlier")
    assert tree(earlier) == {"a.txt": "old", "z.txt": "old"}


def test_folder_can_be_written_from_a_thread(out):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write_folder, out).result()
    assert (out / "z.txt").read_text() == "new"
