import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import butter, filtfilt, lfilter

from neurobasis.core import load
from neurobasis.core.cli import main
from neurobasis.core.images import read_images
from neurobasis.kernels import (
    DoubleGamma,
    Gamma,
    Gaussian,
    Matern32,
    Response,
    TimeSeries,
    filter_drive,
    fit_response,
    fit_response_maps,
    regressor,
)

TIMES = 1.5 * np.arange(240)
ONSETS = np.sort(np.random.default_rng(0).uniform(0, 340, 50))
KINDS = {"a": ONSETS[::2], "b": ONSETS[1::2]}
LAGGED = Response.lag_only(DoubleGamma())
LAGS = np.linspace(-2, 3, 6)


def noise(seed, count, sd=0.4):
    return lfilter([sd], [1, -0.4], np.random.default_rng(seed).normal(size=(240, count)), axis=0)


def signals(kernel=None):
    kernels = [(kernel or DoubleGamma()).replace(lag=lag) for lag in LAGS]
    return np.transpose([regressor(k, TIMES, ONSETS, 2, np.resize([1, 0.6], 50)) for k in kernels])


@pytest.mark.parametrize(
    "response",
    [LAGGED, Response(Gaussian(2, 1)), Response(Gamma(4)), Response(Gamma(4), fixed={"lag": 0})],
    ids=["lag", "lag and width", "three", "no lag"],
)
def test_maps_agree_with_single_fits(response):
    values = signals(response.kernel)[
        :, [0, 3] if "lag" in response.free_parameters else [2, 3]
    ] + noise(1, 2)
    seen = np.ones(values.shape, bool)
    seen[60:70, 1] = False
    options = {"onsets": KINDS, "durations": 2, "runs": TIMES > 180, "confounds": noise(2, 3)}
    maps = fit_response_maps(TimeSeries(values, TIMES, seen), response, noise=1, **options)
    for channel, row in maps.table.iterrows():
        series = TimeSeries(values[:, channel], TIMES, seen[:, channel])
        fit = fit_response(series, response, noise=1, **options)
        contrast = fit.contrast({"a": 1, "b": -1}).loc[0]
        row["d"], row["d_se"] = maps.contrast({"a": 1, "b": -1}).iloc[channel, :2]
        for name, value, error in [
            ("peak_time", fit.kernel.peak_time, fit.standard_errors["peak_time"]),
            ("peak_height_b", *fit.amplitudes.loc[1, ["peak_height", "peak_height_se"]]),
            ("d", contrast.estimate, contrast.standard_error),
        ]:
            assert row[name] == pytest.approx(value, abs=0.1 * error)
            assert row[f"{name}_se"] == pytest.approx(error, rel=0.1)
        assert row["fwhm"] == pytest.approx(fit.fwhm, rel=0.02)
        assert row["r2"] == pytest.approx(fit.r2, abs=0.01)


def test_intervals_cover_and_noise_gets_no_lag():
    values = noise(3, 4200)
    values[:, :1200] += np.tile(signals(), 200)
    values[:, -1] = 5
    table = fit_response_maps(values, LAGGED, onsets=KINDS, durations=2, t_r=1.5).table
    hits = abs(table.lag[:1200] - np.tile(LAGS, 200)) < 1.96 * table.lag_se[:1200]
    assert 0.93 < hits.mean() < 0.97
    assert 0.03 < (table.p[1200:] < 0.05).mean() < 0.07
    assert table.lag[1200:].notna().mean() < 0.01
    assert table.amplitude_a[1200:-1].mean() == pytest.approx(0, abs=0.01)
    assert table.iloc[-1][["lag", "amplitude_a", "r2", "p"]].isna().all()


def test_filtered_data_keep_their_amplitudes_and_errors():
    values = filtfilt(*butter(4, 0.4), np.tile(signals(), 50) + noise(4, 300), axis=0)
    table = fit_response_maps(values, LAGGED, onsets=KINDS, durations=2, t_r=1.5).table
    assert table.amplitude_a.mean() == pytest.approx(1, abs=0.05)
    assert not table.prewhitened.any()
    assert np.mean(abs(table.lag - np.tile(LAGS, 50)) < 1.96 * table.lag_se) > 0.88


