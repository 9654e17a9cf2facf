"""The known truth: six boxcar time courses times six patches, and scores against them.

The scores tell how well maps A, and the time courses H = XA', recover the sources.
"""

from functools import cache
from typing import Any

import numpy as np

from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.typing import FloatArray

from .estimators import least_squares

SEED = 30034
TEMPORAL_VARIANCE, SPATIAL_VARIANCE = 0.25, 0.015
_N_TIMES, _SIDE = 240, 21
_ONSETS = np.array([0, 20, 0, 0, 0, 0])
_PERIODS = np.array([30, 45, 60, 40, 40, 40])
_DURATIONS = np.array([15, 20, 25, 15, 20, 25])
_PATCHES = [
    (rows, columns)
    for rows in (np.s_[1:6], np.s_[7:13], np.s_[14:19])
    for columns in (np.s_[1:6], np.s_[14:19])
]


@cache
def time_courses() -> FloatArray:
    """Return the true time courses: boxcars, centred and divided by their sample SD.

    Returns
    -------
    ndarray of shape (240, 6)
        D, which is read-only.
    """
    since = np.arange(_N_TIMES)[:, None] - _ONSETS
    boxcars = (since >= 0) & (since % _PERIODS < _DURATIONS)
    return _frozen((boxcars - boxcars.mean(axis=0)) / boxcars.std(axis=0, ddof=1))


@cache
def maps() -> FloatArray:
    """Return the true maps, with pixel (row, column) at ``row + 21 * column``.

    Returns
    -------
    ndarray of shape (6, 441)
        S, which is read-only.
    """
    return _frozen(_images().transpose(0, 2, 1).reshape(len(_PATCHES), -1))


@cache
def maps_2021() -> FloatArray:
    """Return the maps in the other pixel order, against which the 2021 report scored by mistake.

    Returns
    -------
    ndarray of shape (6, 441)
        The maps, which are read-only.
    """
    return _frozen(_images().reshape(len(_PATCHES), -1))


@cache
def target() -> FloatArray:
    """Return the estimand: the least-squares maps of noise-free data.

    Returns
    -------
    ndarray of shape (6, 441)
        The maps, which are read-only.
    """
    return _frozen(least_squares(time_courses(), _standardize(time_courses() @ maps())))


def draw_noise(
    rng: np.random.Generator | np.random.RandomState,
    temporal_variance: float = TEMPORAL_VARIANCE,
    spatial_variance: float = SPATIAL_VARIANCE,
) -> tuple[FloatArray, FloatArray]:
    """Draw the noise of one data set. A variance of 0 uses up its random numbers too.

    Parameters
    ----------
    rng : Generator or RandomState
        The source of the noise.
    temporal_variance : float, default 0.25
        The variance of the noise in the time courses.
    spatial_variance : float, default 0.015
        The variance of the noise in the maps.

    Returns
    -------
    temporal_noise : ndarray of shape (240, 6)
        Et, which is drawn first.
    spatial_noise : ndarray of shape (6, 441)
        Es.
    """
    temporal = np.sqrt(check_number("temporal_variance", temporal_variance, minimum=0))
    spatial = np.sqrt(check_number("spatial_variance", spatial_variance, minimum=0))
    return (
        temporal * rng.standard_normal(time_courses().shape),
        spatial * rng.standard_normal(maps().shape),
    )


def mix(temporal_noise: FloatArray, spatial_noise: FloatArray) -> FloatArray:
    """Mix the noisy time courses and maps into data, X = (D + Et)(S + Es).

    Parameters
    ----------
    temporal_noise : ndarray of shape (240, 6)
        Et.
    spatial_noise : ndarray of shape (6, 441)
        Es.

    Returns
    -------
    ndarray of shape (240, 441)
        X, with standardised columns.
    """
    return _standardize((time_courses() + temporal_noise) @ (maps() + spatial_noise))


def generate(
    rng: np.random.Generator | np.random.RandomState,
    temporal_variance: float = TEMPORAL_VARIANCE,
    spatial_variance: float = SPATIAL_VARIANCE,
) -> FloatArray:
    """Draw one data set X. This is the generator for a :class:`~neurobasis.synthstudy.Study`.

    Parameters
    ----------
    rng : Generator or RandomState
        The source of the noise.
    temporal_variance : float, default 0.25
        The variance of the noise in the time courses.
    spatial_variance : float, default 0.015
        The variance of the noise in the maps.

    Returns
    -------
    ndarray of shape (240, 441)
        X, with standardised columns.
    """
    return mix(*draw_noise(rng, temporal_variance, spatial_variance))


