"""The benchmarks of maps and free forms: problems, our side, the peers', and their judgement.

Libraries are imported where they are used, as each side runs in its own environment.
"""

import numpy as np

RATE, FIRST_LAG, LAST_LAG = 128, -0.1, 0.4


def voxels(seed, width, count=50_000):
    """Double gammas with their own lags, sizes and noise. Every fifth voxel has no response."""
    from scipy.stats import gamma

    rng, times = np.random.default_rng(seed), 2.0 * np.arange(240)
    onsets, conditions = np.sort(rng.uniform(0, 460, 60)), np.arange(60) % 2
    lags = rng.uniform(-2, 3, 200)
    scales = rng.uniform(0.8, 1.25, 200) if width else np.ones(200)
    since = times[:, None] - onsets - lags[:, None, None]
    curves = gamma.pdf(since, 6, scale=scales[:, None, None]) - gamma.pdf(since, 16) / 6
    signals = curves @ (1 + 0.5 * conditions) / curves.max(axis=(1, 2))[:, None]

    kind = rng.integers(0, 200, count)
    heights = rng.uniform(0.5, 1.25, count) * (np.arange(count) % 5 > 0)
    noise, memory = rng.standard_normal((290, count)), rng.uniform(0.1, 0.6, count)
    for row in range(1, 290):
        noise[row] += memory * noise[row - 1]
    values = 100 + signals[kind].T * heights + noise[50:]
    truth = np.where(heights > 0, [lags[kind], scales[kind]], np.nan)
    return {"values": values, "onsets": onsets, "conditions": conditions, "truth": truth}


def double_gamma(width):
    from neurobasis.kernels import DoubleGamma, Response

    free = ["lag", "peak_scale"] if width else ["lag"]
    return Response(
        DoubleGamma(), fixed={k: v for k, v in DoubleGamma().parameters.items() if k not in free}
    )


def maps(stopwatch, values, onsets, conditions, width):
    from neurobasis.kernels import fit_response_maps

    events = {"onsets": onsets, "conditions": conditions, "t_r": 2.0}
    fit_response_maps(values, double_gamma(width), **events)  # As for nilearn, this is not timed.
    with stopwatch:
        table = fit_response_maps(values, double_gamma(width), **events).table
    names = ["lag", "peak_scale"] if width else ["lag"]
    errors = [f"{name}_se" for name in names]
    return {"estimates": table[names].to_numpy().T, "errors": table[errors].to_numpy().T}


def nilearn_fir(stopwatch, values, onsets, conditions):
    """The array interface, which is faster than `FirstLevelModel`. The lag is the highest bin's."""
    import pandas as pd
    from nilearn.glm.first_level import make_first_level_design_matrix, run_glm

    events = pd.DataFrame({"onset": onsets, "duration": 2.0, "trial_type": conditions})

    def fit():
        times = 2.0 * np.arange(len(values))
        design = make_first_level_design_matrix(times, events, "fir", fir_delays=range(12))
        return design, *run_glm(values, design.to_numpy(), "ar1")

    fit()  # A virtual machine can take longer to supply fresh memory than the fit takes.
    with stopwatch:
        design, labels, results = fit()
    columns = [[design.columns.get_loc(f"{k}_delay_{i}") for i in range(12)] for k in (0, 1)]
    lags = np.empty(len(labels))
    for label, result in results.items():
        lags[labels == label] = 2.0 * result.theta[columns].sum(axis=0).argmax(axis=0) + 1 - 5
    return {"estimates": lags[None]}


def map_quality(answer, truth):
    misses = np.abs(answer["estimates"] - truth[: len(answer["estimates"])])
    found, real = np.isfinite(answer["estimates"][0]), np.isfinite(truth[0])
    quality = {
        "median error of the lag": np.nanmedian(misses[0]),
        "responses found": found[real].mean(),
        "lags given to noise": found[~real].mean(),
    }
    for name, miss, error in zip(["lag", "width"], misses, answer.get("errors", []), strict=False):
        quality[f"coverage of the {name}"] = np.mean((miss <= 1.96 * error)[found & real])
    return quality


def agreement(stopwatch, count):
    from neurobasis.kernels import TimeSeries, fit_response, fit_response_maps

    problem, response = voxels(0, width=False), double_gamma(width=False)
    events = {"onsets": problem["onsets"], "conditions": problem["conditions"]}
    table = fit_response_maps(problem["values"], response, t_r=2.0, **events).table
    gaps = []
    with stopwatch:
        for voxel in table.index[table["responds"]][:count]:
            series = TimeSeries(problem["values"][:, voxel], 2.0 * np.arange(240))
            fit = fit_response(series, response, **events)
            gaps.append(abs(fit.kernel.lag - table["lag"][voxel]) / fit.standard_errors["lag"])
    return {"within 0.1": np.mean(np.less(gaps, 0.1)), "median": np.median(gaps), "most": max(gaps)}


