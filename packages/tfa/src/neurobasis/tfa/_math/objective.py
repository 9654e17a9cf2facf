"""The objective as a function of the spatial parameters alone, with its derivatives.

The data arrive multiplied by s = 1/√(2 var X). For factors F (K, V), the weights are eliminated
as W = (FFᵀ + βI)⁻¹FXᵀ, and with E = X − WᵀF the objective is

    Φ = ½ Σ ρ(E²) + ½ β ‖W‖² + prior + twins.

For the linear loss W minimises Φ, which is variable projection. For a robust loss it does not, so
the gradient also follows W's response to the factors.
"""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from neurobasis.core.linalg import solve_psd
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._math.factors import PROFILES, Factors
from neurobasis.tfa._math.penalties import LOSSES, Penalty
from neurobasis.tfa._math.products import Products, TiledData
from neurobasis.tfa._math.settings import TUNING

_ROUNDING = 1e-6  # of float32's products, against the largest eigenvalue of FFᵀ
_SPAN = math.log(TUNING.most_cosine / TUNING.onset_cosine)


@dataclass(frozen=True)
class Objective:
    """What is minimised: a kernel, a loss, the ridge penalty β and perhaps a prior."""

    kernel: str = "rbf"
    loss: str = "linear"
    ridge: float = 0.0
    penalty: Penalty | None = None
    stiffness: float = 0.0  # of the penalty on twins

    def at(self, data: TiledData, factors: Factors) -> "Evaluation":
        """Evaluate it."""
        return Evaluation(self, data, factors)


