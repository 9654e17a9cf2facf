"""The ``neurobasis kernels`` commands. The library is imported only once one runs."""

from __future__ import annotations

import re
from collections.abc import Hashable
from enum import StrEnum
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from neurobasis.core.cli import ConfoundStrategy, RawFolder, RepetitionTime, Select, StartTime

if TYPE_CHECKING:
    import pandas as pd

    from neurobasis.kernels._families.response import FreeForm, Response
    from neurobasis.kernels._models.known.free_form import FreeFormFit
    from neurobasis.kernels._models.known.maps import ResponseMaps
    from neurobasis.kernels._models.known.result import ResponseFit


class Family(StrEnum):
    double_gamma = "double_gamma"
    gamma = "gamma"
    gaussian = "gaussian"
    bateman = "bateman"
    free = "free"
    fir = "fir"


Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Hold a parameter (lag=0) or give its range (lag=-2:8). Repeatable.",
    ),
]
HighPass = Annotated[
    float | None,
    typer.Option(metavar="HZ", help="Fit the cosines up to this frequency, such as 0.008, too."),
]
Drift = Annotated[
    str, typer.Option(metavar="DEGREE", help="Of the drift polynomial; auto follows the data.")
]
Noise = Annotated[str, typer.Option(metavar="MODEL", help="ar, white, or an order.")]
Contrasts = Annotated[
    list[str] | None,
    typer.Option(metavar="A:B", help="Test condition A minus B. Repeatable."),
]
app = typer.Typer(add_completion=False, rich_markup_mode=None)


_OUTPUTS = (
    "parameters.tsv",
    "amplitudes.tsv",
    "responses.tsv",
    "contrasts.tsv",
    "fit.zip",
    "report.html",
)
#: The parameter that sets each family's width.
_WIDTHS = {
    Family.double_gamma: "peak_scale",
    Family.gamma: "scale",
    Family.gaussian: "width",
    Family.bateman: "decay",
}
_STEMS = ("lag*", "peak_*", "fwhm*", "amplitude*", "contrast-*", "r2", "q")


#: Ranges in seconds that hold the usual physiological responses. Other parameters are held.
_RANGES: dict[Family, dict[str, tuple[float, float] | None]] = {
    Family.double_gamma: {
        "peak_scale": (0.3, 3.0),
        "undershoot_scale": (0.3, 3.0),
        "undershoot_ratio": (0.01, 0.99),
        "lag": (-4.0, 10.0),
    },
    Family.gamma: {"shape": (1.5, 15.0), "scale": (0.05, 4.0), "lag": (-2.0, 10.0)},
    Family.gaussian: {"width": (0.1, 6.0), "lag": (-2.0, 15.0)},
    Family.bateman: {"rise": (0.1, 1.99), "decay": (2.0, 20.0), "lag": (0.0, 10.0)},
}


def chosen_response(
    family: Family,
    settings: list[str],
    lags: tuple[float, float] | None = None,
    *,
    free: list[str] | None = None,
) -> Response | FreeForm:
    """Return the response of --family and --set.

    With `free`, only those parameters are estimated by default, over all plausible values.
    """
    from neurobasis.core.checks import check_choice
    from neurobasis.kernels._families import BatemanSCR, DoubleGamma, Gamma, Gaussian
    from neurobasis.kernels._families.response import FreeForm, Response

    if family in (Family.free, Family.fir):
        if lags is None or settings:
            raise ValueError(f"--family {family} takes --lags, such as --lags 0 24, and no --set.")
        return FreeForm(*lags, smooth=family == Family.free)
    if lags is not None:
        raise ValueError("--lags is for --family free or fir. Give a range as --set lag=-2:8.")

    kernel = {
        Family.double_gamma: DoubleGamma(),
        Family.gamma: Gamma(),
        Family.gaussian: Gaussian(),
        Family.bateman: BatemanSCR(),
    }[family]
    values = kernel.parameters
    ranges = dict(_RANGES[family])
    if free is not None:
        ranges = dict.fromkeys(free)
    for setting in settings:
        key, _, text = setting.partition("=")
        name = check_choice("The name in --set", key.strip().lower(), values)
        try:
            low, high = map(float, text.split(":") if ":" in text else (text, text))
        except ValueError:
            raise ValueError(f"--set takes lag=0 or lag=-2:8; found {setting!r}.") from None
        values[name], ranges[name] = min(max(values[name], low), high), (low, high)
        if low == high:
            del ranges[name]
    fixed = {name: value for name, value in values.items() if name not in ranges}
    bounds = {name: limits for name, limits in ranges.items() if limits}
    return Response(kernel.replace(**values), fixed=fixed, bounds=bounds)


