import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

from neurobasis.synthstudy import performance, replicates_needed
from neurobasis.synthstudy._math.intervals import resampled_quantiles, sorted_quantile

# The README of rsimsum (Gasparini, 2018): value and error for CC, MI_LOGT and MI_T.
PUBLISHED = {
    "bias": [0.0168, 0.0048, 0.0009, 0.0042, -0.0012, 0.0043],
    "relative_bias": [0.0335, 0.0096, 0.0018, 0.0083, -0.0024, 0.0085],
    "empirical_se": [0.1511, 0.0034, 0.1320, 0.0030, 0.1344, 0.0030],
    "precision_gain": [0.0, 0.0, 31.0463, 3.9375, 26.3682, 3.8424],
    "mse": [0.0231, 0.0011, 0.0174, 0.0009, 0.0181, 0.0009],
    "model_se": [0.1471, 0.0005, 0.1349, 0.0006, 0.1338, 0.0006],
    "model_se_error": [-2.6594, 2.2055, 2.2233, 2.3323, -0.4412, 2.2695],
    "coverage": [0.9430, 0.0073, 0.9490, 0.0070, 0.9430, 0.0073],
    "bias_eliminated_coverage": [0.9400, 0.0075, 0.9490, 0.0070, 0.9430, 0.0073],
    "rejection": [0.9460, 0.0071, 0.9690, 0.0055, 0.9630, 0.0060],
}
STATA = {
    "bias": [
        0.0167661607,
        0.00477867573,
        0.000923098647,
        0.0041744099,
        -0.00119083503,
        0.00425097672,
    ],
    "empirical_se": [
        0.151114994,
        0.00338072469,
        0.132006437,
        0.00295323064,
        0.134427687,
        0.00300739845,
    ],
    "mse": [0.0230940096, 0.0011338389, 0.0174091253, 0.000881280517, 0.01805415, 0.000911224924],
    "model_se": [
        0.147096265,
        0.000527409953,
        0.134941284,
        0.00060460408,
        0.13383456,
        0.00058563624,
    ],
    "coverage": [0.943, 0.00733150542, 0.949, 0.00695693791, 0.943, 0.00733150542],
}


def test_every_published_digit_of_misim():
    if "NEUROBASIS_TEST_DATA" not in os.environ:
        pytest.skip("needs NEUROBASIS_TEST_DATA")
    path = Path(os.environ["NEUROBASIS_TEST_DATA"], "synthstudy", "misim.csv")
    summary = performance(path, "b", "se", 0.5, replicate="dataset", reference="CC")
    assert list(summary)[:5] == ["method", "measure", "value", "mcse", "n"]
    found = summary.set_index(["measure", "method"]).sort_index()[["value", "mcse"]]
    for measure, expected in PUBLISHED.items():
        assert found.loc[measure].to_numpy().ravel().round(4).tolist() == expected
    for measure, expected in STATA.items():
        assert_allclose(found.loc[measure].to_numpy().ravel(), expected, rtol=1e-6)


def studies(n_studies=1, n=60, noise="standard_normal"):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(n_studies), range(n)], names=["study", "replicate"])
    first, second = getattr(rng, noise)(size=(2, len(index)))
    estimates = {"ref": 2.3 + first, "new": 2.3 + 0.6 * first + 0.5 * second}
    tables = [
        index.to_frame(index=False).assign(method=name, b=b, se=rng.uniform(0.5, 0.9, len(b)))
        for name, b in estimates.items()
    ]
    return pd.concat(tables, ignore_index=True)


def of(table, method="new", **settings):
    summary = performance(table, **{"estimate": "b", "se": "se", "truth": 2.0} | settings)
    return summary[summary["method"] == method].set_index("measure")


@pytest.mark.parametrize(
    ("mcse", "noise"),
    [("formula", "standard_normal"), ("jackknife", "laplace"), ("auto", "laplace")],
)
def test_every_error_matches_the_spread_over_repeated_studies(mcse, noise):
    table = studies(400, 300, noise)
    table.loc[np.random.default_rng(1).random(len(table)) < 0.1, "b"] = np.nan
    rows = of(table, by="study", reference="ref", quantiles=[0.9], losses="se", mcse=mcse)
    groups = rows.groupby("measure")
    ratio = groups["mcse"].agg(lambda e: np.sqrt(np.mean(e**2))) / groups["value"].std()
    assert len(ratio) == 17
    # The spread over 400 studies is itself uncertain by 3.5%.
    assert ratio[~ratio.between(0.88, 1.14)].to_dict() == {}


