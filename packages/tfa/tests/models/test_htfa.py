import os
import pickle
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from neurobasis import tfa
from neurobasis.core import load
from neurobasis.core.linalg import match_components
from neurobasis.tfa import HTFA, TFA, make_htfa_data


def small(**options):
    settings = {"n_subjects": 4, "n_factors": 3, "n_samples": 30, "center_sd": 0.4}
    return make_htfa_data((18, 16), **settings | {"random_state": 0} | options)


def fitted(study, groups=None, **settings):
    model = HTFA(len(study.centers), **{"standardize": False} | settings)
    return model.fit(study.data, coords=study.coords, groups=groups)


def errors(model, study):
    """Distances (subjects, factors) under the template's labels, so a swap counts as an error."""
    order = match_components(study.centers, model.centers_)
    found = np.array([subject.centers_[order] for subject in model.subjects_])
    return np.linalg.norm(found - study.subject_centers, axis=2)


@pytest.fixture(scope="module")
def study():
    return small()


@pytest.fixture(scope="module")
def model(study):
    return fitted(study)


def test_simulated_study_has_the_stated_spreads_shifts_and_correlations():
    truth = make_htfa_data(
        (40, 40),
        n_factors=4,
        groups=["a", "b"] * 30,
        group_shifts={"b": [1.5, 0]},
        center_sd=0.5,
        shared=0.6,
        noise=2,
        smoothness=2,
        random_state=0,
    )
    moves = truth.subject_centers - truth.centers
    assert_allclose(moves[1::2].mean(axis=(0, 1)), [1.5, 0], atol=0.15)
    assert moves[::2].std() == pytest.approx(0.5, rel=0.15)
    correlations = np.corrcoef(np.reshape(truth.weights, (60, -1)))
    assert np.median(correlations) == pytest.approx(0.6, abs=0.06)
    first = truth.subjects[0]
    noise = (first.data - first.weights @ first.factors).reshape(-1, 40, 40)
    assert noise.std() == pytest.approx(2, rel=0.03)
    assert np.mean(noise[:, 4:] * noise[:, :-4]) / 4 == pytest.approx(np.exp(-1), abs=0.05)


def test_weak_sources_that_the_pooled_fit_misses_are_recovered():
    truth = make_htfa_data(random_state=5)
    model = fitted(truth)
    order = match_components(truth.centers, model.centers_)
    assert np.abs(model.centers_[order] - truth.subject_centers.mean(axis=0)).max() < 0.05
    assert errors(model, truth).max() < 0.15
    assert_allclose(np.sqrt(model.center_covariance_.diagonal()), 1, atol=0.35)


def test_attributes_follow_from_the_subjects(model, study):
    assert errors(model, study).max() < 0.1
    assert_allclose(model.centers_, np.mean([s.centers_ for s in model.subjects_], axis=0))
    assert_allclose(model.widths_, np.mean([s.widths_ for s in model.subjects_], axis=0))
    assert_allclose(model.template_center_covariance_, model.center_covariance_ / 4)
    assert_allclose(model.subjects_[0].prior.center_covariance, model.center_covariance_)
    pairs = zip(study.data, model.subjects_, strict=True)
    rss = sum(((x - s.weights_ @ s.factors_) ** 2).sum() for x, s in pairs)
    tss = sum(((x - x.mean(axis=0)) ** 2).sum() for x in study.data)
    assert model.statistics_.r2 == pytest.approx(1 - rss / tss)
    assert model.statistics_.n_parameters == 4 * 3 * (3 + 30) + 1
    assert len(model.center_history_) == len(model.objective_trace_) + 1 == model.n_rounds_ + 1
    assert_allclose(model.factors_at(study.coords[:5]), model.factors_[:, :5])


@pytest.mark.parametrize(
    "settings",
    [
        {"template_update": "fixed"},
        {"template_update": "brainiak"},
        {"init": "subject", "random_state": 0},
        {"loss": "huber", "n_init": 2, "random_state": 0},
        {"mode": "exact", "weight_method": "ols"},
        {"subsample": (0.8, 0.8), "random_state": 0},
    ],
    ids=str,
)
def test_every_setting_recovers_the_subjects(study, settings):
    model = fitted(study, **settings)
    assert errors(model, study).mean() < 0.06
    if settings.get("template_update") == "brainiak":
        default = np.cov(study.coords.T) * 3 ** (-2 / 3)
        expected = default / (1 + 4 * model.n_rounds_)
        assert_allclose(model.template_center_covariance_, expected, atol=1e-12)


