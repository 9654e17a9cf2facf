"""
When do bands beat one penalty?
===============================

There are 10 features in one band, 100 in another, and 150 training samples. Either the small band
carries all the signal, or every feature carries the same share. Ordinary ridge has the right prior
for the second case, which therefore shows what the freedom of bands costs.
"""

# %%
import matplotlib.pyplot as plt
import numpy as np

from neurobasis.encoding import BandedRidgeCV
from neurobasis.synthstudy import Study, plotting


def generate(rng, signal):
    """Thirty responses with as much signal as noise, so that the true model has an R² of 0.5."""
    X, weights = rng.standard_normal((450, 110)), rng.standard_normal((110, 30))
    if signal == "small band":
        weights[10:] = 0
    return X, X @ (weights / np.linalg.norm(weights, axis=0)) + rng.standard_normal((450, 30))


def held_out(data, bands=None):
    X, Y = data
    ridge = BandedRidgeCV(bands=bands).fit(X[:150], Y[:150])
    return {"r2": ridge.score_responses(X[150:], Y[150:])["r2"].mean()}


study = Study(
    generate,
    methods={
        "banded": lambda data: held_out(data, {"small": 10, "large": 100}),
        "ordinary": held_out,
    },
    design={"signal": ["small band", "all features"]},
    comparator="ordinary",
)
results = study.run(n_replicates=8, random_state=0)

# %%
# Both methods see the same data sets, so their difference is far more precise than either score.
gain = results.compare("r2", better="higher")
gain[["signal", "difference", "mcse", "lower", "upper"]].round(4)

# %%
figure, ax = plt.subplots(figsize=(6.5, 3), layout="constrained")
plotting.forest(results.performance("r2"), "mean", ax=ax)
ax.set(title="Prediction of new samples", xlabel="Mean R², with its 95% interval")
plt.show()
