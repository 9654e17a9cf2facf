"""Monte-Carlo error: intervals, resampling (Efron, 1979) and the replicates that a target needs."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_integer, check_number, real_array
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.typing import FloatArray, IntArray, RandomStateLike

RULES = ("t", "bootstrap", "bootstrap_from_30")
N_RESAMPLES = 2000
#: Rows are drawn about this many at a time, to bound the memory.
_BLOCK = 2**15
_FEW_DRAWS = 1000
#: Beyond this skewness, t limits are adjusted. Squared errors have 2.8 or more.
_SKEWED = 1


@dataclass(frozen=True)
class Interval(Saveable):
    """An estimate with its limits: numbers, or arrays with one entry for each column.

    Attributes
    ----------
    value, mcse, lower, upper : float or ndarray
        The estimate, its Monte-Carlo standard error and its limits.
    n : int
        The replicates used.
    level : float
        The confidence level.
    rule : {"t", "skewed t", "welch", "bootstrap", "wilson", "probit"}
        What made the limits.
    degenerate : bool or ndarray
        Whether the data show no spread. Constant data give the point itself as both limits; fewer
        than two values give NaN.
    """

    value: Any
    mcse: Any
    lower: Any
    upper: Any
    n: int
    level: float
    rule: str
    degenerate: Any = False


def check_level(level: float) -> float:
    """Check a confidence level."""
    return check_number("level", level, above=0, below=1)


def as_replicates(name: str, values: ArrayLike, *ndims: int) -> FloatArray:
    """Check an array whose first axis is the replicate."""
    array = real_array(name, values).astype(np.float64, copy=False)
    if array.ndim == 0 or (ndims and array.ndim not in ndims) or not array.size:
        axes = f" and {' or '.join(map(str, ndims))} axes" if ndims else ""
        raise ValueError(f"{name} needs one row per replicate{axes}; found shape {array.shape}.")
    return array


def complete_rows(values: FloatArray) -> FloatArray:
    """Drop the replicates that hold a value which is not finite."""
    return np.asarray(values[np.isfinite(values).reshape(len(values), -1).all(axis=1)])


def mean_interval(
    values: ArrayLike,
    interval: str = "t",
    level: float = 0.95,
    random_state: RandomStateLike = None,
    *,
    n_resamples: int = N_RESAMPLES,
) -> Interval:
    """Return the mean over replicates with its interval.

    Parameters
    ----------
    values : array of shape (replicates,) or (replicates, columns)
        Replicates with a missing value are left out.
    interval : {"t", "bootstrap", "bootstrap_from_30"}, default "t"
        Student's t, which reaches further into the long tail of skewed values (Hall, 1992); the
        percentile bootstrap; or the bootstrap from 30 replicates up, and plain t limits below.
    level : float, default 0.95
        The confidence level.
    random_state : int, Generator or RandomState, optional
        An integer gives the limits of ``scipy.stats.bootstrap`` under ``RandomState(seed)``.
    n_resamples : int, default 2000
        Resamples of the bootstrap, which all columns share.

    Returns
    -------
    Interval
        Numbers for a vector, and for a matrix arrays with one entry for each column.

    Examples
    --------
    >>> round(mean_interval([1.0, 2.0, 3.0]).upper, 3)
    4.484
    """
    rule = check_choice("interval", interval, RULES)
    tail = (1 - check_level(level)) / 2
    given = as_replicates("values", values, 1, 2)
    data = complete_rows(given.reshape(len(given), -1))  # (n, columns)
    n = len(data)
    if rule == "bootstrap_from_30":
        rule = "bootstrap" if n >= 30 else "t"

    mean = mcse = lower = upper = np.full(data.shape[1], np.nan)
    if n > 0:
        mean = data[0] + (data - data[0]).mean(axis=0)  # The shift keeps a constant exact.
    if n > 1:
        mcse = np.sqrt(np.sum((data - mean) ** 2, axis=0) / (n * (n - 1)))
        if rule == "t":
            skews = [strong_skewness(column) if interval == "t" else 0.0 for column in data.T]
            below, above = np.transpose([t_reach(n, level, skew) for skew in skews])
            lower = mean - below * mcse
            upper = mean + above * mcse
            rule = "skewed t" if any(skews) else "t"
        else:
            means = np.sort(resampled_means(data, n_resamples, random_state))
            lower = sorted_quantile(means, tail)
            upper = sorted_quantile(means, 1 - tail)

    degenerate = ~(mcse > 0)
    if given.ndim == 1:
        return Interval(
            mean.item(), mcse.item(), lower.item(), upper.item(), n, level, rule, degenerate.item()
        )
    return Interval(mean, mcse, lower, upper, n, level, rule, degenerate)


def strong_skewness(values: FloatArray) -> float:
    """Return the skewness of a vector, or 0 if Student's t can bear it."""
    centred = values - values[0]  # The shift keeps a constant exact.
    centred -= np.add.reduce(centred) / len(values)
    if not (largest := np.maximum.reduce(np.abs(centred))):
        return 0.0
    centred /= largest
    squares = centred * centred
    skewness = math.sqrt(len(values)) * (squares @ centred) / np.add.reduce(squares) ** 1.5
    return float(skewness) if abs(skewness) > _SKEWED else 0.0


