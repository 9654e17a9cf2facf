"""Temporal responses: how a modality delays and smooths a signal, on its own time stamps."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting
    from ._datasets import MultimodalData, make_multimodal_data
    from ._families import BatemanSCR, DoubleGamma, Gamma, Gaussian, Identity, Kernel, SampledKernel
    from ._families.matern import Matern32
    from ._families.priors import KernelPrior, Prior
    from ._families.response import FreeForm, Response
    from ._families.series import Estimate, TimeSeries
    from ._inference import compare_models
    from ._models.gp import SharedResponseGP
    from ._models.known.fit_response import fit_response
    from ._models.known.free_form import FreeFormFit
    from ._models.known.group import GroupResponse, group_response
    from ._models.known.maps import ResponseMaps, fit_response_maps
    from ._models.known.result import ResponseFit
    from ._models.regressors import filter_drive, regressor
    from ._models.regularised import SharedResponseModel
    from ._models.summary import BoundWarning
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "BatemanSCR",
    "BoundWarning",
    "DoubleGamma",
    "Estimate",
    "FreeForm",
    "FreeFormFit",
    "Gamma",
    "Gaussian",
    "GroupResponse",
    "Identity",
    "Kernel",
    "KernelPrior",
    "Matern32",
    "MultimodalData",
    "Prior",
    "Response",
    "ResponseFit",
    "ResponseMaps",
    "SampledKernel",
    "SharedResponseGP",
    "SharedResponseModel",
    "TimeSeries",
    "compare_models",
    "filter_drive",
    "fit_response",
    "fit_response_maps",
    "group_response",
    "make_multimodal_data",
    "plotting",
    "regressor",
]
