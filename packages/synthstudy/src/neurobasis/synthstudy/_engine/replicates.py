"""Running one task: draw consecutive replicates of a cell, and apply the methods to them."""

import copy
import faulthandler
import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import numpy as np

from neurobasis.core.threads import single_threaded

from .._inputs.design import RESERVED, Cell, cell_key, digest
from .blocks import TRUE, Block, Labelled, Note, as_outputs
from .calls import (
    Batched,
    extras_wanted,
    private_copy,
    recorded_warnings,
    stack,
    unstack,
)
from .fingerprints import differing, reachable, sketch
from .tuning import TUNING

_MOST_CHARACTERS = 2000
_REMEDY = (
    "Workers and resumed runs would repeat its numbers. Draw from the argument rng alone (a method "
    "gets one by naming it). Give a library a seed from it: random_state=int(rng.choice(2**31))."
)


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to reproduce any replicate."""

    generate: Any
    methods: Mapping[str, Any]
    truth: Any
    seed: int
    shared: tuple[str, ...]
    stream: str
    #: Whether the functions can reach a random generator of their own.
    holds_generators: bool
    #: The factors that the generator and the truth accept. Others are for the methods.
    generator_factors: tuple[str, ...]
    truth_factors: tuple[str, ...]

    def generator(self, cell: Cell) -> Callable[[Any], Any]:
        """Return the generating function of one cell."""
        function = self.generate.func if isinstance(self.generate, Batched) else self.generate
        return partial(function, **{name: cell[name] for name in self.generator_factors})

    @property
    def functions(self) -> tuple[Any, ...]:
        """All of the user's code."""
        return self.generate, self.methods, self.truth

    @property
    def batch_size(self) -> int:
        """How many replicates are drawn together: the smallest size of any batched function."""
        functions = (self.generate, *self.methods.values())
        return min((f.size for f in functions if isinstance(f, Batched)), default=1)

    def streams(self, cell: Cell, role: str) -> Callable[[int], np.random.Generator]:
        """Return the function from a replicate's number to its generator."""
        # The entropy is a hash of the seed, the unshared factors and the role, and then one word
        # for the replicate. So no stream depends on the rest of the design, or on other methods.
        unshared = {name: level for name, level in cell.items() if name not in self.shared}
        hashed = bytes.fromhex(digest([self.seed, cell_key(unshared), role]))
        entropy = np.frombuffer(hashed + bytes(4), "<u4").astype(np.uint32)

        def stream(replicate: int) -> np.random.Generator:
            key = entropy.copy()
            key[-1] = replicate
            return np.random.Generator(np.random.PCG64(np.random.SeedSequence(key)))

        return stream

    def data_streams(self, cell: Cell, start: int) -> Callable[[int], Any]:
        """Return the streams of the data, to be asked for in order from `start` on."""
        if self.stream == "independent":
            return self.streams(cell, "data")

        # The legacy stream is one sequence, so the replicates before `start` are drawn again.
        state = np.random.RandomState(self.seed)
        with recorded_warnings() as log:
            for _ in range(start):
                _attempt(self.generator(cell), log, state)
        return lambda _: state

    def true_values(self, data: Any, cell: Cell) -> dict[str, Any]:
        """Return the estimands of one data set, under the names of their columns."""
        if self.truth is None:
            return {}
        given = self.truth
        if callable(given):
            levels = {name: cell[name] for name in self.truth_factors}
            given = as_outputs(given(private_copy(data), **levels))
        return {f"{TRUE}{name}": value for name, value in given.items()}


class Task(NamedTuple):
    """Consecutive replicates of one cell, for the methods that lack them."""

    cell: Cell
    methods: tuple[str, ...]
    start: int
    stop: int


class _Outcome(NamedTuple):
    """What a call returned or raised, and its warnings."""

    value: Any
    error: str
    warnings: tuple[str, ...]


class Watch:
    """Under a timeout: the calls that were lost, and a shared page with the call in progress.

    The page holds when the call began (0 between calls), its method and its range of replicates.
    """

    def __init__(self, file: Path, methods: tuple[str, ...], timeout: float) -> None:
        self.file = file
        self.timeout = timeout
        self.last_lost = 0
        self._methods = methods
        self._lost: dict[tuple[str, range], tuple[Note, float]] = {}

    def open(self) -> None:
        self._page = np.asarray(np.memmap(self.file, float, "r+"))

    def lose(self, call: Any, note: Note, seconds: float) -> None:
        method, start, stop = map(int, call[1:])
        self._lost[self._methods[method], range(start, stop)] = note, seconds
        self.last_lost = start

    def lost(self, method: str, numbers: range) -> tuple[Note, float] | None:
        return self._lost.get((method, numbers))

    def begin(self, method: str, numbers: range) -> None:
        # If the caller is killed while compiled code holds the interpreter, only this ends it.
        faulthandler.dump_traceback_later(self.timeout + TUNING.idle_seconds, exit=True, file=2)
        self._page[1:] = self._methods.index(method), numbers.start, numbers.stop
        self._page[0] = monotonic()

    def end(self) -> None:
        self._page[0] = 0
        faulthandler.cancel_dump_traceback_later()


