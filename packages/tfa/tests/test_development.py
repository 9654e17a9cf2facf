"""The loader and its analyses, on simulated files laid out as nilearn delivers the real ones."""

import errno
import runpy
import shutil
import sys
from functools import partial
from signal import SIGINT, SIGTERM, default_int_handler, getsignal

import nibabel
import numpy as np
import pandas as pd
import pytest
import requests
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

from neurobasis import tfa
from neurobasis.core import load, tables
from neurobasis.core.images import mni152_space
from neurobasis.core.outputs import fit_folder
from neurobasis.core.report import Report
from neurobasis.tfa import development as loader
from neurobasis.tfa import load_development_fmri, make_htfa_data
from neurobasis.tfa.development.__main__ import app

BOLD = "{}_task-pixar_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz"
TABLE = "{}_task-pixar_desc-confounds_regressors.tsv"
CONFOUNDS = [
    *(f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"),
    "framewise_displacement",
    *(f"a_comp_cor_0{i}" for i in range(6)),
    "csf",
    "white_matter",
]
IDS = [f"sub-pixar{i:03}" for i in (1, 2, 3, 123, 124, 125)]
GROUPS = ["child"] * 3 + ["adult"] * 3
SPACE = mni152_space(16)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(requests.Session, "send", lambda *_, **__: pytest.fail("a download"))


@pytest.fixture(scope="module")
def delivered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nilearn_data") / "development_fmri"
    folder.mkdir()
    people = {"participant_id": IDS, "Age": [4.8, 4.9, 4.2, 27, 33, 24], "AgeGroup": "4yo"}
    people |= {"Child_Adult": GROUPS, "Gender": "F", "Handedness": "R", "Scanlog": "n/a"}
    pd.DataFrame(people).to_csv(folder / "participants.tsv", sep="\t", index=False)
    options = {"n_factors": 2, "n_samples": 168, "noise": 0.3, "width_range": (900, 1200)}
    study = make_htfa_data(coords=SPACE.coords, groups=GROUPS, random_state=0, **options)
    rng = np.random.default_rng(0)
    for s, (name, signal) in enumerate(zip(IDS, study.data, strict=True)):
        table = pd.DataFrame(rng.standard_normal((168, 16)), columns=[*CONFOUNDS, "dvars"])
        data = 500 + signal + table[["csf"]].to_numpy() + np.linspace(0, 3, 168)[:, None]
        data[:, s] = 500  # constant
        data[:, 10] -= 460  # dark
        data[126:, 11] = 500 + 1e-3 * signal[126:, 11]  # out of view in the last quarter
        volumes = rng.normal(500, 1, (*SPACE.shape, 168)).astype(np.float32)
        volumes[SPACE.mask] = data.T
        nibabel.Nifti1Image(volumes, SPACE.affine).to_filename(folder / BOLD.format(name))
        table.loc[0, "framewise_displacement"] = np.nan
        table.to_csv(folder / TABLE.format(name), sep="\t", index=False, na_rep="n/a")
    return folder


def test_subjects_are_masked_and_cleaned_as_stated(delivered, tmp_path):
    film = load_development_fmri(2, 1, data_dir=delivered.parent, cache_dir=tmp_path)
    assert film.subject_ids == ["sub-pixar123", "sub-pixar124", "sub-pixar001"]
    assert film.groups == ["adult", "adult", "child"]
    assert film.phenotypes["Age"].tolist() == [27, 33, 4.8]
    kept = np.delete(np.arange(SPACE.n_voxels), [4, 10, 11])
    assert_allclose(film.coords[1], SPACE.coords[kept])
    raw = nibabel.load(delivered / BOLD.format(IDS[4])).get_fdata()[SPACE.mask][kept].T
    table = pd.read_table(delivered / TABLE.format(IDS[4]))[CONFOUNDS].fillna(0)
    assert_allclose(film.confounds[1], table)
    design = np.column_stack([np.ones(168), np.arange(168), table])
    assert_allclose(film.data[1], raw - design @ np.linalg.lstsq(design, raw)[0], atol=1e-5)
    plain = load_development_fmri(2, 0, clean=False, data_dir=delivered.parent, cache_dir=tmp_path)
    assert_array_equal(plain.data[1], raw)
    film.save(tmp_path / "film.zip")
    assert load(tmp_path / "film.zip").groups == film.groups


def test_the_cache_is_used_until_it_is_damaged_or_a_file_changes(delivered, tmp_path, monkeypatch):
    folder = shutil.copytree(delivered, tmp_path / "development_fmri")
    calls, preprocess = [], loader._preprocess
    monkeypatch.setattr(loader, "_preprocess", lambda *a: calls.append(a) or preprocess(*a))

    def first_adult():
        return load_development_fmri(1, 0, data_dir=tmp_path, cache_dir=tmp_path / "cache").data[0]

    first = first_adult()
    assert_array_equal(first_adult(), first)
    assert len(calls) == 1
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-500])
    assert_array_equal(first_adult(), first)
    assert len(calls) == 2
    shutil.copy(folder / BOLD.format(IDS[5]), folder / BOLD.format(IDS[3]))
    assert not np.array_equal(first_adult(), first)


