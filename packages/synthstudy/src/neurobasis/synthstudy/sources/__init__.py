"""A worked study: recovering six sources from a simulated image series.

It follows an assignment of the University of Melbourne (MAST30034, 2021) and its re-analysis of
2026. "As submitted" and "the 2021 report" mean the original answer to that assignment.
Names that end in ``_2021`` keep a quirk of the original, and serve only to reproduce it.
"""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .analyses import (
        METHODS,
        SourceStudy,
        map_errors,
        noise_grid,
        penalty_curve,
        reconstruction_errors,
        recovery_study,
        run_source_study,
        tuning_design_2021,
    )
    from .data import (
        SEED,
        draw_noise,
        generate,
        maps,
        maps_2021,
        mix,
        realisations,
        reconstruction_error,
        recovery,
        score,
        score_2021,
        target,
        time_courses,
    )
    from .estimators import (
        lasso,
        lasso_path,
        least_squares,
        one_step_lasso_2021,
        pcr,
        pcr_2021,
        ridge,
        ridge_2021,
    )
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "METHODS",
    "SEED",
    "SourceStudy",
    "draw_noise",
    "generate",
    "lasso",
    "lasso_path",
    "least_squares",
    "map_errors",
    "maps",
    "maps_2021",
    "mix",
    "noise_grid",
    "one_step_lasso_2021",
    "pcr",
    "pcr_2021",
    "penalty_curve",
    "realisations",
    "reconstruction_error",
    "reconstruction_errors",
    "recovery",
    "recovery_study",
    "ridge",
    "ridge_2021",
    "run_source_study",
    "score",
    "score_2021",
    "target",
    "time_courses",
    "tuning_design_2021",
]
