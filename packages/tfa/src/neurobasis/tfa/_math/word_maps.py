"""Ridge maps between word embeddings and factor weights, for many pairings of the two at once.

A ridge prediction is linear in the targets, and its cross-validated error is a quadratic form in
them. Both depend on the design alone, and a permutation only reorders the targets. So each design
is decomposed once, and a permutation costs an inner product with the targets' Gram matrix.

An *order* gives each word an embedding: word i gets embedding ``order[i]``.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from neurobasis.core.linalg import ridge_factors
from neurobasis.core.parallel import parallel_map
from neurobasis.core.typing import FloatArray, IntArray

ALPHAS = np.logspace(-3, 5, 17)
N_FOLDS = 5
_BLOCK = 2**21  # entries
_IN_CACHE = 16  # times smaller, for what is used once
_TIE = 1e-12


@dataclass(frozen=True, eq=False)
class Brains:
    """All that the maps need of S subjects' responses to N words.

    With the factors F and the images I each centred over voxels, `factor_gram` is FFᵀ (S, K, K),
    `cross` is IFᵀ (S, N, K) and `image_gram` is IIᵀ (S, N, N). `weights` is (S, N, K).
    """

    weights: FloatArray
    factor_gram: FloatArray
    cross: FloatArray
    image_gram: FloatArray


class WordMaps:
    """The maps in both directions, for every held-out subject and word."""

    def __init__(self, brains: Brains, embeddings: FloatArray) -> None:
        self.brains, self.embeddings = brains, embeddings
        n = len(embeddings)
        self._kept = kept = ~np.eye(n, dtype=bool)
        # Axes: the held-out word, the subject, then words or factors.
        centred = np.stack([_about_training_mean(brains.weights, rows) for rows in kept])
        self._scales = np.sqrt((centred**2).mean(axis=2, where=kept[:, None, :, None]))
        self._scores = centred / np.where(self._scales > 0, self._scales, 1)[:, :, None]
        total = self._scores.sum(axis=1, keepdims=True)
        self._others = (total - self._scores) / (len(brains.weights) - 1)
        self._candidates = np.stack([_candidate_gram(embeddings, rows) for rows in kept])

    def fit(self, orders: IntArray, n_jobs: int | None, progress: bool) -> None:
        """Choose every penalty, for each of the `orders` (P, N)."""
        n, n_subjects = len(self.embeddings), len(self.brains.weights)
        self.orders, self._inverses = orders, np.argsort(orders, axis=1)
        # Brain to word: one design for each held-out word and subject.
        shifted = self.embeddings - self.embeddings.mean(axis=0)
        task = partial(_fit_to_word, shifted @ shifted.T, orders)
        found = parallel_map(
            task,
            list(enumerate(self._scores)),
            n_jobs=n_jobs,
            progress=progress,
            description="Words",
        )
        self._word_hats, chosen = map(np.stack, zip(*found, strict=True))
        self.word_choices = chosen.transpose(1, 2, 0)  # (P, S, N)

        # Word to brain. The folds go with the embeddings, by their values, so that these designs
        # never change.
        ranks = np.argsort(np.lexsort(self.embeddings.T[::-1]))
        left, values, _ = np.linalg.svd(shifted, full_matrices=False)
        design, alphas = (left * values)[None], ALPHAS / (n_subjects - 1)
        grams = self._others @ self._others.swapaxes(-1, -2)
        grams = np.ascontiguousarray(grams.reshape(n, n_subjects, -1).swapaxes(1, 2))
        self._brain_hats = np.empty((n, len(ALPHAS), n))
        self.brain_choices = np.empty_like(self.word_choices)
        for j in range(n):
            forms, self._brain_hats[j] = _operators(design, design[0, j], j, ranks, alphas)
            for block in _blocks(len(orders), _IN_CACHE * forms.shape[1] * n_subjects):
                words = self._inverses[block]
                pairs = words[:, j, None] * n * n + _pair_index(words)
                errors = forms @ grams.reshape(-1, n_subjects).take(pairs, axis=0)
                self.brain_choices[block][np.arange(len(words)), :, words[:, j]] = errors.argmin(1)

    def blocks(self) -> list[slice]:
        """Cut the orders into pieces whose scores fit in little memory."""
        s, n, k = self.brains.weights.shape
        return _blocks(len(self.orders), 4 * s * n * max(n, k))

    def to_brain(self, block: slice) -> FloatArray:
        """Return correlations (P, S, N, N) of each word's predicted image with the real images."""
        orders, b = self.orders[block], self.brains
        choices = self.brain_choices[block].transpose(2, 1, 0)  # (N, S, P)
        hats = self._brain_hats[orders.T[:, None], choices]
        hats = np.take_along_axis(hats, orders[None, None], axis=3)
        weights = (hats @ self._others) * self._scales[:, :, None]  # (N, S, P, K)
        # Correlate with the images, which are centred on the training words' mean.
        means = self._kept / (len(self._kept) - 1)
        products = weights @ b.cross.swapaxes(1, 2)
        products -= products @ means[:, None, :, None]
        to_mean = (means @ b.image_gram).swapaxes(0, 1)  # (N, S, N)
        images = b.image_gram.diagonal(0, 1, 2) - 2 * to_mean + to_mean @ means[:, :, None]
        predicted = np.einsum("nspk,nspk->nsp", weights @ b.factor_gram, weights)
        scores = _cosines(products, predicted[..., None], images[:, :, None])
        return scores.transpose(2, 1, 0, 3)

    def to_word(self, block: slice) -> FloatArray:
        """Correlate (P, S, N, N) predicted with real embeddings, in the latter's order."""
        words = self._inverses[block]
        choices = np.take_along_axis(self.word_choices[block], words[:, None], axis=2)
        subjects = np.arange(choices.shape[1])[:, None]
        hats = self._word_hats[words.T[:, None], subjects, choices.transpose(2, 1, 0)]
        hats = np.take_along_axis(hats, words[None, None], axis=3)  # (N, S, P, N)
        products = hats @ self._candidates[:, None]
        predicted = np.einsum("nspj,nspj->nsp", products, hats)
        real = self._candidates.diagonal(0, 1, 2)[:, None, None]
        return _cosines(products, predicted[..., None], real).transpose(2, 1, 0, 3)


