"""Reconstruction of held-out samples and voxels: against controls, and over numbers of factors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.folds import make_folds
from neurobasis.core.images import clean_runs, confound_matrix
from neurobasis.core.parallel import progress_bar
from neurobasis.core.plotting import get_axes, new_figure
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import BoolArray, FloatArray, IntArray, PathLike, RandomStateLike
from neurobasis.tfa._inputs.recording import Recording
from neurobasis.tfa._inputs.study import Subject, list_subjects, named
from neurobasis.tfa._math.checkerboard import (
    checkerboard,
    map_scores,
    neighbour_score,
    principal_maps,
)
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.scaling import Standardized, column_blocks
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PROTOCOL = (
    "Maps are fitted on training samples. On the test samples, weights are estimated from one "
    "colour of a checkerboard of voxels and scored on the other."
)
_AT_THE_EDGE = "The best candidate is the largest, so a larger one may be better still."


@dataclass(frozen=True, eq=False)
class HeldOutScores(Saveable):
    """The result of :func:`held_out_reconstruction`.

    Attributes
    ----------
    table : DataFrame
        Columns ``fold``, ``subject``, ``maps``, and R² with ``ridge`` and with ``ols`` weights.
        The neighbours' mean has no weights, so its two figures are equal.
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        return f"HeldOutScores\n{self.summary.round(4)}"

    @property
    def summary(self) -> pd.DataFrame:
        """Mean R² over folds and subjects: a row for each kind of maps, ``ridge`` and ``ols``."""
        return self.table.groupby("maps", sort=False)[["ridge", "ols"]].mean()

    def plot(self, weights: str = "ridge", *, ax: Axes | None = None) -> Axes:
        """Draw R² with ``"ridge"`` or ``"ols"`` weights; a dot is a subject in a fold.

        Parameters
        ----------
        weights : {"ridge", "ols"}, default "ridge"
            How the weights on the test samples were estimated.
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        from neurobasis.tfa.plotting.charts import plot_bars

        column = check_choice("weights", weights, ("ridge", "ols"))
        values = self.table.pivot(index=["fold", "subject"], columns="maps", values=column)
        return plot_bars(values[self.summary.index], f"Held-out R², {weights} weights", ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : path
            The file to write. An earlier one is replaced only once the new one is complete.
        """
        from neurobasis.core.report import Report

        figure = new_figure(9, 3.2)
        for weights, ax in zip(("ridge", "ols"), figure.subplots(1, 2), strict=True):
            self.plot(weights, ax=ax)
        page = Report("Held-out reconstruction").text(_PROTOCOL)
        page.table(
            self.summary,
            "R² by kind of maps. frozen is the start of the fit, random has random centres, and "
            "neighbours predicts a voxel by the mean of those nearby.",
        )
        page.figure(figure, "A PCA map has a parameter for each voxel, and a factor has a few.")
        page.section("Every fold and subject").table(self.table).save(path)


