from copy import copy
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import zscore

from neurobasis.core import load
from neurobasis.core.linalg import match_components
from neurobasis.tfa import HTFA, make_htfa_data, permutation_test

GROUPS = np.array(list("aaaaabbbbb"))


@pytest.fixture(scope="module")
def study():
    shift = [[1.5, 0], [0, 0], [0, 0]]
    options = {"n_factors": 3, "n_samples": 30, "center_sd": 0.3, "random_state": 0}
    return make_htfa_data((18, 16), groups=GROUPS, group_shifts={"b": shift}, **options)


@pytest.fixture(scope="module")
def plain(study):
    return HTFA(3, standardize=False).fit(study.data, coords=study.coords)


@pytest.fixture(scope="module")
def grouped(study):
    return HTFA(3, standardize=False).fit(study.data, coords=study.coords, groups=GROUPS)


def by_definition(model, labels, parents, units):
    """Each statistic, (4, K), the factors' scales, (4, K), and the standard error, (4, 1)."""
    fits, rows = model.subjects_, []
    variances, spreads = np.zeros((2, 4, 3))
    for k in range(3):
        row = []
        measures = (
            np.array([fit.centers_[k] for fit in fits]),
            np.log([fit.widths_[k] for fit in fits]),
            np.arctanh([np.delete(np.corrcoef(fit.time_courses().T)[k], k) for fit in fits]),
            zscore(
                [fit.time_courses()[:, k].mean() / np.linalg.norm(fit.factors_[k]) for fit in fits]
            ),
        )
        for i, y in enumerate(measures):
            pairs = list(zip(labels, parents, strict=True))
            gaps = [y[labels == g].mean(axis=0) - y[parents == p].mean(axis=0) for g, p in pairs]
            row.append(np.sqrt(np.sum(np.square(gaps)) / len(fits)))
            # Each independent unit's part in each of those gaps.
            for (g, p), unit in product(pairs, set(units)):
                share = (labels == g) / sum(labels == g) - (parents == p) / sum(parents == p)
                part = (share * (units == unit)) @ (y - y[parents == p].mean(axis=0))
                variances[i, k] += np.sum(part**2)
            for unit, p in set(zip(units, parents, strict=True)):
                total = (y - y[parents == p].mean(axis=0))[units == unit].sum(axis=0)
                spreads[i, k] += np.sum(total**2) / len(fits)
        rows.append(row)
    squares = (3 * spreads + np.median(spreads, axis=1, keepdims=True)) / 4
    errors = np.sqrt(np.sum(variances / squares, axis=1, keepdims=True))
    return np.transpose(rows), np.sqrt(squares), errors


@pytest.mark.parametrize("level", [0, 1])
def test_statistics_and_p_values_follow_their_definitions(plain, level):
    nested = np.column_stack([list("xxxxyyyyyy"), list("aabbccddde")])
    test = permutation_test(plain, groups=nested, level=level, n_permutations=19, random_state=0)
    parents = nested[:, 0] if level else np.zeros(10)
    units = np.arange(10) if level else nested[:, 1]
    observed, scales, error = by_definition(plain, nested[:, level], parents, units)
    shuffles = (by_definition(plain, labels, parents, units) for labels in test.labels)
    null = np.array([values * error / own for values, _, own in shuffles])
    assert_allclose(test.table["value"], observed.ravel())
    assert_allclose(np.stack(list(test.null.values()), axis=1), null)
    assert_allclose(list(test.scales.values()), scales)
    maxima = scales * (null / scales).max(axis=2, keepdims=True)
    for column, draws in ("p", null), ("p_corrected", maxima):
        expected = (1 + (draws >= observed - 1e-12).sum(axis=0)) / 20
        assert_allclose(test.table[column], expected.ravel())


def test_shifted_factor_is_found_whether_or_not_the_fit_saw_the_labels(study, plain, grouped):
    test = permutation_test(grouped, random_state=0)
    found = test.significant().query("statistic == 'centers'")
    assert found["factor"].tolist() == [match_components(study.centers, plain.centers_)[0]]
    other = permutation_test(plain, groups=GROUPS, random_state=0)
    pd.testing.assert_frame_equal(test.table, other.table)


