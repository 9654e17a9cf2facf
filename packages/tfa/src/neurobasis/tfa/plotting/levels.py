"""What a figure shows: a subject, a group or the template, and which of its factors."""

from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import check_integer
from neurobasis.core.images import surface_meshes
from neurobasis.core.plotting import Scene
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.template import Tree
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA

N_COLORS = 10  # in matplotlib's default cycle


def members(model: TFA | HTFA, subject: Hashable = None, group: Hashable = None) -> list[TFA]:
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
    tree = Tree.of(model.groups_, len(model.subjects_))
    inside = (tree.paths == tree.keys.index(_key(model, group))).any(axis=1)
    return [model.subjects_[s] for s in np.flatnonzero(inside)]


def level(model: TFA | HTFA, subject: Hashable = None, group: Hashable = None) -> TFA:
    """Return a TFA to draw. A template has the weights of all its subjects."""
    fits = members(model, subject, group)
    if fits[0] is model or subject is not None:
        return fits[0]
    factors = model._factors if group is None else model._priors[_key(model, group)].mean
    shown = copy(fits[0])
    shown.coords_, shown.space_, shown._chart = model.coords_, model.space_, model._chart
    shown._store(factors, model.shape_deviations_)
    shown.weights_ = np.concatenate([fit.weights_ for fit in fits])
    return shown


def as_components(model: TFA) -> TFA:
    """Return a TFA to draw in which every component is a factor."""
    k, m, d = model.component_centers_.shape
    centers, widths = model.component_centers_.reshape(-1, d), model.component_widths_.ravel()
    model = copy(model)
    model._store(Factors.of(centers, widths))
    model.weights_ = np.ones((1, k * m))
    return model


def footprints(table: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
    """Return the centroids and spreads of a ``factor_table``."""
    return table.filter(like="centroid").to_numpy(), table["spread"].to_numpy()


def _key(model: TFA | HTFA, group: Hashable) -> Hashable:
    """Return a group's key, from the key or from the group's own label."""
    for key in model.group_centers_:
        if group == key or (isinstance(key, tuple) and group == key[-1]):
            return cast(Hashable, key)
    raise ValueError(f"group is {group!r}, but the model has {list(model.group_centers_)}.")


def glass_scene(model: TFA, mni: bool | None) -> Scene:
    """Return the locations to look through. A bundled cortex lies in the MNI brain."""
    if mni is None and on_cortex(model):
        assert model.space_ is not None
        mni = all(mesh.assumed for mesh in surface_meshes(model.space_, model.mesh).values())
        mni = mni or model.mesh in ("fsaverage3", "fsaverage4", "fsaverage5")
    return Scene(model.anatomical_coords_, model.space_, mni)


def on_cortex(model: TFA) -> bool:
    """Whether a model is drawn on the surface."""
    return model._chart is not None and model.space_ is not None


def choose_factors(
    factors: int | Sequence[int] | None, strengths: NDArray[Any], limit: int | None
) -> list[int]:
    """Check the factors that the caller named; by default take the `limit` strongest."""
    if factors is None:
        return sorted(np.argsort(-strengths, kind="stable")[:limit].tolist())
    named = np.atleast_1d(factors).tolist()
    if not named:
        raise ValueError("factors is empty; give at least one factor's number.")
    return [check_integer("factors", k, minimum=0, maximum=len(strengths) - 1) for k in named]


def factor_color(factor: int) -> str:
    """Return the colour that a factor has in every figure."""
    return f"C{factor % N_COLORS}"