def run_task(recipe: Recipe, task: Task, watch: Watch | None = None) -> tuple[list[Block], float]:
    """Return one block for each method, and the seconds that all took."""
    guard = own_generators_refused(recipe.functions) if recipe.holds_generators else nullcontext()
    # One BLAS thread, so that rounding does not depend on the number of workers.
    with guard, single_threaded(), recorded_warnings() as log:
        began = perf_counter()
        runs = [MethodRun(recipe, task.cell, name, log, watch) for name in task.methods]
        singles = [run for run in runs if not isinstance(run.function, Batched)]
        batches = [run for run in runs if isinstance(run.function, Batched)]
        for numbers, draws in _draws(recipe, task, log):
            for run in singles:
                for number, draw in zip(numbers, draws, strict=True):
                    run.add_row(number, draw)
            for run in batches:
                run.add_batch(numbers, draws)
        return [run.block(task.start) for run in runs], perf_counter() - began


def draw_alone(recipe: Recipe, cell: Cell, number: int) -> dict[str, Any]:
    """Return one replicate's ``data`` and true values, or nothing if the generator fails."""
    with single_threaded(), recorded_warnings() as log:
        ((_, (draw,)),) = _draws(recipe, Task(cell, (), number, number + 1), log)
    if draw.error:
        return {}
    data, truth = draw.value
    labels = {name: str(each.labels) for name, each in truth.items() if isinstance(each, Labelled)}
    return {"data": data, **truth, "labels": labels}


def _draws(recipe: Recipe, task: Task, log: list[str]) -> Iterator[tuple[range, list[_Outcome]]]:
    """Yield batches of data sets, each with its true values. Batches start at fixed replicates."""
    cell = task.cell
    size = recipe.batch_size
    generate = recipe.generator(cell)
    is_batched = isinstance(recipe.generate, Batched)
    stream = recipe.data_streams(cell, task.start)
    fixed_truth = None if callable(recipe.truth) else recipe.true_values(None, cell)

    def generated(rngs: list[Any]) -> list[Any]:
        if is_batched:
            return unstack(generate(rngs), len(rngs))
        return [generate(rngs[0])]

    def draw(numbers: Sequence[int]) -> list[Any]:
        rngs = list(map(stream, numbers))
        # Each cell's first replicate is watched for draws from a global generator.
        data_sets = drawn_from(rngs, generated) if numbers[0] == 0 else generated(rngs)
        if size > 1:  # The generator may fill one buffer again and again.
            data_sets = private_copy(data_sets)
        if fixed_truth is None:
            return [(data, recipe.true_values(data, cell)) for data in data_sets]
        return [(data, fixed_truth) for data in data_sets]

    def draw_one(number: int) -> Any:
        return draw((number,))[0]

    for edge in range(task.start - task.start % size, task.stop, size):
        numbers = range(max(edge, task.start), min(edge + size, task.stop))
        if is_batched:
            whole = _attempt(draw, log, numbers)
            if not (whole.error or whole.warnings):
                yield numbers, [_Outcome(value, "", ()) for value in whole.value]
                continue
        # One at a time, so that a failure or a warning marks only its own replicate.
        yield numbers, [_attempt(draw_one, log, number) for number in numbers]


