"""The analyses of the worked study, each a study on the general engine, and their report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_integer
from neurobasis.core.plotting import get_axes
from neurobasis.core.report import Report
from neurobasis.core.typing import FloatArray

from .. import plotting
from .._inference.comparison import Comparison, compare
from .._inference.decomposition import BiasVariance, bias_variance
from .._inference.minimum import Minimum, bootstrap_minimum
from .._math.intervals import mean_interval, wilson_interval
from .._models.reportable import Reportable
from .._models.results import Results
from .._models.study import Study
from .._report.tables import add_comparisons, add_table
from ..plotting.base import with_error
from . import estimators
from .data import (
    SEED,
    SPATIAL_VARIANCE,
    TEMPORAL_VARIANCE,
    generate,
    map_error,
    realisations,
    reconstruction_error,
    score,
    score_2021,
    target,
    time_courses,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Method: TypeAlias = Callable[..., FloatArray]

RULE = "bootstrap_from_30"
RHOS = np.arange(21) / 20
#: The five estimators, each a function of D and X, at the penalties of the study.
METHODS: dict[str, Method] = {
    "least_squares": estimators.least_squares,
    "ridge_2021": partial(estimators.ridge_2021, penalty=1000.0),
    "one_step_lasso_2021": partial(estimators.one_step_lasso_2021, rho=0.625),
    "lasso": partial(estimators.lasso, rho=0.4),
    "pcr_2021": partial(estimators.pcr_2021, rho=0.001),
}
_USUAL = {"temporal_variance": TEMPORAL_VARIANCE, "spatial_variance": SPATIAL_VARIANCE}
_LAMBDAS = (1, 3, 10, 30, 100, 300, 1000, 3000, 10000)
_SUMS = ("reconstruction_error", "temporal_sum", "spatial_sum")


def recovery_study(
    methods: Mapping[str, Method] | None = None,
    scoring: Callable[[FloatArray, FloatArray], dict[str, Any]] = score,
    **settings: Any,
) -> Study:
    """Return the study that scores each method on the same data sets.

    Parameters
    ----------
    methods : dict of callable, optional
        Functions of D and X that return maps; by default ``METHODS``. The first is the comparator.
    scoring : callable, default :func:`score`
        ``scoring(X, A)`` returns a method's outputs. It may be :func:`score_2021`.
    **settings
        Arguments of :class:`~neurobasis.synthstudy.Study`, which override the worked study's.

    Returns
    -------
    Study
        The study, ready to run.
    """
    methods = METHODS if methods is None else methods
    defaults: dict[str, Any] = {
        "aims": "Which estimator best recovers six known sources from a noisy image series?",
        "comparator": next(iter(methods), None),
        "interval": RULE,
        "stream": "legacy",
    }
    scored = {name: partial(_scored, method=fit, scoring=scoring) for name, fit in methods.items()}
    return Study(generate, scored, **defaults | settings)


def noise_grid(
    n_replicates: int = 50,
    random_state: int = SEED,
    n_jobs: int | None = None,
    *,
    multiples: Sequence[float] = (0.25, 0.5, 1, 2, 4),
) -> Results:
    """Score the methods at multiples of both noise variances. All cells share their normals.

    Parameters
    ----------
    n_replicates : int, default 50
        The number of data sets.
    random_state : int, default 30034
        The seed of the legacy stream.
    n_jobs : int, optional
        Workers for the grid of noise levels; the results are the same for any number.
    multiples : sequence of float, default (0.25, 0.5, 1, 2, 4)
        The multiples of each variance, which are crossed.

    Returns
    -------
    Results
        The scores of every method in every cell.
    """
    design = {
        "temporal_variance": [TEMPORAL_VARIANCE * multiple for multiple in multiples],
        "spatial_variance": [SPATIAL_VARIANCE * multiple for multiple in multiples],
    }
    return recovery_study(design=design, shared=list(design)).run(
        n_replicates, random_state, n_jobs
    )


def reconstruction_errors(
    rhos: ArrayLike = RHOS, n_replicates: int = 50, random_state: int = SEED
) -> FloatArray:
    """Return the one-step lasso's reconstruction errors, in a paired design.

    Parameters
    ----------
    rhos : array of shape (penalties,), optional
        The penalties; by default 0, 0.05, ..., 1.
    n_replicates : int, default 50
        The number of data sets.
    random_state : int, default 30034
        The seed of the legacy stream.

    Returns
    -------
    ndarray of shape (n_replicates, penalties)
        The errors. Each row comes from one data set.
    """

    def errors(X: FloatArray) -> Any:
        return reconstruction_error(X, _path(estimators.one_step_lasso_2021, X, rhos))

    return _run(errors, n_replicates, random_state)


def tuning_design_2021(n_replicates: int = 10, random_state: int = SEED) -> FloatArray:
    """Return the one-step lasso's reconstruction errors in the design as submitted.

    The stream continues after its first draw, along the grid 0, 0.05, ..., 1 and then down the
    replicates. That layout is inferred, and weakly so.

    Parameters
    ----------
    n_replicates : int, default 10
        Data sets for each penalty.
    random_state : int, default 30034
        The seed of the legacy stream.

    Returns
    -------
    ndarray of shape (n_replicates, 21)
        The errors. Every entry has its own data set.
    """

    def error(X: FloatArray, replicate: int) -> Any:
        rho = RHOS[(replicate - 1) % len(RHOS)]
        return reconstruction_error(X, estimators.one_step_lasso_2021(time_courses(), X, rho))

    count = check_integer("n_replicates", n_replicates, minimum=1)
    return _run(error, 1 + count * len(RHOS), random_state)[1:].reshape(count, -1)


def penalty_curve(
    estimator: Method, penalties: ArrayLike, n_replicates: int = 50, random_state: int = SEED
) -> Minimum:
    """Tune an estimator for the quantity of interest, the error of the maps.

    Parameters
    ----------
    estimator : callable
        ``estimator(D, X, penalty)`` returns maps.
    penalties : array of shape (penalties,)
        The values to try, all on the same data sets.
    n_replicates : int, default 50
        The number of data sets.
    random_state : int, default 30034
        The seed of the legacy stream.

    Returns
    -------
    Minimum
        The mean error at each penalty, and where it is lowest.
    """
    errors = _run(lambda X: map_error(_path(estimator, X, penalties)), n_replicates, random_state)
    return bootstrap_minimum(errors, penalties, RULE, random_state=random_state)


def map_errors(method: Method, n_replicates: int = 50, random_state: int = SEED) -> BiasVariance:
    """Split a method's map error into bias² and variance.

    Parameters
    ----------
    method : callable
        ``method(D, X)`` returns maps.
    n_replicates : int, default 50
        The number of data sets.
    random_state : int, default 30034
        The seed of the legacy stream.

    Returns
    -------
    BiasVariance
        The parts, relative to the target's sum of squares.
    """
    estimates = _run(partial(method, time_courses()), n_replicates, random_state)
    scale = float(np.sum(target() ** 2))
    return bias_variance(estimates, target(), RULE, random_state=random_state, scale=scale)


# A store knows this function by its name.
def _scored(X: FloatArray, method: Method, scoring: Callable[..., Any]) -> Any:
    return scoring(X, method(time_courses(), X))


def _path(estimator: Method, X: FloatArray, penalties: ArrayLike) -> FloatArray:
    if estimator is estimators.lasso:
        return estimators.lasso_path(time_courses(), X, penalties)
    return np.array([estimator(time_courses(), X, each) for each in np.ravel(penalties)])


def _run(method: Callable[..., Any], n_replicates: int, random_state: int) -> FloatArray:
    """Return what one method gives on the first draws of the legacy stream."""
    study = Study(generate, {"method": method}, stream="legacy")
    study.replay(0, random_state=random_state)  # A bad argument raises here, and is no failed row.
    return study.run(n_replicates, random_state).array("estimate", "method")


@dataclass(frozen=True, repr=False, eq=False)
class SourceStudy(Reportable):
    """Every analysis of the worked study.

    Attributes
    ----------
    first_draw : DataFrame
        Each method's scores on the first data set, under both scoring conventions.
    first_maps : dict of ndarray
        The target, and each method's maps of that data set.
    tuning_2021, tuning : Minimum
        The one-step lasso's reconstruction error, in the design as submitted and in the paired one.
    choice_2021 : Comparison
        The penalty 0.625 against 0.60, which was fixed as its comparator in advance.
    lasso_curve, ridge_curve : Minimum
        Map error against the penalty.
    parts : dict of BiasVariance
        The map error of each method but `pcr_2021`, whose rows are no sources.
    noise : Results
        The scores on the grid of noise levels.
    """

    first_draw: pd.DataFrame
    first_maps: dict[str, Any]
    tuning_2021: Minimum
    tuning: Minimum
    choice_2021: Comparison
    lasso_curve: Minimum
    ridge_curve: Minimum
    parts: dict[str, BiasVariance]
    noise: Results

    @property
    def recovery(self) -> pd.DataFrame:
        """Each source's best correlation at the usual noise, and how often its index matches."""
        rows = []
        for method in self.noise.plan.methods:
            for kind in ("temporal", "spatial"):
                best = self.noise.array(f"{kind}_best", method, **_USUAL)
                matches = self.noise.array(f"{kind}_match", method, **_USUAL).sum(axis=0)
                mean = mean_interval(best, RULE, random_state=self.noise.plan.seed)
                for k, count in enumerate(matches):
                    share = wilson_interval(int(count), len(best))
                    rows.append(
                        {"method": method, "kind": kind, "source": k + 1}
                        | {f: getattr(mean, f)[k] for f in ("value", "mcse", "lower", "upper")}
                        | {"n": mean.n, "rule": mean.rule, "match": share.value}
                        | {"match_lower": share.lower, "match_upper": share.upper}
                    )
        return pd.DataFrame(rows)

    def plot(self, ax: Axes | None = None) -> plotting.Plot:
        """Draw the target and each method's maps of the first data set, scaled by row.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        Plot
            The axes, with the data that are drawn.
        """
        ax = get_axes(ax, figsize=(8, 6))
        images = np.array([A / (np.abs(A).max() or 1) for A in self.first_maps.values()])
        # Tiles are (methods, rows, sources, columns), each with a blank margin of one pixel.
        tiles = images.reshape(len(images), 6, 21, 21).transpose(0, 3, 1, 2)
        tiles = np.pad(tiles, [(0, 0), (1, 1), (0, 0), (1, 1)], constant_values=np.nan)
        ax.imshow(tiles.reshape(23 * len(images), -1), cmap="RdBu_r", vmin=-1, vmax=1)
        ax.set_yticks(11 + 23 * np.arange(len(images)), list(self.first_maps))
        ax.set_xticks(11 + 23 * np.arange(6), [f"Source {k + 1}" for k in range(6)])
        ax.tick_params(length=0)
        ax.set_frame_on(False)
        caption = "The target and the maps retrieved from the first data set; red is positive."
        return plotting.Plot(ax, self.first_draw, "Retrieved maps", caption, self.first_draw)

    def _build_report(self) -> Report:
        plan = self.noise.plan
        report = Report("Recovering six sources from a noisy image series")
        report.section("Plan").text(
            f"{plan.aims} Six boxcar time courses (240 times) and six patches (21 by 21 pixels) "
            "each get Gaussian noise and are multiplied. The estimators are given the true time "
            "courses. The estimand is the least-squares map of noise-free data. Names that end in "
            "2021 keep a quirk of the original study (University of Melbourne, MAST30034)."
        ).facts(
            {
                "Replicates": plan.n_replicates,
                "Seed": plan.seed,
                "Stream": plan.stream,
                "Interval rule": plan.interval,
                "Plan hash": plan.hash,
                "Failures": len(self.noise.failures),
            }
        )
        report.section("One data set").drawing(self.plot, height=6)
        add_table(
            report,
            self.first_draw,
            "Sums of six same-index correlations. The last column scores against "
            "maps in the wrong pixel order, as in 2021.",
        )
        self._add_tuning(report.section("Tuning"))
        self._add_errors(report.section("Bias and variance"))
        self._add_recovery(report.section("Recovery"))
        summary = self.noise.performance("map_error")
        summary = summary[summary["method"] != "pcr_2021"]
        report.section("Noise").text("Map error at each level of noise, on shared normals.")
        report.drawing(partial(plotting.nested_loop, summary, "mean"), height=5)
        lasso = summary[summary["method"] == "lasso"]
        report.drawing(
            partial(plotting.heat_map, lasso, "mean", "spatial_variance"),
            "The converged lasso's mean map error, with Monte-Carlo errors in brackets.",
            height=3,
        )
        return report.section("Limits").text(
            "The data are far cleaner than recordings, and real time courses are unknown. The "
            "intervals describe Monte-Carlo uncertainty under this design, not any real data set. "
            "The order of the random draws is inferred from published figures, so no bit-for-bit "
            "parity with the 2021 notebook is claimed."
        )

    def _add_tuning(self, report: Report) -> None:
        curve = partial(plotting.tuning_curve, xlabel="rho", ylabel="Reconstruction error")
        report.text("As submitted, every point of the one-step lasso had its own data sets.")
        report.drawing(partial(curve, self.tuning_2021), height=3)
        report.text("In the paired design, all penalties see the same data sets.")
        report.drawing(partial(curve, self.tuning), height=3)
        report.text(f"The 2021 choice of 0.625 against 0.60: {self.choice_2021}")

    def _add_errors(self, report: Report) -> None:
        report.drawing(partial(plotting.error_parts, self.parts), height=2.8)
        add_table(
            report,
            pd.concat(each.table.assign(method=name) for name, each in self.parts.items())[
                ["method", "measure", "value", "mcse", "n", "note"]
            ],
            "Relative to the target's sum of squares, with Monte-Carlo errors in brackets.",
        )
        for found, name in ((self.lasso_curve, "Lasso rho"), (self.ridge_curve, "Ridge lambda")):
            report.drawing(partial(plotting.tuning_curve, found, name, "Map error"), height=3)

    def _add_recovery(self, report: Report) -> None:
        rows = self.recovery
        pairs = zip(rows["value"], rows["mcse"], rows["match"], strict=True)
        rows["text"] = [f"{with_error(value, mcse)}, {match:.0%}" for value, mcse, match in pairs]
        wide = rows.pivot(index=["kind", "source"], columns="method", values="text")
        add_table(
            report,
            wide[list(self.noise.plan.methods)].reset_index(),
            "Each source's best correlation with any retrieved one, its Monte-Carlo error, and "
            "how often that one has the same index.",
        )
        table = self.noise.compare("spatial_sum", better="higher")
        usual = table[(table[list(_USUAL)] == list(_USUAL.values())).all(axis=1)]
        add_comparisons(
            report,
            usual.drop(columns=[*_USUAL, "comparator"]),
            "Paired differences from least squares in the sum of spatial correlations.",
        )


