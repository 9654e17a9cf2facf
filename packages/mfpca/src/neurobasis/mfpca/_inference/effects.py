"""Bands for the mean and the effect curves, and the test of a whole curve.

Predicted curves are shrunk towards the mean, so a regression on them would understate effects.
A curve's *pseudo-curve* undoes that shrinkage on average. Least squares on the pseudo-curves is
then one step to the generalised least-squares estimate, and their residuals measure its error
without relying on the fitted covariance.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from neurobasis.core import Saveable
from neurobasis.core.checks import check_choice, check_number
from neurobasis.core.inference import group_test
from neurobasis.core.memory import require_memory
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, IntArray, PathLike, RandomStateLike
from neurobasis.mfpca._inference.bands import Bands, make_bands, simultaneous_factor
from neurobasis.mfpca._math.conditioning import condition_in_parts, solve_groups
from neurobasis.mfpca._math.factors import FactorModel, compact
from neurobasis.mfpca._math.matrices import combine, membership
from neurobasis.mfpca._math.outliers import screen, without_effects
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.tuning import TUNING
from neurobasis.mfpca._models.estimator import SparseMFPCA

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NEGLIGIBLE = 1e-8  # of a column's length


@dataclass(frozen=True, eq=False)
class EffectTest(Saveable):
    """A permutation test of whether a term has an effect at any time, in any channel.

    Attributes
    ----------
    term : str
        The tested term of the formula.
    p : float
        The p-value of the whole curve.
    statistic : float
        The largest absolute t, or for a term with several coefficients the largest F.
    table : DataFrame
        One row per ``time`` and ``channel``: its ``statistic``, and ``p_corrected`` for all.
    n_units : int
        The number of groups, or without groups of curves, that were taken to be independent.
    within_groups : bool
        Whether the term changes within groups, and was tested on those changes.
    bands : Bands
        The term's effect curves, with simultaneous 95% bands.
    """

    term: str
    p: float
    statistic: float
    table: pd.DataFrame
    n_units: int
    within_groups: bool
    bands: Bands

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the effect curves with their bands, in the first channel.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.mfpca.plotting import plot_effect

        return plot_effect(self, ax=ax)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page.

        Parameters
        ----------
        path : path-like
            The file to write.
        """
        from neurobasis.mfpca._report import effect_report

        effect_report(self).save(path)


def effect_bands(
    fit: SparseMFPCA, *, level: float, simultaneous: bool
) -> tuple[Bands, dict[str, Bands]]:
    """Return the bands of the mean and of each term; see ``SparseMFPCA.effect_bands``."""
    level = check_number("level", level, above=0, below=1)
    sample, _, units = _sound_curves(fit)
    columns = np.ones((len(sample), 1))
    if sample.predictors is not None:
        columns = np.hstack([columns, sample.predictors])
    if units.max() < 1:
        raise ValueError("Bands for the mean and effects need two or more groups; found one.")

    # The fitted effects took up some noise before the residuals were smoothed. Both passes add to
    # the error, so it is measured on residuals that are smoothed twice.
    once, twice = pseudo_curves(fit.model_, sample, fit.grid_)
    pairs = zip(_effects(once, columns, units), _effects(twice, columns, units), strict=True)
    factors = _uneven_evidence(fit.model_, sample, columns, fit.grid_)
    estimates = (
        error.widened(factor)._replace(curve=plain.curve)
        for (plain, error), factor in zip(pairs, factors, strict=True)
    )

    def take(names: list[str], covered: str) -> Bands:
        found = [next(estimates) for _ in names]
        multipliers = [
            simultaneous_factor(each.variance[None], each.step_variance[None], level, each.df)[0]
            if simultaneous
            else stdtrit(each.df, (1 + level) / 2)
            for each in found
        ]
        return make_bands(
            fit,
            fit.grid_,
            pd.Index(names, name="effect"),
            estimate=np.array([each.curve for each in found]),
            error=np.sqrt([each.variance for each in found]),
            multipliers=np.array(multipliers),
            level=level,
            simultaneous=simultaneous,
            covered=covered,
        )

    mean = take(["mean"], "the mean")
    terms = fit._domain().terms
    return mean, {term: take(list(own), f"the effect of {term}") for term, own in terms.items()}


