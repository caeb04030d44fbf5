"""The manual's examples run."""

import re
import sys
import types

import pytest
from clusters import TESTS, start_cluster
from distributed import Client

ROOT = TESTS.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())]


def run(source, name, monkeypatch, **variables):
    """As in a notebook, what it defines cannot be imported by the workers."""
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


def test_example_of_the_readme(client, monkeypatch, capsys):
    from trainers import dataset, error_of

    source = re.search(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    source = source.replace("tcp://scheduler:8786", client.scheduler.address)
    source = source.replace("Regressor()", "Regressor(coll_cfg=tracker())")
    x, y = dataset()
    module = run(f"from trainers import tracker\n{source}", "README.md", monkeypatch, X=x, y=y)
    with module.client:
        assert error_of(module.model, x, y) < 1
    assert "0 waiters" in capsys.readouterr().out
