"""The bridge between brain images and (samples, voxels) arrays.

Needs the ``images`` extra. Files are read with nibabel; nilearn is imported only for its maskers
and surface images.

Examples
--------
>>> masked = read_images(["run1.nii.gz", "run2.nii.gz"], mask="mni152")  # doctest: +SKIP
>>> clean_runs(masked.data, masked.runs, detrend=True, out=masked.data)  # doctest: +SKIP
>>> masked.space.to_image(masked.data.std(axis=0)).to_filename("sd.nii.gz")  # doctest: +SKIP
"""

from .cleaning import clean_runs, confound_matrix, run_codes
from .companions import companion_tables
from .headers import ImageHeaders, inspect_images
from .masks import mask_space
from .mni import mni152_mask, mni152_space, mni152_template
from .reading import MaskedData, read_images
from .sources import IMAGE_SUFFIXES, expand_paths, is_image, natural_key
from .space import ImageSpace

__all__ = [
    "IMAGE_SUFFIXES",
    "ImageHeaders",
    "ImageSpace",
    "MaskedData",
    "clean_runs",
    "companion_tables",
    "confound_matrix",
    "expand_paths",
    "inspect_images",
    "is_image",
    "mask_space",
    "mni152_mask",
    "mni152_space",
    "mni152_template",
    "natural_key",
    "read_images",
    "run_codes",
]
