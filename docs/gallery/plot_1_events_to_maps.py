"""
From events to maps in the brain
================================

Which regions respond to pictures, and which to sounds? ``kernels`` turns events into regressors,
``tfa`` reduces the voxels to a few time courses, and ``encoding`` predicts those from the
regressors. The factors then carry the predictions back into the brain.
"""

# %%
# Regressors
# ----------
# Six runs show four kinds of picture and four kinds of sound. Each sense is one band.
import matplotlib.pyplot as plt
import numpy as np
from nilearn.plotting import plot_glass_brain

from neurobasis.core.linalg import match_components
from neurobasis.encoding import BandedRidgeCV
from neurobasis.kernels import DoubleGamma, regressor
from neurobasis.tfa import TFA, make_tfa_data

rng = np.random.default_rng(0)
times = np.arange(0, 160, 2.0)
runs = np.repeat(np.arange(6), len(times))


def one_kind():
    """The response to eight one-second events in each run."""
    onsets = rng.uniform(0, 145, (6, 8))
    return np.concatenate([regressor(DoubleGamma(), times, run, durations=1.0) for run in onsets])


bands = {name: np.column_stack([one_kind() for _ in range(4)]) for name in ("pictures", "sounds")}

# %%
# A brain with a known answer
# ---------------------------
# Two regions follow the pictures, two the sounds, and two neither. All six also fluctuate by
# themselves, and every voxel has noise.
follows = np.array(["pictures", "pictures", "sounds", "sounds", "neither", "neither"])
evoked = np.zeros((len(runs), 6))
for name, band in bands.items():
    mixed = (band - band.mean(axis=0)) @ rng.standard_normal((4, 2))
    evoked[:, follows == name] = mixed / mixed.std(axis=0)

weights = evoked + rng.normal(0, 0.7, evoked.shape)
truth = make_tfa_data(
    mask="mni152", resolution=8, n_factors=6, weights=weights, noise=0.5, random_state=0
)

# %%
# Fit on four runs, and score on the other two
# --------------------------------------------
# The factors, too, are fitted to the training runs alone.
train, test = runs < 4, runs >= 4
X = np.hstack(list(bands.values()))

tfa = TFA(n_factors=6, standardize=False).fit(truth.data[train], coords=truth.coords)
ridge = BandedRidgeCV(bands={"pictures": 4, "sounds": 4})
ridge.fit(X[train], tfa.weights_, runs=runs[train])

order = match_components(truth.centers, tfa.centers_)
scores = ridge.score_responses(X[test], tfa.transform(truth.data[test]), runs=runs[test])
scores = scores.iloc[order].set_index(follows)
scores[["r2", "split_r2_pictures", "split_r2_sounds"]].round(2)

# %%
# The true model would explain 1 / (1 + 0.7²) = 0.67 of a driven region's variance.
#
# Back in the brain
# -----------------
# Each map is the standard deviation, over the test runs, of what one band predicts in each voxel.
predicted = ridge.predict(X[test], runs=runs[test], by_band=True)
maps = {name: tfa.inverse_transform(part).std(axis=0) for name, part in predicted.items()}

figure, axes = plt.subplots(2, 1, figsize=(7, 5.4))
for ax, (name, values) in zip(axes, maps.items(), strict=True):
    image = truth.space.to_image(values, fill=0)
    view = plot_glass_brain(image, axes=ax, threshold=0.1, vmin=0, vmax=1.1, cmap="YlOrRd")
    view.add_markers(truth.centers[follows == name], "black", 70, marker="+")
    ax.set_title(f"Predicted from the {name} (+ marks a true centre)")
plt.show()
