"""What the two latent estimators share: their responses, held-out prediction and tables."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice
from neurobasis.core.typing import BoolArray, FloatArray, PathLike
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.response import Response, within
from neurobasis.kernels._families.series import Estimate, finite_vector
from neurobasis.kernels._inputs.streams import (
    Data,
    by_run,
    check_features,
    domains,
    flatten,
    nest_streams,
    observations_to_condition_on,
    reach_of,
    target_pairs,
)
from neurobasis.kernels._math.latent.gp import GPFit
from neurobasis.kernels._math.latent.groups import (
    Observations,
    Pair,
    Span,
    Stream,
    Streams,
)
from neurobasis.kernels._math.latent.slots import Slots, advanced
from neurobasis.kernels._math.latent.tuning import TUNING

from .summary import parameter_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Times: TypeAlias = ArrayLike | Mapping[Any, ArrayLike] | None
_T = TypeVar("_T")
#: Indexed as ``[participant][modality]``.
ByPair: TypeAlias = dict[Hashable, dict[Hashable, _T]]
#: Nested as the data were: below a participant come modalities, or runs if the data name them.
ByStream: TypeAlias = dict[Hashable, dict[Hashable, _T | Any]]
#: One result, or dicts of them where the data name runs or participants have their own.
OneOrNested: TypeAlias = _T | Any


#: What both models store once they are fitted.
SHARED_STATE: dict[str, str | type] = {
    "responses_": dict,
    "kernels_": dict,
    "lag_offset_": float,
    "active_bounds_": dict,
    "n_factors_": int,
    "log_evidence_": dict,
    "objective_": float,
    "objective_trace_": "steps",
    "n_iter_": int,
    "converged_": bool,
    "_loadings": "features factors",
    "_rows": dict,  # by pair: its rows of the loadings
    "_kernels": dict,  # by pair: its kernel, with the lag as it was fitted
    "_valid": dict,  # by stream: the mask of the times that were used
    "_seen": dict,  # by stream: the number of times that were seen
    "_step": float,  # the spacing of the latent's nodes
    "_explained": "features",  # the share of each feature's variance
    "_factor_shares": "features factors",  # the same for each factor alone
    "_cautions": list,  # what the fit warned of, beside bounds and convergence
}


def upgrade_shared(state: dict[str, Any]) -> None:
    """Give a fitted state of version 1 what both models have learned to store since."""
    if "kernels_" in state:
        state["n_factors_"] = state["_loadings"].shape[1]
        state["log_evidence_"] = {}
        state["_explained"] = None
        state["_factor_shares"] = None
        state["_cautions"] = []


class LatentModel(Saveable, BaseEstimator, ABC):  # type: ignore[misc]
    """Base of `SharedResponseModel` and `SharedResponseGP`."""

    n_factors: int | None
    n_factors_: int
    responses: Mapping[Any, Response] | None
    edges: str
    responses_: dict[Hashable, Response]
    kernels_: dict[Hashable, Kernel | None]
    active_bounds_: dict[str, str]
    _rows: dict[Pair, slice]
    _kernels: dict[Pair, Kernel]
    _loadings: FloatArray
    _step: float
    _explained: FloatArray | None
    _factor_shares: FloatArray | None

    @abstractmethod
    def _posterior(self, streams: Streams) -> Separable:
        """Condition on the streams of one run."""

    def _separable(self) -> bool:
        """Tell whether a posterior can leave a participant out."""
        return True

    @abstractmethod
    def _observe(
        self, pair: Pair, means: FloatArray, spread: FloatArray | None, *, noise: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        """Turn a filtered latent into a pair's features, with their variances."""

    def _record(
        self,
        observations: Observations,
        responses: Mapping[Hashable, Response],
        slots: Slots,
        theta: FloatArray,
        loadings: FloatArray,
    ) -> None:
        """Store what both models learn, with lags relative to their mean if none was fixed."""
        self.responses_ = dict(responses)
        self.lag_offset_ = slots.mean_lag(theta)
        self.active_bounds_ = slots.active(theta)

        # Only what is reported moves by the offset: `_kernels` keeps the lags that were fitted.
        kernels = slots.kernels(theta)
        self._kernels = {pair: kernels[slot] for pair, slot in slots.of.items()}
        self.kernels_ = {}
        for modality, own in slots.by_modality().items():
            space = own[0].space
            if space.names and space.response.pooling == "none":
                self.kernels_[modality] = None
            else:
                centre = np.mean([theta[slot.part] for slot in own], axis=0)
                self.kernels_[modality] = advanced(space.kernel(centre), self.lag_offset_)

        self._loadings = loadings
        self.n_factors_ = loadings.shape[1]
        self._rows = observations.rows
        self._valid: dict[tuple[Hashable, ...], BoolArray] = {}
        self._seen: dict[tuple[Hashable, ...], int] = {}
        self._record_valid(observations)

    def _record_descent(self, trace: FloatArray, *, converged: bool) -> None:
        self.objective_ = float(trace[-1])
        self.objective_trace_ = trace
        self.n_iter_ = len(trace) - 1
        self.converged_ = converged

    def _record_search(self, fit: GPFit | None, constant: Mapping[Pair, list[int]]) -> None:
        """Store the evidence for the number of factors, and warn of what should temper a fit."""
        self.log_evidence_ = {} if fit is None else fit.log_evidence
        self._cautions = []
        if constant:
            listed = "; ".join(f"{features} of {pair}" for pair, features in constant.items())
            self._cautions.append(f"Constant features tell nothing of the latent: {listed:.300}.")
        if self.n_factors is None and self.n_factors_ == TUNING.most_factors:
            self._cautions.append(
                f"The evidence was still rising at {self.n_factors_} factors, which is the most "
                "that it chooses. Set n_factors for more."
            )
        if fit is not None and fit.unrelated:
            self._cautions.append(
                f"{fit.unrelated!r:.200} may share no signal with the other modalities: chance "
                "explains their agreement, so the lag means nothing. Check that they share a clock."
            )
        elif fit is not None and len(fit.peaks) > 1:
            best, rival = (peak.point for peak in fit.peaks[:2])
            slots = best.problem.slots
            lags = [
                f"{slots[slot].label('lag')} = {rival.theta[at] - slots.mean_lag(rival.theta):.3g}"
                for slot, at in slots.lags.items()
            ]
            self._cautions.append(
                f"The data also allow {', '.join(lags):.200}: the log posterior has another peak "
                f"there, only {rival.value - best.value:.2g} lower."
            )
        if fit is not None and fit.solver_error > TUNING.harmful_error:
            self._cautions.append(
                f"A signal is too brisk or too nearly noiseless for nodes {fit.step:.2g} apart, "
                "and finer ones would take too long. The noise and the length scale absorb what "
                "the nodes miss. Average the fastest modality over longer intervals."
            )
        for caution in self._cautions:
            warnings.warn(caution, stacklevel=3)

    def _explain(
        self, observations: Observations, posteriors: Mapping[Hashable, Posterior]
    ) -> tuple[FloatArray, FloatArray]:
        """Return the share of each feature's variance within runs that is fitted, and by factor."""
        F = max(rows.stop for rows in observations.rows.values())
        total = np.zeros(F)
        left = np.zeros(F)
        alone = np.zeros((F, self.n_factors_))
        filtered: dict[Hashable, FloatArray] = {}
        for stream, series in observations.streams.items():
            kept = observations.valid[stream]
            if not kept.any():
                continue

            # Participants often share a latent, a kernel and times.
            kernel, times = self._kernels[stream.pair], series.times[kept]
            owner = None if self._separable() else stream.participant
            key = stream.run, owner, kernel, times.tobytes()
            if key not in filtered:
                posterior = posteriors[stream.run]
                filtered[key] = posterior.filtered(owner, kernel, times, variances=False)[0]

            # Compare the values with the fit, and with what each factor adds to it.
            means, seen = filtered[key], series.mask[kept]
            rows = observations.rows[stream.pair]
            fitted = self._observe(stream.pair, means, None, noise=False)[0]
            total[rows] += _squares_about_mean(series.values[kept], seen)
            left[rows] += _squares_about_mean(series.values[kept] - fitted, seen)
            units = np.eye(1 + self.n_factors_, self.n_factors_, -1)
            level, *moved = self._observe(stream.pair, units, None, noise=False)[0]
            alone[rows] += (moved - level).T ** 2 * np.outer(seen.sum(axis=0), means.var(axis=0))
        total[observations.moments[1] == 0] = np.nan
        total[total == 0] = np.nan
        return 1 - left / total, alone / total[:, None]

    def _record_valid(self, observations: Observations) -> None:
        for stream, series in observations.streams.items():
            self._valid[tuple(stream)] = observations.valid[stream]
            self._seen[tuple(stream)] = int(series.mask.any(axis=1).sum())

    def _by_pair(self, values: FloatArray) -> ByPair[FloatArray]:
        return nest_streams({pair: values[rows] for pair, rows in self._rows.items()})

    @property
    def loadings_(self) -> ByPair[FloatArray]:
        """``[participant][modality]``: an array of shape (features, n_factors)."""
        return self._by_pair(self._loadings)

    @property
    def explained_variance_(self) -> ByPair[FloatArray] | None:
        """``[participant][modality]``: the share of each feature's variance that was fitted.

        It counts variance within the training runs, and is NaN for a constant feature. A model
        that was stored without it has None.
        """
        return None if self._explained is None else self._by_pair(self._explained)

    @property
    def participant_kernels_(self) -> ByPair[Kernel]:
        """``[participant][modality]``: the kernel."""
        return nest_streams(
            {pair: advanced(k, self.lag_offset_) for pair, k in self._kernels.items()}
        )

    @property
    def valid_(self) -> ByStream[BoolArray]:
        """The mask of the times that were used, nested as the data were."""
        return nest_streams(self._valid)

    @property
    def retained_(self) -> float:
        """The share of the seen times that were used."""
        return sum(int(rows.sum()) for rows in self._valid.values()) / sum(self._seen.values())

    def _known(self, data: Data) -> Streams:
        """Check new data against the fitted pairs."""
        check_is_fitted(self, "kernels_")
        streams = self._streams(data)
        for stream, series in streams.items():
            if stream.pair not in self._rows:
                raise ValueError(f"{stream} is of a participant and modality that were not fitted.")
            check_features(stream, series, self._rows[stream.pair])
        return streams

    def _streams(self, data: Data) -> Streams:
        return flatten(data)

    def _admit(
        self, streams: Streams, spans: Mapping[Hashable, Span] | None = None
    ) -> Observations:
        """Prepare fitted streams to be conditioned on."""
        return observations_to_condition_on(
            streams, self.responses_, self.edges, self._rows, self._reach, spans
        )

    @property
    def _reach(self) -> Span:
        return reach_of(self.responses_, set(self._kernels.values()))

    def _times(self, times: Times, run: Hashable, domain: Span) -> FloatArray:
        """Return the times asked for in a run, which are by default the latent's nodes."""
        if isinstance(times, Mapping):
            if run not in times:
                raise ValueError(f"times has no entry for the run {run!r}.")
            times = times[run]
        if times is None:
            count = int((domain[1] - domain[0]) / self._step + 1e-9) + 1
            return domain[0] + self._step * np.arange(count, dtype=float)
        return finite_vector("times", times)

    def _predict(
        self, data: Data, targets: Any, source: str, times: Times, *, noise: bool
    ) -> ByStream[Estimate]:
        streams = self._known(data)
        check_choice("source", source, ["within", "across", "both"])
        pairs = target_pairs(targets, streams, source, self._rows)
        predictions = self._predictions(streams, pairs, source, times, noise=noise, variances=True)
        return nest_streams(dict(predictions))

    def _predictions(
        self,
        streams: Streams,
        pairs: list[Pair],
        source: str,
        times: Times,
        *,
        noise: bool,
        variances: bool,
    ) -> Iterator[tuple[Stream, Estimate]]:
        """Predict some pairs in every run, from the streams of the other pairs."""
        hidden = set(pairs)
        for run, own in by_run(streams).items():
            donors = _Donors(self, {s: x for s, x in own.items() if s.pair not in hidden}, source)
            for participant, modality in pairs:
                target = Stream(participant, run, modality)
                posterior, domain = donors.posterior(target)

                # Find the times, and those of them that are valid.
                if times is None and target in streams:
                    at = self._times(streams[target].times, run, domain)
                else:
                    at = self._times(times, run, domain)
                if self.edges == "drop":
                    valid = self.responses_[modality].valid(at, domain)
                else:
                    valid = within(at, domain)

                # Filter the latent by the target's response, and apply its loadings.
                kernel = self._kernels[target.pair]
                means, spread = query(
                    posterior, participant, kernel, at, valid, variances=variances
                )
                values, variance = self._observe(target.pair, means, spread, noise=noise)
                yield target, Estimate(values, at, valid, variance)

    def score(self, data: Data, y: None = None) -> float:
        """Return the R² with which each modality is predicted from the other modalities.

        That tests the responses, the loadings and the number of factors together. In a run with
        one modality, participants are predicted from other participants, in up to five folds.
        R² is averaged over a modality's features, and then over modalities.

        Parameters
        ----------
        data : dict
            As for `fit`, with fitted participants and modalities. Use runs that `fit` did not see.
        y : None
            Ignored.

        Returns
        -------
        float
            1 is perfect, and 0 is as good as each stream's own mean. Baselines do not count.
        """
        left = np.zeros(len(self._loadings))
        total = np.zeros(len(self._loadings))
        for own in by_run(self._known(data)).values():
            for fold in _held_out_folds([stream.pair for stream in own]):
                found = self._predictions(own, fold, "both", None, noise=False, variances=False)
                for stream, estimate in found:
                    series, rows = own[stream], self._rows[stream.pair]
                    seen = series.mask & estimate.valid[:, None]
                    total[rows] += _squares_about_mean(series.values, seen)
                    left[rows] += _squares_about_mean(series.values - estimate.values, seen)

        by_modality: dict[Hashable, list[float]] = {}
        for (_, modality), rows in self._rows.items():
            varying = total[rows] > 0
            if varying.any():
                r2 = 1 - left[rows][varying] / total[rows][varying]
                by_modality.setdefault(modality, []).extend(r2)
        if not by_modality:
            raise ValueError("score needs a run with two streams, to predict one from the other.")
        return float(np.mean([np.mean(r2) for r2 in by_modality.values()]))

    def _table(
        self,
        modality: Hashable,
        owner: Hashable,
        kernel: Kernel,
        active: dict[str, str],
        level: float,
    ) -> pd.DataFrame:
        """Tabulate the response of a participant, or with the owner None that of the group."""
        return parameter_table(kernel, self.responses_[modality].free_parameters, {}, active, level)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate every response's parameters and peak time, with intervals if there are any.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            ``modality``, ``participant``, ``parameter``, ``estimate``, ``standard_error``,
            ``lower``, ``upper`` and ``status``.
        """
        check_is_fitted(self, "kernels_")
        tables = []
        for modality, response in self.responses_.items():
            # The group's kernel has the owner None.
            free = response.free_parameters
            kernels: dict[Hashable, Kernel | None] = {None: self.kernels_[modality]}
            if free and response.pooling != "shared":
                for participant, own in self.participant_kernels_.items():
                    kernels[participant] = own.get(modality)

            for owner, kernel in kernels.items():
                if kernel is None:
                    continue
                stem = f"{modality}." if owner is None else f"{owner}.{modality}."
                bounded = [name for name in free if stem + name in self.active_bounds_]
                active = {name: self.active_bounds_[stem + name] for name in bounded}
                table = self._table(modality, owner, kernel, active, level)
                table.insert(0, "participant", "all" if owner is None else owner)
                table.insert(0, "modality", [modality] * len(table))
                tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the responses, with 95% bands or with each participant's own curve.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.latent import plot_model

        check_is_fitted(self, "kernels_")
        return plot_model(self, ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        from neurobasis.kernels._report.latent import model_report

        check_is_fitted(self, "kernels_")
        model_report(self).save(path)


class Posterior(Protocol):
    """The latents of one run, given some of its streams."""

    def filtered(
        self, owner: Hashable, kernel: Kernel, times: FloatArray, *, variances: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return a participant's latent behind a kernel, and any covariances, at sorted times."""


