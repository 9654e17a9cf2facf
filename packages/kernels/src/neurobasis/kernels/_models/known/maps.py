"""`fit_response_maps`, and its result."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_number
from neurobasis.core.images import ImageSpace
from neurobasis.core.memory import require_memory
from neurobasis.core.typing import FloatArray, PathLike
from neurobasis.kernels._families import Identity, SampledKernel
from neurobasis.kernels._families.response import Response, check_response
from neurobasis.kernels._families.series import TimeSeries
from neurobasis.kernels._inputs.images import read_recording, with_channels
from neurobasis.kernels._inputs.known import (
    Inputs,
    check_durations,
    check_experiment,
    check_settings,
    select_samples,
)
from neurobasis.kernels._math.known.maps import MapEstimates, fit_maps
from neurobasis.kernels._models.summary import BoundWarning

from .result import by_condition, contrast_table, warn_of_missed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Time and memory grow with the square of the conditions.
_MOST_CONDITIONS = 40
#: Some estimates end on a bound by chance. More than this share is a sign of wrong bounds.
_MOST_AT_BOUND = 0.1


@dataclass(frozen=True, eq=False)
class ResponseMaps(Saveable):
    """A response for each voxel, vertex or channel.

    Attributes
    ----------
    table : DataFrame
        A row for each channel. ``lag``, every other free parameter, ``peak_time`` and ``fwhm``
        (the full width at half maximum) are NaN where a channel does not respond. ``amplitude``
        and ``peak_height`` are as in `ResponseFit`; with several conditions they are named
        ``amplitude_A`` and so on. A channel that does not respond has them at the commonest
        response of those that do. Each of these has its standard error, as in ``lag_se``. Then
        come ``r2`` and ``partial_r2``; ``p``, for no response of any lag or shape; ``q``, its
        false discovery rate; and the flags ``responds``, ``at_bound`` and ``prewhitened``. A
        constant channel has NaN throughout.
    response : Response
        What the fit was allowed to change.
    bounds : dict
        The range that was searched, for each free parameter.
    conditions : list
        The labels of the events, and then the names of the drive's columns.
    amplitude_covariance : ndarray of shape (channels, conditions, conditions)
        It includes the doubt about the response.
    fdr : float
        The false discovery rate up to which a channel counts as responding.
    space : ImageSpace or None
        Where the channels lie, if they came from images.
    """

    table: pd.DataFrame = field(repr=False)
    response: Response
    bounds: dict[str, tuple[float, float]]
    conditions: list[Hashable]
    amplitude_covariance: FloatArray = field(repr=False)
    fdr: float
    space: ImageSpace | None = field(repr=False)

    def to_image(self, column: str) -> Any:
        """Return a column of `table` as an image, in the format that was read.

        Parameters
        ----------
        column : str
            Such as ``"peak_time"``.

        Returns
        -------
        image
            NaN outside the mask, and wherever the column is.
        """
        if self.space is None:
            raise ValueError("These channels came from no image. Read their values in table.")
        column = check_choice("column", column, list(self.table.columns))
        return self.space.to_image(self.table[column].to_numpy(float))

    def contrast(self, weights: Mapping[Hashable, float]) -> pd.DataFrame:
        """Test a weighted sum of the conditions' amplitudes, such as A − B, in each channel.

        Parameters
        ----------
        weights : dict
            By condition, such as ``{"A": 1, "B": -1}``.

        Returns
        -------
        DataFrame
            ``estimate``, ``standard_error``, ``z`` and the two-sided, uncorrected ``p``, with the
            rows of `table`.
        """
        amplitudes = self.table[by_condition("amplitude", self.conditions)].to_numpy()
        table = contrast_table(self.conditions, amplitudes, self.amplitude_covariance, weights)
        return table.set_index(self.table.index)

    def plot(self, ax: Axes | None = None, *, column: str = "peak_time", **style: Any) -> Axes:
        """Draw a column of `table` on the brain, or else against the channels.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.
        column : str, default "peak_time"
            What to draw.
        **style : dict
            For images, keywords of ``neurobasis.core.plotting.plot_map``, such as ``mesh``.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.known import plot_column

        return plot_column(self, check_choice("column", column, list(self.table)), ax, **style)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        from neurobasis.kernels._report.known import maps_report

        maps_report(self).save(path)


