"""Templates: their tree of groups, how subjects match and spread, and the update of a round.

Averages are taken over *tables* of shape (K, M, D + 2), which hold each component's centre, width
and logit.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.special import chdtr, chdtri, softmax

from neurobasis.core.linalg import match_components
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.geometry import squared_scale, without_gaps
from neurobasis.tfa._math.penalties import FactorPrior
from neurobasis.tfa._math.settings import TUNING

UPDATES = ("empirical", "fixed", "brainiak")


def to_table(factors: Factors) -> FloatArray:
    """Return centres, widths and logits side by side."""
    return np.dstack([factors.centers, factors.widths, factors.logits])


def from_table(table: FloatArray) -> Factors:
    """Invert :func:`to_table`."""
    return Factors(table[..., :-2].copy(), table[..., -2].copy(), softmax(table[..., -1], axis=1))


def matching(reference: Factors, factors: Factors) -> tuple[IntArray, IntArray]:
    """Return the order of the factors, (K,), and then of their components, (K, M)."""
    # Factors can be concentric, as components often are. Then only their radii tell them apart.
    both = reference, factors
    wanted, found = (np.column_stack([f.mean_centers, np.sqrt(f.mean_widths)]) for f in both)
    order = match_components(wanted, found)
    within = np.zeros(factors.widths.shape, dtype=np.intp)
    if factors.n_components > 1:
        wanted, found = (np.dstack([f.centers, np.sqrt(f.widths)]) for f in both)
        within[:] = [match_components(*pair) for pair in zip(wanted, found[order], strict=True)]
    return order, within


def reorder(factors: Factors, order: IntArray, within: IntArray) -> Factors:
    """Apply a :func:`matching`."""
    index = order[:, None], within
    return Factors(factors.centers[index], factors.widths[index], factors.proportions[index])


def align(reference: Factors, factors: Factors) -> Factors:
    """Relabel ``factors`` to match ``reference``."""
    return reorder(factors, *matching(reference, factors))


@dataclass(frozen=True, eq=False)
class Spread:
    """The covariance of a centre (D, D), and the variances of a width and of a logit."""

    centers: FloatArray
    widths: float
    logits: float

    @classmethod
    def default(cls, coords: FloatArray, n_factors: int) -> Self:
        """Return BrainIAK's values. Across a flat slice, where nothing moves, Σ stays definite."""
        values, axes = np.linalg.eigh(np.cov(without_gaps(coords).T) * n_factors ** (-2 / 3))
        values = np.maximum(values, 1e-6 * values.max())
        return cls((axes * values) @ axes.T, squared_scale(coords), 4.0)

    def __mul__(self, factor: float) -> Self:
        return type(self)(self.centers * factor, self.widths * factor, self.logits * factor)

    def estimate(self, fits: Sequence[Factors], leaves: IntArray) -> Self:
        """Return the robust spread of matched fits within their groups, at least 1 % of this."""
        tables = np.stack([to_table(fit) for fit in fits])
        groups = [tables[leaves == leaf] for leaf in np.unique(leaves)]
        groups = [group for group in groups if len(group) > 1] or [tables]
        # Deviations from each group's median, enlarged for the degree of freedom that it takes.
        deviations = np.concatenate(
            [(g - np.median(g, axis=0)) * np.sqrt(len(g) / (len(g) - 1)) for g in groups]
        )
        # The covariance of the centres is raised to the floor along each of their common axes.
        floor = self * TUNING.least_spread
        ratios, axes = eigh(_trimmed_moment(deviations[..., :-2]), floor.centers)
        axes = floor.centers @ axes
        return type(self)(
            (axes * np.maximum(ratios, 1)) @ axes.T,
            max(_trimmed_moment(deviations[..., -2:-1]).item(), floor.widths),
            max(_trimmed_moment(deviations[:, :, 1:, -1:]).item(), floor.logits),
        )

    def prior(self, mean: Factors, strength: float) -> FactorPrior:
        """Return the Gaussian prior with this spread."""
        return FactorPrior(
            centers=mean.centers,
            widths=mean.widths,
            center_covariance=self.centers,
            width_variance=self.widths,
            proportions=mean.proportions,
            logit_variance=self.logits,
            strength=strength,
            robust=False,
        )


