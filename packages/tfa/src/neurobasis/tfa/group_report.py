"""The HTML report of a hierarchical fit and its group tests."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report
from neurobasis.core.typing import PathLike
from neurobasis.tfa import plotting
from neurobasis.tfa.group_summary import group_name, subject_table
from neurobasis.tfa.plotting.levels import level
from neurobasis.tfa.report import add_factors, add_parameters, fitted_figure, statistics_facts
from neurobasis.tfa.summary import factor_table

_MOST_NETWORKS = 6


def write_group_report(
    model: Any, path: PathLike, tests: Sequence[Any] = (), *, subtitle: str | None = None
) -> None:
    """Write one self-contained page on a fitted :class:`~neurobasis.tfa.HTFA` and its tests."""
    template = level(model)
    report = Report("Hierarchical topographic factor analysis", subtitle).section("Fit")
    if model.stop_reason_ == "max_rounds":
        report.warning("The template was still moving after the last round.")
    sizes = {"Subjects": len(model.subjects_), "Factors": len(model.centers_)}
    sizes |= {"Voxels": len(model.coords_), "Rounds": model.n_rounds_}
    report.facts(statistics_facts(model, sizes))
    add_factors(report.section("Template"), template)
    _add_subjects(report.section("Subjects"), model)

    report.section("Network")
    if min(map(len, model.weights_)) < 3:
        report.text("A network needs time courses, and some subjects have under three samples.")
    else:
        caption = "the strongest correlations between factors' weights, averaged in Fisher's z."
        groups = [key for key in model.group_centers_ if not isinstance(key, tuple)]
        for key in [None, *groups[:_MOST_NETWORKS]]:
            figure = fitted_figure(partial(plotting.plot_network, group=key), 5.0, model)
            report.figure(figure, f"{'All subjects' if key is None else f'Group {key}'}: {caption}")
    for test in tests:
        add_test(report, test)
    add_parameters(report, template, factor_table(template), model.get_params(deep=False))
    report.save(path)


def add_test(report: Report, test: Any) -> Report:
    """Add a section on a :class:`~neurobasis.tfa.GroupTest`."""
    report.section("Group test" + (f", level {test.level}" if test.level else ""))
    found = test.significant()
    report.facts(
        {
            "Groups": ", ".join(map(group_name, test.groups)),
            "Method": test.method,
            "Permutations": len(test.labels),
            "Differences at a corrected 5 %": len(found),
        }
    )
    report.text(
        "Each statistic is corrected over factors, but not for the other statistics. The test "
        "assumes independent, exchangeable subjects: motion or registration that differs between "
        "groups shows as a difference too. Finding none does not show that the groups are alike."
    )
    figure = new_figure(9, 2.1 * len(test.null))
    for name, (ax,) in zip(test.null, figure.subplots(len(test.null), squeeze=False), strict=True):
        test.plot(name, ax=ax)
    report.figure(figure, "Root-mean-square distance of the groups from their mean, by factor.")
    strongest = test.table.sort_values(["p_corrected", "p"]).head(max(10, len(found)))
    return report.table(strongest, "The smallest corrected p-values.")


def _add_subjects(report: Report, model: Any) -> None:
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
    axes = figure.subplots(1, 1 + (model.held_out_errors_ is not None), squeeze=False)[0]
    plotting.plot_subject_spread(model, ax=axes[0])
    caption = "How far each subject's factors lie from the template."
    if model.held_out_errors_ is not None:
        plotting.plot_prior_strength(model, ax=axes[1])
        caption += " A strong prior holds them there; its strength was chosen on held-out data."
    report.figure(figure, caption)
    report.table(
        subject_table(model), "Distance is from the template's centres (root mean square)."
    )