@pytest.mark.parametrize("kernel", ["rbf", "laplace", "mexican_hat"])
@pytest.mark.parametrize("components", [1, 2])
def test_kernels_and_mixtures_recover_the_fields(kernel, components):
    options = {"kernel": kernel, "components_per_factor": components}
    truth = small(n_factors=2, n_subjects=3, **options)
    model = fitted(truth, **options)
    order = match_components(truth.centers, model.centers_)
    for found, true in zip(model.subjects_, truth.subjects, strict=True):
        assert np.corrcoef(found.factors_[order], true.factors).diagonal(2).min() > 0.99


def test_subjects_differ_in_voxels_and_length_and_may_lie_in_a_slice():
    truth, rng = small(n_samples=[20, 300, 1, 45]), np.random.default_rng(0)
    kept = [rng.random(len(truth.coords)) < 0.8 for _ in range(4)]
    data = [x[:, keep] for x, keep in zip(truth.data, kept, strict=True)]
    coords = [np.insert(truth.coords[keep], 2, 7.0, axis=1) for keep in kept]
    model = HTFA(3, standardize=False).fit(data, coords=coords)
    order = match_components(truth.centers, model.centers_[:, :2])
    for s in (0, 1, 3):
        assert_allclose(model.subjects_[s].centers_[order, :2], truth.subject_centers[s], atol=0.15)
    assert_allclose(model.centers_[:, 2], 7)


def test_sketching_does_not_widen_a_template_that_holds_its_subjects():
    truth = make_htfa_data(
        (140, 140),
        n_subjects=2,
        n_factors=3,
        n_samples=12,
        center_sd=0,
        width_sd=0,
        width_range=(10, 14),
        noise=0.002,
        random_state=0,
    )
    model = fitted(truth, prior_strength=1e12)
    assert_allclose(
        model.widths_[match_components(truth.centers, model.centers_)], truth.widths, rtol=0.01
    )


@pytest.mark.parametrize(
    ("center_sd", "n_samples", "noise"),
    [(0.1, 60, 0.7), (0.4, 60, 0.7), (1.2, 60, 0.7), (1.0, 1, 0.2)],
)
def test_hierarchy_matches_or_beats_the_template_and_separate_fits(center_sd, n_samples, noise):
    options = {"noise": noise, "smoothness": 1.0, "shared": 0.8, "width_sd": center_sd / 10}
    truth = make_htfa_data(
        (32, 32),
        n_subjects=10,
        n_factors=6,
        n_samples=n_samples,
        center_sd=center_sd,
        random_state=7,
        **options,
    )
    standardize = n_samples == 1 and "auto"
    model = fitted(truth, standardize=standardize)
    apart = [TFA(6, standardize=standardize).fit(x, coords=truth.coords) for x in truth.data]

    def error(centers):
        pairs = zip(centers, truth.subject_centers, strict=True)
        return np.mean([np.linalg.norm(c[match_components(t, c)] - t, axis=1) for c, t in pairs])

    rivals = error([model.centers_] * 10), error([fit.centers_ for fit in apart])
    ours = error([subject.centers_ for subject in model.subjects_])
    assert ours <= 1.02 * min(rivals)
    assert ours < 0.9 * max(rivals)


def test_nested_groups_solve_the_tree_and_keep_a_fit_without_labels():
    inner = list("aabbccdd")
    truth = small(n_subjects=8, groups=inner, group_shifts={"d": [0, 1.5]}, center_sd=0.2)
    model = fitted(truth, list(zip("xxxxyyyy", inner, strict=True)))
    nodes, own = model.group_centers_, [subject.centers_ for subject in model.subjects_]
    assert_allclose(model.centers_, (nodes["x"] + nodes["y"]) / 2)
    assert_allclose(nodes["y"], (model.centers_ + nodes["y", "c"] + nodes["y", "d"]) / 3)
    assert_allclose(nodes["y", "d"], (nodes["y"] + own[6] + own[7]) / 3)
    assert (nodes["y", "d"] - nodes["y", "c"])[:, 1].mean() == pytest.approx(1.5 * 2 / 3, abs=0.2)
    plain = fitted(truth)
    assert np.trace(model.center_covariance_) < np.trace(plain.center_covariance_)
    for blind, subject in zip(model._unlabelled, plain.subjects_, strict=True):
        assert_array_equal(blind.centers_, subject.centers_)
    (new,) = model.fit_subjects(truth.data[7:], groups=[("y", "d")])
    assert_allclose(new.prior.mean.mean_centers, nodes["y", "d"])


