"""The estimator: its arguments, its fit, and what it says of the fitted curves."""

from __future__ import annotations

import warnings
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from neurobasis.core import Saveable
from neurobasis.core.archive import StoredState
from neurobasis.core.checks import check_number
from neurobasis.core.folds import FoldsLike
from neurobasis.core.typing import FloatArray, PathLike, RandomStateLike
from neurobasis.mfpca._inputs import checks
from neurobasis.mfpca._inputs.curves import Curves, labelled_table
from neurobasis.mfpca._inputs.settings import Settings, curve_folds
from neurobasis.mfpca._inputs.timeaxis import Bandwidth
from neurobasis.mfpca._math.conditioning import condition
from neurobasis.mfpca._math.factors import FactorModel
from neurobasis.mfpca._math.likelihood import (
    LikelihoodSettings,
    band_df,
    default_rank,
    fit_likelihood,
)
from neurobasis.mfpca._math.outliers import Screened, screen
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.smoother import Smoother, SmootherSettings, fit_smoother
from neurobasis.mfpca._math.tuning import TUNING
from neurobasis.mfpca._models import fitting
from neurobasis.mfpca._models.applying import FittedComponents

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neurobasis.mfpca._inference.bands import Bands
    from neurobasis.mfpca._inference.calibration import Calibration
    from neurobasis.mfpca._inference.effects import EffectTest


def _upgrade_from_1(state: dict[str, Any]) -> None:
    """Version 1 kept what a refit needs only in ``provenance_``, and had no formula or levels."""
    state.update(formula=None, levels=1)
    if "provenance_" not in state:
        return
    record = state["provenance_"]
    state["_formula"] = None
    if state["method_"] == "likelihood":
        state["_error_is_declared"] = record["measurement_error"] == "declared"
    else:
        state["_bandwidths"] = (record["mean_bandwidth"], record["covariance_bandwidth"])
        state["_by_curve"] = record["weighting"] == "curve"


