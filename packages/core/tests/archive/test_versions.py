import numpy as np
import pytest
from sklearn.base import clone

from neurobasis.core.archive import ArchiveError
from neurobasis.core.archive.saving import Decoder, Encoder

X = np.arange(6.0).reshape(3, 2)


def reopened(value, drop=None, state=None, **changes):
    """Store a value, change its node as another release would have written it, and load it."""
    encoder = Encoder()
    node = encoder.encode(value, "value") | changes
    node["state"] |= state or {}
    node.pop(drop, None)
    node["state"].pop(drop, None)
    return Decoder(encoder.arrays.__getitem__).decode(node)


def test_a_state_without_a_version_gets_every_upgrade(toy):
    model = reopened(toy.Model(3.0).fit(X), drop="version", **{"class": "toy.Evolved"})
    assert repr(model) == "Evolved(scale=3.0, shift=0.0)"
    assert (model.center_.tolist(), model.spread_.tolist()) == ([2, 3], [1, 1])
    assert not hasattr(model, "mean_")


def test_an_unfitted_estimator_is_upgraded_and_stays_unfitted(toy):
    model = reopened(toy.Model(), **{"class": "toy.Evolved"})
    assert vars(model) == vars(clone(model)) == {"scale": 1.0, "shift": 0.0}


def test_a_state_gets_only_the_upgrades_that_it_lacks(toy):
    model = reopened(toy.Evolved(shift=5.0).fit(X), drop="spread_", version=2)
    assert (model.shift, model.spread_.tolist()) == (5.0, [1, 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "version 4, and the newest known here is 3"),
        ({"version": 0}, "version 0"),
        ({"drop": "spread_"}, "lacks spread_"),
        ({"drop": "shift"}, "lacks shift"),
        ({"state": {"_n": "3"}}, "a str as _n"),
        ({"state": {"names_": 1}}, "as names_"),
        ({"state": {"center_": 1.0}}, r"no array of \(features\) as center_"),
    ],
)
def test_a_state_that_breaks_the_declaration_is_refused_on_loading(toy, changes, message):
    with pytest.raises(ArchiveError, match=message):
        reopened(toy.Evolved().fit(X), **changes)


def test_what_could_not_be_loaded_is_not_saved(toy, tmp_path):
    model = toy.Evolved().fit(X)
    model.spread_ = np.ones(3)
    with pytest.raises(ValueError, match="3 features in spread_, but 2 elsewhere"):
        model.save(tmp_path / "model.zip")
    assert not list(tmp_path.iterdir())


def test_a_subclass_and_a_user_keep_their_own_attributes(toy, reloaded):
    model = toy.Downstream("blue").fit(X)
    model.note = "pilot"
    loaded = reloaded(model)
    assert (loaded._colour, loaded.note, loaded.shift) == ("blue", "pilot", 1.0)
