"""Every feature of core at three sizes."""

import time
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
from nilearn.maskers import NiftiMasker

from neurobasis.core import bids, folds, images, inference, linalg, load, tables
from neurobasis.core.archive import save
from neurobasis.core.optimize import minimize_newton
from neurobasis.core.parallel import parallel_map
from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report


def pick(size, small, usual):
    return {"small": small, "usual": usual, "large": 10 * usual}[size]


def trials(rng, n):
    """A long table with identifiers, labels, counts, dates and four measurements."""
    table = pd.DataFrame(
        {
            "subject": np.char.zfill(rng.integers(1, 500, n).astype(str), 3),
            "condition": rng.choice(["face", "house", "old tool"], n),
            "sample": np.arange(n),
            "date": (np.datetime64("2021-01-01") + rng.integers(0, 900, n)).astype(str),
        }
    )
    table[["x", "y"]] = rng.normal(500, 90, (n, 2)).round(2)
    table[["pupil", "speed"]] = rng.lognormal(size=(n, 2))
    table.loc[rng.random(n) < 0.02, "pupil"] = np.nan
    return table


def table_files(step, size):
    rng, n = np.random.default_rng(71), pick(size, 1000, 40_000)
    table = trials(rng, n)
    step.python("Import `read_table`", "from neurobasis.core.tables import read_table")
    with step("`write_table`, long"):
        tables.write_table(table, "long.tsv")
    with step("`read_table`, long"):
        found = tables.read_table("long.tsv", text=["subject"])
    with step("Columns as numbers, labels and times"):
        tables.numeric_columns(tables.select_columns(found, "x,y,pupil"), allow_missing=True)
        tables.label_column(found, "Subject")
        tables.label_column(found, "condition")
        tables.time_column(found, "date")

    text = Path("long.tsv").read_text().replace("\t", ";").replace(".", ",")
    Path("commas.csv").write_text("My study\n\n" + text.replace("face", '"face"'), newline="\r\n")
    with step("`read_table`, decimal commas, title and quotes"):
        tables.read_table("commas.csv")
    np.savetxt("motion.par", rng.normal(0, 0.1, (n, 6)), fmt="%15.7e", delimiter=" ")
    with step("`read_table`, spaces"):
        tables.numeric_columns(tables.read_table("motion.par"))
    stamps = pd.date_range("2022-03-01", periods=n, freq="250ms").strftime("%Y-%m-%d %H:%M:%S.%f")
    with step("`time_column`, distinct time stamps"):
        tables.time_column(pd.DataFrame({"time": stamps}), "time")

    wide = pd.DataFrame(rng.normal(size=(300, pick(size, 20, 500)))).add_prefix("feature_")
    with step("`write_table`, wide"):
        tables.write_table(wide, "wide.csv")
    with step("`read_table` and `numeric_columns`, wide"):
        tables.numeric_columns(tables.read_table("wide.csv"))

    with step("`write_table`, Excel"):
        tables.write_table(table[: n // 10], "book.xlsx")
    with step("`read_table`, Excel"):
        tables.read_table("book.xlsx")


def image_files(step, size):
    rng, n = np.random.default_rng(72), pick(size, 5, 50)
    space = images.mni152_space(3.5)
    space.mask_img.to_filename("mask.nii.gz")
    runs = []
    for run in (1, 2):
        signal = 900 + 20 * rng.standard_normal((n, space.n_voxels), dtype=np.float32)
        runs.append(space.to_image(signal, fill=0, t_r=1.5))
        runs[-1].to_filename(f"run{run}.nii")
        runs[-1].to_filename(f"run{run}.nii.gz")
    confounds = rng.normal(size=(2 * n, n // 50 + 1))
    confounds = confounds[:, :6] if size != "small" else None

    with step("`read_images`, .nii.gz with a mask"):
        masked = images.read_images("run?.nii.gz", mask="mask.nii.gz")
    with step("`read_images`, .nii.gz, default mask"):
        images.read_images("run?.nii.gz")
    with step("`inspect_images` and `read_images`, .nii, MNI mask"):
        images.inspect_images("run?.nii", mask="mni152")
        images.read_images("run?.nii", mask="mni152")
    runs = [nibabel.Nifti1Image(np.ascontiguousarray(r.dataobj), r.affine) for r in runs]
    with step("`read_images`, in memory"):
        images.read_images(runs, mask=space.mask)
    with step("`read_images`, smoothing masker"):
        images.read_images(runs, mask=NiftiMasker(space.mask_img, smoothing_fwhm=6))
    with step("`clean_runs`"):
        images.clean_runs(
            masked.data, masked.runs, confounds=confounds, detrend=True, standardize=True
        )
    with step("`to_image`"):
        masked.space.to_image(masked.data)


def surface_files(step, size):
    rng, n = np.random.default_rng(73), pick(size, 12, 120)
    values = rng.random((91_282, n), dtype=np.float32).T
    values[:, rng.choice(91_282, 300, replace=False)] = 0
    cortex = nibabel.cifti2.BrainModelAxis.from_mask(np.ones(91_282), "CortexLeft")
    axes = nibabel.cifti2.SeriesAxis(0, 0.72, n), cortex
    nibabel.Cifti2Image(values, axes).to_filename("run.dtseries.nii")

    with step("nibabel's bare read"):
        np.asarray(nibabel.load("run.dtseries.nii", mmap=False).dataobj)
    with step("`read_images`, CIFTI"):
        found = images.read_images("run.dtseries.nii")
    with step("`write_maps`, 10 maps"):
        found.space.write_maps("maps", found.data[:10])


def write_study(n_subjects):
    """Empty images and tables under fMRIPrep's names, and sidecars that give the times."""
    volume = "space-MNI152NLin2009cAsym_res-2"
    endings = [
        *(
            f"{volume}_{kind}.nii.gz"
            for kind in ("desc-preproc_bold", "desc-brain_mask", "boldref")
        ),
        *(f"hemi-{side}_space-fsaverage5_bold.func.gii" for side in "LR"),
        "space-fsLR_den-91k_bold.dtseries.nii",
        "desc-confounds_timeseries.tsv",
        "desc-confounds_timeseries.json",
        "from-T1w_to-scanner_mode-image_xfm.txt",
    ]
    study = Path("derivatives/fmriprep")
    for number in range(n_subjects):
        subject = f"sub-{number:04}"
        raw, derived = Path(subject, "func"), study / subject / "func"
        raw.mkdir(parents=True, exist_ok=True)
        derived.mkdir(parents=True, exist_ok=True)
        for run in (1, 2, 3):
            stem = f"{subject}_task-story_run-{run}"
            (raw / f"{stem}_events.tsv").touch()
            sidecar = derived / f"{stem}_{volume}_desc-preproc_bold.json"
            sidecar.write_text('{"RepetitionTime": 2.0, "StartTime": 1.0}')
            for ending in endings:
                (derived / f"{stem}_{ending}").touch()
    return study


def study_folders(step, size):
    study = write_study(pick(size, 10, 100))
    for name, subject in {"one subject": "0007", "all subjects": None}.items():
        with step(f"`find_runs`, {name}, with times, masks, confounds and events"):
            runs = bids.find_runs(study, subject=subject)
            found = [(run.timing, run.mask, run.confounds_file, run.events_file) for run in runs]
        assert all(map(all, found))


def results(step, size):
    rng, n = np.random.default_rng(73), pick(size, 1000, 40_000)
    large = {
        "coefficients": rng.standard_normal((200, n), dtype=np.float32),
        "choices": rng.integers(0, 20, (15, n)),
        "table": trials(rng, n),
    }
    parts = [
        {"name": f"curve {i}", "times": rng.random(9), "counts": rng.integers(0, 9, 9)}
        for i in range(pick(size, 100, 2000))
    ]
    for name, result in {"large arrays": large, "small parts": parts}.items():
        with step(f"`save`, {name}"):
            save(result, "result.zip")
        with step(f"`load`, {name}"):
            load("result.zip")
    with step("`Report`"):
        report = Report("Trials")
        for section in range(pick(size, 1, 3)):
            figure = new_figure()
            figure.subplots().plot(rng.normal(size=(200, 3)).cumsum(axis=0))
            report.section(f"Part {section}").facts({"Rows": n}).text("Every trial.")
            report.figure(figure).table(large["table"])
        report.save("report.html")
    step.command("`neurobasis --help`", "--help")


def valley(x):
    """A quartic valley, as a point of `minimize_newton`."""
    gap = x - np.linspace(-2, 2, len(x))
    return SimpleNamespace(
        value=1 + np.sum(gap**4 + gap**2) + x.sum() ** 2,
        gradient=lambda: 4 * gap**3 + 2 * gap + 2 * x.sum(),
        curvature=lambda: np.diag(12 * gap**2 + 2) + 2,
        metric=lambda: 12 * gap**2 + 4,
    )


def numerics(step, size):
    rng, n = np.random.default_rng(74), pick(size, 100, 5000)
    X, Y = rng.normal(size=(500, 300)), rng.normal(size=(500, n))
    gram, weights = X.T @ X, rng.uniform(0.5, 2, 300)
    roots = rng.normal(size=(n, 8, 12))
    stack = roots @ roots.swapaxes(1, 2)
    bands = np.vstack([np.full(20 * n, 12.0), rng.uniform(-1, 1, (5, 20 * n))])
    step.python("Import `linalg`", "from neurobasis.core.linalg import solve_psd")
    with step("`solve_psd`, one matrix"):
        linalg.solve_psd(gram, Y[:300])
    with step("`solve_psd`, stack"):
        linalg.solve_psd(stack, roots[..., :1])
    with step("`ridge_path`, 4 penalties"):
        linalg.ridge_path(X, Y, [0.1, 1, 10, 100])
    with step("`gaussian_logpdf` and `BatchedCholesky`"):
        linalg.gaussian_logpdf(roots[..., 0], 0.0, stack)
        linalg.BatchedCholesky(stack).inverse()
    with step("`BandedCholesky`, with the inverse's band"):
        factor = linalg.BandedCholesky(bands)
        factor.solve(bands[1])
        factor.inverse_bands()
    with step("`match_components`"):
        linalg.match_components(Y[:100], Y[99::-1], "abs_correlation")
    with step("`weighted_eigh`, `nearest_psd`, `minimize_newton` (one size)"):
        linalg.weighted_eigh(gram, weights)
        linalg.nearest_psd(gram - 300 * np.eye(300), weights)
        minimize_newton(valley, np.zeros(300), -1.5, 1.5)
    with step("`make_folds`, purged and grouped"):
        folds.make_folds(10, n, purge=5)
        folds.make_folds(10, n, groups=rng.integers(0, n // 5, n))
    null = rng.standard_normal((1000, n), dtype=np.float32)
    with step("Permutation p-values and both corrections"):
        inference.fdr_p_values(inference.permutation_p_values(Y[0], null))
        inference.max_statistic_p_values(Y[0], null, alternative="two-sided")
    people = pd.DataFrame({"arm": ["control", "drug"] * 20, "age": rng.normal(40, 10, 40)})
    with step("`group_test`, 40 subjects and a covariate"):
        inference.group_test(Y[:40], people, "arm + age", term="arm")
    with step("`parallel_map`, empty tasks on two workers"):
        list(parallel_map(time.sleep, [0] * n, n_jobs=2))
