"""The posterior of each curve's factors, and its density, given the functions.

A short curve is solved through the covariance ``Σ`` of its observations. Every step of the fit is
solved through sufficient statistics, and so are long curves and groups (see ``levels``).

Coefficients have the shape (channels, size, terms). The terms are the known predictors, then the
factors that a group's curves share, then each curve's own factors.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from neurobasis.core.linalg import BatchedCholesky
from neurobasis.core.memory import require_memory
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.factors import FactorModel, compact
from neurobasis.mfpca._math.levels import Coordinates, Levels, Residuals
from neurobasis.mfpca._math.matrices import (
    combine,
    diagonal,
    error_precisions,
    is_diagonal,
    mix,
    posterior_covariances,
)
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.statistics import Layout, Statistics
from neurobasis.mfpca._math.tuning import TUNING

_SHORT, _LONG = 32, 128  # observations
_BATCH_ENTRIES = 2**18  # of the arrays that are solved at once
_PART_ENTRIES = 2**21  # of the posterior covariances that are kept at once


class Posterior(NamedTuple):
    """Each curve's factors given its observations, and the terms of its log density."""

    mean: FloatArray  # (curves, rank)
    covariance: FloatArray  # (curves, rank, rank)
    logdet: FloatArray  # log det Σ
    distance: FloatArray  # r' inv(Σ) r

    def loss(self, sizes: IntArray) -> FloatArray:
        """Return the negative log density per scalar observation; NaN for an empty curve."""
        per_observation = (self.logdet + self.distance) / np.where(sizes > 0, sizes, np.nan)
        return (per_observation + math.log(2 * math.pi)) / 2


class NormalEquations(NamedTuple):
    """A curve's ``r' inv(R) r`` is ``f' quadratic f - 2 f' linear + constant`` in its terms f."""

    quadratic: FloatArray  # (designs, terms, terms)
    linear: FloatArray  # (curves, terms)
    constant: FloatArray  # (curves,)
    logdet: FloatArray  # (curves,): of the errors' covariance


def normal_equations(
    data: Statistics,
    coefficients: FloatArray,
    error: FloatArray,
    doubts: Sequence[FloatArray] | None = None,
) -> NormalEquations:
    """Project the statistics onto the terms.

    `doubts` holds, for each pattern, the trace of each atom with each function's covariance, of
    shape (seen, atoms, terms). With it, the equations are averaged over the coefficients.
    """
    n, k = len(data), coefficients.shape[2]
    quadratic = np.zeros((len(data.multiples), k, k))
    linear, constant, logdet = np.zeros((n, k)), np.zeros(n), np.zeros(n)
    precisions, logdets = error_precisions(error, data.masks)
    for p, pattern in enumerate(data.patterns):
        precision = precisions[p][pattern.seen][:, pattern.seen]
        own = coefficients[pattern.seen]
        weighted = mix(precision, own)
        terms = own.swapaxes(0, 1).reshape(-1, k).T @ pattern.by_atom(weighted)
        if doubts is not None:
            diagonal(terms)[...] += np.einsum("a,ark->rk", precision.diagonal(), doubts[p])
        quadratic += combine(pattern.shares, terms)
        cross = pattern.cross.reshape(len(pattern.cross), -1)
        linear[pattern.curves] += cross @ weighted.reshape(-1, k)
        constant[pattern.curves] += np.einsum("nab,ab->n", pattern.squares, precision)
        logdet[pattern.curves] += pattern.counts * logdets[p]
    return NormalEquations(quadratic, linear, constant, logdet)


