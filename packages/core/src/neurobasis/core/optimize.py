"""Optimisers for the problems on which SciPy's are measurably slower.

:func:`minimize_newton` and :func:`minimize_lbfgs` take the same arguments and return the same
:class:`Minimum`. The objective is a function from parameters to an evaluated point, which computes
its derivatives only when asked. In variable projection (Golub and Pereyra, 1973) one factorisation
gives the value, and the gradient and the curvature follow from it at rising cost.

SciPy's bounded solvers take either no curvature and no preconditioner (L-BFGS-B) or the whole
Jacobian (``least_squares``). Its ``cg`` stops by the residual, which depends on the units.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.blas import dger
from scipy.linalg.lapack import dpotrf, dpotrs

from neurobasis.core.typing import BoolArray, FloatArray

__all__ = [
    "Differentiable",
    "Minimum",
    "Point",
    "Preconditioned",
    "Solution",
    "StopReason",
    "conjugate_gradients",
    "minimize_lbfgs",
    "minimize_newton",
]

StopReason = Literal["converged", "precision", "max_iter"]


_LEAST_DAMPING = 1e-10  # Above 0, so that multiplying can raise it again.
_MOST_REJECTIONS = 8  # By then the damping has grown by a factor of 10¹³.


_MEMORY = 25  # Steps remembered.
_MOST_BACKTRACKS = 12  # Each about halves the step, or more.
_SUFFICIENT_DECREASE = 1e-4  # Armijo's usual constant.
# Where rounding hides any further gain, one within this factor of the tolerance is convergence.
_HIDDEN_GAIN = 1e3

# Keeps a system that is already solved from dividing zero by zero.
_TINY = 1e-300


class Differentiable(Protocol):
    """An objective evaluated at one parameter vector."""

    @property
    def value(self) -> float:
        """The objective; infinite or NaN where it is undefined."""

    def gradient(self) -> FloatArray:
        """Return the gradient.

        Returns
        -------
        ndarray of shape (parameters,)
            The objective's derivatives.
        """


class Point(Differentiable, Protocol):
    """An evaluated objective with its curvature, for :func:`minimize_newton`."""

    def curvature(self) -> FloatArray:
        """Return an approximation to the Hessian.

        Returns
        -------
        ndarray of shape (parameters, parameters)
            A symmetric matrix, which may be indefinite.
        """

    def metric(self) -> FloatArray:
        """Return each parameter's typical curvature, which scales the damping.

        Returns
        -------
        ndarray of shape (parameters,)
            Positive numbers.
        """


class Preconditioned(Differentiable, Protocol):
    """An evaluated objective with a preconditioner, for :func:`minimize_lbfgs`."""

    def precondition(self, vector: FloatArray, free: BoolArray) -> FloatArray:
        """Apply an approximate inverse Hessian of the free parameters.

        Parameters
        ----------
        vector : ndarray of shape (parameters,)
            Zero for the parameters that are not free.
        free : ndarray of bool, of shape (parameters,)
            The parameters that no bound holds.

        Returns
        -------
        ndarray of shape (parameters,)
            The product, zero for the parameters that are not free.
        """


Evaluated = TypeVar("Evaluated", bound=Differentiable)
N = TypeVar("N", bound=Point)
P = TypeVar("P", bound=Preconditioned)


@dataclass(frozen=True)
class Minimum(Generic[Evaluated]):
    """Where a minimiser stopped.

    Attributes
    ----------
    x : ndarray of shape (parameters,)
        The best parameters found.
    point : Differentiable
        The objective evaluated at ``x``.
    trace : ndarray of shape (steps + 1,)
        The objective at the start and after each step. It never rises.
    reason : {"converged", "precision", "max_iter"}
        The gain left is below the tolerance; no step, however short, lowers the objective as
        computed; or the steps ran out, which is not convergence.
    """

    x: FloatArray
    point: Evaluated
    trace: FloatArray
    reason: StopReason


def relative_tolerance(point: Differentiable) -> float:
    """Return the default of the gain that is too small to pursue."""
    return 1e-10 * abs(point.value)


@dataclass(frozen=True)
class Box:
    """The bounds of the parameters."""

    lower: FloatArray
    upper: FloatArray

    def clip(self, x: FloatArray) -> FloatArray:
        """Return the nearest parameters within the bounds."""
        return np.clip(x, self.lower, self.upper)

    def free(self, x: FloatArray, gradient: FloatArray) -> BoolArray:
        """Find the parameters that the gradient does not press against a bound."""
        held_low = (x <= self.lower) & (gradient >= 0)
        held_high = (x >= self.upper) & (gradient <= 0)
        return ~(held_low | held_high)

    def blocks(self, x: FloatArray, step: FloatArray) -> BoolArray:
        """Find the parameters that are on a bound, and that a step would take beyond it."""
        return ((x <= self.lower) & (step < 0)) | ((x >= self.upper) & (step > 0))


def start_in_box(
    evaluate: Callable[[FloatArray], Evaluated], x0: ArrayLike, lower: ArrayLike, upper: ArrayLike
) -> tuple[Box, FloatArray, Evaluated]:
    """Check the bounds, clip the start to them, and evaluate the objective there."""
    start = np.asarray(x0, dtype=float)
    box = Box(
        lower=np.broadcast_to(np.asarray(lower, dtype=float), start.shape),
        upper=np.broadcast_to(np.asarray(upper, dtype=float), start.shape),
    )
    if not np.all(box.lower <= box.upper):
        raise ValueError("lower must not exceed upper; check the order of the bounds.")
    x = box.clip(start)
    point = evaluate(x)
    if not np.isfinite(point.value):
        raise ValueError(f"The objective at x0 is {point.value}; start where it is finite.")
    return box, x, point


def minimize_newton(
    evaluate: Callable[[FloatArray], N],
    x0: ArrayLike,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    *,
    tolerance: Callable[[N], float] = relative_tolerance,
    max_iter: int = 100,
    refresh: int = 1,
    damping: float = 1e-3,
) -> Minimum[N]:
    """Minimise an objective within a box by Levenberg–Marquardt steps.

    Each step solves ``(H + λ diag(metric)) p = −g`` on the parameters that are not held by a
    bound. λ is raised until the matrix factorises and the objective falls, and is lowered when
    the quadratic model predicts well (Nielsen, 1999).

    Parameters
    ----------
    evaluate : callable
        Maps parameters to a :class:`Point`.
    x0 : array of shape (parameters,)
        The start, which is clipped to the bounds.
    lower, upper : float or array of shape (parameters,), default unbounded
        The bounds. Equal bounds hold a parameter fixed.
    tolerance : callable, default 1e-10 of the objective
        Maps the current point to a gain in the objective that is too small to pursue.
    max_iter : int, default 100
        The most steps to take.
    refresh : int, default 1
        Steps between calls of ``curvature``; BFGS updates bridge them.
    damping : float, default 1e-3
        The first λ.

    Returns
    -------
    Minimum
        The best point, and why the search stopped.

    Examples
    --------
    >>> class Bowl:
    ...     def __init__(self, x):
    ...         self.x, self.value = x, 1 + float(np.sum((x - 2) ** 2))
    ...     def gradient(self):
    ...         return 2 * (self.x - 2)
    ...     def curvature(self):
    ...         return 2 * np.eye(2)
    ...     def metric(self):
    ...         return np.full(2, 2.0)
    >>> minimize_newton(Bowl, [0.0, 0.0], upper=[1.0, 5.0]).x.round(4)
    array([1., 2.])
    """
    box, x, point = start_in_box(evaluate, x0, lower, upper)
    trace = [point.value]

    def stop(reason: StopReason) -> Minimum[N]:
        return Minimum(x, point, np.array(trace), reason)

    if max_iter == 0:
        return stop("max_iter")
    gradient = point.gradient()
    model = _Model(point, damping)
    while True:
        if not np.isfinite(gradient).all():
            raise ValueError("gradient() must be finite wherever the objective is.")

        # Raise the damping until a step lowers the objective.
        negligible = tolerance(point)
        for rejections in range(_MOST_REJECTIONS):
            trial = model.propose(x, gradient, box)
            step = trial - x
            predicted = model.gain(step, gradient)
            # Heavy damping makes any step's gain small, which is no sign of convergence.
            if 0 <= predicted * (1 + model.damping) <= negligible:
                return stop("converged")
            if len(trace) > max_iter:
                return stop("max_iter")
            if predicted > 0 and (candidate := evaluate(trial)).value < point.value:
                break
            model.damping = max(model.damping, 1e-4) * 4.0 * 2.0**rejections
            if rejections == 1 and model.age:  # The updated curvature may be at fault.
                model = _Model(point, model.damping / 8)
        else:
            return stop("precision")

        # Take the step, lower the damping as far as the model deserves, and renew the curvature.
        gain = point.value - candidate.value
        x, point = trial, candidate
        previous_gradient = gradient
        trace.append(point.value)
        gradient = point.gradient()
        model.damping *= max(1 / 5, 1 - (2 * min(gain / predicted, 1) - 1) ** 3)
        if model.age + 1 >= refresh:
            model = _Model(point, model.damping)
        else:
            model.update(step, gradient - previous_gradient)


class _Model:
    """A quadratic model of the objective, with its damping."""

    def __init__(self, point: Point, damping: float) -> None:
        self.hessian = np.array(point.curvature(), dtype=float, order="F")
        self.metric = point.metric()
        if not (np.isfinite(self.hessian).all() and (self.metric > 0).all()):
            raise ValueError("curvature() must be finite, and metric() must be positive.")
        self.damping = max(damping, _LEAST_DAMPING)
        self.age = 0

    def gain(self, step: FloatArray, gradient: FloatArray) -> float:
        return -float(step @ (gradient + 0.5 * (self.hessian @ step)))

    def propose(self, x: FloatArray, gradient: FloatArray, box: Box) -> FloatArray:
        """Return the end of the damped step, projected on the box."""
        free = box.free(x, gradient)
        step = self._solve(gradient, free)
        blocked = box.blocks(x, step)
        if blocked.any():
            step = self._solve(gradient, free & ~blocked)
        return box.clip(x + step)

    def _solve(self, gradient: FloatArray, free: BoolArray) -> FloatArray:
        # A held parameter keeps a row of the identity: cheaper than extracting the free ones.
        held = np.flatnonzero(~free)
        while True:
            matrix = self.hessian.copy(order="F")
            matrix[held] = matrix[:, held] = 0
            matrix[np.diag_indices_from(matrix)] += np.where(free, self.damping * self.metric, 1)
            factor, failed = dpotrf(matrix, lower=True, overwrite_a=True, clean=False)
            if not failed:
                step: FloatArray = dpotrs(factor, np.where(free, -gradient, 0), lower=True)[0]
                return step
            self.damping = max(4 * self.damping, 1e-4)

    def update(self, step: FloatArray, change: FloatArray) -> None:
        """Apply BFGS to the damped matrix, with Powell's safeguard, so that it stays definite."""
        self.age += 1
        shift = self.damping * self.metric * step
        modelled, observed = self.hessian @ step + shift, change + shift
        expected, found = step @ modelled, step @ observed
        if expected <= 0:
            return
        if found < 0.2 * expected:
            share = 0.8 * expected / (expected - found)
            observed, found = share * observed + (1 - share) * modelled, 0.2 * expected
        self.hessian = dger(1 / found, observed, observed, a=self.hessian, overwrite_a=True)
        self.hessian = dger(-1 / expected, modelled, modelled, a=self.hessian, overwrite_a=True)


