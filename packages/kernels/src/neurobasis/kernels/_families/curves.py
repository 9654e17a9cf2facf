"""The response families: the impulse, the Gaussian, sampled curves, gammas and Bateman's."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, exprel, gammainc, gammaincinv, gammaln, ndtr, spherical_jn

from neurobasis.core.typing import FloatArray

from .base import ComplexArray, Kernel, Ladder, power
from .series import finite_vector, increasing

#: A Gaussian is cut at this many widths from its centre.
_WIDTHS = 6.0
#: Bateman's response is cut this many seconds after its onset.
_END = 90.0


@dataclass(frozen=True)
class Identity(Kernel):
    """The impulse of unit mass, which leaves a signal as it is. It has no height to evaluate."""

    @property
    def peak_time(self) -> float:
        """Zero."""
        return 0.0

    @cached_property
    def _span(self) -> tuple[float, float]:
        return 0.0, 0.0

    @cached_property
    def _energy(self) -> tuple[float, dict[str, float]]:
        return 1.0, {}

    def _raw(
        self, s: FloatArray, order: int, names: Sequence[str]
    ) -> tuple[Ladder, dict[str, Ladder]]:
        if order == 0:
            raise ValueError(
                "Identity is an impulse and has no finite height to sample. Apply it to a drive "
                "or to events with a duration, or choose another family."
            )
        return {k: np.full_like(s, k == 1) for k in range(1, order + 1)}, {}

    def _raw_transfer(self, p: ComplexArray) -> tuple[ComplexArray, dict[str, ComplexArray]]:
        return np.ones_like(p), {}


@dataclass(frozen=True)
class Gaussian(Kernel):
    """A two-sided response, exp(−(u − lag)² / (2 width²)), cut at six widths.

    Parameters
    ----------
    width : float, default 1
        The standard deviation, above 0.
    lag : float, default 0
        The centre.

    Examples
    --------
    >>> kernel = Gaussian(width=1.5, lag=4.0)
    >>> kernel.evaluate([2.0, 5.0]).round(4), kernel.support
    (array([0.2521, 0.4911]), (-5.0, 13.0))
    """

    width: float = 1.0
    lag: float = 0.0

    @property
    def peak_time(self) -> float:
        """The centre."""
        return self.lag

    @cached_property
    def _span(self) -> tuple[float, float]:
        return -_WIDTHS * self.width, _WIDTHS * self.width

    @cached_property
    def _end_slopes(self) -> dict[str, float]:
        return {"width": _WIDTHS}

    @cached_property
    def _energy(self) -> tuple[float, dict[str, float]]:
        return self.width * math.sqrt(math.pi) * math.erf(_WIDTHS), {"width": 1 / self.width}

    def _raw(
        self, s: FloatArray, order: int, names: Sequence[str]
    ) -> tuple[Ladder, dict[str, Ladder]]:
        w = self.width
        q = {0: np.exp(-0.5 * (s / w) ** 2)}
        q[-1] = -s / w**2 * q[0]
        if order:
            q[1] = w * math.sqrt(2 * math.pi) * (ndtr(s / w) - ndtr(-_WIDTHS))
        # Integrating w²q′ = −sq from the start of the support links each integral to two below.
        for k in range(1, order):
            edge = math.exp(-0.5 * _WIDTHS**2) * power(s + _WIDTHS * w, k - 1)
            q[k + 1] = (s * q[k] + w**2 * (q[k - 1] - edge)) / k
        if "width" not in names:
            return q, {}
        # q depends on s/w alone, so that each integral is w^k times a function of s/w.
        return q, {"width": {k: (k * q[k] - s * q[k - 1]) / w for k in range(order + 1)}}

    def _raw_transfer(self, p: ComplexArray) -> tuple[ComplexArray, dict[str, ComplexArray]]:
        # The tails, 2e-9 of the area, are left uncut.
        x = (p.imag * self.width) ** 2
        value = self.width * math.sqrt(2 * math.pi) * np.exp(-0.5 * np.minimum(x, 400)) + 0j
        return value, {"width": value * (1 - x) / self.width}


@dataclass(frozen=True, init=False)
class SampledKernel(Kernel):
    """A fixed curve, interpolated linearly and scaled to unit energy.

    Parameters
    ----------
    lags, values : array-like of shape (points,)
        At least two points, with increasing lags and not all values zero.
    """

    lags: tuple[float, ...]
    values: tuple[float, ...]

    def __init__(self, lags: ArrayLike, values: ArrayLike) -> None:
        lags, values = increasing("lags", lags), finite_vector("values", values)
        if len(lags) < 2 or len(values) != len(lags):
            raise ValueError(
                "lags and values must have one length of at least 2; "
                f"found {len(lags)} and {len(values)}."
            )
        if not values.any():
            raise ValueError("values are all zero; such a curve cannot have unit energy.")
        object.__setattr__(self, "lags", tuple(lags.tolist()))
        object.__setattr__(self, "values", tuple(values.tolist()))

    @property
    def parameters(self) -> dict[str, float]:
        """Empty: a sampled curve has nothing to estimate."""
        return {}

    @property
    def peak_time(self) -> float:
        """The lag of the value that lies furthest from zero."""
        return self.lags[int(np.argmax(np.abs(self.values)))]

    @cached_property
    def _heights(self) -> FloatArray:
        heights: FloatArray = np.divide(self.values, np.abs(self.values).max())
        return heights

    @cached_property
    def _span(self) -> tuple[float, float]:
        return self.lags[0], self.lags[-1]

    @cached_property
    def _energy(self) -> tuple[float, dict[str, float]]:
        left, right = self._heights[:-1], self._heights[1:]
        return float(np.diff(self.lags) @ (left**2 + left * right + right**2)) / 3, {}

    def _raw(
        self, s: FloatArray, order: int, names: Sequence[str]
    ) -> tuple[Ladder, dict[str, Ladder]]:
        lags = np.array(self.lags)
        widths = np.diff(lags)
        piece = lags[1:-1].searchsorted(s, side="right")
        offset = s - lags[piece]

        # Each piece is a polynomial, with its highest power first. Its integral starts where that
        # of the piece before ends.
        pieces = np.array([np.diff(self._heights) / widths, self._heights[:-1]])
        q = {}
        for k in range(order + 1):
            q[k] = reduce(lambda total, term: total * offset + term, pieces[:, piece])
            pieces = pieces / np.arange(len(pieces), 0, -1)[:, None]
            areas = widths * reduce(lambda total, term: total * widths + term, pieces)
            pieces = np.vstack([pieces, np.r_[0, areas[:-1].cumsum()]])
        return q, {}

    def _raw_transfer(self, p: ComplexArray) -> tuple[ComplexArray, dict[str, ComplexArray]]:
        value = np.zeros_like(p)
        v = self._heights
        for i, half in enumerate(np.diff(self.lags) / 2):
            even, odd = (spherical_jn(n, p.imag * half) for n in (0, 1))
            piece = (v[i + 1] + v[i]) * even - 1j * (v[i + 1] - v[i]) * odd
            value += half * piece * np.exp(-p * (self.lags[i] + half))
        return value, {}


def gamma_tail(shape: float, scale: float) -> float:
    """Return where a gamma density is cut: its 1 − 1e-8 quantile."""
    return scale * float(gammaincinv(shape, 1 - 1e-8))


class _Term(NamedTuple):
    """A weighted gamma density, whose parameters are named `prefix` + "shape" and "scale"."""

    prefix: str
    shape: float
    scale: float
    weight: float

    def density(self, s: FloatArray) -> FloatArray:
        x = s / self.scale
        log = (self.shape - 1) * np.log(_positive(x)) - x - math.lgamma(self.shape)
        return np.where((x > 0) | (self.shape == 1), np.exp(log) / self.scale, 0)

    def slope_at(self, s: float) -> float:
        """Return the density's slope at one positive lag, without the overhead of arrays."""
        x = s / self.scale
        log = (self.shape - 1) * math.log(x) - x - math.lgamma(self.shape)
        return math.exp(log) * ((self.shape - 1) / x - 1) / self.scale**2

    def climb(self, q: Ladder, s: FloatArray, order: int, parent: Ladder | None = None) -> Ladder:
        """Add orders above 1, by integrating β(sg)′ = (αβ − s)g or its derivative by α."""
        for k in range(1, order):
            step = (s - (self.shape + k - 1) * self.scale) * q[k] + self.scale * s * q[k - 1]
            q[k + 1] = (step - self.scale * parent[k] if parent else step) / k
        return q

    def ladder(self, s: FloatArray, order: int) -> Ladder:
        q = {0: self.density(s)}
        # At the onset the slope is taken from the left, where it is zero and never infinite.
        q[-1] = np.where(s > 0, q[0] * ((self.shape - 1) / _positive(s) - 1 / self.scale), 0)
        if order:
            q[1] = gammainc(self.shape, s / self.scale)
        return self.climb(q, s, order)

    def by_scale(self, q: Ladder, s: FloatArray, order: int) -> Ladder:
        return {k: ((k - 1) * q[k] - s * q[k - 1]) / self.scale for k in range(order + 1)}

    def by_shape(self, q: Ladder, s: FloatArray, order: int) -> Ladder:
        x = s / self.scale
        slope = {0: np.where(s > 0, q[0] * (np.log(_positive(x)) - digamma(self.shape)), 0)}
        if order:
            slope[1] = _gammainc_by_shape(self.shape, x)
        return self.climb(slope, s, order, parent=q)


