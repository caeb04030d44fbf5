"""Imports point the way that docs/architecture.md says."""

import re

from clusters import TESTS

PACKAGE = TESTS.parent / "dask_gang"


def test_imports_point_down():
    table = (TESTS.parent / "docs/architecture.md").read_text().split("## ")[1]
    rows = [re.findall(r"`(\w+)`", row) for row in re.findall(r"^\| (`.*?) \|", table, re.M)]
    depth = {name: index for index, row in enumerate(rows) for name in row}
    seen = set()
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        # These two lie outside the layers: the exports, and the code that loads the plugin.
        if own == "__init__" or file.name == "_remote.py":
            continue
        seen.add(own)
        source = file.read_text()
        imported = re.findall(r"^ *(?:from|import) dask_gang\.(\w+)", source, re.M)
        for names in re.findall(r"^ *from dask_gang import (.*)", source, re.M):
            imported += re.findall(r"\b_[a-z]\w+", names)
        for name in set(imported) - {own}:
            assert depth[name] > depth[own], f"{file} imports {name}"
    assert seen == set(depth)
