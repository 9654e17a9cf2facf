"""The ``neurobasis encoding`` command. The library is imported only once it runs."""

from __future__ import annotations

import re
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from neurobasis.core.cli import Jobs, Scheduler, workers

app = typer.Typer(add_completion=False, rich_markup_mode=None)

#: Seconds. A header above this holds milliseconds under the wrong unit.
_LONGEST_TR = 60


class Search(StrEnum):
    adaptive = "adaptive"
    exhaustive = "exhaustive"


@app.callback()
def encoding() -> None:
    """Voxelwise encoding models by banded ridge regression."""


@app.command()
def fit(
    bold: Annotated[
        list[Path],
        typer.Argument(
            metavar="BOLD...", help="A file for each run, a quoted pattern or a folder."
        ),
    ],
    band: Annotated[
        list[str],
        typer.Option(
            "--band",
            "-b",
            metavar="NAME=FILES",
            help="A band, with one feature table or BIDS events file for each run: a quoted "
            "pattern, or the same NAME again for each file.",
        ),
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Folder for the results.")
    ],
    mask: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A mask image, or mni152. Default: all but background."),
    ] = None,
    delays: Annotated[
        str, typer.Option(metavar="LAGS", help="Lags in volumes, such as 0-4 or 1,2,3.")
    ] = "0-4",
    tr: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Repetition time. Default: the headers'."),
    ] = None,
    nuisance: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILES", help="Tables of unpenalised columns, one for each run."),
    ] = None,
    nuisance_columns: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Which of them, such as 'trans_?,rot_?'. Default: all."),
    ] = None,
    detrend: Annotated[
        bool, typer.Option(help="Remove each run's linear trend from voxels and features.")
    ] = True,
    zscore: Annotated[bool, typer.Option(help="Z-score each voxel in each run.")] = True,
    outer_folds: Annotated[
        int | None, typer.Option(metavar="K", min=2, help="Default: one for each run.")
    ] = None,
    inner_folds: Annotated[
        int | None, typer.Option(metavar="K", min=2, help="Default: one for each training run.")
    ] = None,
    purge: Annotated[
        int, typer.Option(metavar="N", min=0, help="Volumes between training and held-out rows.")
    ] = 0,
    leave_one_band_out: Annotated[
        bool, typer.Option("--leave-one-band-out", help="Also map the R2 lost without each band.")
    ] = False,
    permutations: Annotated[
        int, typer.Option(metavar="N", min=0, help="Test R2 against N refits on shifted runs.")
    ] = 0,
    search: Annotated[Search, typer.Option(case_sensitive=False)] = Search.adaptive,
    memory_limit_mb: Annotated[float, typer.Option(metavar="MB", help="For each worker.")] = 1024,
    seed: Annotated[int, typer.Option(metavar="N", min=0)] = 0,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="A device such as cuda (gpu extra).")
    ] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Evaluate a model of one subject by nested cross-validation, then fit it to all runs.

    Writes maps (r2.nii.gz and others), voxels.tsv, selection.tsv, features.tsv, result.zip,
    model.zip and report.html. With fewer than three runs, folds are stretches of time and need
    --purge. If anything fails, earlier results stay as they were.
    """
    import numpy as np

    from neurobasis.core.images import clean_runs, companion_tables, inspect_images
    from neurobasis.core.outputs import staged_directory
    from neurobasis.encoding import candidates
    from neurobasis.encoding.design import feature_sets_design
    from neurobasis.encoding.estimator import BandedRidgeCV
    from neurobasis.encoding.evaluation.model import banded_ridge_model
    from neurobasis.encoding.evaluation.running import run_banded_ridge
    from neurobasis.encoding.events import read_band
    from neurobasis.encoding.files import read_stored
    from neurobasis.encoding.inference import refit_permutation_test
    from neurobasis.encoding.responses import read_responses

    start, lags = time.perf_counter(), _lags(delays)
    if nuisance_columns and not nuisance:
        raise ValueError("--nuisance-columns needs tables; give them with --nuisance.")
    with staged_directory(out) as stage, workers(jobs, scheduler) as n_jobs:
        headers = inspect_images(bold, mask=mask, name="BOLD")
        if tr is None and (headers.t_r or 0) <= _LONGEST_TR:
            tr = headers.t_r
        lengths = headers.run_lengths
        runs, by_run = np.repeat(np.arange(len(lengths)), lengths), len(lengths) > 2
        if not by_run and not purge:
            raise ValueError(
                f"Nesting by run needs three runs; found {len(lengths)}. To cross-validate over "
                "stretches of time instead, give --purge, such as --purge 10."
            )
        tables = {
            name: read_band(
                f"--band {name}", companion_tables(given, bold, f"--band {name}"), lengths, tr
            )
            for name, given in _bands(band).items()
        }
        fixed = None
        if nuisance:
            files, columns = companion_tables(nuisance, bold, "--nuisance"), nuisance_columns or "*"
            table = read_band("--nuisance", files, lengths, tr, confounds=columns)
            fixed = clean_runs(table.to_numpy(), runs, detrend=detrend)
        images = read_stored(bold, mask=mask, name="BOLD")
        read_responses(images, len(runs))  # Cleaning would spread a stray NaN over its run.
        features = {name: table.to_numpy() for name, table in tables.items()}
        if detrend or zscore:
            images = images.clean(detrend=detrend, standardize=zscore)
            features = {name: clean_runs(X, runs, detrend=detrend) for name, X in features.items()}

        design = feature_sets_design(features, runs=runs, delays=lags, nuisance=fixed)
        outer, inner = _folds(runs, outer_folds, inner_folds, purge)
        settings: dict[str, Any] = {
            "theta": candidates.default_thetas(len(features), seed),
            "search": search.value,
            "purge": purge,
            "target_batch_size": 1024,
            "memory_limit_mb": memory_limit_mb,
            "device": device,
        }
        model = banded_ridge_model(
            images if by_run else replace(images, runs=np.zeros_like(runs)),
            design if by_run else replace(design, runs=None),
            outer,
            inner,
            delta_sets="all" if leave_one_band_out else None,
            purge_across_runs=False,
            random_state=seed,
            **settings,
        )
        result = run_banded_ridge(model, n_jobs=n_jobs)
        ridge = BandedRidgeCV(delays=lags, cv=outer, n_jobs=n_jobs, **settings)
        ridge.fit(features, images, runs=runs, nuisance=fixed)
        test = None
        if permutations:
            test = refit_permutation_test(
                model, n_permutations=permutations, random_state=seed, n_jobs=n_jobs
            )
        _write(stage, result, ridge, test, tables, tr)
    r2 = result.metrics["r2"]
    print(
        f"Evaluated {len(r2):,} voxels in {time.perf_counter() - start:.1f} s: best R2 = "
        f"{r2.max():.3f}, {(r2 > 0.1).sum():,} above 0.1, {result.n_skipped:,} constant or NaN.\n"
        f"Open {out / 'report.html'}; the maps, tables and model are beside it."
    )


def _lags(text: str) -> list[int]:
    lags: list[int] = []
    for item in text.split(","):
        if not (found := re.fullmatch(r"\s*(-?\d{1,4})\s*(?:-\s*(-?\d{1,4})\s*)?", item)):
            raise ValueError(f"--delays is {text!r}. Give lags in volumes, such as 0-4 or 1,2,3.")
        first, last = sorted((int(found[1]), int(found[2] or found[1])))
        lags += range(first, last + 1)
    return lags


def _bands(options: list[str]) -> dict[str, list[Path]]:
    bands: dict[str, list[Path]] = {}
    for option in options:
        name, _, files = option.partition("=")
        if not re.fullmatch(r"[\w-]+", name) or not files:
            raise ValueError(
                f"--band is {option!r}. Give NAME=FILES, with a name of letters, digits, - and _."
            )
        bands.setdefault(name, []).append(Path(files))
    if len({name.casefold() for name in bands}) < len(bands):
        raise ValueError(f"--band has names that differ only in letter case: {list(bands)}.")
    return bands


def _folds(runs: Any, outer: int | None, inner: int | None, purge: int) -> tuple[int, Any]:
    """Leave one run out at both levels, unless counts are given or the runs are too few."""
    from sklearn.model_selection import LeaveOneGroupOut

    if runs.max() < 2:
        return outer or 5, inner
    return outer or int(runs.max()) + 1, inner or LeaveOneGroupOut()


def _write(
    folder: Path, result: Any, ridge: Any, test: Any, tables: dict[str, Any], tr: float | None
) -> None:
    import numpy as np
    import pandas as pd

    from neurobasis.core.tables import write_table
    from neurobasis.encoding.reporting import build_report

    voxels = result.summary()
    if test is not None:
        voxels = voxels.join(test.table[["p", "q"]])
    for name, values in voxels.drop(columns="n_obs").items():
        result.to_image(values).to_filename(folder / f"{name}.nii.gz")
    result.space.mask_img.to_filename(folder / "mask.nii.gz")
    places = pd.DataFrame(result.space.coords).rename(columns=dict(enumerate("xyz")))
    write_table(places.join(voxels).rename_axis("voxel"), folder / "voxels.tsv")
    write_table(result.selection_diagnostics, folder / "selection.tsv")
    listed = [(band, column) for band, table in tables.items() for column in table]
    write_table(
        pd.DataFrame(np.array(listed), columns=["band", "feature"]), folder / "features.tsv"
    )
    result.save(folder / "result.zip")
    ridge.save(folder / "model.zip")
    build_report(result, ridge, test, tr).save(folder / "report.html")
