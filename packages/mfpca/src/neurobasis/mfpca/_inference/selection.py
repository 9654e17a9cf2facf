"""Cross-validated choice of the smoother's two bandwidths."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core import Saveable
from neurobasis.core.checks import check_integer
from neurobasis.core.folds import Fold, FoldsLike
from neurobasis.core.parallel import parallel_map
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import FloatArray, PathLike, RandomStateLike
from neurobasis.mfpca._inputs.checks import check_curves, check_grid
from neurobasis.mfpca._inputs.curves import Curves
from neurobasis.mfpca._inputs.settings import check_error, check_smoother, curve_folds
from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.conditioning import Audit, Conditioner, audit
from neurobasis.mfpca._math.factors import FitFailure
from neurobasis.mfpca._math.sample import Sample
from neurobasis.mfpca._math.smoother import Mean, Smoother, describe_repair
from neurobasis.mfpca._math.tuning import TUNING
from neurobasis.mfpca._models.fitting import estimate_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAIR = ["mean_bandwidth", "covariance_bandwidth"]
_FOLD_COLUMNS = [
    *("status", "reason", "message", "loss", "median_loss", "calibration"),
    *("psd_action", "psd_relative_correction"),
]

# What holds for every search, as `provenance` records it.
_CONTRACT = {
    "criterion": (
        "Gaussian negative log density of held-out curves per scalar observation, under the whole "
        "fitted covariance plus the error covariance, averaged over curves and then over folds"
    ),
    "tie_rule": "larger mean bandwidth, then larger covariance bandwidth",
    "tuned": ("mean_bandwidth", "covariance_bandwidth"),
    "min_window_points": TUNING.min_points,
    "min_window_pairs": TUNING.min_pairs,
    "condition_limit": TUNING.condition_limit,
    "refitted_within_folds": True,
    "full_joint_covariance_used": True,
    "held_out_data_used_for_fitting": False,
    "joint_pace_scoring_performed": False,
    "rank_k_covariance_used_for_validation": False,
    "ridge_used_for_validation": False,
    "raw_data_interpolated": False,
    "measurement_error_tuned": False,
    "one_standard_error_rule": False,
    "applied_automatically": False,
}


@dataclass(frozen=True, eq=False)
class BandwidthSelection(Saveable):
    """The winner of a bandwidth search, and the evidence for it.

    Attributes
    ----------
    status : {"selected", "no_eligible_candidate"}
        Whether there is a winner.
    selected : dict or None
        ``mean_bandwidth`` and ``covariance_bandwidth``, to pass on as ``**selection.selected``.
    summary : DataFrame
        One row per candidate: ``loss`` over its valid folds with ``sd`` and ``se``; the counts of
        folds; ``eligible``; ``shared_loss`` over the folds that all eligible candidates have,
        which decides; the paired ``difference`` from the winner and its ``difference_se``; and
        ``calibration``, the held-out ``r' inv(Σ) r`` per observation, which should be 1.
    fold_losses : DataFrame
        One row per candidate and fold, failures included, with reasons, counts and the repair.
    curve_losses : DataFrame
        One row per candidate, fold and held-out curve, wherever the fit succeeded.
    assignments : DataFrame
        Each held-out curve's fold and group.
    provenance : dict
        Every setting, the criterion, the tie rule and any warnings.
    """

    status: str
    selected: dict[str, float] | None
    summary: pd.DataFrame
    fold_losses: pd.DataFrame
    curve_losses: pd.DataFrame
    assignments: pd.DataFrame
    provenance: dict[str, Any]

    @property
    def candidates(self) -> pd.DataFrame:
        """The candidates' numbers and bandwidths."""
        return self.summary[["candidate", "mean_bandwidth", "covariance_bandwidth"]]

    @property
    def methods(self) -> str:
        """A paragraph that describes the search, for a paper."""
        record, summary = self.provenance, self.summary
        text = (
            f"The mean and covariance bandwidths were compared over {len(summary)} pairs by "
            f"{record['n_folds']}-fold cross-validation of {record['resampling_unit']}s. In each "
            "fold the mean and the block covariance were smoothed from the training curves alone. "
            f"The criterion was the {record['criterion']}. The error covariance was "
            f"{record['measurement_error_source']}, and nothing but the bandwidths was tuned. "
            f"{summary['n_failed_folds'].sum()} of {len(self.fold_losses)} evaluations failed, and "
            f"{summary['eligible'].sum()} pairs had the {record['min_valid_folds']} valid folds "
            "required. "
        )
        if self.selected is None:
            return text + "No pair was selected."
        best = summary[summary["selected"]].iloc[0]
        return text + (
            f"The lowest loss, {best['shared_loss']:.4g}, was at a mean bandwidth of "
            f"{best['mean_bandwidth']:g} and a covariance bandwidth of "
            f"{best['covariance_bandwidth']:g}, where the held-out squared distance per "
            f"observation was {best['calibration']:.3g} (1 if calibrated)."
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each candidate's held-out loss above the winner's.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.mfpca.plotting import plot_selection

        return plot_selection(self, ax=ax)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page.

        Parameters
        ----------
        path : path-like
            The file to write.
        """
        from neurobasis.mfpca._report import selection_report

        selection_report(self).save(path)


def select_sparse_mfpca_bandwidths(
    curves: Curves,
    *,
    mean_bandwidths: ArrayLike | None = None,
    covariance_bandwidths: ArrayLike | None = None,
    measurement_error: ArrayLike | None = None,
    grid: ArrayLike | None = None,
    cv: FoldsLike = None,
    groups: ArrayLike | None = None,
    min_valid_folds: int | None = None,
    channel_weights: str | ArrayLike = "equal",
    weighting: str = "observation",
    psd: str = "project",
    n_jobs: int | None = None,
    progress: bool = True,
    random_state: RandomStateLike = 0,
) -> BandwidthSelection:
    """Compare pairs of bandwidths by ``(log det Σ + r' inv(Σ) r + n log 2π) / 2n`` when held out.

    ``Σ`` is the whole smoothed covariance at a held-out curve's times plus the error covariance.
    The lowest mean loss wins; ties go to the larger mean bandwidth, then to the larger covariance
    bandwidth. Nothing else is tuned, and the winner is not applied: pass it to the fit. The
    criterion targets prediction, and its winner need not be the best estimate of the covariance.

    Parameters
    ----------
    curves : Curves
        The curves, which are held out in turn.
    mean_bandwidths, covariance_bandwidths : list of float, optional
        Candidates, which are sorted, deduplicated and crossed. By default six each, from 4% to
        60% of the grid's range.
    measurement_error : float, array of shape (channels,) or (channels, channels), optional
        Fixed for all candidates. By default each fold estimates it from its training curves.
    grid : array of shape (nodes,), optional
        Where the functions are smoothed; by default 51 even nodes over the range of the times.
    cv : int, splitter or list of (train, test) pairs, optional
        A number, by default 5, gives scikit-learn's shuffled ``KFold``, or with groups its
        ``GroupKFold``. Pairs hold positions in `curves`.
    groups : array of shape (curves,), optional
        Replaces the curves' own groups.
    min_valid_folds : int, optional
        The valid folds that make a candidate eligible; by default all.
    channel_weights : {"equal", "variance"} or array of shape (channels,), default "equal"
        Weights in the inner product under which negative eigenvalues are removed.
    weighting : {"observation", "curve"}, default "observation"
        Whether each observation and pair, or each curve, has equal weight in smoothing.
    psd : {"project", "error"}, default "project"
        Remove negative eigenvalues, or count them as a failure of the candidate.
    n_jobs : int, optional
        Workers, each of which takes whole folds.
    progress : bool, default True
        Whether long work shows a progress bar on a terminal.
    random_state : None, int or Generator, default 0
        Seeds the folds.

    Returns
    -------
    BandwidthSelection
        The winner, if any candidate is eligible, and every loss and failure.

    Warns
    -----
    UserWarning
        If the winner is at an edge of the candidates.

    Examples
    --------
    >>> from neurobasis.mfpca import make_sparse_curves
    >>> curves = make_sparse_curves(40, random_state=0).curves
    >>> selection = select_sparse_mfpca_bandwidths(
    ...     curves, mean_bandwidths=[0.3], covariance_bandwidths=[1e-6], measurement_error=0.003
    ... )
    >>> selection.status, selection.fold_losses["reason"][0]
    ('no_eligible_candidate', 'covariance_support_failure')
    """
    curves = check_curves(curves, groups)
    nodes, sample = check_grid(curves, grid, extrapolate=False)
    declared = measurement_error is not None
    folds = curve_folds(curves, cv, random_state)
    if min_valid_folds is None:
        min_valid_folds = len(folds)
    check_integer("min_valid_folds", min_valid_folds, minimum=1, maximum=len(folds))
    search = Search(
        curves,
        sample,
        check_smoother(curves, nodes, channel_weights, weighting, psd),
        _candidates(curves, mean_bandwidths, "mean_bandwidths", nodes),
        _candidates(curves, covariance_bandwidths, "covariance_bandwidths", nodes),
        check_error(measurement_error, len(curves.channels)) if declared else None,
    )

    # Judge every candidate on every fold, and pick the winner.
    runs = parallel_map(search.run, folds, n_jobs=n_jobs, progress=progress, description="Folds")
    outcomes, errors = zip(*runs, strict=True)
    fold_losses = fold_table(search, folds, outcomes)
    summary = summary_table(fold_losses, min_valid_folds)
    winners = summary.loc[summary["selected"], PAIR].to_dict("records")
    notes = _cautions(summary)
    for note in notes:
        warnings.warn(note, stacklevel=2)

    provenance = {
        "mean_bandwidths": list(search.mean_bandwidths),
        "covariance_bandwidths": list(search.covariance_bandwidths),
        "grid": nodes,
        "measurement_error": search.error if declared else np.array(errors),
        "measurement_error_source": "declared" if declared else "estimated in each training fold",
        "channel_weights": channel_weights,
        "weighting": weighting,
        "psd": psd,
        "n_folds": len(folds),
        "resampling_unit": "curve" if curves.groups is None else "group",
        "random_state": random_state if isinstance(random_state, int) else None,
        "min_valid_folds": min_valid_folds,
        "n_observations_outside_grid": int(curves.sample.sizes.sum() - sample.sizes.sum()),
        "n_curves_without_observations": int(np.sum(sample.sizes == 0)),
        **_CONTRACT,
        "warnings": notes,
    }
    return BandwidthSelection(
        status="selected" if winners else "no_eligible_candidate",
        selected=winners[0] if winners else None,
        summary=summary,
        fold_losses=fold_losses,
        curve_losses=curve_table(search, folds, outcomes),
        assignments=assignment_table(search, folds),
        provenance=provenance,
    )


def _candidates(curves: Curves, given: Any, name: str, grid: FloatArray) -> list[float]:
    """Return the distinct bandwidths in rising order, in the units of the curves' times."""
    if given is None:
        return [float(f"{share * np.ptp(grid):.3g}") for share in TUNING.bandwidth_shares]
    values = list(given) if pd.api.types.is_list_like(given) else [given]
    if not values:
        raise ValueError(f"{name} is empty. Give candidates, or leave it out for the defaults.")
    return sorted({curves.axis.width(value, f"Each of {name}") for value in values})


def _cautions(summary: pd.DataFrame) -> list[str]:
    """Say if the candidates could not be compared, or if better ones may lie beyond them."""
    if not summary["eligible"].any():
        return []
    if not summary["selected"].any():
        unshared = (
            "The eligible candidates share no valid fold, so they cannot be compared. Raise "
            "min_valid_folds, or use larger bandwidths."
        )
        return [unshared]

    edges = []
    for name in PAIR:
        tried = summary[name]
        won = tried[summary["selected"]].item()
        if tried.nunique() > 1 and won in (tried.min(), tried.max()):
            side = "smallest" if won == tried.min() else "largest"
            edges.append(f"{name}={won:g} is the {side}")
    if not edges:
        return []
    where = " and ".join(edges)
    return [f"The winner lies on the edge of the candidates: {where}. Add some beyond."]


class Outcome(NamedTuple):
    """A candidate's row of the fold table, and its held-out curves unless the fit failed."""

    row: dict[str, Any]
    curves: Audit | None = None


@dataclass(frozen=True)
class Search:
    """What all folds share."""

    curves: Curves
    sample: Sample  # the observations inside the grid
    smoother: Smoother
    mean_bandwidths: Sequence[float]
    covariance_bandwidths: Sequence[float]
    error: FloatArray | None  # None estimates it in each fold

    @property
    def pairs(self) -> list[tuple[float, float]]:
        """The candidates in order, each a mean and a covariance bandwidth."""
        return list(product(self.mean_bandwidths, self.covariance_bandwidths))

    @single_threaded()
    def run(self, fold: Fold) -> tuple[list[Outcome], FloatArray]:
        """Return the candidates' outcomes in order, and the error covariance that was used."""
        smoother = self.smoother
        train = self.sample.take(fold.train)
        held_out = Conditioner(self.sample.take(fold.test), Basis(smoother.grid, 1))
        error = self.error
        if error is None:
            try:
                error = estimate_error(train, smoother.grid, smoother.names)
            except FitFailure as failure:
                n_channels = len(smoother.names)
                unknown = np.full((n_channels, n_channels), np.nan)
                return [_failed(failure)] * len(self.pairs), unknown

        # Smooth the mean once at each bandwidth h.
        outcomes: dict[tuple[float, float], Outcome] = {}
        means: dict[float, Mean] = {}
        for h in self.mean_bandwidths:
            try:
                means[h] = smoother.mean(train, h)
            except FitFailure as failure:
                outcomes |= {(h, g): _failed(failure) for g in self.covariance_bandwidths}
        if not means:
            return [outcomes[pair] for pair in self.pairs], error

        # At each covariance bandwidth g, smooth about all the means in one pass.
        for g in self.covariance_bandwidths:
            try:
                surfaces, _ = smoother.covariances(train, list(means.values()), g)
            except FitFailure as failure:
                outcomes |= {(h, g): _failed(failure) for h in means}
                continue
            for (h, mean), surface in zip(means.items(), surfaces, strict=True):
                try:
                    model, spectrum = smoother.project(mean, surface, error)
                except FitFailure as failure:
                    outcomes[h, g] = _failed(failure)
                else:
                    outcomes[h, g] = _judged(audit(held_out, model), spectrum)
        return [outcomes[pair] for pair in self.pairs], error


def _failed(failure: FitFailure) -> Outcome:
    return Outcome({"status": "fit_failure", "reason": failure.reason, "message": str(failure)})


def _judged(curves: Audit, spectrum: FloatArray) -> Outcome:
    """Average the held-out losses, unless a single curve's cannot be trusted."""
    repair = describe_repair(spectrum)
    row = {"psd_action": repair["action"], "psd_relative_correction": repair["weighted_relative"]}
    seen = curves.status != "no_observations"
    wrong = curves.status[seen & (curves.status != "ok")]
    if len(wrong):
        message = f"The covariance of {len(wrong)} held-out curve(s) is singular or nearly so."
        row |= {"status": "validation_failure", "reason": wrong[0], "message": message}
    elif not seen.any():
        message = "No held-out curve has an observation inside the grid."
        row |= {"status": "validation_failure", "reason": "no_observations", "message": message}
    else:
        losses = curves.loss[seen]
        row |= {"status": "ok", "reason": "", "message": "", "loss": losses.mean()}
        row |= {"median_loss": np.median(losses), "calibration": curves.calibration[seen].mean()}
    return Outcome(row, curves)


def assignment_table(search: Search, folds: Sequence[Fold]) -> pd.DataFrame:
    """Return one row per fold and held-out curve."""
    held_out, groups = np.concatenate([fold.test for fold in folds]), search.curves.groups
    return pd.DataFrame(
        {
            "curve": _labels(search)[held_out],
            "fold": np.repeat(np.arange(len(folds)), [len(fold.test) for fold in folds]),
            "group": None if groups is None else groups[held_out],
        }
    )


def fold_table(
    search: Search, folds: Sequence[Fold], outcomes: Sequence[Sequence[Outcome]]
) -> pd.DataFrame:
    """Return one row per candidate and fold."""
    counts = [_count_fold(search, fold) for fold in folds]
    rows = [
        {"candidate": c, PAIR[0]: h, PAIR[1]: g, "fold": f, **outcomes[f][c].row, **counts[f]}
        for c, (h, g) in enumerate(search.pairs)
        for f in range(len(folds))
    ]
    return pd.DataFrame(rows, columns=["candidate", *PAIR, "fold", *_FOLD_COLUMNS, *counts[0]])


def _count_fold(search: Search, fold: Fold) -> dict[str, int]:
    """Count the curves and observations on each side: all, and those inside the grid."""
    counts = {}
    for side, curves in [("train", fold.train), ("validation", fold.test)]:
        used = search.sample.sizes[curves]
        counts[f"n_{side}_curves"] = len(curves)
        counts[f"n_{side}_observations"] = int(search.curves.sample.sizes[curves].sum())
        counts[f"n_{side}_curves_used"] = int(np.count_nonzero(used))
        counts[f"n_{side}_observations_used"] = int(used.sum())
    return counts


def curve_table(
    search: Search, folds: Sequence[Fold], outcomes: Sequence[Sequence[Outcome]]
) -> pd.DataFrame:
    """Return one row per candidate, fold and held-out curve."""
    per_curve = {"curve": _labels(search), **search.curves.sample.count_kept(search.sample)}
    blocks = []
    for c in range(len(search.pairs)):
        for f, fold in enumerate(folds):
            found = outcomes[f][c].curves
            if found is not None:
                n = len(fold.test)
                blocks.append((np.full(n, c), np.full(n, f), fold.test, *found))
    if not blocks:
        return pd.DataFrame(columns=["candidate", "fold", *per_curve, *Audit._fields])
    candidate, fold_number, curve, *audited = map(np.concatenate, zip(*blocks, strict=True))
    return pd.DataFrame(
        {"candidate": candidate, "fold": fold_number}
        | {name: values[curve] for name, values in per_curve.items()}
        | dict(zip(Audit._fields, audited, strict=True))
    )


def summary_table(folds: pd.DataFrame, min_valid_folds: int) -> pd.DataFrame:
    """Summarise each candidate, and mark the winner."""
    summary = folds.loc[folds["fold"] == 0, ["candidate", *PAIR]].reset_index(drop=True)
    losses = folds["loss"].to_numpy(float).reshape(len(summary), -1)  # (candidates, folds)
    ratios = folds["calibration"].to_numpy(float).reshape(losses.shape)
    valid = np.isfinite(losses)
    eligible = valid.sum(axis=1) >= min_valid_folds

    # Folds differ in difficulty, so only those that every contender has can rank them.
    shared = valid[eligible].all(axis=0)
    shared_loss = np.where(eligible, _mean_sd_se(np.where(shared, losses, np.nan))[0], np.nan)

    # The lowest loss wins, and a tie goes to the larger bandwidths.
    selected = np.zeros(len(summary), bool)
    gaps = np.full_like(losses, np.nan)
    if np.isfinite(shared_loss).any():
        winner = np.lexsort((-summary[PAIR[1]], -summary[PAIR[0]], shared_loss))[0]
        selected[winner] = True
        gaps = losses - losses[winner]

    loss, sd, se = _mean_sd_se(losses)
    difference, _, difference_se = _mean_sd_se(gaps)
    return summary.assign(
        loss=loss,
        sd=sd,
        se=se,
        n_valid_folds=valid.sum(axis=1),
        n_failed_folds=(~valid).sum(axis=1),
        eligible=eligible,
        shared_loss=shared_loss,
        difference=difference,
        difference_se=difference_se,
        calibration=_mean_sd_se(ratios)[0],
        selected=selected,
    )


def _mean_sd_se(values: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Summarise each row's finite values; the spread of a single one is zero."""
    counts = np.isfinite(values).sum(axis=1)
    n = np.where(counts > 0, counts, np.nan)
    mean = np.nansum(values, axis=1) / n
    sd = np.sqrt(np.nansum(np.square(values - mean[:, None]), axis=1) / np.maximum(n - 1, 1))
    return mean, sd, sd / np.sqrt(n)


def _labels(search: Search) -> Any:
    return search.curves.ids.to_flat_index().to_numpy()
