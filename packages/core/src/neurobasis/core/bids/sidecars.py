"""Sample times from JSON sidecars, for images and for tables of samples such as physiology."""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.tables import read_table
from neurobasis.core.tables.cells import name_key
from neurobasis.core.typing import FloatArray

from .names import Listings, find_bold_sidecars, find_events, name_of, raw_above, sidecar_files

#: Seconds. No fMRI is slower, so a larger repetition time is in milliseconds or was never set.
LONGEST_TR = 60.0


@dataclass(frozen=True)
class Sidecar:
    """The metadata of one file.

    Attributes
    ----------
    fields : dict
        The fields of all its JSON files. A more specific file overrides a more general one.
    sources : dict
        The file that gave each field.
    files : tuple of Path
        The JSON files, from the most general to the most specific.
    """

    fields: dict[str, Any]
    sources: dict[str, Path]
    files: tuple[Path, ...]

    @property
    def start(self) -> float | None:
        """The ``StartTime`` in seconds, or None if no file states it."""
        return _number(self, "StartTime", positive=False) if "StartTime" in self.fields else None


@dataclass(frozen=True)
class Timing:
    """When a run's samples were taken, on the clock of its events.

    Attributes
    ----------
    t_r : float
        Seconds from one sample to the next.
    start : float
        The time of the first sample, in seconds.
    source : str
        Where `t_r` came from, such as ``"task-story_bold.json"``.
    start_source : str or None
        Where `start` came from. None if nothing states it, and it is 0.
    """

    t_r: float
    start: float
    source: str
    start_source: str | None = None

    def times(self, n_samples: int) -> FloatArray:
        """Return the times of the first samples.

        Parameters
        ----------
        n_samples : int
            How many.

        Returns
        -------
        ndarray of shape (n_samples,)
            Seconds.
        """
        return self.start + self.t_r * np.arange(n_samples, dtype=np.float64)


def read_sidecar(path: str | os.PathLike[str]) -> Sidecar:
    """Read the metadata of an image or a table.

    Parameters
    ----------
    path : path
        The image or table, not its JSON file.

    Returns
    -------
    Sidecar
        What the JSON file of the same name says, and those that it inherits from by the rules of
        BIDS. Empty if there is none.
    """
    return merge_sidecars(sidecar_files(Path(path).expanduser(), Listings()))


def merge_sidecars(files: Iterable[Path]) -> Sidecar:
    """Read JSON files, letting each override those before it."""
    files = tuple(dict.fromkeys(files))
    fields: dict[str, Any] = {}
    sources: dict[str, Path] = {}
    for file in files:
        try:
            content = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"The sidecar {file} is not JSON ({error}). Repair it.") from error
        if not isinstance(content, dict):
            raise ValueError(f"The sidecar {file} must hold named fields, in braces. Repair it.")
        fields |= content
        sources |= dict.fromkeys(content, file)
    return Sidecar(fields, sources, files)


def settle_timing(
    sidecar: Sidecar,
    t_r: float | None = None,
    start: float | None = None,
    header: Callable[[], float | None] = lambda: None,
) -> Timing | None:
    """Take the times that were given, or else the sidecar's, or else the image header's."""
    start_source = None
    if start is not None:
        start_source = "the value given"
    elif sidecar.start is not None:
        start = sidecar.start
        start_source = sidecar.sources["StartTime"].name

    if t_r is not None:
        source = "the value given"
    elif sidecar.fields.get("SamplingFrequency", "TR") != "TR":  # "TR": one sample a volume.
        t_r = 1 / _number(sidecar, "SamplingFrequency", positive=True)
        source = sidecar.sources["SamplingFrequency"].name
    elif "RepetitionTime" in sidecar.fields:
        t_r = _repetition_time(sidecar)
        source = sidecar.sources["RepetitionTime"].name
    elif "VolumeTiming" in sidecar.fields:
        raise ValueError(
            f"{sidecar.sources['VolumeTiming']} has VolumeTiming in place of RepetitionTime. "
            "Only evenly spaced volumes can be read; if these are, give their repetition time."
        )
    else:
        t_r = header()
        source = "the image header"
    if t_r is None:
        return None
    return Timing(t_r, start or 0.0, source, start_source)


def check_times(t_r: float | None, start: float | None) -> None:
    """Refuse a given repetition time or start that cannot be one."""
    if t_r is not None and not 0 < t_r < math.inf:
        raise ValueError(f"The time between samples is {t_r}. Give a positive number of seconds.")
    if start is not None and not math.isfinite(start):
        raise ValueError(f"The time of the first sample is {start}. Give a number of seconds.")


