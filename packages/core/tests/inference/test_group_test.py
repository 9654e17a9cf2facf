import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from neurobasis.core import load
from neurobasis.core.images import mni152_space
from neurobasis.core.inference import formula_columns, group_test
from neurobasis.core.tables import read_table


def people(n=18, seed=0):
    rng = np.random.default_rng(seed)
    arm = np.resize(["control", "drug"], n)
    age = 40 + 8 * (arm == "drug") + 5 * rng.standard_normal(n)
    return pd.DataFrame({"arm": arm, "age": age, "site": np.resize(list("aabbcc"), n)})


def visits(n=10):
    return pd.DataFrame(
        {
            "subject": np.repeat(np.arange(n), 2),
            "session": np.tile(["first", "second"], n),
            "arm": np.repeat(np.where(np.arange(n) < 0.4 * n, "control", "drug"), 2),
        }
    )


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


def least_squares_t(design, values):
    """The coefficient and t of the first column."""
    coefficients, squares = np.linalg.lstsq(design, values)[:2]
    variance = squares / (len(design) - design.shape[1]) * np.linalg.inv(design.T @ design)[0, 0]
    return coefficients[0], coefficients[0] / np.sqrt(variance)


@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_few_subjects_get_the_exact_sign_flip_test(alternative):
    values = noise(8, 1500) + 0.3
    test = group_test(values, alternative=alternative)
    orient = {"two-sided": np.abs, "greater": np.positive, "less": np.negative}[alternative]
    signs = np.array(list(itertools.product([1, -1], repeat=8)))
    null = orient(stats.ttest_1samp(signs[:, :, None] * values, 0, axis=1).statistic)
    assert list(test.table) == ["estimate", "t", "p", "p_corrected", "q"]
    assert_allclose(test.table["estimate"], values.mean(axis=0))
    assert_allclose(orient(test.table["t"]), null[0])
    exact = np.mean(null >= null[0], axis=0)
    assert np.mean(test.table["p"] == exact) > 0.99  # The rest have a near tie.
    assert_allclose(test.table["p"], exact, atol=2.01 / 256)
    corrected = np.mean(null.max(axis=1)[:, None] >= null[0], axis=0)
    assert_allclose(test.table["p_corrected"], corrected, atol=2.01 / 256)
    assert_allclose(test.table["q"], stats.false_discovery_control(test.table["p"]))
    assert_allclose(np.sort(test.null_maxima), np.sort(null[1:].max(axis=1)), rtol=1e-4)


@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_it_equals_freedman_and_lane_done_slowly(alternative):
    table = people()
    values = noise(18, 6) + 0.2 * table[["age"]].to_numpy()
    test = group_test(values, table, "arm + age", "arm", None, 100, 3, alternative=alternative)

    design = np.column_stack([table["arm"] == "drug", np.ones(18), table["age"]])
    estimate, t = least_squares_t(design, values)
    fitted = design[:, 1:] @ np.linalg.lstsq(design[:, 1:], values)[0]
    orders = np.random.default_rng(3).permuted(np.tile(np.arange(18), (100, 1)), axis=1)
    permuted = [fitted + (values - fitted)[np.argsort(order)] for order in orders]
    orient = {"two-sided": np.abs, "greater": np.positive, "less": np.negative}[alternative]
    null = orient([least_squares_t(design, each)[1] for each in permuted])
    assert_allclose(test.table[["estimate", "t"]].T, [estimate, t])
    assert_allclose(test.table["p"], (1 + np.sum(null >= orient(t), axis=0)) / 101)
    reached = null.max(axis=1)[:, None] >= orient(t)
    assert_allclose(test.table["p_corrected"], (1 + reached.sum(axis=0)) / 101)
    assert (test.effects, test.df) == (("arm: drug minus control",), 15)


