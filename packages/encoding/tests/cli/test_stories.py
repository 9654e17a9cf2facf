"""A naturalistic study: words with embeddings, test runs, repeats, and the group."""

import json
from pathlib import Path
from unittest.mock import Mock

import joblib
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from typer.testing import CliRunner

from neurobasis.core import load
from neurobasis.core.tables import read_table
from neurobasis.encoding import _report, resample_features
from neurobasis.encoding._cli import writing
from neurobasis.encoding._cli.command import app
from neurobasis.encoding._cli.options import read_lags

pytestmark = pytest.mark.filterwarnings("ignore::neurobasis.encoding.SelectionWarning")

MEANING = ["-b", "meaning=task-*_words.tsv"]
SOUND = ["-b", "sound=task-*_sound.npy"]
ALL = ["fmriprep", "--select", "task-*"]
FOUR = ["a", "b", "c", "d"]


@pytest.fixture(autouse=True)
def _work_in_a_new_folder_without_drawing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "build_report", Mock())
    monkeypatch.setattr(writing, "group_report", Mock())


def write_story(task, n_volumes, tr):
    """Write words and sound; return the responses to meaning, and to what no feature holds."""
    rng = np.random.default_rng(ord(task))
    onsets = np.sort(rng.uniform(0, n_volumes * tr - 1, int(n_volumes * tr)))
    vectors = rng.standard_normal((len(onsets), 8)).round(3)
    words = pd.DataFrame({"onset": onsets.round(3), "duration": 0.3, "word": "the"})
    words = words.join(pd.DataFrame(vectors[:, :4]).add_prefix("dim"))
    words.to_csv(f"task-{task}_words.tsv", sep="\t", index=False)
    np.save(f"task-{task}_sound.npy", rng.standard_normal((n_volumes, 3)))
    evoked = resample_features(onsets, vectors, tr * np.arange(n_volumes), method="hrf")
    return np.split(evoked / evoked.std(axis=0), 2, axis=1)


def write_study(tasks, n_subjects=1, n_volumes=100, tr=2.0, unmodelled=0.0, n_vertices=20):
    """Write GIFTI runs. The left hemisphere follows meaning, with half of its variance."""
    Path("fmriprep").mkdir()
    Path("fmriprep/dataset_description.json").write_text('{"DatasetType": "derivative"}')
    stories = {task: write_story(task, n_volumes, tr) for task in set(tasks)}
    common = np.random.default_rng(0).standard_normal((4, n_vertices))
    for subject in range(1, n_subjects + 1):
        rng = np.random.default_rng(subject)
        folder = Path(f"fmriprep/sub-{subject:02}/func")
        folder.mkdir(parents=True)
        weights = rng.standard_normal((4, n_vertices))
        for place, task in enumerate(tasks):
            stem = f"{folder}/sub-{subject:02}_task-{task}_run-{tasks[: place + 1].count(task)}"
            names = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
            motion = rng.standard_normal((n_volumes, 8))
            table = pd.DataFrame(motion, columns=[*names, "csf", "white_matter"])
            table.to_csv(f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False)
            meaning, other = stories[task]
            evoked = (
                meaning @ (weights / np.linalg.norm(weights, axis=0)),
                unmodelled * other @ common,
            )
            for side, signal in zip("LR", evoked, strict=True):
                noise = lfilter([0.95], [1, -0.3], rng.standard_normal(signal.shape), axis=0)
                values = (100 + signal + noise + 0.3 * motion[:, :1]).astype(np.float32)
                arrays = [
                    nib.gifti.GiftiDataArray(row, "NIFTI_INTENT_TIME_SERIES") for row in values
                ]
                name = f"{stem}_hemi-{side}_space-fsaverage5_bold"
                nib.GiftiImage(darrays=arrays).to_filename(f"{name}.func.gii")
                Path(f"{name}.json").write_text(json.dumps({"RepetitionTime": tr}))


def run(command, *arguments):
    arguments = [command, *arguments, "-o", "out"]
    printed = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    return printed, read_table("out/voxels.tsv")


def left(table):
    return table[table["structure"] == "CORTEX_LEFT"]


def right(table):
    return table[table["structure"] == "CORTEX_RIGHT"]


@pytest.mark.parametrize(("tr", "n_volumes"), [(2.0, 120), (0.72, 300)])
def test_columns_of_events_are_features_and_delays_cover_the_response_at_any_tr(tr, n_volumes):
    write_study(FOUR, n_volumes=n_volumes, tr=tr)
    printed, voxels = run("fit", *ALL, *MEANING)
    assert "4 from events: dim0, dim1, dim2, dim3" in printed
    assert left(voxels)["r2"].mean() > 0.38
    assert right(voxels)["r2"].max() < 0.05

    # The tables are one call each in Python.
    features = load("out/model.zip").feature_table()
    assert features.to_dict("list") == read_table("out/features.tsv").to_dict("list")
    assert features["feature"].tolist() == ["dim0", "dim1", "dim2", "dim3"]
    table = load("out/result.zip").voxel_table()
    assert ["voxel", *table] == list(voxels)
    assert_allclose(table["r2"], voxels["r2"], atol=1e-5)


