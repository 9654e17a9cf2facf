"""Simulated recordings and studies, whose factors are known."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy import sparse
from scipy.spatial import KDTree

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.images import ImageSpace, mask_space, mni152_space
from neurobasis.core.memory import require_memory
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray, RandomStateLike
from neurobasis.tfa._inputs.recording import check_coords
from neurobasis.tfa._math.factors import Factors

_TRIES = 1000
_BLOCK_VALUES = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class TFAData(Saveable):
    """A simulated recording, ``data = weights @ factors + noise``, and its truth.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_voxels)
        The recording.
    coords : ndarray of shape (n_voxels, n_dimensions)
        Each voxel's position.
    weights : ndarray of shape (n_samples, n_factors)
        The true time courses.
    component_centers : ndarray of shape (n_factors, n_components, n_dimensions)
        The true centres.
    component_widths, component_proportions : ndarray of shape (n_factors, n_components)
        The true widths, as squared lengths, and each component's share of its factor.
    kernel : str
        The factors' radial profile.
    space : ImageSpace or None
        The mask or grid; None for arbitrary coordinates.
    """

    data: NDArray[Any]
    coords: FloatArray
    weights: FloatArray
    component_centers: FloatArray
    component_widths: FloatArray
    component_proportions: FloatArray
    kernel: str
    space: ImageSpace | None

    def __repr__(self) -> str:
        (n_samples, n_voxels), n_factors = self.data.shape, self.weights.shape[1]
        return f"TFAData({n_samples} samples, {n_voxels} voxels, {n_factors} {self.kernel} factors)"

    @property
    def centers(self) -> FloatArray:
        """Mean centre of each factor's components, of shape (n_factors, n_dimensions)."""
        return self._factors.mean_centers

    @property
    def widths(self) -> FloatArray:
        """Mean width of each factor's components, of shape (n_factors,)."""
        return self._factors.mean_widths

    @property
    def factors(self) -> FloatArray:
        """The true maps, of shape (n_factors, n_voxels), computed on each use."""
        return self._factors.evaluate(self.coords, self.kernel)

    @property
    def _factors(self) -> Factors:
        return Factors(self.component_centers, self.component_widths, self.component_proportions)

    @property
    def image(self) -> Any:
        """The data as an image that is 0 outside the mask, computed on each use."""
        if self.space is None:
            raise AttributeError("Data at arbitrary coords have no image; simulate on a mask.")
        return self.space.to_image(self.data, fill=0.0)


def make_tfa_data(
    shape: Sequence[int] | None = None,
    *,
    n_samples: int | None = None,
    n_factors: int = 10,
    noise: float = 0.1,
    noise_df: float | None = None,
    spacing: float | Sequence[float] = 1.0,
    coords: ArrayLike | None = None,
    mask: Any = None,
    resolution: float = 4.0,
    kernel: str = "rbf",
    components_per_factor: int = 1,
    width_range: tuple[float, float] | None = None,
    min_separation: float | None = None,
    weights: ArrayLike | None = None,
    dtype: DTypeLike = np.float64,
    random_state: RandomStateLike = None,
) -> TFAData:
    """Simulate one subject from the TFA model. Fit the result with ``standardize=False``.

    Give at most one of `shape`, `coords` and `mask`. Centres are uniform in the middle 80 % of
    each axis of a grid, at points in that range of `coords`, or anywhere inside a mask.

    Parameters
    ----------
    shape : sequence of 2 or 3 ints, default (20, 20, 20)
        A full grid.
    n_samples : int, default 100, or the length of `weights`
        The length of the recording.
    n_factors : int, default 10
        The number of factors, K.
    noise : float, default 0.1
        Standard deviation of the independent Gaussian noise.
    noise_df : float, optional
        Draw the noise from Student's t with these degrees of freedom, scaled by `noise`.
    spacing : float or sequence of float, default 1.0
        Distance between the points of the grid, along each axis.
    coords : array of shape (n_voxels, 2 or 3), optional
        Arbitrary points.
    mask : "mni152", path, image or fitted masker, optional
        Simulate at the voxels of this mask.
    resolution : float, default 4.0
        Voxel size in mm for ``mask="mni152"``.
    kernel : {"rbf", "laplace", "mexican_hat"}, default "rbf"
        The radial profile of a factor.
    components_per_factor : int, default 1
        Components lie about half a σ from their factor's centre, with unequal widths and shares.
    width_range : (float, float), optional
        Widths (squared lengths, 2σ² for ``"rbf"``) are uniform in this range. By default σ is
        uniform between 6 % and 12 % of the longest extent.
    min_separation : float, optional
        Least distance between centres. By default 2σ of the mean width.
    weights : array of shape (n_samples, n_factors), optional
        Time courses, such as those that several subjects share. By default standard normal.
    dtype : float64 or float32, default float64
        Of the data, which are the only large allocation.
    random_state : int, Generator, RandomState or None
        Seeds the random draws. None gives new ones each time.

    Returns
    -------
    TFAData
        The recording, with its true factors and weights.

    Examples
    --------
    >>> truth = make_tfa_data((12, 12), n_samples=30, n_factors=3, random_state=0)
    >>> truth.data.shape, truth.centers.shape
    ((30, 144), (3, 2))
    """
    n_factors = check_integer("n_factors", n_factors, minimum=1)
    n_components = check_integer("components_per_factor", components_per_factor, minimum=1)
    check_choice("kernel", kernel, ("rbf", "laplace", "mexican_hat"))
    check_choice("dtype", np.dtype(dtype).name, ("float32", "float64"))
    check_number("noise", noise, minimum=0)
    if noise_df is not None:
        check_number("noise_df", noise_df, above=0)
    if sum(option is not None for option in (shape, coords, mask)) > 1:
        raise ValueError("shape, coords and mask each set the locations; give only one of them.")
    rng = as_generator(random_state)

    if coords is not None:
        space, points = None, check_coords(coords)
    else:
        space = _grid(shape, spacing) if mask is None else _mask(mask, resolution)
        points = space.coords
    # The factors: widths, then centres that keep their distance, then components.
    widths = _draw_widths(rng, points, n_factors, width_range)
    if min_separation is None:
        min_separation = float(np.sqrt(2 * widths.mean()))
    propose = _proposals(rng, points, space, in_mask=mask is not None)
    centers = _separated(
        propose, n_factors, check_number("min_separation", min_separation, minimum=0)
    )
    parts = _draw_components(rng, centers, widths, n_components, np.ptp(points, axis=0) > 0)
    courses = _time_courses(rng, weights, n_samples, n_factors)

    data = draw_noise(rng, (len(courses), len(points)), noise, noise_df, np.dtype(dtype))
    return add_signal(TFAData(data, points, courses, *parts, kernel, space))


