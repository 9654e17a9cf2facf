"""The files that ``neurobasis encoding fit`` and ``fit-group`` write."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from neurobasis.core.images import ImageSpace, map_patterns
from neurobasis.core.tables import write_table
from neurobasis.encoding._inference.group import GroupFindings, SubjectScores
from neurobasis.encoding._inputs.responses import with_places
from neurobasis.encoding._models.results import MeshLike
from neurobasis.encoding._report import build_report, group_report

from .analysis import Findings
from .group import Group
from .regions import is_of_table
from .study import Study, known_tr

#: The maps that each subject of a group gets.
_SUBJECT_MAPS = ("r2", "correlation", "unique_*", "noise_ceiling", "normalised_r2")
#: Glob patterns for all that each command can write.
FIT_OUTPUTS = [
    *map_patterns(*_SUBJECT_MAPS, "normalised_correlation", "pooled_correlation", "mse", "mask"),
    *map_patterns("alpha", "theta_*", "split_r2_*", "delta_cv_r2_*", "shared", "weight_*"),
    *map_patterns("p", "p_corrected", "q", "p_unique_*", "q_unique_*"),
    *("voxels.tsv", "selection.tsv", "features.tsv", "result.zip", "model.zip", "report.html"),
]
GROUP_OUTPUTS = [
    *map_patterns("group_*", "mask", *(f"sub-*_{name}" for name in _SUBJECT_MAPS)),
    *("group_*.zip", "sub-*_voxels.tsv", "voxels.tsv", "subjects.tsv", "report.html"),
]


def write_fit(
    folder: Path,
    study: Study,
    space: ImageSpace,
    found: Findings,
    understood: Mapping[str, str],
    mesh: MeshLike,
) -> None:
    """Write one subject's maps, tables, models and report."""
    _write_scores(folder, space, found.table)
    write_table(found.ridge.feature_table(), folder / "features.tsv")
    found.ridge.save(folder / "model.zip")
    if found.result is not None:
        write_table(found.result.selection_diagnostics, folder / "selection.tsv")
        found.result.save(folder / "result.zip")
    report = build_report(
        found.result,
        found.ridge,
        found.test,
        scores=found.table,
        design=found.design,
        tr=known_tr(study.runs),
        inputs=understood,
        mesh=mesh,
    )
    report.save(folder / "report.html")


def write_subject(folder: Path, subject: SubjectScores) -> None:
    """Write the maps and the table of one subject of a group."""
    mapped = [n for n in subject.table if any(fnmatchcase(n, each) for each in _SUBJECT_MAPS)]
    _write_maps(folder, subject.space, subject.table[mapped], f"{subject.name}_")
    write_table(with_places(subject.space, subject.table), folder / f"{subject.name}_voxels.tsv")


def write_group(
    folder: Path, group: Group, found: GroupFindings, understood: Mapping[str, str], mesh: MeshLike
) -> None:
    """Write the group's maps, tables, tests and report."""
    columns = []
    for measure, test in found.tests.items():
        test.save(folder / f"group_{measure}.zip")
        # The estimates of a factor's levels have the users' names, which may be no file names.
        table = found.tables[measure].drop(columns=list(test.effects), errors="ignore")
        columns.append(table.add_prefix(f"group_{measure}_"))
    _write_scores(folder, found.space, pd.concat(columns, axis=1))
    write_table(found.subjects, folder / "subjects.tsv")
    study = next(iter(group.studies.values()))
    report = group_report(found, study.design(), known_tr(study.runs), understood, mesh)
    report.save(folder / "report.html")


def _write_scores(folder: Path, space: ImageSpace, table: pd.DataFrame) -> None:
    """Write each column as a map, in the format that the images came in, and all as voxels.tsv."""
    _write_maps(folder, space, table.drop(columns="n_obs", errors="ignore"))
    if not is_of_table(space):
        space.write_mask(folder / "mask")
    write_table(with_places(space, table), folder / "voxels.tsv")


def _write_maps(folder: Path, space: ImageSpace, table: pd.DataFrame, prefix: str = "") -> None:
    if not is_of_table(space):
        for name, values in table.items():
            space.write_maps(folder / f"{prefix}{name}", values.to_numpy(), names=[name])
