"""The folds of a fit and of a nested evaluation, built and checked before anything is fitted."""

import numbers
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from neurobasis.core.checks import check_integer
from neurobasis.core.folds import Fold, FoldsLike, make_folds
from neurobasis.core.images import run_codes
from neurobasis.core.typing import IntArray
from neurobasis.encoding._math.settings import OuterFold

from .clips import recurring_rows
from .design import FeatureSetsDesign, check_delays
from .repeats import Timeline

#: The default number of inner folds, where there are that many runs.
_MOST_BY_DEFAULT = 5
#: Samples by which a clip may begin before, or its response outlast, the part that was recognised.
_CLIP_MARGIN = 3


def tuning_folds(design: FeatureSetsDesign, cv: FoldsLike, purge: int) -> list[Fold]:
    """Return an estimator's folds. A count gives at most one for each run, or each stimulus."""
    n_samples = len(design.X)
    codes = run_codes(design.runs, n_samples)
    check_delays(design.delays, np.bincount(codes))
    runs = design.runs if codes.any() else None
    if isinstance(cv, numbers.Integral) and runs is not None:
        cv = min(check_integer("cv", cv, minimum=2), int(codes.max()) + 1)
    cv, groups = _keeping_repeats_together(cv, runs, design.stimuli, np.arange(n_samples))
    return make_folds(
        cv,
        n_samples,
        groups=groups,
        purge=purge,
        purge_within=runs,
        partition=False,
        groups_name="runs",
    )


def nested_folds(
    design: FeatureSetsDesign,
    outer_crossval: Any,
    tune_crossval: Any,
    *,
    purge: int,
    purge_across_runs: bool,
    seed: int,
    tuned: bool,
) -> list[OuterFold]:
    """Return the outer folds with their inner folds, which are empty unless `tuned`."""
    n_samples = len(design.X)
    purge = check_integer("purge", purge, minimum=0)
    codes = run_codes(design.runs, n_samples)
    check_delays(design.delays, np.bincount(codes))
    runs = design.runs if codes.any() else None
    if runs is None and design.time_series and not purge:
        raise ValueError(
            "The design is a time series without several runs, so neighbouring rows would leak "
            "between folds. Give feature_sets_design the runs, or set purge above 0."
        )
    if runs is None and outer_crossval is None:
        raise ValueError("outer_crossval is needed when the design does not have several runs.")
    split = partial(
        make_folds,
        n_samples=n_samples,
        purge=purge,
        purge_within=None if purge_across_runs else runs,
        shuffle=True,
        groups_name="runs",
    )
    cv, groups = _keeping_repeats_together(
        outer_crossval, runs, design.stimuli, np.arange(n_samples)
    )
    outer = split(cv, groups=groups, random_state=seed, name="outer_crossval")
    if runs is not None and _parts_repeats(outer, design.stimuli):
        warnings.warn(
            "Held-out runs repeat a stimulus of the training runs, so any rich features can "
            "predict them, related to the response or not. Give runs of several stimuli and a "
            "number of folds; or, for a task that is meant to repeat, give feature_sets_design "
            "stimuli=runs.",
            stacklevel=3,
        )
    elif (runs is not None or design.time_series) and not isinstance(outer_crossval, Iterable):
        outer = [without_held_out_clips(design, fold) for fold in outer]

    # Inner folds divide each outer training set's runs or, without runs, its rows.
    units = np.arange(n_samples) if runs is None else codes
    fewest = min(len(np.unique(units[fold.train])) for fold in outer)
    if tuned and fewest < 2:
        raise ValueError(
            "An outer training set holds one run, but tuning needs two. Give three or more "
            "runs and outer folds, or leave out the runs and set purge and outer_crossval. "
            "Repeats of a stimulus are held out together."
        )
    inner_cvs = _for_each_outer_fold(tune_crossval, len(outer), min(_MOST_BY_DEFAULT, fewest))
    if not tuned:
        return [OuterFold(fold.train, fold.test, inner=[]) for fold in outer]
    if len(inner_cvs) != len(outer):
        raise ValueError(
            f"tune_crossval holds {len(inner_cvs)} item(s); give one list of (train, test) pairs "
            f"for each of the {len(outer)} outer folds."
        )

    folds = []
    for k, (cv, fold) in enumerate(zip(inner_cvs, outer, strict=True)):
        name = f"tune_crossval in outer fold {k}"
        cv, groups = _keeping_repeats_together(cv, runs, design.stimuli, fold.train)
        inner = split(cv, groups=groups, rows=fold.train, random_state=seed + k, name=name)
        folds.append(OuterFold(fold.train, fold.test, inner))
    return folds


