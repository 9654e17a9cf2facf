"""Users' options as checked settings: the candidates, the search, and what is retained."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from neurobasis.core.arrays import check_device_name
from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.memory import require_memory
from neurobasis.core.seeds import as_generator
from neurobasis.core.typing import FloatArray
from neurobasis.encoding._math.settings import (
    CONSTANTS,
    MIB,
    Candidate,
    Design,
    OuterFold,
    Retention,
    Scaling,
    Settings,
    Tuning,
)
from neurobasis.encoding._math.splits import varying
from neurobasis.encoding._math.workspace import band_slices

#: Shares and alphas that differ by less than this are equal: the tolerance of R's all.equal.
_SLACK = 1.5e-8
#: The same for shares that were given in float32.
_SLACK_FLOAT32 = 1e-6
#: Up to this many bands, the default thetas include every pair.
_FEW_BANDS = 5
MOST_CANDIDATES = 100_000
SCOPES = ("response", "shared", "roi", "fixed")
SOLVERS = ("auto", "direct", "svd_primal", "dual_kernel")


class CandidateList(NamedTuple):
    """Candidates by alpha and then theta, and the anchor of the alphas if those are automatic."""

    candidates: list[Candidate]
    anchor: float | None


def pair_candidates(
    alphas: Any, thetas: FloatArray | None, design: Design, *, scaled: bool, fine: bool
) -> CandidateList:
    """Pair every alpha with every theta. The default thetas suit the bands' sizes.

    Automatic alphas are rMVPA's nine or, if `fine`, those and the eight between them.
    """
    X, n_bands = design.X, len(design.widths)
    live = varying(X)
    variances = live * (1.0 if scaled else X.var(axis=0, ddof=1, dtype=np.float64))

    decades_below = 3.0
    if thetas is None:
        # Theta is the variance of one weight, so a larger band needs less for its share of signal.
        totals = np.array([variances[band].sum() for band in band_slices(design.widths)])
        totals[totals == 0] = totals.max() or 1.0
        thetas = _signal_shares(n_bands) / totals
        # A band that is much smaller than the others needs smaller alphas.
        decades_below += np.log10(totals.mean() / totals.min())

    anchor = None
    if isinstance(alphas, str):
        check_choice("alphas, if not numbers,", alphas, ["auto"])
        # The anchor is the mean non-zero eigenvalue under a uniform theta.
        trace = (len(X) - 1) * variances.sum() / n_bands
        anchor = float(trace / min(len(X) - 1, live.sum())) if trace else 1.0
        step = 0.375 if fine else 0.75
        values = anchor * 10 ** (step * np.arange(-(decades_below // step), 3 // step + 1))
    else:
        values = _numbers("alphas", alphas)
        if values.ndim > 1 or not values.size or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"alphas must be 'auto' or finite numbers >= 0; found {alphas!r}.")

    values = np.unique(values)
    points = {_point(theta) for theta in thetas}
    _check_count(len(values) * len(points))
    pairs = sorted(Candidate(float(alpha), point) for alpha in values for point in points)
    return CandidateList(pairs, anchor)


def theta_rows(theta: Any, bands: Sequence[str], name: str = "theta") -> FloatArray:
    """Read points of the simplex, by band name or in band order, as (points, bands)."""
    if isinstance(theta, list | tuple) and theta and hasattr(theta[0], "keys"):
        return np.vstack([theta_rows(row, bands, name) for row in theta])
    if hasattr(theta, "keys"):
        given = {str(key): value for key, value in theta.items()}
        if set(given) != set(bands):
            raise ValueError(
                f"{name} names {list(given)}; give one share for each of {list(bands)}."
            )
        rows = np.atleast_2d(_numbers(name, [given[band] for band in bands]).T)
    else:
        rows = np.atleast_2d(_numbers(name, theta))
    if rows.ndim != 2 or rows.shape[1] != len(bands) or not len(rows):
        raise ValueError(
            f"{name} has shape {rows.shape}; give rows with one share for each of {list(bands)}."
        )
    slack = _SLACK_FLOAT32 if getattr(theta, "dtype", None) == np.float32 else _SLACK
    good = (rows >= 0).all(axis=1) & (np.abs(rows.sum(axis=1) - 1) <= slack)
    if not good.all():
        raise ValueError(
            f"Each {name} must be non-negative and sum to 1; found {rows[~good][0].tolist()}."
        )
    return rows


def _simplex_grid(n_bands: int, points: int) -> FloatArray:
    """Return all multiples of 1 / (points - 1), and the uniform point if none uses every band."""
    steps = check_integer("theta_grid_points", points, minimum=2) - 1
    _check_count(math.comb(steps + n_bands - 1, steps))
    # Each point deals the steps out among the bands.
    deals = combinations_with_replacement(range(n_bands), steps)
    grid = np.array([np.bincount(deal, minlength=n_bands) for deal in deals]) / steps
    if steps < n_bands:
        grid = np.vstack([grid, np.full(n_bands, 1 / n_bands)])
    return grid


def _signal_shares(n_bands: int) -> FloatArray:
    """Share the signal evenly, or give all or most of it to each band in turn.

    An average fills in what lies between these. A few bands can afford a finer list.
    """
    alone = np.eye(n_bands)
    even = np.full(n_bands, 1 / n_bands)
    shares = [even, alone, 0.6 * alone + 0.4 * even]
    if n_bands == 2:
        shares.append(0.9 * alone + 0.1 * even)
    elif n_bands <= _FEW_BANDS:
        shares += [0.45 * (one + other) + 0.1 * even for one, other in combinations(alone, 2)]
    return np.vstack(shares)


def make_thetas(
    method: str | None, theta: Any, bands: list[str], *, grid_points: int, n_random: int, seed: int
) -> FloatArray:
    """Return the (thetas, bands) shares of a nested evaluation: given, on a grid or drawn."""
    if not method:
        method = "grid" if theta is None else "fixed"
    is_fixed = check_choice("theta_method", method, ["grid", "fixed", "random"]) == "fixed"
    if is_fixed != (theta is not None):
        raise ValueError("theta and theta_method='fixed' go together. Give both or neither.")
    if is_fixed:
        return theta_rows(theta, bands)
    if method == "grid":
        return _simplex_grid(len(bands), grid_points)
    _check_count(check_integer("n_theta", n_random, minimum=1))
    return as_generator(seed).dirichlet(np.ones(len(bands)), n_random)


def read_candidates(given: Any, bands: Sequence[str]) -> list[Candidate]:
    """Read (alpha, theta) pairs, or a table with the columns alpha and theta_<band>."""
    if isinstance(given, Mapping) or hasattr(given, "columns"):
        names = [f"theta_{band}" if f"theta_{band}" in given else band for band in bands]
        missing = [name for name in ("alpha", *names) if name not in given]
        if missing:
            raise ValueError(
                f"candidates lacks {missing}; give the columns alpha and each theta_<band>."
            )
        shares = zip(*(given[name] for name in names), strict=True)
        given = zip(given["alpha"], shares, strict=True)
    try:
        pairs = [(alpha, theta) for alpha, theta in given]
    except (TypeError, ValueError):
        raise TypeError("candidates must be a table or a list of (alpha, theta) pairs.") from None
    found = [
        Candidate(check_number("A candidate's alpha", alpha, minimum=0), _point(row))
        for alpha, theta in pairs
        for row in theta_rows(theta, bands, "candidate's theta")
    ]
    if not found or len(set(found)) < len(found):
        raise ValueError("candidates must hold one or more pairs, without duplicates.")
    _check_count(len(found))
    return sorted(found)


def fix_parameter(
    model: list[Candidate], bands: Sequence[str], name: str, scope: str, value: Any
) -> list[Candidate]:
    """Keep the candidates whose "alpha" or "theta" equals `value`, if its scope is "fixed"."""
    if check_choice(f"{name}_scope", scope, SCOPES) != "fixed":
        if value is not None:
            raise ValueError(f"fixed_{name} is given, so set {name}_scope='fixed' too.")
        return model

    values = np.array([np.atleast_1d(getattr(candidate, name)) for candidate in model])
    if value is None:
        if (values != values[0]).any():
            raise ValueError(f"{name}_scope='fixed' needs fixed_{name}, as there are several.")
        return model

    if name == "alpha":
        value = check_number("fixed_alpha", value, minimum=0)
        close = np.abs(values - value) <= _SLACK * value
    else:
        rows = theta_rows(value, bands, "fixed_theta")
        if len(rows) != 1:
            raise ValueError(f"fixed_theta must be one point; found {len(rows)}.")
        close = np.abs(values - rows) <= _SLACK
    kept = [candidate for candidate, same in zip(model, close, strict=True) if same.all()]
    if not kept:
        argument = "alphas" if name == "alpha" else "theta"
        raise ValueError(
            f"fixed_{name}={value!r} is not among the candidates. Add it to {argument}, "
            "or choose one of them."
        )
    return kept


def with_reduced_models(
    full: list[Candidate], bands: list[str], delta_sets: Any
) -> dict[str, list[Candidate]]:
    """Return the candidates of the full model and of each reduced one, by the model's name."""
    models = {"full": full}
    if delta_sets is None:
        return models
    if len(bands) < 2:
        raise ValueError("delta_sets needs two or more bands; the design has one.")
    if isinstance(delta_sets, str):
        delta_sets = bands if delta_sets == "all" else [delta_sets]
    if not isinstance(delta_sets, Mapping):
        delta_sets = {band: band for band in delta_sets}
    for label, family in delta_sets.items():
        if isinstance(family, str) or not np.iterable(family):
            family = [family]
        names = [check_choice("Each of delta_sets", str(band), bands) for band in family]
        dropped = [bands.index(name) for name in names]
        models[f"without_{label}"] = _without_bands(full, dropped, label)
    return models