def test_embeddings_may_be_a_matrix_beside_the_words_and_columns_can_be_chosen():
    write_study(FOUR[:3])
    options = [*ALL, "--resample", "hrf"]
    printed, expected = run("fit", *options, *MEANING)
    assert "0 volumes (0 to 0 s)" in printed
    assert left(expected)["r2"].mean() > 0.42
    assert "2 from events" in run("fit", *options, *MEANING, "--columns", "meaning=dim[01]")[0]
    assert "event 600" in run("fit", *options, *MEANING, "--columns", "meaning=none")[0]

    for task in FOUR[:3]:
        words = read_table(f"task-{task}_words.tsv")
        np.save(f"task-{task}_words.npy", words.filter(like="dim").to_numpy())
    _, voxels = run("fit", *options, "-b", "meaning=task-*_words.npy")
    assert_allclose(voxels["r2"], expected["r2"], atol=1e-5)
    np.save("task-a_words.npy", np.ones((7, 4)))
    with pytest.raises(ValueError, match=r"100 volumes and task-a_words.tsv has 200 events"):
        run("fit", *options, "-b", "meaning=task-*_words.npy")


def test_trimming_and_the_high_pass_remove_what_they_should_on_workers_too():
    write_study(FOUR[:3])
    for path in Path("fmriprep").rglob("*.gii"):
        image = nib.load(path)
        for time, array in enumerate(image.darrays):
            spoilt = 40 * (time < 3 or time > 97) + 8 * np.cos(np.pi * 2 * (time - 2.5) / 95)
            array.data = (array.data + spoilt).astype(np.float32)
        image.to_filename(path)
    trim, high_pass = ["--trim", "6s,4s"], ["--high-pass", "128"]
    for one in (trim, high_pass):
        assert left(run("fit", *ALL, *MEANING, *one)[1])["r2"].mean() < 0.1
    _, voxels = run("fit", *ALL, *MEANING, *trim, *high_pass)
    assert left(voxels)["r2"].mean() > 0.33
    assert (voxels["n_obs"] == 3 * 95).all()
    with joblib.parallel_config(backend="threading"):
        _, shared = run("fit", *ALL, *MEANING, *trim, *high_pass, "-j", "2")
    assert_allclose(shared["r2"], voxels["r2"], atol=1e-4)


def test_repeated_test_runs_are_averaged_and_give_a_ceiling(monkeypatch):
    monkeypatch.setattr(writing, "build_report", _report.build_report)
    write_study([*FOUR[:3], "t", "t", "t"], n_volumes=150)
    printed, voxels = run("fit", *ALL, *MEANING, *SOUND, "--test", "task-t", "--leave-one-band-out")
    assert "Repeats" in printed
    found = left(voxels)
    assert found["noise_ceiling"].mean() == pytest.approx(0.75, abs=0.05)
    assert found["normalised_r2"].mean() == pytest.approx(0.9, abs=0.1)
    assert (found[["p_corrected", "q", "q_unique_meaning"]] <= 0.05).all(axis=None)
    assert (voxels["q_unique_sound"] > 0.05).all()
    assert (right(voxels)["p_corrected"] > 0.05).all()
    parts = voxels[["unique_meaning", "unique_sound", "shared"]]
    assert_allclose(parts.sum(axis=1), voxels["r2"], atol=1e-4)
    ceiling = nib.load("out/noise_ceiling_hemi-L.func.gii").agg_data()
    assert_allclose(ceiling, found["noise_ceiling"], atol=1e-5)
    page = Path("out/report.html").read_text()
    assert all(heading in page for heading in ("Noise ceiling", "Design", "Unique R² of meaning"))
    with pytest.raises(ValueError, match="Add those runs to --test"):
        run("fit", *ALL, *MEANING, "--test", "task-t,run-1")


@pytest.mark.parametrize("tasks", [["a", "a", "a", "b", "c", "d"], ["a", "a", "a"]])
def test_a_repeated_story_is_not_predicted_by_unrelated_features(tasks):
    write_study(tasks, n_volumes=60, unmodelled=1.0)
    for task in set(tasks):
        np.save(f"task-{task}_sound.npy", np.random.default_rng(ord(task)).random((60, 20)))
    _, voxels = run("fit", *ALL, *SOUND, "--leave-one-band-out")
    assert voxels["r2"].mean() < 0.01
    assert (voxels["q"] > 0.05).all()


