"""What methods return: one replicate's outputs, checked, and blocks of consecutive replicates.

An output is a number, a Boolean, text or an array, with the labels that pandas gave it.
"""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from neurobasis.core.typing import FloatArray

#: The labels along each axis of an array.
Labels: TypeAlias = list[list[Any]]

BOOLEANS = frozenset({bool, np.bool_})
SCALARS = BOOLEANS | {float, int, str, np.float64, np.float32, np.int64}
#: Outputs that hold an estimand's true value have this prefix.
TRUE = "true_"
#: The statuses of rows whose call never returned.
LOST = ("timeout", "crashed")


@dataclass(frozen=True)
class Labelled:
    """A Series, a DataFrame or a dict of numbers."""

    values: Any
    labels: Labels

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.values, dtype=dtype)


def as_outputs(answer: Any, *, batch: bool = False) -> dict[str, Any]:
    """Check and copy what a method returned, for one replicate or a batch."""
    if type(answer) is not dict:
        answer = _named(answer, batch=batch)
    outputs = {k: v if type(v) in SCALARS else _checked(k, v, batch) for k, v in answer.items()}
    if "status" in outputs:  # The table has a status of its own.
        outputs["fit_status"] = outputs.pop("status")
    return outputs


def union(labelings: Iterable[Labels]) -> Labels:
    """List each axis's labels in the order in which they first occur."""
    axes = zip(*labelings, strict=True)
    return [list(dict.fromkeys(label for each in axis for label in each)) for axis in axes]


def reindexed(values: FloatArray, labels: Labels, wanted: Labels) -> FloatArray:
    """Arrange the last axes of an array by other labels, with NaN for those that it lacks."""
    for axis, (own, other) in enumerate(zip(labels, wanted, strict=True), start=-len(labels)):
        if own != other:
            places = {label: place for place, label in enumerate(own)}
            gap = np.full_like(values, np.nan, shape=np.sum(values, axis, keepdims=True).shape)
            padded = np.concatenate([values, gap], axis)
            values = padded.take([places.get(label, -1) for label in other], axis)
    return values


def _named(answer: Any, *, batch: bool) -> Any:
    """Find the outputs in what is no plain dict. A bare value is named ``estimate``."""
    if answer is None:
        raise TypeError("it returned None, and a dict of numbers or arrays is needed")
    if hasattr(answer, "_asdict"):  # SciPy's results also list their private attributes.
        return {name: each for name, each in answer._asdict().items() if not name.startswith("_")}
    if hasattr(type(answer), "columns") and not hasattr(answer, "items"):  # As from polars.
        from neurobasis.core.tables import read_table

        answer = read_table(answer)
    if not hasattr(answer, "items"):
        return {"estimate": answer}
    if isinstance(answer, Mapping):
        return answer
    if not all(isinstance(name, str) for name, _ in answer.items()):
        return {"estimate": answer}

    # A table's columns are the outputs. In a tidy one, a column of text names the rows.
    if hasattr(answer, "columns") and not batch:
        texts = [name for name in answer if answer[name].map(type).eq(str).all()]
        if texts and len(answer) == 1:
            return answer.iloc[0]
        if texts:
            return answer.set_index(texts[0])
    return answer


def _checked(name: str, value: Any, batch: bool) -> Any:
    """Return one output as text, an array of floats or Booleans, or such an array with labels."""
    if isinstance(value, str):
        return str(value)
    axes = [value] if isinstance(value, Mapping) else getattr(value, "axes", [])
    if isinstance(value, Mapping):
        value = list(value.values())
    array = np.asarray(np.nan if value is None else value)
    if batch and array.ndim == 1 and all(isinstance(each, str) for each in array[:1]):
        return list(map(str, array))
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"the output {name!r} must be one text, or hold real numbers; found {value!r:.40}"
        )
    if np.ma.isMA(value):
        return np.ma.filled(value.astype(float), np.nan)
    array = array.astype(bool if array.dtype.kind == "b" else float)

    # Labels are stored as JSON. Those that repeat identify nothing, and are passed over.
    labels = [[int(x) if isinstance(x, numbers.Integral) else str(x) for x in a] for a in axes]
    if labels and len(labels) == array.ndim and all(len(set(a)) == len(a) for a in labels):
        return Labelled(array, labels)
    return array


