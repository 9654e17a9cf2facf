"""The ``neurobasis tfa`` commands. The library is imported only once one of them runs."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from neurobasis.core.cli import (
    ConfoundStrategy,
    Jobs,
    Scheduler,
    Select,
    print_understood,
    workers,
)

if TYPE_CHECKING:
    import pandas as pd

    from neurobasis.core.typing import FloatArray
    from neurobasis.tfa._inputs.recording import Recording
    from neurobasis.tfa._models.htfa import HTFA
    from neurobasis.tfa._models.tfa import TFA

_MAPS = ("factors", "mask")
_RESULTS = (
    "centers.tsv",
    "components.tsv",
    "weights.tsv",
    "time_courses.tsv",
    "connectivity.tsv",
    "model.zip",
    "report.html",
)
_GROUP_RESULTS = (
    "centers.tsv",
    "subjects.tsv",
    "subject_centers.tsv",
    "weights.tsv",
    "runs.tsv",
    "connectivity.tsv",
    "group_centers.tsv",
    "group_test.tsv",
    "model.zip",
    "report.html",
)
app = typer.Typer(
    help="Topographic factor analysis: explain fMRI with a few spatial factors.",
    add_completion=False,
    rich_markup_mode=None,
)


Out = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Folder for the results.")]
Factors = Annotated[
    int, typer.Option("--factors", "-k", metavar="K", min=1, help="Number of factors.")
]
Kernel = Annotated[
    Literal["rbf", "laplace", "mexican_hat"],
    typer.Option(case_sensitive=False, help="A factor's radial profile."),
]
Shape = Annotated[
    Literal["radial", "free"],
    typer.Option(case_sensitive=False, help="free lets each factor take the shape of the data."),
]
Components = Annotated[int, typer.Option(metavar="M", min=1, help="Components in each factor.")]
Loss = Annotated[
    Literal["linear", "soft_l1", "huber", "cauchy", "arctan", "linear+soft_l1"],
    typer.Option(case_sensitive=False, help="All but linear resist outlying values."),
]
MaxIter = Annotated[int, typer.Option(metavar="N", min=1, help="Most steps on all the data.")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="Equal seeds give equal results.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="A PyTorch device such as cuda (gpu extra).")
]
WithReport = Annotated[bool, typer.Option(help="Write report.html, which takes a second or two.")]
Standardize = Annotated[bool, typer.Option(help="Z-score each voxel in each run.")]
Mask = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="A mask image, or mni152. Default: fMRIPrep's masks, or all but the background.",
    ),
]
Coords = Annotated[
    Path | None,
    typer.Option(
        metavar="TABLE",
        help="For arrays and parcels: columns x, y and z, with a row for each column of the data.",
    ),
]
Mesh = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="For surface data: fsaverage5, or each hemisphere's sphere and anatomical surface, as "
        "a folder, a quoted pattern or repeated. Default: the fsaverage with as many vertices.",
    ),
]
Confounds = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="TABLE",
        help="A table with one row per volume, regressed out with a linear trend. Repeat it for "
        "each image file, or give a quoted pattern. An fMRIPrep folder has its own.",
    ),
]
ConfoundColumns = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help="The columns to use, or none. Default: all, or of fMRIPrep's tables "
        "'trans_?,rot_?,csf,white_matter', any cosines and non-steady-state volumes.",
    ),
]


def mesh_argument(given: list[str] | None) -> str | list[str] | None:
    """Return ``--mesh`` as an estimator takes it. Paths become absolute, for the saved model."""
    if not given:
        return None
    if len(given) == 1 and given[0].isalnum() and not Path(given[0]).exists():
        return given[0]
    return [str(Path(item).expanduser().absolute()) for item in given]


def where_to_look(out: Path, *, report: bool) -> str:
    """Return a command's last line."""
    if report:
        return f"Open {out / 'report.html'}; the maps, tables and model are beside it."
    return f"The maps, tables and model are in {out}."


