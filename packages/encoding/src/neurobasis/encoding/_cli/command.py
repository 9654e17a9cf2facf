"""The ``neurobasis encoding`` commands. The library is imported only once one runs."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from neurobasis.core.cli import Jobs, Scheduler, print_understood, workers

from . import options as opt

if TYPE_CHECKING:
    from neurobasis.core.bids import Runs

app = typer.Typer(add_completion=False, rich_markup_mode=None)

Bold = Annotated[
    list[Path],
    typer.Argument(
        metavar="BOLD...",
        help="An fMRIPrep folder; or a file for each run, a quoted pattern or a folder. "
        "Volumes, surfaces, or tables with a column for each region.",
    ),
]


@app.callback()
def encoding() -> None:
    """Voxelwise encoding models by banded ridge regression."""


@app.command()
@opt.with_options
def fit(
    bold: Bold,
    out: opt.Out,
    options: opt.Options,
    permutations: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help="Test each voxel against N draws. Default: 9999 with --test. Without it, every "
            "draw is a whole evaluation, and the default is none.",
        ),
    ] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Model one subject, and score the model on test runs or by nested cross-validation.

    Prints what it understood of the runs and bands, and then writes maps (r2 and others, in the
    format of the images), voxels.tsv, features.tsv, model.zip and report.html; after
    cross-validation, also result.zip and selection.tsv. If anything fails, earlier results stay as
    they were.
    """
    from neurobasis.core.outputs import fit_folder

    from .bands import pair_bands
    from .regions import as_images
    from .study import Study

    began = time.perf_counter()
    with ExitStack() as stack:
        # Headers and tables come first: they are quick to read, and most mistakes show in them.
        given = stack.enter_context(as_images(bold, options.tr, one_subject=True))
        runs = _gather(given.images, options, one_subject=True)
        study = Study.of(runs, pair_bands(options, runs), options)
        understood = given.understood | study.describe()
        print_understood(understood)

        # scikit-learn and matplotlib take longer to import than all the above.
        from .analysis import analyse_subject
        from .writing import FIT_OUTPUTS, write_fit

        inputs = [given.tables, study.inputs]
        stage = stack.enter_context(fit_folder(out, writes=FIT_OUTPUTS, inputs=inputs))
        n_jobs = stack.enter_context(workers(jobs, scheduler))
        images = study.read_images()
        space = images.training.space
        print(f"Fitting {space.n_voxels:,} of {space.mask.size:,} {space.unit}.", flush=True)
        found = analyse_subject(study, images, permutations, n_jobs)
        write_fit(stage, study, space, found, understood, options.mesh)

    r2 = found.table["r2"]
    print(
        f"Evaluated {len(r2):,} {space.unit} in {time.perf_counter() - began:.1f} s: "
        f"best R2 = {r2.max():.3f}, {(r2 > 0.1).sum():,} above 0.1, "
        f"{r2.isna().sum():,} constant or NaN."
    )
    if "q" in found.table:
        print(f"{(found.table['q'] <= 0.05).sum():,} are predicted better than chance (q <= 0.05).")
    for column, q in found.table.filter(regex="^q_unique_").items():
        band = str(column).removeprefix("q_unique_")
        print(f"{(q <= 0.05).sum():,} need {band}: it predicts what the other bands do not.")
    print(f"Open {out / 'report.html'}; the results and the model are beside it.")


@app.command()
@opt.with_options
def fit_group(
    bold: Bold,
    out: opt.Out,
    options: opt.Options,
    participants: Annotated[
        Path | None,
        typer.Option(metavar="TABLE", help="A row for each participant_id, for --formula."),
    ] = None,
    formula: Annotated[
        str,
        typer.Option(
            metavar="TERMS", help="The group's model, such as 'arm + age'. 1 is the mean."
        ),
    ] = "1",
    term: Annotated[
        str | None, typer.Option(metavar="NAME", help="The term to test, if there are several.")
    ] = None,
    permutations: Annotated[
        int, typer.Option(metavar="N", min=1, help="Draws of the group test.")
    ] = 9999,
    share_design: Annotated[
        bool,
        typer.Option(
            "--share-design",
            help="Remove a subject's own confounds from the voxels alone, so that subjects with "
            "one stimulus still have one design, and share its decompositions.",
        ),
    ] = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Score a model of each subject as fit does, and test the scores over the group.

    The images must be in one space. Writes each subject's maps and table, and the group's
    maps with corrected p-values, voxels.tsv, subjects.tsv and report.html.
    """
    from neurobasis.core.outputs import fit_folder
    from neurobasis.encoding._inference.group import LEVEL, GroupScores

    from .group import Group
    from .regions import as_images
    from .writing import GROUP_OUTPUTS, write_group, write_subject

    began = time.perf_counter()
    bold = [path.expanduser().absolute() for path in bold]  # For other machines.
    with ExitStack() as stack:
        given = stack.enter_context(as_images(bold, options.tr, one_subject=False))
        runs = _gather(given.images, options, one_subject=False)
        group = Group.of(runs, options, participants, formula, term, share_design=share_design)
        understood = given.understood | group.describe()
        print_understood(understood)

        inputs = [given.tables, group.inputs, participants]
        stage = stack.enter_context(fit_folder(out, writes=GROUP_OUTPUTS, inputs=inputs))
        n_jobs = stack.enter_context(workers(jobs, scheduler))
        scores = GroupScores()
        for subject in group.score_subjects(n_jobs):
            write_subject(stage, subject)
            scores.add(subject)
        found = scores.test(group.participants, formula, term, permutations, options.seed)
        write_group(stage, group, found, understood, options.mesh)

    seconds = time.perf_counter() - began
    print(f"Evaluated {len(group.studies):,} subjects in {seconds:.1f} s.")
    for measure, table in found.tables.items():
        n_corrected = (table["p_corrected"] <= LEVEL).sum()
        line = f"{measure}: corrected p <= {LEVEL} in {n_corrected:,} of {len(table):,}"
        line += f" {found.space.unit}"
        if "q_stimulus" in table:
            line += f"; {table['significant'].count():,} also beat a chance match to the stimulus"
        print(f"{line}.")
    print(f"Open {out / 'report.html'}; the results are beside it.")


def _gather(bold: list[Path], options: opt.Options, *, one_subject: bool) -> "Runs":
    from neurobasis.core.bids import gather_runs
    from neurobasis.core.images import inspect_images, surface_meshes

    runs = gather_runs(
        bold,
        select=options.select,
        raw=options.raw,
        confounds=options.nuisance,
        columns=options.nuisance_columns,
        strategy=options.confound_strategy,
        t_r=options.tr,
        start=options.start,
        mask=options.mask,
        one_subject=one_subject,
        option="--nuisance",
    )
    if options.mesh:  # A mesh that does not fit is refused before the fit, not by the report.
        surface_meshes(inspect_images(runs[0].images).grid, options.mesh)
    return runs
