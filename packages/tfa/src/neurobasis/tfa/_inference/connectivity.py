"""Correlations between time courses: within a subject, in windows, and between subjects."""

import warnings
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_choice, check_integer, label_codes
from neurobasis.core.memory import require_memory
from neurobasis.core.typing import FloatArray, IntArray
from neurobasis.tfa._inputs.time_courses import check_time_courses, stack_time_courses, unit_vectors

_LARGEST = 1 - 1e-7  # correlation, which keeps Fisher's z finite
_BLOCK = 2**20  # entries


def static_connectivity(
    weights: Any, *, condensed: bool = False, orthogonalize: bool = True
) -> FloatArray:
    """Return the Pearson correlations between time courses.

    Parameters
    ----------
    weights : array of shape (n_samples, K), or a fitted TFA or HTFA
        The time courses. An HTFA gives the mean of its subjects' correlations in Fisher's z.
    condensed : bool, default False
        Keep only the pairs above the diagonal, in the order of SciPy's ``squareform``.
    orthogonalize : bool, default True
        Whether a fitted model gives its :meth:`~TFA.time_courses` or its weights, which correlate
        negatively wherever factors overlap. Arrays are correlated as they are.

    Returns
    -------
    ndarray of shape (K, K), or (K(K − 1)/2,)
        A constant time course has no correlation: its row and column are NaN, with a warning.

    Examples
    --------
    >>> static_connectivity([[0, 0], [1, 2], [2, 1]]).round(2)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    if hasattr(weights, "subjects_"):
        each = [
            static_connectivity(fit, condensed=condensed, orthogonalize=orthogonalize)
            for fit in weights.subjects_
        ]
        return mean_correlation(each)
    courses = check_time_courses(weights, "weights", orthogonalize=orthogonalize)
    return np.asarray(_connectivity(courses, len(courses), condensed)[0])


def dynamic_connectivity(
    weights: Any, window: int, *, condensed: bool = False, orthogonalize: bool = True
) -> FloatArray:
    """Return :func:`static_connectivity` in every window of consecutive samples.

    Parameters
    ----------
    weights : array of shape (n_samples, K), or a fitted TFA
        The time courses.
    window : int
        Samples in a window, from 2 to n_samples. Window i starts at sample i.
    condensed : bool, default False
        Keep only the pairs above the diagonal.
    orthogonalize : bool, default True
        Whether a fitted model gives its :meth:`~TFA.time_courses` or its weights, which correlate
        negatively wherever factors overlap. Arrays are correlated as they are.

    Returns
    -------
    ndarray of shape (n_windows, K, K), or (n_windows, K(K − 1)/2)
        The correlations in each of the n_samples − window + 1 windows.
    """
    courses = check_time_courses(weights, "weights", orthogonalize=orthogonalize)
    window = check_integer("window", window, minimum=2, maximum=len(courses))
    return _connectivity(courses, window, condensed)


def isfc(
    weights: Any,
    *,
    targets: Any = None,
    window: int | None = None,
    groups: ArrayLike | None = None,
    per_subject: bool = False,
    condensed: bool = False,
    nan_policy: Literal["raise", "omit", "propagate"] = "raise",
    orthogonalize: bool = True,
) -> FloatArray:
    """Return inter-subject functional correlations.

    Each subject's time courses are correlated with the mean time courses of the other subjects
    (Simony et al., 2016, Nat. Commun. 7:12141). Each matrix is made symmetric, and the matrices are
    averaged in Fisher's z.

    Parameters
    ----------
    weights : sequence of arrays of shape (n_samples, K), or a fitted HTFA
        One per subject, aligned in time. They are averaged as they are, so give them one scale.
    targets : sequence of arrays of shape (n_samples, n_targets), optional
        Other time courses of the same subjects. Entry [i, j] then pairs a subject's course i with
        the others' target j, and nothing is made symmetric.
    window : int, optional
        Correlate in every window of this many samples, which adds an axis of windows.
    groups : array of shape (n_subjects,), optional
        "The others" are the rest of a subject's group. By default the groups of a fitted HTFA.
    per_subject : bool, default False
        Return each subject's matrix instead of the mean. These share data, so they are not
        independent: do not bootstrap them, or test them as a sample of subjects.
    condensed : bool, default False
        Keep only the pairs above the diagonal, in the order of SciPy's ``squareform``. The
        diagonal, which is the inter-subject correlation, is then left out.
    nan_policy : {"raise", "omit", "propagate"}, default "raise"
        ``"raise"`` refuses NaN in the input. ``"omit"`` treats a time course with any NaN (in the
        window) as missing: that subject's entries for it are NaN, and it is left out of the others'
        mean and of the mean over subjects. ``"propagate"`` gives NaN wherever it enters. A constant
        time course gives NaN and a warning, and ``"omit"`` counts it as missing.
    orthogonalize : bool, default True
        Whether a fitted model gives its :meth:`~TFA.time_courses` or its weights, which correlate
        negatively wherever factors overlap. Arrays are correlated as they are.

    Returns
    -------
    ndarray of shape ([n_subjects,] [n_windows,] K, K or n_targets)
        With `condensed`, the last two axes become one of K(K − 1)/2.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> shared = rng.standard_normal((200, 3))
    >>> subjects = shared + 0.1 * rng.standard_normal((5, 200, 3))
    >>> isfc(subjects).diagonal().round(2)
    array([0.99, 0.99, 0.99])
    >>> isfc(subjects, window=50, per_subject=True, condensed=True).shape
    (5, 151, 3)
    """
    check_choice("nan_policy", nan_policy, ("raise", "omit", "propagate"))
    omit = nan_policy == "omit"
    remedy = "Choose nan_policy='omit' or 'propagate'." if nan_policy == "raise" else None
    own = stack_time_courses(weights, "weights", nan_remedy=remedy, orthogonalize=orthogonalize)
    n_subjects, n_samples, k = own.shape
    other = own
    if targets is not None:
        other = stack_time_courses(
            targets, "targets", nan_remedy=remedy, orthogonalize=orthogonalize
        )
        _check_targets(other, own, condensed=condensed)
    if groups is None:
        groups = getattr(weights, "groups_", None)
    codes = _group_codes(groups, n_subjects)
    length = n_samples
    if window is not None:
        length = check_integer("window", window, minimum=2, maximum=n_samples)

    n_windows, n_targets = n_samples - length + 1, other.shape[2]
    pairs = (k * (k - 1) // 2,) if condensed else (k, n_targets)
    out = _allocate((n_subjects if per_subject else 1, n_windows, *pairs))
    any_constant = False
    for block in _blocks(n_windows, n_subjects * max(k, n_targets) * max(k, length)):
        # Correlate each subject with the others' mean. Axes: subjects, windows, courses, samples.
        units, constant = unit_vectors(_windows(own, length)[:, block])
        means = _mean_of_others(_windows(other, length)[:, block], codes, omit=omit)
        partners, constant_means = unit_vectors(means)
        any_constant |= bool(constant.any() or constant_means.any())
        r: FloatArray = units @ partners.swapaxes(-1, -2)
        if targets is None:
            r = (r + r.swapaxes(-1, -2)) / 2
        if condensed:
            r = _upper(r)
        if per_subject:
            out[:, block] = r.clip(-1, 1)
        else:
            out[:, block] = mean_correlation(r, omit_nan=omit)
    if any_constant:
        warnings.warn("Some time courses are constant, so have NaN as correlation.", stacklevel=2)

    # Drop the axes that were not asked for.
    if window is None:
        out = out[:, 0]
    if not per_subject:
        out = out[0]
    return out


def _check_targets(targets: FloatArray, own: FloatArray, *, condensed: bool) -> None:
    if targets.shape[:2] != own.shape[:2]:
        raise ValueError(
            f"targets has {len(targets)} subjects of {targets.shape[1]} samples, but weights has "
            f"{len(own)} of {own.shape[1]}. Give the same subjects and samples."
        )
    if condensed:
        raise ValueError("With targets the matrices are not symmetric; leave out condensed.")


def fisher_z(correlations: ArrayLike) -> FloatArray:
    """Return artanh of correlations, clipped to ±(1 − 10⁻⁷) so that it is finite."""
    return np.asarray(np.arctanh(np.clip(correlations, -_LARGEST, _LARGEST)))


def mean_correlation(correlations: ArrayLike, *, omit_nan: bool = False) -> FloatArray:
    """Average correlations over their first axis in Fisher's z, and transform back."""
    z = fisher_z(correlations)
    if not omit_nan:
        return np.asarray(np.tanh(z.mean(axis=0)))
    present = ~np.isnan(z)
    with np.errstate(invalid="ignore"):  # An entry that nobody has stays NaN.
        return np.asarray(np.tanh(z.sum(axis=0, where=present) / present.sum(axis=0)))


