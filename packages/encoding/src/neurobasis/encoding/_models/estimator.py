"""Banded ridge regression as a scikit-learn estimator."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from neurobasis.core.archive import Saveable, StoredState
from neurobasis.core.checks import check_choice
from neurobasis.core.folds import FoldsLike
from neurobasis.core.memory import require_memory
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.typing import FloatArray, IntArray, PathLike, RandomStateLike
from neurobasis.encoding._inputs.cleaning import Means, centre_in_runs, levels_to_remove
from neurobasis.encoding._inputs.design import (
    FeatureSetsDesign,
    build_design,
    column_names,
    delay_major,
    kernel_features,
    match_columns,
    matrix,
    n_rows,
    name_kernels,
    order_bands,
    padding,
    read_bands,
    split_bands,
    with_centred_nuisance,
    with_runs,
    without_own_nuisance,
)
from neurobasis.encoding._inputs.folds import tuning_folds
from neurobasis.encoding._inputs.responses import Responses, read_responses, to_image
from neurobasis.encoding._inputs.settings import (
    can_average,
    is_adaptive,
    make_settings,
    pair_candidates,
    theta_rows,
)
from neurobasis.encoding._math.ridge import (
    RidgeFit,
    band_predictions,
    fit_ridge,
    standardised_coefficients,
)
from neurobasis.encoding._math.settings import CONSTANTS, Settings, Tuning, candidate_values
from neurobasis.encoding._math.splits import trust

from .diagnostics import SelectionWarning, saturation_notice, summarise_selection
from .results import MeshLike, score_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


#: Fewer responses than this often all choose an end of a good grid.
_FEWEST_TO_WARN = 20

#: All that `fit` sets. `RidgeFit` explains the arrays.
_FITTED: dict[str, Any] = {
    "alpha_": "responses",
    "theta_": "responses bands",
    "penalties_": "responses bands",
    "cv_r2_": "responses",
    "alphas_": "alphas",
    "thetas_": "thetas bands",
    "bands_": dict,
    "delays_": tuple,
    "n_skipped_": int,
    "space_": object,
    "solver_": str,
    "_weights": "responses weights",
    "_train": "samples columns",
    "_center": "columns",
    "_gain": "columns",
    "_means": "responses",
    "_nuisance_mean": "nuisance",
    "_nuisance_in_features": "nuisance columns",
    "_nuisance_in_responses": "nuisance responses",
    "_to_basis": "nuisance directions",
    # Which nuisance columns lose their mean in each run.
    "_centred_in_runs": "nuisance",
    # Each band's number of columns after delays.
    "_widths": tuple,
    # For each band: what delays read outside a run; what turns a new kernel into features.
    "_padding": dict | None,
    "_kernel_maps": dict | None,
    # The columns of the inputs that were DataFrames.
    "_columns": dict,
    # Whether the one response was a vector, and a checksum of the responses.
    "_flat": bool,
    "_fingerprint": int,
}


def _name_nuisance_arrays(state: dict[str, Any]) -> None:
    """Upgrade version 1, in which the nuisance was a tuple and `_to_basis` could be absent."""
    nuisance = state.pop("_nuisance", None)
    if "alpha_" not in state:  # Unfitted, perhaps with what a failed fit left behind.
        for name in _FITTED:
            state.pop(name, None)
        return
    mean, in_features, in_responses = nuisance
    state["_nuisance_mean"] = mean
    state["_nuisance_in_features"] = in_features
    state["_nuisance_in_responses"] = in_responses
    state["_centred_in_runs"] = np.zeros(len(mean), dtype=bool)
    state.setdefault("_to_basis", None)


class BandedRidgeCV(Saveable, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Ridge regression with one penalty for each band of features and each response.

    Minimises ``|y - c - sum_g S_g b_g|² + sum_g (alpha / theta_g) |b_g|²``, where S is the scaled
    design. By default each response gets the average of the solutions for all candidates (alpha,
    theta), weighted by how probable each is for it, with the noise's autocorrelation allowed for.
    float32 responses are solved in float32.

    Parameters
    ----------
    bands : dict, optional
        Each band's name and number of columns, in the order of `X`. None is one band, or the keys
        of `X` if that is a dict.
    alphas : "auto" or array, default "auto"
        Overall penalties. "auto" spans six decades around the mean eigenvalue, in 17 values for
        the adaptive search and in nine for the exhaustive one.
    theta : array of shape (n_thetas, n_bands), dict or DataFrame, optional
        Each band's share of the prior variance, in rows that sum to 1.
        None shares the signal evenly, and gives each band in turn all or most of it.
    delays : sequence of int, optional
        Lags in samples, as in :func:`feature_sets_design`. They stop at the edges of runs.
    cv : int, splitter or list of (train, test), default 5
        A count gives contiguous folds or, with several runs, at most that many folds of whole runs.
    scale : bool, default True
        Whether to divide each column by its standard deviation over the rows given to `fit`.
    search : {"adaptive", "exhaustive"}, default "adaptive"
        "adaptive" averages the candidates, under a prior that it learns from the responses
        together. "exhaustive" gives each response the candidate that cross-validates best.
    alpha_scope, theta_scope : {"response", "shared"}, default "response"
        A shared parameter has one value for all responses, and is searched exhaustively.
    purge : int, default 0
        Training rows this close to a held-out row of the same run are left out.
    zscore_runs : bool, default False
        Whether to z-score the responses in each run, when fitting and when scoring.
    precomputed : bool, default False
        Whether `X` holds kernels: a dict or a stack, of shape (n_samples, n_samples) each for
        `fit` and (n_new, n_samples) afterwards. They are not scaled.
    mask : image, path, "mni152" or nilearn masker, optional
        Which voxels of images to fit. None drops the background.
    solver : {"auto", "direct", "svd_primal", "dual_kernel"}, default "auto"
        For the exhaustive search. "auto" is "direct": Cholesky factors of the primal or the dual
        system, whichever is smaller. The other two always decompose, and are slower.
        All give the same result.
    target_batch_size : int, optional
        Responses in one matrix product. None is 1024, or 16384 on a GPU.
    memory_limit_mb : float, default 1024
        The limit, for each worker, on working arrays and separately on cached factors.
    device : str, optional
        "cuda" or "torch" for PyTorch, "cupy" for CuPy. None is NumPy.
    n_jobs : int, optional
        Workers that share the responses. None is one, and -1 all cores.
    random_state : int, Generator or None, default 0
        Seeds the sample of 1024 responses that an average learns from, if there are more.
    progress : bool, default True
        Whether to show a progress bar on a terminal or in a notebook.

    Attributes
    ----------
    alpha_ : ndarray of shape (n_responses,)
        Each response's overall penalty; for an average, its geometric mean.
    theta_, penalties_ : ndarray of shape (n_responses, n_bands)
        Each band's share, and its penalty alpha / theta, in the order of `bands_`. For an average,
        the mean share: these summarise the model, which is `coef_`.
    cv_r2_ : ndarray of shape (n_responses,)
        The winner's score in tuning; for an average, generalised cross-validation of the whitened
        response. It is only a guide: report :meth:`score_responses` on new data.
    bands_ : dict
        Each band's number of features, before delays.
    alphas_, thetas_ : ndarray
        The candidates.
    n_skipped_ : int
        Constant and all-NaN responses. All their results are NaN.
    delays_ : tuple of int
        The lags in samples; ``(0,)`` if there are none.
    space_ : ImageSpace or None
        Where the responses lie, if they were images.
    solver_ : str
        The solver that was used, and why.

    References
    ----------
    Nunez-Elizalde, Huth and Gallant (2019), NeuroImage 197, 482.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 6))
    >>> Y = X[:, :3] @ np.ones((3, 2)) + rng.standard_normal((200, 2))
    >>> ridge = BandedRidgeCV(bands={"low": 3, "semantic": 3}).fit(X[:150], Y[:150])
    >>> ridge.score(X[150:], Y[150:]) > 0.6
    True
    """

    _stored_state = StoredState(
        fitted=_FITTED,
        optional={"n_features_in_": int, "feature_names_in_": "features"},
        upgrades=[_name_nuisance_arrays],
    )

    def __init__(
        self,
        bands: Mapping[str, int] | None = None,
        *,
        alphas: Any = "auto",
        theta: Any = None,
        delays: Sequence[int] | None = None,
        cv: FoldsLike = 5,
        scale: bool = True,
        search: str = "adaptive",
        alpha_scope: str = "response",
        theta_scope: str = "response",
        purge: int = 0,
        zscore_runs: bool = False,
        precomputed: bool = False,
        mask: Any = None,
        solver: str = "auto",
        target_batch_size: int | None = None,
        memory_limit_mb: float = 1024,
        device: str | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = 0,
        progress: bool = True,
    ) -> None:
        self.bands = bands
        self.alphas = alphas
        self.theta = theta
        self.delays = delays
        self.cv = cv
        self.scale = scale
        self.search = search
        self.alpha_scope = alpha_scope
        self.theta_scope = theta_scope
        self.purge = purge
        self.zscore_runs = zscore_runs
        self.precomputed = precomputed
        self.mask = mask
        self.solver = solver
        self.target_batch_size = target_batch_size
        self.memory_limit_mb = memory_limit_mb
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.progress = progress

    def fit(
        self, X: Any, y: Any, runs: ArrayLike | None = None, nuisance: ArrayLike | None = None
    ) -> Self:
        """Tune each response's penalties, and fit it on all rows.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), dict or FeatureSetsDesign
            The features: side by side as `bands` says, or an array for each band's name. A design
            brings its own runs, delays, nuisance and stimuli.
        y : array or memory map of shape (n_samples, n_responses), or images
            The responses. A list of images is a list of runs.
        runs : array of shape (n_samples,), optional
            Run labels. Folds keep runs whole, and delays stop at their edges.
        nuisance : array of shape (n_samples, n_nuisance), optional
            Unpenalised columns, which are neither delayed nor scaled. If the responses are centred
            in each run, so are these columns, here and in new runs.

        Returns
        -------
        BandedRidgeCV
            The fitted estimator.
        """
        if y is None:
            raise ValueError("BandedRidgeCV requires y to be passed, but the target y is None.")
        # A fit that fails leaves the estimator unfitted.
        for name in (*_FITTED, "coef_", "intercept_", "feature_names_in_"):
            self.__dict__.pop(name, None)

        design = None
        is_design = isinstance(X, FeatureSetsDesign)
        if is_design:
            design = self._checked_design(X, runs, nuisance)
            X, runs = design.features, design.runs

        # Read the inputs. Kernels are factored into features.
        bands = self._training_bands(X)
        layout = {name: band.shape[1] for name, band in bands.items()}
        tables = {"y": y, "nuisance": nuisance}
        kernel_maps = None
        if self.precomputed:
            bands = {name: kernel_features(name, kernel) for name, kernel in bands.items()}
            kernel_maps = {name: F / np.sum(F**2, axis=0) for name, F in bands.items()}
        elif isinstance(X, Mapping):
            tables |= {_band_label(name): X[name] for name in X}
        responses = read_responses(
            y, n_rows(bands), runs=runs, mask=self.mask, zscore=self.zscore_runs
        )
        is_delayed = self.delays is not None or (design is not None and design.delays != (0,))
        pads = padding(bands) if is_delayed else None
        if design is not None:
            design = with_runs(design, responses.runs)
        else:
            design = build_design(
                bands,
                runs=responses.runs,
                delays=self.delays,
                pads=pads,
                nuisance=nuisance,
                precomputed=self.precomputed,
            )
        folds = tuning_folds(design, self.cv, self.purge)
        if is_design:
            design, responses = without_own_nuisance(design, responses, folds)
        design, centred = with_centred_nuisance(design, responses)

        settings = self._settings(design)
        fit = fit_ridge(
            design._arrays, responses, folds, settings, n_jobs=self.n_jobs, progress=self.progress
        )

        (grid,) = settings.tuning.models
        alphas = np.unique([candidate.alpha for candidate in grid])
        selected, _ = candidate_values(grid, fit.chosen)
        automatic = isinstance(self.alphas, str)
        is_wide = settings.tuning.averaged and automatic
        summary = summarise_selection(alphas, selected, fit.cv_r2, is_wide=is_wide)
        notice = saturation_notice({"this model": summary}, automatic=automatic)
        if notice and len(responses.usable) >= _FEWEST_TO_WARN and not settings.tuning.share_alpha:
            warnings.warn(notice, SelectionWarning, stacklevel=2)

        # Keep the candidates, what new inputs must match, and the model.
        self.alphas_ = alphas
        self.thetas_ = np.unique([candidate.theta for candidate in grid], axis=0)
        self.bands_ = layout
        self.delays_ = design.delays
        self.n_skipped_ = responses.n_skipped
        self.space_ = responses.space
        self._widths = design.widths
        self._padding = pads
        self._centred_in_runs = centred
        self._kernel_maps = kernel_maps
        self._columns = column_names(tables)
        self._flat = responses.flat
        self._fingerprint = responses.fingerprint()
        self._store(fit)
        return self

    def _checked_design(
        self, design: FeatureSetsDesign, runs: ArrayLike | None, nuisance: ArrayLike | None
    ) -> FeatureSetsDesign:
        """Refuse arguments and options that a design would override."""
        if runs is not None or nuisance is not None:
            raise ValueError("X is a design. Give runs and nuisance to feature_sets_design.")
        delays = design.delays if self.delays is None else tuple(self.delays)
        bands = list(design.bands if self.bands is None else map(str, self.bands))
        given = (delays, bands, bool(self.precomputed))
        if given != (own := (design.delays, list(design.bands), design.precomputed)):
            raise ValueError(
                f"delays, bands and precomputed are {given}, but the design has {own}. Make them "
                "agree."
            )
        return design

    def _training_bands(self, X: Any) -> dict[str, FloatArray]:
        """Return the bands of an array, a dict or kernels, and record the number of features."""
        layout = self.bands
        if layout is not None and (not isinstance(layout, Mapping) or not layout):
            raise TypeError(
                f"bands must be a dict from names to numbers of columns; found {layout!r}."
            )
        if self.precomputed:
            X = name_kernels(X, layout)
        if not _is_dict_of_bands(X):
            X = validate_data(self, X, dtype=[np.float64, np.float32], ensure_min_samples=2)
            return split_bands(X, layout)
        bands = order_bands(read_bands(X, "X"), layout, check_widths=not self.precomputed)
        self.n_features_in_ = sum(band.shape[1] for band in bands.values())
        return bands

    def _settings(self, design: FeatureSetsDesign) -> Settings:
        """Check the options, and list the candidates that suit the design."""
        scaled = check_choice("scale", self.scale, [True, False]) and not design.precomputed
        scopes = ["response", "shared"]
        rules = Tuning(
            [],
            share_alpha=check_choice("alpha_scope", self.alpha_scope, scopes) == "shared",
            share_theta=check_choice("theta_scope", self.theta_scope, scopes) == "shared",
        )
        adaptive = is_adaptive(self.search, rules)
        thetas = None if self.theta is None else theta_rows(self.theta, list(design.bands))
        grid, _ = pair_candidates(self.alphas, thetas, design._arrays, scaled=scaled, fine=adaptive)
        tuning = replace(rules, models=[grid], averaged=adaptive and can_average(grid))
        return make_settings(
            tuning,
            "once" if scaled else "none",
            solver=self.solver,
            device=self.device,
            target_batch_size=self.target_batch_size,
            memory_limit_mb=self.memory_limit_mb,
            seed=spawn_seeds(self.random_state, 1)[0],
        )

    def _store(self, fit: RidgeFit) -> None:
        self.alpha_ = fit.alpha
        self.theta_ = fit.theta
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            self.penalties_ = np.where(fit.theta == 0, np.inf, fit.alpha[:, None] / fit.theta)
        self.cv_r2_ = fit.cv_r2
        self.solver_ = fit.solver
        self._weights = fit.weights
        self._train = fit.train
        self._center = fit.center
        self._gain = fit.gain
        self._means = fit.means
        self._nuisance_mean = fit.nuisance_mean
        self._nuisance_in_features = fit.nuisance_in_features
        self._nuisance_in_responses = fit.nuisance_in_responses
        self._to_basis = fit.nuisance_to_basis

    def predict(
        self,
        X: Any,
        runs: ArrayLike | None = None,
        nuisance: ArrayLike | None = None,
        *,
        by_band: bool = False,
    ) -> Any:
        """Predict the responses.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), or dict
            The features, as for :meth:`fit`.
        runs : array of shape (n_samples,), optional
            Run labels. Delays stop at the edges of runs.
        nuisance : array of shape (n_samples, n_nuisance), optional
            The fit's nuisance columns. By default they are held at their training means.
        by_band : bool, default False
            Whether to divide the prediction among the bands, which share the intercept and the
            nuisance equally.

        Returns
        -------
        ndarray of shape (n_samples, n_responses), or dict
            The predictions, or with `by_band` a dict of such arrays that add up to them.
        """
        check_is_fitted(self)
        parts, effect = self._predictions(self._new_bands(X), runs, nuisance)
        base = self._means + effect
        if by_band:
            share = base / len(self.bands_)
            named = zip(self.bands_, parts, strict=True)
            return {name: self._shaped(part + share) for name, part in named}
        total = next(parts)
        for part in parts:
            total += part
        total += base
        return self._shaped(total)

    def score(
        self,
        X: Any,
        y: Any,
        runs: ArrayLike | None = None,
        nuisance: ArrayLike | None = None,
    ) -> float:
        """Score the predictions of all responses with one number.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), or dict
            The features, as for :meth:`fit`.
        y : array of shape (n_samples, n_responses), or images
            The responses, which should be new to the model.
        runs : array of shape (n_samples,), optional
            Run labels. Delays stop at the edges of runs.
        nuisance : array of shape (n_samples, n_nuisance), optional
            Regressed out of features and responses, with the training rows' coefficients.

        Returns
        -------
        float
            The mean R² of the responses that have one.
        """
        r2 = self.score_responses(X, y, runs, nuisance)["r2"]
        return float(r2.mean())

    def score_responses(
        self, X: Any, y: Any, runs: ArrayLike | None = None, nuisance: ArrayLike | None = None
    ) -> pd.DataFrame:
        """Score the predictions of each response.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), or dict
            The features, as for :meth:`fit`.
        y : array of shape (n_samples, n_responses), or images
            The responses, which should be new to the model.
        runs : array of shape (n_samples,), optional
            Run labels. Delays stop at the edges of runs.
        nuisance : array of shape (n_samples, n_nuisance), optional
            Regressed out of features and responses, with the training rows' coefficients.

        Returns
        -------
        DataFrame
            A row for each response: mse, correlation, r2, and each band's share of r2 as
            split_r2_<band>. An error in the mean, as in a raw run at a new level, lowers r2 and
            all shares alike.
        """
        observed, parts, _ = self._held_out(X, y, runs, nuisance)
        return score_table(observed, parts)

    def feature_table(self) -> pd.DataFrame:
        """List the features, in the order that each delay has them in `coef_`.

        Returns
        -------
        DataFrame
            With the columns band and feature: a DataFrame's column, or else a position in the band.
        """
        check_is_fitted(self)
        rows = []
        for band, width in self.bands_.items():
            rows += [(band, name) for name in self._columns.get(_band_label(band), range(width))]
        table = pd.DataFrame(rows, columns=["band", "feature"])
        if hasattr(self, "feature_names_in_"):
            table["feature"] = self.feature_names_in_
        return table

    def to_image(self, values: ArrayLike) -> Any:
        """Put values back in the space of the images.

        Parameters
        ----------
        values : array of shape (n_responses,) or (n_maps, n_responses)
            A value for each response.

        Returns
        -------
        image
            In the format that the responses came in, with NaN outside the mask.
        """
        check_is_fitted(self)
        return to_image(self.space_, values)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each response's tuning R².

        Parameters
        ----------
        ax : Axes, optional
            Where to draw. The default is a new figure.

        Returns
        -------
        Axes
            The axes that were drawn on.
        """
        from neurobasis.encoding.plotting import plot_r2_map

        return plot_r2_map(self, ax=ax)

    def report(self, path: PathLike, *, mesh: MeshLike = None) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or Path
            The file to write.
        mesh : str, path or list of paths, optional
            For surface data, as for :func:`neurobasis.core.images.surface_meshes`.
        """
        from neurobasis.encoding._report import build_report

        check_is_fitted(self)
        build_report(None, self, mesh=mesh).save(path)

    @cached_property
    def coef_(self) -> FloatArray:
        """(n_responses, n_delays * n_features) weights in the units of X, delay after delay."""
        check_is_fitted(self)
        if self._kernel_maps is not None:
            raise AttributeError("A model of precomputed kernels has no feature weights.")
        require_memory(
            2 * len(self._weights) * len(self._gain) * self._weights.itemsize,
            "coef_",
            "Fit fewer responses at a time; predict does not need it.",
        )
        coef = self._scaled_coefficients(slice(None))
        coef = (coef * self._gain.astype(coef.dtype)).astype(self._means.dtype, copy=False)
        if len(self.delays_) > 1:
            coef = coef[:, delay_major(self._widths, len(self.delays_))]
        return np.asarray(coef[0] if self._flat else coef)

    @cached_property
    def intercept_(self) -> FloatArray:
        """(n_responses,) predictions where all features are 0 and the nuisance at its mean."""
        check_is_fitted(self)
        origin = -(self._center * self._gain)[None]
        parts = band_predictions(self._weights, self.theta_, origin, self._train, self._widths)
        return np.asarray(self._shaped(self._means + sum(parts))[0], dtype=self._means.dtype)

    @property
    def band_coef_(self) -> dict[str, FloatArray]:
        """Each band's weights, of shape (n_delays, n_features, n_responses)."""
        coef = self.coef_.reshape(len(self.alpha_), len(self.delays_), -1).transpose(1, 2, 0)
        ends = np.cumsum(list(self.bands_.values()))[:-1]
        return dict(zip(self.bands_, np.split(coef, ends, axis=1), strict=True))

    def _scaled_coefficients(self, responses: IntArray | slice) -> FloatArray:
        """Return some responses' (responses, columns) weights of the standardised design."""
        return standardised_coefficients(
            self._weights[responses], self.theta_[responses], self._train, self._widths
        )

    def _new_bands(self, X: Any) -> dict[str, FloatArray]:
        """Return the bands of new features, checked against those of the fit."""
        if isinstance(X, FeatureSetsDesign):
            raise TypeError("Only fit takes a design. Give design.features, with their runs.")
        if self._kernel_maps is not None:
            X = name_kernels(X, self.bands_)
        if not _is_dict_of_bands(X):
            X = validate_data(self, X, reset=False, dtype=[np.float64, np.float32])
            return split_bands(X, self.bands_)
        tables = {name: match_columns(_band_label(name), X[name], self._columns) for name in X}
        bands = order_bands(read_bands(tables, "X"), self.bands_, check_widths=True)
        if self._kernel_maps is None:
            return bands
        return {name: kernel @ self._kernel_maps[name] for name, kernel in bands.items()}

    def _predictions(
        self, bands: dict[str, FloatArray], runs: ArrayLike | None, nuisance: ArrayLike | None
    ) -> tuple[Iterator[FloatArray], FloatArray | float]:
        """Return each band's centred prediction without the nuisance, and the nuisance's effect."""
        design = build_design(
            bands,
            runs=runs,
            delays=self.delays_,
            pads=self._padding,
            nuisance=match_columns("nuisance", nuisance, self._columns),
        )
        return self._design_predictions(design)

    def _design_predictions(
        self, design: FeatureSetsDesign
    ) -> tuple[Iterator[FloatArray], FloatArray | float]:
        """Do as `_predictions`, for features that are delayed already."""
        new = (design.X - self._center) * self._gain
        effect: FloatArray | float = 0.0
        if design.nuisance is not None:
            centred = self._centred_nuisance(design.nuisance, design.runs)
            new -= centred @ self._nuisance_in_features
            effect = (centred @ self._nuisance_in_responses).astype(self._means.dtype)
        parts = band_predictions(self._weights, self.theta_, new, self._train, self._widths)
        return (part.astype(self._means.dtype, copy=False) for part in parts), effect

    def _centred_nuisance(self, nuisance: FloatArray, runs: ArrayLike | None) -> FloatArray:
        """Centre new nuisance columns as those of the fit were."""
        if nuisance.shape[1] != len(self._nuisance_mean):
            raise ValueError(
                f"nuisance has {nuisance.shape[1]} columns, but the model was fitted with "
                f"{len(self._nuisance_mean)}. Give the same columns; or, for a model from the "
                "command, none: it expects features and responses cleaned alike."
            )
        return centre_in_runs(nuisance, self._centred_in_runs, runs) - self._nuisance_mean

    def _scored_nuisance(self, nuisance: ArrayLike, responses: Responses) -> FloatArray:
        """Move new runs' nuisance to its training mean, if their responses were moved to theirs."""
        columns = matrix("nuisance", match_columns("nuisance", nuisance, self._columns))
        if columns.shape != (len(responses.data), len(self._nuisance_mean)):
            return columns  # The design refuses them.
        moved = levels_to_remove(columns, responses, Means(self._nuisance_mean, self._means))
        return centre_in_runs(columns, moved, responses.runs) + moved * self._nuisance_mean

    def _held_out(
        self,
        X: Any,
        y: Any,
        runs: ArrayLike | None,
        nuisance: ArrayLike | None,
        most_leverage: float = CONSTANTS.most_leverage,
    ) -> tuple[FloatArray, dict[str, FloatArray], Responses]:
        """Return new responses less training mean and nuisance, and each band's prediction."""
        check_is_fitted(self)
        bands = self._new_bands(X)
        y = match_columns("y", y, self._columns)
        responses = read_responses(
            y, n_rows(bands), runs=runs, space=self.space_, zscore=self.zscore_runs
        )
        if responses.n_responses != len(self.alpha_):
            raise ValueError(
                f"Y has {responses.n_responses} responses, but the model has {len(self.alpha_)}."
            )
        columns = None if nuisance is None else self._scored_nuisance(nuisance, responses)
        parts, effect = self._predictions(bands, responses.runs, columns)
        observed = responses.read(np.arange(responses.n_responses)) - (self._means + effect)

        # Rows whose nuisance lies far outside the training range count for less.
        if columns is not None and self._to_basis is not None:
            basis = self._centred_nuisance(columns, responses.runs) @ self._to_basis
            weights = trust(basis, most_leverage)[:, None].astype(self._means.dtype)
            observed = weights * observed
            parts = (weights * part for part in parts)
        return observed, dict(zip(bands, parts, strict=True)), responses

    def _shaped(self, values: FloatArray) -> FloatArray:
        """Return a vector, if the one response was given as a vector."""
        return values[:, 0] if self._flat else values

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "alpha_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.pairwise = bool(self.precomputed)
        return tags


def _is_dict_of_bands(X: Any) -> bool:
    return isinstance(X, Mapping) and not issparse(X)  # SciPy's DOK matrix is a mapping too.


def _band_label(name: object) -> str:
    return f"Band {str(name)!r}"
