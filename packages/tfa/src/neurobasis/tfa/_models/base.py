"""What TFA and HTFA share: a subject's factors or the template, as maps and as tables."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.images import ImageSpace
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa._inputs.recording import check_coords
from neurobasis.tfa._inputs.settings import check_subsample, check_tolerance, check_width_bounds
from neurobasis.tfa._math.factors import PROFILES, Factors
from neurobasis.tfa._math.geometry import VOLUME, part_of, place_points, to_anatomy
from neurobasis.tfa._math.penalties import LOSSES
from neurobasis.tfa._math.scaling import column_blocks
from neurobasis.tfa._math.settings import Settings
from neurobasis.tfa._math.shapes import resample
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
        centroids, variances, mean_squares = self._moments()
        table = place_table(self.centers_, self.widths_)
        n_axes: int | IntArray = int(np.count_nonzero(np.ptp(self.coords_, axis=0))) or 1
        if self._chart is not None:
            # On the cortex: name each centre's vertex, and measure along the two axes of the sheet.
            tree, centers = KDTree(self.coords_), self._factors.mean_centers
            centroids = self._chart[tree.query(centroids)[1], :3]
            variances *= self.widths_ / self._factors.mean_widths
            n_axes = np.where(part_of(centers) == VOLUME, 3, 2)
            if self.space_ is not None:
                nearest = self.space_.column_table().iloc[tree.query(centers)[1]]
                table.insert(0, "vertex", nearest["vertex"].array)
                table.insert(0, "structure", nearest["structure"].array)
        table[[f"centroid_{axis}" for axis in "xyz"[: centroids.shape[1]]]] = centroids
        table["spread"] = np.sqrt(variances / n_axes)
        weights = np.vstack(list(self.weights_))
        table["strength"] = np.sqrt(mean_squares * np.mean(weights**2, axis=0))
        return table

    def component_table(self) -> pd.DataFrame:
        """Describe the components of each factor, as the command's ``components.tsv`` does.

        Returns
        -------
        DataFrame
            The centre, ``width`` and ``proportion``, by factor and component.
        """
        factors = self._in_brain(self._factors)
        k, m, d = factors.centers.shape
        table = place_table(factors.centers.reshape(-1, d), factors.widths.ravel())
        index = pd.MultiIndex.from_product([range(k), range(m)], names=["factor", "component"])
        return table.assign(proportion=factors.proportions.ravel()).set_axis(index)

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

    def _settings(self) -> Settings:
        """Check the arguments that TFA and HTFA share, as far as one can without the data."""
        n_factors = check_integer("n_factors", self.n_factors, minimum=1)
        n_components = check_integer(
            "components_per_factor", self.components_per_factor, minimum=1, maximum=3
        )
        loss = check_choice("loss", self.loss, [*LOSSES, "linear+soft_l1"])
        mode = check_choice("mode", self.mode, ("fast", "exact"))
        check_choice("standardize", self.standardize, ("auto", True, False))
        free = check_choice("shape", self.shape, ("radial", "free")) == "free"
        if free and loss != "linear":
            raise ValueError(
                f"shape='free' fits each voxel by least squares, which would undo loss={loss!r}. "
                "Remove outliers with confounds, and use loss='linear'."
            )
        return Settings(
            n_factors=n_factors,
            n_components=n_components,
            kernel=check_choice("kernel", self.kernel, PROFILES),
            free=free,
            losses=tuple(loss.split("+")),
            standardize=self.standardize,
            ridge=check_choice("weight_method", self.weight_method, ("ridge", "ols")) == "ridge",
            n_init=check_integer("n_init", self.n_init, minimum=1),
            width_bounds=check_width_bounds(self.width_bounds),
            subsample=check_subsample(self.subsample),
            exact=mode == "exact",
            max_iter=check_integer("max_iter", self.max_iter, minimum=0),
            tol=check_tolerance(self.tol, mode, loss, n_factors, n_components),
            device=self.device,
        )

    def _moments(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the centroid and variance of each radial map's positive part, and mean squares."""
        factors, coords = self._factors, self.coords_
        origin = coords.mean(axis=0)
        moments = np.zeros((len(factors), coords.shape[1] + 2))  # of (1, ‖r‖², r)
        energy = np.zeros(len(factors))
        for block in column_blocks((len(factors), len(coords))):
            maps = factors.evaluate(coords[block], self.kernel)
            offsets = coords[block] - origin
            powers = np.column_stack([np.ones(len(offsets)), (offsets**2).sum(axis=1), offsets])
            moments += np.maximum(maps, 0) @ powers
            # A free shape's faint, distant parts would draw the centroid off, so count only here.
            if self.shape_deviations_ is not None:
                maps += self.shape_deviations_[:, block].toarray()
            energy += np.vecdot(maps, maps)

        # A factor that vanishes inside the mask keeps its centre as its centroid.
        present = moments[:, :1] > 0
        means = moments / np.where(present, moments[:, :1], 1)
        variances = np.maximum(means[:, 1] - (means[:, 2:] ** 2).sum(axis=1), 0)
        centroids = np.where(present, means[:, 2:] + origin, factors.mean_centers)
        return centroids, variances, energy / len(coords)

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
        return resample(self.shape_deviations_, self.coords_, points)

    def _store(self, factors: Factors, deviations: sparse.csc_array | None = None) -> None:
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

    def _locations(self) -> str:
        """Name the columns of the data, in the plural."""
        if self._chart is None:
            return "voxels"
        return "grayordinates" if (part_of(self.coords_) == VOLUME).any() else "vertices"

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
