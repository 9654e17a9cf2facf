import subprocess
import sys

SCRIPT = """
from neurobasis.synthstudy import Study

log = open("log.txt", "w")
log.write("begun")


def generate(rng, n):
    return rng.normal(size=n)


study = Study(generate=generate, methods={"mean": lambda x: x.mean()}, design={"n": [5]})
"""


def test_a_file_that_the_users_script_leaves_open_is_flushed(tmp_path):
    (tmp_path / "plan.py").write_text(SCRIPT)
    program = "from neurobasis.core.cli import main; raise SystemExit(main())"
    words = ["synthstudy", "run", "plan.py", "--replicates", "2", "--store", "store"]
    subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, check=True)
    assert (tmp_path / "log.txt").read_text() == "begun"
