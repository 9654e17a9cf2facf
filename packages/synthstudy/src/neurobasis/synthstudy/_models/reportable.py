"""The base that gives every result `save` and `report`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice
from neurobasis.core.typing import PathLike

if TYPE_CHECKING:
    from neurobasis.core.report import Report


class Reportable(Saveable, ABC):
    """Mixin that gives a result ``save(path)`` and ``report(path)``."""

    def report(self, path: PathLike) -> None:
        """Write a report.

        Parameters
        ----------
        path : path
            An ``.html`` file, which has the figures too, or an ``.md`` or ``.tex`` file.
        """
        check_report_path(path)
        self._build_report().save(path)

    @abstractmethod
    def _build_report(self) -> Report:
        """Assemble the report."""


def check_report_path(path: PathLike) -> None:
    """Refuse a suffix that promises a format which no report has."""
    suffixes = [".html", ".htm", ".md", ".tex"]
    check_choice("The report's suffix", Path(path).suffix.lower(), suffixes)