def effect_test(
    fit: SparseMFPCA, term: str, bands: Bands, n_permutations: int, random_state: RandomStateLike
) -> EffectTest:
    """Test one term, given its simultaneous bands; see ``SparseMFPCA.test``."""
    sample, used, units = _sound_curves(fit)
    assert sample.predictors is not None
    assert fit._formula is not None
    assert fit.curves_.covariates is not None

    # Under a fit that never saw the term, the pseudo-curves owe nothing to its labels.
    others = [name != term for name, own in fit._domain().terms.items() for _ in own]
    reduced = replace(sample, predictors=sample.predictors[:, others] if any(others) else None)
    values, _ = pseudo_curves(fit._refit(reduced), reduced, fit.grid_)
    found = group_test(
        values.reshape(len(values), -1),
        fit.curves_.covariates.iloc[used].reset_index(drop=True),
        fit._formula,
        term,
        within=units,
        n_permutations=n_permutations,
        random_state=random_state,
        rotate=units.max() + 1 < TUNING.least_permuted,
        progress=fit.progress,
    )

    statistic = found.table["t" if "t" in found.table else "F"].to_numpy()
    node, channel = np.indices(values.shape[1:]).reshape(2, -1)
    table = pd.DataFrame(
        {
            "time": fit.curves_.axis.display(fit.grid_[node]),
            "channel": np.array(fit.curves_.channels)[channel],
            "statistic": statistic,
            "p_corrected": found.table["p_corrected"].to_numpy(),
        }
    )
    return EffectTest(
        term=term,
        p=float(table["p_corrected"].min()),
        statistic=float(np.nanmax(np.abs(statistic))),
        table=table,
        n_units=found.n_subjects,
        within_groups=found.within_subjects,
        bands=bands,
    )


def choose_term(fit: SparseMFPCA, term: str | None) -> str:
    """Return the named term of the formula, or its only one."""
    terms = list(fit._domain().terms)
    if not terms:
        raise ValueError("The fit has no effects. Give SparseMFPCA a formula, such as 'condition'.")
    if term is None and len(terms) == 1:
        return terms[0]
    return check_choice("term", term, terms)


def _sound_curves(fit: SparseMFPCA) -> tuple[Sample, IntArray, IntArray]:
    """Return the fitted curves without their outliers, their positions, and their groups."""
    if fit.method_ != "likelihood" or fit.model_.roughness is None:
        raise ValueError(
            "Bands for the mean need a likelihood fit of this version. Refit, without bandwidths."
        )
    whole = fit._domain().training_sample()
    sample = whole.without(screen(fit.model_, whole).outliers.mask(whole))
    used = np.flatnonzero((sample.sizes > 0) & ~fit.curves_.ids.isin(fit.outlying_curves_))
    groups = fit.curves_.groups
    units = np.arange(len(used)) if groups is None else pd.factorize(groups[used], sort=True)[0]
    return sample.take(used), used, units


class Estimate(NamedTuple):
    """One effect curve. Arrays have the shape (times, channels)."""

    curve: FloatArray
    variance: FloatArray
    step_variance: FloatArray  # of the differences between neighbouring times
    df: float

    def widened(self, factors: FloatArray) -> "Estimate":
        """Multiply the variances, and keep the correlation of neighbouring times."""
        sds = np.sqrt(self.variance)
        wider = sds * np.sqrt(factors)
        turns = self.step_variance - np.diff(sds, axis=0) ** 2
        turns = turns * np.sqrt(factors[1:] * factors[:-1])
        return self._replace(variance=wider**2, step_variance=turns + np.diff(wider, axis=0) ** 2)


