"""Checks of scalar arguments. Each message names the argument, what was found and what to give."""

import math
import numbers
import reprlib
from collections.abc import Iterable
from typing import TypeVar

__all__ = ["check_choice", "check_integer", "check_magnitude", "check_number"]

Option = TypeVar("Option")


def check_choice(name: str, value: object, options: Iterable[Option]) -> Option:
    """Return the option that equals ``value``, or raise ``ValueError``.

    Examples
    --------
    >>> check_choice("loss", "hubert", ["linear", "huber"])
    Traceback (most recent call last):
    ValueError: loss must be one of 'linear', 'huber'; found 'hubert'.
    """
    options = list(options)
    if getattr(value, "ndim", 0) == 0:
        for option in options:
            if option == value:
                return option
    listed = ", ".join(map(repr, options))
    raise ValueError(f"{name} must be one of {listed}; found {reprlib.repr(value)}.")


def check_integer(
    name: str, value: object, *, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Return ``value`` as an ``int`` within inclusive limits.

    Raises ``TypeError`` for anything but an integer (booleans and ``3.0`` included), and
    ``ValueError`` for one outside the limits.

    Examples
    --------
    >>> check_integer("n_factors", 0, minimum=1)
    Traceback (most recent call last):
    ValueError: n_factors must be an integer >= 1; found 0.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(_message(name, "an integer", value, minimum, maximum))
    integer = int(value)
    if (minimum is not None and integer < minimum) or (maximum is not None and integer > maximum):
        raise ValueError(_message(name, "an integer", integer, minimum, maximum))
    return integer


def check_number(
    name: str,
    value: object,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> float:
    """Return ``value`` as a finite ``float`` within limits.

    ``minimum`` and ``maximum`` are inclusive; ``above`` and ``below`` are exclusive. Raises
    ``TypeError`` for anything but a real number (booleans included), and ``ValueError`` for one
    that is not finite or lies outside the limits.

    Examples
    --------
    >>> check_number("level", 95, above=0, below=1)
    Traceback (most recent call last):
    ValueError: level must be a finite number > 0 and < 1; found 95.0.
    """
    limits = (minimum, maximum, above, below)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(_message(name, "a finite number", value, *limits))
    number = float(value)
    if (
        not math.isfinite(number)
        or (minimum is not None and number < minimum)
        or (maximum is not None and number > maximum)
        or (above is not None and number <= above)
        or (below is not None and number >= below)
    ):
        raise ValueError(_message(name, "a finite number", number, *limits))
    return number


def check_magnitude(name: str, lowest: float, highest: float) -> None:
    """Refuse data whose sums of squares would overflow or vanish, given their extreme values.

    The largest absolute value must be 0 or lie between 1e-60 and 1e60.
    """
    peak = max(abs(float(lowest)), abs(float(highest)))
    if peak > 1e60 or 0 < peak < 1e-60:
        raise ValueError(
            f"The values of {name} reach {peak:.3g} in size, outside the supported 1e-60 to 1e60. "
            "Change their units, and remove any filler that stands for a missing value."
        )


def _message(
    name: str,
    kind: str,
    found: object,
    minimum: float | None,
    maximum: float | None,
    above: float | None = None,
    below: float | None = None,
) -> str:
    limits = {">=": minimum, ">": above, "<=": maximum, "<": below}
    stated = " and ".join(f"{sign} {limit}" for sign, limit in limits.items() if limit is not None)
    wanted = f"{kind} {stated}".rstrip()
    return f"{name} must be {wanted}; found {reprlib.repr(found)}."
