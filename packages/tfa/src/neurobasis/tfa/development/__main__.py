"""Two analyses of the film: kernels compared in a few adults, and children against adults."""

from pathlib import Path
from typing import Annotated

import typer

from neurobasis.core.cli import Jobs, Scheduler, exit_status, workers
from neurobasis.core.outputs import fit_folder
from neurobasis.tfa._cli import Factors, Out, Seed

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)

DataDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="nilearn's data folder. It downloads what is missing."),
]
Count = Annotated[int, typer.Option(metavar="N", min=2, help="Number of subjects.")]


@app.command()
def kernels(
    out: Out,
    adults: Count = 3,
    factors: Factors = 30,
    data_dir: DataDir = None,
    seed: Seed = 0,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit three kernels with one and two components to the same adults."""
    from neurobasis.core.tables import write_table
    from neurobasis.tfa import HTFA, compare_kernels, load_development_fmri

    writes = ["kernels.zip", "kernels.html", "kernels.tsv"]
    with (
        fit_folder(out, writes=writes, label="kernels") as stage,
        workers(jobs, scheduler) as n_jobs,
    ):
        film = load_development_fmri(adults, 0, data_dir=data_dir, n_jobs=n_jobs)
        model = HTFA(factors, n_jobs=n_jobs, random_state=seed)
        comparison = compare_kernels(model, film.data, coords=film.coords)
        comparison.save(stage / "kernels.zip")
        comparison.report(stage / "kernels.html")
        write_table(comparison.table, stage / "kernels.tsv")
    typer.echo(comparison.table.to_string())


@app.command()
def groups(
    out: Out,
    adults: Count = 10,
    children: Count = 10,
    factors: Factors = 30,
    permutations: Annotated[int, typer.Option(metavar="N", min=1)] = 1000,
    data_dir: DataDir = None,
    seed: Seed = 0,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Test whether children and adults differ in centres, widths or connectivity."""
    from neurobasis.core.tables import write_table
    from neurobasis.tfa import HTFA, load_development_fmri, permutation_test

    writes = ["groups_model.zip", "groups_test.zip", "groups.html", "groups.tsv"]
    with (
        fit_folder(out, writes=writes, label="groups") as stage,
        workers(jobs, scheduler) as n_jobs,
    ):
        film = load_development_fmri(adults, children, data_dir=data_dir, n_jobs=n_jobs)
        model = HTFA(factors, n_jobs=n_jobs, random_state=seed)
        model.fit(film.data, coords=film.coords, groups=film.groups, subject_ids=film.subject_ids)
        test = permutation_test(model, n_permutations=permutations, random_state=seed)
        model.save(stage / "groups_model.zip")
        test.save(stage / "groups_test.zip")
        model.report(stage / "groups.html", test)
        write_table(test.table, stage / "groups.tsv")
    typer.echo(test.table.to_string())


if __name__ == "__main__":
    raise SystemExit(exit_status(app))
