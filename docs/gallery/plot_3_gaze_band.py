"""
Gaze as a band of features
==========================

Does it matter to a voxel where the eyes went? Each trial has only a few gaze samples, at times of
its own. ``mfpca`` turns them into two scores for each trial, and ``encoding`` asks what is lost
when that band is left out.
"""

# %%
# Scores from sparse gaze
# -----------------------
# The components never see the brain, so fitting them to all trials leaks nothing about it.
import matplotlib.pyplot as plt
import numpy as np

from neurobasis.encoding import banded_ridge_model, feature_sets_design, run_banded_ridge
from neurobasis.mfpca import SparseMFPCA, make_sparse_curves

gaze = make_sparse_curves(300, n_times=(5, 9), measurement_error=0.05, missing=0.2, random_state=0)
mfpca = SparseMFPCA(n_components=2).fit(gaze.curves)

# %%
# Voxels with a known answer
# --------------------------
# A third of the voxels follow the true gaze scores, a third follow the stimulus, and the rest are
# noise. Signal and noise have equal variance, so the true model would reach an R² of 0.5.
rng = np.random.default_rng(0)
stimulus = rng.standard_normal((300, 10))
follows = np.repeat(["gaze", "stimulus", "nothing"], 40)

Y = rng.standard_normal((300, 120))
for name, features in {"gaze": gaze.scores, "stimulus": stimulus}.items():
    signal = features @ rng.standard_normal((features.shape[1], 40))
    Y[:, follows == name] += signal / signal.std(axis=0)

# %%
# Leave one band out
# ------------------
runs = np.repeat(np.arange(5), 60)
design = feature_sets_design({"gaze": mfpca.scores_, "stimulus": stimulus}, runs=runs)
result = run_banded_ridge(banded_ridge_model(Y, design, delta_sets="all"))

lost = result.leave_one_band_out[["delta_cv_r2_gaze", "delta_cv_r2_stimulus"]]
lost.groupby(follows).mean().round(3)

# %%
# Each band matters only in its own voxels.
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
for trial in range(4):
    path = mfpca.predict(gaze.curves[[trial]], mfpca.grid_)[0]
    left.plot(*gaze.latent[trial].T, color="0.8", linewidth=4)
    left.plot(*path.T, color="black", linewidth=1)
left.set(xlabel="x", ylabel="y", title="Four gaze paths")
left.legend(["True", "Predicted"])

for name, voxels in lost.groupby(follows):
    right.scatter(*voxels.to_numpy().T, s=14, label=f"Follows {name}")
right.set(xlabel="R² lost without gaze", ylabel="R² lost without the stimulus", title="Voxels")
right.legend()
plt.show()
