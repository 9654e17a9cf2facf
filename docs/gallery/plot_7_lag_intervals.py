"""
Do the intervals of a lag cover?
================================

A BOLD response to 60 events is delayed by 1.5 s and recorded for ten minutes. A 95% interval for
that lag should hold the truth in 95% of recordings, whether or not the noise is autocorrelated.
"""

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import lfilter

from neurobasis.kernels import DoubleGamma, Response, TimeSeries, fit_response, regressor
from neurobasis.synthstudy import Study, plotting

times = np.arange(600.0)
response = Response.lag_only(DoubleGamma(), bounds={"lag": (-4, 8)})


def generate(rng, autocorrelation):
    onsets = np.sort(rng.uniform(0, 580, 60))
    innovations = rng.normal(0, 0.3 * np.sqrt(1 - autocorrelation**2), 700)
    noise = lfilter([1], [1, -autocorrelation], innovations)[100:]
    return TimeSeries(regressor(DoubleGamma(lag=1.5), times, onsets) + noise, times), onsets


def estimate(data, **settings):
    series, onsets = data
    fit = fit_response(series, response, onsets=onsets, **settings)
    return {"lag": fit.kernel.lag, "se": fit.standard_errors["lag"]}


study = Study(
    generate,
    methods={"default": estimate, "white noise": lambda data: estimate(data, noise="white")},
    design={"autocorrelation": [0.0, 0.7]},
    truth={"lag": 1.5},
    comparator="white noise",
)
results = study.run(n_replicates=50, random_state=0)

coverage = results.performance("lag").query("measure == 'coverage'")
coverage[["autocorrelation", "method", "value", "mcse", "n"]].round(3)

# %%
# Fifty replicates fix a coverage only to about 0.03; :doc:`/validation` has 500.
#
# Each line is one interval under autocorrelated noise. Taking that noise to be white makes the
# intervals too short.
figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
correlated = results.table.query("autocorrelation > 0")
plotting.zip_plot(correlated, estimate="lag", se="se", truth=1.5, ax=ax)
plt.show()
