"""The data term of both models' objectives: its gradient, its preconditioner and the descent.

A group's values X are touched twice in an evaluation: they are projected on the loadings, and
correlated with the filtered latent. Whitening and residuals are worked out from those products,
so all else costs as much for thousands of features as for a few. An offset is one more loading,
on a time course of ones.

There are too many loadings for Newton's method, so the descent is by L-BFGS. Its preconditioner is
the curvature with the latent held. So the first step is one of alternating least squares, and the
memory only has to learn how the latent follows.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar, cast

import numpy as np

from neurobasis.core.optimize import Minimum, Preconditioned, minimize_lbfgs
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.kernels._families import Kernel

from .groups import Group
from .slots import Slots


class Evidence(NamedTuple):
    """What a group's features say about its filtered latent y: Σ ½ y′My − b′y over its times.

    Under coloured noise, y is the filtered latent after whitening.
    """

    #: The group's key, and its times.
    key: Hashable
    times: FloatArray
    kernel: Kernel
    #: The kernel's parameters whose derivatives are wanted.
    names: tuple[str, ...]
    #: M, of shape (times, K, K); or (1, K, K), which `rows` scale.
    precision: FloatArray
    #: (times,)
    rows: FloatArray
    #: b, of shape (times, K).
    score: FloatArray
    #: (1 + derivatives, times, delays): each time's whitening filter; None under white noise.
    whitening: FloatArray | None

    def full(self) -> FloatArray:
        """Return M at every time."""
        return self.precision * self.rows[:, None, None]

    def weigh(self, y: FloatArray) -> FloatArray:
        """Return M y, for y of shape (..., times, K)."""
        if len(self.precision) == 1:
            result: FloatArray = y @ self.precision[0] * self.rows[:, None]
            return result
        return (y[..., None, :] @ self.full())[..., 0, :]


class Moments(NamedTuple):
    """A group's filtered latent, given all the evidence of its run."""

    #: (1 + derivatives, times, K): the mean, and with the latent held, its derivatives by the
    #: parameters of the kernel and then of the noise.
    means: FloatArray
    #: The covariance at each time, or its sum where the precision has one entry; None if the
    #: latent is minimised over rather than integrated out.
    spread: FloatArray | None = None
    #: What the uncertainty of the latent adds to the gradient by those parameters.
    gradient: FloatArray | float = 0.0


class Solution(NamedTuple):
    """The latent of one run, eliminated."""

    #: The objective, apart from half the weighted squares of the residuals at the means.
    value: float
    moments: list[Moments]
    #: The derivative by the logarithm of the length scale.
    by_length: float = 0.0


class Noise(NamedTuple):
    """What the Gaussian process adds to the loadings in its model of the features."""

    #: (F,): the inverse of each feature's noise variance.
    precisions: FloatArray
    #: (baselines, F), and each run's row of them.
    offsets: FloatArray
    baseline_of: Mapping[Hashable, int]
    #: By slot, as `whitening_filters` gives them.
    filters: Sequence[FloatArray]


class Projection:
    """A group's features, collapsed into what they say about its filtered latent."""

    def __init__(
        self,
        group: Group,
        kernel: Kernel,
        names: tuple[str, ...],
        W: FloatArray,
        noise: Noise | None = None,
    ) -> None:
        features = group.features
        K = W.shape[1]
        self.group = group
        #: (features, K + 1): the loadings, and then the offsets.
        self.W = np.pad(W[features], ((0, 0), (0, 1)))
        self.columns = group.columns
        #: The filters by depth, and by time. Each is followed by its derivatives.
        self.by_depth: FloatArray = np.ones((1, 1, 1))
        if noise is not None:
            self.W[:, K] = noise.offsets[noise.baseline_of[group.run], features]
            self.columns = group.columns * noise.precisions[features]
            self.by_depth = noise.filters[group.slot]
        self.filters = self.by_depth[:, group.depths]

        # The precision of the latent, which varies in time only where entries are hidden.
        weighted = self.W * self.columns[:, None]
        if group.seen is None:
            self.precision = (self.W.T @ weighted)[None]
        else:
            outer = (self.W[:, :, None] * weighted[:, None]).reshape(len(features), -1)
            self.precision = (group.seen @ outer).reshape(-1, K + 1, K + 1)

        # Project the values and whiten them: (1 + derivatives, times, K + 1). Whiten the ones too.
        by_time = self.filters.swapaxes(0, 1) @ group.project(weighted).swapaxes(0, 1)
        self.projected = by_time.swapaxes(0, 1)
        self.ones = self.filters.sum(axis=2)
        score = self.projected[0, :, :K] - self.ones[0, :, None] * self.precision[:, K, :K]
        self.evidence = Evidence(
            key=group.key,
            times=group.times,
            kernel=kernel,
            names=names,
            precision=self.precision[:, :K, :K],
            rows=group.rows,
            score=score * group.rows[:, None],
            whitening=self.filters if group.order else None,
        )