class Factors(NamedTuple):
    """The posterior of the factors."""

    mean: FloatArray  # (curves, terms), the predictors included
    covariance: FloatArray  # (designs, own, own): of a curve's own factors, given its group's
    gain: FloatArray  # (designs, own, shared): how far the own fall as the group's rise
    group_mean: FloatArray  # (groups, shared)
    group_covariance: FloatArray  # (kinds of group, shared, shared)
    group_doubt: FloatArray  # (shared, shared): its sum over the groups
    logdet: FloatArray  # (curves,): with the distances, these sum to -2 log p(y) up to a constant
    distance: FloatArray

    @property
    def reach(self) -> FloatArray:
        """How all factors move with the group's, of shape (designs, shared + own, shared)."""
        n_designs, _, n_shared = self.gain.shape
        return np.hstack([np.tile(np.eye(n_shared), (n_designs, 1, 1)), -self.gain])


def solve_factors(
    data: Statistics,
    equations: NormalEquations,
    predictors: FloatArray,
    groups: IntArray | None = None,
    n_shared: int = 0,
) -> Factors:
    """Condition standard normal factors on the curves, of which `n_shared` are their group's."""
    quadratic, linear, constant, logdet = equations
    n_known = predictors.shape[1]
    known, shared = slice(n_known), slice(n_known, n_known + n_shared)
    own = slice(shared.stop, None)

    # Each curve's own factors, if its group's were zero.
    pull = linear - data.apply(quadratic[:, :, known], predictors)
    distance = constant - np.vecdot(predictors, (linear + pull)[:, known])
    covariance, logdets = posterior_covariances(quadratic[:, own, own])
    mean = data.apply(covariance, pull[:, own])
    logdet = logdet + data.weights * logdets[data.design]
    gain = covariance @ quadratic[:, own, shared]

    # The distance is taken at the mean, where its rounding error is of second order.
    distance += np.vecdot(mean, mean + data.apply(quadratic[:, own, own], mean) - 2 * pull[:, own])
    if groups is None or not n_shared:
        whole, none = np.hstack([predictors, mean]), np.empty((0, 0))
        return Factors(whole, covariance, gain, none, none[None], none, logdet, distance)

    # With the own factors eliminated, a group's curves add their evidence on the shared ones.
    grouping = data.grouping(groups)
    evidence = quadratic[:, shared, shared] - quadratic[:, shared, own] @ gain
    group_covariance, logdets = posterior_covariances(combine(grouping.designs, evidence))
    group_pull = grouping.members @ (pull[:, shared] - data.apply(quadratic[:, shared, own], mean))
    group_mean = np.matvec(group_covariance[grouping.kind], group_pull)
    kind = grouping.kind[groups]
    sizes = grouping.sizes[kind]
    logdet += logdets[kind] / sizes
    distance -= np.vecdot(group_mean, group_pull)[groups] / sizes
    mean -= data.apply(gain, group_mean[groups])
    whole = np.hstack([predictors, group_mean[groups], mean])
    doubt = combine(grouping.counts[None], group_covariance)[0]
    return Factors(whole, covariance, gain, group_mean, group_covariance, doubt, logdet, distance)


def second_moments(data: Statistics, factors: Factors, groups: IntArray | None) -> FloatArray:
    """Return each design's sum of the expected ``f f'`` over its curves."""
    seconds = data.outer_sums(factors.mean)
    n_own, n_shared = factors.gain.shape[1:]
    first_own = seconds.shape[1] - n_own
    seconds[:, first_own:, first_own:] += data.multiples[:, None, None] * factors.covariance
    if groups is not None and n_shared:
        doubt = combine(data.grouping(groups).curves.T, factors.group_covariance)
        both = slice(first_own - n_shared, None)
        reach = factors.reach
        seconds[:, both, both] += reach @ doubt @ reach.mT
    return seconds


def infer(data: Statistics, coefficients: FloatArray, error: FloatArray) -> Factors:
    """Condition the factors on each curve alone, given coefficients with the mean first."""
    equations = normal_equations(data, coefficients, error)
    return solve_factors(data, equations, np.ones((len(data), 1)))


