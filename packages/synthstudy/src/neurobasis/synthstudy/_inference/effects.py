"""Which factors of a design matter: an analysis of variance of one performance measure."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse

from neurobasis.core.typing import FloatArray, IntArray

from .performance import cell_columns, measure_rows, own_name

#: The most columns of the model. Interactions that would pass it stay in the remainder.
MOST_LEVELS = 600


def factor_effects(summary: pd.DataFrame, measure: str = "bias") -> pd.DataFrame:
    """Split the variance of a performance measure among the factors and the method.

    This is an analysis of variance of one value for each cell and method, with main effects and
    two-way interactions. Sums of squares are of type II, so in an incomplete design the shares
    need not add up to 1.

    Parameters
    ----------
    summary : DataFrame
        From :func:`performance`, or some of its rows. Those without a finite value are left out.
    measure : str, default "bias"
        The measure.

    Returns
    -------
    DataFrame
        One row for each ``term``, the largest first, and then the remainder. ``df`` and
        ``sum_of_squares`` are as usual, and ``share`` is the part of the total (η²).
        ``noise_share`` is what Monte-Carlo error alone gives on average. Methods share their data
        sets, so it errs on the high side: their errors are taken to be equal for the terms without
        the method, and independent for those with it.

    Examples
    --------
    >>> summary = pd.DataFrame({"size": [10, 10, 40, 40], "method": ["a", "b", "a", "b"],
    ...                         "measure": "bias", "value": [4.0, 3, 2, 1], "mcse": 0.1})
    >>> factor_effects(summary).set_index("term")["share"].round(2).to_dict()
    {'size': 0.8, 'method': 0.2, 'size × method': 0.0}
    """
    data, _ = measure_rows(summary, measure)
    data = data[np.isfinite(data["value"])]
    columns = [name for name in (*cell_columns(data), "method") if data[name].nunique(False) > 1]
    codes = [pd.factorize(data[name], use_na_sentinel=False)[0] for name in columns]
    values = data["value"].to_numpy(float)
    if not columns or not np.ptp(values):
        raise ValueError(f"The measure {measure!r} does not vary over cells and methods.")
    if (n_levels := sum(each.max() + 1 for each in codes)) > MOST_LEVELS:
        raise ValueError(f"The factors have {n_levels} levels; the limit is {MOST_LEVELS}.")

    sums = sums_of_squares(values, codes)
    terms = sorted(sums, key=lambda term: (not term, -sums[term][1]))
    terms = [term for term in terms if sums[term][0]]
    names = [" × ".join(own_name(columns[k]) for k in term) for term in terms]
    rows = [
        (name or "other interactions", *sums[term]) for name, term in zip(names, terms, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["term", "df", "sum_of_squares"])
    total = len(values) * values.var()
    table["share"] = table["sum_of_squares"] / total

    # An error that a cell's methods share enters a term of the design once for each of them.
    of_design = [bool(term) and "method" not in (columns[k] for k in term) for term in terms]
    repeats = np.where(of_design, data["method"].nunique(), 1)
    table["noise_share"] = repeats * table["df"] * (data["mcse"] ** 2).mean() / total
    return table


def sums_of_squares(
    values: FloatArray, factors: list[IntArray]
) -> dict[tuple[int, ...], tuple[int, float]]:
    """Return each term's degrees of freedom and sum of squares; the remainder's key is ``()``.

    A term's sum is what it adds to all terms that do not contain it, so the order of the factors
    does not count in an incomplete design. `factors` number each value's levels from 0.
    """
    terms: dict[tuple[int, ...], IntArray] = {(k,): codes for k, codes in enumerate(factors)}
    pairs = {
        (j, k): np.unique(factors[j] * len(values) + factors[k], return_inverse=True)[1]
        for j, k in combinations(range(len(factors)), 2)
    }
    for pair in sorted(pairs, key=lambda pair: pairs[pair].max()):
        if sum(codes.max() + 1 for codes in (*terms.values(), pairs[pair])) <= MOST_LEVELS:
            terms[pair] = pairs[pair]

    # One indicator column for each level of each term, after the intercept.
    rows = np.arange(len(values))
    coded = [np.zeros_like(rows), *terms.values()]
    indicators = [sparse.coo_array((np.ones(len(rows)), (rows, codes))) for codes in coded]
    owner = np.repeat(np.arange(len(coded)), [block.shape[1] for block in indicators])
    design = sparse.hstack(indicators).tocsr()
    gram = (design.T @ design).toarray()
    centred = values - values.mean()
    totals = design.T @ centred

    def explained(model: list[tuple[int, ...]]) -> tuple[int, float]:
        kept = np.array([True, *(term in model for term in terms)])[owner]
        scales, axes = np.linalg.eigh(gram[np.ix_(kept, kept)])
        real = scales > 1e-10 * scales[-1]
        return int(real.sum()), float(np.sum((totals[kept] @ axes[:, real]) ** 2 / scales[real]))

    full = explained(list(terms))
    found: dict[tuple[int, ...], tuple[int, float]] = {}
    found[()] = len(values) - full[0], max(float(centred @ centred) - full[1], 0.0)
    for term in terms:
        others = [each for each in terms if not set(term) <= set(each)]
        without = explained(others)
        rank, squares = explained([*others, term]) if len(term) == 1 else full
        found[term] = rank - without[0], max(squares - without[1], 0.0)
    return found
