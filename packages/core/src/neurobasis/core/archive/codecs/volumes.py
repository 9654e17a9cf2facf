"""Volume images, as their values, affine and NIfTI header."""

from typing import Any

import numpy as np

from neurobasis.core.extras import import_extra

from . import Codec, instance_of

Array = np.ndarray[Any, Any]
nibabel = import_extra("nibabel", "images")
_NIFTI = {1: nibabel.Nifti1Image, 2: nibabel.Nifti2Image}


def _split(image: Any) -> dict[str, Any]:
    version = 2 if isinstance(image.header, nibabel.Nifti2Header) else 1
    header = _NIFTI[version].header_class.from_header(image.header)
    return {
        "version": version,
        "data": np.asarray(image.dataobj),
        "affine": image.affine,
        "header": header.binaryblock,
        "extensions": [[int(each.get_code()), each.content] for each in header.extensions],
    }


def _join(version: int, data: Array, affine: Any, header: bytes, extensions: list[Any]) -> object:
    cls = _NIFTI[version]
    extras = [nibabel.nifti1.Nifti1Extension(code, content) for code, content in extensions]
    return cls(data, affine, cls.header_class(header, extensions=extras))


CODECS = [Codec("nibabel.image", instance_of(nibabel.spatialimages.SpatialImage), _split, _join)]
