"""Where to draw, and one way to show a map on a brain.

Maps need the ``images`` extra. The left of the brain is drawn on the left.
:class:`Scene`, :class:`Sheet` and :class:`Cortex` are the parts of :func:`plot_map`, for figures of
your own.
"""

from typing import TYPE_CHECKING

from neurobasis.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .axes import get_axes, new_figure
    from .cortex import Cortex
    from .maps import plot_map, report_map
    from .parts import Parts, peak_table, split_space
    from .scene import Scene, View
    from .sheet import Sheet, color_bar
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Cortex",
    "Parts",
    "Scene",
    "Sheet",
    "View",
    "color_bar",
    "get_axes",
    "new_figure",
    "peak_table",
    "plot_map",
    "report_map",
    "split_space",
]
