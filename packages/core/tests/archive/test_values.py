"""Every kind of value comes back whole, from a new archive and from a stored format-1 one."""

import datetime as dt
from pathlib import Path
from types import MappingProxyType
from zoneinfo import ZoneInfo

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn.maskers import NiftiMasker
from nilearn.surface import InMemoryMesh, SurfaceImage
from scipy import sparse
from sklearn.model_selection import KFold, PredefinedSplit, RepeatedKFold

from neurobasis.core import load
from neurobasis.core.archive import StoredName

DATES = np.array(["2024-03-30T12:00", "NaT", "2024-04-01T12:00"], "M8[us]")
TEXT = pd.StringDtype(na_value=np.nan)


def mixed_frame():
    frame = pd.DataFrame(
        {
            "x": [0.5, np.nan, np.inf],
            "small": np.array([1, 2, 3], "i1"),
            "text": pd.array(["007", None, "=A1"], TEXT),
            "y": [1.0, 2.0, 3.0],
            "flag": [True, False, True],
            "string": pd.array(["a", None, "é"], "string"),
            "objects": pd.Series(["a", "b", "c"], dtype=object),
            "mixed": [1, "1", (None, 2.5)],
            "count": pd.array([1, None, 2**60 + 1], "Int64"),
            "maybe": pd.array([True, None, False], "boolean"),
            "level": pd.Categorical([5, None, 1], categories=[5, 3, 1], ordered=True),
            "bin": pd.cut([1, 5, 9], [0, 4, 10]),
            "date": DATES,
            "zoned": pd.array(DATES).tz_localize("Europe/Paris"),
            "delay": DATES - DATES[0],
            "month": pd.period_range("2024-01", periods=3, freq="M"),
        }
    )
    frame.columns = pd.Index(frame.columns, dtype=object)
    frame.index = pd.MultiIndex.from_arrays([[2, 2, 1], [0.5, np.nan, 1.5]], names=["id", None])
    frame.attrs["unit"] = "s"
    return frame


def used_generator():
    generator = np.random.default_rng(3)
    generator.spawn(2)
    generator.integers(10, size=3, dtype=np.uint32)
    return generator


def volume(cls=nib.Nifti1Image):
    affine = np.diag([2.0, 2.1, 3.0, 1.0])
    image = cls(np.arange(48, dtype="f4").reshape(2, 3, 4, 2), affine)
    image.header.set_zooms((2.0, 2.1, 3.0, 0.72))
    image.header.set_xyzt_units("mm", "sec")
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"kept"))
    return image


def masker():
    mask = nib.Nifti1Image((np.arange(24) % 3 > 0).astype("i1").reshape(2, 3, 4), volume().affine)
    return NiftiMasker(mask, standardize=None, smoothing_fwhm=4).fit()


