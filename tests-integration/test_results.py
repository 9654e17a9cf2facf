"""Every result type is registered, survives `save` and `load`, and opens from older files."""

import dataclasses
import inspect
import json
import pkgutil
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from zipfile import ZipFile

import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from result_examples import ARCHIVES, EXAMPLES, REGISTERED, answer, name_of, version_of
from scipy import sparse
from sklearn.base import BaseEstimator

import neurobasis
from neurobasis.core import Saveable, load
from neurobasis.core.archive import save
from neurobasis.core.archive.state import arguments, declaration

# Inputs, abstract bases and views of a user's own objects.
NOT_RESULTS = {"BandedRidgeModel", "FeatureSetsDesign", "Kernel", "Replay", "Saveable"}
STORED = sorted(ARCHIVES.glob("*.zip"))


def attributes(value):
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = {*getattr(value, "__dict__", ()), *(field.name for field in fields)}
    computed = {n for n in names if isinstance(getattr(type(value), n, None), cached_property)}
    return {name: getattr(value, name) for name in sorted(names - computed)}


def assert_same(found, expected, where):
    if isinstance(expected, Mapping):
        assert list(found) == list(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
        return
    assert type(found) is type(expected), where
    if isinstance(expected, list | tuple):
        assert_same(dict(enumerate(found)), dict(enumerate(expected)), where)
    elif isinstance(expected, pd.DataFrame | pd.Series):
        frames = pd.DataFrame(found), pd.DataFrame(expected)
        pd.testing.assert_frame_equal(*frames, check_exact=True, obj=where)
    elif isinstance(expected, nibabel.Nifti1Image):
        assert_same(*([i.affine, i.get_fdata()] for i in (found, expected)), where)
    elif sparse.issparse(expected):
        assert_same(found.toarray(), expected.toarray(), where)
    elif type(expected).__module__.startswith("neurobasis"):
        assert_same(attributes(found), attributes(expected), where)
    else:
        assert_array_equal(found, expected, err_msg=where, strict=True)


def stored_arrays(path):
    """Give an archive's arrays, without our loader."""
    with np.load(path) as members:
        arrays = [members[name] for name in members if name.startswith("arrays/")]
    # An upgrade may add a column to a table. Its columns are one array, and their order another.
    arrays = [array for array in arrays if not np.array_equal(array, np.arange(array.size))]
    parts = [part for array in arrays for part in (array.T if array.ndim == 2 else [array])]
    return {part.tobytes() for part in parts if part.dtype.kind in "fib"}


def stored_classes(path):
    """Give the name, the version and the attributes of each object in an archive."""
    found = []

    def note(node):
        if node.get("$") == "result":
            found.append((node["class"], node.get("version", 1), set(node["state"])))
        return node

    with ZipFile(path) as archive:
        json.loads(archive.read("content.json"), object_hook=note)
    return found


def test_every_public_result_class_is_registered():
    modules = [f"neurobasis.{module.name}" for module in pkgutil.iter_modules(neurobasis.__path__)]
    public = [
        getattr(module, name)
        for module in map(import_module, [*modules, "neurobasis.synthstudy.sources"])
        for name in module.__all__
    ]
    results = {
        cls
        for cls in filter(inspect.isclass, public)
        if dataclasses.is_dataclass(cls) or issubclass(cls, Saveable | BaseEstimator | tuple)
    }
    unregistered = results - {point.load() for point in REGISTERED.values()}
    assert {cls.__name__ for cls in unregistered} == NOT_RESULTS


def test_every_registered_type_has_an_example_and_an_archive_of_each_old_version():
    assert set(EXAMPLES) == set(REGISTERED)
    assert {name_of(path) for path in STORED} == set(REGISTERED)
    kept = {(name, version) for path in STORED for name, version, _ in stored_classes(path)}
    for name, first in kept:
        assert {(name, version) for version in range(first, version_of(name))} <= kept


@pytest.fixture(scope="module", params=EXAMPLES)
def example(request, tmp_path_factory):
    name, path = request.param, tmp_path_factory.mktemp("saved") / "result.zip"
    result = EXAMPLES[name][0]()
    assert type(result) is REGISTERED[name].load()
    (type(result).save if isinstance(result, Saveable) else save)(result, path)
    return name, result, path


def test_a_result_comes_back_whole(example):
    name, result, path = example
    assert_same(load(path), result, name)
    assert_allclose(answer(name, load(path)), answer(name, result), rtol=1e-12)


def test_what_has_a_report_has_a_plot_that_takes_axes():
    reported = [cls for point in REGISTERED.values() if hasattr(cls := point.load(), "report")]
    assert len(reported) > 20
    assert [cls for cls in reported if "ax" not in inspect.signature(cls.plot).parameters] == []


def test_every_stored_attribute_is_declared(example):
    for name, _, attributes in stored_classes(example[2]):
        cls = REGISTERED[name].load()
        declared = declaration(cls)
        assert attributes <= {*arguments(cls), *declared.fitted, *declared.optional}, name


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_stored_archive_opens_whole_and_works(path, tmp_path):
    name, content = name_of(path), load(path)
    assert repr(content["result"])
    assert type(content["result"]) is REGISTERED[name].load()
    assert np.isfinite(content["answer"]).any()
    # HTFA answers by fitting new subjects, in exact mode, so that the minimum counts and not where
    # a descent stops. A change of 0.1% in its stored widths or centres moves the answer by 2e-3.
    atol = 2e-5 if name == "tfa.HTFA" else 1e-8
    assert_allclose(answer(name, content["result"]), content["answer"], rtol=1e-5, atol=atol)

    # No array is dropped.
    save(content, tmp_path / "again.zip")
    assert stored_arrays(path) <= stored_arrays(tmp_path / "again.zip")
