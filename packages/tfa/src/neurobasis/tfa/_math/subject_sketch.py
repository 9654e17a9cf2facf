"""A sketch that stands in for a subject until the last round.

It holds the means over a few thousand cells, so its size depends on K alone. Every function here
is one worker's task.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import BoolArray, FloatArray
from neurobasis.tfa._math.descent import Descent
from neurobasis.tfa._math.factors import PROFILES, Factors
from neurobasis.tfa._math.fit import Problem
from neurobasis.tfa._math.geometry import Layout, cubic_cells
from neurobasis.tfa._math.objective import Evaluation, Objective
from neurobasis.tfa._math.penalties import FactorPrior, Penalty
from neurobasis.tfa._math.products import Backend, TiledData
from neurobasis.tfa._math.search import (
    Search,
    Sketch,
    coarse_cells,
    leading_components,
    make_sketch,
)
from neurobasis.tfa._math.settings import TUNING
from neurobasis.tfa._math.template import align


@dataclass(frozen=True, eq=False)
class SubjectSketch:
    """Scaled data as ``rows`` (cells, columns), each the mean of ``counts`` locations.

    Attributes
    ----------
    split : int
        The columns before it come from the first half of the samples. 0 if there are too few.
    blur : float
        What averaging within cells adds to a width. Factors go in and come out without it.
    """

    rows: FloatArray
    coords: FloatArray
    counts: FloatArray
    edge: float
    split: int
    blur: float
    objective: Objective
    box: tuple[FloatArray, FloatArray]
    width_bounds: tuple[float, float]
    layout: Layout | None
    max_iter: int

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """Sketch a subject. Each half of a long recording keeps its own leading components."""
        full, n_samples = problem.full, problem.full.data.n_samples
        # As in a single fit, cells hold three or more locations, unless there are few.
        n_cells = TUNING.subject_cells_per_factor * problem.settings.n_factors
        most_cells = len(problem.coords) // TUNING.locations_per_cell
        n_cells = min(
            max(n_cells, TUNING.fewest_fine_cells), max(most_cells, TUNING.fewest_subject_cells)
        )
        sketch = make_sketch(full.data, n_cells, n_samples, problem.limit)
        rows, most = sketch.rows.astype(np.float32), problem.search.n_samples
        split = n_samples // 2 if n_samples >= TUNING.fewest_halved_samples else 0
        if split > most:
            halves = [
                h @ leading_components(h, sketch.counts, most) for h in np.hsplit(rows, [split])
            ]
            rows, split = np.hstack(halves, dtype=np.float32), most
        return cls(
            rows=rows,
            coords=sketch.coords,
            counts=sketch.counts,
            edge=sketch.edge,
            split=split,
            blur=_blur(full, sketch),
            objective=replace(full.objective, loss="linear"),
            box=full.box,
            width_bounds=full.width_bounds,
            layout=full.layout,
            max_iter=problem.settings.max_iter,
        )

    def coarsened(self, n_cells: int) -> Self:
        """Return a sketch of this sketch, with about ``n_cells`` cells and the same columns."""
        if len(self.coords) <= 1.5 * n_cells:
            return self
        fine = self.descent()
        sketch = make_sketch(fine.data, n_cells, self.rows.shape[1])
        return replace(
            self,
            rows=sketch.rows,
            coords=sketch.coords,
            counts=sketch.counts,
            edge=sketch.edge,
            blur=self.blur + _blur(fine, sketch),
        )

    def fingerprint(self) -> list[float]:
        """Return a few fixed projections of the data, each about standard normal."""
        rng = np.random.default_rng(0)
        left, right = (rng.standard_normal((4, n)) for n in self.rows.shape)
        with single_threaded():
            values = np.vecdot(left @ self.rows, right) / np.linalg.norm(self.rows)
        return [float(value) for value in values]

    def descent(self, cells: BoolArray | None = None, columns: slice = slice(None)) -> Descent:
        """Lay out some of the cells and columns."""
        chosen = slice(None) if cells is None else cells
        rows, coords, counts = self.rows[chosen, columns], self.coords[chosen], self.counts[chosen]
        data = TiledData(rows.__getitem__, coords, Backend(), counts)
        ridge = self.objective.ridge * counts.sum() / self.counts.sum()
        bounds = self.width_bounds[0] + self.blur, self.width_bounds[1] + self.blur
        descent = Descent(replace(self.objective, ridge=ridge), data, self.box, bounds, self.layout)
        if not self.blur:  # every cell is one location
            return descent
        return descent.on(data, self.edge)

    def search(self, descent: Descent, n_factors: int, n_components: int) -> Search:
        """Return a search for factors whose finer sketch is this one, laid out as ``descent``."""
        search = Search(descent, n_factors, n_components, None)
        search.middle = Sketch(self.rows, self.coords, self.counts, self.edge, descent.data)
        return search

    def solve(
        self,
        descent: Descent,
        start: Factors,
        prior: FactorPrior | None,
        steps: int = TUNING.round_steps,
    ) -> Evaluation:
        """Descend. The factors of the result are blurred."""
        if prior is not None:
            penalty = Penalty(replace(prior, widths=np.add(prior.widths, self.blur)))
            descent = replace(descent, objective=replace(descent.objective, penalty=penalty))
        blurred = replace(start, widths=start.widths + self.blur)
        return descent.run(blurred, TUNING.middle_tol, min(steps, self.max_iter)).point

    def sharp(self, factors: Factors) -> Factors:
        """Return the factors of a result without the blur."""
        return replace(factors, widths=np.clip(factors.widths - self.blur, *self.width_bounds))


def _blur(fine: Descent, sketch: Sketch) -> float:
    """Return what a cell's mean adds to a width: twice the variance within it, along an axis."""

    def variance(data: TiledData) -> float:
        return float(np.trace(np.cov(data.coords.T, aweights=data.counts, bias=True)))

    if len(sketch.coords) == len(fine.data.coords):
        return 0.0
    n_axes = int(np.count_nonzero(fine.box[1] > fine.box[0]))
    if fine.layout and fine.layout.mostly_spheres:
        n_axes = 2
    within = max(variance(fine.data) - variance(sketch.data), 0.0) / n_axes
    return float(2 * within * PROFILES[fine.objective.kernel].relative_width)