def number_or_word(text: str) -> int | str:
    """Read an option that takes a whole number or a word."""
    return int(text) if text.isdecimal() else text.lower()


@app.callback()
def kernels() -> None:
    """Temporal responses: how a recording delays and smooths known events."""


@app.command()
def fit(
    tables: Annotated[
        list[Path],
        typer.Argument(
            metavar="TABLE...",
            help="The recording, one row per sample: a table, a BIDS physiology file or a region "
            "series. Several files are runs.",
        ),
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Folder for the results.")
    ] = Path("kernels-fit"),
    signal: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="What to fit. Repeat it for channels that share a response."
        ),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Time stamps in seconds. Default: time.")
    ] = None,
    interval: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Time between rows, in place of --time. Default: the sidecar's."
        ),
    ] = None,
    start: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Time of a run's first row on the events' clock. Default: the sidecar's "
            "StartTime, the first time stamp, or 0.",
        ),
    ] = None,
    events: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="TABLE",
            help="Events: onset, and any of duration, trial_type, modulation. For several files, "
            "repeat it or give a pattern. Default: a BIDS recording's own.",
        ),
    ] = None,
    codes: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column of event codes; 0 is none.")
    ] = None,
    trigger: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="A line that leaves its resting level at each event."),
    ] = None,
    rest: Annotated[
        float | None, typer.Option(metavar="LEVEL", help="The trigger's resting level, if unclear.")
    ] = None,
    debounce: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="The longest break within one pulse of the trigger. Default: found from the line.",
        ),
    ] = None,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give every event this duration.")
    ] = None,
    pool: Annotated[
        bool, typer.Option("--pool", help="Treat all events as one condition.")
    ] = False,
    each: Annotated[
        bool, typer.Option("--each", help="Give each event its own amplitude.")
    ] = False,
    family: Annotated[Family, typer.Option(case_sensitive=False)] = Family.double_gamma,
    parameter: Settings = None,
    contrast: Contrasts = None,
    lags: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="START STOP", help="The seconds that --family free or fir spans."),
    ] = None,
    window: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="START STOP", help="Fit only these seconds around each onset."),
    ] = None,
    runs: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Run labels: each has its own drift and clock."),
    ] = None,
    confound: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column to fit beside the response. Repeatable."),
    ] = None,
    high_pass: HighPass = None,
    drift: Drift = "auto",
    noise: Noise = "ar",
) -> None:
    """Estimate a response to the events in --events, --codes or --trigger.

    Writes parameters.tsv, amplitudes.tsv (for a free form, responses.tsv), any contrasts.tsv,
    fit.zip and report.html. If anything fails, earlier results stay as they were.
    """
    from neurobasis.core.checks import check_number
    from neurobasis.core.cli import print_understood
    from neurobasis.core.outputs import fit_folder
    from neurobasis.kernels._cli.events import (
        coded_events,
        events_files,
        listed_events,
        triggered_events,
    )
    from neurobasis.kernels._cli.recordings import Study, read_recording, sort_files
    from neurobasis.kernels._models.known.fit_response import fit_response
    from neurobasis.kernels._models.known.result import ResponseFit

    paths, listings = sort_files(tables, events or [])
    if sum(map(bool, (listings, codes, trigger))) > 1:
        raise ValueError("Give the events with exactly one of --events, --codes and --trigger.")
    if trigger is None and (rest is not None or debounce is not None):
        raise ValueError("--rest and --debounce describe the line of --trigger; give that too.")
    if pool and each:
        raise ValueError("--pool and --each contradict one another; give one of them.")
    if contrast and (pool or each):
        raise ValueError("--contrast compares conditions, so it cannot go with --pool or --each.")
    if time is not None and interval is not None:
        raise ValueError("Give either --time or --interval, and not both.")
    if interval is not None:
        check_number("--interval", interval, above=0)
    for name, seconds in (("--duration", duration), ("--debounce", debounce)):
        if seconds is not None:
            check_number(name, seconds, minimum=0)
    response = chosen_response(family, parameter or [], lags)

    # Read the recordings and their events.
    recordings = [
        read_recording(
            path,
            signals=signal or [],
            confounds=confound or [],
            marker=codes or trigger,
            runs=runs,
            time=time,
            interval=interval,
            start=start,
        )
        for path in paths
    ]
    if codes:
        found = [coded_events(recording, codes) for recording in recordings]
    elif trigger:
        found = [triggered_events(recording, trigger, rest, debounce) for recording in recordings]
    else:
        listings = events_files(recordings, listings)
        found = listed_events(
            recordings, listings, runs=runs, duration=duration, keep_untyped=pool or each
        )
    if duration is not None:
        found = [table.assign(duration=duration) for table in found]
    study = Study(recordings, found)
    data = study.arguments()
    understood = study.summary()
    if pool:
        understood["Events"] += ", pooled as one condition"
        data["conditions"] = None
    if each:
        understood["Events"] += ", each with its own amplitude"
        ends = list(accumulate(map(len, data["onsets"]), initial=1))
        data["conditions"] = [range(first, stop) for first, stop in pairwise(ends)]
    understood["Confounds"] = ", ".join(confound or [])
    contrasts = [_contrast(text, found) for text in contrast or []]

    inputs = [listings, [recording.file.files for recording in recordings]]
    with fit_folder(out, writes=_OUTPUTS, inputs=inputs) as stage:
        print_understood(understood)
        result = fit_response(
            response=response,
            window=window,
            high_pass=high_pass,
            drift=number_or_word(drift),
            noise=number_or_word(noise),
            **data,
        )
        _write_fit(stage, result, contrasts, ", ".join(path.name for path in paths))
    assert result.events is not None
    longest = result.events["duration"].max()
    kind = f"of up to {longest:.3g} s" if longest else "as impulses"
    peak = f"peak at {result.kernel.peak_time:.2f} s"
    if isinstance(result, ResponseFit):
        low, high = result.summary().iloc[-1][["lower", "upper"]]
        peak += f" (95% interval {low:.2f} to {high:.2f})" if low < high else ""
    typer.echo(
        f"{len(result.events)} events {kind}: {peak}, R² {result.r2:.3f}. "
        f"Report: {out / 'report.html'}"
    )


