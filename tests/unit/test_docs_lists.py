"""The manual's lists are complete."""

import re

from clusters import TESTS

import dask_gang

ROOT = TESTS.parent


def test_reference_has_every_public_name():
    listed = set(re.findall(r"^::: dask_gang\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M))
    assert listed == {*dask_gang.__all__, "trials"} - {"dask_setup"}


def test_settings_are_the_defaults():
    defaults = (ROOT / "dask_gang/gang.yaml").read_text()
    assert f"```yaml\n{defaults}```" in (ROOT / "docs/deployment.md").read_text()