class Evaluation:
    """The objective at one set of factors. Nothing is shared between evaluations."""

    def __init__(self, objective: Objective, data: TiledData, factors: Factors) -> None:
        self.objective, self.data, self.factors = objective, data, factors
        self.loss = LOSSES[objective.loss]
        self.products = Products(data, factors, PROFILES[objective.kernel])

        # The ridge weights (K, T), and how much they lower the objective from ½‖X‖².
        self.weights = self._solve(self.products.cross)
        self.explained = float(np.vdot(self.products.cross, self.weights)) / 2
        self.shrinkage = objective.ridge * float(np.vdot(self.weights, self.weights)) / 2

        self.misfit = data.energy / 2 - self.explained
        # That difference cancels when the fit is close, and then the residuals are formed.
        close = self.misfit < (1e-3 if data.backend.exact else 1e-2) * data.energy
        self.explicit = objective.loss != "linear" or close
        if self.explicit:
            self.misfit = self._residuals[0] / 2 + self.shrinkage

        self.twins = Twins(self.products.gram, objective.stiffness)
        self.value = self.misfit + self.twins.value
        #: The prior's value, gradient and blocks of curvature.
        self.prior: tuple[float, FloatArray, FloatArray] | None = None
        if objective.penalty is not None:
            self.prior = objective.penalty.derivatives(factors, self.loss)
            self.value += self.prior[0]

    def _solve(self, right: FloatArray) -> FloatArray:
        """Apply (FFᵀ + βI)⁻¹, without the directions that rounding in FFᵀ leaves undetermined."""
        gram = self.products.gram + self.objective.ridge * np.eye(len(right))
        if self.data.backend.exact:
            return solve_psd(gram, right)
        # No eigenvalue is below β, which spares the search for small ones.
        definite = self.objective.ridge > _ROUNDING * np.abs(gram).sum(axis=0).max()
        return solve_psd(gram, right, rtol=0.0 if definite else _ROUNDING)

    @cached_property
    def inverse(self) -> FloatArray:
        """(FFᵀ + βI)⁻¹."""
        return self._solve(np.eye(len(self.factors)))

    def with_stiffness(self, stiffness: float) -> Self:
        """Return the evaluation under another penalty on twins, from the same products."""
        other = copy(self)
        other.objective = replace(self.objective, stiffness=stiffness)
        other.twins = Twins(self.products.gram, stiffness)
        other.value = self.misfit + other.twins.value + (self.prior[0] if self.prior else 0.0)
        return other

    def has_false_twins(self) -> bool:
        """Whether some factors overlap too much for a reason that is not in the data.

        True sources need not oppose each other, and where they are all that is smooth in the data,
        the factors leave a white residual.
        """
        sizes = np.linalg.norm(self.weights, axis=1, keepdims=True)
        courses = self.weights / (sizes + 1e-100)
        agreement = np.vecdot(courses[self.twins.first], courses[self.twins.second])
        return bool((agreement < TUNING.opposed_weights).any()) and self._residual_is_smooth()

    def _residual_is_smooth(self) -> bool:
        """Judge the residual by its correlation between a sample of neighbouring locations."""
        data, locations = self.data, self.data.neighbours.ravel()
        gains = np.ones(len(locations)) if data.counts is None else np.sqrt(data.counts[locations])
        fields = self.factors.evaluate(data.coords[locations], self.objective.kernel) * gains
        fitted = fields.T @ self.weights
        residual = data.read(locations) * gains[:, None] - fitted
        here, beside = np.split(residual, 2)
        energy = float(np.vdot(residual, residual)) / 2

        # Fitting the weights makes even white residuals of neighbours oppose, by their hat value.
        near, far = np.hsplit(fields, 2)
        hat = float(np.vdot(self.inverse, near @ far.T)) / len(here)
        smooth = float(np.vdot(here, beside)) + hat * energy

        # Forcing true sources apart leaves a little structure too, which must not count.
        share = TUNING.parting_loss * len(self.twins) / len(self.factors)
        forced = min(share, TUNING.most_parting_loss) * float(np.vdot(fitted, fitted)) / 2
        return smooth > max(TUNING.white_correlation * energy, forced)

    @cached_property
    def _residuals(self) -> tuple[float, FloatArray, FloatArray]:
        return self.products.residuals(self.weights, self.loss)

    def gradient(self) -> FloatArray:
        """Return ∂Φ/∂θ for θ = ``factors.parameters().ravel()``."""
        w, repulsion = self.weights, self.twins.repulsion()
        if self.explicit:
            _, cross, pulled = self._residuals
            # For the linear loss the adjoint is zero but for rounding in W, which it then corrects.
            adjoint = self.inverse @ (cross - self.objective.ridge * w)
            pulled = pulled + self.products.pull(adjoint, adjoint @ w.T + w @ adjoint.T + repulsion)
        else:
            pulled = self.products.pull(w, w @ w.T + repulsion)
        gradient = self._to_logits(-pulled.ravel())
        if self.prior:
            gradient += self.prior[1].ravel()
        return gradient

    def curvature(self) -> FloatArray:
        """Return the Gauss–Newton matrix of least squares, which serves the robust losses too.

        The minimiser's BFGS updates learn what it leaves out, at less cost than the full Hessian.
        """
        k, m, n = self.products.shape
        gg, gf = self.products.jacobian_products()

        # (GGᵀ − GFᵀ(FFᵀ + βI)⁻¹FGᵀ) ∘ WWᵀ, where an entry of WWᵀ scales a block of two factors.
        gg -= gf @ self.inverse @ gf.T
        blocks = gg.reshape(k, m * n, -1)
        blocks *= np.repeat(self.weights @ self.weights.T, m * n, axis=1)[:, None]
        if self.twins.value:
            gg += self.twins.curvature(gf.reshape(k, -1, k))
        matrix = self._to_logits(self._to_logits(gg).T)
        if self.prior:
            add_diagonal_blocks(matrix, self.prior[2])
        return matrix

    def negligible(self, tol: float) -> float:
        """Return ``tol`` times the smaller of Φ and what the factors explain, or else rounding."""
        rounding = 4e-16 if self.data.backend.exact else 2e-7
        if self.explicit:
            floor = rounding * (self.value + rounding * self.data.energy)
        else:  # Φ is a difference from what is explained, and has the rounding of that.
            floor = rounding * self.explained
        return max(tol * min(self.value, self.explained + self.value - self.misfit), floor)

    def metric(self) -> FloatArray:
        """Return about the curvature that each parameter would have if its factor stood alone."""
        k, m, n = self.products.shape
        d = self.factors.centers.shape[2]
        energy = (self.weights**2).sum(axis=1) * np.diag(self.products.gram)
        # The floor keeps a factor without weights from taking unbounded steps.
        energy += 0.05 * np.median(energy) + 1e-9 * self.data.energy + 1e-200
        metric = np.empty((k, m, n))
        metric[..., :d] = 1 / self.factors.widths[..., None]
        metric[..., d:] = 0.5
        return np.ravel(metric * (energy / m**2)[:, None, None])

    def _to_logits(self, rows: FloatArray) -> FloatArray:
        """Turn derivatives by log proportions into derivatives by logits, along the first axis."""
        k, m, n = self.products.shape
        if m == 1:
            return rows
        table = rows.reshape(k, m, n, -1)
        shares = table[:, :, -1]
        shares -= self.factors.proportions[..., None] * shares.sum(axis=1, keepdims=True)
        return table.reshape(rows.shape)


