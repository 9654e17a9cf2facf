"""Every feature of kernels at three sizes."""

import warnings
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.signal import lfilter

from neurobasis.core import load
from neurobasis.kernels import (
    BatemanSCR,
    BoundWarning,
    DoubleGamma,
    FreeForm,
    Gamma,
    Gaussian,
    Identity,
    Matern32,
    Prior,
    Response,
    SampledKernel,
    SharedResponseGP,
    SharedResponseModel,
    TimeSeries,
    compare_models,
    filter_drive,
    fit_response,
    fit_response_maps,
    group_response,
    make_multimodal_data,
    plotting,
    regressor,
)

warnings.simplefilter("ignore", BoundWarning)
SCALE = {"small": 0.2, "usual": 1, "large": 10}


def save_and_load(result):
    result.save("result.zip")
    load("result.zip")


def bold_recording(scans):
    """Twelve regions whose responses differ a little, with AR(1) noise that they partly share."""
    rng, times = np.random.default_rng(11), 0.8 * np.arange(scans)
    onsets = np.sort(rng.uniform(0, times[-1] - 10, scans // 8))
    kinds = rng.choice(["face", "house", "word"], len(onsets))
    columns = [
        regressor(DoubleGamma(5.5, 1.1, lag=lag), times, onsets, 1.5, 1.0 + (kinds == "face"))
        for lag in rng.normal(0.7, 0.3, 12)
    ]
    noise = rng.normal(size=(scans, 12)) + 0.5 * rng.normal(size=(scans, 1))
    values = 100 + np.transpose(columns) + lfilter([0.8], [1, -0.5], noise, axis=0)
    return TimeSeries(values, times), onsets, kinds


def bold(step, size):
    series, onsets, kinds = bold_recording(round(1200 * SCALE[size]))
    times, runs = series.times, np.arange(len(series.times)) // 240
    response = Response(DoubleGamma(), fixed={"peak_shape": 6, "undershoot_shape": 16})
    events = {"onsets": onsets, "durations": 1.5, "runs": runs}
    step.python("Import `regressor`", "from neurobasis.kernels import DoubleGamma, regressor")
    step.python("Import `fit_response`", "from neurobasis.kernels import fit_response")
    with step("`regressor`, five families, and as `hrf_model`"):
        sampled = SampledKernel([0, 5, 15, 30], [0, 1, -0.2, 0])
        for kernel in (Gaussian(2, 6), Gamma(), DoubleGamma(), BatemanSCR(), sampled):
            regressor(kernel, times, onsets, 1.5)
            kernel(0.8)
    with step("`fit_response`, 12 channels"):
        fit = fit_response(series, response, conditions=kinds, **events)
    with step("The same, white noise"):
        fit_response(series, response, conditions=kinds, noise="white", **events)
    with step("One channel, an amplitude for each event"):
        one = TimeSeries(series.values[:, 0], times)
        fit_response(one, Response.lag_only(DoubleGamma()), conditions=range(len(onsets)), **events)
    with step("With six confounds and a high-pass filter"):
        motion = np.random.default_rng(0).normal(size=(len(times), 6)).cumsum(axis=0)
        fit_response(series, response, confounds=motion, high_pass=1 / 128, **events)
    with step("`FreeForm`, with its AIC and a contrast"):
        free = fit_response(series, FreeForm(0, 24), conditions=kinds, **events)
        assert np.isfinite(free.aic)
        free.contrast({"face": 1, "house": -1})
    with step("`group_response` of 20, and a test"):
        group_response([free] * 10 + [replace(free, curves=2 * free.curves)] * 10, channel=0).test(
            curves={"face": 1, "house": -1}
        )
    with step("`fit_response_maps`, 1,200 channels"):
        many = np.tile(series.values, 100) + np.random.default_rng(1).normal(
            size=(len(times), 1200)
        )
        lag_only = Response.lag_only(DoubleGamma())
        fit_response_maps(many, lag_only, conditions=kinds, t_r=0.8, **events)
    with step("Summary, save and load"):
        fit.summary()
        save_and_load(fit)
    with step("`plot`, `plot_fit`"):
        fit.plot()
        fit.plot_fit()
    with step("`report`"):
        fit.report("report.html")
    pd.DataFrame({"time": times, "bold": series.values[:, 0]}).to_csv("bold.csv", index=False)
    table = pd.DataFrame({"onset": onsets, "duration": 1.5, "trial_type": kinds})
    table.to_csv("events.tsv", sep="\t", index=False)
    step.command("`kernels fit --events`", "kernels", "fit", "bold.csv", "--events", "events.tsv")


def images(step, size):
    rng, times = np.random.default_rng(14), 1.5 * np.arange(300)
    shape = 25, 32, round(25 * SCALE[size])
    events = pd.DataFrame({"onset": np.sort(rng.uniform(0, 430, 60)), "duration": 2.0})
    events["trial_type"] = rng.choice(["face", "house", "word"], len(events))
    events.to_csv("events.tsv", sep="\t", index=False)

    # A fifth of the voxels respond, each slice at its own lag.
    values = lfilter([1], [1, -0.4], rng.standard_normal((*shape, len(times)), np.float32))
    for z, lag in enumerate(rng.uniform(-1, 2, shape[2])):
        sizes = rng.normal(1, 0.3, len(events)) + 0.5 * (events["trial_type"] == "face")
        values[:5, :, z] += regressor(DoubleGamma(lag=lag), times, events["onset"], 2.0, sizes)
    image = nib.Nifti1Image((1000 + 10 * values).astype(np.int16), np.diag([3.0, 3, 3, 1]))
    image.header.set_zooms((3, 3, 3, 1.5))
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename("bold.nii.gz")

    response = Response.lag_only(DoubleGamma())
    with step("`fit_response_maps`, array"):
        fit_response_maps(values.reshape(-1, len(times)).T, response, onsets=events, t_r=1.5)
    with step("`fit_response_maps`, image"):
        maps = fit_response_maps("bold.nii.gz", response, onsets=events)
    with step("A contrast, `to_image`, save and load"):
        maps.contrast({"face": 1, "house": -1})
        maps.to_image("peak_time")
        save_and_load(maps)
    with step("`report`"):
        maps.report("report.html")
    command = "kernels", "map", "bold.nii.gz", "--events", "events.tsv", "--contrast", "face:house"
    step.command("`kernels map`", *command, "--out", "lags")
    step.command("`kernels map --width`", *command, "--width", "--out", "widths")


def physiology(step, size):
    rng, times = np.random.default_rng(12), np.arange(round(60_000 * SCALE[size])) / 100
    slots = np.arange(5, times[-1] - 15, 15)
    onsets = slots + rng.uniform(0, 3, len(slots))
    noise = lfilter([0.004], [1, -0.998], rng.normal(size=len(times)))
    noise += 0.01 * rng.normal(size=len(times))
    sizes = rng.lognormal(0, 0.3, len(onsets))
    skin = TimeSeries(regressor(BatemanSCR(0.8, 4, 1.4), times, onsets, 0, sizes) + noise, times)
    response = Response(BatemanSCR(), bounds={"rise": (0.1, 1.99), "decay": (2, 20), "lag": (0, 6)})
    with step("`fit_response`, whole recording"):
        fit = fit_response(skin, response, onsets=onsets)
    with step("The same, in windows"):
        fit_response(skin, response, onsets=onsets, window=(-1, 10))
    with step("`report`, long recording"):
        fit.report("report.html")
    frames = np.arange(0, times[-1], 1 / 25)
    with step("`Matern32.sample`, `filter_drive` of 25 Hz"):
        light = TimeSeries(Matern32(0.7).sample(frames, random_state=1), frames)
        pupil = TimeSeries(filter_drive(Gamma(4, 0.2, 0.3), light, times)[:, 0] + noise, times)
    with step("`fit_response`, drive"):
        fit_response(pupil, Response(Gamma(3.5, 0.25)), drive=light)
    with step("`Matern32` likelihood and smoothing"):
        Matern32(2.0).log_likelihood(pupil, 0.01)
        Matern32(2.0).smooth(pupil, 0.01)
    trigger = regressor(Identity(), times, onsets, 0.5)
    table = pd.DataFrame({"time": times, "eda": skin.values[:, 0], "trigger": trigger})
    table.to_csv("skin.csv", index=False, float_format="%.6f")
    options = "--trigger", "trigger", "--family", "bateman"
    step.command("`kernels fit --trigger`", "kernels", "fit", "skin.csv", *options)


def study(subjects, duration, runs=1, own_clocks=False):
    """Three latents, seen in ratings at 4 Hz and in 30 regions whose responses differ by subject.

    On their own clocks, subjects' scans start at any time, jitter, and are sometimes censored.
    """
    rng, data = np.random.default_rng(13), {f"s{i}": {} for i in range(subjects)}
    loadings = {name: (rng.normal(size=(3, 3)), rng.normal(size=(3, 30))) for name in data}
    kernels = {name: Gamma(4.5, 1, rng.normal(1, 0.3)) for name in data}
    grid = np.arange(-40, duration + 5, 0.1)
    for run in range(runs):
        latent = TimeSeries(Matern32(4.0).sample(grid, 3, rng), grid)
        quick = np.arange(0, duration, 0.25)
        direct = filter_drive(Identity(), latent, quick)
        for name, (first, second) in loadings.items():
            slow = np.arange(0, duration, 1.5)
            seen = rng.random(len(slow)) > 0.05 * own_clocks
            slow += own_clocks * (rng.uniform(0, 1.5) + rng.uniform(0, 0.01, len(slow)))
            rating, scans = direct @ first, filter_drive(kernels[name], latent, slow) @ second / 2.5
            scans += lfilter([1], [1, -0.3], rng.normal(size=scans.shape), axis=0)
            data[name][run] = {
                "rating": TimeSeries((rating + rng.normal(size=rating.shape)) / 2, quick),
                "bold": TimeSeries(scans / 2, slow, seen),
            }
    return data


def bold_response(pooling="shared"):
    bounds = {"scale": (0.5, 1.6), "lag": (-3, 5)}
    return {"bold": Response(Gamma(4), pooling, fixed={"shape": 4}, bounds=bounds)}


def regularised(step, size):
    count = round(8 * SCALE[size])
    data, apart = study(count, 180, 2), study(count, 180, 2, own_clocks=True)

    def model(pooling="shared", **settings):
        return SharedResponseModel(3, latent_dt=1.0, responses=bold_response(pooling), **settings)

    step.python("Import the latent models", "from neurobasis.kernels import SharedResponseModel")
    with step("`make_multimodal_data`"):
        make_multimodal_data({"bold": Gamma()}, n_participants=count, n_features=30, duration=360)
    with step("`SharedResponseModel.fit`"):
        srm = model().fit(data)
    with step("Partial pooling"):
        model("partial").fit(data)
    with step("Partial pooling, own clocks"):
        partial = model("partial").fit(apart)
    with step("Population latents"):
        model(latent_pooling="population").fit(data)
    with step("`infer_latent`, `predict` within subjects"):
        srm.infer_latent(data)
        srm.predict(data, "bold")
    with step("`predict` across subjects, own clocks"):
        partial.predict(apart, "bold", source="across")
    with step("`compare_models`, two models"):
        compare_models({"response": model(), "none": SharedResponseModel(3)}, data)
    with step("`calibrate` as many newcomers"):
        partial.calibrate({f"new {name}": own for name, own in apart.items()}, "training")
    with step("Summary, save, load, `plot`, `report`"):
        partial.summary()
        save_and_load(partial)
        partial.plot()
        partial.report("report.html")


def gaussian_process(step, size):
    duration = 240 * SCALE[size]
    data, apart = study(4, duration), study(4, duration, own_clocks=True)

    def model(n_factors=3, **settings):
        priors = {"bold": {"scale": Prior.lognormal(0, 0.5), "lag": Prior.normal(0, 3)}}
        defaults = {"responses": bold_response(), "priors": priors, "length_scale": 4.0}
        return SharedResponseGP(n_factors, noise=Prior.lognormal(-1.4, 1), **defaults | settings)

    with step("`SharedResponseGP.fit`"):
        gp = model().fit(data)
    with step("Own clocks, learned time scale"):
        model(length_scale=Prior.lognormal(1.2, 0.5, 2, 10)).fit(apart)
    with step("Two surplus factors"):
        model(5).fit(data)
    with step("`infer_latent`, `predict`, with variances"):
        latent = gp.infer_latent(data)
        gp.predict(data, "bold", source="both")
    with step("Defaults: factors, time scale and ranges from the data"):
        SharedResponseGP(responses={"bold": Response(Gamma(4), fixed={"shape": 4})}).fit(data)
    with step("`score`, `sample_latent`"):
        gp.score(data)
        gp.sample_latent(data, 100, random_state=0)
    with step("Summary, save, load, plots, `report`"):
        gp.summary()
        save_and_load(gp)
        gp.plot()
        latent[0].plot()
        gp.report("report.html")
    with step("The five explanatory figures"):
        plotting.plot_families()
        plotting.plot_drive()
        plotting.plot_parameters(Gamma())
        plotting.plot_time_scale()
        plotting.plot_support()
