"""Work beyond a process's limits, or a device's memory, gets the usual refusal."""

import errno
import pickle
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from neurobasis.core.cli import exit_status
from neurobasis.core.linalg import ridge_path
from neurobasis.core.memory import OutOfMemoryError, memory_limit, memory_refusal

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits")


@contextmanager
def ulimit(name, counted, spare):
    """Leave this process `spare` bytes more than the field `counted` of its status."""
    import resource

    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    kind = getattr(resource, name)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (1024 * int(status[counted].split()[0]) + spare, before[1]))
    try:
        yield 1024 * int(status["RssAnon"].split()[0])
    finally:
        resource.setrlimit(kind, before)


@on_linux
@pytest.mark.parametrize("limit", [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_work_beyond_a_ulimit_is_refused_before_it_starts(limit):
    X, Y = np.eye(2, 1000), np.ones((2, 1000))
    with ulimit(*limit, spare=2**28) as filled:
        assert memory_limit() == pytest.approx(filled + 2**28, abs=2**24)
        n_alphas = (filled + 2**29) // 8_000_000
        with pytest.raises(ValueError, match=r"A ridge path .* needs about .* at most .* batches"):
            ridge_path(X, Y, np.ones(n_alphas))
        assert ridge_path(X, Y, [1.0]).shape == (1, 1000, 1000)


@on_linux
def test_a_command_that_runs_out_midway_says_so(capsys):
    with ulimit("RLIMIT_AS", "VmSize", spare=2**28):
        assert exit_status(lambda: np.ones(2**27)) == 2
    message = capsys.readouterr().err
    assert message.startswith("error: This command needs more memory than this process can have")
    assert "1.00 GiB" in message


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("CUDA out of memory. Tried to allocate 10.01 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_failed_allocations_become_one_refusal_that_can_leave_a_worker(error):
    with (
        pytest.raises(ValueError, match=r"^Fitting needs more memory .*\)\. Use less\.$") as caught,
        memory_refusal("The command", "Other advice."),
        memory_refusal("Fitting", "Use less."),
    ):
        raise error
    assert isinstance(caught.value, MemoryError)
    assert type(pickle.loads(pickle.dumps(caught.value))) is OutOfMemoryError


@pytest.mark.parametrize("error", [RuntimeError("not positive-definite"), FileNotFoundError()])
def test_other_errors_pass_unchanged(error):
    with pytest.raises(type(error)) as caught, memory_refusal("Fitting", "Use less."):
        raise error
    assert caught.value is error