class SparseMFPCA(Saveable, FittedComponents):
    """Functional principal components of sparse multivariate curves.

    A curve is ``μ(t) + Σ ξ_k φ_k(t)``, seen at its own times with error. The *likelihood* method
    fits a reduced-rank spline model (James, Hastie and Sugar 2000), takes its rank and smoothness
    from the evidence, and sets gross errors aside. It can add effects of covariates, and components
    of subjects. The *smoother* is PACE (Yao, Müller and Wang 2005), at given bandwidths.

    Parameters
    ----------
    n_components : int or float, optional
        How many components to report, or the share of the variance that they must explain. Scores,
        predictions and losses use the whole covariance regardless. By default all that the
        evidence supports, or for the smoother 99% of the variance.
    formula : str, optional
        Likelihood: terms of the curves' covariates, such as ``"condition + age"``. Each gets a
        smooth effect curve, and the components describe what the effects leave.
    levels : {1, 2}, default 1
        Likelihood: with 2, the curves' groups have components of their own (Di, Crainiceanu, Caffo
        and Punjabi 2009), and a curve is predicted from its group's other curves too.
    method : {"auto", "likelihood", "smoother"}, default "auto"
        "auto" is the smoother given both bandwidths, and the likelihood given none.
    mean_bandwidth, covariance_bandwidth : float or duration, optional
        Smoother: half-widths of the Epanechnikov kernel. Wider windows give smoother functions;
        :func:`select_sparse_mfpca_bandwidths` compares candidates.
    measurement_error : float, array of shape (channels,) or (channels, channels), optional
        The error's variances or covariance. By default it is estimated by likelihood.
    grid : array of shape (nodes,), optional
        Where the functions are reported. Observations outside it are left out of every step, and
        counted. By default even nodes over the range of the times: 51, or for a likelihood fit
        of more than 50 splines, two for each.
    channel_weights : {"auto", "variance", "equal"} or array of shape (channels,), default "auto"
        Weights in the inner product that defines the components. "variance" is inverse to each
        channel's variance; "auto" is that for the likelihood, and "equal" for the smoother.
    rank, n_basis : int, optional
        Likelihood: the most components, and the number of cubic B-splines. The defaults are
        generous, since the priors prune and smooth.
    cv : int, splitter or list of (train, test) pairs, optional
        Likelihood: the default folds of :meth:`calibration`. The fit itself uses none.
    weighting : {"observation", "curve"}, default "observation"
        Smoother: whether each observation and pair, or each curve, has equal weight.
    psd : {"project", "error"}, default "project"
        Smoother: remove negative eigenvalues, or refuse them.
    added_noise : float or "auto", default 0.0
        Smoother: a variance added to each channel's error, over its weight. "auto" minimises the
        loss of the training curves, which improves calibration.
    n_jobs : int, optional
        Workers for folds and bootstrap resamples. Results do not depend on it.
    progress : bool, default True
        Whether long work shows a progress bar on a terminal.
    random_state : None, int or Generator, default 0
        Seeds the folds of :meth:`calibration`. The fit itself draws nothing.

    Attributes
    ----------
    method_ : {"likelihood", "smoother"}
        The method that was used.
    n_components_ : int
        The number of components that are reported.
    grid_ : array of shape (nodes,)
        The times at which the functions are reported.
    mean_ : array of shape (nodes, channels)
        The mean curve; with a formula, at the average of the training curves' covariates.
    eigenvalues_ : array of shape (components,)
        The variances of the components' scores, in falling order.
    eigenfunctions_ : array of shape (components, nodes, channels)
        In the original units, and orthonormal under `channel_weights_` and the trapezoid rule.
    scores_ : array of shape (curves, components)
        Conditional expectations; zero for a curve with no observation on the grid.
    explained_variance_ratio_ : array of shape (components,)
        Shares of the weighted variance of the latent curves.
    measurement_error_ : array of shape (channels, channels)
        The error covariance, as declared or estimated. If its size changes over time, the average.
    channel_weights_ : array of shape (channels,)
        The weights in the inner product.
    n_outside_ : int
        Observations left out because they lie outside the grid.
    provenance_ : dict
        Every choice, and how it was made.
    curves_ : Curves
        The training curves, which plots, the bootstrap and saved fits keep.
    outliers_ : DataFrame
        Likelihood: the values that were set aside as gross errors, by ``curve``, ``time``,
        ``channel`` and ``value``. ``weight`` is the probability that the value is sound, and
        ``is_code`` marks a repeated code for a lost sample.
    outlying_curves_ : pandas.Index
        Likelihood: curves that were scored but not fitted, as each would have owned a component.
    group_eigenvalues_, group_eigenfunctions_, group_scores_ : arrays
        With two levels: the same as above for the groups, whose labels are ``group_ids_``. The
        attributes above then describe how curves differ from their group's mean curve. See also
        ``group_explained_variance_ratio_``; each level's ratios are shares of its own variance.
    group_variance_share_ : float
        With two levels: the share of the latent variance that lies between groups.
    selection_ : DataFrame
        Likelihood: the ranks that the fit passed through as it pruned, and the ``loss`` at each:
        minus the bound on the evidence per observation, up to a constant. See also ``rank_``,
        ``n_basis_``, ``objective_`` and ``converged_``.
    psd_repair_ : dict
        Smoother: what the projection removed. See also ``covariance_smoothed_``, ``added_noise_``
        and the window counts ``mean_counts_`` and ``pair_counts_``.

    Examples
    --------
    >>> from neurobasis.mfpca import make_sparse_curves
    >>> curves = make_sparse_curves(60, random_state=0).curves
    >>> fit = SparseMFPCA().fit(curves)
    >>> fit.scores_.shape, fit.predict(curves[:5], [0.2, 0.4, 0.6]).shape
    ((60, 2), (5, 3, 2))
    """

    _stored_state = StoredState(
        fitted={
            "method_": str,
            "model_": FactorModel,
            "curves_": Curves,
            "grid_": "nodes",
            "domain_": tuple,
            "n_components_": int,
            "mean_": "nodes channels",
            "eigenvalues_": "components",
            "eigenfunctions_": "components nodes channels",
            "explained_variance_ratio_": "components",
            "scores_": "curves components",
            "measurement_error_": "channels channels",
            "channel_weights_": "channels",
            "n_outside_": int,
            "provenance_": dict,
            "_formula": str | None,
        },
        optional={
            # Of a likelihood fit.
            "rank_": int,
            "n_basis_": int,
            "selection_": pd.DataFrame,
            "folds_": list,
            "objective_": "steps",
            "n_iter_": int,
            "converged_": bool,
            "_error_is_declared": bool,
            "outliers_": pd.DataFrame,
            "outlying_curves_": pd.Index,
            # Of two levels.
            "group_ids_": pd.Index,
            "group_eigenvalues_": "group_components",
            "group_eigenfunctions_": "group_components nodes channels",
            "group_explained_variance_ratio_": "group_components",
            "group_scores_": "groups group_components",
            "group_variance_share_": float,
            # Of a smoother.
            "covariance_smoothed_": "side side",
            "psd_repair_": dict,
            "mean_counts_": "nodes channels",
            "pair_counts_": "side side",
            "added_noise_": float,
            "_bandwidths": tuple,
            "_by_curve": bool,
        },
        upgrades=[_upgrade_from_1],
    )

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        formula: str | None = None,
        levels: int = 1,
        method: str = "auto",
        mean_bandwidth: Bandwidth | None = None,
        covariance_bandwidth: Bandwidth | None = None,
        measurement_error: ArrayLike | None = None,
        grid: ArrayLike | None = None,
        channel_weights: str | ArrayLike = "auto",
        rank: int | None = None,
        n_basis: int | None = None,
        cv: FoldsLike = None,
        weighting: str = "observation",
        psd: str = "project",
        added_noise: float | str = 0.0,
        n_jobs: int | None = None,
        progress: bool = True,
        random_state: RandomStateLike = 0,
    ) -> None:
        self.n_components = n_components
        self.formula = formula
        self.levels = levels
        self.method = method
        self.mean_bandwidth = mean_bandwidth
        self.covariance_bandwidth = covariance_bandwidth
        self.measurement_error = measurement_error
        self.grid = grid
        self.channel_weights = channel_weights
        self.rank = rank
        self.n_basis = n_basis
        self.cv = cv
        self.weighting = weighting
        self.psd = psd
        self.added_noise = added_noise
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def fit(self, curves: Curves, y: object = None, *, groups: ArrayLike | None = None) -> Self:
        """Estimate the mean, the components and each curve's scores.

        Parameters
        ----------
        curves : Curves
            The training curves: at least three, and some with two or more times.
        y : None
            Ignored; scikit-learn passes it.
        groups : array of shape (curves,), optional
            Replaces the curves' own groups, which stay whole in folds and resamples.

        Returns
        -------
        SparseMFPCA
            This estimator, fitted.
        """
        # Check the arguments and the design.
        curves = checks.check_curves(curves, groups)
        settings = Settings(**{each.name: getattr(self, each.name) for each in fields(Settings)})
        method = settings.resolve_method()
        is_likelihood = method == "likelihood"
        own_grid = self.grid is not None
        grid, sample = checks.check_grid(curves, self.grid, extrapolate=is_likelihood)
        notes = checks.copy_cautions(sample)
        if is_likelihood:
            notes += checks.design_cautions(curves, sample, own_grid=own_grid)
        for note in notes:
            warnings.warn(note, stacklevel=2)

        settings.check_levels(curves)
        margin = TUNING.margin * np.ptp(grid) if is_likelihood and not own_grid else 0.0
        limits = (float(grid[0] - margin), float(grid[-1] + margin))
        domain = checks.Domain(curves, grid, *limits, own_grid, self.formula, self.levels)
        sample = domain.describe(curves, sample)

        # Fit the model, and score the curves under it.
        result: fitting.LikelihoodResult | fitting.SmootherResult
        if is_likelihood:
            result = fitting.run_likelihood(settings, curves, sample, grid)
            screened = screen(result.model, sample, result.fit.outliers)
        else:
            result = fitting.run_smoother(settings, curves, sample, grid)
            screened = screen(result.model, sample)
        model = result.model
        count = fitting.count_components(settings, model, model.ranks[0] if model.ranks else None)
        factors, _, _, distances = condition(model, screened.sound, curves.ids)
        if isinstance(result, fitting.LikelihoodResult):
            model = replace(model, band_df=band_df(result.fit, screened.sound, distances))

        # Store the results. The other method's attributes must not outlive a refit.
        for name in self._stored_state.optional:
            if hasattr(self, name):
                delattr(self, name)
        self.method_ = method
        self.model_ = model
        self.curves_ = curves
        self.grid_ = grid
        self.domain_ = limits
        self._formula = self.formula
        self.n_components_ = count
        self.scores_ = model.scores(factors, count)
        self.mean_ = model.mean_at(grid)
        self.eigenfunctions_ = model.eigenfunctions_at(grid, count)
        self.eigenvalues_ = model.eigenvalues[:count]
        self.explained_variance_ratio_ = self.eigenvalues_ / model.eigenvalues.sum()
        self.channel_weights_ = model.weights
        self.n_outside_ = int(curves.sample.sizes.sum() - sample.sizes.sum())
        self.provenance_: dict[str, Any] = {
            "method": method,
            **result.provenance,
            "warnings": notes + result.warnings,
            "automatic_bandwidth_selection_performed": False,
            "n_curves": len(curves),
            "n_curves_without_observations": int(np.sum(sample.sizes == 0)),
            "n_observations": int(sample.sizes.sum()),
            "n_observations_outside_grid": self.n_outside_,
        }
        if isinstance(result, fitting.LikelihoodResult):
            self._store_likelihood(result, screened)
        else:
            self._store_smoother(result)
        if sample.groups is not None:
            first = np.unique(sample.groups, return_index=True)[1]
            self._store_groups(settings, domain.group_ids, factors[first, len(model.eigenvalues) :])
        return self

    def fit_transform(self, curves: Curves, y: object = None, **options: Any) -> FloatArray:
        """Fit the curves and return their scores.

        Parameters
        ----------
        curves : Curves
            The training curves: at least three, and some with two or more times.
        y : None
            Ignored; scikit-learn passes it.
        **options : dict
            Passed to :meth:`fit`.

        Returns
        -------
        ndarray of shape (curves, components)
            The conditional expectation of each score, given the curve's observations.
        """
        return self.fit(curves, y, **options).scores_.copy()

    @property
    def effects_(self) -> dict[str, Bands]:
        """Each term's effect curves on the grid, with simultaneous 95% bands."""
        from neurobasis.mfpca._inference.effects import effect_bands

        check_is_fitted(self)
        if self._formula is None:
            return {}
        return effect_bands(self, level=0.95, simultaneous=True)[1]

    def effect_bands(
        self, term: str | None = None, *, level: float = 0.95, simultaneous: bool = False
    ) -> Bands:
        """Return a term's effect curves with bands, which take the groups as independent units.

        Parameters
        ----------
        term : str, optional
            A term of the formula; needed if it has several.
        level : float, default 0.95
            The chance that a band covers the truth.
        simultaneous : bool, default False
            Cover all the times and channels of an effect at once.

        Returns
        -------
        Bands
            One function for each coefficient of the term, on the grid: the change for one unit of
            a covariate, or a factor's level minus its first.
        """
        from neurobasis.mfpca._inference.effects import choose_term, effect_bands

        term = choose_term(self, term)
        return effect_bands(self, level=level, simultaneous=simultaneous)[1][term]

    def mean_bands(self, *, level: float = 0.95, simultaneous: bool = False) -> Bands:
        """Return the mean curve with bands, which take the groups as independent units.

        Parameters
        ----------
        level : float, default 0.95
            The chance that the band covers the truth.
        simultaneous : bool, default False
            Cover all times and channels at once.

        Returns
        -------
        Bands
            One function on the grid. It is smoothed less than ``mean_``, so as to be unbiased.
        """
        from neurobasis.mfpca._inference.effects import effect_bands

        check_is_fitted(self)
        return effect_bands(self, level=level, simultaneous=simultaneous)[0]

    def test(
        self,
        term: str | None = None,
        *,
        n_permutations: int = 9999,
        random_state: RandomStateLike = 0,
    ) -> EffectTest:
        """Test whether a term has an effect at any time, in any channel.

        Whole groups, or without groups curves, are permuted or have their signs flipped, by
        :func:`neurobasis.core.inference.group_test`. Fewer than ten are rotated rather than
        permuted, which assumes that their mean curves are Gaussian.

        Parameters
        ----------
        term : str, optional
            A term of the formula; needed if it has several.
        n_permutations : int, default 9999
            The number of random draws.
        random_state : None, int or Generator, default 0
            Seeds the draws.

        Returns
        -------
        EffectTest
            Its ``p`` is that of the whole curve, and its ``table`` says where the effect lies.
        """
        from neurobasis.mfpca._inference.effects import choose_term, effect_test

        term = choose_term(self, term)
        return effect_test(self, term, self.effects_[term], n_permutations, random_state)

    def eigenfunction_bands(
        self,
        n_resamples: int = 200,
        *,
        level: float = 0.95,
        simultaneous: bool = False,
        random_state: RandomStateLike = 0,
    ) -> Bands:
        """Return bootstrap bands for the eigenfunctions, resampling groups or else curves.

        The basis, bandwidths and channel weights stay as fitted. Each resample's components
        are matched to the fitted ones in order and sign.

        Parameters
        ----------
        n_resamples : int, default 200
            The number of refits; at least 20.
        level : float, default 0.95
            The chance that a band covers the truth.
        simultaneous : bool, default False
            Cover all the times and channels of a component at once.
        random_state : None, int or Generator, default 0
            Seeds the resamples.

        Returns
        -------
        Bands
            One function for each component, on the grid.
        """
        from neurobasis.mfpca._inference.bands import bootstrap_bands

        check_is_fitted(self)
        return bootstrap_bands(
            self, n_resamples, level=level, simultaneous=simultaneous, random_state=random_state
        )

    def calibration(
        self, curves: Curves | None = None, *, cv: FoldsLike = None, level: float = 0.95
    ) -> Calibration:
        """Check the model's uncertainty on held-out curves, overall and by time.

        Parameters
        ----------
        curves : Curves, optional
            Curves that were not fitted. By default the training curves are held out in turn, and
            the model is fitted anew at its basis, or its bandwidths.
        cv : int, splitter or list of (train, test) pairs, optional
            The folds of the training curves; by default five. Not with `curves`.
        level : float, default 0.95
            The nominal coverage of the intervals that are checked.

        Returns
        -------
        Calibration
            The coverage and the standardised errors.
        """
        from neurobasis.mfpca._inference.calibration import calibrate_curves, calibrate_folds

        check_is_fitted(self)
        level = check_number("level", level, above=0, below=1)
        if curves is None:
            folds = curve_folds(self.curves_, self.cv if cv is None else cv, self.random_state)
            return calibrate_folds(self, folds, level)
        if cv is not None:
            raise ValueError("Give held-out curves or cv, not both.")
        return calibrate_curves(self, curves, level)

    def score_table(self) -> pd.DataFrame:
        """Tabulate the training curves' scores, as the command does in ``scores.tsv``.

        Returns
        -------
        pandas.DataFrame
            One row per curve: its labels, ``n_observations``, ``score_1``, ``score_2``, …
        """
        sizes = self._domain().training_sample().sizes
        scores = zip(self.get_feature_names_out(), self.scores_.T, strict=True)
        return labelled_table(self.curves_.ids, [("n_observations", sizes), *scores])

    def group_score_table(self) -> pd.DataFrame:
        """Tabulate the groups' scores of a fit with two levels, as in ``group_scores.tsv``.

        Returns
        -------
        pandas.DataFrame
            One row per ``group``: ``group_score_1``, ``group_score_2``, …
        """
        if self._domain().levels == 1:
            raise ValueError("Groups have scores only in a fit with levels=2.")
        scores = enumerate(self.group_scores_.T, start=1)
        return labelled_table(self.group_ids_, [(f"group_score_{k}", each) for k, each in scores])

    def component_table(self) -> pd.DataFrame:
        """Tabulate the mean and the eigenfunctions, as the command does in ``components.tsv``.

        Returns
        -------
        pandas.DataFrame
            One row per ``channel`` and ``time`` of the grid: ``mean``, ``component_1``, …,
            and with two levels ``group_component_1``, …
        """
        check_is_fitted(self)
        channel, node = np.indices(self.mean_.T.shape).reshape(2, -1)
        columns = {
            "channel": np.array(self.curves_.channels)[channel],
            "time": self.curves_.axis.display(self.grid_[node]),
            "mean": self.mean_[node, channel],
        }
        for k, function in enumerate(self.eigenfunctions_, start=1):
            columns[f"component_{k}"] = function[node, channel]
        for k, function in enumerate(getattr(self, "group_eigenfunctions_", ()), start=1):
            columns[f"group_component_{k}"] = function[node, channel]
        return pd.DataFrame(columns)

    def variance_table(self) -> pd.DataFrame:
        """Tabulate the components' variances, as the command does in ``variance.tsv``.

        Returns
        -------
        pandas.DataFrame
            One row per ``component``: its ``eigenvalue``, its ``share`` of the latent variance,
            and the ``cumulative_share``. With two levels, ``level`` is "group" or "curve", those
            shares are within the level, and ``total_share`` is of both levels together.
        """

        def table(eigenvalues: FloatArray, shares: FloatArray) -> pd.DataFrame:
            numbers = np.arange(1, len(shares) + 1)
            columns = {"component": numbers, "eigenvalue": eigenvalues, "share": shares}
            return pd.DataFrame(columns | {"cumulative_share": shares.cumsum()})

        levels = self._domain().levels
        curves = table(self.eigenvalues_, self.explained_variance_ratio_)
        if levels == 1:
            return curves
        groups = table(self.group_eigenvalues_, self.group_explained_variance_ratio_)
        groups["total_share"] = groups["share"] * self.group_variance_share_
        curves["total_share"] = curves["share"] * (1 - self.group_variance_share_)
        both = pd.concat({"group": groups, "curve": curves}, names=["level"])
        return both.reset_index("level").reset_index(drop=True)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the leading components in every channel.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.mfpca.plotting import plot_components

        check_is_fitted(self)
        return plot_components(self, ax=ax)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page, which includes a check of the intervals.

        Parameters
        ----------
        path : path-like
            The file to write.
        """
        from neurobasis.mfpca._report import Effects, fit_report

        check_is_fitted(self)
        fit_report(self, Effects.of(self)).save(path)

    def _store_likelihood(self, result: fitting.LikelihoodResult, screened: Screened) -> None:
        model, solution = result.model, result.fit.solution
        assert model.ranks is not None
        self.measurement_error_ = model.error
        self.rank_ = int(self.rank or max(model.ranks[0], 1))
        self.n_basis_ = model.basis.size
        self.selection_ = result.selection
        self.folds_: list[object] = []
        self.objective_ = np.array(solution.trace)
        self.n_iter_ = len(solution.trace)
        self.converged_ = solution.converged
        self.outliers_ = fitting.outlier_table(model, self.curves_, screened)
        self.outlying_curves_ = self.curves_.ids[result.fit.left_out]
        self._error_is_declared = self.measurement_error is not None

    def _store_groups(self, settings: Settings, ids: pd.Index, factors: FloatArray) -> None:
        model = self.model_.group_level()
        assert model.ranks is not None
        count = fitting.count_components(settings, model, model.ranks[1])
        total = float(model.eigenvalues.sum())
        self.group_ids_ = ids
        self.group_eigenvalues_ = model.eigenvalues[:count]
        self.group_eigenfunctions_ = model.eigenfunctions_at(self.grid_, count)
        self.group_explained_variance_ratio_ = self.group_eigenvalues_ / total
        self.group_scores_ = model.scores(factors, count)
        self.group_variance_share_ = total / (total + float(self.model_.eigenvalues.sum()))

    def _store_smoother(self, result: fitting.SmootherResult) -> None:
        self.measurement_error_ = result.error
        self.covariance_smoothed_ = result.fit.smoothed
        self.psd_repair_ = result.psd_repair
        self.mean_counts_ = result.fit.mean_counts
        self.pair_counts_ = result.fit.pair_counts
        self.added_noise_ = result.added_noise
        self._bandwidths = (result.settings.mean_bandwidth, result.settings.covariance_bandwidth)
        self._by_curve = result.settings.smoother.by_curve

    def _refit(self, sample: Sample) -> FactorModel:
        """Fit a fold or resample with this fit's choices and channel weights."""
        model, channels = self.model_, self.curves_.channels
        checks.check_variation(sample, channels)
        if self.method_ == "smoother":
            smoother = Smoother(self.grid_, channels, model.weights, self._by_curve, "project")
            smoothing = SmootherSettings(smoother, *self._bandwidths, model.error)
            return fit_smoother(sample, smoothing).model

        settings = LikelihoodSettings(
            grid=self.grid_,
            n_basis=self.n_basis_,
            rank=self.rank or max(self.n_components_, default_rank(sample)),
            error=model.error if self._error_is_declared else None,
            weights=model.weights,
        )
        return fit_likelihood(sample, settings).model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.allow_nan = True
        return tags


def fit_sparse_mfpca(
    curves: Curves, n_components: int | float | None = None, **settings: Any
) -> SparseMFPCA:
    """Fit components in one call.

    Parameters
    ----------
    curves : Curves
        The training curves: at least three, and some with two or more times.
    n_components : int or float, optional
        How many components to report, or their share of the variance. By default the method
        decides.
    **settings : dict
        Any other arguments of :class:`SparseMFPCA`.

    Returns
    -------
    SparseMFPCA
        ``SparseMFPCA(n_components, **settings).fit(curves)``.

    Examples
    --------
    >>> from neurobasis.mfpca import make_sparse_curves
    >>> curves = make_sparse_curves(60, random_state=0).curves
    >>> fit = fit_sparse_mfpca(
    ...     curves, 2, mean_bandwidth=0.3, covariance_bandwidth=0.2, measurement_error=0.003
    ... )
    >>> fit.eigenfunctions_.shape
    (2, 51, 2)
    """
    return SparseMFPCA(n_components, **settings).fit(curves)
