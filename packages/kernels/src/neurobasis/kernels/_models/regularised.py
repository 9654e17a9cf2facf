"""The regularised shared-response model."""

import copy
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.archive import StoredState
from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.kernels._families import Identity
from neurobasis.kernels._families.response import Response, within
from neurobasis.kernels._families.series import Estimate
from neurobasis.kernels._inputs.latent import (
    calibration_slots,
    check_modality_weights,
    most_factors,
)
from neurobasis.kernels._inputs.streams import (
    Data,
    by_run,
    constant_features,
    flatten,
    nest,
    observations_to_fit,
    reach_of,
    refuse_unknown,
    require_one_unit,
    require_overlap,
    resolve_responses,
    search_spaces,
)
from neurobasis.kernels._math.coordinates import Coordinates
from neurobasis.kernels._math.latent.gp import GPFit, GPSettings, fit_gp
from neurobasis.kernels._math.latent.groups import Observations, Pair, Streams
from neurobasis.kernels._math.latent.log_posterior import Priors
from neurobasis.kernels._math.latent.regularised import (
    Latents,
    RegularisedSettings,
    RunInference,
    calibrate_regularised,
    fit_regularised,
)
from neurobasis.kernels._math.latent.slots import Slots
from neurobasis.kernels._math.latent.tuning import TUNING

from .latent import SHARED_STATE, ByStream, LatentModel, OneOrNested, Times, query, upgrade_shared
from .summary import announce