def run(analysis, delivered, out, *more):
    arguments = [analysis, "--data-dir", delivered.parent, "--out", out, "--factors", 2, *more]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_kernel_comparison(delivered, tmp_path):
    run("kernels", delivered, tmp_path, "--adults", 2)
    table = pd.read_table(tmp_path / "kernels.tsv", index_col=["kernel", "components"])
    assert table["n_parameters"].tolist() == [2 * 2 * (4 + 168) + 1, 2 * 2 * (9 + 168) + 1] * 3
    assert table["r2"]["rbf", 1] > table["r2"]["mexican_hat", 1] > 0
    assert_allclose(load(tmp_path / "kernels.zip").table, table)
    assert (tmp_path / "kernels.html").read_text().count("<img") == 2


def test_children_against_adults(delivered, tmp_path):
    run("groups", delivered, tmp_path, "--adults", 3, "--children", 3, "--permutations", 19)
    model = load(tmp_path / "groups_model.zip")
    assert set(model.group_centers_) == {"adult", "child"}
    assert model.subject_ids_ == IDS[3:] + IDS[:3]
    assert len(pd.read_table(tmp_path / "groups.tsv")) == 3 * 2
    assert "sub-pixar125" in (tmp_path / "groups.html").read_text()


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("analysis", ["kernels", "groups"])
@pytest.mark.parametrize(
    ("trouble", "status"),
    [
        (full_disk, 2),
        (lambda: default_int_handler(SIGINT, None), 130),
        (lambda: getsignal(SIGTERM)(SIGTERM, None), 143),
    ],
    ids=["full disk", "Ctrl-C", "terminate"],
)
def test_trouble_at_the_last_file_leaves_earlier_outputs_whole(
    delivered, tmp_path, monkeypatch, analysis, trouble, status
):
    names = {
        "kernels": ["kernels.zip", "kernels.html", "kernels.tsv"],
        "groups": ["groups_model.zip", "groups_test.zip", "groups.html", "groups.tsv"],
    }[analysis]
    with fit_folder(tmp_path, writes=names, label=analysis) as stage:
        for name in names:
            (stage / name).write_text(f"earlier {name}")
    earlier = {file.name: file.read_text() for file in tmp_path.iterdir()}
    struck = []

    def strike(table, path):
        assert sorted(file.name for file in path.parent.iterdir()) == sorted(names[:-1])
        # This is what a kill would leave.
        assert all((tmp_path / name).read_text() == f"earlier {name}" for name in names)
        struck.append(path.name)
        trouble()

    one_fit = partial(tfa.compare_kernels, kernels=["rbf"], components=[1])
    monkeypatch.setattr(tfa, "compare_kernels", one_fit)
    monkeypatch.setattr(tables, "write_table", strike)
    monkeypatch.setattr(Report, "figure", lambda page, *_: page)
    options = ["--data-dir", delivered.parent, "--out", tmp_path, "--factors", 1, "--adults", 2]
    options += ["--children", 2, "--permutations", 5] * (analysis == "groups")
    monkeypatch.setattr(sys, "argv", ["development", analysis, *map(str, options)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("neurobasis.tfa.development", run_name="__main__")
    assert stop.value.code == status
    found = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert found == earlier
    assert struck == names[-1:]
