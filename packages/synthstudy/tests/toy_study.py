"""A small study for the tests of the engine."""

from pandas.testing import assert_frame_equal

from neurobasis.synthstudy import Study


def generate(rng, n, shift=0.0):
    return rng.normal(size=n) + shift


def mean(x):
    return {"b": x.mean(), "se": x.std(ddof=1) / len(x) ** 0.5}


def subsample(x, rng):
    return mean(rng.choice(x, 4, replace=False))


METHODS = {"mean": mean, "subsample": subsample}


def toy(methods=METHODS, levels=(5, 20), **settings):
    return Study(generate, methods, {"n": levels}, **{"truth": {"b": 0.0}} | settings)


def assert_same(first, second):
    tables = (getattr(each, "table", each) for each in (first, second))
    first, second = (t.drop(columns="seconds").reset_index(drop=True) for t in tables)
    assert_frame_equal(first, second, check_exact=True)
