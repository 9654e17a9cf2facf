import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from neurobasis.core import load
from neurobasis.synthstudy import (
    bias_variance,
    bootstrap_minimum,
    compare,
    mean_interval,
    performance,
)

X, Y = np.random.default_rng(0).normal([[3.0], [3.4]], size=(2, 40))


def test_a_comparison_agrees_with_scipy():
    found, wins = compare(X, Y, level=0.9), int(np.sum(X < Y))
    gap, test = found.difference, stats.binomtest(wins, 40)
    assert_allclose([gap.lower, gap.upper], stats.ttest_rel(X, Y).confidence_interval(0.9))
    assert_allclose(
        [found.win_share.lower, found.win_share.upper], test.proportion_ci(0.9, "wilson")
    )
    assert found.p_value == pytest.approx(test.pvalue)
    assert found.d_z == pytest.approx(np.mean(X - Y) / np.std(X - Y, ddof=1))
    assert found.relative == pytest.approx(X.mean() / Y.mean() - 1)
    assert (gap.rule, found.wins, compare(X, Y, "higher").losses) == ("t", wins, wins)
    assert all(word in str(found) for word in ("90% t interval", "d_z", "Wilson", "p ="))
    gap = compare(X, Y[:25], paired=False).difference
    expected = stats.ttest_ind(X, Y[:25], equal_var=False).confidence_interval()
    assert_allclose([gap.lower, gap.upper], expected)


def test_a_consistent_difference_can_be_negligible():
    found = compare(1.005 * Y, Y)
    assert (found.negligible, found.losses, compare(1.02 * Y, Y).negligible) == (True, 40, False)
    assert "negligible" in str(found)


def test_the_named_rule_changes_at_thirty():
    rules = [mean_interval(X[:n], "bootstrap_from_30").rule for n in (29, 30)]
    assert rules == ["t", "bootstrap"]


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(5, 300), st.integers(1, 4), st.integers(0, 2**32 - 1), st.floats(0.5, 0.99))
def test_the_bootstrap_has_scipys_limits(n, columns, seed, level):
    values = np.random.default_rng(seed).lognormal(size=(n, columns))
    found = mean_interval(values, "bootstrap", level, seed)
    options = {"n_resamples": 2000, "method": "percentile", "confidence_level": level}
    slow = stats.bootstrap((values,), np.mean, random_state=np.random.RandomState(seed), **options)
    assert_allclose([found.lower, found.upper], slow.confidence_interval, rtol=1e-12)


def test_the_bootstrap_runs_narrow_on_ten_replicates_and_t_does_not():
    values = np.random.default_rng(0).normal(size=(10, 4000))
    for rule, expected in {"bootstrap": 0.899, "t": 0.95}.items():
        found = mean_interval(values, rule, random_state=0)
        assert np.mean((found.lower < 0) & (found.upper > 0)) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("rule", ["t", "bootstrap"])
def test_degenerate_comparisons_are_defined_and_flagged(rule):
    constant = mean_interval([0.1] * 33, rule)
    assert (constant.lower, constant.upper, constant.degenerate) == (0.1, 0.1, True)
    ties = compare(X, X, interval=rule)
    assert (ties.d_z, ties.p_value, ties.ties, ties.negligible) == (0, 1, 40, True)
    assert "all pairs tie" in ties.flags
    shifted = compare(X + 0.1, X, interval=rule)
    assert (shifted.d_z, shifted.difference.degenerate) == (np.inf, True)
    one = compare([1.0], [2.0], interval=rule)
    assert (one.difference.value, one.p_value) == (-1, 1)
    assert np.isnan(one.difference.lower)
    assert "no interval" in str(one)
    assert "mean is 0" in str(compare([1, 2], [0, 0], interval=rule))


def test_series_are_paired_by_their_index():
    found = compare(pd.Series(X), pd.Series(Y)[:0:-1])
    assert found.difference == compare(X[1:], Y[1:]).difference
    assert found.flags == ("1 incomplete pairs left out",)
    with pytest.raises(ValueError, match="indexes"):
        compare(pd.Series(X)[::2], pd.Series(Y)[1::2])
    with pytest.raises(ValueError, match="40 replicates"):
        compare(X, Y[1:])


def test_the_best_of_several_comparators_is_labelled():
    found = compare(X, np.column_stack([Y + 1, Y]))
    assert found.difference == compare(X, Y).difference
    assert "post hoc" in str(found)
    assert "post hoc" not in str(compare(X, Y))


