"""Effect curves, their tests, and components at two levels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from neurobasis.core import load
from neurobasis.mfpca import Curves, SparseMFPCA
from neurobasis.mfpca._cli import app
from neurobasis.mfpca._inference.effects import pseudo_curves

READ = {"curve": ["subject", "trial"], "time": "t", "channels": "y", "groups": "subject"}


def effect(t):
    return 0.5 * np.sin(np.pi * t)


def study(n_subjects=30):
    """Six trials each. Subjects vary along 1 with variance 1, trials along a cosine with 0.25."""
    rng = np.random.default_rng(0)
    subject, trial, _ = np.indices((n_subjects, 6, 8)).reshape(3, -1)
    t, levels = rng.random(len(trial)), rng.normal(size=n_subjects)
    own = rng.normal(0, 0.5, (n_subjects, 6))[subject, trial] * np.sqrt(2) * np.cos(np.pi * t)
    y = t + levels[subject] + own + trial % 2 * effect(t) + rng.normal(0, 0.2, len(t))
    columns = {"subject": subject, "trial": trial, "t": t, "y": y, "hard": trial % 2}
    return pd.DataFrame(columns | {"arm": np.where(subject % 2, "drug", "control")}), levels


@pytest.fixture(scope="module")
def fit():
    curves = Curves.from_table(study()[0], **READ, covariates=["hard", "arm"])
    return SparseMFPCA(formula="hard + arm", levels=2).fit(curves)


def test_an_effect_is_found_and_covered(fit):
    bands, truth = fit.effects_["hard"], effect(fit.grid_)
    sure = fit.effect_bands("hard", level=0.999, simultaneous=True)
    assert ((sure.lower[0, :, 0] < truth) & (truth < sure.upper[0, :, 0])).all()
    assert bands.lower[0, 25, 0] > 0.3
    assert (fit.effect_bands("hard").upper < bands.upper).all()
    assert list(fit.effects_["arm"].ids) == ["arm: drug minus control"]
    hard, arm = fit.test("hard", n_permutations=999), fit.test("arm", n_permutations=999)
    assert (hard.p, hard.within_groups) == (0.001, True)
    assert arm.p > 0.05
    assert (arm.n_units, arm.within_groups) == (30, False)


def test_errors_count_subjects_and_not_trials(fit):
    error = study()[1].std(ddof=1) / np.sqrt(30)
    assert fit.mean_bands().standard_error[0, 25, 0] == pytest.approx(error, rel=0.15)


def test_the_levels_are_told_apart(fit):
    levels = study()[1]
    assert fit.group_eigenvalues_[0] == pytest.approx(levels.var(), rel=0.15)
    assert fit.eigenvalues_[0] == pytest.approx(0.25, rel=0.25)
    assert fit.group_variance_share_ == pytest.approx(1 / (1 + 0.25 / levels.var()), abs=0.06)
    assert np.corrcoef(fit.group_scores_[:, 0], levels)[0, 1] > 0.95
    assert_allclose(fit.transform(fit.curves_), fit.scores_, atol=1e-8)
    assert 0.95 < fit.variance_table()["total_share"].sum() <= 1


def test_a_new_trial_is_predicted_from_its_subject(fit, tmp_path):
    covariates = {"hard": [1, 1], "arm": ["drug", "drug"]}
    new = Curves.from_matrix(
        [[np.nan], [np.nan]], [0.5], ids=["a", "b"], groups=[3, 99], covariates=covariates
    )
    fit.save(tmp_path / "fit.zip")
    bands = load(tmp_path / "fit.zip").predict_bands(new, [0.5])
    assert bands.estimate[0, 0, 0] == pytest.approx(1 + study()[1][3], abs=0.15)
    assert bands.standard_error[0] < 0.2 < 0.6 < bands.standard_error[1]
    assert_allclose(fit.predict(new, [0.5]), bands.estimate, atol=1e-10)


def test_resamples_and_folds_keep_both_levels():
    curves = Curves.from_table(study(8)[0], **READ, covariates="hard")
    fit = SparseMFPCA(formula="hard", levels=2, n_basis=5).fit(curves)
    assert fit.eigenfunction_bands(20).standard_error[0].mean() < 0.3
    assert fit.calibration(cv=2).coverage == pytest.approx(0.95, abs=0.05)


def test_refusals(fit):
    curves = fit.curves_
    other_arm = curves.with_covariates(curves.covariates.assign(arm="sham"))
    for call, message in [
        (lambda: SparseMFPCA(levels=2).fit(curves.with_groups(None)), "needs each curve's group"),
        (lambda: SparseMFPCA(levels=2).fit(curves[::6]), "some with several curves"),
        (lambda: SparseMFPCA(formula="age").fit(curves), "names 'age'"),
        (lambda: SparseMFPCA(formula="hard").fit(curves[::2]), "does not vary"),
        (lambda: fit.predict(replace(curves, covariates=None)), "needs covariates"),
        (lambda: fit.predict(other_arm), "holds 'sham'"),
        (fit.test, "term"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_command_opens_with_the_findings(tmp_path):
    study(8)[0].to_csv(tmp_path / "study.csv", index=False)
    options = (
        "--curve subject,trial --time t --channels y --groups subject --formula hard --levels 2"
    )
    words = ["fit", str(tmp_path / "study.csv"), *options.split(), "-o", str(tmp_path / "out")]
    assert "Effect of hard: p = 0.0078" in CliRunner().invoke(app, words).stdout
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert page.index("Effect of hard") < page.index("<img" if "<img" in page else "<svg")
    assert set(pd.read_csv(tmp_path / "out/effects.tsv", sep="\t")["effect"]) == {"mean", "hard"}
    assert len(pd.read_csv(tmp_path / "out/group_scores.tsv", sep="\t")) == 8


@pytest.mark.parametrize("shared_times", [True, False])
def test_trials_that_were_merged_point_to_their_column(shared_times):
    table = study(8)[0].sort_values(["subject", "trial", "t"])
    if shared_times:
        table = table.assign(t=np.arange(len(table)) % 8).sample(frac=1, random_state=0)
    with pytest.warns(
        UserWarning, match="'trial' tells those rows apart: the 8 curves look like 48"
    ):
        Curves.from_table(table, curve="subject", time="t", channels="y")


def test_the_fit_s_logarithm_applies_to_new_curves_and_can_be_undone():
    table = study(8)[0].assign(y=lambda rows: np.exp(rows["y"]))
    fit = SparseMFPCA().fit(Curves.from_table(table, **READ, log="y"))
    first = fit.curves_[0]
    for names in (None, ["y"]):
        new = Curves.from_arrays([first.times], [np.exp(first.values)], channels=names)
        assert_allclose(fit.predict(new), fit.predict(first))
    assert_allclose(fit.predict(new, original_units=True), np.exp(fit.predict(first)))
    bands = fit.predict_bands(new, original_units=True)
    assert_allclose(bands.lower, np.exp(fit.predict_bands(first).lower))
    assert bands.channels == ("y",)


def test_each_curve_may_have_times_of_its_own(fit):
    found = fit.predict(fit.curves_[:2], [[0.2], [0.3, 0.6]])
    together = fit.predict(fit.curves_[:2], [0.2, 0.3, 0.6])
    assert_allclose(found[0], together[0, :1])
    assert_allclose(found[1], together[1, 1:])


def test_pseudo_curves_pass_on_a_whole_contrast_between_trials_with_different_times():
    rng, groups = np.random.default_rng(0), np.arange(400) // 2
    t = np.sort(rng.random((400, 4)))
    scores = rng.normal(size=(200, 4))[groups] + rng.normal(scale=0.3, size=(400, 4))
    y = np.einsum("itk,ik->it", np.cos(np.pi * np.arange(4) * t[..., None]), scores)
    curves = Curves.from_arrays(t, y + rng.normal(scale=0.3, size=t.shape), groups=groups)
    fit = SparseMFPCA(levels=2).fit(curves)
    sample, signs = fit._domain().training_sample(), np.resize([1, -1], 400)
    shifted = sample.with_values(sample.values + signs[sample.curve, None])
    before, after = (pseudo_curves(fit.model_, each, fit.grid_)[0] for each in (sample, shifted))
    assert np.mean(signs[:, None, None] * (after - before)) == pytest.approx(1, abs=0.05)


def test_bands_count_the_noise_that_a_fitted_effect_took_up():
    rng, t = np.random.default_rng(0), np.sort(np.random.default_rng(1).random((200, 5)))
    arm = np.arange(200) % 2
    signal = np.sin(3 * t) + arm[:, None] * np.exp(-(((t - 0.6) / 0.2) ** 2))
    z = []
    for _ in range(100):
        y = signal + rng.normal(scale=0.3, size=t.shape) + rng.normal(scale=0.2, size=(200, 1))
        fit = SparseMFPCA(formula="arm").fit(Curves.from_arrays(t, y, covariates={"arm": arm}))
        bands = fit.effect_bands()
        truth = np.exp(-(((bands.times - 0.6) / 0.2) ** 2))
        z.append((bands.estimate[0, :, 0] - truth) / bands.standard_error[0, :, 0])
    assert np.mean(np.square(z)) == pytest.approx(1, abs=0.15)  # 2.5 standard errors


def test_bands_hold_where_one_arm_has_left_the_study():
    covered, widths = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        left = np.arange(100) % 4 == 0
        t = np.sort(rng.random((100, 6))) * np.where(left, 0.5, 1)[:, None]
        scores = rng.normal(size=(100, 3)) * [1, 0.6, 0.3]
        y = np.einsum("itk,ik->it", np.cos(np.pi * np.arange(3) * t[..., None]), scores)
        y += left[:, None] * t + rng.normal(scale=0.3, size=t.shape)
        curves = Curves.from_arrays(t, y, covariates={"left": left * 1.0})
        bands = SparseMFPCA(formula="left").fit(curves).effect_bands()
        covered.append(bands.lower[0, -1, 0] < bands.times[-1] < bands.upper[0, -1, 0])
        widths.append(bands.standard_error[0, 10, 0])
    assert np.mean(covered) >= 0.9

    # While both arms are observed, the error is about that of a difference between two means.
    assert np.mean(widths) == pytest.approx(np.sqrt(1.25 * (1 / 25 + 1 / 75)), rel=0.15)


@pytest.mark.parametrize("levels", [1, 2])
def test_the_curve_and_the_test_both_follow_the_changes_within_subjects(levels):
    """Subjects with a higher dose have higher curves, but a change of dose lowers them."""
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(30), rng.integers(1, 5, 30))
    usual, change = rng.normal(size=30)[subject], rng.normal(0, 0.5, len(subject))
    t = np.sort(rng.random((len(subject), 8)))
    y = (usual - 0.4 * change + rng.normal(0, 0.2, 30)[subject])[:, None]
    y = y + rng.normal(0, 0.2, t.shape)
    curves = Curves.from_arrays(t, y, groups=subject, covariates={"dose": usual + change})
    test = SparseMFPCA(formula="dose", levels=levels).fit(curves).test(n_permutations=199)
    assert test.p < 0.01
    assert test.table["statistic"].max() < 0
    assert test.bands.estimate.mean() == pytest.approx(-0.4, abs=0.1)
    assert (test.bands.lower < -0.4).all()
    assert (test.bands.upper > -0.4).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(4))
def test_curves_of_mere_noise_get_no_narrower_bands_than_a_plain_average(seed):
    rng = np.random.default_rng(seed)
    t, covariates = np.sort(rng.random((30, 5))), {"arm": np.arange(30) % 2}
    curves = Curves.from_arrays(t, rng.normal(size=t.shape), covariates=covariates)
    fit, plain = SparseMFPCA(formula="arm").fit(curves), 1 / np.sqrt(t.size)
    assert 1 < fit.mean_bands().standard_error.mean() / plain < 2.5
    assert 1 < fit.effect_bands("arm").standard_error.mean() / (2 * plain) < 2.5
