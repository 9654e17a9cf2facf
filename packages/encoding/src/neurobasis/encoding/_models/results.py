"""The results of a nested evaluation and of a test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.archive import Saveable, StoredState
from neurobasis.core.checks import check_choice
from neurobasis.core.folds import Fold
from neurobasis.core.images import ImageSpace
from neurobasis.core.typing import FloatArray, IntArray, PathLike
from neurobasis.encoding._inputs.responses import to_image, with_places
from neurobasis.encoding._math.moments import Moments

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: A template's name, or the files of a surface.
MeshLike = PathLike | Sequence[PathLike] | None


class FoldWeights(NamedTuple):
    """The full model's weights in one outer fold.

    Attributes
    ----------
    train : ndarray of shape (n_train,)
        The training rows.
    weights : ndarray of shape (n_delays * n_features, n_responses) or (n_train, n_responses)
        Primal weights, delay after delay and in the features' units; or dual weights, for the
        kernel of the standardised design.
    intercept : ndarray of shape (n_responses,)
        With dual weights, the mean of the training responses.
    """

    train: IntArray
    weights: FloatArray
    intercept: FloatArray


def _upgrade_release(state: dict[str, Any]) -> None:
    """Upgrade version 1, whose correlation and R² were always the pooled ones."""
    for metrics in (state["metrics"], *state["reduced_metrics"].values()):
        metrics["pooled_correlation"] = metrics["correlation"]
    state["provenance"]["r2_baseline"] = "mean of all rows"
    state["provenance"]["notices"].append(
        "This result was stored without the correlation within folds, so its correlation is the "
        "pooled one. Evaluate the model again to get both."
    )


@dataclass(frozen=True, eq=False, repr=False)
class BandedRidgeResult(Saveable):
    """Out-of-fold scores and selections, from :func:`run_banded_ridge`.

    Models are called ``"full"`` and ``"without_<band>"``.

    Attributes
    ----------
    metrics : DataFrame
        One row for each response: n_obs; mse, r2 and pooled_correlation, of all out-of-fold
        predictions together; and correlation, the mean of the outer folds' correlations weighted by
        their rows (NaN if every fold is one row). The folds' intercepts bias the pooled one
        downwards. Where folds divide a time series, r2 is the share saved of the squared error of
        those intercepts; otherwise, of the variance.
    split_r2 : DataFrame
        Each band's share of r2. The shares add up to it.
    leave_one_band_out : DataFrame or None
        delta_cv_r2_<band>: the R² lost by a retuned model without the band. It can be negative.
    reduced_metrics, reduced_predictions : dict
        As `metrics` and `predictions`, for each reduced model.
    selection_diagnostics : DataFrame
        One row for each model: where the selected alphas lie in their grid, and a summary of R².
    candidates : dict of DataFrame
        Each model's alpha and theta_<band>, in the order that breaks ties.
    chosen, inner_scores : dict of arrays of shape (n_outer_folds, n_responses)
        Each model's selected candidates (-1 for none) and their scores in the tuning metric. For an
        average: the most probable candidates, and the error by generalised cross-validation.
    predictions : ndarray of shape (n_samples, n_responses) or None
        As they are scored: with the nuisance at its mean, and shrunk towards the intercept in
        rows whose nuisance lies far outside the training range.
    weights : list of FoldWeights or None
        One for each outer fold, if `weight_retention` asked for them.
    diagnostics : dict or None
        For each model, ``candidate_scores`` of shape (outer folds, candidates, responses), and
        ``fold_mse``: an array of shape (inner folds, candidates, responses) for each outer fold.
    outer_folds, inner_folds : list
        The (train, test) rows of each outer fold, and a list of such pairs for each.
    delays : tuple of int
        The design's lags in samples.
    n_skipped : int
        Responses that are constant, all NaN or have no usable candidate. Their results are NaN.
    space : ImageSpace or None
        Where the responses lie, if they were images.
    provenance : dict
        The settings, the solver and why, counts of work, the cache's use and any notices. In the
        counts by model, work on a candidate counts for every model that lists it.
    """

    metrics: pd.DataFrame
    split_r2: pd.DataFrame
    leave_one_band_out: pd.DataFrame | None
    reduced_metrics: dict[str, pd.DataFrame]
    selection_diagnostics: pd.DataFrame
    candidates: dict[str, pd.DataFrame]
    chosen: dict[str, IntArray]
    inner_scores: dict[str, FloatArray]
    predictions: FloatArray | None
    reduced_predictions: dict[str, FloatArray]
    weights: list[FoldWeights] | None
    diagnostics: dict[str, dict[str, Any]] | None
    outer_folds: list[Fold]
    inner_folds: list[list[Fold]]
    delays: tuple[int, ...]
    n_skipped: int
    space: ImageSpace | None
    provenance: dict[str, Any]

    _stored_state = StoredState(upgrades=[_upgrade_release])

    def __repr__(self) -> str:
        return (
            f"BandedRidgeResult({len(self.metrics):,} responses, {list(self.split_r2)}, "
            f"median R² {self.selection_diagnostics['median_r2'].iloc[0]:.3f})"
        )

    @cached_property
    def selections(self) -> pd.DataFrame:
        """The full model's :meth:`selection_table`."""
        return self.selection_table()

    @property
    def variance_partition(self) -> pd.DataFrame:
        """Each response's r2 as unique_<band>, which is lost without that band, and shared.

        The columns add up to r2, and can be negative. Several bands need ``delta_sets="all"``, or
        families that hold every band once.
        """
        r2 = self.metrics["r2"]
        bands = list(self.split_r2)
        if len(bands) == 1:
            return pd.DataFrame({f"unique_{bands[0]}": r2, "shared": 0 * r2})
        thetas = [f"theta_{band}" for band in bands]
        dropped = [(self.candidates[name][thetas] == 0).all() for name in self.reduced_metrics]
        if self.leave_one_band_out is None or (np.sum(dropped, axis=0) != 1).any():
            raise AttributeError(
                "variance_partition needs each band to be left out once. Give banded_ridge_model "
                "delta_sets='all'."
            )
        unique = self.leave_one_band_out.rename(
            columns=lambda name: name.replace("delta_cv_r2_", "unique_", 1)
        )
        return unique.assign(shared=r2 - unique.sum(axis=1))

    def selection_table(self, model: str = "full") -> pd.DataFrame:
        """List each response's choice in each outer fold.

        Parameters
        ----------
        model : str, default "full"
            ``"full"`` or ``"without_<band>"``.

        Returns
        -------
        DataFrame
            With the columns response, fold, candidate, alpha, theta_<band>, penalty_<band> (alpha /
            theta) and inner_score.
        """
        chosen = self.chosen[check_choice("model", model, self.chosen)]
        table = self.candidates[model].copy()
        for band in self.split_r2:
            share = table[f"theta_{band}"]
            table[f"penalty_{band}"] = (table["alpha"] / share).where(share > 0, np.inf)

        # One row for each response and fold. Candidate -1 is not in the table, and gets NaN.
        n_folds, n_responses = chosen.shape
        table = table.reindex(chosen.T.ravel()).reset_index()
        table.insert(0, "fold", np.tile(np.arange(n_folds), n_responses))
        table.insert(0, "response", self.metrics.index.repeat(n_folds))
        return table.assign(inner_score=self.inner_scores[model].T.ravel())

    def summary(self) -> pd.DataFrame:
        """Put all that is known of each response in one table.

        Returns
        -------
        DataFrame
            The metrics, split_r2_<band> and any delta_cv_r2_<band>; alpha and theta_<band> as means
            over the outer folds.
        """
        candidates = self.candidates["full"]
        missing = np.full(candidates.shape[1], np.nan)  # For candidate -1.
        by_fold = np.vstack([candidates.to_numpy(), missing])[self.chosen["full"]]
        means = pd.DataFrame(by_fold.mean(axis=0), self.metrics.index, candidates.columns)
        parts = [
            self.metrics,
            self.split_r2.add_prefix("split_r2_"),
            self.leave_one_band_out,
            means,
        ]
        return pd.concat([part for part in parts if part is not None], axis=1)

    def voxel_table(self) -> pd.DataFrame:
        """List where each response of images lies, beside its row of :meth:`summary`.

        Returns
        -------
        DataFrame
            With x, y and z in mm, or structure and vertex, or parcel: the command's voxels.tsv.
        """
        return with_places(self.space, self.summary())

    def maps(self) -> dict[str, Any]:
        """Turn the columns of :meth:`summary` into images.

        Returns
        -------
        dict
            An image for each column's name, with NaN outside the mask.
        """
        table = self.summary().drop(columns="n_obs")
        return {name: self.to_image(values) for name, values in table.items()}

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
        return to_image(self.space, values)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each response's out-of-fold R².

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

        build_report(self, mesh=mesh).save(path)


