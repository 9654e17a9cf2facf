"""Masks that the user gives: arrays, images, paths, and the brain of the MNI152 template."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.checks import check_number
from neurobasis.core.extras import import_extra

from .files import is_path
from .opening import is_image, open_runs
from .sources import total_samples
from .space import ImageSpace

_BRAIN_LEVEL = 0.2  # Of the brightest voxel, as in nilearn.datasets.load_mni152_brain_mask.


def is_masker(mask: object) -> bool:
    return hasattr(mask, "get_params") and hasattr(mask, "transform")


def is_automatic(mask: object) -> bool:
    return mask is None or (isinstance(mask, str) and mask == "auto")


def is_mni152(mask: object) -> bool:
    """Tell the name of the MNI152 brain mask from a path.

    Parameters
    ----------
    mask : object
        What a user gave as a mask.

    Returns
    -------
    bool
        Whether it is ``"mni152"``, in any letter case.
    """
    return isinstance(mask, str) and mask.lower() == "mni152"


def mask_space(mask: Any) -> ImageSpace:
    """Return the space of a mask that has a grid of its own.

    Parameters
    ----------
    mask : image, path, ImageSpace or nilearn masker
        One volume or surface map, in which whole numbers other than 0 are inside. Two hemispheres
        are given as a pattern or a pair. A masker must be fitted or hold a mask.

    Returns
    -------
    ImageSpace
        The mask on its own grid.
    """
    if isinstance(mask, ImageSpace):
        return mask
    if is_masker(mask):
        mask = getattr(mask, "mask_img_", getattr(mask, "mask_img", None))
    if not is_image(mask) or is_mni152(mask) or is_automatic(mask):
        raise ValueError(
            "mask has no grid of its own, and there is no image to take one from. "
            "Give a mask image, its path or a fitted masker."
        )
    if is_path(mask) and "." not in str(mask):
        raise ValueError(
            f"mask is {str(mask)!r}; give 'mni152', a mask file, an image or a masker."
        )
    sources = [source for run in open_runs(mask, "mask") for source in run]
    source = sources[0]
    n_volumes = total_samples(sources)
    if n_volumes > 1:
        label = source.label if len(sources) == 1 else "mask"
        raise ValueError(f"{label} has {n_volumes} volumes; give a single volume.")
    (values,) = source.blocks()
    inside = _inside(values.reshape(source.grid.shape, order="F"), source.label)
    return replace(source.grid, mask=inside)


def mask_on_grid(mask: Any, grid: ImageSpace) -> ImageSpace:
    """Return `grid` with the given mask, which must consist of the grid's own voxels."""
    if is_mni152(mask):
        if not grid.is_volume:
            raise ValueError("mask='mni152' is a volume mask; give a surface mask or none.")
        inside = mni152_mask(grid.shape, grid.affine)
        if not inside.any():
            raise ValueError(
                f"mask='mni152' is empty on the images' grid of {grid.describe()}. "
                "Give images in MNI space, or another mask."
            )
        return replace(grid, mask=inside)
    if not is_image(mask) and not isinstance(mask, ImageSpace):
        return replace(grid, mask=_from_array(mask, grid))
    own = mask_space(mask)
    if own.same_grid(grid):
        return replace(grid, mask=own.mask)
    if not own.is_volume or not grid.is_volume:
        raise ValueError(
            f"mask has {own.describe()}, and the images have {grid.describe()}, which lie "
            "elsewhere. Give a mask in the images' own space, with the same hemispheres."
        )
    if _same_lattice(own, grid):
        transform = np.rint(np.linalg.solve(own.affine, grid.affine))
        inside = resample_mask(own.mask.reshape(own.shape), transform, grid.shape)
        if inside.sum() == own.n_voxels:
            return replace(grid, mask=inside)
    raise ValueError(
        f"mask is on another grid: it has {own.describe()}, and the images have "
        f"{grid.describe()}. If both are in one space, resample the mask with "
        "nilearn.image.resample_to_img(mask, image, interpolation='nearest')."
    )


