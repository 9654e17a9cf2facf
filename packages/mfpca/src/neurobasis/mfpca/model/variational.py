"""The reduced-rank spline model at one rank and basis size, fitted by variational EM.

The model is that of James, Hastie and Sugar (2000). Its mean and loadings get Gaussian roughness
priors whose scales are estimated, and a Gaussian posterior for each channel. Plain EM crawls
when the noise is low, so each step also re-centres and whitens the factors (parameter expansion:
Liu, Rubin and Wu 1998), and pairs of steps are extrapolated (SQUAREM: Varadhan and Roland 2008).
The data are standardised, so the floors below are relative.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from neurobasis.core.typing import FloatArray
from neurobasis.mfpca.model.statistics import Conditional, Statistics, error_precisions

_FLOOR = 1e-9
_MOST_CYCLES = 200
_BLOCK_ENTRIES = 2**16  # Curves are taken in blocks whose small matrices stay in the cache.
# The posterior ignores that the sample mean strays along the components. Unless the prior leaves
# room for this many times that variance, it would shrink a real mean along them.
_MEAN_ROOM = 4


@dataclass(frozen=True)
class State:
    """The posterior of the coefficients, and the error covariance."""

    coefficients: FloatArray  # (channels, size, 1 + rank), the mean first
    error: FloatArray
    spread: FloatArray | None = None  # their covariance within the band
    entropy: float = -np.inf  # log det of their whole covariance
    stiffness: FloatArray | None = None  # of each channel's loadings, relative to the others


class Solution(NamedTuple):
    """Where a fit ended."""

    state: State
    trace: list[float]  # the evidence lower bound at each cycle, up to a constant
    converged: bool


class _Moments(NamedTuple):
    """What the M step needs. Coefficients are flattened to (channels, size × (1 + rank))."""

    bound: float
    gram: FloatArray  # (patterns, pairs in the band, 1 + rank, 1 + rank)
    cross: FloatArray  # (patterns, channels, flat)
    prior: FloatArray  # (channels, 1 + rank, 1 + rank): the precision is penalty ⊗ this
    start: FloatArray
    stiffness: FloatArray


class Problem:
    """The fit of one set of curves, from one starting point."""

    def __init__(self, data: Statistics, start: State, *, fixed_error: bool) -> None:
        self.data, self.start, self.fixed_error = data, start, fixed_error
        self.penalty = data.basis.penalty()
        q, r = data.band
        self.banded_penalty = self.penalty[q, r] * np.where(q == r, 1, 2)
        n_channels, size, k = start.coefficients.shape
        step = max(_BLOCK_ENTRIES // k**2, 8 * len(data.patterns), 64)
        self.blocks = [data.take(slice(i, i + step)) for i in range(0, len(data), step)]
        self.counts = np.asarray(data.counts.sum(axis=0))
        self.squares = np.asarray(data.squares.sum(axis=0)).reshape(-1, n_channels, n_channels)
        self.coupled = bool((data.patterns.sum(axis=1) > 1).any())
        loadings = start.coefficients[..., 1:]
        roughness = np.sum(loadings * (self.penalty @ loadings), axis=(1, 2))
        self.room = _MEAN_ROOM * size * (roughness if loadings.size else 1e3) / len(data) + _FLOOR

    def solve(self, tolerance: float) -> Solution:
        """Iterate until a cycle raises the bound by less than ``tolerance``."""
        state, _ = self.step(self.start)
        trace: list[float] = []
        reach = 4.0
        for _ in range(_MOST_CYCLES):
            once, before = self.step(state)
            trace.append(before)
            if len(trace) > 1 and before - trace[-2] < tolerance:
                return Solution(once, trace, True)
            twice, after = self.step(once)
            leap, length = self._extrapolate(state, once, twice, reach)
            try:
                state, bound = self.step(leap)
            except np.linalg.LinAlgError:
                bound = -np.inf
            if not bound >= after:
                state, reach = twice, max(2.0, length / 4)
            elif length == reach:
                reach *= 3
        return Solution(state, trace, False)

    def step(self, state: State) -> tuple[State, float]:
        """Return the next state, and the bound at the given one."""
        moments = self._expect(state)
        n_channels, size, k = state.coefficients.shape
        precisions, _ = error_precisions(state.error, self.data.patterns)
        covariances, entropy = self._covariances(moments, precisions.diagonal(axis1=1, axis2=2))

        gram = self.data.unfold(moments.gram)
        q, r = self.data.band
        spread = covariances.reshape(n_channels, size, k, size, k)[:, q, :, r].swapaxes(0, 1).copy()

        def precondition(x: FloatArray) -> FloatArray:
            return (covariances @ x[..., None])[..., 0]

        def multiply(x: FloatArray) -> FloatArray:
            shrink = self.penalty @ x.reshape(n_channels, size, k) @ moments.prior
            product: FloatArray = (precisions @ (x @ gram)).sum(axis=0)
            return product + shrink.reshape(x.shape)

        target = (precisions @ moments.cross).sum(axis=0)
        if self.coupled:
            # The more the errors correlate, the more of the gain the preconditioner hides.
            inflation = np.max(precisions.diagonal(axis1=1, axis2=2) * state.error.diagonal())
            share = 1e-3 / float(inflation) ** 2
            flat = _conjugate_gradients(multiply, precondition, target, moments.start, share)
        else:
            flat = precondition(target)

        error = state.error
        if not self.fixed_error:
            mixed = (flat @ gram - 2 * moments.cross) @ flat.T
            scatter = self.squares + (mixed + mixed.swapaxes(1, 2)) / 2
            doubt = moments.gram.reshape(len(scatter), -1) @ spread.reshape(n_channels, -1).T
            error = self._update_error(error, scatter + doubt[..., None] * np.eye(n_channels))
        coefficients = flat.reshape(n_channels, size, k)
        return State(coefficients, error, spread, entropy, moments.stiffness), moments.bound

    def uncertainty(self, state: State) -> FloatArray:
        """Return each channel's covariance of coefficients, not conditional on the others'."""
        n_channels, size, k = state.coefficients.shape
        marginal = self.data.patterns / state.error.diagonal()
        covariances, _ = self._covariances(self._expect(state), marginal)
        return covariances.reshape(n_channels, size, k, size, k)

    def _expect(self, state: State) -> _Moments:
        data, n = self.data, len(self.data)
        n_channels, size, k = state.coefficients.shape
        roughness = state.coefficients.swapaxes(1, 2) @ self.penalty @ state.coefficients
        if state.spread is not None:
            extra = np.einsum("f,afkl->akl", self.banded_penalty, state.spread)
            roughness += (extra + extra.swapaxes(1, 2)) / 2
        roughness[:, 0, 0] += self.room
        prior, stiffness = _estimate_prior(roughness, size, state.stiffness)
        if state.spread is None:  # A bare starting point understates the prior's variance.
            prior /= 10

        conditional = Conditional(data, state.coefficients, state.error, state.spread)
        bound = state.entropy + size * np.linalg.slogdet(prior)[1].sum() - np.vdot(prior, roughness)
        gram, cross = np.zeros((data.gram.shape[1], k * k)), np.zeros((data.cross.shape[1], k))
        total = np.zeros((k, k))
        for block in self.blocks:
            posterior = conditional.posterior(block)
            bound -= posterior.logdet.sum() + posterior.distance.sum()
            factors = np.column_stack([np.ones(len(block)), posterior.mean])
            seconds = np.einsum("nk,nl->nkl", factors, factors)
            seconds[:, 1:, 1:] += posterior.covariance
            gram += block.gram.T @ seconds.reshape(len(block), -1)
            cross += block.cross.T @ factors
            total += seconds.sum(axis=0)

        # Parameter expansion: the shift and whitening of the factors that raise the bound most.
        pull = np.einsum("a,akl->kl", prior[:, 0, 0], roughness)
        forward, back = np.eye(k), np.eye(k)
        shift = np.linalg.solve(n * np.eye(k - 1) + pull[1:, 1:], total[1:, 0] - pull[1:, 0])
        forward[1:, 0] = -shift
        values, vectors = np.linalg.eigh((forward @ total @ forward.T)[1:, 1:] / n)
        whiten = vectors / np.sqrt(values) @ vectors.T
        forward[1:] = whiten @ forward[1:]
        back[1:, 0], back[1:, 1:] = shift, vectors * np.sqrt(values) @ vectors.T
        prior[:, 1:, 1:] = whiten @ prior[:, 1:, 1:] @ whiten
        return _Moments(
            float(bound) / 2,
            forward @ gram.reshape(len(data.patterns), -1, k, k) @ forward.T,
            (cross @ forward.T).reshape(len(data.patterns), n_channels, -1),
            prior,
            (state.coefficients @ back).reshape(n_channels, -1),
            stiffness,
        )

    def _covariances(self, moments: _Moments, precisions: FloatArray) -> tuple[FloatArray, float]:
        """Invert each channel's precision of coefficients; also return the summed log det."""
        shrink = self.banded_penalty[:, None, None] * moments.prior[:, None]
        blocks = self.data.unfold(np.tensordot(precisions, moments.gram, (0, 0)) + shrink)
        entropy = 0.0
        for block in blocks:
            lower, failed = lapack.dpotrf(block.T, lower=True)
            if failed:
                raise np.linalg.LinAlgError("The precision of the coefficients is not positive.")
            entropy -= 2 * np.log(lower.diagonal()).sum()
            root, _ = lapack.dtrtri(lower, lower=True, overwrite_c=True)
            np.matmul(root.T, root, out=block)
        return blocks, entropy

    def _update_error(self, error: FloatArray, scatter: FloatArray) -> FloatArray:
        """Take an EM step for the unobserved errors, then fit each channel's scale exactly."""
        patterns, counts = self.data.patterns, self.counts
        precisions, _ = error_precisions(error, patterns)
        slope = (precisions @ scatter @ precisions - counts[:, None, None] * precisions).sum(axis=0)
        error = _floored(error + error @ slope @ error / counts.sum())
        if patterns.all():
            return error
        products = (error_precisions(error, patterns)[0] * scatter).sum(axis=0)
        inverse = np.ones(len(error))
        for a, count in enumerate(counts @ patterns):
            own = products[a, a]
            if own > 0:
                others = products[a] @ inverse - own * inverse[a]
                inverse[a] = (np.sqrt(others**2 + 4 * own * count) - others) / (2 * own)
        return _floored(error / np.outer(inverse, inverse))

    def _extrapolate(self, a: State, b: State, c: State, reach: float) -> tuple[State, float]:
        first = b.coefficients - a.coefficients
        second = c.coefficients - b.coefficients - first
        length = float(np.sqrt(np.vdot(first, first) / (np.vdot(second, second) + 1e-300)))
        length = min(max(length, 1.0), reach)
        mix = np.array([(1 - length) ** 2, 2 * length * (1 - length), length**2])
        error = c.error
        if not self.fixed_error:
            logs = np.log([state.error.diagonal() for state in (a, b, c)])
            scales = np.exp(np.clip(mix @ logs - logs[2], -2, 2) / 2)
            error = error * np.outer(scales, scales)
        coefficients = a.coefficients + 2 * length * first + length**2 * second
        return replace(c, coefficients=coefficients, error=error), length


