"""Temporal responses: how a modality delays and smooths a signal, on its own time stamps."""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from . import plotting
    from .events import regressor
    from .families import BatemanSCR, DoubleGamma, Gamma, Gaussian, Identity, Kernel, SampledKernel
    from .filtering import filter_drive
    from .known.fitting import fit_response
    from .known.result import ResponseFit
    from .latent.gp import SharedResponseGP
    from .latent.srm import SharedResponseModel
    from .matern import Matern32
    from .priors import KernelPrior, Prior
    from .response import Response
    from .search import BoundWarning
    from .series import Estimate, TimeSeries
    from .simulate import MultimodalData, make_multimodal_data
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "BatemanSCR",
    "BoundWarning",
    "DoubleGamma",
    "Estimate",
    "Gamma",
    "Gaussian",
    "Identity",
    "Kernel",
    "KernelPrior",
    "Matern32",
    "MultimodalData",
    "Prior",
    "Response",
    "ResponseFit",
    "SampledKernel",
    "SharedResponseGP",
    "SharedResponseModel",
    "TimeSeries",
    "filter_drive",
    "fit_response",
    "make_multimodal_data",
    "plotting",
    "regressor",
]