def _positive(x: FloatArray) -> FloatArray:
    return np.where(x > 0, x, 1.0)


def _gammainc_by_shape(a: float, x: FloatArray) -> FloatArray:
    """Differentiate the series P(a, x) = Σ exp(−x) x^(a+k) / Γ(a+k+1) by a."""
    top = min(float(x.max(initial=0)), a + 9 * math.sqrt(a) + 36)  # beyond, P is 1 to rounding
    live = (x > 0) & (x <= top)
    x = np.where(live, x, min(top, a) or 1.0)
    log = np.log(x)
    shapes = a + 1 + np.arange(int(max(top - a, 0) + 9 * math.sqrt(top) + 12))
    factors = np.stack([np.ones(len(shapes)), digamma(shapes)], axis=1)
    sums = []
    for part in np.array_split(log.ravel(), log.size * len(shapes) // 2**17 + 1):
        exponents = np.outer(part, shapes - 1) - np.exp(part)[:, None] - gammaln(shapes)
        sums.append(np.exp(np.maximum(exponents, -100)) @ factors)
    total, weighted = np.concatenate(sums).T.reshape(2, *x.shape)
    return np.where(live, log * total - weighted, 0)


@dataclass(frozen=True)
class _GammaSum(Kernel):
    """A sum of gamma densities. A negative weight is the parameter ``undershoot_ratio``."""

    @property
    @abstractmethod
    def _terms(self) -> list[_Term]:
        """The densities."""

    @cached_property
    def _span(self) -> tuple[float, float]:
        return 0.0, max(gamma_tail(term.shape, term.scale) for term in self._terms)

    @cached_property
    def _end_slopes(self) -> dict[str, float]:
        term = max(self._terms, key=lambda term: gamma_tail(term.shape, term.scale))
        end = np.array(self._span[1])
        by_shape = -_gammainc_by_shape(term.shape, end / term.scale) / term.density(end)
        return {
            term.prefix + "shape": float(by_shape),
            term.prefix + "scale": float(end) / term.scale,
        }

    @cached_property
    def _energy(self) -> tuple[float, dict[str, float]]:
        # The cut tails hold 1e-16 of the energy, so the integrals run to infinity.
        energy = 0.0
        slopes = dict.fromkeys(self.parameters, 0.0)
        for a, b in itertools.product(self._terms, repeat=2):
            # The product of two gamma densities is a third, of shape n and this rate, scaled.
            n = a.shape + b.shape - 1
            rate = 1 / a.scale + 1 / b.scale
            log = math.lgamma(n) - n * math.log(rate)
            log -= sum(math.lgamma(t.shape) + t.shape * math.log(t.scale) for t in (a, b))
            part = a.weight * b.weight * math.exp(log)
            energy += part
            by_shape = digamma(n) - digamma(a.shape) - math.log(rate * a.scale)
            slopes[a.prefix + "shape"] += 2 * part * by_shape
            slopes[a.prefix + "scale"] += 2 * part * (n / (rate * a.scale) - a.shape) / a.scale
            if a.weight < 0:
                slopes["undershoot_ratio"] -= 2 * part / a.weight
        return energy, {name: slope / energy for name, slope in slopes.items()}

    def _raw(
        self, s: FloatArray, order: int, names: Sequence[str]
    ) -> tuple[Ladder, dict[str, Ladder]]:
        total: Ladder = {}
        slopes = {}
        for term in self._terms:
            q = term.ladder(s, order)
            total = {k: total.get(k, 0.0) + term.weight * q[k] for k in q}
            for name, rule in (("shape", term.by_shape), ("scale", term.by_scale)):
                if term.prefix + name in names:
                    slope = rule(q, s, order)
                    slopes[term.prefix + name] = {k: term.weight * slope[k] for k in slope}
            if term.weight < 0 and "undershoot_ratio" in names:
                slopes["undershoot_ratio"] = {k: -q[k] for k in q}
        return total, slopes

    def _raw_transfer(self, p: ComplexArray) -> tuple[ComplexArray, dict[str, ComplexArray]]:
        total = np.zeros_like(p)
        end = self._span[1]
        slopes: dict[str, Any] = {}
        delay = np.exp(-p * end)
        for term in self._terms:
            log = np.log(1 + p * term.scale)
            value = term.weight * np.exp(-term.shape * log)
            # The cut tail, 1e-8 of the area, is taken away as an exponential.
            rate = 1 / term.scale - (term.shape - 1) / end
            total += value - term.weight * term.density(np.array(end)) * delay / (p + rate)
            slopes[term.prefix + "shape"] = -log * value
            slopes[term.prefix + "scale"] = -term.shape * p / (1 + p * term.scale) * value
            if term.weight < 0:
                slopes["undershoot_ratio"] = -value / term.weight
        return total, slopes


@dataclass(frozen=True)
class Gamma(_GammaSum):
    """A causal response: the gamma density of u − lag, cut at its 1 − 1e-8 quantile.

    Parameters
    ----------
    shape : float, default 3
        At least 1. The higher it is, the more symmetric the response.
    scale : float, default 1
        Stretches the response. In units of time, above 0.
    lag : float, default 0
        The onset.

    Examples
    --------
    >>> Gamma(shape=3, scale=1.5, lag=1).peak_time
    4.0
    """

    shape: float = 3.0
    scale: float = 1.0
    lag: float = 0.0

    @property
    def peak_time(self) -> float:
        """lag + (shape − 1) scale."""
        return self.lag + (self.shape - 1) * self.scale

    @property
    def _terms(self) -> list[_Term]:
        return [_Term("", self.shape, self.scale, 1.0)]


@dataclass(frozen=True)
class DoubleGamma(_GammaSum):
    """A gamma density less a later, weaker one. The defaults are the canonical BOLD response.

    Parameters
    ----------
    peak_shape, peak_scale : float, default 6 and 1
        The first density, as for `Gamma`.
    undershoot_shape, undershoot_scale : float, default 16 and 1
        The second. Its mean, shape × scale, must follow the first one's.
    undershoot_ratio : float, default 1/6
        The weight of the undershoot, strictly between 0 and 1.
    lag : float, default 0
        The onset.
    """

    peak_shape: float = 6.0
    peak_scale: float = 1.0
    undershoot_shape: float = 16.0
    undershoot_scale: float = 1.0
    undershoot_ratio: float = 1 / 6
    lag: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        peak, undershoot = (term.shape * term.scale for term in self._terms)
        if undershoot <= peak:
            raise ValueError(
                "undershoot_shape × undershoot_scale must exceed peak_shape × peak_scale; "
                f"found {undershoot:g} and {peak:g}."
            )

    @property
    def peak_time(self) -> float:
        """The lag of the highest value."""
        return self.lag + _extreme(tuple(self._terms), 1)

    @property
    def trough_time(self) -> float:
        """The lag of the lowest value."""
        return self.lag + _extreme(tuple(self._terms), -1)

    @property
    def _terms(self) -> list[_Term]:
        return [
            _Term("peak_", self.peak_shape, self.peak_scale, 1.0),
            _Term(
                "undershoot_", self.undershoot_shape, self.undershoot_scale, -self.undershoot_ratio
            ),
        ]


@lru_cache(maxsize=64)
def _extreme(terms: tuple[_Term, ...], sign: int) -> float:
    """Return where a sum of densities, times a sign, is highest. A search asks again and again."""
    from scipy.optimize import brentq

    def slope(s: float) -> float:
        return sign * sum(term.weight * term.slope_at(s) for term in terms)

    # Find the extreme on a grid, and then the zero of the slope between its neighbours.
    ends = [gamma_tail(term.shape, term.scale) for term in terms]
    s = np.unique(np.outer(ends, np.arange(400) / 399))
    best = int(np.argmax(sign * sum(term.weight * term.density(s) for term in terms)))
    left = max(s[max(best - 1, 0)], 1e-12 * s[1])
    right = s[min(best + 1, len(s) - 1)]
    if slope(left) > 0 > slope(right):
        return float(brentq(slope, left, right, xtol=1e-14 * right))
    return float(s[best])


@dataclass(frozen=True)
class BatemanSCR(Kernel):
    """A skin conductance response: (exp(−s/decay) − exp(−s/rise)) / (decay − rise), s = u − lag.

    It is cut at s = 90, so times should be in seconds. Equal constants τ give the limit
    s exp(−s/τ) / τ². Exchanging the constants changes nothing: give them separate bounds to tell
    them apart.

    Parameters
    ----------
    rise, decay : float, default 0.7 and 3
        Time constants, not rates; above 0.
    lag : float, default 0
        The onset.
    """

    rise: float = 0.7
    decay: float = 3.0
    lag: float = 0.0

    @property
    def peak_time(self) -> float:
        """lag + rise × decay × ln(decay / rise) / (decay − rise), within the support."""
        r, d = self._constants
        return self.lag + min(d / float(exprel(math.log(d / r))), _END)

    @property
    def _constants(self) -> tuple[float, float]:
        """The shorter time constant r and the longer d."""
        return min(self.rise, self.decay), max(self.rise, self.decay)

    @property
    def _names(self) -> tuple[str, str]:
        """The names of r and d."""
        return ("rise", "decay") if self.rise <= self.decay else ("decay", "rise")

    @cached_property
    def _span(self) -> tuple[float, float]:
        return 0.0, _END

    @cached_property
    def _at_end(self) -> tuple[Ladder, dict[str, Ladder]]:
        return self._raw(np.array(_END), 0, self._names)

    @cached_property
    def _energy(self) -> tuple[float, dict[str, float]]:
        # The uncut curve has the energy 1 / (2 (r + d)), and `kept` is the share before the end.
        r, d = self._constants
        curve, slopes = self._at_end
        q = float(curve[0])
        e = math.exp(-_END / r)
        kept = 1 - e**2 - 2 * d * e * q - d * (r + d) * q**2
        direct = (-2 * (e + d * q) * e * _END / r**2 - d * q**2, -2 * e * q - (r + 2 * d) * q**2)
        by_q = -2 * d * (e + (r + d) * q)
        return kept / (2 * (r + d)), {
            name: (part + by_q * float(slopes[name][0])) / kept - 1 / (r + d)
            for name, part in zip(self._names, direct, strict=True)
        }

    def _raw(
        self, s: FloatArray, order: int, names: Sequence[str]
    ) -> tuple[Ladder, dict[str, Ladder]]:
        r, d = self._constants
        x = -s * (1 / r - 1 / d)
        slow = np.exp(-s / d) / (r * d)
        ratio = exprel(x)
        q = {0: s * slow * ratio}
        q[-1] = slow - q[0] / r
        # The curve solves rd q″ + (r + d) q′ + q = δ, which links each integral to two below.
        for k in range(1, order + 1):
            q[k] = power(s, k - 1) - (r + d) * q[k - 1] - r * d * q[k - 2]
        if "rise" not in names and "decay" not in names:
            return q, {}

        # The derivatives by r and d. For nearly equal constants, a series avoids cancellation.
        near = x > -1e-3
        series = 1 / 2 + x * (1 / 3 + x * (1 / 8 + x / 30))
        bend = s**2 * slow * np.where(near, series, (np.exp(x) - ratio) / np.where(near, 1, x))
        by_r = {0: (bend / r - q[0]) / r}
        by_d = {0: (q[0] * (s - d) - bend) / d**2}
        by_r[-1] = -(q[-1] + by_r[0]) / r
        by_d[-1] = slow * (s - d) / d**2 - by_d[0] / r
        for slope, other in ((by_r, d), (by_d, r)):
            for k in range(1, order + 1):
                own = (r + d) * slope[k - 1] + r * d * slope[k - 2]
                slope[k] = -(own + q[k - 1] + other * q[k - 2])
        return q, dict(zip(self._names, (by_r, by_d), strict=True))

    def _raw_transfer(self, p: ComplexArray) -> tuple[ComplexArray, dict[str, ComplexArray]]:
        # Take the transform of the tail past the end from that of the uncut curve.
        r, d = self._constants
        q, slopes = self._at_end
        uncut = 1 / ((1 + p * r) * (1 + p * d))
        delay = np.exp(-p * _END)

        def tail(curve: Ladder) -> ComplexArray:
            return r * d * (curve[-1] + p * curve[0]) + (r + d) * curve[0]

        value = uncut * (1 - delay * tail(q))
        return value, {
            name: -p / (1 + p * own) * value
            - uncut * delay * (tail(slopes[name]) + other * (q[-1] + p * q[0]) + q[0])
            for name, own, other in zip(self._names, (r, d), (d, r), strict=True)
        }
