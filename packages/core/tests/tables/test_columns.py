import datetime as dt

import numpy as np
import pandas as pd
import pytest

from neurobasis.core.tables import (
    find_column,
    label_column,
    numeric_column,
    read_table,
    select_columns,
    time_column,
)


@pytest.fixture
def table_of(tmp_path):
    def table(*values, separator="\t", **options):
        rows = [f"{number}{separator}{value}\n" for number, value in enumerate(values)]
        (tmp_path / "t.tsv").write_text(f"Title\n\nn{separator}v\n" + "".join(rows))
        return read_table(tmp_path / "t.tsv", **options)

    return table


def test_finding_columns():
    table = pd.DataFrame(columns=["Trial Type ", "x", "X", 3])
    assert [find_column(table, name) for name in ("trial_type", "X", "3")] == [
        "Trial Type ",
        "X",
        3,
    ]
    with pytest.raises(ValueError, match="several columns that match ' x'"):
        find_column(table, " x")
    with pytest.raises(ValueError, match=r"no column 'y'\. Its columns are 'Trial Type ', 'x'"):
        find_column(table, "y")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "3 ms"], "line 5: '3 ms' is not a number"),
        (["1", "n/a"], "line 5: the value is missing"),
        (["inf", "1.5"], "line 4: 'inf' is not finite"),
        (["1.5", "2,5"], "line 5: '2,5' has a decimal comma, unlike '1.5'"),
        (["2,5"] * 200 + ["1.5"], "line 204: '1.5' has a decimal point, unlike '2,5'"),
        (["12", "1,234"], "line 5: '1,234' could be a fraction or a number of thousands"),
    ],
)
def test_errors_name_file_column_line_and_value(table_of, values, message):
    with pytest.raises(ValueError, match=f"t.tsv, column 'v', {message}"):
        numeric_column(table_of(*values).iloc[::-1].sort_values("n"), "V")


def test_points_among_semicolons_may_be_thousands(table_of):
    with pytest.raises(ValueError, match="number of thousands"):
        numeric_column(table_of("1.234", "980", separator=";"), "v")
    assert numeric_column(table_of("1.234", "0.5", separator=";"), "v").tolist() == [1.234, 0.5]


def test_numbers_from_other_dtypes(table_of):
    assert numeric_column(table_of("007", "010"), "v").tolist() == [7, 10]
    assert numeric_column(table_of("TRUE", "False"), "v").tolist() == [1, 0]
    frame = pd.DataFrame({"a": pd.array([1, None]), "b": ["1.234", None], "c": [2.5, "x"]})
    for name, first in (("a", 1), ("b", 1.234)):
        np.testing.assert_equal(numeric_column(frame, name, allow_missing=True), [first, np.nan])
    with pytest.raises(ValueError, match="column 'c', row 1: 'x'"):
        numeric_column(frame, "c")


def test_labels(table_of):
    for options in ({}, {"text": ["V"]}):
        assert label_column(table_of("10", "2", **options), "v").tolist() == [10, 2]
    assert label_column(table_of("10.0", "2.0"), "v").tolist() == [10, 2]
    assert label_column(table_of("7", "007"), "v").tolist() == ["7", "007"]
    assert label_column(table_of("é ", "e\u0301"), "v").tolist() == ["é", "é"]
    assert label_column(table_of("1", ""), "v", allow_missing=True).tolist() == ["1", None]
    assert label_column(pd.DataFrame({"v": pd.Categorical([2, 1])}), "v").tolist() == [2, 1]
    with pytest.raises(ValueError, match="line 5: the value is missing"):
        label_column(table_of("a", "n/a"), "v")


def test_labels_are_never_merged_or_split_silently(table_of):
    with pytest.raises(ValueError, match=r"text=\['v'\]"):
        label_column(table_of("1.1", "1.10"), "v")
    assert label_column(table_of("1.1", "1.10", text=["v"]), "v").tolist() == ["1.1", "1.10"]
    assert label_column(table_of("1e2", "100", "10e1"), "v").tolist() == ["1e2", "100", "10e1"]
    with pytest.raises(ValueError, match="line 5: 'Face' is nearly the same as 'face'"):
        label_column(table_of("face", "Face"), "v")


@pytest.mark.parametrize(
    "values",
    [
        ["2024-02-01", "2024-03-15 14:30"],
        ["2024/2/1", "2024/03/15T14:30:00"],
        ["01/02/2024", "15/03/2024 14:30"],
        ["2/1/2024", "3/15/2024 2:30 PM"],
        ["01.02.2024", "15.03.2024 14:30"],
        ["1 Feb 2024", "March 15, 2024 14:30"],
        ["2024-02-01T05:30+05:30", "2024-03-15T14:30:00Z"],
    ],
)
def test_dates(table_of, values):
    expected = np.array(["2024-02-01", "2024-03-15T14:30", "NaT"], "M8[s]")
    np.testing.assert_equal(
        time_column(table_of(*values, "n/a"), "v", allow_missing=True), expected
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "line 4: .*day or the month first"),
        (["15/02/2024", "02/15/2024"], "line 5: .*no month 15"),
        (["2024-02-01", "2024-02-30"], "line 5: .*not a valid date"),
        (["2024-02-01 10:00Z", "2024-02-01 11:00"], "line 5: .*time zone, or neither"),
        (["01/02/24"], "line 4: .*not a number, a date or a duration"),
        (["12:30"], "line 4: .*not a number, a date or a duration"),
        (["0:00:01", "2024-02-01"], "line 5: .*not a duration"),
        (["2024-02-01", ""], "line 5: .*missing"),
    ],
)
def test_doubtful_times(table_of, values, message):
    with pytest.raises(ValueError, match=message):
        time_column(table_of(*values), "v")


def test_other_times(table_of):
    assert time_column(table_of("0,5", "2"), "v").tolist() == [0.5, 2]
    durations = time_column(table_of("0:01:30.5", "2 days"), "v")
    assert (durations / np.timedelta64(1, "s")).tolist() == [90.5, 172800]
    zoned = pd.to_datetime(["2024-02-01 01:00+01:00"])
    frame = pd.DataFrame({"zoned": zoned, "day": [dt.date(2024, 2, 1)]})
    assert time_column(frame, "zoned") == time_column(frame, "day") == np.datetime64("2024-02-01")


def test_patterns_select_each_column_once_in_any_case():
    table = pd.DataFrame(np.eye(4), columns=["CSF", "trans_x", "trans_x_power2", "cosine00"])
    chosen = select_columns(table, "trans_?, csf,trans_x", optional=["cosine*", "spike*"])
    assert list(chosen) == ["trans_x", "CSF", "cosine00"]
    for patterns in ("rot_?", " ,"):
        with pytest.raises(ValueError, match=r"--columns .* matches no column .* CSF"):
            select_columns(table, patterns, name="--columns")
