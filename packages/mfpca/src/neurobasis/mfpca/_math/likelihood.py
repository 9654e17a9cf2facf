"""The likelihood fit: one model for effects, components at two levels and gross errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag
from scipy.special import stdtrit

from neurobasis.core.memory import require_memory
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.covariance import (
    divide_variance,
    fit_remainder,
    joint_root,
    recorrelate,
)
from neurobasis.mfpca._math.error_profile import refine_profile
from neurobasis.mfpca._math.factors import FactorModel, FitFailure, balancing_weights, compact
from neurobasis.mfpca._math.gaps import bridge, find_gaps
from neurobasis.mfpca._math.outliers import (
    Outliers,
    find_codes,
    find_outliers,
    fit_limits,
    is_beyond,
    mark_codes,
    robust_spreads,
)
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.statistics import Layout, Statistics
from neurobasis.mfpca._math.tuning import TUNING
from neurobasis.mfpca._math.variational import Solution, State, VariationalEM, find_modes


@dataclass(frozen=True)
class LikelihoodSettings:
    """The checked settings of a likelihood fit."""

    grid: FloatArray
    n_basis: int | None  # None lets it grow with the data
    rank: int  # the most components at each level
    error: FloatArray | None  # None estimates the error covariance
    weights: FloatArray | None  # None balances the channels' variances


@dataclass(frozen=True)
class LikelihoodFit:
    """The model, and how it was reached."""

    model: FactorModel
    outliers: Outliers
    left_out: IntArray  # the curves that would each have owned a component
    solution: Solution
    independent_errors: bool  # whether the number of patterns forced a diagonal error


def default_basis_size(sample: Sample) -> int:
    """Return a generous number of splines: the priors, and not the basis, set the smoothness."""
    counts = sample.counts[sample.sizes > 0]
    by_length = TUNING.splines_per_time * counts.mean(axis=0).max() + 4
    by_total = counts.sum(axis=0).max() ** TUNING.splines_exponent
    return int(max(TUNING.least_splines, min(max(by_length, by_total), _most_splines(sample))))


def _most_splines(sample: Sample) -> int:
    return min(TUNING.most_splines, TUNING.most_coefficients // sample.values.shape[1])


def default_rank(sample: Sample) -> int:
    """Return a generous number of components, which the priors then thin out.

    It is at most half the number of curves, so that they still show what the components leave out.
    """
    sizes = sample.sizes[sample.sizes > 0]
    return int(min(4 + sizes.mean() / 2, max(len(sizes) // 2, 2), TUNING.most_components))


@single_threaded()
def fit_likelihood(
    sample: Sample, settings: LikelihoodSettings, tick: Callable[[], object] = lambda: None
) -> LikelihoodFit:
    """Maximise a lower bound on the evidence for ``y(t) = b(t)' (effects x + V g + W z) + e``.

    The predictors ``x`` of a curve are known. Its own factors ``z`` and its group's ``g`` are
    integrated out, and so are the spline coefficients, under roughness priors. The error ``e`` is
    Gaussian or, rarely, gross. `tick` is called after each round.
    """
    # Begin without the codes and the values that lie far from all others.
    centres, spreads = robust_spreads(sample, sample.values)
    common = max(TUNING.common_repeats, TUNING.common_share * len(sample.times))
    suspect = is_beyond(sample.values, TUNING.suspect_distance * spreads, centres)
    codes = find_codes(sample.values, suspect, spreads, common)
    is_code = mark_codes(sample.values, codes)
    gross = is_code | is_beyond(sample.values, TUNING.gross_distance * spreads, centres)

    # The knots follow the times of the measurements, which the codes are not.
    times = sample.times if sample.shared_times is None else sample.shared_times
    if len(codes):
        times = sample.times[(sample.observed & ~is_code).any(axis=1)]
    size = settings.n_basis or default_basis_size(sample)
    most = settings.n_basis or min(_most_splines(sample), len(np.unique(times)) // 2)

    last: _Round | None = None
    plain: FactorModel | None = None  # of one component and the remainder, to bridge gaps
    profile: FloatArray | None = None  # of the error's size over time
    for _ in range(TUNING.most_rounds):
        # Fit the sound values. If they take nearly all components, long gaps must be bridged.
        included = sample.sizes > 0
        basis = Basis.cubic(size, times, settings.grid[0], settings.grid[-1])
        basis = replace(basis, error_profile=profile)
        fitted = sound = sample.without(gross)
        if plain is None:
            this = _Round(sound, included, basis, settings, last)
        if plain or this.is_saturated:
            gaps = find_gaps(sound, basis)
            if gaps and (plain is None or last is None):
                plain = _plain_model(sound, times, size, settings)
            if plain:
                fitted = bridge(plain, sound, gaps) if gaps else sound
                this = _Round(fitted, included, basis, settings, last)

        # A curve that would own a component is left out.
        while (owner := this.owner()) is not None:
            included[owner] = False
            this = _Round(fitted, included, basis, settings, None)
        model = this.model()
        if settings.error is None:  # The bridges have no error.
            scales = np.sqrt(fitted.counts.sum(axis=0) / sound.counts.sum(axis=0))
            model = replace(model, error=model.error * np.outer(scales, scales))
        tick()

        # Judge every value anew under that fit, until the verdicts hardly change.
        n_gross = np.count_nonzero(gross) - np.count_nonzero(is_code)
        share = min((n_gross + 1) / (sample.sizes.sum() + 1), TUNING.most_gross)
        model = replace(model, gross_share=float(share), codes=codes)
        model, outliers, errors = fit_limits(model, sample, gross)
        before, gross = gross, outliers.mask(sample)
        codes = find_codes(sample.values, gross, spreads, TUNING.least_repeats)
        if not np.array_equal(codes, model.codes):
            model, is_code = replace(model, codes=codes), mark_codes(sample.values, codes)
            outliers = find_outliers(model, sample)
            gross = outliers.mask(sample)
        added = outliers.z[~before[outliers.row, outliers.channel]]
        n_restored = np.count_nonzero(before & ~gross)
        change = (
            np.sum(np.minimum(added**2, sample.sizes.sum())) + n_restored * TUNING.gross_limit**2
        )

        # The fit starts afresh if the errors may have bent its components, or made a curve own one.
        left_out = np.flatnonzero(~included & (sample.sizes > 0))
        is_bent = change >= TUNING.unsettled * sample.sizes.sum() or len(left_out)
        last = None if is_bent else this
        if change <= TUNING.settled * sample.sizes.sum():
            # Errors whose size changes over time would pass for detail of the curves.
            if settings.error is None:
                refined = refine_profile(model, sample.without(gross), errors)
                if refined is not None:
                    profile = refined
                    continue

            # Curves that vary much from one spline to the next vary between them too.
            if this.finest < TUNING.unresolved or 2 * size > min(most, TUNING.most_refined):
                break
            size, last = 2 * size, None

    return LikelihoodFit(model, outliers, left_out, this.solution, this.independent_errors)


def _plain_model(
    sample: Sample, times: FloatArray, size: int, settings: LikelihoodSettings
) -> FactorModel:
    """Fit one component and the remainder, at one level and coarsely: a gap hides all detail."""
    basis = Basis.cubic(min(size, TUNING.bridge_splines), times, *settings.grid[[0, -1]])
    alone, one = replace(sample, groups=None), replace(settings, rank=1)
    return _Round(alone, sample.sizes > 0, basis, one, None).model()


def band_df(fit: LikelihoodFit, sound: Sample, distances: FloatArray) -> float:
    """Return the degrees of freedom of a curve's error, given the curves' ``r' inv(Σ) r``.

    Its variance was estimated from few curves, and differs between curves, as it does if they are
    warped. Both give Student's tails, and the inverses of their degrees of freedom add up.
    """
    fitted = np.setdiff1d(np.flatnonzero(sound.sizes), fit.left_out)
    units = np.arange(len(fitted)) if sound.groups is None else _numbered(sound.groups[fitted])
    distance, size = np.bincount(units, distances[fitted]), np.bincount(units, sound.sizes[fitted])

    # Under Student's t with ν degrees, Mardia's kurtosis is 1 + 2 / (ν - 4) times the Gaussian's.
    distance *= size.sum() / distance.sum()
    excess = max(np.sum(distance**2 / size) / np.sum(size + 2) - 1, 0)
    assert fit.model.ranks is not None
    free = max(len(fitted) - 1 - fit.model.ranks[0], 1)
    return float(max(1 / (1 / free + excess / (2 + 4 * excess)), TUNING.least_band_df))


class _Round:
    """The Gaussian fit to some of the values, in standardised units."""

    def __init__(
        self,
        sample: Sample,
        included: BoolArray,
        basis: Basis,
        settings: LikelihoodSettings,
        last: "_Round | None",
    ) -> None:
        self.basis, self.settings = basis, settings
        self.curves = np.flatnonzero(included & (sample.sizes > 0))
        sample = sample.take(self.curves)

        # Reduce the curves to their statistics.
        n_channels = sample.values.shape[1]
        many = n_channels > 1 and len(sample.patterns[0]) > TUNING.max_patterns
        self.independent_errors = many and settings.error is None
        independent = many and (
            settings.error is None or np.count_nonzero(settings.error) == n_channels
        )
        independent |= basis.error_profile is not None and len(basis.error_profile) > 1
        seen = [slice(None) if rows.all() else rows for rows in sample.observed.T]
        centre = np.array([sample.values[rows, a].mean() for a, rows in enumerate(seen)])
        data = Statistics.of(Layout(sample, basis), centre, independent=independent)

        # Standardise the channels and the predictors.
        self.sample, self.centre, self.scale = sample, data.centre, data.spreads
        if not (self.scale > 0).all():
            raise FitFailure("A channel is constant but for a few gross errors. Leave it out.")
        self.data = data.divided(self.scale)
        self.predictors, self.to_effects = _whitened(sample)
        self.groups = None if sample.groups is None else _numbered(sample.groups)
        error = settings.error
        if error is not None:
            error = error / np.outer(self.scale, self.scale)
        self.modes, self.strengths = find_modes(self.data)
        self.em = VariationalEM(self.data, self.modes, self.predictors, self.groups, error)

        # n curves vary in at most n - 1 directions, of which their groups take some.
        most = min(settings.rank, n_channels * basis.size)
        n_groups = 1 if self.groups is None else self.em.n_units
        ranks = min(most, n_groups - 1), min(most, len(sample) - n_groups)
        require_memory(
            48.0 * (len(self.data.multiples) + 4 * basis.size) * sum(ranks) ** 2,
            f"Fitting {sum(ranks)} components to {len(sample):,} curves",
            "Give a smaller rank.",
        )

        tolerance = max(TUNING.least_nats, TUNING.tolerance * sample.sizes.sum())
        self.solution: Solution
        if last is None:
            self.solution = self.em.fit(self.strengths, *ranks, tolerance)
        else:
            state = self._adopt(last, error)
            if independent:
                state = replace(state, error=np.diag(state.error.diagonal()))
            self.solution = self.em.solve(state, tolerance)
        own = self.em.levels(self.solution.state)[1]
        self.is_saturated = own.stop - own.start >= TUNING.saturated * ranks[1] > 1
        self.finest = 0.0  # the remainder's variance at its finest length, once `model` has run

    def _adopt(self, last: "_Round", error: FloatArray | None) -> State:
        """Express another round's fit in this one's units and modes."""
        state, ratios = last.solution.state, last.scale / self.scale
        functions = last.modes @ state.mean * ratios[:, None, None]
        functions[..., 0] += ((last.centre - self.centre) / self.scale)[:, None]
        return replace(
            state,
            mean=self.modes.mT @ self.basis.penalty @ functions,
            variance=state.variance * ratios[:, None, None] ** 2,
            prior=state.prior / ratios[:, None] ** 2,
            error=state.error * np.outer(ratios, ratios) if error is None else error,
        )

    def owner(self) -> int | None:
        """Return a curve that has most of a component's variance, and far more than by chance."""
        state, n = self.solution.state, len(self.curves)
        first = self.em.n_known + state.n_shared
        weighted = state.mean * np.sqrt(self.strengths)[..., None]
        loadings = weighted[..., first:]
        if not loadings.size or n < TUNING.least_for_owner:
            return None
        _, values, rotation = np.linalg.svd(np.concatenate(loadings), full_matrices=False)
        matters = values**2 > TUNING.owned_component * np.sum(weighted[..., self.em.n_known :] ** 2)
        scores = self.em.factors(state, of_each_curve=True).mean[:, first:] @ rotation[matters].T
        shares = np.square(scores).max(axis=1, initial=0) / n

        # Against the others' spread, a Gaussian score has Student's distribution.
        t = stdtrit(n - 2, TUNING.owner_chance / (2 * n))
        if shares.max() <= max(0.5, t**2 / (t**2 + n - 2)):
            return None
        return int(self.curves[shares.argmax()])

    def model(self) -> FactorModel:
        """Add the remainder, return to the original units, and find the principal components."""
        state, n_known, grid = self.solution.state, self.em.n_known, self.settings.grid
        functions = self.modes @ state.mean
        shared, own = self.em.levels(state)
        levels = [own] if self.groups is None else [shared, own]
        known = functions[..., :n_known]
        components: list[FloatArray] = [functions[..., level] for level in levels]
        if self.groups is not None:
            components = divide_variance(
                self.data, self.predictors, self.groups, known, components, state.error
            )
        remainders, error = self._remainders(state, known, components)

        n, n_fitted = len(self.curves), own.stop - own.start
        scale, loadings = self.scale[:, None, None], []
        width = max(TUNING.least_width, 2 * int(self.sample.sizes.mean()))
        for level, kept, remainder in zip(levels, components, remainders, strict=True):
            # The curves' remainder was measured where the components had been fitted to them, so a
            # new curve's is larger. To that comes the uncertainty of the components.
            if level is own:
                remainder = remainder * n / max(n - n_known - n_fitted, 1)
            doubt = self.modes * state.variance[..., level].sum(axis=2)[:, None] @ self.modes.mT
            root = joint_root(remainder, doubt, error, kept)
            loadings.append(compact(np.dstack([kept, root[..., :width]])) * scale)

        if self.settings.error is None:
            error = recorrelate(self.data, error)

        proven = state.evidence > TUNING.proven_evidence
        known = known * scale @ self.to_effects
        model = FactorModel(
            basis=self.basis,
            mean=known[..., 0] + self.centre[:, None],
            loadings=loadings[-1],
            error=error * np.outer(self.scale, self.scale),
            eigenvalues=np.empty(0),
            weights=np.ones(len(error)),
            effects=known[..., 1:] if n_known > 1 else None,
            roughness=(1 / state.prior).sum(axis=1) * self.scale**2,
            group_loadings=None if self.groups is None else loadings[0],
            inflation=(n + n_fitted) / max(n - n_fitted, 1),
            ranks=(int(proven[own].sum()), int(proven[shared].sum())),
        )
        weights = self.settings.weights
        if weights is None:
            on_grid = self.basis.matrix(grid) @ model.joint().loadings
            latent = np.trapezoid(np.square(on_grid).sum(axis=2), grid) / np.ptp(grid)
            weights = balancing_weights(latent + model.error.diagonal())
        model = replace(model, weights=weights).diagonalised(grid)
        if model.group_eigenvalues is None:
            return model

        # The groups may differ along components that only the curves proved.
        total = model.eigenvalues.sum() + model.group_eigenvalues.sum()
        n_large = np.sum(model.group_eigenvalues > TUNING.reported_share * total)
        n_reported = max(proven[shared].sum(), min(n_large, self.em.n_units - 1))
        return replace(model, ranks=(int(proven[own].sum()), int(n_reported)))

    def _remainders(
        self, state: State, known: FloatArray, levels: list[FloatArray]
    ) -> tuple[FloatArray, FloatArray]:
        """Return each level's and channel's remainder, and the error."""
        data, predictors, groups = self.data, self.predictors, self.groups

        # It has few parameters, so of very many designs a part is enough.
        effort = len(data.multiples) * (len(levels) * self.basis.size) ** 2
        chosen = _enough_curves(self.sample, groups, math.ceil(effort / TUNING.remainder_effort))
        if len(chosen) < len(self.sample):
            layout = Layout(self.sample.take(chosen), self.basis)
            data = Statistics.of(layout, self.centre, independent=True).divided(self.scale)
            predictors = predictors[chosen]
            groups = None if groups is None else _numbered(groups[chosen])

        found = [
            fit_remainder(
                data.channel(a),
                predictors,
                groups,
                known[a],
                [loadings[a] for loadings in levels],
                state.error[a, a],
                fixed_error=self.settings.error is not None,
            )
            for a in range(len(known))
        ]
        covariances, variances, finest = map(np.array, zip(*found, strict=True))
        self.finest = float(finest.mean())
        if self.settings.error is None:
            # The functions took some of the error's degrees of freedom.
            spent = self.em.determined(state).sum(axis=1) / self.sample.counts.sum(axis=0)
            variances /= 1 - np.minimum(spent, 0.5)
        scales = np.sqrt(variances / state.error.diagonal())
        return (covariances.swapaxes(0, 1), state.error * np.outer(scales, scales))


