"""Labels that keep clear of each other and of the nodes that they name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neurobasis.core.typing import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FONT_SIZE = 7
_HALF_DIGIT = _FONT_SIZE * np.array([0.33, 0.5])  # its width and height, in points
# In order of preference: above, right, left, below, and then the corners.
_SIDES = np.array([[0, 1], [1, 0], [-1, 0], [0, -1], [1, 1], [-1, 1], [1, -1], [-1, -1]])


def write_labels(
    ax: Axes,
    places: FloatArray,
    texts: Sequence[str],
    radii: FloatArray | None = None,
    *,
    outlined: bool = False,
) -> None:
    """Write each text on the side of its place (n, 2) where it covers least.

    ``radii`` are those of the nodes at the places, in points. Without nodes, a text stands on its
    place if there is room. ``outlined`` texts have a white rim, for a dark ground.
    """
    from matplotlib.patheffects import withStroke
    from matplotlib.transforms import offset_copy

    style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": _FONT_SIZE}
    style |= {"parse_math": False, "in_layout": False, "zorder": 4}
    if outlined:
        style["path_effects"] = [withStroke(linewidth=1.5, foreground="w")]

    # Work in points, on axes of equal aspect. What is taken is a list of boxes: at first the nodes.
    figure: Any = ax.get_figure(root=True)
    room = ax.get_position(original=True).size * figure.get_size_inches() * 72
    points = places * (room / np.abs(ax.viewLim.size)).min()
    sides = _SIDES
    if radii is None:
        radii, sides = np.zeros(len(places)), np.vstack([[0, 0], _SIDES])
    middles, halves = points, np.column_stack([radii, radii])

    for place, point, radius, text in zip(places, points, radii, texts, strict=True):
        if not text:
            continue
        half = _HALF_DIGIT * [len(text), 1]
        offsets = sides * (half + radius) if radius else 2 * sides * half
        overlaps = half + halves - np.abs(point + offsets[:, None] - middles)  # (sides, boxes, 2)
        covered = overlaps.clip(0, 2 * np.minimum(half, halves)).prod(axis=2).sum(axis=1)
        offset = offsets[covered.round().argmin()]
        middles, halves = np.vstack([middles, point + offset]), np.vstack([halves, half])
        shifted = offset_copy(ax.transData, figure, offset[0], offset[1], "points")
        ax.text(place[0], place[1], text, transform=shifted, **style)
