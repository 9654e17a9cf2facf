"""The first template: one fit to all subjects, as if their recordings were joined in time.

Subjects fitted apart find different factors, and no matching makes those correspond. Factors that
all descend from one pooled fit do. That fit needs only the covariance C = Σ XₛᵀXₛ between cells,
of which a Nyström approximation (Halko, Martinsson and Tropp, 2011) is summed a subject at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray
from neurobasis.tfa.hierarchy.standin import StandIn
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.model.geometry import cubic_cells
from neurobasis.tfa.model.problem import Settings
from neurobasis.tfa.model.scaling import Standardized
from neurobasis.tfa.model.starts import cluster_start


@single_threaded()
def pooled_template(
    subjects: Callable[[], Iterable[StandIn]], settings: Settings, starts: Sequence[tuple[str, int]]
) -> Factors:
    """Fit all subjects as one, from (name, seed) starts. ``subjects()`` passes over them anew."""
    common = _common_cells([replace(subject, rows=np.empty((0, 0))) for subject in subjects()])

    def times(basis: FloatArray) -> FloatArray:
        return sum((_covariance_times(s, common, basis) for s in subjects()), np.zeros(basis.shape))

    shape = len(common.coords), max(2 * settings.n_factors + 10, 128)
    rough = times(np.random.default_rng(0).standard_normal(shape, dtype=np.float32))
    # An orthonormal basis of that, without the directions that are lost in rounding.
    basis = (rough @ _inverse_root(rough.T @ rough, 1e-12)).astype(np.float32)
    product = times(basis)
    rows = product @ _inverse_root(basis.T @ product, 1e-6) / np.sqrt(common.counts)[:, None]
    return _fit(replace(common, rows=rows), settings, starts)


def _common_cells(subjects: Sequence[StandIn]) -> StandIn:
    """Return a stand-in without data, whose cells cover those of every subject."""
    largest = max(subjects, key=lambda subject: len(subject.coords))
    coords, counts, edge = largest.coords, largest.counts, largest.edge
    if not all(np.array_equal(subject.coords, coords) for subject in subjects):
        points = np.concatenate([subject.coords for subject in subjects])
        shares = np.concatenate([subject.counts for subject in subjects]) / len(subjects)
        labels, edge = cubic_cells(points, len(coords))
        counts = np.bincount(labels, shares).astype(float)
        coords = np.stack([np.bincount(labels, shares * x) / counts for x in points.T], axis=1)
    corners = np.concatenate([subject.box for subject in subjects])
    ridge = float(np.mean([subject.objective.ridge for subject in subjects]))
    return replace(
        largest,
        rows=np.empty((len(coords), 0)),
        coords=coords,
        counts=counts,
        edge=edge,
        objective=replace(largest.objective, ridge=ridge),
        box=(corners.min(axis=0), corners.max(axis=0)),
    )


def _covariance_times(subject: StandIn, common: StandIn, basis: FloatArray) -> FloatArray:
    """Return one subject's term of C times ``basis``. Cells that it lacks count as 0."""
    rows, gains = subject.rows, np.sqrt(common.counts)
    if not np.array_equal(subject.coords, common.coords):
        distances, nearest = KDTree(subject.coords).query(common.coords)
        rows, gains = rows[nearest], gains * (distances < subject.edge)
    rows = rows * gains.astype(np.float32)[:, None]
    return np.asarray(rows @ (rows.T @ basis))


def _fit(pooled: StandIn, settings: Settings, starts: Sequence[tuple[str, int]]) -> Factors:
    descent = pooled.descent()
    search = pooled.search(descent, settings.n_factors, settings.n_components)
    data = Standardized(pooled.rows.T, np.zeros(pooled.rows.shape[1], dtype=np.intp), None, None)
    points = []
    for name, seed in starts:
        if name == "pursuit":
            start = search.pursuit_start()
        else:
            bounds = descent.width_bounds
            start = cluster_start(name, data, pooled.coords, settings.n_factors, bounds, seed)
        start = (
            search.improve(start)
            if settings.max_iter
            else start.with_components(settings.n_components)
        )
        points.append(descent.run(start, max(settings.tol, 1e-6), settings.max_iter).point)
    return pooled.sharp(min(points, key=lambda point: point.value).factors)


def _inverse_root(matrix: FloatArray, rtol: float) -> FloatArray:
    values, vectors = np.linalg.eigh(matrix)
    kept = values > rtol * values[-1]
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]))
