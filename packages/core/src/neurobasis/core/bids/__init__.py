"""The one reader of runs, with their times, events, confounds and physiology.

Finding runs needs the ``images`` extra. Reading events, a series or a sidecar does not.
"""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .events import (
        check_events_in_run,
        describe_left_out,
        is_events_table,
        read_events,
        read_events_of_runs,
        refuse_milliseconds,
    )
    from .loose import gather_runs, pair_files
    from .runs import Run, Runs, describe_events
    from .sidecars import Series, Sidecar, Timing, read_series, read_sidecar
    from .studies import find_runs, is_selected, is_study
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Run",
    "Runs",
    "Series",
    "Sidecar",
    "Timing",
    "check_events_in_run",
    "describe_events",
    "describe_left_out",
    "find_runs",
    "gather_runs",
    "is_events_table",
    "is_selected",
    "is_study",
    "pair_files",
    "read_events",
    "read_events_of_runs",
    "read_series",
    "read_sidecar",
    "refuse_milliseconds",
]
