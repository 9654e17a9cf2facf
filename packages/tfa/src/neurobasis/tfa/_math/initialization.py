"""HTFA's start: a first template, and each subject's matching fit without a prior.

Subjects fitted apart find different factors, and no matching makes those correspond. Factors that
all descend from one pooled fit, to the recordings as if they were joined in time, do correspond.

A descent from the pooled template keeps the labels, but where subjects differ much that template
spends factors on their differences and misses weak sources. A subject's own search misses little,
but in noisy data it finds other factors in every subject. So both are run, and the searches are
believed only if they agree with the descents on a good share of the factors.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.geometry import cubic_cells, part_of
from neurobasis.tfa._math.scaling import Standardized
from neurobasis.tfa._math.search import n_temporal_components
from neurobasis.tfa._math.settings import TUNING, Settings
from neurobasis.tfa._math.subject_sketch import SubjectSketch
from neurobasis.tfa._math.template import Spread, align, from_table, to_table
from neurobasis.tfa._math.weights import inverse_root


@dataclass(frozen=True, eq=False)
class FreeFit:
    """One subject's descent from a template, and the better of that and its own search.

    ``agreement`` is the share of factors that both found, and ``curvature`` that of the objective
    along a typical centre.
    """

    descended: Factors
    best: Factors
    agreement: float
    curvature: float


@single_threaded()
def fit_freely(subject: SubjectSketch, start: Factors, *, known: bool) -> FreeFit:
    """Descend from ``start`` without a prior, and search anew. A ``known`` fit stays as it is."""
    descent = subject.descent()
    point = subject.solve(descent, start, None, 0 if known else TUNING.free_steps)
    # The first of a component's parameters is a coordinate of its centre.
    curvature = float(np.median(point.metric().reshape(*start.widths.shape, -1)[..., 0]))
    descended = start if known else subject.sharp(point.factors)
    if known or not subject.max_iter or not subject.split:  # a few samples hide some factors
        return FreeFit(descended, descended, 0.0, curvature)

    search = subject.search(descent, *start.widths.shape)
    own = search.improve(search.dictionary.choose(len(start))[0])
    value = descent.objective.at(descent.data, own).value
    gaps = cdist(own.mean_centers, descended.mean_centers, "sqeuclidean").min(axis=1)
    agreement = float(np.mean(gaps < TUNING.same_place**2 * own.mean_widths))
    # Factors cannot be matched across hemispheres, so both fits must have as many in each.
    matches = subject.layout is None or np.array_equal(
        np.sort(part_of(own.mean_centers)), np.sort(part_of(descended.mean_centers))
    )
    best = subject.sharp(own) if matches and value < point.value else descended
    return FreeFit(descended, best, agreement, curvature)


@dataclass(frozen=True, eq=False)
class Initialization:
    """Matched free fits, and the templates that suit a strong prior and a weak one."""

    fits: list[Factors]
    strong: Factors
    weak: Factors
    curvature: float

    @classmethod
    def of(cls, template: Factors, free: Sequence[FreeFit], *, pooled: bool) -> Self:
        """Match the free fits. A ``template`` that is not the pooled one is kept as it is."""
        curvature = float(np.median([fit.curvature for fit in free]))
        believed = np.mean([fit.agreement for fit in free]) > TUNING.least_agreement
        fits = [fit.best if believed else fit.descended for fit in free]
        if believed and pooled:
            template = _consensus(fits)
        fits = [align(template, fit) for fit in fits]
        weak = _median(fits) if pooled else template
        return cls(fits, strong=template, weak=weak, curvature=curvature)

    def balance(self, spread: Spread) -> float:
        """Return the strength at which a typical centre's prior weighs as much as its data."""
        return 2 * self.curvature * float(np.linalg.eigvalsh(spread.centers)[-1])

    def template(self, spread: Spread, strength: float) -> Factors:
        """Return about where the rounds would end under a prior of this strength."""
        share = 1 / (1 + strength / self.balance(spread))
        return from_table((1 - share) * to_table(self.strong) + share * to_table(self.weak))


def _median(fits: Sequence[Factors]) -> Factors:
    return from_table(np.median([to_table(fit) for fit in fits], axis=0))


def _consensus(fits: Sequence[Factors]) -> Factors:
    """Start from the most typical fit, and alternate between matching and medians."""

    def distance(fit: Factors) -> float:
        return sum(cdist(fit.mean_centers, other.mean_centers).min(axis=0).sum() for other in fits)

    # Sorting by content keeps the choice independent of the subjects' order.
    ordered = sorted(fits, key=lambda fit: float(fit.widths.sum()))
    consensus = min(ordered[:: 1 + len(fits) // TUNING.most_candidates], key=distance)
    for _ in range(3):
        consensus = _median([align(consensus, fit) for fit in fits])
    return consensus


@single_threaded()
def pooled_template(
    subjects: Callable[[], Iterable[SubjectSketch]],
    settings: Settings,
    starts: Sequence[tuple[str, int]],
) -> Factors:
    """Fit all subjects as one, from (name, seed) starts. ``subjects()`` passes over them anew.

    The fit needs only the covariance C = Σ XₛᵀXₛ between cells. Its Nyström approximation (Halko,
    Martinsson and Tropp, 2011) is summed a subject at a time.
    """
    common = _common_cells([replace(subject, rows=np.empty((0, 0))) for subject in subjects()])

    def times(basis: FloatArray) -> FloatArray:
        return sum((_covariance_times(s, common, basis) for s in subjects()), np.zeros(basis.shape))

    shape = len(common.coords), n_temporal_components(settings.n_factors)
    rough = times(np.random.default_rng(0).standard_normal(shape, dtype=np.float32))
    # An orthonormal basis of that, without the directions that are lost in rounding.
    basis = (rough @ inverse_root(rough.T @ rough, 1e-12)).astype(np.float32)
    product = times(basis)
    # A square root of C ≈ CQ (QᵀCQ)⁻¹ QᵀC, for the basis Q, serves as the pooled data.
    rows = product @ inverse_root(basis.T @ product, 1e-6) / np.sqrt(common.counts)[:, None]
    return _fit_pooled(replace(common, rows=rows), settings, starts)


def _common_cells(subjects: Sequence[SubjectSketch]) -> SubjectSketch:
    """Return a sketch without data, whose cells cover those of every subject."""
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


def _covariance_times(
    subject: SubjectSketch, common: SubjectSketch, basis: FloatArray
) -> FloatArray:
    """Return one subject's term of C times ``basis``. Cells that it lacks count as 0."""
    rows, gains = subject.rows, np.sqrt(common.counts)
    if not np.array_equal(subject.coords, common.coords):
        distances, nearest = KDTree(subject.coords).query(common.coords)
        rows, gains = rows[nearest], gains * (distances < subject.edge)
    rows = rows * gains.astype(np.float32)[:, None]
    return np.asarray(rows @ (rows.T @ basis))


def _fit_pooled(
    pooled: SubjectSketch, settings: Settings, starts: Sequence[tuple[str, int]]
) -> Factors:
    descent = pooled.descent()
    search = pooled.search(descent, settings.n_factors, settings.n_components)
    data = Standardized(pooled.rows.T, np.zeros(pooled.rows.shape[1], dtype=np.intp), None, None)
    points = []
    for name, seed in starts:
        start = search.start(name, data, seed)
        if settings.max_iter:
            start = search.improve(start)
        start = start.with_components(settings.n_components)
        points.append(descent.run(start, max(settings.tol, 1e-6), settings.max_iter).point)
    return pooled.sharp(min(points, key=lambda point: point.value).factors)