def measures(scores: FloatArray) -> FloatArray:
    """Return top-1, rank and 2-vs-2 accuracy and the mean true score, from (..., N, N) to (..., 4).

    A tie counts as what a coin would give.
    """
    n, true = scores.shape[-1], scores.diagonal(0, -2, -1)
    margins = true[..., None] - scores
    pairs = margins + margins.swapaxes(-1, -2)
    # Count the candidates that the true one beats, and the pairs that beat their swap.
    below, tied = (margins > _TIE).sum(axis=-1), (np.abs(margins) <= _TIE).sum(axis=-1)
    wins = (pairs > _TIE).sum(axis=-1) + ((np.abs(pairs) <= _TIE).sum(axis=-1) - 1) / 2
    top_1 = (below + tied == n) / tied
    rank = (below + (tied - 1) / 2) / (n - 1)
    two_vs_two = wins / (n - 1)
    each = [top_1, rank, two_vs_two, true]
    return np.stack([values.mean(axis=-1) for values in each], axis=-1)


def _fit_to_word(
    gram: FloatArray, orders: IntArray, task: tuple[int, FloatArray]
) -> tuple[FloatArray, IntArray]:
    """Return one held-out word's hats (S, alphas, N) and chosen penalties (P, S)."""
    word, scores = task
    ranks = np.arange(scores.shape[1])
    parts = [
        _operators(np.delete(scores, s, axis=0), scores[s, word], word, ranks, ALPHAS)
        for s in range(len(scores))
    ]
    forms, hats = map(np.stack, zip(*parts, strict=True))
    choices = np.empty((len(orders), len(scores)), dtype=np.int8)
    for block in _blocks(len(orders), forms.shape[-1]):
        errors = gram.take(_pair_index(orders[block])) @ forms.reshape(-1, forms.shape[-1]).T
        choices[block] = errors.reshape(-1, *forms.shape[:2]).argmin(axis=2)
    return hats, choices


