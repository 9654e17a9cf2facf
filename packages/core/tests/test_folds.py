import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import model_selection

from neurobasis.core.folds import make_folds

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
seeds = st.integers(0, 2**32 - 1)
RUNS = np.repeat(["a", "b", "c", "d"], 3)
HALVES = [(range(6, 12), range(6)), (range(6), range(6, 12))]


def as_lists(folds):
    return [(list(train), list(test)) for train, test in folds]


@seeded
@given(st.integers(6, 60), st.integers(2, 6), st.none() | seeds)
def test_a_count_gives_the_folds_of_kfold(n, count, seed):
    options = {"shuffle": seed is not None, "random_state": seed}
    expected = model_selection.KFold(count, **options).split(np.empty(n))
    assert as_lists(make_folds(count, n, **options)) == as_lists(expected)


@seeded
@given(seeds, st.integers(2, 5))
def test_a_count_with_groups_gives_the_folds_of_groupkfold(seed, count):
    rng = np.random.default_rng(seed)
    sizes = rng.choice(np.arange(2, 20), 8, replace=False)  # Older versions break ties freely.
    groups = rng.permutation(np.repeat(rng.choice(100, 8, replace=False).astype(str), sizes))
    expected = model_selection.GroupKFold(count).split(groups, groups=groups)
    assert as_lists(make_folds(count, len(groups), groups=groups)) == as_lists(expected)


def test_among_equal_groups_the_last_label_goes_first():
    assert [set(RUNS[f.test]) for f in make_folds(2, 12, groups=RUNS)] == [{"d", "b"}, {"c", "a"}]


