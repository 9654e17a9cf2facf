"""Checks of arguments. Each message names the argument, what was found and what to give."""

import math
import numbers
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from neurobasis.core.typing import FloatArray, IntArray

__all__ = [
    "check_choice",
    "check_integer",
    "check_magnitude",
    "check_number",
    "finite_array",
    "label_codes",
    "listing",
    "real_array",
]

Option = TypeVar("Option")


def check_choice(name: str, value: object, options: Iterable[Option]) -> Option:
    """Return the option that equals ``value``, or raise ``ValueError``.

    Parameters
    ----------
    name : str
        What a message calls the argument.
    value : object
        The argument.
    options : iterable
        The values allowed.

    Returns
    -------
    object
        The matching option.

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

    Parameters
    ----------
    name : str
        What a message calls the argument.
    value : object
        The argument.
    minimum, maximum : int, optional
        The limits; by default there are none.

    Returns
    -------
    int
        The value.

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

    Raises ``TypeError`` for anything but a real number (booleans included), and ``ValueError``
    for one that is not finite or lies outside the limits.

    Parameters
    ----------
    name : str
        What a message calls the argument.
    value : object
        The argument.
    minimum, maximum : float, optional
        Limits that the value may reach.
    above, below : float, optional
        Limits that it may not reach.

    Returns
    -------
    float
        The value.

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

    Parameters
    ----------
    name : str
        What a message calls the data.
    lowest, highest : float
        Their extreme values.
    """
    peak = max(abs(float(lowest)), abs(float(highest)))
    if peak > 1e60 or 0 < peak < 1e-60:
        raise ValueError(
            f"The values of {name} reach {peak:.3g} in size, outside the supported 1e-60 to 1e60. "
            "Change their units, and remove any filler that stands for a missing value."
        )


def real_array(name: str, values: Any, *, keep_dtype: bool = False) -> NDArray[Any]:
    """Return an argument as a dense array of real numbers, without a copy where it is one.

    Masked entries become NaN. Complex numbers, dates and text are refused, although NumPy would
    convert them.

    Parameters
    ----------
    name : str
        What a message calls the argument.
    values : array-like
        The argument.
    keep_dtype : bool, default False
        Whether integers, booleans and short floats stay as they are, which saves memory.
        Otherwise float32 stays, and all else becomes float64.

    Returns
    -------
    ndarray
        The numbers, which may include NaN and infinity.

    Examples
    --------
    >>> real_array("X", np.ma.array([1, 2], mask=[False, True]))
    array([ 1., nan])
    """
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray().")
    try:
        array = np.asarray(values)
        if array.dtype == object and array.ndim:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a rectangular array of real numbers: {error}") from None
    if array.dtype.kind == "c":  # In the words that scikit-learn's checks expect.
        raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
    if array.dtype.kind not in "biuf":
        found = f"dtype {array.dtype}" if array.ndim else type(values).__name__
        raise TypeError(f"{name} must hold real numbers; found {found}.")
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        array = np.where(values.mask, np.nan, array)
    if keep_dtype or array.dtype == np.float32:
        return array
    return array.astype(np.float64, copy=False)


def finite_array(name: str, values: Any) -> FloatArray:
    """Return an argument as :func:`real_array` does, but refuse NaN and infinity.

    Parameters
    ----------
    name : str
        What a message calls the argument.
    values : array-like
        The argument.

    Returns
    -------
    ndarray
        The numbers, as float32 if they are that already, and otherwise as float64.
    """
    array = real_array(name, values)
    finite = np.isfinite(array)
    if not finite.all():
        first = np.unravel_index(finite.argmin(), array.shape)
        place = f", the first at [{', '.join(map(str, first))}]" if first else ""
        raise ValueError(
            f"{name} must be finite; found {finite.size - finite.sum()} NaN or infinite "
            f"value(s){place}. Remove or fill them."
        )
    return array


def label_codes(name: str, labels: Any, n_rows: int) -> tuple[IntArray, NDArray[Any]]:
    """Number the labels of rows, such as runs or groups, in their sorted order.

    Parameters
    ----------
    name : str
        What a message calls the argument.
    labels : array-like of shape (n_rows,)
        Numbers or text, none of them missing.
    n_rows : int
        The number of rows.

    Returns
    -------
    codes : ndarray of shape (n_rows,)
        Each row's position in `distinct`.
    distinct : ndarray
        Each label once.

    Examples
    --------
    >>> label_codes("runs", ["b", "a", "b"], 3)[0]
    array([1, 0, 1])
    """
    import pandas as pd

    found = np.asarray(labels, dtype=object)  # Or NumPy would turn a NaN among strings into "nan".
    if found.shape != (n_rows,):
        raise ValueError(
            f"{name} must have one label for each of {n_rows} rows; found {found.shape}."
        )
    codes, distinct = pd.factorize(found, sort=True)
    if (codes < 0).any():
        raise ValueError(f"{name} has no label in row {codes.argmin()}. Fill it, or drop the row.")
    return codes, distinct


def listing(names: Sequence[str], most: int = 12) -> str:
    """Join names with commas for a message, and count those that would make it too long.

    Parameters
    ----------
    names : sequence of str
        In the order to show.
    most : int, default 12
        The most names to show.

    Returns
    -------
    str
        The names.

    Examples
    --------
    >>> listing(["sub-01", "sub-02", "sub-03"], most=2)
    'sub-01, sub-02 and 1 more'
    """
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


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