class DataTerm:
    """Half the weighted squares of the whitened residuals, with the latents eliminated by `solve`.

    The gradients are those with the latent held at its solution, or averaged over its posterior,
    and equal the gradients of the eliminated objective. `pair_of` numbers each feature's pair.
    """

    def __init__(
        self,
        groups: Mapping[Hashable, Sequence[Group]],
        slots: Slots,
        solve: Callable[[Hashable, list[Evidence]], Solution],
        W: FloatArray,
        theta: FloatArray,
        pair_of: IntArray,
        noise: Noise | None = None,
    ) -> None:
        F, K = W.shape
        self.W = W
        self.slots = slots
        self.pair_of = pair_of
        self.noise = noise
        self.kernels = slots.kernels(theta)
        self.value = 0.0
        n_baselines, order = 1, 0
        if noise is not None:
            n_baselines, order = len(noise.offsets), len(noise.filters[0]) - 1

        #: The gradient: by the log length scale, W, θ, the offsets, and each slot's noise colour.
        self.by_length = 0.0
        self.by_loading = np.zeros((F, K))
        self.by_theta = np.zeros(slots.size)
        self.by_offset = np.zeros((n_baselines, F))
        self.by_colour = np.zeros((len(slots), order))
        #: Each feature's expected weighted squares, and the curvature by each of its offsets.
        self.squares = np.zeros(F)
        self.offset_curvature = np.zeros((n_baselines, F))
        #: The curvature by a feature's loadings is about its `weight` times its pair's Σ yy′.
        self.weight = np.zeros(F)
        self.second = np.zeros((pair_of[-1] + 1, K, K))
        #: Each feature's share of tr(M Cov y): how many latent values the data determine.
        self.determined = np.zeros(F)
        self.slot_of = np.zeros(F, np.intp)
        self._products = [np.zeros((1 + len(slot.space.names),) * 2) for slot in slots]

        # Solve each run for its latent, and add up what each group contributes.
        #: The evidence of each run, and by slot the filtered latents of its groups.
        self.evidence: dict[Hashable, list[Evidence]] = {}
        self.signals: list[list[FloatArray]] = [[] for _ in slots]
        for run, own in groups.items():
            parts = [
                Projection(g, self.kernels[g.slot], slots[g.slot].space.names, W, noise)
                for g in own
            ]
            self.evidence[run] = [part.evidence for part in parts]
            solution = solve(run, self.evidence[run])
            self.value += solution.value
            self.by_length += solution.by_length
            for part, moments in zip(parts, solution.moments, strict=True):
                self.signals[part.group.slot].append(moments.means[0])
                # The time courses that the loadings and offsets multiply: (times, K + 1).
                courses = np.column_stack([moments.means[0], part.ones[0]])
                self._add_features(part, moments, courses)
                self._add_parameters(part, moments, courses)
        self._stretch = np.concatenate([slot.space.stretch(theta[slot.part]) for slot in slots])
        self.by_theta *= self._stretch

    def _add_features(self, part: Projection, moments: Moments, courses: FloatArray) -> None:
        """Add a group's misfit, and what it tells of each feature's loadings and offset."""
        group, W, columns = part.group, part.W, part.columns
        features = group.features
        K = W.shape[1] - 1
        weighted = courses * group.rows[:, None]

        def times_loadings(matrices: FloatArray) -> FloatArray:
            """Sum matrices over each feature's seen times, and multiply by its loadings."""
            own = W[:, : matrices.shape[1]]
            if group.seen is None:
                shared: FloatArray = own @ matrices[0].T
                return shared
            sums = np.tensordot(group.seen, matrices, (0, 0))
            products: FloatArray = (sums @ own[:, :, None])[:, :, 0]
            return products

        # Expand the squared residuals: x′x − 2 w′Y′x + w′Y′Yw, for the whitened x and courses Y.
        filters = part.by_depth[0]
        own_squares = np.tensordot(filters[:, :, None] * filters[:, None], group.products, 3)
        cross = group.correlate(part.filters[0].T[:, :, None] * weighted)
        if group.seen is None:
            outer = (weighted.T @ courses)[None]
        else:
            outer = weighted[:, :, None] * courses[:, None]
        gradient = times_loadings(outer) - cross
        squares = columns * (own_squares + np.sum(W * (gradient - cross), axis=1))
        self.value += 0.5 * float(squares.sum())
        self.squares[features] += squares
        self.by_loading[features] += columns[:, None] * gradient[:, :K]

        # Where the latent is integrated out, its covariance adds to the expected squares.
        density = np.ones(len(outer)) if group.seen is None else group.seen.mean(axis=1)
        second = np.tensordot(density, outer, 1)
        if moments.spread is not None:
            along = columns[:, None] * times_loadings(moments.spread)
            determined = np.sum(along * W[:, :K], axis=1)
            self.by_loading[features] += along
            self.squares[features] += determined
            self.determined[features] += determined
            second[:K, :K] += np.trace(np.tensordot(density, moments.spread, 1)) / K * np.eye(K)

        # Keep what the preconditioner needs.
        self.slot_of[features] = group.slot
        self.weight[features] = columns
        self.second[np.unique(self.pair_of[features])] += second[:K, :K]
        if self.noise is not None:
            baseline = self.noise.baseline_of[group.run]
            self.by_offset[baseline, features] += columns * gradient[:, K]
            self.offset_curvature[baseline, features] += columns * second[K, K]

    def _add_parameters(self, part: Projection, moments: Moments, courses: FloatArray) -> None:
        """Add what a group tells of its response and of its noise's colour."""
        group, item = part.group, part.evidence
        n_names = len(item.names)
        if len(moments.means) == 1:
            return

        # Both move the filtered latent, against the residuals' pull on it.
        pull = (courses[:, None] @ part.precision)[:, 0] - part.projected[0]
        pull *= group.rows[:, None]
        slopes = np.tensordot(moments.means[1:], pull[:, :-1]) + moments.gradient
        if n_names:
            self.by_theta[self.slots[group.slot].part] += slopes[:n_names]
            means = moments.means[: 1 + n_names]
            self._products[group.slot] += np.tensordot(means, item.weigh(means), ((1, 2), (1, 2)))
        if not group.order:
            return

        # The colour also moves the whitened ones and values.
        by_colour = slopes[n_names:] + part.ones[1:] @ pull[:, -1]
        by_colour -= np.tensordot(part.projected[1:], courses)
        products = group.products @ part.columns
        by_colour += np.einsum("ndi,dij,dj->n", part.by_depth[1:], products, part.by_depth[0])

        # Whitening scales the density by each filter's first weight.
        varying = part.columns > 0
        counts = varying.sum() if group.seen is None else group.seen @ varying
        first = part.filters[:, :, 0]
        self.value -= float(np.sum(counts * np.log(first[0])))
        self.by_colour[group.slot] += by_colour - np.sum(counts * first[1:] / first[0], axis=1)

    def curvature_by_theta(self) -> tuple[FloatArray, FloatArray]:
        """Return the curvature by θ with each slot's amplitude kept, and its loadings' slope."""
        curvature = np.zeros((self.slots.size, self.slots.size))
        scaling = np.zeros((self.slots.size, len(self.slots)))
        for i, (slot, products) in enumerate(zip(self.slots, self._products, strict=True)):
            if products[0, 0] > 0:
                stretch = self._stretch[slot.part]
                mixed = products[0, 1:] * stretch
                scaling[slot.part, i] = mixed / products[0, 0]
                block = products[1:, 1:] * np.outer(stretch, stretch)
                curvature[slot.part, slot.part] = block - np.outer(mixed, mixed) / products[0, 0]
        return curvature, scaling