def _without_bands(model: list[Candidate], dropped: list[int], label: str) -> list[Candidate]:
    """Project the candidates onto the other bands. Alphas stay as they are."""
    thetas = np.array([candidate.theta for candidate in model])
    thetas[:, dropped] = 0
    reduced = {
        Candidate(candidate.alpha, _point(theta))
        for candidate, theta in zip(model, thetas, strict=True)
        if theta.sum() > _SLACK
    }
    if not reduced:
        raise ValueError(
            f"delta_sets drops {label!r}, but no candidate gives weight to another band. "
            "Add a theta that does."
        )
    return sorted(reduced)


def _point(theta: FloatArray) -> tuple[float, ...]:
    """Normalise and round, so that points which differ by rounding alone are equal."""
    return tuple(float(f"{share:.12e}") for share in theta / theta.sum())


def _numbers(name: str, value: Any) -> FloatArray:
    try:
        return np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must hold numbers; found {value!r}.") from None


def _check_count(count: int) -> None:
    if count > MOST_CANDIDATES:
        raise ValueError(
            f"That makes {count:,} or more candidates, and the limit is {MOST_CANDIDATES:,}. "
            "Use fewer alphas, or a few random thetas."
        )


def make_settings(
    tuning: Tuning,
    scaling: Scaling,
    *,
    solver: str,
    device: str | None,
    target_batch_size: int | None,
    memory_limit_mb: float,
    seed: int,
) -> Settings:
    """Check the options that the estimator and the nested evaluation have in common."""
    check_device_name(device)  # The device itself is looked for by the process that uses it.
    if target_batch_size is None:
        on_cpu = device in (None, "cpu", "torch")
        target_batch_size = 1024 if on_cpu else 16384
    return Settings(
        tuning=tuning,
        scaling=scaling,
        solver=check_choice("solver", solver, SOLVERS),
        device=device,
        batch_size=check_integer("target_batch_size", target_batch_size, minimum=1),
        memory_limit_mb=check_number("memory_limit_mb", memory_limit_mb, above=0),
        seed=seed,
    )


