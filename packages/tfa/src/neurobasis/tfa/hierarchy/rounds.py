"""The state of the alternation between subjects and templates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from neurobasis.core.typing import FloatArray
from neurobasis.tfa.hierarchy.template import Hierarchy
from neurobasis.tfa.model.fields import Factors

_MEMORY = 3
_LONGEST_LEAP = 0.1  # scaled as in `_units`


@dataclass(frozen=True, eq=False)
class Rounds:
    """The templates and the subjects' fits after some rounds, with their histories.

    ``length`` scales the moves of centres. ``steps`` holds the nodes before and after each of the
    latest updates.
    """

    hierarchy: Hierarchy
    fits: list[Factors]
    length: float
    templates: tuple[Factors, ...]
    objectives: tuple[float, ...] = ()
    changes: tuple[float, ...] = ()
    steps: tuple[tuple[FloatArray, FloatArray], ...] = ()
    reason: str | None = None

    def after(self, fits: Sequence[Factors], objective: float) -> Self:
        """Return the state after one more round."""
        before, hierarchy = self.hierarchy.nodes, self.hierarchy.updated(fits)
        objectives = (*self.objectives, objective)
        changes = (*self.changes, float(np.abs((hierarchy.nodes - before) / self._units()).max()))
        return replace(
            self,
            hierarchy=hierarchy,
            fits=list(fits),
            templates=(*self.templates, hierarchy.template),
            objectives=objectives,
            changes=changes,
            steps=(*self.steps[-_MEMORY:], (before, hierarchy.nodes)),
            reason=self.reason or stop_reason(changes, objectives),
        )

    def hastened(self) -> Self:
        """Extrapolate the nodes towards the update's fixed point (Anderson, 1965).

        Subjects under a strong prior hardly leave their template, so plain updates crawl.
        """
        if self.reason or self.hierarchy.accumulates or len(self.steps) < 2:
            return self
        units, (before, after) = self._units(), np.moveaxis(np.array(self.steps), 1, 0)
        moves = ((after - before) / units).reshape(len(after), -1)
        shares = np.linalg.lstsq(np.diff(moves, axis=0).T, moves[-1], rcond=1e-3)[0]
        leap = np.tensordot(shares, np.diff(after, axis=0), 1)
        nodes = after[-1] - np.clip(leap, -_LONGEST_LEAP * units, _LONGEST_LEAP * units)
        return replace(self, hierarchy=replace(self.hierarchy, nodes=nodes))

    def _units(self) -> FloatArray:
        """Centres move in units of ``length``, widths relatively, and logits as they are."""
        units = np.ones_like(self.hierarchy.nodes)
        units[..., :-2], units[..., -2] = self.length, self.hierarchy.nodes[..., -2]
        return units


def stop_reason(changes: Sequence[float], objectives: Sequence[float]) -> str | None:
    """Say why the rounds should end, given each one's template change and summed objective."""
    if changes[-1] <= 1e-3:
        return "converged"
    if len(changes) > 3 and min(changes[-3:]) >= 0.9 * min(changes[:-3]):
        return "stalled"
    if len(objectives) > 2 and np.abs(np.diff(objectives[-3:])).max() < 1e-5 * objectives[-1]:
        return "objective"
    return None
