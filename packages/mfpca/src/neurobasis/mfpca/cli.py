"""The ``neurobasis mfpca`` commands. The library is imported only once one of them runs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from neurobasis.core.cli.options import Jobs, Scheduler, workers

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
        str | None, typer.Option(metavar="G", help="Column whose curves are held out together.")
    ] = None,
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
        int | None,
        typer.Option("--components", "-k", metavar="K", min=1, help="Default: the chosen rank."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seeds the folds.")] = 0,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit components to a long table, choosing rank and smoothness.

    Writes scores.tsv, components.tsv, variance.tsv, selection.tsv, model.zip and report.html. If
    anything fails, earlier results stay as they were.
    """
    from neurobasis.core.outputs import staged_directory
    from neurobasis.core.tables import write_table
    from neurobasis.mfpca import Curves, SparseMFPCA, summary
    from neurobasis.mfpca.report import fit_report

    with staged_directory(out) as stage, workers(jobs, scheduler) as n_jobs:
        curves = Curves.from_table(
            table,
            curve=_split(curve),
            time=time,
            channels=_split(channels),
            groups=groups,
            log=_split(",".join(log or [])),
            since_first=since_first,
        )
        grid = None if limits is None else _grid(curves, limits)
        model = SparseMFPCA(components, grid=grid, n_jobs=n_jobs, random_state=seed).fit(curves)
        write_table(summary.score_table(model), stage / "scores.tsv")
        write_table(summary.component_table(model), stage / "components.tsv")
        write_table(summary.variance_table(model), stage / "variance.tsv")
        write_table(model.selection_, stage / "selection.tsv")
        model.save(stage / "model.zip")
        fit_report(model, table.name).save(stage / "report.html")
    outside = f"; {model.n_outside_:,} more lie outside the range" if model.n_outside_ else ""
    shares = [f"{share:.1%}" for share in model.explained_variance_ratio_]
    print(
        f"Fitted {len(curves):,} curves with {model.provenance_['n_observations']:,} "
        f"observations{outside}.",
        f"Held-out loss chose rank {model.rank_} and {model.n_basis_} basis functions. Variance "
        f"explained: {', '.join(shares[:5])}{', ...' if len(shares) > 5 else '.'}",
        f"Open {out / 'report.html'}; the scores, components and model are beside it.",
        sep="\n",
    )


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
    from neurobasis.mfpca.selection import qualification

    with atomic_file(out) as path, workers(jobs, scheduler) as n_jobs:
        evidence = qualification.qualify(n_participants, n_jobs=n_jobs)
        path.write_text(json.dumps(evidence, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    for name, guard in evidence["guards"].items():
        print("passed" if guard["passed"] else "FAILED", name.replace("_", " "))
    print(f"The evidence is in {out}.")
    if not evidence["passed"]:
        raise typer.Exit(1)


def _split(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _grid(curves: Any, limits: str) -> Any:
    import numpy as np

    from neurobasis.mfpca.inputs import DEFAULT_NODES

    ends = _split(limits)
    if len(ends) == 2:
        low, high = curves.axis.numbers(ends, "--range")
        if low < high:
            return np.linspace(low, high, DEFAULT_NODES)
    raise ValueError(f"--range must be two increasing times, such as 0,10; found {limits!r}.")