def test_a_factor_of_three_levels_gets_an_f_test():
    table, values = people(), noise(18, 4)
    test = group_test(values, table, "site")
    expected = stats.f_oneway(*(values[table["site"] == site] for site in "abc"))
    assert_allclose(test.table["F"], expected.statistic)
    assert_allclose(test.table["p"], expected.pvalue, atol=0.05)
    means = pd.DataFrame(values).groupby(table["site"]).mean()
    assert_allclose(test.table["site: c minus a"], means.loc["c"] - means.loc["a"])


def test_a_number_is_a_covariate_in_any_units_and_the_mean_is_taken_at_its_average():
    table, values = people(), noise(18, 3)
    slope = group_test(values, table, "age").table
    assert_allclose(slope["estimate"], np.polyfit(table["age"], values, 1)[0])
    rescaled = group_test(values * 1e-20, table.assign(age=table["age"] * 1e15), "age").table
    assert_allclose(rescaled[["t", "p"]], slope[["t", "p"]])
    assert_allclose(group_test(values, table, "age", "1").table["estimate"], values.mean(axis=0))


def test_repeated_measures_give_the_classical_statistics():
    table = visits()
    values = noise(20, 5) + np.repeat(10 * noise(10, 5, seed=2), 2, axis=0)
    first, second = values[::2], values[1::2]
    drug = (table["arm"] == "drug")[::2]

    def t(formula, term):
        return group_test(values, table, formula, term, "subject").table["t"]

    assert_allclose(t("session", None), stats.ttest_rel(second, first).statistic)
    assert_allclose(t("1", "1"), stats.ttest_1samp(first + second, 0).statistic)
    for term, score in [("arm", first + second), ("session:arm", second - first)]:
        assert_allclose(t("arm * session", term), stats.ttest_ind(score[drug], score[~drug])[0])


def test_repeating_a_subjects_rows_adds_no_evidence():
    table, values = visits(), noise(20, 5)
    rows = np.random.default_rng(0).permutation(np.r_[0:20, 0:20, 0:8])
    for formula in ("session", "arm"):
        once = group_test(values, table, formula, within="subject").table
        repeated = group_test(values[rows], table.iloc[rows], formula, within="subject").table
        assert_allclose(repeated, once)


@pytest.mark.parametrize("case", ["covariate", "heavy tails", "pairs"])
def test_the_family_wise_error_is_5_percent(case):
    rng = np.random.default_rng(0)
    errors = 0
    for study in range(200):
        if case == "pairs":
            table, model = visits(12), ("session", None, "subject")
            values = rng.normal(size=(24, 30)) + np.repeat(rng.normal(0, 3, (12, 30)), 2, axis=0)
        else:
            table, model = people(24, study), ("arm + age", "arm", None)
            values = rng.standard_t(2 if case == "heavy tails" else 1000, (24, 30))
            values += table[["age"]].to_numpy()
        errors += group_test(values, table, *model, 99, rng).table["p_corrected"].min() <= 0.05
    low, high = stats.binom.interval(0.99, 200, 0.05)
    assert low <= errors <= high


def test_a_missing_or_constant_measure_gets_nan_and_leaves_the_others_alone():
    table, values = people(), noise(18, 4)
    values[3, 0], values[:, 1] = np.nan, 7.3
    test = group_test(values, table, "arm")
    assert test.table["p"].isna().tolist() == [True, True, False, False]
    assert_allclose(test.table[2:], group_test(values[:, 2:], table, "arm").table)
    assert group_test(values[:, :2], table, "arm").table["p"].isna().all()


def test_rows_are_matched_by_label_and_measures_keep_their_names():
    table = people().set_index(pd.Index([f"sub-{i}" for i in range(18)]))
    values = pd.DataFrame(noise(18, 2), index=table.index, columns=["left", "right"])
    test = group_test(values, table[::-1], "arm")
    pd.testing.assert_frame_equal(test.table, group_test(values, table, "arm").table)
    assert list(test.table.index) == ["left", "right"]
    with pytest.raises(ValueError, match="different labels"):
        group_test(values, table.rename(index={"sub-3": "sub-99"}), "arm")