@pytest.mark.parametrize("groups", [None, np.arange(40) // 2])
@pytest.mark.parametrize("state", [int, lambda seed: 2**40 + seed, np.random.default_rng])
def test_shuffled_folds_follow_the_seed(groups, state):
    first, again, other = (
        as_lists(make_folds(4, 40, groups=groups, shuffle=True, random_state=state(seed)))
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert [len(test) for _, test in first] == [10] * 4


def test_the_default_is_five_folds_or_one_per_group():
    assert len(make_folds(None, 12)) == 5
    assert len(make_folds(None, 12, groups=RUNS)) == 4


@seeded
@given(seeds, st.integers(0, 4), st.booleans())
def test_the_purge_removes_exactly_the_rows_within_reach(seed, purge, stop_at_edges):
    rng = np.random.default_rng(seed)
    blocks = np.arange(120) // 10
    runs = np.sort(rng.integers(0, 30, 120)) if stop_at_edges else np.zeros(120)
    options = {"groups": blocks, "shuffle": True, "random_state": seed}
    purged = make_folds(
        4, 120, purge=purge, purge_within=runs if stop_at_edges else None, **options
    )
    expected = [
        (
            [i for i in train if not any(abs(i - t) <= purge and runs[i] == runs[t] for t in test)],
            test,
        )
        for train, test in as_lists(make_folds(4, 120, **options))
    ]
    assert as_lists(purged) == expected


def test_a_purge_without_groups_keeps_folds_contiguous():
    shuffled = make_folds(3, 30, purge=2, shuffle=True, random_state=0)
    assert as_lists(shuffled) == as_lists(make_folds(3, 30, purge=2))


def test_splitters_are_given_the_groups_and_are_purged():
    folds = make_folds(model_selection.LeaveOneGroupOut(), 12, groups=RUNS, purge=1)
    assert as_lists(folds)[1] == ([0, 1, 7, 8, 9, 10, 11], [3, 4, 5])
    aligned = make_folds(model_selection.KFold(4), 12, groups=RUNS, purge=1)
    assert as_lists(aligned) == as_lists(folds)


@pytest.mark.parametrize("cv", [2, model_selection.KFold(2)])
def test_inner_folds_use_row_numbers_and_distances_of_the_whole_data(cv):
    rows = [0, 1, 2, 9, 10, 11]
    expected = [([9, 10, 11], [0, 1, 2]), ([0, 1, 2], [9, 10, 11])]
    assert as_lists(make_folds(cv, 12, rows=rows, purge=2)) == expected
    assert as_lists(make_folds(expected, 12, rows=rows, purge=2, groups=RUNS)) == expected


def test_explicit_folds_may_be_any_iterable_in_any_row_order():
    pairs = ((list(train)[::-1], np.array(test, np.uint8)) for train, test in HALVES)
    assert as_lists(make_folds(pairs, 12)) == as_lists(HALVES)


def test_folds_need_not_cover_the_rows_when_no_partition_is_asked_for():
    splitter = model_selection.TimeSeriesSplit(2)
    expected = as_lists(splitter.split(np.empty(12)))
    assert as_lists(make_folds(splitter, 12, partition=False)) == expected


@pytest.mark.parametrize(
    "labels", [pd.Categorical(RUNS), pd.Series(RUNS, index=range(12, 0, -1)), [1] * 6 + ["1"] * 6]
)
def test_labels_of_any_kind_are_kept_whole(labels):
    assert as_lists(make_folds(HALVES, 12, groups=labels)) == as_lists(HALVES)
    assert [len(fold.test) for fold in make_folds(2, 12, groups=labels)] == [6, 6]


@pytest.mark.parametrize(
    ("cv", "options", "message"),
    [
        (1, {}, "cv must be an integer >= 2; found 1"),
        (13, {}, "13 folds; found only 12 row"),
        (5, {"groups": RUNS, "groups_name": "runs"}, "only 4 distinct .* in runs. Use at most 4"),
        (None, {"groups": np.ones(12)}, "At least two"),
        (2, {"groups": RUNS[1:]}, "one label for each of 12 rows"),
        (2, {"groups": ["a"] * 11 + [np.nan]}, "no label in row 11"),
        (2, {"groups": [None] + ["a"] * 11}, "no label in row 0"),
        (2, {"purge": 5}, "1 training row.*smaller purge"),
        (2, {"purge": 10**30}, "0 training row.*smaller purge"),
        (2, {"purge": -1}, "purge must be an integer >= 0"),
        (2, {"min_train": 7}, "6 training row.* needs 7"),
        (model_selection.KFold(3), {"groups": RUNS}, "Fold 0 .* holds out 'b' of groups"),
        (model_selection.TimeSeriesSplit(2), {}, "row 0 held out 0 times"),
        (model_selection.GroupKFold(2), {}, "GroupKFold could not split"),
        (model_selection.StratifiedKFold(2), {}, r"pass list\(splitter.split"),
        (HALVES, {"purge": 1, "name": "outer"}, "Fold 0 of outer trains on row 6.*never edited"),
        (HALVES, {"rows": range(11)}, "uses row 11, which is not among"),
        (HALVES * 2, {}, "row 0 held out 2 times"),
        (HALVES[:1], {}, "row 6 held out 0 times"),
        ([([0, 1, 2], [2, 3])], {}, "both trains on and holds out row 2"),
        ([([1, 2], [12])], {}, "between 0 and 11.*numbered from 0"),
        ([([1, 2], [-1])], {}, "between 0 and 11"),
        ([([1, 1], [0])], {}, "row 1 more than once"),
        ([([1, 2], [])], {}, "non-empty"),
        ([], {}, "no folds"),
    ],
)
def test_impossible_or_leaking_folds_are_refused(cv, options, message):
    with pytest.raises(ValueError, match=message):
        make_folds(cv, 12, **options)


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        ("5", "number of folds"),
        (2.0, "number of folds"),
        (True, "integer"),
        (model_selection.KFold, "number of folds"),
        ([0, 1] * 6, r"\(train, test\) pair"),
        ([(RUNS == "a", RUNS != "a")], "flatnonzero"),
    ],
)
def test_other_kinds_of_cv_are_refused(cv, message):
    with pytest.raises(TypeError, match=message):
        make_folds(cv, 12)
