"""Refusal of work that cannot fit in memory, before it starts."""

import functools
import math
import os
from pathlib import Path

__all__ = ["memory_limit", "require_memory"]

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Raise ``ValueError`` if ``n_bytes`` is more than :func:`memory_limit`.

    Parameters
    ----------
    n_bytes : float
        Estimated peak of the work.
    what : str
        The work, as the subject of a sentence: ``"Fitting 100 factors to 235,000 voxels"``.
    remedy : str
        What the user can change, as a sentence: ``"Use a coarser mask."``.
    """
    limit = memory_limit()
    if n_bytes > limit:
        raise ValueError(
            f"{what} needs about {n_bytes / 2**30:,.1f} GiB of memory, "
            f"but this process can have at most {limit / 2**30:,.1f} GiB. {remedy}"
        )


@functools.cache
def memory_limit() -> float:
    """Return the most bytes that this process could hold; infinite where that is unknown.

    This is the machine's memory, or the limit of a container or cluster job if that is lower.
    It is not the memory free at the moment, so the same job always gets the same answer.
    """
    if not hasattr(os, "sysconf"):  # Windows
        return math.inf
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_limits()])


def _cgroup_limits() -> list[int]:
    """Read the limits of this process's Linux control group and of its ancestors."""
    if not _OWN_CGROUPS.exists():
        return []
    files = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controller:
                files.append(_CGROUP_ROOT / folder / "memory.max")
            elif controller == "memory":
                files.append(_CGROUP_ROOT / "memory" / folder / "memory.limit_in_bytes")
    texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(text) for text in texts if text.isdigit()]