def coverage(stopwatch, replicates):
    from scipy.signal import lfilter

    from neurobasis.kernels import Gaussian, Response, TimeSeries, fit_response, regressor

    truth, times, hits = Gaussian(1.5, 5.0), np.arange(300.0), {}
    with stopwatch:
        for noise, memory in (("white", 0.0), ("AR", 0.7)):
            for seed in range(replicates):
                rng = np.random.default_rng(seed)
                onsets = rng.uniform(0, 290, 25)
                values = lfilter([0.3], [1, -memory], rng.standard_normal(400))[100:]
                series = TimeSeries(values + regressor(truth, times, onsets), times)
                table = fit_response(series, Response(Gaussian()), onsets=onsets).summary()
                for row in table[:2].itertuples():
                    hit = row.lower <= truth.parameters[row.parameter] <= row.upper
                    hits.setdefault(f"{row.parameter}, {noise}", []).append(hit)
    return {name: np.mean(found) for name, found in hits.items()}


def varying_trials(stopwatch, replicates):
    """Two conditions that are alike, in trials whose sizes have an SD of half their mean."""
    from scipy.signal import lfilter

    from neurobasis import kernels

    bold, skin = kernels.DoubleGamma(lag=0.5), kernels.BatemanSCR(0.8, 4, 1.4)
    designs = {  # the kernel, the mean time between events, the interval, and the noise
        "slow": (bold, 15, 1, (0.2, 0.4)),
        "fast": (bold, 5, 1, (0.2, 0.4)),
        "skin": (skin, 20, 0.5, (0.03, 0.9)),
    }
    hits = {}
    with stopwatch:
        for name, (truth, gap, interval, (sd, memory)) in designs.items():
            times = np.arange(0, 600, interval)
            response = kernels.Response.lag_only(truth.replace(lag=0))
            for seed in range(replicates):
                rng = np.random.default_rng([seed, gap])
                onsets = np.cumsum(rng.uniform(0.6, 1.4, 560 // gap) * gap)
                values = kernels.regressor(truth, times, onsets, 0, rng.normal(1, 0.5, len(onsets)))
                values += lfilter([sd], [1, -memory], rng.standard_normal(len(times)))
                kinds = rng.permutation(len(onsets)) % 2
                series = kernels.TimeSeries(values, times)
                fit = kernels.fit_response(series, response, onsets=onsets, conditions=kinds)
                peak = fit.summary().iloc[-1]
                hit = peak.lower <= truth.peak_time <= peak.upper
                hits.setdefault(f"lag, {name}", []).append(hit)
                hit = fit.contrast({0: 1, 1: -1}).p[0] > 0.05
                hits.setdefault(f"contrast, {name}", []).append(hit)
    return {name: np.mean(found) for name, found in hits.items()}


def listening(seed):
    """An envelope, and 64 channels that follow it under slow noise: 20 minutes, and 4 held out."""
    from scipy.signal import butter, fftconvolve, lfilter

    rng, n = np.random.default_rng(seed), 24 * 60 * RATE
    envelope = np.abs(lfilter(*butter(2, 8, fs=RATE), rng.standard_normal(n)))
    envelope = (envelope - envelope.mean()) / envelope.std()
    lags = np.arange(round(LAST_LAG * RATE)) / RATE
    peaks = [(0.05, 0.015), (0.1, 0.025), (0.19, 0.04)]
    waves = np.array([np.exp(-0.5 * ((lags - at) / spread) ** 2) for at, spread in peaks])
    curves = 0.03 * rng.normal([1, -1, 0.7], 0.5, (64, 3)) @ waves
    values = fftconvolve(envelope[:, None], curves.T, axes=0)[:n]
    values += lfilter([0.5], [1, -0.95], rng.standard_normal((n, 64)), axis=0)
    values += 0.5 * rng.standard_normal((n, 64))
    cut = 20 * 60 * RATE
    return {
        "drive": envelope[:cut],
        "values": values[:cut],
        "new": envelope[cut:],
        "truth": values[cut:],
    }


def free_form(stopwatch, drive, values, new):
    from neurobasis.kernels import FreeForm, TimeSeries, fit_response

    times = np.arange(len(drive)) / RATE
    response = FreeForm(FIRST_LAG, LAST_LAG)
    with stopwatch:
        fit = fit_response(TimeSeries(values, times), response, drive=TimeSeries(drive, times))
    times = times[: len(new)]
    return {"prediction": fit.predict(times, drive=TimeSeries(new, times))}


def mtrf(stopwatch, drive, values, new):
    from mtrf import TRF

    model, penalties = TRF(), list(np.logspace(-1, 5, 7))
    trials = np.split(drive[:, None], 20), np.split(values, 20)
    with stopwatch:
        model.train(*trials, RATE, FIRST_LAG, LAST_LAG, penalties, k=5, seed=0, verbose=False)
    return {"prediction": model.predict(new[:, None])[0]}


def prediction_quality(answer, truth):
    a, b = (x - x.mean(axis=0) for x in (answer["prediction"], truth))
    correlations = np.sum(a * b, axis=0) / np.sqrt(np.sum(a * a, axis=0) * np.sum(b * b, axis=0))
    return {"held-out r": correlations.mean()}
