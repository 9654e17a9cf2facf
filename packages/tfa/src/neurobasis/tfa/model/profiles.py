"""Radial profiles, as functions of y = −‖r − c‖² / w. Each equals 1 at its centre.

A profile maps ``y`` to its value and its first ``order`` derivatives with respect to ``y``.
Working in y rather than in −y makes all three the same array for the Gaussian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from neurobasis.core.typing import Array

_TIP = 0.1  # rounds the tip of the Laplace profile, so that it can be differentiated


@dataclass(frozen=True)
class Profile:
    """A radial profile and how fast it decays."""

    #: ``(xp, y, n_dimensions, order)`` -> the value and the derivatives up to ``order``.
    derivatives: Callable[[ModuleType, Array, int, int], list[Array]]
    #: Maps ``n`` to a value of −y beyond which the profile is smaller than about exp(−n).
    reach: Callable[[float], float]
    #: Width, relative to a Gaussian's, at which the profile covers a similar region.
    relative_width: float


def _rbf(xp: ModuleType, y: Array, n_dimensions: int, order: int) -> list[Array]:
    return [xp.exp(y)] * (order + 1)


def _laplace(xp: ModuleType, y: Array, n_dimensions: int, order: int) -> list[Array]:
    u = xp.abs(y)  # rounding can leave y just above zero
    u += _TIP**2
    u = xp.sqrt(u)
    terms = [xp.exp(_TIP - u)]
    if order >= 1:
        half_inverse = 0.5 / u
        terms.append(terms[0] * half_inverse)
    if order >= 2:
        terms.append(terms[1] * half_inverse * (1 + 2 * half_inverse))
    return terms


def _mexican_hat(xp: ModuleType, y: Array, n_dimensions: int, order: int) -> list[Array]:
    gaussian = xp.exp(y)
    increment = gaussian * (2 / n_dimensions)
    terms = [y * increment]
    terms[0] += gaussian
    for _ in range(order):
        terms.append(terms[-1] + increment)
    return terms


PROFILES = {
    "rbf": Profile(_rbf, lambda n: n, 1.0),
    "laplace": Profile(_laplace, lambda n: n**2, 0.5),
    "mexican_hat": Profile(_mexican_hat, lambda n: n + 3, 2.0),
}
