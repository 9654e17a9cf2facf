"""Held-out residuals of a candidate: fold by fold, or for all folds from one factor."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from neurobasis.core.arrays import to_numpy
from neurobasis.core.folds import Fold
from neurobasis.core.typing import Array, FloatArray, IntArray

from .algebra import Root, fold_symmetric, inverse_cholesky, lower_gram, thin_product
from .splits import Candidate, Split, mix


class Nest(NamedTuple):
    """Rows to fit on, and the folds that tune the fit."""

    rows: IntArray
    folds: list[Fold]


class FoldSystem:
    """One fold of the rows of `whole`: predictions are ``inputs @ operator.T``.

    With `rotate`, the held-out rows of a primal system are turned into directions that span its
    predictions, those that overfit most first. That leaves squared errors unchanged, drops the
    directions that no candidate can reach, and lets a partial sum rule out a candidate early.
    """

    def __init__(self, whole: Split, fold: Fold, rotate: bool) -> None:
        self.whole, self.space, self.test = whole, whole.space, fold.test
        self.split = Split(whole.space, fold.train)
        self.inside, self.held = (np.searchsorted(whole.train, rows) for rows in fold)
        self.outside = np.setdiff1d(np.arange(len(whole.train)), self.inside)
        self.rotate = rotate and not whole.problem.dual
        #: A fold of a later nest with the same training rows, whose operators are made here too.
        self.twin: FoldSystem | None = None

    @cached_property
    def _readout(self) -> tuple[Array, Array | None]:
        """The held-out design of a primal system, and the rotation that it has had."""
        xp, split = self.space.xp, self.split
        design = split.design(self.test, xp.float64)
        if not self.rotate:
            return design, None
        if design.shape[0] > design.shape[1]:
            span, design = xp.linalg.qr(design)
        else:
            span = self.space.put(np.eye(design.shape[0]), xp.float64)
        n_bands = len(split.problem.widths)
        loose = Candidate(0.02 * split.typical * split.problem.unit**2, (1 / n_bands,) * n_bands)
        leverage = xp.astype(split.root(loose, keep=False).whiten(design), xp.float64)
        order = xp.linalg.eigh(-(leverage @ leverage.T))[1]
        return order.T @ design, xp.astype(span @ order, self.space.dtype)

    def prepare(self, y: Array, total: Array | None) -> tuple[Array, Array, Array]:
        """Return the inputs, the targets, and the squared error that no candidate changes.

        `y` is on the rows of the whole, and `total` holds the whole's inputs.
        """
        space, split, xp = self.space, self.split, self.space.xp
        basis = np.zeros((y.shape[1], split.basis.shape[1]))
        basis[self.inside] = split.basis
        loadings = y @ space.put(basis)
        targets = space.take(y, self.held, 1) - thin_product(
            loadings, space.put(split.basis_at(self.test)).T
        )
        if total is None or split.problem.dual or split.problem.scale is None:
            inputs = split.inputs(space.take(y, self.inside, 1))
        else:  # The folds share one scaling, so the few rows left out are subtracted.
            S = self.whole.features()
            inputs = total - space.take(y, self.outside, 1) @ space.take(S, self.outside)
            inputs -= thin_product(loadings, space.put(basis).T @ S)
            inputs *= space.put(split.statistics[1] > 0)
        floor = xp.zeros_like(y[:, 0])
        if self.rotate:
            rotation = self._readout[1]
            turned = targets @ rotation
            if turned.shape[1] < targets.shape[1]:
                lost = targets - turned @ xp.matrix_transpose(rotation)
                floor = xp.vecdot(lost, lost)
            targets = turned
        return inputs, targets, floor

    def operator(self, candidate: Candidate, keep: bool) -> Array:
        if (ready := self.space.pop((self, candidate))) is not None:
            return ready
        root = self.split.root(candidate, keep)
        if twin := self.twin:
            self.space.cached((twin, candidate), lambda: twin._operator(candidate, root))
        return self._operator(candidate, root)

    def _operator(self, candidate: Candidate, root: Root) -> Array:
        if self.split.problem.dual:
            readout = mix(self.split.cross_kernels(self.test, root.matrix.dtype), candidate.theta)
        else:
            readout = self._readout[0]
        return self.space.xp.astype(root.solve(readout), self.space.dtype, copy=False)

    def observed(self, y: Array) -> Array:
        """Return the held-out responses, less what the training rows ascribe to the nuisance."""
        y_train, y_test = (self.space.take(y, rows, 1) for rows in (self.inside, self.held))
        return without_nuisance(self.split, y_train, y_test, self.test, self.whole.train)[0]


def fold_systems(
    whole: Split, folds: list[Fold], rotate: bool, later: Sequence[Nest]
) -> list[FoldSystem]:
    """Return the folds' systems, each with its twin among the `later` nests.

    When one run is left out at both levels, every inner training set occurs in two nests.
    """
    space, systems = whole.space, []
    twins = {fold.train.tobytes(): (rows, fold) for rows, inner in later for fold in inner}

    def key(rows: IntArray, fold: Fold) -> tuple[bytes, ...]:
        return rows.tobytes(), fold.train.tobytes(), fold.test.tobytes()

    for fold in folds:
        system = space.started.pop(key(whole.train, fold), None) or FoldSystem(whole, fold, rotate)
        if (found := twins.get(system.split.key)) and key(*found) not in space.started:
            system.twin = FoldSystem(Split(space, found[0]), found[1], rotate)
            system.twin.split = system.split
            space.started[key(*found)] = system.twin
        systems.append(system)
    return systems


def without_nuisance(
    split: Split, y_train: Array, y_test: Array, test: IntArray, pooled: IntArray
) -> tuple[Array, Array]:
    """Return held-out responses and the intercept, with the nuisance at its mean over `pooled`.

    All folds need the same mean. Each training set's own would put one offset in both responses
    and predictions, which pooled scores would credit to the model.
    """
    space = split.space
    if split.basis.shape[1] == 1:
        return y_test, space.xp.mean(y_train, axis=1)
    loadings, mean = y_train @ space.put(split.basis), split.basis_at(pooled).mean(axis=0)
    return y_test - loadings @ space.put(split.basis_at(test) - mean).T, loadings @ space.put(mean)


class Factors(NamedTuple):
    """The whole's root F, the whitened design S F' if it is primal, and each fold's block."""

    root: Root
    whitened: Array | None
    blocks: list[Array]


