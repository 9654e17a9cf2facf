"""The ``neurobasis kernels`` command. The library is imported only once it runs."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from .known.result import ResponseFit
    from .response import Response

app = typer.Typer(add_completion=False, rich_markup_mode=None)


class Family(StrEnum):
    double_gamma = "double_gamma"
    gamma = "gamma"
    gaussian = "gaussian"
    bateman = "bateman"


# Ranges in seconds that hold the usual physiological responses. Other parameters are held.
_RANGES = {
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


@app.callback()
def kernels() -> None:
    """Temporal responses: how a recording delays and smooths known events."""


@app.command()
def fit(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="The recording, one row per sample.")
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
        float | None, typer.Option(metavar="SECONDS", help="Time between rows, in place of --time.")
    ] = None,
    events: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE", help="Events: onset, and any of duration, trial_type, modulation."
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
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Hold a parameter (lag=0) or give its range (lag=-2:8). Repeatable.",
        ),
    ] = None,
    window: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="START STOP", help="Fit only these seconds around each onset."),
    ] = None,
    runs: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Run labels: each has its own drift and clock."),
    ] = None,
    drift: Annotated[int, typer.Option(metavar="DEGREE", help="Of the drift polynomial.")] = 1,
    noise: Annotated[str, typer.Option(metavar="MODEL", help="ar, white, or an order.")] = "ar",
) -> None:
    """Estimate a response to the events in --events, --codes or --trigger.

    Writes parameters.tsv, amplitudes.tsv, fit.zip and report.html. If anything fails, earlier
    results stay as they were.
    """
    import numpy as np

    from neurobasis.core.outputs import staged_directory
    from neurobasis.core.tables import label_column, read_table

    from .known import tables
    from .known.fitting import fit_response

    if sum(source is not None for source in (events, codes, trigger)) != 1:
        raise ValueError("Give the events with exactly one of --events, --codes and --trigger.")
    if rest is not None and trigger is None:
        raise ValueError("--rest is the resting level of --trigger; give both or neither.")
    if pool and each:
        raise ValueError("--pool and --each contradict one another; give one of them.")
    response = _response(family, parameter or [])
    with staged_directory(out) as stage:
        recording = read_table(table)
        labels = None if runs is None else label_column(recording, runs)
        used = [name for name in (codes, trigger, runs) if name is not None]
        series, names, clocks = tables.read_series(
            recording, signal or [], time, interval, used, labels
        )
        if events is not None:
            listed = read_table(events, text=["trial_type", "condition"])
            found = tables.listed_events(listed, runs, clocks)
        elif codes is not None:
            found = tables.coded_events(recording, codes, series.times, labels)
        else:
            found = tables.triggered_events(recording, str(trigger), series.times, labels, rest)
        if duration is not None:
            found["durations"] = duration
        if pool:
            found.pop("conditions", None)
        if each:
            found["conditions"] = range(1, len(found["onsets"]) + 1)
        result = fit_response(
            series,
            response,
            **found,
            window=window,
            runs=labels,
            drift=drift,
            noise=int(noise) if noise.isdecimal() else noise.lower(),
            channels=names,
        )
        _write(stage, result, table.name)
    error = result.standard_errors["peak_time"]
    longest = float(np.max(found.get("durations", 0)))
    kind = f"of up to {longest:.3g} s" if longest else "as impulses"
    typer.echo(
        f"{len(found['onsets'])} events {kind}: peak at {result.kernel.peak_time:.2f} s "
        f"(standard error {error:.2g}), R² {result.r2:.3f}. Report: {out / 'report.html'}"
    )


def _response(family: Family, settings: list[str]) -> Response:
    from neurobasis.core.checks import check_choice

    from .families import BatemanSCR, DoubleGamma, Gamma, Gaussian
    from .response import Response

    kernel = {
        Family.double_gamma: DoubleGamma(),
        Family.gamma: Gamma(),
        Family.gaussian: Gaussian(),
        Family.bateman: BatemanSCR(),
    }[family]
    values, bounds = kernel.parameters, dict(_RANGES[family])
    for setting in settings:
        key, _, text = setting.partition("=")
        name = check_choice("The name in --set", key.strip().lower(), values)
        try:
            low, high = map(float, text.split(":") if ":" in text else (text, text))
        except ValueError:
            raise ValueError(f"--set takes lag=0 or lag=-2:8; found {setting!r}.") from None
        values[name], bounds[name] = min(max(values[name], low), high), (low, high)
        if low == high:
            del bounds[name]
    fixed = {name: value for name, value in values.items() if name not in bounds}
    return Response(kernel.replace(**values), fixed=fixed, bounds=bounds)


def _write(folder: Path, result: ResponseFit, source: str) -> None:
    from neurobasis.core.tables import write_table

    from .reports import response_report

    write_table(result.summary(), folder / "parameters.tsv")
    write_table(result.amplitudes, folder / "amplitudes.tsv")
    result.save(folder / "fit.zip")
    response_report(result, source).save(folder / "report.html")
