"""The TFA estimator."""

import warnings
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.archive import Saveable, StoredState
from neurobasis.core.arrays import namespace_for
from neurobasis.core.checks import check_choice
from neurobasis.core.images import is_image
from neurobasis.core.typing import FloatArray, PathLike, RandomStateLike
from neurobasis.tfa._inputs.recording import Recording, in_layout, read_recording
from neurobasis.tfa._inputs.settings import (
    check_init,
    check_length,
    check_locations,
    check_prior,
)
from neurobasis.tfa._math.fit import FactorFit, fit_factors
from neurobasis.tfa._math.penalties import FactorPrior
from neurobasis.tfa._math.products import open_backend
from neurobasis.tfa._math.scaling import Standardized, column_blocks
from neurobasis.tfa._math.settings import Standardize
from neurobasis.tfa._math.shapes import fit_shapes
from neurobasis.tfa._math.weights import fit_statistics, gram_matrix, orthogonalizer, solve_weights
from neurobasis.tfa._models.base import FITTED_FACTORS, FactorModel

Scaling = Literal["own", "fitted"]


def _upgrade_from_1(state: dict[str, Any]) -> None:
    """Version 1 had only radial shapes, and no meshes."""
    state["shape"] = "radial"
    state["mesh"] = None
    if "centers_" in state:
        state["shape_deviations_"] = None
        state["_chart"] = None
        state["shape_strength_"] = None
        state["_radial_weights"] = None