def t_reach(n: int, level: float, skewness: float) -> tuple[float, float]:
    """Return by how many standard errors the limits lie below and above a mean.

    A sample that lacks its long tail has both a low mean and a low standard error. On that side,
    Hall's (1992) cubic transformation moves the limit out. The other stays Student's: Hall's would
    move in, and then misses where one outlier has made symmetric values look skewed.
    """
    t = float(stdtrit(n - 1, (1 + level) / 2))
    if not skewness:
        return t, t
    g = abs(skewness) / math.sqrt(n)
    far = max(t, 3 / g * (1 - math.cbrt(1 - g * (t + g / 6))))
    return (t, far) if skewness > 0 else (far, t)


def welch_interval(first: FloatArray, second: FloatArray, level: float) -> Interval:
    """Return the difference between the means of independent samples (Welch, 1947)."""
    a = mean_interval(first, level=level)
    b = mean_interval(second, level=level)
    value = a.value - b.value
    mcse = math.hypot(a.mcse, b.mcse)
    half = mcse
    if mcse > 0:
        # The degrees of freedom of Welch and Satterthwaite.
        df = 1 / sum((each.mcse / mcse) ** 4 / (each.n - 1) for each in (a, b))
        half *= float(stdtrit(df, (1 + level) / 2))
    n = min(a.n, b.n)
    return Interval(value, mcse, value - half, value + half, n, level, "welch", not mcse > 0)


def wilson_interval(count: int, n: int, level: float = 0.95) -> Interval:
    """Return the share ``count / n`` with the score interval of Wilson (1927).

    Parameters
    ----------
    count : int
        The successes.
    n : int
        The trials. With none, the limits are 0 and 1.
    level : float, default 0.95
        The confidence level.

    Returns
    -------
    Interval
        The share, its binomial standard error and its limits.

    Examples
    --------
    >>> round(wilson_interval(50, 50).lower, 4)
    0.9287
    """
    n = check_integer("n", n, minimum=0)
    count = check_integer("count", count, minimum=0, maximum=n)
    z = float(ndtri((1 + check_level(level)) / 2))
    if not n:
        return Interval(math.nan, math.nan, 0.0, 1.0, 0, level, "wilson", True)
    share = count / n
    pull = z * z / n  # The weight with which the interval's centre moves towards one half.
    mcse = math.sqrt(share * (1 - share) / n)
    half = z * math.sqrt(mcse**2 + pull / (4 * n))
    lower = (share + pull / 2 - half) / (1 + pull) if count else 0.0
    upper = (share + pull / 2 + half) / (1 + pull) if count < n else 1.0
    return Interval(share, mcse, lower, upper, n, level, "wilson", count in (0, n))


