"""Recordings with known responses."""

from collections.abc import Mapping

import numpy as np

from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, RandomStateLike

from .families import Identity
from .families.base import Kernel, check_kernel
from .filtering import filter_drive
from .matern import Matern32
from .series import TimeSeries


def make_multimodal_data(
    kernels: Mapping[str, Kernel],
    *,
    n_participants: int = 2,
    n_factors: int = 1,
    n_features: int = 5,
    duration: float = 120.0,
    interval: float = 2.0,
    length_scale: float = 3.0,
    noise: float = 0.5,
    random_state: RandomStateLike = None,
) -> dict[str, dict[str, TimeSeries]]:
    """Draw shared Matérn latents, and each participant's view of them through given responses.

    Parameters
    ----------
    kernels : dict
        The true kernel of each modality. The modality ``"fast"`` is added unless it is named: it
        sees the latents directly, four times as often.
    n_participants, n_factors, n_features : int
        Participants are named ``"p1"``, ``"p2"``, and so on.
    duration, interval : float
        The length of the run, and the time between samples.
    length_scale : float
    noise : float
        The standard deviation of the white noise.
    random_state : int, Generator or None

    Returns
    -------
    dict
        ``data[participant][modality]``, ready for the shared-response models.
    """
    rng, process = as_generator(random_state), Matern32(length_scale)
    duration = check_number("duration", duration, above=0)
    interval = check_number("interval", interval, above=0)
    check_number("noise", noise, minimum=0)
    shape = (
        check_integer("n_factors", n_factors, minimum=1),
        check_integer("n_features", n_features, minimum=1),
    )
    ends = [
        0.0,
        *(end for kernel in kernels.values() for end in check_kernel("kernels", kernel).support),
    ]
    step = interval / 4 / np.ceil(interval / 4 / (length_scale / 50))
    grid = step * np.arange(-np.ceil(max(ends) / step), np.ceil((duration - min(ends)) / step) + 2)
    latent = TimeSeries(process.sample(grid, n_factors, rng), grid)
    signals = {}
    for modality, kernel in {"fast": Identity(), **kernels}.items():
        spacing = interval if modality in kernels else interval / 4
        times = spacing * np.arange(int(duration / spacing + 1e-9) + 1, dtype=float)
        signals[modality] = filter_drive(kernel, latent, times), times

    def observe(signal: FloatArray, times: FloatArray) -> TimeSeries:
        values = signal @ rng.standard_normal(shape) / np.sqrt(n_factors)
        return TimeSeries(values + noise * rng.standard_normal(values.shape), times)

    return {
        f"p{i + 1}": {modality: observe(*signal) for modality, signal in signals.items()}
        for i in range(check_integer("n_participants", n_participants, minimum=1))
    }
