"""What several commands share: their options, and the echo of what they understood."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs",
        "-j",
        metavar="N",
        help="Number of workers; -1 uses every core. Default: one, or a whole Dask cluster.",
    ),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler",
        metavar="ADDRESS",
        help="Address of a running Dask scheduler, whose workers then do the work.",
    ),
]
Select = Annotated[
    str | None,
    typer.Option(
        "--select",
        metavar="ENTITIES",
        help="Which runs of an fMRIPrep folder, such as sub-01,task-rest,space-T1w. Repeat an "
        "entity to allow several values; res-none chooses files without that entity.",
    ),
]
RawFolder = Annotated[
    Path | None,
    typer.Option(
        "--raw",
        metavar="FOLDER",
        help="The BIDS folder with the events. Default: the one above derivatives/.",
    ),
]
ConfoundStrategy = Annotated[
    str | None,
    typer.Option(
        "--confound-strategy",
        metavar="NAME",
        help="Choose among fMRIPrep's confounds as nilearn does: simple, scrubbing or compcor.",
    ),
]
RepetitionTime = Annotated[
    float | None,
    typer.Option(
        "--tr",
        metavar="SECONDS",
        help="The repetition time. Default: the sidecar's, or else the header's.",
    ),
]
StartTime = Annotated[
    float | None,
    typer.Option(
        "--start",
        metavar="SECONDS",
        help="The time of each run's first sample on the clock of the events. Default: the "
        "sidecar's StartTime, or else 0.",
    ),
]


@contextmanager
def workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[int | None]:
    """Apply ``--jobs`` and ``--scheduler`` to joblib, within a block.

    Parameters
    ----------
    jobs : int, optional
        The number of workers; -1 for every core.
    scheduler : str, optional
        The address of a Dask scheduler.

    Yields
    ------
    int or None
        The value to pass as `n_jobs`.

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


def print_understood(facts: Mapping[str, object]) -> None:
    """Print one aligned line for each fact.

    Parameters
    ----------
    facts : dict
        What to say under each label. None and empty text are skipped.

    Examples
    --------
    >>> print_understood({"Runs": 2, "Confounds": "none", "Left out": ""})
    Runs:      2
    Confounds: none
    """
    lines = {f"{label}:": fact for label, fact in facts.items() if fact not in (None, "")}
    width = max(map(len, lines), default=0)
    for label, fact in lines.items():
        print(f"{label:{width}} {fact}", flush=True)
