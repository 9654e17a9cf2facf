"""HTFA: the alternation between subjects and their template, from start to end.

Until the last round each subject is represented by its sketch, so its data are read only twice.
Free shapes take two more readings.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
from scipy import sparse

from neurobasis.core.seeds import as_generator, spawn_seeds
from neurobasis.core.typing import BoolArray, FloatArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.fit import FactorFit, fit_factors, list_starts
from neurobasis.tfa._math.geometry import squared_scale
from neurobasis.tfa._math.initialization import Initialization, fit_freely, pooled_template
from neurobasis.tfa._math.penalties import FactorPrior
from neurobasis.tfa._math.scaling import Standardized
from neurobasis.tfa._math.settings import TUNING, GroupSettings, Settings
from neurobasis.tfa._math.shapes import ShapePrior, fit_shapes, nearest_locations, resample
from neurobasis.tfa._math.subject_sketch import SubjectSketch, fit_under, held_out_errors
from neurobasis.tfa._math.template import Hierarchy, Rounds, Spread, Tree, matching, reorder

Result = TypeVar("Result")


class Subjects(Protocol):
    """The subjects of a fit, wherever their data are kept and their tasks are run."""

    coords: FloatArray  # the template's locations, (V, D)
    lengths: list[int]  # each subject's number of samples

    def sketches(self) -> Iterator[SubjectSketch]:
        """Yield each subject's sketch."""

    def map_sketches(
        self, label: str, task: Callable[..., Result], *columns: Iterable[Any]
    ) -> list[Result]:
        """Return ``task(sketch, *row)`` for each subject and its row of ``columns``."""

    def map_data(self, task: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
        """Return ``task(data, coords, *row)`` for each subject and its row of ``columns``."""


@dataclass(frozen=True, eq=False)
class GroupStart:
    """All that is found without the subjects' labels, before the first round."""

    template: Factors
    free_fits: list[Factors]  # each subject's fit without a prior, matched to the template
    prior_strength: float
    held_out_errors: FloatArray | None  # rows of a strength and its error, if it was chosen


@dataclass(frozen=True, eq=False)
class SubjectFit:
    """A subject's fit to all its data, with the prior and the start that gave it."""

    prior: FactorPrior
    start: Factors
    fit: FactorFit


@dataclass(frozen=True, eq=False)
class HierarchyFit:
    """The templates of one tree of groups, and the subjects' fits under them."""

    rounds: Rounds
    subjects: list[SubjectFit]
    deviations: sparse.csc_array | None = None  # (K, V): the template's free shapes


@dataclass(frozen=True, eq=False)
class GroupFit:
    """The result of :func:`fit_hierarchy`. Without groups its two fits are one."""

    start: GroupStart
    labelled: HierarchyFit
    unlabelled: HierarchyFit


def fit_hierarchy(
    subjects: Subjects,
    settings: GroupSettings,
    tree: Tree,
    init: Factors | str,
    free_fits: Sequence[Factors] | None,
) -> GroupFit:
    """Minimise Σₛ Φₛ(θₛ) + ½κ (Σₛ ‖θₛ − μ[group of s]‖² + Σ_g ‖μ[g] − μ[parent of g]‖²).

    Φₛ is subject s's own objective (see ``fit_factors``), θₛ holds its centres, widths and logits,
    and μ those of each node of ``tree``, whose root is the template. The norm is that of the
    inverse spread between subjects, and κ is half the prior's strength (Manning et al., 2018).

    ``init`` is the first template, ``"pooled"`` or ``"subject"``. ``free_fits`` are the subjects'
    fits without a prior, if they are known already.
    """
    # 1. Find a first template, and each subject's own version of it without a prior.
    initial = _initialize(subjects, settings, init, free_fits)
    ungrouped = Tree.of(None, len(subjects.lengths))
    spread = _spread(subjects, settings, initial.fits, ungrouped)

    # 2. Choose the prior's strength: the candidate that predicts held-out data best.
    strength, errors = settings.prior_strength, None
    if strength is None:
        errors = _strength_errors(subjects, settings, initial, spread)
        strength = float(errors[errors[:, 1].argmin(), 0])
    start = GroupStart(initial.template(spread, strength), initial.fits, strength, errors)

    # 3. Alternate between subjects and templates. A second fit, blind to the labels, makes a
    # permutation test exact and quick.
    trees = [tree]
    if tree.n_levels:
        trees.append(ungrouped)
    fits = alternate(subjects, settings, start, trees)

    # 4. Let the maps take the shape of the data.
    if settings.subject.free:
        fits = [_with_free_shapes(subjects, settings.subject, fit) for fit in fits]
    return GroupFit(start, labelled=fits[0], unlabelled=fits[-1])


def alternate(
    subjects: Subjects, settings: GroupSettings, start: GroupStart, trees: Sequence[Tree]
) -> list[HierarchyFit]:
    """Run the rounds for each tree of groups: all on sketches, but the last on all the data."""
    states = [_sketched_rounds(subjects, settings, start, tree) for tree in trees]

    # One reading of a subject serves the last round of every tree.
    priors = zip(*(state.hierarchy.priors() for state in states), strict=True)
    starts = zip(*(state.fits for state in states), strict=True)
    by_subject = subjects.map_data(partial(fit_subject, settings=settings), priors, starts)

    results = []
    for state, own in zip(states, zip(*by_subject, strict=True), strict=True):
        factors = [subject.fit.factors for subject in own]
        objective = sum(subject.fit.objective for subject in own)
        results.append(HierarchyFit(state.after(factors, objective), list(own)))
    return results


def fit_subject(
    data: Standardized,
    coords: FloatArray,
    priors: Sequence[FactorPrior],
    starts: Sequence[Factors],
    *,
    settings: GroupSettings,
) -> list[SubjectFit]:
    """Fit one subject under each prior from its start, and number the factors as the prior does."""
    results = []
    for prior, start in zip(priors, starts, strict=True):
        init = Factors.of(*start.arrays)  # rounded as the subject's own TFA would round it
        fit = fit_factors(data, coords, settings.subject, init, prior, settings.seed)
        order, within = matching(prior.mean, fit.factors)
        factors = reorder(fit.factors, order, within)
        fit = replace(fit, factors=factors, weights=fit.weights[:, order])
        results.append(SubjectFit(prior, start, fit))
    return results


def shape_subjects(
    subjects: Subjects,
    settings: Settings,
    fits: Sequence[SubjectFit],
    template_coords: FloatArray,
    expected: Iterable[sparse.csc_array],
) -> list[SubjectFit]:
    """Give each subject free shapes, shrunk towards deviations at the template's locations."""
    task = partial(_shapes_towards, settings=settings, template_coords=template_coords)
    shaped = subjects.map_data(task, [subject.fit for subject in fits], expected)
    return [replace(subject, fit=fit) for subject, fit in zip(fits, shaped, strict=True)]


def _with_free_shapes(subjects: Subjects, settings: Settings, radial: HierarchyFit) -> HierarchyFit:
    """Find the template's deviations from its radial maps, and then each subject's."""
    # The template deviates by the mean deviation of the subjects who have a location.
    coords, fits = subjects.coords, radial.subjects
    task = partial(_shapes_to_pool, settings=settings, template_coords=coords, n_pooled=len(fits))
    parts = subjects.map_data(task, [subject.fit for subject in fits])
    total = sum(own for own, _ in parts)
    counts = np.sum([covered for _, covered in parts], axis=0)

    def mean(summed: sparse.csc_array, n: FloatArray) -> sparse.csc_array:
        return sparse.csc_array(summed @ sparse.diags_array(1 / np.maximum(n, 1)))

    prior = ShapePrior.around(
        radial.rounds.hierarchy.template.evaluate(coords, settings.kernel), coords
    )
    template = prior.radial + mean(total, counts).toarray()
    for k, values in enumerate(template):
        prior.confine(k, values)

    # A subject's prior leaves its own part out, or its held-out samples would have shaped it.
    others = (mean(total - own, counts - covered) for own, covered in parts)
    shaped = shape_subjects(subjects, settings, fits, coords, others)
    return HierarchyFit(radial.rounds, shaped, prior.deviations(template))


def _shapes_to_pool(
    data: Standardized,
    coords: FloatArray,
    fit: FactorFit,
    *,
    settings: Settings,
    template_coords: FloatArray,
    n_pooled: int,
) -> tuple[sparse.csc_array, BoolArray]:
    """Return a subject's own deviations at the template's locations, and which of those it has."""
    deviations = fit_shapes(data, coords, fit, settings, n_pooled=n_pooled).deviations
    covered = nearest_locations(coords, template_coords)[1]
    return resample(deviations, coords, template_coords), covered


def _shapes_towards(
    data: Standardized,
    coords: FloatArray,
    fit: FactorFit,
    expected: sparse.csc_array,
    *,
    settings: Settings,
    template_coords: FloatArray,
) -> FactorFit:
    here = resample(expected, template_coords, coords)
    return fit_shapes(data, coords, fit, settings, here)


def _initialize(
    subjects: Subjects,
    settings: GroupSettings,
    init: Factors | str,
    given: Sequence[Factors] | None,
) -> Initialization:
    """Fit every subject without a prior, unless the fits are ``given``, and match them."""
    own = settings.subject
    if isinstance(init, Factors):
        template = init
    elif init == "subject":
        if given is None:
            given = subjects.map_data(partial(_fit_alone, settings=own, seed=settings.seed))
        longest = np.flatnonzero(np.equal(subjects.lengths, max(subjects.lengths)))
        template = given[as_generator(settings.seed).choice(longest)]
    else:
        names = [str(name) for name in list_starts("auto", None, own.n_init)]
        seeds = spawn_seeds(settings.seed, len(names))
        template = pooled_template(subjects.sketches, own, list(zip(names, seeds, strict=True)))

    task = partial(fit_freely, known=given is not None)
    fits = subjects.map_sketches("Free fits", task, given or [template] * len(subjects.lengths))
    return Initialization.of(template, fits, pooled=init == "pooled")


def _fit_alone(data: Standardized, coords: FloatArray, settings: Settings, seed: int) -> Factors:
    return fit_factors(data, coords, settings, "auto", None, seed).factors


def _spread(
    subjects: Subjects, settings: GroupSettings, free_fits: Sequence[Factors], tree: Tree
) -> Spread:
    """Return the covariance of a subject's parameters about those of its group."""
    default = Spread.default(subjects.coords, settings.subject.n_factors)
    if settings.template_update != "empirical":
        return default
    # A flat factor is the data's baseline, whose place and width are arbitrary. It lies well
    # beyond the bound on the widths of centred data.
    widths = np.median([fit.mean_widths for fit in free_fits], axis=0)
    regions = widths < 2 * TUNING.widest_factor * squared_scale(subjects.coords)
    return default.estimate([fit[regions] for fit in free_fits], tree.leaves)


def _strength_errors(
    subjects: Subjects, settings: GroupSettings, initial: Initialization, spread: Spread
) -> FloatArray:
    """Return rows of a strength and its held-out error, from the strongest down."""
    strengths = initial.balance(spread) * 10.0 ** np.array(TUNING.log_strengths)
    priors = [spread.prior(initial.template(spread, each), each) for each in strengths]
    swap = len(subjects.lengths) * settings.subject.n_factors < TUNING.enough_factors
    task = partial(held_out_errors, priors=priors, swap=swap)
    errors = sum(subjects.map_sketches("Held out", task))
    return np.column_stack([strengths, errors])


def _sketched_rounds(
    subjects: Subjects, settings: GroupSettings, start: GroupStart, tree: Tree
) -> Rounds:
    """Alternate between the sketches and the templates, leaving one round for all the data."""
    hierarchy = Hierarchy.start(
        tree,
        start.template,
        _spread(subjects, settings, start.free_fits, tree),
        start.prior_strength,
        accumulates=settings.template_update == "brainiak",
    )
    length = float(np.sqrt(squared_scale(subjects.coords) / 2))

    # Where a subject lacks a source, its free factor may have any width. From far off, a round's
    # few steps would not bring that back, and it would drag the template along.
    reach = TUNING.farthest_start * np.sqrt(hierarchy.spread.widths)
    bounds = start.template.widths - reach, start.template.widths + reach
    near = [replace(fit, widths=fit.widths.clip(*bounds)) for fit in start.free_fits]
    state = Rounds(hierarchy, near, length, (hierarchy.template,))

    while state.reason is None and state.hierarchy.n_rounds < settings.max_rounds - 1:
        results = subjects.map_sketches("Round", fit_under, state.hierarchy.priors(), state.fits)
        fits, objectives = zip(*results, strict=True)
        state = state.after(fits, sum(objectives)).accelerated()
    return state
