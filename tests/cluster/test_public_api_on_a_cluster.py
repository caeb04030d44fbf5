"""What the calls of a release returned, and what its scheduler served, is still there."""

import public_api_live
from public_api import RELEASES, breaks, recorded


def test_returned_objects_keep_their_methods_and_attributes(client, tmp_path):
    present = public_api_live.returned_objects(client, tmp_path)
    for release in RELEASES:
        assert breaks(recorded(release, "returned objects"), present) == []


def test_routes_json_metrics_and_events_stay(client):
    present = public_api_live.outputs(client)
    for release in RELEASES:
        assert breaks(recorded(release, "outputs"), present) == []
