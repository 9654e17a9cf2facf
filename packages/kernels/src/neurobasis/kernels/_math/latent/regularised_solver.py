"""The piecewise linear latents of the regularised model, by conjugate gradients.

Factorising the whole system would cost factors³ × width² per node. But in a basis of the factors
that makes both the wide and the narrow responses' evidence diagonal, they hardly interact. Leaving
out what remains gives a preconditioner that costs factors × width².
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from neurobasis.core.linalg import BandedCholesky
from neurobasis.core.optimize import conjugate_gradients
from neurobasis.core.typing import FloatArray

from .data_term import Evidence, Moments, Solution
from .splines import Grid, Operator, Operators, stacked
from .tuning import TUNING


class Penalties(NamedTuple):
    """The weights of one latent's mean square, mean squared slope and distance from the mean."""

    ridge: float
    temporal: float
    coupling: float
    #: The length of the run, over which the means are taken.
    length: float


class _Term(NamedTuple):
    """One group's share of the system: H′MH, for the latent `owner`."""

    owner: int
    operator: Operator
    evidence: Evidence

    def kronecker(self) -> tuple[FloatArray, FloatArray]:
        """Return a band and one M whose Kronecker product is this, or is near it under a mask."""
        precision = self.evidence.precision
        if len(precision) == 1:
            return self.operator.gram(self.evidence.rows), precision[0]
        M = precision.mean(axis=0)
        scale = np.einsum("nkk->n", precision) / (np.trace(M) or 1)
        return self.operator.gram(self.evidence.rows * scale), M


