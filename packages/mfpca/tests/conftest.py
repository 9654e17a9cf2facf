import pytest

from neurobasis.mfpca import SparseMFPCA, make_sparse_curves


@pytest.fixture(scope="session")
def planted():
    return make_sparse_curves(120, n_times=(8, 12), random_state=0)


@pytest.fixture(scope="session")
def likelihood_fit(planted):
    return SparseMFPCA().fit(planted.curves[:80])


@pytest.fixture(scope="session")
def smoother_fit(planted):
    settings = {"mean_bandwidth": 0.3, "covariance_bandwidth": 0.2, "measurement_error": 0.003}
    return SparseMFPCA(2, **settings).fit(planted.curves[:80])


@pytest.fixture(params=["likelihood", "smoother"])
def either_fit(request):
    return request.getfixturevalue(f"{request.param}_fit")