def test_a_clip_that_ends_every_run_is_not_trained_on_when_it_is_scored():
    write_study(FOUR, n_vertices=2)
    for task in FOUR:
        sound = np.random.default_rng(ord(task)).random((100, 40))
        sound[85:] = np.random.default_rng(0).random((15, 40))
        np.save(f"task-{task}_sound.npy", sound)
    run("fit", *ALL, *SOUND)
    assert all((fold.train % 100 < 85).all() for fold in load("out/result.zip").outer_folds)
    with pytest.raises(ValueError, match="Cut those clips off with --trim"):
        run("fit", *ALL, *SOUND, "--test", "task-d")
    run("fit", *ALL, *SOUND, "--test", "task-d", "--trim", "0,15")


def test_reordered_items_are_scored_only_if_they_are_declared_known():
    write_study(FOUR, n_vertices=2)
    rng = np.random.default_rng(0)
    items = rng.random((10, 10, 40))
    for task in FOUR:
        np.save(f"task-{task}_sound.npy", rng.permutation(items).reshape(100, 40))
    with pytest.raises(ValueError, match="--known-items"):
        run("fit", *ALL, *SOUND)
    run("fit", *ALL, *SOUND, "--known-items")
    assert [len(fold.train) for fold in load("out/result.zip").outer_folds] == [300] * 4


def test_confounds_do_not_carry_a_runs_held_out_volumes_into_its_training():
    write_study(["a"], n_vertices=200)
    np.save("noise.npy", np.random.default_rng(0).standard_normal((100, 300)))
    _, voxels = run("fit", "fmriprep", "-b", "noise=noise.npy", "--high-pass", "64")
    assert abs(right(voxels)["correlation"].mean()) < 0.03


def test_folds_do_not_multiply_with_the_runs():
    write_study(list("abcdefghijkl"), n_volumes=30, n_vertices=3)
    run("fit", *ALL, *SOUND, "--delays", "1", "--nuisance-columns", "none")
    assert [len(inner) for inner in load("out/result.zip").inner_folds] == [5] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--delays", "100-104"], "outside every run"),
        (["--delays", "2000s"], "outside every run"),
        (["--high-pass", "0.01"], "not a frequency"),
        (["--trim", "60,60"], "Trim less"),
        (["--trim", "-1"], "FIRST,LAST"),
        (["--test", "task-z"], "names none"),
        (["--test", "*.gii"], "names all"),
        (["--columns", "sound=x"], "one of the bands"),
        (["-b", "other=task-a_words.tsv"], "no table with the same task"),
    ],
)
def test_refusals(options, message):
    write_study(FOUR[:3], n_vertices=2)
    with pytest.raises(ValueError, match=message):
        run("fit", *ALL, *MEANING, *options)


def test_delays_in_seconds_go_to_the_nearest_volumes():
    assert read_lags("2-8s", 2.0) == read_lags("2s,4s,6s,8s", 2.0) == [1, 2, 3, 4]
    assert read_lags("2-8s", 0.72) == list(range(3, 12))
    assert read_lags("-2-2,5", None) == [-2, -1, 0, 1, 2, 5]


def test_one_command_goes_from_surfaces_and_words_to_a_corrected_group_map(monkeypatch):
    monkeypatch.setattr(writing, "group_report", _report.group_report)
    write_study(["a"], n_subjects=8, n_volumes=200)
    arguments = ["fmriprep", "-b", "meaning=task-a_words.tsv", *SOUND, "--leave-one-band-out"]
    printed, voxels = run("fit-group", *arguments)
    assert "1, each of up to 8 subjects" in printed
    for measure in ("correlation", "unique_meaning"):
        assert (left(voxels)[f"group_{measure}_p_corrected"] <= 0.05).all()
        found = nib.load(f"out/group_{measure}_significant_hemi-L.func.gii").agg_data()
        assert (found > 0.2).all()
        assert right(voxels)[f"group_{measure}_significant"].isna().all()
    assert voxels["group_unique_sound_significant"].isna().all()
    scores = [read_table(f"out/sub-0{k}_voxels.tsv")["correlation"] for k in range(1, 9)]
    assert_allclose(np.mean(scores, axis=0), voxels["group_correlation_estimate"], atol=1e-5)
    assert load("out/group_correlation.zip").n_subjects == len(read_table("out/subjects.tsv")) == 8
    assert "Unique R² of meaning" in Path("out/report.html").read_text()