class RegularisedSolver:
    """Minimises over the latents of one run: one shared latent, or one for each participant.

    `owners` gives the latent of each group. In calibration `centre` replaces the mean of the
    latents, and `frozen` holds those that do not change.
    """

    def __init__(
        self,
        grid: Grid,
        owners: Sequence[int],
        n_latents: int,
        penalties: Penalties,
        centre: FloatArray | None = None,
        frozen: dict[int, FloatArray] | None = None,
    ) -> None:
        self.grid = grid
        self.operators = Operators(grid)
        self.owners = owners
        self.n_latents = n_latents
        self.penalties = penalties
        self.centre = centre
        self.frozen = frozen or {}

        # The penalties make a tridiagonal prior precision, stored as a band (nodes, 2).
        self.mass = np.full((grid.size, 1), grid.step / penalties.length)
        self.mass[[0, -1]] /= 2
        self.stiffness = penalties.temporal / (grid.step * penalties.length)
        self.pull = penalties.coupling * self.mass
        self.prior = np.zeros((grid.size, 2))
        self.prior[:, :1] = penalties.ridge * self.mass + self.pull
        self.prior[1:, 0] += self.stiffness
        self.prior[:-1] += [self.stiffness, -self.stiffness]
        #: The last solution, (latents, nodes, K), and its penalty as a K × K matrix.
        self.latents: FloatArray = np.zeros(0)
        self.roughness: FloatArray = np.zeros(0)

    def solve(self, evidence: list[Evidence]) -> Solution:
        """Find the latents that minimise the objective."""
        pairs = zip(self.owners, evidence, strict=True)
        terms = [_Term(owner, self.operators.of(item), item) for owner, item in pairs]
        K = evidence[0].score.shape[1]

        # Go on from the last solution.
        Z = self.latents
        if not Z.size:
            Z = np.zeros((self.n_latents, self.grid.size, K))
            for owner, values in self.frozen.items():
                Z[owner] = values
        if len(self.frozen) < self.n_latents:
            Z = self._iterate(terms, Z)
        self.latents = Z

        # Add up the three penalties: on size, on slope and on the distance from the mean.
        apart = Z - (Z.mean(axis=0) if self.centre is None else self.centre)
        self.roughness = np.zeros((K, K))
        for weight, values in (
            (self.penalties.ridge * self.mass, Z),
            (self.stiffness, np.diff(Z, axis=1)),
            (self.pull, apart),
        ):
            self.roughness += (weight * values).reshape(-1, K).T @ values.reshape(-1, K)
        moments = [Moments(term.operator.apply(Z[term.owner])) for term in terms]
        return Solution(0.5 * float(np.trace(self.roughness)), moments)

    def _iterate(self, terms: list[_Term], start: FloatArray) -> FloatArray:
        """Solve the normal equations for the latents, (latents, nodes, K)."""
        prior, pull = self.prior, self.pull
        rhs = np.zeros_like(start)
        for term in terms:
            rhs[term.owner] += term.operator.transpose @ term.evidence.score
        if self.centre is not None:
            rhs += pull * self.centre

        def multiply(Z: FloatArray) -> FloatArray:
            """Apply the tridiagonal prior, and add H′MH for each group."""
            total = prior[:, :1] * Z
            total[:, 1:] += prior[:-1, 1:] * Z[:, :-1]
            total[:, :-1] += prior[:-1, 1:] * Z[:, 1:]
            if self.centre is None:
                total -= pull * Z.mean(axis=0)
            for owner, operator, item in terms:
                total[owner] += operator.transpose @ item.weigh(operator.matrix @ Z[owner])
            return total

        # The latents can move together, where their pull does not resist, and each on its own.
        K = start.shape[2]
        parts = [term.kronecker() for term in terms]
        together = None
        if self.centre is None:
            together = _Decoupled(self.n_latents * (prior - pull * np.array([1, 0])), parts, K)
        alone = {}
        if together is None or self.n_latents > 1:
            for latent in set(range(self.n_latents)) - set(self.frozen):
                own = [parts[i] for i, owner in enumerate(self.owners) if owner == latent]
                alone[latent] = _Decoupled(prior, own, K)

        def precondition(residual: FloatArray) -> FloatArray:
            guess = np.zeros_like(residual)
            if together is not None:
                guess += together(residual.sum(axis=0))
            for latent, solve in alone.items():
                guess[latent] += solve(residual[latent])
            return guess

        def tolerance(Z: FloatArray, _: float) -> float:
            return TUNING.iteration_error * abs(float(np.vdot(rhs, Z)))

        found = conjugate_gradients(
            multiply, precondition, rhs, start, tolerance=tolerance, max_iter=TUNING.most_steps
        )
        if not found.converged:
            raise np.linalg.LinAlgError(
                "The data and the penalties hardly determine the latents. Raise latent_ridge or "
                "temporal_strength, or use fewer factors."
            )
        return found.x


class _Decoupled:
    """Solves with a prior and some Kronecker products, as if the factors were apart."""

    def __init__(
        self, prior: FloatArray, parts: Sequence[tuple[FloatArray, FloatArray]], K: int
    ) -> None:
        grams = stacked([prior, *(gram for gram, _ in parts)])

        # Find the basis in which the sums of the wide and of the narrow parts are both diagonal.
        wide = np.zeros((K, K))
        narrow = TUNING.prior_share * prior[:, 0].sum() * np.eye(K)
        for gram, M in parts:
            share = wide if 4 * gram.shape[1] > grams.shape[2] else narrow
            share += gram[:, 0].sum() * M
        self.basis = eigh(wide, narrow)[1]

        # Keep each part's diagonal there, which gives every factor a band of its own.
        matrices = np.array([np.eye(K), *(M for _, M in parts)])
        heights = np.sum(self.basis * (matrices @ self.basis), axis=1)
        bands = heights.T @ grams.reshape(len(grams), -1)
        self.factor = BandedCholesky(bands.reshape(K * len(prior), -1).T)

    def __call__(self, residual: FloatArray) -> FloatArray:
        solved = self.factor.solve((residual @ self.basis).T.ravel())
        result: FloatArray = (self.basis @ solved.reshape(len(self.basis), -1)).T
        return result
