import base64
import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from neurobasis.core.plotting import get_axes, new_figure
from neurobasis.core.report import Report, format_value


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(report.html())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.lasttag != "style":
            self.texts.append(data.strip())

    def find(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_every_text_stays_text():
    name = '"><script>alert(1)</script>{{ 1 }}'
    table = pd.DataFrame({name: [name]}, index=pd.Index([name], name=name))
    report = Report(name, name).section(name).section("Other").text(name).warning(name)
    report.facts({name: name}).table(table, name).figure(new_figure(1, 1), name).embed(name, name)
    page = Page(report)
    assert not page.find("script")
    assert page.texts.count(name) == 16
    (frame,) = page.find("iframe")
    assert (frame["srcdoc"], frame["sandbox"]) == (name, "allow-scripts")


def test_names_wrap_after_underscores_and_stay_text():
    name = "<b>_r2"
    page = Report("Fit").facts({name: 1}).table(pd.DataFrame({name: [1]})).html()
    assert page.startswith("<!DOCTYPE html>")
    assert page.count("&lt;b&gt;_<wbr>r2") == 2


def test_page_is_self_contained_and_names_its_software(tmp_path):
    report = Report("R² fit").section("A").figure(new_figure(1, 1)).section("B")
    page = Page(report)
    (source,) = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert base64.b64decode(source.removeprefix("data:image/png;base64,"))[:4] == b"\x89PNG"
    assert [a["href"] for a in page.find("a")] == [f"#{s['id']}" for s in page.find("section")]
    assert f"numpy {np.__version__}" in page.texts
    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8") == report.html()


def test_long_table_says_that_it_is_cut():
    page = Page(Report("T").table(pd.DataFrame({"n": range(500), "x": 0.5}), max_rows=2))
    expected = ["n", "x", "0", "0.5", "1", "0.5", "The first 2 of 500 rows are shown."]
    assert page.texts[3:10] == expected


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.123456, "0.1235"),
        (np.float32(29398.4), "29398"),
        (1.5e-9, "1.5e-09"),
        (2024, "2024"),
        (np.nan, "–"),
        (np.True_, "yes"),
        (np.eye(2), "(1, 0), (0, 1)"),
        ({"low": 0.5}, "low: 0.5"),
        ([0] * 13, "0, " * 12 + "… (13 in all)"),
    ],
)
def test_values(value, text):
    assert format_value(value) == text


def test_reports_leave_pyplot_alone():
    script = """
import sys
from neurobasis.core.plotting import get_axes, new_figure
from neurobasis.core.report import Report
figure = new_figure()
get_axes(figure.subplots()).plot([1, 2])
Report("T").figure(figure).html()
sys.exit("matplotlib.pyplot" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_new_axes_belong_to_pyplot():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    ax = get_axes(figsize=(3, 2))
    assert ax.figure is pyplot.gcf()
    assert get_axes(ax) is ax
    pyplot.close(ax.figure)


def test_a_figure_is_drawn_as_savefig_draws_it_and_left_as_it_was():
    figures = [new_figure(3, 2), new_figure(3, 2)]
    for figure in figures:
        figure.add_subplot(xlabel="Time").plot([0, 2, 1])
    canvas, dpi, expected = figures[0].canvas, figures[0].dpi, io.BytesIO()
    page = Report("Figure").figure(figures[0]).html()
    assert (figures[0].canvas, figures[0].dpi) == (canvas, dpi)
    figures[1].savefig(expected, dpi=144)
    found = base64.b64decode(page.split("image/png;base64,")[1].split('"')[0])
    np.testing.assert_array_equal(
        imread(io.BytesIO(found)), imread(io.BytesIO(expected.getvalue()))
    )


def test_the_suffix_chooses_markdown_or_latex_and_text_stays_text(tmp_path):
    report = Report("a_b", "50%").section("$x$").warning("*").facts({"α": 0.12345})
    report.table(pd.DataFrame({"a|b": [r"\input{x}"]}), "Rows").figure(new_figure(1, 1), "Unseen")
    report.save(tmp_path / "report.MD")
    report.save(tmp_path / "report.tex")
    markdown = (tmp_path / "report.MD").read_text(encoding="utf-8").split("\n\n")
    assert markdown[:5] == [r"# a\_b", "50%", r"## \$x\$", r"**\***", "**α**: 0.1235"]
    assert markdown[5:7] == ["| a\\|b |\n|---|\n| \\\\input{x} |", "Rows"]
    assert markdown[7].startswith("Made with")
    latex = (tmp_path / "report.tex").read_text(encoding="utf-8")
    for expected in (r"\title{a\_b}", r"50\%", r"\textbf{$\alpha$}", r"\textbackslash{}input\{x\}"):
        assert expected in latex


def test_a_drawing_is_drawn_once_and_only_for_the_page():
    drawn = []
    report = Report("Title").drawing(lambda ax: drawn.append(ax.plot([0, 1])), "A line")
    assert "A line" not in report.markdown() + report.latex()
    assert not drawn
    assert report.html().count("data:image/png") == report.html().count('alt="A line"') == 1
    assert len(drawn) == 1


def test_text_can_hold_the_rows_that_the_page_cuts():
    table = pd.DataFrame({"name": ["first", "second"]})
    report = Report("Title").table(table, max_rows=1, whole_in_text=True)
    assert "second" not in report.html()
    assert "| second |" in report.markdown()
    assert "are shown" not in report.markdown()