class TFA(Saveable, TransformerMixin, FactorModel):  # type: ignore[misc]
    """Topographic factor analysis: data as time courses times radial spatial factors.

    The model is X ≈ W F for X (samples, voxels), with F[k, v] = φ(‖r[v] − c[k]‖² / w[k]), or a
    mixture of such terms (Manning et al., 2014, PLoS ONE 9:e94914).

    Parameters
    ----------
    n_factors : int, default 50
        K, which must be below the number of voxels.
    shape : {"radial", "free"}, default "radial"
        With ``"free"``, each radial factor then takes the shape of the data. It keeps its number,
        and nine tenths of its energy stay where the radial map is above 1 % of its peak.
    kernel : {"rbf", "laplace", "mexican_hat"}, default "rbf"
        The profile φ. A width w is a squared length: 2σ² for ``"rbf"``.
    components_per_factor : {1, 2, 3}, default 1
        M. The components of a factor share one time course.
    loss : {"linear", "soft_l1", "huber", "cauchy", "arctan", "linear+soft_l1"}, default "linear"
        Robust losses keep outliers from moving the factors. The weights are never robust.
    standardize : "auto" or bool, default "auto"
        ``"auto"`` z-scores each voxel within each run, and leaves a lone sample as it is. True also
        z-scores a lone sample, over its voxels.
    mask : "mni152", path, image, array or nilearn masker, optional
        For images. By default, the voxels that stand out from the background.
    mesh : str, path or list of paths, optional
        For surface data, which are fitted along the cortex: ``"fsaverage5"``, or each hemisphere's
        sphere and anatomical surface, as files or their folder. By default the bundled fsaverage
        mesh that has as many vertices, or a ``SurfaceImage``'s own.
    weight_method : {"ridge", "ols"}, default "ridge"
        The ridge penalty is the variance of the fitted data, but at most 1.
    prior : FactorPrior, optional
        Where the factors are expected. By default there is no prior.
    init : str, tuple or fitted TFA, default "auto"
        ``"pursuit"`` picks factors greedily; ``"kmeans"``, ``"power"`` and ``"ncorr"`` cluster the
        voxels; a search that may relocate any factor follows. ``"auto"`` is the prior's mean, or
        without a prior ``"pursuit"``. From a prior's mean, a fitted model, ``(centers, widths)`` or
        ``(centers, widths, proportions)``, factors descend and keep their order.
    n_init : int, default 1
        Number of starts, of which the lowest objective is kept. Further starts are clusterings. An
        explicit ``init`` is the only start.
    width_bounds : (float, float), optional
        By default from half the squared voxel spacing to 3.6 times the largest variance of the
        coordinates along an axis; for data that are not z-scored 600 times, so that a flat factor
        can take their baseline. Centres stay in the voxels' bounding box.
    subsample : (voxels, samples), optional
        Descend on random subsets of this size: each a count, a share (float) or None for all.
    mode : {"fast", "exact"}, default "fast"
        Products in float32 with negligible tails skipped, or everything in float64 down to
        rounding. The final weights and statistics are computed in float64 in both.
    max_iter : int, default 200
        Most iterations on the full data. One is a step, or in exact mode up to 20 steps. 0 freezes
        the start, and fits only its weights.
    tol : float, optional
        Stop when a step gains less than this share of the objective (or of the part explained, if
        that is smaller). By default 1e-6, 1e-5 for robust losses, 1e-4 for mixtures or over 100
        factors, and 1e-13 in exact mode.
    device : str, optional
        ``"cuda"`` takes the voxel-sized products on a GPU, through PyTorch.
    random_state : int, Generator, RandomState or None, default 0
        Seeds clustering and subsampling. The default fit draws nothing.
    progress : bool, default True
        Whether to show a bar over the starts of a long fit, on a terminal or in a notebook.

    Attributes
    ----------
    centers_, widths_ : ndarray of shape (K, D), (K,)
        In world coordinates. For a mixture, the means weighted by proportion. On the cortex, the
        nearest vertex's anatomical position, and mm² of cortex.
    component_centers_, component_widths_, component_proportions_ : ndarray
        Of shape (K, M, D), (K, M) and (K, M), in the frame of ``coords_``.
    shape_deviations_ : sparse array of shape (K, n_voxels), or None
        What free shapes add to the radial maps; ``factors_`` is the sum. The centres, widths,
        objectives and steps are those of the radial fit.
    shape_strength_ : float or None
        λ, the strength with which free shapes are held to the radial maps, from held-out samples.
    weights_ : ndarray of shape (n_samples, K)
        The factors' weights in each sample. Networks are made of :meth:`time_courses`.
    statistics_ : FitStatistics
        R², the parameter count, AIC, AICc and BIC.
    objective_, cost_ : float
        What was minimised, and the same without the ridge penalty.
    objective_trace_ : ndarray of shape (n_iter + 1,)
        The objective over the final descent; with ``subsample``, on a fixed subset of voxels.
    start_objectives_ : ndarray of shape (n_init,)
        The objective that each start reached.
    n_iter_ : int
        Iterations of the final descent.
    stop_reason_ : {"converged", "precision", "max_iter", "frozen"}
        ``"precision"`` is convergence to within rounding.
    converged_ : bool
        Whether the descent ended at a minimum.
    ridge_, width_bounds_
        The penalty and the bounds that were used.
    means_, scales_ : ndarray of shape (n_runs, n_voxels), or None if X was fitted as it is
        Each voxel's mean and standard deviation in each run.
    cleaned_ : bool
        Whether confounds were regressed out first. ``means_`` are then those of what was left.
    coords_, runs_ : ndarray of shape (n_voxels, D), (n_samples,)
        Each voxel's position, and each sample's run, numbered from 0. On the cortex the positions
        are on two spheres far apart; see ``anatomical_coords_``.
    space_ : ImageSpace or None
        The mask and grid of image input.
    n_features_in_ : int
        The number of voxels.

    Examples
    --------
    >>> from neurobasis.tfa import TFA, make_tfa_data
    >>> truth = make_tfa_data(n_factors=4, random_state=0)
    >>> tfa = TFA(n_factors=4, standardize=False).fit(truth.data, coords=truth.coords)
    >>> tfa.centers_.shape, tfa.weights_.shape, tfa.converged_
    ((4, 3), (100, 4), True)
    """

    _stored_state = StoredState(
        fitted={
            **FITTED_FACTORS,
            "weights_": "samples factors",
            "runs_": "samples",
            "means_": "runs voxels",
            "scales_": "runs voxels",
            "cleaned_": bool,
            "objective_": float,
            "cost_": float,
            "start_objectives_": "starts",
            "n_iter_": int,
            "ridge_": float,
            "width_bounds_": tuple,
            "n_features_in_": int,
            "shape_strength_": float | None,
            "_radial_weights": "samples factors",  # beside those of free shapes, for networks
        },
        upgrades=[_upgrade_from_1],
    )

    def __init__(
        self,
        n_factors: int = 50,
        *,
        shape: str = "radial",
        kernel: str = "rbf",
        components_per_factor: int = 1,
        loss: str = "linear",
        standardize: Standardize = "auto",
        mask: Any = None,
        mesh: Any = None,
        weight_method: str = "ridge",
        prior: FactorPrior | None = None,
        init: Any = "auto",
        n_init: int = 1,
        width_bounds: tuple[float, float] | None = None,
        subsample: tuple[float | None, float | None] | None = None,
        mode: str = "fast",
        max_iter: int = 200,
        tol: float | None = None,
        device: str | None = None,
        random_state: RandomStateLike = 0,
        progress: bool = True,
    ) -> None:
        self.n_factors = n_factors
        self.shape = shape
        self.kernel = kernel
        self.components_per_factor = components_per_factor
        self.loss = loss
        self.standardize = standardize
        self.mask = mask
        self.mesh = mesh
        self.weight_method = weight_method
        self.prior = prior
        self.init = init
        self.n_init = n_init
        self.width_bounds = width_bounds
        self.subsample = subsample
        self.mode = mode
        self.max_iter = max_iter
        self.tol = tol
        self.device = device
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        coords: ArrayLike | None = None,
        runs: ArrayLike | None = None,
        confounds: Any = None,
    ) -> Self:
        """Find the factors and their weights.

        Parameters
        ----------
        X : array of shape (n_samples, n_voxels), image or path, or a list with one per run
            One subject's data. Also a grid laid out like an image, (x, y[, z][, n_samples]), with
            its spacing as `coords`; picture files, one sample each; ``.npy`` files; or a folder or
            pattern.
        y : None
            Ignored.
        coords : array of shape (n_voxels, 2 or 3), optional
            The position of each column of an array, or of surface data in place of a mesh.
        runs : array of shape (n_samples,), optional
            Run labels. Runs are standardised apart.
        confounds : array, DataFrame or path, or a list with one per run, optional
            Regressed out of each run, with its mean and linear trend.

        Returns
        -------
        TFA
            This estimator, fitted.
        """
        by_voxel = np.ndim(y) == 2 and isinstance(X, np.ndarray) and X.shape[1:] == (len(y),)
        if coords is None and by_voxel and len(X) != len(y):
            raise TypeError("The second argument of fit is ignored; pass coordinates as coords=.")
        settings = self._settings()
        if self.prior is not None and not isinstance(self.prior, FactorPrior):
            raise TypeError(f"prior must be a FactorPrior; found {type(self.prior).__name__}.")
        namespace_for(self.device)  # a missing GPU is reported before any file is read
        reading = {"coords": coords, "runs": runs, "mask": self.mask, "mesh": self.mesh}
        recording = read_recording(X, confounds=confounds, exact=settings.exact, **reading)
        data = Standardized.of(recording.data, recording.runs, settings.standardize)
        check_locations(recording.coords, settings.n_factors)
        check_length(len(recording.data), settings)
        shape = settings.n_factors, settings.n_components, recording.coords.shape[1]
        check_prior(self.prior, shape)
        init = check_init(self.init, shape)
        prior = self.prior
        if recording.chart is not None:
            init = in_layout(init, recording.coords, recording.chart)
            prior = in_layout(prior, recording.coords, recording.chart)

        fit = fit_factors(
            data,
            recording.coords,
            settings,
            init,
            prior,
            self.random_state,
            progress=self.progress,
        )
        if settings.free:
            fit = fit_shapes(data, recording.coords, fit, settings)
        self._keep(fit, recording)
        if self.stop_reason_ == "max_iter":
            warnings.warn(
                f"TFA was still improving after max_iter={self.max_iter} steps; raise it.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _keep(self, fit: FactorFit, recording: Recording) -> None:
        """Store a fit, with the voxels and runs of its recording."""
        self.coords_ = recording.coords
        self._chart = recording.chart
        self._store(fit.factors, fit.deviations)
        self.shape_strength_ = fit.shape_strength
        self._radial_weights = fit.radial_weights
        self.weights_ = fit.weights
        self.statistics_ = fit.statistics
        self.objective_ = fit.objective
        self.cost_ = fit.cost
        self.objective_trace_ = fit.trace
        self.start_objectives_ = fit.start_objectives
        self.n_iter_ = len(fit.trace) - 1
        self.stop_reason_ = fit.stop_reason
        self.converged_ = fit.stop_reason in ("converged", "precision")
        self.ridge_ = fit.ridge
        self.width_bounds_ = fit.width_bounds
        self.means_ = fit.means
        self.scales_ = fit.scales
        self.cleaned_ = recording.cleaned
        self.runs_ = recording.runs
        self.space_ = recording.space
        self.n_features_in_ = len(recording.coords)

    def fit_transform(self, X: Any, y: Any = None, **reading: Any) -> FloatArray:
        """Fit, and return the weights, of shape (n_samples, K).

        Parameters
        ----------
        X : array, image, path or list
            The data, as in :meth:`fit`.
        y : None
            Ignored.
        **reading
            ``coords``, ``runs`` and ``confounds``, as in :meth:`fit`.

        Returns
        -------
        ndarray of shape (n_samples, K)
            The weights, one time course in each column.
        """
        return self.fit(X, y, **reading).weights_.copy()

    def transform(
        self,
        X: Any,
        *,
        coords: ArrayLike | None = None,
        runs: ArrayLike | None = None,
        confounds: Any = None,
        scaling: Scaling = "own",
    ) -> FloatArray:
        """Return the weights of the fitted factors for new data, of shape (n_samples, K).

        Parameters
        ----------
        X : array, image, path or list
            The data, as in :meth:`fit`. Images are read with the fitted mask.
        coords : array of shape (n_voxels, D), optional
            Needed only if the columns are not at the fitted positions.
        runs : array of shape (n_samples,), optional
            Run labels. Runs are standardised apart.
        confounds : array, DataFrame or path, or a list with one per run, optional
            Regressed out of each run, with its mean and linear trend.
        scaling : {"own", "fitted"}, default "own"
            Where the fit was z-scored, each new run is z-scored by itself, since runs differ in
            baseline. For further samples of a lone fitted run, ``"fitted"`` uses that run's means
            and standard deviations; a single sample, which has none, always does. Data that are not
            z-scored by themselves need ``confounds`` exactly if the fit had them.

        Returns
        -------
        ndarray of shape (n_samples, K)
            The weights, one time course in each column.
        """
        data, points = self._read(X, coords, runs, confounds, scaling)
        weights, _ = self._project(data, points)
        return weights

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        coords: ArrayLike | None = None,
        runs: ArrayLike | None = None,
        confounds: Any = None,
        scaling: Scaling = "own",
    ) -> float:
        """Return R² of the reconstruction of X (n_samples, n_voxels), in the fitted space.

        The baseline is each voxel's mean over samples, or the grand mean for one sample. The
        weights are estimated from X itself.

        Parameters
        ----------
        X : array, image, path or list
            The data, as in :meth:`fit`. Images are read with the fitted mask.
        y : None
            Ignored.
        coords : array of shape (n_voxels, D), optional
            Needed only if the columns are not at the fitted positions.
        runs : array of shape (n_samples,), optional
            Run labels. Runs are standardised apart.
        confounds : array, DataFrame or path, or a list with one per run, optional
            Regressed out of each run, with its mean and linear trend.
        scaling : {"own", "fitted"}, default "own"
            Whose means and standard deviations z-score the data; see :meth:`transform`.

        Returns
        -------
        float
            R²; NaN for constant data.
        """
        data, points = self._read(X, coords, runs, confounds, scaling)
        _, rss = self._project(data, points)
        return fit_statistics(data, self._factors, rss).r2

    def standardized(
        self,
        X: Any,
        *,
        coords: ArrayLike | None = None,
        runs: ArrayLike | None = None,
        confounds: Any = None,
        scaling: Scaling = "own",
    ) -> FloatArray:
        """Return X as the model sees it, (n_samples, n_voxels); see :meth:`transform`.

        Parameters
        ----------
        X : array, image, path or list
            The data, as in :meth:`fit`. Images are read with the fitted mask.
        coords : array of shape (n_voxels, D), optional
            Needed only if the columns are not at the fitted positions.
        runs : array of shape (n_samples,), optional
            Run labels. Runs are standardised apart.
        confounds : array, DataFrame or path, or a list with one per run, optional
            Regressed out of each run, with its mean and linear trend.
        scaling : {"own", "fitted"}, default "own"
            Whose means and standard deviations z-score the data; see :meth:`transform`.

        Returns
        -------
        ndarray of shape (n_samples, n_voxels)
            The data, masked, cleaned and scaled.
        """
        data = self._read(X, coords, runs, confounds, scaling)[0]
        out = np.empty_like(data.data, subok=False)
        for block in column_blocks(out.shape):
            out[:, block] = data.columns(block)
        return out

    def inverse_transform(self, W: ArrayLike, *, original_units: bool = False) -> FloatArray:
        """Return the reconstruction (n_samples, n_voxels) from weights (n_samples, K).

        It is in the fitted space. ``original_units`` undoes the fit's z-scoring; after a fit to
        several runs, that needs one row of ``W`` for each fitted sample. Confounds, and the means
        that were removed with them, are not restored.

        Parameters
        ----------
        W : array of shape (n_samples, K) or (K,)
            The weights.
        original_units : bool, default False
            Whether to undo the fit's z-scoring.

        Returns
        -------
        ndarray of shape (n_samples, n_voxels)
            The weights times the factors.
        """
        k = len(self._factors)
        weights = np.asarray(W, dtype=float)
        if weights.ndim not in (1, 2) or weights.shape[-1] != k:
            raise ValueError(f"W has shape {weights.shape}; give (n_samples, {k}).")
        rebuilt = weights @ self.factors_
        if original_units and self.means_ is not None and self.scales_ is not None:
            if len(self.means_) > 1 and weights.shape != self.weights_.shape:
                raise ValueError(
                    f"The {len(self.means_)} fitted runs have different units, so W must have "
                    f"shape {self.weights_.shape}; found {weights.shape}."
                )
            runs = self.runs_ if len(self.means_) > 1 else 0
            rebuilt *= self.scales_[runs]
            rebuilt += self.means_[runs]
        return np.asarray(rebuilt)

    def time_courses(self, X: Any = None, **reading: Any) -> FloatArray:
        """Return the time courses of the orthogonalised factors, which networks are made of.

        Regression pushes the weights of overlapping factors apart, so they correlate negatively
        even in noise. These are instead the data's projections on the orthonormal maps nearest to
        the factors: W (FFᵀ)^½, for maps F of unit length and their least-squares weights W.

        The maps are always the radial ones. Free shapes are learnt from the very covariance that
        an edge measures, and their edges agree less with those of the regions' mean signals.

        Parameters
        ----------
        X : array, image, path or list, optional
            New data, as in :meth:`transform`. By default the fitted data.
        **reading
            The other arguments of :meth:`transform`.

        Returns
        -------
        ndarray of shape (n_samples, K)
            One time course in each column.
        """
        check_is_fitted(self)
        if X is None:
            if reading:
                raise ValueError(f"{', '.join(reading)} would describe new data; give X too.")
            points: FloatArray = self.coords_
            weights = self.weights_ if self._radial_weights is None else self._radial_weights
        else:
            data, points = self._read(X, **reading)
            weights, _ = self._project(data, points, radial=True)
        gram = gram_matrix(self._factors, points, self.kernel)
        return weights @ orthogonalizer(gram, self.ridge_)

    @property
    def masker_(self) -> Any:
        """A fitted nilearn masker with the fit's mask."""
        return self._space().masker()

    def reconstruction_img(
        self, W: ArrayLike | None = None, *, original_units: bool = False
    ) -> Any:
        """Return :meth:`inverse_transform` of ``W``, or of ``weights_``, as an image.

        Parameters
        ----------
        W : array of shape (n_samples, K), optional
            The weights; by default ``weights_``.
        original_units : bool, default False
            Whether to undo the fit's z-scoring.

        Returns
        -------
        image
            On the grid of the input, and NaN outside the mask.
        """
        space = self._space()
        weights = self.weights_ if W is None else W
        return space.to_image(self.inverse_transform(weights, original_units=original_units))

    def get_feature_names_out(self, input_features: None = None) -> Any:
        """Return the names of the columns of :meth:`transform`.

        Parameters
        ----------
        input_features : None
            Ignored; scikit-learn passes it.

        Returns
        -------
        ndarray of str
            ``"factor_0"``, ``"factor_1"`` and so on.
        """
        return np.array([f"factor_{k}" for k in range(len(self._factors))], dtype=object)

    def weight_table(self) -> pd.DataFrame:
        """Give the time courses with their runs, as the command's ``weights.tsv`` does.

        Returns
        -------
        DataFrame
            One row for each sample: its ``run``, then ``factor_0``, ``factor_1`` and so on.
        """
        check_is_fitted(self)
        table = pd.DataFrame(self.weights_).add_prefix("factor_").rename_axis("sample")
        table.insert(0, "run", self.runs_)
        return table

    def report(self, path: PathLike, X: Any = None, *, confounds: Any = None) -> None:
        """Write a self-contained HTML report.

        Given the fit's ``X`` and ``confounds``, it also shows data beside reconstruction.

        Parameters
        ----------
        path : path
            The file to write. An earlier one is replaced only once the new one is complete.
        X : array, image, path or list, optional
            The data that were fitted.
        confounds : array, DataFrame, path or list, optional
            The confounds that the fit removed from `X`.
        """
        from neurobasis.tfa._report import write_report

        check_is_fitted(self)
        write_report(self, path, X, confounds=confounds)

    def _read(
        self,
        X: Any,
        coords: ArrayLike | None = None,
        runs: ArrayLike | None = None,
        confounds: Any = None,
        scaling: Scaling = "own",
    ) -> tuple[Standardized, FloatArray]:
        """Return new data on the scale of the fit, and their coordinates."""
        check_is_fitted(self)
        check_choice("scaling", scaling, ("own", "fitted"))
        space = None
        if coords is None:
            space = self.space_
            if space is not None or not is_image(X):  # else the image's own coordinates serve
                coords = self.coords_
        exact = self.mode == "exact"
        new = read_recording(
            X, coords=coords, runs=runs, confounds=confounds, space=space, exact=exact
        )
        return self._scale(new, scaling), self._check_dimensions(new.coords)

    def _scale(self, new: Recording, scaling: Scaling) -> Standardized:
        """Return the view of ``new`` that :meth:`transform` describes."""
        # Data that can be z-scored by themselves.
        if self.means_ is not None and scaling == "own":
            if len(self.weights_) == 1:
                return Standardized.over_locations(new.data)
            if len(new.data) > 1:
                return Standardized.of(new.data, new.runs, standardize=True)

        # Data that stay as they are, or take the fitted means and standard deviations.
        check_cleaned_alike(self.cleaned_, new.cleaned)
        if self.means_ is None:
            return Standardized(new.data, new.runs, None, None)
        if len(self.means_) > 1 or not np.array_equal(new.coords, self.coords_):
            raise ValueError(
                "X can take the fitted means and standard deviations only after a fit to one run "
                "at the same voxels. Pass whole runs, which are z-scored by themselves."
            )
        return Standardized(new.data, np.zeros_like(new.runs), self.means_, self.scales_)

    def _project(
        self, data: Standardized, coords: FloatArray, *, radial: bool = False
    ) -> tuple[FloatArray, float]:
        """Return the weights of the factors, or of their radial maps, and the squared residual."""
        deviations = None if radial else self._deviations_at(coords)
        # A model fitted on a GPU has to open and work on a machine without one.
        with open_backend(None, exact=True) as backend:
            return solve_weights(
                data, coords, self._factors, self.kernel, self.ridge_, backend, deviations
            )


