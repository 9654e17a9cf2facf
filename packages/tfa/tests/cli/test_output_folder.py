"""An output folder holds one fit, and no input is overwritten."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture(autouse=True)
def files(study, in_scratch_folder):
    for name, image in zip("abcd", study.images, strict=True):
        image.to_filename(f"{name}.nii")
    study.template.space.mask_img.to_filename("mask.nii.gz")
    Path("subjects.tsv").write_text("participant_id\tarm\na\tx\nb\tx\nc\ty\nd\ty\n")
    Path("weights.tsv").write_text("pulse\n" + "1\n2\n4\n" * 40)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("fit a.nii --mask mask.nii.gz", "mask.nii.gz"),
        ("fit a.nii --confounds w*.tsv", "weights.tsv"),
        ("fit-group ?.nii --mask mask.nii.gz", "mask.nii.gz"),
        ("fit-group ?.nii --participants subjects.tsv", "subjects.tsv"),
    ],
)
def test_an_input_is_not_overwritten(arguments, name, command, monkeypatch):
    for model in ("TFA", "HTFA"):
        monkeypatch.delattr(f"neurobasis.tfa.{model}.fit")  # The refusal must come first.
    before = contents(".")
    assert name in command(f"{arguments} -o .", status=2)
    assert contents(".") == before


def test_a_second_fit_replaces_the_first_and_nothing_else(command):
    command("fit-group ?.nii --participants subjects.tsv --groups arm")
    Path("out/notes.txt").write_text("mine")
    assert "group_test.tsv" in contents("out")
    command("fit-group ?.nii")
    assert not {"group_test.tsv", "group_centers.tsv"} & set(contents("out"))
    command("fit a.nii")
    assert not {"template.nii.gz", "subjects.tsv", "subject_centers.tsv"} & set(contents("out"))
    assert contents("out")["notes.txt"] == b"mine"
