from itertools import pairwise

import matplotlib
import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial.transform import Rotation
from sklearn.exceptions import NotFittedError

from neurobasis.core.images import mni152_space
from neurobasis.core.plotting import Scene, new_figure
from neurobasis.tfa import TFA, make_tfa_data, plotting

OBLIQUE = nibabel.affines.from_matvec(Rotation.from_rotvec([0.3, 0.2, 0.1]).as_matrix() * 2)
POINTS = np.random.default_rng(0).random((600, 3))
LAYOUTS = {
    "2-D grid": {"shape": (14, 10), "spacing": (1, 2)},
    "single slice": {"shape": (14, 1, 10)},
    "oblique slice": {"mask": nibabel.Nifti1Image(np.ones((14, 10, 1)), OBLIQUE)},
    "oblique volume": {"mask": nibabel.Nifti1Image(np.ones((10, 9, 8)), OBLIQUE)},
    "2-D points": {"coords": POINTS[:, :2]},
    "rounded 3-D points": {"coords": POINTS.round(3)},
    "brain": {"mask": "mni152", "resolution": 10},
}


def fit(**layout):
    truth = make_tfa_data(n_factors=2, n_samples=20, noise=0.01, random_state=1, **layout)
    model = TFA(n_factors=2, standardize=False, random_state=0, mask=truth.space)
    if truth.space is None:
        return model.fit(truth.data, coords=truth.coords), truth
    return model.fit(truth.data), truth


def axes():
    return new_figure().add_subplot()


def peak_of(image):
    values = np.ma.masked_invalid(image.get_array())
    row, column = np.argwhere(values == values.max()).mean(axis=0)  # A voxel may be many pixels.
    left, right, bottom, top = image.get_extent()
    shares = (np.array([column, row]) + 0.5) / values.shape[::-1]
    return [left, bottom] + shares * [right - left, top - bottom]


@pytest.fixture(scope="module")
def fitted():
    return fit(shape=(24, 16))


@pytest.mark.parametrize("name", LAYOUTS)
def test_discs_lie_on_the_peaks_of_their_maps(name):
    model, truth = fit(**LAYOUTS[name])
    spread = model.factor_table()["spread"][1]
    discs = plotting.plot_factors(model, 1, ax=axes()).collections
    maps = plotting.plot_factor_maps(model, 1, ax=axes()).images[1::2]
    assert len(discs) == len(maps) == (1 if "2-D" in name or "slice" in name else 3)
    for disc, image in zip(discs, maps, strict=True):
        box = disc.get_paths()[0].get_extents()
        assert box.width == pytest.approx(2 * spread)
        assert np.linalg.norm(box.get_points().mean(axis=0) - peak_of(image)) < 1.3 * spread
    plotting.plot_reconstruction(model, truth.data, ax=axes()).figure.canvas.draw()


def test_centroid_and_spread_of_a_gaussian_are_its_centre_and_sigma():
    model, _ = fit(shape=(60, 60), width_range=(4, 6))
    table = model.factor_table()
    assert_allclose(table[["centroid_x", "centroid_y"]], model.centers_, atol=0.01)
    assert_allclose(table["spread"], np.sqrt(model.widths_ / 2), rtol=0.01)
    parts = model.weights_.T[:, :, None] * model.factors_[:, None]
    assert_allclose(table["strength"], np.sqrt((parts**2).mean(axis=(1, 2))), rtol=1e-4)


def test_data_and_reconstruction_share_a_symmetric_scale(fitted):
    model, truth = fitted
    data, rebuilt = plotting.plot_reconstruction(model, truth.data, sample=3, ax=axes()).images[
        1::2
    ]
    frames = np.array([truth.data[3], model.inverse_transform(model.weights_)[3]])
    for image, frame in zip((data, rebuilt), frames, strict=True):
        assert_allclose(image.get_array(), frame.reshape(24, 16).T, atol=1e-4)
        assert_allclose(image.get_clim(), np.percentile(abs(frames), 99) * np.array([-1, 1]), 1e-3)


