"""Reports and plots over a whole design, and the commands that run one."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
from toy_study import generate, mean, toy
from typer.testing import CliRunner

from neurobasis.core import load
from neurobasis.core.plotting import new_figure
from neurobasis.core.report import Report
from neurobasis.synthstudy import Study, performance, plotting, to_markdown
from neurobasis.synthstudy._cli import app


@pytest.fixture
def ax():
    return new_figure(8, 4).add_subplot()


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture(scope="module")
def wild():
    def unstable(x, n, replicate):
        return {"b": 1e6, "se": 1e6} if (n, replicate) == (5, 7) else mean(x)

    return toy({"mean": mean, "unstable": unstable}).run(40, 0)


def test_wild_estimates_are_pointed_out_and_kept(wild, tmp_path):
    bias = wild.performance().query("measure == 'bias'")
    assert bias["note"].tolist() == ["", "wild estimates: 1", "", ""]
    assert bias["value"].iloc[1] == pytest.approx(1e6 / 40, abs=1)
    wild.report(tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert re.search(r"\| unstable +\| +1 \|.*\| +7 \|", text)
    assert "Which factors matter for: Bias" in text
    assert "by_n" not in text.replace("\\", "")


def test_wild_estimates_do_not_flatten_the_plots(wild):
    summary, rows = wild.performance(), wild.table.query("n == 5")
    assert np.ptp(plotting.forest(summary, ax=new_figure(4, 4).gca()).ax.get_xlim()) < 2
    assert np.ptp(plotting.nested_loop(summary, ax=new_figure(4, 4).gca()).ax.get_ylim()) < 2
    assert plotting.heat_map(summary, ax=new_figure(4, 4).gca()).ax.images[0].norm.vmax < 1
    pairs = plotting.scatter(rows, "mean", "unstable", estimate="b", ax=new_figure(4, 4).gca())
    assert np.ptp(pairs.ax.get_ylim()) < 5
    assert "wild pairs (1)" in pairs.caption


def test_the_zip_plot_has_every_cell(wild, ax):
    plot = plotting.zip_plot(**wild.estimates(), ax=ax)
    assert len(plot.data) == len(wild.table)
    assert plot.statistics["by_n"].tolist() == [5, 5, 20, 20]
    assert [panel.get_xlim()[1] < 5 for panel in ax.child_axes] == [True] * 4


@pytest.mark.parametrize(("n_cells", "n_figures"), [(5, 2), (61, 1)])
def test_a_report_draws_the_intervals_of_every_cell(n_cells, n_figures, ax, monkeypatch, tmp_path):
    results = toy(levels=range(5, 5 + n_cells)).run(4, 0)
    drawings = []
    monkeypatch.setattr(Report, "drawing", lambda _, draw, *a, **k: drawings.append(draw))
    results.report(tmp_path / "report.md")
    zips = [each for each in drawings if each.func.__name__ == "draw_zip"]
    assert len(zips) == n_figures
    assert sum(len(draw(ax=ax).data) for draw in zips) == len(results.table)


def test_factors_keep_their_names():
    table = pd.DataFrame({"n": 7, "by_hand": "x", "method": "m", "estimate": [1.0, 2.0]})
    text = to_markdown(performance(table, replicate=None, by=["n", "by_hand"]))
    heading = text.splitlines()[0].replace("\\", "").replace("|", " ").split()
    assert heading[:5] == ["n", "by_hand", "measure", "m", "replicates"]


def test_power_curves(ax):
    study = Study(generate, {"mean": mean}, {"n": [40, 10, 20], "shift": [0, 0.5]})
    summary = study.run(30, 0).performance()
    plotting.power_curve(summary, "n", ax=ax)
    rates = summary.query("measure == 'rejection' and shift == 0.5").sort_values("by_n")
    assert ax.lines[1].get_label() == "mean, shift = 0.5"
    assert ax.lines[1].get_xydata().tolist() == rates[["by_n", "value"]].to_numpy().tolist()


def test_summarize_uses_the_tables_own_limits_and_several_method_columns(tmp_path):
    table = pd.DataFrame({"model": ["a", "a", "b", "b"] * 2, "fit": ["ml", "reml"] * 4})
    table = table.assign(replicate=np.arange(8) // 4, estimate=3.0, se=1.0, pvalue=0.5)
    table = table.assign(**{"CI lower": -1.0, "CI upper": 7.0, "converged": [False] + [True] * 7})
    table.to_csv(tmp_path / "t.csv", index=False)

    def measures(*options):
        common = ["--method", "model", "--method", "fit", "--truth", 0, "--out", tmp_path / "out"]
        printed = command("summarize", tmp_path / "t.csv", *common, *options)
        summary = pd.read_csv(tmp_path / "out" / "performance.tsv", sep="\t")
        rows = summary[summary["method"] == "a / ml"].set_index("measure")["value"]
        return printed, rows[["coverage", "rejection", "nonconvergence_rate"]].tolist()

    printed, found = measures()
    assert "its own, CI lower to CI upper" in printed
    assert found == [1, 0, 0.5]
    assert measures("--lower", "none", "--p-value", "none")[1] == [0, 1, 0.5]


STUDY = """
from neurobasis.synthstudy import Study

