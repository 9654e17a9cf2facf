"""The ``neurobasis synthstudy`` commands. The library is imported only once one of them runs."""

import atexit
import gc
import re
import runpy
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neurobasis.core.cli import Jobs, Scheduler, print_understood, workers
from neurobasis.core.outputs import fit_folder

if TYPE_CHECKING:
    import pandas as pd

    from ._inputs.estimates import Estimates
    from ._models.results import Results
    from ._models.study import Study

app = typer.Typer(
    help="Known-truth simulation studies with an error on every number.",
    add_completion=False,
    rich_markup_mode=None,
)

Out = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Folder for the results.")]


def _column(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=text)


@app.command()
def demo(
    out: Out = Path("synthstudy-demo"),
    replicates: Annotated[int, typer.Option(metavar="N", min=1, help="Data sets per cell.")] = 50,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Of the legacy stream.")] = 30034,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Run the worked study of source recovery, and write its report."""
    from neurobasis.core.tables import write_table

    from .sources import run_source_study

    outputs = ["report.html", "study.zip", "scores.tsv"]
    with fit_folder(out, writes=outputs) as stage, workers(jobs, scheduler) as n_jobs:
        study = run_source_study(replicates, seed, n_jobs)
        study.report(stage / "report.html")
        study.save(stage / "study.zip")
        write_table(study.noise.table, stage / "scores.tsv")
    print(
        f"Penalty 0.625 against 0.60: {study.choice_2021}",
        f"Map error of the converged lasso: {study.lasso_curve}",
        f"Open {out / 'report.html'}; the scores and the saved study are beside it.",
        sep="\n",
    )


@app.command()
def run(
    file: Annotated[Path, typer.Argument(help="A Python file that defines a Study.")],
    replicates: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Data sets per cell. Default: the store's, or 1000."),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(
            "--range",
            metavar="START:STOP",
            help="Run only replicates START to STOP - 1, as one of an array of jobs.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Default: the store's, or a fresh one.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--study", metavar="NAME", help="Which of the file's studies.")
    ] = None,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For checkpoints. Default: FILE-store.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="For the results. Default: FILE-results."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For one call of a method.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try the store's failed rows again.")
    ] = False,
    rerun_changed: Annotated[
        bool, typer.Option("--rerun-changed", help="Run a method anew if its results changed.")
    ] = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Run or resume the study in a file, and write its report."""
    from neurobasis.core.tables import write_table

    from ._engine.store import Store

    if shard and out:
        raise ValueError("A --range writes to the store alone. Give --out to a run without one.")
    wanted = None if shard is None else _range(shard)
    name, study = _study_in(file, name)
    stem = file.stem if name == "study" else f"{file.stem}-{name}"
    folder = Store(store or file.with_name(f"{stem}-store"))
    replicates = replicates or (folder.record.plan.n_replicates if folder.exists else 1000)
    print_understood(
        {
            "Study": f"{name} in {file}",
            "Cells": f"{len(study.cells):,}",
            "Methods": ", ".join(study.methods),
            "Replicates": f"{shard} of {replicates:,}" if shard else f"{replicates:,}",
            "Store": f"{folder.path} ({'resumed' if folder.exists else 'new'})",
        }
    )

    def results() -> "Results":
        with workers(jobs, scheduler) as n_jobs:
            if scheduler:
                _send_modules_of(file.resolve().parent)
            return study.run(
                replicates,
                seed,
                n_jobs,
                folder.path,
                replicates=wanted,
                timeout=timeout,
                retry_failed=retry_failed,
                rerun_changed=rerun_changed,
            )

    if wanted is not None:
        print(results(), "When all ranges are done, run again without --range.", sep="\n")
        return
    out = out or file.with_name(f"{stem}-results")
    outputs = ["report.html", "results.zip", "table.tsv", "performance.tsv"]
    with fit_folder(out, writes=outputs, inputs=[file]) as stage:
        found = results()
        found.report(stage / "report.html")
        found.save(stage / "results.zip")
        write_table(found.table, stage / "table.tsv")
        write_table(found.performance_table(), stage / "performance.tsv")
    print(found, f"Open {out / 'report.html'}; the tables and results are beside it.", sep="\n")


def _range(text: str) -> range:
    if not (match := re.fullmatch(r"(\d+):(\d+)", text.strip())):
        raise ValueError(f"--range must be START:STOP, such as 0:500; found {text!r}.")
    return range(int(match[1]), int(match[2]))


def _study_in(file: Path, name: str | None) -> tuple[str, "Study"]:
    """Execute a file, though not as ``__main__``, and return the name and value of its study."""
    from ._models.study import Study

    sys.path.insert(0, str(file.resolve().parent))  # As `python FILE` does, for its own imports.
    sys.argv = [str(file)]
    atexit.unregister(gc.freeze)  # Files that the script leaves open must be flushed at exit.
    names = runpy.run_path(str(file))
    studies = {key: value for key, value in names.items() if isinstance(value, Study)}
    if not studies:
        raise ValueError(f"{file} defines no study. Write study = Study(...) at its top level.")
    name = name or (next(iter(studies)) if len(studies) == 1 else "study")
    if name not in studies:
        raise ValueError(f"{file} defines {', '.join(studies)}. Choose one with --study.")
    return name, studies[name]


def _send_modules_of(folder: Path) -> None:
    """Send the modules imported from a folder with each task.

    A cluster's workers may lack them, or hold them as they were before an edit.
    """
    import cloudpickle

    for name, module in list(sys.modules.items()):
        source = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        stem = folder.joinpath(*name.split("."))
        if source in (stem.with_suffix(".py"), stem / "__init__.py"):
            cloudpickle.register_pickle_by_value(module)


@app.command()
def status(store: Annotated[Path, typer.Argument(help="The folder of a study's store.")]) -> None:
    """Show how far a store has come. Nothing is run or changed."""
    from ._engine.store import Store, progress

    folder = Store.existing(store)
    plan = folder.record.plan
    entries = folder.current(folder.entries())
    counts, gaps = progress(plan, entries)
    n_rows = len(plan.cells) * plan.n_replicates
    lines = {
        "Plan": f"{plan.hash}, revision {folder.revision}, seed {plan.seed}",
        "Design": f"{len(plan.cells):,} cells x {plan.n_replicates:,} replicates",
        "Changes": "; ".join(plan.post_hoc),
    }
    for method, count in counts.items():
        failures = "".join(f", {n:,} {word}" for word, n in count.items() if word != "ok")
        lines[f"Method {method}"] = f"{count.total():,} of {n_rows:,} rows{failures}"
    listed = ", ".join(f"{gap.start}:{gap.stop}" for gap in gaps[:20])
    lines["Unfinished replicates"] = f"{listed}, ..." if len(gaps) > 20 else listed or "none"
    if entries:
        written = max(file.stat().st_mtime for file in {entry.file for entry in entries})
        lines["Last written"] = f"{datetime.fromtimestamp(written):%Y-%m-%d %H:%M:%S}"
    print_understood(lines)


@app.command()
def summarize(
    table: Annotated[Path, typer.Argument(help="One row per cell, replicate and method.")],
    estimate: Annotated[str, _column("The estimates; or none.")] = "estimate",
    se: Annotated[str | None, _column("Their standard errors.")] = None,
    truth: Annotated[
        str | None,
        typer.Option(metavar="NUMBER|COLUMN", help="The true value. Default: truth, if present."),
    ] = None,
    method: Annotated[
        list[str] | None, _column("The method; repeat for more columns; or none. Default: method.")
    ] = None,
    replicate: Annotated[str, _column("The data set, which pairs rows; or none.")] = "replicate",
    by: Annotated[list[str] | None, _column("A factor of the design; repeat for more.")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="METHOD", help="The base of the precision gain.")
    ] = None,
    lower: Annotated[str | None, _column("Lower confidence limits.")] = None,
    upper: Annotated[str | None, _column("Upper confidence limits.")] = None,
    df: Annotated[
        str | None, typer.Option(metavar="NUMBER|COLUMN", help="Degrees of freedom, for t limits.")
    ] = None,
    p_value: Annotated[str | None, _column("P-values, for the rejection rate.")] = None,
    reject: Annotated[str | None, _column("Decisions, for the rejection rate.")] = None,
    converged: Annotated[str | None, _column("False in rows to count and leave out.")] = None,
    loss: Annotated[list[str] | None, _column("A loss to average; repeat for more.")] = None,
    level: Annotated[float, typer.Option(help="The level of intervals and tests.")] = 0.95,
    null: Annotated[float, typer.Option(help="The value under the null hypothesis.")] = 0.0,
    common_cases: Annotated[
        bool, typer.Option("--common-cases", help="Use only replicates where no method failed.")
    ] = False,
    jackknife: Annotated[
        bool, typer.Option("--jackknife", help="Jackknife errors, even without heavy tails.")
    ] = False,
    out: Out = Path("synthstudy-summary"),
) -> None:
    """Report on a table of estimates, with a Monte-Carlo error for every measure.

    Standard errors, limits, degrees of freedom, p-values, decisions and convergence are found
    under their usual names. Give none for a column that is not to be used.
    """
    from neurobasis.core.tables import write_table

    from ._inputs.design import as_names
    from ._inputs.estimates import Estimates, read_estimates
    from ._report.estimates import add_performance, settings_report
    from ._report.tables import readable

    outputs = ["report.html", "report.md", "report.tex", "performance.tsv"]
    with fit_folder(out, writes=outputs, inputs=[table]) as stage:
        methods = [name for name in method or ["method"] if name.lower() != "none"]
        rows = read_estimates(table, [*methods, replicate], by)
        given = {"estimate": estimate, "se": se, "lower": lower, "upper": upper, "df": df}
        given |= {"p_value": p_value, "reject": reject, "converged": converged}
        given |= {"truth": truth, "replicate": replicate}
        _require_columns(rows, "method", methods)
        columns = _columns(rows, given, [*methods, *(by or ())])
        for option in ("estimate", "replicate"):
            _require_columns(rows, option, as_names(columns[option]))
        columns |= {"method": methods or None, "by": by, "losses": loss}
        data = Estimates(rows, **columns, level=level)
        print_understood(_understood(data, columns))
        options: dict[str, Any] = {
            "reference": reference,
            "null": null,
            "cases": "common" if common_cases else "available",
            "mcse": "jackknife" if jackknife else "auto",
        }
        report = settings_report(data, columns | {"level": level} | options)
        summary = add_performance(report.section("Performance"), data, **options)
        for suffix in ("html", "md", "tex"):
            report.save(stage / f"report.{suffix}")
        write_table(summary, stage / "performance.tsv")
    print(readable(summary).to_string(index=False, max_rows=60))
    print(f"Monte-Carlo standard errors are in brackets. Open {out / 'report.html'}.")


def _require_columns(rows: "pd.DataFrame", option: str, names: list[str]) -> None:
    """Refuse a table that lacks an option's column, which may be only its default."""
    from neurobasis.core.tables import find_column

    try:
        for name in names:
            find_column(rows, name)
    except ValueError as error:
        raise ValueError(f"{error} Name one with --{option}, or give --{option} none.") from error