def test_the_lags_of_a_drive_in_two_runs(tmp_path):
    fine, truth = np.arange(-30, 390, 0.25), [-6, 2, 11]
    drives = [TimeSeries(Matern32(3).sample(fine, random_state=i), fine) for i in (0, 1)]
    runs = [
        np.hstack([filter_drive(Gaussian(1, lag), z, TIMES) for lag in truth]) + noise(i, 3)
        for i, z in enumerate(drives)
    ]
    maps = fit_response_maps(runs, Response.lag_only(Gaussian()), drive=drives, t_r=1.5)
    assert_allclose(maps.table.lag, truth, atol=0.2)
    maps.report(tmp_path / "report.html")
    with pytest.raises(ValueError, match="no image"):
        maps.to_image("lag")


def test_noise_alone_and_bad_input():
    with pytest.warns(UserWarning, match="No channel responds"):
        fit_response_maps(noise(5, 20), LAGGED, onsets=ONSETS, t_r=1.5)
    with pytest.raises(ValueError, match="t_r"):
        fit_response_maps(noise(5, 20), LAGGED, onsets=ONSETS)
    with pytest.raises(ValueError, match="no trace"):
        fit_response_maps(noise(5, 20), LAGGED, onsets=ONSETS + 1e4, t_r=1.5)
    with pytest.raises(ValueError, match="nothing but drift"):
        fit_response_maps(np.ones((240, 3)), LAGGED, onsets=ONSETS, t_r=1.5)


def test_a_study_in_python_and_by_the_command(tmp_path, capsys):
    nibabel = pytest.importorskip("nibabel")
    raw, prepared = tmp_path / "sub-01/func", tmp_path / "derivatives/fmriprep/sub-01/func"
    raw.mkdir(parents=True)
    prepared.mkdir(parents=True)
    (tmp_path / "dataset_description.json").write_text("{}")
    events = pd.DataFrame({"onset": ONSETS + 0.75, "duration": 2, "trial_type": ["a", "b/c"] * 25})
    names = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    for run in (1, 2):
        stem = f"sub-01_task-x_run-{run}"
        confounds = pd.DataFrame(noise(run, 8), columns=[*names, "csf", "white_matter"])
        values = (
            100 + np.tile(signals(), 4) + noise(run + 2, 24) + 5 * confounds[["csf"]].to_numpy()
        )
        image = nibabel.Nifti1Image(values.T.reshape(2, 2, 6, 240), np.eye(4))
        image.to_filename(prepared / f"{stem}_desc-preproc_bold.nii.gz")
        sidecar = '{"RepetitionTime": 1.5, "StartTime": 0.75}'
        (prepared / f"{stem}_desc-preproc_bold.json").write_text(sidecar)
        confounds.to_csv(prepared / f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False)
        events.to_csv(raw / f"{stem}_events.tsv", sep="\t", index=False)

    folder, out = prepared.parents[1], tmp_path / "out"
    lags = fit_response_maps(folder, LAGGED).to_image("lag").get_fdata()
    assert_allclose(lags.mean(axis=(0, 1)), LAGS, atol=0.2)
    assert not main(["kernels", "map", str(folder), "-o", str(out), "--contrast", "a:b/c"])
    assert_allclose(nibabel.load(out / "lag.nii.gz").get_fdata(), lags, atol=1e-5)
    difference = nibabel.load(out / "contrast-a-minus-b-c.nii.gz").get_fdata()
    assert difference.mean() == pytest.approx(0.4, abs=0.05)

    # A second fit, to a drive, replaces the first.
    pd.DataFrame({"z": signals()[:, 0]}).to_csv(tmp_path / "z.csv", index=False)
    image = str(prepared / "sub-01_task-x_run-1_desc-preproc_bold.nii.gz")
    table = str(prepared / "sub-01_task-x_run-1_desc-confounds_timeseries.tsv")
    options = ["--drive", "z", "--drive-table", str(tmp_path / "z.csv"), "--family", "gaussian"]
    assert not main(["kernels", "map", image, "--confounds", table, "-o", str(out), *options])
    assert load(out / "maps.zip").conditions[-1] in (0, "drive")

    pd.DataFrame({"time": np.arange(300), "z": np.nan}).to_csv(tmp_path / "z.csv", index=False)
    assert main(["kernels", "map", image, "-o", str(out), *options])
    assert "z.csv is empty" in " ".join(capsys.readouterr().err.split())


