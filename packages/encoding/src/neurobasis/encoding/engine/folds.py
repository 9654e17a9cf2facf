"""Held-out residuals of a candidate: fold by fold, or for all folds from one factor."""

from functools import cached_property

import numpy as np

from neurobasis.core.arrays import to_numpy
from neurobasis.core.folds import Fold
from neurobasis.core.typing import Array, FloatArray

from .algebra import Root, fold_symmetric, inverse_cholesky, lower_gram
from .splits import Candidate, Split, mix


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
        targets = space.take(y, self.held, 1) - loadings @ space.put(split.basis_at(self.test)).T
        if total is None or split.problem.dual or split.problem.scale is None:
            inputs = split.inputs(space.take(y, self.inside, 1))
        else:  # The folds share one scaling, so the few rows left out are subtracted.
            S = self.whole.features()
            inputs = total - space.take(y, self.outside, 1) @ space.take(S, self.outside)
            inputs -= loadings @ (space.put(basis).T @ S)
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
        root = self.split.root(candidate, keep)
        if self.split.problem.dual:
            readout = mix(self.split.cross_kernels(self.test, root.matrix.dtype), candidate.theta)
        else:
            readout = self._readout[0]
        return self.space.xp.astype(root.solve(readout), self.space.dtype, copy=False)

    def observed(self, y: Array) -> Array:
        """Return the held-out responses, less what the training rows ascribe to the nuisance."""
        return observed(self.split, self.space.take(y, self.inside, 1), y, self.held, self.test)


def observed(split: Split, y_train: Array, y: Array, held: Array, test: Array) -> Array:
    """Return ``y[:, held]`` less the nuisance fit of `split` at the rows `test`."""
    space = split.space
    values = space.take(y, held, 1)
    if split.basis.shape[1] == 1:
        return values
    centred = split.basis_at(test) - split.basis.mean(axis=0)
    return values - (y_train @ space.put(split.basis)) @ space.put(centred).T


class KernelFolds:
    """All folds from one factor of the whole kernel.

    With W the inverse of the penalised kernel and b the rows that a fold does not train on, its
    residuals there are ``inv(W[b, b]) (W y)[b]`` (An, Liu and Venkatesh, 2007).
    """

    def __init__(self, whole: Split, systems: list[FoldSystem]) -> None:
        self.whole, self.systems, self.space = whole, systems, whole.space
        self._key = tuple((system.split.key, system.test.tobytes()) for system in systems)

    def factors(self, candidate: Candidate, keep: bool) -> tuple[Root, list[Array]] | None:
        """Return the whole's root and each fold's rows of ``inv(W[b, b])``, if they exist."""
        root = self.whole.root(candidate, keep)
        if not root.triangular:
            return None
        key = (self.whole.key, candidate, self._key)
        blocks = self.space.cached(key, lambda: self._blocks(candidate, root), keep)
        return None if blocks is None else (root, blocks)

    def _blocks(self, candidate: Candidate, root: Root) -> list[Array] | None:
        space, xp, blocks = self.space, self.space.xp, []
        size = self.whole.penalty(candidate) + self.whole.typical
        for system in self.systems:
            if system.split.basis.shape[1] < self.whole.basis.shape[1]:
                return None  # A nuisance column exists only in the held-out rows.
            columns = space.take(root.matrix[int(system.outside[0]) :, :], system.outside, 1)
            basis = space.put(self.whole.basis[system.outside], columns.dtype)
            half = inverse_cholesky(xp, (columns.T @ columns) * size - basis @ basis.T)
            if half is None:
                return None
            held = np.searchsorted(system.outside, system.held)
            blocks.append((space.take(half, held, 1).T @ half) * size)
        return blocks

    def residuals(self, factors: tuple[Root, list[Array]], y: Array) -> list[Array]:
        """Return each fold's residuals, for responses without their unpenalised fit."""
        return self._spread(factors[0].solve(y), factors[1])

    def quadratic(self, factors: tuple[Root, list[Array]]) -> list[Array]:
        """Return the pooled squared error as a quadratic form, which halves a response's cost."""
        xp = self.space.xp
        maps = xp.concat(self._spread(lower_gram(xp, factors[0].matrix), factors[1]), axis=1)
        return fold_symmetric(xp, xp.astype(maps @ maps.T, self.space.dtype, copy=False))

    def _spread(self, weights: Array, blocks: list[Array]) -> list[Array]:
        return [
            self.space.take(weights, system.outside, 1) @ block.T
            for system, block in zip(self.systems, blocks, strict=True)
        ]


def on_host(array: Array) -> FloatArray:
    return to_numpy(array).astype(np.float64, copy=False)
