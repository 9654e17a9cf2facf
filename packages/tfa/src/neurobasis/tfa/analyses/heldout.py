"""Reconstruction of held-out samples and voxels: against controls, and over numbers of factors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.parallel import progress_bar
from neurobasis.core.plotting import get_axes, new_figure
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, PathLike, RandomStateLike
from neurobasis.tfa.estimator import TFA
from neurobasis.tfa.model.fields import Factors

from .bars import plot_bars
from .checkerboard import map_scores, neighbour_score, principal_maps
from .segments import Segments, fit_training, is_group_model, split_subjects

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PROTOCOL = (
    "Maps are fitted on training samples. On the test samples, weights are estimated from one "
    "colour of a checkerboard of voxels and scored on the other."
)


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
        """Draw R² with ``"ridge"`` or ``"ols"`` weights; a dot is a subject in a fold."""
        column = check_choice("weights", weights, ("ridge", "ols"))
        values = self.table.pivot(index=["fold", "subject"], columns="maps", values=column)
        return plot_bars(values[self.summary.index], f"Held-out R², {weights} weights", ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report."""
        from neurobasis.core.report import Report

        figure = new_figure(9, 3.2)
        for weights, ax in zip(("ridge", "ols"), figure.subplots(1, 2), strict=True):
            self.plot(weights, ax=ax)
        page = Report("Held-out reconstruction").text(_PROTOCOL).table(self.summary)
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
        return f"FactorChoice(n_factors={self.n_factors})\n{self.summary.round(4).to_string()}"

    @property
    def summary(self) -> pd.Series:
        """Mean R² over folds and subjects, by the number of factors."""
        return self.table.groupby("n_factors")["r2"].mean()

    @property
    def n_factors(self) -> int:
        """The candidate with the highest mean. If it is the largest, try larger ones."""
        return int(self.summary.idxmax())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw R² against the number of factors; a dot is a subject in a fold."""
        ax = get_axes(ax, figsize=(6, 3.5))
        ax.plot(self.table["n_factors"], self.table["r2"], ".", color="0.6", ms=4)
        ax.plot(self.summary.index, self.summary, marker="o")
        ax.axvline(self.n_factors, color="0.3", linestyle=":", linewidth=1)
        ax.set(xlabel="Factors", ylabel="Held-out R²")
        ax.locator_params(axis="x", integer=True)
        ax.spines[["top", "right"]].set_visible(False)
        return ax

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report."""
        from neurobasis.core.report import Report

        figure = new_figure(6, 3.5)
        self.plot(ax=figure.add_subplot())
        page = Report("The number of factors").text(_PROTOCOL).facts({"Best": self.n_factors})
        if self.n_factors == self.summary.index[-1]:
            page.warning("The best candidate is the largest, so a larger one may be better still.")
        page.figure(figure).table(self.summary.to_frame()).save(path)


def held_out_reconstruction(
    model: Any,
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
    ``random`` voxels as centres, with the median fitted width; and the leading ``pca`` maps.
    ``neighbours`` is the mean of the other colour within half a block.

    Parameters
    ----------
    model : TFA or HTFA
        Only its settings are used; an ``init`` or ``prior`` must not come from these data.
        Unless it has ``standardize=False``, each run is scaled by the
        mean and SD of its training samples, or by its own if it is held out whole.
    X, coords, runs
        As for the model's ``fit``. All subjects are held in memory.
    confounds : optional
        As for the model's ``fit``. They are regressed out of each segment apart.
    cv : int, splitter or list of (train, test) row numbers, optional
        By default two halves, each scored by the other's fit: the first and the last runs, or the
        first and last 10/21 of a lone run (samples 0-79 and 88-167 of 168). A count gives folds of
        whole runs, or blocks of a lone run with the same gap.
    block_size : float
        The side of a checkerboard's block, in the units of the coordinates.
    random_state : int, Generator, RandomState or None
        Draws the random centres.

    Examples
    --------
    >>> from neurobasis.tfa import TFA, make_tfa_data
    >>> truth = make_tfa_data((20, 20), n_factors=3, random_state=0)
    >>> model = TFA(n_factors=3, standardize=False)
    >>> scores = held_out_reconstruction(model, truth.data, coords=truth.coords, block_size=4)
    >>> list(scores.summary.index)
    ['fitted', 'frozen', 'random', 'pca', 'neighbours']
    """
    rng, rows = as_generator(random_state), []
    folds = split_subjects(model, X, coords, runs, confounds, cv, block_size)
    for fold, subjects in enumerate(folds):
        whole, fits = fit_training(model, subjects)
        for s, (data, fit) in enumerate(zip(subjects, fits, strict=True)):
            penalties = [data.variance, 0.0]
            for name, maps in _candidates(whole, fit, data, rng):
                rows.append((fold, s, name, *map_scores(maps, data.test, data.black, penalties)))
            score = neighbour_score(data.test, data.coords, data.black, block_size / 2)
            rows.append((fold, s, "neighbours", score, score))
    return HeldOutScores(pd.DataFrame(rows, columns=["fold", "subject", "maps", "ridge", "ols"]))


def choose_n_factors(
    model: Any,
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

    The other arguments are that function's. The weights are the model's own, ridge or least
    squares. The best score is optimistic, having been chosen.

    Examples
    --------
    >>> from neurobasis.tfa import TFA, make_tfa_data
    >>> truth = make_tfa_data((20, 20), n_factors=3, random_state=0)
    >>> model = TFA(standardize=False)
    >>> choose_n_factors(model, truth.data, [1, 2, 3], coords=truth.coords, block_size=4).n_factors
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
    return FactorChoice(table.sort_values(["n_factors", "fold", "subject"], ignore_index=True))


def _candidates(
    whole: Any, fit: TFA, data: Segments, rng: np.random.Generator
) -> Iterator[tuple[str, FloatArray]]:
    """Yield one subject's fitted maps and their controls."""
    k = len(fit.centers_)
    yield "fitted", fit.factors_
    start = whole
    if is_group_model(whole):
        yield "template", whole.factors_at(data.coords)
        shared = TFA().get_params().keys() - {"init"}
        start = TFA(**{name: v for name, v in whole.get_params().items() if name in shared})
    yield "frozen", fit_training(start, [data], max_iter=0)[0].factors_
    random = Factors.of(rng.choice(data.coords, k, replace=False), np.median(fit.widths_))
    yield "random", random.evaluate(data.coords, fit.kernel)
    yield "pca", principal_maps(data.train, k)
