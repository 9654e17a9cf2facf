"""Ordered parallel maps and progress bars."""

import functools
import io
import mmap
import pickle
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sized
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pickle import PicklingError
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from neurobasis.core.checks import check_integer

__all__ = ["parallel_map", "progress_bar", "runs_here"]

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BEFORE_SHOWING = 1.0


def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    n_jobs: int | None = None,
    progress: bool = False,
    description: str = "",
    batch_size: int | None = None,
) -> Generator[Result, None, None]:
    """Yield ``function(item)`` for each item, in order, as the results arrive.

    No joblib back end is named, so ``joblib.parallel_config(backend="dask")`` around the call
    sends the work to a cluster. Nothing runs until the first result is asked for.

    Parameters
    ----------
    function : callable
        Takes one item. With several workers it must be picklable and share no memory.
    items : iterable
        Consumed a few items ahead of the workers, so it may be a generator of large inputs.
    n_jobs : int or None, default=None
        Number of workers; -1 is one per core. None is one, unless ``joblib.parallel_config``
        says otherwise.
    progress : bool, default=False
        Whether to show a :func:`progress_bar`.
    description : str, default=""
        The bar's label.
    batch_size : int or None, default=None
        Items sent to a worker at once. With None, joblib groups quick items; give 1 where the
        items are sized already.

    Returns
    -------
    generator
        The results. Closing it cancels the work that is left.

    Notes
    -----
    Workers on this machine read a memory-mapped array, or any view of one, from its file. Do not
    put another file under that name while the array is in use.

    Examples
    --------
    >>> list(parallel_map(abs, [-1, 2, -3]))
    [1, 2, 3]
    """
    if n_jobs is not None and check_integer("n_jobs", n_jobs) == 0:
        raise ValueError("n_jobs must not be 0; give a number of workers, or -1 for one per core.")
    total = len(items) if isinstance(items, Sized) else None

    def results() -> Generator[Result, None, None]:
        if runs_here(n_jobs):
            answers = (function(item) for item in items)
        elif (backend := _dask_backend()) is not None:
            answers = _cluster_map(backend, function, items, n_jobs)
        else:
            answers = _joblib_map(function, items, n_jobs, batch_size)
        bar = progress_bar(total=total, description=description, progress=progress)
        with bar, closing(answers):
            for result in answers:
                bar.update()
                yield result

    return results()


def runs_here(n_jobs: int | None) -> bool:
    """Tell whether :func:`parallel_map` would do the work in the calling thread.

    Parameters
    ----------
    n_jobs : int or None
        As for :func:`parallel_map`.

    Returns
    -------
    bool
        False if there are several workers, or if a Dask cluster would do the work.

    Examples
    --------
    >>> runs_here(None), runs_here(2)
    (True, False)
    """
    from joblib import effective_n_jobs

    return n_jobs == 1 or (_dask_backend() is None and effective_n_jobs(n_jobs) == 1)


def _joblib_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_jobs: int | None,
    batch_size: int | None,
) -> Generator[Result, None, None]:
    """Map on joblib's workers, with all that travels wrapped so that memory maps arrive intact."""
    from joblib import Parallel, delayed

    sent = Parcel(function, share_files=True)
    tasks = (delayed(apply)(sent, Parcel(item, share_files=True)) for item in items)
    pool = Parallel(n_jobs=n_jobs, return_as="generator", batch_size=batch_size or "auto")
    try:
        with closing(pool(tasks)) as answers:
            for answer in answers:
                yield answer.content
    except PicklingError as error:
        # joblib shares large arrays through files, and keeps only the text of a failure to write.
        cause = re.search(r"^OSError: \[Errno \d+\] (.*)", str(error.__cause__), re.MULTILINE)
        if cause is None:
            raise
        raise OSError(
            f"Cannot write the workers' arrays to joblib's temporary folder: {cause[1]}. "
            "Set JOBLIB_TEMP_FOLDER to a folder with more room, or use one job."
        ) from error


def _dask_backend() -> Any:
    """Return joblib's active back end if it is Dask's, and otherwise None."""
    from joblib.parallel import get_active_backend

    backend, _ = get_active_backend()
    return backend if type(backend).__name__ == "DaskDistributedBackend" else None


