"""What TFA and HTFA share: a subject's factors or the template, as maps and as tables."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.images import ImageSpace
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa._inputs.recording import check_coords
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.geometry import VOLUME, part_of, place_points, to_anatomy
from neurobasis.tfa._math.shapes import Locations
from neurobasis.tfa._math.weights import FitStatistics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: What both estimators store, with the axes of each array.
FITTED_FACTORS: dict[str, Any] = {
    "centers_": "factors dimensions",
    "widths_": "factors",
    "component_centers_": "factors components dimensions",
    "component_widths_": "factors components",
    "component_proportions_": "factors components",
    "shape_deviations_": "factors voxels",
    "coords_": "voxels dimensions",
    "_chart": "voxels measures",  # on the cortex, what leads from coords_ to the anatomy
    "space_": ImageSpace | None,
    "statistics_": FitStatistics,
    "objective_trace_": "steps",
    "stop_reason_": str,
    "converged_": bool,
}
_BLOCK_VOXELS = 8192


class FactorModel(BaseEstimator):  # type: ignore[misc]
    """An estimator of factors at the voxels ``coords_``, which may lie in an image's ``space_``."""

    kernel: str
    init: Any
    mesh: Any
    coords_: NDArray[np.float64]
    _chart: FloatArray | None
    space_: ImageSpace | None

    @property
    def factors_(self) -> FloatArray:
        """The factors (an HTFA's template) at ``coords_``, (K, n_voxels); computed on each use."""
        check_is_fitted(self)
        return self._maps(self.coords_)

    @property
    def factors_img_(self) -> Any:
        """``factors_`` as an image on the input's grid, NaN outside the mask."""
        return self._space().to_image(self.factors_)

    @property
    def anatomical_coords_(self) -> FloatArray:
        """Where each column lies in the brain, (n_voxels, D): ``coords_``, but on the cortex."""
        check_is_fitted(self)
        return self.coords_ if self._chart is None else self._chart[:, :3]

    def factors_at(self, coords: ArrayLike) -> FloatArray:
        """Evaluate the factors at any positions.

        A free shape deviates from its radial map as it does at the nearest fitted voxel, and not at
        all a voxel or more beyond the mask.

        Parameters
        ----------
        coords : array of shape (n_points, D)
            The positions, in the units of ``centers_``. On the cortex, each counts as the fitted
            vertex or voxel that is nearest to it.

        Returns
        -------
        ndarray of shape (K, n_points)
            Each factor's value at each position.
        """
        check_is_fitted(self)
        points = self._check_dimensions(check_coords(coords))
        if self._chart is not None:
            points = place_points(points, self.coords_, self._chart)
        return self._maps(points)

    def factor_table(self) -> pd.DataFrame:
        """Describe each factor (of an HTFA's template), as the commands' ``centers.tsv`` does.

        Returns
        -------
        DataFrame
            One row for each factor. ``x``, ``y``, ``z`` and ``width`` are the fitted centre, which
            may lie outside the mask, and width. ``centroid_x``, ``centroid_y``, ``centroid_z`` and
            ``spread`` are the mean and the standard deviation along an axis of the positive part
            of the radial map inside the mask: the centre and σ, for a Gaussian well inside it.
            ``strength`` is the root mean square of what the factor adds to the reconstruction.
            On the cortex, ``structure`` and ``vertex`` name the centre, all positions are
            anatomical, and ``width`` and ``spread`` are in mm² and mm of cortex.
        """
        return factor_table(self)

    def component_table(self) -> pd.DataFrame:
        """Describe the components of each factor, as the command's ``components.tsv`` does.

        Returns
        -------
        DataFrame
            The centre, ``width`` and ``proportion``, by factor and component.
        """
        return component_table(self._in_brain(self._factors))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the factors as numbered discs; see :func:`~neurobasis.tfa.plotting.plot_factors`.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        from neurobasis.tfa.plotting import plot_factors

        return plot_factors(self, ax=ax)

    def __sklearn_clone__(self) -> Self:
        copy: Self = super().__sklearn_clone__()
        copy.init = deepcopy(self.init)  # a fitted start stays fitted
        return copy

    @property
    def _factors(self) -> Factors:
        check_is_fitted(self)
        return Factors(self.component_centers_, self.component_widths_, self.component_proportions_)

    @cached_property
    def _locations(self) -> Locations:
        return Locations(self.coords_)

    def _maps(self, points: FloatArray, factors: Any = slice(None)) -> FloatArray:
        """Evaluate some of the factors at any points, as (n_factors, n_points)."""
        maps = self._factors[factors].evaluate(points, self.kernel)
        deviations = self._deviations_at(points)
        if deviations is not None:
            maps += deviations[factors].toarray()
        return maps

    def _deviations_at(self, points: FloatArray) -> sparse.csc_array | None:
        if self.shape_deviations_ is None or points is self.coords_:
            return self.shape_deviations_
        return self._locations.resample(self.shape_deviations_, points)

    def _store(self, factors: Factors, deviations: sparse.csc_array | None = None) -> None:
        for cached in "_locations", "_gram":
            self.__dict__.pop(cached, None)
        self.shape_deviations_ = deviations
        self.centers_, self.widths_ = self._places(factors)
        self.component_centers_ = factors.centers
        self.component_widths_ = factors.widths
        self.component_proportions_ = factors.proportions

    def _in_brain(self, factors: Factors) -> Factors:
        """Give factors on the cortex their anatomical centres and widths. Others pass."""
        if self._chart is None:
            return factors
        return to_anatomy(factors, self.coords_, self._chart)

    def _places(self, factors: Factors) -> tuple[FloatArray, FloatArray]:
        """Return each factor's centre (K, D) and width (K,), as they are reported."""
        shown = self._in_brain(Factors.of(factors.mean_centers, factors.mean_widths))
        return shown.mean_centers, shown.mean_widths

    def _space(self) -> ImageSpace:
        check_is_fitted(self)
        if self.space_ is None:
            raise AttributeError(
                f"This {type(self).__name__} was fitted to arrays, so it has no mask and no images."
            )
        return self.space_

    def _check_dimensions(self, coords: FloatArray) -> FloatArray:
        d = self.centers_.shape[1]
        if coords.shape[1] != d:
            raise ValueError(f"coords has {coords.shape[1]} columns, but the factors are {d}-D.")
        return coords


