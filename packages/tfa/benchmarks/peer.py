"""BrainIAK's side of the TFA benchmarks."""

import numpy as np
from brainiak.factoranalysis.tfa import TFA


def fit(stopwatch, X, coords, n_factors, n_voxels=5000, n_samples=16):
    """Default settings apart from the subsample, whose default of 500 samples exceeds the data."""
    X = np.ascontiguousarray(X.T)
    model = TFA(K=n_factors, max_num_voxel=n_voxels, max_num_tr=n_samples)
    with stopwatch:
        model.fit(X, coords)
    centers = model.get_centers(model.local_posterior_)
    return {"centers": centers, "factors": model.F_.T, "weights": model.W_.T}


def fit_group(stopwatch, X, coords, n_factors):
    """Default settings, in one MPI process."""
    from brainiak.factoranalysis.htfa import HTFA

    data = [np.ascontiguousarray(x.T) for x in X]
    model = HTFA(K=n_factors, n_subj=len(data))
    with stopwatch:
        model.fit(data, [coords] * len(data))
    return {"centers": model.get_centers(model.global_posterior_)}
