"""Synthetic studies: several subjects whose factors vary about a known template."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy import sparse
from scipy.spatial import KDTree

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.memory import require_memory
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.tfa.simulate import TFAData, add_signal, draw_noise, make_tfa_data


@dataclass(frozen=True, eq=False, repr=False)
class HTFAData(Saveable):
    """A simulated study and its truth.

    Attributes
    ----------
    subjects : list of TFAData
        Each subject's data, factors and weights.
    template : TFAData
        The factors that the subjects vary about. Its ``weights`` are the time courses that they
        share; its ``data`` has no rows.
    groups : ndarray of shape (n_subjects,), or None
    """

    subjects: list[TFAData]
    template: TFAData
    groups: NDArray[Any] | None

    def __repr__(self) -> str:
        return f"HTFAData({len(self.subjects)} subjects, first {self.subjects[0]!r})"

    @property
    def data(self) -> list[NDArray[Any]]:
        """One array of shape (n_samples, n_voxels) for each subject."""
        return [subject.data for subject in self.subjects]

    @property
    def weights(self) -> list[FloatArray]:
        """One array of shape (n_samples, n_factors) for each subject."""
        return [subject.weights for subject in self.subjects]

    @property
    def images(self) -> list[Any]:
        """One image for each subject, computed on each use."""
        return [subject.image for subject in self.subjects]

    @property
    def coords(self) -> FloatArray:
        """The voxels of every subject, of shape (n_voxels, n_dimensions)."""
        return self.template.coords

    @property
    def centers(self) -> FloatArray:
        """The template's centres, of shape (n_factors, n_dimensions)."""
        return self.template.centers

    @property
    def widths(self) -> FloatArray:
        """The template's widths, of shape (n_factors,)."""
        return self.template.widths

    @property
    def subject_centers(self) -> FloatArray:
        """The subjects' centres, of shape (n_subjects, n_factors, n_dimensions)."""
        return np.stack([subject.centers for subject in self.subjects])

    @property
    def subject_widths(self) -> FloatArray:
        """The subjects' widths, of shape (n_subjects, n_factors)."""
        return np.stack([subject.widths for subject in self.subjects])


