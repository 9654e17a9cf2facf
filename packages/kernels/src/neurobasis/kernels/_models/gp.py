"""The Gaussian-process shared-response model."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from neurobasis.core.archive import StoredState
from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.seeds import as_generator
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.kernels._families import Identity, Kernel
from neurobasis.kernels._families.priors import Prior
from neurobasis.kernels._families.response import Response, within
from neurobasis.kernels._families.series import Estimate
from neurobasis.kernels._inputs.latent import (
    anchor_rows,
    check_response_priors,
    check_solver,
    most_factors,
    require_plausible_scale,
    resolve_priors,
)
from neurobasis.kernels._inputs.streams import (
    Data,
    by_run,
    constant_features,
    domains,
    flatten,
    nest,
    nest_streams,
    observations_to_fit,
    require_one_unit,
    require_overlap,
    resolve_responses,
    search_spaces,
)
from neurobasis.kernels._math.latent.diagnostics import active_scales, baselines_differ
from neurobasis.kernels._math.latent.gp import (
    GPFit,
    GPSettings,
    fit_gp,
    rotated,
)
from neurobasis.kernels._math.latent.gp_solvers import (
    BandedPosterior,
    GPParameters,
    LatentPosterior,
)
from neurobasis.kernels._math.latent.groups import Pair, Streams
from neurobasis.kernels._math.latent.intervals import (
    Label,
    Uncertainty,
    group_profile,
    response_uncertainty,
)
from neurobasis.kernels._math.latent.slots import Slots
from neurobasis.kernels._math.latent.tuning import TUNING
from neurobasis.kernels._math.profiles import interval

from .latent import (
    SHARED_STATE,
    ByPair,
    ByStream,
    LatentModel,
    OneOrNested,
    Times,
    query,
    upgrade_shared,
)
from .summary import announce, parameter_table


def _add_coloured_noise(state: dict[str, Any]) -> None:
    """Version 1 had white noise, one baseline for all runs, and only standard errors."""
    upgrade_shared(state)
    state["noise_order"] = 0
    if "kernels_" in state:
        state["noise_autocorrelation_"] = {modality: np.zeros(0) for modality in state["kernels_"]}
        state["run_baselines_"] = False
        state["_own_errors"] = {}
        state["_profiles"] = {}


class SharedResponseGP(LatentModel):
    """A shared Matérn process that each modality sees through its response.

    Each feature is a baseline for each run, plus loadings times the filtered latents, plus
    autoregressive noise. The latents are integrated out, and the rest is set to its posterior
    mode. Every setting has a default that comes from the data, in whatever units they are.

    Parameters
    ----------
    n_factors : int, optional
        The number of latent time courses. By default the evidence chooses it, up to 10. The
        responses are estimated without any factors beyond those that the evidence supports.
    length_scale : float or Prior, optional
        The time scale of `Matern32`, or a prior with finite positive limits. By default it is
        learned, between half the shortest sampling interval and the longest run.
    responses : dict, optional
        A `Response` by modality. Other modalities have the `Identity` response.
    noise : Prior, optional
        On one noise *variance* for each participant and modality. By default every feature has
        its own variance, under a vague prior.
    noise_order : int, default 2
        The order of the noise's autoregression, which each modality has its own of. 0 is white.
    priors : dict, optional
        ``priors[modality][parameter]``: a `Prior`, which is cut to any bounds of the response.
        Other parameters are flat within their bounds, or within all that is plausible.
    loading_sd, offset_sd : float, optional
        Of normal priors about zero on loadings and baselines. By default both are vague.
    edges : {"extend", "drop"}, default "extend"
        Use every observation, or only those that `Response.valid` admits.
    solver : {"auto", "grouped", "banded", "spectral"}, default "auto"
        "grouped" is exact, and cubic in a run's number of distinct times. "banded" is linear,
        and refines itself until it agrees with the exact one. "auto" fits with the banded one,
        and conditions exactly on runs with up to 600 times × factors. "spectral" is "banded".
    spectral_rank, spectral_padding : int, float
        Without effect: the banded solver chooses its own resolution.
    factor_anchors : sequence of (participant, modality, feature), optional
        One for each factor. Their loadings are rotated to a lower triangle with a positive
        diagonal. By default one factor is anchored at the first feature, and several are
        ordered by size.
    max_iter : int, default 1000
        The most steps from each start.
    tol : float, default 1e-4
        The fit has converged when the gradient promises less than this gain in log posterior.
    random_state : int, Generator or None, default 0
        Seeds the start. The optimum hardly depends on it.
    progress : bool, default True
        Whether to show a progress bar, on a terminal or in a notebook.

    Attributes
    ----------
    kernels_ : dict
        By modality: the shared kernel, the group's under partial pooling, or None without pooling.
    standard_errors_, covariance_ : dict
        By modality: a dict that includes ``"peak_time"``, and a DataFrame. They are Laplace's at
        the highest peak, or for a group's mean, from the spread between participants. A parameter
        on a bound has NaN. Prefer the intervals of `summary`, which admit other peaks.
    n_factors_, log_evidence_ : int, dict
        The number of factors, and the log evidence for each number that was tried.
    noise_autocorrelation_ : dict
        By modality: the noise's partial autocorrelations, of which there are `noise_order`.
    run_baselines_ : bool
        Whether the runs' baselines differ. If so, a stream that is conditioned on is taken about
        its own mean, and predictions are about the mean baseline.
    lag_offset_ : float
        With no fixed lag only differences mean anything, and this mean was taken off all lags.
    length_scale_ : float
        The time scale, as given or as learned.
    latents_ : Estimate or dict
        As `infer_latent` returns them, for the training data.
    solver_, solver_error_ : str, float
        The solver used, and its error in standard deviations of the noise.
    active_bounds_ : dict
        ``"lower"`` or ``"upper"`` for each parameter that ended on a bound.
    objective_, objective_trace_, n_iter_, converged_
        The negative log posterior, its value after each step, their number, and the verdict.

    Examples
    --------
    >>> from neurobasis.kernels import Gaussian, make_multimodal_data
    >>> data = make_multimodal_data({"slow": Gaussian(1.5, 4.0)}, random_state=0)
    >>> gp = SharedResponseGP(responses={"slow": Response(Gaussian())}).fit(data)
    >>> gp.n_factors_, round(gp.kernels_["slow"].lag), gp.standard_errors_["slow"]["lag"] < 0.2
    (1, 4, True)
    """

    _stored_state = StoredState(
        fitted={
            **SHARED_STATE,
            "standard_errors_": dict,
            "covariance_": dict,
            "length_scale_": float,
            "latents_": Estimate | dict,
            "solver_": str,
            "solver_error_": float,
            "_offsets": "features",
            "_precisions": "features",  # the inverse of the noise variance
            "noise_autocorrelation_": dict,
            "run_baselines_": bool,
            "_own_errors": dict,  # by pair, for the responses that participants do not share
            "_profiles": dict,  # by modality, participant and parameter
        },
        upgrades=[_add_coloured_noise],
    )

    def __init__(
        self,
        n_factors: int | None = None,
        *,
        length_scale: float | Prior | None = None,
        responses: Mapping[Any, Response] | None = None,
        noise: Prior | None = None,
        noise_order: int = 2,
        priors: Mapping[Any, Mapping[str, Prior]] | None = None,
        loading_sd: float | None = None,
        offset_sd: float | None = None,
        edges: str = "extend",
        solver: str = "auto",
        spectral_rank: int = 256,
        spectral_padding: float = 30.0,
        factor_anchors: Sequence[tuple[Any, Any, int]] | None = None,
        max_iter: int = 1000,
        tol: float = 1e-4,
        random_state: RandomStateLike = 0,
        progress: bool = True,
    ) -> None:
        self.n_factors = n_factors
        self.length_scale = length_scale
        self.responses = responses
        self.noise = noise
        self.noise_order = noise_order
        self.priors = priors
        self.loading_sd = loading_sd
        self.offset_sd = offset_sd
        self.edges = edges
        self.solver = solver
        self.spectral_rank = spectral_rank
        self.spectral_padding = spectral_padding
        self.factor_anchors = factor_anchors
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.progress = progress

    def fit(self, data: Data, y: None = None) -> Self:
        """Find the posterior mode, and the uncertainty of the responses there.

        Parameters
        ----------
        data : dict
            As for `SharedResponseModel.fit`.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted model.
        """
        # Check the data, and the settings against them.
        streams = flatten(data)
        responses = resolve_responses(self.responses, streams)
        observations = observations_to_fit(streams, responses, self.edges)
        require_overlap(streams, responses)
        constant = constant_features(observations)
        anchors = anchor_rows(self.factor_anchors, observations.rows, self.n_factors)
        slots, settings = self._settings(responses, streams, observations.rows)
        require_plausible_scale(observations, settings.priors)
        length = settings.priors.length
        require_one_unit(streams, responses, length if isinstance(length, float) else 0.0)

        fit = fit_gp(observations, slots, settings)
        uncertainty = response_uncertainty(fit, settings.max_iter)

        # One factor gets its sign from the first feature by name, unless it has an anchor.
        best = fit.final
        if not anchors and best.point.W.shape[1] == 1:
            first = min(observations.rows, key=lambda pair: tuple(map(str, pair)))
            anchors = [observations.rows[first].start]
        loadings = rotated(best.point.W, anchors)
        self._record(observations, responses, slots, best.point.theta, loadings)
        self._record_descent(best.trace, converged=fit.converged)
        self._record_process(fit, exact=settings.exact)
        self._record_uncertainty(slots, best.point.theta, uncertainty)

        runs = by_run(streams)
        posteriors = {run: self._posterior(own) for run, own in runs.items()}
        self.latents_ = self._latents(runs, posteriors, None)
        self._explained, self._factor_shares = self._explain(observations, posteriors)

        self._record_search(fit, constant)
        if not uncertainty.peaked:
            message = "The posterior is not peaked at this fit, so there are no standard errors."
            warnings.warn(message, stacklevel=2)
        announce(self.converged_, self.active_bounds_)
        return self

    def _settings(
        self, responses: Mapping[Hashable, Response], streams: Streams, rows: dict[Pair, slice]
    ) -> tuple[Slots, GPSettings]:
        """Check the settings. The responses' slots come with them, as priors set the bounds."""
        given = check_response_priors(self.priors, responses)
        slots, priors = resolve_priors(
            search_spaces(responses, streams, given),
            rows,
            priors=given,
            noise=self.noise,
            length_scale=self.length_scale,
            loading_sd=self.loading_sd,
            offset_sd=self.offset_sd,
        )
        return slots, GPSettings(
            most_factors=most_factors(self.n_factors, rows),
            least_factors=self.n_factors or 1,
            priors=priors,
            noise_order=check_integer("noise_order", self.noise_order, minimum=0, maximum=8),
            own_latents=False,
            exact=check_solver(self.solver) == "grouped",
            responses_only=False,
            max_iter=check_integer("max_iter", self.max_iter, minimum=1),
            tol=check_number("tol", self.tol, above=0),
            random_state=self.random_state,
            progress=self.progress,
        )

    def _record_process(self, fit: GPFit, *, exact: bool) -> None:
        """Store the baselines, the noise, the length scale and what the solver did."""
        point = fit.final.point
        weights = point.term.offset_curvature + np.finfo(float).tiny
        self._offsets = fit.means + np.average(point.offsets, axis=0, weights=weights)
        self.run_baselines_ = baselines_differ(point)
        self._precisions = point.precisions
        self.noise_autocorrelation_ = dict(zip(self.kernels_, np.tanh(point.colour), strict=True))
        self.length_scale_ = point.length
        self._step = fit.step
        self.solver_ = "grouped" if exact else "banded"
        self.solver_error_ = fit.solver_error
        pairs = [f"{participant}.{modality}" for participant, modality in self._rows]
        self.active_bounds_ |= active_scales(point, pairs)

    def _record_uncertainty(self, slots: Slots, theta: FloatArray, found: Uncertainty) -> None:
        """Store the errors of every response, and of the group's mean under partial pooling."""
        self._profiles: dict[Label, FloatArray] = found.profiles
        self._own_errors: dict[Pair, dict[str, float]] = {}
        self.standard_errors_: dict[Hashable, dict[str, float]] = {}
        self.covariance_: dict[Hashable, pd.DataFrame] = {}
        for modality, own in slots.by_modality().items():
            space = own[0].space
            for slot in own:
                part = slot.part
                errors, covariance = space.errors(theta[part], found.covariance[part, part])
                self._own_errors[slot.participant, modality] = errors
            group = self.kernels_[modality]
            if group is None:
                continue

            # The mean of several participants is as uncertain as they differ.
            if len(own) > 1:
                thetas = np.array([theta[slot.part] for slot in own])
                between = np.atleast_2d(np.cov(thetas.T)) / len(own)
                errors, covariance = space.errors(thetas.mean(axis=0), between)
                for name, value in (group.parameters | {"peak_time": group.peak_time}).items():
                    if name in errors:
                        positive = name not in ("lag", "peak_time")
                        self._profiles[modality, None, name] = group_profile(
                            value, errors[name], len(own), positive=positive
                        )
            names = list(space.names)
            self.standard_errors_[modality] = errors
            self.covariance_[modality] = pd.DataFrame(covariance, index=names, columns=names)

    @property
    def offsets_(self) -> ByPair[FloatArray]:
        """``[participant][modality]``: the baselines' mean over runs, of shape (features,)."""
        return self._by_pair(self._offsets)

    @property
    def noise_(self) -> ByPair[FloatArray] | ByPair[float]:
        """``[participant][modality]``: each feature's noise variance, NaN for a constant one.

        Under a prior on `noise`, it is the one variance that those features share.
        """
        variances = 1 / np.where(self._precisions > 0, self._precisions, np.nan)
        if self.noise is None:
            return self._by_pair(variances)
        return nest_streams(
            {pair: float(np.fmax.reduce(variances[r])) for pair, r in self._rows.items()}
        )

    def infer_latent(self, data: Data, times: Times = None) -> OneOrNested[Estimate]:
        """Return the posterior means and variances of the latents, with the parameters frozen.

        Parameters
        ----------
        data : dict
            As for `fit`, with fitted participants and modalities.
        times : array-like or a dict of them by run, optional
            By default an even grid over each run.

        Returns
        -------
        Estimate or dict
            One column for each factor; by run if the data name runs.
        """
        runs = by_run(self._known(data))
        return self._latents(runs, {run: self._posterior(own) for run, own in runs.items()}, times)

    def _latents(
        self,
        runs: Mapping[Hashable, Streams],
        posteriors: Mapping[Hashable, LatentPosterior],
        times: Times,
    ) -> OneOrNested[Estimate]:
        results = {}
        for run, streams in runs.items():
            domain = domains(streams)[run]
            at = self._times(times, run, domain)
            valid = within(at, domain)
            moved = at - self.lag_offset_
            means, spread = query(posteriors[run], None, Identity(), moved, valid, variances=True)
            variances = None if spread is None else np.maximum(np.einsum("nkk->nk", spread), 0)
            results[run,] = Estimate(means, at, valid, variances)
        return nest(results)

    def sample_latent(
        self,
        data: Data,
        n_samples: int = 100,
        times: Times = None,
        random_state: RandomStateLike = None,
    ) -> OneOrNested[FloatArray]:
        """Draw whole time courses from the latents' posterior, with the parameters frozen.

        Unlike variances, draws carry the uncertainty of anything that spans several times, such
        as a mean over a scene or the time of a peak.

        Parameters
        ----------
        data : dict
            As for `fit`, with fitted participants and modalities.
        n_samples : int, default 100
            The number of draws.
        times : array-like or a dict of them by run, optional
            By default those of `infer_latent`.
        random_state : int, Generator or None, default None
            Seeds the draws.

        Returns
        -------
        ndarray of shape (n_samples, times, factors), or dict
            NaN outside the run; by run if the data name runs.
        """
        count = check_integer("n_samples", n_samples, minimum=1)
        rng = as_generator(random_state)
        results = {}
        for run, streams in by_run(self._known(data)).items():
            domain = domains(streams)[run]
            at = self._times(times, run, domain)
            valid = within(at, domain)
            draws = np.full((len(at), count, self.n_factors_), np.nan)
            distinct, index = np.unique(at[valid] - self.lag_offset_, return_inverse=True)
            if len(distinct):
                solver = self._posterior(streams, "banded").solver
                assert isinstance(solver, BandedPosterior)
                with single_threaded():
                    draws[valid] = solver.sample(Identity(), distinct, count, rng)[index]
            results[run,] = draws.swapaxes(0, 1)
        return nest(results)

    def predict(
        self,
        data: Data,
        targets: Any,
        source: str = "within",
        times: Times = None,
        *,
        noise: bool = False,
    ) -> ByStream[Estimate]:
        """Predict streams from the others. The targets' values in `data` never enter.

        Parameters
        ----------
        data : dict
            As for `fit`, with fitted participants and modalities.
        targets : modality, list or dict
            Modalities, ``(participant, modality)`` pairs, or modalities by participant.
        source : {"within", "across", "both"}, default "within"
            Use the target participant's other streams, other participants' streams, or all.
        times : array-like or a dict of them by run, optional
            By default the target's own times if it is in `data`, and else an even grid.
        noise : bool, default False
            Whether the variances are those of new observations rather than of the signal.

        Returns
        -------
        dict
            An `Estimate` with variances for each target, nested as `data`.
        """
        return self._predict(data, targets, source, times, noise=noise)

    def _posterior(self, streams: Streams, solver: str | None = None) -> LatentPosterior:
        parameters = GPParameters(
            kernels=self._kernels,
            loadings=self._loadings,
            precisions=self._precisions,
            offsets=None if self.run_baselines_ else self._offsets,
            autocorrelations=self.noise_autocorrelation_,
            length_scale=self.length_scale_,
        )
        solver = check_solver(solver or self.solver)
        posterior = LatentPosterior(self._admit(streams), parameters, solver, self._step)
        if posterior.error > TUNING.banded_error:
            warnings.warn(
                f"The banded solver's means are off by {posterior.error:.2g} standard deviations "
                "of the noise at its finest spacing. solver='grouped' is exact.",
                stacklevel=3,
            )
        return posterior

    def _observe(
        self, pair: Pair, means: FloatArray, spread: FloatArray | None, *, noise: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        rows = self._rows[pair]
        W = self._loadings[rows]
        values = self._offsets[rows] + means @ W.T
        if spread is None:
            return values, None
        outer = (W[:, :, None] * W[:, None]).reshape(len(W), -1)
        variance = np.maximum(spread.reshape(len(spread), -1) @ outer.T, 0)
        if noise:
            precisions = self._precisions[rows]
            variance += 1 / np.where(precisions > 0, precisions, np.inf)
        return values, variance

    def _table(
        self,
        modality: Hashable,
        owner: Hashable,
        kernel: Kernel,
        active: dict[str, str],
        level: float,
    ) -> pd.DataFrame:
        if owner is None:
            errors = self.standard_errors_[modality]
        else:
            errors = self._own_errors[owner, modality]
        free = self.responses_[modality].free_parameters
        table = parameter_table(kernel, free, errors, active, level)
        for row, name in enumerate(table["parameter"]):
            if (modality, owner, name) in self._profiles:
                profile = self._profiles[modality, owner, name]
                table.loc[row, ["lower", "upper"]] = interval(profile, ndtri((1 + level) / 2))
        return table
