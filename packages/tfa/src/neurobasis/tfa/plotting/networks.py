"""Networks of factors on a brain, still and animated."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.checks import check_choice, check_number
from neurobasis.core.plotting import Scene, Sheet, View, color_bar, get_axes
from neurobasis.core.typing import BoolArray, FloatArray, IntArray
from neurobasis.tfa._inference.connectivity import dynamic_connectivity, mean_correlation
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA
from neurobasis.tfa.plotting.labels import write_labels
from neurobasis.tfa.plotting.levels import (
    as_components,
    factor_color,
    footprints,
    glass_scene,
    level,
    members,
    on_cortex,
)
from neurobasis.tfa.plotting.maps import Surface

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes

_HEMISPHERES = {"l": "left hemisphere", "r": "right hemisphere"}
EDGE_COLORS = "RdBu_r"
_EDGES_PER_FACTOR = 2
_MOST_EDGES = 200  # more would hide the brain and each other
_MOST_SURFACE_EDGES = 30  # these run from one view to another, across all between
_MOST_LABELS = 60
_LONE_NODE = 5.0  # the area, among many factors, of one without edges
_RGB = ((3,), (4,))


def plot_network(
    model: TFA | HTFA,
    connectivity: ArrayLike | None = None,
    *,
    subject: Hashable = None,
    group: Hashable = None,
    threshold: float | str | None = None,
    nodes: str = "centroids",
    node_color: Any = None,
    node_cmap: Any = "viridis",
    node_size: ArrayLike | None = None,
    labels: bool | Sequence[str] | None = None,
    legend: Mapping[str, Any] | None = None,
    views: str | None = None,
    mni: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw factors as nodes, and their strongest connections as red (+) and blue (−) edges.

    Parameters
    ----------
    model : fitted TFA or HTFA
        The fitted model.
    connectivity : array of shape (K, K), optional
        A symmetric matrix, such as that of :func:`~neurobasis.tfa.isfc`; NaN is no edge. By default
        :func:`~neurobasis.tfa.static_connectivity`, averaged over subjects in Fisher's z. Fits to
        one or two samples have none.
    subject : identifier or int, optional
        For an HTFA, the subject to show, by identifier or position. By default the template.
    group : label, optional
        For an HTFA, the group whose template to show.
    threshold : float or str, optional
        The weakest edge to draw, in absolute value or as a percentile such as ``"90%"``. By default
        the 2K strongest are drawn: at most 200, and on the surface 30.
    nodes : {"centroids", "centers", "components"}, default "centroids"
        A node at each map's centroid inside the mask; at each fitted centre, which may lie outside
        it; or at each component's centroid, with its factor's colour and edges.
    node_color : colour, K colours or K numbers, optional
        Numbers are coloured by `node_cmap` and get a colour bar. A tuple is one RGB(A) colour.
    node_cmap : str or Colormap, default "viridis"
        The colour map for numbers in `node_color`.
    node_size : float or K floats, optional
        Areas in points². Components divide their factor's by their proportions. By default, among
        over 60 factors, those without edges are dots.
    labels : bool or K strings, optional
        By default the numbers of all factors, or else of those with edges, if there are at most 60.
    legend : mapping from text to colour, optional
        The entries of a legend below the brain.
    views : str, optional
        One letter for each view: along ``x``, ``y`` or ``z``, or the ``l`` or ``r`` hemisphere
        alone from its own side. By default ``"xyz"``, or the plane of flat data. A fit along the
        cortex is by default drawn on its surface.
    mni : bool, optional
        Whether to draw the glass brain or the shadow of the voxels. By default the glass brain, if
        the voxels cover the MNI152 brain.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib Axes
        The axes that were drawn on.
    """
    shown = level(model, subject, group)
    matrix = static_matrix(members(model, subject, group), connectivity)
    scene = _stage(shown, views, mni)
    graph = Graph.of(shown, matrix, threshold, nodes, on_surface=isinstance(scene, Surface))
    style = graph.colors(node_color, node_cmap), graph.sizes(node_size), graph.names(labels)
    return _Drawing(graph, scene, views, *style, legend, connectivity is None, ax).ax


