"""The settings of the latent models, checked against their data."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.typing import FloatArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.priors import Prior
from neurobasis.kernels._families.response import Response
from neurobasis.kernels._math.coordinates import Coordinates
from neurobasis.kernels._math.latent.groups import Observations, Pair
from neurobasis.kernels._math.latent.log_posterior import Priors
from neurobasis.kernels._math.latent.slots import Slots, advanced
from neurobasis.kernels._math.latent.tuning import TUNING

from .streams import refuse_unknown


def check_solver(solver: str) -> str:
    """Return the solver that a name selects."""
    name = check_choice("solver", solver, ["auto", "grouped", "banded", "spectral"])
    return "banded" if name == "spectral" else name


def most_factors(n_factors: int | None, rows: dict[Pair, slice]) -> int:
    """Return the number of factors that was given, or the most that the evidence may choose."""
    if n_factors is not None:
        return check_integer("n_factors", n_factors, minimum=1)
    n_features = sum(part.stop - part.start for part in rows.values())
    return min(TUNING.most_factors, max(n_features - 1, 1))


def check_response_priors(
    priors: Mapping[Hashable, Mapping[str, Prior]] | None, responses: Mapping[Hashable, Response]
) -> Mapping[Hashable, Mapping[str, Prior]]:
    """Check that each prior belongs to a free parameter, and has mass within any bounds."""
    given = {} if priors is None else priors
    if not isinstance(given, Mapping) or not all(isinstance(v, Mapping) for v in given.values()):
        raise TypeError(f"priors must be {{modality: {{parameter: Prior}}}}; found {given!r:.80}.")
    refuse_unknown("priors", given, responses)
    for modality, own in given.items():
        response = responses[modality]
        free = response.free_parameters
        for name, prior in own.items():
            if name not in free or not isinstance(prior, Prior):
                raise ValueError(
                    f"priors[{modality!r}] may hold one Prior for each free parameter, "
                    f"{list(free)}; found {dict(own)!r:.200}."
                )
            low, high = response.bounds.get(name, (-math.inf, math.inf))
            if not max(prior.lower, low) < min(prior.upper, high):
                raise ValueError(
                    f"priors[{modality!r}][{name!r}] has no mass within the bounds {low, high} of "
                    f"responses[{modality!r}]. Widen them."
                )
    return given


def resolve_priors(
    responses: Mapping[Hashable, Response],
    rows: dict[Pair, slice],
    *,
    priors: Mapping[Hashable, Mapping[str, Prior]],
    noise: Prior | None,
    length_scale: float | Prior | None,
    loading_sd: float | None,
    offset_sd: float | None,
) -> tuple[Slots, Priors]:
    """Check the priors, and cut each response's priors and bounds to one another."""
    if not isinstance(noise, Prior | None):
        raise TypeError(
            "noise must be None or a Prior on the noise variance, such as "
            f"Prior.lognormal(-1.4, 1.0); found {noise!r}."
        )
    if not isinstance(length_scale, Prior):
        length_scale = _positive_or_none("length_scale", length_scale)
    elif not 0 < length_scale.lower < length_scale.upper < math.inf:
        raise ValueError(
            f"A prior on length_scale needs finite positive limits; found {length_scale}."
        )

    spaces, truncated = {}, {}
    for modality, response in responses.items():
        given = priors.get(modality, {})
        own = {name: prior.truncated(*response.bounds[name]) for name, prior in given.items()}
        bounds = {name: (prior.lower, prior.upper) for name, prior in own.items()}
        truncated[modality] = own
        spaces[modality] = Coordinates(response, bounds)
    slots = Slots(rows, spaces)
    by_position = {
        slot.part.start + slot.space.names.index(name): prior
        for slot in slots
        for name, prior in truncated[slot.modality].items()
    }
    return slots, Priors(
        loading_sd=_positive_or_none("loading_sd", loading_sd),
        offset_sd=_positive_or_none("offset_sd", offset_sd),
        noise=None if noise is None else noise.truncated(lower=0.0),
        theta=by_position,
        length=length_scale,
    )


