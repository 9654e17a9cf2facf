"""A family of responses in the few dimensions that it spans.

Every response within the bounds is nearly a weighted sum of a few basis curves. So a recording is
projected once on their regressors, and a response is then only a short vector of weights.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.interpolate import make_interp_spline

from neurobasis.core.typing import FloatArray
from neurobasis.kernels._families import Kernel, SampledKernel
from neurobasis.kernels._families.response import box_width
from neurobasis.kernels._math.shapes import kernel_measures

from .samples import Samples, blocks, dense
from .space import SearchSpace
from .tuning import TUNING

#: With more free parameters, each channel's response is evaluated on its own.
_MOST_TABULATED = 2
#: The four uniform cubic B-splines between two nodes, as coefficients of 1, t, t² and t³.
_B_SPLINES = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6


class LatticeSpline:
    """Interpolates `values`, (nodes, length), on the product of even `axes`, in a given precision.

    SciPy's `NdBSpline` gives the same, but looks up the coefficients anew for each derivative.
    """

    def __init__(self, axes: list[FloatArray], values: FloatArray, dtype: type) -> None:
        coefficients = values.reshape(*map(len, axes), -1)
        self.axes = axes
        for i, axis in enumerate(axes):
            # Each node, and one more at either end, gets the coefficient of a uniform B-spline.
            step = axis[1] - axis[0]
            nodes = axis[0] + step * np.arange(-1, len(axis) + 1)
            spline = make_interp_spline(axis, np.eye(len(axis)))
            mixing = spline(nodes) - step**2 / 6 * spline(nodes, 2)
            coefficients = np.moveaxis(np.tensordot(mixing, coefficients, (1, i)), 0, i)
        self.coefficients: FloatArray = coefficients.reshape(-1, values.shape[-1]).astype(dtype)

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return (points, 1 + axes, length): the values, and their slopes along each axis."""
        count, n_axes = points.shape
        dtype, length = self.coefficients.dtype, self.coefficients.shape[1]

        # List the nodes around each point with their weights, one axis after the other.
        nodes = np.zeros((1, count), np.intp)
        weights = np.ones((1 + n_axes, 1, count), dtype)
        for i, (axis, x) in enumerate(zip(self.axes, points.T, strict=True)):
            step = axis[1] - axis[0]
            places = (x - axis[0]) / step
            first = places.astype(np.intp).clip(0, len(axis) - 2)
            own = first + np.arange(4)[:, None]
            nodes = (nodes[:, None] * (len(axis) + 2) + own).reshape(-1, count)
            t = places - first
            powers = np.array([np.ones(count), t, t * t, t * t * t])
            factors = np.empty((1 + n_axes, 1, 4, count), dtype)
            factors[:] = _B_SPLINES @ powers
            factors[1 + i] = _B_SPLINES[:, 1:] * [1, 2, 3] / step @ powers[:3]
            weights = (weights[:, :, None] * factors).reshape(1 + n_axes, -1, count)

        jets = np.empty((count, 1 + n_axes, length), dtype)
        for block in blocks(count, len(nodes) * length):
            around = self.coefficients.take(nodes.T[block], axis=0)
            np.matmul(weights[..., block].transpose(2, 0, 1).copy(), around, out=jets[block])
        return jets