@dataclass(frozen=True, eq=False)
class PermutationResult(Saveable):
    """One-sided tests that each response is predicted better than by chance.

    Attributes
    ----------
    table : DataFrame
        One row for each response: the statistic, p, and q (Benjamini and Hochberg's adjustment).
        Tests with draws also have p_corrected, for the family-wise error. A test of a band adds
        unique_<band>, the R² lost without it, with p_unique_<band> and q_unique_<band>.
    n_permutations : int
        The number of draws; 0 from :func:`band_test`, which needs none.
    space : ImageSpace or None
        Where the responses lie, if they were images.
    """

    table: pd.DataFrame
    n_permutations: int
    space: ImageSpace | None

    def maps(self) -> dict[str, Any]:
        """Turn the table's columns into images.

        Returns
        -------
        dict
            An image for each column's name, with NaN outside the mask.
        """
        return {name: to_image(self.space, values) for name, values in self.table.items()}

    def voxel_table(self) -> pd.DataFrame:
        """List where each response of images lies, beside its row of `table`.

        Returns
        -------
        DataFrame
            With x, y and z in mm, or structure and vertex, or parcel.
        """
        return with_places(self.space, self.table)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the histogram of p-values.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw. The default is a new figure.

        Returns
        -------
        Axes
            The axes that were drawn on.
        """
        from neurobasis.encoding.plotting import plot_p_values

        return plot_p_values(self, ax=ax)

    def report(self, path: PathLike, *, mesh: MeshLike = None) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or Path
            The file to write.
        mesh : str, path or list of paths, optional
            For surface data, as for :func:`neurobasis.core.images.surface_meshes`.
        """
        from neurobasis.encoding._report import permutation_report

        permutation_report(self, mesh).save(path)


def score_table(observed: FloatArray, parts: Mapping[str, FloatArray]) -> pd.DataFrame:
    """Score the sum of the bands' (samples, responses) predictions, and split its R²."""
    moments = Moments.of(observed, list(parts.values()))
    shares = {f"split_r2_{band}": own for band, own in zip(parts, moments.shares(), strict=True)}
    return pd.DataFrame(moments.scores() | shares).rename_axis("response")
