"""Voxelwise encoding models by banded ridge regression."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting
    from ._inference.group import group_table
    from ._inference.scores import noise_ceiling, prediction_scores, score_repeats, split_r2
    from ._inference.significance import band_test, permutation_test, refit_permutation_test
    from ._inputs.design import FeatureSetsDesign, add_delays, feature_sets_design
    from ._inputs.events import event_features, resample_features
    from ._inputs.responses import zscore_runs
    from ._models.diagnostics import SelectionWarning
    from ._models.estimator import BandedRidgeCV
    from ._models.nested import BandedRidgeModel, banded_ridge_model, run_banded_ridge
    from ._models.results import BandedRidgeResult, FoldWeights, PermutationResult
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "BandedRidgeCV",
    "BandedRidgeModel",
    "BandedRidgeResult",
    "FeatureSetsDesign",
    "FoldWeights",
    "PermutationResult",
    "SelectionWarning",
    "add_delays",
    "band_test",
    "banded_ridge_model",
    "event_features",
    "feature_sets_design",
    "group_table",
    "noise_ceiling",
    "permutation_test",
    "plotting",
    "prediction_scores",
    "refit_permutation_test",
    "resample_features",
    "run_banded_ridge",
    "score_repeats",
    "split_r2",
    "zscore_runs",
]