def minimize_lbfgs(
    evaluate: Callable[[FloatArray], P],
    x0: ArrayLike,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    *,
    tolerance: Callable[[P], float] = relative_tolerance,
    max_iter: int = 100,
    after_step: Callable[[], object] = lambda: None,
) -> Minimum[P]:
    """Minimise an objective of many parameters within a box, by preconditioned L-BFGS.

    The preconditioner gives the first step, so the memory has to learn only what it misses. The
    search ends when the projected gradient promises too small a gain. A small step or a small
    drop is never taken for convergence.

    Parameters
    ----------
    evaluate : callable
        Maps parameters to a :class:`Preconditioned` point.
    x0 : array of shape (parameters,)
        The start, which is clipped to the bounds.
    lower, upper : float or array of shape (parameters,), default unbounded
        The bounds. Equal bounds hold a parameter fixed.
    tolerance : callable, default 1e-10 of the objective
        Maps the current point to a gain in the objective that is too small to pursue.
    max_iter : int, default 100
        The most steps to take.
    after_step : callable, optional
        Called after each step, to advance a progress bar.

    Returns
    -------
    Minimum
        The best point, and why the search stopped.

    References
    ----------
    Nocedal and Wright (2006), Numerical Optimization, second edition, chapter 7.
    """
    box, x, point = start_in_box(evaluate, x0, lower, upper)
    ranges = np.where(box.upper > box.lower, box.upper - box.lower, np.inf)
    gradient = point.gradient()
    trace = [point.value]
    memory: deque[tuple[FloatArray, FloatArray]] = deque(maxlen=_MEMORY)

    def stop(reason: StopReason) -> Minimum[P]:
        return Minimum(x, point, np.array(trace), reason)

    while True:
        # Find the step of the free parameters, holding any that it would push through a bound.
        free = box.free(x, gradient)
        plain_slope = float(gradient @ point.precondition(gradient * free, free))
        step = -_two_loop_recursion(point, gradient, memory, free)
        while (blocked := box.blocks(x, step)).any():
            free &= ~blocked
            step = -_two_loop_recursion(point, gradient, memory, free)

        # Stop if neither this step nor the preconditioner's own promises enough.
        gain = 0.5 * max(plain_slope, -float(gradient @ step))
        if gain <= tolerance(point):
            return stop("converged")
        if len(trace) > max_iter:
            return stop("max_iter")

        # Search along it. No bounded parameter moves by more than half of its range at once.
        step /= max(1.0, 2 * float(np.max(np.abs(step) / ranges)))
        found = _backtrack(evaluate, x, point.value, gradient, step, box)
        if found is None and memory:
            memory.clear()
            continue
        if found is None:
            return stop("converged" if gain <= _HIDDEN_GAIN * tolerance(point) else "precision")

        new_x, point = found
        new_gradient = point.gradient()
        memory.append((new_x - x, new_gradient - gradient))
        x, gradient = new_x, new_gradient
        trace.append(point.value)
        after_step()


