"""The search for power, against the exact power of the t-test; and the analysis of variance."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from neurobasis.synthstudy import Study, batched, factor_effects, factorial, solve_power
from neurobasis.synthstudy._math.search import find_root


def exact_power(n, effect=0.5):
    df, shift = 2 * n - 2, effect * np.sqrt(n / 2)
    critical = special.stdtrit(df, 0.975)
    inside = special.nctdtr(df, shift, critical) - np.nan_to_num(
        special.nctdtr(df, shift, -critical)
    )
    return 1 - np.nan_to_num(inside)


def t_study(**design):
    def groups(rng, n, effect):
        return rng.normal([[0], [effect]], size=(2, n))

    test = batched(lambda x: {"p_value": stats.ttest_ind(x[:, 0], x[:, 1], axis=1).pvalue})
    return Study(groups, {"t": test}, design)


def test_the_sample_size_of_a_t_test(tmp_path):
    found = solve_power(t_study(n=20, effect=0.5), "n", (5, 300), random_state=0)
    at = found.location
    assert at.value == pytest.approx(63.766, abs=3 * at.mcse)  # The root of exact_power.
    assert at.mcse < 1
    assert found.needed == np.ceil(at.value)
    assert at.n == found.table["n"].sum() < 9000
    found.report(tmp_path / "search.html")
    assert "t has power 0.8 at n = " in (tmp_path / "search.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("curve", "low", "high", "whole"),
    [
        (exact_power, 2, 5000, True),
        (lambda n: exact_power(n, 2.0), 2, 50, True),
        (lambda effect: exact_power(30, effect), 0, 3, False),
        (lambda sd: exact_power(30, 1 / sd), 0.3, 10, False),
    ],
)
def test_the_interval_covers_and_the_value_is_unbiased(curve, low, high, whole):
    rng = np.random.default_rng(18)
    truth = optimize.brentq(lambda x: curve(x) - 0.8, low, high)

    def simulate(x, count):
        return rng.binomial(count, curve(x)), count

    roots = [find_root(simulate, low, high, 0.8, 0.01, 100_000, whole=whole) for _ in range(100)]
    z = np.array([(root.value - truth) / root.se for root in roots])
    assert abs(z.mean()) < 0.35
    assert np.mean([abs(root.value - truth) < root.margin for root in roots]) > 0.87
    assert z.std() > 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"between": (3, 10), "cell": {"effect": 0.5}}, "does not cross 0.8"),
        ({"between": (3, 10)}, "'effect' has several levels"),
        ({"between": (10, 3), "cell": {"effect": 0.5}}, "between"),
        ({"between": (3.5, 10.5), "cell": {"effect": 0.5}}, "No replicate.*TypeError"),
    ],
)
def test_a_search_that_cannot_succeed_says_why(arguments, message):
    with pytest.raises(ValueError, match=message):
        solve_power(t_study(n=20, effect=[0.2, 0.5]), "n", random_state=0, **arguments)


@pytest.mark.parametrize("n_dropped", [0, 5])
def test_the_analysis_of_variance_is_that_of_nested_regressions(n_dropped):
    rng = np.random.default_rng(0)
    levels = {"by_n": [10, 20, 40], "by_eye": ["x", "y"], "method": ["a", "b", "c", "d"]}
    summary = pd.DataFrame(factorial(levels)).iloc[n_dropped:]
    summary = summary.assign(measure="bias", value=rng.normal(size=len(summary)), mcse=0.1)

    def residual(*terms):
        columns = [
            pd.get_dummies(summary[term].astype(str).agg("|".join, axis=1)) for term in terms
        ]
        X, y = np.hstack(columns).astype(float), summary["value"]
        return np.sum((y - X @ np.linalg.lstsq(X, y)[0]) ** 2)

    pairs = [["by_n", "by_eye"], ["by_n", "method"], ["by_eye", "method"]]
    expected = {
        "n": residual(pairs[2]) - residual(pairs[2], ["by_n"]),
        "n × by_eye": residual(*pairs[1:]) - residual(*pairs),
        "other interactions": residual(*pairs),
    }
    found = factor_effects(summary).set_index("term")
    assert_allclose(found.loc[list(expected), "sum_of_squares"], list(expected.values()))
    if not n_dropped:
        assert found.loc[list(expected), "df"].tolist() == [2, 2, 6]
        assert found["share"].sum() == pytest.approx(1)


def test_noise_that_methods_share_is_not_taken_for_an_effect_of_the_design():
    # No cell has a bias, and four equal methods repeat each cell's error.
    methods = dict.fromkeys("abcd", batched(lambda x: {"b": x}))
    study = Study(lambda rng, cell: rng.normal(), methods, {"cell": range(60)}, truth={"b": 0.0})
    found = factor_effects(study.run(30, 0).performance()).set_index("term").loc["cell"]
    assert found["share"] == pytest.approx(1)
    assert found["noise_share"] == pytest.approx(1, rel=0.4)
