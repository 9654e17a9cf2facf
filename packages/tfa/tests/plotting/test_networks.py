import base64
import json
import re

import numpy as np
import pytest
from matplotlib import colormaps, pyplot
from matplotlib.animation import FuncAnimation
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_rgba, to_rgba_array
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.distance import pdist

from neurobasis.core.plotting import new_figure
from neurobasis.tfa import HTFA, TFA, dynamic_connectivity, isfc, make_htfa_data, plotting

CENTERS = np.array([[-35, -60, 20], [35, -55, 15], [-25, 30, 15], [25, 10, 35]], dtype=float)
EDGES = np.array(
    [[1, 0.8, -0.6, 0.1], [0.8, 1, np.nan, 0], [-0.6, np.nan, 1, 0.3], [0.1, 0, 0.3, 1]]
)


@pytest.fixture(scope="module")
def images():
    options = {"n_subjects": 1, "n_samples": 12, "n_factors": 2, "random_state": 0}
    return make_htfa_data(mask="mni152", resolution=10, **options).images


@pytest.fixture(scope="module")
def brain(images):
    return TFA(4, init=(CENTERS, 100.0), max_iter=0).fit(images[0])


@pytest.fixture(scope="module")
def htfa():
    groups = [("a", "a1")] * 2 + [("b", "b1")] * 2 + [("b", "b2")] * 2
    study = make_htfa_data((30, 30), n_subjects=6, n_samples=20, n_factors=3, random_state=0)
    model = HTFA(3, standardize=False)
    return model.fit(study.data, coords=study.coords, groups=groups, subject_ids=list("uvwxyz"))


def axes():
    return new_figure(10, 4).add_subplot()


def parts(ax, kind):
    return [artist for artist in ax.collections if type(artist) is kind]


def places(ax, panel=0):
    return np.asarray(parts(ax, PathCollection)[panel].get_offsets())


def edges(ax, panel=0):
    """Return the drawn edges by their nodes' numbers."""
    lines, nodes = parts(ax, LineCollection)[panel], places(ax, panel).tolist()
    pairs = [tuple(nodes.index(end) for end in line.tolist()) for line in lines.get_segments()]
    return dict(zip(pairs, lines.get_array(), strict=True))


@pytest.mark.parametrize(("view", "plane"), [("x", [1, 2]), ("y", [0, 2]), ("z", [0, 1])])
def test_nodes_lie_where_they_belong_in_the_glass_brain(brain, view, plane):
    from nilearn.plotting.glass_brain import plot_brain_schematics

    ax = plotting.plot_network(brain, EDGES, nodes="centers", views=view, ax=axes())
    shift = places(ax) - CENTERS[:, plane]
    assert_allclose(shift, shift[[0] * 4])
    reference = axes()
    plot_brain_schematics(reference, view)
    to_mm = reference.patches[0].get_transform() - reference.transData
    expected = to_mm.transform(np.vstack([p.get_path().vertices for p in reference.patches]))
    drawn = np.vstack([patch.get_path().vertices for patch in ax.patches]) - shift[0]
    assert_allclose(np.sort(drawn, axis=0), np.sort(expected, axis=0), atol=1e-9)


def test_views_keep_distances_and_hemispheres_show_their_own_nodes(brain):
    ax = plotting.plot_network(brain, EDGES, views="xyzlr", ax=axes())
    centroids = brain.factor_table().filter(like="centroid").to_numpy()
    for panel, plane in enumerate([[1, 2], [0, 2], [0, 1]]):
        assert_allclose(np.diff(places(ax, panel), axis=0), np.diff(centroids[:, plane], axis=0))
    assert_allclose(np.diff(places(ax, 3), axis=0)[0], (centroids[2] - centroids[0])[1:] * [-1, 1])
    assert_allclose(np.diff(places(ax, 4), axis=0)[0], (centroids[3] - centroids[1])[1:])
    assert (edges(ax, 3), edges(ax, 4)) == ({(0, 1): -0.6}, {})


@pytest.mark.parametrize("threshold", [0.6, "75%"])
def test_edges_are_signed_and_thresholded(brain, threshold):
    ax = plotting.plot_network(brain, EDGES, threshold=threshold, ax=axes())
    assert edges(ax) == {(0, 1): 0.8, (0, 2): -0.6}
    assert parts(ax, LineCollection)[0].get_clim() == (-0.8, 0.8)