class Separable(Posterior, Protocol):
    """A posterior from which a participant's streams can be taken out again."""

    def without(self, observations: Observations) -> Posterior:
        """Return the posterior given the other streams."""


def query(
    posterior: Posterior,
    participant: Hashable,
    kernel: Kernel,
    times: FloatArray,
    valid: BoolArray,
    *,
    variances: bool,
) -> tuple[FloatArray, FloatArray | None]:
    """Evaluate a posterior at the valid times, in any order, and give the others NaN."""
    if not valid.any():
        raise ValueError(
            "None of the times asked for is valid: they lie outside the run, or within a "
            "response's reach of its ends with edges='drop'."
        )
    distinct, index = np.unique(times[valid], return_inverse=True)

    def expand(values: FloatArray) -> FloatArray:
        full = np.full((len(times), *values.shape[1:]), np.nan)
        full[valid] = values[index]
        return full

    means, spread = posterior.filtered(participant, kernel, distinct, variances=variances)
    return expand(means), None if spread is None else expand(spread)


def _squares_about_mean(values: FloatArray, seen: BoolArray) -> FloatArray:
    """Return each column's sum of squares about its mean, over the entries that were seen."""
    # Counting from a seen value first leaves a constant column exactly 0.
    first = values[seen.argmax(axis=0), np.arange(values.shape[1])]
    values = np.where(seen, values - first, 0)
    squares: FloatArray = np.einsum("tf,tf->f", values, values)
    squares -= values.sum(axis=0) ** 2 / np.maximum(seen.sum(axis=0), 1)
    return squares