def _write_fit(
    folder: Path, result: ResponseFit | FreeFormFit, contrasts: list[tuple[str, str]], source: str
) -> None:
    import pandas as pd

    from neurobasis.core.tables import write_table
    from neurobasis.kernels._models.known.result import ResponseFit
    from neurobasis.kernels._report.known import free_form_report, response_report

    tested = None
    if contrasts:
        tested = pd.concat(_tested(result, contrasts), names=["contrast"]).reset_index("contrast")
        write_table(tested, folder / "contrasts.tsv")
    if isinstance(result, ResponseFit):
        write_table(result.summary(), folder / "parameters.tsv")
        write_table(result.amplitudes, folder / "amplitudes.tsv")
        report = response_report(result, source, tested)
    else:
        write_table(result.summary(), folder / "responses.tsv")
        write_table(result.measures, folder / "parameters.tsv")
        report = free_form_report(result, source)
    result.save(folder / "fit.zip")
    report.save(folder / "report.html")


@app.command("map")
def map_responses(
    images: Annotated[
        list[Path],
        typer.Argument(
            metavar="BOLD...",
            help="One person's runs, as volumes or surfaces; or an fMRIPrep folder.",
        ),
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Folder for the results.")
    ] = Path("kernels-map"),
    events: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="TABLE",
            help="Events, one table for each run: repeat it or give a pattern. Default: a BIDS "
            "run's own.",
        ),
    ] = None,
    pool: Annotated[
        bool, typer.Option("--pool", help="Treat all events as one condition.")
    ] = False,
    drive: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Map the lag of this signal, such as respiration volume."
        ),
    ] = None,
    drive_table: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="TABLE",
            help="Where --drive stands, one for each run: with a sidecar, a column time, or a row "
            "for each volume. Default: the run's BIDS physiology.",
        ),
    ] = None,
    family: Annotated[Family, typer.Option(case_sensitive=False)] = Family.double_gamma,
    width: Annotated[
        bool, typer.Option("--width", help="Estimate the response's width as well as its lag.")
    ] = False,
    parameter: Settings = None,
    contrast: Contrasts = None,
    fdr: Annotated[
        float, typer.Option(metavar="RATE", help="False discovery rate of the responding voxels.")
    ] = 0.01,
    mask: Annotated[Path | None, typer.Option(metavar="IMAGE", help="The voxels to fit.")] = None,
    confounds: Annotated[
        list[Path] | None, typer.Option(metavar="TABLE", help="Confounds, one table for each run.")
    ] = None,
    confound_columns: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Which confounds, such as 'trans_?,rot_?', or none."),
    ] = None,
    confound_strategy: ConfoundStrategy = None,
    high_pass: HighPass = None,
    drift: Drift = "auto",
    noise: Noise = "ar",
    select: Select = None,
    raw: RawFolder = None,
    tr: RepetitionTime = None,
    start: StartTime = None,
) -> None:
    """Estimate the lag, peak time, width and amplitude of the response in every voxel.

    Writes a map of each with its standard error, voxels.tsv, maps.zip and report.html. If anything
    fails, earlier results stay as they were.
    """
    from neurobasis.core.bids import gather_runs
    from neurobasis.core.cli import print_understood
    from neurobasis.core.images import map_patterns
    from neurobasis.core.outputs import fit_folder
    from neurobasis.kernels._cli.recordings import read_drives
    from neurobasis.kernels._families.response import Response
    from neurobasis.kernels._inputs.images import checked_events
    from neurobasis.kernels._models.known.maps import fit_response_maps

    if family not in _WIDTHS:
        raise ValueError(f"Maps take one of the families {', '.join(_WIDTHS)}.")
    if drive_table and drive is None:
        raise ValueError("--drive-table holds the column of --drive; give that too.")
    free = ["lag", _WIDTHS[family]] if width else ["lag"]
    response = chosen_response(family, parameter or [], free=free)
    assert isinstance(response, Response)

    # Headers and tables come first: they are quick to read, and most mistakes show in them.
    runs = gather_runs(
        images,
        select=select,
        raw=raw,
        events=events,
        confounds=confounds,
        columns=confound_columns,
        strategy=confound_strategy,
        t_r=tr,
        start=start,
        mask=mask,
        one_subject=True,
    )
    understood = runs.summary(times=True, events=True)
    tables = checked_events(runs)
    if tables is None and drive is None:
        raise ValueError("The runs have no events. Give --events, or --drive.")
    if tables and pool:
        tables = [table.assign(trial_type="events") for table in tables]
        understood["Events"] += ", pooled as one condition"
    drives, drive_files = read_drives(runs, drive, drive_table or []) if drive else (None, [])
    if drive:
        understood["Drive"] = f"{drive}, from {', '.join(path.name for path in drive_files)}"
    understood["Response"] = (
        f"{family}, estimating {', '.join(response.free_parameters) or 'nothing'}"
    )
    contrasts = [_contrast(text, tables or []) for text in contrast or []]

    writes = ["voxels.tsv", "maps.zip", "report.html", *map_patterns(*_STEMS)]
    with fit_folder(out, writes=writes, inputs=[runs.inputs, mask, drive_files]) as stage:
        print_understood(understood)
        maps = fit_response_maps(
            runs,
            response,
            onsets=tables,
            drive=drives,
            high_pass=high_pass,
            drift=number_or_word(drift),
            noise=number_or_word(noise),
            mask=mask,
            fdr=fdr,
        )
        _write_maps(stage, maps, contrasts, ", ".join(run.name for run in runs))
    peaks = maps.table["peak_time"].dropna()
    middle = f", with a median peak at {peaks.median():.2f} s" if len(peaks) else ""
    typer.echo(
        f"{len(peaks):,} of {len(maps.table):,} respond{middle}. Report: {out / 'report.html'}"
    )


