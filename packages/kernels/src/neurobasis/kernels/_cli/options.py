"""The options that both commands have, and the response that they describe."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from neurobasis.kernels._families.response import FreeForm, Response

Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Hold a parameter (lag=0) or give its range (lag=-2:8). Repeatable.",
    ),
]
HighPass = Annotated[
    float | None,
    typer.Option(metavar="HZ", help="Fit the cosines up to this frequency, such as 0.008, too."),
]
Drift = Annotated[
    str, typer.Option(metavar="DEGREE", help="Of the drift polynomial; auto follows the data.")
]
Noise = Annotated[str, typer.Option(metavar="MODEL", help="ar, white, or an order.")]


class Family(StrEnum):
    double_gamma = "double_gamma"
    gamma = "gamma"
    gaussian = "gaussian"
    bateman = "bateman"
    free = "free"
    fir = "fir"


#: Ranges in seconds that hold the usual physiological responses. Other parameters are held.
_RANGES: dict[Family, dict[str, tuple[float, float] | None]] = {
    Family.double_gamma: {
        "peak_scale": (0.3, 3.0),
        "undershoot_scale": (0.3, 3.0),
        "undershoot_ratio": (0.01, 0.99),
        "lag": (-4.0, 10.0),
    },
    Family.gamma: {"shape": (1.5, 15.0), "scale": (0.05, 4.0), "lag": (-2.0, 10.0)},
    Family.gaussian: {"width": (0.1, 6.0), "lag": (-2.0, 15.0)},
    Family.bateman: {"rise": (0.1, 1.99), "decay": (2.0, 20.0), "lag": (0.0, 10.0)},
}


def chosen_response(
    family: Family,
    settings: list[str],
    lags: tuple[float, float] | None = None,
    *,
    free: list[str] | None = None,
) -> Response | FreeForm:
    """Return the response of --family and --set.

    With `free`, only those parameters are estimated by default, over all plausible values.
    """
    from neurobasis.core.checks import check_choice
    from neurobasis.kernels._families import BatemanSCR, DoubleGamma, Gamma, Gaussian
    from neurobasis.kernels._families.response import FreeForm, Response

    if family in (Family.free, Family.fir):
        if lags is None or settings:
            raise ValueError(f"--family {family} takes --lags, such as --lags 0 24, and no --set.")
        return FreeForm(*lags, smooth=family == Family.free)
    if lags is not None:
        raise ValueError("--lags is for --family free or fir. Give a range as --set lag=-2:8.")

    kernel = {
        Family.double_gamma: DoubleGamma(),
        Family.gamma: Gamma(),
        Family.gaussian: Gaussian(),
        Family.bateman: BatemanSCR(),
    }[family]
    values = kernel.parameters
    ranges = dict(_RANGES[family])
    if free is not None:
        ranges = dict.fromkeys(free)
    for setting in settings:
        key, _, text = setting.partition("=")
        name = check_choice("The name in --set", key.strip().lower(), values)
        try:
            low, high = map(float, text.split(":") if ":" in text else (text, text))
        except ValueError:
            raise ValueError(f"--set takes lag=0 or lag=-2:8; found {setting!r}.") from None
        values[name], ranges[name] = min(max(values[name], low), high), (low, high)
        if low == high:
            del ranges[name]
    fixed = {name: value for name, value in values.items() if name not in ranges}
    bounds = {name: limits for name, limits in ranges.items() if limits}
    return Response(kernel.replace(**values), fixed=fixed, bounds=bounds)


def number_or_word(text: str) -> int | str:
    """Read an option that takes a whole number or a word."""
    return int(text) if text.isdecimal() else text.lower()
