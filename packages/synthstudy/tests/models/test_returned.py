"""Outputs as people return them, and what methods are given."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from toy_study import assert_same, generate, mean

from neurobasis.core import load
from neurobasis.synthstudy import Study, batched, read_store

TRUTH = pd.Series({"slope": 0.2, "intercept": 1.0})


def terms(rng):
    return pd.Series(rng.normal([1.0, 0.2], 0.01), ["intercept", "slope"])


def values(summary, measure, by="method"):
    return summary[summary["measure"] == measure].set_index(by)["value"]


def report_of(results, tmp_path):
    results.report(tmp_path / "report.md")
    return (tmp_path / "report.md").read_text(encoding="utf-8").replace("\\", "")


def test_series_are_matched_by_label_through_a_store_and_an_archive(tmp_path):
    methods = {
        "plain": lambda b: {"b": b, "se": pd.Series({"slope": 0.5, "intercept": 0.1})},
        "shuffled": lambda b, rng: {"b": b.iloc[rng.permutation(2)]},
        "dict": lambda b: {"b": b.to_dict()},
        "array": lambda b: {"b": b.to_numpy()[::-1]},
    }
    Study(terms, methods, truth={"b": TRUTH}).run(20, 0, store=tmp_path / "run")
    read_store(tmp_path / "run").save(tmp_path / "results.zip")
    results = load(tmp_path / "results.zip")
    summary = results.performance()
    assert_allclose(values(summary, "bias"), 0, atol=0.01)
    assert_allclose(values(summary, "mean", "element")["slope"], [0.2] * 4, atol=0.01)
    assert values(summary, "model_se", ["method", "element"])["plain", "slope"] == 0.5
    assert results.labels("b", "plain") == [["intercept", "slope"]]
    assert_array_equal(results.array("true_b", "plain")[0], [1.0, 0.2])
    assert_allclose(results.compare("b", "plain", loss="squared_error")["difference"], 0)


def test_a_store_refuses_a_truth_with_other_labels(tmp_path):
    methods = {"m": lambda b: {"b": b}}
    Study(terms, methods, truth={"b": TRUTH}).run(2, 0, store=tmp_path)
    with pytest.raises(ValueError, match="another plan"):
        Study(terms, methods, truth={"b": TRUTH.set_axis(TRUTH.index[::-1])}).run(4, store=tmp_path)


def test_a_label_may_first_occur_late():
    def selected(b, replicate):
        return {"b": b if replicate > 30 else b[["slope"]]}

    summary = Study(terms, {"m": selected}, truth={"b": TRUTH}).run(40, 0).performance()
    bias = summary[summary["measure"] == "bias"].set_index("element")
    assert bias["n"].to_dict() == {"slope": 40, "intercept": 9}
    assert_allclose(bias["value"], 0, atol=0.02)


def test_a_series_without_a_label_in_common_or_an_order_of_its_own():
    counted = {"m": lambda b: {"b": pd.Series(b.to_numpy()[::-1])}}
    summary = Study(terms, counted, truth={"b": TRUTH}).run(5, 0).performance()
    assert_allclose(values(summary, "bias"), 0, atol=0.02)
    two_orders = {"a": lambda b: {"b": b}, "z": lambda b: {"b": b[::-1]}}
    with pytest.raises(ValueError, match="truth of 'b' has no labels"):
        Study(terms, two_orders, truth={"b": [1.0, 0.2]}).run(5, 0).performance()


def test_data_frames_keep_their_labels():
    def tidy(b):
        return pd.DataFrame({"term": b.index, "estimate": b.to_numpy(), "std.error": 0.01})

    study = Study(terms, {"m": tidy}, truth={"estimate": TRUTH})
    coverage = values(study.run(40, 0).performance(), "coverage", "element")
    assert coverage.index.tolist() == ["intercept", "slope"]
    assert (coverage > 0.8).all()
    assert study.replay(0, random_state=0).outputs["m"]["std.error"]["slope"] == 0.01

    grid = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], ["a", "b"], ["x", "y"])
    study = Study(terms, {"m": lambda _: {"g": grid}}, truth={"g": grid.iloc[::-1, ::-1]})
    bias = values(study.run(3, 0).performance(), "bias", "element")
    assert bias.to_dict() == {"a, x": 0, "a, y": 0, "b, x": 0, "b, y": 0}


def test_text_is_kept_and_a_boolean_is_a_rate(tmp_path):
    def fit(x):
        return mean(x) | {"status": "up" if x[0] > 0 else "down", "positive": x[0] > 0}

    def many(x):
        return {"b": x.mean(1), "status": np.where(x[:, 0] > 0, "up", "down")}

    study = Study(generate, {"m": fit, "many": batched(many)}, {"n": 5}, truth={"b": 0})
    results = study.run(40, 0, store=tmp_path / "run")
    assert_same(results, study.run(40, 0))
    own, other = (results.table.query("method == @name") for name in ("m", "many"))
    assert own["fit_status"].tolist() == other["fit_status"].tolist()
    assert (own["fit_status"] == "up").tolist() == (own["positive"] == 1).tolist()
    rate = results.performance("positive").query("measure == 'mean'").iloc[0]
    assert (rate["value"], rate["rule"]) == (own["positive"].mean(), "wilson")
    text = report_of(results, tmp_path)
    assert "Results: positive" in text
    assert re.search(rf"\| m +\| up +\| +{own['positive'].sum():.0f} ", text)


@pytest.mark.parametrize("words", [(True, False), ("converged", "not converged")])
def test_rows_that_did_not_converge_are_counted_and_left_out(words, tmp_path):
    def fit(x, replicate):
        stuck = replicate % 4 == 0
        return {"b": 100.0 if stuck else x.mean(), "converged": words[stuck]}

    methods = {"fit": fit, "mean": mean}
    results = Study(generate, methods, {"n": 50}, truth={"b": 0}, comparator="mean").run(40, 0)
    summary = results.performance().query("method == 'fit'").set_index("measure")
    assert summary.loc[["failure_rate", "nonconvergence_rate"], "value"].tolist() == [0, 0.25]
    assert (summary.loc["bias", "n"], abs(summary.loc["bias", "value"]) < 0.1) == (30, True)
    assert values(results.performance(converged=None), "bias")["fit"] == pytest.approx(25, abs=0.1)
    assert results.compare("b", loss="squared_error")[["difference", "n"]].sum().tolist() == [0, 30]
    text = report_of(results, tmp_path)
    assert "10 estimates come from fits that did not converge" in text
    assert "25.0 (6.9)" in text


def test_each_method_is_judged_by_the_intervals_that_it_has(tmp_path):
    def own(x):
        limits = stats.ttest_1samp(x, 0).confidence_interval()
        return mean(x) | {"ci_lower": limits.low, "ci_upper": limits.high}

    methods = {"own": own, "t": lambda x: mean(x) | {"df": 2}, "normal": mean}
    results = Study(generate, methods, {"n": 3}, truth={"b": 0}).run(150, 0)
    coverage = values(results.performance(), "coverage")
    assert coverage["own"] == coverage["t"] > 0.9 > coverage["normal"] > 0.7
    text = report_of(results, tmp_path)
    for said in (
        "its own, ci_lower to ci_upper",
        "t, with degrees of freedom df",
        "normal, from the standard error",
    ):
        assert said in text


@pytest.mark.parametrize("names", [["p_value"], ["reject"], ["p_value", "reject"]])
def test_tests_alone_give_rejection_rates(names, tmp_path):
    every = {
        "p_value": lambda x, replicate: {"p_value": 0.01 if replicate < 3 else 0.5},
        "reject": lambda x, replicate: {"reject": replicate < 3},
    }
    results = Study(generate, {name: every[name] for name in names}, {"n": 2}).run(10, 0)
    summary = results.performance()
    assert values(summary, "rejection").tolist() == [0.3] * len(names)
    assert not values(summary, "failure_rate").any()
    assert re.search(r"Rejection rate +\| +0.30 \(0.14\)", report_of(results, tmp_path))


def test_a_parameter_named_after_a_factor_gets_its_level():
    def ridge(x, alpha=0.1):
        return {"used": alpha, "first": x[0]}

    methods = {"free": ridge, "bound": partial(ridge, alpha=7)}
    table = Study(generate, methods, {"n": 3, "alpha": [1, 2]}).run(1, 0).table
    assert table["used"].tolist() == [1, 7, 2, 7]
    assert table["first"].nunique() == 1  # The generator has no alpha, so the data are shared.
    with pytest.raises(ValueError, match="parameter for the factor 'alfa'"):
        Study(generate, methods, {"n": 3, "alfa": [1, 2]})


@pytest.mark.parametrize("stream", ["independent", "legacy"])
def test_the_advice_on_seeding_a_library_works(stream):
    from sklearn.utils import check_random_state

    held = np.random.default_rng(0)
    with pytest.raises(ValueError, match="random_state=") as refusal:
        Study(lambda rng: held.normal(), {"m": float}).run(2, 0)
    advice = str(refusal.value).partition("random_state=")[2].rstrip(".")
    study = Study(
        lambda rng: check_random_state(eval(advice)).normal(), {"m": float}, stream=stream
    )
    assert study.run(3, 0).table["estimate"].nunique() == 3


def test_a_resume_finds_the_labels_that_a_released_store_lacks(tmp_path):
    store = shutil.copytree(
        Path(__file__).parents[1] / "data/store-format-1-series", tmp_path / "s"
    )
    assert abs(values(read_store(store).performance(), "bias")).min() > 0.7

    def series(x):
        return {"b": pd.Series(x[:2] * 0.01 + [1, 0.2], ["a", "z"])}

    truth = {"b": pd.Series({"z": 0.2, "a": 1})}
    study = Study(lambda rng, alpha: rng.normal(size=3), {"s": series}, {"alpha": 0.1}, truth=truth)
    assert_same(study.run(5, store=store), study.run(5, 0))
    assert abs(values(read_store(store).performance(), "bias")).max() < 0.02


@pytest.mark.parametrize("truth", [{"b": 0.0}, None])
@pytest.mark.parametrize("name", ["ci", "b_ci", "conf_int", "CI_b"])
def test_an_interval_in_one_output_gives_the_limits(name, truth):
    def method(x):
        return {"b": x, "se": 1.0, name: (x - 3, x + 4)}

    results = Study(lambda rng: rng.normal(), {"m": method}, truth=truth).run(5, 0)
    assert results.estimands == ["b"]
    assert values(results.performance(), "interval_width")["m"] == pytest.approx(7)
    assert results.array(name, "m").shape == (5, 2)


def test_a_table_of_intervals_is_matched_by_label_and_a_bare_square_by_position():
    widths = pd.Series({"slope": 1.0, "intercept": 2.0})
    methods = {
        "table": lambda b: {"b": b, "ci": pd.concat([b, b + widths], axis=1).iloc[::-1]},
        "square": lambda b: {"b": b, "ci": [b.to_numpy(), b.to_numpy() + 5]},
    }
    summary = Study(terms, methods, truth={"b": TRUTH}).run(5, 0).performance()
    found = values(summary, "interval_width", ["method", "element"])
    assert found["table"].to_dict() == pytest.approx(widths.to_dict())
    assert found["square"].tolist() == pytest.approx([5, 5])


def test_a_scipy_test_may_be_returned_whole():
    methods = {"t": lambda x: stats.ttest_1samp(x, 0)}
    results = Study(lambda rng: rng.normal(0.7, size=9), methods).run(20, 0)
    rate = (results.table["pvalue"] < 0.05).mean()
    assert 0 < rate < 1
    assert values(results.performance(), "rejection")["t"] == rate


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gap", [0.0, 2.0, 50.0])
def test_a_bare_square_of_limits_is_read_the_way_that_surrounds_the_estimates(transposed, gap):
    def method(x):
        limits = np.array([x - 1.5, x + 2.5])
        return {"b": x, "se": np.ones(2), "ci": limits.T if transposed else limits}

    results = Study(lambda rng: rng.normal([0, gap]), {"m": method}).run(20, 0)
    np.testing.assert_allclose(results.array("ci_lower", "m"), results.array("b", "m") - 1.5)
    assert results.estimates()["upper"] == "ci_upper"


def test_polars_tables_and_the_headers_of_statsmodels_are_understood():
    polars = pytest.importorskip("polars")

    def method(x):
        limits = {"[0.025": x - 2, "0.975]": x + 2}
        return polars.DataFrame(
            {"term": ["p", "q"], "Coef.": x, "Std.Err.": [1.0, 1], "P>|t|": [0.0, 1]} | limits
        )

    truth = {"Coef.": pd.Series({"q": 9.0, "p": 0.0})}
    design = polars.DataFrame({"gap": [9]})
    study = Study(lambda rng, gap: rng.normal([0, gap]), {"m": method}, design, truth=truth)
    results = study.run(50, 0)
    found = results.estimates()
    assert [found[role] for role in ("se", "lower", "p_value")] == ["Std.Err.", "[0.025", "P>|t|"]
    assert results.performance().query("measure == 'bias'")["value"].abs().max() < 0.5


def test_a_truth_or_an_output_that_is_not_used_is_named(caplog, tmp_path):
    method = {"m": lambda x: {"b": x, "c": x, "se": 1.0}}
    results = Study(lambda rng: rng.normal(), method, truth={"b": 0, "c": 0, "beta": 0}).run(5, 0)
    assert "No method returns beta" in caplog.text
    results.report(tmp_path / "report.md")
    assert "not summarised here: se" in (tmp_path / "report.md").read_text(encoding="utf-8")
