"""Cholesky factors of banded matrices, in time and memory linear in their order."""

from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from neurobasis.core.linalg._common import finite_array, lapack, right_hand_sides
from neurobasis.core.memory import require_memory
from neurobasis.core.threads import one_blas_pool
from neurobasis.core.typing import FloatArray

# Narrow bands are inverted in blocks of this order, which shortens the Python loop.
_SMALLEST_BLOCK = 12


class BandedCholesky:
    """Factor ``A = L L'`` for a positive definite band matrix.

    Parameters
    ----------
    bands : array of shape (n_bands, n)
        The main diagonal and those below it: ``bands[d, j] = A[j + d, j]``. The last ``d``
        entries of row ``d`` are not used. This is SciPy's layout for ``lower=True``.

    Attributes
    ----------
    lower : array of shape (n_bands, n)
        The factor ``L``, in the same layout.

    Raises
    ------
    numpy.linalg.LinAlgError
        If ``A`` is not positive definite to working precision. This is a ``ValueError``.

    Examples
    --------
    >>> factor = BandedCholesky([[2.0, 2.0, 2.0], [-1.0, -1.0, 0.0]])
    >>> factor.solve([1.0, 0.0, 1.0])
    array([1., 1., 1.])
    >>> factor.inverse_bands()[0]
    array([0.75, 1.  , 0.75])
    """

    def __init__(self, bands: ArrayLike) -> None:
        bands = finite_array("bands", bands)
        if bands.ndim != 2 or bands.size == 0:
            raise ValueError(
                f"bands must have shape (n_bands, n), one diagonal per row; found {bands.shape}."
            )
        with one_blas_pool():
            lower, failed = lapack("pbtrf", bands.dtype)(bands, lower=True)
        vanished = lower[0] ** 2 <= len(bands) * np.finfo(bands.dtype).eps * bands[0]
        if failed or vanished.any():
            raise np.linalg.LinAlgError(
                "bands must describe a positive definite matrix; found it singular or indefinite "
                f"at row {failed - 1 if failed else vanished.argmax()}. Add a ridge to bands[0]."
            )
        self.lower: FloatArray = lower

    @classmethod
    def from_sparse(cls, A: Any) -> Self:
        """Factor a symmetric SciPy sparse matrix, of which only the lower triangle is read."""
        from scipy import sparse

        triangle = sparse.tril(A, format="coo")
        n = triangle.shape[0]
        if triangle.shape != (n, n):
            raise ValueError(f"A must be square; found shape {triangle.shape}.")
        triangle.eliminate_zeros()
        values = finite_array("A", triangle.data)
        offsets = triangle.row - triangle.col
        n_bands = int(offsets.max(initial=0)) + 1
        require_memory(
            2 * n_bands * n * values.itemsize,
            f"A band matrix with {n_bands:,} diagonals of {n:,} entries",
            "Order the rows so that the entries lie near the diagonal.",
        )
        bands = np.zeros((n_bands, n), values.dtype, order="F")
        np.add.at(bands, (offsets, triangle.col), values)
        return cls(bands)

    def logdet(self) -> float:
        """Return ``log det A``."""
        return 2 * float(np.log(self.lower[0], dtype=np.float64).sum())

    def solve(self, B: ArrayLike) -> FloatArray:
        """Return ``inv(A) B``, for ``B`` of shape (n,) or (n, k)."""
        n = self.lower.shape[1]
        columns, is_vector = right_hand_sides(B, (n, n))
        if columns.ndim != 2:
            raise ValueError(f"B must have shape ({n},) or ({n}, k); found {columns.shape}.")
        pbtrs = lapack("pbtrs", np.promote_types(self.lower.dtype, columns.dtype))
        X: FloatArray = pbtrs(self.lower, columns, lower=True)[0]
        return X[:, 0] if is_vector else X

    def inverse_bands(self) -> FloatArray:
        """Return the entries of ``inv(A)`` inside the band, in the layout of ``bands``.

        For a precision matrix, row 0 holds the variances. The band is also all that the
        derivative of ``log det A`` needs. The recursion is that of Takahashi, Fagan and Chen
        (1973), taken a block at a time.
        """
        n_bands, n = self.lower.shape
        size = max(n_bands - 1, _SMALLEST_BLOCK)
        n_blocks = -(-n // size)

        # Panel k holds block column k of L, padded with an identity: a triangle over a square.
        # It is stored by columns, so that a skewed view of it is the band.
        panels = np.zeros((n_blocks, size, 2 * size), self.lower.dtype)
        outer, middle, inner = panels.strides
        band = as_strided(panels, (n_blocks, size, n_bands), (outer, middle + inner, inner))
        tail = max(n - n_bands, 0) // size
        last = np.zeros(((n_blocks - tail) * size, n_bands), self.lower.dtype)
        inside = np.arange(tail * size, n)[:, None] + np.arange(n_bands) < n
        last[:, 0] = 1
        last[: len(inside)] = np.where(inside, self.lower.T[tail * size :], 0)
        band[:tail] = self.lower.T[: tail * size].reshape(tail, size, n_bands)
        band[tail:] = last.reshape(-1, size, n_bands)

        # Each panel is then overwritten, from the last, by the same entries of the inverse.
        trtri = lapack("trtri", panels.dtype)
        following = np.zeros((size, size), panels.dtype)
        with one_blas_pool():
            for panel in panels[::-1]:
                root = trtri(panel[:, :size].T, lower=True)[0]
                gain = root.T @ panel[:, size:]
                panel[:, size:] = beside = -gain @ following
                panel[:, :size] = following = root.T @ root - beside @ gain.T
        return band.reshape(-1, n_bands)[:n].T
