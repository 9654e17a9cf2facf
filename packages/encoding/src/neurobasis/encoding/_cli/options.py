"""The options that ``fit`` and ``fit-group`` share, and the reading of their text."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from neurobasis.core.cli import ConfoundStrategy, RawFolder, RepetitionTime, Select, StartTime

#: The band that stands for the runs' own events.
EVENTS = "events"
_NUMBER = r"-?\d{1,6}(?:\.\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*s?\s*(?:-\s*({_NUMBER})\s*s?\s*)?")
#: In volumes: seconds that come this close to a whole volume mean that volume.
_ROUNDING = 1e-3


class Search(StrEnum):
    adaptive = "adaptive"
    exhaustive = "exhaustive"


class Resampling(StrEnum):
    lanczos = "lanczos"
    bin = "bin"
    hrf = "hrf"


Out = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Folder for the results.")]
Bands = Annotated[
    list[str] | None,
    typer.Option(
        "--band",
        "-b",
        metavar="NAME=FILES",
        help="A band, from events files, feature tables or .npy matrices: one for each run, or for "
        "each task. Give a quoted pattern, or the same NAME again for each file. 'events' alone, "
        "the default, is the runs' events in the raw BIDS folder.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=COLUMNS",
        help="Which columns of a band's tables are features, such as 'meaning=gpt2_*'. For events, "
        "name some of their conditions instead, or give NAME=none for all, or for their rate.",
    ),
]
Resample = Annotated[
    Resampling | None,
    typer.Option(
        case_sensitive=False,
        help="How events reach the volumes. Default: lanczos for columns of features; for "
        "conditions, the share of each volume that they cover.",
    ),
]
Delays = Annotated[
    str | None,
    typer.Option(
        metavar="LAGS",
        help="Lags in seconds, such as 2-8s, or in volumes, such as 1,2,3. Default: 0-10s; 0 with "
        "--resample hrf.",
    ),
]
Trim = Annotated[
    str,
    typer.Option(
        metavar="FIRST[,LAST]",
        help="Volumes to drop from the start and the end of each run, or seconds, as in 20s,10s.",
    ),
]
HighPass = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Remove drifts with longer periods, such as 128."),
]
Test = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RUNS",
        help="Runs to score on, in place of cross-validation: entities such as task-pieman or "
        "run-5, or a quoted pattern of file names. Repeats are averaged and give a noise ceiling.",
    ),
]
Mask = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="A mask image, or mni152. Default: fMRIPrep's masks, or all but background.",
    ),
]
Nuisance = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILES",
        help="Tables of confounds, one for each run, to remove from its voxels and features. "
        "An fMRIPrep folder has its own.",
    ),
]
NuisanceColumns = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help="Which of them, such as 'trans_?,rot_?', or none. Default: all; in an fMRIPrep "
        "folder, motion, csf, white_matter, cosines and non-steady-state volumes.",
    ),
]
Detrend = Annotated[
    bool, typer.Option(help="Remove each run's linear trend from voxels and features.")
]
Zscore = Annotated[bool, typer.Option(help="Z-score each voxel in each run.")]
Scale = Annotated[
    bool,
    typer.Option(
        help="Divide each feature by its standard deviation. Give --no-scale where a band's "
        "variances mean something, as those of principal components do."
    ),
]
Mesh = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILES",
        help="For the report's surface maps: each hemisphere's inflated or anatomical surface, as "
        "a folder, a quoted pattern or repeated. Default: the fsaverage with as many vertices.",
    ),
]
OuterFolds = Annotated[
    int | None, typer.Option(metavar="K", min=2, help="Default: one for each run, and at most 6.")
]
InnerFolds = Annotated[
    int | None,
    typer.Option(metavar="K", min=2, help="Default: one for each training run, and at most 5."),
]
Purge = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=0,
        help="Volumes between training and held-out stretches of a run. Default: 10 s, or the "
        "span of the delays if that is longer.",
    ),
]
KnownItems = Annotated[
    bool,
    typer.Option(
        "--known-items",
        help="The runs repeat their items on purpose, as a task does. Scores are then for new "
        "presentations of known items, which any rich features can predict.",
    ),
]
LeaveOneBandOut = Annotated[
    bool,
    typer.Option("--leave-one-band-out", help="Also map and test each band's unique variance."),
]
SearchOption = Annotated[
    Search,
    typer.Option(
        case_sensitive=False,
        help="Average the candidate penalties, or take the best in cross-validation.",
    ),
]
MemoryLimit = Annotated[float, typer.Option(metavar="MB", help="For each worker.")]
Seed = Annotated[
    int, typer.Option(metavar="N", min=0, help="Seeds the folds, permutations and sampled voxels.")
]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="A device such as cuda (gpu extra).")
]


@dataclass(frozen=True)
class Options:
    """Which runs are read, and how one subject is modelled. The fields are command options."""

    band: Bands = None
    columns: Columns = None
    resample: Resample = None
    delays: Delays = None
    test: Test = None
    leave_one_band_out: LeaveOneBandOut = False
    select: Select = None
    raw: RawFolder = None
    mask: Mask = None
    mesh: Mesh = None
    tr: RepetitionTime = None
    start: StartTime = None
    trim: Trim = "0"
    high_pass: HighPass = None
    nuisance: Nuisance = None
    nuisance_columns: NuisanceColumns = None
    confound_strategy: ConfoundStrategy = None
    detrend: Detrend = True
    zscore: Zscore = True
    scale: Scale = True
    outer_folds: OuterFolds = None
    inner_folds: InnerFolds = None
    purge: Purge = None
    known_items: KnownItems = False
    search: SearchOption = Search.adaptive
    memory_limit_mb: MemoryLimit = 1024
    seed: Seed = 0
    device: Device = None

    def band_files(self) -> dict[str, list[Path]]:
        """Return each band's files. The band of the runs' own events has none."""
        given = self.band or [EVENTS]
        bands: dict[str, list[Path]] = {}
        for option in given:
            if option == EVENTS:
                bands.setdefault(EVENTS, [])
                continue
            name, _, files = option.partition("=")
            if not re.fullmatch(r"[\w-]+", name) or not files:
                raise ValueError(
                    f"--band is {option!r}. Give NAME=FILES, with a name of letters, digits, - "
                    "and _."
                )
            bands.setdefault(name, []).append(Path(files))
        if EVENTS in given and bands[EVENTS]:
            raise ValueError(f"--band {EVENTS} is given with and without files. Rename the former.")
        if len({name.casefold() for name in bands}) < len(bands):
            raise ValueError(f"--band has names that differ only in letter case: {list(bands)}.")
        return bands

    def band_columns(self) -> dict[str, str]:
        """Return the patterns of columns, for the bands that have any."""
        bands = self.band_files()
        patterns: dict[str, list[str]] = {}
        for option in self.columns or []:
            name, _, columns = option.partition("=")
            if name not in bands or not columns:
                raise ValueError(
                    f"--columns is {option!r}. Give NAME=COLUMNS, for one of the bands "
                    f"{', '.join(bands)}."
                )
            patterns.setdefault(name, []).append(columns)
        return {name: ",".join(own) for name, own in patterns.items()}

    def trimmed(self, tr: float | None) -> tuple[int, int]:
        """Return the numbers of volumes to drop from the start and from the end of a run."""
        found = re.fullmatch(r"([\d.]+)s?(?:,([\d.]+)s?)?", self.trim.replace(" ", ""))
        if not found or not all(re.fullmatch(_NUMBER, end) for end in found.groups("0")):
            raise ValueError(f"--trim is {self.trim!r}. Give FIRST or FIRST,LAST, as in 10,5.")
        first, last = (_volumes("--trim", self.trim, end, tr) for end in found.groups("0"))
        return math.ceil(first - _ROUNDING), math.ceil(last - _ROUNDING)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Options` in place of a command's parameter `options`."""
    shared = inspect.signature(Options).parameters
    parameters: list[inspect.Parameter] = []
    for name, own in inspect.signature(command).parameters.items():
        parameters += shared.values() if name == "options" else [own]

    @wraps(command)
    def call(**arguments: Any) -> None:
        options = Options(**{name: arguments.pop(name) for name in shared})
        command(options=options, **arguments)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call


def read_lags(text: str, tr: float | None) -> list[int]:
    """Turn lags and ranges of lags, such as ``0-2,4`` or ``2-8s``, into volumes."""
    lags: list[int] = []
    for item in text.split(","):
        found = _RANGE.fullmatch(item)
        if not found:
            raise ValueError(
                f"--delays is {text!r}. Give lags in seconds, such as 2-8s, or lags in volumes, "
                "such as 0-4 or 1,2,3."
            )
        ends = (found[1], found[2] or found[1])
        first, last = sorted(_volumes("--delays", text, end, tr) for end in ends)
        lags += range(math.floor(first + 0.5), math.floor(last + 0.5) + 1)
    if "s" in text:  # Two times can have the same nearest volume.
        return list(dict.fromkeys(lags))
    return lags


def _volumes(option: str, text: str, number: str, tr: float | None) -> float:
    """Return a number of an option's text in volumes. An s anywhere makes all of them seconds."""
    if "s" not in text:
        if "." in number:
            raise ValueError(
                f"{option} is {text!r}. Give whole numbers of volumes, or seconds, as in {number}s."
            )
        return float(number)
    if tr is None:
        raise ValueError(f"{option} is in seconds, but the runs have no one TR. Give it with --tr.")
    return float(number) / tr