@dataclass(frozen=True, eq=False)
class FactorChoice(Saveable):
    """The result of :func:`choose_n_factors`.

    Attributes
    ----------
    table : DataFrame
        Columns ``n_factors``, ``fold``, ``subject`` and the held-out ``r2``.
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        text = f"FactorChoice(n_factors={self.n_factors})\n{self.summary.round(4).to_string()}"
        if self.n_factors == self.summary.index[-1]:
            text += f"\n{_AT_THE_EDGE}"
        return text

    @property
    def summary(self) -> pd.Series:
        """Mean R² over folds and subjects, by the number of factors."""
        return self.table.groupby("n_factors")["r2"].mean()

    @property
    def n_factors(self) -> int:
        """The candidate with the highest mean. If it is the largest, try larger ones."""
        return int(self.summary.idxmax())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw R² against the number of factors; a dot is a subject in a fold.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        ax = get_axes(ax, figsize=(6, 3.5))
        ax.plot(self.table["n_factors"], self.table["r2"], ".", color="0.6", ms=4)
        ax.plot(self.summary.index, self.summary, marker="o")
        ax.axvline(self.n_factors, color="0.3", linestyle=":", linewidth=1)
        ax.set(xlabel="Factors", ylabel="Held-out R²")
        ax.locator_params(axis="x", integer=True)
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

        figure = new_figure(6, 3.5)
        self.plot(ax=figure.add_subplot())
        page = Report("The number of factors").text(_PROTOCOL).facts({"Best": self.n_factors})
        if self.n_factors == self.summary.index[-1]:
            page.warning(_AT_THE_EDGE)
        page.figure(figure).table(self.summary.to_frame()).save(path)


def held_out_reconstruction(
    model: TFA | HTFA,
    X: Any,
    *,
    coords: Any = None,
    runs: Any = None,
    confounds: Any = None,
    cv: Any = None,
    block_size: float = 16.0,
    random_state: RandomStateLike = 0,
) -> HeldOutScores:
    """Score a model and its controls on samples and voxels that did not shape the answer.

    Maps are fitted on a training segment. On the test segment, weights are estimated from one
    colour of a checkerboard and scored on the other by 1 − ‖X − WF‖²/‖X‖²; the colours then swap.

    The maps are ``fitted``; an HTFA's ``template``; the ``frozen`` start of a single fit;
    ``random`` voxels as centres, with the median fitted width; and the leading ``pca`` maps,
    scaled by their components' standard deviations. ``neighbours`` is the mean of the other colour
    within half a block.

    Parameters
    ----------
    model : TFA or HTFA
        Only its settings are used; an ``init`` or ``prior`` must not come from these data. Unless
        it has ``standardize=False``, each run is scaled by the mean and SD of its training samples,
        or by its own if it is held out whole.
    X : array, image, path or list
        The data, as for the model's ``fit``. All subjects are held in memory.
    coords : array or list of arrays, optional
        The voxels' positions, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.
    runs : array or list of arrays, optional
        The samples' run labels, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.
    confounds : array, DataFrame, path or list, optional
        As for the model's ``fit``. They are regressed out of each segment apart.
    cv : int, splitter or list of (train, test) row numbers, optional
        By default two halves, each scored by the other's fit: the first and the last runs, or the
        first and last 10/21 of a lone run (samples 0-79 and 88-167 of 168). A count gives folds of
        whole runs, or blocks of a lone run with the same gap.
    block_size : float, default 16.0
        The side of a checkerboard's block, in the units of the coordinates.
    random_state : int, Generator, RandomState or None, default 0
        Draws the random centres.

    Returns
    -------
    HeldOutScores
        R² of each kind of maps, for every fold and subject.

    Examples
    --------
    >>> from neurobasis.tfa import TFA, make_tfa_data
    >>> truth = make_tfa_data((20, 20), n_factors=3, random_state=0)
    >>> model = TFA(n_factors=3, standardize=False)
    >>> scores = held_out_reconstruction(model, truth.data, coords=truth.coords, block_size=4)
    >>> list(scores.summary.index)
    ['fitted', 'frozen', 'random', 'pca', 'neighbours']
    """
    rng = as_generator(random_state)
    rows = []
    folds = split_subjects(model, X, coords, runs, confounds, cv, block_size)
    for fold, subjects in enumerate(folds):
        whole, fits = fit_training(model, subjects)
        for s, (data, fit) in enumerate(zip(subjects, fits, strict=True)):
            penalties = [data.ridge, 0.0]
            for name, maps in _candidates(whole, fit, data, rng):
                rows.append((fold, s, name, *map_scores(maps, data.test, data.black, penalties)))
            score = neighbour_score(data.test, data.coords, data.black, block_size / 2)
            rows.append((fold, s, "neighbours", score, score))
    return HeldOutScores(pd.DataFrame(rows, columns=["fold", "subject", "maps", "ridge", "ols"]))


def choose_n_factors(
    model: TFA | HTFA,
    X: Any,
    candidates: Iterable[int],
    *,
    coords: Any = None,
    runs: Any = None,
    confounds: Any = None,
    cv: Any = None,
    block_size: float = 16.0,
) -> FactorChoice:
    """Score each of the `candidates` for ``n_factors`` as :func:`held_out_reconstruction` does.

    The weights are the model's own, ridge or least squares. The best score is optimistic, having
    been chosen. If the largest candidate wins, a warning says so.

    Parameters
    ----------
    model : TFA or HTFA
        Gives the other settings. It is not changed.
    X : array, image, path or list
        The data, as for the model's ``fit``. All subjects are held in memory.
    candidates : iterable of int
        The numbers of factors to compare.
    coords : array or list of arrays, optional
        The voxels' positions, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.
    runs : array or list of arrays, optional
        The samples' run labels, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.
    confounds : array, DataFrame, path or list, optional
        As for the model's ``fit``. They are regressed out of each segment apart.
    cv : int, splitter or list of (train, test) row numbers, optional
        The training and test samples, as in :func:`held_out_reconstruction`; by default two halves.
    block_size : float, default 16.0
        The side of a checkerboard's block, in the units of the coordinates.

    Returns
    -------
    FactorChoice
        Each candidate's held-out R², and the best candidate.

    Examples
    --------
    >>> from neurobasis.tfa import TFA, make_tfa_data
    >>> truth = make_tfa_data((20, 20), n_factors=3, random_state=0)
    >>> model = TFA(standardize=False)
    >>> choose_n_factors(model, truth.data, [1, 3, 9], coords=truth.coords, block_size=4).n_factors
    3
    """
    counts = sorted({check_integer("candidates", k, minimum=1) for k in candidates})
    if not counts:
        raise ValueError("candidates is empty; give the numbers of factors to compare.")
    rows = []
    folds = split_subjects(model, X, coords, runs, confounds, cv, block_size)
    for fold, subjects in enumerate(folds):
        # Largest first: one that is too large is refused before any work is done.
        for k in progress_bar(counts[::-1], description=f"Fold {fold}", progress=model.progress):
            fits = fit_training(model, subjects, n_factors=k)[1]
            for s, (data, fit) in enumerate(zip(subjects, fits, strict=True)):
                (score,) = map_scores(fit.factors_, data.test, data.black, [fit.ridge_])
                rows.append((k, fold, s, score))
    table = pd.DataFrame(rows, columns=["n_factors", "fold", "subject", "r2"])
    choice = FactorChoice(table.sort_values(["n_factors", "fold", "subject"], ignore_index=True))
    if len(counts) > 1 and choice.n_factors == counts[-1]:
        warnings.warn(f"n_factors={counts[-1]}: {_AT_THE_EDGE}", stacklevel=2)
    return choice


def _candidates(
    whole: TFA | HTFA, fit: TFA, data: Segments, rng: np.random.Generator
) -> Iterator[tuple[str, FloatArray]]:
    """Yield one subject's fitted maps and their controls."""
    k = len(fit.centers_)
    yield "fitted", fit.factors_
    start = whole
    if is_group_model(whole):
        yield "template", whole.factors_at(data.coords)
        shared = TFA().get_params().keys() - {"init"}
        start = TFA(**{name: v for name, v in whole.get_params().items() if name in shared})
    yield "frozen", fit_training(start, [data], max_iter=0, shape="radial")[0].factors_
    random = Factors.of(rng.choice(data.coords, k, replace=False), np.median(fit.widths_))
    yield "random", random.evaluate(data.coords, fit.kernel)
    yield "pca", principal_maps(data.train, k)


