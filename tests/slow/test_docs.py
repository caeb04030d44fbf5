"""The manual's examples run. The tutorial has a file of its own."""

import re
import subprocess
import sys
import types

import pytest
from clusters import TESTS, start_cluster
from distributed import Client

ROOT = TESTS.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())]


def run(source, name, monkeypatch, **variables):
    """As in a notebook, the workers cannot import what the source defines."""
    module = types.ModuleType("__main__")
    vars(module).update(variables)
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(source, name, "exec"), vars(module))
    return module


@pytest.fixture
def client(tmp_path, monkeypatch):
    with start_cluster(4, processes=True) as cluster, Client(cluster) as client:
        monkeypatch.chdir(tmp_path)
        yield client


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_of_a_page(client, monkeypatch, page):
    run("\n".join(BLOCK.findall(page.read_text())), page.name, monkeypatch, client=client)


def test_example_of_the_readme(tmp_path):
    """It runs as a script, on its own cluster. Only the dashboard's fixed port is changed."""
    source = re.search(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    source = source.replace("Client(", 'Client(dashboard_address="127.0.0.1:0", ')
    source += "    print(model.get_booster().inplace_predict([[0.5] * 4])[0])\n"
    (script := tmp_path / "example.py").write_text(source)
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert "4 workers, 1 holder, 0 waiters" in output
    assert float(output.split()[-1]) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_of_a_page_that_mkdocs_does_not_check(name):
    links = re.findall(r"\]\((?!https:)([^)]+)\)", (ROOT / name).read_text())
    assert links and not [link for link in links if not (ROOT / link).exists()]
