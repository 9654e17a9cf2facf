"""Sparse multivariate curves, from a long table or from ragged arrays."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from neurobasis.core import Saveable
from neurobasis.core.archive import StoredState
from neurobasis.core.checks import real_array
from neurobasis.core.tables import (
    find_column,
    is_frame,
    label_column,
    numeric_columns,
    read_table,
    time_column,
)
from neurobasis.core.typing import FloatArray, IntArray, PathLike
from neurobasis.mfpca._inputs.timeaxis import SINCE_FIRST, TimeAxis, compact_dates, read_times
from neurobasis.mfpca._math.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_SHARE = 0.2  # of the rows that repeat a time, or of the curves whose time restarts
_LEAST_ROWS = 3  # of an average trial


def _upgrade_from_1(state: dict[str, Any]) -> None:
    """Version 1 had no covariates, and marked a logarithm only in the channel's name."""
    logged = [name for name in state["channels"] if name.startswith("ln(") and name.endswith(")")]
    state.update(covariates=None, logged=tuple(logged))


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Saveable):
    """Curves with any number of channels, each observed at its own times.

    Build them with :meth:`from_table`, :meth:`from_arrays` or :meth:`from_matrix`. Indexing by
    position, slice or mask gives a subset, so scikit-learn can split them.

    Repeated times are kept as separate measurements with independent errors. Rows of one curve
    and time are joined only if no channel occurs twice among them.

    Attributes
    ----------
    times : array of shape (rows,)
        Sorted within each curve. Dates are days since 1970-01-01, and durations are seconds.
    values : array of shape (rows, channels)
        NaN means not observed.
    offsets : array of shape (curves + 1,)
        Curve ``i`` has the rows ``offsets[i]:offsets[i + 1]``.
    ids : pandas.Index
        One label per curve; a ``MultiIndex`` if several columns identify a curve.
    channels : tuple of str
        The channels' names.
    groups : array of shape (curves,) or None
        Curves of one group, such as a subject, stay together in folds and resamples.
    axis : TimeAxis
        The name and unit of time.
    covariates : DataFrame or None
        One row per curve, for a formula to use.
    logged : tuple of str
        The channels that hold logarithms of what was read.
    """

    times: FloatArray
    values: FloatArray
    offsets: IntArray
    ids: pd.Index
    channels: tuple[str, ...]
    groups: NDArray[Any] | None = None
    axis: TimeAxis = field(default_factory=TimeAxis)
    covariates: pd.DataFrame | None = None
    logged: tuple[str, ...] = ()

    _stored_state = StoredState(upgrades=[_upgrade_from_1])

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        curve: Hashable | Sequence[Hashable],
        time: Hashable,
        channels: Hashable | Sequence[Hashable],
        groups: Hashable | None = None,
        covariates: Hashable | Sequence[Hashable] | None = (),
        log: Hashable | Sequence[Hashable] | None = (),
        since_first: bool = False,
    ) -> Curves:
        """Read a table with one row per visit or sample. Curves are sorted by their labels.

        Parameters
        ----------
        table : DataFrame or path
            The rows may come in any order. The DataFrame may be of pandas, polars or the like.
        curve : str or list of str
            The column or columns that identify a curve.
        time : str
            A column of numbers, dates or durations.
        channels : str or list of str
            Numeric columns; an empty cell means not observed.
        groups : str, optional
            A column, such as the subject, that is constant within each curve. Curves of one
            group stay together in folds and resamples.
        covariates : str or list of str, optional
            Columns that are constant within each curve, such as its condition, for a formula.
        log : str or list of str, optional
            Channels to replace by their natural logarithms, named ``ln(name)``.
        since_first : bool, default False
            Count time from each curve's first row, as for visits recorded by date.

        Returns
        -------
        Curves
            One curve for each distinct label.

        Examples
        --------
        >>> table = pd.DataFrame({"id": [2, 1, 1], "t": [0, 5, 1], "x": [0.3, 0.1, 0.2]})
        >>> Curves.from_table(table, curve="id", time="t", channels=["x"])
        <Curves: 2 curves, 3 observations of x, t from 0 to 5>
        """
        # Find the columns. Labels are read as text, so that 01 and 1 stay apart.
        keys = _names(curve)
        labelled = keys if groups is None else [*keys, groups]
        table = read_table(table, text=[name for name in labelled if isinstance(name, str)])
        keys = [find_column(table, name) for name in keys]
        columns = [find_column(table, name) for name in _names(channels)]
        time = find_column(table, time)
        named = [*keys, time, *columns]
        if not keys or not columns or len(set(named)) < len(named):
            raise ValueError(
                "curve, time and channels must each name a column, and no column twice; found "
                f"curve={keys}, time={time!r} and channels={columns}."
            )

        # Read the values. A row without a time does no harm if it has no value either.
        values, names = _read_values(table, columns, _names(log))
        used = ~(np.isnan(values).all(axis=1) & table[time].isna().to_numpy())
        table, values = table[used], values[used]

        # Number the curves in the order of their labels.
        labels = [label_column(table, name) for name in keys]
        index = pd.MultiIndex.from_arrays(labels) if len(keys) > 1 else pd.Index(labels[0])
        codes, ids = index.factorize(sort=True)
        ids = ids.set_names(list(map(str, keys)))
        members = None
        if groups is not None:
            members = _of_each_curve(label_column(table, groups), groups, codes, ids)
        described = {
            str(name): _of_each_curve(_covariate(table, name), name, codes, ids)
            for name in _names(covariates)
        }

        # Turn the times into numbers.
        raw = compact_dates(time_column(table, time))
        axis = TimeAxis.of(raw, str(time))
        times = axis.numbers(raw, "time")
        if since_first:
            times = times - pd.Series(times).groupby(codes).transform("min").to_numpy()
            axis = replace(axis, name=f"{time}{SINCE_FIRST}", calendar=False)

        # Rows that hold different channels of one visit are no sign of merged trials.
        rows = ~np.isnan(values[:, 0])
        unused = [name for name in table if name not in named]
        if unused:
            _warn_of_merged_trials(table.loc[rows, unused], unused, codes[rows], times[rows])

        arrays = _arrange(codes, times, values, len(ids))
        logged = tuple(new for new, old in zip(names, columns, strict=True) if new != str(old))
        curves = cls(*arrays, ids, names, members, axis, logged=logged)
        return curves.with_covariates(described or None)

    @classmethod
    def from_arrays(
        cls,
        times: Sequence[Any],
        values: Sequence[Any],
        *,
        ids: ArrayLike | None = None,
        channels: Sequence[str] | None = None,
        groups: ArrayLike | None = None,
        covariates: Any = None,
    ) -> Curves:
        """Build curves from ragged arrays, in the order given.

        Parameters
        ----------
        times : list
            For each curve, an array of times, or a list with one such array for each channel.
        values : list
            For each curve, an array of shape (times, channels) or (times,), or a list with one
            array for each channel if the times are given so. NaN or a mask means not observed,
            and the columns of DataFrames are matched by name.
        ids, groups : array of shape (curves,), optional
            Each curve's label, by default counting from 0, and its group, such as a subject.
        channels : list of str, optional
            Names; by default ``channel_0``, ``channel_1``, …
        covariates : DataFrame or dict, optional
            One row per curve, for a formula to use.

        Returns
        -------
        Curves
            One curve for each entry of `times`.

        Examples
        --------
        >>> Curves.from_arrays([[[0, 1], [0.5]]], [[[3.0, 4.0], [7.0]]], channels=["x", "y"]).values
        array([[ 3., nan],
               [nan,  7.],
               [ 4., nan]])
        """
        n = len(times)
        if n != len(values) or not n:
            raise ValueError(
                f"times and values need one entry per curve; found {n} and {len(values)}."
            )

        # Read each curve. One without observations says nothing of channels or kinds of time.
        if all(map(is_frame, values)):
            values, channels = _by_name(list(map(read_table, values)), channels)
        parts = [_read_curve(i, *pair) for i, pair in enumerate(zip(times, values, strict=True))]
        filled = [part for part in parts if len(part[0])] or parts
        widths = {block.shape[1] for _, block in filled}
        names = _channel_names(channels, max(widths))
        if widths != {len(names)} or len(set(names)) < len(names):
            raise ValueError(
                f"Every curve needs one column for each of the distinct channels {list(names)}; "
                f"found {sorted(widths)} column(s). Use NaN for a channel that was not observed."
            )

        # Stack them, with their times as numbers.
        if len({own.dtype.kind for own, _ in filled}) > 1:
            raise ValueError("The curves mix numbers, dates and durations as times. Use one kind.")
        raw = np.concatenate([own for own, _ in filled])
        axis = TimeAxis.of(raw, "time")
        codes = np.repeat(np.arange(n), [len(own) for own, _ in parts])
        stacked = np.concatenate([block for _, block in filled])
        arrays = _arrange(codes, axis.numbers(raw, "times"), stacked, n)
        return cls(*arrays, _curve_ids(ids, n), names, None, axis)._described(groups, covariates)

    @classmethod
    def from_matrix(
        cls,
        values: ArrayLike,
        times: ArrayLike,
        *,
        ids: ArrayLike | None = None,
        channels: Sequence[str] | None = None,
        groups: ArrayLike | None = None,
        covariates: Any = None,
    ) -> Curves:
        """Build curves that were sampled at the same times, in the order given.

        Parameters
        ----------
        values : array of shape (curves, times) or (curves, times, channels)
            NaN or a mask means not observed.
        times : array of shape (times,)
            Numbers, dates or durations.
        ids, groups : array of shape (curves,), optional
            Each curve's label, by default counting from 0, and its group, such as a subject.
        channels : list of str, optional
            Names; by default ``channel_0``, ``channel_1``, …
        covariates : DataFrame or dict, optional
            One row per curve, for a formula to use.

        Returns
        -------
        Curves
            One curve for each row of `values`.

        Examples
        --------
        >>> Curves.from_matrix([[1.0, 2.0, 3.0], [2.0, np.nan, 5.0]], [0, 10, 20])
        <Curves: 2 curves, 5 observations of channel_0, time from 0 to 20>
        """
        block = real_array("values", np.ma.asarray(values)).astype(float, order="C")
        raw = read_times(times, "times")
        if block.ndim not in (2, 3) or block.shape[1] != len(raw) or not block.size:
            raise ValueError(
                f"values must have the shape (curves, {len(raw)}) or (curves, {len(raw)}, "
                f"channels), to match the times; found {block.shape}."
            )
        is_complete = np.isfinite(block).all()
        if not is_complete and np.isinf(block).any():
            raise ValueError("values holds an infinite value. Use NaN for what was not observed.")
        n, stacked = len(block), block.reshape(len(block) * len(raw), -1)
        names = _channel_names(channels, stacked.shape[1])
        if len(set(names)) != stacked.shape[1] or len(names) != stacked.shape[1]:
            raise ValueError(f"channels must be {stacked.shape[1]} distinct names; found {names}.")
        axis = TimeAxis.of(raw, "time")
        shared = axis.numbers(raw, "times")
        arrays: tuple[FloatArray, FloatArray, IntArray]
        arrays = np.tile(shared, n), stacked, np.arange(n + 1) * len(raw)
        if not (is_complete and (np.diff(shared) > 0).all()):
            arrays = _arrange(np.repeat(np.arange(n), len(raw)), *arrays[:2], n)
        row_times, rows, offsets = arrays
        curves = cls(row_times, rows, offsets, _curve_ids(ids, n), names, None, axis)
        return curves._described(groups, covariates)

    def _described(self, groups: ArrayLike | None, covariates: Any) -> Curves:
        """Attach groups and covariates by position, like the curves themselves."""
        labels = None if groups is None else np.asarray(groups)
        if isinstance(covariates, pd.DataFrame):
            covariates = covariates.set_axis([None] * len(covariates))
        return self.with_groups(labels).with_covariates(covariates)

    def with_covariates(self, covariates: Any) -> Curves:
        """Return the same curves with other covariates, one row per curve.

        Parameters
        ----------
        covariates : DataFrame, dict or None
            Rows whose index holds the curves' ids are matched by id, and any others by position.
            Numbers are covariates, and text is a factor. None removes them.

        Returns
        -------
        Curves
            A copy that shares the observations.
        """
        if covariates is None:
            return replace(self, covariates=None)
        is_own = isinstance(covariates, pd.DataFrame | dict)
        table = pd.DataFrame(covariates) if is_own else read_table(covariates)
        if len(table) != len(self):
            raise ValueError(
                f"covariates must have one row for each of {len(self)} curves; found {len(table)}."
            )
        if set(table.index) == set(self.ids):
            table = table.reindex(self.ids)
        return replace(self, covariates=table.reset_index(drop=True))

    def with_groups(self, groups: ArrayLike | None) -> Curves:
        """Return the same curves with other groups, one label per curve.

        Parameters
        ----------
        groups : array of shape (curves,) or None
            A Series whose index holds the curves' ids is matched by id, and anything else by
            position. None removes the groups.

        Returns
        -------
        Curves
            A copy that shares the observations.
        """
        if groups is None:
            return replace(self, groups=None)
        if np.shape(groups) != (len(self),):
            raise ValueError(
                f"groups must have one label for each of {len(self)} curves; "
                f"found the shape {np.shape(groups)}."
            )
        if isinstance(groups, pd.Series) and set(groups.index) == set(self.ids):
            groups = groups.reindex(self.ids).to_numpy()
        return replace(self, groups=label_column(pd.DataFrame({"groups": groups}), "groups"))

    def to_table(self) -> pd.DataFrame:
        """Return the observations as a long table.

        Returns
        -------
        pandas.DataFrame
            One row per curve and time: the curve's labels, its group and covariates if any, time
            and the channels.
        """
        rows = self.sample.curve
        columns = [(self.axis.name, self.axis.display(self.times))]
        columns += zip(self.channels, self.values.T, strict=True)
        if self.covariates is not None:
            columns[:0] = [(name, own.to_numpy()[rows]) for name, own in self.covariates.items()]
        if self.groups is not None:
            taken = self.axis.name == "group" or "group" in self.channels
            name = "group_" if taken else "group"
            columns.insert(0, (name, self.groups[rows]))
        return labelled_table(self.ids[rows], columns)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the observations of the first channel, joined within each curve.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from neurobasis.mfpca.plotting import plot_curves

        return plot_curves(self, ax=ax)

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page.

        Parameters
        ----------
        path : path-like
            The file to write.
        """
        from neurobasis.mfpca._report import curves_report

        curves_report(self).save(path)

    @cached_property
    def sample(self) -> Sample:
        """The bare arrays."""
        return Sample(self.times, self.values, self.offsets)

    @property
    def is_logged(self) -> NDArray[np.bool_]:
        """Whether each channel holds logarithms."""
        return np.isin(self.channels, self.logged)

    @property
    def original_channels(self) -> tuple[str, ...]:
        """The channels' names before logarithms were taken."""
        return tuple(name[3:-1] if name in self.logged else name for name in self.channels)

    @property
    def shape(self) -> tuple[int]:
        """The number of curves, as scikit-learn asks for it."""
        return (len(self),)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, key: Any) -> Curves:
        chosen = np.atleast_1d(np.arange(len(self))[key])
        part = self.sample.take(chosen)
        groups = None if self.groups is None else self.groups[chosen]
        covariates = self.covariates
        if covariates is not None:
            covariates = covariates.iloc[chosen].reset_index(drop=True)
        arrays = (part.times, part.values, part.offsets, self.ids[chosen])
        return Curves(*arrays, self.channels, groups, self.axis, covariates, self.logged)

    def __repr__(self) -> str:
        text = f"{len(self):,} curves, {self.sample.sizes.sum():,} observations"
        text += f" of {', '.join(self.channels)}"
        if len(self.times):
            text += f", {self.axis.label} from {self.axis.span(self.times.min(), self.times.max())}"
        return f"<Curves: {text}>"


