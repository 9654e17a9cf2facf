"""Plots, reports, archives and the command."""

import json

import numpy as np
import pandas as pd
import pytest
from mfpca_reference import DATA, real
from numpy.testing import assert_allclose, assert_array_equal

from neurobasis.core import load
from neurobasis.core.cli import main
from neurobasis.core.outputs import fit_folder
from neurobasis.core.plotting import new_figure
from neurobasis.core.tables import read_table
from neurobasis.mfpca import Curves, SparseMFPCA, plotting, select_sparse_mfpca_bandwidths


def axes():
    return new_figure().add_subplot()


def test_plots_show_the_fit(likelihood_fit):
    fit, curves = likelihood_fit, likelihood_fit.curves_
    pairs = plotting.plot_design(curves, ax=axes()).collections[0].get_array().sum()
    assert pairs == np.sum(curves.sample.n_rows * (curves.sample.n_rows - 1))
    assert plotting.plot_scree(fit, ax=axes()).lines[0].get_ydata()[-1] == pytest.approx(
        100 * fit.explained_variance_ratio_.sum()
    )
    high = plotting.plot_modes(fit, 2, "y", ax=axes()).lines[0].get_ydata()
    assert_allclose(high, fit.inverse_transform([[0, 2 * fit.eigenvalues_[1] ** 0.5]])[0, :, 1])
    path = plotting.plot_planar_paths(fit, curves[3], ax=axes()).lines[0].get_xydata()
    assert_allclose(path, fit.predict(curves[3])[0])
    assert_allclose(
        plotting.plot_paths(fit, curves[3], 1, ax=axes()).lines[0].get_ydata(), path[:, 1]
    )
    surface = plotting.plot_covariance(fit, ("x", "y"), ax=axes()).collections[0].get_array()
    assert_array_equal(surface, fit.covariance_[:51, 51:])


def test_plot_draws_components_at_one_standard_deviation(likelihood_fit):
    fit = likelihood_fit
    drawn = [line.get_ydata() for line in fit.plot(axes()).lines if len(line.get_ydata()) == 51]
    energy = np.trapezoid(np.square(drawn), fit.grid_).reshape(2, 2).sum(axis=1)
    assert_allclose(energy, fit.eigenvalues_)


def test_components_count_from_one(smoother_fit):
    labels = [1, 2]
    assert smoother_fit.variance_table()["component"].tolist() == labels
    assert smoother_fit.eigenfunction_bands(20).ids.tolist() == labels
    with pytest.raises(ValueError, match="component"):
        plotting.plot_modes(smoother_fit, 0, ax=axes())


def test_every_result_saves_and_reports(smoother_fit, planted, tmp_path):
    curves = smoother_fit.curves_
    selections = [
        select_sparse_mfpca_bandwidths(
            curves, mean_bandwidths=[h], covariance_bandwidths=[0.2], measurement_error=0.003
        )
        for h in (0.3, 1e-6)
    ]
    others = [smoother_fit.predict_bands(curves[:3]), smoother_fit.calibration(), smoother_fit]
    for result in [*selections, *others, curves, planted]:
        ax = axes()
        assert result.plot(ax) is ax
        assert ax.lines or ax.texts
        result.save(tmp_path / "result.zip")
        load(tmp_path / "result.zip").report(tmp_path / "page.html")
        assert "<img" in (tmp_path / "page.html").read_text(encoding="utf-8")
    planted.save(tmp_path / "truth.zip")
    assert_array_equal(load(tmp_path / "truth.zip").curves.values, planted.curves.values)


def run(table, out, options):
    return main(["mfpca", "fit", str(table), "--out", str(out), *options.split()])


def test_fit_command_keeps_names_as_text(planted, tmp_path, capsys):
    table = planted.curves[:40].to_table().rename(columns={"x": "<script>", "y": r"$\b$"})
    table["curve"] = table["curve"].replace("P001-T01", "=SUM(A1)")
    table["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta((365 * table["time"]).round(), "D")
    table.to_csv(tmp_path / "visits.csv", index=False)
    out, options = tmp_path / "out", r"--curve CURVE --time time --channels <script>,$\b$"
    assert run(tmp_path / "visits.csv", out, f"{options} --range 2024-02-01,2024-12-01") == 0
    fit = load(out / "model.zip")
    assert f"{fit.n_outside_} more lie outside" in capsys.readouterr().out
    assert_allclose(read_table(out / "scores.tsv")[["score_1", "score_2"]], fit.scores_)
    components = read_table(out / "components.tsv")
    assert_allclose(components["component_1"][51:], fit.eigenfunctions_[0, :, 1])
    assert components["time"].iloc[0].startswith("2024-02-01")
    assert "'=SUM(A1)" in (out / "scores.tsv").read_text(encoding="utf-8")
    assert "<script>" not in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--channels x,z", "no column 'z'"),
        ("--channels participant", "column 'participant', line 2"),
        ("--channels x --log x", "no logarithm"),
        ("--channels x --range 1,0", "--range must be"),
        ("--channels x --range 4,5", "Too few curves"),
    ],
)
def test_bad_commands_leave_earlier_results(options, message, tmp_path, capsys):
    with fit_folder(tmp_path, writes=["scores.tsv"]) as stage:
        (stage / "scores.tsv").write_text("earlier")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    assert run(DATA / "scenario_a.csv", tmp_path, f"--curve curve --time t {options}") == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_fit_command_never_overwrites_its_input(tmp_path, capsys):
    saved = (DATA / "scenario_a.csv").read_bytes()
    (tmp_path / "scores.tsv").write_bytes(saved)
    assert run(tmp_path / "scores.tsv", tmp_path, "--curve curve --time t --channels x") == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert (tmp_path / "scores.tsv").read_bytes() == saved