@dataclass(frozen=True, eq=False)
class Segments:
    """A subject's cleaned and scaled segments, of shape (n_samples, n_voxels)."""

    train: FloatArray
    test: FloatArray
    coords: FloatArray
    black: BoolArray

    @property
    def ridge(self) -> float:
        """The ridge penalty of a fit to the training data."""
        runs = np.zeros(len(self.train), dtype=np.intp)
        return Standardized(self.train, runs, None, None).ridge


def is_group_model(model: object) -> bool:
    """Tell an HTFA from a TFA, and refuse anything else."""
    if not isinstance(model, TFA | HTFA):
        raise TypeError(f"model must be a TFA or an HTFA; found {type(model).__name__}.")
    return not isinstance(model, TFA)


def list_inputs(
    model: TFA | HTFA, X: Any, *, coords: Any = None, runs: Any = None, confounds: Any = None
) -> list[Subject]:
    """List the subjects in the arguments of a TFA's or an HTFA's ``fit``."""
    if is_group_model(model):
        return list_subjects(
            X, coords=coords, runs=runs, mask=model.mask, mesh=model.mesh, confounds=confounds
        )
    return [Subject(0, X, coords, runs, model.mask, confounds, model.mesh)]


def split_subjects(
    model: TFA | HTFA, X: Any, coords: Any, runs: Any, confounds: Any, cv: Any, block_size: float
) -> Iterator[list[Segments]]:
    """Read the data once, and yield every subject's segments for one fold after another."""
    block_size = check_number("block_size", block_size, above=0)
    read = []
    for subject in list_inputs(model, X, coords=coords, runs=runs, confounds=confounds):
        with named(subject.name) if is_group_model(model) else nullcontext():
            # Confounds are removed later, from each segment apart.
            recording = replace(subject, confounds=None).read()
            table = subject.confounds
            nuisance = None if table is None else confound_matrix(table, recording.runs)
            black = _colour(recording.coords, block_size)
            read.append((recording, nuisance, black, _folds(cv, recording.runs)))
    for folds in zip(*(subject[3] for subject in read), strict=True):
        segments = []
        for (recording, nuisance, black, _), fold in zip(read, folds, strict=True):
            train, test = _prepare(recording, nuisance, fold, model.standardize)
            segments.append(Segments(train, test, recording.coords, black))
        yield segments


