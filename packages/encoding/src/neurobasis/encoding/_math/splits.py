"""One set of training rows: its standardised design, without the unpenalised columns."""

from functools import cached_property
from typing import Any

import numpy as np

from neurobasis.core.typing import Array, BoolArray, FloatArray, IntArray

from .settings import CONSTANTS
from .workspace import Workspace


def varying(values: FloatArray) -> BoolArray:
    """Mark the columns that vary by more than rounding."""
    low, high = values.min(axis=0), values.max(axis=0)
    rounding = 4 * np.finfo(values.dtype).eps * np.maximum(np.abs(low), np.abs(high))
    return np.asarray(high - low > rounding)


def deviations(values: FloatArray) -> FloatArray:
    """Return each column's standard deviation (ddof = 1), or 1 where it is constant."""
    return np.where(varying(values), values.std(axis=0, ddof=1, dtype=np.float64), 1.0)


def trust(basis: FloatArray, most: float = CONSTANTS.most_leverage) -> FloatArray:
    """Return the weight of new rows in a score, from the training basis extended to them.

    It is 1 unless the nuisance lies far outside its training range, as at a spike. The error of
    that extrapolation would otherwise swamp all other rows.
    """
    leverage = np.sum(basis**2, axis=1)
    return np.asarray(np.sqrt(1 / np.maximum(leverage / most, 1)))


class Split:
    """Training rows, with the unpenalised columns regressed out of the design."""

    def __init__(self, space: Workspace, train: IntArray) -> None:
        self.space = space
        self.xp = space.xp
        self.problem = space.problem
        self.train = train
        self.key = train.tobytes()

        # Standardise the nuisance, leave the intercept in column 0, and drop dependent columns.
        fixed = self.problem.unpenalised[train]
        self._center = fixed.mean(axis=0)
        self._center[0] = 0
        inverse_scale = varying(fixed) / deviations(fixed)
        inverse_scale[0] = 1
        basis, values, right = np.linalg.svd(
            (fixed - self._center) * inverse_scale, full_matrices=False
        )
        rank = values > values[0] * 100 * np.finfo(self.problem.dtype).eps
        #: Orthonormal columns that span the unpenalised ones, and the map to them.
        self.basis: FloatArray = basis[:, rank]
        self.to_basis: FloatArray = inverse_scale[:, None] * right[rank].T / values[rank]

    def basis_at(self, rows: IntArray) -> FloatArray:
        """Extend the unpenalised basis to other rows."""
        return np.asarray((self.problem.unpenalised[rows] - self._center) @ self.to_basis)

    @cached_property
    def statistics(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Column means, multipliers (0 for constant columns) and loadings on the basis."""
        return self.space.cached((self.key, "statistics"), self._statistics)

    def _statistics(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        X = self.problem.X[self.train]
        scale = self.problem.scale
        mean = X.mean(axis=0, dtype=np.float64)
        gain = varying(X) / (deviations(X) if scale is None else scale * self.problem.unit)
        if self.basis.shape[1] == 1:
            return mean, gain, np.zeros((1, len(mean)))
        return mean, gain, (self.basis.T @ (X - mean)) * gain

    def standardised(self, rows: IntArray) -> FloatArray:
        """Standardise any rows as the training rows are, and weight them by their `trust`."""
        mean, gain, loadings = self.statistics
        values = self.problem.X[rows] - mean
        values *= gain
        if self.basis.shape[1] > 1:
            basis = self.basis_at(rows)
            values -= basis @ loadings
            values *= trust(basis)[:, None]
        return values

    def design(self, rows: IntArray, dtype: Any = None) -> Array:
        """Return standardised rows on the device."""
        return self.space.put(self.standardised(rows), dtype)

    def features(self) -> Array:
        """Return the standardised training rows on the device, from the cache."""
        return self.space.cached((self.key, "features"), lambda: self.design(self.train))

    def residualise(self, y: Array) -> Array:
        """Remove the unpenalised fit from responses on the training rows."""
        if self.basis.shape[1] == 1:
            return y - self.xp.mean(y, axis=1, keepdims=True)
        basis = self.space.put(self.basis)
        return y - (y @ basis) @ basis.T


def without_nuisance(split: Split, y: Array, rows: IntArray, test: IntArray) -> tuple[Array, Array]:
    """Return held-out responses and the intercept, with the nuisance at its mean over `rows`.

    `y` is on those rows, which all folds share. Pooled scores credit the model with any offset that
    a fold has in both responses and predictions. So the intercept is the mean response less the
    mean residual, weighted as in the scores: a fold's offset then always opposes its residuals.
    """
    space = split.space
    held = np.searchsorted(rows, test)
    y_train = space.take(y, np.searchsorted(rows, split.train), 1)
    y_test = space.take(y, held, 1)
    if split.basis.shape[1] == 1:
        return y_test, space.xp.mean(y_train, axis=1)
    loadings = y_train @ space.put(split.basis)
    basis = split.basis_at(rows)
    weights = trust(basis)
    level = (loadings @ space.put(weights @ basis) + y @ space.put(1 - weights)) / len(rows)
    left = (y_test - loadings @ space.put(basis[held]).T) * space.put(weights[held])
    return left + level[:, None], level