@pytest.mark.parametrize(("n_samples", "runs"), [(1, None), (20, np.arange(20) // 10)])
def test_the_data_are_drawn_as_the_model_scaled_them(n_samples, runs):
    truth = make_tfa_data((12, 10), n_factors=2, n_samples=n_samples, random_state=0)
    model = TFA(n_factors=2, standardize=True).fit(truth.data, coords=truth.coords, runs=runs)
    ax = plotting.plot_reconstruction(model, truth.data, sample=0, runs=runs, ax=axes())
    expected = stats.zscore(truth.data[:10], axis=0 if n_samples > 1 else 1)[0]
    assert_allclose(ax.images[1].get_array(), expected.reshape(12, 10).T, atol=1e-6)


def test_traces_show_the_fitted_values(fitted):
    model, _ = fitted
    (line,) = plotting.plot_time_courses(model, [1], t_r=2, ax=axes()).lines
    assert_array_equal(line.get_xdata(), 2 * np.arange(20))
    assert_allclose(np.diff(line.get_ydata()), np.diff(model.weights_[:, 1]), atol=1e-5)
    (line,) = plotting.plot_convergence(model, ax=axes()).lines
    assert_array_equal(line.get_ydata(), model.objective_trace_)


def test_a_lone_sample_has_bars_for_time_courses():
    truth = make_tfa_data((12, 10), n_factors=2, n_samples=1, random_state=0)
    model = TFA(n_factors=2, standardize=True).fit(truth.data, coords=truth.coords)
    bars = plotting.plot_time_courses(model, ax=axes()).patches
    assert_allclose([bar.get_width() for bar in bars], model.weights_[0])


def test_anatomy_is_drawn_only_under_data_that_span_it():
    coords = mni152_space(8).coords
    assert Scene(coords).in_mni
    for other in (coords[coords[:, 0] < 0], coords + 25, coords / 2, coords[coords[:, 2] == 0]):
        assert not Scene(other).in_mni


def test_without_axes_a_figure_is_made_and_bad_requests_are_refused(fitted):
    matplotlib.use("agg")
    from matplotlib import pyplot

    model, _ = fitted
    needs_htfa = {"plot_prior_strength", "plot_subject_spread"}
    for name in sorted({n for n in plotting.__all__ if n.startswith("plot_")} - needs_htfa):
        assert getattr(plotting, name)(model).figure is pyplot.gcf()
        pyplot.close()
        with pytest.raises(NotFittedError):
            getattr(plotting, name)(TFA())
    with pytest.raises(ValueError, match="factors must be"):
        plotting.plot_factors(model, [2])
    with pytest.raises(ValueError, match="sample must be"):
        plotting.plot_reconstruction(model, sample=20)


def test_report_of_arrays_with_runs(tmp_path):
    truth = make_tfa_data((12, 12), n_factors=2, n_samples=20, random_state=0)
    model = TFA(n_factors=2, components_per_factor=2, random_state=0)
    model.fit(truth.data, coords=truth.coords, runs=np.arange(20) // 10)
    model.report(tmp_path / "with.html", truth.data)
    model.report(tmp_path / "without.html")
    pages = [(tmp_path / name).read_text("utf-8") for name in ("with.html", "without.html")]
    assert [page.count("data:image/png") for page in pages] == [6, 6]
    assert ["Pass the data" in page for page in pages] == [False, True]
    assert "components of each factor" in pages[0]
    with pytest.raises(ValueError, match="20 samples"):
        model.report(tmp_path / "with.html", truth.data[:5])
    assert (tmp_path / "with.html").read_text("utf-8") == pages[0]


def test_hundreds_of_factors_stay_readable():
    truth = make_tfa_data(
        (40, 40), n_factors=300, width_range=(1, 2), min_separation=1, n_samples=9, random_state=0
    )
    model = TFA(300, init=(truth.centers, truth.widths), max_iter=0)
    model.fit(truth.data, coords=truth.coords)
    ax = plotting.plot_factors(model)
    assert len(ax.collections[0].get_paths()) == 300
    assert sum(text.get_text().isdigit() for text in ax.texts) == 60
    assert len(plotting.plot_network(model).collections[0].get_segments()) == 200


def test_many_discs_of_a_volume_lie_each_in_the_slab_of_its_centroid():
    truth = make_tfa_data((20, 20, 30), n_factors=30, n_samples=9, min_separation=3, random_state=0)
    model = TFA(30, init=(truth.centers, truth.widths), max_iter=0)
    table = model.fit(truth.data, coords=truth.coords).factor_table()
    slabs = []
    for discs in plotting.plot_factors(model, ax=axes()).collections:
        radii = [path.get_extents().width / 2 for path in discs.get_paths()]
        slabs.append([(table["spread"] - radius).abs().argmin() for radius in radii])
    assert sorted(np.concatenate(slabs)) == list(range(30))
    heights = [table["centroid_z"][slab] for slab in slabs]
    assert len(heights) == 5
    assert all(low.max() < high.min() for low, high in pairwise(heights))
