"""Running tasks of about half a second: on joblib's or Dask's workers, and under a timeout.

Only a process can be stopped safely, and only another process can tell that it crashed. So under a
timeout a worker hands its task to a loky process of its own, which writes each call that it begins
to a shared page of memory. If the call overruns or the process dies, the worker reads there which
call it was, and has a new process do the task without it.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import re
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from joblib.externals.loky import ProcessPoolExecutor, get_reusable_executor
from joblib.externals.loky.process_executor import TerminatedWorkerError

from neurobasis.core.checks import check_number
from neurobasis.core.parallel import parallel_map, progress_bar, runs_here

from .._inputs.design import Cell, cell_key, describe
from .blocks import Block, Note
from .fingerprints import module_hashes
from .parts import equal_runs, held
from .replicates import Recipe, Task, Watch, run_task
from .tuning import TUNING

#: This thread's `child` process, and the `token` of the run that it serves.
_thread = threading.local()
#: The user's modules as this process, or the workers that it started, first met them.
_met: dict[str, int] = {}


def missing_work(
    cells: Sequence[Cell],
    methods: Sequence[str],
    wanted: range,
    done: Mapping[tuple[str, str], list[tuple[int, int]]],
) -> list[Task]:
    """List the runs of replicates that some methods lack; `done` is keyed by cell and method."""
    work = []
    for cell in cells:
        key = cell_key(cell)
        have = held([done.get((key, method), []) for method in methods], wanted)
        # A run ends wherever the set of methods that lack a replicate changes.
        for start, stop in equal_runs(have):
            lacking = tuple(m for m, has in zip(methods, have[:, start], strict=True) if not has)
            if lacking:
                work.append(Task(cell, lacking, wanted.start + start, wanted.start + stop))
    return work


def execute(
    recipe: Recipe, work: list[Task], workers: Workers, *, progress: bool
) -> Iterator[tuple[list[Block], float]]:
    """Yield the blocks of each task and the seconds that it took."""
    total = sum(task.stop - task.start for task in work)
    pace = _Pace(recipe, workers.n_jobs)
    with progress_bar(total=total, description="Replicates", progress=progress) as bar:
        while work:  # What is left of tasks in which a call was lost makes the next round.
            answers = workers.map(partial(workers.run, recipe), pace.cut(work))
            work = []
            with closing(answers):
                for blocks, seconds, rest in answers:
                    pace.observe(blocks, seconds)
                    bar.update(len(blocks[0].seconds))
                    if rest.start < rest.stop:
                        work.append(rest)
                    yield blocks, seconds


class _Pace:
    """Sizes each task from the speed of those before it. Sizes never affect results."""

    def __init__(self, recipe: Recipe, n_jobs: int | None) -> None:
        self._recipe = recipe
        self._n_jobs = n_jobs
        self._size_by_cell: dict[str, int] = {}
        self._size_in_new_cell = 1

    def observe(self, blocks: list[Block], seconds: float) -> None:
        """Learn from a finished task how many replicates of its cell make a full one."""
        fullness = max(
            seconds / TUNING.task_seconds,
            sum(block.nbytes for block in blocks) / TUNING.task_bytes,
            1 / TUNING.task_growth,
        )
        size = max(int(len(blocks[0].seconds) / fullness), 1)
        self._size_by_cell[blocks[0].cell] = size
        self._size_in_new_cell = min(size, TUNING.task_growth)  # The next cell may be far slower.

    def cut(self, work: list[Task]) -> Iterator[Task]:
        """Yield tasks as they are asked for, so that each profits from the latest timings."""
        n_workers = effective_n_jobs(self._n_jobs)
        batch = self._recipe.batch_size
        n_left = sum(task.stop - task.start for task in work)
        for task in work:
            key = cell_key(task.cell)
            start = task.start
            while start < task.stop:
                size = self._size_by_cell.get(key, self._size_in_new_cell)
                if n_workers > 1:  # Ever shorter tasks at the end let the workers finish together.
                    size = min(size, n_left // (2 * n_workers) + 1)
                if self._recipe.stream == "legacy":  # Each task first redraws all before it.
                    size = max(size, start)
                end_of_batch = math.ceil((start + size) / batch) * batch
                stop = min(end_of_batch, task.stop)
                n_left -= stop - start
                yield task._replace(start=start, stop=stop)
                start = stop


@dataclass(frozen=True)
class Workers:
    """The workers of one run. Leaving the ``with`` block ends the caller's own child process."""

    n_jobs: int | None = None
    timeout: float | None = None
    #: A child that served another run may hold stale modules and environment variables.
    token: str = field(default_factory=secrets.token_hex)
    #: The user's modules as the run began. No worker may run another version.
    modules: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.timeout is not None:
            check_number("timeout", self.timeout, above=0, maximum=1e9)
        if self.timeout is not None or not runs_here(self.n_jobs):
            self.modules.update(module_hashes(list(sys.modules)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _end_child()

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any]
    ) -> Generator[Any, None, None]:
        """Yield ``function(item)`` in order, from workers that end when this process does."""
        caller = os.getpid()

        # Workers outlast a run, and keep the modules that they imported. An edit needs new ones.
        if _edited(self.modules):
            get_reusable_executor(reuse=True).shutdown()
        _met.update(self.modules)

        # As a closure, this makes Dask use cloudpickle, which can send modules by value.
        def tied(item: Any) -> Any:
            if os.getppid() == caller:
                _end_with(caller)
            _refuse_edited(self.modules)
            return function(item)

        try:
            yield from parallel_map(tied, items, n_jobs=self.n_jobs, batch_size=1)
        except TerminatedWorkerError as error:
            raise ChildProcessError(
                "A worker died, as from a crash in a method or for lack of memory. With timeout=, "
                "a method that kills its process costs only that replicate."
            ) from error

    def run(self, recipe: Recipe, task: Task) -> tuple[list[Block], float, Task]:
        """Return a block for each method, the seconds that all took, and the rest of the task.

        The task is cut short after a lost call, so that the store learns of it at once.
        """
        if self.timeout is None:
            return *run_task(recipe, task), task._replace(start=task.stop)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            watch = Watch(Path(folder, "call"), task.methods, self.timeout)
            part = task
            while (answer := self._supervise(recipe, part, watch)) is None:
                end_of_batch = (watch.last_lost // recipe.batch_size + 1) * recipe.batch_size
                part = part._replace(stop=min(part.stop, end_of_batch))
        return *answer, task._replace(start=part.stop)

    def _supervise(
        self, recipe: Recipe, task: Task, watch: Watch
    ) -> tuple[list[Block], float] | None:
        """Run a task in the child. If a call is lost, tell the watch and return None."""
        page = np.memmap(watch.file, float, "w+", shape=4)
        future = _submit(self.token, _run_watched, recipe, task, watch, self.modules)
        while True:
            # Sleep until the answer comes, or the call in progress is due.
            call = np.array(page)
            seconds = time.monotonic() - call[0] if call[0] else 0.0
            if seconds >= watch.timeout and call[0] == page[0]:
                note = Note("timeout", f"No answer within {watch.timeout:g} seconds.", "")
                break
            if not wait([future], max(watch.timeout - seconds, 0)).done:
                continue
            if not isinstance(error := future.exception(), TerminatedWorkerError):
                return future.result()  # type: ignore[no-any-return]
            call = np.array(page)
            seconds = time.monotonic() - call[0]
            code = re.search(r"exit codes of the workers are \{(.+?)\}", str(error))
            how = f", with {code[1]}" if code else ""
            note = Note("crashed", f"The process ended during the call{how}.", "")
            if not call[0]:
                _end_child()
                where = describe(task.cell | {"first replicate": task.start})
                raise ChildProcessError(f"A process died outside any method{how} ({where}).")
            break
        _end_child()
        watch.lose(call, note, seconds)
        return None


def _run_watched(
    recipe: Recipe, task: Task, watch: Watch, modules: dict[str, int]
) -> tuple[list[Block], float]:
    _refuse_edited(modules)
    watch.open()
    try:
        return run_task(recipe, task, watch)
    except SystemExit as request:  # loky would pass it on, and end the caller.
        os._exit(request.code if isinstance(request.code, int) else 1)
    finally:
        watch.end()


def _submit(token: str, *call: Any) -> Any:
    """Give a call to this thread's child, which is started if need be."""
    if getattr(_thread, "token", None) != token:
        _end_child()
        _thread.child = ProcessPoolExecutor(
            1, timeout=TUNING.idle_seconds, initializer=_start_child, initargs=(os.getpid(),)
        )
        _thread.token = token
    # Dask marks its workers as daemons, which may start no process lest it be orphaned.
    if (process := multiprocessing.current_process()).daemon:
        process.daemon = False
    return _thread.child.submit(*call)


def _end_child() -> None:
    if vars(_thread).pop("token", None):
        vars(_thread).pop("child").shutdown(kill_workers=True)


def _edited(modules: dict[str, int]) -> list[str]:
    """Name the modules that this process met in another version."""
    _met.update(module_hashes(name for name in modules if name not in _met))
    return [name for name, checksum in modules.items() if _met.get(name, checksum) != checksum]


def _refuse_edited(modules: dict[str, int]) -> None:
    """Stop a worker from running other code than the caller's."""
    if edited := _edited(modules):
        raise ChildProcessError(
            f"A worker has another version of {', '.join(edited)} than this run began with. After "
            "an edit, run the study again; restart a Dask cluster's workers first."
        )


def _start_child(parent: int) -> None:
    if hasattr(os, "setpgrp"):  # Programs that a method starts are then in the child's group.
        os.setpgrp()
    _end_with(parent)


@cache
def _end_with(parent: int) -> None:
    """Have this process end as soon as its parent has, even if that is killed."""

    def wait_and_end() -> None:
        while os.getppid() == parent:
            time.sleep(TUNING.orphan_seconds)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=wait_and_end, daemon=True).start()
