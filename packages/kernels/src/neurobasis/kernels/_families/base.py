"""What all response families share: the cut to a finite support, and unit energy."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_integer, check_number
from neurobasis.core.typing import FloatArray

from .series import finite_doubles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ComplexArray: TypeAlias = NDArray[np.complexfloating[Any, Any]]
#: A curve by its order of integration: −1 is its slope, 0 the curve, 1 its integral, and so on.
Ladder: TypeAlias = dict[int, FloatArray]


def power(x: FloatArray, k: int) -> FloatArray:
    """Return x**k / k!, the k-fold integral of one."""
    return x**k / math.factorial(k)


def parameter_limits(name: str) -> dict[str, float]:
    """Return the limits of a parameter of any family, as keywords of `check_number`."""
    if name == "lag":
        return {}
    if name.endswith("shape"):
        return {"minimum": 1}
    if name.endswith("ratio"):
        return {"above": 0, "below": 1}
    return {"above": 0}


@dataclasses.dataclass(frozen=True)
class Kernel(Saveable, ABC):
    """An immutable response h, which turns a signal z into y(t) = ∫ h(u) z(t − u) du.

    A positive lag u delays y. Every family but `Identity` is zero outside its `support` and has
    unit energy, ∫ h² = 1, so its area and height vary with its parameters.
    """

    def __post_init__(self) -> None:
        for name, value in self.parameters.items():
            object.__setattr__(self, name, check_number(name, value, **parameter_limits(name)))

    @property
    def parameters(self) -> dict[str, float]:
        """The parameters by name, in the order of the constructor."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def support(self) -> tuple[float, float]:
        """The first and the last lag at which the response can differ from zero."""
        return self._lag + self._span[0], self._lag + self._span[1]

    @property
    @abstractmethod
    def peak_time(self) -> float:
        """The lag of the peak. Unlike ``lag``, it can be compared between families."""

    @property
    def area(self) -> float:
        """∫ h: the factor by which the response multiplies a constant signal."""
        return float(self.integral(self.support[1]))

    def replace(self, **parameters: float) -> Self:
        """Return a kernel of this family with some parameters changed.

        Parameters
        ----------
        **parameters : float
            New values, by the parameters' names.

        Returns
        -------
        Kernel
            The changed kernel.
        """
        return dataclasses.replace(self, **parameters) if parameters else self

    def evaluate(self, lags: ArrayLike) -> FloatArray:
        """Return h at the given lags.

        Parameters
        ----------
        lags : array-like
            Finite lags, in any shape.

        Returns
        -------
        ndarray
            The heights, in the shape of `lags`.
        """
        return self.integral(lags, 0)

    def integral(self, lags: ArrayLike, order: int = 1) -> FloatArray:
        """Return h integrated `order` times, from the start of its support up to each lag.

        Parameters
        ----------
        lags : array-like
            Finite lags, in any shape.
        order : int, default 1
            How often to integrate: 0 gives h, 1 the response to a step, and 2 that to a ramp.

        Returns
        -------
        ndarray
            The integrals, in the shape of `lags`.
        """
        order = check_integer("order", order, minimum=0)
        values: FloatArray = self.jet(finite_doubles("lags", lags), order)[0]
        return values

    def derivatives(self, lags: ArrayLike, order: int = 0) -> dict[str, FloatArray]:
        """Return the derivative of h, or of its `order`-fold integral, by each parameter.

        They are analytic, and include the change of the normalisation and of the support.

        Parameters
        ----------
        lags : array-like
            Finite lags, in any shape.
        order : int, default 0
            How often h is integrated first.

        Returns
        -------
        dict
            For each parameter, an array in the shape of `lags`.
        """
        order, names = check_integer("order", order, minimum=0), tuple(self.parameters)
        rows = self.jet(finite_doubles("lags", lags), order, names)
        return dict(zip(names, rows[1:], strict=True))

    def jet(self, lags: FloatArray, order: int, names: Sequence[str] = ()) -> FloatArray:
        """Stack `integral` and its `derivatives` by `names` on a first axis, without checks.

        Parameters
        ----------
        lags : ndarray
            Finite lags in float64, in any shape.
        order : int
            How often h is integrated.
        names : sequence of str, default empty
            The parameters whose derivatives are wanted.

        Returns
        -------
        ndarray of shape (1 + names, ...)
            The integral, and then each derivative.
        """
        first, last = self.support
        s = np.clip(lags - self._lag, *self._span)
        beyond = np.maximum(lags - last, 0)
        curve, slopes = self._raw(s, order, names)

        def cut(ladder: Ladder, k: int) -> FloatArray:
            """Cut the curve to its support. Past the end, an integral goes on as a polynomial."""
            if k <= 0:
                return np.where((lags >= first) & (lags <= last), ladder[k], 0)
            total = ladder[k]
            for j in range(1, k):
                total = total + ladder[k - j] * power(beyond, j)
            return np.where(lags >= first, total, 0)

        rows = [cut(curve, order)]
        for name in names:
            if name == "lag":
                rows.append(-cut(curve, order - 1))
            else:
                rows.append(cut(slopes[name], order))

        # A parameter that moves the end of the support also changes what lies within it.
        for row, name in enumerate(names, start=1):
            if order and name in self._end_slopes:
                gained = self._end_slopes[name] * curve[0] * power(beyond, order - 1)
                rows[row] = rows[row] + np.where(beyond > 0, gained, 0)
        return self._normalised(np.array(rows), names)

    def transfer(self, omega: FloatArray, names: Sequence[str] = ()) -> ComplexArray:
        """Stack ∫ h(u) exp(−iωu) du and its derivatives by `names` on a first axis.

        Parameters
        ----------
        omega : ndarray of shape (frequencies,)
            Angular frequencies.
        names : sequence of str, default empty
            The parameters whose derivatives are wanted.

        Returns
        -------
        complex ndarray of shape (1 + names, frequencies)
            The Fourier transform, and then each derivative.
        """
        value, slopes = self._raw_transfer(1j * omega)
        rows = [value, *(-1j * omega * value if n == "lag" else slopes[n] for n in names)]
        result: ComplexArray = self._normalised(np.array(rows), names) * np.exp(
            -1j * self._lag * omega
        )
        return result

    def plot(self, ax: Axes | None = None, **style: Any) -> Axes:
        """Draw the response against its lag.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default on new axes.
        **style : dict
            Keywords of matplotlib's ``plot``.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.kernels.plotting.families import plot_kernel

        return plot_kernel(self, ax, **style)

    def __call__(self, t_r: float, oversampling: int = 50) -> FloatArray:
        """Return the weights by which nilearn convolves, so that a kernel is an ``hrf_model``.

        Each weight is the integral of h over one step of nilearn's fine grid. That grid starts
        at lag 0: what lies before is left out, and refused if it is over 1% of the area.
        """
        step = check_number("t_r", t_r, above=0) / check_number("oversampling", oversampling)
        count = max(math.ceil(self.support[1] / step), 0) + 2
        integrals = self.integral((np.arange(count) - 0.5) * step)
        if abs(integrals[0]) > 0.01 * np.abs(integrals).max():
            raise ValueError(
                f"{self} responds before lag 0, which nilearn's hrf_model cannot express. "
                "Build the design's columns with regressor()."
            )
        return np.diff(integrals)

    if not TYPE_CHECKING:  # a type checker would take it for the name of the class

        @property
        def __name__(self) -> str:
            """What nilearn appends to the name of a condition."""
            return type(self).__name__.lower()

    @property
    def _lag(self) -> float:
        return float(getattr(self, "lag", 0.0))

    def _normalised(self, rows: NDArray[Any], names: Sequence[str]) -> NDArray[Any]:
        """Scale a stack to unit energy, and add the scaling's own part to each derivative."""
        energy, log_slopes = self._energy
        for row, name in enumerate(names, start=1):
            rows[row] -= 0.5 * log_slopes.get(name, 0.0) * rows[0]
        result: NDArray[Any] = rows / math.sqrt(energy)
        return result

    # A family describes its raw curve q in s = u − lag by the members below.

    @property
    @abstractmethod
    def _span(self) -> tuple[float, float]:
        """The support in s."""

    @cached_property
    def _end_slopes(self) -> dict[str, float]:
        """The derivatives of the support's end, where it moves."""
        return {}

    @property
    @abstractmethod
    def _energy(self) -> tuple[float, dict[str, float]]:
        """∫ q² over the support, and the derivatives of its logarithm."""

    @abstractmethod
    def _raw(
        self, s: FloatArray, order: int, names: Sequence[str]
    ) -> tuple[Ladder, dict[str, Ladder]]:
        """Return q from order −1 to `order`, and its derivatives by `names` from order 0."""

    @abstractmethod
    def _raw_transfer(self, p: ComplexArray) -> tuple[ComplexArray, dict[str, ComplexArray]]:
        """Return the Laplace transform of q at imaginary p, and its derivatives."""


def check_kernel(name: str, kernel: object) -> Kernel:
    """Return `kernel` if it is one."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a kernel such as Gamma(); found {kernel!r:.60}.")
    return kernel
