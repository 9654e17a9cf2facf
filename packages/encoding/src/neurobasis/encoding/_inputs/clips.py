"""Clips that recur elsewhere in a study, by which a model could learn its held-out responses."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neurobasis.core.typing import BoolArray, FloatArray, IntArray

from .repeats import compared_features

#: A window has at least so many samples, and so many values.
_SHORTEST = 6
_FEWEST_VALUES = 128
#: Two windows are one clip above this similarity, which a shift by half a sample leaves...
_ALIKE = 0.6
#: ...if that is also so many times the root mean square of the window's similarity to all others.
_CLEAR_PEAK = 5
#: So many held-out windows are searched for at once. The first search is spread over all of them,
#: and ends the matter unless this share of them recurs.
_BATCH = 256
_NEGLIGIBLE = 0.02


def recurring_rows(features: FloatArray, train: IntArray, test: IntArray, reach: int) -> BoolArray:
    """Mark the `train` rows that lie within `reach` of a clip that the `test` rows present too.

    Both are in order of time.
    """
    columns = compared_features(features.shape[1])
    length = max(_SHORTEST, math.ceil(_FEWEST_VALUES / len(columns)))
    marked = np.zeros(len(train), dtype=bool)
    if min(len(train), len(test)) < length + 2:
        return marked

    # Each window is its samples' directions of change, so a product is their mean cosine.
    directions = _directions(features[np.ix_(np.r_[train, test], columns)]) / math.sqrt(length)
    windows = sliding_window_view(directions, length, axis=0)
    old = windows[: len(train) - length - 1].reshape(-1, length * len(columns))
    new = windows[len(train) :]

    found = np.zeros(len(old), dtype=bool)
    n_batches = math.ceil(len(new) / _BATCH)
    for batch in range(n_batches):
        similarity = new[batch::n_batches].reshape(-1, old.shape[1]) @ old.T
        chance = np.sqrt(np.vecdot(similarity, similarity) / len(old))
        matches = similarity > np.maximum(_ALIKE, _CLEAR_PEAK * chance)[:, None]
        if batch == 0 and matches.any(axis=1).mean() < _NEGLIGIBLE:
            return marked
        found |= matches.any(axis=0)

    for start in np.flatnonzero(found):
        marked[max(start - reach, 0) : start + length + 2 + reach] = True
    return marked


def _directions(features: FloatArray) -> FloatArray:
    """Return the changes over two samples as unit vectors, so that no spike outweighs the rest.

    Where one feature makes most of a change, it is a task's condition, which is meant to recur.
    """
    changes = features[2:].astype(np.float64) - features[:-2]
    sizes = np.linalg.norm(changes, axis=0)
    changes /= np.where(sizes > 0, sizes, 1)
    norms = np.linalg.norm(changes, axis=1, keepdims=True)
    is_spread = norms > 1.2 * np.abs(changes).max(axis=1, keepdims=True)
    return np.asarray(changes / np.where(is_spread, norms, np.inf), np.float32)
