"""What makes two runs the same study."""

import importlib
import random
import sys

import joblib
import numpy as np
import pytest
from scipy import stats
from toy_study import assert_same, mean, toy

from neurobasis.synthstudy import Study, read_store
from neurobasis.synthstudy.engine.fingerprint import fingerprint

HEAD = """
import collections, dataclasses, decimal, fractions, functools, itertools, operator, re, threading
import numpy as np, pandas as pd
from scipy import interpolate, sparse, stats
from sklearn.linear_model import Ridge
X = np.arange(8.0).reshape(4, 2) ** 2
"""


def compiled(source):
    space = {"__name__": "__main__"}
    exec(HEAD + source, space)
    return space["f"]


# Each is compiled with 2 and with 3 in place of the question mark.
SETTINGS = [
    "P = {'sd': ?}\ndef f(n):\n P['n'] = n\n return dict(**P)",
    "P = {'sd': ?}\ndef f(n, k='k'):\n P[k] = n\n return P['sd']",
    "B = np.array([0.0, ?])\ndef f(n):\n B[0] = n\n return B.sum()",
    "class A:\n @staticmethod\n def g(): return ?\nf = lambda n: A.g()",
    "class A:\n @classmethod\n def g(cls): return ?\nf = lambda n: A.g()",
    "class A:\n @property\n def g(self): return ?\nf = lambda n: A().g",
    "class A:\n @functools.cached_property\n def g(self): return ?\na = A()\nf = lambda n: a.g",
    "class A:\n _sd = ?\nf = lambda n: A._sd",
    "@dataclasses.dataclass(slots=True)\nclass A:\n sd: int\na = A(?)\nf = lambda n: a.sd",
    "def f(n): return f.sd\nf.sd = ?",
    "@functools.cache\ndef g(n): return ?\nf = lambda n: g(n)",
    "f = functools.partial(max, ?)",
    "g = np.vectorize(lambda n: n * ?)\nf = lambda n: g(n)",
    "v = fractions.Fraction(1, ?)\nf = lambda n: v",
    "v = decimal.Decimal(?)\nf = lambda n: v",
    "v = collections.deque([?])\nf = lambda n: v",
    "v = re.compile('?')\nf = lambda n: v",
    "v = operator.itemgetter(?)\nf = lambda n: v",
    "f = np.array([?.0]).dot",
    "v = pd.DataFrame({'a': ['x', '?'], 'b': 1})\nf = lambda n: v.groupby('a').sum()",
    "v = pd.DataFrame({'a': [1, 2]}, index=['x', '?'])\nf = lambda n: v.loc['x']",
    "v = pd.Series([1, 2], index=[0, ?])\nf = lambda n: v[0]",
    "v = np.poly1d([1, ?])\nf = lambda n: v(n)",
    "v = stats.gamma(?)\nf = lambda n: (v.rvs(random_state=n), v.mean(), v.ppf(0.1))",
    "v = stats.poisson(?)\nf = lambda n: (v.rvs(random_state=n), v.mean(), v.ppf(0.1))",
    "v = stats.multivariate_normal(cov=?)\nf = lambda n: (v.rvs(random_state=n), v.pdf(0))",
    "v = interpolate.CubicSpline([0, 1, 2], [0, 1, ?])\nf = lambda n: v(n)",
    "v = sparse.csr_array([[0, ?]])\nf = lambda n: (v + v).sum()",
    "v = Ridge().fit(X, [0, 1, ?, 5])\nf = lambda n: v.predict(X)",
    "v = Ridge(?)\nf = lambda n: v.fit(X, X[:, 0]).coef_",
    "c, e = itertools.count(), threading.Event()\nf = lambda n: (next(c), e.set(), ?)",
    "c = collections.Counter()\ndef f(n):\n c[n] += 1\n c['all'] += 1\n return ?",
]


@pytest.mark.parametrize("source", SETTINGS)
def test_a_setting_counts_and_using_it_does_not(source):
    used, same, other = (compiled(source.replace("?", value)) for value in "223")
    used(1)
    assert fingerprint(used) == fingerprint(same) != fingerprint(other)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("f = lambda a, b: a - b", "f = lambda b, a: b - a"),
        ("P = {'sd': 2}\nf = lambda n: P.update(n)", "P = {'sd': 3}\nf = lambda n: P.update(n)"),
    ],
)
def test_equal_bytecode_is_not_enough(first, second):
    assert fingerprint(compiled(first)) != fingerprint(compiled(second))


@pytest.mark.parametrize(
    "source",
    [
        "import lab.model\nf = lambda: lab.model.sd()",
        "import lab.model\nf = lambda m=lab.model: m.sd()",
        "def f():\n from lab.model import sd\n return sd()",
        "def f():\n from lab import model\n return model.sd()",
        "def f():\n import lab.model\n return lab.model.sd()",
    ],
)
def test_own_modules_count_however_they_are_imported(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "lab").mkdir()
    found = []
    for value in "223":
        (tmp_path / "lab" / "model.py").write_text(f"def sd(): return {value}")
        importlib.invalidate_caches()
        found.append(fingerprint(compiled(source)))
        del sys.modules["lab"], sys.modules["lab.model"]
    assert found[0] == found[1] != found[2]


def test_the_version_in_a_refusal_resumes_the_store(tmp_path):
    toy({"m": mean}).run(3, 0, store=tmp_path)
    edited = {"m": lambda x: mean(x)}
    for version in (None, "2"):
        with pytest.raises(ValueError, match="Python version") as refusal:
            toy(edited, version=version).run(6, 0, store=tmp_path)
    label = str(refusal.value).split("'")[-2]
    with pytest.raises(ValueError, match="truth differs"):
        toy(edited, version=label, truth={"b": 1.0}).run(6, 0, store=tmp_path)
    for count in (6, 9):
        toy(edited | {"new": mean}, version=label).run(count, 0, store=tmp_path)
    assert_same(read_store(tmp_path), toy({"m": mean, "new": mean}).run(9, 0))


OWN, LAW = np.random.default_rng(0), stats.norm()


@pytest.mark.parametrize(
    ("generate", "method"),
    [
        (lambda _: OWN.normal(), float),
        (lambda _: np.random.normal(), float),  # noqa: NPY002
        (lambda rng: rng.normal() + LAW.rvs(), float),
        (lambda _: random.random(), float),
        (lambda rng: rng.normal(), lambda x: x + OWN.normal()),
    ],
)
def test_draws_that_a_resume_would_repeat_are_refused(generate, method, tmp_path):
    with pytest.raises(ValueError, match="argument rng alone"):
        Study(generate, {"m": method}).run(5, 0, store=tmp_path / "run")
    assert not list(tmp_path.glob("run/parts/*"))


def test_draws_that_workers_would_repeat_are_refused():
    law = stats.norm()
    study = Study(lambda rng: rng.normal(), {"m": lambda x: x + law.rvs()})
    with joblib.parallel_config(backend="loky"), pytest.raises(ValueError, match="rng alone"):
        study.run(5, 0, n_jobs=2)


def test_a_generator_that_is_held_and_not_used_is_fine():
    held = Study(lambda rng: LAW.rvs(random_state=rng) + 0 * bool(OWN), {"m": float})
    assert_same(held.run(5, 0), Study(lambda rng: rng.normal(), {"m": float}).run(5, 0))
