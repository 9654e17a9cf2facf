"""Timings of the command line. This process counts towards peak memory, so it imports little."""

import subprocess
import sys
from pathlib import Path

from neurobasis.core import load

NEUROBASIS = Path(sys.executable).with_name("neurobasis")


def command(stopwatch, arguments):
    with stopwatch:
        subprocess.run([NEUROBASIS, *arguments], check=True, stdout=subprocess.DEVNULL)


def fit_command(stopwatch, n_factors, seed):
    options = ["--factors", str(n_factors), "--seed", str(seed), "--out", "out"]
    command(stopwatch, ["tfa", "fit", "bold.nii.gz", *options])
    return {"centers": load("out/model.zip").centers_}