def fit(
    bold: Annotated[
        list[Path],
        typer.Argument(
            metavar="BOLD...",
            help="One subject's images: an fMRIPrep folder, a file for each run, single volumes, "
            "or a folder of such files.",
        ),
    ],
    factors: Factors,
    out: Out,
    select: Select = None,
    mask: Mask = None,
    mesh: Mesh = None,
    coords: Coords = None,
    confounds: Confounds = None,
    confound_columns: ConfoundColumns = None,
    confound_strategy: ConfoundStrategy = None,
    standardize: Standardize = True,
    shape: Shape = "radial",
    kernel: Kernel = "rbf",
    components: Components = 1,
    loss: Loss = "linear",
    max_iter: MaxIter = 200,
    seed: Seed = 0,
    device: Device = None,
    report: WithReport = True,
) -> None:
    """Fit spatial factors to one subject.

    Writes factors.nii.gz, mask.nii.gz, centers.tsv, components.tsv, weights.tsv, runs.tsv,
    model.zip and report.html, and for a time series time_courses.tsv and connectivity.tsv. If
    anything fails, earlier results stay as they were. The factors of arrays with --coords go to
    factors.npy.
    """
    from neurobasis.core.images import map_patterns
    from neurobasis.core.outputs import fit_folder
    from neurobasis.core.tables import write_table
    from neurobasis.tfa._cli.recordings import Request, find_recording
    from neurobasis.tfa._inputs.recording import describe_mesh, read_recording
    from neurobasis.tfa._models.tfa import TFA
    from neurobasis.tfa._report import write_report

    request = Request(bold, select, mask, coords, confounds, confound_columns, confound_strategy)
    found = find_recording(request)
    writes = [*map_patterns(*_MAPS), *_RESULTS, "runs.tsv", "factors.npy"]
    with fit_folder(out, writes=writes, inputs=[found.files, mask, coords]) as stage:
        model = TFA(
            factors,
            shape=shape,
            kernel=kernel,
            components_per_factor=components,
            loss=loss,
            standardize="auto" if standardize else False,
            mask=found.mask,
            mesh=mesh_argument(mesh),
            max_iter=max_iter,
            device=device,
            random_state=seed,
        )
        recording = read_recording(
            found.images,
            coords=request.positions(),
            confounds=found.confounds,
            mask=model.mask,
            mesh=model.mesh,
        )
        facts = found.facts | {"In the mask": f"{len(recording.coords):,} columns"}
        if recording.space is not None:
            facts["In the mask"] = f"{len(recording.coords):,} of {recording.space.describe()}"
            if recording.chart is not None:
                facts["Mesh"] = describe_mesh(recording.space, model.mesh)
        print_understood(facts)
        summary = _fit(model, recording)
        _write(stage, model)
        if found.runs is not None:
            write_table(found.runs, stage / "runs.tsv")
        if report:
            write_report(model, stage / "report.html", recording, subtitle=found.title)
    print(summary, where_to_look(out, report=report), sep="\n")