def fit_training(
    model: TFA | HTFA, subjects: list[Segments], **settings: Any
) -> tuple[TFA | HTFA, list[TFA]]:
    """Fit a copy of the model to the training segments as they are; return it and its subjects."""
    fit = clone(model).set_params(standardize=False, mask=None, **settings)
    if not is_group_model(model):
        return fit, [fit.fit(subjects[0].train, coords=subjects[0].coords)]
    fit.fit([each.train for each in subjects], coords=[each.coords for each in subjects])
    return fit, list(fit.subjects_)


def _colour(coords: FloatArray, block_size: float) -> BoolArray:
    black, extent = checkerboard(coords, block_size), np.ptp(coords, axis=0).max()
    if extent < 2 * block_size or not 0.1 < black.mean() < 0.9:
        raise ValueError(
            f"block_size={block_size:g} makes no checkerboard of coordinates that span "
            f"{extent:.3g}. Give about four voxels' length, in the units of the coordinates."
        )
    return black


def _folds(cv: Any, runs: IntArray) -> list[Any]:
    """Return the training and test rows of each fold, as ``held_out_reconstruction`` says."""
    n, n_runs = len(runs), runs.max() + 1
    if n < 8:
        raise ValueError(f"X has {n} samples; training and test segments need eight or more.")
    if cv is not None:
        whole_runs = n_runs > 1 and not isinstance(cv, list | tuple)
        purge = round(n / 21) if n_runs == 1 and isinstance(cv, int | np.integer) else 0
        return make_folds(cv, n, groups=runs if whole_runs else None, purge=purge, partition=False)
    length = n * 10 // 21  # 80 of 168, which leaves a gap of 8
    first, second = np.arange(length), np.arange(n - length, n)
    if n_runs > 1:
        first, second = np.flatnonzero(runs < n_runs // 2), np.flatnonzero(runs >= n_runs // 2)
    return [(first, second), (second, first)]


def _prepare(
    recording: Recording, nuisance: FloatArray | None, fold: Any, standardize: Any
) -> tuple[FloatArray, FloatArray]:
    """Clean the segments apart. Scale a run by its training samples, if it has any."""
    train, test = (recording.data[rows] for rows in fold)
    train_runs, test_runs = (recording.runs[rows] for rows in fold)
    if nuisance is not None:
        for data, rows in zip((train, test), fold, strict=True):
            clean_runs(data, recording.runs[rows], confounds=nuisance[rows], detrend=True, out=data)
    scaled_runs: Iterable[int] = np.union1d(train_runs, test_runs) if standardize else []
    for run in scaled_runs:
        parts = [(train, train_runs == run), (test, test_runs == run)]
        parts = [(data, rows) for data, rows in parts if rows.any()]
        reference, own = parts[0]  # the training samples, if the run has any
        if own.sum() < 2:
            raise ValueError("cv leaves a run one sample to be scaled by; give it two or more.")
        for block in column_blocks(reference.shape):
            scaled = Standardized.of(reference[own, block], np.zeros(own.sum(), np.intp), True)
            for data, rows in parts:
                data[rows, block] = replace(scaled, data=data[rows, block]).columns(slice(None))
    if not test.any():
        raise ValueError("X is constant in a segment, so there is nothing to reconstruct.")
    return train, test
