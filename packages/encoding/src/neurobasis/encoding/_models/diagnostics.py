"""Signs that the grid of alphas does not suit the data."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from neurobasis.core.typing import FloatArray

#: A grid is saturated if this share of the selections lies at its ends.
_SATURATED = 0.95
#: A median R² below this is clearly worse than predicting the mean.
_POOR_MEDIAN = -0.05


class SelectionWarning(UserWarning):
    """The selected penalties pile up at the ends of their grid, or predict worse than the mean."""


def summarise_selection(
    grid: FloatArray, alphas: FloatArray, r2: FloatArray, *, is_wide: bool
) -> dict[str, Any]:
    """Describe one model's selected alphas against its grid, and its finite R².

    `is_wide` tells of an average over the automatic alphas, where a pile at an end is harmless. Any
    clear signal prefers the smallest, which hardly shrinks, and most of a brain the largest.
    """
    chosen = alphas[np.isfinite(alphas)]
    r2 = r2[np.isfinite(r2)]
    counts = np.bincount(np.searchsorted(grid, chosen), minlength=len(grid))
    shares = counts / (len(chosen) or np.nan)

    # One alpha has no ends, and two have no interior.
    low = high = interior = np.nan
    if len(grid) > 1:
        low, high = shares[[0, -1]]
    ends = max(low, high)
    if len(grid) > 2:
        ends = low + high
        interior = shares[1:-1].sum()
    return {
        "n_selections": len(chosen),
        "n_alpha_grid": len(grid),
        "alpha_grid_min": grid[0],
        "alpha_grid_max": grid[-1],
        "modal_alpha": grid[counts.argmax()] if len(chosen) else np.nan,
        "modal_share": shares.max(),
        "share_at_grid_min": low,
        "share_at_grid_max": high,
        "share_interior": interior,
        "saturated": bool(not is_wide and ends >= _SATURATED - 1e-12),
        "n_r2": len(r2),
        "median_r2": np.median(r2) if len(r2) else np.nan,
        "mean_r2": r2.mean() if len(r2) else np.nan,
        "share_r2_positive": np.mean(r2 > 0) if len(r2) else np.nan,
    }


def saturation_notice(summaries: Mapping[str, Mapping[str, Any]], *, automatic: bool) -> str | None:
    """Name the saturated models, the direction and the remedy. The alphas may be `automatic`."""
    parts = []
    for model, summary in summaries.items():
        if summary["share_at_grid_max"] >= _SATURATED:
            end = f"the largest, {summary['alpha_grid_max']:.3g}"
            remedy = "no signal, or add larger alphas"
        elif summary["share_at_grid_min"] >= _SATURATED:
            end, remedy = f"the smallest, {summary['alpha_grid_min']:.3g}", "add smaller alphas"
        else:
            end, remedy = "the two ends", "widen the grid, or use alphas='auto'"
        if automatic:  # The command has no other alphas.
            remedy = "no signal or a very clear one; the adaptive search suits both"
        if summary["saturated"]:
            parts.append(f"{model}: {end} ({remedy})")
    return f"The selected alphas are saturated at {'; '.join(parts)}." if parts else None


def warn_of_selection(summaries: Mapping[str, Mapping[str, Any]], *, automatic: bool) -> list[str]:
    """Warn of saturation and of poor predictions, and return what was said."""
    notices = []
    saturation = saturation_notice(summaries, automatic=automatic)
    if saturation is not None:
        notices.append(saturation)
    median = summaries["full"]["median_r2"]
    if median < _POOR_MEDIAN:
        notices.append(
            f"The median R² is {median:.3f}, worse than predicting the mean. Runs at different "
            "levels do that: z-score them, or report the correlation. Otherwise check "
            "that the rows are aligned, and that any alphas of your own reach high enough."
        )
    for notice in notices:
        warnings.warn(notice, SelectionWarning, stacklevel=3)
    return notices
