"""Ordered parallel maps and progress bars."""

import sys
from collections.abc import Callable, Generator, Iterable, Sized
from typing import Any, TypeVar

from neurobasis.core.checks import check_integer

__all__ = ["parallel_map", "progress_bar"]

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
    n_jobs : int, optional
        Number of workers; -1 is one per core. None is one, unless ``joblib.parallel_config``
        says otherwise.
    progress : bool
        Whether to show a :func:`progress_bar`.
    description : str
        The bar's label.
    batch_size : int, optional
        Items sent to a worker at once. By default joblib groups quick ones; give 1 where the
        items are sized already.

    Examples
    --------
    >>> list(parallel_map(abs, [-1, 2, -3]))
    [1, 2, 3]
    """
    if n_jobs is not None and check_integer("n_jobs", n_jobs) == 0:
        raise ValueError("n_jobs must not be 0; give a number of workers, or -1 for one per core.")
    total = len(items) if isinstance(items, Sized) else None

    def results() -> Generator[Result, None, None]:
        from joblib import Parallel, delayed

        tasks = (delayed(function)(item) for item in items)
        with progress_bar(total=total, description=description, progress=progress) as bar:
            pool = Parallel(n_jobs=n_jobs, return_as="generator", batch_size=batch_size or "auto")
            for result in pool(tasks):
                bar.update()
                yield result

    return results()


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
    items : iterable, optional
        What to iterate over.
    total : int, optional
        Number of steps, where ``items`` has no length.
    description : str
        The bar's label.
    progress : bool
        False hides the bar everywhere.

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