@pytest.mark.parametrize(
    ("noise", "rule"), [("standard_normal", "formula"), ("laplace", "jackknife")]
)
def test_the_default_error_of_a_spread_suits_the_tails(noise, rule):
    table, names = (
        studies(n=1000, noise=noise),
        ["empirical_se", "precision_gain", "model_se_error"],
    )
    expected = of(table, reference="ref", mcse=rule).loc[names]
    assert_frame_equal(of(table, reference="ref").loc[names], expected)


def test_a_users_statistic_gets_a_bootstrap_error():
    rows = of(studies(n=300), statistics={"average": np.mean})
    assert rows.loc["average", "value"] == pytest.approx(rows.loc["mean", "value"])
    assert rows.loc["average", "mcse"] == pytest.approx(rows.loc["mean", "mcse"], rel=0.06)


@pytest.mark.parametrize(("n", "q"), [(2, 0.5), (7, 0.5), (10, 0.5), (30, 0.97)])
def test_the_quantile_shortcut_has_the_bootstraps_distribution(n, q):
    rng = np.random.default_rng(0)
    x = np.sort(rng.normal(size=n))
    slow = np.quantile(rng.choice(x, (4000, n)), q, axis=1)
    assert stats.ks_2samp(resampled_quantiles(x, q, rng).round(9), slow.round(9)).pvalue > 0.01


def test_the_jackknife_equals_leaving_out_each_row():
    table = studies(n=12)
    names = ["empirical_se", "rmse", "precision_gain", "model_se_error"]
    left_out = [
        of(table[table["replicate"] != r], reference="ref").loc[names, "value"] for r in range(12)
    ]
    found = of(table, reference="ref", mcse="jackknife").loc[names, "mcse"]
    assert_allclose(found, np.sqrt(11 * np.var(left_out, axis=0)))


def test_rows_are_paired_by_replicate_and_never_by_order():
    table = studies().drop(index=[3, 70])
    rows = of(table, reference="ref")
    assert_frame_equal(
        of(table.sample(frac=1, random_state=0), reference="ref").reset_index(), rows.reset_index()
    )
    wide = table.pivot(index="replicate", columns="method", values="b").dropna()
    gain = 100 * (wide["ref"].var() / wide["new"].var() - 1)
    assert rows.loc["precision_gain", ["value", "n"]].tolist() == [pytest.approx(gain), 58]
    assert "1 replicates have no row" in rows.loc["failure_rate", "note"]
    assert of(table, cases="common").loc["bias", "n"] == 58


def test_a_missing_standard_error_costs_only_the_measures_that_need_it():
    table = studies()
    whole = of(table)
    table.loc[100, "se"] = np.nan
    rows = of(table)
    assert_frame_equal(rows.loc[["bias", "relative_bias"]], whole.loc[["bias", "relative_bias"]])
    needing = ["model_se", "model_se_error", "coverage", "bias_eliminated_coverage"]
    assert_frame_equal(rows.loc[needing], of(table.drop(index=100)).loc[needing])
    assert rows.loc["coverage", "n"] == 59


def test_limits_alone_give_coverage_and_the_rest_says_why():
    table = studies()
    half = stats.t.ppf(0.975, 4) * table["se"]
    table = table.assign(low=table["b"] - half, high=table["b"] + half)
    rows = of(table, se=None, lower="low", upper="high")
    names = ["coverage", "rejection", "interval_width"]
    assert_allclose(rows.loc[names, "value"], of(table, df=4).loc[names, "value"])
    assert rows.loc["model_se", "note"] == "needs se"
    assert of(table, truth=None).loc["coverage", "note"] == "needs truth"
    assert of(table, truth=0).loc["relative_bias", "note"] == "the truth is 0"
    one_sided = of(table.assign(high=np.inf), lower="low", upper="high")
    assert one_sided.loc["coverage", "value"] == np.mean(table["low"][60:] <= 2)


def test_p_values_give_the_rejection_rate():
    table = studies().assign(p=np.tile([0.01, 0.05, 0.2, np.nan], 30))
    assert of(table, p_value="p").loc["rejection", ["value", "n"]].tolist() == [2 / 3, 45]


def test_the_truth_may_be_a_factor_and_a_factor_may_be_named_n():
    table = studies(2).assign(n=lambda t: 10 * t["study"], b=lambda t: t["b"] + t["n"])
    bias = of(table, truth="n", by="n").loc["bias"]
    assert bias[["by_n", "n"]].to_numpy().tolist() == [[0, 60], [10, 60]]
    assert_allclose(bias["value"], of(studies(2), truth=0, by="study").loc["bias", "value"])