def check_cleaned_alike(fitted: bool, new: bool) -> None:
    """Refuse data that keep a baseline which the fitted ones had lost, or the reverse."""
    if fitted and not new:
        raise ValueError(
            "The fitted data lost their baseline with their confounds, but X has no confounds and "
            "would keep its own. Pass whole runs with their confounds."
        )
    if new and not fitted:
        raise ValueError(
            "confounds would remove the baseline of X, which the fitted data kept. Leave them "
            "out, or fit with confounds too."
        )


def typical_sample(weights: NDArray[Any], factors: NDArray[Any]) -> int:
    """Return the sample whose reconstruction has the median strength."""
    energies = ((weights @ (factors @ factors.T)) * weights).sum(axis=1)
    return int(np.argsort(energies)[len(energies) // 2])


def standardized_sample(model: TFA, recording: Recording, sample: int) -> NDArray[Any]:
    """Return one sample as the model sees it, without a scaled copy of all the data."""
    if min(len(recording.data), len(model.weights_)) == 1:  # Lone samples scale over all voxels.
        return np.asarray(model.standardized(recording)[sample])
    frame = np.empty(len(recording.coords))
    for block in column_blocks(recording.data.shape):
        data, coords = recording.data[:, block], recording.coords[block]
        part = replace(recording, data=data, coords=coords, space=None)
        frame[block] = model.standardized(part, coords=coords)[sample]
    return frame
