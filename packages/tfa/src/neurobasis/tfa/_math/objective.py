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
from scipy.linalg.lapack import dpotrf

from neurobasis.core.linalg import solve_psd
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._math.factors import PROFILES, Factors, by_factor
from neurobasis.tfa._math.penalties import LOSSES, Penalty
from neurobasis.tfa._math.products import Products, TiledData
from neurobasis.tfa._math.settings import TUNING
from neurobasis.tfa._math.sketch import Sketch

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
    newton: bool = True  # False: curvature is the Gauss–Newton matrix
    cautious: bool = False  # True: so it is where the Hessian is far from definite

    def at(self, data: TiledData, factors: Factors, guide: Sketch | None = None) -> "Evaluation":
        """Evaluate it. ``guide`` is a sketch of ``data`` on which the curvature is cheaper."""
        return Evaluation(self, data, factors, guide)


class Evaluation:
    """The objective at one set of factors. Nothing is shared between evaluations."""

    def __init__(
        self, objective: Objective, data: TiledData, factors: Factors, guide: Sketch | None
    ) -> None:
        self.objective, self.data, self.factors, self.guide = objective, data, factors, guide
        self.loss = LOSSES[objective.loss]
        self.robust = objective.loss != "linear"
        self.products = Products(data, factors, PROFILES[objective.kernel])

        # The ridge weights (K, T), and how much they lower the objective from ½‖X‖².
        self.weights = self._solve(self.products.cross)
        self.explained = float(np.vdot(self.products.cross, self.weights)) / 2
        self.shrinkage = objective.ridge * float(np.vdot(self.weights, self.weights)) / 2

        self.misfit = data.energy / 2 - self.explained
        # That difference cancels when the fit is close, and then the residuals are formed.
        close = self.misfit < (1e-3 if data.backend.exact else 1e-2) * data.energy
        self.explicit = self.robust or close
        if self.explicit:
            self.misfit = self._residuals[0] / 2 + self.shrinkage

        self.twins = Twins(self.products.gram, objective.stiffness)
        self.value = self.misfit + self.twins.value
        #: The prior's value, gradient and Hessian blocks.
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
        vars(other).pop("_slopes", None)
        other.objective = replace(self.objective, stiffness=stiffness)
        other.twins = Twins(self.products.gram, stiffness)
        other.value = self.misfit + other.twins.value + (self.prior[0] if self.prior else 0.0)
        return other

    def has_false_twins(self) -> bool:
        """Whether some factors overlap too much, in a fit that leaves a smooth residual."""
        if not self.twins:
            return False
        coords = self.data.coords[self.data.neighbours.ravel()]
        fields = self.factors.evaluate(coords, self.objective.kernel)
        return leaves_structure(self.data, fields, self.weights, self.inverse, len(self.twins))

    @cached_property
    def _residuals(self) -> tuple[float, FloatArray, FloatArray]:
        return self.products.residuals(self.weights, self.loss)

    @cached_property
    def _slopes(self) -> FloatArray:
        """The gradient (K, M, n) without the prior, by free log proportions, not by logits."""
        w, repulsion = self.weights, self.twins.repulsion()
        if not self.explicit:
            return -self.products.pull(w, w @ w.T + repulsion)
        _, cross, pulled = self._residuals
        # For the linear loss the adjoint is zero but for rounding in W, which it then corrects.
        adjoint = self.inverse @ (cross - self.objective.ridge * w)
        return -pulled - self.products.pull(adjoint, adjoint @ w.T + w @ adjoint.T + repulsion)

    def gradient(self) -> FloatArray:
        """Return ∂Φ/∂θ for θ = ``factors.parameters().ravel()``."""
        gradient = self._to_logits(self._slopes.ravel().copy())
        if self.prior:
            gradient += self.prior[1].ravel()
        return gradient

    def curvature(self) -> FloatArray:
        """Return the Hessian of Φ, from the guide if there is one that resolves every factor.

        Under a robust loss, every residual's curvature weight max(ρ′ + 2E²ρ″, 0) is replaced by
        their mean, which also scales β, and W is taken to be stationary: the exact matrix would
        cost T times more.
        """
        if self.guide and self.factors.widths.min() > self.guide.edge**2:
            guided = self.objective.at(self.guide.data, self.factors)
            guided.twins = self.twins  # the sketch's cosines differ too much for a steep penalty
            return guided.curvature()
        k, m, n = self.products.shape
        newton = self.objective.newton
        repulsion = self.twins.repulsion() if self.twins.value else None
        loss = self.loss if self.robust else None
        sums = self.products.curvatures(self.weights, loss, newton, repulsion)
        w, weight = self.weights, max(sums.weight, 1e-3)

        def scaled(matrix: FloatArray, scales: FloatArray) -> FloatArray:
            """Multiply the block of factors i and j by ``scales[i, j]``, in place."""
            blocks = matrix.reshape(k, m * n, -1)
            blocks *= np.repeat(scales, m * n, axis=1)[:, None]
            return matrix

        # Gauss–Newton: (GGᵀ − GFᵀ(FFᵀ + βI)⁻¹FGᵀ) ∘ WWᵀ, with G = ∂F/∂θ of shape (K·M·n, V).
        projected = sums.gf @ self.inverse
        gauss: FloatArray = projected @ sums.gf.T
        gauss = scaled(np.subtract(sums.gg, gauss, out=gauss), weight * (w @ w.T))
        if newton:
            # The residual's terms: the weights' response to it, their coupling with the factors'
            # move, and the factors' own second derivatives.
            mixed = np.repeat(projected, m * n, axis=1)
            mixed.reshape(k, m * n, -1)[...] *= (w @ sums.g_psi.T)[:, None]
            hessian = scaled(sums.g_psi @ sums.g_psi.T, -self.inverse / weight)
            hessian += gauss
            hessian += mixed
            hessian += mixed.T
            add_diagonal_blocks(hessian, -by_factor(sums.second))
            if repulsion is not None:
                hessian += scaled(sums.gg, repulsion)
                self._add_twins(hessian, sums.gf, newton=True)
            hessian = self._completed(hessian, sums.second[..., -1, -1].sum(axis=1))
            if not self.objective.cautious or _is_definite(hessian, 0.1 * self.metric(), mixed):
                return hessian
        self._add_twins(gauss, sums.gf, newton=False)
        return self._completed(gauss, np.zeros(k))

    def _add_twins(self, hessian: FloatArray, gf: FloatArray, *, newton: bool) -> None:
        """Add each pair of twins' own block, in place."""
        k = len(self.factors)
        blocks = self.twins.pair_curvatures(gf.reshape(k, -1, k), newton=newton)
        places = np.arange(len(hessian)).reshape(k, -1)
        index = np.hstack([places[self.twins.first], places[self.twins.second]])
        np.add.at(hessian, (index[:, :, None], index[:, None, :]), blocks)

    def _completed(self, hessian: FloatArray, along: FloatArray) -> FloatArray:
        """Change to logits, given the slope ``along`` each factor's amplitude; add the prior."""
        k, m, n = self.products.shape
        if m > 1:
            hessian = self._to_logits(self._to_logits(hessian).T)
            p, blocks = self.factors.proportions, np.zeros((k, m * n, m * n))
            spread = p[:, :, None] * (np.eye(m) - p[:, None, :])  # −∂² log softmax
            blocks[:, n - 1 :: n, n - 1 :: n] = along[:, None, None] * spread
            add_diagonal_blocks(hessian, blocks)
        if self.prior:
            add_diagonal_blocks(hessian, self.prior[2])
        return hessian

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


