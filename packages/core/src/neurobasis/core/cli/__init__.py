"""The ``neurobasis`` command, and the options that its subcommands share.

A package adds a subcommand by registering a ``typer.Typer`` under the entry-point group
``neurobasis.commands``.
"""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .dispatch import exit_status, main
    from .options import (
        ConfoundStrategy,
        Jobs,
        RawFolder,
        RepetitionTime,
        Scheduler,
        Select,
        StartTime,
        print_understood,
        workers,
    )
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "ConfoundStrategy",
    "Jobs",
    "RawFolder",
    "RepetitionTime",
    "Scheduler",
    "Select",
    "StartTime",
    "exit_status",
    "main",
    "print_understood",
    "workers",
]
