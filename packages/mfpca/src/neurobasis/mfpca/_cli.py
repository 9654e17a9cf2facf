"""The ``neurobasis mfpca`` commands. The library is imported only once one of them runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from neurobasis.core.cli import Jobs, Scheduler, print_understood, workers

if TYPE_CHECKING:
    import pandas as pd

    from neurobasis.core.typing import FloatArray
    from neurobasis.mfpca import Curves

_OUTPUTS = (
    *("scores.tsv", "components.tsv", "variance.tsv", "selection.tsv"),
    *("outliers.tsv", "effects.tsv", "tests.tsv", "group_scores.tsv"),
    *("model.zip", "report.html"),
)
_MOST_NAMES = 10  # of unused columns, that are printed

app = typer.Typer(
    help="Functional principal components of sparse multivariate curves.",
    add_completion=False,
    rich_markup_mode=None,
)


@app.command()
def fit(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="One row per visit or sample: text or Excel.")
    ],
    curve: Annotated[str, typer.Option(metavar="ID[,ID]", help="Columns that identify a curve.")],
    time: Annotated[str, typer.Option(metavar="T", help="Column of numbers, dates or durations.")],
    channels: Annotated[str, typer.Option(metavar="A,B", help="Columns of measurements.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Folder for results.")],
    groups: Annotated[
        str | None,
        typer.Option(metavar="G", help="Column of subjects, or of other groups of curves."),
    ] = None,
    formula: Annotated[
        str | None,
        typer.Option(metavar="TERMS", help="Effects to test, as in 'arm + age + C(site)'."),
    ] = None,
    levels: Annotated[
        int, typer.Option(metavar="1|2", min=1, max=2, help="2 gives the groups components too.")
    ] = 1,
    log: Annotated[
        list[str] | None, typer.Option(metavar="A[,B]", help="Channels to take logarithms of.")
    ] = None,
    limits: Annotated[
        str | None,
        typer.Option("--range", metavar="LO,HI", help="Leave out the times outside this range."),
    ] = None,
    since_first: Annotated[
        bool, typer.Option("--since-first", help="Count time from each curve's first row.")
    ] = False,
    components: Annotated[
        float | None,
        typer.Option("--components", "-k", metavar="K", help="A number, or a share such as 0.95."),
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="Seeds the tests and the report's folds.")
    ] = 0,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit components to a long table, choosing rank and smoothness.

    Writes scores.tsv, components.tsv, variance.tsv, selection.tsv, outliers.tsv, model.zip and
    report.html, in place of an earlier fit; with --formula also effects.tsv and tests.tsv, and with
    --levels 2 group_scores.tsv. If anything fails, earlier results stay as they were.
    """
    from neurobasis.core.outputs import fit_folder
    from neurobasis.core.tables import read_table, write_table
    from neurobasis.mfpca import Curves, SparseMFPCA
    from neurobasis.mfpca._report import Effects, findings, fit_report

    folder = fit_folder(out, writes=_OUTPUTS, inputs=[table])
    with folder as stage, workers(jobs, scheduler) as n_jobs:
        labels = _split(curve) if groups is None else [*_split(curve), groups]
        rows = read_table(table, text=labels)
        covariates = _covariates(formula)
        curves = Curves.from_table(
            rows,
            curve=_split(curve),
            time=time,
            channels=_split(channels),
            groups=groups,
            covariates=covariates,
            log=_split(",".join(log or [])),
            since_first=since_first,
        )

        curves, incomplete = _complete(curves)
        grid = None if limits is None else _grid(curves, limits)
        keys = [*labels, time, *covariates]
        print_understood(_understood(rows, curves, grid, keys, _split(channels), incomplete))
        if components is not None and components.is_integer():
            components = int(components)
        model = SparseMFPCA(
            components, formula=formula, levels=levels, grid=grid, n_jobs=n_jobs, random_state=seed
        ).fit(curves)
        effects = Effects.of(model)

        write_table(model.score_table(), stage / "scores.tsv")
        write_table(model.component_table(), stage / "components.tsv")
        write_table(model.variance_table(), stage / "variance.tsv")
        write_table(model.selection_, stage / "selection.tsv")
        write_table(model.outliers_, stage / "outliers.tsv")
        if effects:
            write_table(effects.curve_table(), stage / "effects.tsv")
            write_table(effects.test_table(), stage / "tests.tsv")
        if levels == 2:
            write_table(model.group_score_table(), stage / "group_scores.tsv")
        model.save(stage / "model.zip")
        fit_report(model, effects, table.name).save(stage / "report.html")
    print(*findings(model, effects), sep="\n")
    print(f"Open {out / 'report.html'}; the scores, components and model are beside it.")