def labelled_table(ids: pd.Index, columns: Iterable[tuple[str, Any]]) -> pd.DataFrame:
    """Put columns after the labels. A name that is taken gets a trailing underscore."""
    table = ids.to_frame(index=False)
    for name, values in columns:
        free = name
        while free in table:
            free += "_"
        table[free] = values
    return table


def _names(names: Any) -> list[Any]:
    if names is None:
        return []
    return list(names) if pd.api.types.is_list_like(names) else [names]


def _read_values(
    table: pd.DataFrame, columns: list[Any], log: list[Any]
) -> tuple[FloatArray, tuple[str, ...]]:
    """Return the channels' values and names, with logarithms taken of the columns in `log`."""
    values = numeric_columns(table, columns, allow_missing=True)
    names = list(map(str, columns))
    for name in {find_column(table, name) for name in log}:
        if name not in columns:
            raise ValueError(f"log names {name!r}, which is not among the channels {columns}.")
        channel = columns.index(name)
        wrong = values[:, channel] <= 0
        if wrong.any():
            raise ValueError(
                f"Column {name!r} has no logarithm: {table.index.name or 'row'} "
                f"{table.index[wrong.argmax()]} holds {values[wrong, channel][0]:g}. Leave such "
                "cells empty, or do not take the logarithm."
            )
        values[:, channel] = np.log(values[:, channel])
        names[channel] = f"ln({name})"
    return values, tuple(names)