def fit_response_maps(
    series: Any,
    response: Response,
    *,
    onsets: Any = None,
    durations: Any = 0.0,
    amplitudes: Any = 1.0,
    conditions: Any = None,
    drive: TimeSeries | Sequence[TimeSeries] | None = None,
    confounds: Any = None,
    high_pass: float | None = None,
    window: tuple[float, float] | None = None,
    runs: ArrayLike | None = None,
    drift: str | int = "auto",
    noise: str | int = "ar",
    edges: str = "extend",
    channels: Sequence[Hashable] | None = None,
    t_r: float | None = None,
    mask: Any = None,
    fdr: float = 0.01,
    progress: bool = True,
) -> ResponseMaps:
    """Estimate a response of its own in every voxel, vertex or channel.

    This is `fit_response` for one channel after the other, but thousands of times faster. Within a
    channel, all conditions share the response. A channel without one gets no lag or width.

    Parameters
    ----------
    series : TimeSeries, array of shape (times, channels), images, folder or Runs
        The recording. A list, or several images, are runs on their own clocks. An fMRIPrep folder,
        or what ``neurobasis.core.bids.find_runs`` found there, brings its times, its mask, its
        confounds and, if no input is given, its events. Images need the ``images`` extra.
    response : Response
        The family, the parameters to estimate, their bounds and their priors.
    onsets, durations, amplitudes, conditions, drive : optional
        The input, as for `fit_response`. Outside its samples a drive rests at its mean.
    confounds, high_pass, window, runs, drift, noise, edges, channels : optional
        As for `fit_response`. Each channel has its own drift and noise.
    t_r : float, optional
        The time between the samples of an array, or of images in place of their header's.
    mask : image, path or boolean array, optional
        The voxels to fit, as for ``neurobasis.core.images.read_images``.
    fdr : float, default 0.01
        The false discovery rate up to which a channel counts as responding. 1 fits all.
    progress : bool, default True
        Show a bar during long work, on a terminal or in a notebook.

    Returns
    -------
    ResponseMaps
        A table of the channels, with maps and a report.

    Warns
    -----
    BoundWarning
        If over a tenth of the responses lie on a bound.
    UserWarning
        If no channel responds, or if most events miss the recording.

    Examples
    --------
    >>> from neurobasis.kernels import Gaussian, regressor
    >>> rng, times = np.random.default_rng(0), np.arange(300.0)
    >>> onsets = rng.uniform(0, 280, 30)
    >>> early, late = (regressor(Gaussian(1.5, lag), times, onsets) for lag in (3, 6))
    >>> values = np.c_[early, late, 0 * late] + rng.normal(0, 0.05, (300, 3))
    >>> maps = fit_response_maps(values, Response(Gaussian()), onsets=onsets, t_r=1)
    >>> maps.table["lag"].round(1).tolist()
    [3.0, 6.0, nan]
    """
    kernel = check_response("response", response).kernel
    if isinstance(kernel, Identity) or (isinstance(kernel, SampledKernel) and response.estimate):
        raise ValueError(
            "response must be of a family with a shape, such as Response.lag_only(DoubleGamma()). "
            "For a free form in each channel, use fit_response."
        )
    fdr = check_number("fdr", fdr, above=0, maximum=1)
    inputs = Inputs(onsets, durations, amplitudes, conditions, drive)
    recording = read_recording(series, inputs, confounds=confounds, t_r=t_r, mask=mask)
    n_samples, n_channels = recording.values.shape
    index = pd.RangeIndex(n_channels) if channels is None else pd.Index(channels)
    if len(index) != n_channels:
        raise ValueError(f"channels must hold {n_channels} names; found {len(index)}.")

    experiment = check_experiment(
        recording.clocks,
        recording.inputs,
        runs=runs,
        confounds=recording.confounds,
        high_pass=high_pass,
        channels=None,
    )
    settings = check_settings(experiment, window=window, drift=drift, noise=noise, edges=edges)
    labels = experiment.stimulus.conditions
    if len(labels) > _MOST_CONDITIONS:
        raise ValueError(
            f"Maps take at most {_MOST_CONDITIONS} conditions; found {len(labels)}. Pool some: "
            "the response is the same for all."
        )
    require_memory(
        n_channels * (12.0 * n_samples + 2000.0 * len(labels)),
        f"Mapping {n_channels:,} channels",
        "Give a mask, or fewer runs or conditions.",
    )
    reach = response.support_envelope()
    check_durations(experiment, reach[1] - reach[0])
    samples, segments = select_samples(experiment, response, settings)
    samples = with_channels(samples, recording, segments >= 0)

    found, bounds = fit_maps(samples, response, settings, fdr, progress=progress)

    maps = ResponseMaps(
        table=_table(found, response, labels, fdr).set_index(index.rename("channel")),
        response=response,
        bounds=bounds,
        conditions=labels,
        amplitude_covariance=found.amplitude_covariance,
        fdr=fdr,
        space=recording.space,
    )
    warn_of_missed(experiment.stimulus, reach, experiment.domain)
    for category, message in map_cautions(maps).items():
        warnings.warn(message, category, stacklevel=2)
    return maps


def map_cautions(maps: ResponseMaps) -> dict[type[Warning], str]:
    """Say what should temper the reading of maps, by the kind of warning."""
    responding = maps.table[maps.table["responds"]]
    if responding.empty:
        return {
            UserWarning: "No channel responds. Check the time between samples, and that they and "
            "the input share a clock and the kernel's unit."
        }
    share = responding["at_bound"].mean()
    if share > _MOST_AT_BOUND:
        return {BoundWarning: f"{share:.0%} of the responses lie on a bound. Wider may fit better."}
    return {}


def _table(
    found: MapEstimates, response: Response, conditions: list[Hashable], fdr: float
) -> pd.DataFrame:
    """Name the estimates, each beside its standard error."""
    errors = np.sqrt(np.einsum("vkk->vk", found.amplitude_covariance).clip(0))
    names = [*response.free_parameters, "peak_time", "fwhm"]
    names += by_condition("amplitude", conditions) + by_condition("peak_height", conditions)
    pairs = [found.shapes, np.stack([found.amplitudes, errors], axis=-1), found.peak_heights]
    columns = [name + suffix for name in names for suffix in ("", "_se")]
    if len(set(columns)) < len(columns):
        raise ValueError(
            f"The conditions {conditions!r:.200} give two columns one name. Rename one."
        )
    table = pd.DataFrame(np.concatenate(pairs, axis=1).reshape(len(errors), -1), columns=columns)
    responds = found.q <= fdr
    lag = response.initial_kernel().parameters.get("lag")
    if "lag" not in table and lag is not None:
        table.insert(0, "lag", np.where(responds, lag, np.nan))
        table.insert(1, "lag_se", np.nan)
    return table.assign(
        r2=found.r2,
        partial_r2=found.partial_r2,
        p=found.p,
        q=found.q,
        responds=responds,
        at_bound=found.at_bound == 1,
        prewhitened=found.prewhitened == 1,
    )
