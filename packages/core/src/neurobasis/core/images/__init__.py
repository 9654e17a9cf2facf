"""The bridge between brain images and (samples, voxels) arrays.

Needs the ``images`` extra. Volumes, GIFTI, CIFTI and surface MGZ are read with nibabel;
nilearn is imported only for its maskers, surface images and templates.

Examples
--------
>>> masked = read_images(["run1.nii.gz", "run2.nii.gz"], mask="mni152")  # doctest: +SKIP
>>> clean_runs(masked.data, masked.runs, detrend=True, out=masked.data)  # doctest: +SKIP
>>> masked.space.write_maps("sd", masked.data.std(axis=0))  # doctest: +SKIP
"""

from .cleaning import clean_runs, confound_bases, confound_matrix, run_codes
from .companions import companion_tables
from .files import IMAGE_SUFFIXES, expand_paths, group_files, is_path, natural_key
from .masks import is_mni152, mask_space, mni152_mask, mni152_space, mni152_template
from .meshes import Mesh, surface_meshes
from .opening import is_image
from .reading import ImageHeaders, MaskedData, inspect_images, read_images
from .space import ImageSpace, Structure
from .surfaces import CiftiSpace, Hemispheres, HemisphereSpace, map_patterns

__all__ = [
    "IMAGE_SUFFIXES",
    "CiftiSpace",
    "HemisphereSpace",
    "Hemispheres",
    "ImageHeaders",
    "ImageSpace",
    "MaskedData",
    "Mesh",
    "Structure",
    "clean_runs",
    "companion_tables",
    "confound_bases",
    "confound_matrix",
    "expand_paths",
    "group_files",
    "inspect_images",
    "is_image",
    "is_mni152",
    "is_path",
    "map_patterns",
    "mask_space",
    "mni152_mask",
    "mni152_space",
    "mni152_template",
    "natural_key",
    "read_images",
    "run_codes",
    "surface_meshes",
]
