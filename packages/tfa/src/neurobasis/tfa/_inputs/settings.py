"""Checks of the estimators' arguments, by themselves and against the data."""

from typing import Any

import numpy as np

from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.typing import FloatArray
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.penalties import FactorPrior
from neurobasis.tfa._math.search import CLUSTER_STARTS
from neurobasis.tfa._math.settings import TUNING, Settings


def check_locations(coords: FloatArray, n_factors: int) -> None:
    """Refuse locations that cannot carry the factors."""
    if n_factors >= len(coords):
        raise ValueError(
            f"n_factors must be below the number of voxels, {len(coords)}; found {n_factors}. "
            "Use fewer factors or a larger mask."
        )
    if (coords == coords[0]).all():
        raise ValueError("coords puts every voxel in one place; give each its own position.")


def check_length(n_samples: int, settings: Settings) -> None:
    """Refuse free shapes where no samples can be held out to restrain them."""
    if settings.free and n_samples < TUNING.fewest_halved_samples:
        raise ValueError(
            f"shape='free' needs {TUNING.fewest_halved_samples} or more samples; found "
            f"{n_samples}. Use shape='radial', or fit single maps as the samples of one TFA."
        )


def check_prior(prior: FactorPrior | None, shape: tuple[int, int, int]) -> None:
    """Refuse a prior that is not for (factors, components, dimensions) = ``shape``."""
    if prior is None:
        return
    if prior.mean.centers.shape != shape:
        raise ValueError(
            f"prior has (factors, components, dimensions) = {prior.mean.centers.shape}, but the "
            f"fit has {shape}. Make them agree."
        )


def check_init(init: object, shape: tuple[int, int, int]) -> Factors | str:
    """Return TFA's ``init`` as factors, or as the name of a way to find them."""
    if isinstance(init, str):
        return check_choice("init", init, ("auto", "pursuit", *CLUSTER_STARTS))
    return explicit_start(init, shape, "init")


def explicit_start(init: Any, shape: tuple[int, int, int], name: str) -> Factors:
    """Check given factors against (factors, components, dimensions); one component will do."""
    k, m, n_dimensions = shape
    if hasattr(init, "fit"):
        if not hasattr(init, "component_centers_"):
            raise ValueError(f"{name} is an unfitted {type(init).__name__}; give a fitted TFA.")
        init = init.component_centers_, init.component_widths_, init.component_proportions_
    if not isinstance(init, tuple | list) or len(init) not in (2, 3):
        raise TypeError(
            f"{name} must be a name, a fitted TFA, (centers, widths) or (centers, widths, "
            f"proportions); found {type(init).__name__}."
        )
    try:
        start = Factors.of(*init)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not a valid (centers, widths[, proportions]): {error}"
        ) from None
    if start.centers.shape not in ((k, 1, n_dimensions), (k, m, n_dimensions)):
        raise ValueError(
            f"{name} has (factors, components, dimensions) = {start.centers.shape}, but the fit "
            f"has {(k, m, n_dimensions)}. Make them agree."
        )
    return start


def _pair(name: str, value: Any, form: str) -> tuple[Any, Any]:
    if np.asarray(value, dtype=object).shape != (2,):
        raise ValueError(f"{name} must be None or {form}; found {value!r}.")
    return value[0], value[1]


def check_width_bounds(value: Any) -> tuple[float, float] | None:
    """Return the narrowest and the widest factor, if they were given."""
    if value is None:
        return None
    low, high = _pair("width_bounds", value, "(lowest, highest)")
    low = check_number("The lower of width_bounds", low, above=0)
    return low, check_number("The upper of width_bounds", high, minimum=low)


def check_subsample(value: Any) -> tuple[float | None, float | None] | None:
    """Return the voxels and samples of a subset, each as a count, a share or None."""

    def size(request: Any) -> float | None:
        if isinstance(request, float | np.floating):
            return check_number("A share in subsample", request, above=0, maximum=1)
        if request is None:
            return None
        return check_integer("A count in subsample", request, minimum=1)

    if value is None:
        return None
    locations, samples = _pair("subsample", value, "(voxels, samples)")
    return size(locations), size(samples)


def check_tolerance(tol: object, mode: str, loss: str, n_factors: int, n_components: int) -> float:
    """Return the given tolerance, or the one that suits the model."""
    if tol is not None:
        return check_number("tol", tol, minimum=0)
    if mode == "exact":
        return 1e-13
    # Mixtures, hundreds of factors and robust losses converge linearly, with many last steps that
    # change nothing that one could see.
    if n_components > 1 or n_factors > TUNING.many_factors:
        return 1e-4
    if loss != "linear":
        return 1e-5
    return 1e-6
