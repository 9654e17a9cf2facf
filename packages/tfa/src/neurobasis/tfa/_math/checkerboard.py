"""Scores of spatial maps on voxels that were not used to estimate their weights."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import eigh
from scipy.spatial import KDTree

from neurobasis.core.linalg import solve_psd
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.tfa._math.products import Backend
from neurobasis.tfa._math.scaling import column_blocks
from neurobasis.tfa._math.weights import project


def checkerboard(coords: FloatArray, block_size: float) -> BoolArray:
    """Colour each location by the parity of its block."""
    # Coordinates that lie on a block's edge but for rounding all fall on one side of it.
    blocks = np.floor((coords - coords.min(axis=0)) / block_size + 1e-5).astype(np.int64)
    return np.asarray(blocks.sum(axis=1) % 2 == 1)


def map_scores(
    maps: FloatArray, data: FloatArray, black: BoolArray, penalties: list[float]
) -> list[float]:
    """Return 1 − ‖X − WF‖²/‖X‖² on one colour, with W from the other, for each ridge penalty.

    The two colours' scores are averaged. `maps` is (K, V) and `data` (T, V).
    """

    def pair(voxels: IntArray) -> tuple[FloatArray, FloatArray]:
        return maps.take(voxels, axis=1), data.take(voxels, axis=1)

    # FFᵀ, FXᵀ and ‖X‖² on each colour are all that the scores need.
    sides = []
    for voxels in map(np.flatnonzero, (black, ~black)):
        blocks = [voxels[block] for block in column_blocks((len(data), len(voxels)))]
        sides.append(project(pair, blocks, Backend()))
    scores = np.zeros(len(penalties))
    for (gram, cross, _), (scored_gram, scored_cross, energy) in (sides, sides[::-1]):
        for i, penalty in enumerate(penalties):
            weights = solve_psd(gram + penalty * np.eye(len(gram)), cross)
            scores[i] += np.vdot(weights, 2 * scored_cross - scored_gram @ weights) / energy / 2
    return list(scores)


def neighbour_score(data: FloatArray, coords: FloatArray, black: BoolArray, radius: float) -> float:
    """Score the mean of the other colour's locations within `radius`, or 0 where there is none."""
    score, energies = 0.0, _energies(data)
    for side in (black, ~black):
        sources, scored = KDTree(coords[~side]), np.flatnonzero(side)
        known, error = np.ascontiguousarray(data[:, ~side].T), 0.0
        for block in column_blocks((len(data), len(scored))):
            voxels = scored[block]
            # A sparse matrix (scored voxels, known voxels) that averages the neighbours.
            pairs = KDTree(coords[voxels]).sparse_distance_matrix(
                sources, radius * (1 + 1e-5), output_type="ndarray"
            )
            rows, columns = pairs["i"], pairs["j"]
            shares = 1 / np.bincount(rows)[rows].astype(known.dtype)
            mean = sparse.csr_array((shares, (rows, columns)), shape=(len(voxels), len(known)))
            error += _energies(data[:, voxels] - (mean @ known).T).sum()
        score += (1 - error / energies[side].sum()) / 2
    return score


def principal_maps(data: FloatArray, n: int) -> FloatArray:
    """Return up to `n` leading spatial singular vectors of `data` (T, V).

    Each is scaled so that its weights have a variance of 1, as the ridge penalty assumes. At unit
    length the weights would be large, and the penalty would shrink them far too much.
    """
    wide = data.shape[0] <= data.shape[1]
    gram: Any
    if wide:
        blocks = (data[:, b].astype(np.float64) for b in column_blocks(data.shape))
        gram = sum(block @ block.T for block in blocks)
    else:
        gram = data.T @ data.astype(np.float64)
    size = min(data.shape)
    values, vectors = eigh(gram, subset_by_index=(max(0, size - n), size - 1))
    kept = values > 1e-10 * values[-1]
    values, vectors = values[kept], vectors[:, kept].T
    maps = vectors.astype(data.dtype) @ data if wide else np.sqrt(values)[:, None] * vectors
    return np.asarray(maps / np.sqrt(len(data)), dtype=np.float64)


def _energies(data: FloatArray) -> FloatArray:
    return np.asarray(np.einsum("tv,tv->v", data, data, dtype=np.float64))