def test_two_samples_of_a_few_voxels_are_enough(study):
    model = HTFA(1).fit([x[:2, :20] for x in study.data], coords=study.coords[:20])
    assert np.shape(model.weights_) == (4, 2, 1)
    assert np.isfinite(model.weights_).all()


def test_order_of_subjects_does_not_matter(model, study):
    other = HTFA(3, standardize=False).fit(study.data[::-1], coords=study.coords)
    assert_allclose(other.centers_, model.centers_, atol=2e-3)


def test_given_template_and_free_fits_keep_the_labels(study):
    free = [TFA(3, standardize=False).fit(x, coords=study.coords) for x in study.data]
    model = HTFA(3, standardize=False, init=(study.centers, study.widths))
    model.fit(study.data, coords=study.coords, free_fits=free)
    assert_allclose(model.centers_, study.subject_centers.mean(axis=0), atol=0.05)
    assert_array_equal(np.sort(model.free_widths_[2]), np.sort(free[2].widths_))
    frozen = fitted(study, init=(study.centers, study.widths), max_iter=0)
    assert_allclose(frozen.subjects_[1].centers_, study.centers)


def test_new_subjects_get_their_own_factors_in_the_template_order():
    truth = small(n_subjects=6)
    model = HTFA(3, standardize=False).fit(truth.data[:5], coords=truth.coords)
    order = match_components(truth.centers, model.centers_)
    (weights,) = model.transform(truth.data[5:])
    assert np.corrcoef(weights[:, order].T, truth.weights[5].T).diagonal(3).min() > 0.99
    (new,) = model.fit_subjects(truth.data[5:])
    assert_allclose(new.centers_[order], truth.subject_centers[5], atol=0.1)
    assert model.score(truth.data[5:]) == new.statistics_.r2


def test_save_pickle_clone_and_refit(model, study, tmp_path):
    grouped = fitted(study, [1, 1, 2, 2])
    grouped.save(tmp_path / "model.zip")
    for copy in load(tmp_path / "model.zip"), pickle.loads(pickle.dumps(grouped)):
        assert_array_equal(copy.group_centers_[2], grouped.group_centers_[2])
        assert_array_equal(copy.transform(study.data[:1]), grouped.transform(study.data[:1]))
    for again in clone(model), grouped:
        again.fit(study.data, coords=study.coords)
        assert_array_equal(again.centers_, model.centers_)
        assert again.groups_ is None
        assert not again.group_centers_


def test_running_out_of_rounds_warns_once(study):
    with pytest.warns(ConvergenceWarning, match="max_rounds=1") as caught:
        assert not fitted(study, max_rounds=1, max_iter=1).converged_
    assert len(caught) == 1


@pytest.fixture
def files(tmp_path):
    truth = make_htfa_data(
        (9, 8, 7), spacing=3, n_subjects=3, n_factors=2, n_samples=20, random_state=0
    )
    for i, image in enumerate(truth.images):
        image.to_filename(tmp_path / f"s{i}.nii.gz")
    return sorted(tmp_path.glob("*.gz"))


def test_paths_images_and_workers_agree(files):
    serial = HTFA(2).fit([nibabel.load(file) for file in files])
    parallel = HTFA(2, n_jobs=2).fit(files[0].parent)
    assert_array_equal(parallel.weights_, serial.weights_)
    assert_array_equal(parallel.factors_img_.get_fdata(), serial.factors_img_.get_fdata())
    assert parallel.subject_ids_ == [str(file) for file in files]
    assert parallel.subjects_[0].coords_ is parallel.subjects_[2].coords_
    assert_allclose(parallel.transform(files[:1])[0], serial.weights_[0], atol=0.02)


