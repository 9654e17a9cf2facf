"""What can be learnt about images without reading their values."""

from dataclasses import dataclass
from typing import Any

from .masks import is_automatic, is_masker, mask_on_grid
from .sources import open_runs
from .space import ImageSpace


@dataclass(frozen=True)
class ImageHeaders:
    """The grid and timing of a set of images.

    Attributes
    ----------
    grid : ImageSpace
        The grid that they share, with every voxel in its mask.
    run_lengths : tuple of int
        Samples in each run.
    t_r : float or None
        Repetition time in seconds; None if a header lacks it or two runs disagree.
    """

    grid: ImageSpace
    run_lengths: tuple[int, ...]
    t_r: float | None


def inspect_images(images: Any, *, mask: Any = None, name: str = "images") -> ImageHeaders:
    """Check images from their headers, and a mask against their grid, in milliseconds.

    Takes the `images`, `mask` and `name` of :func:`read_images` and raises the same errors, but
    for those that need the values: non-finite ones, and truncation of a compressed file.
    """
    runs = open_runs(images, name)
    grid = runs[0][0].grid
    if not is_automatic(mask) and not is_masker(mask):
        mask_on_grid(mask, grid)
    times = {source.t_r for run in runs for source in run}
    lengths = tuple(sum(source.n_samples for source in run) for run in runs)
    return ImageHeaders(grid, lengths, times.pop() if len(times) == 1 else None)