class ReducedFamily:
    """The weights of any response on the basis, and a grid of responses to scan.

    Attributes
    ----------
    grid, grid_weights : (points, parameters) and (points, basis)
        The coordinates of the scan, and their weights. The first is the start.
    """

    def __init__(self, space: SearchSpace, samples: Samples) -> None:
        self.space = space
        self.durations = samples.stimulus.durations
        self.axes = self._axes(samples.interval)
        self.grid = self._scan_grid(samples.interval, 3)

        # The basis must also span what lies between the lags of the scan.
        finer = self._by_shape(self._scan_grid(samples.interval, 6))

        # Sample the responses finely, on the lags that any of them reaches.
        first, last = samples.longest_run
        self.lags = self._lags(finer, last - first)
        curves = np.array(
            [kernel.jet(self.lags - shift, 0)[0] for kernel, shifts in finer for shift in shifts]
        )

        # Their principal directions are the basis.
        few = len(curves) < len(self.lags)
        values, vectors = np.linalg.eigh(curves @ curves.T if few else curves.T @ curves)
        kept = values > TUNING.basis_error**2 * values[-1]
        self.basis = vectors[:, kept].T
        if few:
            self.basis = self.basis @ curves / np.sqrt(values[kept, None])
        self.splines = self._tabulate()
        self.grid_weights = self.weights(self.grid)[:, 0].astype(float)

    def regressors(self, samples: Samples) -> FloatArray:
        """Return each condition's response through each basis curve: (conditions × basis, n)."""
        design = samples.stimulus.design(samples.times)
        step = self.lags[1] - self.lags[0]
        columns = []
        for curve in self.basis:
            kernel = SampledKernel(self.lags, curve)
            top = np.abs(curve).argmax()
            scale = curve[top] / kernel.evaluate(
                self.lags[0] + step * top - 1e-9 * step * (top > 0)
            )
            columns.append(scale * dense(design(kernel, ())[0]).T)
        return np.stack(columns, axis=1).reshape(-1, len(samples.times))

    def weights(self, thetas: FloatArray) -> FloatArray:
        """Return (responses, 1 + parameters, basis): weights and slopes; NaN if not allowed."""
        if self.splines is not None:
            return self.splines[0](thetas)
        jets = np.full((len(thetas), 1 + thetas.shape[1], len(self.basis)), np.nan, np.float32)
        for jet, theta in zip(jets, thetas, strict=True):
            if (kernel := self.space.allowed(theta)) is not None:
                jet[:] = kernel.jet(self.lags, 0, self.space.names) @ self.basis.T
                jet[1:] *= self.space.stretch(theta)[:, None]
        return jets

    def measures(self, thetas: FloatArray) -> FloatArray:
        """Return `kernel_measures` for each response, with derivatives by the coordinates."""
        if self.splines is not None:
            return self.splines[1](thetas)
        space = self.space
        jets = np.empty((len(thetas), 1 + thetas.shape[1], 2 + len(self.durations)))
        for jet, theta in zip(jets, thetas, strict=True):
            jet[:] = kernel_measures(space.kernel(theta), space.names, self.durations)
            jet[1:] *= space.stretch(theta)[:, None]
        return jets

    def _axes(self, interval: float) -> list[FloatArray]:
        """Return nodes along each coordinate of the shape, where the family allows them.

        Narrow and wide responses together span very many dimensions. So a range that the user did
        not give stops where the samples no longer resolve the response, or far from its start.
        """
        space = self.space
        width = box_width(space.initial)
        narrowest = np.clip(0.6 * interval, width / TUNING.most_stretch, width / 2)
        axes = []
        for i in np.flatnonzero(space.logged):
            count = int(np.ceil((space.upper[i] - space.lower[i]) / TUNING.table_step)) + 1
            nodes = np.linspace(space.lower[i], space.upper[i], max(count, 5))
            along = np.where(np.arange(len(space.start)) == i, nodes[:, None], space.start)
            widths = np.array([box_width(k) if k else np.nan for k in map(space.allowed, along)])
            kept = np.isfinite(widths)
            if space.strength[i]:
                kept &= (widths >= narrowest) & (widths <= TUNING.most_stretch * width)
            nodes = nodes[kept]
            axes.append(np.linspace(nodes[0], nodes[-1], max(len(nodes), 5)))
        return axes

    def _shapes(self, values: FloatArray) -> FloatArray:
        """Complete the coordinates of shapes with the starting lag."""
        thetas = np.tile(self.space.start, (len(values), 1))
        thetas[:, self.space.logged] = values
        return thetas

    def _scan_grid(self, interval: float, density: int) -> FloatArray:
        """Return the start and some shapes, each at `density` lags to its width."""
        space = self.space
        if len(space.names) <= _MOST_TABULATED:
            coarse = [np.linspace(axis[0], axis[-1], len(axis) // 4 + 2) for axis in self.axes]
            shapes = self._shapes(np.array(list(itertools.product(*coarse))))
        else:
            # Too many for a lattice: draw them between the start and the bounds.
            size = TUNING.draws_per_parameter // 2 * len(space.start), len(space.start)
            rng = np.random.default_rng(0)
            reach = rng.uniform(*self._box(), size) - space.start
            shapes = np.vstack([space.start, space.start + reach * rng.random((len(reach), 1))])
        grid = [space.start[None]]
        for theta in shapes:
            if (kernel := space.allowed(theta)) is None:
                continue
            if space.lag is None:
                grid.append(theta[None])
                continue
            low, high = space.bounds["lag"]
            spacing = max(box_width(kernel), interval) / density
            count = min(int((high - low) / spacing) + 5, TUNING.most_lags // 10)
            grid.append(np.where(space.logged, theta, np.linspace(low, high, count)[:, None]))
        return np.vstack(grid)

    def _by_shape(self, grid: FloatArray) -> list[tuple[Kernel, FloatArray]]:
        """Return the first response of each shape in a grid, and how much later each one comes."""
        space, found = self.space, []
        for _, same in itertools.groupby(grid, lambda theta: theta[space.logged].tolist()):
            thetas = np.array(list(same))
            lags = np.zeros(len(thetas)) if space.lag is None else thetas[:, space.lag]
            found.append((space.kernel(thetas[0]), lags - lags[0]))
        return found

    def _lags(self, shapes: list[tuple[Kernel, FloatArray]], duration: float) -> FloatArray:
        """Return even lags that cover and resolve the responses of the scan."""
        ends, widths = [], []
        for first, shifts in shapes:
            lags = np.linspace(*first.support, 500)
            heights = np.abs(first.evaluate(lags))
            reached = lags[heights > TUNING.basis_error * heights.max()]
            ends += [reached[0] - (lags[1] - lags[0]) + shifts.min(), reached[-1] + shifts.max()]
            widths.append(box_width(first))
        low, high = min(ends), min(max(ends), min(ends) + duration)
        step = min(min(widths) / 8, box_width(self.space.initial) / 30)
        return np.linspace(low, high, min(int((high - low) / step) + 2, TUNING.most_lags))

    def _tabulate(self) -> tuple[LatticeSpline, LatticeSpline] | None:
        """Return cubic splines of the weights and the measures, unless the table is too large."""
        space = self.space
        if not 0 < len(space.names) <= _MOST_TABULATED:
            return None
        shapes = self._shapes(np.array(list(itertools.product(*self.axes))))
        if any(space.allowed(theta) is None for theta in shapes) and len(self.axes) > 1:
            return None

        # A later lag is the same curve, shifted by whole steps.
        step = self.lags[1] - self.lags[0]
        axes, shifts = list(self.axes), np.zeros(1, np.intp)
        if space.lag is not None:
            low, high = space.bounds["lag"]
            narrowest = min(box_width(space.kernel(theta)) for theta in shapes)
            stride = max(int(min(narrowest / 8, (high - low) / 4) / step), 1)
            shifts = stride * np.arange(max(int((high - low) / step / stride) + 2, 4))
            shapes[:, space.lag] = low
            axes.append(low + step * shifts)
        longer = self.lags[0] + step * np.arange(-shifts[-1], len(self.lags))
        weights, measures = [], []
        for kernel in map(space.kernel, shapes):
            shifted = sliding_window_view(kernel.jet(longer, 0)[0], len(self.lags))[::-1][shifts]
            weights.append(shifted @ self.basis.T)
            measures.append(np.tile(kernel_measures(kernel, (), self.durations), (len(shifts), 1)))
            measures[-1][:, 0] += step * shifts
        return (
            LatticeSpline(axes, np.vstack(weights), np.float32),
            LatticeSpline(axes, np.vstack(measures), np.float64),
        )

    def limits(self) -> tuple[FloatArray, FloatArray]:
        """Return the bounds of the coordinates, as far as any table reaches."""
        return (self.space.lower, self.space.upper) if self.splines is None else self._box()

    def _box(self) -> tuple[FloatArray, FloatArray]:
        lower, upper = self.space.lower.copy(), self.space.upper.copy()
        lower[self.space.logged] = [axis[0] for axis in self.axes]
        upper[self.space.logged] = [axis[-1] for axis in self.axes]
        return lower, upper
