"""What z-scoring does to the factors, beside two other scalings of the voxels."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from shapes import checkerboard_r2
from studies import BRAIN

from neurobasis.core.linalg import match_components
from neurobasis.tfa import TFA, make_tfa_data


def by_residuals(model, X):
    """Fit again, three times over, with each voxel in units of its residual's SD."""
    scaled = model.standardized(X)
    for _ in range(3):
        scaled = scaled / np.std(scaled - model.inverse_transform(model.weights_), axis=0)
        scaled /= scaled.std()
        options = {"init": model, "width_bounds": model.width_bounds_}
        model = TFA(model.n_factors, standardize=False, **options).fit(scaled, coords=model.coords_)
    return model


def widths(stopwatch, seed):
    """The median ratio of fitted to true spread, and the median centre error, by noise."""
    figures = {}
    with stopwatch:
        for noise in 2, 1, 0.5, 0.1:
            ratios, errors = [], []
            for rng in np.random.default_rng(seed).spawn(5):
                truth = make_tfa_data(n_factors=8, noise=noise, random_state=rng, **BRAIN)
                model = TFA(8).fit(truth.data, coords=truth.coords)
                order = match_components(truth.centers, model.centers_)
                ratios.append(np.sqrt(model.widths_[order] / truth.widths))
                errors.append(np.linalg.norm(model.centers_[order] - truth.centers, axis=1))
            figures[f"spread, noise {noise}"] = np.median(ratios)
            figures[f"centre error, noise {noise}"] = np.median(errors)
    return figures


def pair(stopwatch, seed):
    """The median fitted distance of two sources that lie 3 voxels apart, by smooth noise."""
    grid = np.argwhere(np.ones((30, 30)))
    centers = np.array([[10, 10], [10, 13], [22, 20]])
    maps = np.exp(-cdist(centers, grid, "sqeuclidean") / 20)  # the pair's cosine is 0.8
    figures = {}
    with stopwatch:
        for noise in 2, 1, 0.5, 0.3, 0.1:
            distances = {"z-scored": [], "by residuals": [], "unscaled": []}
            for rng in np.random.default_rng(seed).spawn(6):
                smooth = gaussian_filter(rng.normal(size=(200, 30, 30)), (0, 1.5, 1.5), mode="wrap")
                X = (
                    rng.normal(size=(200, 3)) @ maps
                    + noise * smooth.reshape(200, -1) / smooth.std()
                )
                model = TFA(3).fit(X, coords=grid)
                unscaled = TFA(3, standardize=False).fit(X, coords=grid)
                fits = model, by_residuals(model, X), unscaled
                for found, fit in zip(distances.values(), fits, strict=True):
                    first, second, _ = fit.centers_[match_components(centers, fit.centers_)]
                    found.append(np.linalg.norm(first - second))
            figures |= {f"{name}, noise {noise}": np.median(d) for name, d in distances.items()}
    return figures


def recorded(stopwatch, X, halves, coords, n_factors):
    """A recording's noise against its factors, and what scaling by residuals would change."""
    with stopwatch:
        model = TFA(n_factors).fit(X, coords=coords)
    signal = model.inverse_transform(model.weights_)
    noise = (np.std(X - signal, axis=0) / signal.std(axis=0))[model.factors_.argmax(axis=1)]
    own, other = model.factor_table(), by_residuals(model, X).factor_table()
    moves = np.linalg.norm((own - other).filter(like="centroid"), axis=1)

    scores = []
    for train, test in halves, halves[::-1]:
        half = TFA(n_factors).fit(train, coords=coords)
        fits = half, by_residuals(half, train)
        scores.append([checkerboard_r2(fit.factors_, train, test, coords) for fit in fits])
    held_out, by_residual = np.mean(scores, axis=0)
    return {
        "noise at a peak, median": np.median(noise),
        "noise at a peak, least": noise.min(),
        "spread over that by residuals": np.median(own["spread"] / other["spread"]),
        "distance from that by residuals": np.median(moves),
        "held-out R²": held_out,
        "held-out R² by residuals": by_residual,
    }