def _trimmed_moment(deviations: FloatArray) -> FloatArray:
    """Return the second moment without the longest tenth, made consistent for a Gaussian."""
    rows = deviations.reshape(-1, deviations.shape[-1])
    moment = rows.T @ rows / max(len(rows), 1)
    for _ in range(3):
        rank = np.linalg.matrix_rank(moment, rtol=1e-10)
        if not rank:
            break
        lengths = np.vecdot(rows @ np.linalg.pinv(moment, 1e-10), rows)
        kept = rows[np.argsort(lengths)[: int(np.ceil(TUNING.untrimmed_share * len(rows)))]]
        # The share of a Gaussian's second moment that lies in the kept part.
        retained = chdtr(rank + 2, chdtri(rank, 1 - TUNING.untrimmed_share))
        moment = kept.T @ kept / len(kept) * TUNING.untrimmed_share / retained
    return np.asarray(moment)


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """The template and the groups' templates after some rounds.

    Attributes
    ----------
    nodes : ndarray of shape (n_nodes, K, M, D + 2)
    spread : Spread
        Σ, between subjects.
    accumulates : bool
        Whether to update as BrainIAK does, with each round's posterior as the next one's prior.
    """

    tree: Tree
    nodes: FloatArray
    spread: Spread
    strength: float
    accumulates: bool = False
    n_rounds: int = 0

    @classmethod
    def start(
        cls, tree: Tree, first: Factors, spread: Spread, strength: float, accumulates: bool = False
    ) -> Self:
        """Put every node at the first template."""
        return cls(
            tree, np.stack([to_table(first)] * len(tree.keys)), spread, strength, accumulates
        )

    @property
    def template(self) -> Factors:
        return from_table(self.nodes[0])

    @property
    def _count(self) -> int:
        """The first template counts as one subject, and every round counts all of them again."""
        return 1 + self.n_rounds * len(self.tree.paths)

    def prior(self, node: int) -> FactorPrior:
        """Return the prior of the subjects at a node."""
        spread = self.uncertainty(0) if self.accumulates else self.spread
        return spread.prior(from_table(self.nodes[node]), self.strength)

    def priors(self) -> list[FactorPrior]:
        """Return each subject's prior."""
        priors = {leaf: self.prior(leaf) for leaf in set(self.tree.leaves)}
        return [priors[leaf] for leaf in self.tree.leaves]

    def uncertainty(self, node: int) -> Spread:
        """Return the covariance of a node's value."""
        share = 1 / self._count if self.accumulates else self.tree.covariance[node, node]
        return self.spread * float(share)

    def updated(self, fits: Sequence[Factors]) -> Self:
        """Return the hierarchy after one more round, given the subjects' matched fits."""
        nodes = self.tree.node_values(np.stack([to_table(fit) for fit in fits]))
        if self.accumulates:
            nodes = (self._count * self.nodes + len(fits) * nodes) / (self._count + len(fits))
        return replace(self, nodes=nodes, n_rounds=self.n_rounds + 1)