def demo(
    out: Out = Path("tfa-demo"),
    factors: Factors = 20,
    kernel: Kernel = "rbf",
    components: Components = 1,
    loss: Loss = "linear",
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Simulate a brain, fit it and write a report.

    The factors lie in the MNI152 mask at 4 mm. Writes what fit does, and the true centres as
    true_centers.tsv.
    """
    import numpy as np

    from neurobasis.core.images import map_patterns
    from neurobasis.core.linalg import match_components
    from neurobasis.core.outputs import fit_folder
    from neurobasis.core.tables import write_table
    from neurobasis.tfa._datasets import make_tfa_data
    from neurobasis.tfa._inputs.recording import Recording
    from neurobasis.tfa._models.base import place_table
    from neurobasis.tfa._models.tfa import TFA
    from neurobasis.tfa._report import write_report

    writes = [*map_patterns(*_MAPS), *_RESULTS, "true_centers.tsv"]
    with fit_folder(out, writes=writes) as stage:
        truth = make_tfa_data(
            mask="mni152",
            n_samples=168,
            n_factors=factors,
            noise=0.5,
            kernel=kernel,
            components_per_factor=components,
            width_range=(150, 450),
            min_separation=20,
            dtype=np.float32,
            random_state=seed,
        )
        runs = np.zeros(len(truth.data), dtype=np.intp)
        recording = Recording(
            truth.data, np.asarray(truth.coords, np.float64), runs, truth.space, owned=False
        )
        model = TFA(
            factors,
            kernel=kernel,
            components_per_factor=components,
            loss=loss,
            standardize=False,
            device=device,
            random_state=seed,
        )
        summary = _fit(model, recording)
        true = match_components(model.centers_, truth.centers)
        worst = np.linalg.norm(model.centers_ - truth.centers[true], axis=1).max()
        verdict = f"Every centre is within {worst:.2f} mm of the truth."
        write_table(
            place_table(truth.centers[true], truth.widths[true]), stage / "true_centers.tsv"
        )
        _write(stage, model)
        subtitle = f"A simulated brain. {verdict}"
        write_report(model, stage / "report.html", recording, subtitle=subtitle)
    print(summary, verdict, where_to_look(out, report=True), sep="\n")


def _fit(model: "TFA", recording: "Recording") -> str:
    """Fit the model, and return a line on how that went."""
    start = time.perf_counter()
    model.fit(recording)
    seconds = time.perf_counter() - start
    n_samples, n_voxels = recording.data.shape
    return (
        f"Fitted {model.n_factors} factors to {n_samples:,} x {n_voxels:,} values "
        f"(samples x {model._locations()}) in {seconds:.1f} s: R2 = {model.statistics_.r2:.3f}."
    )


def _write(folder: Path, model: "TFA") -> None:
    """Write one subject's model, its maps and its tables."""
    import numpy as np

    from neurobasis.core.tables import write_table

    if model.space_ is None:  # Arrays with --coords have no image format.
        np.save(folder / "factors.npy", model.factors_)
    else:
        model.space_.write_maps(folder / "factors", model.factors_)
        model.space_.write_mask(folder / "mask")
    write_table(model.factor_table(), folder / "centers.tsv")
    write_table(model.component_table(), folder / "components.tsv")
    table = model.weight_table()
    write_table(table, folder / "weights.tsv")
    if len(table) > 2:
        courses = model.time_courses()
        table[model.get_feature_names_out()] = courses
        write_table(table, folder / "time_courses.tsv")
        write_table(_network_table(courses), folder / "connectivity.tsv")
    model.save(folder / "model.zip")


def _network_table(source: "HTFA | FloatArray", **options: bool) -> "pd.DataFrame":
    """Return the network of a group or of some time courses, as connectivity.tsv holds it."""
    import pandas as pd

    from neurobasis.tfa._inference.connectivity import static_connectivity

    network = pd.DataFrame(static_connectivity(source, **options))
    return network.add_prefix("factor_").rename_axis("factor")


def fit_group(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="SUBJECTS...",
            help="One file for each subject, a folder of them, one stack with a map for each "
            "subject, or an fMRIPrep folder.",
        ),
    ],
    factors: Factors,
    out: Out,
    participants: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE",
            help="A table with a participant_id column; for a stack, one row for each map in "
            "order. Default: participants.tsv in the folder.",
        ),
    ] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="The participants' column to test. Repeat it for nested groups, outermost first. "
            "A measure such as age is tested as a covariate.",
        ),
    ] = None,
    formula: Annotated[
        str | None,
        typer.Option(
            metavar="TERMS",
            help="A model of the participants' columns to test, such as 'arm + age' or "
            "'arm * session'. Sessions are then fitted apart, and compared within people.",
        ),
    ] = None,
    terms: Annotated[
        list[str] | None,
        typer.Option("--term", metavar="TERM", help="The term to test. Default: each in turn."),
    ] = None,
    within: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The column that says which recordings are one person's. Default: participant_id.",
        ),
    ] = None,
    permutations: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Default: 1000 for groups, and 9999 for a formula."),
    ] = None,
    orthogonalize: Annotated[
        bool,
        typer.Option(
            help="Take connectivity.tsv, and the tested edges and mean weights, from the "
            "orthogonalised factors. The weights of overlapping factors oppose each other."
        ),
    ] = True,
    select: Select = None,
    mask: Mask = None,
    mesh: Mesh = None,
    coords: Coords = None,
    confounds: Confounds = None,
    confound_columns: ConfoundColumns = None,
    confound_strategy: ConfoundStrategy = None,
    template_update: Annotated[
        Literal["empirical", "fixed", "brainiak"],
        typer.Option(case_sensitive=False, help="How the subjects' spread is set."),
    ] = "empirical",
    prior_strength: Annotated[
        float | None,
        typer.Option(metavar="X", min=0, help="Default: chosen on held-out data."),
    ] = None,
    standardize: Standardize = True,
    shape: Shape = "radial",
    kernel: Kernel = "rbf",
    components: Components = 1,
    loss: Loss = "linear",
    max_iter: MaxIter = 200,
    max_rounds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most updates of the template.")
    ] = 20,
    seed: Seed = 0,
    device: Device = None,
    report: WithReport = True,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit a template and each subject's factors, and test how they differ.

    Writes template.nii.gz, mask.nii.gz, centers.tsv, subjects.tsv, subject_centers.tsv,
    weights.tsv, model.zip and report.html; unless given a stack runs.tsv; with time series
    connectivity.tsv; with --groups group_centers.tsv; and with --groups or --formula
    group_test.tsv. If anything fails, earlier results stay as they were.
    """
    from neurobasis.core.images import map_patterns
    from neurobasis.core.outputs import fit_folder
    from neurobasis.core.tables import write_table
    from neurobasis.tfa._cli.questions import Options, read_questions
    from neurobasis.tfa._cli.recordings import Request, find_subjects
    from neurobasis.tfa._inputs.recording import describe_mesh
    from neurobasis.tfa._models.htfa import HTFA
    from neurobasis.tfa._report import write_group_report

    request = Request(inputs, select, mask, coords, confounds, confound_columns, confound_strategy)
    found = find_subjects(request, by_session=formula is not None)
    asked = Options(participants, groups or [], formula, terms or [], within)
    questions = read_questions(found, inputs, asked)
    writes = [*map_patterns("template", "mask"), *_GROUP_RESULTS]
    with (
        fit_folder(out, writes=writes, inputs=[found.files, mask, coords, questions.file]) as stage,
        workers(jobs, scheduler) as n_jobs,
    ):
        print_understood(found.facts | questions.facts)
        model = HTFA(
            factors,
            shape=shape,
            template_update=template_update,
            prior_strength="auto" if prior_strength is None else prior_strength,
            mask=found.mask,
            mesh=mesh_argument(mesh),
            standardize="auto" if standardize else False,
            n_jobs=n_jobs,
            kernel=kernel,
            components_per_factor=components,
            loss=loss,
            max_iter=max_iter,
            max_rounds=max_rounds,
            device=device,
            random_state=seed,
        )
        start = time.perf_counter()
        model.fit(
            found.images,
            coords=request.positions(),
            groups=questions.labels,
            subject_ids=questions.ids,
            confounds=found.confounds,
        )
        seconds = time.perf_counter() - start
        if model.space_ is not None and model._chart is not None:
            print_understood({"Mesh": describe_mesh(model.space_, model.mesh)})
        tests = questions.answer(
            model, n_permutations=permutations, orthogonalize=orthogonalize, random_state=seed
        )
        _write_group(stage, model, orthogonalize=orthogonalize)
        if tests:
            write_table(questions.table(tests), stage / "group_test.tsv")
        if found.runs is not None:
            write_table(found.runs, stage / "runs.tsv")
        if report:
            write_group_report(model, stage / "report.html", tests, subtitle=found.title)
    print(
        f"Fitted {factors} factors to {found.title} in {seconds:.1f} s: "
        f"R2 = {model.statistics_.r2:.3f}."
    )
    print(*questions.verdicts(tests), where_to_look(out, report=report), sep="\n")


def _write_group(folder: Path, model: "HTFA", *, orthogonalize: bool) -> None:
    """Write the model, its maps and its tables."""
    from neurobasis.core.tables import write_table

    space = model._space()
    space.write_maps(folder / "template", model.factors_)
    space.write_mask(folder / "mask")
    tables = {
        "centers.tsv": model.factor_table(),
        "subjects.tsv": model.subject_table(),
        "subject_centers.tsv": model.subject_center_table(),
        "weights.tsv": model.weight_table(),
    }
    if min(map(len, model.weights_)) > 2:
        tables["connectivity.tsv"] = _network_table(model, orthogonalize=orthogonalize)
    if model.groups_ is not None:
        tables["group_centers.tsv"] = model.group_center_table()
    for name, table in tables.items():
        write_table(table, folder / name)
    model.save(folder / "model.zip")


for command in (fit, fit_group, demo):
    app.command()(command)
