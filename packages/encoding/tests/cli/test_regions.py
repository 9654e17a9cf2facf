"""Tables of regions' time series, conditions as bands, and reports in which nothing is found."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from neurobasis.core import load
from neurobasis.core.tables import read_table
from neurobasis.encoding import _report, add_delays, event_features
from neurobasis.encoding._cli import writing
from neurobasis.encoding._cli.command import app

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.encoding.SelectionWarning")

REGIONS = ["FFA", "PPA", "left M1"]
TASK = ["-b", "task=run-*_events.tsv", "--tr", "2"]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Seven subjects with three runs. FFA rises for faces, and PPA falls for houses."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "build_report", Mock())
    monkeypatch.setattr(writing, "group_report", Mock())
    rng, parts = np.random.default_rng(0), []
    for run in (1, 2, 3):
        kinds = rng.choice(["face", "house/flat", "car"], 30)
        events = pd.DataFrame({"onset": 6 * np.arange(30), "duration": 2, "trial_type": kinds})
        events.to_csv(f"run-{run}_events.tsv", sep="\t", index=False)
        evoked = add_delays(event_features(events, 90, 2.0)[["face", "house/flat"]], [2])
        for subject in range(1, 8):
            values = 100 + evoked @ [[3, 0, 0], [0, -3, 0]] + rng.standard_normal((90, 3))
            series = pd.DataFrame(values.round(3), columns=REGIONS)
            parts.append(series.assign(Subject=f"{subject:02}", run=run, volume=np.arange(90)))
    return pd.concat(parts, ignore_index=True)


def run(command, *arguments):
    printed = CliRunner().invoke(app, [command, *arguments, "-o", "out"], catch_exceptions=False)
    return printed.output, read_table("out/voxels.tsv").set_index("parcel")


def test_a_file_for_each_run_equals_one_shuffled_table(table):
    own = table[table["Subject"] == "01"]
    own.sample(frac=1, random_state=0).to_csv("regions.csv", index=False, sep=";", decimal=",")
    printed, together = run("fit", "regions.csv", *TASK)
    assert "3: FFA, PPA, left M1; rows are told apart by Subject, run, volume" in printed
    assert together["r2"].gt(0.3).tolist() == [True, True, False]
    assert not list(Path("out").glob("*.nii"))
    assert_allclose(load("out/result.zip").voxel_table()["r2"], together["r2"], atol=1e-5)

    for number, rows in own.groupby("run"):
        series = rows[REGIONS[::-1] if number == 2 else REGIONS].assign(uncovered=np.nan)
        series.to_csv(f"run-{number}_timeseries.tsv", sep="\t", index=False, na_rep="n/a")
    _, apart = run("fit", "run-*_timeseries.tsv", *TASK)
    pd.testing.assert_frame_equal(apart, together)


def test_conditions_can_be_bands_and_have_signed_weights(table, monkeypatch):
    monkeypatch.setattr(writing, "build_report", _report.build_report)
    table[table["Subject"] == "01"].to_csv("regions.csv", index=False)
    bands = ["-b", "faces=run-*_events.tsv", "-b", "things=run-*_events.tsv"]
    bands += ["--columns", "faces=Face", "--columns", "things=house*,car"]
    _, found = run("fit", "regions.csv", "--tr", "2", *bands, "--leave-one-band-out")
    assert (found["q_unique_faces"] <= 0.05).tolist() == [True, False, False]
    assert (found["q_unique_things"] <= 0.05).tolist() == [False, True, False]

    summed = load("out/model.zip").band_coef_["things"].sum(axis=0)
    assert_allclose(found.filter(like="weight_things").T, summed, atol=1e-4)
    assert found.loc["PPA", "weight_things_house%2Fflat"] < -1
    assert found.loc["FFA", "weight_faces_face"] > 1
    assert "Their weights for each condition" in Path("out/report.html").read_text()


def test_a_group_of_one_table_and_its_report_where_nothing_is_found(table, monkeypatch):
    monkeypatch.setattr(writing, "group_report", _report.group_report)
    drawn = Mock()
    monkeypatch.setattr(_report, "report_map", drawn)
    table.to_csv("regions.csv", index=False)
    _, found = run("fit-group", "regions.csv", *TASK)
    assert found["group_correlation_significant"].notna().tolist() == [True, True, False]
    assert read_table("out/subjects.tsv")["subject"].tolist() == [f"sub-0{k}" for k in range(1, 8)]

    drawn.reset_mock()
    table[table["Subject"] <= "03"].to_csv("regions.csv", index=False)  # Too few for p <= 0.05.
    _, found = run("fit-group", "regions.csv", *TASK)
    drawn.assert_called_once()
    t = found["group_correlation_t"]
    assert_allclose(drawn.call_args.args[1], t.where(t > 0), rtol=1e-4)
    assert drawn.call_args.kwargs["caption"].startswith("Nothing is significant")
    assert "No p can reach 0.05" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t.assign(Subject=np.where(t["run"] == 1, "a", "b")),
            "several subjects. Use fit-group",
        ),
        (lambda t: t.drop(index=5), "line 7: 'volume' skips or repeats"),
        (lambda t: t.drop(columns="run"), "skips or repeats a value"),
        (lambda t: t.assign(PPA=t["PPA"].where(t.index != 3)), "PPA"),
        (lambda t: t.assign(note="moved"), "note"),
    ],
)
def test_refusals(table, change, message):
    change(table[table["Subject"] == "01"]).to_csv("regions.csv", index=False)
    with pytest.raises(ValueError, match=message):
        run("fit", "regions.csv", *TASK)