def add_signal(truth: TFAData) -> TFAData:
    """Add ``weights @ factors`` to the noise in ``truth.data``, in place."""
    step = max(1, _BLOCK_VALUES // max(len(truth.weights), truth.component_widths.size))
    for start in range(0, len(truth.coords), step):
        factors = truth._factors.evaluate(truth.coords[start : start + step], truth.kernel)
        truth.data[:, start : start + step] += truth.weights @ factors
    return truth


def _grid(shape: Sequence[int] | None, spacing: float | Sequence[float]) -> ImageSpace:
    lengths = (20, 20, 20) if shape is None else shape
    if np.shape(lengths) not in ((2,), (3,)):
        raise ValueError(f"shape is {shape!r}; give 2 or 3 lengths, such as (20, 20, 20).")
    if np.shape(spacing) not in ((), (len(lengths),)):
        raise ValueError(f"spacing is {spacing!r}; give one number, or one for each axis.")
    sizes = [check_integer("shape", length, minimum=1) for length in lengths]
    steps = [check_number("spacing", s, above=0) for s in np.broadcast_to(spacing, len(sizes))]
    require_memory(48 * np.prod(sizes, dtype=float), f"A grid of {sizes}", "Use a smaller shape.")
    return ImageSpace(np.ones(sizes, dtype=bool), np.diag([*steps, 1.0, 1.0][:4]))


def _mask(mask: Any, resolution: float) -> ImageSpace:
    named = isinstance(mask, str) and mask.lower() == "mni152"
    return mni152_space(resolution) if named else mask_space(mask)


def _draw_widths(
    rng: np.random.Generator, points: FloatArray, n: int, width_range: tuple[float, float] | None
) -> FloatArray:
    extent = np.ptp(points, axis=0).max()
    if extent == 0:
        raise ValueError("All locations coincide; give a larger shape, mask or set of coords.")
    if width_range is None:
        return np.asarray(2 * (extent * rng.uniform(0.06, 0.12, n)) ** 2)
    if np.shape(width_range) != (2,):
        raise ValueError(f"width_range is {width_range!r}; give (lowest, highest).")
    low = check_number("width_range[0]", width_range[0], above=0)
    return rng.uniform(low, check_number("width_range[1]", width_range[1], minimum=low), n)


def _proposals(
    rng: np.random.Generator, points: FloatArray, space: ImageSpace | None, in_mask: bool
) -> Callable[[], FloatArray]:
    """Return a function that draws one candidate centre."""
    first, last = points.min(axis=0), points.max(axis=0)
    low, high = first + 0.1 * (last - first), last - 0.1 * (last - first)
    if space is not None and not in_mask:
        return lambda: rng.uniform(low, high)
    if space is not None and not space.meshes:
        d = space.mask.ndim
        edges = space.affine[:d, :d] * (np.array(space.mask.shape) > 1)
        return lambda: np.clip(rng.choice(points) + edges @ rng.uniform(-0.5, 0.5, d), first, last)
    inner = ((points >= low) & (points <= high)).all(axis=1)
    pool = points[inner] if inner.any() and not in_mask else points
    return lambda: np.asarray(rng.choice(pool))


def _separated(propose: Callable[[], FloatArray], n: int, distance: float) -> FloatArray:
    centers = propose()[None]
    while len(centers) < n:
        for _ in range(_TRIES):
            candidate = propose()
            if np.linalg.norm(centers - candidate, axis=1).min() >= distance:
                centers = np.vstack([centers, candidate])
                break
        else:
            raise ValueError(
                f"Only {len(centers)} of n_factors={n} centres could be placed {distance:.3g} "
                f"apart in {_TRIES} tries. Lower n_factors, min_separation or width_range."
            )
    return centers


def _draw_components(
    rng: np.random.Generator,
    centers: FloatArray,
    widths: FloatArray,
    m: int,
    free: NDArray[np.bool_],
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Split each factor into `m` components whose weighted means are its centre and width."""
    k, d = centers.shape
    if m == 1:
        return centers[:, None], widths[:, None], np.ones((k, 1))
    shares = rng.dirichlet(np.full(m, 5.0), k)
    offsets = rng.standard_normal((k, m, d)) * free * np.sqrt(widths / 8)[:, None, None]
    offsets -= (shares[..., None] * offsets).sum(axis=1, keepdims=True)
    ratios = rng.uniform(0.5, 1.5, (k, m))
    ratios /= (shares * ratios).sum(axis=1, keepdims=True)
    return centers[:, None] + offsets, widths[:, None] * ratios, shares


def _time_courses(
    rng: np.random.Generator, weights: ArrayLike | None, n_samples: int | None, n_factors: int
) -> FloatArray:
    if weights is None:
        n_samples = check_integer("n_samples", 100 if n_samples is None else n_samples, minimum=1)
        return rng.standard_normal((n_samples, n_factors))
    courses = np.array(weights, dtype=np.float64)
    if courses.shape[1:] != (n_factors,) or n_samples not in (None, len(courses)):
        wanted = f"({n_samples or 'n_samples'}, {n_factors})"
        raise ValueError(f"weights has shape {courses.shape}; give {wanted}.")
    if not np.isfinite(courses).all():
        raise ValueError("weights holds NaN or infinite values; give finite time courses.")
    return courses


def draw_noise(
    rng: np.random.Generator,
    shape: tuple[int, int],
    scale: float,
    df: float | None,
    dtype: np.dtype[Any],
) -> NDArray[Any]:
    """Draw independent Gaussian noise, or Student's t with ``df`` degrees of freedom."""
    require_memory(
        shape[0] * shape[1] * dtype.itemsize,
        f"Simulating {shape[0]:,} samples of {shape[1]:,} voxels",
        "Use fewer samples, fewer voxels or dtype=float32.",
    )
    data = np.empty(shape, dtype)
    for row in data:
        draws = rng.standard_normal(len(row)) if df is None else rng.standard_t(df, len(row))
        row[:] = scale * draws
    return data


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
        Each subject's label.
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
        The number of subjects.
    n_samples : int, or one for each subject, default 100
        The length of a recording.
    n_factors : int, default 10
        The number of factors, K.
    center_sd : float, default 1.0
        Standard deviation of a subject's centre about its group's, along each axis. Centres are
        clipped to the voxels' bounding box.
    width_sd : float, default 0.05
        Standard deviation of the log of a subject's width.
    groups : array of shape (n_subjects,), optional
        A label for each subject.
    group_shifts : dict, optional
        From a label to what is added to that group's centres: one vector for all factors, or an
        array of shape (n_factors, n_dimensions).
    shared : float, default 0.0
        Share of each time course's variance, from 0 to 1, that all subjects have in common.
    noise : float, default 0.1
        Standard deviation of the noise, which is independent over samples and subjects.
    noise_df : float, optional
        Draw the noise from Student's t with these degrees of freedom, before any smoothing.
    smoothness : float, default 0.0
        σ of the Gaussian that smooths the noise in space, in the units of the coordinates. The
        noise keeps its standard deviation.
    dtype : float64 or float32, default float64
        The type of the data.
    random_state : int, Generator, RandomState or None
        Seeds the random draws. None gives new ones each time.
    **template
        ``spacing``, ``coords``, ``mask``, ``resolution``, ``kernel``, ``components_per_factor``,
        ``width_range`` and ``min_separation``, as in :func:`make_tfa_data`.

    Returns
    -------
    HTFAData
        The subjects' recordings, with their true factors and the template.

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
    # The template, whose weights are the time courses that the subjects share.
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
        # The subject's factors.
        moves = center_sd * rng.standard_normal(base.centers.shape)
        if labels is not None:
            moves += shifts.get(labels[s], 0.0)
        centers = np.clip(base.component_centers + moves[:, None], points.min(0), points.max(0))
        widths = base.component_widths * np.exp(width_sd * rng.standard_normal((n_factors, 1)))
        # Its time courses, and its noise.
        own = rng.standard_normal((length, n_factors))
        weights = np.sqrt(shared) * base.weights[:length] + np.sqrt(1 - shared) * own
        n_sources = len(points) if smoother is None else smoother.shape[1]
        data = draw_noise(rng, (length, n_sources), noise, noise_df, np.dtype(dtype))
        if smoother is not None:
            data = np.ascontiguousarray((smoother @ data.T).T)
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
