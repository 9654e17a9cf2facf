"""nilearn's surface images, and its maskers as masks and settings."""

import os
import warnings
from typing import Any

import numpy as np

from neurobasis.core.extras import import_extra

from . import Codec, exactly, instance_of

Array = np.ndarray[Any, Any]
maskers = import_extra("nilearn.maskers", "images")
surface = import_extra("nilearn.surface", "images")
_MASKERS = {name: getattr(maskers, name) for name in maskers.__all__ if name != "BaseMasker"}
# Caches and display settings belong to a machine, not to a result.
_LOCAL = {"memory", "memory_", "memory_level", "cmap", "verbose"}
# These have had their effect on the fitted masks and labels.
_APPLIED = {"target_affine", "target_shape", "lut", "labels"}


def _join_mesh(coordinates: Array, faces: Array) -> object:
    return surface.InMemoryMesh(coordinates, faces)


def _join_meshes(parts: dict[str, Any]) -> object:
    _refuse_paths(parts)
    return surface.PolyMesh(**parts)


def _join_surface(mesh: Any, data: dict[str, Any]) -> object:
    _refuse_paths(data)
    return surface.SurfaceImage(_join_meshes(mesh.parts), data)


def _refuse_paths(images: dict[str, Any]) -> None:
    """Keep nilearn from opening a file that an archive names."""
    for name, image in images.items():
        if isinstance(image, str | os.PathLike | list | tuple):
            raise TypeError(f"{name} is not stored in the archive")


def _split_masker(masker: Any) -> dict[str, Any]:
    fitted = {k: v for k, v in vars(masker).items() if k.endswith("_") and not k.startswith("_")}
    settings = masker.get_params(deep=False)
    for key, value in settings.items():  # The file of a mask may be gone when this is loaded.
        if key.endswith("_img") and isinstance(value, str | os.PathLike):
            settings[key] = fitted.get(f"{key}_", value)
    return {
        "name": type(masker).__name__,
        "settings": {k: v for k, v in settings.items() if k not in _LOCAL},
        "fitted": {k: v for k, v in fitted.items() if k not in _LOCAL},
    }


def _join_masker(name: str, settings: dict[str, Any], fitted: dict[str, Any]) -> object:
    if (settings.keys() | fitted.keys()) & _LOCAL or any(key.startswith("_") for key in fitted):
        raise ValueError("a masker has settings that are never stored")
    if not fitted:
        return _MASKERS[name](**settings)
    # Fitting to the stored masks lets the installed nilearn set up its own private state.
    images = {key: fitted.get(f"{key}_") for key in settings if key.endswith("_img")}
    _refuse_paths(images)
    masker = _MASKERS[name](**{k: v for k, v in settings.items() if k not in _APPLIED} | images)
    with warnings.catch_warnings(action="ignore"):  # They were given at the original fit.
        masker.fit()
    vars(masker.set_params(**settings)).update(fitted)
    return masker


CODECS = [
    Codec(
        "nilearn.mesh",
        instance_of(surface.SurfaceMesh),
        lambda v: {"coordinates": np.asarray(v.coordinates), "faces": np.asarray(v.faces)},
        _join_mesh,
    ),
    Codec("nilearn.meshes", exactly(surface.PolyMesh), lambda v: {"parts": v.parts}, _join_meshes),
    Codec(
        "nilearn.surface",
        exactly(surface.SurfaceImage),
        lambda v: {"mesh": v.mesh, "data": v.data.parts},
        _join_surface,
    ),
    Codec("nilearn.masker", exactly(*_MASKERS.values()), _split_masker, _join_masker),
]