def _positive_or_none(name: str, value: float | None) -> float | None:
    return None if value is None else float(check_number(name, value, above=0))


def anchor_rows(
    anchors: Sequence[tuple[Hashable, Hashable, int]] | None,
    rows: dict[Pair, slice],
    n_factors: int | None,
) -> list[int]:
    """Return the rows of the loadings that fix the rotation; none if it is left open."""
    if anchors is None:
        return []
    if n_factors is None:
        raise ValueError("factor_anchors needs n_factors, as there is one anchor for each factor.")

    found = []
    for anchor in anchors:
        if np.shape(np.array(anchor, dtype=object)) != (3,):
            raise ValueError(
                f"Each anchor must be (participant, modality, feature); found {anchor!r}."
            )
        participant, modality, feature = anchor
        refuse_unknown("factor_anchors", [(participant, modality)], rows)
        part = rows[participant, modality]
        last = part.stop - part.start - 1
        feature = check_integer("An anchor's feature", feature, minimum=0, maximum=last)
        found.append(part.start + feature)
    if len(set(found)) != len(found) or len(found) != n_factors:
        raise ValueError(f"factor_anchors must name {n_factors} different features.")
    return found


def require_plausible_scale(observations: Observations, priors: Priors) -> None:
    """Refuse data in units that the priors which were given rule out."""
    offset_sd = priors.offset_sd or math.inf
    loading_sd = priors.loading_sd or math.inf
    means, deviations = observations.moments
    for pair, part in observations.rows.items():
        offset = np.abs(means[part]).max()
        spread = deviations[part].max()
        if offset > 10 * offset_sd + 3 * spread or spread > 30 * loading_sd:
            raise ValueError(
                f"{pair} has a mean of up to {offset:.3g} and a standard deviation of up to "
                f"{spread:.3g}, which offset_sd={priors.offset_sd} and loading_sd="
                f"{priors.loading_sd} rule out. Standardise the data, or widen these priors."
            )


def check_modality_weights(
    weights: Mapping[Hashable, float] | None, modalities: Collection[Hashable] | None = None
) -> dict[Hashable, float]:
    """Return the weights as a dict. If there are any, they must cover the `modalities` given."""
    if weights is None:
        return {}
    if not isinstance(weights, Mapping):
        raise TypeError(f"modality_weights must be a dict by modality; found {weights!r}.")
    checked = {
        modality: check_number(f"modality_weights[{modality!r}]", weight, minimum=0)
        for modality, weight in weights.items()
    }
    if checked and modalities and (set(checked) != set(modalities) or not any(checked.values())):
        raise ValueError(
            f"modality_weights must weigh exactly the modalities {list(modalities)}, and not "
            f"all by 0; found {weights}."
        )
    return checked


def calibration_slots(
    rows: dict[Pair, slice],
    responses: Mapping[Hashable, Response],
    group_kernels: Mapping[Hashable, Kernel | None],
    lag_offset: float,
) -> tuple[Slots, dict[Hashable, FloatArray]]:
    """Return the newcomers' responses, and the group's θ where they are pulled towards it."""
    spaces, centres = {}, {}
    for modality, response in responses.items():
        if modality not in group_kernels and lag_offset:
            raise ValueError(
                f"The new modality {modality!r} has no lag to estimate, and the model's lags "
                "are only relative. Fit it together with the others."
            )
        space = Coordinates(response)
        reported = group_kernels.get(modality)
        if reported is not None:
            group = advanced(reported, -lag_offset)  # as it was fitted
            if response.pooling == "shared":
                space = Coordinates(Response(group, estimate=False))
            else:
                centres[modality] = np.clip(space.of(group), space.lower, space.upper)
                space.start = centres[modality]
        spaces[modality] = space
    return Slots(rows, spaces), centres