@single_threaded()
def fit_under(subject: SubjectSketch, prior: FactorPrior, start: Factors) -> tuple[Factors, float]:
    """Return the fit from this start, matched to the prior, and its objective."""
    point = subject.solve(subject.descent(), start, prior)
    return align(prior.mean, subject.sharp(point.factors)), point.value


@single_threaded()
def held_out_errors(
    subject: SubjectSketch, priors: Sequence[FactorPrior], swap: bool
) -> FloatArray:
    """Fit half of the data under each prior in turn, and return the errors on the other half.

    The halves are the early and the late samples, whose weights are estimated anew. With too few
    samples they are alternate slabs of space, and the weights come from the fitted slabs.
    Slabs are noisier, so with ``swap`` they then change roles, and the errors are summed.
    """
    if subject.split:
        subject = subject.coarsened(coarse_cells(*priors[0].mean.widths.shape))
        early, late = slice(subject.split), slice(subject.split, None)
        folds = [(subject.descent(columns=early), subject.descent(columns=late))]
    else:
        even, odd = map(subject.descent, _slabs(subject, priors[0].mean))
        folds = [(even, odd), (odd, even)] if swap else [(even, odd)]
    errors = np.zeros(len(priors))
    for train, test in folds:
        factors = priors[0].mean
        for i, prior in enumerate(priors):
            point = subject.solve(train, factors, prior, TUNING.steps_per_strength)
            factors = subject.sharp(point.factors)
            held = test.objective.at(test.data, point.factors)
            if subject.split:
                errors[i] += held.misfit
            else:
                errors[i] += held.products.residual_energy(point.weights).sum() / 2
    return errors


def _slabs(subject: SubjectSketch, template: Factors) -> tuple[BoolArray, BoolArray]:
    """Cut the cells into alternate slabs, with gaps that smooth noise does not reach across.

    Without gaps, factors that chase the noise would predict the held-out noise too. The reach is
    that of a Gaussian correlation function through the residual's correlation between neighbours.
    """
    coords = subject.coords
    point = subject.solve(subject.descent(), template, prior=None, steps=0)
    residual = (
        subject.rows - point.factors.evaluate(coords, subject.objective.kernel).T @ point.weights
    )
    # The gap, from the correlation between neighbouring cells' residuals.
    distances, neighbours = KDTree(coords).query(coords, k=[2])
    correlation = np.vdot(residual, residual[neighbours[:, 0]]) / (np.vdot(residual, residual) or 1)
    gap = 0.0
    if correlation > TUNING.uncorrelated:
        gap = np.median(distances) * np.sqrt(
            np.log(TUNING.uncorrelated) / np.log(min(correlation, 0.99))
        )
    # Slabs across the longest axis, each with the gap cut from its far side.
    along = coords[:, np.ptp(coords, axis=0).argmax()]
    block = cubic_cells(coords, TUNING.blocks_per_factor * len(template))[1]
    step = min(max(block, 2 * gap, 2 * subject.edge), float(np.ptp(along)) / 4)
    slab, depth = np.divmod((along - along.min()) / step + 1e-6, 1)
    inside = depth < 1 - np.clip((gap - subject.edge) / step, 0, 0.5)
    even, odd = inside & (slab % 2 == 0), inside & (slab % 2 == 1)
    if min(even.sum(), odd.sum()) > len(coords) / 10:
        return even, odd
    alternate = np.arange(len(coords)) % 2 == 0  # for cells in separate clumps
    return alternate, ~alternate