def test_each_node_takes_its_own_style_and_text_stays_text(brain):
    colors, names = ["red", "C2", "#123456", "k"], ["$a^$", "b", "c", "d"]
    style = {"node_size": [10, 20, 30, 40], "labels": names, "legend": {"$x^$": "red", "_y": "k"}}
    ax = plotting.plot_network(brain, node_color=colors, ax=axes(), **style)
    ax.figure.draw_without_rendering()
    dots = parts(ax, PathCollection)[2]
    assert_allclose(dots.get_facecolors(), to_rgba_array(colors))
    assert_allclose(dots.get_sizes(), [10, 20, 30, 40])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$x^$", "_y"]
    assert sum(text.get_text() == "$a^$" for text in ax.texts) == 3
    for given, expected in [
        ((0.1, 0.2, 0.3, 1.0), [(0.1, 0.2, 0.3, 1)] * 4),
        ([0, 1, 2, 4], colormaps["viridis"]([0, 0.25, 0.5, 1.0])),
        (["red", (0, 0, 1), "k", "k"], to_rgba_array(["red", "blue", "k", "k"])),
    ]:
        ax = plotting.plot_network(brain, node_color=given, views="z", ax=axes())
        assert_allclose(parts(ax, PathCollection)[0].get_facecolors(), expected)


def test_components_repeat_their_factors_colour_and_edges(images):
    centers = np.stack([CENTERS, CENTERS + np.array([0, 20, -10])], axis=1)
    start = centers, np.full((4, 2), 100.0), np.tile([0.75, 0.25], (4, 1))
    model = TFA(4, components_per_factor=2, init=start, max_iter=0).fit(images[0])
    style = {"threshold": 0.7, "node_size": 80, "views": "z"}
    ax = plotting.plot_network(model, EDGES, nodes="components", ax=axes(), **style)
    assert edges(ax) == dict.fromkeys([(0, 2), (0, 3), (1, 2), (1, 3)], 0.8)
    assert_allclose(pdist(places(ax)), pdist(centers.reshape(8, 3)[:, :2]), atol=0.5)
    dots = parts(ax, PathCollection)[0]
    assert_allclose(dots.get_sizes(), [60, 20] * 4)
    assert_allclose(dots.get_facecolors(), [to_rgba(f"C{i // 2}") for i in range(8)])
    discs = plotting.plot_components(model, 1, ax=axes()).collections[2]
    middles = [path.get_extents().get_points().mean(axis=0) for path in discs.get_paths()]
    assert_allclose(np.abs(middles[1] - middles[0]), [0, 20], atol=0.5)
    assert_allclose(discs.get_edgecolors(), [to_rgba("C1")] * 2)


def test_each_level_has_its_own_nodes_and_its_own_subjects_edges(htfa):
    for choice, centers, members in [
        ({}, htfa.centers_, range(6)),
        ({"subject": "w"}, htfa.subjects_[2].centers_, [2]),
        ({"subject": 4}, htfa.subjects_[4].centers_, [4]),
        ({"group": "b"}, htfa.group_centers_["b"], [2, 3, 4, 5]),
        ({"group": "b2"}, htfa.group_centers_["b", "b2"], [4, 5]),
    ]:
        ax = plotting.plot_network(htfa, nodes="centers", ax=axes(), **choice)
        assert_allclose(np.diff(places(ax), axis=0), np.diff(centers, axis=0))
        each = [np.corrcoef(htfa.subjects_[s].time_courses().T)[0, 2] for s in members]
        assert edges(ax)[0, 2] == pytest.approx(np.tanh(np.arctanh(each).mean()))
        image = plotting.plot_factor_maps(htfa, 0, ax=axes(), **choice).images[-1]
        assert_allclose(
            np.unravel_index(image.get_array().T.argmax(), (30, 30)), centers[0], atol=0.5
        )
    assert_array_equal(isfc(htfa, per_subject=True)[:2], isfc(htfa.subjects_[:2], per_subject=True))


def test_frames_change_edges_and_styles_on_one_scale(brain, tmp_path):
    ax, sizes = axes(), np.arange(12.0).reshape(3, 4) * 20
    style = {"node_size": sizes, "node_color": sizes, "views": "z", "threshold": 0}
    movie = plotting.animate_network(brain, window=10, ax=ax, **style)
    movie.save(tmp_path / "network.gif", writer="pillow", dpi=30)
    with Image.open(tmp_path / "network.gif") as gif:
        assert gif.n_frames == 3
    matrices = dynamic_connectivity(brain, 10)
    assert edges(ax)[1, 3] == pytest.approx(matrices[2, 1, 3])
    assert parts(ax, LineCollection)[0].norm.vmax == pytest.approx(
        np.abs(np.triu(matrices, 1)).max()
    )
    dots = parts(ax, PathCollection)[0]
    assert_allclose(dots.get_sizes(), sizes[2])
    assert_allclose(dots.get_facecolors(), colormaps["viridis"](sizes[2] / sizes.max()))
    assert ax.get_title() == "Samples 2 to 11"


def test_saving_draws_each_frame_once(brain, tmp_path):
    def n_drawings(movie):
        canvas, drawings = pyplot.gcf().canvas, []
        pyplot.close()
        canvas.mpl_connect("draw_event", drawings.append)
        movie.save(tmp_path / "network.gif", writer="pillow", dpi=20)
        canvas.draw_idle()
        return len(drawings)

    # Some versions of matplotlib draw again after each frame, whatever the figure.
    bare = n_drawings(FuncAnimation(pyplot.figure(), lambda frame: [], frames=3))
    assert n_drawings(plotting.animate_network(brain, window=10, views="z")) == bare