class Preconditioner:
    """An approximate inverse Hessian of [W, θ], as a sum over three kinds of direction.

    Each feature's loadings move alone, against the penalty `ridge`. A response moves with the
    rescaling of its loadings that keeps the amplitude, against the penalties' `hessian`. And all
    loadings of one latent move as W → W(I + E), which the latent can undo, so that only the
    penalties resist: `gauges` holds those features, and G such that the cost is ½ tr(E G E).
    """

    def __init__(
        self,
        term: DataTerm,
        ridge: FloatArray,
        hessian: FloatArray,
        gauges: Sequence[tuple[IntArray | slice, FloatArray]],
    ) -> None:
        self.W = term.W
        self.slot_of = term.slot_of
        edges = np.searchsorted(term.pair_of, np.arange(len(term.second) + 1))
        self.pairs = list(map(slice, edges, edges[1:]))
        values, self.bases = np.linalg.eigh(term.second)
        self.inverses = 1 / (term.weight[:, None] * values[term.pair_of] + ridge[:, None])
        self.curvature, self.scaling = term.curvature_by_theta()
        self.curvature += hessian
        self.curvature += np.diag(1e-6 * self.curvature.diagonal())
        self.gauges = [(features, *np.linalg.eigh(gauge)) for features, gauge in gauges]

    def __call__(self, vector: FloatArray, free: BoolArray) -> FloatArray:
        W = self.W
        by_W = vector[: W.size].reshape(W.shape)
        by_theta = vector[W.size :]
        free = free[W.size :]

        # Each feature alone, in the eigenvectors of its pair's curvature.
        step = np.empty_like(W)
        for rows, basis in zip(self.pairs, self.bases, strict=True):
            step[rows] = (by_W[rows] @ basis * self.inverses[rows]) @ basis.T

        # All loadings together: a Lyapunov equation, which is diagonal in the gauge's eigenvectors.
        for features, values, basis in self.gauges:
            turned = basis.T @ (W[features].T @ by_W[features]) @ basis
            sums = np.add.outer(values, values) + 1e-6 * values[-1] + np.finfo(float).tiny
            step[features] += W[features] @ (basis @ ((turned + turned.T) / sums) @ basis.T)

        # The responses, with their loadings rescaled.
        theta = np.zeros(len(free))
        if free.any():
            along = np.bincount(self.slot_of, np.sum(W * by_W, axis=1), self.scaling.shape[1])
            reduced = (by_theta - self.scaling @ along)[free]
            theta[free] = np.linalg.solve(self.curvature[free][:, free], reduced)
            step -= (theta @ self.scaling)[self.slot_of, None] * W
        return np.concatenate([step.ravel(), theta])


