"""The batched and summed routes against one dense solve per curve."""

import numpy as np
import pytest
from mfpca_reference import dense, ragged
from numpy.testing import assert_allclose

from neurobasis.mfpca._math.basis import Basis
from neurobasis.mfpca._math.conditioning import Conditioner, audit
from neurobasis.mfpca._math.factors import FactorModel


@pytest.mark.parametrize("degree", [1, 3])
@pytest.mark.parametrize(("rank", "n_channels"), [(1, 1), (3, 3), (30, 3), (80, 3), (2, 9)])
def test_posterior_loss_and_residuals(degree, rank, n_channels):
    rng = np.random.default_rng(rank)
    curves = ragged(degree, 12, n_channels, longest=300 // n_channels)
    basis = Basis(np.array([0, 0.2, 0.3, 0.7, 1]), degree)
    root, shape = rng.normal(size=(n_channels, 9)), (n_channels, basis.size)
    parts = (
        rng.normal(size=shape),
        rng.normal(size=(*shape, rank)),
        root @ root.T + np.eye(n_channels),
    )
    model = FactorModel(basis, *parts, np.ones(rank), np.ones(n_channels))
    conditioner = Conditioner(curves.sample, basis)
    found, audited = conditioner.posterior(model, covariance=True), audit(conditioner, model)
    errors, variances = conditioner.left_out_residuals(model, found)
    left_out = errors / np.sqrt(variances)
    assert curves.sample.sizes.min() < 128 < curves.sample.sizes.max()
    for i in range(len(curves)):
        r, loadings, sigma = dense(model, curves[i])
        inverse = np.linalg.inv(sigma)
        assert_allclose(found.mean[i], loadings.T @ inverse @ r, atol=1e-9)
        assert_allclose(
            found.covariance[i], np.eye(rank) - loadings.T @ inverse @ loadings, atol=1e-9
        )
        loss = (np.linalg.slogdet(2 * np.pi * sigma)[1] + r @ inverse @ r) / (2 * len(r))
        assert audited.loss[i] == pytest.approx(loss, abs=1e-10)
        own = left_out[curves.sample.curve == i]
        assert_allclose(own[~np.isnan(own)], inverse @ r / np.sqrt(inverse.diagonal()), atol=1e-8)
        slack = 1 + 1e-9 if len(r) <= 128 else 3
        assert 1 - 1e-9 < audited.condition[i] / np.linalg.cond(sigma) < slack
