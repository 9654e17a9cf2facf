"""Figures of a fitted model. Each function draws on one `ax` and returns it.

Factors are numbered from 0, like the columns of ``weights_``. Brains are seen with their left on
the left, over MNI anatomy if the data cover it.
"""

from .maps import plot_factor_maps, plot_factors, plot_reconstruction
from .traces import plot_convergence, plot_time_courses

__all__ = [
    "plot_convergence",
    "plot_factor_maps",
    "plot_factors",
    "plot_reconstruction",
    "plot_time_courses",
]