def _two_loop_recursion(
    point: Preconditioned,
    gradient: FloatArray,
    memory: Sequence[tuple[FloatArray, FloatArray]],
    free: BoolArray,
) -> FloatArray:
    """Apply the inverse Hessian that steps s and changes of gradient y imply to the gradient."""
    if not free.all():
        memory = [(s * free, y * free) for s, y in memory]
    pairs = [(s, y, curvature) for s, y in memory if (curvature := s @ y) > 0]

    vector = gradient * free
    shares = []
    for s, y, curvature in reversed(pairs):
        shares.append(s @ vector / curvature)
        vector -= shares[-1] * y

    # The preconditioner, scaled to the latest step, stands for the initial matrix.
    vector = point.precondition(vector, free)
    if pairs:
        _, y, curvature = pairs[-1]
        vector *= curvature / (y @ point.precondition(y, free))

    for (s, y, curvature), share in zip(pairs, reversed(shares), strict=True):
        vector += (share - y @ vector / curvature) * s
    return vector


def _backtrack(
    evaluate: Callable[[FloatArray], P],
    x: FloatArray,
    value: float,
    gradient: FloatArray,
    step: FloatArray,
    box: Box,
) -> tuple[FloatArray, P] | None:
    """Shorten a step until the objective falls enough, or give up."""
    for _ in range(_MOST_BACKTRACKS):
        trial = box.clip(x + step)
        slope = float(gradient @ (trial - x))
        shrink = 0.25
        if slope < 0:
            candidate = evaluate(trial)
            rise = candidate.value - value
            if np.isfinite(rise):
                if rise <= _SUFFICIENT_DECREASE * slope:
                    return trial, candidate
                shrink = max(-0.5 * slope / (rise - slope), 0.1)  # To the parabola's minimum.
        step = step * shrink
    return None