class OneFactor:
    """All folds from one factor of the whole, where the folds share one scaling.

    With H the hat matrix of the whole and b the rows that a fold does not train on, its residuals
    there are ``inv(I - H[b, b]) (y - H y)[b]``. In the dual form, I - H is alpha times the inverse
    of the penalised kernel.
    """

    def __init__(self, whole: Split, systems: list[FoldSystem]) -> None:
        self.whole, self.systems, self.space = whole, systems, whole.space
        self._key = tuple((system.split.key, system.test.tobytes()) for system in systems)

    def factors(self, candidate: Candidate, keep: bool) -> Factors | None:
        """Return what the residuals need, or None if the folds must be solved one by one."""
        key = (self.whole.key, candidate, self._key)
        root = self.whole.root(candidate, keep)
        parts = self.space.cached(key, lambda: self._parts(candidate, root), keep)
        return None if parts is None else Factors(root, *parts)

    def _parts(self, candidate: Candidate, root: Root) -> tuple[Array | None, list[Array]] | None:
        whole, space, xp, dtype = self.whole, self.space, self.space.xp, root.matrix.dtype
        # A fold may lack a nuisance column that the whole has.
        if not root.triangular or any(
            system.split.basis.shape[1] < whole.basis.shape[1] for system in self.systems
        ):
            return None
        whitened, size = None, whole.penalty(candidate) + whole.typical
        if not whole.problem.dual:
            whitened, size = root.whiten(whole.features()), 1.0
        blocks = []
        for system in self.systems:
            basis = space.put(whole.basis[system.outside], dtype)
            if whitened is None:
                columns = space.take(root.matrix[int(system.outside[0]) :, :], system.outside, 1)
                block = (columns.T @ columns) * size
            else:
                rows = space.take(whitened, system.outside)
                block = xp.eye(rows.shape[0], dtype=dtype, device=space.device) - rows @ rows.T
            half = inverse_cholesky(xp, block - basis @ basis.T)
            if half is None or float(xp.max(xp.abs(half))) ** 2 * xp.finfo(dtype).eps > 1e-4:
                return None  # The subtraction has cancelled too many digits.
            held = space.take(half, np.searchsorted(system.outside, system.held), 1)
            blocks.append((held.T @ half) * size)
        return whitened, blocks

    def residuals(self, factors: Factors, y: Array, inputs: Array) -> list[Array]:
        """Return each fold's residuals, for responses without their unpenalised fit."""
        if factors.whitened is None:
            return self._spread(factors.root.solve(y), factors.blocks)
        return self._spread(y - factors.root.whiten(inputs) @ factors.whitened.T, factors.blocks)

    def quadratic(self, factors: Factors) -> list[Array]:
        """Return a dual system's squared error as a quadratic form, at half the cost a response."""
        xp = self.space.xp
        maps = xp.concat(self._spread(lower_gram(xp, factors.root.matrix), factors.blocks), axis=1)
        return fold_symmetric(xp, xp.astype(maps @ maps.T, self.space.dtype, copy=False))

    def _spread(self, weights: Array, blocks: list[Array]) -> list[Array]:
        return [
            self.space.take(weights, system.outside, 1) @ block.T
            for system, block in zip(self.systems, blocks, strict=True)
        ]


def on_host(array: Array) -> FloatArray:
    return to_numpy(array).astype(np.float64, copy=False)