def _operators(
    design: FloatArray, query: FloatArray, held_out: int, ranks: IntArray, alphas: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Describe ridge regression on `design` (repeats, N, features) for any targets Y (N, any).

    Returns, for each penalty, the upper triangle of the form whose inner product with that of YYᵀ
    is the cross-validated squared error, and the hat h for which hᵀY is the prediction at `query`
    less the training mean. The training words are dealt into folds in the order of `ranks`.
    """
    repeats, n, width = design.shape
    training = np.argsort(ranks)
    training = training[training != held_out]

    def hats(words: IntArray, points: FloatArray) -> FloatArray:
        rows = design[:, words].reshape(-1, width)
        mean = rows.mean(axis=0)
        left, gains, right = ridge_factors(rows - mean, alphas)
        per_word = right.reshape(len(right), repeats, -1).sum(axis=1)
        spread = np.zeros((len(right), n))
        spread[:, words] = per_word - per_word.mean(axis=1, keepdims=True)
        scaled = (points - mean) @ left * gains[:, None]
        return np.asarray(scaled.reshape(-1, len(right)) @ spread).reshape(len(alphas), -1, n)

    # Each fold maps the targets linearly to its residuals: (alphas, held-out rows, N).
    residuals = []
    for fold in range(N_FOLDS):
        test, train = training[fold::N_FOLDS], np.delete(training, slice(fold, None, N_FOLDS))
        offsets = np.zeros((repeats, len(test), n))
        offsets[..., train], offsets[:, range(len(test)), test] = 1 / len(train), -1
        residuals.append(hats(train, design[:, test].reshape(-1, width)))
        residuals[-1] += offsets.reshape(-1, n)
    # The squared error is a symmetric form, so its upper triangle is enough.
    joined = np.concatenate(residuals, axis=1)
    rows, columns = np.triu_indices(n)
    forms = (joined.swapaxes(1, 2) @ joined).reshape(len(alphas), -1).take(rows * n + columns, 1)
    return forms * np.where(rows == columns, 1, 2), hats(training, query[None])[:, 0]


def _candidate_gram(embeddings: FloatArray, training: IntArray) -> FloatArray:
    """Centre embeddings on the training mean, project them on the training span, and pair them."""
    centred = _about_training_mean(embeddings, training)
    _, values, basis = np.linalg.svd(centred[training], full_matrices=False)
    basis = basis[values > 1e-8 * values[0]]
    projected = centred @ basis.T @ basis
    projected -= projected.mean(axis=1, keepdims=True)
    return np.asarray(projected @ projected.T)


def _about_training_mean(values: FloatArray, training: IntArray) -> FloatArray:
    shifted = values - values[..., training, :][..., :1, :]  # a constant becomes exactly 0
    return np.asarray(shifted - shifted[..., training, :].mean(axis=-2, keepdims=True))


def _pair_index(orders: IntArray) -> IntArray:
    """Return where the upper triangles of a reordered (N, N) matrix lie in the flat original."""
    rows, columns = np.triu_indices(orders.shape[1])
    return np.asarray((orders * orders.shape[1]).take(rows, 1) + orders.take(columns, 1))


def _cosines(products: FloatArray, first: FloatArray, second: FloatArray) -> FloatArray:
    for squares in (first, second):
        products /= np.sqrt(np.where(squares > 0, squares, np.inf))
    return products


def _blocks(n: int, size: int) -> list[slice]:
    step = max(1, _BLOCK // size)
    return [slice(start, start + step) for start in range(0, n, step)]
