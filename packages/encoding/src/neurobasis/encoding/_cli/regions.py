"""Tables of regions' time series, which become parcellated images for the commands to read."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neurobasis.core.checks import listing
from neurobasis.core.extras import import_extra
from neurobasis.core.images import ImageSpace, expand_paths, natural_key
from neurobasis.core.tables import label_column, name_key, numeric_columns, read_table

_SUFFIXES = (".tsv", ".csv", ".txt", ".1d", ".xlsx", ".tsv.gz", ".csv.gz")
#: The BIDS entities that can divide a table's rows into runs, by their columns' names.
_ENTITIES = {
    **dict.fromkeys(("subject", "subject id", "sub", "participant", "participant id"), "sub"),
    **{"session": "ses", "ses": "ses", "task": "task", "run": "run"},
}
#: Columns that number the volumes, or give their times.
_COUNTERS = ("volume", "time", "timepoint", "tr", "frame", "sample", "index")


class Recordings(NamedTuple):
    """The images that a command's arguments stand for."""

    images: list[Path]
    #: Any tables that they were made of, and what was understood of those.
    tables: list[Path]
    understood: dict[str, str]


@contextmanager
def as_images(
    paths: Sequence[Path], tr: float | None, *, one_subject: bool
) -> Iterator[Recordings]:
    """Write each run of any tables to a temporary image. Images stay as they are."""
    are_tables = [path.name.lower().endswith(_SUFFIXES) for path in paths]
    if not any(are_tables):
        yield Recordings(list(paths), [], {})
        return
    if not all(are_tables):
        raise ValueError(f"{paths[are_tables.index(True)]} is a table among images. Give one kind.")
    if tr is None:
        raise ValueError(f"{paths[0]} is a table, which holds no repetition time. Give --tr.")

    tables = {file: read_table(file, text=_ENTITIES) for p in paths for file in expand_paths(p)}
    first, *_ = tables
    regions = _regions(tables[first])
    with TemporaryDirectory() as folder:
        images = []
        for file, table in tables.items():
            if odd := sorted(set(regions) ^ set(_regions(table))):
                raise ValueError(f"{file} and {first} differ in the regions {listing(odd)}.")
            # An image has its table's name and folders, by which it is paired with other files.
            place = Path(folder, *file.resolve().parent.parts[1:])
            place.mkdir(parents=True, exist_ok=True)
            for entities, rows in _runs(table, one_subject=one_subject).items():
                stem = re.sub(r"\.\w+(\.gz)?$", "", file.name)
                images.append(place / f"{entities}{stem}.ptseries.nii")
                _image(_in_order_of_time(rows), regions).to_filename(images[-1])

        line = f"{len(regions):,}: {listing(regions, 8)}"
        if others := [name for name in tables[first] if name not in regions]:
            line += f"; rows are told apart by {listing(others)}"
        yield Recordings(images, list(tables), {"Regions": line})


def is_of_table(space: ImageSpace) -> bool:
    """Tell whether the responses are a table's regions, which lie nowhere and so have no maps."""
    parcels = getattr(space, "parcels", None)
    return parcels is not None and not parcels.nvertices and parcels.affine is None


def _regions(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name_key(name) not in (*_ENTITIES, *_COUNTERS)]


def _runs(table: pd.DataFrame, *, one_subject: bool) -> dict[str, pd.DataFrame]:
    """Divide a table into runs, under the beginnings of their names, such as ``sub-01_run-2_``."""
    source = table.attrs["source"]
    names = pd.Series("", index=table.index)
    for column in table:
        if entity := _ENTITIES.get(name_key(column)):
            given = pd.Series(label_column(table, column), index=table.index).astype(str)
            labels = given.str.removeprefix(f"{entity}-").str.replace(r"[\W_]", "", regex=True)
            if labels.nunique() < given.nunique() or (labels == "").any():
                raise ValueError(f"{source} needs labels of letters and digits in {column!r}.")
            if one_subject and entity == "sub" and labels.nunique() > 1:
                raise ValueError(f"{source}: {column!r} has several subjects. Use fit-group.")
            names += f"{entity}-" + labels + "_"
    ordered = sorted(names.unique(), key=lambda name: natural_key(Path(name)))
    return {name: table[names == name] for name in ordered}


def _in_order_of_time(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort a run by any column that counts its volumes, and refuse gaps and duplicates."""
    counter = next((name for name in rows if name_key(name) in _COUNTERS), None)
    if counter is None or len(rows) < 2:
        return rows
    times = numeric_columns(rows, counter).ravel()
    rows = rows.iloc[np.argsort(times)]
    steps = np.diff(np.sort(times))
    uneven = (steps == 0) | ~np.isclose(steps, np.median(steps), rtol=0.25, atol=0)
    if uneven.any():
        raise ValueError(
            f"{rows.attrs['source']}, line {rows.index[uneven.argmax() + 1]}: {counter!r} skips or "
            "repeats a value. Give one row for each volume, and a column 'run' for several runs."
        )
    return rows


def _image(rows: pd.DataFrame, regions: list[str]) -> Any:
    """Return a run as parcels without a place. A region may be missing, but not in part."""
    values = numeric_columns(rows, regions, allow_missing=True)
    numeric_columns(rows, np.compress(~np.isnan(values).all(axis=0), regions))
    cifti2 = import_extra("nibabel.cifti2", "images")
    no_voxels = [np.empty((0, 3), int)] * len(regions)
    parcels = cifti2.ParcelsAxis(regions, no_voxels, [{}] * len(regions))
    volumes = cifti2.ScalarAxis([""] * len(values))  # A SeriesAxis would claim a repetition time.
    return cifti2.Cifti2Image(values.astype(np.float32), (volumes, parcels))