def test_family_wise_error_over_all_relabellings_is_nominal(plain):
    rejected = []
    for seed, chosen in enumerate(combinations(range(10), 5)):
        labels = np.isin(np.arange(10), chosen).astype(int)
        test = permutation_test(plain, groups=labels, n_permutations=19, random_state=seed)
        rejected.append(test.table.groupby("statistic")["p_corrected"].min() <= 0.05)
    assert 0.02 < np.mean(rejected) < 0.075


def test_a_small_group_that_only_varies_more_is_not_found_to_differ(plain):
    groups, rejected = [0] * 4 + [1] * 12, []
    model, rng = copy(plain), np.random.default_rng(0)
    for _ in range(60):
        model._unlabelled = model.subjects_ = [copy(plain.subjects_[0]) for _ in groups]
        for fit, group in zip(model.subjects_, groups, strict=True):
            moves = rng.normal(0, 0.1 if group else 0.2, fit.component_centers_.shape)
            fit.component_centers_ = fit.component_centers_ + moves
        model.subject_ids_ = list(range(16))
        test = permutation_test(model, groups=groups, n_permutations=59, random_state=rng)
        rejected.append("centers" in test.significant()["statistic"].array)
    assert np.mean(rejected) < 0.15  # 0.23 without studentising


def test_a_factor_that_varies_much_hides_no_other(study, plain):
    moved = match_components(study.centers, plain.centers_)[0]
    model = copy(plain)
    model._unlabelled = model.subjects_ = list(map(copy, plain.subjects_))
    for fit, move in zip(model.subjects_, [-4, -2, 0, 2, 4] * 2, strict=True):
        fit.component_centers_ = fit.component_centers_.copy()
        fit.component_centers_[moved - 1] += move
    test = permutation_test(model, groups=GROUPS)
    assert test.significant().query("statistic == 'centers'")["factor"].tolist() == [moved]

    # The figure's thresholds part the factors as the table does.
    thresholds = [line[0, 1] for line in test.plot().collections[-1].get_segments()]
    assert_array_equal(test.table["value"][:3] > thresholds, np.arange(3) == moved)


def test_refit_compares_the_templates_of_a_fit_to_the_shuffled_labels(study, grouped):
    options = {"coords": study.coords, "method": "refit", "n_permutations": 4, "random_state": 0}
    test = permutation_test(grouped, study.data, **options)
    again = HTFA(3, standardize=False).fit(study.data, coords=study.coords, groups=test.labels[0])
    for model, values in (grouped, test.table["value"][:3]), (again, test.null["centers"][0]):
        first, second = model.group_centers_.values()
        assert_allclose(values, np.linalg.norm(first - second, axis=1) / 2, atol=1e-4)
    assert_array_equal(test.reference, again.center_history_[0])
    with pytest.raises(ValueError, match="same order"):
        permutation_test(grouped, study.data[::-1], **options)


def test_result_is_saved_drawn_and_reported(grouped, tmp_path):
    test = permutation_test(
        grouped, groups=np.where(GROUPS == "a", "<script>", "b"), random_state=0
    )
    test.save(tmp_path / "test.zip")
    loaded = load(tmp_path / "test.zip")
    pd.testing.assert_frame_equal(loaded.table, test.table)
    assert_array_equal(loaded.null["widths"], test.null["widths"])
    loaded.report(tmp_path / "test.html")
    assert "&lt;script&gt;" in (tmp_path / "test.html").read_text()


def test_bad_requests_are_refused(plain, study):
    for options, message in [
        ({}, "without groups"),
        ({"groups": ["a"] * 10}, "none can be compared"),
        ({"groups": GROUPS, "level": 1}, "level"),
        ({"groups": GROUPS, "method": "refit"}, "Give X"),
        ({"groups": GROUPS, "X": study.data}, "only then"),
    ]:
        with pytest.raises(ValueError, match=message):
            permutation_test(plain, **options)
