"""pandas tables, indexes, extension arrays and scalars."""

from typing import Any

import numpy as np
import pandas as pd

from . import Codec, exactly, instance_of

Array = np.ndarray[Any, Any]
_NULLABLE = {
    "b": pd.arrays.BooleanArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
}


def _values(column: Any) -> Any:
    """Return the NumPy or extension array behind a Series or an Index."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _writable(values: Any) -> Any:
    """Undo the lock that pandas puts on the arrays that it hands out."""
    if isinstance(values, np.ndarray):
        values.flags.writeable = True
    elif not isinstance(values, pd.api.extensions.ExtensionArray):
        raise TypeError(f"a column is a {type(values).__name__}")
    return values


def _split_frame(frame: pd.DataFrame) -> dict[str, Any]:
    """Store the columns of each NumPy dtype as one block, so that wide tables stay quick."""
    groups: dict[object, list[int]] = {}
    for position, dtype in enumerate(frame.dtypes):
        together = isinstance(dtype, np.dtype) and not dtype.hasobject
        groups.setdefault(dtype.str if together else position, []).append(position)
    blocks = [
        _values(frame.iloc[:, key]) if isinstance(key, int) else frame.iloc[:, group].to_numpy()
        for key, group in groups.items()
    ]
    return {
        "blocks": blocks,
        "positions": [position for group in groups.values() for position in group],
        "index": frame.index,
        "columns": frame.columns,
        "attrs": dict(frame.attrs),
    }


def _join_frame(
    blocks: list[Any],
    positions: list[int],
    index: pd.Index,
    columns: pd.Index,
    attrs: dict[Any, Any],
) -> pd.DataFrame:
    if any(len(block) != len(index) for block in blocks):
        raise ValueError("a table's columns differ in length")
    parts = [pd.DataFrame(_writable(block), dtype=block.dtype, copy=False) for block in blocks]
    frame = pd.concat(parts, axis=1) if parts else pd.DataFrame(index=index)
    frame = frame.take(np.argsort(positions), axis=1)
    frame.index, frame.columns, frame.attrs = index, columns, attrs
    return frame


def _split_series(series: Any) -> dict[str, Any]:
    return {
        "values": _values(series),
        "index": series.index,
        "name": series.name,
        "attrs": dict(series.attrs),
    }


def _join_series(values: Any, index: pd.Index, name: Any, attrs: dict[Any, Any]) -> object:
    series = pd.Series(_writable(values), dtype=values.dtype, name=name)
    series.index, series.attrs = index, attrs
    return series


def _split_index(index: Any) -> dict[str, Any]:
    regular = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return {
        "values": _values(index),
        "name": index.name,
        "freq": index.freqstr if regular else None,
    }


def _join_index(values: Any, name: Any, freq: Any) -> object:
    index = pd.Index(_writable(values), dtype=values.dtype, name=name, tupleize_cols=False)
    return index if freq is None else type(index)(index, freq=freq)


def _join_multi_index(levels: list[Any], codes: list[Any], names: list[Any]) -> object:
    if not all(isinstance(level, pd.Index) for level in levels):
        raise TypeError("a level is not an index")
    return pd.MultiIndex(levels, [_writable(each) for each in codes], names=names)


def _join_range_index(start: int, stop: int, step: int, name: Any) -> object:
    return pd.RangeIndex(start, stop, step, name=name)


def _join_categorical(codes: Array, categories: pd.Index, ordered: bool) -> object:
    return pd.Categorical.from_codes(_writable(codes), categories, ordered)


def _split_text(array: Any) -> dict[str, Any]:
    codes, words = array.factorize()
    return {"codes": codes, "words": words.tolist(), "nan": array.dtype.na_value is not pd.NA}


def _join_text(codes: Array, words: list[str], nan: bool) -> object:
    dtype = pd.StringDtype(na_value=np.nan if nan else pd.NA)
    return pd.array(words, dtype=dtype).take(codes, allow_fill=True)


def _split_nullable(array: Any) -> dict[str, Any]:
    dtype = array.dtype.numpy_dtype
    return {"data": array.to_numpy(dtype, na_value=dtype.type(0)), "missing": array.isna()}


def _join_nullable(data: Array, missing: Array) -> object:
    return _NULLABLE[data.dtype.kind](_writable(data), _writable(missing))


def _split_instants(value: Any) -> dict[str, Any]:
    return {"utc": (value.tz_convert(None) if value.tz else value).to_numpy(), "zone": value.tz}


def _in_zone(instants: Any, zone: Any) -> object:
    # Given a name, pandas picks the time-zone library that its version uses.
    return instants.tz_localize("UTC").tz_convert(getattr(zone, "key", zone)) if zone else instants


def _join_instants(utc: Array, zone: Any) -> object:
    return _in_zone(pd.array(utc), zone)


def _join_periods(ordinals: Array, freq: str) -> object:
    return pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array


def _split_intervals(value: Any) -> dict[str, Any]:
    return {"left": value.left, "right": value.right, "closed": value.closed}


def _join_intervals(left: pd.Index, right: pd.Index, closed: Any) -> object:
    return pd.arrays.IntervalArray.from_arrays(left, right, closed)


CODECS = [
    Codec("pandas.frame", exactly(pd.DataFrame), _split_frame, _join_frame),
    Codec("pandas.series", exactly(pd.Series), _split_series, _join_series),
    Codec(
        "pandas.range_index",
        exactly(pd.RangeIndex),
        lambda v: {"start": v.start, "stop": v.stop, "step": v.step, "name": v.name},
        _join_range_index,
    ),
    Codec(
        "pandas.multi_index",
        exactly(pd.MultiIndex),
        lambda v: {"levels": list(v.levels), "codes": list(v.codes), "names": list(v.names)},
        _join_multi_index,
    ),
    Codec("pandas.index", instance_of(pd.Index), _split_index, _join_index),
    Codec(
        "pandas.categorical",
        exactly(pd.Categorical),
        lambda v: {"codes": v.codes, "categories": v.categories, "ordered": bool(v.ordered)},
        _join_categorical,
    ),
    Codec(
        "pandas.text",
        lambda v: isinstance(getattr(v, "dtype", None), pd.StringDtype),
        _split_text,
        _join_text,
    ),
    Codec("pandas.nullable", exactly(*_NULLABLE.values()), _split_nullable, _join_nullable),
    Codec("pandas.instants", exactly(pd.arrays.DatetimeArray), _split_instants, _join_instants),
    Codec(
        "pandas.periods",
        exactly(pd.arrays.PeriodArray),
        lambda v: {"ordinals": v.asi8, "freq": v.freqstr},
        _join_periods,
    ),
    Codec("pandas.intervals", exactly(pd.arrays.IntervalArray), _split_intervals, _join_intervals),
    Codec(
        "pandas.instant",
        exactly(pd.Timestamp),
        _split_instants,
        lambda utc, zone: _in_zone(pd.Timestamp(utc), zone),
    ),
    Codec(
        "pandas.duration",
        exactly(pd.Timedelta),
        lambda v: {"value": v.to_numpy()},
        lambda value: pd.Timedelta(value),
    ),
    Codec(
        "pandas.interval",
        exactly(pd.Interval),
        _split_intervals,
        lambda left, right, closed: pd.Interval(left, right, closed),
    ),
    Codec("pandas.na", lambda v: v is pd.NA, lambda v: {}, lambda: pd.NA),
    Codec("pandas.nat", lambda v: v is pd.NaT, lambda v: {}, lambda: pd.NaT),
]
