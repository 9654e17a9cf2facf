"""Sources that a coarse search could overlook."""

import numpy as np
import pytest

from neurobasis.core.linalg import match_components
from neurobasis.tfa import TFA, make_tfa_data
from neurobasis.tfa._math.products import Backend, TiledData
from neurobasis.tfa._math.search import Dictionary, make_sketch

HARD = {
    "narrow": {"shape": (40, 40, 40), "n_factors": 5, "width_range": (1, 3), "noise": 0.3},
    "mixed widths": {
        "mask": "mni152",
        "n_factors": 30,
        "width_range": (20, 900),
        "min_separation": 15,
        "noise": 0.5,
    },
    "weak": {"noise": 2.0},
}


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize("case", HARD)
def test_search_ends_where_a_fit_from_the_truth_does(case, seed):
    truth = make_tfa_data(random_state=seed, **HARD[case])
    found, ideal = (
        TFA(len(truth.centers), standardize=False, init=init).fit(truth.data, coords=truth.coords)
        for init in ("auto", (truth.centers, truth.widths))
    )
    order = match_components(ideal.centers_, found.centers_)
    errors = np.linalg.norm(found.centers_[order] - ideal.centers_, axis=1)
    assert (errors < 0.05 * np.sqrt(ideal.widths_)).all()


@pytest.mark.parametrize("unit", [1e-6, 1.0, 255.0])
def test_a_lone_sample_keeps_its_widths_in_any_units(unit):
    coords = np.argwhere(np.ones((40, 40))).astype(float)
    centers, widths = np.array([[12, 14], [17, 17], [30, 28]]), np.array([7.0, 20.0, 12.0])
    picture = np.exp(-((coords - centers[:, None]) ** 2).sum(axis=2) / widths[:, None]).sum(axis=0)
    fit = TFA(3).fit(unit * picture, coords=coords)
    np.testing.assert_allclose(
        fit.widths_[match_components(centers, fit.centers_)], widths, rtol=0.05
    )


@pytest.mark.parametrize("kernel", ["rbf", "laplace", "mexican_hat"])
def test_each_pursued_atom_is_the_one_that_lowers_the_objective_most(kernel):
    truth = make_tfa_data((60, 6), n_factors=5, n_samples=6, width_range=(1, 12), random_state=1)
    data = TiledData(truth.data.T.__getitem__, truth.coords, Backend())
    dictionary = Dictionary(make_sketch(data, 1000, 6), kernel, 0.3, (0.5, 200))
    atoms, gains = dictionary.choose(5)
    fields = dictionary.atoms.evaluate(truth.coords, kernel)

    def explained(F):
        cross = F @ truth.data.T
        return np.vdot(cross, np.linalg.solve(F @ F.T + 0.3 * np.eye(len(F)), cross)) / 2

    chosen = []
    for total in gains.cumsum():
        totals = [explained(fields[[*chosen, atom]]) for atom in range(len(fields))]
        chosen.append(np.argmax(totals))
        assert total == pytest.approx(max(totals), rel=1e-4)
    np.testing.assert_array_equal(atoms.centers, dictionary.atoms.centers[chosen])