def _held_out_folds(pairs: list[Pair]) -> list[list[Pair]]:
    """Split a run's pairs by modality, or if it has only one, into up to five folds."""
    modalities = list(dict.fromkeys(modality for _, modality in pairs))
    if len(modalities) > 1:
        return [[pair for pair in pairs if pair[1] == modality] for modality in modalities]
    count = min(len(pairs), 5)
    return [pairs[first::count] for first in range(count) if count > 1]


class _Donors:
    """The streams of one run from which targets are predicted, and the posteriors they give."""

    def __init__(self, model: LatentModel, streams: Streams, source: str) -> None:
        self.model = model
        self.streams = streams
        self.source = source
        self.by_participant: dict[Hashable, Streams] = {}
        for stream, series in streams.items():
            self.by_participant.setdefault(stream.participant, {})[stream] = series
        self._last: tuple[Hashable, Posterior, Span] | None = None

    @cached_property
    def _all(self) -> Separable:
        return self.model._posterior(self.streams)

    def posterior(self, target: Stream) -> tuple[Posterior, Span]:
        """Condition on a target's donors, and return the times that they span."""
        participant = target.participant
        if self._last is None or self._last[0] != participant:
            self._last = participant, *self._condition(target)
        return self._last[1:]

    def _condition(self, target: Stream) -> tuple[Posterior, Span]:
        own = self.by_participant.get(target.participant, {})
        chosen = self.streams
        if self.source == "within":
            chosen = own
        elif self.source == "across":
            chosen = {stream: x for stream, x in self.streams.items() if stream not in own}
        if not chosen:
            raise ValueError(
                f"No stream is left from which to predict {target} with source={self.source!r}. "
                "Choose another source, or fewer targets."
            )
        spans = domains(chosen)
        domain = spans[target.run]
        if len(chosen) == len(self.streams):
            return self._all, domain

        # Taking one participant out of the posterior of all is quicker than adding up the others.
        many = len(self.by_participant) > 2
        if self.source == "across" and many and self.model._separable() and spans == self._spans:
            left_out = self.model._admit(own, spans)
            if any(kept.any() for kept in left_out.valid.values()):
                return self._all.without(left_out), domain
        return self.model._posterior(chosen), domain

    @cached_property
    def _spans(self) -> dict[Hashable, Span]:
        return domains(self.streams)