def resampled_rows(n: int, n_resamples: int, random_state: RandomStateLike) -> Iterator[IntArray]:
    """Yield, a few rows at a time, ``RandomState(seed).randint(0, n, (n_resamples, n))``.

    These are the rows that ``scipy.stats.bootstrap`` draws from the same ``RandomState``.
    """
    n_resamples = check_integer("n_resamples", n_resamples, minimum=2, maximum=10**7)
    if isinstance(random_state, np.random.RandomState):
        state = random_state
    elif isinstance(random_state, numbers.Integral) and 0 <= int(random_state) < 2**32:
        state = np.random.RandomState(int(random_state))
    else:
        state = np.random.RandomState(spawn_seeds(random_state, 1)[0] >> 31)
    step = max(_BLOCK // n, 8)
    for start in range(0, n_resamples, step):
        yield _integers_below(n, min(step, n_resamples - start) * n, state).reshape(-1, n)


def _integers_below(n: int, size: int, state: np.random.RandomState) -> IntArray:
    """Return ``state.randint(0, n, size)``, at a cost that depends little on n.

    NumPy draws below the next power of two, and rejects one by one what is too large. That is four
    times slower just above a power of two than just below one, so the rejecting is done in bulk.
    """
    power_of_two = 1 << (n - 1).bit_length()
    pieces = []
    while size > _FEW_DRAWS and n < 0.9 * power_of_two:
        drawn = state.randint(0, power_of_two, size, dtype=np.uint32)
        pieces.append(drawn.compress(drawn < n))
        size -= len(pieces[-1])
    return np.concatenate([*pieces, state.randint(0, n, size)])


def resampled_means(
    values: FloatArray, n_resamples: int, random_state: RandomStateLike
) -> FloatArray:
    """Return bootstrap means of shape (columns, resamples), as a product with counts of rows."""
    n = len(values)
    centred = (values - values[0]).T / n  # A constant column stays exact.
    means = []
    for rows in resampled_rows(n, n_resamples, random_state):
        # Give each resample its own range of bins, so that one call counts them all.
        rows += np.arange(0, rows.size, n)[:, None]
        counts = np.bincount(rows.ravel(), minlength=rows.size).reshape(rows.shape)
        means.append(centred @ counts.T.astype(float))
    return np.asarray(np.hstack(means) + values[0][:, None])


def resampled_quantiles(ordered: FloatArray, q: float, seed: int) -> FloatArray:
    """Return bootstrap draws of a quantile of sorted values, in time independent of their number.

    A resample is the sorted values at n uniform positions, and the two order statistics of those
    that the quantile needs have beta distributions.
    """
    positions, fraction = _resampled_positions(len(ordered), q, seed)
    low, high = ordered[positions]
    return np.asarray(low + fraction * (high - low))


@lru_cache(maxsize=256)
def _resampled_positions(n: int, q: float, seed: int) -> tuple[IntArray, float]:
    rng = np.random.default_rng(seed)
    below, fraction = divmod(q * (n - 1), 1)
    first = rng.beta(below + 1, n - below, N_RESAMPLES)
    second = first + (1 - first) * rng.beta(1, max(n - below - 1, 1), N_RESAMPLES)
    return np.minimum((np.array([first, second]) * n).astype(int), n - 1), fraction


def sorted_quantile(ordered: FloatArray, q: float) -> Any:
    """Return ``numpy.quantile`` of a sorted vector, or of each sorted row of a matrix."""
    last = ordered.shape[-1] - 1
    below, fraction = divmod(q * last, 1)
    low, high = ordered.T[int(below)], ordered.T[min(int(below) + 1, last)]
    return low + fraction * (high - low)


def jackknife_error(left_out: FloatArray) -> FloatArray:
    """Return the jackknife standard error from leave-one-out values along the first axis."""
    return np.asarray(np.sqrt((len(left_out) - 1) * np.var(left_out, axis=0)))


def replicates_needed(
    mcse: float,
    *,
    sd: float | None = None,
    share: float | None = None,
    empirical_se: float | None = None,
) -> int:
    """Return the replicates that bring a Monte-Carlo standard error down to `mcse`.

    Give one of the other arguments, from a pilot or a guess.

    Parameters
    ----------
    mcse : float
        The error that you can accept.
    sd : float, optional
        For a bias, a mean or a paired difference: the standard deviation over replicates.
    share : float, optional
        For coverage or power: its expected value. 0.5 is the worst case.
    empirical_se : float, optional
        For an empirical standard error: its expected value.

    Returns
    -------
    int
        The number of replicates, at least 2.

    Examples
    --------
    >>> replicates_needed(0.005, share=0.95)
    1900
    """
    mcse = check_number("mcse", mcse, above=0)
    if [sd, share, empirical_se].count(None) != 2:
        raise ValueError("Give exactly one of sd, share and empirical_se.")
    if sd is not None:
        return at_least((check_number("sd", sd, minimum=0) / mcse) ** 2)
    if share is not None:
        share = check_number("share", share, minimum=0, maximum=1)
        return at_least(share * (1 - share) / mcse**2)
    return at_least(1 + (check_number("empirical_se", empirical_se, minimum=0) / mcse) ** 2 / 2)


def at_least(count: float) -> int:
    """Round a number of replicates up, but not for a rounding error."""
    return max(math.ceil(count * (1 - 1e-12)), 2)
