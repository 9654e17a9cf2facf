"""Decoding between words and brains through factor weights, with its permutation null."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.inference import permutation_p_values
from neurobasis.core.linalg import solve_psd
from neurobasis.core.memory import require_memory
from neurobasis.core.plotting import get_axes, new_figure
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, IntArray, PathLike, RandomStateLike
from neurobasis.tfa._inputs.study import Subject, list_subjects, named
from neurobasis.tfa._inputs.time_courses import check_same_factors
from neurobasis.tfa._math.word_maps import ALPHAS, N_FOLDS, Brains, WordMaps, measures
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DIRECTIONS = ("to_brain", "to_word")
MEASURES = ("top_1", "rank", "two_vs_two", "correlation")


@dataclass(frozen=True, eq=False, repr=False)
class WordNull(Saveable):
    """The permutation null of :func:`decode_words`, which is valid for one fit and embedding.

    Attributes
    ----------
    values : ndarray of shape (n_permutations, 2, 4)
        The mean over subjects, by direction and measure as in ``WordDecoding.table``.
    permutations : ndarray of shape (n_permutations, n_words)
        Word i got the embedding of word ``permutations[p, i]``.
    fit_hash, embeddings_hash : str
        SHA-256 of the subjects' factors, weights and trials, and of the embeddings.
    """

    values: FloatArray
    permutations: IntArray
    fit_hash: str
    embeddings_hash: str


@dataclass(frozen=True, eq=False)
class WordDecoding(Saveable):
    """The result of :func:`decode_words`.

    Attributes
    ----------
    words : list
        In sorted order.
    scores : dict of ndarray of shape (n_subjects, n_words, n_words)
        For ``"to_brain"`` and ``"to_word"``: [s, i, j] is the correlation of the prediction for
        held-out subject s and word i with the real image or embedding of word j.
    alphas : dict of ndarray of shape (n_subjects, n_words)
        The chosen penalties.
    null : WordNull
        The permutation null, which a later call can reuse.
    """

    words: list[Any]
    scores: dict[str, FloatArray]
    alphas: dict[str, FloatArray]
    null: WordNull

    def __repr__(self) -> str:
        return f"WordDecoding\n{self.table.round(3)}"

    @property
    def subject_table(self) -> pd.DataFrame:
        """The four measures, by direction and held-out subject."""
        parts = {d: pd.DataFrame(measures(self.scores[d]), columns=MEASURES) for d in DIRECTIONS}
        return pd.concat(parts, names=["direction", "subject"])

    @property
    def table(self) -> pd.DataFrame:
        """The mean ``value``, ``chance`` and uncorrected ``p_value``, by direction and measure."""
        values = np.concatenate([measures(self.scores[d]).mean(axis=0) for d in DIRECTIONS])
        null = self.null.values.reshape(-1, len(values))
        columns = {"value": values, "chance": [1 / len(self.words), 0.5, 0.5, 0] * 2}
        p_values = permutation_p_values(values, null) if len(null) else np.nan
        index = pd.MultiIndex.from_product([DIRECTIONS, MEASURES], names=["direction", "measure"])
        return pd.DataFrame({**columns, "p_value": p_values}, index)

    def plot(self, measure: str = "rank", *, ax: Axes | None = None) -> Axes:
        """Draw each subject's `measure`, their mean, and the middle 95 % of the mean's null.

        Parameters
        ----------
        measure : {"top_1", "rank", "two_vs_two", "correlation"}, default "rank"
            The column of ``subject_table`` to draw.
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        column = MEASURES.index(check_choice("measure", measure, MEASURES))
        ax = get_axes(ax, figsize=(7, 2.6))
        values = self.subject_table[measure].unstack().loc[list(DIRECTIONS)].to_numpy()
        if len(self.null.values):
            low, high = np.percentile(self.null.values[..., column], [2.5, 97.5], axis=0)
            ax.barh([0, 1], high - low, 0.5, low, color="0.85", label="95 % of the null")
        rows = np.repeat([0, 1], values.shape[1])
        ax.plot(values.ravel(), rows, ".", color="C0", label="Subjects")
        ax.plot(values.mean(axis=1), [0, 1], "|", color="C3", ms=24, mew=2, label="Mean")
        ax.use_sticky_edges = False
        ax.set_yticks([0, 1], ["Word → brain", "Brain → word"])
        ax.set(xlabel=measure.replace("_", " ").capitalize(), ylim=(1.5, -1))
        ax.legend(loc="upper center", ncols=3, frameon=False, fontsize=8, markerscale=0.6)
        ax.spines[["top", "right"]].set_visible(False)
        return ax

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : path
            The file to write. An earlier one is replaced only once the new one is complete.
        """
        from neurobasis.core.report import Report

        figure = new_figure(7, 2.6)
        self.plot(ax=figure.add_subplot())
        page = Report("Word decoding").text(
            "The maps never see the held-out subject or word, but the template and the scaling saw "
            "all images: the evaluation is transductive. The p-values are not corrected for the "
            "eight measures."
        )
        page.facts({"Words": len(self.words), "Permutations": len(self.null.values)})
        page.table(self.table).figure(figure)
        page.section("Subjects").table(self.subject_table).save(path)


def decode_words(
    model: HTFA | list[TFA],
    X: Any,
    words: Any,
    embeddings: Mapping[Any, Any] | pd.DataFrame,
    *,
    confounds: Any = None,
    n_permutations: int = 1000,
    null: WordNull | None = None,
    random_state: RandomStateLike = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> WordDecoding:
    """Predict a new subject's image from a new word's embedding, and the reverse.

    For each subject and word in turn, ridge maps between embeddings and factor weights are trained
    on the other subjects' other words (the task is that of Mitchell et al., 2008, Science
    320:1191). The evaluation is transductive: the template and the scaling saw all images.

    Parameters
    ----------
    model : fitted HTFA, or a list of fitted TFAs whose factors correspond
        Fitted without the words, to all the trials.
    X : list
        Each subject's data, as they were fitted.
    words : array of shape (n_samples,), or a list with one for each subject
        The word of each sample; None or NaN for rest. Every subject needs every word.
    embeddings : mapping from word to vector, or DataFrame with the words as its index
        The penalties run from 10⁻³ to 10⁵, which suits vectors with entries of 0.01 to 10.
    confounds : list, optional
        Those of the fit.
    n_permutations : int, default 1000
        Draws of the null, which permutes the embeddings over words and repeats everything.
    null : WordNull, optional
        An earlier result's, instead of new draws. It is refused unless the fit, the words and the
        embeddings are exactly those that it was made with.
    random_state : int, Generator, RandomState or None, default 0
        Seeds the random draws. None gives new ones each time.
    n_jobs : int, optional
        The number of workers, as in joblib. Results do not depend on it.
    progress : bool, default True
        Whether long work shows a progress bar, on a terminal or in a notebook.

    Returns
    -------
    WordDecoding
        The scores in both directions, with their null.
    """
    fits = _list_fits(model)
    vocabulary, codes = _read_words(words, fits)
    vectors = _read_embeddings(embeddings, vocabulary)
    n, k = len(vocabulary), len(fits[0].centers_)
    hashes = _fit_hash(fits, codes), _hash(vectors)
    n_draws = check_integer("n_permutations", n_permutations, minimum=0)
    if null is not None:
        _check_null(null, *hashes)
        n_draws = 0
    require_memory(
        8.0 * n * (len(fits) * n * (2 * n + 4 * k + 50) + n_draws * (4 + len(fits) / 2)),
        f"Decoding {n:,} words in {len(fits)} subjects",
        "Use fewer words, subjects or permutations.",
    )
    brains = _summarise(fits, list_subjects(X, confounds=confounds), codes)
    # Fit the maps under the true pairing of words and embeddings, and under each permutation.
    drawn = as_generator(random_state).permuted(np.tile(np.arange(n), (n_draws, 1)), axis=1)
    maps = WordMaps(brains, vectors)
    maps.fit(np.vstack([np.arange(n), drawn]), n_jobs, progress)
    directions = maps.to_brain, maps.to_word
    if null is None:
        parts = [[measures(f(block)).mean(axis=1) for f in directions] for block in maps.blocks()]
        null = WordNull(np.concatenate(parts, axis=1).swapaxes(0, 1)[1:], drawn, *hashes)
    scores = dict(zip(DIRECTIONS, (f(slice(1))[0] for f in directions), strict=True))
    alphas = {"to_brain": ALPHAS[maps.brain_choices[0]], "to_word": ALPHAS[maps.word_choices[0]]}
    return WordDecoding(vocabulary, scores, alphas, null)


def _list_fits(model: object) -> list[TFA]:
    fits = getattr(model, "subjects_", model)
    if not isinstance(fits, list | tuple) or not all(hasattr(fit, "weights_") for fit in fits):
        raise TypeError("model must be a fitted HTFA, or a list of fitted TFAs.")
    if len(fits) < 2 or len({len(fit.centers_) for fit in fits}) > 1:
        raise ValueError("model must have two or more subjects, with the same number of factors.")
    if fits is model:
        check_same_factors(fits, "model")
    return list(fits)


def _read_words(words: Any, fits: list[TFA]) -> tuple[list[Any], list[IntArray]]:
    """Return the sorted words, and each sample's place among them or −1."""
    own = isinstance(words, list | tuple) and any(np.ndim(item) for item in words[:1])
    listed = words if own or getattr(words, "ndim", 0) == 2 else [words] * len(fits)
    if len(listed) != len(fits):
        raise ValueError(
            f"words has {len(listed)} lists; give one for each of {len(fits)} subjects."
        )
    each = [np.asarray(labels, dtype=object) for labels in listed]
    for s, (labels, fit) in enumerate(zip(each, fits, strict=True)):
        if labels.shape != (len(fit.weights_),):
            raise ValueError(
                f"words has shape {labels.shape} for subject {s}; give one for each of its "
                f"{len(fit.weights_)} samples."
            )
    codes, found = pd.factorize(np.concatenate(each), sort=True)
    parts = np.split(codes, np.cumsum([len(labels) for labels in each])[:-1])
    if len(found) <= N_FOLDS:
        raise ValueError(f"words has {len(found)} different words; give {N_FOLDS + 1} or more.")
    for s, part in enumerate(parts):
        absent = np.setdiff1d(np.arange(len(found)), part)
        if len(absent):
            raise ValueError(f"Subject {s} has no sample of {found[absent[0]]!r}; all need one.")
    return list(found), parts


