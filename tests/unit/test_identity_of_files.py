"""A run is a different one if the modules, scripts or settings that it uses have changed."""

import json
import os
import subprocess
import sys

import pytest
from clusters import TESTS

from dask_gang._jobs.identity import describe_program, differences

PROJECT = {
    "train.py": "import numpy, model\nfrom tools import data\nprint('epochs', 3)",
    "model.py": "def build():\n    from nets.deep.layers import width\n    return width",
    "nets/deep/layers.py": "width = 8",
    "numpy/notes.txt": "A folder with a library's name does not hide the library.",
    "tools/__init__.py": "seed = 1",
    "tools/__main__.py": "from . import data",
    "tools/data.py": "from .clean import rows\nfrom ... import nothing",
    "tools/clean.py": "rows = 100",
    "plot.py": "colour = 'red'",
    "run.sh": "exec python train.py",
    "settings.yaml": "rate: 0.1",
    "out.json": "{}",
}
COMMAND = ["python", "train.py", "--config=settings.yaml", "out.json", "x" * 5000 + ".py"]


@pytest.fixture
def project(tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def append(file, text):
    file.write_text(f"{file.read_text()}\n{text}\n")


@pytest.mark.parametrize(
    ("command", "file", "named"),
    [
        (COMMAND, "train.py", "the file train.py"),
        (COMMAND, "settings.yaml", "the file settings.yaml"),
        (COMMAND, "model.py", "the module model"),
        (COMMAND, "nets/deep/layers.py", "the module nets.deep.layers"),
        (COMMAND, "tools/__init__.py", "the module tools"),
        (COMMAND, "tools/clean.py", "the module tools.clean"),
        (COMMAND, "plot.py", None),
        (COMMAND, "out.json", None),
        (["python", "-m", "tools"], "tools/clean.py", "the module tools.clean"),
        (["python", "-m", "tools"], "model.py", None),
        (["python", "-m", "tools.data"], "tools/__init__.py", "the module tools"),
        (["./run.sh"], "run.sh", "the file run.sh"),
    ],
)
def test_a_program_is_known_by_the_files_that_it_uses(project, command, file, named):
    before = describe_program(command, project)
    append(project / file, "other = 2")
    changes = differences(before, describe_program(command, project))
    assert changes == ([f"{named} differs"] if named else [])


def test_comments_and_the_place_of_a_program_are_no_difference(project, tmp_path_factory):
    before = describe_program(COMMAND, project)
    append(project / "train.py", "# A remark.")
    append(project / "model.py", "\n\n")
    moved = project.rename(tmp_path_factory.mktemp("moved") / "project")
    assert describe_program(COMMAND, moved) == before
    assert not [name for name in before if "numpy" in name]


SCRIPT = """
import json, uuid
import base, config, helper, instance, package.inner
from dask_gang._jobs.identity import describe

class Net(base.Base): pass
class Local:
    def rate(self): return 1

def train(rank, model, local, settings):
    import late
    return Net(), helper.step(), package.inner.step(), config.RATE

print(json.dumps(describe(train, (instance.Model(), Local(), "settings.yaml"), {})))
"""
MODULES = {
    "base.py": "class Base: pass",
    "config.py": "RATE, SIZE = 0.1, 4",
    "helper.py": "import uuid, deeper\nRUN = uuid.uuid4().hex\ndef step(): return RUN",
    "deeper.py": "",
    "instance.py": "class Model: pass",
    "late.py": "",
    "package/__init__.py": "",
    "package/inner.py": "def step(): pass",
    "settings.yaml": "rate: 0.1",
}


def test_a_function_is_known_by_the_modules_that_it_uses(tmp_path):
    def facts():
        env = {**os.environ, "PYTHONPATH": str(TESTS.parent), "PYTHONDONTWRITEBYTECODE": "1"}
        return json.loads(subprocess.check_output([sys.executable, "a.py"], env=env, cwd=tmp_path))

    (tmp_path / "package").mkdir()
    for name, text in {**MODULES, "a.py": SCRIPT}.items():
        (tmp_path / name).write_text(text)
    first = facts()
    for name in MODULES.keys() - {"helper.py", "package/__init__.py"}:
        append(tmp_path / name, "SIZE = 8")
    (tmp_path / "a.py").write_text(SCRIPT.replace("return 1", "return 2"))
    # Neither the random value in helper nor the unused one in config is a difference.
    assert sorted(differences(first, facts())) == [
        "the file of the argument settings differs",
        "the module base differs",
        "the module deeper differs",
        "the module instance differs",
        "the module late differs",
        "the module package.inner differs",
        "the source of Local.rate differs",
    ]
