"""Every product whose size is that of the data, written against the array API.

The locations are cut into compact tiles. A tile's arrays fit in cache, it meets only the factors
that reach it, and about its own origin the exponent y = −‖r − c‖²/w of every component is a
well-conditioned linear form in the monomials (r, ‖r‖², 1). So one small product gives all the
exponents on any grid or point cloud, and every derivative is a few moments of the same monomials.

Only small results leave the device. They are summed on the host in float64 and in tile order, so
they do not depend on the number of threads. Here X is (T, V), F is (K, V), W is (K, T), and the
residual is E = X − WᵀF. Derivatives are taken for each component with respect to its centre, its
log width and, in a mixture, the log of its proportion.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from scipy import sparse

from neurobasis.core.arrays import namespace_for, to_numpy
from neurobasis.core.memory import memory_refusal
from neurobasis.core.threads import blas_threads, single_threaded
from neurobasis.core.typing import Array, FloatArray, IntArray
from neurobasis.tfa._math.factors import Factors, Profile
from neurobasis.tfa._math.geometry import compact_groups, neighbour_pairs
from neurobasis.tfa._math.penalties import Loss
from neurobasis.tfa._math.settings import TUNING


@dataclass(frozen=True)
class Backend:
    """Where and how precisely the products are taken."""

    xp: ModuleType = np
    device: Any = "cpu"
    exact: bool = False
    map: Callable[..., Iterator[Any]] = field(default=map)

    @property
    def dtype(self) -> type[np.floating[Any]]:
        return np.float64 if self.exact else np.float32

    def tile_size(self, n_samples: int) -> int:
        """Return the most locations in a tile: fewer for long recordings, to stay in cache."""
        if "cpu" not in str(self.device).lower():
            return TUNING.gpu_tile
        if n_samples < TUNING.long_recording:
            return TUNING.cpu_tile
        return TUNING.cpu_tile // 4

    @property
    def decay(self) -> tuple[float, float]:
        """Minus the logs of the values below which a field is skipped, and at which it is floored.

        The floor keeps the product of two fields clear of denormal numbers, which are slow.
        """
        return (300.0, 300.0) if self.exact else (12.0, 25.0)

    def put(self, array: Any) -> Array:
        host = np.asarray(array, dtype=self.dtype, order="C")
        return self.xp.asarray(host, device=self.device)


@contextmanager
def open_backend(device: str | None, exact: bool) -> Iterator[Backend]:
    """Yield a back end that spreads the tiles over the threads that BLAS would have used.

    BLAS itself is held to one thread: its rounding, and so the minimum that a fit reaches, would
    otherwise depend on the number of threads.
    """
    xp, target = namespace_for(device)
    n_threads = blas_threads() if xp is np else 1
    remedy = "Use a coarser mask or fewer samples." if xp is np else "Use device='cpu'."
    with (
        memory_refusal(f"Fitting factors on {device or 'cpu'}", remedy),
        single_threaded(),
        ThreadPoolExecutor(n_threads) as pool,
    ):

        def spread(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
            if n_threads == 1 or len(items) < TUNING.fewest_threaded:
                yield from map(function, items)
                return
            held = single_threaded()(function)  # MKL's limit holds only for the thread that sets it
            pending: deque[Future[Any]] = deque()  # short, so that results cannot pile up
            for item in items:
                pending.append(pool.submit(held, item))
                if len(pending) > 2 * n_threads:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

        yield Backend(xp, target, exact, spread)


@dataclass(frozen=True)
class _Tile:
    members: IntArray
    data: Array  # (locations, T), each row times its gain
    monomials: Array  # (D + 2, locations)
    gains: Array | None  # square roots of the locations' counts


class TiledData:
    """Data laid out for the products.

    Parameters
    ----------
    read : callable
        Maps indices of locations to their rows of Xᵀ, of shape (locations, T).
    coords : ndarray of shape (V, D)
    backend : Backend
    counts : ndarray of shape (V,), optional
        How many locations each row is the mean of.
    """

    def __init__(
        self,
        read: Callable[[IntArray], FloatArray],
        coords: FloatArray,
        backend: Backend,
        counts: FloatArray | None = None,
    ) -> None:
        self.read, self.coords, self.backend, self.counts = read, coords, backend, counts
        #: The monomials' unit of length, which keeps their fourth powers in float32's range.
        self.unit = 2.0 ** np.frexp(np.abs(coords - coords[0]).max())[1]

        def build(members: IntArray) -> tuple[_Tile, FloatArray, float]:
            # The monomials (r, ‖r‖², 1), about the middle of the tile's box.
            axes = np.ascontiguousarray(coords[members].T)
            box = np.array([axes.min(axis=1), axes.max(axis=1)])
            axes = (axes - box.mean(axis=0)[:, None]) / self.unit
            monomials = np.vstack([axes, (axes**2).sum(axis=0), np.ones(len(members))])
            rows, gains = read(members), None
            if counts is not None:
                roots = np.sqrt(counts[members])
                rows, gains = rows * roots[:, None], backend.put(roots)
            data = backend.put(rows)
            energy = to_numpy(backend.xp.vecdot(data, data)).sum(dtype=float)
            return _Tile(members, data, backend.put(monomials), gains), box, float(energy)

        self.n_samples = int(read(np.arange(1)).shape[1])
        built = list(backend.map(build, compact_groups(coords, backend.tile_size(self.n_samples))))
        self.tiles = [tile for tile, _, _ in built]
        self.boxes = np.array([box for _, box, _ in built])
        self.energy = sum(energy for _, _, energy in built)

    @cached_property
    def neighbours(self) -> IntArray:
        """A sample of the locations, and the nearest other one to each, of shape (2, n)."""
        return neighbour_pairs(self.coords, TUNING.neighbour_pairs)

    def pool(
        self, labels: IntArray, limit: float | None
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each label's mean row of Xᵀ (clipped to ±``limit``), mean position and count."""
        own = np.ones(len(labels)) if self.counts is None else self.counts
        counts = np.bincount(labels, own)
        means = np.zeros((len(counts), self.n_samples), self.backend.dtype)
        for tile in self.tiles:
            rows = to_numpy(tile.data)
            if limit is not None:
                rows = rows.clip(-limit, limit)
            cells, cell = np.unique(labels[tile.members], return_inverse=True)
            shares = (np.sqrt(own[tile.members]) / counts[cells][cell]).astype(rows.dtype)
            means[cells] += sparse.csc_array((shares, cell, np.arange(len(cell) + 1))) @ rows
        coords = np.stack([np.bincount(labels, own * axis) for axis in self.coords.T], axis=1)
        return means, coords / counts[:, None], counts.astype(float)


