"""What a fit may change about a response: a family's parameters and ranges, or its whole shape."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_number
from neurobasis.core.typing import BoolArray, FloatArray

from .base import Kernel, check_kernel, parameter_limits
from .curves import DoubleGamma, Gaussian, SampledKernel, gamma_tail
from .priors import KernelPrior, Prior
from .series import finite_doubles

#: A smooth curve gains nothing from more knots than this, and needs at least the fewest.
_MOST_KNOTS, _FEWEST_KNOTS = 128, 16


@dataclass(frozen=True)
class Response(Saveable):
    """A kernel as a starting point, with the parameters that a fit may change and their limits.

    Parameters
    ----------
    kernel : Kernel
        The family and the initial values.
    pooling : {"shared", "partial", "none"}, default "shared"
        One response for all participants; one each, pulled towards their mean; or one each.
    estimate : bool, optional
        False fixes the whole curve. By default every family but `SampledKernel` is estimated.
        True makes `fit_response` estimate a sampled curve too, as a `FreeForm` on its lags.
    fixed : dict, default empty
        Parameters that are held, with their values.
    bounds : dict, default empty
        ``(lower, upper)`` by parameter. They bind, and the kernel need not start inside them.
        For the other parameters a fit searches all `plausible` values.
    pooling_strength : float, default 1
        Partial pooling costs ½ pooling_strength × the mean of ‖θ − θ̄‖² over participants, where θ
        holds the lag and the logarithms of the other parameters.
    lag_prior : Prior, optional
        An untruncated normal prior on the lag.
    prior : KernelPrior, optional
        A pull towards a reference kernel.

    Examples
    --------
    >>> from neurobasis.kernels import Gaussian
    >>> response = Response(Gaussian(1.0, 2.0), fixed={"width": 1.0}, bounds={"lag": (0, 4)})
    >>> response.free_parameters, response.support_envelope()
    (('lag',), (-6.0, 10.0))
    """

    kernel: Kernel
    pooling: str = "shared"
    estimate: bool | None = None
    fixed: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    pooling_strength: float = 1.0
    lag_prior: Prior | None = None
    prior: KernelPrior | None = None

    def __post_init__(self) -> None:
        names = check_kernel("kernel", self.kernel).parameters
        family = type(self.kernel).__name__
        check_choice("pooling", self.pooling, ["shared", "partial", "none"])
        if self.estimate is None:
            object.__setattr__(self, "estimate", not isinstance(self.kernel, SampledKernel))
        check_choice("estimate", self.estimate, [True, False])
        check_number("pooling_strength", self.pooling_strength, minimum=0)
        for argument, given in (("fixed", self.fixed), ("bounds", self.bounds)):
            if not isinstance(given, Mapping):
                raise TypeError(f"{argument} must be a dict by parameter name; found {given!r}.")
            unknown = [name for name in given if name not in names]
            if unknown:
                raise ValueError(
                    f"{argument} names {unknown[0]!r}, but the parameters of {family} are: "
                    f"{', '.join(names) or 'none'}."
                )
        object.__setattr__(self, "fixed", dict(self.fixed))
        object.__setattr__(self, "bounds", {k: _interval(k, v) for k, v in self.bounds.items()})
        self.initial_kernel()  # refuses values that the family does not allow
        self._check_priors(family)

    def _check_priors(self, family: str) -> None:
        lag = self.lag_prior
        if lag is not None:
            if not isinstance(lag, Prior) or lag != Prior.normal(lag.loc, lag.scale):
                raise ValueError(
                    f"lag_prior must be Prior.normal(mean, sd); found {lag!r}. "
                    "Give limits as bounds."
                )
            if "lag" not in self.kernel.parameters:
                raise ValueError(f"lag_prior needs a kernel with a lag, and {family} has none.")
        if self.prior is not None:
            if not isinstance(self.prior, KernelPrior):
                raise TypeError(f"prior must be a KernelPrior; found {self.prior!r}.")
            if type(self.prior.reference) is not type(self.kernel):
                raise ValueError(
                    f"prior must refer to a kernel of the same family, {family}; "
                    f"found {self.prior.reference!r}."
                )

    @classmethod
    def lag_only(cls, kernel: Kernel, **settings: Any) -> Self:
        """Return the response that holds all but the lag.

        Parameters
        ----------
        kernel : Kernel
            The shape to hold, and the initial lag.
        **settings : dict
            Other arguments of `Response`, such as ``bounds``.

        Returns
        -------
        Response
            One whose only free parameter is the lag.
        """
        fixed = dict(check_kernel("kernel", kernel).parameters)
        if fixed.pop("lag", None) is None:
            raise ValueError(f"kernel must have a lag, and {type(kernel).__name__} has none.")
        return cls(kernel, fixed=fixed, **settings)

    @property
    def free_parameters(self) -> tuple[str, ...]:
        """The names that a fit may change, in the order of the kernel's constructor."""
        return tuple(n for n in self.kernel.parameters if self.estimate and n not in self.fixed)

    def initial_kernel(self) -> Kernel:
        """Return the kernel with the `fixed` values in place.

        A free parameter that lies outside its bounds moves to their middle.

        Returns
        -------
        Kernel
            Where a fit starts.
        """
        values = dict(self.fixed)
        for name in self.free_parameters:
            low, high = self.bounds.get(name, (-math.inf, math.inf))
            if not low <= self.kernel.parameters[name] <= high:
                values[name] = (low + high) / 2 if name == "lag" else math.sqrt(low * high)
        return self.kernel.replace(**values)

    def plausible(
        self, interval: float, duration: float, priors: Mapping[str, Prior] | None = None
    ) -> Self:
        """Return this response with bounds for every free parameter: the ranges that a fit tries.

        Explicit bounds stay. Any other parameter may take the values that its prior allows, and
        those that suit the kernel's own time scale and the recording's.

        Parameters
        ----------
        interval, duration : float
            The usual time between the recording's samples, and the length of its longest run.
        priors : dict, optional
            A `Prior` by parameter. Its finite limits become the bounds.

        Returns
        -------
        Response
            The same response, with more `bounds`.
        """
        interval = check_number("interval", interval, above=0)
        duration = check_number("duration", duration, above=0)
        kernel = self.initial_kernel()
        priors = dict(priors or {})
        if self.lag_prior is not None:
            priors["lag"] = self.lag_prior
        bounds = dict(self.bounds)
        for name in self.free_parameters:
            if name in bounds:
                continue
            ends = [*_plausible_range(kernel, name, interval, duration)]
            ends += _default_bounds(name, kernel.parameters[name])
            if self.prior is not None:
                ends += _default_bounds(name, self.prior.reference.parameters[name])
            bounds[name] = min(ends), max(ends)
            if name in priors:
                bounds[name] = _under_prior(name, bounds[name], priors[name])
        return replace(self, bounds=bounds)

    def parameter_bounds(self) -> dict[str, tuple[float, float]]:
        """Return the bounds of every parameter, fixed ones too.

        Without explicit bounds, a lag may move by 2, a shape by 25% (not below 1), and the rest
        by 50% (the undershoot ratio at most half way to 1). These ranges set the
        `support_envelope`. A fit searches the wider ones of `plausible`.

        Returns
        -------
        dict
            ``(lower, upper)`` by parameter.
        """
        parameters = self.initial_kernel().parameters
        return {n: self.bounds.get(n) or _default_bounds(n, v) for n, v in parameters.items()}

    def support_envelope(self) -> tuple[float, float]:
        """Return the range of lags that the kernel can reach within the bounds.

        Returns
        -------
        first, last : float
            The earliest and the latest lag at which a fitted response can differ from zero.
        """
        kernel = self.initial_kernel()
        bounds = self.parameter_bounds()
        top = kernel.parameters | {name: bounds[name][1] for name in self.free_parameters}
        earliest = bounds["lag"][0] if "lag" in self.free_parameters else top.get("lag", 0.0)
        if isinstance(kernel, DoubleGamma):  # the top corner may break the order of its terms
            terms = ("peak", "undershoot")
            tail = max(gamma_tail(top[f"{t}_shape"], top[f"{t}_scale"]) for t in terms)
            return earliest, top["lag"] + tail
        widest = kernel.replace(**top)
        early = widest.replace(lag=earliest) if "lag" in top else widest
        return early.support[0], widest.support[1]

    def valid(self, times: ArrayLike, domain: tuple[float, float]) -> BoolArray:
        """Mark the times whose whole `support_envelope` falls inside a run's domain.

        With envelope [u₋, u₊] and domain [a, b], t is valid if a ≤ t ≤ b, t − u₊ ≥ a and
        t − u₋ ≤ b.

        Parameters
        ----------
        times : array-like
            The times to judge.
        domain : (float, float)
            The run's first and last time.

        Returns
        -------
        boolean ndarray
            True where a time is valid, in the shape of `times`.
        """
        return within(finite_doubles("times", times), domain, self.support_envelope())


