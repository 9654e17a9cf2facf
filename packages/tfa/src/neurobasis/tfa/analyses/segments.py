"""One or several subjects' data, divided in time into training and test segments."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone

from neurobasis.core.checks import check_number
from neurobasis.core.folds import make_folds
from neurobasis.core.images import clean_runs, confound_matrix
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.tfa.estimator import TFA
from neurobasis.tfa.inputs import Recording
from neurobasis.tfa.model.scaling import Standardized, column_blocks
from neurobasis.tfa.subjects import Subject, list_subjects, named

from .checkerboard import checkerboard


@dataclass(frozen=True, eq=False)
class Segments:
    """A subject's cleaned and scaled segments, of shape (n_samples, n_voxels)."""

    train: FloatArray
    test: FloatArray
    coords: FloatArray
    black: BoolArray

    @property
    def variance(self) -> float:
        """The variance of the training data, which is the ridge penalty."""
        runs = np.zeros(len(self.train), dtype=np.intp)
        return Standardized(self.train, runs, None, None).summary.variance


def is_group_model(model: Any) -> bool:
    """Tell an HTFA from a TFA, and refuse anything else."""
    if not hasattr(model, "get_params") or not hasattr(model, "n_factors"):
        raise TypeError(f"model must be a TFA or an HTFA; found {type(model).__name__}.")
    return not isinstance(model, TFA)


def list_inputs(
    model: Any, X: Any, *, coords: Any = None, runs: Any = None, confounds: Any = None
) -> list[Subject]:
    """List the subjects in the arguments of a TFA's or an HTFA's ``fit``."""
    if is_group_model(model):
        return list_subjects(X, coords=coords, runs=runs, mask=model.mask, confounds=confounds)
    return [Subject(0, X, coords, runs, model.mask, confounds)]


def split_subjects(
    model: Any, X: Any, coords: Any, runs: Any, confounds: Any, cv: Any, block_size: float
) -> Iterator[list[Segments]]:
    """Read the data once, and yield every subject's segments for one fold after another."""
    block_size = check_number("block_size", block_size, above=0)
    read = []
    for subject in list_inputs(model, X, coords=coords, runs=runs, confounds=confounds):
        with named(subject.name) if is_group_model(model) else nullcontext():
            recording, table = replace(subject, confounds=None).read(), subject.confounds
            nuisance = None if table is None else confound_matrix(table, recording.runs)
            black = _colour(recording.coords, block_size)
            read.append((recording, nuisance, black, _folds(cv, recording.runs)))
    for folds in zip(*(subject[3] for subject in read), strict=True):
        yield [
            Segments(
                *_prepare(recording, nuisance, fold, model.standardize), recording.coords, black
            )
            for (recording, nuisance, black, _), fold in zip(read, folds, strict=True)
        ]


def fit_training(model: Any, subjects: list[Segments], **settings: Any) -> tuple[Any, list[Any]]:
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
    for run in np.union1d(train_runs, test_runs) if standardize else ():
        parts = [(train, train_runs == run), (test, test_runs == run)]
        parts = [(data, rows) for data, rows in parts if rows.any()]
        (reference, own), *_ = parts
        if own.sum() < 2:
            raise ValueError("cv leaves a run one sample to be scaled by; give it two or more.")
        for block in column_blocks(reference.shape):
            scaled = Standardized.of(reference[own, block], np.zeros(own.sum(), np.intp), True)
            for data, rows in parts:
                data[rows, block] = replace(scaled, data=data[rows, block]).columns(slice(None))
    if not test.any():
        raise ValueError("X is constant in a segment, so there is nothing to reconstruct.")
    return train, test