def run_source_study(
    n_replicates: int = 50, random_state: int = SEED, n_jobs: int | None = None
) -> SourceStudy:
    """Run every analysis of the worked study. The defaults give the published figures.

    Parameters
    ----------
    n_replicates : int, default 50
        The number of data sets.
    random_state : int, default 30034
        The seed of the legacy stream.
    n_jobs : int, optional
        Workers for the grid of noise levels; the results are the same for any number.

    Returns
    -------
    SourceStudy
        The results, which can be saved and reported.
    """
    check_integer("n_replicates", n_replicates, minimum=1)
    check_integer("random_state", random_state, minimum=0, maximum=2**32 - 1)
    run: dict[str, Any] = {"n_replicates": n_replicates, "random_state": random_state}
    (X,) = realisations(1, random_state)
    fits = {name: method(time_courses(), X) for name, method in METHODS.items()}
    first = pd.DataFrame(
        {"method": name}
        | {key: value for key, value in score(X, A).items() if key in _SUMS}
        | {"spatial_sum_2021": score_2021(X, A)["spatial_sum"]}
        for name, A in fits.items()
    )
    errors = reconstruction_errors([*RHOS, 0.625], **run)
    submitted = tuning_design_2021(random_state=random_state)
    return SourceStudy(
        first_draw=first,
        first_maps={"target": target()} | fits,
        tuning_2021=bootstrap_minimum(submitted, RHOS, RULE, random_state=random_state),
        tuning=bootstrap_minimum(errors[:, :-1], RHOS, RULE, random_state=random_state),
        choice_2021=compare(errors[:, -1], errors[:, 12], "lower", RULE, random_state=random_state),
        lasso_curve=penalty_curve(estimators.lasso, RHOS, **run),
        ridge_curve=penalty_curve(estimators.ridge_2021, _LAMBDAS, **run),
        parts={
            name: map_errors(method, **run)
            for name, method in METHODS.items()
            if name != "pcr_2021"
        },
        noise=noise_grid(n_jobs=n_jobs, **run),
    )
