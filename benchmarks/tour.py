"""Time every feature of a package at three sizes: Markdown on stdout, progress on stderr."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import environment
from table import number

SIZES = ("small", "usual", "large")
HEADER = (
    "| Step | Small | Usual | Large | Large ÷ usual | Memory, large | Usual, one thread |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a package's benchmarks folder")
    parser.add_argument("names", nargs="*", help="tours; all by default")
    parser.add_argument("--size", action="append", choices=SIZES, help="may be repeated")
    parser.add_argument(
        "--cpu-time", action="store_true", help="CPU time on one thread, for a busy machine"
    )
    return parser.parse_args()


def take(folder, names, sizes, threads):
    """The records of the tours, taken in a fresh process."""
    with tempfile.TemporaryDirectory(prefix="neurobasis-tour-") as scratch:
        output = Path(scratch, "records.json")
        job = {"file": str(folder / "tours.py"), "names": names, "sizes": sizes}
        done = subprocess.run(
            [
                sys.executable,
                Path(__file__).with_name("touring.py"),
                json.dumps(job | {"output": str(output)}),
            ],
            env=environment(folder, threads) | {"MPLBACKEND": "agg"},
            stdout=sys.stderr,
        )
        if done.returncode:
            sys.exit(done.returncode)
        return json.loads(output.read_text())


def rows(record, serial, clock):
    """A row for each step. A cell is empty where a step was not taken at that size."""
    for name in dict.fromkeys(name for size in SIZES for name in record.get(size, ())):
        small, usual, large = (record.get(size, {}).get(name) for size in SIZES)
        times = [
            f"{number(reading[clock])} s" if reading else ""
            for reading in (small, usual, large, serial.get(name))
        ]
        growth = f"{large[clock] / usual[clock]:.1f}×" if usual and large else ""
        memory = f"{large['added_bytes'] / 1e6:,.0f} MB" if large else ""
        yield f"| {' | '.join([name, *times[:3], growth, memory, times[3]])} |"


def main():
    args = parse_arguments()
    folder, sizes = args.folder.resolve(), args.size or SIZES
    records = take(folder, args.names, sizes, "1" if args.cpu_time else "default")
    serial = {}
    if "usual" in sizes and not args.cpu_time:
        serial = take(folder, args.names, ["usual"], "1")
    for name, record in records.items():
        clock = "cpu_seconds" if args.cpu_time else "seconds"
        table = rows(record, serial.get(name, {}).get("usual", {}), clock)
        print(f"**{name}**: {record['description']}", "", HEADER, *table, "", sep="\n")


if __name__ == "__main__":
    main()