def _contrast(text: str, events: list[pd.DataFrame]) -> tuple[str, str]:
    """Split A:B into two conditions, whose names may hold colons themselves."""
    names = sorted({str(name) for table in events for name in table["trial_type"]})
    for first in names:
        for second in names:
            if first != second and text == f"{first}:{second}":
                return first, second
    raise ValueError(f"--contrast takes two conditions as A:B; found {text!r}. They are: {names}.")


def _tested(
    result: ResponseFit | FreeFormFit | ResponseMaps, contrasts: list[tuple[str, str]]
) -> dict[str, pd.DataFrame]:
    """Return the table of each contrast, under the name A-minus-B."""
    labels: dict[str, Hashable] = {str(label): label for label in result.conditions}
    return {f"{a}-minus-{b}": result.contrast({labels[a]: 1, labels[b]: -1}) for a, b in contrasts}


def _write_maps(
    folder: Path, maps: ResponseMaps, contrasts: list[tuple[str, str]], source: str
) -> None:
    from neurobasis.core.tables import write_table
    from neurobasis.kernels._report.known import maps_report

    assert maps.space is not None
    table = maps.table.reset_index(drop=True)
    tested = _tested(maps, contrasts)
    for name, found in tested.items():
        table[f"contrast-{name}"] = found["estimate"].to_numpy()
        table[f"contrast-{name}_z"] = found["z"].to_numpy()

    stems: set[str] = set()
    for column in table:
        if any(fnmatchcase(column, stem) for stem in _STEMS):
            # A condition's name becomes part of a file's, which must differ from all others.
            stem = re.sub(r"[^\w-]+", "-", column)[:100]
            while stem.lower() in stems:
                stem += "-2"
            stems.add(stem.lower())
            maps.space.write_maps(folder / stem, table[column].to_numpy(float))
    write_table(maps.space.column_table().reset_index(drop=True).join(table), folder / "voxels.tsv")
    maps.save(folder / "maps.zip")
    maps_report(maps, source, tested).save(folder / "report.html")
