"""An unchanged script is the same run, whatever it has written and whichever gang it asks for."""

import sys
from pathlib import Path

import pytest

from dask_gang._jobs import sources
from dask_gang._jobs.identity import describe, describe_program, differences


def changed_by(facts, file, text):
    before = facts()
    file.write_text(text)
    return differences(before, facts())


@pytest.mark.parametrize(
    ("words", "file", "counts"),
    [
        ([], "metrics.yaml", False),
        ([], "pyproject.toml", False),
        ([], "config_large.yaml", True),
        (["--out", "a.yaml"], "a.yaml", False),
        (["--save-config=a.yaml"], "a.yaml", False),
        (["best_params.yaml"], "best_params.yaml", False),
        (["--config", "a.yaml"], "a.yaml", True),
        (["--config-file=a.yaml"], "a.yaml", True),
    ],
)
def test_only_settings_of_a_program_count(tmp_path, words, file, counts):
    (tmp_path / "a.py").write_text("'metrics.yaml', 'pyproject.toml', 'config_large.yaml'")
    (tmp_path / file).write_text("a: 1")
    command = ["python", "a.py", *words]
    changes = changed_by(lambda: describe_program(command, tmp_path), tmp_path / file, "a: 2")
    assert changes == [f"the file {file} differs"] * counts


@pytest.mark.parametrize("file", ["metrics.yaml", "a.yaml", "b.yaml", "c.yaml"])
def test_only_settings_of_a_function_count(tmp_path, file):
    def train(rank, config, out):
        Path("metrics.yaml").write_text("loss: 1")

    (tmp_path / file).write_text("a: 1")
    args = "a.yaml", {"log": "b.yaml", "cfg": Path("c.yaml")}
    changes = changed_by(lambda: describe(train, args, {}, tmp_path), tmp_path / file, "a: 2")
    assert changes == [f"the file {file} differs"] * (file in ("a.yaml", "c.yaml"))


@pytest.mark.parametrize(
    ("call", "counts"),
    [("f, 1, size=8, resume=True", False), ("f, 2, size=2", True), ("f, 1, kwargs={1: 1}", True)],
)
def test_the_options_in_a_hashed_file_are_no_difference(tmp_path, call, counts):
    (file := tmp_path / "a.py").write_text("dask_gang.submit_gang(f, 1, size=2).result()")
    text = f"dask_gang.submit_gang({call}).result()"
    assert bool(changed_by(lambda: describe_program(["a.py"], tmp_path), file, text)) == counts


def test_a_namesake_in_the_present_directory_does_not_hide_a_module(tmp_path, monkeypatch):
    def train(rank):
        import model_of_reruns  # noqa: F401

    (tmp_path / "project").mkdir()
    real, namesake = tmp_path / "project/model_of_reruns.py", tmp_path / "model_of_reruns.py"
    real.touch()
    namesake.touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(real.parent)])
    assert not changed_by(lambda: describe(train, (), {}), namesake, "rate = 1")
    assert changed_by(lambda: describe(train, (), {}), real, "rate = 1")


def test_a_path_is_not_known_by_its_address():
    class Place:
        def __fspath__(self):
            return "here"

    one, other = Place(), Place()
    assert describe(lambda rank, x: x, [one], {}) == describe(lambda rank, x: x, [other], {})


def test_the_libraries_of_another_environment_are_not_followed(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").touch()
    assert sources.own_code(["library"], [folder]) == {}


def test_a_module_with_a_very_deep_expression_is_hashed(tmp_path):
    (file := tmp_path / "a.py").write_text("x" + " + x" * 800)
    assert changed_by(lambda: describe_program(["a.py"], tmp_path), file, "y" + " + x" * 800)
