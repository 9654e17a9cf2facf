"""Our side of the TFA benchmarks."""

import os
from pathlib import Path

import numpy as np

from neurobasis.core.images import read_images, surface_meshes
from neurobasis.tfa import TFA
from neurobasis.tfa._inputs.recording import lay_out


def finish_imports():
    """A tiny fit loads what is imported on first use; the peer's imports are not timed either."""
    coords = np.argwhere(np.ones((4, 4, 4)))
    blob = np.exp(-np.sum((coords - 1.5) ** 2, axis=1) / 2)
    TFA(n_factors=1, standardize=False, random_state=0).fit(np.outer([1, -1], blob), coords=coords)


def fit(stopwatch, X, coords, n_factors, seed, **settings):
    finish_imports()
    with stopwatch:
        model = TFA(n_factors=n_factors, random_state=seed, **settings).fit(X, coords=coords)
    return {"centers": model.centers_, "factors": model.factors_, "weights": model.weights_}


def fit_on_grid(stopwatch, X, grid, n_factors, seed, **settings):
    """The plain fit that irregular coordinates are held against: each location at its voxel."""
    return fit(stopwatch, X, grid, n_factors, seed, **settings)


def fit_a_tenth(stopwatch, X, coords, n_factors, seed):
    return fit(stopwatch, X, coords, n_factors // 10, seed)


def fit_cortex(stopwatch, n_factors):
    """The files are read beforehand, as the volume's are; laying out the mesh is timed."""
    found = read_images(Path(os.environ["NEUROBASIS_TEST_DATA"], "fmri/surface/rest.*.mgz"))
    surface_meshes(found.space)  # loads nilearn and the template
    finish_imports()
    with stopwatch:
        coords, _ = lay_out(found.space, None)
        model = TFA(n_factors).fit(found.data, coords=coords)
    return {"R²": model.statistics_.r2}


def one_product(stopwatch, X, n_factors):
    """The yardstick of the large case: one product of the data with the factors."""
    factors = np.random.default_rng(0).random((n_factors, X.shape[1]), dtype=X.dtype)
    X @ factors.T  # the first product also starts the threads and maps the buffers
    with stopwatch:
        X @ factors.T
