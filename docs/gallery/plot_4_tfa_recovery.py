"""
How much noise can TFA bear?
============================

Five sources of peak 1 lie in a grid of 14 × 14 × 14 voxels, which is seen 60 times. The noise
grows until they are lost. The comparator is the fit's own start, before any descent.
"""

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist

from neurobasis.synthstudy import Study, plotting
from neurobasis.tfa import TFA, make_tfa_data


def generate(rng, noise):
    return make_tfa_data((14, 14, 14), n_samples=60, n_factors=5, noise=noise, random_state=rng)


def recovery(truth, **settings):
    """The median distance from a source to the nearest factor, and the share within one voxel."""
    tfa = TFA(n_factors=5, standardize=False, **settings)
    tfa.fit(truth.data / truth.data.std(), coords=truth.coords)
    distances = cdist(truth.centers, tfa.centers_).min(axis=1)
    return {"distance": np.median(distances), "found": np.mean(distances < 1)}


study = Study(
    generate,
    methods={"fitted": recovery, "start": lambda truth: recovery(truth, max_iter=0)},
    design={"noise": [0.25, 1.0, 2.0, 4.0]},
    shared=["noise"],  # The same sources at every level.
    comparator="start",
)
results = study.run(n_replicates=10, random_state=0)

summary = results.performance("found").query("measure == 'mean'")
summary[["noise", "method", "value", "mcse", "n"]].round(3)

# %%
figure, ax = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
plotting.forest(summary, "mean", ax=ax)
ax.set(title="Sources found", xlabel="Share within one voxel, with its 95% interval")
plt.show()
