"""The HTML reports of fitted models and of group tests."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report
from neurobasis.core.typing import PathLike
from neurobasis.tfa import plotting
from neurobasis.tfa._inference.permutation import EffectTest, GroupTest
from neurobasis.tfa._inputs.recording import Recording, read_recording
from neurobasis.tfa._models.base import group_name
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA
from neurobasis.tfa.plotting.levels import level, on_cortex
from neurobasis.tfa.plotting.maps import with_surface

_WIDTH = 9.0

_MOST_NETWORKS = 6
_MOST_FINDINGS = 24
_EDGES = (
    "The strongest correlations between the time courses of the orthogonalised factors. "
    "Overlapping factors share some signal, as regional means do."
)
_WIDTHS = (
    "A width is the extent of a region in the data as they were fitted. After z-scoring, a region "
    "is also wider where its signal is stronger or the noise is weaker."
)


def write_report(
    model: TFA, path: PathLike, X: Any = None, *, confounds: Any = None, subtitle: str | None = None
) -> None:
    """Write one self-contained page on a fitted :class:`~neurobasis.tfa.TFA`.

    Parameters
    ----------
    model : fitted TFA
    path : path
        The HTML file. An earlier one is replaced only once the new one is complete.
    X : optional
        The data that were fitted, to show beside their reconstruction.
    confounds : optional
        The confounds that the fit removed from `X`.
    subtitle : str, optional
        A line under the heading, such as the name of the recording.
    """
    table = model.factor_table()
    recording = None if X is None else _training_data(model, X, confounds)
    report = Report("Topographic factor analysis", subtitle)
    model = with_surface(model)

    def draw(plot: Callable[..., Any], height: float, caption: str, *arguments: Any) -> None:
        report.figure(fitted_figure(plot, height, model, *arguments), caption)

    report.section("Fit")
    if not model.converged_:
        report.warning(f"The fit stopped before it converged: {model.stop_reason_}.")
    sizes = {"Factors": len(model.centers_), "Samples": len(model.weights_)}
    sizes |= {"Runs": len(np.unique(model.runs_)), "Iterations": model.n_iter_}
    report.facts(statistics_facts(model, sizes))
    report.text(
        "The measures of fit describe the fitted data. Compare them only between fits with the "
        "same data, mask and scaling."
    )

    add_factors(report.section("Factors"), model)

    report.section("Time courses")
    draw(
        plotting.plot_time_courses,
        1.2 + 0.25 * min(len(table), 12),
        "Weights of the strongest factors. Vertical lines, if any, separate runs.",
    )

    if len(model.weights_) > 2 and len(table) > 1:
        report.section("Network")
        draw(plotting.plot_network, 6.0, _EDGES)

    report.section("Reconstruction")
    caption = "A typical sample, on the scale on which it was fitted."
    if recording is None:
        caption += " Pass the data to report() to see them beside it."
    draw(plotting.plot_reconstruction, 6.0, caption, recording)

    report.section("Convergence")
    draw(plotting.plot_convergence, 2.6, "The objective over the fit's final descent.")

    add_parameters(report, model, table, model.get_params(deep=False))
    report.save(path)


def add_factors(report: Report, model: TFA) -> None:
    """Add figures of all factors, and of the strongest ones' maps."""
    marks = "Each disc has the centroid and spread of a factor's map inside the mask."
    view = "its fullest slice"
    if on_cortex(model):
        marks = "Each patch is where a factor is above half of its peak; narrow ones lie on top."
        view = "the view of its peak"
    if len(model.centers_) > 60:
        marks += " The 60 strongest are labelled."
    report.figure(
        fitted_figure(plotting.plot_factors, 7.5, model),
        f"{marks} Factors are numbered from 0, like the columns of the weights and the maps.",
    )
    figure = fitted_figure(plotting.plot_factor_maps, 7.0, model)
    report.figure(figure, f"The strongest factors, each in {view}.")


def add_parameters(
    report: Report, model: TFA, table: pd.DataFrame, settings: Mapping[str, object]
) -> None:
    """Add the sections with a model's factor ``table`` and its ``settings``."""
    report.section("Parameters")
    report.table(
        table.round({name: 2 for name in table if table["width"].min() > 1 and name != "strength"}),
        "Centres and widths (squared lengths; 2σ² for a Gaussian), centroids and spreads inside "
        "the mask, and the root mean square that each factor adds to the reconstruction.",
    )
    if model.component_widths_.shape[1] > 1:
        report.table(model.component_table(), "The components of each factor.")
    report.section("Settings").facts({k: _setting(v) for k, v in settings.items()})


