import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neurobasis.core.tables import read_table, write_table, writing

NAMES = ["=SUM(A1)", "+A1", "-A1", "@x", "'=A1", "'tis", "NA", "a;=1+1", "<script>", "007"]


@pytest.mark.parametrize("suffix", [".tsv", ".csv", ".xlsx"])
def test_text_stays_text_and_numbers_stay_numbers(tmp_path, suffix):
    table = pd.DataFrame({"=name": NAMES, "x": [-1.5, np.nan] * 5, "n": range(-5, 5)})
    path = tmp_path / f"table{suffix}"
    write_table(table, path)
    if suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(path).active.values)
    else:
        rows = list(csv.reader(path.read_text().splitlines(), delimiter=",\t"[suffix == ".tsv"]))
        assert '"a;=1+1"' in path.read_text()
    assert not any(row[0].startswith(("=", "+", "-", "@")) for row in rows)
    assert [str(cell) for cell in (*rows[1][1:], rows[2][1])] == ["-1.5", "-5", "n/a"]
    pd.testing.assert_frame_equal(read_table(path).reset_index(drop=True), table)


def test_index_categories_and_mixed_columns(tmp_path):
    table = pd.DataFrame(
        {"kind": pd.Categorical(["=a", None]), "mixed": [-1, "-x"]},
        index=pd.Index(["@p", "q"], name="id"),
    )
    write_table(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "id,kind,mixed\n'@p,'=a,-1\nq,n/a,'-x\n"
    write_table(read_table(tmp_path / "t.csv"), tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "t.csv").read_text()


def test_unknown_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"\.tsv, \.csv or \.xlsx"):
        write_table(pd.DataFrame({"a": [1]}), tmp_path / "t.json")


words = st.text("ab1=-+@'\",;\t\n #.", min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(words, st.floats()), min_size=1, max_size=5), st.sampled_from("ct"))
def test_any_table_is_read_back_exactly(tmp_path_factory, rows, letter):
    path = tmp_path_factory.getbasetemp() / f"any.{letter}sv"
    table = pd.DataFrame(rows, columns=["name", "x"])
    write_table(table, path)
    found = read_table(path, text=["name"])
    assert found["name"].tolist() == table["name"].tolist()
    np.testing.assert_array_equal(found["x"], table["x"])


def test_every_kind_of_column_is_spelled_as_pandas_spells_it(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK_CELLS", 1)
    table = pd.DataFrame(
        {
            "double": [1e16, np.nan, -0.0],
            "single": np.float32([0.1, np.inf, np.nan]),
            "count": np.uint8([1, 2, 3]),
            "flag": [True, False, True],
            "nullable": pd.array([1, None, 3]),
            "day": pd.to_datetime(["2020-01-01", None, "2021-01-01"]),
            "time": pd.to_datetime(["2020-01-01 10:00", None, "2021-01-01 00:00"], utc=True),
            "span": pd.to_timedelta([1, None, 90_000], unit="s"),
            "mixed": [1, True, None],
            "text": ['a"b', "two\nlines", None],
        }
    ).sample(250, replace=True, random_state=0)
    write_table(table, tmp_path / "t.csv")
    expected = table.to_csv(index=False, na_rep="n/a", lineterminator="\n")
    assert (tmp_path / "t.csv").read_text() == expected


def test_a_workbook_neither_rounds_identifiers_nor_cuts_text(tmp_path):
    path = tmp_path / "t.xlsx"
    table = pd.DataFrame({"seed": [2**62 + 1, 5], "x": [1, 2]})
    write_table(table, path)
    assert table["seed"].dtype == np.int64
    for text in ("a\x1bb", "a\udce9", "a" * 40_000):
        with pytest.raises(ValueError, match="Excel cannot hold"):
            write_table(pd.DataFrame({"text": [text]}, dtype=object), path)
    assert read_table(path)["seed"].tolist() == [str(2**62 + 1), "5"]
