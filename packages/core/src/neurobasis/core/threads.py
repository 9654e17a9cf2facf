"""Control of the BLAS thread pools.

The NumPy and SciPy wheels each carry their own OpenBLAS. Idle OpenBLAS threads spin for a while
before they sleep, so in a loop that alternates between the two libraries each pool takes cores
from the other, and two threads can be twice as slow as one.
"""

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

__all__ = ["blas_threads", "one_blas_pool", "single_threaded"]

# A pool's size belongs to the process, and holds can overlap without nesting when they come from
# several Python threads. So holds are counted, and the last one to leave restores the size.
_lock = threading.Lock()
_holds: dict[str, int] = {}
_sizes: dict[str, int] = {}


@contextmanager
def one_blas_pool() -> Iterator[None]:
    """Hold SciPy's BLAS to one thread, and leave NumPy's as it is.

    Inside the block, keep large products and decompositions in NumPy. Nothing changes where the
    two libraries share one BLAS, as with conda. Entering costs microseconds; blocks may nest, and
    ``@one_blas_pool()`` works as a decorator.

    Examples
    --------
    >>> import numpy as np, scipy.linalg
    >>> with one_blas_pool():
    ...     factor = scipy.linalg.cholesky(np.eye(3) @ np.eye(3))
    """
    with _held_to_one(_scipy_pools()):
        yield


@contextmanager
def single_threaded() -> Iterator[None]:
    """Hold the BLAS of both NumPy and SciPy to one thread.

    For loops over small matrices, and for results whose rounding must not depend on how many
    threads a worker was given.
    """
    with _held_to_one(_pools()):
        yield


def blas_threads() -> int:
    """Return how many threads BLAS may use now, which follows the environment and joblib."""
    return int(max((pool.get_num_threads() for pool in _pools()), default=os.cpu_count() or 1))


@functools.cache
def _pools() -> tuple[Any, ...]:
    """Find the loaded BLAS libraries, once: the search takes milliseconds."""
    import scipy.linalg  # noqa: F401  (loads both libraries' BLAS)
    from threadpoolctl import ThreadpoolController

    return tuple(ThreadpoolController().select(user_api="blas").lib_controllers)


@functools.cache
def _scipy_pools() -> tuple[Any, ...]:
    """Pick out the BLAS in SciPy's wheel: ``scipy.libs``, or ``scipy/.dylibs`` on macOS."""

    def is_scipys(folder: Path) -> bool:
        return folder.name == "scipy.libs" or folder.parts[-2:] == ("scipy", ".dylibs")

    return tuple(pool for pool in _pools() if is_scipys(Path(pool.filepath).parent))


@contextmanager
def _held_to_one(pools: Sequence[Any]) -> Iterator[None]:
    with _lock:
        for pool in pools:
            if not _holds.get(pool.filepath):
                _sizes[pool.filepath] = pool.get_num_threads()
                pool.set_num_threads(1)
            _holds[pool.filepath] = _holds.get(pool.filepath, 0) + 1
    try:
        yield
    finally:
        with _lock:
            for pool in pools:
                _holds[pool.filepath] -= 1
                if not _holds[pool.filepath]:
                    pool.set_num_threads(_sizes[pool.filepath])