def _cluster_map(
    backend: Any, function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int | None
) -> Generator[Result, None, None]:
    """Submit to the back end's client, so that the scheduler can repeat any task.

    joblib itself leaves a large item on one worker, where it is lost with that worker; waits for
    ever on a task that the scheduler gave up; and stays at home while a cluster has one core.
    """
    from distributed import KilledWorker
    from distributed.protocol.pickle import dumps, loads

    client = backend.client
    pending: deque[Any] = deque()

    def run(task: bytes) -> Any:
        # Unpickled here, a missing package is an ordinary error. Dask would stop the worker.
        return loads(task)()

    def most_pending() -> int:
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # Asked each time, since a cluster grows as its jobs leave the queue.
        n_threads = sum(client.nthreads().values())
        return 2 * max(n_threads, 1)

    def next_result() -> Any:
        with backend.retrieval_context():  # Frees the thread, if this is itself a worker's task.
            return pending.popleft().result()

    try:
        for item in items:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                pending.append(client.submit(run, dumps(partial(function, item)), pure=False))
            while len(pending) >= most_pending():
                yield next_result()
        while pending:
            yield next_result()
    except KilledWorker as error:
        raise ChildProcessError(
            "Every Dask worker that tried one of the tasks died. Give the workers more memory, "
            "or see their logs for another cause."
        ) from error
    finally:
        pending.clear()  # Dask drops the tasks that nobody refers to.


def progress_bar(
    items: Iterable[Any] | None = None,
    *,
    total: int | None = None,
    description: str = "",
    progress: bool = True,
) -> Any:
    """Return a tqdm bar that shows only on a terminal or in a notebook, and only for long work.

    Iterate over it, or use it as a context manager and call ``update()``.

    Parameters
    ----------
    items : iterable or None, default=None
        What to iterate over.
    total : int or None, default=None
        Number of steps, where ``items`` has no length.
    description : str, default=""
        The bar's label.
    progress : bool, default=True
        False hides the bar everywhere.

    Returns
    -------
    tqdm.tqdm
        The bar, which appears after a second and is cleared when it closes.

    Examples
    --------
    >>> sum(progress_bar(range(4), description="Adding"))
    6
    """
    from tqdm import tqdm

    return tqdm(
        items,
        total=total,
        desc=description,
        disable=not (progress and _someone_is_watching()),
        delay=_SECONDS_BEFORE_SHOWING,
        leave=False,
    )


def _someone_is_watching() -> bool:
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return True
    return sys.stderr is not None and sys.stderr.isatty()


@dataclass(frozen=True, eq=False)
class Parcel:
    """An object on its way to another process. A thread gets the object itself.

    With `share_files`, the receiver maps an array's file where that gives the same values.
    Otherwise it gets a copy of the values.
    """

    content: Any
    share_files: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._packed

    @functools.cached_property
    def _packed(self) -> tuple[bytes, list[Any]]:
        # The arrays stay outside the pickle, so that joblib still shares large ones among workers.
        stream = io.BytesIO()
        pickler = _Packer(stream)
        pickler.dump(self.content)
        return stream.getvalue(), [_sendable(array, self.share_files) for array in pickler.arrays]


def apply(function: Parcel, item: Parcel) -> Parcel:
    """Do one task on a worker. The result is sent as values, so it can outlive any file."""
    return Parcel(function.content(item.content), share_files=False)


def _unpack(pickled: bytes, arrays: list[NDArray[Any]]) -> Parcel:
    return Parcel(_Unpacker(pickled, arrays).load(), share_files=False)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickle an object, with each array replaced by its position in `arrays`."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.arrays: list[NDArray[Any]] = []
        self._positions: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in (np.ndarray, np.memmap):
            return None
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.arrays)
            self.arrays.append(value)
        return self._positions[id(value)]


class _Unpacker(pickle.Unpickler):
    """Put the arrays back where :class:`_Packer` took them out."""

    def __init__(self, pickled: bytes, arrays: list[NDArray[Any]]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = arrays

    def persistent_load(self, position: int) -> NDArray[Any]:
        return self._arrays[position]


@dataclass(frozen=True, eq=False)
class _View:
    """A view of a memory map, sent as a flat range of bytes and the view's own layout."""

    array: NDArray[Any]
    mapping: NDArray[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        low, high = byte_bounds(array)
        origin = self.mapping.ctypes.data
        span = self.mapping.ravel(order="K").view(np.uint8)[low - origin : high - origin]
        return np.ndarray, (array.shape, array.dtype, span, array.ctypes.data - low, array.strides)


def _sendable(array: NDArray[Any], share_files: bool) -> NDArray[Any] | _View:
    """Return what joblib can send in place of an array."""
    mapping = _mapping_behind(array)
    if mapping is None:
        return array
    on_disk = mapping.mode != "c" and mapping.filename and Path(mapping.filename).is_file()
    if share_files and on_disk and array.size:
        return _View(array, mapping)
    return np.array(array)


def _mapping_behind(array: Any) -> "np.memmap[Any, Any] | None":
    """Return the memory map of which an array is a view, if there is one."""
    while array is not None:
        base = getattr(array, "base", None)
        if isinstance(array, np.memmap) and isinstance(base, mmap.mmap):
            return array
        array = base
    return None