def _columns(
    rows: "pd.DataFrame", given: dict[str, str | None], labels: list[str]
) -> dict[str, Any]:
    """Complete the options with the columns that have the usual names and are no `labels`."""
    from neurobasis.core.tables import find_column

    from ._inputs.estimates import TESTS, are_flags, companions

    taken = {find_column(rows, name) for name in labels}
    free = {str(name).strip().lower(): name for name in rows if name not in taken}
    found: dict[str, Any] = companions(given["estimate"], free.values(), plain=True)
    for role in ("reject", "converged"):
        if role in found and not are_flags(rows[found[role]].unique()):
            del found[role]
    found["truth"] = "truth" if any(str(name).strip().lower() == "truth" for name in rows) else None

    # What is asked for is not overridden by what is found.
    named = {role: text for role, text in given.items() if text is not None}
    if named.get("df", "none").lower() != "none" or not {"lower", "upper"} <= {*found, *named}:
        found |= {"lower": None, "upper": None}
    if "p_value" in named:
        found["reject"] = None
    columns = dict.fromkeys(given) | found
    columns |= {role: None if text.lower() == "none" else text for role, text in named.items()}
    if "none" in (named.get("lower", "").lower(), named.get("upper", "").lower()):
        columns |= {"lower": None, "upper": None}
    is_test = any(columns[role] for role in TESTS) and not (columns["se"] or columns["truth"])
    if is_test and columns["estimate"] == "estimate" and "estimate" not in free:
        columns["estimate"] = None
    return columns | {role: _number_or_column(columns[role]) for role in ("truth", "df")}