def without_held_out_clips(design: FeatureSetsDesign, fold: Fold) -> Fold:
    """Drop the training rows of any clip that is held out too, as the widest band shows."""
    if not design.finds_clips:
        return fold
    widest = max(design._blocks, key=lambda block: block.shape[1])
    features = widest[:, : widest.shape[1] // len(design.delays)]
    codes = run_codes(design.runs, len(design.X))
    train, test = (rows[np.argsort(codes[rows], kind="stable")] for rows in fold)
    recurs = recurring_rows(features, train, test, _CLIP_MARGIN + np.ptp(design.delays))
    if recurs.mean() > 0.5:
        raise ValueError(
            "Most training samples present clips that are held out too, in another order, so any "
            "rich features would predict them. Make each clip a run. For a task that is meant to "
            "repeat, give feature_sets_design stimuli=runs, or the command --known-items."
        )
    return Fold(np.setdiff1d(fold.train, train[recurs]), fold.test) if recurs.any() else fold


def _parts_repeats(folds: Iterable[Fold], stimuli: IntArray | None) -> bool:
    """Tell whether some fold both trains on a stimulus and holds it out."""
    if stimuli is None:
        return False
    return any(np.isin(stimuli[test], stimuli[train]).any() for train, test in folds)


def _keeping_repeats_together(
    cv: Any, runs: Any, stimuli: IntArray | None, rows: IntArray
) -> tuple[Any, Any]:
    """Return `cv` and the groups that it keeps whole: stimuli, if `rows` hold several, or runs."""
    n_stimuli = 0 if stimuli is None else len(np.unique(stimuli[rows]))
    is_listed = isinstance(cv, Iterable)  # The user's own folds are never edited.
    if n_stimuli < 2 or is_listed:
        return cv, runs
    if isinstance(cv, numbers.Integral):
        cv = min(int(cv), n_stimuli)
    return cv, stimuli


def stretch_folds(
    design: FeatureSetsDesign, count: int, purge: int, rows: IntArray | None = None
) -> list[Fold]:
    """Divide `rows` into stretches of the stimuli's time, each held out in all repeats at once."""
    codes = run_codes(design.runs, len(design.X))
    moments = Timeline.of(design._blocks, codes, design.stimuli).moments
    n_moments = int(moments.max()) + 1
    divided = None if rows is None else np.unique(moments[rows])
    return [
        Fold(np.flatnonzero(np.isin(moments, train)), np.flatnonzero(np.isin(moments, test)))
        for train, test in make_folds(count, n_moments, purge=purge, rows=divided, name="The folds")
    ]


def _for_each_outer_fold(tune_crossval: Any, n_outer: int, default: int) -> list[Any]:
    """Repeat a count or a splitter for each outer fold. A list has its own item for each."""
    if tune_crossval is None:
        return [default] * n_outer
    if isinstance(tune_crossval, numbers.Integral):
        return [check_integer("tune_crossval", tune_crossval, minimum=2)] * n_outer
    if not isinstance(tune_crossval, str | bytes):
        if hasattr(tune_crossval, "split"):
            return [tune_crossval] * n_outer
        if isinstance(tune_crossval, Iterable):
            return list(tune_crossval)
    raise TypeError(
        "tune_crossval must be a number of folds, a scikit-learn splitter or one list of "
        f"(train, test) pairs for each outer fold; found {tune_crossval!r}."
    )
