"""The descent to a minimum of the objective, within bounds and on the cortex's spheres."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from neurobasis.core.optimize import Minimum, minimize_lbfgs, minimize_newton
from neurobasis.core.typing import BoolArray, FloatArray
from neurobasis.tfa._math.factors import PROFILES, Factors
from neurobasis.tfa._math.geometry import Layout, on_spheres, parameter_bounds, tangent_maps
from neurobasis.tfa._math.objective import Evaluation, Objective, add_diagonal_blocks
from neurobasis.tfa._math.products import TiledData
from neurobasis.tfa._math.settings import TUNING


@dataclass(frozen=True, eq=False)
class Descent:
    """An objective on some data, with the bounds on centres and widths.

    On the cortex, ``layout`` holds the centres in place of ``box``.
    """

    objective: Objective
    data: TiledData
    box: tuple[FloatArray, FloatArray]
    width_bounds: tuple[float, float]
    layout: Layout | None = None
    parts_twins: bool = True

    def on(self, cells: TiledData, edge: float) -> Self:
        """Return plain least squares on a sketch, with widths that cells of this edge resolve."""
        low, high = self.width_bounds
        resolved = 0.4 * edge**2 * PROFILES[self.objective.kernel].relative_width
        return replace(
            self,
            objective=replace(self.objective, loss="linear", penalty=None),
            data=cells,
            width_bounds=(min(max(low, resolved), high), high),
        )

    def run(self, start: Factors, tol: float, max_iter: int) -> Minimum[Evaluation]:
        """Descend from ``start`` until a step would gain less than ``tol``, relatively.

        Twins are penalised if the fit has false ones. Where the start misjudged that, the descent
        goes on under the other objective.
        """
        x = np.clip(start.parameters().ravel(), *self._bounds(start))
        start = self._held(Factors.from_parameters(x, start.centers.shape))
        first = self.objective.at(self.data, start)
        if not (self.parts_twins and max_iter):
            return self._minimize(first, tol, max_iter)

        if not first.twins or tol >= TUNING.twin_tol:
            return self._part_twins(first, tol, max_iter)

        # Settling the penalty takes several descents, and only the last needs all its digits.
        rough = self._part_twins(first, TUNING.twin_tol, max_iter)
        last = self._minimize(rough.point, tol, max_iter - len(rough.trace) + 1)
        return replace(last, trace=np.append(rough.trace[:-1], last.trace))

    def _part_twins(self, first: Evaluation, tol: float, max_iter: int) -> Minimum[Evaluation]:
        """Minimise under the penalty on twins that the fit turns out to need."""
        stiffness = TUNING.twin_cost * self.data.energy / 2 / len(first.factors)
        penalised = first.has_false_twins()
        minimum = self._minimize(first.with_stiffness(penalised * stiffness), tol, max_iter)
        if penalised and minimum.point.twins and not minimum.point.has_false_twins():
            penalised = False
            minimum = self._minimize(minimum.point.with_stiffness(0.0), tol, max_iter)
        if not penalised and minimum.point.has_false_twins():
            minimum = self._minimize(minimum.point.with_stiffness(stiffness), tol, max_iter)

        # A gentle penalty converges fast, but a strong pair may overcome it.
        for _ in range(TUNING.most_stiffenings):
            end = minimum.point
            if not end.twins.value or end.twins.cosines.max() <= TUNING.most_cosine:
                break
            end = end.with_stiffness(10 * end.objective.stiffness)
            minimum = self._minimize(end, tol, max_iter)
        return minimum

    def _held(self, factors: Factors) -> Factors:
        return on_spheres(factors) if self.layout else factors

    def _bounds(self, factors: Factors) -> tuple[FloatArray, FloatArray]:
        box = self.layout.box(factors) if self.layout else self.box
        return parameter_bounds(box, self.width_bounds, factors)

    def _minimize(self, first: Evaluation, tol: float, max_iter: int) -> Minimum[Evaluation]:
        """Minimise the objective of ``first``, from its factors."""
        objective, start = first.objective, first.factors
        bounds = self._bounds(start)
        x0 = np.clip(start.parameters().ravel(), *bounds)

        def evaluate(x: FloatArray) -> _Step:
            factors = Factors.from_parameters(x, start.centers.shape)
            point = first
            if not np.array_equal(x, x0):
                point = objective.at(self.data, self._held(factors))
            return _Step(point, tangent_maps(factors) if self.layout else None)

        def tolerance(step: _Step) -> float:
            return step.point.negligible(tol)

        # The Gauss–Newton matrix costs the cube of K. Among many factors each meets only a few
        # others, so its own curvature is a preconditioner that leaves L-BFGS little to learn.
        exact = self.data.backend.exact
        if start.widths.size > TUNING.many_factors and not exact:
            found = minimize_lbfgs(evaluate, x0, *bounds, tolerance=tolerance, max_iter=max_iter)
        else:
            found = minimize_newton(
                evaluate,
                x0,
                *bounds,
                tolerance=tolerance,
                max_iter=max_iter,
                refresh=max_iter,  # BFGS updates do better than a new Gauss–Newton matrix
                damping=TUNING.first_damping,
            )
        return Minimum(found.x, found.point.point, found.trace, found.reason)


@dataclass(frozen=True, eq=False)
class _Step:
    """An evaluation as a minimiser sees it.

    On the cortex the minimiser moves centres freely, and they are evaluated where they project on
    their sphere. ``tangents`` then holds what ``tangent_maps`` gives.
    """

    point: Evaluation
    tangents: tuple[FloatArray, FloatArray] | None

    @property
    def value(self) -> float:
        return self.point.value

    def metric(self) -> FloatArray:
        return self.point.metric()

    def gradient(self) -> FloatArray:
        return self._chained(self.point.gradient())

    def precondition(self, vector: FloatArray, free: BoolArray) -> FloatArray:
        return vector * free / self._scales

    @cached_property
    def _scales(self) -> FloatArray:
        scales = self.metric()
        if self.point.prior:
            scales = scales + np.maximum(np.diagonal(self.point.prior[2], 0, 1, 2).ravel(), 0)
        return scales

    def curvature(self) -> FloatArray:
        matrix = self.point.curvature()
        if self.tangents is None:
            return matrix
        matrix = self._chained(self._chained(matrix).T)
        # A move off the sphere changes nothing, and gets a curvature that keeps it at zero.
        radial = self.tangents[1]
        add_diagonal_blocks(matrix, radial * self.metric().reshape(len(radial), -1)[:, :1, None])
        return matrix

    def _chained(self, rows: FloatArray) -> FloatArray:
        """Apply the chain rule along the first axis."""
        if self.tangents is None:
            return rows
        jacobians = self.tangents[0]
        return np.reshape(jacobians @ rows.reshape(*jacobians.shape[:2], -1), rows.shape)
