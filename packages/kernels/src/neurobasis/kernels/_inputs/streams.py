"""Nested recordings, checked and listed as streams."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from neurobasis.core.checks import check_choice
from neurobasis.core.typing import BoolArray
from neurobasis.kernels._families import Identity, Kernel, SampledKernel
from neurobasis.kernels._families.priors import Prior
from neurobasis.kernels._families.response import Response, check_response, refuse_envelope, within
from neurobasis.kernels._families.series import TimeSeries, check_series
from neurobasis.kernels._math.latent.groups import (
    Observations,
    Pair,
    Span,
    Stream,
    Streams,
)

#: participant → modality → TimeSeries, or participant → run → modality → TimeSeries.
Data: TypeAlias = Mapping[Any, Mapping[Any, Any]]


def flatten(data: Data) -> Streams:
    """Check nested recordings and list their streams. None stands for an absent one."""

    def items(name: str, level: Any) -> Iterator[tuple[Any, Any]]:
        if not isinstance(level, Mapping):
            raise TypeError(
                f"{name} must be a dict, as in data[participant][modality] = TimeSeries(values, "
                f"times), or with a run before the modality; found {type(level).__name__}."
            )
        return ((key, value) for key, value in level.items() if value is not None)

    streams: Streams = {}
    for participant, level in items("data", data):
        for key, value in items(f"data[{participant!r}]", level):
            nested = isinstance(value, Mapping)
            for modality, series in items("", value) if nested else [(key, value)]:
                stream = Stream(participant, key if nested else None, modality)
                streams[stream] = check_series(str(stream), series)
    if not streams:
        raise ValueError("data holds no TimeSeries.")
    if len({stream.run is None for stream in streams}) > 1:
        raise ValueError("data names runs for some streams and not for others. Name them for all.")
    return streams


def resolve_responses(
    given: Mapping[Hashable, Response] | None, streams: Streams
) -> dict[Hashable, Response]:
    """Give every modality its response, which is `Identity` unless one is given."""
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"responses must be a dict by modality; found {given!r:.60}.")
    modalities = list(dict.fromkeys(stream.modality for stream in streams))
    refuse_unknown("responses", given, modalities)
    default = Response(Identity())
    responses = {
        modality: check_response(f"responses[{modality!r}]", given.get(modality, default))
        for modality in modalities
    }
    for modality, response in responses.items():
        if isinstance(response.kernel, SampledKernel) and response.estimate:
            raise ValueError(
                f"responses[{modality!r}] asks to estimate a SampledKernel, which only "
                "fit_response can. Pass estimate=False to hold the curve, or choose a family."
            )
    return responses


def search_spaces(
    responses: Mapping[Hashable, Response],
    streams: Streams,
    priors: Mapping[Hashable, Mapping[str, Prior]] | None = None,
) -> dict[Hashable, Response]:
    """Give each response the bounds of all that is plausible in its streams and under `priors`."""
    widened = dict(responses)
    for modality, response in responses.items():
        own = [s.times for stream, s in streams.items() if stream.modality == modality]
        own = [times for times in own if len(times) > 1]
        if own and response.free_parameters:
            interval = float(np.median(np.concatenate([np.diff(times) for times in own])))
            duration = max(float(np.ptp(times)) for times in own)
            widened[modality] = response.plausible(interval, duration, (priors or {}).get(modality))
    return widened


def constant_features(observations: Observations) -> dict[Pair, list[int]]:
    """List the features that never change. Refuse a modality that has no others."""
    rows = observations.rows
    varying = observations.moments[1] > 0
    informative = {modality for (_, modality), part in rows.items() if varying[part].any()}
    for _, modality in rows:
        if modality not in informative:
            raise ValueError(f"Every feature of {modality!r} is constant. Leave it out.")
    constant = {pair: np.flatnonzero(~varying[part]).tolist() for pair, part in rows.items()}
    return {pair: features for pair, features in constant.items() if features}


def observations_to_fit(
    streams: Streams,
    responses: Mapping[Hashable, Response],
    edges: str,
    spans: Mapping[Hashable, Span] | None = None,
) -> Observations:
    """Admit streams whose loadings are to be fitted. By default they set the runs' `spans`."""
    spans = domains(streams) if spans is None else spans
    valid = _valid_rows(streams, responses, spans, edges)
    _require_rows(valid, responses, spans)
    return Observations(streams, valid, _feature_rows(streams), spans, reach_of(responses))