@dataclass(frozen=True)
class Solution:
    """Where :func:`conjugate_gradients` stopped.

    Attributes
    ----------
    x : ndarray
        The solution, in the shape of the right-hand side.
    converged : bool
        Whether it met the tolerance.
    """

    x: FloatArray
    converged: bool


def conjugate_gradients(
    multiply: Callable[[FloatArray], FloatArray],
    precondition: Callable[[FloatArray], FloatArray],
    rhs: FloatArray,
    x0: FloatArray,
    *,
    tolerance: Callable[[FloatArray, float], float] = lambda x, first: 1e-20 * first,
    max_iter: int = 100,
) -> Solution:
    """Solve ``A x = rhs`` for a positive definite A, which minimises ``xᵀA x / 2 − rhsᵀx``.

    Progress is judged by the gain ``rᵀM r`` of the residual r and the preconditioner M. It
    estimates the error in A's norm, whatever the units of the unknowns.

    Parameters
    ----------
    multiply, precondition : callable
        Apply A, and a positive definite approximation to its inverse.
    rhs, x0 : ndarray
        The right-hand side and the start, of any one shape. Neither is changed.
    tolerance : callable, default 1e-20 of the first gain
        Maps the current x and the gain at the start to a gain that is too small to pursue.
    max_iter : int, default 100
        The most steps to take.

    Returns
    -------
    Solution
        The last iterate, and whether it met the tolerance.

    Examples
    --------
    >>> A = np.array([[2.0, 1.0], [1.0, 3.0]])
    >>> conjugate_gradients(A.dot, lambda r: r / A.diagonal(), np.array([3, 4]), np.zeros(2)).x
    array([1., 1.])
    """

    def inner(a: FloatArray, b: FloatArray) -> float:
        return max(float(np.vdot(a, b)), _TINY)

    def settled(x: FloatArray, gain: float) -> bool:
        return gain <= max(tolerance(x, first_gain), _TINY)

    x = x0
    residual = rhs - multiply(x)
    direction = precondition(residual)
    gain = first_gain = inner(residual, direction)
    for _ in range(max_iter):
        if settled(x, gain):
            return Solution(x, converged=True)

        # Go to the minimum along the direction.
        image = multiply(direction)
        length = gain / inner(direction, image)
        x = x + length * direction
        residual = residual - length * image

        # Make the next direction conjugate to all earlier ones.
        steepest = precondition(residual)
        previous_gain = gain
        gain = inner(residual, steepest)
        direction = steepest + gain / previous_gain * direction
    return Solution(x, converged=settled(x, gain))
