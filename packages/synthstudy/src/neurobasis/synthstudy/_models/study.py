"""The study: a generator, methods and a design."""

from __future__ import annotations

import logging
import math
import numbers
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.threads import single_threaded
from neurobasis.core.typing import PathLike, RandomStateLike

from .._engine.blocks import TRUE, Labelled, as_outputs
from .._engine.calls import Batched, extras_wanted, factors_taken, unstack
from .._engine.collect import check_size
from .._engine.fingerprints import name_of, source_hash
from .._engine.parts import coverage, for_labels, read_blocks
from .._engine.plan import Plan
from .._engine.replicates import MethodRun, Recipe, generators_in
from .._engine.resume import Job, join
from .._engine.store import Store
from .._engine.surroundings import software_of
from .._engine.workers import Workers, execute, missing_work
from .._inputs.design import Cell, as_cells, as_names, cell_key, digest, plain_cell
from .._math.intervals import RULES
from .._math.performance import MEASURES
from .results import Results, assembled

_log = logging.getLogger("neurobasis.synthstudy")
_MOST_REPLICATES = 2**32 - 1


@dataclass(frozen=True)
class Replay:
    """One replicate, as :meth:`Study.replay` returns it.

    Attributes
    ----------
    data : object
        What the generator returned.
    truth : dict
        The true values, by output.
    outputs : dict of dict
        What each method returned.
    """

    data: Any
    truth: dict[str, Any]
    outputs: dict[str, dict[str, Any]]


