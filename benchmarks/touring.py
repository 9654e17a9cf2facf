"""Take one tour of a package in this process, and write down what each step cost.

A package's ``benchmarks/tours.py`` holds a list ``TOURS`` of functions ``tour(step, size)``. A tour
uses the package as a user would, in an empty working directory, at the size ``"small"``,
``"usual"`` or ``"large"`` (ten times the usual job). Its docstring states the three sizes, and is
printed with the table. Only what runs inside a step is timed::

    with step("`TFA.fit`, array"):
        tfa = TFA(n_factors).fit(X, coords=coords)
    step.command("`tfa fit`", "tfa", "fit", "bold.nii.gz", "--output", "fit")
    step.python("Import", "from neurobasis.tfa import TFA")

Figures that a step leaves open are drawn to PNG files as part of it. The small tour is first taken
once without being recorded, so that imports count only in the steps that start a new process.
"""

import json
import runpy
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import psutil
from matplotlib import pyplot
from measure import family_bytes
from worker import cpu_seconds

MEMORY_POLL_SECONDS = 0.05


class Steps:
    """Records the time, the CPU time and the most added memory of each named block."""

    def __init__(self, rehearsal=False):
        self.rehearsal = rehearsal
        self.readings = {}

    @contextmanager
    def __call__(self, name):
        if name in self.readings:
            raise ValueError(f"Two steps are called {name!r}.")
        process, done = psutil.Process(), threading.Event()
        sizes = [family_bytes(process)]

        def sample():
            while not done.wait(MEMORY_POLL_SECONDS):
                sizes.append(family_bytes(process))

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        cpu_start, start = cpu_seconds(), time.perf_counter()
        try:
            yield
            for number in pyplot.get_fignums():
                pyplot.figure(number).savefig("figure.png")
            pyplot.close("all")
            seconds, cpu = time.perf_counter() - start, cpu_seconds() - cpu_start
        finally:
            done.set()
            sampler.join()
        added = max(*sizes, family_bytes(process)) - sizes[0]
        self.readings[name] = {"seconds": seconds, "cpu_seconds": cpu, "added_bytes": added}
        if not self.rehearsal:
            print(f"  {name}: {seconds:.3g} s, {added / 1e6:,.0f} MB", file=sys.stderr)

    def _process(self, name, arguments):
        with self(name):
            subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)

    def command(self, name, *arguments):
        """Time ``neurobasis ARGUMENTS`` from start to exit."""
        self._process(name, [Path(sys.executable).with_name("neurobasis"), *arguments])

    def python(self, name, code):
        """Time a new interpreter that runs ``code``, from start to exit."""
        self._process(name, [sys.executable, "-c", code])


def take(tour, size, rehearsal=False):
    steps = Steps(rehearsal)
    with tempfile.TemporaryDirectory(prefix="neurobasis-tour-") as scratch, chdir(scratch):
        tour(steps, size)
    return steps.readings


def main(file, names, sizes, output):
    tours = {tour.__name__: tour for tour in runpy.run_path(file)["TOURS"]}
    if unknown := set(names) - set(tours):
        sys.exit(f"No tour is called {min(unknown)}. Tours: {', '.join(tours)}.")
    records = {}
    for name in names or tours:
        take(tours[name], "small", rehearsal=True)
        records[name] = {"description": " ".join(tours[name].__doc__.split())}
        for size in sizes:
            print(f"{name}, {size}", file=sys.stderr)
            records[name][size] = take(tours[name], size)
    Path(output).write_text(json.dumps(records))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