class Note(NamedTuple):
    """What is kept about a row that failed or warned."""

    status: str
    error: str
    warnings: str


@dataclass
class Block:
    """Rows ``start`` to ``stop - 1``. Notes are keyed by replicate; failed rows hold NaN."""

    cell: str
    method: str
    start: int
    seconds: FloatArray
    columns: dict[str, FloatArray] = field(default_factory=dict)
    notes: dict[int, Note] = field(default_factory=dict)
    #: The outputs that are text, by row.
    texts: dict[str, list[str]] = field(default_factory=dict)
    #: The labels of the columns that have them, and the names of those that were Boolean.
    labels: dict[str, Labels] = field(default_factory=dict)
    booleans: list[str] = field(default_factory=list)

    @property
    def stop(self) -> int:
        """The first replicate after the block."""
        return self.start + len(self.seconds)

    @property
    def nbytes(self) -> int:
        """The size of the outputs."""
        return sum(values.nbytes for values in self.columns.values())

    def within(self, start: int, stop: int) -> "Block":
        """Keep the replicates in a range that overlaps this block."""
        start, stop = max(start, self.start), min(stop, self.stop)
        rows = slice(start - self.start, stop - self.start)
        columns = {name: values[rows] for name, values in self.columns.items()}
        notes = {number: note for number, note in self.notes.items() if start <= number < stop}
        texts = {name: values[rows] for name, values in self.texts.items()}
        seconds = self.seconds[rows]
        return replace(
            self, start=start, seconds=seconds, columns=columns, notes=notes, texts=texts
        )

    def fill(self, rows: list[dict[str, Any]]) -> None:
        """Turn outputs by replicate into columns by name, with NaN where one is absent."""
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row.get(name, np.nan) for row in rows]
            kinds = set(map(type, values))
            if str in kinds:
                self.texts[name] = [each if type(each) is str else "" for each in values]
                values = [np.nan if type(each) is str else each for each in values]
                if all(np.ndim(each) == 0 and each != each for each in values):
                    continue
            if not kinds <= SCALARS:
                kinds = {np.asarray(each).dtype.type for each in values}
                values = self._aligned(name, values)
            if kinds & BOOLEANS:
                self.booleans.append(name)
            try:
                self.columns[name] = np.array(values, dtype=float)
            except ValueError:  # Arrays, beside the scalar NaN of rows that lack them.
                pieces = [np.asarray(value, dtype=float)[None] for value in values]
                self.columns[name] = _joined(pieces, name, self.method)

    def _aligned(self, name: str, values: list[Any]) -> list[Any]:
        """Give the labelled values of one output the same labels, in the same order."""
        labelings = [each.labels for each in values if type(each) is Labelled]
        if len(set(map(len, labelings))) != 1:
            return values
        labels = self.labels[name] = union(labelings)
        return [
            reindexed(np.asarray(each, float), each.labels, labels)
            if type(each) is Labelled
            else each
            for each in values
        ]


def _joined(pieces: list[FloatArray], name: str, method: str) -> FloatArray:
    """Join runs of one output. A run of scalar NaN takes the shape of the others."""
    shapes = {piece.shape[1:] for piece in pieces if not is_absent(piece)} or {()}
    if len(shapes) > 1:
        raise shape_error(name, method, *sorted(shapes)[:2])
    (shape,) = shapes
    return np.concatenate(
        [p if p.shape[1:] == shape else np.full((len(p), *shape), np.nan) for p in pieces]
    )


def is_absent(piece: FloatArray) -> bool:
    """Tell whether a run of values says nothing about the shape of its output."""
    return piece.ndim == 1 and bool(np.isnan(piece).all())


def shape_error(name: str, method: str, *shapes: tuple[int, ...]) -> ValueError:
    """Describe an output whose shape varies."""
    return ValueError(
        f"The output {name!r} of the method {method!r} has the shapes {shapes[0]} and {shapes[1]} "
        "within one cell. Return one shape, padded with NaN if need be."
    )
