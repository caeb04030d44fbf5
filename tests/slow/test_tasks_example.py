"""The examples of tasks."""

import re
import runpy

import pytest
from clusters import TESTS, python


def test_the_model_tree_matches_the_sequential_fit():
    pytest.importorskip("sklearn")
    source = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    with python(source, str(TESTS.parent / "examples" / "model_tree.py")) as process:
        output = process.stdout.read()
        assert process.wait() == 0
    assert "The sequential fit is exactly the same" in output
    tree, linear = map(float, re.search(r"error ([\d.]+), against ([\d.]+)", output).groups())
    assert tree < 0.95 * linear


def test_the_typed_example_runs(capsys):
    runpy.run_path(str(TESTS.parent / "examples" / "typed.py"), run_name="__main__")
    assert capsys.readouterr().out == "(3, 'ONE CORE')\n5\n"
