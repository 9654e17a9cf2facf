"""False positives of `fit-group`: `python packages/encoding/benchmarks/group_calibration.py`.

Six subjects share a response to each story, as large as their own noise, which the features do not
hold. Each line gives the share of voxels whose p is at most 0.05, 0.01 and 0.001, over the subjects
and over the stimulus, and the number of studies in which any voxel is called significant.

With the argument `band`, half of that response follows a second band, and the test is of the
unrelated band's unique R².
"""

import sys
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from calibration import long_memory, slow

from neurobasis.core.bids import gather_runs
from neurobasis.encoding import SelectionWarning
from neurobasis.encoding._cli.group import Group
from neurobasis.encoding._cli.options import Options
from neurobasis.encoding._inference.group import GroupScores

N_SUBJECTS, LENGTH, GRID, N_STUDIES = 6, 150, (10, 10, 4), 30
#: Each design's runs, by their story, and its test runs.
DESIGNS = {
    "one story": ("a", None),
    "three stories": ("abc", None),
    "three stories and a test story": ("abct", ["task-t"]),
}


def write_study(stories, rng, weights):
    """Write each story's features, and each subject's images and confounds."""
    shape = (LENGTH, np.prod(GRID))
    for story in stories:
        np.save(f"task-{story}_features.npy", slow(rng.standard_normal((LENGTH, 6)), 0.7))
        evoked = slow(rng.standard_normal(shape), 0.7)
        if weights is not None:
            related = slow(rng.standard_normal((LENGTH, len(weights))), 0.7)
            np.save(f"task-{story}_related.npy", related)
            evoked = (evoked + related @ weights) / np.sqrt(2)
        for subject in range(N_SUBJECTS):
            stem = f"sub-{subject}_task-{story}"
            walks = pd.DataFrame(rng.standard_normal((LENGTH, 8)).cumsum(axis=0))
            walks.add_prefix("walk").to_csv(f"{stem}_confounds.tsv", sep="\t", index=False)
            values = (100 + evoked + long_memory(rng, shape)).T.reshape(*GRID, LENGTH)
            nib.Nifti1Image(values.astype(np.float32), np.eye(4)).to_filename(f"{stem}_bold.nii")


def group_table(stories, test, seed, of_band):
    """Do what the command does, without writing its maps."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rng = np.random.default_rng(seed)
        write_study(stories, rng, rng.normal(0, 0.5, (4, np.prod(GRID))) if of_band else None)
        runs = gather_runs([Path("*_bold.nii")], confounds=[Path("*_confounds.tsv")], t_r=2.0)
        bands = ["unrelated=task-*_features.npy"]
        if of_band:
            bands.append("related=task-*_related.npy")
        options = Options(band=bands, test=test, high_pass=128, leave_one_band_out=of_band)
        group = Group.of(runs, options, None, "1", None, share_design=False)
        scores = GroupScores()
        for subject in group.score_subjects(1):
            scores.add(subject)
    return scores.test(None, "1", None, 999, seed).tables[
        "unique_unrelated" if of_band else "correlation"
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", SelectionWarning)
    for name, (stories, test) in DESIGNS.items():
        tables = [group_table(stories, test, seed, "band" in sys.argv) for seed in range(N_STUDIES)]
        print(name)
        for column in ("p", "p_stimulus"):
            p = np.concatenate([table[column] for table in tables])
            shares = "  ".join(f"{np.mean(p <= level):7.2%}" for level in (0.05, 0.01, 0.001))
            print(f"  {column:12} {shares}")
        by_subjects = sum((table["p_corrected"] <= 0.05).any() for table in tables)
        by_both = sum(table["significant"].notna().any() for table in tables)
        print(f"  of {N_STUDIES} studies: p_corrected {by_subjects}, both {by_both}", flush=True)
