"""Stage 0: each subject's fit without a prior, labelled so that factors correspond.

A descent from the pooled template keeps the labels, but where subjects differ much that template
spends factors on their differences and misses weak sources. A subject's own search misses little,
but in noisy data it finds other factors in every subject. So both are run, and the searches are
believed only if they agree with the descents on a good share of the factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from neurobasis.core.threads import single_threaded
from neurobasis.tfa.hierarchy.standin import StandIn
from neurobasis.tfa.hierarchy.template import Spread, align, from_table, to_table
from neurobasis.tfa.model.fields import Factors

_SAME_PLACE = 0.1  # of a factor's radius, √w
_AGREEMENT = 0.4
_MOST_CANDIDATES = 16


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


#: The factors that a subject's own search found, with their objective.
Found = tuple[Factors, float]


@single_threaded()
def search_alone(subject: StandIn, n_factors: int, n_components: int) -> Found | None:
    """Run a subject's own search, which needs no template. Its factors keep their blur."""
    if not subject.max_iter or not subject.split:  # a few samples hide some factors
        return None
    descent = subject.descent()
    search = subject.search(descent, n_factors, n_components)
    own = descent.run(search.improve(search.pursuit_start()), 1e-5, 5).point
    return own.factors, own.value


@single_threaded()
def fit_freely(subject: StandIn, start: Factors, found: Found | None, steps: int) -> FreeFit:
    """Descend from ``start`` without a prior, and compare the result with what was ``found``."""
    point = subject.solve(subject.descent(), start, None, steps)
    curvature = float(np.median(point.metric().reshape(*start.widths.shape, -1)[..., 0]))
    descended = subject.sharp(point.factors) if steps else start
    if found is None:
        return FreeFit(descended, descended, 0.0, curvature)
    own, value = found
    gaps = cdist(own.mean_centers, descended.mean_centers, "sqeuclidean").min(axis=1)
    agreement = float(np.mean(gaps < _SAME_PLACE**2 * own.mean_widths))
    best = subject.sharp(own) if value < point.value else descended
    return FreeFit(descended, best, agreement, curvature)


@dataclass(frozen=True, eq=False)
class Beginning:
    """Matched free fits, and the templates that suit a strong prior and a weak one."""

    fits: list[Factors]
    strong: Factors
    weak: Factors
    curvature: float

    @classmethod
    def of(cls, template: Factors, free: Sequence[FreeFit], pooled: bool) -> Self:
        """Match the free fits. A ``template`` that is not the pooled one is kept as it is."""
        curvature = float(np.median([fit.curvature for fit in free]))
        believed = np.mean([fit.agreement for fit in free]) > _AGREEMENT
        fits = [fit.best if believed else fit.descended for fit in free]
        if believed and pooled:
            template = _mended(template, _consensus(fits))
        fits = [align(template, fit) for fit in fits]
        return cls(fits, template, _median(fits) if pooled else template, curvature)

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
    consensus = min(ordered[:: 1 + len(fits) // _MOST_CANDIDATES], key=distance)
    for _ in range(3):
        consensus = _median([align(consensus, fit) for fit in fits])
    return consensus


def _mended(pooled: Factors, consensus: Factors) -> Factors:
    """Take the pooled version of each factor of the consensus, where there is one."""
    gaps = cdist(consensus.mean_centers, pooled.mean_centers, "sqeuclidean")
    nearest = gaps.argmin(axis=1)
    mutual = gaps.argmin(axis=0)[nearest] == np.arange(len(gaps))
    table = to_table(consensus)
    for k in np.flatnonzero(mutual & (gaps.min(axis=1) < consensus.mean_widths / 4)):
        table[k] = to_table(pooled[nearest[k : k + 1]])[0]
    return from_table(table)
