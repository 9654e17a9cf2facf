"""What a fit says of any curves and times: scores, predictions and losses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.checks import real_array
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray
from neurobasis.mfpca._inputs import checks
from neurobasis.mfpca._inputs.curves import Curves
from neurobasis.mfpca._math.conditioning import Conditioner, audit, condition, uncertainties
from neurobasis.mfpca._math.factors import FactorModel
from neurobasis.mfpca._math.outliers import Screened, screen

if TYPE_CHECKING:
    from neurobasis.mfpca._inference.bands import Bands


class FittedComponents(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """The methods of :class:`SparseMFPCA` that apply its fit, and the attributes that they read."""

    grid: ArrayLike | None
    model_: FactorModel
    curves_: Curves
    grid_: FloatArray
    domain_: tuple[float, float]
    n_components_: int
    eigenvalues_: FloatArray
    _formula: str | None

    @property
    def covariance_(self) -> FloatArray:
        """The whole latent covariance on the grid, with one channel's nodes before the next's."""
        check_is_fitted(self)
        return self.model_.covariance_at(self.grid_)

    def transform(self, curves: Curves) -> FloatArray:
        """Score curves on the fitted components.

        Parameters
        ----------
        curves : Curves
            Raw observations at any times, in the fitted channels.

        Returns
        -------
        ndarray of shape (curves, components)
            The conditional expectation of each score, given the curve's observations.
        """
        sample = self._screen(curves).sound
        factors = condition(self.model_, sample, curves.ids).mean
        return self.model_.scores(factors, self.n_components_)

    def score_covariance(self, curves: Curves) -> FloatArray:
        """Return the uncertainty of each curve's scores, treating the model as known.

        Parameters
        ----------
        curves : Curves
            Raw observations at any times, in the fitted channels.

        Returns
        -------
        ndarray of shape (curves, components, components)
            The conditional covariance of the scores, given the curve's observations.
        """
        sample = self._screen(curves).sound
        k = self.n_components_
        roots = np.sqrt(self.eigenvalues_)
        covariances = np.empty((len(curves), k, k))
        for part in uncertainties(self.model_, sample, curves.ids, of_factors=True):
            to_scores = roots[:, None] * part.root[:k]
            covariances[part.curves] = to_scores @ part.covariance @ to_scores.T
        return covariances

    def inverse_transform(self, scores: ArrayLike, times: ArrayLike | None = None) -> FloatArray:
        """Build curves from scores.

        Parameters
        ----------
        scores : array of shape (curves, components)
            Such as :meth:`transform` gives.
        times : array of shape (times,), optional
            Numbers, dates or durations in the fitted range; by default the grid.

        Returns
        -------
        ndarray of shape (curves, times, channels)
            The mean, plus each score times its eigenfunction.
        """
        at = self._domain().times(times)
        found = real_array("scores", scores)
        if found.ndim != 2 or found.shape[1] != self.n_components_:
            raise ValueError(
                f"scores must have shape (curves, {self.n_components_}); found {found.shape}."
            )
        return self.mean(at) + np.tensordot(found, self.eigenfunctions(at), 1)

    def predict(
        self,
        curves: Curves,
        times: Any = None,
        *,
        derivative: int = 0,
        original_units: bool = False,
    ) -> Any:
        """Predict the latent curves, or a derivative, from their observations.

        Parameters
        ----------
        curves : Curves
            Raw observations at any times, in the fitted channels.
        times : array of shape (times,), or one such array for each curve, optional
            Numbers, dates or durations in the fitted range; by default the grid.
        derivative : {0, 1, 2}, default 0
            The order of the derivative in time.
        original_units : bool, default False
            Undo the logarithm of the channels that were read with ``log``, which gives medians.

        Returns
        -------
        ndarray of shape (curves, times, channels), or list of arrays of shape (times, channels)
            Conditional expectations under the whole covariance, whatever `n_components` is. A list
            comes if each curve has times of its own.
        """
        domain = self._domain()
        own_times = domain.times_of_each(times, len(checks.check_curves(curves)), derivative)
        at = domain.times(times, derivative) if own_times is None else np.empty(0)
        convert = domain.to_units(original=original_units, derivative=derivative)
        screened = self._screen(curves)
        factors = condition(self.model_, screened.sound, curves.ids).mean
        model, predictors = self.model_.joint(), screened.sample.predictors
        if own_times is None:
            return convert(model.predict(model.basis.matrix(at, derivative), factors, predictors))

        # With the identity as design, the predictions are spline coefficients.
        splines = model.predict(np.eye(model.basis.size), factors, predictors)
        pairs = zip(own_times, splines, strict=True)
        return [convert(model.basis.matrix(own, derivative) @ each) for own, each in pairs]

    def predict_bands(
        self,
        curves: Curves,
        times: ArrayLike | None = None,
        *,
        level: float = 0.95,
        simultaneous: bool = False,
        noise: bool = False,
        derivative: int = 0,
        original_units: bool = False,
    ) -> Bands:
        """Return predicted curves with bands.

        The likelihood fit includes the uncertainty of its mean and components. The smoother
        treats them as known, so its bands tend to be too narrow.

        Parameters
        ----------
        curves : Curves
            Raw observations at any times, in the fitted channels.
        times : array of shape (times,), optional
            Numbers, dates or durations in the fitted range; by default the grid.
        level : float, default 0.95
            The chance that a band covers the truth.
        simultaneous : bool, default False
            Cover all the times and channels of a curve at once.
        noise : bool, default False
            Cover a new measurement, not the latent curve.
        derivative : {0, 1, 2}, default 0
            The order of the derivative in time.
        original_units : bool, default False
            Undo the logarithm of the channels that were read with ``log``.

        Returns
        -------
        Bands
            One function for each curve.
        """
        from neurobasis.mfpca._inference.bands import in_original_units, prediction_bands

        domain = self._domain()
        if domain.times_of_each(times, len(checks.check_curves(curves)), derivative) is not None:
            raise ValueError(
                "Bands need the same times for all curves. Give one array, or one curve at a time."
            )
        at = domain.times(times, derivative)
        convert = domain.to_units(original=original_units, derivative=derivative)
        bands = prediction_bands(
            self,
            self._screen(curves),
            curves.ids,
            at,
            level=level,
            simultaneous=simultaneous,
            noise=noise,
            derivative=derivative,
        )
        return in_original_units(bands, self.curves_, convert) if original_units else bands

    def mean(self, times: ArrayLike | None = None, *, derivative: int = 0) -> FloatArray:
        """Evaluate the mean curve or a derivative.

        Parameters
        ----------
        times : array of shape (times,), optional
            Numbers, dates or durations in the fitted range; by default the grid.
        derivative : {0, 1, 2}, default 0
            The order of the derivative in time.

        Returns
        -------
        ndarray of shape (times, channels)
            The values, in the channels' own units.
        """
        at = self._domain().times(times, derivative)
        return self.model_.mean_at(at, derivative)

    def eigenfunctions(self, times: ArrayLike | None = None, *, derivative: int = 0) -> FloatArray:
        """Evaluate the eigenfunctions or a derivative.

        Parameters
        ----------
        times : array of shape (times,), optional
            Numbers, dates or durations in the fitted range; by default the grid.
        derivative : {0, 1, 2}, default 0
            The order of the derivative in time.

        Returns
        -------
        ndarray of shape (components, times, channels)
            The values, in the channels' own units.
        """
        at = self._domain().times(times, derivative)
        return self.model_.eigenfunctions_at(at, self.n_components_, derivative)

    def log_loss(self, curves: Curves) -> float:
        """Measure how well the model describes curves; lower is better.

        Parameters
        ----------
        curves : Curves
            Raw observations at any times, in the fitted channels.

        Returns
        -------
        float
            The mean over curves of the negative log density per scalar observation. Gross errors
            count, and with two levels each curve is taken by itself.
        """
        screened = self._screen(curves, relatives=False)
        posterior = condition(self.model_.joint(), screened.sound, curves.ids)
        losses = screened.losses(self.model_, posterior)
        if np.isnan(losses).all():
            raise ValueError("No curve has an observation inside the fitted grid.")
        return float(np.nanmean(losses))

    def score(self, curves: Curves, y: object = None) -> float:
        """Return minus :meth:`log_loss`, for scikit-learn's model selection.

        Parameters
        ----------
        curves : Curves
            Raw observations at any times, in the fitted channels.
        y : None
            Ignored; scikit-learn passes it.

        Returns
        -------
        float
            Higher is better.
        """
        return -self.log_loss(curves)

    @single_threaded()
    def diagnose(self, curves: Curves | None = None) -> pd.DataFrame:
        """Tabulate each curve's counts, status, loss and the conditioning of its covariance.

        Parameters
        ----------
        curves : Curves, optional
            By default the training curves.

        Returns
        -------
        pandas.DataFrame
            One row per curve: ``n_times``, ``n_times_outside``, ``n_observations``, ``status``,
            ``loss``, ``calibration`` (which should average 1), and the ``condition`` number,
            ``min_eigenvalue`` and ``max_eigenvalue`` of its covariance.
        """
        check_is_fitted(self)
        if curves is None:
            curves = self.curves_
        sample, _, sound = self._screen(curves, relatives=False)
        found = audit(Conditioner(sound, self.model_.basis), self.model_.joint())
        return pd.DataFrame(curves.sample.count_kept(sample) | found._asdict(), index=curves.ids)

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Name the columns of the scores.

        Parameters
        ----------
        input_features : None
            Ignored; scikit-learn passes it.

        Returns
        -------
        ndarray of str
            ``score_1``, ``score_2``, …
        """
        check_is_fitted(self)
        return np.array([f"score_{k + 1}" for k in range(self.n_components_)], dtype=object)

    def _domain(self) -> checks.Domain:
        """Return what checks new curves and times against the fit."""
        check_is_fitted(self)
        levels = 1 if self.model_.group_loadings is None else 2
        own_grid = self.grid is not None
        return checks.Domain(
            self.curves_, self.grid_, *self.domain_, own_grid, self._formula, levels
        )

    def _screen(self, curves: Curves, *, relatives: bool = True) -> Screened:
        """Check and screen curves. With two levels, their groups' other curves follow."""
        domain = self._domain()
        found = screen(self.model_, domain.sample(curves))
        if domain.levels == 1 or not relatives:
            return found
        others = screen(self.model_, domain.relatives(curves))
        return found._replace(sound=found.sound.followed_by(others.sound))
