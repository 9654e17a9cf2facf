"""What the plots share, and the labels that they share with the reports."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurobasis.core.checks import check_choice
from neurobasis.core.report import format_value

from .._inference.performance import cell_columns, own_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# The palette of Okabe and Ito, which colour-blind readers can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 0.8, "linestyle": "--", "zorder": 1}
#: An axis names this many positions to the inch, and never leaves out any of the first few.
_NAMES_PER_INCH = 7
_ALWAYS_NAMED = 20


@dataclass(frozen=True)
class Plot:
    """A finished plot.

    Attributes
    ----------
    ax : Axes
        Where it is drawn.
    data : DataFrame
        What is drawn.
    title, caption : str
        Its name, and how to read it.
    statistics : DataFrame
        Its summary figures, with no value of a single replicate.
    """

    ax: Axes = field(repr=False)
    data: pd.DataFrame = field(repr=False)
    title: str
    caption: str = field(repr=False)
    statistics: pd.DataFrame = field(repr=False)


def color(number: int) -> str:
    """Return the colour of the method with this number."""
    return COLORS[number % len(COLORS)]


def plain(text: object) -> str:
    """Keep matplotlib from reading a user's name as mathematics, or hiding it from a legend."""
    shown = level_text(text).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def factor_name(column: str) -> str:
    """Return a factor's own name, given its column in a summary."""
    return plain(own_name(column))


def factor_column(data: pd.DataFrame, name: str) -> str:
    """Return a factor's column in a summary, given its own name."""
    options = [*cell_columns(data), "method"]
    return f"by_{name}" if f"by_{name}" in options else check_choice("factor", name, options)


def padded_range(values: Any) -> tuple[float, float] | None:
    """Return limits for an axis that shows these values, or None if they span nothing."""
    values = np.asarray(values, dtype=float)
    values = values[np.isfinite(values)]
    if not (len(values) and (margin := 0.08 * np.ptp(values))):
        return None
    return values.min() - margin, values.max() + margin


def row_labels(table: pd.DataFrame, by: list[str]) -> list[str]:
    """Name each row by its cell."""
    parts = [[f"{factor_name(name)} = {plain(level)}" for level in table[name]] for name in by]
    return [", ".join(row) for row in zip(*parts, strict=True)] if by else [""] * len(table)


def name_ticks(axis: Axis, names: Sequence[str]) -> None:
    """Name the positions 0, 1, ..., leaving some out where there are too many to read."""
    box = axis.axes.bbox
    inches = box.height / axis.figure.dpi if axis is axis.axes.yaxis else 0
    most = max(int(inches * _NAMES_PER_INCH), _ALWAYS_NAMED)
    step = max(math.ceil(len(names) / most), 1)
    axis.set_ticks(range(0, len(names), step), names[::step])


def finish(ax: Axes, *, legend: bool = False, **labels: Any) -> None:
    """Label the axes, remove their frame, and put any legend beside them."""
    ax.set(**labels)
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def with_error(value: float, mcse: float) -> str:
    """Write a value and its error to the error's second significant digit.

    Examples
    --------
    >>> with_error(0.0167662, 0.00477868), with_error(31.0463, 3.9375), with_error(12345.6, 321)
    ('0.0168 (0.0048)', '31.0 (3.9)', '12350 (320)')
    """
    if math.isfinite(value) and mcse < abs(value) * 1e-14:  # Mere rounding.
        mcse = 0
    if mcse == 0:
        return f"{format_value(value)} (0)"
    if not (math.isfinite(value) and math.isfinite(mcse) and mcse > 0):
        return format_value(value)

    # Very large and very small numbers share one exponent.
    digits = 1 - int(f"{mcse:.1e}".partition("e")[2])
    power = math.floor(math.log10(max(abs(value), mcse)))
    if power and not -6 <= digits <= 8:
        return f"{with_error(value / 10**power, mcse / 10**power)}e{power}"

    value = round(value, digits) + 0.0  # Adding zero drops the sign of -0.0.
    mcse = round(mcse, digits)
    decimals = max(digits, 0)
    return f"{value:.{decimals}f} ({mcse:.{decimals}f})"


def level_text(level: object) -> str:
    """Write a factor's level, with digits enough to keep it apart from its neighbours."""
    return f"{level:.12g}" if isinstance(level, float | np.floating) else str(level)
