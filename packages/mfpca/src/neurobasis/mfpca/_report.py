"""The HTML reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report
from neurobasis.core.typing import FloatArray
from neurobasis.mfpca import plotting
from neurobasis.mfpca._datasets import SimulatedCurves
from neurobasis.mfpca._inference.bands import Bands
from neurobasis.mfpca._inference.calibration import Calibration
from neurobasis.mfpca._inference.effects import EffectTest, effect_bands, effect_test
from neurobasis.mfpca._inference.selection import BandwidthSelection
from neurobasis.mfpca._inputs.curves import Curves
from neurobasis.mfpca._models.estimator import SparseMFPCA

_WIDTH = 9.0  # inches
_MOST_CHANNELS = 12  # that are drawn
_MOST_MODES = 3  # components that are drawn as modes of variation
_MOST_SHARES = 5  # of variance, that are named
_MOST_OUTLIERS = 20  # that are listed
_LEAST_MODE = 0.05  # share of its level's variance, below which a later component is not drawn
_MOST_REFITTED = 10_000  # observations, up to which the calibration refits in folds
_MOST_CHECKED = 30_000  # observations, that it otherwise takes


class Effects(NamedTuple):
    """All that a fit says of its formula, with simultaneous 95% bands."""

    mean: Bands
    tests: list[EffectTest]

    @classmethod
    def of(cls, fit: SparseMFPCA) -> "Effects | None":
        """Test each term of the formula, if there is one."""
        if not fit._domain().terms:
            return None
        mean, terms = effect_bands(fit, level=0.95, simultaneous=True)
        return cls(
            mean, [effect_test(fit, *term, 9999, fit.random_state) for term in terms.items()]
        )

    def test_table(self) -> pd.DataFrame:
        """Return one row for each term."""
        names = ["term", "p", "statistic", "n_units", "within_groups"]
        return pd.DataFrame({name: [getattr(test, name) for test in self.tests] for name in names})

    def curve_table(self) -> pd.DataFrame:
        """Return the mean and every effect curve."""
        bands = [self.mean, *(test.bands for test in self.tests)]
        return pd.concat([each.to_table() for each in bands], ignore_index=True)


def findings(fit: SparseMFPCA, effects: Effects | None) -> list[str]:
    """Say in a few sentences what the fit found."""
    n_observations = fit.curves_.sample.sizes.sum() - fit.n_outside_
    fitted = f"Fitted {len(fit.curves_):,} curves with {n_observations:,} observations"
    if fit.n_outside_:
        fitted += f"; {fit.n_outside_:,} more lie outside the range"
    lines = [f"{fitted}."]
    if effects:
        lines += map(_effect_finding, effects.tests)

    shares = _shares(fit.explained_variance_ratio_)
    if hasattr(fit, "group_variance_share_"):
        lines += [
            f"Of the curves' variance, {fit.group_variance_share_:.1%} lies between the "
            f"{len(fit.group_ids_):,} groups, and the rest within them.",
            f"Between groups, components explain {_shares(fit.group_explained_variance_ratio_)}",
            f"Within groups, components explain {shares}",
        ]
    else:
        lines.append(f"Variance explained by {fit.n_components_} component(s): {shares}")

    if fit.model_.basis.error_profile is not None:
        scales = fit.model_.basis.error_scales(fit.grid_)
        ratio = np.max(scales.max(axis=0) / scales.min(axis=0))
        lines.append(
            f"The error's SD changes {ratio:.1f}-fold over time, and the fit weighs the values "
            "accordingly."
        )
    if len(getattr(fit, "outliers_", ())):
        kinds = {False: "gross error(s)", True: "code(s) for a lost sample"}
        counts = fit.outliers_.groupby("is_code").size()
        lines.append(f"Set aside {' and '.join(f'{n:,} {kinds[k]}' for k, n in counts.items())}.")
    return lines


def _shares(shares: FloatArray) -> str:
    ending = ", ..." if len(shares) > _MOST_SHARES else "."
    return ", ".join(f"{share:.1%}" for share in shares[:_MOST_SHARES]) + ending


def _effect_finding(test: EffectTest) -> str:
    """Give a term's p-value, and say where its effects' bands leave zero."""
    bands = test.bands
    source = f"{test.n_units:,} independent units"
    if test.within_groups:
        source = f"its changes within {test.n_units:,} groups"
    text = f"Effect of {test.term}: p = {test.p:.2g} for the whole curve, from {source}."
    is_clear = (bands.lower > 0) | (bands.upper < 0)
    if not is_clear.any():
        return f"{text} The simultaneous 95% band holds zero at all times."

    extent = float(np.ptp(bands.times))
    for effect in np.flatnonzero(is_clear.any(axis=(1, 2))):
        # The clearest point has the largest t.
        errors = bands.standard_error[effect]
        ratios = np.abs(bands.estimate[effect]) / np.where(errors > 0, errors, np.inf)
        node, channel = divmod(int(ratios.argmax()), len(bands.channels))
        at = effect, node, channel
        time = round(float(bands.times[node]), 2 - math.floor(math.log10(extent)))
        text += (
            f" For {bands.ids[effect]}, the simultaneous 95% band of {bands.channels[channel]} "
            f"leaves zero over {is_clear[effect, :, channel].mean():.0%} of the range, most "
            f"clearly at {bands.axis.name} {bands.axis.text(time, extent)}: "
            f"{bands.estimate[at]:.3g} ({bands.lower[at]:.3g} to {bands.upper[at]:.3g})."
        )
    return text


def effect_report(test: EffectTest) -> Report:
    """Describe the test of one term."""
    report = Report("Test of an effect curve").section("Findings").text(_effect_finding(test))
    _add_effect(report, test)
    return report.section("By time").table(test.table)


def _add_effect(report: Report, test: EffectTest) -> None:
    plots = [partial(plotting.plot_effect, test, a) for a in test.bands.channels[:_MOST_CHANNELS]]
    _draw(report, plots, f"{test.bands.description}.")


def fit_report(fit: SparseMFPCA, effects: Effects | None, subtitle: str | None = None) -> Report:
    """Describe a fitted estimator."""
    report = Report("Sparse multivariate functional PCA", subtitle).section("Findings")
    for line in findings(fit, effects):
        report.text(line)
    for note in fit.provenance_["warnings"]:
        report.warning(note)

    channels = fit.curves_.channels[:_MOST_CHANNELS]
    if effects:
        report.section("Effects").table(effects.test_table(), "Permutation tests of whole curves.")
        for test in effects.tests:
            _add_effect(report, test)
        means = [partial(plotting.plot_bands, effects.mean, a) for a in channels]
        _draw(report, means, f"{effects.mean.description}.")
    _add_components(report, fit, channels)

    report.section("Fitted curves")
    paths = [partial(plotting.plot_paths, fit, None, a) for a in channels]
    _draw(report, paths, "Observations, and latent curves with 95% pointwise bands.")
    if [name[-1:].lower() for name in channels] == ["x", "y"]:  # a position, such as gaze
        caption = "Both channels as a path from the square, with 95% ellipses at six times."
        _draw(report, [partial(plotting.plot_planar_paths, fit)], caption, height=4.5)

    if len(getattr(fit, "outliers_", ())):
        report.section("Values set aside").table(
            fit.outliers_.sort_values(["is_code", "weight"], kind="stable", ignore_index=True),
            "The worst first. The weight is the probability that a value is sound.",
            max_rows=_MOST_OUTLIERS,
        )

    report.section("Calibration")
    try:
        calibration, note = _quick_calibration(fit)
    except ValueError as failure:
        report.warning(f"The curves could not be checked. {failure}")
    else:
        _add_calibration(report.text(note), calibration)

    _add_covariance(report, fit, channels)
    report.section("Fit").facts(_facts(fit.provenance_))
    report.table(
        _channel_table(fit),
        "Weights apply only to the inner product that defines the components. All functions are "
        "in the channels' own units.",
    )
    return report.section("Scores").table(fit.score_table(), max_rows=20)


def _add_components(report: Report, fit: SparseMFPCA, channels: Sequence[str]) -> None:
    """Show the groups' components, if they have any, and then the curves'."""
    section, centre = "Components", "the mean"
    if hasattr(fit, "group_eigenvalues_"):
        section, centre = "Components within groups", "their group's mean"
        report.section("Components between groups")
        _add_modes(report, fit, channels, "How the groups differ from the mean.", groups=True)

    report.section(section)
    overview = [partial(plotting.plot_scree, fit), partial(plotting.plot_scores, fit)]
    _draw(report, overview, f"Shares of the latent variance about {centre}, and the first scores.")
    _add_modes(report, fit, channels, f"How the curves differ from {centre}.", groups=False)
    report.table(fit.variance_table())


def _add_modes(
    report: Report, fit: SparseMFPCA, channels: Sequence[str], caption: str, *, groups: bool
) -> None:
    """Draw the leading components of one level side by side, with a row for each channel."""
    shares = fit.group_explained_variance_ratio_ if groups else fit.explained_variance_ratio_
    count = max(int(np.sum(shares[:_MOST_MODES] >= _LEAST_MODE)), 1)
    modes = [
        partial(plotting.plot_modes, fit, k + 1, a, groups=groups)
        for a in channels
        for k in range(count)
    ]
    _draw(report, modes, caption, across=count if count > 1 else None)


def _add_covariance(report: Report, fit: SparseMFPCA, channels: Sequence[str]) -> None:
    report.section("Covariance")
    pairs = [(a, a) for a in channels]
    if len(channels) > 1:
        pairs.append((channels[0], channels[1]))
    surfaces = [partial(plotting.plot_covariance, fit, pair) for pair in pairs]
    within = " within a group" if hasattr(fit, "group_eigenvalues_") else ""
    caption = f"The covariance of the latent curves{within}"
    if fit.curves_.sample.shared_times is None:
        surfaces.append(partial(plotting.plot_design, fit.curves_))
        caption += ", and the pairs of times that inform it"
    _draw(report, surfaces, f"{caption}.")

    error = pd.DataFrame(fit.measurement_error_, fit.curves_.channels, fit.curves_.channels)
    report.table(error.rename_axis("channel"), "The covariance of the measurement error.")
    if fit.method_ == "smoother":
        repair = fit.psd_repair_
        report.section("Projection").text(
            f"The smoothed covariance had {repair['n_below_tolerance']} negative eigenvalue(s). "
            f"Removing them changed it by {repair['relative']:.2%}."
        )


def _quick_calibration(fit: SparseMFPCA) -> tuple[Calibration, str]:
    """Cross-validate a small fit. A large one is hardly changed by any one value, and slow."""
    n_observations = fit.curves_.sample.sizes.sum()
    if n_observations <= _MOST_REFITTED:
        calibration = fit.calibration()
        return calibration, f"From {calibration.n_curves:,} curves, each held out of the fit."

    n_curves = math.ceil(len(fit.curves_) * min(_MOST_CHECKED / n_observations, 1))
    chosen = np.linspace(0, len(fit.curves_) - 1, n_curves).round().astype(int)
    calibration = fit.calibration(fit.curves_[chosen])
    return calibration, (
        f"From {calibration.n_curves:,} of the fitted curves, which is somewhat optimistic. In "
        "Python, the fit's method calibration() holds each curve out of the fit."
    )


def _channel_table(fit: SparseMFPCA) -> pd.DataFrame:
    """Return each channel's observations, weight, and latent and error standard deviations."""
    variances = fit.model_.joint().covariance_at(fit.grid_).diagonal().reshape(-1, len(fit.grid_))
    return pd.DataFrame(
        {
            "channel": fit.curves_.channels,
            "n_observations": fit._domain().training_sample().counts.sum(axis=0),
            "weight": fit.channel_weights_,
            "latent_sd": np.sqrt(np.trapezoid(variances, fit.grid_) / np.ptp(fit.grid_)),
            "error_sd": np.sqrt(fit.measurement_error_.diagonal()),
        }
    )