def _training_data(model: TFA, X: Any, confounds: Any) -> Recording:
    options: dict[str, Any] = {"coords": model.coords_, "space": model.space_}
    recording = read_recording(X, **options)
    if len(recording.data) != len(model.runs_):
        raise ValueError(
            f"X has {len(recording.data)} samples, but {len(model.runs_)} samples were fitted. "
            "Give the fitted data, or draw new data with plotting.plot_reconstruction."
        )
    if recording.space is not None and recording.space.settings is not None:
        # A masker filters each run, and the confounds with it, while it reads.
        return read_recording(X, runs=model.runs_, confounds=confounds, **options)
    return read_recording(recording, runs=model.runs_, confounds=confounds)


def fitted_figure(plot: Callable[..., Any], most_height: float, *arguments: Any) -> Any:
    """Draw a plot, on a figure no taller than a drawing of fixed proportions needs."""
    figure = new_figure(_WIDTH, most_height)
    ax = plot(*arguments, ax=figure.add_subplot())
    if not ax.axison:
        width = 0.9 if ax.child_axes else 1.0  # Leave room for a colour bar.
        figure.set_layout_engine(None)  # unlike "none", this spares a trial drawing
        figure.set_figheight(np.clip(width * _WIDTH * ax.get_data_ratio(), 1.5, most_height))
        ax.set_position((0, 0, width, 1))
    return figure


def statistics_facts(model: TFA | HTFA, sizes: Mapping[str, object]) -> dict[str, object]:
    """Return a model's measures of fit, with its ``sizes`` and its grid."""
    statistics = model.statistics_
    facts: dict[str, object] = {
        "R²": statistics.r2,
        **sizes,
        model._locations().capitalize(): len(model.coords_),
        "Parameters": statistics.n_parameters,
        "Log likelihood": statistics.log_likelihood,
        "AIC": statistics.aic,
        "AICc": statistics.aicc,
        "BIC": statistics.bic,
    }
    if model.shape_deviations_ is not None:
        share = model.shape_deviations_.nnz / np.prod(model.shape_deviations_.shape)
        facts["Free shapes"] = f"{share:.0%} of the maps' values differ from the radial ones"
    if model.space_ is not None:
        facts["Grid"] = model.space_.describe()
    return facts


def _setting(value: object) -> object:
    """Name arrays, images and maskers by their type, as their contents would fill the page."""
    if value is None:
        return "None"
    if isinstance(value, str | int | float | tuple | np.generic | os.PathLike):
        return value
    return type(value).__name__


def write_group_report(
    model: HTFA,
    path: PathLike,
    tests: Sequence[GroupTest | EffectTest] = (),
    *,
    subtitle: str | None = None,
) -> None:
    """Write one self-contained page on a fitted :class:`~neurobasis.tfa.HTFA` and its tests."""
    template = with_surface(level(model))
    report = Report("Hierarchical topographic factor analysis", subtitle).section("Fit")
    if model.stop_reason_ == "max_rounds":
        report.warning("The template was still moving after the last round.")
    sizes = {"Subjects": len(model.subjects_), "Factors": len(model.centers_)}
    report.facts(statistics_facts(model, sizes | {"Rounds": model.n_rounds_}))
    for test in tests:
        if isinstance(test, EffectTest):
            add_effect(report, test, template)
        else:
            add_test(report, test, template)
    add_factors(report.section("Template"), template)
    _add_subjects(report.section("Subjects"), model)

    report.section("Network")
    if min(map(len, model.weights_)) < 3:
        report.text("A network needs time courses, and some subjects have under three samples.")
    else:
        groups = [key for key in model.group_centers_ if not isinstance(key, tuple)]
        for key in [None, *groups[:_MOST_NETWORKS]]:
            figure = fitted_figure(partial(plotting.plot_network, group=key), 6.0, model)
            who = "All subjects" if key is None else f"Group {key}"
            report.figure(figure, f"{who}, averaged in Fisher's z. {_EDGES}")
    add_parameters(report, template, model.factor_table(), model.get_params(deep=False))
    report.save(path)