def test_bad_files_are_named_before_any_is_read(files, monkeypatch):
    ids, empty = ["ann", "bob", "cy"], np.zeros((9, 8, 7))
    files[2].write_bytes(files[2].read_bytes()[:20000])
    with pytest.raises(ValueError, match=r"Subject 'cy'.*truncated"):
        HTFA(2).fit(files, subject_ids=ids)
    monkeypatch.setattr("neurobasis.tfa._inputs.study.read_recording", None)
    with pytest.raises(ValueError, match=r"Subject 'bob'.*empty"):
        HTFA(2, mask=[None, empty, None]).fit(files, subject_ids=ids)
    files[2].write_text("no image")
    with pytest.raises(ValueError, match=r"Subject 'cy'.*cannot be read"):
        HTFA(2).fit(files, subject_ids=ids)
    with pytest.raises(FileNotFoundError, match="Subject 'bob'"):
        HTFA(2).fit([files[0], "absent.nii"], subject_ids=ids[:2])


def test_bad_arguments_are_refused(study):
    (a, b, c, _), points = study.data, study.coords
    for X, options, message in [
        ([a, b.T], {}, r"Subject 1.*transposed"),
        ([a, 0 * b], {}, r"Subject 1.*constant"),
        ([a], {}, "at least two"),
        ([a, b, a], {}, "same data"),
        ([a, b], {"subject_ids": ["p", "p"]}, "repeats 'p'"),
        ([a, b], {"subject_ids": ["p"]}, "each of 2 subjects"),
        ([a, b, c], {"coords": [points, points, points + 100]}, r"Subject 2.*one space"),
        ([a, b], {"coords": [points, np.insert(points, 2, 0, axis=1)]}, r"Subject 1 has 3-D"),
    ]:
        with pytest.raises(ValueError, match=message):
            HTFA(3).fit(X, **{"coords": points} | options)
    with pytest.raises(TypeError, match="one item per subject"):
        HTFA(3).fit(a, coords=points)
    with pytest.raises(ValueError, match="has no groups"):
        fitted(study, [0, 0, 1, 1], template_update="brainiak")


def test_subjects_are_counted_from_the_data_without_mpi():
    code = """
import sys
sys.modules["mpi4py"] = None
from neurobasis.tfa import HTFA, make_htfa_data
study, model = make_htfa_data((9, 9), n_factors=1, random_state=0), HTFA(1)
print([len(model.fit(study.data[:n], coords=study.coords).subjects_) for n in (5, 2)])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[5, 2]"


@pytest.mark.filterwarnings("ignore:Subject 5. The mean")
def test_thirty_real_contrast_maps():
    path = Path(os.environ.get("NEUROBASIS_TEST_DATA", ""), "fmri/wager2008/contrasts.nii.gz")
    if not path.exists():
        pytest.skip("NEUROBASIS_TEST_DATA does not hold wager2008")
    stack = nibabel.load(path)
    maps = nibabel.four_to_three(nibabel.Nifti1Image(stack.get_fdata(), stack.affine))
    model = HTFA(10, mask="mni152").fit(maps)
    values = stack.get_fdata()[model.space_.mask].T
    rebuilt = np.concatenate([s.weights_ @ s.factors_ for s in model.subjects_])
    expected = 1 - ((values - rebuilt) ** 2).mean() / values.var(axis=1).mean()
    assert model.statistics_.r2 == pytest.approx(expected, abs=1e-4)
    assert expected > 0.2


def test_whatever_draws_random_numbers_repeats_by_default(study, model):
    calls = [
        lambda: TFA(3, subsample=(0.5, 0.5)).fit(study.data[0], coords=study.coords).centers_,
        lambda: fitted(study, subsample=(0.8, 0.8)).centers_,
        lambda: tfa.permutation_test(model, groups=[0, 0, 1, 1], n_permutations=20).labels,
        lambda: tfa.decode_time_points(model, n_permutations=5).halves,
        lambda: tfa.held_out_reconstruction(
            TFA(3), study.data[0], coords=study.coords, block_size=4
        ).table["ridge"],
    ]
    for call in calls:
        assert_array_equal(call(), call())