def selection_report(selection: BandwidthSelection) -> Report:
    """Describe a bandwidth search."""
    report = Report("Bandwidth selection").section("Result")
    for note in selection.provenance["warnings"]:
        report.warning(note)
    report.text(selection.methods)
    _draw(report, [partial(plotting.plot_selection, selection)], "The star marks the winner.")
    ranked = selection.summary.sort_values(["eligible", "loss"], ascending=[False, True])
    report.section("Candidates").table(ranked, "Eligible candidates first, by rising loss.")
    folds = selection.fold_losses
    failures = folds[folds["status"] != "ok"]
    if len(failures):
        report.section("Failures").table(failures[["candidate", "fold", "reason", "message"]])
    columns = ["candidate", "fold", "status", "loss", "calibration", "psd_relative_correction"]
    report.section("Folds").table(folds[columns].reset_index(drop=True))
    return report.section("Settings").facts(_facts(selection.provenance))


def calibration_report(calibration: Calibration) -> Report:
    """Describe a held-out calibration."""
    report = Report("Held-out calibration").section("Overall")
    _add_calibration(report, calibration)
    return report.section("By time").table(calibration.by_time)


def bands_report(bands: Bands) -> Report:
    """Show bands."""
    report = Report("Bands", bands.description).section("Plots")
    plots = [partial(plotting.plot_bands, bands, name) for name in bands.channels[:_MOST_CHANNELS]]
    _draw(report, plots, f"Up to four of the {len(bands.ids)} functions.")
    return report.section("Values").table(bands.to_table())


