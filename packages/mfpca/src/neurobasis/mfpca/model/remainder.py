"""What the components leave out, as a smooth process of its own in each channel.

Real curves have no finite rank. A reduced-rank fit counts the rest as error or, with few curves,
does not see it at all, and its bands come out too narrow. So held-out curves are asked whether
they are better described with a Matérn process added, orthogonal to the components, and the error
rescaled to match.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from neurobasis.core.typing import FloatArray
from neurobasis.mfpca.model.basis import Basis
from neurobasis.mfpca.model.conditioning import Conditioner
from neurobasis.mfpca.model.factors import EMPTY, FactorModel, geometric_mean
from neurobasis.mfpca.model.sample import Sample

_LEAST_INTERVALS = 20
_MOST_FUNCTIONS = 128  # over all channels
_EFFORT = 4e5  # the sum of squared lengths of the held-out curves that are used
_EVIDENCE = 2.0  # standard errors by which the held-out loss must fall
# A few badly missed curves inflate the standard error, and are themselves the evidence. So it is
# capped, both per observation and in the log likelihood of all held-out curves together.
_LARGEST_SE = 0.025
_LARGEST_TOTAL_SE = 25.0
_BOUNDS = np.log([(1e-4, 1e9), (0.01, 1.0), (1e-3, 4.0)])


class Remainder(NamedTuple):
    """The process, and the size of the error beside it."""

    variance: float  # as a multiple of each channel's error variance
    length: float  # of its correlation, as a share of the domain
    n_intervals: int  # the least that its basis has
    error_level: float | None  # the geometric mean of the error variances, unless declared


def with_remainder(model: FactorModel, remainder: Remainder | None) -> FactorModel:
    """Add the process as further loadings, in a basis that is fine enough to hold it."""
    if remainder is None:
        return model
    return _extended(_refined(model, remainder.n_intervals), remainder)


def choose_remainder(
    models: Sequence[FactorModel], held_out: Sequence[Sample], *, fixed_error: bool
) -> Remainder | None:
    """Minimise the loss of each fold's held-out curves; None unless it clearly falls."""
    effort = sum(np.square(np.minimum(sample.sizes, 128)).sum() for sample in held_out)
    stride = math.ceil(effort / _EFFORT)
    counts = np.concatenate([sample.counts for sample in held_out])
    finest = max(_LEAST_INTERVALS, min(_MOST_FUNCTIONS // counts.shape[1], 60))
    n_intervals = int(np.clip(counts.mean(), _LEAST_INTERVALS, finest))
    level = geometric_mean(np.array([model.error.diagonal() for model in models]))
    models = [_refined(model, n_intervals) for model in models]
    layouts = [
        Conditioner(sample.take(np.arange(0, len(sample), stride)), model.basis)
        for model, sample in zip(models, held_out, strict=True)
    ]

    def read(logs: FloatArray) -> Remainder:
        variance, length, *factor = np.exp(logs).tolist()
        return Remainder(variance, length, n_intervals, factor[0] * level if factor else None)

    def losses(logs: FloatArray | None) -> FloatArray:
        return np.concatenate(
            [
                layout.posterior(model if logs is None else _extended(model, read(logs))).loss(
                    layout.sample.sizes
                )
                for model, layout in zip(models, layouts, strict=True)
            ]
        )

    def falls(after: FloatArray, by: float) -> bool:
        gains = before - after
        return bool(gains.mean() > by * min(gains.std() / math.sqrt(len(gains)), cap))

    n_observations = sum(layout.sample.sizes.sum() for layout in layouts)
    cap = min(_LARGEST_SE, _LARGEST_TOTAL_SE / n_observations)
    before, free = losses(None), 2 if fixed_error else 3
    starts = [
        np.log([variance, length, factor])[:free]
        for (variance, factor), length in product([(0.003, 1), (0.1, 0.93), (1, 0.7)], [0.07, 0.3])
    ]
    start, after = min(((x, losses(x)) for x in starts), key=lambda pair: pair[1].mean())
    if not falls(after, _EVIDENCE / 2):
        return None
    simplex = start + np.vstack([np.zeros(free), np.diag([1.0, -0.5, -0.3])[:free, :free]])
    tolerance = 0.01 / counts.sum(axis=1).mean()
    found = minimize(
        lambda logs: np.nan_to_num(losses(logs).mean(), nan=1e300),
        start,
        method="Nelder-Mead",
        bounds=_BOUNDS[:free],
        options={"initial_simplex": simplex, "xatol": 0.3, "fatol": tolerance, "maxfev": 80},
    )
    return read(found.x) if falls(losses(found.x), _EVIDENCE) else None


def _refined(model: FactorModel, n_intervals: int) -> FactorModel:
    """Split the intervals of the basis evenly, which leaves every function as it is."""
    n = len(model.basis.breaks) - 1
    steps = np.linspace(0, n, n * math.ceil(n_intervals / n) + 1)
    basis = Basis(np.interp(steps, np.arange(n + 1), model.basis.breaks), 3)
    change, uncertainty = model.basis.convert(np.eye(model.basis.size), basis), model.uncertainty
    if uncertainty is not None:
        uncertainty = np.einsum("pq,aqkrl,sr->apksl", change, uncertainty, change, optimize=True)
    mean, loadings = model.mean @ change.T, change @ model.loadings
    return replace(model, basis=basis, mean=mean, loadings=loadings, uncertainty=uncertainty)


def _extended(model: FactorModel, remainder: Remainder) -> FactorModel:
    n_channels, size, _ = model.loadings.shape
    places = np.linspace(0, 1, size)
    distances = math.sqrt(3) * np.abs(places[:, None] - places) / remainder.length
    values, vectors = np.linalg.eigh((1 + distances) * np.exp(-distances))
    root = (vectors * np.sqrt(values.clip(0)))[:, -max(4, _MOST_FUNCTIONS // n_channels) :]
    error = model.error
    if remainder.error_level is not None:
        error = error * (remainder.error_level / geometric_mean(error.diagonal()))
    scales = np.sqrt(error.diagonal())[:, None, None]
    span, strengths, _ = np.linalg.svd(np.concatenate(model.loadings / scales), full_matrices=False)
    span = span[:, strengths**2 > EMPTY * size]
    extra = np.kron(np.eye(n_channels), root * math.sqrt(remainder.variance))
    extra -= span @ (span.T @ extra)
    loadings = np.dstack([model.loadings, extra.reshape(n_channels, size, -1) * scales])
    return replace(model, loadings=loadings, error=error)