def _understood(data: "Estimates", columns: dict[str, Any]) -> dict[str, str]:
    """Say what the table gave and what is left out; `columns` are arguments of `Estimates`."""
    from neurobasis.core.tables import describe_table, find_column

    from ._inputs.design import as_names

    rows = data.table
    n_cells = sum(1 for _ in data.groups())

    def by_method(sources: list[str]) -> str:
        if len(set(sources)) == 1:
            return sources[0]
        return "; ".join(f"{m}: {each}" for m, each in zip(data.methods, sources, strict=True))

    left_out = []
    if data.n_failures:
        left_out.append(f"rows without an estimate, which count as failures: {data.n_failures:,}")
    if data.n_unconverged:
        left_out.append(f"rows that did not converge: {data.n_unconverged:,}")
    named = [value for value in columns.values() if not isinstance(value, float)]
    used = {find_column(rows, name) for value in named for name in as_names(value)}
    if unused := [str(name) for name in rows if name not in used]:
        left_out.append(f"columns: {', '.join(unused)}")
    return {
        "Table": describe_table(rows),
        "Methods": ", ".join(map(str, data.methods)),
        "Cells": f"{n_cells:,}, by {', '.join(map(str, data.by))}" if data.by else "1",
        "Replicates": f"{len(data.replicates):,}" if data.paired else "not paired",
        "Truth": "not given" if columns["truth"] is None else str(columns["truth"]),
        "Limits": by_method(data.intervals),
        "Tests": by_method(data.tests),
        "Left out": "; ".join(left_out),
    }


def _number_or_column(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
