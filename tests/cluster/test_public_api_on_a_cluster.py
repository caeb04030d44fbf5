"""What the calls of a release returned, and what its scheduler served, is still there."""

import pickle

import public_api_live
from public_api import RELEASES, breaks, recorded

from dask_gang import status


def test_returned_objects_keep_their_methods_and_attributes(client, tmp_path):
    present = public_api_live.returned_objects(client, tmp_path)
    for release in RELEASES:
        assert breaks(recorded(release, "returned objects"), present) == []


def test_routes_json_metrics_and_events_stay(client):
    present = public_api_live.outputs(client)
    for release in RELEASES:
        assert breaks(recorded(release, "outputs"), present) == []


def test_a_stored_lock_and_a_stored_reservation_can_be_acquired(client):
    for release in RELEASES:
        lock, gang = (
            pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())
            for name in ("MultiLock", "Gang")
        )
        with lock, gang:
            assert sorted(entry.priority for entry in status().holders) == [2, 3]
            assert gang.run(lambda rank: rank.index) == [0, 1]