def is_adaptive(search: str, rules: Tuning) -> bool:
    """Check the name of a search, and tell whether it is adaptive and no rule needs one winner."""
    asked = check_choice("search", search, ["adaptive", "exhaustive"]) == "adaptive"
    return asked and rules.metric == "mse" and not (rules.shared or rules.diagnostics)


def can_average(model: list[Candidate]) -> bool:
    """Tell whether candidates pair every alpha with every theta, and are not just a few.

    An alpha of 0 is no proper prior, and has no likelihood.
    """
    alphas = {candidate.alpha for candidate in model}
    thetas = {candidate.theta for candidate in model}
    return CONSTANTS.few_candidates < len(model) == len(alphas) * len(thetas) and min(alphas) > 0


def retained_bytes(
    design: Design, n_responses: int, outer: list[OuterFold], tuning: Tuning, retention: Retention
) -> dict[str, int]:
    """Return the size of each optional result of an evaluation."""
    n_samples, n_columns = design.X.shape
    n_models = len(tuning.models)

    # Numbers for each response.
    counts = {"predictions": 0, "weights": 0, "diagnostics": 0}
    if retention.predictions:
        counts["predictions"] = n_samples * n_models
    if retention.weights == "primal":
        counts["weights"] = len(outer) * n_columns
    elif retention.weights == "dual":
        counts["weights"] = sum(len(fold.train) for fold in outer)
    if tuning.diagnostics:
        n_inner = max(len(fold.inner) for fold in outer)
        in_one_fold = len(tuning.models[0]) * (n_inner + 1) + n_samples + n_columns
        counts["diagnostics"] = len(outer) * in_one_fold * n_models
    counts["attribution"] = (n_models - 1) * (6 + len(outer) * (5 + len(design.widths)))
    return {name: 8 * count * n_responses for name, count in counts.items()}


def limit_retention(
    retention: Retention, sizes: dict[str, int], max_retained_mb: float, weight_overflow: str
) -> tuple[Retention, dict[str, int], list[str]]:
    """Refuse results above the limit, after giving up the weights if that is allowed.

    Return what is kept, its sizes, and any notice that was given.
    """
    limit = check_number("max_retained_mb", max_retained_mb, above=0) * MIB
    may_drop = check_choice("weight_overflow", weight_overflow, ["error", "none"]) == "none"
    notices = []
    if sum(sizes.values()) > limit and may_drop and sizes["weights"]:
        notices.append(
            f"The {retention.weights} weights ({sizes['weights'] / MIB:,.3g} MiB) are not kept, "
            f"because max_retained_mb is {max_retained_mb:g}."
        )
        retention = replace(retention, weights="none")
        sizes = sizes | {"weights": 0}

    total = sum(sizes.values())
    if total > limit:
        parts = ", ".join(f"{name} {size / MIB:,.3g}" for name, size in sizes.items() if size)
        raise ValueError(
            f"The results would take {total / MIB:,.3g} MiB ({parts}), but max_retained_mb is "
            f"{max_retained_mb:g}. Raise it, or keep less."
        )
    require_memory(total, "Keeping these results", "Keep less, or use fewer responses.")
    for notice in notices:
        warnings.warn(notice, stacklevel=3)
    return retention, sizes, notices
