"""Networks for 3-D viewers: an interactive page, and the files of BrainNet Viewer."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.outputs import staged_directory
from neurobasis.core.typing import PathLike
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA
from neurobasis.tfa.plotting.levels import glass_scene, level, members
from neurobasis.tfa.plotting.networks import EDGE_COLORS, Graph, static_matrix

# nilearn writes labels into a script as they are, and its viewer shows no escapes or tags.
_BRACKETS = str.maketrans("<>", "‹›")


def view_network(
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
    mni: bool | None = None,
) -> Any:
    """Show :func:`plot_network` inside a cortical surface that can be turned.

    The surface is in MNI space, so voxels that do not cover that brain, and meshes of your own, are
    refused unless `mni` is True.

    Parameters
    ----------
    model : fitted TFA or HTFA
        The fitted model.
    connectivity : array of shape (K, K), optional
        As in :func:`plot_network`.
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
    mni : bool, optional
        Whether the coordinates are in MNI space. By default, if they cover that brain.

    Returns
    -------
    nilearn.plotting.html_connectome.ConnectomeView
        A notebook displays it. It has ``save_as_html(path)`` and ``open_in_browser()``, and needs
        no internet connection.
    """
    from nilearn.plotting import view_connectome

    shown = level(model, subject, group)
    if not glass_scene(shown, mni).in_mni:
        raise ValueError(
            "The data are not known to lie in the MNI152 brain, whose surface this view shows. "
            "Pass mni=True if their coordinates are in MNI space, or use plot_network."
        )
    matrix = static_matrix(members(model, subject, group), connectivity)
    graph = Graph.of(shown, matrix, threshold, nodes)
    adjacency = graph.adjacency()
    page = view_connectome(
        np.triu(adjacency) if adjacency.any() else np.eye(len(adjacency)),  # it needs a scale
        graph.places,
        edge_cmap=EDGE_COLORS,
        node_color=graph.colors(node_color, node_cmap)[0][0],
        node_size=np.sqrt(graph.sizes(node_size)[0]),
        node_labels=[name.translate(_BRACKETS) for name in graph.names(labels)],
        colorbar=bool(adjacency.any()),
        colorbar_fontsize=14,
    )
    page.html = re.sub(r'<link rel="icon"[^>]*>', "", page.html, count=1)  # a remote file
    return page


def write_brainnet(
    model: TFA | HTFA,
    path: PathLike,
    connectivity: ArrayLike | None = None,
    *,
    subject: Hashable = None,
    group: Hashable = None,
    threshold: float | str | None = None,
    nodes: str = "centroids",
    node_color: ArrayLike | None = None,
    node_size: ArrayLike | None = None,
    labels: bool | Sequence[str] = True,
) -> list[Path]:
    """Write a network for BrainNet Viewer (Xia, Wang and He, 2013, PLoS ONE 8:e68910).

    Parameters
    ----------
    model : fitted TFA or HTFA
        The fitted model.
    path : path
        ``"out/net"`` gives ``out/net.node``, ``out/net.edge`` and ``out/net.nv``, which is the
        fsaverage5 pial surface that nilearn ships.
    connectivity : array of shape (K, K), optional
        As in :func:`plot_network`.
    subject : identifier or int, optional
        For an HTFA, the subject to show, by identifier or position. By default the template.
    group : label, optional
        For an HTFA, the group whose template to show.
    threshold : float or str, optional
        As in :func:`plot_network`.
    nodes : {"centroids", "centers", "components"}, default "centroids"
        As in :func:`plot_network`.
    node_color : K numbers, optional
        For the viewer to colour by. By default 1 to K.
    node_size : float or K floats, optional
        By default 1.
    labels : bool or K strings, default True
        As in :func:`plot_network`.

    Returns
    -------
    list of Path
        The three files.
    """
    matrix = static_matrix(members(model, subject, group), connectivity)
    graph, k = Graph.of(level(model, subject, group), matrix, threshold, nodes), matrix.shape[1]
    codes = np.arange(1, k + 1) if node_color is None else np.asarray(node_color)
    if codes.shape != (k,) or codes.dtype.kind not in "biuf":
        raise ValueError(f"node_color must be one number for each of the {k} factors.")
    places = np.pad(graph.places, [(0, 0), (0, 3 - graph.places.shape[1])])
    sizes = graph.sizes(1.0 if node_size is None else node_size)[0]
    rows = np.column_stack([places, codes[graph.factors], sizes])
    names = ["_".join(name.split()) or "-" for name in graph.names(labels)]
    lines = [
        "\t".join([*(f"{value:.7g}" for value in row), name]) + "\n"
        for row, name in zip(rows, names, strict=True)
    ]
    base = Path(path).expanduser()
    stem = re.sub(r"\.(node|edge|nv)$", "", base.name)
    with staged_directory(base.parent) as stage:
        (stage / f"{stem}.node").write_text("".join(lines), encoding="utf-8")
        np.savetxt(stage / f"{stem}.edge", graph.adjacency(), fmt="%.7g", delimiter="\t")
        _write_surface(stage / f"{stem}.nv")
    return [base.with_name(f"{stem}.{suffix}") for suffix in ("node", "edge", "nv")]


def _write_surface(path: Path) -> None:
    """Write the number of vertices, the vertices, the number of faces and the faces, from 1."""
    from nilearn.datasets import load_fsaverage

    parts = load_fsaverage("fsaverage5")["pial"].parts
    left, right = parts["left"], parts["right"]
    vertices = np.concatenate([left.coordinates, right.coordinates])
    faces = np.concatenate([left.faces, right.faces + len(left.coordinates)]) + 1
    with path.open("w") as file:
        for table, form in ((vertices, "%.3f"), (faces, "%d")):
            np.savetxt(file, table, fmt=form, header=str(len(table)), comments="")