def curves_report(curves: Curves) -> Report:
    """Describe observed curves."""
    report = Report("Curves")
    _add_curves(report, curves)
    return report


def simulation_report(truth: SimulatedCurves) -> Report:
    """Describe simulated curves and their truth."""
    report = Report("Simulated curves").section("Truth")
    report.facts(
        _facts({"eigenvalues": truth.eigenvalues, "measurement_error": truth.measurement_error})
    )
    names = truth.curves.channels[:_MOST_CHANNELS]
    plots = [partial(plotting.plot_truth, truth, name) for name in names]
    _draw(report, plots, "Latent curves, and their observations.")
    _add_curves(report, truth.curves)
    return report


def _add_curves(report: Report, curves: Curves) -> None:
    report.section("Observations").facts(
        {"Number of curves": len(curves), "Median times per curve": np.median(curves.sample.n_rows)}
    )
    values = pd.DataFrame(curves.values, columns=list(curves.channels))
    report.table(values.describe().T.astype({"count": int}).rename_axis("channel"))
    plots = [partial(plotting.plot_curves, curves, a) for a in curves.channels[:_MOST_CHANNELS]]
    caption = "Each channel's observations, and where pairs of times inform the covariance."
    _draw(report, [*plots, partial(plotting.plot_design, curves)], caption)


