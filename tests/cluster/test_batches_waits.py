"""`status` shows that a rank waits for a lost partition of its `Batches`."""

from contextlib import suppress

import dask.dataframe as dd
import pytest
from batching import has_each_once, ids, joined, table
from clusters import remove_worker, until
from distributed import Event

from dask_gang import Batches, status, submit_gang
from dask_gang._data.batches import stream


@pytest.fixture
def lost(client):
    """Batches of which Dask is computing some partitions again, until the event "again"."""

    def slow(part):
        if Event("lost").is_set():
            Event("again").wait()
        return part

    frame = dd.from_pandas(table(), npartitions=7).map_partitions(slow, meta=table(0)).persist()
    batches = Batches(frame[["id", "a"]], frame.y)
    Event("lost").set()
    holder = client.who_has(frame).popitem()[1][0]
    remove_worker(client, next(n for n, w in client.cluster.workers.items() if w.address == holder))
    yield batches
    Event("again").set()


def reason():
    return next((r for one in status().holders if "Batches" in (r := one.reason or "")), None)


def test_the_wait_of_a_job_names_the_rank_and_the_partition(lost):
    job = submit_gang(ids, lost, size=1)
    text = until(reason)
    assert f"rank 0 of {job.id} waits for Dask to compute" in text and "slow" in text
    Event("again").set()
    assert has_each_once(joined(job.result()))


def test_a_rank_that_has_left_its_loop_no_longer_waits(lost, monkeypatch):
    def give_up(rank, batches):
        with suppress(KeyboardInterrupt):
            ids(rank, batches)
        Event("again").wait()

    def interrupted(subscribe):
        Event("seen").wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(stream, "block", interrupted)
    job = submit_gang(give_up, lost, size=1)
    try:
        until(reason)
    finally:
        Event("seen").set()
    until(lambda: reason() is None)
    assert not job.done()
    Event("again").set()
    job.result()