@dataclass(frozen=True)
class FreeForm(Saveable):
    """A response of any shape on a range of lags, for `fit_response`.

    The response is linear between evenly spaced knots, and falls to zero one step outside the
    range. Each channel and condition has its own, in the data's units.

    Parameters
    ----------
    start, stop : float
        The first and the last lag. A negative lag precedes the input.
    step : float, optional
        The time between knots. By default it is the sampling interval; for a smooth response,
        divided or multiplied by a whole number where that would give under 16 or over 128 knots.
    smooth : bool, default True
        Whether the response has a Matérn-3/2 prior, whose time scale and size maximise the
        evidence. False gives plain least squares: a finite impulse response (FIR) model.

    Examples
    --------
    >>> FreeForm(0, 8, smooth=False).knots(2.0)
    array([0., 2., 4., 6., 8.])
    """

    start: float
    stop: float
    step: float | None = None
    smooth: bool = True

    def __post_init__(self) -> None:
        check_number("start", self.start)
        check_number("stop", self.stop, above=self.start)
        check_choice("smooth", self.smooth, [True, False])
        if self.step is not None:
            check_number("step", self.step, above=0, maximum=self.stop - self.start)

    def knots(self, interval: float) -> FloatArray:
        """Return the lags at which the response is estimated.

        Parameters
        ----------
        interval : float
            The time between the recording's samples.

        Returns
        -------
        ndarray of shape (knots,)
            From `start` on, up to the first that reaches `stop`.
        """
        span = self.stop - self.start
        step = self.step or interval
        if step > span:
            raise ValueError(
                f"The samples are {interval:g} apart, but the lags span only {span:g}. Check that "
                "both are in one unit, or give a step."
            )
        if self.step is None and self.smooth:
            step *= np.ceil(span / step / _MOST_KNOTS - 1e-6) / np.ceil(
                _FEWEST_KNOTS * step / span - 1e-6
            )
        return self.start + step * np.arange(np.ceil(span / step - 1e-6) + 1)

    def support_envelope(self) -> tuple[float, float]:
        """Return the range of lags, as `Response.support_envelope` does.

        Returns
        -------
        first, last : float
            `start` and `stop`.
        """
        return self.start, self.stop