@single_threaded()
def _uneven_evidence(
    model: FactorModel, sample: Sample, columns: FloatArray, times: FloatArray
) -> FloatArray:
    """Return how far each effect's variance exceeds the pseudo-curves', (columns, times, channels).

    Pseudo-curves take every curve to say as much as an average one. But where one arm has left a
    study, its curves say little. The factor is the ratio of the model's variances in the two cases.
    """
    n, p = columns.shape
    if p == 1 or (sample.shared_times is not None and sample.observed.all()):
        return np.ones((p, len(times), len(model.error)))
    alone = model.joint()
    alone = replace(alone, loadings=compact(alone.loadings)).diagonalised(times)
    alone = replace(alone, loadings=alone.loadings[..., : TUNING.evidence_components])
    rank = alone.loadings.shape[2]
    require_memory(
        8.0 * p**2 * (n + 6 * rank**2), f"Bands for {p:,} effect curves", "Use a shorter formula."
    )

    # The information on the effects' factors, from what each curve determines of its own.
    products = (columns[:, :, None] * columns[:, None, :]).reshape(n, -1)
    sums, start = np.zeros((p * p, rank, rank)), 0
    for part, posterior in condition_in_parts(alone, sample, range(n)):
        sums += combine(products[start : start + len(part)].T, np.eye(rank) - posterior.covariance)
        start += len(part)
    actual = sums.reshape(p, p, rank, rank).swapaxes(1, 2).reshape(p * rank, -1)
    gram = columns.T @ columns
    average, prior = np.kron(gram, sums[0] / n), np.kron(gram, _penalty(alone, n))

    functions = alone.basis.matrix(times) @ alone.loadings  # (channels, times, rank)
    variances = []
    for information in (actual, average):
        covariance = np.linalg.inv(information + prior).reshape(p, rank, p, rank)
        blocks = np.einsum("pkpl->pkl", covariance)[:, None]
        variances.append(np.vecdot(functions @ blocks, functions).mT)
    factors: FloatArray = np.maximum(variances[0] / variances[1], 1)
    return factors


def _penalty(model: FactorModel, n_curves: int) -> FloatArray:
    """Return an effect's prior precision for each curve, in the coordinates of the factors.

    An effect is taken to be no rougher than all the fitted functions together. That is generous,
    so smoothing biases it little, and chance patterns of the effect itself hardly change it.
    Where the fit found nothing but error, an effect may still be as large as the error of a mean.
    """
    assert model.roughness is not None
    roughness = np.maximum(model.roughness, TUNING.mean_room * model.error.diagonal() / n_curves)
    scaled = model.loadings / np.sqrt(roughness)[:, None, None]
    penalty: FloatArray = (scaled.mT @ model.basis.penalty @ scaled).sum(axis=0) / n_curves
    return penalty + TUNING.floor * np.eye(len(penalty))


