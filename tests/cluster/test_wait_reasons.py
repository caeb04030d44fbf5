"""Waits that are in no queue of the plugin have their reasons in `status` too."""

import dask.array as da
import pytest
from clusters import addresses, start_cluster, until
from distributed import Client, Event

from dask_gang import reserve, schedule, spawn, status, task


def test_schedule_for_an_address_that_never_joined(client):
    work = [lambda address, n=n: client.submit(abs, n, workers=[address]) for n in range(2)]
    schedule(work, ["tcp://127.0.0.1:1"])
    (entry,) = until(lambda: [one for one in status().unplaced if one.count == 2])
    assert "tcp://127.0.0.1:1," in entry.reason and "not in the cluster" in entry.reason
    assert entry.owner == client.id and "2 tasks without a worker" in str(status())


def test_a_child_that_needs_what_no_worker_has(client):
    @task
    def parent():
        return spawn.options(resources={"GPU": 1})(abs, -1).result()

    future = client.submit(parent)
    (entry,) = until(lambda: status().unplaced)
    assert "GPU" in entry.reason and "none of the workers" in entry.reason
    future.cancel()
    until(lambda: not status().unplaced)


@pytest.mark.parametrize("is_persisted", [False, True])
def test_distribute_while_all_threads_are_taken(threads, is_persisted):
    def occupy():
        Event("started").set()
        Event("go").wait()

    with start_cluster(1) as cluster, Client(cluster) as client:
        blocker = client.submit(occupy, key="blocker")
        Event("started").wait()
        rows = da.ones(40, chunks=4)
        rows = rows.persist() if is_persisted else rows
        with reserve(1) as gang:
            done = threads.submit(gang.distribute, rows)
            reason = until(lambda: "blocker" in (text := status().holders[0].reason or "") and text)
            assert "waits for a free thread" in reason and addresses(client)[0] in reason
            Event("go").set()
            done.result(), blocker.result()
            until(lambda: status().holders[0].reason is None)
