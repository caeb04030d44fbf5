"""``distributed.MultiLock`` goes through our allocator."""

import distributed
import pytest
from clusters import other_client, until
from leases import is_empty, queue_up

from dask_gang import GangPlugin, MultiLock, force_release, status

HOLD = """
    with distributed.MultiLock(["a", "b"]):
        print("held", "dask_gang" in sys.modules)
        sys.stdin.readline()
    print("released")
"""


def test_lock_of_a_foreign_process_has_no_owner(client, threads):
    client.register_plugin(GangPlugin())
    with other_client(client, HOLD) as holder:
        assert holder.stdout.readline() == "held False\n"
        waiting = queue_up(threads, MultiLock("a").acquire)
    until(lambda: len(client.cluster.scheduler.clients) == 2)
    (entry,) = status().holders
    assert (entry.kind, entry.owner) == ("stock", None)
    assert "no known owner" in entry.reason
    force_release(entry.id)
    assert waiting.result()


@pytest.mark.slow
def test_foreign_waiter_is_served_or_withdrawn(client):
    lock = MultiLock("a")
    lock.acquire()
    with other_client(client, HOLD) as killed, other_client(client, HOLD) as served:
        until(lambda: len(status().waiters) == 2)
        killed.kill()
        until(lambda: len(status().waiters) == 1)
        lock.release()
        assert served.communicate("\n")[0] == "held False\nreleased\n"
    assert is_empty()


def test_lock_of_a_process_with_our_side_ends_with_it(client):
    with other_client(
        client, "\n    import dask_gang; dask_gang.MultiLock([0]).acquire()" + HOLD
    ) as holder:
        holder.stdout.readline()
        assert f"pid {holder.pid}" in status().holders[1].owner
    until(is_empty)


@pytest.mark.slow
def test_locks_from_before_the_plugin_are_taken_over(client, threads):
    stock = client.cluster.scheduler.extensions["multi_locks"]
    holder, patient, hasty = (distributed.MultiLock(n) for n in (["a"], ["a", "b"], ["a", "c"]))
    holder.acquire()
    waiting = threads.submit(patient.acquire)
    until(lambda: len(stock.events) == 1)
    giving_up = threads.submit(hasty.acquire, timeout=3)
    until(lambda: len(stock.events) == 2)
    assert not MultiLock("a").acquire(blocking=False)
    assert giving_up.result() is False
    assert [sorted(entry.names) for entry in status().waiters] == [["a", "b"]]
    holder.release()
    assert waiting.result() is True
    assert not MultiLock("b").acquire(blocking=False)
    patient.release()
    assert is_empty()


@pytest.mark.slow
def test_locks_are_handed_back_when_the_plugin_goes(client):
    client.register_plugin(GangPlugin())
    with other_client(client, HOLD) as holder:
        holder.stdout.readline()
        with other_client(client, HOLD) as waiter:
            until(lambda: status().waiters)
            client.unregister_scheduler_plugin("dask-gang")
            until(lambda: client.cluster.scheduler.extensions["multi_locks"].events)
            assert holder.communicate("\n")[0] == "released\n"
            assert waiter.communicate("\n")[0] == "held False\nreleased\n"


def test_stock_behaviour_stays_outside_gangs(client):
    with MultiLock("first use"):
        pass
    lock = distributed.MultiLock(["a", "b"])
    with lock as entered:
        assert entered is lock and lock.locked()
        assert not distributed.MultiLock(["a"]).acquire(timeout=0.01)
    assert not lock.locked()
    with pytest.raises(ValueError, match="not yet acquired"):
        lock.release()
    assert client.submit(lambda: distributed.MultiLock(["left behind"]).acquire()).result()
    until(is_empty)


def test_threads_share_a_stock_lock(client, threads):
    lock = distributed.MultiLock(["a"])

    def use():
        with lock:
            return lock.locked()

    with MultiLock("a"):
        waiting = [queue_up(threads, use) for _ in range(2)]
    assert all(future.result() for future in waiting) and is_empty()
