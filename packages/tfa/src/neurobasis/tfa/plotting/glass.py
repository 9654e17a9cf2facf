"""The outlines of nilearn's glass brain, in MNI millimetres."""

import functools
from typing import Any

from .scene import View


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
    patches: list[Any] = []
    scratch.add_patch = patches.append  # type: ignore[assignment, method-assign]
    plot_brain_schematics(scratch, "xyz"[view.depth])
    to_millimetres = patches[0].get_transform() - scratch.transData
    strokes: dict[tuple[Any, float], list[Path]] = {}
    for patch in patches:
        style = patch.get_edgecolor(), patch.get_linewidth()
        strokes.setdefault(style, []).append(patch.get_path())
    return [
        (Path.make_compound_path(*paths).transformed(to_millimetres), *style)
        for style, paths in strokes.items()
    ]