@app.command()
def qualify(
    out: Annotated[
        Path, typer.Option("--out", "--output", "-o", metavar="FILE", help="The JSON to write.")
    ] = Path("mfpca-qualification.json"),
    n_participants: Annotated[
        int, typer.Option(metavar="N", min=6, help="Participants in each scenario.")
    ] = 24,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Check the bandwidth selector's ten guards, and write their evidence.

    Exits with status 1 if a guard fails.
    """
    import json

    from neurobasis.core.outputs import atomic_file
    from neurobasis.mfpca._inference import qualification

    with atomic_file(out) as path, workers(jobs, scheduler) as n_jobs:
        evidence = qualification.qualify(n_participants, n_jobs=n_jobs)
        path.write_text(json.dumps(evidence, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    for name, guard in evidence["guards"].items():
        print("passed" if guard["passed"] else "FAILED", name.replace("_", " "))
    print(f"The evidence is in {out}.")
    if not evidence["passed"]:
        raise typer.Exit(1)


def _complete(curves: Curves) -> tuple[Curves, list[str]]:
    """Return the curves that have every covariate, and say how many lack each."""
    if curves.covariates is None:
        return curves, []
    missing = curves.covariates.isna()
    notes = [f"curves without {name}: {n:,}" for name, n in missing.sum().items() if n]
    is_complete = ~missing.any(axis=1)
    if not is_complete.any():
        raise ValueError(f"No curve has all columns of the formula ({'; '.join(notes)}).")
    return curves[is_complete], notes


def _understood(
    rows: pd.DataFrame,
    curves: Curves,
    grid: FloatArray | None,
    keys: list[str],
    channels: list[str],
    incomplete: list[str],
) -> dict[str, str]:
    """Say what the table gave and what is left out. `keys` name the curve, group and time."""
    import numpy as np

    from neurobasis.core.tables import describe_table, find_column, numeric_columns

    observed = ~np.isnan(curves.values)
    counts = zip(curves.channels, observed.sum(axis=0), strict=True)
    facts = {
        "Table": describe_table(rows),
        "Curves": f"{len(curves):,}, by {', '.join(map(str, curves.ids.names))}",
        "Groups": "" if curves.groups is None else f"{len(set(curves.groups)):,}",
        "Covariates": "" if curves.covariates is None else _covariate_kinds(curves.covariates),
        "Time": curves.axis.label,
        "Channels": ", ".join(f"{name} ({count:,} values)" for name, count in counts),
    }
    if len(curves.times):
        facts["Time"] += f", from {curves.axis.span(curves.times.min(), curves.times.max())}"

    left_out = [*incomplete]
    empty = np.isnan(numeric_columns(rows, channels, allow_missing=True)).all(axis=1).sum()
    if empty:
        left_out.append(f"rows without a value: {empty:,}")
    if grid is not None:
        outside = observed[(curves.times < grid[0]) | (curves.times > grid[-1])].sum()
        left_out.append(f"values outside --range: {outside:,}")
    used = {find_column(rows, name) for name in [*keys, *channels]}
    unused = [str(name) for name in rows if name not in used]
    if unused:
        more = f" and {len(unused) - _MOST_NAMES} more" if len(unused) > _MOST_NAMES else ""
        left_out.append(f"columns: {', '.join(unused[:_MOST_NAMES])}{more}")
    return facts | {"Left out": "; ".join(left_out)}


def _covariate_kinds(covariates: pd.DataFrame) -> str:
    """Name each covariate with its levels or its range, so that codes are not taken for amounts."""
    kinds = []
    for name, column in covariates.items():
        if column.dtype.kind == "f":
            kinds.append(f"{name} (numbers from {column.min():g} to {column.max():g})")
        else:
            kinds.append(f"{name} ({column.nunique():,} levels)")
    return ", ".join(kinds)


def _covariates(formula: str | None) -> list[str]:
    """Return the columns that a formula names."""
    if formula is None:
        return []
    from neurobasis.core.inference import formula_variables

    return formula_variables(formula)


def _split(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _grid(curves: Curves, limits: str) -> FloatArray:
    """Return even nodes over the times of ``--range``."""
    from neurobasis.mfpca._inputs.checks import default_grid

    ends = _split(limits)
    if len(ends) == 2:
        low, high = curves.axis.numbers(ends, "--range")
        if low < high:
            return default_grid(curves.sample.within(low, high), low, high)
    raise ValueError(f"--range must be two increasing times, such as 0,10; found {limits!r}.")
