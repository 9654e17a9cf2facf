"""What follows from fixed factors: their weights, their time courses and the fit's scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from neurobasis.core.arrays import to_numpy
from neurobasis.core.linalg import solve_psd
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.products import Backend
from neurobasis.tfa._math.scaling import Standardized, column_blocks

# Below this share of the largest, an energy or an eigenvalue is rounding.
_NEGLIGIBLE = 1e-13


def project(
    pair: Callable[[Any], tuple[FloatArray, FloatArray]], blocks: list[Any], backend: Backend
) -> tuple[FloatArray, FloatArray, float]:
    """Return FFᵀ, FXᵀ and ‖X‖² in float64, where ``pair`` gives F and X on a block of columns."""
    xp = backend.xp

    def one(block: Any) -> list[FloatArray]:
        f, x = (xp.asarray(np.require(a, float, "W"), device=backend.device) for a in pair(block))
        return [to_numpy(a) for a in (f @ f.T, f @ x.T, xp.sum(xp.vecdot(x, x)))]

    totals: list[Any] = [0.0, 0.0, 0.0]
    for parts in backend.map(one, blocks):
        totals = [total + part for total, part in zip(totals, parts, strict=True)]
    return totals[0], totals[1], float(totals[2])


def solve_weights(
    data: Standardized,
    coords: FloatArray,
    factors: Factors,
    kernel: str,
    ridge: float,
    backend: Backend,
    deviations: sparse.csc_array | None = None,
) -> tuple[FloatArray, float]:
    """Return W = XFᵀ(FFᵀ + βI)⁻¹, of shape (T, K), and the residual sum of squares.

    F is the radial maps, plus the ``deviations`` of free shapes. Where FFᵀ + βI is singular, as
    with vanished or duplicate factors, W has minimum norm.
    """

    def pair(block: slice) -> tuple[FloatArray, FloatArray]:
        maps = factors.evaluate(coords[block], kernel)
        if deviations is not None:
            maps += deviations[:, block].toarray()
        return maps, data.columns(block)

    blocks = column_blocks(data.data.shape)
    gram, cross, energy = project(pair, blocks, backend)
    weights = solve_psd(gram + ridge * np.eye(len(gram)), cross)
    rss = energy - float(np.vdot(weights, 2 * cross - gram @ weights))
    if rss < 1e-6 * energy:  # the difference has lost its digits
        rss = sum(float(((x - weights.T @ f) ** 2).sum()) for f, x in map(pair, blocks))
    return np.ascontiguousarray(weights.T), rss


def gram_matrix(factors: Factors, coords: FloatArray, kernel: str) -> FloatArray:
    """Return FFᵀ (K, K) of the radial maps F at these coordinates."""
    blocks = column_blocks((len(factors), len(coords)))
    parts = (factors.evaluate(coords[block], kernel) for block in blocks)
    return np.asarray(sum(maps @ maps.T for maps in parts))


def orthogonalizer(gram: FloatArray, ridge: float) -> FloatArray:
    """Return the (K, K) matrix that turns ridge weights into X Qᵀ, for Q = (UUᵀ)^−½ U.

    U is the maps F at unit length, and Q the orthonormal maps nearest to them (Löwdin's
    orthogonalisation), so white noise gives uncorrelated time courses. Without the scaling, wide
    maps would keep their shapes, and the narrow ones on them would get negative surrounds.
    """
    # A factor that vanishes inside the mask has no time course.
    energies = gram.diagonal()
    present = energies > _NEGLIGIBLE * energies.max()
    gains = present / np.sqrt(np.where(present, energies, 1))
    root = inverse_root(gains[:, None] * gram * gains, _NEGLIGIBLE)

    # The weights times FFᵀ + βI are X Fᵀ.
    return np.asarray(((gram + ridge * np.eye(len(gram))) * gains) @ root * present)


def inverse_root(matrix: FloatArray, rtol: float) -> FloatArray:
    """Return the symmetric square root of a positive semi-definite matrix's pseudo-inverse."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > rtol * values[-1]
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]) @ vectors[:, kept].T)


@dataclass(frozen=True)
class FitStatistics:
    """Descriptive scores, comparable only between fits to the same data, mask and scaling.

    The likelihood treats the residuals as independent Gaussians of one variance, which fMRI
    residuals are not, and the parameter count is nominal. The criteria are no Bayes factors.

    Attributes
    ----------
    n_observations : int
        Locations times samples.
    n_parameters : int
        Spatial parameters, weights and one residual variance.
    rss, tss : float
        The residual sum of squares, and the total about each location's mean over samples (about
        the grand mean if there is one sample).
    """

    n_observations: int
    n_parameters: int
    rss: float
    tss: float

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Add up several subjects, who share one residual variance.

        Parameters
        ----------
        parts : sequence of FitStatistics
            One for each subject.

        Returns
        -------
        FitStatistics
            The scores of all subjects together.
        """
        return cls(
            sum(part.n_observations for part in parts),
            sum(part.n_parameters - 1 for part in parts) + 1,
            sum(part.rss for part in parts),
            sum(part.tss for part in parts),
        )

    @property
    def r2(self) -> float:
        """1 − RSS/TSS; NaN if TSS is 0."""
        return 1 - self.rss / self.tss if self.tss > 0 else math.nan

    @property
    def log_likelihood(self) -> float:
        """−(N/2)(ln(2π RSS/N) + 1); infinite for a perfect fit."""
        n = self.n_observations
        return -n / 2 * (math.log(2 * math.pi * self.rss / n) + 1) if self.rss > 0 else math.inf

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def aicc(self) -> float:
        """AIC corrected for small samples; infinite with too few observations."""
        p, spare = self.n_parameters, self.n_observations - self.n_parameters - 1
        return self.aic + 2 * p * (p + 1) / spare if spare > 0 else math.inf

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return self.n_parameters * math.log(self.n_observations) - 2 * self.log_likelihood


def fit_statistics(data: Standardized, factors: Factors, rss: float) -> FitStatistics:
    """Score factors that leave a residual sum of squares ``rss`` in ``data``."""
    summary, n_samples = data.summary, len(data.data)
    tss = summary.about_location_means if n_samples > 1 else summary.about_mean
    # A component has a centre, a width and a proportion, and a factor's proportions sum to 1.
    k, m, d = factors.centers.shape
    n_spatial = k * (m * (d + 2) - 1)
    return FitStatistics(summary.size, n_spatial + k * n_samples + 1, rss, tss)