def check_response(name: str, response: object) -> Response:
    """Return `response` if it is one."""
    if not isinstance(response, Response):
        raise TypeError(
            f"{name} must be a Response such as Response(Gamma()); found {response!r:.60}."
        )
    return response


def within(
    times: FloatArray, domain: tuple[float, float], envelope: tuple[float, float] = (0.0, 0.0)
) -> BoolArray:
    """Apply the rule of `Response.valid`, with a slack for the rounding of time stamps."""
    a, b = domain
    slack = 1e-12 * (b - a) + 8 * np.spacing(float(max(abs(a), abs(b))))
    result: BoolArray = (times >= a + max(envelope[1], 0) - slack) & (
        times <= b + min(envelope[0], 0) + slack
    )
    return result


def refuse_envelope(
    what: str, response: Response | FreeForm, domain: tuple[float, float]
) -> NoReturn:
    """Explain that the valid-observation rule has left nothing."""
    low, high = response.support_envelope()
    raise ValueError(
        f"The support envelope [{low:.4g}, {high:.4g}] leaves no valid observation of {what} "
        f"between {domain[0]:g} and {domain[1]:g}. Narrow the bounds, or use edges='extend'."
    )


def _interval(name: str, pair: Any) -> tuple[float, float]:
    if np.shape(pair) != (2,):
        raise ValueError(f"bounds[{name!r}] must be (lower, upper); found {pair!r}.")
    limits = parameter_limits(name)
    low, high = (check_number(f"Each of bounds[{name!r}]", end, **limits) for end in pair)
    if not low < high:
        raise ValueError(
            f"bounds[{name!r}] needs lower < upper; found {pair!r}. To hold a value, use fixed."
        )
    return low, high


