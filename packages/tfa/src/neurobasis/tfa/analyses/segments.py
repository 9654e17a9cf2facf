"""One or several subjects' data, divided in time into training and test segments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from neurobasis.core.checks import check_number
from neurobasis.core.folds import make_folds
from neurobasis.core.images import clean_runs, confound_matrix
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.tfa.estimator import TFA
from neurobasis.tfa.inputs import Recording, read_recording
from neurobasis.tfa.model.scaling import Standardized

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


def per_subject(name: str, value: Any, n: int, ndim: int) -> list[Any]:
    """Return one value for each subject, from a list of them or from a shared one of `ndim` axes."""
    first = value[0] if isinstance(value, list | tuple) and len(value) else 0
    listed = first is None or np.ndim(first) >= ndim or (ndim > 1 and not np.isreal(first).all())
    if not listed and getattr(value, "ndim", 0) <= ndim:
        return [value] * n
    if len(value) != n:
        raise ValueError(f"{name} has {len(value)} entries; give one for each of {n} subjects.")
    return list(value)


def list_subjects(X: Any) -> list[Any]:
    if not isinstance(X, list | tuple) and not (isinstance(X, np.ndarray) and X.ndim == 3):
        raise TypeError(f"X must be a list with one item per subject; found {type(X).__name__}.")
    return list(X)


def list_confounds(confounds: Any, n: int) -> list[Any]:
    if confounds is not None and (not isinstance(confounds, list | tuple) or len(confounds) != n):
        raise ValueError(f"confounds must be a list with one entry for each of {n} subjects.")
    return [None] * n if confounds is None else list(confounds)


def split_subjects(
    model: Any, X: Any, coords: Any, runs: Any, confounds: Any, cv: Any, block_size: float
) -> Iterator[list[Segments]]:
    """Read the data once, and yield every subject's segments for one fold after another."""
    block_size = check_number("block_size", block_size, above=0)
    inputs: Any = [(X, coords, runs, confounds)]
    if group := is_group_model(model):
        n = len(X := list_subjects(X))
        columns = per_subject("coords", coords, n, 2), per_subject("runs", runs, n, 1)
        inputs = zip(X, *columns, list_confounds(confounds, n), strict=True)
    subjects = []
    for s, (data, points, labels, table) in enumerate(inputs):
        try:
            recording = read_recording(data, coords=points, runs=labels, mask=model.mask)
            nuisance = None if table is None else confound_matrix(table, recording.runs)
            black = _colour(recording.coords, block_size)
            subjects.append((recording, nuisance, black, _folds(cv, recording.runs)))
        except ValueError as error:
            raise ValueError(f"Subject {s}: " * group + str(error)) from error
    for folds in zip(*(subject[3] for subject in subjects), strict=True):
        yield [
            Segments(
                *_prepare(recording, nuisance, fold, model.standardize), recording.coords, black
            )
            for (recording, nuisance, black, _), fold in zip(subjects, folds, strict=True)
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
    """Clean the segments apart. Scale each run by its training samples, or by itself if it has none."""
    train, test = (recording.data[rows] for rows in fold)
    train_runs, test_runs = (recording.runs[rows] for rows in fold)
    if nuisance is not None:
        for data, rows in zip((train, test), fold, strict=True):
            clean_runs(data, recording.runs[rows], confounds=nuisance[rows], detrend=True, out=data)
    for run in np.union1d(train_runs, test_runs) if standardize else ():
        parts = [(train, train_runs == run), (test, test_runs == run)]
        parts = [(data, rows) for data, rows in parts if rows.any()]
        reference = parts[0][0][parts[0][1]]
        if len(reference) < 2:
            raise ValueError("cv leaves a run one sample to be scaled by; give it two or more.")
        scaled = Standardized.of(reference, np.zeros(len(reference), dtype=np.intp), True)
        for data, rows in parts:
            other = Standardized(data[rows], scaled.runs, scaled.means, scaled.scales)
            data[rows] = other.columns(slice(None))
    if not test.any():
        raise ValueError("X is constant in a segment, so there is nothing to reconstruct.")
    return train, test
