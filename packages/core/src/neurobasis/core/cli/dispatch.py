"""Choosing the subcommand, and turning its errors and warnings into single lines.

Typer is imported only once a subcommand is chosen: it would double the time of ``--help``.
"""

import atexit
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points, version

from neurobasis.core.memory import memory_refusal

_USER_ERRORS = (ValueError, TypeError, OSError, ImportError)
_HELP = """\
Usage: neurobasis COMMAND [ARGS]...

  Explain brain and behavioural recordings with a few interpretable basis functions.

Commands:
{commands}

Options:
  -h, --help  Show this message.
  --version   Show the installed versions.

Run 'neurobasis COMMAND --help' for a command's own help."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the ``neurobasis`` command and return its exit status.

    With the environment variable ``NEUROBASIS_TRACEBACK=1``, errors are raised instead of being
    printed.

    Parameters
    ----------
    argv : sequence of str or None, default=None
        The words after ``neurobasis``. None takes them from ``sys.argv``.

    Returns
    -------
    int
        0 for success, 2 for bad input or too little memory, 130 after Ctrl-C, and 143 after a
        request to terminate.
    """
    if argv is None:
        argv = sys.argv[1:]
        _spare_garbage_collector()
    name, *arguments = list(argv) or ["--help"]
    commands = {point.name: point for point in entry_points(group="neurobasis.commands")}

    def dispatch() -> None:
        if name in ("-h", "--help"):
            print(_HELP.format(commands=_listing(commands)))
        elif name == "--version":
            print(_versions(commands))
        elif name in commands:
            _run(commands[name], arguments)
        else:
            installed = ", ".join(sorted(commands)) or "none"
            raise ValueError(f"There is no command {name!r}. Installed commands: {installed}.")

    return exit_status(dispatch)


def exit_status(command: Callable[[], object]) -> int:
    """Call ``command`` with the errors, warnings and signals handled as :func:`main` has them.

    Parameters
    ----------
    command : callable
        Takes no arguments. What it returns is not used.

    Returns
    -------
    int
        The exit status, as from :func:`main`.
    """
    try:
        with (
            _one_line_warnings(),
            _orderly_termination(),
            memory_refusal("This command", "Give it less data at once, or more memory."),
        ):
            command()
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        return 130
    except _USER_ERRORS as error:
        if os.environ.get("NEUROBASIS_TRACEBACK") == "1":
            raise
        _say("error", _describe(error))
        return 2
    return 0


def _spare_garbage_collector() -> None:
    """Keep Python from searching the imported libraries for garbage, time and again.

    They hold most of the process's objects, and searching them takes a quarter of a short command.
    Young objects are collected as usual. Nothing is collected at exit, so a subcommand must close
    its files; one that runs a user's script calls ``atexit.unregister(gc.freeze)``.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)
    atexit.register(gc.freeze)


def _run(point: EntryPoint, arguments: list[str]) -> None:
    from typer.main import get_group

    # As a group, an app keeps its subcommand's name even while it has only one.
    get_group(point.load()).main(
        arguments or ["--help"],
        prog_name=f"neurobasis {point.name}",
        help_option_names=["-h", "--help"],
    )


def _listing(commands: Mapping[str, EntryPoint]) -> str:
    width = max(map(len, commands), default=0)
    lines = []
    for name, point in sorted(commands.items()):
        summary = point.dist.metadata.json.get("summary", "") if point.dist else ""
        lines.append(f"  {name:{width}}  {summary}")
    return "\n".join(lines) or "  None yet: install a library such as neurobasis-tfa."


def _versions(commands: Mapping[str, EntryPoint]) -> str:
    versions = {"neurobasis-core": version("neurobasis-core")}
    for _, point in sorted(commands.items()):
        if point.dist:
            versions[point.dist.name] = point.dist.version
    return "\n".join(f"{name} {number}" for name, number in versions.items())


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def _say(level: str, message: object) -> None:
    print(f"{level}: {' '.join(str(message).split())}", file=sys.stderr)


@contextmanager
def _one_line_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        yield


@contextmanager
def _orderly_termination() -> Iterator[None]:
    """Unwind on SIGTERM, which batch systems send, so that unfinished outputs are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