@dataclass(frozen=True, eq=False)
class Rounds:
    """The templates and the subjects' fits after some rounds, with their histories.

    ``length`` scales the moves of centres. ``steps`` holds the nodes before and after each of the
    latest updates.
    """

    hierarchy: Hierarchy
    fits: list[Factors]
    length: float
    templates: tuple[Factors, ...]
    objectives: tuple[float, ...] = ()
    changes: tuple[float, ...] = ()
    steps: tuple[tuple[FloatArray, FloatArray], ...] = ()
    reason: str | None = None

    def after(self, fits: Sequence[Factors], objective: float) -> Self:
        """Return the state after one more round."""
        before = self.hierarchy.nodes
        hierarchy = self.hierarchy.updated(fits)
        objectives = (*self.objectives, objective)
        changes = (*self.changes, float(np.abs((hierarchy.nodes - before) / self._units()).max()))
        return replace(
            self,
            hierarchy=hierarchy,
            fits=list(fits),
            templates=(*self.templates, hierarchy.template),
            objectives=objectives,
            changes=changes,
            steps=(*self.steps[-TUNING.anderson_memory :], (before, hierarchy.nodes)),
            reason=self.reason or stop_reason(changes, objectives),
        )

    def accelerated(self) -> Self:
        """Extrapolate the nodes towards the update's fixed point (Anderson, 1965).

        Subjects under a strong prior hardly leave their template, so plain updates crawl.
        """
        if self.reason or self.hierarchy.accumulates or len(self.steps) < 2:
            return self
        units = self._units()
        before, after = np.swapaxes(self.steps, 0, 1)  # each (updates, nodes, K, M, D + 2)
        moves = ((after - before) / units).reshape(len(after), -1)
        # Find the mixture of recent updates whose moves cancel best, and go to its end.
        shares = np.linalg.lstsq(np.diff(moves, axis=0).T, moves[-1], rcond=1e-3)[0]
        leap = np.tensordot(shares, np.diff(after, axis=0), 1)
        nodes = after[-1] - np.clip(leap, -TUNING.longest_leap * units, TUNING.longest_leap * units)
        return replace(self, hierarchy=replace(self.hierarchy, nodes=nodes))

    def _units(self) -> FloatArray:
        """Centres move in units of ``length``, widths relatively, and logits as they are."""
        units = np.ones_like(self.hierarchy.nodes)
        units[..., :-2] = self.length
        units[..., -2] = self.hierarchy.nodes[..., -2]
        return units


def stop_reason(changes: Sequence[float], objectives: Sequence[float]) -> str | None:
    """Say why the rounds should end, given each one's template change and summed objective."""
    if changes[-1] <= TUNING.least_template_move:
        return "converged"
    if len(changes) > 3 and min(changes[-3:]) >= TUNING.stalled_share * min(changes[:-3]):
        return "stalled"
    recent = np.abs(np.diff(objectives[-3:]))
    if len(recent) == 2 and recent.max() < TUNING.least_objective_change * objectives[-1]:
        return "objective"
    return None


