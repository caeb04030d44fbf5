"""The package is built the way that docs/architecture.md says."""

import graphlib
import re

import grimp
import pytest
from clusters import TESTS

PACKAGE = TESTS.parent / "dask_gang"
PAGE = (TESTS.parent / "docs/architecture.md").read_text()


def rows(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]


def names(cell):
    return re.findall(r"`(\w+)`", cell)


@pytest.fixture(scope="module")
def imports():
    """What each module imports, also inside functions and for type checkers."""
    graph = grimp.build_graph("dask_gang", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_imports_point_down(imports):
    depth = {name: index for index, row in enumerate(rows("Layers")) for name in names(row[0])}
    layer = {module: module.split(".")[1] for module in imports if module != "dask_gang"}
    assert set(layer.values()) == set(depth)
    for module, own in layer.items():
        for other in imports[module]:
            # These two use the package from outside, as users do.
            if other != "dask_gang" or own not in ("_bootstrap", "_demo"):
                assert layer[other] == own or depth[layer[other]] > depth[own], (module, other)


def test_there_is_no_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"dask\.config\.get\((?!\"(distributed|scheduler|temporary))", "_runtime/settings.py"),
        (
            r"call_soon_threadsafe|run_coroutine_threadsafe|(?<!trainer)\.add_callback\(",
            "_runtime/loops.py",
        ),
        (r"class \w+\(.*concurrent\.futures\.Future", "_runtime/future.py"),
        (r"f_locals", "_dask/futures.py"),
        (r"\bsetattr\((?!self|task|vars\(module\)\[kind\])", "_dask/patches.py"),
    ],
)
def test_there_is_one_of_each(pattern, home):
    files = [file for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text())]
    assert [file.relative_to(PACKAGE).as_posix() for file in files] == [home]


def test_no_two_classes_have_one_of_these_names():
    sources = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    found = re.findall(r"^class _?(Run|Watch|History|Request|Entry|State|Link)\b", sources, re.M)
    assert sorted(found) == sorted(set(found))
