"""A Sphinx extension that runs each guide's tutorial, and shows what it prints, warns and draws.

A tutorial is the section whose heading begins with "Tutorial". Its Python blocks run in order, in
an empty folder.
"""

import io
import re
import tempfile
import warnings
from contextlib import chdir, redirect_stdout
from pathlib import Path

from matplotlib import pyplot

TUTORIAL = re.compile(r"^## Tutorial.*?(?=^## |\Z)", flags=re.DOTALL | re.MULTILINE)
BLOCK = re.compile(r"^```python\n(.*?)^```\n", flags=re.DOTALL | re.MULTILINE)
FIGURES = "_figures"


def run_tutorial(app, page, source):
    names = {"__name__": "__main__"}
    figures = []
    Path(app.srcdir, FIGURES).mkdir(exist_ok=True)

    def with_output(block):
        shown = block[0]
        with redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            warnings.showwarning = lambda message, kind, *_: print(f"{kind.__name__}: {message}")
            exec(compile(block[1], page, "exec"), names)
        if printed.getvalue():
            shown += f"\n```text\n{printed.getvalue()}```\n"
        for number in pyplot.get_fignums():
            figures.append(f"{FIGURES}/{Path(page).name}-{len(figures) + 1}.png")
            pyplot.figure(number).savefig(Path(app.srcdir, figures[-1]), dpi=110)
            shown += f"\n![The figure that this code draws](/{figures[-1]})\n"
        pyplot.close("all")
        return shown

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        source[0] = TUTORIAL.sub(lambda section: BLOCK.sub(with_output, section[0]), source[0])


def setup(app):
    app.connect("source-read", run_tutorial)