@single_threaded()
def pseudo_curves(
    model: FactorModel, sample: Sample, times: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each curve's pseudo-curve, of shape (curves, times, channels), smoothed in two ways.

    The first has one pass of the smoother S, and the second a further pass over what that left:
    ``S + S (I - S)``.
    """
    n, rank = len(sample), model.loadings.shape[2]
    factors, determined, absorbed = _shrinkage(model, without_effects(model, sample))

    penalty = _penalty(model, n)
    shrinkage = determined + penalty
    own = factors[:, :rank]
    parts = [(own, shrinkage)]

    # Differences within a group are shrunk further if its curves have different times.
    if sample.groups is not None:
        groups = np.unique(sample.groups, return_inverse=True)[1]
        means = membership(groups, groups.max() + 1) @ own / np.bincount(groups)[:, None]
        parts = [(means[groups], shrinkage), (own - means[groups], shrinkage - absorbed)]

    first, second = np.zeros((2, n, rank))
    for part, shrunk in parts:
        inverse = np.linalg.inv(shrunk)
        first += part @ inverse
        second += part @ inverse @ penalty @ inverse

    design, joint = model.basis.matrix(times), model.joint()
    once = joint.predict(design, np.hstack([first, factors[:, rank:]]), sample.predictors)
    return once, once + np.tensordot(second, (design @ model.loadings).T, 1)


def _shrinkage(model: FactorModel, sample: Sample) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the factors of ``model.joint()``, and two shares of the curves' own factors.

    The first is what an average curve determines, given its group's factors. The second is what
    those take up of a contrast between the group's curves.
    """
    n, rank = len(sample), model.loadings.shape[2]
    doubt, scatter = np.zeros((2, rank, rank))
    if model.group_loadings is None:
        means = []
        for _, posterior in condition_in_parts(model, sample, range(n)):
            means.append(posterior.mean)
            doubt += posterior.covariance.sum(axis=0)
        return np.concatenate(means), np.eye(rank) - doubt / n, scatter

    factors, n_groups = np.empty((n, rank + model.group_loadings.shape[2])), 0
    determined = np.zeros((rank, rank))
    for groups in solve_groups(model, sample, n):
        found, own = groups.levels, groups.coordinates.own
        factors[groups.curves] = groups.posterior().mean
        determined += own.T @ found.determined() @ own
        n_groups += len(found.group_mean)

        # The curves' own factors move with the group's. Only as far as they move alike does that
        # cancel in a contrast, so the share is the scatter of those moves within the groups.
        scatter += own.T @ found.moved_apart() @ own
    return factors, determined / n, scatter / max(n - n_groups, 1)


def _effects(curves: FloatArray, columns: FloatArray, groups: IntArray) -> list[Estimate]:
    """Estimate each column's effect. One that changes within groups comes from those changes.

    That is what its test uses. Its slope between the groups may be another, or even opposite.
    """
    estimates = regress(curves, columns, groups)
    members = membership(groups, groups.max() + 1)

    def changes(values: FloatArray) -> FloatArray:
        means = combine(members, values).T / np.bincount(groups)
        within: FloatArray = values - means.T[groups]
        return within

    # Changes give an estimate if two groups have them, and the columns do not move in step.
    shares = changes(columns) / np.linalg.norm(columns, axis=0)
    varying = np.flatnonzero(np.count_nonzero(members @ shares**2 > _NEGLIGIBLE**2, axis=0) > 1)
    if len(varying) and np.linalg.matrix_rank(shares[:, varying], _NEGLIGIBLE) == len(varying):
        found = regress(changes(curves), changes(columns[:, varying]), groups)
        for column, estimate in zip(varying, found, strict=True):
            estimates[column] = estimate
    return estimates


def regress(curves: FloatArray, columns: FloatArray, groups: IntArray) -> list[Estimate]:
    """Regress curves on the columns, with the errors of Bell and McCaffrey (2002) for groups."""
    flat = curves.reshape(len(curves), -1)
    members = membership(groups, groups.max() + 1)
    sizes = np.bincount(groups)

    # Take out the part of each group's mean that makes its curves about uncorrelated.
    residuals = flat - columns @ np.linalg.lstsq(columns, flat)[0]
    residuals /= residuals.std(axis=0) + np.finfo(float).tiny
    products = np.square(members @ residuals).sum() - np.square(residuals).sum()
    n_pairs = np.sum(sizes * (sizes - 1))
    correlation = np.clip(products / max(n_pairs * flat.shape[1], 1), 0, 0.999)
    shares = (1 - np.sqrt((1 - correlation) / (1 + (sizes - 1) * correlation))) / sizes
    flat = flat - (shares[:, None] * (members @ flat))[groups]
    columns = columns - (shares[:, None] * (members @ columns))[groups]

    # Least squares, in orthonormal columns.
    basis, triangle = np.linalg.qr(columns)
    contrasts = np.linalg.inv(triangle)
    coordinates = basis.T @ flat
    residuals = flat - basis @ coordinates

    # A group's residuals are too small by its leverage, which is undone.
    leverages = combine(members, basis[:, :, None] * basis[:, None, :])
    values, vectors = np.linalg.eigh(leverages)
    free = np.where(values < 1 - 1e-8, 1 - values, np.inf)
    inflations = vectors / np.sqrt(free)[:, None] @ vectors.mT

    estimates = []
    for contrast in contrasts:
        weights = np.vecdot(basis, (inflations @ contrast)[groups])
        influence = (members @ (weights[:, None] * residuals)).reshape(-1, *curves.shape[1:])

        # Satterthwaite's degrees of freedom, from the covariance of the groups' influences.
        own, explained = members @ weights**2, members @ (weights[:, None] * basis)
        lost = np.square(explained).sum(axis=1)
        squares = own @ own - 2 * own @ lost + np.square(explained.T @ explained).sum()
        estimates.append(
            Estimate(
                curve=(contrast @ coordinates).reshape(curves.shape[1:]),
                variance=np.square(influence).sum(axis=0),
                step_variance=np.square(np.diff(influence, axis=1)).sum(axis=0),
                df=float(np.sum(own - lost) ** 2 / squares),
            )
        )
    return estimates