class Study:
    """A simulation study, planned by the ADEMP scheme of Morris, White and Crowther (2019).

    Parameters
    ----------
    generate : callable
        ``generate(rng, **cell)`` returns a data set, using no randomness but ``rng``. The levels
        of a factor that it does not accept share their data sets.
    methods : dict of callable
        Each maps its own copy of a data set to a dict of numbers, Booleans, text, arrays, Series
        or DataFrames. A parameter named after a factor is given its level. One named ``rng``,
        ``cell`` or ``replicate`` is given the method's own random stream, the cell or the
        replicate's number. See also :func:`batched`.
    design : dict, list of dict or DataFrame, optional
        Levels by factor, which are crossed, or the cells themselves.
    truth : dict or callable, optional
        True values by output, or ``truth(data, **cell)`` returning them.
    shared : list of str, optional
        Factors whose levels share their random numbers.
    moments : list of str, optional
        Array outputs of which only the running mean and variance are held in memory.
    aims : str, optional
        The question, for the report.
    measures : list of str, optional
        The measures that the report leads with.
    comparator : str, optional
        The method that the others are held against. Any other is labelled post hoc.
    interval : {"t", "bootstrap", "bootstrap_from_30"}, default "t"
        The rule for intervals of comparisons.
    stream : {"independent", "legacy"}, default "independent"
        With "legacy", every cell restarts one ``numpy.random.RandomState`` and replicates are its
        consecutive draws. It serves to reproduce older studies.
    version : str, optional
        A store recognises the functions by their source text, and by running a few replicates
        again. With a version, it takes your word instead. A store that was begun without one
        names, when it refuses, the version that it will accept.

    Examples
    --------
    >>> study = Study(lambda rng, size: rng.normal(size=size),
    ...               {"mean": lambda x: {"b": x.mean()}}, design={"size": [20, 50]})
    >>> study.run(n_replicates=100, random_state=0).table.shape
    (200, 8)
    """

    def __init__(
        self,
        generate: Callable[..., Any] | Batched,
        methods: Mapping[str, Callable[..., Any] | Batched],
        design: Any = None,
        *,
        truth: Mapping[str, Any] | Callable[..., Any] | None = None,
        shared: Iterable[str] = (),
        moments: Iterable[str] = (),
        aims: str = "",
        measures: Iterable[str] = (),
        comparator: str | None = None,
        interval: str = "t",
        stream: str = "independent",
        version: str | None = None,
    ) -> None:
        if not isinstance(methods, Mapping) or not all(isinstance(k, str) for k in methods):
            raise TypeError("methods must be a dict from names to functions.")
        if not methods:
            raise ValueError("methods is empty. Give at least one.")
        named = {"generate": generate} | {f"methods[{k!r}]": v for k, v in methods.items()}
        for name, function in named.items():
            if not (callable(function) or isinstance(function, Batched)):
                raise TypeError(f"{name} must be a function; found {type(function).__name__}.")
        if not (truth is None or callable(truth) or hasattr(truth, "items")):
            raise TypeError(f"truth must be a function or a dict such as {{'b': {truth!r:.20}}}.")

        self.generate = generate
        self.methods = dict(methods)
        self.cells = as_cells(design)
        self.truth: Any = as_outputs(truth) if hasattr(truth, "items") else truth
        declared = {check_choice("shared", name, self.cells[0]) for name in as_names(shared)}
        self.shared = tuple(sorted(declared | self._factors_of_methods()))
        self.moments = tuple(as_names(moments))
        self.aims = str(aims)
        self.version = None if version is None else str(version)
        self.measures = tuple(check_choice("measures", m, MEASURES) for m in as_names(measures))
        self.comparator = check_choice("comparator", comparator, [None, *methods])
        self.interval = check_choice("interval", interval, RULES)
        self.stream = check_choice("stream", stream, ["independent", "legacy"])
        if stream == "legacy" and isinstance(generate, Batched):
            raise ValueError("stream='legacy' draws in sequence, so generate cannot be batched.")

    def plan(self, n_replicates: int, random_state: RandomStateLike) -> Plan:
        """Return the plan, whose ``hash`` can be published before the run.

        Parameters
        ----------
        n_replicates : int
            Data sets in each cell.
        random_state : int, Generator, RandomState or None
            The source of the seed.

        Returns
        -------
        Plan
            What the study declares. None of its functions is called.
        """

        def identify(value: object) -> str:
            return source_hash(value) if self.version is None else f"version {self.version}"

        return Plan(
            aims=self.aims,
            seed=self._seed(random_state),
            n_replicates=_count("n_replicates", n_replicates),
            stream=self.stream,
            shared=self.shared,
            cells=tuple(map(dict, self.cells)),
            generator_name=name_of(self.generate),
            generator=identify(self.generate),
            truth=identify(self.truth) if callable(self.truth) else _digest_of(self.truth),
            methods={name: identify(method) for name, method in self.methods.items()},
            measures=self.measures,
            comparator=self.comparator,
            interval=self.interval,
            moments=self.moments,
        )

    def run(
        self,
        n_replicates: int = 1000,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
        store: PathLike | None = None,
        *,
        replicates: range | None = None,
        timeout: float | None = None,
        retry_failed: bool = False,
        rerun_changed: bool = False,
        progress: bool = True,
    ) -> Results:
        """Run every method on `n_replicates` data sets of every cell.

        Parameters
        ----------
        n_replicates : int, default 1000
            Data sets in each cell.
        random_state : int, Generator or RandomState, optional
            None takes the store's seed, or else a fresh one, which the plan records.
        n_jobs : int, optional
            Workers; the results are the same for any number.
        store : path, optional
            A folder for checkpoints. What it already holds is not run again, apart from one
            replicate of each method as a check, or a few hundred if files, libraries or the like
            have changed. An edited method is run anew, and its earlier rows are set aside.
        replicates : range, optional
            The shard to run, such as ``range(0, 500)``. Shards may run side by side in one store,
            or each in its own. :func:`read_store` joins them.
        timeout : float, optional
            Seconds for one call of a method. Methods then run in a process of their own, and a
            call that overruns or kills that process costs only its row.
        retry_failed : bool, default False
            Whether to try the store's failed rows again, on the same data and random numbers.
        rerun_changed : bool, default False
            Whether to treat as edited a method whose source is the same and whose results are not,
            as after refitting a model that it uses. By default the store refuses such a method.
        progress : bool, default True
            Whether a terminal or notebook shows a bar.

        Returns
        -------
        Results
            One row for each cell, replicate and method.

        Raises
        ------
        ValueError
            If the store holds another experiment. The store is then left as it was.
        """
        wanted = _wanted_replicates(n_replicates, replicates)
        with Workers(n_jobs, timeout) as workers:
            if store is None:
                plan = self.plan(n_replicates, random_state)
                return _with_warning(self._run_in_memory(plan, wanted, workers, progress=progress))
            job = self._job(store, n_replicates, random_state, workers, rerun_changed)
            job.is_shard = len(wanted) < n_replicates
            return self._run_in_store(job, wanted, progress=progress, retry_failed=retry_failed)

    def run_until(
        self,
        mcse: float,
        *,
        measure: str = "bias",
        pilot: int = 200,
        max_replicates: int = 100_000,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
        store: PathLike | None = None,
        timeout: float | None = None,
        retry_failed: bool = False,
        rerun_changed: bool = False,
        progress: bool = True,
        **columns: Any,
    ) -> Results:
        """Add replicates until a measure's error is at most `mcse` for every cell and method.

        The rule looks at precision alone, never at significance. A warning is logged if
        `max_replicates` is not enough.

        Parameters
        ----------
        mcse : float
            The Monte-Carlo standard error to reach.
        measure : str, default "bias"
            The measure whose error counts.
        pilot : int, default 200
            Replicates in the first round.
        max_replicates : int, default 100000
            The most replicates in each cell.
        random_state : int, Generator or RandomState, optional
            None takes the store's seed, or else a fresh one, which the plan records.
        n_jobs : int, optional
            Workers; the results are the same for any number.
        store : path, optional
            A folder for checkpoints, as in :meth:`run`.
        timeout : float, optional
            Seconds for one call of a method, as in :meth:`run`.
        retry_failed, rerun_changed : bool, default False
            As in :meth:`run`.
        progress : bool, default True
            Whether a terminal or notebook shows a bar.
        **columns
            Passed to :meth:`Results.performance`.

        Returns
        -------
        Results
            The same number of replicates in every cell.
        """
        mcse = check_number("mcse", mcse, above=0)
        limit = _count("max_replicates", max_replicates)
        count = min(check_integer("pilot", pilot, minimum=2), limit)
        rule = f"until the error of {measure} is at most {mcse:g}, up to {limit} replicates"
        with tempfile.TemporaryDirectory() as scratch, Workers(n_jobs, timeout) as workers:
            folder = scratch if store is None else store
            job = self._job(folder, limit, random_state, workers, rerun_changed)
            if retry_failed and job.store.exists:  # Once, and not in every round.
                count = min(max(count, job.store.record.plan.n_replicates), limit)
            while True:
                job.plan = replace(job.plan, n_replicates=count, stopping=rule)
                results = self._run_in_store(
                    job, range(count), progress=progress, retry_failed=retry_failed
                )
                retry_failed = False
                table = results.performance(**columns)
                check_choice("measure", measure, table["measure"].unique())
                rows = table[table["measure"] == measure]
                worst = float(_cautious_errors(rows).max())
                if math.isnan(worst):
                    raise ValueError(f"measure {measure!r} has no error: {rows['note'].iloc[0]}.")
                if worst <= mcse:
                    return results
                if count == limit:
                    _log.warning("%s has an error of %.3g at max_replicates.", measure, worst)
                    return results

                # An error falls as 1 / sqrt(n). Aim 5% past that, and grow tenfold at most.
                count = min(math.ceil(1.05 * count * (worst / mcse) ** 2), 10 * count, limit)

    def replay(
        self,
        replicate: int,
        cell: Mapping[str, Any] | None = None,
        *,
        random_state: int,
        methods: Iterable[str] | None = None,
    ) -> Replay:
        """Run one replicate alone, letting exceptions through for a debugger.

        Parameters
        ----------
        replicate : int
            The replicate's number.
        cell : dict, optional
            Its cell, if the design has more than one.
        random_state : int
            The run's seed, ``results.plan.seed``.
        methods : list of str, optional
            All by default. With ``[]``, only the data set is drawn.

        Returns
        -------
        Replay
            The data set, its truth and each method's outputs.
        """
        number = check_integer("replicate", replicate, minimum=0, maximum=_MOST_REPLICATES)
        recipe = self._recipe(self._seed(check_integer("random_state", random_state)))
        chosen = self._cell(cell)
        names = self.methods if methods is None else as_names(methods)
        rng = recipe.data_streams(chosen, number)(number)
        with single_threaded():
            if isinstance(self.generate, Batched):
                (data,) = unstack(recipe.generator(chosen)([rng]), 1)
            else:
                data = recipe.generator(chosen)(rng)
            outputs = {}
            for name in names:
                run = MethodRun(recipe, chosen, check_choice("methods", name, self.methods), [])
                outputs[name] = _as_given(run.call(number, data))
            truth = _as_given(recipe.true_values(data, chosen))
        return Replay(data, {name.removeprefix(TRUE): v for name, v in truth.items()}, outputs)

    def _factors_of_methods(self) -> set[str]:
        """Return the factors that the generator does not accept, and refuse one that none does."""
        factors = self.cells[0]
        rest = set(factors) - set(factors_taken(self.generate, factors))
        named = {name for method in self.methods.values() for name in extras_wanted(method, rest)}
        if "cell" not in named and (unused := rest - named):
            raise ValueError(
                f"Neither generate nor a method has a parameter for the factor {min(unused)!r}. "
                "Add one, or take the factor out of design."
            )
        return rest

    def _cell(self, cell: Mapping[str, Any] | None) -> Cell:
        if cell is None and len(self.cells) == 1:
            return self.cells[0]
        key = cell_key(plain_cell(cell or {}))
        for each in self.cells:
            if cell_key(each) == key:
                return each
        raise ValueError(f"cell must be one of the design, such as {self.cells[0]}; found {cell}.")

    def _seed(self, random_state: RandomStateLike) -> int:
        """Return the root seed. The legacy stream takes one of 32 bits."""
        legacy = self.stream == "legacy"
        if isinstance(random_state, numbers.Integral):
            most = 2**32 - 1 if legacy else None
            return check_integer("random_state", random_state, minimum=0, maximum=most)
        return spawn_seeds(random_state, 1)[0] >> (31 if legacy else 0)

    def _recipe(self, seed: int) -> Recipe:
        functions = (self.generate, self.methods, self.truth)
        factors = self.cells[0]
        return Recipe(
            *functions,
            seed,
            self.shared,
            self.stream,
            holds_generators=bool(generators_in(functions)),
            generator_factors=factors_taken(self.generate, factors),
            truth_factors=factors_taken(self.truth, factors) if callable(self.truth) else (),
        )

    def _job(
        self,
        store: PathLike,
        n_replicates: int,
        random_state: RandomStateLike,
        workers: Workers,
        rerun_changed: bool,
    ) -> Job:
        """Declare a run on a store, whose seed it takes if it has none."""
        folder = Store(store)
        has_seed = random_state is not None
        if not has_seed and folder.exists:
            random_state = folder.record.plan.seed
        plan = self.plan(n_replicates, random_state)
        recipe = self._recipe(plan.seed)
        return Job(folder, plan, recipe, workers, self.version, has_seed, rerun_changed)

    def _run_in_memory(
        self, plan: Plan, wanted: range, workers: Workers, *, progress: bool
    ) -> Results:
        check_size(plan, wanted)
        work = missing_work(plan.cells, list(plan.methods), wanted, {})
        recipe = self._recipe(plan.seed)
        done = execute(recipe, work, workers, progress=progress)
        blocks = chain.from_iterable(each for each, _ in done)
        return assembled(plan, wanted, blocks, [software_of(recipe.functions)])

    def _run_in_store(
        self, job: Job, wanted: range, *, progress: bool, retry_failed: bool
    ) -> Results:
        check_size(job.plan, wanted)
        entries = join(job)  # This refuses a store that holds another experiment.
        store = job.store
        plan = replace(store.record.plan, n_replicates=job.plan.n_replicates)
        done = coverage(for_labels(entries), with_failed=not retry_failed)
        if work := missing_work(self.cells, list(self.methods), wanted, done):
            store.write(execute(job.recipe, work, job.workers, progress=progress))
            entries = store.current(store.entries())
        blocks = read_blocks(entries, wanted)
        return _with_warning(assembled(plan, wanted, blocks, store.record.software))


