"""Feature bands, with their delays, runs and nuisance columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_integer, finite_array
from neurobasis.core.folds import Fold
from neurobasis.core.images import is_path, run_codes
from neurobasis.core.memory import require_memory
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.encoding._math.settings import Design, OuterFold

from .cleaning import RunCleaning, centre_in_runs, columns_of_runs, levels_to_remove
from .repeats import repeated_stimuli, run_rows
from .responses import Responses

#: A feature whose mean is this many standard errors from 0 is not padded with zeros.
_FAR_FROM_ZERO = 3


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSetsDesign:
    """Named bands of features; made by :func:`feature_sets_design`.

    Attributes
    ----------
    X : ndarray of shape (n_samples, n_columns)
        Band after band, and within a band one copy of its features for each delay.
    bands : dict
        Each band's number of columns in `X`.
    runs : ndarray of shape (n_samples,) or None
        Each row's run.
    time_series : bool
        Whether neighbouring rows depend on each other.
    delays : tuple of int
        The lags in samples; ``(0,)`` if there are none.
    nuisance : ndarray of shape (n_samples, n_nuisance) or None
        The unpenalised columns.
    precomputed : bool
        Whether `X` holds factors of the user's kernels, which are never rescaled.
    features : dict
        Each band as it was given, before its delays.
    cleaning : callable or None
        What has removed each run's own confounds from `X`, and from the responses.
    stimuli : ndarray of shape (n_samples,) or None
        The number of each row's stimulus, if some runs are repeats.
    finds_clips : bool
        Whether folds are searched for clips that recur, as they are unless `stimuli` was given.
    """

    X: FloatArray
    bands: dict[str, int]
    runs: Any
    time_series: bool
    delays: tuple[int, ...]
    nuisance: FloatArray | None
    precomputed: bool
    features: Mapping[str, Any]
    cleaning: RunCleaning | None = None
    stimuli: IntArray | None = None
    finds_clips: bool = True

    def __repr__(self) -> str:
        return f"FeatureSetsDesign({len(self.X):,} samples, bands={self.bands})"

    @property
    def widths(self) -> tuple[int, ...]:
        """The bands' numbers of columns."""
        return tuple(self.bands.values())

    @property
    def _blocks(self) -> list[FloatArray]:
        """Each band's columns, as views of `X`."""
        return np.split(self.X, np.cumsum(self.widths)[:-1], axis=1)

    @property
    def _arrays(self) -> Design:
        return Design(self.X, self.widths, self.nuisance, run_codes(self.runs, len(self.X)))


def feature_sets_design(
    feature_sets: Mapping[str, ArrayLike],
    *,
    runs: ArrayLike | None = None,
    time_series: bool = False,
    delays: Sequence[int] | None = None,
    nuisance: Any = None,
    precomputed: bool = False,
    stimuli: ArrayLike | None = None,
) -> FeatureSetsDesign:
    """Describe the predictors of an encoding model.

    Parameters
    ----------
    feature_sets : dict
        Each band's name and its (n_samples, n_features) array or DataFrame.
    runs : array of shape (n_samples,), optional
        Run labels. Folds keep runs whole, and delays stop at their edges. A run's rows must be in
        order of time, but need not be adjacent.
    time_series : bool, default False
        Whether neighbouring rows depend on each other, so that folds need runs or a purge.
        Delays imply it.
    delays : sequence of int, optional
        Lags in samples. Every copy of a feature stays in its band. Outside a run a feature is 0,
        or at its mean if it is neither centred nor ever exactly 0.
    nuisance : array of shape (n_samples, n_nuisance), or a list of tables, optional
        Unpenalised columns. Each training set regresses them out of features and responses, and
        they are centred in each run if the responses are. A list has an array, DataFrame or file
        for each run, such as its confounds and drifts, which that run loses together with its
        mean, by its own coefficients. So does a column that is 0 in all other runs.
    precomputed : bool, default False
        Whether each band is a positive semi-definite (n_samples, n_samples) kernel.
    stimuli : array of shape (n_samples,), optional
        What each row's run presents. Repeats of a stimulus share a fold. By default, runs are
        repeats if a band's features are nearly the same in them, perhaps after a shift in time;
        and no fold trains on a clip that it holds out. ``stimuli=runs`` says that nothing repeats.

    Returns
    -------
    FeatureSetsDesign
        The delayed bands, for :func:`banded_ridge_model` or :meth:`BandedRidgeCV.fit`.

    Examples
    --------
    >>> feature_sets_design({"low": np.eye(4), "high": np.arange(4)}, delays=[0, 1])
    FeatureSetsDesign(4 samples, bands={'low': 8, 'high': 2})
    """
    bands = read_bands(feature_sets, "feature_sets")
    if precomputed:
        bands = {name: kernel_features(name, kernel) for name, kernel in bands.items()}
    if isinstance(nuisance, list) and any(is_path(own) or np.ndim(own) == 2 for own in nuisance):
        nuisance = columns_of_runs(nuisance, run_codes(runs, n_rows(bands)))
    design = build_design(
        bands,
        runs=runs,
        delays=delays,
        pads=None if delays is None else padding(bands),
        nuisance=nuisance,
        time_series=bool(time_series),
        precomputed=bool(precomputed),
        stimuli=stimuli,
    )
    return replace(design, features=dict(feature_sets))