def _covariate(table: pd.DataFrame, name: Hashable) -> Any:
    """Return a column as numbers if it holds them, and otherwise as labels."""
    column = table[find_column(table, name)]
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    try:
        return numeric_columns(table, [name], allow_missing=True)[:, 0]
    except ValueError:
        labels = label_column(table, name, allow_missing=True)
        return pd.Series(labels).mask(labels == "").to_numpy()


def _of_each_curve(values: Any, name: Hashable, codes: IntArray, ids: pd.Index) -> Any:
    """Return each curve's value of a column, which all its rows must agree on."""
    firsts = np.unique(codes, return_index=True)[1]
    kinds = pd.factorize(values)[0]
    mixed = kinds[firsts][codes] != kinds
    if mixed.any():
        raise ValueError(
            f"Curve {ids[codes[mixed.argmax()]]} has several values of the column {name!r}. If "
            f"these are different curves, add {name!r} to the curve's columns."
        )
    return values[firsts]


def _channel_names(channels: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if channels is None:
        return tuple(f"channel_{a}" for a in range(count))
    return tuple(map(str, _names(channels)))


def _curve_ids(ids: ArrayLike | None, count: int) -> pd.Index:
    index = pd.RangeIndex(count) if ids is None else pd.Index(ids)
    if len(index) != count or not index.is_unique:
        raise ValueError(f"ids must be {count} distinct labels; found {index.nunique()}.")
    return index.rename("curve") if index.names == [None] else index


def _by_name(frames: list[Any], channels: Any) -> tuple[list[Any], Any]:
    """Put the columns of all frames in one order: that of the channels if they name them."""
    found = list(dict.fromkeys(name for frame in frames for name in frame.columns))
    if channels is not None and set(channels) >= set(found):
        found = list(channels)
    if channels is None and all(isinstance(name, str) for name in found):
        channels = found
    return [frame.reindex(columns=found).astype(float) for frame in frames], channels


def _read_curve(i: int, times: Any, values: Any) -> tuple[Any, FloatArray]:
    """Return the times of curve `i`, and its values of shape (times, channels)."""
    if np.iterable(times) and len(times) and np.ndim(next(iter(times))) == 1:  # type: ignore[arg-type]
        return _read_channels(i, list(times), list(values))
    own = read_times(times, f"times[{i}]")
    try:
        block = np.atleast_1d(real_array("values", np.ma.asarray(values)).astype(float))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The values of curve {i} are not an array of numbers ({error}). Use NaN for what was "
            "not observed."
        ) from None
    if block.ndim > 2 or len(block) != len(own):
        raise ValueError(
            f"Curve {i} has {len(own)} times, but values of shape {block.shape}. "
            "Give one row per time."
        )
    if np.isinf(block).any():
        raise ValueError(f"Curve {i} holds an infinite value. Use NaN for what was not observed.")
    return own, block if block.ndim == 2 else block[:, None]