def animate_network(
    model: TFA | HTFA,
    connectivity: ArrayLike | None = None,
    *,
    window: int | None = None,
    titles: Sequence[str] | None = None,
    fps: float = 5.0,
    subject: Hashable = None,
    group: Hashable = None,
    threshold: float | str | None = None,
    nodes: str = "centroids",
    node_color: Any = None,
    node_cmap: Any = "viridis",
    node_size: ArrayLike | None = None,
    labels: bool | Sequence[str] | None = None,
    legend: Mapping[str, Any] | None = None,
    views: str | None = None,
    mni: bool | None = None,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate :func:`plot_network`, with one threshold and one colour scale for all frames.

    `node_color` and `node_size` may also have a row for each frame.

    Parameters
    ----------
    model : fitted TFA or HTFA
        The fitted model.
    connectivity : array of shape (n_frames, K, K), optional
        Such as the windowed :func:`~neurobasis.tfa.isfc`.
    window : int, optional
        Instead, correlate the orthogonalised time courses in windows of this many samples.
    titles : sequence of str, optional
        One for each frame.
    fps : float, default 5.0
        Frames per second.
    subject : identifier or int, optional
        For an HTFA, the subject to show, by identifier or position. By default the template.
    group : label, optional
        For an HTFA, the group whose template to show.
    threshold : float or str, optional
        As in :func:`plot_network`.
    nodes : {"centroids", "centers", "components"}, default "centroids"
        As in :func:`plot_network`.
    node_color : colour, K colours or K numbers, optional
        As in :func:`plot_network`.
    node_cmap : str or Colormap, default "viridis"
        As in :func:`plot_network`.
    node_size : float or K floats, optional
        As in :func:`plot_network`.
    labels : bool or K strings, optional
        As in :func:`plot_network`.
    legend : mapping from text to colour, optional
        As in :func:`plot_network`.
    views : str, optional
        As in :func:`plot_network`.
    mni : bool, optional
        As in :func:`plot_network`.
    ax : matplotlib Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.animation.FuncAnimation
        ``save("network.gif")`` writes it, as does ``save("network.mp4")`` with FFmpeg installed;
        ``to_jshtml()`` gives a player for a notebook.
    """
    from matplotlib.animation import FuncAnimation

    interval = 1000 / check_number("fps", fps, above=0)
    shown = level(model, subject, group)
    matrices = dynamic_matrices(members(model, subject, group), connectivity, window)
    frames = range(len(matrices))
    if titles is None:
        titles = [f"Samples {i} to {i + window - 1}" if window else f"Frame {i}" for i in frames]
    if isinstance(titles, str) or len(titles) != len(frames):
        raise ValueError(f"titles must hold one text for each of the {len(frames)} frames.")
    texts = list(map(str, titles))
    scene = _stage(shown, views, mni)
    graph = Graph.of(shown, matrices, threshold, nodes, on_surface=isinstance(scene, Surface))
    style = graph.colors(node_color, node_cmap), graph.sizes(node_size), graph.names(labels)
    drawing = _Drawing(graph, scene, views, *style, legend, connectivity is None, ax)
    title = drawing.ax.set_title(texts[0], fontsize=10, parse_math=False)

    def update(frame: int) -> list[Any]:
        drawing.show(frame)
        title.set_text(texts[frame])
        return []

    figure: Any = drawing.ax.get_figure(root=True)
    if ax is None:  # The layout is the same in every frame, and takes half the time of one.
        figure.draw_without_rendering()
        figure.set_layout_engine(None)  # unlike "none", this spares a trial drawing
    return FuncAnimation(figure, update, frames=len(frames), interval=interval)


def _stage(model: TFA, views: str | None, mni: bool | None) -> Scene | Surface:
    """Draw a fit along the cortex on its surface, unless views of the glass brain are asked for."""
    if on_cortex(model) and views is None and not mni:
        return Surface.of(model)
    return glass_scene(model, mni)


def _draw_stage(
    stage: Scene | Surface, nodes: FloatArray, views: str | None, ax: Axes | None
) -> tuple[Axes, list[tuple[FloatArray, BoolArray]]]:
    """Draw the brain. Return the axes, and for each view the nodes' places and which it shows."""
    everywhere = np.ones(len(nodes), dtype=bool)
    if isinstance(stage, Surface):
        return stage.draw(get_axes(ax, figsize=(9, 6))), [(stage.place(nodes), everywhere)]
    letters, planes = _views(views, stage)
    sheet = Sheet(get_axes(ax, figsize=(10, 3.8)), stage, [planes])
    points = stage.place(nodes)
    sides = {"l": points[:, 0] <= 0, "r": points[:, 0] >= 0}
    panels = []
    for letter, (view, shift) in zip(letters, sheet.panels[0], strict=True):
        placement = _backdrop(sheet, letter, view, shift)
        places = placement.transform(points[:, [view.right, view.up]])
        panels.append((places, sides.get(letter, everywhere)))
    return sheet.finish(), panels


class _Drawing:
    """The artists of a network, which can show any of its frames."""

    def __init__(
        self,
        graph: Graph,
        scene: Scene | Surface,
        views: str | None,
        colors: tuple[Any, Any],
        sizes: Any,
        names: list[str],
        legend: Mapping[str, Any] | None,
        correlations: bool,
        ax: Axes | None,
    ) -> None:
        from matplotlib.collections import LineCollection
        from matplotlib.colors import Normalize

        self._graph, self._sizes, (self._colors, scale) = graph, sizes, colors
        self.ax, panels = _draw_stage(scene, graph.places.astype(float), views, ax)
        norm = Normalize(-graph.limit, graph.limit)
        self._panels = []
        for places, visible in panels:
            lines = LineCollection([], cmap=EDGE_COLORS, norm=norm, zorder=2, capstyle="round")
            self.ax.add_collection(lines, autolim=False)
            dots = self.ax.scatter(*places[visible].T, edgecolors="w", linewidths=0.6, zorder=3)
            self._panels.append((places, visible, lines, dots))
        self.show(0)
        bars = [] if scale is None else [(scale, "Node")]
        if not np.isnan(graph.matrices).all():
            bars.append((lines, "Correlation" if correlations else "Edge"))
        slots = [(0.1, 0.35), (0.55, 0.35)] if len(bars) == 2 else [(0.25, 0.5)]
        for bar, slot in zip(bars, slots, strict=False):
            color_bar(self.ax, *bar, *slot)
        if legend:
            _legend(self.ax, legend)
        radii = np.sqrt(sizes.max(axis=0)) / 2
        for places, visible in panels:
            texts = [names[i] for i in np.flatnonzero(visible)]
            outlined = isinstance(scene, Surface)
            write_labels(self.ax, places[visible], texts, radii[visible], outlined=outlined)

    def show(self, frame: int) -> None:
        for places, visible, lines, dots in self._panels:
            pairs, values = self._graph.edges(frame, visible)
            lines.set_segments(list(places[pairs]))
            lines.set_array(values)
            lines.set_linewidth(list(self._graph.widths(values)) or 1)
            dots.set_sizes(self._sizes[frame, visible])
            dots.set_facecolor(self._colors[frame, visible])


def _views(views: str | None, scene: Scene) -> tuple[str, list[View]]:
    planes = {"xyz"[view.depth]: view for view in scene.views}
    letters = "".join(planes) if views is None else views
    if scene.in_mni:
        planes |= dict.fromkeys(_HEMISPHERES, scene.views[0])
    if not letters or not set(letters) <= set(planes):
        raise ValueError(f"views is {views!r}; for these data give letters of {''.join(planes)!r}.")
    return letters, [planes[letter] for letter in letters]


def _backdrop(sheet: Sheet, letter: str, view: View, shift: FloatArray) -> Any:
    """Draw one view of the brain, and return the transform from its plane to the sheet."""
    from matplotlib.patches import PathPatch
    from matplotlib.transforms import Affine2D

    scene, placement = sheet.scene, Affine2D()
    if letter == "l":
        placement.scale(-1, 1).translate((scene.low + scene.high)[view.right], 0)
    placement.translate(*shift)
    if scene.in_mni:
        for path, color, width in outlines(view):
            stroke = PathPatch(path.transformed(placement), fill=False, edgecolor=color, alpha=0.5)
            stroke.set(linewidth=0.6 * width, in_layout=False)
            sheet.ax.add_artist(stroke)
    else:
        sheet.anatomy(view, None, shift)
    sheet.directions(view, shift, _HEMISPHERES.get(letter))
    return placement


def _legend(ax: Axes, legend: Mapping[str, Any]) -> None:
    from matplotlib.lines import Line2D

    marks = [Line2D([], [], color=color, marker="o", linestyle="") for color in legend.values()]
    options = {"frameon": False, "fontsize": 8, "ncols": min(len(marks), 7)}
    box = ax.legend(marks, map(str, legend), loc="upper center", bbox_to_anchor=(0.5, 0), **options)
    for text in box.get_texts():
        text.set_parse_math(False)


@functools.cache
def outlines(view: View) -> list[tuple[Any, Any, float]]:
    """Return a view's strokes as paths, each with its colour and line width.

    nilearn adds hundreds of patches to axes of their own. Joined by style, they are quick to
    draw and can be placed anywhere on a sheet.
    """
    from matplotlib.path import Path
    from nilearn.plotting.glass_brain import plot_brain_schematics

    from neurobasis.core.plotting import new_figure

    scratch = new_figure().add_subplot()
    plot_brain_schematics(scratch, "xyz"[view.depth])
    patches = list(scratch.patches)
    to_millimetres = patches[0].get_transform() - scratch.transData
    strokes: dict[tuple[Any, float], list[Path]] = {}
    for patch in patches:
        style = patch.get_edgecolor(), patch.get_linewidth()
        strokes.setdefault(style, []).append(patch.get_path())
    return [
        (Path.make_compound_path(*paths).transformed(to_millimetres), *style)
        for style, paths in strokes.items()
    ]


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes at `places` that belong to `factors`, and the factors' matrices (frames, K, K)."""

    places: FloatArray
    factors: IntArray
    shares: FloatArray
    matrices: FloatArray
    cutoff: float
    limit: float

    @classmethod
    def of(
        cls,
        model: TFA,
        matrices: FloatArray,
        threshold: Any,
        nodes: str = "centroids",
        *,
        on_surface: bool = False,
    ) -> Graph:
        check_choice("nodes", nodes, ("centroids", "centers", "components"))
        split = nodes == "components"
        places = model.centers_
        if nodes != "centers":
            places = footprints((as_components(model) if split else model).factor_table())[0]
        k = len(model.centers_)
        shares = model.component_proportions_.ravel() if split else np.ones(k)
        # One threshold and one colour scale serve all frames.
        rows, columns = np.triu_indices(k, 1)
        strengths = np.abs(matrices[:, rows, columns])
        strengths = strengths[np.isfinite(strengths)]
        n_edges = min(_EDGES_PER_FACTOR * k, _MOST_SURFACE_EDGES if on_surface else _MOST_EDGES)
        cutoff = _cutoff(threshold, strengths, n_edges * len(matrices))
        factors = np.repeat(np.arange(k), len(places) // k)
        return cls(places, factors, shares, matrices, cutoff, strengths.max(initial=0) or 1.0)

    def adjacency(self, frame: int = 0) -> FloatArray:
        """Return the edges between nodes; 0 for none. Components repeat their factor's edges."""
        matrix = np.triu(self.matrices[frame], 1)
        matrix = np.where(np.abs(matrix) >= self.cutoff, matrix, 0)
        return np.asarray((matrix + matrix.T)[np.ix_(self.factors, self.factors)])

    def edges(self, frame: int, visible: BoolArray) -> tuple[IntArray, FloatArray]:
        """Return the pairs of visible nodes that are joined and their values, weakest first."""
        matrix = np.triu(self.adjacency(frame)) * np.outer(visible, visible)
        pairs, values = np.argwhere(matrix), matrix[matrix != 0]
        order = np.argsort(np.abs(values), kind="stable")
        return pairs[order], values[order]

    def widths(self, values: FloatArray) -> FloatArray:
        """Return the edges' widths in points, from thin at the threshold to the strongest."""
        return 0.7 + 1.7 * (np.abs(values) - self.cutoff) / (self.limit - self.cutoff or 1.0)

    @functools.cached_property
    def _prominent(self) -> BoolArray:
        """Which factors stand out: all of a few, and among many those with an edge in any frame."""
        k = self.matrices.shape[1]
        drawn = (np.abs(self.matrices) >= self.cutoff) & (self.matrices != 0)
        joined = np.triu(drawn.any(axis=0), 1)
        if k <= _MOST_LABELS or not joined.any():
            return np.ones(k, dtype=bool)
        return np.asarray((joined | joined.T).any(axis=0))

    def sizes(self, node_size: ArrayLike | None) -> FloatArray:
        """Return each node's area in each frame. Components divide their factor's."""
        n, k = self.matrices.shape[:2]
        area = np.clip(3000 / self._prominent.sum(), 15, 110)
        usual = np.where(self._prominent, area, _LONE_NODE)
        sizes = np.asarray(usual if node_size is None else node_size, dtype=float)
        if sizes.shape not in ((), (k,), (n, k)) or not (np.isfinite(sizes) & (sizes >= 0)).all():
            raise ValueError(
                f"node_size must be one area ≥ 0, {self._forms()}; found shape {sizes.shape} "
                f"with lowest value {sizes.min(initial=np.inf):g}."
            )
        return np.asarray(np.broadcast_to(sizes, (n, k))[:, self.factors] * self.shares)

    def colors(self, node_color: Any, cmap: Any) -> tuple[FloatArray, Any]:
        """Return each node's RGBA colour in each frame, and the colour scale of numbers."""
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import Normalize, to_rgba, to_rgba_array

        n, k = self.matrices.shape[:2]
        given = [factor_color(i) for i in range(k)] if node_color is None else node_color
        if isinstance(given, list) and len({isinstance(item, str) for item in given}) > 1:
            given = to_rgba_array(given)  # names among RGB tuples
        values, scale = np.asarray(given), None
        numeric = values.dtype.kind in "biuf"
        # One RGB(A) colour; else numbers for a colour map; else names or RGB(A) rows.
        if isinstance(given, tuple) and numeric and values.shape in ((3,), (4,)):
            rgba = np.array(to_rgba(given))
        elif numeric and values.shape in ((k,), (n, k)):
            masked = np.ma.masked_invalid(values.astype(float))
            norm = Normalize()
            norm.autoscale(masked)
            scale = ScalarMappable(norm, cmap)
            rgba = scale.to_rgba(masked.ravel()).reshape(*values.shape, 4)
        else:
            shape = values.shape[:-1] if numeric else values.shape
            if shape not in ((), (k,), (n, k)) or (numeric and values.shape[-1:] not in _RGB):
                raise ValueError(
                    f"node_color must be one colour, or colours or numbers: {self._forms()}; "
                    f"found shape {values.shape}."
                )
            flat = values.reshape(-1, values.shape[-1]) if numeric else values.ravel().tolist()
            try:
                rgba = to_rgba_array(flat).reshape(*shape, 4)
            except ValueError as error:
                raise ValueError(f"node_color must hold colours or numbers: {error}") from None
        return np.broadcast_to(rgba, (n, k, 4))[:, self.factors], scale

    def names(self, labels: bool | Sequence[str] | None) -> list[str]:
        """Return each node's label; by default the prominent factors' numbers, if they are few."""
        k = self.matrices.shape[1]
        if labels is None or isinstance(labels, bool):
            few = self._prominent.sum() <= _MOST_LABELS
            shown = self._prominent & few if labels is None else np.full(k, labels)
            return [str(factor) if shown[factor] else "" for factor in self.factors]
        if isinstance(labels, str) or len(labels) != k:
            raise ValueError(f"labels must be True, False or one text for each of {k} factors.")
        texts = list(map(str, labels))
        return [texts[factor] for factor in self.factors]

    def _forms(self) -> str:
        n, k = map(int, self.matrices.shape[:2])
        forms = f"one for each of {k} factors"
        if n > 1:
            forms += f", or an array of shape ({n}, {k})"
        return forms


def static_matrix(fits: list[TFA], connectivity: ArrayLike | None) -> FloatArray:
    """Return the caller's matrix, or the subjects' mean connectivity, as one frame."""
    k = len(fits[0].centers_)
    if connectivity is not None:
        return _checked(connectivity, k, 2)[None]
    series = [fit.time_courses() for fit in fits if len(fit.weights_) > 2]
    if not series:  # Two samples are always perfectly correlated.
        return np.full((1, k, k), np.nan)
    return mean_correlation([dynamic_connectivity(w, len(w)) for w in series], omit_nan=True)


def dynamic_matrices(
    fits: list[TFA], connectivity: ArrayLike | None, window: int | None
) -> FloatArray:
    """Return the caller's matrices, or the subjects' mean connectivity in each window."""
    if connectivity is not None and window is None:
        return _checked(connectivity, len(fits[0].centers_), 3)
    if connectivity is not None or window is None:
        raise ValueError("Give either window, in samples, or connectivity for each frame.")
    lengths = {len(fit.weights_) for fit in fits}
    if len(lengths) > 1:
        raise ValueError(
            f"The subjects have {min(lengths)} to {max(lengths)} samples, so their windows cannot "
            "be averaged. Choose a subject, or give connectivity."
        )
    return mean_correlation([dynamic_connectivity(fit, window) for fit in fits], omit_nan=True)


def _checked(connectivity: ArrayLike, k: int, ndim: int) -> FloatArray:
    matrices = np.asarray(connectivity, dtype=float)
    if matrices.ndim != ndim or matrices.shape[-2:] != (k, k) or not matrices.size:
        wanted = f"(n_frames, {k}, {k})" if ndim == 3 else f"({k}, {k})"
        raise ValueError(f"connectivity has shape {matrices.shape}; give {wanted}.")
    matrices = np.where(np.eye(k, dtype=bool), 0, matrices)
    if np.isinf(matrices).any():
        raise ValueError("connectivity holds infinite values; use NaN for a missing edge.")
    filled = np.nan_to_num(matrices)
    if np.abs(filled - filled.swapaxes(-1, -2)).max() > 1e-4 * np.abs(filled).max():
        raise ValueError("connectivity is not symmetric; average it with its transpose.")
    return matrices


def _cutoff(threshold: Any, strengths: FloatArray, n_default: int) -> float:
    if threshold is None:
        return float(np.sort(strengths)[-n_default]) if len(strengths) > n_default else 0.0
    if not isinstance(threshold, str):
        return check_number("threshold", threshold, minimum=0)
    number = threshold.removesuffix("%")
    if number == threshold or not number.replace(".", "", 1).isdecimal() or float(number) > 100:
        raise ValueError(f"threshold is {threshold!r}; give a number or a percentile, like '90%'.")
    return float(np.percentile(strengths, float(number))) if len(strengths) else 0.0