def method(x, replicate):
    return {"b": x + 1 / (replicate - 2)}

study = Study(lambda rng, size: rng.normal(size=size).mean(), {"m": method}, {"size": [2, 3]})
if __name__ == "__main__":
    raise SystemExit("This is not run.")
"""


def test_run_and_status(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    file, store = tmp_path / "paper.py", tmp_path / "paper-store"
    file.write_text(STUDY)
    command("run", file, "--replicates", 10, "--range", "0:4", "--seed", 1)
    command("run", file, "--range", "6:8")
    printed = command("status", store)
    assert "12 of 20 rows, 2 failed" in printed
    assert "4:6, 8:10" in printed
    assert not (tmp_path / "paper-results").exists()

    command("run", file)
    assert "20 of 20 rows" in command("status", store)
    assert len(load(tmp_path / "paper-results" / "results.zip").table) == 20
    summary = pd.read_csv(tmp_path / "paper-results" / "performance.tsv", sep="\t")
    assert {"estimand", "measure", "value", "mcse"} <= set(summary)
    file.write_text(STUDY.replace("- 2", "+ 2"))
    command("run", file)
    assert re.search(r"method m changed.*20 of 20 rows\n", command("status", store), re.DOTALL)

    with pytest.raises(ValueError, match="START:STOP"):
        command("run", file, "--range", "1-5")
    with pytest.raises(ValueError, match="Choose one with --study"):
        command("run", file, "--study", "other")


def test_a_cluster_runs_the_modules_beside_the_file_as_they_are_now(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    file = tmp_path / "paper.py"
    file.write_text(
        "from beside import draw, fit\nfrom neurobasis.synthstudy import Study\n"
        "study = Study(draw, {'m': fit})"
    )
    settings = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster:
        for shift in (1, 20):
            source = f"def draw(rng):\n    return 0.0\ndef fit(x):\n    return x + {shift}\n"
            (tmp_path / "beside.py").write_text(source)
            command("run", file, "--replicates", 3, "--scheduler", cluster.scheduler_address)
            del sys.modules["beside"]
            table = load(tmp_path / "paper-results" / "results.zip").table
            assert table["estimate"].tolist() == [shift] * 3


def test_the_report_of_estimators_beside_a_test(tmp_path):
    study = Study(
        lambda rng, n, effect: generate(rng, n) + effect,
        {"mean": mean, "sign": lambda x: {"reject": (x > 0).all()}},
        {"n": [5, 10, 20], "effect": [0, 1]},
        truth=lambda x, effect: {"b": effect},
    )
    results = study.run(200, 0)
    for name in ("report.md", "report.html"):
        results.report(tmp_path / name)
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "5, 10, 20" in text
    assert "b, whose true value runs from 0 to 1" in text
    assert "matter for: Bias. None beyond Monte-Carlo error" in text
    assert "matter for: Empirical SE. These terms" in text
    assert "200 / 0" not in text
    assert "no usable" not in text
    assert "Type I error" in (tmp_path / "report.html").read_text(encoding="utf-8")