def build_design(
    bands: dict[str, FloatArray],
    *,
    runs: ArrayLike | None,
    delays: Sequence[int] | None,
    pads: dict[str, FloatArray] | None,
    nuisance: ArrayLike | None,
    time_series: bool = True,
    precomputed: bool = False,
    stimuli: ArrayLike | None = None,
) -> FeatureSetsDesign:
    """Delay and join bands that have been checked. `pads` is their `padding`, or None for zeros."""
    if precomputed and delays is not None:
        raise ValueError("delays cannot apply to precomputed kernels. Delay the features first.")
    lags = _lags(delays)
    n_samples = n_rows(bands)
    widths = {name: band.shape[1] * len(lags) for name, band in bands.items()}
    size = 16 * n_samples * sum(widths.values())
    require_memory(size, "The design", "Use fewer features or delays.")

    codes = run_codes(runs, n_samples)
    if pads is None:
        copies = [_delayed(band, lags, codes, 0) for band in bands.values()]
    else:
        copies = [_delayed(band, lags, codes, pads[name]) for name, band in bands.items()]

    if nuisance is not None:
        nuisance = matrix("nuisance", nuisance).astype(np.float64)
        if len(nuisance) != n_samples:
            raise ValueError(
                f"nuisance has {len(nuisance)} rows; give one for each of {n_samples} samples."
            )
    return FeatureSetsDesign(
        X=np.hstack(copies),
        bands=widths,
        runs=None if runs is None else np.asarray(runs),
        time_series=time_series or delays is not None,
        delays=lags,
        nuisance=nuisance,
        precomputed=precomputed,
        features=bands,
        stimuli=repeated_stimuli(list(bands.values()), codes, stimuli),
        finds_clips=stimuli is None,
    )


def with_runs(design: FeatureSetsDesign, runs: Any) -> FeatureSetsDesign:
    """Give a design without runs those of the images."""
    if design.runs is not None or runs is None:
        return design
    if design.delays != (0,):
        raise ValueError(
            "The images are several runs, but the design's delays would cross them. "
            "Give feature_sets_design the runs too."
        )
    stimuli = repeated_stimuli(design._blocks, run_codes(runs, len(design.X)))
    return replace(design, runs=runs, stimuli=stimuli)


def with_centred_nuisance(
    design: FeatureSetsDesign, responses: Responses
) -> tuple[FeatureSetsDesign, BoolArray]:
    """Centre the nuisance in each run if the responses are, and mark the columns that were."""
    if design.nuisance is None:
        return design, np.zeros(0, dtype=bool)
    centred = levels_to_remove(design.nuisance, responses)
    return replace(design, nuisance=centre_in_runs(design.nuisance, centred, design.runs)), centred


def without_own_nuisance(
    design: FeatureSetsDesign, responses: Responses, folds: Sequence[Fold | OuterFold]
) -> tuple[FeatureSetsDesign, Responses]:
    """Remove the nuisance columns that belong to one run from it, and every run's mean.

    No other run can supply such a column's coefficient when its run is held out. Where folds divide
    runs, the training rows do; and cleaning would carry held-out rows into the features there.
    """
    if design.nuisance is None or divides_runs(design, folds):
        return design, responses
    codes = run_codes(design.runs, len(design.X))
    is_own = sum(design.nuisance[rows].any(axis=0) for rows in run_rows(codes)) == 1
    if not np.any(is_own):
        return design, responses
    cleaning = RunCleaning(codes, design.nuisance[:, is_own])
    shared = None if np.all(is_own) else cleaning(design.nuisance[:, ~is_own])
    design = replace(design, X=cleaning(design.X), nuisance=shared, cleaning=cleaning)
    return design, replace(responses, confounds=cleaning.confounds)


