"""The ``neurobasis synthstudy`` commands. The library is imported only once one of them runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from neurobasis.core.cli import Jobs, Scheduler, workers
from neurobasis.core.outputs import staged_directory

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

    with staged_directory(out) as stage, workers(jobs, scheduler) as n_jobs:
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
def summarize(
    table: Annotated[Path, typer.Argument(help="One row per cell, replicate and method.")],
    estimate: Annotated[str, _column("The estimates.")] = "estimate",
    se: Annotated[str | None, _column("Their standard errors. Default: se, if present.")] = None,
    truth: Annotated[
        str | None,
        typer.Option(metavar="NUMBER|COLUMN", help="The true value. Default: truth, if present."),
    ] = None,
    method: Annotated[str, _column("The method; none if there is one only.")] = "method",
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
    loss: Annotated[list[str] | None, _column("A loss to average; repeat for more.")] = None,
    level: Annotated[float, typer.Option(help="The level of intervals and tests.")] = 0.95,
    null: Annotated[float, typer.Option(help="The value under the null hypothesis.")] = 0.0,
    common_cases: Annotated[
        bool, typer.Option("--common-cases", help="Use only replicates where no method failed.")
    ] = False,
    jackknife: Annotated[
        bool, typer.Option("--jackknife", help="Do not assume normal estimates for the errors.")
    ] = False,
    out: Out = Path("synthstudy-summary"),
) -> None:
    """Report on a table of estimates, with a Monte-Carlo error for every measure."""
    from neurobasis.core.tables import read_table, write_table

    from .reporting.estimates import estimates_document
    from .reporting.markup import readable

    labels = {"method": method, "replicate": replicate}
    with staged_directory(out) as stage:
        rows = read_table(table, text=labels.values())
        present = {str(name).strip().lower() for name in rows}
        document, summary = estimates_document(
            rows,
            estimate=estimate,
            se=se or ("se" if "se" in present else None),
            truth=_number_or_column(truth or ("truth" if "truth" in present else None)),
            **{key: None if name.lower() == "none" else name for key, name in labels.items()},
            by=by,
            reference=reference,
            lower=lower,
            upper=upper,
            df=_number_or_column(df),
            p_value=p_value,
            losses=loss,
            level=level,
            null=null,
            cases="common" if common_cases else "available",
            mcse="jackknife" if jackknife else "formula",
        )
        for suffix in ("html", "md", "tex"):
            document.save(stage / f"report.{suffix}")
        write_table(summary, stage / "performance.tsv")
    print(readable(summary).to_string(index=False, max_rows=60))
    print(f"Monte-Carlo standard errors are in brackets. Open {out / 'report.html'}.")


def _number_or_column(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