@dataclass(frozen=True, eq=False)
class Tree:
    """Node 0 is the root. Each group is N(its parent, Σ) and each subject N(its last node, Σ).

    Attributes
    ----------
    paths : ndarray of shape (n_subjects, n_levels + 1)
        Each subject's nodes, from the root inwards.
    keys : tuple
        Each node's name: () for the root, the label in the outermost level, and below that the
        labels from the outermost level inwards.
    """

    paths: IntArray
    keys: tuple[Hashable, ...]

    @classmethod
    def of(cls, groups: Any, n_subjects: int) -> Self:
        """Check labels of shape (n_subjects,) or (n_subjects, n_levels); None is no groups."""
        labels = np.empty((n_subjects, 0)) if groups is None else _table(groups, n_subjects)
        nodes: dict[tuple[Hashable, ...], int] = {(): 0}
        paths = np.zeros((n_subjects, labels.shape[1] + 1), dtype=np.intp)
        for level in range(labels.shape[1]):
            parents: dict[Hashable, tuple[Hashable, ...]] = {}
            for s, row in enumerate(labels):
                label, above = row[level], tuple(row[:level])
                if parents.setdefault(label, above) != above:
                    raise ValueError(
                        f"groups puts {label!r} under both {parents[label][-1]!r} and "
                        f"{above[-1]!r}. Groups must be nested, outermost level first: give each "
                        "parent's groups labels of their own."
                    )
                paths[s, level + 1] = nodes.setdefault((*above, label), len(nodes))
        return cls(paths, tuple(path[0] if len(path) == 1 else path for path in nodes))

    @property
    def n_levels(self) -> int:
        return int(self.paths.shape[1]) - 1

    @property
    def leaves(self) -> IntArray:
        """Each subject's innermost node."""
        return self.paths[:, -1]

    @property
    def labels(self) -> NDArray[Any]:
        """Each subject's labels, of shape (n_subjects, n_levels)."""
        own = [key[-1] if isinstance(key, tuple) and key else key for key in self.keys[1:]]
        return np.array(own, dtype=object)[self.paths[:, 1:] - 1]

    @cached_property
    def covariance(self) -> FloatArray:
        """A⁻¹, for A the tree's Laplacian plus the number of subjects at each node."""
        links = np.zeros((len(self.keys), len(self.keys)))
        links[self.paths[:, :-1], self.paths[:, 1:]] = 1
        links += links.T
        attached = np.bincount(self.leaves, minlength=len(links))
        return np.linalg.inv(np.diag(links.sum(axis=1) + attached) - links)

    def node_values(self, values: FloatArray) -> FloatArray:
        """Return the μ that minimise Σ‖value − μ[leaf]‖² + Σ‖μ[node] − μ[parent]‖²."""
        return np.tensordot(self.covariance[:, self.leaves], values, 1)

    def has_siblings(self, level: int) -> bool:
        """Whether any two groups of a level have the same parent."""
        return len(set(self.paths[:, level + 1])) > len(set(self.paths[:, level]))

    def has_replicates(self, level: int) -> bool:
        """Whether any group with a sibling has several members, without which no shuffle counts."""
        rows = np.unique(
            np.column_stack([self.paths[:, level : level + 2], self.units(level)]), axis=0
        )
        families = (rows[rows[:, 0] == parent, 1] for parent in set(rows[:, 0]))
        return any(1 < len(set(groups)) < len(groups) for groups in families)

    def units(self, level: int) -> IntArray:
        """Return what each subject moves with in a shuffle: its deeper group, or itself."""
        deepest = level == self.n_levels - 1
        return np.arange(len(self.paths)) if deepest else self.paths[:, level + 2]

    def contrasts(self, level: int) -> FloatArray:
        """Return rows (groups, subjects) for √(n_g / n) × (a group's mean − its parent's mean)."""
        parents, groups = self.paths[:, level], self.paths[:, level + 1]
        nodes, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
        # Which subjects share each group's parent, (groups, subjects).
        family = parents[firsts, None] == parents
        rows = (nodes[:, None] == groups) / sizes[:, None] - family / family.sum(1, keepdims=True)
        return np.asarray(rows * np.sqrt(sizes / len(groups))[:, None])

    def shuffled(self, level: int, rng: np.random.Generator) -> Self:
        """Permute one level's labels within each parent. Deeper groups move whole."""
        paths = self.paths.copy()
        _, firsts, unit = np.unique(self.units(level), return_index=True, return_inverse=True)
        parents, nodes = paths[firsts, level], paths[firsts, level + 1]
        # Within each parent, deal the units' groups out again in a random order.
        in_order = np.argsort(parents, kind="stable")
        nodes[in_order] = nodes[np.lexsort((rng.random(len(nodes)), parents))]
        paths[:, level + 1] = nodes[unit]
        return type(self)(paths, self.keys)


def _table(groups: Any, n_subjects: int) -> NDArray[Any]:
    """Return the labels as plain strings and integers, of shape (n_subjects, n_levels)."""
    labels = np.array(groups, dtype=object)
    if labels.ndim not in (1, 2) or len(labels) != n_subjects or not labels.size:
        raise ValueError(
            f"groups has shape {labels.shape}; give a label for each of the {n_subjects} subjects, "
            f"or for nested groups ({n_subjects}, n_levels), outermost level first."
        )
    labels = labels.reshape(n_subjects, -1)
    for place, label in np.ndenumerate(labels):
        if isinstance(label, np.generic):
            label = label.item()
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if not isinstance(label, str | int) or label == "":
            raise ValueError(
                f"groups has {label!r} for the subject at position {place[0]}; give every subject "
                "a string or an integer."
            )
        labels[place] = label
    return labels
