"""Every check of the family. `nox -l` lists them; docs/contributing.md explains them."""

import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = True
nox.options.allow_parallel = True

ROOT = Path(__file__).parent
FAMILY = nox.project.load_toml(ROOT / "pyproject.toml")
PACKAGES = {
    path.parent.name: nox.project.load_toml(path)
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
PEER_PYTHONS = {
    name: project.get("tool", {}).get("neurobasis", {}).get("peers-python")
    for name, project in PACKAGES.items()
    if "peers" in project["dependency-groups"]
}
SUITES = [*PACKAGES, "integration"]
HARNESS = "packages/core/benchmarks/harness"
# These tests need environments of their own.
EACH_ALONE = "tests-integration/each_alone"
INSTALLING = "tests-integration/installing"
TESTED_EXTRAS = ("images", "excel")
# Sessions run side by side, so each keeps to one core.
ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Not copied: among them docs/_build and docs/examples, which another session may be writing.
CACHES = shutil.ignore_patterns(
    ".*", "__pycache__", "_build", "_figures", "dist", "examples", "generated"
)

group = nox.project.dependency_groups


def sibling(session, name):
    """The folder of another session's environment."""
    return Path(session.virtualenv.location).with_name(name)


def wheel(session, name):
    (path,) = sibling(session, "build").glob(f"dist/neurobasis_{name}-*.whl")
    return path


def wheels(session, *names):
    """Requirements for the built wheels of core and the named packages."""
    requirements = []
    for name in sorted({"core", *names}):
        declared = PACKAGES[name]["project"].get("optional-dependencies", {})
        extras = [extra for extra in TESTED_EXTRAS if extra in declared and name in names]
        requirements.append(
            f"neurobasis-{name}[{','.join(extras)}] @ {wheel(session, name).as_uri()}"
        )
    return requirements


def pytest(session, folders, *arguments, env=None):
    """Run copies of the test folders in a temporary directory, out of the sources' reach."""
    with tempfile.TemporaryDirectory(prefix="neurobasis-tests-") as outside:
        for folder in folders:
            shutil.copytree(ROOT / folder, Path(outside, folder), ignore=CACHES)
        for file in ("pyproject.toml", "conftest.py", "LICENSE", "README.md"):
            shutil.copy(ROOT / file, outside)
        env = {**ONE_CORE, "MPLBACKEND": "agg", "PYTHONPATH": None, **(env or {})}
        with session.chdir(outside):
            session.run("pytest", "-q", *(arguments or folders), *session.posargs, env=env)


def suite(session, name, *options):
    """Install and run one package's tests, or those of the whole family."""
    if name == "integration":
        tools = group(FAMILY, "test", "bench")
        session.install(*wheels(session, *PACKAGES), *tools, *options)
        folders = ["tests-integration", HARNESS, "docs"]
        elsewhere = [f"--ignore={folder}" for folder in (EACH_ALONE, INSTALLING)]
        pytest(session, folders, "tests-integration", *elsewhere)
    else:
        session.install(*wheels(session, name), *group(PACKAGES[name], "test"), *options)
        folders = [EACH_ALONE, f"packages/{name}/tests"]
        pytest(session, folders, env={"NEUROBASIS_WHEEL": str(wheel(session, name))})


def floors():
    """Every lower bound that a member declares, as an exact version."""
    for package in PACKAGES.values():
        extras = package["project"].get("optional-dependencies", {}).values()
        for requirement in chain(package["project"]["dependencies"], *extras):
            name, _, floor = requirement.partition(">=")
            if floor:
                yield f"{name.partition('[')[0]}=={floor}"


@contextmanager
def fresh_copy():
    """What an installation needs, in a temporary directory, without anything a user has added."""
    with tempfile.TemporaryDirectory(prefix="neurobasis-copy-") as outside:
        copy = Path(outside, "neurobasis")
        shutil.copytree(ROOT / "packages", copy / "packages", ignore=CACHES)
        for file in ("pyproject.toml", "LICENSE", "README.md"):
            shutil.copy(ROOT / file, copy)
        yield copy


@nox.session
def build(session):
    """Build each sdist, and its wheel from that sdist, in isolation."""
    session.install(*group(FAMILY, "build"))
    dist = sibling(session, "build") / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    installer = "uv" if session.venv_backend == "uv" else "pip"
    for name in PACKAGES:
        session.run(
            *("python", "-m", "build", "--installer", installer, "--outdir", dist),
            f"packages/{name}",
            silent=True,
        )


@nox.session
def lint(session):
    """Run ruff on all code, and mypy (strict) and import-linter on the source."""
    members = [argument for name in PACKAGES for argument in ("-e", f"packages/{name}")]
    session.install(*group(FAMILY, "lint"), *members)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache", silent=True)


@nox.session(requires=["build"])
@nox.parametrize("name", list(PACKAGES), ids=list(PACKAGES))
def tests(session, name):
    """Test one package in an environment that holds only its wheel and core's."""
    suite(session, name)


@nox.session(requires=["build"])
def torch(session):
    """Run the tests marked `torch`, on CPU tensors where there is no GPU."""
    files = [
        path.relative_to(ROOT)
        for path in sorted(ROOT.glob("packages/*/tests/**/test_*.py"))
        if "mark.torch" in path.read_text(encoding="utf-8")
    ]
    if not files:
        session.error("No test is marked `torch`.")
    names = sorted({file.parts[1] for file in files})
    tools = [tool for name in names for tool in group(PACKAGES[name], "test")]
    session.install("pip", *wheels(session, *names), *tools)
    # pip, unlike uv, follows the user's pip configuration, which can point to a small CPU build.
    session.run_install(
        "python", "-m", "pip", "install", "--no-compile", *group(FAMILY, "torch"), silent=True
    )
    pytest(session, [f"packages/{name}/tests" for name in names], "-m", "torch", *files)


@nox.session(requires=["build"])
def integration(session):
    """Test all wheels together, through public names only."""
    suite(session, "integration")


@nox.session
def install(session):
    """Install from a clone and from a git URL, in each way that docs/install.md shows."""
    session.install(*group(FAMILY, "install"))
    with fresh_copy() as copy:
        pytest(session, [INSTALLING], env={"NEUROBASIS_SOURCE": str(copy)})


@nox.session(requires=["build"])
def docs(session):
    """Validate the public docstrings, and build the manual into docs/_build without warnings."""
    session.install(*wheels(session, *PACKAGES), *group(FAMILY, "docs"))
    session.run("python", "docs/check_docstrings.py")
    session.run("sphinx-build", "-q", "-E", "-W", "docs", "docs/_build", env=ONE_CORE)


@nox.session(venv_backend="none")
def newcomer(session):
    """Run the README's demo command, as written, in a fresh copy of the project."""
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    (command,) = (line for line in lines if line.endswith("neurobasis tfa demo"))
    with fresh_copy() as copy:
        with session.chdir(copy):
            session.run("bash", "-c", command, env=ONE_CORE | {"PIP_COMPILE": "0"}, silent=True)
        if not (copy / "tfa-demo" / "report.html").is_file():
            session.error("The demo wrote no report.")


@nox.session(python="3.11", requires=["build"], default=False)
@nox.parametrize("name", SUITES, ids=SUITES)
def lowest(session, name):
    """Run the tests on the oldest Python, with each dependency at its declared lower bound."""
    constraints = Path(session.create_tmp(), "floors.txt")
    constraints.write_text("\n".join(floors()), encoding="utf-8")
    suite(session, name, "--constraint", constraints)


@nox.session(python="3.13", requires=["build"], default=False, reuse_venv=False)
@nox.parametrize("name", SUITES, ids=SUITES)
def newest(session, name):
    """Run the tests on Python 3.13, with the newest release of each dependency."""
    suite(session, name)


@nox.session(requires=["build"], default=False)
@nox.parametrize(
    ("python", "name"),
    [nox.param(python, name, id=name) for name, python in PEER_PYTHONS.items()],
)
def peers(session, name):
    """Check one package's numbers against its peers, installed beside it."""
    session.install(*wheels(session, name), *group(PACKAGES[name], "test", "peers"))
    pytest(session, [f"packages/{name}/benchmarks"])


@nox.session(requires=["build"], default=False, allow_parallel=False)
def bench(session):
    """Print a package's benchmark table: `nox -s bench -- PACKAGE [CASE ...] [--help]`."""
    if not session.posargs or session.posargs[0] not in PACKAGES:
        session.error(f"Name a package: nox -s bench -- {{{','.join(PACKAGES)}}}")
    name, *arguments = session.posargs
    compiled = {"UV_COMPILE_BYTECODE": "1"}  # as pip does, or the first round would pay for it
    session.install(*wheels(session, name), *group(FAMILY, "bench"), env=compiled)
    if name in PEER_PYTHONS and "--no-baseline" not in arguments:
        environment = sibling(session, f"peers-{name}")
        session.run_install(
            *(sys.executable, "-m", "nox", "-s", f"peers({name})", "--envdir", environment.parent),
            *("--install-only", "--no-dependencies"),
            external=True,
        )
        arguments += ["--peer-python", environment / "bin" / "python"]
    session.run("python", f"{HARNESS}/run.py", f"packages/{name}/benchmarks", *arguments)


# Tests and benchmarks leave the checkout, where a relative path would lead nowhere.
if "NEUROBASIS_TEST_DATA" in os.environ:
    os.environ["NEUROBASIS_TEST_DATA"] = str(Path(os.environ["NEUROBASIS_TEST_DATA"]).resolve())
