"""Rewrites the table in docs/options.md from `GangSpec`. Run it after changing an option."""

import re
from pathlib import Path

from dask_gang._spec import OPTIONS

PAGE = Path(__file__).parent.parent / "docs/options.md"


def with_current_table(page):
    rows = [f"| `{name}` | `{o.default!r}` | {o.meaning} |\n" for name, o in OPTIONS.items()]
    before, after = re.split(r"(?m)(?:^\|.*\n)+", page)
    return "".join([before, "| Option | Default | Meaning |\n|---|---|---|\n", *rows, after])


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