def test_surfaces_and_a_physiological_drive_by_the_command(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    raw, prepared = tmp_path / "sub-01/func", tmp_path / "derivatives/fmriprep/sub-01/func"
    raw.mkdir(parents=True)
    prepared.mkdir(parents=True)
    (tmp_path / "dataset_description.json").write_text("{}")

    # The belt records at 10 Hz, from 12 s before the first volume.
    fine = np.arange(3800) / 10 - 12
    breath = TimeSeries(3 + Matern32(3).sample(fine, random_state=0), fine)
    table = pd.DataFrame(np.c_[0 * fine, breath.values])
    table.to_csv(raw / "sub-01_task-rest_physio.tsv.gz", sep="\t", index=False, header=False)
    (raw / "sub-01_task-rest_physio.json").write_text(
        '{"SamplingFrequency": 10, "StartTime": -12, "Columns": ["cardiac", "respiratory"]}'
    )
    truth = {"L": [2, 4, 6], "R": [-3, 9, 11]}
    for seed, (side, lags) in enumerate(truth.items()):
        values = np.hstack([filter_drive(Gaussian(1, lag), breath, TIMES) for lag in lags])
        values = np.c_[100 + values + noise(seed, 3), 0 * TIMES]  # with a medial wall
        arrays = [nibabel.gifti.GiftiDataArray(row) for row in values.astype(np.float32)]
        stem = f"sub-01_task-rest_hemi-{side}_space-fsnative_bold"
        nibabel.GiftiImage(darrays=arrays).to_filename(prepared / f"{stem}.func.gii")
        (prepared / f"{stem}.json").write_text('{"RepetitionTime": 1.5}')

    out = tmp_path / "out"
    options = ["--drive", "respiratory", "--family", "gaussian", "--confound-columns", "none"]
    assert not main(["kernels", "map", str(prepared.parents[1]), "-o", str(out), *options])
    for side, lags in truth.items():
        (path,) = out.glob(f"lag_hemi-{side}*.gii")
        assert_allclose(nibabel.load(path).agg_data(), [*lags, np.nan], atol=0.3)


def test_maps_of_a_fixed_response():
    values = np.outer(signals()[:, 0], [1, 2]) + noise(6, 2, 0.1)
    response = Response(DoubleGamma(lag=-2), estimate=False)
    sizes = np.resize([1, 0.6], 50)
    maps = fit_response_maps(
        values, response, onsets=ONSETS, durations=2, amplitudes=sizes, t_r=1.5
    )
    assert_allclose(maps.table.amplitude, [1, 2], atol=0.05)


def test_the_localizers_maps_agree_with_single_fits(recordings):
    pytest.importorskip("nibabel")
    folder = recordings.parent / "fmri/localizer"
    events = pd.read_csv(folder / "events.tsv", sep="\t")
    values = read_images(folder / "bold.nii.gz").data
    table = fit_response_maps(values, LAGGED, onsets=events, t_r=2.4).table
    for voxel, row in table.nsmallest(60, "p")[::4].iterrows():
        fit = fit_response(
            TimeSeries(values[:, voxel], 2.4 * np.arange(125)), LAGGED, onsets=events
        )
        assert row.lag == pytest.approx(fit.kernel.lag, abs=0.1 * fit.standard_errors["lag"])


@pytest.mark.parametrize("voxel", [125, 205, 245, 490, 1155])
def test_weak_responses_of_free_width_agree_with_single_fits(recordings, voxel):
    """Their noise depends on a converged fit, or changes once whitening has moved the fit."""
    pytest.importorskip("nibabel")
    folder = recordings.parent / "fmri/localizer"
    events = pd.read_csv(folder / "events.tsv", sep="\t")
    values = read_images(folder / "bold.nii.gz").data[:, [voxel]]
    free = ("lag", "peak_scale")
    fixed = {name: value for name, value in DoubleGamma().parameters.items() if name not in free}
    response = Response(DoubleGamma(), fixed=fixed)
    row = fit_response_maps(values, response, onsets=events, t_r=2.4).table.iloc[0]
    fit = fit_response(TimeSeries(values, 2.4 * np.arange(125)), response, onsets=events)
    for name in free:
        assert abs(row[name] - fit.kernel.parameters[name]) < 0.1 * fit.standard_errors[name]


def test_the_localizer_has_interior_estimates(recordings):
    pytest.importorskip("nibabel")
    folder = recordings.parent / "fmri/localizer"
    events = pd.read_csv(folder / "events.tsv", sep="\t")
    maps = fit_response_maps(
        folder / "bold.nii.gz", Response(DoubleGamma()), onsets=events, t_r=2.4
    )
    best = maps.table.nsmallest(60, "p")
    assert not best.at_bound.any()
    assert best.peak_time.between(3, 7).all()