def _estimate_prior(
    roughness: FloatArray, size: int, stiffness: FloatArray | None
) -> tuple[FloatArray, FloatArray]:
    """Fit a scale to each channel's mean, and a matrix-normal prior to the loadings."""
    n_channels, k, _ = roughness.shape
    stiffness = np.ones(n_channels) if stiffness is None else stiffness
    prior = np.zeros_like(roughness)
    prior[:, 0, 0] = size / roughness[:, 0, 0]
    if k > 1:
        pooled = np.einsum("a,akl->kl", stiffness, roughness[:, 1:, 1:]) / (n_channels * size)
        values, vectors = np.linalg.eigh(pooled)
        shared = vectors / np.maximum(values, _FLOOR * max(values[-1], _FLOOR)) @ vectors.T
        spent = np.einsum("kl,akl->a", shared, roughness[:, 1:, 1:])
        stiffness = size * (k - 1) / np.maximum(spent, _FLOOR)
        prior[:, 1:, 1:] = stiffness[:, None, None] * shared
    return prior, stiffness / stiffness.min()


def _floored(error: FloatArray) -> FloatArray:
    error = (error + error.T) / 2
    lowest = np.linalg.eigvalsh(error)[0]
    return error + (_FLOOR - lowest) * np.eye(len(error)) if lowest < _FLOOR else error


def _conjugate_gradients(
    multiply: Callable[[FloatArray], FloatArray],
    precondition: Callable[[FloatArray], FloatArray],
    target: FloatArray,
    x: FloatArray,
    share: float,
) -> FloatArray:
    """Improve ``x`` until only a share of the gain is left; SciPy's rule depends on units."""
    residual = target - multiply(x)
    direction = precondition(residual)
    gain = initial = np.vdot(residual, direction)
    for _ in range(40):
        if gain <= share * initial:
            break
        image = multiply(direction)
        length = gain / np.vdot(direction, image)
        x, residual = x + length * direction, residual - length * image
        steepest = precondition(residual)
        gain, previous = np.vdot(residual, steepest), gain
        direction = steepest + gain / previous * direction
    return x
