"""Starts by k-means on the locations, weighted by where the data carry signal."""

import numpy as np
from scipy.spatial import KDTree

from neurobasis.core.typing import FloatArray
from neurobasis.tfa.model.fields import Factors
from neurobasis.tfa.model.geometry import squared_scale
from neurobasis.tfa.model.scaling import Standardized, column_blocks

CLUSTER_STARTS = ("ncorr", "power", "kmeans")

_MOST_POINTS = 5000


def cluster_start(
    name: str,
    data: Standardized,
    coords: FloatArray,
    n_factors: int,
    width_bounds: tuple[float, float],
    seed: int,
) -> Factors:
    """Return one of :data:`CLUSTER_STARTS`.

    ``"kmeans"`` is BrainIAK's start: unweighted, with every width ω. ``"power"`` weights each
    location by its sum of squares above the median, and ``"ncorr"`` by its squared correlation
    with its neighbours; their widths follow each cluster's spread.
    """
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    rng = np.random.default_rng(seed)
    weights = np.ones(len(coords))
    if name != "kmeans":
        by_time = name == "ncorr" and len(data.data) > 1
        found = _neighbour_correlation(data, coords) if by_time else _excess_power(data)
        weights = found + 1e-12 * found.max() if found.any() else weights
    points = coords
    if len(coords) > (most := max(_MOST_POINTS, 20 * n_factors)):
        counts = rng.multinomial(most, weights / weights.sum())
        if np.count_nonzero(counts) >= n_factors:
            points, weights = coords[counts > 0], counts[counts > 0].astype(float)
    with threadpool_limits(1, "openmp"):  # its sums depend on the number of threads
        clusters = KMeans(n_factors, n_init=3, random_state=int(rng.integers(2**32)))
        labels = clusters.fit_predict(points, sample_weight=weights)
    centers = clusters.cluster_centers_
    widths = np.full(n_factors, squared_scale(coords))
    if name != "kmeans":
        squares = ((points - centers[labels]) ** 2).sum(axis=1)
        spread, mass = (np.bincount(labels, x, n_factors) for x in (weights * squares, weights))
        widths = 4 / coords.shape[1] * spread / np.where(mass > 0, mass, 1)
    return Factors.of(centers, np.clip(widths, *width_bounds))


def _excess_power(data: Standardized) -> FloatArray:
    blocks = (data.columns(block).astype(float) for block in column_blocks(data.data.shape))
    power = np.concatenate([(block**2).sum(axis=0) for block in blocks])
    if power.std() <= 1e-3 * power.mean():  # z-scoring has levelled it
        return np.zeros_like(power)
    return np.asarray(np.maximum(power - np.median(power), 0))


def _neighbour_correlation(data: Standardized, coords: FloatArray) -> FloatArray:
    count = min(2 * coords.shape[1], len(coords) - 1)
    neighbours = KDTree(coords).query(coords, k=count + 1)[1]
    correlation = np.empty(len(coords))
    for block in column_blocks(data.data.shape):
        needed, place = np.unique(neighbours[block], return_inverse=True)
        courses = data.columns(needed).T.astype(float, order="C")
        courses -= courses.mean(axis=1, keepdims=True)
        norms = np.linalg.norm(courses, axis=1, keepdims=True)
        courses /= np.where(norms > 0, norms, 1)
        own, *others = place.T
        correlation[block] = np.vecdot(courses[own], sum(courses[i] for i in others)) / count
    return np.maximum(correlation, 0) ** 2
