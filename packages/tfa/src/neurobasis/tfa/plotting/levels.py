"""One level of a fitted model (a subject, a group or the template) in the form of a fitted TFA."""

from collections.abc import Hashable
from copy import copy
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.typing import FloatArray
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.summary import factor_table


def members(model: Any, subject: Hashable = None, group: Hashable = None) -> list[Any]:
    """Return the subjects' fits that a level stands for."""
    check_is_fitted(model)
    if not hasattr(model, "subjects_"):
        if subject is not None or group is not None:
            raise ValueError("subject and group choose a level of an HTFA; the model is a TFA.")
        return [model]
    if subject is not None and group is not None:
        raise ValueError("Give subject or group, not both.")
    if subject is not None:
        ids = list(model.subject_ids_)
        if subject in ids:
            return [model.subjects_[ids.index(subject)]]
        if isinstance(subject, int | np.integer) and 0 <= subject < len(ids):
            return [model.subjects_[subject]]
        raise ValueError(f"subject is {subject!r}; give a position or one of {ids[:20]}.")
    if group is None:
        return list(model.subjects_)
    if group not in (known := list(model.group_centers_ or ())):
        raise ValueError(f"group is {group!r}, but the model's groups are {known}.")
    labels = np.asarray(model.groups_, dtype=object).reshape(len(model.subjects_), -1)
    return [fit for fit, own in zip(model.subjects_, labels, strict=True) if group in list(own)]


def level(model: Any, subject: Hashable = None, group: Hashable = None) -> Any:
    """Return a TFA to draw. A template gets its largest subject's voxels, and all the weights."""
    fits = members(model, subject, group)
    if fits[0] is model or subject is not None:
        return fits[0]
    factors = Factors(
        model.component_centers_, model.component_widths_, model.component_proportions_
    )
    if group is not None:
        moves = (model.group_centers_[group] - model.centers_)[:, None]
        ratios = (model.group_widths_[group] / model.widths_)[:, None]
        factors = Factors(factors.centers + moves, factors.widths * ratios, factors.proportions)
    shown = _with_factors(max(fits, key=lambda fit: len(fit.coords_)), factors)
    shown.weights_ = np.concatenate([fit.weights_ for fit in fits])
    return shown


def footprints(model: Any, *, components: bool = False) -> tuple[FloatArray, FloatArray]:
    """Return the centroid and spread inside the mask of each factor, or of each component."""
    if components:
        k, m, d = model.component_centers_.shape
        centers, widths = model.component_centers_.reshape(-1, d), model.component_widths_.ravel()
        model = _with_factors(model, Factors.of(centers, widths))
        model.weights_ = np.ones((1, k * m))
    table = factor_table(model)
    return table.filter(like="centroid").to_numpy(), table["spread"].to_numpy()


def _with_factors(model: Any, factors: Factors) -> Any:
    other = copy(model)
    other.component_centers_, other.centers_ = factors.centers, factors.mean_centers
    other.component_widths_, other.widths_ = factors.widths, factors.mean_widths
    other.component_proportions_ = factors.proportions
    return other
