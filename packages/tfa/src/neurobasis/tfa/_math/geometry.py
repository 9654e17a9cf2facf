"""Where the locations lie: their scale and spacing, ways to cut them up, and the cortex.

The cortex is laid out so that straight distances follow it.
Each hemisphere is its registered sphere, on which a Gaussian is a von Mises-Fisher bump. The
spheres and the subcortical volume lie so far apart that no factor reaches from one to another.
Coordinates in this layout are recognised by themselves, so they can be passed on like any others.

A *chart* (V, 5) leads back to the brain. Its columns are each location's anatomical x, y and z,
its area of cortex, and its area in the layout.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.settings import TUNING

_SPACING_PROBES = 256
_FEWEST_CUT = 64
#: In mm. Its sphere has about the area of a human hemisphere.
RADIUS = 80.0
#: Even the widest Laplace factor has fallen to 1e-20 at this distance.
_APART = 4000.0
#: The middle of each part: two spheres, two hemispheres that have none, and a volume.
ORIGINS = {
    "left sphere": (-_APART, 0.0, 0.0),
    "right sphere": (_APART, 0.0, 0.0),
    "left": (-_APART, -_APART, 0.0),
    "right": (_APART, -_APART, 0.0),
    "volume": (0.0, -_APART, 0.0),
}
_ORIGINS = np.array(list(ORIGINS.values()))
_N_SPHERES = 2
VOLUME = list(ORIGINS).index("volume")


def squared_scale(coords: FloatArray) -> float:
    """Return ω, twice the largest variance along an axis."""
    return 2 * max(float(axis.var()) for axis in without_gaps(coords).T)


def bounding_box(coords: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the lowest and the highest coordinate on each axis."""
    axes = np.ascontiguousarray(coords.T)
    return axes.min(axis=1), axes.max(axis=1)


def spacing(coords: FloatArray) -> float:
    """Return the typical distance from a location to the nearest other one."""
    here, beside = coords[neighbour_pairs(coords, _SPACING_PROBES)]
    distances = np.linalg.norm(here - beside, axis=1)
    if len(coords) > 1 and not distances.all():  # some locations are repeated
        return spacing(np.unique(coords, axis=0))
    return float(np.median(distances))


