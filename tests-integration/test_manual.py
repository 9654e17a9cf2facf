"""The Python in every README and page of the manual runs as written."""

import doctest
import re
from contextlib import nullcontext
from importlib.metadata import metadata
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
NAMES = ["core", "encoding", "kernels", "mfpca", "synthstudy", "tfa"]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("README.md", "docs/*.md", "docs/guides/*.md", "docs/methods/*.md")
    for path in sorted(ROOT.glob(pattern))
}
# A package's README is read as its wheel ships it.
PAGES |= {f"packages/{n}/README.md": metadata(f"neurobasis-{n}")["Description"] for n in NAMES}


def blocks(page, language):
    """Each fenced block, after enough empty lines that a traceback gives its line in the page."""
    text = PAGES[page]
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("name", NAMES)
def test_every_package_has_examples_to_run(name):
    guide = f"docs/guides/{name}.md"
    assert blocks(f"packages/{name}/README.md", "python")
    assert blocks(guide, "python") or blocks(guide, "pycon")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run_in_order(page):
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        warning = re.search(r"# Warns of (.*)\.", block)
        with pytest.warns(UserWarning, match=warning[1]) if warning else nullcontext():
            exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "pycon")])
def test_transcripts_print_what_they_show(page):
    transcript = doctest.DocTestParser().get_doctest(
        "".join(blocks(page, "pycon")), {}, page, "", 0
    )
    outcome = doctest.DocTestRunner().run(transcript)
    assert outcome.attempted
    assert not outcome.failed