def test_rows_are_never_paired_wrongly_in_silence():
    names = [f"scan-{i}" for i in range(20)]
    table, values = visits().assign(scan=names), pd.DataFrame(noise(20, 2), index=names)
    expected = group_test(values.to_numpy(), table, "session", within="subject").table["t"]
    shuffled = table.sample(frac=1, random_state=0)
    for other in (shuffled.set_index("scan"), shuffled.reset_index(drop=True)):
        found = group_test(values, other, "session", within=other["subject"])
        assert_allclose(found.table["t"], expected)
    with pytest.raises(ValueError, match="another order"):
        group_test(values.reset_index(drop=True), shuffled, "arm")


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (["a", "A ", "b"], "only in case"),
        (["drug", "drug.", "b"], "a full stop"),
        (["31", "n/a", "45"], "as text"),
    ],
)
def test_a_mistyped_factor_is_refused(levels, message):
    with pytest.raises(ValueError, match=message):
        group_test(noise(18, 2), pd.DataFrame({"x": levels * 6}), "x")


def test_a_covariate_never_becomes_a_factor_through_its_spelling(tmp_path):
    values, ages = noise(18, 2), [20.5, 31.25, 42.0, 53.5, 64.75, 28.0] * 3
    expected = group_test(values, {"age": ages}, "age").table
    path = tmp_path / "participants.tsv"
    path.write_text("AGE\tsex\n" + "".join(f"{age}\tf\n" for age in ages).replace(".", ","))
    found = group_test(values, read_table(path, bids=True), "age").table
    pd.testing.assert_frame_equal(found, expected)
    path.write_text("id\tage\nleft out\tunknown\n" + "".join(f"a\t{age}\n" for age in ages))
    pd.testing.assert_frame_equal(group_test(values, read_table(path)[1:], "age").table, expected)
    assert len(group_test(values, read_table(path, text=["age"])[1:], "age").effects) == 5
    for spelled in (["unknown"] * 2 + ages[2:], ["?"] + [1, 2] * 8 + [1]):
        with pytest.raises(ValueError, match=r"column 'age', row 0: .* is not a number"):
            group_test(values, {"age": list(map(str, spelled))}, "age")


def test_numbered_levels_beside_a_word_are_a_factor():
    table = pd.DataFrame({"dose": ["10", "20", "placebo"] * 6})
    assert len(group_test(noise(18, 2), table, "dose").effects) == 2
    columns = formula_columns(table, "dose", new=table[:3])["dose"]
    assert columns.to_numpy().tolist() == [[0, 0], [1, 0], [0, 1]]


def test_the_mean_is_tested_beside_a_table_only_if_asked_for_or_nothing_is_ignored():
    values, pairs = noise(18, 2), np.arange(18) // 2
    mean = group_test(values).table
    pd.testing.assert_frame_equal(group_test(values, people(), term="1").table, mean)
    names = pd.DataFrame({"participant_id": [f"sub-{i}" for i in range(18)]})
    pd.testing.assert_frame_equal(group_test(values, names).table, mean)

    expected = group_test(values, within=pairs).table
    table = pd.DataFrame({"subject": pairs, "name": [f"sub-{i}" for i in pairs]})
    for within in ("subject", table["subject"]):
        pd.testing.assert_frame_equal(group_test(values, table, within=within).table, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "arm + age"}, "term must name one term"),
        ({"formula": "arm", "term": "age"}, "term must name one term"),
        ({"formula": "sex"}, "names 'sex'"),
        ({"formula": "y ~ arm"}, "predictors alone"),
        ({"formula": "arm +"}, "cannot be read"),
        ({"formula": "weight"}, r"'weight' has 1 missing values \(rows 2\)"),
        ({"formula": "age + I(2 * age)", "term": "age"}, "cannot be tested"),
        ({"formula": "C(age)"}, "too few"),
        ({"formula": "site", "alternative": "less"}, "no direction"),
        ({"within": "person"}, "not a column"),
        ({}, "'arm', .*but the formula uses none"),
        ({"within": np.arange(18) // 2}, "the formula uses none"),
    ],
)
def test_what_cannot_be_tested_is_refused(arguments, message):
    table = people().assign(weight=np.where(np.arange(18) == 2, np.nan, 70))
    with pytest.raises(ValueError, match=message):
        group_test(noise(18, 2), table, **arguments)


