"""The modules for other libraries keep what a release had. The first release had none."""

import public_api
import pytest
from public_api import RELEASES, breaks, recorded


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_nothing_of_a_release_is_lost(release):
    assert breaks(recorded(release, "glue"), public_api.glue()) == []
