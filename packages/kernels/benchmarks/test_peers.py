"""Numbers against multimodalsrm, and kernels inside nilearn's GLM."""

import multimodalsrm
import numpy as np
import pandas as pd
import pytest
from nilearn.glm.first_level import make_first_level_design_matrix
from numpy.testing import assert_allclose

from neurobasis import kernels

CURVES = [
    ("Gaussian", (0.4, -3)),
    ("Gamma", (4.2, 0.6, 1)),
    ("DoubleGamma", (4, 1.3, 11, 1.4, 0.6, -1)),
    ("BatemanSCR", (9, 1.5, 2)),
    ("SampledKernel", ([-1, 0, 5], [1, 3, -2])),
]


@pytest.mark.parametrize(("family", "arguments"), CURVES)
def test_curves_bounds_and_envelopes(family, arguments):
    ours, theirs = (getattr(library, family)(*arguments) for library in (kernels, multimodalsrm))
    lags = np.linspace(-10.01, 100, 999)
    assert_allclose(ours.evaluate(lags), theirs.evaluate(lags), atol=1e-9)
    ours, theirs = kernels.Response(ours), multimodalsrm.Response(theirs)
    assert_allclose(ours.support_envelope(), theirs.support_envelope(), rtol=1e-9)
    assert ours.parameter_bounds() == theirs.parameter_bounds()


@pytest.mark.parametrize("pooling", ["shared", "population"])
def test_regularised_optimum_with_masks_runs_and_an_absent_stream(pooling):
    truth = kernels.make_multimodal_data({"slow": kernels.Gaussian(1.5, 4)}, random_state=0)

    def settings(library):
        rng, data = np.random.default_rng(0), {p: {"a": {}, "b": {}} for p in truth}
        for p, streams in truth.items():
            for modality, series in streams.items():
                for run, rows in (("a", series.times < 70), ("b", series.times >= 70)):
                    values = series.values[rows]
                    mask = rng.random(values.shape) < 0.8
                    data[p][run][modality] = library.TimeSeries(values, series.times[rows], mask)
        del data["p2"]["b"]["fast"]
        slow = library.Response(library.Gaussian(1.5, 3.8), estimate=False)
        responses = {"fast": library.Response(library.Identity()), "slow": slow}
        return data, {"latent_dt": 0.5, "responses": responses, "latent_pooling": pooling}

    data, common = settings(kernels)
    model = kernels.SharedResponseModel(1, edges="drop", **common)
    ours = model.fit(data)
    data, common = settings(multimodalsrm)
    peer = multimodalsrm.MultimodalSRM(1, tol=1e-9, max_iter=2000, random_state=0, **common)
    theirs = peer.fit(data).objective_history_[-1]
    assert theirs - 1e-5 < ours.objective_ < theirs + 1e-8


def test_a_kernel_is_an_hrf_model():
    kernel, times = kernels.DoubleGamma(lag=1), np.arange(200) * 1.5
    events = pd.DataFrame({"onset": np.arange(5, 280, 21.7), "duration": 4.0, "trial_type": "go"})
    design = make_first_level_design_matrix(times, events, hrf_model=kernel, drift_model=None)
    exact = kernels.regressor(kernel, times, events.onset, 4.0)
    assert_allclose(design["go_doublegamma"], exact, atol=0.01 * exact.max())