def _enough_curves(sample: Sample, groups: IntArray | None, stride: int) -> IntArray:
    """Return about one curve in `stride`, but enough groups, and enough contrasts within them."""
    n_units = len(sample) if groups is None else int(groups.max()) + 1
    between = max(min(stride, n_units // TUNING.least_remainder_units), 1)
    chosen = sample.thinned(between, groups) if between > 1 else np.arange(len(sample))
    if groups is None:
        return chosen
    n_contrasts = len(chosen) - len(np.unique(groups[chosen]))
    within = min(stride // between, n_contrasts // TUNING.least_remainder_units)
    if within < 2:
        return chosen
    return chosen[sample.take(chosen).thinned_within(within, groups[chosen])]


def _numbered(groups: IntArray) -> IntArray:
    return np.unique(groups, return_inverse=True)[1]


def _whitened(sample: Sample) -> tuple[FloatArray, FloatArray]:
    """Return ones and white predictors, and the map from their functions to the sample's own."""
    ones = np.ones((len(sample), 1))
    if sample.predictors is None:
        return ones, np.eye(1)
    centre, scale = sample.predictors.mean(axis=0), sample.predictors.std(axis=0)
    standard = (sample.predictors - centre) / np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(standard.T @ standard / len(sample))
    if values[0] < TUNING.floor:
        raise FitFailure(
            "The formula's terms cannot be told apart in the curves with observations: one does "
            "not vary, or the others account for it. Remove it from the formula."
        )
    whiten = vectors / np.sqrt(values) @ vectors.T / scale[:, None]
    to_effects = block_diag(1.0, whiten.T)
    to_effects[1:, 0] = -centre @ whiten
    return np.hstack([ones, (sample.predictors - centre) @ whiten]), to_effects
