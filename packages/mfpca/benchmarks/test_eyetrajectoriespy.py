"""The smoother and the selector against eyetrajectoriespy, on designs of their own."""

import eyetrajectoriespy as peer
import numpy as np
import pytest
from eyetrajectoriespy import sparse_multivariate_bandwidth_selection as peer_selection
from numpy.testing import assert_allclose

from neurobasis import mfpca

ERROR = np.array([[0.02, -0.008], [-0.008, 0.01]])
GRID = 0.05 + 0.9 * np.linspace(0, 1, 9) ** 1.3
OURS = {"grid": GRID, "measurement_error": ERROR}
THEIRS = {
    "evaluation_grid": GRID,
    "measurement_error": "fixed_matrix",
    "measurement_error_covariance": ERROR,
    "analysis_support_action": "restrict",
    "psd_action": "project",
}


@pytest.fixture(params=range(3))
def both(request):
    curves = mfpca.make_sparse_curves(31, n_times=(6, 15), random_state=request.param).curves
    parts = [tuple(np.split(each, curves.offsets[1:-1])) for each in (curves.times, curves.values)]
    return curves, peer.IrregularTrajectorySet(*parts, tuple(curves.ids), curves.channels)


def test_fit(both):
    settings = {"n_components": 3, "mean_bandwidth": 0.2, "covariance_bandwidth": 0.3}
    ours = mfpca.fit_sparse_mfpca(both[0], **settings, **OURS)
    theirs = peer.fit_sparse_mfpca(both[1], **settings, **THEIRS)
    assert_allclose(ours.eigenvalues_, theirs.eigenvalues, atol=1e-9)
    assert_allclose(ours.scores_, theirs.scores, atol=1e-9)
    assert_allclose(ours.covariance_[:9, 9:], theirs.covariance_cxy, atol=1e-9)


@pytest.mark.filterwarnings("ignore:The winner lies on the edge")
def test_selection(both):
    candidates = {"mean_bandwidths": [0.001, 0.2, 0.4], "covariance_bandwidths": [0.01, 0.25, 0.4]}
    ours = mfpca.select_sparse_mfpca_bandwidths(both[0], **candidates, **OURS)
    theirs = peer_selection.select_sparse_mfpca_bandwidths(both[1], **candidates, **THEIRS)
    assert_allclose(ours.summary["loss"], theirs.candidate_summary["mean_loss"], atol=1e-9)
