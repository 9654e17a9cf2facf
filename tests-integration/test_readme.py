"""The README's Python runs as written."""

import re


def test_python_examples_run(pytestconfig, tmp_path, monkeypatch):
    readme = (pytestconfig.rootpath / "README.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", readme, flags=re.DOTALL | re.MULTILINE)
    assert examples
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, {})