def _read_channels(i: int, times: list[Any], values: list[Any]) -> tuple[Any, FloatArray]:
    """Read a curve whose channels have times of their own, with one row for each observation."""
    if len(times) != len(values):
        raise ValueError(
            f"Curve {i} has times for {len(times)} channels, values for {len(values)}."
        )
    parts = [_read_curve(i, *pair) for pair in zip(times, values, strict=True)]
    channel = np.repeat(np.arange(len(parts)), [len(own) for own, _ in parts])
    block = np.full((len(channel), len(parts)), np.nan)
    block[np.arange(len(channel)), channel] = np.concatenate([each for _, each in parts], axis=None)
    return np.concatenate([own for own, _ in parts if len(own)] or [np.empty(0)]), block


def _arrange(
    codes: IntArray, times: FloatArray, values: FloatArray, n_curves: int
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Drop empty rows, sort, and join the rows that hold different channels of one visit."""
    order = np.lexsort((times, codes))
    order = order[~np.isnan(values[order]).all(axis=1)]
    codes, times, values = codes[order], times[order], values[order]

    # A visit is a run of rows with one curve and time. It is joined unless a channel repeats.
    opens_visit = np.concatenate([[True], (np.diff(codes) != 0) | (np.diff(times) != 0)])
    if not opens_visit.all():
        counts = np.add.reduceat(~np.isnan(values), np.flatnonzero(opens_visit), dtype=np.intp)
        has_repeats = counts.max(axis=1) > 1
        visit = np.cumsum(opens_visit) - 1
        starts = np.flatnonzero(opens_visit | has_repeats[visit])
        codes, times = codes[starts], times[starts]
        values = np.fmax.reduceat(values, starts)  # which skips NaN
    return times, values, np.searchsorted(codes, np.arange(n_curves + 1))


def _warn_of_merged_trials(
    table: pd.DataFrame, candidates: Iterable[Hashable], codes: IntArray, times: FloatArray
) -> None:
    """Point to a column that splits the curves where their times repeat or start again."""
    n_curves = len(np.unique(codes))
    order = np.argsort(codes, kind="stable")
    same_curve, steps = np.diff(codes[order]) == 0, np.diff(times[order])
    if (steps[same_curve] > 0).all() or (steps[same_curve] < 0).all():
        return
    restarts = same_curve & (steps < 0)
    keys = pd.DataFrame({"curve": codes, "time": times})
    n_repeats = int(keys.duplicated().sum())

    found = []
    for name in candidates:
        labels = pd.factorize(table[name].astype(str))[0]
        n_trials = len(keys.assign(label=labels).drop_duplicates(["curve", "label"]))
        if not n_curves < n_trials <= len(times) / _LEAST_ROWS:
            continue
        falls = keys.groupby([codes, labels])["time"].diff() < 0
        n_left = keys.assign(label=labels).duplicated().sum()
        parts_repeats = n_repeats > _LEAST_SHARE * len(times) and n_left < n_repeats / 20
        parts_restarts = restarts.sum() > _LEAST_SHARE * n_curves and not falls.any()
        if parts_repeats or parts_restarts:
            found.append((n_trials, str(name)))
    if found:
        n_trials, name = min(found)
        warnings.warn(
            f"The times of a curve repeat or start again, and the column {name!r} tells those rows "
            f"apart: the {n_curves} curves look like {n_trials}. If so, add {name!r} to the "
            "curve's columns (--curve).",
            stacklevel=3,
        )