def _repetition_time(sidecar: Sidecar) -> float:
    t_r = _number(sidecar, "RepetitionTime", positive=True)
    if t_r > LONGEST_TR:
        raise ValueError(
            f"{sidecar.sources['RepetitionTime']} has a RepetitionTime of {t_r:g}, which looks "
            "like milliseconds. Write it in seconds."
        )
    return t_r


def _number(sidecar: Sidecar, field: str, *, positive: bool) -> float:
    value = sidecar.fields[field]
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or (positive and number <= 0):
        kind = "a positive number" if positive else "a number"
        raise ValueError(f"{sidecar.sources[field]} has {field} {value!r}. Make it {kind}.")
    return number


@dataclass(frozen=True, eq=False)
class Series:
    """A table with one row for each sample.

    Attributes
    ----------
    path : Path
        The table's file.
    table : DataFrame of shape (n_samples, n_columns)
    sidecar : Sidecar
    timing : Timing or None
        None if the time between samples is not known.
    """

    path: Path
    table: pd.DataFrame
    sidecar: Sidecar
    timing: Timing | None

    @property
    def times(self) -> FloatArray | None:
        """Seconds of each sample on the clock of the events, or None if they are not known."""
        if self.timing is None:
            return None
        return self.timing.times(len(self.table))

    @property
    def files(self) -> list[Path]:
        """The table's file and its sidecars."""
        return [self.path, *self.sidecar.files]

    @property
    def events_file(self) -> Path | None:
        """The events of the same run, if the study has them."""
        return find_events(name_of(self.path), raw_above(self.path.parent), Listings())


def read_series(
    path: str | os.PathLike[str],
    *,
    text: Iterable[str] = (),
    t_r: float | None = None,
    start: float | None = None,
) -> Series:
    """Read a table of samples, and their times from its sidecar.

    A BIDS ``_timeseries.tsv`` takes the ``RepetitionTime`` and ``StartTime`` that it lacks from
    its run's ``_bold.json``.

    Parameters
    ----------
    path : path
        A BIDS physiology file, whose sidecar names its ``Columns``, or any other table.
    text : iterable of str
        Columns to keep exactly as spelled.
    t_r : float, optional
        Seconds between samples, in place of ``SamplingFrequency`` or ``RepetitionTime``.
    start : float, optional
        The time of the first sample, in place of ``StartTime``.

    Returns
    -------
    Series
        The table, with its ``times`` if they are known.
    """
    check_times(t_r, start)
    path = Path(path).expanduser()
    sidecar = read_sidecar(path)
    names = _column_names(path, sidecar)
    table = read_table(path, text=text, bids=bool(sidecar.files), names=names)
    sidecar = _with_times_of_run(path, sidecar, table, t_r)
    return Series(path, table, sidecar, settle_timing(sidecar, t_r, start))


def _with_times_of_run(
    path: Path, sidecar: Sidecar, table: pd.DataFrame, t_r: float | None
) -> Sidecar:
    """Fill in the times of a region series from its run, unless its rows are spaced otherwise."""
    name = name_of(path)
    if name.suffix != "timeseries" or "sub" not in name.entities:
        return sidecar
    bold_files = find_bold_sidecars(name, raw_above(path.parent), Listings())
    bold = merge_sidecars(bold_files)
    if "RepetitionTime" not in bold.fields:
        return sidecar

    # Rows at another rate than the volumes are another recording, with its own start.
    own = settle_timing(sidecar, t_r)
    interval = own.t_r if own else _stamped_interval(table)
    of_run = settle_timing(bold)
    if interval and of_run and not math.isclose(interval, of_run.t_r, rel_tol=1e-3):
        return sidecar
    borrowed = [field for field in ("RepetitionTime", "StartTime") if field in bold.fields]
    if interval and not own:  # Its time stamps say the rest.
        borrowed.remove("RepetitionTime")
    return Sidecar(
        {field: bold.fields[field] for field in borrowed} | sidecar.fields,
        {field: bold.sources[field] for field in borrowed} | sidecar.sources,
        (*bold.files, *sidecar.files),
    )


def _stamped_interval(table: pd.DataFrame) -> float | None:
    """Return the usual step of a column ``time``: None without one, and NaN if it is no number."""
    for column in table.columns:
        if name_key(column) == "time":
            return float(pd.to_numeric(table[column], errors="coerce").diff().median())
    return None


def _column_names(path: Path, sidecar: Sidecar) -> list[str] | None:
    """Return the names of a table that has no header, as BIDS's compressed ones have none."""
    name = name_of(path)
    headerless = name.extension == ".tsv.gz" or name.suffix in ("physio", "stim")
    if not headerless or "Columns" not in sidecar.fields:
        return None
    names = sidecar.fields["Columns"]
    if not isinstance(names, list):
        raise ValueError(f"{sidecar.sources['Columns']} has Columns {names!r}. Make it a list.")
    return [str(name) for name in names]