def divides_runs(design: FeatureSetsDesign, folds: Sequence[Fold | OuterFold]) -> bool:
    """Tell whether some fold holds out part of a run, and trains on another part."""
    codes = run_codes(design.runs, len(design.X))
    return any(np.isin(codes[fold.test], codes[fold.train]).any() for fold in folds)


def check_delays(lags: Sequence[int], run_lengths: ArrayLike) -> None:
    """Refuse to fit a delay that reaches outside every run."""
    farthest = max(lags, key=abs)
    longest = np.max(run_lengths)
    if abs(farthest) >= longest:
        raise ValueError(
            f"A delay of {farthest} samples reaches outside every run: the longest has {longest}. "
            "Give shorter delays, in samples and not in milliseconds."
        )


def n_rows(bands: Mapping[str, FloatArray]) -> int:
    """Return the number of rows that all bands have."""
    return len(next(iter(bands.values())))


def padding(bands: dict[str, FloatArray]) -> dict[str, FloatArray]:
    """Return what delays read outside a run: 0, or the mean of a feature that has an offset.

    Zero is the resting value of events, and the middle of centred features. In any other feature it
    is arbitrary, and zeros would be outliers that hide the real variation.
    """
    pads = {}
    for name, X in bands.items():
        mean = X.mean(axis=0, dtype=np.float64)
        error = X.std(axis=0, dtype=np.float64) / np.sqrt(len(X))
        far = (np.abs(mean) > _FAR_FROM_ZERO * error) & X.all(axis=0)
        pads[name] = np.where(far, mean.clip(X.min(axis=0), X.max(axis=0)), 0)
    return pads


def add_delays(X: ArrayLike, delays: Sequence[int], runs: ArrayLike | None = None) -> FloatArray:
    """Return one copy of `X` for each delay, side by side: row t holds row t - delay.

    Rows that would come from outside the run are 0, so centre first any feature that does not rest
    at 0. The models' own `delays` allow for such features. Negative delays look ahead.

    Parameters
    ----------
    X : array of shape (n_samples, n_features) or (n_samples,)
        The features.
    delays : sequence of int
        Lags in samples, without repeats.
    runs : array of shape (n_samples,), optional
        Run labels. By default all rows are one run.

    Returns
    -------
    ndarray of shape (n_samples, n_delays * n_features)
        All features at the first delay, then all at the second, and so on.

    Examples
    --------
    >>> add_delays([1, 2, 3, 4], [0, 1], runs=["a", "a", "b", "b"]).T
    array([[1., 2., 3., 4.],
           [0., 1., 0., 3.]])
    """
    values = matrix("X", X)
    return _delayed(values, _lags(delays), run_codes(runs, len(values)), 0)


def delay_major(widths: tuple[int, ...], n_delays: int) -> IntArray:
    """Return the order that turns a design's columns into all features, delay after delay."""
    parts = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    return np.hstack([part.reshape(n_delays, -1) for part in parts]).ravel()


def read_bands(given: Any, name: str) -> dict[str, FloatArray]:
    """Return a dict of bands as finite matrices with the same rows."""
    if not isinstance(given, Mapping) or not given:
        raise TypeError(
            f"{name} must be a dict from band names to arrays; found {type(given).__name__}."
        )
    bands = {str(band): matrix(f"Band {band!r}", values) for band, values in given.items()}
    if len(bands) < len(given):
        raise ValueError(f"{name} has two bands whose names read the same. Rename one.")
    rows = {band: len(values) for band, values in bands.items()}
    if len(set(rows.values())) > 1:
        raise ValueError(f"All bands need the same number of rows; found {rows}.")
    return bands


def split_bands(X: FloatArray, layout: Mapping[str, int] | None) -> dict[str, FloatArray]:
    """Divide an array's columns into bands of the given widths. Without any, it is one band."""
    if layout is None:
        return {"features": X}
    widths = [check_integer(f"bands[{name!r}]", n, minimum=1) for name, n in layout.items()]
    if sum(widths) != X.shape[1]:
        raise ValueError(
            f"bands add up to {sum(widths)} columns, but X has {X.shape[1]}. "
            "Count each band's features before delays."
        )
    parts = np.split(X, np.cumsum(widths)[:-1], axis=1)
    return dict(zip(map(str, layout), parts, strict=True))


