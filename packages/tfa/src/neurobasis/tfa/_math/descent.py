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
from neurobasis.tfa._math.sketch import Sketch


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
    guide: Sketch | None = None
    parts_twins: bool = True

    def on(self, sketch: Sketch) -> Self:
        """Return plain least squares on a sketch, with widths that its cells can resolve."""
        low, high = self.width_bounds
        resolved = 0.4 * sketch.edge**2 * PROFILES[self.objective.kernel].relative_width
        return replace(
            self,
            objective=replace(self.objective, loss="linear", penalty=None),
            data=sketch.data,
            width_bounds=(min(max(low, resolved), high), high),
            guide=None,
        )

    def run(self, start: Factors, tol: float, max_iter: int) -> Minimum[Evaluation]:
        """Descend from ``start`` until a step would gain less than ``tol``, relatively.

        Twins are penalised if the fit has false ones. Where the start misjudged that, the descent
        goes on under the other objective.
        """
        exact, linear = self.data.backend.exact, self.objective.loss == "linear"
        # A mixture's Hessian is indefinite for most of the way, which forces short steps.
        newton = exact or (linear and start.n_components == 1)
        objective = replace(self.objective, newton=newton, cautious=True)
        x = np.clip(start.parameters().ravel(), *self._bounds(start))
        start = self._held(Factors.from_parameters(x, start.centers.shape))
        first = objective.at(self.data, start, self.guide)
        if not (self.parts_twins and max_iter):
            return self._minimize(first, tol, max_iter)

        stiffness = TUNING.twin_cost * self.data.energy / 2 / len(start)
        penalised = first.has_false_twins()
        minimum = self._minimize(first.with_stiffness(penalised * stiffness), tol, max_iter)
        end = minimum.point
        if end.twins and end.has_false_twins() != penalised:
            end = end.with_stiffness(0.0 if penalised else stiffness)
            minimum = self._minimize(end, tol, max_iter)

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
                point = objective.at(self.data, self._held(factors), self.guide)
            return _Step(point, tangent_maps(factors) if self.layout else None)

        def tolerance(step: _Step) -> float:
            return step.point.negligible(tol)

        # A Hessian's cost grows with the cube of K. Among many factors each meets only a few
        # others, so its own curvature is a preconditioner that leaves L-BFGS little to learn.
        if start.widths.size > TUNING.many_factors and not self.data.backend.exact:
            found = minimize_lbfgs(evaluate, x0, *bounds, tolerance=tolerance, max_iter=max_iter)
            return Minimum(found.x, found.point.point, found.trace, found.reason)
        refresh = TUNING.steps_per_hessian * start.n_components
        if self.data.backend.exact and objective.loss == "linear":
            refresh = 1
        found = minimize_newton(
            evaluate,
            x0,
            *bounds,
            tolerance=tolerance,
            max_iter=max_iter,
            refresh=refresh,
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
        hessian = self.point.curvature()
        if self.tangents is not None:
            hessian = self._chained(self._chained(hessian).T)
            add_diagonal_blocks(hessian, self._radial_curvature)
        return hessian

    @cached_property
    def _radial_curvature(self) -> FloatArray:
        """A move off the sphere changes nothing, and gets a curvature that keeps it at zero."""
        assert self.tangents is not None
        radial = self.tangents[1]
        return radial * self.metric().reshape(len(radial), -1)[:, :1, None]

    def _chained(self, rows: FloatArray) -> FloatArray:
        """Apply the chain rule along the first axis."""
        if self.tangents is None:
            return rows
        jacobians = self.tangents[0]
        return np.reshape(jacobians @ rows.reshape(*jacobians.shape[:2], -1), rows.shape)