P = TypeVar("P", bound=Preconditioned)
Q = TypeVar("Q", bound=Preconditioned, covariant=True)


class Objective(Protocol[Q]):
    """An objective within a box. It raises ``ValueError`` where it is undefined."""

    lower: FloatArray
    upper: FloatArray

    def __call__(self, x: FloatArray) -> Q: ...


class _Undefined:
    """An objective's value where it has none. The descent asks nothing else of it."""

    value = np.inf


def descend(
    objective: Objective[P],
    start: FloatArray,
    tolerance: Callable[[P], float],
    max_iter: int,
    *,
    held: Sequence[int] = (),
    first: P | None = None,
    after_step: Callable[[], object] = lambda: None,
) -> Minimum[P]:
    """Descend from a start, where the `held` coordinates stay. `first` is the value there."""
    start = np.clip(start, objective.lower, objective.upper)
    lower = objective.lower.copy()
    upper = objective.upper.copy()
    for at in held:
        lower[at] = upper[at] = start[at]

    def evaluate(x: FloatArray) -> P:
        if first is not None and np.array_equal(x, start):
            return first
        try:
            return objective(x)
        except ValueError:
            if np.array_equal(x, start):
                raise  # There is no shorter step to try, and the cause is the user's to know.
            return cast(P, _Undefined())

    return minimize_lbfgs(
        evaluate, start, lower, upper, tolerance=tolerance, max_iter=max_iter, after_step=after_step
    )
