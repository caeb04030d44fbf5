"""The manual's lists are complete."""

import re

from clusters import TESTS
from write_options_table import PAGE, with_current_table

import dask_gang

ROOT = TESTS.parent


def test_reference_has_every_public_name():
    listed = set(re.findall(r"^::: dask_gang\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M))
    assert listed == {*dask_gang.__all__, "trials"} - {"dask_setup"}


def test_settings_are_the_defaults():
    defaults = (ROOT / "dask_gang/gang.yaml").read_text()
    assert f"```yaml\n{defaults}```" in (ROOT / "docs/deployment.md").read_text()


def test_the_table_of_options_is_that_of_the_spec():
    page = PAGE.read_text()
    assert page == with_current_table(page), "run tests/write_options_table.py"


def test_each_error_has_a_remedy():
    listed = set(re.findall(r"^\| `(\w+)`", (ROOT / "docs/errors.md").read_text(), re.M))
    assert listed == {name for name in dask_gang.__all__ if name.endswith("Error")} | {"ValueError"}
