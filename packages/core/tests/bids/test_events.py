"""The events parser, on tables as studies hold them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from neurobasis.core.bids import (
    check_events_in_run,
    describe_left_out,
    is_events_table,
    read_events,
    read_events_of_runs,
)

HEADER = "onset duration trial_type"


@pytest.fixture
def saved(tmp_path):
    """Write lines, whose cells are separated by spaces here, as a tab-separated file."""

    def write(*lines, name="events.tsv"):
        path = tmp_path / name
        path.write_text("".join(line.replace(" ", "\t") + "\n" for line in lines))
        return path

    return write


def frame(onsets, duration=0.0, trial_type="a"):
    table = pd.DataFrame({"onset": onsets, "duration": duration, "trial_type": trial_type})
    return read_events(table)


@pytest.mark.parametrize("label", ["NA", "None", "null", "nan"])
def test_only_bids_spelling_of_a_gap_is_a_gap(saved, label):
    events = read_events(saved(HEADER, "0 2 PA", f"4 2 {label}", "8 2 n/a"))
    assert events["trial_type"].tolist() == ["PA", label]
    assert events.attrs["left_out"] == {"without a type": 1}


def test_quotes_in_speech_join_no_rows(saved):
    words = ["said", '"Come', "back", "here", 'now"', "he"]
    events = read_events(saved(f"{HEADER} word", *(f"{i} 1 w {w}" for i, w in enumerate(words))))
    assert events["word"].tolist() == words


def test_codes_agree_however_a_run_spells_them(saved):
    first = saved(HEADER, "0 2 1", "4 2 2", name="run-1.tsv")
    second = saved(HEADER, "0 2 1.0", "4 2 2.0", "8 2 n/a", name="run-2.tsv")
    for source in (first, second, pd.read_csv(first, sep="\t"), pd.read_csv(second, sep="\t")):
        assert read_events(source)["trial_type"].tolist() == ["1", "2"]
    versions = saved(HEADER, "0 2 1.1", "4 2 1.10", "8 2 007")
    assert read_events(versions)["trial_type"].tolist() == ["1.1", "1.10", "007"]


def test_letter_case_is_matched_across_runs_and_ambiguous_within_one():
    runs = read_events_of_runs([frame([0], 1, "Face"), frame([0], 1, "face")])
    assert [events["trial_type"].item() for events in runs] == ["Face", "Face"]
    with pytest.raises(ValueError, match="nearly the same"):
        frame([0, 4], 1, ["Face", "face"])


def test_a_condition_column_serves_where_trial_type_names_nothing(saved):
    for lines in (
        ["Onset Duration Condition", "0 2 face", "4 2 house"],
        [f"{HEADER} condition", "0 2 n/a face", "4 2 n/a house"],
    ):
        events = read_events(saved(*lines))
        assert events.columns.tolist() == ["onset", "duration", "trial_type", "modulation"]
        assert events["trial_type"].tolist() == ["face", "house"]
    both = read_events(saved(f"{HEADER} condition", "0 2 go easy"))
    assert both.iloc[0, 2:].tolist() == ["go", 1.0, "easy"]


def test_a_missing_duration_is_an_impulse_only_if_its_type_has_none(saved):
    path = saved(HEADER, "10 20 block", "60 n/a block", "110 20 block")
    with pytest.raises(ValueError, match=r"events\.tsv, line 3: the duration is missing.*'block'"):
        read_events(path)
    assert read_events(path, duration=5)["duration"].tolist() == [5, 5, 5]
    assert frame([10, 60], [20, None], ["block", "press"])["duration"].tolist() == [20, 0]
    with pytest.raises(ValueError, match=r"run-2\.tsv, line 2: the duration is missing"):
        read_events_of_runs([frame([10], 20), saved(HEADER, "10 n/a a", name="run-2.tsv")])
    with pytest.raises(ValueError, match="row 1 has a negative duration"):
        frame([0, 4], [1, -1])


def test_rows_without_an_onset_are_left_out_and_counted(saved):
    events = read_events(saved(f"{HEADER} modulation", "0 2 go 3", "n/a n/a go n/a", "8 2 go 4"))
    assert events["onset"].to_dict() == {2: 0, 4: 8}
    assert events["modulation"].tolist() == [3, 4]
    again = read_events(events)
    pd.testing.assert_frame_equal(again, events)
    assert describe_left_out([again]) == "1 event without an onset"
    assert describe_left_out([events, again]) == "2 events without an onset"
    assert describe_left_out([frame([0])]) == ""


def test_a_comma_in_another_column_is_no_decimal_mark(saved):
    events = read_events(saved(f"{HEADER} keys", "0.000 1.500 a 1", "4.250 1.500 b 1,2"))
    assert events["onset"].tolist() == [0, 4.25]
    assert events["keys"].tolist() == ["1", "1,2"]


def test_a_header_alone_is_a_run_without_events(saved):
    events = read_events(saved(HEADER))
    assert events.shape == (0, 4)
    assert check_events_in_run(events, 0, 100) == {}


@pytest.mark.parametrize("text", ["0 2 1\n10 2 1\n20 2 0.5\n", "20\t2\t0.5\n"])
def test_fsl_three_columns(tmp_path, text):
    (tmp_path / "faces.txt").write_text(text)
    events = read_events(tmp_path / "faces.txt")
    assert len(events) == text.count("\n")
    assert events.iloc[-1].tolist() == [20, 2, "event", 0.5]


def test_the_callers_table_is_unchanged():
    table = pd.DataFrame({"Onset": [0.0, None], "duration": [None, 1], "trial_type": [1.0, 2.0]})
    before = table.copy()
    assert is_events_table(table)
    assert not is_events_table(table.drop(columns="duration"))
    assert len(read_events(table)) == 1
    pd.testing.assert_frame_equal(table, before)
    assert not table.attrs


@pytest.mark.parametrize("milliseconds", [100, 500, 2000])
def test_durations_in_milliseconds_are_refused(milliseconds):
    onsets = np.arange(0, 290, 10.0)
    assert check_events_in_run(frame(onsets, milliseconds / 1000), 0, 300) == {}
    with pytest.raises(ValueError, match="milliseconds"):
        check_events_in_run(frame(onsets, milliseconds), 0, 300)


def test_long_and_overlapping_events_in_seconds_pass():
    assert check_events_in_run(frame([0] * 5, 320, list("abcde")), 0, 300) == {}
    assert check_events_in_run(frame(np.arange(0, 290, 0.3), 3), 0, 300) == {}


@pytest.mark.parametrize(("shift", "side"), [(-1, "before the run"), (1, "after the run")])
def test_early_and_late_events_are_treated_alike(shift, side):
    onsets = np.arange(5, 300, 10.0)
    with pytest.raises(ValueError, match=f"15 of 30 events .* {side}"):
        check_events_in_run(frame(onsets + 150 * shift), 0, 300)
    with pytest.warns(UserWarning, match=f"2 of 30 events .* {side}"):
        assert check_events_in_run(frame(onsets + 20 * shift), 0, 300) == {side: 2}


def test_events_among_discarded_volumes_are_not_refused():
    with pytest.warns(UserWarning, match="1 of 3 events end before"):
        check_events_in_run(frame([-6, -1, 50], 2), 0, 100)


def test_events_need_no_imaging_library():
    code = "import sys, neurobasis.core.bids.events; print({'nibabel', 'nilearn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_short_events_in_milliseconds_are_refused_even_if_rare():
    onsets = np.arange(0, 600, 60.0)
    with pytest.raises(ValueError, match="milliseconds"):
        check_events_in_run(frame(onsets, 100), 0, 600)
    assert check_events_in_run(frame(onsets, 60), 0, 600) == {}


def test_a_cropped_recording_may_lose_most_events_but_not_nearly_all():
    onsets = np.arange(0, 300, 10.0)
    with pytest.warns(UserWarning, match="20 of 30 events"):
        assert check_events_in_run(frame(onsets), 0, 100, cropped=True) == {"after the run": 20}
    with pytest.raises(ValueError, match="15 of 30 events"):
        check_events_in_run(frame(onsets + 150), 0, 300, cropped=True)
    with pytest.raises(ValueError, match="not milliseconds"):
        check_events_in_run(frame(onsets * 1000), 0, 300, cropped=True)