def neighbour_pairs(coords: FloatArray, count: int) -> IntArray:
    """Return about ``count`` evenly drawn locations and the nearest other one to each, (2, n)."""
    probes = np.arange(0, len(coords), max(1, len(coords) // count))
    tree = KDTree(coords, leafsize=64, balanced_tree=False, compact_nodes=False)
    nearest = tree.query(coords[probes], k=min(2, len(coords)))[1].reshape(len(probes), -1)
    # Of two locations in one place, either may come first.
    return np.stack([probes, np.where(nearest[:, 0] == probes, nearest[:, -1], nearest[:, 0])])


def default_width_bounds(coords: FloatArray, *, centred: bool) -> tuple[float, float]:
    """Allow Gaussians from σ = half the spacing (or 0.02 ω, if narrower) up to a width of 1.8 ω.

    The model has no intercept. So in data that are not ``centred`` a factor may be flat, and take
    their baseline; otherwise many factors would be spent on it.
    """
    scale = squared_scale(coords)
    widest = TUNING.widest_factor if centred else TUNING.flat_factor
    return min(spacing(coords) ** 2 / 2, 0.02 * scale), widest * scale


def parameter_bounds(
    box: tuple[FloatArray, FloatArray], width_bounds: tuple[float, float], factors: Factors
) -> tuple[FloatArray, FloatArray]:
    """Return bounds on ``factors.parameters().ravel()``. Logits are unbounded."""
    d = factors.centers.shape[2]
    lower, upper = (np.full(factors.parameters().shape, end) for end in (-np.inf, np.inf))
    lower[..., :d], upper[..., :d] = box
    lower[..., d], upper[..., d] = np.log(width_bounds)
    return lower.ravel(), upper.ravel()


def compact_groups(coords: FloatArray, size: int) -> list[IntArray]:
    """Halve the locations along their longest axis until no group has more than ``size``.

    A group is also cut at a wide gap, since float32 cannot place factors far from its middle.
    """
    axes = np.ascontiguousarray(coords.T)

    def halve(members: IntArray) -> list[IntArray]:
        own = axes.take(members, axis=1)
        along = own[own.var(axis=1).argmax()]
        middle = len(members) // 2
        if len(members) <= size:
            gaps = np.diff(np.sort(along))
            if len(members) <= _FEWEST_CUT or gaps.max() <= gaps.sum() / 4:
                return [np.sort(members)]
            middle = int(gaps.argmax()) + 1
        order = members[np.argpartition(along, middle)]
        return halve(order[:middle]) + halve(order[middle:])

    return halve(np.arange(len(coords)))


def cubic_cells(coords: FloatArray, n_cells: int) -> tuple[IntArray, float]:
    """Bin the locations into about ``n_cells`` occupied cubes; return their labels and the edge."""
    low, high = bounding_box(coords)
    axes = np.ascontiguousarray((coords - low).T[high > low])
    # Start from cubes that fill the box, and rescale them until about enough are occupied.
    edge = float((high - low).max()) / n_cells ** (1 / len(axes))
    for _ in range(12):
        cubes = (axes / edge).astype(np.int64)
        keys = np.ravel_multi_index(tuple(cubes), tuple(cubes.max(axis=1) + 1))
        occupied, labels = np.unique(keys, return_inverse=True)
        used = edge
        excess = len(occupied) / n_cells
        if 0.85 < excess < 1.2:
            break
        edge = max(edge * excess ** (1 / len(axes)), 1e-6 * float((high - low).max()))
    return labels, used


def part_of(points: FloatArray) -> IntArray:
    """Return the number of the part that is nearest to each point (..., 3)."""
    return np.asarray((points @ _ORIGINS.T - (_ORIGINS**2).sum(axis=1) / 2).argmax(axis=-1))


def is_laid_out(coords: FloatArray) -> bool:
    """Whether every location lies on one of the spheres, or near the middle of another part."""

    def fit(points: FloatArray) -> bool:
        parts = part_of(points)
        radii = np.linalg.norm(points - _ORIGINS[parts], axis=1)
        # The cells of a sketch lie a little inside their sphere.
        on_sphere = (radii > 0.9 * RADIUS) & (radii < 1.001 * RADIUS)
        return bool(np.where(parts < _N_SPHERES, on_sphere, radii < _APART / 8).all())

    return coords.shape[1] == 3 and fit(coords[:1]) and fit(coords)


def without_gaps(coords: FloatArray) -> FloatArray:
    """Put the parts of a layout on top of each other, to measure their size. Others pass."""
    if not is_laid_out(coords):
        return coords
    return np.asarray(coords - _ORIGINS[part_of(coords)])


def on_spheres(factors: Factors) -> Factors:
    """Move the centres that belong to a sphere onto it."""
    parts = part_of(factors.centers)
    offsets = factors.centers - _ORIGINS[parts]
    radii = np.linalg.norm(offsets, axis=-1, keepdims=True)
    held = _ORIGINS[parts] + RADIUS * offsets / np.maximum(radii, 1e-100)
    return replace(factors, centers=np.where(parts[..., None] < _N_SPHERES, held, factors.centers))


def tangent_maps(factors: Factors) -> tuple[FloatArray, FloatArray]:
    """Return the Jacobian of :func:`on_spheres` and the projector on the direction that it ignores.

    Both are symmetric blocks (K·M, n, n), over the n parameters of a component.
    """
    centers = factors.centers.reshape(-1, 3)
    parts = part_of(centers)
    held = parts < _N_SPHERES
    offsets = (centers - _ORIGINS[parts])[held]
    radii = np.linalg.norm(offsets, axis=1)[:, None, None] + 1e-100
    jacobians = np.tile(np.eye(factors.parameters().shape[2]), (len(centers), 1, 1))
    radial = np.zeros_like(jacobians)
    radial[held, :3, :3] = offsets[:, :, None] * offsets[:, None, :] / radii**2
    jacobians[held, :3, :3] = (np.eye(3) - radial[held, :3, :3]) * RADIUS / radii
    return jacobians, radial


@dataclass(frozen=True, eq=False)
class Layout:
    """The lowest and highest corner (parts, 2, 3) of the box that holds each part's centres."""

    boxes: FloatArray
    mostly_spheres: bool

    @classmethod
    def of(cls, coords: FloatArray) -> Self | None:
        """Return None for locations that are not laid out."""
        if not is_laid_out(coords):
            return None
        parts = part_of(coords)
        boxes = _ORIGINS[:, None] + 3 * RADIUS * np.array([[-1.0], [1.0]])
        for part in np.unique(parts[parts >= _N_SPHERES]):
            boxes[part] = np.percentile(coords[parts == part], [0, 100], axis=0)
        return cls(boxes, bool(np.mean(parts < _N_SPHERES) > 0.5))

    def box(self, factors: Factors) -> tuple[FloatArray, FloatArray]:
        """Return bounds (K, M, 3) that keep each centre in its part."""
        boxes = self.boxes[part_of(factors.centers)]
        return boxes[..., 0, :], boxes[..., 1, :]


def to_anatomy(factors: Factors, coords: FloatArray, chart: FloatArray) -> Factors:
    """Give centres in anatomical coordinates, and widths in square millimetres of cortex.

    A centre on a sphere becomes the nearest vertex.
    """
    tree = KDTree(coords)
    nearest = tree.query(factors.centers)[1]
    parts = part_of(coords[nearest])
    unshifted = factors.centers - _ORIGINS[parts]
    centers = np.where(parts[..., None] < _N_SPHERES, chart[nearest, :3], unshifted)
    stretch = _stretch(tree, chart, nearest, factors.widths)
    return replace(factors, centers=centers, widths=factors.widths * stretch)


def from_anatomy(factors: Factors, coords: FloatArray, chart: FloatArray) -> Factors:
    """Invert :func:`to_anatomy`. Factors that are laid out already pass."""
    if np.abs(factors.centers).max() > _APART / 2:
        return factors
    nearest = KDTree(chart[:, :3]).query(factors.centers)[1]
    parts = part_of(coords[nearest])
    shifted = factors.centers + _ORIGINS[parts]
    centers = np.where(parts[..., None] < _N_SPHERES, coords[nearest], shifted)
    stretch = _stretch(KDTree(coords), chart, nearest, factors.widths)
    return replace(factors, centers=centers, widths=factors.widths / stretch)


def place_points(points: FloatArray, coords: FloatArray, chart: FloatArray) -> FloatArray:
    """Lay out anatomical points (n, 3), each at the location that is nearest to it."""
    if np.abs(points).max() > _APART / 2:
        return points
    return np.asarray(coords[KDTree(chart[:, :3]).query(points)[1]])


def _stretch(tree: KDTree, chart: FloatArray, middles: IntArray, widths: FloatArray) -> FloatArray:
    """Return the area of cortex over that of the layout, within √width of each location."""
    discs = tree.query_ball_point(tree.data[middles.ravel()], np.sqrt(widths.ravel()))
    areas = np.array([chart[disc, 3:].sum(axis=0) for disc in discs]) + 1e-100
    return np.asarray(areas[:, 0] / areas[:, 1]).reshape(widths.shape)