def add_test(report: Report, test: GroupTest, template: TFA | None = None) -> Report:
    """Add a section on a :class:`~neurobasis.tfa.GroupTest`."""
    report.section("Group test" + (f", level {test.level}" if test.level else ""))
    report.facts(
        {
            "Groups": ", ".join(map(group_name, test.groups)),
            "Method": test.method,
            "Permutations": len(test.labels),
            "Differences at a corrected 5 %": len(test.significant()),
        }
    )
    report.text(
        "Each statistic is corrected over factors, but not for the other statistics. The test "
        "assumes independent, exchangeable subjects: motion or registration that differs between "
        "groups shows as a difference too. Finding none does not show that the groups are alike."
    )
    caption = "Root-mean-square distance of the groups from their mean, by factor."
    return _add_outcome(report, test, caption, template)


def add_effect(report: Report, test: EffectTest, template: TFA | None = None) -> Report:
    """Add a section on an :class:`~neurobasis.tfa.EffectTest`."""
    report.section(f"Effect of {test._label}").facts(test.summary())
    report.text(
        "The correction is over all measures together. The test assumes independent people: motion "
        "or registration that goes with the tested term shows as an effect too, unless it is in "
        "the formula. Finding no effect does not show that there is none."
    )
    caption = "A dot is one measure."
    if "edges" in test.table["statistic"].array:
        caption += " An edge is drawn at both of its factors."
    return _add_outcome(report, test, caption, template)


def _add_outcome(
    report: Report, test: GroupTest | EffectTest, caption: str, template: TFA | None
) -> Report:
    """Add a panel for each statistic and the smallest p-values, with their places if known."""
    names = test.table["statistic"].unique()
    figure = new_figure(9, 2.1 * len(names))
    for name, (ax,) in zip(names, figure.subplots(len(names), squeeze=False), strict=True):
        test.plot(name, ax=ax)
    report.figure(figure, caption)
    found = test.significant()
    if "widths" in found["statistic"].array:
        report.text(_WIDTHS)

    strongest = test.table.sort_values(["p_corrected", "p"]).head(max(10, len(found)))
    strongest = strongest.dropna(axis=1, how="all")
    if template is None:
        return report.table(strongest.reset_index(drop=True), "The smallest corrected p-values.")
    places = template.factor_table().filter(like="centroid").round(1)
    report.table(
        strongest.join(places, on="factor").reset_index(drop=True),
        "The smallest corrected p-values, each with the place of the template's factor.",
    )
    _add_findings(report, template, test)
    return report


def _add_findings(report: Report, template: TFA, test: GroupTest | EffectTest) -> None:
    """Show where the factors of a test's findings lie, the surest first."""
    found = test.significant().sort_values("p_corrected", kind="stable")
    numbers = found.filter(["factor", "other_factor"]).to_numpy(float, na_value=np.nan).ravel()
    factors = list(dict.fromkeys(int(k) for k in numbers if np.isfinite(k)))[:_MOST_FINDINGS]
    if factors:
        plot = partial(plotting.plot_factor_maps, factors=factors)
        height = 2.5 if len(factors) <= 4 else 5.0
        caption = (
            "The template's factors that these findings concern, the surest first. The colours "
            "show a factor's shape, and not the sign of an effect."
        )
        report.figure(fitted_figure(plot, height, template), caption)


def _add_subjects(report: Report, model: HTFA) -> None:
    def along_axes(covariance: Any) -> str:
        moving = np.ptp(model.coords_, axis=0) > 0
        return ", ".join(f"{sd:.3g}" for sd in np.sqrt(covariance.diagonal()) * moving)

    if model.template_update == "empirical":
        report.facts(
            {
                "SD of a centre between subjects": along_axes(model.center_covariance_),
                "Standard error of a template centre": along_axes(
                    model.template_center_covariance_
                ),
                "SD of a width between subjects": np.sqrt(model.width_variance_),
                "Standard error of a template width": np.sqrt(model.template_width_variance_),
            }
        )
        text = "The spread is that of fits without a prior, so it includes their noise."
        if model.groups_ is not None:
            text += " Groups count as draws about the template, so few leave it uncertain."
        report.text(text)
    else:
        report.text(f"The {model.template_update!r} update does not estimate the subjects' spread.")
    report.facts({"Strength of the prior": model.prior_strength_})
    figure = new_figure(9, 3)
    n_panels = 1 if model.held_out_errors_ is None else 2
    axes = figure.subplots(1, n_panels, squeeze=False)[0]
    plotting.plot_subject_spread(model, ax=axes[0])
    caption = "How far each subject's factors lie from the template."
    if model.held_out_errors_ is not None:
        plotting.plot_prior_strength(model, ax=axes[1])
        caption += " A strong prior holds them there; its strength was chosen on held-out data."
    report.figure(figure, caption)
    report.table(
        model.subject_table(), "Distance is from the template's centres (root mean square)."
    )
