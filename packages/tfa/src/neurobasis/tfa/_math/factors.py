"""Radial factors: their profiles, their parameters, and the fields that these describe.

A profile is a function of y = −‖r − c‖² / w that equals 1 at the centre c. Working in y rather than
in −y makes the Gaussian's value and slope one array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from neurobasis.core.checks import check_choice
from neurobasis.core.typing import Array, BoolArray, FloatArray, IntArray

_TIP = 0.1  # rounds the tip of the Laplace profile, so that it can be differentiated

_LEAST_LOGIT = -200.0  # keeps every proportion positive, so that any fit can be a start


@dataclass(frozen=True)
class Profile:
    """A radial profile and how fast it decays."""

    #: ``(xp, y, n_dimensions)`` -> the value and its slope by y.
    evaluate: Callable[[ModuleType, Array, int], tuple[Array, Array]]
    #: Maps ``n`` to a value of −y beyond which the profile is smaller than about exp(−n).
    reach: Callable[[float], float]
    #: Width, relative to a Gaussian's, at which the profile covers a similar region.
    relative_width: float


def _rbf(xp: ModuleType, y: Array, n_dimensions: int) -> tuple[Array, Array]:
    gaussian = xp.exp(y)
    return gaussian, gaussian


def _laplace(xp: ModuleType, y: Array, n_dimensions: int) -> tuple[Array, Array]:
    radius = xp.sqrt(xp.abs(y) + _TIP**2)  # rounding can leave y just above zero
    values = xp.exp(_TIP - radius)
    return values, values / (2 * radius)


def _mexican_hat(xp: ModuleType, y: Array, n_dimensions: int) -> tuple[Array, Array]:
    gaussian = xp.exp(y)
    increment = gaussian * (2 / n_dimensions)
    values = y * increment
    values += gaussian
    return values, values + increment


PROFILES = {
    "rbf": Profile(_rbf, lambda n: n, 1.0),
    "laplace": Profile(_laplace, lambda n: n**2, 0.5),
    "mexican_hat": Profile(_mexican_hat, lambda n: n + 3, 2.0),
}


@dataclass(frozen=True, eq=False)
class Factors:
    """K factors, each a mixture of M radial components in D dimensions.

    Attributes
    ----------
    centers : ndarray of shape (K, M, D)
    widths : ndarray of shape (K, M)
        Squared lengths: 2σ² for a Gaussian.
    proportions : ndarray of shape (K, M)
        Positive; each row sums to 1.
    """

    centers: FloatArray
    widths: FloatArray
    proportions: FloatArray

    @classmethod
    def of(
        cls, centers: ArrayLike, widths: ArrayLike, proportions: ArrayLike | None = None
    ) -> Self:
        """Check and copy parameters. Centres of shape (K, D) mean one component per factor."""
        centers = np.array(centers, dtype=float)
        widths = np.array(widths, dtype=float)
        shape = centers.shape[:-1]  # (K,) or (K, M)
        if centers.ndim not in (2, 3) or widths.shape not in ((), shape):
            raise ValueError(
                "centers and widths must have shapes (factors, dimensions) and (factors,), or "
                "(factors, components, dimensions) and (factors, components); "
                f"found {centers.shape} and {widths.shape}."
            )
        shares = np.ones(shape) if proportions is None else np.array(proportions, dtype=float)
        if shares.shape != shape:
            raise ValueError(f"proportions must have shape {shape}; found {shares.shape}.")
        finite = all(np.isfinite(part).all() for part in (centers, widths, shares))
        if not finite or (widths <= 0).any() or (shares <= 0).any():
            raise ValueError("centers must be finite; widths and proportions finite and positive.")
        widths = np.broadcast_to(widths, shape).copy()
        if centers.ndim == 2:
            centers, widths, shares = centers[:, None], widths[:, None], shares[:, None]
        return cls(centers, widths, shares / shares.sum(axis=1, keepdims=True))

    @classmethod
    def from_parameters(cls, parameters: FloatArray, shape: tuple[int, ...]) -> Self:
        """Invert :meth:`parameters`, given the shape of the centres."""
        table = parameters.reshape(*shape[:2], -1)  # (K, M, parameters of a component)
        d = shape[2]
        logits = table[..., d + 1] if shape[1] > 1 else np.zeros(shape[:2])
        odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), _LEAST_LOGIT))
        return cls(table[..., :d].copy(), np.exp(table[..., d]), odds / odds.sum(1, keepdims=True))

    def parameters(self) -> FloatArray:
        """Return what the solver moves, by component: centre, log width and, in a mixture, logit.

        Every component has a logit, so that none is special; their common level is idle.
        """
        columns = [self.centers, np.log(self.widths)[..., None]]
        if self.n_components > 1:
            columns.append(self.logits[..., None])
        return np.concatenate(columns, axis=2)

    def __len__(self) -> int:
        return len(self.centers)

    def __getitem__(self, index: IntArray | BoolArray | slice) -> Self:
        return type(self)(self.centers[index], self.widths[index], self.proportions[index])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.centers, other.centers]),
            np.concatenate([self.widths, other.widths]),
            np.concatenate([self.proportions, other.proportions]),
        )

    @property
    def arrays(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The centres, widths and proportions."""
        return self.centers, self.widths, self.proportions

    @property
    def n_components(self) -> int:
        return int(self.widths.shape[1])

    @property
    def logits(self) -> FloatArray:
        """Log proportions relative to each factor's first component, of shape (K, M)."""
        return np.log(self.proportions / self.proportions[:, :1])

    @property
    def mean_centers(self) -> FloatArray:
        """Each factor's proportion-weighted centre, of shape (K, D)."""
        return np.asarray((self.proportions[..., None] * self.centers).sum(axis=1))

    @property
    def mean_widths(self) -> FloatArray:
        """Each factor's proportion-weighted width, of shape (K,)."""
        return np.asarray((self.proportions * self.widths).sum(axis=1))

    def with_components(self, count: int) -> Self:
        """Split single components into concentric ones. Identical ones would never separate."""
        if self.n_components >= count:
            return self
        widths = self.widths * 0.25 ** np.arange(count)
        centers = np.repeat(self.centers, count, axis=1)
        return type(self)(centers, widths, np.full_like(widths, 1 / count))

    def evaluate(self, coords: FloatArray, kernel: str) -> FloatArray:
        """Return F[k, v] = Σₘ π[k, m] φ(‖r[v] − c[k, m]‖² / w[k, m]) for r = ``coords`` (V, D)."""
        profile = PROFILES[check_choice("kernel", kernel, PROFILES)]

        def component(m: int) -> FloatArray:
            y = cdist(self.centers[:, m], coords, "sqeuclidean")
            y /= -self.widths[:, m, None]
            np.maximum(y, -profile.reach(300), out=y)  # denormal numbers would slow later products
            return np.asarray(profile.evaluate(np, y, coords.shape[1])[0])

        if self.n_components == 1:
            return component(0)
        parts = (self.proportions[:, m, None] * component(m) for m in range(self.n_components))
        return np.asarray(sum(parts))
