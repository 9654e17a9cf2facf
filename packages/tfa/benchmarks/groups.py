"""Our side of the HTFA benchmarks, and the studies of its accuracy and calibration."""

import os
from pathlib import Path

import numpy as np

from neurobasis.core.linalg import match_components
from neurobasis.tfa import HTFA, TFA, make_htfa_data, permutation_test


def finish_imports(n_jobs=None):
    """A tiny fit starts the workers and loads what is imported on first use."""
    study = make_htfa_data((8, 8), n_subjects=8, n_factors=1, n_samples=10, random_state=0)
    HTFA(1, n_jobs=n_jobs).fit(study.data, coords=study.coords)


def fit(stopwatch, X, coords, n_factors, n_jobs=None, **settings):
    finish_imports(n_jobs)
    with stopwatch:
        model = HTFA(n_factors, n_jobs=n_jobs, **settings).fit(X, coords=coords)
    return {"centers": model.centers_, "R²": model.statistics_.r2}


def fit_apart(stopwatch, X, coords, n_factors):
    finish_imports()
    with stopwatch:
        fits = [TFA(n_factors).fit(x, coords=coords) for x in X]
    return {"R²": np.mean([each.statistics_.r2 for each in fits])}


def fit_files(stopwatch, n_factors, count, n_jobs):
    files = sorted(Path().glob("sub-*.nii.gz"))[:count]
    with stopwatch:
        model = HTFA(n_factors, n_jobs=n_jobs).fit(files)
    return {"R²": model.statistics_.r2}


def fit_wager(stopwatch):
    import nibabel

    stack = nibabel.load(
        Path(os.environ["NEUROBASIS_TEST_DATA"], "fmri/wager2008/contrasts.nii.gz")
    )
    maps = nibabel.four_to_three(nibabel.Nifti1Image(stack.get_fdata(), stack.affine))
    with stopwatch:
        model = HTFA(50, mask="mni152").fit(maps)
    return {"R²": model.statistics_.r2, "strength": model.prior_strength_}


def permute(stopwatch, X, coords, n_factors, seed):
    model = HTFA(n_factors).fit(X, coords=coords)
    with stopwatch:
        permutation_test(model, groups=np.arange(len(X)) % 2, random_state=seed)


def calibrate(stopwatch, seed, n_studies, shift, prior_strength):
    """How often any factor is declared different; with a shift, how often the shifted one is."""
    groups, shifts, hits = np.repeat([0, 1], 5), np.zeros((3, 2)), []
    shifts[0, 0] = shift
    options = {"n_factors": 3, "n_samples": 30, "center_sd": 0.5, "noise": 0.5, "smoothness": 1}
    with stopwatch:
        for rng in np.random.default_rng(seed).spawn(n_studies):
            study = make_htfa_data(
                (20, 20), groups=groups, group_shifts={1: shifts}, random_state=rng, **options
            )
            model = HTFA(3, standardize=False, prior_strength=prior_strength)
            model.fit(study.data, coords=study.coords)
            test = permutation_test(model, groups=groups, n_permutations=199, random_state=rng)
            people = {"arm": groups, "age": rng.uniform(20, 60, 10) + 10 * groups}
            question = {"formula": "arm + age", "term": "arm", "n_permutations": 199}
            effect = permutation_test(model, participants=people, random_state=rng, **question)
            if shift:
                factor = match_components(study.centers, model.centers_)[0]
                wanted = f"statistic == 'centers' and factor == {factor}"
                found = {"groups": test.significant(), "formula": effect.significant()}
                hits.append({name: len(rows.query(wanted)) > 0 for name, rows in found.items()})
            else:
                found = test.table.groupby("statistic")["p_corrected"].min() <= 0.05
                hits.append({**found, "formula": len(effect.significant()) > 0})
    kind = "power" if shift else "error rate"
    return {f"{kind}, {name}": np.mean([hit[name] for hit in hits]) for name in hits[0]}