def _read_embeddings(embeddings: Any, words: list[Any]) -> FloatArray:
    table = isinstance(embeddings, pd.DataFrame)
    if not table and not isinstance(embeddings, Mapping):
        raise TypeError(
            "embeddings must say which vector is which word's: give dict(zip(words, vectors)), or "
            "a DataFrame with the words as its index."
        )
    known = embeddings.index if table else embeddings
    absent = [word for word in words if word not in known]
    if absent:
        raise ValueError(f"embeddings lacks {absent[:5]}. Add them, or label those samples None.")
    try:
        vectors = np.array([(embeddings.loc if table else embeddings)[w] for w in words], float)
    except (TypeError, ValueError):
        vectors = np.empty(0)
    if vectors.ndim != 2 or vectors.shape[1] < 3 or not np.isfinite(vectors).all():
        raise ValueError("embeddings must give each word one finite vector, all of one length ≥ 3.")
    if (vectors == vectors[0]).all():
        raise ValueError("embeddings gives every word the same vector; there is nothing to decode.")
    return vectors


def _summarise(fits: list[TFA], X: list[Subject], codes: list[IntArray]) -> Brains:
    """Average each word's trials, reading one subject at a time."""
    if len(X) != len(fits):
        raise ValueError(f"X has {len(X)} subjects, but the model has {len(fits)}.")
    parts = []
    for s, (fit, subject, labels) in enumerate(zip(fits, X, codes, strict=True)):
        trials = labels == np.arange(labels.max() + 1)[:, None]
        means = trials / trials.sum(axis=1, keepdims=True)
        with named(subject.name):
            images = means @ fit.standardized(
                subject.X, runs=fit.runs_, confounds=subject.confounds
            )
        weights, factors = means @ fit.weights_, fit.factors_
        # The images must give back the fitted weights, or they are not the fitted data.
        gram = factors @ factors.T + fit.ridge_ * np.eye(len(factors))
        gap = (solve_psd(gram, factors @ images.T).T - weights) @ factors
        if np.linalg.norm(gap) > 1e-3 * np.linalg.norm(images):
            raise ValueError(
                f"X[{s}] does not give the weights of the model's subject {s}. Pass the fitted "
                "data and confounds, in the fitted order."
            )
        factors -= factors.mean(axis=1, keepdims=True)
        images -= images.mean(axis=0)
        images -= images.mean(axis=1, keepdims=True)
        parts.append((weights, factors @ factors.T, images @ factors.T, images @ images.T))
    return Brains(*map(np.stack, zip(*parts, strict=True)))


def _check_null(null: Any, fit_hash: str, embeddings_hash: str) -> None:
    if not isinstance(null, WordNull):
        raise TypeError(f"null must be an earlier result's null; found {type(null).__name__}.")
    if (null.fit_hash, null.embeddings_hash) != (fit_hash, embeddings_hash):
        what = "another fit or other words" if null.fit_hash != fit_hash else "other embeddings"
        raise ValueError(f"null was made with {what}. Leave it out to draw a new one.")


def _fit_hash(fits: list[TFA], codes: list[IntArray]) -> str:
    names = (
        "component_centers_",
        "component_widths_",
        "component_proportions_",
        "weights_",
        "coords_",
    )
    kernels = [list(fit.kernel.encode()) for fit in fits]
    return _hash(*(getattr(fit, name) for fit in fits for name in names), *kernels, *codes)


def _hash(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(np.shape(array)).encode() + np.asarray(array, dtype="<f8").tobytes())
    return digest.hexdigest()