def realisations(n_replicates: int, random_state: int = SEED) -> FloatArray:
    """Return the first data sets of the legacy stream.

    Parameters
    ----------
    n_replicates : int
        The number of data sets.
    random_state : int, default 30034
        The seed of the legacy stream.

    Returns
    -------
    ndarray of shape (n_replicates, 240, 441)
        The data sets, in the order in which they are drawn.

    Examples
    --------
    >>> realisations(1)[0, 0, :2].round(4)
    array([1.1254, 1.8203])
    """
    state = np.random.RandomState(random_state)
    count = check_integer("n_replicates", n_replicates, minimum=1)
    return np.array([generate(state) for _ in range(count)])


def _standardize(Y: FloatArray) -> FloatArray:
    """Divide centred columns by their population SD; a constant column is only centred."""
    centred = Y - Y[0]
    centred -= centred.mean(axis=0)
    sd = np.sqrt(np.einsum("tv,tv->v", centred, centred) / len(Y))
    return np.asarray(centred / np.where(sd > 0, sd, 1.0))


def _images() -> FloatArray:
    images = np.zeros((len(_PATCHES), _SIDE, _SIDE))
    for image, patch in zip(images, _PATCHES, strict=True):
        image[patch] = 1.0
    return images


def _frozen(array: FloatArray) -> FloatArray:
    array.flags.writeable = False
    return array


def reconstruction_error(X: FloatArray, A: FloatArray) -> Any:
    """Return the mean of (X - XA'A)².

    It is 1 at A = 0 and explodes for weak penalties, since XA' is no least-squares fit. It says
    little about recovery.

    Parameters
    ----------
    X : ndarray of shape (..., N, V)
        The data.
    A : ndarray of shape (..., K, V)
        The estimated maps.

    Returns
    -------
    float or ndarray
        One error for each entry of the leading axes.
    """
    return _reconstruction_error(X, A, A @ X.swapaxes(-1, -2))


def _reconstruction_error(X: FloatArray, A: FloatArray, H: FloatArray) -> Any:
    # Expanding the square leaves products of K by K matrices, and no N by V residual.
    moments = H @ H.swapaxes(-1, -2)
    change = np.sum(moments * (A @ A.swapaxes(-1, -2) - 2 * np.eye(A.shape[-2])), axis=(-2, -1))
    return (np.einsum("...tv,...tv->...", X, X) + change) / (X.shape[-2] * X.shape[-1])


def map_error(A: FloatArray) -> Any:
    """Return the squared distance from the target, over the target's sum of squares."""
    return np.sum((A - target()) ** 2, axis=(-2, -1)) / np.sum(target() ** 2)


def recovery(true: FloatArray, retrieved: FloatArray) -> FloatArray:
    """Correlate every true row with every retrieved row.

    Parameters
    ----------
    true : ndarray of shape (sources, length)
        The true maps or time courses.
    retrieved : ndarray of shape (retrieved, length)
        The estimated ones.

    Returns
    -------
    ndarray of shape (sources, retrieved)
        The absolute correlations; 0 for a constant row.
    """
    return np.abs(_unit_rows(true) @ _unit_rows(retrieved).T)


def score(X: FloatArray, A: FloatArray) -> dict[str, Any]:
    """Score one estimate.

    Parameters
    ----------
    X : ndarray of shape (240, 441)
        The data set.
    A : ndarray of shape (6, 441)
        The estimated maps.

    Returns
    -------
    dict
        ``reconstruction_error`` and ``map_error``; and for ``temporal`` and ``spatial``: the
        ``_sum`` of the six same-index correlations, each source's ``_best`` correlation with any
        retrieved one, and whether that ``_match`` has the same index (ties go to the lowest).
    """
    return _score(X, A, maps())


def score_2021(X: FloatArray, A: FloatArray) -> dict[str, Any]:
    """Score as the 2021 report did, against maps in another pixel order than the data's.

    Parameters
    ----------
    X : ndarray of shape (240, 441)
        The data set.
    A : ndarray of shape (6, 441)
        The estimated maps.

    Returns
    -------
    dict
        The entries of :func:`score`.
    """
    return _score(X, A, maps_2021())


def _score(X: FloatArray, A: FloatArray, true_maps: FloatArray) -> dict[str, Any]:
    H = A @ X.T
    scores = {"reconstruction_error": _reconstruction_error(X, A, H), "map_error": map_error(A)}
    tables = {"temporal": recovery(time_courses().T, H), "spatial": recovery(true_maps, A)}
    for name, table in tables.items():
        scores[f"{name}_sum"] = np.trace(table)
        scores[f"{name}_best"] = table.max(axis=1)
        scores[f"{name}_match"] = table.argmax(axis=1) == np.arange(len(table))
    return scores


def _unit_rows(rows: FloatArray) -> FloatArray:
    centred = rows - rows[:, :1]
    centred = centred - centred.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(centred, axis=1, keepdims=True)
    return np.asarray(centred / np.where(norms > 0, norms, 1.0))
