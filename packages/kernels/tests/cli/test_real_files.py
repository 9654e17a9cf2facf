"""The command on events, physiology and region series as studies hold them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from neurobasis.core import load
from neurobasis.core.cli import main
from neurobasis.kernels import Gaussian, Response, TimeSeries, fit_response, regressor
from neurobasis.kernels._report import known as reports

TRUTH = Gaussian(1.5, 5)
ONSETS = 10 + 23.0 * np.arange(12)
TIMES = np.arange(0, 300, 0.5)
HEADER = "onset duration trial_type"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Work in an empty folder, and draw no figures: they take longer than these fits."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reports, "response_report", lambda *_: reports.Report("Fit"))


def signal(times, onsets=ONSETS, durations=0.0, amplitudes=1.0):
    noise = np.random.default_rng(0).normal(0, 0.002, len(times))
    return regressor(TRUTH, times, onsets, durations, amplitudes) + noise


def save(name, sidecar=None, **columns):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    physiology = name.endswith("_physio.tsv.gz")
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False, header=not physiology, na_rep="n/a")
    if sidecar is not None:
        path.with_name(path.name.split(".")[0] + ".json").write_text(json.dumps(sidecar))


def save_lines(name, *lines):
    Path(name).write_text("".join(line.replace(" ", "\t") + "\n" for line in lines))


def run(arguments):
    return main(f"kernels fit {arguments} --family gaussian --noise white -o out".split())


def assert_fit(arguments, amplitudes=None, peak=5):
    assert run(arguments) == 0
    fit = load("out/fit.zip")
    assert fit.kernel.peak_time == pytest.approx(peak, abs=0.01)
    found = dict(zip(fit.amplitudes.condition, fit.amplitudes.amplitude, strict=True))
    assert found == pytest.approx(amplitudes or {"events": 1}, abs=0.02)
    return fit


def assert_refused(arguments, message, capsys):
    assert run(arguments) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("lines", "labels", "left_out"),
    [
        ([HEADER, "10 2 PA", "30 2 NA", "50 2 PA"], ["PA", "NA"], ""),
        (
            ["onset duration condition", "10 2 face", "30 2 house", "50 2 face"],
            ["face", "house"],
            "",
        ),
        ([f"{HEADER} word", '10 2 a "Come', "30 2 b back", '50 2 a now"'], ["a", "b"], ""),
        (
            [f"{HEADER} keys", "10.000 2.000 a 1", "30.000 2.000 b 1,2", "50.000 2.000 a n/a"],
            ["a", "b"],
            "",
        ),
        ([HEADER, "10 2 a", "n/a n/a press", "30 2 b", "50 2 a"], ["a", "b"], "without an onset"),
        ([HEADER, "10 2 10", "30 2 2.0", "40 2 n/a", "50 2 10.0"], [10, 2], "without a type"),
    ],
    ids=["NA", "condition", "quotes", "comma", "no onset", "no type"],
)
def test_events_tables(lines, labels, left_out, capsys):
    save("rec.tsv", time=TIMES, y=signal(TIMES, [10, 30, 50], 2, [1, 2, 1]))
    save_lines("events.tsv", *lines)
    assert_fit("rec.tsv --events events.tsv", dict(zip(labels, [1, 2], strict=True)))
    printed = capsys.readouterr().out
    assert f"{labels[0]} 2" in printed
    assert (f"1 event {left_out}" in printed) == bool(left_out)


def test_fsl_columns_and_rounded_onsets():
    times, onsets = np.arange(60) * 4 / 3, np.arange(5) * 16 / 3
    save("rec.tsv", y=signal(times, onsets, 2, 0.5))
    Path("cue.txt").write_text("".join(f"{onset:.3f} 2 0.5\n" for onset in onsets))
    assert_fit(f"rec.tsv --interval {4 / 3} --events cue.txt")


def test_pooling_keeps_events_without_a_type():
    save("rec.tsv", time=TIMES, y=signal(TIMES))
    save("events.tsv", onset=ONSETS, trial_type=["a", "b", None] * 4)
    assert assert_fit("rec.tsv --events events.tsv --pool").r2 > 0.99


def test_codes_agree_across_runs_and_a_run_may_have_no_events(capsys):
    for number in (1, 2):
        save(f"run-{number}.tsv", time=TIMES, y=signal(TIMES, [10, 30], 2, [1, 2]))
    save("run-3.tsv", time=TIMES, y=signal(TIMES, amplitudes=0))
    save_lines("events_run-1.tsv", HEADER, "10 2 1", "30 2 2")
    save_lines("events_run-2.tsv", HEADER, "10 2 1.0", "30 2 2.0", "50 2 n/a")
    save_lines("events_run-3.tsv", HEADER)
    assert_refused("run-3.tsv --events events_run-3.tsv", "no event to fit", capsys)
    assert assert_fit("run-*.tsv --events events_run-*.tsv", {1: 1, 2: 2}).valid.sum() == 1800


def test_a_block_without_its_duration_is_refused(capsys):
    save("rec.tsv", time=TIMES, y=signal(TIMES, [10, 60, 110], 20))
    save_lines("events.tsv", HEADER, "10 20 block", "60 n/a block", "110 20 block")
    assert_refused("rec.tsv --events events.tsv", "line 3: the duration is missing", capsys)
    assert_fit("rec.tsv --events events.tsv --duration 20", {"block": 1})


@pytest.mark.parametrize("source", ["--events events.tsv", "--codes code --duration 2000"])
def test_durations_in_milliseconds_are_refused(source, capsys):
    code = np.isin(TIMES, ONSETS).astype(int)
    save("rec.tsv", time=TIMES, y=signal(TIMES, durations=2), code=code)
    save("events.tsv", onset=ONSETS, duration=2000)
    assert_refused(f"rec.tsv --signal y {source}", "milliseconds", capsys)


def test_the_function_refuses_them_too():
    series = TimeSeries(signal(TIMES, durations=0.5), TIMES)
    with pytest.raises(ValueError, match="milliseconds"):
        fit_response(series, Response(TRUTH), onsets=ONSETS, durations=500)


@pytest.mark.parametrize(("shift", "side"), [(-150, "before the run"), (150, "after the run")])
def test_onsets_on_another_clock_are_refused(shift, side, capsys):
    save("rec.tsv", time=TIMES, y=signal(TIMES))
    save("events.tsv", onset=ONSETS + shift)
    assert_refused("rec.tsv --events events.tsv", side, capsys)


@pytest.mark.filterwarnings("default::UserWarning")
def test_a_cropped_recording_is_fitted_with_the_whole_sessions_events(capsys):
    half = TIMES[: len(TIMES) // 2]
    save("rec.tsv", time=half, y=signal(half))
    save("events.tsv", onset=ONSETS)
    assert assert_fit("rec.tsv --events events.tsv").r2 > 0.999
    assert f"{sum(half[-1] < ONSETS)} after the run" in capsys.readouterr().out


@pytest.mark.filterwarnings("default::UserWarning")
def test_events_outside_a_run_are_counted_and_reach_no_other_run(capsys):
    onsets = np.r_[-3, ONSETS, 650]
    for number in (1, 2):
        save(f"y{number}.tsv", time=TIMES, y=signal(TIMES, onsets))
        save(f"e{number}.tsv", onset=onsets)
    assert assert_fit("y1.tsv y2.tsv --events e1.tsv --events e2.tsv").r2 > 0.999
    assert "1 before the run and 1 after the run" in capsys.readouterr().out


def pulses(times, onsets=ONSETS, length=3.0):
    lags = times[:, None] - onsets + 1e-9
    return ((lags >= 0) & (lags < length)).any(axis=1)


@pytest.mark.parametrize(
    ("rate", "fault"),
    [(100, "dropout"), (10, "dropout"), (2, "dropout"), (100, "flicker"), (100, "refresh")],
)
def test_a_broken_pulse_is_one_event(rate, fault, capsys):
    times = np.arange(300 * rate) / rate
    line = pulses(times)
    if fault == "dropout":
        line[np.searchsorted(times, ONSETS + 1)] = False
    elif fault == "flicker":
        line &= (np.random.default_rng(0).random(len(times)) > 0.3) | np.isin(times, ONSETS)
    else:
        line &= np.arange(len(times)) % 4 == 0
    save("rec.tsv", time=times, y=signal(times), line=5 - 5 * line)
    assert_fit("rec.tsv --trigger line")
    printed = capsys.readouterr().out
    assert "12 events" in printed
    assert "flicker" in printed


@pytest.mark.parametrize(
    ("rate", "onsets", "length", "option"),
    [
        (100, np.r_[ONSETS, ONSETS + 0.12], 0.01, ""),
        (2, np.r_[ONSETS, ONSETS + 1], 0.5, ""),
        (1, np.r_[ONSETS, ONSETS + 4], 3, ""),
        (20, np.cumsum(np.random.default_rng(0).geometric(0.05, 200) + 1) / 20, 0.05, ""),
        (10, np.r_[ONSETS, ONSETS + 1.1], 1, "--debounce 0"),
    ],
    ids=["prime and target", "marks", "blocks", "dense", "by choice"],
)
def test_close_pulses_stay_apart(rate, onsets, length, option, capsys):
    times = np.arange(300 * rate) / rate
    save("rec.tsv", time=times, y=signal(times, onsets), line=1 * pulses(times, onsets, length))
    assert_fit(f"rec.tsv --trigger line {option}")
    assert f"{len(onsets)} events" in capsys.readouterr().out


@pytest.mark.parametrize("stamps", [None, 0, 1], ids=["no stamps", "from 0", "from StartTime"])
def test_region_series_start_when_their_sidecar_says(stamps, capsys):
    times = np.arange(150) * 2.0
    columns = {"V1": signal(times + 1), "MT": times % 7}
    if stamps is not None:
        columns["time"] = times + stamps
    name = "sub-01_task-a_seg-x_timeseries.tsv"
    save(name, {"RepetitionTime": 2, "StartTime": 1}, **columns)
    save("events.tsv", onset=ONSETS)
    assert_fit(f"{name} --signal V1 --events events.tsv")
    assert "2 s apart from 1 s on" in capsys.readouterr().out
    assert_fit(f"{name} --signal V1 --events events.tsv --interval 2")
    assert_fit(f"{name} --signal V1 --events events.tsv --start 0", peak=4)


def test_a_sidecar_with_a_start_alone():
    save("regions.tsv", {"StartTime": 1}, y=signal(TIMES + 1))
    save("stamped.tsv", {"StartTime": 1}, y=signal(TIMES + 1), time=TIMES)
    save("events.tsv", onset=ONSETS)
    assert_fit("regions.tsv --interval 0.5 --events events.tsv")
    assert_fit("stamped.tsv --events events.tsv")


def test_stamps_that_contradict_the_sidecar_are_refused_until_one_is_chosen(capsys):
    times = np.arange(400) * 0.72
    save("regions.tsv", {"RepetitionTime": 0.72}, time=np.arange(400), y=signal(times))
    save("events.tsv", onset=ONSETS)
    assert_refused("regions.tsv --events events.tsv", "--interval 0.72", capsys)
    assert_fit("regions.tsv --events events.tsv --interval 0.72")


@pytest.mark.parametrize("option", ["--interval 0.5", "--time clock"])
def test_start_places_the_first_row(option):
    save("rec.tsv", clock=TIMES + 5000, y=signal(TIMES - 3))
    save("events.tsv", onset=ONSETS)
    assert_fit(f"rec.tsv --signal y --events events.tsv --start -3 {option}")


@pytest.fixture
def physiology():
    """Three runs of a BIDS data set, whose physiology inherits all but its start."""
    Path("dataset_description.json").write_text('{"Name": "a", "BIDSVersion": "1.10.0"}')
    shared = {"SamplingFrequency": 5, "Columns": ["eda", "trigger"]}
    Path("task-a_physio.json").write_text(json.dumps(shared))
    stems = [f"sub-01/func/sub-01_task-a_run-{number}" for number in (1, 2, 10)]
    for number, stem in enumerate(stems):
        times, onsets = np.arange(1500) / 5 - 3 - number, ONSETS + 4 * number
        columns = {"eda": signal(times, onsets) + number, "trigger": 1 * pulses(times, onsets)}
        save(f"{stem}_recording-skin_physio.tsv.gz", {"StartTime": times[0]}, **columns)
        save(f"{stem}_events.tsv", onset=onsets, duration=0)
    return stems


@pytest.mark.parametrize(
    "source", ["", "--trigger trigger", "--events sub-01/func/*_events.tsv", "shell"]
)
def test_physiology_needs_no_interval(physiology, source, capsys):
    if source == "shell":
        source = "--events " + " ".join(sorted(f"{stem}_events.tsv" for stem in physiology))
    fit = assert_fit(f"sub-01/func/*_physio.tsv.gz --signal eda {source}")
    assert fit.r2 > 0.999
    assert_allclose(fit.series.times[:2], [-3, -2.8])
    assert "0.2 s apart from -3 s on" in capsys.readouterr().out


def test_loose_runs_are_paired_by_their_numbers(capsys):
    for number in (2, 10):
        save(f"rec{number}.tsv", time=TIMES, y=signal(TIMES, ONSETS + number))
        save(f"run{number}.tsv", onset=ONSETS + number)
    assert_refused("rec2.tsv rec10.tsv --events run2.tsv", "--events", capsys)
    assert_fit("rec2.tsv rec10.tsv --events run10.tsv --events run2.tsv")
    assert "rec10.tsv with run10.tsv" in capsys.readouterr().out


def test_runs_of_one_file_may_be_named_by_their_conditions(capsys):
    y = np.r_[signal(TIMES), signal(TIMES, ONSETS + 3, amplitudes=2)]
    save("rec.tsv", y=y, condition=np.repeat(["rest", "task"], len(TIMES)))
    save("events.tsv", onset=np.r_[ONSETS, ONSETS + 3], condition=np.repeat(["rest", "task"], 12))
    Path("events.tsv").write_text("Pilot study\n" + Path("events.tsv").read_text())
    assert_fit(
        "rec.tsv --interval 0.5 --runs condition --events events.tsv", {"rest": 1, "task": 2}
    )
    assert "titles or comments in events.tsv (line 1)" in capsys.readouterr().out


def test_an_input_is_not_overwritten(capsys):
    save("rec.tsv", time=TIMES, y=signal(TIMES))
    save("out/amplitudes.tsv", onset=ONSETS)
    before = Path("out/amplitudes.tsv").read_bytes()
    assert run("rec.tsv --events out/amplitudes.tsv") == 2
    assert "input" in capsys.readouterr().err
    assert Path("out/amplitudes.tsv").read_bytes() == before


def test_no_imaging_library_is_loaded(physiology):
    arguments = ["kernels", "fit", "sub-01/func/*.tsv.gz", "--signal", "eda", "--noise", "white"]
    arguments += ["--events", "sub-01/func/*_events.tsv", "--family", "gaussian"]
    code = (
        "import sys; from neurobasis.core.cli import main; "
        f"print(main({arguments}), {{'nibabel', 'nilearn'}} & {{*sys.modules}})"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.splitlines()[-1] == "0 set()"


def test_conditions_are_compared(capsys):
    codes = np.zeros(len(TIMES), int)
    codes[TIMES.searchsorted(ONSETS)] = [1, 2] * 6
    save("a.tsv", time=TIMES, y=signal(TIMES, amplitudes=[3, 1] * 6), code=codes)
    assert not run("a.tsv --signal y --codes code --contrast 1:2")
    row = pd.read_csv("out/contrasts.tsv", sep="\t").iloc[0]
    assert (row.contrast, row.estimate) == ("1-minus-2", pytest.approx(2, abs=0.01))
    assert "peak at 5.00 s (95% interval 5.00 to 5.00)" in capsys.readouterr().out
    assert run("a.tsv --signal y --codes code --contrast 1:3") == 2
    assert run("a.tsv --signal y --codes code --contrast 1:2 --pool") == 2