def calibrate_sessions(stopwatch, seed, n_studies):
    """How often two like sessions of eight unlike people are declared different."""
    people = {"person": np.repeat(range(8), 2), "session": ["pre", "post"] * 8}
    options = {"n_factors": 3, "n_samples": 60, "center_sd": 0.5, "noise": 0.5, "smoothness": 1}
    hits = []
    with stopwatch:
        for rng in np.random.default_rng(seed).spawn(n_studies):
            study = make_htfa_data((20, 20), n_subjects=8, random_state=rng, **options)
            sessions = [half for X in study.data for half in np.split(X, 2)]
            model = HTFA(3).fit(sessions, coords=study.coords)
            test = permutation_test(model, participants=people, formula="session", within="person")
            hits.append(len(test.significant()) > 0)
    return {"error rate": np.mean(hits)}


def calibrate_recorded(stopwatch, seed, n_studies):
    """How often made-up labels on the halves of Haxby's twelve runs give a finding."""
    import nibabel

    folder = Path(os.environ["NEUROBASIS_TEST_DATA"], "fmri/haxby")
    runs = [nibabel.load(file) for file in sorted(folder.glob("run*_slice.nii.gz"))]
    halves = [run.slicer[..., part] for run in runs for part in (slice(60), slice(60, 120))]
    hits = []
    with stopwatch:
        model = HTFA(12, mask=folder / "mask_slice.nii.gz").fit(halves)
        for rng in np.random.default_rng(seed).spawn(n_studies):
            # A run stands for a person, and its halves for sessions in a random order.
            arm = rng.permutation([0] * 4 + [1] * 8).repeat(2)
            people = {
                "person": np.repeat(range(12), 2),
                "arm": arm,
                "age": rng.uniform(20, 60, 12).repeat(2) + 10 * arm,
                "session": rng.permuted([["pre", "post"]] * 12, axis=1).ravel(),
            }
            design = {"participants": people, "formula": "arm + age + session", "within": "person"}
            tests = {
                term: permutation_test(
                    model, term=term, n_permutations=199, random_state=rng, **design
                )
                for term in ("arm", "session")
            }
            hits.append({term: len(test.significant()) > 0 for term, test in tests.items()})
    return {f"error rate, {term}": np.mean([hit[term] for hit in hits]) for term in hits[0]}


def compare(stopwatch, seed, center_sd, n_samples=60, noise=0.7):
    """Subjects' centre errors and time-point decoding, from HTFA and from its two rivals."""
    options = {"n_subjects": 10, "n_factors": 8, "n_samples": n_samples, "width_sd": center_sd / 10}
    study = make_htfa_data(
        (32, 32),
        center_sd=center_sd,
        noise=noise,
        smoothness=1,
        shared=0.8,
        random_state=100 + seed,
        **options,
    )
    settings = {"standardize": n_samples == 1 and "auto"}
    with stopwatch:
        model = HTFA(8, **settings).fit(study.data, coords=study.coords)
    fits, figures = {"HTFA": model.subjects_}, {}
    for name, own in ("template", {"init": model, "max_iter": 0}), ("apart", {}):
        fits[name] = [TFA(8, **settings, **own).fit(x, coords=study.coords) for x in study.data]
    for name, each in fits.items():
        pairs = zip(study.subject_centers, each, strict=True)
        gaps = [fit.centers_[match_components(true, fit.centers_)] - true for true, fit in pairs]
        figures[f"error, {name}"] = np.linalg.norm(gaps, axis=2).mean()
        if n_samples > 1:
            weights = [
                fit.weights_[:, match_components(model.centers_, fit.centers_)] for fit in each
            ]
            figures[f"decoding, {name}"] = identified(np.array(weights))
    return figures


def identified(weights):
    """The share of each subject's samples that correlate best with the others' same sample."""
    z = (weights - weights.mean(axis=1, keepdims=True)) / weights.std(axis=1, keepdims=True)
    n = z.shape[1]
    return np.mean(
        [np.corrcoef(x, z.sum(axis=0) - x)[:n, n:].argmax(axis=1) == range(n) for x in z]
    )