def add_diagonal_blocks(matrix: FloatArray, blocks: FloatArray) -> None:
    """Add square ``blocks`` along the diagonal of ``matrix``, in place."""
    index = np.arange(len(matrix)).reshape(blocks.shape[:2])
    matrix[index[:, :, None], index[:, None, :]] += blocks


class Twins:
    """The pairs of factors that overlap too much, given ``gram`` = FFᵀ, and their penalty.

    Where radial factors cannot explain all that is smooth in the data, two of them move into one
    place and take opposite weights, which models a slope. Neither then stands for a region. So each
    pair whose cosine exceeds an onset adds s·u³ to the objective, where u is the log of the cosine,
    scaled to run from 0 at the onset to 1 at the limit.
    """

    def __init__(self, gram: FloatArray, stiffness: float) -> None:
        self.gram = gram
        sizes = np.sqrt(gram.diagonal()) + 1e-100
        cosines = gram / sizes / sizes[:, None]
        self.first, self.second = np.nonzero(np.triu(cosines > TUNING.onset_cosine, 1))
        self.cosines = cosines[self.first, self.second]
        excess = np.log(self.cosines / TUNING.onset_cosine) / _SPAN
        # The penalty, and each pair's first two derivatives by the log of its cosine.
        self.value = stiffness * float(np.sum(excess**3))
        self._slopes = 3 * stiffness * excess**2 / _SPAN
        self._bends = 6 * stiffness * excess / _SPAN**2

    def __len__(self) -> int:
        return len(self.first)

    def repulsion(self) -> FloatArray:
        """Return R (K, K), for which the penalty's derivative by F is RF."""
        i, j, gram = self.first, self.second, self.gram
        repulsion = np.zeros_like(gram)
        repulsion[i, j] = repulsion[j, i] = self._slopes / gram[i, j]
        for own in (i, j):
            np.subtract.at(repulsion, (own, own), self._slopes / gram[own, own])
        return repulsion

    def curvature(self, gf: FloatArray) -> FloatArray:
        """Return the Gauss–Newton matrix (Kn, Kn), given GFᵀ as ``gf`` (K, n, K)."""
        # The gradient of the log of each pair's cosine, (pairs, K, n).
        slopes = np.zeros((len(self), *gf.shape[:2]))
        for own, other in (self.first, self.second), (self.second, self.first):
            overlap = gf[own, :, other] / self.gram[own, other, None]
            norm = gf[own, :, own] / self.gram[own, own, None]
            slopes[range(len(self)), own] = overlap - norm
        slopes = slopes.reshape(len(self), -1)
        return np.asarray(slopes.T * self._bends @ slopes)
