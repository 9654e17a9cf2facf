"""Tables that describe the subjects and groups of a fitted :class:`~neurobasis.tfa.HTFA`."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.tfa.summary import weight_table


def subject_table(model: Any) -> pd.DataFrame:
    """Give each subject's groups, size, R² and root-mean-square distance from the template."""
    fits = model.subjects_
    table = pd.DataFrame({"subject": [str(name) for name in model.subject_ids_]})
    if model.groups_ is not None:
        table["group"] = [group_name(tuple(row)) for row in model.groups_.reshape(len(fits), -1)]
    offsets = np.array([fit.centers_ for fit in fits]) - model.centers_
    return table.assign(
        samples=[len(fit.weights_) for fit in fits],
        voxels=[len(fit.coords_) for fit in fits],
        r2=[fit.statistics_.r2 for fit in fits],
        distance=np.sqrt((offsets**2).sum(axis=2).mean(axis=1)),
    )


def subject_center_table(model: Any) -> pd.DataFrame:
    """Give the centre and width of every factor in every subject, one row each."""
    tables = (_places(fit.centers_, fit.widths_) for fit in model.subjects_)
    return _stacked("subject", model.subject_ids_, tables)


def group_center_table(model: Any) -> pd.DataFrame:
    """Give the centre and width of every factor in every group, one row each."""
    keys = list(model.group_centers_)
    tables = (_places(model.group_centers_[key], model.group_widths_[key]) for key in keys)
    return _stacked("group", map(group_name, keys), tables)


def subject_weight_table(model: Any) -> pd.DataFrame:
    """Give the run and the weights of every sample of every subject, one row each."""
    return _stacked("subject", model.subject_ids_, map(weight_table, model.subjects_))


def group_name(key: Hashable) -> str:
    """Spell out a group's label, or the labels that lead to it."""
    return " / ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _places(centers: Any, widths: Any) -> pd.DataFrame:
    table = pd.DataFrame(centers, columns=list("xyz"[: centers.shape[1]]))
    return table.assign(width=widths).rename_axis("factor")


def _stacked(column: str, names: Iterable[Any], tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(list(tables), keys=[str(name) for name in names], names=[column])