def order_bands(
    bands: dict[str, FloatArray], layout: Mapping[str, int] | None, *, check_widths: bool
) -> dict[str, FloatArray]:
    """Put named bands in the order of `layout`, which must have the same names."""
    if layout is None:
        return bands
    found = {name: band.shape[1] for name, band in bands.items()}
    wanted = {str(name): width for name, width in layout.items()}
    if set(found) != set(wanted) or (check_widths and found != wanted):
        raise ValueError(f"X has the bands and columns {found}, but {wanted} are expected.")
    return {name: bands[name] for name in wanted}


def name_kernels(kernels: Any, layout: Mapping[str, int] | None) -> Mapping[str, Any]:
    """Return one kernel, a stack or a dict of them as a dict, with the names of `layout`."""
    if isinstance(kernels, Mapping):
        return kernels
    stack = [kernels] if np.ndim(kernels) == 2 else list(kernels)
    names = list(layout or [f"kernel{k}" for k in range(len(stack))])
    if len(names) != len(stack):
        raise ValueError(f"X holds {len(stack)} kernel(s); give one for each of {names}.")
    return dict(zip(names, stack, strict=True))


def column_names(tables: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the columns of those tables that are DataFrames, for `match_columns`."""
    return {
        name: [str(column) for column in table.columns]
        for name, table in tables.items()
        if hasattr(table, "columns")
    }


def match_columns(name: str, table: Any, known: Mapping[str, list[str]]) -> Any:
    """Put a DataFrame's columns in the order that they had in the fit."""
    if name not in known or not hasattr(table, "columns"):
        return table
    found = [str(column) for column in table.columns]
    wanted = known[name]
    if found == wanted:
        return table
    if sorted(found) != sorted(wanted) or len(set(found)) < len(found):
        raise ValueError(
            f"{name} needs the columns of the fit, but has {found[:8]} for {wanted[:8]}. "
            "Rename them, or give an array."
        )
    labels = dict(zip(found, table.columns, strict=True))
    return table[[labels[column] for column in wanted]]


def matrix(name: str, value: ArrayLike) -> FloatArray:
    """Return finite numbers as (rows, columns), in float32 if they are and otherwise float64."""
    values = finite_array(name, value)
    if values.ndim == 1:
        values = values[:, None]
    if values.ndim != 2 or not values.size:
        raise ValueError(f"{name} has shape {values.shape}; give (samples, features).")
    return values


def kernel_features(name: str, kernel: FloatArray) -> FloatArray:
    """Return orthogonal columns F with ``F @ F.T == kernel``."""
    size = np.abs(kernel).max()
    if kernel.shape[0] != kernel.shape[1] or np.abs(kernel - kernel.T).max() > 1e-4 * size:
        raise ValueError(
            f"The kernel {name!r}, of shape {kernel.shape}, must be square and symmetric."
        )
    values, vectors = np.linalg.eigh(kernel.astype(np.float64))
    if values[0] < -1e-4 * np.abs(values).max() or not size:
        raise ValueError(
            f"The kernel {name!r} must be positive semi-definite and not zero; its eigenvalues "
            f"run from {values[0]:.3g} to {values[-1]:.3g}."
        )
    # Eigenvalues within rounding of 0 are dropped; a negative one shows how far rounding goes.
    rounding = max(np.finfo(kernel.dtype).eps, len(kernel) * np.finfo(np.float64).eps)
    kept = values > max(rounding * values[-1], -2 * values[0])
    return np.asarray(vectors[:, kept] * np.sqrt(values[kept]))


def _lags(delays: Any) -> tuple[int, ...]:
    if delays is None:
        return (0,)
    if np.ndim(delays) != 1 or not len(delays):
        raise TypeError(f"delays must list lags in samples, such as [1, 2, 3]; found {delays!r}.")
    lags = tuple(check_integer("Each delay", delay) for delay in delays)
    if len(set(lags)) < len(lags):
        raise ValueError(f"delays must not repeat; found {list(lags)}.")
    return lags


def _delayed(X: FloatArray, lags: tuple[int, ...], codes: IntArray, pad: ArrayLike) -> FloatArray:
    """Return a copy of `X` for each lag, with `pad` where the source lies outside the run."""
    if lags == (0,):
        return X
    # In this order, the rows of each run are adjacent.
    order = np.argsort(codes, kind="stable")
    runs = codes[order]
    copies = np.full((len(X), len(lags), X.shape[1]), pad, X.dtype)
    for position, lag in enumerate(lags):
        source = np.arange(len(X)) - lag
        inside = (source >= 0) & (source < len(X))
        inside[inside] = runs[source[inside]] == runs[inside]
        copies[order[inside], position] = X[order[source[inside]]]
    return copies.reshape(len(X), -1)
