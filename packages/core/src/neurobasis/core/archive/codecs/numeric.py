"""NumPy and SciPy values other than plain arrays."""

from typing import Any

import numpy as np

from . import Codec, exactly, instance_of

Array = np.ndarray[Any, Any]
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_SPARSE_LAYOUTS = ("csr", "csc", "coo")
_LARGEST_POOL = 1024


def _split_scalar(value: np.generic) -> dict[str, Any]:
    if value.dtype.kind in "biufU" and value.dtype.char != "g":
        return {"dtype": value.dtype.str, "value": value.item()}
    return {"dtype": value.dtype.str, "value": np.asarray(value)}


def _join_scalar(dtype: str, value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value[()]
    if np.dtype(dtype).kind not in "biufU" or not isinstance(value, int | float | str):
        raise TypeError(f"{dtype} is not the type of a stored scalar")
    return np.dtype(dtype).type(value)


def _split_objects(array: Array) -> dict[str, Any]:
    return {"items": list(array.flat), "shape": list(array.shape), "text": array.dtype.kind == "T"}


def _join_objects(items: list[Any], shape: list[int], text: bool) -> Array:
    array = np.fromiter(items, dtype=object, count=len(items)).reshape(shape)
    return array.astype(np.dtypes.StringDType()) if text else array


def _join_masked(data: Array, mask: Array) -> object:
    return np.ma.MaskedArray(data, mask)


def _split_seeds(seeds: np.random.SeedSequence) -> dict[str, Any]:
    return dict(seeds.state)


def _join_seeds(
    entropy: Any, spawn_key: tuple[int, ...], pool_size: int, n_children_spawned: int
) -> object:
    if pool_size > _LARGEST_POOL:
        raise ValueError(f"a seed sequence has a pool of {pool_size} words")
    return np.random.SeedSequence(
        entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=n_children_spawned
    )


def _split_bits(bits: np.random.BitGenerator) -> dict[str, Any]:
    # The seed sequence is what `spawn` draws on.
    return {"state": bits.state, "seeds": bits.seed_seq}


def _join_bits(state: dict[str, Any], seeds: Any) -> Any:
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"{name!r} is not one of NumPy's bit generators")
    # NumPy reads at these positions without checking them.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a random generator points outside its state")
    bits = getattr(np.random, name)(seeds if isinstance(seeds, np.random.SeedSequence) else 0)
    bits.state = state
    return bits


def _join_generator(bits: np.random.BitGenerator) -> object:
    return np.random.Generator(bits)


def _join_legacy(state: dict[str, Any]) -> object:
    generator = np.random.RandomState(_join_bits(state, None))
    generator.set_state(state)
    return generator


def _is_sparse(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse") and hasattr(value, "tocoo")


def _split_sparse(matrix: Any) -> dict[str, Any]:
    if matrix.format not in _SPARSE_LAYOUTS:
        matrix = matrix.tocsr()
    coo = matrix.format == "coo"
    return {
        "layout": matrix.format,
        "legacy": type(matrix).__name__.endswith("_matrix"),
        "shape": list(matrix.shape),
        "data": matrix.data,
        "indices": list(matrix.coords) if coo else [matrix.indices, matrix.indptr],
    }


def _join_sparse(
    layout: str, legacy: bool, shape: list[int], data: Array, indices: list[Array]
) -> object:
    from scipy import sparse

    if layout not in _SPARSE_LAYOUTS:
        raise ValueError(f"{layout!r} is not a sparse layout")
    cls = getattr(sparse, f"{layout}_{'matrix' if legacy else 'array'}")
    if layout == "coo":
        return cls((data, tuple(indices)), shape=tuple(shape))
    matrix = cls((data, *indices), shape=tuple(shape))
    matrix.check_format(full_check=True)
    return matrix


CODECS = [
    Codec("numpy.scalar", instance_of(np.generic), _split_scalar, _join_scalar),
    Codec(
        "numpy.objects",
        lambda v: type(v) is np.ndarray and v.dtype.kind in "OT",
        _split_objects,
        _join_objects,
    ),
    Codec(
        "numpy.masked",
        exactly(np.ma.MaskedArray),
        lambda v: {"data": v.data, "mask": np.ma.getmaskarray(v)},
        _join_masked,
    ),
    Codec(
        "numpy.dtype",
        instance_of(np.dtype),
        lambda v: {"example": np.empty(0, v)},
        lambda example: example.dtype,
    ),
    Codec(
        "numpy.type",
        lambda v: isinstance(v, type) and issubclass(v, np.generic),
        lambda v: {"dtype": np.dtype(v)},
        lambda dtype: dtype.type,
    ),
    Codec("numpy.seeds", exactly(np.random.SeedSequence), _split_seeds, _join_seeds),
    Codec("numpy.bits", instance_of(np.random.BitGenerator), _split_bits, _join_bits),
    Codec(
        "numpy.generator",
        exactly(np.random.Generator),
        lambda v: {"bits": v.bit_generator},
        _join_generator,
    ),
    Codec(
        "numpy.legacy_generator",
        exactly(np.random.RandomState),
        lambda v: {"state": v.get_state(legacy=False)},
        _join_legacy,
    ),
    Codec("scipy.sparse", _is_sparse, _split_sparse, _join_sparse),
]
