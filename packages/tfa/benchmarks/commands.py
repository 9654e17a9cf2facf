"""Timings of the command line. This process counts towards peak memory, so it imports little."""

import subprocess
import sys
from pathlib import Path

NEUROBASIS = Path(sys.executable).with_name("neurobasis")


def command(stopwatch, arguments):
    with stopwatch:
        subprocess.run([NEUROBASIS, *arguments], check=True, stdout=subprocess.DEVNULL)