def test_the_minimum_resamples_whole_replicates():
    values = np.random.default_rng(1).normal([0.6, 0, 0.1, 0.7], size=(30, 4))
    rows = np.random.RandomState(3).randint(0, 30, (2000, 30))
    counts = np.bincount(values[rows].mean(axis=1).argmin(axis=1), minlength=4)
    assert bootstrap_minimum(values, range(4), random_state=3).table["count"].tolist() == list(
        counts
    )
    flat = bootstrap_minimum(np.tile(X[:, None], 9), range(9))
    assert (flat.location.lower, flat.location.upper, len(flat.flags)) == (0, 0, 3)


def test_bias_and_variance_over_repeated_studies():
    estimates = np.random.default_rng(0).normal(0.8, 1, size=(600, 30, 5))
    found = pd.DataFrame([vars(bias_variance(each, 0.0)) for each in estimates])
    assert found["debiased_bias2"].mean() == pytest.approx(3.2, abs=0.08)
    assert found["bias2"].mean() == pytest.approx(3.2 + 5 / 30, abs=0.08)
    assert_allclose(found["bias2"] + found["variance"], [each.value for each in found["error"]])
    for part in ("bias2", "variance", "debiased_bias2"):
        assert found[f"{part}_mcse"].mean() == pytest.approx(found[part].std(), rel=0.12)
        left_out = [
            getattr(bias_variance(np.delete(estimates[0], r, 0), 0.0), part) for r in range(30)
        ]
        assert found[f"{part}_mcse"][0] == pytest.approx(np.sqrt(29 * np.var(left_out)))


@pytest.mark.parametrize(
    "result",
    [
        compare(X, Y),
        compare([1.0], [1.0]),
        bootstrap_minimum(np.column_stack([X, Y]), [1, 2]),
        bootstrap_minimum([[1, 2]], [1, 2]),
        bias_variance(X, 3.0),
        bias_variance([1.0], 3.0),
    ],
)
def test_results_save_and_report(result, tmp_path):
    result.save(tmp_path / "result.zip")
    again = load(tmp_path / "result.zip")
    pd.testing.assert_frame_equal(again.table, result.table)
    again.report(tmp_path / "report.html")
    assert "<img" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_method_that_diverges_loses_those_replicates():
    found = compare([1, 1, np.inf, np.inf, np.inf, np.inf, np.nan], [2, 3, 2, 2, 2, np.inf, 2])
    assert (found.wins, found.losses, found.ties, found.p_value) == (2, 3, 1, 1)
    assert (found.difference.value, found.difference.n) == (-1.5, 2)
    assert "4 pairs with an infinite" in str(found)
    assert "1 incomplete" in str(found)


@pytest.mark.parametrize("n", [1100, 20_000])
def test_resamples_of_many_replicates_are_scipys(n):
    values = np.random.default_rng(0).lognormal(size=n)
    ours, theirs = np.random.RandomState(1), np.random.RandomState(1)
    found = mean_interval(values, "bootstrap", random_state=ours, n_resamples=99)
    expected = stats.bootstrap(
        (values,), np.mean, n_resamples=99, method="percentile", random_state=theirs
    )
    assert_allclose([found.lower, found.upper], expected.confidence_interval)
    assert ours.random() == theirs.random()


def test_the_interval_of_a_minimum_covers_with_few_replicates():
    rng, grid = np.random.default_rng(0), np.linspace(-2, 2, 201)
    losses = (rng.normal(size=(800, 10, 1)) - grid) ** 2
    found = [bootstrap_minimum(each, grid, random_state=rng, n_resamples=1000) for each in losses]
    covered = [each.location.lower <= 0 <= each.location.upper for each in found]
    assert 0.925 < np.mean(covered) < 0.975  # Plain percentiles cover 90%.


@pytest.mark.parametrize("sign", [1, -1])
def test_the_interval_of_a_mean_squared_error_covers(sign):
    squares = sign * np.random.default_rng(0).standard_t(5, size=(100, 3000)) ** 2
    found = mean_interval(squares)
    covered = (found.lower < sign * 5 / 3) & (sign * 5 / 3 < found.upper)
    assert 0.925 < covered.mean() < 0.965  # Student's limits cover 88%.
    assert found.rule == "skewed t"
    table = pd.DataFrame({"estimate": np.sqrt(sign * squares[:, 0]), "replicate": range(100)})
    row = performance(table.assign(method="m"), truth=0).set_index("measure").loc["mse"]
    limits = sorted([sign * found.lower[0], sign * found.upper[0]])
    assert_allclose([row["lower"], row["upper"]], limits)


def test_the_interval_of_a_minimum_covers_with_heavy_tails():
    rng, factors = np.random.default_rng(0), np.linspace(0.075, 0.675, 121)  # 0.375 is best.
    errors = (factors * (1 + each) - 1 for each in rng.standard_t(5, size=(500, 50, 1)))
    found = [bootstrap_minimum(each**2, factors, random_state=rng).location for each in errors]
    assert np.mean([each.lower <= factors[60] <= each.upper for each in found]) > 0.91
