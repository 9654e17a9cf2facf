"""The data of the encoding benchmarks, and the judge of their answers."""

from pathlib import Path

import numpy as np

N_TEST = 300


def autocorrelate(values, rho):
    for t in range(1, len(values)):
        values[t] = rho * values[t - 1] + np.sqrt(1 - rho**2) * values[t]
    return values


def simulate(seed, widths, n=1200, n_responses=10_000, rho=0.0, feature_rho=0.0):
    """Bands with singular values k^-1/2, Dirichlet(0.3) band shares and 0-60% signal."""
    rng = np.random.default_rng(seed)
    rows = n + N_TEST
    Y = autocorrelate(rng.standard_normal((rows, n_responses), dtype=np.float32), rho)
    signal = rng.uniform(0, 0.6, n_responses)
    shares = rng.dirichlet([0.3] * len(widths), n_responses).T * signal
    Y *= np.sqrt(1 - signal).astype(np.float32)
    bands = []
    for width, share in zip(widths, shares, strict=True):
        rotation = np.linalg.qr(rng.standard_normal((width, width)))[0]
        latent = autocorrelate(rng.standard_normal((rows, width)), feature_rho)
        band = latent / np.sqrt(np.arange(1, width + 1)) @ rotation
        bands.append(((band - band.mean(axis=0)) / band.std(axis=0)).astype(np.float32))
        for start in range(0, n_responses, 5000):
            columns = slice(start, start + 5000)
            part = bands[-1] @ rng.standard_normal((width, len(share[columns])), dtype=np.float32)
            Y[:, columns] += part * (np.sqrt(share[columns]) / part.std(axis=0))
    X = np.hstack(bands)
    thetas = np.vstack([np.ones(len(widths)) / len(widths), rng.dirichlet([1] * len(widths), 19)])
    anchor = (n - 1) * np.mean(widths) / min(n - 1, sum(widths))
    return {
        "X": X[:n],
        "Y": Y[:n],
        "X_test": X[n:],
        "Y_test": Y[n:],
        "widths": np.array(widths),
        "thetas": thetas if len(widths) > 1 else thetas[:1],
        "alphas": anchor * np.logspace(-3, 3, 9),
    }


def r2(observed, predicted):
    return 1 - np.mean((observed - predicted) ** 2, axis=0) / observed.var(axis=0)


def quality(answer, Y_test):
    return {"mean test R² × 10⁴": 1e4 * r2(Y_test, answer["predictions"]).mean(dtype=np.float64)}


def nested_quality(answer, Y):
    return {"mean R² × 10⁴": 1e4 * r2(Y, answer["predictions"]).mean(dtype=np.float64)}


def quality_and_agreement(answer, Y_test, seed):
    """Add the share of responses for which both sides chose alike, once both have answered."""
    scores, first = quality(answer, Y_test), Path(f"choices-{seed}.npy")
    if not first.exists():
        np.save(first, answer["penalties"])
        return scores
    same = np.isclose(np.load(first), answer["penalties"], rtol=1e-3).all(axis=1)
    first.unlink()
    return scores | {"responses that chose otherwise": int(np.sum(~same))}


def haxby_quality(answer):
    return {"best R²": answer["r2"].max(), "voxels above 0.1": int(np.sum(answer["r2"] > 0.1))}
