"""How residuals, and departures from a prior, are penalised."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_number
from neurobasis.core.typing import Array, FloatArray
from neurobasis.tfa._math.factors import Factors

#: ``(xp, q)`` -> ρ(q) and ρ′(q), for a squared residual q.
Loss = Callable[[ModuleType, Array], tuple[Array, Array]]


def _linear(xp: ModuleType, q: Array) -> tuple[Array, Array]:
    return q, xp.ones_like(q)


def _soft_l1(xp: ModuleType, q: Array) -> tuple[Array, Array]:
    root = xp.sqrt(1 + q)
    return 2 * q / (root + 1), 1 / root  # 2(√(1 + q) − 1), without its cancellation


def _huber(xp: ModuleType, q: Array) -> tuple[Array, Array]:
    one = xp.asarray(1, dtype=q.dtype, device=q.device)
    slope = 1 / xp.sqrt(xp.maximum(q, one))
    return q * slope * (2 - slope), slope


def _cauchy(xp: ModuleType, q: Array) -> tuple[Array, Array]:
    return xp.log1p(q), 1 / (1 + q)


def _arctan(xp: ModuleType, q: Array) -> tuple[Array, Array]:
    return xp.atan(q), 1 / (1 + q * q)


LOSSES: dict[str, Loss] = {
    "linear": _linear,
    "soft_l1": _soft_l1,
    "huber": _huber,
    "cauchy": _cauchy,
    "arctan": _arctan,
}


@dataclass(frozen=True, eq=False)
class FactorPrior:
    """Where each factor is expected, and how far it may stray.

    The objective gains ½ Σ [ρ(κ Δcᵀ Σ⁻¹ Δc) + ρ(κ Δw² / v) + ρ(κ Δa² / vₐ)], where Δ is the
    difference from the prior's mean, ρ is the fit's loss and κ is half of ``strength``.

    Parameters
    ----------
    centers : array-like of shape (K, D), or (K, M, D) for mixtures
        The expected centres.
    widths : array-like of shape (K,) or (K, M)
        The expected widths, as squared lengths.
    center_covariance : float or array-like of shape (D, D), (K, D, D) or (K, M, D, D)
        Σ, symmetric and positive definite. A number is the variance along every axis.
    width_variance : float or array-like of shape (K,) or (K, M)
        v, in the squared units of a width.
    proportions : array-like of shape (K, M), optional
        Equal by default.
    logit_variance : float or array-like of shape (K,) or (K, M), default 4.0
        vₐ, for the log of each proportion over that of its factor's first component.
    strength : float, default 1.0
        Multiplies every precision.
    robust : bool, default True
        False keeps the prior Gaussian under a robust loss, by leaving out ρ.

    Examples
    --------
    >>> prior = FactorPrior([[0, 0], [9, 9]], [4, 4], center_covariance=1.0, width_variance=2.0)
    >>> prior.mean.centers.shape
    (2, 1, 2)
    """

    centers: ArrayLike
    widths: ArrayLike
    center_covariance: ArrayLike
    width_variance: ArrayLike
    proportions: ArrayLike | None = None
    logit_variance: ArrayLike = 4.0
    strength: float = 1.0
    robust: bool = True

    def __post_init__(self) -> None:
        Penalty(self)  # refuses bad shapes and values

    @property
    def mean(self) -> Factors:
        """The prior's mean."""
        return Factors.of(self.centers, self.widths, self.proportions)


class Penalty:
    """A prior's term in the objective."""

    def __init__(self, prior: FactorPrior) -> None:
        kappa = check_number("strength", prior.strength, minimum=0) / 2
        self.mean, self.robust = prior.mean, prior.robust
        k, m, d = self.mean.centers.shape
        covariance = np.asarray(prior.center_covariance, dtype=float)
        if covariance.ndim == 0:
            covariance = covariance * np.eye(d)
        covariance = _by_component("center_covariance", covariance, (k, m), (d, d))
        asymmetry = np.abs(covariance - covariance.swapaxes(2, 3)).max()
        if asymmetry > 1e-8 * np.abs(covariance).max() or np.linalg.eigvalsh(covariance).min() <= 0:
            raise ValueError("center_covariance must be symmetric and positive definite.")
        # One precision for each kind of parameter: (K, M, D, D), then (K, M, 1, 1).
        self.precisions = [kappa * np.linalg.inv(covariance)]
        variances = {"width_variance": prior.width_variance}
        if m > 1:
            variances["logit_variance"] = prior.logit_variance
        for name, given in variances.items():
            variance = _by_component(name, np.asarray(given, float), (k, m), ())
            if variance.min() <= 0:
                raise ValueError(f"{name} must be positive; found {variance.min()}.")
            self.precisions.append(kappa / variance[..., None, None])

    def scaled(self, share: float) -> "Penalty":
        """Return the term for a fit to that share of the data."""
        scaled = copy(self)
        scaled.precisions = [share * precision for precision in self.precisions]
        return scaled

    def derivatives(self, factors: Factors, loss: Loss) -> tuple[float, FloatArray, FloatArray]:
        """Return the value, the gradient (K, M, n) and the Gauss–Newton blocks (K, Mn, Mn)."""
        k, m, d = factors.centers.shape
        if not self.robust:
            loss = LOSSES["linear"]

        # Centre, width and logit each add ½ ρ(q), for q = Δᵀ P Δ with precision P.
        deviations = [factors.centers - self.mean.centers]
        deviations.append((factors.widths - self.mean.widths)[..., None])
        if m > 1:
            deviations.append((factors.logits - self.mean.logits)[..., None])
        n = d + len(deviations) - 1  # a component's parameters
        spans = (slice(d), slice(d, d + 1), slice(d + 1, n))
        value, gradient, blocks = 0.0, np.zeros((k, m, n)), np.zeros((k, m, n, n))
        for precision, deviation, span in zip(self.precisions, deviations, spans, strict=False):
            pull = (precision @ deviation[..., None])[..., 0]
            rho, slope = loss(np, np.vecdot(pull, deviation))
            value += float(rho.sum()) / 2
            gradient[..., span] = slope[..., None] * pull
            blocks[..., span, span] = slope[..., None, None] * precision

        # The solver moves log widths.
        gradient[..., d] *= factors.widths
        blocks[..., d, d] *= factors.widths**2
        if m == 1:
            return value, gradient, blocks[:, 0]

        # Join each factor's components. The prior is on each logit less the first.
        joined = np.einsum("kaij,ab->kaibj", blocks, np.eye(m)).reshape(k, m * n, m * n)
        chain = np.eye(m * n)
        chain[n - 1 :: n, n - 1] -= 1
        return value, (gradient.reshape(k, -1) @ chain).reshape(k, m, n), chain.T @ joined @ chain


def _by_component(
    name: str, values: FloatArray, leading: tuple[int, int], trailing: tuple[int, ...]
) -> FloatArray:
    """Broadcast a value for all factors, for each factor or for each component to the last."""
    shapes = [(*leading[:count], *trailing) for count in range(3)]
    if values.shape not in shapes or not np.isfinite(values).all():
        listed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must be finite, with shape {listed}; found {values.shape}.")
    if values.shape == shapes[1]:
        values = values[:, None]
    return np.broadcast_to(values, shapes[2])
