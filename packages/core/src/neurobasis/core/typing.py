"""Type aliases shared by the neurobasis libraries."""

import os
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

__all__ = ["Array", "BoolArray", "FloatArray", "IntArray", "PathLike", "RandomStateLike"]

FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]

#: An array of any library that follows the array API standard (NumPy, PyTorch, CuPy).
Array: TypeAlias = Any

RandomStateLike: TypeAlias = (
    int | np.integer[Any] | np.random.Generator | np.random.RandomState | None
)
PathLike: TypeAlias = str | os.PathLike[str]