def test_fit_command_says_what_it_understood_before_it_fits(tmp_path, capsys):
    text = "Visits\nid,day,x,site\n1,0,2.5,a\n1,1,.,a\n2,0,3.5,b\n2,9,4,b\n"
    (tmp_path / "t.csv").write_text(text)
    options = "--curve id --time day --channels x --range 0,5"
    assert run(tmp_path / "t.csv", tmp_path / "out", options) == 2  # Two curves are too few.
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "Table: t.csv: 4 rows, 4 columns; skipped as titles or comments: line 1",
        "Curves: 2, by id",
        "Time: day, from 0 to 9",
        "Channels: x (3 values)",
        "Left out: rows without a value: 1; values outside --range: 1; columns: site",
    ]


def test_polars_frames_give_the_same_curves():
    pl = pytest.importorskip("polars")
    columns = {"id": ["b", "a", "a"], "t": [0, 5, 1], "x": [0.3, None, 0.2], "y": [1.0, 2, 3]}
    names = {"curve": "id", "time": "t", "channels": ["x", "y"]}
    found = Curves.from_table(pl.DataFrame(columns), **names)
    expected = Curves.from_table(pd.DataFrame(columns), **names)
    pd.testing.assert_frame_equal(found.to_table(), expected.to_table())
    frames = [pl.DataFrame({"x": [1.0], "y": [2.0]}), pl.DataFrame({"y": [4.0], "x": [3.0]})]
    assert Curves.from_arrays([[0], [0]], frames).values.tolist() == [[1, 2], [3, 4]]


def test_fit_command_on_real_patients(tmp_path):
    options = "--curve id --time day --channels bili,albumin,chol --log bili,chol"
    assert run(real("pbcseq.csv"), tmp_path, options) == 0
    fit, status = (
        load(tmp_path / "model.zip"),
        pd.read_csv(real("pbcseq.csv")).groupby("id")["status"],
    )
    died = (status.first() == 2).to_numpy()
    assert abs(np.corrcoef(fit.scores_[:, 0], died)[0, 1]) > 0.5


def test_qualify_command(tmp_path):
    assert main(["mfpca", "qualify", "--out", str(tmp_path / "evidence.json")]) == 0
    assert json.loads((tmp_path / "evidence.json").read_text())["passed"] is True


def test_fit_command_leaves_out_curves_without_a_covariate_and_names_coded_levels(tmp_path, capsys):
    table = pd.read_csv(DATA / "scenario_b.csv")
    number = pd.factorize(table["curve"])[0]
    table["site"] = np.where(number < 3, np.nan, number % 3)
    table["x"] += 5 * (table["site"] == 2)
    table.to_csv(tmp_path / "t.csv", index=False)
    options = "--curve curve --time t --channels x --formula C(site)"
    assert run(tmp_path / "t.csv", tmp_path / "out", options) == 0
    printed = capsys.readouterr().out
    assert "curves without site: 3" in printed
    assert "For site: 2 minus 0, the simultaneous 95% band of x leaves zero over 100%" in printed
    assert len(read_table(tmp_path / "out" / "scores.tsv")) == 45
    effects = read_table(tmp_path / "out" / "effects.tsv")["effect"].unique().tolist()
    assert effects == ["mean", "site: 1 minus 0", "site: 2 minus 0"]

    # In Python every curve must get a score, so the error gives the line that leaves them out.
    read = {"curve": "curve", "time": "t", "channels": "x"}
    curves = Curves.from_table(table, covariates="site", **read)
    with pytest.raises(ValueError, match=r"3 of 48 curves have no 'site'.*\['site'\].notna\(\)\]"):
        SparseMFPCA(formula="site").fit(curves)
    assert len(curves[curves.covariates["site"].notna()]) == 45
    assert Curves.from_table(table, covariates=None, log=None, **read).covariates is None


def test_the_report_of_a_large_fit_takes_no_refit(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1000, 1)) + rng.normal(size=(1000, 40))
    fit = SparseMFPCA().fit(Curves.from_matrix(values, np.arange(40)))
    monkeypatch.delattr(SparseMFPCA, "_refit")
    fit.report(tmp_path / "page.html")
    assert "From 750 of the fitted curves" in (tmp_path / "page.html").read_text(encoding="utf-8")
