"""The installed distributions form one family."""

import inspect
import pkgutil
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.metadata import entry_points, requires, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import neurobasis

NAMES = sorted(module.name for module in pkgutil.iter_modules(neurobasis.__path__))
METHODS = [name for name in NAMES if name != "core"]


def modules_loaded_by(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    output = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, check=True)
    return set(output.stdout.decode().splitlines()[-1].split())


def test_the_namespace_has_no_init():
    assert neurobasis.__file__ is None


def test_the_meta_package_installs_every_member(pytestconfig):
    root = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text(encoding="utf-8"))
    assert sorted(root["project"]["dependencies"]) == [
        f"neurobasis-{name} @ {{root:uri}}/packages/{name}" for name in NAMES
    ]
    assert sorted(root["tool"]["uv"]["sources"]) == [f"neurobasis-{name}" for name in NAMES]
    assert {version(f"neurobasis-{name}") for name in NAMES} == {root["project"]["version"]}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_package_pins_core_and_requires_no_sibling(name):
    requirements = [Requirement(line) for line in requires(f"neurobasis-{name}")]
    ours = {(r.name, str(r.specifier)) for r in requirements if r.name.startswith("neurobasis")}
    assert ours == {("neurobasis-core", f"=={version('neurobasis-core')}")}


@pytest.mark.parametrize("name", NAMES)
def test_public_names_resolve(name):
    package = import_module(f"neurobasis.{name}")
    assert package.__all__
    assert [public for public in package.__all__ if not hasattr(package, public)] == []


@pytest.mark.parametrize("name", ["tfa", "encoding", "mfpca", "kernels"])
def test_fits_and_tests_are_seeded_by_default_and_simulators_are_not(name):
    package, seeded = import_module(f"neurobasis.{name}"), {}
    for public in package.__all__:
        thing = getattr(package, public)
        if inspect.isfunction(thing) or hasattr(thing, "fit"):
            seed = inspect.signature(thing).parameters.get("random_state")
            seeded |= {public: seed.default is not None} if seed else {}
    assert seeded
    assert seeded == {public: not public.startswith("make_") for public in seeded}


@pytest.mark.parametrize("name", NAMES)
def test_importing_loads_no_sibling_and_no_heavy_module(name):
    siblings = {f"neurobasis.{other}" for other in METHODS if other != name}
    heavy = {"nilearn", "matplotlib", "torch", "dask"}
    assert not modules_loaded_by(f"import neurobasis.{name}") & (siblings | heavy)


def test_help_lists_every_command():
    program = Path(sys.executable).with_name("neurobasis")
    text = subprocess.run([program, "--help"], capture_output=True, check=True, text=True).stdout
    commands = entry_points(group="neurobasis.commands").names
    assert commands
    assert commands <= set(text.split())


def test_help_imports_no_method_package_and_no_numerics():
    loaded = modules_loaded_by(
        "from contextlib import suppress\n"
        "from importlib.metadata import entry_points\n"
        "sys.argv = ['neurobasis', '--help']\n"
        "with suppress(SystemExit):\n"
        "    entry_points(group='console_scripts')['neurobasis'].load()()"
    )
    assert not loaded & {"numpy", *(f"neurobasis.{name}" for name in METHODS)}
