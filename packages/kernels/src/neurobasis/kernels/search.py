"""Where to look for a lag, and how to report what a search found."""

import math
import warnings
from collections.abc import Mapping

import numpy as np

from neurobasis.core.typing import FloatArray, IntArray

from .families import Kernel


class BoundWarning(UserWarning):
    """An estimate lies on one of its bounds, so the data may favour a value beyond it."""


def box_width(kernel: Kernel) -> float:
    """Return the width of a box with the kernel's height and energy."""
    return float(kernel.evaluate(kernel.peak_time)) ** -2


def lag_grid(kernel: Kernel, low: float, high: float) -> FloatArray:
    """Return lags between two bounds, several to each width of the kernel."""
    count = math.ceil(4 * (high - low) / box_width(kernel)) + 1
    return np.linspace(low, high, min(max(count, 9), 2000))


def best_peaks(scores: FloatArray, count: int) -> IntArray:
    """Return the places of the highest local maxima, best first."""
    padded = np.r_[-np.inf, scores, -np.inf]
    peaks = np.flatnonzero((scores > padded[:-2]) & (scores >= padded[2:]))
    return peaks[np.argsort(-scores[peaks], kind="stable")[:count]]


def cautions(converged: bool, active: Mapping[str, str]) -> dict[type[Warning], str]:
    """Say what should temper the reading of a fit, by the kind of warning."""
    found: dict[type[Warning], str] = {}
    if not converged:
        from sklearn.exceptions import ConvergenceWarning

        found[ConvergenceWarning] = (
            "The fit stopped before its gradient vanished, and may still move."
        )
    if active:
        listed = ", ".join(f"{name} ({side})" for name, side in active.items())
        found[BoundWarning] = f"Estimates on a bound: {listed}. Wider bounds may fit better."
    return found


def announce(converged: bool, active: Mapping[str, str]) -> None:
    """Warn the caller of a fit."""
    for category, message in cautions(converged, active).items():
        warnings.warn(message, category, stacklevel=3)
