"""The ``--jobs`` and ``--scheduler`` options."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs",
        "-j",
        metavar="N",
        help="Number of workers; -1 uses every core. Default: one, or a whole Dask cluster.",
        show_default=False,
    ),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler",
        metavar="ADDRESS",
        help="Address of a running Dask scheduler, whose workers then do the work.",
        show_default=False,
    ),
]


@contextmanager
def workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[int | None]:
    """Apply ``--jobs`` and ``--scheduler`` to joblib, and yield the value to pass as `n_jobs`.

    Examples
    --------
    >>> def fit(jobs: Jobs = None, scheduler: Scheduler = None) -> None:
    ...     with workers(jobs, scheduler) as n_jobs:
    ...         HTFA(n_jobs=n_jobs).fit(subjects)
    """
    if jobs == 0:
        raise ValueError("--jobs is 0. Give a number of workers, or -1 for every core.")
    if scheduler is None:
        yield jobs
        return
    from joblib import parallel_config

    from neurobasis.core.extras import import_extra

    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(scheduler)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"No Dask scheduler answers at --scheduler {scheduler}: {error}"
        ) from error
    with client, parallel_config(backend="dask"):
        yield jobs or -1