def test_each_subject_of_a_group_gets_the_scores_of_fit_with_any_workers():
    write_study([*FOUR[:3], "t"], n_subjects=3, n_volumes=60, n_vertices=5)
    options = [*MEANING, "--test", "task-t"]
    _, alone = run("fit", "fmriprep", "--select", "task-*,sub-02", *options)
    with joblib.parallel_config(backend="threading"):
        run("fit-group", *ALL, *options, "-j", "2")
    assert_allclose(read_table("out/sub-02_voxels.tsv")["r2"], alone["r2"], atol=1e-5)
    assert not Path("out/model.zip").exists()
    printed, _ = run("fit-group", *ALL, *options, "--share-design")
    assert "1, each of up to 3 subjects" in printed
    shared = read_table("out/sub-02_voxels.tsv")
    assert left(shared)["r2"].mean() == pytest.approx(left(alone)["r2"].mean(), abs=0.1)


def test_a_chance_match_to_one_story_is_no_group_effect():
    write_study(["a"], n_subjects=9, unmodelled=2.0, n_vertices=60)
    np.save("noise.npy", np.random.default_rng(1).standard_normal((100, 3)))
    _, voxels = run("fit-group", "fmriprep", "-b", "noise=noise.npy", "--permutations", "999")
    assert (right(voxels)["group_correlation_p_corrected"] <= 0.05).sum() > 3
    assert voxels["group_correlation_significant"].isna().all()


def test_groups_of_participants_are_compared():
    write_study(["a"], n_subjects=6, n_vertices=3)
    people = pd.DataFrame({"participant_id": [f"sub-0{k}" for k in (6, 5, 4, 3, 2, 1)]})
    people.assign(arm=list("xxxyyy")).to_csv("participants.tsv", sep="\t", index=False)
    options = ["fmriprep", *MEANING, "--participants", "participants.tsv"]
    _, voxels = run("fit-group", *options, "--formula", "arm")
    scores = np.array([read_table(f"out/sub-0{k}_voxels.tsv")["correlation"] for k in range(1, 7)])
    difference = scores[:3].mean(axis=0) - scores[3:].mean(axis=0)
    assert_allclose(voxels["group_correlation_estimate"], difference, atol=1e-5)
    with pytest.raises(ValueError, match="go together"):
        run("fit-group", *options)
    with pytest.raises(ValueError, match="several subjects"):
        run("fit-group", "fmriprep", *MEANING, "--select", "sub-01")


def test_a_group_gets_the_same_maps_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    write_study(FOUR[:3], n_subjects=2, n_volumes=40, n_vertices=2)
    options = [*ALL, *MEANING, "--delays", "2"]
    _, expected = run("fit-group", *options)
    settings = {"n_workers": 2, "processes": False, "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster:
        _, voxels = run("fit-group", *options, "--scheduler", cluster.scheduler_address)
    pd.testing.assert_frame_equal(voxels, expected, atol=1e-4)


def test_one_training_story_and_subjects_that_lack_different_vertices():
    write_study(["a", "t", "t"], n_subjects=2, n_vertices=6)
    for path in Path("fmriprep").rglob("*hemi-L*.gii"):
        image = nib.load(path)
        blank = np.arange(6) == int(path.name[4:6])
        for array in image.darrays:
            array.data = np.where(blank, 0, array.data).astype(np.float32)
        image.to_filename(path)
    _, voxels = run("fit-group", *ALL, *MEANING, "--test", "task-t")
    assert left(voxels)["vertex"].tolist() == [0, 3, 4, 5]
    subjects = [left(read_table(f"out/sub-0{k}_voxels.tsv")).set_index("vertex") for k in (1, 2)]
    mean = (subjects[0]["correlation"] + subjects[1]["correlation"]).dropna() / 2
    assert_allclose(left(voxels)["group_correlation_estimate"], mean, atol=1e-5)
    assert mean.min() > 0.5
    assert (left(voxels)["group_correlation_q_stimulus"] < 0.05).all()


def test_a_mesh_draws_surfaces_that_no_template_fits(monkeypatch):
    monkeypatch.setattr(writing, "build_report", _report.build_report)
    write_study(FOUR[:3], n_volumes=40, n_vertices=6)
    corners = np.vstack([np.eye(3), -np.eye(3)]).astype(np.float32)
    faces = np.array([[x, y, z] for x in (0, 3) for y in (1, 4) for z in (2, 5)], np.int32)
    for side in ("lh", "rh"):
        nib.freesurfer.write_geometry(f"{side}.pial", 40 * corners, faces)
        nib.freesurfer.write_geometry(f"{side}.white", 40 * corners[:3], faces[:1])
    with pytest.raises(ValueError, match="vertices"):
        run("fit", *ALL, *MEANING, "--mesh", "?h.white")
    assert not Path("out").exists()
    run("fit", *ALL, *MEANING, *SOUND, "--mesh", "?h.pial")
    assert "Coordinates are in mm" in Path("out/report.html").read_text()


def test_features_can_keep_their_variances():
    write_study(FOUR[:3], n_volumes=40, n_vertices=2)
    run("fit", *ALL, *MEANING, "--no-scale")
    assert not load("out/model.zip").scale
    assert not load("out/result.zip").provenance["scale"]
