"""What is to be solved, and the device and cache of the process that solves it."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar, cast

import numpy as np

from neurobasis.core.arrays import namespace_for, to_numpy
from neurobasis.core.typing import Array, FloatArray, IntArray

Value = TypeVar("Value")
#: What an entry of the cache belongs to, and then what it is.
Key = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Problem:
    """A design and how to solve it.

    Attributes
    ----------
    X : (n, p), with each band's columns together, and `widths` of them in each
    unpenalised : (n, q), the intercept first
    runs : (n,) codes, or None for one run
    scale : (p,) divisors of the columns; None learns them anew on every split
    unit : a further divisor of all columns, which keeps float32 in range and changes no result
    dual : whether to work with kernels instead of feature Gram matrices
    spectral : whether to use SVDs or eigendecompositions instead of Cholesky factors
    """

    X: FloatArray
    widths: tuple[int, ...]
    unpenalised: FloatArray
    runs: IntArray | None
    scale: FloatArray | None
    unit: float
    dtype: np.dtype[Any]
    dual: bool
    spectral: bool
    device: str | None
    batch_size: int
    cache_bytes: float

    @property
    def bands(self) -> list[slice]:
        return band_slices(self.widths)


def band_slices(widths: tuple[int, ...]) -> list[slice]:
    """Return each band's columns."""
    return [slice(end - width, end) for end, width in zip(accumulate(widths), widths, strict=True)]


class Workspace:
    """A device, a bounded cache on it, and counts of the work done."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.xp, self.device = namespace_for(problem.device)
        self.dtype = getattr(self.xp, problem.dtype.name)
        #: The precisions in which a factor is tried, in order.
        self.precisions = [self.dtype]
        if problem.dtype == np.float32:
            self.precisions.append(self.xp.float64)
        self.counts: Counter[Hashable] = Counter()
        self.peak_bytes = 0
        #: Advances the progress bar.
        self.tick: Callable[[], object] = lambda: None
        #: Whether other blocks of responses will need the same factors.
        self.hold = False
        #: How many blocks share all of them.
        self.sharers = 1
        self._bytes = 0
        self._entries: OrderedDict[Key, tuple[Any, int]] = OrderedDict()

    def put(self, array: Any, dtype: Any = None) -> Array:
        """Move a host array to the device, by default in the working precision."""
        dtype = self.dtype if dtype is None else dtype
        return self.xp.asarray(np.ascontiguousarray(array), dtype=dtype, device=self.device)

    def take(self, array: Array, index: IntArray, axis: int = 0) -> Array:
        """Select by positions, without a copy where they are consecutive."""
        if len(index) and index[-1] - index[0] + 1 == len(index) and (np.diff(index) == 1).all():
            span = slice(int(index[0]), int(index[-1]) + 1)
            return array[span, ...] if axis == 0 else array[:, span]
        if self.xp is np:
            return array.take(index, axis)
        return self.xp.take(array, self.put(index, self.xp.int64), axis=axis)

    def add_to_rows(self, array: Array, index: IntArray, values: Array) -> None:
        """Add `values` to the rows `index`, which ascend."""
        span = slice(int(index[0]), int(index[-1]) + 1)
        if span.stop - span.start == len(index):
            array[span, :] += values
        elif self.xp is np:
            array[index] += values
        else:  # The array API cannot assign by position, so the other rows gather zeros.
            source = np.full(span.stop - span.start, len(index))
            source[index - span.start] = np.arange(len(index))
            padded = self.xp.concat([values, self.xp.zeros_like(values[:1, :])], axis=0)
            array[span, :] += self.xp.take(padded, self.put(source, self.xp.int64), axis=0)

    def batches(self, index: IntArray) -> list[IntArray]:
        """Divide responses into those of one matrix product each."""
        size = self.problem.batch_size
        return [index[start : start + size] for start in range(0, len(index), size)]

    def cached(self, key: Key, build: Callable[[], Value]) -> Value:
        """Return what is stored under `key`, or build and store it at the cost of older entries."""
        return self._fetch(key, build, lambda: self.problem.cache_bytes)

    def spared(self, key: Key, build: Callable[[], Value], *, keep: bool) -> Value:
        """As `cached`, but store the value only if `keep`, and in room that is to spare.

        Candidates come round in turn, so evicting the oldest would evict each before its next use.
        """
        return self._fetch(
            key, build, lambda: self.problem.cache_bytes - self._bytes if keep else -1
        )

    def _fetch(self, key: Key, build: Callable[[], Value], room: Callable[[], float]) -> Value:
        if key in self._entries:
            self.counts["cache_hits"] += 1
            self._entries.move_to_end(key)
            return cast(Value, self._entries[key][0])
        value = build()
        size = self._size(value)
        if size <= room():
            while self._bytes + size > self.problem.cache_bytes:
                self._drop(next(iter(self._entries)))
                self.counts["cache_evictions"] += 1
            self._entries[key] = (value, size)
            self._bytes += size
            self.peak_bytes = max(self.peak_bytes, self._bytes)
        return value

    def _drop(self, key: Key) -> None:
        self._bytes -= self._entries.pop(key)[1]

    def keep_only(self, owners: Container[Hashable]) -> None:
        """Free the entries that belong to others."""
        for key in [key for key in self._entries if key[0] not in owners]:
            self._drop(key)

    def count(self, work: str, candidate: Hashable) -> None:
        """Count work in total and for its candidate."""
        self.counts.update([work, (work, candidate)])

    def _size(self, value: Any) -> int:
        if isinstance(value, list | tuple):
            return sum(map(self._size, value))
        if value is None:
            return 0
        if hasattr(value, "panels"):  # A factor.
            return self._size(value.panels)
        if isinstance(value, np.ndarray):
            return value.nbytes
        return int(math.prod(value.shape)) * (8 if value.dtype == self.xp.float64 else 4)


def on_host(array: Array) -> FloatArray:
    """Return an array of any device as NumPy's float64."""
    return to_numpy(array).astype(np.float64, copy=False)


def thin_product(left: Array, right: Array) -> Array:
    """Return ``left @ right``. With one term, as for an intercept, NumPy's product is slow."""
    return left * right if left.shape[1] == 1 else left @ right


def mix(matrices: list[Array], weights: Sequence[float]) -> Array:
    """Return a weighted sum of matrices, as a new array."""
    terms = [(float(w), matrix) for w, matrix in zip(weights, matrices, strict=True) if w]
    total = terms[0][0] * terms[0][1]
    for weight, matrix in terms[1:]:
        total += weight * matrix
    return total