def _with_warning(results: Results) -> Results:
    """Log a warning if any row failed, or a truth belongs to no output."""
    errors = results.table["error"]
    if failed := np.flatnonzero(errors != "").tolist():
        _log.warning(
            "%d of %d rows failed, and the report lists them. The first: %s",
            len(failed),
            len(errors),
            errors.iloc[failed[0]],
        )
    elif strays := [name.removeprefix(TRUE) for name in results.outputs if name.startswith(TRUE)]:
        _log.warning(
            "No method returns %s, for which there is a truth. Name each truth after its output, "
            "as in truth={'b': ...}.",
            ", ".join(strays),
        )
    return results


def _as_given(outputs: dict[str, Any]) -> dict[str, Any]:
    """Turn labelled outputs into Series and DataFrames again."""
    given = dict(outputs)
    for name, value in outputs.items():
        if isinstance(value, Labelled):
            kind = pd.Series if len(value.labels) == 1 else pd.DataFrame
            given[name] = kind(value.values, *value.labels)
    return given


def _digest_of(truth: Mapping[str, Any] | None) -> str:
    """Hash constant truths by value, alike under every version of Python and NumPy."""
    return digest({str(k): np.asarray(v, dtype=float).tolist() for k, v in (truth or {}).items()})


def _cautious_errors(rows: pd.DataFrame) -> pd.Series:
    """A share of 0 or 1 has an error of 0 by luck, so take that at its far Wilson limit."""
    width = rows["upper"] - rows["lower"]
    at_bound = (rows["rule"] == "wilson") & (rows["mcse"] == 0)
    return rows["mcse"].mask(at_bound, (width * (1 - width) / rows["n"]).abs() ** 0.5)


def _wanted_replicates(n_replicates: int, replicates: range | None) -> range:
    """Check the range of a shard. Without one, all replicates are wanted."""
    count = _count("n_replicates", n_replicates)
    if replicates is None:
        return range(count)
    is_run = isinstance(replicates, range) and replicates.step == 1
    if not (is_run and 0 <= replicates.start < replicates.stop <= count):
        raise ValueError(f"replicates must be a range within range({count}); found {replicates!r}.")
    return replicates


def _count(name: str, value: int) -> int:
    return check_integer(name, value, minimum=1, maximum=_MOST_REPLICATES)