def test_a_truth_that_varies_does_not_count_as_spread():
    table = studies().assign(u=lambda t: 2.0 + t["replicate"], b=lambda t: t["b"] + t["replicate"])
    names = ["bias", "empirical_se", "model_se_error", "bias_eliminated_coverage", "precision_gain"]
    found, plain = of(table, truth="u", reference="ref"), of(studies(), reference="ref")
    assert_allclose(found.loc[names, "value"], plain.loc[names, "value"])


@pytest.mark.parametrize("mcse", ["formula", "jackknife"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.assign(b=0.1, se=0.0),
        lambda t: t.assign(b=2.0),
        lambda t: t[t["replicate"] == 0],
        lambda t: t[t["replicate"] < 2],
        lambda t: t.assign(b=np.inf),
        lambda t: t.assign(se=np.nan),
    ],
)
def test_degenerate_tables_give_flagged_results(change, mcse):
    rows = of(change(studies()), reference="ref", mcse=mcse)
    doubtful = rows["value"].isna() | ~(rows["mcse"] > 0)
    assert doubtful.sum() > 1
    assert (rows.loc[doubtful, "note"] != "").all()


def test_replicates_needed():
    assert replicates_needed(0.005, share=0.95) == 1900
    assert replicates_needed(0.01, sd=0.5) == 2500
    assert replicates_needed(0.01, empirical_se=0.2) == 201
    rows = of(studies(), target_mcse={"bias": 0.01})
    assert rows.loc["bias", "n_needed"] == replicates_needed(0.01, sd=rows["value"]["empirical_se"])
    assert rows.loc["coverage", "n_needed"] == replicates_needed(
        0.005, share=rows["value"]["coverage"]
    )


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (studies(2), {}, "occurs twice"),
        (studies(), {"reference": "other"}, "reference must be one of"),
        (studies(), {"reference": "ref", "replicate": None}, "pair rows"),
        (studies(), {"estimate": "beta"}, "no column 'beta'"),
        (studies(), {"lower": "b"}, "both lower and upper"),
        (studies().assign(se=-1.0), {}, "negative"),
        (studies()[:0], {}, "no rows"),
    ],
)
def test_bad_tables(table, settings, message):
    with pytest.raises(ValueError, match=message):
        of(table, **settings)


def test_infinite_losses_and_errors_are_not_left_out():
    table = pd.DataFrame({"estimate": [1.0, 2, 3, 4], "se": [1, np.inf, 1, 1]})
    found = performance(table, se="se", method=None, replicate=None, losses="se")
    rows = found.set_index("measure").loc[["se", "model_se", "model_se_error", "interval_width"]]
    assert rows[["value", "n"]].to_numpy().tolist() == [[np.inf, 4]] * 4


def test_limits_and_p_values_of_failures_do_not_count_except_in_a_pure_test():
    table = pd.DataFrame({"method": [*"aaabbb"], "estimate": [1, 2, *[np.nan] * 4]})
    table = table.assign(lo=0.0, hi=[5, 5, 0.1] * 2, p=[0.5, 0.5, 0] * 2)
    found = performance(table, truth=1, replicate=None, lower="lo", upper="hi", p_value="p")
    rows = found.query("measure in ('coverage', 'rejection')")
    assert rows[["value", "n"]].to_numpy().tolist() == [[1, 2], [0, 2], [2 / 3, 3], [1 / 3, 3]]


@pytest.mark.parametrize("n", [2, 7, 400])
def test_quantiles_of_sorted_values_are_numpys(n):
    ordered = np.sort(np.random.default_rng(n).standard_cauchy((3, n)))
    for q in (0.001, 0.025, 0.5, 0.9, 1 - 1e-17):
        expected = np.quantile(ordered, q, axis=1)
        np.testing.assert_allclose(sorted_quantile(ordered, q), expected, rtol=1e-12)
        np.testing.assert_allclose(sorted_quantile(ordered[0], q), expected[0], rtol=1e-12)


def test_a_cell_is_summarised_alike_alone_and_among_others():
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"cell": rng.integers(0, 12, 200), "b": rng.normal(size=200), "se": 0.8})
    settings = {"method": None, "replicate": None, "by": "cell", "quantiles": [0.3]}
    whole = performance(table, "b", "se", 0.0, **settings)
    for cell, rows in table.groupby("cell"):
        performance(rows, "b", "se", 0.0, level=0.5, random_state=1, **settings)
        alone = performance(rows, "b", "se", 0.0, **settings)
        pd.testing.assert_frame_equal(alone, whole[whole["cell"] == cell].reset_index(drop=True))
