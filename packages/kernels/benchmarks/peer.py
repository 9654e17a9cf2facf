"""The peers' side of the kernels benchmarks."""

import numpy as np
from problems import nested, responses


def regularised(stopwatch, fast, slow, fast_times, slow_times, n_factors, family):
    import multimodalsrm as library

    data = nested(library, fast, slow, fast_times, slow_times)
    model = library.MultimodalSRM(
        int(n_factors), latent_dt=0.5, responses=responses(library, family), random_state=0
    )
    with stopwatch:
        model.fit(data)
    return {"objective": model.objective_history_[-1], "lag": model.group_kernels_["slow"].lag}


def gp(stopwatch, fast, slow, fast_times, slow_times, n_factors):
    """The grouped solver, which is the peer's fastest here, with its default 16 starts."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import multimodalsrm as library
    from multimodalsrm.bayesian import BayesianMultimodalSRM, BayesianPriors, Prior

    filters = {"slow": {"width": Prior.uniform(0.3, 3), "lag": Prior.uniform(0, 8)}}
    model = BayesianMultimodalSRM(
        priors=BayesianPriors(Prior.lognormal(np.log(0.25), 1), filters=filters),
        features=int(n_factors),
        responses=responses(library, "gaussian"),
        inference="map",
        linear_algebra="grouped",
        max_observations=10_000,
    )
    data = nested(library, fast, slow, fast_times, slow_times)
    with stopwatch:
        model.fit(data)
    lag = model.map_parameters_[list(model.parameter_names_).index(("filter", "slow", "lag"))]
    return {"objective": model.objective_, "lag": float(lag)}


def regressor(stopwatch, times, onsets):
    from nilearn.glm.first_level import compute_regressor

    events = np.array([onsets, np.full(len(onsets), 0.05), np.ones(len(onsets))])
    compute_regressor(events, "spm", times)
    with stopwatch:
        for _ in range(100):
            values = compute_regressor(events, "spm", times)[0]
    return {"values": values[:, 0]}