def observations_to_condition_on(
    streams: Streams,
    responses: Mapping[Hashable, Response],
    edges: str,
    rows: dict[Pair, slice],
    reach: Span,
    spans: Mapping[Hashable, Span] | None = None,
) -> Observations:
    """Admit new streams of fitted pairs, of which one with valid times is enough.

    With `spans`, they are a part of those runs, and need no valid time.
    """
    whole_runs = spans is None
    spans = domains(streams) if spans is None else spans
    valid = _valid_rows(streams, responses, spans, edges)
    if whole_runs and not any(kept.any() for kept in valid.values()):
        _require_rows(valid, responses, spans)
    return Observations(streams, valid, rows, spans, reach)


def nest_streams(flat: Mapping[Any, Any]) -> dict[Hashable, Any]:
    """Turn a dict by paths into nested dicts, leaving out the levels that are None."""
    root: dict[Hashable, Any] = {}
    for path, value in flat.items():
        *parents, last = (key for key in path if key is not None)
        level = root
        for key in parents:
            level = level.setdefault(key, {})
        level[last] = value
    return root


def nest(flat: Mapping[Any, Any]) -> Any:
    """Nest likewise, but return the one value itself if all levels of its path are None."""
    return nest_streams({("all", *path): value for path, value in flat.items()}).get("all", {})


def domains(streams: Streams) -> dict[Hashable, tuple[float, float]]:
    """Return each run's first and last seen time."""
    found: dict[Hashable, tuple[float, float]] = {}
    for stream, series in streams.items():
        ends = (*series.domain, *found.get(stream.run, ()))
        found[stream.run] = min(ends), max(ends)
    if any(a == b for a, b in found.values()):
        raise ValueError("A run is seen at one time only; it needs at least two.")
    return found


def _feature_rows(streams: Streams) -> dict[Pair, slice]:
    """Give each pair its rows of the loadings, and check its number of features."""
    rows: dict[Pair, slice] = {}
    total = 0
    for stream, series in streams.items():
        if stream.pair not in rows:
            rows[stream.pair] = slice(total, total + series.values.shape[1])
            total = rows[stream.pair].stop
        check_features(stream, series, rows[stream.pair])
    return rows


def check_features(stream: Stream, series: TimeSeries, rows: slice) -> None:
    """Refuse a stream whose features are not those of its pair."""
    if series.values.shape[1] != rows.stop - rows.start:
        raise ValueError(
            f"{stream} has {series.values.shape[1]} features, but that participant and modality "
            f"have {rows.stop - rows.start} elsewhere. Mask missing features; do not drop them."
        )


def _valid_rows(
    streams: Streams,
    responses: Mapping[Hashable, Response],
    spans: Mapping[Hashable, tuple[float, float]],
    edges: str,
) -> dict[Stream, BoolArray]:
    """Mark the times that count."""
    check_choice("edges", edges, ["extend", "drop"])
    valid = {}
    for stream, series in streams.items():
        envelope = responses[stream.modality].support_envelope() if edges == "drop" else (0.0, 0.0)
        valid[stream] = series.mask.any(axis=1) & within(series.times, spans[stream.run], envelope)
    return valid


def _require_rows(
    valid: dict[Stream, BoolArray],
    responses: Mapping[Hashable, Response],
    spans: Mapping[Hashable, tuple[float, float]],
) -> None:
    """Refuse a pair or a run of which nothing is left."""
    pairs = {stream.pair for stream, rows in valid.items() if rows.any()}
    runs = {stream.run for stream, rows in valid.items() if rows.any()}
    for stream in valid:
        if stream.pair not in pairs or stream.run not in runs:
            refuse_envelope(str(stream), responses[stream.modality], spans[stream.run])


def require_overlap(streams: Streams, responses: Mapping[Hashable, Response]) -> None:
    """Refuse to estimate the lag of a modality that shares no time with any other."""
    reached: dict[Hashable, list[tuple[Hashable, float, float]]] = {}
    for stream, series in streams.items():
        a, b = series.domain
        low, high = responses[stream.modality].support_envelope()
        reached.setdefault(stream.run, []).append((stream.modality, a - high, b - low))
    linked = {
        modality
        for own in map(set, reached.values())
        for modality, a, b in own
        if any(other != modality and a <= d and c <= b for other, c, d in own)
    }
    for modality, response in responses.items():
        if len(responses) > 1 and "lag" in response.free_parameters and modality not in linked:
            raise ValueError(
                f"{modality!r} shares no time with another modality in any run, so its lag cannot "
                "be estimated. Check that the streams of a run use one clock."
            )