def _from_array(mask: Any, grid: ImageSpace) -> NDArray[np.bool_]:
    values = np.asarray(mask)
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"mask is a {type(mask).__name__}; give an image, a path, a boolean array, "
            "'mni152' or a nilearn masker."
        )
    if grid.shape not in (values.shape, (*values.shape, 1)):
        raise ValueError(f"mask has shape {values.shape}; give the images' shape, {grid.shape}.")
    return _inside(values.reshape(grid.shape), "mask")


def _same_lattice(a: ImageSpace, b: ImageSpace) -> bool:
    """Whether two grids differ only by cropping and by the order and direction of their axes."""
    transform = np.linalg.solve(a.affine, b.affine)
    whole = np.rint(transform)
    aligned = np.abs(transform - whole)[:3] @ [*b.shape, 1] <= 0.01
    return bool(aligned.all() and np.abs(whole[:3, :3]).sum() == 3)


def _inside(values: NDArray[Any], name: str) -> NDArray[np.bool_]:
    """Take whole-numbered labels other than 0 as inside, and NaN as outside."""
    values = np.nan_to_num(values.astype(np.float64))
    if not values.any():
        raise ValueError(f"{name} is empty; give a mask with at least one voxel.")
    # Scaled integer files hold 0 and 1 only approximately.
    labels = np.rint(values)
    if np.abs(values - labels).max() < 0.01 and labels.any():
        values = labels
    elif np.ptp(values[values != 0]) > 0:
        raise ValueError(
            f"{name} holds fractions (from {values.min():.3g} to {values.max():.3g}), like a "
            "probability map or an interpolated mask. Threshold it to 0 and 1."
        )
    return np.ascontiguousarray(values != 0)


@functools.cache
def mni152_template() -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Return nilearn's skull-stripped MNI152 T1 template at 1 mm.

    Returns
    -------
    values : ndarray
        The 3-D template, from 0 to 1 and read-only.
    affine : ndarray of shape (4, 4)
        From its voxel indices to MNI coordinates in mm.
    """
    image = import_extra("nilearn.datasets", "images").load_mni152_template()
    values, affine = np.asarray(image.dataobj), np.array(image.affine, dtype=np.float64)
    values.flags.writeable = affine.flags.writeable = False
    return values, affine


def mni152_mask(shape: tuple[int, ...], affine: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Resample nilearn's 2 mm MNI152 brain mask to a grid, by nearest neighbour.

    Grids with voxels shorter than 2 mm get the 1 mm mask.

    Parameters
    ----------
    shape : tuple of int
        The grid's three lengths.
    affine : ndarray of shape (4, 4)
        From the grid's voxel indices to MNI coordinates in mm.

    Returns
    -------
    ndarray of bool
        Of that shape; True inside the brain.
    """
    values, template_affine = mni152_template()
    step = 1 if np.linalg.norm(affine[:3, :3], axis=0).min() < 1.99 else 2
    brain = values[::step, ::step, ::step] > _BRAIN_LEVEL
    transform = np.linalg.solve(template_affine * [step, step, step, 1], affine)
    return resample_mask(brain, transform, shape)


def mni152_space(resolution: float = 2.0) -> ImageSpace:
    """Return the MNI152 brain mask on the template's own grid.

    Parameters
    ----------
    resolution : float
        The length of a voxel in mm.

    Returns
    -------
    ImageSpace
        The mask, with its affine.

    Examples
    --------
    >>> mni152_space(4).n_voxels
    29398
    """
    step = check_number("resolution", resolution, minimum=1, maximum=30)
    values, template_affine = mni152_template()
    shape = tuple(int(np.ceil((length - 1) / step)) + 1 for length in values.shape)
    affine = template_affine * [step, step, step, 1]
    return ImageSpace(mni152_mask(shape, affine), affine, code=4)


def resample_mask(
    mask: NDArray[np.bool_], transform: NDArray[Any], shape: tuple[int, ...]
) -> NDArray[np.bool_]:
    """Take the nearest value of `mask` on a grid whose indices `transform` maps to the mask's."""
    from scipy import ndimage

    matrix = transform[:3, :3]
    if np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()):
        matrix = matrix.diagonal()  # Faster, and it breaks ties as nilearn does.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*affine_transform with a 1-D array")
        values = ndimage.affine_transform(
            mask.view(np.uint8), matrix, transform[:3, 3], shape, order=0
        )
    return np.asarray(values, dtype=bool)
