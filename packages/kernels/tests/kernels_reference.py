"""Benchmark problems, and slow, obvious versions of the two latent models."""

import numpy as np
from scipy import stats

from neurobasis.kernels import Gaussian, Matern32, Prior, Response, TimeSeries, filter_drive

SLOW = {"slow": Response(Gaussian(1, 2), bounds={"width": (0.3, 3), "lag": (0, 8)})}
PRIORS = {"slow": {"width": Prior.uniform(0.3, 3), "lag": Prior.uniform(0, 8)}}
NOISE = Prior.lognormal(np.log(0.25), 1)


def cosines(participants=2, duration=120, K=1, rate=2, features=5, seed=0, lags=None):
    """The small problem by default: "slow" sees the latents through Gaussian(1.5, 4)."""
    rng = np.random.default_rng(seed)
    omega, phase = rng.standard_t(3, (K, 500)) / 3, rng.uniform(0, 2 * np.pi, (K, 500))

    def signal(times, width, lag):
        waves = np.cos(np.multiply.outer(times - lag, omega) + phase)
        return np.sqrt(2 / 500) * np.sum(np.exp(-0.5 * (width * omega) ** 2) * waves, axis=2)

    def stream(values, times, count):
        values = values @ (rng.standard_normal((count, K)) / np.sqrt(K)).T
        return TimeSeries(values + 0.5 * rng.standard_normal(values.shape), times)

    quick, slow = np.arange(duration * rate + 1) / rate, np.arange(duration // 2 + 1) * 2.0
    direct = signal(quick, 0, 0)
    return {
        f"p{i}": {
            "fast": stream(direct, quick, 2),
            "slow": stream(signal(slow, 1.5, lag), slow, features),
        }
        for i, lag in enumerate(lags or [4] * participants)
    }


def ragged(duration=30, K=2, seed=0):
    """Two runs with masks, uneven times and an absent stream."""
    rng, data = np.random.default_rng(seed), {}
    for p, streams in cosines(2, 2 * duration, K, features=3, seed=seed).items():
        for modality, series in streams.items():
            for run, start in (("a", 0), ("b", duration)):
                rows = (series.times >= start) & (series.times < start + duration)
                values, times = series.values[rows], series.times[rows]
                mask = np.ones(values.shape, bool)
                if p == "p1":
                    mask = rng.random(values.shape) < 0.8
                    times = times + rng.uniform(0, 0.2, len(times))
                own = data.setdefault(p, {}).setdefault(run, {})
                own[modality] = TimeSeries(np.where(mask, values, np.nan), times, mask)
    del data["p1"]["b"]["fast"]
    return data


def entries(model, data, run):
    """Each seen value of a run, as (kernel, time, loadings, residual from the offset, noise)."""
    return [
        (
            model.kernels_[m],
            series.times[i],
            model.loadings_[p][m][f],
            series.values[i, f] - model.offsets_[p][m][f],
            model.noise_[p][m],
        )
        for p in data
        for m, series in data[p][run].items()
        for i, f in np.argwhere(series.mask)
    ]


def dense_covariance(process, first, second):
    """The covariance of one latent between two lists of entries."""
    C = np.empty((len(first), len(second)))
    for a in {entry[0] for entry in first}:
        for b in {entry[0] for entry in second}:
            i, j = (
                np.flatnonzero([e[0] == k for e in own]) for own, k in ((first, a), (second, b))
            )
            lags = np.subtract.outer([first[n][1] for n in i], [second[n][1] for n in j])
            C[np.ix_(i, j)] = process.cross_covariance(a, b, lags)
    return C


def dense_run(model, data, run):
    """Return a run's entries, loadings, residuals and full covariance."""
    own = entries(model, data, run)
    W, residuals, noise = (np.array([entry[i] for entry in own]) for i in (2, 3, 4))
    C = dense_covariance(Matern32(model.length_scale_), own, own) * (W @ W.T) + np.diag(noise)
    return own, W, residuals, C


def dense_objective(model, data):
    """The negative log posterior, without the priors of responses and of the length scale."""
    total = np.log(2) if model.n_factors == 1 else 0
    for run in data["p0"]:
        _, _, residuals, C = dense_run(model, data, run)
        total += stats.multivariate_normal(cov=C).logpdf(residuals)
    for p, own in model.loadings_.items():
        for m, W in own.items():
            total += stats.norm.logpdf(W).sum() + stats.norm.logpdf(model.offsets_[p][m]).sum()
            total += stats.lognorm(1, scale=0.25).logpdf(model.noise_[p][m])
    return -total


def hat_operator(kernel, nodes, times):
    """H, by filtering each hat as a drive."""
    return filter_drive(kernel, TimeSeries(np.eye(len(nodes)), nodes), times)