class FittedFactors(Protocol):
    """What a table needs of a fitted model. ``weights_`` may be a list, with an array a subject."""

    coords_: NDArray[np.float64]
    centers_: FloatArray
    widths_: FloatArray
    space_: ImageSpace | None
    _chart: FloatArray | None
    kernel: str
    shape_deviations_: Any

    @property
    def weights_(self) -> FloatArray | list[FloatArray]: ...

    @property
    def _factors(self) -> Factors: ...

    def _maps(self, points: FloatArray) -> FloatArray: ...


def factor_table(model: FittedFactors) -> pd.DataFrame:
    """Give each factor's place, footprint and strength; ``TFA.factor_table`` has the columns."""
    factors = model._factors
    coords, centers = model.coords_, factors.mean_centers
    # Sum the moments (1, ‖r‖², r) of the positive part of each map, a block of voxels at a time.
    origin = coords.mean(axis=0)
    moments = np.zeros((len(centers), coords.shape[1] + 2))
    energy = np.zeros(len(centers))
    for start in range(0, len(coords), _BLOCK_VOXELS):
        points = coords[start : start + _BLOCK_VOXELS]
        maps = model._maps(points)
        energy += np.einsum("kv,kv->k", maps, maps)
        if model.shape_deviations_ is not None:  # Faint, distant parts would draw the centroid off.
            maps = factors.evaluate(points, model.kernel)
        offsets = points - origin
        powers = np.column_stack([np.ones(len(points)), (offsets**2).sum(axis=1), offsets])
        moments += np.maximum(maps, 0) @ powers
    # A factor that vanishes inside the mask keeps its centre as its centroid.
    present = moments[:, :1] > 0
    means = moments / np.where(present, moments[:, :1], 1)
    variances = np.maximum(means[:, 1] - (means[:, 2:] ** 2).sum(axis=1), 0)
    centroids = np.where(present, means[:, 2:] + origin, centers)
    axes = "xyz"[: coords.shape[1]]
    table = place_table(model.centers_, model.widths_)
    n_axes: Any = max(1, np.count_nonzero(np.ptp(coords, axis=0)))
    if model._chart is not None:
        # On the cortex: name each centre's vertex, and measure along the two axes of the sheet.
        tree = KDTree(coords)
        centroids = model._chart[tree.query(centroids)[1], :3]
        variances *= model.widths_ / factors.mean_widths
        n_axes = np.where(part_of(centers) == VOLUME, 3, 2)
        if model.space_ is not None:
            nearest = model.space_.column_table().iloc[tree.query(centers)[1]]
            table.insert(0, "vertex", nearest["vertex"].array)
            table.insert(0, "structure", nearest["structure"].array)
    table[[f"centroid_{axis}" for axis in axes]] = centroids
    table["spread"] = np.sqrt(variances / n_axes)
    weights = np.vstack(list(model.weights_))
    table["strength"] = np.sqrt(energy / len(coords) * np.mean(weights**2, axis=0))
    return table


def component_table(factors: Factors) -> pd.DataFrame:
    """Give the centre, width and proportion of every component, one row each."""
    k, m, d = factors.centers.shape
    index = pd.MultiIndex.from_product([range(k), range(m)], names=["factor", "component"])
    table = pd.DataFrame(factors.centers.reshape(-1, d), index, list("xyz"[:d]))
    table["width"] = factors.widths.ravel()
    table["proportion"] = factors.proportions.ravel()
    return table


def weight_table(weights: FloatArray, runs: IntArray) -> pd.DataFrame:
    """Give the run and the weights of every sample, one row each."""
    table = pd.DataFrame(weights).add_prefix("factor_").rename_axis("sample")
    table.insert(0, "run", runs)
    return table


def group_name(key: Hashable) -> str:
    """Spell out a group's label, or the labels that lead to it."""
    return " / ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def place_table(centers: FloatArray, widths: FloatArray) -> pd.DataFrame:
    """Give each factor's centre and width, one row each."""
    table = pd.DataFrame(centers, columns=list("xyz"[: centers.shape[1]]))
    return table.assign(width=widths).rename_axis("factor")


def stack_tables(column: str, names: Iterable[Any], tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Join tables, with their ``names`` as an outer index that is called ``column``."""
    return pd.concat(list(tables), keys=[str(name) for name in names], names=[column])