@dataclass(frozen=True)
class _Patch:
    """The factors that reach one tile, evaluated on it."""

    tile: _Tile
    active: IntArray
    forms: FloatArray  # (active, M, D + 1, D + 2): ∂y/∂centre and ∂y/∂log w = −y, in monomials
    fields: Array  # (active, locations)
    values: Array  # each component's profile, (active, M, locations)
    slopes: Array  # its slope by y


class Products:
    """Factors evaluated on tiled data, with ``gram`` = FFᵀ and ``cross`` = FXᵀ."""

    def __init__(self, data: TiledData, factors: Factors, profile: Profile) -> None:
        self.data, self.factors = data, factors
        self.xp, self.put, self.map = data.backend.xp, data.backend.put, data.backend.map
        k, m, self.d = factors.centers.shape
        self.shape = (k, m, self.d + 1 + (m > 1))
        skip, floor = map(profile.reach, data.backend.decay)
        lowest = self.put(-floor)

        # Which factors reach which tile, from each centre's distance to the tile's box. The axes
        # are (tiles, K, M[, D]).
        low, high = data.boxes[:, 0, None, None], data.boxes[:, 1, None, None]
        gaps = np.maximum(np.maximum(low - factors.centers, factors.centers - high), 0)
        nearest = (gaps**2).sum(axis=3) / factors.widths
        reached = (nearest < skip).any(axis=2)
        reached[:, 0] |= ~reached.any(axis=1)  # no tile is left with empty arrays
        # Each component's exponent and its derivatives, about each tile's middle.
        forms = _linear_forms(factors.centers - (low + high) / 2, factors.widths)
        forms *= data.unit ** np.array([*[1] * self.d, 2, 0])
        # A component at the floor is flat. Its huge forms would magnify the floor into a slope.
        forms[nearest > floor] = 0
        forms[nearest > floor, self.d, -1] = floor

        def evaluate(i: int) -> tuple[_Patch, FloatArray, FloatArray]:
            tile, active = data.tiles[i], np.flatnonzero(reached[i])
            own = forms[i, active]
            y = self.xp.maximum(self._polynomials(-own[:, :, self.d], tile), lowest)
            values, slopes = profile.evaluate(self.xp, y, self.d)
            if tile.gains is not None:
                values *= tile.gains
                if slopes is not values:  # a Gaussian's are one array
                    slopes *= tile.gains
            fields = values[:, 0, :]
            if m > 1:
                fields = (self.put(factors.proportions[active, None]) @ values)[:, 0, :]
            patch = _Patch(tile, active, own, fields, values, slopes)
            return patch, to_numpy(fields @ fields.T), to_numpy(fields @ tile.data)

        # Sum FFᵀ (K, K) and FXᵀ (K, T) over the tiles.
        self.patches: list[_Patch] = []
        self.gram, self.cross = np.zeros((k, k)), np.zeros((k, data.n_samples))
        for patch, gram, cross in self.map(evaluate, range(len(data.tiles))):
            self.patches.append(patch)
            _add_block(self.gram, patch.active, patch.active, gram)
            self.cross[patch.active] += cross

    def pull(self, on_data: FloatArray, on_fields: FloatArray) -> FloatArray:
        """Return Σᵥ (AX − BF) ∘ ∂F/∂θ for A (K, T) and B (K, K), with shape (K, M, n)."""

        def one(patch: _Patch) -> FloatArray:
            image = self.put(on_data[patch.active]) @ patch.tile.data.T
            image -= self.put(on_fields[patch.active][:, patch.active]) @ patch.fields
            return self._moments(patch, image)

        return self._total(self.map(one, self.patches))

    def residuals(self, weights: FloatArray, loss: Loss) -> tuple[float, FloatArray, FloatArray]:
        """Return Σρ(E²), FΨᵀ (K, T) and Σᵥ (WΨ) ∘ ∂F/∂θ (K, M, n), where Ψ = ρ′E."""

        def one(patch: _Patch) -> tuple[float, FloatArray, FloatArray]:
            own = self.put(weights[patch.active])
            psi = patch.tile.data - patch.fields.T @ own
            values, slopes = loss(self.xp, psi * psi)
            psi *= slopes
            total = float(self.xp.sum(values))
            return total, to_numpy(patch.fields @ psi), self._moments(patch, own @ psi.T)

        totals, crosses, moments = zip(*self.map(one, self.patches), strict=True)
        cross = np.zeros_like(self.cross)
        for patch, part in zip(self.patches, crosses, strict=True):
            cross[patch.active] += part
        return sum(totals), cross, self._total(moments)

    def residual_energy(self, weights: FloatArray) -> FloatArray:
        """Return Σₜ E² at each location."""
        energy = np.empty(len(self.data.coords))
        for patch in self.patches:
            residual = patch.tile.data - patch.fields.T @ self.put(weights[patch.active])
            energy[patch.tile.members] = to_numpy(self.xp.vecdot(residual, residual))
        return energy

    def jacobian_products(self) -> tuple[FloatArray, FloatArray]:
        """Return GGᵀ (P, P) and GFᵀ (P, K), for the Jacobian G = ∂F/∂θ of shape (P, V)."""
        k, m, n = self.shape

        def one(patch: _Patch) -> tuple[FloatArray, FloatArray]:
            # G on this tile: (active, M, n, locations), then with the first three axes joined.
            rows = self._polynomials(patch.forms, patch.tile)
            rows *= patch.slopes[:, :, None, :]
            if m > 1:
                rows = self.xp.concat([rows, patch.values[:, :, None, :]], axis=2)
            rows = self.xp.reshape(rows, (-1, len(patch.tile.members)))
            return to_numpy(rows @ rows.T), to_numpy(rows @ patch.fields.T)

        # Scatter each tile's sums to the rows of the factors that reach it.
        gg, gf = np.zeros((k * m * n, k * m * n)), np.zeros((k * m * n, k))
        for patch, (own_gg, own_gf) in zip(self.patches, self.map(one, self.patches), strict=True):
            index = (patch.active[:, None] * (m * n) + np.arange(m * n)).ravel()
            _add_block(gg, index, index, own_gg)
            _add_block(gf, index, patch.active, own_gf)

        # Weight every component by its proportion.
        shares = np.repeat(self.factors.proportions.ravel(), n)[:, None]
        gg *= shares
        gg *= shares.T
        return gg, shares * gf

    def _polynomials(self, forms: FloatArray, tile: _Tile) -> Array:
        values = self.put(forms.reshape(-1, self.d + 2)) @ tile.monomials
        return self.xp.reshape(values, (*forms.shape[:-1], -1))

    def _moments(self, patch: _Patch, image: Array) -> FloatArray:
        """Return Σᵥ image ∘ ∂φ/∂θ on one tile, with shape (active, M, n)."""
        sloped = self.xp.reshape(patch.slopes * image[:, None, :], (-1, image.shape[1]))
        moments = to_numpy(sloped @ patch.tile.monomials.T).reshape(
            len(patch.active), -1, 1, self.d + 2
        )
        pulled = (patch.forms * moments).sum(axis=3)
        if self.shape[1] > 1:
            pulled = np.concatenate([pulled, to_numpy(patch.values @ image[:, :, None])], axis=2)
        return np.asarray(pulled)

    def _total(self, moments: Iterable[FloatArray]) -> FloatArray:
        total = np.zeros(self.shape)
        for patch, part in zip(self.patches, moments, strict=True):
            total[patch.active] += part
        return total * self.factors.proportions[..., None]


def _linear_forms(offsets: FloatArray, widths: FloatArray) -> FloatArray:
    """Write ∂y/∂centre and ∂y/∂log w = −y as forms in (r, ‖r‖², 1), given centres (…, D)."""
    d = offsets.shape[-1]
    forms = np.zeros((*offsets.shape[:-1], d + 1, d + 2))
    forms[..., range(d), range(d)] = 2
    forms[..., :d, -1] = forms[..., d, :d] = -2 * offsets
    forms[..., d, d] = 1
    forms[..., d, -1] = (offsets**2).sum(axis=-1)
    return forms / widths[..., None, None]


def _add_block(total: FloatArray, rows: IntArray, columns: IntArray, block: FloatArray) -> None:
    """Add ``block`` to these rows and columns of ``total``, in place."""
    if block.shape == total.shape:
        total += block
    else:
        places = rows[:, None] * total.shape[1] + columns
        np.add.at(total.ravel(), places.ravel(), block.astype(float).ravel())
