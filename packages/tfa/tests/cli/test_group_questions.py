"""Covariates, sessions, activations and free shapes through the commands."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest

from neurobasis.core import load
from neurobasis.tfa import make_htfa_data, permutation_test

AGES = [21, 34, 28, 45, 34, 52, 23, 61, 45, 39, 57, 30]
WAGER = Path(os.environ.get("NEUROBASIS_TEST_DATA", "absent"), "fmri/wager2008/contrasts.nii.gz")


def results():
    return pd.read_csv("out/group_test.tsv", sep="\t")


@pytest.fixture
def stack():
    """Twelve maps, in which one factor's weight rises with the age."""
    truth = make_htfa_data((9, 8, 7), spacing=3, n_subjects=2, n_factors=2, random_state=0).template
    rng = np.random.default_rng(0)
    weights = np.column_stack([np.array(AGES) / 10 - 4, np.zeros(12)]) + rng.normal(0, 0.3, (12, 2))
    maps = weights @ truth.factors + rng.normal(0, 0.02, (12, truth.factors.shape[1]))
    truth.space.to_image(maps).to_filename("stack.nii")
    people = pd.DataFrame({"participant_id": range(12), "site": [1, 2, 3] * 4, "age": AGES})
    people.to_csv("people.csv", index=False)
    return people


def test_ages_are_a_covariate_and_sites_are_classes(stack, command):
    printed = command("fit-group stack.nii --participants people.csv --groups age")
    assert "numbers from 21 to 61" in printed
    slope = results().query("p_corrected <= 0.05 and statistic == 'weights'")["estimate"]
    assert slope.tolist() == pytest.approx([0.1], abs=0.03)
    printed = command("fit-group stack.nii --participants people.csv --groups site --groups age")
    assert "1 4, 2 4, 3 4" in printed
    assert "Differences by site" in printed
    assert "Effects of age" in printed


def test_a_formula_gives_what_the_library_computes(stack, command):
    command("fit-group stack.nii --participants people.csv --formula C(site)+age --term age")
    question = {"participants": stack, "formula": "C(site) + age", "term": "age"}
    expected = permutation_test(load("out/model.zip"), **question).table
    assert results()["p"].tolist() == pytest.approx(expected["p"].tolist())
    arguments = "fit-group stack.nii --participants people.csv"
    assert "'height'" in command(f"{arguments} --formula height", status=2)
    assert "need --formula" in command(f"{arguments} --term age", status=2)


def test_a_stack_may_hold_several_maps_of_a_person(stack, command):
    names = np.repeat([f"sub-{s}" for s in range(6)], 2)
    stack.assign(participant_id=names, drug=["no", "yes"] * 6).to_csv("people.csv", index=False)
    arguments = "fit-group stack.nii --participants people.csv"
    assert "within 6 people" in command(f"{arguments} --formula drug")
    assert "not independent" in command(f"{arguments} --groups drug", status=2)


@pytest.mark.filterwarnings("ignore:The confounds use up")
def test_sessions_are_fitted_apart_for_a_formula(write_run, command):
    for subject in range(4):
        for run, session in enumerate(["pre", "post"]):
            write_run(subject, run, entities=f"ses-{session}_task-film")
    select = "fit-group prep --select res-2"
    assert "--formula session compares them" in command(select)
    printed = command(f"{select} --formula session")
    assert "within 4 people" in printed
    assert "no p-value can be below 0.12" in printed
    assert load("out/model.zip").subject_ids_[:2] == ["sub-01_ses-post", "sub-01_ses-pre"]
    by_session = results()

    # A crossover, with a row for each session in any order.
    rows = [f"sub-0{s}\tses-{when}\t{when == 'pre'}" for when in ("pre", "post") for s in "4321"]
    Path("visits.tsv").write_text("\n".join(["participant_id\tsession_id\tdrug", *rows]))
    command(f"{select} --participants visits.tsv --formula drug")
    assert results()["t"].tolist() == pytest.approx(by_session["t"].tolist())

    Path("prep/participants.tsv").write_text("participant_id\tarm\n1\ta\n2\ta\n3\tb\n4\tb\n")
    assert "across 4 people" in command(f"{select} --formula arm*session")
    assert list(results()["term"].unique()) == ["arm", "session", "arm:session"]


@pytest.mark.skipif(not WAGER.exists(), reason="needs the data of Wager et al. (2008)")
def test_an_activation_added_to_real_maps_is_found(command):
    image = nibabel.load(WAGER).slicer[::2, ::2, ::2]
    maps, place = image.get_fdata(), np.array([40, -60, 20])
    points = nibabel.affines.apply_affine(image.affine, np.indices(maps.shape[:3]).T).T
    maps[..., 15:] += 5 * np.exp(-((points.T - place) ** 2).sum(axis=-1).T / 400)[..., None]
    nibabel.Nifti1Image(maps, image.affine).to_filename("stack.nii")
    people = pd.DataFrame({"participant_id": range(30), "arm": np.repeat(["a", "b"], 15)})
    people.to_csv("people.csv", index=False)
    arguments = "fit-group stack.nii -k 10 --mask mni152 --participants people.csv"
    command(f"{arguments} --groups arm --formula arm")
    nearest = np.linalg.norm(load("out/model.zip").centers_ - place, axis=1).argmin()
    rows = results().query(f"statistic == 'weights' and factor == {nearest}")
    assert (rows["p_corrected"] < 0.01).tolist() == [True, True]


@pytest.mark.parametrize(("name", "maps"), [("fit", "factors"), ("fit-group", "template")])
def test_both_commands_write_free_shapes(study, command, name, maps):
    for s, image in enumerate(study.images):
        image.to_filename(f"run-{s}.nii")
    command(f"{name} run-*.nii --shape free")
    model = load("out/model.zip")
    assert model.shape_deviations_.nnz
    written = nibabel.load(f"out/{maps}.nii.gz").get_fdata().reshape(-1, 2).T
    assert written == pytest.approx(model.factors_, abs=1e-6)