def test_labels_of_close_nodes_cover_neither_each_other_nor_the_nodes(images):
    centers = np.array([[0, 0, 0], [3, 0, 0], [0, 5, 0], [3, 5, 0]], dtype=float)
    model = TFA(4, init=(centers, 100.0), max_iter=0).fit(images[0])
    names = ["10", "11", "12", "13"]
    ax = plotting.plot_network(model, EDGES, nodes="centers", labels=names, views="z", ax=axes())
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent().padded(-1) for text in ax.texts if text.get_text() in names]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 4
    assert not any(box.count_contains(ax.transData.transform(places(ax))) for box in boxes)


def test_among_many_factors_only_those_with_edges_stand_out(images):
    centers = np.random.default_rng(0).uniform(-40, 40, (70, 3))
    model = TFA(70, init=(centers, 100.0), max_iter=0).fit(images[0])
    matrix = np.zeros((70, 70))
    matrix[[3, 65], [65, 3]] = 0.9
    ax = plotting.plot_network(model, matrix, views="z", ax=axes())
    assert [text.get_text() for text in ax.texts if text.get_text().isdecimal()] == ["3", "65"]
    sizes = parts(ax, PathCollection)[0].get_sizes()
    assert_array_equal(np.flatnonzero(sizes > sizes.min()), [3, 65])


def test_an_estimator_plots_its_factors(brain, htfa):
    for model in (brain, htfa):
        ax, expected = axes(), plotting.plot_factors(model, ax=axes())
        assert model.plot(ax) is ax
        assert len(ax.texts) > len(model.centers_)
        assert [t.get_position() for t in ax.texts] == [t.get_position() for t in expected.texts]


def test_one_sample_has_nodes_and_no_edges(brain):
    lone = TFA(4, init=brain, max_iter=0).fit(
        brain.factors_[0] - brain.factors_[1], coords=brain.coords_
    )
    ax = plotting.plot_network(lone, ax=axes())
    assert (len(places(ax)), edges(ax)) == (4, {})


def test_the_interactive_view_holds_the_network_and_nothing_remote(brain):
    labels = ["</script><b>", "b & c", "c", "d"]
    page = plotting.view_network(brain, EDGES, nodes="centers", threshold=0.5, labels=labels).html
    info = json.JSONDecoder().raw_decode(page.partition("var connectomeInfo = ")[2])[0][
        "connectome"
    ]

    def numbers(name):
        return np.frombuffer(base64.b64decode(info[name]), "<f4")

    assert_allclose([numbers(f"_marker_{axis}") for axis in "xyz"], CENTERS.T)
    assert_allclose(numbers("_con_w")[::3], [0.8, -0.6])
    assert info["marker_labels"][:2] == ["‹/script›‹b›", "b & c"]
    assert not re.search(r"<(link|script)[^>]*https?:", page)


def test_brainnet_files(brain, tmp_path):
    options = {"nodes": "centers", "threshold": 0.5, "labels": ["left a", "b", "", "d"]}
    node, edge, surface = plotting.write_brainnet(brain, tmp_path / "net.v1", EDGES, **options)
    assert node.name == "net.v1.node"
    rows = np.loadtxt(node, dtype=str)
    assert_allclose(rows[:, :5].astype(float), np.column_stack([CENTERS, [1, 2, 3, 4], [1] * 4]))
    assert rows[:, 5].tolist() == ["left_a", "b", "-", "d"]
    assert_allclose(np.loadtxt(edge), np.where(np.abs(EDGES) > 0.5, EDGES, 0) - np.eye(4))
    lines = surface.read_text().splitlines()
    n = int(lines[0])
    faces = np.loadtxt(lines[n + 2 :], dtype=int)
    assert (len(faces), faces.min(), faces.max()) == (int(lines[n + 1]), 1, n)


def test_bad_requests_are_named(brain, htfa):
    for model, options, message in [
        (brain, {"connectivity": np.eye(3)}, r"give \(4, 4\)"),
        (brain, {"connectivity": np.tri(4)}, "not symmetric"),
        (brain, {"threshold": "high"}, "percentile"),
        (brain, {"node_size": [1, 2]}, "node_size"),
        (brain, {"node_color": ["r", "g"]}, "node_color"),
        (brain, {"node_color": "rouge"}, "node_color"),
        (brain, {"labels": ["a"]}, "labels"),
        (brain, {"subject": 0}, "the model is a TFA"),
        (htfa, {"views": "l"}, "letters of 'z'"),
        (htfa, {"subject": "q"}, "subject is 'q'"),
        (htfa, {"group": "c"}, "group is 'c'"),
    ]:
        with pytest.raises(ValueError, match=message):
            plotting.plot_network(model, ax=axes(), **options)
    with pytest.raises(ValueError, match="MNI152"):
        plotting.view_network(htfa)
    with pytest.raises(ValueError, match="either window"):
        plotting.animate_network(brain)