class SharedResponseModel(LatentModel):
    """Latent time courses that modalities and participants share, each through its response.

    Every stream is standardised and modelled as H Z W′: a piecewise linear latent Z, filtered by
    the modality's response at the stream's own times, times its loadings W. The objective is the
    weighted mean squared error plus penalties on W, and on Z and its slope.

    The responses are estimated first, as `SharedResponseGP` does by default, with the latent
    integrated out and with no more factors than the evidence supports. The penalties and weights
    then shape the latents and loadings, but not the responses.

    Parameters
    ----------
    n_factors : int, optional
        The number of latent time courses. By default the evidence chooses it, up to 10.
    latent_dt : float, optional
        The spacing of the latent's nodes, in the unit of the time stamps. By default a sixth of
        the latent's time scale.
    responses : dict, optional
        A `Response` by modality. Other modalities have the `Identity` response.
    edges : {"extend", "drop"}, default "extend"
        Use every observation by extending the latent beyond the run, or only those that
        `Response.valid` admits.
    latent_pooling : {"shared", "population"}, default "shared"
        One latent per run, or one per participant and run, pulled towards their mean.
    latent_strength : float, default 1
        The weight of that pull.
    temporal_strength, latent_ridge, loading_ridge : float, default 1e-2, 1e-4 and 1e-3
        The weights of the latent's mean squared slope, of its mean square, and of the mean over
        participants and modalities of ‖W‖².
    loading_penalty_scaling : {"pair", "feature"}, default "pair"
        "feature" divides each ‖W‖² by its number of features.
    response_penalty_scaling : {"likelihood", "loss"}, default "likelihood"
        "likelihood" weighs a response's priors and pooling against the data as a likelihood
        would, so that a prior's standard deviation means what it says. "loss" adds them to the
        mean squared error as they are, where they outweigh any amount of data.
    modality_weights : dict, optional
        A relative weight for every modality; 0 leaves one out. Equal by default.
    gap_threshold : float, optional
        Intervals longer than this carry no weight. By default twice a stream's median interval.
    max_iter : int, default 1000
        The most steps from each start.
    tol : float, default 1e-8
        The fit has converged when the gradient promises less than this share of the objective.
    random_state : int, Generator or None, default 0
        Seeds the start. The optimum hardly depends on it.
    progress : bool, default True
        Whether to show a progress bar, on a terminal or in a notebook.

    Attributes
    ----------
    kernels_ : dict
        By modality: the shared kernel, the group's under partial pooling, or None without pooling.
    n_factors_, log_evidence_ : int, dict
        The number of factors, and the log evidence for each number that was tried.
    lag_offset_ : float
        With no fixed lag only differences mean anything, and this mean was taken off all lags.
    latents_ : Estimate or dict
        As `infer_latent` returns them, for the training data.
    active_bounds_ : dict
        ``"lower"`` or ``"upper"`` for each parameter that ended on a bound.
    objective_, objective_trace_, n_iter_, converged_
        The final objective, its value after each step, their number, and the verdict.

    Examples
    --------
    >>> from neurobasis.kernels import Gaussian, make_multimodal_data
    >>> data = make_multimodal_data({"slow": Gaussian(1.5, 4.0)}, noise=0.2, random_state=0)
    >>> srm = SharedResponseModel(responses={"slow": Response(Gaussian())}).fit(data)
    >>> srm.n_factors_, round(srm.kernels_["slow"].lag)
    (1, 4)
    """

    _stored_state = StoredState(
        fitted={
            **SHARED_STATE,
            "_standard": "moments features",  # each feature's mean and scale
            "_latents": dict,  # by run: the fields of its `Latents`
        },
        upgrades=[upgrade_shared],
    )

    def __init__(
        self,
        n_factors: int | None = None,
        *,
        latent_dt: float | None = None,
        responses: Mapping[Any, Response] | None = None,
        edges: str = "extend",
        latent_pooling: str = "shared",
        latent_strength: float = 1.0,
        temporal_strength: float = 1e-2,
        latent_ridge: float = 1e-4,
        loading_ridge: float = 1e-3,
        loading_penalty_scaling: str = "pair",
        response_penalty_scaling: str = "likelihood",
        modality_weights: Mapping[Any, float] | None = None,
        gap_threshold: float | None = None,
        max_iter: int = 1000,
        tol: float = 1e-8,
        random_state: RandomStateLike = 0,
        progress: bool = True,
    ) -> None:
        self.n_factors = n_factors
        self.latent_dt = latent_dt
        self.responses = responses
        self.edges = edges
        self.latent_pooling = latent_pooling
        self.latent_strength = latent_strength
        self.temporal_strength = temporal_strength
        self.latent_ridge = latent_ridge
        self.loading_ridge = loading_ridge
        self.loading_penalty_scaling = loading_penalty_scaling
        self.response_penalty_scaling = response_penalty_scaling
        self.modality_weights = modality_weights
        self.gap_threshold = gap_threshold
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.progress = progress

    def fit(self, data: Data, y: None = None) -> Self:
        """Fit loadings, responses and latents.

        Parameters
        ----------
        data : dict
            ``data[participant][modality]`` or ``data[participant][run][modality]`` is a
            `TimeSeries`. Equal run names mean the same stimulus and clock. Streams may be absent.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted model.
        """
        # Check the settings and the data, and leave out the modalities of weight 0.
        responses = resolve_responses(self.responses, flatten(data))
        settings = self._settings(responses)
        streams = self._streams(data)
        responses = {
            modality: response
            for modality, response in responses.items()
            if settings.modality_weights.get(modality, 1)
        }
        require_one_unit(streams, responses, self.latent_dt or 0.0)
        observations = observations_to_fit(streams, responses, self.edges)
        require_overlap(streams, responses)
        constant = constant_features(observations)
        searched = search_spaces(responses, streams)
        slots = Slots(observations.rows, {m: Coordinates(each) for m, each in searched.items()})

        # Estimate the responses, and what was left to the data, with the latent integrated out.
        theta = slots.start
        search = None
        if slots.size or self.n_factors is None or self.latent_dt is None:
            search = self._search(observations, slots, settings)
            point = search.peaks[0].point
            theta = point.theta
            settings = replace(
                settings,
                n_factors=self.n_factors or point.W.shape[1],
                latent_dt=self.latent_dt or point.length / TUNING.nodes_per_length,
            )

        # Fit the loadings and latents behind those responses.
        observations = replace(observations, reach=reach_of(responses, slots.kernels(theta)))
        fit = fit_regularised(observations, slots.frozen(theta), settings)

        self._record(observations, responses, slots, theta, fit.loadings)
        searched_out = search is None or search.converged
        self._record_descent(fit.trace, converged=fit.converged and searched_out)
        self._standard = fit.standard
        self._step = float(settings.latent_dt)
        self._latents: dict[Hashable, tuple[Any, ...]] = {
            run: tuple(latents) for run, latents in fit.latents.items()
        }
        self._explained, self._factor_shares = self._explain(observations, fit.latents)
        self._record_search(search, constant)
        announce(self.converged_, self.active_bounds_)
        return self

    def _search(
        self, observations: Observations, slots: Slots, settings: RegularisedSettings
    ) -> GPFit:
        """Fit the Gaussian-process model, with at most `n_factors`."""
        # Latents of their own can tell of responses only if each participant has two modalities.
        n_modalities = Counter(participant for participant, _ in observations.rows)
        own_latents = settings.latent_pooling == "population" and min(n_modalities.values()) > 1

        # The mean squared error of standardised data is about 2/n times their log likelihood.
        weight = 1.0
        if settings.response_penalty_scaling == "loss":
            weight = sum(series.mask.sum() for series in observations.streams.values()) / 2
        search = GPSettings(
            most_factors=most_factors(self.n_factors, observations.rows),
            least_factors=1,
            priors=Priors(penalty_weight=weight),
            noise_order=TUNING.noise_order,
            own_latents=own_latents,
            exact=False,
            responses_only=True,
            max_iter=settings.max_iter,
            tol=TUNING.response_gain,
            random_state=settings.random_state,
            progress=settings.progress,
        )
        return fit_gp(observations, slots, search)

    def _settings(self, modalities: Collection[Hashable] | None = None) -> RegularisedSettings:
        """Check the settings, and that any weights are those of the `modalities`.

        The size of the latent is the fitted one. In `fit`, a 1 stands for one yet to be chosen.
        """
        n_factors, step = self.n_factors, self.latent_dt
        if modalities is None:
            n_factors, step = self.n_factors_, self._step
        gap = self.gap_threshold
        if gap is not None:
            gap = check_number("gap_threshold", gap, above=0)
        return RegularisedSettings(
            n_factors=check_integer("n_factors", 1 if n_factors is None else n_factors, minimum=1),
            latent_dt=check_number("latent_dt", 1 if step is None else step, above=0),
            edges=self.edges,
            latent_pooling=check_choice(
                "latent_pooling", self.latent_pooling, ["shared", "population"]
            ),
            latent_strength=check_number("latent_strength", self.latent_strength, minimum=0),
            temporal_strength=check_number("temporal_strength", self.temporal_strength, minimum=0),
            latent_ridge=check_number("latent_ridge", self.latent_ridge, above=0),
            loading_ridge=check_number("loading_ridge", self.loading_ridge, above=0),
            loading_penalty_scaling=check_choice(
                "loading_penalty_scaling", self.loading_penalty_scaling, ["pair", "feature"]
            ),
            response_penalty_scaling=check_choice(
                "response_penalty_scaling", self.response_penalty_scaling, ["likelihood", "loss"]
            ),
            modality_weights=check_modality_weights(self.modality_weights, modalities),
            gap_threshold=gap,
            max_iter=check_integer("max_iter", self.max_iter, minimum=1),
            tol=check_number("tol", self.tol, above=0),
            random_state=self.random_state,
            progress=self.progress,
        )

    @property
    def latents_(self) -> OneOrNested[Estimate]:
        """The training data's latents, as `infer_latent` returns them."""
        return self._estimates({run: Latents(*each) for run, each in self._latents.items()}, None)

    def infer_latent(self, data: Data, times: Times = None) -> OneOrNested[Estimate]:
        """Infer the latents of new data, with loadings, responses and standardisation frozen.

        Parameters
        ----------
        data : dict
            As for `fit`, with fitted participants and modalities.
        times : array-like or a dict of them by run, optional
            By default the nodes within each run.

        Returns
        -------
        Estimate or dict
            ``[participant][run]``, without the participant if the latent is shared and without
            the run if the data name none.
        """
        runs = by_run(self._known(data))
        return self._estimates({run: self._infer(own) for run, own in runs.items()}, times)

    def predict(
        self, data: Data, targets: Any, source: str = "within", times: Times = None
    ) -> ByStream[Estimate]:
        """Predict streams from the others. The targets' values in `data` never enter.

        The loadings were fitted to the targets, so judge predictions on a run that neither `fit`
        nor `calibrate` saw.

        Parameters
        ----------
        data : dict
            As for `fit`, with fitted participants and modalities.
        targets : modality, list or dict
            Modalities, ``(participant, modality)`` pairs, or modalities by participant.
        source : {"within", "across", "both"}, default "within"
            Use the target participant's other streams, other participants' streams, or all.
        times : array-like or a dict of them by run, optional
            By default the target's own times if it is in `data`, and else the latent's nodes.

        Returns
        -------
        dict
            An `Estimate` in the original units for each target, nested as `data`.
        """
        return self._predict(data, targets, source, times, noise=False)

    def calibrate(self, data: Data, reference: str = "data") -> Self:
        """Return a model that also knows the new participants or modalities in `data`.

        The latents are frozen, and no existing parameter changes. A newcomer keeps a shared
        response, and under partial pooling is pulled towards the group's. A new modality has the
        `Identity` response.

        Parameters
        ----------
        data : dict
            As for `fit`.
        reference : {"data", "training"}, default "data"
            Infer the latents from the fitted streams in `data`, or use those of the training
            runs of the same names.

        Returns
        -------
        SharedResponseModel
            A copy with the newcomers added. This model is left as it is.
        """
        check_is_fitted(self, "kernels_")
        streams = self._streams(data)
        new = {
            stream: series for stream, series in streams.items() if stream.pair not in self._rows
        }
        if not new:
            raise ValueError("data holds no new participant or modality to calibrate.")
        runs = list(by_run(new))
        latents = self._reference_latents(streams, runs, reference)
        responses = {stream.modality: Response(Identity()) for stream in new} | self.responses_
        spans = {run: each.domain for run, each in latents.items()}
        observations = observations_to_fit(new, responses, self.edges, spans)
        slots, centres = calibration_slots(
            observations.rows, search_spaces(responses, new), self.kernels_, self.lag_offset_
        )

        fit = calibrate_regularised(observations, slots, latents, centres, self._settings())

        # Append the newcomers to a copy of this model.
        model = copy.deepcopy(self)
        model._loadings = np.vstack([self._loadings, fit.loadings])
        model._standard = np.hstack([self._standard, fit.standard])
        n_known = len(self._loadings)
        kernels = slots.kernels(fit.theta)
        for pair, rows in observations.rows.items():
            model._rows[pair] = slice(rows.start + n_known, rows.stop + n_known)
            model._kernels[pair] = kernels[slots.of[pair]]
        model.kernels_ = dict.fromkeys(responses, Identity()) | self.kernels_
        model.responses_ = responses
        if self._explained is not None and self._factor_shares is not None:
            explained, shares = model._explain(observations, fit.latents)
            model._explained = np.concatenate([self._explained, explained])
            model._factor_shares = np.vstack([self._factor_shares, shares])
        active = slots.active(fit.theta)
        model.active_bounds_ |= active
        model.converged_ &= fit.converged
        # Streams with and without named runs cannot be nested together.
        if (runs[0] is None) == (None in self._latents):
            model._record_valid(observations)
        announce(fit.converged, active)
        return model

    def _reference_latents(
        self, streams: Streams, runs: list[Hashable], reference: str
    ) -> dict[Hashable, Latents]:
        """Return the latents against which the newcomers in these runs are calibrated."""
        if check_choice("reference", reference, ["data", "training"]) == "training":
            refuse_unknown("data", runs, self._latents)
            return {run: Latents(*self._latents[run]) for run in runs}
        fitted = {stream: series for stream, series in streams.items() if stream.pair in self._rows}
        donors = by_run(fitted)
        if any(run not in donors for run in runs):
            raise ValueError(
                "Each run needs a fitted stream from which to infer its latent. Add one to "
                "data, or use reference='training'."
            )
        return {run: self._infer(self._known(nest(donors[run]))) for run in runs}

    def _streams(self, data: Data) -> Streams:
        weights = self.modality_weights or {}
        return {s: series for s, series in flatten(data).items() if weights.get(s.modality, 1)}

    def _infer(self, streams: Streams) -> Latents:
        return self._posterior(streams).latents

    def _estimates(
        self, latents: Mapping[Hashable, Latents], times: Times
    ) -> OneOrNested[Estimate]:
        results = {}
        for run, each in latents.items():
            at = self._times(times, run, each.domain)
            # The fitted latent is on the clock of the fitted lags, and not of the reported ones.
            moved = at - self.lag_offset_
            valid = within(at, each.domain) & within(moved, tuple(each.grid.times[[0, -1]]))
            for owner in each.owners:
                values = query(each, owner, Identity(), moved, valid, variances=False)[0]
                results[owner, run] = Estimate(values, at, valid)
        return nest(results)

    def _posterior(self, streams: Streams) -> RunInference:
        observations = self._admit(streams)
        settings = self._settings()
        return RunInference(observations, self._kernels, self._loadings, self._standard, settings)

    def _separable(self) -> bool:
        return self.latent_pooling == "shared"

    def _observe(
        self, pair: Pair, means: FloatArray, spread: FloatArray | None, *, noise: bool
    ) -> tuple[FloatArray, None]:
        centre, scale = self._standard[:, self._rows[pair]]
        return centre + scale * (means @ self._loadings[self._rows[pair]].T), None