def _default_bounds(name: str, value: float) -> tuple[float, float]:
    if name == "lag":
        return value - 2, value + 2
    if name.endswith("shape"):
        return max(1.0, 0.75 * value), 1.25 * value
    if name.endswith("ratio"):
        return 0.5 * value, min(1.5 * value, (1 + value) / 2, math.nextafter(1, 0))
    return 0.5 * value, 1.5 * value


def _under_prior(name: str, usual: tuple[float, float], prior: Prior) -> tuple[float, float]:
    """Take a prior's limits, and where it has none, widen a range to four of its deviations."""
    bulk = np.array([prior.loc - 4 * prior.scale, prior.loc + 4 * prior.scale])
    if prior.family == "lognormal":
        bulk = np.exp(bulk)
    limits = parameter_limits(name)
    floor = limits.get("above", -math.inf)
    low = min(usual[0], bulk[0]) if bulk[0] > floor else usual[0]
    high = max(usual[1], bulk[1])
    if math.isfinite(prior.upper):
        high = prior.upper
        low = min(low, high - np.ptp(usual) if name == "lag" else high / 2)
    if prior.lower > (0 if prior.family == "lognormal" else floor):
        low = prior.lower
        if not math.isfinite(prior.upper):
            high = max(high, low + np.ptp(usual))
    low = max(low, limits.get("minimum", -math.inf))
    if "below" in limits:
        high = min(high, math.nextafter(1, 0))
    return float(low), float(high)


def box_width(kernel: Kernel) -> float:
    """Return the width of a box with the kernel's height and energy."""
    return float(kernel.evaluate(kernel.peak_time)) ** -2


def _plausible_range(
    kernel: Kernel, name: str, interval: float, duration: float
) -> tuple[float, float]:
    """Return the range of one parameter, for runs of this sampling interval and duration."""
    value = kernel.parameters[name]
    width = box_width(kernel)
    if name == "lag":
        # A Gaussian's lag holds its whole delay, and another family's only the onset. Beyond a
        # quarter of a run, too little of input and response would overlap.
        widths = 12 if isinstance(kernel, Gaussian) else 5
        reach = min(max(widths * width, 5 * interval), duration / 4)
        return value - reach, value + reach
    if name.endswith("ratio"):
        return 0.005, 0.99

    # The two terms of a double gamma stand in for each other if they stray far.
    if isinstance(kernel, DoubleGamma):
        if name.endswith("shape"):
            return max(value / 4, 1.0), 4 * value
        return value / 3, 4 * value
    if name.endswith("shape"):
        return 1.0, max(10 * value, 50.0)

    # A time constant runs from what the samples can resolve to what a run can hold.
    shortest = max(min(value / 10, interval / 4), value / 200)
    stretch = min(max(10, 5 * interval / width), duration / (4 * width))
    return shortest, value * max(stretch, 1)
