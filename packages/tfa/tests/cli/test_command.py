import subprocess
import sys

import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from neurobasis.core import load
from neurobasis.core.cli import main
from neurobasis.core.outputs import fit_folder
from neurobasis.tfa import TFA, make_tfa_data

pytestmark = pytest.mark.filterwarnings("default")


def run(*arguments):
    return main(["tfa", *map(str, arguments)])


def table(path):
    return pd.read_csv(path, sep="\t", index_col=0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = make_tfa_data((10, 9, 8), spacing=3, n_factors=2, n_samples=40, random_state=0)
    rng = np.random.default_rng(0)
    for i, part in enumerate(np.split(truth.data, 2)):
        confounds = pd.DataFrame(rng.random((20, 3)), columns=["trans_x", "trans_y", "other"])
        confounds.to_csv(f"run{i}.tsv", sep="\t", index=False)
        values = 100 + part + 5 * confounds[["trans_x"]].to_numpy()
        truth.space.to_image(values).to_filename(f"run{i}.nii.gz")
    truth.space.to_image(truth.coords[:, 0] > 0).to_filename("mask.nii")
    return tmp_path


def test_fit_writes_what_the_library_computes(folder):
    runs = ["run0.nii.gz", "run1.nii.gz"]
    options = "--mask mask.nii --confounds run?.tsv --confound-columns TRANS_* --kernel laplace"
    assert (
        run("fit", "run*.nii.gz", "--factors", 2, "--out", "out", "--seed", 3, *options.split())
        == 0
    )
    confounds = [pd.read_csv(f"run{i}.tsv", sep="\t").iloc[:, :2] for i in range(2)]
    expected = TFA(n_factors=2, kernel="laplace", mask="mask.nii", random_state=3)
    expected.fit(runs, confounds=confounds)
    assert_allclose(table("out/centers.tsv")[["x", "y", "z"]], expected.centers_, atol=1e-3)
    weights = table("out/weights.tsv")
    assert weights.pop("run").tolist() == [0] * 20 + [1] * 20
    assert_allclose(weights, expected.weights_, atol=1e-3)
    courses = table("out/time_courses.tsv").drop(columns="run")
    assert_allclose(courses, expected.time_courses(), atol=1e-2)
    assert_allclose(table("out/connectivity.tsv"), courses.corr())
    maps = nibabel.load("out/factors.nii.gz")
    assert_allclose(maps.affine, nibabel.load(runs[0]).affine)
    assert_allclose(maps.get_fdata()[1:].reshape(-1, 2).T, expected.factors_, atol=1e-3)
    assert np.isnan(maps.get_fdata()[0]).all()
    assert_allclose(load("out/model.zip").transform(runs, confounds=confounds), weights, atol=1e-3)
    assert (folder / "out/report.html").read_text("utf-8").count("data:image/png") == 6


def test_mixtures_and_robust_losses_reach_the_model(folder):
    options = "-k 2 -o out --components 2 --loss huber --no-standardize --confounds run0.tsv"
    assert run("fit", "run0.nii.gz", *options.split()) == 0
    model = load("out/model.zip")
    assert (model.components_per_factor, model.loss, model.standardize) == (2, "huber", False)
    assert_allclose(table("out/components.tsv")["width"], model.component_widths_.ravel())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.nii -k 2", "absent.nii"),
        ("cut.nii.gz -k 2", "truncated"),
        ("run0.nii.gz -k 720", "n_factors"),
        ("run0.nii.gz -k 2 --mask empty.nii", "is empty"),
        ("run0.nii.gz -k 2 --mask coarse.nii", "another grid"),
        ("nan.nii -k 2 --mask mask.nii", "NaN"),
        ("run0.nii.gz run1.nii.gz -k 2 --confounds run0.tsv", "as run1.nii.gz"),
        ("run0.nii.gz -k 2 --confounds run0.tsv --confound-columns csf", "matches no column"),
        ("run0.nii.gz -k 2 --confound-columns csf", "needs tables"),
    ],
)
def test_bad_input_gives_one_line_and_keeps_earlier_outputs(arguments, message, folder, capsys):
    image = nibabel.load("run0.nii.gz")
    values = image.get_fdata()
    values[5, 5, 5, 5] = np.nan
    nibabel.save(nibabel.Nifti1Image(values, image.affine), "nan.nii")
    nibabel.save(nibabel.Nifti1Image(np.zeros((10, 9, 8)), image.affine), "empty.nii")
    nibabel.save(nibabel.Nifti1Image(np.ones((5, 5, 4)), np.diag([6, 6, 6, 1])), "coarse.nii")
    (folder / "cut.nii.gz").write_bytes((folder / "run0.nii.gz").read_bytes()[:20_000])
    with fit_folder("out", writes=["centers.tsv"]) as stage:
        (stage / "centers.tsv").write_text("earlier")
    assert run("fit", *arguments.split(), "--out", "out") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [file.read_text() for file in (folder / "out").glob("[!.]*")] == ["earlier"]


def test_a_failure_after_the_fit_publishes_nothing(folder, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("neurobasis.tfa._report.write_report", full_disk)
    assert run("fit", "run0.nii.gz", "-k", 2, "-o", "out") == 2
    assert not (folder / "out").exists()


def test_demo_recovers_its_brain(folder, capsys):
    assert run("demo", "--factors", 5) == 0
    found, true = (table(f"tfa-demo/{name}.tsv") for name in ("centers", "true_centers"))
    assert np.linalg.norm((found - true)[["x", "y", "z"]], axis=1).max() < 2
    assert "report.html" in capsys.readouterr().out
    assert "of the truth" in (folder / "tfa-demo/report.html").read_text("utf-8")


def test_help_loads_no_numerical_library():
    code = (
        "import sys; from neurobasis.core.cli import main;"
        "sys.exit(main(['tfa', 'fit', '--help']) or 'numpy' in sys.modules)"
    )
    assert b"--confounds" in subprocess.check_output([sys.executable, "-c", code])


@pytest.mark.parametrize(
    ("name", "limit"), [("fit", "max_iter"), ("fit-group", "max_iter"), ("fit-group", "max_rounds")]
)
def test_a_limit_that_a_warning_names_is_an_option(study, capsys, name, limit):
    for i, image in enumerate(study.images):
        image.to_filename(f"run{i}.nii.gz")
    option = "--" + limit.replace("_", "-")
    weak = ["--prior-strength", 0.001] if name == "fit-group" else []
    assert run(name, "run?.nii.gz", "-k", 5, "-o", "out", "--no-report", *weak, option, 1) == 0
    assert f"{limit}=1" in capsys.readouterr().err
