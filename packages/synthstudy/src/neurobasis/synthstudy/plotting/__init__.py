"""Plots of a study. Each draws on `ax` and returns a `Plot`, which holds its data too."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .base import Plot
    from .replicates import bland_altman, scatter, zip_plot
    from .summaries import (
        differences,
        error_parts,
        forest,
        heat_map,
        nested_loop,
        power_curve,
        tuning_curve,
    )
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Plot",
    "bland_altman",
    "differences",
    "error_parts",
    "forest",
    "heat_map",
    "nested_loop",
    "power_curve",
    "scatter",
    "tuning_curve",
    "zip_plot",
]