def test_the_result_has_a_threshold_a_report_and_a_file(tmp_path):
    values = noise(20, 300) + np.linspace(0, 2, 300)
    test = group_test(values, n_permutations=999)
    assert_array_equal(test.table["t"].abs() > test.threshold(), test.table["p_corrected"] <= 0.05)
    test.report(tmp_path / "test.html")
    assert "999 sign flips" in (tmp_path / "test.html").read_text(encoding="utf-8")
    test.save(tmp_path / "test.zip")
    pd.testing.assert_frame_equal(load(tmp_path / "test.zip").table, test.table)


@pytest.mark.parametrize(
    ("formula", "alternative"), [("arm + age", "two-sided"), ("arm * age", "less")]
)
def test_rotations_give_student_s_p_for_four_against_four(formula, alternative):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"arm": ["a", "b"] * 4, "age": rng.normal(size=8)})
    values = rng.normal(size=(8, 6)) - np.outer(people["arm"] == "b", np.arange(6))
    test = group_test(values, people, formula, "arm", alternative=alternative, rotate=True)
    below = stats.t.cdf(test.table["t"], test.df)
    expected = below if alternative == "less" else 2 * np.minimum(below, 1 - below)
    np.testing.assert_allclose(test.table["p"], expected, atol=0.015)
    assert test.table["p"].min() < 0.01
    assert test.summary()["Draws"] == "9,999 rotations"


@pytest.mark.parametrize(("height", "said"), [(8, "Where the corrected"), (0, "Nothing has")])
def test_the_report_of_voxels_names_the_place_of_the_effect(tmp_path, height, said):
    brain = mni152_space(8)
    values = noise(16, brain.n_voxels)
    values[:, 1000] += height
    group_test(values, n_permutations=199).report(tmp_path / "map.md", brain)
    text = (tmp_path / "map.md").read_text(encoding="utf-8")
    place = " | ".join(f"{mm:g}" for mm in brain.coords[1000])
    assert (place in text) == bool(height)
    assert said in text


@pytest.mark.parametrize(("formula", "n_patients"), [("patient", 8), ("patient + age", 6)])
def test_patients_who_only_vary_more_give_no_findings(formula, n_patients):
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"patient": np.arange(32) < n_patients, "age": rng.normal(size=32)})
    spread = np.where(table[["patient"]], 1.5, 1)
    tests = [
        group_test(spread * rng.normal(size=(32, 200)), table, formula, "patient", None, 99, rng)
        for _ in range(200)
    ]
    # Permutations find something in over a third of these studies.
    assert np.mean([test.table["p_corrected"].min() <= 0.05 for test in tests]) < 0.09
    assert not any(test.permuted for test in tests)


def test_two_noisy_patients_give_no_findings():
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"patient": np.arange(10) < 2})
    spread = np.where(table, 2, 1)
    tests = [
        group_test(spread * rng.normal(size=(10, 100)), table, "patient", None, None, 99, rng)
        for _ in range(300)
    ]
    # Flipping the residuals of an unweighted fit finds something in 14% of these studies.
    assert np.mean([test.table["p_corrected"].min() <= 0.05 for test in tests]) < 0.085


def test_too_few_subjects_for_sign_flips_are_rotated():
    values = noise(4, 1) + np.c_[[0, 0, 30, 30]]
    test = group_test(values, pd.DataFrame({"arm": list("aabb")}), "arm", rotate=True)
    assert test.table["p"][0] < 0.01


def test_the_rounding_of_a_perfect_fit_is_no_unequal_spread():
    table = pd.DataFrame({"patient": np.arange(14) < 6})
    assert group_test(table * [1.0], table, "patient", n_permutations=99).permuted