class _Batch(NamedTuple):
    """Curves of similar length, padded to one. Arrays have the shape (curves, observations)."""

    curves: IntArray
    real: BoolArray
    channel: IntArray
    values: FloatArray
    design: Any  # sparse, with a row for each observation; zero for padding
    links: tuple[IntArray, ...]  # (curve, observation, observation) of the pairs that share a row


class Conditioner:
    """The layout of some curves in a basis, to be used with any number of models."""

    def __init__(self, sample: Sample, basis: Basis) -> None:
        self.sample, self.basis = sample, basis
        self.batches: dict[tuple[int, int], list[_Batch]] = {}

    def posterior(
        self, model: FactorModel, *, covariance: bool = False, extremes: FloatArray | None = None
    ) -> Posterior:
        """Condition on each curve; NaN where ``Σ`` is not positive definite.

        The posterior's covariance is empty unless asked for. ``extremes``, of shape (curves, 2),
        is filled with the lowest and highest eigenvalue of ``Σ`` in weighted units; for a long
        curve, with bounds that are within the error variance of them.
        """
        n, rank, sizes = len(self.sample), model.loadings.shape[2], self.sample.sizes
        kept = rank if covariance else 0
        result = Posterior(
            np.zeros((n, rank)), np.tile(np.eye(kept), (n, 1, 1)), np.zeros(n), np.zeros(n)
        )
        # The statistics give a system of side ``rank``, which curves on a grid all share. The
        # smoother's error may be nearly singular, so there it must be much the smaller to pay.
        longest = max(_LONG, 2 * rank) if extremes is None else _LONG
        if extremes is None and model.ranks:
            longest = max(_SHORT, rank) if self.sample.shared_times is None else 0
        if (sizes > longest).any() and not is_definite(model.error):
            longest = int(sizes.max())
            require_memory(
                48.0 * sizes.max() ** 2,
                f"Scoring {sizes.max():,} observations of one curve without measurement error",
                "Give a positive definite measurement_error.",
            )

        # Batches are kept for the next model of about this rank.
        key = longest, 2 ** rank.bit_length()
        if key not in self.batches:
            self.batches[key] = list(self._batches(*key))
        for batch in self.batches[key]:
            self._solve_short(model, batch, result, extremes)
        long = np.flatnonzero(sizes > longest)
        if len(long):
            self._solve_long(model, long, result, extremes)

        # The values were divided by the error's relative SD, which their density must undo.
        if self.basis.error_profile is not None:
            logarithms = np.log(self.basis.error_scales(self.sample.times)) * self.sample.observed
            result.logdet[:] += 2 * np.bincount(self.sample.curve, logarithms.sum(axis=1), n)
        return result

    def left_out_residuals(self, model: FactorModel, posterior: Posterior) -> FloatArray:
        """Return each observation's error given the rest of its curve, and its variance."""
        found = np.empty((2, *self.sample.values.shape))
        step = max(1, _PART_ENTRIES // max(model.loadings.size, model.basis.size**2))
        for start in range(0, len(self.sample), step):
            curves = np.arange(start, min(start + step, len(self.sample)))
            sample, part = self.sample.take(curves), slice(start, start + step)
            if not len(sample.times):
                continue
            layout = Layout(sample, model.basis)
            patterns, pattern = sample.patterns
            scales = model.basis.error_scales(sample.times)
            precision = error_precisions(model.error, patterns)[0][pattern]
            precision /= scales[:, :, None] * scales[:, None, :]

            # The error is inv(Σ) r over inv(Σ)'s diagonal, both by Woodbury's identity.
            terms = np.column_stack([np.ones(len(sample)), posterior.mean[part]])
            functions = np.dstack([model.mean, model.loadings])
            fitted = np.column_stack([layout.values(terms, each).ravel() for each in functions])
            pull = np.einsum("rab,rb->ra", precision, np.nan_to_num(sample.values - fitted))
            doubt = _row_covariances(model, layout, posterior.covariance[part])
            own = diagonal(precision) - np.einsum("rab,rab->ra", precision @ doubt, precision)
            variance = 1 / np.where(own > 0, own, np.nan)
            found[:, self.sample.rows_of(curves)] = pull * variance, variance
        return found

    def _batches(self, longest: int, rank: int) -> Iterator[_Batch]:
        """Group the short curves by length, longest first, so that little is padding."""
        short = np.flatnonzero((self.sample.sizes > 0) & (self.sample.sizes <= longest))
        if not len(short):
            return
        sample = self.sample.take(short)
        sizes = sample.sizes
        starts = np.cumsum(sizes) - sizes

        # One entry for each scalar observation, over the relative SD of its error. `whole` maps
        # coefficients to them.
        rows, channel = np.nonzero(sample.observed)
        scales = self.basis.error_scales(sample.times)
        scales = np.broadcast_to(scales, sample.values.shape)[rows, channel]
        values = sample.values[rows, channel] / scales
        first, local = self.basis.local(sample.times)
        columns = (channel * self.basis.size + first[rows])[:, None] + np.arange(local.shape[1])
        splines = local[rows] / scales[:, None]
        whole = sparse.csr_array(
            (splines.ravel(), columns.ravel(), np.arange(len(rows) + 1) * local.shape[1]),
            shape=(len(rows), sample.values.shape[1] * self.basis.size),
        )

        curves = np.argsort(-sizes, kind="stable")
        while len(curves):
            width = int(sizes[curves[0]])
            chosen = curves[: max(1, _BATCH_ENTRIES // (width * max(width, rank)))]
            chosen = chosen[sizes[chosen] + 16 >= 0.8 * width]
            real = np.arange(width) < sizes[chosen, None]
            entries = starts[chosen, None] + np.arange(width) * real
            design, row = whole[entries.ravel()], np.where(real, rows[entries], np.nan)
            design.data *= np.repeat(real.ravel(), np.diff(design.indptr))
            links = np.nonzero(row[:, :, None] == row[:, None, :])
            yield _Batch(
                short[chosen], real, channel[entries], values[entries] * real, design, links
            )
            curves = curves[len(chosen) :]

    def _solve_short(
        self,
        model: FactorModel,
        batch: _Batch,
        result: Posterior,
        extremes: FloatArray | None,
    ) -> None:
        curves, real, channel, values, design, (curve, i, j) = batch

        # Σ = Φ Φ' + R, of shape (curves, observations, observations).
        flat = model.loadings.reshape(model.mean.size, -1)
        loadings = (design @ flat).reshape(*real.shape, -1)
        sigma = loadings @ loadings.mT
        sigma[curve, i, j] += model.error[channel[curve, i], channel[curve, j]]
        # Padding repeats the first variance, which lies between the extreme eigenvalues.
        curve, place = np.nonzero(~real)
        sigma[curve, place, place] = sigma[curve, 0, 0]
        if extremes is not None:
            roots = np.sqrt(model.weights)[channel]
            weighted = sigma * roots[:, :, None] * roots[:, None, :]
            extremes[curves] = np.linalg.eigvalsh(weighted)[:, [0, -1]]

        # The factors have mean Φ' inv(Σ) r and covariance I - Φ' inv(Σ) Φ.
        factors = BatchedCholesky(sigma)
        residuals = (values - (design @ model.mean.ravel()).reshape(real.shape))[..., None]
        solved = factors.solve(residuals)
        result.mean[curves] = (solved.mT @ loadings)[:, 0]
        result.distance[curves] = np.sum(solved * residuals, axis=(1, 2))
        pivots = factors.lower.diagonal(axis1=1, axis2=2)
        result.logdet[curves] = 2 * np.sum(np.log(pivots) * real, axis=1)
        if result.covariance.size:
            whitened = factors.whiten(loadings)
            result.covariance[curves] -= whitened.mT @ whitened

    def _solve_long(
        self,
        model: FactorModel,
        curves: IntArray,
        result: Posterior,
        extremes: FloatArray | None,
    ) -> None:
        step = max(1, _PART_ENTRIES // model.loadings.size)
        if self.sample.shared_times is not None and self.sample.observed.all():
            step = len(curves)
        for start in range(0, len(curves), step):
            part = curves[start : start + step]
            residuals = _residuals(model, self.sample.take(part))
            data, found = residuals.data, Levels(residuals, np.concatenate(model.loadings))
            result.mean[part] = found.own
            result.logdet[part] = residuals.logdet + found.logdets[data.design]
            result.distance[part] = found.misfit + np.vecdot(found.own, found.own)
            if result.covariance.size:
                result.covariance[part] = found.covariance[data.design]
            if extremes is not None:
                # Under unit errors, the posterior precision is I + Φ'Φ.
                unit = normal_equations(data, model.loadings, np.diag(1 / model.weights)).quadratic
                latent = np.linalg.eigvalsh(unit).max(axis=1, initial=0)[data.design]
                roots = np.sqrt(model.weights)
                noise = np.linalg.eigvalsh(model.error * np.outer(roots, roots))
                extremes[part, 0], extremes[part, 1] = noise[0], latent + noise[-1]


def _row_covariances(model: FactorModel, layout: Layout, covariances: FloatArray) -> FloatArray:
    """Return the covariance of the curves at each row, between the channels with linked errors."""
    (n_channels, size, rank), (q, r) = model.loadings.shape, model.basis.band
    n, sample = len(covariances), layout.sample
    if len(sample.times) < n * size:
        at = np.tensordot(model.basis.matrix(sample.times), model.loadings, (1, 1))
        pieces = zip(
            np.split(at.reshape(-1, rank), n_channels * sample.offsets[1:-1]),
            covariances,
            strict=True,
        )
        halves = np.concatenate([piece @ covariance for piece, covariance in pieces])
        direct: FloatArray = halves.reshape(at.shape) @ at.mT
        return direct

    # Curves with more rows than splines need only the band of their coefficients' covariance.
    found = np.zeros((len(sample.times), n_channels, n_channels))
    for a, loadings in enumerate(model.loadings):
        half = (loadings @ covariances).reshape(n * size, rank)
        for b in [a] if is_diagonal(model.error) else range(a, n_channels):
            block = (half @ model.loadings[b].T).reshape(n, size, size)
            bands = (block[:, q, r] + block[:, r, q]) / 2
            found[:, a, b] = found[:, b, a] = layout.variances(bands, np.arange(n)).ravel()
    return found


def _residuals(model: FactorModel, sample: Sample) -> Residuals:
    layout = Layout(sample, model.basis)
    data = Statistics.of(layout, model.mean.mean(axis=1), independent=is_diagonal(model.error))
    mean = model.mean - data.centre[:, None]
    return Residuals(data, np.ones((len(data), 1)), mean[..., None], model.error)


class Groups(NamedTuple):
    """The posterior of some whole groups."""

    curves: IntArray  # their places in the sample
    coordinates: Coordinates
    levels: Levels

    def posterior(self) -> Posterior:
        """Return each curve's own factors and then its group's, and its share of the distance."""
        levels, grouping = self.levels, self.levels.grouping
        shared = levels.group_mean[grouping.labels]
        sizes = grouping.sizes[grouping.kind[grouping.labels]]
        distance = levels.misfit + np.vecdot(levels.own, levels.own)
        distance += np.vecdot(shared, shared) / sizes
        factors = np.hstack([levels.own @ self.coordinates.own, shared])
        return Posterior(factors, np.empty(0), np.full(len(factors), np.nan), distance)

    def covariances(self, places: IntArray, *, of_own: bool) -> FloatArray:
        """Return some curves' covariances in the `coordinates`: in all, or of their own part."""
        levels, grouping = self.levels, self.levels.grouping
        given = moves = levels.covariance[levels.data.design[places]]
        if of_own:
            moves = np.eye(given.shape[1]) - given
        return given + moves @ levels.doubt[grouping.kind[grouping.labels[places]]] @ moves


def solve_groups(model: FactorModel, sample: Sample, n_wanted: int) -> Iterator[Groups]:
    """Solve the groups of the first `n_wanted` curves, as many at a time as fit in memory."""
    assert sample.groups is not None
    assert model.group_loadings is not None
    coordinates = Coordinates.of(model.loadings, model.group_loadings)
    labels = np.unique(sample.groups[:n_wanted])
    entries = np.cumsum(np.bincount(sample.groups)[labels]) * coordinates.root.size
    for chosen in np.split(labels, np.flatnonzero(np.diff(entries // _PART_ENTRIES)) + 1):
        curves = np.flatnonzero(np.isin(sample.groups, chosen))
        group = np.searchsorted(chosen, sample.groups[curves])
        residuals = _residuals(model, sample.take(curves))
        levels = Levels(residuals, coordinates.root, coordinates.reach, group)
        yield Groups(curves, coordinates, levels)


def _condition_groups(model: FactorModel, sample: Sample, n: int) -> Posterior:
    """Return the first n curves' factors, given their groups. They have no density of their own."""
    factors = np.empty((len(sample), model.joint().loadings.shape[2]))
    distance = np.empty(len(sample))
    for groups in solve_groups(model, sample, n):
        factors[groups.curves], _, _, distance[groups.curves] = groups.posterior()
    return Posterior(factors[:n], np.empty(0), np.full(n, np.nan), distance[:n])


def is_definite(error: FloatArray) -> bool:
    """Tell whether an error covariance is positive definite, in any units."""
    return bool(BatchedCholesky(error).ok)


class Audit(NamedTuple):
    """Each curve's loss, and whether its covariance can be trusted."""

    status: np.ndarray
    loss: FloatArray
    calibration: FloatArray  # r' inv(Σ) r per observation, which should average one
    condition: FloatArray
    min_eigenvalue: FloatArray
    max_eigenvalue: FloatArray


def audit(conditioner: Conditioner, model: FactorModel) -> Audit:
    """Evaluate the held-out criterion on every curve."""
    sizes = conditioner.sample.sizes
    extremes = np.full((len(sizes), 2), np.nan)
    posterior = conditioner.posterior(model, extremes=extremes)
    lowest, highest = extremes.T
    condition = highest / np.where(lowest > 0, lowest, np.nan)
    status = np.full(len(sizes), "ok", dtype=object)
    status[condition > TUNING.condition_limit] = "ill_conditioned"
    status[np.isnan(condition + posterior.distance)] = "not_positive_definite"
    status[sizes == 0] = "no_observations"
    sizes = np.where(status == "ok", sizes, 0)
    ratio = posterior.distance / np.where(sizes > 0, sizes, np.nan)
    return Audit(status, posterior.loss(sizes), ratio, condition, lowest, highest)


@single_threaded()
def condition(
    model: FactorModel, sample: Sample, ids: Sequence[object], *, covariance: bool = False
) -> Posterior:
    """Condition on each curve, and refuse by its label one whose covariance is nearly singular.

    Under two levels the factors are those of ``model.joint()``. The sample may then hold further
    curves after the labelled ones, which only inform their groups, and the covariance comes only
    from `uncertainties`.
    """
    if model.group_loadings is not None:
        assert not covariance
        return _condition_groups(model, sample, len(ids))
    conditioner = Conditioner(sample, model.basis)
    found = conditioner.posterior(model, covariance=covariance)
    failed = np.isnan(found.distance)

    # Eigenvalues are costly, and needed only if this bound on the condition number is too high.
    roots = np.sqrt(model.weights)
    noise = np.linalg.eigvalsh(model.error * np.outer(roots, roots))
    latent = np.square(model.loadings * roots[:, None, None]).sum(axis=2).max(initial=0)
    highest = noise[-1] + latent * sample.sizes.max(initial=0)
    is_smoother = model.basis.degree == 1
    if is_smoother and noise[0] * TUNING.condition_limit < highest:
        failed |= audit(conditioner, model).condition > TUNING.condition_limit
    if failed.any():
        first = int(failed.argmax())
        raise ValueError(
            f"The covariance of curve {ids[first]} at its own times is singular or "
            f"nearly so ({failed.sum()} such curves). Give a larger measurement_error, "
            "added_noise='auto', or channel_weights='variance' if the units differ widely."
        )
    return found


def leave_each_out(
    model: FactorModel, sample: Sample, ids: Sequence[object]
) -> tuple[FloatArray, FloatArray, Posterior]:
    """Predict each value from the rest of its curve, taking each curve by itself.

    Return the errors and their variances, both (rows, channels), and the curves' densities.
    """
    alone = model.joint()
    if model.group_loadings is not None:
        alone = replace(alone, loadings=compact(alone.loadings))
    residuals, densities = [], []
    for some, posterior in condition_in_parts(alone, sample, ids):
        residuals.append(Conditioner(some, model.basis).left_out_residuals(alone, posterior))
        densities.append([posterior.logdet, posterior.distance])
    errors, variances = np.concatenate(residuals, axis=1)
    logdet, distance = np.concatenate(densities, axis=1)
    return errors, variances, Posterior(np.empty(0), np.empty(0), logdet, distance)


def condition_in_parts(
    model: FactorModel, sample: Sample, ids: Sequence[object], n_times: int = 0
) -> Iterator[tuple[Sample, Posterior]]:
    """Yield as many curves at a time as fit in memory, with their posteriors and covariances.

    The model has one level. `n_times` is the number of times at which the caller will evaluate
    each covariance.
    """
    step = _part_size(model.loadings.shape[2], n_times)
    for start in range(0, max(len(ids), 1), step):
        part = sample.take(np.arange(start, min(start + step, len(ids))))
        yield part, condition(model, part, ids[start : start + step], covariance=True)


class Uncertainty(NamedTuple):
    """What is known of some curves, at one level or two."""

    curves: IntArray  # their places in the sample
    factors: FloatArray  # (curves, rank): the means, under ``model.joint()``
    root: FloatArray  # (quantities, k): their covariance is ``root covariance root'``
    covariance: FloatArray  # (curves, k, k)


def uncertainties(
    model: FactorModel,
    sample: Sample,
    ids: Sequence[object],
    *,
    n_times: int = 0,
    of_factors: bool = False,
) -> Iterator[Uncertainty]:
    """Yield the labelled curves in parts, with the covariance of their spline coefficients.

    With `of_factors`, it is the covariance of their own factors.
    """
    if model.group_loadings is None:
        root = np.eye(model.loadings.shape[2]) if of_factors else np.concatenate(model.loadings)
        start = 0
        for part, found in condition_in_parts(model, sample, ids, n_times):
            yield Uncertainty(start + np.arange(len(part)), found.mean, root, found.covariance)
            start += len(part)
        return

    for groups in solve_groups(model, sample, len(ids)):
        root = groups.coordinates.own.T if of_factors else groups.coordinates.root
        factors, step = groups.posterior().mean, _part_size(root.shape[1], n_times)
        wanted = np.flatnonzero(groups.curves < len(ids))
        for places in np.split(wanted, range(step, len(wanted), step)):
            covariances = groups.covariances(places, of_own=of_factors)
            yield Uncertainty(groups.curves[places], factors[places], root, covariances)


def _part_size(rank: int, n_times: int) -> int:
    return max(1, _PART_ENTRIES // ((rank + 1) * (rank + 1 + n_times)))