def _connectivity(courses: FloatArray, window: int, condensed: bool) -> FloatArray:
    """Correlate the columns of ``courses`` (samples, K) in each window, a block at a time."""
    windows, k = _windows(courses, window), courses.shape[1]
    pairs = (k * (k - 1) // 2,) if condensed else (k, k)
    out = _allocate((len(windows), *pairs))
    constant = np.zeros(k, dtype=bool)
    for block in _blocks(len(windows), k * max(k, window)):
        units, flat = unit_vectors(windows[block])
        constant |= flat.any(axis=0)
        r = (units @ units.swapaxes(-1, -2)).clip(-1, 1)
        r[:, range(k), range(k)] = np.where(flat, np.nan, 1)
        out[block] = _upper(r) if condensed else r
    if constant.any():
        warnings.warn(
            f"{constant.sum()} of {k} time courses are constant (the first is column "
            f"{constant.argmax()}), so have NaN as correlation.",
            stacklevel=3,
        )
    return out


def _mean_of_others(windows: FloatArray, codes: IntArray, *, omit: bool) -> FloatArray:
    """Return, up to a factor, the mean of the rest of each subject's group."""
    missing = np.isnan(windows).any(axis=-1, keepdims=True)
    values = np.where(missing, 0, windows - windows[..., :1])
    others = (codes[:, None] == codes) - np.eye(len(codes))
    # A product, as the group's sum less the subject would leave rounding where all else is flat.
    sums = np.tensordot(others, values, 1)
    n_missing = np.tensordot(others, missing, 1)
    undefined = n_missing > 0
    if omit:
        undefined = n_missing == others.sum(axis=1).reshape(-1, 1, 1, 1)
    return np.where(undefined, np.nan, sums)


def _group_codes(groups: Any, n: int) -> IntArray:
    """Number each subject's group. Without labels all are one group."""
    labels = np.zeros(n) if groups is None else np.asarray(groups, dtype=object)
    if labels.ndim == 2:  # nested groups: the innermost level counts
        labels = labels[:, -1]
    if labels.shape != (n,):
        raise ValueError(f"groups has shape {labels.shape}; give a label for each of {n} subjects.")
    codes, _ = label_codes("groups", labels, n)
    alone = np.bincount(codes)[codes] < 2
    if alone.any():
        raise ValueError(
            f"Subject {alone.argmax()} has no other in its group; ISFC needs two or more in each."
        )
    return codes


def _windows(courses: FloatArray, length: int) -> FloatArray:
    """View (..., samples, K) as (..., windows, K, length)."""
    return sliding_window_view(courses, length, axis=-2)


def _blocks(n_windows: int, size: int) -> Iterator[slice]:
    step = max(1, _BLOCK // size)
    return (slice(start, start + step) for start in range(0, n_windows, step))


def _upper(matrices: FloatArray) -> FloatArray:
    rows, columns = np.triu_indices(matrices.shape[-1], 1)
    return matrices[..., rows, columns]


def _allocate(shape: tuple[int, ...]) -> FloatArray:
    require_memory(
        8 * np.prod(shape, dtype=float),
        f"An array of {' × '.join(map(str, shape))} correlations",
        "Use fewer time courses or condensed=True, and check that samples are the rows.",
    )
    return np.empty(shape)
