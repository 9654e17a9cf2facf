"""The Gaussian model that both methods produce."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from neurobasis.core.archive import StoredState
from neurobasis.core.typing import FloatArray
from neurobasis.mfpca._math.basis import Basis, trapezoid_weights
from neurobasis.mfpca._math.tuning import TUNING


class FitFailure(ValueError):
    """The model cannot be fitted. ``reason`` is a short code for the audit tables."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def _upgrade_from_1(state: dict[str, Any]) -> None:
    """Version 1 had no effects, no level for groups and no gross errors."""
    absent = ["effects", "roughness", "group_loadings", "group_eigenvalues", "ranks"]
    absent += ["gross_share", "gross_limits", "error_trend", "band_df"]
    state.update(dict.fromkeys(absent), codes=np.empty((0, 2)), inflation=1.0)


@dataclass(frozen=True)
class FactorModel:
    """``y(t) = b(t)' (mean + loadings z) + e``, with ``z ~ N(0, I)`` and ``e ~ N(0, error)``.

    Column k of ``loadings`` is eigenfunction k times the root of its eigenvalue. A likelihood fit
    may add ``effects x`` for a curve's predictors, and ``group_loadings g`` for its group.
    """

    basis: Basis
    mean: FloatArray  # (channels, size)
    loadings: FloatArray  # (channels, size, rank)
    error: FloatArray  # (channels, channels)
    eigenvalues: FloatArray  # (rank,)
    weights: FloatArray  # (channels,): of the channels in the inner product
    #: Of a stored fit of version 1: the covariance of each channel's mean and K loadings, of shape
    #: (channels, size, 1 + K, size, 1 + K), and the map (K, rank) from z to their factors.
    uncertainty: FloatArray | None = None
    mixing: FloatArray | None = None
    effects: FloatArray | None = None  # (channels, size, predictors)
    roughness: FloatArray | None = None  # (channels,): the summed variances of all the priors
    group_loadings: FloatArray | None = None  # (channels, size, group rank)
    group_eigenvalues: FloatArray | None = None
    #: How many components the evidence kept, of curves and of groups. The others are the remainder.
    ranks: tuple[int, int] | None = None
    #: Multiplies the variance of predictions, as a regression on so many fitted components does.
    inflation: float = 1.0
    #: The degrees of freedom of simultaneous bands for curves; None is Gaussian.
    band_df: float | None = None
    gross_share: float | None = None  # the probability of a gross error; None if there are none
    gross_limits: FloatArray | None = None  # (channels,): in SDs of a value, given its curve
    #: Each channel's lowest and highest expected value, and the factors of the error's SD at those
    #: two, of shape (channels, 2, 2). None means that the errors are of one size.
    error_trend: FloatArray | None = None
    #: The (channel, value) of each code for a lost sample.
    codes: FloatArray = field(default_factory=lambda: np.empty((0, 2)))

    _stored_state = StoredState(upgrades=[_upgrade_from_1])

    def curve_level(self) -> "FactorModel":
        """Return the model of a curve whose group's mean curve is known."""
        return self._with_loadings(self.loadings, self.eigenvalues)

    def group_level(self) -> "FactorModel":
        """Return the model of the groups' mean curves."""
        assert self.group_loadings is not None
        assert self.group_eigenvalues is not None
        return self._with_loadings(self.group_loadings, self.group_eigenvalues)

    def joint(self) -> "FactorModel":
        """Return the model of a single curve, whose factors are its own and then its group's."""
        if self.group_loadings is None:
            return self
        return self._with_loadings(
            np.dstack([self.loadings, self.group_loadings]), self.eigenvalues
        )

    def _with_loadings(self, loadings: FloatArray, eigenvalues: FloatArray) -> "FactorModel":
        alone = replace(self, group_loadings=None, group_eigenvalues=None)
        return replace(alone, loadings=loadings, eigenvalues=eigenvalues)

    def split(self) -> tuple[FloatArray, FloatArray]:
        """Return the loadings of the components that the evidence kept, and all the others."""
        assert self.ranks is not None
        levels = (
            [self.loadings] if self.group_loadings is None else [self.loadings, self.group_loadings]
        )
        parts = [np.split(each, [k], axis=2) for each, k in zip(levels, self.ranks, strict=False)]
        kept, others = map(np.dstack, zip(*parts, strict=True))
        return kept, others

    @property
    def n_available(self) -> int:
        """The number of components with a positive eigenvalue."""
        return int(np.sum(self.eigenvalues > TUNING.negligible * self.eigenvalues.max(initial=0)))

    def mean_at(self, times: FloatArray, derivative: int = 0) -> FloatArray:
        """Return the mean, of shape (times, channels)."""
        return self.basis.matrix(times, derivative) @ self.mean.T

    def eigenfunctions_at(self, times: FloatArray, count: int, derivative: int = 0) -> FloatArray:
        """Return the first eigenfunctions, of shape (count, times, channels)."""
        functions = self.basis.matrix(times, derivative) @ self.loadings[..., :count]
        return (functions / np.sqrt(self.eigenvalues[:count])).transpose(2, 1, 0)

    def covariance_at(self, times: FloatArray) -> FloatArray:
        """Return the latent covariance, with all times of one channel before the next."""
        root = np.concatenate(self.basis.matrix(times) @ self.loadings)
        covariance: FloatArray = root @ root.T
        return covariance

    def predict(
        self, design: FloatArray, factors: FloatArray, predictors: FloatArray | None
    ) -> FloatArray:
        """Return curves of shape (curves, times, channels), given the basis at the times."""
        curves: FloatArray = np.tensordot(factors, (design @ self.loadings).T, 1)
        curves += design @ self.mean.T
        if self.effects is not None:
            assert predictors is not None
            curves += np.tensordot(predictors, (design @ self.effects).T, 1)
        return curves

    def error_factors(self, expected: FloatArray) -> FloatArray:
        """Return the error's SD at expected values of shape (..., channels), over its average."""
        factors = np.ones(expected.shape)
        for a, line in enumerate(() if self.error_trend is None else self.error_trend):
            factors[..., a] = np.interp(expected[..., a], *line)
        return factors

    def error_variances(self, times: FloatArray, expected: FloatArray) -> FloatArray:
        """Return the error's variance at expected values of shape (..., times, channels)."""
        scales = self.basis.error_scales(times) * self.error_factors(expected)
        return self.error.diagonal() * scales**2

    def scores(self, factors: FloatArray, count: int) -> FloatArray:
        """Scale the first factors of each curve to scores."""
        return factors[:, :count] * np.sqrt(self.eigenvalues[:count])

    def diagonalised(self, grid: FloatArray) -> "FactorModel":
        """Rotate the loadings to the principal components under the grid's trapezoid rule."""
        functions = np.concatenate(self.basis.matrix(grid) @ self.loadings)
        roots = np.sqrt(np.outer(self.weights, trapezoid_weights(grid))).reshape(-1, 1)
        rank = functions.shape[1]
        _, values, rotation = np.linalg.svd(roots * functions, full_matrices=rank > len(functions))
        # The sign is settled in weighted units, so that a change of units cannot flip it.
        rotated = np.repeat(np.sqrt(self.weights), len(grid))[:, None] * functions @ rotation.T
        largest = rotated[np.abs(rotated).argmax(axis=0), np.arange(rank)]
        turn = rotation.T * np.where(largest < 0, -1, 1)
        eigenvalues = np.pad(values**2, (0, rank - len(values)))
        turned = replace(self, loadings=self.loadings @ turn, eigenvalues=eigenvalues)
        if self.group_loadings is None:
            return turned
        groups = self._with_loadings(self.group_loadings, np.empty(0)).diagonalised(grid)
        return replace(turned, group_loadings=groups.loadings, group_eigenvalues=groups.eigenvalues)


def balancing_weights(variances: FloatArray) -> FloatArray:
    """Return weights inverse to the channels' variances, with a geometric mean of one."""
    weights: FloatArray = geometric_mean(variances) / variances
    return weights


def geometric_mean(values: FloatArray) -> float:
    """Return the geometric mean of all entries (``scipy.stats`` is slow to import)."""
    return float(np.exp(np.log(values).mean()))


def compact(loadings: FloatArray) -> FloatArray:
    """Return loadings of the same covariance, with no more columns than coefficients."""
    root: FloatArray = np.linalg.qr(np.concatenate(loadings).T).R.T
    return root.reshape(*loadings.shape[:2], -1)