MESH = InMemoryMesh(np.eye(3), np.array([[0, 1, 2]]))
VALUES = {
    "plain": [None, True, 2**80, 0.1, -0.0, "é\ud800", {"a": []}],
    "non-finite": [float("nan"), float("inf"), -float("inf")],
    "collections": (1, (2,), {3}, frozenset({"a"}), range(1, 9, 2), slice(None, 4), b"\0\xff", 1j),
    "mappings": [{1: "a", ("b", 2): None}, {"$": "array"}, MappingProxyType({"a": 1})],
    "path": Path("data/sub-01/bold.nii.gz"),
    "times": [
        dt.date(2024, 3, 1),
        dt.time(12, 30),
        dt.timedelta(days=-1, microseconds=5),
        dt.datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
        dt.datetime(2024, 1, 1, tzinfo=dt.UTC),
    ],
    "types": [float, np.float32, np.dtype("<i2")],
    "name": StoredName("module.function"),
    "scalars": [np.float32(0.1), np.float64("nan"), np.uint64(2**63), np.True_, np.str_("a")],
    "rare scalars": [np.complex64(1j), DATES[0], DATES[2] - DATES[0]],
    "arrays": [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(10, dtype=">i4")[::3],
        np.zeros((0, 3), "f4"),
        np.array(2.5),
        np.array(["a", "bcé"]),
        np.array(["a", "bc"], np.dtypes.StringDType()),
        np.array([[1, "a"], [None, 2.5]], object),
        np.array([(1, 2.0)], [("n", "i4"), ("x", "f8")]),
        np.ma.masked_less([1.0, 2.0], 1.5),
        DATES,
    ],
    "sparse": [
        sparse.csr_array(np.eye(3)),
        sparse.csc_matrix(np.eye(2)),
        sparse.coo_array([[0, 1]]),
    ],
    "frame": mixed_frame(),
    "odd frames": [
        pd.DataFrame(index=pd.RangeIndex(2, 8, 2, name="n")),
        mixed_frame().iloc[:0],
        pd.DataFrame(np.eye(3), columns=[1, 1, 2]),
        pd.DataFrame(np.eye(2), columns=pd.MultiIndex.from_product([[1], [2, 3]])),
    ],
    "series": [
        pd.Series([1, 2], pd.date_range("2024-01-01", periods=2, unit="s"), name=("a", 1)),
        pd.Series(["a", "b"], pd.Index([(1, 2), (3, 4)], tupleize_cols=False), dtype=object),
        pd.Series([1.0], pd.CategoricalIndex([4])),
    ],
    "pandas scalars": [
        pd.NA,
        pd.NaT,
        pd.Timestamp("2024-01-01 00:00:00.000000001", tz="UTC"),
        pd.Timedelta(1, "ns"),
        pd.Interval(0, 1),
    ],
    "splitters": [
        KFold(3, shuffle=True, random_state=4),
        RepeatedKFold(n_splits=2, n_repeats=2, random_state=1),
        PredefinedSplit([0, 0, 1, 1, -1, 2]),
    ],
    "generators": [used_generator(), np.random.Generator(np.random.Philox(1))],
    "seeds": [np.random.SeedSequence(5).spawn(2)[1], np.random.RandomState(2)],
    "volumes": [volume(), volume(nib.Nifti2Image)],
    "surface": SurfaceImage({"left": MESH}, {"left": np.arange(6.0).reshape(3, 2)}),
    "masker": masker(),
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, check_exact=True, check_index_type=True)
        assert found.attrs == expected.attrs
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(found, expected, check_exact=True, check_index_type=True)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()
    elif sparse.issparse(expected):
        assert_same(found.toarray(), expected.toarray())
    elif isinstance(expected, np.random.Generator):
        assert_same(found.bit_generator.seed_seq, expected.bit_generator.seed_seq)
        np.testing.assert_equal(found.bit_generator.state, expected.bit_generator.state)
    elif isinstance(expected, np.random.RandomState):
        np.testing.assert_equal(found.get_state(), expected.get_state())
    elif isinstance(expected, nib.Nifti1Image):
        assert_same([found.dataobj, found.affine], [expected.dataobj, expected.affine])
        assert found.header == expected.header
        assert found.header.extensions[0].content == b"kept"
    elif isinstance(expected, SurfaceImage):
        assert_same(found.data.parts["left"], expected.data.parts["left"])
        assert_same(found.mesh.parts["left"].coordinates, MESH.coordinates)
    elif isinstance(expected, NiftiMasker):
        assert_same(found.transform(volume()), expected.transform(volume()))
    else:
        assert repr(found) == repr(expected)


@pytest.mark.parametrize("name", VALUES)
def test_round_trip(name, reloaded):
    assert_same(reloaded(VALUES[name]), VALUES[name])


def test_format_1_keeps_opening():
    # Never write this file again: add a new one for new kinds of value.
    stored = load(Path(__file__).with_name("format-1.zip"))
    assert len(stored) == 22
    for name, value in stored.items():
        assert_same(value, VALUES[name])


def test_loaded_tables_can_be_edited(reloaded):
    frame = reloaded(mixed_frame())
    for column in range(frame.shape[1]):
        frame.iloc[0, column] = frame.iloc[2, column] if column != 7 else 5
    assert frame["small"].tolist() == [3, 2, 3]
    series = reloaded(pd.Series([1.0, 2.0]))
    series[0] = 3.0
    assert series.sum() == 5


def test_generator_goes_on_drawing_and_spawning_alike(reloaded):
    original = used_generator()
    copy = reloaded(original)
    assert copy.random() == original.random()
    assert copy.spawn(1)[0].random() == original.spawn(1)[0].random()


@pytest.mark.parametrize("dtype", ["<f4", ">i8", "?", "U3", "M8[ms]", "c16", [("a", "f8")]])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (40, 110)])
def test_small_and_large_arrays_keep_their_layout(dtype, shape, reloaded):
    array = np.arange(np.prod(shape), dtype=int).reshape(shape).astype(dtype)
    arrays = [array, array.copy("F"), array.copy()]
    for found, saved in zip(reloaded(arrays), arrays, strict=True):
        np.testing.assert_array_equal(found, saved, strict=True)
        assert found.flags.writeable
        assert found.flags.f_contiguous == saved.flags.f_contiguous


@pytest.mark.parametrize("n_fields", [0, 900])
def test_records_that_could_not_be_loaded_are_not_saved(n_fields, reloaded):
    records = np.zeros(2, [(f"column_{k}", "f4") for k in range(n_fields)])
    with pytest.raises(TypeError, match=f"{n_fields} named fields"):
        reloaded({"records": records})


def test_renaming_the_fields_of_loaded_records_changes_no_others(reloaded):
    records = np.zeros(2, [("x", "f4"), ("y", "f4")])
    reloaded(records).dtype.names = ("y", "x")
    assert reloaded(records).dtype.names == ("x", "y")
