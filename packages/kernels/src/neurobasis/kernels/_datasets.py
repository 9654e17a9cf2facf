"""Recordings with known responses."""

from collections import UserDict
from collections.abc import Mapping

import numpy as np

from neurobasis.core.archive import Saveable, StoredState
from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, RandomStateLike

from ._families.base import Kernel, check_kernel
from ._families.curves import Identity
from ._families.matern import Matern32
from ._families.series import TimeSeries
from ._models.regressors import filter_drive


class MultimodalData(UserDict[str, dict[str, TimeSeries]], Saveable):
    """Simulated recordings as ``data[participant][modality]``, which also holds their truth.

    A stream is ``filter_drive(kernel, latents, times) @ loadings.T`` plus noise.

    Attributes
    ----------
    data : dict
        The recordings alone.
    latents : TimeSeries
        On a fine grid that reaches beyond the run, with one column per factor.
    kernels : dict
        By modality.
    loadings : dict
        ``[participant][modality]``: an array of shape (features, n_factors).
    """

    _stored_state = StoredState(
        optional={"data": dict, "latents": TimeSeries, "kernels": dict, "loadings": dict}
    )

    latents: TimeSeries
    kernels: dict[str, Kernel]
    loadings: dict[str, dict[str, FloatArray]]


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
) -> MultimodalData:
    """Draw shared Matérn latents, and each participant's view of them through given responses.

    Parameters
    ----------
    kernels : dict
        The true kernel of each modality. The modality ``"fast"`` is added unless it is named: it
        sees the latents directly, four times as often.
    n_participants, n_factors, n_features : int, default 2, 1 and 5
        Participants are named ``"p1"``, ``"p2"``, and so on.
    duration, interval : float, default 120 and 2
        The length of the run, and the time between samples.
    length_scale : float, default 3
        The time scale of the latents, as for `Matern32`.
    noise : float, default 0.5
        The standard deviation of the white noise.
    random_state : int, Generator or None, default None
        Seeds the latents, the loadings and the noise.

    Returns
    -------
    MultimodalData
        It works as a dict for the shared-response models, and has the truth as attributes.
    """
    rng = as_generator(random_state)
    process = Matern32(length_scale)
    duration = check_number("duration", duration, above=0)
    interval = check_number("interval", interval, above=0)
    check_number("noise", noise, minimum=0)
    check_integer("n_participants", n_participants, minimum=1)
    check_integer("n_factors", n_factors, minimum=1)
    check_integer("n_features", n_features, minimum=1)
    ends = [0.0]
    for kernel in kernels.values():
        ends += check_kernel("kernels", kernel).support

    # Draw the latents on a grid that holds every sample's time, and all that the responses reach.
    step = interval / 4 / np.ceil(interval / 4 / (length_scale / 50))
    grid = step * np.arange(-np.ceil(max(ends) / step), np.ceil((duration - min(ends)) / step) + 2)
    data = MultimodalData()
    data.latents = TimeSeries(process.sample(grid, n_factors, rng), grid)
    data.kernels = {"fast": Identity(), **kernels}

    # Filter them by each modality's response.
    signals = {}
    for modality, kernel in data.kernels.items():
        spacing = interval if modality in kernels else interval / 4
        times = spacing * np.arange(int(duration / spacing + 1e-9) + 1, dtype=float)
        signals[modality] = filter_drive(kernel, data.latents, times), times

    # Give each participant loadings and noise.
    data.loadings = {}
    for i in range(n_participants):
        name = f"p{i + 1}"
        data[name], data.loadings[name] = {}, {}
        for modality, (signal, times) in signals.items():
            loadings = rng.standard_normal((n_factors, n_features)) / np.sqrt(n_factors)
            values = signal @ loadings + noise * rng.standard_normal((len(times), n_features))
            data[name][modality] = TimeSeries(values, times)
            data.loadings[name][modality] = loadings.T
    return data
