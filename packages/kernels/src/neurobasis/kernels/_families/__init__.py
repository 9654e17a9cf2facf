"""The value types: response families, priors, the Matérn process and time series."""

from .base import Kernel
from .curves import BatemanSCR, DoubleGamma, Gamma, Gaussian, Identity, SampledKernel
from .priors import KernelPrior, Prior
from .response import FreeForm, Response, box_width
from .series import Estimate, TimeSeries, finite_doubles, finite_vector, increasing

__all__ = [
    "BatemanSCR",
    "DoubleGamma",
    "Estimate",
    "FreeForm",
    "Gamma",
    "Gaussian",
    "Identity",
    "Kernel",
    "KernelPrior",
    "Prior",
    "Response",
    "SampledKernel",
    "TimeSeries",
    "box_width",
    "finite_doubles",
    "finite_vector",
    "increasing",
]