def require_one_unit(
    streams: Streams, responses: Mapping[Hashable, Response], scale: float
) -> None:
    """Refuse to estimate a response from time stamps that must be in milliseconds.

    `scale` is the time over which the model lets the latent change, or 0 if that is learned.
    """
    spans: dict[Hashable, float] = {}
    starts: dict[Hashable, float] = {}
    intervals: dict[Hashable, float] = {}
    for (_, _, modality), series in streams.items():
        if len(series.times) > 1:
            spans[modality] = max(spans.get(modality, 0), float(np.ptp(series.times)))
            starts[modality] = min(starts.get(modality, np.inf), series.times[0])
            interval = float(np.median(np.diff(series.times)))
            intervals[modality] = min(intervals.get(modality, np.inf), interval)

    # One modality may be in milliseconds, beside others in seconds.
    free = [modality for modality in spans if responses[modality].free_parameters]
    for long, short in itertools.permutations(spans, 2):
        aligned = abs(starts[long] / 1000 - starts[short]) < spans[short]
        if aligned and 500 < spans[long] / spans[short] < 2000 and (long in free or short in free):
            raise ValueError(
                f"{long!r} spans {spans[long]:g} and {short!r} only {spans[short]:g}, so one seems "
                "to be in milliseconds and the other in seconds. Give all times in one unit."
            )

    # Or all may be, beside responses in seconds.
    for modality in free:
        reach = np.ptp(responses[modality].support_envelope())
        unresolved = intervals[modality] > 2 * reach and min(intervals.values()) > 2 * scale
        # Stamps in milliseconds would still have to cover a whole response.
        if unresolved and spans[modality] > 1000 * reach:
            raise ValueError(
                f"The samples of {modality!r} are {intervals[modality]:g} apart, but its response "
                f"spans {reach:.3g}, which no stream resolves. If the time stamps are in "
                "milliseconds, divide them by 1000. If not, give a longer latent_dt or "
                "length_scale."
            )


def by_run(streams: Streams) -> dict[Hashable, Streams]:
    """Split streams by their run."""
    runs: dict[Hashable, Streams] = {}
    for stream, series in streams.items():
        runs.setdefault(stream.run, {})[stream] = series
    return runs


def reach_of(responses: Mapping[Hashable, Response], kernels: Iterable[Kernel] = ()) -> Span:
    """Return the lags that any of the responses or fitted kernels can reach, lag 0 among them."""
    spans = [response.support_envelope() for response in responses.values()]
    spans += [kernel.support for kernel in kernels]
    return min(0.0, *(low for low, _ in spans)), max(0.0, *(high for _, high in spans))


def refuse_unknown(name: str, given: Iterable[Any], known: Iterable[Any]) -> None:
    """Refuse a key that matches nothing, which is most often a misspelling."""
    known = list(known)
    for key in given:
        if key not in known:
            raise ValueError(f"{name} names {key!r}, which is not among {known!r:.200}.")


def target_pairs(
    targets: Any, streams: Streams, source: str, fitted: Collection[Pair]
) -> list[Pair]:
    """Turn the `targets` of a prediction into distinct pairs, all of which were `fitted`."""
    modalities = list(dict.fromkeys(modality for _, modality in fitted))
    present = {stream.participant for stream in streams}
    pairs: list[Pair] = []
    if isinstance(targets, Mapping):
        for participant, own in targets.items():
            pairs += [(participant, modality) for modality in _listed(own)]
    else:
        for target in _listed(targets):
            if isinstance(target, tuple) and target not in modalities:
                pairs.append(target)
                continue
            # A modality stands for every participant who has it, and can be predicted.
            refuse_unknown("targets", [target], modalities)
            own = [pair for pair in fitted if pair[1] == target]
            pairs += [pair for pair in own if source != "within" or pair[0] in present]
    refuse_unknown("targets", pairs, fitted)
    if not pairs:
        raise ValueError("targets names no fitted modality of the participants in data.")
    return list(dict.fromkeys(pairs))


def _listed(items: Any) -> list[Any]:
    if isinstance(items, Iterable) and not isinstance(items, str):
        return list(items)
    return [items]
