"""The array library behind a ``device`` argument, and the way back to NumPy."""

import importlib
import importlib.util
import re
from types import ModuleType
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_torch_array
from numpy.typing import NDArray

from neurobasis.core.extras import import_extra
from neurobasis.core.typing import Array

__all__ = ["namespace_for", "to_numpy"]


def namespace_for(device: str | None) -> tuple[ModuleType, Any]:
    """Return the array API namespace and the device object that a ``device`` argument names.

    Parameters
    ----------
    device : str or None
        None or ``"cpu"`` for NumPy; ``"cuda"`` or ``"cuda:1"`` for PyTorch on a GPU; ``"torch"``
        for PyTorch on the CPU; ``"cupy"`` for CuPy on its current GPU.

    Returns
    -------
    xp : module
    device : object
        To be passed on, as in ``xp.asarray(X, device=device)``.

    Examples
    --------
    >>> xp, device = namespace_for(None)
    >>> to_numpy(xp.ones(2, device=device))
    array([1., 1.])
    """
    if device is None or device == "cpu":
        return np, "cpu"
    if device == "cupy":
        return _cupy_namespace()
    if isinstance(device, str) and re.fullmatch(r"torch|cuda(:(0|[1-9][0-9]*))?", device):
        return _torch_namespace(device)
    raise ValueError(
        f"device must be None, 'cpu', 'cuda', 'cuda:<number>', 'torch' or 'cupy'; found {device!r}."
    )


def to_numpy(array: Array) -> NDArray[Any]:
    """Return an array of any library as a NumPy array, copying only if it is on a GPU."""
    if is_torch_array(array):
        array = array.detach().cpu().numpy()
    elif is_cupy_array(array):
        array = array.get()
    return np.asarray(array)


def _torch_namespace(device: str) -> tuple[ModuleType, Any]:
    torch = import_extra("torch", "gpu")
    if device != "torch":
        n_gpus = torch.cuda.device_count()
        if int(device.partition(":")[2] or 0) >= n_gpus:
            raise ValueError(
                f"device={device!r} is not available: PyTorch {torch.__version__} sees "
                f"{n_gpus} CUDA device(s). Use device='cpu', or a GPU that it can see."
            )
    target = torch.device("cpu" if device == "torch" else device)
    return importlib.import_module("array_api_compat.torch"), target


def _cupy_namespace() -> tuple[ModuleType, Any]:
    if importlib.util.find_spec("cupy") is None:
        raise ModuleNotFoundError(
            "device='cupy' needs CuPy, which is not installed. Install the build for your CUDA "
            "version (such as cupy-cuda12x), or use device='cuda' for PyTorch.",
            name="cupy",
        )
    cupy = importlib.import_module("cupy")
    if not cupy.cuda.is_available():
        raise ValueError("device='cupy' is not available: CuPy sees no GPU. Use device='cpu'.")
    return importlib.import_module("array_api_compat.cupy"), cupy.cuda.Device()
