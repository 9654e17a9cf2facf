import io
import sys
import time
from pathlib import Path

import joblib
import numpy as np
import pytest
import scipy.linalg
from threadpoolctl import ThreadpoolController

from neurobasis.core import parallel
from neurobasis.core.parallel import parallel_map, progress_bar
from neurobasis.core.seeds import as_generator, spawn_seeds
from neurobasis.core.threads import one_blas_pool, single_threaded


@pytest.fixture
def sizes():
    """Give both wheels' pools two threads, and return a reader of (NumPy's, SciPy's) sizes."""
    controller = ThreadpoolController().select(user_api="blas")
    pools = {Path(pool.filepath).parent: pool for pool in controller.lib_controllers}
    folders = [Path(f"{Path(module.__file__).resolve().parent}.libs") for module in (np, scipy)]
    if not all(folder in pools for folder in folders):
        pytest.skip("NumPy and SciPy do not each carry a BLAS here")
    with controller.limit(limits=2):
        yield lambda: tuple(pools[folder].get_num_threads() for folder in folders)


def test_holds_nest_and_restore(sizes):
    with one_blas_pool():
        assert sizes() == (2, 1)
        with single_threaded(), one_blas_pool():
            assert sizes() == (1, 1)
        assert sizes() == (2, 1)
    assert sizes() == (2, 2)


def test_holds_that_overlap_as_in_two_threads_restore(sizes):
    first, second = one_blas_pool(), one_blas_pool()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert sizes() == (2, 1)
    second.__exit__(None, None, None)
    assert sizes() == (2, 2)


def test_an_error_releases_the_hold(sizes):
    with pytest.raises(ZeroDivisionError):
        single_threaded()(divmod)(1, 0)
    assert sizes() == (2, 2)


def test_worker_processes_give_the_serial_results():
    def draw(seed):
        return np.random.default_rng(seed).random()

    seeds = spawn_seeds(0, 6)
    assert list(parallel_map(draw, iter(seeds), n_jobs=2)) == [draw(seed) for seed in seeds]


def test_the_configured_back_end_is_used_and_order_is_kept():
    finished = []

    def wait(seconds):
        time.sleep(seconds)
        finished.append(seconds)
        return seconds

    with joblib.parallel_config(backend="threading", n_jobs=2):
        assert list(parallel_map(wait, [0.3, 0])) == [0.3, 0]
    assert finished == [0, 0.3]


def test_results_arrive_before_all_items_are_read():
    items = iter(range(1000))
    assert next(parallel_map(abs, items)) == 0
    assert next(items) < 10


def test_errors_reach_the_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        list(parallel_map(int, ["1", "x"]))
    with pytest.raises(ValueError, match="n_jobs must not be 0"):
        parallel_map(abs, [1], n_jobs=0)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("progress", [True, False])
@pytest.mark.parametrize("stream", [Terminal, Notebook, io.StringIO])
def test_the_bar_shows_only_when_asked_for_and_watched(monkeypatch, stream, progress):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(parallel, "_SECONDS_BEFORE_SHOWING", 0)
    assert list(parallel_map(abs, [-1, -2], progress=progress, description="Fitting")) == [1, 2]
    text = sys.stderr.getvalue()
    if progress and stream is not io.StringIO:
        assert "Fitting" in text
        assert "0/2" in text
    else:
        assert text == ""


def test_short_work_shows_no_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert list(progress_bar(range(3))) == [0, 1, 2]
    assert sys.stderr.getvalue() == ""


@pytest.mark.parametrize("state", [int, np.int64, np.random.default_rng, np.random.RandomState])
def test_equal_states_give_equal_distinct_seeds(state):
    seeds = spawn_seeds(state(3), 100)
    assert seeds[:10] == spawn_seeds(state(3), 10)
    assert len({*seeds, *spawn_seeds(state(4), 100)}) == 200
    assert {type(seed) for seed in seeds} == {int}


@pytest.mark.parametrize("state", [None, np.random.default_rng(0), np.random.RandomState(0)])
def test_states_advance_and_the_global_one_is_untouched(state):
    before = repr(np.random.get_state(legacy=False))  # noqa: NPY002
    assert as_generator(state).random() != as_generator(state).random()
    assert repr(np.random.get_state(legacy=False)) == before  # noqa: NPY002


@pytest.mark.parametrize(
    ("state", "error"), [(-1, ValueError), (0.5, TypeError), (True, TypeError)]
)
def test_bad_states_are_refused(state, error):
    with pytest.raises(error, match="random_state must be"):
        as_generator(state)


def test_quick_items_are_not_grouped_when_the_batch_size_is_one():
    batches = []

    class Counting(joblib.parallel.ThreadingBackend):
        def compute_batch_size(self):
            return 5

        def submit(self, func, callback=None):
            batches.append(len(func))
            return super().submit(func, callback)

    with joblib.parallel_config(backend=Counting()):
        list(parallel_map(abs, range(40), n_jobs=2, batch_size=1))
        assert set(batches) == {1}
        list(parallel_map(abs, range(40), n_jobs=2))
        assert max(batches) == 5