class MethodRun:
    """Collects one method's rows."""

    def __init__(
        self, recipe: Recipe, cell: Cell, name: str, log: list[str], watch: Watch | None = None
    ) -> None:
        self.function = recipe.methods[name]
        self._name = name
        self._cell = cell
        self._log = log
        self._wanted = extras_wanted(self.function, cell)
        self._watch = watch
        self._stream = recipe.streams(cell, f"method {name}")
        self._rows: list[dict[str, Any]] = []
        self._seconds: list[float] = []
        self._notes: dict[int, Note] = {}

    def call(self, number: int, data: Any) -> dict[str, Any]:
        """Apply the method to one data set, and let its exceptions through."""
        if isinstance(self.function, Batched):
            return self._call_batch([number], [data])[0]
        if not self._wanted:
            return as_outputs(self.function(private_copy(data)))
        rng = self._stream(number) if "rng" in self._wanted else None
        return as_outputs(self.function(private_copy(data), **self._extras(rng, number)))

    def add_row(self, number: int, draw: _Outcome) -> None:
        """Apply the method to one data set, and record a failure as the row's status."""
        if draw.error:
            self._notes[number] = Note("no_data", draw.error, _joined(draw.warnings))
            self._rows.append({})
            self._seconds.append(0.0)
            return
        data, truth = draw.value
        if self._watch:
            if lost := self._watch.lost(self._name, range(number, number + 1)):
                self._notes[number], seconds = lost
                self._seconds.append(seconds)
                self._rows.append(truth)
                return
            self._watch.begin(self._name, range(number, number + 1))
        began = perf_counter()
        row, error, warned = _attempt(self.call, self._log, number, data)
        self._seconds.append(perf_counter() - began)
        if self._watch:
            self._watch.end()
        for name in () if error else truth:
            if type(text := row.get(name.removeprefix(TRUE))) is str:
                error = f"TypeError: an output with a truth must be a number; found {text!r:.40}"
        if error or warned or draw.warnings:
            status = "failed" if error else "ok"
            self._notes[number] = Note(status, error, _joined(draw.warnings + warned))
        self._rows.append(truth if error else row | truth)

    def add_batch(self, numbers: range, draws: list[_Outcome]) -> None:
        """Apply a batched method to all data sets at once or, if that is not clean, to each."""
        was_lost = self._watch and self._watch.lost(self._name, numbers)
        if not (was_lost or any(draw.error or draw.warnings for draw in draws)):
            if self._watch:
                self._watch.begin(self._name, numbers)
            began = perf_counter()
            whole = _attempt(self._call_batch, self._log, numbers, [d.value[0] for d in draws])
            if self._watch:
                self._watch.end()
            if not (whole.error or whole.warnings):
                self._seconds += repeat((perf_counter() - began) / len(draws), len(draws))
                self._rows += [row | d.value[1] for row, d in zip(whole.value, draws, strict=True)]
                return
        for number, draw in zip(numbers, draws, strict=True):
            self.add_row(number, draw)

    def block(self, start: int) -> Block:
        """Return the rows so far, of which the first is replicate `start`."""
        seconds = np.array(self._seconds)
        block = Block(cell_key(self._cell), self._name, start, seconds, notes=self._notes)
        block.fill(self._rows)
        for name in (*block.columns, *block.texts):
            if not isinstance(name, str) or name in RESERVED or name in self._cell:
                raise ValueError(
                    f"The method {self._name!r} returns an output named {name!r}. Outputs need "
                    f"names, as text, other than those of the factors and {', '.join(RESERVED)}."
                )
        return block

    def _call_batch(self, numbers: Sequence[int], sets: list[Any]) -> list[dict[str, Any]]:
        rngs = list(map(self._stream, numbers)) if "rng" in self._wanted else None
        answer = self.function.func(stack(sets), **self._extras(rngs, np.array(numbers)))
        return unstack(as_outputs(answer, batch=True), len(sets))

    def _extras(self, rng: Any, replicate: Any) -> dict[str, Any]:
        offered = self._cell | {"rng": rng, "cell": dict(self._cell), "replicate": replicate}
        return {name: offered[name] for name in self._wanted}


def _attempt(function: Callable[..., Any], log: list[str], *arguments: Any) -> _Outcome:
    """Call a function, and take its exception and its warnings in `log` as the outcome."""
    try:
        value, error = function(*arguments), ""
    except (MemoryError, StrayDrawsError):  # These must not be stored as facts about a method.
        raise
    except Exception as failure:
        value, error = None, f"{type(failure).__name__}: {failure}"[:_MOST_CHARACTERS]
    warned = tuple(log)
    log.clear()
    return _Outcome(value, error, warned)


def _joined(warned: tuple[str, ...]) -> str:
    return "; ".join(dict.fromkeys(warned))[:_MOST_CHARACTERS]


class StrayDrawsError(ValueError):
    """Stops the run, where any other exception marks one row."""


def generators_in(functions: object) -> list[Any]:
    """Find the random generators that functions can reach without being given them."""
    return [
        item
        for item in reachable(functions, library_objects=True)
        if isinstance(item, np.random.Generator | np.random.RandomState | random.Random)
        and not isinstance(item, random.SystemRandom)
    ]


@contextmanager
def own_generators_refused(functions: object) -> Iterator[None]:
    """Raise if the block draws from a generator that the functions hold."""
    # Libraries draw seeds from NumPy's global generator that they never use.
    held = [each for each in generators_in(functions) if not _is_global(each)]
    before = pickle.dumps(held)
    yield
    if pickle.dumps(held) != before:
        raise StrayDrawsError(f"A function draws from a random generator of its own. {_REMEDY}")


def drawn_from(rngs: list[Any], generate: Callable[[list[Any]], Any]) -> Any:
    """Return ``generate(rngs)``, and raise if it depends on a global generator."""
    before = _global_state()
    unused = copy.deepcopy(rngs)
    data = generate(rngs)
    if _global_state() == before:
        return data

    # The global generator moved, which matters only if the same streams now give other data.
    if differing(sketch({"data": data}), sketch({"data": generate(unused)})):
        raise StrayDrawsError(f"generate draws from the global random generator. {_REMEDY}")
    return data


def _global_bit_generator() -> Any:
    # The function is public, but NumPy's type stubs do not export it.
    return np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]


def _is_global(generator: object) -> bool:
    if not isinstance(generator, np.random.RandomState):
        return False
    return np.random.default_rng(generator).bit_generator is _global_bit_generator()


def _global_state() -> object:
    return pickle.dumps(_global_bit_generator().state), random.getstate()