def _add_calibration(report: Report, calibration: Calibration) -> None:
    report.facts(
        {
            "Squared distance per observation (1 if calibrated)": calibration.ratio,
            f"Coverage of {calibration.level:.0%} intervals": f"{calibration.coverage:.1%}",
            "Loss": calibration.loss,
        }
    )
    caption = (
        "Each observation is predicted from the rest of its curve. Bars are "
        "one binomial standard error."
    )
    _draw(report, [partial(plotting.plot_calibration, calibration)], caption)
    report.table(calibration.by_channel, "Standardised errors should have mean 0 and square 1.")


def _draw(
    report: Report,
    plots: Sequence[Callable[..., Any]],
    caption: str,
    height: float = 3.0,
    across: int | None = None,
) -> None:
    """Add a grid of plots. Panels of one kind share the first one's legend.

    Given `across`, they form a table whose rows each have one scale.
    """
    is_table = across is not None
    if across is None:
        across = 2 if len(plots) == 4 else min(3, len(plots))
    down = math.ceil(len(plots) / across)
    figure = new_figure(_WIDTH, height * down)
    for i, plot in enumerate(plots):
        ax = plot(ax=figure.add_subplot(down, across, i + 1))
        if is_table:
            if i % across:  # Shared only now, or each panel would add room for the legend.
                ax.sharey(figure.axes[-2])
                ax.autoscale_view()
            ax.label_outer()
        legend = ax.get_legend()
        if i and legend:
            legend.remove()
    report.figure(figure, caption)


def _facts(record: Mapping[str, Any]) -> dict[str, object]:
    """Turn a record's keys into labels, and shorten its arrays. Warnings are shown apart."""
    facts = {}
    for name, value in record.items():
        if name == "warnings":
            continue
        if isinstance(value, np.ndarray):
            value = np.array2string(value, precision=4, threshold=16, edgeitems=2)
        label = name.replace("_", " ")
        if name.startswith("n_"):
            label = f"number of {label[2:]}"
        facts[label.capitalize()] = value
    return facts