def make_htfa_data(
    shape: Sequence[int] | None = None,
    *,
    n_subjects: int | None = None,
    n_samples: int | Sequence[int] = 100,
    n_factors: int = 10,
    center_sd: float = 1.0,
    width_sd: float = 0.05,
    groups: ArrayLike | None = None,
    group_shifts: Mapping[Hashable, ArrayLike] | None = None,
    shared: float = 0.0,
    noise: float = 0.1,
    noise_df: float | None = None,
    smoothness: float = 0.0,
    dtype: DTypeLike = np.float64,
    random_state: RandomStateLike = None,
    **template: Any,
) -> HTFAData:
    """Simulate several subjects from the HTFA model. Fit the result with ``standardize=False``.

    Parameters
    ----------
    shape : sequence of 2 or 3 ints, default (20, 20, 20)
        A full grid.
    n_subjects : int, default 5, or the length of `groups` or `n_samples`
    n_samples : int, or one for each subject
    n_factors : int
    center_sd : float
        Standard deviation of a subject's centre about its group's, along each axis. Centres are
        clipped to the voxels' bounding box.
    width_sd : float
        Standard deviation of the log of a subject's width.
    groups : array of shape (n_subjects,), optional
        A label for each subject.
    group_shifts : dict, optional
        From a label to what is added to that group's centres: one vector for all factors, or an
        array of shape (n_factors, n_dimensions).
    shared : float
        Share of each time course's variance, from 0 to 1, that all subjects have in common.
    noise : float
        Standard deviation of the noise, which is independent over samples and subjects.
    noise_df : float, optional
        Draw the noise from Student's t with these degrees of freedom, before any smoothing.
    smoothness : float
        σ of the Gaussian that smooths the noise in space, in the units of the coordinates. The
        noise keeps its standard deviation.
    dtype : float64 or float32
    random_state : int, Generator, RandomState or None
    **template
        ``spacing``, ``coords``, ``mask``, ``resolution``, ``kernel``, ``components_per_factor``,
        ``width_range`` and ``min_separation``, as in :func:`make_tfa_data`.

    Returns
    -------
    HTFAData

    Examples
    --------
    >>> study = make_htfa_data((12, 12), n_subjects=3, n_samples=30, n_factors=2, random_state=0)
    >>> len(study.data), study.data[0].shape, study.subject_centers.shape
    (3, (30, 144), (3, 2, 2))
    """
    spreads = {"center_sd": center_sd, "width_sd": width_sd, "smoothness": smoothness}
    for name, value in spreads.items():
        check_number(name, value, minimum=0)
    check_number("shared", shared, minimum=0, maximum=1)
    labels, lengths = _design(n_subjects, n_samples, groups)
    rng = as_generator(random_state)
    template |= {"noise": noise, "noise_df": noise_df, "dtype": dtype, "random_state": rng}
    first = make_tfa_data(shape, n_samples=1, n_factors=n_factors, **template)
    base = replace(
        first, data=first.data[:0], weights=rng.standard_normal((max(lengths), n_factors))
    )
    shifts = _shifts(group_shifts, labels, base.centers.shape)
    points = base.coords
    require_memory(
        sum(lengths) * len(points) * first.data.itemsize,
        f"Simulating {len(lengths):,} subjects",
        "Use fewer subjects, samples or voxels, or dtype=float32.",
    )
    smoother = _smoother(points, smoothness).astype(dtype) if smoothness else None

    subjects = []
    for s, length in enumerate(lengths):
        moves = center_sd * rng.standard_normal(base.centers.shape)
        moves += 0.0 if labels is None else shifts.get(labels[s], 0.0)
        centers = np.clip(base.component_centers + moves[:, None], points.min(0), points.max(0))
        widths = base.component_widths * np.exp(width_sd * rng.standard_normal((n_factors, 1)))
        own = rng.standard_normal((length, n_factors))
        weights = np.sqrt(shared) * base.weights[:length] + np.sqrt(1 - shared) * own
        n_sources = len(points) if smoother is None else smoother.shape[1]
        data = draw_noise(rng, (length, n_sources), noise, noise_df, np.dtype(dtype))
        data = data if smoother is None else np.ascontiguousarray((smoother @ data.T).T)
        parts: dict[str, Any] = {"component_centers": centers, "component_widths": widths}
        subjects.append(add_signal(replace(base, data=data, weights=weights, **parts)))
    return HTFAData(subjects, base, labels)


def _design(
    n_subjects: int | None, n_samples: int | Sequence[int], groups: ArrayLike | None
) -> tuple[NDArray[Any] | None, list[int]]:
    labels = None if groups is None else np.array(groups)
    given = [value.shape for value in map(np.asarray, (labels, n_samples)) if value.ndim]
    if n_subjects is None:
        n_subjects = given[0][0] if given else 5
    n = check_integer("n_subjects", n_subjects, minimum=1)
    if any(shape != (n,) for shape in given):
        raise ValueError(
            f"groups and n_samples need one entry for each of {n} subjects; found shapes {given}."
        )
    return labels, [check_integer("n_samples", t, minimum=1) for t in np.broadcast_to(n_samples, n)]


def _shifts(
    shifts: Mapping[Hashable, ArrayLike] | None, labels: NDArray[Any] | None, shape: tuple[int, ...]
) -> dict[Hashable, FloatArray]:
    checked = {label: np.asarray(shift, dtype=float) for label, shift in (shifts or {}).items()}
    for label, shift in checked.items():
        if labels is None or label not in labels.tolist():
            raise ValueError(f"group_shifts names {label!r}, which is not among groups.")
        if shift.shape not in (shape, shape[1:]) or not np.isfinite(shift).all():
            raise ValueError(
                f"group_shifts[{label!r}] must be finite, with shape {shape} or {shape[1:]}; "
                f"found {shift.shape}."
            )
    return checked


def _smoother(points: FloatArray, sigma: float) -> Any:
    """Return the sparse map from white noise on a lattice of step σ to smooth noise at `points`."""
    nodes = np.unique(np.rint(points / sigma), axis=0) * sigma
    pairs = KDTree(points).sparse_distance_matrix(KDTree(nodes), 3 * sigma, output_type="ndarray")
    values = np.exp(-0.5 * (pairs["v"] / sigma) ** 2)
    values /= np.sqrt(np.bincount(pairs["i"], values**2))[pairs["i"]]
    return sparse.csr_array((values, (pairs["i"], pairs["j"])), shape=(len(points), len(nodes)))
