"""How data that a model has not seen are brought to the scale on which it was fitted."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Literal

import numpy as np

from neurobasis.tfa.inputs import Recording
from neurobasis.tfa.model.scaling import Standardized
from neurobasis.tfa.subjects import check_place, named

if TYPE_CHECKING:
    from neurobasis.tfa.estimator import TFA
    from neurobasis.tfa.htfa import HTFA

Scaling = Literal["own", "fitted"]


def scale_new_data(model: "TFA", new: Recording, scaling: Scaling) -> Standardized:
    """Return the view of ``new`` that :meth:`TFA.transform` describes."""
    if model.means_ is not None and scaling == "own":
        if len(model.weights_) == 1:
            return Standardized.over_locations(new.data)
        if len(new.data) > 1:
            return Standardized.of(new.data, new.runs, True)
    _check_cleaned_alike(model.cleaned_, new.cleaned)
    if model.means_ is None:
        return Standardized(new.data, new.runs, None, None)
    if len(model.means_) > 1 or not np.array_equal(new.coords, model.coords_):
        raise ValueError(
            "X can take the fitted means and standard deviations only after a fit to one run "
            "at the same voxels. Pass whole runs, which are z-scored by themselves."
        )
    return Standardized(new.data, np.zeros_like(new.runs), model.means_, model.scales_)


def check_new_subject(name: Hashable, new: "TFA", model: "HTFA") -> None:
    """Refuse a new subject whose weights would not be comparable with the fitted subjects'."""
    box, usual = (np.percentile(each.coords_, [0, 100], axis=0) for each in (new, model))
    check_place(name, box, usual)
    with named(name):
        if len(new.weights_) == 1 and model.standardize and min(map(len, model.weights_)) > 1:
            raise ValueError(
                "X is a single sample, which cannot be z-scored over time as the fitted subjects "
                "were. Pass whole runs."
            )
        if new.means_ is None and all(each.cleaned_ != new.cleaned_ for each in model.subjects_):
            _check_cleaned_alike(not new.cleaned_, new.cleaned_)


def _check_cleaned_alike(fitted: bool, new: bool) -> None:
    """Refuse data that keep a baseline which the fitted ones had lost, or the reverse."""
    if fitted and not new:
        raise ValueError(
            "The fitted data lost their baseline with their confounds, but X has no confounds and "
            "would keep its own. Pass whole runs with their confounds."
        )
    if new and not fitted:
        raise ValueError(
            "confounds would remove the baseline of X, which the fitted data kept. Leave them "
            "out, or fit with confounds too."
        )
