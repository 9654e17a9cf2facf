"""Losses ρ(q) of a squared residual q, with their first two derivatives."""

from collections.abc import Callable
from types import ModuleType

from neurobasis.core.typing import Array

#: ``(xp, q, order)`` -> ``[ρ, ρ′]``, and for order 2 also the curvature weight ρ′ + 2qρ″.
Loss = Callable[[ModuleType, Array, int], list[Array]]


def _linear(xp: ModuleType, q: Array, order: int) -> list[Array]:
    return [q] + [xp.ones_like(q)] * order


def _soft_l1(xp: ModuleType, q: Array, order: int) -> list[Array]:
    root = xp.sqrt(1 + q)
    slope = 1 / root
    root += 1
    terms = [2 * q / root, slope]  # 2(√(1 + q) − 1), without its cancellation
    return [*terms, slope * slope * slope] if order == 2 else terms


def _huber(xp: ModuleType, q: Array, order: int) -> list[Array]:
    one = xp.asarray(1, dtype=q.dtype, device=q.device)
    slope = 1 / xp.sqrt(xp.maximum(q, one))
    terms = [q * slope * (2 - slope), slope]
    return [*terms, xp.astype(q <= 1, q.dtype)] if order == 2 else terms


def _cauchy(xp: ModuleType, q: Array, order: int) -> list[Array]:
    slope = 1 / (1 + q)
    terms = [xp.log1p(q), slope]
    return [*terms, (1 - q) * slope * slope] if order == 2 else terms


def _arctan(xp: ModuleType, q: Array, order: int) -> list[Array]:
    slope = 1 / (1 + q * q)
    terms = [xp.atan(q), slope]
    return [*terms, (4 * slope - 3) * slope] if order == 2 else terms


LOSSES: dict[str, Loss] = {
    "linear": _linear,
    "soft_l1": _soft_l1,
    "huber": _huber,
    "cauchy": _cauchy,
    "arctan": _arctan,
}