def _is_definite(matrix: FloatArray, shift: FloatArray, scratch: FloatArray) -> bool:
    """Whether ``matrix`` plus the diagonal ``shift`` is positive definite."""
    scratch[...] = matrix
    scratch[np.diag_indices_from(scratch)] += shift
    return not dpotrf(scratch.T, lower=True, clean=False, overwrite_a=True)[1]


def add_diagonal_blocks(matrix: FloatArray, blocks: FloatArray) -> None:
    """Add square ``blocks`` along the diagonal of ``matrix``, in place."""
    index = np.arange(len(matrix)).reshape(blocks.shape[:2])
    matrix[index[:, :, None], index[:, None, :]] += blocks


class Twins:
    """The pairs of factors that overlap too much, given ``gram`` = FFᵀ, and their penalty."""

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

    def pair_curvatures(self, gf: FloatArray, *, newton: bool) -> FloatArray:
        """Return each pair's Hessian (pairs, 2n, 2n), but for the part that acts through R.

        ``gf`` (K, n, K) holds the products of each factor's n derivatives with all factors.
        Without ``newton`` only the definite term is kept.
        """
        i, j, gram = self.first, self.second, self.gram
        # The gradients of the logs of the pair's overlap, and of its two factors' norms.
        zeros = np.zeros((len(self), gf.shape[1]))
        overlap = np.hstack([gf[i, :, j], gf[j, :, i]]) / gram[i, j, None]
        first = np.hstack([gf[i, :, i], zeros]) / gram[i, i, None]
        second = np.hstack([zeros, gf[j, :, j]]) / gram[j, j, None]

        def outer(rows: FloatArray, scales: FloatArray) -> FloatArray:
            return np.asarray(np.einsum("p,pa,pb->pab", scales, rows, rows))

        blocks = outer(overlap - first - second, self._bends)
        if newton:
            blocks -= outer(overlap, self._slopes)
            blocks += outer(first, 2 * self._slopes) + outer(second, 2 * self._slopes)
        return blocks


def leaves_structure(
    data: TiledData, fields: FloatArray, weights: FloatArray, inverse: FloatArray, n_twins: int
) -> bool:
    """Whether a fit's residual is smooth, judged by its correlation between neighbours.

    ``fields`` (K, n) are the factors at the n locations of ``data.neighbours``, ``weights`` is
    (K, T), and ``inverse`` is (FFᵀ + βI)⁻¹.
    """
    locations = data.neighbours.ravel()
    gains = np.ones(len(locations)) if data.counts is None else np.sqrt(data.counts[locations])
    fields = fields * gains
    fitted = fields.T @ weights
    residual = data.read(locations) * gains[:, None] - fitted
    here, beside = np.split(residual, 2)
    energy = float(np.vdot(residual, residual)) / 2

    # Fitting the weights makes even white residuals of neighbours oppose, by their hat value.
    near, far = np.hsplit(fields, 2)
    hat = float(np.vdot(inverse, near @ far.T)) / len(here)
    smooth = float(np.vdot(here, beside)) + hat * energy

    # Forcing true sources apart leaves a little structure too, which must not count.
    share = min(TUNING.parting_loss * n_twins / len(weights), TUNING.most_parting_loss)
    forced = share * float(np.vdot(fitted, fitted)) / 2
    return smooth > max(TUNING.white_correlation * energy, forced)
