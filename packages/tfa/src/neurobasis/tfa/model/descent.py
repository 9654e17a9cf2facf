"""Descent to the nearest minimum within the bounds."""

from dataclasses import dataclass, replace
from typing import Self

from neurobasis.core.optimize import Minimum, minimize_newton
from neurobasis.core.typing import FloatArray
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.model.geometry import parameter_bounds
from neurobasis.tfa.model.objective import Evaluation, Objective
from neurobasis.tfa.model.products import TiledData
from neurobasis.tfa.model.profiles import PROFILES
from neurobasis.tfa.model.sketch import Sketch

_STEPS_PER_HESSIAN = 6


@dataclass(frozen=True, eq=False)
class Descent:
    """An objective on some data, with the bounds on centres and widths."""

    objective: Objective
    data: TiledData
    box: tuple[FloatArray, FloatArray]
    width_bounds: tuple[float, float]
    guide: Sketch | None = None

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
        """Descend from ``start`` until a step would gain less than ``tol``, relatively."""
        shape = start.centers.shape
        exact, linear = self.data.backend.exact, self.objective.loss == "linear"
        # A mixture's Hessian is indefinite for most of the way, which forces short steps.
        newton = exact or (linear and start.n_components == 1)
        objective = replace(self.objective, newton=newton, cautious=True)
        return minimize_newton(
            lambda x: objective.at(self.data, Factors.from_parameters(x, shape), self.guide),
            start.parameters().ravel(),
            *parameter_bounds(self.box, self.width_bounds, start),
            tolerance=lambda point: point.negligible(tol),
            max_iter=max_iter,
            refresh=1 if exact and linear else _STEPS_PER_HESSIAN * start.n_components,
            damping=1e-2,
        )
